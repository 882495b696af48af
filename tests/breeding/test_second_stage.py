"""Working in the second stage, and what a first stage does for trials that differ."""

import io

import numpy as np
import pandas as pd
import pytest
import textbook
import trials
from numpy.testing import assert_allclose

import sommerpy as sp

FIRST, SECOND = {"fixed": "y ~ id + x", "random": "col"}, {"fixed": "y ~ env", "random": "id + env:id"}
ONLY_ENV = {"fixed": "yield ~ env"}
TRAITS = ["yield", "protein"]
OF_TRAITS = {"fixed": "value ~ trait:env", "random": "vsm(usm(trait), ism(id))"}


@pytest.fixture(scope="module")
def stages():
    return sp.two_stage(trials.trial(), "env", "id", FIRST, SECOND)


def met():
    return sp.datasets.load("simulated_met").query("env < 'E4' and id < 'L040'").copy()


def test_two_traits_in_two_stages_give_the_blups_of_one():
    data = met().sample(frac=1, random_state=1)
    data.loc[data.index[:12], "protein"] = np.nan
    data.loc[data["id"] == data["id"].iloc[20], "yield"] = np.nan
    G, GE, R = np.array([[[1.0, 0.4], [0.4, 0.8]], [[0.3, -0.1], [-0.1, 0.2]], [[0.7, 0.3], [0.3, 0.5]]])
    first = {"fixed": "value ~ trait:id + trait:rep", "covPar": [R]}
    random = "vsm(usm(trait), ism(id)) + vsm(usm(trait), ism(env:id))"
    second = OF_TRAITS | {"random": random, "covPar": [G, GE, 1.0]}
    blups = sp.two_stage(data, "env", "id", first, second, traits=TRAITS).second.blups[0]

    long = sp.stackTraits(data, TRAITS).dropna()
    t = long["trait"].cat.codes.to_numpy()
    line, env, plot = (long[name].to_numpy() == long[name].to_numpy()[:, None] for name in ("id", "env", "record"))
    V = G[t][:, t] * line + GE[t][:, t] * (line & env) + R[t][:, t] * plot
    X = textbook.indicators(long.groupby(["trait", "env", "rep"], observed=True).ngroup().to_numpy())
    Py = textbook.projection(V, X) @ long["value"].to_numpy()
    expected = (blups.index.to_numpy()[:, None] == long["id"].to_numpy()) @ (G[t] * Py[:, None])
    assert_allclose(blups[TRAITS], expected, rtol=0, atol=1e-8)


def test_a_trial_may_lack_a_trait():
    data = met()
    data.loc[data["env"] == "E2", "protein"] = np.nan
    result = sp.two_stage(data, "env", "id", {"fixed": "value ~ trait:id"}, OF_TRAITS, traits=TRAITS)
    cells = sp.stackTraits(data, TRAITS).dropna().groupby(["env", "trait", "id"], observed=True)["value"]
    assert_allclose(result.means["value"], cells.mean())


def test_a_refit_keeps_the_first_stage(stages):
    again = stages.refit(random="id")
    assert again.first is stages.first
    assert again.second.llf == sp.two_stage(trials.trial(), "env", "id", FIRST, SECOND | {"random": "id"}).second.llf
    assert stages.refit(covPar=[1.0, 1.0, 1.0]).refit().second.llf == stages.second.llf


def test_stored_means_in_any_order_and_part(stages):
    def stored(frame, **options):
        return pd.read_csv(io.StringIO(frame.to_csv()), **options)

    means = stored(stages.means).sample(frac=0.8, random_state=0)
    vcov = {env: stored(frame.iloc[::-1], index_col=0) for env, frame in stages.vcov.items()}
    fit = sp.second_stage(means, vcov, fixed="y ~ env", random="id", covPar=[0.6, 1.0])
    cells = list(zip(means["env"], means["id"]))
    errors = np.array([[stages.vcov[e].loc[i, j] * (e == f) if e == f else 0 for f, j in cells] for e, i in cells])
    Z = means["id"].to_numpy()[:, None] == fit.blups[0].index.to_numpy()
    P = textbook.projection(0.6 * Z @ Z.T + errors, textbook.indicators(means["env"].to_numpy()))
    assert_allclose(fit.blups[0].squeeze(), 0.6 * Z.T @ P @ means["y"], atol=1e-9)


def test_diagonal_weights(stages):
    assert_allclose(sp.second_stage(stages.means, **SECOND).design.weights, stages.means["std_error"] ** -2)
    weights = np.concatenate([np.diag(np.linalg.inv(frame)) for frame in stages.vcov.values()])
    assert_allclose(stages.refit(diagonal=True).second.design.weights, weights)


