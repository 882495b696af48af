"""Does the default fit arrive? 500 small, hard problems, each judged by the best of ten dense optimisations.

    python hard_problems.py [--count 500] [--seed 1] [--cache FILE]

`--cache` keeps the dense optima, which take most of the time, between runs.
"""

from __future__ import annotations

import argparse
import json
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from hard_problems_cases import Case, make

import sommerpy as sp

TOLERANCE = 1e-3


def model_of(case: Case) -> sp.MixedModel:
    layout = case.layout
    context = {} if layout.G is None else {"G": sp.covariance(layout.G, labels=range(len(layout.G)))}
    fixed = f"y ~ C({layout.fixed})" if layout.fixed else "y ~ 1"
    return sp.MixedModel.from_formula(fixed, layout.data, layout.random, layout.rcov, context=context)


def judge(case: Case, best: float, boundary: bool) -> dict[str, Any]:
    """Fit one case with the defaults. `error` compares its llf with the dense one at the same covariances."""
    row: dict[str, Any] = {"kind": case.kind, "boundary": boundary}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", sp.ModelWarning)
            fit = model_of(case).fit(reml=case.dense.reml)
    except Exception as error:
        return row | {"outcome": "raised", "converged": False, "message": repr(error)}
    n, p = case.dense.X.shape
    llf = fit.llf + (n - case.dense.reml * p) * np.log(case.scale)
    sigmas = [fit.covariance(term).to_numpy() / case.scale**2 for term in range(len(case.dense.parts))]
    if best - llf <= TOLERANCE:
        outcome = "best"
    elif not fit.converged:
        outcome = "warned"
    else:
        outcome = "local" if case.dense.local_gain(sigmas) <= TOLERANCE else "wrong"
    row |= {"outcome": outcome, "converged": fit.converged, "iterations": len(fit.history) - 1}
    row |= {"evaluations": fit.engineDiagnostics["direct"]["likelihoodEvaluations"]}
    return row | {"shortfall": best - llf, "error": abs(llf - case.dense.at(sigmas)[0])}


def study(numbers: range, seed: int = 1, optima: dict[str, Any] | None = None) -> pd.DataFrame:
    """A row for each case. Dense optima are read from `optima`, and added to it."""
    optima, rows = {} if optima is None else optima, {}
    for number in numbers:
        case, key = make(number, seed), f"{seed}/{number}"
        if key not in optima:
            optima[key] = case.dense.best()
        rows[number] = judge(case, *optima[key])
    return pd.DataFrame.from_dict(rows, orient="index")


def report(table: pd.DataFrame) -> None:
    by_kind = table.groupby("kind", sort=False)
    outcomes = pd.crosstab(table["kind"], table["outcome"])
    iterations, totals = by_kind["iterations"].agg(["median", "max"]), by_kind[["boundary", "converged"]].sum()
    print(iterations.join(totals).join(outcomes).to_string())
    print(table[(table["outcome"] != "best") | ~table["converged"]].to_string())
    counts = table["outcome"].value_counts().reindex(["best", "local", "warned", "wrong", "raised"], fill_value=0)
    print(f"{len(table)} problems, {table['boundary'].sum()} with the optimum on a boundary")
    print(f"converged {table['converged'].sum()}; " + ", ".join(f"{name} {count}" for name, count in counts.items()))
    for column in ("iterations", "evaluations"):
        print(f"{column}: median {table[column].median():g}, worst {table[column].max():g}")
    print(f"largest error of llf: {table['error'].max():.1e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--cache", type=Path)
    args = parser.parse_args()
    known = json.loads(args.cache.read_text()) if args.cache and args.cache.exists() else {}
    report(study(range(args.count), args.seed, known))
    if args.cache:
        args.cache.write_text(json.dumps(known))
