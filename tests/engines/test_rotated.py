"""Columns kept as pieces, against the same columns written out over the whole grid."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, sparse

from sommerpy.engines.rotated import RotatedColumns

M, T = 60, 4


def columns(rng, U, density, width):
    """The last class and the first column are empty."""
    B = sparse.random_array((T * M, width), density=density, random_state=rng).toarray()
    B[-M:] = B[:, 0] = 0.0
    rows = rng.permutation(T * M)
    return RotatedColumns.of(sparse.csr_array(B[rows]), rows, U, T), np.kron(np.eye(T), U.T) @ B


@pytest.mark.parametrize("density", [0.004, 0.05, 1.0])
def test_products_match_the_dense_ones(density):
    rng = np.random.default_rng(0)
    U, _ = linalg.qr(rng.normal(size=(M, M)))
    pieces, W = columns(rng, U, density, 9)
    others, B = columns(rng, U, 0.01, 5)
    Omega = rng.normal(size=(T, T, M))
    Omega = Omega + Omega.swapaxes(0, 1)
    whole = np.block([[np.diag(by_level) for by_level in row] for row in Omega])
    S = np.cov(rng.normal(size=(9, 20)))

    assert_allclose(pieces.times(S).reshape(T * M, -1), W @ S, atol=1e-12)
    assert_allclose(pieces.inner(B.reshape(T, M, -1)), W.T @ B, atol=1e-12)
    assert_allclose(pieces.gram(Omega), W.T @ whole @ W, atol=1e-11)
    assert_allclose(pieces.cross(others, Omega), W.T @ whole @ B, atol=1e-11)
    assert_allclose(pieces.blocks(S), np.einsum("aibi->abi", (W @ S @ W.T).reshape(T, M, T, M)), atol=1e-11)
