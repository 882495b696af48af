"""A covariance factor evaluated at one point: K, and its derivative in each parameter.

A factor gives whichever of two forms is natural to it, and each form answers every question:

    DenseShape     K and ∂K, written out
    LatentShape    K = L Q⁻¹ L', with a sparse root L and a sparse precision Q
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import splu

from sommerpy.arrays import Array, Matrix, Sparse, dense

# A zero variance enters a root as this. It vanishes beside any real variance, yet T L / L still gives T.
TINY = 1e-60


@dataclass(frozen=True, eq=False)
class Entries:
    """A matrix on a pattern that is the same at every parameter value, with the derivatives of its entries."""

    shape: tuple[int, int]
    rows: Array
    columns: Array
    values: Array
    jacobian: Matrix  # parameters × entries

    @classmethod
    def diagonal(cls, values: Array, jacobian: Matrix) -> Entries:
        index = np.arange(len(values))
        return cls((len(values), len(values)), index, index, values, jacobian)

    @classmethod
    def identity(cls, size: int, parameters: int) -> Entries:
        return cls.diagonal(np.ones(size), sparse.csr_array((parameters, size)))

    @classmethod
    def full(cls, matrix: Array, derivatives: Array) -> Entries:
        rows, columns = np.indices(matrix.shape).reshape(2, -1)
        return cls(matrix.shape, rows, columns, matrix.ravel(), derivatives.reshape(len(derivatives), matrix.size))

    @property
    def is_diagonal(self) -> bool:
        return self.shape[0] == self.shape[1] and np.array_equal(self.rows, self.columns)

    @cached_property
    def matrix(self) -> Sparse:
        return sparse.csr_array((self.values, (self.rows, self.columns)), self.shape)

    def transposed(self) -> Entries:
        return Entries(self.shape[::-1], self.columns, self.rows, self.values, self.jacobian)

    def apply_derivatives(self, V: Array) -> Array:
        """Each derivative of the matrix times V, as (parameters, rows, columns of V)."""
        J, (height, width) = sparse.coo_array(self.jacobian), self.shape
        at = (J.row.astype(np.int64) * height + self.rows[J.col], self.columns[J.col])
        stacked = sparse.coo_array((J.data, at), (J.shape[0] * height, width))
        return (stacked @ V).reshape(J.shape[0], height, V.shape[1])


class Precision(NamedTuple):
    """An inverse covariance Q, both triangles, with log|Q| and its gradient."""

    entries: Entries
    log_det: float
    log_det_gradient: Array

    @classmethod
    def identity(cls, size: int, parameters: int) -> Precision:
        return cls(Entries.identity(size, parameters), 0.0, np.zeros(parameters))


class Shape(ABC):
    """K (size × size) at one point of a factor's `count` parameters."""

    @property
    @abstractmethod
    def size(self) -> int: ...

    @property
    @abstractmethod
    def count(self) -> int: ...

    @property
    @abstractmethod
    def is_diagonal(self) -> bool:
        """Whether K is diagonal at every parameter value."""

    @abstractmethod
    def matrix(self) -> Array:
        """The dense K."""

    @abstractmethod
    def diagonal(self) -> Array: ...

    @abstractmethod
    def apply(self, V: Array) -> Array:
        """K V."""

    @abstractmethod
    def apply_derivatives(self, V: Array) -> Array:
        """∂K V for each parameter, as (count, size, columns of V)."""

    @abstractmethod
    def contract(self, T: Array) -> Array:
        """Σ_ab T_ab ∂K_ab for each parameter, given a symmetric table T."""

    @abstractmethod
    def rescaled(self, c: float, gradient: Array) -> Shape:
        """The shape c K, where c is a function of the parameters with this gradient."""

    @property
    @abstractmethod
    def latent(self) -> LatentShape:
        """K as L Q⁻¹ L'."""

    @abstractmethod
    def precision(self) -> Precision:
        """K⁻¹, as sparse as the form allows."""

    def normalised(self) -> Shape:
        """K / K₁₁."""
        first = np.eye(self.size, 1)
        corner = self.apply(first)[0, 0]
        return self.rescaled(1 / corner, -self.apply_derivatives(first)[:, 0, 0] / corner**2)


@dataclass(frozen=True, eq=False)
class DenseShape(Shape):
    K: Array
    derivatives: Array  # parameters × size × size

    @property
    def size(self) -> int:
        return len(self.K)

    @property
    def count(self) -> int:
        return len(self.derivatives)

    @property
    def is_diagonal(self) -> bool:
        return self.size == 1

    def matrix(self) -> Array:
        return self.K

    def diagonal(self) -> Array:
        return np.diag(self.K)

    def apply(self, V: Array) -> Array:
        return self.K @ V

    def apply_derivatives(self, V: Array) -> Array:
        return self.derivatives @ V

    def contract(self, T: Array) -> Array:
        return np.tensordot(self.derivatives, T)

    def rescaled(self, c: float, gradient: Array) -> DenseShape:
        return DenseShape(c * self.K, c * self.derivatives + np.multiply.outer(gradient, self.K))

    @cached_property
    def latent(self) -> LatentShape:
        # An eigen-root keeps a vanishing direction in a column of its own, where it loses no accuracy.
        variances = self.diagonal()
        deviations = np.sqrt(np.maximum(variances, max(1e-24 * variances.max(), TINY)))[:, None]
        values, vectors = linalg.eigh(self.K / deviations / deviations.T)
        lengths = np.sqrt(np.maximum(values, 1e-16))
        root, inverse_transpose = deviations * vectors * lengths, vectors / deviations / lengths
        # ∂L = ½ ∂K L⁻ᵀ satisfies ∂L L' + L ∂L' = ∂K, which is all that a score needs.
        entries = Entries.full(root, self.derivatives @ inverse_transpose / 2)
        return LatentShape(entries, Precision.identity(self.size, self.count))

    def precision(self) -> Precision:
        factor = linalg.cho_factor(self.K)
        Q = linalg.cho_solve(factor, np.eye(self.size))
        log_det = -2 * np.log(np.diag(factor[0])).sum()
        return Precision(Entries.full(Q, -Q @ self.derivatives @ Q), log_det, -self.contract(Q))


