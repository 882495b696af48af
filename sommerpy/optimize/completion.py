"""Covariances of the residual that no record shows, as between a trait of cows and one of bulls.

The likelihood does not depend on them, so they are held at zero. With three traits or more that can bind the others,
since K must stay positive definite: r_ac = 0 needs r_ab² + r_bc² < 1. They then move to where det K is greatest, which
leaves the others the most room. There (K⁻¹)_ac = 0.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.covariance.factor import Factor
from sommerpy.optimize.space import Space

SWEEPS = 20
SHRINKAGE = 0.9999  # of the correlations, so that the next climb starts inside the cone
NEGLIGIBLE = 2e-4  # a change of a correlation


def with_more_room(space: Space, theta: Array) -> Space | None:
    """The space with such covariances held where they bind less, anchored near θ. None if they do not bind at θ."""
    anchor = theta.copy()
    for _, factor, at in space.problem.factors():
        is_unknown = np.isin(at, space.held)
        if not (factor.needs_cone and is_unknown.any()):
            continue
        cones = [cone for cone in space.cones if np.isin(space.leaders[cone.positions], at).all()]
        if any(cone.null_space(space.phi(theta)).size for cone in cones):
            anchor[at] = _completed(factor, theta[at], is_unknown)
    return None if np.array_equal(anchor, theta) else replace(space, anchor=anchor)


def _completed(factor: Factor, theta: Array, is_unknown: Array) -> Array:
    shape = factor.at(theta)
    deviations = np.sqrt(shape.diagonal())
    scales = np.outer(deviations, deviations)
    cells = [np.argwhere(basis)[0] for basis in shape.apply_derivatives(np.eye(factor.size))]
    before = SHRINKAGE * shape.matrix() / scales + (1 - SHRINKAGE) * np.eye(factor.size)
    C = before.copy()
    for _ in range(SWEEPS):
        for i, j in np.array(cells)[is_unknown]:
            P = np.linalg.inv(C)
            C[i, j] = C[j, i] = C[i, j] + P[i, j] / (P[i, i] * P[j, j] - P[i, j] ** 2)
    if np.abs(C - before).max() < NEGLIGIBLE:
        return theta
    return np.array([C[i, j] * scales[i, j] for i, j in cells])
