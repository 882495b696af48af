"""The prior on the fixed effects of a trait that is scored on a liability.

REML integrates β out under a flat prior. But 0/1 records fix only β / s, where s² is the variance of the liability that
they cannot resolve, so a flat prior rewards a larger variance by p log s, without limit. The prior here is flat in
β / s. With c the link's own variance, and W = w times the trials of each record, N in all,

    s² = c + (e^D − 1) / w,        D = [log|V| + log|X'V⁻¹X| − log|X'WX| + log|W|] / (N − p),        V = ZGZ' + W⁻¹.

So s² = c + σ² if every trial has an effect of its own, and about c if each effect has many trials, where REML is right
as it is. An effect with the reliability r should count by 1 − r² in ∂s², as in Cox and Reid's (1987) orthogonal
parameters. That is nearly so for w = c I² / 2, where I is the information of one trial about η.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array
from sommerpy.control import Control
from sommerpy.covariance.structure import Kronecker
from sommerpy.design.problem import Problem, unit_residual
from sommerpy.engines.base import Engine
from sommerpy.engines.planner import plan
from sommerpy.glmm.families import Observations
from sommerpy.glmm.outset import FirstModel

NEWTON_STEPS = 7


class LogPrior(NamedTuple):
    value: float
    gradient: Array  # in the parameters of the random terms


@dataclass(frozen=True, eq=False)
class LiabilityPrior:
    """That of one trait."""

    engine: Engine
    link_variance: float  # c
    information: float  # w
    trials: float  # N
    without_random: float  # the log-determinant at G = 0

    def at(self, covariances: Sequence[Kronecker]) -> LogPrior:
        """−p log(s / √c)."""
        problem = self.engine.problem
        p = problem.X.shape[1]
        evaluation = self.engine.at((*covariances[: len(problem.random)], problem.residual[0].template))
        D = (evaluation.log_det - self.without_random) / (self.trials - p)
        dD = evaluation.traces()[:-1] / (self.trials - p)
        own = self.link_variance * self.information
        ratio = 1 + np.expm1(D) / own
        return LogPrior(-p / 2 * np.log(ratio), -p / 2 * np.exp(D) / own / ratio * dD)


def liability_priors(problem: Problem, first: FirstModel, control: Control) -> Iterator[LiabilityPrior]:
    """One for each binomial or ordinal trait."""
    records = first.records
    for trait in np.unique(records.traits[np.isfinite(first.link_variance)]):
        rows = (records.traits == trait) & ~first.is_separated
        trials = records.prior[rows]
        c = first.link_variance[rows][0]
        w = c * (_information(records, rows) / trials.sum()) ** 2 / 2
        roots = np.sqrt(w * trials) / first.scale[rows]
        own = replace(problem.take(rows).problem, residual=(unit_residual(len(trials)),), ties=())
        own = own.weighted(sparse.diags_array(roots, format="csr"))
        if not own.random or not 0 < own.X.shape[1] < trials.sum():
            continue
        fixed_alone = plan(replace(own, random=()), True, Control(), known=True).engine
        yield LiabilityPrior(
            engine=plan(own, True, control, known=True).engine,
            link_variance=c,
            information=w,
            trials=trials.sum(),
            without_random=fixed_alone.at((own.residual[0].template,)).log_det,
        )


def _information(records: Observations, rows: Array) -> float:
    """What these records tell of an η that they all share, at its estimate."""
    eta = records.start()
    eta[rows] = eta[rows].mean()
    for _ in range(NEWTON_STEPS):
        tilted = records.tilted(eta, 0.0, 1.0)
        information = tilted.curvature[rows].sum()
        eta[rows] += np.clip(tilted.slope[rows].sum() / information, -1, 1)
    return float(information)
