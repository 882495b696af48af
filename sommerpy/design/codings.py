"""Codings turn rows of data into a design over fixed levels, for the fit and for new data alike."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.polynomial import legendre
from scipy import sparse

from sommerpy.base.arrays import Array, Matrix, Sparse, dense, indicators, number_rows
from sommerpy.base.labels import locate
from sommerpy.base.memory import require_memory
from sommerpy.base.messages import few
from sommerpy.design.scope import RowMatrix
from sommerpy.design.table import ROW, UNITS, Column, Table, recode, union


class UnseenLevels(NamedTuple):
    """The entries of a design at levels that the coding does not have."""

    rows: Array
    labels: pd.Index
    values: Array


class Coded(NamedTuple):
    Z: Sparse
    unseen_levels: tuple[UnseenLevels, ...] = ()


def row_kronecker(left: Sparse, right: Sparse) -> Sparse:
    """Row i is left[i] ⊗ right[i]."""
    width = np.diff(right.indptr).astype(np.intp)
    counts = np.diff(left.indptr) * width
    require_memory(64.0 * counts.sum(), "the design", "Use fewer columns.")
    indptr = np.append(0, np.cumsum(counts))
    row = np.repeat(np.arange(len(counts)), counts)
    # Each entry of the product multiplies the entry i of `left` by the entry j of `right`.
    i, j = np.divmod(np.arange(indptr[-1]) - indptr[row], width[row])
    i += left.indptr[row]
    j += right.indptr[row]
    columns = left.indices[i].astype(np.intp) * right.shape[1] + right.indices[j]
    shape = (len(counts), left.shape[1] * right.shape[1])
    return sparse.csr_array((left.data[i] * right.data[j], columns, indptr), shape=shape)


@dataclass(frozen=True, eq=False)
class Coding(ABC):
    """`levels` label the columns of the design. They are set by `trained`, and may be replaced through `over`.

    `undeclared` are the fractional columns that stand, without C() or cbind(), where either could be meant.
    """

    text: str
    levels: pd.Index = field(default_factory=lambda: pd.RangeIndex(0), kw_only=True)
    undeclared: tuple[str, ...] = field(default=(), kw_only=True)

    @property
    @abstractmethod
    def variables(self) -> tuple[str, ...]:
        """The columns of the data that it reads."""

    @property
    def factors(self) -> tuple[str, ...]:
        """Those of the variables that it treats as groupings."""
        return ()

    @property
    def covariates(self) -> tuple[str, ...]:
        """Those of the variables that it reads as numbers."""
        return tuple(name for name in self.variables if name not in self.factors)

    @property
    def confined_to(self) -> Groups | None:
        """The levels outside which the design is zero."""
        return None

    @property
    def coordinates(self) -> tuple[str, ...]:
        """Those of the variables that give a place, whose mean is no point to evaluate the design at."""
        return ()

    @property
    def is_by_record(self) -> bool:
        """Whether the design is given record by record, as a marker matrix or `units` is."""
        return False

    @property
    def spellings(self) -> tuple[str, ...]:
        """The ways to ask for it as a term's main variable."""
        return (self.text,)

    @property
    def kinds(self) -> Array:
        """A number for each level. The effects of a grouping's levels are of one kind, and each slope is of its own."""
        return np.zeros(len(self.levels), dtype=int)

    @property
    def ingredients(self) -> tuple[Coding, ...]:
        """The codings that it multiplies together, or else itself."""
        return (self,)

    def trained(self, table: Table) -> Self:
        """With the levels or the range of these rows."""
        return self

    @abstractmethod
    def over(self, levels: pd.Index, table: Table) -> Coding:
        """The same design, with its columns moved to these levels by label."""

    @abstractmethod
    def encode(self, table: Table) -> Coded:
        """A row with a missing value has no entry."""


