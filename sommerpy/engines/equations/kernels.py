"""One term's share of a dense V, and its traces against a dense P.

Each class holds what is constant about Z(Σ ⊗ A)Z' and offers two operations: add it to V, and reduce P to the
small table T_ab = tr(P Z_a A Z_b') that Σ's derivatives are contracted with. P arrives as any `half` with
P = half + half', such as one triangle with its diagonal halved.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array, Sparse, dense, indicators
from sommerpy.covariance.structure import Kronecker
from sommerpy.design.problem import Term
from sommerpy.engines.equations.patterns import (
    MOSTLY_ZERO,
    count_pairs_within,
    independent_groups,
    pairs_within,
    single_entries,
)
from sommerpy.relationship.base import Relationship

NEARLY_ALL = 0.7  # the share of the coordinates from which the whole Kronecker product is quicker than a sample


def kernel_of(term: Term) -> SparseKernel | DenseKernel:
    if term.relationship.is_identity:
        kernel = SparseKernel(term)
        if 8 * kernel.entries <= max(term.Z.shape[0], 8) ** 2:
            return kernel
    return DenseKernel(term)


def halved(lower: Array) -> Array:
    """`half`, in place, from the column-major lower triangle that LAPACK leaves."""
    np.fill_diagonal(lower, lower.diagonal() / 2)
    return lower.T


class RecordPairs(NamedTuple):
    """Pair k adds weights[k] · Σ[a[k], b[k]] to V[i[k], j[k]]."""

    i: Array
    j: Array
    weights: Array
    a: Array
    b: Array


class DesignPieces(NamedTuple):
    """A design, cut into pieces that each lie at a single coordinate."""

    S: Sparse | None  # records × pieces. None is the identity
    coordinates: Array  # those in use
    coordinate_of: Array  # for each piece, a position among them
    design: Sparse  # pieces × main levels

    @classmethod
    def of(cls, S: Sparse | None, coordinate: Array, design: Sparse, q: int) -> DesignPieces:
        used, positions = np.unique(coordinate, return_inverse=True)
        if len(used) > NEARLY_ALL * q:
            return cls(S, np.arange(q), coordinate, design)
        return cls(S, used, positions, design)


@dataclass(frozen=True, eq=False)
class SparseKernel:
    """Independent levels: only the entries of Z within one level pair up."""

    term: Term

    @cached_property
    def _Z(self) -> sparse.coo_array:
        return self.term.Z.tocoo()

    @cached_property
    def _groups(self) -> Array:
        return independent_groups(self.term, self._Z.col)

    @property
    def entries(self) -> float:
        return count_pairs_within(self._groups)

    @cached_property
    def pairs(self) -> RecordPairs:
        Z = self._Z
        first, second = pairs_within(self._groups)
        coordinate = Z.col // self.term.shape[1]
        return RecordPairs(
            i=Z.row[first],
            j=Z.row[second],
            weights=Z.data[first] * Z.data[second],
            a=coordinate[first],
            b=coordinate[second],
        )

    def values(self, covariance: Kronecker) -> Array:
        """What each pair adds to V."""
        pairs = self.pairs
        return reduce(np.multiply, covariance.sample(pairs.a, pairs.b), pairs.weights)

    def add_to(self, V: Array, covariance: Kronecker) -> None:
        np.add.at(V, (self.pairs.i, self.pairs.j), self.values(covariance))

    def traces(self, half: Array, covariance: Kronecker) -> Array:
        pairs = self.pairs
        return self.traces_at_pairs(half[pairs.i, pairs.j] + half[pairs.j, pairs.i], covariance)

    def traces_at_pairs(self, P: Array, covariance: Kronecker) -> Array:
        pairs = self.pairs
        return covariance.contract(pairs.weights * P, pairs.a, pairs.b)


@dataclass(frozen=True, eq=False)
class DenseKernel:
    """Z(Σ ⊗ A)Z' = S (Σ[a, a] ∘ K) S', over pieces of the design that each lie at a single coordinate a.

    Usually a piece is a record, and S = I. Where a record spans coordinates, as in a random regression, the pieces
    are its parts or the columns of Z, whichever are fewer.
    """

    term: Term

    @cached_property
    def _pieces(self) -> DesignPieces:
        Z = self.term.Z.tocoo()
        n = Z.shape[0]
        q, m = self.term.shape
        coordinate, level = np.divmod(Z.col, m)
        of_record = np.zeros(n, dtype=int)
        of_record[Z.row] = coordinate
        if np.array_equal(of_record[Z.row], coordinate):
            design = sparse.csr_array((Z.data, (Z.row, level)), (n, m))
            return DesignPieces.of(None, of_record, design, q)

        parts, part_of = np.unique(Z.row.astype(np.int64) * q + coordinate, return_inverse=True)
        columns = np.unique(Z.col)
        if len(columns) < len(parts):
            design = indicators(columns % m, m)
            return DesignPieces.of(self.term.Z[:, columns], columns // m, design, q)
        S = indicators(parts // q, n).T.tocsr()
        design = sparse.csr_array((Z.data, (part_of, level)), (len(parts), m))
        return DesignPieces.of(S, parts % q, design, q)

    @property
    def entries(self) -> float:
        return float(self._pieces.design.shape[0]) ** 2

    @cached_property
    def K(self) -> Array:
        return _sandwich(self._pieces.design, self.term.relationship)

    @cached_property
    def _is_all_ones(self) -> bool:
        """Whether K is, as for the residual of one field. It is then not kept."""
        design = self._pieces.design
        is_one_level = design.nnz == design.shape[0] and not np.ptp(design.indices)
        return is_one_level and self.term.relationship.is_identity and bool((design.data == 1).all())

    @cached_property
    def _totals(self) -> Sparse:
        """Sums the pieces by coordinate."""
        return indicators(self._pieces.coordinate_of, len(self._pieces.coordinates)).T.tocsr()

    def add_to(self, V: Array, covariance: Kronecker) -> None:
        S = self._pieces.S
        if S is None:
            self._add_over_pieces(V, covariance)
            return
        over_pieces = np.zeros((S.shape[1],) * 2)
        self._add_over_pieces(over_pieces, covariance)
        V += S @ (S @ over_pieces).T

    def _add_over_pieces(self, target: Array, covariance: Kronecker) -> None:
        """Add Σ[a, a] ∘ K."""
        coordinate_of = self._pieces.coordinate_of
        sigma = covariance.among(self._pieces.coordinates)
        by_piece = sigma if len(sigma) == 1 else sigma.take(coordinate_of, axis=1)
        for rows in _strips(len(target)):
            strip = by_piece if len(sigma) == 1 else by_piece.take(coordinate_of[rows], axis=0)
            target[rows] += strip if self._is_all_ones else self.K[rows] * strip

    def traces(self, half: Array, covariance: Kronecker) -> Array:
        S = self._pieces.S
        a = self._pieces.coordinates
        if S is not None:
            half = S.T @ (S.T @ half).T
        if len(a) == 1:
            T = np.einsum("ij,ij->", half, self.K).reshape(1, 1)
        else:
            T = self._totals @ (self._totals @ (half if self._is_all_ones else half * self.K)).T
        return covariance.contract_among(T + T.T, a)


def _strips(size: int) -> list[slice]:
    """Runs of rows of a square matrix that stay in cache."""
    height = max(1, 2**16 // size)
    return [slice(first, first + height) for first in range(0, size, height)]


def _sandwich(Z: Sparse, A: Relationship) -> Array:
    """Z A Z'."""
    entries = single_entries(Z)
    if entries is not None:
        level, z = entries
        if (z == 1).all():
            return A.block(level)
        return A.block(level) * z * z[:, None]
    used = np.unique(Z.indices)
    Z = Z[:, used]
    if Z.nnz > MOSTLY_ZERO * Z.shape[0] * Z.shape[1]:
        Z = Z.toarray()
    if A.is_identity:
        return dense(Z @ Z.T)
    return Z @ (Z @ A.block(used)).T
