"""From a problem to its estimates: plan, start, check, climb."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array
from sommerpy.base.progress import stage
from sommerpy.control import Control, Convergence, Diagnostics, Update
from sommerpy.design.problem import Problem
from sommerpy.engines.planner import Plan, Route, plan, route_table
from sommerpy.linalg.threads import blas_threads
from sommerpy.optimize.completion import unbound
from sommerpy.optimize.degenerate import exact_record_notes, refuse_constant_records
from sommerpy.optimize.identify import unestimable_levels
from sommerpy.optimize.likelihood import Likelihood, Point
from sommerpy.optimize.loop import Optimum, maximise, rough_maximum
from sommerpy.optimize.outcome import Ascent, Estimate
from sommerpy.optimize.pilot import piloted_start
from sommerpy.optimize.sample import start_from_sample
from sommerpy.optimize.search import best_of, may_explore
from sommerpy.optimize.space import Space
from sommerpy.optimize.starts import default_space
from sommerpy.optimize.uncertainty import Uncertainty
from sommerpy.optimize.whitening import Whitening

PILOT_ITERATIONS = 3
WORTH_A_SAMPLE = 1e11  # flops in an iteration


def estimate(problem: Problem, reml: bool, control: Control, theta: Array | None = None, starts: int = 1) -> Estimate:
    """Maximise the likelihood from θ, in which NaN means the default start, and from `starts` − 1 random ones."""
    whitening = Whitening.find(problem)
    if whitening is not None:
        start = None if theta is None else whitening.forward(theta)
        return whitening.back(estimate(whitening.whitened, reml, control, start, starts))
    chosen = plan(problem, reml, control, climbs=starts)
    return climb(Likelihood(chosen.engine, chosen.route.flops), chosen, theta, starts)


def planned_routes(problem: Problem, reml: bool, control: Control) -> pd.DataFrame:
    """Those that `estimate` would weigh."""
    whitening = Whitening.find(problem)
    return route_table(problem if whitening is None else whitening.whitened, reml, control)


def climb(
    likelihood: Likelihood, chosen: Plan, theta: Array | None = None, starts: int = 1, line_search: bool = True
) -> Estimate:
    """`estimate`, on a route that is already planned. Only an exact route can have a line search."""
    with blas_threads(chosen.route.flops), chosen.engine.running():
        outset = prepare(likelihood, chosen, theta)
        exact = line_search and chosen.route.is_exact
        optimum, ascent = ascend(likelihood, chosen, outset, starts, exact)
    return summarised(optimum, ascent, optimum.uncertainty, chosen, outset)


class Outset(NamedTuple):
    """Where a climb may go, and where it starts."""

    space: Space
    start: Array
    is_guided: bool  # the start was given
    notes: tuple[str, ...]


def prepare(likelihood: Likelihood, chosen: Plan, theta: Array | None) -> Outset:
    """Check that the data can tell the parameters apart, and complete θ."""
    whole = default_space(likelihood.problem, chosen.engine.control.execution.inverseTol)
    absorbed = unestimable_levels(whole)
    space = _holding(whole, tuple(absorbed))
    refuse_constant_records(space)
    start = _completed(theta, whole.anchor, likelihood, chosen.route)
    return Outset(space, start, is_guided=theta is not None, notes=tuple(dict.fromkeys(absorbed.values())))


def ascend(
    likelihood: Likelihood, chosen: Plan, outset: Outset, starts: int, exact: bool = True
) -> tuple[Optimum, Ascent]:
    control = chosen.engine.control
    climb_in = partial(maximise, likelihood, control=control, exact=exact)
    first, space = unbound(climb_in(outset.space, outset.start), outset.space, climb_in)
    explore = not outset.is_guided and may_explore(first, control, chosen.route)
    return best_of(first, space, control, starts, explore)


def summarised(optimum: Optimum, ascent: Ascent, uncertainty: Uncertainty, chosen: Plan, outset: Outset) -> Estimate:
    space = outset.space
    outcome = _at_point(optimum.point, chosen)
    return replace(
        outcome,
        converged=optimum.converged and outcome.converged,
        uncertainty=uncertainty,
        sizes=space.sizes,
        dimension=len(space) - space.symmetries(optimum.point.theta).shape[1],
        ascent=ascent,
        history=optimum.history,
        counters={**outcome.counters, **optimum.record.counters()},
        notes=(*outset.notes, *exact_record_notes(optimum.model)),
    )


def evaluate(problem: Problem, reml: bool, control: Control, theta: Array) -> Estimate:
    """The model at known covariances."""
    chosen = plan(problem, reml, control, known=True)
    with blas_threads(chosen.route.flops), chosen.engine.running(), np.errstate(divide="ignore", invalid="ignore"):
        try:
            point = Likelihood(chosen.engine).at(theta)
        except np.linalg.LinAlgError:
            raise ValueError("covPar leaves the records with a singular covariance. Check the residual.") from None
    return _at_point(point, chosen)


def _at_point(point: Point, chosen: Plan) -> Estimate:
    """The outcome if the covariances were known to be these."""
    solves = point.evaluation.solve_counts()
    effects = point.evaluation.random_effects()
    return Estimate(
        problem=point.problem,
        reml=chosen.engine.reml,
        control=chosen.engine.control,
        theta=point.theta,
        llf=point.llf,
        beta=point.beta,
        effects=effects + point.effects[len(effects) :],
        converged=solves is None or not solves.unconverged,
        uncertainty=Uncertainty.of_known(len(point.theta)),
        sizes=np.abs(point.theta),
        dimension=0,
        route=chosen.route,
        ascent=None,
        solves=solves,
        history=[{"iter": 0, "LogLik": point.llf, "theta": point.theta}],
        counters={"plan": chosen.counters, **point.evaluation.counters()},
        _point=point,
    )


def _completed(theta: Array | None, default: Array, likelihood: Likelihood, route: Route) -> Array:
    """θ, with the best cheap start wherever it has NaN."""
    if theta is None:
        theta = np.full(len(default), np.nan)
    if not np.isnan(theta).any():
        return theta
    rough_fit = partial(_rough_fit, main=likelihood, route=route)
    piloted = piloted_start(likelihood.problem, default, rough_fit)
    refined = likelihood.engine.refine_start(piloted)
    if refined is piloted and route.is_exact and route.flops > WORTH_A_SAMPLE:
        refined = start_from_sample(likelihood.problem, piloted, rough_fit)
    return np.where(np.isnan(theta), refined, theta)


def _holding(space: Space, held: tuple[int, ...]) -> Space:
    """Drop the random levels that the fixed effects absorb. Residual variances stay, since R⁻¹ must exist."""
    if not held:
        return space
    anchor = space.anchor.copy()
    is_covariance = [p.lower < 0 for p in space.problem.parameters]
    anchor[[i for i in held if is_covariance[i] or not space.in_residual[i]]] = 0.0
    return replace(space, anchor=anchor, held=held)


def _rough_fit(problem: Problem, main: Likelihood, route: Route) -> Point:
    """A few iterations on the pilot model, whose work counts as that of the main one."""
    control = replace(
        main.engine.control,
        convergence=Convergence(PILOT_ITERATIONS),
        update=Update(main.engine.control.update.blendWeight or 0.0),
        diagnostics=Diagnostics(),
    )
    space = default_space(problem, control.execution.inverseTol)
    start = piloted_start(problem, space.anchor, partial(_rough_fit, main=main, route=route))
    chosen = plan(problem, main.engine.reml, control, like=route)
    likelihood = Likelihood(chosen.engine)
    likelihood.work = main.work
    with chosen.engine.running(), stage("pilot"):
        return rough_maximum(likelihood, space, start, control, chosen.route.is_exact)
