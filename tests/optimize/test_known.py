"""The covariances of an earlier fit mean the same on other records, and leave held values alone."""

import numpy as np
import pandas as pd
import pytest
import textbook
import trials
from numpy.polynomial.legendre import legvander
from numpy.testing import assert_allclose
from statsmodels.genmod.families import Poisson

import sommerpy as sp

DATA = trials.trial()
ROWS = pd.RangeIndex(1, 7).to_numpy()
CONTEXT = trials.context() | {
    "map": pd.DataFrame(trials.context()["path"], ROWS, ROWS),
    "kernel": pd.DataFrame(np.diag(ROWS) + 1.0, ROWS, ROWS),
    "blend": lambda par: pd.DataFrame(np.diag(ROWS) + par[0] ** 2, ROWS, ROWS),
}


def fitted(random, data=DATA, rcov=None, fixed="y ~ 1", **options):
    return sp.mmes(fixed, random, rcov, data, context=CONTEXT, **options)


def beside_start(random, data=DATA, rcov=None):
    """A fit at covariances in which no two levels are alike."""
    model = sp.MixedModel.from_formula("y ~ 1", data, random, rcov, context=CONTEXT)
    table = model.vcParams
    changes = np.where(table["free"], np.random.default_rng(0).uniform(0.7, 1.3, len(table)), 1.0)
    return model.fit(covPar=table.assign(value=table["start"] * changes))


def covariance_of_records(fit):
    V = textbook.marginal_covariance(fit.estimate.problem, fit.estimate.theta)
    return pd.DataFrame(V, fit.design.index, fit.design.index)


def assert_same_covariance(fit, earlier):
    V = covariance_of_records(fit)
    assert_allclose(V, covariance_of_records(earlier).loc[V.index, V.index], atol=1e-9)


UNORDERED = [
    "dsm(row)",
    "usm(row)",
    "csm(row, variance='heterogeneous')",
    "corgm(row)",
    "corgm(row, variance='heterogeneous')",
    "fam(row, k=2)",
    "fam(row, variance='homogeneous')",
    "rrm(row, k=2)",
    "sar(row, W=map)",
    "car(row, W=map)",
    "ownm(row, K=kernel)",
    "ownm(row, fun=blend, par=[0.5])",
    "dsm(rep), fam(row)",
    "ownm(row, K=kernel), usm(rep)",
]
SERIAL = ["ar2m(row)", "ar1m(row, variance='heterogeneous')", "toeplitzm(row)", "antem(row)", "mam(row)"]
SPATIAL = ["metricm(north, model='power')", "maternm(north)", "metricm(north, fixed=True)"]


@pytest.mark.parametrize("factor", UNORDERED + SERIAL + SPATIAL)
def test_fewer_levels_keep_their_covariance(factor):
    term = f"vsm({factor}, ism(id))"
    earlier = beside_start(term)
    assert_same_covariance(fitted(term, DATA[DATA["row"] > 2], covPar=earlier), earlier)


@pytest.mark.parametrize("factor", UNORDERED)
def test_levels_in_another_order_keep_their_covariance(factor):
    term = f"vsm({factor}, ism(id))"
    earlier = beside_start(term)
    reordered = DATA.astype({"row": pd.CategoricalDtype([4, 2, 6, 1, 3, 5])})
    assert_same_covariance(fitted(term, reordered, covPar=earlier), earlier)


@pytest.mark.parametrize("rcov", ["vsm(usm(env), ism(plot))", "dsumm(vsm(ar1m(row), dsm(col)), by=env)"])
def test_a_residual_keeps_its_covariance(rcov):
    earlier = beside_start("id", rcov=rcov)
    assert_same_covariance(fitted("id", DATA.query("env != 'a' and col > 1"), rcov, covPar=earlier), earlier)


