"""Maxima on each kind of boundary, with the degenerate level first. The data are built to have known answers."""

import numpy as np
import pandas as pd
import pytest
import textbook
import trials
from balanced_layouts import fit_shape

import sommerpy as sp

ENGINES = ["henderson", "direct"]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("shape", ["dsm(env)", "usm(env)", "csm(env, variance='heterogeneous')"])
def test_the_first_variance_vanishes(shape, engine):
    data = np.diag([0.2, 2.5, 1.5])
    fit, table = fit_shape(shape, data, engine)
    np.testing.assert_allclose(fit.covariance(0), np.diag([0, 2, 1]), atol=2e-3)
    assert table.loc["variance[a]", "status"] == "boundary" and np.isnan(table.loc["variance[a]", "std_error"])
    assert table.loc["variance[b]", "std_error"] == pytest.approx(2.5 * (2 / 11) ** 0.5, rel=1e-2)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("shape", ["usm(env)", "csm(env)", "corgm(env)"])
def test_a_correlation_of_one(shape, sign, engine):
    fit, table = fit_shape(shape, [[2, 1.8 * sign], [1.8 * sign, 2]], engine)
    np.testing.assert_allclose(fit.covariance(0), 1.65 * np.array([[1, sign], [sign, 1]]), atol=2e-3)
    assert table.filter(regex="covariance|rho|correlation", axis=0)["status"].tolist() == ["boundary"]


@pytest.mark.parametrize("engine", ENGINES)
def test_a_heywood_case(engine):
    loadings = np.array([2.0, 1.0, 0.8, 1.2])
    _, table = fit_shape("fam(env)", np.outer(loadings, loadings) + np.diag([0.1, 1.5, 1.2, 1.0]), engine)
    assert table.loc["specific_variance[a]", ["estimate", "status"]].tolist() == [0, "boundary"]
    assert (table["status"] == "boundary").sum() == 1


@pytest.mark.parametrize("engine", ENGINES)
def test_a_collapsed_column_of_loadings(engine):
    loadings = np.array([0.0, 1.0, 0.8, 1.2])
    fit, table = fit_shape("rrm(env, k=2)", np.outer(loadings, loadings) + 0.3 * np.eye(4), engine)
    expected = np.outer(loadings, loadings) * (1 - 0.2 / (loadings @ loadings))
    np.testing.assert_allclose(fit.covariance(0), expected, atol=2e-3)
    assert set(table.filter(like="F2", axis=0)["status"]) == {"boundary"}


def test_a_zero_variance_does_not_hide_a_better_correlation():
    # At the start, a correlation of 0.9, the variance heads for zero. It is positive only for a negative correlation.
    fit, _ = fit_shape("csm(env, rho=0.9)", [[0.35, -0.3], [-0.3, 0.35]])
    np.testing.assert_allclose(fit.covariance(0), 0.075 * np.array([[1, -1], [-1, 1]]), atol=1e-3)


@pytest.mark.parametrize("shape", ["csm(env)", "corgm(env)"])
def test_the_correlation_of_a_vanished_term_is_not_reported(shape):
    _, table = fit_shape(shape, 0.2 * np.eye(3))
    assert table["status"].iloc[0] == "boundary" and set(table["status"].iloc[1:-1]) == {"unestimable"}
    assert table["estimate"].iloc[1:-1].isna().all()


@pytest.mark.parametrize("engine", ENGINES)
def test_the_residual_variance_vanishes(engine):
    rng = np.random.default_rng(2)
    root = rng.normal(size=(20, 40))
    G = root @ root.T / 40
    y = G @ rng.normal(size=20)  # smoother than G itself implies
    data = pd.DataFrame({"y": y, "id": range(20)})
    known = sp.covariance(G, labels=range(20))
    fit = sp.mmes("y ~ 1", "vsm(ism(id), Gu=G)", data=data, context={"G": known}, control={"formulation": engine})
    X = np.ones((20, 1))
    variance = y @ textbook.projection(G, X) @ y / 19
    assert fit.converged and fit.varcomp["status"].tolist() == ["free", "boundary"]
    assert fit.llf == pytest.approx(textbook.log_likelihood(y, X, variance * G), abs=2e-6)


@pytest.mark.parametrize("engine", ENGINES)
def test_six_records_reach_their_singular_maximum(engine):
    data = pd.DataFrame({"env": list("AAABBB"), "id": list("XYZXYZ"), "y": [10, 11, 12, 20, 19, 21]})
    A = sp.covariance(np.array([[1, 0.5, 0.25], [0.5, 1, 0.25], [0.25, 0.25, 1]]), labels=list("XYZ"))
    fit = sp.mmes(
        "y ~ env", "vsm(usm(env), ism(id), Gu=A)", data=data, context={"A": A}, control={"formulation": engine}
    )
    assert fit.converged and fit.llf == pytest.approx(-6.324375, abs=1e-6)
    np.testing.assert_allclose(fit.varcomp["estimate"], [0.7, 0.7, 0.7, 0.46312], atol=5e-4)
    assert "boundary" in set(fit.varcomp["status"])


@pytest.mark.filterwarnings("ignore::sommerpy.ConvergenceWarning")
@pytest.mark.parametrize("update", [{}, {"blendWeight": 1}, {"blendWeight": 3, "recovery": "pxem"}])
def test_ties_and_fixed_values_hold_at_every_iterate(update):
    ties = pd.DataFrame({"parameter": [1, 2], "group": "g", "scale": [1.0, 4.0]})
    model = trials.model("dam + id", "vsm(ar1m(row, rho=0.25, fixed=True), ism(env:col))", vcc=ties)
    fit = model.fit(control={"update": update, "convergence": {"maxIters": 6}})
    path = np.array([row["theta"] for row in fit.estimate.history])
    assert (path[:, 1] == 4 * path[:, 0]).all() and (path[:, 3] == 0.25).all() and np.ptp(path[:, 0]) > 0
    assert fit.varcomp["status"].tolist() == ["tied", "tied", "free", "fixed"]


@pytest.mark.parametrize("shape", ["dsm(env)", "usm(env)", "fam(env)"])
def test_the_units_of_each_trait_do_not_matter(shape):
    data = trials.trial().query("env < 'e'")
    units = {"a": 1e-4, "b": 1.0, "c": 1e4, "d": 10.0}
    scaled = data.assign(y=data["y"] * data["env"].map(units))
    random = f"vsm({shape}, ism(id))"
    rcov = "vsm(dsm(env), ism(units))"
    plain = sp.mmes("y ~ env", random, rcov, data)
    other = sp.mmes("y ~ env", random, rcov, scaled)
    factors = np.array(list(units.values()))
    shift = np.log(data["env"].map(units)).sum() - np.log(factors).sum()
    assert other.llf + shift == pytest.approx(plain.llf, abs=1e-5)
    np.testing.assert_allclose(other.covariance(0) / np.outer(factors, factors), plain.covariance(0), atol=5e-3)
