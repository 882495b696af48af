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
    lower, upper = space.bounds
    at_bound = (target - lower <= 1e-12 * np.abs(model.phi)) | (upper - target <= 1e-12 * np.abs(model.phi))
    # A standard deviation reaches zero only in the limit, so a hundredth of a standard error counts as there.
    is_deviation = np.array([p.degree == 0.5 and p.lower >= 0 for p in space.parameters], dtype=bool)
    at_bound |= is_deviation & (target**2 * model.H.diagonal() < 1e-4) & (target < 1e-2 * space.units)
    # So does the ratio of variances that stands for one under `fixed` or a tie.
    at_bound |= (
        np.array([p.degree == 1 for p in space.parameters], bool) & (lower == 0) & (target < 1e-12 * space.units)
    )
    # A correlation means nothing once the variance of its term is zero.
    is_shape = np.array([p.degree == 0 for p in space.parameters], dtype=bool)
    silent = (model.information.diagonal() * model.sizes**2 < 1e-14) & (is_shape | ~space.in_cone)
    flagged, pinned = at_bound | silent, [np.eye(len(space))[at_bound | silent]]
    for cone in space.cones:
        null = cone.null_space(target)
        rows = np.zeros((null.shape[1] ** 2, len(space)))
        rows[:, cone.positions] = (null.T @ cone.basis @ null).reshape(len(cone.positions), -1).T
        pinned.append(rows)
        flagged[cone.positions] = _touches(cone.basis, null)
    for rows in _collapsed_loadings(space, model.point.theta):
        pinned.append(rows)
        flagged |= rows.any(axis=0)

    return Face(_face(model, np.vstack(pinned)), flagged, silent & is_shape)


def uncertainty(model: QuadraticModel, converged: bool) -> Uncertainty:
    """A converged fit is judged where its last, negligible step would take it."""
    space = model.space
    directions, flagged, unestimable = face_at(model, model.phi + model.full_step if converged else model.phi)
    covariance = directions @ linalg.pinvh(directions.T @ model.information @ directions, rtol=1e-12) @ directions.T
    T = space.T.toarray()
    status = np.where(space.is_free, "free", "fixed").astype(object)
    status[space.is_tied] = "tied"
    status[T[:, flagged].any(axis=1)] = "boundary"
    status[T[:, unestimable].any(axis=1)] = "unestimable"
    status[list(space.held)] = "unestimable"
    omega = T @ covariance @ T.T
    return Uncertainty(status, omega, omega @ model.point.evaluation.trace_covariance() @ omega / 4)


def _collapsed_loadings(space: Space, theta: Array) -> Iterator[Array]:
    """For each Λ with fewer factors than columns, the rows that pin the change of Λv at zero, where Λv = 0."""
    for _, factor, at in space.problem.factors():
        if (parts := factor.loadings(theta[at])) is None or not space.is_free[at].any():
            continue
        shape, rank = factor.at(theta[at]), parts[0].shape[1]
        root, typical = shape.latent.root, np.sqrt(factor.at(space.anchor[at]).diagonal())[:, None]
        _, values, vectors = np.linalg.svd(dense(root.operator)[:, :rank] / typical, full_matrices=False)
        null = np.pad(vectors[values**2 < 1e-5].T, ((0, root.shape[1] - rank), (0, 0)))
        if null.size:
            yield (space.T[at].T @ root.apply_derivatives(null).reshape(len(at), -1)).T


def _touches(basis: Array, null: Array) -> Array:
    """The entries of a singular matrix that are on the boundary: zero variances, and covariances in a dependence."""
    involvement = np.square(null).sum(axis=1)
    involved, vanished = involvement > 1e-6, involvement > 1 - 1e-6
    levels = basis.any(axis=2)
    return (levels & vanished).any(axis=1) | ((levels & involved).sum(axis=1) > 1)


def _face(model: QuadraticModel, pinned: Array) -> Array:
    """A basis of the directions that keep the pinned combinations still and are not symmetries."""
    scales = 1 / np.sqrt(model.H.diagonal())
    normals = np.vstack([pinned * scales, model.space.symmetries(model.point.theta).T / scales])
    lengths = np.linalg.norm(normals, axis=1)
    normals = normals[lengths > 0] / lengths[lengths > 0, None]
    return scales[:, None] * (linalg.null_space(normals, rcond=1e-8) if len(normals) else np.eye(len(scales)))
