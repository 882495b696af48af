"""Stationary series over equally spaced levels: `ar1m`, `ar2m`, `ar3m`, `toeplitzm`, `bandm` and `mam`.

Autoregressions are held as partial autocorrelations κ, which may be anything in (−1, 1). The Durbin–Levinson recursion
gives the regression φ on the last h values, its residual variance v, and the autocorrelations:

    ρ_h = Σ_j φ_j ρ_(h−j) + κ_h v,    then    φ ← (φ − κ_h · reverse(φ), κ_h),    v ← v (1 − κ_h²)
"""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import linalg
from scipy.linalg import lapack

from sommerpy.base.arrays import Array
from sommerpy.base.checks import whole_number
from sommerpy.base.labels import keys
from sommerpy.base.messages import few
from sommerpy.covariance.arguments import (
    Flags,
    Values,
    require_dense,
    require_enough_levels,
    vector,
    with_fixed,
)
from sommerpy.covariance.entries import Entries
from sommerpy.covariance.factor import MARGIN, Factor, Parameter, Reach, numbered_places
from sommerpy.covariance.heterogeneous import with_variances
from sommerpy.covariance.regressions import banded_precision
from sommerpy.covariance.roots import standardised
from sommerpy.covariance.shape import DenseShape, LatentShape, Shape

FEW_LEVELS = 400  # up to here a dense product is quicker than Fourier transforms
FARTHEST = 1_000_000  # steps from the first level, up to which a new position is predicted


def _levinson(kappa: Array) -> tuple[Array, Array, Array, Array]:
    """φ (orders × lags), its jacobian, v and its jacobian, for the orders 0 to p."""
    p = len(kappa)
    phi = np.zeros((p + 1, p))
    d_phi = np.zeros((p, p + 1, p))
    v = np.ones(p + 1)
    dv = np.zeros((p, p + 1))
    for h, k in enumerate(kappa):
        before = phi[h, :h]
        phi[h + 1, :h] = before - k * before[::-1]
        phi[h + 1, h] = k

        d_before = d_phi[:, h, :h]
        d_phi[:, h + 1, :h] = d_before - k * d_before[:, ::-1]
        d_phi[h, h + 1, :h] = -before[::-1]
        d_phi[h, h + 1, h] = 1.0

        kept = (1 - k) * (1 + k)
        v[h + 1] = v[h] * kept
        dv[:, h + 1] = dv[:, h] * kept
        dv[h, h + 1] = -2 * k * v[h]
    return phi, d_phi, v, dv


def _mean_correlations(K: Array, order: int) -> Array:
    """At the lags from 1 to `order`."""
    C, _ = standardised(K)
    return np.array([C.diagonal(lag).mean() for lag in range(1, order + 1)])


def _partial_autocorrelations(K: Array, order: int) -> Array:
    """Those of the mean correlation at each lag, which need not be a valid sequence."""
    rho = _mean_correlations(K, order)
    kappa = np.zeros(order)
    for h in range(order):
        phi, _, v, _ = _levinson(kappa[:h])
        kappa[h] = (rho[h] - phi[h] @ rho[:h][::-1]) / v[h]
        if abs(kappa[h]) >= 1 - MARGIN:
            kappa[h] = 0.9 * np.sign(kappa[h])
    return kappa


def _autocorrelations(kappa: Array, size: int) -> tuple[Array, Array]:
    """ρ at the lags from 0 to size − 1, and its jacobian. The Yule–Walker equations are a banded triangular system."""
    phi, d_phi, _, _ = _levinson(kappa)
    p = len(kappa)
    order = np.minimum(np.arange(size), p)
    band = np.zeros((p + 1, size))
    for lag in range(1, p + 1):
        band[lag, :-lag] = -phi[order[lag:], lag - 1]

    def solve(B: Array) -> Array:
        return lapack.dtbtrs(band, B, uplo="L", diag="U")[0]

    rho = solve(np.eye(size, 1))[:, 0]
    changes = np.zeros((p, size))
    for lag in range(1, p + 1):
        changes[:, lag:] += d_phi[:, order[lag:], lag - 1] * rho[:-lag]
    return rho, solve(changes.T).T


def _toeplitz_times(first_column: Array, V: Array) -> Array:
    if len(V) > FEW_LEVELS:
        return linalg.matmul_toeplitz(first_column, V, check_finite=False)
    return linalg.toeplitz(first_column) @ V


