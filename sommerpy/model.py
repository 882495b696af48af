"""The model: formulas bound to data, ready to fit."""

from __future__ import annotations

import sys
import warnings
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from inspect import signature
from os import PathLike
from pathlib import Path
from traceback import clear_frames
from typing import Any, overload

import pandas as pd

from sommerpy.base.checks import choice
from sommerpy.base.frames import require_frame
from sommerpy.base.messages import ConvergenceWarning, ModelWarning
from sommerpy.base.progress import fitting
from sommerpy.control import Control, as_control, with_rotation
from sommerpy.design.build import Design, build_design
from sommerpy.engines.footprint import cheaper_models
from sommerpy.formula.pasted import require_known
from sommerpy.glmm.carried import held_estimates
from sommerpy.glmm.families import Observations, design_arguments, read_family
from sommerpy.glmm.integration import INTEGRATIONS
from sommerpy.glmm.pql import Linearisation, check_working, unsettled_warning
from sommerpy.glmm.propagation import Propagation
from sommerpy.inference.inverse import require_inverse
from sommerpy.optimize.bases import on_bases_of
from sommerpy.optimize.estimate import planned_routes
from sommerpy.optimize.outcome import Estimate
from sommerpy.optimize.supplied import spent_parameters
from sommerpy.request import Request, check_search, is_reml
from sommerpy.results.describe import convergence_warning
from sommerpy.results.generalised import GeneralisedResults, PQLResults
from sommerpy.results.mixed import MixedModelResults
from sommerpy.results.saving.contents import Tables
from sommerpy.results.saving.reading import read


