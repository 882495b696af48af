"""Breeding values at known variances, by one conjugate-gradient solve.

    python benchmarks/solve_only.py [--animals 1000000] [--check] [--reml]

A unit is the time of a product of two 4000 × 4000 matrices on one thread. --check compares with the exact solutions.
--reml estimates the variances too, by the same route.
"""

import argparse
import time

import numpy as np
import workloads
from threadpoolctl import threadpool_limits
from timing import peak_gigabytes, unit

import sommerpy as sp

VARIANCES = [1.0, 2.25]


def evaluate(animals: int, reml: bool) -> tuple[sp.MixedModelResults, float, float]:
    """The fit, and the CPU seconds of the pedigree and of the rest."""
    work = workloads.animal_model(np.random.default_rng(1), animals)
    began = time.process_time()
    context = workloads.context(work)
    context["K"].latent()
    middle = time.process_time()
    pcg = {"solve": {"method": "pcg"}}
    known = None if reml else VARIANCES
    fit = sp.mmes(work.fixed, work.random, data=work.data, context=context, control=pcg, covPar=known)
    return fit, middle - began, time.process_time() - middle


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--animals", type=int, default=1_000_000)
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--reml", action="store_true")
    args = parser.parse_args()
    with threadpool_limits(1):
        evaluate(30_000, args.reml)  # fills numba's cache
        fit, pedigree, rest = evaluate(args.animals, args.reml)
    steps = fit.engineDiagnostics["iterative"]["iterations"]
    print(f"{args.animals:,} animals: converged {fit.converged} in {steps} steps, peak {peak_gigabytes():.2f} GB")
    seconds_per_unit = unit()
    for part, seconds in (("the pedigree", pedigree), ("the model and the solve", rest)):
        print(f"  {part}: {seconds:.1f} s = {seconds / seconds_per_unit:.2f} units")
    if args.check:
        exact = fit.model.fit(covPar=VARIANCES)
        (term,) = fit.blups
        in_values = (fit.blups[term] - exact.blups[term]).abs().max(axis=None)
        in_herds = (fit.params - exact.params).abs().max()
        print(f"  largest gap from the exact solutions: {in_values:.1e} in breeding values, {in_herds:.1e} in herds")
    if args.reml:
        print(fit.varcomp)
