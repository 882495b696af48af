"""PQL against statsmodels' GLM, and against its own equations written out densely."""

import pickle
from functools import partial
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import trials
from scipy import optimize, stats
from statsmodels.genmod import families
from statsmodels.genmod.families import links

import sommerpy as sp
from sommerpy.linalg.sparse import factor

pytestmark = pytest.mark.filterwarnings("error", "ignore:The InversePower link")
by_pql = partial(sp.mmes, integration="pql")


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(3)
    group = np.repeat(np.arange(20), 6)
    x = rng.normal(size=120)
    n = rng.integers(3, 15, 120)
    eta = 0.3 + 0.4 * x + 0.6 * rng.normal(size=20)[group]
    mean = np.exp(eta)
    successes = rng.binomial(n, 1 / (1 + np.exp(-eta)))
    columns = {"group": group, "x": x, "n": n, "s": successes, "p": successes / n, "time": np.log(n)}
    columns |= {
        "count": rng.poisson(n * mean),
        "size": rng.gamma(8, (3 + mean) / 8),
        "ill": 1 * (rng.random(120) < 0.4),
    }
    return pd.DataFrame(columns | {"clumps": rng.poisson(5 * mean * rng.gamma(3, 1 / 3, 120))}, np.arange(120) + 500)


# response, family, options, whether the dispersion is estimated
CASES = {
    "logit": ("p", families.Binomial(), {"weights": "n"}, False),
    "probit": ("p", families.Binomial(links.Probit()), {"weights": "n"}, False),
    "cloglog": ("ill", families.Binomial(links.CLogLog()), {}, False),
    "poisson": ("count", families.Poisson(), {"offset": "time"}, False),
    "quasi": ("clumps", families.Poisson(), {"dispersion": "estimated"}, True),
    "negative binomial": ("clumps", families.NegativeBinomial(alpha=0.3), {}, False),
    "gamma": ("size", families.Gamma(links.Log()), {}, True),
    "reciprocal gamma": ("size", families.Gamma(), {}, True),
    "inverse gaussian": ("size", families.InverseGaussian(links.Log()), {}, True),
    "log gaussian": ("size", families.Gaussian(links.Log()), {}, True),
    "tweedie": ("clumps", families.Tweedie(var_power=1.5), {}, True),
}


@pytest.mark.parametrize("case, reml", [*((case, True) for case in CASES), ("logit", False), ("quasi", False)])
def test_the_fit_is_the_optimum_of_its_own_working_model(data, case, reml):
    response, family, options, estimated = CASES[case]
    fit = by_pql(f"{response} ~ x", "~ group", data=data, family=family, reml=reml, **options)
    eta = fit.predict(which="linear").to_numpy()
    mu = fit.fittedvalues.to_numpy()
    z = eta - data.get(options.get("offset"), 0) + (data[response] - mu) * family.link.deriv(mu)
    z = np.asarray(z)
    w = np.asarray(data.get(options.get("weights"), 1) * family.weights(mu))
    X = np.c_[np.ones(120), data["x"]]
    Z = np.eye(20)[data["group"]]

    def dense(g, e):
        Vi = np.linalg.inv(g * Z @ Z.T + np.diag(e / w))
        phi = np.linalg.inv(X.T @ Vi @ X)
        beta = phi @ X.T @ Vi @ z
        r = Vi @ (z - X @ beta)
        return z @ r - np.linalg.slogdet(Vi)[1] - reml * np.linalg.slogdet(phi)[1], beta, phi, g * Z.T @ r

    g, e = fit.varcomp["estimate"]
    deviance, beta, phi, u = dense(g, e)
    assert fit.converged and (estimated or e == 1)
    np.testing.assert_allclose(fit.params, beta, rtol=1e-5)
    np.testing.assert_allclose(fit.cov_params(), phi, rtol=1e-4)
    np.testing.assert_allclose(fit.blups[0].iloc[:, 0], u, atol=1e-5)
    nearby = [(1.01 * g + 1e-7, e), (0.99 * g, e)] + [(g, 1.01 * e), (g, 0.99 * e)] * estimated
    assert all(dense(*point)[0] >= deviance for point in nearby)


