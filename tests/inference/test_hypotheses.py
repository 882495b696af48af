"""Wald, F and likelihood-ratio tests, against dense formulas and the analysis of variance."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import textbook
import trials
from numpy.linalg import inv
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.genmod import families

import sommerpy as sp
from sommerpy.inference import information, wald

OATS = sp.datasets.load("oats")
SERIAL = "vsm(ar1m(row), ism(env:col))"


@cache
def fitted(random, rcov=None, engine="auto", **options):
    return trials.model(random, rcov, **options).fit(control={"formulation": engine})


def reduction(fit, data, smaller, larger):
    """What the larger formula's columns take from the generalised residual sum of squares, and their number."""
    from formulaic import model_matrix

    root = inv(np.linalg.cholesky(textbook.marginal_covariance(fit.estimate.problem, fit.estimate.theta)))
    y, sums, ranks = root @ data["y"].to_numpy(), [], []
    for formula in (smaller, larger):
        X = root @ model_matrix(formula, data).to_numpy()
        b, _, rank, _ = np.linalg.lstsq(X, y, rcond=1e-10)
        sums.append(np.sum((y - X @ b) ** 2))
        ranks.append(rank)
    return ranks[1] - ranks[0], sums[0] - sums[1]


@pytest.mark.parametrize("few", [0, 50], ids=["iterated", "dense"])
@pytest.mark.parametrize("engine", ["henderson", "direct"])
def test_wald_statistics_are_reductions_in_sums_of_squares(few, engine, monkeypatch):
    monkeypatch.setattr(wald, "FEW_COLUMNS", few)
    fit, data = fitted("id", None, engine, fixed="y ~ env + x + C(col) + env:x"), trials.trial()
    steps = ["0", "1", "env", "env + x", "env + x + C(col)", "env * x + C(col)"]
    assert_allclose(fit.wald()[["Df", "Wald"]], [reduction(fit, data, *pair) for pair in zip(steps, steps[1:])])
    table = fit.wald("conditional", "residual")
    for term, smaller, larger in [("env", "x + C(col)", steps[4]), ("C(col)", "env * x", steps[5])]:
        q, statistic = reduction(fit, data, smaller, larger)
        df = fit.nobs - len(fit.params)
        assert_allclose(table.loc[term], [q, df, statistic, statistic / q, stats.f.sf(statistic / q, q, df)])


@pytest.mark.parametrize("fixed", ["y ~ env + region + x", "y ~ x + region + env"])
def test_conditional_tests_do_not_depend_on_which_aliases_were_dropped(fixed):
    data = trials.trial().assign(region=lambda d: np.where(d["env"] < "c", "north", "south"))
    fit = sp.mmes(fixed, "id", data=data, covPar=[1.0, 1.0])
    table = fit.wald("conditional")[["Df", "Wald"]]
    assert_allclose(table.loc["region"], reduction(fit, data, "x", "x + region"))
    assert_allclose(table.loc["env"], reduction(fit, data, "x + region", "x + env"))


def test_an_interaction_keeps_the_main_effect_that_it_stands_in_for():
    data = trials.trial().assign(region=lambda d: np.where(d["env"] < "c", "north", "south"))
    fit = sp.mmes("y ~ env:x + C(col):env + region:x", "id", data=data, covPar=[1.0, 1.0])
    table = fit.wald("conditional")[["Df", "Wald"]]
    assert_allclose(table.loc["C(col):env"], reduction(fit, data, "env:x", "env:x + C(col):env"))


def test_a_large_offset_in_a_covariate_costs_no_accuracy():
    tables = [
        sp.mmes("y ~ x + env", "id", data=trials.trial().assign(x=lambda d, c=c: d["x"] + c), covPar=[1.0, 1.0]).wald()
        for c in (0, 1e7)
    ]
    assert_allclose(*(table["Wald"] for table in tables), rtol=1e-6)


@pytest.mark.parametrize("method", ["kr", "satterthwaite"])
@pytest.mark.parametrize(("blocks", "varieties"), [(6, 3), (3, 3), (2, 3)])
def test_a_balanced_split_plot_has_the_tests_of_its_strata(method, blocks, varieties):
    data = OATS[OATS["block"].isin(OATS["block"].unique()[:blocks])]
    plots = data.groupby(["block", "variety"])["yield"].mean().unstack()
    lack = plots.sub(plots.mean(axis=1), axis=0) - (plots.mean() - plots.mean(axis=None))
    df = (blocks - 1) * (varieties - 1)
    fit = sp.mmes("yield ~ block + variety * C(nitrogen)", "block:variety", data=data)
    table = fit.wald(denDF=method)
    assert_allclose(table["denDF"][2:], [df, 9 * (blocks - 1), 9 * (blocks - 1)], rtol=2e-3)
    assert table.loc["variety", "F_value"] == pytest.approx(
        blocks * plots.mean().var() * df / (lack**2).sum().sum(), 2e-3
    )


