"""One term's share of a dense V, and its traces against a dense P.

Each class holds what is constant about Z(Σ ⊗ A)Z' and offers two operations: add it to V, and reduce P to the
small table T_ab = tr(P Z_a A Z_b') that Σ's derivatives are contracted with. P arrives as any `half` with
P = half + half', such as one triangle with its diagonal halved.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array, Sparse, dense, indicators
from sommerpy.covariance.structure import Kronecker
from sommerpy.design.problem import Term
from sommerpy.engines.equations.patterns import independent_groups, pairs_within, single_entries
from sommerpy.relationship.base import Relationship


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
        return float(np.square(np.bincount(self._groups), dtype=float).sum())

    @cached_property
    def _pairs(self) -> tuple[Array, Array, Array, Array, Array]:
        Z, (first, second) = self._Z, pairs_within(self._groups)
        coordinate = Z.col // self.term.shape[1]
        return Z.row[first], Z.row[second], Z.data[first] * Z.data[second], coordinate[first], coordinate[second]

    def add_to(self, V: Array, covariance: Kronecker) -> None:
        i, j, weights, a, b = self._pairs
        np.add.at(V, (i, j), reduce(np.multiply, covariance.sample(a, b), weights))

    def traces(self, half: Array, covariance: Kronecker) -> Array:
        i, j, weights, a, b = self._pairs
        return covariance.contract(weights * (half[i, j] + half[j, i]), a, b)


@dataclass(frozen=True, eq=False)
class DenseKernel:
    """Z(Σ ⊗ A)Z' = S (Σ[a, a] ∘ K) S', over pieces of the design that each lie at a single coordinate a.

    Usually a piece is a record, and S = I. Where a record spans coordinates, as in a random regression, the pieces
    are its parts or the columns of Z, whichever are fewer.
    """

    term: Term

    @cached_property
    def _pieces(self) -> tuple[Sparse | None, Array, Sparse]:
        """S, the coordinate of each piece, and its design over the main levels."""
        Z, (q, m) = self.term.Z.tocoo(), self.term.shape
        n, (coordinate, level) = Z.shape[0], np.divmod(Z.col, m)
        of_record = np.zeros(n, dtype=int)
        of_record[Z.row] = coordinate
        if np.array_equal(of_record[Z.row], coordinate):
            return None, of_record, sparse.csr_array((Z.data, (Z.row, level)), (n, m))
        parts, part = np.unique(Z.row.astype(np.int64) * q + coordinate, return_inverse=True)
        columns = np.unique(Z.col)
        if len(columns) < len(parts):
            return self.term.Z[:, columns], columns // m, indicators(columns % m, m)
        S = indicators(parts // q, n).T.tocsr()
        return S, parts % q, sparse.csr_array((Z.data, (part, level)), (len(parts), m))

    @property
    def entries(self) -> float:
        return float(len(self._pieces[1])) ** 2

    @cached_property
    def K(self) -> Array:
        return _sandwich(self._pieces[2], self.term.relationship)

    @cached_property
    def _coordinates(self) -> tuple[Array, Array]:
        """The coordinates in use, and each piece's position among them."""
        used, positions = np.unique(self._pieces[1], return_inverse=True)
        return used, positions

    def add_to(self, V: Array, covariance: Kronecker) -> None:
        S, (used, positions) = self._pieces[0], self._coordinates
        sigma = np.atleast_2d(reduce(np.multiply, covariance.sample(used[:, None], used)))
        by_piece = sigma if len(used) == 1 else sigma[:, positions]
        target = V if S is None else np.zeros_like(self.K)
        for rows in _strips(len(positions)):
            target[rows] += self.K[rows] * (by_piece if len(used) == 1 else by_piece[positions[rows]])
        if S is not None:
            V += S @ (S @ target).T

    def traces(self, half: Array, covariance: Kronecker) -> Array:
        S, (used, positions) = self._pieces[0], self._coordinates
        if S is not None:
            half = S.T @ (S.T @ half).T
        if len(used) == 1:
            T = np.einsum("ij,ij->", half, self.K).reshape(1, 1)
        else:
            D = indicators(positions, len(used))
            T = D.T @ (D.T @ (half * self.K)).T
        return covariance.contract(T + T.T, used[:, None], used)


def _strips(size: int) -> list[slice]:
    """Runs of rows of a square matrix that stay in cache."""
    height = max(1, 2**16 // size)
    return [slice(first, first + height) for first in range(0, size, height)]


def _sandwich(Z: Sparse, A: Relationship) -> Array:
    """Z A Z'."""
    if entries := single_entries(Z):
        level, z = entries
        return A.submatrix(level) if (z == 1).all() else A.submatrix(level) * z * z[:, None]
    used = np.unique(Z.indices)
    Z = Z[:, used]
    if Z.nnz > 0.05 * Z.shape[0] * Z.shape[1]:
        Z = Z.toarray()
    return dense(Z @ Z.T) if A.is_identity else Z @ (Z @ A.submatrix(used)).T