@dataclass(frozen=True, eq=False)
class Groups(Coding):
    """Indicators of a factor or an interaction, times any `slopes`. An overlay sums several `members`."""

    members: tuple[tuple[str, ...], ...]
    weights: tuple[float, ...] = (1.0,)
    slopes: tuple[str, ...] = ()
    prefix: str = ""
    declared: bool = False  # by C(x)
    exact: pd.Index | None = None  # the levels, spelt as in `Column.exact`

    @property
    def variables(self) -> tuple[str, ...]:
        return self.factors + self.slopes

    @property
    def factors(self) -> tuple[str, ...]:
        return tuple(name for member in self.members for name in member if name != UNITS)

    @property
    def spellings(self) -> tuple[str, ...]:
        groupings = [":".join(member) for member in self.members if member != (UNITS,)]
        return (self.text, *groupings)

    @property
    def is_by_record(self) -> bool:
        return UNITS in self.members[0]

    @property
    def is_indicator(self) -> bool:
        return self.weights == (1.0,) and not self.slopes

    def columns(self, table: Table) -> list[Column]:
        columns = [table.column(*member) for member in self.members]
        if not self.prefix:
            return columns
        return [replace(column, values=self.prefix + column.values.astype(str), exact=None) for column in columns]

    def trained(self, table: Table) -> Self:
        return self.over(union([column.levels() for column in self.columns(table)]), table)

    def over(self, levels: pd.Index, table: Table) -> Self:
        exact = None
        for column in self.columns(table):
            if column.exact is not None:
                exact = levels.to_numpy(dtype=object, copy=True) if exact is None else exact
                at = locate(column.values, levels)
                exact[at[at >= 0]] = column.exact[at >= 0]
        return replace(self, levels=levels, exact=None if exact is None else pd.Index(exact))

    def codes(self, column: Column) -> Array:
        """Each row's position among the levels."""
        levels = self.levels if self.exact is None else self.exact
        if column.exact is None:
            return column.codes if column.values.equals(levels) else recode(column.codes, locate(column.values, levels))
        at = locate(column.exact, levels)
        return recode(column.codes, np.where(at >= 0, at, locate(column.values, levels)))

    def outside(self, table: Table) -> Array:
        """Marks the rows that are known to be at none of the levels."""
        return np.all([(column.codes >= 0) & (self.codes(column) < 0) for column in self.columns(table)], axis=0)

    def encode(self, table: Table) -> Coded:
        slope = np.ones(len(table))
        for name in self.slopes:
            slope = slope * np.nan_to_num(table.numbers(name))
        parts = []
        unseen_levels = []
        for column, weight in zip(self.columns(table), self.weights):
            codes = self.codes(column)
            parts.append(indicators(codes, len(self.levels), weight * slope))
            rows = np.flatnonzero((codes < 0) & (column.codes >= 0))
            if len(rows):
                unseen_levels.append(UnseenLevels(rows, column.values[column.codes[rows]], weight * slope[rows]))
        return Coded(sum(parts[1:], parts[0]), tuple(unseen_levels))


@dataclass(frozen=True, eq=False)
class Numeric(Coding):
    """A design that holds values. `places` are the positions of its own columns among the levels, if they moved."""

    places: Array | None = field(default=None, kw_only=True)

    @property
    def kinds(self) -> Array:
        return np.arange(len(self.levels))

    @abstractmethod
    def matrix(self, table: Table) -> Matrix:
        """Its own columns, with NaN where a value is missing."""

    def over(self, levels: pd.Index, table: Table) -> Self:
        return replace(self, levels=levels, places=locate(self.levels, levels))

    def encode(self, table: Table) -> Coded:
        Z = sparse.csr_array(self.matrix(table))
        Z.data = np.nan_to_num(Z.data)
        return Coded(Z if self.places is None else (Z @ indicators(self.places, len(self.levels))).sorted_indices())


@dataclass(frozen=True, eq=False)
class Covariates(Numeric):
    """Side by side: constants, products of columns, and other numeric designs."""

    parts: tuple[float | tuple[str, ...] | Numeric, ...]

    @property
    def variables(self) -> tuple[str, ...]:
        names: list[str] = []
        for part in self.parts:
            if isinstance(part, Numeric):
                names += part.variables
            elif isinstance(part, tuple):
                names += part
        return tuple(names)

    @property
    def spellings(self) -> tuple[str, ...]:
        is_one_column = len(self.parts) == 1 and len(self.variables) == 1 and isinstance(self.parts[0], tuple)
        return (self.text, *self.variables) if is_one_column else (self.text,)

    @property
    def is_by_record(self) -> bool:
        return any(part.is_by_record for part in self.parts if isinstance(part, Numeric))

    def trained(self, table: Table) -> Self:
        return replace(self, parts=tuple(p.trained(table) if isinstance(p, Numeric) else p for p in self.parts))

    def matrix(self, table: Table) -> Array:
        columns = []
        for part in self.parts:
            if isinstance(part, Numeric):
                columns.append(dense(part.matrix(table)))
            elif isinstance(part, float):
                columns.append(np.full(len(table), part))
            else:
                columns.append(np.prod([table.numbers(name) for name in part], axis=0))
        return np.column_stack(columns)


