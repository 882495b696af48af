"""Correlations that fall with the distance between locations (`maternm`, `metricm`).

K is a kernel of d / range. Product anisotropy multiplies one kernel for each axis. Geometric anisotropy measures

    d² = u² + (v / ratio)²,    u = Δx cos α + Δy sin α,    v = −Δx sin α + Δy cos α.

The kernel is evaluated once for each distinct separation, of which a grid has few.
"""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import linalg

from sommerpy.base.arrays import Array, Matrix
from sommerpy.base.checks import choice
from sommerpy.base.labels import label_text
from sommerpy.base.matrices import numbers, square, symmetric
from sommerpy.base.messages import ModelWarning
from sommerpy.covariance.arguments import (
    Flags,
    Values,
    require_dense,
    require_enough_levels,
    scalar,
    vector,
    with_fixed,
)
from sommerpy.covariance.factor import Factor, Kind, Parameter, Reach, Reported
from sommerpy.covariance.kernels import KERNELS, matern
from sommerpy.covariance.roots import require_semidefinite
from sommerpy.covariance.shape import DenseShape, Shape

MOST_DIMENSIONS = {"spherical": 3, "circular": 2}  # beyond them the kernel is not positive definite


@dataclass(frozen=True, eq=False)
class Distance(Factor):
    """The parameters are a range or ρ (two for a product), then ν, the angle and the ratio where present.

    Attributes
    ----------
    points
        The coordinates of the levels.
    separations, index
        The distinct separations, as rows of (distance) or (Δx, Δy), and the row for each pair of levels.
    metric
        None if the distances are the user's. They then say nothing of new points, and K may be indefinite.
    """

    model: str
    anisotropy: str
    points: Array
    separations: Array
    index: Array
    metric: str | None

    def at(self, theta: Array) -> Shape:
        K, derivatives = self._correlations(theta, self.separations)
        shape = DenseShape(K[self.index], np.take(derivatives, self.index, axis=1))
        if self.metric is None:
            require_semidefinite(shape.K)
        return shape

    def places(self, new: pd.Index) -> Array:
        """The label of a new point is the tuple of its coordinates."""
        if self.metric is None:
            return super().places(new)
        points = np.vstack([self.points, new.tolist()])
        return np.where(np.isnan(points).any(axis=1, keepdims=True), np.nan, points)

    def between(self, theta: Array, a: Array, b: Array) -> Array:
        if self.metric is None:
            return super().between(theta, a, b)
        separations, index = _separations(a, b, _distances(a, b, self.metric), self.anisotropy)
        K, _ = self._correlations(theta, separations)
        return np.asarray(K[index])

    def _correlations(self, theta: Array, separations: Array) -> tuple[Array, list[Array]]:
        """One for each separation, and their derivatives."""
        if self.anisotropy == "product":
            return self._product(theta, *separations.T)
        if self.anisotropy == "geometric":
            return self._geometric(theta, *separations.T)
        return self._kernel(separations[:, 0], theta)

    @property
    def _in_rho(self) -> bool:
        return self.parameters[0].name.startswith("rho")

    def _range(self, first: float) -> tuple[float, float]:
        """The range, and the derivative of its logarithm, from a first parameter that may be ρ."""
        if self._in_rho:
            return -1 / np.log(first), -1 / (first * np.log(first))
        return first, 1 / first

    def _kernel(self, d: Array, theta: Array) -> tuple[Array, list[Array]]:
        reach, d_log_reach = self._range(theta[0])
        h = d / reach
        if self.model != "matern":
            K, slope = KERNELS[self.model](h)
            return K, [-slope * d_log_reach]
        nu = theta[1]
        K, slope = matern(h, nu)
        step = 1e-4 * nu
        above, _ = matern(h, nu + step)
        below, _ = matern(h, nu - step)
        return K, [-slope * d_log_reach, (above - below) / (2 * step)]

    def _product(self, theta: Array, dx: Array, dy: Array) -> tuple[Array, list[Array]]:
        Kx, (dKx,) = self._kernel(np.abs(dx), theta[:1])
        Ky, (dKy,) = self._kernel(np.abs(dy), theta[1:])
        return Kx * Ky, [dKx * Ky, Kx * dKy]

    def _geometric(self, theta: Array, dx: Array, dy: Array) -> tuple[Array, list[Array]]:
        angle, ratio = theta[-2:]
        u = dx * np.cos(angle) + dy * np.sin(angle)
        v = dy * np.cos(angle) - dx * np.sin(angle)
        squares = u**2 + (v / ratio) ** 2
        K, derivatives = self._kernel(np.sqrt(squares), theta)
        _, d_log_reach = self._range(theta[0])
        slope = -derivatives[0] / d_log_reach / np.where(squares > 0, squares, 1.0)  # 2 ∂K/∂d²
        by_angle = slope * u * v * (1 - ratio**-2)
        by_ratio = -slope * v**2 / ratio**3
        return K, [*derivatives, by_angle, by_ratio]

    def can_release(self, held: Array) -> bool:
        return all(_released(p) is p for p, is_held in zip(self.parameters, held) if is_held)

    def released(self) -> Factor:
        return replace(self, parameters=tuple(map(_released, self.parameters)))

    def natural(self, theta: Array) -> list[Reported]:
        rows = []
        for name, value, _ in super().natural(theta):
            if self.model == "power" and name.startswith("range"):
                rows.append(Reported(name.replace("range", "rho"), np.exp(-1 / value)))
            elif name == "angle":
                rows.append(Reported(name, value % np.pi))
            else:
                rows.append(Reported(name, value))
        return rows

    def from_natural(self, values: Array) -> Array:
        theta = values.copy()
        if self.model == "power":
            is_range = [p.name.startswith("range") for p in self.parameters]
            theta[is_range] = -1 / np.log(np.maximum(values[is_range], np.finfo(float).tiny))
        return theta


