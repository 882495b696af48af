"""What a fit holds, labelled: effects, covariances, the likelihood and fitted values."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import sparse

from sommerpy.base.arrays import Array
from sommerpy.base.memory import require_memory
from sommerpy.base.messages import ModelWarning
from sommerpy.inference import components, inverse, predict
from sommerpy.inference.approximate.errors import Approximation, Errors, is_solved_for_each
from sommerpy.inference.comparable import criterion_deviance
from sommerpy.inference.curves import At, TermCurve
from sommerpy.inference.groups import centring_change, total_effects, total_pev, totals
from sommerpy.inference.reliability import explained_share
from sommerpy.inference.small_sample import Denominators, t_pvalues, t_quantiles
from sommerpy.inference.terms import TermKey, TermTables, find_random_term, find_term
from sommerpy.optimize.outcome import Estimate
from sommerpy.results import describe
from sommerpy.results.saving.contents import Tables

if TYPE_CHECKING:
    from sommerpy.model import MixedModel


class FittedEffects:
    """The part of `MixedModelResults` on which its other methods build. A loaded fit brings its `tables` along."""

    family: Any = None
    integration: str | None = None

    def __init__(
        self, model: MixedModel, estimate: Estimate, warnings: tuple[str, ...], tables: Tables | None = None
    ) -> None:
        self.model = model
        self.design = model.design
        self.estimate = estimate
        self.llf = estimate.llf
        self.converged = estimate.converged
        self.reml = estimate.reml
        self.nobs = len(self.design.index)
        self.warnings = warnings
        self._saved = tables
        self._pev: dict[int, Array] = {}
        self._centred_pev: dict[int, Array] = {}
        self._approximations: dict[int, Approximation] = {}
        self._errors: dict[int, Errors] = {}

    @property
    def engineDiagnostics(self) -> dict[str, Any]:
        """The engine, the solver, the planner's estimates and the optimizer's record.

        Approximate reliabilities add their accuracy, by term, once they have been asked for.
        """
        accuracies = {self.design.random[i].label: errors.accuracy._asdict() for i, errors in self._errors.items()}
        return self.estimate.diagnostics() | ({"reliability": accuracies} if accuracies else {})

    # Fixed effects

    def _by_fixed_effect(self, values: Array) -> pd.Series:
        return pd.Series(values, list(self.design.fixed.names), dtype=float, copy=True)

    @cached_property
    def _limits(self) -> Array:
        return self.estimate.limits(sparse.eye_array(len(self.estimate.beta), format="csr"))

    @property
    def params(self) -> pd.Series:
        """The fixed effects. Separated records make some ±inf, or NaN if undetermined, and these have no errors."""
        return self._by_fixed_effect(self.estimate.beta + self._limits)

    @cached_property
    def _fixed_variances(self) -> Array:
        return np.where(self._limits == 0, self.estimate.fixed_variances(), np.nan)

    @property
    def bse(self) -> pd.Series:
        """Standard errors of the fixed effects."""
        return self._by_fixed_effect(np.sqrt(self._fixed_variances))

    @property
    def tvalues(self) -> pd.Series:
        """`params` over `bse`."""
        return self.params / self.bse

    @cached_property
    def _denominators(self) -> Denominators:
        return Denominators(self.estimate, gaussian=self.family is None)

    @cached_property
    def _fixed_df(self) -> Array:
        return np.where(self._limits == 0, self._denominators.coefficient_df(self._fixed_variances), np.nan)

    @property
    def df_denom(self) -> pd.Series:
        """Satterthwaite's degrees of freedom of `tvalues`.

        They are infinite at known covariances, and in a large fit where a bound shows them all to be 200 or more.
        """
        return self._by_fixed_effect(self._fixed_df)

    @property
    def pvalues(self) -> pd.Series:
        """Two-sided, from the t distribution on `df_denom`."""
        return self._by_fixed_effect(t_pvalues(self.tvalues.to_numpy(), self._fixed_df))

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Confidence intervals for the fixed effects, in columns 0 and 1, from the t distribution on `df_denom`."""
        margin = t_quantiles(alpha, self._fixed_df) * self.bse
        return pd.DataFrame({0: self.params - margin, 1: self.params + margin})

    def cov_params(self) -> pd.DataFrame:
        """The covariance of the fixed effects: (X'V⁻¹X)⁻¹, and under EP what they take from the other estimates."""
        names = self.params.index
        require_memory(32.0 * len(names) ** 2, "cov_params()", "Use bse, or f_test for chosen contrasts.")
        covariance = self.estimate.fixed_covariance(np.eye(len(names)))
        covariance[self._limits != 0] = covariance[:, self._limits != 0] = np.nan
        return pd.DataFrame(covariance, names, names)

    # Likelihood

    @property
    def df_modelwc(self) -> int:
        """The number of fixed effects and estimated covariance parameters, as `aic` and `bic` count them."""
        return len(self.estimate.beta) + self.estimate.dimension

    @property
    def aic(self) -> float:
        """Akaike's criterion. Under REML it compares only models with the same fixed formula and genetic groups.

        The polynomial that `spl2Dc` adds to the fixed effects is counted as parameters, and is not integrated out.
        """
        return self._criterion_deviance + 2 * self.df_modelwc

    @property
    def bic(self) -> float:
        """Schwarz's criterion, with the number of records as the sample size."""
        return float(self._criterion_deviance + np.log(self.nobs) * self.df_modelwc)

    @cached_property
    def _criterion_deviance(self) -> float:
        return criterion_deviance(self.design, self.estimate)

    @property
    def history(self) -> pd.DataFrame:
        """The likelihood, the kind of update and the covariance parameters, by iteration."""
        if self._saved is not None:
            return self._saved.history.copy()
        return components.history_table(self.estimate.problem, self._iterates)

    @property
    def _iterates(self) -> Sequence[Mapping[str, Any]]:
        return self.estimate.history

    # Covariance parameters

    @cached_property
    def _components(self) -> components.Components:
        return components.variance_components(self.estimate)

    @property
    def varcomp(self) -> pd.DataFrame:
        """One row for each natural covariance parameter, with its `std_error` and `status`."""
        return (self._components.table if self._saved is None else self._saved.varcomp).copy()

    def _curve(self, term: TermKey, at: At) -> TermCurve:
        return TermCurve.of(self.design, find_random_term(self.estimate.problem, term), at)

    def covariance(self, term: TermKey, *, at: At | None = None) -> pd.DataFrame:
        """The term's covariance σ² K₁ ⊗ … over its coordinates, without `Gu`.

        With ``at={"day": [5, 155, 305]}`` it is that of a random regression's curve at those days. Traits and the
        term's other groupings run over all their levels, unless `at` names some.
        """
        if at is not None:
            return self._curve(term, at).covariance(self.estimate)
        return components.covariance_table(self.estimate, find_term(self.estimate.problem, term))

    def correlation(self, term: TermKey, *, at: At | None = None) -> pd.DataFrame:
        """The correlations of `covariance(term, at=at)`. They are NaN beside a zero variance."""
        return components.correlation_table(self.covariance(term, at=at))

    # Random effects

    @property
    def blups(self) -> TermTables:
        """For each random term, its predicted effects: main levels in rows, coordinates in columns.

        With unknown-parent groups they are û + Qĝ, and `pev` is that of this sum.
        """
        return TermTables(self.estimate.problem, lambda i: total_effects(self.design, self.estimate, i))

    def _approximation(self, position: int) -> Approximation:
        return self._approximations.setdefault(position, Approximation(self.design, self.estimate, position))

    def _approximate_errors(self, position: int) -> Errors | None:
        """None where they are exact."""
        if is_solved_for_each(self.estimate, position, len(self.estimate.effects[position])):
            return None
        if position not in self._errors:
            self._errors[position] = self._approximation(position).of_effects()
            warnings.warn(self._approximation_note(position), ModelWarning, stacklevel=4)
        return self._errors[position]

    def _approximation_note(self, position: int) -> str:
        return describe.approximation_note(self.design.random[position].label, self._errors[position].accuracy)

    def _error_attrs(self, position: int) -> dict[str, Any]:
        return self._errors[position].accuracy.attrs() if position in self._errors else {}

    def _error_variances(self, position: int) -> Array:
        if errors := self._approximate_errors(position):
            return errors.pev
        if position not in self._pev:
            self._pev[position] = total_pev(self.design, self.estimate, position)
        return self._pev[position]

    @property
    def pev(self) -> TermTables:
        """Prediction error variances Var(u − û), shaped like `blups`. They include the uncertainty of β̂.

        Those of a large term on an iterative route are approximate, as `reliability` says.
        """
        return TermTables(self.estimate.problem, self._error_variances, self._error_attrs)

    def _reliabilities(self, position: int) -> Array:
        if errors := self._approximate_errors(position):
            return errors.reliability
        prior = self.estimate.problem.terms[position].prior_variances(self.estimate.point.covariances[position])
        if position not in self.design.groups:
            return explained_share(self._error_variances(position), prior)
        if position not in self._centred_pev:
            change = centring_change(self.design, position, totals(self.design, self.estimate, position))
            self._centred_pev[position] = self._error_variances(position) + change
        return explained_share(self._centred_pev[position], prior)

    @property
    def reliability(self) -> TermTables:
        """One less `pev` over the prior variance, inbreeding included, shaped like `blups`.

        Unknown-parent groups are here measured from their average over the records, so their order does not matter.
        Those of a large term on an iterative route are approximate. Then ``attrs["approximation"]`` of the table holds
        the method, and the errors found in a sample of levels.
        """
        return TermTables(self.estimate.problem, self._reliabilities, self._error_attrs)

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

        A new level is predicted if a known kernel or a distance defines it, and an unrelated one adds zero.
        A row whose fixed part is not estimable is NaN, with a warning.
        """
        if newdata is None:
            return predict.fitted_predictor(self.design, self.estimate, random) + self.estimate.limits(
                self.design.fixed.X
            )
        return predict.new_predictor(self.design, self.estimate, newdata, random)
