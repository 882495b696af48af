"""Whether tests hold their level, and BLUP intervals their coverage, in a small unbalanced trial.

python benchmarks/inference_study.py [--replicates 10000] [--denDF kr]

The trial is a split plot of 5 blocks, 3 varieties on whole plots and 3 doses, with 8 of its 45 plots lost. No
treatment has an effect.
"""

import argparse

import numpy as np
import pandas as pd
from scipy import linalg, stats

import sommerpy as sp
from sommerpy.optimize.estimate import estimate

VARIANCES = [2.0, 2.0, 1.0]  # blocks, whole plots, residual
TERMS = ["variety", "dose", "variety:dose"]


def split_plot(rng: np.random.Generator) -> sp.MixedModel:
    plots = pd.MultiIndex.from_product([list("12345"), list("abc"), list("xyz")], names=["block", "variety", "dose"])
    data = plots.to_frame(index=False).sample(37, random_state=rng).assign(y=rng.normal(size=37))
    return sp.MixedModel.from_formula("y ~ variety * dose", data, random="~ block + block:variety")


def simulate(known: sp.MixedModelResults, count: int, rng: np.random.Generator) -> tuple[list[np.ndarray], np.ndarray]:
    """The effects of each term, and the responses, with a column for each replicate."""
    terms = known.design.random + known.design.residual
    effects = [rng.normal(0, np.sqrt(variance), (count, term.Z.shape[1])).T for term, variance in zip(terms, VARIANCES)]
    return effects, sum(term.Z @ u for term, u in zip(terms, effects))


def coverage(known: sp.MixedModelResults, effects: list[np.ndarray], Y: np.ndarray) -> pd.Series:
    """At known variances û = σ² Z'Py, so one solve serves all replicates."""
    PY, shares = known.estimate.point.evaluation.solve(Y)[0], {}
    for term, variance, u in zip(known.design.random, VARIANCES, effects):
        margins = stats.norm.ppf(0.975) * np.sqrt(known.pev[term.label].to_numpy())
        shares[term.label] = np.mean(np.abs(variance * (term.Z.T @ PY) - u) <= margins)
    return pd.Series(shares)


def near_optima(model: sp.MixedModel, Y: np.ndarray) -> np.ndarray:
    """Starts for all replicates at once, by Fisher scoring on error contrasts. They spare each fit its iterations."""
    problem = model.design.problem()
    K = linalg.null_space(problem.X.T.toarray())
    parts = np.array([K.T @ (term.Z @ (term.Z.T @ K)) for term in problem.terms])
    theta, contrasts = np.tile(VARIANCES, (Y.shape[1], 1)), (Y.T @ K)[:, :, None]
    for _ in range(15):
        P = np.linalg.inv(np.tensordot(theta, parts, 1))
        PV, r = P[:, None] @ parts, (P @ contrasts)[:, :, 0]
        score = ((r @ parts) * r).sum(axis=2).T - np.trace(PV, axis1=2, axis2=3)
        free = (theta > 0) | (score > 0)
        information = np.where(free[:, None] & free[:, :, None], np.einsum("nkij,nlji->nkl", PV, PV), np.eye(3))
        theta = np.maximum(theta + np.linalg.solve(information, (free * score)[:, :, None])[:, :, 0], [0, 0, 1e-3])
    return theta


def refit(model: sp.MixedModel, Y: np.ndarray, method: str) -> list[dict[tuple[str, str], bool]]:
    """The model is built once, and only its response changes."""
    outcomes, control = [], sp.mmes_control()
    for y, start in zip(Y.T, near_optima(model, Y)):
        estimates = estimate(model.design.problem(y=y), True, control, start)
        fit = sp.MixedModelResults(model, estimates, warnings=())
        table = fit.wald("conditional", method, TERMS)
        p_values = {"chi-square": stats.chi2.sf(table["Wald"], table["Df"]), method: table["p_value"]}
        outcomes.append(
            {(test, term): p < 0.05 for test, column in p_values.items() for term, p in zip(TERMS, column)}
            | {("fits", "converged"): fit.converged, ("fits", "with a NaN test"): table["p_value"].hasnans}
            | {("fits", "on the boundary"): "boundary" in fit.estimate.uncertainty.status}
        )
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--replicates", type=int, default=10_000)
    parser.add_argument("--denDF", default="kr", choices=["kr", "satterthwaite", "residual"])
    options, rng = parser.parse_args(), np.random.default_rng(1)
    known, count = split_plot(rng).fit(covPar=VARIANCES), options.replicates
    effects, Y = simulate(known, count, rng)
    shares = np.array_split(Y, max(count // 250, 1), axis=1)
    parts = (refit(known.model, share, options.denDF) for share in shares)
    rates = 100 * pd.DataFrame(outcome for part in parts for outcome in part).mean()
    rates = rates.set_axis(pd.MultiIndex.from_tuples(rates.index)).sort_index()

    print(f"{count:,} replicates; a rate of 5% has a Monte Carlo error of {100 * np.sqrt(0.05 * 0.95 / count):.2f}")
    for title, table in {
        "True nulls rejected at 5%": rates.drop("fits").unstack()[TERMS],
        "Coverage of 95% BLUP intervals at the true variances": 100 * coverage(known, effects, Y),
        "Fits": rates["fits"],
    }.items():
        print(f"\n{title}, in percent\n{table.round(2).to_string()}")


if __name__ == "__main__":
    main()
