"""The matrix X of the fixed effects, and its rows for new records.

formulaic decides which factors of each term lose a level to the terms before. The columns themselves are row-wise
Kronecker products of sparse codings, so that their cost is in the non-zeros and not in the levels.

Under `at`, a factor sees only the records that its term reaches, and its rows for the others are empty.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from sommerpy.base.arrays import Array, Matrix, Sparse, indicators
from sommerpy.base.frames import layout_advice
from sommerpy.base.labels import locate
from sommerpy.base.messages import few, suggestion
from sommerpy.design.aliasing import Aliasing, find_aliasing
from sommerpy.design.codings import Groups, row_kronecker
from sommerpy.design.fixed.factors import (
    ContrastCoding,
    Expression,
    FixedFactor,
    IndicatorFactor,
    is_limit,
    learn,
    needless_rows,
)
from sommerpy.design.groups import written_out
from sommerpy.design.table import Table, as_column
from sommerpy.design.terms.encoder import Encoder
from sommerpy.design.terms.reach import At, outside

MAX_COLUMNS = 2_000_000
NOT_ESTIMABLE = "not estimable from the fixed effects"

Part = tuple[tuple[int, bool], ...]  # a product of factors: the position of each, and whether it loses a level


@dataclass(frozen=True, eq=False)
class FixedTerm:
    """`variables` are the data columns that the term uses, and `columns` its positions in X.

    `full_columns` are its positions among all the columns, aliased or not, where no result depends on the coding.
    A term is `implied` if a random term brought it, and not the formula.
    """

    label: str
    variables: frozenset[str]
    columns: Array
    full_columns: Array
    implied: bool = False
    factors: tuple[int, ...] = ()
    parts: tuple[Part, ...] = ()
    limits: tuple[At, ...] = ()

    def is_apart_from(self, other: FixedTerm) -> bool:
        """Whether `at` gives them different levels of one factor, so that they share no record."""
        pairs = product(self.limits, other.limits)
        return any(a.members == b.members and (locate(a.levels, b.levels) < 0).all() for a, b in pairs)


class Read(NamedTuple):
    """A factor's `values` at the `rows` that a mask marks. They are None if it marks none."""

    rows: Array
    values: Matrix | None

    def coded(self, coding: ContrastCoding) -> Sparse:
        if self.values is None:
            return sparse.csr_array((len(self.rows), len(coding.names)))
        coded = coding.rows(self.values)
        if self.rows.all():
            return coded
        return indicators(np.where(self.rows, np.cumsum(self.rows) - 1, -1), coded.shape[0]) @ coded


class Implied(NamedTuple):
    """The columns Z Q that a random term brings, where Z is the design of `encoder`."""

    label: str
    names: list[str]
    encoder: Encoder
    Q: Matrix
    term: int | None = None  # the random term whose groups these are


@dataclass(frozen=True, eq=False)
class FixedEncoder:
    """From the values of the factors to all the columns, aliased or not."""

    factors: tuple[FixedFactor, ...]
    codings: Mapping[tuple[int, bool], ContrastCoding]

    def names(self, part: Part) -> list[str]:
        cells = product(*(self.codings[key].names for key in reversed(part)))
        return [":".join(reversed(cell)) or "Intercept" for cell in cells]

    def matrix(self, parts: Sequence[Part], read: Mapping[int, Read], count: int) -> Sparse:
        coded = {key: read[key[0]].coded(self.codings[key]) for key in set().union(*parts)}
        intercept = sparse.csr_array(np.ones((count, 1)))
        blocks = []
        for part in parts:
            factors = [coded[key] for key in reversed(part)]
            blocks.append(reduce(row_kronecker, factors) if factors else intercept)
        return sparse.hstack(blocks, format="csr").sorted_indices() if blocks else sparse.csr_array((count, 0))


