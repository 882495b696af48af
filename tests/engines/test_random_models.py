"""Random models that combine features, at points near singularity, on every exact route against dense formulas.

`pytest tests/engines/test_random_models.py --models 500` draws more of them.
"""

from importlib.util import find_spec

import forms
import numpy as np
import pytest
import textbook
import trials
from numpy.testing import assert_allclose

import sommerpy as sp
from sommerpy.engines.base import Ineligible
from sommerpy.engines.planner import plan
from sommerpy.optimize.likelihood import Likelihood

FIXED = ["y ~ 1", "y ~ env", "y ~ env + x", "y ~ env * x + C(col)", "y ~ 0"]
OVER_ENVIRONMENTS = ["ism(env)", "dsm(env)", "usm(env)", "csm(env)", "fam(env)", "fam(env, k=2)", "rrm(env, k=2)"]
SHAPING = [*OVER_ENVIRONMENTS, *OVER_ENVIRONMENTS, "usm(cbind(1, x))", "usm(leg(x, 2))", *trials.FACTORS]
KNOWN = ["", ", Gu=ped", ", Gu=G", ", Gu=thin", ", Gu=K", ", Gu=pairwise"]
OTHERS = [
    "id",
    "env:col",
    "vsm(ism(id), Gu=G)",
    "vsm(ism(overlay(id, dam)), Gu=ped)",
    "vsm(ar1m(col), ar1m(row))",
    "vsm(dsm(env), ar1m(col), ar1m(row))",
    "vsm(maternm(east, north))",
    "vsm(ism(M))",
    "covm(vsm(ism(id), Gu=ped), vsm(ism(dam), Gu=ped))",
]
NUGGETS = ["units", "vsm(dsm(env), ism(units))"]
RESIDUALS = [
    None,
    "vsm(dsm(env), ism(units))",
    "vsm(usm(env), ism(plot))",
    "vsm(usm(env), ism(id:rep))",
    "vsm(usm(env:rep), ism(id))",
    "vsm(ism(env), ar1m(col), ar1m(row))",
    "vsm(usm(env), ar1m(col), ar1m(row))",
    "dsumm(vsm(ar1m(col), ar1m(row)), by=env)",
    "dsumm(vsm(ar1m(col), ar2m(row)), by=env, levels=['a', 'b'])",
    "dsumm(vsm(metricm(east, north)), by=env)",
]
ROUTES = [*forms.GENERAL_ROUTES, "large schur", "large sparse schur", "large spectral", "spectral", "schur"]
if find_spec("sksparse"):
    ROUTES.append("sparse cholmod")

# Beyond this condition number of V, the dense formulas are no witness.
WORST_CONDITION = 1e6


NEGATIVE_PEV = 287  # a seed whose indefinite matrix would take half of the PEV below zero


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", sorted({*range(metafunc.config.getoption("models")), NEGATIVE_PEV}))


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def draw_model(rng):
    terms = [f"vsm({pick(rng, SHAPING)}, ism(id){pick(rng, KNOWN)})"]
    terms += list(rng.choice(OTHERS, rng.integers(3), replace=False))
    rcov = pick(rng, RESIDUALS + RESIDUALS[:2] * 2)
    if rcov not in RESIDUALS[:2] and rng.random() < 0.7:
        terms.append(pick(rng, NUGGETS))
    return trials.model(" + ".join(terms), rcov, pick(rng, FIXED), weights=pick(rng, [None, None, "w"]))


def draw_factor(rng, factor, least):
    """Parameters near the start, or towards the edge of what is valid. Variances keep `least` of their size."""
    theta = factor.start * rng.uniform(0.8, 1.2, len(factor.parameters))
    if factor.needs_cone:
        theta = factor.start
    if rng.random() < 0.5:
        return theta
    if factor.needs_cone:
        root = rng.normal(size=(factor.size, rng.integers(1, factor.size)))
        return factor.approximate(root @ root.T + least() * np.eye(factor.size))
    for i, p in enumerate(factor.parameters):
        if p.fixed or rng.random() < 0.3:
            continue
        if p.degree and p.lower == 0:
            theta[i] *= least() ** p.degree
        elif p.kind == "exp":
            theta[i] = min(theta[i] * 10 ** rng.uniform(0, 5), p.upper)
        elif np.isfinite(p.upper - p.lower):
            edge = pick(rng, [p.upper, p.upper, p.lower])
            theta[i] = edge + (theta[i] - edge) * 10 ** -rng.uniform(2, 7)
    return theta


