"""`fit.plot`: what each plot takes from a fit. The drawing is in `residuals`, `effects` and `curves`."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import special

from sommerpy.base.checks import choice, fraction, whole_number
from sommerpy.base.labels import locate
from sommerpy.base.messages import few, suggestion
from sommerpy.inference.components import correlation_table
from sommerpy.inference.curve_variance import CurveVariance
from sommerpy.inference.curves import At, covariates_of
from sommerpy.inference.diagnostics import outlier_limit
from sommerpy.inference.factor_analytic import find_factor_analytic
from sommerpy.inference.field import fields, trend
from sommerpy.inference.record_variance import RecordVariance
from sommerpy.inference.terms import TermKey, find_random_term, find_term
from sommerpy.plots import curves as curve_plots
from sommerpy.plots import effects as effect_plots
from sommerpy.plots import residuals as residual_plots
from sommerpy.plots.canvas import MOST_PANELS, Target, text

if TYPE_CHECKING:
    from sommerpy.results.effects import FittedEffects
    from sommerpy.results.generalised import GeneralisedResults
    from sommerpy.results.mixed import MixedModelResults

MOST_NAMED = 100  # levels in a panel of BLUPs
MOST_CLUSTERED = 1000
CURVE_POINTS = 101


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

    def __init__(self, fit: FittedEffects) -> None:
        self._fit = cast("MixedModelResults", fit)  # the only class that the mixins make up

    def __repr__(self) -> str:
        names = [name for name in vars(Plots) if not name.startswith("_")]
        return f"<plots: {', '.join(names)}>"

    def _diagnostics(self) -> pd.DataFrame:
        table = self._fit.diagnostics()
        if not table["outlier_t"].count():
            raise ValueError("The fixed effects leave fewer than two degrees of freedom, so there is nothing to plot.")
        return table

    def residuals(self, *, figure: Target = None) -> Figure:
        """Studentised residuals against fitted values, by scale and location, by normal quantile and by leverage.

        Under a family they are quantile residuals, against η as the other records predict it.
        """
        table = self._diagnostics()
        return residual_plots.panels(self._predictions(table), _standardised(table), table["leverage"], figure)

    def _predictions(self, table: pd.DataFrame) -> pd.Series:
        """A fitted value follows its own record, and would show a trend in the quantile residuals of a true model."""
        if "loo_linear" not in table:
            return table["fitted"].rename("Fitted value")
        eta = table["loo_linear"]
        by_trait = eta.groupby(cast("GeneralisedResults", self._fit)._records.traits)
        if by_trait.ngroups == 1:
            return eta.rename("η from the other records")
        return by_trait.rank(pct=True).rename("Rank of η from the other records, within its trait")

    def outliers(self, alpha: float = 0.05, *, figure: Target = None) -> Figure:
        """Each record's outlier t, with the limits beyond which `fit.outliers(alpha)` lists it."""
        table = self._diagnostics()
        limit = outlier_limit(table, self._fit._outlier_df, alpha)
        return residual_plots.outliers(table["outlier_t"], limit, alpha, figure)

    def _residuals(self) -> pd.Series:
        """Scaled to one variance: by the weights, or as Pearson's under a family."""
        fit = self._fit
        if fit.family is not None:
            return cast("GeneralisedResults", fit).resid_pearson.rename("Pearson residual")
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
        figure: Target = None,
    ) -> Figure:
        """A map of the field, or of each field. Grey plots have no value.

        Parameters
        ----------
        row, column : str, optional
            The vertical and horizontal positions. By default those of the model's spatial term, or else the columns
            named ``row`` and ``column``, ``col`` or ``range``.
        by : str or list of str, optional
            What tells fields or traits apart. By default, the factors that leave one record in each plot.
        values : {"residual", "studentized", "fitted", "observed", "trend"}
            Residuals are multiplied by the roots of any weights, and are Pearson's under a family. The trend is the
            sum of the terms that run along the rows and columns, with the residual if that does too.
        data : DataFrame, optional
            The frame that was fitted, if the model does not use all of these columns.
        """
        choice("values", values, ("residual", "studentized", "fitted", "observed", "trend"))
        fit = self._fit
        layout = fields(fit.design, row, column, by, data)
        response = fit.design.response
        if values == "residual":
            shown = self._residuals()
        elif values == "studentized":
            shown = _standardised(fit.diagnostics())
        elif values == "trend":
            if fit.family is not None and any(term.origin.axes for term in fit.design.residual):
                raise ValueError('Under a family, a spatial residual is not on the scale of a trend. Map "residual".')
            shown = pd.Series(trend(fit.design, fit.estimate, layout), name="Spatial trend")
        elif values == "fitted":
            shown = fit.fittedvalues.rename(f"Fitted {response.name}")
        else:
            shown = pd.Series(response.values, name=response.name)
        centred = values in ("residual", "studentized", "trend")
        return residual_plots.field_map(layout, shown.to_numpy(), shown.name, centred, figure)

    def variogram(
        self,
        row: str | None = None,
        column: str | None = None,
        by: str | Sequence[str] | None = None,
        *,
        data: pd.DataFrame | None = None,
        figure: Target = None,
    ) -> Figure:
        """The sample variogram of the residuals, along both axes of each field. The arguments are those of `field`."""
        layout = fields(self._fit.design, row, column, by, data)
        return residual_plots.variograms(layout, self._residuals().to_numpy(), figure)

    def blups(
        self,
        term: TermKey = 0,
        coordinate: Hashable | Sequence[Hashable] = None,
        *,
        top: int | None = None,
        lowest: bool = False,
        alpha: float = 0.05,
        figure: Target = None,
    ) -> Figure:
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
        if top is not None:
            top = whole_number("top", top, most=MOST_NAMED)
        fit = self._fit
        position = find_random_term(fit.estimate.problem, term)
        label = fit.design.random[position].label
        effects = fit.blups[position]
        chosen = _coordinates(effects.columns, coordinate, label)
        errors = np.sqrt(fit.pev[position].iloc[:, chosen])
        margins = special.ndtri(1 - alpha / 2) * errors
        subject = text(label, 44)
        if len(chosen) == 1 and len(effects.columns) > 1:
            subject += f" at {text(effects.columns[chosen[0]])}"
        heading = f"BLUP of {subject}, with {100 * (1 - alpha):g}% intervals"
        return effect_plots.blups(effects.iloc[:, chosen], margins, heading, top, lowest, figure)

    def correlation(self, term: TermKey | None = None, *, cluster: bool = False, figure: Target = None) -> Figure:
        """A heat map of ``fit.correlation(term)``, by default for the first term that has correlations.

        `cluster` puts similar levels together. Grey cells lie beside a zero variance.
        """
        problem = self._fit.estimate.problem
        if term is None:
            correlated = [i for i, candidate in enumerate(problem.terms) if not candidate.template.is_diagonal]
            if not correlated:
                raise ValueError("No term of this model has correlations. They come from a factor such as usm or fam.")
            term = min(correlated[0], len(problem.random))  # the residual's sections share one position
        position = find_term(problem, term)[0]
        label = problem.terms[position].label
        table = self._fit.correlation(term)
        if len(table) < 2:
            raise ValueError(f"{label} has a single variance, and so no correlations.")
        if cluster and len(table) > MOST_CLUSTERED:
            raise ValueError(f"cluster orders up to {MOST_CLUSTERED:,} levels, and {label} has {len(table):,}.")
        return effect_plots.correlation(table, label, cluster, figure)

    def curves(
        self, term: TermKey | None = None, *, at: At | None = None, alpha: float = 0.05, figure: Target = None
    ) -> Figure:
        """A random regression along its covariate: the variances, the heritability with a band, and correlations.

        Each trait has a row of panels.

        Parameters
        ----------
        term : str or int, optional
            By default the first random regression.
        at : mapping, optional
            As in `covariance`. By default the covariate runs over the range of the records. Any others need one value.
        alpha : float
            One less the coverage of the band, which is the estimate ± z standard errors at each point.
        """
        fraction("alpha", alpha)
        fit = self._fit
        design = fit.design
        if term is None:
            term = next((i for i in range(len(design.random)) if covariates_of(design, i)), None)
            if term is None:
                raise ValueError("This model has no random regression, such as vsm(usm(leg(day, 2)), ism(id)).")
        position = find_random_term(fit.estimate.problem, term)
        at = {} if at is None else at
        if isinstance(at, Mapping):
            unnamed = [name for name in covariates_of(design, position) if name not in at]
            at = {name: _across(design.records[name]) for name in unnamed} | dict(at)
        found = CurveVariance(RecordVariance(design, fit.estimate), fit._fitted_family, position, at)
        along = [name for name, values in found.curve.covariates.items() if len(values) > 1]
        if len(along) != 1:
            raise ValueError(
                f"The plot runs along one covariate, not {few(along) or 'none'}. In at, give any other a single value."
            )
        curve = replace(found.curve, named=frozenset())  # at may also name what only other terms depend on
        correlations = correlation_table(curve.covariance(fit.estimate))
        heritability = found.heritability()
        labels = [term.label for term in design.random] + ["Residual"] * len(design.residual)
        by_term = pd.DataFrame(found.variances.terms[:, :, 0], labels, heritability.index)
        variances = by_term.groupby(level=0, sort=False).sum(min_count=1).T
        return curve_plots.curves(variances, heritability, correlations, along[0], labels[position], alpha, figure)

    def loadings(
        self, term: TermKey | None = None, factors: Sequence[int] | None = None, *, figure: Target = None
    ) -> Figure:
        """A biplot of ``fit.loadings(term)`` and ``fit.scores(term)``, or bars for a single factor.

        `factors` lists one or two of them, counted from one. The default is the first two.
        """
        fit = self._fit
        position = find_factor_analytic(fit.estimate, term)
        label = fit.estimate.problem.terms[position].label
        is_random = position < len(fit.design.random)
        parts = fit.loadings(position if is_random else -1)
        chosen = _factors(parts.loadings.columns, factors)
        shares = parts.explained_by_factor
        if len(chosen) == 1:
            (factor,) = chosen
            return effect_plots.single_factor(parts.loadings[factor], shares[factor], label, figure)
        scores = fit.scores(position)[chosen] if is_random else None
        return effect_plots.biplot(parts.loadings[chosen], shares, scores, label, figure)

    def convergence(self, *, figure: Target = None) -> Figure:
        """The log-likelihood and the covariance parameters by iteration; under PQL, the deviance by pass."""
        fit = self._fit
        history = fit.history
        if fit.integration == "pql":
            objective = history["deviance"].rename("Deviance").rename_axis("Pass")
        elif fit.estimate.dimension and fit.estimate.ascent is not None:
            objective = history["LogLik"].rename("Log-likelihood").rename_axis("Iteration")
        else:
            raise ValueError("This fit estimated no covariance parameter, so it has no iterations to plot.")
        heading = "Converged" if fit.converged else "NOT converged"
        prefixes = tuple(f"{term.label}:" for term in fit.estimate.problem.terms)
        parameters = history.loc[:, history.columns.str.startswith(prefixes)]
        return effect_plots.convergence(objective, parameters, heading, figure)


