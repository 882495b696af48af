"""One factor of the fixed formula, such as `env` or `poly(x, 2)`: its values, and the columns that code them."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, TypeGuard

import numpy as np
import pandas as pd
from scipy import sparse

from sommerpy.base.arrays import Array, Matrix, Sparse
from sommerpy.base.labels import locate
from sommerpy.base.messages import few
from sommerpy.design.codings import Coding, Groups, Numeric
from sommerpy.design.fixed.names import ALIAS, Meaning
from sommerpy.design.functions import Binomial, Categorised
from sommerpy.design.table import Column, Table, as_column, holds_numbers, not_numbers, recode, text_among
from sommerpy.design.terms.reach import At, unread_rows

PLAIN_SPELLING = re.compile(r"[^\W\d][\w.]*(\[.*\])?")


@dataclass(frozen=True, eq=False)
class Expression:
    """Python `code` over aliases, with what each means. `label` is how the user wrote it.

    It is read only within its `limits`, which are the other `at` of its term.
    """

    code: str
    label: str
    meanings: Mapping[str, Meaning]
    limits: tuple[At, ...] = ()

    @classmethod
    def of(cls, code: str, meanings: Mapping[str, Meaning], caret: bool, limits: tuple[At, ...] = ()) -> Expression:
        def spelling(alias: re.Match[str]) -> str:
            meaning = meanings[alias[0]]
            is_inner_column = alias[0] != code and meaning.columns and meaning.coding is None
            needs_quotes = is_inner_column and not PLAIN_SPELLING.fullmatch(meaning.spelling)
            return f"`{meaning.spelling}`" if needs_quotes else meaning.spelling

        label = ALIAS.sub(spelling, code.replace(" ** ", "^") if caret else code)
        return cls(code, label, {alias: meanings[alias] for alias in ALIAS.findall(code)}, limits)

    @property
    def coding(self) -> Coding | None:
        """That of a whole call of `at`, `overlay` or `leg`."""
        return self.meanings[self.code].coding if self.code in self.meanings else None

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(column for meaning in self.meanings.values() for column in meaning.columns))

    @property
    def is_column(self) -> bool:
        """Whether this is a single column, with nothing done to it."""
        return self.code in self.meanings and self.meanings[self.code].labels is None and self.coding is None

    @property
    def categorises(self) -> bool:
        """Whether this is a call of C() or factor()."""
        call = re.match(rf"({ALIAS.pattern})\(", self.code)
        return call is not None and self.meanings[call[1]].spelling in ("C", "factor", "as.factor")

    def holds_labels_of(self, name: str) -> bool:
        """Whether this is the column itself, or C() or at() of it."""
        if self.coding is not None:
            return isinstance(self.coding, At) and name in self.columns
        direct = re.match(rf"\w+\(({ALIAS.pattern})[,)]" if self.categorises else f"({ALIAS.pattern})$", self.code)
        return direct is not None and self.meanings[direct[1]].columns == (name,)

    def numeric_columns(self, frame: pd.DataFrame) -> frozenset[str]:
        """The columns to compute with, as floats since integers overflow. The x of C(x) is labels, not numbers."""
        names = (name for name in self.columns if not (self.categorises and self.holds_labels_of(name)))
        return frozenset(name for name in names if holds_numbers(frame[name]))

    def evaluate(self, frame: pd.DataFrame, numeric: frozenset[str], state: dict[str, Any]) -> Any:
        """`state` is what transforms such as scale() learn on their first use, and obey after."""
        from formulaic.utils.stateful_transforms import stateful_eval

        def value(meaning: Meaning) -> Any:
            if isinstance(meaning.coding, Numeric):
                matrix = meaning.coding.matrix(Table(frame, spans=meaning.spans))
                return pd.DataFrame(matrix, columns=meaning.coding.levels)
            series = [_floats(frame[name]) if name in numeric else frame[name] for name in meaning.columns]
            if meaning.labels is None:
                return series[0] if series else meaning.constant()
            matrix = pd.concat(series, axis=1).set_axis(meaning.labels, axis=1)
            return matrix.to_numpy() if isinstance(meaning.labels, pd.RangeIndex) else matrix

        values = {alias: value(meaning) for alias, meaning in self.meanings.items()}
        if self.code in values:
            return values[self.code]
        try:
            with np.errstate(all="ignore"):  # callers report the values that are not finite
                return stateful_eval(self.code, values, None, state, None)
        except Exception as error:  # the user's own code may raise anything
            cause = ALIAS.sub(lambda alias: self.meanings[alias[0]].spelling, str(error))
            text = [name for name in self.columns if not holds_numbers(frame[name])]
            note = ""
            if text and not self.categorises:
                note = f" Note that {text[0]!r} does not hold numbers, but {few(text_among(frame[text[0]]), 3)}."
            raise ValueError(f"{self.label} cannot be evaluated: {cause.rstrip('.')}.{note}") from error


def needless_rows(expressions: Iterable[Expression], table: Table) -> dict[str, Array]:
    """For each of their columns, a mask of the rows in which none of them reads it."""
    return unread_rows(((expression.columns, expression.limits) for expression in expressions), table)


def _floats(series: pd.Series) -> pd.Series:
    try:
        return series.astype(float)
    except (TypeError, ValueError):
        raise not_numbers(series) from None


def per_record(value: Any, count: int, label: str) -> pd.Series:
    if isinstance(value, Binomial):
        raise ValueError(f"{label} is a response. Put it before the ~.")
    if np.shape(value) != (count,):
        raise ValueError(
            f"{label} must have one value for each record, but it is {type(value).__name__} of shape "
            f"{np.shape(value)}. Make it a column of the data."
        )
    return pd.Series(value, name=label)


def _not_finite(values: Array) -> Array:
    return np.asarray(~np.isfinite(values).all(axis=tuple(range(1, values.ndim))))


def require_finite(values: Array, expression: Expression, frame: pd.DataFrame) -> None:
    _require_defined(_not_finite(values), expression, frame)


def _require_defined(bad: Array, expression: Expression, frame: pd.DataFrame) -> None:
    if bad.any():
        where = "".join(f", where {name} is {few(frame[name][bad].unique(), 3)}" for name in expression.columns[:1])
        raise ValueError(
            f"{expression.label} is infinite or undefined for {bad.sum():,} of the {len(bad):,} records{where}. "
            "Correct or drop those records, or change the formula."
        )


@dataclass(frozen=True, eq=False)
class ContrastCoding:
    """The names of a factor's columns and, if it has levels, the row of each level."""

    names: list[str]
    contrasts: Sparse | None = None

    def rows(self, values: Matrix) -> Sparse:
        if self.contrasts is None:
            return sparse.csr_array(values)
        return values @ self.contrasts if sparse.issparse(values) else self.contrasts[values]