def dense_parts(fit):
    problem, theta = fit.estimate.problem, fit.estimate.theta
    free = np.flatnonzero(fit.estimate.uncertainty.status != "fixed")
    assert "boundary" not in fit.estimate.uncertainty.status
    derivatives = textbook.covariance_derivatives(problem, theta)
    return problem.X.toarray(), textbook.marginal_covariance(problem, theta), [derivatives[j] for j in free], free


@pytest.mark.parametrize("engine", ["henderson", "direct"])
@pytest.mark.parametrize(("random", "rcov"), [("id + env:id", None), ("id", SERIAL)])
def test_kenward_roger_follows_the_paper(random, rcov, engine):
    fit = fitted(random, rcov, engine, weights="w")
    (X, V, dV, _), L, q = dense_parts(fit), np.eye(6)[[1, 2, 5]], 3
    Vi, P, k = inv(V), textbook.projection(V, X), range(len(dV))
    phi, omega = inv(X.T @ Vi @ X), inv([[np.trace(P @ a @ P @ b) / 2 for a in dV] for b in dV])
    Ps = [-X.T @ Vi @ a @ Vi @ X for a in dV]
    inner = sum(omega[i, j] * (X.T @ Vi @ dV[i] @ Vi @ dV[j] @ Vi @ X - Ps[i] @ phi @ Ps[j]) for i in k for j in k)
    adjusted, T = phi + 2 * phi @ inner @ phi, [L.T @ inv(L @ phi @ L.T) @ L @ phi @ a @ phi for a in Ps]
    A1 = sum(omega[i, j] * T[i].trace() * T[j].trace() for i in k for j in k)
    A2 = sum(omega[i, j] * (T[i] @ T[j]).trace() for i in k for j in k)
    B, g = (A1 + 6 * A2) / (2 * q), ((q + 1) * A1 - (q + 4) * A2) / ((q + 2) * A2)
    c1, c2, c3 = (c / (3 * q + 2 * (1 - g)) for c in (g, q - g, q + 2 - g))
    E, S = 1 / (1 - A2 / q), 2 / q * (1 + c1 * B) / ((1 - c2 * B) ** 2 * (1 - c3 * B))
    df, effects = 4 + (q + 2) / (q * S / (2 * E**2) - 1), L @ fit.params
    test = fit.f_test(L, "kr")
    assert test.df_denom == pytest.approx(df, rel=1e-6)
    assert test.fvalue == pytest.approx(df / (E * (df - 2)) * effects @ inv(L @ adjusted @ L.T) @ effects / q, rel=1e-6)
    assert_allclose(fit.t_test(L, "kr").sd ** 2, np.diag(L @ adjusted @ L.T), rtol=1e-6)


def test_satterthwaite_uses_the_curvature_of_the_likelihood():
    fit = fitted("id", SERIAL)
    (X, V, dV, free), problem, theta = dense_parts(fit), fit.estimate.problem, fit.estimate.theta

    def llf(move):
        return textbook.log_likelihood(problem.y, X, textbook.marginal_covariance(problem, theta + move))

    h = 1e-3 * np.eye(len(theta))[free]
    omega = inv([[(llf(a - b) + llf(b - a) - llf(a + b) - llf(-a - b)) / 4e-6 for a in h] for b in h])
    phi = inv(X.T @ inv(V) @ X)
    g = np.array([np.diag(phi @ X.T @ inv(V) @ a @ inv(V) @ X @ phi) for a in dV])
    test = fit.t_test(np.eye(6), "satterthwaite")
    assert_allclose(test.df_denom, 2 * phi.diagonal() ** 2 / np.diag(g.T @ omega @ g), rtol=1e-4)
    assert_allclose(test.pvalue, 2 * stats.t.sf(fit.tvalues.abs(), test.df_denom))
    assert "c5" in str(test.summary())


def test_large_models_get_the_expected_information_or_say_that_they_do_not(monkeypatch):
    expected = fitted("id + env:id").wald(denDF="kr")
    monkeypatch.setattr(information, "DENSE_ENTRIES", 0)
    assert_allclose(
        trials.model("id + env:id").fit().wald(denDF="kr")[["denDF", "F_value"]], expected[["denDF", "F_value"]], 1e-3
    )
    with pytest.warns(sp.ModelWarning, match="average information"):
        assert (trials.model("id", SERIAL).fit().wald(denDF="kr")["information"] == "average").all()


def test_known_variances_leave_infinite_degrees_of_freedom():
    fit = trials.model("id").fit(covPar=[1.0, 1.0])
    for method in ("kr", "satterthwaite"):
        assert_allclose(fit.wald(denDF=method), fit.wald())


def test_the_spellings_of_a_contrast():
    fit = fitted("id")
    L = np.array([[0, 1, -1, 0, 0, 0], [0, 0, 0, 0, 0, 2.0]])
    gap = L @ fit.params - [0, 1]
    statistic = gap @ inv(L @ fit.cov_params().to_numpy() @ L.T) @ gap
    labelled = pd.DataFrame(L, columns=fit.params.index).iloc[:, :0:-1]
    repeated = np.vstack([L, L.sum(axis=0)]), [0, 1, 1]
    for contrast in [(L, [0, 1]), (labelled, [0, 1]), repeated, "env[T.b] = env[T.c], 2 * x = 1"]:
        test = fit.f_test(contrast, "none")
        assert (test.fvalue, test.pvalue) == pytest.approx((statistic / 2, stats.chi2.sf(statistic, 2)))
    assert fit.t_test("x").pvalue == pytest.approx(fit.pvalues["x"])
    for bad, message in [("z = 0", "Cannot read"), (np.ones(5), "a column for each"), (np.zeros(6), "all zero")]:
        with pytest.raises(ValueError, match=message):
            fit.f_test(bad)
    with pytest.raises(ValueError, match="contradict"):
        fit.f_test((repeated[0], [0, 1, 2]))


