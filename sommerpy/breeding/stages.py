"""Two-stage analysis. Each trial j gives its genotype means m_j and their covariance Ω_j, and the second stage fits

    m = Xβ + Zu + ε,        Var(ε) = diag(Ω_1, Ω_2, …),  known.

The means are sufficient for the genotype effects of their trial. So with the whole of each Ω_j, and the same
variances, the second stage gives the BLUPs of a single model of all the plots.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg, sparse

from sommerpy.base.arrays import Array
from sommerpy.base.labels import locate
from sommerpy.base.messages import few
from sommerpy.breeding.common import require_fit
from sommerpy.breeding.many import Arguments, Fits, fit_all, split
from sommerpy.design.table import Table
from sommerpy.model import mmes
from sommerpy.results.mixed import MixedModelResults

KNOWN_ERRORS = "~ vsm(ism(units), sigma2=1, fixedSigma2=True)"


class TrialMeans(NamedTuple):
    values: pd.Series  # by genotype, and named after the response
    covariance: Array
    precision: Array


@dataclass(frozen=True, eq=False, repr=False)
class TwoStage:
    """The result of `two_stage`.

    Attributes
    ----------
    first : Fits
        The fit of each trial, by name, with `table`, `varcomp` and `failed`.
    means : DataFrame
        The data of the second stage: a row for each genotype in each trial, with its mean and `std_error`.
    vcov : dict of DataFrame
        By trial, the covariance of its means.
    second : MixedModelResults
    """

    first: Fits
    means: pd.DataFrame
    vcov: dict[Any, pd.DataFrame]
    second: MixedModelResults

    def __repr__(self) -> str:
        return f"Two-stage analysis\n  first: {self.first}\n  second: {self.second}"


def two_stage(
    data: pd.DataFrame,
    trial: str,
    genotype: str,
    first: Arguments,
    second: Arguments,
    *,
    overrides: Mapping[Any, Arguments] | None = None,
    context: Mapping[str, Any] | None = None,
    errors: str = "raise",
    n_jobs: int | None = None,
) -> TwoStage:
    """Fit each trial, and then its genotype means with their full covariance.

    Parameters
    ----------
    data : DataFrame
    trial, genotype : str
        The columns that name them.
    first : mapping
        The arguments of `mmes` for each trial. The genotype is a fixed factor.
    second : mapping
        The arguments of `mmes` for the means, which keep the name of the response. It may use any column that is
        constant for a genotype in a trial. Its residual is known, so genotype × trial belongs in `random`.
    overrides : mapping, optional
        For some trials, arguments that replace those of `first`.
    context : mapping, optional
        Objects that the formulas of either stage name.
    errors : {"raise", "warn"}
        Trials that fail are named in one error, or else in a warning and in ``first.failed``.
    n_jobs : int, optional
        The number of processes for the trials, as in joblib.

    Returns
    -------
    TwoStage
        It has `first`, `means`, `vcov` and `second`.

    Examples
    --------
    >>> import sommerpy as sp
    >>> first = {"fixed": "yield ~ id + C(rep)"}
    >>> second = {"fixed": "yield ~ env", "random": "~ id + env:id"}
    >>> sp.two_stage(sp.datasets.load("simulated_met"), "env", "id", first, second).second.nobs
    600
    """
    _check(data, trial, genotype, first, second)
    trials = split(data, trial, {"context": context, **first}, overrides)
    fits, found = fit_all(trials, errors, n_jobs, "trials", partial(_trial_means, genotype))
    if len(responses := {means.values.name for means in found.values()}) > 1:
        raise ValueError(f"two_stage: the trials have different responses ({few(sorted(responses))}). Use one.")
    table = _second_data({name: trials[name]["data"] for name in found}, found, trial, genotype)
    W = sparse.block_diag([means.precision for means in found.values()], format="csr")
    fit = mmes(**{"rcov": KNOWN_ERRORS, "context": context, **second}, data=table, W=W)
    if not np.array_equal(fit.design.response.values, table[response := responses.pop()][fit.design.used]):
        raise ValueError(f"two_stage: the second response must be the means as they are. Write `{response}` ~ ...")
    vcov = {name: pd.DataFrame(m.covariance, m.values.index, m.values.index) for name, m in found.items()}
    return TwoStage(fits, table, vcov, fit)


def _check(data: pd.DataFrame, trial: str, genotype: str, first: Arguments, second: Arguments) -> None:
    if not isinstance(data, pd.DataFrame):
        raise ValueError(f"two_stage needs a pandas DataFrame as data, not {type(data).__name__}.")
    for name in (trial, genotype):
        Table(data).series(name)
    for stage, arguments, taken in (("first", first, {"data"}), ("second", second, {"data", "W", "weights", "family"})):
        if not isinstance(arguments, Mapping) or "fixed" not in arguments:
            raise ValueError(f"two_stage: {stage} must hold arguments of mmes, such as {{'fixed': 'yield ~ ...'}}.")
        if clash := sorted(taken & set(arguments)):
            raise ValueError(f"two_stage settles {few(clash)} for the {stage} stage itself. Leave that out.")


def _trial_means(genotype: str, fit: MixedModelResults) -> TrialMeans:
    require_fit(fit, "two_stage", gaussian=True)
    if genotype not in fit.design.fixed.factors:
        raise ValueError(
            f"{genotype!r} must be a factor of the fixed formula, or its means would be shrunk twice. Add it, as "
            f"C({genotype}) if it holds numbers."
        )
    means = fit.means([genotype])
    values = means.table["estimate"].rename(fit.design.response.name.strip("`"))
    if values.isna().any():
        raise ValueError(
            f"the means of {values.isna().sum():,} genotypes ({few(values.index[values.isna()])}) are not estimable, "
            "since other fixed effects are confounded with them. Make those random."
        )
    covariance = means.vcov.to_numpy()
    try:
        root = linalg.solve_triangular(linalg.cholesky(covariance, lower=True), np.eye(len(values)), lower=True)
    except np.linalg.LinAlgError:
        raise ValueError("the covariance of the means is singular. Give each genotype an effect of its own.") from None
    return TrialMeans(values, covariance, root.T @ root)


def _second_data(
    plots: Mapping[Any, pd.DataFrame], found: Mapping[Any, TrialMeans], trial: str, genotype: str
) -> pd.DataFrame:
    """The means, beside the columns that are constant over the plots behind each of them."""
    cells, count = [], 0
    for name, means in found.items():
        at = locate(plots[name][genotype], means.values.index)
        cells.append(np.where(at < 0, -1, count + at))
        count += len(means.values)
    cell = np.concatenate(cells)
    records, cell = pd.concat(plots.values(), ignore_index=True)[cell >= 0], cell[cell >= 0]
    leading = np.unique(cell, return_index=True)[1]
    codes = (pd.factorize(column.astype(str) if column.dtype == object else column)[0] for _, column in records.items())
    constant = records.columns.isin([trial, genotype]) | [np.array_equal(code, code[leading][cell]) for code in codes]
    table = records.iloc[leading, constant].reset_index(drop=True)
    values = pd.concat([means.values for means in found.values()])
    errors = np.sqrt(np.concatenate([means.covariance.diagonal() for means in found.values()]))
    return table.assign(**{values.name: values.to_numpy(), "std_error": errors})
