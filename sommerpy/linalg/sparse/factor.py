"""The sparse factorisation PCP' = LL': one analysis of the pattern, then a factor for each set of values."""

import math
from collections.abc import Callable
from functools import cached_property
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array, Matrix, Sparse, spans, with_values
from sommerpy.linalg.sparse import supernodal
from sommerpy.linalg.sparse.blas import require_32_bit_integers
from sommerpy.linalg.sparse.ordering import minimum_degree
from sommerpy.linalg.sparse.schedule import Rounds, Schedule, Strips, schedule
from sommerpy.linalg.sparse.symbolic import Graph, Supernodes, find_supernodes
from sommerpy.linalg.threads import allowed_threads, blas_threads, share_out, team

# Of a block of right-hand sides, which reads all of L once.
BLOCK_BYTES = 2**27
WIDEST_BLOCK = 128
NARROWEST_BLOCK = 8  # that is split off for another thread
MOVED_AT_ONCE = 2**18  # entries, by one thread
WORTH_SECOND_ORDER = 3e3  # flops for each entry of the pattern


class Analysis:
    """What the factors of one symmetric pattern share. Nothing of the size of L exists before `factorise`.

    Attributes
    ----------
    flops : float
        Of one factorisation. A selected inverse takes twice as many.
    entries : int
        Of L, with the zeros that pad its supernodes.
    bytes : int
        The peak for one factor and its selected inverse.
    """

    def __init__(self, pattern: Sparse) -> None:
        require_32_bit_integers()
        self._mirror = _mirror_entries(pattern)
        self.supernodes = self._find_supernodes(pattern)
        height, width = self.supernodes.panel_shapes
        self.height = height
        self.width = width
        self._stored = int(height @ width)
        self._strip = int(height.max(initial=0) * width.max(initial=0))
        self.flops = self.supernodes.flops
        self.entries = self._stored - int(width @ (width - 1)) // 2
        self.bytes = 16 * self._stored + 8 * self._strip + 4 * int(height.sum()) + 32 * pattern.nnz

    def _find_supernodes(self, pattern: Sparse) -> Supernodes:
        """Pivoting by fill often saves a tenth of the flops and sometimes doubles them, so it gets a second try."""
        tried = []
        for by_fill in (False, True):
            graph = Graph.of(pattern.indptr, pattern.indices, minimum_degree(pattern, by_fill))
            tried.append(find_supernodes(graph))
            if tried[-1].flops <= WORTH_SECOND_ORDER * pattern.nnz:
                break
        return min(tried, key=lambda supernodes: supernodes.flops)

    @cached_property
    def slots(self) -> Array:
        """Where L stores each entry of the pattern, or its mirror image."""
        return self._placed[0]

    @cached_property
    def _placed(self) -> tuple[Array, Array]:
        """The slots, and marks on the entries that L stores as they are."""
        slots = self.supernodes.slots(self.supernodes.graph)
        is_stored = slots >= 0
        np.maximum(slots, slots.take(self._mirror), out=slots)
        del self._mirror  # as large as the pattern, and of no further use
        return slots, is_stored

    @cached_property
    def diagonal(self) -> Array:
        """Where L stores its diagonal."""
        first, offset, top, bottom, _, owner = self.supernodes.panels
        height = (bottom - top)[owner]
        column_in_panel = np.arange(len(owner)) - first[owner]
        return offset[owner] + column_in_panel * (height + 1)

    def factorise(self, values: Array) -> "SparseCholesky":
        """The factor of the matrix with these values on the pattern; `LinAlgError` unless it is positive definite."""
        L = self._factor(np.ascontiguousarray(values, float)) if np.isfinite(values).all() else None
        if L is None or not np.isfinite(L[self.diagonal]).all():
            raise np.linalg.LinAlgError("The matrix is not positive definite.")
        return SparseCholesky(self, L)

    def _factor(self, values: Array) -> Array | None:
        L = self.zeros()
        slots, is_stored = self._placed

        def load(part: slice) -> None:
            supernodal.load(slots[part], is_stored[part], values[part], L)

        list(share_out(load, spans(len(slots), MOVED_AT_ONCE)))
        is_definite = self.run(supernodal.eliminate, self.schedule.upward, L)
        return L if is_definite else None

    def zeros(self) -> Array:
        return np.zeros(self._stored)

    @cached_property
    def schedule(self) -> Schedule:
        return schedule(self.supernodes.panels)

    def run(self, kernel: Callable[..., bool], rounds: Rounds, *arrays: Array) -> bool:
        """Run a kernel over all strips, unless it fails."""
        layout = self.supernodes.panels

        def do(task: Strips) -> bool:
            place_of, places = np.empty((2, len(layout.owner)), np.uint32)
            return kernel(layout, task, *arrays, place_of, places, np.empty(self._strip))

        with team(max(map(len, rounds), default=0)) as each, blas_threads(0):
            return all(all(each(do, tasks)) for tasks in rounds)


