"""Residual variances that are held for some traits, and matrices of which any entries are held.

The witness is the dense likelihood, in coordinates of its own, under a general optimiser.
"""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
import textbook
from scipy.optimize import minimize

import sommerpy as sp
from sommerpy.covariance.structure import Structure
from sommerpy.design.build import build_design
from sommerpy.inference.information import observed_root

TRAITS = list("abc")
R = np.array([[1.0, 0.5, -0.3], [0.5, 1.3, 0.2], [-0.3, 0.2, 0.8]])
USM = "vsm(usm(trait), ism(record))"
FIELD = "vsm(ar1m(row), usm(trait), ar1m(col))"


@cache
def records(seed=0):
    """Three traits on a grid of 36 plots, with a few gaps."""
    rng = np.random.default_rng(seed)
    plots = pd.DataFrame({"record": range(36), "row": np.arange(36) // 6, "col": np.arange(36) % 6})
    plots["line"] = rng.permutation(36) % 12
    plots["env"] = np.where(plots["row"] < 3, "north", "south")
    data = plots.merge(pd.DataFrame({"trait": TRAITS}), how="cross")
    lines = rng.normal(size=(12, 3)) @ np.array([[1.0, 0.6, 0.6], [0, 0.8, 0.3], [0, 0, 0.8]])
    data["y"] = (lines[plots["line"]] + rng.normal(size=(36, 3)) @ np.linalg.cholesky(R).T).ravel()
    return data.drop([4, 17, 60, 61])


def model(rcov, held, data=None, random="vsm(dsm(trait), ism(line))", **options):
    data = records() if data is None else data
    held = held if isinstance(held, dict) else dict.fromkeys(held, 1.0)
    dispersion = {"by": "trait", "held": held}
    return sp.MixedModel(
        build_design("y ~ trait", data, random=random, rcov=rcov, dispersion=dispersion, context={}, **options)
    )


def same(data, name):
    return np.equal.outer(data[name].to_numpy(), data[name].to_numpy())


def by_trait(data, K):
    codes = pd.Index(TRAITS).get_indexer(data["trait"])
    return K[np.ix_(codes, codes)]


def lagged(data, name, x):
    return np.tanh(x) ** np.abs(np.subtract.outer(data[name].to_numpy(), data[name].to_numpy()))


def correlation(angles):
    """Any 3 × 3 correlation matrix, singular ones too."""
    (s, t, u), (c, d, e) = np.cos(angles), np.sin(angles)
    L = np.array([[1, 0, 0], [c, s, 0], [d, t * e, t * u]])
    return L @ L.T


def maximum(data, V, start):
    X = textbook.indicators(data["trait"])
    y = data["y"].to_numpy()
    found = minimize(lambda x: -textbook.log_likelihood(y, X, V(x)), start, method="BFGS", options={"gtol": 1e-5})
    return -found.fun, found.x


def southern(data, x):
    deviations = np.where(data["env"] == "south", np.exp(x), 1.0)
    return np.outer(deviations, deviations)


def compound(x):
    return np.eye(3) + np.tanh(x) * (1 - np.eye(3))


# For each residual: the number of parameters beside its variances, and the matrix that these multiply.
SHAPES = {
    None: (0, lambda d, x: np.eye(len(d))),
    "dsumm(units, by=trait)": (0, lambda d, x: np.eye(len(d))),
    USM: (3, lambda d, x: by_trait(d, correlation(x)) * same(d, "record")),
    "vsm(corgm(trait, variance='heterogeneous'), ism(record))": (
        3,
        lambda d, x: by_trait(d, correlation(x)) * same(d, "record"),
    ),
    "vsm(csm(trait, variance='heterogeneous'), ism(record))": (
        1,
        lambda d, x: by_trait(d, compound(x)) * same(d, "record"),
    ),
    FIELD: (5, lambda d, x: by_trait(d, correlation(x[:3])) * lagged(d, "row", x[3]) * lagged(d, "col", x[4])),
    "vsm(dsm(env), usm(trait), ism(record))": (
        4,
        lambda d, x: by_trait(d, correlation(x[:3])) * same(d, "record") * southern(d, x[3]),
    ),
    "dsumm(vsm(ar1m(row), ism(col)), by=trait)": (
        3,
        lambda d, x: (
            sum(by_trait(d, np.diag(np.eye(3)[i])) * lagged(d, "row", x[i]) for i in range(3)) * same(d, "col")
        ),
    ),
}


def oracle(rcov, held, data):
    count, shape = SHAPES[rcov]
    is_free = ~np.isin(TRAITS, list(held))

    def V(x):
        deviations = np.ones(3)
        deviations[is_free] = x[3 + count :]
        residual = by_trait(data, np.outer(deviations, deviations)) * shape(data, x[3 : 3 + count])
        return by_trait(data, np.diag(x[:3] ** 2)) * same(data, "line") + residual

    return maximum(data, V, np.r_[np.ones(3), np.full(count, 0.1), np.ones(is_free.sum())])[0]


def fixed_rows(fit):
    table = fit.varcomp
    return table[(table["status"] == "fixed") & ~table["parameter"].str.startswith("relative")]


@pytest.mark.parametrize("held", ["b", "ac", "abc"])
@pytest.mark.parametrize("rcov", SHAPES)
def test_the_maximum_is_that_of_the_dense_likelihood(rcov, held):
    fit = model(rcov, held).fit()
    assert fit.converged
    assert fit.llf == pytest.approx(oracle(rcov, held, records()), abs=1e-5)
    assert fixed_rows(fit)["estimate"].tolist() == [1.0] * len(held)
    assert (~fit.model.vcParams["free"]).sum() == len(held)


def test_with_none_held_the_traits_have_their_own_variances():
    plain = sp.mmes("y ~ trait", "vsm(dsm(trait), ism(line))", "vsm(dsm(trait), ism(units))", records())
    pd.testing.assert_frame_equal(model(None, "").fit().varcomp, plain.varcomp)


@pytest.mark.parametrize("rcov, like", [("vsm(corgm(trait), ism(record))", USM), ("units", None)])
def test_one_variance_serves_if_all_are_held(rcov, like):
    fit = model(rcov, "abc").fit()
    assert fit.llf == pytest.approx(model(like, "abc").fit().llf, abs=1e-6)
    assert fixed_rows(fit)["estimate"].tolist() == [1.0]


def test_each_trait_is_held_in_the_first_section_that_has_it():
    data = records().query("trait != 'c' or env == 'south'")
    rows = fixed_rows(model(f"dsumm({USM}, by=env)", {"b": 1.0, "c": 0.7}, data).fit())
    assert rows[["section", "parameter", "estimate"]].values.tolist() == [
        ["north", "variance[b]", 1.0],
        ["south", "variance[c]", 0.7],
    ]


@pytest.mark.parametrize("units", [(1e-6, 1, 1e6), (1e6, 1, 1e6), (1e-6, 1, 1e-6)])
@pytest.mark.parametrize("rcov", SHAPES)
def test_the_free_traits_may_have_any_units(rcov, units, tmp_path):
    data = records()
    scales = data["trait"].map(dict(zip(TRAITS, units)))
    plain = model(rcov, "b").fit()
    fit = model(rcov, "b", data.assign(y=data["y"] * scales)).fit()
    assert fit.converged
    assert fit.llf + np.log(scales).sum() - np.log(units).sum() == pytest.approx(plain.llf, abs=1e-5)
    ratios = [each.varcomp.eval("estimate / std_error") for each in (fit, plain)]
    np.testing.assert_allclose(*ratios, rtol=1e-2, atol=1e-2)

    fit.save(tmp_path / "fit")
    loaded = sp.load(tmp_path / "fit")
    assert loaded.varcomp.equals(fit.varcomp)
    np.testing.assert_allclose(loaded.estimate.theta, fit.estimate.theta, rtol=1e-9)
    errors = [each.estimate.uncertainty.covariance.diagonal() for each in (loaded, fit)]
    np.testing.assert_allclose(*errors, rtol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"control": {"formulation": "direct"}},
        {"control": {"formulation": "henderson"}},
        {"control": {"update": {"blendWeight": 1}, "convergence": {"maxIters": 500}}},
        {"starts": 4},
    ],
)
def test_every_way_up_keeps_the_held_variances(options):
    fit = model(USM, "bc").fit(**options)
    assert fit.llf == pytest.approx(model(USM, "bc").fit().llf, abs=1e-4)
    assert (fit.history[[f"{USM}:variance[b]", f"{USM}:variance[c]"]] == 1).all(axis=None)


