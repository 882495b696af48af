"""CHOLMOD's ordering and factorisation. Its factor is copied into our panels, for solves and the selected inverse."""

from functools import cached_property
from types import ModuleType

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array, Sparse
from sommerpy.linalg.sparse.factor import Analysis
from sommerpy.linalg.sparse.symbolic import Graph, Supernodes, find_supernodes
from sommerpy.linalg.threads import blas_threads


def _library() -> ModuleType:
    try:
        from sksparse import cholmod
    except ImportError as error:
        raise ValueError(
            "solve.method='cholmod' needs scikit-sparse. Install SuiteSparse (on Debian or Ubuntu: apt-get install "
            "libsuitesparse-dev libopenblas0-pthread), then pip install 'sommerpy[cholmod]'. Or use 'ldlt', "
            "which is built in."
        ) from error
    return cholmod


class _Symbolic:
    """CHOLMOD's analysis of a pattern, through either interface of scikit-sparse: 0.5 renamed every call.

    The supernodal mode is LL', which stops at a negative pivot; the simplicial LDL' would go on.
    """

    def __init__(self, indptr: Array, indices: Array) -> None:
        cholmod = _library()
        matrix = _columns(np.ones(len(indices)), indptr, indices)
        self._is_old = hasattr(cholmod, "analyze")
        if self._is_old:
            self._analysis = cholmod.analyze(matrix, mode="supernodal", ordering_method="amd", use_long=True)
            self.order = self._analysis.P()
        else:
            self._analysis = cholmod.CholeskyFactor(matrix, supernodal_mode="supernodal", order="amd", lower=True)
            self.order = self._analysis.get_perm()

    def root(self, matrix: sparse.csc_matrix) -> Sparse:
        """L, for a matrix with this pattern."""
        if self._is_old:
            return self._analysis.cholesky(matrix).L()
        factor = self._analysis.copy()
        factor.factorize(matrix)
        return factor.get_factor()


def _columns(values: Array, indptr: Array, indices: Array) -> sparse.csc_matrix:
    n = len(indptr) - 1
    matrix = sparse.csc_matrix((values, indices, indptr), (n, n))
    matrix.indptr = indptr.astype(np.int64)
    matrix.indices = indices.astype(np.int64)
    return matrix


class CholmodAnalysis(Analysis):
    """An analysis whose factors CHOLMOD computes."""

    def __init__(self, pattern: Sparse) -> None:
        super().__init__(pattern)
        self.bytes += 40 * self.entries  # CHOLMOD's factor, the copy it hands over, and that copy's slots

    def _find_supernodes(self, pattern: Sparse) -> Supernodes:
        order = _Symbolic(pattern.indptr, pattern.indices).order
        return find_supernodes(Graph.of(pattern.indptr, pattern.indices, order))

    @cached_property
    def _symbolic(self) -> _Symbolic:
        graph = self.supernodes.graph
        return _Symbolic(graph.indptr, graph.indices)

    def __getstate__(self) -> dict[str, object]:
        """CHOLMOD's objects do not pickle; the same analysis is made again when needed."""
        return {name: value for name, value in vars(self).items() if name != "_symbolic"}

    def _factor(self, values: Array) -> Array | None:
        graph = self.supernodes.graph
        try:
            with blas_threads(self.flops):
                theirs = self._symbolic.root(_columns(values, graph.indptr, graph.indices))
        except _library().CholmodNotPositiveDefiniteError:
            return None
        if not np.isfinite(theirs.data).all():
            return None
        theirs.eliminate_zeros()  # its supernodes are padded in other places than ours
        # Our order only rearranges independent branches of its elimination tree, so the entries are the same.
        order = np.argsort(self._symbolic.order)[graph.order]
        slots = self.supernodes.slots(Graph.of(theirs.indptr, theirs.indices, order))
        L = self.zeros()
        L[slots] = theirs.data
        return L
