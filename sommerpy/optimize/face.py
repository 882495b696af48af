"""The face of the feasible set on which a point lies: the bounds that it meets, and the ranks of its matrices."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from sommerpy.base.arrays import Array, Sparse, dense, unit_columns
from sommerpy.optimize.proposal import QuadraticModel
from sommerpy.optimize.space import Cone, Space


class Face(NamedTuple):
    """All are over φ. Rows of `normals` and `inert` are combinations of it that the face holds still."""

    flagged: Array  # marks the coordinates that are on the boundary
    unestimable: Array  # marks those that have no effect there
    at_bound: Array  # marks those on a side of the box
    normals: Array  # of the box and the cones
    inert: Array  # those that move no Σ to first order


def face_at(model: QuadraticModel, target: Array) -> Face:
    space = model.space
    # A correlation means nothing once the variance of its term is zero.
    is_shape = space.degrees == 0
    silent = (model.relative_information < 1e-14) & (is_shape | ~space.in_cone)
    at_bound = _at_bound(model, target)
    # A variance whose mean square is zero has no average information either, but its score shows its effect.
    is_pressed = at_bound & (space.degrees == 1) & (np.abs(model.g) * model.sizes > 1e-7)
    inert = np.vstack([_picking(silent & ~is_pressed), *_collapsed_loadings(space, model.point.theta)])
    flagged = at_bound | inert.any(axis=0)
    normals = [_picking(at_bound)]
    for cone in space.cones:
        normals.append(cone_normals(cone, target))
        flagged[cone.positions] = _touches(cone.basis, cone.null_space(target))
    return Face(flagged, silent & is_shape, at_bound, np.vstack(normals), inert)


def _picking(marked: Array) -> Array:
    """The marked rows of the identity."""
    return unit_columns(len(marked), np.flatnonzero(marked)).T


def cone_normals(cone: Cone, phi: Array) -> Array:
    """A row for each entry of N'ΔN, where N spans the null space of the matrix and Δ is its change."""
    null = cone.null_space(phi)
    rows = np.zeros((null.shape[1] ** 2, len(phi)))
    rows[:, cone.positions] = (null.T @ cone.basis @ null).reshape(len(cone.positions), -1).T
    return rows


def _at_bound(model: QuadraticModel, target: Array) -> Array:
    """Marks the coordinates that lie on a side of the box."""
    space = model.space
    lower, upper = space.bounds
    rounding = 1e-12 * np.abs(model.phi)
    at_bound = (target - lower <= rounding) | (upper - target <= rounding)
    # A standard deviation reaches zero only in the limit, so a hundredth of a standard error counts as there.
    is_deviation = np.array([p.degree == 0.5 and p.lower >= 0 for p in space.parameters], dtype=bool)
    least = np.minimum(target, model.phi)
    is_negligible = (least**2 * model.H.diagonal() < 1e-4) & (least < 1e-2 * space.units)
    at_bound |= is_deviation & is_negligible
    # So does the ratio of variances that stands for one under `fixed` or a tie.
    is_variance = (space.degrees == 1) & (lower == 0)
    at_bound |= is_variance & (target < 1e-12 * space.units)
    return at_bound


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


def free_directions(model: QuadraticModel, *pinned: Array) -> Sparse:
    """A basis of the directions that keep the pinned combinations still and are not symmetries."""
    scales = 1 / np.sqrt(model.H.diagonal())
    normals = _unit_rows(np.vstack(pinned) * scales)
    symmetries = _unit_rows(model.space.symmetries(model.point.theta).T / scales)
    # A symmetry that the pins already break must not cost a second direction.
    overlap = normals @ symmetries.T
    breaches, combinations = np.linalg.eigh(overlap.T @ overlap)
    normals = np.vstack([normals, combinations[:, breaches < 1e-4].T @ symmetries])
    return sparse.diags_array(scales, format="csr") @ _null_space(normals)


def _null_space(rows: Array) -> Sparse:
    """An orthonormal basis. Only coordinates that share a row with others are rotated, so most columns are units."""
    entered = rows != 0
    is_held = entered[entered.sum(axis=1) == 1].any(axis=0)
    entered[:, is_held] = False
    is_joined = entered.any(axis=0)
    identity = sparse.eye_array(rows.shape[1], format="csc")
    basis = identity[:, ~is_held & ~is_joined]
    if is_joined.any():
        _, values, vectors = linalg.svd(rows[entered.any(axis=1)][:, is_joined])
        rotated = identity[:, is_joined] @ sparse.csc_array(vectors[np.sum(values > 1e-8) :].T)
        basis = sparse.hstack([basis, rotated])
    return sparse.csr_array(basis)


def _unit_rows(A: Array) -> Array:
    """Without those that are zero."""
    lengths = np.linalg.norm(A, axis=1, keepdims=True)
    kept = lengths[:, 0] > 0
    return np.asarray(A[kept] / lengths[kept])
