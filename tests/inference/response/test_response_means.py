"""Means on the scale of the response, against emmeans and the exact likelihood."""

import json
from pathlib import Path

import herds
import numpy as np
import pandas as pd
import pytest
import trials
from numpy.testing import assert_allclose
from statsmodels.genmod import families

import sommerpy as sp

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

EMMEANS = json.loads((Path(__file__).parents[2] / "reference" / "r_means.json").read_text("utf-8"))["means"]


@pytest.mark.parametrize("name", EMMEANS)
def test_means_and_differences_are_those_of_emmeans(name):
    oats = sp.datasets.load("oats").assign(filled=lambda d: d["yield"] // 4, n=50)
    response = "filled" if name == "Poisson" else "binm(filled, trials=n)"
    family = families.Poisson() if name == "Poisson" else families.Binomial(getattr(families.links, name)())
    fit = sp.mmes(f"{response} ~ variety + C(nitrogen)", "block", data=oats, family=family, reml=False)
    means = fit.means("variety", scale="response")
    found = pd.concat([means.table, means.pairwise()[["difference", "SED"]].set_axis(means.table.index)], axis=1)
    for column in found:
        assert_allclose(found[column], EMMEANS[name][column], rtol=2e-3)

    # emmeans has normal quantiles, which a fit at known covariances has too.
    known = fit.model.fit(reml=False, covPar=fit).means("variety", scale="response")
    assert_allclose(known.conf_int().T, [EMMEANS[name]["lower"], EMMEANS[name]["upper"]], rtol=1e-3)


@pytest.mark.parametrize(("kind", "which"), [("logit", "mean"), ("Gamma", "mean"), ("logit score", "probability")])
def test_marginal_means_and_their_differences_are_those_of_the_exact_likelihood(kind, which):
    rows = pd.DataFrame({"feed": list("abc"), "x": herds.records()["x"].mean()})

    def marginal(parameters):
        eta = herds.over_herds(parameters, rows)
        given = (
            herds.moments(kind, eta, parameters[5:])[0]
            if which == "mean"
            else herds.probabilities(kind, eta, parameters[5:])
        )
        return np.tensordot(herds.WEIGHTS, given, 1)

    expected, covariance = herds.by_delta_method(kind, marginal)
    means = herds.fitted(kind).means("feed", scale="response", which=which, marginal=True)
    assert_allclose(means.table["estimate"], expected, rtol=1e-7)
    assert_allclose(means.table["std_error"] ** 2, covariance.diagonal(), rtol=0.03)  # EP is not exact
    assert_allclose(means.vcov, covariance, atol=0.02 * covariance.max())
    prediction = herds.fitted(kind).get_prediction(rows, False, which, marginal=True).conf_int()
    assert_allclose(means.conf_int().T, [prediction[end].to_numpy().ravel() for end in (0, 1)])

    classes = len(expected) // 3
    D = np.kron([[1, -1, 0], [1, 0, -1], [0, 1, -1]], np.eye(classes))
    pairs = means.pairwise()
    assert_allclose(pairs["difference"], D @ expected)
    assert_allclose(pairs["SED"] ** 2, np.diag(D @ covariance @ D.T), rtol=0.03)
    assert_allclose(means.avsed, pairs["SED"].agg(["mean", "min", "max"]))
    assert_allclose(means.pairwise(versus="c")["SED"], pairs["SED"][classes:])


def test_probabilities_have_a_row_for_each_class():
    means = herds.fitted("probit score").means("feed", which="probability")
    table = means.table["estimate"].unstack()
    assert table.columns.tolist() == [1, 2, 3, 5] and table.index.tolist() == ["a", "b", "c"]
    assert_allclose(
        table @ herds.SCORES, herds.fitted("probit score").means("feed", scale="response").table["estimate"]
    )
    assert means.pairwise()["class"].tolist() == [1, 2, 3, 5] * 3


def left_out(fit, *arguments, **options):
    """Under the log link, the marginal mean is exp(η + v / 2)."""
    marginal = fit.means(*arguments, scale="response", marginal=True, **options).table["estimate"]
    return 2 * (np.log(marginal) - fit.means(*arguments, **options).table["estimate"])


def counts(fixed, random, covPar, data=None):
    data = (trials.trial() if data is None else data).assign(y=lambda d: d["y"].round())
    return sp.mmes(fixed, random, data=data, family=families.Poisson(), covPar=[*covPar, 1.0], context=trials.context())


def test_a_term_that_is_left_out_has_the_variance_of_the_row():
    by_env = np.array([0.1, 0.2, 0.3, 0.4, 0.9])
    sigma = np.array([[0.3, 0.1], [0.1, 0.2]])
    random = "vsm(dsm(env), ism(col)) + vsm(usm(cbind(1, x)), ism(id), Gu=K) + units"
    fit = counts("y ~ env + x + C(rep)", random, [np.diag(by_env), sigma, 0.05])
    data = trials.trial()
    recorded = data["id"].map(pd.Series(np.diag(trials.context()["K"].to_frame()), trials.LINES)).mean()
    x = data["x"].mean()
    at_mean = recorded * (0.3 + 0.2 * x + 0.2 * x**2)
    assert_allclose(left_out(fit, "env"), by_env + at_mean + 0.05)
    assert_allclose(left_out(fit, "rep"), by_env.mean() + at_mean + 0.05)
    assert_allclose(left_out(fit, "x", {"x": [0, 2], "env": "e"}), 0.9 + recorded * np.array([0.3, 1.5]) + 0.05)
    assert_allclose(left_out(fit, "id", {"id": ["g01", "g13"]}), by_env.mean() + 0.05)


def test_a_cell_without_a_record_is_averaged_over():
    data = trials.trial().query("env != 'a' or id != 'g00'")
    variances = left_out(counts("y ~ env", "id + env:id", [0.3, 0.2], data), "env:id")
    is_unseen = ~variances.index.isin(list(zip(data["env"], data["id"])))
    assert is_unseen.any()
    assert_allclose(variances, 0.2 * is_unseen, atol=1e-10)


def test_each_trait_has_its_own_scale():
    fit, _ = herds.stacked()
    linear = fit.means("trait:feed").table["estimate"]
    found = fit.means("trait:feed", scale="response").table["estimate"]
    assert_allclose(found["weight"], linear["weight"])
    assert_allclose(found["ticks"], np.exp(linear["ticks"]))
    assert_allclose(fit.means("feed", {"trait": "score"}, scale="response").table["estimate"], found["score"])
    assert_allclose(left_out(fit, "feed", {"trait": "ticks"}), fit.covariance(0).loc["ticks", "ticks"])
    for options in ({"classify": "feed"}, {"classify": "trait", "Dtable": {"trait": (False, True)}}):
        with pytest.raises(ValueError, match="a mean across them"):
            fit.means(**options, scale="response")


def test_means_that_are_not_estimable_have_no_differences():
    data = herds.records().assign(side=lambda d: np.where(d["feed"] == "c", "p", np.where(d["x"] > 0, "p", "q")))
    fit = sp.mmes("sick ~ feed * side", "herd", data=data, family=families.Binomial())
    with pytest.warns(sp.ModelWarning, match="1 of the 3 means"):
        means = fit.means("feed", scale="response", nested=False)
    assert means.table["estimate"].isna().tolist() == means.conf_int()[0].isna().tolist() == [False, False, True]
    assert means.pairwise()["SED"].isna().tolist() == [False, True, True]


def test_a_gaussian_fit_has_one_scale():
    fit = sp.mmes("weight ~ feed", "herd", data=herds.records())
    assert fit.means("feed", scale="response").table.equals(fit.means("feed").table)
    assert fit.heritability("herd", scale="observed").equals(fit.heritability("herd"))
