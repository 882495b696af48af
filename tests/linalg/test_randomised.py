"""Low-rank approximations, conjugate gradients and trace estimates against dense algebra."""

import numpy as np
import pytest
from scipy import linalg, sparse
from scipy.sparse.linalg import aslinearoperator

from sommerpy.base.messages import ModelWarning
from sommerpy.linalg.randomised.conjugate import pcg
from sommerpy.linalg.randomised.low_rank import effective_dim, nystrom, nystrom_precond, rpchol
from sommerpy.linalg.randomised.subspace import ShiftedSystem, Subspace
from sommerpy.linalg.randomised.traces import log_det_samples, rademacher, trace_est, trace_samples

N = 120
FORMS = {"dense": np.asarray, "sparse": sparse.csr_array, "operator": aslinearoperator, "function": lambda A: A.dot}


def with_spectrum(values, seed=0):
    Q = linalg.qr(np.random.default_rng(seed).standard_normal((len(values), len(values))))[0]
    return Q * values @ Q.T


DECAYING = with_spectrum(100 * 0.8 ** np.arange(N))
RANK_FIVE = with_spectrum(np.r_[5:0:-1, np.zeros(N - 5)])
B = np.random.default_rng(1).standard_normal((N, 3))


@pytest.mark.parametrize("method", ["accelerated", "simple", "greedy", "uniform"])
def test_rpchol_is_the_nystrom_approximation_on_its_pivots(method):
    low = rpchol(DECAYING, 25, method)
    S = low.pivots
    assert len(set(S)) == 25 and low.entries < 32 * N
    expected = DECAYING[:, S] @ linalg.solve(DECAYING[np.ix_(S, S)], DECAYING[S])
    np.testing.assert_allclose(low.F @ low.F.T, expected, atol=1e-9)
    assert low.trace_path == pytest.approx(1 - np.cumsum(np.square(low.F).sum(axis=0)) / DECAYING.trace())
    assert low.trace_error == low.trace_path[-1] < 0.05
    assert rpchol(RANK_FIVE, 500, method).rank == 5


def test_accelerated_pivots_follow_the_law_of_simple_ones():
    A = np.array([[4.0, 1.9, 0.0], [1.9, 1.0, 0.1], [0.0, 0.1, 1.0]])
    left = A.diagonal() - A**2 / A.diagonal()[:, None]
    law = A.diagonal()[:, None] / A.trace() * left / left.sum(axis=1, keepdims=True)
    seen, rng = np.zeros((3, 3)), np.random.default_rng(0)
    for _ in range(2000):
        seen[tuple(rpchol(A, 2, seed=rng).pivots)] += 1
    assert seen / 2000 == pytest.approx(law, abs=0.035)  # three binomial standard errors


def test_rpchol_stops_at_its_tolerance_and_reads_sparse_matrices():
    path = rpchol(sparse.csr_array(DECAYING), N, tol=0.01).trace_path
    assert path[-1] <= 0.01 < path[-2]


@pytest.mark.parametrize("form", FORMS)
def test_nystrom_recovers_a_low_rank(form):
    low = nystrom(FORMS[form](RANK_FIVE), 12, n=N)
    assert low.values == pytest.approx(np.r_[5:0:-1, np.zeros(7)], abs=1e-9)
    assert low.U * low.values @ low.U.T == pytest.approx(RANK_FIVE, abs=1e-9)
    assert effective_dim(low, 1.0) == (pytest.approx(sum(k / (k + 1) for k in range(6))), 13, False)


@pytest.mark.parametrize("form", FORMS)
def test_pcg_solves_each_column(form):
    right = np.column_stack([B, np.zeros(N)])
    solution = pcg(FORMS[form](DECAYING), right, mu=0.1, tol=1e-11)
    assert solution.x == pytest.approx(linalg.solve(DECAYING + 0.1 * np.eye(N), right), abs=1e-8)
    assert solution.converged.all() and solution.iterations[-1] == 0
    assert [len(path) - 1 for path in solution.residuals] == list(solution.iterations)


def test_a_preconditioner_and_a_warm_start_save_steps():
    plain, precond = pcg(DECAYING, B[:, 0], 0.1), nystrom_precond(rpchol(DECAYING, 50), 0.1)
    quick = pcg(DECAYING, B[:, 0], 0.1, precond)
    assert quick.x == pytest.approx(plain.x, abs=1e-5) and 4 * quick.iterations < plain.iterations
    assert pcg(DECAYING, B[:, 0], 0.1, tol=1e-7, x0=plain.x).iterations == 0
    assert not pcg(DECAYING, B[:, 0], 0.1, maxit=3).converged
    with pytest.warns(ModelWarning, match="built for"):
        pcg(DECAYING, B, 0.2, precond)


