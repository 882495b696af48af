"""The same model for many trials or traits. Models are built here, where the caller's variables are, and fitted
wherever joblib sends them.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd

from sommerpy.base.arrays import members
from sommerpy.base.checks import choice
from sommerpy.base.frames import require_frame
from sommerpy.base.labels import require_levels
from sommerpy.base.messages import ConvergenceWarning, ModelWarning, few
from sommerpy.breeding.parallel import Failure, attempt, failure_report, run_all
from sommerpy.breeding.report import shared_lines, trial_table
from sommerpy.design.scope import Scope
from sommerpy.design.table import Table
from sommerpy.design.weights import read_weight_matrix, vector_column
from sommerpy.model import MixedModel, check_arguments
from sommerpy.results.mixed import MixedModelResults

Arguments = Mapping[str, Any]  # of `mmes`
Task = TypeVar("Task")


class Fits(Mapping[Hashable, MixedModelResults]):
    """Fits by name. `failed` maps the name of each model that could not be fitted to the reason."""

    def __init__(
        self, fits: Mapping[Hashable, MixedModelResults], failed: Mapping[Hashable, str], genotype: str | None = None
    ) -> None:
        self._genotype = genotype
        self._fits = dict(fits)
        self.failed = dict(failed)

    def __getitem__(self, name: Hashable) -> MixedModelResults:
        if name in self.failed:
            raise KeyError(f"The fit of {name!r} failed: {self.failed[name]}")
        return self._fits[name]

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._fits)

    def __len__(self) -> int:
        return len(self._fits)

    def __repr__(self) -> str:
        text = f"{len(self):,} fits: {few(self)}"
        if self.failed:
            text += f"; {len(self.failed):,} failed: {few(self.failed)}"
        return f"<{text}>"

    @property
    def table(self) -> pd.DataFrame:
        """A row for each model, the failed ones last, with `nobs`, `llf`, `converged` and any `error`."""
        fitted = [(fit.nobs, fit.llf, fit.converged, None) for fit in self.values()]
        failed = [(0, np.nan, False, reason) for reason in self.failed.values()]
        names = pd.Index([*self, *self.failed])
        return pd.DataFrame([*fitted, *failed], names, ["nobs", "llf", "converged", "error"])

    @property
    def varcomp(self) -> pd.DataFrame:
        """Every fit's `varcomp`, under its name."""
        tables = {name: fit.varcomp for name, fit in self.items()}
        return pd.concat(tables).droplevel(-1)

    def summary(self, genotype: str | None = None, alpha: float = 0.05) -> pd.DataFrame:
        """A row for each fit, or for each of its stacked traits, by which to judge its trial.

        Parameters
        ----------
        genotype : str, optional
            The column of the lines, fixed or random. By default that of `two_stage`, or else the factor of the models
            that has the most levels.
        alpha : float
            As in `outliers`.

        Returns
        -------
        DataFrame
            The `genotype` column, its number of `lines`, `nobs`, the `mean` of the records, the `cv` of a plot's error
            in percent, the `heritability` of the lines' means, the mean `sed` of two lines, the number of `outliers`,
            and `converged`.
        """
        return trial_table(self, genotype or self._genotype, alpha)

    def shared_lines(self, genotype: str | None = None) -> pd.DataFrame:
        """How many lines have records in both of two fits. The diagonal has each one's own. See `summary`."""
        return shared_lines(self, genotype or self._genotype)


def fit_many(
    fixed: str | Sequence[str],
    random: str | None = None,
    rcov: str | None = None,
    data: pd.DataFrame | None = None,
    *,
    by: str | None = None,
    overrides: Mapping[Hashable, Arguments] | None = None,
    errors: str = "raise",
    n_jobs: int | None = None,
    **options: Any,
) -> Fits:
    """`mmes` for each level of a column, for each of several formulas, or for both.

    Parameters
    ----------
    fixed : str or list of str
        One formula, or one for each trait.
    random, rcov, data, **options
        As in `mmes`. `weights`, `offset` and `W` over all the rows are split with them.
    by : str, optional
        The column that splits the data.
    overrides : mapping, optional
        For some levels of `by`, arguments that replace the common ones, such as ``{"E2": {"rcov": "~ units"}}``.
    errors : {"raise", "warn"}
        Every model is tried. Those that fail are then named in one error, or in a warning and in `failed`.
    n_jobs : int, optional
        The number of processes, as in joblib. By default joblib's active configuration decides.

    Returns
    -------
    Fits
        A mapping from the level, the formula, or (formula, level). It also has `table`, `varcomp`, `failed`,
        `summary()` and `shared_lines()`.

    Examples
    --------
    >>> import sommerpy as sp
    >>> sp.fit_many("yield ~ 1", random="~ id", data=sp.datasets.load("simulated_met"), by="env")
    <6 fits: 'E1', 'E2', 'E3', 'E4', 'E5', ...>
    """
    data = require_frame("fit_many: data=", data)
    if by is None and (isinstance(fixed, str) or overrides):
        raise ValueError("fit_many needs a column in by=, or else a list of formulas and no overrides.")
    common = {"random": random, "rcov": rcov, **options}
    if isinstance(fixed, str):
        models = split(data, str(by), {"fixed": fixed, **common}, overrides)
    elif by is None:
        models = {formula: {"fixed": formula, "data": data, **common} for formula in fixed}
    else:
        parts = split(data, by, common, overrides)
        if any("fixed" in part for part in parts.values()):
            raise ValueError("fit_many: with a list of formulas, overrides cannot replace fixed.")
        models = {}
        for formula in fixed:
            for level, part in parts.items():
                models[formula, level] = {"fixed": formula, **part}
    tasks = {name: attempt(build, arguments) for name, arguments in models.items()}
    fits, _ = fit_all(_fit, tasks, errors, n_jobs, "models")
    return fits