@dataclass(frozen=True, eq=False)
class SerialShape(LatentShape):
    """K[i, j] = ρ[|i − j|]. Equations take the banded precision, and all else takes ρ, which keeps its digits at ±1."""

    rho: Array
    d_rho: Array

    def matrix(self) -> Array:
        return linalg.toeplitz(self.rho)

    def diagonal(self) -> Array:
        return np.ones(self.size)

    def apply(self, V: Array) -> Array:
        return _toeplitz_times(self.rho, V)

    def apply_derivatives(self, V: Array) -> Array:
        return np.array([_toeplitz_times(change, V) for change in self.d_rho])

    def contract(self, T: Array) -> Array:
        levels = np.arange(self.size)
        return self.contract_sample(T, levels[:, None], levels)

    def sample(self, i: Array, j: Array) -> Array:
        return self.rho[np.abs(i - j)]

    def contract_sample(self, T: Array, i: Array, j: Array) -> Array:
        lags = np.broadcast_to(np.abs(i - j), T.shape)
        return self.d_rho @ np.bincount(lags.ravel(), T.ravel(), self.size)


@dataclass(frozen=True, eq=False)
class Stationary(Factor):
    """K depends on the lag alone, so it defines every position that is a whole number of steps away."""

    @abstractmethod
    def autocorrelations(self, theta: Array, count: int) -> Array:
        """At the lags from zero to count − 1."""

    def steps(self, labels: pd.Index) -> Array:
        """How far each label is from the first level. It is NaN unless the levels are equally spaced numbers."""
        own, other = (pd.to_numeric(keys(x), errors="coerce").to_numpy(float) for x in (self.levels, labels))
        step = (own[-1] - own[0]) / (self.size - 1)
        if not (step and np.allclose(np.diff(own), step, rtol=1e-3, atol=0.0)):
            return np.full(len(labels), np.nan)
        return np.asarray((other - own[0]) / step)

    def places(self, new: pd.Index) -> Array:
        steps = self.steps(new)
        is_position = np.isclose(steps, steps.round(), rtol=0.0, atol=0.01) & (np.abs(steps) <= FARTHEST)
        return numbered_places(self.size, np.where(is_position, steps.round(), np.nan))

    def between(self, theta: Array, a: Array, b: Array) -> Array:
        lags = np.abs(a - b.T).astype(int)
        return np.asarray(self.autocorrelations(theta, max(lags.max() + 1, self.size))[lags])


@dataclass(frozen=True, eq=False)
class Autoregression(Stationary):
    def autocorrelations(self, theta: Array, count: int) -> Array:
        return _autocorrelations(theta, count)[0]

    def at(self, theta: Array) -> Shape:
        phi, d_phi, v, dv = _levinson(theta)
        order = np.minimum(np.arange(self.size), len(theta))
        precision = banded_precision(phi[order], d_phi[:, order], v[order], dv[:, order])
        return SerialShape(Entries.identity(self.size, len(theta)), precision, *_autocorrelations(theta, self.size))

    def _nearest(self, K: Array) -> Array:
        return _partial_autocorrelations(K, len(self.parameters))


@dataclass(frozen=True, eq=False)
class Toeplitz(Autoregression):
    """The autoregression of order q − 1, whose precision is no longer sparse."""

    def at(self, theta: Array) -> Shape:
        rho, d_rho = _autocorrelations(theta, self.size)
        lags = np.abs(np.subtract.outer(np.arange(self.size), np.arange(self.size)))
        return DenseShape(rho[lags], d_rho[:, lags])

    def places(self, new: pd.Index) -> Array:
        """A new position has a lag that no record has."""
        return Factor.places(self, new)


@dataclass(frozen=True, eq=False)
class Banded(Stationary):
    """The correlations at the first lags, and zero beyond. Over finitely many levels, more than a moving average."""

    needs_cone = True

    def autocorrelations(self, theta: Array, count: int) -> Array:
        return np.pad(np.append(1.0, theta), (0, count))[:count]

    def at(self, theta: Array) -> Shape:
        lags = linalg.toeplitz(np.arange(self.size))
        bands = np.equal.outer(np.arange(1, len(theta) + 1), lags)
        return DenseShape(self.autocorrelations(theta, self.size)[lags], bands.astype(float))

    def least_eigenvalue(self, theta: Array) -> float:
        band = np.outer(np.append(1.0, theta), np.ones(self.size))
        return float(linalg.eigvals_banded(band, lower=True, select="i", select_range=(0, 0))[0])

    def from_natural(self, values: Array) -> Array:
        """Correlations that suit a short series may not suit a longer one."""
        if self.least_eigenvalue(values) < -MARGIN:
            raise ValueError(f"the correlations {few(values.round(3))} are no covariance over {self.size:,} positions.")
        return values

    def _nearest(self, K: Array) -> Array:
        rho = _mean_correlations(K, len(self.parameters))
        least = self.least_eigenvalue(rho)
        return rho if least >= 0 else 0.9 * rho / (1 - least)

    def places(self, new: pd.Index) -> Array:
        """With a new position, K might be indefinite."""
        return Factor.places(self, new)


