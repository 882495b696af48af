"""Low-rank approximations A ≈ FF' = UΛU' of a positive-semidefinite matrix, and the preconditioner that they give.

`rpchol` reads about (k + 1) n entries (Chen, Epperly, Tropp and Webber 2025). `nystrom` needs products only, and
either preconditions A + μI for every μ (Frangella, Tropp and Udell 2023):

    M⁻¹ = (λ_l + μ) U (Λ + μI)⁻¹ U' + (I − UU'),      λ_l the smallest kept eigenvalue
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from math import ceil
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy import linalg

from sommerpy.base.arrays import Array, Matrix
from sommerpy.base.checks import choice, whole_number
from sommerpy.linalg.operators import Operator, as_operator

Seed: TypeAlias = int | np.random.Generator | None

NEGLIGIBLE = 1e-12  # a residual pivot below this share of its entry is rounding error
EMPTY_ROUNDS = 50


@dataclass(frozen=True, eq=False)
class LowRank:
    """A ≈ FF', with the factor `F` and the `seed` that drew it."""

    F: Array = field(repr=False)
    seed: Seed = None

    @property
    def rank(self) -> int:
        """The number of columns of F."""
        return self.F.shape[1]

    @cached_property
    def _svd(self) -> tuple[Array, Array, Array]:
        return linalg.svd(self.F, full_matrices=False, check_finite=False)

    @property
    def U(self) -> Array:
        """The eigenvectors of FF'."""
        return self._svd[0]

    @property
    def values(self) -> Array:
        """The eigenvalues of FF', the largest first."""
        return self._svd[1] ** 2


@dataclass(frozen=True, eq=False, kw_only=True)
class PartialCholesky(LowRank):
    """What `rpchol` returns.

    Attributes
    ----------
    pivots
        The columns of A that F reproduces, in the order they were chosen.
    trace_error, trace_path
        tr(A − FF') / tr A, at the end and after each pivot.
    entries
        How many entries of A were read.
    """

    pivots: Array = field(repr=False)
    trace_error: float
    trace_path: Array = field(repr=False)
    entries: int


def rpchol(
    A: Matrix, k: int, method: str = "accelerated", block: int | None = None, tol: float = 0.0, *, seed: Seed = 1
) -> PartialCholesky:
    """Randomly pivoted Cholesky: A ≈ FF' from a few columns of A.

    Parameters
    ----------
    A : dense or sparse matrix, or any relationship
        Positive semidefinite.
    k : int
        The largest rank.
    method : {"accelerated", "simple", "greedy", "uniform"}
        The first two draw pivots in proportion to the residual diagonal, in blocks or one by one. The others take
        its largest entry, or any, and are baselines.
    block : int, optional
        Proposals in each accelerated round. The default is k / 10, and at least 10.
    tol : float
        Stop once `trace_error` is this small.
    seed : int or Generator

    Examples
    --------
    >>> rpchol(np.outer([1, 2, 3], [1, 2, 3]), 2).rank
    1
    """
    choice("method", method, ("accelerated", "simple", "greedy", "uniform"))
    operator = None if callable(A) else as_operator(A)
    if operator is None or not operator.has_entries:
        raise ValueError("rpchol reads entries, which a function does not give. Use nystrom (approx='nystrom').")
    k = min(whole_number("k", k), operator.size)
    block = max(10, ceil(k / 10)) if block is None else whole_number("block", block)
    if not 0 <= tol < 1:
        raise ValueError(f"tol must be at least 0 and below 1, not {tol!r}.")
    return _pivoted_cholesky(operator, k, method, block, max(tol, 1e-13), seed)


def _pivoted_cholesky(A: Operator, k: int, method: str, block: int, tol: float, seed: Seed) -> PartialCholesky:
    diagonal = np.asarray(A.diagonal(), dtype=float)
    trace = diagonal.sum()
    if diagonal.min() < 0 or not trace > 0:
        raise ValueError("The matrix is zero, or not positive semidefinite: its diagonal is zero or negative.")

    rng = np.random.default_rng(seed)
    Ft = np.empty((k, A.size))  # F', a row for each pivot
    d = diagonal.copy()  # the diagonal of A − FF'
    pivots: list[int] = []
    path: list[float] = []
    entries = A.size
    empty_rounds = 0
    while len(pivots) < k and d.sum() > tol * trace and empty_rounds < EMPTY_ROUNDS:
        known = Ft[: len(pivots)]
        proposals = _propose(d, method, block, rng)
        H = A.block(proposals) - known[:, proposals].T @ known[:, proposals]
        if method == "accelerated":
            entries += H.size
        floors = NEGLIGIBLE * diagonal[proposals]
        d[proposals[H.diagonal() <= floors]] = 0.0
        accepted, L = _thin(H, floors, k - len(pivots), rng)
        if not accepted:
            empty_rounds += 1
            continue

        empty_rounds = 0
        chosen = proposals[accepted]
        entries += A.size * len(chosen)
        residual_rows = A.rows(chosen) - known[:, chosen].T @ known
        for pivot, f in zip(chosen, linalg.solve_triangular(L, residual_rows, lower=True)):
            Ft[len(pivots)] = f
            d = np.maximum(d - f**2, 0.0)
            d[pivot] = 0.0
            pivots.append(pivot)
            path.append(d.sum() / trace)
            if path[-1] <= tol:
                break
    return PartialCholesky(
        F=Ft[: len(pivots)].T,
        seed=seed,
        pivots=np.array(pivots),
        trace_error=d.sum() / trace,
        trace_path=np.array(path),
        entries=entries,
    )


