"""Penalised quasi-likelihood (Breslow and Clayton 1993) for g(μ) = η = offset + Xβ + Zu.

Each pass linearises the records at η, fits the Gaussian model to the working response z − offset with the working
weights w, and takes its fitted values as the next η. The passes end when the deviance stands still.

At known covariances that is the mode of the effects' posterior. A family's own parameters are taken to their maximum
at the fitted η of each pass.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array
from sommerpy.base.messages import few
from sommerpy.base.progress import stage
from sommerpy.control import Control, Diagnostics
from sommerpy.design.build import Design
from sommerpy.design.groups import plain_part
from sommerpy.design.problem import Problem
from sommerpy.glmm.families import Observations, has_alpha
from sommerpy.glmm.separation import separation_of
from sommerpy.linalg.cholesky import shared_analyses
from sommerpy.linalg.least_squares import LeastSquares
from sommerpy.optimize.estimate import estimate, evaluate
from sommerpy.optimize.outcome import Estimate

MEMORY = 4  # the earlier passes from which thresholds are extrapolated
GLM_STEPS = 25  # enough for a separated mean to come within 1e-6 of its end, under every link


@dataclass(frozen=True, eq=False)
class Linearisation:
    """The last working model, and the record of the passes. `family` has the estimates of its own parameters."""

    family: Any
    response: Array
    weights: Array
    passes: int
    settled: bool
    history: Sequence[Mapping[str, Any]] = ()

    integration: ClassVar[str] = "pql"

    def problem(self, design: Design) -> Problem:
        return design.problem(y=self.response, weights=self.weights)


def pql(
    design: Design,
    family: Any,
    control: Control,
    first_fit: Callable[..., Estimate],
    eta: Array | None = None,
) -> tuple[Estimate, Linearisation]:
    """Iterate from η, or from the fit of the fixed effects alone.

    `first_fit` fits the first working model. Each later one starts from the covariances of the one before.
    """
    settings = control.working
    quiet = replace(control, diagnostics=Diagnostics())
    records = Observations.of(design, family, settings.estimateTheta)
    notes = records.notes
    if (separation := separation_of(design, records)) is not None:
        notes.append(separation.note(design))
    offset = 0.0 if design.offset is None else design.offset
    passes: list[dict[str, Any]] = []
    with shared_analyses():
        dispersion = records.first_dispersion()
        if eta is None:
            eta = _fixed_effects_alone(design, records, offset, dispersion)
        fit = None
        step = np.zeros(len(eta))
        length = 1.0
        moves: list[Move] = []
        deviance = records.deviance(eta, dispersion)
        slack = float(np.clip(deviance, 1e-300, 1.0))  # a deviance may have units, in which one is large
        for number in range(1, settings.maxit + 1):
            z, w = records.working(eta, dispersion)
            problem = design.problem(y=z - offset, weights=w)
            with stage(f"pass {number}"):
                solve = partial(first_fit, control=quiet) if fit is None else partial(_again, fit)
                fit = solve(problem) if separation is None else _without(separation.rows, solve, problem)
            fitted = offset + design.fixed.X @ fit.beta + sum(t.Z @ u for t, u in zip(design.random, fit.effects))
            last_step = step
            step = records.towards(eta, fitted) - eta
            length = _relaxed(length, np.sqrt(w) * last_step, np.sqrt(w) * step)
            eta = eta + length * step

            dispersion = problem.residual_variances(problem.covariances(fit.theta))
            last_values = records.values
            records, eta = records.best_at(eta, dispersion)

            last_deviance = deviance
            deviance = records.deviance(eta, dispersion)
            deviance_change = abs(deviance - last_deviance) / (slack + abs(last_deviance))
            change = np.abs(records.values / last_values - 1).max(initial=deviance_change)
            row = {"iter": number, "deviance": deviance, "change": change, "iterations": len(fit.history) - 1}
            own = {parameter.name: parameter.start for parameter in records.parameters if not parameter.fixed}
            passes.append(row | own | {"theta": fit.theta})
            if control.diagnostics.verbose:
                print(f"PQL pass {number:>3}  deviance {deviance:.6f}  change {change:.1e}")
            settled = change <= settings.tol
            if settled:
                break
            if own and records.is_score.any() and number < settings.maxit:
                moves = [*moves[-MEMORY:], Move(records.values, records.values - last_values, eta)]
                values, eta = _extrapolated(moves)
                records = records.at(values)
                step = np.zeros(len(eta))  # a step back from here is no swing, and must not be damped
    assert fit is not None
    _require_means(design, records, fitted)
    notes = [*notes, *records.limit_notes, *fit.notes]
    # The likelihood of the working response is not that of the data, so it goes no further than here.
    outcome = replace(fit, control=control, llf=np.nan, converged=fit.converged and settled, notes=tuple(notes))
    outcome = replace(outcome, separation=separation)
    return outcome, Linearisation(records.family, z - offset, w, len(passes), settled, passes)


def unsettled_warning(linearisation: Linearisation) -> str:
    return (
        f"PQL reached working.maxit after {linearisation.passes} passes, and the last still changed the fit by "
        f"{linearisation.history[-1]['change']:.1e}, above working.tol. Raise working.maxit, or pass start=fit."
    )


def check_working(control: Control, family: Any) -> None:
    if control.working.estimateTheta and not has_alpha(family):
        raise ValueError("working.estimateTheta estimates the shape of a negative binomial, and needs that family.")


def _relaxed(length: float, last: Array, step: Array) -> float:
    """The share of the step to take. Where the passes swing to and fro, Aitken's secant aims between them."""
    if last @ step >= 0:
        return min(1.0, 1.5 * length)
    return max(0.1, length * float(last @ (last - step) / np.square(last - step).sum()))


