"""The delta method and heritabilities, against closed forms and dense formulas."""

from functools import cache

import numpy as np
import pytest
import textbook
import trials
from numpy.testing import assert_allclose

import sommerpy as sp


@cache
def two_environments():
    data = trials.trial().query("env in ['b', 'e']")
    return sp.mmes("y ~ env", "vsm(usm(env), ism(id))", "vsm(dsm(env), ism(units))", data=data)


def test_a_balanced_one_way_layout_has_closed_forms():
    fit = sp.mmes("yield ~ 1", "block", data=sp.datasets.load("oats"))
    (between, within), groups, size = fit.varcomp["estimate"], 6, 12
    share = between / (between + within)
    error = (1 - share) * (1 + (size - 1) * share) / size * np.sqrt(2 / (groups - 1) + 2 / (groups * (size - 1)))
    assert_allclose(fit.vpredict("h2 ~ V1 / (V1 + V2)").loc["h2"], [share, error], rtol=1e-4)
    assert_allclose(fit.heritability("block").iloc[0], [share, error], rtol=1e-4)
    for method in ("cullis", "oakey"):
        assert fit.heritability("block", method).iloc[0, 0] == pytest.approx(between / (between + within / size))


def test_expressions_follow_the_rules_of_arithmetic():
    fit = two_environments()
    value, error = fit.varcomp.loc[0, ["estimate", "std_error"]]
    assert_allclose(fit.vpredict("-V1^2 + 2^3^2").iloc[0], [512 - value**2, 2 * value * error])
    assert_allclose(fit.vpredict("log(sqrt(V1)) + (-2)**2").iloc[0], [np.log(value) / 2 + 4, error / value / 2])


@pytest.mark.parametrize("text", ["V9", "V0", "V1 +", "", "V1.real", "open('x')", "[V1]", "V1 if V2 else V3", 3])
def test_anything_else_is_refused(text):
    with pytest.raises(ValueError, match="vpredict|Cannot read"):
        two_environments().vpredict(text)


def test_errors_of_matrices_agree_with_expressions():
    fit = two_environments()
    table = fit.varcomp
    assert (table["status"] == "free").all()
    sigma = fit.covariance(0).to_numpy()
    a, ab, b = (f"V{1 + np.abs(table['estimate'] - sigma[at]).argmin()}" for at in [(0, 0), (0, 1), (1, 1)])
    assert fit.covariance_se(0).iloc[0, 1] == pytest.approx(fit.vpredict(ab).iloc[0, 1])
    assert_allclose(fit.correlation_se(0), fit.vpredict(f"{ab} / sqrt({a} * {b})").iloc[0, 1] * (1 - np.eye(2)), 1e-5)
    assert_allclose(np.diag(fit.covariance_se(-1)), table["std_error"][3:])
    assert_allclose(fit.heritability(0).loc["e"], fit.vpredict(f"{b} / ({b} + V5)").iloc[0], rtol=1e-5)


def test_the_boundary_has_no_error():
    data = trials.trial().assign(y=lambda d: d["y"] - d.groupby("id")["y"].transform("mean"))
    fit = sp.mmes("y ~ 1", "id", data=data)
    for table in (fit.vpredict("V1 / (V1 + V2)"), fit.heritability("id")):
        assert table.iloc[0, 0] == pytest.approx(0) and np.isnan(table.iloc[0, 1])
    assert fit.covariance_se(0).isna().all(axis=None)
    assert fit.heritability("id", "cullis").iloc[0, 0] == fit.heritability("id", "oakey").iloc[0, 0] == 0


@pytest.mark.parametrize("engine", ["henderson", "direct"])
@pytest.mark.parametrize("Gu", ["", ", Gu=ped", ", Gu=thin"])
def test_generalised_heritabilities_follow_their_definitions(engine, Gu):
    fit = trials.model(f"vsm(ism(id){Gu}) + col").fit(covPar=[0.4, 0.2, 1.0], control={"formulation": engine})
    problem, theta = fit.estimate.problem, fit.estimate.theta
    Z, G = problem.random[0].Z.toarray(), textbook.priors(problem, theta)[0]
    seen = Z.any(axis=0)
    Z, G = Z[:, seen], G[np.ix_(seen, seen)]
    ZPZ = Z.T @ textbook.projection(textbook.marginal_covariance(problem, theta), problem.X.toarray()) @ Z

    def differences(C):
        return (C.diagonal()[:, None] + C.diagonal() - 2 * C).sum()

    assert fit.heritability(0, "cullis").iloc[0, 0] == pytest.approx(1 - differences(G - G @ ZPZ @ G) / differences(G))
    shares = np.linalg.eigvals(ZPZ @ G).real
    assert fit.heritability(0, "oakey").iloc[0, 0] == pytest.approx(shares[shares > 1e-9].mean())


def test_a_residual_on_its_floor_has_no_error():
    data = trials.trial().query("rep == 0")
    random, rcov = "vsm(dsm(env), ism(id), Gu=K)", "vsm(dsm(env), ism(id))"
    fit = sp.mmes("y ~ env", random, rcov, data=data, context=trials.context())
    floored = (fit.varcomp["status"][5:] == "boundary").to_numpy()
    assert floored.any()
    assert (np.isnan(np.diag(fit.covariance_se(-1))) == floored).all()
    assert fit.heritability(0)["std_error"][floored].isna().all()


def test_a_share_that_the_boundary_pins_has_no_error_whatever_the_rounding():
    fit = sp.mmes("y ~ env + x", "vsm(dsm(env), ism(id), Gu=G)", data=trials.trial(), context=trials.context())
    assert fit.varcomp["status"].iloc[1] == "boundary"
    for k in range(1, 20):
        share = fit.vpredict(f"{k} * V1 / (V1 + V2)").iloc[0]
        assert share["estimate"] == pytest.approx(k)
        assert np.isnan(share["std_error"])
