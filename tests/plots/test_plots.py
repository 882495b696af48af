"""What the plots draw, and how their figures behave."""

import gc
import weakref
from functools import cache
from itertools import combinations

import generalised
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import trials
from matplotlib import pyplot
from matplotlib.figure import Figure
from matplotlib.text import Text
from numpy.testing import assert_allclose

import sommerpy as sp
from sommerpy.inference.field import fields, variogram

NAMES = ["residuals", "outliers", "field", "variogram", "blups", "correlation", "loadings", "convergence"]


@cache
def wheat(random="~ variety", rcov="~ vsm(ar1m(column), ar1m(row))"):
    return sp.mmes("yield ~ 1", random, rcov, sp.datasets.load("wheat"))


@cache
def with_dollars():
    """Any of these labels is a syntax error as mathematics."""
    data = trials.trial()
    data = data.assign(env="$" + data["env"] + "_{$", id="$^^" + data["id"] + "$")
    data.iloc[0, data.columns.get_loc("y")] += 12
    data.index = [f"$_{i}_$" for i in data.index]
    return sp.mmes("y ~ env + row + col", "vsm(fam(env, k=2), ism(id))", data=data)


@pytest.mark.parametrize("name", NAMES)
def test_labels_stay_text_and_nothing_is_kept(name):
    before, figure = pyplot.get_fignums(), getattr(with_dollars().plot, name)()
    assert isinstance(figure, Figure)
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert any(r"\$" in text.get_text() for text in figure.findobj(Text))
    assert pyplot.get_fignums() == before
    figure = weakref.ref(figure)
    gc.collect()
    assert figure() is None


