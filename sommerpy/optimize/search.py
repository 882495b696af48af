"""Climbs from several starts, for likelihoods with more than one maximum."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.control import Control, Convergence
from sommerpy.engines.planner import Route
from sommerpy.optimize.loop import Optimum, maximise
from sommerpy.optimize.outcome import Ascent, Maximum
from sommerpy.optimize.ranges import best_by_section, range_starts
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


class Search:
    """The climbs of one fit. Only the best keeps its factorisation."""

    def __init__(self, first: Optimum, space: Space, control: Control) -> None:
        self.space = space
        self.control = control
        self.best = first
        self.ends = [ClimbEnd(first.point.llf, first.converged)]
        self.tops = [space.phi(first.point.theta)]

    def climb_from(self, phi: Array) -> None:
        if self.control.diagnostics.verbose:
            print(f"start {len(self.ends) + 1}")
        try:
            found = maximise(self.best.point.likelihood, self.space, self.space.theta(phi), self.control)
        except np.linalg.LinAlgError:
            self.ends.append(ClimbEnd(np.nan, False))  # a family that the user wrote may have no covariance there
            return
        self.ends.append(ClimbEnd(found.point.llf, found.converged))
        self.tops.append(self.space.phi(found.point.theta))
        if _displaces(found, self.best):
            self.best = found


def may_explore(first: Optimum, control: Control, route: Route) -> bool:
    """Whether the fit is left to find its own way, on a route that can compare maxima."""
    steered = control.update.blendWeight is not None or any(p.given for p in first.model.space.parameters)
    was_cut_short = first.stop == "maxIters" and control.convergence.maxIters < Convergence().maxIters
    return route.is_exact and not steered and not was_cut_short


def spare_starts(first: Optimum, route: Route) -> int:
    """How many more starts a default fit takes: a few, if they are cheap and other maxima are likely."""
    space = first.model.space
    if route.flops > CHEAP and len(space.problem.y) > FEW_RECORDS:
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


def best_of(first: Optimum, space: Space, control: Control, starts: int, explore: bool) -> tuple[Optimum, Ascent]:
    """The highest of a first climb and of further ones, and a record of where they all ended.

    With `explore`, a field beside a nugget starts at a short and a long range. `starts` − 1 random starts follow.
    """
    search = Search(first, space, control)
    if explore:
        for phi in range_starts(space):
            search.climb_from(phi)
        crossed = best_by_section(space, search.best.point, search.tops)
        if crossed is not None:
            search.climb_from(crossed)
    rng = np.random.default_rng(control.execution.seed)
    # A correlation that the data pin down seldom has a second maximum, and the climb back from near ±1 is long.
    pinned = np.zeros(len(space), dtype=bool)
    if starts > 1 and first.converged:
        pinned = _shape_errors(first) < TIGHT
    for _ in range(starts - 1):
        search.climb_from(np.where(pinned, first.model.phi, random_start(space, rng)))
    best = search.best
    ends = search.ends
    ascent = Ascent(
        stop=best.stop,
        iterations=len(best.history) - 1,
        certificate=best.model.certificate,
        starts=len(ends),
        maxima=_maxima(ends),
    )
    return best, ascent


def _displaces(found: Optimum, best: Optimum) -> bool:
    """Convergence counts for DISTINCT in log-likelihood, and having come first for a tenth of that.

    A climb that stalled has met rounding, so its height is no evidence against a maximum.
    """
    if best.converged and found.stop == "stalled":
        return False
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
