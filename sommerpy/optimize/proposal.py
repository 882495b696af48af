"""The average-information step: a quadratic model of the likelihood at one point, maximised within trust caps.

The model's matrix is the average information, plus what that lacks:

- the curvature of coordinates in which Σ is quadratic, without which it is flat where a loading vanishes;
- far from the maximum, a rescaling towards the expected information, since AI alone only doubles a variance that is
  too small and overshoots one that is too large;
- near it, secant corrections, since in small samples AI differs from the observed information;
- a penalty along directions that change no Σ.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg

from sommerpy.base.arrays import Array
from sommerpy.optimize.likelihood import Point
from sommerpy.optimize.quadratic import MatrixBound, best_step
from sommerpy.optimize.space import Space

FAR = 2.0  # a predicted gain in log-likelihood above which the quadratic model is not trusted to the boundary
SHRINK = 0.1  # from afar, a variance keeps at least this share of its distance to the boundary
GROW = 10.0
LEAST_CONDITION = np.finfo(float).eps ** 0.5
Secant = tuple[Array, Array]  # a step in φ, and the fall of the score over it


@dataclass(frozen=True, eq=False)
class QuadraticModel:
    """ℓ(φ + d) ≈ ℓ + g'd − ½ d'Hd."""

    space: Space
    point: Point
    secants: Sequence[Secant] = ()
    observed: Array | None = None  # the observed information at a recent point, to stand in for the average

    @cached_property
    def phi(self) -> Array:
        return self.space.phi(self.point.theta)

    @cached_property
    def g(self) -> Array:
        return self.space.T.T @ self.point.score

    @cached_property
    def information(self) -> Array:
        return self.space.reduce(self.point.information)

    @cached_property
    def sizes(self) -> Array:
        return np.maximum(self.space.units, np.abs(self.phi))

    @cached_property
    def H(self) -> Array:
        H = self.information + self._curvature() if self.observed is None else self.observed
        H = H + np.diag(1e-13 * H.diagonal() + 1e-9 / self.sizes**2)
        for step, fall in self.secants:
            H = _secant_update(H, step, fall)
        return H

    def _curvature(self) -> Array:
        theta, score, sizes = self.point.theta, self.point.score, self.space.sizes
        total = np.zeros((len(theta), len(theta)))
        for _, factor, at in self.space.problem.factors():
            curvature = factor.curvature(theta[at], score[at])
            if curvature.any():
                values, vectors = linalg.eigh(curvature * sizes[at] * sizes[at, None])
                vectors = vectors / sizes[at, None]
                total[np.ix_(at, at)] = vectors * np.maximum(values, 0) @ vectors.T
        return self.space.reduce(total)

    @cached_property
    def full_step(self) -> Array:
        """The model's maximum over the whole feasible set."""
        return constrained_step(self.space, self.phi, self.g, self.H, *self.space.bounds)

    @cached_property
    def predicted_gain(self) -> float:
        """What the full step should gain. A loss shows that rounding has spoilt it, and certifies nothing."""
        return abs(float(self.g @ self.full_step - self.full_step @ self.H @ self.full_step / 2))

    @property
    def certificate(self) -> float:
        """The projected score in standard errors: zero exactly at a maximum, on the boundary too."""
        return float(np.sqrt(2 * self.predicted_gain))

    def step(self, ridge: float = 0.0) -> Array:
        """The model's maximum within the caps. A ridge, relative to the caps, turns it towards the score."""
        self.point.likelihood.work["aiSolves"] += 1
        far = self.predicted_gain > FAR
        lower, upper = self._caps(far)
        target = self.phi + self.full_step
        if not far and not ridge and ((lower <= target) & (target <= upper)).all():
            return self.full_step
        H = self.H / self._overstatement() if far and self.observed is None else self.H
        H = H + ridge * np.diag(H.diagonal() + 1 / self.sizes**2)
        return constrained_step(self.space, self.phi, self.g, H, lower, upper, SHRINK if far else 0.0)

    def _overstatement(self) -> Array:
        """For a variance, AI exceeds the expected information by about the ratio r'V_j r / tr(P V_j)."""
        observed, expected = (self.space.T.T @ part for part in (self.point.quadratic_forms, self.point.traces))
        is_variance = np.array([p.degree == 1 for p in self.space.parameters]) & ~self.space.in_cone & (expected > 0)
        ratio = np.clip(np.divide(observed, expected, out=np.ones(len(expected)), where=is_variance), 0.05, 20)
        return np.sqrt(np.outer(ratio, ratio))

    def _caps(self, far: bool) -> tuple[Array, Array]:
        caps = np.empty((len(self.phi), 2))
        for k, (p, x, size, low, high) in enumerate(
            zip(self.space.parameters, self.phi, self.sizes, *self.space.bounds)
        ):
            if p.degree > 0 and low >= 0:
                caps[k] = low + far * SHRINK**p.degree * (x - low), GROW**p.degree * size
            elif p.kind == "exp":
                caps[k] = x * np.exp(-p.cap), x * np.exp(p.cap)
            elif np.isfinite(high - low):
                # A step of `cap` in atanh leaves this share of the way to a bound; the last stretch is taken whole.
                left = np.exp(-2 * p.cap) * np.array([x - low, high - x])
                left[left < 1e-4 * (high - low)] = 0.0
                caps[k] = low + left[0], high - left[1]
            else:
                reach = (GROW if self.space.in_cone[k] else p.cap) * size
                caps[k] = x - reach, x + reach
        return np.maximum(caps[:, 0], self.space.bounds[0]), np.minimum(caps[:, 1], self.space.bounds[1])

    def trust(self, step: Array) -> float:
        """The length of a step, in standard errors, as a share of the full one's."""
        full = self.full_step @ self.H @ self.full_step
        return float(min(np.sqrt(step @ self.H @ step / full), 1.0)) if full > 0 else 1.0

    @cached_property
    def is_reliable(self) -> bool:
        """Whether the step points uphill, from a well-conditioned system in the coordinates that it moves."""
        if not self.g @ self.full_step > 0:
            return False
        moving = self.full_step != 0
        values = np.linalg.eigvalsh(_scaled(self.space, self.phi, self.H)[1][np.ix_(moving, moving)])
        return bool(values[0] > LEAST_CONDITION * values[-1])


