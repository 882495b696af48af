"""The routes that factorise nothing, against the textbook formulas and the exact fits."""

import pickle
from functools import cache

import numpy as np
import pandas as pd
import pytest
import textbook
import trials
from numpy.testing import assert_allclose

import sommerpy as sp
from sommerpy.base.messages import ConvergenceWarning
from sommerpy.engines import iterative
from sommerpy.engines.planner import plan
from sommerpy.optimize.likelihood import Likelihood

PCG = {"solve": {"method": "pcg"}}
SKETCH = {"formulation": "sketch"}
PLAIN = [
    ("id + env:col", None),
    ("vsm(ism(id), Gu=G)", None),
    ("vsm(ism(overlay(id, dam)), Gu=ped) + vsm(ism(M))", None),
]
CASES = [(PCG, *model) for model in trials.MODELS[:24] + trials.MODELS[24::5]] + [(SKETCH, *model) for model in PLAIN]


@pytest.mark.parametrize(("route", "random", "rcov"), CASES)
def test_solves_are_exact_and_traces_are_within_their_errors(route, random, rcov):
    problem = trials.model(random, rcov, weights="w").design.problem()
    theta = problem.start * np.random.default_rng(0).uniform(0.8, 1.2, len(problem.start))
    solve = route.get("solve", {}) | {"tol": 1e-11}
    control = sp.mmes_control(**route | {"solve": solve, "score": {"traceProbes": 64}})
    point = Likelihood(plan(problem, True, control).engine).at(theta)

    y = problem.y
    X = problem.X.toarray()
    V = textbook.marginal_covariance(problem, theta)
    P = textbook.projection(V, X)
    phi = np.linalg.inv(X.T @ np.linalg.solve(V, X))
    assert_allclose(point.r, P @ y, atol=1e-7)
    assert_allclose(point.beta, phi @ X.T @ np.linalg.solve(V, y), atol=1e-7)
    assert_allclose(point.evaluation.fixed_covariance(np.eye(len(phi))), phi, atol=1e-7)
    for effects, term, G in zip(point.evaluation.random_effects(), problem.random, textbook.priors(problem, theta)):
        assert_allclose(effects, G @ (term.Z.T @ P @ y), atol=1e-7)
    traces = [np.vdot(P, D) for D in textbook.covariance_derivatives(problem, theta)]
    errors = np.sqrt(point.evaluation.trace_covariance().diagonal())
    assert (np.abs(point.traces - traces) <= 4.5 * errors + 1e-4).all()
    # The quadrature's standard error is at most about 1.5 with these probes.
    assert point.llf == pytest.approx(textbook.log_likelihood(y, X, V) + problem.log_det_weights / 2, abs=3)


@pytest.mark.parametrize("route", [PCG, SKETCH])
@pytest.mark.parametrize("fixed", ["y ~ 0", "y ~ I(x + 3000)"])
def test_no_fixed_effects_and_shifted_covariates(route, fixed):
    model = trials.model("id", fixed=fixed)
    fit = model.fit(control=route)
    exact = model.fit(covPar=fit)
    assert_allclose(fit.params, exact.params, rtol=1e-6)
    assert_allclose(fit.bse, exact.bse, rtol=1e-6)
    assert_allclose(fit.pev[0], exact.pev[0], rtol=1e-6)


@cache
def genomic(traits=1):
    data = [sp.sim_genomic(n=300, p=40, h2=h2, pops=2, seed=4) for h2 in (0.5, 0.3)[:traits]]
    frames = [pd.DataFrame({"id": np.arange(300), "trait": f"t{k}", "y": part.y}) for k, part in enumerate(data)]
    frame = pd.concat(frames, ignore_index=True)
    frame["x"] = np.arange(len(frame)) % 7
    if traits > 1:
        frame["y"] += np.random.default_rng(0).standard_normal(len(frame))
    return data[0], frame, {"G": sp.grm_matrix(data[0].M)}


def single(fixed="y ~ 1", **options):
    _, frame, context = genomic()
    return sp.mmes(fixed, "~ vsm(ism(id), Gu=G)", data=frame, context=context, **options)


@pytest.mark.parametrize("formulation", ["auto", "henderson", "direct"])
def test_a_lazy_matrix_serves_the_exact_engines(formulation):
    data = genomic()[0]
    fit = single(control={"formulation": formulation})
    assert_allclose(fit.varcomp["estimate"], sp.reml_exact(data.y, data.G).sigma2, rtol=1e-3)
    assert "mc_error" not in fit.varcomp


