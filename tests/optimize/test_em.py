import numpy as np
import pandas as pd
import pytest
import textbook
import trials
from numpy.linalg import inv
from scipy import linalg

import sommerpy as sp
from sommerpy.engines.planner import plan
from sommerpy.optimize.em.moments import Posterior, Regressor
from sommerpy.optimize.likelihood import Likelihood

pytestmark = pytest.mark.filterwarnings("ignore::sommerpy.ConvergenceWarning")
SETTINGS = [(engine, reml) for engine in ("henderson", "direct") for reml in (True, False)]


def em(model, method="em", iterations=200, engine="auto", reml=True, weight=1, start=None, **groups):
    update = {"blendWeight": weight, "recovery": method}
    convergence = {"maxIters": iterations}
    return model.fit(reml, sp.mmes_control(engine, update=update, convergence=convergence, **groups), start)


def posterior(problem, theta, reml):
    """The design W = [X Z], and the mean and covariance of (β, u) from Henderson's equations. ML holds β at β̂."""
    *G, R = textbook.priors(problem, theta)
    E = problem.residual[0].Z.toarray()
    p = problem.X.shape[1]
    Ri = inv(E @ R @ E.T)
    W = np.hstack([problem.X.toarray(), *(term.Z.toarray() for term in problem.random)])
    C = W.T @ Ri @ W + linalg.block_diag(np.zeros((p, p)), *map(inv, G))
    covariance = inv(C) if reml else linalg.block_diag(np.zeros((p, p)), inv(C[p:, p:]))
    return W, np.linalg.solve(C, W.T @ Ri @ problem.y), covariance


@pytest.mark.parametrize(("engine", "reml"), SETTINGS)
def test_one_em_step_is_the_textbook_one(engine, reml):
    model = trials.model("vsm(usm(env), ism(id), Gu=K) + vsm(dsm(rep), ism(dam), Gu=ped) + col")
    fit = em(model, iterations=1, engine=engine, reml=reml)
    problem = fit.estimate.problem
    n = fit.nobs
    W, mean, covariance = posterior(problem, fit.estimate.history[0]["theta"], reml)
    second = np.outer(mean, mean) + covariance
    first = problem.X.shape[1]
    for position, term in enumerate(problem.random):
        q, m = term.shape
        block = second[first : first + q * m, first : first + q * m].reshape(q, m, q, m)
        S = np.einsum("aibj,ij->ab", block, inv(term.relationship.multiply(np.eye(m))))
        expected = S / m if position == 0 else np.diag(S.diagonal()) / m
        np.testing.assert_allclose(fit.covariance(position), expected, rtol=1e-8)
        first += q * m
    e = problem.y - W @ mean
    assert fit.covariance(-1).iloc[0, 0] == pytest.approx((e @ e + np.trace(W @ covariance @ W.T)) / n, rel=1e-9)


@pytest.mark.parametrize(("engine", "reml"), SETTINGS)
def test_one_px_step_is_the_textbook_one(engine, reml):
    model = trials.model("id + env:col")
    fit = em(model, "pxem", 1, engine, reml)
    seed = em(model, "em", 1, engine, reml)
    problem = fit.estimate.problem
    p = problem.X.shape[1]
    W, mean, covariance = posterior(problem, fit.estimate.history[0]["theta"], reml)
    block = np.repeat([0, 1, 2], [p, *(term.Z.shape[1] for term in problem.random)])
    member = textbook.indicators(block)
    moments = member.T @ (W.T @ W * (np.outer(mean, mean) + covariance)) @ member  # of Xβ, Z₁u₁ and Z₂u₂
    with_y = member.T @ (W.T @ problem.y * mean)
    a = np.linalg.solve(moments[1:, 1:], with_y[1:] - moments[1:, 0])
    c = np.r_[1, a]
    residual = (problem.y @ problem.y - 2 * c @ with_y + c @ moments @ c) / fit.nobs
    np.testing.assert_allclose(fit.estimate.theta, np.r_[a**2 * seed.estimate.theta[:2], residual], rtol=1e-8)
    np.testing.assert_allclose(fit.engineDiagnostics["blend"]["pxLogExpansion"], [np.log(a)], atol=1e-9)


