"""The results of a generalised model, fitted by penalised quasi-likelihood."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array
from sommerpy.base.checks import choice
from sommerpy.base.messages import counted
from sommerpy.glmm.family import Observations, is_a
from sommerpy.glmm.pql import Linearisation
from sommerpy.optimize.outcome import Estimate
from sommerpy.results.mixed import MixedModelResults
from sommerpy.results.saving.contents import Tables

if TYPE_CHECKING:
    from sommerpy.model import MixedModel

SMALL_COUNT = 5


class GeneralisedResults(MixedModelResults):
    """A fit with a `family`. Effects, covariances and tests are on the scale of the link.

    PQL has no likelihood, so `llf`, `aic` and `bic` are NaN. `history` has a row for each pass: the deviance, its
    relative change, the iterations of the working model and the covariances.

    Attributes
    ----------
    family : statsmodels family
        Under ``working.estimateTheta``, its `alpha` is the estimate.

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

    def predict(self, *args: Any, which: str = "mean", **options: Any) -> pd.Series:
        """As for a Gaussian fit: the mean g⁻¹(η), or with ``which="linear"`` η itself, offset included.

        With ``random=False`` the mean is that of a level whose effects are zero, not the average over levels.
        """
        choice("which", which, ("mean", "linear"))
        eta = super().predict(*args, **options)
        return eta if which == "linear" else pd.Series(self.family.fitted(eta.to_numpy()), eta.index, name=eta.name)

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
        return self._by_record(self._records.working(eta)[0] - eta)

    @property
    def resid_pearson(self) -> pd.Series:
        """(y − μ) √(a / v(μ)), with the prior weights or trials a."""
        records = self._records
        mu = records.mean(self._eta)
        return self._by_record((records.y - mu) * np.sqrt(records.prior / self.family.variance(mu)))

    @property
    def resid_deviance(self) -> pd.Series:
        """The signed roots of the records' shares in `deviance`."""
        records = self._records
        return self._by_record(self.family.resid_dev(records.y, records.mean(self._eta), records.prior))

    @property
    def deviance(self) -> float:
        """The family's deviance at the fitted means, random effects included, and not divided by the dispersion."""
        return self._records.deviance(self._eta)

    @property
    def dispersion(self) -> float:
        """Its fixed value, or else Pearson's χ² over n − p. Errors use the residual variance in `varcomp`."""
        if (held := self.design.arguments["dispersion"]) is not None:
            return float(held)
        return float((self.resid_pearson**2).sum() / (self.nobs - len(self.estimate.beta)))

    @property
    def _iterates(self) -> Sequence[Mapping[str, Any]]:
        return self.linearisation.history

    def _headline(self) -> tuple[str, dict[str, object], list[str]]:
        family = self.family
        passes = counted(self.linearisation.passes, "pass", "passes")
        shape = f", alpha {family.alpha:.5g}" if is_a(family, "NegativeBinomial") else ""
        source = "Pearson's chi-square over n - p" if self.design.arguments["dispersion"] is None else "fixed"
        facts: dict[str, object] = {
            "Converged": f"{'yes' if self.converged else 'NO'}, after {passes}",
            "Family": f"{type(family).__name__}, {type(family.link).__name__} link{shape}",
            "Deviance": f"{self.deviance:.4f}",
            "Dispersion": f"{self.dispersion:.5g} ({source})",
        }
        notes = ["Effects and covariances are on the scale of the link. PQL has no likelihood to compare fits by."]
        if is_a(family, "Binomial", "Poisson", "NegativeBinomial"):
            y = self._records.y
            prior = self._records.prior
            if np.mean(prior * np.minimum(y, self._records.top - y)) < SMALL_COUNT:
                notes.append("With binary data or counts this small, PQL shrinks variances and effects towards zero.")
        return f"Generalised linear mixed model, by PQL with working {'REML' if self.reml else 'ML'}", facts, notes
