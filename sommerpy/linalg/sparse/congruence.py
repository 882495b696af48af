"""C = A'MA on fixed patterns, and the way back from a symmetric S on the pattern of C.

Both go through the rows of C. Row a is gathered in, or spread from, one dense work row, so no entry is searched for.
"""

from itertools import pairwise

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array, Matrix, Sparse, with_values
from sommerpy.linalg.sparse.blas import Address, at, kernel, step
from sommerpy.linalg.sparse.sampled import Rows, rows_of
from sommerpy.linalg.threads import allowed_threads, share_out

WORTH_THREADS = 2e6  # multiplications


class SparseCongruence:
    """For one pattern of A, and one of a symmetric M. C and S are dense, or hold every entry of the product.

    >>> A, M = sparse.csr_array([[1.0, 2.0], [0.0, 1.0]]), sparse.csr_array([[1.0, 0.0], [0.0, 3.0]])
    >>> SparseCongruence(A, M).forward(A, M, None)
    array([[1., 2.],
           [2., 7.]])
    """

    def __init__(self, A: Sparse, M: Sparse) -> None:
        by_column = with_values(A, np.arange(A.nnz)).tocsc()
        self._entries = by_column.data
        self._first = A
        self._first_by_column = rows_of(by_column.T, A.data[self._entries])
        reach = with_values(M, np.ones(M.nnz)) @ np.diff(A.indptr)
        done = np.append(0.0, np.cumsum(reach[by_column.indices]))
        self._work_before = done[by_column.indptr]  # for each row of C

    def _shares(self) -> list[tuple[int, int]]:
        """Runs of rows of C with equal work, one for each thread."""
        total = self._work_before[-1]
        count = allowed_threads() if total > WORTH_THREADS else 1
        cuts = np.searchsorted(self._work_before, total * np.arange(1, count) / count)
        return list(pairwise([0, *cuts.tolist(), len(self._work_before) - 1]))

    def _operands(self, A: Sparse, M: Sparse) -> tuple[Rows, Rows, Rows]:
        starts, rows, values = self._first_by_column
        if A is not self._first:  # a design is the same matrix at every point
            values = np.asarray(A.data[self._entries], float)
        return (starts, rows, values), rows_of(M), rows_of(A)

    def forward(self, A: Sparse, M: Sparse, pattern: Sparse | None) -> Matrix:
        """A'MA, on this pattern or else dense."""
        order = A.shape[1]
        C = np.zeros((order, order)) if pattern is None else with_values(pattern, np.empty(pattern.nnz))
        operands = *self._operands(A, M), _table(C)

        def fill(share: tuple[int, int]) -> None:
            _forward(*operands, *share, pattern is None, np.zeros(order))

        list(share_out(fill, self._shares()))
        return C

    def backward(self, A: Sparse, M: Sparse, S: Matrix, of_A: bool = True) -> tuple[Array, Sparse]:
        """MAS at the entries of A, or nothing if it is not asked for, and ASA' on the pattern of M."""
        operands = *self._operands(A, M), _table(S)
        by_column = np.empty(A.nnz)

        def part(share: tuple[int, int]) -> Array:
            on_M = np.zeros(M.nnz)
            _backward(*operands, *share, not sparse.issparse(S), np.zeros(A.shape[1]), by_column, on_M)
            return on_M

        on_M, *others = share_out(part, self._shares())
        for other in others:
            on_M += other
        if not of_A:
            return np.zeros(0), with_values(M, on_M)
        on_A = np.empty(A.nnz)
        on_A[self._entries] = by_column
        return on_A, with_values(M, on_M)


def _table(C: Matrix) -> Rows:
    """A dense matrix has the same form, with no list of columns."""
    if sparse.issparse(C):
        return rows_of(C)
    by_rows = C if C.flags.c_contiguous else C.T  # it is symmetric
    return np.arange(len(C) + 1) * len(C), np.zeros(0, np.int32), np.ascontiguousarray(by_rows).reshape(-1)


@step
def _addresses(matrix: Rows) -> tuple[Address, Address, Address]:
    return at(matrix[0], 0), at(matrix[1], 0), at(matrix[2], 0)


@kernel
def _forward(At: Rows, M: Rows, A: Rows, C: Rows, start: int, stop: int, is_dense: bool, work: Array) -> None:
    t_starts, t_columns, t_values = _addresses(At)
    m_starts, m_columns, m_values = _addresses(M)
    a_starts, a_columns, a_values = _addresses(A)
    c_starts, c_columns, c_values = _addresses(C)
    for a in range(start, stop):
        row = at(c_values, c_starts[a]) if is_dense else at(work, 0)
        for e in range(t_starts[a], t_starts[a + 1]):
            i = t_columns[e]
            left = t_values[e]
            for f in range(m_starts[i], m_starts[i + 1]):
                weight = left * m_values[f]
                j = m_columns[f]
                for g in range(a_starts[j], a_starts[j + 1]):
                    row[a_columns[g]] += weight * a_values[g]
        if not is_dense:
            for h in range(c_starts[a], c_starts[a + 1]):
                c_values[h] = row[c_columns[h]]
                row[c_columns[h]] = 0.0


@kernel
def _backward(
    At: Rows, M: Rows, A: Rows, S: Rows, start: int, stop: int, is_dense: bool, work: Array, on_A: Array, on_M: Array
) -> None:
    t_starts, t_columns, t_values = _addresses(At)
    m_starts, m_columns, m_values = _addresses(M)
    a_starts, a_columns, a_values = _addresses(A)
    s_starts, s_columns, s_values = _addresses(S)
    m_sums = at(on_M, 0)
    for a in range(start, stop):
        row = at(s_values, s_starts[a]) if is_dense else at(work, 0)
        if not is_dense:
            for h in range(s_starts[a], s_starts[a + 1]):
                row[s_columns[h]] = s_values[h]
        for e in range(t_starts[a], t_starts[a + 1]):
            i = t_columns[e]
            left = t_values[e]
            total = 0.0
            for f in range(m_starts[i], m_starts[i + 1]):
                j = m_columns[f]
                entry = 0.0  # of SA', at (a, j)
                for g in range(a_starts[j], a_starts[j + 1]):
                    entry += row[a_columns[g]] * a_values[g]
                total += m_values[f] * entry
                m_sums[f] += left * entry
            on_A[e] = total
