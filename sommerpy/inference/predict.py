"""Predictions Xβ̂ + Zû, for the records of a fit or for new data."""

from __future__ import annotations

import warnings

import numpy as np
import pandas as pd

from sommerpy.design.build import Design
from sommerpy.messages import ModelWarning, few
from sommerpy.optimize.estimate import Estimate


def fitted_predictor(design: Design, estimate: Estimate, random: bool) -> pd.Series:
    values = design.fixed.X @ estimate.beta + (0.0 if design.offset is None else design.offset)
    if random:
        values = values + sum(term.Z @ u for term, u in zip(design.random, estimate.effects))
    return pd.Series(values, design.index, name=design.response.name)


def new_predictor(design: Design, estimate: Estimate, newdata: pd.DataFrame, random: bool) -> pd.Series:
    X, reasons = design.fixed.rows(newdata)
    values = X @ estimate.beta
    for encoder, u in zip(design.encoders if random else (), estimate.effects):
        encoded = encoder.rows(newdata)
        values = values + encoded.Z @ u
        reasons = np.where(pd.isna(reasons), encoded.missing, reasons)
    if (lost := pd.notna(reasons)).any():
        message = f"{lost.sum()} of the {len(lost)} rows cannot be predicted, and are NaN: {few(pd.unique(reasons[lost]), 3)}."
        warnings.warn(message, ModelWarning, stacklevel=3)
    return pd.Series(np.where(lost, np.nan, values), newdata.index, name=design.response.name)
