"""Figures that pyplot does not know of, and labels that stay text."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from io import BytesIO
from itertools import product, repeat
from typing import Any, TypeAlias, cast

import numpy as np
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.figure import Figure, FigureBase
from matplotlib.quiver import Quiver
from matplotlib.text import Annotation, Text
from matplotlib.transforms import Bbox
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
SHIFTS = (0, 10, -10, 20, -20, 30, -30)  # of a label from the height of its point, in points
MOST_AROUND = 90  # labels on a ring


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


class Labels(Artist):
    """Names of points, in order of importance. They are placed as they are drawn, when their sizes are known.

    A name keeps clear of other text and of the named points, and is left out if there is no room for it. Where it
    can, it keeps clear of the other points and of arrows too.
    """

    zorder = 0  # before the names themselves

    def __init__(self, axes: Axes, names: Sequence[Annotation]) -> None:
        super().__init__()
        self.names = names
        self.set_in_layout(False)
        axes.add_artist(self)

    def draw(self, renderer: RendererBase) -> None:
        axes = cast(Axes, self.axes)
        point = cast(float, renderer.points_to_pixels(1.0))
        centres = [axes.transData.transform(name.xy) for name in self.names]
        taken = [Bbox([centre, centre]).padded(2 * point) for centre in centres]
        taken += [other.get_window_extent(renderer) for other in axes.texts if other not in self.names]
        clouds = [line.get_xydata() for line in axes.lines if line.get_linestyle() == "None"]
        arrows = [np.c_[artist.U, artist.V] for artist in axes.collections if isinstance(artist, Quiver)]
        clouds += [share * tips for tips in arrows for share in np.linspace(0, 0.98, 50)]  # they start at the origin
        dots = axes.transData.transform(np.vstack([np.empty((0, 2)), *clouds]))
        for name in self.names:
            name.set_visible(True)  # or it has no size
            boxes = {place: _put(name, *place, renderer) for place in product(SHIFTS, (1, -1))}
            inside = (place for place, box in boxes.items() if all(axes.bbox.contains(*xy) for xy in box.get_points()))
            free = [place for place in inside if not boxes[place].count_overlaps(taken)]
            name.set_visible(bool(free))
            if free:
                clear = (place for place in free if not boxes[place].padded(2 * point).count_contains(dots))
                shift, side = next(clear, free[0])
                taken.append(_put(name, shift, side, renderer).padded(point))
                cast(Artist, name.arrow_patch).set_visible(shift != 0)


def _put(name: Annotation, shift: int, side: int, renderer: RendererBase) -> Bbox:
    """Move a name to the right or left of its point. The box is that of its text, without its line."""
    name.set(position=(4 * side, shift), horizontalalignment="left" if side > 0 else "right")
    name.update_positions(renderer)
    return Text.get_window_extent(name, renderer)


def name_points(axes: Axes, x: Array, y: Array, labels: Iterable[object], colours: Iterable[str] = ()) -> None:
    """Label points in order of importance. A label that is moved up or down has a line to its point."""
    leader = {"arrowstyle": "-", "color": "0.6", "lw": 0.5, "shrinkA": 0}
    style: dict[str, Any] = {"textcoords": "offset points", "in_layout": False, "va": "center", "fontsize": 8}
    names = [
        axes.annotate(text(label), (x_i, y_i), (4, 0), arrowprops=leader, color=colour, **style)
        for x_i, y_i, label, colour in zip(x, y, labels, colours or repeat("0.15"))
    ]
    Labels(axes, names)


def name_around(axes: Axes, x: Array, y: Array, labels: Sequence[object], radius: float) -> None:
    """Label crowded arrows on a ring, as near to their own directions as the labels' heights allow.

    If the ring cannot hold them all, the longest arrows are named.
    """
    angles = np.arctan2(y, x)
    longest = np.argsort(-np.hypot(x, y))[:MOST_AROUND]
    order = longest[np.argsort(angles[longest])]
    # The ring is cut open where the arrows leave the most room.
    room = np.diff(angles[order], prepend=angles[order[-1]] - 2 * np.pi)
    order = np.roll(order, -room.argmax())
    angles = angles[order[0]] + (angles[order] - angles[order[0]]) % (2 * np.pi)
    # Angles that stay a gap apart are those that still increase when the gaps are taken off.
    gap = 2 * np.pi / MOST_AROUND
    gaps = gap * np.arange(len(order))
    closed = isotonic_regression(angles - gaps).x
    middle = (closed[0] + closed[-1]) / 2
    slack = np.pi - gap * len(order) / 2
    spaced = closed.clip(middle - slack, middle + slack) + gaps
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
