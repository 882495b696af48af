"""Sampled entries against dense products."""

import numpy as np
import pytest
from scipy import sparse

from sommerpy.linalg.sparse.sampled import on_pattern, sampled_triple


def design(seed, shape=(60, 25)):
    """A sparse matrix whose rows are unsorted, and some empty."""
    rng = np.random.default_rng(seed)
    M = sparse.csr_array(rng.normal(size=shape) * (rng.random(shape) < 0.1))
    order = np.lexsort((rng.random(M.nnz), M.tocoo().row))
    return sparse.csr_array((M.data[order], M.indices[order], M.indptr), shape)


def test_values_land_on_the_pattern():
    M = design(0)
    pattern = sparse.csr_array((M.toarray() != 0) | (design(1).toarray() != 0))
    np.testing.assert_array_equal(on_pattern(M, pattern), M.toarray()[pattern.nonzero()])


def test_an_entry_off_the_pattern_is_refused():
    with pytest.raises(ValueError, match="outside the pattern"):
        on_pattern(sparse.csr_array([[1.0, 0.0], [1.0, 1.0]]), sparse.eye_array(2, format="csr"))


def test_triple_needs_only_the_entries_on_the_pattern():
    A, B = design(2), design(3)
    i, j = np.random.default_rng(4).integers(60, size=(2, 30))
    full = np.cov(np.random.default_rng(5).normal(size=(25, 40)))
    needed = abs(A.toarray()[i]).T @ abs(B.toarray()[j])
    S = sparse.csr_array(full * (needed + needed.T > 0))
    assert S.nnz < full.size
    np.testing.assert_allclose(sampled_triple(A, S, B, i, j), (A.toarray() @ full @ B.toarray().T)[i, j], atol=1e-13)


def test_triple_refuses_what_it_cannot_know():
    identity = sparse.eye_array(3, format="csr")
    with pytest.raises(ValueError, match="outside the pattern"):
        sampled_triple(identity, identity, identity, [0], [1])
    with pytest.raises(IndexError):
        sampled_triple(identity, identity, identity, [0], [3])
