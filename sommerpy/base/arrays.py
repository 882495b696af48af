"""The array types that the layers hand to each other, and the few constructions that they all need."""

from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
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


def unit_columns(size: int, positions: Array) -> Array:
    columns = np.zeros((size, len(positions)))
    columns[positions, np.arange(len(positions))] = 1.0
    return columns


def spans(size: int, width: int) -> list[slice]:
    """Runs of a fixed width. As slices they give views."""
    return [slice(first, min(first + width, size)) for first in range(0, size, width)]


def panels(count: int, height: float, most_bytes: float = PANEL_BYTES) -> Iterator[Array]:
    """Split `count` columns of this height into runs of bounded memory."""
    width = max(1, int(most_bytes // (8 * max(height, 1))))
    return (np.arange(first, min(first + width, count)) for first in range(0, count, width))