def _released(p: Parameter) -> Parameter:
    """A range scales with the coordinates, where ρ does not; and an angle should turn past 0 and π."""
    if p.name.startswith("rho"):
        start, lower, upper = (-1 / np.log([p.start, p.lower, p.upper])).tolist()
        name = p.name.replace("rho", "range")
        reach = p.reach and Reach(*-1 / np.log(p.reach))
        return replace(p, name=name, kind="exp", start=start, lower=lower, upper=upper, reach=reach)
    if p.name == "angle":
        return replace(p, kind="identity", lower=-np.inf, upper=np.inf, cap=0.3)
    return p


def _distances(a: Array, b: Array, metric: str) -> Array:
    power = 1 if metric == "manhattan" else 2
    by_axis = (np.abs(np.subtract.outer(x, y)) ** power for x, y in zip(a.T, b.T))
    return np.asarray(sum(by_axis) ** (1 / power))


def _given_distances(distance: Matrix, levels: pd.Index) -> Array:
    matrix = symmetric("distance", square("distance", distance, levels))
    if matrix.min() < 0 or matrix.diagonal().any() or not matrix.any():
        raise ValueError("distance must have a zero diagonal, no negative entry, and some that are positive.")
    return matrix


def _separations(a: Array, b: Array, distances: Array, anisotropy: str) -> tuple[Array, Array]:
    if anisotropy == "none":
        distinct, index = np.unique(distances, return_inverse=True)
        return distinct[:, None], index.reshape(distances.shape)
    lags = np.subtract.outer(a @ [1, 1j], b @ [1, 1j])
    distinct, index = np.unique(np.maximum(lags, -lags), return_inverse=True)  # a lag and its opposite are one
    return np.column_stack([distinct.real, distinct.imag]), index.reshape(distances.shape)


def _ranges(model: str, start: Values, distances: Array, separations: Array, anisotropy: str) -> list[Parameter]:
    """Bounded where neighbours are independent to rounding, and where the whole region is one."""
    argument = "rho" if model == "power" else "range"
    names = [f"{argument}_x", f"{argument}_y"] if anisotropy == "product" else [argument]
    lengths = np.abs(separations) if anisotropy == "product" else distances
    shortest = lengths[lengths > 0].min() / 50
    longest = 1e4 * distances.max()
    typical = np.median(distances[distances > 0])
    to_nearest = np.where(distances > 0, distances, np.inf).min(axis=1)
    reach = Reach(short=0.7 * np.median(to_nearest), long=2 * typical)
    kind: Kind
    if model != "power":
        kind = "exp"
        lower, upper = shortest, longest
        starts = vector(argument, start, typical, names, lower=0.0)
    elif 1 / 200 < typical < 1e10:
        kind = "bounded_logit"
        lower = max(np.exp(-1 / shortest), 1e-100)
        upper = min(np.exp(-1 / longest), 1 - 1e-14)
        reach = Reach(*np.clip(np.exp(-1 / np.array(reach)), lower, upper))
        starts = vector(argument, start, np.exp(-1 / typical), names, lower=0.0, upper=1.0)
    else:
        raise ValueError(f"rho is the correlation at distance 1, but the median is {typical:.3g}. Use 'exponential'.")
    return [
        Parameter(name, kind, value, min(lower, value), max(upper, value), given=start is not None, reach=reach)
        for name, value in zip(names, starts.tolist())
    ]


