"""The factorisations against NumPy's dense inverse and determinant."""

import pickle
import subprocess
import sys
from copy import copy
from itertools import permutations
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import sparse

from sommerpy.linalg import threads
from sommerpy.linalg.cholesky import DenseCholesky, analyse, cholesky
from sommerpy.linalg.sparse import factor as sparse_cholesky
from sommerpy.linalg.sparse import ordering, schedule, symbolic
from sommerpy.linalg.sparse.ordering import minimum_degree


def gram(W):
    C = sparse.csr_array(W.T @ W + sparse.eye_array(W.shape[1]))
    C.sort_indices()
    return C


def scattered(n, per_row, seed=0):
    rng = np.random.default_rng(seed)
    rows, columns = rng.integers(n, size=(2, int(per_row * n)))
    return gram(sparse.csr_array((rng.normal(size=len(rows)), (rows, columns)), (n, n)))


def grid(side):
    line = sparse.diags_array([-0.4, 1.0, -0.4], offsets=[-1, 0, 1], shape=(side, side))
    return sparse.kron(line, line, format="csr")


def crossed(records, *levels):
    rng = np.random.default_rng(1)
    return gram(sparse.hstack([sparse.eye_array(q, format="csr")[rng.integers(q, size=records)] for q in levels]))


MATRICES = {
    "empty": lambda: sparse.csr_array((0, 0)),
    "one": lambda: sparse.csr_array([[3.0]]),
    "diagonal": lambda: sparse.diags_array(np.arange(1.0, 40)).tocsr(),
    "forest": lambda: scattered(300, 0.8),
    "filling": lambda: scattered(900, 4),
    "full": lambda: gram(sparse.csr_array(np.random.default_rng(2).normal(size=(5, 300)))),
    "grid": lambda: grid(25),
    "dense rows": lambda: crossed(3000, 1, 3, 40, 700),
    "traits": lambda: sparse.kron(np.eye(3) + 0.5, scattered(200, 2), format="csr"),
}


@pytest.fixture(params=["ldlt", "cholmod"])
def method(request):
    if request.param == "cholmod":
        pytest.importorskip("sksparse.cholmod")
    return request.param


def assert_factors(factor, C):
    inverse = np.linalg.inv(C.toarray())
    assert factor.log_det == pytest.approx(np.linalg.slogdet(C.toarray())[1], abs=1e-9)
    np.testing.assert_allclose(factor.inverse_diagonal(), inverse.diagonal(), rtol=1e-10)
    for shape in [(), (0,), (1,), (3,), (70,)]:
        B = np.asfortranarray(np.random.default_rng(3).normal(size=(C.shape[0], *shape)))
        np.testing.assert_allclose(factor.solve(B), inverse @ B, atol=1e-10)
    if not isinstance(factor, DenseCholesky):
        entries = C.tocoo()
        np.testing.assert_allclose(factor.selected_inverse(), inverse[entries.row, entries.col], atol=1e-11)


@pytest.mark.parametrize("name", MATRICES)
def test_sparse_factor_matches_dense_algebra(name, method):
    C = MATRICES[name]()
    assert_factors(analyse(C, method).factorise(C.data), C)


@pytest.mark.parametrize("seed", range(40))
def test_narrow_panels_and_short_tasks(seed, monkeypatch):
    monkeypatch.setattr(symbolic, "PANEL_WIDTH", 1 + seed % 7)
    monkeypatch.setattr(schedule, "LEAST_TASK", 2e4)
    C = scattered(5 + 3 * seed, 1 + seed % 4, seed)
    assert_factors(analyse(C).factorise(C.data), C)


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(symbolic, "PANEL_WIDTH", 40)
    monkeypatch.setattr(schedule, "LEAST_TASK", 2e4)
    monkeypatch.setattr(sparse_cholesky, "MOVED_AT_ONCE", 500)
    monkeypatch.setattr(sparse_cholesky, "WIDEST_BLOCK", 7)


