"""Whole fits through the public names, against R, closed forms and matrices built by hand."""

import json
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import textbook
import trials
from numpy.testing import assert_allclose
from scipy.signal import lfilter

import sommerpy as sp

ENGINES = [{"formulation": "henderson"}, {"formulation": "direct"}]
engines = pytest.mark.parametrize("control", ENGINES, ids=["henderson", "direct"])

# The models of reference/r_fits.R: the data, and the fixed, random and residual formulas.
SPLIT_PLOT = ("oats", "yield ~ variety + nitrogen", "block + block:variety", None)
R_MODELS = {
    "split_plot": SPLIT_PLOT,
    "split_plot_ml": SPLIT_PLOT,
    "weights": SPLIT_PLOT,
    "crossed": ("simulated_met", "yield ~ protein", "id + env + env:id", None),
    "random_slope": ("simulated_met", "yield ~ env + row", "vsm(usm(cbind(1, row)), ism(env:column))", None),
    "heterogeneous": ("simulated_met", "yield ~ env", "id", "vsm(dsm(env), ism(units))"),
    "ar1": ("simulated_met", "yield ~ 1", "env", "vsm(ar1m(row), ism(env:column))"),
    "ar1_with_gaps": ("wheat", "yield ~ variety", None, "vsm(ar1m(column), ism(row))"),
    "exponential": ("wheat", "yield ~ variety", None, "vsm(metricm(latitude, longitude))"),
}
R_FITS = json.loads((Path(__file__).parent / "reference" / "r_fits.json").read_text("utf-8"))["fits"]


def fit_as_in_r(case, **options):
    name, fixed, random, rcov = R_MODELS[case]
    data = sp.datasets.load(name)
    if case == "weights":
        options["weights"] = 1 + 5 * data["nitrogen"]
    return sp.mmes(fixed, random, rcov, data, reml=case != "split_plot_ml", **options)


def assert_effects_match_r(fit, expected, tolerance):
    """The tolerance is in standard errors, and so relative for the errors themselves."""
    names = [name.replace("[T.", "").rstrip("]").replace("Intercept", "(Intercept)") for name in fit.params.index]
    assert sorted(names) == sorted(expected["params"])
    in_r = pd.DataFrame({"params": pd.Series(expected["params"]), "bse": expected["bse"]}).loc[names]
    assert_allclose((fit.params - in_r["params"].to_numpy()) / fit.bse, 0, atol=tolerance)
    assert_allclose(fit.bse, in_r["bse"], rtol=tolerance)
    for term, table in zip(fit.blups, expected["blups"], strict=True):
        levels = table["levels"]
        assert sorted(fit.blups[term].index) == sorted(levels)
        gaps = fit.blups[term].loc[levels] - np.transpose(table["values"])
        assert_allclose(gaps / np.sqrt(fit.pev[term].loc[levels]), 0, atol=tolerance)


@engines
@pytest.mark.parametrize("case", R_FITS)
def test_at_the_covariances_of_r_the_results_are_those_of_r(case, control):
    expected = R_FITS[case]
    fit = fit_as_in_r(case, covPar=expected["covariances"], control=control)
    # No optimizer is involved, so only rounding and the twelve stored digits separate the two.
    assert fit.llf == pytest.approx(expected["llf"], rel=1e-10)
    assert_effects_match_r(fit, expected, tolerance=1e-8)


@pytest.mark.parametrize("case", R_FITS)
def test_a_default_fit_reaches_the_maximum_of_r(case):
    expected = R_FITS[case]
    fit = fit_as_in_r(case)
    # A fit stops within 1e-6 of the maximum, which on a quadratic is within √(2e-6) standard errors of it.
    gain = 1e-6
    distance = np.sqrt(2 * gain)
    assert fit.converged
    assert fit.llf == pytest.approx(expected["llf"], abs=gain)
    gaps = fit.varcomp["estimate"] - in_the_order_of_varcomp(expected["covariances"])
    assert_allclose(gaps / fit.varcomp["std_error"], 0, atol=distance)
    assert_effects_match_r(fit, expected, tolerance=distance)