def test_diagonal_weights_do_not_count_one_trait_as_known_for_another():
    first = {"fixed": "value ~ trait:id"}
    result = sp.two_stage(met(), "env", "id", first, OF_TRAITS, traits=TRAITS, diagonal=True)
    assert_allclose(result.second.design.weights, result.means["std_error"] ** -2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda frame: frame.iloc[1:, 1:], "lacks 1 means"),
        (lambda frame: frame.rename(columns=lambda line: f" {line}"), "spell these alike"),
        (lambda frame: frame.rename_axis(None), "name the index"),
        (lambda frame: -frame, "positive definite"),
        (lambda frame: frame + np.tri(len(frame)), "symmetric"),
        (lambda frame: frame.to_numpy(), "map each trial to a pandas frame"),
    ],
)
def test_bad_covariances_are_refused(stages, change, message):
    with pytest.raises(ValueError, match=message):
        sp.second_stage(stages.means, stages.vcov | {"b": change(stages.vcov["b"])}, **SECOND)


@pytest.mark.parametrize("only", ["R1", None])
def test_a_term_with_one_level_is_left_out(only):
    data = met().assign(half=lambda d: np.where(d["row"] % 2, "odd", "even"))
    data.loc[data["env"] == "E2", ["rep", "half"]] = [only, "odd"]
    first = {"fixed": "yield ~ id + half", "random": "rep + column"}
    with pytest.warns(sp.ModelWarning, match="E2: left out 'half', 'rep'"):
        result = sp.two_stage(data, "env", "id", first, {"fixed": "yield ~ env", "random": "id"})
    assert len(result.notes) == 1
    alone = sp.mmes("yield ~ id", "column", data=data.query("env == 'E2'"))
    assert result.first["E2"].llf == pytest.approx(alone.llf)


@pytest.mark.parametrize("traits", [None, TRAITS])
def test_an_unreplicated_trial_borrows_on_request(traits):
    data = met().query("env != 'E3' or rep == 'R1'")
    models = [{"fixed": "yield ~ id"}, {"fixed": "yield ~ env", "random": "id"}]
    if traits:
        models = [{"fixed": "value ~ trait:id"}, OF_TRAITS]
    with pytest.raises(ValueError, match="'E3'.*pool=True"):
        sp.two_stage(data, "env", "id", *models, traits=traits)
    with pytest.warns(sp.ModelWarning, match="E3: unreplicated"):
        result = sp.two_stage(data, "env", "id", *models, traits=traits, pool=True)
    cells = data.groupby(["env", "id"])[traits or ["yield"]]
    within = data[traits or ["yield"]] - cells.transform("mean")
    pooled = within.T @ within / (len(data) - cells.ngroups)
    lines = data.query("env == 'E3'")["id"].nunique()
    assert_allclose(result.vcov["E3"], np.kron(pooled, np.eye(lines)), atol=1e-3)  # the optimizer's tolerance


def test_each_trial_takes_the_spatial_model_of_least_aic():
    data = trials.trial()
    data.loc[data.index[data["env"] == "b"][0], "row"] = np.nan
    spatial = {"none": {}, "rows": {"random": "row"}, "field": {"rcov": "vsm(ar1m(col), ar1m(row))"}}
    result = sp.two_stage(data, "env", "id", FIRST, SECOND, spatial=spatial, overrides={"e": {"random": None}})
    for env in "acd":
        plots = data[data["env"] == env]
        models = [("col", None), ("col + row", None), ("col", spatial["field"]["rcov"])]
        aic = [sp.mmes("y ~ id + x", *model, data=plots).aic for model in models]
        assert_allclose(result.spatial.loc[env, "aic"], aic)
        assert result.first[env].aic == pytest.approx(min(aic))
        assert result.spatial.loc[env, "chosen"].argmax() == np.argmin(aic)
    assert result.spatial.loc["b", "chosen"].tolist() == [True, False, False]
    assert "loses plots" in result.spatial.loc[("b", "rows"), "note"]
    assert result.spatial.loc["e"].index.tolist() == ["own"]
    with pytest.raises(ValueError, match="Put 'fixed' in first"):
        sp.two_stage(data, "env", "id", FIRST, SECOND, spatial={"trend": {"fixed": "y ~ id + row"}})


@pytest.mark.parametrize("unit", [1.0, 1000.0])
def test_a_surface_is_compared_on_the_same_contrasts_in_any_unit(unit):
    data = met().assign(y=lambda frame: frame["yield"] * unit)
    spatial = {"surface": {"random": "spl2Dc(row, column, nsegments=3)"}}
    result = sp.two_stage(data, "env", "id", {"fixed": "y ~ id"}, SECOND, spatial=spatial)
    fit = result.first["E1"]
    terms = [(term.Z @ term.Z.T).toarray() for term in fit.design.random] + [np.eye(fit.nobs)]
    V = np.tensordot(fit.varcomp["estimate"], terms, 1)
    plane = fit.params.index.str.startswith("spl2Dc")
    X = fit.design.fixed.X.toarray()
    y = fit.design.response.values - X[:, plane] @ fit.params[plane]
    X = X[:, ~plane]
    deviance = np.linalg.slogdet(V)[1] + np.linalg.slogdet(X.T @ np.linalg.solve(V, X))[1]
    deviance += y @ textbook.projection(V, X) @ y + (len(y) - X.shape[1]) * np.log(2 * np.pi)
    assert result.spatial.loc[("E1", "surface"), "aic"] == pytest.approx(deviance + 2 * fit.df_modelwc)