def _orientation(anisotropy: str, angle: Values, ratio: Values, options: list[str]) -> list[Parameter]:
    if choice("anisotropy", anisotropy, options) != "geometric":
        if angle is not None or ratio is not None:
            raise ValueError('angle and ratio belong to anisotropy="geometric". Add that, or drop them.')
        return []
    first_angle = scalar("angle", angle, np.pi / 2)
    first_ratio = scalar("ratio", ratio, 1.5, 1e-3, 1e3)
    if not 0 <= first_angle <= np.pi:
        raise ValueError(f"angle is in radians, from 0 to π, but is {first_angle:g}.")
    return [
        Parameter("angle", "bounded_logit", first_angle, 0.0, np.pi, given=angle is not None),
        Parameter("ratio", "exp", first_ratio, 1e-3, 1e3, given=ratio is not None),
    ]


def _is_nearly_singular(K: Array) -> bool:
    eigenvalues = linalg.eigvalsh(K)
    return eigenvalues[0] < 1e-10 * eigenvalues[-1]


def _build(
    points: Array,
    model: str,
    start: Values,
    others: list[Parameter],
    anisotropy: str,
    metric: str,
    distance: Matrix | None,
    fixed: Flags,
) -> Distance:
    points = numbers("the coordinates", points).reshape(len(points), -1)
    levels = pd.Index([":".join(map(label_text, point)) for point in points.tolist()])
    require_enough_levels(levels, 2)
    require_dense(len(levels), 2 + len(others))
    if points.shape[1] > MOST_DIMENSIONS.get(model, np.inf):
        raise ValueError(f"the {model} model is valid in up to {MOST_DIMENSIONS[model]} dimensions. Use 'exponential'.")
    if distance is not None and (anisotropy != "none" or metric != "euclidean"):
        raise ValueError("distance replaces the coordinates, so it takes no anisotropy and no metric. Keep one.")
    if anisotropy != "none" and (points.shape[1] != 2 or not np.ptp(points, axis=0).all()):
        raise ValueError(f"anisotropy={anisotropy!r} needs exactly two coordinates, both of which vary.")
    distances = _distances(points, points, metric) if distance is None else _given_distances(distance, levels)
    separations, index = _separations(points, points, distances, anisotropy)
    ranges = _ranges(model, start, distances, separations, anisotropy)
    parameters = with_fixed(ranges + others, fixed)
    own_metric = metric if distance is None else None
    factor = Distance(levels, parameters, model, anisotropy, points, separations, index, own_metric)
    try:
        K = factor.at(factor.start).matrix()
    except linalg.LinAlgError:
        raise ValueError("these distances give no valid covariance at the start. Try a shorter range.") from None
    if model == "gaussian" and _is_nearly_singular(K):
        message = "The Gaussian correlation is nearly singular at its start. Give a shorter range, or use maternm."
        warnings.warn(message, ModelWarning, stacklevel=3)
    return factor


def maternm(
    points: Array,
    *,
    range: Values = None,
    nu: Values = None,
    fixed: Flags = None,
    distance: Matrix | None = None,
    anisotropy: str = "none",
    angle: Values = None,
    ratio: Values = None,
) -> Factor:
    """The Matérn correlation. It starts at the median distance, and at ν = 0.5, where it is exp(−d / range)."""
    start = scalar("nu", nu, 0.5, 0.01, 30.0)
    others = [Parameter("nu", "exp", start, 0.01, 30.0, given=nu is not None, cap=0.75)]
    others += _orientation(anisotropy, angle, ratio, ["none", "geometric"])
    return _build(points, "matern", range, others, anisotropy, "euclidean", distance, fixed)


def metricm(
    points: Array,
    *,
    model: str = "exponential",
    range: Values = None,
    rho: Values = None,
    anisotropy: str = "none",
    angle: Values = None,
    ratio: Values = None,
    metric: str = "euclidean",
    distance: Matrix | None = None,
    fixed: Flags = None,
) -> Factor:
    """An exponential, power, Gaussian, spherical or circular correlation."""
    model = choice("model", model, list(KERNELS))
    metric = choice("metric", metric, ["euclidean", "manhattan"])
    others = _orientation(anisotropy, angle, ratio, ["none", "geometric", "product"])
    if model == "power" and range is not None:
        raise ValueError("the power model takes rho, not range.")
    if model != "power" and rho is not None:
        raise ValueError(f"the {model} model takes range, not rho.")
    if metric == "manhattan" and (anisotropy != "none" or model not in ("exponential", "power")):
        raise ValueError('metric="manhattan" is valid only in the exponential and power models, without anisotropy.')
    if anisotropy == "product" and model in MOST_DIMENSIONS:
        raise ValueError('anisotropy="product" is for the exponential, power and gaussian models. Use "geometric".')
    start = rho if model == "power" else range
    return _build(points, model, start, others, anisotropy, metric, distance, fixed)
