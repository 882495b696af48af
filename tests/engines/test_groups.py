"""Unknown-parent groups that are not written out, against the dense formulas and against the same fit with ZQ."""

import pickle
from functools import cache

import forms
import numpy as np
import pandas as pd
import pytest
import textbook
from numpy.testing import assert_allclose
from statsmodels.genmod import families

import sommerpy as sp
from sommerpy.design import groups
from sommerpy.engines.planner import plan
from sommerpy.optimize.likelihood import Likelihood

pytestmark = pytest.mark.filterwarnings("ignore::sommerpy.ModelWarning")
PCG = {"solve": {"method": "pcg"}}
PAIRED = "vsm(usm(trait), ism(record))"
MODELS = [
    ("vsm(ism(id), Gu=A)", None),
    ("vsm(ism(id), Gu=H) + id", "vsm(dsm(trait), ism(units))"),
    ("vsm(usm(trait), ism(id), Gu=A) + pen:trait", PAIRED),
    ("vsm(usm(trait), ism(id), Gu=H)", PAIRED),
    ("vsm(fam(herd), ism(id), Gu=A)", None),
    ("strm(vsm(usm(trait), ism(id)), vsm(atm(trait, 'a'), ism(dam)), Gu=A)", None),
    ("vsm(ism(id), Gu=A) + vsm(ism(dam), Gu=A)", None),
    ("vsm(usm(cbind(1, year)), ism(id), Gu=A)", None),
    ("vsm(ar1m(pen), ism(id), Gu=A)", None),
]