@pytest.mark.parametrize("held", ["a", "b", "ab", "abc"])
def test_a_maximum_at_a_singular_residual(held):
    # Traits a and b share one error, and their other parts are smoother than A itself implies.
    rng = np.random.default_rng(3)
    root = rng.normal(size=(25, 50))
    A = root @ root.T / 50
    common = rng.normal(size=25)
    Y = np.column_stack([common + A @ rng.normal(size=25), common + A @ rng.normal(size=25), rng.normal(size=25)])
    data = pd.DataFrame({"y": Y.ravel(), "trait": TRAITS * 25, "record": np.repeat(range(25), 3)})
    design = build_design(
        "y ~ trait",
        data,
        random="vsm(dsm(trait), ism(record), Gu=A)",
        rcov=USM,
        dispersion={"by": "trait", "held": dict.fromkeys(held, 1.0)},
        context={"A": sp.covariance(A, labels=range(25))},
    )
    fit = sp.MixedModel(design).fit()
    is_free = ~np.isin(TRAITS, list(held))

    def V(x):
        deviations = np.ones(3)
        deviations[is_free] = x[6:]
        residual = correlation(x[3:6]) * np.outer(deviations, deviations)
        return np.kron(A, np.diag(x[:3] ** 2)) + np.kron(np.eye(25), residual)

    llf, _ = maximum(data, V, np.r_[1, 1, 0.5, 0.5, 0.1, 0.1, np.ones(is_free.sum())])
    assert fit.converged
    assert fit.llf == pytest.approx(llf, abs=1e-4)
    assert np.linalg.eigvalsh(fit.covariance(1))[0] < 1e-5
    assert fit.varcomp.set_index("parameter").loc["covariance[b,a]", "status"] == "boundary"
    assert len(fixed_rows(fit)) == len(held)


