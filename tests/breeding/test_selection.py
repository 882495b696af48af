"""Selection tools against the dense posterior of the effects."""

import numpy as np
import pytest
import textbook
import trials
from numpy.testing import assert_allclose

import sommerpy as sp


def dense(fit):
    problem, theta = fit.estimate.problem, fit.estimate.theta
    P = textbook.projection(textbook.marginal_covariance(problem, theta), problem.X.toarray())
    return P, problem.random[0].Z.toarray(), textbook.priors(problem, theta)[0]


@pytest.mark.parametrize("engine", ["direct", "henderson"])
def test_the_index_and_its_reliability(engine):
    model = trials.model("vsm(usm(env), ism(id), Gu=ped) + col", weights="w")
    fit = model.fit(covPar=[np.diag([1.0, 2, 3, 1, 2]) + 0.8, 0.3, 1.0], control={"formulation": engine})
    P, Z, G = dense(fit)
    L = np.kron([0, 2.0, 0, -1.5, 0.5], np.eye(14))
    prior, explained = np.diag(L @ G @ L.T), np.diag(L @ G @ Z.T @ P @ Z @ G @ L.T)

    ranked = sp.selection_index(fit, {"d": -1.5, "b": 2, "e": 0.5})
    assert ranked["index"].is_monotonic_decreasing
    # Untested sibs may tie, and then share a rank.
    assert ranked["rank"].tolist() == [1 + (ranked["index"] > value).sum() for value in ranked["index"]]
    table = ranked.loc[fit.blups[0].index]
    assert_allclose(table["index"], L @ G @ Z.T @ P @ fit.estimate.problem.y, atol=1e-10)
    assert_allclose(table["reliability"], explained / prior, atol=1e-10)
    assert_allclose(table["std_error"] ** 2, prior - explained, atol=1e-10)
    assert sp.selection_index(fit, {"d": -1.5, "b": 2, "e": 0.5}, reliability=False).equals(ranked[["index", "rank"]])


@pytest.mark.parametrize(
    ("weights", "message"),
    [({"z": 1}, "'z'"), ([1, 2, 3, 4, 5], "by name"), ({"a": 0}, "not all zero"), ({"a": "much"}, "finite")],
)
def test_bad_weights_are_refused(weights, message):
    with pytest.raises(ValueError, match=message):
        sp.selection_index(trials.model("vsm(usm(env), ism(id))").fit(covPar=[np.eye(5) + 1, 1.0]), weights)


def factor_fit(loadings):
    return trials.model("vsm(rrm(env, k=2), ism(id), Gu=K)").fit(covPar=[loadings @ loadings.T, 1.0])


def test_performance_and_stability_come_from_the_principal_axes():
    loadings = np.array([[1.0, 0], [0.8, 0.5], [1.2, -0.4], [0.6, 0.7], [0.9, -0.2]])
    fit = factor_fit(loadings)
    # With no specific variance, the BLUPs split into their projection on the first axis and the rest.
    U, axis = fit.blups[0], np.linalg.eigh(loadings @ loadings.T)[1][:, -1]
    along = np.outer(U @ axis, axis)
    ranked = sp.factor_selection(fit)
    assert_allclose(ranked.loc[U.index, "performance"], along.mean(axis=1), atol=1e-8)
    assert_allclose(ranked.loc[U.index, "rmsd"], np.sqrt(((U - along) ** 2).mean(axis=1)), atol=1e-8)
    assert ranked["performance"].is_monotonic_decreasing
    assert ranked["stability_rank"].idxmin() == ranked["rmsd"].idxmin()


def test_performance_is_the_blup_of_the_factor():
    model = trials.model("vsm(fam(env), ism(id), Gu=K)")
    fit = model.fit(covPar=model.vcParams.assign(value=lambda table: table["start"]))
    (P, Z, _), loadings = dense(fit), fit.loadings().loadings.to_numpy()
    factor = np.kron(loadings.T, trials.context()["K"].matrix) @ Z.T @ P @ fit.estimate.problem.y
    table = sp.factor_selection(fit).loc[trials.LINES]
    assert_allclose(table["performance"], loadings.mean() * factor, atol=1e-8)
    assert (table["rmsd"] == 0).all()


def test_crossover_in_the_first_factor_is_flagged():
    with pytest.warns(sp.ModelWarning, match="negative.*'c'"):
        sp.factor_selection(factor_fit(np.array([[1.0, 0], [0.8, 0.5], [-1.2, 0.1], [0.6, 0.2], [0.9, -0.2]])))
