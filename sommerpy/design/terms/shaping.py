"""Shaping factors: from a call such as ``ar1m(row, rho=0.5)`` to its levels, its coding and its `Factor`."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array, Matrix
from sommerpy.base.labels import label_text, locate
from sommerpy.base.messages import few
from sommerpy.covariance.catalogue import CONSTRUCTORS, Constructor
from sommerpy.covariance.factor import Factor
from sommerpy.covariance.unstructured import zero_pairs
from sommerpy.design.codings import Coding, Covariates, Groups, Points
from sommerpy.design.scope import Scope
from sommerpy.design.table import Column, Table, not_numbers, text_among, union
from sommerpy.design.terms.variables import bare_kind, column_name, read_variable, side_by_side
from sommerpy.formula.arguments import as_list, bind
from sommerpy.formula.tree import Call, Node

MAX_GAPS = 1_000_000  # positions without a record, in the range of a serial factor


@dataclass(frozen=True, eq=False)
class Shaping:
    """A constructor's call, with its variable read and its other arguments evaluated."""

    text: str
    constructor: Constructor
    coding: Coding
    options: Mapping[str, Any]

    @property
    def is_slope(self) -> bool:
        return self.constructor.is_identity and len(self.coding.levels) == 1

    def factor(self, levels: pd.Index | Array) -> Factor:
        return replace(self.constructor.build(levels, **self.options), name=self.text)


class Shaped(NamedTuple):
    coding: Coding
    factor: Factor
    partial: bool = False  # records at other levels have no effect, as under atm


def read_shaping(node: Node, scope: Scope) -> Shaping:
    if not isinstance(node, Call) or "variable" in scope.function(node.function).places:
        raise ValueError(f"each argument of vsm needs a structure around it. Write ism({node.text}), or another.")
    if node.function not in CONSTRUCTORS:
        raise scope.misplaced(node, ["structure"])
    constructor = CONSTRUCTORS[node.function]
    _, *parameters = inspect.signature(constructor.build).parameters.values()
    names = [parameter.name for parameter in parameters]
    coding: Coding
    if constructor.argument == "coordinates":
        bound = bind(node, None, ["x", *names])
        axes = list(node.arguments)
        if "x" in bound:
            axes.insert(0, bound.pop("x"))
        coding = Points(node.text, side_by_side(node.text, [(None, axis) for axis in axes], scope))
    else:
        required = [parameter for parameter in parameters if parameter.default is parameter.empty]
        bound = bind(node, ["x", *names], required=1 + len(required))
        x = bound.pop("x")
        if constructor.argument == "covariate":
            coding = Points(node.text, Covariates(x.text, ((column_name(x, scope),),)))
        else:
            coding = read_variable(x, scope)
    return Shaping(node.text, constructor, coding, scope.values(bound))


def in_random_term(shaping: Shaping, scope: Scope) -> Shaping:
    """There, ``ism(x)`` before the last factor is a slope on a fractional column, and ambiguous for whole numbers."""
    coding = shaping.coding
    kind = bare_kind(coding, scope) if shaping.constructor.is_identity else None
    if kind == "whole":
        x = coding.text
        raise ValueError(
            f"{x} holds whole numbers, so {shaping.text} could mean a factor or a slope. Write ism(C({x})) for a "
            f"factor, or ism(cbind({x})) for a slope."
        )
    if kind != "real":
        return shaping
    column = coding.factors
    return replace(shaping, coding=Covariates(coding.text, (column,), levels=pd.Index(column), undeclared=column))


def shape(shaping: Shaping, table: Table, wider: Table | None = None) -> Shaped:
    """The factor over the levels of the records in `table`. `wider` adds the rows that lack only a response."""
    coding = shaping.coding.trained(table.complete(shaping.coding.covariates))
    argument = shaping.constructor.argument
    if isinstance(coding, Points):
        coding = _measured(coding, shaping.options.get("distance"), table)
        if argument == "covariate":
            coding = replace(coding, points=np.sort(coding.points, axis=0))
        factor = shaping.factor(coding.points)
        return Shaped(coding.over(factor.levels, table), factor)
    if argument == "chosen":
        levels = _chosen(coding, shaping.options["levs"])
    elif not isinstance(coding, Groups):
        levels = coding.levels
    elif argument == "serial":
        return _serial(shaping, coding, table, wider)
    elif argument == "neighbours":
        levels = _neighbourhood(coding, shaping.options["W"], table if wider is None else wider)
    else:
        levels = coding.levels
        shaping = _without_idle_zeros(shaping, coding, table)
    coding = coding if levels is coding.levels else coding.over(levels, table)
    return Shaped(coding, shaping.factor(levels), partial=argument == "chosen")


