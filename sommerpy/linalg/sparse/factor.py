"""The sparse factorisation PCP' = LL': one analysis of the pattern, then a factor for each set of values."""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array, Matrix, Sparse, panels
from sommerpy.linalg.products import gram, sparse_gram
from sommerpy.linalg.sparse import supernodal
from sommerpy.linalg.sparse.blas import require_32_bit_integers
from sommerpy.linalg.sparse.ordering import minimum_degree
from sommerpy.linalg.sparse.symbolic import Graph, Supernodes, find_supernodes
from sommerpy.linalg.threads import blas_threads

BATCH_FLOPS = 1e10  # between returns to Python, where an interrupt is noticed
MOVE_FLOPS = 50.0  # take as long as gathering or scattering one entry
LARGE_PANEL_FLOPS = 2e7  # below this, waking BLAS threads costs more than they save
WHOLE_BYTES = 2**28  # of a block of right-hand sides that is solved at once
WORTH_SECOND_ORDER = 2e4  # flops for each entry of the pattern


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
        slots = self.supernodes.slots(self.supernodes.graph)
        return np.maximum(slots, slots[self._mirror])

    @cached_property
    def diagonal(self) -> Array:
        """Where L stores its diagonal."""
        first, offset, top, bottom, _, owner = self.supernodes.panels
        height = (bottom - top)[owner]
        column_in_panel = np.arange(len(owner)) - first[owner]
        return offset[owner] + column_in_panel * (height + 1)

    def factorise(self, values: Array) -> "SparseCholesky":
        """The factor of the matrix with these values on the pattern; `LinAlgError` unless it is positive definite."""
        L = self._factor(np.asarray(values, float)) if np.isfinite(values).all() else None
        if L is None or not np.isfinite(L[self.diagonal]).all():
            raise np.linalg.LinAlgError("The matrix is not positive definite.")
        return SparseCholesky(self, L)

    def _factor(self, values: Array) -> Array | None:
        L = self.zeros()
        L[self.slots] = values
        is_definite = self.sweep(supernodal.eliminate, self.height**2 / 2, L, *self.scratch())
        return L if is_definite else None

    def zeros(self) -> Array:
        return np.zeros(self._stored)

    def scratch(self) -> tuple[Array, Array]:
        return np.empty(self.height.max(initial=0), np.int64), np.empty(self._strip)

    def sweep(self, kernel: Callable[..., bool | None], touched: Array, *arrays: Array, backward: bool = False) -> bool:
        """Run a kernel over the panels, unless it fails. Each column of panel s updates `touched[s]` entries."""
        flops = 2.0 * self.width * touched
        costs = flops + MOVE_FLOPS * touched
        parallel = np.where(flops > LARGE_PANEL_FLOPS, flops, 0)
        batches = list(_batches(costs))
        if backward:
            batches.reverse()
        for start, stop in batches:
            shared = parallel[start:stop].sum()
            is_mostly_parallel = 2 * shared > costs[start:stop].sum()
            with blas_threads(shared if is_mostly_parallel else 0):
                if kernel(self.supernodes.panels, start, stop, *arrays) is False:
                    return False
        return True


class SparseCholesky:
    """A sparse factor, made by `Analysis.factorise`. `log_det` is log|C|."""

    def __init__(self, analysis: Analysis, L: Array) -> None:
        self._analysis = analysis
        self._L = L
        self.log_det = 2 * float(np.log(L[analysis.diagonal]).sum())

    def solve(self, B: Array) -> Array:
        """C⁻¹B, for a vector or a block of columns."""
        analysis = self._analysis
        graph = analysis.supernodes.graph
        if len(B) != len(graph.order):
            raise ValueError(f"The right-hand side has {len(B)} rows, but the matrix has {len(graph.order)}.")
        if not B.size:
            return np.zeros(B.shape)
        X = np.ascontiguousarray(B.reshape(len(B), -1)[graph.order], float)
        touched = X.shape[1] * analysis.height
        work = np.empty(touched.max())
        analysis.sweep(supernodal.solve_forward, touched, self._L, X, work)
        analysis.sweep(supernodal.solve_backward, touched, self._L, X, work, backward=True)
        return X[graph.turn].reshape(B.shape)

    def sandwich(self, B: Matrix) -> Array:
        """B'C⁻¹B, from the forward solve alone. Most rows of L⁻¹B are as sparse as those of B, and are kept so."""
        order = self._analysis.supernodes.graph.order
        B = B[order].tocsc() if sparse.issparse(B) else B[order]
        if 8 * B.shape[0] * B.shape[1] <= WHOLE_BYTES:
            return gram(self._forward(B))
        halves = [sparse.csr_array(self._forward(B[:, part])) for part in panels(B.shape[1], B.shape[0])]
        return sparse_gram(sparse.hstack(halves, format="csr"))

    def _forward(self, B: Matrix) -> Array:
        X = B.toarray(order="C") if sparse.issparse(B) else np.array(B, float, order="C")
        if X.size:
            touched = X.shape[1] * self._analysis.height
            self._analysis.sweep(supernodal.solve_forward, touched, self._L, X, np.empty(touched.max()))
        return X

    def selected_inverse(self) -> Array:
        """The entries of C⁻¹ on the pattern, aligned with its data."""
        return self._inverse()[self._analysis.slots]

    def inverse_diagonal(self) -> Array:
        """diag(C⁻¹)."""
        turn = self._analysis.supernodes.graph.turn
        return self._inverse()[self._analysis.diagonal[turn]]

    def _inverse(self) -> Array:
        analysis = self._analysis
        Z = analysis.zeros()
        analysis.sweep(supernodal.invert, analysis.height**2, self._L, Z, *analysis.scratch(), backward=True)
        return Z


def _batches(costs: Array) -> Iterator[tuple[int, int]]:
    cuts = np.flatnonzero(np.diff(np.cumsum(costs) // BATCH_FLOPS)) + 1
    return pairwise([0, *cuts.tolist(), len(costs)])


def _mirror_entries(pattern: Sparse) -> Array:
    """For each entry (i, j), the position of (j, i). The kernels trust the pattern, so it is checked here."""
    numbered = sparse.csr_array((np.arange(1, pattern.nnz + 1), pattern.indices, pattern.indptr), pattern.shape)
    mirrored = numbered.tocsc()
    symmetric = np.array_equal(mirrored.indptr, pattern.indptr) and np.array_equal(mirrored.indices, pattern.indices)
    if not (symmetric and numbered.has_canonical_format and numbered.diagonal().all()):
        raise ValueError("The pattern must be symmetric, with sorted indices, no duplicates and a full diagonal.")
    return mirrored.data - 1
