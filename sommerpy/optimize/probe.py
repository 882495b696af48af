"""Waking a term that has gone to sleep.

Where a term's variance is zero, its correlations have no effect, and the score says only that the variance should stay
at zero *for these* correlations. Such a point is a maximum only if that holds for the others too, so some are tried.
"""

from __future__ import annotations

import numpy as np

from sommerpy.optimize.likelihood import Point
from sommerpy.optimize.proposal import Model
from sommerpy.optimize.starts import random_start
from sommerpy.optimize.steps import attempt

PROBES = 10  # for each hidden parameter, up to three
WAKING = 1e-4  # the variance with which a term is probed, as a share of its typical size


def wake(model: Model) -> Point | None:
    """A higher point that the score could not see, at other values of the parameters that have no effect."""
    space, rng = model.space, np.random.default_rng(0)
    degrees = np.array([p.degree for p in space.parameters])
    hidden = (degrees == 0) & (model.information.diagonal() * model.sizes**2 < 1e-6)
    terms = np.searchsorted([part.stop for part in space.problem.slices], space.leaders, side="right")
    asleep = (degrees > 0) & (np.abs(model.phi) < WAKING**degrees * space.units)
    best = None
    for term in np.unique(terms[hidden]):
        moved = (terms == term) & (hidden | asleep)
        count = PROBES * min(np.count_nonzero(hidden & moved), 3)
        for quantiles in rng.permuted(np.tile(np.linspace(0, 1, count), (len(space), 1)), axis=1).T:
            phi = np.where(moved, random_start(space, rng, quantiles) * WAKING**degrees, model.phi)
            point = attempt(model, space.phi(space.nearest(space.theta(phi))))
            if point is not None and point.llf > (best.llf if best else model.point.llf + 1e-8):
                best = point
    return best
