"""Numbers that stand for a missing value: -9, 999, -888, -32768, 1e30 and their like, 0 and -1.

A code counts only if it lies outside the column's other values, over all records or within one trait or trial. With
the gap from the nearest of them, it must pass one of three tests:

    sign    it is below -1, and no other value is negative
    far     it is not 0 or -1, and the gap exceeds both the distance from the mean to that end and 2 + 30/n deviations
    floor   it is 0 or -1, in at most a fifth of the records, and the gap exceeds 1.5 + 20/n deviations

The terms in n, the number of other records, keep the chance gaps of many small groups from passing. So that designed
doses and small counts never pass, the gap must also span several of the steps between distinct values. Among
proportions, zero is never a code.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array
from sommerpy.base.labels import NINES
from sommerpy.base.messages import counted, few
from sommerpy.design.table import Table

# Those that tell one kind of missing value from another, and those that loggers and programs write.
RUNS = [int(digit * length) for digit in "78" for length in range(3, 7)]
FILL_VALUES = [32767, 65535, 2**31 - 1, 1e20, 1e30, 1e37]
SENTINELS = (*NINES, -77, -88, -32768, -(2**31), *(sign * code for code in RUNS + FILL_VALUES for sign in (1, -1)))
FLOORS = (0.0, -1.0)
LEAST_RECORDS = 5
LEAST_DISTINCT = 8  # other values, for a zero to stand out from them
LEAST_STEPS = 3


class Spread(NamedTuple):
    """Of the values in each group. That of an empty one is NaN."""

    records: Array
    low: Array
    high: Array
    mean: Array
    deviation: Array

    @classmethod
    def of(cls, values: Array, groups: Array, size: int) -> Spread:
        count = np.bincount(groups, minlength=size)
        low = np.full(size, np.inf)
        high = np.full(size, -np.inf)
        np.minimum.at(low, groups, values)
        np.maximum.at(high, groups, values)
        mean = np.bincount(groups, values, size) / count
        variance = np.bincount(groups, (values - mean[groups]) ** 2, size) / count
        return cls(count, low, high, mean, np.sqrt(variance))


def missing_codes(name: str, table: Table, groupings: Sequence[tuple[str, ...]], is_meant: Array) -> Iterator[str]:
    """`is_meant` marks the records whose value is known to be no code."""
    values = table.numbers(name)
    is_known = ~np.isnan(values)
    low = values.min(where=is_known, initial=np.inf)
    high = values.max(where=is_known, initial=-np.inf)
    doubted = values[~is_meant]
    codes = [code for code in (*SENTINELS, *FLOORS) if low <= code <= high and (doubted == code).any()]
    # One code must not hide another. Only zero is an ordinary value beside the rest.
    is_ordinary = is_known & (is_meant | ~np.isin(values, [code for code in codes if code != 0]))
    for code in codes:
        is_code = (values == code) & ~is_meant
        is_other = is_ordinary & ~is_code
        is_beside = is_other & ((values == code - 1) | (values == code + 1))
        for names in ((), *groupings):
            groups, size = _groups(table, names)
            hits = np.bincount(groups[is_code], minlength=size)
            hits[groups[is_beside]] = 0  # no gap, as in nearly every honest column
            if not hits.any():
                continue
            rows = np.flatnonzero(is_other & (hits > 0)[groups])
            with np.errstate(all="ignore"):  # a group may have no other value
                suspect, spread = _suspects(code, hits, values[rows], groups[rows], may_be_signed=is_beside.any())
            if suspect.any():
                yield _message(name, code, table, names, np.flatnonzero(is_code & suspect[groups]), spread, groups)
                break


def _groups(table: Table, names: tuple[str, ...]) -> tuple[Array, int]:
    """A number for each record's cell, and the number of cells."""
    groups = np.zeros(len(table), dtype=np.intp)
    size = 1
    for name in names:
        column = table.column(name)
        groups *= len(column.values) + 1
        groups += column.codes + 1
        size *= len(column.values) + 1
    return groups, size


def _suspects(code: float, hits: Array, values: Array, groups: Array, may_be_signed: bool) -> tuple[Array, Spread]:
    """Marks the groups in which the code passes a test. `hits` counts it in each, and `values` are the others."""
    size = len(hits)
    spread = Spread.of(values, groups, size)
    n, low, high, mean, deviation = spread
    is_judged = (hits > 0) & (n >= LEAST_RECORDS) & (low < high)
    has_wrong_sign = np.zeros(size, dtype=bool)
    if code in FLOORS:
        gap = low - code
        is_far = (gap > (1.5 + 20 / n) * deviation) & ((high > 1) | (code < 0))
    else:
        gap = np.maximum(low - code, code - high)
        reach = np.where(code < low, mean - low, high - mean)
        if (values == np.rint(values)).all():  # the long tail of a count may end on a code once, by chance
            reach = np.where(hits == 1, 3 * reach, reach)
        is_far = (gap > reach) & (gap > (2 + 30 / n) * deviation) & (gap > abs(code) / 5)
        if code < 0 and not may_be_signed:
            has_wrong_sign = (low >= 0) & (high != -code)

    is_far &= is_judged
    if is_far.any():
        among = is_far[groups]
        distinct = pd.Series(values[among]).groupby(groups[among]).nunique().reindex(range(size)).to_numpy()
        is_far &= gap > LEAST_STEPS * (high - low) / (distinct - 1)
        if code in FLOORS:
            is_far &= distinct >= LEAST_DISTINCT
            is_far &= hits[is_far].sum() <= n[is_far].sum() / 4  # any more are a feature of the trait
    return is_far | (has_wrong_sign & is_judged), spread


def _message(
    name: str, code: float, table: Table, names: tuple[str, ...], rows: Array, spread: Spread, groups: Array
) -> str:
    first = rows[0]
    cell = [f"{by} is {few(table.select(table.series(by).array)[[first]])}" for by in names]
    where = f" where {' and '.join(cell)}" if names else ""
    labels = table.select(table.frame.index)[rows]
    return (
        f"{name!r} is {code:.12g} in {counted(len(rows), 'record')} (index {few(labels)}), while its other "
        f"values{where} run from {spread.low[groups[first]]:g} to {spread.high[groups[first]]:g}. These records are "
        f"fitted as they stand. If {code:.12g} is a code for a missing value, set them to NaN."
    )