def holding(entries, data):
    """A model whose random usm holds these entries."""
    design = model(None, "", data, random="vsm(usm(trait), ism(line))").design
    (term,) = design.random
    scale, factor = term.structure.factors
    parameters = [replace(p, start=entries[p.name], fixed=True) if p.name in entries else p for p in factor.parameters]
    factor = replace(factor, parameters=tuple(parameters), is_absolute=any(entries.values()))
    return sp.MixedModel(replace(design, random=(replace(term, structure=Structure((scale, factor))),)))


def zero_root(x):
    return np.array([[x[0], 0, 0], [0, x[1], 0], x[2:5]])


def held_root(x):
    return np.array([[1, 0, 0], [0.6, x[0], 0], x[1:4]])


@pytest.mark.parametrize("is_singular", [False, True])
@pytest.mark.parametrize(
    "entries, root",
    [({"covariance[b,a]": 0.0}, zero_root), ({"variance[a]": 1.0, "covariance[b,a]": 0.6}, held_root)],
)
def test_any_entries_of_a_random_matrix_may_be_held(entries, root, is_singular):
    data = records().copy()
    means = data.groupby(["line", "trait"])["y"].mean().unstack()
    # The lines' means are made uncorrelated, or else those of c the sum of the others.
    wanted = 5 * np.linalg.qr(means - means.mean()).Q
    if is_singular:
        wanted[:, 2] = wanted[:, 0] + wanted[:, 1]
    data["y"] += (wanted - means).to_numpy()[data["line"], pd.Index(TRAITS).get_indexer(data["trait"])]

    def V(x):
        G = root(x[3:]) @ root(x[3:]).T
        return by_trait(data, G) * same(data, "line") + by_trait(data, np.diag(x[:3] ** 2)) * np.eye(len(data))

    llf, x = maximum(data, V, np.full(9 - len(entries), 0.8))
    fit = holding(entries, data).fit(starts=3)
    assert fit.converged
    assert fit.llf == pytest.approx(llf, abs=1e-5)
    assert len(fit.estimate.ascent.maxima) == 1
    np.testing.assert_allclose(fit.covariance(0), root(x[3:]) @ root(x[3:]).T, atol=2e-3)
    assert dict(fixed_rows(fit)[["parameter", "estimate"]].values) == entries
    assert ("boundary" in fit.varcomp["status"].values) == is_singular

    # The observed information, along the face if there is one, gives the residual variances the same errors.
    X = textbook.indicators(data["trait"])
    steps = 1e-3 * np.eye(len(x))

    def height(x):
        return textbook.log_likelihood(data["y"].to_numpy(), X, V(x))

    H = [[height(x + h + k) - height(x + h - k) - height(x - h + k) + height(x - h - k) for h in steps] for k in steps]
    variances = np.linalg.inv(np.array(H) / -4e-6).diagonal()[:3] * (2 * x[:3]) ** 2
    found = observed_root(fit.estimate)
    assert found.information == "observed"
    np.testing.assert_allclose(np.square(found.directions[-3:]).sum(axis=1), variances, rtol=2e-3)


