"""The second stage: means whose errors have a known covariance Ω_j in each trial.

The weights are W = diag(Ω_1⁻¹, Ω_2⁻¹, …), or only its diagonal. Unlike 1 / diag(Ω_j), that diagonal hardly counts an
error that all the means of a trial share, which the trial's effect takes up.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from sommerpy.base.arrays import Array, Sparse, members
from sommerpy.base.labels import label_text, locate, near_misses, require_levels
from sommerpy.base.matrices import numbers, symmetric
from sommerpy.base.messages import few
from sommerpy.breeding.many import Arguments, build
from sommerpy.design.build import Design
from sommerpy.design.scope import naming
from sommerpy.design.stack import TRAIT
from sommerpy.design.table import Table
from sommerpy.linalg.unlocked import inverse_and_log_det
from sommerpy.results.mixed import MixedModelResults

KNOWN_ERRORS = "~ vsm(ism(units), sigma2=1, fixedSigma2=True)"

Covariances = Mapping[Hashable, pd.DataFrame]


def fit_means(
    means: pd.DataFrame,
    vcov: Covariances | None,
    /,
    trial: str | None,
    diagonal: bool,
    response: str | None = None,
    **second: Any,
) -> MixedModelResults:
    """`response` is the column of the means, if it is known."""
    refuse_settled(second)
    if "fixed" not in second:
        raise ValueError("The second stage needs its formulas, such as fixed='yield ~ env', random='~ id + env:id'.")
    if vcov is not None:
        trial = _trial_column(means, vcov, trial)
    rcov = second.get("rcov") or KNOWN_ERRORS
    # The model copies W, and the original is gone before the fit needs the memory.
    built = build({**second, "rcov": rcov, "data": means, **_weights(means, vcov, trial, diagonal)})
    design = built.model.design
    column = response or design.response.name.strip("`")
    if column not in means or not np.array_equal(design.response.values, means[column][design.used]):
        raise ValueError(f"The second response must be the means as they are. Write `{response or 'column'}` ~ ...")
    if _has_slope_on(design, trial):
        raise ValueError(
            f"{trial!r} numbers the trials, but the second stage fits a slope on it. For an effect of each trial, "
            f"write C({trial}); if the slope is meant, I({trial})."
        )
    return built.fit()


def _has_slope_on(design: Design, name: str | None) -> bool:
    """By its bare name. Over two values, a slope and a factor are one model."""
    expressions = [factor.expression for factor in design.fixed.encoder.factors]
    is_bare = any(expression.is_column and name in expression.columns for expression in expressions)
    return is_bare and name in design.fixed.covariates and design.records[name].nunique() > 2


def refuse_settled(second: Mapping[str, Any]) -> None:
    if clashes := sorted({"data", "W", "weights", "family"} & set(second)):
        raise ValueError(f"The second stage settles {few(clashes)} itself. Leave that out.")


def rows_in(labels: pd.Index, frame: pd.DataFrame) -> Array:
    """The position of each row among labels whose levels are named after its columns, or −1."""
    index = pd.MultiIndex.from_frame(labels.to_frame())
    codes = [locate(Table(frame).series(name), level) for name, level in zip(index.names, index.levels)]
    return pd.MultiIndex.from_arrays(index.codes).get_indexer(pd.MultiIndex.from_arrays(codes))


def _weights(means: pd.DataFrame, vcov: Covariances | None, trial: str | None, diagonal: bool) -> Arguments:
    if vcov is None or trial is None:
        return {"weights": _independent_weights(means)}
    if not diagonal:
        return {"W": _block_diagonal(list(_precisions(means, vcov, trial, by_trait=False)))}
    weights = np.empty(len(means))
    for rows, precision in _precisions(means, vcov, trial, by_trait=True):
        weights[rows] = precision.diagonal()
    return {"weights": weights}


def _independent_weights(means: pd.DataFrame) -> Array:
    with naming("Without vcov, the means need their standard errors"):
        errors = Table(means).numbers("std_error")
    if (errors <= 0).any():
        raise ValueError(f"std_error must be positive, but is not in the rows {few(means.index[errors <= 0])}.")
    return errors**-2.0


def _precisions(means: pd.DataFrame, vcov: Covariances, trial: str, by_trait: bool) -> Iterator[tuple[Array, Array]]:
    """The rows of the means of each trial, or of each trait in it, and the inverse of their covariance."""
    names = pd.Index(list(vcov))
    trial_of = require_levels(Table(means).series(trial), names, f"The column {trial!r}", "vcov")
    for position in np.unique(trial_of):
        rows = np.flatnonzero(trial_of == position)
        frame = vcov[names[position]]
        with naming(f"vcov of {few(names[[position]])}"):
            covariance = _covariance_of(means.iloc[rows], frame)
            if by_trait and TRAIT in frame.index.names:
                for part in members(pd.factorize(means[TRAIT].iloc[rows])[0]):
                    yield rows[part], _inverse(covariance[np.ix_(part, part)])
            else:
                yield rows, _inverse(covariance)


def _trial_column(means: pd.DataFrame, vcov: Covariances, trial: str | None) -> str:
    """The column that holds the keys of `vcov`."""
    if not isinstance(vcov, Mapping) or not all(isinstance(frame, pd.DataFrame) for frame in vcov.values()):
        raise ValueError("vcov must map each trial to a pandas frame. For independent errors, give a column std_error.")
    if trial is not None:
        return trial
    names = set(map(label_text, vcov))
    found = [name for name, column in means.items() if names.issuperset(map(label_text, column))]
    if len(found) != 1:
        columns = f"The columns {few(found)} each hold" if found else "No column of the means holds"
        raise ValueError(f"{columns} only trials of vcov ({few(vcov)}). Name the trial's column in trial=.")
    return str(found[0])


def _covariance_of(means: pd.DataFrame, frame: pd.DataFrame) -> Array:
    """The part of a trial's covariance that belongs to these means, in their order."""
    keys = list(frame.index.names)
    if not set(keys) <= set(means.columns) or frame.columns.nlevels != len(keys):
        raise ValueError("label both axes by genotype, and name the index after that column, as by rename_axis('id').")
    if frame.index.has_duplicates or frame.columns.has_duplicates or means.duplicated(keys).any():
        raise ValueError(f"labels of {few(keys)} repeat, in it or in the trial's means. Keep one of each.")
    rows, columns = (rows_in(axis.set_names(keys), means) for axis in frame.axes)
    absent = (rows < 0) | (columns < 0)
    if absent.any():
        lacking = means[keys[-1]][absent]
        labels = [label for axis in frame.axes for label in axis.get_level_values(-1)]
        advice = near_misses(lacking, labels) or "Add or drop them."
        raise ValueError(f"it lacks {len(lacking):,} means ({few(lacking)}). {advice}")
    return symmetric("it", numbers("it", frame.to_numpy()[np.ix_(rows, columns)]))


def _inverse(covariance: Array) -> Array:
    try:
        return inverse_and_log_det(covariance)[0]
    except np.linalg.LinAlgError:
        raise ValueError("it is not positive definite. Store it with all its digits.") from None


def _block_diagonal(blocks: list[tuple[Array, Array]]) -> Sparse:
    """From each block's rows, in rising order, and its values. It is filled in place, since it may be large."""
    widths = np.empty(sum(len(rows) for rows, _ in blocks), dtype=np.intp)
    for rows, _ in blocks:
        widths[rows] = len(rows)
    starts = np.append(0, np.cumsum(widths))
    values = np.empty(starts[-1])
    columns = np.empty(starts[-1], np.int32 if starts[-1] < 2**31 else np.int64)
    for rows, block in blocks:
        places = starts[rows, None] + np.arange(len(rows))
        values[places] = block
        columns[places] = rows
    W = sparse.csr_array((values, columns, starts.astype(columns.dtype)))
    W.eliminate_zeros()
    return W