@dataclass(frozen=True, eq=False, repr=False)
class MixedModel:
    """y = Xβ + Σ Zu + e, with Var(u) = σ² (K₁ ⊗ … ⊗ K_s) ⊗ A for each random term. Make one with `from_formula`."""

    design: Design
    family: Any = None

    def __post_init__(self) -> None:
        Observations.of(self.design, self.family)  # which checks the response

    @classmethod
    def from_formula(
        cls,
        formula: str,
        data: pd.DataFrame,
        random: str | None = None,
        rcov: str | None = None,
        *,
        weights: Any = None,
        W: Any = None,
        vcc: Any = None,
        family: Any = None,
        dispersion: float | str | None = None,
        offset: Any = None,
        naMethodY: str = "exclude",
        naMethodX: str = "exclude",
        naMethodRandom: str = "exclude",
        naMethodR: str = "exclude",
        context: Mapping[str, Any] | None = None,
    ) -> MixedModel:
        """Bind formulas to data, and check both.

        Parameters
        ----------
        formula : str
            The response and the fixed effects, such as ``"yield ~ env"``.
        data : DataFrame
            Of pandas or polars, or an Arrow table.
        random : str, optional
            A sum of random terms, such as ``"~ block + vsm(usm(env), ism(id), Gu=Ai)"``.
        rcov : str, default "~ units"
            The residual term.
        weights : str or array, optional
            Precision weights: a column name, or one number for each row.
        W : matrix, optional
            Precision weights as a matrix.
        vcc : DataFrame, optional
            Ties between parameters, in columns `parameter`, `group` and optionally `scale`.
        family : statsmodels family, Ordinal, Censored or familym, optional
            The distribution of the records, and its link. The default is the Gaussian.
        dispersion : float or "estimated", optional
            The residual's σ². The default is 1 for counts, proportions and scores, and else estimated.
        offset : str or array, optional
            A known part of the linear predictor.
        naMethodY, naMethodX, naMethodRandom, naMethodR : {"exclude", "complete", "fail", "include"}
            What a missing response, fixed, random or residual variable does to its row.
        context : mapping, optional
            Objects that the formulas name. Columns come first, then these, then the caller's variables.
        """
        missing: dict[str, Any] = {
            "naMethodY": naMethodY,
            "naMethodX": naMethodX,
            "naMethodRandom": naMethodRandom,
            "naMethodR": naMethodR,
        }
        if not isinstance(context, Mapping | None):
            raise ValueError(f"context must be a dict of names, as in {{'Ai': Ai}}, not {type(context).__name__}.")
        names = ChainMap(dict(context or {}), *_callers_variables())
        family = read_family(family)
        return cls(
            build_design(
                formula,
                data,
                random=random,
                rcov=rcov,
                weights=weights,
                W=W,
                vcc=vcc,
                offset=offset,
                context=names,
                **design_arguments(family, dispersion),
                **missing,
            ),
            family,
        )

    @property
    def vcParams(self) -> pd.DataFrame:
        """The covariance parameters, as `fixed`, `vcc` and `covPar` name them."""
        return self.design.vcParams.copy()

    def _settings(self, control: Control | Mapping[str, Any] | None) -> Control:
        control = as_control(control)
        return with_rotation(control) if self.design.rotation else control

    def plan(self, reml: bool | None = None, control: Control | Mapping[str, Any] | None = None) -> pd.DataFrame:
        """The routes that `fit` would weigh, with their work and memory. Nothing is fitted.

        Parameters
        ----------
        reml : bool, default True
        control : dict or the result of `mmes_control`, optional
            As in `fit`.

        Returns
        -------
        DataFrame
            A row for each route, the `chosen` one first. `flops` is the work of one iteration and `memoryMB` the peak
            of the whole fit. They are `rough`, and low, for a route that had lost before it was analysed. `verdict`
            says why a route is not taken. If none is chosen, `fit` would refuse.

        Examples
        --------
        >>> import sommerpy as sp
        >>> model = sp.MixedModel.from_formula("yield ~ nitrogen", sp.datasets.load("oats"), random="~ block")
        >>> model.plan().loc["henderson", "verdict"]
        'chosen'
        """
        control = self._settings(control)
        return planned_routes(self.design.problem(), is_reml(reml, control), control)

    def fit(
        self,
        reml: bool | None = None,
        control: Control | Mapping[str, Any] | None = None,
        start: MixedModelResults | None = None,
        starts: int = 1,
        covPar: Any = None,
        integration: str = "auto",
    ) -> MixedModelResults:
        """Estimate the covariance parameters, and solve for the effects.

        Parameters
        ----------
        reml : bool, default True
            False gives maximum likelihood.
        control : dict or the result of `mmes_control`, optional
        start : MixedModelResults, optional
            An earlier fit to start from: of this model, to resume it, or of one that shares some of its terms.
        starts : int, default 1
            Climb from this many starts, all but the first drawn from `execution.seed`, and keep the highest maximum.
            ``engineDiagnostics["starts"]`` lists the distinct ones.
        covPar : list, dict, DataFrame or MixedModelResults, optional
            Known covariances, one number or matrix for each term with the residual last. Nothing is estimated.
            An earlier fit, here or as `start`, brings along the ranges of its `leg` and its splines, and
            its estimate of a negative binomial's α, unless this model's family has another α than that fit's had.
        integration : {"auto", "ep", "pql"}
            For a model with a `family`: expectation propagation, or penalised quasi-likelihood. "auto" takes the first
            wherever the model has a likelihood.
        """
        control = self._settings(control)
        reml = is_reml(reml, control)
        check_working(control, self.family)
        check_search(control, start, starts, covPar, self.family)
        choice("integration", integration, INTEGRATIONS)
        if control.output.inverse == 2:
            require_inverse(self.design, control)
        earlier = covPar if isinstance(covPar, MixedModelResults) else start
        design = self.design if earlier is None else on_bases_of(self.design, earlier.design, is_start=covPar is None)
        model = self if design is self.design else replace(self, design=design)
        request = Request(design, reml, control, start, int(starts), covPar)

        working = None
        with fitting(control.shows_progress), _within_memory(design):
            if self.family is None:
                outcome = request.solve(design.problem(), control)
            else:
                outcome, working = request.solve_generalised(self.family, integration)
        if isinstance(covPar, MixedModelResults):
            held = 0 if working is None else held_estimates(design, self.family, working.family, control)
            spent = spent_parameters(design, covPar.design, covPar.estimate, held)
            outcome = replace(outcome, dimension=outcome.dimension + spent)

        notes = dict.fromkeys(outcome.notes, ModelWarning)
        if isinstance(working, Linearisation) and not working.settled:
            notes[unsettled_warning(working)] = ConvergenceWarning
        elif not outcome.converged:
            notes[convergence_warning(outcome)] = ConvergenceWarning
        for message, category in notes.items():
            warnings.warn(message, category, stacklevel=2)
        results = model._results(outcome, (*design.notes, *notes), working)
        if control.output.inverse and outcome.route.is_exact:
            _ = results.bse, list(results.pev.values())
        if control.output.inverse == 2:
            _ = results.Ci
        return results

    def _results(
        self,
        outcome: Estimate,
        notes: tuple[str, ...],
        working: Linearisation | Propagation | None,
        tables: Tables | None = None,
    ) -> MixedModelResults:
        if working is None:
            return MixedModelResults(self, outcome, notes, tables)
        kind = PQLResults if isinstance(working, Linearisation) else GeneralisedResults
        return kind(self, outcome, notes, working, tables)


