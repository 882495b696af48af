"""From a column for each trait to the long table that a model of several traits takes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from sommerpy.base.frames import require_frame
from sommerpy.base.labels import keys
from sommerpy.base.messages import few
from sommerpy.design.scope import naming
from sommerpy.design.table import NUMBERS, Table, not_numbers

TRAIT = "trait"  # the column by which workflows know that traits are stacked


def stackTraits(
    data: pd.DataFrame,
    traits: Sequence[str],
    keep: Sequence[str] | None = None,
    trait: str = TRAIT,
    value: str = "value",
    record: str = "record",
) -> pd.DataFrame:
    """Stack the columns of several traits into one, trait by trait.

    Parameters
    ----------
    data
        A wide table.
    traits
        Its numeric columns to stack, in the order of the trait factor's levels. Missing values stay as rows.
        The named classes of an ordered categorical become 0, 1, 2, ...
    keep
        The columns to repeat for each trait: by default, all the others.
    trait, value, record
        Names for the new columns. `record` tells which row of `data` a value came from, and so pairs the traits in
        ``rcov="~ vsm(usm(trait), ism(record))"``. It is the index of `data` if that is unique, and else r1, r2, ...

    Returns
    -------
    pandas.DataFrame

    Examples
    --------
    >>> wide = pd.DataFrame({"id": ["a", "b"], "height": [1.5, 1.7], "mass": [60.0, None]})
    >>> stackTraits(wide, ["height", "mass"])
      id  record   trait  value
    0  a       0  height    1.5
    1  b       1  height    1.7
    2  a       0    mass   60.0
    3  b       1    mass    NaN
    """
    data = require_frame("stackTraits: data", data)
    traits = _as_list(traits)
    table = Table(data)
    keep = [name for name in data.columns if name not in traits] if keep is None else _as_list(keep)
    with naming("stackTraits"):
        if not traits or len(set(traits)) < len(traits):
            raise ValueError(f"traits must name at least one column, and each once, but it is [{few(traits)}].")
        names = pd.Index([*keep, record, trait, value])
        if names.has_duplicates:
            raise ValueError(
                f"the result would have two columns named {few(names[names.duplicated()])}. Choose other names with "
                "trait=, value= and record=, or leave the column out of keep."
            )
        rows = np.tile(np.arange(len(data)), len(traits))
        columns = {name: table.series(name).iloc[rows].reset_index(drop=True) for name in keep}
        values = np.concatenate([_numbers(table.series(name)) for name in traits])
    levels = pd.Categorical.from_codes(np.repeat(np.arange(len(traits)), len(data)), pd.Index(traits))
    return pd.DataFrame(columns | {record: _record_labels(data.index)[rows], trait: levels, value: values})


def _as_list(names: Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _numbers(series: pd.Series) -> np.ndarray:
    if isinstance(series.dtype, pd.CategoricalDtype):
        series = _classes_as_numbers(series)
    present = series.dropna()
    if len(present) and infer_dtype(present) not in (*NUMBERS, "boolean"):
        raise not_numbers(series, "the trait ")
    return series.to_numpy(dtype=float, na_value=np.nan)


def _classes_as_numbers(series: pd.Series) -> pd.Series:
    """Numbers stay themselves, unless they were given another order."""
    categories = series.cat.categories
    is_own_rank = infer_dtype(categories) in NUMBERS and categories.is_monotonic_increasing
    if series.cat.ordered and not is_own_rank:
        return series.cat.codes.where(series.notna())
    return series.astype(object)


def _record_labels(index: pd.Index) -> pd.Index:
    # Labels are matched by value, so 7 and "7" would be one record.
    if index.nlevels == 1 and not index.hasnans and (keys(index) if index.dtype == object else index).is_unique:
        return index
    return pd.Index([f"r{row}" for row in range(1, len(index) + 1)])
