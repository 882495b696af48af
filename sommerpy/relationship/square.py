"""Reading a labelled symmetric matrix from a frame, an array, a sparse array or a table of triplets."""

from __future__ import annotations

from itertools import combinations_with_replacement
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from scipy import sparse

from sommerpy.base.arrays import Array, Matrix, Sparse
from sommerpy.base.labels import distinct_labels, locate, require_levels
from sommerpy.base.messages import few
from sommerpy.genotypes.storage import spans
from sommerpy.relationship.stored import require_room

ASYMMETRY = 1e-5  # of √(m_ii m_jj): what single precision or a file with six digits leaves
TILE = 128


def read_square(M: Any, labels: Any, who: str) -> tuple[Matrix, pd.Index]:
    """An exactly symmetric copy with a positive diagonal, dense or sparse as the input is, and its labels."""
    if not (isinstance(M, pd.DataFrame) or sparse.issparse(M)):
        M = np.asarray(M)
    if M.ndim == 2 and _is_triplets(M, labels):
        matrix, labels = _from_triplets(_numbers(M, who), labels, who)
    elif M.ndim != 2 or M.shape[0] != M.shape[1] or not M.shape[0]:
        raise ValueError(
            f"{who}: the matrix must be square, but its shape is {M.shape}. Names belong in the index, as with "
            "pd.read_csv(..., index_col=0), and a table of markers in A_mat(markers)."
        )
    elif isinstance(M, pd.DataFrame) and not _is_unlabelled(M):
        matrix, labels = _from_frame(M, labels, who)
    else:
        matrix, labels = _numbers(M, who), _given_labels(labels, M.shape[0], who)
    diagonal = matrix.diagonal().astype(float)
    if (bad := ~((diagonal > 0) & np.isfinite(diagonal))).any():
        raise ValueError(
            f"{who}: the diagonal is zero, negative or missing at {bad.sum():,} levels ({few(labels[bad])}). "
            "Give each level a positive entry, or remove it."
        )
    symmetrise = _symmetric_sparse if sparse.issparse(matrix) else _symmetric_dense
    return symmetrise(matrix, diagonal**-0.5, labels, who), labels


def _is_unlabelled(frame: pd.DataFrame) -> bool:
    """Both axes are pandas' own numbering, which would match ids by position. One index given for both is meant."""
    numbered = all(isinstance(axis, pd.RangeIndex) and axis.equals(pd.RangeIndex(len(axis))) for axis in frame.axes)
    return numbered and not frame.index.is_(frame.columns)


def _is_triplets(M: Any, labels: Any) -> bool:
    """A 3 × 3 table is a matrix, unless it is a frame of numbered rows whose columns are not the labels."""
    if sparse.issparse(M) or M.shape[1] != 3 or labels is None:
        return False
    if len(M) != 3 or len(labels) != 3:
        return True
    numbered = isinstance(M, pd.DataFrame) and isinstance(M.index, pd.RangeIndex) and not _is_unlabelled(M)
    return numbered and bool((locate(M.columns, labels) < 0).all())


def _given_labels(labels: Any, size: int, who: str) -> pd.Index:
    if labels is None:
        raise ValueError(
            f"{who}: the matrix has no labels, and levels are never matched by position. Label a frame's rows and "
            "columns, or write covariance(M, labels=ids) or precision(M, labels=ids)."
        )
    return distinct_labels(labels, size, who)


