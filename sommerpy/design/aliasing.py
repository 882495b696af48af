"""Which columns of X the earlier ones already span, and which combinations of effects the data then determine.

Column j is aliased exactly when some null vector of X has its last non-zero at j, so the aliased columns are the
pivots of the null space in echelon form. A row l is estimable when l v = 0 for every null vector v.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array, Sparse, indicators, panels, with_values
from sommerpy.design.groups import GroupedMatrix
from sommerpy.linalg.least_squares import (
    CANCELLED,
    ROUNDING,
    Basis,
    LeastSquares,
    column_lengths,
    find_basis,
    random_sums,
)

COLLINEAR = 1e-7  # the tolerance of R's lm, but of a covariate's spread, so that an offset does not count


@dataclass(frozen=True, eq=False)
class Aliasing:
    """Attributes
    ----------
    kept
        A mask of the columns that are not aliased.
    null
        A basis of the null space of X.
    slack
        For each null vector v, the most by which a row of X itself misses x v = 0.
    """

    kept: Array
    null: sparse.csc_array
    slack: Array

    def joined(self, later: Aliasing) -> Aliasing:
        """`later` is over the columns that are `kept`, and then further ones. The result is over them all."""
        in_later = np.append(self.kept, np.ones(len(later.kept) - self.kept.sum(), dtype=bool))
        from_own = indicators(np.arange(len(self.kept)), len(in_later)).T
        from_later = indicators(np.flatnonzero(in_later), len(in_later)).T
        null = sparse.hstack([from_own @ self.null, from_later @ later.null], format="csc")
        kept = in_later.copy()
        kept[in_later] = later.kept
        return Aliasing(kept, null, np.append(self.slack, later.slack))

    def estimable(self, rows: Sparse) -> Array:
        return np.diff(self.along_null(rows).indptr) == 0

    def along_null(self, rows: Sparse) -> Sparse:
        """l v for each row l and null vector v, with no entry where that is only rounding error."""
        products = sparse.csr_array(rows @ self.null)
        excess = sparse.csr_array(abs(products) - CANCELLED * (abs(rows) @ abs(self.null)))
        is_real = with_values(excess, excess.data > 4 * self.slack[excess.indices])
        products = sparse.csr_array(products.multiply(is_real))
        products.eliminate_zeros()
        return products


def null_space(X: Sparse) -> Aliasing:
    """As `find_aliasing`, but the columns `kept` are any that span X."""
    p = X.shape[1]
    if not X.shape[0]:
        return Aliasing(np.zeros(p, dtype=bool), sparse.eye_array(p, format="csc"), np.zeros(p))
    basis = find_basis(X, COLLINEAR)
    null = basis.T[:, ~basis.live]
    return Aliasing(basis.live, null, np.empty(0) if basis.live.all() else _column_maxima(X @ null))


def find_aliasing(X: Sparse) -> Aliasing:
    """
    >>> find_aliasing(sparse.csr_array([[1.0, 1, 0, 5], [1, 0, 1, 6], [1, 0, 1, 8]])).kept
    array([ True,  True, False,  True])
    """
    if isinstance(X, GroupedMatrix):
        return _with_groups(X)
    basis = find_basis(X, COLLINEAR)
    null = basis.T[:, ~basis.live]
    if basis.live.all():
        return Aliasing(basis.live, null, np.empty(0))
    columns = sparse.csc_array(X)
    lengths = column_lengths(columns)
    misses = columns @ null
    kept = lengths > 0
    entangled = kept[~basis.live]
    if entangled.any():
        scaled = sparse.csc_array(sparse.diags_array(lengths) @ null[:, entangled])
        noise = np.maximum(column_lengths(misses)[entangled], ROUNDING * _column_maxima(scaled))
        evened = sparse.csc_array(sparse.diags_array(1 / _amplification(basis, lengths)) @ scaled)
        kept[_last_pivots(evened, noise)] = False
        if kept.sum() != basis.live.sum() or not find_basis(columns[:, kept]).live.all():
            raise ValueError(
                "The fixed effects are so nearly collinear that the aliased ones cannot be told from the rest. "
                "Centre the covariates, or use poly() for their powers."
            )
    return Aliasing(kept, null, _column_maxima(misses))


def _with_groups(X: GroupedMatrix) -> Aliasing:
    """The groups come last. What the other columns leave of them is judged by random sums of the records."""
    is_group = X.is_group
    first = find_aliasing(X.plain[:, ~is_group])
    plain = X.plain[:, ~is_group][:, first.kept]
    groups = X[:, is_group]
    regression = LeastSquares(plain)
    n, count = groups.shape
    S = random_sums(n, count, np.random.default_rng(0))
    sums = groups.mapped(S)
    left = regression.sketched_residuals(S, lambda M: sums if M is S else groups.mapped(M))
    left *= np.linalg.norm(left, axis=0) > COLLINEAR * np.linalg.norm(sums, axis=0)
    among = find_aliasing(sparse.csr_array(left))

    null = [sparse.csc_array((plain.shape[1] + count, 0))]
    slack = [np.zeros(0)]
    for run in panels(among.null.shape[1], n):
        g = among.null[:, run].toarray()
        G = groups @ g
        b = regression.coefficients(G)
        b[np.abs(b) * column_lengths(plain.tocsc())[:, None] < ROUNDING * np.linalg.norm(G, axis=0)] = 0.0
        null.append(sparse.csc_array(np.vstack([-b, g])))
        slack.append(np.abs(G - plain @ b).max(axis=0))
    kept = np.append(np.ones(plain.shape[1], dtype=bool), among.kept)
    return first.joined(Aliasing(kept, sparse.hstack(null, format="csc"), np.concatenate(slack)))


def _column_maxima(matrix: sparse.csc_array) -> Array:
    return abs(matrix).max(axis=0).toarray().ravel()


def _amplification(basis: Basis, lengths: Array) -> Array:
    """How far past ROUNDING each column's entry in a null vector can be off: far, for a timestamp and its intercept."""
    to_columns = sparse.diags_array(lengths) @ basis.T[:, basis.live] @ sparse.diags_array(1 / basis.lengths)
    return np.maximum(1, column_lengths(sparse.csc_array(to_columns.T)) * 10 * np.finfo(float).eps / ROUNDING)


