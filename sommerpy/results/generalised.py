"""The results of a generalised model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array
from sommerpy.base.messages import counted
from sommerpy.glmm.families import Observations
from sommerpy.glmm.pql import Linearisation
from sommerpy.glmm.propagation import Propagation
from sommerpy.glmm.residual import correlated_records
from sommerpy.inference import family_parameters
from sommerpy.inference.predict import fitted_predictor
from sommerpy.inference.quantile_residuals import LeftOut, left_out
from sommerpy.optimize.outcome import Estimate
from sommerpy.results import describe
from sommerpy.results.response import ResponseMethods
from sommerpy.results.saving.contents import Tables

if TYPE_CHECKING:
    from sommerpy.model import MixedModel

ON_THE_LINK = "Effects and covariances are on the scale of the link."


class GeneralisedResults(ResponseMethods):
    """A fit with a `family`. Effects, covariances and tests are on the scale of the link.

    Under expectation propagation (EP), `bse` and the tests allow for the errors of the variances and of the family's
    own parameters. `pev` and `reliability` take these as known.

    PQL has no likelihood, so `llf`, `aic` and `bic` are NaN. Its `history` has a row for each pass: the deviance, its
    relative change, the iterations of the working model and the covariances.

    Attributes
    ----------
    family : statsmodels family, Ordinal, Censored or familym
        With the estimates of its own parameters: an `Ordinal`'s `thresholds`, and under ``working.estimateTheta`` a
        negative binomial's `alpha`. The fit's own `thresholds` and `alpha` have their errors too.
    integration : {"ep", "pql"}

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
        working: Linearisation | Propagation,
        tables: Tables | None = None,
    ) -> None:
        super().__init__(model, estimate, warnings, tables)
        self._working = working
        self.integration = working.integration
        self.family = working.family
        self._records = Observations.of(self.design, self.family, estimate.control.working.estimateTheta)

    @cached_property
    def _dispersions(self) -> Array:
        problem = self.estimate.problem
        return problem.residual_variances(problem.covariances(self.estimate.theta))

    @property
    def _eta(self) -> Array:
        """A binomial's link takes a liability in units of its residual, which `rcov` may let differ."""
        eta = fitted_predictor(self.design, self.estimate, random=True).to_numpy()
        is_binomial = np.array([part.takes_trials for part in self._records.parts])[self._records.traits]
        return np.where(is_binomial & (self.integration == "ep"), eta / np.sqrt(self._dispersions), eta)

    def _by_record(self, values: Array) -> pd.Series:
        return pd.Series(values, self.design.index, name=self.design.response.name)

    def _residuals(self, values: Array) -> pd.Series:
        """A separated record is predicted exactly."""
        return self._by_record(np.where(self.estimate.is_separated, 0.0, values))

    @property
    def resid_response(self) -> pd.Series:
        """y − μ, the same as `resid`."""
        return self.resid

    @property
    def resid_working(self) -> pd.Series:
        """(y − μ) g'(μ)."""
        eta = self._eta
        return self._residuals(self._records.working(eta, self._dispersions)[0] - eta)

    @property
    def resid_pearson(self) -> pd.Series:
        """(y − μ) √(a / v(μ)), with the prior weights or trials a."""
        return self._residuals(self._records.pearson(self._eta, self._dispersions))

    @property
    def resid_deviance(self) -> pd.Series:
        """The signed roots of the records' shares in `deviance`."""
        return self._residuals(self._records.deviance_residuals(self._eta, self._dispersions))

    @property
    def resid_quantile(self) -> pd.Series:
        """`quantile_residuals` with their default seed."""
        return self.quantile_residuals()

    def quantile_residuals(self, seed: int = 0) -> pd.Series:
        """Residuals that are standard normal if the model is right, whatever the family.

        Each is the record's place in its distribution as all the other records predict it. A count, a score or a bound
        covers a stretch of that, and is given a random place there. They are NaN where `diagnostics` are.
        """
        if not self._has_distribution:
            raise ValueError(
                "A quasi-likelihood gives no distribution, and so no quantile residuals. Use resid_pearson."
            )
        return self._by_record(self._left_out.residuals(seed))

    @property
    def _has_distribution(self) -> bool:
        return True

    @cached_property
    def _left_out(self) -> LeftOut:
        return left_out(self.design, self.estimate, self._records, self._dispersions)

    def _record_table(self) -> pd.DataFrame:
        table = super()._record_table()
        if not self._has_distribution:
            return table
        found = self._left_out
        return table.assign(studentized=found.residuals(0), outlier_t=found.least_extreme, loo_linear=found.predictor)

    @property
    def _outlier_df(self) -> float:
        return np.inf if self._has_distribution else super()._outlier_df

    @property
    def deviance(self) -> float:
        """The family's deviance at the fitted means, random effects included, and not divided by the dispersion."""
        return self._records.deviance(self._eta, self._dispersions)

    @property
    def dispersion(self) -> float:
        """Its fixed value, or else the residual variance in `varcomp`. It is NaN where records differ in it.

        Under PQL the estimate is Pearson's χ² over n − p, although the errors use `varcomp` there too.
        """
        held = self.design.arguments["dispersion"]
        if held is not None:
            return np.nan if isinstance(held, Mapping) else float(held)
        return self._estimated_dispersion()

    def _estimated_dispersion(self) -> float:
        first = self._dispersions[0]
        return float(first) if np.allclose(self._dispersions, first, rtol=1e-12, atol=0) else np.nan

    # The family's own parameters

    @property
    def thresholds(self) -> pd.DataFrame:
        """The `estimate` and `std_error` of an `Ordinal`'s thresholds, of which the first is zero.

        A row is labelled by the two classes that it parts, as in ``"mild|severe"``, and under `familym` by its trait
        too. Other families have no row.
        """
        return family_parameters.thresholds(self._records, self.estimate)

    @property
    def alpha(self) -> pd.DataFrame:
        """The `estimate` and `std_error` of a negative binomial's α, under `familym` by trait.

        The error is zero if α was held, and NaN at its limit or under PQL. Other families have no row.
        """
        return family_parameters.alphas(self._records, self._own_errors)

    @property
    def _own_errors(self) -> Array:
        return cast(Propagation, self._working).own_errors

    def _family_tables(self) -> dict[str, pd.DataFrame]:
        tables = {"Thresholds": self.thresholds, "Negative binomial": self.alpha}
        return {heading: table for heading, table in tables.items() if len(table)}

    # How it was fitted

    @property
    def engineDiagnostics(self) -> dict[str, Any]:
        """As for a Gaussian fit, with the `method` of the ``"integration"`` and its `sweeps` or `passes`."""
        return super().engineDiagnostics | {"integration": {"method": self.integration, **self._effort}}

    @property
    def _effort(self) -> dict[str, int]:
        return {"sweeps": cast(Propagation, self._working).sweeps}

    def _family_facts(self, source: str) -> dict[str, object]:
        """`source` says where a dispersion that is not fixed comes from."""
        facts: dict[str, object] = {"Family": self._records.description, "Deviance": f"{self.deviance:.4f}"}
        if not np.isnan(self.dispersion):
            is_held = self.design.arguments["dispersion"] is not None
            facts["Dispersion"] = f"{self.dispersion:.5g} ({'fixed' if is_held else source})"
        return facts

    def _headline(self) -> tuple[str, dict[str, object], list[str]]:
        facts = self._family_facts("the residual variance")
        facts["Integration"] = f"expectation propagation, {counted(self._effort['sweeps'], 'sweep')}"
        facts |= describe.likelihood_facts(self.estimate, self.aic, self.bic)
        return f"Generalised linear mixed model, by {'REML' if self.reml else 'ML'}", facts, [ON_THE_LINK]


