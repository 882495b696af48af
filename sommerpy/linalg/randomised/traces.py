"""Traces and log-determinants from products with random probes ω_1, …, ω_s. Each probe gives its own estimate t_i.

    Hutchinson    t_i = n ω_i'Aω_i / ω_i'ω_i
    XTrace        t_i = tr(Q_i'AQ_i) + (n − s + 1) v_i'Av_i / v_i'v_i,      v_i = (I − Q_iQ_i') ω_i
    Lanczos       t_i = ω_i'ω_i e_1' log(T_i) e_1 ≈ ω_i' log(A) ω_i

Q_i is an orthonormal basis of AΩ without its column i (Epperly, Tropp and Webber 2024), and T_i is the tridiagonal
matrix of the Lanczos recurrence from ω_i. If A and the probes lie in a subspace, n is its dimension.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from sommerpy.base.arrays import Array, Matrix
from sommerpy.base.checks import choice, whole_number
from sommerpy.linalg.operators import Product, as_operator, column_dots
from sommerpy.linalg.randomised.low_rank import Seed


@dataclass(frozen=True)
class TraceEstimate:
    """The `estimate` and its `std_error`, with the `method`, the number of products `matvecs`, and the `seed`."""

    estimate: float
    std_error: float
    method: str
    matvecs: int
    seed: Seed


def trace_est(A: Matrix, m: int, method: str = "xtrace", n: int | None = None, *, seed: Seed = 1) -> TraceEstimate:
    """Estimate the trace of a square matrix from about `m` products.

    Parameters
    ----------
    A : matrix, LinearOperator or function
    m : int
        At least 4 for XTrace and 2 for Hutchinson's estimator, and at most the order of A.
    method : {"xtrace", "hutchinson"}
        XTrace is far more accurate when a few eigenvalues dominate. Its `std_error` is a guide, not a bound.
    n : int, optional
        The order of A, if it is a function.
    seed : int or Generator

    Examples
    --------
    >>> round(trace_est(np.ones((50, 50)), 10).estimate, 6)
    50.0
    """
    choice("method", method, ("xtrace", "hutchinson"))
    A = as_operator(A, n)
    m = whole_number("m", m, least=4 if method == "xtrace" else 2, most=A.size)
    omega = draw_probes(method, A.size, m, np.random.default_rng(seed))
    t = trace_samples(method, omega, A.multiply(omega), A.multiply, A.size)
    products = len(t) * (2 if method == "xtrace" else 1)
    std_error = t.std(ddof=1) / np.sqrt(len(t))
    return TraceEstimate(float(t.mean()), float(std_error), method, products, seed)


def rademacher(size: int, count: int, rng: np.random.Generator) -> Array:
    return 2.0 * rng.integers(2, size=(size, count)) - 1.0


def draw_probes(method: str, size: int, products: int, rng: np.random.Generator) -> Array:
    """The probes that spend this many products. Their lengths do not matter."""
    if method == "xtrace":
        return rng.standard_normal((size, products // 2))
    return rademacher(size, products, rng)


def trace_samples(method: str, omega: Array, Y: Array, multiply: Product, dimension: int) -> Array:
    """The estimates t_i, given Y = AΩ."""
    if method == "hutchinson":
        return dimension * column_dots(omega, Y) / column_dots(omega, omega)
    Q, singular, right = linalg.svd(Y, full_matrices=False, check_finite=False)
    count = len(singular)
    rank = np.count_nonzero(singular > 1e-11 * singular[0])
    if rank == 0:
        return np.zeros(count)
    if rank < count:  # Q spans the range of A
        Q = Q[:, :rank]
        return np.full(count, np.vdot(Q, multiply(Q)))
    Z = multiply(Q)
    H = Q.T @ Z
    # With Y = QR, the unit columns s_i of R⁻ᵀ give Q_iQ_i' = Q (I − s_i s_i') Q'.
    S = right / singular[:, None]
    S /= linalg.norm(S, axis=0)
    x = Q.T @ omega
    x -= S * column_dots(S, x)
    v = omega - Q @ x
    remainder = column_dots(v, Y - Z @ x) / column_dots(v, v)
    return H.trace() - column_dots(S, H @ S) + (dimension - count + 1) * remainder


def log_det_samples(multiply: Product, omega: Array, steps: int) -> Array:
    """Stochastic Lanczos quadrature: the estimates t_i of log|A|, for a positive-definite A and sign probes."""
    nodes, weights = lanczos_rules(multiply, omega, steps)
    return (weights * np.log(np.maximum(nodes, 1e-300))).sum(axis=1)


def lanczos_rules(multiply: Product, omega: Array, steps: int) -> tuple[Array, Array]:
    """A row of nodes and one of weights for each column ω, with ω'f(A)ω ≈ Σ weights · f(nodes)."""
    size, count = omega.shape
    steps = min(steps, size)
    squares = column_dots(omega, omega)
    alpha = np.ones((steps, count))
    beta = np.zeros((steps + 1, count))
    q = omega / np.sqrt(squares)
    before = np.zeros(omega.shape)
    alive = np.ones(count, dtype=bool)
    for step in range(steps):
        w = multiply(q) - beta[step] * before
        alpha[step, alive] = column_dots(q, w)[alive]
        w -= alpha[step] * q
        length = np.sqrt(column_dots(w, w))
        # A recurrence that has exhausted its Krylov space is exact. The rest of its T is an uncoupled identity.
        alive &= length > 1e-10 * alpha[0]
        beta[step + 1] = length * alive
        before = q
        q = w * np.divide(1.0, length, out=np.zeros(count), where=alive)
    rules = [linalg.eigh_tridiagonal(a, b, lapack_driver="stev") for a, b in zip(alpha.T, beta[1:-1].T)]
    nodes = np.array([values for values, _ in rules])
    shares = np.array([vectors[0] ** 2 for _, vectors in rules])
    return nodes, squares[:, None] * shares
