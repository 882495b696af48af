"""Figures that pyplot does not know of, and labels that stay text."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from io import BytesIO
from itertools import product, repeat
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure, FigureBase
from scipy.optimize import isotonic_regression

from sommerpy.base.arrays import Array

INK, PALE, ACCENT, GREY = "#1f4e79", "#b3cbe2", "#b5432e", "0.55"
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


def canvas(figure: Any, size: tuple[float, float], rows: int = 1, columns: int = 1) -> tuple[Any, Any]:
    """A new figure, or the caller's, and a flat array of axes on it."""
    if figure is None:
        figure = Plot(size, layout="constrained")
    elif not isinstance(figure, FigureBase) or figure.axes:
        raise ValueError("figure must be an empty matplotlib figure or subfigure, such as plt.figure() makes.")
    elif isinstance(figure, Figure) and figure.get_layout_engine() is None:
        figure.set_layout_engine("constrained")
    panels = figure.subplots(rows, columns, squeeze=False).ravel()
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def multiples(figure: Any, count: int, stretch: float = 1.0) -> tuple[Any, Any]:
    """`count` like panels, which shrink as they multiply. `stretch` makes them taller."""
    columns = count if count <= 3 else int(np.ceil(np.sqrt(count)))
    rows, width = -(-count // columns), max(2.1, 6.4 / columns**0.75)
    figure, panels = canvas(figure, (columns * width + 0.8, rows * 0.8 * width * stretch + 0.6), rows, columns)
    for axes in panels[count:]:
        axes.remove()
    for axes in panels[:count] if count > 4 else ():
        axes.tick_params(labelsize=8)
    return figure, panels[:count]


def text(label: object, width: int = 24) -> str:
    """A user's label, shortened in the middle. A dollar sign in it does not start mathematics."""
    label = " ".join((":".join(map(str, label)) if isinstance(label, tuple) else str(label)).split())
    if len(label) > width:
        label = f"{label[: width // 3]}…{label[width // 3 + 1 - width :]}"
    return label.replace("$", r"\$")


def title(axes: Any, label: str) -> None:
    axes.set_title(label, loc="left", fontsize=10)


def points(axes: Any, x: Any, y: Any) -> None:
    """Smaller and fainter as they multiply, but never too faint to see one alone."""
    crowd = max(len(x) / 200, 1.0)
    size, alpha = max(4.5 * crowd**-0.2, 1.8), max(0.85 * crowd**-0.25, 0.3)
    axes.plot(x, y, "o", color=INK, markersize=size, mew=0, alpha=alpha, rasterized=len(x) > MANY_POINTS)


def name_points(axes: Any, x: Array, y: Array, labels: Iterable[object], colours: Iterable[str] = ()) -> None:
    """Label points in order of importance, leaving out those for which there is no room. Set the limits first."""
    (left, right), (bottom, top) = axes.get_xlim(), axes.get_ylim()
    width, height = axes.bbox.size * 72 / axes.figure.dpi
    taken = np.zeros((0, 3))  # the centre, height and length of each label, in points
    for at, label, colour in zip(zip(x, y), map(text, labels), colours or repeat("0.15")):
        u, v = width * (at[0] - left) / (right - left), height * (at[1] - bottom) / (top - bottom)
        length = 5 * len(label) + 4
        for shift, side in product((0, LINE, -LINE, 2 * LINE, -2 * LINE), (1, -1)):
            box = np.array([u + side * length / 2, v + shift, length])
            apart = (abs(taken[:, 0] - box[0]) > (taken[:, 2] + length) / 2) | (abs(taken[:, 1] - box[1]) > LINE - 1)
            if apart.all() and 0 < u + side * length < width and 0 < box[1] < height:
                taken = np.vstack([taken, box])
                _name(axes, label, at, (4 * side, shift), colour)
                break


def _name(axes: Any, label: str, at: tuple[float, float], offset: tuple[float, float], colour: str) -> None:
    leader = {"arrowstyle": "-", "color": "0.7", "lw": 0.5, "shrinkA": 0, "relpos": (offset[0] < 0, 0.5)}
    style = {"ha": "left" if offset[0] > 0 else "right", "va": "center", "fontsize": 8, "color": colour}
    axes.annotate(
        label,
        at,
        offset,
        textcoords="offset points",
        arrowprops=leader if offset[1] else None,
        in_layout=False,
        **style,
    )


def name_around(axes: Any, x: Array, y: Array, labels: Sequence[object], radius: float) -> None:
    """Label crowded arrows on a ring, as near to their own directions as the labels' heights allow."""
    angles = np.arctan2(y, x)
    order, room = np.argsort(angles), min(0.065, 2 * np.pi / len(x)) * np.arange(len(x))
    for i, angle in zip(order, isotonic_regression(angles[order] - room).x + room):
        u, v = radius * np.cos(angle), radius * np.sin(angle)
        axes.plot([x[i], u], [y[i], v], color="0.75", linewidth=0.5, zorder=1)
        turn = {"rotation": np.degrees(angle) + 180 * (u < 0), "rotation_mode": "anchor"}
        style = {"ha": "right" if u < 0 else "left", "va": "center", "size": 7.5, "color": ACCENT}
        axes.text(1.02 * u, 1.02 * v, text(labels[i], 16), in_layout=False, **turn, **style)
