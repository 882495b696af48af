"""Cross-validation against dense refits."""

import pickle

import numpy as np
import pandas as pd
import pytest
import textbook
import trials
from numpy.testing import assert_allclose
from scipy import linalg

import sommerpy as sp
from sommerpy.breeding import held_out

N = len(trials.trial())
BANDED = linalg.toeplitz(np.r_[2.0, 0.6, np.zeros(N - 2)])
SPATIAL = "vsm(dsm(env), ar1m(col, rho=0.5), ar1m(row, rho=0.6))"
CASES = {
    "replicates": ("vsm(ism(id), Gu=G)", None, {"fixed": "y ~ env", "weights": "w"}, "direct"),
    "pedigree": ("vsm(ism(id), Gu=ped) + env:col", "vsm(dsm(env), ism(units))", {"offset": "w"}, "henderson"),
    "spatial": ("vsm(ism(id), Gu=K) + units", SPATIAL, {"weights": "w"}, "henderson"),
    "sections": ("id", "dsumm(vsm(ar1m(col, rho=0.5), ar1m(row, rho=0.4)), by=env)", {}, "direct"),
    "matrix weights": ("vsm(usm(env), ism(id), Gu=thin)", None, {"W": BANDED}, "auto"),
    "factors": ("vsm(fam(env), ism(id), Gu=K)", "vsm(dsm(env), ism(units))", {"fixed": "y ~ env"}, "auto"),
    "no fixed effect": ("id + env", None, {"fixed": "y ~ 0"}, "auto"),
    "no random term": (None, None, {}, "auto"),
}
FOLDS = {"records": {}, "random": {"folds": 5}, "lines": {"by": trials.trial()["id"]}, "environments": {"by": "env"}}


def at_start(random, rcov, options, engine):
    model = trials.model(random, rcov, **options)
    return model.fit(covPar=model.vcParams.assign(value=lambda t: t["start"]), control={"formulation": engine})


def dense_fits(fit, folds, X=None, y=None):
    """y − Xβ̂ − Zû less whatever the other folds cannot estimate, Zû, and the drift, by generalised least squares."""
    design, problem, theta = fit.design, fit.estimate.problem, fit.estimate.theta
    U = np.eye(fit.nobs) if design.weight_root is None else design.weight_root.toarray()
    V = np.linalg.solve(U, np.linalg.solve(U, textbook.marginal_covariance(problem, theta)).T)
    X = design.fixed.X.toarray() if X is None else X
    y = design.response.values - (0 if design.offset is None else design.offset) if y is None else y
    whole = np.linalg.solve(X.T @ np.linalg.solve(V, X), X.T @ np.linalg.solve(V, y))
    errors, random, drift = np.zeros((3, fit.nobs))
    for name in set(folds):
        k, t = folds == name, folds != name
        Vi = np.linalg.inv(V[t][:, t])
        beta = np.linalg.pinv(X[t].T @ Vi @ X[t], rcond=1e-10) @ X[t].T @ Vi @ y[t]
        for term, G in zip(design.random, textbook.priors(problem, theta)):
            Z = term.Z.toarray()
            u = (G @ Z[t].T @ Vi @ (y[t] - X[t] @ beta)).reshape(term.shape)
            tested = Z[t].any(axis=0).reshape(term.shape).any(axis=1)
            u[~tested] = u[tested].mean(axis=0)
            random[k] += Z[k] @ u.ravel()
        error = y[k] - X[k] @ beta - random[k]
        unknown = X[k] @ linalg.null_space(X[t], rcond=1e-10)
        errors[k] = error - unknown @ np.linalg.pinv(unknown) @ error
        drift[k] = np.mean(X[t] @ (beta - whole))
    return errors, random, drift


@pytest.mark.parametrize("folds", FOLDS)
@pytest.mark.parametrize("case", CASES)
def test_the_shortcut_equals_refits_at_fixed_variances(case, folds):
    fit = at_start(*CASES[case])
    found = sp.cross_validate(fit, **FOLDS[folds])
    table = found.table
    errors, random, drift = dense_fits(fit, table["fold"].to_numpy())
    assert_allclose(table["residual"], errors, rtol=0, atol=1e-8)
    assert_allclose(table["random"], random, rtol=0, atol=1e-8)
    assert table.index.equals(trials.trial().index)
    assert (table["contrast"] == (folds == "environments" and case != "no fixed effect")).all()
    if folds != "environments" and case != "no fixed effect":
        overall = np.corrcoef(table["observed"], table["predicted"] - drift)[0, 1]
        assert found.scores.loc["overall", "accuracy"] == pytest.approx(overall)