@dataclass
class _NullVector:
    """Entries by column, in units that make them all as accurate. Those below `noise` are zero."""

    entries: dict[int, float]
    noise: float

    def eliminate(self, column: int, pivot: _NullVector) -> None:
        ratio = self.entries[column] / pivot.entries[column]
        self.noise = float(np.hypot(self.noise, ratio * pivot.noise))
        for j, value in pivot.entries.items():
            before = self.entries.pop(j, 0.0)
            after = before - ratio * value
            if abs(after) > max(CANCELLED * abs(before), self.noise):
                self.entries[j] = after


def _last_pivots(null: sparse.csc_array, noises: Array) -> list[int]:
    """Gaussian elimination from the last column backwards."""
    ending: dict[int, list[_NullVector]] = defaultdict(list)
    queue: list[int] = []

    def enqueue(vector: _NullVector) -> None:
        if vector.entries:
            last = max(vector.entries)
            if last not in ending:
                heapq.heappush(queue, -last)
            ending[last].append(vector)

    for start, stop, noise in zip(null.indptr, null.indptr[1:], noises):
        columns = null.indices[start:stop]
        values = null.data[start:stop]
        clear = abs(values) > noise
        enqueue(_NullVector(dict(zip(columns[clear].tolist(), values[clear].tolist())), noise))

    pivots = []
    while queue:
        column = -heapq.heappop(queue)
        pivots.append(column)
        vectors = ending.pop(column)
        # Of the vectors whose entry is about the most accurate, the shortest causes the least fill.
        accuracy = [abs(vector.entries[column]) / vector.noise for vector in vectors]
        enough = max(accuracy) / 10
        accurate = [vector for vector, own in zip(vectors, accuracy) if own >= enough]
        pivot = min(accurate, key=lambda vector: len(vector.entries))
        for vector in vectors:
            if vector is not pivot:
                vector.eliminate(column, pivot)
                enqueue(vector)
    return pivots
