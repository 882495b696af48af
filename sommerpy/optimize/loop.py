"""The iteration: step until the score certifies a maximum, and recover where AI falters.

    trigger        when                                                 then, until one gains
    info-solve     the AI system is ill-conditioned or points downhill  regularised AI, EM, AI
    line-search    no fraction of the AI step is accepted               EM, regularised AI
    backtracking   three AI steps running each took four halvings       EM, regularised AI, AI
    low-gain       three AI steps running each gained almost nothing    EM, regularised AI, AI

A trigger needs a score that is not small, and the iteration after a recovery always tries plain AI.
"""

from __future__ import annotations

import time
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.control import Control
from sommerpy.optimize.likelihood import Likelihood, Point
from sommerpy.optimize.observed import differenced, observed_information
from sommerpy.optimize.probe import revive_vanished_terms, step_along_face
from sommerpy.optimize.proposal import FAR, QuadraticModel, Secant
from sommerpy.optimize.record import Record
from sommerpy.optimize.space import Space
from sommerpy.optimize.steps import Step, Stepper, attempt, blend_weight
from sommerpy.optimize.uncertainty import Uncertainty, uncertainty

PATIENCE = 3
SECANTS = 6
SLOW = 12  # iterations, after which AI is not converging as it should
LOWEST_FLOOR = 1e-10


@dataclass(frozen=True)
class Optimum:
    """Where a climb ended. `point` is the model's, or lies a last short step beyond it."""

    point: Point
    model: QuadraticModel
    stop: str
    record: Record

    @property
    def converged(self) -> bool:
        return self.stop == "converged"

    @property
    def history(self) -> list[dict[str, Any]]:
        return self.record.history

    @cached_property
    def uncertainty(self) -> Uncertainty:
        return uncertainty(self.model, self.converged)


def maximise(likelihood: Likelihood, space: Space, theta: Array, control: Control, exact: bool = True) -> Optimum:
    """Climb from θ. Without an `exact` determinant there is no line search, and the score alone is brought to zero."""
    began = time.perf_counter()
    model = QuadraticModel(space, likelihood.at(space.nearest(theta)))
    climb = Climb(model, control, Record(model.point, control, began), exact, likelihood.work["likelihoodEvaluations"])
    del model  # its factorisation may be large
    stop = None
    while stop is None:
        stop = climb.iterate()
    point = _leave_floor(climb.model) if stop == "converged" and exact else climb.model.point
    return Optimum(point, climb.model, stop, climb.record)


