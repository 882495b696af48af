"""A fit by expectation propagation: from the first working model up the likelihood, and back to the design's terms."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
from scipy import linalg

from sommerpy.base.arrays import Array
from sommerpy.control import Control
from sommerpy.design.build import Design
from sommerpy.design.problem import Problem
from sommerpy.engines.planner import Plan, plan
from sommerpy.glmm.ep import PropagatedLikelihood, PropagatedPoint, with_own_parameters
from sommerpy.glmm.families import Observations
from sommerpy.glmm.outset import FirstModel
from sommerpy.glmm.unbounded import (
    mark_unbounded,
    refuse_endless_classes,
    refuse_few_measurements,
    refuse_lone_effects,
    unbounded_terms,
)
from sommerpy.linalg.cholesky import shared_analyses
from sommerpy.linalg.threads import blas_threads
from sommerpy.optimize.estimate import Outset, ascend, prepare, summarised
from sommerpy.optimize.likelihood import Likelihood
from sommerpy.optimize.loop import Optimum
from sommerpy.optimize.observed import Nudge, with_observed_information
from sommerpy.optimize.outcome import Ascent, Estimate, Shifts
from sommerpy.optimize.proposal import QuadraticModel
from sommerpy.optimize.space import Space
from sommerpy.optimize.uncertainty import Uncertainty, uncertainty
from sommerpy.optimize.whitening import Whitening

CLIMBS = 3


@dataclass(frozen=True, eq=False)
class Propagation:
    """The last working model, and the family with the estimates of its own parameters."""

    family: Any
    response: Array
    weights: Array
    working_weights: Array
    own_errors: Array
    sweeps: int

    integration: ClassVar[str] = "ep"

    def problem(self, design: Design) -> Problem:
        return replace(design.problem(self.response, self.weights), working_weights=self.working_weights)


def propagate(
    first: FirstModel, reml: bool, control: Control, theta: Array | None, is_known: bool, starts: int
) -> tuple[Estimate, Propagation]:
    """Climb from θ, as `estimate` does. If θ `is_known`, only the family's own parameters move."""
    if control.formulation == "spectral":  # no rotation suits records that all have their own variances
        control = replace(control, formulation="auto")
    if reml and not is_known:
        refuse_few_measurements(first.problem, first.records)
    whitening = None if is_known else Whitening.find(first.problem)
    problem = first.problem if whitening is None else whitening.whitened
    if whitening is not None and theta is not None:
        theta = whitening.forward(theta)
    with shared_analyses():
        chosen = plan(problem, reml, control, known=is_known, climbs=starts)
        with blas_threads(chosen.route.flops):
            outset = _outset(chosen, first.records, theta, is_known)
            likelihood = PropagatedLikelihood(chosen, outset.space, first)
            optimum, ascent, curvature = _certified(likelihood, chosen, outset, starts)
    found = uncertainty(optimum.model, optimum.converged, curvature.observed)
    outcome = summarised(optimum, ascent, found, chosen, outset)
    unbounded = unbounded_terms(likelihood, optimum, found)
    if unbounded:
        ascent = ascent._replace(stop="unbounded")
        found = mark_unbounded(found, problem, unbounded)
        outcome = replace(outcome, converged=False, ascent=ascent, uncertainty=found)
    outcome, shifts, own_errors = _without_own_parameters(outcome, problem, curvature.beta_slopes)
    if is_known:
        outcome = replace(outcome, ascent=None, uncertainty=Uncertainty.of_known(len(outcome.theta)))
    if whitening is not None:
        outcome = whitening.back(outcome)
        shifts = shifts._replace(theta=whitening.M @ shifts.theta)
    assert isinstance(optimum.point, PropagatedPoint)
    refuse_endless_classes(first.design, optimum.point.sweep.model.records)
    return _on_the_design(first, outcome, optimum.point, shifts, own_errors)


def _outset(chosen: Plan, records: Observations, theta: Array | None, is_known: bool) -> Outset:
    """Over θ and then ψ."""
    problem = chosen.engine.problem
    floor = chosen.engine.control.execution.inverseTol
    if theta is not None and is_known:
        held = tuple(range(len(theta)))
        outset = Outset(Space(problem, theta, np.abs(theta) + (theta == 0), floor, held), theta, True, ())
    else:
        outset = prepare(Likelihood(chosen.engine, chosen.route.flops), chosen, theta)
        refuse_lone_effects(problem, records, floor)
    space = replace(
        outset.space,
        problem=with_own_parameters(problem, records),
        anchor=np.append(outset.space.anchor, records.values),
        sizes=np.append(outset.space.sizes, np.maximum(records.values, 0.1)),
    )
    return outset._replace(space=space, start=np.append(outset.start, records.values))


