"""Labels keep apart, as they are drawn."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from matplotlib.text import Text

import sommerpy as sp
from sommerpy.plots import effects


def table(rows, columns):
    return pd.DataFrame(
        np.random.default_rng(0).normal(size=(rows, len(columns))), [f"WM-2024-{i}" for i in range(rows)], columns
    )


def collisions(figure, labels):
    figure.draw_without_rendering()
    boxes = [Text.get_window_extent(label) for label in labels if label.get_visible()]
    assert len(boxes) >= 6
    return sum(a.overlaps(b) for a, b in combinations(boxes, 2))


@pytest.mark.parametrize("size", [(7, 5), (4, 3)])
def test_stability_names_the_best_at_any_size(size):
    selection = table(300, ["performance", "rmsd"]).abs()
    figure = sp.plot_stability(selection, top=30)
    figure.set_size_inches(size)
    labels = figure.axes[0].texts
    assert [label.get_text() for label in labels] == selection["performance"].nlargest(30).index.tolist()
    assert labels[0].xy == tuple(selection.loc[labels[0].get_text(), ["rmsd", "performance"]])
    assert collisions(figure, labels) == 0


def test_a_name_goes_round_another_point():
    selection = pd.DataFrame({"performance": [1.0, 0.999, -1.0], "rmsd": [0.5, 0.54, 1.0]}, ["a long name", "b", "c"])
    figure = sp.plot_stability(selection, top=1)
    figure.draw_without_rendering()
    (axes,) = figure.axes
    assert not Text.get_window_extent(axes.texts[0]).contains(*axes.transData.transform((0.54, 0.999)))


def test_a_biplot_of_like_environments():
    loadings = 0.05 * table(12, ["F1", "F2"]) + [1, 0]
    figure = effects.biplot(loadings, pd.Series({"F1": 0.7, "F2": 0.1}), table(200, ["F1", "F2"]), "", None)
    ring, lines = figure.axes[0].texts[:12], figure.axes[0].texts[12:]
    assert collisions(figure, lines) == 0
    anchors = figure.axes[0].transData.transform([label.get_position() for label in ring])
    assert np.hypot(*np.diff(anchors, axis=0).T).min() * 72 / figure.dpi > ring[0].get_size()


@pytest.mark.parametrize("top", [10, 25])
def test_blups_in_many_panels(top):
    values = table(50, range(20))
    figure = effects.blups(values, values.abs(), "", top, False, None)
    assert collisions(figure, figure.axes[0].get_yticklabels()) == 0


def test_the_legend_of_a_variogram_is_outside_its_axes():
    wheat = sp.datasets.load("wheat")
    figure = sp.mmes("yield ~ variety", data=wheat).plot.variogram(data=wheat)
    figure.draw_without_rendering()
    assert not figure.legends[0].get_window_extent().count_overlaps([axes.bbox for axes in figure.axes])
