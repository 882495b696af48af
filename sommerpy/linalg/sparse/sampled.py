"""Chosen entries of sparse matrices and of their products, without forming the rest."""

from functools import partial

import numpy as np

from sommerpy.base.arrays import Array, Sparse, spans
from sommerpy.linalg.sparse.blas import at, kernel, step

Rows = tuple[Array, Array, Array]  # indptr, indices, data
PAIRS_PER_CALL = 2**16  # between returns to Python, where an interrupt is noticed


def on_pattern(M: Sparse, pattern: Sparse) -> Array:
    """The values of M, aligned with the data of a pattern that holds all its entries.

    >>> from scipy.sparse import csr_array
    >>> on_pattern(csr_array([[0.0, 5.0], [0.0, 7.0]]), csr_array([[1, 1], [1, 1]]))
    array([0., 5., 0., 7.])
    """
    if M.shape != pattern.shape:
        raise ValueError(f"A matrix of shape {M.shape} does not lie on a pattern of shape {pattern.shape}.")
    values = np.zeros(pattern.nnz)
    place = np.full(M.shape[1], -1, np.int64)
    if not _spread(rows_of(M), rows_of(pattern, values), place):
        raise ValueError("The matrix has an entry outside the pattern.")
    return values


def sampled_triple(A: Sparse, S: Sparse, B: Sparse, i: Array, j: Array) -> Array:
    """The entries (i[k], j[k]) of ASB'.

    S is symmetric, with sorted indices, and is known only on its pattern, as a selected inverse is: needing any other
    entry is an error.

    >>> from scipy.sparse import csr_array
    >>> A, S = csr_array([[1.0, 1.0], [0.0, 2.0]]), csr_array([[2.0, 1.0], [1.0, 3.0]])
    >>> sampled_triple(A, S, A, np.array([0, 0]), np.array([0, 1]))
    array([7., 8.])
    """
    i, j = np.array(i, np.int64), np.array(j, np.int64)
    if S.shape != (A.shape[1], B.shape[1]) or A.shape[1] != B.shape[1] or i.shape != j.shape:
        raise ValueError(f"Cannot sample {A.shape} @ {S.shape} @ {B.shape}.T at {i.shape} rows and {j.shape} columns.")
    if i.size and (min(i.min(), j.min()) < 0 or i.max() >= A.shape[0] or j.max() >= B.shape[0]):
        raise IndexError("A sampled entry lies outside the product.")
    matrices = rows_of(A), rows_of(S), rows_of(B)
    out = np.empty(len(i))
    for batch in spans(len(i), PAIRS_PER_CALL):
        if not _triples(*matrices, i[batch], j[batch], out[batch]):
            raise ValueError("The product needs an entry outside the pattern of the selected inverse.")
    return out


def rows_of(M: Sparse, data: Array | None = None) -> Rows:
    """The arrays of M in the one set of types that the kernels are compiled for."""
    M = M.tocsr()
    data = M.data if data is None else data
    require = partial(np.require, requirements=("C", "W"))
    return require(M.indptr, np.int64), require(M.indices, np.int32), require(data, float)


@kernel
def _spread(source: Rows, target: Rows, place: Array) -> bool:
    indptr, indices, data = source
    starts, columns, values = target
    for row in range(len(indptr) - 1):
        for entry in range(starts[row], starts[row + 1]):
            place[columns[entry]] = entry
        for entry in range(indptr[row], indptr[row + 1]):
            if place[indices[entry]] >= starts[row]:
                values[place[indices[entry]]] += data[entry]
            elif data[entry] != 0:
                return False
    return True


@step
def _find(indptr: Array, indices: Array, row: int, column: int) -> int:
    """Where a symmetric matrix stores an entry, or −1. The shorter of its two rows is searched."""
    if indptr[row + 1] - indptr[row] > indptr[column + 1] - indptr[column]:
        row, column = column, row
    listed = at(indices, 0)
    low = indptr[row]
    count = indptr[row + 1] - indptr[row]
    while count > 1:
        half = count >> 1
        low += half if listed[low + half] <= column else 0
        count -= half
    return low if count and listed[low] == column else -1


@kernel
def _triples(A: Rows, S: Rows, B: Rows, i: Array, j: Array, out: Array) -> bool:
    a_indptr, a_indices, a_data = A
    indptr, indices, data = S
    b_indptr, b_indices, b_data = B
    for k in range(len(out)):
        total = 0.0
        for a in range(a_indptr[i[k]], a_indptr[i[k] + 1]):
            for b in range(b_indptr[j[k]], b_indptr[j[k] + 1]):
                entry = _find(indptr, indices, a_indices[a], b_indices[b])
                if entry >= 0:
                    total += a_data[a] * data[entry] * b_data[b]
                elif a_data[a] != 0 and b_data[b] != 0:
                    return False
        out[k] = total
    return True
