"""Breeding values at known variances, by one conjugate-gradient solve.

    python benchmarks/solve_only.py [--animals 1000000] [--check]

A unit is the time of a product of two 4000 × 4000 matrices on one thread. --check compares with the exact solutions.
"""

import argparse
import resource
import time

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

import sommerpy as sp

ANIMAL_MODEL = {"formula": "y ~ herd", "random": "~ vsm(ism(id), Gu=A)"}
VARIANCES = [1.0, 2.25]


def simulate_animals(size: int, seed: int = 1) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Records and parents over ten generations, with a sire and a herd-year for every hundred animals."""
    rng, width = np.random.default_rng(seed), size // 10
    few, generation = max(width // 100, 2), np.repeat(np.arange(10), width)
    sire = (generation - 1) * width + rng.integers(few, size=10 * width)
    dam = generation * width - 1 - rng.integers(width // 2, size=10 * width)
    merit = rng.normal(0, np.where(generation > 0, np.sqrt(0.5), 1.0))
    for born in np.arange(width, 10 * width).reshape(9, width):
        merit[born] += (merit[sire[born]] + merit[dam[born]]) / 2
    herd = generation * few + rng.integers(few, size=10 * width)
    y = 100 + rng.normal(0, 2, 10 * few)[herd] + merit + rng.normal(0, 1.5, 10 * width)
    names = "a" + pd.Series(np.arange(10 * width)).astype(str)
    parents = {role: names.reindex(parent).to_numpy() for role, parent in (("sire", sire), ("dam", dam))}
    records = pd.DataFrame({"id": names, "herd": "h" + pd.Series(herd).astype(str), "y": y})
    return records[width:], pd.DataFrame({"id": names, **parents})


def evaluate(records: pd.DataFrame, parents: pd.DataFrame) -> tuple[sp.MixedModelResults, float, float]:
    """The fit, and the CPU seconds of the pedigree and of the rest."""
    began = time.process_time()
    A = sp.pedigree(parents)
    A.latent()
    middle = time.process_time()
    model = sp.MixedModel.from_formula(data=records, context={"A": A}, **ANIMAL_MODEL)
    fit = model.fit(control={"solve": {"method": "pcg"}}, covPar=VARIANCES)
    return fit, middle - began, time.process_time() - middle


def unit() -> float:
    first, second = np.random.default_rng(0).random((2, 2000, 2000))
    began = time.process_time()
    for _ in range(4):
        first @ second
    return 2 * (time.process_time() - began)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--animals", type=int, default=1_000_000)
    parser.add_argument("--check", action="store_true")
    args = parser.parse_args()
    with threadpool_limits(1):
        evaluate(*simulate_animals(20_000))  # fills numba's cache
        fit, pedigree, rest = evaluate(*simulate_animals(args.animals))
        gigabytes, seconds = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, unit()
    steps = fit.engineDiagnostics["iterative"]["iterations"]
    print(f"{args.animals:,} animals: converged {fit.converged} in {steps} steps, peak {gigabytes:.2f} GB")
    for part, cost in (("the pedigree", pedigree), ("the model and the solve", rest)):
        print(f"  {part}: {cost:.1f} s = {cost / seconds:.2f} units")
    if args.check:
        exact = fit.model.fit(covPar=VARIANCES)
        gaps = (fit.blups[0] - exact.blups[0]).abs().max(axis=None), (fit.params - exact.params).abs().max()
        print("  largest difference from the exact solutions: {:.1e} in breeding values, {:.1e} in herds".format(*gaps))