@dataclass(frozen=True, eq=False)
class FixedFactor:
    """A factor as the training data settled it. Its values are codes into `levels`, or else a matrix of numbers.

    Attributes
    ----------
    fields
        The names of the columns of a matrix of numbers, or None for a single covariate.
    portable
        False if a record's value depends on the other records, as in I(x - x.mean()).
    """

    expression: Expression
    numeric: frozenset[str]
    state: dict[str, Any]
    levels: pd.Index | None
    contrasts: Any  # formulaic's, which is imported on first use
    fields: list[Hashable] | None
    portable: bool = True

    @property
    def spans_constant(self) -> bool:
        """Whether its columns add up to a constant, so that it may lose a level."""
        return self.levels is not None

    def coding(self, reduced: bool) -> ContrastCoding:
        label = self.expression.label
        if self.levels is None:
            return ContrastCoding([label] if self.fields is None else [f"{label}[{field}]" for field in self.fields])
        levels = self.levels.tolist()
        if reduced and len(levels) == 1:
            return ContrastCoding([], sparse.csr_array((1, 0)))
        try:
            matrix = sparse.csr_array(self.contrasts.get_coding_matrix(levels, reduced, sparse=True), dtype=float)
            fields = self.contrasts.get_coding_column_names(levels, reduced)
        except ValueError as error:
            raise ValueError(f"{label}: {error} The levels are {few(levels)}.") from error
        if matrix.shape[0] != len(levels):
            raise ValueError(f"{label}: the contrasts need a row for each of the {len(levels)} levels, {few(levels)}.")
        pattern = self.contrasts.get_factor_format(levels, reduced)
        return ContrastCoding([pattern.format(name=label, field=field) for field in fields], matrix)

    def values(self, frame: pd.DataFrame) -> tuple[Matrix, Array]:
        """The values at new records, and for each None or the reason why it has none (it then holds zeros)."""
        label = self.expression.label
        value = self.expression.evaluate(frame, self.numeric, deepcopy(self.state))
        if self.levels is None:
            numbers = _numbers(value, len(frame), label)[0]
            bad = _not_finite(numbers)
            reasons = np.full(len(frame), None)
            reasons[bad] = f"{label} is infinite or undefined"
            return np.where(bad[:, None], 0.0, numbers), reasons
        labels = value.values if isinstance(value, Categorised) else value
        column = as_column(per_record(labels, len(frame), label))
        positions = locate(column.values, self.levels)
        unseen = np.flatnonzero(positions < 0)
        reasons = np.full(len(positions) + 1, None)
        reasons[unseen] = [f"unseen level {few([level])} of {label}" for level in column.values[unseen]]
        reasons[-1] = f"{label} is undefined"  # where the code of a missing value points
        return np.maximum(recode(column.codes, positions), 0), reasons[column.codes]


