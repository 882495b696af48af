"""Precision weights W = U'U, which turn the residual covariance R₀ into U⁻¹ R₀ U⁻ᵀ.

Dropping records subsets W⁻¹, not W: what is left is the Schur complement W₂₂ − W₂₁ W₁₁⁻¹ W₁₂. With the dropped
records first, its root is the trailing block of the Cholesky factor of W.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from sommerpy.base.arrays import Array, Matrix, Sparse
from sommerpy.base.matrices import symmetric
from sommerpy.base.memory import require_memory
from sommerpy.base.messages import few
from sommerpy.design.scope import RowMatrix, Scope, naming, numeric_matrix
from sommerpy.design.table import Table

BATCH_ENTRIES = 10**6  # of the blocks that are worked on at once


def vector_column(argument: str, value: str | ArrayLike | None, scope: Scope) -> str | None:
    """The column that holds `weights` or `offset`. A vector becomes one, so that it follows its rows."""
    if value is None:
        return None
    name = value if isinstance(value, str) else scope.add_column(f"({argument})", value, argument)
    with naming(argument):
        scope.table.numbers(name)
        if scope.table.series(name).dtype.kind == "M":
            raise ValueError(f"{name!r} holds dates. Give numbers.")
    return name


def zero_weights(name: str, table: Table) -> Array:
    weights = table.numbers(name)
    negative = weights < 0
    if negative.any():
        raise ValueError(
            f"weights are precisions, but {negative.sum():,} are negative, in the rows "
            f"{few(table.frame.index[negative])}. Give the inverses of variances."
        )
    return weights == 0


def read_weight_matrix(W: Matrix, scope: Scope, used: Array) -> RowMatrix:
    """W with the record that each of its rows belongs to: by the data's index if it has labels, else by position."""
    if isinstance(W, RowMatrix):
        return W
    matrix = numeric_matrix("W", W)
    ids = scope.row_ids()
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or matrix.shape[0] not in (len(used), used.sum()):
        raise ValueError(
            f"W must be square, with a row for each of the {len(used):,} rows of the data or of the {used.sum():,} "
            f"records used, but has the shape {matrix.shape}. For a vector, use weights."
        )
    if matrix.shape[0] < len(used):
        ids = ids[used]
    if isinstance(W, pd.DataFrame):
        if not (W.columns.equals(W.index) or W.columns.equals(pd.RangeIndex(len(W)))):
            if not W.index.is_unique or set(W.columns) != set(W.index):
                raise ValueError("W must have the same labels on its rows and its columns.")
            matrix = matrix[:, W.columns.get_indexer(W.index)]
        rows = scope if len(ids) == len(used) else Scope(Table(scope.table.frame[used]), {})
        order = rows.alignment(W, "W")
        if len(np.unique(order)) < len(order):
            raise ValueError("W is matched by label, but the index of the data repeats. Give each row its own label.")
        ids = ids[np.argsort(order)]
    matrix = sparse.csr_array(matrix)
    if not np.isfinite(matrix.data).all():
        raise ValueError(f"W has {np.sum(~np.isfinite(matrix.data))} missing or infinite values. Give finite numbers.")
    return RowMatrix(symmetric("W", matrix), ids, ids)


def weight_root(W: RowMatrix, table: Table) -> Sparse:
    """U over the rows of `table`. It is triangular in W's own order, so a labelled W survives a shuffle."""
    position = W.positions(table)
    size = len(W.ids)
    if (position < 0).any() or len(np.unique(position)) < len(position):
        raise ValueError("W needs a row of its own for each record used.")
    record = np.full(size, -1, W.values.indices.dtype)
    record[position] = np.arange(len(position))
    entries = []
    for members in _linked_rows(W.values, last=record >= 0):
        U = _block_roots(W.values, members)
        i, j = np.triu_indices(members.shape[1])
        rows, columns = record[members[:, i]], record[members[:, j]]
        upper = U[:, i, j]
        keep = (rows >= 0) & (upper != 0)
        entries.append((upper[keep], rows[keep], columns[keep]))
    values, rows, columns = (np.concatenate(part) for part in zip(*entries))
    return sparse.csr_array((values, (rows, columns)), shape=(len(table), len(table)))


def inverse_root(U: Sparse) -> Sparse:
    """U⁻¹, block by block."""
    entries = []
    for members in _linked_rows(U, last=np.zeros(U.shape[0], dtype=bool)):
        inverses = np.linalg.inv(_blocks(U, members))
        block, i, j = inverses.nonzero()
        entries.append((inverses[block, i, j], members[block, i], members[block, j]))
    values, rows, columns = (np.concatenate(part) for part in zip(*entries))
    return sparse.csr_array((values, (rows, columns)), shape=U.shape)


def _linked_rows(W: Sparse, last: Array) -> Iterator[Array]:
    """For each batch of blocks of one size, the rows of each block. Those marked `last` follow the others."""
    block = connected_components(W, directed=False)[1]
    sizes = np.bincount(block)[block]
    order = np.lexsort((last, block))
    for width in np.unique(sizes):
        members = order[sizes[order] == width].reshape(-1, width).astype(W.indices.dtype)
        count = max(BATCH_ENTRIES // width**2, 1)
        for first in range(0, len(members), count):
            yield members[first : first + count]


def _blocks(W: Sparse, members: Array) -> Array:
    """The dense blocks of one size, whose rows are listed in `members`."""
    count, width = members.shape
    require_memory(64.0 * count * width**2, f"W, which links {width:,} records,", "Make it block diagonal, by trial.")
    entries = W[members.ravel()][:, members.ravel()].tocoo()
    blocks = np.zeros((count, width, width))
    blocks[entries.row // width, entries.row % width, entries.col % width] = entries.data
    return blocks


def _block_roots(W: Sparse, members: Array) -> Array:
    """The upper Cholesky factors of `_blocks`."""
    blocks = _blocks(W, members)
    try:
        U = np.linalg.cholesky(blocks, upper=True)
        if (U.diagonal(0, 1, 2) ** 2 > 1e-13 * blocks.diagonal(0, 1, 2)).all():
            return U
    except np.linalg.LinAlgError:
        pass
    smallest = np.linalg.eigvalsh(blocks)[:, 0]
    raise ValueError(
        f"W must be positive definite, but its block of the rows {few(np.sort(members[smallest.argmin()]))} has the "
        f"eigenvalue {smallest.min():.3g}. Give the inverse of the covariance of the records."
    )
