"""The folds of a cross-validation, and the groups that they are made of."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from sommerpy.base.arrays import Array
from sommerpy.base.checks import whole_number
from sommerpy.base.frames import layout_advice
from sommerpy.base.messages import few, suggestion
from sommerpy.design.build import Design
from sommerpy.design.scope import Scope
from sommerpy.design.table import Column, Table, as_column, cross

Grouping: TypeAlias = str | Sequence[str] | ArrayLike


class Fold(NamedTuple):
    """A mask of the records to learn from, and the positions of those to predict."""

    train: Array
    test: Array

    @classmethod
    def leaving_out(cls, test: Array, count: int) -> Fold:
        train = np.ones(count, dtype=bool)
        train[test] = False
        return cls(train, test)


def partition(design: Design, folds: int | None, by: Grouping | None, seed: int) -> Column:
    """The fold in which each record is left out."""
    count = len(design.index)
    units = Column(np.arange(count), pd.RangeIndex(count), "whole") if by is None else grouping(design, by)
    if len(units.values) < 2:
        raise ValueError(f"cross_validate: by has the one level {few(units.values)}, which leaves nothing to train on.")
    if folds is None:
        return units
    if np.ndim(folds) or isinstance(folds, str):
        raise ValueError("cross_validate: folds is the number of random folds. Give a column or your own folds in by=.")
    folds = whole_number("folds", folds, least=2, most=len(units.values))
    dealt = np.random.default_rng(seed).permutation(len(units.values)) % folds
    return Column(dealt[units.codes], pd.RangeIndex(folds), "whole")


def grouping(design: Design, by: Grouping) -> Column:
    """Among the records used, the levels of a column or of a vector, or the cells of several columns."""
    columns = []
    for values in _vectors(design, by):
        used = values[design.used]
        missing = used.index[used.isna()]
        if len(missing):
            raise ValueError(f"by is missing in {len(missing):,} records ({few(missing)}). Fill them in.")
        columns.append(as_column(used))
    groups = columns[0] if len(columns) == 1 else cross(columns)
    return Column(np.unique(groups.codes, return_inverse=True)[1], groups.levels(), groups.kind)


def _vectors(design: Design, by: Grouping) -> list[pd.Series]:
    if isinstance(by, str):
        return [_column(design, by)]
    if isinstance(by, list | tuple) and 0 < len(by) < len(design.data) and all(isinstance(name, str) for name in by):
        return [_column(design, name) for name in by]
    scope = Scope(Table(design.data), {})
    return [scope.table.series(scope.add_column("(by)", by, "by"))]


def _column(design: Design, name: str) -> pd.Series:
    frames = [design.data, design.source]
    for frame in frames:
        if name in frame.columns:
            return Table(frame).series(name)
    known = [column for frame in frames for column in frame.columns]
    advice = layout_advice(name, design.data) or suggestion(name, known)
    advice = (
        advice or f" A saved or pickled fit keeps only those of its model: pass the column, as in by=data[{name!r}]."
    )
    raise ValueError(f"The data of the fit have no column {name!r}.{advice}")


def only_fold(groups: Array, folds: Array) -> Array:
    """For each group that occurs, the fold that holds all its records, or −1."""
    ends = pd.Series(folds).groupby(groups).agg(["min", "max"])
    return np.where(ends["min"] == ends["max"], ends["min"], -1)
