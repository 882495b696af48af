"""Ranking candidates.

In a factor-analytic fit with loadings Λ on principal axes and scores f, candidate i has

    performance_i = mean_j(λ_j1) f_i1,        rmsd_i² = mean_j (Σ_{r>1} λ_jr f_ir)².

Over several terms, their common effects Λf are summed, a main effect has equal loadings, and the first axis is that of
the summed ΛΛ'.

An index w'û_i has the reliability 1 − Var(w'u_i − w'û_i) / Var(w'u_i). The sum of a random regression over some days is
such an index, whose w is the sum of the days' rows of the basis.

BLUPs are unbiased, so with their covariance S among the candidates, selection of intensity i moves the traits by
i Sw / √(w'Sw). Gains in the proportions d therefore take w = S⁻¹d.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from scipy import linalg

from sommerpy.base.arrays import Array
from sommerpy.base.labels import Labels, label_text, locate
from sommerpy.base.messages import ModelWarning, few
from sommerpy.breeding.common import ByTrait, intensity, require_fit, threads, weights_by_name
from sommerpy.breeding.total import IndexErrors, Summand, Total, genetic_terms, parts_with
from sommerpy.covariance.roots import standardised
from sommerpy.design.problem import Term
from sommerpy.inference import factor_analytic
from sommerpy.inference.curves import At, TermCurve, covariates_of, leading_codings
from sommerpy.inference.terms import TermKey, find_random_term
from sommerpy.results.describe import approximation_note
from sommerpy.results.mixed import MixedModelResults

Terms: TypeAlias = TermKey | list[Any] | tuple[TermKey, ...] | None


def factor_selection(fit: MixedModelResults, term: Terms = None, reliability: bool | None = None) -> pd.DataFrame:
    """Overall performance and stability across environments, from a `fam` or `rrm` term, best first.

    Parameters
    ----------
    fit : MixedModelResults
    term : str, int or a list of them, optional
        A list sums terms with loadings, and main effects. By default the only term with loadings, and any main
        effect that has its `Gu`.
    reliability : bool, optional
        Whether to add the `std_error` and the `reliability` of `performance`. By default, only for a list of terms.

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
    is_list = isinstance(term, list | tuple)
    total = Total.of(fit, _with_loadings(fit, term), None, "factor_selection")
    if all(part.is_main_effect for part in total.summands):
        raise ValueError("factor_selection: none of the terms has loadings. Use selection_index.")
    roots, regressions = zip(*(_common_part(total, part) for part in total.summands))
    scaled = [root * np.sqrt(part.term.relationship.typical_variance()) for part, root in zip(total.summands, roots)]
    axis = linalg.svd(np.hstack(scaled), full_matrices=False)[0][:, 0]
    axis *= -1 if axis.sum() < 0 else 1
    first = pd.Series(axis, total.coordinates)
    opposed = first.index[first < -1e-6 * first.max()]
    if len(opposed):
        warnings.warn(
            f"factor_selection: {len(opposed)} of the {len(first)} first loadings are negative ({few(opposed)}), so "
            "the first factor holds crossover interaction and is no overall performance. Consider selection_index.",
            ModelWarning,
            stacklevel=2,
        )
    common = sum(part.blups @ R for part, R in zip(total.summands, regressions))
    scores = common @ axis
    rmsd = np.sqrt(np.square(common - np.outer(scores, axis)).mean(axis=1))
    rmsd[rmsd < 1e-10 * np.abs(common).max()] = 0.0
    table = pd.DataFrame({"performance": axis.mean() * scores, "rmsd": rmsd}, total.candidates)
    if is_list if reliability is None else reliability:
        _add_errors(table, _performance_errors(total, roots, regressions, axis * axis.mean()))
    table = _ranked(table, "performance")
    return table.assign(stability_rank=table["rmsd"].rank(method="min").astype(int))


def _with_loadings(fit: MixedModelResults, term: Terms) -> list[int]:
    problem = fit.estimate.problem
    if isinstance(term, list | tuple):
        return [find_random_term(problem, key) for key in term]
    found = find_random_term(problem, factor_analytic.find_factor_analytic(fit.estimate, term))
    parts = parts_with(fit, found) if term is None else [found]
    return [i for i in parts if i == found or not leading_codings(fit.design, i)]


