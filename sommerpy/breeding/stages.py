"""Two-stage analysis. Each trial j gives its genotype means m_j and their covariance Ω_j, and the second stage fits

    m = Xβ + Zu + ε,        Var(ε) = diag(Ω_1, Ω_2, …),  known.

The means are sufficient for the genotype effects of their trial. So with the whole of each Ω_j, and the same
variances, the second stage gives the BLUPs of a single model of all the plots.
"""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array
from sommerpy.base.frames import require_frame
from sommerpy.base.messages import ModelWarning, few
from sommerpy.breeding.first_stage import TrialMeans, analyse, prepare_trials
from sommerpy.breeding.known_errors import fit_means, refuse_settled, rows_in
from sommerpy.breeding.many import Arguments, Fits, fit_all, split
from sommerpy.design.stack import TRAIT, stackTraits
from sommerpy.design.table import Table
from sommerpy.results.mixed import MixedModelResults


@dataclass(frozen=True, eq=False, repr=False)
class TwoStage:
    """The result of `two_stage`.

    Attributes
    ----------
    first : Fits
        The fit of each trial, by name, with `table`, `varcomp` and `failed`.
    means : DataFrame
        The data of the second stage: a row for each genotype (and trait) in each trial, with its mean and `std_error`.
    vcov : dict of DataFrame
        By trial, the covariance of its means.
    second : MixedModelResults
    spatial : DataFrame
        By trial and model, its `aic`, whether it was `chosen`, and any `note` on why it could not be.
    notes : tuple of str
        The terms that trials went without, and the errors that they borrowed.
    """

    first: Fits
    means: pd.DataFrame
    vcov: dict[Hashable, pd.DataFrame]
    second: MixedModelResults
    spatial: pd.DataFrame
    notes: tuple[str, ...]
    _arguments: Arguments  # of `fit_means`

    def __repr__(self) -> str:
        return f"Two-stage analysis\n  first: {self.first}\n  second: {self.second}"

    def refit(self, **second: Any) -> TwoStage:
        """The same first stage with another second one.

        Parameters
        ----------
        **second
            Arguments of `mmes`, or `diagonal`. Those not given stay as they were, except `covPar` and `start`.
        """
        kept = {name: value for name, value in self._arguments.items() if name not in ("covPar", "start")}
        arguments = {**kept, **second}
        return replace(self, second=fit_means(self.means, self.vcov, **arguments), _arguments=arguments)


