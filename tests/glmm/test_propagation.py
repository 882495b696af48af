"""Whole fits by expectation propagation: what they must not depend on, and what they must not hide."""

import warnings
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import special
from statsmodels.genmod import families
from statsmodels.genmod.families import links

import sommerpy as sp
from sommerpy.engines import planner
from sommerpy.linalg.sparse import factor
from sommerpy.optimize import loop

pytestmark = pytest.mark.filterwarnings("error", "ignore:The (InversePower|Identity) link")

PROBIT = families.Binomial(links.Probit())


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(3)
    frame = pd.DataFrame({"group": np.repeat(np.arange(25), 6), "x": rng.normal(size=150), "level": list("abc") * 50})
    eta = 0.4 * frame["x"] + 0.7 * rng.normal(size=25)[frame["group"]]
    liability = eta + rng.normal(size=150)
    trials = rng.integers(2, 9, 150)
    return frame.assign(
        n=trials,
        s=rng.binomial(trials, special.expit(eta)),
        ill=1 * (liability > 0),
        score=np.digitize(liability, [-0.6, 0.2, 1.0]),
        count=rng.poisson(np.exp(eta + 0.5)),
        size=rng.gamma(8, (3 + np.exp(eta)) / 8),
        late=liability > 0.5,
        time=liability.clip(upper=0.5),
    )


def variances(fit):
    return fit.varcomp["estimate"].to_numpy()


@pytest.mark.parametrize(
    ("response", "family"),
    [
        ("ill", families.Binomial()),
        ("ill", PROBIT),
        ("ill", families.Binomial(links.CLogLog())),
        ("count", families.Poisson()),
    ],
)
def test_without_random_terms_ml_is_a_glm(data, response, family):
    fit = sp.mmes(f"{response} ~ x", data=data, family=family, reml=False)
    glm = sm.GLM(data[response], sm.add_constant(data["x"]), family).fit(method="newton")
    assert_allclose([fit.llf, fit.aic, *fit.params, *fit.bse], [glm.llf, glm.aic, *glm.params, *glm.bse], rtol=1e-4)


def test_with_nothing_censored_it_is_the_gaussian_fit(data):
    arguments = {"random": "~ group", "data": data.assign(late=False), "weights": "n"}
    plain = sp.mmes("size ~ x", **arguments)
    censored = sp.mmes("size ~ x", family=sp.Censored(right="late"), **arguments)
    assert censored.llf == pytest.approx(plain.llf, abs=1e-6)
    assert_allclose(variances(censored), variances(plain), rtol=1e-3)


@pytest.mark.parametrize("family", [families.Binomial(), PROBIT])
def test_proportions_give_what_their_trials_give_one_by_one(data, family):
    trials = data.loc[data.index.repeat(data["n"])]
    trials = trials.assign(ill=1 * (trials.groupby(level=0).cumcount() < trials["s"]))
    apart = sp.mmes("ill ~ x + level", "~ group", data=trials, family=family)
    together = sp.mmes("binm(s, trials=n) ~ x + level", "~ group", data=data, family=family)
    # The two have different sites, so they are different approximations.
    assert_allclose(variances(together), variances(apart), rtol=2e-3)
    orders = np.log(special.comb(data["n"], data["s"])).sum()
    assert together.llf == pytest.approx(apart.llf + orders, abs=0.02)


@pytest.mark.parametrize(("response", "family"), [("score", sp.Ordinal()), ("count", families.Poisson())])
def test_the_order_of_rows_and_the_coding_of_levels_do_not_matter(data, response, family):
    first = sp.mmes(f"{response} ~ x + level", "~ group", data=data, family=family)
    second = sp.mmes(f"{response} ~ 0 + level + x", "~ group", data=data.sample(frac=1, random_state=0), family=family)
    assert second.llf == pytest.approx(first.llf, abs=1e-6)
    assert_allclose(second.fittedvalues.sort_index(), first.fittedvalues, rtol=1e-4)


