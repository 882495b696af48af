"""Predictions on the scale of the response, against closed forms, quadrature and statsmodels."""

import herds
import numpy as np
import pandas as pd
import pytest
import textbook
import trials
from numpy.testing import assert_allclose
from scipy import integrate, special, stats
from statsmodels.genmod import families
from statsmodels.miscmodels.ordinal_model import OrderedModel
from statsmodels.tools.numdiff import approx_fprime

import sommerpy as sp

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

links = families.links
NEW = pd.DataFrame({"feed": list("abc"), "x": [-1.0, 0.0, 2.0]}, index=[5, 5, 2])
PROBIT = families.Binomial(links.Probit())
EP = 0.015  # the share by which EP's errors may differ from those of the exact likelihood


@pytest.mark.parametrize("kind", herds.KINDS)
@pytest.mark.parametrize("marginal", [False, True])
def test_means_and_their_errors_are_those_of_the_exact_likelihood(kind, marginal):
    def means(parameters):
        eta = herds.over_herds(parameters * np.where(np.arange(len(parameters)) == 4, marginal, 1), NEW)
        return herds.WEIGHTS @ herds.moments(kind, eta, parameters[5:])[0]

    expected, covariance = herds.by_delta_method(kind, means)
    fit = herds.fitted(kind)
    frame = fit.get_prediction(NEW, random=False, marginal=marginal).summary_frame()
    assert_allclose(fit.predict(NEW, random=False, marginal=marginal), expected, rtol=1e-7)
    assert_allclose(frame["mean"], expected, rtol=1e-7)
    assert_allclose(frame["mean_se"], np.sqrt(covariance.diagonal()), rtol=EP)
    narrow = fit.get_prediction(NEW, random=False, marginal=marginal).conf_int(0.999)
    assert_allclose(narrow[1] - narrow[0], 2 * stats.norm.ppf(0.5005) * frame["mean_se"], rtol=0.02)


@pytest.mark.parametrize("kind", ["probit score", "logit score", "cloglog score"])
def test_marginal_probabilities_are_those_of_the_exact_likelihood(kind):
    def chances(parameters):
        return np.tensordot(
            herds.WEIGHTS, herds.probabilities(kind, herds.over_herds(parameters, NEW), parameters[5:]), 1
        )

    expected, covariance = herds.by_delta_method(kind, chances)
    prediction = herds.fitted(kind).get_prediction(NEW, random=False, which="probability", marginal=True)
    assert prediction.predicted_mean.columns.tolist() == [1, 2, 3, 5]
    assert_allclose(prediction.predicted_mean.to_numpy().ravel(), expected, rtol=1e-7)
    assert_allclose(prediction.se_mean.to_numpy().ravel(), np.sqrt(covariance.diagonal()), rtol=EP)
    frame = prediction.summary_frame()
    assert ((frame["mean_ci_lower"] < frame["mean"]) & (frame["mean"] < frame["mean_ci_upper"])).all(axis=None)


@pytest.mark.parametrize("link", ["probit", "logit"])
def test_probabilities_without_random_effects_are_statsmodels(link):
    names = pd.CategoricalDtype(["none", "mild", "bad", "awful"], ordered=True)
    data = herds.records()
    data["score"] = pd.Categorical.from_codes(np.searchsorted(herds.SCORES, data["score"]), dtype=names)
    model = OrderedModel(data["score"], herds.design(data)[:, 1:], distr=link)
    witness = model.fit(method="newton", disp=False)
    fit = sp.mmes("score ~ feed + x", data=data, family=sp.Ordinal(link), reml=False)
    prediction = fit.get_prediction(NEW, which="probability")
    assert prediction.predicted_mean.columns.tolist() == ["none", "mild", "bad", "awful"]
    assert_allclose(prediction.predicted_mean, witness.predict(herds.design(NEW)[:, 1:]), atol=1e-5)
    J = approx_fprime(witness.params, lambda at: model.predict(at, herds.design(NEW)[:, 1:]).ravel(), centered=True)
    errors = np.sqrt(np.diag(J @ witness.cov_params().to_numpy() @ J.T))
    assert_allclose(prediction.se_mean.to_numpy().ravel(), errors, rtol=3e-3)

    # The highest class has the interval of its threshold less η.
    last = lambda at: model.transform_threshold_params(at)[-2] - herds.design(NEW)[:, 1:] @ at[:3]  # noqa: E731
    J = approx_fprime(witness.params, last, centered=True)
    margins = 1.96 * np.sqrt(np.diag(J @ witness.cov_params().to_numpy() @ J.T))
    ends = herds.LATENT[link].sf(last(witness.params.to_numpy()) + np.outer([1, -1], margins))
    assert_allclose(prediction.conf_int().xs("awful", axis=1, level="class").T, ends, rtol=3e-3)


