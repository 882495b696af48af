"""The frontier of gain against coancestry."""

from __future__ import annotations

import pandas as pd
from matplotlib.figure import Figure

from sommerpy.base.messages import counted
from sommerpy.plots.canvas import ACCENT, INK, Target, canvas


def frontier(table: pd.DataFrame, coancestry: float, gain: float, parents: int, figure: Target) -> Figure:
    figure, (axes,) = canvas(figure, (5.6, 4))
    axes.plot(table["coancestry"], table["gain"], ".-", color=INK, markersize=4, label="Most gain")
    axes.plot(coancestry, gain, "o", color=ACCENT, label=f"Chosen: {counted(parents, 'parent')}")
    axes.set(xlabel="Coancestry", ylabel="Gain")
    axes.legend(frameon=False, loc="lower right")  # the curve is concave, so that corner is empty
    return figure
