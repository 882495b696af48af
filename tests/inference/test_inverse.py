"""`output.inverse`, and pickling, under every solver."""

import pickle

import numpy as np
import pandas as pd
import pytest
import trials
from scipy import linalg

import sommerpy as sp

ROUTES = {
    "direct": {"formulation": "direct"},
    "ldlt": {"solve": {"method": "ldlt"}},
    "cholmod": {"solve": {"method": "cholmod"}},
    "schur": {"solve": {"blockSchur": "force"}},
    "spectral": {"formulation": "spectral"},
    "pcg": {"solve": {"method": "pcg", "tol": 1e-11}},
    "sketch": {"formulation": "sketch", "solve": {"tol": 1e-11}},
}


def fitted(route, inverse, **options):
    if route == "cholmod":
        pytest.importorskip("sksparse")
    data = trials.trial().drop_duplicates(["env", "id"])
    random = "vsm(ism(id), Gu=K)" if route == "sketch" else "vsm(dsm(env), ism(id), Gu=K)"
    model = sp.MixedModel.from_formula("y ~ env + x", data, random, context=trials.context())
    return data, model.fit(control=ROUTES[route] | {"output": {"inverse": inverse}}, **options)


@pytest.mark.parametrize("route", [route for route in ROUTES if route != "sketch"])
def test_the_full_inverse_is_that_of_hendersons_matrix(route):
    sigma = np.diag([1.0, 0.5, 2.0, 0.7, 1.5])
    data, fit = fitted(route, 2, covPar=[sigma, 0.8])
    assert "Ci" in vars(fit)
    X = np.c_[np.ones(len(data)), pd.get_dummies(data["env"], drop_first=True, dtype=float), data["x"]]
    cells = [(env, line) for env in "abcde" for line in trials.LINES]
    W = np.c_[X, np.eye(70)[[cells.index(cell) for cell in zip(data["env"], data["id"])]]]
    G = np.kron(sigma, trials.context()["K"].to_frame())
    C = W.T @ W / 0.8 + linalg.block_diag(np.zeros((6, 6)), np.linalg.inv(G))
    np.testing.assert_allclose(fit.Ci, np.linalg.inv(C), atol=1e-7)
    label = (fit.varcomp["term"][0], "c", "g03")
    assert fit.Ci.loc[label, label] == fit.Ci.iloc[(at := 6 + cells.index(label[1:])), at]
    np.testing.assert_allclose(fit.Ci.loc["fixed", "fixed"], fit.cov_params(), atol=1e-7)


def test_the_sketch_gives_the_same_inverse():
    fit = fitted("sketch", 2, covPar=[1.0, 0.8])[1]
    np.testing.assert_allclose(fit.Ci, fit.model.fit(covPar=fit).Ci, atol=1e-7)


def test_a_singular_term_and_a_model_without_random_terms():
    fit = trials.model("vsm(ism(id), Gu=thin) + col").fit(covPar=[1.0, 0.0, 1.0], control={"output": {"inverse": 2}})
    np.testing.assert_allclose(np.diag(fit.Ci), np.r_[fit.bse**2, fit.pev[0]["effect"], np.zeros(4)], atol=1e-10)
    plain = trials.model().fit()
    np.testing.assert_allclose(plain.Ci, plain.cov_params(), atol=1e-12)


def test_the_selected_inverse_is_ready_after_the_fit():
    copy = pickle.loads(pickle.dumps(fitted("ldlt", 1)[1]))
    assert (copy.bse > 0).all() and copy.pev[0].shape == (14, 5)
    assert copy.estimate._point is None and "Ci" not in vars(copy)


@pytest.mark.parametrize(
    "control, message", [({"execution": {"denseMemoryMB": 50}}, "of memory"), (ROUTES["pcg"], "iterative route")]
)
def test_a_large_inverse_is_refused_before_the_fit(monkeypatch, control, message):
    monkeypatch.setattr("sommerpy.request.estimate", None)
    data = pd.DataFrame({"id": np.arange(6000) // 2, "y": np.random.default_rng(0).normal(size=6000)})
    with pytest.raises(ValueError, match=f"of order 3,001.*{message}"):
        sp.mmes("y ~ 1", "~ id", data=data, control=control | {"output": {"inverse": 2}})


def assert_survives_pickling(fit):
    for _ in range(2):  # with its caches empty, and then full
        copy = pickle.loads(pickle.dumps(fit))
        assert copy.llf == fit.llf and str(copy.summary()) == str(fit.summary())
        np.testing.assert_allclose(copy.pev[0], fit.pev[0], rtol=1e-7)
        np.testing.assert_allclose(copy.cov_params(), fit.cov_params(), rtol=1e-7)
        pd.testing.assert_series_equal(copy.fittedvalues, fit.fittedvalues, check_exact=True)


@pytest.mark.parametrize("route", ROUTES)
def test_results_pickle(route):
    assert_survives_pickling(fitted(route, 0)[1])


@pytest.mark.parametrize("method", ["ldlt", "cholmod"])
def test_results_of_a_sparse_factor_pickle(method):
    if method == "cholmod":
        pytest.importorskip("sksparse")
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"a": np.arange(1400) // 2, "b": rng.integers(0, 20, 1400)})
    data["y"] = rng.normal(size=700)[data["a"]] + rng.normal(size=1400)
    assert_survives_pickling(sp.mmes("y ~ 1", "~ a + b", data=data, control={"solve": {"method": method}}))