@pytest.mark.parametrize("unit", [1e-7, 1e7])
@pytest.mark.parametrize(
    ("response", "family", "power"),
    [("size", families.Gamma(), -2), ("size", families.Gamma(links.Log()), 0), ("time", sp.Censored(right="late"), 2)],
)
def test_the_units_of_the_response_do_not_matter(data, response, family, power, unit):
    plain, scaled = (sp.mmes(f"I({k} * {response}) ~ x", "~ group", data=data, family=family) for k in (1, unit))
    assert scaled.converged
    assert variances(scaled)[0] == pytest.approx(unit**power * variances(plain)[0], rel=1e-3)


def test_vast_counts_are_their_logarithms(data):
    counts = data.assign(count=np.round(1e9 * data["size"]))
    fit = sp.mmes("count ~ x", "~ group + units", data=counts, family=families.Poisson())
    assert_allclose(variances(fit)[:2], variances(sp.mmes("log(count) ~ x", "~ group", data=counts)), rtol=1e-3)


def test_a_group_far_above_the_rest_does_not_overshoot():
    group = np.repeat(np.arange(300), 3)
    counts = pd.DataFrame({"group": group, "y": np.random.default_rng(1).poisson(np.where(group == 0, 5000, 2))})
    fit = sp.mmes("y ~ 1", "~ group", data=counts, family=families.Poisson(), reml=False)
    assert fit.converged and fit.fittedvalues[0] == pytest.approx(5000, rel=0.03)


@pytest.mark.parametrize(
    ("response", "family"),
    [
        ("ill", families.Binomial(links.Cauchy())),
        ("size", families.Gamma(links.Identity())),
        ("size", families.InverseGaussian(links.Log())),
    ],
)
def test_a_density_that_is_not_log_concave_converges(data, response, family):
    assert sp.mmes(f"{response} ~ x", "~ group", data=data, family=family).converged


def test_a_record_with_a_fixed_effect_to_itself_has_no_say(data):
    alone = data.assign(level=np.where(data.index == data["count"].idxmax(), "z", data["level"]))
    arguments = {"fixed": "count ~ level", "random": "~ group", "family": families.Poisson()}
    whole = sp.mmes(data=alone, **arguments)
    assert_allclose(variances(whole), variances(sp.mmes(data=alone[alone["level"] != "z"], **arguments)), rtol=1e-4)


@pytest.mark.parametrize("reml", [True, False])
@pytest.mark.parametrize("empty", ["a", "c"])
@pytest.mark.parametrize(
    ("response", "family", "value"),
    [("ill", families.Binomial(), 0), ("ill", PROBIT, 1), ("count", families.Poisson(), 0), ("score", sp.Ordinal(), 3)],
)
def test_separated_records_move_nothing_else(data, response, family, value, empty, reml):
    data = data.assign(**{response: data[response].mask(data["level"] == empty, value)})
    arguments = {"fixed": f"{response} ~ level + x", "random": "~ group", "family": family, "reml": reml}
    with pytest.warns(sp.ModelWarning, match=f"Separation: .*'{empty}'"):
        fit = sp.mmes(data=data, **arguments)
    rest = sp.mmes(data=data[data["level"] != empty], **arguments)
    assert fit.converged and fit.llf == pytest.approx(rest.llf, abs=1e-3)
    assert_allclose(
        [variances(fit)[0], fit.params["x"], fit.bse["x"]],
        [variances(rest)[0], rest.params["x"], rest.bse["x"]],
        rtol=1e-3,
    )
    assert_allclose(fit.fittedvalues[data["level"] == empty], value, atol=1e-9)