def test_a_series_at_longer_steps_keeps_its_correlation_in_time():
    data = DATA.assign(time=DATA["row"] / 2)
    whole_times = data[data["row"] % 2 == 0]
    earlier = beside_start("vsm(ar1m(C(time)), ism(id))", data)
    later = fitted("vsm(ar1m(C(time)), ism(id))", whole_times, covPar=earlier)
    assert_same_covariance(later, earlier)
    with pytest.raises(ValueError, match="not spaced and ordered"):
        fitted("vsm(ar1m(C(time)), ism(id))", data, covPar=later)
    earlier = beside_start("vsm(ar2m(C(time)), ism(id))", data)
    with pytest.raises(ValueError, match="2 of the fit's steps"):
        fitted("vsm(ar2m(C(time)), ism(id))", data.assign(time=data["row"]), covPar=earlier)


@pytest.mark.parametrize(
    ("random", "rcov", "complaint"),
    [
        ("vsm(fam(env), ism(id))", None, r"levels that the fit lacks \('e'\)"),
        ("vsm(csm(env, rho=-0.2), ism(id))", None, "no covariance over these levels"),
        ("id", "dsumm(units, by=env)", "no section 'e'"),
    ],
)
def test_levels_without_a_known_covariance_are_refused(random, rcov, complaint):
    model = sp.MixedModel.from_formula("y ~ 1", DATA[DATA["env"] != "e"], random, rcov)
    earlier = model.fit(covPar=model.vcParams.assign(value=lambda t: t["start"].replace(-0.2, -0.32)))
    later = sp.MixedModel.from_formula("y ~ 1", DATA, random, rcov)
    with pytest.raises(ValueError, match=complaint):
        later.fit(covPar=earlier)
    assert later.fit(start=earlier).converged


BASES = [
    "vsm(usm(leg(x, 2)), ism(id))",
    "vsm(dsm(cbind(w, leg(x, 1))), ism(id))",
    "strm(id, vsm(ism(leg(x, 1, intercept=FALSE)), ism(id)))",
    "spl2Dc(x, north, nsegments=3)",
    "spl2Dc(x, north, at_var=rep, nsegments=3)",
]
EARLY = DATA.query("x < 0.3 and row > 1")


@pytest.mark.parametrize("term", BASES)
def test_a_basis_keeps_its_range_also_in_a_saved_fit(term, tmp_path):
    earlier = beside_start(term)
    fit = fitted(term, EARLY, covPar=earlier)
    assert_same_covariance(fit, earlier)
    fit.save(tmp_path / "early.fit")
    loaded = sp.load(tmp_path / "early.fit")
    assert_allclose(loaded.predict(DATA), fit.predict(DATA))
    assert_same_covariance(fitted(term, covPar=loaded), earlier)


def test_a_start_brings_its_range_to_both_formulas():
    span = f"range=c({DATA['x'].min():.17g}, {DATA['x'].max():.17g})"
    earlier = fitted("vsm(dsm(leg(x, 1)), ism(id))")
    started = fitted("vsm(dsm(leg(x, 2)), ism(id))", EARLY, fixed="y ~ 0 + leg(x, 1)", start=earlier)
    stated = fitted(f"vsm(dsm(leg(x, 2, {span})), ism(id))", EARLY, fixed=f"y ~ 0 + leg(x, 1, {span})")
    assert started.llf == pytest.approx(stated.llf, abs=1e-5)
    assert_allclose(started.params, stated.params, atol=1e-3)


def test_a_spline_that_its_records_outgrow():
    term = "spl2Dc(x, north, nsegments=3)"
    earlier = beside_start(term, EARLY)
    with pytest.warns(sp.ModelWarning, match="well beyond the range of 'x', 'north'"):
        known = fitted(term, covPar=earlier)
    assert_same_covariance(earlier, known)
    assert fitted(term, start=earlier).llf == pytest.approx(fitted(term).llf, abs=1e-4)