class SparseCholesky:
    """A sparse factor, made by `Analysis.factorise`. `log_det` is log|C|."""

    def __init__(self, analysis: Analysis, L: Array) -> None:
        self._analysis = analysis
        self._L = L
        self.log_det = 2 * float(np.log(L[analysis.diagonal]).sum())

    def solve(self, B: Array) -> Array:
        """C⁻¹B, for a vector or a block of columns."""
        graph = self._analysis.supernodes.graph
        if len(B) != len(graph.order):
            raise ValueError(f"The right-hand side has {len(B)} rows, but the matrix has {len(graph.order)}.")
        if not B.size:
            return np.zeros(B.shape)
        columns = B.reshape(len(B), -1)
        solution = np.empty(columns.shape)

        def solve_block(block: slice) -> None:
            X = self._forward(columns[:, block])
            self._sweep(supernodal.solve_backward, X)
            solution[:, block] = X.take(graph.turn, axis=0)

        blocks = _blocks(*columns.shape)
        with team(len(blocks)) as each, blas_threads(0):  # in this order, as the team counts the threads of BLAS
            list(each(solve_block, blocks))
        return solution.reshape(B.shape)

    def sandwich(self, B: Matrix) -> Array:
        """B'C⁻¹B, from the forward solve alone. Where B is sparse, each block of L⁻¹B keeps only its filled rows."""
        total = np.zeros((B.shape[1],) * 2)
        if not B.shape[0] * B.shape[1]:
            return total
        B = B.tocsc() if sparse.issparse(B) else B
        blocks = _blocks(*B.shape)

        def half(block: slice) -> FilledRows:
            X = self._forward(B[:, block])
            return FilledRows.of(X) if sparse.issparse(B) else FilledRows(np.ones(len(X), bool), X)

        def multiply(pair: tuple[int, int]) -> None:
            i, j = pair
            total[blocks[i], blocks[j]] = halves[i].inner(halves[j])
            total[blocks[j], blocks[i]] = total[blocks[i], blocks[j]].T

        with team(len(blocks)) as each, blas_threads(0):
            halves = list(each(half, blocks))
            list(each(multiply, list(combinations_with_replacement(range(len(blocks)), 2))))
        return total

    def _forward(self, B: Matrix) -> Array:
        """L⁻¹PB."""
        order = self._analysis.supernodes.graph.order
        X = B[order].toarray(order="C") if sparse.issparse(B) else B.take(order, axis=0)
        X = np.ascontiguousarray(X, float)
        self._sweep(supernodal.solve_forward, X)
        return X

    def _sweep(self, kernel: Callable[..., None], X: Array) -> None:
        analysis = self._analysis
        kernel(analysis.supernodes.panels, self._L, X, np.empty(X.shape[1] * analysis.height.max()))

    def selected_inverse(self) -> Array:
        """The entries of C⁻¹ on the pattern, aligned with its data."""
        Z = self._inverse()
        slots = self._analysis.slots
        values = np.empty(len(slots))
        list(
            share_out(lambda part: Z.take(slots[part], out=values[part], mode="clip"), spans(len(slots), MOVED_AT_ONCE))
        )
        return values

    def inverse_diagonal(self) -> Array:
        """diag(C⁻¹)."""
        turn = self._analysis.supernodes.graph.turn
        return self._inverse()[self._analysis.diagonal[turn]]

    def _inverse(self) -> Array:
        analysis = self._analysis
        Z = analysis.zeros()
        analysis.run(supernodal.invert, analysis.schedule.downward, self._L, Z)
        return Z


class FilledRows(NamedTuple):
    """A matrix without its rows of zeros."""

    is_filled: Array
    values: Array

    @classmethod
    def of(cls, X: Array) -> "FilledRows":
        is_filled = np.asarray(X.any(axis=1))
        return cls(is_filled, X[is_filled])

    def inner(self, other: "FilledRows") -> Array:
        """X'Y."""
        return self._among(other.is_filled).T @ other._among(self.is_filled)

    def _among(self, rows: Array) -> Array:
        kept = rows[self.is_filled]
        return self.values if kept.all() else self.values[kept]


def _blocks(rows: int, columns: int) -> list[slice]:
    """Runs of right-hand sides, each solved by one thread."""
    widest = np.clip(BLOCK_BYTES // (8 * rows), 1, WIDEST_BLOCK)
    count = max(math.ceil(columns / widest), min(allowed_threads(), columns // NARROWEST_BLOCK))
    return spans(columns, math.ceil(columns / count))


def _mirror_entries(pattern: Sparse) -> Array:
    """For each entry (i, j), the position of (j, i). The kernels trust the pattern, so it is checked here."""
    numbers = np.arange(1, pattern.nnz + 1, dtype=pattern.indptr.dtype)
    numbered = with_values(pattern, numbers)
    mirrored = numbered.tocsc()
    symmetric = np.array_equal(mirrored.indptr, pattern.indptr) and np.array_equal(mirrored.indices, pattern.indices)
    if not (symmetric and numbered.has_canonical_format and numbered.diagonal().all()):
        raise ValueError("The pattern must be symmetric, with sorted indices, no duplicates and a full diagonal.")
    return mirrored.data - 1
