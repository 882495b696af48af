"""Records that leave no error, so that the likelihood grows without limit as their own residual variance vanishes.

They then count as exact, and dictate every effect that they share with other records: a trial of constant scores would
set all BLUPs to zero.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array
from sommerpy.base.messages import few
from sommerpy.optimize.proposal import QuadraticModel
from sommerpy.optimize.space import Space

BY_CHANCE = 4  # so many records may agree by chance, and then only a mean of their own makes them exact


class OwnVariances(NamedTuple):
    """The sections or levels that a factor of the residual gives a free variance each."""

    labels: list[object]
    positions: Array  # in θ, of a parameter that belongs to each alone
    records: Array
    group: Array  # for each of those records, its place among the labels


def _own_variances(space: Space) -> Iterator[OwnVariances]:
    problem = space.problem
    moves_alone = space.is_free & ~space.is_tied
    for position, factor, at in problem.factors():
        term = problem.terms[position]
        if position < len(problem.random) or (factor.size == 1 and term.section is None):
            continue
        own = {}
        for i, parameter in zip(at, factor.parameters):
            levels = {level for level, _ in parameter.units}
            if moves_alone[i] and len(levels) == 1 and parameter.lower >= 0:
                own[levels.pop()] = i
        if not own:
            continue
        Z = term.Z.tocoo()
        axis = term.structure.factors.index(factor)
        level = np.unravel_index(Z.col // term.shape[1], term.structure.sizes)[axis]
        group = pd.Index(own).get_indexer(level)
        labels = [factor.levels[k] if factor.size > 1 else term.section for k in own]
        yield OwnVariances(labels, np.array(list(own.values())), Z.row[group >= 0], group[group >= 0])


def refuse_constant_records(space: Space) -> None:
    problem = space.problem
    y = problem.y if problem.row_scale is None else problem.y / problem.row_scale
    constant = []
    for own in _own_variances(space):
        values = pd.Series(y[own.records]).groupby(own.group).agg(["min", "max", "size"])
        is_flat = values["max"] - values["min"] <= 1e-13 * values["max"].abs()
        for group in values.index[is_flat & (values["size"] > 1)]:
            records = own.records[own.group == group]
            if len(records) > BY_CHANCE or _is_fitted_exactly(space, records):
                constant.append(own.labels[group])
    if constant:
        raise ValueError(
            f"The response is constant within {few(constant)} of {problem.residual[0].label}. Records without "
            "error would override all others in the effects that they share. Drop those records, which say nothing "
            "about differences, or give all records one residual variance."
        )


def _is_fitted_exactly(space: Space, records: Array) -> bool:
    y = space.problem.y
    return bool(np.abs(space.problem.least_squares.residuals(y)[records]).max() <= 1e-12 * np.abs(y).max())


def exact_record_notes(model: QuadraticModel) -> list[str]:
    """At the end of a climb. Each record without error adds −½ log σ², so the score times σ² counts them."""
    space = model.space
    theta = model.point.theta
    exact = []
    for own in _own_variances(space):
        degrees = np.array([space.problem.parameters[i].degree for i in own.positions])
        at_floor = theta[own.positions] <= (10 * space.floor) ** degrees * space.sizes[own.positions]
        count = -2 * degrees * (theta * model.point.score)[own.positions]
        exact += [own.labels[group] for group in np.flatnonzero(at_floor & (count > 0.5))]
    if not exact:
        return []
    return [
        f"The model reproduces the records of {few(exact)} exactly, so the likelihood has no maximum and they "
        "override all others in the effects that they share. Look for copied records, and keep one of each."
    ]
