"""The results of a fit, labelled. The work is done in `inference` and `report`."""

from __future__ import annotations

from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import special

from sommerpy.arrays import Array
from sommerpy.inference import components, inverse, predict
from sommerpy.inference.combination import total_effects, total_pev
from sommerpy.inference.terms import TermKey, TermTables, find_term
from sommerpy.memory import require_memory
from sommerpy.optimize.estimate import Estimate
from sommerpy.report import describe
from sommerpy.results_checks import CheckingMethods
from sommerpy.results_inference import InferenceMethods

if TYPE_CHECKING:
    from sommerpy.model import MixedModel
    from sommerpy.report.summary import Summary

SUMMARY_SOLVES = 10**6  # fixed effects × records


class MixedModelResults(InferenceMethods, CheckingMethods):
    """A fitted mixed model, as `mmes` and `MixedModel.fit` return it.

    A term is named by its text in the formula or by its position. The residual is ``-1``.

    Attributes
    ----------
    model : MixedModel
    family : None
        A generalised model has its statsmodels family here.
    llf : float
        The log-likelihood, restricted under REML, with all its constants. ``engineDiagnostics["determinant"]`` says
        whether it is "exact", "approximate" (pcg and sketch) or "absent" (pcg with `covPar`), when it is NaN.
    nobs : int
        The number of records used.
    converged : bool
    engineDiagnostics : dict
        The engine, the solver, the planner's estimates and the optimizer's record.
    warnings : tuple of str
        Every warning that building and fitting the model gave.
    """

    family: Any = None

    def __init__(self, model: MixedModel, estimate: Estimate, warnings: tuple[str, ...] = ()) -> None:
        self.model, self.estimate, self.design = model, estimate, model.design
        self.llf, self.converged, self.reml = estimate.llf, estimate.converged, estimate.reml
        self.nobs = len(self.design.index)
        self.engineDiagnostics: dict[str, Any] = estimate.diagnostics
        self.warnings = (*self.design.notes, *warnings)
        self._pev: dict[int, Array] = {}

    def __repr__(self) -> str:
        return f"<MixedModelResults: {self.design.response.name}, {self.nobs:,} records, llf {self.llf:.4f}>"

    # Fixed effects

    def _by_fixed_effect(self, values: Array) -> pd.Series:
        return pd.Series(values, list(self.design.fixed.names), dtype=float, copy=True)

    @property
    def params(self) -> pd.Series:
        """The fixed effects."""
        return self._by_fixed_effect(self.estimate.beta)

    @cached_property
    def _fixed_variances(self) -> Array:
        return self.estimate.point.evaluation.fixed_variances()

    @property
    def bse(self) -> pd.Series:
        """Standard errors of the fixed effects."""
        return self._by_fixed_effect(np.sqrt(self._fixed_variances))

    @property
    def tvalues(self) -> pd.Series:
        """`params` over `bse`."""
        return self.params / self.bse

    @property
    def pvalues(self) -> pd.Series:
        """Two-sided, from the normal distribution. `t_test` has small-sample degrees of freedom."""
        return 2 * special.ndtr(-self.tvalues.abs())

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Normal confidence intervals for the fixed effects, in columns 0 and 1."""
        if not 0 < alpha < 1:
            raise ValueError(f"alpha must lie between 0 and 1, not {alpha!r}.")
        margin = special.ndtri(1 - alpha / 2) * self.bse
        return pd.DataFrame({0: self.params - margin, 1: self.params + margin})

    def cov_params(self) -> pd.DataFrame:
        """The covariance (X'V⁻¹X)⁻¹ of the fixed effects."""
        names = self.params.index
        require_memory(32.0 * len(names) ** 2, "cov_params()", "Use bse, or f_test for chosen contrasts.")
        return pd.DataFrame(self.estimate.point.evaluation.fixed_covariance(np.eye(len(names))), names, names)

    # Likelihood

    @property
    def df_modelwc(self) -> int:
        """The number of fixed effects and estimated covariance parameters, as `aic` and `bic` count them."""
        return len(self.estimate.beta) + self.estimate.dimension

    @property
    def aic(self) -> float:
        """Akaike's criterion. Under REML it compares only models with the same fixed effects."""
        return -2 * self.llf + 2 * self.df_modelwc

    @property
    def bic(self) -> float:
        """Schwarz's criterion, with the number of records as the sample size."""
        return float(-2 * self.llf + np.log(self.nobs) * self.df_modelwc)

    @property
    def history(self) -> pd.DataFrame:
        """The likelihood, the kind of update and the covariance parameters, by iteration."""
        return components.history_table(self.estimate)

    # Covariance parameters

    @property
    def varcomp(self) -> pd.DataFrame:
        """One row for each natural covariance parameter, with its `std_error` and `status`."""
        return self._components.table.copy()

    def covariance(self, term: TermKey) -> pd.DataFrame:
        """The term's covariance σ² K₁ ⊗ … over its coordinates, without `Gu`."""
        return components.covariance_table(self.estimate, find_term(self.estimate.problem, term))

    def correlation(self, term: TermKey) -> pd.DataFrame:
        """The correlations of `covariance(term)`. They are NaN beside a zero variance."""
        covariance = self.covariance(term)
        deviations = np.sqrt(np.diag(covariance))
        return (covariance / np.outer(deviations, deviations)).clip(-1, 1)

    # Random effects

    @property
    def blups(self) -> TermTables:
        """For each random term, its predicted effects: main levels in rows, coordinates in columns.

        With unknown-parent groups they are û + Qĝ, and `pev` and `reliability` are those of that sum.
        """
        return TermTables(self.estimate.problem, lambda i: total_effects(self.estimate, i, self.design.groups))

    def _error_variances(self, position: int) -> Array:
        if position not in self._pev:
            self._pev[position] = total_pev(self.estimate, position, self.design.groups)
        return self._pev[position]

    @property
    def pev(self) -> TermTables:
        """Prediction error variances Var(u − û), shaped like `blups`. They include the uncertainty of β̂."""
        return TermTables(self.estimate.problem, self._error_variances)

    def _reliabilities(self, position: int) -> Array:
        prior = self.estimate.problem.terms[position].prior_variances(self.estimate.point.covariances[position])
        return np.clip(1 - self._error_variances(position) / np.maximum(prior, 1e-300), 0, 1) * (prior > 0)

    @property
    def reliability(self) -> TermTables:
        """One less `pev` over the prior variance, inbreeding included, shaped like `blups`."""
        return TermTables(self.estimate.problem, self._reliabilities)

    @cached_property
    def Ci(self) -> pd.DataFrame:
        """All of C⁻¹, the covariance of (β̂ − β, û − u), by term, coordinate and level. The first term is "fixed"."""
        return inverse.full_inverse(self.design, self.estimate)

    # Records

    @property
    def obsInfo(self) -> pd.DataFrame:
        """For each input row, whether it was used, and if not, why."""
        return self.design.obsInfo.copy()

    @property
    def fittedvalues(self) -> pd.Series:
        """Xβ̂ + Zû for the rows used, on the caller's index."""
        return self.predict()

    @property
    def resid(self) -> pd.Series:
        """The response less `fittedvalues`."""
        return self.design.response.values - self.fittedvalues

    def predict(self, newdata: pd.DataFrame | None = None, random: bool = True) -> pd.Series:
        """Xβ̂ + Zû, or Xβ̂ alone if `random` is false, for `newdata` or the rows used.

        An unseen level of a random term adds zero. A row whose fixed part is not estimable is NaN, with a warning.
        """
        if newdata is None:
            return predict.fitted_predictor(self.design, self.estimate, random)
        return predict.new_predictor(self.design, self.estimate, newdata, random)

    # Reports

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model, its data and its estimates to one file, which `sommerpy.load` opens in any later release."""
        from sommerpy.saving.fits import save

        save(self, path)

    def _headline(self) -> tuple[str, dict[str, object], list[str]]:
        """The summary's title, and the facts and notes that depend on the kind of model."""
        title = f"Linear mixed model, by {'REML' if self.reml else 'ML'}"
        return title, describe.likelihood_facts(self.estimate, self.aic, self.bic), []

    def summary(self) -> Summary:
        """The fit on one page, as text or, in a notebook, as HTML."""
        from sommerpy.report.summary import Summary

        title, facts, notes = self._headline()
        facts = describe.fit_facts(self.design, self.estimate) | facts
        varcomp = self.varcomp
        varcomp.insert(varcomp.shape[1] - 1, "z", varcomp["estimate"] / varcomp["std_error"].replace(0.0, np.nan))
        fixed = pd.DataFrame({"estimate": self.params})
        # On an iterative route each error costs a solve, so beyond a few they wait for a call of `bse`.
        if not self.estimate.control.stochastic or len(fixed) * self.nobs <= SUMMARY_SOLVES:
            fixed = fixed.assign(std_error=self.bse, z=self.tvalues, p=self.pvalues)
        notes += describe.fit_notes(self.design, self.estimate) + [f"Warning: {text}" for text in self.warnings]
        return Summary(title, facts, {"Covariance parameters": varcomp, "Fixed effects": fixed}, notes)
