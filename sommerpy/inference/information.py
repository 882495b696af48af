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
    try:
        information = (
            None if not estimate.route.is_exact else (_expected if kind == "expected" else _observed)(estimate, R)
        )
        if information is not None:
            lower = linalg.cholesky((information + information.T) / 2, lower=True)
            return InformationRoot(linalg.solve_triangular(lower, R.T, lower=True).T, kind)
    except np.linalg.LinAlgError:
        pass
    return InformationRoot(R, "average")


def derivatives_times(estimate: Estimate, R: Array, H: Array, theta: Array | None = None) -> Array:
    """V_k H along each column of R, as (directions, records, columns of H), at θ or else at the estimates."""
    problem, result = estimate.problem, np.zeros((R.shape[1], *H.shape))
    covariances = estimate.point.covariances if theta is None else problem.covariances(theta)
    for term, sigma, own in zip(problem.terms, covariances, problem.slices):
        for part in panels(H.shape[1], len(R[own]) * max(term.Z.shape)) if R[own].any() else ():
            changes = sigma.apply_derivatives(term.relate(term.Z.T @ H[:, part]))
            for k, change in enumerate(np.tensordot(R[own].T, changes, 1)):
                result[k, :, part[0] : part[-1] + 1] += term.Z @ change.reshape(-1, len(part))
    return result


def _average_root(estimate: Estimate) -> Array:
    omega = estimate.uncertainty.covariance
    errors = np.sqrt(np.maximum(omega.diagonal(), 0.0))
    divisors = np.where(errors > 0, errors, 1.0)
    values, vectors = linalg.eigh(omega / np.outer(divisors, divisors))
    return np.asarray(errors[:, None] * vectors[:, values > 1e-12] * np.sqrt(values[values > 1e-12]))


def _step(estimate: Estimate, direction: Array) -> float:
    """Short enough to stay within the bounds, in both senses."""
    lower, upper = np.transpose([(p.lower, p.upper) for p in estimate.problem.parameters])
    room = np.minimum(estimate.theta - lower, upper - estimate.theta)
    moving = (direction != 0) & (estimate.uncertainty.status != "boundary") & (room > 0)
    return float(np.min(room[moving] / np.abs(direction[moving]) / 10, initial=STEP))


def _observed(estimate: Estimate, R: Array) -> Array:
    at, rows = estimate.point.likelihood.at, []
    for direction in R.T:
        h = _step(estimate, direction)
        rows.append((at(estimate.theta - h * direction).score - at(estimate.theta + h * direction).score) @ R / (2 * h))
    return np.array(rows)


def _expected(estimate: Estimate, R: Array) -> Array | None:
    n = len(estimate.problem.y)
    if R.shape[1] * n**2 <= DENSE_ENTRIES:
        VP = derivatives_times(estimate, R, estimate.point.evaluation.solve(np.eye(n))[0])
        return np.asarray(np.einsum("kij,lji->kl", VP, VP) / 2)
    return 2 * R.T @ estimate.point.information @ R - _observed(estimate, R) if _is_linear(estimate, R) else None


def _is_linear(estimate: Estimate, R: Array) -> bool:
    """Whether V is linear in some form of its parameters: then its derivatives keep their span as θ moves."""
    rng = np.random.default_rng(0)
    direction, probe = R @ rng.normal(size=R.shape[1]), rng.normal(size=(len(estimate.problem.y), 1))
    thetas = estimate.theta, estimate.theta + _step(estimate, direction) * direction
    here, there = (derivatives_times(estimate, R, probe, theta)[:, :, 0].T for theta in thetas)
    return bool(linalg.norm(there - here @ linalg.lstsq(here, there)[0]) < 1e-11 * linalg.norm(there))
