"""A family's own parameters as users see them. The fit estimates the gaps between thresholds, and these add them up."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import TypeVar

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array
from sommerpy.base.labels import label_text
from sommerpy.glmm.families import Observations, familym
from sommerpy.glmm.families.counts import NegativeBinomial
from sommerpy.glmm.families.ordinal import Scores
from sommerpy.glmm.families.part import Part
from sommerpy.optimize.outcome import Estimate

Kind = TypeVar("Kind", bound=Part)
COLUMNS = ["estimate", "std_error"]


def thresholds(records: Observations, estimate: Estimate) -> pd.DataFrame:
    tables = {}
    for trait, part, gaps in _of_kind(records, Scores):
        errors = np.full(len(gaps), np.nan)
        if estimate.shifts is not None:
            errors = np.linalg.norm(estimate.shifts.own[gaps].cumsum(axis=0), axis=1)
        labels = [f"{label_text(below)}|{label_text(above)}" for below, above in pairwise(part.classes)]
        values = np.column_stack([part.family.thresholds, np.append(0.0, errors)])
        tables[trait] = pd.DataFrame(values, pd.Index(labels, name="threshold"), COLUMNS)
    return _joined(records, tables)


def alphas(records: Observations, errors: Array) -> pd.DataFrame:
    """`errors` are those of all the own parameters."""
    tables = {
        trait: pd.DataFrame([[float(part.family.alpha), errors[position]]], ["alpha"], COLUMNS)
        for trait, part, (position,) in _of_kind(records, NegativeBinomial)
    }
    return _joined(records, tables)


def _of_kind(records: Observations, kind: type[Kind]) -> Iterator[tuple[object, Kind, Array]]:
    """The trait of each such part, the part, and the positions of its parameters among those of all the parts."""
    traits = records.given.families if isinstance(records.given, familym) else [None]
    first = 0
    for trait, part in zip(traits, records.parts):
        count = len(part.parameters(records.estimate_alpha))
        if isinstance(part, kind):
            yield trait, part, np.arange(first, first + count)
        first += count


def _joined(records: Observations, tables: Mapping[object, pd.DataFrame]) -> pd.DataFrame:
    if not tables:
        return pd.DataFrame(columns=COLUMNS, dtype=float)
    if not isinstance(records.given, familym):
        return tables[None]
    return pd.concat(tables, names=[records.given.by])
