"""Messy input, from the data frame to the fit: the clean input's result, a warning, or an error that says why."""

import pickle

import numpy as np
import pandas as pd
import pytest
import textbook
import trials
from numpy.testing import assert_allclose
from scipy import sparse

import sommerpy as sp

DATA, LINES = trials.trial(), trials.LINES
FIELD = "vsm(dsm(env), ar1m(col), ar1m(row))"
ANIMAL = "vsm(ism(id), Gu=Gu)"
A = trials.context()["ped"].to_frame().loc[LINES, LINES]
MARKERS = pd.DataFrame(np.random.default_rng(2).integers(0, 3, (14, 40)), LINES).add_prefix("m")
G = sp.A_mat(MARKERS).to_frame()
PARENTS = pd.DataFrame(
    [(line, None, None) for line in LINES[:4]] + [(LINES[i], LINES[i - 4], LINES[i // 2]) for i in range(4, 14)],
    columns=["id", "sire", "dam"],
)
engines = pytest.mark.parametrize("engine", ["henderson", "direct"])


def fit(random="id", rcov=None, data=DATA, fixed="y ~ env + x", engine="auto", Gu=None, **options):
    context = trials.context() | {"Gu": Gu}
    return sp.mmes(fixed, random, rcov, data, context=context, control={"formulation": engine}, **options)


def edited(name, value, rows=3):
    return DATA.assign(**{name: DATA[name].astype(object).where(np.arange(len(DATA)) >= rows, value).infer_objects()})


def inverse(M):
    return pd.DataFrame(np.linalg.inv(M), M.index, M.columns)


def assert_same(first, second):
    assert first.llf == pytest.approx(second.llf, abs=1e-6)
    assert_allclose(first.varcomp["estimate"], second.varcomp["estimate"], rtol=1e-3, atol=1e-5)


# The data frame


@pytest.mark.parametrize("dtype", [float, str, "category", "Int64", "string"])
def test_ids_match_by_value_across_data_and_relationship(dtype):
    data = DATA.assign(id=DATA["id"].str[1:].astype(int).astype(dtype))
    numbered = A.set_axis(range(14)).set_axis(list(map(str, range(14))), axis=1)
    assert_same(fit(ANIMAL, data=data, Gu=sp.covariance(numbered)), fit(ANIMAL, Gu=sp.covariance(A)))


def test_a_near_miss_is_shown_in_the_fit_and_in_prediction():
    shouted = DATA.assign(id=DATA["id"].str.upper())
    with pytest.raises(ValueError, match="'G00' and 'g00'"):
        fit(ANIMAL, data=shouted, Gu=sp.covariance(A))
    with pytest.warns(sp.ModelWarning, match="predicted as zero.*'G03' and 'g03'"):
        fit().predict(shouted)


def test_a_missing_response_is_a_dropped_row_whose_level_is_predicted():
    lost = DATA["id"] == "g01"
    blank = fit(data=DATA.assign(y=DATA["y"].mask(lost)))
    assert_same(blank, fit(data=DATA[~lost]))
    assert (~blank.obsInfo["used"]).sum() == lost.sum()
    assert blank.pev[0].loc["g01"].item() == pytest.approx(blank.covariance(0).iloc[0, 0])


@pytest.mark.parametrize("name", ["x", "env", "id", "w"])
def test_other_missing_values_drop_their_rows_with_a_warning(name):
    with pytest.warns(sp.ModelWarning, match=f"{name} is missing in 3"):
        gappy = fit(data=edited(name, np.nan), weights="w")
    assert_same(gappy, fit(data=DATA.iloc[3:], weights="w"))


def test_an_unused_category_gets_no_parameter():
    declared = DATA.astype({"env": pd.CategoricalDtype(list("zabcde"))})
    assert_same(*(fit("vsm(dsm(env), ism(id))", data=data) for data in (declared, DATA)))


@pytest.mark.parametrize(
    ("data", "random", "doubt"),
    [
        (edited("id", "nan"), "id", r"look like missing values \('nan'\)"),
        (edited("env", "."), "id", r"look like missing values \('.'\)"),
        (edited("env", "a "), "id", "differ only by case, spaces"),
        (DATA.assign(x=DATA["east"].astype(str).str.replace(".", ",")), "id", "holds numbers as text"),
        (DATA.assign(row=10 * DATA["row"]), "vsm(ar1m(row), ism(id))", "steps of 10"),
        (DATA.assign(x=DATA["col"]), "x:id", r"slope on 'x'.*C\(x\)"),
    ],
)
def test_likely_slips_are_fitted_as_given_with_a_warning(data, random, doubt):
    with pytest.warns(sp.ModelWarning, match=doubt) as caught:
        result = fit(random, data=data)
    assert result.warnings == (str(caught[0].message),)


def test_a_categorical_is_taken_at_its_word():
    assert fit(data=edited("env", "NA").astype({"env": "category"})).warnings == ()


@engines
@pytest.mark.parametrize(("scale", "shift"), [(1e-6, 0), (1e6, 0), (1, 1e6)])
def test_the_units_of_the_response_and_of_a_covariate(engine, scale, shift):
    data = DATA.assign(y=DATA["y"] * scale + shift, x=DATA["x"] / scale + shift)
    plain, scaled = fit(), fit(data=data, engine=engine)
    assert_allclose(scaled.varcomp["estimate"], scale**2 * plain.varcomp["estimate"], rtol=1e-4)
    assert scaled.tvalues["x"] == pytest.approx(plain.tvalues["x"], rel=1e-4)


@engines
@pytest.mark.parametrize("rcov", ["vsm(dsm(env), ism(units))", "dsumm(units, by=env)"])
@pytest.mark.parametrize("first", [1e6, 1e-6])
def test_traits_in_unlike_units_under_an_intercept(engine, rcov, first):
    data = DATA[DATA["env"] < "c"]
    units = np.where(data["env"] == "a", first, 1 / first)
    plain, scaled = (
        fit("vsm(usm(env), ism(id), Gu=ped)", rcov, frame, "y ~ env", engine)
        for frame in (data, data.assign(y=data["y"] * units))
    )
    assert scaled.converged
    assert scaled.llf + np.log(units).sum() == pytest.approx(plain.llf, abs=1e-5)
    assert_allclose(scaled.resid / units, plain.resid, atol=2e-3)


@engines
def test_an_absent_field_row_keeps_its_gap(engine):
    kept, known = DATA["row"] != 3, [0.5, [1, 1, 2, 1, 2, 0.4, 0.6]]
    data = DATA[kept]
    env, col, row = (np.abs(np.subtract.outer(*[x.to_numpy()] * 2)) for x in (data["env"].map(ord), data.col, data.row))
    R = (env == 0) * data["env"].isin(["c", "e"]).add(1).to_numpy() * 0.4**col * 0.6**row
    X, Z = textbook.indicators(data["env"]), textbook.indicators(data["id"])
    expected = textbook.log_likelihood(data["y"].to_numpy(), X, 0.5 * Z @ Z.T + R)
    for frame in (data, DATA.assign(y=DATA["y"].where(kept))):
        assert fit("id", FIELD, frame, "y ~ env", engine, covPar=known).llf == pytest.approx(expected, rel=1e-10)


@engines
@pytest.mark.parametrize("reml", [True, False])
def test_a_weight_matrix_follows_its_rows_under_a_fixed_scale(engine, reml):
    E, data = textbook.indicators(DATA["env"]), edited("y", np.nan)
    root = np.random.default_rng(0).normal(size=(len(DATA),) * 2) * (E @ E.T)
    S, Z = root @ root.T / 20 + np.eye(len(DATA)), textbook.indicators(DATA["id"])
    rcov = "vsm(ism(units), sigma2=1, fixedSigma2=TRUE)"
    result = fit("id", rcov, data, "y ~ env", engine, W=np.linalg.inv(S), reml=reml)
    V = result.covariance(0).iloc[0, 0] * Z @ Z.T + S
    assert result.llf == pytest.approx(textbook.log_likelihood(DATA["y"].to_numpy()[3:], E[3:], V[3:, 3:], reml))


@pytest.mark.parametrize("lost", [DATA.index[:2], DATA.index[DATA["row"] == 3]], ids=["first rows", "a location"])
def test_given_distances_keep_their_order_when_rows_are_dropped(lost):
    north, data = DATA["north"].unique(), DATA.assign(y=DATA["y"].drop(lost))
    context, known = {"D": np.abs(north[:, None] - north)}, [[2.0, 3.0], 1.0]
    given, computed = (
        sp.mmes("y ~ env", f"vsm(metricm(north{extra}), ism(id))", data=data, context=context, covPar=known)
        for extra in (", distance=D", "")
    )
    assert given.llf == pytest.approx(computed.llf, rel=1e-10)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"data": edited("y", "n/a")}, "must hold numbers.*'n/a'"),
        ({"data": edited("y", np.inf)}, "infinite or undefined for 3"),
        ({"data": DATA.assign(y=3.0)}, "no variance"),
        ({"data": DATA.assign(y=np.nan)}, "No record is left"),
        ({"data": DATA.assign(id=1e17 + 100 * DATA["row"])}, "Read the column as text"),
        ({"data": DATA.assign(id=[[line] for line in DATA["id"]])}, "label in 'id' must be a single value"),
        ({"data": DATA.assign(y=[[value] for value in DATA["y"]])}, "must hold numbers"),
        ({"random": "vsm(atm(env, levs=[['a', 'b']]), ism(id))"}, "must be a single value"),
        ({"vcc": {"parameter": [1, 2], "group": [[1], [1]]}}, "one parameter and one group"),
        ({"rcov": FIELD, "data": DATA.assign(row="R" + DATA["row"].astype(str))}, "Give integers"),
        ({"rcov": "vsm(ar1m(col), ar1m(row))"}, r"dsm\(trial\).*nugget"),
        ({"random": "vsm(ar1m(C(north)), ism(id))", "data": DATA[DATA["row"] != 3]}, "uneven"),
        ({"rcov": "vsm(usm(env), ism(units))"}, "pairing is ambiguous"),
        ({"weights": -DATA["w"]}, "negative"),
        ({"weights": np.ones(5)}, "5 rows"),
        ({"random": "Id"}, "Did you mean 'id'"),
        ({"random": "vsm(ism(id), gu=ped)"}, "Did you mean 'Gu'"),
        ({"random": "vsr(id)"}, r"Write vsm\(ism"),
        ({"random": "vsm(id)"}, r"ism\(id\)"),
        ({"fixed": "y ~ env + (1|id)"}, "random='~ id'"),
        ({"random": "vsm(ism(col), ism(id))"}, r"C\(col\).*cbind\(col\)"),
        ({"random": "vsm(ar1m(row), ism(id:row))"}, "say nothing about 'rho'"),
        ({"random": "vsm(dsm(rep), ism(id))", "covPar": [pd.Series([3, 2], ["1", "0"]), 1]}, "matched by label"),
        ({"covPar": [{"a": None}, 1]}, "covPar for id"),
        ({"covPar": ["high", 1]}, "must hold numbers"),
        ({"covPar": {1, 2}}, "covPar must list"),
        ({"reml": "ML"}, "reml must be True or False"),
    ],
)
def test_faulty_data_and_formulas_are_refused(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        fit(**options)


# Formulas


def test_awkward_column_names():
    data = DATA.rename(columns={"y": "yield", "env": "C", "x": "plant.height", "id": "line id"})
    awkward = fit("`line id` + vsm(dsm(C), ism(C(col)))", data=data, fixed="yield ~ C + plant.height")
    assert_same(awkward, fit("id + vsm(dsm(env), ism(col))"))


def test_the_order_of_terms_and_of_factors_with_colons_in_labels():
    data = DATA.assign(p=np.where(DATA["rep"], "a", "a:b"), q=np.where(DATA["col"] > 2, "b:c", "c") + DATA["env"])
    first, second = fit("id + p:q", data=data), fit("q:p + id", data=data, fixed="y ~ x + env")
    assert len(first.blups[1]) == len(second.blups[0]) == 20
    assert second.llf == pytest.approx(first.llf, abs=1e-7)
    assert_allclose(second.predict(data), first.predict(data), atol=1e-4)


def test_the_pieces_of_a_spline_rebuild_its_fit():
    pieces = sp.spl2Dmats("col", "row", DATA, nsegments=(2, 3))
    X = np.column_stack([np.ones(len(DATA)), *(pieces.pop(name) for name in ("col", "row", "col:row"))])
    V = np.eye(len(DATA)) + sum(k * Z.to_numpy() @ Z.to_numpy().T for k, Z in enumerate(pieces.values(), 1))
    surface = fit("spl2Dc(col, row, nsegments=c(2, 3))", fixed="y ~ 1", covPar=[1, 2, 3, 4, 5, 1])
    assert surface.llf == pytest.approx(textbook.log_likelihood(DATA["y"].to_numpy(), X, V))
    with pytest.raises(ValueError, match="both coordinates"):
        sp.spl2Dmats("col", "row", edited("row", np.nan))


# Relationships


@engines
@pytest.mark.parametrize(
    "Gu",
    [
        lambda: inverse(A).round(12),
        lambda: sp.covariance(A.iloc[::-1]),
        lambda: sp.covariance(A.astype("float32")),
        lambda: sp.covariance(A.iloc[:12, :12]),
        lambda: sp.precision(sparse.csr_array(inverse(A)), labels=LINES),
    ],
    ids=["bare", "reordered", "single", "cut down", "sparse"],
)
def test_every_form_of_one_relationship(engine, Gu):
    assert_same(fit(ANIMAL, Gu=Gu(), engine=engine), fit("vsm(ism(id), Gu=ped)"))


@engines
def test_a_singular_covariance_gets_no_ridge(engine):
    thin = sp.A_mat(MARKERS.iloc[:, :5]).to_frame()
    result = fit(ANIMAL, fixed="y ~ env", Gu=sp.covariance(thin), engine=engine, covPar=[2.0, 1.0])
    V = 2 * thin.loc[DATA["id"], DATA["id"]].to_numpy() + np.eye(len(DATA))
    expected = textbook.log_likelihood(DATA["y"].to_numpy(), textbook.indicators(DATA["env"]), V)
    assert result.llf == pytest.approx(expected, rel=1e-11)


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda p: p.iloc[::-1],
        lambda p: pd.concat([p.iloc[4:], p.iloc[-2:]]),
        lambda p: p.fillna("0"),
        lambda p: p.fillna("").set_axis(["animal", "father", "mother"], axis=1).assign(year=2020),
        lambda p: p.reset_index(),
    ],
)
def test_every_form_of_one_pedigree(rewrite):
    assert_same(*(fit(ANIMAL, Gu=sp.pedigree(parents)) for parents in (rewrite(PARENTS), PARENTS)))


