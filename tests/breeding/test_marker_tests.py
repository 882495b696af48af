"""Marker effects and association tests against ridge regression and generalised least squares."""

import pickle

import numpy as np
import pandas as pd
import pytest
import textbook
import trials
from numpy.testing import assert_allclose
from scipy import stats

import sommerpy as sp

ENGINES = ["direct", "henderson"]


def population(lines=40, count=60, plots=2, seed=3):
    rng = np.random.default_rng(seed)
    ids, names = [f"g{i:03d}" for i in range(lines)], [f"m{j}" for j in range(count)]
    markers = pd.DataFrame(rng.binomial(2, rng.uniform(0.15, 0.85, count), (lines, count)), ids, names)
    values = (markers - markers.mean()) @ rng.normal(0, np.sqrt(2 / count), count)
    data = pd.DataFrame({"id": ids * plots, "w": rng.uniform(0.5, 2, lines * plots)})
    data["env"] = data["id"].map(dict(zip(ids, rng.choice(["a", "b"], lines))))
    return markers, data.assign(y=5 + values[data["id"]].to_numpy() + rng.normal(size=len(data)))


def gblup(G, data, fixed="y ~ env", **options):
    return sp.mmes(fixed, "~ vsm(ism(id), Gu=G)", data=data, context={"G": G}, **options)


@pytest.mark.parametrize("engine", ENGINES)
def test_effects_are_those_of_ridge_regression(engine):
    markers, data = population()
    G = sp.A_mat(markers)
    fit = gblup(G, data, weights="w", covPar=[1.5, 0.8], control={"formulation": engine})
    M, variance = (markers - markers.mean()).loc[data["id"]].to_numpy(), 1.5 / G.scale
    P = textbook.projection(variance * M @ M.T + np.diag(0.8 / data["w"]), textbook.indicators(data["env"]))

    found = sp.marker_effects(fit)
    assert_allclose(found.effects["effect"], variance * M.T @ P @ data["y"], atol=1e-10)
    assert_allclose(found.bse["effect"], variance * np.sqrt(np.diag(M.T @ P @ M)), atol=1e-10)
    z = M.T @ P @ data["y"] / np.sqrt(np.diag(M.T @ P @ M))
    assert_allclose(found.pvalues["effect"], 2 * stats.norm.sf(abs(z)), atol=1e-9)
    pd.testing.assert_frame_equal(found.score(markers), fit.blups[0], atol=1e-10, check_names=False)
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(found)).effects, found.effects)


def test_effects_in_several_environments_reproduce_the_blups():
    fit = trials.model("vsm(usm(env), ism(id), Gu=G) + col").fit(covPar=[np.eye(5) + 0.5, 0.3, 1.0])
    G, problem = trials.context()["G"], fit.estimate.problem
    M = G.Z.read()
    found = sp.marker_effects(fit)
    assert_allclose(M @ found.effects.dropna(), fit.blups[0], atol=1e-10)

    P = textbook.projection(textbook.marginal_covariance(problem, fit.estimate.theta), problem.X.toarray())
    x = problem.random[0].Z @ np.kron(np.eye(5) + 0.5, M) / G.scale
    assert_allclose(found.bse.dropna().T.to_numpy().ravel(), np.sqrt(np.diag(x.T @ P @ x)), atol=1e-10)


def test_candidates_score_as_unrecorded_members_of_the_relationship():
    markers, data = population()
    training, records = sp.A_mat(markers[:30]), data[data["id"].isin(markers.index[:30])]
    M = training.centre(markers)
    joint = gblup(sp.covariance(M @ M.T / training.scale), records, covPar=[1.5, 0.8])
    found = sp.marker_effects(gblup(training, records, covPar=[1.5, 0.8]))
    assert_allclose(found.score(markers[30:].iloc[:, ::-1]), joint.blups[0].loc[markers.index[30:]], atol=1e-9)
    with pytest.raises(ValueError, match="training markers are missing.*'m7'"):
        found.score(markers[30:].drop(columns="m7"))


