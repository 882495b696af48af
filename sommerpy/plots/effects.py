"""Plots of the estimates: BLUPs, correlations, loadings and the path to the optimum."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from sommerpy.base.arrays import Array
from sommerpy.plots.canvas import (
    ACCENT,
    DIVERGING,
    GREY,
    INK,
    MANY_POINTS,
    PALE,
    canvas,
    multiples,
    name_around,
    name_points,
    points,
    text,
    title,
)

MOST_TICKS = 60
MOST_NUMBERS = 12  # rows of a heat map whose cells have room for their values
MOST_CURVES = 10  # that colours can tell apart


def blups(
    effects: pd.DataFrame, margins: pd.DataFrame, heading: str, top: int | None, lowest: bool, figure: Any
) -> Any:
    """The best levels by name, for each coordinate. A single coordinate also shows where they stand among all."""
    (m, q), values, margin = effects.shape, effects.to_numpy(), margins.to_numpy()
    count = min(m, top or (30 if q == 1 else 10))
    if q > 1:
        figure, grid = multiples(figure, q, stretch=max(1.0, count / 10))
    else:
        figure, grid = canvas(figure, (9.6 if count < m else 5.6, max(3.0, 1.3 + 0.16 * count)), 1, 1 + (count < m))
    for j, axes in enumerate(grid[-q:]):
        order = np.argsort(values[:, j] * (1 if lowest else -1), kind="stable")
        best = order[:count]
        axes.errorbar(values[best, j], np.arange(count), xerr=margin[best, j], fmt="o", color=INK, ms=3.5, lw=1)
        axes.set_yticks(np.arange(count), [text(label, 24 if q == 1 else 14) for label in effects.index[best]], size=8)
        axes.set_ylim(count - 0.4, -0.6)
        axes.axvline(0, color=GREY, linewidth=0.8)
        title(
            axes,
            text(effects.columns[j]) if q > 1 else f"The {count} {'lowest' if lowest else 'highest'}" * (count < m),
        )
    if q == 1 and count < m:
        _ranked(grid[0], values[order, 0], margin[order, 0], count)
    figure.supxlabel(heading, fontsize=10)
    return figure


def _ranked(axes: Any, values: Array, margins: Array, count: int) -> None:
    rank, many = np.arange(1, len(values) + 1), len(values) > MANY_POINTS
    axes.fill_betweenx(rank, values - margins, values + margins, step="mid", color=PALE, linewidth=0, rasterized=many)
    axes.plot(values, rank, color=INK)
    axes.axhline(count + 0.5, color=ACCENT, linestyle="--", linewidth=1)
    axes.axvline(0, color=GREY, linewidth=0.8)
    axes.set_ylabel("Rank")
    axes.margins(y=0.01)
    axes.invert_yaxis()
    title(axes, f"All {len(values):,} levels")


def correlation(table: pd.DataFrame, label: str, cluster: bool, figure: Any) -> Any:
    if cluster:
        order = _clustered(table.to_numpy())
        table = table.iloc[order, order]
    size, values = len(table), table.to_numpy()
    side = float(np.clip(3.5 + 0.16 * size, 5, 10))
    figure, (axes,) = canvas(figure, (side + 1, side))
    figure.colorbar(axes.imshow(values, DIVERGING, vmin=-1, vmax=1), ax=axes, label="Correlation", shrink=0.7)
    ticks = np.arange(0, size, -(-size // MOST_TICKS))
    names = [text(name) for name in table.index[ticks]]
    axes.set_xticks(ticks, names, rotation=90 * (sum(map(len, names)) > 36))
    axes.set_yticks(ticks, names)
    axes.tick_params(length=0, labelsize=10 if size <= MOST_NUMBERS else 8)
    axes.spines[:].set_visible(False)
    for i, j in np.argwhere(np.isfinite(values)) if size <= MOST_NUMBERS else ():
        colour = "white" if abs(values[i, j]) > 0.6 else "black"
        axes.text(j, i, f"{values[i, j]:z.2f}", ha="center", va="center", color=colour, size=min(10, 84 / size))
    title(axes, text(label, 56))
    return figure


def _clustered(correlations: Array) -> Array:
    """Average linkage on 1 − r."""
    from scipy.cluster import hierarchy

    distances = 1 - np.nan_to_num(correlations)[np.triu_indices(len(correlations), 1)]
    return hierarchy.leaves_list(hierarchy.linkage(distances, "average", optimal_ordering=True))


def biplot(loadings: pd.DataFrame, shares: pd.Series, scores: pd.DataFrame | None, label: str, figure: Any) -> Any:
    """Arrows for the two columns of loadings, and the scores on axes of their own."""
    figure, (axes,) = canvas(figure, (7.4, 7))
    x, y = loadings.to_numpy().T
    radius, crowded = np.hypot(x, y).max() or 1.0, len(x) > MOST_NUMBERS
    reach = radius * (1.6 if crowded else 1.2)
    axes.set(xlim=(-reach, reach), ylim=(-reach, reach), aspect="equal")
    axes.axhline(0, color="0.85", linewidth=0.8, zorder=0)
    axes.axvline(0, color="0.85", linewidth=0.8, zorder=0)
    origin = np.zeros(len(x))
    axes.quiver(origin, origin, x, y, angles="xy", scale_units="xy", scale=1, color=ACCENT, width=0.003, zorder=3)
    for name, set_label in zip(loadings.columns, (axes.set_xlabel, axes.set_ylabel)):
        set_label(f"Loading on {name} ({shares[name]:.0%} of the variance)", color=ACCENT)
    if crowded:
        name_around(axes, x, y, loadings.index, 1.05 * radius)
    names = [] if crowded else list(loadings.index)
    x, y, colours = x[: len(names)], y[: len(names)], [ACCENT] * len(names)
    if scores is not None and (largest := np.hypot(*scores.to_numpy().T).max()) > 0:
        unit = radius / largest
        u, v = unit * scores.to_numpy().T
        points(axes, u, v)
        to_scores = (lambda value: value / unit, lambda value: value * unit)
        axes.secondary_xaxis("top", to_scores).set_xlabel(f"Score on {scores.columns[0]}", color=INK)
        axes.secondary_yaxis("right", to_scores).set_ylabel(f"Score on {scores.columns[1]}", color=INK)
        far = np.argsort(-np.hypot(u, v))[: 0 if crowded else 8]
        x, y = np.append(x, u[far]), np.append(y, v[far])
        names, colours = [*names, *scores.index[far]], colours + [INK] * len(far)
    figure.suptitle(text(label, 70), fontsize=10)
    name_points(axes, x, y, names, colours)
    return figure


def single_factor(loadings: pd.Series, share: float, label: str, figure: Any) -> Any:
    figure, (axes,) = canvas(figure, (5.6, float(np.clip(1.3 + 0.18 * len(loadings), 3, 14))))
    loadings, ticks = loadings.sort_values(), np.arange(0, len(loadings), -(-len(loadings) // MOST_TICKS))
    axes.barh(np.arange(len(loadings)), loadings.to_numpy(), color=INK)
    axes.set_yticks(ticks, [text(name) for name in loadings.index[ticks]], size=8)
    axes.set_xlabel(f"Loading on {loadings.name} ({share:.0%} of the variance)")
    axes.margins(y=0.01)
    title(axes, text(label, 56))
    return figure


def convergence(objective: pd.Series, parameters: pd.DataFrame, heading: str, figure: Any) -> Any:
    """The objective, and each parameter over its largest size, so that all fit on one scale."""
    figure, (left, right) = canvas(figure, (10.5, 3.9), 1, 2)
    left.plot(objective.index, objective.to_numpy(), "o-", color=INK, markersize=4)
    left.set_ylabel(objective.name)
    left.ticklabel_format(axis="y", useOffset=False)
    title(left, heading)
    scaled = parameters / parameters.abs().max().replace(0.0, 1.0)
    # The parameters that moved last are those that held the fit up.
    movement = scaled.diff().abs().tail(3).sum()
    named = scaled.columns[scaled.columns.isin(movement.nlargest(MOST_CURVES).index)]
    if len(named) < scaled.shape[1]:
        right.plot(scaled.index, scaled.drop(columns=named).to_numpy(), color="0.82", linewidth=0.7)
    curves = right.plot(scaled.index, scaled[named].to_numpy(), "o-", markersize=3)
    caption = "Last to settle" if len(named) < scaled.shape[1] else None
    style = {"frameon": False, "fontsize": 8, "title": caption, "title_fontsize": 8}
    right.legend(curves, [text(name, 44) for name in named], loc="upper left", bbox_to_anchor=(1, 1), **style)
    right.set_ylabel("Value over its largest size")
    title(right, "Covariance parameters")
    for axes in (left, right):
        axes.set_xlabel(objective.index.name)
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    return figure