def test_likelihood_ratios_and_the_boundary_mixture():
    small, large, serial = fitted("id"), fitted("id + env:id"), fitted("id", SERIAL)
    row, statistic = sp.anova(large, small).loc[0], 2 * (large.llf - small.llf)
    p = stats.chi2.sf(statistic, 1)
    assert_allclose(row[["Chisq", "ChiDf", "p_value", "p_mixture"]], [statistic, 1, p, p / 2])
    assert np.isnan(sp.anova(small, serial).loc[1, "p_mixture"])
    assert np.isnan(sp.anova(large, serial).loc[1, "p_value"])
    shuffled = sp.mmes("y ~ x + C(env, Treatment('c'))", "id + env:id", data=trials.trial()[::-1])
    assert sp.anova(small, shuffled).loc[1, "Chisq"] == pytest.approx(statistic, abs=1e-4)


def test_maximum_likelihood_compares_nested_fixed_effects():
    small, large, other = (trials.model("id", fixed=f"y ~ {rhs}").fit(reml=False) for rhs in ("x", "x + env", "env"))
    assert sp.anova(small, large).loc[1, "p_value"] == pytest.approx(stats.chi2.sf(2 * (large.llf - small.llf), 4))
    with pytest.warns(sp.ModelWarning, match="not nested"):
        assert np.isnan(sp.anova(small, other).loc[1, "p_value"])
    with pytest.raises(ValueError, match="needs a REML fit"):
        large.wald(denDF="kr")


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: fitted("id", fixed="y ~ env"), "different fixed effects"),
        (lambda: fitted("id", fixed="y ~ env + w"), "different fixed effects"),
        (lambda: fitted("id", offset="w"), "different fixed effects or offsets"),
        (lambda: fitted("id", fixed="y ~ env + I(2 * x)"), "code or scale"),
        (lambda: fitted("id", fixed="w ~ env + x"), "different records or responses"),
        (lambda: sp.mmes("y ~ env + x", "id", data=trials.trial()[1:]), "105 .*records"),
        (lambda: trials.model("id").fit(reml=False), "REML and another by ML"),
        (lambda: trials.model("id").fit(covPar=[1.0, 1.0], control={"solve": {"method": "pcg"}}), "exact engine"),
    ],
)
def test_fits_that_cannot_be_compared(other, message):
    with pytest.raises(ValueError, match=message):
        sp.anova(fitted("id + env:id"), other())


@pytest.mark.parametrize("integration", ["ep", "pql"])
def test_a_generalised_fit_has_wald_tests_and_predictions(integration):
    gamma = families.Gamma(families.links.Log())
    fit = sp.mmes("yield ~ nitrogen", "block", data=OATS, family=gamma, integration=integration)
    assert fit.wald().loc["nitrogen", "Wald"] == pytest.approx(fit.tvalues["nitrogen"] ** 2)
    mean, linear = fit.get_prediction(OATS), fit.get_prediction(OATS, which="linear")
    assert_allclose(mean.predicted_mean, fit.fittedvalues)
    assert_allclose(mean.se_mean, linear.se_mean * fit.fittedvalues)
    for refused in (lambda: fit.wald(denDF="kr"), lambda: fit.VarU):
        with pytest.raises(ValueError, match="needs a Gaussian fit"):
            refused()


def test_fits_with_other_weights_are_not_nested():
    oats = sp.datasets.load("oats").assign(w=np.arange(72) % 3 + 1.0)
    small = sp.mmes("yield ~ nitrogen", data=oats, weights="w")
    large = sp.mmes("yield ~ nitrogen", "~ block", data=oats.assign(w=5 * oats["w"])[::-1], weights="w")
    assert sp.anova(small, large)["Chisq"][1] == pytest.approx(2 * (large.llf - small.llf))
    with pytest.warns(sp.ModelWarning, match="has other weights"):
        table = sp.anova(small, sp.mmes("yield ~ nitrogen", "~ block", data=oats))
    assert table["p_value"].isna().all()


def test_units_do_not_decide_between_a_surface_and_none():
    def lead(unit):
        wheat = sp.datasets.load("wheat").assign(y=lambda frame: unit * frame["yield"])
        flat = sp.mmes("y ~ 1", "~ variety", data=wheat)
        smooth = sp.mmes("y ~ 1", "~ variety + spl2Dc(row, column, nsegments=3)", data=wheat)
        return flat.aic - smooth.aic, flat.bic - smooth.bic

    assert lead(1000) == pytest.approx(lead(1), abs=1e-4)
