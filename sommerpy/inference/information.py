"""A root R of the covariance Ω = RR' of the variance parameters, from the observed or the expected information.

The fit's own Ω inverts the average information. Its root gives directions of one standard error each, which span what
the constraints and the boundary leave free. Along them, with V_k the derivative of V,

    observed_kl = −∂ score_k / ∂l        expected_kl = ½ tr(P V_k P V_l)

Where the second derivatives of V lie in the span of the first, expected = 2 average − observed at the maximum.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import linalg

from sommerpy.base.arrays import Array, panels
from sommerpy.optimize.outcome import Estimate

STEP = 1e-4  # of a standard error
DENSE_ENTRIES = 2e7  # parameters × records², up to which the traces are taken from P itself


class InformationRoot(NamedTuple):
    directions: Array  # R
    information: str  # observed, expected or average


def information_root(estimate: Estimate, kind: str) -> InformationRoot:
    """Falls back on the average information where the one asked for is out of reach or not positive definite."""
    R = _average_root(estimate)
    if not R.shape[1]:
        return InformationRoot(R, kind)
    fallback = InformationRoot(R, "average")
    if not estimate.route.is_exact:
        return fallback
    information_along = _expected if kind == "expected" else _observed
    try:
        information = information_along(estimate, R)
        if information is None:
            return fallback
        lower = linalg.cholesky((information + information.T) / 2, lower=True)
    except np.linalg.LinAlgError:
        return fallback
    directions = linalg.solve_triangular(lower, R.T, lower=True).T
    return InformationRoot(directions, kind)


def derivatives_times(estimate: Estimate, R: Array, H: Array, theta: Array | None = None) -> Array:
    """V_k H along each column of R, as (directions, records, columns of H), at θ or else at the estimates."""
    problem = estimate.problem
    covariances = estimate.point.covariances if theta is None else problem.covariances(theta)
    result = np.zeros((R.shape[1], *H.shape))
    for term, sigma, own in zip(problem.terms, covariances, problem.slices):
        directions = R[own]
        if not directions.any():
            continue
        height = len(directions) * max(term.Z.shape)
        for part in panels(H.shape[1], height):
            columns = slice(part[0], part[-1] + 1)
            by_parameter = sigma.apply_derivatives(term.relate(term.Z.T @ H[:, part]))
            by_direction = np.tensordot(directions.T, by_parameter, 1)
            for k, change in enumerate(by_direction):
                result[k, :, columns] += term.Z @ change.reshape(-1, len(part))
    return result


def _average_root(estimate: Estimate) -> Array:
    """From the eigenvectors of Ω's correlations, whose rank does not depend on the parameters' units."""
    omega = estimate.uncertainty.covariance
    errors = np.sqrt(np.maximum(omega.diagonal(), 0.0))
    divisors = np.where(errors > 0, errors, 1.0)
    values, vectors = linalg.eigh(omega / np.outer(divisors, divisors))
    free = values > 1e-15 * len(values)
    return np.asarray(errors[:, None] * vectors[:, free] * np.sqrt(values[free]))


def _step(estimate: Estimate, direction: Array) -> float:
    """Short enough to stay within the bounds, in both senses."""
    parameters = estimate.problem.parameters
    lower = np.array([parameter.lower for parameter in parameters])
    upper = np.array([parameter.upper for parameter in parameters])
    room = np.minimum(estimate.theta - lower, upper - estimate.theta)
    inside = (estimate.uncertainty.status != "boundary") & (room > 0)
    moving = inside & (direction != 0)
    to_bounds = room[moving] / np.abs(direction[moving])
    return float(np.min(to_bounds / 10, initial=STEP))


def _observed(estimate: Estimate, R: Array) -> Array:
    likelihood = estimate.point.likelihood
    rows = []
    for direction in R.T:
        h = _step(estimate, direction)
        behind = likelihood.at(estimate.theta - h * direction).score
        ahead = likelihood.at(estimate.theta + h * direction).score
        rows.append((behind - ahead) @ R / (2 * h))
    return np.array(rows)


def _expected(estimate: Estimate, R: Array) -> Array | None:
    n = len(estimate.problem.y)
    if R.shape[1] * n**2 <= DENSE_ENTRIES:
        P, _ = estimate.point.evaluation.solve(np.eye(n))
        VP = derivatives_times(estimate, R, P)
        return np.asarray(np.einsum("kij,lji->kl", VP, VP) / 2)
    if not _is_linear(estimate, R):
        return None
    average = R.T @ estimate.point.information @ R
    return 2 * average - _observed(estimate, R)


def _is_linear(estimate: Estimate, R: Array) -> bool:
    """Whether V is linear in some form of its parameters: then its derivatives keep their span as θ moves."""
    rng = np.random.default_rng(0)
    direction = R @ rng.normal(size=R.shape[1])
    probe = rng.normal(size=(len(estimate.problem.y), 1))
    moved = estimate.theta + _step(estimate, direction) * direction
    here = derivatives_times(estimate, R, probe, estimate.theta)[:, :, 0].T
    there = derivatives_times(estimate, R, probe, moved)[:, :, 0].T
    outside_span = there - here @ linalg.lstsq(here, there)[0]
    return bool(linalg.norm(outside_span) < 1e-11 * linalg.norm(there))
