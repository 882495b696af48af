"""Values as JSON and back. Text, numbers, None and lists stand for themselves; the rest is ``{"is": tag, …parts}``.

The tags and the names of their parts are the format: add to them, and never change one. Reading calls nothing but the
builders in the tables here and in `matrices`.
"""

from __future__ import annotations

import datetime as dt
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from sommerpy.base.arrays import Array, Sparse
from sommerpy.design.scope import RowMatrix
from sommerpy.relationship.base import Relationship
from sommerpy.results.saving import matrices
from sommerpy.results.saving.archive import PLAIN_KINDS

Parts = tuple[str, dict[str, Any]]


@dataclass
class Writer:
    """Collects the `arrays` and known `matrices` that the JSON refers to. A matrix used twice is written once."""

    arrays: list[Array] = field(default_factory=list)
    matrices: list[Any] = field(default_factory=list)
    _numbers: dict[Relationship, int] = field(default_factory=dict)

    def encode(self, value: Any) -> Any:
        if value is None or type(value) in (str, int, bool) or type(value) is float and math.isfinite(value):
            return value
        if isinstance(value, list):
            return [self.encode(item) for item in value]
        if isinstance(value, np.ndarray) and value.dtype.kind in PLAIN_KINDS and not np.ma.isMaskedArray(value):
            self.arrays.append(np.asarray(value))
            return {"is": "array", "number": len(self.arrays) - 1}
        if isinstance(value, Relationship):
            if value not in self._numbers:
                self.matrices.append(self._tagged(*matrices.parts(value)))
                self._numbers[value] = len(self.matrices) - 1
            return {"is": "known", "number": self._numbers[value]}
        if isinstance(value, np.str_ | np.number | np.bool_) and value.dtype.kind in "Ubiuf":
            return self.encode(float(value) if value.dtype.kind == "f" else value.item())
        return self._tagged(*(_table_parts(value) or _container_parts(value) or _scalar_parts(value)))

    def _tagged(self, tag: str, parts: dict[str, Any]) -> dict[str, Any]:
        return {"is": tag} | {name: self.encode(part) for name, part in parts.items()}


class Reader:
    def __init__(self, arrays: list[Array], known: list[Any]) -> None:
        self.stores: dict[str, list[Any]] = {"array": arrays, "known": []}
        for matrix in known:
            self.stores["known"].append(matrices.build(*self._parts(matrix)))

    def decode(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self.decode(item) for item in node]
        if not isinstance(node, dict):
            return node
        tag, parts = self._parts(node)
        return self.stores[tag][parts["number"]] if tag in self.stores else BUILDERS[tag](**parts)

    def _parts(self, node: dict[str, Any]) -> Parts:
        return node["is"], {name: self.decode(part) for name, part in node.items() if name != "is"}


def _values(column: pd.Series | pd.Index) -> Any:
    return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array


def _table_parts(value: Any) -> Parts | None:
    match value:
        case pd.DataFrame():
            kinds = set(value.dtypes)
            uniform = len(kinds) == 1 and all(isinstance(kind, np.dtype) and kind.kind in "biuf" for kind in kinds)
            values = value.to_numpy() if uniform else [_values(column) for _, column in value.items()]
            flags = {name: flag for name, flag in value.attrs.items() if isinstance(flag, bool | np.bool_)}
            return "frame", {"values": values, "index": value.index, "columns": value.columns, "attrs": flags}
        case pd.Series():
            return "series", {"values": _values(value), "index": value.index, "name": value.name}
        case pd.RangeIndex():
            return "range_index", {"start": value.start, "stop": value.stop, "step": value.step, "name": value.name}
        case pd.MultiIndex():
            return "multi_index", {"levels": [*value.levels], "codes": [*value.codes], "names": [*value.names]}
        case pd.Index():
            return "index", {"values": _values(value), "name": value.name}
        case pd.Categorical():
            return "categorical", {"codes": value.codes, "categories": value.categories, "ordered": value.ordered}
        case pd.api.extensions.ExtensionArray() if _is_named(value.dtype):
            return "extension", {"items": list(np.asarray(value.astype(object))), "dtype": str(value.dtype)}
    return None


def _is_named(dtype: Any) -> bool:
    try:
        return pd.api.types.pandas_dtype(str(dtype)) is not None
    except (TypeError, NotImplementedError):
        return False


