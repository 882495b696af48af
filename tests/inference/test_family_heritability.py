"""Heritabilities of generalised models, against closed forms, quadrature and simulation."""

import herds
import numpy as np
import pandas as pd
import pytest
import trials
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.genmod import families

import sommerpy as sp

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

links = families.links
PROBIT = families.Binomial(links.Probit())
EP = 0.015  # the share by which EP's errors may differ from those of the exact likelihood


def assert_exact(kind, scale, function):
    (value,), ((variance,),) = herds.by_delta_method(kind, function)
    estimate, error = herds.fitted(kind).heritability("herd", scale=scale).iloc[0]
    assert estimate == pytest.approx(value, rel=1e-6)
    assert error == pytest.approx(np.sqrt(variance), rel=EP)


@pytest.mark.parametrize("kind", herds.KINDS)
def test_on_the_scale_of_the_link(kind):
    def share(parameters):
        if kind.split()[0] in herds.LATENT:
            return parameters[4] / (parameters[4] + herds.LATENT[kind.split()[0]].var())
        mean = np.exp(herds.design(herds.records()) @ parameters[:4] + parameters[4] / 2).mean()
        return parameters[4] / (parameters[4] + np.log(1 + (kind != "Gamma") / mean + parameters[5:].sum()))

    assert_exact(kind, "link", share)


@pytest.mark.parametrize("kind", herds.KINDS)
def test_on_the_observed_scale(kind):
    data = herds.records()

    def share(parameters):
        mean, square = herds.moments(kind, herds.over_herds(parameters, data), parameters[5:])
        covariance = (herds.WEIGHTS * herds.NODES @ mean).mean()  # with the standardised effect
        return covariance**2 / np.mean(herds.WEIGHTS @ square - (herds.WEIGHTS @ mean) ** 2)

    assert_exact(kind, "observed", share)


