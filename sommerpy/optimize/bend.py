"""Keeping a step in a curved valley.

The average information models V as linear in θ, so a step d aims at the change Wd in Vr. Where V is not linear, as in
loadings, the step brings e(d) with it: turning a year's loadings by a straight step also lengthens them. The correction
takes back as much of that as the parameters can,

    d* = d − H⁻¹ W'P e(d*) / 2,

and each round of it costs a solve, but no factorisation.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.linalg.cholesky import DenseCholesky
from sommerpy.optimize.proposal import QuadraticModel, scaled

ROUNDS = 3
NEGLIGIBLE = 0.02  # a change of the step, relative to its length, that ends the rounds


class BentStep(NamedTuple):
    step: Array
    bend: float  # the first correction, relative to the step. Well below one, the valley can be followed


def bent(model: QuadraticModel, step: Array, damping: float) -> BentStep | None:
    """None where the step leaves nothing free to correct, or has no covariance at its end."""
    space = model.space
    point = model.point
    lower, upper = model.caps
    free = (lower < model.phi + step) & (model.phi + step < upper) & ~space.in_cone
    if not step[free].any():
        return None
    scales, H = scaled(space, model.phi, model.damped(model.H, damping))

    def length(d: Array) -> float:
        return float(np.linalg.norm(d / scales))

    current = step
    changes = [length(step)]
    try:
        factor = DenseCholesky(H[np.ix_(free, free)], overwrite=True)
        for _ in range(ROUNDS):
            e = point.bend(space.theta(model.phi + current))
            pull = space.T.T @ point.variates.inner(point.evaluation.project(e[:, None])[:, 0]) / 2
            corrected = step.copy()
            corrected[free] -= scales[free] * factor.solve((scales * pull)[free])
            corrected = np.clip(model.phi + corrected, lower, upper) - model.phi
            changes.append(length(corrected - current))
            if not changes[-1] < 0.9 * changes[-2]:
                break
            current = corrected
            if changes[-1] < NEGLIGIBLE * changes[0]:
                break
    except np.linalg.LinAlgError:  # a family that the user wrote may have no covariance there
        return None
    return BentStep(current, changes[1] / changes[0])
