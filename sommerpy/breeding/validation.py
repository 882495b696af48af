"""Cross-validation: making the folds, choosing how each is predicted, and scoring. The algebra is in `held_out`."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from sommerpy.base.arrays import Array, Sparse
from sommerpy.base.checks import whole_number
from sommerpy.base.messages import ConvergenceWarning, few, suggestion
from sommerpy.breeding.common import require_fit, require_solves, threads
from sommerpy.breeding.held_out import Shortcut, contrasts_only, refitted_errors, unknown_directions
from sommerpy.breeding.parallel import Failure, failure_report, run_all
from sommerpy.design.build import Design
from sommerpy.design.scope import Scope
from sommerpy.design.table import Column, Table, as_column
from sommerpy.linalg.least_squares import LeastSquares
from sommerpy.results.mixed import MixedModelResults

LARGEST_BLOCK = 2e7  # records of a fold × all records. Beyond it one more factorisation costs less than P's columns.


@dataclass(frozen=True, eq=False, repr=False)
class CrossValidation:
    """The result of `cross_validate`.

    Attributes
    ----------
    table : DataFrame
        By record: its `fold`, the `observed` response, Xβ̂ + Zû `predicted` from the other folds, and the `residual`.
        `contrast` marks records whose fixed level lies wholly in their fold. That level's effect is taken from them,
        so only their differences are predictions, and a record alone in such a level is NaN.
    """

    table: pd.DataFrame
    design: Design

    def __repr__(self) -> str:
        return f"Cross-validation in {self.table['fold'].nunique():,} folds\n{self.scores}"

    @cached_property
    def _scores(self) -> pd.DataFrame:
        rows = np.flatnonzero(~self.table["contrast"])
        overall = _score(*self.table[["observed", "predicted"]].to_numpy()[rows].T)
        return pd.DataFrame([self._net_score(np.arange(len(self.table))), overall], ["net of fixed effects", "overall"])

    @property
    def scores(self) -> pd.DataFrame:
        """`accuracy`, `slope`, `rmse` and `records`, net of the fixed effects and overall, without the contrasts."""
        return self._scores.copy()

    @property
    def accuracy(self) -> float:
        """The correlation of observed and predicted, once the fixed effects are regressed out of both."""
        return float(self._scores["accuracy"].iloc[0])

    @property
    def slope(self) -> float:
        """The regression of observed on predicted, likewise. Below one, the predictions are spread too widely."""
        return float(self._scores["slope"].iloc[0])

    def scores_by(self, by: str | ArrayLike) -> pd.DataFrame:
        """The scores net of the fixed effects for each level of a column of the model, or of a vector over the data."""
        groups = _grouping(self.design, by)
        return pd.DataFrame(map(self._net_score, _members(groups.codes)), groups.values)

    def _net_score(self, rows: Array) -> dict[str, float]:
        values = self.table[["observed", "predicted"]].to_numpy()[rows]
        if self.design.offset is not None:
            values -= self.design.offset[rows, None]
        scored = ~np.isnan(values[:, 1])
        # Without a random term nothing but the fixed effects is predicted, and what is left of that is an artefact.
        if not (scored.any() and self.design.random):
            return _score(*np.empty((2, 0)))
        net = LeastSquares(self.design.fixed.X[rows[scored]]).residuals(values[scored])
        return _score(*np.where(np.abs(net) > 1e-12 * np.abs(values[scored]).max(), net, 0.0).T)


def _score(observed: Array, predicted: Array) -> dict[str, float]:
    y, x = pd.Series(observed), pd.Series(predicted)
    covariance = x.cov(y) if x.var() > 0 and y.var() > 0 else np.nan
    return {
        "accuracy": covariance / (x.std() * y.std() or np.nan),
        "slope": covariance / (x.var() or np.nan),
        "rmse": ((y - x) ** 2).mean() ** 0.5,
        "records": len(y),
    }


def cross_validate(
    fit: MixedModelResults,
    folds: int | None = None,
    by: str | ArrayLike | None = None,
    *,
    refit: bool = False,
    seed: int = 0,
    n_jobs: int | None = None,
) -> CrossValidation:
    """Predict each fold from the others, at the fitted variances and without fitting again.

    Parameters
    ----------
    fit : MixedModelResults
    folds : int, optional
        The number of random folds. By default each record, or each level of `by`, is left out in turn.
    by : str or vector, optional
        Records that leave together: a column of the model, or any vector over the data, such as ``data["family"]``.
    refit : bool
        True estimates the variances again without each fold.
    seed : int
        For the random folds.
    n_jobs : int, optional
        The number of processes for folds that are fitted, as in joblib.

    Returns
    -------
    CrossValidation
        It has `accuracy`, `slope`, `scores`, `scores_by(column)` and `table`.

    Examples
    --------
    >>> import sommerpy as sp
    >>> fit = sp.mmes("yield ~ variety + nitrogen", random="~ block + block:variety", data=sp.datasets.load("oats"))
    >>> round(sp.cross_validate(fit).accuracy, 2)
    0.71
    """
    require_fit(fit, "cross_validate", gaussian=True)
    fold = _folds(fit.design, folds, by, seed)
    require_solves(fit, len(fold.values), "cross_validate")
    sizes = np.bincount(fold.codes)[fold.codes]
    in_large_fold = (sizes > 1) & (sizes * float(fit.nobs) > LARGEST_BLOCK)
    fit_every_fold = bool(refit) or not fit.estimate.route.is_exact
    fitted = in_large_fold | fit_every_fold
    with threads(fit):
        errors, blocks = _by_shortcut(fit, np.where(fitted, -1, fold.codes), (sizes == 1) & ~fitted)
    if members := _members(np.where(fitted, fold.codes, -1)):
        names = fold.values[[fold.codes[k[0]] for k in members]]
        errors[np.concatenate(members)] = _by_fitting(fit, members, names, bool(refit), n_jobs)
        blocks += [(k, unknown_directions(fit.design.fixed.X, k)) for k in members]
    contrast = np.zeros(fit.nobs, dtype=bool)
    for k, unknown in blocks:
        if unknown.shape[1]:
            errors[k], contrast[k] = contrasts_only(errors[k], unknown)
    if np.isnan(errors).all():
        raise ValueError("cross_validate: each record has a fixed effect of its own in its fold. Use other folds.")
    y = fit.design.response.values
    columns = {"observed": y, "predicted": y - errors, "residual": errors, "contrast": contrast}
    return CrossValidation(pd.DataFrame({"fold": fold.values[fold.codes], **columns}, fit.design.index), fit.design)


def _by_shortcut(fit: MixedModelResults, fold: Array, single: Array) -> tuple[Array, list[tuple[Array, Sparse]]]:
    """The errors where `fold` is not −1, and each fold that may hold a fixed level, with its unknown directions."""
    e = np.full(fit.nobs, np.nan)
    records = np.flatnonzero(fold >= 0)
    if not len(records):
        return e, []
    shortcut = Shortcut(fit)
    if single.any():
        e[single] = shortcut.singly(np.flatnonzero(single))
    members = _members(np.where(np.isnan(e), fold, -1))
    unknowns = [unknown_directions(fit.design.fixed.X, k) for k in members]
    if members:
        e[np.concatenate(members)] = np.concatenate(shortcut.in_blocks(members, unknowns))
    e[records] = shortcut.errors(records, fold[records], e[records])
    return e, list(zip(members, unknowns))


def _by_fitting(
    fit: MixedModelResults, members: list[Array], names: pd.Index, refit: bool, n_jobs: int | None
) -> Array:
    settings = fit.estimate.reml, fit.estimate.control, fit.estimate.theta, refit
    outcomes = run_all(refitted_errors, [(fit.design, k, *settings) for k in members], n_jobs, " folds")
    if failed := {name: outcome.reason for name, outcome in zip(names, outcomes) if isinstance(outcome, Failure)}:
        advice = "\nWith refit=False the variances come from all the records." if refit else ""
        raise ValueError(failure_report(failed, len(members), "folds") + advice)
    if unsettled := [name for name, (_, converged) in zip(names, outcomes) if not converged]:
        message = f"The fits without {len(unsettled):,} of the folds did not converge: {few(unsettled)}."
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    return np.concatenate([errors for errors, _ in outcomes])


def _folds(design: Design, folds: int | None, by: str | ArrayLike | None, seed: int) -> Column:
    count = len(design.index)
    units = Column(np.arange(count), pd.RangeIndex(count), "whole") if by is None else _grouping(design, by)
    if len(units.values) < 2:
        raise ValueError(f"cross_validate: by has the one level {few(units.values)}, which leaves nothing to train on.")
    if folds is None:
        return units
    if np.ndim(folds) or isinstance(folds, str):
        raise ValueError("cross_validate: folds is the number of random folds. Give a column or your own folds in by=.")
    folds = whole_number("folds", folds, least=2, most=len(units.values))
    dealt = np.random.default_rng(seed).permutation(len(units.values)) % folds
    return Column(dealt[units.codes], pd.RangeIndex(folds), "whole")


def _grouping(design: Design, by: str | ArrayLike) -> Column:
    """The levels of `by` among the records used."""
    scope = Scope(Table(design.data), {})
    if isinstance(by, str) and by not in scope.table:
        advice = suggestion(by, design.data.columns) or f" Pass the column itself, as in by=data[{by!r}]."
        raise ValueError(f"The model uses no column {by!r}.{advice}")
    name = by if isinstance(by, str) else scope.add_column("(by)", by, "by")
    values = scope.table.series(name)[design.used]
    missing = values.isna()
    if missing.any():
        raise ValueError(f"by is missing in {missing.sum():,} records ({few(values.index[missing])}). Fill them in.")
    groups = as_column(values)
    return Column(np.unique(groups.codes, return_inverse=True)[1], groups.levels(), groups.kind)


def _members(codes: Array) -> list[Array]:
    """The positions of each code that occurs, other than −1."""
    order = np.argsort(codes, kind="stable")[np.sum(codes < 0) :]
    return np.split(order, np.flatnonzero(np.diff(codes[order])) + 1) if len(order) else []
