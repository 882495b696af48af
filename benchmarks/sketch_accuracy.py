"""How far the randomised routes land from exact REML, and whether their Monte Carlo errors say so.

python benchmarks/sketch_accuracy.py [--sets 40] [--animals 100000]
"""

import argparse

import numpy as np
import pandas as pd
import workloads

import sommerpy as sp


def compare_sketch(seed: int) -> dict[str, float]:
    data = sp.sim_genomic(n=2000, p=4000, h2=(0.3, 0.6)[seed % 2], pops=4, seed=seed)
    exact, sketch = sp.reml_exact(data.y, data.G, tol=1e-5), sp.reml_sketch(data.y, data.G)
    return {
        "gap": sketch.h2 - exact.h2,
        "se": exact.se["h2"],
        "mc_error": sketch.mc_error["h2"],
        "converged": sketch.converged and exact.converged,
    }


def report_sketch(sets: int) -> None:
    runs = pd.DataFrame(compare_sketch(seed) for seed in range(sets))
    gaps = runs["gap"] / runs["se"]
    print(f"reml_sketch on {sets} sets of 2,000 individuals and 4,000 markers, {runs['converged'].sum()} converged")
    print(f"  sketched − exact h2, in exact standard errors: median size {gaps.abs().median():.3f},", end=" ")
    print(f"mean {gaps.mean():.3f}, from {gaps.min():.2f} to {gaps.max():.2f}")
    print(f"  within twice the Monte Carlo error: {np.mean(runs['gap'].abs() <= 2 * runs['mc_error']):.1%}")


def report_pcg(animals: int) -> None:
    work = workloads.animal_model(np.random.default_rng(1), animals)
    model = sp.MixedModel.from_formula(work.fixed, work.data, work.random, context=workloads.context(work))
    exact, iterative = model.fit().varcomp, model.fit(control={"solve": {"method": "pcg"}})
    table = exact[["term", "estimate", "std_error"]].assign(pcg=iterative.varcomp["estimate"])
    table["mc_error"] = iterative.varcomp["mc_error"]
    table["gap / std_error"] = (table["pcg"] - table["estimate"]) / table["std_error"]
    print(f"pcg on an animal model of {animals:,}, converged: {iterative.converged}\n{table.to_string(index=False)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=40, help="0 skips the sketch")
    parser.add_argument("--animals", type=int, default=100_000, help="0 skips pcg")
    args = parser.parse_args()
    if args.sets:
        report_sketch(args.sets)
    if args.animals:
        report_pcg(args.animals)
