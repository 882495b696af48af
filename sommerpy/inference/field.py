"""Where the records lie in the field, its fitted trend, and the sample variogram of their residuals.

    γ(s, t) = ½ mean (e_i − e_j)²   over the pairs of plots s rows and t columns apart, in either direction.

The sums over pairs are cross-correlations of the grids of counts, residuals and squares, taken by Fourier transform.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations
from math import prod
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import fft

from sommerpy.base.arrays import Array
from sommerpy.base.frames import require_frame
from sommerpy.base.messages import few, suggestion
from sommerpy.design.build import Design
from sommerpy.design.table import ROW
from sommerpy.formula.arguments import as_list
from sommerpy.inference.predict import fitted_predictor
from sommerpy.optimize.outcome import Estimate

MOST_FIELDS = 100
SPARSEST_GRID = 5  # steps for each position in use, beyond which the records are mere points in a plane


class FieldAxis(NamedTuple):
    """Positions as `origin` + `step` · `cell`. That is exact on a regular axis, and rounded on any other."""

    name: str
    values: Array
    cell: Array
    origin: float
    step: float
    regular: bool

    @property
    def size(self) -> int:
        return int(self.cell.max()) + 1


class Field(NamedTuple):
    label: str
    records: Array  # positions among the records used
    row: FieldAxis
    column: FieldAxis


def fields(
    design: Design, row: str | None, column: str | None, by: str | Sequence[str] | None, data: pd.DataFrame | None
) -> list[Field]:
    """The records by field, less those without a place, as in a trial that has no map.

    What is not named is read from the model.
    """
    variables = _variables(design, data)
    if row is None and column is None:
        row, column = _axes(design, variables)
    if row is None or column is None or row == column:
        raise ValueError("Name both axes of the field, as row= and column=, or neither.")
    names: list[Any] = []
    if by is not None:
        names = list(by) if isinstance(by, list | tuple) else [by]
    for name in (row, column, *names):
        _require_column(variables, name)
    placed = np.flatnonzero(variables[[row, column, *names]].notna().all(axis=1))
    if not len(placed):
        raise ValueError(f"No record used has all of {few([row, column, *names])}, so none has a place in the field.")
    variables = variables.iloc[placed]
    y, x = _numbers(variables[row]), _numbers(variables[column])
    cells = pd.DataFrame({"y": y, "x": x}).groupby(["y", "x"]).ngroup().to_numpy()
    if by is None:
        names = _separating(variables.drop(columns=[row, column]), cells, design)
    if repeats := _repeats(variables, names, cells):
        raise ValueError(
            f"{repeats:,} records share their {row} and {column} with another. Name the columns that tell the fields "
            "or traits apart, as in by='trial' or by=['trial', 'trait']."
        )
    groups = variables.groupby(names, observed=True).indices if names else {(): np.arange(len(variables))}
    if len(groups) > MOST_FIELDS:
        raise ValueError(f"by={names} gives {len(groups):,} fields, and a figure holds {MOST_FIELDS}.")
    found = []
    for key, at in groups.items():
        label = ", ".join(map(str, as_list(key)))
        found.append(Field(label, placed[at], _axis(row, y[at]), _axis(column, x[at])))
    return found


def _variables(design: Design, data: pd.DataFrame | None) -> pd.DataFrame:
    variables = design.data.drop(columns=ROW, errors="ignore").reset_index(drop=True)
    if data is not None:
        data = require_frame("data", data)
        if not data.index.equals(design.data.index):
            raise ValueError("data must be the frame that the model was fitted to, with its rows in the same order.")
        others = data.loc[:, ~data.columns.isin(variables.columns) & ~data.columns.duplicated()]
        variables = pd.concat([variables, others.reset_index(drop=True)], axis=1)
    return variables[design.used]


def _require_column(variables: pd.DataFrame, name: object) -> None:
    if not isinstance(name, str) or name not in variables.columns:
        shown = repr(name) if isinstance(name, str) else f"of type {type(name).__name__}"
        raise ValueError(
            f"There is no column {shown}.{suggestion(name, variables.columns)} A fit keeps only the columns that its "
            "model uses: pass the whole frame as data=."
        )


def _axes(design: Design, variables: pd.DataFrame) -> tuple[str, str]:
    """(row, column): those of the first spatial covariance, or of a surface, or else the columns with such names."""
    origins = [term.origin for term in design.residual + design.random]
    for origin in sorted(origins, key=lambda origin: origin.is_surface):
        if len(origin.axes) == 2:
            first, second = origin.axes
            return (first, second) if "row" in first.lower() else (second, first)
    spelling = {str(name).lower(): name for name in variables.columns}
    for across in ("column", "col", "range"):
        if "row" in spelling and across in spelling:
            return spelling["row"], spelling[across]
    raise ValueError(
        "The model has no spatial term to give the field's axes. Name them, as in row='row', column='col', data=frame."
    )


def _numbers(column: pd.Series) -> Array:
    if isinstance(column.dtype, pd.CategoricalDtype):
        if column.cat.ordered and not pd.api.types.is_numeric_dtype(column.cat.categories):
            return column.cat.codes.to_numpy(dtype=float) + 1
        column = column.astype(object)
    numbers = pd.to_numeric(column, errors="coerce").to_numpy(dtype=float)
    known = np.isfinite(numbers)
    if not known.all():
        raise ValueError(
            f"{column.name} gives no positions ({few(column[~known].unique())}). Use numbers or an ordered categorical."
        )
    return numbers


def _repeats(variables: pd.DataFrame, names: Sequence[str], cells: Array) -> int:
    field = variables.groupby(list(names), observed=True).ngroup().to_numpy() if names else 0
    return int(pd.Index(field * (cells.max() + 1) + cells).duplicated().sum())


def _separating(variables: pd.DataFrame, cells: Array, design: Design) -> list[str]:
    """The one or two factors that give each record a plot of its own in the fewest fields, the model's own first."""
    counts = variables.nunique()
    factors = [name for name, count in counts.items() if 1 < count <= MOST_FIELDS and variables[name].notna().all()]
    choices = [names for size in (0, 1, 2) for names in combinations(factors, size)]

    def field_count(names: tuple[str, ...]) -> int:
        return prod(counts[name] for name in names)

    in_model = set(design.data.columns)
    choices.sort(key=lambda names: (not in_model.issuperset(names), field_count(names)))
    for names in choices:
        # A factor with a level for nearly every record, such as the variety, would separate them by chance.
        if field_count(names) ** 2 <= 4 * len(cells) and not _repeats(variables, names, cells):
            return list(names)
    return []