def _numbers(M: Any, who: str) -> Matrix:
    if isinstance(M, pd.DataFrame) and all(isinstance(dtype, pd.SparseDtype) for dtype in set(M.dtypes)):
        M = _from_sparse_frame(M)
    if sparse.issparse(M):
        return sparse.csr_array(M, dtype=float, copy=True)
    try:
        values = np.asarray(M)
        return values if values.dtype.kind == "f" else np.where(pd.isna(values), np.nan, values).astype(float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{who}: the matrix must hold numbers only ({error}). Put names in the index.") from None


def _from_sparse_frame(frame: Any) -> Matrix:
    """pandas may fill a frame made from a SciPy array with NaN for its zeros. Beside stored zeros, NaN is missing."""
    fills = pd.Series([dtype.fill_value for dtype in set(frame.dtypes)], dtype=float)
    if (fills == 0).all():
        return frame.sparse.to_coo()
    if fills.isna().all() and all(column.array.sp_values.all() for _, column in frame.items()):
        return frame.fillna(0.0).sparse.to_coo()
    return frame.sparse.to_dense()


def _from_frame(frame: pd.DataFrame, labels: Any, who: str) -> tuple[Matrix, pd.Index]:
    rows = distinct_labels(frame.index, len(frame), who, "row labels")
    columns = distinct_labels(frame.columns, len(frame), who, "column labels")
    if labels is not None and not np.array_equal(locate(labels, rows), np.arange(len(rows))):
        raise ValueError(f"{who}: labels= differs from the frame's own labels ({few(rows)}). Give only one of them.")
    order = require_levels(rows, columns, f"{who}: rows and columns must have the same labels", "the header")
    matrix = _numbers(frame, who)
    return matrix if np.array_equal(order, np.arange(len(order))) else matrix[:, order], rows


def _from_triplets(table: Array, labels: Any, who: str) -> tuple[Sparse, pd.Index]:
    """Rows of (row, column, value), counted from 1, from either triangle or both."""
    labels = distinct_labels(labels, size := len(labels), who)
    places, values = table[:, :2], table[:, 2].astype(float)
    if (bad := ~((places >= 1) & (places <= size) & (places == places.round()))).any():
        raise ValueError(
            f"{who}: the first two columns of a table of triplets count the labels from 1 to {size:,}, but "
            f"{bad.sum():,} entries do not ({few(np.unique(places[bad]))})."
        )
    low, high = np.sort(places.astype(np.int64) - 1, axis=1).T
    _, first, same = np.unique(high * size + low, return_index=True, return_inverse=True)
    if not np.isfinite(values).all():
        _refuse_entries(who, labels, high[~np.isfinite(values)], low[~np.isfinite(values)], finite=False)
    if (bad := np.abs(values - values[first][same]) > 1e-8 * np.abs(values)).any():
        pairs = few(zip(labels[high[bad]].tolist(), labels[low[bad]].tolist()))
        raise ValueError(
            f"{who}: {bad.sum():,} triplets repeat an entry with another value: {pairs}. Keep one of each."
        )
    lower = sparse.csr_array((values[first], (high[first], low[first])), (size, size))
    return sparse.csr_array(lower + sparse.tril(lower, -1).T), labels


def _symmetric_dense(M: Array, scale: Array, labels: pd.Index, who: str) -> Array:
    """Tile by tile, so that reading the transpose stays in the cache."""
    require_room(M.shape, copies=2)
    source, result = M.T if M.flags.f_contiguous else M, np.empty(M.shape)
    for i, j in combinations_with_replacement(spans(len(M), TILE), 2):
        tile, mirror = source[i, j].astype(float), source[j, i].T.astype(float, order="C")
        with np.errstate(invalid="ignore"):
            gap = mirror - tile
        if gap.any():
            if not (np.abs(gap) * np.outer(scale[i], scale[j]) <= ASYMMETRY).all():
                with np.errstate(invalid="ignore"):
                    bad = ~(np.abs(M - M.T) * scale * scale[:, None] <= ASYMMETRY)
                rows, columns = np.nonzero(np.tril(bad))
                _refuse_entries(who, labels, rows, columns, finite=bool(np.isfinite(M).all()))
            tile = (tile + mirror) / 2
        result[i, j], result[j, i] = tile, tile.T
    return result


def _symmetric_sparse(M: Sparse, scale: Array, labels: pd.Index, who: str) -> Sparse:
    gap = sparse.tril(M - M.T, format="coo")
    if (bad := ~(np.abs(gap.data) * scale[gap.row] * scale[gap.col] <= ASYMMETRY)).any():
        _refuse_entries(who, labels, gap.row[bad], gap.col[bad], finite=bool(np.isfinite(M.data).all()))
    return sparse.csr_array((M + M.T) / 2)


def _refuse_entries(who: str, labels: pd.Index, rows: Array, columns: Array, finite: bool) -> NoReturn:
    pairs = f"{len(rows):,} pairs of levels: {few(zip(labels[rows[:4]].tolist(), labels[columns[:4]].tolist()), 3)}"
    fault = "is not symmetric" if finite else "is missing (NaN) or infinite"
    raise ValueError(f"{who}: the matrix {fault} at {pairs}. Both triangles must be filled in, with the same numbers.")