def test_a_selfed_line_has_its_inbred_prior():
    result = fit(
        ANIMAL, Gu=sp.pedigree(pd.concat([PARENTS, pd.DataFrame([["s", "g00", "g00"]], columns=PARENTS.columns)]))
    )
    prior = result.pev[0] / (1 - result.reliability[0])
    assert prior.loc["s"].item() == pytest.approx(1.5 * prior.loc["g00"].item())


def test_the_order_of_genotyped_animals_in_a_single_step():
    first, second = (sp.H_mat(sp.pedigree(PARENTS), sp.A_mat(M)) for M in (MARKERS.iloc[6:], MARKERS.iloc[:5:-1]))
    assert_same(fit(ANIMAL, Gu=first), fit(ANIMAL, Gu=second))


@pytest.mark.parametrize("markers", [(MARKERS - 1).astype("int8"), MARKERS.assign(m0=2 - MARKERS["m0"], a=0, b=np.nan)])
def test_every_coding_of_one_marker_table(markers):
    assert_same(fit(ANIMAL, Gu=sp.A_mat(markers)), fit(ANIMAL, Gu=sp.covariance(G)))


@pytest.mark.parametrize(
    ("Gu", "complaint"),
    [
        (lambda: A, r"covariance\(M\).*precision\(M\)"),
        (lambda: inverse(G + 0.01 * np.eye(14)), r"covariance\(M\).*precision\(M\)"),
        (A.to_numpy, "labels"),
        (lambda: sp.covariance(A.iloc[:8, :8]), "4 levels are not in Gu"),
        (lambda: sp.covariance(A * np.tri(14)), "triangle|symmetric"),
        (lambda: sp.pedigree(PARENTS.fillna("g13")), "own ancestors"),
        (lambda: sp.pedigree(PARENTS.rename(columns={"id": "animal"}).reset_index()), "unclear which"),
        (lambda: sp.pedigree(PARENTS.iloc[:-1].set_axis(PARENTS.iloc[-1], axis=1)), "header=None"),
        (lambda: sp.H_mat(sp.pedigree(PARENTS.iloc[:-1]), sp.A_mat(MARKERS)), "'g13'"),
        (lambda: sp.A_mat(MARKERS.assign(m0=-9)), "-9"),
        (lambda: sp.A_mat(MARKERS.T), "transposed"),
    ],
)
def test_faulty_relationships_are_refused(Gu, complaint):
    with pytest.raises(ValueError, match=complaint):
        fit(ANIMAL, Gu=Gu())


