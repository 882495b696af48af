"""Where Henderson's C lives: as one dense block, or on a fixed sparse pattern analysed once.

Both factorise C, or the part of it from row `first` on (ML leaves the fixed effects out), and both return an inverse
that is right wherever C has an entry and zero in the rows left out.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array, Matrix, Sparse, dense, panels
from sommerpy.engines.base import Engine
from sommerpy.engines.equations.patterns import MOSTLY_ZERO, Pattern
from sommerpy.linalg.cholesky import DenseCholesky, analyse
from sommerpy.linalg.rounding import log_det_rounding
from sommerpy.linalg.signed import SignedCholesky

if TYPE_CHECKING:
    from sommerpy.linalg.sparse.factor import Analysis, SparseCholesky

CholeskyFactor: TypeAlias = "DenseCholesky | SignedCholesky | SparseCholesky"


class Factorised(NamedTuple):
    """The factor of C from some row on, and the way from it to an inverse that has the order of C."""

    factor: CholeskyFactor
    invert: Callable[[], Matrix]


@dataclass(frozen=True, eq=False)
class DenseStorage:
    """A single supernode, straight through LAPACK. Small models come here, and compile nothing.

    `is_negative` marks the effects whose prior variance is negative, where a known matrix is indefinite.
    """

    prior: Pattern
    is_negative: Array | None = None

    def operand(self, matrix: Sparse) -> Matrix:
        """The form in which this matrix multiplies fastest."""
        size = matrix.shape[0] * matrix.shape[1]
        if size < 20_000 or matrix.nnz > MOSTLY_ZERO * size:
            return matrix.toarray()
        return matrix

    def assemble(self, data: Matrix, prior: Array) -> Array:
        C = dense(data)
        C[self.prior.rows, self.prior.columns] += prior
        return C

    def factorise(self, C: Array, first: int = 0) -> Factorised:
        kept = C[first:, first:]
        factor = DenseCholesky(kept) if self.is_negative is None else SignedCholesky(kept, self.is_negative[first:])

        def invert() -> Array:
            S = factor.inverse()
            return np.pad(S, (first, 0)) if first else S

        return Factorised(factor, invert)

    def diagonal(self, C: Array) -> Array:
        return C.diagonal().copy()

    def at_prior(self, S: Array) -> Array:
        return S[self.prior.rows, self.prior.columns]

    def sample(self, A: Matrix, S: Array, B: Matrix | None, i: Array, j: Array) -> Array:
        """(A S B')[i, j]. None stands for the identity."""
        AS = A @ S
        if B is None:
            return AS[i, j]
        if len(i) > 0.02 * A.shape[0] * B.shape[0]:
            return (B @ AS.T)[j, i]
        values = np.empty(len(i))
        for part in panels(len(i), len(S)):
            values[part] = (AS[i[part]] * dense(B[j[part]])).sum(axis=1)
        return values


@dataclass(frozen=True, eq=False)
class FullCholmodStorage(DenseStorage):
    """A mostly full C for a user who asked for CHOLMOD: dense products around its factor."""

    def factorise(self, C: Array, first: int = 0) -> Factorised:
        kept = C[first:, first:]
        shape = kept.shape
        pattern = sparse.csr_array(np.ones(shape))
        factor = analyse(pattern, "cholmod").factorise(kept.ravel())

        def invert() -> Array:
            S = factor.selected_inverse().reshape(shape)
            return np.pad(S, (first, 0))

        return Factorised(factor, invert)


@dataclass(frozen=True, eq=False)
class SparseStorage:
    prior: Pattern
    pattern: Sparse
    method: str
    _analyses: dict[int, Analysis] = field(default_factory=dict)

    def analysis(self, first: int = 0) -> Analysis:
        if first not in self._analyses:
            kept = self.pattern[first:, first:] if first else self.pattern
            self._analyses[first] = analyse(kept, self.method)
        return self._analyses[first]

    def operand(self, matrix: Sparse) -> Sparse:
        return matrix

    @cached_property
    def _prior_positions(self) -> Array:
        """Where each entry of the prior lies among those of C."""
        from sommerpy.linalg.sparse.sampled import on_pattern

        # The entries are numbered from one, so that zero collects the rest of the pattern.
        numbered = self.prior.matrix(np.arange(1.0, len(self.prior) + 1))
        numbers = on_pattern(numbered, self.pattern).astype(np.int64)
        positions = np.empty(len(self.prior) + 1, dtype=np.int64)
        positions[numbers] = np.arange(len(numbers))
        return positions[1:]

    def _kept(self, first: int) -> Array | slice:
        """The entries of the pattern from row and column `first` on."""
        if not first:
            return slice(None)
        in_columns = self.pattern.indices >= first
        in_rows = np.arange(self.pattern.nnz) >= self.pattern.indptr[first]
        return in_columns & in_rows

    def assemble(self, data: Sparse, prior: Array) -> Array:
        from sommerpy.linalg.sparse.sampled import on_pattern

        C = on_pattern(data, self.pattern)
        C[self._prior_positions] += prior
        return C

    def factorise(self, C: Array, first: int = 0) -> Factorised:
        factor = self.analysis(first).factorise(C[self._kept(first)])

        def invert() -> Sparse:
            pattern = self.pattern
            values = np.zeros(pattern.nnz)
            values[self._kept(first)] = factor.selected_inverse()
            return sparse.csr_array((values, pattern.indices, pattern.indptr), pattern.shape)

        return Factorised(factor, invert)

    @cached_property
    def _diagonal_positions(self) -> Array:
        rows = np.repeat(np.arange(self.pattern.shape[0]), np.diff(self.pattern.indptr))
        return np.flatnonzero(rows == self.pattern.indices)

    def diagonal(self, C: Array) -> Array:
        return C[self._diagonal_positions]

    def at_prior(self, S: Sparse) -> Array:
        return S.data[self._prior_positions]

    def sample(self, A: Sparse, S: Sparse, B: Sparse | None, i: Array, j: Array) -> Array:
        from sommerpy.linalg.sparse.sampled import sampled_triple

        if B is None:
            B = sparse.eye_array(S.shape[0], format="csr")
        return sampled_triple(A, S, B, i, j)


class Equations:
    """C, factorised. The *objective* part is all of it under REML, and leaves out the fixed effects under ML."""

    def __init__(self, engine: Engine, storage: DenseStorage | SparseStorage, data: Matrix, prior: Array) -> None:
        C = storage.assemble(data, prior)
        self.storage = storage
        self.left_out = 0 if engine.reml else engine.problem.X.shape[1]
        self._whole = storage.factorise(C)
        self._part = storage.factorise(C, self.left_out) if self.left_out else self._whole
        self.factor = self._whole.factor
        self.objective = self._part.factor
        self._diagonal = storage.diagonal(C)
        self._diagonal[: engine.problem.X.shape[1]] = 0.0  # collinear fixed effects cost every route the same

    def rounding(self) -> float:
        return log_det_rounding(self._diagonal, self.factor.solve)

    def solve(self, right: Array, F: Array | None) -> Array:
        """C⁻¹(right − [F; 0]), overwriting `right`."""
        if F is not None:
            right[: len(F)] -= F
        return self.factor.solve(right)

    @cached_property
    def inverse(self) -> Matrix:
        return self._whole.invert()

    def objective_inverse(self) -> Matrix:
        return self._part.invert() if self.left_out else self.inverse