@overload
def mmes(
    fixed: str,
    random: str | None = None,
    rcov: str | None = None,
    data: pd.DataFrame | None = None,
    *,
    family: Any,
    **options: Any,
) -> GeneralisedResults: ...


@overload
def mmes(
    fixed: str,
    random: str | None = None,
    rcov: str | None = None,
    data: pd.DataFrame | None = None,
    *,
    reml: bool | None = None,
    control: Control | Mapping[str, Any] | None = None,
    start: MixedModelResults | None = None,
    starts: int = 1,
    covPar: Any = None,
    integration: str = "auto",
    **model: Any,
) -> MixedModelResults: ...


def mmes(
    fixed: str,
    random: str | None = None,
    rcov: str | None = None,
    data: pd.DataFrame | None = None,
    *,
    reml: bool | None = None,
    control: Control | Mapping[str, Any] | None = None,
    start: MixedModelResults | None = None,
    starts: int = 1,
    covPar: Any = None,
    integration: str = "auto",
    **model: Any,
) -> MixedModelResults:
    """Fit a mixed model: short for ``MixedModel.from_formula(...).fit(...)``, and with the arguments of both.

    Parameters
    ----------
    fixed : str
        The response and the fixed effects, such as ``"yield ~ env"``.
    random : str, optional
        A sum of random terms, such as ``"~ block + vsm(usm(env), ism(id), Gu=A)"``.
    rcov : str, default "~ units"
        The residual term, such as ``"~ vsm(ar1m(row), ar1m(column))"``.
    data : DataFrame
    reml, control, start, starts, covPar, integration
        As in `MixedModel.fit`.
    **model
        The other arguments of `MixedModel.from_formula`, such as `weights`, `family` and `context`.

    Returns
    -------
    MixedModelResults

    Examples
    --------
    >>> import sommerpy as sp
    >>> fit = sp.mmes("yield ~ variety + nitrogen", random="~ block + block:variety", data=sp.datasets.load("oats"))
    >>> fit.varcomp["estimate"].round(1).tolist()
    [214.5, 108.9, 165.6]
    """
    data = require_frame("mmes: data=", data)
    check_arguments("mmes", model)
    bound = MixedModel.from_formula(fixed, data, random, rcov, **model)
    return bound.fit(reml, control, start, starts, covPar, integration)


def check_arguments(who: str, given: Iterable[str]) -> None:
    """Refuse any name that is not an argument of `mmes`."""
    methods = (MixedModel.from_formula, MixedModel.fit)
    known = {name for method in methods for name in signature(method).parameters}
    require_known(who, given, known - {"self", "formula"} | {"fixed"})


def load(
    path: str | PathLike[str], context: Mapping[str, Any] | None = None, max_bytes: float = 2**33
) -> MixedModelResults:
    """Open a fit that `fit.save` wrote. Nothing is estimated again, and no code in the file is run.

    Parameters
    ----------
    path : str or path
    context : mapping, optional
        Your own functions that the formulas call, under the same names. The file may call any that you pass.
    max_bytes : int, default 8 GB
        A file that would inflate past this is refused.

    Examples
    --------
    >>> import tempfile
    >>> import sommerpy as sp
    >>> fit = sp.mmes("yield ~ nitrogen", random="~ block", data=sp.datasets.load("oats"))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     fit.save(f"{folder}/oats.fit")
    ...     sp.load(f"{folder}/oats.fit").varcomp.equals(fit.varcomp)
    True
    """
    saved = read(Path(path), context or {}, max_bytes)
    model = MixedModel(saved.design, saved.family)
    return model._results(saved.estimate, saved.warnings, saved.working, saved.tables)


@contextmanager
def _within_memory(design: Design) -> Iterator[None]:
    """Memory that was free when the fit was planned may be taken before it ends."""
    try:
        yield
    except MemoryError as error:
        clear_frames(error.__traceback__)  # which would keep the fit's arrays alive in a notebook
        raise ValueError(
            "The fit ran out of memory. Free some, or set execution.denseMemoryMB to what is free, so that a leaner "
            f"route is taken. A cheaper model would have {', or '.join(cheaper_models(design.problem()))}."
        ) from error


def _callers_variables() -> tuple[dict[str, Any], dict[str, Any]]:
    """The locals and globals of the nearest frame outside this package."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == __package__:
        frame = frame.f_back
    return dict(frame.f_locals), frame.f_globals
