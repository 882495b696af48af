"""The default tests and intervals, against the strata of the analysis of variance, lmerTest and dense formulas."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import textbook
import trials
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.formula import api as smf
from statsmodels.genmod import families

import sommerpy as sp
from sommerpy.inference import information, satterthwaite, small_sample

pytestmark = pytest.mark.filterwarnings("error")

OATS = sp.datasets.load("oats")


def layout(**levels):
    return pd.MultiIndex.from_product(levels.values(), names=levels).to_frame(index=False)


def three_blocks(spread):
    """The blocks' means are −spread, 0 and spread."""
    data = layout(block=range(3), line=list("abc"))
    noise = np.random.default_rng(3).normal(size=(3, 3)) + [0, 1, 2]
    y = noise - noise.mean(axis=1, keepdims=True) + spread * np.array([[-1], [0], [1]])
    return data.assign(y=y.ravel())


def split_plot(seed, kept=36):
    rng = np.random.default_rng(seed)
    data = layout(b=list("pqrs"), v=list("abc"), n=list("xyz"))
    data["y"] = rng.normal(size=36) + 0.6 * rng.normal(size=12).repeat(3) + 0.6 * rng.normal(size=4).repeat(9)
    return data.sample(kept, random_state=seed)


@cache
def oats():
    return sp.mmes("yield ~ variety * C(nitrogen)", "block + block:variety", data=OATS)


def test_a_block_design_has_the_tests_and_intervals_of_least_squares():
    data = three_blocks(4)
    fit = sp.mmes("y ~ line", "block", data=data)
    ols = smf.ols("y ~ line + C(block, Sum)", data).fit()
    names = ["line[T.b]", "line[T.c]"]
    close = {"rtol": 2e-3}
    assert_allclose(fit.df_denom[names], 4, **close)
    assert_allclose(fit.pvalues[names], ols.pvalues[names], **close)
    assert_allclose(fit.conf_int(0.1).loc[names], ols.conf_int(0.1).loc[names], atol=2e-3)
    assert_allclose(fit.summary().tables[2].loc[names, "p"], ols.pvalues[names], **close)
    assert_allclose(fit.t_test(names).pvalue, ols.pvalues[names], **close)
    assert_allclose(fit.means("line").pairwise("a")["p_value"], ols.pvalues[names], **close)
    joint = ols.f_test(names).pvalue
    assert_allclose([fit.wald().loc["line", "p_value"], fit.f_test(names).pvalue], joint, **close)


def test_intervals_of_a_mean_combine_its_strata():
    fit = sp.mmes("y ~ line", "block", data=three_blocks(1))
    block, error = fit.varcomp["estimate"]
    parts = np.array([error + 3 * block, 2 * error])
    margin = stats.t.ppf(0.975, parts.sum() ** 2 / (parts**2 @ [1 / 2, 1 / 4])) * np.sqrt(parts.sum() / 9)
    prediction = fit.get_prediction(pd.DataFrame({"line": ["a"]}), random=False)
    for intervals in (fit.means("line").conf_int(), prediction.conf_int(), fit.conf_int()):
        assert np.ptp(intervals.iloc[0]) / 2 == pytest.approx(margin, rel=2e-3)


@pytest.mark.parametrize("spread", [0.0, 0.2])
@pytest.mark.parametrize("entries", [0, 1e6], ids=["scores", "traces"])
def test_blocks_without_variance_lend_no_degrees_of_freedom_to_treatments(spread, entries, monkeypatch):
    monkeypatch.setattr(information, "QUICK_ENTRIES", entries)
    fit = sp.mmes("y ~ line", "block", data=three_blocks(spread))
    assert fit.varcomp["status"].iloc[0] == "boundary"
    assert_allclose(fit.df_denom, [6, 4, 4], rtol=2e-3)
    assert fit.wald().loc["line", "denDF"] == pytest.approx(4, rel=2e-3)


def test_whole_plots_without_variance_are_pooled_for_their_own_factor():
    data = split_plot(0)
    data["y"] -= 0.9 * data.groupby(["b", "v"])["y"].transform("mean")
    fit = sp.mmes("y ~ b + v * n", "b:v", data=data)
    assert fit.varcomp["status"].iloc[0] == "boundary"
    assert_allclose(fit.wald()["denDF"][2:], [6 + 18, 18, 18], rtol=2e-3)


@pytest.mark.parametrize(
    ("seed", "reml", "of_coefficients", "of_terms"),
    [
        (0, True, [19.41, 15.24, 12.78, 14.35, 13.46], [6.10, 12.91, 13.00]),
        (3, True, [18.96, 17.68, 17.66, 11.99, 13.70], [4.52, 12.25, 12.40]),
        (5, False, [23.63, 23.18, 23.18, 18.73, 18.73], [8.21, 19.47, 19.50]),
    ],
)
def test_unbalanced_split_plots_agree_with_lmertest(seed, reml, of_coefficients, of_terms):
    """From summary(m) and anova(m, type = 1), for m = lmer(y ~ v * n + (1 | b) + (1 | b:v))."""
    fit = sp.MixedModel.from_formula("y ~ v * n", split_plot(seed, 30), "b + b:v").fit(reml=reml)
    assert_allclose(fit.df_denom[:5], of_coefficients, rtol=1e-3)
    assert_allclose(fit.wald()["denDF"][1:], of_terms, rtol=1e-2)  # lmerTest's depend a little on the coding


