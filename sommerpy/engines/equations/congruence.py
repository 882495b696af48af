"""C = A'MA for a symmetric M, and the way back that the traces take.

Mixed-model equations are two such steps: from R⁻¹ to the design's gram matrix, and from that through the roots to C.
With S = C⁻¹, the derivatives of log|C| are 2 MAS in A and ASA' in M. Small or dense operands compile nothing.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import PANEL_BYTES, Array, Matrix, Sparse, dense, entry_rows, panels, runs, spans, with_values
from sommerpy.engines.equations.patterns import MOSTLY_ZERO
from sommerpy.linalg.products import product

if TYPE_CHECKING:
    from sommerpy.linalg.sparse.congruence import SparseCongruence

WORTH_COMPILING = 2e6  # cells of A
FEW_PAIRS = 0.3  # of entries in two rows, over the length of a row. Fewer are quicker than a product


class Gradients(NamedTuple):
    on_A: Array  # MAS, at the entries of A
    on_M: Matrix  # ASA', dense or on the pattern of M


@dataclass(frozen=True, eq=False)
class Congruence:
    """For one pattern of M.

    Attributes
    ----------
    target
        The pattern of C and S. None if they are dense.
    """

    target: Sparse | None
    _compiled: list[SparseCongruence] = field(default_factory=list)

    def _kernels(self, A: Sparse, M: Matrix) -> SparseCongruence | None:
        cells = A.shape[0] * A.shape[1]
        is_plain = not sparse.issparse(M) or cells < WORTH_COMPILING or A.nnz > MOSTLY_ZERO * cells
        if self.target is None and is_plain:
            return None
        if not self._compiled:
            from sommerpy.linalg.sparse.congruence import SparseCongruence

            self._compiled.append(SparseCongruence(A, M))
        return self._compiled[0]

    def forward(self, A: Sparse, M: Matrix) -> Matrix:
        kernels = self._kernels(A, M)
        if kernels is not None:
            return kernels.forward(A, M, self.target)
        if _is_identity(A):
            return dense(M.copy())
        A = operand(A)
        return dense(_times(A.T, _times(M, A)))

    def backward(self, A: Sparse, M: Matrix, S: Matrix, of_A: bool = True, of_M: bool = True) -> Gradients:
        """What is not asked for may be left empty."""
        kernels = self._kernels(A, M)
        if kernels is not None:
            return Gradients(*kernels.backward(A, M, S, of_A))
        if _is_identity(A) and not sparse.issparse(M):
            return Gradients(np.einsum("ij,ij->i", M, S), S)
        fast = operand(A)
        on_A = on_M = np.zeros(0)
        if of_A:
            on_A = _sampled_product(dense(_times(M, fast)), S, entry_rows(A), A.indices)
        if of_M and sparse.issparse(M):
            values = sample(fast, S, entry_rows(M), M.indices)
            on_M = with_values(M, values)
        elif of_M:
            on_M = product(fast, product(fast, S).T)
        return Gradients(on_A, on_M)


def _is_identity(A: Sparse) -> bool:
    return A.shape[0] == A.shape[1] == A.nnz and bool((A.diagonal() == 1).all())


def operand(matrix: Sparse) -> Matrix:
    """The form in which this matrix multiplies fastest."""
    size = matrix.shape[0] * matrix.shape[1]
    if size < 20_000 or matrix.nnz > MOSTLY_ZERO * size:
        return matrix.toarray()
    return matrix


def _times(left: Matrix, right: Matrix) -> Matrix:
    return left @ right if sparse.issparse(right) else product(left, right)


def _sampled_product(B: Array, S: Array, i: Array, j: Array) -> Array:
    """(BS)[i, j], for a symmetric S."""
    if len(i) > 0.01 * B.size:
        return product(B, S)[i, j]
    return np.concatenate([np.zeros(0), *(np.einsum("ij,ij->i", B[i[k]], S[j[k]]) for k in spans(len(i), 64))])


def sample(A: Matrix, S: Matrix, i: Array, j: Array) -> Array:
    """(ASA')[i, j]. A sparse S is known only on its pattern."""
    if sparse.issparse(S):
        from sommerpy.linalg.sparse.sampled import sampled_triple

        return sampled_triple(A, S, A, i, j)
    if sparse.issparse(A) and A.format == "csr":
        lengths = np.diff(A.indptr).astype(np.int64)
        if lengths[i] @ lengths[j] < min(FEW_PAIRS * len(i) * len(S), PANEL_BYTES / 8):
            return _sample_by_pairs(A, S, i, j)
    if len(i) > 0.02 * A.shape[0] ** 2:
        return product(A, product(A, S).T)[i, j]
    values = np.empty(len(i))
    for part in panels(len(i), len(S)):
        rows, row_of = np.unique(i[part], return_inverse=True)
        values[part] = np.einsum("ij,ij->i", product(A[rows], S)[row_of], dense(A[j[part]]))
    return values


def _sample_by_pairs(A: Sparse, S: Array, i: Array, j: Array) -> Array:
    """Each entry of the row i meets each of the row j."""
    lengths = np.diff(A.indptr)
    left = runs(A.indptr[i], lengths[i])
    of_left = np.repeat(np.arange(len(i)), lengths[i])
    met = lengths[j][of_left]
    right = runs(A.indptr[j][of_left], met)
    left = np.repeat(left, met)
    terms = A.data[left] * S[A.indices[left], A.indices[right]] * A.data[right]
    return np.bincount(np.repeat(of_left, met), terms, len(i))
