"""Coordinates on which a fold leaves no record to learn from, such as a whole environment of `fam(env)`.

Their loadings, correlations and variances come from the held-out records alone, so no prediction may use them.

- Where a level's correlations are its own, its effects are the average of those of the tested levels of its kind.
- Where a kernel, a distance or independence gives them, it keeps that prediction, at the average standard deviation.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.breeding.folds import only_fold
from sommerpy.covariance.diagonal import Diagonal
from sommerpy.covariance.factor import Factor
from sommerpy.covariance.heterogeneous import Heterogeneous
from sommerpy.covariance.structure import Kronecker
from sommerpy.design.problem import Term


def folds_with_untested(terms: Sequence[Term], folds: Array) -> Array:
    """Of the folds that these codes of the records make, those that take all the records of such a level."""
    found = [only_fold(levels, folds[records]) for term in terms for _, records, levels in _learned_axes(term)]
    return np.setdiff1d(np.concatenate([[-1], *found]), -1)


def untested_levels(term: Term, train: Array) -> dict[int, Array]:
    """By the position of each factor that loses such a level, a mask of its levels without a training record."""
    untested = {}
    for axis, records, levels in _learned_axes(term):
        is_untested = np.ones(term.structure.sizes[axis], dtype=bool)
        is_untested[levels[train[records]]] = False
        if is_untested[levels].any():
            untested[axis] = is_untested
    return untested


def from_tested(term: Term, covariance: Kronecker, effects: Array, train: Array) -> Array:
    """The effects of a fit to the training records, with nothing in them that an untested level's parameters gave."""
    u = effects.reshape(*term.structure.sizes, -1).copy()
    for axis, untested in untested_levels(term, train).items():
        by_level = np.moveaxis(u, axis, -1)
        if untested.all():
            continue
        if _has_own_correlations(term.structure.factors[axis], tested=np.sum(~untested)):
            kinds = np.array(term.origin.kinds[axis - 1])
            is_peer = kinds[~untested, None] == kinds[untested]
            by_level[..., untested] = by_level[..., ~untested] @ (is_peer / np.maximum(is_peer.sum(axis=0), 1))
        elif isinstance(term.structure.factors[axis], Heterogeneous):
            deviations = np.sqrt(covariance.shapes[axis].diagonal())
            by_level[..., untested] *= deviations[~untested].mean() / deviations[untested]
    return u.ravel()


def _has_own_correlations(factor: Factor, tested: int) -> bool:
    """One tested level shows no correlation, however many levels share it."""
    correlation = factor.correlation if isinstance(factor, Heterogeneous) else factor
    return _is_learned(correlation) and (correlation.has_level_parameters or tested == 1)


def _is_learned(factor: Factor) -> bool:
    return not (isinstance(factor, Diagonal) or all(parameter.fixed for parameter in factor.parameters))


def _learned_axes(term: Term) -> Iterator[tuple[int, Array, Array]]:
    """Each factor in which a level can have parameters of its own: its position, and each entry's record and level."""
    for axis, factor in enumerate(term.structure.factors[1:], start=1):
        if _is_learned(factor) and (factor.has_level_parameters or factor.size == 2):
            records, columns = term.Z.nonzero()
            yield axis, records, np.unravel_index(columns // term.shape[1], term.structure.sizes)[axis]
