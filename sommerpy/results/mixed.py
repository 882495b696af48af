"""The results of a fit. The work is done in `inference` and `plots`."""

from __future__ import annotations

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from sommerpy.glmm.pql import Linearisation
from sommerpy.glmm.propagation import Propagation
from sommerpy.inference.factor_analytic import with_rotated_loadings
from sommerpy.results import describe
from sommerpy.results.checks import CheckingMethods
from sommerpy.results.inference import InferenceMethods
from sommerpy.results.saving.contents import Contents, Tables
from sommerpy.results.saving.writing import write

if TYPE_CHECKING:
    from sommerpy.results.summary import Summary

SUMMARY_SOLVES = 10**6  # fixed effects × records


class MixedModelResults(InferenceMethods, CheckingMethods):
    """A fitted mixed model, as `mmes` and `MixedModel.fit` return it.

    A term is asked for by its `name`, its text in the formula, a variable that only it has as its main one, or its
    position. The residual is ``-1``.

    Attributes
    ----------
    model : MixedModel
    family, integration : None
        A generalised model has its family here, and "ep" or "pql".
    llf : float
        The log-likelihood, restricted under REML, with all its constants. ``engineDiagnostics["determinant"]`` says
        whether it is "exact", "approximate" (pcg and sketch) or "absent" (pcg with `covPar`), when it is NaN.
    nobs : int
        The number of records used.
    converged : bool
    warnings : tuple of str
        Every warning that building and fitting the model gave.
    """

    _working: Linearisation | Propagation | None = None

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.design.response.name}, {self.nobs:,} records, llf {self.llf:.4f}>"

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model, its data and its estimates to one file, which `sommerpy.load` opens in any later release."""
        tables = Tables(self.varcomp, self.history)
        contents = Contents(self.design, self.model.family, self.estimate, self._working, tables, self.warnings)
        write(contents, Path(path))

    def _headline(self) -> tuple[str, dict[str, object], list[str]]:
        """The summary's title, and the facts and notes that depend on the kind of model."""
        title = f"Linear mixed model, by {'REML' if self.reml else 'ML'}"
        return title, describe.likelihood_facts(self.estimate, self.aic, self.bic), []

    def _family_tables(self) -> dict[str, pd.DataFrame]:
        return {}

    def summary(self) -> Summary:
        """The fit on one page, as text or, in a notebook, as HTML."""
        from sommerpy.results.summary import Summary, parameter_tables

        title, facts, notes = self._headline()
        facts = describe.fit_facts(self.design, self.estimate) | facts
        reported = self.varcomp
        varcomp = with_rotated_loadings(self.estimate, reported)
        if varcomp is not reported:
            notes.append("Loadings are on principal axes, as in loadings(). varcomp and vpredict have them unrotated.")
        varcomp.insert(varcomp.shape[1] - 1, "z", varcomp["estimate"] / varcomp["std_error"].replace(0.0, np.nan))
        fixed = pd.DataFrame({"estimate": self.params})
        # On an iterative route each error costs a solve, so beyond a few they wait for a call of `bse`.
        if self.estimate.route.is_exact or len(fixed) * self.nobs <= SUMMARY_SOLVES:
            fixed = fixed.assign(std_error=self.bse, df=self.df_denom, t=self.tvalues, p=self.pvalues)
        notes += describe.fit_notes(self.design, self.estimate) + list(map(self._approximation_note, self._errors))
        notes += [f"Warning: {text}" for text in self.warnings]
        tables = parameter_tables(varcomp) | self._family_tables() | {"Fixed effects": fixed}
        return Summary(title, facts, tables, notes)