@dataclass(frozen=True, eq=False)
class Legendre(Numeric):
    """Column j is `scale` · √((2j + 1) / 2) P_j(t), where t maps the `span` of x onto `interval`."""

    name: str
    degrees: range
    interval: tuple[float, float]
    scale: float
    span: tuple[float, float] | None = None  # the user's, or else that of the records

    @property
    def variables(self) -> tuple[str, ...]:
        return (self.name,)

    def trained(self, table: Table) -> Self:
        return replace(self, span=self.span or table.span("leg", self.name))

    def matrix(self, table: Table) -> Array:
        low, high = self.span or table.span("leg", self.name)
        u, v = self.interval
        j = np.array(self.degrees)
        t = u + (v - u) * (table.numbers(self.name) - low) / (high - low)
        return legendre.legvander(t, j[-1])[:, j] * self.scale * np.sqrt(j + 0.5)


@dataclass(frozen=True, eq=False)
class Given(Numeric):
    """A matrix of the caller's. New data supply its columns under their labels."""

    source: RowMatrix

    @property
    def variables(self) -> tuple[str, ...]:
        return ()

    @property
    def is_by_record(self) -> bool:
        return True

    def matrix(self, table: Table) -> Matrix:
        values = self._values(table)
        if count := np.sum(~np.isfinite(values.data if sparse.issparse(values) else values)):
            raise ValueError(f"{self.text} has {count} missing or infinite values. Fill them in, or drop their rows.")
        return values

    def _values(self, table: Table) -> Matrix:
        if ROW in table:
            rows = self.source.positions(table)
            if (rows >= 0).all():
                return self.source.values[rows]
        if absent := [label for label in self.source.labels if label not in table]:
            raise ValueError(
                f"new data must hold the columns of {self.text}, and lack {len(absent)} ({few(absent)}). "
                "Join them to the new data."
            )
        return np.column_stack([table.numbers(label) for label in self.source.labels])


@dataclass(frozen=True, eq=False)
class Points(Coding):
    """Indicators of the distinct rows of `axes`, in order of first appearance."""

    axes: Numeric
    points: Array = field(default_factory=lambda: np.zeros((0, 0)))

    @property
    def variables(self) -> tuple[str, ...]:
        return self.axes.variables

    @property
    def coordinates(self) -> tuple[str, ...]:
        return self.variables

    @property
    def is_by_record(self) -> bool:
        return self.axes.is_by_record

    def trained(self, table: Table) -> Self:
        axes = self.axes.trained(table)
        rows = dense(axes.matrix(table))
        _, first_rows = np.unique(number_rows(rows.T), return_index=True)
        return replace(self, axes=axes, points=rows[first_rows])

    def over(self, levels: pd.Index, table: Table) -> Self:
        return replace(self, levels=levels)

    def encode(self, table: Table) -> Coded:
        rows = dense(self.axes.matrix(table))
        numbers = number_rows(np.vstack([self.points, rows]).T)
        known, wanted = np.split(numbers, [len(self.points)])
        codes = pd.Index(known).get_indexer(wanted)
        new = np.flatnonzero(codes < 0)
        labels = pd.MultiIndex.from_arrays(rows[new].T).to_flat_index()
        unseen_levels = (UnseenLevels(new, labels, np.ones(len(new))),) if len(new) else ()
        return Coded(indicators(codes, len(self.points)), unseen_levels)


def constant(label: str = "effect") -> Covariates:
    """The one level that every record shares."""
    return Covariates("1", (1.0,), levels=pd.Index([label]))
