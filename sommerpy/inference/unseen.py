"""The prior of effects u_n that a fit does not hold, at new levels of any factor of a term.

Over the fitted and the new levels together, the term's covariance is still σ² K₁ ⊗ … ⊗ A. A factor that defines a new
level supplies its rows of K. A new main level is unrelated to the others, and has the typical variance of A. So

    û_n = G_nf Z'Py,

where G_nf is a product of blocks, one of each factor. No K is inverted, so any may be singular.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import PANEL_BYTES, Array, Sparse, panels
from sommerpy.design.problem import Term
from sommerpy.design.terms.new_levels import Unseen
from sommerpy.optimize.outcome import Estimate


@dataclass(frozen=True, eq=False)
class UnseenPrior:
    """Products with G, for rows L_n of weights on such effects. An axis is a shaping factor, or the main levels."""

    estimate: Estimate
    position: int
    unseen: Unseen

    @property
    def height(self) -> int:
        """A bound on the rows of any array that a product passes through."""
        return prod(max(len(used), len(fitted)) for used, fitted in zip(self._used, self._fitted))

    def with_fitted(self) -> Array:
        """G_fn L_n'."""
        return self._times(self._fitted, self._used, self._weights.T.toarray())

    def fitted_times(self, U: Array) -> Array:
        """L_n G_nf U. Rows that are scattered over a vast grid of levels are taken by halves."""
        count = self.unseen.weights.shape[0]
        if self.unseen.is_independent:
            return np.zeros((count, U.shape[1]))
        if count > 1 and 8 * prod(map(len, self._used)) * U.shape[1] > max(PANEL_BYTES, U.nbytes):
            halves = [replace(self, unseen=self.unseen[rows]) for rows in np.array_split(np.arange(count), 2)]
            return np.vstack([half.fitted_times(U) for half in halves])
        return np.asarray(self._weights @ self._times(self._used, self._fitted, U))

    def with_rows(self, other: UnseenPrior) -> Array:
        """L_n G_nn M_n', where the other's rows M_n are over the same new levels."""
        return np.asarray(self._weights @ self._times(self._used, other._used, other._weights.T.toarray()))

    @property
    def _term(self) -> Term:
        return self.estimate.problem.terms[self.position]

    @property
    def _fitted(self) -> list[Array]:
        return [np.arange(size) for size in (*self._term.structure.sizes[1:], self._term.shape[1])]

    @cached_property
    def _levels_of_entries(self) -> tuple[Array, ...]:
        return np.unravel_index(self.unseen.weights.indices, self.unseen.sizes)

    @cached_property
    def _used(self) -> list[Array]:
        """On each axis, the levels that have a weight."""
        return [np.unique(levels) for levels in self._levels_of_entries]

    @cached_property
    def _weights(self) -> Sparse:
        """L_n over the grid of the levels used."""
        L = self.unseen.weights
        sizes = [len(used) for used in self._used]
        ranks = [np.searchsorted(used, levels) for used, levels in zip(self._used, self._levels_of_entries)]
        columns = np.ravel_multi_index(ranks, sizes) if L.nnz else L.indices
        return sparse.csr_array((L.data, columns, L.indptr), (L.shape[0], prod(sizes)))

    def _times(self, rows: Sequence[Array], columns: Sequence[Array], V: Array) -> Array:
        """G V, for the block of G between two grids of levels."""
        height = prod(map(len, rows))
        if not (height and len(V)):
            return np.zeros((height, V.shape[1]))
        T = V.reshape(*map(len, columns), -1)
        growth = [len(to) / len(of) for to, of in zip(rows, columns)]
        for axis in np.argsort(growth).tolist():  # those that shrink T come first
            T = np.moveaxis(T, axis, 0)
            product = self._along(axis, rows[axis], columns[axis], T.reshape(len(T), -1))
            T = np.moveaxis(product.reshape(-1, *T.shape[1:]), 0, axis)
        sigma2 = self.estimate.point.covariances[self.position].shapes[0].diagonal()
        return np.asarray(sigma2 * T.reshape(height, -1))

    def _along(self, axis: int, rows: Array, columns: Array, V: Array) -> Array:
        """K[rows, columns] V for one axis."""
        places = self.unseen.places.get(axis)
        if places is not None:
            theta = self.estimate.theta[self.estimate.problem.slices[self.position]]
            factor, values = list(self._term.structure.split(theta))[axis + 1]
            parts = panels(len(rows), 8 * len(columns))  # a kernel has several working copies
            return np.vstack([factor.between(values, places[rows[part]], places[columns]) @ V for part in parts])

        fitted = len(self._fitted[axis])
        result = np.zeros((len(rows), V.shape[1]))
        if rows[0] < fitted and columns[0] < fitted:
            whole = np.zeros((fitted, V.shape[1]))
            whole[columns[columns < fitted]] = V[columns < fitted]
            result[rows < fitted] = self._fitted_along(axis, whole)[rows[rows < fitted]]
        shared, i, j = np.intersect1d(rows, columns, assume_unique=True, return_indices=True)
        is_new = shared >= fitted
        if is_new.any():
            result[i[is_new]] = self._term.relationship.typical_variance() * V[j[is_new]]
        return result

    def _fitted_along(self, axis: int, V: Array) -> Array:
        shapes = self.estimate.point.covariances[self.position].shapes[1:]
        return shapes[axis].apply(V) if axis < len(shapes) else self._term.relationship.multiply(V)
