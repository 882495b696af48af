"""The fixed terms over all their columns, aliased or not, which is where a result cannot depend on the coding."""

from __future__ import annotations

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array
from sommerpy.design.build import Design
from sommerpy.design.fixed.matrix import FixedDesign


def formula_of(design: Design) -> FixedDesign:
    """The fixed part without the effects that splines and groups imply."""
    return getattr(design.fixed, "formula", design.fixed)


def records_of(design: Design) -> pd.DataFrame:
    return design.data[design.used].reset_index(drop=True)


def full_columns(formula: FixedDesign) -> list[Array]:
    """Each term's positions in `full_rows`."""
    encoder, owners = formula._encoder, [0]
    for part in encoder.parts:  # they run in the order of the terms, each made of some of its term's factors
        labels = [f":{encoder.factors[factor].expression.label}:" for factor, _ in part]
        later = range(owners[-1], len(formula.terms))
        owners.append(next(i for i in later if all(label in f":{formula.terms[i].label}:" for label in labels)))
    by_column = np.repeat(owners[1:], [len(encoder.names(part)) for part in encoder.parts])
    return [np.flatnonzero(by_column == position) for position in range(len(formula.terms))]