def test_xtrace_equals_its_definition():
    rng = np.random.default_rng(2)
    A, omega, expected = DECAYING @ with_spectrum(rng.uniform(1, 2, N), 3), rng.standard_normal((N, 8)), []
    for i in range(8):
        Q = linalg.orth(np.delete(A @ omega, i, axis=1))
        v = omega[:, i] - Q @ (Q.T @ omega[:, i])
        expected.append(np.trace(Q.T @ A @ Q) + (N - 8 + 1) * (v @ A @ v) / (v @ v))
    assert trace_samples("xtrace", omega, A @ omega, A.dot, N) == pytest.approx(expected)


@pytest.mark.parametrize("method", ["xtrace", "hutchinson"])
def test_trace_estimates_are_unbiased_and_know_their_error(method):
    runs = [trace_est(DECAYING, 20, method, seed=seed) for seed in range(200)]
    errors = np.array([run.estimate for run in runs]) - DECAYING.trace()
    assert abs(errors.mean()) < 3 * errors.std() / np.sqrt(200)
    assert np.mean([run.std_error for run in runs]) == pytest.approx(errors.std(), rel=0.35)


def test_xtrace_is_exact_for_a_low_rank():
    assert trace_est(RANK_FIVE, 20).estimate == pytest.approx(15)
    assert trace_est(np.zeros((9, 9)), 4).estimate == 0


@pytest.mark.parametrize("values", [np.linspace(0.5, 9, N), np.repeat([1.0, 4.0], N // 2), np.ones(N)])
def test_lanczos_quadrature_gives_the_quadratic_forms_of_the_logarithm(values):
    A, omega = with_spectrum(values), rademacher(N, 4, np.random.default_rng(0))
    expected = np.diag(omega.T @ with_spectrum(np.log(values)) @ omega)
    assert log_det_samples(A.dot, omega, 25) == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize("room", [N, 12], ids=["roomy", "full"])
def test_a_subspace_solves_for_every_weight(room):
    other, centre = with_spectrum(np.linspace(0, 3, N), 5), np.eye(N) - 1 / N
    space = Subspace([DECAYING.dot, other.dot], centre.dot, N, room, 7)
    space.extend(B)
    for weights in ([1.0, 0.0], [0.5, 2.0], [0.0, 1.0], [0.4, 2.0]):
        V = weights[0] * DECAYING + weights[1] * other + 0.3 * np.eye(N)
        solution, image = space.solve(
            ShiftedSystem(np.array(weights), 0.3, lambda: np.asarray, 1e-10, 500), B, lambda: None
        )
        assert solution.converged.all() and image == pytest.approx(V @ solution.x)
        assert solution.x == pytest.approx(linalg.pinvh(centre @ V @ centre, rtol=1e-10) @ B, abs=1e-8)


def test_one_krylov_space_serves_every_shift():
    space = Subspace([with_spectrum(np.linspace(0, 3, N)).dot], np.asarray, N, N, 0)
    space.extend(B)
    steps = [
        space.solve(ShiftedSystem(np.ones(1), mu, lambda: np.asarray, 1e-6, 99), B, lambda: None)[0].iterations
        for mu in (1, 2)
    ]
    assert steps[0].min() > 5 and not steps[1].any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rpchol(DECAYING.dot, 3), "Use nystrom"),
        (lambda: rpchol(-DECAYING, 3), "not positive semidefinite"),
        (lambda: rpchol(DECAYING, 0), "k must be"),
        (lambda: nystrom(-DECAYING, 3), "not positive semidefinite"),
        (lambda: nystrom(DECAYING.dot, 3), "order must be given"),
        (lambda: nystrom(DECAYING, N + 1), "from 1 to 120"),
        (lambda: nystrom_precond(nystrom(DECAYING, 3), 0.0), "mu must be"),
        (lambda: pcg(-DECAYING, B), "not positive definite"),
        (lambda: pcg(lambda V: V * np.nan, B), "returned NaN"),
        (lambda: pcg(lambda V: V[1:], B), "must return the shape"),
        (lambda: pcg(DECAYING, B[1:]), "120 rows"),
        (lambda: trace_est(B, 4), "square"),
        (lambda: trace_est(DECAYING, 3), "m must be"),
        (lambda: trace_est(DECAYING, 9, "hutchpp"), "method must be"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()