@pytest.mark.parametrize("seed", [0, 2], ids=["inside", "boundary"])
def test_a_joint_test_does_not_depend_on_how_it_is_written(seed):
    data = split_plot(seed, 30)
    fit = sp.mmes("y ~ v * n", "b + b:v", data=data)
    L = np.eye(9)[1:5]
    mixed = np.random.default_rng(0).normal(size=(4, 4)) @ L
    assert fit.f_test(mixed).df_denom == pytest.approx(fit.f_test(L).df_denom, rel=1e-6)
    recoded = sp.mmes("y ~ C(v, Sum) * C(n, Helmert)", "b + b:v", data=data)
    assert_allclose(recoded.wald(), fit.wald(), rtol=1e-4)


def test_a_joint_test_across_strata():
    df = oats().f_test(np.eye(12)[1:]).df_denom
    assert df / (df - 2) == pytest.approx((2 * 10 / 8 + 9 * 45 / 43) / 11, rel=1e-4)
    few = sp.mmes("yield ~ block + variety + C(nitrogen)", "block:variety", data=OATS[OATS["block"].isin(["I", "IV"])])
    assert few.f_test(np.eye(7)[2:]).df_denom == pytest.approx(2, rel=1e-2)


def test_a_large_term_takes_the_degrees_of_freedom_of_its_leading_contrast(monkeypatch):
    expected = oats().wald()
    monkeypatch.setattr(small_sample, "JOINT_FLOPS", 0)
    assert_allclose(oats().wald(), expected, rtol=1e-6)
    monkeypatch.setattr("sommerpy.inference.wald.JOINT_FLOPS", 0)
    monkeypatch.setattr("sommerpy.inference.wald.FEW_COLUMNS", 0)
    assert_allclose(oats().wald(), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("random", "rcov"),
    [
        ("id + env:col", None),
        ("vsm(usm(cbind(1, x)), ism(id), Gu=ped)", "vsm(dsm(env), ism(units))"),
        ("vsm(fam(row, variance='homogeneous'), ism(id), Gu=ped)", None),
        ("id", "vsm(usm(env), ar1m(col), ar1m(row))"),
    ],
)
def test_solves_differences_and_the_bound_agree(random, rcov, monkeypatch):
    model = trials.model(random, rcov)
    fit = model.fit()
    by_solves = fit.df_denom, fit.means("id").pairwise()["df"]
    monkeypatch.setattr(satterthwaite, "QUICK_SOLVES", 0)
    monkeypatch.setattr(satterthwaite, "FACTORISATION", 0)
    # Were the bound above the least of them, all would now be infinite.
    monkeypatch.setattr(satterthwaite, "PLAINLY_LARGE", 1.001 * min(df.min() for df in by_solves))
    again = model.fit()
    assert_allclose(again.df_denom, by_solves[0], rtol=1e-3)
    assert_allclose(again.means("id").pairwise()["df"], by_solves[1], rtol=1e-3)


def test_predictions_of_seen_and_unseen_levels(monkeypatch):
    monkeypatch.setattr(information, "QUICK_DIFFERENCES", 0)
    fit = trials.model("id + env:col").fit()
    problem, theta = fit.estimate.problem, fit.estimate.theta
    X = problem.X.toarray()
    rows = trials.trial()[:2].assign(id=lambda data: [data["id"].iloc[0], "new"])

    def variances(theta):
        """From the inverse of Henderson's equations."""
        Z = [term.Z.toarray() for term in problem.random]
        W = np.hstack([X, *Z])
        prior = np.repeat([0, 1 / theta[0], 1 / theta[1]], [X.shape[1], Z[0].shape[1], Z[1].shape[1]])
        D = W[:2].copy()
        D[1, X.shape[1] : X.shape[1] + Z[0].shape[1]] = 0
        return np.diag(D @ np.linalg.solve(W.T @ W / theta[2] + np.diag(prior), D.T)) + [0, theta[0]]

    slopes = np.array([(variances(theta + h) - variances(theta - h)) / 2e-6 for h in 1e-6 * np.eye(3)])
    P = textbook.projection(textbook.marginal_covariance(problem, theta), X)
    variates = np.array(textbook.covariance_derivatives(problem, theta)) @ P @ problem.y
    df = variances(theta) ** 2 / np.diag(slopes.T @ np.linalg.solve(variates @ P @ variates.T, slopes))
    margins = stats.t.ppf(0.975, df) * np.sqrt(variances(theta))
    assert_allclose(np.ptp(fit.get_prediction(rows).conf_int(), axis=1) / 2, margins, rtol=1e-5)
    assert_allclose(np.ptp(fit.get_prediction(rows[:1]).conf_int(), axis=1) / 2, margins[0], rtol=1e-5)