def _container_parts(value: Any) -> Parts | None:
    match value:
        case tuple():
            return "tuple", {"items": list(value)}
        case range():
            return "range", {"start": value.start, "stop": value.stop, "step": value.step}
        case Mapping():
            return "mapping", {"keys": list(value), "values": list(value.values())}
        case np.ndarray() if value.dtype.kind in "OU":
            return "objects", {"items": value.ravel().tolist(), "shape": list(value.shape)}
        case RowMatrix():
            return "by_record", {"values": value.values, "ids": value.ids, "labels": value.labels}
        case _ if sparse.issparse(value):
            M = sparse.csr_array(value)
            return "sparse", {"data": M.data, "indices": M.indices, "indptr": M.indptr, "shape": list(M.shape)}
    return None


def _scalar_parts(value: Any) -> Parts:
    if value is pd.NA or value is pd.NaT:
        return "missing", {"text": str(value)}
    match value:
        case float():
            return "float", {"text": repr(float(value))}
        case Decimal():
            return "decimal", {"text": str(value)}
        case dt.datetime() | np.datetime64():
            stamp = pd.Timestamp(value)
            return "timestamp", {"text": stamp.isoformat(), "zone": stamp.tz and str(stamp.tz)}
        case dt.date():
            return "date", {"text": value.isoformat()}
        case dt.time():
            return "time", {"text": value.isoformat()}
        case dt.timedelta() | np.timedelta64():
            return "timedelta", {"text": str(pd.Timedelta(value))}
        case pd.Period():
            return "period", {"ordinal": value.ordinal, "freq": value.freqstr}
        case pd.Interval():
            return "interval", {"left": value.left, "right": value.right, "closed": value.closed}
    raise ValueError(
        f"a {type(value).__name__} cannot be saved. Use numbers, text, dates, lists, arrays or pandas tables."
    )


def _objects(items: list[Any], shape: Any = -1) -> Array:
    return np.fromiter(items, object, len(items)).reshape(shape)


def _series(values: Any, index: pd.Index | None = None, name: Any = None) -> pd.Series:
    return pd.Series(values, index, dtype=values.dtype, name=name)


def _frame(values: Any, index: pd.Index, columns: pd.Index, attrs: dict[str, bool]) -> pd.DataFrame:
    frame = pd.DataFrame(dict(enumerate(map(_series, values))) if isinstance(values, list) else values, copy=False)
    frame.index = index
    frame.columns = columns
    frame.attrs = attrs
    return frame


def _sparse(data: Array, indices: Array, indptr: Array, shape: list[int]) -> Sparse:
    matrix = sparse.csr_array((data, indices, indptr), (shape[0], shape[1]))
    matrix.check_format(full_check=True)  # compiled code trusts the indices
    return matrix


BUILDERS: dict[str, Callable[..., Any]] = {
    "frame": _frame,
    "series": _series,
    "range_index": lambda start, stop, step, name: pd.RangeIndex(start, stop, step, name=name),
    "multi_index": lambda levels, codes, names: pd.MultiIndex(levels, codes, names=names),
    "index": lambda values, name: pd.Index(values, values.dtype, name=name, tupleize_cols=False),
    "categorical": lambda codes, categories, ordered: pd.Categorical.from_codes(codes, categories, ordered),
    "extension": lambda items, dtype: _values(pd.Series(_objects(items), dtype=dtype)),
    "tuple": lambda items: tuple(items),
    "range": lambda start, stop, step: range(start, stop, step),
    "mapping": lambda keys, values: dict(zip(keys, values, strict=True)),
    "objects": _objects,
    "by_record": lambda values, ids, labels: RowMatrix(values, ids, labels),
    "sparse": _sparse,
    "missing": lambda text: {"<NA>": pd.NA, "NaT": pd.NaT}[text],
    "float": lambda text: float(text),
    "decimal": lambda text: Decimal(text),
    "timestamp": lambda text, zone: pd.Timestamp(text).tz_convert(zone) if zone else pd.Timestamp(text),
    "date": lambda text: dt.date.fromisoformat(text),
    "time": lambda text: dt.time.fromisoformat(text),
    "timedelta": lambda text: pd.Timedelta(text),
    "period": lambda ordinal, freq: pd.Period(ordinal=ordinal, freq=freq),
    "interval": lambda left, right, closed: pd.Interval(left, right, closed),
}
