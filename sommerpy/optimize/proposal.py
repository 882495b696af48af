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
from typing import NamedTuple

import numpy as np
from scipy import linalg

from sommerpy.base.arrays import Array
from sommerpy.linalg.cholesky import DenseCholesky
from sommerpy.linalg.products import product
from sommerpy.optimize.likelihood import Point
from sommerpy.optimize.quadratic import MatrixBound, best_step
from sommerpy.optimize.space import Box, Space

SHRINK = 0.1  # from afar, a variance keeps at least this share of its distance to the boundary
GROW = 10.0
LEAST_CONDITION = np.finfo(float).eps ** 0.5


def far_gain(space: Space) -> float:
    """A predicted gain above which the quadratic model is not trusted to the boundary."""
    return max(2.0, len(space) / 10)


class Secant(NamedTuple):
    step: Array  # in φ
    fall: Array  # of the score over it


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

    @property
    def relative_information(self) -> Array:
        """What the data say about each coordinate, at its own size. It vanishes where the coordinate has no effect."""
        return self.information.diagonal() * self.sizes**2

    @cached_property
    def H(self) -> Array:
        H = self.observed
        if H is None:
            H = self.information + self._curvature()
        H = H + np.diag(1e-13 * H.diagonal() + 1e-9 / self.sizes**2)
        return _with_secants(H, self.secants)

    def _curvature(self) -> Array:
        """The positive part of each factor's own curvature, judged in the typical sizes of its parameters."""
        theta = self.point.theta
        score = self.point.score
        total = np.zeros((len(theta), len(theta)))
        for _, factor, at in self.space.problem.factors():
            curvature = factor.curvature(theta[at], score[at])
            if curvature.any():
                bends = curvature.any(axis=0)
                at = at[bends]
                sizes = self.space.sizes[at]
                values, vectors = linalg.eigh(curvature[np.ix_(bends, bends)] * sizes * sizes[:, None])
                vectors = vectors / sizes[:, None]
                total[np.ix_(at, at)] = vectors * np.maximum(values, 0) @ vectors.T
        return self.space.reduce(total)

    @cached_property
    def full_step(self) -> Array:
        """The model's maximum over the whole feasible set."""
        return constrained_step(self.space, self.phi, self.g, self.H, self.space.bounds)

    @cached_property
    def predicted_gain(self) -> float:
        """What the full step should gain. A loss shows that rounding has spoilt it, and certifies nothing."""
        return abs(self.gain(self.full_step))

    @property
    def certificate(self) -> float:
        """The projected score in standard errors: zero exactly at a maximum, on the boundary too."""
        return float(np.sqrt(2 * self.predicted_gain))

    def step(self, ridge: float = 0.0) -> Array:
        """The model's maximum within the caps. A ridge, relative to the caps, turns it towards the score."""
        self.point.likelihood.work["aiSolves"] += 1
        far = self.is_far
        caps = self.caps
        target = self.phi + self.full_step
        within_caps = ((caps.lower <= target) & (target <= caps.upper)).all()
        if within_caps and not far and not ridge:
            return self.full_step
        H = self.H
        if far and self.observed is None and not self.secants:
            H = H / self._overstatement()
        shrink = SHRINK if far else 0.0
        return constrained_step(self.space, self.phi, self.g, self.damped(H, ridge), caps, shrink)

    def damped(self, H: Array, ridge: float) -> Array:
        return H + ridge * np.diag(H.diagonal() + 1 / self.sizes**2) if ridge else H

    def gain(self, step: Array) -> float:
        return float(self.g @ step - step @ self.H @ step / 2)

    @property
    def is_far(self) -> bool:
        return self.predicted_gain > far_gain(self.space)

    @property
    def expected_curvatures(self) -> Array:
        """About the expected information of each variance, and one for other coordinates."""
        curvatures = self.information.diagonal() / self._overstatement().diagonal()
        return np.where((self.space.degrees == 1) & (curvatures > 0), curvatures, 1.0)

    def _overstatement(self) -> Array:
        """For a variance, AI exceeds the expected information by about the ratio r'V_j r / tr(P V_j)."""
        space = self.space
        observed = space.T.T @ self.point.quadratic_forms
        expected = space.T.T @ self.point.traces
        is_variance = (space.degrees == 1) & (expected > 0)
        ratio = np.divide(observed, expected, out=np.ones(len(space)), where=is_variance)
        ratio = np.clip(ratio, 0.05, 20)
        for cone in space.cones:
            # A covariance takes the mean of the ratios of its two variances.
            joins = np.asarray(cone.basis.any(axis=2))  # entries × levels
            is_diagonal = joins.sum(axis=1) == 1
            by_level = np.ones(joins.shape[1])
            by_level[joins[is_diagonal].argmax(axis=1)] = ratio[cone.positions[is_diagonal]]
            ratio[cone.positions] = joins @ by_level / joins.sum(axis=1)
        return np.sqrt(np.outer(ratio, ratio))

    @cached_property
    def caps(self) -> Box:
        far = self.is_far
        caps = np.empty((len(self.phi), 2))
        for k in range(len(caps)):
            caps[k] = self._reach(k, far)
        bounds = self.space.bounds
        return Box(
            lower=np.maximum(caps[:, 0], bounds.lower),
            upper=np.minimum(caps[:, 1], bounds.upper),
        )

    def _reach(self, k: int, far: bool) -> tuple[float, float]:
        """The least and the greatest value to which one step may take a coordinate."""
        p = self.space.parameters[k]
        x = self.phi[k]
        size = self.sizes[k]
        low = self.space.bounds.lower[k]
        high = self.space.bounds.upper[k]
        if p.degree > 0 and low >= 0:
            kept = SHRINK**p.degree if far else 0.0
            return low + kept * (x - low), GROW**p.degree * size
        if p.kind == "exp":
            return x * np.exp(-p.cap), x * np.exp(p.cap)
        if np.isfinite(high - low):
            # A step of `cap` in atanh leaves this share of the way to a bound; the last stretch is taken whole.
            gaps = np.exp(-2 * p.cap) * np.array([x - low, high - x])
            gaps[gaps < 1e-4 * (high - low)] = 0.0
            return low + gaps[0], high - gaps[1]
        cap = GROW if self.space.in_cone[k] else p.cap
        return x - cap * size, x + cap * size

    def trust(self, step: Array) -> float:
        """The length of a step, in standard errors, as a share of the full one's."""
        taken = step @ self.H @ step
        full = self.full_step @ self.H @ self.full_step
        return float(min(np.sqrt(taken / full), 1.0)) if full > 0 else 1.0

    @cached_property
    def is_reliable(self) -> bool:
        """Whether the step points uphill, from a well-conditioned system in the coordinates that it moves."""
        if not self.g @ self.full_step > 0:
            return False
        moving = self.full_step != 0
        _, H = scaled(self.space, self.phi, self.H)
        H = H[np.ix_(moving, moving)]
        H[np.diag_indices(len(H))] -= LEAST_CONDITION
        try:
            DenseCholesky(H, overwrite=True)
        except np.linalg.LinAlgError:
            return False
        return True