@pytest.mark.parametrize("case", CASES)
def test_without_random_terms_it_is_a_glm(data, case):
    response, family, options, estimated = CASES[case]
    fit = by_pql(f"{response} ~ x", data=data, family=family, control={"working": {"tol": 1e-13}}, **options)
    extras = {"offset": data.get(options.get("offset")), "var_weights": data.get(options.get("weights"))}
    glm = sm.GLM(data[response], sm.add_constant(data["x"]), family, **extras)
    glm = glm.fit(scale="X2" if estimated else 1.0, tol=1e-13)
    for name in ("params", "bse", "deviance", "fittedvalues", "resid_response", "resid_pearson", "resid_deviance"):
        np.testing.assert_allclose(getattr(fit, name), getattr(glm, name), rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(fit.resid_working, glm.resid_working, atol=1e-6)
    assert fit.dispersion == pytest.approx(glm.scale, rel=1e-5)


def test_the_units_of_the_response_do_not_matter(data):
    family = families.InverseGaussian(links.Log())
    small, large = (by_pql(f"I({unit} * size) ~ x", "~ group", data=data, family=family) for unit in (1, 1e9))
    np.testing.assert_allclose(large.fittedvalues, 1e9 * small.fittedvalues, rtol=1e-6)


def test_binm_is_proportions_weighted_by_trials(data):
    want = by_pql("p ~ x", "~ group", data=data, family=families.Binomial(), weights="n")
    for response in ("binm(s, trials=n)", "binm(s, n - s)"):
        fit = by_pql(f"{response} ~ x", "~ group", data=data, family=families.Binomial())
        np.testing.assert_allclose([*fit.bse, fit.deviance], [*want.bse, want.deviance], rtol=1e-9)


def test_the_shape_of_the_negative_binomial_is_estimated(data):
    family = families.NegativeBinomial(alpha=1.0)
    fit = by_pql("clumps ~ x", "~ group", data=data, family=family, control={"working": {"estimateTheta": True}})
    mu = fit.fittedvalues

    def loss(alpha):
        return -stats.nbinom.logpmf(data["clumps"], 1 / alpha, 1 / (1 + alpha * mu)).sum()

    assert fit.family.alpha == pytest.approx(optimize.minimize_scalar(loss, bounds=(0.01, 2)).x, rel=1e-3)
    assert fit.converged and family.alpha == 1
    refit = by_pql("clumps ~ x", "~ group", data=data, family=fit.family)
    np.testing.assert_allclose(refit.varcomp["estimate"], fit.varcomp["estimate"], rtol=1e-4)


def test_no_likelihood_is_reported(data):
    fit = by_pql("count ~ x", "~ group", data=data, family=families.Poisson(), offset="time")
    assert np.isnan([fit.llf, fit.aic, fit.bic]).all()
    assert "LogLik" not in fit.history and fit.history["deviance"].iloc[-1] == pytest.approx(fit.deviance)
    text = str(fit.summary())
    assert f"{fit.deviance:.4f}" in text and "1 (fixed)" in text
    assert "AIC" not in text and "Log-likelihood" not in text and "llf" not in repr(fit)
    pd.testing.assert_series_equal(pickle.loads(pickle.dumps(fit)).bse, fit.bse)


def test_predictions_include_the_offset(data):
    fit = by_pql("count ~ x", "~ group", data=data, family=families.Poisson(), offset="time")
    np.testing.assert_allclose(fit.predict(data), fit.fittedvalues)
    marginal = fit.params["Intercept"] + fit.params["x"] * data["x"] + data["time"]
    np.testing.assert_allclose(fit.predict(data, random=False, which="linear"), marginal)
    with pytest.raises(ValueError, match="offset"):
        fit.predict(data.drop(columns="time"))
    with pytest.raises(ValueError, match="which"):
        fit.predict(which="link")


def test_the_gaussian_family_is_the_ordinary_fit(data):
    fit = by_pql("size ~ x", "~ group", data=data, family=families.Gaussian())
    assert fit.family is None and fit.llf == by_pql("size ~ x", "~ group", data=data).llf
    assert by_pql("size ~ x", "~ group", data=data, dispersion=2).varcomp["estimate"].iloc[-1] == 2


@pytest.mark.parametrize(
    "random, rcov",
    [
        ("vsm(usm(cbind(1, x)), ism(id), Gu=ped) + units", None),
        ("id", "dsumm(vsm(ar1m(col), ar1m(row)), by=env, levels=['a'])"),
    ],
)
def test_engines_agree_on_structured_models(random, rcov):
    data = trials.trial()
    data["count"] = np.random.default_rng(0).poisson(np.exp(data["y"] / 4))
    model = sp.MixedModel.from_formula(
        "count ~ env", data, random, rcov, family=families.Poisson(), context=trials.context()
    )
    first, second = (
        model.fit(integration="pql", control={"formulation": engine}) for engine in ("henderson", "direct")
    )
    np.testing.assert_allclose(first.fittedvalues, second.fittedvalues, rtol=1e-4)
    assert first.covariance(-1).iloc[0, 0] == pytest.approx(1)
    np.testing.assert_allclose(model.fit(integration="pql", covPar=first).fittedvalues, first.fittedvalues, rtol=1e-5)


def test_a_group_far_above_the_rest_does_not_overshoot():
    rng = np.random.default_rng(1)
    group = np.repeat(np.arange(300), 3)
    data = pd.DataFrame({"group": group, "y": rng.poisson(np.where(group == 0, 5000, 2))})
    fit = by_pql("y ~ 1", "~ group", data=data, family=families.Poisson())
    assert fit.converged and fit.fittedvalues[0] == pytest.approx(5000, rel=0.03)


def test_the_sparse_analysis_is_made_once(monkeypatch):
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"a": np.repeat(np.arange(600), 3), "b": rng.integers(0, 30, 1800)})
    data["y"] = rng.poisson(np.exp(1 + 0.5 * rng.normal(size=600))[data["a"]])
    analysis = Mock(wraps=factor.Analysis)
    monkeypatch.setattr(factor, "Analysis", analysis)
    fit = by_pql("y ~ 1", "~ a + b", data=data, family=families.Poisson(), control={"solve": {"method": "ldlt"}})
    assert len(fit.history) > 3 and analysis.call_count == 1


