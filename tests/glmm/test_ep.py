"""Expectation propagation against its textbook form on dense matrices, and against exact integrals."""

from functools import cache
from itertools import cycle
from typing import NamedTuple

import forms
import numpy as np
import pandas as pd
import pytest
import textbook
import trials
from numpy.linalg import inv, slogdet
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from statsmodels.genmod import families
from statsmodels.genmod.families import links
from statsmodels.tools.numdiff import approx_hess3

import sommerpy as sp
from sommerpy.glmm.families import Observations
from sommerpy.glmm.liability import liability_priors
from sommerpy.glmm.outset import FirstModel

pytestmark = pytest.mark.filterwarnings("error", "ignore:The InversePower link")

PROBIT = families.Binomial(links.Probit())
ESTIMATED_ALPHA = {"working": {"estimateTheta": True}}
NODES, NODE_WEIGHTS = special.roots_hermitenorm(60)


@cache
def trial():
    data = trials.trial()
    rng = np.random.default_rng(2)
    eta = (data["y"] - data.groupby("env")["y"].transform("mean")) / 2
    data["n"] = rng.integers(1, 12, len(data))
    data["s"] = rng.binomial(data["n"], special.expit(eta))
    data["ill"] = 1 * (eta > 0.1)
    data["count"] = rng.poisson(np.exp(eta + 1) * data["w"])
    data["clumps"] = rng.poisson(
        np.exp(1 + 2 * eta.groupby(data["id"]).transform("mean")) * rng.gamma(3, 1 / 3, len(eta))
    )
    data["size"] = rng.gamma(6, np.exp(eta / 2) / 6)
    data["score"] = np.digitize(eta, [-0.5, 0.1, 0.6])
    data["late"] = data["y"] > 13
    data["time"] = data["y"].clip(upper=13)
    data["exposure"] = np.log(data["w"])
    return data


def by_quadrature(log_density):
    """log Z, and the mean and variance of the product, on nodes that follow the current posterior."""

    def moments(mean, variance, near_mean, near_variance):
        eta = near_mean + np.sqrt(near_variance) * NODES[:, None]
        log_ratio = stats.norm.logpdf(eta, mean, variance**0.5) - stats.norm.logpdf(eta, near_mean, near_variance**0.5)
        masses = NODE_WEIGHTS[:, None] / NODE_WEIGHTS.sum() * np.exp(log_density(eta) + log_ratio)
        Z = masses.sum(axis=0)
        first = (masses * eta).sum(axis=0) / Z
        return np.log(Z), first, (masses * (eta - first) ** 2).sum(axis=0) / Z

    return moments


def by_truncation(lower, upper):
    """The same for a liability between two limits."""

    def moments(mean, variance, *_):
        a, b = (lower - mean) / variance**0.5, (upper - mean) / variance**0.5
        Z = special.ndtr(b) - special.ndtr(a)
        at_a, at_b = stats.norm.pdf(a) / Z, stats.norm.pdf(b) / Z
        shrink = np.nan_to_num(a) * at_a - np.nan_to_num(b) * at_b - (at_a - at_b) ** 2
        return np.log(Z), mean + variance**0.5 * (at_a - at_b), variance * (1 + shrink)

    return moments


class Dense(NamedTuple):
    llf: float
    beta: np.ndarray
    P: np.ndarray
    r: np.ndarray


def dense_ep(K, X, offset, moments, reml, exact=None, start=0.0):
    """Rasmussen and Williams's algorithm 3.5, damped and in parallel. `exact` is NaN but for measured records."""
    n = len(K)
    exact = np.full(n, np.nan) if exact is None else exact
    is_site = np.isnan(exact)
    tau = np.ones(n)
    z = np.where(is_site, offset + start, exact)
    for _ in range(400):
        V = K + np.diag(is_site / tau)
        P = textbook.projection(V, X)
        r = P @ (z - offset)
        explained = (P if reml else inv(V)).diagonal()
        variance = np.where(is_site, 1 / tau - explained / tau**2, 0.5)
        mean = z - r / tau
        cavity_variance = 1 / (1 / variance - np.where(is_site, tau, 0))
        cavity_mean = cavity_variance * (mean / variance - tau * z)
        with np.errstate(all="ignore"):
            log_Z, new_mean, new_variance = moments(cavity_mean, cavity_variance, mean, variance)
        by_tau = np.where(is_site, 1 / new_variance - 1 / variance, 0)
        by_nu = np.where(is_site, new_mean / new_variance - mean / variance, 0)
        if np.abs([by_tau, by_nu]).max() < 1e-7:
            break
        z, tau = (tau * z + 0.7 * by_nu) / (tau + 0.7 * by_tau), tau + 0.7 * by_tau
    else:
        raise AssertionError("The witness did not settle.")
    ratios = log_Z - stats.norm.logpdf(z, cavity_mean, np.sqrt(cavity_variance + 1 / tau))
    llf = textbook.log_likelihood(z - offset, X, V, reml) + ratios[is_site].sum()
    return Dense(llf, np.linalg.solve(X.T @ inv(V) @ X, X.T @ inv(V) @ (z - offset)), P, r)


