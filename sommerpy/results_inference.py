"""The methods of `MixedModelResults` that lead from a fit to a decision. The work is done in `inference`."""

from __future__ import annotations

import pandas as pd

from sommerpy.design.build import Design
from sommerpy.inference import combination, factor_analytic
from sommerpy.inference.terms import TermKey, effect_table
from sommerpy.optimize.estimate import Estimate


class InferenceMethods:
    """Means, predictions, tests and functions of variances."""

    design: Design
    estimate: Estimate

    # Factor-analytic terms

    def loadings(
        self, term: TermKey | None = None, varianceScale: bool = True, rotation: bool = True
    ) -> factor_analytic.Loadings:
        """The loadings, specific variances and variance explained of a `fam` or `rrm` term.

        Parameters
        ----------
        term : str or int, optional
            It may be left out when one term has loadings.
        varianceScale : bool
            False describes the covariance divided by `sigma2`.
        rotation : bool
            Rotate to principal axes. False keeps zeros above the diagonal.

        Returns
        -------
        Loadings
            With `loadings`, `specific`, `sigma2`, `explained`, `explained_by_factor` and `table`.
        """
        position = factor_analytic.find_factor_analytic(self.estimate, term)
        return factor_analytic.loadings(self.estimate, position, varianceScale, rotation)

    def scores(
        self, term: TermKey | None = None, method: str = "regression", varianceScale: bool = True, rotation: bool = True
    ) -> pd.DataFrame:
        """Each main level's scores on the factors of `loadings`, by "regression" or "bartlett"."""
        position = factor_analytic.find_factor_analytic(self.estimate, term)
        if position >= len(self.design.random):
            raise ValueError("Scores belong to the levels of a random term, and these loadings are the residual's.")
        effects = combination.total_effects(self.estimate, position, self.design.groups)
        parts = factor_analytic.loadings(self.estimate, position, varianceScale, rotation)
        return factor_analytic.scores(effect_table(self.design.random[position], effects), parts, method)