def _axis(name: str, values: Array) -> FieldAxis:
    distinct = np.unique(values)
    gaps = np.diff(distinct)
    offsets = values - distinct[0]
    step = gaps.min() if len(gaps) else 1.0
    if (gaps == gaps.round()).all() and len(gaps):
        step = np.gcd.reduce(gaps.astype(np.int64))
    steps = offsets / step
    regular = bool(np.abs(steps - steps.round()).max() < 0.01 and steps.max() < SPARSEST_GRID * len(distinct))
    step = float(step if regular else offsets.max() / np.ceil(np.sqrt(len(values))))
    return FieldAxis(name, values, np.round(offsets / step).astype(np.intp), distinct[0], step, regular)


def trend(design: Design, estimate: Estimate, layout: Sequence[Field]) -> Array:
    """For each record, the fitted effects of its position, about their mean in its field.

    They are those of the terms that run along the axes, fixed or random, and the residual where it is correlated.
    """
    records = design.records
    X = design.fixed.X
    effects = [(term.variables, X @ _only(estimate.beta, term.columns)) for term in design.fixed.terms]
    for term, encoder, u in zip(design.random, design.encoders, estimate.effects):
        effects.append((frozenset(term.origin.axes or encoder.variables), term.Z @ u))
    residuals = design.response.values - fitted_predictor(design, estimate, random=True).to_numpy()
    for term in design.residual:
        if term.origin.axes:
            effects.append((frozenset(term.origin.axes), np.where(term.Z.sum(axis=1) != 0, residuals, 0.0)))

    total = np.full(len(records), np.nan)
    for field in layout:
        within = records.iloc[field.records]
        varying = {name for name in within if within[name].nunique() > 1}
        axes = {name for name in varying if _is_axis(within[name], field)}
        parts = [values[field.records] for names, values in effects if names & axes and names & varying <= axes]
        if parts:
            summed = np.sum(parts, axis=0)
            total[field.records] = summed - summed.mean()
    if np.isnan(total).all():
        raise ValueError(
            "No term of this model runs along the field, so it has no trend. Add one, such as spl2Dc(row, column), "
            'or map values="residual".'
        )
    return total


def _only(beta: Array, columns: Array) -> Array:
    return np.where(np.isin(np.arange(len(beta)), columns), beta, 0.0)


def _is_axis(column: pd.Series, field: Field) -> bool:
    """Whether it is the row or the column under any name, as a copy for use as a factor is."""
    codes = column.factorize()[0]
    return any(np.array_equal(codes, pd.factorize(axis.values)[0]) for axis in (field.row, field.column))


def variogram(field: Field, residuals: Array) -> tuple[Array, Array]:
    """γ and the number of pairs, by row lag and column lag. γ is NaN where there is no pair."""
    shape = (field.row.size, field.column.size)
    padded = (2 * shape[0], 2 * shape[1])
    cells = field.row.cell * shape[1] + field.column.cell
    e = residuals - residuals.mean()

    def transform(values: Array) -> Array:
        grid = np.bincount(cells, values, prod(shape)).reshape(shape)
        return fft.rfft2(grid, padded)

    def over_pairs(spectrum: Array) -> Array:
        signed = fft.irfft2(spectrum, padded)[: shape[0]]
        total = signed[:, : shape[1]].copy()
        total[1:, 1:] += signed[1:, : shape[1] : -1]
        return total

    N = transform(np.ones(len(e)))
    S = transform(e)
    Q = transform(e**2)
    pairs = over_pairs(np.abs(N) ** 2).round()
    halves = over_pairs((Q * N.conj()).real - np.abs(S) ** 2)
    # Within a cell each pair has been met twice, and each record has met itself.
    pairs[0, 0] = (pairs[0, 0] - len(e)) / 2
    halves[0, 0] = halves[0, 0] / 2
    return np.divide(halves, pairs, np.full(shape, np.nan), where=pairs > 0), pairs.astype(np.int64)
