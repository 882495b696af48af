import pickle

import numpy as np
import pytest
from scipy import sparse

from sommerpy.linalg.least_squares import LeastSquares, conditioning


def indicators(codes):
    return np.eye(codes.max() + 1)[codes]


def designs(name, levels):
    """A badly conditioned design, and a well conditioned one with the same span."""
    rng = np.random.default_rng(1)
    n = 8 * levels + 40
    D, one, t = indicators(np.arange(n) % levels), np.ones((n, 1)), rng.integers(-8, 9, (n, 1)).astype(float)
    E = indicators(rng.permutation(n) % (levels // 2 + 1))[:, 1:]
    bad, good = {
        "crossed": ([one, D[:, 1:], E], [D, E]),
        "cubic": ([one, D[:, 1:], t + 2000, (t + 2000) ** 2, (t + 2000) ** 3], [D, t, t**2, t**3]),
        "timestamp first": ([1.7e9 + 60 * t, D], [t, D]),
        "scales": ([one, 1e-6 * t, 1e6 * t**2, E], [one, t, t**2, E]),
        "slopes": ([one, D[:, 1:], D * (t + 1e6)], [D, D * t]),
        "slopes alone": ([one, D * (t + 1e6)], [t, D * (t + 1e6)]),
    }[name]
    weights = rng.choice([0.5, 1.0, 4.0], (n, 1))
    return weights * np.hstack(bad), weights * np.hstack(good)


NAMES = ["crossed", "cubic", "timestamp first", "scales", "slopes", "slopes alone"]


@pytest.mark.parametrize("levels", [3, 200])
@pytest.mark.parametrize("name", NAMES)
def test_residuals_match_a_dense_fit_in_a_good_basis(name, levels):
    bad, good = designs(name, levels)
    B = np.random.default_rng(2).normal(size=(len(bad), 2))
    Q = np.linalg.qr(good)[0]
    fit = pickle.loads(pickle.dumps(LeastSquares(sparse.csr_array(bad))))
    np.testing.assert_allclose(fit.residuals(B), B - Q @ (Q.T @ B), atol=1e-7)
    np.testing.assert_allclose(bad @ fit.coefficients(B[:, 0]), Q @ (Q.T @ B[:, 0]), atol=1e-7)


@pytest.mark.parametrize("levels", [3, 200])
@pytest.mark.parametrize("name", NAMES)
def test_conditioning_keeps_the_determinant_and_the_sparsity(name, levels):
    X = sparse.csr_array(designs(name, levels)[0])
    T = conditioning(X)
    Z = (X @ T).toarray()
    assert np.linalg.slogdet(T.toarray()) == pytest.approx((1, 0), abs=1e-6)
    assert np.linalg.cond(Z / np.linalg.norm(Z, axis=0)) < 1e3
    assert np.count_nonzero(Z) <= X.nnz + 2 * len(Z)


def test_indicators_and_tame_covariates_are_left_alone():
    D = indicators(np.arange(30) % 3)
    for X in (D, np.c_[D, np.sin(np.arange(30))]):
        np.testing.assert_array_equal(conditioning(sparse.csr_array(X)).toarray(), np.eye(X.shape[1]))


def test_an_offset_in_the_response_costs_no_accuracy():
    X = sparse.csr_array(designs("crossed", 200)[0] != 0, dtype=float)
    y = np.random.default_rng(3).normal(size=X.shape[0])
    fit = LeastSquares(X)
    np.testing.assert_allclose(fit.residuals(y + 1e6), fit.residuals(y), atol=2e-9)


def test_no_columns():
    X, y = sparse.csr_array((4, 0)), np.arange(4.0)
    assert conditioning(X).shape == (0, 0)
    assert LeastSquares(X).coefficients(y).shape == (0,)
    np.testing.assert_array_equal(LeastSquares(X).residuals(y), y)
