"""Designs against ones built by hand from the frame."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, special

import sommerpy as sp
from sommerpy.base.messages import ModelWarning
from sommerpy.design.build import build_design
from sommerpy.relationship.base import Independent


@pytest.fixture
def data():
    rng = np.random.default_rng(1)
    frame = pd.MultiIndex.from_product([["e2", "e1", "e3"], list("dcba"), [1, 2]], names=["env", "id", "rep"])
    frame = frame.to_frame(index=False).assign(y=rng.normal(size=24), x=rng.uniform(size=24), z=rng.uniform(size=24))
    return frame.assign(dam=rng.choice(list("abef"), 24), row=np.tile([1, 2, 5], 8)).set_axis(rng.permutation(24) + 100)


def design(data, random, fixed="y ~ 1", context=None, **options):
    return build_design(fixed, data, random=random, context=context or {}, **options)


def dummies(values, levels=None):
    levels = sorted(set(values)) if levels is None else levels
    return np.array([[value == level for level in levels] for value in values], dtype=float)


def by_rows(A, B):
    return np.array([np.kron(a, b) for a, b in zip(A, B)])


def line(data):
    return np.c_[np.ones(len(data)), data.x]


@pytest.mark.parametrize(
    "random, expected",
    [
        ("id", lambda d: dummies(d.id)),
        ("rep", lambda d: dummies(d.rep)),
        ("env:id", lambda d: dummies(list(zip(d.env, d.id)))),
        ("units", lambda d: np.eye(24)),
        ("cbind(x)", lambda d: d[["x"]]),
        ("cbind(x):id", lambda d: d[["x"]].to_numpy() * dummies(d.id)),
        ("vsm(usm(env), dsm(rep), ism(id))", lambda d: by_rows(by_rows(dummies(d.env), dummies(d.rep)), dummies(d.id))),
        ("vsm(ism(C(rep)), ism(id))", lambda d: by_rows(dummies(d.rep), dummies(d.id))),
        ("vsm(usm(cbind(1, rep)), ism(id))", lambda d: by_rows(np.c_[np.ones(24), d.rep], dummies(d.id))),
        ("vsm(atm(env, c('e3', 'e1')), ism(id))", lambda d: by_rows(dummies(d.env, ["e3", "e1"]), dummies(d.id))),
        ("vsm(ar1m(row))", lambda d: dummies(d.row, range(1, 6))),
        ("vsm(maternm(row, rep))", lambda d: dummies(list(zip(d.row, d.rep)), dict.fromkeys(zip(d.row, d.rep)))),
        ("overlay(id, dam, rlist=c(1, 0.5))", lambda d: dummies(d.id, "abcdef") + dummies(d.dam, "abcdef") / 2),
        ("vsm(usm(cbind(1, x):env), ism(id))", lambda d: by_rows(by_rows(dummies(d.env), line(d)), dummies(d.id))),
        ("id:cbind(1, x)", lambda d: by_rows(line(d), dummies(d.id))),
        (
            "vsm(atm(env:cbind(1, x), c('e3:x', 'e1:1')), ism(id))",
            lambda d: by_rows(np.c_[(d.env == "e3") * d.x, d.env == "e1"], dummies(d.id)),
        ),
        (
            "strm(vsm(dsm(rep), usm(env), ism(id)), vsm(atm(env, 'e2'), dsm(rep), ism(id)))",
            lambda d: by_rows(by_rows(dummies(d.env, ["e1", "e2", "e3", "e2"]), dummies(d.rep)), dummies(d.id)),
        ),
        ("strm(id, vsm(ism(dam)))", lambda d: np.c_[dummies(d.id, "abcdef"), dummies(d.dam, "abcdef")]),
        ("strm(id, vsm(ism(x), ism(id)))", lambda d: by_rows(np.c_[np.ones(24), d.x], dummies(d.id))),
        ("covm(id, dam)", lambda d: np.c_[dummies(d.id, "abcdef"), dummies(d.dam, "abcdef")]),
    ],
)
def test_the_design_matches_one_built_by_hand(data, random, expected):
    before = data.copy()
    built = pickle.loads(pickle.dumps(design(data, random)))
    (term,), (encoder,) = built.random, built.encoders
    np.testing.assert_allclose(term.Z.toarray(), expected(data))
    assert term.label == random and term.Z.shape[1] == np.prod(term.shape)
    pd.testing.assert_frame_equal(data, before)
    if random != "units":
        again = encoder.rows(data.iloc[:4:-1])
        np.testing.assert_allclose(again.Z.toarray(), np.asarray(expected(data))[:4:-1])
        assert again.unseen.weights.nnz == 0 and pd.isna(again.missing).all()
        assert encoder.rows(data.iloc[:0]).Z.shape == (0, term.Z.shape[1])


@pytest.mark.parametrize("dtype", [int, float, str, "Int64", "Float64", "category", "string", object, "mixed"])
def test_ids_are_matched_by_value(data, dtype):
    ids = np.tile([7, 30, 100], 8)
    column = (
        pd.Series([[i, float(i), str(i)][k // 8] for k, i in enumerate(ids.tolist())])
        if dtype == "mixed"
        else pd.Series(ids).astype(dtype)
    )
    Gu = Independent(pd.Index(["100", "5", "7", "30"]))
    built = design(
        data.assign(id=column.set_axis(data.index)), "vsm(ism(id), Gu=K) + id", context={"K": Gu, "other": 1}
    )
    np.testing.assert_array_equal(built.random[0].Z.toarray(), dummies(ids, [100, 5, 7, 30]))
    assert built.random[1].shape == (1, 3) and set(built.context) == {"K"}


def test_cells_whose_labels_hold_colons_never_merge(data):
    data = data.assign(a=["p:q", "p", "r:s"] * 8, b=["r", "q:r", "t"] * 8)
    built = design(data, "a:b")
    (term,) = built.random
    assert term.relationship.labels.is_unique and "r:s:t" in term.relationship.labels and term.shape == (1, 3)
    for i in range(3):
        np.testing.assert_array_equal(built.encoders[0].rows(data.iloc[[i]]).Z.toarray(), term.Z[[i]].toarray())
    stranger = built.encoders[0].rows(pd.DataFrame({"a": ["r"], "b": ["s:t"]}))
    assert stranger.Z.nnz == 0 and stranger.unseen.weights.nnz == 1


def test_awkward_names_and_columns_before_variables(data):
    data = data.rename(columns={"id": "yield", "env": "plant.height", "rep": "C", "dam": "my dam"}).assign(units="kg")
    built = design(data, "yield + plant.height + C(C) + `my dam`", context={"yield": np.arange(24)})
    assert [term.shape[1] for term in built.random] == [4, 3, 2, 4] and built.residual[0].shape == (1, 24)


def test_a_missing_response_keeps_main_levels_but_no_shaping_level(data):
    data.loc[(data.id == "a") | (data.env == "e3"), "y"] = np.nan
    with warnings.catch_warnings(action="error"):
        built = design(data, "vsm(dsm(env), ism(id))")
    assert list(built.random[0].relationship.labels) == list("abcd")
    assert list(built.random[0].structure.coordinates()) == ["e1", "e2"]
    assert built.index.equals(data.dropna().index) and (built.obsInfo.reason == "y is missing").sum() == 12


def test_a_serial_edge_without_responses_is_predicted_if_it_costs_no_parameter(data):
    data.loc[data.row == 5, "y"] = np.nan
    assert design(data, "vsm(ar1m(row))").random[0].shape == (5, 1)
    assert design(data, "vsm(ar1m(row, variance='heterogeneous'))").random[0].shape == (2, 1)


def test_an_area_without_records_still_links_its_neighbours(data):
    W = pd.DataFrame(np.eye(5, k=1) + np.eye(5, k=-1), list("abxcd"), list("abxcd"))
    assert sorted(design(data, "vsm(car(id, W))", context={"W": W}).random[0].structure.coordinates()) == list("abcdx")


def test_missing_groups(data):
    data.loc[data.index[:3], "id"] = None
    with pytest.warns(ModelWarning, match="3 of the 24 rows .* id is missing in 3"):
        assert design(data, "id").used.sum() == 21
    assert design(data, "id", naMethodRandom="include").random[0].Z.sum(axis=1).tolist() == [0] * 3 + [1] * 21
    with pytest.raises(ValueError, match="'id' is missing in 3 rows"):
        design(data, "id", naMethodRandom="fail")
    with pytest.raises(ValueError, match="only for a missing random factor"):
        design(data.assign(x=data.x.where(data.rep == 1)), "cbind(x):env", naMethodRandom="include")
    with pytest.raises(ValueError, match="No record is left"):
        design(data.assign(y=np.nan), "id")


def test_new_data_with_unseen_and_missing_values(data):
    built = design(data, "vsm(dsm(env), ism(id))")
    encoder = built.encoders[0]
    new = encoder.rows(pd.DataFrame({"env": ["e2", "e2", "e3", "e9", None], "id": ["b", "n", "n", "a", "a"]}))
    assert new.Z.toarray()[0, 5] == 1 and new.Z.nnz == 1
    on_new_id = new.unseen.weights.toarray().reshape(5, *new.unseen.sizes)[:, :, -1]
    np.testing.assert_array_equal(on_new_id, [[0, 0, 0], [0, 1, 0], [0, 0, 1], [0, 0, 0], [0, 0, 0]])
    assert list(new.missing[:3]) == [None] * 3 and "e9" in new.missing[3] and new.missing[4] == "env is missing"
    assert (encoder.main_variables, built.random[0].origin.shaping) == (("id",), (("env",),))
    with pytest.raises(ValueError, match="no column 'id'"):
        encoder.rows(data[["env"]])


def test_legendre_keeps_its_range(data):
    built = design(data, "vsm(usm(leg(x, 2)), ism(id))")
    new = data.assign(x=data.x / 2)
    t = 2 * (new.x.to_numpy() - data.x.min()) / np.ptp(data.x) - 1
    basis = np.column_stack([np.sqrt((2 * j + 1) / 2) * special.eval_legendre(j, t) for j in range(3)])
    np.testing.assert_allclose(built.encoders[0].rows(new).Z.toarray(), by_rows(basis, dummies(data.id)))


@pytest.mark.parametrize("form", ["array", "sparse", "frame"])
def test_a_matrix_and_a_vector_follow_their_rows(data, form):
    M, group = np.random.default_rng(0).normal(size=(24, 3)), list("uvw") * 8
    given = {"array": M.copy(), "sparse": sparse.csc_array(M), "frame": pd.DataFrame(M, data.index).sort_index()}[form]
    data.loc[data.index[0], "y"] = np.nan
    built = design(data, "vsm(ism(M)) + g", context={"M": given, "g": group})
    given *= 0
    np.testing.assert_allclose(built.random[0].Z.toarray(), M[1:])
    part = built.rebuild(built.data.iloc[:9:-1].reset_index(drop=True))
    np.testing.assert_allclose(part.random[0].Z.toarray(), M[:9:-1])
    np.testing.assert_allclose(part.random[1].Z.toarray(), dummies(group)[:9:-1])
    new = pd.DataFrame(M[:2], columns=built.random[0].relationship.labels)
    np.testing.assert_allclose(built.encoders[0].rows(new).Z.toarray(), M[:2])


def test_spline_blocks_are_the_penalised_regression():
    from scipy.interpolate import BSpline

    rng = np.random.default_rng(3)
    data = pd.DataFrame(rng.uniform(size=(60, 3)), columns=["y", "u", "v"])
    built = design(data, "spl2Dc(u, v)", fixed="y ~ u")
    assert [term.shape[1] for term in built.random] == [11, 11, 11, 11, 121]
    assert built.random[0].label == "spl2Dc(u, v)[f(u)]"
    assert list(built.fixed.names[2:]) == ["spl2Dc(u, v)[v]", "spl2Dc(u, v)[u:v]"]
    polynomials = np.c_[np.ones(60), data.u, data.v, data.u * data.v]
    assert np.linalg.matrix_rank(np.c_[built.fixed.X.toarray(), polynomials]) == 4
    np.testing.assert_allclose(built.fixed.rows(data[:5])[0].toarray(), built.fixed.X[:5].toarray())

    B1, B2 = (
        BSpline.design_matrix((x - x.min()) / np.ptp(x), np.arange(-3, 14) / 10, 3).toarray() for x in (data.u, data.v)
    )
    D = np.diff(np.eye(13), 2, axis=0)
    P, smooth = D.T @ D, np.linalg.pinv(D) @ D
    G = [(term.Z @ term.Z.T).toarray() for term in built.random]
    np.testing.assert_allclose(G[0], B1 @ np.linalg.pinv(P, 1e-10) @ B1.T, atol=1e-9)
    np.testing.assert_allclose(G[1], B2 @ np.linalg.pinv(P, 1e-10) @ B2.T, atol=1e-9)
    v = (data.v - (data.v.min() + data.v.max()) / 2).to_numpy()
    np.testing.assert_allclose(G[2] / G[2][0, 0], G[0] * np.outer(v, v) / (G[0][0, 0] * v[0] ** 2), atol=1e-7)
    B = by_rows(B2, B1)
    np.testing.assert_allclose(
        G[4], B @ np.linalg.pinv(np.kron(smooth, P) + np.kron(P, smooth), 1e-10) @ B.T, atol=1e-9
    )


def test_a_surface_for_each_level(data):
    built = design(data, "spl2Dc(x, z, at.var=env, at.levels='e1', nsegments=c(4, 2), nestorder=c(2, 1))")
    alone = design(data[data.env == "e1"], "spl2Dc(x, z, nsegments=c(4, 2), nestorder=c(2, 1))")
    assert [term.shape[1] for term in built.random] == [5, 3, 5, 3, 9]
    for term, other in zip(built.random, alone.random, strict=True):
        np.testing.assert_allclose(term.Z.toarray()[data.env == "e1"], other.Z.toarray())
        assert term.Z.nnz == other.Z.nnz


def test_unknown_parent_groups_become_fixed_covariates(data):
    parents = pd.DataFrame({"id": list("abcd"), "sire": ["g1", "g2", "g1", "c"], "dam": ["g1", "g2", "g2", "b"]})
    fractions = pd.DataFrame({"g1": [1, 0, 0.5, 0.25], "g2": [0, 1, 0.5, 0.75]}, list("abcd"))

    built = design(data, "vsm(ism(id), Gu=K)", context={"K": sp.pedigree(parents, ["g1", "g2"])})
    np.testing.assert_allclose(built.fixed.X.toarray()[:, 1:], dummies(data.id) @ fractions[["g1"]])
    effects = built.groups[0]
    np.testing.assert_allclose(effects.fractions @ (effects.from_beta @ [10.0, 2.0]), [2, 0, 1, 0.5])


def test_joint_terms_take_labels_and_starts(data):
    (term,) = design(data, "covm(id, dam, theta=[[4, 1], [1, 2]], labels=c('own', 'dam'))").random
    np.testing.assert_allclose(term.structure.at(term.structure.start).matrix(), [[4, 1], [1, 2]])
    with pytest.warns(ModelWarning, match="sigma2 is ignored"):
        (term,) = design(data, "strm(a=vsm(dsm(rep), ism(id), sigma2=2), m=vsm(dsm(rep), ism(dam)), cov=csm)").random
    assert list(term.structure.coordinates()) == ["a:1", "a:2", "m:1", "m:2"]


@pytest.mark.parametrize(
    "random, message",
    [
        ("evn", "Did you mean 'env'"),
        ("vsm(id)", "ism(id)"),
        ("vsr(id)", "Write vsm(ism(id)"),
        ("vms(ism(id))", "Did you mean"),
        ("usm(env)", "vsm(usm(env))"),
        ("vsm(usm(poly(x, 2)), ism(id))", "poly works only in the fixed formula"),
        ("np.log(x):id", "np.log works only in the fixed formula"),
        ("vsm(cs(env), ism(id))", "Write csm(x)"),
        ("vsm(corhm(env), ism(id))", 'variance="heterogeneous"'),
        ("vsm(ism(id), gu=K)", "Did you mean 'Gu'"),
        ("vsm(dsm(env, value=1), ism(id))", "Did you mean 'values'"),
        ("vsm(ism(rep), ism(id))", "ism(C(rep)) for a factor, or ism(cbind(rep))"),
        ("vsm(ism(id), Gu=K)", "'d'"),
        ("vsm(ism(id), Gu=L)", "no variable 'L'"),
        ("vsm(dsm(id), Gu=K)", "must be ism"),
        ("vsm(ism(id), fixedSigma2=TRUE)", "Give sigma2"),
        ("vsm(ism(id), sigma2=0)", "positive"),
        ("vsm(atm(env, 'e7'), ism(id))", "'e7'"),
        ("vsm(ar1m(env), ism(id))", "ordered categorical"),
        ("vsm(ar1m(far), ism(id))", "positions without a record"),
        ("vsm(ism(cbind(env)), ism(id))", "must hold numbers"),
        ("vsm(ism(M))", "has 3 rows"),
        ("vsm(ism(named))", "neither the index"),
        ("one", "single level"),
        ("long", "Read the column as text"),
        ("dsumm(units, env)", "whole term of rcov"),
        ("strm(id)", "two or more"),
        ("strm(vsm(dsm(env), ism(id)), dam)", "same shaping factors"),
        ("strm(vsm(usm(env), ism(id)), dam, product=TRUE)", "Drop product"),
        ("strm(vsm(usm(env, zero=c('e1', 'e2')), ism(id)), dam)", "Give zero to strm"),
        ("strm(id, dam, cov=dsm, zero=c('t1', 't2'))", "cov is dsm"),
        ("vsm(usm(env, zero=[('e1', 'e9')]), ism(id))", "The levels are 'e1'"),
        ("vsm(usm(env, zero=c('e1', 'e2', 'e3')), ism(id))", "pairs of different levels"),
        ("vsm(usm(env, zero=[('e1', 'e2'), 'e3']), ism(id))", "pairs of different levels"),
        ("vsm(usm(env, zero=c('e1', 'e2'), fixed=TRUE), ism(id))", "nothing else can be fixed"),
        ("vsm(usm(env:leg(x):leg(z)), ism(id))", "cannot be part of this interaction"),
        ("strm(vsm(ism(id), Gu=K), dam)", "share one Gu"),
        ("spl2Dc(x, z, nestorder=3)", "must divide"),
    ],
)
def test_errors_name_the_term_and_the_fix(data, random, message):
    data = data.assign(one="a", far=data.row * 10**9, long=data.row * 1e17)
    named = pd.DataFrame(np.ones((24, 2)), [f"g{i}" for i in range(24)])
    with pytest.raises(ValueError) as error:
        design(data, random, context={"K": Independent(pd.Index(list("abc"))), "M": np.ones((3, 2)), "named": named})
    assert str(error.value).startswith(random) and message in str(error.value)


@pytest.mark.parametrize("random", ["vsm(usm(a), ism(b))", "vsm(ism(C(a)), ism(C(b)), ism(c))"])
def test_absurd_sizes_are_refused(random):
    data = pd.DataFrame({name: np.arange(20_000) for name in "yabc"})
    with pytest.raises(ValueError, match="of memory"):
        design(data, random)


def test_a_matrix_labelled_by_a_column_is_not_matched_to_the_index(data):
    data = data.assign(line=np.arange(100, 124))
    M = pd.DataFrame(np.random.default_rng(0).normal(size=(24, 2)), data.line)
    np.testing.assert_allclose(design(data, "vsm(ism(M))", context={"M": M}).random[0].Z.toarray(), M)


@pytest.mark.parametrize("index", [[0] * 24, pd.MultiIndex.from_product([range(4), range(6)])])
def test_any_index_is_kept(data, index):
    data = data.assign(y=data.y.where(data.y > data.y.min())).set_axis(index)
    built = design(data, "id + units", weights=data.x)
    assert built.index.equals(data.dropna().index) and built.obsInfo.index.equals(data.index)
    np.testing.assert_array_equal(built.random[1].Z.toarray(), np.eye(23))
    np.testing.assert_array_equal(built.weights, data.dropna().x)
