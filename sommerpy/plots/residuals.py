"""Plots of the records: residual panels, outliers, the field and its variogram."""

from __future__ import annotations

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from scipy import special

from sommerpy.base.arrays import Array
from sommerpy.inference.field import Field, FieldAxis, variogram
from sommerpy.plots.canvas import (
    ACCENT,
    DIVERGING,
    GREY,
    INK,
    Target,
    canvas,
    multiples,
    name_points,
    points,
    text,
    title,
)

FEWEST_PAIRS = 10  # behind a point of a variogram


def panels(predictions: pd.Series, residuals: pd.Series, leverages: pd.Series, figure: Target) -> Figure:
    """The first two are named as their axes should be."""
    shown = residuals.notna().to_numpy()
    labels = residuals.index[shown]
    name = residuals.name
    fitted = predictions.to_numpy()[shown]
    leverage = leverages.to_numpy()[shown].round(9)
    z = residuals.to_numpy()[shown]
    root_z = np.sqrt(np.abs(z))
    rank = z.argsort().argsort()
    expected = special.ndtri((rank + 0.5) / len(z))
    worst = np.argsort(-np.abs(z))[:3]
    far = np.abs(z) > expected.max()

    def scatter(axes: Axes, heading: str, x: Array, xlabel: str, y: Array, ylabel: str) -> None:
        points(axes, x[~far], y[~far])
        points(axes, x[far], y[far])  # apart, so that a crowd does not make them faint
        axes.set(xlabel=xlabel, ylabel=ylabel)
        axes.locator_params(axis="x", nbins=6)
        title(axes, heading)
        name_points(axes, x[worst], y[worst], labels[worst])

    figure, (level, spread, normal, influence) = canvas(figure, (8.6, 6.6), rows=2, columns=2)
    scatter(level, "Residuals", fitted, predictions.name, z, name)
    level.axhline(0, color=GREY, linewidth=0.8)
    _trend(level, fitted, z)
    scatter(spread, "Scale and location", fitted, predictions.name, root_z, f"√|{name.lower()}|")
    _trend(spread, fitted, root_z)
    scatter(normal, "Normal quantiles", expected, "Expected", z, name)
    normal.axline((0, 0), slope=1, color=ACCENT, linewidth=1)
    scatter(influence, "Leverage", leverage, "Leverage", z, name)
    influence.axhline(0, color=GREY, linewidth=0.8)
    return figure


def _trend(axes: Axes, x: Array, y: Array) -> None:
    """Means within groups of equal size along x."""
    count = int(np.clip(len(x) ** 0.4, 1, 25))
    groups = np.array_split(np.argsort(x, kind="stable"), count)
    x_means = [x[group].mean() for group in groups]
    y_means = [y[group].mean() for group in groups]
    axes.plot(x_means, y_means, color=ACCENT)


def outliers(t: pd.Series, limit: float, alpha: float, figure: Target) -> Figure:
    size = t.abs().to_numpy()
    reach = size[np.isfinite(size)].max(initial=limit)  # where an infinite t is drawn
    x = np.arange(1, len(t) + 1)
    y = t.to_numpy().clip(-reach, reach)
    beyond = np.flatnonzero(size > limit)
    worst = beyond[np.argsort(-np.abs(y[beyond]))[:15]]

    figure, (axes,) = canvas(figure, (8.6, 3.8))
    points(axes, x, y)
    axes.plot(x[beyond], y[beyond], "o", color=ACCENT, markersize=5)
    for side in (-limit, limit):
        axes.axhline(side, color=ACCENT, linestyle="--", linewidth=1)
    axes.set(xlabel="Record, in the order of the data", ylabel="Outlier t")
    title(axes, f"{len(beyond):,} of {t.count():,} records beyond the Bonferroni limits at {alpha:g}")
    name_points(axes, x[worst], y[worst], t.index[worst])
    return figure


def field_map(fields: list[Field], values: Array, name: str, centred: bool, figure: Target) -> Figure:
    """One field is drawn in its own units. Several, which may be different traits, are each standardised."""
    figure, grid = multiples(figure, len(fields))
    values = np.where(np.isfinite(values), values, np.nan)
    label = text(name, 40)
    if len(fields) > 1:
        label += ", in standard deviations of its field"
    for axes, field in zip(grid, fields):
        shown = values[field.records]
        middle = 0.0 if centred else _mean(shown)
        sd = np.sqrt(_mean((shown - middle) ** 2)) or 1.0
        if len(fields) == 1:
            colours = Normalize(middle - 3 * sd, middle + 3 * sd)
            title(axes, text(field.label))
        else:
            shown = (shown - middle) / sd
            colours = Normalize(-3, 3)
            title(axes, f"{text(field.label, 14)} (sd {sd:.2g})")
        drawn = _draw_field(axes, field, shown, colours, len(fields))
    shrink = 1 if len(grid) <= 3 else 0.6
    figure.colorbar(drawn, ax=grid, label=label, extend="both", aspect=30, shrink=shrink)
    first = fields[0]
    _name_axes(figure, grid, text(first.column.name), text(first.row.name))
    return figure