@pytest.mark.parametrize("rcov", SHAPES)
def test_an_earlier_fit_gives_known_covariances_and_starts(rcov):
    held = model(rcov, "b")
    fit = held.fit()
    assert held.fit(covPar=fit).llf == pytest.approx(fit.llf, abs=1e-9)
    assert held.fit(start=fit).estimate.ascent.iterations <= 1
    free = model(rcov, "").fit()
    assert held.fit(start=free).llf == pytest.approx(fit.llf, abs=1e-5)
    assert free.model.fit(start=fit).llf == pytest.approx(free.llf, abs=1e-5)
    assert held.fit(start=model("vsm(dsm(trait), ism(units))", "c").fit()).llf == pytest.approx(fit.llf, abs=1e-5)
    variances = np.diag(held.fit(covPar=free).covariance(1))
    assert np.isclose(variances, 1.0).any()


def test_a_fit_of_more_traits_gives_its_block():
    fit = model(USM, "b").fit()
    fewer = model(USM, "b", records().query("trait != 'a'")).fit(covPar=fit)
    np.testing.assert_allclose(fewer.covariance(1), fit.covariance(1).iloc[1:, 1:], rtol=1e-12)


def test_known_covariances_as_a_matrix_or_a_table():
    data = records()
    held = model(USM, {"b": 1.3})
    V = 0.5 * same(data, "line") * same(data, "trait") + by_trait(data, R) * same(data, "record")
    llf = textbook.log_likelihood(data["y"].to_numpy(), textbook.indicators(data["trait"]), V)
    assert held.fit(covPar=[0.5 * np.eye(3), R]).llf == pytest.approx(llf, abs=1e-9)
    table = held.vcParams.assign(value=[0.5, 1, 1, *R[np.triu_indices(3)]])
    assert table["parameter"].tolist()[3:7] == ["variance[a]", "covariance[b,a]", "covariance[c,a]", "variance[b]"]
    assert held.fit(covPar=table).llf == pytest.approx(llf, abs=1e-9)
    with pytest.raises(ValueError, match=r"variance\[b\] as 2.6, but the model holds it at 1.3"):
        held.fit(covPar=[np.eye(3), 2 * R])
    with pytest.raises(ValueError, match="not a valid covariance"):
        held.fit(covPar=table.assign(value=[1, 1, 1, 1e16, 0, 0, 1.3, 2.0, 1]))


def test_sections_state_their_own_variances():
    held = model("dsumm(units, by=trait)", "b", random=None)
    assert held.vcParams["parameter"].tolist() == ["sigma2[a]", "sigma2[b]", "sigma2[c]"]
    assert held.fit(covPar=[[2, 1, 3]]).varcomp["estimate"].tolist() == [2, 1, 3]


