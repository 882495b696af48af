"""The results of generalised fits: errors, tests and what a fit hands on."""

import pickle

import generalised
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from generalised import CASES, FREE_ALPHA, fit, fitted, grouped
from numpy.testing import assert_allclose
from scipy import special, stats
from statsmodels.genmod import families
from statsmodels.miscmodels.ordinal_model import OrderedModel
from statsmodels.tools.numdiff import approx_hess

import sommerpy as sp

pytestmark = pytest.mark.filterwarnings("error")
DATA = grouped()


@pytest.mark.parametrize("link", ["probit", "logit"])
def test_an_ordinal_regression_is_that_of_statsmodels(link):
    """Their first threshold is minus our intercept, and their others are logarithms of gaps."""
    model = sp.mmes("score ~ x + diet", data=DATA, family=sp.Ordinal(link), reml=False)
    theirs = OrderedModel.from_formula("score ~ x + diet", DATA, distr=link).fit(method="newton", disp=False)
    gaps = np.exp(theirs.params[-2:].to_numpy())
    J = np.zeros((6, 6))
    J[0, 3] = -1
    J[1:4, :3] = np.eye(3)
    J[4:, 4:] = np.tril([gaps, gaps])
    covariance = J @ theirs.cov_params().to_numpy() @ J.T
    names = ["Intercept", *theirs.params.index[:3]]

    assert model.llf == pytest.approx(theirs.llf) and model.aic == pytest.approx(theirs.aic)
    assert_allclose(model.cov_params().loc[names, names], covariance[:4, :4], rtol=5e-3, atol=1e-6)
    assert_allclose(model.bse[names], np.sqrt(covariance.diagonal()[:4]), rtol=2e-3)
    assert model.thresholds.index.tolist() == ["1|2", "2|3", "3|4"]
    assert_allclose(model.thresholds["estimate"], [0, *gaps.cumsum()], rtol=1e-4)
    assert_allclose(model.thresholds["std_error"], [0, *np.sqrt(covariance.diagonal()[4:])], rtol=2e-3)
    wald = theirs.wald_test("diet[T.b] = 0, diet[T.c] = 0", scalar=True).statistic
    assert model.wald("conditional").loc["diet", "Wald"] == pytest.approx(wald, rel=2e-3)
    assert 2 * model.f_test("diet[T.b] = 0, diet[T.c] = 0").fvalue == pytest.approx(wald, rel=2e-3)
    assert model.t_test("Intercept = 0").sd == pytest.approx(covariance[0, 0] ** 0.5, rel=2e-3)
    assert model.alpha.empty


def test_a_negative_binomial_regression_is_that_of_statsmodels():
    model = fit("negative binomial", random=None, reml=False)
    theirs = smf.negativebinomial("clumped ~ x + diet", DATA).fit(method="newton", disp=False)
    assert model.llf == pytest.approx(theirs.llf) and model.bic == pytest.approx(theirs.bic)
    assert_allclose(model.bse, theirs.bse[model.bse.index], rtol=1e-3)
    assert_allclose(model.alpha.loc["alpha"], [theirs.params["alpha"], theirs.bse["alpha"]], rtol=5e-3)
    assert model.alpha.loc["alpha", "estimate"] == model.family.alpha and model.thresholds.empty


def test_an_alpha_that_is_held_or_at_its_limit_has_no_error():
    assert fit("negative binomial", control=None).alpha.loc["alpha"].tolist() == [1, 0]
    assert np.isnan(fit("negative binomial", integration="pql").alpha.loc["alpha", "std_error"])
    with pytest.warns(sp.ModelWarning, match="lower limit"):
        even = fit("negative binomial", data=DATA.assign(clumped=DATA["score"]), random=None)
    assert np.isnan(even.alpha.loc["alpha", "std_error"])


def ordinal_density(data, eta, gaps):
    cuts = np.r_[-np.inf, 0, gaps, np.inf]
    k = data["score"].to_numpy()[:, None]
    return special.ndtr(cuts[k] - eta) - special.ndtr(cuts[k - 1] - eta)


def censored_density(data, eta, own):
    normal = stats.norm(eta, own[0] ** 0.5)
    time = data[["time"]].to_numpy()
    return np.where(data[["alive"]], normal.sf(time), normal.pdf(time))


