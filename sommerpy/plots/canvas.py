"""Figures that pyplot does not know of, and labels that stay text."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from io import BytesIO
from itertools import product, repeat
from typing import NamedTuple, TypeAlias, cast

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from scipy.optimize import isotonic_regression

from sommerpy.base.arrays import Array

Target: TypeAlias = FigureBase | None  # the caller's empty figure or subfigure, or None for a new one

INK = "#1f4e79"
PALE = "#b3cbe2"
ACCENT = "#b5432e"
GREY = "0.55"
DIVERGING = colormaps["RdBu_r"].with_extremes(bad="0.6")
MANY_POINTS = 5_000  # beyond which a vector file holds them as an image
MOST_PANELS = 100
LINE = 9.0  # the height of a small label, in points


class Plot(Figure):
    """A figure that a notebook shows as a cell's value.

    pyplot would show it a second time, and keep it until it was closed.
    """

    def _repr_png_(self) -> bytes:
        image = BytesIO()
        self.savefig(image, format="png", dpi=self.dpi)
        return image.getvalue()


def canvas(figure: Target, size: tuple[float, float], rows: int = 1, columns: int = 1) -> tuple[Figure, list[Axes]]:
    """A new figure, or the caller's, and its axes by rows. A subfigure stands in for a figure."""
    if figure is None:
        figure = Plot(size, layout="constrained")
    elif not isinstance(figure, FigureBase) or figure.axes:
        raise ValueError("figure must be an empty matplotlib figure or subfigure, such as plt.figure() makes.")
    elif isinstance(figure, Figure) and figure.get_layout_engine() is None:
        figure.set_layout_engine("constrained")
    panels = list(figure.subplots(rows, columns, squeeze=False).flat)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return cast(Figure, figure), panels


def multiples(figure: Target, count: int, stretch: float = 1.0) -> tuple[Figure, list[Axes]]:
    """`count` like panels, which shrink as they multiply. `stretch` makes them taller."""
    columns = count if count <= 3 else math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    panel_width = max(2.1, 6.4 / columns**0.75)
    width = columns * panel_width + 0.8
    height = rows * 0.8 * panel_width * stretch + 0.6
    figure, panels = canvas(figure, (width, height), rows, columns)
    for axes in panels[count:]:
        axes.remove()
    panels = panels[:count]
    if count > 4:
        for axes in panels:
            axes.tick_params(labelsize=8)
    return figure, panels


def text(label: object, width: int = 24) -> str:
    """A user's label, shortened in the middle. A dollar sign in it does not start mathematics."""
    if isinstance(label, tuple):
        label = ":".join(map(str, label))
    line = " ".join(str(label).split())
    if len(line) > width:
        head = width // 3
        tail = width - head - 1
        line = f"{line[:head]}…{line[-tail:]}"
    return line.replace("$", r"\$")


def title(axes: Axes, label: str) -> None:
    axes.set_title(label, loc="left", fontsize=10)


def points(axes: Axes, x: Array, y: Array) -> None:
    """Smaller and fainter as they multiply, but never too faint to see one alone."""
    crowd = max(len(x) / 200, 1.0)
    size = max(4.5 * crowd**-0.2, 1.8)
    alpha = max(0.85 * crowd**-0.25, 0.3)
    many = len(x) > MANY_POINTS
    axes.plot(x, y, "o", color=INK, markersize=size, mew=0, alpha=alpha, rasterized=many)


class LabelBox(NamedTuple):
    """The centre and the length of a label, in points from the corner of its axes."""

    x: float
    y: float
    length: float

    def overlaps(self, other: LabelBox) -> bool:
        across = abs(self.x - other.x) <= (self.length + other.length) / 2
        return across and abs(self.y - other.y) <= LINE - 1


def name_points(axes: Axes, x: Array, y: Array, labels: Iterable[object], colours: Iterable[str] = ()) -> None:
    """Label points in order of importance, leaving out those for which there is no room. Set the limits first."""
    left, right = axes.get_xlim()
    bottom, top = axes.get_ylim()
    width = axes.bbox.width * 72 / axes.figure.dpi  # in points
    height = axes.bbox.height * 72 / axes.figure.dpi
    shifts = (0, LINE, -LINE, 2 * LINE, -2 * LINE)
    taken: list[LabelBox] = []
    colours = colours or repeat("0.15")
    for x_i, y_i, label, colour in zip(x, y, map(text, labels), colours):
        u = width * (x_i - left) / (right - left)
        v = height * (y_i - bottom) / (top - bottom)
        length = 5 * len(label) + 4
        for shift, side in product(shifts, (1, -1)):
            box = LabelBox(u + side * length / 2, v + shift, length)
            inside = 0 < u + side * length < width and 0 < box.y < height
            if inside and not any(map(box.overlaps, taken)):
                taken.append(box)
                _name(axes, label, (x_i, y_i), side, shift, colour)
                break


def _name(axes: Axes, label: str, point: tuple[float, float], side: int, shift: float, colour: str) -> None:
    """On the right of the point if `side` is 1, and else on its left. A shifted label has a line to its point."""
    near_end = (0 if side > 0 else 1, 0.5)
    leader = {"arrowstyle": "-", "color": "0.7", "lw": 0.5, "shrinkA": 0, "relpos": near_end}
    axes.annotate(
        label,
        point,
        (4 * side, shift),
        textcoords="offset points",
        arrowprops=leader if shift else None,
        in_layout=False,
        ha="left" if side > 0 else "right",
        va="center",
        fontsize=8,
        color=colour,
    )


def name_around(axes: Axes, x: Array, y: Array, labels: Sequence[object], radius: float) -> None:
    """Label crowded arrows on a ring, as near to their own directions as the labels' heights allow."""
    angles = np.arctan2(y, x)
    order = np.argsort(angles)
    # Angles that stay a gap apart are those that still increase when the gaps are taken off.
    gap = min(0.065, 2 * np.pi / len(x))
    gaps = gap * np.arange(len(x))
    spaced = isotonic_regression(angles[order] - gaps).x + gaps
    for i, angle in zip(order, spaced):
        u = radius * np.cos(angle)
        v = radius * np.sin(angle)
        axes.plot([x[i], u], [y[i], v], color="0.75", linewidth=0.5, zorder=1)
        on_left = u < 0
        axes.text(
            1.02 * u,
            1.02 * v,
            text(labels[i], 16),
            in_layout=False,
            rotation=np.degrees(angle) + (180 if on_left else 0),
            rotation_mode="anchor",
            ha="right" if on_left else "left",
            va="center",
            size=7.5,
            color=ACCENT,
        )