def test_a_start_in_the_formula_is_kept():
    dispersion = {"by": "trait", "held": {"b": 1.3}}
    rcov = "vsm(usm(trait, theta=R), ism(record))"
    design = build_design("y ~ trait", records(), rcov=rcov, dispersion=dispersion, context={"R": R})
    np.testing.assert_allclose(sp.MixedModel(design).fit().estimate.history[0]["theta"][1:], R[np.triu_indices(3)])


@pytest.mark.parametrize(
    "rcov, variances",
    [
        ("vsm(dsm(trait, values=c(4, 2, 6), fixed=TRUE), ism(units))", [2, 1, 3]),
        ("vsm(usm(trait), ism(record), sigma2=3, fixedSigma2=TRUE)", [3, 1]),
    ],
)
def test_the_formula_may_fix_more_variances(rcov, variances):
    assert fixed_rows(model(rcov, "b").fit())["estimate"].tolist() == pytest.approx(variances)


def test_free_variances_may_be_tied():
    vcc = pd.DataFrame({"parameter": ["variance[a]", "variance[c]"], "group": 1})
    variances = np.diag(model(None, "b", random=None, vcc=vcc).fit().covariance(0))
    others = records().query("trait != 'b'")
    pooled = (others["y"] - others.groupby("trait")["y"].transform("mean")).pow(2).sum() / (len(others) - 2)
    np.testing.assert_allclose(variances, [pooled, 1, pooled], rtol=1e-5)
    with pytest.raises(ValueError, match="cannot be tied"):
        model(USM, "b", random=None, vcc=vcc)


@pytest.mark.parametrize(
    "rcov, held",
    [
        ("units", "b"),
        ("units", ""),
        ("units", {"a": 1.0, "b": 1.0, "c": 2.0}),
        ("vsm(corgm(trait), ism(record))", "a"),
        ("vsm(fam(trait), ism(record))", "a"),
        ("vsm(dsm(env), ism(units))", "a"),
        ("dsumm(units, by=env)", "a"),
        ("vsm(dsm(trait:env), ism(units))", "abc"),
        ("vsm(dsm(kind), ism(units))", "abc"),
        ("vsm(dsm(kind), dsm(trait), ism(units))", "c"),
    ],
)
def test_a_residual_that_cannot_hold_them_is_refused(rcov, held):
    with pytest.raises(ValueError, match=r"vsm\(usm\(trait\), ism\(record\)\)"):
        model(rcov, held, records().assign(kind=records()["trait"] == "c"))


@pytest.mark.parametrize(
    "rcov, held, message",
    [
        ("vsm(usm(trait, fixed=TRUE), ism(record))", "b", "Drop fixed"),
        ("vsm(dsm(trait, fixed=c(FALSE, TRUE)), ism(units))", "b", "which is free"),
        ("vsm(dsm(trait), ism(units), sigma2=2, fixedSigma2=TRUE)", "a", "fixes other variances"),
        ("vsm(ism(units), sigma2=2, fixedSigma2=TRUE)", "abc", "Drop fixedSigma2"),
    ],
)
def test_fixed_values_that_conflict_are_refused(rcov, held, message):
    with pytest.raises(ValueError, match=message):
        model(rcov, held)


def test_traits_may_be_numbers_under_any_name_and_some_may_have_no_record():
    data = records().assign(**{"the trait": records()["trait"].map({"a": 1.0, "b": 2.0, "c": 3.0})})
    dispersion = {"by": "the trait", "held": {2: 1.0, 9: 1.0}}
    design = build_design("y ~ trait", data, dispersion=dispersion, context={})
    assert design.rebuild(design.data).vcParams["free"].tolist() == [True, False, True]


def test_zero_is_a_likely_code_only_in_a_trait_that_is_free():
    data = records().assign(y=records()["y"] + 50)
    data.loc[0, "y"] = 0
    assert not model(None, "a", data).design.notes
    with pytest.warns(sp.ModelWarning, match="is 0 in 1 record"):
        model(None, "b", data)
