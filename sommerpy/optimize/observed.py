"""The observed information, by differencing the score, for fits on which AI has shown itself a poor guide.

AI leaves out the second derivatives of Σ. They are all the curvature there is where a family folds back on itself, as
at a vanishing column of loadings or a moving average of one, and they bend the ridges of spatial models.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.optimize.proposal import QuadraticModel
from sommerpy.optimize.steps import attempt


class Nudge(NamedTuple):
    step: Array  # in φ
    fall: Array  # of the score over it
    beta: Array  # the change of β̂


def _is_on_bound(model: QuadraticModel) -> Array:
    lower, upper = model.space.bounds
    return np.asarray((model.phi <= lower) | (upper <= model.phi))


def differenced(model: QuadraticModel) -> Array:
    """The coordinates off their bounds. Those of a cone enter Σ linearly, so a Gaussian fit can leave them to AI."""
    is_left = model.space.in_cone & model.point.likelihood.is_gaussian
    return np.flatnonzero(~_is_on_bound(model) & ~is_left)


def nudges(model: QuadraticModel) -> Iterator[Nudge]:
    """One along each coordinate, turned inwards if it would leave a cone."""
    space = model.space
    steps = model.point.likelihood.nudge / np.sqrt(model.H.diagonal() + 1 / model.sizes**2)
    has_room = model.phi + steps < space.bounds.upper
    steps = np.where(has_room, steps, -steps)
    for k in differenced(model):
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


def with_observed_information(model: QuadraticModel) -> tuple[QuadraticModel, list[Nudge]]:
    """The model with that in the place of AI, and the steps that it is from."""
    point = model.point.likelihood.sharpened(model.point)
    if point is not model.point:
        model = replace(model, point=point)
    found = list(nudges(model))
    return replace(model, secants=(), observed=information_along(model, found)), found
