"""A loaded fit is the fit that was saved."""

import datetime as dt
from decimal import Decimal

import generalised
import numpy as np
import pandas as pd
import pytest
import trials
from scipy import sparse
from statsmodels.genmod import families

import sommerpy as sp
from sommerpy.relationship.base import Relationship
from sommerpy.results.saving.matrices import KINDS

BRIEF = {"convergence": {"maxIters": 1}}
pytestmark = pytest.mark.filterwarnings("ignore::sommerpy.ModelWarning")


@pytest.fixture
def reloaded(tmp_path):
    def reloaded(fit, **context):
        fit.save(tmp_path / "a.fit")
        copy = sp.load(tmp_path / "a.fit", context)
        assert type(copy) is type(fit) and copy.warnings == fit.warnings
        assert copy.estimate.control == fit.estimate.control
        np.testing.assert_equal([copy.llf, copy.aic, copy.engineDiagnostics], [fit.llf, fit.aic, fit.engineDiagnostics])
        for name in ("params", "resid"):
            pd.testing.assert_series_equal(getattr(copy, name), getattr(fit, name), check_exact=True)
        for name in ("varcomp", "history", "obsInfo"):
            pd.testing.assert_frame_equal(getattr(copy, name), getattr(fit, name), check_exact=True)
        pd.testing.assert_frame_equal(copy.design.data, fit.design.data, check_exact=True)
        np.testing.assert_allclose(copy.bse, fit.bse, rtol=1e-10)
        for term in fit.blups:
            pd.testing.assert_frame_equal(copy.blups[term], fit.blups[term], check_exact=True)
            pd.testing.assert_frame_equal(copy.pev[term], fit.pev[term], rtol=1e-10)
        return copy

    return reloaded


@pytest.mark.parametrize("random, rcov", trials.MODELS[2:24:3] + trials.MODELS[37:43] + trials.OF_TRAITS_AND_KIN)
def test_structures(reloaded, random, rcov):
    reloaded(trials.model(random, rcov).fit(control=BRIEF), decay=trials.context()["decay"])


def known_matrices():
    known, rng = trials.context(), np.random.default_rng(0)
    markers = pd.DataFrame(rng.integers(0, 3, (14, 30)), trials.LINES).mask(rng.random((14, 30)) < 0.05)
    band = sparse.diags_array([0.3, 1.0, 0.3], offsets=[-1, 0, 1], shape=(600, 600))
    return {
        "covariance": known["K"],
        "sparse_covariance": sp.covariance(band, labels=[f"g{i:02d}" for i in range(600)]),
        "precision": sp.precision(known["ped"].inverse, labels=known["ped"].labels),
        "pedigree": sp.pedigree(
            pd.DataFrame({"id": trials.LINES, "sire": ["old"] * 7 + ["g00"] * 7, "dam": 0}), ["old"]
        ),
        "pedigree_dominance": known["dominance"],
        "genomic": sp.A_mat(markers),
        "single_step": sp.H_mat(known["ped"], sp.A_mat(markers.iloc[5:])),
        "low_rank_step": sp.H_mat(known["ped"], sp.A_mat(markers.iloc[2:, :6]), 0.1, 1.2, 0.8),
        "low_rank_step, with APY": sp.H_mat(known["ped"], sp.APY(known["G"], 5)),
        "apy": sp.APY(known["G"], trials.LINES[:5]),
        "genomic, lazy": sp.grm_matrix(markers.add_prefix("m"), freq=np.linspace(0.1, 0.9, 30)),
        "kernel": sp.kernel_matrix(markers.fillna(1)),
    }


@pytest.mark.parametrize("case", [*KINDS, "genomic, lazy"])
def test_known_matrices(reloaded, case):
    A = known_matrices()[case]
    tag = case.partition(",")[0]
    fit = sp.mmes("y ~ env", "vsm(ism(id), Gu=A)", data=trials.trial(), context={"A": A}, covPar=[1.0, 0.5])
    again = reloaded(fit).design.context["A"]
    assert type(again) is type(A) is KINDS[tag].type and again.description == A.description
    np.testing.assert_array_equal(again.block(np.arange(14)), A.block(np.arange(14)))


@pytest.mark.parametrize("build", [sp.A_mat, sp.grm_matrix])
def test_markers_keep_their_names_and_alleles(reloaded, build):
    markers = pd.DataFrame(np.random.default_rng(0).integers(0, 3, (14, 30)), trials.LINES).add_prefix("m").assign(m3=2)
    markers.attrs["alleles"] = dict.fromkeys(markers.columns[1:], "A")
    G = build(markers)
    fit = sp.mmes("y ~ env", "vsm(ism(id), Gu=G)", data=trials.trial(), context={"G": G}, covPar=[1.0, 0.5])
    copy = reloaded(fit)
    assert copy.design.context["G"].lazy == G.lazy
    pd.testing.assert_series_equal(copy.design.context["G"].alleles, G.alleles)
    pd.testing.assert_frame_equal(sp.marker_effects(copy).effects, sp.marker_effects(fit).effects)


