"""Whole fits with `spl`, `varm`, `bandm` and sums of `dsumm`, against other programs and dense formulas."""

import numpy as np
import pandas as pd
import pytest
import textbook
import trials
from numpy.testing import assert_allclose
from scipy import linalg, optimize, stats
from statsmodels.genmod import families

import sommerpy as sp

VARM = "vsm(varm(x), ism(units))"
FIELD = "dsumm(vsm(ar1m(col), ar1m(row)), by=env, levels=['b', 'e'])"


@pytest.mark.parametrize(("random", "rcov"), trials.OF_TRENDS_AND_SECTIONS)
def test_predictions_means_validation_and_saving(random, rcov, tmp_path):
    data = trials.trial()
    fit = trials.model(random, rcov).fit()
    assert fit.converged
    assert_allclose(fit.predict(data), fit.fittedvalues, atol=1e-9)

    problem = fit.estimate.problem
    P = textbook.projection(textbook.marginal_covariance(problem, fit.estimate.theta), problem.X.toarray())
    priors = textbook.priors(problem, fit.estimate.theta)[len(problem.random) :]
    RP = sum(term.Z @ (term.Z @ G).T for term, G in zip(problem.residual, priors)) @ P
    deleted = P @ problem.y / P.diagonal()
    # A prediction leaves out what the other records say of its own error.
    expected = deleted + RP @ problem.y - RP.diagonal() * deleted
    assert_allclose(sp.cross_validate(fit, folds=len(data)).table.residual, expected, atol=1e-6)

    fit.save(tmp_path / "a.fit")
    copy = sp.load(tmp_path / "a.fit")
    new = data.assign(x=data.x + 0.3, north=data.north + 0.2)
    pd.testing.assert_frame_equal(copy.varcomp, fit.varcomp)
    for ask in (lambda f: f.get_prediction(new).summary_frame(), lambda f: f.means("env").table):
        assert np.isfinite(ask(fit).iloc[:, :2]).all(axis=None)
        assert_allclose(ask(copy).iloc[:, :2], ask(fit).iloc[:, :2], rtol=1e-7)


# varm


