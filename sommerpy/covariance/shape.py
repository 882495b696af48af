"""A covariance factor evaluated at one point: K, and its derivative in each parameter.

A factor gives whichever form is natural to it, and each form answers every question:

    DiagonalShape  the variances
    DenseShape     K and ∂K, written out
    LatentShape    K = L Q⁻¹ L', with a sparse root L and a sparse precision Q
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from sommerpy.base.arrays import Array, Matrix, dense, spans
from sommerpy.covariance.entries import Entries, Precision, times, zeros
from sommerpy.linalg.cholesky import cholesky
from sommerpy.linalg.sparse.superlu import superlu

# A zero variance enters a root as this. It vanishes beside any real variance, yet T L / L still gives T.
TINY = 1e-60


def has_vanished(variances: Array) -> Array:
    """Whether each is a zero, perhaps held as `TINY` and multiplied by the other factors of its term."""
    return np.abs(variances) < 1e10 * TINY


def diagonal_root(variances: Array, jacobian: Matrix) -> Entries:
    """diag(√variances), given the derivatives of the variances."""
    deviations = np.sqrt(np.maximum(variances, TINY))
    return Entries.diagonal(deviations, times(jacobian, 0.5 / deviations))


class DerivativeRows(NamedTuple):
    """The rows of ∂K V that may differ from zero: row k is that of `levels[k]` for `parameters[k]`."""

    parameters: Array
    levels: Array
    values: Array

    @classmethod
    def joined(cls, parts: Sequence[DerivativeRows]) -> DerivativeRows:
        return cls(*map(np.concatenate, zip(*parts)))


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

    @property
    @abstractmethod
    def latent(self) -> LatentShape:
        """K as L Q⁻¹ L'."""

    @abstractmethod
    def precision(self) -> Precision:
        """K⁻¹, as sparse as the form allows."""

    def derivative_rows(self, V: Array) -> DerivativeRows:
        """`apply_derivatives`, without the rows that are known to be zero."""
        parameters, levels = np.divmod(np.arange(self.count * self.size), self.size)
        return DerivativeRows(parameters, levels, self.apply_derivatives(V).reshape(len(levels), -1))

    def low_rank(self) -> LatentShape | None:
        """K with an identity core and the root [Λ, D], if it has one here. D, the last `size` columns, is diagonal."""
        return None

    def sample(self, i: Array, j: Array) -> Array:
        """K[i, j], or anything that broadcasts to it."""
        return self.matrix()[i, j]

    def contract_sample(self, T: Array, i: Array, j: Array) -> Array:
        """`contract` for a table given at pairs (i, j), which broadcast to it and may repeat."""
        cells = np.broadcast_to(i * self.size + j, T.shape)
        totals = np.bincount(cells.ravel(), T.ravel(), self.size**2)
        return self.contract(totals.reshape(self.size, self.size))

    def rescaled(self, c: float, gradient: Array) -> Shape:
        """The shape c K, where c is a function of the parameters with this gradient."""
        return self.latent.rescaled(c, gradient)

    def normalised(self) -> Shape:
        """K / K₁₁."""
        first = np.eye(self.size, 1)
        corner = self.apply(first)[0, 0]
        d_corner = self.apply_derivatives(first)[:, 0, 0]
        return self.rescaled(1 / corner, -d_corner / corner**2)


