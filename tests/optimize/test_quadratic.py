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


@pytest.mark.parametrize("seed", range(4))
def test_a_large_problem_meets_the_conditions_of_a_maximum(seed):
    """Two cones and a few bounds among many free coordinates, which are eliminated."""
    rng = np.random.default_rng(seed)
    order, count = 9, 45
    rows, columns = np.tril_indices(order)
    basis = np.zeros((count, order, order))
    basis[np.arange(count), rows, columns] = basis[np.arange(count), columns, rows] = 1.0
    slacks = [0.5 * np.eye(order), 3.0 * 4**seed * np.eye(order)]
    inside = 0.05 * (rows == columns)
    cones = [MatrixBound(k * count + np.arange(count), slack, basis, inside) for k, slack in enumerate(slacks)]
    H = np.cov(rng.normal(size=(200, 400)))
    g = rng.normal(size=200)
    lower = np.where(np.arange(200) >= 170, -1.0, -np.inf)

    x = best_step(H, g, lower, np.full(200, np.inf), cones)
    pull = g - H @ x
    assert (x >= lower).all()
    assert np.abs(np.where(x == lower, np.maximum(pull, 0), pull)[2 * count :]).max() < 1e-6
    for cone in cones:
        multiplier = -np.tensordot(pull[cone.positions] / basis.sum(axis=(1, 2)), basis, 1)
        assert np.linalg.eigvalsh(cone.at(x))[0] > -1e-12
        assert np.linalg.eigvalsh(multiplier)[0] > -1e-5
        assert abs(np.vdot(multiplier, cone.at(x))) < 1e-4