def _common_part(total: Total, part: Summand) -> tuple[Array, Array]:
    """Λ over all the coordinates, and the matrix that takes a candidate's BLUPs to its Λf̂."""
    spread = total.spread(part)
    if part.is_main_effect:
        return spread.T * np.sqrt(part.variance(np.ones(1))), spread
    parts = total.fit.loadings(part.position)
    Lambda = spread.T @ parts.loadings.to_numpy()
    to_scores = factor_analytic.scores(pd.DataFrame(np.eye(len(spread))), parts, "regression")
    return Lambda, to_scores.to_numpy() @ Lambda.T


def _performance_errors(total: Total, roots: Sequence[Array], regressions: Sequence[Array], a: Array) -> IndexErrors:
    """a'Λf is the index that predicts it, and an independent rest that the effects u do not show."""
    weights = [R @ a for R in regressions]
    with threads(total.fit):
        index = total.errors(weights)
    prior = np.sum([np.square(a @ root).sum() * part.scales for part, root in zip(total.summands, roots)], axis=0)
    reliability = index.reliability * index.prior / np.maximum(prior, 1e-300)
    return IndexErrors(index.pev + np.maximum(prior - index.prior, 0.0), prior, reliability, index.accuracy)


def selection_index(
    fit: MixedModelResults,
    weights: ByTrait | float = None,
    term: Terms = None,
    reliability: bool = True,
    *,
    at: At | None = None,
    gains: ByTrait = None,
    candidates: Labels | None = None,
) -> pd.DataFrame:
    """A weighted sum of each candidate's BLUPs over traits, environments or days, best first.

    Parameters
    ----------
    fit : MixedModelResults
    weights : mapping, Series or float, optional
        By trait, the worth of one of its units, negative if less is better. A trait that is left out has no weight.
        A single trait needs none, or −1 if less is better.
    term : str, int or a list of them, optional
        A list is summed, as additive and other effects are, or ``["id", "env:id"]``. A term counts at every level
        of a factor that it lacks. By default the term that has several coordinates, with the others over the same
        variable and `Gu`, such as its main effect.
    reliability : bool
        False leaves out `std_error` and `reliability`, which cost one solve for each candidate. For many candidates
        on an iterative route they are approximate, as `fit.reliability` is.
    at : mapping, optional
        The values over which to sum a random regression. ``{"day": range(5, 306)}`` gives a 305-day yield.
    gains : mapping or Series, optional
        In place of `weights`: by trait, the desired gain in its own units. Only their proportions count, and zero
        holds a trait still.
    candidates : sequence, optional
        The levels to rank, among which `gains` are to be made. By default all.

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
    if at is None:
        total = _total(fit, term, lambda term: term.shape[0] > 1, candidates, "selection_index")
        w = _index_weights(total, weights, gains)
        by_term = [total.spread(part) @ w for part in total.summands]
    elif gains is not None:
        raise ValueError("selection_index: gains are by trait, and cannot go with at. Give weights.")
    else:
        regressions = [term for i, term in enumerate(fit.estimate.problem.random) if covariates_of(fit.design, i)]
        total = _total(fit, term, regressions.__contains__, candidates, "selection_index")
        by_term = _weights_at(total, at, weights)
    table = pd.DataFrame({"index": sum(part.blups @ w for part, w in zip(total.summands, by_term))}, total.candidates)
    if reliability:
        with threads(fit):
            _add_errors(table, total.errors(by_term))
    return _ranked(table, "index")


def selection_response(
    fit: MixedModelResults,
    weights: ByTrait | float = None,
    term: Terms = None,
    *,
    gains: ByTrait = None,
    candidates: Labels | None = None,
    selected: float = 0.1,
) -> pd.DataFrame:
    """Each trait's expected response to selection on an index.

    Parameters
    ----------
    fit, weights, term, gains, candidates
        As in `selection_index`. Leave ancestors and checks out of the candidates.
    selected : float
        The share of the candidates that is kept.

    Returns
    -------
    DataFrame
        By trait, its `weight` in the index, and as `response` how far the selected should exceed the candidates' mean.

    Examples
    --------
    >>> import sommerpy as sp
    >>> trials = sp.datasets.load("simulated_met").query("env in ['E1', 'E2']")
    >>> fit = sp.mmes("yield ~ env", "~ vsm(usm(env), ism(id))", data=trials)
    >>> response = sp.selection_response(fit, gains={"E1": 2, "E2": 1})["response"]
    >>> round(float(response["E1"] / response["E2"]), 6)
    2.0
    """
    require_fit(fit, "selection_response")
    total = _total(fit, term, lambda term: term.shape[0] > 1, candidates, "selection_response")
    w = _index_weights(total, weights, gains)
    with_index = _covariance(total) @ w
    deviation = np.sqrt(max(w @ with_index, 0.0))
    response = intensity(selected) * with_index / deviation if deviation else np.zeros(len(w))
    return pd.DataFrame({"weight": w, "response": response}, total.coordinates)


def _total(
    fit: MixedModelResults, term: Terms, suits: Callable[[Term], bool], candidates: Labels | None, who: str
) -> Total:
    if term is None:
        return Total.of(fit, genetic_terms(fit, suits, who), candidates, who)
    keys = term if isinstance(term, list | tuple) else [term]
    return Total.of(fit, [find_random_term(fit.estimate.problem, key) for key in keys], candidates, who)


def _covariance(total: Total) -> Array:
    return np.atleast_2d(np.cov(total.blups, rowvar=False, bias=True))


def _index_weights(total: Total, weights: ByTrait | float, gains: ByTrait) -> Array:
    """Those for `gains` are scaled so that the index has the variance one among the candidates."""
    if gains is None:
        return total.weights(weights)
    if weights is not None:
        raise ValueError(f"{total.who}: weights and gains each define the index. Keep one.")
    d = weights_by_name(gains, total.coordinates, total.label, total.who, "gains")
    named = locate(list(gains.keys()), total.coordinates)
    correlations, deviations = standardised(_covariance(total)[np.ix_(named, named)])
    if np.linalg.eigvalsh(correlations)[0] < 1e-6:
        raise ValueError(
            f"{total.who}: among the candidates, the BLUPs of {few(total.coordinates[named])} do not vary apart from "
            "each other, so their gains cannot be chosen. Leave a trait out of gains."
        )
    w = np.zeros(len(d))
    w[named] = np.linalg.solve(correlations, d[named] / deviations) / deviations
    return np.asarray(w / np.sqrt(w @ d))


def _weights_at(total: Total, at: At, weights: ByTrait | float) -> list[Array]:
    """Those on each term's coordinates. A main effect counts at every point of the regression beside it."""
    shaped = [part for part in total.summands if not part.is_main_effect] or total.summands
    curves = {part: TermCurve.of(total.fit.design, part.position, at) for part in shaped}
    by_point = {part: _point_weights(curve, weights) for part, curve in curves.items()}
    if len(shaped) < len(total.summands) and len(curves[shaped[0]].effects) > 1:
        raise ValueError("selection_index: a main effect cannot be shared among the effects of a strm. Leave it out.")
    in_all = by_point[shaped[0]].sum(keepdims=True)
    return [by_point[part] @ curves[part].S if part in curves else in_all for part in total.summands]


def _point_weights(curve: TermCurve, weights: ByTrait | float) -> Array:
    """Those given are by effect and trait, and hold on every day."""
    summed = curve.covariates if isinstance(weights, Mapping | pd.Series) else curve.named
    cells = curve.labels.to_frame(index=False).drop(columns=list(summed))
    codes, names = pd.factorize(pd.Index([":".join(map(label_text, cell)) or "effect" for cell in cells.to_numpy()]))
    return np.asarray(weights_by_name(weights, names, curve.label, "selection_index")[codes])


def _add_errors(table: pd.DataFrame, errors: IndexErrors) -> None:
    if errors.accuracy is not None:
        table.attrs = errors.accuracy.attrs()
        warnings.warn(approximation_note("the index", errors.accuracy), ModelWarning, stacklevel=3)
    table["std_error"] = np.sqrt(errors.pev)
    table["reliability"] = errors.reliability


def _ranked(table: pd.DataFrame, column: str) -> pd.DataFrame:
    rank = table[column].rank(ascending=False, method="min").astype(int)
    return table.assign(rank=rank).sort_values("rank", kind="stable")
