"""Variances and thresholds on a liability that the data do not bound.

Scores show only the ratio of a variance to that of the liability's residual. So a likelihood can be flat in it, where
no two records share an effect, or rise without end, where the effects can predict every record.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Sparse
from sommerpy.base.messages import few
from sommerpy.covariance.structure import Scale, Structure
from sommerpy.design.aliasing import find_aliasing
from sommerpy.design.build import Design
from sommerpy.design.groups import written_out
from sommerpy.design.problem import Problem
from sommerpy.glmm.ep import PropagatedLikelihood
from sommerpy.glmm.families import Observations
from sommerpy.glmm.families.censored import Measurements
from sommerpy.glmm.families.ordinal import Scores
from sommerpy.glmm.separation import find_separation
from sommerpy.optimize.identify import unestimable_levels
from sommerpy.optimize.loop import Optimum
from sommerpy.optimize.starts import default_space
from sommerpy.optimize.uncertainty import Uncertainty

WIDE = 5.0  # on the link, a width of a class that may be on its way to infinity
FLAT = 1e-3  # the share of the average information below which the observed one is the error of the sweeps


def refuse_lone_effects(problem: Problem, records: Observations, floor: float) -> None:
    """Scores can tell apart what measurements could, if their residual variance were not known."""
    if not (problem.random and records.is_score.all() and (records.prior == 1).all()):
        return
    first, *others = problem.residual
    _, *shaping = first.structure.factors
    if not all(factor.is_normalised for factor in shaping) or len(records.parts) > 1:
        return
    freed = replace(first, structure=Structure((Scale.create(), *shaping)))
    try:
        unestimable_levels(default_space(replace(problem, residual=(freed, *others)), floor))
    except ValueError as error:
        raise ValueError(
            f"{error} A 0/1 record or a score cannot be overdispersed, so it needs no term of its own."
        ) from None


def refuse_few_measurements(problem: Problem, records: Observations) -> None:
    """Each measured value costs REML log s as the residual's s grows, and each fixed effect pays that back."""
    if all(parameter.fixed for term in problem.residual for parameter in term.structure.parameters):
        return
    for part, trait in zip(records.parts, records.sources):
        if not isinstance(part, Measurements) or not part.side.any():
            continue
        measured = np.count_nonzero(part.side == 0)
        effects = _rank(written_out(problem.X[trait.rows]))
        if measured <= effects:
            raise ValueError(
                f"{trait.name} is uncensored in {measured:,} of its records, which its {effects:,} fixed effects use "
                "up, so REML has none left for its variance. Drop a fixed term or make it random, or pass reml=False."
            )


def _rank(X: Sparse) -> int:
    return X[:, find_aliasing(X).kept].shape[1]


def refuse_endless_classes(design: Design, records: Observations) -> None:
    """A class has no finite width if the fixed effects can tell which of its two thresholds each record is near.

    That is separation, in a design with a row for each threshold of a record and a column for each width.
    """
    for part, trait in zip(records.parts, records.sources):
        if not isinstance(part, Scores) or np.diff(part.family.thresholds).max(initial=0) < WIDE:
            continue
        count = len(part.classes) - 2
        has_lower, has_upper = part.codes > 0, part.codes <= count
        thresholds = np.append(part.codes[has_lower] - 1, part.codes[has_upper])
        X = written_out(design.fixed.X[trait.rows])
        X = X[:, find_aliasing(X).kept]
        widths = sparse.csr_array(np.tri(count + 1, count, -1))[thresholds]
        rows = sparse.hstack([sparse.vstack([X[has_lower], X[has_upper]]), -widths], format="csr")
        found = find_separation(rows, np.repeat([1, -1], [has_lower.sum(), has_upper.sum()]))
        if found is None:
            continue
        is_endless = found.limits(sparse.eye_array(count, rows.shape[1], k=X.shape[1])) != 0
        if is_endless.any():
            raise ValueError(
                f"Separation: the fixed effects tell exactly which records of {trait.name} can lie below the class "
                f"{few(part.classes[1:-1][is_endless])} and which above it, so its thresholds are infinitely far "
                "apart. Merge it with a neighbour, or drop a fixed term or make it random."
            )


def unbounded_terms(likelihood: PropagatedLikelihood, optimum: Optimum, observed: Uncertainty) -> list[int]:
    """The positions of the terms that have run away, or whose size the likelihood is flat in."""
    problem = likelihood.problem
    point = optimum.point
    found = likelihood.runaways(point)
    for position, term in enumerate(likelihood.engine.problem.terms):
        if position in found or np.isnan(likelihood.liability_shares(point, position)).all():
            continue
        part = problem.slices[position]
        is_variance = np.array([parameter.degree == 1 for parameter in term.structure.parameters])
        guessed = optimum.uncertainty.on_face.diagonal()[part]
        if (is_variance & (FLAT * observed.on_face.diagonal()[part] > guessed)).any():
            found.append(position)
    return found


def mark_unbounded(uncertainty: Uncertainty, problem: Problem, terms: list[int]) -> Uncertainty:
    is_unbounded = np.zeros(len(uncertainty.status), dtype=bool)
    for position in terms:
        is_unbounded[problem.slices[position]] = True
    is_unbounded &= uncertainty.status != "fixed"
    status = np.where(is_unbounded, "unbounded", uncertainty.status)
    return uncertainty._replace(status=status, withheld=uncertainty.withheld | is_unbounded)
