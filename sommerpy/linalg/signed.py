"""The factor of a symmetric matrix that is positive definite on some rows, and negative definite given those.

With the positive rows first, C = [A B; B' D] and F = A⁻¹B, the Schur complement is −N = D − B'F. Then

    log|det C| = log|A| + log|N|,        C⁻¹ = [A⁻¹ 0; 0 0] − [−F; I] N⁻¹ [−F; I]'
"""

import numpy as np

from sommerpy.base.arrays import Array, Matrix, dense
from sommerpy.linalg.cholesky import DenseCholesky


class SignedCholesky:
    """Raises `numpy.linalg.LinAlgError` unless both A and N are positive definite.

    >>> SignedCholesky(np.array([[1.0, 1.0], [1.0, -1.0]]), np.array([False, True])).inverse().round(6)
    array([[ 0.5,  0.5],
           [ 0.5, -0.5]])
    """

    def __init__(self, C: Array, is_negative: Array) -> None:
        self._positive = np.flatnonzero(~is_negative)
        negative = np.flatnonzero(is_negative)
        self._A = DenseCholesky(C[np.ix_(self._positive, self._positive)], overwrite=True)
        self._directions = np.zeros((len(C), len(negative)))  # [−F; I], in the order of the rows of C
        self._directions[self._positive] = -self._A.solve(C[np.ix_(self._positive, negative)])
        self._directions[negative, np.arange(len(negative))] = 1.0
        self._N = DenseCholesky(-C[negative] @ self._directions, overwrite=True)
        self.log_det = self._A.log_det + self._N.log_det

    def solve(self, B: Array) -> Array:
        solution = -self._directions @ self._N.solve(self._directions.T @ B)
        solution[self._positive] += self._A.solve(B[self._positive])
        return solution

    def sandwich(self, B: Matrix) -> Array:
        return B.T @ self.solve(dense(B))

    def inverse(self) -> Array:
        inverse = -self._directions @ self._N.solve(self._directions.T)
        inverse[np.ix_(self._positive, self._positive)] += self._A.inverse()
        return inverse