DENSITIES = {
    "logit": lambda data, eta, _: stats.bernoulli.pmf(data[["ill"]], special.expit(eta)),
    "poisson": lambda data, eta, _: stats.poisson.pmf(data[["count"]], np.exp(eta)),
    "negative binomial": lambda data, eta, own: stats.nbinom.pmf(
        data[["clumped"]], 1 / own[0], 1 / (1 + own[0] * np.exp(eta))
    ),
    "gamma": lambda data, eta, own: stats.gamma.pdf(data[["size"]], 1 / own[0], 0, own[0] * np.exp(eta)),
    "ordinal": ordinal_density,
    "censored": censored_density,
}


@pytest.mark.parametrize("case", DENSITIES)
def test_errors_are_those_of_the_exact_likelihood(case):
    """EP is an approximation, of which a variance's error shows most."""
    model = fit(case, "x", reml=False)
    own = pd.concat([model.varcomp[1:].query("status == 'free'"), model.thresholds[1:], model.alpha])
    grid = np.linspace(-6, 6, 121)

    def llf(values):
        intercept, slope, variance, *others = values
        eta = intercept + slope * DATA[["x"]].to_numpy() + variance**0.5 * grid
        by_group = DENSITIES[case](DATA, eta, others).reshape(30, 8, -1).prod(axis=1)
        return np.log(by_group @ stats.norm.pdf(grid) * 0.1).sum()

    values = np.r_[model.params, model.varcomp["estimate"][0], own["estimate"]]
    errors = np.sqrt(np.linalg.inv(-approx_hess(values, llf)).diagonal())
    assert_allclose(model.bse, errors[:2], rtol=5e-3)
    assert_allclose([model.varcomp["std_error"][0], *own["std_error"]], errors[2:], rtol=0.03)


def test_means_and_predictions_have_the_errors_of_the_fixed_effects_and_pev_does_not():
    model = fitted("ordinal")
    new = pd.DataFrame({"x": 0.0, "diet": list("abc")})
    L = np.array([[1, 0, 0, 0], [1, 0, 1, 0], [1, 0, 0, 1]])
    covariance = L @ model.cov_params().to_numpy() @ L.T
    assert_allclose(model.means("diet", levels={"x": 0.0}).vcov, covariance)
    assert_allclose(model.get_prediction(new, random=False, which="linear").se_mean ** 2, covariance.diagonal())
    assert model.bse["Intercept"] ** 2 > 1.05 * model.Ci.iloc[0, 0]
    assert_allclose(model.pev[0]["effect"], np.diag(model.Ci)[4:])


@pytest.mark.parametrize("case", ["gamma", "censored"])
def test_the_degrees_of_freedom_of_a_dispersion_are_those_of_its_error(case):
    """Without random terms, a variance of β̂ is proportional to the dispersion, whatever the weights of the sites."""
    model = fit(case, random=None)
    _, _, dispersion, error, _ = model.varcomp.iloc[0]
    share = np.diag(model.Ci) / model.bse**2
    assert model.dispersion == dispersion
    assert_allclose(model.df_denom, 2 * (dispersion / error / share) ** 2, rtol=1e-3)


@pytest.mark.parametrize("case", ["proportion", "poisson", "gamma", "ordinal"])
def test_a_treatment_of_whole_groups_has_their_degrees_of_freedom(case):
    model = fit(case, "x + C(group % 2)", data=grouped(10, 60))
    assert 7 < model.df_denom.iloc[2] < 9.5 and model.df_denom["x"] > 400


@pytest.mark.parametrize("case", CASES)
def test_a_summary_and_a_pickle(case):
    model = fitted(case)
    text = str(model.summary())
    assert model.integration == "ep" and f"{model.llf:.4f}" in text and f"{model.llf:.4f}" in repr(model)
    assert f"{model.engineDiagnostics['integration']['sweeps']} sweeps" in text and "PQL" not in text
    assert ("Thresholds" in text, "Negative binomial" in text) == ("ordinal" in case, case == "negative binomial")
    assert model.history["LogLik"].iloc[-1] == pytest.approx(model.llf, abs=1e-3)
    assert model.varcomp["term"].tolist() == ["group", "units"]
    assert str(pickle.loads(pickle.dumps(model)).summary()) == text