def log_prior(G, unshared, X, trials_, c, information):
    """The prior on β of a binomial or ordinal trait, as docs/mathematics.md states it."""
    w = min(information / 2, (c * information) ** 2) * c / (c + unshared)
    W = np.diag(w * trials_)
    V = G + inv(W)
    p = X.shape[1]
    D = (slogdet(V)[1] + slogdet(X.T @ inv(V) @ X)[1] - slogdet(X.T @ W @ X)[1] + slogdet(W)[1]) / (trials_.sum() - p)
    return -p / 2 * np.log(1 + np.expm1(D) / w / c)


def witness(name, fit, values):
    """At θ, and then the family's own parameters."""
    data = trial().loc[fit.design.index]
    problem = fit.design.problem()
    theta, own = np.split(values, [len(problem.parameters)])
    parts = [
        term.Z @ (term.Z @ G).T
        for term, G in zip(fit.design.random + fit.design.residual, textbook.priors(problem, theta))
    ]
    G = sum(parts[: len(problem.random)])
    R = sum(parts[len(problem.random) :])
    X = problem.X.toarray() if fit.design.weights is None else fit.design.fixed.X.toarray()
    y = fit.design.response.values
    zero = np.zeros(len(y))
    over_levels = theta[0] * fit.design.random[0].relationship.typical_variance() * data["id"].nunique()
    if name == "poisson":
        density = by_quadrature(lambda eta: stats.poisson.logpmf(y, np.exp(eta)))
        return dense_ep(G, X, data["exposure"].to_numpy(), density, fit.reml)
    if name == "negative binomial":
        density = by_quadrature(lambda eta: stats.nbinom.logpmf(y, 1 / own[0], 1 / (1 + own[0] * np.exp(eta))))
        return dense_ep(G, X, zero, density, fit.reml)
    if name == "gamma":
        shape = data["w"].to_numpy() / R.diagonal()
        density = by_quadrature(lambda eta: stats.gamma.logpdf(y, shape, scale=np.exp(eta) / shape))
        return dense_ep(G, X, zero, density, fit.reml)
    if name == "censored":
        late = data["late"].to_numpy()
        R = R / np.sqrt(np.outer(data["w"], data["w"]))
        return dense_ep(G + R, X, zero, by_truncation(y, np.inf), fit.reml, np.where(late, np.nan, y), start=13)
    if name == "logit":
        n = data["n"].to_numpy()
        found = dense_ep(
            G, X, zero, by_quadrature(lambda eta: stats.binom.logpmf(data["s"], n, special.expit(eta))), fit.reml
        )
        share = data["s"].sum() / n.sum()
        return found._replace(
            llf=found.llf + fit.reml * log_prior(G, over_levels / n.sum(), X, n, np.pi**2 / 3, share * (1 - share))
        )
    cuts = np.r_[-np.inf, 0, np.cumsum(own), np.inf]
    k = y.astype(int)
    found = dense_ep(G + R, X, zero, by_truncation(cuts[k], cuts[k + 1]), fit.reml)
    shares = np.bincount(k) / len(k)
    heights = stats.norm.pdf(special.ndtri(np.r_[0, np.cumsum(shares)[:-1], 1]))
    information = np.sum(np.diff(heights) ** 2 / shares)
    return found._replace(llf=found.llf + fit.reml * log_prior(G, over_levels / len(y), X, zero + 1, 1.0, information))


