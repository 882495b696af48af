"""Reading a square matrix from a frame, an array, a sparse array or a table of triplets.

`read_square` reads a relationship matrix, which brings its own levels and is never matched by position. `square` and
`sparse_square` read an argument over levels that are known already: by label if it has labels, else in their order.
"""

from __future__ import annotations

from itertools import combinations_with_replacement
from typing import NoReturn

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from sommerpy.base.arrays import Array, Matrix, Sparse, dense, spans
from sommerpy.base.frames import as_pandas
from sommerpy.base.labels import (
    as_index,
    comparable,
    distinct_labels,
    is_labelled,
    is_numbering,
    keys,
    locate,
    match_axis,
    require_levels,
)
from sommerpy.base.memory import require_room
from sommerpy.base.messages import few

ASYMMETRY = 1e-5  # of √(m_ii m_jj): what single precision or a file with six digits leaves
TILE = 128


def numbers(name: str, value: object) -> Array:
    """A dense copy, of any shape, as finite floats."""
    try:
        array = dense(value)
        if array.dtype.kind not in "biufO" or isinstance(value, bool):
            raise TypeError
        array = _dense_floats(array).astype(float)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must hold numbers, not {value!r:.60}.") from None
    if not np.isfinite(array).all():
        raise ValueError(f"{name} has {np.sum(~np.isfinite(array))} missing or infinite values. Give finite numbers.")
    return array


def square(name: str, value: Matrix, levels: pd.Index, allow_extra: bool = False) -> Array:
    """A dense matrix over the levels. With `allow_extra`, a labelled one may have more, which are cut off."""
    return numbers(name, _over_levels(name, value, levels, allow_extra))


def sparse_square(name: str, value: Matrix, levels: pd.Index) -> Sparse:
    matrix = sparse.csr_array(_over_levels(name, value, levels, allow_extra=False), copy=True)
    matrix.data = numbers(name, matrix.data)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return matrix


def symmetric(name: str, matrix: Matrix) -> Matrix:
    """An argument without its rounding errors. Its diagonal may be zero, so they are judged by its largest entry."""
    gap = abs(matrix - matrix.T).max()
    if gap > 1e-6 * abs(matrix).max():
        raise ValueError(f"{name} must be symmetric, but differs from its transpose by up to {gap:.3g}.")
    return (matrix + matrix.T) / 2


def read_square(M: Matrix, labels: ArrayLike | None, who: str) -> tuple[Matrix, pd.Index]:
    """An exactly symmetric copy with a positive diagonal, dense or sparse as the input is, and its labels."""
    matrix, index = _labelled(M, None if labels is None else as_index(labels), who)
    diagonal = matrix.diagonal().astype(float)
    bad = ~((diagonal > 0) & np.isfinite(diagonal))
    if bad.any():
        raise ValueError(
            f"{who}: the diagonal is zero, negative or missing at {bad.sum():,} levels ({few(index[bad])}). "
            "Give each level a positive entry, or remove it."
        )
    symmetrise = _symmetric_sparse if sparse.issparse(matrix) else _symmetric_dense
    return symmetrise(matrix, diagonal**-0.5, index, who), index


def triplets_of_ids(M: object) -> pd.DataFrame | None:
    """M as a frame of id, id and value, if it is one: its first two columns then hold the same ids, by and large."""
    table = as_pandas(M)
    if isinstance(table, pd.Series) and table.index.nlevels == 2:
        table = table.reset_index(allow_duplicates=True)
    if isinstance(table, list) and all(isinstance(row, list | tuple) and len(row) == 3 for row in table):
        table = pd.DataFrame(table)
    if not isinstance(table, pd.DataFrame) or table.shape[1] != 3 or table.empty:
        return None
    if len(table) == 3 and _is_numeric(table):
        return None
    first, second = (keys(table.iloc[:, side].unique()) for side in (0, 1))
    return table if second.isin(first).mean() >= 0.5 else None


def _is_numeric(table: pd.DataFrame) -> bool:
    return all(map(pd.api.types.is_numeric_dtype, table.infer_objects().dtypes))


def _over_levels(name: str, value: Matrix, levels: pd.Index, allow_extra: bool) -> Matrix:
    if isinstance(value, pd.DataFrame):
        labelled = [axis for axis in value.axes if is_labelled(axis, levels)]
        one_serves_both = len(labelled) == 1 and value.shape[0] == value.shape[1]
        if len(labelled) == 2 or one_serves_both:
            rows = match_axis(name, labelled[0], levels, allow_extra)
            columns = match_axis(name, labelled[-1], levels, allow_extra)
            value = value.iloc[rows, columns]
    if _is_sparse_frame(value):
        value = _from_sparse_frame(value)
    matrix = value if sparse.issparse(value) else numbers(name, value)
    size = len(levels)
    if matrix.shape != (size, size):
        raise ValueError(f"{name} must be {size} x {size}, over {few(levels)}, not {matrix.shape}.")
    return matrix