@dataclass(frozen=True, eq=False)
class FixedDesign:
    """Attributes
    ----------
    X, names
        The columns that are not aliased with earlier ones. With many records and groups, X is a `GroupedMatrix`.
    aliased
        The names of the others, empty cells included.
    factors
        The levels of each data column that is used as a factor.
    covariates
        The mean of each data column that is used only as a number. Both are over the records in which it is read.
    offsets, offset
        The positions of the encoder's factors that are offsets, and their sum at the records.
    implied, implied_averages
        The effects that follow the formula's own, and the mean of their rows over the records.
    """

    X: Sparse
    names: tuple[str, ...]
    aliased: tuple[str, ...]
    terms: tuple[FixedTerm, ...]
    factors: dict[str, pd.Index]
    covariates: dict[str, float]
    encoder: FixedEncoder
    aliasing: Aliasing
    offsets: tuple[int, ...]
    offset: Array | None
    implied: tuple[Implied, ...] = ()
    implied_averages: tuple[Array, ...] = ()

    @property
    def formula_terms(self) -> list[FixedTerm]:
        """They come first among the `terms`."""
        return [term for term in self.terms if not term.implied]

    @property
    def overlays(self) -> list[Groups]:
        codings = [factor.groups for factor in self.encoder.factors if isinstance(factor, IndicatorFactor)]
        return [coding for coding in codings if not isinstance(coding, At)]

    @property
    def offset_variables(self) -> list[str]:
        return _columns(self.encoder.factors[i].expression for i in self.offsets)

    def needless_rows(self, table: Table) -> dict[str, Array]:
        return needless_rows([factor.expression for factor in self.encoder.factors], table)

    def full_rows(self, newdata: pd.DataFrame) -> tuple[Sparse, Array]:
        """Rows over all the columns, aliased or not, and for each None or why it is empty and cannot be predicted.

        Where new data lack the variables of an implied effect, it is held at its average.
        """
        rows, reasons = self.formula_rows(newdata)
        if not self.implied:
            return rows, reasons
        blocks = [rows]
        for part, average in zip(self.implied, self.implied_averages):
            if set(part.encoder.variables) <= set(newdata.columns):
                encoded = part.encoder.rows(newdata)
                blocks.append(written_out(encoded.Z @ part.Q))
                reasons = np.where(pd.isna(reasons), encoded.missing, reasons)
            else:
                blocks.append(sparse.csr_array(np.tile(average, (len(newdata), 1))))
        predictable = sparse.diags_array(pd.isna(reasons).astype(float))
        return predictable @ sparse.hstack(blocks, format="csr"), reasons

    def formula_rows(self, newdata: pd.DataFrame, term: FixedTerm | None = None) -> tuple[Sparse, Array]:
        """`full_rows` without the implied effects, or for one term, which needs only its own variables."""
        terms = self.formula_terms if term is None else [term]
        read, reasons = self._read(newdata, range(len(self.encoder.factors)) if term is None else term.factors)
        rows = self.encoder.matrix([part for term in terms for part in term.parts], read, len(newdata))
        return sparse.diags_array(pd.isna(reasons).astype(float), format="csr") @ rows, reasons

    def offset_of(self, newdata: pd.DataFrame) -> Array:
        """It is NaN where it has no value."""
        read, reasons = self._read(newdata, self.offsets)
        return np.where(pd.isna(reasons), _total(read.values()), np.nan)

    def restrict(self, full_rows: Sparse) -> tuple[Sparse, Array]:
        """Full rows, or combinations of them, over the columns of X, and whether each is estimable."""
        full_rows = sparse.csr_array(full_rows)
        return full_rows[:, self.aliasing.kept], self.aliasing.estimable(full_rows)

    def rows(self, newdata: pd.DataFrame) -> tuple[Sparse, Array]:
        """Rows over the columns of X, and for each None or why it cannot be predicted."""
        full_rows, reasons = self.full_rows(newdata)
        rows, estimable = self.restrict(full_rows)
        reasons[~estimable] = NOT_ESTIMABLE
        return rows, reasons

    def _read(self, newdata: pd.DataFrame, positions: Iterable[int]) -> tuple[dict[int, Read], Array]:
        """These factors at new records, and for each record None or why one of them has no value."""
        factors = {position: self.encoder.factors[position] for position in positions}
        table = Table(newdata)
        reasons = _missing([factor.expression for factor in factors.values()], table)
        is_complete = pd.isna(reasons)
        read = {}
        for position, factor in factors.items():
            rows = is_complete & ~outside(factor.expression.limits, table)
            read[position] = Read(rows, None)
            if not rows.any():
                continue
            if not factor.portable:
                raise ValueError(
                    f"{factor.expression.label} depends on the other records, so it has no value for new ones. Use "
                    "center() or scale(), or compute it as a column of the data, and fit again."
                )
            values, why = factor.values(_part_for(factor.expression, newdata, rows))
            read[position] = Read(rows, values)
            reasons[rows] = np.where(pd.isna(reasons[rows]), why, reasons[rows])
        return read, reasons


