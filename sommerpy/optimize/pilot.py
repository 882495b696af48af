"""Starts for families whose likelihood has several maxima, from the principal components of a cheaper fit."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy import linalg

from sommerpy.base.arrays import Array
from sommerpy.covariance.factor import Factor
from sommerpy.covariance.structure import Structure
from sommerpy.design.problem import Problem, Term
from sommerpy.optimize.likelihood import Point


def piloted_start(problem: Problem, theta: Array, rough_fit: Callable[[Problem], Point]) -> Array:
    """θ with the factors that ask for a pilot, and all the others, started from a rough fit of the pilot model."""
    simpler = _pilot_problem(problem)
    if simpler is None:
        return theta
    pilot = rough_fit(simpler)
    theta = theta.copy()
    for (position, factor, at), (_, stand_in, source) in zip(problem.factors(), pilot.problem.factors()):
        fitted = pilot.theta[source]
        if stand_in is factor:
            # A variance that the pilot sent to zero restarts inside, since the fuller model may need it.
            theta[at] = 0.95 * fitted + 0.05 * theta[at]
            continue
        least = 0.1 * factor.at(theta[at]).diagonal()
        variances = np.maximum(stand_in.at(fitted).diagonal(), least)
        axis = pilot.problem.terms[position].structure.factors.index(stand_in)
        correlations = _correlations(pilot, position, axis)
        theta[at] = factor.approximate(correlations * np.sqrt(np.outer(variances, variances)))
    return theta


def _stand_in(factor: Factor) -> Factor | None:
    """The factor's pilot, unless the user has chosen a start."""
    if any(p.given or p.fixed for p in factor.parameters):
        return None
    return factor.pilot()


def _pilot_problem(problem: Problem) -> Problem | None:
    """The problem with stand-ins for the factors that have them. None if there are none, or ties would be lost."""
    if problem.ties or not any(_stand_in(factor) for _, factor, _ in problem.factors()):
        return None

    def simplified(term: Term) -> Term:
        factors = tuple(_stand_in(factor) or factor for factor in term.structure.factors)
        return replace(term, structure=Structure(factors))

    return replace(
        problem,
        random=tuple(map(simplified, problem.random)),
        residual=tuple(map(simplified, problem.residual)),
    )


def _correlations(pilot: Point, position: int, axis: int) -> Array:
    """Those of the pilot's predictions, stretched because shrinkage and sparse testing weaken them."""
    term = pilot.problem.terms[position]
    sizes = term.structure.sizes

    def by_level(values: Array) -> Array:
        """A row for each level of the factor."""
        table = values.reshape(*sizes, -1)
        return np.moveaxis(table, axis, 0).reshape(sizes[axis], -1)

    products = by_level(term.Z.T @ pilot.r) @ by_level(pilot.related[position]).T
    deviations = np.sqrt(np.maximum(products.diagonal(), 1e-300))
    between = products / deviations / deviations[:, None]
    between[between == 0] = 0.02  # an unlinked level would start without loadings, at a saddle
    np.fill_diagonal(between, 0.0)
    depth = max(-linalg.eigvalsh(between)[0], 0.2)  # divided by this, the correlations stay semidefinite
    return np.eye(len(between)) + between * 0.9 / depth
