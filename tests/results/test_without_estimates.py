"""What users see of effects that are infinite, and of variances that the data do not bound."""

import pickle
from functools import cache

import numpy as np
import pandas as pd
import pytest
from generalised import fit, grouped
from numpy.testing import assert_allclose, assert_array_equal
from statsmodels.genmod import families

import sommerpy as sp
from sommerpy.inference import wald

pytestmark = pytest.mark.filterwarnings("error")
AT_AN_END = {
    "logit": ({"ill": 0}, -np.inf),
    "probit": ({"dead": 1}, np.inf),
    "poisson": ({"count": 0}, -np.inf),
    "negative binomial": ({"clumped": 0}, -np.inf),
    "ordinal": ({"score": 4}, np.inf),
    "censored": ({"alive": True}, np.inf),
}
FITS = [(case, "ep") for case in AT_AN_END] + [("logit", "pql"), ("poisson", "pql")]
CLOSE = {"rtol": 2e-3, "atol": 1e-4}  # two climbs end a little apart


@cache
def both(case, integration, level, fixed="x + herd + diet"):
    """The fit in which this herd is separated, and the fit without it."""
    data = grouped(40, 8).assign(herd=np.random.default_rng(1).choice(list("pqrs"), 320), row=np.arange(320) % 8)
    is_separated = data["herd"] == level
    for column, value in AT_AN_END[case][0].items():
        data.loc[is_separated, column] = value
    with pytest.warns(sp.ModelWarning, match="Separation"):
        whole = fit(case, fixed, data=data, integration=integration)
    return whole, fit(case, fixed, data=data[~is_separated], integration=integration), data


@pytest.mark.parametrize("case, integration", FITS)
def test_an_infinite_effect_leaves_the_others_as_they_are_without_its_records(case, integration):
    whole, rest, _ = both(case, integration, "r")
    assert whole.params["herd[T.r]"] == AT_AN_END[case][1]
    for name in ("params", "bse", "pvalues", "df_denom"):
        values = getattr(whole, name)
        assert_allclose(
            1 / values.drop("herd[T.r]"), 1 / getattr(rest, name), rtol=0.02 if name == "pvalues" else 5e-3, atol=1e-4
        )
        assert name == "params" or np.isnan(values["herd[T.r]"])
    names = rest.params.index
    assert_allclose(whole.cov_params().loc[names, names], rest.cov_params(), **CLOSE)
    assert whole.cov_params()["herd[T.r]"].isna().all() and whole.conf_int().loc["herd[T.r]"].isna().all()
    assert whole.Ci.isna().all().sum() == 1


@pytest.mark.parametrize("case, integration", FITS)
@pytest.mark.parametrize("level", "pr")
def test_the_rest_of_the_fit_is_that_of_the_other_records(case, integration, level):
    whole, rest, data = both(case, integration, level)
    assert_allclose(whole.llf, rest.llf, atol=1e-3)
    assert_allclose([whole.deviance, whole.dispersion], [rest.deviance, rest.dispersion], **CLOSE)
    assert_allclose(whole.varcomp[["estimate", "std_error"]], rest.varcomp[["estimate", "std_error"]], **CLOSE)
    for name in ("blups", "pev", "reliability"):
        assert_allclose(getattr(whole, name)[0], getattr(rest, name)[0], **CLOSE)
    for name in ("thresholds", "alpha"):
        assert_allclose(getattr(whole, name), getattr(rest, name), **CLOSE)
    is_separated = data["herd"] == level
    for name in ("resid_pearson", "resid_deviance", "resid_working"):
        assert_allclose(getattr(whole, name), getattr(rest, name).reindex(data.index, fill_value=0), **CLOSE)
    columns = ["leverage", "outlier_t", "loo_linear"]
    assert_allclose(whole.diagnostics()[columns], rest.diagnostics()[columns].reindex(data.index), **CLOSE)
    assert whole.resid_quantile.isna().tolist() == is_separated.tolist()
    assert len(whole.outliers(alpha=1)) == rest.nobs


