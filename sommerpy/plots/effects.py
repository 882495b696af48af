"""Plots of the estimates: BLUPs, correlations, loadings and the path to the optimum."""

from __future__ import annotations

import math

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from sommerpy.base.arrays import Array
from sommerpy.plots.canvas import (
    ACCENT,
    DIVERGING,
    GREY,
    INK,
    MANY_POINTS,
    PALE,
    Target,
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
    effects: pd.DataFrame, margins: pd.DataFrame, heading: str, top: int | None, lowest: bool, figure: Target
) -> Figure:
    """The best levels by name, for each coordinate. A single coordinate also shows where they stand among all."""
    levels, coordinates = effects.shape
    rankings = [_ranking(effects.iloc[:, j], margins.iloc[:, j], lowest) for j in range(coordinates)]
    if coordinates == 1:
        figure = _one_coordinate(rankings[0], min(levels, top or 30), lowest, figure)
    else:
        count = min(levels, top or 10)
        figure, grid = multiples(figure, coordinates, stretch=max(1.0, (count + 5) / 12))
        for axes, ranking, coordinate in zip(grid, rankings, effects.columns):
            _named_levels(axes, ranking.head(count), label_width=14)
            title(axes, text(coordinate))
    figure.supxlabel(heading, fontsize=10)
    return figure


def _ranking(effects: pd.Series, margins: pd.Series, lowest: bool) -> pd.DataFrame:
    """The best level first."""
    table = effects.to_frame("effect").assign(margin=margins.to_numpy())
    return table.sort_values("effect", ascending=lowest, kind="stable")


def _one_coordinate(ranking: pd.DataFrame, count: int, lowest: bool, figure: Target) -> Figure:
    height = max(3.0, 1.3 + 0.16 * count)
    if count == len(ranking):
        figure, (best,) = canvas(figure, (5.6, height))
    else:
        figure, (overview, best) = canvas(figure, (9.6, height), columns=2)
        _all_levels(overview, ranking, count)
        title(best, f"The {count} {'lowest' if lowest else 'highest'}")
    _named_levels(best, ranking.head(count), label_width=24)
    return figure


def _named_levels(axes: Axes, ranking: pd.DataFrame, label_width: int) -> None:
    effects, margins = ranking.to_numpy().T
    rows = np.arange(len(ranking))
    axes.errorbar(effects, rows, xerr=margins, fmt="o", color=INK, ms=3.5, lw=1)
    axes.set_yticks(rows, [text(level, label_width) for level in ranking.index], size=8)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.axvline(0, color=GREY, linewidth=0.8)


def _all_levels(axes: Axes, ranking: pd.DataFrame, named: int) -> None:
    effects, margins = ranking.to_numpy().T
    rank = np.arange(1, len(ranking) + 1)
    many = len(ranking) > MANY_POINTS
    lower, upper = effects - margins, effects + margins
    axes.fill_betweenx(rank, lower, upper, step="mid", color=PALE, linewidth=0, rasterized=many)
    axes.plot(effects, rank, color=INK)
    axes.axhline(named + 0.5, color=ACCENT, linestyle="--", linewidth=1)
    axes.axvline(0, color=GREY, linewidth=0.8)
    axes.set_ylabel("Rank")
    axes.margins(y=0.01)
    axes.invert_yaxis()
    title(axes, f"All {len(ranking):,} levels")


def correlation(table: pd.DataFrame, label: str, cluster: bool, figure: Target) -> Figure:
    if cluster:
        order = _clustered(table.to_numpy())
        table = table.iloc[order, order]
    size = len(table)
    side = float(np.clip(3.5 + 0.16 * size, 5, 10))
    figure, (axes,) = canvas(figure, (side + 1, side))
    image = axes.imshow(table.to_numpy(), DIVERGING, vmin=-1, vmax=1)
    figure.colorbar(image, ax=axes, label="Correlation", shrink=0.7)
    ticks, names = _thinned_ticks(table.index)
    fit_side_by_side = sum(map(len, names)) <= 36
    axes.set_xticks(ticks, names, rotation=0 if fit_side_by_side else 90)
    axes.set_yticks(ticks, names)
    axes.tick_params(length=0, labelsize=10 if size <= MOST_NUMBERS else 8)
    axes.spines[:].set_visible(False)
    if size <= MOST_NUMBERS:
        _write_in_cells(axes, table.to_numpy())
    title(axes, text(label, 56))
    return figure


def _thinned_ticks(labels: pd.Index) -> tuple[Array, list[str]]:
    step = math.ceil(len(labels) / MOST_TICKS)
    ticks = np.arange(0, len(labels), step)
    return ticks, [text(label) for label in labels[ticks]]


def _write_in_cells(axes: Axes, correlations: Array) -> None:
    size = min(10, 84 / len(correlations))
    for i, j in np.argwhere(np.isfinite(correlations)):
        r = correlations[i, j]
        colour = "white" if abs(r) > 0.6 else "black"
        axes.text(j, i, f"{r:z.2f}", ha="center", va="center", color=colour, size=size)


def _clustered(correlations: Array) -> Array:
    """Average linkage on 1 − r."""
    from scipy.cluster import hierarchy

    pairs = np.triu_indices(len(correlations), 1)
    distances = 1 - np.nan_to_num(correlations)[pairs]
    tree = hierarchy.linkage(distances, "average", optimal_ordering=True)
    return hierarchy.leaves_list(tree)


