"""Plots of the records: residual panels, outliers, the field and its variogram."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.colors import Normalize
from matplotlib.ticker import MaxNLocator
from scipy import special

from sommerpy.base.arrays import Array
from sommerpy.inference.field import Field, FieldAxis, variogram
from sommerpy.plots.canvas import ACCENT, DIVERGING, GREY, INK, canvas, multiples, name_points, points, text, title

FEWEST_PAIRS = 10  # behind a point of a variogram
STUDENTISED = "Studentised residual"


def panels(table: pd.DataFrame, figure: Any) -> Any:
    table = table[table["studentized"].notna()]
    fitted, leverage, z = (table[name].to_numpy() for name in ("fitted", "leverage", "studentized"))
    expected = special.ndtri((z.argsort().argsort() + 0.5) / len(z))
    figure, (level, spread, normal, influence) = canvas(figure, (8.6, 6.6), 2, 2)
    worst, far = np.argsort(-np.abs(z))[:3], np.abs(z) > expected.max()
    for axes, x, y, heading, labels in [
        (level, fitted, z, "Residuals", ("Fitted value", STUDENTISED)),
        (spread, fitted, np.sqrt(np.abs(z)), "Scale and location", ("Fitted value", f"√|{STUDENTISED.lower()}|")),
        (normal, expected, z, "Normal quantiles", ("Expected", STUDENTISED)),
        (influence, leverage.round(9), z, "Leverage", ("Leverage", STUDENTISED)),
    ]:
        points(axes, x[~far], y[~far])
        points(axes, x[far], y[far])  # apart, so that a crowd does not make them faint
        axes.set(xlabel=labels[0], ylabel=labels[1])
        axes.locator_params(axis="x", nbins=6)
        title(axes, heading)
        name_points(axes, x[worst], y[worst], table.index[worst])
    for axes in (level, influence):
        axes.axhline(0, color=GREY, linewidth=0.8)
    _trend(level, fitted, z)
    _trend(spread, fitted, np.sqrt(np.abs(z)))
    normal.axline((0, 0), slope=1, color=ACCENT, linewidth=1)
    return figure


def _trend(axes: Any, x: Array, y: Array) -> None:
    """Means within groups of equal size along x."""
    groups = np.array_split(np.argsort(x, kind="stable"), int(np.clip(len(x) ** 0.4, 1, 25)))
    axes.plot([x[group].mean() for group in groups], [y[group].mean() for group in groups], color=ACCENT)


def outliers(t: pd.Series, limit: float, alpha: float, figure: Any) -> Any:
    figure, (axes,) = canvas(figure, (8.6, 3.8))
    x, finite = np.arange(1, len(t) + 1), np.abs(t[np.isfinite(t)]).to_numpy()
    reach = max(limit, finite.max(initial=0))
    y = t.to_numpy().clip(-reach, reach)
    beyond = np.flatnonzero(t.abs() > limit)
    points(axes, x, y)
    axes.plot(x[beyond], y[beyond], "o", color=ACCENT, markersize=5)
    for side in (-limit, limit):
        axes.axhline(side, color=ACCENT, linestyle="--", linewidth=1)
    axes.set(xlabel="Record, in the order of the data", ylabel="Outlier t")
    title(axes, f"{len(beyond):,} of {t.count():,} records beyond the Bonferroni limits at {alpha:g}")
    worst = beyond[np.argsort(-np.abs(y[beyond]))[:15]]
    name_points(axes, x[worst], y[worst], t.index[worst])
    return figure


def field_map(fields: list[Field], values: Array, name: str, centred: bool, figure: Any) -> Any:
    """One field is drawn in its own units. Several, which may be different traits, are each standardised."""
    parts = [values[field.records] for field in fields]
    middles = [0.0 if centred else _mean(part) for part in parts]
    spreads = [np.sqrt(_mean((part - middle) ** 2)) or 1.0 for part, middle in zip(parts, middles)]
    headings, label, middle = [text(field.label) for field in fields], text(name, 40), middles[0]
    if len(fields) > 1:
        parts = [(part - middle) / spread for part, middle, spread in zip(parts, middles, spreads)]
        headings = [f"{text(field.label, 14)} (sd {spread:.2g})" for field, spread in zip(fields, spreads)]
        label, middle, spreads = f"{label}, in standard deviations of its field", 0.0, [1.0]
    colours = {"cmap": DIVERGING, "norm": Normalize(middle - 3 * spreads[0], middle + 3 * spreads[0])}
    figure, grid = multiples(figure, len(fields))
    for axes, (_, _, row, column), part, heading in zip(grid, fields, parts, headings):
        if row.regular and column.regular:
            image = np.full((row.size, column.size), np.nan)
            image[row.cell, column.cell] = part
            extent = (*_edges(column), *_edges(row))
            drawn = axes.imshow(image, origin="lower", extent=extent, aspect="auto", interpolation="none", **colours)
        else:
            size = min(60, 12_000 / len(part) / len(fields) ** 0.5)
            drawn = axes.scatter(column.values, row.values, size, part, edgecolors="0.5", linewidths=0.3, **colours)
        _whole_ticks(axes, row, column)
        title(axes, heading)
    figure.colorbar(drawn, ax=list(grid), label=label, extend="both", aspect=30, shrink=1 if len(grid) <= 3 else 0.6)
    _name_axes(figure, grid, text(column.name), text(row.name))
    return figure


def _mean(values: Array) -> float:
    return float(np.nansum(values) / max(np.isfinite(values).sum(), 1))


def _edges(axis: FieldAxis, origin: float | None = None, size: int | None = None) -> tuple[float, float]:
    first = (axis.origin if origin is None else origin) - axis.step / 2
    return first, first + axis.step * (size or axis.size)


def _whole_ticks(axes: Any, row: FieldAxis, column: FieldAxis) -> None:
    for ticks, axis in ((axes.yaxis, row), (axes.xaxis, column)):
        ticks.set_major_locator(MaxNLocator("auto", integer=axis.step % 1 == 0, steps=[1, 2, 5, 10], min_n_ticks=1))


def _name_axes(figure: Any, grid: Any, x: str, y: str) -> None:
    if len(grid) == 1:
        grid[0].set(xlabel=x, ylabel=y)
    else:
        figure.supxlabel(x, fontsize=10)
        figure.supylabel(y, fontsize=10)


def variograms(fields: list[Field], residuals: Array, figure: Any) -> Any:
    """The two faces of each field's variogram. A single field shows the whole surface too."""
    figure, grid = canvas(figure, (9.6, 3.9), 1, 2) if len(fields) == 1 else multiples(figure, len(fields))
    for axes, field in zip(grid, fields):
        (_, records, row, column), e = field, residuals[field.records]
        gamma, pairs = variogram(field, e)
        # Longer lags pair only the edges of the field.
        gamma = np.where(pairs >= FEWEST_PAIRS, gamma, np.nan)[: 2 * row.size // 3 + 1, : 2 * column.size // 3 + 1]
        faces = [
            axes.plot(axis.step * np.arange(1, len(face)), face[1:], marker, color=colour, markersize=3.5)[0]
            for axis, face, marker, colour in ((row, gamma[:, 0], "o-", INK), (column, gamma[0], "s-", ACCENT))
        ]
        faces.append(axes.axhline(e.var(ddof=len(records) > 1), color=GREY, linestyle="--", linewidth=1))
        axes.set(xlim=(0, None), ylim=(0, 1.1 * axes.get_ylim()[1]))
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=row.step % 1 == column.step % 1 == 0))
        title(axes, text(field.label))
    names = [f"{text(row.name)} lag", f"{text(column.name)} lag", "variance"]
    if len(fields) > 1:
        figure.legend(faces, names, loc="outside upper right", ncols=3, frameon=False)
    else:
        grid[0].legend(faces, names, loc="lower right", frameon=False)
        extent = (*_edges(column, 0.0, gamma.shape[1]), *_edges(row, 0.0, gamma.shape[0]))
        drawn = grid[1].imshow(gamma, origin="lower", extent=extent, aspect="auto", interpolation="none")
        figure.colorbar(drawn, ax=grid[1], label="Semivariance")
        grid[1].set(xlabel=names[1], ylabel=names[0])
        _whole_ticks(grid[1], row, column)
    _name_axes(figure, grid[: len(fields)], "Lag", "Semivariance of the residuals")
    return figure
