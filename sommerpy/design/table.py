"""Columns as integer codes. Each is factorised once, and only its distinct values are ever compared or matched."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Literal, TypeAlias

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from sommerpy.base.arrays import Array, number_rows
from sommerpy.base.frames import layout_advice
from sommerpy.base.labels import coded, comparable, keys
from sommerpy.base.messages import few, suggestion

UNITS = "(units)"  # the built-in factor with a level for each row
ROW = "(row)"  # a column of a design's own data, by which matrices follow their rows into a subset
NUMBERS = ("floating", "integer", "mixed-integer-float", "decimal")
DATES = ("datetime64", "datetime", "date")
DURATIONS = ("timedelta64", "timedelta")
# The ends or the knots of each basis, by its kind, its variable and its section.
Spans: TypeAlias = dict[tuple[str, ...], tuple[float, ...]]


@dataclass(frozen=True, eq=False)
class Column:
    """A code for each row (−1 where missing), pointing into `values`, which are in the order of levels.

    `exact` is set for an interaction whose parts hold colons: its labels, quoted so that no two cells can agree.
    """

    codes: Array
    values: pd.Index
    kind: Literal["ordered", "categorical", "whole", "real", "text"]
    exact: pd.Index | None = None

    def present(self) -> Array:
        """Which values occur."""
        return np.bincount(self.codes + 1, minlength=len(self.values) + 1)[1:] > 0

    def levels(self) -> pd.Index:
        present = self.present()
        return self.values if present.all() else self.values[present]


def recode(codes: Array, positions: Array) -> Array:
    """Each code's position, with −1 staying −1."""
    return np.append(positions, -1)[codes]


def as_column(series: pd.Series | pd.Index) -> Column:
    """Declared categories in their order, and anything else sorted. 7, 7.0 and "7" are one value."""
    declared = series.array if isinstance(series.array, pd.Categorical) else None
    if declared is None:
        codes, distinct = coded(series)
    else:
        codes = declared.codes.astype(np.intp)
        distinct = declared.categories
    values = pd.Index(np.asarray(distinct), tupleize_cols=False).infer_objects()
    if values.dtype == object and values.inferred_type == "mixed-integer-float":
        values = values.astype(float)
    mixed = values.dtype == object and values.inferred_type not in ("string", "integer", "date")
    if mixed:
        same, text = pd.factorize(np.asarray(keys(values), dtype=object))
        codes = recode(codes, same)
        values = values[np.unique(same, return_index=True)[1]]
    if declared is None:
        order = np.argsort(text) if mixed else values.argsort()
        codes = recode(codes, np.argsort(order))
        values = values[order]
    if values.dtype.kind == "f" and _is_whole(values.to_numpy()):
        values = comparable(values)
    if declared is not None:
        return Column(codes, values, "ordered" if declared.ordered else "categorical")
    if values.dtype.kind in "iu":
        return Column(codes, values, "whole")
    return Column(codes, values, "real" if values.dtype.kind == "f" else "text")


def _is_whole(numbers: Array) -> bool:
    return bool(np.isfinite(numbers).all() and (numbers == np.rint(numbers)).all())


def holds_numbers(values: pd.Series) -> bool:
    return infer_dtype(values) in NUMBERS


def text_among(series: pd.Series | pd.Index) -> pd.Series:
    """The distinct values that do not read as numbers, or all of them if they all do."""
    distinct = pd.Series(series.dropna().astype(str).unique(), dtype=object)
    unreadable = pd.to_numeric(distinct, errors="coerce").isna()
    return distinct[unreadable] if unreadable.any() else distinct


def conversion_advice(name: object, values: pd.Series | pd.Index) -> str:
    """How to make numbers of a column of text. Coercing would silently lose every value of the first three kinds."""
    text = text_among(values).str.strip()
    if text.str.fullmatch(r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}([ T].*)?").mean() > 0.5:
        return f"If they are dates, convert them with pd.to_datetime(data[{name!r}])."
    if text.str.fullmatch(r"[-+]?[\d. ]*\d,[\d,.]+").mean() > 0.5:
        return 'If the commas are the file\'s way to write numbers, read it with decimal="," or thousands=",".'
    if len(text) == values.dropna().astype(str).nunique() == 2 and text.str.isalpha().all():
        return f"If they are two outcomes, give one the value 1 and the other 0, with data[{name!r}].map({{...}})."
    return f'Correct them, or convert with pd.to_numeric(data[{name!r}], errors="coerce"), which makes text missing.'


def not_numbers(series: pd.Series, what: str = "") -> ValueError:
    """The error for a column that should hold numbers. `what` is its part in the model, as in "The response "."""
    text = text_among(series)
    kind = "numbers as text" if pd.to_numeric(text, errors="coerce").notna().all() else "values"
    return ValueError(
        f"{what}{series.name!r} must hold numbers, but is of type {series.dtype}, with {kind} such as {few(text)}. "
        f"{conversion_advice(series.name, series)}"
    )


def as_days(series: pd.Series) -> pd.Series:
    """Dates as days since 1970, and durations as days. Anything else stays as it is."""
    kind = infer_dtype(series)
    if kind == "period":
        return as_days(series.dt.start_time)
    if kind in DATES:
        series = pd.to_datetime(series, utc=True) - pd.Timestamp(0, tz="UTC")
    elif kind not in DURATIONS:
        return series
    return pd.to_timedelta(series) / pd.Timedelta(days=1)