def _ascend(likelihood: PropagatedLikelihood, chosen: Plan, outset: Outset, starts: int) -> tuple[Optimum, Ascent]:
    """A log-density that is not concave may ask for a negative weight, and is given the least instead.

    The score is then not quite the likelihood's slope, so the last steps follow the score alone.
    """
    optimum, ascent = ascend(likelihood, chosen, outset, starts)
    assert isinstance(optimum.point, PropagatedPoint)
    if optimum.stop == "stalled" and (optimum.point.sweep.tilted.curvature < 0).any():
        likelihood.roughness = 0.0
        return ascend(likelihood, chosen, outset._replace(start=optimum.point.theta, is_guided=True), 1, exact=False)
    return optimum, ascent


class Curvature(NamedTuple):
    observed: Array | None  # the information, in the free coordinates
    beta_slopes: Array  # of β̂ in θ and ψ


def _certified(
    likelihood: PropagatedLikelihood, chosen: Plan, outset: Outset, starts: int
) -> tuple[Optimum, Ascent, Curvature]:
    """A climb has converged only if the observed information agrees, since its own was learnt from secants."""
    tolerance = 100 * chosen.engine.control.convergence.likelihoodTol
    for _ in range(CLIMBS):
        optimum, ascent = _ascend(likelihood, chosen, outset, starts)
        model, nudges = with_observed_information(optimum.model)
        curvature = Curvature(model.observed, _beta_slopes(model, nudges))
        gain = model.predicted_gain
        if not optimum.converged or gain <= max(tolerance, optimum.point.evaluation.rounding):
            return optimum, ascent, curvature
        outset = outset._replace(start=optimum.point.theta, is_guided=True)
        starts = 1
    return replace(optimum, stop="stalled"), ascent._replace(stop="stalled", certificate=np.sqrt(2 * gain)), curvature


def _beta_slopes(model: QuadraticModel, nudges: list[Nudge]) -> Array:
    space = model.space
    slopes = np.zeros((len(model.point.beta), len(space.anchor)))
    if nudges:
        steps = np.array([nudge.step for nudge in nudges]) / model.sizes
        slopes[:, space.leaders] = linalg.lstsq(steps, [nudge.beta for nudge in nudges])[0].T / model.sizes
    return slopes


def _without_own_parameters(outcome: Estimate, problem: Problem, slopes: Array) -> tuple[Estimate, Shifts, Array]:
    """The estimate over θ alone, the shifts, and the standard errors of ψ."""
    count = len(problem.parameters)
    whole = outcome.uncertainty
    own_names = [parameter.name for parameter in outcome.problem.parameters[count:]]
    root = whole.root_on_face()
    history = [
        {**row, **dict(zip(own_names, row["theta"][count:])), "theta": row["theta"][:count]} for row in outcome.history
    ]
    outcome = replace(
        outcome,
        problem=problem,
        theta=outcome.theta[:count],
        effects=outcome.effects[: len(problem.terms)],
        uncertainty=whole.leading(count),
        sizes=outcome.sizes[:count],
        history=history,
        _point=None,
    )
    return outcome, Shifts(root[:count], root[count:], slopes @ root), whole.errors(np.eye(len(root))[count:])


def _on_the_design(
    first: FirstModel, outcome: Estimate, point: PropagatedPoint, shifts: Shifts, own_errors: Array
) -> tuple[Estimate, Propagation]:
    """With all the columns of X. A separated record's site lies at its fitted value, and so moves nothing."""
    design = first.design
    model = point.sweep.model
    random = sum((term.Z @ u for term, u in zip(design.random, outcome.effects)), np.zeros(len(design.index)))
    beta = first.widened(outcome.beta, random)
    z = model.origin - first.offset + point.sweep.sites.z / model.scale
    notes = [*model.records.notes, *model.records.limit_notes]
    if first.separation is not None:
        z = np.where(first.is_separated, design.fixed.X @ beta + random, z)
        of_beta = np.zeros((len(beta), shifts.beta.shape[1]))
        of_beta[first.separation.rest.kept] = shifts.beta
        shifts = shifts._replace(beta=of_beta)
        notes.append(first.separation.note(design))
    sweeps = point.likelihood.work["sweeps"]
    last = Propagation(model.records.family, z, first.weights, point.sweep.sites.weights, own_errors, sweeps)
    outcome = replace(outcome, problem=last.problem(design), beta=beta, shifts=shifts, notes=(*notes, *outcome.notes))
    return replace(outcome, separation=first.separation), last
