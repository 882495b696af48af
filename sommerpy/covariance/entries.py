"""Matrices on a fixed pattern, carried with the derivatives of their entries.

Small matrices are worked densely, since building a SciPy sparse matrix costs more than the arithmetic it saves.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array, Matrix, Sparse

SMALL = 2**14  # cells


def scatter(values: Array, rows: Array, columns: Array, shape: tuple[int, int]) -> Matrix:
    """A matrix from entries that do not repeat: dense if it is small or has few rows, else sparse."""
    if shape[0] > 4 and shape[0] * shape[1] > SMALL:
        return sparse.csr_array((values, (rows, columns)), shape)
    matrix = np.zeros(shape)
    matrix[rows, columns] = values
    return matrix


def zeros(shape: tuple[int, int]) -> Matrix:
    nowhere = np.zeros(0, dtype=int)
    return scatter(np.zeros(0), nowhere, nowhere, shape)


def times(jacobian: Matrix, weights: Array) -> Matrix:
    """Each column multiplied by its weight."""
    return sparse.csr_array(jacobian * weights) if sparse.issparse(jacobian) else jacobian * weights


def joined(first: Matrix, second: Matrix, axis: int) -> Matrix:
    if sparse.issparse(first) or sparse.issparse(second):
        stack = sparse.hstack if axis == 1 else sparse.vstack
        return stack([sparse.csr_array(first), sparse.csr_array(second)], "csr")
    return np.concatenate([first, second], axis)


@dataclass(frozen=True, eq=False)
class Entries:
    """A matrix on a pattern that is the same at every parameter value, with the derivatives of its entries."""

    shape: tuple[int, int]
    rows: Array
    columns: Array
    values: Array
    jacobian: Matrix  # parameters × entries, dense or sparse

    @classmethod
    def diagonal(cls, values: Array, jacobian: Matrix) -> Entries:
        index = np.arange(len(values))
        return cls((len(values), len(values)), index, index, values, jacobian)

    @classmethod
    def identity(cls, size: int, parameters: int) -> Entries:
        return cls.diagonal(np.ones(size), zeros((parameters, size)))

    @classmethod
    def full(cls, matrix: Array, derivatives: Matrix) -> Entries:
        """Every entry, row by row."""
        rows, columns = np.divmod(np.arange(matrix.size), matrix.shape[1])
        jacobian = derivatives.reshape(derivatives.shape[0], matrix.size)
        return cls(matrix.shape, rows, columns, matrix.ravel(), jacobian)

    @cached_property
    def is_diagonal(self) -> bool:
        return self.shape[0] == self.shape[1] == len(self.rows) and bool((self.rows == self.columns).all())

    @cached_property
    def matrix(self) -> Sparse:
        return sparse.csr_array((self.values, (self.rows, self.columns)), self.shape)

    @cached_property
    def operator(self) -> Matrix:
        """The matrix in whichever form multiplies faster."""
        return scatter(self.values, self.rows, self.columns, self.shape)

    def row_sums(self, values: Array) -> Array:
        return np.bincount(self.rows, values, self.shape[0])

    def scaled(self, c: float) -> Entries:
        return replace(self, values=c * self.values, jacobian=c * self.jacobian)

    def transposed(self) -> Entries:
        return Entries(self.shape[::-1], self.columns, self.rows, self.values, self.jacobian)

    def beside(self, right: Entries) -> Entries:
        """The matrix [self, right]."""
        return Entries(
            (self.shape[0], self.shape[1] + right.shape[1]),
            np.concatenate([self.rows, right.rows]),
            np.concatenate([self.columns, self.shape[1] + right.columns]),
            np.concatenate([self.values, right.values]),
            joined(self.jacobian, right.jacobian, axis=1),
        )

    def padded(self, parameters: int) -> Entries:
        """The same matrix, as a function of this many more parameters."""
        return replace(self, jacobian=joined(self.jacobian, zeros((parameters, len(self.values))), axis=0))

    def apply_derivatives(self, V: Array) -> Array:
        """Each derivative of the matrix times V, as (parameters, rows, columns of V)."""
        count = self.jacobian.shape[0]
        height, width = self.shape
        if not sparse.issparse(self.jacobian) and count * height * width <= SMALL:
            derivatives = np.zeros((count, height, width))
            derivatives[:, self.rows, self.columns] = self.jacobian
            return derivatives @ V
        J = sparse.coo_array(self.jacobian)
        rows = J.row.astype(np.int64) * height + self.rows[J.col]
        stacked = sparse.csr_array((J.data, (rows, self.columns[J.col])), (count * height, width))
        return (stacked @ V).reshape(count, height, V.shape[1])


class Precision(NamedTuple):
    """An inverse covariance Q, both triangles, with log|Q| and its gradient."""

    entries: Entries
    log_det: float
    log_det_gradient: Array

    @classmethod
    def identity(cls, size: int, parameters: int) -> Precision:
        return cls(Entries.identity(size, parameters), 0.0, np.zeros(parameters))

    @property
    def is_identity(self) -> bool:
        """Whether it is so at every parameter value."""
        Q = self.entries
        return Q.is_diagonal and bool((Q.values == 1).all()) and not abs(Q.jacobian).sum()

    def padded(self, parameters: int) -> Precision:
        gradient = np.concatenate([self.log_det_gradient, np.zeros(parameters)])
        return Precision(self.entries.padded(parameters), self.log_det, gradient)

    def between(self, S: Entries) -> Precision:
        """S⁻¹ Q S⁻¹, the precision of S Q⁻¹ S, for S from `Entries.diagonal`."""
        # ∂(Q_ij / s_i s_j) = (∂Q_ij − Q_ij (∂log s_i + ∂log s_j)) / s_i s_j
        Q = self.entries
        d_log_s = times(S.jacobian, 1 / S.values)
        weights = 1 / (S.values[Q.rows] * S.values[Q.columns])
        through_s = times(d_log_s[:, Q.rows] + d_log_s[:, Q.columns], Q.values)
        jacobian = times(Q.jacobian - through_s, weights)
        return Precision(
            replace(Q, values=Q.values * weights, jacobian=jacobian),
            self.log_det - 2 * np.log(np.abs(S.values)).sum(),
            self.log_det_gradient - 2 * d_log_s.sum(axis=1),
        )
