"""Independent levels: K = I (`ism`), diag(1, r_2, …, r_q) (`dsm`, `atm`), or diag(exp(b (x − x₁))) (`varm`)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array, Matrix
from sommerpy.base.labels import Labels, label_text
from sommerpy.base.matrices import square
from sommerpy.covariance.arguments import Flags, Values, require_enough_levels, scalar, vector, with_fixed
from sommerpy.covariance.entries import scatter
from sommerpy.covariance.factor import Factor, Parameter, Reported
from sommerpy.covariance.shape import TINY, DiagonalShape, Shape

STEEPEST = 25.0  # the most by which the logarithm of a variance may change over the range of its covariate


@dataclass(frozen=True, eq=False)
class IdentityFactor(Factor):
    is_exchangeable = True

    def at(self, theta: Array) -> Shape:
        return DiagonalShape(np.ones(self.size), np.zeros((0, self.size)))

    def between(self, theta: Array, a: Array, b: Array) -> Array:
        return np.where(a == b.T, 1.0, 0.0)


@dataclass(frozen=True, eq=False)
class Diagonal(Factor):
    is_linear = True

    def at(self, theta: Array) -> Shape:
        index = np.arange(self.size)
        return DiagonalShape(theta, scatter(np.ones(self.size), index, index, (self.size, self.size)))

    def released(self) -> Factor:
        return replace(self, parameters=as_variances(self.levels, self.parameters))

    def in_variances(self) -> Factor:
        return self.released()

    def natural(self, theta: Array) -> list[Reported]:
        return report_variances(self.levels, theta)

    def values(self, theta: Array, reported: bool) -> Array:
        return theta

    def _nearest(self, K: Array) -> Array:
        return K.diagonal()


@dataclass(frozen=True, eq=False)
class LogLinear(Factor):
    """The levels are values of x, in increasing order. The parameter is the change of log K over `step` units of x."""

    step: float = 1.0

    @property
    def x(self) -> Array:
        return self.levels.to_numpy()

    def variances(self, theta: Array, x: Array) -> Array:
        return np.asarray(np.exp(theta[0] * (x - self.x[0]) / self.step))

    def at(self, theta: Array) -> Shape:
        variances = self.variances(theta, self.x)
        return DiagonalShape(variances, (variances * (self.x - self.x[0]) / self.step)[None])

    def can_release(self, held: Array) -> bool:
        return not held.any()

    def released(self) -> Factor:
        """The change over the whole range does not depend on the unit of x."""
        step = float(np.ptp(self.x))
        (p,) = self.parameters
        change = replace(p, name="log_ratio", start=p.start * step / self.step, lower=-STEEPEST, upper=STEEPEST)
        return replace(self, parameters=(change,), step=step)

    def natural(self, theta: Array) -> list[Reported]:
        return [Reported("slope", theta[0] / self.step)]

    def from_natural(self, values: Array) -> Array:
        return values * self.step

    def _nearest(self, K: Array) -> Array:
        logarithms = np.log(np.maximum(K.diagonal(), TINY))
        offsets = self.x - self.x.mean()
        return self.from_natural(np.array([offsets @ logarithms / (offsets @ offsets)]))

    def places(self, new: pd.Index) -> Array:
        """The label of a new value is a tuple, as that of any point is."""
        return np.append(self.x, new.tolist())[:, None]

    def between(self, theta: Array, a: Array, b: Array) -> Array:
        return np.where(a == b.T, self.variances(theta, a), 0.0)


def report_variances(levels: pd.Index, variances: Array, name: str = "variance") -> list[Reported]:
    return [Reported(f"{name}[{label_text(level)}]", variance, 1) for level, variance in zip(levels, variances)]


def variance_ratios(levels: pd.Index, variances: Array, given: bool, name: str = "variance_ratio") -> list[Parameter]:
    """Each level's variance over the first, which is the reference."""
    names = [f"{name}[{label_text(level)}]" for level in levels]
    return [
        Parameter(names[i], "exp", float(ratio), lower=0.0, units=((i, 1),), given=given, reference=i == 0)
        for i, ratio in enumerate(variances / variances[0])
    ]


def as_variances(levels: pd.Index, ratios: Sequence[Parameter]) -> tuple[Parameter, ...]:
    return tuple(replace(p, name=f"variance[{label_text(level)}]", fixed=False) for p, level in zip(ratios, levels))


def ism(levels: pd.Index) -> Factor:
    """Independent levels with one variance."""
    return IdentityFactor(levels, ())


def dsm(levels: pd.Index, values: Values = None, fixed: Flags = None, theta: Matrix | None = None) -> Factor:
    """Independent levels, each with its own variance.

    >>> dsm(pd.Index(["a", "b"]), values={"b": 6, "a": 2}).start
    array([1., 3.])
    """
    require_enough_levels(levels, 1)
    if theta is not None:
        matrix = square("theta", theta, levels)
        if values is not None:
            raise ValueError("values and theta both give the starting variances. Keep one.")
        if np.count_nonzero(matrix) > np.count_nonzero(matrix.diagonal()):
            raise ValueError("theta must be a diagonal matrix. For covariances between levels, use usm.")
        values = matrix.diagonal()
    argument = "values" if theta is None else "the diagonal of theta"
    variances = vector(argument, values, 1.0, levels, lower=0.0)
    ratios = variance_ratios(levels, variances, given=values is not None)
    return Diagonal(levels, with_fixed(ratios, fixed))


def atm(levels: pd.Index, levs: Labels, values: Values = None, fixed: Flags = None) -> Factor:
    """`dsm` over some of the levels. The design applies `levs`, and passes here only the levels it names."""
    return dsm(levels, values, fixed)


def varm(x: Array, slope: Values = None, fixed: Flags = None) -> Factor:
    """Independent values of a covariate, whose variance is log-linear in it.

    >>> factor = varm(np.array([10.0, 11.0, 13.0]), slope=np.log(2))
    >>> factor.at(factor.start).diagonal()
    array([1., 2., 8.])
    """
    levels = pd.Index(x.ravel())
    require_enough_levels(levels, 2)
    limit = STEEPEST / np.ptp(x)
    start = scalar("slope", slope, 0.0, -limit, limit)
    parameter = Parameter("slope", "identity", start, -limit, limit, given=slope is not None, cap=0.25)
    return LogLinear(levels, with_fixed([parameter], fixed))
