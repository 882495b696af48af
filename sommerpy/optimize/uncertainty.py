"""Which parameters ended on the boundary, and the covariance Ω of the rest.

Ω inverts the information along the face of the feasible set on which the maximum lies, so what the boundary pins
contributes nothing.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import linalg

from sommerpy.base.arrays import Array, dense
from sommerpy.optimize.proposal import QuadraticModel
from sommerpy.optimize.space import Space


class Uncertainty(NamedTuple):
    """All are over the whole of θ."""

    status: Array  # free, fixed, tied, boundary or unestimable
    covariance: Array
    monte_carlo: Array | float = 0.0  # the covariance that estimated traces add: Ω Var(score) Ω

    @classmethod
    def of_known(cls, count: int) -> Uncertainty:
        return cls(np.full(count, "fixed", dtype=object), np.zeros((count, count)))


class Face(NamedTuple):
    """The part of the feasible set's edge on which a point lies. All are over φ."""

    directions: Array  # columns span it
    flagged: Array  # marks the coordinates that it holds
    unestimable: Array  # marks those that have no effect there


def face_at(model: QuadraticModel, target: Array) -> Face:
    space = model.space
    # A correlation means nothing once the variance of its term is zero.
    is_shape = space.degrees == 0
    silent = (model.relative_information < 1e-14) & (is_shape | ~space.in_cone)
    flagged = _at_bound(model, target) | silent
    pinned = [np.eye(len(space))[flagged]]  # rows are the combinations of φ that the face holds still
    for cone in space.cones:
        null = cone.null_space(target)
        on_null_space = (null.T @ cone.basis @ null).reshape(len(cone.positions), -1)
        rows = np.zeros((null.shape[1] ** 2, len(space)))
        rows[:, cone.positions] = on_null_space.T
        pinned.append(rows)
        flagged[cone.positions] = _touches(cone.basis, null)
    for rows in _collapsed_loadings(space, model.point.theta):
        pinned.append(rows)
        flagged |= rows.any(axis=0)
    directions = _free_directions(model, np.vstack(pinned))
    return Face(directions, flagged, unestimable=silent & is_shape)


def _at_bound(model: QuadraticModel, target: Array) -> Array:
    """Marks the coordinates that lie on a side of the box."""
    space = model.space
    lower, upper = space.bounds
    rounding = 1e-12 * np.abs(model.phi)
    at_bound = (target - lower <= rounding) | (upper - target <= rounding)
    # A standard deviation reaches zero only in the limit, so a hundredth of a standard error counts as there.
    is_deviation = np.array([p.degree == 0.5 and p.lower >= 0 for p in space.parameters], dtype=bool)
    is_negligible = (target**2 * model.H.diagonal() < 1e-4) & (target < 1e-2 * space.units)
    at_bound |= is_deviation & is_negligible
    # So does the ratio of variances that stands for one under `fixed` or a tie.
    is_variance = (space.degrees == 1) & (lower == 0)
    at_bound |= is_variance & (target < 1e-12 * space.units)
    return at_bound


def uncertainty(model: QuadraticModel, converged: bool) -> Uncertainty:
    """A converged fit is judged where its last, negligible step would take it."""
    space = model.space
    target = model.phi + model.full_step if converged else model.phi
    face = face_at(model, target)
    D = face.directions
    of_phi = D @ linalg.pinvh(D.T @ model.information @ D, rtol=1e-12) @ D.T
    T = space.T.toarray()
    omega = T @ of_phi @ T.T
    monte_carlo = omega @ model.point.evaluation.trace_covariance() @ omega / 4

    status = np.where(space.is_free, "free", "fixed").astype(object)
    status[space.is_tied] = "tied"
    status[T[:, face.flagged].any(axis=1)] = "boundary"
    status[T[:, face.unestimable].any(axis=1)] = "unestimable"
    status[list(space.held)] = "unestimable"
    return Uncertainty(status, omega, monte_carlo)


def _collapsed_loadings(space: Space, theta: Array) -> Iterator[Array]:
    """For each Λ with fewer factors than columns, the rows that pin the change of Λv at zero, where Λv = 0."""
    for _, factor, at in space.problem.factors():
        parts = factor.loadings(theta[at])
        if parts is None or not space.is_free[at].any():
            continue
        loadings, _ = parts
        rank = loadings.shape[1]
        root = factor.at(theta[at]).latent.root  # Λ, and then any specific deviations
        typical = np.sqrt(factor.at(space.anchor[at]).diagonal())
        standardised = dense(root.operator)[:, :rank] / typical[:, None]
        _, values, vectors = np.linalg.svd(standardised, full_matrices=False)
        null = vectors[values**2 < 1e-5].T
        if null.size:
            padded = np.pad(null, ((0, root.shape[1] - rank), (0, 0)))
            changes = root.apply_derivatives(padded).reshape(len(at), -1)
            yield (space.T[at].T @ changes).T


def _touches(basis: Array, null: Array) -> Array:
    """The entries of a singular matrix that are on the boundary: zero variances, and covariances in a dependence."""
    involvement = np.square(null).sum(axis=1)
    involved = involvement > 1e-6
    vanished = involvement > 1 - 1e-6
    levels = basis.any(axis=2)  # entries × the levels that each joins
    of_vanished_level = (levels & vanished).any(axis=1)
    within_dependence = (levels & involved).sum(axis=1) > 1
    return of_vanished_level | within_dependence


def _free_directions(model: QuadraticModel, pinned: Array) -> Array:
    """A basis of the directions that keep the pinned combinations still and are not symmetries."""
    scales = 1 / np.sqrt(model.H.diagonal())
    symmetries = model.space.symmetries(model.point.theta)
    normals = np.vstack([pinned * scales, symmetries.T / scales])
    lengths = np.linalg.norm(normals, axis=1)
    kept = lengths > 0
    normals = normals[kept] / lengths[kept, None]
    basis = linalg.null_space(normals, rcond=1e-8) if len(normals) else np.eye(len(scales))
    return scales[:, None] * basis
