"""Errors on the boundary and at limits: honest ones or none, and the same however they are asked for."""

import numpy as np
import pandas as pd
import pytest
from balanced_layouts import balanced, fit_shape
from numpy.testing import assert_allclose

import sommerpy as sp

HEYWOOD = np.outer([2.0, 1.0, 0.8, 1.2], [2.0, 1.0, 0.8, 1.2]) + np.diag([0.1, 1.5, 1.2, 1.0])
# The second level has a little less variance than its covariance needs.
SINGULAR = [[2.5, 0.05], [0.05, 0.48]]


def has_no_errors(table):
    return set(table["status"]) == {"boundary"} and table["std_error"].isna().all()


@pytest.mark.parametrize(
    "shape", ["usm(env)", "corgm(env, variance='heterogeneous')", "csm(env, variance='heterogeneous')"]
)
def test_a_small_variance_in_a_singular_matrix_has_the_error_of_its_mean_square(shape):
    fit, table = fit_shape(shape, SINGULAR)
    estimate, error = table.loc["variance[b]", ["estimate", "std_error"]]
    assert estimate < 0.002
    assert error == pytest.approx(0.5 * np.sqrt(2 / 11), rel=0.05)
    assert fit.covariance_se(0).loc["b", "b"] == pytest.approx(error)
    assert fit.vpredict(f"V{table.index.get_loc('variance[b]') + 1}")["std_error"].item() == pytest.approx(error)
    assert fit.heritability(0).loc["b", "std_error"] == pytest.approx(error, rel=0.01)  # of v / (v + 1), near zero
    assert np.isnan(fit.correlation_se(0).loc["a", "b"])


def test_what_the_boundary_holds_has_no_error_anywhere():
    fit, table = fit_shape("usm(env)", [[2, 1.8], [1.8, 2]])
    assert_allclose(fit.covariance_se(0).to_numpy()[np.triu_indices(2)], table["std_error"][:3])
    assert np.isnan(table.loc["covariance[b,a]", "std_error"])
    assert np.isnan(fit.vpredict("V2 / sqrt(V1 * V3)")["std_error"].item())


def test_a_vanished_specific_variance_still_makes_its_level_uncertain():
    # With three levels one factor is as free as an unstructured matrix, and here the maximum is barely on its edge.
    between = np.outer([1.0, 0.8, 0.9], [1.0, 0.8, 0.9]) + np.diag([0.49, 1.5, 1.2])
    fit, table = fit_shape("fam(env)", between)
    assert table.loc["specific_variance[a]", "status"] == "boundary"
    variances = between.diagonal()
    assert_allclose(fit.covariance_se(0), np.sqrt((between**2 + np.outer(variances, variances)) / 11), rtol=0.02)


def test_a_root_that_has_lost_a_column_has_no_errors():
    loadings = np.array([0.3, 1.0, 0.8, 1.2])
    reduced, table = fit_shape("rrm(env, k=2)", np.outer(loadings, loadings) + 0.3 * np.eye(4))
    assert has_no_errors(table[:-1])
    assert reduced.covariance_se(0).isna().all(axis=None)
    assert reduced.heritability(0)["std_error"].isna().all()
    random = "vsm(usm(env), ism(id), sigma2=2, fixedSigma2=True)"
    cholesky = sp.mmes("y ~ env", random, data=balanced(np.array(SINGULAR)))
    assert has_no_errors(cholesky.varcomp[1:3])


def test_constrained_coordinates_that_run_to_infinity():
    _, table = fit_shape("corgm(env, fixed=[True, False, False])", [[2, 0.5, 0.5], [0.5, 2, 1.9], [0.5, 1.9, 2]])
    assert has_no_errors(table.loc[["correlation[c,b]"]])
    assert table.loc["variance", "std_error"] > 0.5
    ties = pd.DataFrame({"parameter": [3, 4], "group": 1})
    fit = sp.mmes("y ~ env", "vsm(fam(env, loadings=[2, 1, 1, 1]), ism(id))", data=balanced(HEYWOOD), vcc=ties)
    assert has_no_errors(fit.varcomp[:-1])


@pytest.mark.parametrize(
    "field",
    ["ar1m(east, rho=0.9), ar1m(north, rho=0.9)", "metricm(east, north, range=9)", "maternm(east, north, range=9)"],
)
def test_a_field_that_becomes_a_trend(field, tmp_path):
    data = pd.MultiIndex.from_product([range(8), range(7)], names=["east", "north"]).to_frame(index=False)
    data["y"] = data["east"] + data["north"] + 0.5 * np.random.default_rng(0).normal(size=56)
    fit = sp.mmes("y ~ 1", f"vsm({field})", data=data)
    assert has_no_errors(fit.varcomp[:2])
    fit.save(tmp_path / "trend.fit")
    assert np.isnan(sp.load(tmp_path / "trend.fit").vpredict("V1")["std_error"].item())


def test_a_range_that_shrinks_below_the_spacing():
    data = pd.DataFrame({"east": range(30), "y": np.resize([1.0, -1.0, 0.5, -0.7], 30)})
    table = sp.mmes("y ~ 1", rcov="vsm(metricm(east))", data=data).varcomp
    assert has_no_errors(table[1:])
    assert table["estimate"].iloc[1] < 0.2
    # The limit is independent records.
    assert table["std_error"].iloc[0] == pytest.approx(data["y"].var() * np.sqrt(2 / 29), rel=1e-2)


def test_a_saved_fit_keeps_its_errors(tmp_path):
    fit, _ = fit_shape("usm(env)", SINGULAR)
    fit.save(tmp_path / "singular.fit")
    again = sp.load(tmp_path / "singular.fit")
    assert_allclose(again.covariance_se(0), fit.covariance_se(0), rtol=1e-6)
    assert_allclose(again.correlation_se(0), fit.correlation_se(0))
    assert_allclose(again.df_denom, fit.df_denom, rtol=1e-3)


@pytest.mark.parametrize(("origin", "has_error"), [(2015, True), (12_000, False), (20_000, False), (100_000, False)])
def test_a_distant_origin_gives_the_same_error_or_none(origin, has_error):
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"id": np.arange(20).repeat(6), "t": np.tile(np.arange(6), 20)})
    intercepts, slopes = rng.normal(size=(2, 20))[:, data["id"]]
    data["y"] = intercepts + slopes * (data["t"] - 2.5) / 2 + rng.normal(size=120)
    near, far = (
        sp.mmes("y ~ t", "vsm(usm(cbind(1, x)), ism(id))", data=data.assign(x=data["t"] + shift)).heritability(0)
        for shift in (0, origin)
    )
    assert_allclose(far["estimate"], near["estimate"], rtol=1e-4)
    assert_allclose(far["std_error"], near["std_error"] if has_error else np.nan, rtol=1e-3)
