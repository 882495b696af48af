"""The cone of the solutions of Ac ≥ 0, for a sparse A of full column rank.

By Tucker's theorem each row a is of one of two kinds. Either some c in the cone has a·c > 0, or the row is *balanced*:
some λ ≥ 0 with A'λ = 0 gives it a positive weight, and then a·c = 0 throughout the cone.

Residuals r of a regression on A with weights w have A'(wr) = 0. So one regression whose residuals are all positive
proves that its rows are balanced, and Newton's steps for Σ log(1 + exp(−a·c)) lead to such weights. Linear programmes
decide only what that leaves open.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import expit

from sommerpy.base.arrays import Array, Matrix, Sparse, entry_rows, number_rows, used_columns, with_values
from sommerpy.linalg.least_squares import CANCELLED, LeastSquares, find_basis

LEAST_WEIGHT = 1e-6  # in λ, which is far above the rounding error of A'λ
LEAST_PULL = 1e-5  # so that rows far inside the cone still get such a weight
STEPS = 24
WARM_STEPS = 10  # the most before rows that still run away are set aside
FIRST_ROWS = 1000  # of a linear programme, beside a few for each column
MOST_PAIRS = 2e7  # of rows, in a test that only saves programmes


class Finding(NamedTuple):
    """Some of the `balanced` rows or, if there are none, a point `inside` the cone: Ac > 0."""

    balanced: Array
    inside: Array


def examine(A: Sparse) -> Finding:
    """A has no empty row.

    >>> examine(sparse.csr_array([[1.0, 0.0], [-2.0, 0.0], [1.0, 1.0]])).balanced
    array([ True,  True, False])
    """
    scales = _column_scales(A)
    rows, kinds = _distinct(A @ scales)
    balanced, eta = _newton(rows)
    c = np.zeros(A.shape[1])
    if not balanced.any():
        balanced, c = _by_programmes(rows, eta)
    return Finding(balanced[kinds], scales @ c)


def is_surely_balanced(A: Array) -> bool:
    """A quick proof for all the rows of a small dense matrix. Its failure proves nothing."""
    return bool(_newton(A)[0].all())


def signs_inside(A: Sparse, inside: Array, L: Sparse) -> Array:
    """The sign that each row l gives l·c at all points inside the cone, or NaN if that varies. No row is empty.

    It is +1 exactly when l is a sum of rows of A with weights that are not negative (Farkas' lemma).
    """
    scales = _column_scales(A)
    c = inside / scales.diagonal()
    signs = np.where(L @ inside < 0, -1.0, 1.0)
    rows, kinds = _distinct(sparse.vstack([A, sparse.diags_array(signs) @ L], format="csr") @ scales)
    count = kinds[: A.shape[0]].max() + 1  # the rows of A come first, and need no proof
    is_positive = np.r_[np.ones(count, dtype=bool), _are_spanned(rows[:count], c, rows[count:])]
    return np.where(is_positive[kinds[A.shape[0] :]], signs, np.nan)


def _column_scales(A: Sparse) -> Any:
    largest = np.zeros(A.shape[1])
    np.maximum.at(largest, A.indices, abs(A.data))
    return sparse.diags_array(1 / np.where(largest > 0, largest, 1.0), format="csr")


def _unit_rows(A: Sparse) -> Sparse:
    return with_values(A, A.data / (abs(A) @ np.ones(A.shape[1]))[entry_rows(A)])


def _distinct(A: Sparse) -> tuple[Sparse, Array]:
    """The rows that differ in direction, in order of first appearance, and which of them each row is."""
    A = _unit_rows(A)
    fingerprints = A @ np.random.default_rng(0).normal(size=(A.shape[1], 2))
    kinds = number_rows(fingerprints.round(13).T + 0.0)  # without −0
    firsts = np.flatnonzero(np.diff(np.maximum.accumulate(kinds), prepend=-1))
    return A[firsts], kinds


def _newton(A: Matrix) -> tuple[Array, Array]:
    """Marks the rows that are proved to be balanced, and gives the last Ac of each row."""
    eta = np.zeros(A.shape[0])
    balanced = np.zeros(len(eta), dtype=bool)
    active = np.arange(len(eta))
    loss = np.inf
    is_warm = False
    for step in range(STEPS):
        pull = np.clip(expit(-eta[active]), LEAST_PULL, 1 - LEAST_PULL)
        root = np.sqrt(pull * (1 - pull))
        weights = root * _residuals(A, root, pull / root)
        if (weights > LEAST_WEIGHT).all():
            balanced[active] = True
            break
        eta[active] += (pull - weights) / root**2
        if (eta[active] > LEAST_WEIGHT).all():
            break
        if not is_warm:
            last = loss
            loss = np.logaddexp(0, -eta).sum()
            is_warm = (loss > 0.9 * last and sparse.issparse(A)) or step == WARM_STEPS
        if is_warm:
            stays = weights > pull / 2
            if not (stays.any() and sparse.issparse(A)):  # of a dense matrix, all the rows or none are wanted
                break
            active = active[stays]
            A = A[stays]
    return balanced, eta


def _residuals(A: Matrix, root: Array, b: Array) -> Array:
    """Of b on diag(root) A."""
    if sparse.issparse(A):
        return LeastSquares(with_values(A, A.data * root[entry_rows(A)])).residuals(b)
    Q = np.linalg.qr(root[:, None] * A).Q
    return b - Q @ (Q.T @ b)


def _by_programmes(A: Sparse, eta: Array) -> Finding:
    """Begin with the rows that are lowest in η, and add those that the answer for them does not suit."""
    c = LeastSquares(A).coefficients(eta)
    balanced = np.zeros(len(eta), dtype=bool)
    chosen = np.zeros(len(eta), dtype=bool)
    batch = FIRST_ROWS + 4 * A.shape[1]
    while not balanced.any():
        heights = A @ c
        unsuited = np.flatnonzero(~chosen & (heights <= CANCELLED * (abs(A) @ abs(c))))
        if not len(unsuited):
            break
        _add_lowest(chosen, heights, unsuited if chosen.any() else np.arange(len(eta)), batch)
        balanced[chosen], c = _programme(A[chosen])
    return Finding(balanced, c)


def _add_lowest(chosen: Array, heights: Array, among: Array, count: int) -> None:
    chosen[among[np.argsort(heights[among])[:count]]] = True


def _programme(A: Sparse) -> Finding:
    """Maximise Σ min(λ, 1) over λ ≥ 0 with A'λ = 0. The multipliers are a c that raises every other row to 1."""
    basis = find_basis(A)
    scales = _column_scales(sparse.csr_array(basis.Z))
    columns = _unit_rows(sparse.csr_array(basis.Z @ scales)).T
    count = A.shape[0]
    found = _solve(
        np.repeat([-1.0, 0.0], count),
        A_eq=sparse.hstack([columns, columns]),
        b_eq=np.zeros(columns.shape[0]),
        bounds=np.column_stack([np.zeros(2 * count), np.repeat([1.0, np.inf], count)]),
    )
    return Finding(found.x[:count] > 0.5, -(basis.T[:, basis.live] @ (scales @ found.eqlin.marginals)))


def _are_spanned(A: Sparse, c: Array, L: Sparse) -> Array:
    """Whether each row of L, which has l·c ≥ 0, is a sum of rows of A with weights that are not negative."""
    spanned = np.zeros(L.shape[0], dtype=bool)
    chosen = np.zeros(A.shape[0], dtype=bool)
    _add_lowest(chosen, A @ c, np.arange(A.shape[0]), FIRST_ROWS + 2 * A.shape[1])
    left = np.flatnonzero(~_vanish_nearby(A, c, L))
    while len(left):
        rows = L[left]
        # The least l·c in the cone is zero, or else the −1 at which it is stopped.
        walls = sparse.vstack([A[chosen], rows[[0]]], format="csr")
        room = np.append(np.zeros(chosen.sum()), 1.0)
        found = _solve(rows[[0]].toarray()[0], A_ub=-walls, b_ub=room, bounds=(None, None))
        is_spanned = found.fun > -0.5
        if is_spanned:
            settled = _are_sums(walls[:-1][found.ineqlin.marginals[:-1] < 0], rows)
        else:
            rounding = CANCELLED * abs(found.x).max()
            heights = A @ found.x
            if len(outside := np.flatnonzero(~chosen & (heights < -rounding))):
                _add_lowest(chosen, heights, outside, FIRST_ROWS)
                continue
            settled = rows @ found.x < -rounding
        settled[0] = True
        spanned[left[settled]] = is_spanned
        left = left[~settled]
    return spanned


def _vanish_nearby(A: Sparse, c: Array, L: Sparse) -> Array:
    """Marks the rows l for which the nearest point to c with l·c = 0 is still inside the cone."""
    if np.bincount(A.indices, minlength=A.shape[1])[L.indices].sum() > MOST_PAIRS:
        return np.zeros(L.shape[0], dtype=bool)
    lengths = (L @ c) / (L.multiply(L) @ np.ones(len(c)))
    falls = sparse.coo_array(L @ A.T)
    leaves = lengths[falls.row] * falls.data > 0.999 * (A @ c)[falls.col]
    return np.bincount(falls.row[leaves], minlength=L.shape[0]) == 0


def _are_sums(few: Sparse, L: Sparse) -> Array:
    """Marks the rows of L that are sums of a few independent rows, with weights that are not negative."""
    columns, few = used_columns(few)
    found = np.diff(L[:, columns].indptr) == np.diff(L.indptr)
    targets = L[found][:, columns].toarray().T
    B = few.toarray().T
    weights = np.maximum(np.linalg.lstsq(B, targets)[0], 0)
    found[found] = (abs(B @ weights - targets) < 1e-12).all(axis=0)
    return found


def _solve(cost: Array, **constraints: Any) -> Any:
    from scipy.optimize import linprog

    tolerances = {"primal_feasibility_tolerance": CANCELLED, "dual_feasibility_tolerance": CANCELLED}
    found = linprog(cost, **constraints, method="highs-ds", options=tolerances)
    if not found.success:
        raise np.linalg.LinAlgError(found.message)
    return found
