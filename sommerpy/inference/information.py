"""A root R of the covariance Ω = RR' of the variance parameters, from the observed or the expected information.

The fit's own Ω inverts the average information. Its root gives directions of one standard error each, which span what
the constraints and the boundary leave free. Along them, with V_k the derivative of V,

    observed_kl = −∂ score_k / ∂l        expected_kl = ½ tr(P V_k P V_l)

Where the second derivatives of V lie in the span of the first, expected = 2 average − observed.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import linalg

from sommerpy.base.arrays import Array, panels, unit_columns
from sommerpy.linalg.operators import column_dots
from sommerpy.optimize.outcome import Estimate

STEP = 1e-5  # of a standard error
ROUGH_STEP = 1e-2  # on an iterative route, whose solves have few digits

# Whether an information is worth its cost depends on the problem alone, so that every exact route has the same one.
DENSE_ENTRIES = 2e7  # parameters × records², up to which the traces can be taken from P itself
QUICK_ENTRIES = 1e6  # and up to which that is about as quick as a fit
QUICK_DIFFERENCES = 2e4  # parameters × records, up to which differencing the score is


class InformationRoot(NamedTuple):
    directions: Array  # R
    information: str  # observed, expected or average


class ZeroVariances(NamedTuple):
    """The variances that are held at zero, and what Ω would gain if they were not.

    With the slopes a of a function along R, and s along `directions`, its variance would grow by ‖W(s − Γa)‖².
    """

    directions: Array
    regression: Array  # Γ
    whitener: Array  # W


def observed_root(estimate: Estimate) -> InformationRoot:
    """The average information stands in where the observed one is dear, or has no digits at a limit."""
    R = _average_root(estimate)
    is_sound = _can_difference(estimate, R) and not estimate.uncertainty.withheld.any()
    observed = _observed(estimate, R) if is_sound else None
    return _refined(R, None if observed is None else observed + _bending(estimate, R), "observed")


def expected_root(estimate: Estimate) -> InformationRoot:
    """The average information stands in on an iterative route, and in a large fit whose V is not linear."""
    R = _average_root(estimate)
    if not R.size:
        return InformationRoot(R, "expected")
    if not estimate.route.is_exact:
        return InformationRoot(R, "average")
    is_small = R.shape[1] * len(estimate.problem.y) ** 2 <= DENSE_ENTRIES
    return _refined(R, _expected_by_traces(estimate, R) if is_small else _expected_by_scores(estimate, R), "expected")


def zero_variances(estimate: Estimate, R: Array) -> ZeroVariances | None:
    """From the expected information where that is quick, since off a maximum the observed one may be negative."""
    uncertainty = estimate.uncertainty
    errors = np.sqrt(np.maximum(uncertainty.covariance.diagonal(), 0.0))
    is_variance = np.array([p.degree == 1 for p in estimate.problem.parameters]) & ~_in_cone(estimate)
    is_zero = is_variance & (uncertainty.status == "boundary") & ~uncertainty.withheld & (errors > 0)
    E = unit_columns(len(errors), np.flatnonzero(is_zero)) * errors[:, None]
    k = R.shape[1]
    if E.size:
        with suppress(np.linalg.LinAlgError):
            information = _quick_expected(estimate, np.hstack([R, E]))
            lower = linalg.cholesky(information, lower=True)
            regression = np.linalg.solve(information[:k, :k], information[:k, k:]).T
            return ZeroVariances(E, regression, np.linalg.inv(lower[k:, k:]))
    return None


def nudged(estimate: Estimate, direction: Array) -> tuple[Estimate, float]:
    """The model a short step along a direction, and the length of that step."""
    theta, step = _step(estimate, direction)
    return replace(estimate, theta=theta, _point=estimate.point.likelihood.at(theta)), step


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
    uncertainty = estimate.uncertainty
    errors = np.sqrt(np.maximum(uncertainty.on_face.diagonal(), 0.0))
    # The loadings of a factor that has vanished are still, but for noise, which would add directions.
    is_loading = np.array([p.degree == 0.5 for p in estimate.problem.parameters])
    is_slight = np.maximum(errors, np.abs(estimate.theta)) < 1e-2 * estimate.sizes
    moves = ~(is_loading & is_slight & uncertainty.withheld)
    R = uncertainty._replace(on_face=uncertainty.on_face * np.outer(moves, moves)).root_on_face()
    # A true direction is one standard error long. One of rounding error has no length, and points off the face.
    return np.asarray(R[:, column_dots(R, estimate.point.information @ R) > 1e-6])


def _refined(R: Array, information: Array | None, kind: str) -> InformationRoot:
    """By an information along R, if there is one and it is positive definite."""
    if information is not None:
        with suppress(np.linalg.LinAlgError):
            lower = linalg.cholesky(information, lower=True)
            return InformationRoot(linalg.solve_triangular(lower, R.T, lower=True).T, kind)
    return InformationRoot(R, "average")


def _in_cone(estimate: Estimate) -> Array:
    in_cone = np.zeros(len(estimate.theta), dtype=bool)
    for _, factor, at in estimate.problem.factors():
        in_cone[at] = factor.needs_cone
    return in_cone


def _step(estimate: Estimate, direction: Array) -> tuple[Array, float]:
    """The θ at its end, and its length, which is small beside the distance to any bound that is not already met."""
    theta = estimate.theta
    lower = np.array([parameter.lower for parameter in estimate.problem.parameters])
    upper = np.array([parameter.upper for parameter in estimate.problem.parameters])
    room = np.minimum.reduce([theta - lower, upper - theta, np.maximum(np.abs(theta), estimate.sizes)])
    is_inside = (estimate.uncertainty.status != "boundary") | estimate.uncertainty.withheld
    moving = is_inside & ~_in_cone(estimate) & (room > 0) & (direction != 0)
    longest = STEP if estimate.route.is_exact else ROUGH_STEP
    step = float(np.min(1e-3 * room[moving] / np.abs(direction[moving]), initial=longest))
    return _within_cones(estimate, np.clip(theta + step * direction, lower, upper)), step


def _within_cones(estimate: Estimate, theta: Array) -> Array:
    """A straight step along the face of a cone leaves it at second order."""
    theta = theta.copy()
    for _, factor, at in estimate.problem.factors():
        if factor.needs_cone and "boundary" in estimate.uncertainty.status[at]:
            typical = np.sqrt(factor.at(estimate.sizes[at]).diagonal())
            values, vectors = linalg.eigh(factor.at(theta[at]).matrix() / typical / typical[:, None])
            root = typical[:, None] * vectors * np.sqrt(np.maximum(values, 0.0))
            theta[at] = factor.approximate(root @ root.T)
    return theta


def _bending(estimate: Estimate, R: Array) -> Array:
    """What the curved face of a cone adds to the observed information: −2 tr(M N'Δ_k Σ⁺ Δ_l N).

    To keep its rank along Δ, Σ rises by N'ΔΣ⁺ΔN in its null space N, where the score is the matrix M.
    """
    bending = np.zeros((R.shape[1], R.shape[1]))
    for _, factor, at in estimate.problem.factors():
        if not factor.needs_cone or "boundary" not in estimate.uncertainty.status[at]:
            continue
        scaling = np.diag(factor.at(estimate.sizes[at]).diagonal() ** -0.5)
        shape = factor.at(estimate.theta[at])
        values, vectors = linalg.eigh(scaling @ shape.matrix() @ scaling)
        is_null = values < 1e-7
        if is_null.all() or not is_null.any():
            continue
        N = scaling @ vectors[:, is_null]
        inverse_root = scaling @ vectors[:, ~is_null] / np.sqrt(values[~is_null])
        changes = shape.apply_derivatives(N)
        sizes = estimate.sizes[at] * [not p.fixed for p in factor.parameters]  # a held entry has a score of its own
        normals = (N.T @ changes).reshape(len(at), -1) * sizes[:, None]
        M = linalg.lstsq(normals, estimate.point.score[at] * sizes, cond=1e-10)[0].reshape(N.shape[1], -1)
        B = np.tensordot(R[at].T, inverse_root.T @ changes, 1)
        bending -= 2 * np.tensordot(B @ M, B, ([1, 2], [1, 2]))
    return bending


def _can_difference(estimate: Estimate, R: Array) -> bool:
    """A working model's score is not that of the records, whose Ω is from the observed information already.

    Nor do separated records count towards a dispersion, as they would in its score.
    """
    problem = estimate.problem
    miscounts = estimate.separation is not None and R[problem.slices[len(problem.random)].start :].any()
    is_own = estimate.route.is_exact and problem.working_weights is None and not miscounts
    return is_own and 0 < R.shape[1] * len(problem.y) <= QUICK_DIFFERENCES


def _observed(estimate: Estimate, R: Array) -> Array | None:
    """None where the differences have lost their digits, which shows in a lack of symmetry."""
    rows = []
    for direction in R.T:
        try:
            ahead, step = nudged(estimate, direction)
        except np.linalg.LinAlgError:
            return None
        rows.append((estimate.point.score - ahead.point.score) @ R / step)
    observed = np.array(rows)
    if not np.abs(observed - observed.T).max() < 0.02:
        return None
    return (observed + observed.T) / 2


def _average(estimate: Estimate, R: Array) -> Array:
    return np.asarray(R.T @ estimate.point.information @ R)


def _quick_expected(estimate: Estimate, R: Array) -> Array:
    """Or else the average information."""
    problem = estimate.problem
    if estimate.route.is_exact and R.shape[1] * len(problem.y) * problem.height <= QUICK_ENTRIES:
        return _expected_by_traces(estimate, R)
    expected = _expected_by_scores(estimate, R) if _can_difference(estimate, R) else None
    return _average(estimate, R) if expected is None else expected


def _expected_by_traces(estimate: Estimate, R: Array) -> Array:
    P, _ = estimate.point.evaluation.solve(np.eye(len(estimate.problem.y)))
    VP = derivatives_times(estimate, R, P)
    return np.asarray(np.tensordot(VP, VP, ([1, 2], [2, 1])) / 2)


def _expected_by_scores(estimate: Estimate, R: Array) -> Array | None:
    observed = _observed(estimate, R) if _is_linear(estimate, R) else None
    return None if observed is None else 2 * _average(estimate, R) - observed


def _is_linear(estimate: Estimate, R: Array) -> bool:
    """Whether V is linear in some form of its parameters: then its derivatives keep their span as θ moves."""
    rng = np.random.default_rng(0)
    moved, _ = _step(estimate, R @ rng.uniform(1, 2, R.shape[1]))
    probe = rng.normal(size=(len(estimate.problem.y), 1))
    here = derivatives_times(estimate, R, probe, estimate.theta)[:, :, 0].T
    there = derivatives_times(estimate, R, probe, moved)[:, :, 0].T
    outside_span = there - here @ linalg.lstsq(here, there)[0]
    return bool(linalg.norm(outside_span) < 1e-11 * linalg.norm(there))
