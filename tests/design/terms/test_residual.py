"""The residual covariance, weights and ties, against dense formulas."""

import numpy as np
import pandas as pd
import pytest
from scipy import linalg, sparse

from sommerpy.base.messages import ModelWarning
from sommerpy.design.build import build_design

SECTIONS = "dsumm(vsm(ar1m(row), ar1m(col)), by=site, levels=c('A', 'B'))"


@pytest.fixture
def data():
    rng = np.random.default_rng(2)
    frame = pd.MultiIndex.from_product([list("ABC"), [1, 2, 4], [1, 2, 3]], names=["site", "row", "col"])
    frame = frame.to_frame(index=False).query("not (site == 'B' and row == 4)").sample(22, random_state=1)
    return frame.assign(y=rng.normal(size=22), w=rng.uniform(1, 3, 22), gen=rng.choice(list("pqrs"), 22))


def design(data, rcov=None, **options):
    return build_design("y ~ 1", data, rcov=rcov, context={}, **options)


def residual_covariance(built, values):
    problem = built.problem()
    assert (sum(term.Z.sum(axis=1) for term in problem.residual) == 1).all()
    assert all(term.Z.sum(axis=0).max() == 1 for term in problem.residual)
    pairs = zip(problem.residual, problem.covariances(built.theta_from(values)))
    return sum(term.Z @ np.kron(sigma.matrix(), np.eye(term.shape[1])) @ term.Z.T for term, sigma in pairs)


def lags(column):
    return np.abs(np.subtract.outer(column.to_numpy(), column.to_numpy()))


def same(column):
    return np.equal.outer(column.to_numpy(dtype=object), column.to_numpy(dtype=object))


def test_independent_records_fill_a_small_grid(data):
    built = design(data, "vsm(dsm(site), ism(units))")
    assert built.residual[0].shape == (3, data.site.value_counts().max())
    np.testing.assert_allclose(residual_covariance(built, [2, 3, 4]), np.diag(data.site.map({"A": 2, "B": 6, "C": 8})))


@pytest.mark.parametrize("ordered", [False, True])
def test_a_field_keeps_its_gaps(data, ordered):
    rows = (
        pd.Categorical("R" + data.row.astype(str), [f"R{i}" for i in range(6)], ordered=True) if ordered else data.row
    )
    built = design(data.assign(row=rows), "vsm(dsm(site), ar1m(row), ar1m(col), ism(units))")
    variance = data.site.map({"A": 2, "B": 6, "C": 8}).to_numpy()
    expected = variance * same(data.site) * 0.5 ** lags(data.row) * (-0.2) ** lags(data.col)
    np.testing.assert_allclose(residual_covariance(built, [2, 3, 4, 0.5, -0.2]), expected)
    assert built.residual[0].shape == (36, 1) and built.residual[0].origin.shaping == (("site",), ("row",), ("col",))
    assert built.residual[0].origin.axes == ("row", "col")


def test_a_key_pairs_incomplete_blocks(data):
    built = design(data, "vsm(usm(site), ism(row:col))")
    L, site = np.array([[1, 0, 0], [0.5, 2, 0], [-1, 0.3, 1.5]]), data.site.map("ABC".index).to_numpy()
    expected = 2 * (L @ L.T)[np.ix_(site, site)] * same(data.row) * same(data.col)
    np.testing.assert_allclose(residual_covariance(built, [2, 0.5, 2, -1, 0.3, 1.5]), expected)


def test_sections_have_their_own_parameters_and_range(data):
    built = design(data, SECTIONS)
    assert [(term.section, term.shape[0]) for term in built.residual] == [("A", 12), ("B", 6), ("C", 1)]
    names = ["sigma2", "section_ratio[B]", "section_ratio[C]"]
    names += [f"rho[ar1m({axis})][{site}]" for axis in ("row", "col") for site in "AB"]
    assert built.vcParams.parameter.tolist() == names and built.vcParams["index"].tolist() == list(range(1, 8))
    s2, r, c = np.array([{"A": (2, 0.1, 0.3), "B": (6, 0.2, 0.4), "C": (8, 0, 0)}[site] for site in data.site]).T
    expected = s2 * same(data.site) * r ** lags(data.row) * c ** lags(data.col)
    np.testing.assert_allclose(residual_covariance(built, [2, 3, 4, 0.1, 0.2, 0.3, 0.4]), expected)


@pytest.mark.parametrize(
    "rcov, message",
    [
        ("vsm(usm(site), ism(units))", "ism(record)"),
        ("vsm(ar1m(row), ar1m(col))", "nugget"),
        ("vsm(dsm(site), ism(gen))", "repeat the site:gen"),
        ("units + site", "one term"),
        ("vsm(atm(site, 'A'), ism(units))", "no residual variance"),
        ("vsm(rrm(site), ism(row:col))", "singular"),
        ("vsm(dsm(w), ism(units))", "different value in every record"),
        ("vsm(dsm(cbind(w)), ism(units))", "design of values"),
        ("dsumm(dsumm(units, site), row)", "whole term"),
        ("dsumm(units, site, 'D')", "'D'"),
        ("dsumm(vsm(ar1m(row)), site)", "in section 'A'"),
    ],
)
def test_residual_errors(data, rcov, message):
    with pytest.raises(ValueError) as error:
        design(data, rcov)
    assert message in str(error.value)


