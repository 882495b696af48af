"""A leap along a curved ridge, on which straight steps crawl.

As a field's correlations near one, the data fix only products such as σ²(1 − ρ). Such a ridge is straight in the
logarithms of variances and the logits of correlations. So the recent course is continued in those coordinates, and a
damped step then returns to the crest.
"""

from __future__ import annotations

import numpy as np
from scipy import special

from sommerpy.base.arrays import Array
from sommerpy.covariance.factor import MARGIN
from sommerpy.optimize.likelihood import Point
from sommerpy.optimize.proposal import QuadraticModel
from sommerpy.optimize.space import Space
from sommerpy.optimize.steps import attempt

LEAPS = (2, 6, 18, 54)  # multiples of the recent course
DAMPING = 1e-4
STEEP = 5.0  # a logarithm that has changed by more was at its bound, and shows no course


class Unbounded:
    """Coordinates in which the sides of the box are far away."""

    def __init__(self, space: Space) -> None:
        lower, upper = space.bounds
        is_scale = np.array([p.kind == "exp" or p.degree > 0 for p in space.parameters], dtype=bool)
        self.by_log = is_scale & (lower >= 0)
        self.by_logit = np.isfinite(upper - lower) & ~self.by_log
        self.least = 1e-12 * space.units[self.by_log]
        # The bounds of a correlation stop short of the values at which its factor degenerates.
        width = (upper - lower)[self.by_logit]
        self.origin = lower[self.by_logit] - MARGIN * width / 2
        self.width = width * (1 + MARGIN)

    def of(self, phi: Array) -> Array:
        u = phi.copy()
        u[self.by_log] = np.log(np.maximum(phi[self.by_log], self.least))
        u[self.by_logit] = special.logit((phi[self.by_logit] - self.origin) / self.width)
        return u

    def phi(self, u: Array) -> Array:
        phi = u.copy()
        phi[self.by_log] = np.exp(np.minimum(u[self.by_log], 300))
        phi[self.by_logit] = self.origin + self.width * special.expit(u[self.by_logit])
        return phi


def leap_along_ridge(model: QuadraticModel, earlier: Array) -> Point | None:
    """A higher point, beyond the model's on the course from an earlier θ."""
    space = model.space
    unbounded = Unbounded(space)
    here = unbounded.of(model.phi)
    course = here - unbounded.of(space.phi(earlier))
    course[(unbounded.by_log | unbounded.by_logit) & (np.abs(course) > STEEP)] = 0.0
    longest = _longest(space, unbounded, here, course)
    best = None
    to_beat = model.point.llf + model.predicted_gain
    for length in np.unique(np.minimum(LEAPS, longest)):
        phi = unbounded.phi(here + length * course)
        point = attempt(model, space.phi(space.nearest(space.theta(phi))), to_beat)
        if point is None:
            break
        point = _on_crest(space, point, to_beat)
        if point.llf <= to_beat:
            break
        best = point
        to_beat = point.llf
    return best


def _longest(space: Space, unbounded: Unbounded, here: Array, course: Array) -> float:
    """The multiple of the course at which a correlation or a range first meets its bound."""
    lower, upper = space.bounds
    meets = (space.degrees == 0) & np.isfinite(upper - lower) & (course != 0)
    ahead = np.where(meets, np.where(course > 0, upper, lower), unbounded.phi(here))
    room = (unbounded.of(ahead) - here)[meets] / course[meets]
    return float(np.min(room[room > 1e-6], initial=np.inf))


def _on_crest(space: Space, point: Point, to_beat: float) -> Point:
    trial = QuadraticModel(space, point)
    corrected = attempt(trial, trial.phi + trial.step(DAMPING), to_beat)
    return corrected if corrected is not None and corrected.llf > point.llf else point
