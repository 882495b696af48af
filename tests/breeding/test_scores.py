"""Cross-validation on simulated trials: no accuracy where nothing is known, and the true one where something is."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sommerpy as sp

LINES = [f"g{i:02d}" for i in range(60)]
FAMILY = np.arange(60) // 6
UNRELATED = np.eye(60)
SIBS = 0.5 * UNRELATED + 0.5 * (FAMILY[:, None] == FAMILY)
CONTEXT = {
    "common": sp.covariance(pd.DataFrame(np.eye(60) + 3, LINES, LINES)),
    "sibs": sp.covariance(pd.DataFrame(SIBS, LINES, LINES)),
    "near": 0.7 ** np.abs(np.subtract.outer(range(4), range(4))),
}
pytestmark = pytest.mark.filterwarnings("ignore::sommerpy.ModelWarning")


def trial(seed, loadings=(1, 1, 1, 1), relationship=UNRELATED):
    """Each line once in each environment. `g` is the genetic value of the record."""
    rng = np.random.default_rng(seed)
    count = len(loadings)
    data = pd.MultiIndex.from_product([list("ABCDEF")[:count], LINES], names=["env", "id"]).to_frame(index=False)
    data["env"] = pd.Categorical(data["env"], ordered=True)
    data["family"] = np.tile(FAMILY, count)
    data["pen"] = [f"p{i // 4}" for i in rng.permutation(len(data))]
    data["x"] = rng.normal(size=len(data))
    data["w"] = rng.uniform(0.5, 2, len(data))
    data["g"] = np.outer(loadings, np.linalg.cholesky(relationship) @ rng.normal(size=60)).ravel()
    data["y"] = 10 + data["g"] + rng.normal(0, 0.7, len(data))
    return data


def fit(fixed, random, data, **options):
    return sp.mmes(fixed, random, data=data, context=CONTEXT, **options)


@pytest.mark.parametrize("folds", [{}, {"folds": 5}, {"folds": 3, "refit": True}], ids=str)
@pytest.mark.parametrize(
    ("fixed", "random", "options"),
    [
        ("y ~ 1", "id", {}),
        ("y ~ env + x", "id", {"weights": "w"}),
        ("y ~ pen", "id", {}),
        ("y ~ env", "vsm(ism(id), Gu=common)", {}),
        ("y ~ 0", "vsm(ism(id), Gu=common)", {}),
        ("y ~ env", "vsm(rrm(env, k=1), ism(id))", {}),
    ],
)
def test_unrelated_new_lines_have_no_accuracy(fixed, random, options, folds):
    found = sp.cross_validate(fit(fixed, random, trial(1), **options), by="id", **folds)
    assert found.accuracy == 0
    assert np.isnan(found.slope)
    assert (found.scores_by("env")["accuracy"] == 0).all()
    assert abs(found.scores.loc["overall", "accuracy"]) < 0.2


@pytest.mark.parametrize("folds", [{}, {"folds": 3, "refit": True}], ids=str)
def test_a_random_trial_mean_gives_no_accuracy_within_trials(folds):
    data = trial(2)
    data["y"] += np.repeat([-3, 0, 1, 4], 60)
    found = sp.cross_validate(fit("y ~ 1", "env + id", data), by="id", **folds)
    assert (found.scores_by("env")["accuracy"].abs() < 0.15).all()
    assert found.accuracy > 0.8


def test_a_family_mean_gives_no_accuracy_within_families():
    found = sp.cross_validate(fit("y ~ env", "vsm(ism(id), Gu=sibs)", trial(3, relationship=SIBS)), by="id")
    assert (found.scores_by("family")["accuracy"] == 0).all()
    assert found.accuracy > 0.2


@pytest.mark.parametrize("folds", [{}, {"by": "id"}, {"by": "id", "folds": 5}, {"by": "env"}], ids=str)
@pytest.mark.parametrize("fixed", ["y ~ env + x", "y ~ pen"])
def test_the_accuracy_follows_that_for_fresh_records(fixed, folds):
    """With and without signal, at the same variances. The mean of 12 differences has an error of about 0.02."""
    for loading in (0, 1):
        excess = []
        for seed in range(12):
            data = trial(seed, [loading] * 4, SIBS).sample(frac=0.9, random_state=seed)
            known = fit(fixed, "vsm(ism(id), Gu=sibs)", data, covPar=[1.0, 0.49])
            found = sp.cross_validate(known, **folds)
            scored = found.table["predicted"].notna().to_numpy()
            X = known.design.fixed.X.toarray()[scored]
            values = np.column_stack([data["g"], found.table["random"]])[scored]
            g, predicted = (values - X @ np.linalg.lstsq(X, values)[0]).T
            noise = 0.49 * (len(g) - np.linalg.matrix_rank(X))
            excess.append(found.accuracy - g @ predicted / np.sqrt((g @ g + noise) * (predicted @ predicted)))
        assert abs(np.mean(excess)) < 0.06


def held_out_environment(term, data, **options):
    """The `random` column for environment B, and the BLUPs of a fit without it at the same variances."""
    whole = fit("y ~ env", term, data)
    found = sp.cross_validate(whole, by="env", **options).table["random"][data["env"] == "B"]
    known = {} if options else {"covPar": whole}
    return found, fit("y ~ env", term, data[data["env"] != "B"], **known)


@pytest.mark.parametrize("refit", [{}, {"refit": True}], ids=str)
@pytest.mark.parametrize("factor", ["rrm(env, k=1)", "fam(env)", "usm(env)", "corgm(env)"])
def test_a_new_environment_is_the_average_of_the_others(factor, refit):
    data = pd.concat([trial(4, [1, -1, 0.5, 1.5])] * 2, ignore_index=True)
    data["y"] += np.random.default_rng(0).normal(0, 0.5, len(data))
    found, without = held_out_environment(f"vsm({factor}, ism(id))", data, **refit)
    assert_allclose(found, np.tile(without.blups[0].mean(axis=1), 2), atol=1e-6)
    assert found.corr(data["y"]) < -0.5


@pytest.mark.parametrize("factor", ["csm(env)", "ar1m(env)"])
def test_two_environments_do_not_know_their_correlation(factor):
    known = fit("y ~ env", f"vsm({factor}, ism(id), Gu=sibs)", trial(5, [1, -1], SIBS))
    assert sp.cross_validate(known, by="env").accuracy < 0


@pytest.mark.parametrize(
    "factor", ["ownm(env, K=near)", "csm(env)", "ar1m(env)", "dsm(env)", "ar1m(env, variance='heterogeneous')"]
)
def test_a_kernel_keeps_its_prediction_at_the_average_deviation(factor):
    data = trial(6, [1, 2, 0.5, 1.5], SIBS)
    whole = fit("y ~ env", f"vsm({factor}, ism(id), Gu=sibs)", data)
    sigma = whole.covariance(0).to_numpy()
    G = np.kron(sigma, SIBS)
    train = (data["env"] != "B").to_numpy()
    Vi = np.linalg.inv(G[train][:, train] + whole.varcomp["estimate"].iloc[-1] * np.eye(180))
    X = np.kron(np.eye(3), np.ones((60, 1)))
    Py = (Vi - Vi @ X @ np.linalg.solve(X.T @ Vi @ X, X.T @ Vi)) @ data["y"][train]
    deviations = np.sqrt(sigma.diagonal())
    expected = G[~train][:, train] @ Py * deviations[[0, 2, 3]].mean() / deviations[1]
    assert_allclose(sp.cross_validate(whole, by="env").table["random"][~train], expected, atol=1e-7)


@pytest.mark.parametrize(
    "term",
    [
        "vsm(usm(trait), rrm(env, k=1), ism(id))",
        "vsm(rrm(env, k=1), dsm(trait), ism(id)) + id",
        "strm(vsm(usm(env), ism(id)), vsm(usm(env), ism(mate)))",
        "strm(vsm(usm(env), ism(id)), vsm(usm(env), ism(mate)), product=TRUE)",
        "vsm(usm(env:cbind(1, age)), ism(id))",
    ],
)
def test_the_average_is_taken_along_the_held_out_factor(term):
    data = pd.concat([trial(seed, [1, -1, 0.5, 1.5]).assign(trait=f"t{seed}") for seed in (7, 8)], ignore_index=True)
    data["mate"] = np.random.default_rng(0).choice(LINES, len(data))
    data["age"] = np.random.default_rng(1).normal(size=len(data))
    model = sp.MixedModel.from_formula("y ~ trait:env", data, term)
    whole = model.fit(covPar=model.vcParams.assign(value=lambda t: t["start"] * np.linspace(0.5, 2, len(t))))
    held = data["env"] == "B"
    without = fit("y ~ trait:env", term, data[~held], covPar=whole)
    elsewhere = [data[held].assign(env=env) for env in "ACD"]
    expected = np.mean([without.predict(rows) - without.predict(rows, random=False) for rows in elsewhere], axis=0)
    assert_allclose(sp.cross_validate(whole, by="env").table["random"][held], expected, atol=1e-6)