def _labelled(M: Matrix, labels: pd.Index | None, who: str) -> tuple[Matrix, pd.Index]:
    by_id = triplets_of_ids(M)
    if by_id is not None and (labels is None or not _is_numeric(by_id)):
        return _from_ids(by_id, labels, who)
    if labels is None:
        M = as_pandas(M, labelled=True)
    if not (isinstance(M, pd.DataFrame) or sparse.issparse(M)):
        M = _plain_array(M)
    if labels is not None and M.ndim == 2 and _is_triplets(M, labels):
        return _from_triplets(_numbers(M, who), labels, who)
    if M.ndim != 2 or M.shape[0] != M.shape[1] or not M.shape[0]:
        raise ValueError(
            f"{who}: the matrix must be square, but its shape is {M.shape}. Names belong in the index, as with "
            "pd.read_csv(..., index_col=0), and a table of markers in A_mat(markers)."
        )
    if isinstance(M, pd.DataFrame) and not _is_unlabelled(M):
        return _from_frame(M, labels, who)
    matrix = _numbers(M, who)
    if labels is None:
        raise ValueError(
            f"{who}: the matrix has no labels, and levels are never matched by position. Label a frame's rows and "
            "columns, or write covariance(M, labels=ids) or precision(M, labels=ids)."
        )
    return matrix, distinct_labels(labels, M.shape[0], who)


def _plain_array(M: ArrayLike) -> Array:
    """A masked entry is missing."""
    return np.ma.filled(M.astype(float), np.nan) if isinstance(M, np.ma.MaskedArray) else np.asarray(M)


def _is_unlabelled(frame: pd.DataFrame) -> bool:
    """Both axes are pandas' own numbering, which would match ids by position. One index given for both is meant."""
    return all(map(is_numbering, frame.axes)) and not frame.index.is_(frame.columns)


def _is_triplets(M: Matrix, labels: pd.Index) -> bool:
    """A 3 × 3 table is a matrix, unless it is a frame of numbered rows whose columns are not the labels."""
    if sparse.issparse(M) or M.shape[1] != 3:
        return False
    if len(M) != 3 or len(labels) != 3:
        return True
    numbered = isinstance(M, pd.DataFrame) and isinstance(M.index, pd.RangeIndex) and not _is_unlabelled(M)
    return numbered and bool((locate(M.columns, labels) < 0).all())


def _numbers(M: Matrix, who: str) -> Matrix:
    if _is_sparse_frame(M):
        M = _from_sparse_frame(M)
    if sparse.issparse(M):
        return sparse.csr_array(M, dtype=float, copy=True)
    try:
        return _dense_floats(np.asarray(M))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{who}: the matrix must hold numbers only ({error}). Put names in the index.") from None


def _dense_floats(values: Array) -> Array:
    """With NaN for any missing value. Floats are not copied, and keep their precision."""
    if values.dtype.kind == "f":
        return values
    return np.where(pd.isna(values), np.nan, values).astype(float)


def _is_sparse_frame(M: Matrix) -> bool:
    if not isinstance(M, pd.DataFrame) or M.empty:
        return False
    return all(isinstance(dtype, pd.SparseDtype) for dtype in set(M.dtypes))


def _from_sparse_frame(frame: pd.DataFrame) -> Matrix:
    """pandas may fill a frame made from a SciPy array with NaN for its zeros. Beside stored zeros, NaN is missing."""
    fills = pd.Series([dtype.fill_value for dtype in set(frame.dtypes)], dtype=float)
    if (fills == 0).all():
        return frame.sparse.to_coo()
    if fills.isna().all() and all(column.array.sp_values.all() for _, column in frame.items()):
        # fillna leaves the fill value of a column that has no gap.
        return frame.fillna(0.0).astype(pd.SparseDtype(float, 0.0)).sparse.to_coo()
    return frame.sparse.to_dense()


def _from_frame(frame: pd.DataFrame, labels: pd.Index | None, who: str) -> tuple[Matrix, pd.Index]:
    rows = distinct_labels(frame.index, len(frame), who, "row labels")
    columns = distinct_labels(frame.columns, len(frame), who, "column labels")
    if labels is not None and not np.array_equal(locate(labels, rows), np.arange(len(rows))):
        raise ValueError(f"{who}: labels= differs from the frame's own labels ({few(rows)}). Give only one of them.")
    order = require_levels(rows, columns, f"{who}: rows and columns must have the same labels", "the header")
    matrix = _numbers(frame, who)
    if not np.array_equal(order, np.arange(len(order))):
        matrix = matrix[:, order]
    return matrix, rows


