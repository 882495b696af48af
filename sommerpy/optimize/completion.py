"""Covariances of the residual that no record shows, as between a trait of cows and one of bulls.

The likelihood does not depend on them, so they are held at zero. With three traits or more that can bind the others,
since K must stay positive definite: r_ac = 0 needs r_ab² + r_bc² < 1. They are then left to move while the others
climb, and are held at last where det K is greatest. There (K⁻¹)_ac = 0.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.covariance.factor import Factor
from sommerpy.optimize.loop import Optimum
from sommerpy.optimize.space import Space

SWEEPS = 50
SHRINKAGE = 1 - 1e-5  # of the correlations, so that the last climb starts inside the cone


def unbound(first: Optimum, space: Space, climb: Callable[[Space, Array], Optimum]) -> tuple[Optimum, Space]:
    """The maximum that such covariances do not bind, and the space that holds them."""
    theta = first.point.theta
    on_edge = [space.leaders[cone.positions] for cone in space.cones if cone.null_space(space.phi(theta)).size]
    bound = [
        (factor, at)
        for _, factor, at in space.problem.factors()
        if factor.size > 2 and np.isin(at, space.held).any() and any(edge[0] in at for edge in on_edge)
    ]
    if not bound:
        return first, space
    released = np.concatenate([at for _, at in bound])
    anchor = climb(replace(space, held=tuple(i for i in space.held if i not in released)), theta).point.theta.copy()
    for factor, at in bound:
        anchor[at] = _completed(factor, anchor[at], np.isin(at, space.held))
    space = replace(space, anchor=anchor)
    return climb(space, anchor), space


def _completed(factor: Factor, theta: Array, is_unknown: Array) -> Array:
    shape = factor.at(theta)
    deviations = np.sqrt(shape.diagonal())
    scales = np.outer(deviations, deviations)
    cells = np.array([np.argwhere(basis)[0] for basis in shape.apply_derivatives(np.eye(factor.size))])
    C = SHRINKAGE * shape.matrix() / scales + (1 - SHRINKAGE) * np.eye(factor.size)
    for _ in range(SWEEPS):
        for i, j in cells[is_unknown]:
            P = np.linalg.inv(C)
            C[i, j] = C[j, i] = C[i, j] + P[i, j] / (P[i, i] * P[j, j] - P[i, j] ** 2)
    return (C * scales)[cells[:, 0], cells[:, 1]]
