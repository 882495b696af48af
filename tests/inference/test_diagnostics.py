"""Diagnostics against dense formulas, refits without a record, and statsmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
import textbook
import trials
from numpy.testing import assert_allclose

import sommerpy as sp
from sommerpy.engines import henderson
from sommerpy.inference import diagnostics

FIELD = "vsm(dsm(env), ar1m(col), ar1m(row))"


def linked(n):
    """A weight matrix that links neighbouring records."""
    return 2 * np.eye(n) + 0.6 * (np.eye(n, k=1) + np.eye(n, k=-1))


@pytest.mark.parametrize("formulation", ["henderson", "direct"])
@pytest.mark.parametrize("weighting", ["none", "weights", "W"])
@pytest.mark.parametrize("rcov", [None, FIELD])
def test_the_table_matches_dense_formulas(formulation, weighting, rcov):
    data = trials.trial()
    n = len(data)
    W = {"none": np.eye(n), "weights": np.diag(data["w"]), "W": linked(n)}[weighting]
    options = {"none": {}, "weights": {"weights": "w"}, "W": {"W": W}}[weighting]
    fit = trials.model("id", rcov, **options).fit(control={"formulation": formulation})

    problem, y, X = fit.estimate.problem, data["y"].to_numpy(), fit.design.fixed.X.toarray()
    Z, residual, back = textbook.indicators(data["id"]), problem.residual[0].Z, np.linalg.inv(np.linalg.cholesky(W).T)
    R = back @ residual @ (back @ residual @ textbook.priors(problem, fit.estimate.theta)[1]).T
    V = fit.covariance("id").iloc[0, 0] * Z @ Z.T + R
    P, table = textbook.projection(V, X), fit.diagnostics()
    assert table.index.equals(data.index)
    assert_allclose(table["residual"], R @ P @ y, atol=1e-8)
    assert_allclose(table["leverage"], np.diag(np.eye(n) - R @ P), atol=1e-8)
    assert_allclose(table["studentized"], R @ P @ y / np.sqrt(np.diag(R @ P @ R)), atol=1e-7)
    for i in (0, 17, n - 1):
        shifted = sm.GLS(y, np.column_stack([X, np.arange(n) == i]), sigma=V).fit()
        assert table["loo_residual"].iloc[i] == pytest.approx(shifted.params[-1])
        assert table["outlier_t"].iloc[i] == pytest.approx(shifted.tvalues[-1])


def test_a_large_field_with_lost_plots_needs_entries_beyond_the_equations(monkeypatch):
    monkeypatch.setattr(henderson, "SMALL_ORDER", 0)
    monkeypatch.setattr(henderson, "DENSE_SHARE", 1.0)
    model = sp.MixedModel.from_formula(
        "yield ~ 1", sp.datasets.load("wheat"), "~ variety + units", "~ vsm(ar1m(row), ar1m(column))"
    )
    direct = model.fit(control={"formulation": "direct"})
    sparse = model.fit(control={"formulation": "henderson"}, covPar=direct)
    assert_allclose(sparse.diagnostics(), direct.diagnostics(), atol=1e-7)


@pytest.mark.parametrize("reml", [True, False])
def test_without_random_terms_they_are_those_of_least_squares(reml):
    data = trials.trial()
    data.iloc[3, data.columns.get_loc("y")] += 9
    fit, ols = sp.mmes("y ~ env + x", data=data, reml=reml), smf.ols("y ~ env + x", data).fit()
    table, expected = fit.outliers(alpha=1).loc[data.index], ols.outlier_test()
    assert_allclose(table["leverage"], ols.get_influence().hat_matrix_diag)
    assert_allclose(table[["outlier_t", "p_value", "p_adjusted"]], expected, rtol=1e-7)
    assert fit.outliers().index.tolist() == [data.index[3]]


def test_the_outlier_table_follows_rows_through_gaps_and_a_repeated_index():
    data = trials.trial().rename(columns={"x": "fitted"}).set_axis(["same"] * len(trials.trial()))
    y = data["y"].to_numpy().copy()
    y[[2, 5]], y[40], y[60] = np.nan, y[40] + 9, y[60] - 12
    table = sp.mmes("y ~ env + fitted", "id", data=data.assign(y=y)).outliers()
    assert table["y"].tolist() == [y[60], y[40]]
    assert table["fitted_data"].tolist() == data["fitted"].iloc[[60, 40]].tolist()
    assert_allclose(table["y"], table["fitted"] + table["residual"])


@pytest.mark.parametrize("formulation", ["henderson", "direct"])
def test_a_record_with_its_own_fixed_effect_cannot_be_tested(formulation):
    data = trials.trial()
    data.iloc[4, data.columns.get_loc("env")] = "alone"
    table = sp.mmes("y ~ env", "id", data=data, control={"formulation": formulation}).diagnostics()
    assert table["leverage"].iloc[4] == pytest.approx(1)
    assert np.flatnonzero(table.isna().any(axis=1)).tolist() == [4]
    assert table.iloc[4, 3:].isna().all()


@pytest.mark.parametrize("formulation", ["henderson", "direct", "spectral"])
@pytest.mark.parametrize("small", [1e-6, 1e-9])
def test_statistics_survive_a_vanishing_residual_variance(formulation, small):
    data, K = trials.trial().drop_duplicates("id"), trials.context()["K"]
    fit = sp.mmes("y ~ 1", "vsm(ism(id), Gu=K)", data=data, covPar=[1.0, small], control={"formulation": formulation})
    V = K.block(K.labels.get_indexer(data["id"])) + small * np.eye(len(data))
    P = textbook.projection(V, np.ones((len(data), 1)))
    # Henderson's P is a difference of terms of the size 1 / small.
    assert_allclose(fit.diagnostics()["studentized"], P @ data["y"] / np.sqrt(np.diag(P)), rtol=1e-4)


@pytest.mark.parametrize("family", [sm.families.Poisson(), sm.families.Gamma(sm.families.links.Log()), "inverse"])
@pytest.mark.filterwarnings("ignore:The InversePower link")
def test_pql_has_the_leverages_of_its_working_model(family):
    family = sm.families.Gamma() if family == "inverse" else family
    data = trials.trial().assign(y=lambda frame: frame["y"].round())
    table = sp.mmes("y ~ env + x", data=data, family=family, integration="pql").diagnostics()
    glm = smf.glm("y ~ env + x", data, family=family).fit()
    leverage = glm.get_hat_matrix_diag(observed=False)
    assert_allclose(table["leverage"], leverage, rtol=1e-4)
    assert "loo_residual" not in table


@pytest.mark.parametrize("power", [0, -1])
def test_a_quasi_likelihood_has_standardised_pearson_residuals(power):
    link = sm.families.links.Power(power) if power else sm.families.links.Log()
    family = sm.families.Tweedie(link, var_power=1.5)
    table = sp.mmes("y ~ env + x", data=trials.trial(), family=family).diagnostics()
    glm = smf.glm("y ~ env + x", trials.trial(), family=family).fit()
    leverage = glm.get_hat_matrix_diag(observed=False)
    assert_allclose(table["studentized"], glm.resid_pearson / np.sqrt(glm.scale * (1 - leverage)), atol=1e-4)


def test_ep_has_the_leverages_of_the_observed_information():
    family = sm.families.Gamma(sm.families.links.Log())
    table = sp.mmes("y ~ env + x", data=trials.trial(), family=family, reml=False).diagnostics()
    glm = smf.glm("y ~ env + x", trials.trial(), family=family).fit()
    assert_allclose(table["leverage"], glm.get_hat_matrix_diag(observed=True), rtol=1e-3)


def test_refusals(monkeypatch):
    n = len(trials.trial())
    with pytest.raises(ValueError, match="alpha must lie"):
        trials.model("id").fit().outliers(alpha=5)
    iterative = trials.model("id").fit(control={"solve": {"method": "pcg"}}, covPar=[1.0, 1.0])
    exact = iterative.model.fit(covPar=iterative)
    pd.testing.assert_frame_equal(iterative.diagnostics(), exact.diagnostics(), atol=1e-5)
    monkeypatch.setattr(diagnostics, "MOST_RECORDS_ITERATIVE", 50)
    monkeypatch.setattr(diagnostics, "MOST_RECORDS_UNDER_W", 50)
    with pytest.raises(ValueError, match=r"covPar=fit"):
        trials.model("id").fit(control={"solve": {"method": "pcg"}}, covPar=[1.0, 1.0]).diagnostics()
    with pytest.raises(ValueError, match="W is not diagonal"):
        trials.model("id", W=linked(n)).fit().diagnostics()
