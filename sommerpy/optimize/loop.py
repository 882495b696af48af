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
from typing import NamedTuple

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.control import Control
from sommerpy.optimize.likelihood import Likelihood, Point
from sommerpy.optimize.observed import differenced, with_observed_information
from sommerpy.optimize.probe import revive_vanished_terms, step_along_face
from sommerpy.optimize.proposal import QuadraticModel, Secant, far_gain
from sommerpy.optimize.record import Iterate, Record
from sommerpy.optimize.ridge import leap_along_ridge
from sommerpy.optimize.space import Space
from sommerpy.optimize.steps import Step, Stepper, attempt, blend_weight
from sommerpy.optimize.uncertainty import Uncertainty, uncertainty

PATIENCE = 3
SECANTS = 6  # and more for many parameters
SLOW = 12  # iterations, after which AI is not converging as it should
COURSE = 4  # iterations, which show where a slow climb is heading
DEAR = 2e10  # flops in an iteration
LOWEST_FLOOR = 1e-10


class Rival(NamedTuple):
    """An earlier maximum. After so many evaluations of the fit, a climb that is not about to pass it is given up."""

    llf: float
    evaluations: float

    def ends(self, model: QuadraticModel) -> bool:
        point = model.point
        if point.likelihood.work["likelihoodEvaluations"] < self.evaluations:
            return False
        in_sight = 0.0 if model.is_far else model.predicted_gain
        return point.llf + in_sight < self.llf + 1e-4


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
    def history(self) -> list[Iterate]:
        *earlier, last = self.record.history
        return [*earlier, last | {"LogLik": self.point.llf} if np.isnan(last["LogLik"]) else last]

    @cached_property
    def uncertainty(self) -> Uncertainty:
        return uncertainty(self.model, self.converged)


def maximise(
    likelihood: Likelihood, space: Space, theta: Array, control: Control, exact: bool = True, rival: Rival | None = None
) -> Optimum:
    """Climb from θ. Without an `exact` determinant there is no line search, and the score alone is brought to zero."""
    climb = _begin(likelihood, space, theta, control, exact)
    stop = None
    while stop is None:
        stop = "abandoned" if rival and rival.ends(climb.model) else climb.iterate()
    point = climb.model.point
    if stop == "converged" and exact:
        point = _leave_floor(climb.model)
    return Optimum(point, climb.model, stop, climb.record)


def rough_maximum(likelihood: Likelihood, space: Space, theta: Array, control: Control, exact: bool) -> Point:
    """Where `maxIters` steps lead, or fewer if they come near the maximum. The last point costs no derivatives."""
    climb = _begin(likelihood, space, theta, control, exact)
    for _ in range(control.convergence.maxIters):
        was_near = not climb.model.is_far
        if climb.iterate() or was_near:
            break
    return climb.model.point


def _begin(likelihood: Likelihood, space: Space, theta: Array, control: Control, exact: bool) -> Climb:
    began = time.perf_counter()
    model = QuadraticModel(space, likelihood.at(space.nearest(theta)))
    record = Record(model.point, control, began)
    evaluations = likelihood.work["likelihoodEvaluations"]
    return Climb(model, control, record, exact, evaluations, is_dear=exact and likelihood.flops > DEAR)