class PQLResults(GeneralisedResults):
    """What differs in a fit by penalised quasi-likelihood."""

    _working: Linearisation

    def __repr__(self) -> str:
        return f"<PQLResults: {self.design.response.name}, {self.nobs:,} records, deviance {self.deviance:.4f}>"

    def _estimated_dispersion(self) -> float:
        return float((self.resid_pearson**2).sum() / self.estimate.residual_df)

    @cached_property
    def _has_distribution(self) -> bool:
        """PQL also takes residuals with variances and correlations that the family cannot have."""
        covariances = self.estimate.problem.covariances(self.estimate.theta)
        is_plain = self._records.has_dispersion | np.isclose(self._dispersions, 1.0)
        return self._records.has_likelihood and bool((is_plain & ~correlated_records(self.design, covariances)).all())

    @property
    def _own_errors(self) -> Array:
        return np.where([parameter.fixed for parameter in self._records.parameters], 0.0, np.nan)

    @property
    def _iterates(self) -> Sequence[Mapping[str, Any]]:
        return self._working.history

    @property
    def _effort(self) -> dict[str, int]:
        return {"passes": self._working.passes}

    def _headline(self) -> tuple[str, dict[str, object], list[str]]:
        passes = counted(self._working.passes, "pass", "passes")
        facts = self._family_facts("Pearson's chi-square over n - p")
        facts["Converged"] = f"{'yes' if self.converged else 'NO'}, after {passes}"
        notes = [f"{ON_THE_LINK} PQL has no likelihood to compare fits by."]
        if any(part.is_small_count for part in self._records.parts):
            notes.append("With binary data or counts this small, PQL shrinks variances and effects towards zero.")
        return f"Generalised linear mixed model, by PQL with working {'REML' if self.reml else 'ML'}", facts, notes