@pytest.mark.parametrize("reml", [True, False])
@pytest.mark.parametrize("family", [families.Binomial(), PROBIT, sp.Ordinal()], ids=["logit", "probit", "ordinal"])
def test_levels_that_sort_the_records_have_no_variance_to_report(data, family, reml):
    sorted_ = data.assign(y=data["group"] % (3 if isinstance(family, sp.Ordinal) else 2))
    with pytest.warns(sp.ConvergenceWarning, match="do not bound the variance of 'group'"):
        fit = sp.mmes("y ~ 1", "~ group", data=sorted_, family=family, reml=reml)
    assert not fit.converged
    assert fit.varcomp["status"].iloc[0] == "unbounded" and fit.varcomp[["estimate", "std_error"]].iloc[0].isna().all()


@pytest.mark.parametrize(("response", "family"), [("ill", families.Binomial()), ("score", sp.Ordinal())])
def test_a_term_for_each_score_is_refused(data, response, family):
    with pytest.raises(ValueError, match="cannot be overdispersed"):
        sp.mmes(f"{response} ~ x", "~ group + units", data=data, family=family)


def test_known_covariances_still_leave_the_thresholds_to_estimate(data):
    model = sp.MixedModel.from_formula("score ~ x", data, "~ group", family=sp.Ordinal())
    fit = model.fit()
    again = model.fit(covPar=[variances(fit)[0], 1])
    assert_allclose([again.llf, *again.family.thresholds], [fit.llf, *fit.family.thresholds], atol=1e-3)
    assert (again.df_modelwc, model.fit(covPar=fit).df_modelwc) == (fit.df_modelwc - 1, fit.df_modelwc)
    assert model.fit(covPar=[500, 1]).converged and model.fit(covPar=[0, 1]).llf < fit.llf


def test_a_short_climb_warns_and_can_be_resumed_or_started_afresh(data):
    model = sp.MixedModel.from_formula("count ~ x", data, "~ group", family=families.Poisson())
    with pytest.warns(sp.ConvergenceWarning, match="maxIters"):
        short = model.fit(control={"convergence": {"maxIters": 1}})
    assert model.fit(start=short).llf == pytest.approx(model.fit(starts=3).llf, abs=1e-5)


def test_new_weights_are_neither_planned_nor_analysed_again(monkeypatch):
    rng = np.random.default_rng(1)
    counts = pd.DataFrame({"a": np.repeat(np.arange(600), 3), "b": rng.integers(0, 30, 1800)})
    counts["y"] = rng.poisson(np.exp(1 + 0.5 * rng.normal(size=600))[counts["a"]])
    analysis = Mock(wraps=factor.Analysis)
    survey = Mock(wraps=planner._survey)
    monkeypatch.setattr(factor, "Analysis", analysis)
    monkeypatch.setattr(planner, "_survey", survey)
    fit = sp.mmes("y ~ 1", "~ a + b", data=counts, family=families.Poisson(), control={"solve": {"method": "ldlt"}})
    assert len(fit.estimate.history) > 2 and (analysis.call_count, survey.call_count) == (1, 1)


PCG = {"solve": {"method": "pcg"}}
FIELD = "vsm(csm(level), ism(pair))"


