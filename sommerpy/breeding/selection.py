"""Ranking candidates.

In a factor-analytic fit with loadings Λ on principal axes and scores f, candidate i has

    performance_i = mean_j(λ_j1) f_i1,        rmsd_i² = mean_j (Σ_{r>1} λ_jr f_ir)².

An index w'û_i over the coordinates of a term has the reliability 1 − Var(w'u_i − w'û_i) / (w'Σw A_ii). The sum of a
random regression over some days is such an index, whose w is the sum of the days' rows of the basis.
"""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Mapping

import numpy as np
import pandas as pd
from scipy import sparse

from sommerpy.base.arrays import Array
from sommerpy.base.labels import distinct_labels, label_text, require_levels
from sommerpy.base.messages import ModelWarning, few
from sommerpy.breeding.common import choose_term, require_fit, threads
from sommerpy.inference.approximate.errors import is_solved_for_each
from sommerpy.inference.curves import At, TermCurve, covariates_of
from sommerpy.inference.groups import centring_change, totals
from sommerpy.inference.reliability import explained_share
from sommerpy.inference.terms import TermKey
from sommerpy.results.describe import approximation_note
from sommerpy.results.mixed import MixedModelResults


def factor_selection(fit: MixedModelResults, term: TermKey | None = None) -> pd.DataFrame:
    """Overall performance and stability across environments, from a `fam` or `rrm` term, best first.

    Parameters
    ----------
    fit : MixedModelResults
    term : str or int, optional
        It may be left out when one term has loadings. Other terms, such as a main effect, are not counted.

    Returns
    -------
    DataFrame
        `performance` is the mean over environments of the first factor's effect. `rmsd` is the root mean square of
        the other factors' effects: the smaller, the more stable. Both are in the units of the response, and have
        their ranks in `rank` and `stability_rank`.

    Examples
    --------
    >>> import sommerpy as sp
    >>> fit = sp.mmes("yield ~ env", "~ vsm(rrm(env, k=2), ism(id))", data=sp.datasets.load("simulated_met"))
    >>> sp.factor_selection(fit).columns.tolist()
    ['performance', 'rmsd', 'rank', 'stability_rank']
    """
    require_fit(fit, "factor_selection")
    loadings = fit.loadings(term).loadings
    scores = fit.scores(term)
    first = loadings.iloc[:, 0]
    opposed = first.index[first < -1e-6 * first.max()]
    if len(opposed):
        warnings.warn(
            f"factor_selection: {len(opposed)} of the {len(first)} first loadings are negative ({few(opposed)}), so "
            "the first factor holds crossover interaction and is no overall performance. Consider selection_index.",
            ModelWarning,
            stacklevel=2,
        )
    deviations = scores.iloc[:, 1:] @ loadings.iloc[:, 1:].T
    rmsd = np.sqrt((deviations**2).mean(axis=1))
    performance = first.mean() * scores.iloc[:, 0]
    table = _ranked(pd.DataFrame({"performance": performance, "rmsd": rmsd}), "performance")
    return table.assign(stability_rank=rmsd.rank(method="min").astype(int))


def selection_index(
    fit: MixedModelResults,
    weights: Mapping[Hashable, float] | None = None,
    term: TermKey | None = None,
    reliability: bool = True,
    *,
    at: At | None = None,
) -> pd.DataFrame:
    """A weighted sum of each candidate's BLUPs over traits, environments or days, best first.

    Parameters
    ----------
    fit : MixedModelResults
    weights : mapping or Series
        By trait, the worth of one of its units, negative if less is better. A trait that is left out has no weight.
        With `at`, a single trait needs none.
    term : str or int, optional
        By default the only random term that has several coordinates.
    reliability : bool
        False leaves out `std_error` and `reliability`, which cost one solve for each candidate. For many candidates
        on an iterative route they are approximate, as `fit.reliability` is.
    at : mapping, optional
        The values over which to sum a random regression. ``{"day": range(5, 306)}`` gives a 305-day yield.

    Returns
    -------
    DataFrame
        The `index`, its prediction error as `std_error`, its `reliability`, and the `rank`. The errors allow for the
        covariances between the predictions of the traits.

    Examples
    --------
    >>> import sommerpy as sp
    >>> trials = sp.datasets.load("simulated_met").query("env in ['E1', 'E2']")
    >>> fit = sp.mmes("yield ~ env", "~ vsm(usm(env), ism(id))", data=trials)
    >>> sp.selection_index(fit, {"E1": 0.7, "E2": 0.3}).columns.tolist()
    ['index', 'std_error', 'reliability', 'rank']
    """
    require_fit(fit, "selection_index")
    terms = fit.estimate.problem.random
    if at is None:
        position = choose_term(fit, term, lambda term: term.shape[0] > 1, "selection_index")
        w = _weights(terms[position].structure.coordinates(), terms[position].label, weights)
    else:
        regressions = [term for i, term in enumerate(terms) if covariates_of(fit.design, i)]
        position = choose_term(fit, term, regressions.__contains__, "selection_index")
        w = _summed(TermCurve.of(fit.design, position, at), weights)
    table = (fit.blups[position] @ w).to_frame("index")
    if reliability:
        _add_errors(table, fit, position, w)
    return _ranked(table, "index")


