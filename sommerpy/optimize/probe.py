"""Two ways up that the quadratic model cannot see.

Where a term's variance is zero, its correlations have no effect, and the score says only that the variance should stay
at zero *for these* correlations. `revive_vanished_terms` tries others.

Where a matrix is singular, the model charges for turning its null vectors, since a straight step leaves the cone. When
the likelihood is steep there it may refund nearly all of that charge, which AI cannot show. `step_along_face` does not
pay it.
"""

from __future__ import annotations

import numpy as np
from scipy import linalg

from sommerpy.base.arrays import Array
from sommerpy.optimize.likelihood import Point
from sommerpy.optimize.proposal import QuadraticModel
from sommerpy.optimize.space import Space
from sommerpy.optimize.starts import random_start
from sommerpy.optimize.steps import attempt
from sommerpy.optimize.uncertainty import face_at

PROBES = 10  # for each hidden parameter, up to three
CORRECTIONS = 4
WAKING = 1e-4  # the variance with which a term is probed, as a share of its typical size


def revive_vanished_terms(model: QuadraticModel) -> Point | None:
    """A higher point that the score could not see, at other values of the parameters that have no effect."""
    space, rng = model.space, np.random.default_rng(0)
    degrees = np.array([p.degree for p in space.parameters])
    hidden = (degrees == 0) & (model.information.diagonal() * model.sizes**2 < 1e-6)
    terms = np.searchsorted([part.stop for part in space.problem.slices], space.leaders, side="right")
    asleep = (degrees > 0) & (np.abs(model.phi) < WAKING**degrees * space.units)
    best = None
    for term in np.unique(terms[hidden]):
        moved = (terms == term) & (hidden | asleep)
        count = PROBES * min(int(np.sum(hidden & moved)), 3)
        for quantiles in rng.permuted(np.tile(np.linspace(0, 1, count), (len(space), 1)), axis=1).T:
            phi = np.where(moved, random_start(space, rng, quantiles) * WAKING**degrees, model.phi)
            point = attempt(model, space.phi(space.nearest(space.theta(phi))))
            if point is not None and point.llf > (best.llf if best else model.point.llf + 1e-8):
                best = point
    return best


def step_along_face(model: QuadraticModel) -> Point | None:
    """A higher point with the same ranks, by a step along the face and a few more that return to the ridge."""
    nullities = [cone.null_space(model.phi).shape[1] for cone in model.space.cones]
    if not any(nullities) or model.g @ (step := _face_step(model)) < max(1e-4, 10 * model.predicted_gain):
        return None
    for length in 0.25 ** np.arange(5):
        trial, move = model, length * step
        for _ in range(CORRECTIONS):
            if (point := attempt(model, _on_face(model.space, trial.phi + move, nullities))) is None:
                break
            if point.llf - model.point.llf > max(model.predicted_gain, 0.1 * length * model.g @ step):
                return point
            trial = QuadraticModel(model.space, point)
            move = _face_step(trial, damping=1 / length)
    return None


def _face_step(model: QuadraticModel, damping: float = 0.0) -> Array:
    """The AI step along the face. Damping leaves only its steep directions."""
    D = face_at(model, model.phi).directions
    H = model.information + np.diag(100 * damping / model.sizes**2)
    return D @ linalg.pinvh(D.T @ H @ D, rtol=1e-13) @ (D.T @ model.g)


def _on_face(space: Space, phi: Array, nullities: list[int]) -> Array:
    """φ with the least eigenvalues of each cone's matrix brought back to their floor."""
    phi = phi.copy()
    for cone, nullity in zip(space.cones, nullities):
        values, vectors = np.linalg.eigh(cone.slack(phi))
        excess = np.where(np.arange(len(values)) < nullity, values, np.minimum(values, 0.0))
        phi[cone.positions] -= cone.coordinates(vectors * excess @ vectors.T)
    return space.phi(space.nearest(space.theta(phi)))
