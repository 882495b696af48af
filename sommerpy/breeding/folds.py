"""The folds of a cross-validation, and the groups that they are made of."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias, cast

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
SIDES = ("train", "test")


class Fold(NamedTuple):
    """A mask of the records to learn from, and the positions of those to predict."""

    train: Array
    test: Array

    @classmethod
    def leaving_out(cls, test: Array, count: int) -> Fold:
        train = np.ones(count, dtype=bool)
        train[test] = False
        return cls(train, test)


class Folds(NamedTuple):
    """The fold in which each record is predicted, or −1. A fold learns from all the others, unless `train` has it."""

    codes: Array
    values: pd.Index
    train: Mapping[int, Array]

    def fold(self, test: Array) -> Fold:
        code = int(self.codes[test[0]])
        return Fold(self.train[code], test) if code in self.train else Fold.leaving_out(test, len(self.codes))


def partitions(design: Design, folds: int | None, by: Grouping | None, seed: int, repeats: int) -> list[Folds]:
    """One for each repeat."""
    count = len(design.index)
    units = Column(np.arange(count), pd.RangeIndex(count), "whole") if by is None else grouping(design, by)
    if len(units.values) < 2:
        raise ValueError(f"cross_validate: by has the one level {few(units.values)}, which leaves nothing to train on.")
    if folds is None:
        return [Folds(units.codes, units.values, {})]
    if np.ndim(folds) or isinstance(folds, str):
        raise ValueError("cross_validate: folds is the number of random folds. Give a column or your own folds in by=.")
    folds = whole_number("folds", folds, least=2, most=len(units.values))
    rng = np.random.default_rng(seed)
    deals = (rng.permutation(len(units.values)) % folds for _ in range(repeats))
    return [Folds(dealt[units.codes], pd.RangeIndex(folds), {}) for dealt in deals]


def own_split(design: Design, train: Grouping | None, test: Grouping | None) -> Folds:
    """Either mask is by default the rest of the records."""
    is_train, is_test = (
        None if mask is None else _mask(design, name, mask) for name, mask in zip(SIDES, (train, test))
    )
    is_train = ~cast(Array, is_test) if is_train is None else is_train
    is_test = ~is_train if is_test is None else is_test
    if both := np.count_nonzero(is_train & is_test):
        raise ValueError(f"cross_validate: {both:,} records are in both train and test. Take them out of one.")
    if not (is_train.any() and is_test.any()):
        raise ValueError("cross_validate: train and test each need some of the records that the fit used.")
    return Folds(np.where(is_test, 0, -1), pd.Index(["test"]), {0: is_train})


def _mask(design: Design, name: str, mask: Grouping) -> Array:
    values, *others = _vectors(design, mask, name)
    used = values[design.used]
    if others or pd.api.types.infer_dtype(used, skipna=False) != "boolean" or used.hasnans:
        raise ValueError(f"cross_validate: {name} must be True or False for each row, as data['year'] < 2024 is.")
    return np.asarray(used, dtype=bool)


def forward_folds(design: Design, forward: Grouping) -> Folds:
    """Each level but the first, from those before it."""
    times = grouping(design, forward, "forward")
    order = np.arange(len(times.values)) if times.kind == "ordered" else _in_time(times.values)
    if len(order) < 2:
        raise ValueError(
            f"cross_validate: forward needs two or more levels in a known order, but has {few(times.values)}. Give "
            "numbers, dates or an ordered categorical."
        )
    steps = np.argsort(order)[times.codes]
    return Folds(steps - 1, times.values[order[1:]], {code: steps <= code for code in range(len(order) - 1)})


def _in_time(values: pd.Index) -> Array:
    """The positions of dates or numbers, earliest first. A year may be text. Other text has no order."""
    if values.inferred_type.startswith(("date", "timedelta", "period")):
        return np.asarray(values.argsort())
    numbers = pd.to_numeric(values, errors="coerce")
    return np.asarray([] if numbers.hasnans or numbers.has_duplicates else numbers.argsort(), dtype=int)


def grouping(design: Design, by: Grouping, name: str = "by") -> Column:
    """Among the records used, the levels of a column or of a vector, or the cells of several columns."""
    columns = []
    for values in _vectors(design, by, name):
        used = values[design.used]
        missing = used.index[used.isna()]
        if len(missing):
            raise ValueError(f"{name} is missing in {len(missing):,} records ({few(missing)}). Fill them in.")
        columns.append(as_column(used))
    groups = columns[0] if len(columns) == 1 else cross(columns)
    return Column(np.unique(groups.codes, return_inverse=True)[1], groups.levels(), groups.kind)


def _vectors(design: Design, by: Grouping, argument: str) -> list[pd.Series]:
    if isinstance(by, str):
        return [_column(design, by)]
    if isinstance(by, list | tuple) and 0 < len(by) < len(design.data) and all(isinstance(name, str) for name in by):
        return [_column(design, name) for name in by]
    scope = Scope(Table(design.data), {})
    return [scope.table.series(scope.add_column("(by)", by, argument))]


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
