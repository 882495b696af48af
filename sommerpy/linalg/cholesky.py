"""Cholesky factorisations, C = LL', of dense and of sparse positive definite matrices."""

import numpy as np
from scipy.linalg import lapack

from sommerpy.arrays import Array, Matrix, dense

NOT_POSITIVE_DEFINITE = "The matrix is not positive definite."
MIRROR_PANEL = 128  # columns transposed at a time, so that both sides stay in the cache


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
        self.L, failed = lapack.dpotrf(C.T if C.flags.c_contiguous else C, lower=True, overwrite_a=overwrite)
        self.log_det = np.nan if failed else 2 * float(np.log(self.L.diagonal()).sum())
        if not np.isfinite(self.log_det):
            raise np.linalg.LinAlgError(NOT_POSITIVE_DEFINITE)

    def solve(self, B: Array) -> Array:
        """C⁻¹B, for a vector or a block of columns."""
        return lapack.dpotrs(self.L, B, lower=True)[0] if B.size else np.zeros(B.shape)

    def inverse(self) -> Array:
        """C⁻¹, with both triangles."""
        if not self.L.size:
            return np.zeros((0, 0))
        inverse = lapack.dpotri(self.L, lower=True)[0]
        for first in range(0, len(inverse), MIRROR_PANEL):
            last = first + MIRROR_PANEL
            inverse[first:last, last:] = inverse[last:, first:last].T
            inverse[first:last, first:last] += np.tril(inverse[first:last, first:last], -1).T
        return inverse.T

    def inverse_diagonal(self) -> Array:
        """diag(C⁻¹): the squared lengths of the columns of L⁻¹."""
        root = lapack.dtrtri(self.L, lower=True)[0] if self.L.size else self.L
        return np.einsum("ij,ij->j", root, root)
