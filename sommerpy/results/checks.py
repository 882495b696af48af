"""The methods of `MixedModelResults` that check a fit. The work is done in `inference` and `plots`."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd

from sommerpy.inference import diagnostics, simulate
from sommerpy.results.effects import FittedEffects

if TYPE_CHECKING:
    from sommerpy.plots.fit import Plots


class CheckingMethods(FittedEffects):
    """Diagnostics, simulation and plots."""

    @cached_property
    def _diagnostics(self) -> pd.DataFrame:
        return self._record_table()

    def _record_table(self) -> pd.DataFrame:
        return diagnostics.record_table(self.design, self.estimate, self.fittedvalues, self.family is not None)

    @property
    def _outlier_df(self) -> float:
        return diagnostics.outlier_df(self.estimate)

    def diagnostics(self) -> pd.DataFrame:
        """Residual diagnostics for each record used, at the fitted covariances.

        Returns
        -------
        DataFrame
            On the caller's index, with these columns. The last three are NaN for a record that has a fixed effect to
            itself, or is separated.

            - `fitted`, `residual`: as `fittedvalues` and `resid`.
            - `leverage`: how far the fitted value moves for a unit change in the record.
            - `studentized`: the residual over its standard deviation.
            - `loo_residual`: the record less its prediction from all the others.
            - `outlier_t`: the t statistic of a fixed effect for this record alone.

            A generalised model has the leverages of its working model, and no `loo_residual`. If its family is a
            distribution, `studentized` is `resid_quantile`, `outlier_t` is the normal deviate of the chance of a record
            at least as far out, and `loo_linear` is η as the other records predict it. Under a quasi-likelihood the
            statistics are the working model's.

        Examples
        --------
        >>> import sommerpy as sp
        >>> fit = sp.mmes("yield ~ nitrogen", random="~ block", data=sp.datasets.load("oats"))
        >>> fit.diagnostics().columns.tolist()
        ['fitted', 'residual', 'leverage', 'studentized', 'loo_residual', 'outlier_t']
        """
        return self._diagnostics.copy()

    def outliers(self, alpha: float = 0.05) -> pd.DataFrame:
        """The records whose `outlier_t` is significant after Bonferroni's correction, the worst first.

        The table has the model's variables, the `diagnostics`, `p_value` and `p_adjusted`. ``alpha=1`` lists all.

        Examples
        --------
        >>> import sommerpy as sp
        >>> oats = sp.datasets.load("oats")
        >>> oats.loc[40, "yield"] += 100
        >>> sp.mmes("yield ~ nitrogen", random="~ block", data=oats).outliers().index.tolist()
        [40]
        """
        return diagnostics.outlier_table(self._diagnostics, self.design, self._outlier_df, alpha)

    def simulate(self, nsim: int = 1, seed: Any = None, conditional: bool = False) -> pd.DataFrame:
        """New responses for the records used, from the model at its estimates.

        Parameters
        ----------
        nsim : int
            The number of replicates.
        seed : int or Generator, optional
            Without one, each call differs.
        conditional : bool
            Keep the random effects at their BLUPs, and draw only the residuals.

        Returns
        -------
        DataFrame
            On the caller's index, with a column for each replicate. The values are on the scale of the formula's left
            side: logarithms for ``log(y)``, and proportions for a binomial response.

        Examples
        --------
        >>> import sommerpy as sp
        >>> fit = sp.mmes("yield ~ nitrogen", random="~ block", data=sp.datasets.load("oats"))
        >>> fit.simulate(200, seed=1).shape
        (72, 200)
        """
        return simulate.simulate(self.design, self.estimate, self.family, nsim, seed, conditional)

    @property
    def plot(self) -> Plots:
        """Plots: `residuals`, `outliers`, `field`, `variogram`, `blups`, `correlation`, `loadings`, `convergence`."""
        from sommerpy.plots.fit import Plots

        return Plots(self)
