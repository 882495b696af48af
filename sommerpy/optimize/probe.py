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
from sommerpy.optimize.face import face_at, free_directions
from sommerpy.optimize.likelihood import Point
from sommerpy.optimize.proposal import QuadraticModel
from sommerpy.optimize.space import Cone, Space
from sommerpy.optimize.starts import random_start
from sommerpy.optimize.steps import attempt

PROBES = 10  # for each hidden parameter, up to three
CORRECTIONS = 4
TRIAL_VARIANCE = 1e-4  # with which a term is probed, as a share of its typical size


def revive_vanished_terms(model: QuadraticModel) -> Point | None:
    """A higher point that the score could not see, at other values of the parameters that have no effect."""
    space = model.space
    rng = np.random.default_rng(0)
    shrinkage = TRIAL_VARIANCE**space.degrees
    hidden = (space.degrees == 0) & (model.relative_information < 1e-6)
    vanished = (space.degrees > 0) & (np.abs(model.phi) < shrinkage * space.units)
    best = None
    to_beat = model.point.llf + 1e-8
    for term in np.unique(space.term_of[hidden]):
        moved = (space.term_of == term) & (hidden | vanished)
        count = PROBES * min(int(np.sum(hidden & moved)), 3)
        for quantiles in _latin_hypercube(count, len(space), rng):
            trial = random_start(space, rng, quantiles) * shrinkage
            phi = np.where(moved, trial, model.phi)
            point = attempt(model, _feasible(space, phi), to_beat)
            if point is not None and point.llf > to_beat:
                best = point
                to_beat = point.llf
    return best


def _latin_hypercube(count: int, dimension: int, rng: np.random.Generator) -> Array:
    """Rows are points. Each coordinate runs through an even grid from 0 to 1, in an order of its own."""
    grids = np.tile(np.linspace(0, 1, count), (dimension, 1))
    return rng.permuted(grids, axis=1).T


def step_along_face(model: QuadraticModel) -> Point | None:
    """A higher point with the same ranks, by a step along the face and a few more that return to the ridge."""
    space = model.space
    nullities = [cone.null_space(model.phi).shape[1] for cone in space.cones]
    if not any(nullities):
        return None
    step = _face_step(model)
    if model.g @ step < max(1e-4, 10 * model.predicted_gain):
        return None
    for length in 0.25 ** np.arange(5):
        required_gain = max(model.predicted_gain, 0.1 * length * model.g @ step)
        phi = model.phi + length * step
        for _ in range(CORRECTIONS):
            point = attempt(model, _on_face(space, phi, nullities))
            if point is None:
                break
            if point.llf - model.point.llf > required_gain:
                return point
            trial = QuadraticModel(space, point)
            phi = trial.phi + _face_step(trial, damping=1 / length)
    return None


def _face_step(model: QuadraticModel, damping: float = 0.0) -> Array:
    """The AI step along the face. Damping leaves only its steep directions."""
    face = face_at(model, model.phi)
    D = free_directions(model, face.normals, face.inert).toarray()
    H = model.information + np.diag(100 * damping / model.sizes**2)
    return D @ linalg.pinvh(D.T @ H @ D, rtol=1e-13) @ (D.T @ model.g)


def _on_face(space: Space, phi: Array, nullities: list[int]) -> Array:
    """φ with the least eigenvalues of each cone's matrix brought back to their floor."""
    phi = phi.copy()
    for cone, nullity in zip(space.cones, nullities):
        # Where entries are held, the free ones must do all the work, and a step is right only to first order.
        is_whole = len(cone.basis) == len(cone.constant) * (len(cone.constant) + 1) // 2
        for _ in range(1 if is_whole else CORRECTIONS):
            phi[cone.positions] -= _excess(cone, phi, nullity)
    return _feasible(space, phi)


def _excess(cone: Cone, phi: Array, nullity: int) -> Array:
    """The least change of the matrix that accounts for its first eigenvalues, and for any that are negative."""
    values, vectors = np.linalg.eigh(cone.slack(phi))
    count = max(nullity, int(np.sum(values < 0)))
    N = vectors[:, :count]
    lengths = np.linalg.norm(cone.basis, axis=(1, 2))
    normals = (N.T @ cone.basis @ N).reshape(len(lengths), count**2).T / lengths
    return np.asarray(np.linalg.lstsq(normals, np.diag(values[:count]).ravel(), rcond=1e-8)[0] / lengths)


def _feasible(space: Space, phi: Array) -> Array:
    return space.phi(space.nearest(space.theta(phi)))
