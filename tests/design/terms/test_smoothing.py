"""`spl`, against SciPy's smoothing spline and the design as Verbyla et al. write it."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.interpolate import make_smoothing_spline

import sommerpy as sp

pytestmark = pytest.mark.filterwarnings("error::sommerpy.ModelWarning")


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    x = np.repeat(np.sort(rng.uniform(20, 50, 25)), 4)
    site = np.tile(list("aabb"), 25)
    return pd.DataFrame({"x": x, "site": site, "y": np.sin(x / 3) * (1 + (site == "b")) + 0.3 * rng.normal(size=100)})


@pytest.fixture(scope="module")
def fit(data):
    return sp.mmes("y ~ x", random="spl(x)", data=data)


def smoother(data, ratio):
    """SciPy's, where `ratio` is the penalty with the mean gap as the unit of x."""
    groups = data.groupby("x").y.agg(["mean", "size"])
    penalty = ratio * np.diff(groups.index).mean() ** 3
    return make_smoothing_spline(groups.index, groups["mean"], groups["size"].to_numpy(float), penalty)


def test_it_is_the_smoothing_spline_and_goes_on_as_a_line(data, fit):
    of_spline, of_error = fit.varcomp.estimate
    curve = smoother(data, of_error / of_spline)
    x = np.linspace(10, 60, 41)
    inside = x.clip(data.x.min(), data.x.max())
    expected = curve(inside) + (x - inside) * curve(inside, nu=1)
    assert_allclose(fit.predict(pd.DataFrame({"x": x})), expected, atol=1e-7)
    assert_allclose(fit.means("x", levels={"x": x}).table.iloc[:, 0], expected, atol=1e-7)


@pytest.mark.parametrize("count", [None, 7, 400])
def test_its_covariance_is_that_of_the_divided_differences(data, count):
    knots = np.quantile(data.x.unique(), np.linspace(0, 1, min(count or 25, 25)))
    h = np.diff(knots) / np.diff(knots).mean()
    delta = np.diff(np.diff(np.eye(len(knots)), axis=0) / h[:, None], axis=0).T
    G = np.diag(h[:-1] + h[1:]) / 3 + (np.diag(h[1:-1], 1) + np.diag(h[1:-1], -1)) / 6
    root = delta @ np.linalg.inv(delta.T @ delta)
    (encoder,) = sp.MixedModel.from_formula("y ~ x", data, f"spl(x, knots={count})").design.encoders
    Z = encoder.rows(pd.DataFrame({"x": knots})).Z.toarray()
    assert_allclose(Z @ Z.T, root @ G @ root.T, atol=1e-7)


def test_units_order_and_lost_records_change_nothing(data, fit):
    lost = pd.DataFrame({"x": [5.0, 33.3], "y": np.nan})
    other = pd.concat([data, lost]).sample(frac=1, random_state=0)
    other["x"] = 1e7 - 300 * other.x
    assert_allclose(sp.mmes("y ~ x", random="spl(x)", data=other).varcomp.estimate, fit.varcomp.estimate, rtol=1e-6)


def test_knots_that_nearly_coincide_keep_their_digits(data, fit):
    twins = sp.mmes("y ~ x", random="spl(x)", data=data.assign(x=data.x + 1e-13 * (np.arange(100) % 4)))
    assert_allclose(twins.fittedvalues, fit.fittedvalues, atol=1e-4)  # as near as two climbs end


def test_quick_swings_are_not_taken_for_error():
    rng = np.random.default_rng(0)
    x = rng.uniform(size=200)
    data = pd.DataFrame({"x": x, "y": np.sin(100 * x) + 0.1 * rng.normal(size=200)})
    assert sp.mmes("y ~ x", random="spl(x)", data=data).varcomp.estimate[1] == pytest.approx(0.01, rel=0.4)