def test_the_interval_of_a_middle_class_follows_it_over_its_peak():
    fit = herds.fitted("probit score")
    new = pd.DataFrame({"feed": "b", "x": np.linspace(-2, 6, 9), "herd": "new"})
    ends = fit.get_prediction(new, which="probability").conf_int()
    eta = np.linspace(*fit.get_prediction(new, which="linear").conf_int().to_numpy().T, 500)
    chances = herds.probabilities("probit score", eta, herds.estimates("probit score")[5:])
    assert_allclose(ends[0], chances.min(axis=0), atol=0.02)
    assert_allclose(ends[1], chances.max(axis=0), atol=0.045)  # the thresholds' errors add a little


@pytest.mark.parametrize("variance", [1e-4, 1.0, 16.0, 400.0])
@pytest.mark.parametrize("link", ["logit", "cloglog"])
def test_the_average_is_accurate_at_any_variance(link, variance):
    fit = sp.mmes("sick ~ feed + x", "herd", data=herds.records(), family=herds.KINDS[link][1], covPar=[variance, 1])
    for eta, found in zip(fit.predict(NEW, False, which="linear"), fit.predict(NEW, False, marginal=True)):
        with np.errstate(over="ignore"):
            chance = lambda z: herds.LATENT[link].cdf(eta + z * variance**0.5) * stats.norm.pdf(z)  # noqa: B023, E731
            assert found == pytest.approx(integrate.quad(chance, -9, 9, points=[0], limit=200)[0], rel=1e-7)


def counts(random, **options):
    data = trials.trial().assign(y=lambda d: d["y"].round())
    model = sp.MixedModel.from_formula("y ~ env", data, random, family=families.Poisson(), context=trials.context())
    return model.fit(**options), data


def left_out(fit, rows=None, random=False):
    """Under the log link, the marginal mean is exp(η + v / 2)."""
    return 2 * np.log(fit.predict(rows, random, marginal=True) / fit.predict(rows, random))


@pytest.mark.parametrize(
    ("random", "covPar"),
    [
        ("vsm(ism(id), Gu=ped) + col", [0.3, 0.2]),
        ("vsm(usm(cbind(1, x)), ism(id), Gu=K)", [[[0.3, 0.1], [0.1, 0.2]]]),
        ("vsm(dsm(env), ism(id), Gu=G)", [np.diag([0.1, 0.2, 0.3, 0.4, 0.5])]),
        ("strm(vsm(ism(id)), vsm(ism(dam)), Gu=K)", [[[0.3, -0.1], [-0.1, 0.2]]]),
        ("vsm(ism(overlay(id, dam)), Gu=K) + units", [0.2, 0.1]),
        ("vsm(atm(env, levs='a'), ism(id))", [0.4]),
        ("vsm(ism(M))", [0.05]),
    ],
)
def test_each_row_has_its_own_prior_variance(random, covPar):
    fit, data = counts(random, covPar=[*covPar, 1.0])
    priors = textbook.priors(fit.estimate.problem, fit.estimate.theta)
    expected = sum(np.diag(term.Z @ (term.Z @ G).T) for term, G in zip(fit.design.random, priors))
    assert_allclose(left_out(fit), expected, atol=1e-10)
    assert_allclose(left_out(fit, random=True), 0.0, atol=1e-12)
    if "M" not in random:
        assert_allclose(left_out(fit, data), expected, atol=1e-10)


def test_new_rows_need_no_level_but_do_need_a_coordinate():
    sigma = np.array([[0.3, 0.1], [0.1, 0.2]])
    fit, _ = counts("vsm(usm(cbind(1, x)), ism(id), Gu=K) + env:col", covPar=[sigma, 0.25, 1.0])
    new = pd.DataFrame({"env": "a", "x": [0.0, 2.0]})
    typical = np.diag(trials.context()["K"].to_frame()).mean()
    assert_allclose(left_out(fit, new), typical * np.array([0.3, 1.5]) + 0.25)
    with pytest.raises(ValueError, match="no column 'x'"):
        left_out(fit, new[["env"]])
    with pytest.warns(sp.ModelWarning, match="x is missing"):
        assert left_out(fit, new.assign(x=[np.nan, 1.0])).isna().tolist() == [True, False]


