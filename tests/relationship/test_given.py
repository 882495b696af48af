import numpy as np
import pandas as pd
import pytest
from numpy.linalg import inv
from numpy.testing import assert_allclose
from scipy import sparse

from sommerpy import datasets
from sommerpy.relationship.given import as_relationship, covariance, precision
from sommerpy.relationship.markers import A_mat
from sommerpy.relationship.pedigree import pedigree

MARKERS = datasets.load("simulated_markers")
A, G = pedigree(datasets.load("simulated_pedigree")).to_frame(), A_mat(MARKERS).to_frame()
LOW_RANK = A_mat(MARKERS.iloc[:, :30]).to_frame()
IDS = list("abc")
Q = pd.DataFrame([[15, -7, -2], [-7, 15, -2], [-2, -2, 12]], IDS, IDS) / 11
LOWER = [(i + 1, j + 1, Q.iloc[i, j]) for i in range(3) for j in range(i + 1)]
BY_ID = pd.DataFrame([(IDS[i - 1], IDS[j - 1], value) for i, j, value in LOWER], columns=["one", "other", "kinship"])


def inverse(frame):
    return pd.DataFrame(inv(frame), frame.index, frame.columns)


def edited(i, j, value, mirror=True):
    frame = Q.copy()
    frame.iloc[i, j] = value
    if mirror:
        frame.iloc[j, i] = value
    return frame


@pytest.mark.parametrize(
    "M, labels",
    [
        (Q, None),
        (Q[["c", "a", "b"]], None),
        (Q.astype("Float64"), None),
        (Q.astype(pd.SparseDtype(float, 0.0))[["c", "a", "b"]], None),
        (Q.to_numpy(), IDS),
        (pd.DataFrame(Q.to_numpy()), IDS),
        (sparse.coo_matrix(Q), IDS),
        (LOWER, IDS),
        (BY_ID, None),
        (BY_ID[::-1], IDS),
        (BY_ID.astype({"one": "category"}), None),
        (list(BY_ID.itertuples(index=False)), None),
        (Q.stack(), None),
        (pd.DataFrame(LOWER + [(j, i, value) for i, j, value in LOWER]), IDS),
    ],
)
def test_every_form_of_input_is_the_same_matrix(M, labels):
    pd.testing.assert_frame_equal(covariance(M, labels).to_frame(), Q)
    pd.testing.assert_frame_equal(precision(M, labels).to_frame(), inverse(Q))


def test_a_frame_made_from_a_sparse_array_keeps_its_zeros():
    M = sparse.diags_array([-1.0, 3.0, -1.0], offsets=[-1, 0, 1], shape=(3, 3)).tocsc()
    assert_allclose(covariance(pd.DataFrame.sparse.from_spmatrix(M, IDS, IDS)).to_frame(), M.toarray())


def test_three_triplets_in_a_frame_are_not_a_matrix():
    table = pd.DataFrame({"row": [1, 2, 3], "column": [1, 2, 3], "value": [1.0, 2.0, 4.0]})
    assert precision(table, IDS).diagonal() == pytest.approx([1, 0.5, 0.25])


@pytest.mark.parametrize("tag", [covariance, precision])
@pytest.mark.parametrize(
    "M, labels, message",
    [
        (Q.to_numpy(), None, "no labels"),
        (pd.DataFrame(Q.to_numpy()), None, "no labels"),
        (Q.to_numpy(), ["a", "b", "a"], "repeat: 'a'"),
        (Q.to_numpy(), [7, "7", 8], "repeat"),
        (np.eye(4), IDS, "3 labels"),
        (LOWER, None, r"ids or row numbers.*labels=range\(1, 4\)"),
        (BY_ID, ["a", "b", "C"], "not in labels.*'c'"),
        (BY_ID[:-1], None, "diagonal.*'c'"),
        (np.ma.masked_less(Q.to_numpy(), -0.5), IDS, "missing"),
        (Q, ["c", "b", "a"], "differs"),
        (Q.rename(columns={"a": "A"}), None, "same labels.*'a' and 'A'"),
        (Q.reset_index(), None, "square"),
        (Q.assign(a="x"), None, "numbers only"),
        (np.tril(Q), IDS, "not symmetric at 3 pairs"),
        (sparse.tril(Q), IDS, "not symmetric at 3 pairs"),
        (edited(1, 0, -0.63, mirror=False), None, r"not symmetric.*\('b', 'a'\)"),
        (edited(1, 0, np.nan), None, "NaN"),
        (edited(1, 0, np.inf), None, "infinite"),
        (sparse.csr_array(edited(1, 0, np.nan)), IDS, "NaN"),
        (edited(1, 0, np.nan).astype(pd.SparseDtype(float, 0.0)), None, "NaN"),
        (edited(1, 1, 0), None, "diagonal.*'b'"),
        (edited(1, 0, 1.4), None, "negative eigenvalues"),
        (sparse.kron(sparse.eye_array(300), [[1, 1.1], [1.1, 1]]), range(600), "negative eigenvalues"),
        ([*LOWER, (1, 2, 0.1)], IDS, "another value"),
        ([*LOWER, (0, 1, 0.1)], IDS, "from 1 to 3"),
        (LOWER[:-1], IDS, "diagonal.*'c'"),
    ],
)
def test_faulty_matrices_are_refused(tag, M, labels, message):
    with pytest.raises(ValueError, match=message):
        tag(M, labels)


