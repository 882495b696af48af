"""The likelihood of expectation propagation, in the form that the optimizer climbs.

Once the sweeps have settled (Rasmussen and Williams 2006, §3.6),

    ℓ = the working model's + Σ [log Z − log N(z; μ, v + d)],

and ℓ is stationary in the sites. So its score is the working model's in the covariances, and Σ ∂log Z at fixed cavities
in a dispersion or in a family's own parameters ψ. These follow θ, in a term that has no records.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from sommerpy.base.arrays import Array
from sommerpy.base.progress import tick
from sommerpy.covariance.factor import Factor
from sommerpy.covariance.shape import DiagonalShape, Shape
from sommerpy.covariance.structure import Structure
from sommerpy.design.problem import Problem, Term
from sommerpy.engines.planner import Plan
from sommerpy.glmm.families import Observations, Tilted
from sommerpy.glmm.liability import LogPrior, liability_priors
from sommerpy.glmm.outset import FirstModel
from sommerpy.glmm.sites import Sites, Sweep, WorkingModel, sweeps
from sommerpy.optimize.likelihood import Likelihood, Point
from sommerpy.optimize.proposal import QuadraticModel
from sommerpy.optimize.space import Space
from sommerpy.relationship.base import Independent

SETTLED = 1e-14  # an error of the sites, in units of the log-likelihood, for each record
ROUGH = 1e-2  # the share of what is left to gain that their error may be
NUDGES = (0.002, 0.02)  # the shortest and the longest, in standard errors
STEP = 1e-4  # relative, of the differences in a dispersion or in ψ
RUNAWAY = 100  # times the link's own variance: a heritability of 0.99
REMEMBERED = 3  # points, from whose sites those of the next are foreseen


@dataclass(frozen=True, eq=False)
class OwnParameters(Factor):
    """ψ, on which no covariance depends."""

    is_linear = True

    def at(self, theta: Array) -> Shape:
        return DiagonalShape(np.ones(1), np.zeros((len(theta), 1)))


def with_own_parameters(problem: Problem, records: Observations) -> Problem:
    """They are scales on the link, like deviations, and not ranges, which would be tried from several starts."""
    if not records.parameters:
        return problem
    parameters = tuple(replace(parameter, units=((0, 0.5),)) for parameter in records.parameters)
    structure = Structure((OwnParameters(pd.RangeIndex(1), parameters),))
    term = Term("the family", sparse.csr_array((len(problem.y), 1)), structure, Independent(pd.RangeIndex(1)))
    return replace(problem, residual=(*problem.residual, term))


class Visit(NamedTuple):
    theta: Array
    sites: Sites


class PropagatedLikelihood(Likelihood):
    """The engine's problem has the rows and the first weights of the working model. `space` is over θ and ψ."""

    is_gaussian = False

    def __init__(self, chosen: Plan, space: Space, first: FirstModel) -> None:
        super().__init__(chosen.engine, chosen.route.flops)
        working = self.problem
        self.problem = space.problem
        self.space = space
        self.records = first.records
        self.roughness = ROUGH
        self.last_gain = 0.0
        self.settled = SETTLED * len(self.y)
        self.nudge = np.clip(2000 * np.sqrt(self.settled), *NUDGES)  # far longer than the error of the sites
        self.scale = first.scale
        is_count = np.isnan(first.link_variance) & ~self.records.is_liability & (self.records.ends != 0)
        self.link_variance = np.where(is_count, np.pi**2 / 3, first.link_variance)  # zeros are scores too
        centre = working.X @ self.origin
        self.eta_origin = first.offset + centre / self.scale
        self.first_sites = Sites(first.sites.weights, first.sites.z - centre)
        self.visits: deque[Visit] = deque(maxlen=REMEMBERED)
        self.frees_residual = bool((space.is_free & space.in_residual)[: len(working.parameters)].any())
        self.priors = []
        if self.engine.reml:
            self.priors = list(liability_priors(working, first, self.engine.control))

    def at(self, theta: Array, to_beat: float = -np.inf) -> PropagatedPoint:
        """The sweeps end when their error is slight beside what a step from here would gain."""
        self.work["likelihoodEvaluations"] += 1
        working = self.engine.problem
        count = len(working.parameters)
        covariances = working.covariances(theta[:count])
        model = WorkingModel(self.engine, covariances, self.records.at(theta[count:]), self.scale, self.eta_origin)
        prior = self._log_prior(model, len(theta))
        allowed = None
        for sweep in sweeps(model, self._foreseen(theta, model)):
            self.work["sweeps"] += 1
            tick(detail=f"sweep {self.work['sweeps']}")
            if allowed is None:
                likely_gain = max(sweep.error / 3, self.last_gain / 100)
                allowed = max(self.settled, self.roughness * likely_gain)
            if sweep.error > allowed:
                continue
            point = PropagatedPoint(self, theta, sweep, prior)
            if point.llf + 100 * sweep.error < to_beat:
                return point
            self.last_gain = self._left_to_gain(point)
            allowed = max(self.settled, sweep.evaluation.rounding**2, self.roughness * self.last_gain)
            if sweep.error <= allowed:
                break
        self.visits.append(Visit(theta, sweep.asked))
        return point

    def _left_to_gain(self, point: Point) -> float:
        """Nothing where the climb may end, since the score is differenced from there."""
        gain = QuadraticModel(self.space, point).predicted_gain
        return gain if gain > self.engine.control.convergence.likelihoodTol else 0.0

    def _log_prior(self, model: WorkingModel, count: int) -> LogPrior:
        value = 0.0
        gradient = np.zeros(count)
        by_dispersion = np.zeros(len(self.y))
        is_dispersed = self.frees_residual or np.any(model.dispersion != 1)
        for prior in self.priors:
            found = prior.at(model.covariances, model.dispersion if is_dispersed else None)
            by_dispersion += found.by_dispersion
            value += found.value
            gradient[: len(found.gradient)] += found.gradient
        return LogPrior(value, gradient, by_dispersion)

    def _foreseen(self, theta: Array, model: WorkingModel) -> Sites:
        """The sites of the nearest point so far, moved linearly towards or away from the others'."""
        if not self.visits:
            return self.first_sites
        sizes = np.maximum(self.space.sizes, np.abs(theta))
        nearest, *others = sorted(self.visits, key=lambda visit: np.linalg.norm((visit.theta - theta) / sizes))
        if not others:
            return nearest.sites
        courses = np.array([visit.theta - nearest.theta for visit in others]) / sizes
        shares = np.linalg.lstsq(courses.T, (theta - nearest.theta) / sizes, rcond=1e-2)[0]
        if np.abs(shares).sum() > 10:
            return nearest.sites
        here = nearest.sites.natural
        moved = here + sum(share * (visit.sites.natural - here) for share, visit in zip(shares, others))
        return nearest.sites.towards(moved, model.heaviest)

    def runs_away(self, point: Point) -> bool:
        return bool(self.runaways(point))

    def runaways(self, point: Point) -> list[int]:
        """The terms that dwarf a liability's own variance, and would grow further."""
        found = []
        for position, (term, part) in enumerate(zip(self.engine.problem.terms, self.problem.slices)):
            degrees = term.structure.scale_degrees()
            if position >= len(self.problem.random):  # its σ² is held, so it grows through its ratios
                degrees = np.array([parameter.degree for parameter in term.structure.parameters])
            rise = (point.score * point.theta * self.space.is_free)[part] @ degrees
            if rise > 0 and (self.liability_shares(point, position) > RUNAWAY).any():
                found.append(position)
        return found

    def liability_shares(self, point: Point, position: int) -> Array:
        """About the variance that a term gives each record, over the link's own. It is NaN where that has none."""
        variances = self.problem.terms[position].rough_variances(point.covariances[position])
        if position >= len(self.problem.random):
            return np.where(self.records.is_score, variances / self.link_variance, np.nan)
        return np.asarray(variances / self.scale**2 / self.link_variance)

    def sharpened(self, point: Point) -> Point:
        self.roughness = 0.0
        assert isinstance(point, PropagatedPoint)
        return point if point.sweep.error <= self.settled else self.at(point.theta)