def in_the_order_of_varcomp(covariances):
    """A matrix gives its lower triangle by rows, without the zeros of a diagonal one."""
    entries = [np.tril(entry) if np.ndim(entry) == 2 else entry for entry in covariances]
    values = np.concatenate([np.ravel(entry) for entry in entries])
    return values[values != 0]


@engines
def test_oats_split_plot_equals_its_analysis_of_variance(control):
    oats = sp.datasets.load("oats")
    fit = sp.mmes("yield ~ variety * C(nitrogen)", random="~ block + block:variety", data=oats, control=control)

    def mean(*by):
        return oats.groupby(list(by))["yield"].transform("mean") if by else oats["yield"].mean()

    blocks = ((mean("block") - mean()) ** 2).sum() / 5
    plots = ((mean("block", "variety") - mean("block") - mean("variety") + mean()) ** 2).sum() / 10
    errors = (
        (oats["yield"] - mean("block", "variety") - mean("variety", "nitrogen") + mean("variety")) ** 2
    ).sum() / 45
    assert_allclose(fit.varcomp["estimate"], [(blocks - plots) / 12, (plots - errors) / 4, errors], rtol=1e-4)
    assert fit.varcomp["std_error"].iloc[2] == pytest.approx(errors * np.sqrt(2 / 45), rel=1e-4)
    assert fit.aic == pytest.approx(-2 * fit.llf + 2 * (12 + 3))
    assert fit.bic == pytest.approx(-2 * fit.llf + np.log(72) * (12 + 3))


@engines
@pytest.mark.parametrize("reml", [True, False])
def test_results_equal_matrices_built_by_hand(control, reml):
    data, A = trials.trial(), trials.context()["ped"].to_frame().loc[trials.LINES, trials.LINES].to_numpy()
    sigma, errors = np.eye(5) + 0.5, np.arange(1.0, 6.0)
    model = trials.model("vsm(usm(env), ism(id), Gu=ped)", "vsm(dsm(env), ism(units))", weights="w")
    fit = model.fit(reml=reml, control=control, covPar=[sigma, np.diag(errors)])

    env, line = textbook.indicators(data["env"]), (data["id"].to_numpy()[:, None] == np.array(trials.LINES)) * 1.0
    X, Z = np.column_stack([np.ones(len(data)), env[:, 1:], data["x"]]), np.hstack([line * e[:, None] for e in env.T])
    G, y = np.kron(sigma, A), data["y"].to_numpy()
    V = Z @ G @ Z.T + np.diag(env @ errors / data["w"])
    P, phi = textbook.projection(V, X), np.linalg.inv(X.T @ np.linalg.solve(V, X))
    u, pev = G @ Z.T @ P @ y, np.diag(G - G @ Z.T @ P @ Z @ G)

    assert fit.llf == pytest.approx(textbook.log_likelihood(y, X, V, reml), rel=1e-10)
    assert_allclose(fit.params, phi @ X.T @ np.linalg.solve(V, y))
    assert_allclose(fit.cov_params(), phi, atol=1e-12)
    assert_allclose(fit.conf_int()[1] - fit.params, 1.959964 * np.sqrt(np.diag(phi)), rtol=1e-6)
    for table, expected in ((fit.blups, u), (fit.pev, pev), (fit.reliability, 1 - pev / np.diag(G))):
        assert_allclose(table[0].loc[trials.LINES].T.to_numpy().ravel(), expected, atol=1e-10)
    pd.testing.assert_series_equal(fit.fittedvalues, pd.Series(X @ fit.params + Z @ u, data.index, name="y"))
    assert_allclose(fit.resid, y - fit.fittedvalues)
    assert_allclose(fit.predict(data), fit.fittedvalues)
    assert_allclose(fit.predict(random=False), X @ fit.params)
    assert_allclose(fit.covariance(0), sigma)
    assert_allclose(fit.correlation(0).iloc[0, 1], 1 / 3)
    assert set(fit.varcomp["status"]) == {"fixed"}


