"""From a problem to its estimates: plan, start, check, climb."""

from __future__ import annotations

from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from sommerpy.arrays import Array
from sommerpy.control import Control, Convergence, Diagnostics, Update
from sommerpy.design.problem import Problem
from sommerpy.engines.planner import Plan, plan
from sommerpy.linalg.threads import blas_threads
from sommerpy.optimize.identify import unestimable_levels
from sommerpy.optimize.likelihood import Likelihood, Point
from sommerpy.optimize.loop import maximise
from sommerpy.optimize.pilot import piloted_start
from sommerpy.optimize.search import best_of, spare_starts
from sommerpy.optimize.space import Space
from sommerpy.optimize.starts import default_start
from sommerpy.optimize.uncertainty import Uncertainty

PILOT_ITERATIONS = 2


@dataclass(frozen=True, eq=False)
class Estimate:
    """The numerical outcome of a fit.

    Attributes
    ----------
    effects
        The predictions û of each term, in the order of its columns.
    sizes
        The typical size of each parameter in θ.
    dimension
        The number of covariance parameters that were estimated.
    """

    problem: Problem
    reml: bool
    control: Control
    theta: Array
    llf: float
    beta: Array
    effects: list[Array]
    converged: bool
    uncertainty: Uncertainty
    sizes: Array
    dimension: int
    history: list[dict[str, Any]]
    diagnostics: dict[str, Any]
    notes: tuple[str, ...] = ()
    _point: Point | None = field(default=None, repr=False)

    @property
    def point(self) -> Point:
        """The engine's state at the estimates. It is not pickled, but factorised again when next needed."""
        if self._point is None:
            chosen = plan(self.problem, self.reml, self.control, known=self.diagnostics["determinant"] == "absent")
            point = Likelihood(chosen.engine).at(self.theta)
            point.evaluation.diagnostics()  # ends an iterative route's progress bar
            object.__setattr__(self, "_point", point)
            return point
        return self._point

    def __getstate__(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(self)} | {"_point": None}


def estimate(problem: Problem, reml: bool, control: Control, theta: Array | None = None, starts: int = 1) -> Estimate:
    """Maximise the likelihood from θ, in which NaN means the default start, and from `starts` − 1 random ones."""
    chosen = plan(problem, reml, control)
    with blas_threads(chosen.flops):
        start, likelihood = default_start(problem), Likelihood(chosen.engine)
        space = Space(problem, start.theta, start.units, control.execution.inverseTol)
        absorbed = unestimable_levels(space)
        space = _holding(space, tuple(absorbed))
        unguided, theta = theta is None, np.full(len(start.theta), np.nan) if theta is None else theta
        if np.isnan(theta).any():
            piloted = piloted_start(problem, start.theta, lambda pilot: _rough_fit(pilot, likelihood, control))
            theta = np.where(np.isnan(theta), chosen.engine.refine_start(piloted), theta)
        optimum = maximise(likelihood, space, theta, control, chosen.determinant == "exact")
        if starts == 1 and unguided:
            starts += spare_starts(optimum, control, chosen.flops)
        optimum, survey = best_of(optimum, space, control, starts)
    return _estimate(
        optimum.point,
        chosen,
        optimum.diagnostics() | {"starts": survey},
        converged=optimum.converged,
        uncertainty=optimum.uncertainty,
        sizes=start.units,
        dimension=len(space) - space.symmetries(optimum.point.theta).shape[1],
        history=optimum.history,
        notes=tuple(absorbed.values()),
    )


def evaluate(problem: Problem, reml: bool, control: Control, theta: Array) -> Estimate:
    """The model at known covariances."""
    chosen, count = plan(problem, reml, control, known=True), len(theta)
    with blas_threads(chosen.flops):
        try:
            with np.errstate(divide="ignore", invalid="ignore"):
                point = Likelihood(chosen.engine).at(theta)
        except np.linalg.LinAlgError:
            raise ValueError("covPar leaves the records with a singular covariance. Check the residual.") from None
    known = Uncertainty(np.full(count, "fixed", dtype=object), np.zeros((count, count)), np.zeros((count, 0)))
    history = [{"iter": 0, "LogLik": point.llf, "theta": theta}]
    return _estimate(
        point, chosen, {}, converged=True, uncertainty=known, sizes=np.abs(theta), dimension=0, history=history
    )


def _estimate(point: Point, chosen: Plan, diagnostics: dict[str, Any], **outcome: Any) -> Estimate:
    engine, diagnostics = chosen.engine, chosen.diagnostics | diagnostics | point.evaluation.diagnostics()
    outcome["converged"] &= not diagnostics.get("iterative", {}).get("unconverged")
    effects = point.evaluation.random_effects()
    return Estimate(
        problem=point.problem,
        reml=engine.reml,
        control=engine.control,
        theta=point.theta,
        llf=point.llf,
        beta=point.beta,
        effects=effects + point.effects[len(effects) :],
        diagnostics=diagnostics,
        _point=point,
        **outcome,
    )


def _holding(space: Space, held: tuple[int, ...]) -> Space:
    """Drop the random levels that the fixed effects absorb. Residual ones keep their starts, since R⁻¹ must exist."""
    anchor, first_residual = space.anchor.copy(), space.problem.slices[len(space.problem.random)].start
    anchor[[i for i in held if i < first_residual]] = 0.0
    return replace(space, anchor=anchor, held=held) if held else space


def _rough_fit(problem: Problem, main: Likelihood, control: Control) -> Point:
    """A few iterations on the pilot model, whose work counts as that of the main one."""
    update = Update(control.update.blendWeight or 0.0)
    control = replace(control, convergence=Convergence(PILOT_ITERATIONS), update=update, diagnostics=Diagnostics())
    chosen, start = plan(problem, main.engine.reml, control), default_start(problem)
    space, likelihood = (
        Space(problem, start.theta, start.units, control.execution.inverseTol),
        Likelihood(chosen.engine),
    )
    likelihood.work = main.work
    return maximise(likelihood, space, start.theta, control, chosen.determinant == "exact").point