@dataclass(frozen=True, eq=False)
class LatentShape(Shape):
    root: Entries
    core: Precision

    @classmethod
    def of_variances(cls, variances: Array, jacobian: Matrix) -> LatentShape:
        """diag(variances), given the derivatives of the variances."""
        deviations = np.sqrt(np.maximum(variances, TINY))
        root = Entries.diagonal(deviations, sparse.csr_array(jacobian) * (0.5 / deviations))
        return cls(root, Precision.identity(len(variances), jacobian.shape[0]))

    @classmethod
    def of_precision(cls, precision: Precision) -> LatentShape:
        return cls(Entries.identity(precision.entries.shape[0], len(precision.log_det_gradient)), precision)

    @property
    def size(self) -> int:
        return self.root.shape[0]

    @property
    def count(self) -> int:
        return len(self.core.log_det_gradient)

    @cached_property
    def is_diagonal(self) -> bool:
        return self.root.is_diagonal and self.core.entries.is_diagonal

    @property
    def latent(self) -> LatentShape:
        return self

    @cached_property
    def _core_factor(self) -> Any:
        return splu(self.core.entries.matrix.tocsc(), permc_spec="MMD_AT_PLUS_A", diag_pivot_thresh=0.0)

    def _solve_core(self, V: Array) -> Array:
        Q = self.core.entries
        return V / Q.matrix.diagonal()[:, None] if Q.is_diagonal else self._core_factor.solve(V)

    def matrix(self) -> Array:
        return self.apply(np.eye(self.size))

    def diagonal(self) -> Array:
        L, Q = self.root.matrix, self.core.entries
        if Q.is_diagonal:
            return (L * L) @ (1 / Q.matrix.diagonal())
        panels = (dense(L[first : first + 256]).T for first in range(0, self.size, 256))
        return np.concatenate([(panel * self._solve_core(panel)).sum(axis=0) for panel in panels])

    def apply(self, V: Array) -> Array:
        return self.root.matrix @ self._solve_core(self.root.matrix.T @ V)

    def apply_derivatives(self, V: Array) -> Array:
        # With S = Q⁻¹L'V:  ∂K V = ∂L S + L Q⁻¹ (∂L'V − ∂Q S)
        L = self.root.matrix
        S = self._solve_core(L.T @ V)
        inner = self.root.transposed().apply_derivatives(V) - self.core.entries.apply_derivatives(S)
        outer = L @ self._solve_core(np.moveaxis(inner, 1, 0).reshape(L.shape[1], -1))
        return self.root.apply_derivatives(S) + np.moveaxis(outer.reshape(self.size, self.count, V.shape[1]), 1, 0)

    def contract(self, T: Array) -> Array:
        L, Q = self.root, self.core.entries
        left = self._solve_core(L.matrix.T @ T)  # Q⁻¹L'T
        both = self._solve_core(L.matrix.T @ left.T)
        return 2 * (L.jacobian @ left[L.columns, L.rows]) - Q.jacobian @ both[Q.rows, Q.columns]

    def rescaled(self, c: float, gradient: Array) -> LatentShape:
        L, multiplier = self.root, np.sqrt(c)
        jacobian = multiplier * dense(L.jacobian) + np.outer(gradient / (2 * multiplier), L.values)
        return LatentShape(replace(L, values=multiplier * L.values, jacobian=jacobian), self.core)

    def precision(self) -> Precision:
        if not self.root.is_diagonal:
            return DenseShape(self.matrix(), self.apply_derivatives(np.eye(self.size))).precision()
        # K⁻¹_ab = Q_ab / (L_a L_b)
        L, Q = self.root.matrix.diagonal(), self.core.entries
        relative = sparse.csc_array(self.root.jacobian)[:, np.argsort(self.root.rows)] * (1 / L)
        relative, weight = sparse.csc_array(relative), 1 / (L[Q.rows] * L[Q.columns])
        jacobian = (sparse.csr_array(Q.jacobian) - (relative[:, Q.rows] + relative[:, Q.columns]) * Q.values) * weight
        return Precision(
            replace(Q, values=Q.values * weight, jacobian=sparse.csr_array(jacobian)),
            self.core.log_det - 2 * np.log(np.abs(L)).sum(),
            self.core.log_det_gradient - 2 * relative.sum(axis=1),
        )
