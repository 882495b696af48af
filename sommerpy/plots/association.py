"""Manhattan and QQ plots of the scores −log₁₀ p."""

from __future__ import annotations

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import special

from sommerpy.base.arrays import Array
from sommerpy.base.checks import fraction
from sommerpy.base.labels import keys, require_levels
from sommerpy.base.messages import few
from sommerpy.plots.canvas import ACCENT, INK, MANY_POINTS, canvas, text, title

SCORE = r"$-\log_{10}\,p$"
COLOURS = np.array([INK, "#7fa8cc"])


def manhattan(scores: pd.Series, positions: pd.DataFrame | None, alpha: float, figure: Figure | None) -> Figure:
    fraction("alpha", alpha)
    if positions is None:
        x, chromosome, ticks = np.arange(1.0, len(scores) + 1), np.zeros(len(scores), dtype=int), None
    else:
        x, chromosome, ticks = _along_genome(scores.index, positions)
    figure, (axes,) = canvas(figure, (9, 3.4))
    axes.scatter(x, scores, s=9, c=COLOURS[chromosome % 2], linewidths=0, rasterized=len(x) > MANY_POINTS)
    axes.axhline(-np.log10(alpha / len(x)), color=ACCENT, linestyle="--", linewidth=1, label=f"Bonferroni, {alpha:g}")
    if ticks is not None:
        axes.set_xticks(ticks.to_numpy(), [text(name) for name in ticks.index])
    axes.set(xlabel="Marker" if ticks is None else "Chromosome", ylabel=SCORE, ylim=(0, None))
    axes.margins(x=0.01)
    axes.legend(frameon=False, loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0)
    return figure


def _along_genome(markers: pd.Index, positions: pd.DataFrame) -> tuple[Array, Array, pd.Series]:
    """Each marker's place with the chromosomes end to end, the number of its chromosome, and their midpoints."""
    if not isinstance(positions, pd.DataFrame) or not {"chromosome", "position"} <= set(positions.columns):
        raise ValueError("positions must be a frame with the columns 'chromosome' and 'position', indexed by marker.")
    placed = positions.iloc[require_levels(markers, positions.index, "manhattan", "the index of positions")]
    names, position = keys(placed["chromosome"]), pd.to_numeric(placed["position"], errors="coerce").astype(float)
    if len(unplaced := markers[names.isna() | ~np.isfinite(position.to_numpy())]):
        raise ValueError(f"{len(unplaced):,} markers have no chromosome or no numeric position ({few(unplaced)}).")
    distinct = names.unique()
    order = distinct[distinct.str.replace(r"\d+", lambda digits: digits[0].zfill(9), regex=True).argsort()]  # 2 < 10
    chromosome = order.get_indexer(names)
    first, last = (position.groupby(chromosome).agg(end).to_numpy() for end in ("min", "max"))
    widths = last - first + (0.01 * (last - first).sum() or 1.0)
    starts = np.cumsum(widths) - widths
    return position.to_numpy() + (starts - first)[chromosome], chromosome, pd.Series(starts + (last - first) / 2, order)


def qq(scores: pd.Series, inflation: float, figure: Figure | None) -> Figure:
    count, rank = len(scores), np.arange(1, len(scores) + 1)
    expected = -np.log10(rank / (count + 1))
    shown = np.unique(np.geomspace(1, count, 300).round().astype(int))  # the k-th of n uniforms is Beta(k, n − k + 1)
    band = -np.log10(special.betaincinv(shown, count - shown + 1, [[0.025], [0.975]]))
    figure, (axes,) = canvas(figure, (4.2, 4.2))
    axes.fill_between(expected[shown - 1], *band, color="0.88", linewidth=0)
    axes.plot([0, expected[0]], [0, expected[0]], color=ACCENT, linewidth=1)
    axes.scatter(expected, np.sort(scores)[::-1], s=9, c=INK, linewidths=0, zorder=3, rasterized=count > MANY_POINTS)
    axes.set(xlabel=f"Expected {SCORE}", ylabel=f"Observed {SCORE}", xlim=(0, None), ylim=(0, None))
    title(axes, f"λ = {inflation:.2f}")
    return figure