def test_only_what_the_records_say_nothing_about_is_averaged_over():
    random = "vsm(ism(id), Gu=ped) + vsm(ism(C(rep)), ism(dam)) + vsm(metricm(north))"
    fit, _ = counts(random, covPar=[0.3, 0.2, [0.1, 2.0], 1.0])
    new = pd.DataFrame(
        {"env": "a", "id": ["g13", "new", "g01"], "rep": [0, 0, 7], "dam": "g01", "north": [2.0, 2.5, 3]}
    )
    variances = np.diag(trials.context()["ped"].to_frame())
    assert_allclose(left_out(fit, new, random=True), [0.0, 0.3 * variances.mean(), 0.2], atol=1e-12)
    assert left_out(fit, new).iloc[2] == pytest.approx(0.3 + 0.2 + 0.1)

    # What is averaged over is no longer an error.
    plain, marginal = (fit.get_prediction(new, marginal=flag) for flag in (False, True))
    shrinkage = (plain.se_mean / plain.predicted_mean) ** 2 - (marginal.se_mean / marginal.predicted_mean) ** 2
    assert_allclose(shrinkage, left_out(fit, new, random=True), atol=1e-7)


@pytest.mark.parametrize("rcov", ["vsm(dsm(sex), ism(units))", "dsumm(units, by=sex)"])
@pytest.mark.parametrize(("response", "family"), [("sick", PROBIT), ("score", sp.Ordinal())])
def test_a_liability_has_the_residual_variance_of_its_row(response, family, rcov):
    data = herds.records().assign(sex=["f", "m"] * 480)
    wider = data["liability"] * np.where(data["sex"] == "m", 1.6, 1.0)
    data = data.assign(sick=1 * (wider > 0), score=np.searchsorted([0, 1], wider))
    fit = sp.mmes(f"{response} ~ feed + x", "herd", rcov, data, family=family)
    herd, *_, male = fit.varcomp["estimate"]
    cuts = np.array(getattr(fit.family, "thresholds", [0.0]))[:, None]
    eta = fit.predict(random=False, which="linear").to_numpy()
    expected = special.ndtr((eta - cuts) / np.sqrt(herd + np.where(data["sex"] == "m", male, 1.0))).sum(axis=0)
    assert_allclose(fit.predict(random=False, marginal=True), expected)
    assert_allclose(fit.predict(data[::-1], random=False, marginal=True), expected[::-1])

    eta = fit.means("feed").table["estimate"].to_numpy()
    expected = special.ndtr((eta - cuts) / np.sqrt((1 + male) / 2)).sum(axis=0)
    assert_allclose(fit.means("feed", scale="response").table["estimate"], expected)
    with pytest.raises(ValueError, match="depends on 'sex'"):
        fit.predict(data.drop(columns="sex"))
    with pytest.raises(ValueError, match="No record has the sex"):
        fit.predict(data.assign(sex="unknown"))


def test_each_row_takes_the_family_of_its_trait():
    fit, data = herds.stacked()
    new = data.sample(30, random_state=0)
    eta = fit.predict(new, random=False, which="linear").to_numpy()
    v = new["trait"].map(pd.Series(np.diag(fit.covariance(0)), fit.covariance(0).index)).to_numpy()
    cuts = np.r_[-np.inf, fit.family.families["score"].thresholds, np.inf]
    chances = np.diff(special.ndtr((cuts - eta[:, None]) / np.sqrt(1 + v[:, None])))
    is_score = (new["trait"] == "score").to_numpy()
    expected = np.select([is_score, new["trait"] == "ticks"], [chances @ herds.SCORES, np.exp(eta + v / 2)], eta)
    assert_allclose(fit.predict(new, random=False, marginal=True), expected)
    found = fit.predict(new, random=False, which="probability", marginal=True)
    assert_allclose(found, np.where(is_score[:, None], chances, np.nan))
    is_weight = (new["trait"] == "weight").to_numpy()
    frames = [fit.get_prediction(new, which=which).summary_frame()[is_weight] for which in ("mean", "linear")]
    assert_allclose(*frames, rtol=1e-8)
    assert_allclose(fit.predict(data), fit.fittedvalues)
    with pytest.raises(ValueError, match="'trait'"):
        fit.predict(new.drop(columns="trait"))


def test_a_censored_trait_is_predicted_before_its_censoring():
    data = herds.records().assign(alive=lambda d: d["weight"] > 11, weight=lambda d: d["weight"].clip(upper=11))
    fit = sp.mmes("weight ~ feed + x", "herd", data=data, family=sp.Censored(right="alive"))
    linear = fit.get_prediction(NEW, False, "linear").summary_frame()
    assert_allclose(fit.get_prediction(NEW, False, marginal=True).summary_frame(), linear, rtol=1e-8)


@pytest.mark.parametrize("integration", ["ep", "pql"])
@pytest.mark.parametrize("kind", ["logit", "cloglog", "Gamma"])
def test_an_interval_is_that_of_the_link_carried_over(kind, integration):
    response, family = herds.KINDS[kind]
    fit = sp.mmes(f"{response} ~ feed + x", "herd", data=herds.records(), family=family, integration=integration)
    new = pd.DataFrame({"feed": "a", "x": [-60.0, 0.0, 8.0, 150.0], "herd": 3})
    expected = family.link.inverse(fit.get_prediction(new, which="linear").conf_int(0.001).to_numpy())
    assert_allclose(fit.get_prediction(new).conf_int(0.001), expected, rtol=1e-7, atol=2e-9)


