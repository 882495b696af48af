"""Lazy matrices against their formulas, from every source of genotypes."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist, pdist

from sommerpy.breeding.sketch import reml_sketch
from sommerpy.genotypes import centred, storage
from sommerpy.relationship.lazy import grm_matrix, kernel_matrix
from sommerpy.relationship.markers import A_mat

RNG = np.random.default_rng(0)
COUNTS = RNG.binomial(2, RNG.uniform(0.1, 0.9, 600), (300, 600)).astype(np.int8)
HOLED = np.where(RNG.random(COUNTS.shape) < 0.05, np.nan, COUNTS)
CODED = np.nan_to_num(HOLED, nan=-127).astype(np.int8)


def vanraden(M, freq=None):
    M = np.where(np.isnan(M), np.nanmean(M, axis=0), M)
    freq = M.mean(axis=0) / 2 if freq is None else freq
    return (M - 2 * freq) @ (M - 2 * freq).T / (2 * freq @ (1 - freq))


def check(lazy, expected):
    V, index = np.random.default_rng(1).standard_normal((len(expected), 3)), np.array([7, 2, 7, 20])
    np.testing.assert_allclose(lazy @ V, expected @ V, atol=1e-10)
    np.testing.assert_allclose(lazy @ V[:, 0], expected @ V[:, 0], atol=1e-10)
    np.testing.assert_allclose(lazy.diagonal(), expected.diagonal())
    np.testing.assert_allclose(lazy.rows(index), expected[index], atol=1e-12)
    np.testing.assert_allclose(lazy.block(index), expected[np.ix_(index, index)], atol=1e-12)
    np.testing.assert_allclose(lazy.toarray(), expected, atol=1e-12)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (COUNTS, COUNTS),
        (np.asfortranarray(COUNTS), COUNTS),
        (COUNTS.astype(np.uint16), COUNTS),
        (COUNTS > 0, 1.0 * (COUNTS > 0)),
        (0.9 * HOLED, 0.9 * HOLED),
        (HOLED, HOLED),
        (CODED, HOLED),
        (np.nan_to_num(0.9 * HOLED, nan=-127), 0.9 * HOLED),
        (np.ma.masked_array(COUNTS, np.isnan(HOLED)), HOLED),
        (pd.DataFrame(HOLED[:, :40]).astype("Int8"), HOLED[:, :40]),
    ],
)
def test_grm_is_vanradens_matrix(given, meant):
    check(pickle.loads(pickle.dumps(grm_matrix(given))), vanraden(meant))


def test_threads_share_the_blocks(monkeypatch):
    monkeypatch.setattr(centred, "TILE", (8, 32))
    monkeypatch.setattr(storage, "BLOCK_SIDE", 128)
    monkeypatch.setattr("sommerpy.linalg.threads.allowed_threads", lambda: 3)
    check(grm_matrix(HOLED), vanraden(HOLED))


def test_grm_with_given_frequencies():
    freq = np.linspace(0, 1, 600)
    check(grm_matrix(HOLED, freq), vanraden(HOLED, freq))


def test_grm_from_a_memory_map(tmp_path):
    np.save(tmp_path / "calls.npy", CODED)
    check(grm_matrix(np.load(tmp_path / "calls.npy", mmap_mode="r")), vanraden(HOLED))


def test_grm_from_a_plink_file(tmp_path):
    bed_reader, names = pytest.importorskip("bed_reader"), [f"cow{i}" for i in range(300)]
    bed_reader.to_bed(tmp_path / "calls.bed", HOLED, properties={"iid": names})
    G = pickle.loads(pickle.dumps(grm_matrix(bed_reader.open_bed(tmp_path / "calls.bed"))))
    check(G, vanraden(HOLED))
    assert list(G.labels) == names


@pytest.mark.parametrize("chunks", [(130, 250), ((100, 0, 200), (600, 0))])
def test_grm_from_a_dask_array(chunks):
    check(grm_matrix(pytest.importorskip("dask.array").from_array(HOLED, chunks=chunks)), vanraden(HOLED))


@pytest.mark.parametrize("markers", [40, 600])
def test_latent_form_is_in_the_smaller_space(markers):
    G = grm_matrix(COUNTS[:, :markers])
    root, precision, _ = G.latent()
    assert root.shape[1] <= G.latent_size().order == min(markers, 300)
    core = np.eye(root.shape[1]) if precision is None else np.linalg.inv(precision)
    np.testing.assert_allclose(root @ core @ root.T, vanraden(COUNTS[:, :markers]), atol=1e-9)


@pytest.mark.parametrize("markers", [40, 600])
def test_sketched_reml_takes_a_mat_and_grm_matrix_alike(markers):
    M = pd.DataFrame(HOLED[:, :markers])
    y = M.fillna(1).iloc[:, :20].sum(axis=1) / 3 + np.random.default_rng(3).normal(size=300)
    expected = reml_sketch(y, vanraden(M.to_numpy())).sigma2
    for build in (A_mat, grm_matrix):
        np.testing.assert_allclose(reml_sketch(y, build(M)).sigma2, expected, rtol=1e-5)


def test_genotypes_are_never_widened_or_copied_whole():
    M = np.tile(COUNTS, (20, 6))
    tracemalloc.start()
    grm_matrix(M) @ np.ones(len(M))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < M.nbytes / 4


def test_small_inputs_are_safe_from_later_edits():
    M = COUNTS.copy()
    G = grm_matrix(M)
    M[:] = 0
    check(G, vanraden(COUNTS))


@pytest.mark.parametrize(
    ("kernel", "formula"),
    [
        ("gaussian", lambda r: np.exp(-r * r / 2)),
        ("laplace", lambda r: np.exp(-r)),
        ("matern32", lambda r: (1 + 3**0.5 * r) / np.exp(3**0.5 * r)),
        ("matern52", lambda r: (1 + 5**0.5 * r + 5 * r * r / 3) / np.exp(5**0.5 * r)),
    ],
)
def test_kernels(kernel, formula):
    X = 1e3 + np.random.default_rng(2).standard_normal((70, 3))
    K = kernel_matrix(X, kernel, block=32)
    check(K, formula(cdist(X, X) / np.median(pdist(X))))
    assert (K.toarray().diagonal() == 1).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: grm_matrix(COUNTS - 1), "Add 1"),
        (lambda: grm_matrix(pd.DataFrame({"a": [0, 1], "b": [9, 1]})), r"1 calls .*'b'"),
        (lambda: grm_matrix([[0, np.inf], [1, 1]]), "not allele counts"),
        (lambda: grm_matrix([[0, -200], [1, -127]]), "1 calls are not"),
        (lambda: grm_matrix(pd.DataFrame({"a": [0, 1], "SEX": [2, 1]})), "not markers"),
        (lambda: grm_matrix([["AA", "AB"]]), "must be numbers"),
        (lambda: grm_matrix(np.zeros((4, 4))), "0 or 1"),
        (lambda: grm_matrix(COUNTS, freq=[0.5]), "each of the 600"),
        (lambda: grm_matrix(COUNTS[:2], labels=["a", "a"]), "labels repeat"),
        (lambda: grm_matrix(COUNTS) @ np.ones(3), "cannot multiply"),
        (lambda: kernel_matrix([1.0, np.nan]), "nothing missing"),
        (lambda: kernel_matrix([1.0, 2.0], bandwidth=0), "bandwidth"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()