def _total(offsets: Iterable[Read]) -> Array:
    return np.sum([offset.coded(ContrastCoding(["offset"])).toarray()[:, 0] for offset in offsets], axis=0)


def _columns(expressions: Iterable[Expression]) -> list[str]:
    return list(dict.fromkeys(name for expression in expressions for name in expression.columns))


def _part_for(expression: Expression, frame: pd.DataFrame, rows: Array) -> pd.DataFrame:
    part = frame[list(expression.columns)]
    return (part if rows.all() else part[rows]).reset_index(drop=True)


def _missing(expressions: Sequence[Expression], new: Table) -> Array:
    """For each new record, None or the first value that it needs and lacks."""
    names = _columns(expressions)
    if absent := [name for name in names if name not in new]:
        unused = new.frame.columns.difference(names, sort=False)
        advice = layout_advice(absent[0], new.frame) or suggestion(absent[0], unused)
        raise ValueError(f"The fixed formula needs {few(absent)}, which the new data lack.{advice}")
    needless = needless_rows(expressions, new)
    reasons = np.full(len(new), None)
    for name in reversed(names):
        reasons[new.missing(name) & ~needless[name]] = f"missing value of {name}"
    return reasons


def build_fixed(
    expressions: Sequence[Expression], terms: tuple[tuple[int, ...], ...], offsets: tuple[int, ...], frame: pd.DataFrame
) -> FixedDesign:
    """The `offsets` and each of the `terms` hold positions among the `expressions`. The intercept holds none."""
    table = Table(frame)
    factors = []
    read = {}
    for position, expression in enumerate(expressions):
        rows = ~outside(expression.limits, table)
        factor, values = learn(expression, _part_for(expression, frame, rows))
        if position in offsets and (factor.levels is not None or factor.fields is not None):
            raise ValueError(f"{expression.label} must be one number for each record, not a factor or a matrix.")
        factors.append(factor)
        read[position] = Read(rows, values)
    spanned = _spanned(factors, terms)
    parts = _parts((*spanned, *terms), tuple(factor.spans_constant for factor in factors))[len(spanned) :]
    used = {key for term in parts for part in term for key in part}
    codings = {(position, reduced): factors[position].coding(reduced) for position, reduced in used}

    def width(part: Part) -> int:
        return math.prod(len(codings[key].names) for key in part)

    labels = [":".join(expressions[i].label for i in term) or "Intercept" for term in terms]
    widths = [sum(map(width, term)) for term in parts]
    if sum(widths) > MAX_COLUMNS:
        raise ValueError(
            f"{labels[widths.index(max(widths))]} has {max(widths):,} columns, and the fixed formula may have "
            f"{MAX_COLUMNS:,}. Make it random, or join its factors into one column of the cells that occur."
        )
    encoder = FixedEncoder(tuple(factors), codings)
    all_parts = [part for term in parts for part in term]
    X = encoder.matrix(all_parts, read, len(frame))
    aliasing = find_aliasing(X)
    kept = aliasing.kept
    names = np.array([name for part in all_parts for name in encoder.names(part)], dtype=object)
    repeated = pd.Index(names).duplicated()
    if repeated.any():
        raise ValueError(
            f"The fixed formula has two columns named {few(names[repeated])}. Rename one of the variables."
        )
    place = np.cumsum(kept) - 1
    fixed_terms = []
    for term, label, own_parts, full_columns in zip(terms, labels, parts, consecutive(widths)):
        variables = frozenset(name for i in term for name in expressions[i].columns)
        columns = place[full_columns[kept[full_columns]]]
        limits = tuple(filter(is_limit, (expressions[i].coding for i in term)))
        fixed_terms.append(FixedTerm(label, variables, columns, full_columns, False, term, own_parts, limits))
    levels, means = _roles(factors, table)
    return FixedDesign(
        X=X if kept.all() else X[:, kept],
        names=tuple(names[kept]),
        aliased=tuple(names[~kept]),
        terms=tuple(fixed_terms),
        factors=levels,
        covariates=means,
        encoder=encoder,
        aliasing=aliasing,
        offsets=offsets,
        offset=_total(read[position] for position in offsets) if offsets else None,
    )