def test_how_a_fit_was_integrated():
    by_pql = fit("poisson", integration="pql")
    assert by_pql.integration == "pql" and np.isnan([by_pql.llf, by_pql.aic, by_pql.bic]).all()
    assert by_pql.engineDiagnostics["integration"] == {"method": "pql", "passes": len(by_pql.history)}
    assert sp.mmes("size ~ x", data=DATA).integration is None


@pytest.mark.parametrize("case", CASES)
def test_a_fit_at_its_own_covariances_is_itself(case):
    model = fitted(case)
    for again in (model.model.fit(covPar=model), model.model.fit(start=model, control=CASES[case].control)):
        assert again.llf == pytest.approx(model.llf, abs=1e-5) and again.df_modelwc == model.df_modelwc
        assert_allclose(again.params, model.params, atol=2e-4)
        assert_allclose(again.reliability[0], model.reliability[0], rtol=1e-3)


def test_an_alpha_of_ones_own_stays_beside_known_covariances():
    earlier = fitted("negative binomial")
    assert fit("negative binomial", covPar=earlier, control=None).family.alpha == earlier.family.alpha
    assert (
        fit("negative binomial", covPar=earlier, control=None, family=families.NegativeBinomial(alpha=2)).family.alpha
        == 2
    )


@pytest.mark.parametrize("case", ["logit", "negative binomial", "gamma"])
def test_covariances_pass_between_ep_pql_and_gaussian_fits(case):
    response, _, control = CASES[case]
    fits = [fitted(case), fit(case, integration="pql"), sp.mmes(f"log({response} + 1) ~ x", "group", data=DATA)]
    for target in fits:
        how = {"integration": target.integration, "control": control} if target.integration else {}
        for source in fits:
            known = target.model.fit(covPar=source, **how)
            assert known.covariance(0).equals(source.covariance(0))
            started = target.model.fit(start=source, **how)
            assert_allclose(started.varcomp["estimate"], target.varcomp["estimate"], rtol=1e-3)


# Likelihood ratios


@pytest.mark.parametrize("reml", [True, False])
def test_a_censored_fit_without_bounds_is_the_gaussian_one(reml):
    options = {"data": DATA.assign(no=False, w=1 + DATA["x"] ** 2), "weights": "w", "reml": reml}
    gaussian = sp.mmes("time ~ x + diet", "group", **options)
    censored = sp.mmes("time ~ x + diet", "group", family=sp.Censored(right="no"), **options)
    assert censored.llf == pytest.approx(gaussian.llf, abs=1e-6) and censored.aic == pytest.approx(gaussian.aic)
    small = sp.mmes("time ~ x + diet", **options)
    pd.testing.assert_frame_equal(sp.anova(small, censored), sp.anova(small, gaussian))


@pytest.mark.parametrize("case", ["logit", "ordinal", "gamma", "censored"])
def test_likelihood_ratios_of_fixed_and_random_terms(case):
    small = fit(case, "x", reml=False)
    large = fit(case, data=DATA[::-1], reml=False)
    statistic = 2 * (large.llf - small.llf)
    assert_allclose(
        sp.anova(large, small).loc[0, ["Chisq", "ChiDf", "p_value"]], [statistic, 2, stats.chi2.sf(statistic, 2)]
    )
    assert statistic == pytest.approx(large.wald().loc["diet", "Wald"], rel=0.1)
    test = sp.anova(fit(case, random=None), fitted(case)).loc[1]
    assert test["ChiDf"] == 1 and test["p_mixture"] == test["p_value"] / 2 < 0.05
    with pytest.raises(ValueError, match="different fixed effects"):
        sp.anova(fit(case, "x"), fitted(case))