@pytest.mark.parametrize("folds", ["random", "environments"])
@pytest.mark.parametrize("case", CASES)
def test_large_folds_are_factorised_with_the_same_result(case, folds, monkeypatch):
    fit = at_start(*CASES[case])
    shortcut = sp.cross_validate(fit, **FOLDS[folds]).table
    monkeypatch.setattr(held_out, "LARGEST_BLOCK", 21.5 * N)  # some folds on each side
    pd.testing.assert_frame_equal(sp.cross_validate(fit, **FOLDS[folds]).table, shortcut, rtol=0, atol=1e-8)


def test_correlated_residuals_are_not_predicted():
    fit = at_start("id", SPATIAL, {}, "auto")
    data, table = trials.trial(), sp.cross_validate(fit, 4).table
    held = table["fold"] == 0
    without = sp.mmes("y ~ env + x", "id", SPATIAL, data.assign(y=data["y"].mask(held)), covPar=fit)
    assert_allclose(table["predicted"][held], without.predict(data[held]), atol=1e-8)


@pytest.mark.parametrize("engine", ["direct", "henderson"])
def test_a_record_alone_in_its_level_is_not_scored(engine):
    data = trials.trial().reset_index(drop=True)
    data.loc[0, "env"], data.loc[[1, 2], "env"] = "alone", "pair"
    fit = sp.mmes("y ~ env + x", "id", data=data, control={"formulation": engine})
    single = sp.cross_validate(fit)
    assert single.table.index[single.table["predicted"].isna()].tolist() == [0]
    assert single.scores["records"].tolist() == [N - 1, N - 1]
    folds = np.r_[0, 0, 0, np.arange(N - 3) % 3]
    table = sp.cross_validate(fit, by=folds).table
    assert table.index[table["contrast"]].tolist() == [0, 1, 2]
    assert_allclose(table["residual"], np.r_[np.nan, dense_fits(fit, folds)[0][1:]], atol=1e-8)


def test_scores_are_net_of_the_fixed_effects():
    data = trials.trial()
    found = pickle.loads(pickle.dumps(sp.cross_validate(sp.mmes("y ~ env", "id", data=data), 5)))
    values = found.table[["observed", "random"]]
    y, x = (values - values.groupby(data["env"]).transform("mean")).to_numpy().T
    assert (found.accuracy, found.slope) == pytest.approx((np.corrcoef(x, y)[0, 1], np.polyfit(x, y, 1)[0]))
    assert found.scores.loc["overall", "rmse"] == pytest.approx(np.sqrt((found.table["residual"] ** 2).mean()))
    assert found.scores_by("env").loc["c", "accuracy"] == pytest.approx(values[data["env"] == "c"].corr().iloc[0, 1])
    assert np.isnan(sp.cross_validate(sp.mmes("y ~ env", data=data)).accuracy)


def test_refit_estimates_the_variances_in_each_fold():
    data, model = trials.trial(), ("y ~ env + x", "vsm(ism(id), Gu=ped)", "vsm(dsm(env), ism(units))")
    fit = sp.mmes(*model, data, context=trials.context())
    table = sp.cross_validate(fit, 3, by="id", refit=True).table
    assert (table.groupby(data["id"])["fold"].nunique() == 1).all()
    for _, held in data.groupby(table["fold"]):
        without = sp.mmes(*model, data.drop(held.index), context=trials.context())
        # Two runs of the optimizer, from different starts.
        assert_allclose(table["predicted"][held.index], without.predict(held), atol=2e-3)
    assert (table["predicted"] - sp.cross_validate(fit, 3, by="id").table["predicted"]).abs().max() > 0.02


