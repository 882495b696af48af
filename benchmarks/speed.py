"""Time the workloads, from the data frame (and the pedigree frame, or a formed G) to the estimates.

    python benchmarks/speed.py [WORKLOAD ...] [--threads N] [--seed N]

A unit is the time of one product of two 4,000 x 4,000 matrices on one thread of the same machine. Each workload runs in
a process of its own, so that the peak memory is its own, after a small fit that loads the compiled kernels.
"""

import argparse
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import workloads
from programmes import PROGRAMMES
from threadpoolctl import threadpool_limits
from timing import peak_gigabytes, unit

import sommerpy as sp

BUILDERS = workloads.WORKLOADS | PROGRAMMES


def timed(name, work):
    """The seconds, and a few words on the fit."""
    G = None if work.markers is None or name == "biobank" else sp.A_mat(work.markers).to_frame()
    began = time.perf_counter()
    if name == "biobank":
        fit = sp.reml_sketch(work.data["y"].to_numpy(), sp.grm_matrix(work.markers.to_numpy()))
        return time.perf_counter() - began, f"sketch, h2 {fit.h2:.3f}, converged {fit.converged}"
    context = workloads.context(work) if G is None else {"K": sp.covariance(G)}
    fit = sp.mmes(work.fixed, work.random, work.rcov, work.data, context=context | work.others)
    route = fit.engineDiagnostics["plan"]["route"]
    return (
        time.perf_counter() - began,
        f"{route}, llf {fit.llf:.4f}, converged {fit.converged} in {len(fit.history) - 1}",
    )


def measure(name, seed, threads):
    with threadpool_limits(threads):
        timed(name, BUILDERS[name](np.random.default_rng(seed), 0.02 if name == "biobank" else 0.2))
        seconds, outcome = timed(name, BUILDERS[name](np.random.default_rng(seed), 1.0))
    peak = peak_gigabytes()
    units = seconds / unit(time.perf_counter)
    return f"{name}: {seconds:.1f} s, {units:.2f} units, {peak:.2f} GB; {outcome}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(BUILDERS))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for name in options.names:
            print(pool.submit(measure, name, options.seed, options.threads).result(), flush=True)
