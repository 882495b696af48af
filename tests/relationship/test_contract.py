"""Every kind of relationship against its dense textbook formula."""

import dataclasses
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.linalg import inv
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.linalg import toeplitz

from sommerpy import datasets, nystrom, pcg, rpchol, trace_est
from sommerpy.base import memory
from sommerpy.base.arrays import dense
from sommerpy.relationship.apy import APY
from sommerpy.relationship.base import Independent
from sommerpy.relationship.given import covariance, precision
from sommerpy.relationship.h_mat import H_mat
from sommerpy.relationship.implicit import as_covariance
from sommerpy.relationship.lazy import grm_matrix, kernel_matrix
from sommerpy.relationship.markers import A_mat, D_mat
from sommerpy.relationship.pedigree import pedigree

FAMILY, MARKERS = datasets.load("simulated_pedigree"), datasets.load("simulated_markers")


def tabular():
    at = {name: i for i, name in enumerate(FAMILY["id"])}
    A = np.eye(len(at))
    for i, (_, sire, dam) in FAMILY.dropna().iterrows():
        A[i, :i] = A[:i, i] = (A[at[sire], :i] + A[at[dam], :i]) / 2
        A[i, i] = 1 + A[at[sire], at[dam]] / 2
    return A


def pedigree_dominance():
    A = np.pad(tabular(), (0, 1))
    s, d = (pd.Index(FAMILY["id"]).get_indexer(FAMILY[parent]) for parent in ("sire", "dam"))
    outbred = 2 - A.diagonal()[:-1]
    D = (A[s][:, s] * A[d][:, d] + A[s][:, d] * A[d][:, s]) / 4 * np.outer(outbred, outbred)
    np.fill_diagonal(D, outbred)
    return D_mat(pedigree(FAMILY)), D


def vanraden(markers):
    markers = markers.loc[:, markers.nunique() > 1].to_numpy()
    p = markers.mean(axis=0) / 2
    return (markers - 2 * p) @ (markers - 2 * p).T / (2 * p @ (1 - p))


def standardised(markers):
    markers = markers.loc[:, markers.nunique() > 1]
    p = markers.mean() / 2
    W = ((markers - 2 * p) / np.sqrt(2 * p * (1 - p))).to_numpy()
    return A_mat(markers, standardise=True), W @ W.T / len(p)


def tagged(tag, matrix, A):
    return tag(matrix, labels=range(len(A))), A


def banded(size, ends=2.5):
    diagonal = np.r_[ends, np.full(size - 2, 2.0), ends]
    return sparse.diags_array([-np.ones(size - 1), diagonal, -np.ones(size - 1)], offsets=[-1, 0, 1]).tocsr()


def single_step(blend=0.05, tau=1.0, omega=1.0, tune=True, build=A_mat, count=300, core=None):
    markers = MARKERS.sample(40, random_state=1).iloc[:, :count]
    genomic, G = build(markers), vanraden(markers)
    if core:
        genomic, diagonal = APY(genomic, markers.index[:core]), G.diagonal()
        G = G[:, :core] @ inv(G[:core, :core]) @ G[:core]
        np.fill_diagonal(G, diagonal)
    A, two = tabular(), pd.Index(FAMILY["id"]).get_indexer(markers.index)
    A22 = A[np.ix_(two, two)]
    Gw = (1 - blend) * G + blend * A22
    if tune:
        shift, scale = np.linalg.solve([[1, Gw.diagonal().mean()], [1, Gw.mean()]], [A22.diagonal().mean(), A22.mean()])
        Gw = shift + scale * Gw
    H22 = inv(tau * inv(Gw) + (1 - omega) * inv(A22))
    B = A[:, two] @ inv(A22)
    return H_mat(FAMILY, genomic, blend, tau, omega, tune), A + B @ (H22 - A22) @ B.T


def proven_and_young(build=A_mat):
    G, core = vanraden(MARKERS), np.arange(140, 0, -4)
    expected = G[:, core] @ inv(G[np.ix_(core, core)]) @ G[core]
    np.fill_diagonal(expected, G.diagonal())
    return APY(build(MARKERS), MARKERS.index[core]), expected