def _draw_field(axes: Axes, field: Field, values: Array, colours: Normalize, panel_count: int) -> ScalarMappable:
    """Cells on a regular grid, and else points."""
    row, column = field.row, field.column
    drawn: ScalarMappable
    if row.regular and column.regular:
        image = np.full((row.size, column.size), np.nan)
        image[row.cell, column.cell] = values
        left, right = _edges(column, column.origin, column.size)
        bottom, top = _edges(row, row.origin, row.size)
        extent = (left, right, bottom, top)
        drawn = axes.imshow(
            image, DIVERGING, colours, origin="lower", extent=extent, aspect="auto", interpolation="none"
        )
    else:
        size = min(60, 12_000 / len(values) / panel_count**0.5)
        drawn = axes.scatter(
            column.values, row.values, size, values, cmap=DIVERGING, norm=colours, edgecolors="0.5", linewidths=0.3
        )
    _whole_ticks(axes, field)
    return drawn


def _mean(values: Array) -> float:
    """Of the values that are present, and zero if none is."""
    present = max(np.isfinite(values).sum(), 1)
    return float(np.nansum(values) / present)


def _edges(axis: FieldAxis, first_centre: float, cells: int) -> tuple[float, float]:
    start = first_centre - axis.step / 2
    return start, start + axis.step * cells


def _has_whole_steps(axis: FieldAxis) -> bool:
    return axis.step % 1 == 0


def _whole_ticks(axes: Axes, field: Field) -> None:
    for ticks, axis in ((axes.yaxis, field.row), (axes.xaxis, field.column)):
        locator = MaxNLocator("auto", integer=_has_whole_steps(axis), steps=[1, 2, 5, 10], min_n_ticks=1)
        ticks.set_major_locator(locator)


def _name_axes(figure: Figure, grid: list[Axes], x: str, y: str) -> None:
    if len(grid) == 1:
        grid[0].set(xlabel=x, ylabel=y)
    else:
        figure.supxlabel(x, fontsize=10)
        figure.supylabel(y, fontsize=10)


def variograms(fields: list[Field], residuals: Array, figure: Target) -> Figure:
    """The two faces of each field's variogram. A single field shows the whole surface too."""
    row_lag = f"{text(fields[0].row.name)} lag"
    column_lag = f"{text(fields[0].column.name)} lag"
    names = [row_lag, column_lag, "variance"]
    if len(fields) == 1:
        figure, (faces, surface) = canvas(figure, (9.6, 3.9), columns=2)
        grid = [faces]
    else:
        figure, grid = multiples(figure, len(fields))
    for axes, field in zip(grid, fields):
        e = residuals[field.records]
        gamma = _reliable_variogram(field, e)
        variance = e.var(ddof=1) if len(e) > 1 else 0.0
        curves = _draw_faces(axes, field, gamma, variance)
    if len(fields) == 1:
        _draw_surface(figure, surface, fields[0], gamma)
        surface.set(xlabel=column_lag, ylabel=row_lag)
    figure.legend(curves, names, loc="outside upper left", ncols=3, frameon=False)
    _name_axes(figure, grid, "Lag", "Semivariance of the residuals")
    return figure


def _reliable_variogram(field: Field, residuals: Array) -> Array:
    """Up to two thirds of the field: longer lags pair only its edges."""
    gamma, pairs = variogram(field, residuals)
    gamma = np.where(pairs >= FEWEST_PAIRS, gamma, np.nan)
    row_lags = 2 * field.row.size // 3 + 1
    column_lags = 2 * field.column.size // 3 + 1
    return gamma[:row_lags, :column_lags]


def _draw_faces(axes: Axes, field: Field, gamma: Array, variance: float) -> list[Line2D]:
    """γ along the rows, γ along the columns, and the variance at which they should level off."""
    row_lags = field.row.step * np.arange(1, gamma.shape[0])
    column_lags = field.column.step * np.arange(1, gamma.shape[1])
    (by_row,) = axes.plot(row_lags, gamma[1:, 0], "o-", color=INK, markersize=3.5)
    (by_column,) = axes.plot(column_lags, gamma[0, 1:], "s-", color=ACCENT, markersize=3.5)
    sill = axes.axhline(variance, color=GREY, linestyle="--", linewidth=1)
    _, top = axes.get_ylim()
    axes.set(xlim=(0, None), ylim=(0, 1.1 * top))
    whole_lags = _has_whole_steps(field.row) and _has_whole_steps(field.column)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=whole_lags))
    title(axes, text(field.label))
    return [by_row, by_column, sill]


def _draw_surface(figure: Figure, axes: Axes, field: Field, gamma: Array) -> None:
    row_lags, column_lags = gamma.shape
    left, right = _edges(field.column, 0.0, column_lags)
    bottom, top = _edges(field.row, 0.0, row_lags)
    extent = (left, right, bottom, top)
    image = axes.imshow(gamma, origin="lower", extent=extent, aspect="auto", interpolation="none")
    figure.colorbar(image, ax=axes, label="Semivariance")
    _whole_ticks(axes, field)
