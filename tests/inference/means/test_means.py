"""Means against averages of predictions over a full grid, and against the balanced split plot's closed forms."""

import pickle

import numpy as np
import pandas as pd
import pytest
import trials
from numpy.testing import assert_allclose
from scipy import stats

import sommerpy as sp

SIGMA = 0.4 * np.eye(5) + 0.6


def full_grid(*names, **values):
    data = trials.trial()
    cells = pd.MultiIndex.from_product([sorted(data[name].unique()) for name in names], names=names)
    return cells.to_frame(index=False).assign(**{"x": data["x"].mean()} | values)


def averaged(fit, grid, by, random=True):
    return fit.predict(grid, random=random).groupby([grid[name] for name in by]).mean()


@pytest.fixture(scope="module")
def oats():
    data = sp.datasets.load("oats")
    return sp.mmes("yield ~ variety * C(nitrogen)", "block + block:variety", data=data)


@pytest.mark.parametrize(
    "fixed", ["env * C(col) + env:x", "0 + C(col):C(env, Sum) + x:env", "C(col) + C(col):env + x + x:env"]
)
def test_marginal_means_do_not_depend_on_the_coding(fixed):
    reference = trials.model("id", fixed="y ~ env:C(col) + env:x").fit(covPar=[1.0, 1.0])
    fit = trials.model("id", fixed=f"y ~ {fixed}").fit(covPar=[1.0, 1.0])
    for by in (["env"], ["col"], ["col", "env"]):
        means = fit.means(":".join(by))
        assert_allclose(means.table["estimate"], averaged(reference, full_grid("env", "col"), by, random=False))
        assert_allclose(means.vcov, reference.means(by).vcov, atol=1e-12)


@pytest.mark.parametrize("engine", ["henderson", "direct"])
def test_a_random_classification_and_its_covariances(engine):
    model = trials.model("vsm(usm(env), ism(id), Gu=ped) + col", weights="w")
    fit = model.fit(covPar=[SIGMA, 0.3, 0.8], control={"formulation": engine})
    means, grid = fit.means("id"), full_grid("env", "id", col=99)
    assert_allclose(means.table["estimate"], averaged(fit, grid, ["id"]))
    D, Ci = means.D.to_numpy(), fit.Ci.to_numpy()
    assert_allclose(means.vcov, D @ Ci @ D.T)
    assert_allclose(means.table["std_error"] ** 2, np.diag(means.vcov))
    assert_allclose(means.sed.iloc[0, 1] ** 2, (D[0] - D[1]) @ Ci @ (D[0] - D[1]))
    VarU = D[:, 6:] @ fit.joint_VarU().to_numpy() @ D[:, 6:].T
    assert_allclose(means.sampling_vcov, D[:, :6] @ Ci[:6, :6] @ D[:, :6].T + VarU)
    for matrix in (means.D, D, means.D.iloc[:, ::-1]):
        assert_allclose(fit.means(matrix).table, means.table)
    chosen = fit.means("id", levels={"id": ["g13", "g02"], "env": ["b", "d"], "x": 1})
    grid = pd.DataFrame({"id": ["g13", "g13", "g02", "g02"], "env": ["b", "d"] * 2, "x": 1.0, "col": 99})
    assert_allclose(chosen.table["estimate"], averaged(fit, grid, ["id"])[["g13", "g02"]])


def test_the_rules():
    data = trials.trial().query("not (env == 'a' and id == 'g00')")
    fit = sp.mmes("y ~ env", "id + env:id + col", data=data, covPar=[1.0, 0.5, 0.3, 1.0])
    u, cells = fit.blups["id"]["effect"], fit.blups["env:id"]["effect"]
    narrow = fit.means("id", Dtable={"id:env": (True, True)})
    assert_allclose(
        narrow.table["estimate"]["g00"] - fit.means("id").table["estimate"]["g00"], cells.filter(like="g00").sum() / 5
    )
    assert_allclose(fit.means("id", Dtable=narrow.Dtable).table, narrow.table)
    assert_allclose(fit.means("id", Dtable={"env": (False, False)}).table["estimate"], fit.params.iloc[0] + u)
    assert_allclose(fit.means("env", Dtable={"col": (False, True)}).D["col"], 0.25)

    both = fit.means("env:id")
    assert both.Dtable["include"].tolist() == [True, True, True, True, False]
    assert both.table.loc[("a", "g00"), "estimate"] == pytest.approx(fit.params.iloc[0] + u["g00"])
    assert both.vcov.iloc[0, 0] == pytest.approx(fit.means(both.D).vcov.iloc[0, 0] + 0.5)
    with pytest.raises(ValueError, match="includes env:id without averaging"):
        fit.means("id", Dtable={"env:id": (True, False)})


def test_a_nested_factor_is_not_averaged_over_cells_that_cannot_exist():
    data = trials.trial().assign(block=lambda d: d["env"] + d["col"].astype(str))
    fit = sp.mmes("y ~ 1", "env:block", data=data, covPar=[1.0, 1.0])
    assert_allclose(fit.means("block").table["estimate"], fit.params.iloc[0] + fit.blups[0]["effect"])


