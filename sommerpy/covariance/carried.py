"""A known covariance over other levels: fewer of them, or in another order.

The same numbers seldom mean the same there, since K is relative to its first level, loadings are triangular in the
order of the levels, and a lag is counted in their steps. Each factor finds the θ and the c with K_source = c K(θ)
on the levels that they share, and the product of the c goes to the term's scale.
"""

from __future__ import annotations

import numpy as np
from scipy import linalg

from sommerpy.base.arrays import Array, indicators
from sommerpy.base.labels import locate
from sommerpy.base.messages import few
from sommerpy.covariance.diagonal import Diagonal, LogLinear
from sommerpy.covariance.distance import Distance
from sommerpy.covariance.factor import Factor
from sommerpy.covariance.factor_analytic import FactorAnalytic
from sommerpy.covariance.heterogeneous import Heterogeneous
from sommerpy.covariance.roots import triangular
from sommerpy.covariance.serial import Stationary
from sommerpy.covariance.structure import Structure, with_unit_reference


def carried(structure: Structure, source: Structure, theta: Array, fill: bool = False) -> Array:
    """The parameters at which `structure` has the source's Σ at θ. Their factors are of the same families.

    A level that would need parameters of its own is an error, unless `fill` allows any valid ones.
    """
    result = structure.start
    result[0] = 1.0
    scale = theta[0]
    _, *sources = source.split(theta)
    for factor, part, (old, values) in zip(structure.factors[1:], structure.slices[1:], sources, strict=True):
        if factor.has_level_parameters:
            result[part], ratio = _by_level(factor, old, values, fill)
        elif isinstance(factor, LogLinear) and isinstance(old, LogLinear):
            result[part] = _shared(factor, old, values, fill)
            ratio = old.variances(values, factor.x[:1]).item()
        else:
            result[part] = _shared(factor, old, values, fill)
            ratio = factor.corner(result[part]) / old.corner(values)
        scale *= ratio
    return np.asarray(result * scale ** structure.scale_degrees())


def is_same_factor(factor: Factor, source: Factor) -> bool:
    """Whether the same numbers mean the same in both."""
    if type(factor) is not type(source) or not factor.levels.equals(source.levels):
        return False
    own, other = ([(p.name, p.reference and p.fixed) for p in each.parameters] for each in (factor, source))
    return own == other and factor.corner(factor.start) == source.corner(factor.start)


def _by_level(factor: Factor, source: Factor, theta: Array, fill: bool) -> tuple[Array, float]:
    rows = locate(factor.levels, source.levels)
    if (rows < 0).any() and not fill:
        raise ValueError(f"{factor.name} has levels that the fit lacks ({few(factor.levels[rows < 0])}).")
    values = _parameters_by_level(factor, source, theta, rows)

    shared = np.flatnonzero(rows >= 0)
    new = factor.at(values)
    old = source.at(theta)
    variances = old.diagonal()[rows[shared]]
    ratio = variances.sum() / (new.diagonal()[shared].sum() or 1.0)
    # One product in general position shows whether the family holds that block of K.
    deviations = np.sqrt(variances + 1e-20 * variances.max() + 1e-50)[:, None]
    probe = np.random.default_rng(0).uniform(1, 2, deviations.shape) / deviations
    found = new.apply(indicators(shared, factor.size).T @ probe)[shared]
    wanted = old.apply(indicators(rows[shared], source.size).T @ probe)[rows[shared]]
    if (np.abs(ratio * found - wanted) > 1e-7 * len(shared) * deviations).any():
        raise ValueError(f"over these levels, the fit's covariance is not of the form {factor.name}.")
    return values, ratio


def _parameters_by_level(factor: Factor, source: Factor, theta: Array, rows: Array) -> Array:
    """`rows` are the positions of the levels in the source. A level without one is like the mean of the others."""

    def take(by_level: Array) -> Array:
        mean = by_level[rows[rows >= 0]].mean(axis=0, keepdims=True)
        return np.asarray(np.concatenate([by_level, mean])[rows])

    variances = take(source.at(theta).diagonal())
    if isinstance(factor, Diagonal):
        natural = variances
    elif isinstance(factor, FactorAnalytic) and isinstance(source, FactorAnalytic):
        loadings, specific = map(take, source.loadings(theta))
        by_column = triangular(loadings).T[np.triu_indices(loadings.shape[1], m=factor.size)]
        natural = np.append(by_column, specific)[: len(factor.natural(factor.start))]
    elif isinstance(factor, Heterogeneous) and not factor.correlation.has_level_parameters:
        assert isinstance(source, Heterogeneous)
        correlation = _shared(factor.correlation, source.correlation, theta[: -source.size], fill=False)
        natural = np.append(correlation, variances)
    else:
        K = source.at(theta).matrix()[np.ix_(rows, rows)] * np.outer(rows >= 0, rows >= 0)
        np.fill_diagonal(K, variances)
        return factor.approximate(K)
    return with_unit_reference(factor, factor.from_natural(natural))


def _shared(factor: Factor, source: Factor, theta: Array, fill: bool) -> Array:
    """For a family whose parameters serve all its levels."""
    count = len(factor.parameters)
    if count > len(theta) and not fill:
        raise ValueError(f"{factor.name} has more parameters over these levels than in the fit.")
    if isinstance(factor, Stationary) and isinstance(source, Stationary):
        stride = _stride(factor, source)
        if stride != 1:
            return _at_longer_steps(factor, source, theta, stride)
    natural = np.array([reported.value for reported in source.natural(theta)])
    values = factor.from_natural(np.append(natural, np.zeros(count))[:count])
    for parameter, value in zip(factor.parameters, values):
        # The bounds of a range only steer the optimizer. Those of a correlation depend on the levels.
        if not (isinstance(factor, Distance) or parameter.lower <= value <= parameter.upper):
            raise ValueError(f"{factor.name} is no covariance over these levels at {parameter.name} = {value:.3g}.")
    return values


def _stride(factor: Stationary, source: Stationary) -> int:
    """How many of the source's steps make one of the factor's. Series with different names have the same step."""
    positions = source.steps(factor.levels)
    if np.isnan(positions).any():
        positions = locate(factor.levels, source.levels)
        if (positions < 0).any():
            return 1
    gaps = np.diff(positions)
    stride = round(gaps[0])
    if not (stride and np.allclose(gaps, stride, rtol=0.0, atol=0.01)):
        raise ValueError(f"the levels of {factor.name or 'the series'} are not spaced and ordered as in the fit.")
    return abs(int(stride))


def _at_longer_steps(factor: Stationary, source: Stationary, theta: Array, stride: int) -> Array:
    count = min(factor.size, len(factor.parameters) + 10)
    wanted = source.autocorrelations(theta, max(stride * count, source.size))[::stride][:count]
    values = factor.approximate(linalg.toeplitz(wanted))
    if not np.allclose(factor.autocorrelations(values, count), wanted, rtol=0.0, atol=1e-7):
        raise ValueError(f"the levels of {factor.name or 'the series'} are {stride} of the fit's steps apart.")
    return values
