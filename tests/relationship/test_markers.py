"""The additive, dominance and epistatic matrices of a table of markers."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from marker_tables import M, several_slabs, with_call  # noqa: F401
from numpy.testing import assert_allclose

import sommerpy as sp
from sommerpy.relationship.markers import A_mat, D_mat, E_mat

X = pd.DataFrame([[-1, 0, 1, 1], [0, 0, -1, 1], [1, -1, 0, 0]], index=list("abc"))


def test_worked_values():
    assert_allclose(A_mat(X).to_frame().loc["a"], [1.290323, -0.451613, -0.838710], atol=1e-6)
    assert_allclose(D_mat(X).to_frame().loc["a"], [0.573705, 0.143426, -0.717131], atol=1e-6)
    assert_allclose(D_mat(X, nishio=False).to_frame().loc["a"], [0.934853, 0.407166, -0.472313], atol=1e-6)


@pytest.mark.parametrize("kind", ["A#A", "A#D", "D#D"])
def test_epistasis_is_an_elementwise_product(kind):
    parts = {"A": A_mat(M, min_MAF=0.02).to_frame(), "D": D_mat(M, min_MAF=0.02).to_frame()}
    assert_allclose(E_mat(M, type=kind).to_frame(), parts[kind[0]] * parts[kind[2]], atol=1e-12)


@pytest.mark.parametrize("dtype", [float, "Int8"])
def test_missing_calls_are_imputed_and_useless_markers_dropped(dtype):
    holed = with_call(np.nan)
    G = A_mat(holed.copy().assign(empty=np.nan, fixed=2, hybrid=1).astype(dtype))
    assert_allclose(G.to_frame(), A_mat(holed.fillna(holed.mean())).to_frame(), atol=1e-12)
    assert {"empty", "fixed", "hybrid"} <= set(G.dropped)
    assert f"{len(G.dropped)} empty" in G.description and "1 missing calls" in G.description


def test_a_frequency_of_exactly_min_maf_is_dropped():
    markers = pd.DataFrame({"rare": [1] + [0] * 9, "mirror": [1] + [2] * 9, "kept": [0, 2] * 5})
    assert A_mat(markers, min_MAF=0.05).frequencies.to_dict() == {"kept": 0.5}


@pytest.mark.parametrize("ploidy", [3, 4, 6])
def test_digenic_dominance_sums_over_pairs_of_alleles(ploidy):
    rng = np.random.default_rng(ploidy)
    alleles = rng.random((ploidy, 200, 80)) < rng.uniform(0.2, 0.8, 80)
    is_called = rng.random((200, 80)) > 0.05
    dosages = pd.DataFrame(alleles.sum(axis=0)).where(is_called)
    p = dosages.mean().to_numpy() / ploidy
    pairs = list(combinations(alleles - p, 2))
    Q = is_called * sum(first * second for first, second in pairs)
    expected = Q @ Q.T / (len(pairs) * np.sum((p * (1 - p)) ** 2))

    D = D_mat(dosages, ploidy=ploidy).to_frame()
    assert_allclose(D, expected, atol=1e-12)
    assert np.diag(D).mean() == pytest.approx(0.95, abs=0.05)  # 1 in equilibrium, less the missing calls
    assert_allclose(D_mat(ploidy / 2 - dosages, ploidy=ploidy).to_frame(), D, atol=1e-12)
    G = A_mat(dosages, ploidy=ploidy).to_frame()
    assert_allclose(E_mat(dosages, type="A#D", ploidy=ploidy).to_frame(), G * D, atol=1e-12)
    with pytest.raises(ValueError, match="for diploids"):
        D_mat(dosages, nishio=False, ploidy=ploidy)


@pytest.mark.parametrize("missing", [np.nan, -127])
def test_vitezica_dominance_follows_its_table_of_genotypes(missing):
    rng = np.random.default_rng(3)
    M = rng.binomial(2, rng.uniform(0.2, 0.8, 40), (30, 40))
    gaps = rng.random(M.shape) < 0.05
    p = np.nanmean(np.where(gaps, np.nan, M), axis=0) / 2
    q = 1 - p
    W = np.select([gaps, M == 0, M == 1, M == 2], [0, -2 * p**2, 2 * p * q, -2 * q**2])
    expected = W @ W.T / np.sum((2 * p * q) ** 2)

    markers = pd.DataFrame(np.where(gaps, missing, M))
    assert_allclose(D_mat(markers, vitezica=True).to_frame(), expected, atol=1e-12)
    assert_allclose(E_mat(markers, type="D#D", vitezica=True).to_frame(), expected**2, atol=1e-12)
    with pytest.raises(ValueError, match="Give one of them"):
        D_mat(markers, nishio=False, vitezica=True)


@pytest.mark.parametrize("counts", [[9, 6, 1], [81, 108, 54, 12, 1]])
def test_dominance_deviations_are_orthogonal_to_breeding_values_in_equilibrium(counts):
    ploidy = len(counts) - 1
    markers = pd.DataFrame(np.repeat(np.arange(ploidy + 1), counts))  # binomial proportions at p = 1/4
    D = D_mat(markers, ploidy=ploidy, vitezica=True).to_frame().to_numpy()
    G = A_mat(markers, ploidy=ploidy).to_frame().to_numpy()
    assert_allclose(G @ D, 0, atol=1e-10)
    assert_allclose(D.sum(axis=0), 0, atol=1e-10)
    assert np.diag(D).mean() == pytest.approx(1)


@pytest.mark.parametrize("ploidy", [2, 4])
@pytest.mark.parametrize("count", [10, 60])
def test_given_frequencies_centre_and_scale_the_markers(ploidy, count):
    rng = np.random.default_rng(4)
    p = pd.Series(rng.uniform(0.2, 0.8, count)).add_prefix("m")
    M = pd.DataFrame(rng.binomial(ploidy, p, (30, count)), columns=p.index).astype(float)
    M["m0"] = 0.0
    M.iloc[2, 3] = np.nan
    for given, used in [(p[::-1], p), (p.to_numpy(), p), (0.5, 0 * p + 0.5)]:
        Z = (M.fillna(M.mean()) - ploidy * used).to_numpy()
        G = A_mat(M, ploidy=ploidy, frequencies=given)
        assert_allclose(G.to_frame(), Z @ Z.T / (ploidy * used @ (1 - used)), atol=1e-12)
        assert_allclose(G.centre(M), Z, atol=1e-12)
    for given, message in [(p[1:], "'m0'"), (100 * p, "outside 0 to 1"), ([0.5], "shape"), ("half", "a number")]:
        with pytest.raises(ValueError, match=message):
            A_mat(M, ploidy=ploidy, frequencies=given)


@pytest.mark.parametrize("route", ["henderson", "direct"])
@pytest.mark.parametrize("count", [15, 60])
@pytest.mark.parametrize(
    ("build", "options"), [(A_mat, {"frequencies": 0.4}), (A_mat, {"standardise": True}), (D_mat, {"vitezica": True})]
)
def test_a_saved_fit_predicts_individuals_without_records(build, options, count, route, tmp_path):
    rng = np.random.default_rng(5)
    M = pd.DataFrame(rng.binomial(2, 0.3, (30, count))).add_prefix("m").add_prefix("g", axis=0)
    known = build(M, **options)
    K = known.to_frame().to_numpy()
    rows = np.repeat(np.arange(25), 2)
    data = pd.DataFrame({"id": M.index[rows], "y": rng.normal(size=50)})
    V = 2 * K[np.ix_(rows, rows)] + np.eye(50)
    weights = np.linalg.solve(V, np.ones(50))
    mean = weights @ data["y"] / weights.sum()
    u = 2 * K[:, rows] @ np.linalg.solve(V, data["y"] - mean)

    model = sp.MixedModel.from_formula("y ~ 1", data, random="~ vsm(ism(id), Gu=known)")
    model.fit(control={"formulation": route}, covPar=[2.0, 1.0]).save(tmp_path / "fit")
    fit = sp.load(tmp_path / "fit")
    assert_allclose(fit.predict(pd.DataFrame({"id": M.index})), mean + u, atol=1e-8)
    if build is A_mat:
        assert_allclose(sp.marker_effects(fit).score(M).squeeze(), u, atol=1e-8)


def test_given_frequencies_are_matched_and_filtered_like_the_table_s_own():
    markers = pd.DataFrame(np.random.default_rng(6).binomial(2, 0.5, (20, 3)), columns=[1, 2, 3])
    G = A_mat(markers, min_MAF=0.05, frequencies=pd.Series({"3": 0.95, "2": 0.05, "1": 0.3}))
    assert G.frequencies.to_dict() == {1: 0.3}


def test_frequencies_of_the_other_allele_are_refused():
    markers = pd.DataFrame(np.random.default_rng(7).binomial(2, 0.85, (50, 40)))
    with pytest.raises(ValueError, match="Give 1 − p"):
        A_mat(markers, frequencies=1 - markers.mean() / 2)