def test_a_scaled_and_blended_matrix_is_recognised_and_another_is_refused():
    markers, data = population()
    markers["flat"] = 2
    G = sp.A_mat(markers)
    fit = gblup(sp.covariance(3 * G.to_frame().iloc[::-1, ::-1] + 0.1 * np.eye(40)), data, covPar=[0.5, 0.8])
    same = sp.mmes("y ~ env", "~ vsm(ism(id), Gu=G) + id", data=data, covPar=[1.5, 0.05, 0.8])
    found = sp.marker_effects(fit, markers).effects
    assert_allclose(found, sp.marker_effects(same).effects, atol=1e-10)
    assert found.loc["flat"].isna().all()
    with pytest.raises(ValueError, match="markers="):
        sp.marker_effects(fit)
    with pytest.raises(ValueError, match="not the additive relationship"):
        sp.marker_effects(fit, markers.iloc[:, 1:])
    with pytest.raises(ValueError, match="not the additive relationship"):
        sp.marker_effects(same, markers, term="id")


def plink_file(markers, folder):
    bed_reader = pytest.importorskip("bed_reader")
    properties = {"iid": list(markers.index), "sid": list(markers.columns)}
    bed_reader.to_bed(folder / "calls.bed", markers.to_numpy(copy=True), properties=properties)
    return bed_reader.open_bed(folder / "calls.bed")


def dask_array(markers, _):
    return pytest.importorskip("dask.array").from_array(markers.to_numpy(), chunks=(15, 25))


@pytest.mark.parametrize("count", [20, 60])
@pytest.mark.parametrize("source", [lambda markers, _: markers, plink_file, dask_array], ids=["frame", "plink", "dask"])
def test_grm_matrix_serves_as_a_mat_does(source, count, tmp_path):
    markers, data = population(count=count)
    markers = markers.mask(np.random.default_rng(0).random(markers.shape) < 0.05).assign(m3=2.0, m5=np.nan)
    if source is dask_array:
        markers.columns = range(count)
    lazy = sp.grm_matrix(source(markers, tmp_path), labels=markers.index)
    expected = gblup(sp.A_mat(markers), data, covPar=[1.5, 0.8])
    found = gblup(lazy, data, covPar=[1.5, 0.8])

    def results(fit, *given):
        effects = sp.marker_effects(fit, *given)
        return effects.effects, effects.bse, effects.score(markers[:9]), sp.gwas(fit, *given, n_PC=1).table

    for tables in (results(found), results(expected, lazy)):
        for table, reference in zip(tables, results(expected), strict=True):
            pd.testing.assert_frame_equal(table, reference, atol=1e-9)


def test_with_given_frequencies_the_effects_reproduce_the_blups():
    markers, data = population()
    markers = markers.mask(np.random.default_rng(0).random(markers.shape) < 0.05).assign(m3=2.0, rare=[1] + [0] * 39)
    fit = gblup(sp.grm_matrix(markers, freq=np.full(61, 0.5)), data, "y ~ 0 + w", covPar=[1.5, 0.8])
    found = sp.marker_effects(fit)
    assert_allclose((markers.fillna(markers.mean()) - 1) @ found.effects, fit.blups[0], atol=1e-10)
    assert_allclose(found.score(markers), fit.blups[0], atol=1e-10)
    table = sp.gwas(fit).table
    assert_allclose(table["frequency"], markers.mean() / 2)
    assert table.loc[["m3", "rare"], "p"].isna().all()


def test_markers_that_share_a_name_each_keep_their_row():
    markers, data = population()
    expected = sp.gwas(gblup(sp.A_mat(markers), data, covPar=[1.5, 0.8])).table
    unnamed = sp.grm_matrix(markers.set_axis(["."] * 60, axis=1))
    assert_allclose(sp.gwas(gblup(unnamed, data, covPar=[1.5, 0.8])).table, expected, atol=1e-9)


def gls_test(y, X, V, x):
    root = np.linalg.cholesky(V)
    W, z = np.linalg.solve(root, np.column_stack([X, x])), np.linalg.solve(root, y)
    b, (squares,) = np.linalg.lstsq(W, z)[:2]
    df = len(y) - W.shape[1]
    se = np.sqrt(squares / df * np.linalg.inv(W.T @ W)[-1, -1])
    return b[-1], se, 2 * stats.t.sf(abs(b[-1] / se), df)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("components", [0, 2])