def split(
    data: pd.DataFrame, by: str, common: Arguments, overrides: Mapping[Hashable, Arguments] | None
) -> dict[Hashable, Arguments]:
    """The arguments of `mmes` for each level of the column."""
    groups = Table(data).column(by)
    missing = data.index[groups.codes < 0]
    if len(missing):
        raise ValueError(f"{by!r} is missing in {len(missing):,} rows ({few(missing)}). Fill or drop them.")
    levels = groups.levels()
    overrides = overrides or {}
    positions = require_levels(list(overrides), levels, "overrides", f"the column {by!r}")
    overrides_at = dict(zip(positions, overrides.values()))
    data, common = _following_rows(data, common)
    models: dict[Hashable, Arguments] = {}
    for position, (level, rows) in enumerate(zip(levels.tolist(), members(groups.codes))):
        with_own, own = _following_rows(data, overrides_at.get(position, {}), own_rows=len(rows))
        models[level] = {**common, **own, "data": with_own.iloc[rows]}
    return models


def _following_rows(
    data: pd.DataFrame, arguments: Arguments, own_rows: int | None = None
) -> tuple[pd.DataFrame, Arguments]:
    """The data with a column for each argument that has a value for each row, and the arguments that name them.

    One with `own_rows` values is already that of a single level.
    """
    scope = Scope(Table(data), {})
    bound = dict(arguments)
    for name in ("weights", "offset", "W"):
        value: Any = arguments.get(name)
        if not np.ndim(value) or np.shape(value)[0] == own_rows:
            continue
        if name == "W":
            bound[name] = read_weight_matrix(value, scope, used=np.ones(len(data), dtype=bool))
        else:
            bound[name] = vector_column(name, value, scope)
    return data.assign(**scope.table.added) if scope.table.added else data, bound


class Finished(NamedTuple):
    """What a worker sends back."""

    fit: MixedModelResults
    summary: Any


def fit_all(
    work: Callable[[Task], Finished],
    tasks: Mapping[Hashable, Task | Failure],
    errors: str,
    n_jobs: int | None,
    what: str,
) -> tuple[Fits, dict[Hashable, Any]]:
    """The fit and the summary that `work` makes of each task. Some tasks may have failed already."""
    choice("errors", errors, ("raise", "warn"))
    if not tasks:
        raise ValueError(f"There are no {what} to fit.")
    ready = {name: (task,) for name, task in tasks.items() if not isinstance(task, Failure)}
    outcomes: dict[Hashable, Any] = dict(tasks)
    outcomes.update(zip(ready, run_all(work, list(ready.values()), n_jobs, f" {what}")))

    failed = {}
    done = {}
    for name, outcome in outcomes.items():
        if isinstance(outcome, Failure):
            failed[name] = outcome.reason
        else:
            done[name] = outcome
    if failed:
        report = failure_report(failed, len(tasks), what)
        if not done:
            raise ValueError(report)
        if errors == "raise":
            raise ValueError(f'{report}\nTo go on without them, use errors="warn".')
        warnings.warn(f"{report}\nThey are left out.", ModelWarning, stacklevel=3)

    fits = Fits({name: finished.fit for name, finished in done.items()}, failed)
    for name, fit in fits.items():
        category = ModelWarning if fit.converged else ConvergenceWarning
        for text in fit.warnings:
            warnings.warn(f"{name}: {text}", category, stacklevel=3)
    return fits, {name: finished.summary for name, finished in done.items()}


class Built(NamedTuple):
    """A model, and the arguments that are for its `fit`."""

    model: MixedModel
    fitting: Arguments

    def fit(self) -> MixedModelResults:
        return self.model.fit(**self.fitting)


def build(arguments: Arguments) -> Built:
    check_arguments("mmes", arguments)
    of_fit = inspect.signature(MixedModel.fit).parameters
    fitting = {name: value for name, value in arguments.items() if name in of_fit}
    building = {name: value for name, value in arguments.items() if name not in of_fit}
    formula = building.pop("fixed")
    return Built(MixedModel.from_formula(formula, **building), fitting)


def _fit(built: Built) -> Finished:
    return Finished(built.fit(), None)
