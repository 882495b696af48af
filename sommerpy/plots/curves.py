"""A random regression along its covariate."""

from __future__ import annotations

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import special

from sommerpy.base.arrays import Array
from sommerpy.plots.canvas import ACCENT, GREY, INK, PALE, Target, canvas, text, title

MOST_ROWS = 8
OTHER_COLOURS = (ACCENT, "#3f8f5b", "#c9962b", "#7a5aa6", "#2f9aa8", "#8c564b", "#c2649a")
BLUES = ("#7fb0dc", "#3a7cb8", "#12304d")


def curves(
    variances: pd.DataFrame,
    heritability: pd.DataFrame,
    correlations: pd.DataFrame,
    along: str,
    label: str,
    alpha: float,
    figure: Target,
) -> Figure:
    """The tables share their rows. `variances` has a column for each term, and `label` is that of the regression."""
    points = heritability.index.to_frame(index=False)
    x = points.pop(along).sort_values(kind="stable")
    names = points.loc[:, points.nunique() > 1]
    cells = pd.Series([text(tuple(cell)) for cell in names.to_numpy()])
    by_cell = x.groupby([points[name] for name in points] or cells, sort=False)
    rows = sorted((group.index.to_numpy() for _, group in by_cell), key=min)
    if len(rows) > MOST_ROWS:
        raise ValueError(f"A figure holds up to {MOST_ROWS} curves, not {len(rows):,}. Choose levels in at.")
    figure, panels = canvas(figure, (12.5, 1.2 + 3.0 * len(rows)), len(rows), 3)
    for own, left, middle, right in zip(rows, panels[::3], panels[1::3], panels[2::3]):
        days = pd.Index(x[own])
        prefix = f"{cells[own[0]]}: " if len(rows) > 1 else ""
        _variances(left, days, variances.iloc[own], label)
        _heritability(middle, days, heritability.iloc[own], alpha)
        others = {cells[other[0]]: other for other in rows if other is not own}
        _correlations(right, days, correlations.to_numpy()[own], own, others)
        title(left, f"{prefix}Variance")
        title(middle, f"{prefix}Heritability, with a {100 * (1 - alpha):g}% band")
        title(right, f"{prefix}Correlation")
        for axes in (left, middle, right):
            axes.set_xlabel(text(along))
            axes.margins(x=0)
            if days.dtype.kind == "M":
                axes.tick_params(axis="x", labelrotation=30)
    figure.suptitle(text(label, 90), fontsize=10)
    return figure


def _variances(axes: Axes, x: pd.Index, variances: pd.DataFrame, label: str) -> None:
    axes.set_prop_cycle(color=OTHER_COLOURS)
    axes.plot(x, variances.sum(axis=1, min_count=1).to_numpy(), color="0.15", linestyle="--", linewidth=1)
    names = ["Total"]
    for name, values in variances.loc[:, (variances != 0).any()].items():
        axes.plot(x, values.to_numpy(), color={"Residual": GREY, label: INK}.get(name))
        names.append(text(name, 34))
    axes.set_ylim(bottom=0)
    _legend(axes, names)


def _heritability(axes: Axes, x: pd.Index, table: pd.DataFrame, alpha: float) -> None:
    estimate, error = table.to_numpy().T
    margin = special.ndtri(1 - alpha / 2) * error
    axes.fill_between(x, np.maximum(estimate - margin, 0), estimate + margin, color=PALE, linewidth=0)
    axes.plot(x, estimate, color=INK)
    axes.set_ylim(0, max(1.0, np.nanmax(estimate, initial=0)))


def _correlations(axes: Axes, x: pd.Index, matrix: Array, own: Array, others: dict[str, Array]) -> None:
    """With the curve's own first, middle and last point, and with each other curve at the same point."""
    names = []
    for anchor, colour in zip(np.unique([0, len(x) // 2, len(x) - 1]), BLUES):
        axes.plot(x, matrix[:, own[anchor]], color=colour)
        value = f"{x[anchor]:.5g}" if x.dtype.kind in "iuf" else x[anchor]
        names.append(f"With {text(x.name)} {text(value)}")
    for (name, other), colour in zip(others.items(), OTHER_COLOURS):
        axes.plot(x, matrix[:, other].diagonal(), color=colour, linestyle="--")
        names.append(f"With {name}, same {text(x.name)}")
    _legend(axes, names)
    axes.set_ylim(min(axes.get_ylim()[0], 0), 1.02)


def _legend(axes: Axes, names: list[str]) -> None:
    """Below the panel, where it hides no curve."""
    axes.legend(axes.lines, names, loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=2, frameon=False, fontsize=8)
