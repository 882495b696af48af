"""Cholesky factorisations, C = LL', of dense and of sparse positive definite matrices.

The sparse solver is compiled by numba, so it is imported only when a pattern is analysed.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse
from scipy.linalg import blas, lapack

from sommerpy.base.arrays import Array, Matrix, Sparse, dense
from sommerpy.base.memory import require_memory
from sommerpy.linalg.products import gram

if TYPE_CHECKING:
    from sommerpy.linalg.sparse.factor import Analysis, SparseCholesky

SMALL_ORDER = 600
MOSTLY_FULL = 0.25  # the share of entries beyond which the factor fills in anyway
MIRROR_PANEL = 128  # columns transposed at a time, so that both sides stay in the cache

_recent: ContextVar[deque[tuple[str, Sparse, "Analysis"]]] = ContextVar("recent analyses")


class DenseCholesky:
    """The factor of a dense symmetric matrix. With `overwrite`, it may take the matrix's memory.

    Raises `numpy.linalg.LinAlgError` unless the matrix is positive definite.

    >>> DenseCholesky(np.array([[4.0, 2.0], [2.0, 2.0]])).inverse()
    array([[ 0.5, -0.5],
           [-0.5,  1. ]])
    """

    def __init__(self, matrix: Matrix, overwrite: bool = False) -> None:
        C = dense(matrix)
        # LAPACK wants columns to be contiguous, and a symmetric matrix is its own transpose.
        by_columns = C.T if C.flags.c_contiguous else C
        self.L, failed = lapack.dpotrf(by_columns, lower=True, overwrite_a=overwrite)
        self.log_det = np.nan if failed else 2 * float(np.log(self.L.diagonal()).sum())
        if not np.isfinite(self.log_det):
            raise np.linalg.LinAlgError("The matrix is not positive definite.")

    def solve(self, B: Array) -> Array:
        """C⁻¹B, for a vector or a block of columns."""
        return lapack.dpotrs(self.L, B, lower=True)[0] if B.size else np.zeros(B.shape)

    def sandwich(self, B: Matrix) -> Array:
        """B'C⁻¹B, from the forward solve alone."""
        if not B.shape[0] * B.shape[1]:
            return np.zeros((B.shape[1],) * 2)
        return gram(blas.dtrsm(1.0, self.L, dense(B).T, side=True, lower=True, trans_a=True).T)

    def inverse(self) -> Array:
        """C⁻¹, with both triangles."""
        if not self.L.size:
            return np.zeros((0, 0))
        return mirrored(lapack.dpotri(self.L, lower=True)[0])

    def inverse_diagonal(self) -> Array:
        """diag(C⁻¹): the squared lengths of the columns of L⁻¹."""
        root = lapack.dtrtri(self.L, lower=True)[0] if self.L.size else self.L
        return np.einsum("ij,ij->j", root, root)


def mirrored(lower: Array) -> Array:
    """The symmetric, row-major matrix in the memory of a column-major lower triangle."""
    for first in range(0, len(lower), MIRROR_PANEL):
        last = first + MIRROR_PANEL
        lower[first:last, last:] = lower[last:, first:last].T
        square = lower[first:last, first:last]
        square[:] = np.tril(square) + np.tril(square, -1).T
    return lower.T


def analyse(pattern: Sparse, method: str = "ldlt") -> "Analysis":
    """Order a sparse pattern and lay out its factor, once for all the matrices that share it.

    Parameters
    ----------
    pattern : csr_array
        Symmetric, with both triangles, sorted indices and a full diagonal. Its values are ignored.
    method : {"ldlt", "cholmod"}
        The built-in solver, or CHOLMOD through scikit-sparse.

    Examples
    --------
    >>> C = sparse.csr_array([[4.0, 2.0, 0.0], [2.0, 2.0, 0.0], [0.0, 0.0, 4.0]])
    >>> analyse(C).factorise(C.data).selected_inverse()
    array([ 0.5 , -0.5 , -0.5 ,  1.  ,  0.25])
    """
    recent = _recent.get(deque())
    for solver, seen, analysis in recent:
        if solver == method and _is_same_pattern(seen, pattern):
            return analysis
    analysis = _analysis(pattern, method)
    recent.append((method, pattern, analysis))
    return analysis


def _is_same_pattern(A: Sparse, B: Sparse) -> bool:
    return np.array_equal(A.indptr, B.indptr) and np.array_equal(A.indices, B.indices)


@contextmanager
def shared_analyses() -> Iterator[None]:
    """Within the block, a pattern that comes again is not analysed again, as when only a model's weights change."""
    token = _recent.set(deque(maxlen=4))
    try:
        yield
    finally:
        _recent.reset(token)


def _analysis(pattern: Sparse, method: str) -> "Analysis":
    if method == "cholmod":
        from sommerpy.linalg.sparse.cholmod import CholmodAnalysis

        return CholmodAnalysis(pattern)
    if method != "ldlt":
        raise ValueError(f"The sparse solvers are 'ldlt' and 'cholmod', not {method!r}.")
    from sommerpy.linalg.sparse.factor import Analysis

    return Analysis(pattern)


def cholesky(matrix: Matrix) -> "SparseCholesky | DenseCholesky":
    """The factor of one symmetric matrix, dense or sparse as suits it; `LinAlgError` unless it is positive definite.

    >>> cholesky(4 * sparse.eye_array(2)).solve(np.array([4.0, 2.0]))
    array([1. , 0.5])
    """
    n = matrix.shape[0]
    job = f"Factorising a matrix of order {n:,}"
    advice = "Use a sparser matrix or fewer levels."
    if n <= SMALL_ORDER or _is_mostly_full(matrix):
        require_memory(8 * n**2, job, advice)
        return DenseCholesky(matrix, overwrite=sparse.issparse(matrix))
    # Mirroring one triangle makes the pattern symmetric, even if rounding has left an entry on one side only.
    lower = sparse.tril(sparse.csr_array(matrix, dtype=float), format="csr")
    if not (lower.diagonal() > 0).all():
        raise np.linalg.LinAlgError("The matrix is not positive definite.")
    C = sparse.csr_array(lower + sparse.tril(lower, -1).T)
    C.sum_duplicates()
    analysis = analyse(C)
    require_memory(analysis.bytes, job, advice)
    return analysis.factorise(C.data)


def _is_mostly_full(matrix: Matrix) -> bool:
    entries = matrix.nnz if sparse.issparse(matrix) else np.count_nonzero(matrix)
    return entries > MOSTLY_FULL * matrix.shape[0] ** 2