@dataclass(frozen=True, eq=False)
class IndicatorFactor(FixedFactor):
    """`at` or `overlay`. Its values are the design of `groups`, since a record may have no level, or several."""

    groups: Groups = field(kw_only=True)

    @property
    def spans_constant(self) -> bool:
        return not isinstance(self.groups, At) and not np.isclose(sum(self.groups.weights), 0)

    def values(self, frame: pd.DataFrame) -> tuple[Matrix, Array]:
        Z, unseen_levels = self.groups.encode(Table(frame))
        reasons = np.full(len(frame), None)
        if not is_limit(self.groups):
            for rows, labels, _ in unseen_levels:
                reasons[rows] = [f"unseen level {few([level])} of {self.expression.label}" for level in labels]
        return Z, reasons


def is_limit(coding: Coding | None) -> TypeGuard[At]:
    return isinstance(coding, At) and coding.is_limit


def learn(expression: Expression, frame: pd.DataFrame) -> tuple[FixedFactor, Matrix]:
    """The factor, and its values at the records."""
    state: dict[str, Any] = {}
    label = expression.label
    if isinstance(groups := expression.coding, Groups):
        table = Table(frame)
        groups = groups if is_limit(groups) else groups.trained(table)
        plain = _contrasts(None, label)
        indicator = IndicatorFactor(expression, frozenset(), state, groups.levels, plain, None, groups=groups)
        return indicator, groups.encode(table).Z
    numeric = expression.numeric_columns(frame)
    value = expression.evaluate(frame, numeric, state)
    if not isinstance(value, Categorised | dict) and np.ndim(value) != 2:
        value = per_record(value, len(frame), label)
        if value.dtype.kind in "mMc":
            raise ValueError(
                f"{label} is of type {value.dtype}. Write C({label}) for a factor, or convert it to a number."
            )
        value = value if holds_numbers(value) else Categorised(value)
    if isinstance(value, Categorised):
        column = as_column(per_record(value.values, len(frame), label))
        _require_defined(column.codes < 0, expression, frame)
        levels, values = _levels(column, value.levels, label)
        factor = FixedFactor(expression, numeric, state, levels, _contrasts(value.contrasts, label), None)
    else:
        values, fields = _numbers(value, len(frame), label)
        require_finite(values, expression, frame)
        factor = FixedFactor(expression, numeric, state, None, None, fields)
    portable = expression.code in expression.meanings or _is_portable(factor, frame, values)
    return replace(factor, portable=portable), values


def _is_portable(factor: FixedFactor, frame: pd.DataFrame, values: Array) -> bool:
    """Whether the records with the least and the greatest value get the same again on their own."""
    first = values.reshape(len(frame), -1)[:, 0]
    try:
        for row in (first.argmin(), first.argmax()):
            again, reasons = factor.values(frame.iloc[[int(row)]].reset_index(drop=True))
            if reasons[0] or not np.allclose(again[0], values[row], rtol=0, atol=1e-10 * abs(values).max()):
                return False
    except ValueError:
        return False
    return True


def _numbers(value: Any, count: int, label: str) -> tuple[Array, list[Hashable] | None]:
    if isinstance(value, dict):
        value = pd.DataFrame({key: column for key, column in value.items() if not str(key).startswith("__")})
    if np.ndim(value) != 2 or len(value) != count:
        return _floats(per_record(value, count, label)).to_numpy()[:, None], None
    table = pd.DataFrame(value if isinstance(value, pd.DataFrame) else np.asarray(value))
    fields = getattr(getattr(value, "__formulaic_metadata__", None), "column_names", None) or table.columns
    return np.column_stack([_floats(column.rename(label)) for _, column in table.items()]), list(fields)


def _levels(column: Column, asked: Any, label: str) -> tuple[pd.Index, Array]:
    """The levels that occur, in the order asked for if any, and the position of each record's among them."""
    order = np.flatnonzero(column.present())
    if asked is not None:
        ranks = locate(column.values[order], list(asked))
        if (ranks < 0).any():
            raise ValueError(f"{label}: levels lacks {few(column.values[order[ranks < 0]])}. List every level.")
        order = order[np.argsort(ranks)]
    positions = np.full(len(column.values), -1)
    positions[order] = np.arange(len(order))
    return column.values[order], positions[column.codes]


def _contrasts(given: Any, label: str) -> Any:
    from formulaic.transforms.contrasts import Contrasts, CustomContrasts, TreatmentContrasts

    given = TreatmentContrasts if given is None else given
    given = given() if isinstance(given, type) else given
    if isinstance(given, Contrasts):
        return given
    if isinstance(given, dict) or np.ndim(given) == 2:
        return CustomContrasts(given)
    raise ValueError(
        f"{label}: {given!r} is not a set of contrasts. For a reference level, write Treatment({given!r})."
    )