# The response, the family, the residual, and other arguments.
CASES = {
    "poisson": ("count", families.Poisson(), None, {"offset": "exposure"}),
    "negative binomial": ("clumps", families.NegativeBinomial(alpha=1), None, {"control": ESTIMATED_ALPHA}),
    "gamma": ("size", families.Gamma(links.Log()), "vsm(dsm(rep), ism(units))", {"weights": "w"}),
    "logit": ("binm(s, trials=n)", families.Binomial(), None, {}),
    "probit": ("ill", PROBIT, None, {}),
    "probit in a field": ("ill", PROBIT, "vsm(ism(env), ar1m(col), ar1m(row))", {}),
    "ordinal": ("score", sp.Ordinal(), None, {}),
    "ordinal in pairs": ("score", sp.Ordinal(), "vsm(csm(rep), ism(env:id))", {}),
    "censored": ("time", sp.Censored(right="late"), "vsm(usm(rep), ism(env:id))", {"weights": "w"}),
}


def fitted(name, random="vsm(ism(id), Gu=ped)", data=None, **changes):
    response, family, rcov, options = CASES[name]
    data = trial() if data is None else data
    return sp.mmes(
        f"{response} ~ env + x", random, rcov, data, family=family, context=trials.context(), **options | changes
    )


def estimates(fit):
    own = np.diff(fit.family.thresholds) if isinstance(fit.family, sp.Ordinal) else getattr(fit.family, "alpha", [])
    return np.append(fit.estimate.theta, own)


@pytest.mark.parametrize("reml", [True, False], ids=["reml", "ml"])
@pytest.mark.parametrize("name", CASES)
def test_the_fit_is_the_maximum_of_the_textbook_algorithm(name, reml):
    fit = fitted(name, reml=reml)
    best = estimates(fit)
    found = witness(name, fit, best)
    assert fit.converged and fit.llf == pytest.approx(found.llf, abs=1e-6)
    assert_allclose(fit.params, found.beta, atol=1e-4)
    G = textbook.priors(fit.design.problem(), fit.estimate.theta)[0]
    ZG = fit.design.random[0].Z @ G
    assert_allclose(fit.blups[0].iloc[:, 0], ZG.T @ found.r, atol=1e-4)
    assert_allclose(fit.pev[0].iloc[:, 0], np.diag(G - ZG.T @ found.P @ ZG), rtol=1e-4)

    # Along any direction of one standard error, the likelihood has no slope and the curvature one.
    status = fit.estimate.uncertainty.status
    assert set(status) <= {"free", "fixed"}
    root = np.vstack(fit.estimate.shifts[:2])
    direction = root @ np.random.default_rng(0).choice([-1, 1], root.shape[1]) / np.sqrt(root.shape[1])
    above, below = (witness(name, fit, best + step * direction).llf - found.llf for step in (0.02, -0.02))
    assert abs(above - below) / 0.04 < 3e-3
    assert -(above + below) / 0.02**2 == pytest.approx(1, rel=0.03)


ROUTES = [
    {"formulation": "direct"},
    {"solve": {"method": "ldlt"}},
    {"solve": {"blockSchur": "force"}},
    {"formulation": "spectral"},
]


@pytest.mark.parametrize("form", ["small", "large sparse"])
@pytest.mark.parametrize("name", ["poisson", "gamma", "ordinal in pairs", "probit in a field", "censored"])
def test_every_exact_route_gives_the_same_fit(name, form, monkeypatch):
    forms.apply(monkeypatch, form)
    first, *others = (fitted(name, "vsm(csm(env, rho=0.5), ism(id), Gu=G)", control=route) for route in ROUTES)
    for other in others:
        assert other.converged and other.llf == pytest.approx(first.llf, abs=1e-5)
        assert_allclose(other.blups[0], first.blups[0], atol=5e-3)


STRUCTURES = dict.fromkeys(random for random, _ in trials.MODELS if random and "units" not in random)


@pytest.mark.parametrize(("random", "name"), list(zip(STRUCTURES, cycle(["poisson", "ordinal"]))))
def test_every_random_structure_has_the_textbook_likelihood(random, name):
    if "antem" in random:  # on these few scores its coefficients run off along a ridge, and the fit warns
        name = "poisson"
    fit = fitted(name, random, reml=name == "poisson")
    assert fit.converged
    assert fit.llf == pytest.approx(witness(name, fit, estimates(fit)).llf, abs=1e-5)