def test_gwas_is_generalised_least_squares(engine, components):
    markers, data = population()
    G = sp.A_mat(markers).to_frame()
    fit = gblup(sp.covariance(G), data, weights="w", covPar=[1.5, 0.8], control={"formulation": engine})
    Z = textbook.indicators(data["id"])
    X = np.column_stack([textbook.indicators(data["env"]), Z @ np.linalg.eigh(G)[1][:, 40 - components :]])
    V = 1.5 * Z @ G.to_numpy() @ Z.T + np.diag(0.8 / data["w"])
    table = sp.gwas(fit, markers[::-1], min_MAF=0, n_PC=components).table
    expected = [gls_test(data["y"], X, V, Z @ markers[name]) for name in markers]
    assert_allclose(table[["effect", "std_error", "p"]], expected, atol=1e-9)
    assert_allclose(table["score"], -np.log10(table["p"]))


def test_gwas_in_chosen_environments():
    fit = trials.model("vsm(usm(env), ism(id), Gu=G)").fit(covPar=[np.eye(5) + 0.5, 1.0])
    data, problem, G = trials.trial(), fit.estimate.problem, trials.context()["G"]
    x = pd.Series(G.genotypes.calls.read()[:, 0], G.labels)[data["id"]].to_numpy() * data["env"].isin(["b", "d"])
    V = textbook.marginal_covariance(problem, fit.estimate.theta)
    found = sp.gwas(fit, coordinate=["b", "d"]).table.iloc[0]
    assert_allclose(found[["effect", "std_error", "p"]], gls_test(data["y"], problem.X.toarray(), V, x), atol=1e-9)
    with pytest.raises(ValueError, match="5 coordinates"):
        sp.gwas(fit)


def test_without_p3d_each_marker_is_fitted():
    markers, data = population()
    G = sp.A_mat(markers)
    table = sp.gwas(gblup(G, data), markers.iloc[:, :3], P3D=False).table
    for name in table.index:
        refit = gblup(G, data.assign(x=markers.loc[data["id"], name].to_numpy()), "y ~ env + x")
        # Two runs of the optimizer, from different starts.
        assert_allclose(table.loc[name, ["effect", "std_error"]], [refit.params["x"], refit.bse["x"]], atol=1e-3)


def test_rare_and_confounded_markers_are_not_tested():
    markers, data = population()
    fit = gblup(sp.A_mat(markers), data)
    extra = markers.assign(rare=[1] * 4 + [0] * 36, flat=1, env=2 * (data["env"][:40] == "a").to_numpy())
    table = sp.gwas(fit, extra).table
    assert set(table.index[table["p"].isna()]) == {"rare", "flat", "env"}
    with pytest.raises(ValueError, match="not in the marker table.*'g000'"):
        sp.gwas(fit, markers[1:])


@pytest.mark.parametrize("source", [lambda markers, _: markers, plink_file, dask_array], ids=["frame", "plink", "dask"])
@pytest.mark.parametrize("P3D", [True, False])
def test_individuals_without_a_record_have_no_say(source, P3D, tmp_path):
    markers, data = population(count=6)
    markers = markers.mask(np.random.default_rng(0).random(markers.shape) < 0.1)
    markers["m0"] = [2] + [0] * 24 + [2] * 15  # rare among the recorded
    markers["m1"] = [1] * 3 + [0] * 37  # and rare only among all
    recorded = markers.index[:25]
    check = data[data["id"] == "g000"]
    lost = data["y"].where(data["id"].isin(recorded))
    fit = gblup(sp.A_mat(population()[0]), pd.concat([data.assign(y=lost)[::-1], *[check] * 5]))

    everyone = sp.grm_matrix(source(markers, tmp_path), labels=markers.index)
    table = sp.gwas(fit, everyone, P3D=P3D).table
    assert_allclose(table, sp.gwas(fit, markers.loc[recorded], P3D=P3D).table, atol=1e-7)
    assert_allclose(table["frequency"], markers.loc[recorded].mean() / 2)
    assert table["p"].isna().tolist()[:2] == [True, False]


def test_alleles_are_counted_in_the_coordinate_that_is_tested():
    markers, data = population()
    G = sp.A_mat(markers)
    fit = sp.mmes("y ~ env", "~ vsm(dsm(env), ism(id), Gu=G)", data=data, covPar=[np.eye(2), 1.0], context={"G": G})
    in_b = data.loc[data["env"] == "b", "id"].unique()
    assert_allclose(sp.gwas(fit, coordinate="b").table["frequency"], markers.loc[in_b].mean() / 2)


