"""Predictions Xβ̂ + Zû, for the records of a fit or for new data, and their standard errors."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array
from sommerpy.base.frames import require_frame
from sommerpy.base.messages import ModelWarning, few
from sommerpy.design.build import Design
from sommerpy.inference.combination import SEPARATED, Combination
from sommerpy.inference.response import left_out
from sommerpy.inference.response.family import FittedFamily
from sommerpy.inference.response.priors import PriorRows
from sommerpy.inference.response.transformed import Transformed
from sommerpy.inference.small_sample import Denominators, t_quantiles
from sommerpy.optimize.outcome import Estimate


class PredictedRows(NamedTuple):
    combination: Combination
    offset: Array | float
    reasons: Array  # for each row, None or why it cannot be predicted
    labels: pd.Index
    newdata: pd.DataFrame | None
    left_out: Sequence[PriorRows]  # the effects to average over

    def series(self, values: Array) -> pd.Series:
        """Labelled, and NaN where a row cannot be predicted."""
        predictable = pd.isna(self.reasons)
        return pd.Series(np.where(predictable, values, np.nan), self.labels)

    def linear_predictor(self) -> pd.Series:
        return self.series(self.combination.values() + self.offset)

    def transformed(self, family: FittedFamily, by_class: bool) -> Transformed:
        eta = self.linear_predictor().to_numpy()
        setting = family.setting_of(self.newdata, ~np.isnan(eta), self.left_out)
        return Transformed(family, by_class, self.combination, eta, setting)

    def labelled(self, values: Array, transformed: Transformed | None) -> Any:
        """A series, or a frame with a column for each class."""
        if transformed is not None and transformed.by_class:
            return pd.DataFrame(values, self.labels, transformed.family.classes, copy=True)
        return pd.Series(values.ravel(), self.labels, copy=True)


def fitted_predictor(design: Design, estimate: Estimate, random: bool) -> pd.Series:
    """It is finite, and far out, for a separated record."""
    values = design.fixed.X @ estimate.beta
    if design.offset is not None:
        values += design.offset
    if random:
        values += sum(term.Z @ u for term, u in zip(design.random, estimate.effects))
    return pd.Series(values, design.index, name=design.response.name)


def new_predictor(design: Design, estimate: Estimate, newdata: pd.DataFrame, random: bool) -> pd.Series:
    rows = _new_rows(design, estimate, newdata, random, marginal=False)
    return rows.linear_predictor().rename(design.response.name)


def predicted_rows(
    design: Design, estimate: Estimate, newdata: pd.DataFrame | None, random: bool, marginal: bool
) -> PredictedRows:
    if newdata is None:
        return _fitted_rows(design, estimate, random, marginal)
    return _new_rows(design, estimate, newdata, random, marginal)


def _fitted_rows(design: Design, estimate: Estimate, random: bool, marginal: bool) -> PredictedRows:
    Z = {i: term.Z for i, term in enumerate(design.random) if random}
    offset = 0.0 if design.offset is None else design.offset
    reasons = np.full(len(design.index), None)
    combination = Combination.of(estimate, design.fixed.X, Z)
    priors = left_out.of_records(design, estimate) if marginal and not random else ()
    return PredictedRows(combination, offset, reasons, design.index, None, priors)


def _new_rows(design: Design, estimate: Estimate, newdata: pd.DataFrame, random: bool, marginal: bool) -> PredictedRows:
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

    combination = replace(Combination.of(estimate, X, Z), unseen=unseen)
    reasons[pd.isna(reasons) & np.isnan(combination.limits)] = SEPARATED
    if marginal and random:
        combination, priors = left_out.unseen_levels(combination)
    elif marginal:
        priors, why = left_out.of_new_rows(design, estimate, newdata)
        reasons = np.where(pd.isna(reasons), why, reasons)

    lost = pd.notna(reasons)
    if lost.any():
        message = f"{lost.sum()} of the {len(lost)} rows cannot be predicted, and are NaN: "
        warnings.warn(f"{message}{few(pd.unique(reasons[lost]), 3)}.", ModelWarning, stacklevel=4)
    return PredictedRows(combination, offset, reasons, newdata.index, newdata, priors if marginal else ())


@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """Predictions with their errors, under statsmodels' names. A new record's own residual is not among the errors.

    For the probabilities of a score, each series becomes a frame with a column for each class.
    """

    _denominators: Denominators
    _rows: PredictedRows
    _transformed: Transformed | None

    def __repr__(self) -> str:
        return repr(self.summary_frame())

    def _repr_html_(self) -> str:
        return str(self.summary_frame()._repr_html_())

    @property
    def reasons(self) -> pd.Series:
        """For each row, None or why it is NaN."""
        return pd.Series(self._rows.reasons, self._rows.labels, dtype=object, copy=True)

    @cached_property
    def _variances(self) -> Array:
        return self._rows.series(self._rows.combination.variances()).to_numpy()

    @property
    def predicted_mean(self) -> Any:
        """The predictions, on the index of the data."""
        if self._transformed is None:
            return self._rows.linear_predictor()
        return self._rows.labelled(self._transformed.values, self._transformed)

    @property
    def se_mean(self) -> Any:
        """The root of the prediction error variance."""
        variances = self._variances if self._transformed is None else self._transformed.variances(self._variances)
        return self._rows.labelled(np.sqrt(variances), self._transformed)

    @cached_property
    def _df(self) -> Array:
        rows = self._rows.combination
        predictable = np.flatnonzero(np.isfinite(self._variances))
        df = np.full(len(rows), np.inf)
        if len(predictable):
            rows = rows if len(predictable) == len(df) else rows[predictable]
            df[predictable] = self._denominators.satterthwaite.df(rows, self._variances[predictable])
        return df

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """t intervals, in columns 0 and 1. A generalised model's are found on the scale of its link."""
        quantiles = t_quantiles(alpha, self._df)
        errors = np.sqrt(self._variances)
        if self._transformed is None:
            ends = self._rows.linear_predictor().to_numpy() + np.outer([-1, 1], quantiles * errors)
        else:
            ends = self._transformed.intervals(errors, quantiles)
        return pd.concat([self._rows.labelled(end, self._transformed) for end in ends], axis=1, keys=range(2))

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """`mean`, `mean_se`, `mean_ci_lower` and `mean_ci_upper`, and a `reason` if any row is NaN."""
        ends = self.conf_int(alpha)
        columns = {"mean": self.predicted_mean, "mean_se": self.se_mean}
        frame = pd.concat(columns | {"mean_ci_lower": ends[0], "mean_ci_upper": ends[1]}, axis=1)
        if pd.notna(self._rows.reasons).any():
            frame["reason" if frame.columns.nlevels == 1 else ("reason", "")] = self._rows.reasons
        return frame
