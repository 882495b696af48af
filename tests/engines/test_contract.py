"""Every engine, on every structure, against the dense textbook formulas."""

from dataclasses import replace
from functools import cache
from importlib.util import find_spec

import forms
import numpy as np
import pytest
import textbook
import trials
from numpy.testing import assert_allclose

import sommerpy as sp
from sommerpy.engines.direct import Direct
from sommerpy.engines.henderson import Henderson
from sommerpy.engines.lifted import Lifted
from sommerpy.engines.planner import plan
from sommerpy.engines.schur import Schur
from sommerpy.optimize.likelihood import Likelihood

ROUTES = [*forms.GENERAL_ROUTES, "dense cholmod", "sparse cholmod"]

INDEFINITE = ("vsm(usm(env), ism(id), Gu=pairwise) + vsm(ar1m(row), ism(dam), Gu=pairwise)", None)


@cache
def witness(random, rcov, fixed="y ~ env + x", weights="w"):
    problem = trials.model(random, rcov, fixed, weights=weights).design.problem()
    theta = problem.start * np.random.default_rng(0).uniform(0.8, 1.2, len(problem.start))
    V = textbook.marginal_covariance(problem, theta)
    derivatives = textbook.covariance_derivatives(problem, theta)
    return problem, theta, V, derivatives


@pytest.fixture(params=ROUTES)
def control(request, monkeypatch):
    if "cholmod" in request.param and not find_spec("sksparse"):
        pytest.skip("needs the cholmod extra")
    forms.apply(monkeypatch, request.param)
    return sp.mmes_control(**forms.settings(request.param))


def test_only_the_sparse_routes_have_a_sparse_factor(control, request):
    fit = trials.model("vsm(ism(id), Gu=G)").fit(control=control)
    route = request.node.callspec.params["control"]
    assert ("factor" in fit.engineDiagnostics) == ("sparse" in route)


def assert_matches_textbook(point, V, derivatives, reml, added=0.0):
    problem = point.problem
    evaluation = point.evaluation
    y = problem.y
    X = problem.X.toarray()
    P = textbook.projection(V, X)
    phi = np.linalg.inv(X.T @ np.linalg.solve(V, X))
    weight = P if reml else np.linalg.inv(V)
    r = P @ y
    assert point.llf == pytest.approx(textbook.log_likelihood(y, X, V, reml) + problem.log_det_weights / 2, abs=1e-8)
    assert_allclose(point.beta, phi @ X.T @ np.linalg.solve(V, y), atol=1e-8)
    assert_allclose(evaluation.fixed_covariance(np.eye(len(phi))), phi, atol=1e-9)
    assert_allclose(evaluation.fixed_variances(), phi.diagonal(), atol=1e-9)
    assert_allclose(evaluation.solve(np.zeros_like(X), np.eye(len(phi)))[0], np.linalg.solve(V, X) @ phi, atol=1e-9)

    residual = zip(problem.residual, textbook.priors(problem, point.theta)[len(problem.random) :])
    R = added + sum(term.Z @ (term.Z @ G).T for term, G in residual)
    assert_allclose(evaluation.diagonals(), [np.diag(P), 1 - np.diag(R @ P), np.diag(R @ P @ R)], atol=1e-8)

    # The witness differences V, and so does Matérn's derivative in ν.
    assert_allclose(point.score, [(r @ D @ r - np.vdot(weight, D)) / 2 for D in derivatives], rtol=1e-5, atol=1e-5)
    free = [not parameter.fixed for parameter in problem.parameters]
    W = np.array([D @ r for D in derivatives])[free]
    assert_allclose(point.information[np.ix_(free, free)], W @ P @ W.T / 2, rtol=1e-5, atol=1e-5)

    for position, (term, G) in enumerate(zip(problem.random, textbook.priors(problem, point.theta))):
        ZG = term.Z @ G
        assert_allclose(point.effects[position], ZG.T @ r, atol=1e-8)
        assert_allclose(evaluation.pev(position), np.diag(G - ZG.T @ P @ ZG), atol=1e-8)


@pytest.mark.parametrize("reml", [True, False], ids=["reml", "ml"])
@pytest.mark.parametrize(("random", "rcov"), [*trials.MODELS, INDEFINITE])
def test_engine_matches_the_textbook(control, reml, random, rcov):
    problem, theta, V, derivatives = witness(random, rcov)
    assert_matches_textbook(Likelihood(plan(problem, reml, control).engine).at(theta), V, derivatives, reml)


