"""The results of a generalised model, fitted by penalised quasi-likelihood."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array
from sommerpy.base.checks import choice
from sommerpy.base.frames import require_frame
from sommerpy.base.messages import counted
from sommerpy.glmm.families import Observations
from sommerpy.glmm.pql import Linearisation
from sommerpy.glmm.residual import residual_variances
from sommerpy.optimize.outcome import Estimate
from sommerpy.results.mixed import MixedModelResults
from sommerpy.results.saving.contents import Tables

if TYPE_CHECKING:
    from sommerpy.model import MixedModel


class GeneralisedResults(MixedModelResults):
    """A fit with a `family`. Effects, covariances and tests are on the scale of the link.

    PQL has no likelihood, so `llf`, `aic` and `bic` are NaN. `history` has a row for each pass: the deviance, its
    relative change, the iterations of the working model and the covariances.

    Attributes
    ----------
    family : statsmodels family, Ordinal, Censored or familym
        With the estimates of its own parameters: an `Ordinal`'s `thresholds`, and under ``working.estimateTheta`` a
        negative binomial's `alpha`.

    Examples
    --------
    >>> import sommerpy as sp
    >>> from statsmodels.genmod import families
    >>> gamma = families.Gamma(families.links.Log())
    >>> fit = sp.mmes("yield ~ nitrogen", random="~ block", data=sp.datasets.load("oats"), family=gamma)
    >>> fit.params.round(2).tolist()
    [4.4, 0.74]
    """

    def __init__(
        self,
        model: MixedModel,
        estimate: Estimate,
        warnings: tuple[str, ...],
        linearisation: Linearisation,
        tables: Tables | None = None,
    ) -> None:
        super().__init__(model, estimate, warnings, tables)
        self.linearisation: Linearisation = linearisation
        self.family = linearisation.family
        self._records = Observations.of(self.design, self.family)

    def __repr__(self) -> str:
        return f"<GeneralisedResults: {self.design.response.name}, {self.nobs:,} records, deviance {self.deviance:.4f}>"

    def predict(self, newdata: pd.DataFrame | None = None, random: bool = True, *, which: str = "mean") -> pd.Series:
        """As for a Gaussian fit: the mean g⁻¹(η), or with ``which="linear"`` η itself, offset included.

        With ``random=False`` the mean is that of a level whose effects are zero, not the average over levels.
        """
        choice("which", which, ("mean", "linear"))
        eta = super().predict(newdata, random)
        if which == "linear":
            return eta
        if newdata is None:
            mean = self._records.expected(eta.to_numpy(), self._dispersions)
        else:
            mean = self._records.expected_of(require_frame("newdata", newdata), eta.to_numpy(), self._dispersions)
        return pd.Series(mean, eta.index, name=eta.name)

    @cached_property
    def _dispersions(self) -> Array:
        return residual_variances(self.design, self.estimate.problem.covariances(self.estimate.theta))

    @property
    def _eta(self) -> Array:
        return self.predict(which="linear").to_numpy()

    def _by_record(self, values: Array) -> pd.Series:
        return pd.Series(values, self.design.index, name=self.design.response.name)

    @property
    def resid_response(self) -> pd.Series:
        """y − μ, the same as `resid`."""
        return self.resid

    @property
    def resid_working(self) -> pd.Series:
        """(y − μ) g'(μ)."""
        eta = self._eta
        return self._by_record(self._records.working(eta, self._dispersions)[0] - eta)

    @property
    def resid_pearson(self) -> pd.Series:
        """(y − μ) √(a / v(μ)), with the prior weights or trials a."""
        return self._by_record(self._records.pearson(self._eta, self._dispersions))

    @property
    def resid_deviance(self) -> pd.Series:
        """The signed roots of the records' shares in `deviance`."""
        return self._by_record(self._records.deviance_residuals(self._eta, self._dispersions))

    @property
    def deviance(self) -> float:
        """The family's deviance at the fitted means, random effects included, and not divided by the dispersion."""
        return self._records.deviance(self._eta, self._dispersions)

    @property
    def dispersion(self) -> float:
        """Its fixed value, or else Pearson's χ² over n − p. Errors use the residual variance in `varcomp`.

        It is NaN under `familym`, where each trait has its own.
        """
        held = self.design.arguments["dispersion"]
        if held is not None:
            return np.nan if isinstance(held, Mapping) else float(held)
        return float((self.resid_pearson**2).sum() / (self.nobs - len(self.estimate.beta)))

    @property
    def _iterates(self) -> Sequence[Mapping[str, Any]]:
        return self.linearisation.history

    def _headline(self) -> tuple[str, dict[str, object], list[str]]:
        passes = counted(self.linearisation.passes, "pass", "passes")
        source = "Pearson's chi-square over n - p" if self.design.arguments["dispersion"] is None else "fixed"
        facts: dict[str, object] = {
            "Converged": f"{'yes' if self.converged else 'NO'}, after {passes}",
            "Family": self._records.description,
            "Deviance": f"{self.deviance:.4f}",
        }
        if not np.isnan(self.dispersion):
            facts["Dispersion"] = f"{self.dispersion:.5g} ({source})"
        notes = ["Effects and covariances are on the scale of the link. PQL has no likelihood to compare fits by."]
        if any(part.is_small_count for part in self._records.parts):
            notes.append("With binary data or counts this small, PQL shrinks variances and effects towards zero.")
        return f"Generalised linear mixed model, by PQL with working {'REML' if self.reml else 'ML'}", facts, notes