@pytest.mark.parametrize("case, integration", FITS)
def test_a_separated_reference_level_spoils_only_what_depends_on_it(case, integration):
    whole, rest, _ = both(case, integration, "p")
    end = AT_AN_END[case][1]
    assert whole.params.filter(regex="Intercept|herd").tolist() == [end, -end, -end, -end]
    test = whole.t_test(
        ["herd[T.s] - herd[T.q]", "Intercept + herd[T.q]", "herd[T.q]", "Intercept + herd[T.q] + herd[T.r]"]
    )
    assert_allclose(test.effect, [*rest.params[["herd[T.s]", "Intercept"]], -end, -end], **CLOSE)
    assert_allclose(test.sd, [*rest.bse[["herd[T.s]", "Intercept"]], np.nan, np.nan], **CLOSE)
    assert_allclose(test.pvalue[:2], rest.pvalues[["herd[T.s]", "Intercept"]], rtol=0.02)

    joint = whole.f_test("herd[T.q] = 0, herd[T.r] = 0, herd[T.s] = 0")
    wanted = rest.f_test("herd[T.r] = 0, herd[T.s] = 0")
    assert joint.df_num == 2
    assert_allclose([joint.fvalue, joint.pvalue], [wanted.fvalue, wanted.pvalue], rtol=0.01)
    with pytest.raises(ValueError, match="infinite or undetermined"):
        whole.f_test("herd[T.q] = 0")


@pytest.mark.parametrize("case, integration", FITS[::3])
@pytest.mark.parametrize("level", "pr")
@pytest.mark.parametrize("fixed", ["x + herd + diet", "herd * x"])
@pytest.mark.parametrize("few_columns", [50, 0])
def test_wald_tests_have_the_degrees_of_freedom_that_are_determined(
    case, integration, level, fixed, few_columns, monkeypatch
):
    monkeypatch.setattr(wald, "FEW_COLUMNS", few_columns)
    whole, rest, _ = both(case, integration, level, fixed)
    for kind in ("incremental", "conditional"):
        pd.testing.assert_frame_equal(whole.wald(kind, "residual"), rest.wald(kind, "residual"), rtol=0.01)
        assert_allclose(1 / whole.wald(kind)["denDF"], 1 / rest.wald(kind)["denDF"], rtol=0.02, atol=1e-4)


@pytest.mark.parametrize("options", [{"dispersion": "estimated"}, {"family": families.Tweedie(var_power=1.5)}])
def test_separated_records_do_not_shrink_an_estimated_dispersion(options):
    *_, data = both("negative binomial", "ep", "p")
    options = {"family": families.Poisson()} | options
    with pytest.warns(sp.ModelWarning, match="Separation"):
        whole = sp.mmes("clumped ~ x + herd", "group", data=data, **options)
    rest = sp.mmes("clumped ~ x + herd", "group", data=data[data["herd"] != "p"], **options)
    assert_allclose(whole.varcomp[["estimate", "std_error"]], rest.varcomp[["estimate", "std_error"]], **CLOSE)
    assert_allclose([whole.dispersion, whole.bse["x"]], [rest.dispersion, rest.bse["x"]], **CLOSE)
    assert_allclose(whole.diagnostics()["outlier_t"].dropna(), rest.diagnostics()["outlier_t"], **CLOSE)


def test_the_slope_of_a_separated_level_is_undetermined():
    whole, _, _ = both("logit", "ep", "r", "herd * x")
    assert_array_equal(whole.params[["herd[T.r]", "herd[T.r]:x"]], [-np.inf, np.nan])
    far = pd.DataFrame({"herd": "r", "x": [0.0, 50.0]})
    with pytest.warns(sp.ModelWarning, match="1 of the 2 rows cannot be predicted.*separated"):
        assert_array_equal(whole.predict(far, random=False), [0.0, np.nan])


@pytest.mark.parametrize("case, integration", FITS)
@pytest.mark.parametrize("level", "pr")
def test_means_and_predictions_are_right_or_infinite(case, integration, level):
    whole, rest, data = both(case, integration, level)
    end = AT_AN_END[case][1]
    at = {"x": 0.0}
    means = whole.means("herd", at)
    wanted = rest.means("herd", at)
    others = wanted.table.index
    assert_allclose(means.table.loc[others, ["estimate", "std_error"]], wanted.table, **CLOSE)
    assert_array_equal(means.table.loc[level, ["estimate", "std_error"]].astype(float), [end, np.nan])
    assert_allclose(means.conf_int(), wanted.conf_int().reindex(means.table.index), rtol=5e-3, atol=1e-3)
    for name in ("vcov", "sed"):
        assert_allclose(getattr(means, name).loc[others, others], getattr(wanted, name), **CLOSE)
        assert getattr(means, name).loc[level, others].isna().all()
    against = means.pairwise(versus=level)
    assert (against["difference"] == -end).all() and against[["SED", "p_value"]].isna().all(axis=None)

    # Each diet's mean is averaged over the separated herd too, which cancels from their differences.
    diets = whole.means("diet", at)
    assert (diets.table["estimate"] == end).all() and diets.table["reason"].str.contains("separated").all()
    assert_allclose(diets.sed, rest.means("diet", at).sed, **CLOSE)
    for versus in (None, "a"):
        found, wanted = diets.pairwise(versus), rest.means("diet", at).pairwise(versus)
        assert_allclose(found[["difference", "SED"]], wanted[["difference", "SED"]], **CLOSE)
        assert_allclose(found["p_value"], wanted["p_value"], rtol=0.02)

    for newdata in (None, data):
        found = whole.get_prediction(newdata, which="linear").summary_frame()
        wanted = rest.get_prediction(which="linear").summary_frame().reindex(data.index).fillna({"mean": end})
        assert_allclose(found[wanted.columns], wanted, rtol=5e-3, atol=1e-3)
        assert_allclose(whole.predict(newdata, which="linear"), wanted["mean"], **CLOSE)
        limit = {"probit": 1, "ordinal": 4, "censored": np.inf}.get(case, 0)
        assert (whole.predict(newdata)[data["herd"] == level] == limit).all()
        assert (whole.get_prediction(newdata).summary_frame()["mean"][data["herd"] == level] == limit).all()


