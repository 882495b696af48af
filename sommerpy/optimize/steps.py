"""One iteration: a direction from AI, EM or both, and a search along it. Only the likelihood accepts a step."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.base.memory import size_text
from sommerpy.control import Control
from sommerpy.optimize.bend import bent
from sommerpy.optimize.em.expansion import regress
from sommerpy.optimize.em.m_step import exact_axis, is_reduced_rank, m_step
from sommerpy.optimize.em.moments import Posterior
from sommerpy.optimize.likelihood import Point
from sommerpy.optimize.proposal import QuadraticModel
from sommerpy.optimize.record import Record
from sommerpy.optimize.space import Space

LINE_TRIALS = 25
DAMPED_TRIALS = 6
LEAST_DAMPING = 1e-3
MOST_BEND = 0.4
LEAST_GAIN = 1e-10  # of a recovery step
RIDGES = (1e-4, 1e-2, 1.0, 1e2)
LAST_WEIGHT = 0.03  # where a decaying blend ends


class Step(NamedTuple):
    point: Point
    update: str
    line: float  # the share of the proposal that was taken
    trust: float = np.nan  # the share of the AI step that the caps allowed
    notPD: int = 0  # trials at which V was not positive definite
    damping: float = 0.0  # with which the next step should begin


def blend_weight(control: Control, iteration: int) -> float:
    """The weight of EM in an iteration, counted from one."""
    weight = control.update.blendWeight or 0.0
    if isinstance(weight, tuple):
        return float(weight[min(iteration, len(weight)) - 1])
    if weight <= 1:
        return float(weight)
    length = min(weight, control.convergence.maxIters)
    progress = (iteration - 1) / max(length - 1, 1)
    return LAST_WEIGHT ** min(progress, 1.0)


def attempt(model: QuadraticModel, phi: Array, to_beat: float = -np.inf) -> Point | None:
    """The point at φ, or None where V is not positive definite. One that is far below `to_beat` may be inexact."""
    theta = model.space.theta(np.clip(phi, *model.space.bounds))
    try:
        point = model.point.likelihood.at(theta, to_beat)
    except np.linalg.LinAlgError:
        return None
    return point if point.evaluation.has_dear_determinant or np.isfinite(point.llf) else None


@dataclass(frozen=True)
class Stepper:
    """The ways to go on from one point. Each gives None if it finds no better one."""

    model: QuadraticModel
    control: Control
    record: Record
    exact: bool = True
    damping: float = 0.0

    def ai(self, trials: int = LINE_TRIALS) -> Step | None:
        update = "AI" if self.model.observed is None else "Newton"
        # The observed information has the valley's curvature already.
        is_curved = self.exact and trials > 1 and update == "AI" and not self.model.space.is_linear
        step = self._along_valley() if is_curved else None
        if step is not None:
            return step
        direction = self.model.step()
        step = self._search(direction, update, trials)
        return None if step is None else self._with_trust(step, direction)

    def _along_valley(self) -> Step | None:
        """Where V is curved, a poor step is damped and not halved, which shortens only its weak directions."""
        model = self.model
        damping = self.damping
        first = 0.0  # the length of the first step that is tried
        failures = 0
        for _ in range(DAMPED_TRIALS):
            straight = self.control.proposal.stepWeight * model.step(damping)
            found = bent(model, straight, damping)
            if found is None:
                return None
            if found.bend <= MOST_BEND:
                first = first or model.trust(straight)
                point = attempt(model, model.phi + found.step, model.point.llf)
                failures += point is None
                slope = float(model.g @ straight)
                gain = -np.inf if point is None else point.llf - model.point.llf
                if point is not None and gain > 1e-4 * abs(slope):
                    line = model.trust(straight) / max(first, 1e-300)
                    agreement = gain / max(model.gain(straight), slope / 2)
                    return Step(point, "AI", line, first, failures, _next_damping(damping, agreement))
            damping = max(5 * damping, 3 * LEAST_DAMPING)
        return None

    def regularised(self) -> Step | None:
        """AI with a growing ridge, which turns it towards the score."""
        record = self.record
        for ridge in RIDGES:
            record.work["regularizedAttempts"] += 1
            direction = self.model.step(ridge)
            is_uphill = self.model.g @ direction > 0
            if not is_uphill:
                continue
            record.recovery.regularizedIterations.append(record.iteration)
            record.recovery.regularizedRidges.append(ridge)
            step = self._search(direction, "AI-reg", least_gain=LEAST_GAIN)
            if step is not None:
                record.work["regularizedAcceptedSteps"] += 1
                return self._with_trust(step, direction)
        return None

    def em(self) -> Step | None:
        """EM or PX-EM unasked, so with no moments that would take much longer than the fit."""
        if not self.model.point.likelihood.is_gaussian:
            return None
        self.record.work["attemptedSteps"] += 1
        posterior = Posterior.cheap(self.model.point, self.control)
        for update, direction in self._em_directions(posterior):
            step = self._search(direction, update, least_gain=LEAST_GAIN)
            if step is not None:
                self.record.work["acceptedSteps"] += 1
                return step
        return None

    def blended(self, weight: float) -> Step | None:
        """(1 − w) Δ_AI + w Δ_EM. The set is convex, so the mixture is feasible."""
        posterior = Posterior(self.model.point, self.control.execution.memory())
        schedule = np.atleast_1d(np.array(self.control.update.blendWeight))
        if schedule[-1] == 1:
            _require_moments(posterior, self.model.space)
        is_pure = weight == 1
        ai = np.zeros(len(self.model.phi)) if is_pure else self.model.step()
        for name, em in self._em_directions(posterior):
            update = name if is_pure else f"AI+{name}:{weight:.2f}"
            step = self._search((1 - weight) * ai + weight * em, update)
            if step is not None:
                return step if is_pure else self._with_trust(step, ai)
        return None

    def _with_trust(self, step: Step, ai_direction: Array) -> Step:
        return step._replace(trust=self.model.trust(ai_direction))

    def _em_directions(self, posterior: Posterior) -> Iterator[tuple[str, Array]]:
        """The PX-EM direction if it is wanted, and then, for when that is rejected, the EM direction."""
        space = self.model.space
        blend = self.record.blend
        work = self.record.work
        seed = m_step(posterior, space)
        work.update(momentPreparations=1, mStepEvaluations=seed.evaluations)
        blend.qGains.append(float(seed.gain))
        blend.mStepConverged.append(seed.converged)

        if self.control.update.recovery == "pxem" and space.problem.random:
            expansion = regress(posterior, space, seed.theta, expand=True)
            blend.pxConverged.append(expansion is not None)
            if expansion is not None:
                work["pxEvaluations"] += 1
                blend.pxQGains.append(float(seed.gain + expansion.gain))
                blend.pxLogExpansion.append(expansion.log_expansion)
                yield "PXEM", space.phi(expansion.theta) - self.model.phi
            work["pxEMFallbacks"] += 1

        theta = seed.theta
        with_loadings = regress(posterior, space, seed.theta, expand=False)
        if with_loadings is not None:
            theta = with_loadings.theta
            blend.qGains[-1] += with_loadings.gain
        yield "EM", space.phi(theta) - self.model.phi

    def _search(self, direction: Array, update: str, trials: int = LINE_TRIALS, least_gain: float = 0.0) -> Step | None:
        """Halve the step until the likelihood rises by a share of what its slope promises."""
        model = self.model
        direction = self.control.proposal.stepWeight * direction
        slope = model.g @ direction
        failures = 0
        for length in 0.5 ** np.arange(trials):
            point = attempt(model, model.phi + length * direction, model.point.passing_llf)
            if point is None:
                failures += 1
                continue
            if not self.exact or point.llf - model.point.llf > max(1e-4 * length * slope, least_gain):
                return Step(point, update, float(length), notPD=failures)
            if length * slope < max(least_gain, 1e-14):
                break  # no shorter step can gain enough
        return None


def _next_damping(damping: float, agreement: float) -> float:
    """From the share of its predicted gain that a step achieved."""
    if agreement < 0.25:
        return max(2 * damping, LEAST_DAMPING)
    if agreement < 0.6:
        return damping
    return damping / 5 if damping > LEAST_DAMPING else 0.0


def _require_moments(posterior: Posterior, space: Space) -> None:
    """Pure EM would never arrive if a term's shape could not move."""
    problem = space.problem
    for position, (term, part) in enumerate(zip(problem.terms, problem.slices)):
        if not space.is_free[part].any() or exact_axis(space, position) is not None:
            continue
        reduced_rank = filter(is_reduced_rank, term.structure.factors)
        loadings = sum(len(factor.parameters) for factor in reduced_rank)
        if not posterior.affords_table(term) or not posterior.affords_gram(loadings):
            raise ValueError(
                f"update.blendWeight=1 needs the moments of the {term.shape[0]:,} coordinates of {term.label}, which "
                f"do not fit in {size_text(posterior.memory)}. Raise execution.denseMemoryMB, or lower the weight."
            )
