"""The prior on the fixed effects of a trait that is scored on a liability.

REML integrates β out under a flat prior. But 0/1 records fix only β / s, where s² is the variance of the liability that
they cannot resolve, so a flat prior rewards a larger variance by p log s, without limit. The prior here is flat in
β / s. With c the link's own variance, and N trials in all,

    s² = c + (e^D − 1) / w,        D = [log|V| + log|X'V⁻¹X| − (the same at G = 0)] / (N − p),

for V = ZGZ' + diag(1 / (w · trials)). So s² = c + σ² if every trial has an effect of its own, and about c if each
effect has many trials, where REML is right as it is.

In Cox and Reid's (1987) orthogonal parameters, an effect with the reliability r counts in ∂s² by 1 − r². That is nearly
so when w is half the information I of a trial. Rare classes tell less of a variance than I suggests, so w is at most
(cI)², a bound that was set by simulation. The effects that a trial has to itself lower w, by the factor c / t², where
t² is c plus each term's variance over the number of trials that share an effect.

Where `rcov` gives the liabilities variances of their own, each record has its s, and counts by its leverage in X.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array
from sommerpy.control import Control
from sommerpy.covariance.structure import Kronecker
from sommerpy.design.problem import Problem, unit_residual
from sommerpy.engines.base import Engine, Evaluation
from sommerpy.engines.planner import plan
from sommerpy.glmm.outset import FirstModel


class LogPrior(NamedTuple):
    value: float
    gradient: Array  # in the parameters of the random terms
    by_dispersion: Array  # the slopes in each record's residual variance


@dataclass(frozen=True, eq=False)
class LiabilityPrior:
    """That of one trait. The rows of the engine's problem have the weights w · trials at t² = c."""

    engine: Engine
    link_variance: float  # c
    information: float  # w at t² = c
    trials: Array
    rows: Array  # a mask of its records, among all

    def _fixed_alone(self) -> Evaluation:
        problem = replace(self.engine.problem.written_out(), random=())  # sparse groups need their term's prior
        return plan(problem, True, Control(), known=True).engine.at((problem.residual[0].template,))

    @cached_property
    def _without_random(self) -> float:
        return self._fixed_alone().log_det

    @cached_property
    def _leverages(self) -> Array:
        return self._fixed_alone().diagonals().leverage

    @cached_property
    def _unshared(self) -> list[Array]:
        """For each term, what a unit of variance at each coordinate adds to t² / c."""
        found = []
        for term in self.engine.problem.random:
            squares = term.Z.power(2).sum(axis=0) / self.information
            sharing = np.maximum((term.Z != 0).T @ self.trials, 1.0)
            by_coordinate = (squares / sharing).reshape(term.shape).sum(axis=1) * term.relationship.typical_variance()
            found.append(by_coordinate / self.trials.sum() / self.link_variance)
        return found

    def at(self, covariances: Sequence[Kronecker], dispersion: Array | None = None) -> LogPrior:
        """−p log(s / √c). The `dispersion` of all the records is given if it is not always one."""
        problem = self.engine.problem
        n, p = problem.X.shape
        terms = list(zip(self._unshared, covariances))
        noise = 1 + sum(unshared @ sigma.diagonal() for unshared, sigma in terms)  # t² / c
        d_noise = np.concatenate([sigma.contract(u, np.arange(len(u)), np.arange(len(u))) for u, sigma in terms])

        residual = problem.residual[0].structure.at(np.array([noise]))
        evaluation = self.engine.at((*covariances[: len(terms)], residual))
        *traces, of_noise = evaluation.traces()
        freedom = self.trials.sum() - p
        D = (evaluation.log_det - self._without_random - (n - p) * np.log(noise)) / freedom
        dD = (traces + (of_noise - (n - p) / noise) * d_noise) / freedom

        efficiency = self.link_variance * self.information
        unresolved = noise * np.expm1(D) / efficiency
        d_unresolved = (d_noise * np.expm1(D) + noise * np.exp(D) * dD) / efficiency

        counts = np.full(n, p / n) if dispersion is None else self._leverages
        ratios = unresolved + (np.ones(n) if dispersion is None else dispersion[self.rows])  # s² / c
        slopes = np.zeros(len(self.rows))
        slopes[self.rows] = -counts / ratios / 2
        return LogPrior(-counts @ np.log(ratios) / 2, slopes.sum() * d_unresolved, slopes)


def liability_priors(problem: Problem, first: FirstModel, control: Control) -> Iterator[LiabilityPrior]:
    """One for each binomial or ordinal trait. `problem` is the first working one, in any coordinates."""
    records = first.records
    has_prior = np.isfinite(first.link_variance) & ~first.is_separated
    for trait in np.unique(records.traits[has_prior]) if problem.random else ():
        rows = has_prior & (records.traits == trait)
        trials = records.prior[rows]
        c = first.link_variance[rows][0]
        information = records.parts[trait].take(rows[records.traits == trait]).trial_information()
        w = information * min(0.5, c**2 * information)
        own = replace(problem.take(rows).problem, residual=(unit_residual(len(trials)),), ties=())
        own = own.weighted(sparse.diags_array(np.sqrt(w * trials) / first.scale[rows], format="csr"))
        if 0 < own.X.shape[1] < trials.sum():
            engine = plan(own, True, control, known=True).engine
            yield LiabilityPrior(engine, c, w, trials, rows)
