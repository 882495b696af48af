"""The array types that the layers hand to each other, and the few constructions that they all need."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from scipy import sparse

Array: TypeAlias = np.ndarray[Any, Any]
Sparse: TypeAlias = sparse.csr_array
Matrix: TypeAlias = Any  # an Array or a Sparse: both multiply with @

PANEL_BYTES = 2**26


def dense(matrix: Matrix) -> Array:
    return matrix.toarray() if sparse.issparse(matrix) else np.asarray(matrix)


def indicators(codes: Array, size: int, values: Array | None = None) -> Sparse:
    """One entry in each row, and none where the code is negative."""
    has = codes >= 0
    data = np.ones(np.count_nonzero(has)) if values is None else values[has]
    return sparse.csr_array((data, codes[has], np.append(0, np.cumsum(has))), shape=(len(codes), size))


def narrowed(M: Sparse) -> Sparse:
    """With sorted indices of 32 bits, which the compiled kernels take without a copy, and older SciPy needs."""
    M.sort_indices()
    if max(M.nnz, *M.shape) >= 2**31:
        return M
    return sparse.csr_array((M.data, M.indices.astype(np.int32), M.indptr.astype(np.int32)), M.shape)


def unit_columns(size: int, positions: Array) -> Array:
    columns = np.zeros((size, len(positions)))
    columns[positions, np.arange(len(positions))] = 1.0
    return columns


def spans(size: int, width: int) -> list[slice]:
    """Runs of a fixed width. As slices they give views."""
    return [slice(first, min(first + width, size)) for first in range(0, size, width)]


def members(codes: Array) -> list[Array]:
    """The positions of each code that occurs, other than −1."""
    order = np.argsort(codes, kind="stable")[np.sum(codes < 0) :]
    return np.split(order, np.flatnonzero(np.diff(codes[order])) + 1) if len(order) else []


def entry_rows(M: Sparse) -> Array:
    return np.repeat(np.arange(M.shape[0]), np.diff(M.indptr))


def with_values(pattern: Sparse, values: Array) -> Sparse:
    """A matrix that shares this one's pattern."""
    return sparse.csr_array((values, pattern.indices, pattern.indptr), pattern.shape)


def used_columns(M: Sparse) -> tuple[Array, Sparse]:
    """The columns that have an entry, and M without the others."""
    used, columns = np.unique(M.indices, return_inverse=True)
    return used, sparse.csr_array((M.data, columns, M.indptr), (M.shape[0], len(used)))


def runs(firsts: Array, lengths: Array) -> Array:
    """The consecutive numbers from each first, end to end."""
    ends = np.cumsum(lengths)
    return np.repeat(firsts - (ends - lengths), lengths) + np.arange(ends[-1] if len(ends) else 0)


def number_rows(columns: Sequence[Array] | Array, sort: bool = False) -> Array:
    """Give equal rows of a table equal numbers, from zero: in order of first appearance, or else of the sorted rows.

    >>> columns = np.array([[5, 2, 5, 2], [1, 1, 1, 0]])
    >>> number_rows(columns).tolist(), number_rows(columns, sort=True).tolist()
    ([0, 1, 0, 2], [2, 1, 2, 0])
    """
    numbers = np.zeros(len(columns[0]), dtype=np.int64)
    if len(numbers) <= 1:
        return numbers
    for column in columns:
        codes, distinct = pd.factorize(column, sort=sort, use_na_sentinel=False)
        if not numbers.any():
            numbers = codes
        elif len(distinct) > 1:
            numbers, _ = pd.factorize(numbers * len(distinct) + codes, sort=sort)
    return numbers


def count_within(groups: Array) -> Array:
    """For each position, how many earlier ones share its group."""
    return pd.Series(groups).groupby(groups).cumcount().to_numpy()


def panels(count: int, height: float, most_bytes: float = PANEL_BYTES) -> Iterator[Array]:
    """Split `count` columns of this height into runs of bounded memory."""
    width = max(1, int(most_bytes // (8 * max(height, 1))))
    return (np.arange(first, min(first + width, count)) for first in range(0, count, width))