def _propose(d: Array, method: str, block: int, rng: np.random.Generator) -> Array:
    if method == "greedy":
        return np.argmax(d, keepdims=True)
    weights = d > 0 if method == "uniform" else d
    count = block if method == "accelerated" else 1
    return rng.choice(len(d), count, p=weights / weights.sum())


def _thin(H: Array, floors: Array, room: int, rng: np.random.Generator) -> tuple[list[int], Array]:
    """Rejection sampling, which gives a block of proposals the law of pivots drawn one by one; and their factor."""
    thresholds = np.maximum(rng.random(len(H)) * H.diagonal(), floors)
    H = H.copy()
    L = np.zeros(H.shape)
    accepted: list[int] = []
    for j, threshold in enumerate(thresholds):
        if len(accepted) < room and H[j, j] > threshold:
            accepted.append(j)
            L[j:, j] = H[j:, j] / np.sqrt(H[j, j])
            H -= np.outer(L[:, j], L[:, j])
    return accepted, L[np.ix_(accepted, accepted)]


def nystrom(A: Matrix, l: int, n: int | None = None, *, seed: Seed = 1) -> LowRank:  # noqa: E741
    """The randomised Nyström approximation AΩ (Ω'AΩ)⁻¹ Ω'A, from `l` products.

    Parameters
    ----------
    A : matrix, LinearOperator or function
        Positive semidefinite.
    l : int
        The rank.
    n : int, optional
        The order of A, if it is a function.
    seed : int or Generator

    Examples
    --------
    >>> nystrom(np.diag([4.0, 1.0, 0.0]), 2).values.round(6).tolist()
    [4.0, 1.0]
    """
    A = as_operator(A, n)
    rank = whole_number("l", l, most=A.size)
    gaussian = np.random.default_rng(seed).standard_normal((A.size, rank))
    omega, _ = linalg.qr(gaussian, mode="economic")
    Y = A.multiply(omega)
    # The shift ν keeps the core positive definite when A has a rank below l.
    least_shift = max(linalg.norm(Y), 1e-100) * np.finfo(float).eps
    for nu in least_shift * 100.0 ** np.arange(6):
        shifted = Y + nu * omega
        try:
            C = linalg.cholesky((omega.T @ shifted + shifted.T @ omega) / 2, lower=True)
        except linalg.LinAlgError:
            continue
        F = linalg.solve_triangular(C, shifted.T, lower=True).T
        U, D, _ = linalg.svd(F, full_matrices=False)
        return LowRank(U * np.sqrt(np.maximum(D**2 - nu, 0.0)), seed)
    raise ValueError("The matrix is not positive semidefinite: it has a negative eigenvalue.")


@dataclass(frozen=True, eq=False)
class NystromPreconditioner:
    """Applies M⁻¹ to a block, for A + μI."""

    approx: LowRank
    mu: float

    def __call__(self, V: Array) -> Array:
        U = self.approx.U
        shifted = self.approx.values + self.mu
        change = shifted[-1:] / shifted - 1
        return V + U @ ((V.T @ U) * change).T


def nystrom_precond(approx: LowRank, mu: float) -> NystromPreconditioner:
    """A preconditioner of A + μI for `pcg`, from the result of `rpchol` or `nystrom`.

    Examples
    --------
    >>> nystrom_precond(nystrom(np.diag([7.0, 1.0]), 2), mu=1.0)(np.array([8.0, 2.0])).round(6).tolist()
    [2.0, 2.0]
    """
    _require_approximation(approx, mu)
    return NystromPreconditioner(approx, mu)


class EffectiveDimension(NamedTuple):
    """The dimension `d_eff`, the `recommended_rank`, and whether the approximation's own rank is `sufficient`."""

    d_eff: float
    recommended_rank: int
    sufficient: bool


def effective_dim(approx: LowRank, mu: float) -> EffectiveDimension:
    """Σ λ / (λ + μ) over the kept eigenvalues, and the rank that keeps the expected condition number below 28.

    Examples
    --------
    >>> effective_dim(nystrom(np.diag([3.0, 1.0]), 2), mu=1.0).recommended_rank
    5
    """
    _require_approximation(approx, mu)
    d_eff = float(np.sum(approx.values / (approx.values + mu)))
    rank = 2 * ceil(1.5 * d_eff) + 1
    return EffectiveDimension(d_eff, rank, approx.rank >= rank)


def _require_approximation(approx: LowRank, mu: float) -> None:
    if not isinstance(approx, LowRank):
        raise ValueError(f"approx must be the result of rpchol or nystrom, not {type(approx).__name__}.")
    if not 0 < mu < np.inf:
        raise ValueError(f"mu must be a positive number, not {mu!r}.")