@pytest.mark.parametrize(("engine", "reml"), SETTINGS)
def test_moments_by_panels_match_dense_ones(engine, reml):
    problem = trials.model("vsm(ar1m(row), ism(id), Gu=K)", "vsm(ar1m(col), ar1m(row), ism(env))").design.problem()
    point = Likelihood(plan(problem, reml, sp.mmes_control(engine)).engine).at(problem.start)
    V = textbook.marginal_covariance(problem, problem.start)
    X = problem.X.toarray()
    P = textbook.projection(V, X)
    narrow = Posterior(point, memory=1e5)
    middle = np.outer(P @ problem.y, P @ problem.y) - (P if reml else inv(V))
    for position, term in enumerate(problem.terms):
        Z = term.Z.toarray().reshape(-1, *term.shape)
        A = term.relationship.multiply(np.eye(term.shape[1]))
        expected = np.einsum("nai,ij,kbj,nk->ab", Z, A, Z, middle, optimize=True)
        np.testing.assert_allclose(narrow.table(position), expected, atol=1e-9)

    W, mean, covariance = posterior(problem, problem.start, reml)
    other = 0.7 * problem.start
    E = problem.residual[0].Z.toarray()
    Ri = inv(E @ textbook.priors(problem, other)[1] @ E.T)
    # Zu and e = y − W(β, u) are both affine in (β, u).
    to_effects = np.c_[0 * X, problem.random[0].Z.toarray()]
    means = np.column_stack([to_effects @ mean, problem.y - W @ mean])
    maps = [to_effects, -W]
    traces = [[np.trace(B.T @ Ri @ D @ covariance) for D in maps] for B in maps]
    expected = means.T @ Ri @ means + traces
    np.testing.assert_allclose(narrow.gram([Regressor((0,)), Regressor((1,))], other), expected, rtol=1e-8)


def informative():
    """Large variances and several plots a cell, so that EM is quick."""
    rng = np.random.default_rng(1)
    data = pd.MultiIndex.from_product([range(15), list("abc"), range(3)], names=["id", "env", "plot"]).to_frame(
        index=False
    )
    data["block"] = rng.integers(6, size=len(data))
    genetic = 1.5 * rng.normal(size=(15, 1)) + 1.5 * rng.normal(size=(15, 3))
    data["y"] = np.repeat(genetic, 3) + rng.normal(size=6)[data["block"]] + 0.5 * rng.normal(size=len(data))
    return data.sample(frac=0.9, random_state=0)


TIE = pd.DataFrame({"parameter": [1, 2], "group": "g", "scale": [1.0, 2.0]})
INTERIOR = {
    "scalars": ("id + block", None, None),
    "unstructured": ("vsm(usm(env), ism(id))", None, None),
    "diagonal residual": ("id", "vsm(dsm(env), ism(units))", None),
    "serial": ("vsm(csm(env), ism(id))", None, None),
    "incomplete blocks": ("id", "vsm(ar1m(plot), ism(id:env))", None),
    "tied": ("id + block", None, TIE),
    "reduced rank": ("vsm(rrm(env, k=1), ism(id))", None, None),
}


@pytest.mark.parametrize("method", ["em", "pxem"])
@pytest.mark.parametrize(
    ("name", "engine", "reml"),
    [(name, *setting) for k, name in enumerate(INTERIOR) for setting in (SETTINGS if k == 0 else [SETTINGS[k % 4]])],
)
def test_pure_em_rises_to_the_interior_optimum(name, engine, reml, method):
    random, rcov, vcc = INTERIOR[name]
    model = sp.MixedModel.from_formula("y ~ env", informative(), random, rcov, vcc=vcc)
    fit = em(model, method, 200, engine, reml)
    best = model.fit(reml)
    assert fit.converged and "boundary" not in set(best.varcomp["status"])
    assert fit.llf == pytest.approx(best.llf, abs=1e-5)
    # A step that needed no halving shows that the M-step raised the likelihood, and not the line search.
    assert (fit.history["line"].iloc[1:] == 1).all() and set(fit.history["update"]) == {"start", method.upper()}
    assert fit.engineDiagnostics["blend"]["aiEvaluations"] == 1