def test_an_overwhelming_marker_keeps_a_finite_score():
    markers, data = population(plots=10)
    data["y"] += 40 * markers.loc[data["id"], "m5"].to_numpy()
    found = sp.gwas(gblup(sp.A_mat(markers), data, covPar=[1e-6, 1.0]))
    F, df = found.table.loc["m5", "F"], found.df
    t = np.sqrt(F) * np.linspace(1, 1.1, 200_001)
    peak = stats.t.logpdf(t[0], df)
    log_p = peak + np.log(2 * np.trapezoid(np.exp(stats.t.logpdf(t, df) - peak), t))
    assert found.table.loc["m5", "p"] < 1e-300
    assert found.table.loc["m5", "score"] == pytest.approx(-log_p / np.log(10), abs=1e-3)


def test_null_p_values_are_uniform_in_a_structured_population():
    rng = np.random.default_rng(11)
    family, ids = np.arange(300) % 10, [f"g{i:03d}" for i in range(300)]
    markers = pd.DataFrame(rng.binomial(2, rng.beta(3, 3, (10, 3000))[family]), ids)
    background, null = markers.iloc[:, :1000], markers.iloc[:, 1000:]
    data = pd.DataFrame({"id": ids, "y": background.to_numpy() @ rng.normal(0, 0.06, 1000) + rng.normal(size=300)})
    found = sp.gwas(gblup(sp.A_mat(background), data, "y ~ 1"), null)
    assert stats.kstest(found.table["p"].dropna(), "uniform").pvalue > 0.05
    assert found.inflation == pytest.approx(1, abs=0.15)  # three standard errors of a median of 2,000
    assert sp.gwas(gblup(sp.A_mat(background), data, "y ~ 1", covPar=[1e-9, 1.0]), null).inflation > 1.5


def test_plots_show_every_tested_marker():
    markers, data = population()
    found = sp.gwas(gblup(sp.A_mat(markers), data))
    positions = pd.DataFrame({"chromosome": np.repeat(["c10", "c2", "c1"], 20), "position": range(60)}, markers.columns)
    (axes,) = found.manhattan(positions[::-1]).axes
    x, score = axes.collections[0].get_offsets().T
    assert [label.get_text() for label in axes.get_xticklabels()] == ["c1", "c2", "c10"]
    assert list(np.argsort(x)) == [*range(40, 60), *range(20, 40), *range(20)]
    assert_allclose(score, found.table["score"])
    assert_allclose(found.qq().axes[0].collections[1].get_offsets()[::-1, 1], found.table["score"].sort_values())
    assert len(found.manhattan().axes[0].collections[0].get_offsets()) == 60
    with pytest.raises(ValueError, match="'m0'"):
        found.manhattan(positions[1:])


@pytest.mark.parametrize("count", [15, 60])
@pytest.mark.parametrize(("given", "standardise"), [(True, False), (False, True), (True, True)])
def test_given_frequencies_and_standardised_markers_keep_effects_per_allele(given, standardise, count, tmp_path):
    markers, data = population(lines=46, count=count)
    training, data = markers[:40], data[data["id"].isin(markers.index[:40])]
    p = markers.mean() / 2.2 if given else training.mean() / 2
    G = sp.A_mat(training, frequencies=p if given else None, standardise=standardise)
    gblup(G, data, covPar=[1.5, 0.8]).save(tmp_path / "fit")
    fit = sp.load(tmp_path / "fit")

    h = (2 * p * (1 - p)).to_numpy()
    prior = 1.5 / (count * h if standardise else h.sum())
    M, y = (markers - 2 * p).loc[data["id"]].to_numpy(), data["y"].to_numpy()
    P = textbook.projection(prior * M @ M.T + 0.8 * np.eye(len(y)), textbook.indicators(data["env"]))
    effects, xPx = prior * (M.T @ P @ y), np.diag(M.T @ P @ M)
    halved = gblup(sp.covariance(G.to_frame() / 2), data, covPar=[3.0, 0.8])
    for found in (sp.marker_effects(fit), sp.marker_effects(halved, G)):
        assert_allclose(found.effects["effect"], effects, atol=1e-9)
        assert_allclose(found.bse["effect"], prior * np.sqrt(xPx), atol=1e-9)
        assert_allclose(found.score(markers[40:])["effect"], (markers[40:] - 2 * p) @ effects, atol=1e-9)
    assert_allclose(sp.gwas(fit, min_MAF=0).table["effect"], M.T @ P @ y / xPx, atol=1e-9)
    with pytest.raises(ValueError, match="frequencies and standardise"):
        sp.marker_effects(fit, training)
