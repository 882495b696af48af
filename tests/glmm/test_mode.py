"""At known covariances PQL gives the mode of the posterior, which scipy finds here from the densities."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats
from statsmodels.genmod import families

import sommerpy as sp

pytestmark = pytest.mark.filterwarnings("error")
ITERATIVE = {"solve": {"method": "pcg", "tol": 1e-12}, "working": {"tol": 1e-9}}
LAWS = {"probit": stats.norm, "logit": stats.logistic, "cloglog": stats.gumbel_l}


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(2)
    data = pd.DataFrame({"group": np.arange(240) // 20, "x": rng.normal(size=240), "a": rng.integers(1, 4, 240)})
    value = 1 + 2 * data["x"] + rng.normal(size=12)[data["group"]] + rng.normal(size=240)
    data["score"] = np.searchsorted([0, 1, 1.5, 3], value)
    return data.assign(y=value.clip(-1, 2.5), low=value < -1, high=value > 2.5, count=rng.poisson(np.exp(value / 3)))


def mode(log_density, X, Z, others=0):
    """η and the density's other parameters, where the random effects have the variance 0.8."""
    p, q = X.shape[1], Z.shape[1]

    def loss(x):
        u = x[p : p + q]
        return u @ u / 1.6 - log_density(X @ x[:p] + Z @ u, np.exp(x[p + q :])).sum()

    with np.errstate(all="ignore"):
        x = optimize.minimize(loss, np.zeros(p + q + others), jac="3-point").x
    return np.c_[X, Z] @ x[: p + q], np.exp(x[p + q :])


def log_class(law, score, eta, gaps):
    cuts = np.r_[-np.inf, 0, gaps.cumsum(), np.inf]
    return np.log(law.cdf(cuts[score + 1] - eta) - law.cdf(cuts[score] - eta) + 1e-300)


def log_censored(data, eta, variance):
    law = stats.norm(eta, np.sqrt(variance))
    y = data["y"]
    return np.select([data["low"], data["high"]], [law.logcdf(y), law.logsf(y)], law.logpdf(y))


@pytest.mark.parametrize("link, intercept", [("probit", 1), ("logit", 1), ("cloglog", 1), ("probit", 0)])
def test_scores(data, link, intercept):
    options = {"family": sp.Ordinal(link), "weights": "a", "covPar": [0.8, 1], "control": ITERATIVE}
    fit = sp.mmes(f"score ~ {intercept} + x", "group", data=data, **options)
    X = np.c_[data["x"], np.ones((240, intercept))]
    a, score = data[["a", "score"]].to_numpy().T
    eta, gaps = mode(lambda *at: a * log_class(LAWS[link], score, *at), X, np.eye(12)[data["group"]], 3)
    assert_allclose(fit.predict(which="linear"), eta, atol=1e-5)
    assert_allclose(np.diff(fit.family.thresholds), gaps, atol=1e-5)
    assert_allclose(fit.predict(data), fit.fittedvalues)
    assert fit.converged and fit.model.family.thresholds == ()


@pytest.mark.parametrize("unit", [1.0, 1e-6, 1e6])
def test_censored_records_in_any_units(data, unit):
    options = {"family": sp.Censored("low", "high"), "weights": "a"}
    model = sp.MixedModel.from_formula("y ~ x", data.assign(y=unit * data["y"]), "group", **options)
    fit = model.fit(covPar=[0.8 * unit**2, 1.7 * unit**2], control=ITERATIVE)
    X = np.c_[data["x"], np.ones(240)]
    eta, _ = mode(lambda eta, _: log_censored(data, eta, 1.7 / data["a"]), X, np.eye(12)[data["group"]])
    assert_allclose(fit.fittedvalues / unit, eta, atol=1e-5)


def test_a_family_for_each_trait(data):
    members = {"s": sp.Ordinal(), "c": sp.Censored("low", "high"), "n": families.Poisson(), "g": families.Gaussian()}
    responses = {"s": data["score"], "c": data["y"], "n": data["count"], "g": data["y"]}
    long = pd.concat([data.assign(trait=trait, y=y) for trait, y in responses.items()], ignore_index=True)
    residual = pd.DataFrame(np.diag([1, 1.7, 1, 3]), list(members), list(members))
    options = {"family": sp.familym("trait", members), "covPar": [0.8, residual], "control": ITERATIVE}
    fit = sp.mmes("y ~ trait * x", "group", data=long, **options)

    def log_density(eta, gaps):
        s, c, n, g = eta.reshape(4, -1)
        first = log_class(stats.norm, data["score"].to_numpy(), s, gaps) + log_censored(data, c, 1.7)
        return first + stats.poisson.logpmf(data["count"], np.exp(n)) + stats.norm.logpdf(data["y"], g, np.sqrt(3))

    eta, _ = mode(log_density, np.kron(np.eye(4), np.c_[data["x"], np.ones(240)]), np.eye(12)[long["group"]], 3)
    assert_allclose(fit.predict(which="linear"), eta, atol=1e-5)
    assert_allclose(fit.predict(long[480:720]), np.exp(eta[480:720]), rtol=1e-4)
    assert "s: Ordinal, probit link; c: Censored" in str(fit.summary())


@pytest.mark.parametrize("link", LAWS)
def test_a_level_with_only_the_top_class_leaves_the_rest_alone(data, link):
    data = data.assign(level=list("abc") * 80)
    data.loc[data["level"] == "c", "score"] = 4
    options = {"random": "group", "family": sp.Ordinal(link), "covPar": [0.8, 1], "control": ITERATIVE}
    with pytest.warns(sp.ModelWarning, match="Separation: score is 4 in every record"):
        fit = sp.mmes("score ~ level + x", data=data, **options)
    rest = sp.mmes("score ~ level + x", data=data[data["level"] != "c"], **options)
    assert_allclose([fit.params["x"], *fit.family.thresholds], [rest.params["x"], *rest.family.thresholds], rtol=1e-5)
