import generalised
import numpy as np
import pytest
from generalised import CASES, fit, grouped
from numpy.testing import assert_allclose
from scipy import special, stats
from statsmodels.genmod import families

import sommerpy as sp

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("layout", ["groups", "animals"])
def test_they_are_standard_normal_under_the_true_model(case, layout):
    if layout == "groups":
        model = fit(case, data=grouped(300, 5))
    else:
        data, pedigree = generalised.animals()
        model = fit(case, "x", "vsm(ism(id), Gu=A)", data, context={"A": pedigree})
    residuals = model.resid_quantile
    # Each bound is a little over three standard errors.
    assert abs(residuals.mean()) < 0.08 and abs(residuals.std() - 1) < 0.06
    assert abs(residuals.corr(model.diagnostics()["loo_linear"])) < 0.08
    assert stats.kstest(residuals, "norm").pvalue > 0.002
    assert model.outliers(alpha=0.002).empty


def test_they_are_standard_normal_for_each_of_two_correlated_traits():
    data = generalised.two_traits(1600)
    family = sp.familym("trait", {"weight": families.Gaussian(), "ease": sp.Ordinal()})
    model = sp.mmes("y ~ trait", "vsm(usm(trait), ism(group))", "vsm(usm(trait), ism(animal))", data, family=family)
    for _, residuals in model.resid_quantile.groupby(data["trait"]):
        assert abs(residuals.std() - 1) < 0.06 and stats.kstest(residuals, "norm").pvalue > 0.002
    assert model.thresholds.index.tolist() == [("ease", "0|1"), ("ease", "1|2"), ("ease", "2|3")]
    assert "within its trait" in model.plot.residuals().axes[0].get_xlabel()


@pytest.mark.parametrize(
    "response, family",
    [("clumped", families.Poisson()), ("size", families.Gaussian(families.links.Log())), ("time", sp.Censored("no"))],
)
def test_they_are_not_normal_under_a_wrong_family(response, family):
    data = grouped(100, 15).assign(no=False, time=lambda frame: frame["time"].clip(upper=0.3))
    model = sp.mmes(f"{response} ~ x + diet", "group", data=data, family=family)
    assert stats.kstest(model.resid_quantile, "norm").pvalue < 1e-4


def test_they_show_a_missing_covariate_of_binary_records():
    data = grouped(100, 15)
    assert fit("logit", "diet", data=data).resid_quantile.corr(data["x"]) > 0.12
    assert abs(fit("logit", data=data).resid_quantile.corr(data["x"])) < 0.05


@pytest.mark.parametrize("rcov", [None, "vsm(ism(group), ar1m(place))"])
def test_those_of_measurements_are_the_standardised_errors_of_leaving_one_out(rcov):
    data = grouped().assign(no=False, place=np.arange(240) % 8, w=np.linspace(1, 3, 240))
    options = {"data": data, "weights": "w", "offset": "x"}
    gaussian = sp.mmes("time ~ diet", "group", rcov, **options)
    censored = sp.mmes("time ~ diet", "group", rcov, family=sp.Censored("no"), covPar=gaussian, **options)
    table = gaussian.diagnostics()
    t = table["outlier_t"]
    df = 240 - 3
    assert_allclose(censored.resid_quantile, t * np.sqrt(df / (df - 1 + t**2)), rtol=1e-3)
    assert_allclose(censored.diagnostics()["loo_linear"], data["time"] - table["loo_residual"], atol=1e-8)


