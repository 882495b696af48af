"""The sweeps of expectation propagation (Minka 2001), at given covariances.

Each record has a site: a Gaussian pseudo-observation z with the variance d. With r = Pz, the other records predict the
record's η as its cavity, which has

    the mean μ = z − r / P_ii,        the variance v = 1 / P_ii − d.

The family gives Z = ∫ p(y | η) N(η; μ, v) dη, with g = ∂log Z / ∂μ and ν = −∂²log Z / ∂μ². A sweep gives every site
the same two derivatives at once: v + d = 1 / ν and z = μ + g / ν. Anderson's mixing speeds the sweeps up, and keeps
them from swinging.

Correlated residuals change none of this. The cavity then holds what the other residuals tell, and v may be negative.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.covariance.structure import Kronecker
from sommerpy.engines.base import Engine, Evaluation
from sommerpy.glmm.families import Observations, Tilted

VAGUEST = 1e-7  # the least working weight of a site. The cavity of a vaguer one would be lost in rounding
WIDEST = 1e6  # of a cavity over its site. A record that has a fixed effect to itself has none
MEMORY = 6  # the sweeps that are mixed
MOST_SWEEPS = 100


class Sites(NamedTuple):
    """In the rows of the working problem, whose R_ii is the dispersion: d = R_ii / weight."""

    weights: Array
    z: Array

    @property
    def natural(self) -> Array:
        """The coordinates in which sites are mixed. A vague site's z is wild, but not its product with the weight."""
        return np.array([self.weights, self.weights * self.z])

    def towards(self, natural: Array, most: Array) -> Sites:
        """Those sites, but for any whose weight is far from this one's, or above the `most` that it can be."""
        weights, weighted_z = natural
        is_near = (self.weights / 3 < weights) & (weights < np.minimum(3 * self.weights, most))
        weights = np.where(is_near, weights, self.weights)
        return Sites(weights, np.where(is_near, weighted_z / weights, self.z))


class Cavities(NamedTuple):
    """On the scale of η."""

    mean: Array
    variance: Array


@dataclass(frozen=True, eq=False)
class WorkingModel:
    """What the sweeps hold still. A row of the engine's problem is `scale` times η less its `origin`."""

    engine: Engine
    covariances: tuple[Kronecker, ...]
    records: Observations
    scale: Array
    origin: Array

    @cached_property
    def dispersion(self) -> Array:
        return self.engine.problem.residual_variances(self.covariances)

    @cached_property
    def heaviest(self) -> Array:
        """A liability is never known better than exactly."""
        return np.where(self.records.is_liability, 1.0, np.inf)


class Sweep:
    """The working model at some sites, and the sites that it asks for."""

    def __init__(self, model: WorkingModel, sites: Sites) -> None:
        self.model = model
        self.sites = sites
        self.evaluation: Evaluation = model.engine.at(model.covariances, sites.weights)
        r = self.evaluation.project(sites.z[:, None])[:, 0]
        d = model.dispersion / sites.weights
        self.spread = 1 / np.maximum(self.evaluation.record_traces(), 1 / (WIDEST * d))
        self._mean = sites.z - r * self.spread
        self._fitted = sites.z - r * d
        self._variance = self.spread - d
        if self.evaluation.has_independent_residuals:
            self._variance = np.maximum(self._variance, 0.0)
            self.spread = self._variance + d
        self.cavities = Cavities(model.origin + self._mean / model.scale, self._variance / model.scale**2)
        self.tilted: Tilted = model.records.tilted(*self.cavities, model.dispersion)

    @cached_property
    def asked(self) -> Sites:
        model = self.model
        slope = self.tilted.slope / model.scale
        curvature = self.tilted.curvature / model.scale**2
        weights = model.dispersion * curvature / np.maximum(1 - curvature * self._variance, 1e-14)
        weights = np.clip(weights, VAGUEST, model.heaviest)
        return Sites(weights, self._mean + slope * (self._variance + model.dispersion / weights))

    def measured(self, change: Array) -> Array:
        """A change of the natural coordinates, in units whose squares add up to about its effect on the likelihood."""
        by_weight, by_weighted_z = change
        reach = 1 / (1 + self.sites.weights)
        of_mean = (by_weighted_z - self._fitted * by_weight) * np.sqrt(reach / self.model.dispersion / 2)
        return np.concatenate([of_mean, by_weight * reach / 2])

    @cached_property
    def step(self) -> Array:
        return np.asarray(self.asked.natural - self.sites.natural)

    @cached_property
    def error(self) -> float:
        """How far the sites are from a fixed point, in units of the log-likelihood."""
        error = float(np.square(self.measured(self.step)).sum())
        return error if np.isfinite(error) else np.inf

    @property
    def log_ratio(self) -> float:
        """Σ log Z − log N(z; μ, v + d), by which the likelihood of the records exceeds that of the sites."""
        squares = (self.sites.z - self._mean) ** 2 / self.spread
        log_sites = -(np.log(2 * np.pi * self.spread / self.model.scale**2) + squares) / 2
        return float(np.sum(self.tilted.log_mass - log_sites))


def sweeps(model: WorkingModel, sites: Sites) -> Iterator[Sweep]:
    """From these sites on, as long as they are asked for. Raises LinAlgError if that is too long."""
    earlier: deque[tuple[Array, Array]] = deque(maxlen=MEMORY)  # what each sweep asked for, and its step
    best = np.inf
    last = None
    for _ in range(MOST_SWEEPS):
        sweep = Sweep(model, sites)
        if last is not None and not sweep.error < 100 * best:
            earlier.clear()
            weights, weighted_z = (sites.natural + 3 * last.natural) / 4
            sites = Sites(weights, weighted_z / weights)
            best *= 2
            continue
        yield sweep
        best = min(best, sweep.error)
        last = sites
        sites = _mixed(sweep, earlier)
        earlier.append((sweep.asked.natural, sweep.step))
        del sweep
    raise np.linalg.LinAlgError(
        "Expectation propagation does not settle at these covariances. Any that covPar, start or the formulas give "
        "must be on the scale of the link."
    )


def _mixed(sweep: Sweep, earlier: deque[tuple[Array, Array]]) -> Sites:
    """The combination of what the sweeps asked for whose steps add up to the least (Anderson 1965)."""
    if not earlier:
        return sweep.asked
    changes = np.array([sweep.measured(sweep.step - step) for _, step in earlier])
    lengths = np.linalg.norm(changes, axis=1) + 1e-300
    changes /= lengths[:, None]
    shares = np.linalg.lstsq(changes @ changes.T, changes @ sweep.measured(sweep.step), rcond=1e-10)[0] / lengths
    asked = sweep.asked.natural
    mixed = asked + sum(share * (other - asked) for share, (other, _) in zip(shares, earlier))
    return sweep.asked.towards(mixed, sweep.model.heaviest)
