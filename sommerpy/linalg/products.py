"""Dense products through SciPy's BLAS, the pool that keeps its threads during a fit."""

import numpy as np
from scipy import sparse
from scipy.linalg import blas

from sommerpy.base.arrays import Array, Matrix, Sparse, panels


def product(A: Matrix, B: Array) -> Array:
    """A B, row-major, copying neither operand if it is contiguous."""
    if sparse.issparse(A) or A.size * B.shape[1] < 100_000:
        return A @ B
    # BLAS is column-major, so ask it for B'A'.
    left, flip_left = _transpose_for_blas(B)
    right, flip_right = _transpose_for_blas(A)
    return blas.dgemm(1.0, left, right, trans_a=flip_left, trans_b=flip_right).T


def _transpose_for_blas(M: Array) -> tuple[Array, bool]:
    """M' as an array to be read by columns, and whether BLAS has still to transpose it."""
    if M.flags.f_contiguous:
        return M, True
    return M.T, False


def gram(A: Array) -> Array:
    """A'A, for a row-major A."""
    if A.size * A.shape[1] < 100_000:
        return A.T @ A
    upper = blas.dsyrk(1.0, A.T)
    return upper + np.triu(upper, 1).T


def row_forms(A: Sparse, M: Array) -> Array:
    """diag(AMA')."""
    forms = np.empty(A.shape[0])
    for part in panels(A.shape[0], len(M)):
        rows = A[part]
        forms[part] = rows.multiply(rows @ M).sum(axis=1)
    return forms
