"""Tables of polars, Arrow and whatever else narwhals reads, as pandas frames with the same order of levels."""

from __future__ import annotations

import re
from typing import Any

import pandas as pd
from pandas.api.types import is_numeric_dtype

ID_NAMES = ("id", "iid")


def as_pandas(value: Any, labelled: bool = False) -> Any:
    """Any library's frame or series as pandas', and anything else as it is.

    Only pandas has an index. So in another table whose rows are `labelled`, a first column of ids becomes that.
    """
    if isinstance(value, pd.DataFrame):
        return _with_categoricals(value)
    if isinstance(value, pd.Series):
        return _categorical(value) if _is_dictionary(value.dtype) else value
    import narwhals.stable.v1 as nw

    table = nw.from_native(value, pass_through=True, allow_series=True)
    if isinstance(table, nw.Series):
        return as_pandas(table.to_frame().to_native()).iloc[:, 0]
    if isinstance(table, nw.LazyFrame):
        table = table.collect()
    if not isinstance(table, nw.DataFrame):
        return value
    frame = table.to_pandas()
    if any(frame.index.names):  # Arrow restores the index of a table that came from pandas
        frame = frame.reset_index()
    if table.implementation.is_polars():
        for name, dtype in table.schema.items():
            if dtype == nw.Categorical:  # polars sorts it as text, but lists its categories as they first appear
                frame[name] = frame[name].cat.reorder_categories(frame[name].cat.categories.sort_values())
            elif dtype == nw.Enum:  # early releases of polars hand it over as unordered
                frame[name] = frame[name].cat.as_ordered()
    return frame.set_index(frame.columns[0]) if labelled and _begins_with_ids(frame) else frame


def require_frame(name: str, value: object) -> pd.DataFrame:
    frame = as_pandas(value)
    if not isinstance(frame, pd.DataFrame):
        raise ValueError(
            f"{name} must be a DataFrame of pandas or polars, or an Arrow table, not {type(value).__name__}."
        )
    return frame


def layout_advice(name: object, frame: pd.DataFrame) -> str:
    """A sentence on why the frame lacks a column, where its layout tells, or nothing."""
    if name in frame.index.names:
        return f" {name!r} is in the index. Make it a column with reset_index()."
    separator = re.search("[;\t|]", str(frame.columns[0])) if frame.shape[1] == 1 else None
    return f" The whole header is one column, so read the file with sep={separator[0]!r}." if separator else ""


def _begins_with_ids(frame: pd.DataFrame) -> bool:
    return not frame.empty and (frame.columns[0].lower() in ID_NAMES or not is_numeric_dtype(frame.dtypes.iloc[0]))


def _with_categoricals(frame: pd.DataFrame) -> pd.DataFrame:
    """pandas takes an Arrow dictionary for plain values, and so would lose its order."""
    if not any(map(_is_dictionary, set(frame.dtypes))):
        return frame
    frame = frame.copy(deep=False)
    for position, (_, column) in enumerate(list(frame.items())):
        frame.isetitem(position, as_pandas(column))
    return frame


def _is_dictionary(dtype: object) -> bool:
    return isinstance(dtype, pd.ArrowDtype) and dtype.name.startswith("dictionary")


def _categorical(series: pd.Series) -> pd.Series:
    return pd.Series(series.array.__arrow_array__().to_pandas().array, series.index, name=series.name)
