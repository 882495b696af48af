"""The matrix X of the fixed effects, and its rows for new records.

formulaic decides which factors of each term lose a level to the terms before. The columns themselves are row-wise
Kronecker products of sparse codings, so that their cost is in the non-zeros and not in the levels.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from sommerpy.base.arrays import Array, Sparse
from sommerpy.base.frames import layout_advice
from sommerpy.base.messages import few, suggestion
from sommerpy.design.aliasing import Aliasing, find_aliasing
from sommerpy.design.codings import row_kronecker
from sommerpy.design.fixed.factors import ContrastCoding, Expression, FixedFactor, learn
from sommerpy.design.table import Table, as_column
from sommerpy.design.terms.encoder import Encoder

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


class Implied(NamedTuple):
    """The columns Z Q that a random term brings, where Z is the design of `encoder`."""

    label: str
    names: list[str]
    encoder: Encoder
    Q: Sparse
    term: int | None = None  # the random term whose groups these are


@dataclass(frozen=True, eq=False)
class FixedEncoder:
    """From the values of the factors to all the columns, aliased or not."""

    factors: tuple[FixedFactor, ...]
    codings: Mapping[tuple[int, bool], ContrastCoding]
    parts: tuple[Part, ...]

    def names(self, part: Part) -> list[str]:
        cells = product(*(self.codings[key].names for key in reversed(part)))
        return [":".join(reversed(cell)) or "Intercept" for cell in cells]

    def matrix(self, values: Sequence[Array], count: int) -> Sparse:
        coded = {key: coding.rows(values[key[0]]) for key, coding in self.codings.items()}
        intercept = sparse.csr_array(np.ones((count, 1)))
        blocks = []
        for part in self.parts:
            factors = [coded[key] for key in reversed(part)]
            blocks.append(reduce(row_kronecker, factors) if factors else intercept)
        return sparse.hstack(blocks, format="csr").sorted_indices() if blocks else sparse.csr_array((count, 0))


@dataclass(frozen=True, eq=False)
class FixedDesign:
    """Attributes
    ----------
    X, names
        The columns that are not aliased with earlier ones.
    aliased
        The names of the others, empty cells included.
    factors
        The levels of each data column that is used as a factor.
    covariates
        The mean of each data column that is used only as a number.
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
    implied: tuple[Implied, ...] = ()
    implied_averages: tuple[Array, ...] = ()

    @property
    def formula_terms(self) -> list[FixedTerm]:
        """They come first among the `terms`."""
        return [term for term in self.terms if not term.implied]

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
                blocks.append(encoded.Z @ part.Q)
                reasons = np.where(pd.isna(reasons), encoded.missing, reasons)
            else:
                blocks.append(sparse.csr_array(np.tile(average, (len(newdata), 1))))
        predictable = sparse.diags_array(pd.isna(reasons).astype(float))
        return predictable @ sparse.hstack(blocks, format="csr"), reasons

    def formula_rows(self, newdata: pd.DataFrame) -> tuple[Sparse, Array]:
        """`full_rows` without the implied effects."""
        frame, reasons = self._complete_records(newdata)
        complete = np.flatnonzero(pd.isna(reasons))
        if not len(complete):
            width = sum(len(term.full_columns) for term in self.formula_terms)
            return sparse.csr_array((len(newdata), width)), reasons
        values = []
        for factor in self.encoder.factors:
            if not factor.portable:
                raise ValueError(
                    f"{factor.expression.label} depends on the other records, so it has no value for new ones. Use "
                    "center() or scale(), or compute it as a column of the data, and fit again."
                )
            value, why = factor.values(frame)
            values.append(value)
            reasons[complete] = np.where(pd.isna(reasons[complete]), why, reasons[complete])
        good = np.flatnonzero(pd.isna(reasons[complete]))
        place = sparse.csr_array((np.ones(len(good)), (complete[good], good)), shape=(len(newdata), len(complete)))
        return place @ self.encoder.matrix(values, len(complete)), reasons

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

    def _complete_records(self, newdata: pd.DataFrame) -> tuple[pd.DataFrame, Array]:
        names = [*self.factors, *self.covariates]
        if absent := [name for name in names if name not in newdata.columns]:
            unused = newdata.columns.difference(names, sort=False)
            advice = layout_advice(absent[0], newdata) or suggestion(absent[0], unused)
            raise ValueError(f"The fixed formula needs {few(absent)}, which the new data lack.{advice}")
        table = Table(newdata)
        reasons = np.full(len(newdata), None)
        for name in reversed(names):
            reasons[table.missing(name)] = f"missing value of {name}"
        return newdata.loc[pd.isna(reasons), names].reset_index(drop=True), reasons


def build_fixed(
    expressions: Sequence[Expression], terms: tuple[tuple[int, ...], ...], frame: pd.DataFrame
) -> FixedDesign:
    """Each of the `terms` holds positions among the `expressions`. The intercept holds none."""
    learnt = [learn(expression, frame) for expression in expressions]
    factors = tuple(factor for factor, _ in learnt)
    parts = _parts(terms, tuple(factor.levels is not None for factor in factors))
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
    encoder = FixedEncoder(factors, codings, tuple(part for term in parts for part in term))
    X = encoder.matrix([values for _, values in learnt], len(frame))
    aliasing = find_aliasing(X)
    kept = aliasing.kept
    names = np.array([name for part in encoder.parts for name in encoder.names(part)], dtype=object)
    repeated = pd.Index(names).duplicated()
    if repeated.any():
        raise ValueError(
            f"The fixed formula has two columns named {few(names[repeated])}. Rename one of the variables."
        )
    place = np.cumsum(kept) - 1
    fixed_terms = []
    for term, label, full_columns in zip(terms, labels, consecutive(widths)):
        variables = frozenset(name for i in term for name in expressions[i].columns)
        columns = place[full_columns[kept[full_columns]]]
        fixed_terms.append(FixedTerm(label, variables, columns, full_columns))
    levels, means = _roles(factors, frame)
    return FixedDesign(
        X=X if kept.all() else X[:, kept],
        names=tuple(names[kept]),
        aliased=tuple(names[~kept]),
        terms=tuple(fixed_terms),
        factors=levels,
        covariates=means,
        encoder=encoder,
        aliasing=aliasing,
    )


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


def _roles(factors: Sequence[FixedFactor], frame: pd.DataFrame) -> tuple[dict[str, pd.Index], dict[str, float]]:
    """The levels of the columns that are factors, and the means of the rest."""
    levels = {}
    for factor in factors:
        expression = factor.expression
        for name in expression.columns:
            if factor.levels is not None and expression.holds_labels_of(name):
                levels[name] = factor.levels
            elif name not in levels and (expression.categorises or name not in factor.numeric):
                levels[name] = as_column(frame[name]).levels()
    numeric = [name for factor in factors for name in factor.expression.columns if name not in levels]
    return levels, {name: float(frame[name].to_numpy(dtype=float).mean()) for name in numeric}
