"""Gaussian elimination of a sparse Gram matrix G = Z'Z that may be singular, or nearly so.

Columns that are orthogonal to each other, as the levels of a factor are, go at once and in closed form:

    G = [D  B; B'  E],  D diagonal,   leaves   E − B'D⁻¹B.

This repeats while it is cheaper than a dense pivoted Cholesky factor, which takes the rest. A pivot is the share of
a column's sum of squares that the columns before it leave unexplained. A column with a small one is set aside.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import linalg, sparse

from sommerpy.base.arrays import Array, Sparse
from sommerpy.base.memory import require_memory

SMALL_PIVOT = 1e-4
ALWAYS_DENSE = 150
FLOPS_PER_SPARSE_ENTRY = 500  # what dense arithmetic gets done while a sparse round handles one entry


@dataclass(frozen=True, eq=False)
class Round:
    columns: Array
    pivots: Array
    multipliers: Sparse  # D⁻¹B, with a column for each of G's


class Elimination:
    """The factorisation of G, which has a unit diagonal.

    Attributes
    ----------
    aside
        The columns that the others all but explain.
    unexplained
        Their pivots.
    """

    def __init__(self, G: Sparse) -> None:
        self.size = G.shape[0]
        self.rounds: list[Round] = []
        self.aside = np.empty(0, dtype=int)
        self.unexplained = np.empty(0)
        left = np.arange(self.size)
        while len(left) > ALWAYS_DENSE:
            pivots = G.diagonal()
            small = pivots < SMALL_PIVOT
            if small.any():
                self._set_aside(left[small], pivots[small])
                G = G[~small][:, ~small]
                left = left[~small]
                continue
            chosen = _orthogonal_set(G)
            dense_cost = len(left) ** 2 * float(chosen.sum())
            sparse_cost = 3.0 * FLOPS_PER_SPARSE_ENTRY * G.nnz
            if dense_cost < sparse_cost and not chosen.all():
                break
            G = self._eliminate(G, left, chosen)
            left = left[~chosen]
        self._finish(G, left)

    def _set_aside(self, columns: Array, pivots: Array) -> None:
        self.aside = np.r_[self.aside, columns]
        self.unexplained = np.r_[self.unexplained, pivots]

    def _eliminate(self, G: Sparse, left: Array, chosen: Array) -> Sparse:
        """One round, which returns E − B'D⁻¹B."""
        pivots = G.diagonal()[chosen]
        B = G[chosen][:, ~chosen]
        most_fill = min(np.sum(np.diff(B.indptr) ** 2.0), B.shape[1] ** 2)
        _require(36 * most_fill, self.size)
        M = sparse.diags_array(1 / pivots) @ B
        placed = sparse.csr_array((M.data, left[~chosen][M.indices], M.indptr), shape=(len(pivots), self.size))
        self.rounds.append(Round(left[chosen], pivots, placed))
        return G[~chosen][:, ~chosen] - B.T.tocsr() @ M

    def _finish(self, G: Sparse, left: Array) -> None:
        """The dense factor of what the rounds have left: R'R over the columns `last`, and R_aside beside R."""
        _require(16 * len(left) ** 2, self.size)
        pivots = G.diagonal()
        R = G.toarray().T
        order = np.arange(len(left))
        rank = 0
        if (pivots >= SMALL_PIVOT).any():  # LAPACK takes its first pivot whatever the tolerance
            R, order, rank, _ = linalg.lapack.dpstrf(R, tol=SMALL_PIVOT, overwrite_a=True)
            order = order - 1
        self.last = left[order[:rank]]
        self.R = np.asfortranarray(R[:rank, :rank])
        self.R_aside = R[:rank, rank:].copy()
        rest = order[rank:]
        explained = (self.R_aside**2).sum(axis=0)
        self._set_aside(left[rest], pivots[rest] - explained)

    def solve(self, B: Array) -> Array:
        """G⁻¹B for a block of columns, when nothing is set aside."""
        B = B.copy()
        for step in self.rounds:
            B -= step.multipliers.T @ B[step.columns]
        B[self.last] = linalg.cho_solve((self.R, False), B[self.last], check_finite=False)
        for step in reversed(self.rounds):
            B[step.columns] = B[step.columns] / step.pivots[:, None] - step.multipliers @ B
        return B

    def regressions(self) -> sparse.csc_array:
        """The coefficients of each column set aside on the columns that were eliminated before it."""
        count = len(self.aside)
        late = np.arange(count - self.R_aside.shape[1], count)  # those that the dense factor set aside
        own = placement(self.aside, self.size)
        coefficients = sparse.csr_array(linalg.solve_triangular(self.R, self.R_aside, check_finite=False))
        V = own - placement(self.last, self.size) @ coefficients @ placement(late, count).T
        for step in reversed(self.rounds):
            V = V - placement(step.columns, self.size) @ (step.multipliers @ V)
        return sparse.csc_array(own - V)


def placement(positions: Array, size: int) -> sparse.csc_array:
    """The columns of the identity at `positions`."""
    count = len(positions)
    return sparse.csc_array((np.ones(count), positions, np.arange(count + 1)), shape=(size, count))


def _orthogonal_set(G: Sparse) -> Array:
    """The columns that meet fewer others than any column they meet: no two of them meet, and they cause little fill."""
    # Ties are broken in a scattered order, or a chain would lose only its first link in each round.
    tie_breaks = np.arange(G.shape[0]) * 0.6180339887498949 % 1
    degree = np.diff(G.indptr) + tie_breaks
    pattern = sparse.csr_array((np.ones(G.nnz, dtype=bool), G.indices, G.indptr), shape=G.shape)
    pattern = pattern + pattern.T  # an entry can cancel on one side of the diagonal alone
    return degree == np.minimum.reduceat(degree[pattern.indices], pattern.indptr[:-1])


def _require(size: float, columns: int) -> None:
    require_memory(size, f"Least squares on {columns:,} fixed effects", "Make a factor with many levels random.")
