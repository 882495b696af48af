"""Where Henderson's C lives: as one dense block, or on a fixed sparse pattern analysed once.

Both factorise C, or the part of it from row `first` on (ML leaves the fixed effects out), and both return an inverse
that is right wherever C has an entry and zero in the rows left out.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array, Matrix, Sparse, dense, panels
from sommerpy.engines.base import Engine
from sommerpy.engines.equations.patterns import Pattern
from sommerpy.linalg.cholesky import DenseCholesky, analyse

MOSTLY_ZERO = 0.05  # the share of entries below which a sparse product beats a dense one


@dataclass(frozen=True, eq=False)
class DenseStorage:
    """A single supernode, straight through LAPACK. Small models come here, and compile nothing."""

    prior: Pattern

    def operand(self, matrix: Sparse) -> Matrix:
        """The form in which this matrix multiplies fastest."""
        size = matrix.shape[0] * matrix.shape[1]
        return matrix.toarray() if size < 20_000 or matrix.nnz > MOSTLY_ZERO * size else matrix

    def assemble(self, data: Matrix, prior: Array) -> Array:
        C = dense(data)
        C[self.prior.rows, self.prior.columns] += prior
        return C

    def factorise(self, C: Array, first: int = 0) -> Any:
        return DenseCholesky(C[first:, first:])

    def inverse(self, factor: Any, first: int = 0) -> Array:
        return np.pad(factor.inverse(), (first, 0)) if first else factor.inverse()

    def at_prior(self, S: Array) -> Array:
        return S[self.prior.rows, self.prior.columns]

    def sample(self, A: Matrix, S: Array, B: Matrix | None, i: Array, j: Array) -> Array:
        """(A S B')[i, j]. None stands for the identity."""
        AS = A @ S
        if B is None:
            return AS[i, j]
        if len(i) > 0.02 * A.shape[0] * B.shape[0]:
            return (B @ AS.T)[j, i]
        return np.concatenate([(AS[i[part]] * dense(B[j[part]])).sum(axis=1) for part in panels(len(i), len(S))])


@dataclass(frozen=True, eq=False)
class FullCholmodStorage(DenseStorage):
    """A mostly full C for a user who asked for CHOLMOD: dense products around its factor."""

    def factorise(self, C: Array, first: int = 0) -> Any:
        kept = C[first:, first:]
        return analyse(sparse.csr_array(np.ones(kept.shape)), "cholmod").factorise(kept.ravel())

    def inverse(self, factor: Any, first: int = 0) -> Array:
        order = self.prior.shape[0] - first
        return np.pad(factor.selected_inverse().reshape(order, order), (first, 0))


@dataclass(frozen=True, eq=False)
class SparseStorage:
    prior: Pattern
    pattern: Sparse
    method: str
    _analyses: dict[int, Any] = field(default_factory=dict)

    def analysis(self, first: int = 0) -> Any:
        if first not in self._analyses:
            self._analyses[first] = analyse(self.pattern[first:, first:] if first else self.pattern, self.method)
        return self._analyses[first]

    def operand(self, matrix: Sparse) -> Sparse:
        return matrix

    @cached_property
    def _prior_positions(self) -> Array:
        from sommerpy.linalg.sparse.sampled import on_pattern

        numbers = on_pattern(self.prior.matrix(np.arange(1.0, len(self.prior) + 1)), self.pattern).astype(np.int64)
        positions = np.empty(len(self.prior) + 1, dtype=np.int64)
        positions[numbers] = np.arange(len(numbers))
        return positions[1:]

    def _kept(self, first: int) -> Array | slice:
        if not first:
            return slice(None)
        return (self.pattern.indices >= first) & (np.arange(self.pattern.nnz) >= self.pattern.indptr[first])

    def assemble(self, data: Sparse, prior: Array) -> Array:
        from sommerpy.linalg.sparse.sampled import on_pattern

        C = on_pattern(data, self.pattern)
        C[self._prior_positions] += prior
        return C

    def factorise(self, C: Array, first: int = 0) -> Any:
        return self.analysis(first).factorise(C[self._kept(first)])

    def inverse(self, factor: Any, first: int = 0) -> Sparse:
        values = np.zeros(self.pattern.nnz)
        values[self._kept(first)] = factor.selected_inverse()
        return sparse.csr_array((values, self.pattern.indices, self.pattern.indptr), self.pattern.shape)

    def at_prior(self, S: Sparse) -> Array:
        return S.data[self._prior_positions]

    def sample(self, A: Sparse, S: Sparse, B: Sparse | None, i: Array, j: Array) -> Array:
        from sommerpy.linalg.sparse.sampled import sampled_triple

        return sampled_triple(A, S, sparse.eye_array(S.shape[0], format="csr") if B is None else B, i, j)


class Equations:
    """C, factorised. The *objective* part is all of it under REML, and leaves out the fixed effects under ML."""

    def __init__(self, engine: Engine, storage: DenseStorage | SparseStorage, data: Matrix, prior: Array) -> None:
        C = storage.assemble(data, prior)
        self.storage, self.left_out = storage, 0 if engine.reml else engine.problem.X.shape[1]
        self.factor = storage.factorise(C)
        self.objective = storage.factorise(C, self.left_out) if self.left_out else self.factor

    def solve(self, right: Array, F: Array | None) -> Array:
        """C⁻¹(right − [F; 0]), overwriting `right`."""
        if F is not None:
            right[: len(F)] -= F
        return self.factor.solve(right)

    @cached_property
    def inverse(self) -> Matrix:
        return self.storage.inverse(self.factor)

    def objective_inverse(self) -> Matrix:
        return self.storage.inverse(self.objective, self.left_out) if self.left_out else self.inverse
