"""Any correlation matrix (`corgm`).

Constraints are stated on a unit lower-triangular B, with C = BB' scaled to a unit diagonal. Without them the parameters
are the correlations themselves; with a variance for each level, the family is that of `usm`.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array, Matrix
from sommerpy.base.matrices import square
from sommerpy.covariance.arguments import Flags, Values, positive_definite, require_dense, require_enough_levels
from sommerpy.covariance.diagonal import report_variances
from sommerpy.covariance.factor import Factor, Parameter, Reported
from sommerpy.covariance.heterogeneous import Heterogeneous, with_variances
from sommerpy.covariance.roots import lower_root, standardised
from sommerpy.covariance.shape import DenseShape, Shape
from sommerpy.covariance.unstructured import Unstructured, pair, symmetric_derivatives


def _report_correlations(levels: pd.Index, C: Array) -> list[Reported]:
    return [Reported(pair("correlation", levels, i, j), C[i, j]) for i in range(len(levels)) for j in range(i)]


def _correlation_matrix(below_diagonal: Array, size: int) -> Array:
    lower = np.zeros((size, size))
    lower[np.tril_indices(size, -1)] = below_diagonal
    return np.eye(size) + lower + lower.T


@dataclass(frozen=True, eq=False)
class Correlations(Factor):
    """C as the entries below its diagonal, by rows."""

    needs_cone = True
    has_level_parameters = True

    @cached_property
    def _basis(self) -> Array:
        rows, columns = np.tril_indices(self.size, -1)
        return symmetric_derivatives(rows, np.eye(self.size)[columns])

    def at(self, theta: Array) -> Shape:
        return DenseShape(np.eye(self.size) + np.tensordot(theta, self._basis, 1), self._basis)

    def _nearest(self, K: Array) -> Array:
        return standardised(K)[0][np.tril_indices(self.size, -1)]


@dataclass(frozen=True, eq=False)
class CorrelationRoot(Factor):
    """C through the entries of B below its diagonal, by rows."""

    has_level_parameters = True

    def at(self, theta: Array) -> Shape:
        rows, columns = np.tril_indices(self.size, -1)
        B = np.eye(self.size)
        B[rows, columns] = theta
        lengths = np.linalg.norm(B, axis=1)[:, None]
        U = B / lengths
        C = U @ U.T
        # B_ij moves row i of U alone, by (e_j − U_ij u_i) / ‖b_i‖.
        vectors = (U.T[columns] - U[rows, columns, None] * C[rows]) / lengths[rows]
        return DenseShape(C, symmetric_derivatives(rows, vectors))

    def can_release(self, held: Array) -> bool:
        return not held.any()

    def released(self) -> Factor:
        parameters = tuple(
            replace(p, name=correlation.name, start=float(correlation.value), lower=-1.0, upper=1.0)
            for p, correlation in zip(self.parameters, self.natural(self.start))
        )
        return Correlations(self.levels, parameters, name=self.name)

    def natural(self, theta: Array) -> list[Reported]:
        return _report_correlations(self.levels, self.at(theta).matrix())

    def from_natural(self, values: Array) -> Array:
        return _unit_root(_correlation_matrix(values, self.size))

    def _nearest(self, K: Array) -> Array:
        # B is infinite at a singular C.
        return _unit_root(standardised(K)[0] + 1e-12 * np.eye(self.size))


def _unit_root(K: Array) -> Array:
    """The entries of B below its diagonal, for the correlations of K."""
    C, _ = standardised(K)
    L = lower_root(C)
    B = L / np.maximum(L.diagonal(), 1e-8)[:, None]
    return B[np.tril_indices(len(K), -1)]


@dataclass(frozen=True, eq=False)
class CorrelationsAndVariances(Unstructured):
    """`Unstructured`, reported another way. A level without variance has no correlations."""

    def natural(self, theta: Array) -> list[Reported]:
        C, deviations = standardised(self.at(theta).matrix())
        C[deviations == 0] = C[:, deviations == 0] = np.nan
        return _report_correlations(self.levels, C) + report_variances(self.levels, deviations**2)

    def from_natural(self, values: Array) -> Array:
        C = _correlation_matrix(np.nan_to_num(values[: -self.size]), self.size)
        deviations = np.sqrt(values[-self.size :])
        return self._nearest(C * np.outer(deviations, deviations))


@dataclass(frozen=True, eq=False)
class HeterogeneousCorrelation(Heterogeneous):
    def can_release(self, held: Array) -> bool:
        return not held.any()

    def released(self) -> Factor:
        return CorrelationsAndVariances.starting_like(self)

    def in_variances(self) -> Factor:
        if any(p.fixed for p in self.parameters[: -self.size]):
            return super().in_variances()
        # Starting correlations say nothing about the variances.
        entries = self.released()
        given = self.parameters[-1].given
        return replace(entries, parameters=tuple(replace(p, given=given) for p in entries.parameters))


def corgm(
    levels: pd.Index,
    theta: Matrix | None = None,
    fixed: Flags = None,
    variance: str = "homogeneous",
    values: Values = None,
) -> Factor:
    """A correlation for each pair of levels. `theta` is a covariance or correlation matrix with the starting ones."""
    q = len(levels)
    require_enough_levels(levels, 2)
    require_dense(q, q * (q - 1) // 2)
    names = [pair("chol", levels, i, j) for i in range(q) for j in range(i)]
    given = theta is not None
    if given:
        K = positive_definite("theta", square("theta", theta, levels))
        starts = _unit_root(K)
    else:
        starts = np.full(len(names), 0.05)
    parameters = tuple(Parameter(name, "identity", float(x), given=given, cap=1.5) for name, x in zip(names, starts))
    return with_variances(CorrelationRoot(levels, parameters), fixed, variance, values, HeterogeneousCorrelation)