def test_every_kind_of_known_matrix_has_a_tag():
    def leaves(kind):
        return {leaf for child in kind.__subclasses__() for leaf in leaves(child)} or {kind}

    ours = {kind.__name__ for kind in leaves(Relationship) if kind.__module__.startswith("sommerpy")}
    never_a_Gu = {"Independent", "Implicit", "RecordedPart", "BlockErrors"}
    assert ours - {kind.type.__name__ for kind in KINDS.values()} == never_a_Gu


def test_genotypes_on_a_cluster_are_copied_in(reloaded):
    calls = pytest.importorskip("dask.array").from_array(np.random.default_rng(0).integers(0, 3, (14, 30)), 7)
    G = sp.grm_matrix(calls, labels=trials.LINES)
    reloaded(sp.mmes("y ~ env", "vsm(ism(id), Gu=G)", data=trials.trial(), context={"G": G}, covPar=[1.0, 0.5]))


def test_a_fit_that_only_solved(tmp_path):
    fit = trials.model("vsm(ism(id), Gu=ped)").fit(control={"solve": {"method": "pcg"}}, covPar=[1.0, 0.5])
    fit.save(tmp_path / "a.fit")
    copy = sp.load(tmp_path / "a.fit")
    assert np.isnan(copy.llf) and copy.blups[0].equals(fit.blups[0]) and str(copy.summary()) == str(fit.summary())


@pytest.mark.parametrize(
    "control", [{"solve": {"method": "pcg"}}, {"formulation": "sketch"}, {"output": {"inverse": 2}}]
)
def test_routes(reloaded, control):
    fit = trials.model("vsm(ism(id), Gu=K)").fit(control=control)
    copy = reloaded(fit)
    assert str(copy.summary()) == str(fit.summary())
    pd.testing.assert_frame_equal(copy.Ci, fit.Ci, rtol=1e-8)


@pytest.mark.parametrize(
    "response, family, control",
    [
        ("binm(k, trials=40)", families.Binomial(families.links.Probit()), {}),
        ("k", families.NegativeBinomial(alpha=1.0), {"working": {"estimateTheta": True}}),
        ("k", families.Tweedie(families.links.Power(0.5), var_power=1.5), {}),
    ],
)
@pytest.mark.parametrize("integration", ["auto", "pql"])
def test_generalised_fits(reloaded, response, family, control, integration):
    data = trials.trial().assign(k=np.random.default_rng(0).integers(1, 30, 106))
    model = sp.MixedModel.from_formula(f"{response} ~ env", data, "id", family=family, offset=data["x"] / 10)
    fit = model.fit(control=control, integration=integration)
    copy = reloaded(fit)
    assert str(copy.summary()) == str(fit.summary()) and copy.deviance == fit.deviance


def assert_same_inference(copy, fit):
    assert str(copy.summary()) == str(fit.summary()) and copy.integration == "ep"
    for name in ("thresholds", "alpha"):
        pd.testing.assert_frame_equal(getattr(copy, name), getattr(fit, name), check_exact=True)
    for name in ("wald", "diagnostics"):
        pd.testing.assert_frame_equal(getattr(copy, name)(), getattr(fit, name)(), rtol=1e-6)
    pd.testing.assert_frame_equal(copy.simulate(2, seed=1), fit.simulate(2, seed=1))
    marginal = (model.get_prediction(random=False, marginal=True).summary_frame() for model in (copy, fit))
    pd.testing.assert_frame_equal(*marginal, rtol=1e-6)


@pytest.mark.parametrize("case", generalised.CASES)
def test_every_family_by_expectation_propagation(reloaded, case):
    fit = generalised.fitted(case)
    assert_same_inference(reloaded(reloaded(fit)), fit)
    known = fit.model.fit(covPar=fit)
    assert_same_inference(reloaded(known), known)


@pytest.mark.parametrize("random", ["vsm(usm(trait), ism(group))", "vsm(rrm(trait, k=1), ism(group))"])
def test_a_score_beside_a_measurement_with_a_correlated_residual(reloaded, random):
    family = sp.familym("trait", {"weight": families.Gaussian(), "ease": sp.Ordinal()})
    fit = sp.mmes("y ~ trait", random, "vsm(usm(trait), ism(animal))", generalised.two_traits(), family=family)
    assert_same_inference(reloaded(fit), fit)


