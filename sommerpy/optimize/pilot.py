"""Starts for families whose likelihood has several maxima, from the principal components of a cheaper fit."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy import linalg

from sommerpy.base.arrays import Array
from sommerpy.covariance.structure import Structure
from sommerpy.design.problem import Problem
from sommerpy.optimize.likelihood import Point


def piloted_start(problem: Problem, theta: Array, rough_fit: Callable[[Problem], Point]) -> Array:
    """θ with the factors that ask for a pilot, and all the others, started from a rough fit of the pilot model."""
    stand_ins = [
        None if any(p.given or p.fixed for p in factor.parameters) else factor.pilot()
        for _, factor, _ in problem.factors()
    ]
    if problem.ties or not any(stand_ins):
        return theta
    remaining = iter(stand_ins)
    terms = [
        replace(term, structure=Structure(tuple(next(remaining) or factor for factor in term.structure.factors)))
        for term in problem.terms
    ]
    count = len(problem.random)
    pilot = rough_fit(replace(problem, random=tuple(terms[:count]), residual=tuple(terms[count:])))
    theta = theta.copy()
    for (position, factor, at), (_, fitted, source) in zip(problem.factors(), pilot.problem.factors()):
        if fitted is factor:
            # A variance that the pilot sent to zero restarts inside, since the fuller model may need it.
            theta[at] = 0.95 * pilot.theta[source] + 0.05 * theta[at]
            continue
        variances = np.maximum(fitted.at(pilot.theta[source]).diagonal(), 0.1 * factor.at(theta[at]).diagonal())
        axis = pilot.problem.terms[position].structure.factors.index(fitted)
        theta[at] = factor.approximate(_correlations(pilot, position, axis) * np.sqrt(np.outer(variances, variances)))
    return theta


def _correlations(pilot: Point, position: int, axis: int) -> Array:
    """Those of the pilot's predictions, stretched because shrinkage and sparse testing weaken them."""
    term = pilot.problem.terms[position]
    sizes = term.structure.sizes
    left, right = (
        np.moveaxis(part.reshape(*sizes, -1), axis, 0).reshape(sizes[axis], -1)
        for part in (term.Z.T @ pilot.r, pilot.related[position])
    )
    products = left @ right.T
    deviations = np.sqrt(np.maximum(products.diagonal(), 1e-300))
    between = products / deviations / deviations[:, None]
    between[between == 0] = 0.02  # an unlinked level would start without loadings, at a saddle
    np.fill_diagonal(between, 0.0)
    return np.eye(len(between)) + between * 0.9 / max(-linalg.eigvalsh(between)[0], 0.2)
