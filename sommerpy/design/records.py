"""Which rows a fit uses. One mask applies to everything, and nothing is imputed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array
from sommerpy.base.checks import choice
from sommerpy.base.messages import few
from sommerpy.design.table import Table

METHODS = {
    "exclude": "exclude",
    "omit": "exclude",
    "complete": "exclude",
    "fail": "fail",
    "include": "include",
    "pass": "include",
}


class MissingRule(NamedTuple):
    """What a missing value in one of `variables` does. Under "include", only the `optional` ones may be missing.

    `needless` marks the rows in which no term reads a variable. Only "complete" minds a value that is missing there.
    """

    argument: str
    method: str
    variables: Sequence[str]
    optional: frozenset[str] = frozenset()
    needless: Mapping[str, Array] = {}


@dataclass(frozen=True, eq=False)
class Records:
    """Attributes
    ----------
    table
        The rows used.
    wider
        These, and the rows left out for having no response or no weight, whose levels are still predicted.
    reasons
        For each input row, the first reason why it is not used.
    optional
        The variables in which a missing value keeps its row.
    """

    table: Table
    wider: Table
    used: Array
    reasons: pd.Categorical
    optional: frozenset[str]
    notes: tuple[str, ...]


def select_records(
    table: Table, response: MissingRule, others: Sequence[MissingRule], weightless: Array | None
) -> Records:
    no_response = _missing(table, response)
    causes = dict(no_response)
    for rule in others:
        for reason, rows in _missing(table, rule).items():
            causes[reason] = rows | causes.get(reason, False)
    if weightless is not None and weightless.any():
        causes["the weight is zero"] = weightless
    first = np.full(len(table), -1)
    for code, rows in enumerate(causes.values()):
        first[rows & (first < 0)] = code
    used = first < 0
    counts = dict(zip(causes, np.bincount(first + 1, minlength=len(causes) + 1)[1:]))
    if not used.any():
        found = "; ".join(f"{reason} in {rows.sum():,}" for reason, rows in causes.items()) or "the data are empty"
        raise ValueError(f"No record is left to fit, of {len(table):,} rows: {found}.")

    notes = []
    if dropped := {reason: count for reason, count in counts.items() if count and reason not in no_response}:
        listed = "; ".join(f"{reason} in {count:,}" for reason, count in dropped.items())
        notes.append(f"{sum(dropped.values()):,} of the {len(table):,} rows are left out: {listed}.")
    wider = np.logical_or.reduce([used, *no_response.values()])
    if weightless is not None:
        wider |= weightless
    optional = frozenset(name for rule in others if METHODS[rule.method] == "include" for name in rule.optional)
    reasons = pd.Categorical.from_codes(first, pd.Index(list(causes), dtype=object))
    return Records(table.take(used), table.take(wider), used, reasons, optional, tuple(notes))


def _missing(table: Table, rule: MissingRule) -> dict[str, Array]:
    """The rows that each variable takes out, under the reason to give."""
    method = METHODS[choice(rule.argument, rule.method, list(METHODS))]
    found = {}
    for name in rule.variables:
        rows = table.missing(name)
        if name in rule.needless and rule.method != "complete":
            rows = rows & ~rule.needless[name]
        if not rows.any() or (method == "include" and name in rule.optional):
            continue
        if method != "exclude":
            why = "forbids that" if method == "fail" else "can keep a row only for a missing random factor"
            raise ValueError(
                f"{name!r} is missing in {rows.sum():,} rows ({few(table.frame.index[rows])}), and "
                f'{rule.argument}="{rule.method}" {why}. Fill them in, or use "exclude".'
            )
        found[f"{name} is missing"] = rows
    return found