@pytest.mark.parametrize("number", range(1, len(trials.MODELS), 3))
def test_every_m_step_gains_at_least_its_rise_in_q(number):
    method = "pxem" if number % 2 else "em"
    engine, reml = SETTINGS[number // 6 % 4]
    fit = em(trials.model(*trials.MODELS[number]), method, 2, engine, reml)
    blend = fit.engineDiagnostics["blend"]
    steps = fit.history.iloc[1:]
    gains = np.array(blend["pxQGains"] or blend["qGains"])[: len(steps)]
    assert (steps["line"] == 1).all() and (gains > 0).all()
    assert (steps["deltaLL"] >= gains - 1e-9).all()


@pytest.mark.parametrize(("engine", "reml"), SETTINGS)
def test_px_is_quicker_where_a_variance_is_small(engine, reml):
    rng = np.random.default_rng(3)
    e = rng.normal(size=(30, 3))
    means = rng.normal(size=(30, 1))
    e -= e.mean(axis=1, keepdims=True)
    y = e + means / means.std() * np.sqrt(1.6 * e.var(axis=1, ddof=1).mean() / 3)
    model = sp.MixedModel.from_formula(
        "y ~ 1", pd.DataFrame({"y": y.ravel(), "id": np.repeat(range(30), 3)}), "vsm(ism(id), sigma2=1)"
    )
    plain = em(model, "em", 500, engine, reml)
    expanded = em(model, "pxem", 500, engine, reml)
    assert plain.converged and expanded.converged
    assert len(expanded.history) < len(plain.history) / 2


def test_px_falls_back_to_em_when_it_is_rejected(monkeypatch):
    from sommerpy.optimize import steps

    def downhill(posterior, space, seed, expand, regress=steps.regress):
        found = regress(posterior, space, seed, expand)
        return found._replace(theta=2 * posterior.point.theta - seed) if expand else found

    monkeypatch.setattr(steps, "regress", downhill)
    fit = em(trials.model("id"), "pxem", 3)
    assert list(fit.history["update"].iloc[1:]) == ["EM"] * 3
    assert fit.engineDiagnostics["blend"]["pxEMFallbacks"] == 3


def test_moments_obey_the_memory_limit():
    data = pd.MultiIndex.from_product([range(25), range(25)], names=["col", "row"]).to_frame(index=False)
    data["y"] = np.random.default_rng(0).normal(size=len(data))
    model = sp.MixedModel.from_formula("y ~ 1", data, rcov="vsm(ar1m(col), ar1m(row))")
    with pytest.raises(ValueError, match="blendWeight=1 needs the moments of the 625 coordinates.*denseMemoryMB"):
        em(model, execution={"denseMemoryMB": 5})
    blended = em(model, weight=3, execution={"denseMemoryMB": 5})
    assert blended.converged and blended.llf == pytest.approx(model.fit().llf, abs=1e-5)


@pytest.mark.parametrize(
    ("weight", "expected"),
    [(0.4, [0.4] * 4), ([1, 0.5, 0], [1, 0.5, 0, 0]), (3, [1, 0.03**0.5, 0.03, 0.03]), (9, 0.03 ** (np.arange(4) / 3))],
)
def test_schedules(weight, expected):
    fit = em(trials.model("vsm(usm(env), ism(id))"), iterations=4, weight=weight)
    np.testing.assert_allclose(fit.engineDiagnostics["blend"]["weights"], expected)
    assert fit.engineDiagnostics["blend"]["momentPreparations"] == np.count_nonzero(expected)
    assert set(fit.history["policy"].iloc[1:]) == {"scheduled"}


def test_a_blend_mixes_the_directions_and_step_weight_damps_them():
    model = trials.model("id + env:id")
    ai = em(model, iterations=1, weight=0)
    pure = em(model, iterations=1, weight=1)
    mixed = em(model, iterations=1, weight=0.4)
    np.testing.assert_allclose(mixed.estimate.theta, 0.6 * ai.estimate.theta + 0.4 * pure.estimate.theta)
    assert mixed.history["update"].iloc[1] == "AI+EM:0.40"
    damped = em(model, iterations=1, proposal={"stepWeight": 0.5})
    start = pure.estimate.history[0]["theta"]
    np.testing.assert_allclose(damped.estimate.theta, (start + pure.estimate.theta) / 2)


@pytest.mark.parametrize("weight", [2.5, [1, 2], -0.1, [], "em", np.nan])
def test_impossible_weights_are_refused(weight):
    with pytest.raises(ValueError, match="update.blendWeight must be"):
        sp.mmes_control(update={"blendWeight": weight})
