"""Predictions, their errors and Var(û), against the inverse of the dense mixed-model equations."""

import numpy as np
import pandas as pd
import pytest
import textbook
import trials
from numpy.linalg import inv
from numpy.testing import assert_allclose
from scipy.linalg import block_diag

import sommerpy as sp
from sommerpy.inference import combination

SIGMA = 0.4 * np.eye(5) + 0.6


def equations(fit):
    """W = [X Z] without weights, G, and C⁻¹."""
    problem = fit.estimate.problem
    *priors, R = textbook.priors(problem, fit.estimate.theta)
    G, E = block_diag(*priors), problem.residual[0].Z.toarray()
    weighted = np.hstack([problem.X.toarray(), *(term.Z.toarray() for term in problem.random)])
    C = weighted.T @ inv(E @ R @ E.T) @ weighted + block_diag(np.zeros((len(fit.params),) * 2), inv(G))
    return np.hstack([fit.design.fixed.X.toarray(), *(term.Z.toarray() for term in fit.design.random)]), G, inv(C)


@pytest.fixture(params=["henderson", "direct"])
def fit(request):
    model = trials.model("vsm(usm(env), ism(id), Gu=ped) + col", weights="w")
    return model.fit(covPar=[SIGMA, 0.3, 0.8], control={"formulation": request.param})


def test_errors_of_the_records_and_of_new_rows(fit):
    W, _, Ci = equations(fit)
    p = len(fit.params)
    for prediction in (fit.get_prediction(), fit.get_prediction(trials.trial())):
        assert_allclose(prediction.predicted_mean, fit.fittedvalues)
        assert_allclose(prediction.se_mean**2, np.diag(W @ Ci @ W.T))
    assert_allclose(fit.get_prediction(random=False).se_mean ** 2, np.diag(W[:, :p] @ Ci[:p, :p] @ W[:, :p].T))
    frame = fit.get_prediction().summary_frame(0.1)
    assert_allclose(frame["mean_ci_upper"] - frame["mean"], 1.6448536 * frame["mean_se"], rtol=1e-6)


def test_an_unphenotyped_level_borrows_and_an_unseen_one_adds_its_prior(fit):
    new = pd.DataFrame({"env": ["b"], "x": 0.5, "id": "g13", "col": 99})
    d = np.r_[1, 1, 0, 0, 0, 0.5, np.eye(70)[14 + fit.blups[0].index.get_loc("g13")], np.zeros(4)]
    prediction = fit.get_prediction(new)
    assert prediction.predicted_mean[0] == pytest.approx(d[:6] @ fit.params + fit.blups[0].loc["g13", "b"])
    assert prediction.se_mean[0] ** 2 == pytest.approx(d @ equations(fit)[2] @ d + 0.3)


def test_many_rows_take_a_shortcut_to_the_same_errors(monkeypatch):
    fit = trials.model("vsm(usm(env), ism(id))", weights="w").fit(covPar=[SIGMA, 0.8])
    new = trials.trial().replace({"id": {"g03": "stranger"}})
    slow = fit.get_prediction(new).se_mean
    monkeypatch.setattr(combination, "MANY_ROWS", 0)
    assert_allclose(fit.get_prediction(new).se_mean, slow)


def test_an_unseen_level_of_a_random_regression():
    sigma = np.array([[1.0, 0.3], [0.3, 0.5]])
    fit = trials.model("vsm(usm(cbind(1, x)), ism(id))").fit(covPar=[sigma, 0.8])
    for count in (1, 300):
        new = pd.DataFrame({"env": "a", "x": np.linspace(2, 3, count), "id": "stranger"})
        z = np.column_stack([np.ones(count), new["x"]])
        added = fit.get_prediction(new).se_mean ** 2 - fit.get_prediction(new, random=False).se_mean ** 2
        assert_allclose(added, np.diag(z @ sigma @ z.T))


def test_rows_that_cannot_be_predicted_say_why():
    fit = trials.model("id", offset="w").fit(covPar=[1.0, 1.0])
    new = pd.DataFrame({"env": ["a", "z", "a", "a"], "x": 0.0, "id": "g01", "w": [0, 0, np.nan, 2]}, [7, 7, 8, 9])
    with pytest.warns(sp.ModelWarning, match="2 of the 4 rows"):
        frame = fit.get_prediction(new).summary_frame()
    assert frame["mean_se"].isna().tolist() == [False, True, True, False]
    assert "z" in frame["reason"].iloc[1] and "offset" in frame["reason"].iloc[2]
    assert frame["mean"].iloc[3] - frame["mean"].iloc[0] == pytest.approx(2)
    assert fit.get_prediction(new[:0]).summary_frame().empty


def test_variance_of_the_blups(fit):
    _, G, Ci = equations(fit)
    expected = G - Ci[6:, 6:]
    assert_allclose(fit.joint_VarU(), expected, atol=1e-10)
    assert_allclose(fit.joint_VarU("col"), expected[70:, 70:], atol=1e-10)
    assert_allclose(fit.VarU[0].T.to_numpy().ravel(), expected.diagonal()[:70], atol=1e-10)


@pytest.mark.parametrize("many", [0, 200])
def test_groups_are_part_of_the_blups_and_their_errors(many, monkeypatch):
    monkeypatch.setattr(combination, "MANY_ROWS", many)
    parents = [("A", "A"), ("A", "B"), ("B", "B"), ("C", "A")] + [(trials.LINES[i // 2], "C") for i in range(10)]
    frame = pd.DataFrame([(line, *pair) for line, pair in zip(trials.LINES, parents)], columns=["id", "sire", "dam"])
    ped = sp.pedigree(frame, groups=["A", "B", "C"])
    fit = sp.mmes("y ~ x", "vsm(ism(id), Gu=ped)", data=trials.trial(), covPar=[0.7, 1.0])
    Q = ped.group_fractions.loc[fit.blups[0].index, ["A", "B"]].to_numpy()
    (W, _, Ci), D = equations(fit), np.hstack([np.zeros((14, 2)), Q, np.eye(14)])
    assert_allclose(fit.blups[0]["effect"], D @ Ci @ W.T @ trials.trial()["y"])
    assert_allclose(fit.pev[0]["effect"], np.diag(D @ Ci @ D.T))

    means = fit.means("id", levels={"id": list(fit.blups[0].index)}).table["estimate"]
    assert_allclose(means - fit.blups[0]["effect"], fit.params.iloc[0] + fit.params["x"] * trials.trial()["x"].mean())
    assert_allclose(fit.means("x", levels={"x": 0}).D.iloc[0, 2:4], W[:, 2:4].mean(axis=0))