@pytest.mark.parametrize("case, integration", FITS)
def test_a_separated_fit_is_summarised_simulated_drawn_and_saved(case, integration, tmp_path):
    whole, _, data = both(case, integration, "p")
    text = str(whole.summary())
    assert "-inf" in text and "Separation" in text
    draws = whole.simulate(3, seed=1)
    assert (whole.design.response.values[data["herd"] == "p"] == draws[data["herd"] == "p"].T).all(axis=None)
    for name in ("residuals", "outliers", "blups", "convergence"):
        getattr(whole.plot, name)()
    for values in ("residual", "studentized", "fitted"):
        whole.plot.field("row", "group", data=data, values=values)
    whole.save(tmp_path / "a.fit")
    for copy in (sp.load(tmp_path / "a.fit"), pickle.loads(pickle.dumps(whole))):
        assert copy.params.equals(whole.params)
        assert_allclose(copy.bse, whole.bse, rtol=1e-6)


def test_a_separated_group_of_unknown_parents_has_infinite_merit():
    rng = np.random.default_rng(0)
    sires = pd.DataFrame({"id": [f"s{i}" for i in range(30)], "sire": list("ABC") * 10, "dam": list("ABC") * 10})
    data = pd.DataFrame({"id": np.repeat(sires["id"], 12), "origin": np.repeat(sires["sire"], 12)})
    data["ill"] = (np.repeat(rng.normal(size=30), 12) + rng.logistic(size=360) > 0) * (data["origin"] != "A") * 1
    known = {"A": sp.pedigree(sires, list("ABC"))}
    with pytest.warns(sp.ModelWarning, match="Separation"):
        model = sp.mmes("ill ~ 1", "vsm(ism(id), Gu=A)", data=data, family=families.Binomial(), context=known)
    lost = sires.loc[sires["sire"] == "A", "id"]
    assert (model.blups[0].loc[lost] == -np.inf).all(axis=None) and model.pev[0].loc[lost].isna().all(axis=None)
    assert np.isfinite([model.blups[0].drop(lost), model.pev[0].drop(lost)]).all()
    assert set(sp.selection_index(model, {"effect": 1}).index[-10:]) == set(lost)
    model.plot.blups()


def test_an_unbounded_variance_is_nowhere_an_estimate(tmp_path):
    data = grouped().assign(ill=lambda frame: frame["group"] % 2)
    with pytest.warns(sp.ConvergenceWarning, match="do not bound"):
        first = fit("logit", "x", data=data)
    first.save(tmp_path / "a.fit")
    for model in (first, sp.load(tmp_path / "a.fit")):
        assert model.varcomp["status"][0] == "unbounded"
        tables = [model.varcomp[["estimate", "std_error"]][:1], model.vpredict("V1 / (V1 + 1)")]
        tables += [getattr(model, name)(0) for name in ("covariance", "correlation", "covariance_se", "heritability")]
        tables += [model.pev[0], model.reliability[0], model.heritability(0, "cullis")]
        tables.append(sp.selection_index(model, {"effect": 1})[["std_error", "reliability"]])
        assert all(table.isna().all(axis=None) for table in tables)
        assert_array_equal(model.blups[0]["effect"] > 0, np.arange(30) % 2)
        assert "unbounded" in str(model.summary())
        with pytest.raises(ValueError, match="do not bound"):
            model.model.fit(covPar=model)
        for name in ("residuals", "outliers", "blups", "convergence"):
            getattr(model.plot, name)()