@dataclass(frozen=True, eq=False)
class DiagonalShape(Shape):
    variances: Array
    jacobian: Matrix  # parameters × size

    @property
    def size(self) -> int:
        return len(self.variances)

    @property
    def count(self) -> int:
        return self.jacobian.shape[0]

    @property
    def is_diagonal(self) -> bool:
        return True

    def matrix(self) -> Array:
        return np.diag(self.variances)

    def diagonal(self) -> Array:
        return self.variances

    def apply(self, V: Array) -> Array:
        return self.variances[:, None] * V

    def apply_derivatives(self, V: Array) -> Array:
        return dense(self.jacobian)[:, :, None] * V

    def derivative_rows(self, V: Array) -> DerivativeRows:
        J = sparse.coo_array(self.jacobian)
        return DerivativeRows(J.row, J.col, J.data[:, None] * V[J.col])

    def contract(self, T: Array) -> Array:
        return self.jacobian @ T.diagonal()

    def sample(self, i: Array, j: Array) -> Array:
        return self.variances[0] if self.size == 1 else self.variances[i] * (i == j)

    def contract_sample(self, T: Array, i: Array, j: Array) -> Array:
        if self.size == 1:
            return self.jacobian[:, 0] * T.sum()
        levels = np.broadcast_to(i, T.shape).ravel()
        on_diagonal = (T * (i == j)).ravel()
        return self.jacobian @ np.bincount(levels, on_diagonal, self.size)

    @cached_property
    def latent(self) -> LatentShape:
        return LatentShape.of_variances(self.variances, self.jacobian)

    def low_rank(self) -> LatentShape:
        return self.latent

    def precision(self) -> Precision:
        inverses = 1 / np.maximum(self.variances, TINY)
        entries = Entries.diagonal(inverses, times(self.jacobian, -(inverses**2)))
        return Precision(entries, np.log(inverses).sum(), -(self.jacobian @ inverses))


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

    def derivative_rows(self, V: Array) -> DerivativeRows:
        parameters, levels = np.nonzero(self.derivatives.any(axis=2))
        return DerivativeRows(parameters, levels, self.derivatives[parameters, levels] @ V)

    def contract(self, T: Array) -> Array:
        return self.derivatives.reshape(self.count, T.size) @ T.ravel()

    def rescaled(self, c: float, gradient: Array) -> DenseShape:
        return DenseShape(c * self.K, c * self.derivatives + np.multiply.outer(gradient, self.K))

    @cached_property
    def latent(self) -> LatentShape:
        # An eigen-root keeps a vanishing direction in a column of its own, where it loses no accuracy.
        variances = self.diagonal()
        floor = max(1e-24 * variances.max(), TINY)
        deviations = np.sqrt(np.maximum(variances, floor))[:, None]
        values, vectors = linalg.eigh(self.K / deviations / deviations.T)
        lengths = np.sqrt(np.maximum(values, 1e-16))
        root = deviations * vectors * lengths
        inverse_transpose = vectors / deviations / lengths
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

    @staticmethod
    def of_root(root: Entries) -> LatentShape:
        """L L'."""
        return LatentShape(root, Precision.identity(root.shape[1], root.jacobian.shape[0]))

    @staticmethod
    def of_variances(variances: Array, jacobian: Matrix) -> LatentShape:
        """diag(variances), given the derivatives of the variances."""
        return LatentShape.of_root(diagonal_root(variances, jacobian))

    @classmethod
    def of_precision(cls, precision: Precision) -> LatentShape:
        identity = Entries.identity(precision.entries.shape[0], len(precision.log_det_gradient))
        return cls(identity, precision)

    @property
    def size(self) -> int:
        return self.root.shape[0]

    @property
    def count(self) -> int:
        return len(self.core.log_det_gradient)

    @property
    def is_diagonal(self) -> bool:
        return self.root.is_diagonal and self.core.entries.is_diagonal

    @property
    def latent(self) -> LatentShape:
        return self

    @cached_property
    def _solve_core(self) -> Callable[[Array], Array]:
        Q = self.core.entries
        if Q.is_diagonal:
            return partial(np.multiply, 1 / Q.row_sums(Q.values)[:, None])
        if not sparse.issparse(Q.operator):
            factor = linalg.cho_factor(Q.operator, check_finite=False)
            return partial(linalg.cho_solve, factor, check_finite=False)
        return superlu(Q.operator).solve

    def __getstate__(self) -> dict[str, object]:
        # SuperLU's factors do not pickle.
        return {name: value for name, value in vars(self).items() if name != "_solve_core"}

    def matrix(self) -> Array:
        return self.apply(np.eye(self.size))

    def diagonal(self) -> Array:
        L = self.root
        Q = self.core.entries
        if Q.is_diagonal:
            return L.row_sums(L.values**2 / Q.row_sums(Q.values)[L.columns])
        if L.is_diagonal:
            return L.row_sums(L.values**2) * cholesky(Q.operator).inverse_diagonal()
        panels = (dense(L.operator[rows]).T for rows in spans(self.size, 256))
        return np.concatenate([(panel * self._solve_core(panel)).sum(axis=0) for panel in panels])

    def apply(self, V: Array) -> Array:
        return self.root.operator @ self._solve_core(self.root.operator.T @ V)

    def apply_derivatives(self, V: Array) -> Array:
        # With S = Q⁻¹L'V:  ∂K V = ∂L S + L Q⁻¹ (∂L'V − ∂Q S)
        L = self.root.operator
        S = self._solve_core(L.T @ V)
        inner = self.root.transposed().apply_derivatives(V) - self.core.entries.apply_derivatives(S)
        side_by_side = inner.swapaxes(0, 1).reshape(L.shape[1], -1)  # one solve serves all the parameters
        outer = (L @ self._solve_core(side_by_side)).reshape(self.size, self.count, V.shape[1])
        return self.root.apply_derivatives(S) + outer.swapaxes(0, 1)

    def contract(self, T: Array) -> Array:
        L = self.root
        Q = self.core.entries
        left = self._solve_core(L.operator.T @ T)  # Q⁻¹L'T
        both = self._solve_core(L.operator.T @ left.T)  # Q⁻¹L'TLQ⁻¹
        return 2 * (L.jacobian @ left[L.columns, L.rows]) - Q.jacobian @ both[Q.rows, Q.columns]

    def rescaled(self, c: float, gradient: Array) -> LatentShape:
        L = self.root
        multiplier = np.sqrt(c)
        jacobian = multiplier * dense(L.jacobian) + np.outer(gradient / (2 * multiplier), L.values)
        return LatentShape(replace(L, values=multiplier * L.values, jacobian=jacobian), self.core)

    def low_rank(self) -> LatentShape | None:
        L = self.root
        if not self.core.is_identity:
            return None
        rank = L.shape[1] - self.size
        if rank < 0:
            no_specific = diagonal_root(np.zeros(self.size), zeros((self.count, self.size)))
            return LatentShape.of_root(L.beside(no_specific))
        in_D = L.columns >= rank
        on_diagonal_of_D = L.columns - rank == L.rows
        return self if on_diagonal_of_D[in_D].all() else None

    def precision(self) -> Precision:
        if self.root.is_diagonal:
            return self.core.between(self.root)
        strengths = np.bincount(self.root.columns, self.root.values**2)
        if np.count_nonzero(~has_vanished(strengths)) < self.size:
            raise linalg.LinAlgError("A covariance of reduced rank has no inverse.")
        return DenseShape(self.matrix(), self.apply_derivatives(np.eye(self.size))).precision()