@engines
@pytest.mark.parametrize("rcov", ["vsm(usm(env), ism(plot))", "vsm(dsm(env), ar1m(col), ar1m(row))"])
def test_row_order_and_index_do_not_matter(control, rcov):
    data = trials.trial()
    shuffled = data.sample(frac=1, random_state=3).set_axis([7] * len(data))
    first, second = (sp.mmes("y ~ env", "id", rcov, frame, control=control) for frame in (data, shuffled))
    assert second.llf == pytest.approx(first.llf, abs=1e-7)
    assert_allclose(second.fittedvalues, first.fittedvalues.sample(frac=1, random_state=3), atol=1e-5)
    assert second.fittedvalues.index.equals(shuffled.index)


@engines
def test_a_covariance_and_its_inverse_give_one_fit(control):
    K = trials.context()["K"].to_frame()
    inverse = pd.DataFrame(np.linalg.inv(K), K.index, K.columns).iloc[::-1, ::-1]
    first, second = (
        sp.mmes("y ~ env", "vsm(ism(id), Gu=K)", data=trials.trial(), context={"K": tagged}, control=control)
        for tagged in (sp.covariance(K), sp.precision(inverse))
    )
    assert second.llf == pytest.approx(first.llf, abs=1e-8)
    pd.testing.assert_frame_equal(second.pev[0].sort_index(), first.pev[0].sort_index(), rtol=1e-5)


def test_a_callers_variable_is_found_but_hides_no_column():
    ped, env = trials.context()["ped"], "not a column"  # noqa: F841
    fit = sp.mmes("y ~ env", random="vsm(ism(id), Gu=ped)", data=trials.trial())
    assert fit.llf == pytest.approx(trials.model("vsm(ism(id), Gu=ped)", fixed="y ~ env").fit().llf)


def test_an_unknown_argument_is_named():
    with pytest.raises(ValueError, match="Did you mean 'reml'"):
        sp.mmes("y ~ x", data=trials.trial(), REML=False)


def test_no_random_term_is_least_squares():
    data = trials.trial()
    fit = sp.mmes("y ~ x", data=data)
    slope, intercept = np.polyfit(data["x"], data["y"], 1)
    assert_allclose(fit.params, [intercept, slope])
    assert fit.covariance(-1).iloc[0, 0] == pytest.approx((fit.resid**2).sum() / (len(data) - 2))
    assert len(fit.blups) == 0


def test_terms_are_found_by_label_or_position():
    fit = trials.model("id + vsm(dsm(env), ism(col))").fit()
    assert list(fit.blups) == ["id", "vsm(dsm(env), ism(col))"]
    pd.testing.assert_frame_equal(fit.blups["vsm(dsm(env),ism(col))"], fit.blups[1])
    pd.testing.assert_frame_equal(fit.covariance("units"), fit.covariance(-1))
    with pytest.raises(ValueError, match="Did you mean 'id'"):
        fit.blups["Id"]
    with pytest.raises(KeyError, match="is the residual"):
        fit.pev[-1]


def test_editing_a_table_leaves_the_fit_alone():
    fit = trials.model("id").fit()
    before = str(fit.summary()), fit.blups[0].sum().item()
    for table in (fit.params, fit.blups[0], fit.varcomp["estimate"]):
        table.iloc[:] = 99.0
    assert (str(fit.summary()), fit.blups[0].sum().item()) == before


