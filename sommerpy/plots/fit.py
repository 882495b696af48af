"""`fit.plot`: what each plot takes from a fit. The drawing is in `residual_plots` and `effect_plots`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from sommerpy.base.checks import choice, fraction, whole_number
from sommerpy.base.labels import locate
from sommerpy.base.messages import few, suggestion
from sommerpy.inference.diagnostics import outlier_limit
from sommerpy.inference.factor_analytic import find_factor_analytic
from sommerpy.inference.field import fields
from sommerpy.inference.terms import TermKey, find_random_term, find_term
from sommerpy.plots import effects as effect_plots
from sommerpy.plots import residuals as residual_plots
from sommerpy.plots.canvas import MOST_PANELS, text

MOST_NAMED = 100  # levels in a panel of BLUPs
MOST_CLUSTERED = 1000


class Plots:
    """The plots of a fit. Each returns a matplotlib figure.

    A notebook shows the figure when it is a cell's value, and ``figure.savefig`` writes it. pyplot does not hold it, so
    there is nothing to close. To draw in a window, or in part of a larger figure, pass ``figure=plt.figure()`` or a
    subfigure.

    Examples
    --------
    >>> import sommerpy as sp
    >>> fit = sp.mmes("yield ~ 1", "~ variety", "~ vsm(ar1m(row), ar1m(column))", sp.datasets.load("wheat"))
    >>> fit.plot.field().axes[0].get_xlabel()
    'column'
    """

    def __init__(self, fit: Any) -> None:
        self._fit = fit

    def __repr__(self) -> str:
        return f"<plots: {', '.join(name for name in vars(Plots) if not name.startswith('_'))}>"

    def _diagnostics(self) -> pd.DataFrame:
        table = self._fit.diagnostics()
        if not table["outlier_t"].count():
            raise ValueError("The fixed effects leave fewer than two degrees of freedom, so there is nothing to plot.")
        return table

    def residuals(self, *, figure: Any = None) -> Any:
        """Studentised residuals against fitted values, by scale and location, by normal quantile and by leverage."""
        return residual_plots.panels(self._diagnostics(), figure)

    def outliers(self, alpha: float = 0.05, *, figure: Any = None) -> Any:
        """Each record's outlier t, with the limits beyond which `fit.outliers(alpha)` lists it."""
        table = self._diagnostics()
        limit = outlier_limit(table, self._fit.estimate, alpha)
        return residual_plots.outliers(table["outlier_t"], limit, alpha, figure)

    def _residuals(self) -> pd.Series:
        """Scaled to one variance: by the weights, or as Pearson's under a family."""
        fit = self._fit
        if fit.family is not None:
            return fit.resid_pearson.rename("Pearson residual")
        if fit.design.weights is not None:
            return (fit.resid * np.sqrt(fit.design.weights)).rename("Weighted residual")
        return fit.resid.rename("Residual")

    def field(
        self,
        row: str | None = None,
        column: str | None = None,
        by: str | Sequence[str] | None = None,
        *,
        values: str = "residual",
        data: pd.DataFrame | None = None,
        figure: Any = None,
    ) -> Any:
        """A map of the field, or of each field. Grey plots have no value.

        Parameters
        ----------
        row, column : str, optional
            The vertical and horizontal positions. By default those of the model's spatial term, or else the columns
            named ``row`` and ``column``, ``col`` or ``range``.
        by : str or list of str, optional
            What tells fields or traits apart. By default, the factors that leave one record in each plot.
        values : {"residual", "studentized", "fitted", "observed"}
            Residuals are multiplied by the roots of any weights, and are Pearson's under a family.
        data : DataFrame, optional
            The frame that was fitted, if the model does not use all of these columns.
        """
        choice("values", values, ("residual", "studentized", "fitted", "observed"))
        fit, response = self._fit, self._fit.design.response
        layout = fields(fit.design, row, column, by, data)
        shown = {
            "residual": self._residuals,
            "studentized": lambda: fit.diagnostics()["studentized"].rename(residual_plots.STUDENTISED),
            "fitted": lambda: fit.fittedvalues.rename(f"Fitted {response.name}"),
            "observed": lambda: pd.Series(response.values, name=response.name),
        }[values]()
        centred = values in ("residual", "studentized")
        return residual_plots.field_map(layout, shown.to_numpy(), shown.name, centred, figure)

    def variogram(
        self,
        row: str | None = None,
        column: str | None = None,
        by: str | Sequence[str] | None = None,
        *,
        data: pd.DataFrame | None = None,
        figure: Any = None,
    ) -> Any:
        """The sample variogram of the residuals, along both axes of each field. The arguments are those of `field`."""
        layout = fields(self._fit.design, row, column, by, data)
        return residual_plots.variograms(layout, self._residuals().to_numpy(), figure)

    def blups(
        self,
        term: TermKey = 0,
        coordinate: Any = None,
        *,
        top: int | None = None,
        lowest: bool = False,
        alpha: float = 0.05,
        figure: Any = None,
    ) -> Any:
        """The best levels of a random term, with the prediction intervals û ± z √PEV.

        Parameters
        ----------
        term : str or int
        coordinate : label or list of labels, optional
            Columns of ``fit.blups[term]``, such as environments. By default, a panel for each.
        top : int, optional
            How many levels to name: 30 in a single panel, and 10 in each of several.
        lowest : bool
            The lowest values are the best.
        alpha : float
            One less the coverage of the intervals.
        """
        fraction("alpha", alpha)
        top = None if top is None else whole_number("top", top, most=MOST_NAMED)
        position = find_random_term(self._fit.estimate.problem, term)
        effects, label = self._fit.blups[position], self._fit.design.random[position].label
        chosen = _coordinates(effects.columns, coordinate, label)
        margins = special.ndtri(1 - alpha / 2) * np.sqrt(self._fit.pev[position].iloc[:, chosen])
        place = f" at {text(effects.columns[chosen[0]])}" if len(chosen) == 1 < effects.shape[1] else ""
        heading = f"BLUP of {text(label, 44)}{place}, with {100 * (1 - alpha):g}% intervals"
        return effect_plots.blups(effects.iloc[:, chosen], margins, heading, top, lowest, figure)

    def correlation(self, term: TermKey | None = None, *, cluster: bool = False, figure: Any = None) -> Any:
        """A heat map of ``fit.correlation(term)``, by default for the first term that has correlations.

        `cluster` puts similar levels together. Grey cells lie beside a zero variance.
        """
        problem = self._fit.estimate.problem
        if term is None:
            correlated = [i for i, candidate in enumerate(problem.terms) if not candidate.template.is_diagonal]
            if not correlated:
                raise ValueError("No term of this model has correlations. They come from a factor such as usm or fam.")
            term = min(correlated[0], len(problem.random))
        label, table = problem.terms[find_term(problem, term)[0]].label, self._fit.correlation(term)
        if len(table) < 2:
            raise ValueError(f"{label} has a single variance, and so no correlations.")
        if cluster and len(table) > MOST_CLUSTERED:
            raise ValueError(f"cluster orders up to {MOST_CLUSTERED:,} levels, and {label} has {len(table):,}.")
        return effect_plots.correlation(table, label, cluster, figure)

    def loadings(self, term: TermKey | None = None, factors: Sequence[int] | None = None, *, figure: Any = None) -> Any:
        """A biplot of ``fit.loadings(term)`` and ``fit.scores(term)``, or bars for a single factor.

        `factors` lists one or two of them, counted from one. The default is the first two.
        """
        fit, position = self._fit, find_factor_analytic(self._fit.estimate, term)
        is_random, label = position < len(fit.design.random), fit.estimate.problem.terms[position].label
        parts = fit.loadings(position if is_random else -1)
        count, shares = parts.loadings.shape[1], parts.explained_by_factor
        numbers = range(1, min(count, 2) + 1) if factors is None else np.ravel(factors).tolist()
        chosen = [whole_number("factors", number, most=count) - 1 for number in numbers]
        if not 1 <= len(set(chosen)) == len(chosen) <= 2:
            raise ValueError(f"factors must list one factor or two different ones, not {factors!r}.")
        if len(chosen) == 1:
            return effect_plots.single_factor(parts.loadings.iloc[:, chosen[0]], shares.iloc[chosen[0]], label, figure)
        scores = fit.scores(position).iloc[:, chosen] if is_random else None
        return effect_plots.biplot(parts.loadings.iloc[:, chosen], shares, scores, label, figure)

    def convergence(self, *, figure: Any = None) -> Any:
        """The log-likelihood and the covariance parameters by iteration; under a family, the deviance by pass."""
        fit, history = self._fit, self._fit.history
        column, name, step = ("LogLik", "Log-likelihood", "Iteration")
        if fit.family is not None:
            column, name, step = ("deviance", "Deviance", "Pass")
        elif not fit.estimate.dimension:
            raise ValueError("This fit estimated no covariance parameter, so it has no iterations to plot.")
        objective = history[column].rename(name).rename_axis(step)
        heading = "Converged" if fit.converged else "NOT converged"
        labels = tuple(f"{term.label}:" for term in fit.estimate.problem.terms)
        parameters = history.loc[:, history.columns.str.startswith(labels)]
        return effect_plots.convergence(objective, parameters, heading, figure)


def _coordinates(labels: pd.Index, wanted: Any, term: str) -> list[int]:
    if wanted is None:
        chosen = np.arange(len(labels))
    else:
        wanted = pd.Index(wanted if pd.api.types.is_list_like(wanted) else [wanted])
        chosen = locate(wanted, labels)
        for absent in wanted[chosen < 0]:
            raise ValueError(f"{term} has no coordinate {absent!r}.{suggestion(absent, labels)} It has {few(labels)}.")
    if not 1 <= len(chosen) <= MOST_PANELS:
        raise ValueError(
            f"A figure holds 1 to {MOST_PANELS} coordinates, not {len(chosen):,}. Choose with coordinate=."
        )
    return chosen.tolist()
