"""Any covariance matrix (`usm`).

Fixed values and ties are stated on K = LL', with L lower triangular and L₁₁ = 1. Without them the parameters are the
entries of K itself: the likelihood is then nearly quadratic, and a singular K lies on the edge of a cone at a finite
distance. Covariances that are held at zero leave a slice of that cone.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array, Matrix
from sommerpy.base.labels import label_text, locate
from sommerpy.base.matrices import square
from sommerpy.base.messages import few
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

    def can_release(self, held: Array) -> bool:
        """A zero is the same on any scale."""
        return super().can_release(held & (self.start != 0))

    def in_variances(self) -> Factor:
        return self.released()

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


def zero_pairs(zero: object) -> list[list[object]]:
    """One pair may stand alone."""
    pairs = np.atleast_2d(np.array(list(zero) if isinstance(zero, set) else zero, dtype=object))
    return list(pairs.tolist()) if pairs.size else []


def _zero_cells(zero: object, levels: pd.Index) -> Array:
    """A mask over K."""
    is_zero = np.zeros((len(levels), len(levels)), dtype=bool)
    for labels in zero_pairs(zero):
        at = locate(pd.Index(map(label_text, labels)), levels)
        if len(at) != 2 or at.min() < 0 or at[0] == at[1]:
            raise ValueError(
                f'zero must list pairs of different levels, as in zero=[("a", "b")], but has ({few(labels)}). '
                f"The levels are {few(levels, 12)}."
            )
        is_zero[at, at[::-1]] = True
    return is_zero


def usm(levels: pd.Index, theta: Matrix | None = None, fixed: Flags = None, zero: object = None) -> Factor:
    """A variance for each level and a covariance for each pair, except those pairs of levels that `zero` lists.

    >>> usm(pd.Index(["a", "b"]), theta=[[2, 1], [1, 2]]).released().start
    array([1. , 0.5, 1. ])
    """
    q = len(levels)
    given = theta is not None
    require_enough_levels(levels, 1)
    require_dense(q, q * (q + 1) // 2)
    is_zero = _zero_cells([] if zero is None else zero, levels)
    correlation = min(0.1, 1 / q) if is_zero.any() else 0.1  # so that K is positive definite wherever the zeros are
    K = np.where(np.eye(q), 1.0, correlation * ~is_zero)
    if given:
        K = positive_definite("theta", square("theta", theta, levels))
    L = np.linalg.cholesky(K / K[0, 0]).tolist()
    parameters = [_root_entry(levels, i, j, L[i][j], given) for i in range(q) for j in range(i + 1)]
    root = UnstructuredRoot(levels, with_fixed(parameters, fixed))
    if not is_zero.any():
        return root
    if K[is_zero].any() or any(p.is_held for p in root.parameters):
        raise ValueError("with zero, theta must be zero for those pairs too, and nothing else can be fixed.")
    entries = Unstructured.starting_like(root)
    is_held = is_zero[np.triu_indices(q)]
    held = [replace(p, fixed=bool(flag) or p.reference) for p, flag in zip(entries.parameters, is_held)]
    return Unstructured(levels, tuple(held)).starting_at((K / K[0, 0])[np.triu_indices(q)])