def _summed(curve: TermCurve, weights: Mapping[Hashable, float] | None) -> Array:
    """The weights on the coordinates. Those given are by effect and trait, and hold on every day."""
    S = curve.S
    summed = curve.named if weights is None else curve.covariates
    cells = curve.labels.to_frame(index=False).drop(columns=list(summed))
    codes, names = pd.factorize(pd.Index([":".join(map(label_text, cell)) or "effect" for cell in cells.to_numpy()]))
    by_cell = np.ones(1) if weights is None and len(names) == 1 else _weights(names, curve.label, weights)
    return np.asarray(by_cell[codes] @ S)


def _weights(coordinates: pd.Index, label: str, weights: Mapping[Hashable, float] | None) -> Array:
    if not isinstance(weights, Mapping | pd.Series):
        raise ValueError(f"selection_index: give the weights by name, in a dict over {few(coordinates)}.")
    names = distinct_labels(list(weights.keys()), len(weights), "selection_index", "weights' names")
    positions = require_levels(names, coordinates, "weights", f"the coordinates of {label}")
    w = np.zeros(len(coordinates))
    w[positions] = pd.to_numeric(pd.Series(dict(weights)), errors="coerce")
    if not (np.isfinite(w).all() and w.any()):
        raise ValueError(f"selection_index: the weights must be finite numbers, not all zero, but are {dict(weights)}.")
    return w


def _add_errors(table: pd.DataFrame, fit: MixedModelResults, position: int, w: Array) -> None:
    """The standard error and the reliability of each level's index."""
    estimate = fit.estimate
    term = estimate.problem.random[position]
    solves = len(table) if np.count_nonzero(w) > 1 else term.Z.shape[1]  # one coordinate is read from the term's PEV
    with threads(fit):
        if is_solved_for_each(estimate, position, solves):
            pev, reliability = _exact_errors(fit, position, w)
        else:
            pev, reliability, accuracy = fit._approximation(position).of_index(w)
            table.attrs = accuracy.attrs()
            warnings.warn(approximation_note("the index", accuracy), ModelWarning, stacklevel=3)
    table["std_error"] = np.sqrt(pev)
    table["reliability"] = reliability


def _exact_errors(fit: MixedModelResults, position: int, w: Array) -> tuple[Array, Array]:
    estimate = fit.estimate
    term = estimate.problem.random[position]
    levels = term.shape[1]
    if estimate.is_unbounded(position):
        return np.full(levels, np.nan), np.full(levels, np.nan)
    L_u = sparse.kron(sparse.csr_array(w[None]), sparse.eye_array(levels), format="csr")
    centred_pev = pev = totals(fit.design, estimate, position, L_u).pev()
    if position in fit.design.groups:
        centred_pev = pev + centring_change(fit.design, estimate, position, L_u)
    sigma = estimate.point.covariances[position]
    variance = w @ sigma.apply(w[:, None])[:, 0]
    return pev, explained_share(centred_pev, variance * term.relationship.diagonal())


def _ranked(table: pd.DataFrame, column: str) -> pd.DataFrame:
    rank = table[column].rank(ascending=False, method="min").astype(int)
    return table.assign(rank=rank).sort_values("rank", kind="stable")