@pytest.mark.parametrize("random", ["spl(x):g", "vsm(ism(spl(x)), dsm(g))", "vsm(ism(g:spl(x)))"])
def test_nor_are_the_swings_of_each_level(random):
    data = pd.DataFrame({"x": np.tile(np.arange(120), 4), "g": np.repeat(list("abcd"), 120)})
    noise = 0.4 * np.random.default_rng(0).normal(size=480)
    data["y"] = np.sin(data["x"] / 2 + 1.5 * (data.index // 120)) + noise
    assert sp.mmes("y ~ g * x", random=random, data=data).varcomp.estimate.iloc[-1] == pytest.approx(0.16, rel=0.3)


@pytest.mark.parametrize("random", ["vsm(dsm(site), ism(spl(x)))", "vsm(ism(spl(x)), dsm(site))"])
def test_each_site_has_its_own_curve(data, random):
    fit = sp.mmes("y ~ site * x", random=random, data=data)
    *by_site, of_error = fit.varcomp.estimate
    means = fit.means("site", levels={"x": 31.0}).table.iloc[:, 0]
    for (site, own), variance in zip(data.groupby("site"), by_site):
        curve = smoother(own, of_error / variance)
        assert_allclose(fit.predict(own), curve(own.x), atol=1e-7)
        assert means[site] == pytest.approx(curve(31.0), abs=1e-7)


def test_a_curve_at_one_site_leaves_the_other_straight(data):
    fit = sp.mmes("y ~ site * x", random="vsm(atm(site, 'b'), ism(spl(x)))", data=data)
    variance, of_error = fit.varcomp.estimate
    (_, a), (_, b) = data.groupby("site")
    assert_allclose(fit.predict(a), np.polyval(np.polyfit(a.x, a.y, 1), a.x), atol=1e-7)
    assert_allclose(fit.predict(b), smoother(b, of_error / variance)(b.x), atol=1e-7)


def test_the_means_of_another_factor_lie_on_the_curve(data):
    fit = sp.mmes("y ~ site + x", random="spl(x)", data=data)
    for levels, x in [({"x": 25.0}, 25.0), (None, data.x.mean())]:
        expected = fit.predict(pd.DataFrame({"site": ["a", "b"], "x": x}))
        assert_allclose(fit.means("site", levels=levels).table.iloc[:, 0], expected)


def test_known_variances_bring_their_knots_and_a_start_does_not(data, fit):
    part = data.iloc[::7]
    known = sp.mmes("y ~ x", random="spl(x)", data=part, covPar=fit)
    assert_allclose(known.design.random[0].Z.toarray(), fit.design.random[0].Z.toarray()[::7])
    assert sp.mmes("y ~ x", random="spl(x)", data=part, start=fit).blups["spl(x)"].size == len(part) - 2


def test_a_missing_line_is_a_slip_and_a_lack_of_fit_is_none(data):
    with pytest.warns(sp.ModelWarning, match="without its straight line"):
        sp.MixedModel.from_formula("y ~ site", data, "spl(x)")
    assert not sp.MixedModel.from_formula("y ~ x", data, "spl(x) + C(x)").design.notes


@pytest.mark.parametrize(
    "options, message",
    [
        ({"random": "spl(x)"}, r"600 distinct values, and the limit is 500 knots. Write spl\(x, knots=50\)"),
        ({"random": "spl(x, knots=2)"}, "from 3 to 500"),
        ({"random": "spl(two)"}, "needs 3 distinct values"),
        ({"random": "spl(text)"}, "must hold numbers"),
        ({"random": "vsm(ism(cbind(x, spl(x))))"}, "term of its own"),
        ({"rcov": "spl(x)"}, "move this term to random"),
    ],
)
def test_refusals(options, message):
    data = pd.DataFrame(
        {"x": np.arange(600.0), "two": [0, 1] * 300, "text": list("abc") * 200, "y": np.sin(range(600))}
    )
    with pytest.raises(ValueError, match=message):
        sp.MixedModel.from_formula("y ~ x", data, **options)