def test_a_notebook_shows_a_figure_once_with_or_without_pyplot():
    nbformat, nbclient = pytest.importorskip("nbformat"), pytest.importorskip("nbclient")
    pytest.importorskip("ipykernel")
    cells = [
        f"import sys; sys.path.insert(0, {sp.__path__[0]!r} + '/..'); import sommerpy as sp\n"
        "fit = sp.mmes('yield ~ 1', 'block', data=sp.datasets.load('oats'))\nfit.plot.blups()",
        "import matplotlib.pyplot as plt; plt.close(plt.figure())\nfit.plot.blups()",
        "kept = fit.plot.blups()",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    nbclient.NotebookClient(notebook, timeout=100).execute()
    assert [sum("image/png" in out.get("data", {}) for out in cell.outputs) for cell in notebook.cells] == [1, 1, 0]


def test_a_plot_goes_into_the_callers_figure():
    left, right = Figure().subfigures(1, 2)
    assert wheat().plot.field(figure=left) is left
    assert len(wheat().plot.residuals(figure=right).axes) == 4
    with pytest.raises(ValueError, match="empty matplotlib figure"):
        wheat().plot.field(figure=left)


def test_the_map_puts_each_residual_in_its_plot():
    data = sp.datasets.load("wheat").assign(residual=wheat().resid)
    expected = data.pivot(index="row", columns="column", values="residual")
    image = wheat().plot.field().axes[0].images[0]
    assert_allclose(image.get_array().filled(np.nan), expected)
    assert (image.origin, list(image.get_extent())) == ("lower", [0.5, 22.5, 0.5, 11.5])


@pytest.mark.parametrize(
    ("random", "rcov", "expected"),
    [
        (None, "vsm(ar1m(row), ar1m(col), ism(env))", ("row", "col")),
        ("vsm(dsm(env), ar1m(col), ar1m(row))", None, ("row", "col")),
        ("env + vsm(maternm(east, north))", None, ("north", "east")),
        ("env + spl2Dc(east, north, nsegments=c(3, 3))", None, ("north", "east")),
        ("env + row + col", None, ("row", "col")),
    ],
)
def test_axes_and_fields_are_read_from_the_model(random, rcov, expected):
    found = fields(trials.model(random, rcov, "y ~ 1").design, None, None, None, None)
    assert [field.label for field in found] == list("abcde")
    assert (found[0].row.name, found[0].column.name) == expected
    assert (found[0].row.size, found[0].column.size) == (6, 4)


@pytest.mark.parametrize("jitter", [0.0, 0.3])
def test_the_variogram_matches_a_sum_over_pairs(jitter):
    rng, data = np.random.default_rng(0), trials.trial().query("env == 'a'")
    data = data.assign(row=data["row"] + jitter * rng.normal(size=len(data)))
    design = sp.MixedModel.from_formula("y ~ 1", data).design
    (field,), e = fields(design, None, None, None, data), data["y"].to_numpy()
    assert field.row.regular == (not jitter)
    i, j = np.array(list(combinations(range(len(e)), 2))).T
    lags = [np.abs(axis.cell[i] - axis.cell[j]) for axis in (field.row, field.column)]
    expected = pd.Series((e[i] - e[j]) ** 2 / 2).groupby(lags).agg(["mean", "size"])
    gamma, pairs = variogram(field, e)
    assert_allclose(gamma[pairs > 0], expected["mean"])
    assert pairs[pairs > 0].tolist() == expected["size"].tolist()


@pytest.mark.parametrize("lowest", [False, True])
def test_blups_are_ranked_with_their_intervals(lowest):
    fit = wheat()
    axes = fit.plot.blups("variety", top=5, lowest=lowest, alpha=0.1).axes[1]
    best = fit.blups["variety"]["effect"].sort_values(ascending=lowest)[:5]
    margin = 1.6448536 * np.sqrt(fit.pev["variety"]["effect"][best.index])
    assert [label.get_text() for label in axes.get_yticklabels()] == best.index.tolist()
    assert_allclose(np.array(axes.collections[0].get_segments())[:, :, 0].T, [best - margin, best + margin], atol=1e-6)


def test_the_outlier_plot_marks_the_rows_of_the_table():
    fit = with_dollars()
    marked = fit.plot.outliers().axes[0].lines[1].get_ydata()
    assert fit.outliers().index[0] == fit.resid.index[0]
    assert_allclose(np.sort(marked), np.sort(fit.outliers()["outlier_t"]))


def test_clustering_keeps_labels_with_their_values():
    fit = with_dollars()
    axes = fit.plot.correlation(cluster=True).axes[0]
    order = [label.get_text().replace("\\", "") for label in axes.get_yticklabels()]
    assert_allclose(axes.images[0].get_array(), fit.correlation(0).loc[order, order])


def test_arrows_are_the_loadings_and_curves_the_parameters():
    fit = with_dollars()
    arrows = fit.plot.loadings(factors=[2, 1]).axes[0].collections[0]
    assert_allclose([arrows.V, arrows.U], fit.loadings().loadings.T)
    likelihood, parameters = fit.plot.convergence().axes
    assert likelihood.lines[0].get_ydata()[-1] == pytest.approx(fit.llf)
    assert len(parameters.lines) == len(fit.varcomp)


@pytest.mark.parametrize("integration, objective", [("ep", "llf"), ("pql", "deviance")])
def test_a_generalised_fit_maps_pearson_residuals_and_follows_its_objective(integration, objective):
    gamma = sm.families.Gamma(sm.families.links.Log())
    fit = sp.mmes("yield ~ 1", "row + column", data=sp.datasets.load("wheat"), family=gamma, integration=integration)
    assert_allclose(np.sort(fit.plot.field().axes[0].images[0].get_array().compressed()), np.sort(fit.resid_pearson))
    assert fit.plot.convergence().axes[0].lines[0].get_ydata()[-1] == pytest.approx(getattr(fit, objective))


@pytest.mark.parametrize("case", generalised.CASES)
@pytest.mark.filterwarnings("error")
def test_every_family_is_drawn_by_its_quantile_residuals(case):
    fit = generalised.fitted(case)
    axes = fit.plot.residuals().axes[0]
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("η from the other records", "Quantile residual")
    data = generalised.grouped().assign(row=np.arange(240) % 8)
    for values, shown in {"studentized": fit.resid_quantile, "residual": fit.resid_pearson}.items():
        image = fit.plot.field("row", "group", data=data, values=values).axes[0].images[0]
        assert_allclose(image.get_array().T.ravel(), shown)
    assert fit.plot.outliers().axes[0].lines[-1].get_ydata()[0] == pytest.approx(3.709, abs=1e-3)
    assert fit.plot.variogram("row", "group", data=data).axes and fit.plot.blups().axes


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda plot, data: plot.field(), "no spatial term"),
        (lambda plot, data: plot.field("row"), "both axes"),
        (lambda plot, data: plot.field("row", "col"), "data="),
        (lambda plot, data: plot.field(data=data[::-1]), "same order"),
        (lambda plot, data: plot.field("row", "id", data=data), "id gives no positions"),
        (lambda plot, data: plot.field(by="rep", data=data), "share their row and col"),
        (lambda plot, data: plot.field(values="resid"), "values must be"),
        (lambda plot, data: plot.blups("idd"), "Did you mean 'id'"),
        (lambda plot, data: plot.blups(coordinate="z"), "no coordinate 'z'"),
        (lambda plot, data: plot.blups(top=0), "top must be"),
        (lambda plot, data: plot.correlation(), "No term"),
        (lambda plot, data: plot.correlation("id"), "single variance"),
        (lambda plot, data: plot.loadings(), "fam or rrm"),
        (lambda plot, data: plot.outliers(alpha=0), "alpha"),
        (lambda plot, data: plot.convergence(), "no iterations"),
    ],
)
def test_refusals(draw, message):
    with pytest.raises(ValueError, match=message):
        draw(trials.model("id").fit(covPar=[1.0, 1.0]).plot, trials.trial())