@pytest.mark.parametrize(("reps", "only"), [(["R1", "R2"], None), ([1, 2], None), ([1, 2], 1)])
def test_a_fixed_column_that_is_empty_or_constant_is_left_out(reps, only):
    data = met()
    data["rep"] = data["rep"].map(dict(zip(["R1", "R2"], reps))).mask(data["env"] == "E2", only)
    with pytest.warns(sp.ModelWarning, match="E2: left out 'rep'"):
        result = sp.two_stage(data, "env", "id", {"fixed": "yield ~ id + rep"}, ONLY_ENV)
    plots = data.query("env == 'E2'")
    assert_allclose(result.means.query("env == 'E2'")["yield"], plots.groupby("id")["yield"].mean())


def test_a_trait_may_be_measured_in_one_replicate():
    data = met()
    data.loc[(data["env"] == "E2") & (data["rep"] == "R2"), "protein"] = np.nan
    with pytest.warns(sp.ModelWarning, match="E2: unreplicated"):
        result = sp.two_stage(
            data, "env", "id", {"fixed": "value ~ trait:id + trait:rep"}, OF_TRAITS, traits=TRAITS, pool=True
        )
    means = result.means.query("env == 'E2'").pivot(index="id", columns="trait", values="value")
    plots = data.query("env == 'E2'")
    assert_allclose(means["yield"], plots.groupby("id")["yield"].mean())
    assert means["protein"].mean() == pytest.approx(plots["protein"].mean())


def test_numbered_trials_are_found_and_are_no_slope(stages):
    numbers = {env: 2020.0 + position for position, env in enumerate(stages.vcov)}
    means = stages.means.assign(env=stages.means["env"].map(numbers))
    vcov = {int(numbers[env]): frame for env, frame in stages.vcov.items()}
    assert sp.second_stage(means, vcov, **SECOND | {"fixed": "y ~ C(env)"}).llf == pytest.approx(stages.second.llf)
    assert len(sp.second_stage(means, vcov, fixed="y ~ I(env)", random="id").params) == 2
    with pytest.raises(ValueError, match=r"write C\(env\)"):
        sp.second_stage(means, vcov, fixed="y ~ env", random="id")


def test_traits_in_very_different_units():
    second = OF_TRAITS | {"random": "vsm(usm(trait), ism(id)) + vsm(dsm(trait), ism(env:id))"}
    second["control"] = {"solve": {"blockSchur": "force"}}
    data = met()
    units = np.array([1e4, 1e-4])
    plain, scaled = (
        sp.two_stage(frame, "env", "id", {"fixed": "value ~ trait:id"}, second, traits=TRAITS).second
        for frame in (data, data.assign(**data[TRAITS] * units))
    )
    assert_allclose(scaled.blups[0] / units, plain.blups[0], atol=1e-6)


@pytest.mark.parametrize("block", ["B1", "rep"])
@pytest.mark.parametrize(("fixed", "random"), [("yield ~ id + rep", ""), ("yield ~ id", "rep")])
def test_complete_blocks_among_incomplete_ones(block, fixed, random):
    data = met()
    data["block"] = ("B" + (data["row"] // 3).astype(str)).mask(data["env"] == "E2", data.get(block, block))
    first = {"fixed": fixed, "random": f"{random} + rep:block".strip(" +")}
    with pytest.warns(sp.ModelWarning, match="E2: left out 'rep:block'"):
        result = sp.two_stage(data, "env", "id", first, ONLY_ENV)
    assert len(result.notes) == 1
    assert result.first["E2"].llf == pytest.approx(sp.mmes(fixed, random or None, data=data.query("env == 'E2'")).llf)


def test_blocks_that_share_no_lines_are_not_left_out():
    data = met().assign(block=lambda frame: frame["id"].str[:3])
    with pytest.raises(ValueError, match="block"):
        sp.two_stage(data, "env", "id", {"fixed": "yield ~ id", "random": "block"}, ONLY_ENV)


def test_blocks_are_kept_where_the_replicate_is_blank():
    data = met().assign(
        block=lambda frame: frame["row"] // 3, rep=lambda frame: frame["rep"].mask(frame["env"] == "E2")
    )
    first = {"fixed": "yield ~ id", "random": "rep + rep:block"}
    with pytest.warns(sp.ModelWarning, match="E2: left out 'rep', with"):
        result = sp.two_stage(data, "env", "id", first, ONLY_ENV)
    assert result.first["E2"].llf == pytest.approx(sp.mmes("yield ~ id", "block", data=data.query("env == 'E2'")).llf)


def test_a_trial_in_one_column_has_neither_rows_nor_columns():
    data = met()
    is_strip = data["env"] == "E2"
    data.loc[is_strip, "row"] = np.arange(is_strip.sum())
    data.loc[is_strip, "column"] = 1
    with pytest.warns(sp.ModelWarning, match="E2: left out 'row', 'column'"):
        result = sp.two_stage(data, "env", "id", {"fixed": "yield ~ id", "random": "row + column"}, ONLY_ENV)
    assert result.first["E2"].llf == pytest.approx(sp.mmes("yield ~ id", data=data[is_strip]).llf)