def scaled(space: Space, phi: Array, H: Array) -> tuple[Array, Array]:
    """Scales that give H a unit diagonal, and H so scaled with its symmetries penalised."""
    scales = 1 / np.sqrt(np.abs(H.diagonal()) + 1e-100)
    flat = space.symmetries(space.theta(phi)) / scales[:, None]
    if flat.size:
        lengths = np.maximum(np.linalg.norm(flat, axis=0), 1e-300)
        flat = linalg.orth(flat / lengths)
    H = H * scales
    H *= scales[:, None]
    H[np.diag_indices(len(H))] += 1e-12
    return scales, H + product(flat, flat.T) if flat.size else H


def constrained_step(space: Space, phi: Array, g: Array, H: Array, box: Box, shrink: float = 0.0) -> Array:
    """The d that maximises g'd − ½ d'Hd with φ + d in a box and the cones, which keep `shrink` of their slack."""
    if not len(phi):
        return np.zeros(0)
    scales, H = scaled(space, phi, H)
    cones = [
        MatrixBound(
            positions=cone.positions,
            slack=(1 - shrink) * cone.slack(phi),
            basis=cone.basis * scales[cone.positions, None, None],
            inside=0.05 * (cone.centre - phi[cone.positions]) / scales[cone.positions],
        )
        for cone in space.cones
    ]
    to_lower = box.lower - phi
    to_upper = box.upper - phi
    low = to_lower / scales
    high = to_upper / scales
    try:
        x = best_step(H, g * scales, low, high, cones)
    except np.linalg.LinAlgError:  # from rounding
        H[np.diag_indices(len(H))] += 1e-11 - 2 * min(np.linalg.eigvalsh(H)[0], 0.0)
        x = best_step(H, g * scales, low, high, cones)
    # A step to a bound is taken unscaled, so that rounding does not leave it short.
    return np.select([x == low, x == high], [to_lower, to_upper], x * scales)


def _with_secants(H: Array, secants: Sequence[Secant]) -> Array:
    """BFGS, with Powell's damping so that H stays positive definite. The updates add up to Σ ± vv'."""
    vectors = np.zeros((0, len(H)))
    signs = np.zeros(0)
    for step, fall in secants:
        predicted = H @ step + (signs * (vectors @ step)) @ vectors
        expected = step @ predicted
        seen = step @ fall
        if expected < 1e-12:
            continue  # the fall is rounding error
        if seen < 0.1 * expected:
            fall = predicted + (fall - predicted) * 0.9 * expected / (expected - seen)
        vectors = np.vstack([vectors, predicted / np.sqrt(expected), fall / np.sqrt(step @ fall)])
        signs = np.append(signs, [-1.0, 1.0])
    return H + product(vectors.T * signs, vectors) if len(signs) else H