# Identifiability and size


def test_an_aliased_column_is_left_out_of_the_same_fit():
    twinned = fit(data=DATA.assign(twin=2 * DATA["x"]), fixed="y ~ env + x + twin")
    assert_same(twinned, fit())
    assert "twin" not in twinned.params


def test_a_first_loading_of_zero_is_flagged_alone():
    first = DATA["env"] == "a"
    flat = DATA["y"] - DATA.groupby(["env", "id"])["y"].transform("mean")
    data = DATA.assign(id=DATA["id"].mask(first, "x" + DATA["id"]), y=DATA["y"].mask(first, flat))
    result = fit("vsm(rrm(env), ism(id))", data=data, fixed="y ~ env")
    assert result.varcomp["status"].tolist() == ["boundary", *["free"] * 5]


def test_an_unlinked_environment_keeps_its_loading_from_one_start(monkeypatch):
    data = DATA.assign(id=DATA["id"].mask(DATA["env"] == "a", "x" + DATA["id"]))
    best = fit("vsm(rrm(env), ism(id))", data=data, starts=4)
    monkeypatch.setattr("sommerpy.optimize.search.SPARE", 0)
    assert fit("vsm(rrm(env), ism(id))", data=data).llf == pytest.approx(best.llf, abs=1e-5)