def test_leg_over_a_stated_range_in_either_formula(tmp_path):
    basis = legvander((DATA["row"] - 5) / 5, 2) * np.sqrt([0.5, 1.5, 2.5])
    fit = fitted("vsm(ism(leg(row, 2, range=c(0, 10))))", fixed="y ~ 0 + leg(row, 2, range=c(0, 10))", covPar=[1, 1])
    assert_allclose(fit.design.fixed.X.toarray(), basis, atol=1e-14)
    assert_allclose(fit.design.random[0].Z.toarray(), basis, atol=1e-14)

    fit = fitted("id", fixed="y ~ env + leg(row, n=2)")
    assert_allclose(fit.fittedvalues, fitted("id", fixed="y ~ env + poly(row, 2)").fittedvalues, atol=1e-5)
    fit.save(tmp_path / "curve.fit")
    assert_allclose(sp.load(tmp_path / "curve.fit").predict(EARLY[:1]), fit.fittedvalues[EARLY.index[:1]])


def test_a_function_of_the_callers_called_leg_stays_theirs():
    fit = sp.mmes("y ~ 0 + leg(x)", data=DATA, context={"leg": np.exp})
    assert_allclose(fit.design.fixed.X.toarray()[:, 0], np.exp(DATA["x"]))


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        ("leg(x, 2, range=c(3, 1))", "least and the greatest"),
        ("leg(x, 2, range=5)", "least and the greatest"),
        ("leg(log(w), 2)", "name of a column"),
        ("leg(x, degree=2)", "degree|at most once"),
    ],
)
def test_bad_calls_of_leg_are_refused(call, complaint):
    for model in ({"random": "id", "fixed": f"y ~ {call}"}, {"random": f"vsm(usm({call}), ism(id))"}):
        with pytest.raises(ValueError, match=complaint):
            fitted(**model)


@pytest.mark.filterwarnings("ignore::sommerpy.ModelWarning")
@pytest.mark.parametrize("rcov", [None, "vsm(dsm(rep), ism(units))", "dsumm(units, by=rep)"])
@pytest.mark.parametrize("how", ["covPar", "start"])
def test_a_held_dispersion_stays(rcov, how):
    counts = {"data": DATA.round({"y": 0}), "rcov": rcov, "family": Poisson()}
    quasi = fitted("id", dispersion="estimated", **counts)
    assert quasi.covariance(-1).iloc[0, 0] < 0.8
    for dispersion in (None, 2.5):
        fit = fitted("id", dispersion=dispersion, **{how: quasi}, **counts)
        assert fit.covariance(-1).iloc[0, 0] == fit.dispersion == (dispersion or 1)


@pytest.mark.parametrize("how", ["covPar", "start"])
def test_fixed_values_stay(how):
    term = "vsm(ar1m(row, rho=r, fixed=held), ism(id), sigma2=s, fixedSigma2=held)"
    earlier = sp.mmes("y ~ env", term, data=DATA, context={"r": 0.1, "s": 1, "held": False})
    fit = sp.mmes("y ~ env", term, data=DATA, context={"r": -0.4, "s": 3, "held": True}, **{how: earlier})
    assert_allclose(fit.varcomp["estimate"][:2], [3, -0.4])


def test_numbers_that_contradict_a_held_value_are_refused():
    counts = {"data": DATA.round({"y": 0}), "family": Poisson()}
    with pytest.raises(ValueError, match="holds it at 1"):
        fitted("id", covPar=[0.1, 2], **counts)
    assert fitted("id", covPar=[0.1, 2], dispersion="estimated", **counts).varcomp["estimate"].tolist() == [0.1, 2]


@pytest.mark.parametrize("rcov", ["vsm(dsm(env), ism(units))", "dsumm(units, by=env)"])
def test_a_held_variance_does_not_pass_to_another_level(rcov):
    earlier = fitted("id", rcov=rcov, dispersion=1)
    assert_same_covariance(fitted("id", DATA[DATA["env"] != "e"], rcov, dispersion=1, covPar=earlier), earlier)
    with pytest.raises(ValueError, match="first level"):
        fitted("id", DATA[DATA["env"] != "a"], rcov, dispersion=1, covPar=earlier)


def test_parameters_estimated_from_the_same_records_count():
    fit = fitted("vsm(fam(env, k=2), ism(id))")
    again = fit.model.fit(covPar=fit)
    assert (again.aic, again.bic) == pytest.approx((fit.aic, fit.bic))
    assert fitted("vsm(fam(env, k=2), ism(id))", EARLY, covPar=fit).df_modelwc == 1