def test_the_formula_runs_the_engine_of_reml_sketch():
    data = genomic()[0]
    fit = single(control=SKETCH)
    arrays = sp.reml_sketch(data.y, data.G)
    assert_allclose(fit.varcomp["estimate"], arrays.sigma2, rtol=1e-3)
    assert_allclose(fit.varcomp["mc_error"], arrays.mc_error[:2], rtol=1e-3)


@pytest.mark.parametrize("route", [PCG, SKETCH])
def test_a_fit_is_honest_about_its_randomness(route):
    fit = pickle.loads(pickle.dumps(single(control=route)))
    exact = single().varcomp
    table = fit.varcomp
    text = fit.summary().as_text()
    assert fit.converged and ((table["estimate"] - exact["estimate"]).abs() < 4 * table["mc_error"]).all()
    with pytest.raises(ValueError, match="approximate"):
        sp.anova(fit, single("y ~ 1", covPar=[0.0, 1.0]))
    assert "mc_error" in text and "(approximate)" in text and "seed 1" in text
    assert single(control=route).llf == fit.llf != single(control=route | {"execution": {"seed": 2}}).llf


def test_pcg_fits_several_traits_in_any_units():
    _, frame, context = genomic(2)
    terms = {"random": "~ vsm(usm(trait), ism(id), Gu=G)", "rcov": "~ vsm(usm(trait), ism(id))", "context": context}
    fit = sp.mmes("y ~ trait", data=frame, control=PCG, **terms)
    exact = sp.mmes("y ~ trait", data=frame, **terms)
    gaps = ((fit.varcomp["estimate"] - exact.varcomp["estimate"]) / fit.varcomp["mc_error"]).dropna()
    assert fit.converged and len(gaps) >= 5 and (gaps.abs() < 4).all()
    rescaled = frame.assign(y=frame["y"] * np.where(frame["trait"] == "t0", 1, 1000))
    again = sp.mmes("y ~ trait", data=rescaled, control=PCG, **terms)
    assert_allclose(again.covariance(0), fit.covariance(0) * np.outer([1, 1000], [1, 1000]), rtol=5e-3)


def test_solve_only_takes_the_variances_of_a_subset():
    terms = {"random": "~ vsm(ism(id), Gu=ped) + col", "context": trials.context()}
    pilot = sp.mmes("y ~ env", data=trials.trial().iloc[:70], **terms)
    fit = sp.mmes("y ~ env", data=trials.trial(), covPar=pilot, control=PCG, **terms)
    exact = sp.mmes("y ~ env", data=trials.trial(), covPar=pilot, **terms)
    assert_allclose(fit.blups[0], exact.blups[0], atol=1e-6)
    assert_allclose(fit.fittedvalues, exact.fittedvalues, atol=1e-6)
    record = fit.engineDiagnostics["iterative"]
    assert fit.converged and record["solves"] == 1 and record["residual"] <= 1e-8
    assert np.isnan(fit.llf) and "Log-likelihood" not in fit.summary().as_text()
    assert_allclose(pickle.loads(pickle.dumps(fit)).pev[0], exact.pev[0], atol=1e-6)


@pytest.mark.parametrize("covPar", [None, [1.0, 1.0]])
def test_a_solve_at_its_limit_never_yields_convergence(covPar):
    with pytest.warns(ConvergenceWarning, match="solve.maxIters"):
        control = {"solve": {"method": "pcg", "maxIters": 3}, "convergence": {"maxIters": 8}}
        fit = single("y ~ x", control=control, covPar=covPar)
    assert not fit.converged
    with pytest.warns(ConvergenceWarning, match="inaccurate"):
        assert fit.bse.iloc[0] > 0


def test_too_many_prediction_errors_are_refused(monkeypatch):
    monkeypatch.setattr(iterative, "MOST_PEV", 100)
    with pytest.raises(ValueError, match="300 effects"):
        single(control=SKETCH).VarU[0]


@pytest.mark.parametrize(
    ("terms", "options", "message"),
    [
        (("id",), {"control": PCG, "reml": False}, "not those of ML"),
        (("id",), {"control": SKETCH, "reml": False}, "not those of ML"),
        (("id",), {"control": PCG | {"output": {"inverse": 1}}}, "no inverse"),
        (("id",), {"control": PCG | {"update": {"blendWeight": 0.5}}}, "blendWeight"),
        (("vsm(usm(env), ism(id))",), {"control": SKETCH}, "one variance for each"),
        (("id", "vsm(dsm(env), ism(units))"), {"control": SKETCH}, "independent errors"),
        ((), {"control": SKETCH}, "no random term"),
    ],
)
def test_refusals(terms, options, message):
    with pytest.raises(ValueError, match=message):
        trials.model(*terms).fit(**options)