@pytest.mark.parametrize("reml", [True, False])
def test_the_poisson_lies_at_the_edge_of_the_negative_binomial(reml):
    poisson = fit("negative binomial", family=families.Poisson(), control=None, reml=reml)
    held = fit("negative binomial", control=None, reml=reml)
    free = fit("negative binomial", reml=reml)
    at_edge = sp.anova(poisson, free).loc[1]
    assert at_edge["ChiDf"] == 1 and at_edge["p_mixture"] == at_edge["p_value"] / 2 < 1e-10
    inside = sp.anova(held, free).loc[1]
    assert inside["Chisq"] == 2 * (free.llf - held.llf) and np.isnan(inside["p_mixture"])


def test_counts_that_vary_too_little_do_not_reject_the_poisson():
    data = grouped(100, 8).assign(y=lambda frame: 20 + frame["score"])
    with pytest.warns(sp.ModelWarning, match="lower limit"):
        free = sp.mmes("y ~ x", data=data, family=families.NegativeBinomial(alpha=1), control=FREE_ALPHA)
    assert sp.anova(sp.mmes("y ~ x", data=data, family=families.Poisson()), free).loc[1, "Chisq"] == 0


@pytest.mark.parametrize(
    "case, other",
    [
        ("logit", families.Binomial(families.links.Probit())),
        ("gamma", families.InverseGaussian(families.links.Log())),
        ("gamma", None),
        ("poisson", families.NegativeBinomial(alpha=0.01)),
    ],
)
def test_other_families_and_links_compare_by_aic_alone(case, other):
    fits = fit(case, "1", reml=False, family=other), fit(case, reml=False)
    with pytest.warns(sp.ModelWarning, match="another family or link"):
        table = sp.anova(*fits)
    assert table["aic"].tolist() == [model.aic for model in fits] and table["p_value"].isna().all()


@pytest.mark.parametrize(
    "case, options, message",
    [
        ("poisson", {"integration": "pql"}, "by PQL"),
        ("logit", {"family": families.Binomial(families.links.Probit())}, "different links"),
        ("gamma", {"family": None}, "different links"),
        ("poisson", {"family": None}, "probabilities"),
        ("logit", {"weights": np.full(240, 2)}, "trials or weights"),
        ("proportion", {"data": DATA.assign(sick=2 * DATA["sick"], plants=2 * DATA["plants"])}, "trials or weights"),
        ("censored", {"family": sp.Censored(left="alive")}, "censored"),
        ("censored", {"family": None}, "censored"),
    ],
)
def test_likelihoods_that_cannot_be_compared(case, options, message):
    with pytest.raises(ValueError, match=message):
        sp.anova(fitted(case), fit(case, **options))


# Breeding


def test_parents_are_ranked_from_a_score():
    data, pedigree = generalised.animals()
    model = fit("ordinal", "x", "vsm(ism(id), Gu=A)", data, context={"A": pedigree})
    ranked = sp.selection_index(model, {"effect": 2.0}).loc[model.blups[0].index]
    assert_allclose(ranked["index"], 2 * model.blups[0]["effect"])
    assert_allclose(ranked["std_error"] ** 2, 4 * model.pev[0]["effect"], rtol=1e-6)
    assert_allclose(ranked["reliability"], model.reliability[0]["effect"], rtol=1e-6)
    errors = model.blups[0].loc[data["id"], "effect"].to_numpy() - data["merit"]
    assert np.mean(errors**2) == pytest.approx(model.pev[0].loc[data["id"], "effect"].mean(), rel=0.15)


def test_marker_effects_add_up_to_the_liabilities():
    markers = sp.datasets.load("simulated_markers")
    data = sp.datasets.load("simulated_met")
    data["high"] = 1 * (data["yield"] > data.groupby("env")["yield"].transform("median"))
    G = sp.A_mat(markers)
    model = sp.mmes("high ~ env", "vsm(ism(id), Gu=G)", data=data, family=families.Binomial(), context={"G": G})
    assert_allclose(sp.marker_effects(model).score(markers), model.blups[0].loc[markers.index], atol=1e-6)


def test_many_scores_are_fitted_in_other_processes():
    fits = sp.fit_many("score ~ x", "group", data=DATA, by="diet", family=sp.Ordinal(), n_jobs=2)
    alone = fit("ordinal", "x", data=DATA[DATA["diet"] == "b"])
    assert_allclose(fits["b"].bse, alone.bse)
    assert_allclose(fits["b"].thresholds, alone.thresholds)
