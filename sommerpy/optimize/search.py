"""Climbs from several starts, for likelihoods with more than one maximum."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.base.progress import stage
from sommerpy.control import Control, Convergence
from sommerpy.covariance.factor import Factor
from sommerpy.engines.planner import Route
from sommerpy.optimize.clones import clone_starts
from sommerpy.optimize.loop import Optimum, Rival, maximise
from sommerpy.optimize.outcome import Ascent, Maximum
from sommerpy.optimize.ranges import best_by_section, range_starts
from sommerpy.optimize.rough import rough_starts
from sommerpy.optimize.space import Space
from sommerpy.optimize.starts import random_start
from sommerpy.optimize.turns import loose_groups

SPARE = 3
BUDGET = 3  # the evaluations of the default's extra starts, as a multiple of those of the first climb
LEAST_CLIMB = 6
RANGE_CLIMBS = 45  # the two ranges of a field have this many at least, since a lower maximum there is common
TINY_RECORDS = 200
TINY_BUDGET = 150  # which so few records get at least, as it takes a fraction of a second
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

    def climb_from(self, phi: Array, evaluations: float = np.inf) -> None:
        """The climb is given up if it is still the lower after so many evaluations."""
        name = f"start {len(self.ends) + 1}"
        if self.control.diagnostics.verbose:
            print(name)
        rival = Rival(self.best.point.llf, self.spent + evaluations)
        try:
            with stage(name):
                found = maximise(
                    self.best.point.likelihood, self.space, self.space.theta(phi), self.control, rival=rival
                )
        except np.linalg.LinAlgError:
            self.ends.append(ClimbEnd(np.nan, False))  # a family that the user wrote may have no covariance there
            return
        self.ends.append(ClimbEnd(found.point.llf, found.converged))
        self.tops.append(self.space.phi(found.point.theta))
        if _displaces(found, self.best):
            self.best = found

    @property
    def spent(self) -> int:
        return self.best.point.likelihood.work["likelihoodEvaluations"]

    def climb_within(self, starts: list[Array], budget: float) -> None:
        """The starts share the evaluations that are left until the fit has made `budget` in all."""
        for number, phi in enumerate(starts):
            left = budget - self.spent - LEAST_CLIMB  # a climb ends only between iterations, so some are kept back
            if left >= LEAST_CLIMB:
                self.climb_from(phi, max(left / (len(starts) - number), LEAST_CLIMB))

    def turn_groups(self, budget: float) -> None:
        """Each is turned at the best maximum so far."""
        for group in loose_groups(self.space):
            theta = group.turned(self.best.point)
            if theta is not None:
                self.climb_within([self.space.phi(theta)], min(budget, self.spent + 2 * LEAST_CLIMB))


def may_explore(first: Optimum, control: Control, route: Route) -> bool:
    """Whether the fit is left to find its own way, on a route that can compare maxima."""
    steered = control.update.blendWeight is not None or any(p.given for p in first.model.space.parameters)
    was_cut_short = first.stop == "maxIters" and control.convergence.maxIters < Convergence().maxIters
    return route.is_exact and not steered and not was_cut_short


def _spare_starts(first: Optimum, rng: np.random.Generator) -> list[Array]:
    """A few for a default fit, if they are cheap and other maxima are likely. Only the terms in doubt start afresh."""
    space = first.model.space
    if first.point.likelihood.flops > CHEAP and len(space.problem.y) > FEW_RECORDS:
        return []
    errors = _shape_errors(first)
    in_doubt = np.isin(space.term_of, space.term_of[errors > LOOSE]) & ~(errors < TIGHT)
    if any(cone.floor and cone.null_space(first.model.phi).size for cone in space.cones):
        in_doubt[:] = True
    loaded = [(factor, at) for _, factor, at in space.problem.factors() if factor.rank and space.is_free[at].any()]
    for _, at in loaded:
        in_doubt |= np.isin(space.leaders, at)
    starts = list(clone_starts(space))
    if not in_doubt.any():
        return starts
    settled = 0.9 * first.model.phi + 0.1 * space.phi(space.anchor)
    for _ in range(SPARE):
        theta = space.theta(np.where(in_doubt, random_start(space, rng), settled))
        for factor, at in loaded:
            if space.is_free[at].all():
                variances = factor.at(first.point.theta[at]).diagonal() + 0.1 * factor.at(space.anchor[at]).diagonal()
                theta[at] = _random_loadings(factor, variances, rng)
        starts.append(space.phi(theta))
    return starts


def _random_loadings(factor: Factor, variances: Array, rng: np.random.Generator) -> Array:
    """Parameters that keep these variances."""
    directions = rng.normal(size=(factor.size, factor.rank))
    directions[:, 0] += 1.0
    common = rng.uniform(0.1, 0.95, factor.size) * variances
    loadings = directions * (np.sqrt(common) / np.linalg.norm(directions, axis=1))[:, None]
    return factor.from_loadings(loadings, variances - common)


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

    With `explore`, a field beside a nugget starts at a short and a long range, loadings are turned, and a few
    spare starts follow, all within a budget. The `starts` − 1 random starts that the user asks for replace the spare
    ones, and have none.
    """
    search = Search(first, space, control)
    rng = np.random.default_rng(control.execution.seed)
    if explore:
        least = TINY_BUDGET if len(space.problem.y) <= TINY_RECORDS else 0
        budget = search.spent + max(BUDGET * search.spent, least)
        search.climb_within(list(range_starts(space)), max(budget, search.spent + RANGE_CLIMBS))
        crossed = best_by_section(space, search.best.point, search.tops)
        if crossed is not None:
            search.climb_from(crossed)
        for phi in rough_starts(space):
            search.climb_from(phi, 2 * LEAST_CLIMB)
        search.turn_groups(budget)
        if starts == 1:
            search.climb_within(_spare_starts(search.best, rng), budget)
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
    if best.converged and found.stop == "stalled" or found.stop == "abandoned":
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
