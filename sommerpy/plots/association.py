"""Manhattan and QQ plots of the scores −log₁₀ p."""

from __future__ import annotations

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import special

from sommerpy.base.arrays import Array
from sommerpy.base.checks import fraction
from sommerpy.base.frames import as_pandas
from sommerpy.base.labels import keys, require_levels
from sommerpy.base.messages import few
from sommerpy.plots.canvas import ACCENT, INK, MANY_POINTS, Target, canvas, text, title

SCORE = r"$-\log_{10}\,p$"
COLOURS = np.array([INK, "#7fa8cc"])


def manhattan(scores: pd.Series, positions: pd.DataFrame | None, alpha: float, figure: Target) -> Figure:
    fraction("alpha", alpha)
    count = len(scores)
    if positions is None:
        x = np.arange(1.0, count + 1)
        chromosome = np.zeros(count, dtype=int)
    else:
        x, chromosome, midpoints = _along_genome(scores.index, positions)
    figure, (axes,) = canvas(figure, (9, 3.4))
    colours = COLOURS[chromosome % 2]
    many = count > MANY_POINTS
    axes.scatter(x, scores, s=9, c=colours, linewidths=0, rasterized=many)
    threshold = -np.log10(alpha / count)
    axes.axhline(threshold, color=ACCENT, linestyle="--", linewidth=1, label=f"Bonferroni, {alpha:g}")
    if positions is None:
        axes.set_xlabel("Marker")
    else:
        axes.set_xlabel("Chromosome")
        axes.set_xticks(midpoints.to_numpy(), [text(name) for name in midpoints.index])
    axes.set(ylabel=SCORE, ylim=(0, None))
    axes.margins(x=0.01)
    axes.legend(frameon=False, loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0)
    return figure


def _along_genome(markers: pd.Index, positions: pd.DataFrame) -> tuple[Array, Array, pd.Series]:
    """Each marker's place with the chromosomes end to end, the number of its chromosome, and their midpoints."""
    positions = as_pandas(positions, labelled=True)
    if not isinstance(positions, pd.DataFrame) or not {"chromosome", "position"} <= set(positions.columns):
        raise ValueError("positions must be a frame with the columns 'chromosome' and 'position', indexed by marker.")
    placed = positions.iloc[require_levels(markers, positions.index, "manhattan", "the index of positions")]
    names = keys(placed["chromosome"])
    position = pd.to_numeric(placed["position"], errors="coerce").astype(float)
    unplaced = markers[names.isna() | ~np.isfinite(position.to_numpy())]
    if len(unplaced):
        raise ValueError(f"{len(unplaced):,} markers have no chromosome or no numeric position ({few(unplaced)}).")

    in_order = _naturally_sorted(names.unique())
    chromosome = in_order.get_indexer(names)
    by_chromosome = position.groupby(chromosome)
    first = by_chromosome.min().to_numpy()
    lengths = by_chromosome.max().to_numpy() - first
    gap = 0.01 * lengths.sum() or 1.0
    widths = lengths + gap
    starts = np.cumsum(widths) - widths
    x = position.to_numpy() + (starts - first)[chromosome]
    return x, chromosome, pd.Series(starts + lengths / 2, in_order)


def _naturally_sorted(names: pd.Index) -> pd.Index:
    """With 2 before 10."""
    padded = names.str.replace(r"\d+", lambda digits: digits[0].zfill(9), regex=True)
    return names[padded.argsort()]


def qq(scores: pd.Series, inflation: float, figure: Target) -> Figure:
    n = len(scores)
    expected = -np.log10(np.arange(1, n + 1) / (n + 1))
    observed = np.sort(scores)[::-1]
    # The k-th of n uniforms is Beta(k, n − k + 1). A few hundred ranks draw a smooth band.
    k = np.unique(np.geomspace(1, n, 300).round().astype(int))
    quantiles = special.betaincinv(k, n - k + 1, [[0.025], [0.975]])
    upper, lower = -np.log10(quantiles)

    figure, (axes,) = canvas(figure, (4.2, 4.2))
    axes.fill_between(expected[k - 1], upper, lower, color="0.88", linewidth=0)
    diagonal = [0, expected[0]]
    axes.plot(diagonal, diagonal, color=ACCENT, linewidth=1)
    axes.scatter(expected, observed, s=9, c=INK, linewidths=0, zorder=3, rasterized=n > MANY_POINTS)
    axes.set(xlabel=f"Expected {SCORE}", xlim=(0, None))
    axes.set(ylabel=f"Observed {SCORE}", ylim=(0, None))
    title(axes, f"λ = {inflation:.2f}")
    return figure
