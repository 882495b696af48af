"""Predictions Xβ̂ + Zû, for the records of a fit or for new data, and their standard errors."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from sommerpy.base.arrays import Array
from sommerpy.base.checks import fraction
from sommerpy.base.messages import ModelWarning, few
from sommerpy.design.build import Design
from sommerpy.inference.combination import Combination
from sommerpy.optimize.outcome import Estimate


def fitted_predictor(design: Design, estimate: Estimate, random: bool) -> pd.Series:
    values = design.fixed.X @ estimate.beta + (0.0 if design.offset is None else design.offset)
    if random:
        values = values + sum(term.Z @ u for term, u in zip(design.random, estimate.effects))
    return pd.Series(values, design.index, name=design.response.name)


def new_predictor(design: Design, estimate: Estimate, newdata: pd.DataFrame, random: bool) -> pd.Series:
    combination, offset, reasons = _new_rows(design, estimate, newdata, random)
    values = np.where(pd.isna(reasons), combination.values() + offset, np.nan)
    return pd.Series(values, newdata.index, name=design.response.name)


def _new_rows(
    design: Design, estimate: Estimate, newdata: pd.DataFrame, random: bool
) -> tuple[Combination, Any, Array]:
    """The weights, the offset, and for each row None or why it cannot be predicted."""
    if not isinstance(newdata, pd.DataFrame):
        raise ValueError(f"newdata must be a pandas DataFrame, not {type(newdata).__name__}.")
    (X, reasons), offset = design.fixed.rows(newdata), design.offset_of(newdata)
    encoded = dict(enumerate(encoder.rows(newdata) for encoder in design.encoders)) if random else {}
    for rows in encoded.values():
        reasons = np.where(pd.isna(reasons), rows.missing, reasons)
    reasons[pd.isna(reasons) & np.isnan(offset)] = "the offset is missing"
    if (lost := pd.notna(reasons)).any():
        why = few(pd.unique(reasons[lost]), 3)
        warnings.warn(f"{lost.sum()} of the {len(lost)} rows cannot be predicted, and are NaN: {why}.", ModelWarning, 4)
    combination = Combination.of(estimate, X, {i: rows.Z for i, rows in encoded.items()})
    unseen = {i: rows.unseen for i, rows in encoded.items() if rows.unseen.nnz}
    return replace(combination, unseen=unseen), offset, reasons


@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """Predictions with their errors, under statsmodels' names. A new record's own residual is not among the errors.

    Attributes
    ----------
    reasons : Series
        For each row, None or why it is NaN.
    """

    _linear: pd.Series
    _errors: pd.Series
    reasons: pd.Series
    _link: Any = None  # to undo, for a generalised model

    def __repr__(self) -> str:
        return repr(self.summary_frame())

    def _repr_html_(self) -> str:
        return str(self.summary_frame()._repr_html_())

    def _mean(self, linear: pd.Series) -> pd.Series:
        return pd.Series(
            linear if self._link is None else self._link.inverse(linear.to_numpy()), linear.index, copy=True
        )

    @property
    def predicted_mean(self) -> pd.Series:
        """The predictions, on the index of the data."""
        return self._mean(self._linear)

    @property
    def se_mean(self) -> pd.Series:
        """The root of the prediction error variance."""
        return self._errors * (1.0 if self._link is None else np.abs(self._link.inverse_deriv(self._linear.to_numpy())))

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Normal intervals, in columns 0 and 1. A generalised model's are found on the scale of its link."""
        fraction("alpha", alpha)
        margin = special.ndtri(1 - alpha / 2) * self._errors
        ends = [self._mean(self._linear + sign * margin).to_numpy() for sign in (-1, 1)]
        return pd.DataFrame(np.sort(ends, axis=0).T, self._linear.index)

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """`mean`, `mean_se`, `mean_ci_lower` and `mean_ci_upper`, and a `reason` if any row is NaN."""
        values = np.column_stack([self.predicted_mean, self.se_mean, self.conf_int(alpha)])
        frame = pd.DataFrame(values, self._linear.index, ["mean", "mean_se", "mean_ci_lower", "mean_ci_upper"])
        return frame.assign(reason=self.reasons.to_numpy()) if self.reasons.notna().any() else frame


def prediction(design: Design, estimate: Estimate, newdata: pd.DataFrame | None, random: bool, link: Any) -> Prediction:
    if newdata is None:
        designs = {i: term.Z for i, term in enumerate(design.random) if random}
        combination, reasons = Combination.of(estimate, design.fixed.X, designs), np.full(len(design.index), None)
        offset, index = 0.0 if design.offset is None else design.offset, design.index
    else:
        (combination, offset, reasons), index = _new_rows(design, estimate, newdata, random), newdata.index
    values, errors = np.where(pd.isna(reasons), [combination.values() + offset, combination.variances() ** 0.5], np.nan)
    return Prediction(pd.Series(values, index), pd.Series(errors, index), pd.Series(reasons, index, dtype=object), link)