def draw_point(rng, problem):
    def of_random():
        return pick(rng, [0.0, 10 ** -rng.uniform(2, 10)])

    def of_residual():
        return 10 ** -rng.uniform(2, 10)

    parts = []
    for position, factor, _ in problem.factors():
        parts.append(draw_factor(rng, factor, of_random if position < len(problem.random) else of_residual))
    return np.concatenate(parts)


def draw_case(seed):
    rng = np.random.default_rng(seed)
    while True:
        problem = draw_model(rng).design.problem()
        for _ in range(10):
            theta = draw_point(rng, problem)
            V = textbook.marginal_covariance(problem, theta)
            values = np.linalg.eigvalsh(V)
            if values[0] * WORST_CONDITION > values[-1]:
                return problem, theta, V, bool(rng.random() < 0.7)


def derivatives(problem, theta):
    """∂V/∂θ_j from the factors' own derivatives, since differences cannot be taken at an edge."""
    for term, sigma in zip(problem.terms, problem.covariances(theta)):
        A = term.relationship.multiply(np.eye(term.shape[1]))
        for D in sigma.apply_derivatives(np.eye(term.shape[0])):
            yield term.Z @ (term.Z @ np.kron(D, A)).T


def test_every_exact_route_matches_the_dense_formulas(seed, monkeypatch):
    problem, theta, V, reml = draw_case(seed)
    y = problem.y
    X = problem.X.toarray()
    P = textbook.projection(V, X)
    weight = P if reml else np.linalg.inv(V)
    r = P @ y
    llf = textbook.log_likelihood(y, X, V, reml) + problem.log_det_weights / 2
    phi = np.linalg.inv(X.T @ np.linalg.solve(V, X))
    G = textbook.priors(problem, theta)[0]
    ZG = problem.terms[0].Z @ G
    pev = np.maximum(np.diag(G - ZG.T @ P @ ZG), 0.0)  # an indefinite G can take it below zero

    dV = list(derivatives(problem, theta))
    score = np.array([r @ D @ r - np.vdot(weight, D) for D in dV]) / 2
    expected_information = np.array([np.vdot(weight @ D, D @ weight) for D in dV]) / 2
    W = np.array([D @ r for D in dV])
    average = W @ P @ W.T / 2
    scales = np.sqrt(np.abs(average.diagonal()) + 1e-6)
    # A score matters in its own standard deviations. Where the data say nothing, it matters by the gain that it
    # promises, and a correlation near its edge moves only by multiples of its distance from there.
    room = np.array([1 - abs(x) if p.kind == "tanh" else 1.0 for p, x in zip(problem.parameters, theta)])
    allowed = 1e-3 * np.sqrt(expected_information) + 1e-5 * np.abs(score) + np.maximum(1e-4, 1e-8 / room)

    for route in ROUTES:
        settings = forms.settings(route)
        with monkeypatch.context() as patch:
            forms.apply(patch, route)
            try:
                engine = plan(problem, reml, sp.mmes_control(**settings)).engine
            except Ineligible:
                continue
            point = Likelihood(engine).at(theta)
            information = point.information
        assert point.llf == pytest.approx(llf, abs=1e-6, rel=1e-8), route
        assert_allclose(point.beta, phi @ X.T @ np.linalg.solve(V, y), atol=1e-5, err_msg=route)
        assert_allclose(point.evaluation.fixed_variances(), phi.diagonal(), rtol=1e-5, err_msg=route)
        assert_allclose(point.effects[0], ZG.T @ r, atol=1e-5, rtol=1e-5, err_msg=route)
        assert_allclose(point.evaluation.pev(0), pev, atol=1e-5, rtol=1e-5, err_msg=route)
        free = [not p.fixed for p in problem.parameters]
        assert (np.abs(information - average) / scales / scales[:, None])[np.ix_(free, free)].max() < 1e-4, route
        assert (np.abs(point.score - score) / allowed)[free].max() <= 1, route