class Slopes(NamedTuple):
    """For each record, the derivatives of log Z and of g in one parameter."""

    of_log_mass: Array
    of_slope: Array

    @classmethod
    def between(cls, below: Tilted, above: Tilted, width: Array | float) -> Slopes:
        return cls((above.log_mass - below.log_mass) / width, (above.slope - below.slope) / width)


class PropagatedPoint(Point):
    likelihood: PropagatedLikelihood

    def __init__(self, likelihood: PropagatedLikelihood, theta: Array, sweep: Sweep, prior: LogPrior) -> None:
        super().__init__(likelihood, theta, likelihood.problem.covariances(theta), sweep.evaluation, sweep.sites.z)
        self.sweep = sweep
        self.prior = prior
        self.llf += sweep.log_ratio + prior.value

    @cached_property
    def _own_slopes(self) -> dict[int, Slopes]:
        """By the position in θ of each ψ that is free."""
        model = self.sweep.model
        first = len(model.engine.problem.parameters)
        slopes = {}
        for k in np.flatnonzero([not p.fixed for p in model.records.parameters]):
            step = np.zeros(len(self.theta) - first)
            step[k] = STEP * self.theta[first + k]
            moved = (model.records.at(self.theta[first:] + change) for change in (-step, step))
            below, above = (records.tilted(*self.sweep.cavities, model.dispersion) for records in moved)
            slopes[first + int(k)] = Slopes.between(below, above, 2 * step[k])
        return slopes

    def _beyond_variance(self) -> Array:
        """For each record, ∂log Z / ∂R_ii less what the working model finds by taking R_ii for a variance of η."""
        sweep = self.sweep
        model = sweep.model
        if model.records.is_liability.all():
            return np.zeros(len(self.r))
        step = STEP * model.dispersion
        below, above = (model.records.tilted(*sweep.cavities, model.dispersion + change) for change in (-step, step))
        as_variance = (self.r**2 - sweep.evaluation.record_traces()) / 2
        return np.where(
            model.records.is_liability, 0.0, Slopes.between(below, above, 2 * step).of_log_mass - as_variance
        )

    @cached_property
    def traces(self) -> Array:
        """With all else that the score has, beside the quadratic forms."""
        self.likelihood.work["scoreEvaluations"] += 1
        working = self.sweep.model.engine.problem
        others = self.prior.gradient.copy()
        for position, slopes in self._own_slopes.items():
            others[position] = slopes.of_log_mass.sum()
        if self.likelihood.frees_residual:
            beyond = self._beyond_variance() + self.prior.by_dispersion
            for position in range(len(working.random), len(working.terms)):
                term = working.terms[position]
                a = np.arange(term.shape[0])
                by_coordinate = term.totals(beyond).reshape(term.shape).sum(axis=1)
                others[working.slices[position]] += self.covariances[position].contract(by_coordinate, a, a)
        traces = self.evaluation.traces()
        return np.pad(traces, (0, len(others) - len(traces))) - 2 * others

    @cached_property
    def information(self) -> Array:
        """A change of ψ shifts each z, which the working model weighs. What it does besides is met by each record."""
        information = super().information
        if self._own_slopes:
            sweep = self.sweep
            of_log_mass, of_slope = np.moveaxis(np.array(list(self._own_slopes.values())), 0, -1)
            scale = sweep.model.scale[:, None]
            shifts = -of_slope / scale * sweep.spread[:, None]
            besides = of_log_mass - shifts * self.r[:, None]
            own = np.ix_(list(self._own_slopes), list(self._own_slopes))
            information[own] = besides.T @ besides + shifts.T @ self.evaluation.project(shifts)
        return information
