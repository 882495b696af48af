"""Climbs from several starts, for likelihoods with more than one maximum."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.control import Control
from sommerpy.engines.planner import Route
from sommerpy.optimize.loop import Optimum, maximise
from sommerpy.optimize.outcome import Ascent, Maximum
from sommerpy.optimize.space import Space
from sommerpy.optimize.starts import random_start

SPARE = 3
CHEAP = 1e9  # flops in an iteration
FEW_RECORDS = 1500  # these get the spare starts at any cost, so that the route does not decide the maximum
DISTINCT = 1e-4  # maxima whose log-likelihoods differ by less are taken for one

# Standard errors of a correlation, or of the logarithm of a range.
TIGHT = 0.05
LOOSE = 0.25


class ClimbEnd(NamedTuple):
    llf: float
    converged: bool


def spare_starts(first: Optimum, control: Control, route: Route) -> int:
    """How many more starts a default fit takes: a few, if they are cheap and other maxima are likely."""
    space = first.model.space
    steered = control.update.blendWeight is not None or any(p.given for p in space.parameters)
    dear = route.flops > CHEAP and len(space.problem.y) > FEW_RECORDS
    if steered or not route.is_exact or first.stop == "maxIters" or dear:
        return 0
    factors = space.problem.factors()
    has_loadings = any(factor.pilot() and space.is_free[at].any() for _, factor, at in factors)
    residual_cones = [cone for cone in space.cones if cone.floor]
    singular_residual = any(cone.null_space(first.model.phi).size for cone in residual_cones)
    if has_loadings or singular_residual or (_shape_errors(first) > LOOSE).any():
        return SPARE
    return 0


def _shape_errors(fit: Optimum) -> Array:
    """How loosely the data locate each correlation or range: infinite on the boundary, NaN for other coordinates."""
    space = fit.model.space
    is_unitless = space.degrees == 0
    is_shape = is_unitless & ~space.in_cone
    is_range = is_unitless & np.array([p.kind == "exp" for p in space.parameters], dtype=bool)
    status = fit.uncertainty.status[space.leaders]
    variances = fit.uncertainty.covariance.diagonal()[space.leaders]
    errors = np.sqrt(np.abs(variances))
    errors[is_range] /= fit.model.phi[is_range]
    errors[status == "boundary"] = np.inf
    errors[~is_shape | (status == "unestimable")] = np.nan
    return errors


def best_of(first: Optimum, space: Space, control: Control, starts: int) -> tuple[Optimum, Ascent]:
    """The highest of a first climb and of seeded random ones, and a record of where they all ended."""
    best = first
    ends = [ClimbEnd(first.point.llf, first.converged)]
    rng = np.random.default_rng(control.execution.seed)
    # A correlation that the data pin down seldom has a second maximum, and the climb back from near ±1 is long.
    pinned = np.zeros(len(space), dtype=bool)
    if starts > 1 and first.converged:
        pinned = _shape_errors(first) < TIGHT
    for number in range(2, starts + 1):
        if control.diagnostics.verbose:
            print(f"start {number} of {starts}")
        try:
            phi = np.where(pinned, first.model.phi, random_start(space, rng))
            found = maximise(first.point.likelihood, space, space.theta(phi), control)
        except np.linalg.LinAlgError:
            ends.append(ClimbEnd(np.nan, False))  # a family that the user wrote may have no covariance there
            continue
        ends.append(ClimbEnd(found.point.llf, found.converged))
        if _displaces(found, best):
            best = found
    ascent = Ascent(
        stop=best.stop,
        iterations=len(best.history) - 1,
        certificate=best.model.certificate,
        starts=len(ends),
        maxima=_maxima(ends),
    )
    return best, ascent


def _displaces(found: Optimum, best: Optimum) -> bool:
    """Convergence counts for DISTINCT in log-likelihood, and having come first for a tenth of that."""
    credit = DISTINCT if found.converged else 0.0
    head_start = 1.1 * DISTINCT if best.converged else 0.1 * DISTINCT
    return found.point.llf + credit > best.point.llf + head_start


def _maxima(ends: list[ClimbEnd]) -> tuple[Maximum, ...]:
    heights = sorted((end.llf for end in ends if end.converged), reverse=True)
    maxima: list[Maximum] = []
    for llf in heights:
        if maxima and maxima[-1].llf - llf <= DISTINCT:
            maxima[-1] = Maximum(maxima[-1].llf, maxima[-1].starts + 1)
        else:
            maxima.append(Maximum(llf, 1))
    return tuple(maxima)