def _without_idle_zeros(shaping: Shaping, coding: Groups, table: Table) -> Shaping:
    """A section or a subset of the data may lack a level that `zero` names. One that the column lacks is a slip."""
    if shaping.options.get("zero") is None:
        return shaping
    known = union([column.values for column in coding.columns(table)])

    def is_idle(pair: list[object]) -> bool:
        labels = pd.Index(map(label_text, pair))
        return bool((locate(labels, known) >= 0).all() and (locate(labels, coding.levels) < 0).any())

    kept = [pair for pair in zero_pairs(shaping.options["zero"]) if not is_idle(pair)]
    return replace(shaping, options={**shaping.options, "zero": kept})


def _chosen(coding: Coding, levs: object) -> pd.Index:
    wanted = pd.Index(as_list(levs))
    at = locate(wanted, coding.levels)
    absent = wanted[at < 0]
    if len(absent):
        raise ValueError(
            f"levs names {len(absent)} levels without a record ({few(absent)}). {coding.text} has {few(coding.levels)}."
        )
    if not len(at) or len(set(at)) < len(at):
        raise ValueError(f"levs must name one or more levels, each once, not {few(wanted) or 'none'}.")
    return coding.levels[at]


def _measured(coding: Points, distance: Matrix | None, table: Table) -> Points:
    """The user's distances are in order of first appearance in the data, which dropping a row must not change."""
    if distance is None:
        return coding
    whole = coding.trained(replace(table, rows=None).complete(coding.variables))
    return whole if np.shape(distance)[:1] == (len(whole.points),) else coding


def _neighbourhood(coding: Groups, W: Matrix, table: Table) -> pd.Index:
    """An area without a record still links its neighbours, so every row of W is a level."""
    if isinstance(W, pd.DataFrame) and not W.index.equals(pd.RangeIndex(len(W))):
        return coding.levels.append(W.index[locate(W.index, coding.levels) < 0])
    candidates = (coding.trained(table).levels, coding.columns(table)[0].values)
    return next((levels for levels in candidates if np.shape(W)[:1] == (len(levels),)), coding.levels)


def _serial(shaping: Shaping, coding: Groups, table: Table, wider: Table | None) -> Shaped:
    """Positions beyond the first and last record are kept, to be predicted, only if they cost no parameter."""
    if not coding.is_indicator:
        raise ValueError(f"{shaping.text} needs one ordered column, not {coding.text}.")
    factor = shaping.factor(_span(coding.text, coding.columns(table)[0]))
    if wider is not None:
        with suppress(ValueError):  # arguments sized for the records' own range do not fit a wider one
            column = coding.columns(wider)[0]
            levels = column.values if column.kind == "ordered" else _span(coding.text, column)
            longer = shaping.factor(levels) if len(levels) > factor.size else factor
            if len(longer.parameters) == len(factor.parameters):
                factor = longer
    return Shaped(coding.over(factor.levels, table), factor)


def _span(name: str, column: Column) -> pd.Index:
    """The levels from the first record's to the last's, with the gaps between them."""
    levels = column.levels()
    if column.kind == "ordered":
        present = np.flatnonzero(column.present())
        return column.values[present[0] : present[-1] + 1]
    if levels.dtype.kind == "f":
        levels = levels.sort_values()
        steps = np.diff(levels)
        if not np.allclose(steps, steps[:1], atol=0.0, rtol=1e-3):
            raise ValueError(
                f"a serial structure counts lags in steps, but those of {name} are uneven ({few(levels)}). Number the "
                "positions with integers, which keep their gaps, or use metricm for distances."
            )
        return levels
    if levels.dtype.kind not in "iu":
        if 2 * len(text_among(column.values)) <= len(column.values):  # positions, and a stray cell
            raise not_numbers(column.values.to_series(name=name))
        raise ValueError(
            f"a serial structure counts lags in steps, and {name} has none ({few(levels)}). Give integers, or an "
            "ordered categorical."
        )
    first, last = int(levels.min()), int(levels.max())
    gaps = last - first + 1 - len(levels)
    if gaps > MAX_GAPS:
        raise ValueError(
            f"{name} runs from {first:,} to {last:,}, which leaves {gaps:,} positions without a record; the limit is "
            f"{MAX_GAPS:,}. Number the positions in steps of one, or use metricm({name}) for uneven distances."
        )
    return pd.Index(np.arange(first, last + 1))