def _spanned(factors: Sequence[FixedFactor], terms: Sequence[tuple[int, ...]]) -> list[tuple[int]]:
    """Each at(x) that is no term, but that a main effect of x spans. Factors under it lose a level as if it were."""
    mains = [factors[term[0]].expression for term in terms if len(term) == 1 and factors[term[0]].spans_constant]
    labelled = [main.columns for main in mains if len(main.columns) == 1 and main.holds_labels_of(*main.columns)]
    expressions = [factor.expression for factor in factors]
    return [
        (position,)
        for position, own in enumerate(expressions)
        if isinstance(own.coding, At) and own.columns in labelled and not own.limits and (position,) not in terms
    ]


def consecutive(widths: Sequence[int], first: int = 0) -> list[Array]:
    """The positions of blocks of columns that lie side by side."""
    stops = first + np.cumsum(widths, dtype=int)
    return [np.arange(stop - width, stop) for width, stop in zip(widths, stops)]


@lru_cache(maxsize=64)
def _parts(terms: tuple[tuple[int, ...], ...], categorical: tuple[bool, ...]) -> tuple[tuple[Part, ...], ...]:
    """The products that make up each term, as formulaic settles them for two stand-in records."""
    from formulaic import Formula

    if not terms:
        return ()
    formula = Formula([":".join(f"f{i}" for i in term) or "1" for term in terms], _ordering="none")
    columns = {f"f{i}": pd.Categorical([0, 1]) if levels else [0.0, 1.0] for i, levels in enumerate(categorical)}
    spec = formula.get_model_matrix(pd.DataFrame(columns, range(2)), output="numpy", na_action="ignore").model_spec
    parts = []
    for term in spec.structure:
        products = [[(int(f.factor.expr[1:]), f.reduced) for f in part.factors] for part in term.scoped_terms]
        parts.append(tuple(map(tuple, products)))
    return tuple(parts)


def _roles(factors: Sequence[FixedFactor], table: Table) -> tuple[dict[str, pd.Index], dict[str, float]]:
    """The levels of the columns that are factors, and the means of the rest."""
    needless = needless_rows([factor.expression for factor in factors], table)

    def where_read(name: str) -> pd.Series:
        return table.series(name)[~needless[name]] if needless[name].any() else table.series(name)

    levels = {}
    for factor in factors:
        expression = factor.expression
        sees_all_levels = expression.coding is None and not expression.limits
        for name in expression.columns:
            if factor.levels is not None and expression.holds_labels_of(name) and sees_all_levels:
                levels[name] = factor.levels
            elif name not in levels and (expression.categorises or name not in factor.numeric):
                levels[name] = as_column(where_read(name)).levels()
    numeric = [name for name in needless if name not in levels]
    return levels, {name: float(where_read(name).to_numpy(dtype=float).mean()) for name in numeric}