@pytest.mark.parametrize("integration, tolerance", [("ep", 0.02), ("pql", 0.12)])
def test_counts_match_the_exact_prediction_from_the_rest_of_their_group(integration, tolerance):
    """Some counts are far sharper than their predictions. PQL's sites are the rougher."""
    data = grouped(20, 3)
    data["shift"] = np.where(data["group"] % 2, 6.0, 1.0)
    data["y"] = np.random.default_rng(1).poisson(np.exp(data["shift"] + data["x"] / 2 + data["group"] % 3 - 1))
    model = sp.MixedModel.from_formula("y ~ 0", data, "group + units", family=families.Poisson(), offset="shift")
    fitted = model.fit(covPar=[0.6, 0.25, 1], integration=integration)

    u = np.linspace(-5, 5, 201)
    own = np.linspace(-6, 6, 6001)
    given_group = stats.norm.pdf(own[:, None], u, 0.5) * (own[1] - own[0])
    y = data["y"].to_numpy()[:, None]
    means = np.exp(data["shift"].to_numpy()[:, None] + own)
    likelihood = (stats.poisson.pmf(y, means) @ given_group).reshape(20, 3, -1)
    weights = np.stack([np.delete(likelihood, k, axis=1).prod(axis=1) for k in range(3)], axis=1).reshape(60, -1)
    weights *= stats.norm.pdf(u, 0, 0.6**0.5)
    lower, upper = (
        special.ndtri((stats.poisson.cdf(end, means) @ given_group * weights).sum(axis=1) / weights.sum(axis=1))
        for end in (y - 1, y)
    )
    assert_allclose(fitted.diagnostics()["outlier_t"], np.clip(0, lower, upper), atol=tolerance)
    assert ((lower - tolerance < fitted.resid_quantile) & (fitted.resid_quantile < upper + tolerance)).all()


@pytest.mark.parametrize("link", [families.links.InversePower(), families.links.Identity()])
def test_a_link_may_fall_or_cover_half_the_line(link):
    family = families.Gamma(link, check_link=False)
    data = grouped(500, 8).assign(size=lambda frame: frame["size"] / np.exp(frame["x"] / 2))
    model = sp.mmes("size ~ diet", data=data, family=family)
    mean = data.groupby("diet")["size"].transform("mean")
    shape = 1 / model.dispersion
    assert_allclose(
        model.resid_quantile, stats.norm.isf(stats.gamma.sf(data["size"], shape, 0, mean / shape)), atol=0.06
    )


@pytest.mark.parametrize("case, column, value", [("poisson", "count", 900), ("censored", "time", -30)])
def test_a_gross_error_comes_first_and_stays_finite(case, column, value):
    data = grouped()
    data.loc[7, [column, "alive"]] = value, False
    model = fit(case, data=data)
    assert model.outliers().index[0] == 7 and np.isfinite(model.resid_quantile).all()
    assert np.sign(model.resid_quantile[7]) == np.sign(value) and abs(model.resid_quantile[7]) > 8


def test_a_binary_record_is_an_outlier_only_if_it_was_that_unlikely():
    data = grouped(100, 8)
    data.loc[3, ["x", "dead"]] = 14.0, 0
    model = fit("probit", data=data)
    (p,) = model.outliers()["p_value"]
    assert model.outliers().index.tolist() == [3] and p < 1e-5
    ranked = model.outliers(alpha=1)
    assert_allclose(ranked["p_value"], 2 * stats.norm.sf(ranked["outlier_t"].abs()))


def test_the_seed_is_fixed_and_can_be_changed():
    model = generalised.fitted("poisson")
    assert model.resid_quantile.equals(model.quantile_residuals(seed=0))
    assert model.resid_quantile.tolist() == model.diagnostics()["studentized"].tolist()
    assert 0.8 < model.resid_quantile.corr(model.quantile_residuals(seed=1)) < 0.999
    with pytest.raises(ValueError, match="seed must be"):
        model.quantile_residuals(seed=-1)


@pytest.mark.parametrize(
    "options",
    [
        {"dispersion": "estimated"},
        {"family": families.Tweedie(var_power=1.5)},
        {"rcov": "vsm(dsm(diet), ism(units))", "integration": "pql"},
    ],
)
def test_a_quasi_likelihood_has_none(options):
    model = fit("poisson", **options)
    with pytest.raises(ValueError, match="no distribution"):
        model.quantile_residuals()
    assert "loo_linear" not in model.diagnostics() and len(model.outliers(alpha=1)) == 240
