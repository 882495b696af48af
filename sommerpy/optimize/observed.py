"""The observed information, by differencing the score, for fits on which AI has shown itself a poor guide.

AI leaves out the second derivatives of Σ. They are all the curvature there is where a family folds back on itself, as
at a vanishing column of loadings or a moving average of one, and they bend the ridges of spatial models.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.optimize.proposal import QuadraticModel
from sommerpy.optimize.steps import attempt

NUDGE = 1e-5  # in standard errors


class Nudge(NamedTuple):
    step: Array  # in φ
    fall: Array  # of the score over it
    beta: Array  # the change of β̂


def _is_on_bound(model: QuadraticModel) -> Array:
    lower, upper = model.space.bounds
    return np.asarray((model.phi <= lower) | (upper <= model.phi))


def differenced(model: QuadraticModel, within_cones: bool = False) -> Array:
    """The coordinates off their bounds. Those of a cone enter Σ linearly, so a Gaussian fit can leave them to AI."""
    return np.flatnonzero(~_is_on_bound(model) & (within_cones | ~model.space.in_cone))


def nudges(model: QuadraticModel, length: float = NUDGE, within_cones: bool = False) -> Iterator[Nudge]:
    """One along each coordinate, turned inwards if it would leave a cone."""
    space = model.space
    steps = length / np.sqrt(model.H.diagonal() + 1 / model.sizes**2)
    has_room = model.phi + steps < space.bounds.upper
    steps = np.where(has_room, steps, -steps)
    for k in differenced(model, within_cones):
        phi = model.phi.copy()
        phi[k] += steps[k]
        point = attempt(model, space.phi(space.nearest(space.theta(phi))) if space.in_cone[k] else phi)
        if point is not None:
            step = space.phi(point.theta) - model.phi
            yield Nudge(step, fall=model.g - space.T.T @ point.score, beta=point.beta - model.point.beta)


def information_along(model: QuadraticModel, found: Sequence[Nudge]) -> Array:
    """−∂²ℓ along these steps, and AI across them.

    The sign of any negative eigenvalue is turned, so that a step leads away from a saddle.
    """
    H = model.information
    if found:
        scales = np.sqrt(H.diagonal() + 1 / model.sizes**2)
        steps = np.array([nudge.step for nudge in found]).T
        excess = np.array([nudge.fall for nudge in found]).T - H @ steps
        inverse = np.linalg.pinv(steps * scales[:, None], rtol=1e-6) * scales
        change = excess @ inverse
        within = inverse.T @ (steps.T @ change)
        H = H + change + change.T - (within + within.T) / 2

    on_bound = _is_on_bound(model)
    H = np.where(np.not_equal.outer(on_bound, on_bound), 0.0, H)  # their curvature may be negative without harm

    scales = np.sqrt(np.abs(H.diagonal()) + 1e-3 / model.sizes**2)
    values, vectors = np.linalg.eigh(H / scales / scales[:, None])
    vectors *= scales[:, None]
    return np.asarray(vectors * np.abs(values) @ vectors.T)


def observed_information(model: QuadraticModel) -> Array:
    return information_along(model, list(nudges(model)))
