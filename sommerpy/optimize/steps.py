"""One iteration: a direction from AI, EM or both, and a search along it. Only the likelihood accepts a step."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.base.memory import size_text
from sommerpy.control import Control
from sommerpy.optimize.em.expansion import regress
from sommerpy.optimize.em.m_step import exact_axis, is_reduced_rank, m_step
from sommerpy.optimize.em.moments import Posterior
from sommerpy.optimize.likelihood import Point
from sommerpy.optimize.proposal import QuadraticModel
from sommerpy.optimize.record import Record
from sommerpy.optimize.space import Space

LINE_TRIALS = 25
LEAST_GAIN = 1e-10  # of a recovery step
RIDGES = (1e-4, 1e-2, 1.0, 1e2)
LAST_WEIGHT = 0.03  # where a decaying blend ends


class Step(NamedTuple):
    point: Point
    update: str
    line: float  # the share of the proposal that was taken
    trust: float = np.nan  # the share of the AI step that the caps allowed
    notPD: int = 0  # trials at which V was not positive definite


def blend_weight(control: Control, iteration: int) -> float:
    """The weight of EM in an iteration, counted from one."""
    weight = control.update.blendWeight or 0.0
    if isinstance(weight, tuple):
        return float(weight[min(iteration, len(weight)) - 1])
    if weight <= 1:
        return float(weight)
    length = min(weight, control.convergence.maxIters)
    return LAST_WEIGHT ** min((iteration - 1) / max(length - 1, 1), 1.0)


def attempt(model: QuadraticModel, phi: Array) -> Point | None:
    """The point at φ, or None where V is not positive definite."""
    try:
        point = model.point.likelihood.at(model.space.theta(np.clip(phi, *model.space.bounds)))
    except np.linalg.LinAlgError:
        return None
    return point if np.isfinite(point.llf) else None


@dataclass(frozen=True)
class Stepper:
    """The ways to go on from one point. Each gives None if it finds no better one."""

    model: QuadraticModel
    control: Control
    record: Record
    exact: bool = True

    def ai(self, trials: int = LINE_TRIALS) -> Step | None:
        step = self._search(direction := self.model.step(), "AI" if self.model.observed is None else "Newton", trials)
        return step and step._replace(trust=self.model.trust(direction))

    def regularised(self) -> Step | None:
        """AI with a growing ridge, which turns it towards the score."""
        record = self.record.recovery
        for ridge in RIDGES:
            self.record.work["regularizedAttempts"] += 1
            if not self.model.g @ (direction := self.model.step(ridge)) > 0:
                continue
            record["regularizedIterations"].append(self.record.iteration)
            record["regularizedRidges"].append(ridge)
            if step := self._search(direction, "AI-reg", least=LEAST_GAIN):
                self.record.work["regularizedAcceptedSteps"] += 1
                return step._replace(trust=self.model.trust(direction))
        return None

    def recovery(self) -> Step | None:
        """EM or PX-EM unasked, so with no moments that would take much longer than the fit."""
        self.record.work["attemptedSteps"] += 1
        for name, direction in self._em_directions(Posterior.cheap(self.model.point, self.control)):
            if step := self._search(direction, name, least=LEAST_GAIN):
                self.record.work["acceptedSteps"] += 1
                return step
        return None

    def blended(self, weight: float) -> Step | None:
        """(1 − w) Δ_AI + w Δ_EM. The set is convex, so the mixture is feasible."""
        posterior = Posterior(self.model.point, self.control.execution.memory())
        if np.ravel(np.array(self.control.update.blendWeight))[-1] == 1:
            _require_moments(posterior, self.model.space)
        ai = self.model.step() if weight < 1 else 0.0
        for name, em in self._em_directions(posterior):
            update = name if weight == 1 else f"AI+{name}:{weight:.2f}"
            if step := self._search((1 - weight) * ai + weight * em, update):
                return step if weight == 1 else step._replace(trust=self.model.trust(np.asarray(ai)))
        return None

    def _em_directions(self, posterior: Posterior) -> Iterator[tuple[str, Array]]:
        """The PX-EM direction if it is wanted, and then, for when that is rejected, the EM direction."""
        space, phi, blend, work = self.model.space, self.model.phi, self.record.blend, self.record.work
        seed = m_step(posterior, space)
        work.update(momentPreparations=1, mStepEvaluations=seed.evaluations)
        blend["qGains"].append(float(seed.gain))
        blend["mStepConverged"].append(seed.converged)
        if self.control.update.recovery == "pxem" and space.problem.random:
            expansion = regress(posterior, space, seed.theta, expand=True)
            blend["pxConverged"].append(expansion is not None)
            if expansion is not None:
                work["pxEvaluations"] += 1
                blend["pxQGains"].append(float(seed.gain + expansion.gain))
                blend["pxLogExpansion"].append(expansion.log_expansion)
                yield "PXEM", space.phi(expansion.theta) - phi
            work["pxEMFallbacks"] += 1
        loaded = regress(posterior, space, seed.theta, expand=False)
        blend["qGains"][-1] += loaded.gain if loaded else 0.0
        yield "EM", space.phi((loaded or seed).theta) - phi

    def _search(self, direction: Array, update: str, trials: int = LINE_TRIALS, least: float = 0.0) -> Step | None:
        """Halve the step until the likelihood rises by a share of what its slope promises."""
        model, failures = self.model, 0
        direction = self.control.proposal.stepWeight * direction
        slope = model.g @ direction
        for length in 0.5 ** np.arange(trials):
            point = attempt(model, model.phi + length * direction)
            if point is None:
                failures += 1
            elif not self.exact or point.llf - model.point.llf > max(1e-4 * length * slope, least):
                return Step(point, update, float(length), notPD=failures)
            elif length * slope < max(least, 1e-14):
                break  # no shorter step can gain enough
        return None


def _require_moments(posterior: Posterior, space: Space) -> None:
    """Pure EM would never arrive if a term's shape could not move."""
    for position, (term, part) in enumerate(zip(space.problem.terms, space.problem.slices)):
        if not space.is_free[part].any() or exact_axis(space, position) is not None:
            continue
        loadings = sum(len(factor.parameters) for factor in term.structure.factors if is_reduced_rank(factor))
        if not posterior.affords_table(term) or not posterior.affords_gram(loadings):
            raise ValueError(
                f"update.blendWeight=1 needs the moments of the {term.shape[0]:,} coordinates of {term.label}, which "
                f"do not fit in {size_text(posterior.memory)}. Raise execution.denseMemoryMB, or lower the weight."
            )
