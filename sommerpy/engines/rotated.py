"""Columns over a grid of m levels by t classes, rotated across the levels, and their products under V₀⁻¹.

After the rotation V₀⁻¹ is one t × t matrix Ω_i for each level. A rotation fills the levels but does not mix the
classes, and most columns lie in one class or two: the dummy of an empty cell, a trait's mean, the working variate of
a covariance. So a column is kept as its *pieces*, a vector v_k over the levels for each class c_k that it reaches:

    (W'V₀⁻¹W)_ab = Σ_(k in a, l in b) Σ_i v_ki Ω_i[c_k, c_l] v_li
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array, Matrix, Sparse, indicators
from sommerpy.linalg.products import product
from sommerpy.linalg.threads import share_out

THIN = 0.02  # the share of entries below which pieces are rotated as a sparse matrix


class Tail(NamedTuple):
    """The pieces from one class on. `gather` adds them up into the `columns` that they belong to."""

    pieces: slice
    columns: Array
    gather: Sparse


@dataclass(frozen=True, eq=False)
class RotatedColumns:
    """The pieces are sorted by class. Grids are classes × levels × columns, and Ω is classes × classes × levels."""

    vectors: Array  # pieces × levels
    classes: Array
    columns: Array
    t: int
    width: int

    @classmethod
    def of(cls, B: Matrix, cells: Array, U: Array, t: int) -> RotatedColumns:
        """From columns whose rows lie at these cells, which are numbered as class · m + level."""
        m = len(U)
        by_row = B.tocsr() if sparse.issparse(B) else B

        def rotate(c: int) -> tuple[Array, Array]:
            rows = np.flatnonzero(cells // m == c)
            entries = sparse.coo_array(by_row[rows])
            is_reached = np.bincount(entries.col, minlength=B.shape[1]) > 0
            piece = np.cumsum(is_reached)[entries.col] - 1
            columns = np.flatnonzero(is_reached)
            plain = sparse.coo_array((entries.data, (piece, cells[rows][entries.row] % m)), (len(columns), m))
            return (plain.tocsr() if plain.nnz < THIN * len(columns) * m else plain.toarray()) @ U, columns

        vectors, columns = zip(*share_out(rotate, range(t)))
        classes = np.repeat(np.arange(t), list(map(len, columns)))
        return cls(np.vstack(vectors), classes, np.concatenate(columns), t, B.shape[1])

    @cached_property
    def _spans(self) -> list[slice]:
        """The pieces of each class."""
        return [slice(*ends) for ends in pairwise(np.searchsorted(self.classes, np.arange(self.t + 1)))]

    def _tail(self, c: int) -> Tail:
        pieces = slice(self._spans[c].start, None)
        columns, place = np.unique(self.columns[pieces], return_inverse=True)
        return Tail(pieces, columns, indicators(place, len(columns)).T)

    @cached_property
    def _tails(self) -> list[Tail]:
        return [self._tail(c) for c in range(self.t)]

    def times(self, x: Array) -> Array:
        """Wx, as a grid."""
        return np.stack([product(self.vectors[span].T, x[self.columns[span]]) for span in self._spans])

    def inner(self, grid: Array) -> Array:
        """W' times a grid."""
        total = np.zeros((self.width, grid.shape[2]))
        for span, rows in zip(self._spans, grid):
            total[self.columns[span]] += product(self.vectors[span], rows)
        return total

    def _against(self, vectors: Array, weights: Array, tail: Tail) -> Array:
        """The products of some vectors with the columns, cut down to a tail, under weights by class and level."""
        weighed = weights[self.classes[tail.pieces]]
        weighed *= self.vectors[tail.pieces]
        products = np.zeros((len(vectors), self.width))
        products[:, tail.columns] = vectors @ (tail.gather @ weighed).T
        return products

    def cross(self, other: RotatedColumns, Omega: Array) -> Array:
        """W'V₀⁻¹B, for other columns B."""
        whole = other._tails[0]
        total = np.zeros((self.width, other.width))
        spans = self._spans
        parts = share_out(lambda c: other._against(self.vectors[spans[c]], Omega[c], whole), range(self.t))
        for span, part in zip(spans, parts):
            total[self.columns[span]] += part
        return total

    def gram(self, Omega: Array) -> Array:
        """W'V₀⁻¹W, from each pair of classes once."""
        spans = self._spans
        tails = self._tails

        def upper(c: int) -> Array:
            weights = Omega[c].copy()
            weights[c] /= 2
            return self._against(self.vectors[spans[c]], weights, tails[c])

        half = np.zeros((self.width, self.width))
        for span, part in zip(spans, share_out(upper, range(self.t))):
            half[self.columns[span]] += part
        return half + half.T

    def blocks(self, S: Array) -> Array:
        """The t × t diagonal block of WSW' at each level, laid out as Ω is."""
        spans = self._spans
        tails = self._tails

        def upper(c: int) -> list[Array]:
            tail = tails[c]
            images = S[np.ix_(self.columns[spans[c]], tail.columns)].T @ self.vectors[spans[c]]
            places = (np.searchsorted(tail.columns, self.columns[span]) for span in spans[c:])
            return [np.einsum("ki,ki->i", images[at], self.vectors[span]) for at, span in zip(places, spans[c:])]

        blocks = np.empty((self.t, self.t, self.vectors.shape[1]))
        for c, rows in enumerate(share_out(upper, range(self.t))):
            blocks[c, c:] = blocks[c:, c] = rows
        return blocks
