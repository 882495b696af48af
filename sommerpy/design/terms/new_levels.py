"""The design of new rows on levels that a term does not have: new main levels, and those that a factor defines."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
from scipy import sparse

from sommerpy.base.arrays import Array, Sparse
from sommerpy.base.labels import joint_codes, locate
from sommerpy.covariance.factor import Factor
from sommerpy.design.codings import Coded, UnseenLevels


@dataclass(frozen=True, eq=False)
class Unseen:
    """Weights on the effects that the fit does not hold.

    Attributes
    ----------
    weights, sizes
        Laid out like the term's columns, with an axis for each shaping factor and one for the main levels. On each
        axis the new levels follow the fitted ones.
    places
        For each axis of a shaping factor that has new levels, its `Factor.places`.
    """

    weights: Sparse
    sizes: tuple[int, ...] = ()
    places: Mapping[int, Array] = field(default_factory=dict)

    @classmethod
    def none(cls, count: int) -> Unseen:
        return cls(sparse.csr_array((count, 0)))

    @classmethod
    def of(cls, design: Sparse, fitted: Sequence[int], added: Sequence[int], places: Mapping[int, Array]) -> Unseen:
        """From a design on all the effects, given the numbers of fitted and of added levels on each axis."""
        sizes = tuple(np.add(fitted, added).tolist())
        levels = np.unravel_index(design.indices, sizes)
        is_new = np.any([level >= count for level, count in zip(levels, fitted)], axis=0)
        weights = sparse.csr_array((design.data * is_new, design.indices, design.indptr), design.shape, copy=True)
        weights.eliminate_zeros()
        return cls(weights, sizes, places)

    def __getitem__(self, rows: Array) -> Unseen:
        return replace(self, weights=self.weights[rows])

    def averaged(self, mix: Sparse) -> Unseen:
        return replace(self, weights=mix @ self.weights)

    @property
    def is_independent(self) -> bool:
        """Whether only main levels are new, about which the records say nothing."""
        return not self.places


def new_labels(designs: Sequence[Coded]) -> pd.Index:
    """The levels that are new to any of them, once each."""
    first, *others = [part.labels.unique() for coded in designs for part in coded.unseen_levels] or [pd.Index([])]
    labels = first.append(others)
    codes, _ = joint_codes(labels)
    return labels[np.unique(codes, return_index=True)[1]]


def defined_labels(factor: Factor, new: pd.Index) -> tuple[pd.Index, Array]:
    """Those that the factor defines, and the places of its own levels and of these."""
    if new.empty:
        return new, np.empty((0, 0))
    places = factor.places(new)
    is_defined = ~np.isnan(places[:, 0])
    return new[is_defined[factor.size :]], places[is_defined]


def widened(coded: Coded, new: pd.Index) -> Coded:
    """With a column for each of these new levels. The others stay unseen."""
    if new.empty:
        return coded
    shape = (coded.Z.shape[0], len(new))
    added = sparse.csr_array(shape)
    left = []
    for rows, labels, values in coded.unseen_levels:
        at = locate(labels, new)
        has = at >= 0
        added = added + sparse.csr_array((values[has], (rows[has], at[has])), shape)
        left.append(UnseenLevels(rows[~has], labels[~has], values[~has]))
    return Coded(sparse.hstack([coded.Z, added], format="csr"), tuple(left))
