"""What the sketch engine knows of a kernel K = Z (Σ ⊗ A) Z': its products, and factors of low rank.

Where the levels have many records each, a factor is kept over the levels, as F = Z (L ⊗ F_A), in whose columns the
largest eigenvalues of Σ and A are paired. The memory of a hundred columns over the records then holds thousands.
The factors of all the kernels precondition V by Woodbury's identity:

    (cI + FF')⁻¹ ∝ I − F (cI + F'F)⁻¹ F'
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy import linalg, sparse

from sommerpy.base.arrays import Array, Sparse, panels, unit_columns
from sommerpy.covariance.structure import Kronecker
from sommerpy.design.problem import Term
from sommerpy.linalg.cholesky import DenseCholesky
from sommerpy.linalg.operators import Operator, Product, column_dots
from sommerpy.linalg.products import gram, product

MOST_COORDINATES = 2000  # of a Σ that is decomposed
ROW_COST = 30  # copying a row of A takes as long as its product with this many columns
FORMED_ROOM = 500  # A is formed if it is no larger than this many columns over the records
CACHE_BYTES = 2**24


@dataclass(frozen=True, eq=False)
class Kernel(Operator):
    """A term's covariance over the records at unit variance."""

    term: Term

    @property
    def size(self) -> int:
        return self.term.Z.shape[0]

    @cached_property
    def unit(self) -> Kronecker:
        return self.term.structure.at(np.ones(1))

    @cached_property
    def sigma(self) -> Array:
        return self.unit.apply(np.eye(self.term.shape[0]))

    @cached_property
    def _levels(self) -> list[Array]:
        """Those that have records, at each coordinate."""
        q, m = self.term.shape
        return [np.flatnonzero(row) for row in np.diff(self.term.by_column.indptr).reshape(q, m)]

    @cached_property
    def _formed(self) -> Array:
        return self.term.relationship.block(np.arange(self.term.shape[1]))

    @property
    def is_tabled(self) -> bool:
        """Whether Σ and A are best held as two dense matrices."""
        q, m = self.term.shape
        A = self.term.relationship
        are_small = 1 < q <= min(m, MOST_COORDINATES) and m**2 <= FORMED_ROOM * self.size
        return are_small and A.has_entries and A.latent_size().dense

    def multiply(self, V: Array) -> Array:
        term = self.term
        q, m = term.shape
        U = term.Z.T @ V
        if not self.is_tabled:
            return term.Z @ term.prior_times(self.unit, U)
        columns = V.shape[1]
        grid = U.reshape(q, m, columns)
        if sum(map(len, self._levels)) * (columns + ROW_COST) < q * m * columns:
            for cells, levels in zip(grid, self._levels):
                cells[:] = product(self._formed[levels].T, cells[levels])
        else:
            grid = product(self._formed, grid.swapaxes(0, 1).reshape(m, -1)).reshape(m, q, columns).swapaxes(0, 1)
        return term.Z @ product(self.sigma, grid.reshape(q, -1)).reshape(U.shape)


def principal(F: Array) -> Array:
    """The factor of FF' whose columns are orthogonal, the longest first."""
    _, turn = linalg.eigh(gram(np.ascontiguousarray(F)), driver="evd")
    return np.asfortranarray(product(F, turn[:, ::-1]))


@dataclass(frozen=True, eq=False)
class KroneckerFactor:
    """F = Z (L ⊗ F_A), in which column a of L is paired with the first `depths[a]` columns of F_A."""

    Z: Sparse
    L: Array
    F_A: Array  # by columns, so that the first few are contiguous
    depths: Array

    @classmethod
    def plain(cls, F: Array) -> KroneckerFactor:
        """A factor over the records."""
        identity = sparse.eye_array(len(F), format="csr")
        return cls(identity, np.ones((1, 1)), np.asfortranarray(F), np.array([F.shape[1]]))

    @classmethod
    def leading(cls, kernel: Kernel, F_A: Array, rank: int) -> KroneckerFactor:
        """The pairs with the largest products of eigenvalues, from the `principal` factor of A."""
        of_sigma, L = linalg.eigh(kernel.sigma)
        of_A = column_dots(F_A, F_A)
        products = np.outer(np.maximum(of_sigma, 0.0), of_A)
        pairs = np.argsort(-products, axis=None, kind="stable")[:rank]
        pairs = pairs[products.flat[pairs] > 0]
        used, depths = np.unique(pairs // len(of_A), return_counts=True)
        return cls(kernel.term.Z, L[:, used] * np.sqrt(of_sigma[used]), F_A, depths)

    @property
    def rank(self) -> int:
        return int(self.depths.sum())

    def times(self, X: Array) -> Array:
        """FX."""
        by_pair = np.empty((len(self.depths), len(self.F_A) * X.shape[1]))
        for row, part in zip(by_pair, np.split(X, np.cumsum(self.depths))):
            row[:] = product(self.F_A[:, : len(part)], part).ravel()
        return self.Z @ product(self.L, by_pair).reshape(-1, X.shape[1])

    def inner(self, V: Array) -> Array:
        """F'V."""
        by_pair = product(self.L.T, (self.Z.T @ V).reshape(len(self.L), -1))
        parts = (product(self.F_A[:, :k].T, row.reshape(len(self.F_A), -1)) for k, row in zip(self.depths, by_pair))
        return np.vstack([np.zeros((0, V.shape[1])), *parts])


class JointFactor:
    """F = S [F_1 F_2 …] and its gram matrix, which serve all the variances. `project` applies S."""

    def __init__(self, factors: Sequence[KroneckerFactor], project: Product) -> None:
        self.factors = factors
        self.project = project
        self.ranks = [factor.rank for factor in factors]
        self.spans = [slice(*ends) for ends in pairwise(np.cumsum([0, *self.ranks]))]
        self.gram = np.zeros((sum(self.ranks),) * 2)
        for number, (factor, span) in enumerate(zip(factors, self.spans)):
            for part in panels(factor.rank, max(factor.Z.shape), CACHE_BYTES):
                columns = project(factor.times(unit_columns(factor.rank, part)))
                self.gram[span.start + part, : span.stop] = np.vstack(
                    [earlier.inner(columns) for earlier in factors[: number + 1]]
                ).T
        self.gram = np.tril(self.gram) + np.tril(self.gram, -1).T

    def preconditioner(self, weights: Array, shift: float) -> Product:
        """For Σ_j weights_j S K_j S + shift · I, on the range of S and up to a last projection."""
        roots = np.repeat(np.sqrt(weights), self.ranks)[:, None]
        core = self.gram * roots
        core *= roots.T
        sizes = core.diagonal()[core.diagonal() > 0]
        if not len(sizes):
            return np.asarray
        # What the factors leave out is about as large as the least that they hold.
        core[np.diag_indices(len(core))] += max(shift + sizes.min(), 1e-10 * sizes.sum())
        solver = DenseCholesky(core, overwrite=True)

        def apply(V: Array) -> Array:
            X = roots * solver.solve(roots * np.vstack([factor.inner(V) for factor in self.factors]))
            for factor, span in zip(self.factors, self.spans):
                V = V - factor.times(X[span])
            return V

        return apply
