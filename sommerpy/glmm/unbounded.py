"""Variances on a liability that the data do not bound.

Scores show only the ratio of a variance to that of the liability's residual. So a likelihood can be flat in it, where
no two records share an effect, or rise without end, where the effects can predict every record.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from sommerpy.covariance.structure import Scale, Structure
from sommerpy.design.problem import Problem
from sommerpy.glmm.ep import PropagatedLikelihood
from sommerpy.glmm.families import Observations
from sommerpy.optimize.identify import unestimable_levels
from sommerpy.optimize.loop import Optimum
from sommerpy.optimize.starts import default_space
from sommerpy.optimize.uncertainty import Uncertainty

FLAT = 1e-3  # the share of the average information below which the observed one is the error of the sweeps


def refuse_lone_effects(problem: Problem, records: Observations, floor: float) -> None:
    """Scores can tell apart what measurements could, if their residual variance were not known."""
    if not (problem.random and records.is_score.all() and (records.prior == 1).all()):
        return
    first, *others = problem.residual
    if not first.structure.parameters[0].fixed or not all(
        factor.is_normalised for factor in first.structure.factors[1:]
    ):
        return
    freed = replace(first, structure=Structure((Scale.create(), *first.structure.factors[1:])))
    try:
        unestimable_levels(default_space(replace(problem, residual=(freed, *others)), floor))
    except ValueError as error:
        raise ValueError(
            f"{error} A 0/1 record or a score cannot be overdispersed, so it needs no term of its own."
        ) from None


def unbounded_terms(likelihood: PropagatedLikelihood, optimum: Optimum, observed: Uncertainty) -> list[int]:
    """The positions of the random terms that have run away, or whose size the likelihood is flat in."""
    problem = likelihood.problem
    point = optimum.point
    found = likelihood.runaways(point)
    for position, term in enumerate(problem.random):
        if position in found or np.isnan(likelihood.liability_shares(point, position)).all():
            continue
        part = problem.slices[position]
        is_variance = np.array([parameter.degree == 1 for parameter in term.structure.parameters])
        guessed = optimum.uncertainty.covariance.diagonal()[part]
        if (is_variance & (FLAT * observed.covariance.diagonal()[part] > guessed)).any():
            found.append(position)
    return found


def mark_unbounded(uncertainty: Uncertainty, problem: Problem, terms: list[int]) -> Uncertainty:
    is_unbounded = np.zeros(len(uncertainty.status), dtype=bool)
    for position in terms:
        is_unbounded[problem.slices[position]] = True
    is_unbounded &= uncertainty.status != "fixed"
    status = np.where(is_unbounded, "unbounded", uncertainty.status)
    return uncertainty._replace(status=status, withheld=uncertainty.withheld | is_unbounded)
