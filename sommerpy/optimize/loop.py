"""The iteration: propose, search along the proposal, accept, until the score certifies a maximum."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sommerpy.arrays import Array
from sommerpy.control import Control
from sommerpy.optimize.likelihood import Likelihood, Point
from sommerpy.optimize.proposal import FAR, Model, Secant
from sommerpy.optimize.space import Space
from sommerpy.optimize.uncertainty import Uncertainty, uncertainty

LINE_TRIALS = 25
RIDGES = (1e-2, 1.0, 1e2)
SECANTS = 6
LOWEST_FLOOR = 1e-10


@dataclass(frozen=True)
class Optimum:
    point: Point
    converged: bool
    uncertainty: Uncertainty
    history: list[dict[str, Any]]
    diagnostics: dict[str, Any]


def maximise(likelihood: Likelihood, space: Space, theta: Array, control: Control, exact: bool = True) -> Optimum:
    """Climb from θ. Without an `exact` determinant there is no line search, and the score alone is brought to zero."""
    began, settings = time.perf_counter(), control.convergence
    model = Model(space, likelihood.at(space.theta(space.feasible(space.phi(theta)))))
    history = [{"iter": 0, "LogLik": model.point.llf, "deltaLL": np.nan, "update": "start", "theta": model.point.theta}]
    change, settled, stop = np.inf, False, "maxIters"
    while True:
        if settled or _has_converged(model, change, control):
            lowered = _lower_floor(model)
            if lowered is None:
                stop = "converged"
                break
            model = lowered
        if len(history) > settings.maxIters:
            break
        point, update, length = _climb(likelihood, model, control, exact)
        if point is None:
            stop = "converged" if model.certificate**2 / 2 <= settings.likelihoodTol else "stalled"
            break
        change = point.llf - model.point.llf if exact else model.certificate**2 / 2
        settled = not exact and _is_still(model, control)
        model = Model(model.space, point, _secants(model, point))
        history.append(
            {"iter": len(history), "LogLik": point.llf, "deltaLL": change, "update": update, "line": length}
            | {"time": time.perf_counter() - began, "theta": point.theta}
        )
    point = _leave_floor(likelihood, model) if stop == "converged" and exact else model.point
    diagnostics = {"recovery": {"stopReason": stop, "scoreCertificate": model.certificate}}
    return Optimum(point, stop == "converged", uncertainty(model), history, diagnostics)


def _is_still(model: Model, control: Control) -> bool:
    return bool(np.all(np.abs(model.full_step) <= control.convergence.parameterTol * np.abs(model.phi)))


def _has_converged(model: Model, change: float, control: Control) -> bool:
    settings = control.convergence
    still = _is_still(model, control)
    return model.certificate**2 / 2 <= settings.likelihoodTol and bool(still or abs(change) <= settings.likelihoodTol)


def _climb(likelihood: Likelihood, model: Model, control: Control, exact: bool) -> tuple[Point | None, str, float]:
    """The AI step, or failing that a regularised one."""
    hopeless = model.certificate**2 / 2 <= control.convergence.likelihoodTol
    for ridge in (0.0,) if hopeless else (0.0, *RIDGES):
        step = control.proposal.stepWeight * model.step(ridge)
        for halvings in range(1 if hopeless else LINE_TRIALS):
            length = 0.5**halvings
            point = _try(likelihood, model.space, model.phi + length * step)
            if point is not None and (not exact or point.llf - model.point.llf > 1e-4 * length * (model.g @ step)):
                return point, "AI-reg" if ridge else "AI", length
    return None, "", 0.0


def _try(likelihood: Likelihood, space: Space, phi: Array) -> Point | None:
    try:
        return likelihood.at(space.theta(np.clip(phi, *space.bounds)))
    except np.linalg.LinAlgError:
        return None


def _secants(model: Model, point: Point) -> list[Secant]:
    if model.certificate**2 / 2 > FAR:
        return []
    secant = model.space.phi(point.theta) - model.phi, model.g - model.space.T.T @ point.score
    return [*model.secants, secant][-SECANTS:]


def _below_floor(model: Model, factor: float) -> Model:
    return replace(model, space=replace(model.space, floor=max(model.space.floor * factor, LOWEST_FLOOR)))


def _floor_cost(model: Model) -> float:
    return (_below_floor(model, 0.0).certificate ** 2 - model.certificate**2) / 2


def _lower_floor(model: Model) -> Model | None:
    """A floor that costs this much may be hiding a residual variance that is small but not zero."""
    return _below_floor(model, 0.01) if _floor_cost(model) > 1e-3 else None


def _leave_floor(likelihood: Likelihood, model: Model) -> Point:
    """Take the last step towards a zero residual on the likelihood alone, since the score loses its digits there."""
    cost = _floor_cost(model)
    if cost < 1e-6:
        return model.point
    lowered = _below_floor(model, 3e-7 / cost)
    point = _try(likelihood, lowered.space, lowered.phi + lowered.full_step)
    return point if point is not None and 0 < point.llf - model.point.llf < 2 * cost + 1e-6 else model.point