@pytest.mark.parametrize("rounded", [LOW_RANK, LOW_RANK.astype("float32"), LOW_RANK.round(6)])
@pytest.mark.parametrize("unit", [1e-8, 1, 1e8])
def test_a_singular_covariance_has_a_root_of_its_rank(rounded, unit):
    root = covariance(unit * rounded).latent().root
    assert root.shape[1] == np.linalg.matrix_rank(LOW_RANK)
    assert_allclose(root @ root.T / unit, LOW_RANK, atol=3e-6)


def test_asymmetry_at_rounding_level_is_averaged():
    K = covariance(G + np.random.default_rng(1).normal(0, 1e-7, G.shape)).to_frame()
    assert K.equals(K.T)
    assert_allclose(K, G, atol=1e-6)


def test_small_negative_eigenvalues_are_kept_and_large_ones_refused():
    shifted = G - 1e-3 * np.eye(len(G))
    known = covariance(shifted)
    assert known.is_indefinite and "negative eigenvalues" in known.description
    B, signs, _ = known.latent()
    assert_allclose(B @ signs @ B.T, shifted, atol=1e-12)
    with pytest.raises(ValueError, match="negative eigenvalues"):
        covariance(G - 0.3 * np.diag(np.diag(G)))


@pytest.mark.parametrize("size", range(5, 25))
def test_a_singular_matrix_is_not_a_precision(size):
    with pytest.raises(ValueError, match="singular"):
        precision(A_mat(MARKERS[:size]).to_frame())


def test_the_matrix_is_copied_once():
    values = Q.to_numpy(copy=True)
    known = covariance(values, IDS)
    values[:] = 0
    assert known.block(np.arange(3)) is known.matrix
    frame = known.to_frame()
    frame.iloc[0, 0] = 9
    assert_allclose(known.matrix, Q)


def test_large_sparse_matrices_stay_sparse():
    size = 100_000
    M = sparse.diags_array([-1.0, 3.0, -1.0], offsets=[-1, 0, 1], shape=(size, size))
    root = covariance(M, range(size)).latent().root
    assert root.nnz < 3 * size
    assert abs(root @ root.T - M).max() < 1e-12
    assert precision(M, range(size)).diagonal()[size // 2] == pytest.approx(5**-0.5)


@pytest.mark.parametrize("bare", [Q, inverse(A), inverse(A).round(6), inverse(A).round(9).astype("Sparse[float]")])
def test_a_bare_pedigree_inverse_is_a_precision(bare):
    known = as_relationship(bare, "term")
    assert "precision" in known.description
    assert_allclose(known.to_frame(), inv(bare), atol=1e-12)


RIDGED = [G + ridge * np.eye(len(G)) for ridge in (1e-6, 1e-3, 0.1)]
TINY = A_mat(MARKERS.iloc[::50]).to_frame() + 0.01 * np.eye(3)
INVERTIBLE = [*RIDGED, 0.95 * G + 0.05 * A.loc[G.index, G.index], G.iloc[:40, :40], TINY]


@pytest.mark.parametrize("bare", [A, G, *INVERTIBLE, *map(inverse, INVERTIBLE)])
def test_any_other_bare_matrix_must_be_tagged(bare):
    with pytest.raises(ValueError, match=r"term: Gu.*covariance\(M\).*precision\(M\)"):
        as_relationship(bare, "term")


def test_an_attribute_is_a_tag():
    frame = RIDGED[2].copy()
    frame.attrs["inverse"] = True
    assert_allclose(as_relationship(frame, "term").to_frame(), inv(frame), atol=1e-10)
    frame.attrs["inverse"] = False
    assert_allclose(as_relationship(frame, "term").to_frame(), frame)


@pytest.mark.parametrize("Gu", [Q.to_numpy(), sparse.csr_array(Q), MARKERS, "A"])
def test_other_objects_are_told_the_choices(Gu):
    with pytest.raises(ValueError, match=r"pedigree\(frame\), A_mat"):
        as_relationship(Gu, "term")


def test_triplets_of_numbers_are_ids_unless_they_count_the_rows():
    by_number = [(10 * i, 10.0 * j, value) for i, j, value in LOWER]
    assert_allclose(covariance(by_number).submatrix([10, 20, 30]), Q)
    assert_allclose(covariance(LOWER, labels=range(1, 4)).submatrix([1, 2, 3]), Q)


def test_triplets_of_ids_in_a_polars_frame():
    polars = pytest.importorskip("polars")
    pd.testing.assert_frame_equal(covariance(polars.from_pandas(BY_ID)).to_frame(), Q)


@pytest.mark.parametrize("rows", [3, 6])
def test_bare_triplets_are_named(rows):
    with pytest.raises(ValueError, match=r"triplets.*covariance\(M\).*precision\(M\)"):
        as_relationship(BY_ID[:rows], "term")


@pytest.mark.parametrize("size", [2, 3, 150])
@pytest.mark.parametrize("dtype", [int, float, pd.SparseDtype(float, 0.0)])
def test_a_bare_identity_is_its_own_inverse(size, dtype):
    ids = MARKERS.index[:size]
    identity = pd.DataFrame(np.eye(size), ids, ids).astype(dtype)
    assert_allclose(as_relationship(identity.iloc[:, ::-1], "term").to_frame(), np.eye(size))
    with pytest.raises(ValueError, match="covariance or its inverse"):
        as_relationship(2 * identity, "term")