def test_the_summary_tells_what_happened_and_escapes_labels():
    data = trials.trial().assign(env=lambda d: "<b>" + d["env"], twin=lambda d: 2 * d["x"])
    data.iloc[0, data.columns.get_loc("x")] = np.nan
    with pytest.warns(sp.ModelWarning):
        fit = sp.mmes("y ~ env + x + twin", "vsm(ism(id), Gu=ped)", data=data, context=trials.context())
    text, html = fit.summary().as_text(), fit.summary()._repr_html_()
    assert repr(fit.summary()) == text
    for fact in ("REML", f"{fit.llf:.4f}", "pedigree", "'twin'", "1 left out", "Warning:", "env[T.<b>b]"):
        assert fact in text
    assert "<b>" not in html
    assert "&lt;b&gt;" in html


@pytest.mark.parametrize(
    "known",
    [
        [np.diag([1.0, 2, 3, 4, 5]), 0.5],
        [[1.0, 2, 3, 4, 5], 0.5],
        {
            "units": 0.5,
            "vsm(dsm(env), ism(id))": pd.DataFrame(np.diag([5.0, 4, 3, 2, 1]), list("edcba"), list("edcba")),
        },
        trials.model("vsm(dsm(env), ism(id))").vcParams.assign(value=[1.0, 2, 3, 4, 5, 0.5]).iloc[::-1],
    ],
    ids=["matrices", "vectors", "labelled", "table"],
)
def test_every_form_of_known_covariances(known):
    fit = trials.model("vsm(dsm(env), ism(id))").fit(covPar=known)
    assert_allclose(fit.varcomp["estimate"], [1, 2, 3, 4, 5, 0.5])


@pytest.mark.parametrize(("random", "rcov"), [("vsm(fam(env), ism(id))", None), ("id", "vsm(ar1m(row), ism(env:col))")])
def test_an_earlier_fit_supplies_known_covariances(random, rcov):
    fit = trials.model(random, rcov).fit()
    assert trials.model(random, rcov).fit(covPar=fit).llf == pytest.approx(fit.llf, abs=1e-9)


@pytest.mark.parametrize(
    ("known", "complaint"),
    [
        ([1.0], "one number or matrix for each"),
        ([np.eye(5), -1.0], "units"),
        ([np.eye(5) + 0.1, 1.0], "not a covariance of that structure"),
        ([np.eye(4), 1.0], "5 × 5"),
        ([1.0, 1.0], "5 values"),
        ({"unit": 1.0, "vsm(dsm(env), ism(id))": np.eye(5)}, "unit"),
    ],
)
def test_wrong_known_covariances_are_refused(known, complaint):
    with pytest.raises(ValueError, match=complaint):
        trials.model("vsm(dsm(env), ism(id))").fit(covPar=known)


def test_a_long_autoregression_stays_sparse():
    rng, n = np.random.default_rng(0), 10_000
    data = pd.DataFrame({"t": np.arange(n), "y": lfilter([0.6], [1, -0.8], rng.normal(size=n)) + rng.normal(size=n)})
    # One dense matrix of this order would be 800 MB.
    control = {"execution": {"denseMemoryMB": 50}}
    as_random = sp.mmes("y ~ 1", "vsm(ar1m(t))", data=data, control=control)
    as_residual = sp.mmes("y ~ 1", "units", "vsm(ar1m(t))", data=data, control=control)
    assert as_random.llf == pytest.approx(as_residual.llf, abs=1e-5)
    assert_allclose(as_random.varcomp["estimate"], [1.0, 0.8, 1.0], atol=0.1)


def test_a_small_model_compiles_nothing():
    script = (
        "import sys, sommerpy as sp\n"
        "sp.mmes('yield ~ nitrogen', 'block + block:variety', data=sp.datasets.load('oats')).pev[0]\n"
        "print(sorted({'numba', 'matplotlib', 'statsmodels'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "[]\n"


@pytest.mark.parametrize("formulation", ["henderson", "direct", "spectral"])
def test_nothing_outlives_a_fit(formulation):
    fit = trials.model("vsm(ism(id), Gu=K)").fit(control={"formulation": formulation})
    fit.pev[0]
    state = weakref.ref(fit.estimate.point.evaluation)
    del fit
    assert state() is None
