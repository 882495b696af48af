"""Climbs from several starts, for likelihoods with more than one maximum."""

from __future__ import annotations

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
TIGHT, LOOSE = 0.05, 0.25  # standard errors of a correlation, or of the logarithm of a range
DISTINCT = 1e-4  # maxima whose log-likelihoods differ by less are taken for one


def spare_starts(first: Optimum, control: Control, route: Route) -> int:
    """How many more starts a default fit takes: a few, if they are cheap and other maxima are likely."""
    space = first.model.space
    steered = control.update.blendWeight is not None or any(p.given for p in space.parameters)
    dear = route.flops > CHEAP and len(space.problem.y) > FEW_RECORDS
    if steered or not route.is_exact or first.stop == "maxIters" or dear:
        return 0
    has_loadings = any(factor.pilot() and space.is_free[at].any() for _, factor, at in space.problem.factors())
    singular_residual = any(cone.floor and cone.null_space(first.model.phi).size for cone in space.cones)
    return SPARE if has_loadings or singular_residual or (_shape_errors(first) > LOOSE).any() else 0


def _shape_errors(fit: Optimum) -> Array:
    """How loosely the data locate each correlation or range: infinite on the boundary, NaN for other coordinates."""
    model, space = fit.model, fit.model.space
    is_shape = np.array([p.degree == 0 for p in space.parameters], dtype=bool) & ~space.in_cone
    errors = np.sqrt(np.abs(fit.uncertainty.covariance.diagonal()))[space.leaders]
    errors /= np.where([p.degree == 0 and p.kind == "exp" for p in space.parameters], model.phi, 1.0)
    status = fit.uncertainty.status[space.leaders]
    return np.select([~is_shape | (status == "unestimable"), status == "boundary"], [np.nan, np.inf], errors)


def best_of(first: Optimum, space: Space, control: Control, starts: int) -> tuple[Optimum, Ascent]:
    """The highest of a first climb and of seeded random ones, and a record of where they all ended."""
    best, ends = first, [(first.point.llf, first.converged)]
    rng = np.random.default_rng(control.execution.seed)
    # A correlation that the data pin down seldom has a second maximum, and the climb back from near ±1 is long.
    pinned = starts > 1 and first.converged and _shape_errors(first) < TIGHT
    for number in range(2, starts + 1):
        if control.diagnostics.verbose:
            print(f"start {number} of {starts}")
        try:
            phi = np.where(pinned, first.model.phi, random_start(space, rng))
            found = maximise(first.point.likelihood, space, space.theta(phi), control)
        except np.linalg.LinAlgError:
            ends.append((np.nan, False))  # a family that the user wrote may have no covariance there
            continue
        ends.append((found.point.llf, found.converged))
        if found.point.llf + DISTINCT * found.converged > best.point.llf + DISTINCT * (best.converged + 0.1):
            best = found
    return best, Ascent(best.stop, len(best.history) - 1, best.model.certificate, len(ends), _maxima(ends))


def _maxima(ends: list[tuple[float, bool]]) -> tuple[Maximum, ...]:
    maxima: list[Maximum] = []
    for llf in sorted((llf for llf, converged in ends if converged), reverse=True):
        if maxima and maxima[-1].llf - llf <= DISTINCT:
            maxima[-1] = Maximum(maxima[-1].llf, maxima[-1].starts + 1)
        else:
            maxima.append(Maximum(llf, 1))
    return tuple(maxima)