@pytest.mark.filterwarnings("ignore::statsmodels.tools.sm_exceptions.DomainWarning")
@pytest.mark.parametrize(("link", "end", "limit"), [(links.InversePower, 1, np.inf), (links.Identity, 0, 0)])
def test_an_interval_stops_at_the_end_of_the_range(link, end, limit):
    oats = sp.datasets.load("oats")
    fit = sp.mmes("yield ~ nitrogen", "block", data=oats, family=families.Gamma(link()))
    root = -fit.params.iloc[0] / fit.params.iloc[1]
    new = pd.DataFrame({"nitrogen": [0.3, 0.95 * root]})
    ends = fit.get_prediction(new, random=False).conf_int()
    assert ends.iloc[1, end] == pytest.approx(limit, abs=1e-9) and (ends >= 0).all(axis=None)
    linear = fit.get_prediction(new, random=False, which="linear").conf_int()
    assert_allclose(ends.iloc[0], np.sort(link().inverse(linear.iloc[0])))
    with pytest.raises(ValueError, match="cannot be averaged over"):
        fit.predict(new, random=False, marginal=True)


def test_a_quasi_likelihood_has_marginal_means():
    fit = sp.mmes("clumps ~ feed + x", "herd", data=herds.records(), family=families.Poisson(), dispersion="estimated")
    variance, error = fit.varcomp[["estimate", "std_error"]].iloc[0]
    linear = fit.get_prediction(NEW, False, "linear")
    marginal = fit.get_prediction(NEW, False, marginal=True)
    assert_allclose(marginal.predicted_mean, np.exp(linear.predicted_mean + variance / 2))
    assert_allclose(marginal.se_mean / marginal.predicted_mean, np.hypot(linear.se_mean, error / 2), rtol=1e-6)


def test_no_rows_and_rows_that_cannot_be_predicted():
    fit = herds.fitted("logit score")
    for which in ("mean", "probability"):
        assert fit.get_prediction(NEW[:0], False, which, marginal=True).summary_frame().empty
        with pytest.warns(sp.ModelWarning, match="1 of the 3 rows"):
            frame = fit.get_prediction(NEW.assign(feed=list("azc")), False, which, marginal=True).summary_frame()
        assert frame.drop(columns="reason", level=0 if which == "probability" else None).iloc[1].isna().all()
        assert frame["reason"].notna().tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.predict(which="probability"), "Only an Ordinal"),
        (lambda fit: fit.means("feed", which="probability"), "Only an Ordinal"),
        (lambda fit: fit.predict(which="linear", marginal=True), "marginal=True is for"),
        (lambda fit: fit.means("feed", marginal=True), 'scale="response"'),
        (lambda fit: fit.predict(marginal="yes"), "True or False"),
        (lambda fit: fit.means("feed", scale="observed"), "scale must be one of"),
        (lambda fit: fit.means(np.eye(4), scale="response"), "need not be a mean"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call(herds.fitted("logit"))


@pytest.mark.filterwarnings("ignore:Separation")
@pytest.mark.parametrize(
    ("kind", "end", "which", "limit"),
    [
        ("logit", 0, "mean", 0),
        ("cloglog", 1, "mean", 1),
        ("Poisson", 0, "mean", 0),
        ("probit score", 1, "mean", 1),
        ("logit score", 5, "probability", [0, 0, 0, 1]),
    ],
)
def test_a_separated_level_is_at_its_end_and_moves_nothing(kind, end, which, limit):
    response, family = herds.KINDS[kind]
    data = herds.records()
    data.loc[data["feed"] == "a", response] = end
    fit, rest = (
        sp.mmes(f"{response} ~ feed", "herd", data=d, family=family) for d in (data, data.query("feed != 'a'"))
    )
    for marginal in (False, True):
        frame = fit.get_prediction(NEW, False, which, marginal=marginal).summary_frame()
        assert_allclose(frame["mean"].iloc[0], limit, atol=1e-15)
        assert frame.iloc[0].notna().sum() == np.size(limit)
        assert_allclose(frame[1:], rest.get_prediction(NEW[1:], False, which, marginal=marginal).summary_frame(), 1e-3)

        means = fit.means("feed", scale="response", which=which, marginal=marginal)
        assert_allclose(means.table["estimate"], frame["mean"].to_numpy().ravel())
        assert means.conf_int().loc["a"].isna().all(axis=None)
        assert means.pairwise()["SED"].isna().tolist() == np.repeat([True, True, False], np.size(limit)).tolist()
    for scale in ("link", "observed"):
        assert_allclose(fit.heritability(0, scale=scale), rest.heritability(0, scale=scale), rtol=1e-3)