CLONES = sparse.kron(banded(200), np.ones((3, 3)))
CASES = {
    "covariance": lambda: tagged(covariance, tabular(), tabular()),
    "singular": lambda: tagged(covariance, vanraden(MARKERS), vanraden(MARKERS)),
    "ill conditioned": lambda: tagged(covariance, *[vanraden(MARKERS) + 1e-10 * np.eye(150)] * 2),
    "sparse covariance": lambda: tagged(covariance, banded(600), banded(600).toarray()),
    "sparse singular": lambda: tagged(covariance, CLONES, CLONES.toarray()),
    "dense precision": lambda: tagged(precision, inv(A := vanraden(MARKERS) + 0.1 * np.eye(150)), A),
    "sparse precision": lambda: tagged(precision, inv(tabular()), tabular()),
    "pedigree": lambda: (pedigree(FAMILY), tabular()),
    "reversed pedigree": lambda: (pedigree(FAMILY[::-1]), tabular()[::-1, ::-1]),
    "pedigree dominance": pedigree_dominance,
    "many markers": lambda: (A_mat(MARKERS), vanraden(MARKERS)),
    "few markers": lambda: (A_mat(MARKERS.iloc[:, :40]), vanraden(MARKERS.iloc[:, :40])),
    "many standardised markers": lambda: standardised(MARKERS),
    "few standardised markers": lambda: standardised(MARKERS.iloc[:, :40]),
    "lazy, many markers": lambda: (grm_matrix(MARKERS), vanraden(MARKERS)),
    "lazy, few markers": lambda: (grm_matrix(MARKERS.iloc[:, :40]), vanraden(MARKERS.iloc[:, :40])),
    "kernel": lambda: (kernel_matrix(np.arange(150), "laplace", 1.0, block=64), toeplitz(np.exp(-np.arange(150)))),
    "independent": lambda: (Independent(MARKERS.index), np.eye(150)),
    "bare matrix": lambda: (as_covariance(tabular(), len(FAMILY), "G"), tabular()),
    "lazy single step": lambda: single_step(build=grm_matrix),
    "lazy APY": lambda: proven_and_young(grm_matrix),
    "single step": single_step,
    "weighted single step": lambda: single_step(0.2, 1.3, 0.7),
    "untuned single step": lambda: single_step(tune=False),
    "single step in marker space": lambda: single_step(count=25),
    "weighted, in marker space": lambda: single_step(0.2, 1.3, 0.7, count=25),
    "omega above one, in marker space": lambda: single_step(0.2, 1.3, 1.05, count=25),
    "no tau, in marker space": lambda: single_step(0.2, 0, 0.5, count=25),
    "untuned and lazy, in marker space": lambda: single_step(tau=2, tune=False, build=grm_matrix, count=25),
    "all pedigree, in marker space": lambda: single_step(1, count=25),
    "single step with APY": lambda: single_step(core=15),
    "unblended, with APY": lambda: single_step(0, core=15),
    "weighted, with APY": lambda: single_step(0.2, 1.3, 0.7, core=15),
    "omega above one, with APY": lambda: single_step(0.2, 1.3, 1.05, core=15),
    "APY": proven_and_young,
    "APY, all in the core": lambda: (APY(pedigree(FAMILY), FAMILY["id"]), tabular()),
}


@pytest.fixture(params=CASES, scope="module")
def case(request):
    return CASES[request.param]()


def test_products_and_entries(case):
    known, A = case
    V, index = np.random.default_rng(1).normal(size=(len(A), 3)), np.array([140, 3, 77, 140, 0])
    untouched = V.copy()
    assert_allclose(known.multiply(V), A @ V, atol=1e-9)
    assert_allclose(V, untouched, rtol=0)
    assert_allclose(known.diagonal(), A.diagonal(), atol=1e-10)
    assert_allclose(known.block(index), A[np.ix_(index, index)], atol=1e-10)
    assert_allclose(known.rows(index), A[index], atol=1e-10)
    assert_allclose(known.to_frame(), A, atol=1e-10)


def test_what_is_handed_out_may_be_written_to(case):
    known, A = case
    known.toarray()[:] = 0
    known.diagonal()[:] = 0
    assert_allclose(known.toarray(), A, atol=1e-10)
    assert_allclose(known.diagonal(), A.diagonal(), atol=1e-10)


@pytest.mark.parametrize("positions", [[140, 3, 77, 3], [5], []])
def test_a_submatrix_is_labelled_in_the_order_asked_for(case, positions):
    known, A = case
    ids = known.labels[positions]
    expected = pd.DataFrame(A[np.ix_(positions, positions)], ids, ids)
    for given in (ids, list(ids), pd.Series(ids), map(str, ids)):
        pd.testing.assert_frame_equal(known.submatrix(given), expected, atol=1e-10)


def test_a_submatrix_of_absent_ids_is_refused():
    with pytest.raises(ValueError, match="1 level is not in the matrix.*'l001' and 'L001'"):
        pedigree(FAMILY).submatrix(["L002", "l001"])
    with pytest.raises(ValueError, match=r"list of ids, such as \['L001'\]"):
        pedigree(FAMILY).submatrix("L001")


@pytest.mark.parametrize("build", [A_mat, grm_matrix, kernel_matrix])
def test_a_submatrix_does_not_form_the_rest(build):
    known = build(pd.DataFrame(np.random.default_rng(0).integers(0, 3, (500, 600))))
    tracemalloc.start()
    known.submatrix([7, 300])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 500**2 / 4


