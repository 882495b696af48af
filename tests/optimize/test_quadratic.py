import numpy as np
import pytest
from scipy import optimize

from sommerpy.optimize.quadratic import MatrixBound, best_step


@pytest.mark.parametrize("seed", range(8))
def test_a_box_gives_bounded_least_squares(seed):
    rng = np.random.default_rng(seed)
    A = rng.normal(size=(12, 6)) / 12**0.5
    b = 3 * rng.normal(size=12)
    lower = np.r_[0.0, -np.inf, -rng.random(4)]
    upper = np.r_[np.inf, 0.0, rng.random(4)]
    expected = optimize.lsq_linear(A, b, (lower, upper), method="bvls")
    x = best_step(A.T @ A, A.T @ b, lower, upper, [])
    np.testing.assert_allclose(x, expected.x, atol=1e-8)
    np.testing.assert_array_equal((x == upper).astype(int) - (x == lower), expected.active_mask)


@pytest.mark.parametrize("size", [1.0, 1e4])
@pytest.mark.parametrize("seed", range(4))
def test_a_cone_gives_the_nearest_semidefinite_matrix(seed, size):
    rng = np.random.default_rng(seed)
    rows, columns = np.triu_indices(4)
    basis = np.zeros((10, 4, 4))
    basis[range(10), rows, columns] = basis[range(10), columns, rows] = np.where(rows == columns, 1, 0.5**0.5)
    root = rng.normal(size=(4, 2))
    g = 3 * rng.normal(size=10)
    start = size * root @ root.T
    cone = MatrixBound(np.arange(10), start, basis, 0.05 * size * (rows == columns))
    values, vectors = np.linalg.eigh(cone.at(g))
    x = best_step(np.eye(10), g, np.full(10, -np.inf), np.full(10, np.inf), [cone])
    np.testing.assert_allclose(cone.at(x), vectors * np.maximum(values, 0) @ vectors.T, atol=1e-5)