@dataclass
class Climb:
    """The state of one ascent."""

    model: QuadraticModel
    control: Control
    record: Record
    exact: bool
    observed_at: int  # the count of evaluations at the start, or when the observed information was last taken
    is_dear: bool = False  # an iteration costs so much that none is spent on polishing
    settled: bool = False  # without a line search: the last step was too small to matter
    stuck: bool = False  # the last iteration found no step
    damping: float = 0.0
    em_margin: float = 0.1  # pure EM asks for the certificate when this share of the tolerance seems left to gain

    @property
    def _likelihood(self) -> Likelihood:
        return self.model.point.likelihood

    @property
    def _recovers(self) -> bool:
        """Recovery needs a line search, and is left off for a user who has set the weight of EM."""
        return self.exact and self.control.update.blendWeight is None

    @property
    def policy(self) -> str:
        if self.control.blends:
            return "scheduled"
        return f"auto:{self.control.update.recovery}" if self._recovers else "off"

    @property
    def _tolerance(self) -> float:
        """Once the line search falters, no more is asked of the likelihood than its rounding allows."""
        asked = self.control.convergence.likelihoodTol
        rounding = self.model.point.evaluation.rounding
        if self.stuck:
            return max(10 * asked, rounding)
        return max(asked, rounding) if self.record.last["line"] < 0.5 else asked

    @property
    def _is_flat(self) -> bool:
        return self.model.predicted_gain <= self._tolerance

    @property
    def _is_out_of_iterations(self) -> bool:
        return self.record.iteration > self.control.convergence.maxIters

    def iterate(self) -> str | None:
        """Take one step, or give the reason to stop."""
        weight = blend_weight(self.control, self.record.iteration)
        has_converged = self._em_has_converged if weight == 1 else self._has_converged
        if self.settled or has_converged():
            return self._finish()
        if self._likelihood.runs_away(self.model.point):
            return "unbounded"
        if self._is_out_of_iterations:
            return "maxIters"
        if weight == 0 and self.exact and self._wants_observed():
            self.model, _ = with_observed_information(self.model)
            self.observed_at = self.record.work["likelihoodEvaluations"]
        step, policy = self._step(weight)
        self.stuck = step is None
        if step is None:
            return self._finish() if self._is_flat else "stalled"
        self._accept(step, policy, weight)
        return None

    def _finish(self) -> str | None:
        """The score is small. That ends the climb, unless the floor is in the way or a probe finds a way up."""
        if _floor_cost(self.model) > 1e-3:
            # A floor that costs this much may be hiding a residual variance that is small but not zero.
            self.model = _with_lower_floor(self.model, 0.01)
            self.settled = False
            return None
        if not self.exact or self.control.blends:
            return "converged"
        point = revive_vanished_terms(self.model) or step_along_face(self.model)
        if point is None:
            return "converged"
        if self._is_out_of_iterations:
            return "maxIters"
        self._accept(Step(point, "probe", line=np.nan), self.policy, weight=0.0)
        return None

    def _is_still(self) -> bool:
        allowed = self.control.convergence.parameterTol * np.abs(self.model.phi)
        return bool(np.all(np.abs(self.model.full_step) <= allowed))

    def _has_converged(self) -> bool:
        change = abs(self.record.last["deltaLL"])
        return self._is_flat and bool(self.is_dear or self._is_still() or change <= self._tolerance)

    def _em_has_converged(self) -> bool:
        """EM's gains fall geometrically. The AI is built only once their sum to infinity looks small."""
        history = self.record.history
        if len(history) < 3:
            return False  # the start has no gain, and a rate needs two
        before = history[-2]["deltaLL"]
        last = history[-1]["deltaLL"]
        # That sum is last / (1 − last / before).
        if not last * before <= self.em_margin * self._tolerance * (before - last):
            return False
        self.em_margin /= 10
        return self._has_converged()

    def _wants_observed(self) -> bool:
        """It costs an evaluation for each parameter, so it waits until faltering steps have cost about as much."""
        cost = len(differenced(self.model))
        spent = self.record.work["likelihoodEvaluations"] - self.observed_at
        is_near = self.record.last["deltaLL"] < far_gain(self.model.space)
        if not cost or self._is_flat or not is_near:
            return False
        if self.model.observed is not None:
            return 4 * spent >= cost
        history = self.record.history
        short_steps = sum(row["line"] < 0.5 for row in history[-4:])
        falters = len(history) > SLOW or short_steps > 1
        return falters and spent >= cost

    def _crawls(self) -> bool:
        """Asked every few iterations of a slow climb: whether its gains have stopped falling fast."""
        iteration = self.record.iteration
        if not self._recovers or iteration < SLOW or iteration % COURSE:
            return False
        gains = [row["deltaLL"] for row in self.record.history[-COURSE:]]
        return sum(gains[-2:]) > (0.5 if self.is_dear else 0.03) * sum(gains[:2])

    def _step(self, weight: float) -> tuple[Step | None, str]:
        """The step, and the policy or trigger that chose it."""
        stepper = Stepper(self.model, self.control, self.record, self.exact, self.damping)
        if weight > 0:
            return stepper.blended(weight), self.policy
        is_slow = self.record.iteration % SLOW == 0 or self.record.last["update"] == "probe"
        if is_slow and self.exact:
            point = step_along_face(self.model)
            if point is not None:
                return Step(point, "probe", line=np.nan), self.policy
        if self._crawls():
            point = leap_along_ridge(self.model, self.record.history[-COURSE]["theta"])
            if point is not None:
                return Step(point, "probe", line=np.nan), self.policy
        if self._is_flat:
            return stepper.ai(trials=1), self.policy
        if not self._recovers:
            return stepper.ai(), self.policy
        trigger = self._trigger()
        if trigger is None:
            step = stepper.ai()
            if step is not None:
                return step, self.policy
            trigger = "line-search"
        return self._recover(stepper, trigger), trigger

    def _recover(self, stepper: Stepper, trigger: str) -> Step | None:
        self.record.recovery.iterations.append(self.record.iteration)
        self.record.recovery.reasons.append(trigger)
        if trigger == "info-solve":
            return stepper.regularised() or stepper.em() or stepper.ai()
        if trigger == "line-search":
            return stepper.em() or stepper.regularised()
        return stepper.em() or stepper.regularised() or stepper.ai()

    def _trigger(self) -> str | None:
        has_just_recovered = self.record.last["policy"] not in ("-", self.policy)
        if has_just_recovered:
            return None
        recent = self.record.history[-PATIENCE:]
        if all(row["policy"] == self.policy for row in recent):
            if all(row["line"] <= 0.5**4 for row in recent):
                return "backtracking"
            if all(row["deltaLL"] < self._tolerance for row in recent):
                return "low-gain"
        return None if self.model.is_reliable else "info-solve"

    def _accept(self, step: Step, policy: str, weight: float) -> None:
        point = step.point
        self.damping = step.damping
        self.settled = not self.exact and self._is_still()
        change = point.llf - self.model.point.llf if self.exact else self.model.predicted_gain
        moved = self.model.space.phi(point.theta) - self.model.phi
        relative_step = moved / self.model.sizes
        if weight < 1 and step.update != "probe":
            self._move_and_learn(point, moved)
        else:
            self.model = QuadraticModel(self.model.space, point)

        record = self.record
        record.work["acceptedStates"] += 1
        record.blend.weights.append(1.0 if step.update in ("EM", "PXEM") else weight)
        record.blend.stepNorms.append(float(np.linalg.norm(relative_step)))
        record.add(
            point, deltaLL=change, update=step.update, policy=policy, trust=step.trust, line=step.line, notPD=step.notPD
        )

    def _move_and_learn(self, point: Point, moved: Array) -> None:
        """Near the maximum a step is a secant, and from afar too if AI is only a guess.

        The old point's factor is let go before the new score needs room.
        """
        space = self.model.space
        if self.model.is_far and self._likelihood.is_gaussian:
            self.model = QuadraticModel(space, point, observed=self.model.observed)
            return
        g = self.model.g
        before = None if self._likelihood.is_gaussian else self.model.expected_curvatures
        self.model = replace(self.model, point=point)
        if before is not None:
            g = g * _growth(before, self.model, moved)
        secants = [*self.model.secants, Secant(moved, fall=g - self.model.g)]
        self.model = replace(self.model, secants=secants[-(SECANTS + min(len(space) // 10, 20)) :])


def _growth(before: Array, model: QuadraticModel, moved: Array) -> Array:
    """Of the curvatures over a step. Divided by its curvature, the score of a variance is nearly a straight line.

    An information changes by no more than the square of its variance does. Beyond that, AI shows only its noise.
    """
    most = np.square(np.clip((model.phi - moved) / np.maximum(model.phi, 1e-9 * model.sizes), 0.1, 10))
    return np.clip(model.expected_curvatures / before, np.minimum(most, 1), np.maximum(most, 1))


def _with_lower_floor(model: QuadraticModel, factor: float) -> QuadraticModel:
    floor = max(model.space.floor * factor, LOWEST_FLOOR)
    return replace(model, space=replace(model.space, floor=floor))


def _floor_cost(model: QuadraticModel) -> float:
    return _with_lower_floor(model, 0.0).predicted_gain - model.predicted_gain


def _leave_floor(model: QuadraticModel) -> Point:
    """Take the last step towards a zero residual on the likelihood alone, since the score loses its digits there."""
    cost = _floor_cost(model)
    if cost < 1e-6:
        return model.point
    lowered = _with_lower_floor(model, 3e-7 / cost)
    point = attempt(lowered, lowered.phi + lowered.full_step)
    if point is None:
        return model.point
    gain = point.llf - model.point.llf
    is_plausible = 0 < gain < 2 * cost + 1e-6
    return point if is_plausible else model.point