@pytest.mark.parametrize(
    ("response", "options", "has_likelihood"),
    [
        ("count", {"family": families.Poisson()}, True),
        ("count", {"family": families.Poisson(), "integration": "pql"}, False),
        ("count", {"family": families.Poisson(), "dispersion": "estimated"}, False),
        ("count", {"family": families.Poisson(), "dispersion": 2}, False),
        ("count", {"family": families.Poisson(), "rcov": "vsm(dsm(level), ism(units))"}, False),
        ("count", {"family": families.Poisson(), "rcov": FIELD}, False),
        ("count", {"family": families.Poisson(), "control": PCG}, False),
        ("count", {"family": families.Tweedie(var_power=1.5)}, False),
        ("size", {"family": families.Gamma(links.Log()), "dispersion": 0.2}, True),
        ("ill", {"family": PROBIT, "rcov": FIELD}, True),
        ("ill", {"family": families.Binomial(), "rcov": FIELD, "integration": "pql"}, False),
        ("ill", {"family": PROBIT, "control": PCG, "covPar": [0.5, 1]}, False),
        ("score", {"family": sp.Ordinal(), "control": PCG, "covPar": [0.5, 1]}, False),
    ],
)
def test_ep_is_taken_wherever_there_is_a_likelihood(data, response, options, has_likelihood):
    fit = sp.mmes(f"{response} ~ x", "~ group", data=data.assign(pair=data.index // 3), **options)
    assert fit.converged and np.isfinite(fit.llf) == has_likelihood


@pytest.mark.parametrize(
    ("response", "options", "message"),
    [
        ("ill", {"family": families.Binomial(), "rcov": FIELD}, "probit link.*random"),
        ("score", {"family": sp.Ordinal("logit"), "rcov": FIELD}, "probit link.*random"),
        ("ill", {"family": PROBIT, "control": PCG}, "covPar"),
        ("score", {"family": sp.Ordinal(), "integration": "pql"}, "posterior mode"),
        ("count", {"family": families.Tweedie(var_power=1.5), "integration": "ep"}, "no likelihood"),
        ("count", {"family": families.Poisson(), "dispersion": "estimated", "integration": "ep"}, "units term"),
        ("count", {"family": families.Poisson(), "integration": "pql", "starts": 2}, "PQL"),
        ("count", {"family": families.Poisson(), "integration": "laplace"}, "integration"),
    ],
)
def test_refusals(data, response, options, message):
    with pytest.raises(ValueError, match=message):
        sp.mmes(f"{response} ~ x", "~ group", data=data.assign(pair=data.index // 3), **options)


def test_counts_in_one_group_alone_have_no_variance_to_report(data):
    with pytest.warns(sp.ConvergenceWarning, match="do not bound"):
        sp.mmes("I(5 * (group == 0)) ~ 1", "~ group", data=data, family=families.Poisson())


@pytest.mark.parametrize("reml", [True, False])
@pytest.mark.parametrize("by", ["x", "level"])
def test_a_class_without_a_finite_width_is_refused(data, by, reml):
    data = data.assign(y=np.digitize(data["x"], [-0.5, 0.5]) if by == "x" else data["ill"] + (data["level"] == "a"))
    with pytest.raises(ValueError, match="class 1 .* infinitely far apart"):
        sp.mmes("y ~ x + level", "~ group", data=data, family=sp.Ordinal(), reml=reml)


def test_a_wide_class_is_not(data):
    blurred = np.digitize(data["x"] + np.random.default_rng(0).normal(0, 0.15, 150), [-0.6, 0.6])
    assert sp.mmes("y ~ x", "~ group", data=data.assign(y=blurred), family=sp.Ordinal()).family.thresholds[1] > 5


def test_a_trait_that_is_wholly_separated_is_refused(data):
    stacked = data.assign(sign=1 * (data["x"] > 0)).melt(["group", "x"], ["sign", "size"], "trait")
    family = sp.familym("trait", {"sign": families.Binomial(), "size": families.Gaussian()})
    with pytest.raises(ValueError, match="Complete separation.*'sign'"):
        sp.mmes("value ~ trait * x", "~ vsm(dsm(trait), ism(group))", data=stacked, family=family)


@pytest.mark.parametrize("growth", ["bounded", "wild"])
def test_groups_that_are_all_alike_have_no_variance(growth, monkeypatch):
    """Their average information is rounding error. Secants that it has spoilt must not certify a maximum."""
    if growth == "wild":
        monkeypatch.setattr(loop, "_growth", lambda *_: 1e9)
    alike = pd.DataFrame({"y": np.arange(960) % 2, "group": np.arange(960) // 24})
    with warnings.catch_warnings(action="ignore" if growth == "wild" else "error"):
        fit = sp.mmes("y ~ 1", "~ group", data=alike, family=families.Binomial())
    assert (fit.converged and variances(fit)[0] == 0) or (growth == "wild" and not fit.converged)


def test_residuals_follow_a_liability_whose_variance_differs(data):
    fit = sp.mmes("ill ~ x", "~ group", "~ vsm(dsm(level), ism(units))", data, family=PROBIT)
    mu = fit.fittedvalues
    assert np.ptp(variances(fit)[1:]) > 0.2
    assert_allclose(fit.resid_pearson, (data["ill"] - mu) / np.sqrt(mu * (1 - mu)), rtol=1e-6)
    assert fit.deviance == pytest.approx(-2 * np.log(np.where(data["ill"], mu, 1 - mu)).sum())


def test_the_likelihood_does_not_depend_on_where_the_thresholds_start(data):
    fit = sp.mmes("score ~ x + level", "~ group", data=data, family=sp.Ordinal())
    assert sp.mmes("score ~ x + level", "~ group", data=data, family=fit.family).llf == pytest.approx(fit.llf, abs=1e-5)


BY_LEVEL = ["vsm(dsm(level), ism(units))", "dsumm(units, by=level)"]


@pytest.mark.parametrize("rcov", BY_LEVEL)
@pytest.mark.parametrize("family", [PROBIT, sp.Ordinal()])
def test_reml_does_not_inflate_a_free_scale_of_binary_records_with_effects_of_their_own(family, rcov):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(
        {"group": np.arange(4000) // 100, "level": ["a", "b"] * 2000, "herd": rng.integers(40, size=4000)}
    )
    liability = rng.normal(size=40)[data["group"]] + rng.normal(size=4000) * np.where(data["level"] == "a", 1, 1.5)
    model = sp.MixedModel.from_formula(
        "ill ~ level:C(herd)", data.assign(ill=liability > 0), "~ group", rcov, family=family
    )
    fit = model.fit()
    estimate, error = fit.varcomp[["estimate", "std_error"]].iloc[-1]
    assert fit.converged and abs(estimate - 1.5**2) < 2 * error < 0.8


@pytest.mark.parametrize("rcov", BY_LEVEL)
@pytest.mark.parametrize(("response", "reml"), [("ill", False), ("score", True)])
def test_the_residual_variance_of_scores_that_are_pure_chance_is_unbounded(data, response, reml, rcov):
    extremes = data.index % 2 * data[response].max()
    data = data.assign(y=np.where(data["level"] == "c", extremes, data[response]))
    with pytest.warns(sp.ConvergenceWarning, match="do not bound"):
        fit = sp.mmes("y ~ level", "~ group", rcov, data, family=sp.Ordinal(), reml=reml)
    assert fit.varcomp["status"].iloc[-1] == "unbounded" and np.isnan(fit.varcomp["estimate"].iloc[-1])
    assert fit.heritability("group").isna().all(axis=None)


def test_so_is_one_that_nothing_gives_a_scale(data):
    with pytest.warns(sp.ConvergenceWarning, match="do not bound"):
        sp.mmes("ill ~ level", rcov=BY_LEVEL[0], data=data, family=PROBIT, reml=False)


def test_two_words_are_not_sent_to_be_made_missing(data):
    with pytest.raises(ValueError, match="'yes'.*two outcomes"):
        sp.mmes("ill ~ x", "~ group", data=data.assign(ill=np.where(data["ill"], "yes", "no")), family=PROBIT)


def test_reml_needs_more_measured_values_than_fixed_effects(data):
    is_bound = data.index > 0
    data = data.assign(t=1.0 * ~is_bound, above=is_bound & (data["ill"] == 1), below=is_bound & (data["ill"] == 0))
    with pytest.raises(ValueError, match="uncensored in 1 of.*3 fixed effects.*reml=False"):
        sp.mmes("t ~ level", "~ group", data=data, family=sp.Censored("below", "above"))