@dataclass
class Climb:
    """The state of one ascent."""

    model: QuadraticModel
    control: Control
    record: Record
    exact: bool
    refreshed: int  # the count of evaluations at the start, or when the observed information was last taken
    settled: bool = False  # without a line search: the last step was too small to matter
    em_margin: float = 0.1  # pure EM asks for the certificate when this share of the tolerance seems left to gain

    @property
    def policy(self) -> str:
        if self.control.blends:
            return "scheduled"
        automatic = self.exact and self.control.update.blendWeight is None
        return f"auto:{self.control.update.recovery}" if automatic else "off"

    @property
    def _is_flat(self) -> bool:
        return self.model.predicted_gain <= self.control.convergence.likelihoodTol

    def iterate(self) -> str | None:
        """Take one step, or give the reason to stop."""
        weight = blend_weight(self.control, self.record.iteration)
        if self.settled or (self._em_has_converged() if weight == 1 else self._has_converged()):
            return self._arrive()
        if self.record.iteration > self.control.convergence.maxIters:
            return "maxIters"
        if weight == 0 and self.exact and self._wants_observed():
            self.model = replace(self.model, secants=(), observed=observed_information(self.model))
            self.refreshed = self.record.work["likelihoodEvaluations"]
        step, policy = self._step(weight)
        if step is None:
            return self._arrive() if self._is_flat else "stalled"
        self._accept(step, policy, weight)
        return None

    def _arrive(self) -> str | None:
        """The score is small. That ends the climb, unless the floor is in the way or a probe finds a way up."""
        if _floor_cost(self.model) > 1e-3:
            # A floor that costs this much may be hiding a residual variance that is small but not zero.
            self.model, self.settled = _below_floor(self.model, 0.01), False
            return None
        point = (
            (revive_vanished_terms(self.model) or step_along_face(self.model))
            if self.exact and not self.control.blends
            else None
        )
        if point is None:
            return "converged"
        if self.record.iteration > self.control.convergence.maxIters:
            return "maxIters"
        self._accept(Step(point, "probe", np.nan), self.policy, 0.0)
        return None

    def _is_still(self) -> bool:
        tolerance = self.control.convergence.parameterTol
        return bool(np.all(np.abs(self.model.full_step) <= tolerance * np.abs(self.model.phi)))

    def _has_converged(self) -> bool:
        change = abs(self.record.history[-1]["deltaLL"])
        return self._is_flat and bool(self._is_still() or change <= self.control.convergence.likelihoodTol)

    def _em_has_converged(self) -> bool:
        """EM's gains fall geometrically. The AI is built only once their sum to infinity looks small."""
        before, last = ([np.nan] + [row["deltaLL"] for row in self.record.history[-2:]])[-2:]
        if not last * before <= self.em_margin * self.control.convergence.likelihoodTol * (before - last):
            return False
        self.em_margin /= 10
        return self._has_converged()

    def _wants_observed(self) -> bool:
        """It costs an evaluation for each parameter, so it waits until faltering steps have cost about as much."""
        history, cost = self.record.history, len(differenced(self.model))
        spent = self.record.work["likelihoodEvaluations"] - self.refreshed
        if not cost or self._is_flat or not history[-1]["deltaLL"] < FAR:
            return False
        if self.model.observed is not None:
            return 4 * spent >= cost
        return spent >= cost and (len(history) > SLOW or sum(row["line"] < 0.5 for row in history[-4:]) > 1)

    def _step(self, weight: float) -> tuple[Step | None, str]:
        """The step, and the policy or trigger that chose it."""
        stepper = Stepper(self.model, self.control, self.record, self.exact)
        if weight > 0:
            return stepper.blended(weight), self.policy
        slow = self.record.iteration % SLOW == 0 or self.record.history[-1]["update"] == "probe"
        if slow and self.exact and (point := step_along_face(self.model)):
            return Step(point, "probe", np.nan), self.policy
        if self._is_flat:
            return stepper.ai(trials=1), self.policy
        if not self.policy.startswith("auto"):
            return stepper.ai(), self.policy
        trigger = self._trigger()
        if trigger is None and (step := stepper.ai()):
            return step, self.policy
        remedies = {
            None: (stepper.recovery, stepper.regularised),
            "info-solve": (stepper.regularised, stepper.recovery, stepper.ai),
        }.get(trigger, (stepper.recovery, stepper.regularised, stepper.ai))
        trigger = trigger or "line-search"
        self.record.recovery["iterations"].append(self.record.iteration)
        self.record.recovery["reasons"].append(trigger)
        return next(filter(None, (remedy() for remedy in remedies)), None), trigger

    def _trigger(self) -> str | None:
        recent = self.record.history[-PATIENCE:]
        if recent[-1]["policy"] not in ("-", self.policy):
            return None
        if all(row["policy"] == self.policy for row in recent):
            if all(row["line"] <= 0.5**4 for row in recent):
                return "backtracking"
            if all(row["deltaLL"] < self.control.convergence.likelihoodTol for row in recent):
                return "low-gain"
        return None if self.model.is_reliable else "info-solve"

    def _accept(self, step: Step, policy: str, weight: float) -> None:
        old, point = self.model, step.point
        self.settled = not self.exact and self._is_still()
        learns = weight < 1 and step.update != "probe"
        self.model = (
            QuadraticModel(old.space, point, _secants(old, point), old.observed)
            if learns
            else QuadraticModel(old.space, point)
        )
        self.record.work["acceptedStates"] += 1
        self.record.blend["weights"].append(1.0 if step.update in ("EM", "PXEM") else weight)
        self.record.blend["stepNorms"].append(float(np.linalg.norm((self.model.phi - old.phi) / old.sizes)))
        change = point.llf - old.point.llf if self.exact else old.predicted_gain
        self.record.add(
            point, deltaLL=change, update=step.update, policy=policy, trust=step.trust, line=step.line, notPD=step.notPD
        )


def _secants(model: QuadraticModel, point: Point) -> list[Secant]:
    if model.predicted_gain > FAR:
        return []
    secant = model.space.phi(point.theta) - model.phi, model.g - model.space.T.T @ point.score
    return [*model.secants, secant][-SECANTS:]


def _below_floor(model: QuadraticModel, factor: float) -> QuadraticModel:
    return replace(model, space=replace(model.space, floor=max(model.space.floor * factor, LOWEST_FLOOR)))


def _floor_cost(model: QuadraticModel) -> float:
    return _below_floor(model, 0.0).predicted_gain - model.predicted_gain


def _leave_floor(model: QuadraticModel) -> Point:
    """Take the last step towards a zero residual on the likelihood alone, since the score loses its digits there."""
    cost = _floor_cost(model)
    if cost < 1e-6:
        return model.point
    lowered = _below_floor(model, 3e-7 / cost)
    point = attempt(lowered, lowered.phi + lowered.full_step)
    return point if point is not None and 0 < point.llf - model.point.llf < 2 * cost + 1e-6 else model.point