@pytest.mark.parametrize("name", MATRICES)
def test_threads_change_no_digit_of_the_factor_or_its_inverse(name, small_pieces, monkeypatch):
    C = MATRICES[name]()
    inverses = []
    for count in (1, 4):
        monkeypatch.setattr(threads, "allowed_threads", lambda count=count: count)
        factor = analyse(C).factorise(C.data)
        assert_factors(factor, C)
        inverses.append(factor.selected_inverse())
    np.testing.assert_array_equal(*inverses)


@pytest.mark.parametrize("name", ["filling", "grid", "dense rows", "traits"])
def test_no_task_touches_a_panel_that_another_of_its_round_writes(name, small_pieces):
    upward, downward = analyse(MATRICES[name]()).schedule
    for rounds, written in [(upward, "target"), (downward, "source")]:
        assert max(map(len, rounds)) > 1
        for tasks in rounds:
            for one, other in permutations(tasks, 2):
                assert not np.isin(getattr(one, written), [other.source, other.target]).any()


@pytest.mark.parametrize("name", ["forest", "filling", "dense rows"])
@pytest.mark.parametrize("columns", [0, 2, 30])
def test_sandwich_of_sparse_or_dense_columns(name, columns, small_pieces):
    C = MATRICES[name]()
    rng = np.random.default_rng(4)
    B = rng.normal(size=(C.shape[0], columns)) * (rng.random((C.shape[0], columns)) < 0.01)
    B[:, 6:12] = 0
    factor = analyse(C).factorise(C.data)
    for form in (np.array, sparse.csr_array, sparse.csc_array):
        np.testing.assert_allclose(factor.sandwich(form(B)), B.T @ np.linalg.solve(C.toarray(), B), atol=1e-11)


def test_factors_of_one_analysis_are_independent_and_pickle(method):
    C = grid(12)
    analysis = analyse(C, method)
    first, second = analysis.factorise(C.data), analysis.factorise(2 * C.data)
    analysis, first = pickle.loads(pickle.dumps((analysis, first)))
    assert_factors(first, C)
    assert_factors(second, 2 * C)
    assert_factors(analysis.factorise(3 * C.data), 3 * C)


def test_stored_zeros_belong_to_the_pattern(method):
    pattern = grid(12)
    C, entries = pattern.copy(), pattern.tocoo()
    C.data[(entries.row + entries.col) % 2 == 1] = 0
    C.data[entries.row == entries.col] = 2
    assert_factors(analyse(C, method).factorise(C.data), C)


@pytest.mark.parametrize("name", ["diagonal", "grid", "full"])
@pytest.mark.parametrize("bad", [-1.0, 0.0, np.nan, np.inf])
def test_matrices_that_are_not_positive_definite_are_refused(name, bad, method):
    C = MATRICES[name]()
    C[7, 7] = bad
    with pytest.raises(np.linalg.LinAlgError):
        analyse(C, method).factorise(C.data)
    with pytest.raises(np.linalg.LinAlgError):
        cholesky(C)


@pytest.mark.parametrize("pattern", [[[1, 1], [0, 1]], [[0, 1], [1, 1]], [[1, 0, 0], [0, 1, 0]]])
def test_malformed_patterns_are_refused(pattern):
    with pytest.raises(ValueError, match="must be symmetric"):
        analyse(sparse.csr_array(pattern))


def test_missing_cholmod_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "sksparse", None)
    with pytest.raises(ValueError, match=r"sommerpy\[cholmod\]"):
        analyse(grid(3), "cholmod")


class NewCholeskyFactor:
    """What we use of scikit-sparse 0.5, which does not build against Debian 12's SuiteSparse."""

    def __init__(self, A, *, supernodal_mode, order, lower):
        self.perm = np.arange(A.shape[0])[::-1]

    def get_perm(self):
        return self.perm

    def copy(self):
        return copy(self)

    def factorize(self, A):
        self.L = np.linalg.cholesky(A.toarray()[np.ix_(self.perm, self.perm)])

    def get_factor(self):
        return sparse.csc_array(self.L)


def test_cholmod_through_the_interface_of_scikit_sparse_0_5(monkeypatch):
    cholmod = SimpleNamespace(CholeskyFactor=NewCholeskyFactor)
    monkeypatch.setitem(sys.modules, "sksparse", SimpleNamespace(cholmod=cholmod))
    C = grid(6)
    assert_factors(analyse(C, "cholmod").factorise(C.data), C)


