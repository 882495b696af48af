"""Any covariance matrix (`usm`).

Constraints are stated on K = LL', with L lower triangular and L₁₁ = 1. Without them the parameters are the entries of
K itself: the likelihood is then nearly quadratic, and a singular K lies on the edge of a cone at a finite distance.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array, Matrix
from sommerpy.base.labels import label_text
from sommerpy.base.matrices import square
from sommerpy.covariance.arguments import (
    Flags,
    positive_definite,
    require_dense,
    require_enough_levels,
    with_fixed,
)
from sommerpy.covariance.factor import Factor, Parameter, Reported
from sommerpy.covariance.roots import lower_root, root_curvature
from sommerpy.covariance.shape import DenseShape, Shape


def pair(name: str, levels: pd.Index, row: int, column: int) -> str:
    return f"{name}[{label_text(levels[row])},{label_text(levels[column])}]"


def symmetric_derivatives(rows: Array, vectors: Array) -> Array:
    """e v' + v e' for each parameter, where e is the unit vector of its row and v its vector."""
    half = np.zeros((*vectors.shape, vectors.shape[1]))
    half[np.arange(len(rows)), rows] = vectors
    return half + half.swapaxes(1, 2)


def _entries(levels: pd.Index) -> list[tuple[str, int, int]]:
    """The lower triangle by columns."""
    entries = []
    for j in range(len(levels)):
        entries.append((f"variance[{label_text(levels[j])}]", j, j))
        entries += [(pair("covariance", levels, i, j), i, j) for i in range(j + 1, len(levels))]
    return entries


@dataclass(frozen=True, eq=False)
class Unstructured(Factor):
    """K as its lower triangle, by columns."""

    needs_cone = True
    is_linear = True

    @classmethod
    def starting_like(cls, factor: Factor) -> Unstructured:
        K = factor.at(factor.start).matrix()
        given = any(p.given for p in factor.parameters)
        parameters = tuple(
            Parameter(
                name,
                "identity",
                float(K[i, j]),
                lower=0.0 if i == j else -np.inf,
                units=((i, 0.5), (j, 0.5)),
                given=given,
                reference=i == 0,
            )
            for name, i, j in _entries(factor.levels)
        )
        return cls(factor.levels, parameters, name=factor.name)

    @cached_property
    def _basis(self) -> Array:
        columns, rows = np.triu_indices(self.size)
        return np.minimum(symmetric_derivatives(rows, np.eye(self.size)[columns]), 1.0)

    def at(self, theta: Array) -> Shape:
        K = theta @ self._basis.reshape(len(theta), -1)
        return DenseShape(K.reshape(self.size, self.size), self._basis)

    def _nearest(self, K: Array) -> Array:
        return K[np.triu_indices(self.size)]


@dataclass(frozen=True, eq=False)
class UnstructuredRoot(Factor):
    """K = LL', with L by rows."""

    @cached_property
    def _cells(self) -> tuple[Array, Array]:
        return np.tril_indices(self.size)

    def _root(self, theta: Array) -> Array:
        L = np.zeros((self.size, self.size))
        L[self._cells] = theta
        return L

    def at(self, theta: Array) -> Shape:
        L = self._root(theta)
        rows, columns = self._cells
        return DenseShape(L @ L.T, symmetric_derivatives(rows, L.T[columns]))

    def released(self) -> Factor:
        return Unstructured.starting_like(self)

    def in_variances(self) -> Factor:
        return self.released()

    def natural(self, theta: Array) -> list[Reported]:
        K = self.at(theta).matrix()
        return [Reported(name, K[i, j], 1) for name, i, j in _entries(self.levels)]

    def from_natural(self, values: Array) -> Array:
        K = np.zeros((self.size, self.size))
        K[np.triu_indices(self.size)] = values
        return self._nearest(K + np.triu(K, 1).T)

    def _nearest(self, K: Array) -> Array:
        return lower_root(K)[self._cells]

    def curvature(self, theta: Array, score: Array) -> Array:
        return root_curvature(self._root(theta), *self._cells, score)


def _root_entry(levels: pd.Index, i: int, j: int, start: float, given: bool) -> Parameter:
    units = ((i, 0.5),)
    if i != j:
        return Parameter(pair("chol", levels, i, j), "identity", start, units=units, given=given, cap=2.0)
    name = f"chol_diag[{label_text(levels[i])}]"
    return Parameter(name, "exp", start, lower=0.0, units=units, given=given, reference=i == 0)


def usm(levels: pd.Index, theta: Matrix | None = None, fixed: Flags = None) -> Factor:
    """A variance for each level and a covariance for each pair.

    >>> usm(pd.Index(["a", "b"]), theta=[[2, 1], [1, 2]]).released().start
    array([1. , 0.5, 1. ])
    """
    q = len(levels)
    given = theta is not None
    require_enough_levels(levels, 1)
    require_dense(q, q * (q + 1) // 2)
    K = positive_definite("theta", square("theta", theta, levels)) if given else 0.9 * np.eye(q) + 0.1
    L = np.linalg.cholesky(K / K[0, 0]).tolist()
    parameters = [_root_entry(levels, i, j, L[i][j], given) for i in range(q) for j in range(i + 1)]
    return UnstructuredRoot(levels, with_fixed(parameters, fixed))