def biplot(
    loadings: pd.DataFrame, shares: pd.Series, scores: pd.DataFrame | None, label: str, figure: Target
) -> Figure:
    """Arrows for the two columns of loadings, and the scores on axes of their own."""
    figure, (axes,) = canvas(figure, (7.4, 7))
    x, y = loadings.to_numpy().T
    radius = np.hypot(x, y).max() or 1.0
    angles = np.sort(np.arctan2(y, x))
    is_bundled = (angles[2:] - angles[:-2] < 0.15).any()  # three arrows that leave no room between them
    crowded = len(loadings) > MOST_NUMBERS or is_bundled
    reach = radius * (1.6 if crowded else 1.2)
    axes.set(xlim=(-reach, reach), ylim=(-reach, reach), aspect="equal")
    axes.axhline(0, color="0.85", linewidth=0.8, zorder=0)
    axes.axvline(0, color="0.85", linewidth=0.8, zorder=0)
    origin = np.zeros(len(x))
    axes.quiver(origin, origin, x, y, angles="xy", scale_units="xy", scale=1, color=ACCENT, width=0.003, zorder=3)
    across, up = loadings.columns
    axes.set_xlabel(_loading_label(across, shares[across]), color=ACCENT)
    axes.set_ylabel(_loading_label(up, shares[up]), color=ACCENT)
    figure.suptitle(text(label, 70), fontsize=10)

    outermost = loadings.head(0)
    if scores is not None:
        outermost = _draw_scores(axes, scores, radius).head(8)
    if crowded:
        name_around(axes, x, y, loadings.index, 1.05 * radius)
        x, y = outermost.to_numpy().T
        name_points(axes, x, y, outermost.index, [INK] * len(outermost))
    else:
        x, y = np.vstack([loadings, outermost]).T
        colours = [ACCENT] * len(loadings) + [INK] * len(outermost)
        name_points(axes, x, y, [*loadings.index, *outermost.index], colours)
    return figure


def _loading_label(factor: str, share: float) -> str:
    return f"Loading on {factor} ({share:.0%} of the variance)"


def _draw_scores(axes: Axes, scores: pd.DataFrame, radius: float) -> pd.DataFrame:
    """Scaled to reach the radius. Returns where the points are, the outermost first."""
    lengths = np.hypot(*scores.to_numpy().T)
    if not lengths.max() > 0:
        return scores.head(0)
    unit = radius / lengths.max()
    places = unit * scores
    points(axes, *places.to_numpy().T)
    to_scores_and_back = (lambda value: value / unit, lambda value: value * unit)
    across, up = scores.columns
    axes.secondary_xaxis("top", functions=to_scores_and_back).set_xlabel(f"Score on {across}", color=INK)
    axes.secondary_yaxis("right", functions=to_scores_and_back).set_ylabel(f"Score on {up}", color=INK)
    return places.iloc[np.argsort(-lengths)]


def stability(table: pd.DataFrame, named: int, figure: Target) -> Figure:
    """The best performers come first in the table, and are named."""
    figure, (axes,) = canvas(figure, (7, 5))
    x, y = table[["rmsd", "performance"]].to_numpy(dtype=float).T
    points(axes, x[named:], y[named:])
    axes.plot(x[:named], y[:named], "o", color=ACCENT, markersize=4.5, mew=0)
    axes.axhline(0, color=GREY, linewidth=0.8)
    axes.set(xlim=(0, None), xlabel="RMSD: the smaller, the more stable", ylabel="Overall performance")
    axes.margins(y=0.08)
    name_points(axes, x[:named], y[:named], table.index[:named])
    return figure


def single_factor(loadings: pd.Series, share: float, label: str, figure: Target) -> Figure:
    height = float(np.clip(1.3 + 0.18 * len(loadings), 3, 14))
    figure, (axes,) = canvas(figure, (5.6, height))
    loadings = loadings.sort_values()
    axes.barh(np.arange(len(loadings)), loadings.to_numpy(), color=INK)
    ticks, names = _thinned_ticks(loadings.index)
    axes.set_yticks(ticks, names, size=8)
    axes.set_xlabel(_loading_label(loadings.name, share))
    axes.margins(y=0.01)
    title(axes, text(label, 56))
    return figure


def convergence(objective: pd.Series, parameters: pd.DataFrame, heading: str, figure: Target) -> Figure:
    figure, (left, right) = canvas(figure, (10.5, 3.9), columns=2)
    left.plot(objective.index, objective.to_numpy(), "o-", color=INK, markersize=4)
    left.set_ylabel(objective.name)
    left.ticklabel_format(axis="y", useOffset=False)
    title(left, heading)
    _parameter_paths(right, parameters)
    for axes in (left, right):
        axes.set_xlabel(objective.index.name)
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    return figure


def _parameter_paths(axes: Axes, parameters: pd.DataFrame) -> None:
    """Each parameter over its largest size, so that all fit on one scale."""
    scaled = parameters / parameters.abs().max().replace(0.0, 1.0)
    # The parameters that moved last are those that held the fit up.
    late_movement = scaled.diff().abs().tail(3).sum()
    is_named = scaled.columns.isin(late_movement.nlargest(MOST_CURVES).index)
    paths = scaled.to_numpy()
    caption = None
    if not is_named.all():
        axes.plot(scaled.index, paths[:, ~is_named], color="0.82", linewidth=0.7)
        caption = "Last to settle"
    curves = axes.plot(scaled.index, paths[:, is_named], "o-", markersize=3)
    axes.legend(
        curves,
        [text(name, 44) for name in scaled.columns[is_named]],
        loc="upper left",
        bbox_to_anchor=(1, 1),
        frameon=False,
        fontsize=8,
        title=caption,
        title_fontsize=8,
    )
    axes.set_ylabel("Value over its largest size")
    title(axes, "Covariance parameters")
