"""Legarra and Reverter's validation, of predictions p from part of the data against w from the whole:

    bias = mean(p − w),        slope = cov(w, p) / var(p),        correlation = cor(w, p)

Under the right model w − p has mean zero and is uncorrelated with p, so the bias is near 0 and the slope near 1.

A fit's origin is a convention: its last group, its founders, or the mean of its genotyped. So p and w are each measured
from their own mean over the same base individuals, and the bias compares two estimates of one contrast.
"""

from __future__ import annotations

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array
from sommerpy.base.labels import Labels, locate, require_levels
from sommerpy.base.messages import few
from sommerpy.breeding.common import choose_term, has_relationship, require_fit
from sommerpy.design.problem import Term
from sommerpy.inference.groups import undetermined
from sommerpy.inference.terms import TermKey
from sommerpy.relationship.parentage import listed_levels
from sommerpy.results.mixed import MixedModelResults

WHO = "lr_validation"
ROUNDING = 1e-7


def lr_validation(
    partial: MixedModelResults,
    whole: MixedModelResults,
    ids: Labels,
    term: TermKey | None = None,
    *,
    base: Labels | None = None,
) -> pd.DataFrame:
    """How well earlier predictions foretold later ones, by Legarra and Reverter's method.

    Parameters
    ----------
    partial, whole : MixedModelResults
        Fits without and with the latest records.
    ids : sequence
        The individuals to validate, such as the young ones whose records `partial` lacks. Both fits must have them.
    term : str or int, optional
        By default the only random term with a `Gu`.
    base : sequence, optional
        The individuals whose mean is zero in both fits. By default, for each coordinate, those with a record in
        `partial` that are not among `ids`.

    Returns
    -------
    DataFrame
        By coordinate. `bias` is the mean of partial less whole, in the units of the effect: positive if `ids` were
        overrated against the base. `slope` is that of whole on partial: below 1 if the predictions were too spread.
        `correlation` estimates the ratio of the two accuracies. These two are NaN if the predictions do not vary.

    Examples
    --------
    >>> import sommerpy as sp
    >>> plots = sp.datasets.load("simulated_met")
    >>> A = sp.pedigree(sp.datasets.load("simulated_pedigree"))
    >>> new = plots["id"].unique()[::3]
    >>> model = {"random": "~ vsm(ism(id), Gu=A)", "context": {"A": A}}
    >>> whole = sp.mmes("yield ~ env", data=plots, **model)
    >>> partial = sp.mmes("yield ~ env", data=plots[~plots["id"].isin(new)], covPar=whole, **model)
    >>> sp.lr_validation(partial, whole, new).columns.tolist()
    ['bias', 'slope', 'correlation']
    """
    require_fit(partial, WHO)
    require_fit(whole, WHO)
    if partial.nobs > whole.nobs:
        raise ValueError(f"{WHO}: partial has {partial.nobs:,} records and whole only {whole.nobs:,}. Swap them.")
    position = choose_term(partial, term, has_relationship, WHO)
    earlier = partial.blups[position]
    later = whole.blups[choose_term(whole, term, has_relationship, WHO)]
    columns = require_levels(earlier.columns, later.columns, WHO, "the coordinates of the whole fit")
    focal = listed_levels(ids, earlier.index, f"{WHO}: ids", "the partial fit")
    if len(focal) < 3:
        raise ValueError(f"{WHO}: a slope needs three or more different ids, not {len(focal)}.")
    in_base = _base(partial.estimate.problem.random[position], focal, base)
    _require_determined(partial, position, focal, in_base)

    is_used = np.count_nonzero(in_base, axis=1) > 0
    is_used[focal] = True
    require_levels(earlier.index[is_used], later.index, f"{WHO}: among ids and base", "the whole fit")
    p = _from_base(earlier.to_numpy(), focal, in_base)
    w = _from_base(later.to_numpy()[locate(earlier.index, later.index)][:, columns], focal, in_base)
    covariance = np.mean((p - p.mean(axis=0)) * (w - w.mean(axis=0)), axis=0)
    statistics = {
        "bias": np.mean(p - w, axis=0),
        "slope": covariance / _spread(p) ** 2,
        "correlation": covariance / (_spread(p) * _spread(w)),
    }
    return pd.DataFrame(statistics, earlier.columns)


def _base(term: Term, focal: Array, base: Labels | None) -> Array:
    """A mask, of levels × coordinates."""
    in_base = np.zeros(term.shape[::-1], dtype=bool)
    if base is not None:
        in_base[listed_levels(base, term.relationship.labels, f"{WHO}: base", "the partial fit")] = True
        return in_base
    in_base[:] = (abs(term.Z).sum(axis=0) > 0).reshape(term.shape).T
    in_base[focal] = False
    if not in_base.any():
        raise ValueError(f"{WHO}: ids holds everyone with a record in partial. Name those to measure from in base=.")
    return np.where(in_base.any(axis=0), in_base, in_base.any(axis=1, keepdims=True))


def _from_base(values: Array, focal: Array, in_base: Array) -> Array:
    return values[focal] - values.mean(axis=0, where=in_base)


def _spread(values: Array) -> Array:
    """Standard deviations, or NaN where they are only rounding."""
    deviations = values.std(axis=0)
    return np.where(deviations > ROUNDING * abs(values).max(axis=0), deviations, np.nan)


def _require_determined(partial: MixedModelResults, position: int, focal: Array, in_base: Array) -> None:
    """A group that no earlier record bears on is held at zero, which is no prediction of its descendants."""
    if position not in partial.design.groups:
        return
    groups = partial.design.groups[position]
    term = partial.estimate.problem.random[position]
    N = undetermined(partial.design.fixed.aliasing, groups.full_columns)
    # A contrast that moves along any null vector moves along a random mixture of them.
    shift = groups.fractions @ (N @ np.random.default_rng(0).normal(size=N.shape[1]))
    moves = abs(_from_base(shift.reshape(term.shape).T, focal, in_base)) > ROUNDING
    arbitrary = term.relationship.labels[focal[moves.any(axis=1)]]
    if len(arbitrary):
        raise ValueError(
            f"{WHO}: {len(arbitrary):,} of the ids ({few(arbitrary)}) differ from the base by unknown-parent groups "
            "that the records of partial do not determine, so their predictions are arbitrary. Merge those groups "
            "with earlier ones, or leave their descendants out of ids and base."
        )