@pytest.mark.parametrize("form", ["name", "array", "series"])
def test_weights_and_offsets_follow_their_rows(data, form):
    data.loc[data.index[0], "y"], data.loc[data.index[1], "w"], data.loc[data.index[2], "w"] = np.nan, 0.0, np.nan
    w = {"name": "w", "array": data.w.to_numpy(), "series": data.w.sort_index()}[form]
    with pytest.warns(ModelWarning, match="2 of the 22 rows"):
        built = design(data, random="gen", weights=w, offset=data.col.tolist())
    kept, problem = data.iloc[3:], built.problem()
    root = np.sqrt(kept.w.to_numpy())
    np.testing.assert_allclose(problem.y, root * (kept.y - kept.col))
    np.testing.assert_allclose(
        np.c_[problem.X.toarray(), problem.random[0].Z.sum(axis=1), problem.row_scale].T, [root] * 3
    )
    assert problem.log_det_weights == pytest.approx(np.log(kept.w).sum())
    np.testing.assert_allclose(built.problem(np.ones(19), np.full(19, 4.0)).y, 2.0)
    np.testing.assert_allclose(built.rebuild(built.data.iloc[10:]).weights, data.w.iloc[10:])


@pytest.fixture
def W(data):
    A = np.random.default_rng(0).normal(size=(22, 30))
    return (A @ A.T) * same(data.site)


@pytest.mark.parametrize("form", [np.array, sparse.csr_array, pd.DataFrame])
def test_dropping_records_subsets_the_inverse_of_w(data, W, form):
    data = data.reset_index(drop=True)
    data.loc[[3, 10], "y"] = np.nan
    built = design(data, W=form(W))
    expected = np.linalg.inv(np.linalg.inv(W)[np.ix_(built.used, built.used)])
    np.testing.assert_allclose(built.weight_root.toarray(), linalg.cholesky(expected), atol=1e-10)
    np.testing.assert_allclose(design(data, W=expected).weight_root.toarray(), linalg.cholesky(expected), atol=1e-10)
    assert built.problem().log_det_weights == pytest.approx(np.linalg.slogdet(expected)[1])
    assert built.weights is None and built.problem().row_scale is None
    U = built.rebuild(built.data.iloc[11:]).weight_root.toarray()
    np.testing.assert_allclose(np.linalg.inv(U.T @ U), np.linalg.inv(W)[11:, 11:], atol=1e-12)


def test_a_labelled_w_survives_a_shuffle(data, W):
    W, order = pd.DataFrame(W, data.index, data.index), np.random.default_rng(1).permutation(22)
    U, shuffled = (design(rows, W=W).weight_root.toarray() for rows in (data, data.iloc[order]))
    np.testing.assert_allclose(shuffled, U[np.ix_(order, order)])
    np.testing.assert_allclose(design(data, W=W.iloc[:, ::-1]).weight_root.toarray(), U)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"weights": -np.ones(22)}, "22 are negative"),
        ({"weights": np.ones(5)}, "has 5 rows"),
        ({"weights": "gen"}, "must hold numbers"),
        ({"weights": "w", "W": np.eye(22)}, "Keep one"),
        ({"W": np.eye(5)}, "has the shape"),
        ({"W": np.ones((22, 22))}, "positive definite"),
        ({"W": np.tri(22)}, "symmetric"),
        ({"naMethodY": "exlude"}, "Did you mean 'exclude'"),
    ],
)
def test_weight_errors(data, options, message):
    with pytest.raises(ValueError, match=message):
        design(data, **options)


def test_ties_land_on_the_working_parameters(data):
    vcc = {"parameter": [2, "variance_ratio[C]", "rho[ar1m(row)][A]", f"{SECTIONS}:rho[ar1m(col)][B]", 5, 6]}
    vcc |= {"group": list("aabbcc"), "scale": [1, 2, 1, 1, 2, 1]}
    built = design(data, SECTIONS, random="vsm(dsm(site), ism(gen))", vcc=vcc)
    assert built.vcParams.start[[1, 2, 4, 5]].tolist() == [1, 2, 1, 0.5]
    theta = built.theta_from([3, 5, 10, 2, 8, 4, 0.1, 0.2, 0.3, 0.1])
    np.testing.assert_allclose(
        [[theta[i] / scale for i, scale in tie] for tie in built.problem().ties], [[5, 5], [0.1, 0.1], [8, 8]]
    )


def test_one_fixed_member_fixes_its_group(data):
    vcc = pd.DataFrame({"parameter": ["gen:sigma2", 2], "group": 1, "scale": [3, 1]})
    built = design(data, "vsm(ism(units), sigma2=2, fixedSigma2=TRUE)", random="gen", vcc=vcc)
    assert [(p.start, p.fixed) for p in built.problem().parameters] == [(6, True), (2, True)]


@pytest.mark.parametrize(
    "parameters, scale, message",
    [
        ([1], 1, "two or more"),
        ([1, 2], 1, "one kind"),
        ([1, 1], 1, "more than once"),
        ([1, 4], [1, -1], "nor negative"),
        ([2, 5], 1, "only to each other"),
        ([7, 8], [1, 2], "equal scales"),
        ([0, 1], 1, "runs from 1 to 10"),
        (["sigma2", 1], 1, "could be any of"),
        (["variance_ratio[D]", 1], 1, "Did you mean"),
    ],
)
def test_tie_errors(data, parameters, scale, message):
    with pytest.raises(ValueError, match=message):
        design(
            data, SECTIONS, random="vsm(dsm(site), ism(gen))", vcc={"parameter": parameters, "group": 1, "scale": scale}
        )