def union(levels: Sequence[pd.Index]) -> pd.Index:
    """All the labels once, sorted unless every set is the same."""
    if all(other.equals(levels[0]) for other in levels[1:]):
        return levels[0]
    return as_column(pd.Index(np.concatenate([part.to_numpy(dtype=object) for part in levels]), dtype=object)).values


def cross(parts: Sequence[Column]) -> Column:
    """The observed cells of an interaction, labelled ``a:b``."""
    rows = np.flatnonzero(np.logical_and.reduce([part.codes >= 0 for part in parts]))
    codes = np.full(len(parts[0].codes), -1)
    codes[rows] = number_rows([part.codes[rows] for part in parts], sort=True)
    example = np.empty(codes.max(initial=-1) + 1, dtype=np.intp)
    example[codes[rows]] = rows

    def labels(texts: list[Array]) -> pd.Index:
        pieces = [text[part.codes[example]] for text, part in zip(texts, parts)]
        return pd.Index(reduce(lambda left, right: left + ":" + right, pieces))

    plain = [np.asarray(keys(part.values), dtype=object) for part in parts]
    if not any(":" in "".join(texts) for texts in plain):
        return Column(codes, labels(plain), "text")
    values = labels(plain)
    exact = labels([_quoted(texts) for texts in plain])
    return Column(codes, values.where(~values.duplicated(keep=False), exact), "text", exact)


def _quoted(texts: Array) -> Array:
    """With quotes around those that could be mistaken for a cell, or for a quoted label."""
    return np.array([repr(text) if ":" in text or text[:1] in "'\"" else text for text in texts], dtype=object)


@dataclass(frozen=True, eq=False)
class Table:
    """Some rows of a frame. Tables made by `take` share the work of factorising.

    `added` holds further columns, such as the caller's vectors. The rows of a `new` table are new `units`. `spans`
    holds the range of each basis, as it was first found or as an earlier fit had it.
    """

    frame: pd.DataFrame
    rows: Array | None = None
    new: bool = False
    added: dict[str, pd.Series] = field(default_factory=dict)
    spans: Spans = field(default_factory=dict)
    _columns: dict[tuple[str, ...], Column] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.frame if self.rows is None else self.rows)

    def __contains__(self, name: str) -> bool:
        return name in self.added or name in self.frame.columns

    def take(self, mask: Array) -> Table:
        return self if mask.all() else replace(self, rows=self.select(np.arange(len(self.frame)))[mask])

    def complete(self, names: Sequence[str]) -> Table:
        """The rows that have a value in each of these columns."""
        return self.take(~np.any([self.missing(name) for name in names], axis=0)) if names else self

    def select(self, values: Array) -> Array:
        """This table's part of an array over all the rows of the frame."""
        return values if self.rows is None else values[self.rows]

    def series(self, name: str) -> pd.Series:
        """A column over all the rows of the frame."""
        if name in self.added:
            return self.added[name]
        if name not in self.frame.columns:
            advice = layout_advice(name, self.frame) or suggestion(name, self.frame.columns)
            raise ValueError(f"the data have no column {name!r}.{advice}")
        series = self.frame[name]
        if isinstance(series, pd.DataFrame):
            raise ValueError(f"the data have {series.shape[1]} columns named {name!r}. Keep one.")
        return series

    def column(self, *names: str) -> Column:
        """The codes of one column, or of the interaction of several."""
        whole = self._whole(names)
        return whole if self.rows is None else replace(whole, codes=whole.codes[self.rows])

    def _whole(self, names: tuple[str, ...]) -> Column:
        if names not in self._columns:
            if len(names) > 1:
                self._columns[names] = cross([self._whole((name,)) for name in names])
            else:
                self._columns[names] = self._units() if names == (UNITS,) else as_column(self.series(names[0]))
        return self._columns[names]

    def _units(self) -> Column:
        """Labelled by the caller's index where that tells the rows apart."""
        index = self.frame.index
        codes = np.arange(len(self.frame))
        if self.new:
            return Column(codes, "new record " + pd.Index(codes).astype(str), "text")
        tells_rows_apart = index.nlevels == 1 and index.is_unique and not index.hasnans
        return Column(codes, index if tells_rows_apart else pd.Index(codes), "text")

    def missing(self, name: str) -> Array:
        if (name,) in self._columns:
            return self.column(name).codes < 0
        return self.select(self.series(name).isna().to_numpy())

    def span(self, basis: str, name: str, *section: str) -> tuple[float, float]:
        """The range over which a basis in this variable lies."""
        key = (basis, name, *section)
        if key not in self.spans:
            x = self.numbers(name)
            if x.min() == x.max():
                raise ValueError(f"{name!r} is {x[0]:g} in every record, so it has no range to fit a curve over.")
            self.spans[key] = (float(x.min()), float(x.max()))
        return self.spans[key][0], self.spans[key][-1]

    def numbers(self, name: str) -> Array:
        """A column of numbers or of dates as floats, with NaN where it is missing."""
        series = as_days(self.series(name))
        if infer_dtype(series) not in (*NUMBERS, "boolean") and series.notna().any():
            raise not_numbers(series)
        values = self.select(series.to_numpy(dtype=float, na_value=np.nan))
        if count := np.isinf(values).sum():
            raise ValueError(f"{name!r} has {count} infinite values. Correct them, or set them to NaN.")
        return values
