"""Two-stage analysis. Each trial j gives its genotype means m_j and their covariance Ω_j, and the second stage fits

    m = Xβ + Zu + ε,        Var(ε) = diag(Ω_1, Ω_2, …),  known.

The means are sufficient for the genotype effects of their trial. So with the whole of each Ω_j, and the same
variances, the second stage gives the BLUPs of a single model of all the plots.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg, sparse

from sommerpy.base.arrays import Array
from sommerpy.base.frames import require_frame
from sommerpy.base.labels import locate
from sommerpy.base.messages import few
from sommerpy.breeding.common import require_fit
from sommerpy.breeding.many import Arguments, Fits, fit_all, split
from sommerpy.design.table import Table
from sommerpy.model import mmes
from sommerpy.results.mixed import MixedModelResults

KNOWN_ERRORS = "~ vsm(ism(units), sigma2=1, fixedSigma2=True)"
# The arguments of `mmes` that two_stage supplies to each stage.
SETTLED = {"first": {"data"}, "second": {"data", "W", "weights", "family"}}


class TrialMeans(NamedTuple):
    values: pd.Series  # by genotype, and named after the response
    covariance: Array  # Ω
    precision: Array

    def vcov(self) -> pd.DataFrame:
        genotypes = self.values.index
        return pd.DataFrame(self.covariance, genotypes, genotypes)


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
    vcov: dict[Hashable, pd.DataFrame]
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
    overrides: Mapping[Hashable, Arguments] | None = None,
    context: Mapping[str, object] | None = None,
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
    data = require_frame("two_stage: data", data)
    _check(data, trial, genotype, first, second)
    trials = split(data, trial, {"context": context, **first}, overrides)
    fits, trial_means = fit_all(trials, errors, n_jobs, "trials", partial(_trial_means, genotype))
    responses = {means.values.name for means in trial_means.values()}
    if len(responses) > 1:
        raise ValueError(f"two_stage: the trials have different responses ({few(sorted(responses))}). Use one.")
    response = responses.pop()

    plots = {name: trials[name]["data"] for name in trial_means}
    table = _second_data(plots, trial_means, trial, genotype)
    W = sparse.block_diag([sparse.coo_array(means.precision) for means in trial_means.values()], format="csr")
    arguments: Arguments = {"rcov": KNOWN_ERRORS, "context": context, **second}
    fit = mmes(**arguments, data=table, W=W)
    means_used = table[response][fit.design.used]
    if not np.array_equal(fit.design.response.values, means_used):
        raise ValueError(f"two_stage: the second response must be the means as they are. Write `{response}` ~ ...")
    vcov = {name: means.vcov() for name, means in trial_means.items()}
    return TwoStage(fits, table, vcov, fit)


def _check(data: pd.DataFrame, trial: str, genotype: str, first: Arguments, second: Arguments) -> None:
    for name in (trial, genotype):
        Table(data).series(name)  # refuses an absent column
    for stage, arguments in {"first": first, "second": second}.items():
        if not isinstance(arguments, Mapping) or "fixed" not in arguments:
            raise ValueError(f"two_stage: {stage} must hold arguments of mmes, such as {{'fixed': 'yield ~ ...'}}.")
        clashes = sorted(SETTLED[stage] & set(arguments))
        if clashes:
            raise ValueError(f"two_stage settles {few(clashes)} for the {stage} stage itself. Leave that out.")


def _trial_means(genotype: str, fit: MixedModelResults) -> TrialMeans:
    require_fit(fit, "two_stage", gaussian=True)
    if genotype not in fit.design.fixed.factors:
        raise ValueError(
            f"{genotype!r} must be a factor of the fixed formula, or its means would be shrunk twice. Add it, as "
            f"C({genotype}) if it holds numbers."
        )
    means = fit.means([genotype])
    if genotype in means.nesting:  # a mean that held the effect of its block would pass it on as genetic
        means = fit.means([genotype], nested=False)
    response = fit.design.response.name.strip("`")
    values = means.table["estimate"].rename(response)
    confounded = values.index[values.isna()]
    if len(confounded):
        raise ValueError(
            f"the means of {len(confounded):,} genotypes ({few(confounded)}) are not estimable, "
            "since other fixed effects are confounded with them. Make those random."
        )
    covariance = means.vcov.to_numpy()
    try:
        lower = linalg.cholesky(covariance, lower=True)
    except np.linalg.LinAlgError:
        raise ValueError("the covariance of the means is singular. Give each genotype an effect of its own.") from None
    whiten = linalg.solve_triangular(lower, np.eye(len(values)), lower=True)
    return TrialMeans(values, covariance, whiten.T @ whiten)


def _second_data(
    plots: Mapping[Hashable, pd.DataFrame], trial_means: Mapping[Hashable, TrialMeans], trial: str, genotype: str
) -> pd.DataFrame:
    """The means, beside the columns that are constant over the plots behind each of them."""
    row = _rows_of_plots(plots, trial_means, genotype)
    has_mean = row >= 0
    records = pd.concat(plots.values(), ignore_index=True)[has_mean]
    row = row[has_mean]
    _, first_plots = np.unique(row, return_index=True)
    partners = first_plots[row]
    constant = [_agrees(column, partners) for _, column in records.items()]
    kept = records.columns.isin([trial, genotype]) | constant
    table = records.iloc[first_plots, kept].reset_index(drop=True)

    values = pd.concat([means.values for means in trial_means.values()])
    variances = np.concatenate([means.covariance.diagonal() for means in trial_means.values()])
    table[values.name] = values.to_numpy()
    table["std_error"] = np.sqrt(variances)
    return table


def _rows_of_plots(
    plots: Mapping[Hashable, pd.DataFrame], trial_means: Mapping[Hashable, TrialMeans], genotype: str
) -> Array:
    """For the plots of all trials end to end, the row of their mean in the second stage, or −1 if they have none."""
    rows = []
    first_row = 0
    for name, means in trial_means.items():
        within_trial = locate(plots[name][genotype], means.values.index)
        rows.append(np.where(within_trial < 0, -1, first_row + within_trial))
        first_row += len(means.values)
    return np.concatenate(rows)


def _agrees(column: pd.Series, partners: Array) -> bool:
    """Whether each value equals that of its partner, a gap being a value like any other."""
    if column.dtype == object:
        column = column.astype(str)  # lists and the like have no hash
    codes, _ = pd.factorize(column)
    return np.array_equal(codes, codes[partners])