def test_too_few_passes_warn_and_can_be_resumed(data):
    model = sp.MixedModel.from_formula("count ~ x", data, "~ group", family=families.Poisson())
    with pytest.warns(sp.ConvergenceWarning, match="working.maxit"):
        short = model.fit(integration="pql", control={"working": {"maxit": 3}})
    assert not short.converged and "NO, after 3 passes" in str(short.summary())
    resumed = model.fit(integration="pql", start=short)
    whole = model.fit(integration="pql")
    assert len(resumed.history) < len(whole.history) and resumed.deviance == pytest.approx(whole.deviance)


@pytest.mark.parametrize("empty", ["a", "c"])
@pytest.mark.parametrize("case", ["logit", "probit", "poisson"])
def test_separation_warns_and_leaves_the_rest_right(data, case, empty):
    response, family, options, _ = CASES[case]
    data = data.assign(level=list("abc") * 40)
    data.loc[data["level"] == empty, response] = 0
    options = {"random": "~ group", "family": family, "reml": False} | options
    with pytest.warns(sp.ModelWarning, match=r"Separation: .* 40 records.*level\[T.c\]"):
        fit = by_pql(f"{response} ~ level + x", data=data, **options)
    rest = by_pql(f"{response} ~ level + x", data=data[data["level"] != empty], **options)
    assert fit.converged
    np.testing.assert_allclose([fit.params["x"], fit.bse["x"]], [rest.params["x"], rest.bse["x"]], rtol=1e-4)


@pytest.mark.parametrize(
    "fixed, options, message",
    [
        ("binm(s, trials=n) ~ x", {}, "binomial response"),
        ("binm(s, trials=n) ~ x", {"family": families.Poisson()}, "binomial response"),
        ("s ~ x", {"family": families.Binomial()}, "from 0 to 1"),
        ("x ~ 1", {"family": families.Poisson()}, "not negative"),
        ("ill ~ 1", {"family": families.Gamma()}, "positive response"),
        ("I(x > 0) ~ x", {"family": families.Binomial()}, "Complete separation"),
        ("s ~ x", {"family": "poisson"}, "statsmodels family"),
        ("s ~ x", {"family": families.Poisson}, "instance"),
        ("s ~ x", {"dispersion": 0}, "positive number"),
        ("s ~ x", {"dispersion": "free"}, "'estimated'"),
        ("s ~ x", {"dispersion": 1, "rcov": "vsm(ism(units), sigma2=2, fixedSigma2=TRUE)"}, "dispersion=2"),
        ("s ~ x", {"control": {"working": {"estimateTheta": True}}}, "negative binomial"),
    ],
)
def test_refusals(data, fixed, options, message):
    with pytest.raises(ValueError, match=message):
        by_pql(fixed, "~ group", data=data, **options)


@pytest.mark.parametrize(
    "response, options, message",
    [
        ("p", {"family": families.Binomial()}, "one trial"),
        ("ill", {"family": families.Binomial(), "dispersion": "estimated"}, "binary"),
        ("size", {"family": families.Poisson()}, "not a count"),
        ("n", {"family": families.NegativeBinomial(alpha=1), "control": {"working": {"estimateTheta": True}}}, "lower"),
    ],
)
def test_doubtful_responses_warn(data, response, options, message):
    with pytest.warns(sp.ModelWarning, match=message):
        by_pql(f"{response} ~ x", "~ group", data=data.assign(n=data["n"] % 3 + 5), **options)