def test_a_loaded_fit_predicts_tests_refits_and_saves(reloaded):
    data = trials.trial()
    fit = trials.model("id", fixed="log(y) ~ C(env, contr.sum) + poly(x, 2) + I(np.sqrt(w) * (row > 2))").fit()
    copy = reloaded(reloaded(fit))
    pd.testing.assert_series_equal(copy.predict(data[:9]), fit.predict(data[:9]), check_exact=True)
    pd.testing.assert_series_equal(copy.bse, fit.bse, check_exact=True)
    assert copy.model.fit().llf == fit.llf == pytest.approx(copy.model.fit(start=copy).llf)


def test_the_callers_variables_weights_and_ties(reloaded):
    data = trials.trial()[["y", "env", "id"]]
    data.loc[data.index[3], "y"] = np.nan
    extra, order = np.arange(106.0) % 7, ["e", "d", "c", "b", "a"]
    context = {"extra": extra, "order": order, "M": trials.context()["M"]}
    ties = pd.DataFrame({"parameter": [1, 2], "group": "a", "scale": [1, 2]})
    W = sparse.diags_array([0.2, 1.0, 0.2], offsets=[-1, 0, 1], shape=(106, 106))
    reloaded(sp.mmes("y ~ C(env, levels=order) + extra + M", "id", data=data, W=W, vcc=ties, context=context))
    reloaded(sp.mmes("y ~ .", data=data, weights=extra + 1, reml=False))


LEVELS = {
    "ordered": pd.Categorical(list("cab"), list("czba"), ordered=True),
    "mixed": np.array([1, "b", 2.5], dtype=object),
    "objects": pd.Series(["a", None, "é"], dtype=object),
    "string": pd.array(["a", None, "c"], dtype="string"),
    "nullable": pd.array([2**60 + 1, None, 3], dtype="Int64"),
    "boolean": pd.array([True, False, None]),
    "small": np.array([1, 2, 3], dtype=np.uint8),
    "days": pd.to_datetime(["2020-01-01", None, "2021-05-06"]),
    "zoned": pd.date_range("2020-03-28", periods=3, tz="Europe/Oslo"),
    "dates": [dt.date(2020, 1, day) for day in (1, 2, 3)],
    "spans": pd.to_timedelta([1, 2, 3], unit="D"),
    "periods": pd.period_range("2020-01", periods=3, freq="M"),
    "bins": pd.cut([1, 5, 9], 3),
    "decimals": [Decimal("1.5"), Decimal(2), Decimal(3)],
}


@pytest.mark.parametrize("kind", LEVELS)
def test_columns_and_indexes_keep_their_types(reloaded, kind):
    data = pd.DataFrame({"g": LEVELS[kind]}).iloc[np.arange(30) % 3].assign(y=np.sin(np.arange(30)))
    data.index = pd.Index(data["g"], name=7) if len(kind) % 2 else pd.MultiIndex.from_arrays([data["g"], range(30)])
    reloaded(sp.mmes("y ~ 1", "g", data=data, covPar=[1.0, 1.0]))


@pytest.mark.parametrize("form", [np.array, pd.DataFrame])
@pytest.mark.parametrize("random", ["vsm(dsm(env), ism(M))", "vsm(ism(M), ism(id))"])
def test_one_matrix_in_both_formulas(reloaded, form, random):
    data = trials.trial().reset_index(drop=True)
    data.loc[3, "y"] = np.nan
    M = form(trials.context()["M"][:, :2])
    copy = reloaded(sp.mmes("y ~ M", random, data=data, context={"M": M}, control=BRIEF))
    part = copy.design.rebuild(copy.design.data.iloc[10:])
    np.testing.assert_array_equal(part.fixed.X.toarray()[:, 1:], np.asarray(M)[10:])
    np.testing.assert_allclose(part.random[0].Z.sum(axis=1), np.asarray(M)[10:].sum(axis=1))


@pytest.mark.parametrize(
    "response, family",
    [
        ("grade", sp.Ordinal("logit")),
        ("k", sp.Censored(right="high")),
        ("k", sp.familym("part", {0: families.Gaussian(), "1": sp.Ordinal(), 2.0: families.Poisson()})),
    ],
)
def test_scores_bounds_and_mixed_families(reloaded, response, family):
    k = np.random.default_rng(0).integers(0, 4, 106)
    grade = pd.Categorical.from_codes(k, list("dcba"), ordered=True)
    data = trials.trial().assign(k=k, grade=grade, high=k == 3, part=np.arange(106) % 3)
    known = [0.3, np.eye(3) if isinstance(family, sp.familym) else 1]
    fit = sp.mmes(f"{response} ~ C(part)", "id", data=data, family=family, covPar=known, integration="pql")
    copy = reloaded(fit)
    assert str(copy.summary()) == str(fit.summary()) and type(copy.model.family) is type(family)
    pd.testing.assert_frame_equal(copy.simulate(2, seed=1), fit.simulate(2, seed=1))