@pytest.mark.parametrize("random", ["vsm(usm(cbind(1, x)), ism(id), Gu=ped) + row", "vsm(fam(env), ism(id), Gu=G)"])
def test_the_prior_has_the_gradient_of_its_value(random):
    model = trials.model(random, fixed="I(y > 12) ~ env + x", family=PROBIT)
    first = FirstModel(model.design, Observations.of(model.design, model.family))
    (prior,) = liability_priors(first.problem, first, sp.mmes_control())
    theta = first.problem.start * 1.1
    covariances = first.problem.covariances
    dispersion = trial()["w"].to_numpy()
    found = prior.at(covariances(theta), dispersion)
    by_theta = optimize.approx_fprime(theta, lambda at: prior.at(covariances(at), dispersion).value, 1e-6)
    assert_allclose(found.gradient, by_theta[: len(found.gradient)], atol=1e-5)
    by_scale = optimize.approx_fprime([1.0], lambda at: prior.at(covariances(theta), dispersion**at).value, 1e-6)
    assert_allclose(found.by_dispersion @ (dispersion * np.log(dispersion)), by_scale, atol=1e-5)


@cache
def calves():
    """A weight and a score on 60 animals in 20 families, with a few of either missing."""
    rng = np.random.default_rng(4)
    family = np.repeat(np.arange(20), 3)
    values = rng.multivariate_normal([0, 0], [[1, 0.5], [0.5, 1]], 20)[family]
    values += rng.multivariate_normal([0, 0], [[1, 0.4], [0.4, 1]], 60)
    wide = pd.DataFrame({"calf": range(60), "family": family, "weight": 40 + 5 * values[:, 0]})
    wide["ease"] = np.digitize(values[:, 1], [-0.3, 0.9])
    return wide.melt(["calf", "family"], var_name="trait", value_name="y").sample(frac=0.92, random_state=0)


@pytest.mark.parametrize("route", ROUTES[:2])
def test_a_score_and_a_weight_are_correlated_in_both_terms(route):
    data = calves()
    family = sp.familym("trait", {"weight": families.Gaussian(), "ease": sp.Ordinal()})
    terms = ("vsm(usm(trait), ism(family))", "vsm(usm(trait), ism(calf))")
    fit = sp.mmes("y ~ 0 + trait", *terms, data, family=family, reml=False, control=route)

    X = textbook.indicators(data["trait"])
    same_family, same_calf = (np.equal.outer(*[data[name].to_numpy()] * 2) for name in ("family", "calf"))
    y = data["y"].to_numpy()
    is_score = X[:, 0] == 1
    k = np.where(is_score, y, 0).astype(int)

    def llf(values):
        g11, g12, g22, r12, r22, gap = values
        K = X @ [[g11, g12], [g12, g22]] @ X.T * same_family + X @ [[1, r12], [r12, r22]] @ X.T * same_calf
        cuts = np.array([-np.inf, 0, gap, np.inf])
        return dense_ep(K, X, 0 * y, by_truncation(cuts[k], cuts[k + 1]), False, np.where(is_score, np.nan, y)).llf

    table = fit.varcomp
    assert fit.converged and table["status"].tolist() == ["free"] * 3 + ["fixed", "free", "free"]
    best = np.append(table["estimate"].drop(3), fit.thresholds["estimate"].iloc[-1])
    errors = np.append(table["std_error"].drop(3), fit.thresholds["std_error"].iloc[-1])
    assert fit.llf == pytest.approx(llf(best), abs=1e-6)
    hessian = approx_hess3(np.zeros(6), lambda x: llf(best + errors * x), epsilon=0.01)
    assert_allclose(inv(-hessian).diagonal(), 1, rtol=0.03)
    assert_allclose([llf(best + h) - llf(best - h) for h in 0.01 * np.diag(errors)], 0, atol=1e-4)


@pytest.mark.parametrize("reml", [True, False], ids=["reml", "ml"])
def test_traits_that_share_nothing_are_fitted_as_they_are_alone(reml):
    members = {"y": families.Gaussian(), "count": families.Poisson(), "size": families.Gamma(links.Log())}
    members |= {"ill": families.Binomial(), "score": sp.Ordinal(), "time": sp.Censored(right="late")}
    alone = [sp.mmes(f"{name} ~ x", "id", data=trial(), family=one, reml=reml) for name, one in members.items()]
    stacked = trial().melt(["id", "x", "late"], list(members), "trait", "value")
    stacked["late"] &= stacked["trait"] == "time"
    family = sp.familym("trait", members)
    fit = sp.mmes("value ~ 0 + trait + trait:x", "vsm(dsm(trait), ism(id))", data=stacked, family=family, reml=reml)
    assert fit.converged and fit.llf == pytest.approx(sum(one.llf for one in alone), abs=1e-4)
    for position in (0, 1):
        expected = [one.varcomp["estimate"].iloc[position] for one in alone]
        assert_allclose([fit.covariance(position).loc[name, name] for name in members], expected, rtol=3e-3)
