"""Least squares on a sparse X, by normal equations in a basis where they are accurate.

The normal equations square the condition number, and a year beside its square and an intercept is enough to ruin
them. So each column that the others all but explain is replaced by its residual on them, computed from X itself:

    Z = XT,   det T = 1,

until no such column is left. That centres a covariate with an offset, within the levels of a factor if need be, and
orthogonalises powers. A residual no larger than rounding error reveals a null vector of X instead.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array, Sparse
from sommerpy.linalg.products import gram
from sommerpy.linalg.sparse.elimination import Elimination, placement

ROUNDING = 1e-13  # of the summed lengths of the columns that cancel
CANCELLED = 1e-9  # a sum this small beside its parts is zero
MAX_PASSES = 30
SKETCH_ENTRIES = 4  # the random sums that each record enters


@dataclass(frozen=True, eq=False)
class Basis:
    """Z = XT[:, live] spans X and is well conditioned once divided by its `lengths`. The rest of T is null vectors."""

    T: sparse.csc_array
    live: Array
    Z: sparse.csc_array
    lengths: Array
    elimination: Elimination


def find_basis(X: Sparse, tolerance: float = 0.0) -> Basis:
    """A residual below `tolerance`, relative to the spread of the covariates that cancel in it, is null too."""
    columns = Z = sparse.csc_array(X, dtype=float)
    p = X.shape[1]
    T = sparse.eye_array(p, format="csc")
    original = lengths = column_lengths(columns)
    live = original > 0
    spreads = _spreads(columns)
    for _ in range(MAX_PASSES):
        kept = np.flatnonzero(live)
        if len(kept) < p:
            Z = Z[:, kept]
            lengths = lengths[kept]
        is_filled = 2 * Z.nnz > Z.shape[0] * Z.shape[1]  # then a sparse product is tens of times slower
        G = sparse.csr_array(gram(Z.toarray(order="C")) if is_filled else Z.T @ Z)
        G.data /= np.repeat(lengths, np.diff(G.indptr)) * lengths[G.indices]
        elimination = Elimination(G)
        aside = elimination.aside
        if not len(aside):
            return Basis(T, live, Z, lengths, elimination)

        B = _without_negligible(elimination.regressions(), elimination.unexplained).tocoo()
        predictors = B.row
        responses = aside[B.col]
        coefficients = B.data * lengths[responses] / lengths[predictors]
        T = T - T @ sparse.csc_array((coefficients, (kept[predictors], kept[responses])), shape=(p, p))
        Z = columns @ T

        lengths = column_lengths(Z)
        rounding = ROUNDING * (abs(T).T @ original)
        spread = (sparse.diags_array(spreads) @ abs(T)).max(axis=0).toarray().ravel()
        live &= lengths > np.maximum(rounding, tolerance * spread)
    raise ValueError("The fixed effects are too nearly collinear to be told apart. Centre or drop some covariates.")


def column_lengths(X: sparse.csc_array) -> Array:
    return np.sqrt(_column_sums(X, X.data**2))


def _column_sums(X: sparse.csc_array, values: Array) -> Array:
    filled = np.diff(X.indptr) > 0
    sums = np.zeros(X.shape[1])
    sums[filled] = np.add.reduceat(values, X.indptr[:-1][filled])
    return sums


def _spreads(X: sparse.csc_array) -> Array:
    """The length of each column about the mean of its non-zeros."""
    counts = np.diff(X.indptr)
    means = _column_sums(X, X.data) / np.maximum(counts, 1)
    return np.sqrt(_column_sums(X, (X.data - np.repeat(means, counts)) ** 2))


def _without_negligible(B: sparse.csc_array, unexplained: Array) -> sparse.csc_array:
    """Drop the smallest coefficients of each regression, while together they explain less than it leaves.

    They would fill in the residual for no gain in conditioning, and blur a null vector with rounding errors.
    """
    for start, stop, allowance in zip(B.indptr, B.indptr[1:], np.maximum(unexplained, 1e-15)):
        coefficients = B.data[start:stop]
        order = np.argsort(abs(coefficients))
        explained = np.cumsum(coefficients[order] ** 2)
        coefficients[order[explained < allowance]] = 0
    B.eliminate_zeros()
    return B


def conditioning(X: Sparse) -> Sparse:
    """T, of determinant one, such that the normal equations of XT are well conditioned after diagonal scaling.

    Columns that need no help are left alone, so that T is usually the identity.

    >>> X = sparse.csr_array([[1.0, 1999.0], [1.0, 2000.0], [1.0, 2001.0]])
    >>> (X @ conditioning(X)).toarray().round(6) + 0
    array([[ 1., -1.],
           [ 1.,  0.],
           [ 1.,  1.]])
    """
    if (abs(X.data) == 1).all():
        return sparse.eye_array(X.shape[1], format="csr")
    return sparse.csr_array(find_basis(X).T)


def random_sums(records: int, columns: int, rng: np.random.Generator) -> Sparse:
    """Random sums of the records. They keep the lengths of this many columns roughly, and dependences exactly."""
    rows = rng.integers(2 * columns + 50, size=SKETCH_ENTRIES * records)
    values = rng.standard_normal(len(rows)) / np.sqrt(SKETCH_ENTRIES)
    return sparse.csr_array((values, (rows, np.arange(len(rows)) // SKETCH_ENTRIES)), (2 * columns + 50, records))


class LeastSquares:
    """Regressions of a vector, or of each column of a block, on an X of full column rank.

    >>> LeastSquares(sparse.csr_array([[1.0, 0.0], [1.0, 1.0], [1.0, 2.0]])).coefficients(np.array([1.0, 3.0, 5.0]))
    array([1., 2.])
    """

    def __init__(self, X: Sparse) -> None:
        self._basis = find_basis(X)

    def coefficients(self, B: Array) -> Array:
        basis = self._basis
        on_Z, _ = self._fit(B)
        live_columns = placement(np.flatnonzero(basis.live), len(basis.live))
        return basis.T @ (live_columns @ on_Z)

    def residuals(self, B: Array) -> Array:
        return self._fit(B)[1]

    def sketched_residuals(self, S: Sparse, mapped: Callable[[Sparse], Array]) -> Array:
        """S times the residuals of a block B that is known only by `mapped`, which gives MB for any sparse M."""
        Z = self._basis.Z
        lengths = self._basis.lengths[:, None]
        coefficients = self._basis.elimination.solve(mapped(Z.T) / lengths) / lengths
        return mapped(S) - (S @ Z) @ coefficients

    def _fit(self, B: Array) -> tuple[Array, Array]:
        Z = self._basis.Z
        lengths = self._basis.lengths[:, None]
        residuals = np.array(B[:, None] if B.ndim == 1 else B, dtype=float)
        coefficients = np.zeros((Z.shape[1], residuals.shape[1]))
        for _ in range(2):  # the second pass recovers the digits that an offset in B costs the first
            step = self._basis.elimination.solve(Z.T @ residuals / lengths) / lengths
            coefficients += step
            residuals -= Z @ step
        if B.ndim == 1:
            return coefficients[:, 0], residuals[:, 0]
        return coefficients, residuals
