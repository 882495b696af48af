"""How the time and memory of a sparse fit grow with its factor.

    python benchmarks/scaling.py WORKLOAD SCALE

Run each size in a process of its own, since the peak memory is that of the process.
"""

import sys
import time

import workloads
from threadpoolctl import threadpool_limits
from timing import peak_gigabytes

import sommerpy as sp


def fit(work):
    return sp.mmes(work.fixed, work.random, work.rcov, work.data, context=workloads.context(work))


if __name__ == "__main__":
    name, scale = sys.argv[1], float(sys.argv[2])
    with threadpool_limits(1):
        fit(workloads.make(name, 1, 0.1))  # loads the compiled kernels
        work = workloads.make(name, 1, scale)
        began = time.process_time()
        result = fit(work)
    seconds = time.process_time() - began
    peak = peak_gigabytes()
    factor = result.engineDiagnostics["factor"]
    print(
        f"{name} x{scale:g}: {seconds:.0f} processor seconds, {len(result.history)} evaluations, {peak:.2f} GB; "
        f"factor of {factor['flops']:.2g} flops and {factor['entries']:.2g} entries; converged {result.converged}"
    )