def _from_ids(table: pd.DataFrame, labels: pd.Index | None, who: str) -> tuple[Sparse, pd.Index]:
    """Rows of (id, id, value). Without `labels`, the levels are in the order in which they appear."""
    ids = as_index(pd.concat([table.iloc[:, 0], table.iloc[:, 1]]).rename(None))
    if labels is None:
        distinct = ids[~comparable(ids).duplicated()]
        labels = distinct_labels(distinct, len(distinct), who, "ids")
        _refuse_row_numbers(labels, who)
    places = require_levels(ids, labels, f"{who}, among the triplets", "labels").reshape(2, -1).T
    values = _numbers(table.iloc[:, 2], who)
    return _from_triplets(np.column_stack([places + 1, values]), labels, who)


def _refuse_row_numbers(ids: pd.Index, who: str) -> None:
    """Files of ASReml and GCTA number the rows of the matrix, and keep the ids in another file."""
    numbers = comparable(ids)
    if numbers.dtype.kind == "i" and numbers.min() == 1 and numbers.max() == len(ids):
        raise ValueError(
            f"{who}: the triplets run from 1 to {len(ids):,}, which could be ids or row numbers. Give the id of each "
            f"row in labels=, which is labels=range(1, {len(ids) + 1}) if those are the ids."
        )


def _from_triplets(table: Array, labels: pd.Index, who: str) -> tuple[Sparse, pd.Index]:
    """Rows of (row, column, value), counted from 1, from either triangle or both."""
    size = len(labels)
    labels = distinct_labels(labels, size, who)
    places = table[:, :2]
    values = table[:, 2].astype(float)
    bad = ~((places >= 1) & (places <= size) & (places == places.round()))
    if bad.any():
        raise ValueError(
            f"{who}: the first two columns of a table of triplets count the labels from 1 to {size:,}, but "
            f"{bad.sum():,} entries do not ({few(np.unique(places[bad]))}). If they are ids, leave out labels=."
        )
    low, high = np.sort(places.astype(np.int64) - 1, axis=1).T
    _, first, same = np.unique(high * size + low, return_index=True, return_inverse=True)
    bad = ~np.isfinite(values)
    if bad.any():
        _refuse_entries(who, labels, high[bad], low[bad], finite=False)
    bad = np.abs(values - values[first][same]) > 1e-8 * np.abs(values)
    if bad.any():
        pairs = _pairs(labels, high[bad], low[bad], limit=5)
        raise ValueError(
            f"{who}: {bad.sum():,} triplets repeat an entry with another value: {pairs}. Keep one of each."
        )
    lower = sparse.csr_array((values[first], (high[first], low[first])), (size, size))
    return sparse.csr_array(lower + sparse.tril(lower, -1).T), labels


def _symmetric_dense(M: Array, scale: Array, labels: pd.Index, who: str) -> Array:
    """Tile by tile, so that reading the transpose stays in the cache."""
    require_room(len(M), len(M), copies=2)
    source = M.T if M.flags.f_contiguous else M
    result = np.empty(M.shape)
    for i, j in combinations_with_replacement(spans(len(M), TILE), 2):
        tile = source[i, j].astype(float)
        mirror = source[j, i].T.astype(float, order="C")
        with np.errstate(invalid="ignore"):
            gap = mirror - tile
        if gap.any():
            if _is_asymmetric(gap, scale[i, None], scale[j]).any():
                _refuse_dense(M, scale, labels, who)
            tile = (tile + mirror) / 2
        result[i, j] = tile
        result[j, i] = tile.T
    return result


def _symmetric_sparse(M: Sparse, scale: Array, labels: pd.Index, who: str) -> Sparse:
    gap = sparse.tril(M - M.T, format="coo")
    bad = _is_asymmetric(gap.data, scale[gap.row], scale[gap.col])
    if bad.any():
        finite = bool(np.isfinite(M.data).all())
        _refuse_entries(who, labels, gap.row[bad], gap.col[bad], finite)
    return sparse.csr_array((M + M.T) / 2)


def _is_asymmetric(gap: Array, row_scale: Array, column_scale: Array) -> Array:
    """Written so that a gap of NaN is."""
    return ~(np.abs(gap) * row_scale * column_scale <= ASYMMETRY)


def _refuse_dense(M: Array, scale: Array, labels: pd.Index, who: str) -> NoReturn:
    with np.errstate(invalid="ignore"):
        bad = _is_asymmetric(M - M.T, scale[:, None], scale)
    rows, columns = np.nonzero(np.tril(bad))
    _refuse_entries(who, labels, rows, columns, finite=bool(np.isfinite(M).all()))


def _refuse_entries(who: str, labels: pd.Index, rows: Array, columns: Array, finite: bool) -> NoReturn:
    fault = "is not symmetric" if finite else "is missing (NaN) or infinite"
    raise ValueError(
        f"{who}: the matrix {fault} at {len(rows):,} pairs of levels: {_pairs(labels, rows, columns, limit=3)}. "
        "Both triangles must be filled in, with the same numbers."
    )


def _pairs(labels: pd.Index, rows: Array, columns: Array, limit: int) -> str:
    shown = slice(limit + 1)
    return few(zip(labels[rows[shown]].tolist(), labels[columns[shown]].tolist()), limit)
