"""The random effects that a prediction leaves out, and that `marginal` averages over."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array
from sommerpy.design.build import Design
from sommerpy.design.terms.encoder import Encoder
from sommerpy.inference.combination import Combination
from sommerpy.inference.response.priors import PriorRows, split_unseen
from sommerpy.optimize.outcome import Estimate


def of_records(design: Design, estimate: Estimate) -> list[PriorRows]:
    """All the random effects of the records used."""
    return [PriorRows.of_design(estimate.problem, position, term.Z) for position, term in enumerate(design.random)]


def of_new_rows(design: Design, estimate: Estimate, newdata: pd.DataFrame) -> tuple[list[PriorRows], Array]:
    """All their random effects, and for each row None or why their variance is not known.

    A main factor that the rows do not have is at a new level.
    """
    priors = []
    reasons = np.full(len(newdata), None)
    for position, encoder in enumerate(design.encoders):
        absent = {name: f"(any {name})" for name in main_factors(encoder) if name not in newdata.columns}
        Z, unseen, missing = encoder.rows(newdata.assign(**absent))
        priors.append(PriorRows.of_design(estimate.problem, position, Z, unseen))
        reasons = np.where(pd.isna(reasons), missing, reasons)
    return priors, reasons


def unseen_levels(rows: Combination) -> tuple[Combination, list[PriorRows]]:
    """The rows without the effects that the records say nothing about, and those effects."""
    problem = rows.estimate.problem
    kept = {}
    priors = []
    for position, unseen in rows.unseen.items():
        predicted, independent = split_unseen(problem.terms[position], unseen)
        priors.append(PriorRows.of_design(problem, position, None, independent))
        if predicted.weights.nnz:
            kept[position] = predicted
    return replace(rows, unseen=kept), priors


def main_factors(encoder: Encoder) -> list[str]:
    """Those that only pick a main level, and no coordinate."""
    shaping = {name for member in encoder.members for coding in member.shaping for name in coding.variables}
    return [name for name in encoder.main_variables if name in encoder.factors and name not in shaping]
