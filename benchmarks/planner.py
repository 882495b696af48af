"""Hold the planner's choice against every forced route, on a grid of model shapes and sizes.

    python benchmarks/planner.py [WORD ...]

Only the shapes whose name holds one of the words are run. Times are the processor seconds of `fit`, on one thread.
A route is not run if the planner's own estimate puts it over 15 times behind and above half a minute.
"""

import sys
import time
from dataclasses import replace

import numpy as np
import workloads
from threadpoolctl import threadpool_limits

import sommerpy as sp

FORCED = {
    "henderson": {"solve": {"method": "ldlt"}},
    "direct": {"formulation": "direct"},
    "spectral": {"formulation": "spectral"},
    "schur": {"solve": {"blockSchur": "force"}},
}
HALF_A_MINUTE = 6e10  # flops in one iteration, roughly


def genomic(lines, markers, replicates=1, random="~ vsm(ism(id), Gu=K)"):
    rng = np.random.default_rng(1)
    dosage, values = workloads.genotype(rng, lines, markers, 1)
    data = workloads.stack(dosage.index.to_frame(name="id"), values + rng.normal(size=(lines, replicates)), "rep", "r")
    data["block"] = rng.integers(20, size=len(data))
    data["y"] += rng.normal(0, 0.5, 20)[data["block"]]
    return workloads.Workload(data, "y ~ 1", random, markers=dosage)


def crossed(scale):
    """With so few trials each has its own site, so that term is left out."""
    return replace(workloads.make("crossed", 1, scale), random="~ variety + trial + block")


def trials(lines, environments, shape):
    return workloads.trials(np.random.default_rng(1), lines, environments, shape)


SHAPES = {
    **{f"crossed x{s}": lambda s=s: crossed(s) for s in (0.01, 0.03)},
    **{f"animal x{s}": lambda s=s: workloads.make("animal", 1, s) for s in (0.003, 0.008, 0.02, 0.2)},
    **{f"animal_traits x{s}": lambda s=s: workloads.make("animal_traits", 1, s) for s in (0.005, 0.02, 0.05)},
    **{f"spatial x{s}": lambda s=s: workloads.make("spatial", 1, s) for s in (0.02, 0.06, 0.2)},
    **{f"gblup_traits x{s}": lambda s=s: workloads.make("gblup_traits", 1, s) for s in (0.05, 0.2, 0.4)},
    **{
        f"gblup {n}x{m}": lambda n=n, m=m: genomic(n, m)
        for n, m in ((300, 2000), (1200, 2000), (2000, 200), (1500, 900))
    },
    "gblup replicated": lambda: genomic(600, 2000, 4),
    "gblup blocks 200": lambda: genomic(200, 2000, 8, "~ vsm(ism(id), Gu=K) + block"),
    "gblup blocks 600": lambda: genomic(600, 2000, 3, "~ vsm(ism(id), Gu=K) + block"),
    "gblup residual line": lambda: genomic(800, 2000, 2, "~ vsm(ism(id), Gu=K) + id"),
    **{f"usm {n}x{q}": lambda n=n, q=q: trials(n, q, "usm(env)") for n, q in ((80, 4), (300, 3), (200, 8))},
    **{f"fam {n}x{q}": lambda n=n, q=q: trials(n, q, "fam(env, k=2)") for n, q in ((50, 8), (200, 8), (100, 24))},
    **{f"dsm {n}x{q}": lambda n=n, q=q: trials(n, q, "dsm(env)") for n, q in ((100, 4), (300, 10))},
    **{f"csm {n}x{q}": lambda n=n, q=q: trials(n, q, "csm(env)") for n, q in ((400, 4), (150, 16))},
    "rrm 200x12": lambda: trials(200, 12, "rrm(env, k=2)"),
}


def timed(work, control):
    """The best of up to three fits, each with a relationship that has nothing cached."""
    times = []
    while len(times) < 3 and sum(times) < 1:
        model = sp.MixedModel.from_formula(
            work.fixed, work.data, work.random, work.rcov, context=workloads.context(work)
        )
        began = time.process_time()
        fit = model.fit(control=control)
        times.append(time.process_time() - began)
    return min(times), fit


def compare(name, work):
    seconds, fit = timed(work, {})
    plan, times = fit.engineDiagnostics["plan"], {}
    for route, estimate in plan["estimates"].items():
        limit = max(15 * plan["estimates"][plan["route"]]["flops"], HALF_A_MINUTE)
        if estimate["eligible"] and estimate["flops"] < limit:
            times[route], forced = timed(work, FORCED[route])
            assert abs(forced.llf - fit.llf) < 1e-4, (name, route, forced.llf, fit.llf)
    ratio = seconds / min(times.values())
    shown = ", ".join(f"{route} {took:.2f}" for route, took in times.items())
    print(f"{name:22} chose {plan['route']:9} {seconds:6.2f} s, {ratio:4.2f} of the best ({shown})", flush=True)
    return ratio


if __name__ == "__main__":
    with threadpool_limits(1):
        timed(workloads.make("animal", 1, 0.1), {})  # loads the compiled kernels
        names = [name for name in SHAPES if any(word in name for word in sys.argv[1:] or [""])]
        ratios = np.array([compare(name, SHAPES[name]()) for name in names])
    print(f"{len(ratios)} shapes: {np.mean(ratios <= 1.5):.0%} within 1.5 times the best, the worst {ratios.max():.2f}")
