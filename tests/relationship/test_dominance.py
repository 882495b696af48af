"""Dominance from a pedigree, against the tabular formula and against genes that are dropped through it."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import textbook
from numpy.testing import assert_allclose

import sommerpy as sp
from sommerpy.base import memory
from sommerpy.relationship import dominance


@pytest.fixture(params=[3000, 0], ids=["few families", "many families"], autouse=True)
def families(request, monkeypatch):
    monkeypatch.setattr(dominance, "FEW_FAMILIES", request.param)


def herd(size=16, generations=4, litter=2, seed=0):
    """Mated at random in a closed population, so with inbreeding. Ids count from 1, and 0 is unknown."""
    rng = np.random.default_rng(seed)
    parents = [np.zeros((size, 2), dtype=int)]
    for generation in range(generations):
        mates = rng.integers(size // 2, size=(size // litter, 2)) * 2 + [1, 2] + generation * size
        parents.append(np.repeat(mates, litter, axis=0))
    sire, dam = np.vstack(parents).T
    return pd.DataFrame({"id": np.arange(len(sire)) + 1, "sire": sire, "dam": dam})


def dropped(frame, loci=40_000):
    """The share of loci at which two individuals have the same two distinct founder genes."""
    rng = np.random.default_rng(1)
    genes = np.empty((len(frame), 2, loci), dtype=np.int32)
    for i, parents in enumerate(frame[["sire", "dam"]].to_numpy()):
        for side, parent in enumerate(parents):
            genes[i, side] = np.where(rng.random(loci) < 0.5, *genes[parent - 1]) if parent else 2 * i + side
    low, high = genes.min(axis=1), genes.max(axis=1)
    genotypes = low * 2 * len(frame) + high
    return np.array([((genotypes == own) & differ).mean(axis=1) for own, differ in zip(genotypes, low != high)])


def tabular(frame):
    A = np.pad(sp.pedigree(frame).toarray(), (1, 0))
    parents = frame[["sire", "dam"]].to_numpy()
    D = [[(A[s, t] * A[d, e] + A[s, e] * A[d, t]) / 4 for t, e in parents] for s, d in parents]
    return np.where(np.eye(len(frame)), 1, D)


def test_the_textbook_pedigree_has_the_tabular_values():
    sires, dams = [0, 0, 0, 0, 1, 3, 6, 0, 3, 3, 6, 6], [0, 0, 0, 0, 2, 4, 5, 5, 8, 8, 8, 8]
    frame = pd.DataFrame({"id": range(1, 13), "sire": sires, "dam": dams})
    D = sp.D_mat(sp.pedigree(frame))
    assert_allclose(D.toarray(), tabular(frame), atol=1e-14)
    assert D.submatrix([7, 9, 10, 11]).loc[9].tolist() == [0.0625, 1, 0.25, 0.125]


def test_dropped_genes_give_the_variances_and_the_covariances_of_the_outbred():
    frame = herd()
    known = sp.pedigree(frame)
    D, expected = sp.D_mat(known).toarray(), dropped(frame)
    outbred = known.inbreeding.to_numpy() < 1e-12
    assert 10 < outbred.sum() < len(frame) - 10
    noise = 4 * 0.5 / 40_000**0.5
    assert_allclose(D[outbred][:, outbred], expected[outbred][:, outbred], atol=noise)
    assert_allclose(D.diagonal(), expected.diagonal(), atol=noise)


def test_the_inbred_count_by_their_share_of_loci_that_differ_by_descent():
    frame = herd(size=8, generations=10)
    known = sp.pedigree(frame)
    outbred = 1 - known.inbreeding.to_numpy()
    expected = np.where(np.eye(len(frame)), outbred, tabular(frame) * np.outer(outbred, outbred))
    assert_allclose(sp.D_mat(known).toarray(), expected, atol=1e-14)


@pytest.mark.parametrize("free", [0, 2**30])
def test_products_do_not_depend_on_those_before_or_on_the_memory(free, monkeypatch):
    monkeypatch.setattr(dominance, "available_bytes", lambda: free)
    D = sp.D_mat(sp.pedigree(herd()))
    expected = D.toarray()
    for index in ([0], [70, 40], [40], [20, 70], range(80)):
        assert_allclose(D.rows(np.array(index)), expected[list(index)], atol=1e-14)


def inbred_lines_and_their_hybrids():
    rows = [(f"{line}{t + 1}", f"{line}{t}", f"{line}{t}") for line in "abc" for t in range(60)]
    crosses = [("ab", "a60", "b60"), ("ba", "b60", "a60"), ("ac", "a60", "c60"), ("sib", "a5", "a5")]
    return pd.DataFrame(rows + crosses, columns=["id", "sire", "dam"])


def test_inbred_lines_have_no_dominance_and_reciprocal_hybrids_the_same():
    D = sp.D_mat(sp.pedigree(inbred_lines_and_their_hybrids()))
    expected = [[0, 0, 0, 0], [0, 1, 1, 0], [0, 1, 1, 0], [0, 0, 0, 1]]
    assert_allclose(D.submatrix(["a60", "ab", "ba", "ac"]), expected, atol=1e-7)
    assert np.linalg.eigvalsh(D.toarray())[0] > -1e-7  # thirty of these generations have A's floor of 1e-9


@pytest.mark.parametrize("route", ["henderson", "direct"])
@pytest.mark.parametrize("frame", [herd(), herd(generations=0), inbred_lines_and_their_hybrids()])
def test_a_saved_fit_has_the_dense_blups_and_errors(frame, route, tmp_path):
    A = sp.pedigree(frame)
    D = sp.D_mat(A)
    rng = np.random.default_rng(2)
    rows = rng.choice(A.size, 50)
    data = pd.DataFrame({"id": A.labels[rows], "y": rng.normal(size=50)})
    random = "vsm(ism(id), Gu=A) + vsm(ism(id), Gu=D)"
    sp.mmes("y ~ 1", random, data=data, covPar=[2, 3, 1], control={"formulation": route}).save(tmp_path / "fit")
    fit = sp.load(tmp_path / "fit")

    G = 3 * D.toarray()
    P = textbook.projection((2 * A.toarray() + G)[np.ix_(rows, rows)] + np.eye(50), np.ones((50, 1)))
    assert_allclose(fit.blups[1]["effect"], G[:, rows] @ P @ data["y"], atol=1e-6)
    assert_allclose(fit.pev[1]["effect"], np.diag(G - G[:, rows] @ P @ G[rows]), atol=1e-6)


def test_a_fit_forms_no_matrix_of_the_order_of_the_pedigree(monkeypatch):
    monkeypatch.setattr(dominance, "PRODUCT_BYTES", 2**20)
    D = sp.D_mat(sp.pedigree(herd(size=2000, generations=3, litter=20)))
    data = pd.DataFrame({"id": D.labels[-100:], "y": np.random.default_rng(3).normal(size=100)})
    tracemalloc.start()
    blups = sp.mmes("y ~ 1", "vsm(ism(id), Gu=D)", data=data, covPar=[1, 1]).blups[0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(blups) == 8000
    assert peak < 8 * 8000**2 / 10
    monkeypatch.setattr(memory, "available_bytes", lambda: 2**26)
    with pytest.raises(ValueError, match="8,000 × 8,000.*memory"):
        D.to_frame()


@pytest.mark.parametrize("option", [{"ploidy": 4}, {"vitezica": True}, {"labels": np.arange(80)}])
def test_options_for_markers_are_refused(option):
    with pytest.raises(ValueError, match="are for markers"):
        sp.D_mat(sp.pedigree(herd()), **option)


def test_the_table_of_a_pedigree_is_not_read_as_markers():
    with pytest.raises(ValueError, match=r"D_mat\(pedigree\(frame\)\)"):
        sp.D_mat(herd())