def test_too_many_pairs_get_no_more_than_their_strata_allow(monkeypatch):
    exact = oats().means("variety:nitrogen").pairwise()["df"]
    monkeypatch.setattr(satterthwaite, "MOST_SOLVES", 0)
    rough = oats().means("variety:nitrogen").pairwise()["df"]
    assert (rough <= exact * (1 + 1e-6)).all()
    assert rough.min() == pytest.approx(exact.min())


def test_many_records_in_few_blocks_keep_few_degrees_of_freedom():
    rng = np.random.default_rng(0)
    data = layout(block=range(3), dose=list("ab"), plant=range(4000))
    data["line"] = (data["plant"] % 200).astype(str)
    data["y"] = rng.normal(size=len(data)) + np.repeat([0, 1, 5, 7, 11, 10], 4000)
    fit = sp.mmes("y ~ dose + C(line)", "block + block:dose", data=data)
    within = 24_000 - 6 - 199
    assert_allclose(fit.df_denom.iloc[1:], [2] + [within] * 199, rtol=5e-3)
    assert_allclose(fit.wald()["denDF"], [2, 2, within], rtol=5e-3)
    plain = sp.mmes("y ~ C(line)", data=data)
    assert np.isinf(plain.df_denom).all()
    assert plain.wald()["denDF"].iloc[1] == pytest.approx(24_000 - 200)


@pytest.mark.parametrize("integration, tolerance", [("pql", 2e-3), ("ep", 0.05)])
def test_a_generalised_model_has_those_of_its_working_model(integration, tolerance):
    """EP's sites differ in weight, so its working model is not quite balanced."""
    gamma = families.Gamma(families.links.Log())
    fit = sp.mmes(
        "yield ~ variety + nitrogen", "block + block:variety", data=OATS, family=gamma, integration=integration
    )
    assert_allclose(fit.wald()["denDF"], [5, 10, 53], rtol=tolerance)
    with pytest.raises(ValueError, match="'kr' needs a Gaussian fit: its corrections hold for normal records"):
        fit.wald(denDF="kr")
    counts = sp.mmes("yield ~ variety", data=OATS, family=families.Poisson(), integration=integration)
    assert_allclose(counts.pvalues, 2 * stats.norm.sf(counts.tvalues.abs()))


@pytest.mark.parametrize("control", [{"solve": {"method": "pcg"}}, {"formulation": "sketch"}], ids=["pcg", "sketch"])
def test_an_iterative_route_has_them_too(control):
    fit = sp.mmes("yield ~ variety * C(nitrogen)", "block + block:variety", data=OATS, control=control)
    # The variances have Monte Carlo errors, and the average information follows them.
    assert_allclose(fit.wald()["denDF"], [5, 10, 45, 45], rtol=0.2)
    assert_allclose(fit.means("variety").pairwise()["df"], 10, rtol=0.2)
    assert_allclose(fit.df_denom, oats().df_denom, rtol=0.2)


def test_a_vanished_factor_adds_no_direction_to_a_saved_fit(tmp_path):
    rng = np.random.default_rng(5)
    data = layout(env=list("ABC"), id=list("abcdefghijkl"), rep=range(2))
    noise = rng.normal(size=(36, 1)) * [1, -1]  # nothing is left in the cell means but one factor
    data["y"] = (np.outer([1, 2, 3], rng.normal(size=12)).reshape(-1, 1) + noise).ravel()
    two = sp.mmes("y ~ env", "vsm(rrm(env, k=2), ism(id))", data=data)
    one = sp.mmes("y ~ env", "vsm(rrm(env, k=1), ism(id))", data=data)
    two.save(tmp_path / "two.fit")
    for fit in two, sp.load(tmp_path / "two.fit"):
        assert_allclose(fit.wald(denDF="kr")["denDF"], one.wald(denDF="kr")["denDF"], rtol=1e-3)


@pytest.mark.parametrize("slope", ["usm(cbind(1, x))", "usm(cbind(1, year))", "usm(leg(year, 1))"])
@pytest.mark.parametrize("seed", range(8))
def test_a_singular_matrix_has_the_degrees_of_freedom_of_its_root(slope, seed):
    """The root is lmerTest's form. The noise has little trend, so intercepts and slopes correlate perfectly."""
    rng = np.random.default_rng(seed)
    data = layout(id=range(8), x=range(5))
    noise = rng.normal(size=(8, 5))
    basis = np.linalg.qr(np.vander(range(5), 2))[0]
    noise -= 0.7 * noise @ basis @ basis.T
    data["y"] = noise.ravel() + rng.normal(size=8).repeat(5) * (1 + 0.3 * data["x"])
    data["year"] = data["x"] + 2010
    data = data.drop([3, 11, 12, 25])
    fit = sp.mmes("y ~ x", f"vsm({slope}, ism(id))", data=data)
    root = sp.mmes("y ~ x", "vsm(rrm(cbind(1, x)), ism(id))", data=data)
    assert_allclose(fit.llf, root.llf, atol=1e-5)
    assert_allclose(fit.df_denom, root.df_denom, rtol=5e-3)