@pytest.mark.parametrize("rcov", ["vsm(dsm(env), ism(units))", "dsumm(vsm(ism(units)), by=env)"])
def test_refit_without_an_environment(rcov):
    data = trials.trial()
    table = sp.cross_validate(sp.mmes("y ~ env", "id", rcov, data), by="env", refit=True).table
    for env in "ac":
        held = data[data["env"] == env]
        errors = held["y"] - sp.mmes("y ~ env", "id", rcov, data.drop(held.index)).blups[0]["effect"][held["id"]].values
        assert_allclose(table["residual"][held.index], errors - errors.mean(), atol=2e-3)


@pytest.mark.parametrize("folds", ["records", "lines"])
@pytest.mark.parametrize("case", ["replicates", "spatial", "no fixed effect"])
def test_scores_within_groups_hold_their_means_still(case, folds):
    fit = at_start(*CASES[case])
    found = sp.cross_validate(fit, **FOLDS[folds])
    rows = trials.trial()["row"].to_numpy()
    fold = found.table["fold"].to_numpy()
    y = found.table["observed"].to_numpy()
    N = linalg.orth(np.column_stack([fit.design.fixed.X.toarray(), textbook.indicators(rows)]))
    U = np.eye(fit.nobs) if fit.design.weight_root is None else fit.design.weight_root.toarray()
    Vi = U.T @ np.linalg.solve(textbook.marginal_covariance(fit.estimate.problem, fit.estimate.theta), U)
    means = N @ np.linalg.solve(N.T @ Vi @ N, N.T @ Vi @ y)
    values = np.column_stack([y, dense_fits(fit, fold, X=N)[1] + dense_fits(fit, fold, y=means)[1]])
    net = values - N @ (N.T @ values)
    expected = [np.corrcoef(net[rows == row].T)[0, 1] for row in range(1, 7)]
    assert_allclose(found.scores_by("row")["accuracy"], expected, atol=1e-7)


def test_refit_names_a_fold_that_leaves_too_little():
    data = trials.trial()
    fit = sp.mmes("y ~ x", "id + rep", data=data)
    with pytest.raises(ValueError, match=r"(?s)2 of the 2 folds failed \(0, 1\).*refit=False"):
        sp.cross_validate(fit, by="rep", refit=True)
    assert sp.cross_validate(fit, by="rep", refit=False).accuracy > 0


def test_groups_may_be_cells_or_any_column_of_the_data():
    data = trials.trial()
    fit = sp.mmes("y ~ env", "id", data=data)
    cells = sp.cross_validate(fit, by=["id", "env"])
    pd.testing.assert_frame_equal(cells.table, sp.cross_validate(fit, by=data["id"] + ":" + data["env"]).table)
    assert len(cells.scores_by(["env", "rep"])) == 10
    dams = sp.cross_validate(fit, by="dam").table
    assert dams["fold"].tolist() == data["dam"].tolist()

    copy = pickle.loads(pickle.dumps(fit))
    with pytest.raises(ValueError, match=r"by=data\['dam'\]"):
        sp.cross_validate(copy, by="dam")
    pd.testing.assert_frame_equal(sp.cross_validate(copy, by=data["dam"]).table, dams)


def test_groups_follow_their_rows_past_missing_responses():
    data = trials.trial()
    data.loc[data.index[:7], "y"] = np.nan
    table = sp.cross_validate(sp.mmes("y ~ env", "id", data=data), by=data["dam"].sort_values()).table
    assert table["fold"].tolist() == data["dam"].iloc[7:].tolist()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"folds": 1}, "folds"),
        ({"folds": 13, "by": "id"}, "folds"),
        ({"folds": "id"}, "in by="),
        ({"by": ["id", "dams"]}, "Did you mean 'dam'"),
        ({"by": np.ones(N)}, "one level"),
        ({"by": np.ones(3)}, "3 rows"),
        ({"by": np.r_[np.nan, np.arange(N - 1)]}, "missing in 1 records"),
    ],
)
def test_bad_folds_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        sp.cross_validate(at_start("id", None, {}, "auto"), **arguments)


def test_a_generalised_model_is_refused():
    from statsmodels.genmod.families import Poisson

    fit = sp.mmes("y ~ env", "id", data=trials.trial().round({"y": 0}), family=Poisson())
    for job in (sp.cross_validate, sp.gwas):
        with pytest.raises(ValueError, match="Gaussian"):
            job(fit)