def test_the_root_gives_the_covariance(case):
    known, A = case
    root = known.root()
    F = root.times(np.eye(root.order))
    assert_allclose(F @ F.T, A, atol=1e-9)


def test_samples_have_the_covariance():
    u = pedigree(FAMILY).sample(20_000, np.random.default_rng(1))
    white = np.linalg.solve(np.linalg.cholesky(tabular()), u)
    # Five standard errors of a variance, for the largest of some 10,000 entries.
    assert_allclose(white @ white.T / 20_000, np.eye(len(u)), atol=5 * (2 / 20_000) ** 0.5)


def test_the_randomised_tools_take_it_as_they_take_its_matrix(case):
    known, A = case
    b = np.random.default_rng(1).normal(size=len(A))
    assert_allclose(pcg(known, b, mu=0.5, tol=1e-12).x, np.linalg.solve(A + 0.5 * np.eye(len(A)), b), atol=1e-8)
    assert_allclose(nystrom(known, 10).values, nystrom(A, 10).values)
    assert trace_est(known, 10).estimate == pytest.approx(trace_est(A, 10).estimate)
    low = rpchol(known, 10)
    columns = A[:, low.pivots]
    assert_allclose(low.F @ low.F.T, columns @ inv(columns[low.pivots]) @ columns.T, atol=1e-8)


def test_a_function_gives_its_entries_by_products():
    A = tabular()
    known = as_covariance(A.dot, len(A), "G")
    assert not known.has_entries
    assert_allclose(known.diagonal(), A.diagonal())
    assert_allclose(known.block(np.array([9, 2, 9])), A[np.ix_([9, 2, 9], [9, 2, 9])])


def test_the_latent_form_is_the_same_covariance(case):
    known, A = case
    root, Q, log_det = known.latent()
    B = np.eye(len(A)) if root is None else dense(root)
    Q = np.eye(B.shape[1]) if Q is None else dense(Q)
    assert_allclose(B @ inv(Q) @ B.T, A, atol=1e-9)
    assert log_det == pytest.approx(np.linalg.slogdet(Q)[1], abs=1e-8)
    assert B.shape[1] <= known.latent_size().order


def test_the_split_precision_is_the_inverse(case):
    known, A = case
    split = known.split_precision()
    if split is not None:
        Q = split.sparse.toarray()
        Q[np.ix_(split.levels, split.levels)] += split.block_times(np.eye(len(split.levels)))
        assert_allclose(Q @ A, np.eye(len(A)), atol=1e-8)
        assert split.log_det() == pytest.approx(-np.linalg.slogdet(A)[1], abs=1e-8)
        rough = split.sparse.diagonal()[split.levels] + split.block_diagonal
        assert np.abs(np.log(rough / Q.diagonal()[split.levels])).max() < np.log(4)


def test_pickling_keeps_the_fields_and_drops_the_caches(case):
    known, A = case
    known.latent(), known.diagonal()
    copy = pickle.loads(pickle.dumps(known))
    assert set(vars(copy)) == {field.name for field in dataclasses.fields(known)}
    assert_allclose(copy.to_frame(), A, atol=1e-10)


def test_a_dense_frame_that_cannot_fit_is_refused(monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda: 2**26)
    with pytest.raises(ValueError, match="3,000 × 3,000.*memory"):
        pedigree(pd.DataFrame({"id": np.arange(1, 3001), "sire": 0, "dam": 0})).to_frame()


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda G: H_mat(FAMILY[:-2], G), "2 levels are not in the pedigree.*L149"),
        (lambda G: H_mat(FAMILY, G, blend=0, tune=False), "Raise blend"),
        (lambda G: H_mat(FAMILY, G, blend=2), "blend <= 1"),
        (lambda G: H_mat(FAMILY, G, omega=5), "Lower omega"),
        (lambda G: H_mat(FAMILY, A_mat(MARKERS.iloc[:, :40]), omega=5), "Lower omega"),
        (lambda G: H_mat(FAMILY, A_mat(MARKERS.iloc[:, :40]), tau=0), "Lower omega"),
        (lambda G: H_mat(FAMILY, A_mat(MARKERS.iloc[:, :40]), blend=0), "Raise blend"),
        (lambda G: H_mat(FAMILY, MARKERS), "A_mat"),
        (lambda G: APY(G, ["L001", "X"]), "not in G.*'X'"),
        (lambda G: APY(G, ["L001", "L001"]), "repeat"),
        (lambda G: APY(G, "L001"), "list the ids"),
        (lambda G: APY(G, 151), "core.*150"),
        (lambda G: APY(G, G.labels), "singular"),
        (lambda G: APY(G, G.labels[:-1]), "explains all.*L150"),
    ],
)
def test_single_step_and_apy_refuse(call, message):
    with pytest.raises(ValueError, match=message):
        call(A_mat(MARKERS))