def _across(values: pd.Series) -> pd.Index:
    """Evenly spaced numbers, dates or durations."""
    low, high = values.min(), values.max()
    return pd.Index([low + (high - low) * share for share in np.linspace(0, 1, CURVE_POINTS)[:-1]] + [high]).unique()


def _standardised(table: pd.DataFrame) -> pd.Series:
    return table["studentized"].rename("Quantile residual" if "loo_linear" in table else "Studentised residual")


def _coordinates(labels: pd.Index, wanted: object, term: str) -> list[int]:
    """The positions of the coordinates that were asked for, or else of all."""
    if wanted is None:
        chosen = np.arange(len(labels))
    else:
        names = pd.Index(wanted if pd.api.types.is_list_like(wanted) else [wanted])
        chosen = locate(names, labels)
        if (chosen < 0).any():
            absent = names[chosen < 0].tolist()[0]
            raise ValueError(f"{term} has no coordinate {absent!r}.{suggestion(absent, labels)} It has {few(labels)}.")
    if not 1 <= len(chosen) <= MOST_PANELS:
        raise ValueError(
            f"A figure holds 1 to {MOST_PANELS} coordinates, not {len(chosen):,}. Choose with coordinate=."
        )
    return chosen.tolist()


def _factors(names: pd.Index, wanted: Sequence[int] | None) -> list[str]:
    """The names of the factors that were asked for by number, or else of the first two."""
    if wanted is None:
        return list(names[:2])
    given = np.ravel(wanted).tolist()
    numbers = [whole_number("factors", number, most=len(names)) for number in given]
    repeats = len(set(numbers)) < len(numbers)
    if repeats or len(numbers) not in (1, 2):
        raise ValueError(f"factors must list one factor or two different ones, not {wanted!r}.")
    return [names[number - 1] for number in numbers]
