"""Simulated responses have the model's distribution."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import textbook
import trials
from numpy.testing import assert_allclose
from scipy import sparse, stats

import sommerpy as sp
from sommerpy.inference import simulate


class UnitDraws:
    """Stands in for a generator. Its draws are the columns of I, so a sampler returns a root of its covariance."""

    def standard_normal(self, size):
        return np.eye(size // self.count, self.count).ravel()


def covariance_of_draws(term, sigma):
    draws = UnitDraws()
    draws.count = 3 * term.Z.shape[1]  # more than any root has columns
    F = simulate._sampler(term, sigma)(draws.count, draws)
    return F @ F.T


@pytest.mark.parametrize(("random", "rcov"), trials.MODELS)
def test_every_structure_is_drawn_with_exactly_its_covariance(random, rcov):
    problem = trials.model(random, rcov).design.problem()
    theta = problem.start * np.random.default_rng(0).uniform(0.8, 1.2, len(problem.start))
    V = sum(map(covariance_of_draws, problem.terms, problem.covariances(theta)))
    assert_allclose(V, textbook.marginal_covariance(problem, theta), atol=1e-9)


def test_a_large_sparse_precision_is_drawn_exactly():
    Q = sparse.diags_array([-0.4, 1.1, -0.4], offsets=[-1, 0, 1], shape=(700, 700), format="csr")
    F = sp.precision(Q, labels=range(700)).root().times(np.eye(700))
    assert_allclose(Q @ F @ F.T, np.eye(700), atol=1e-10)


@pytest.mark.parametrize("conditional", [False, True])
@pytest.mark.parametrize("weighting", ["weights", "W"])
def test_responses_have_the_mean_and_covariance_of_the_fit(weighting, conditional):
    data, A = trials.trial(), trials.context()["ped"]
    n, count = len(data), 20_000
    W = np.diag(data["w"]) if weighting == "weights" else np.eye(n) + 0.45 * (np.eye(n, k=1) + np.eye(n, k=-1))
    options = {"weights": "w"} if weighting == "weights" else {"W": W}
    fit = trials.model("vsm(ism(id), Gu=ped)", offset="north", **options).fit(covPar=[2.0, 0.5])
    V = 0.5 * np.linalg.inv(W) + (not conditional) * 2.0 * A.block(A.labels.get_indexer(data["id"]))
    draws = fit.simulate(count, seed=3, conditional=conditional).sub(fit.predict(random=conditional), axis=0)
    white = np.linalg.solve(np.linalg.cholesky(V), draws.to_numpy())
    # Five standard errors, for the largest of 100 means and of 5,000 covariances.
    assert_allclose(white.mean(axis=1), 0, atol=5 / count**0.5)
    assert_allclose(white @ white.T / count, np.eye(n), atol=5 * (2 / count) ** 0.5)


def test_seeds_and_labels():
    fit = trials.model("id").fit()
    first = fit.simulate(3, seed=1)
    pd.testing.assert_frame_equal(first, fit.simulate(3, seed=np.random.default_rng(1)))
    assert first.index.equals(trials.trial().index)
    assert not np.allclose(first, fit.simulate(3, seed=2))
    assert not np.allclose(fit.simulate(), fit.simulate())
    for bad in ({"nsim": 0}, {"nsim": 2.5}, {"seed": "a"}, {"seed": -1}, {"conditional": "id"}, {"nsim": 10**12}):
        with pytest.raises(ValueError, match="nsim|seed|conditional|memory"):
            fit.simulate(**bad)


def counts():
    data = trials.trial()
    return data.assign(y=data["y"].round(), n=20 + data["row"])


@pytest.mark.parametrize(
    ("formula", "family", "weights"),
    [
        ("y ~ env", sm.families.Poisson(), None),
        ("y ~ env", sm.families.NegativeBinomial(alpha=0.3), "w"),
        ("binm(y, trials=n) ~ env", sm.families.Binomial(), None),
        ("y ~ env", sm.families.Gamma(sm.families.links.Log()), "w"),
        ("y ~ env", sm.families.InverseGaussian(sm.families.links.Log()), "w"),
        ("y ~ env", sm.families.Gaussian(sm.families.links.Log()), "w"),
    ],
)
def test_a_family_gives_its_own_mean_and_variance(formula, family, weights):
    data = counts()
    fit = sp.mmes(formula, "id", data=data, family=family, weights=weights)
    prior = data["n"] if "binm" in formula else data["w"] if weights else 1.0
    variances = fit.covariance(-1).iloc[0, 0] * family.variance(fit.fittedvalues) / prior
    z = fit.simulate(4000, seed=1, conditional=True).sub(fit.fittedvalues, axis=0).div(np.sqrt(variances), axis=0)
    assert_allclose(z.mean(axis=1), 0, atol=0.08)
    assert_allclose((z**2).mean(axis=1), 1, atol=0.2)
    assert (z**2).to_numpy().mean() == pytest.approx(1, abs=0.015)


def test_new_random_effects_act_through_the_link():
    fit = sp.mmes("y ~ env", "id", data=counts(), family=sm.families.Poisson(), covPar=[0.4, 1.0])
    assert_allclose(fit.simulate(20_000, seed=1).mean(axis=1), fit.predict(random=False) * np.exp(0.2), rtol=0.03)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"family": sm.families.Poisson(), "dispersion": "estimated"}, "dispersion other than one"),
        ({"family": sm.families.Poisson(), "rcov": "vsm(ar1m(row), ism(env:col))"}, "correlated residuals"),
        ({"family": sm.families.Tweedie(var_power=1.5)}, "no sampler for the Tweedie"),
    ],
)
def test_a_model_without_a_distribution_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        sp.mmes("y ~ env", "id", data=counts(), **options).simulate()


def test_a_seed_gives_the_same_draws_after_loading(tmp_path):
    fit = trials.model("vsm(rrm(env, k=2), ism(id))").fit()
    fit.save(tmp_path / "a.fit")
    assert_allclose(sp.load(tmp_path / "a.fit").simulate(2, seed=1), fit.simulate(2, seed=1), atol=1e-8)


def test_liabilities_are_drawn_with_correlated_residuals():
    data = pd.DataFrame({"trait": list("abcd") * 3, "record": np.repeat([1, 2, 3], 4), "high": np.arange(12) == 0})
    data["y"] = [0.4, 1, 0, 1, -0.2, 0, 1, 0, 0.9, 1, 0, 2]
    probit = sm.families.Binomial(sm.families.links.Probit())
    members = {"a": sp.Censored(right="high"), "b": probit, "c": sp.Ordinal(), "d": sm.families.Poisson()}
    R = np.array([[2, 0.9, -0.7], [0.9, 1, -0.2], [-0.7, -0.2, 1]])
    data["kind"] = np.where(data["trait"] == "d", "count", "liability")
    rcov = "dsumm(vsm(usm(trait), ism(record)), by=kind)"
    fit = sp.mmes(
        "y ~ 1", rcov=rcov, data=data, family=sp.familym("trait", members), covPar=[[1, *R[np.triu_indices(3)]]]
    )
    draws = fit.simulate(20_000, seed=1).to_numpy()
    mean = fit.params.iloc[0]
    assert draws[0].max() == 0.4 and draws[4].var() == pytest.approx(2, rel=0.04)
    # Cov(x, [z > 0]) = Cov(x, z) φ(E z), for a normal z of variance one.
    assert_allclose(np.cov(draws[4:8])[0, 1:], np.append(R[0, 1:], 0) * stats.norm.pdf(mean), atol=0.025)
    assert_allclose(draws[5:8].mean(axis=1), [*[stats.norm.cdf(mean)] * 2, np.exp(mean)], rtol=0.025)


@pytest.mark.parametrize("classes", [[1, 5, 9], pd.CategoricalIndex(list("zam"), list("zam"), ordered=True)])
def test_scores_are_drawn_as_their_own_classes(classes):
    data = trials.trial()
    data["y"] = pd.Series(classes)[pd.qcut(data["y"], 3, labels=False)].array
    fit = sp.mmes("y ~ env", "id", data=data, family=sp.Ordinal(), covPar=[0.3, 1])
    draws = fit.simulate(300, seed=1, conditional=True)
    assert draws.index.equals(data.index) and set(draws.to_numpy().ravel()) == set(classes)
    expected = stats.norm.cdf(np.array(fit.family.thresholds) - fit.predict(which="linear").to_numpy()[:, None])
    assert_allclose([(draws <= top).to_numpy().mean() for top in classes[:2]], expected.mean(axis=0), atol=0.01)
