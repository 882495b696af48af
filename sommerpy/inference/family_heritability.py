"""The heritability of a trait that is not a plain measurement.

A record's random effects have the variance v, of which the term gives a. Bars are means over the records.

    link       ā / (v̄ + the residual)
    observed   Ψ² ā / mean Var(y),        Ψ = mean(a ∂E y / ∂η) / ā

A liability's residual is that of its link. Under the log link it is log(1 + Var(y | λ) / λ²) at the mean λ of all the
records: the lognormal form of Nakagawa, Johnson and Schielzeth (2017). The observed scale is that of de Villemereuil et
al. (2016), with each record's moments taken about its own fixed prediction, so that fixed effects are no variance.

Each mean is a vector: its value, and then its gradient in θ, in ψ and in each record's η.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array
from sommerpy.covariance.shape import TINY
from sommerpy.glmm.families.links import Log
from sommerpy.inference.record_variance import RecordVariance
from sommerpy.inference.response.curve import Curve, Inputs
from sommerpy.inference.response.family import FittedFamily
from sommerpy.inference.response.priors import PriorRows, total

STEP = 1e-4  # of each of two nested differences
WAYS_ROUND = 'Use method="cullis", or write a ratio of your own in vpredict.'


@dataclass(frozen=True, eq=False)
class TraitRecords:
    """Some records of one trait."""

    family: FittedFamily
    variance: RecordVariance
    trait: int
    records: Array

    def heritability(self, own: PriorRows, scale: str) -> tuple[float, float]:
        """With its standard error. `own` is the variance that the term gives each record."""
        self._require(scale)
        additive = self._mean_of([own], self._weights)
        if scale == "link":
            part = additive
            whole = self._mean_of(self._random, self._weights) + self._residual()
        else:
            part, whole = self._observed(own, additive)
        ratio = part[0] / whole[0]
        return ratio, self._error((part[1:] - ratio * whole[1:]) / whole[0])

    def liability_variance(self) -> float:
        """The residual on the link, at a dispersion of one. Other families' depends on the records' mean."""
        self._require("link")
        if not self._is_in_trials:
            raise ValueError(
                "Under this link the residual variance depends on the mean, so at gives no heritability. Leave it "
                "out, or ask for covariance(term, at=...)."
            )
        return float(self.curve.part.liability_variance)

    @property
    def curve(self) -> Curve:
        return self.family.curves[self.trait]

    @property
    def _is_in_trials(self) -> bool:
        return self.curve.top == 1

    def _require(self, scale: str) -> None:
        curve = self.curve
        design = self.family.design
        if design.weight_root is not None and design.weights is None:
            raise ValueError(f"W links the records, so one alone has no variance. {WAYS_ROUND}")
        is_dispersed = not np.allclose(self._inputs.dispersion, 1.0)
        if self._is_in_trials and is_dispersed and not curve.has_liability:
            raise ValueError(
                "A dispersion belongs to a whole record of a binomial, and says nothing of one trial or its liability. "
                f"Model the extra variance with a random units term. {WAYS_ROUND}"
            )
        if not curve.covers_line:
            raise ValueError(
                f"The {curve.part.link_name} link has no residual variance, and gives some random effects no mean. "
                f"Fit with the log link, or the logit for proportions. {WAYS_ROUND}"
            )
        if scale == "link" and np.isnan(curve.part.liability_variance) and not isinstance(curve.link, Log):
            raise ValueError(f'The {curve.part.link_name} link has no residual variance. Ask for scale="observed".')

    @cached_property
    def _weights(self) -> Array:
        """Each trial counts as a record."""
        counts = self.family.records.prior[self.records] if self._is_in_trials else np.ones(len(self.records))
        return np.asarray(counts / counts.sum())

    @cached_property
    def _shares(self) -> Array:
        """Of the variance at a weight of one, that each record has."""
        return np.ones(len(self.records)) if self._is_in_trials else 1 / self.family.records.prior[self.records]

    @cached_property
    def _random(self) -> list[PriorRows]:
        return [self.variance.by_record(position, self.records) for position in self.variance.random]

    @cached_property
    def _dispersion(self) -> list[PriorRows]:
        return [section.take(self.records) for section in self.family.residual]

    @cached_property
    def _inputs(self) -> Inputs:
        theta = self.family.estimate.theta
        count = len(self.records)
        eta = self.variance.fixed_predictions[self.records]
        return Inputs(eta, total(self._random, theta, count), total(self._dispersion, theta, count), self.curve.own)

    def _mean_of(self, priors: Sequence[PriorRows], weights: Array) -> Array:
        theta = self.family.estimate.theta
        gradient = sum((prior.gradient(theta, weights) for prior in priors), np.zeros(len(theta)))
        value = weights @ total(priors, theta, len(weights))
        return np.concatenate([[value], gradient, np.zeros(len(self.curve.own) + len(weights))])

    def _mean(self, values: Array, slopes: Inputs, column: int, weights: Array) -> Array:
        """Of one column of a quantity."""
        eta, variance, dispersion, own = (slope[..., column] for slope in slopes)
        mean = self._mean_of(self._random, weights * variance) + self._mean_of(self._dispersion, weights * dispersion)
        mean[0] = weights @ values[:, column]
        mean[-len(own) - len(eta) :] = np.append(own @ weights, eta * weights)
        return mean

    def _residual(self) -> Array:
        """On the scale of the link."""
        curve = self.curve
        dispersion = self._mean_of(self._dispersion, self._weights * self._shares)
        if self._is_in_trials:
            return curve.part.liability_variance * dispersion

        def lognormal(at: Inputs) -> Array:
            mean, _, variance = curve.moments(at).T
            return np.log1p(variance / mean**2)[:, None]

        mean = self._mean(curve.mean(self._inputs), curve.slopes(curve.mean, self._inputs), 0, self._weights)
        at = Inputs(np.log(mean[:1]), np.zeros(1), dispersion[:1], curve.own)
        slopes = curve.slopes(lognormal, at)
        residual = slopes.eta.item() * mean / mean[0] + slopes.dispersion.item() * dispersion
        residual[0] = lognormal(at).item()
        residual[1 + len(self.family.estimate.theta) :][: len(curve.own)] += slopes.own.ravel()
        return np.asarray(residual)

    def _observed(self, own: PriorRows, additive: Array) -> tuple[Array, Array]:
        """Ψ² ā, and the variance of a record."""
        curve = self.curve

        def moments(at: Inputs) -> Array:
            mean, square, given_eta = curve.moments(at).T
            slope = curve.slope_in_eta(curve.mean, at, STEP)[:, 0]
            return np.column_stack([slope, square - mean**2 + (self._shares - 1) * given_eta])

        values = moments(self._inputs)
        slopes = curve.slopes(moments, self._inputs, STEP)
        weights = self._weights * np.maximum(own.at(self.family.estimate.theta), TINY)
        covariance = self._mean(values, slopes, 0, weights)  # of a record with the term's effect: Ψā
        covariance[1:] += self._mean_of([own], self._weights * values[:, 0])[1:]
        slope = covariance[0] / weights.sum()
        part = 2 * slope * covariance - slope**2 * additive
        part[0] = slope**2 * additive[0]
        return part, self._mean(values, slopes, 1, self._weights)

    def _error(self, gradient: Array) -> float:
        """θ has its own rules at the boundary. ψ and η add to that, and move with θ along the shifts."""
        family = self.family
        estimate = family.estimate
        of_theta, of_own, of_eta = np.split(gradient, np.cumsum([len(estimate.theta), len(self.curve.own)]))
        weights = sparse.csr_array((of_eta, self.records, [0, len(of_eta)]), (1, len(family.design.index)))
        mean = self.variance.fixed_combination(weights)
        by_theta = of_theta @ family.shifts.theta
        by_own = of_own @ family.own_shifts[self.trait]
        by_eta = family.following(mean)[0]
        variance = estimate.uncertainty.errors(of_theta[None])[0] ** 2 + mean.variances()[0] + by_own @ by_own
        variance += 2 * (by_theta @ by_own + by_theta @ by_eta + by_own @ by_eta)
        return float(np.sqrt(np.maximum(variance, 0.0)))