def two_stage(
    data: pd.DataFrame,
    trial: str,
    genotype: str,
    first: Arguments,
    second: Arguments,
    *,
    traits: Sequence[str] | None = None,
    spatial: Mapping[str, Arguments] | None = None,
    overrides: Mapping[Hashable, Arguments] | None = None,
    pool: bool = False,
    diagonal: bool = False,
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
    traits : list of str, optional
        Columns to analyse together. Both stages see them as `stackTraits` does, in `value`, `trait` and `record`.
        The first stage's residual is then by default ``"~ vsm(usm(trait), ism(record))"``.
    spatial : mapping, optional
        Models by name, of which each trial takes the best by AIC. Each may have a `random`, which is added to that of
        `first`, and an `rcov`, which replaces it.
    overrides : mapping, optional
        For some trials, arguments that replace those of `first`. A trial with its own `random` or `rcov` is offered
        no `spatial` models.
    pool : bool
        Whether an unreplicated trial borrows the pooled error variance of the others. Otherwise it fails.
    diagonal : bool
        Give each mean one weight, as in `second_stage`.
    context : mapping, optional
        Objects that the formulas of either stage name.
    errors : {"raise", "warn"}
        Trials that fail are named in one error, or else in a warning and in ``first.failed``.
    n_jobs : int, optional
        The number of processes for the trials, as in joblib.

    Returns
    -------
    TwoStage
        It has `first`, `means`, `vcov`, `second`, `spatial`, `notes` and `refit`.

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
    keys = [genotype]
    if traits is not None:
        data = stackTraits(data, traits)
        keys = [TRAIT, genotype]
    trials = split(data, trial, {"context": context, **first}, overrides)
    tasks, notes = prepare_trials(trials, first, keys, spatial, pool)
    for note in notes:
        warnings.warn(note, ModelWarning, stacklevel=2)
    fits, trial_means = fit_all(partial(analyse, keys), tasks, errors, n_jobs, "trials")
    responses = {means.values.name for means in trial_means.values()}
    if len(responses) > 1:
        raise ValueError(f"two_stage: the trials have different responses ({few(sorted(responses))}). Use one.")

    plots = {name: trials[name]["data"] for name in trial_means}
    table = _second_data(plots, trial_means, [trial, *keys])
    vcov = {name: means.vcov for name, means in trial_means.items()}
    choices = pd.concat({name: means.choices for name, means in trial_means.items()}, names=[trial, "model"])
    arguments = {"trial": trial, "response": responses.pop(), "diagonal": diagonal, "context": context, **second}
    first_fits = Fits(fits, fits.failed, genotype)
    return TwoStage(first_fits, table, vcov, fit_means(table, vcov, **arguments), choices, notes, arguments)


def second_stage(
    means: pd.DataFrame,
    vcov: Mapping[Hashable, pd.DataFrame] | None = None,
    *,
    trial: str | None = None,
    diagonal: bool = False,
    **second: Any,
) -> MixedModelResults:
    """Fit stored genotype means, with their errors as the known residual.

    Parameters
    ----------
    means : DataFrame
        A row for each genotype (and trait) in each trial, in any order.
    vcov : mapping of DataFrame, optional
        By trial, the covariance of its means, with an index named after the genotype's (and the trait's) column.
        Without it, the errors are independent, and are read from the column `std_error`.
    trial : str, optional
        The column that holds the keys of `vcov`. It is needed only if several columns could.
    diagonal : bool
        Weigh each mean by its entry on the diagonal of the inverse of its trial's (and trait's) covariance. This is
        an approximation, for very large trials.
    **second
        The arguments of `mmes`, such as `fixed` and `random`.

    Returns
    -------
    MixedModelResults

    Examples
    --------
    >>> import sommerpy as sp
    >>> second = {"fixed": "yield ~ env", "random": "~ id + env:id"}
    >>> stages = sp.two_stage(sp.datasets.load("simulated_met"), "env", "id", {"fixed": "yield ~ id + rep"}, second)
    >>> sp.second_stage(stages.means.query("env != 'E6'"), stages.vcov, **second).nobs
    500
    """
    means = require_frame("second_stage: means", means)
    return fit_means(means, vcov, trial=trial, diagonal=diagonal, **second)


def _check(data: pd.DataFrame, trial: str, genotype: str, first: Arguments, second: Arguments) -> None:
    for name in (trial, genotype):
        Table(data).series(name)  # refuses an absent column
    for stage, arguments in {"first": first, "second": second}.items():
        if not isinstance(arguments, Mapping) or "fixed" not in arguments:
            raise ValueError(f"two_stage: {stage} must hold arguments of mmes, such as {{'fixed': 'yield ~ ...'}}.")
    if "data" in first:
        raise ValueError("two_stage settles 'data' for the first stage itself. Leave that out.")
    refuse_settled(second)


def _second_data(
    plots: Mapping[Hashable, pd.DataFrame], trial_means: Mapping[Hashable, TrialMeans], keys: list[str]
) -> pd.DataFrame:
    """The means, beside the columns that are constant over the plots behind each of them."""
    row = _rows_of_plots(plots, trial_means)
    has_mean = row >= 0
    records = pd.concat(plots.values(), ignore_index=True)[has_mean]
    row = row[has_mean]
    _, first_plots = np.unique(row, return_index=True)
    partners = first_plots[row]
    constant = [_agrees(column, partners) for _, column in records.items()]
    kept = records.columns.isin(keys) | constant
    table = records.iloc[first_plots, kept].reset_index(drop=True)

    values = pd.concat([means.values for means in trial_means.values()])
    variances = np.concatenate([np.diag(means.vcov) for means in trial_means.values()])
    table[values.name] = values.to_numpy()
    table["std_error"] = np.sqrt(variances)
    return table


def _rows_of_plots(plots: Mapping[Hashable, pd.DataFrame], trial_means: Mapping[Hashable, TrialMeans]) -> Array:
    """For the plots of all trials end to end, the row of their mean in the second stage, or −1 if they have none."""
    rows = []
    first_row = 0
    for name, means in trial_means.items():
        within_trial = rows_in(means.values.index, plots[name])
        rows.append(np.where(within_trial < 0, -1, first_row + within_trial))
        first_row += len(means.values)
    return np.concatenate(rows)


def _agrees(column: pd.Series, partners: Array) -> bool:
    """Whether each value equals that of its partner, a gap being a value like any other."""
    if column.dtype == object:
        column = column.astype(str)  # lists and the like have no hash
    codes, _ = pd.factorize(column)
    return np.array_equal(codes, codes[partners])