ON_A_GRID = [
    ("vsm(ism(id), Gu=G)", None),
    ("vsm(usm(env), ism(id), Gu=thin)", "vsm(dsm(env), ism(units))"),
    ("vsm(usm(env), ism(id), Gu=ped) + vsm(dsm(env), ism(id))", "vsm(csm(env:rep), ism(id))"),
    ("vsm(fam(env, k=2), ism(id), Gu=G) + vsm(ism(id), Gu=G) + id", None),
    ("vsm(ar1m(col), ism(id), Gu=K) + row + vsm(ar1m(row), ism(dam), Gu=G)", "dsumm(units, by=env)"),
    ("vsm(usm(env), ism(id), Gu=pairwise) + row", None),
    ("vsm(bandm(col, 2), ism(id), Gu=K) + spl(x, knots=5) + cbind(x)", "vsm(varm(north), ism(units))"),
]
IN_BLOCKS = [
    ("vsm(fam(env, k=2), ism(id)) + vsm(dsm(env), ism(col))", "dsumm(vsm(ar1m(col), ar1m(row)), by=env)"),
    ("vsm(fam(env, k=2), ism(id), Gu=ped) + vsm(fam(env), ism(id)) + vsm(usm(rep), ism(env:dam))", None),
    ("vsm(csm(env, variance='heterogeneous'), ism(id), Gu=G)", None),
    ("vsm(fam(env), ism(id), Gu=pairwise)", None),
    ("vsm(dsm(env), ism(id), Gu=K)", None),
    ("vsm(fam(env, k=2), ism(id), Gu=G) + env:col + row", "vsm(dsm(env), ism(units))"),
    ("vsm(rrm(env, k=2), ism(id), Gu=ped) + vsm(dsm(env), ism(id), Gu=ped)", None),
    ("vsm(csm(env), ism(id), Gu=thin) + vsm(ar1m(row))", "dsumm(vsm(ar1m(col), ar1m(row)), by=env)"),
    ("vsm(usm(col), fam(env), ism(id), Gu=K) + vsm(fam(env), ism(dam))", "vsm(dsm(env), ar1m(col), ar1m(row))"),
    ("vsm(atm(env, levs=['b', 'd']), ism(id), Gu=K) + vsm(ism(id), Gu=K)", None),
    ("vsm(fam(env), ism(id), Gu=G) + spl(x, knots=5) + cbind(x)", "vsm(varm(w), ism(units))"),
    ("vsm(dsm(env), ism(id), Gu=K)", "dsumm(vsm(bandm(row), ism(col)), env, 'b') + dsumm(vsm(varm(w)), env, 'c')"),
]
SPECIAL = [
    *(({"formulation": "spectral"}, *model) for model in ON_A_GRID),
    *(({"solve": {"blockSchur": "force"}}, *model) for model in IN_BLOCKS),
]


@pytest.mark.parametrize("reml", [True, False], ids=["reml", "ml"])
@pytest.mark.parametrize("fixed", ["y ~ env + x", "y ~ env", "y ~ 0"])
@pytest.mark.parametrize("form", ["small", "large", "large sparse"])
@pytest.mark.parametrize(("settings", "random", "rcov"), SPECIAL)
def test_special_routes_match_the_textbook(settings, random, rcov, fixed, reml, form, monkeypatch):
    forms.apply(monkeypatch, form)
    problem, theta, V, derivatives = witness(random, rcov, fixed, None)
    engine = plan(problem, reml, sp.mmes_control(**settings)).engine
    assert_matches_textbook(Likelihood(engine).at(theta), V, derivatives, reml)


@pytest.mark.parametrize("reml", [True, False], ids=["reml", "ml"])
@pytest.mark.parametrize("form", ["small", "large"])
@pytest.mark.parametrize("settings", [forms.settings(route) for route in ("direct", "dense", "schur")])
def test_levels_without_records_stay_out_of_the_equations(settings, form, reml, monkeypatch):
    forms.apply(monkeypatch, form)
    problem, theta, V, derivatives = witness("vsm(fam(env, k=2), ism(dam), Gu=G) + vsm(ism(dam), Gu=G)", None)
    point = Likelihood(plan(problem, reml, sp.mmes_control(**settings)).engine).at(theta)
    assert [term.shape[1] for term in point.evaluation.inner.problem.random] == [6, 6]
    assert_matches_textbook(point, V, derivatives, reml)