@dataclass(frozen=True, eq=False)
class MovingAverage(Stationary):
    """x_t ∝ e_t + Σ_h θ_h e_(t−h): the root is a band of the weights (1, θ), scaled to unit length."""

    def at(self, theta: Array) -> Shape:
        order = len(theta)
        weights = np.concatenate([[1.0], theta])
        length = np.linalg.norm(weights)
        weights = weights / length
        jacobian = (np.eye(order + 1) - np.outer(weights, weights))[1:] / length
        rows, lags = np.divmod(np.arange(self.size * (order + 1)), order + 1)
        columns = rows + order - lags
        root = Entries((self.size, self.size + order), rows, columns, weights[lags], jacobian[:, lags])
        return LatentShape.of_root(root)

    def autocorrelations(self, theta: Array, count: int) -> Array:
        weights = np.concatenate([[1.0], theta])
        products = np.correlate(weights, weights, "full")[len(theta) :]
        return np.pad(products / products[0], (0, count - len(products)))

    def _nearest(self, K: Array) -> Array:
        # To first order, θ_h = ρ_h.
        return _mean_correlations(K, len(self.parameters))


def _correlations(levels: pd.Index, argument: str, value: Values, default: Values, order: int) -> tuple[Parameter, ...]:
    require_enough_levels(levels, order + 1)
    names = ["rho"] if argument == "rho" else [f"pacf[{h + 1}]" for h in range(order)]
    template = Parameter("", "tanh", 0.0, MARGIN - 1, 1 - MARGIN, given=value is not None)
    starts = vector(argument, value, default, names, template.lower, template.upper)
    first, *later = (replace(template, name=name, start=start) for name, start in zip(names, starts.tolist()))
    return replace(first, reach=Reach(short=0.2, long=0.9)), *later


def ar1m(
    levels: pd.Index, rho: Values = None, fixed: Flags = None, variance: str = "homogeneous", values: Values = None
) -> Factor:
    """First-order autoregression, K[i, j] = ρ ** |i − j|.

    >>> factor = ar1m(pd.RangeIndex(3), rho=0.5)
    >>> factor.at(factor.start).matrix()[0]
    array([1.  , 0.5 , 0.25])
    """
    parameters = _correlations(levels, "rho", rho, 0.3, 1)
    return with_variances(Autoregression(levels, parameters), fixed, variance, values)


def ar2m(
    levels: pd.Index, pacf: Values = None, fixed: Flags = None, variance: str = "homogeneous", values: Values = None
) -> Factor:
    """Second-order autoregression."""
    parameters = _correlations(levels, "pacf", pacf, (0.2, 0.1), 2)
    return with_variances(Autoregression(levels, parameters), fixed, variance, values)


def ar3m(
    levels: pd.Index, pacf: Values = None, fixed: Flags = None, variance: str = "homogeneous", values: Values = None
) -> Factor:
    """Third-order autoregression."""
    parameters = _correlations(levels, "pacf", pacf, (0.2, 0.1, 0.05), 3)
    return with_variances(Autoregression(levels, parameters), fixed, variance, values)


def toeplitzm(levels: pd.Index, pacf: Values = None, fixed: Flags = None) -> Factor:
    """A correlation for each lag."""
    require_enough_levels(levels, 2)
    order = len(levels) - 1
    require_dense(len(levels), order)
    parameters = _correlations(levels, "pacf", pacf, 0.1, order)
    return Toeplitz(levels, with_fixed(parameters, fixed))


def bandm(levels: pd.Index, order: int = 1, rho: Values = None, fixed: Flags = None) -> Factor:
    """A correlation for each lag up to `order`, and none beyond.

    >>> factor = bandm(pd.RangeIndex(4), 2, rho=[0.5, 0.2])
    >>> factor.at(factor.start).matrix()[0]
    array([1. , 0.5, 0.2, 0. ])
    """
    require_enough_levels(levels, 2)
    order = whole_number("order", order, most=len(levels) - 1, reason="the longest lag")
    require_dense(len(levels), order)
    names = [f"rho[{h + 1}]" for h in range(order)]
    starts = vector("rho", rho, 0.2 / 2 ** np.arange(order, dtype=float), names).tolist()
    parameters = [Parameter(name, "identity", x, -1.0, 1.0, given=rho is not None) for name, x in zip(names, starts)]
    factor = Banded(levels, with_fixed(parameters, fixed))
    if factor.least_eigenvalue(factor.start) <= 0:
        raise ValueError(f"rho ({few(starts)}) is not positive definite over {len(levels):,} positions. Lower it.")
    return factor


def mam(levels: pd.Index, order: int = 1, theta: Values = None, fixed: Flags = None) -> Factor:
    """A moving average of order 1 or 2. Invertibility is not imposed."""
    order = whole_number("order", order, most=2, reason="toeplitzm holds longer memories")
    require_enough_levels(levels, order + 1)
    names = [f"ma[{h + 1}]" for h in range(order)]
    starts = vector("theta", theta, 0.15, names).tolist()
    parameters = [Parameter(name, "identity", x, given=theta is not None, cap=1.5) for name, x in zip(names, starts)]
    return MovingAverage(levels, with_fixed(parameters, fixed))