@pytest.fixture(scope="module")
def spread():
    rng = np.random.default_rng(3)
    data = pd.DataFrame({"x": rng.uniform(10, 30, 240), "g": np.arange(240) // 8, "trait": list("ab") * 120})
    errors = np.exp(0.08 * (data.x - 20)) * rng.normal(size=240)
    return data.assign(y=0.1 * data.x + rng.normal(size=30)[data.g] + errors)


@pytest.mark.parametrize("unit, origin", [(1, 0), (1e6, 1e9), (1e-7, 0)])
def test_varm_is_nlme_s_varexp_in_any_unit(spread, unit, origin):
    # nlme 3.1-170: lme(y ~ x, random = ~ 1 | g, weights = varExp(form = ~ x)), whose variance is sigma² exp(2 delta x).
    of_group, sigma, delta, llf = 1.156444122, 0.1689493478, 0.08725114689, -380.1680719
    fit = sp.mmes("y ~ x", random="g", rcov="vsm(varm(z), ism(units))", data=spread.assign(z=spread.x * unit + origin))
    expected = [of_group, sigma**2 * np.exp(2 * delta * spread.x.min()), 2 * delta / unit]
    assert fit.varcomp.parameter.tolist() == ["sigma2", "variance", "slope"]
    assert_allclose(fit.varcomp.estimate, expected, rtol=1e-4)
    assert fit.llf == pytest.approx(llf, abs=1e-6)


def test_known_variances_follow_the_covariate_to_other_records(spread):
    fit = sp.mmes("y ~ x", random="g", rcov=VARM, data=spread)
    _, variance, slope = fit.varcomp.estimate
    later = spread.assign(x=spread.x / 2 + 25)
    known = sp.mmes("y ~ x", random="g", rcov=VARM, data=later, covPar=fit)
    expected = variance * np.exp(slope * (later.x - spread.x.min()))
    assert_allclose(known.estimate.point.evaluation.residual_variances(), expected)
    # The variance of 4,000 draws has an error of 2.2%.
    assert_allclose(known.simulate(4000, seed=0, conditional=True).var(axis=1), expected, rtol=0.1)


def test_a_random_effect_has_its_variance_at_a_new_value(spread):
    data = spread.assign(x=spread.g.astype(float))
    fit = sp.mmes("y ~ 0", random="vsm(varm(x))", data=data, covPar=[[2.0, 0.05], 1.0])
    errors = fit.get_prediction(pd.DataFrame({"x": [2.5, 40.0]})).se_mean
    assert_allclose(errors**2, 2 * np.exp(0.05 * np.array([2.5, 40.0])))


@pytest.mark.parametrize("zeros", [0, 1500])
@pytest.mark.parametrize("rcov", ["vsm(dsm(trait), varm(x), ism(units))", "vsm(usm(trait), varm(x), ism(record))"])
def test_the_grid_of_varm_grows_with_the_records(rcov, zeros):
    rng = np.random.default_rng(0)
    x = np.append(np.zeros(zeros), rng.uniform(size=3000 - zeros))
    y = rng.normal(size=(3000, 2))
    data = pd.DataFrame({"x": x.repeat(2), "record": np.arange(6000) // 2, "trait": [0, 1] * 3000, "y": y.ravel()})
    is_paired = "usm" in rcov
    values = [2.0, 0.5, 1.0, 0.7] if is_paired else [2.0, 1.25, 0.7]
    fit = sp.mmes("y ~ 0", rcov=rcov, data=data, covPar=[values])
    assert fit.design.residual[0].Z.shape[1] < 250_000
    scale = np.exp(0.7 * (x - x.min()))
    densities = stats.multivariate_normal(cov=[[2, is_paired], [is_paired, 2.5]]).logpdf(y / np.sqrt(scale)[:, None])
    assert fit.llf == pytest.approx(np.sum(densities - np.log(scale)), rel=1e-10)


@pytest.mark.parametrize("rcov", [VARM, f"dsumm({VARM}, by=trait, levels='a')"])
def test_a_liability_has_its_variance_at_a_new_value(spread, rcov):
    data = spread.assign(y=(spread.y > 2).astype(int))
    rcov = rcov.replace("varm(x)", "varm(x, slope=0.1, fixed=TRUE)")
    fit = sp.mmes("y ~ trait + x", random="g", rcov=rcov, data=data, family=families.Binomial(families.links.Probit()))
    new = pd.DataFrame({"x": [5.0, 17.3, 40.0], "trait": "a", "g": 3})
    least = data.x.min() if "dsumm" not in rcov else data.x[data.trait == "a"].min()
    deviations = np.exp(0.05 * (new.x - least))
    eta = fit.get_prediction(new, random=False, which="linear").predicted_mean
    assert_allclose(fit.predict(new, random=False), stats.norm.cdf(eta / deviations))
    means = fit.means("x", levels={"x": new.x, "trait": "a"}, scale="response")
    assert_allclose(means.table.iloc[:, 0], stats.norm.cdf(eta / deviations))


# bandm


@pytest.mark.parametrize("rho", [(0.4, -0.2), (0.55,)], ids=["second order", "beyond a moving average"])
def test_bandm_reaches_the_dense_maximum(rho):
    def correlation(values):
        return linalg.toeplitz(np.pad([1, *values], (0, 4 - len(values))))

    y = np.random.default_rng(0).multivariate_normal(np.zeros(5), 2 * correlation(rho), 80)

    def deviance(values):
        K = values[0] * correlation(values[1:])
        return -stats.multivariate_normal(cov=K).logpdf(y).sum() if np.linalg.eigvalsh(K)[0] > 1e-6 else np.inf

    best = optimize.minimize(deviance, [2, *rho], method="Nelder-Mead", options={"xatol": 1e-8, "fatol": 1e-10})
    data = pd.DataFrame({"y": y.ravel(), "time": np.arange(400) % 5, "id": np.arange(400) // 5})
    fit = sp.mmes("y ~ 0", rcov=f"vsm(bandm(time, {len(rho)}), ism(id))", data=data)
    assert_allclose(fit.varcomp.estimate, best.x, rtol=1e-4)
    assert fit.llf == pytest.approx(-best.fun, abs=1e-7)


def test_bandm_stops_at_the_edge_and_does_not_carry_past_it():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"time": np.arange(400) % 4, "id": np.arange(400) // 8})
    errors = rng.normal(size=(50, 4))  # they cancel within a cell, so an id is the same at all times
    data["y"] = 2 * rng.normal(size=50)[data.id] + 0.5 * np.hstack([errors, -errors]).ravel()
    random = "vsm(bandm(time), ism(id))"
    fit = sp.mmes("y ~ 1", random=random, data=data)
    assert fit.converged and fit.varcomp.status[1] == "boundary"
    assert fit.varcomp.estimate[1] == pytest.approx(0.5 / np.cos(np.pi / 5))
    with pytest.raises(ValueError, match="no covariance over 8 positions"):
        sp.mmes("y ~ 1", random=random, data=data.assign(time=np.arange(400) % 8), covPar=fit)


# Sums of dsumm


def test_sections_with_nothing_in_common_fit_as_they_do_alone():
    data = trials.trial()
    structures = dict.fromkeys("be", "vsm(ar1m(col), ar1m(row))") | {"c": "vsm(ism(col), ar1m(row))", "d": VARM}
    rcov = f"dsumm({structures['c']}, env, 'c') + {FIELD} + dsumm(vsm(varm(x), ism(units), name='error'), env, 'd')"
    # A section may lack the columns of the others.
    data = data.assign(row=data.row.mask(data.env.isin(["a", "d"])), x=data.x.where(data.env == "d"))
    fit = sp.mmes("y ~ 0 + env", rcov=rcov, data=data)
    alone = [sp.mmes("y ~ 1", rcov=structures.get(env), data=part) for env, part in data.groupby("env")]
    assert fit.nobs == len(data) and set(fit.varcomp.term) == {"error"}
    assert fit.llf == pytest.approx(sum(each.llf for each in alone), abs=1e-6)
    assert_allclose(fit.varcomp.estimate, pd.concat([each.varcomp.estimate for each in alone]), atol=1e-3)
    assert sp.mmes("y ~ 0 + env", rcov=rcov, data=data, covPar=fit).llf == pytest.approx(fit.llf)


@pytest.mark.parametrize(
    "rcov, message",
    [
        (f"{FIELD} + dsumm(units, env, ['a', 'b'])", "more than one dsumm covers 'b'"),
        (f"{FIELD} + dsumm(units, env)", "more than one dsumm covers 'b', 'e'"),
        (f"{FIELD} + dsumm(units, rep, 1)", "the same by"),
        (f"{FIELD} + units", "or a sum of dsumm"),
        (f"{FIELD} + dsumm(vsm(ism(units), sigma2=1, fixedSigma2=TRUE), env, 'c')", "first section, 'a'"),
        ("dsumm(vsm(ism(units), name='p'), env, 'a') + dsumm(vsm(ism(units), name='q'), env, 'b')", "one name"),
        ("vsm(varm(x), ar1m(row), ism(env:col))", r"one value for all the records that 'ar1m\(row\)' correlates"),
        ("vsm(varm(id), ism(units))", "must hold numbers"),
        ("vsm(bandm(row, 6), ism(env:col))", "from 1 to 5"),
        ("vsm(bandm(row, rho=0.6), ism(env:col))", "not positive definite over 6 positions"),
    ],
)
def test_refusals(rcov, message):
    with pytest.raises(ValueError, match=message):
        trials.model(None, rcov)