class Move(NamedTuple):
    """The family's own parameters after a pass, what the pass added to them, and its η."""

    values: Array
    change: Array
    eta: Array


def _extrapolated(moves: Sequence[Move]) -> tuple[Array, Array]:
    """Thresholds and η spread out together, each waiting for the other. Anderson's secants find where that will end."""
    values, change, eta = moves[-1]
    value_steps, change_steps, eta_steps = (np.diff(past, axis=0)[-len(values) :].T for past in zip(*moves))
    shares = np.linalg.lstsq(change_steps, -change, rcond=1e-6)[0]
    shares /= max(1.0, np.abs(value_steps @ shares / values).max() / 0.3)
    return values + value_steps @ shares, eta + eta_steps @ shares


def _again(last: Estimate, problem: Problem) -> Estimate:
    fit = evaluate if last.ascent is None else estimate
    return fit(problem, last.reml, last.control, last.theta)


def _without(separated: Array, solve: Callable[[Problem], Estimate], problem: Problem) -> Estimate:
    """Covariances from the other records. The separated ones have no residuals, and would shrink a dispersion."""
    rest = problem.take(~separated)
    if not rest.parameters.all():  # a whole section is separated, and its variance concerns no other record
        return solve(problem)
    fit = solve(rest.problem)
    whole = evaluate(problem, fit.reml, fit.control, fit.theta)
    return replace(fit, problem=problem, beta=whole.beta, effects=whole.effects, _point=None)


def _fixed_effects_alone(design: Design, records: Observations, offset: Array | float, dispersion: Array) -> Array:
    """η of the generalised linear model, by reweighted least squares."""
    X = plain_part(design.fixed.X)
    eta = records.start()
    beta = np.zeros(X.shape[1])
    for _ in range(GLM_STEPS):
        z, w = records.working(eta, dispersion)
        weighted = sparse.diags_array(np.sqrt(w), format="csr") @ X
        before = beta
        beta = LeastSquares(weighted).coefficients(np.sqrt(w) * (z - offset))
        eta = records.towards(eta, offset + X @ beta)
        if np.abs(X @ (beta - before)).max() < 1e-4:
            break
    return eta


def _require_means(design: Design, records: Observations, eta: Array) -> None:
    bad = records.impossible(eta)
    if bad.any():
        raise ValueError(
            f"Under the {records.link_name(bad)} link, the fit puts the means of {bad.sum():,} records "
            f"(rows {few(design.index[bad])}) outside the range of {design.response.name}. Use a log link, or logit "
            "for proportions."
        )