@cache
def population(size=120, count=5):
    """One group has no recorded descendant, and another has none with the trait b."""
    rng = np.random.default_rng(2)
    ids = np.arange(1, size + 1)
    names = [f"g{k}" for k in range(count)]
    born = ids > size // 6
    frame = pd.DataFrame({"id": ids})
    for role, parity in (("sire", 0), ("dam", 1)):
        known = 2 * rng.integers(np.maximum((ids - 1) // 4, 1)) + 1 + parity
        unknown = rng.choice([*names, 0], size).astype(object)
        frame[role] = np.where(born & (rng.random(size) > 0.2), known.astype(object), unknown)
    frame.loc[size - 2 :, "sire"] = ["rare", "idle"]
    A = sp.pedigree(frame, ["idle", "rare", *names])
    values = pd.DataFrame(A.sample(2, rng) + A.from_groups(rng.normal(size=(count + 2, 2))), A.labels)
    wide = frame[born & (ids < size)].assign(dam=lambda d: pd.to_numeric(d["dam"], errors="coerce").replace(0, np.nan))
    wide = wide.assign(dam=wide["dam"].fillna(2).astype(int)).loc[lambda d: d.index.repeat(2)].reset_index(drop=True)
    n = len(wide)
    wide[["a", "b"]] = (values.loc[wide["id"]].to_numpy() @ [[1, 0.5], [0, 1]] + rng.normal(size=(n, 2))) * [1, 20]
    wide.loc[wide["id"] == size - 1, "b"] = np.nan
    wide = wide.assign(herd=rng.choice(list("pqr"), n), pen=rng.integers(3, size=n), year=rng.integers(2000, 2020, n))
    data = sp.stackTraits(wide.assign(w=rng.uniform(0.5, 2, n)), ["a", "b"]).dropna().sample(frac=0.8, random_state=0)
    markers = pd.DataFrame(rng.integers(3, size=(30, 12)), ids[-30:])
    return data, {"A": A, "H": sp.H_mat(A, sp.A_mat(markers), blend=0.2)}


def model(patch, is_sparse, random, rcov=None, fixed="value ~ trait * herd + year", **options):
    patch.setattr(groups, "FEW_CELLS", 0 if is_sparse else np.inf)
    data, context = population()
    data = data.assign(high=data["value"] > 1)
    built = sp.MixedModel.from_formula(fixed, data, random, rcov, context=context, **options)
    assert isinstance(built.design.fixed.X, groups.GroupedMatrix) == is_sparse
    return built


@pytest.mark.parametrize("random, rcov", MODELS)
@pytest.mark.parametrize("route", ["dense", "sparse", "large sparse"])
@pytest.mark.parametrize("reml", [True, False])
def test_the_equations_give_the_textbook_likelihood_and_score(monkeypatch, random, rcov, route, reml):
    whole = model(monkeypatch, False, random, rcov, weights="w").design
    design = model(monkeypatch, True, random, rcov, weights="w").design
    assert design.fixed.names == whole.fixed.names and design.fixed.aliased == whole.fixed.aliased
    forms.apply(monkeypatch, route)
    if (random, rcov) in MODELS[:-2]:
        monkeypatch.delattr(groups.GroupPart, "written_out")
    problem = design.problem()
    theta = problem.start * np.random.default_rng(0).uniform(0.8, 1.2, len(problem.start))
    if "year" in random:
        theta[1:4] = [400, -0.2, 1.01e-4]
    point = Likelihood(plan(problem, reml, sp.mmes_control(solve={"method": "ldlt"})).engine).at(theta)

    X = whole.problem().X.toarray()
    V = textbook.marginal_covariance(problem, theta)
    P = textbook.projection(V, X)
    llf = textbook.log_likelihood(problem.y, X, V, reml) + problem.log_det_weights / 2
    weight = P if reml else np.linalg.inv(V)
    traces = [np.vdot(weight, dV) for dV in textbook.covariance_derivatives(problem, theta)]
    # An intercept beside a calendar year costs the dense formulas half their digits.
    assert point.llf == pytest.approx(llf, rel=1e-6)
    assert_allclose(point.traces, traces, rtol=1e-4, atol=1e-4)
    assert_allclose(point.r, P @ problem.y, atol=1e-4)


def everything(fit):
    data, _ = population()
    yield from (fit.params, fit.bse, fit.blups[0], fit.pev[0], fit.reliability[0], fit.fittedvalues, fit.VarU[0])
    yield fit.varcomp[["estimate", "std_error"]]
    yield fit.get_prediction().summary_frame()
    yield fit.get_prediction(data).summary_frame()
    yield fit.means("herd").table[["estimate", "std_error"]]
    yield fit.wald("conditional")[["Df", "Wald"]]
    yield fit.heritability(0, method="cullis")
    yield fit.diagnostics()[["leverage", "studentized"]]
    yield sp.selection_index(fit, dict.fromkeys(fit.blups[0].columns, 1.0), term=0).sort_index().drop(columns="rank")
    yield sp.cross_validate(fit, by=data["pen"]).table[["predicted"]]
    yield fit.simulate(seed=1)
    yield fit.wald()["Wald"]
    yield sp.anova(fit.model.fit(covPar=fit.model.vcParams.assign(value=lambda t: t["start"])), fit)["llf"].iloc[1]


@pytest.mark.parametrize("random, rcov", MODELS[:4] + MODELS[7:8])
def test_results_are_those_of_the_columns_written_out(monkeypatch, tmp_path, random, rcov):
    forms.as_if_sparse(monkeypatch)
    whole = model(monkeypatch, False, random, rcov).fit()
    expected = list(everything(whole))
    whole.save(tmp_path / "a.fit")
    fit = model(monkeypatch, True, random, rcov).fit()
    assert fit.converged and fit.llf == pytest.approx(whole.llf, abs=1e-5)
    assert "[group g0]" in str(fit.summary())
    for number, (found, wanted) in enumerate(zip(everything(sp.load(tmp_path / "a.fit")), expected, strict=True)):
        assert_allclose(found, wanted, rtol=1e-4, atol=1e-4, err_msg=str(number))
    assert_allclose(pickle.loads(pickle.dumps(fit)).blups[0], whole.blups[0], rtol=0.02, atol=0.02)


@pytest.mark.parametrize("covariance", [[[1, 8], [8, 400]], [[1, 20], [20, 400]], [[0, 0], [0, 400]]])
@pytest.mark.parametrize("control", [None, PCG, {"formulation": "direct"}])
@pytest.mark.parametrize("Gu", "AH")
def test_every_route_solves_at_a_singular_covariance_too(monkeypatch, covariance, control, Gu):
    terms = f"vsm(usm(trait), ism(id), Gu={Gu})", PAIRED
    known = [np.array(covariance), np.diag([1.0, 400.0])]
    whole = model(monkeypatch, False, *terms).fit(covPar=known)
    fit = model(monkeypatch, True, *terms).fit(covPar=known, control=control)
    assert_allclose(fit.blups[0], whole.blups[0], atol=1e-4)
    assert_allclose(fit.params, whole.params, rtol=1e-5)


def test_many_groups_that_a_fixed_effect_confounds(monkeypatch):
    """Each cohort of founders has two groups to itself, whose fractions sum to its column."""
    monkeypatch.setattr(groups, "FEW_CELLS", 0)
    rng = np.random.default_rng(0)
    cohort = np.arange(600) % 40
    parents = {role: [f"g{k}" for k in 2 * cohort + rng.integers(2, size=600)] for role in ("sire", "dam")}
    data = pd.DataFrame({"id": np.arange(1, 601), **parents, "cohort": cohort.astype(str), "y": rng.normal(size=600)})
    A = sp.pedigree(data[["id", "sire", "dam"]], [f"g{k}" for k in range(80)])
    fit = sp.mmes("y ~ cohort", "vsm(ism(id), Gu=A)", data=data, covPar=[1, 1], context={"A": A})
    X = np.hstack([np.eye(40)[cohort], A.group_fractions.loc[data["id"]]])
    assert fit.design.fixed.X.shape[1] == np.linalg.matrix_rank(X) == 80
    assert_allclose(fit.predict(random=False), X @ np.linalg.lstsq(X, data["y"], rcond=None)[0], atol=1e-9)


def test_reml_by_conjugate_gradients(monkeypatch):
    control = PCG | {"score": {"traceProbes": 40}}
    whole = model(monkeypatch, False, *MODELS[1]).fit(control=control)
    fit = model(monkeypatch, True, *MODELS[1]).fit(control=control)
    assert_allclose(fit.varcomp["estimate"], whole.varcomp["estimate"], rtol=1e-3, atol=1e-4)
    assert fit.history["LogLik"].isna().sum() == len(fit.history) - 1 and fit.history["LogLik"].iloc[-1] == fit.llf


@pytest.mark.parametrize(
    "fixed, family",
    [
        ("high ~ trait", families.Binomial(families.links.Probit())),
        ("high ~ herd", families.Binomial()),
        ("pen ~ herd", sp.Ordinal()),
    ],
)
def test_a_threshold_model(monkeypatch, fixed, family):
    options = {"fixed": fixed, "family": family}
    whole = model(monkeypatch, False, "vsm(ism(id), Gu=A)", **options).fit()
    fit = model(monkeypatch, True, "vsm(ism(id), Gu=A)", **options).fit()
    assert fit.llf == pytest.approx(whole.llf, abs=1e-4)
    assert_allclose(fit.pev[0], whole.pev[0], rtol=0.01)


@pytest.mark.parametrize("control", [None, PCG])
def test_nothing_is_written_out_on_the_way_to_reliabilities(monkeypatch, control):
    monkeypatch.delattr(groups.GroupPart, "written_out")
    monkeypatch.setattr(sp.inference.combination, "MANY_ROWS", 0)
    forms.as_if_sparse(monkeypatch)
    fit = model(monkeypatch, True, *MODELS[3]).fit(control=control)
    assert fit.reliability[0].to_numpy().max() > 0.5 and np.isfinite(fit.blups[0].to_numpy()).all()


def test_conjugate_gradients_keep_their_digits_beside_a_tiny_residual(monkeypatch):
    data, context = population()
    once = data[data["trait"] == "a"].drop_duplicates("id")
    monkeypatch.setattr(groups, "FEW_CELLS", 0)
    built = sp.MixedModel.from_formula("value ~ herd", once, "vsm(ism(id), Gu=A)", context=context)
    exact = built.fit(covPar=[1.0, 1e-6])
    assert_allclose(built.fit(covPar=[1.0, 1e-6], control=PCG).blups[0], exact.blups[0], atol=1e-5)
