"""Predictions Xβ̂ + Zû, for the records of a fit or for new data, and their standard errors."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array
from sommerpy.base.frames import require_frame
from sommerpy.base.messages import ModelWarning, few
from sommerpy.design.build import Design
from sommerpy.inference.combination import Combination
from sommerpy.inference.small_sample import Denominators, t_quantiles
from sommerpy.optimize.outcome import Estimate

if TYPE_CHECKING:
    from statsmodels.genmod.families.links import Link


class PredictedRows(NamedTuple):
    combination: Combination
    offset: Array | float
    reasons: Array  # for each row, None or why it cannot be predicted
    labels: pd.Index

    def series(self, values: Array) -> pd.Series:
        """Labelled, and NaN where a row cannot be predicted."""
        predictable = pd.isna(self.reasons)
        return pd.Series(np.where(predictable, values, np.nan), self.labels)

    def linear_predictor(self) -> pd.Series:
        return self.series(self.combination.values() + self.offset)


def fitted_predictor(design: Design, estimate: Estimate, random: bool) -> pd.Series:
    values = design.fixed.X @ estimate.beta
    if design.offset is not None:
        values += design.offset
    if random:
        values += sum(term.Z @ u for term, u in zip(design.random, estimate.effects))
    return pd.Series(values, design.index, name=design.response.name)


def new_predictor(design: Design, estimate: Estimate, newdata: pd.DataFrame, random: bool) -> pd.Series:
    rows = _new_rows(design, estimate, newdata, random)
    return rows.linear_predictor().rename(design.response.name)


def _fitted_rows(design: Design, estimate: Estimate, random: bool) -> PredictedRows:
    Z = {i: term.Z for i, term in enumerate(design.random) if random}
    offset = 0.0 if design.offset is None else design.offset
    reasons = np.full(len(design.index), None)
    combination = Combination.of(estimate, design.fixed.X, Z)
    return PredictedRows(combination, offset, reasons, design.index)


def _new_rows(design: Design, estimate: Estimate, newdata: pd.DataFrame, random: bool) -> PredictedRows:
    newdata = require_frame("newdata", newdata)
    X, reasons = design.fixed.rows(newdata)
    offset = design.offset_of(newdata)
    Z = {}
    unseen = {}
    encoders = design.encoders if random else ()
    for i, encoder in enumerate(encoders):
        encoded = encoder.rows(newdata)
        Z[i] = encoded.Z
        if encoded.unseen.weights.nnz:
            unseen[i] = encoded.unseen
        reasons = np.where(pd.isna(reasons), encoded.missing, reasons)
    reasons[pd.isna(reasons) & np.isnan(offset)] = "the offset is missing"

    lost = pd.notna(reasons)
    if lost.any():
        why = few(pd.unique(reasons[lost]), 3)
        message = f"{lost.sum()} of the {len(lost)} rows cannot be predicted, and are NaN: {why}."
        warnings.warn(message, ModelWarning, stacklevel=4)
    combination = replace(Combination.of(estimate, X, Z), unseen=unseen)
    return PredictedRows(combination, offset, reasons, newdata.index)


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
    _rows: Combination
    _denominators: Denominators
    reasons: pd.Series
    _link: Link | None = None  # to undo, for a generalised model

    def __repr__(self) -> str:
        return repr(self.summary_frame())

    def _repr_html_(self) -> str:
        return str(self.summary_frame()._repr_html_())

    def _mean(self, linear: pd.Series) -> pd.Series:
        if self._link is None:
            return linear.copy()
        return pd.Series(self._link.inverse(linear.to_numpy()), linear.index, copy=True)

    @property
    def predicted_mean(self) -> pd.Series:
        """The predictions, on the index of the data."""
        return self._mean(self._linear)

    @property
    def se_mean(self) -> pd.Series:
        """The root of the prediction error variance."""
        if self._link is None:
            return self._errors.copy()
        slope = self._link.inverse_deriv(self._linear.to_numpy())
        return self._errors * np.abs(slope)

    @cached_property
    def _df(self) -> Array:
        predictable = np.flatnonzero(self.reasons.isna())
        variances = self._errors.to_numpy()[predictable] ** 2
        df = np.full(len(self._rows), np.inf)
        if len(predictable):
            rows = self._rows if len(predictable) == len(df) else self._rows[predictable]
            df[predictable] = self._denominators.satterthwaite.df(rows, variances)
        return df

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """t intervals, in columns 0 and 1. A generalised model's are found on the scale of its link."""
        margin = t_quantiles(alpha, self._df) * self._errors
        below = self._mean(self._linear - margin)
        above = self._mean(self._linear + margin)
        ends = np.column_stack([below, above])
        return pd.DataFrame(np.sort(ends), self._linear.index)  # a decreasing link swaps them

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """`mean`, `mean_se`, `mean_ci_lower` and `mean_ci_upper`, and a `reason` if any row is NaN."""
        values = np.column_stack([self.predicted_mean, self.se_mean, self.conf_int(alpha)])
        columns = ["mean", "mean_se", "mean_ci_lower", "mean_ci_upper"]
        frame = pd.DataFrame(values, self._linear.index, columns)
        if self.reasons.notna().any():
            frame["reason"] = self.reasons.to_numpy()
        return frame


def prediction(
    design: Design, denominators: Denominators, newdata: pd.DataFrame | None, random: bool, link: Link | None
) -> Prediction:
    estimate = denominators.estimate
    rows = _fitted_rows(design, estimate, random) if newdata is None else _new_rows(design, estimate, newdata, random)
    errors = rows.series(np.sqrt(rows.combination.variances()))
    reasons = pd.Series(rows.reasons, rows.labels, dtype=object)
    return Prediction(rows.linear_predictor(), errors, rows.combination, denominators, reasons, link)