def test_a_random_regression_is_read_at_the_mean_and_units_are_left_out():
    fit = trials.model("vsm(usm(cbind(1, x)), ism(id)) + vsm(dsm(env), ism(M))").fit(covPar=[np.eye(2), np.eye(5), 1.0])
    gaps = fit.means("id").table["estimate"] - fit.blups[0] @ [1, trials.trial()["x"].mean()]
    assert np.ptp(gaps) < 1e-10
    assert not fit.means("env").D.iloc[:, 6:].any(axis=None)


def test_means_that_are_not_estimable():
    data = trials.trial().assign(block=lambda d: d["env"] + (d["col"] > 2).astype(str))
    fit = sp.mmes("y ~ env:block + C(rep)", "id", data=data, covPar=[1.0, 1.0])
    with pytest.warns(sp.ModelWarning, match="2 of the 2 means are NaN: 'not estimable"):
        means = fit.means("rep", nested=False)
    assert means.table[["estimate", "std_error"]].isna().all(axis=None) and means.vcov.isna().all(axis=None)
    name = fit.params.index[fit.params.index.str.startswith("C(rep)")][0]
    assert_allclose(means.pairwise().loc[0, ["difference", "SED"]].tolist(), [-fit.params[name], fit.bse[name]])
    assert means.avsed["mean"] == pytest.approx(fit.bse[name])
    observed = fit.means("env:rep", observed=True).table["estimate"]
    assert_allclose(observed, fit.predict(random=False).groupby([data["env"], data["rep"]]).mean())


@pytest.mark.parametrize("by", ["", ", at_var=env"])
def test_a_spline_surface_is_averaged_over_its_plots(by):
    data = trials.trial().query("env < 'c'")
    model = sp.MixedModel.from_formula("y ~ env", data, f"spl2Dc(east, north, nsegments=c(3, 3){by})")
    fit = model.fit(covPar=[0.5] * (len(model.design.random) + 1))
    expected = [fit.predict((data[data["env"] == env] if by else data).assign(env=env)).mean() for env in "ab"]
    assert_allclose(fit.means("env").table["estimate"], expected)
    assert_allclose(fit.means("env", observed=True).table["estimate"], fit.fittedvalues.groupby(data["env"]).mean())
    place = {"env": "b", "east": 3.0, "north": 2.0}
    assert_allclose(fit.means("east:north", levels=place).table["estimate"], fit.predict(pd.DataFrame([place])))


def test_an_offset_is_held_like_a_covariate():
    fit = trials.model("id", offset="w").fit(covPar=[1.0, 1.0])
    shift = fit.means("env").table["estimate"] - fit.means("env", levels={"w": 0}).table["estimate"]
    assert_allclose(shift, trials.trial()["w"].mean())


@pytest.mark.parametrize("method", ["kr", "satterthwaite"])
def test_comparisons_in_a_balanced_split_plot(oats, method):
    _, whole, residual = oats.varcomp["estimate"]
    pairs = oats.means("variety").pairwise(df=method, adjust="bonferroni")
    assert_allclose(pairs["SED"], np.sqrt(2 * (whole + residual / 4) / 6))
    assert_allclose(pairs["df"], 10, rtol=1e-3)
    assert_allclose(pairs["p_adjusted"], np.minimum(6 * stats.t.sf(pairs["statistic"].abs(), 10), 1), rtol=1e-3)
    against = oats.means("nitrogen").pairwise(0, df=method)
    assert against["level1"].tolist() == [0.2, 0.4, 0.6] and (against["difference"] > 0).all()
    assert_allclose(against[["SED", "df"]], [[np.sqrt(2 * residual / 18), 45]] * 3, rtol=1e-3)
    assert len(oats.means("variety:nitrogen").pairwise(("Victory", 0), adjust="BH", df="residual")) == 11


def test_means_survive_a_pickle(oats):
    means = oats.means("variety")
    means.pairwise(df="kr")
    assert_allclose(pickle.loads(pickle.dumps(oats)).means("variety").table, means.table)
    assert_allclose(pickle.loads(pickle.dumps(means)).sed, means.sed)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.means("varity"), "Did you mean 'variety'"),
        (lambda fit: fit.means("variety", levels={"variety": ["Nope"]}), "Nope"),
        (lambda fit: fit.means("variety", levels={"variety": []}), "at least one level"),
        (lambda fit: fit.means("variety", Dtable={"blok": (True, True)}), "no term 'blok'"),
        (lambda fit: fit.means("variety", Dtable={"block": True}), "flags"),
        (lambda fit: fit.means(np.ones(3)), "a column for each"),
        (lambda fit: fit.means("variety").pairwise("Nope"), "Nope"),
        (lambda fit: fit.means("variety").pairwise(adjust="scheffe"), "adjust must be"),
        (lambda fit: fit.means("variety").pairwise(df=0), "positive"),
    ],
)
def test_bad_requests_are_named(oats, call, message):
    with pytest.raises(ValueError, match=message):
        call(oats)