def _scaled(space: Space, phi: Array, H: Array) -> tuple[Array, Array]:
    """Scales that give H a unit diagonal, and H so scaled with its symmetries penalised."""
    scales = 1 / np.sqrt(np.abs(H.diagonal()) + 1e-100)
    flat = space.symmetries(space.theta(phi)) / scales[:, None]
    flat = linalg.orth(flat / np.maximum(np.linalg.norm(flat, axis=0), 1e-300)) if flat.size else flat
    return scales, H * scales * scales[:, None] + flat @ flat.T


def constrained_step(
    space: Space, phi: Array, g: Array, H: Array, lower: Array, upper: Array, shrink: float = 0.0
) -> Array:
    """The d that maximises g'd − ½ d'Hd with φ + d in a box and the cones, which keep `shrink` of their slack."""
    if not len(phi):
        return np.zeros(0)
    scales, H = _scaled(space, phi, H)
    H[np.diag_indices(len(H))] += max(1e-12 - 2 * np.linalg.eigvalsh(H)[0], 0.0)  # against rounding
    cones = [
        MatrixBound(
            cone.positions,
            (1 - shrink) * cone.slack(phi),
            cone.basis * scales[cone.positions, None, None],
            0.05 * (cone.centre - phi[cone.positions]) / scales[cone.positions],
        )
        for cone in space.cones
    ]
    low, high = (lower - phi) / scales, (upper - phi) / scales
    x = best_step(H, g * scales, low, high, cones)
    return np.where(x == low, lower - phi, np.where(x == high, upper - phi, x * scales))


def _secant_update(H: Array, step: Array, fall: Array) -> Array:
    """BFGS, with Powell's damping so that H stays positive definite."""
    predicted = H @ step
    expected, seen = step @ predicted, step @ fall
    if expected < 1e-12:
        return H  # the fall is rounding error
    if seen < 0.1 * expected:
        fall = predicted + (fall - predicted) * 0.9 * expected / (expected - seen)
    return H - np.outer(predicted, predicted) / expected + np.outer(fall, fall) / (step @ fall)
