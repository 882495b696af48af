"""Hold the planner's estimate of a whole fit's memory against the traced peak, on every route.

    python benchmarks/memory.py [WORD ...]

Only the cases whose name holds one of the words are run. The peak is that of `fit`, beyond the model and its data.
Each fit is limited to what was planned, and the script fails if one takes more.
"""

import sys
import tracemalloc
import warnings

import numpy as np
import pandas as pd
import workloads
from planner import FORCED, genomic, trials

import sommerpy as sp

ROUTES = FORCED | {"pcg": {"solve": {"method": "pcg"}}, "sketch": {"formulation": "sketch"}}
BRIEF = {"convergence": {"maxIters": 2}}


def fields(count, random, lines=300, rows=12, columns=8):
    """Trials with spatial errors of their own."""
    rng = np.random.default_rng(1)
    cells = [[f"t{i}" for i in range(count)], range(rows), range(columns)]
    data = pd.MultiIndex.from_product(cells, names=["env", "row", "col"]).to_frame(index=False)
    line = rng.integers(lines, size=len(data))
    genetic = rng.normal(size=(lines, 2)) @ rng.normal(0.5, 0.3, (2, count)) + rng.normal(0, 0.5, (lines, count))
    y = genetic[line, np.arange(len(data)) // (rows * columns)] + rng.normal(size=len(data))
    data = data.assign(id=workloads.labels("g", line), y=y)
    return workloads.Workload(data, "y ~ env", random, "~ dsumm(vsm(ar1m(col), ar1m(row)), by=env)")


CASES = {
    "crossed": (lambda: workloads.make("crossed", 1, 0.2), ["henderson", "pcg"]),
    "animal": (lambda: workloads.make("animal", 1, 0.3), ["henderson", "pcg"]),
    "animal_traits": (lambda: workloads.make("animal_traits", 1, 0.2), ["henderson", "pcg"]),
    "spatial": (lambda: workloads.make("spatial", 1, 0.2), ["henderson", "direct"]),
    "gblup": (lambda: genomic(1200, 2000), ["henderson", "direct", "spectral", "pcg", "sketch"]),
    "gblup markers": (lambda: genomic(3000, 300), ["henderson", "sketch"]),
    "gblup replicated": (
        lambda: genomic(600, 2000, 3, "~ vsm(ism(id), Gu=K) + block"),
        ["henderson", "spectral", "pcg"],
    ),
    "gblup_traits": (lambda: workloads.make("gblup_traits", 1, 0.25), ["henderson", "direct", "spectral"]),
    "usm": (lambda: trials(200, 8, "usm(env)"), ["henderson", "direct", "spectral"]),
    "fam": (lambda: trials(300, 16, "fam(env, k=2)"), ["schur"]),
    "series": (lambda: fields(30, "~ vsm(fam(env, k=2), ism(id))"), ["henderson", "schur"]),
    "sparse series": (lambda: fields(40, "~ vsm(fam(env, k=2), ism(id))", lines=3000), ["henderson", "schur"]),
    "sections": (lambda: fields(200, "~ id", rows=8, columns=6), ["henderson"]),
}


def measured(work, control):
    """The planned and the traced megabytes, with a relationship that has nothing cached."""
    models = [
        sp.MixedModel.from_formula(work.fixed, work.data, work.random, work.rcov, context=workloads.context(work))
        for _ in range(2)
    ]
    planned = models[0].plan(control=control)["memoryMB"].iloc[0]
    tracemalloc.start()
    models[1].fit(control=control | BRIEF | {"execution": {"denseMemoryMB": 1.001 * planned}})
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return planned, peak / 2**20


if __name__ == "__main__":
    warnings.simplefilter("ignore", sp.ModelWarning)
    measured(workloads.make("animal", 1, 0.05), {})  # loads the compiled kernels
    ratios = []
    for name in (name for name in CASES if any(word in name for word in sys.argv[1:] or [""])):
        make, routes = CASES[name]
        work = make()
        for route in routes:
            planned, peak = measured(work, ROUTES[route])
            ratios.append(planned / peak)
            print(
                f"{name:18} {route:10} planned {planned:6.0f} MB, traced {peak:6.0f} MB: {ratios[-1]:4.2f}", flush=True
            )
    print(f"{len(ratios)} fits: the plan is {min(ratios):.2f} to {max(ratios):.2f} times the peak")
    sys.exit(int(min(ratios) < 1))
