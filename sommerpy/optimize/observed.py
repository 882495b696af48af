"""The observed information, by differencing the score, for fits on which AI has shown itself a poor guide.

AI leaves out the second derivatives of Σ. They are all the curvature there is where a family folds back on itself, as
at a vanishing column of loadings or a moving average of one, and they bend the ridges of spatial models.
"""

from __future__ import annotations

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.optimize.proposal import QuadraticModel
from sommerpy.optimize.steps import attempt

NUDGE = 1e-5  # in standard errors


def differenced(model: QuadraticModel) -> Array:
    """The coordinates off their bounds. Those of a cone enter Σ linearly, so they keep the average information."""
    lower, upper = model.space.bounds
    return np.flatnonzero((lower < model.phi) & (model.phi < upper) & ~model.space.in_cone)


def observed_information(model: QuadraticModel) -> Array:
    """−∂²ℓ, with the sign of any negative eigenvalue turned, so that a step leads away from a saddle."""
    space = model.space
    columns = differenced(model)
    H = model.information.copy()
    nudges = NUDGE / np.sqrt(H.diagonal() + 1 / model.sizes**2)
    has_room = model.phi + nudges < space.bounds.upper
    nudges = np.where(has_room, nudges, -nudges)
    for k in columns:
        phi = model.phi.copy()
        phi[k] += nudges[k]
        point = attempt(model, phi)
        if point is not None:
            H[:, k] = (model.g - space.T.T @ point.score) / nudges[k]
    H[np.ix_(columns, space.in_cone)] = H[np.ix_(space.in_cone, columns)].T

    on_bound = ~space.in_cone
    on_bound[columns] = False
    H[np.not_equal.outer(on_bound, on_bound)] = 0.0  # their curvature may be negative without harm

    H = (H + H.T) / 2
    scales = np.sqrt(np.abs(H.diagonal()) + 1e-3 / model.sizes**2)
    values, vectors = np.linalg.eigh(H / scales / scales[:, None])
    vectors *= scales[:, None]
    return vectors * np.abs(values) @ vectors.T
