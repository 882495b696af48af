"""Whether tests hold their level, and BLUP intervals their coverage, in small trials.

python benchmarks/inference_study.py [--replicates 4000] [--trials blocks split-plot ...]

One design has 3 varieties in 3 blocks. The other is a split plot of 5 blocks, 3 varieties on whole plots and 3 doses,
with 8 of its 45 plots lost. No treatment has an effect.
"""

import argparse
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg, stats

import sommerpy as sp
from sommerpy.optimize.estimate import estimate

BATCH = 250  # replicates whose starts are found together


def blocks(rng: np.random.Generator) -> sp.MixedModel:
    plots = pd.MultiIndex.from_product([list("123"), list("abc")], names=["block", "variety"])
    data = plots.to_frame(index=False).assign(y=rng.normal(size=9))
    return sp.MixedModel.from_formula("y ~ variety", data, random="~ block")


def split_plot(rng: np.random.Generator) -> sp.MixedModel:
    plots = pd.MultiIndex.from_product([list("12345"), list("abc"), list("xyz")], names=["block", "variety", "dose"])
    data = plots.to_frame(index=False).sample(37, random_state=rng).assign(y=rng.normal(size=37))
    return sp.MixedModel.from_formula("y ~ variety * dose", data, random="~ block + block:variety")


class Trial(NamedTuple):
    design: Callable[[np.random.Generator], sp.MixedModel]
    variances: list[float]  # of the blocks, of any whole plots, and of the residual


TRIALS = {
    "blocks": Trial(blocks, [1.0, 1.0]),
    "idle-blocks": Trial(blocks, [0.0, 1.0]),
    "split-plot": Trial(split_plot, [2.0, 2.0, 1.0]),
    "idle-whole-plots": Trial(split_plot, [2.0, 0.0, 1.0]),
}


def coverage(known: sp.MixedModelResults, effects: list[np.ndarray], Y: np.ndarray) -> pd.Series:
    """At known variances û = σ² Z'Py, so one solve serves all replicates."""
    PY = known.estimate.point.evaluation.project(Y)
    shares = {}
    for term, variance, u in zip(known.design.random, known.estimate.theta, effects):
        if variance:
            margins = stats.norm.ppf(0.975) * np.sqrt(known.pev[term.label].to_numpy())
            shares[term.label] = np.mean(np.abs(variance * (term.Z.T @ PY) - u) <= margins)
    return pd.Series(shares, dtype=float)


def near_optima(model: sp.MixedModel, Y: np.ndarray, variances: list[float]) -> np.ndarray:
    """Starts for all replicates at once, by Fisher scoring on error contrasts. They spare each fit its iterations."""
    problem = model.design.problem()
    K = linalg.null_space(problem.X.T.toarray())
    parts = np.array([K.T @ (term.Z @ (term.Z.T @ K)) for term in problem.terms])
    contrasts = (Y.T @ K)[:, :, None]
    theta = np.tile(variances, (Y.shape[1], 1))
    least = np.append(np.zeros(len(variances) - 1), 1e-3)
    for _ in range(15):
        P = np.linalg.inv(np.tensordot(theta, parts, 1))
        PV = P[:, None] @ parts
        r = (P @ contrasts)[:, :, 0]
        score = ((r @ parts) * r).sum(axis=2).T - np.trace(PV, axis1=2, axis2=3)
        free = (theta > 0) | (score > 0)
        both_free = free[:, None] & free[:, :, None]
        information = np.where(both_free, np.einsum("nkij,nlji->nkl", PV, PV), np.eye(len(variances)))
        step = np.linalg.solve(information, (free * score)[:, :, None])[:, :, 0]
        theta = np.maximum(theta + step, least)
    return theta


def outcomes(fit: sp.MixedModelResults) -> dict[tuple[str, str], bool]:
    default = fit.wald("conditional").iloc[1:]
    p_values = {
        "default": default["p_value"],
        "kr": fit.wald("conditional", "kr")["p_value"].iloc[1:],
        "chi-square": stats.chi2.sf(default["Wald"], default["Df"]),
    }
    found = {(test, term): p < 0.05 for test, column in p_values.items() for term, p in zip(default.index, column)}
    found["default", "t of a variety"] = fit.pvalues.iloc[1] < 0.05
    found["fits", "converged"] = fit.converged
    found["fits", "with a NaN test"] = default["p_value"].hasnans
    found["fits", "on the boundary"] = "boundary" in fit.estimate.uncertainty.status
    return found


def study(trial: Trial, count: int) -> dict[str, pd.Series | pd.DataFrame]:
    """The model is built once, and only its response changes."""
    rng = np.random.default_rng(1)
    model = trial.design(rng)
    terms = model.design.random + model.design.residual
    effects = [rng.normal(0, np.sqrt(v), (count, term.Z.shape[1])).T for term, v in zip(terms, trial.variances)]
    Y = sum(term.Z @ u for term, u in zip(terms, effects))

    control = sp.mmes_control()
    rows = []
    for batch in np.array_split(Y, max(count // BATCH, 1), axis=1):
        for y, start in zip(batch.T, near_optima(model, batch, trial.variances)):
            estimates = estimate(model.design.problem(y=y), True, control, start)
            rows.append(outcomes(sp.MixedModelResults(model, estimates, warnings=())))
    rates = pd.DataFrame(rows).mean()
    rates = rates.set_axis(pd.MultiIndex.from_tuples(rates.index)).sort_index()
    return {
        "True nulls rejected at 5%": rates.drop("fits").unstack(),
        "Coverage of 95% BLUP intervals at the true variances": coverage(model.fit(covPar=trial.variances), effects, Y),
        "Fits": rates["fits"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--replicates", type=int, default=4_000)
    parser.add_argument("--trials", nargs="+", default=list(TRIALS), choices=list(TRIALS))
    options = parser.parse_args()
    count = options.replicates
    print(f"{count:,} replicates; a rate of 5% has a Monte Carlo error of {100 * np.sqrt(0.05 * 0.95 / count):.2f}")
    for name in options.trials:
        print(f"\n{name}, with the variances {TRIALS[name].variances}")
        for title, table in study(TRIALS[name], count).items():
            if len(table):
                print(f"\n{title}, in percent\n{(100 * table).round(2).to_string(na_rep='')}", flush=True)


if __name__ == "__main__":
    main()
