"""Natural joins of tables of codes, which hold only the combinations that exist."""

from __future__ import annotations

from collections.abc import Iterable

import pandas as pd

from sommerpy.base.memory import require_memory

BYTES_PER_CELL = 300


def join(first: pd.DataFrame, others: Iterable[pd.DataFrame]) -> pd.DataFrame:
    """The table that shares most columns goes next, and then the widest, so that no product is formed to be cut."""
    waiting = list(others)
    joined = first
    while waiting:
        ranks = [(len(table.columns.intersection(joined.columns)), table.shape[1]) for table in waiting]
        joined = _join_two(joined, waiting.pop(ranks.index(max(ranks))))
    return joined


def _join_two(left: pd.DataFrame, right: pd.DataFrame) -> pd.DataFrame:
    shared = [name for name in left if name in right]
    count = left.value_counts(shared).mul(right.value_counts(shared)).sum() if shared else len(left) * len(right)
    advice = "Choose fewer with levels=, or use observed=True."
    require_memory(float(BYTES_PER_CELL) * count, f"Averaging over {count:,.0f} combinations of levels", advice)
    return left.merge(right, on=shared) if shared else left.merge(right, how="cross")