@pytest.mark.parametrize("integration", ["ep", "pql"])
def test_dempster_and_lerner(integration):
    data = herds.records().assign(pen=np.arange(960) // 6)
    fit = sp.mmes("sick ~ 1", "herd + pen", data=data, family=PROBIT, integration=integration)
    liability = fit.heritability("herd").iloc[0]
    assert_allclose(liability, fit.vpredict("V1 / (V1 + V2 + 1)").iloc[0], rtol=1e-6)
    threshold = fit.params.iloc[0] / np.sqrt(fit.varcomp["estimate"].sum())
    expected = liability["estimate"] * stats.norm.pdf(threshold) ** 2 / stats.norm.cdf([threshold, -threshold]).prod()
    assert fit.heritability("herd", scale="observed").iloc[0, 0] == pytest.approx(expected)


@pytest.mark.parametrize("scale", ["link", "observed"])
def test_a_binomial_is_described_by_one_trial(scale):
    data = herds.records().query("feed != 'a' or x > 0.5")
    grouped = data.groupby(["herd", "feed"])["sick"].agg(["sum", "size"]).reset_index()
    singly = sp.mmes("sick ~ feed", "herd", data=data, family=PROBIT, reml=False)
    together = sp.mmes("binm(`sum`, trials=size) ~ feed", "herd", data=grouped, family=PROBIT, reml=False)
    assert_allclose(together.heritability(0, scale=scale), singly.heritability(0, scale=scale), rtol=5e-3)


def test_the_observed_share_is_that_of_a_regression_on_the_effect():
    sigma = np.array([[0.2, 0.05], [0.05, 0.05]])
    data = trials.trial().assign(y=lambda d: (d["y"] / 4).round(), a=lambda d: np.ceil(2 * d["w"]), t=lambda d: d["w"])
    random = "vsm(usm(cbind(1, x)), ism(id)) + col"
    options = {"family": families.Poisson(), "weights": "a", "offset": "t", "covPar": [sigma, 0.1, 1.0]}
    fit = sp.mmes("y ~ env", random, data=data, **options)
    rng = np.random.default_rng(0)
    own = rng.multivariate_normal([0, 0], sigma, (20_000, len(data)))
    own = own[..., 0] + own[..., 1] * data["x"].to_numpy()
    eta = fit.predict(random=False, which="linear").to_numpy() + own + rng.normal(0, 0.1**0.5, own.shape)
    y = rng.poisson(data["a"].to_numpy() * np.exp(eta)) / data["a"].to_numpy()
    expected = np.corrcoef((y - y.mean(axis=0)).ravel(), own.ravel())[0, 1] ** 2
    assert fit.heritability(0, scale="observed").iloc[0, 0] == pytest.approx(expected, rel=0.02)  # Monte Carlo


@pytest.mark.parametrize(
    ("random", "covPar"),
    [
        ("vsm(usm(env), ism(id), Gu=G) + col", [0.2 + 0.3 * np.diag(range(5)), 0.2]),
        ("strm(vsm(ism(id)), vsm(ism(dam)), Gu=ped)", [[[0.3, -0.1], [-0.1, 0.2]]]),
        ("vsm(ism(M)) + id", [0.05, 0.3]),
    ],
)
def test_a_liability_counts_its_terms_as_a_measurement_does(random, covPar):
    data = trials.trial().assign(sick=lambda d: 1 * (d["x"] > 0))
    options = {"data": data, "covPar": [*covPar, 1.0], "context": trials.context()}
    expected = sp.mmes("y ~ env", random, **options).heritability(0)
    pd.testing.assert_frame_equal(sp.mmes("sick ~ env", random, family=PROBIT, **options).heritability(0), expected)


def test_the_coding_of_markers_does_not_matter():
    data = trials.trial().assign(sick=lambda d: 1 * (d["x"] > 0.5))
    M = trials.context()["M"]
    fits = [
        sp.mmes("sick ~ 1", "vsm(ism(M))", data=data, family=PROBIT, covPar=[0.1, 1], context={"M": M + shift})
        for shift in (0, 5)
    ]
    assert_allclose(*(fit.heritability(0, scale="observed") for fit in fits), rtol=1e-4)


def test_a_liability_has_the_residual_of_rcov():
    data = herds.records().assign(sex=["f", "m"] * 480)
    fit = sp.mmes("score ~ feed + x", "herd", "vsm(dsm(sex), ism(units))", data, family=sp.Ordinal())
    assert_allclose(fit.heritability(0), fit.vpredict("V1 / (V1 + (V2 + V3) / 2)"), rtol=1e-5)


def test_a_censored_trait_has_its_own_residual():
    data = herds.records().assign(alive=lambda d: d["weight"] > 11, weight=lambda d: d["weight"].clip(upper=11))
    fit = sp.mmes("weight ~ feed", "herd", data=data, family=sp.Censored(right="alive"))
    for scale in ("link", "observed"):
        assert_allclose(fit.heritability(0, scale=scale), fit.vpredict("V1 / (V1 + V2)"), rtol=1e-5)


@pytest.mark.parametrize("power", [1.0, 1.5])
def test_a_quasi_likelihood_under_the_log_link(power):
    family = families.Poisson() if power == 1 else families.Tweedie(var_power=power)
    fit = sp.mmes("clumps ~ 1", "herd", data=herds.records(), family=family, dispersion="estimated")
    herd, dispersion = fit.varcomp["estimate"]
    residual = np.log(1 + dispersion * np.exp(fit.params.iloc[0] + herd / 2) ** (power - 2))
    assert fit.heritability(0).iloc[0, 0] == pytest.approx(herd / (herd + residual))


@pytest.mark.parametrize("scale", ["link", "observed"])
def test_each_trait_is_as_if_it_were_alone(scale):
    table = herds.stacked("vsm(dsm(trait), ism(herd))")[0].heritability("herd", scale=scale)
    for trait, family in [("weight", None), ("score", sp.Ordinal()), ("ticks", families.Poisson())]:
        alone = sp.mmes(f"{trait} ~ feed", "herd", data=herds.records(), family=family).heritability(0, scale=scale)
        assert_allclose(table.loc[trait], alone.iloc[0], rtol=0.02 if family is None else 2e-3)  # AI, or observed


def test_an_effect_that_traits_share_has_a_row_for_each():
    fit, _ = herds.stacked("herd")
    table = fit.heritability("herd")
    assert table.index.tolist() == ["weight", "score", "ticks"]
    assert_allclose(table.loc["score"], fit.vpredict("V1 / (V1 + 1)").iloc[0], rtol=1e-5)


@pytest.mark.parametrize("kind", ["logit", "probit score"])
def test_cullis_and_oakey_come_from_the_errors_of_prediction(kind):
    fit = herds.fitted(kind)
    shares = np.eye(40) - fit.Ci.to_numpy()[4:, 4:] / fit.varcomp["estimate"].iloc[0]
    assert_allclose(shares.diagonal(), fit.reliability[0]["effect"])
    assert fit.heritability(0, "cullis").iloc[0, 0] == pytest.approx((np.trace(shares) - shares.sum() / 40) / 39)
    assert fit.heritability(0, "oakey").iloc[0, 0] == pytest.approx(np.trace(shares) / 39)


@pytest.mark.filterwarnings("ignore::sommerpy.ConvergenceWarning", "ignore::sommerpy.ModelWarning")
def test_a_variance_without_a_bound_or_at_zero():
    data = herds.records().assign(alike=lambda d: d["herd"] % 2, even=np.arange(960) % 2)
    unbounded = sp.mmes("alike ~ 1", "herd", data=data, family=PROBIT)
    assert unbounded.varcomp["status"].iloc[0] == "unbounded"
    with pytest.raises(ValueError, match="do not bound the variance of herd"):
        unbounded.predict(random=False, marginal=True)
    vanished = sp.mmes("even ~ 1", "herd", data=data, family=PROBIT)
    for options in ({}, {"scale": "observed"}, {"method": "cullis"}, {"method": "oakey"}):
        assert unbounded.heritability(0, **options).isna().all(axis=None)
        table = vanished.heritability(0, **options)
        assert table.iloc[0, 0] == pytest.approx(0.0, abs=1e-12) and table.iloc[0, 1:].isna().all()


@pytest.mark.parametrize(
    ("response", "options", "scale", "message"),
    [
        ("weight", {"family": families.Gamma()}, "link", "has no residual variance"),
        ("weight", {"family": families.Gamma()}, "observed", "no mean"),
        ("sick", {"family": families.Binomial(links.Cauchy()), "integration": "pql"}, "link", 'scale="observed"'),
        ("sick", {"family": families.Binomial(), "dispersion": 2.0}, "link", "random units term"),
        ("sick", {"family": families.Binomial()}, "response", "scale must be one of"),
    ],
)
@pytest.mark.filterwarnings("ignore::statsmodels.tools.sm_exceptions.DomainWarning")
def test_refusals(response, options, scale, message):
    fit = sp.mmes(f"{response} ~ 1", "herd", data=herds.records(), **options)
    with pytest.raises(ValueError, match=message):
        fit.heritability(0, scale=scale)
    with pytest.raises(ValueError, match="on the scale of the link"):
        fit.heritability(0, "cullis", "observed")