def test_a_blas_with_64_bit_integers_is_refused(method, monkeypatch):
    monkeypatch.setattr("scipy.show_config", lambda mode: {"Build Dependencies": {"blas": {"cython blas ilp64": True}}})
    with pytest.raises(ValueError, match="32-bit integers.*Install SciPy from PyPI"):
        analyse(grid(3), method)


def test_an_ill_conditioned_inverse_is_as_accurate_as_the_condition_allows():
    C = sparse.csr_array(crossed(3000, 1, 30, 300, 600) - (1 - 1e-5) * sparse.eye_array(931))
    inverse, entries = np.linalg.inv(C.toarray()), C.tocoo()
    error = analyse(C).factorise(C.data).selected_inverse() - inverse[entries.row, entries.col]
    assert abs(error).max() < np.finfo(float).eps * np.linalg.cond(C.toarray()) * abs(inverse).max()


def test_costs_of_a_full_matrix():
    analysis = analyse(MATRICES["full"]())
    assert analysis.entries == 300 * 301 / 2
    assert analysis.flops == pytest.approx(300**3 / 3)
    assert analysis.bytes > 2 * 8 * analysis.entries


def fill(C, order):
    return np.count_nonzero(np.linalg.cholesky(C.toarray()[np.ix_(order, order)]))


@pytest.mark.parametrize("name", MATRICES)
def test_a_second_order_is_kept_only_if_cheaper(name, monkeypatch):
    C = MATRICES[name]()
    first = analyse(C)
    monkeypatch.setattr(sparse_cholesky, "WORTH_SECOND_ORDER", 0)
    best = analyse(C)
    assert best.flops <= first.flops
    assert_factors(best.factorise(C.data), C)


@pytest.mark.parametrize("name", ["filling", "grid", "dense rows"])
def test_a_crowded_pool_gives_the_same_order(name, monkeypatch):
    C = MATRICES[name]()
    roomy = minimum_degree(C)
    monkeypatch.setattr(ordering, "POOL_ROOM", 1)
    np.testing.assert_array_equal(minimum_degree(C), roomy)


def test_a_tree_is_ordered_without_fill():
    child = np.arange(1, 400)
    parent = np.random.default_rng(4).integers(child)
    identity = sparse.eye_array(400, format="csr")
    C = gram(identity[child] - identity[parent])
    assert fill(C, minimum_degree(C)) == 400 + 399


@pytest.mark.parametrize("name", ["filling", "grid", "dense rows", "traits"])
def test_fill_is_close_to_that_of_superlu_minimum_degree(name):
    C = MATRICES[name]()
    order = minimum_degree(C)
    assert sorted(order) == list(range(C.shape[0]))
    assert fill(C, order) < 1.1 * fill(C, np.argsort(sparse.linalg.splu(C.tocsc(), "MMD_AT_PLUS_A").perm_c))


@pytest.mark.parametrize("n", [0, 1, 300])
@pytest.mark.parametrize("layout", "CF")
def test_dense_factor(n, layout):
    W = np.random.default_rng(5).normal(size=(4, n))
    C = np.array(W.T @ W + np.eye(n), order=layout)
    kept = C.copy()
    assert_factors(DenseCholesky(C), sparse.csr_array(kept))
    np.testing.assert_array_equal(C, kept)
    np.testing.assert_allclose(DenseCholesky(C, overwrite=True).inverse(), np.linalg.inv(kept), atol=1e-11)


def test_one_off_factor_is_dense_only_when_small_or_full():
    for C, is_dense in [(grid(10), True), (grid(26), False), (sparse.csr_array(np.eye(650) + 0.1), True)]:
        for factor in (cholesky(C.tocoo()), cholesky(C.toarray())):
            assert isinstance(factor, DenseCholesky) == is_dense
            assert_factors(factor, C)


def test_small_matrices_do_not_import_numba():
    code = "from sommerpy.linalg.cholesky import *; import sys; cholesky(np.eye(9)); assert 'numba' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