def test_a_vanished_ratio_is_flagged_beside_fixed_ones():
    shape = "csm(env, 0.5, c(TRUE, FALSE, TRUE), 'heterogeneous', c(1, 2, 3))"
    result = fit(f"vsm({shape}, ism(id))", data=DATA[DATA["env"] < "d"])
    assert result.varcomp["status"].tolist() == ["fixed", "free", "boundary", "free", "free"]


def test_a_large_pedigree_and_many_herds_stay_sparse():
    rng, n = np.random.default_rng(0), 10_000
    ids = np.arange(1, n + 1)
    parents = pd.DataFrame({"id": ids, "sire": ids // 50, "dam": ids // 2})
    data = pd.DataFrame({"id": ids, "herd": ids // 10, "y": rng.normal(size=n)})
    # One dense matrix over the animals would be 800 MB.
    control, context = {"execution": {"denseMemoryMB": 100}}, {"Gu": sp.pedigree(parents)}
    result = sp.mmes("y ~ C(herd)", ANIMAL, data=data, context=context, control=control, covPar=[1, 2])
    assert np.isfinite(result.bse).sum() == 1001
    assert result.reliability[0].shape == (n, 1)


def test_a_fit_changes_no_input_and_leaves_no_state():
    data, Gu = DATA.copy(), inverse(A).round(12)
    before = Gu.copy()
    first, _, second = fit(ANIMAL, data=data, Gu=Gu), fit(), fit(ANIMAL, data=data, Gu=Gu)
    assert first.llf == second.llf
    assert data.equals(DATA)
    assert Gu.equals(before)


@pytest.mark.parametrize("call", [{}, {"fixed": "y ~ id", "random": None}, {"random": "vsm(dsm(id), ism(env))"}])
def test_a_factor_in_the_index_is_named(call):
    indexed = DATA.set_index(["id", "rep"])
    with pytest.raises(ValueError, match=r"'id'.* in the index.*reset_index\(\)"):
        fit(data=indexed, **call)
    result = fit(data=indexed.reset_index(), **call)
    with pytest.raises(ValueError, match=r"'id'.* in the index"):
        result.predict(indexed)


def test_the_ids_of_a_pedigree_in_the_index_are_named():
    with pytest.raises(ValueError, match="'id' is the index"):
        sp.pedigree(PARENTS.assign(weight=range(14)).set_index("id"))


@pytest.mark.parametrize("name", ["blups", "pev", "reliability", "VarU"])
def test_the_tables_of_terms_pickle(name):
    tables = getattr(fit(), name)
    assert pickle.loads(pickle.dumps(tables))["id"].equals(tables[0])