def test_block_schur_follows_a_correlation_below_zero():
    problem = trials.model("vsm(csm(env), ism(id), Gu=K)").design.problem()
    theta = np.array([1.2, -0.15, 0.9])
    point = Likelihood(plan(problem, True, sp.mmes_control(solve={"blockSchur": "force"})).engine).at(theta)
    V = textbook.marginal_covariance(problem, theta)
    derivatives = textbook.covariance_derivatives(problem, theta)
    assert_matches_textbook(point, V, derivatives, reml=True)


@pytest.mark.parametrize("reml", [True, False], ids=["reml", "ml"])
@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("rcov", [None, "vsm(dsm(env), ism(units))", "dsumm(units, by=env)"])
def test_replicates_collapse_exactly(control, reml, rcov, weights):
    problem, theta, V, derivatives = witness("vsm(usm(env), ism(id), Gu=G)", rcov, "y ~ env", weights)
    chosen = plan(problem, reml, control)
    assert chosen.counters["records"] == len(trials.trial().groupby(["env", "id"]))
    assert_matches_textbook(Likelihood(chosen.engine).at(theta), V, derivatives, reml)


@pytest.mark.parametrize("reml", [True, False], ids=["reml", "ml"])
@pytest.mark.parametrize("fixed", ["y ~ 0", "y ~ I(x + 30) + I(w + 30)"])
def test_no_fixed_effects_and_shifted_covariates(control, reml, fixed):
    problem, theta, V, derivatives = witness("id", None, fixed)
    assert_matches_textbook(Likelihood(plan(problem, reml, control).engine).at(theta), V, derivatives, reml)


@pytest.mark.parametrize(
    "sigma",
    [np.zeros((2, 2)), np.diag([0.0, 1.0]), np.diag([1.0, 0.0]), np.ones((2, 2)), np.ones((2, 2)) + 1e-11 * np.eye(2)],
    ids=["zero", "first level zero", "last level zero", "correlation one", "nearly one"],
)
def test_the_score_keeps_its_digits_on_the_boundary(control, sigma):
    problem, *_ = witness("vsm(usm(cbind(1, x)), ism(id), Gu=ped)", None)
    theta = np.array([1.0, sigma[0, 0], sigma[1, 0], sigma[1, 1], 0.9])
    V = textbook.marginal_covariance(problem, theta)
    derivatives = textbook.covariance_derivatives(problem, theta)
    P = textbook.projection(V, problem.X.toarray())
    point = Likelihood(plan(problem, True, control).engine).at(theta)
    assert_allclose(point.traces[1:], [np.vdot(P, D) for D in derivatives[1:]], rtol=1e-6)


UNDER_WORKING_WEIGHTS = [
    ("vsm(csm(env), ism(id), Gu=ped) + row", None),
    ("vsm(fam(env), ism(id), Gu=G)", "vsm(dsm(env), ism(units))"),
    ("vsm(fam(env), ism(dam), Gu=G)", "dsumm(vsm(usm(rep), ism(id)), by=env)"),
    ("vsm(dsm(env), ism(id), Gu=K)", "dsumm(vsm(ar1m(col), ar1m(row)), by=env, levels=['a', 'b'])"),
    ("vsm(dsm(env), ism(id), Gu=K)", "vsm(dsm(env), ar1m(col), ar1m(row))"),
]


@pytest.mark.parametrize("reml", [True, False], ids=["reml", "ml"])
@pytest.mark.parametrize("form", ["small", "large", "large sparse"])
@pytest.mark.parametrize("kind", [Henderson, Direct, Schur, Lifted])
@pytest.mark.parametrize(("random", "rcov"), UNDER_WORKING_WEIGHTS)
def test_an_engine_takes_new_working_weights(random, rcov, kind, form, reml, monkeypatch):
    forms.apply(monkeypatch, form)
    problem, theta, V, derivatives = witness(random, rcov)
    n = len(problem.y)
    engine = kind(replace(problem, working_weights=np.ones(n)), reml, sp.mmes_control())
    residual = zip(problem.residual, textbook.priors(problem, theta)[len(problem.random) :])
    R = sum(term.Z @ (term.Z @ G).T for term, G in residual)
    for seed in (0, 1):
        weights = np.random.default_rng(seed).uniform(0.01, 0.9, n)
        likelihood = Likelihood(engine)
        likelihood.problem = replace(problem, working_weights=weights)
        point = likelihood.at(theta)
        added = np.diag(R.diagonal() * (1 / weights - 1))
        weight = textbook.projection(V + added, problem.X.toarray()) if reml else np.linalg.inv(V + added)
        assert_allclose(point.evaluation.record_traces(), weight.diagonal(), atol=1e-9)
        assert_matches_textbook(point, V + added, derivatives, reml, added)
