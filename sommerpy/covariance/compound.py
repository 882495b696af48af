"""Compound symmetry (`csm`): K = (1 − ρ) I + ρ 11', for −1/(q−1) < ρ < 1.

K has the eigenvalue 1 + (q−1)ρ along 1, and 1 − ρ along every contrast. Its root, inverse and determinant are written
in these, so they lose no accuracy at either end of the range.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array
from sommerpy.covariance.arguments import Flags, Values, require_dense, require_enough_levels, scalar
from sommerpy.covariance.entries import Entries, Precision
from sommerpy.covariance.factor import Factor, Parameter
from sommerpy.covariance.heterogeneous import with_variances
from sommerpy.covariance.shape import TINY, LatentShape, Shape, diagonal_root

EDGE = 1e-8  # a correlation of one is a common optimum, and the closed forms can go this near it


@lru_cache(maxsize=16)
def _haar_basis(size: int) -> tuple[Array, Array, Array]:
    """(rows, columns, values) of an orthonormal basis with q log q entries: the mean, then contrasts of halves."""
    runs = [np.arange(size)]
    values = [np.full(size, size**-0.5)]
    pending = [runs[0]]
    while pending:
        run = pending.pop()
        left, right = np.split(run, [len(run) // 2])
        contrast = np.repeat([len(right), -len(left)], [len(left), len(right)]).astype(float)
        runs.append(run)
        values.append(contrast / np.linalg.norm(contrast))
        pending += [half for half in (left, right) if len(half) > 1]
    columns = np.repeat(np.arange(size), [len(run) for run in runs])
    return np.concatenate(runs), columns, np.concatenate(values)


@dataclass(frozen=True, eq=False)
class CompoundShape(Shape):
    q: int
    rho: float

    @property
    def size(self) -> int:
        return self.q

    @property
    def count(self) -> int:
        return 1

    @property
    def is_diagonal(self) -> bool:
        return False

    def matrix(self) -> Array:
        return np.where(np.eye(self.q, dtype=bool), 1.0, self.rho)

    def diagonal(self) -> Array:
        return np.ones(self.q)

    def apply(self, V: Array) -> Array:
        return (1 - self.rho) * V + self.rho * V.sum(axis=0)

    def apply_derivatives(self, V: Array) -> Array:
        return (V.sum(axis=0) - V)[None]

    def contract(self, T: Array) -> Array:
        return np.array([2 * np.tril(T, -1).sum()])

    @cached_property
    def latent(self) -> LatentShape:
        rows, columns, basis = _haar_basis(self.q)
        slopes = np.where(columns == 0, self.q - 1, -1)  # of each eigenvalue, in ρ
        lengths = np.sqrt(1 + slopes * self.rho)
        jacobian = (basis * slopes / (2 * lengths))[None]
        return LatentShape.of_root(Entries((self.q, self.q), rows, columns, basis * lengths, jacobian))

    def low_rank(self) -> LatentShape | None:
        if self.rho < 0:
            return None
        loadings = np.full((self.q, 1), np.sqrt(max(self.rho, TINY)))
        common = Entries.full(loadings, 0.5 / loadings.T)
        specific = diagonal_root(np.full(self.q, 1 - self.rho), -np.ones((1, self.q)))
        return LatentShape.of_root(common.beside(specific))

    def precision(self) -> Precision:
        require_dense(self.q, 1)
        q = self.q
        common = 1 + (q - 1) * self.rho
        contrast = 1 - self.rho
        centring = np.eye(q) - 1 / q
        Q = centring / contrast + 1 / (q * common)
        derivative = centring / contrast**2 - (q - 1) / (q * common**2)
        log_det = -np.log(common) - (q - 1) * np.log(contrast)
        d_log_det = (q - 1) * (1 / contrast - 1 / common)
        return Precision(Entries.full(Q, derivative[None]), log_det, np.array([d_log_det]))


@dataclass(frozen=True, eq=False)
class CompoundSymmetry(Factor):
    is_exchangeable = True

    def at(self, theta: Array) -> Shape:
        return CompoundShape(self.size, theta[0])

    def between(self, theta: Array, a: Array, b: Array) -> Array:
        """A negative ρ cannot hold among any number of levels, so under it a new one is independent."""
        are_fitted = np.maximum(a, b.T) < self.size
        return np.where(a == b.T, 1.0, np.where(are_fitted, theta[0], max(theta[0], 0.0)))

    def _nearest(self, K: Array) -> Array:
        covariance = K[np.tril_indices(self.size, -1)].mean()
        variance = max(K.diagonal().mean(), TINY)
        return np.array([covariance / variance])


def csm(
    levels: pd.Index, rho: Values = None, fixed: Flags = None, variance: str = "homogeneous", values: Values = None
) -> Factor:
    """One correlation between all pairs of levels, starting at 0.1."""
    require_enough_levels(levels, 2)
    lower = (EDGE - 1) / (len(levels) - 1)
    upper = 1 - EDGE
    start = scalar("rho", rho, 0.1, lower, upper)
    parameter = Parameter("rho", "bounded_logit", start, lower, upper, given=rho is not None)
    return with_variances(CompoundSymmetry(levels, (parameter,)), fixed, variance, values)
