"""The methods of `MixedModelResults` that lead from a fit to a decision. The work is done in `inference`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from sommerpy.base.checks import choice, flag
from sommerpy.inference import combination, contrasts, factor_analytic, functions, predict
from sommerpy.inference.curves import At
from sommerpy.inference.groups import total_effects
from sommerpy.inference.heritability import heritability
from sommerpy.inference.likelihood_ratio import likelihood_ratios
from sommerpy.inference.means.build import classified_means, contrast_means
from sommerpy.inference.means.grid import MeansGrid
from sommerpy.inference.means.response import on_response_scale
from sommerpy.inference.means.table import Means, require_gaussian
from sommerpy.inference.response.family import FittedFamily
from sommerpy.inference.response.transformed import Transformed
from sommerpy.inference.terms import TermKey, TermTables, effect_table, find_random_term, find_term
from sommerpy.inference.wald import wald_table
from sommerpy.results.effects import FittedEffects


class InferenceMethods(FittedEffects):
    """Means, predictions, tests and functions of variances. None of them refits."""

    _fitted_family: FittedFamily | None = None

    # Means and predictions

    def means(
        self,
        classify: Any,
        levels: Mapping[str, Any] | None = None,
        Dtable: Any = None,
        observed: bool = False,
        nested: bool = True,
        *,
        scale: str = "link",
        which: str = "mean",
        marginal: bool = False,
    ) -> Means:
        """Predicted means by any factors, fixed or random.

        Other fixed factors are averaged with equal weights, covariates sit at their means, and random terms count if
        they are made of the classifying factors and their parents. A nested factor is averaged over the levels that
        exist. A mean that is not estimable is NaN, with its reason.

        Parameters
        ----------
        classify : str, list of str or matrix
            Such as ``"variety"`` or ``"env:variety"``. Or rows of weights on the fixed effects, or on all effects.
        levels : mapping, optional
            By variable, the levels to show or to average over, or a covariate's values. They may come from `Gu`.
        Dtable : mapping or DataFrame, optional
            By term, the flags ``(include, average)`` that replace the defaults shown in the result's `Dtable`.
        observed : bool
            Average the fixed effects over the records of each combination that occurs, and not over a grid.
        nested : bool
            False crosses all factors, whatever nesting the data show.
        scale : {"link", "response"}
            For a generalised model. Either way the factors are averaged on the scale of the link.
        which : {"mean", "probability"}
            The second gives each mean a row for each class of an `Ordinal`, on the scale of the response.
        marginal : bool
            On the scale of the response, average over the random effects that the means leave out.

        Returns
        -------
        Means
            With `table`, `vcov`, `sed`, `avsed`, `nesting`, `conf_int()`, `pairwise()`, `lsd()` and `letters()`.

        Examples
        --------
        >>> import sommerpy as sp
        >>> fit = sp.mmes("yield ~ variety + nitrogen", random="~ block + block:variety", data=sp.datasets.load("oats"))
        >>> fit.means("variety").table["estimate"].round(1).tolist()
        [104.5, 109.8, 97.6]
        """
        by_class = choice("which", which, ("mean", "probability")) == "probability"
        is_linear = choice("scale", scale, ("link", "response")) == "link" and not by_class
        family = self._family_for(is_linear, by_class)
        if flag("marginal", marginal) and family is None:
            raise ValueError('marginal=True is for a generalised model\'s means with scale="response". Leave it out.')
        if isinstance(classify, str) or (
            isinstance(classify, list | tuple) and classify and all(isinstance(name, str) for name in classify)
        ):
            grid = MeansGrid.create(self.design, classify, levels, observed, nested)
            means = classified_means(self.design, self._denominators, grid, Dtable)
            return means if family is None else on_response_scale(means, grid, family, by_class, marginal)
        if levels is not None or Dtable is not None or observed:
            raise ValueError("levels, Dtable and observed build a matrix of weights, so they cannot go with one.")
        if family is not None:
            raise ValueError(
                "A row of weights need not be a mean, so it stays on the scale of the link. Classify instead."
            )
        return contrast_means(self.design, self._denominators, classify)

    def _family_for(self, is_linear: bool, by_class: bool) -> FittedFamily | None:
        """None where the scale is that of η."""
        if by_class and (self._fitted_family is None or not len(self._fitted_family.classes)):
            raise ValueError('Only an Ordinal family has classes, and a probability for each. Ask for which="mean".')
        return None if is_linear else self._fitted_family

    def _predicted(
        self, newdata: pd.DataFrame | None, random: bool, which: str, marginal: bool
    ) -> tuple[predict.PredictedRows, Transformed | None]:
        by_class = choice("which", which, ("mean", "linear", "probability")) == "probability"
        family = self._family_for(which == "linear", by_class)
        if flag("marginal", marginal) and family is None:
            raise ValueError("marginal=True is for a generalised model's means and probabilities. Leave it out.")
        rows = predict.predicted_rows(self.design, self.estimate, newdata, random, marginal)
        return rows, None if family is None else rows.transformed(family, by_class)

    def get_prediction(
        self, newdata: pd.DataFrame | None = None, random: bool = True, which: str = "mean", *, marginal: bool = False
    ) -> predict.Prediction:
        """`predict` with standard errors. An unseen level adds its prior variance, unless `marginal` averages over it.

        Returns
        -------
        Prediction
            With `predicted_mean`, `se_mean`, `conf_int()` and `summary_frame()`. `which` and `marginal` are those of
            a generalised model's `predict`.
        """
        return predict.Prediction(self._denominators, *self._predicted(newdata, random, which, marginal))

    @property
    def VarU(self) -> TermTables:
        """Var(û), the prior variance less the error variance, shaped like `blups`. Groups' effects are left out."""
        require_gaussian(self._denominators)
        return TermTables(self.estimate.problem, lambda position: combination.blup_variances(self.estimate, position))

    def joint_VarU(self, *terms: TermKey) -> pd.DataFrame:
        """The whole matrix Var(û) of these random terms, or of all, with the covariances between them."""
        require_gaussian(self._denominators)
        positions = {find_random_term(self.estimate.problem, term) for term in terms} or range(len(self.design.random))
        return combination.joint_blup_covariance(self.design, self.estimate, sorted(positions))

    # Tests

    def wald(
        self, ssType: str = "incremental", denDF: str = "satterthwaite", terms: str | Sequence[str] | None = None
    ) -> pd.DataFrame:
        """A Wald test of each fixed term, in columns `Df`, `denDF`, `Wald`, `F_value` and `p_value`.

        Parameters
        ----------
        ssType : {"incremental", "conditional"}
            Adjust each term for those before it in the formula, or for all that do not contain it.
        denDF : {"satterthwaite", "kr", "residual", "none"}
            The denominator degrees of freedom: Satterthwaite's, Kenward and Roger's, n − p, or infinite (a χ² test).
            "kr" needs a Gaussian REML fit, and also adjusts `F_value`.
        terms : str or list of str, optional
            The terms to test.

        Examples
        --------
        >>> import sommerpy as sp
        >>> fit = sp.mmes("yield ~ variety + nitrogen", random="~ block + block:variety", data=sp.datasets.load("oats"))
        >>> fit.wald().loc["variety", ["denDF", "F_value"]].round(2).tolist()
        [10.0, 1.49]
        """
        return wald_table(self.design, self._denominators, ssType, denDF, terms)

    def t_test(self, contrast: Any, denDF: str = "satterthwaite") -> Any:
        """Test each row of Lβ = c by itself. The arguments are those of `f_test`."""
        return contrasts.t_test(self._denominators, *contrasts.read_contrast(contrast, self.design.fixed.names), denDF)

    def f_test(self, contrast: Any, denDF: str = "satterthwaite") -> Any:
        """Test the rows of Lβ = c together.

        Parameters
        ----------
        contrast : str, matrix, DataFrame or tuple
            Equations in the names of `params`, such as ``"a = b, x = 1"``; rows over `params`, bare or labelled;
            or a pair (L, c).
        denDF : {"satterthwaite", "kr", "residual", "none"}
            As in `wald`.

        Returns
        -------
        statsmodels.stats.contrast.ContrastResults
        """
        return contrasts.f_test(self._denominators, *contrasts.read_contrast(contrast, self.design.fixed.names), denDF)

    # Functions of variances

    def vpredict(self, text: str) -> pd.DataFrame:
        """A function of the covariance parameters, with its standard error. V1 is the first row of `varcomp`.

        Examples
        --------
        >>> import sommerpy as sp
        >>> fit = sp.mmes("yield ~ variety + nitrogen", random="~ block", data=sp.datasets.load("oats"))
        >>> fit.vpredict("share ~ V1 / (V1 + V2)").round(2).to_dict("index")
        {'share': {'estimate': 0.51, 'std_error': 0.18}}
        """
        return functions.vpredict(self._components, self.estimate.uncertainty, text)

    def _matrix_errors(self, term: TermKey, at: At | None, correlations: bool) -> pd.DataFrame:
        if at is not None:
            return functions.curve_errors(self.estimate, self._curve(term, at), correlations)
        return functions.matrix_errors(self.estimate, find_term(self.estimate.problem, term), correlations)

    def covariance_se(self, term: TermKey, *, at: At | None = None) -> pd.DataFrame:
        """Standard errors of `covariance(term, at=at)`. As in `varcomp`, what the boundary holds has none."""
        return self._matrix_errors(term, at, correlations=False)

    def correlation_se(self, term: TermKey, *, at: At | None = None) -> pd.DataFrame:
        """Standard errors of `correlation(term, at=at)`. They are NaN beside a zero variance, and at ±1."""
        return self._matrix_errors(term, at, correlations=True)

    def heritability(
        self, term: TermKey, method: str = "ratio", scale: str = "link", *, at: At | None = None
    ) -> pd.DataFrame:
        """The heritability of a random term, with a row for each of its coordinates.

        It does not depend on the units, nor on the scale of the weights or of `Gu`. A pedigree keeps its base.

        Parameters
        ----------
        term : str or int
        method : {"ratio", "cullis", "oakey"}
            The term's share in the variance of one record, which has a `std_error`; or the generalised heritability
            of a line's prediction, by Cullis or by Oakey, for unbalanced and spatial trials.
        scale : {"link", "observed"}
            For a generalised model's ratio. On the link, the residual is a liability's: 1 or `rcov` under the probit,
            π²/3 under the logit and π²/6 under the cloglog. Under the log it is log(1 + CV²) of a record at the mean
            (Nakagawa, Johnson and Schielzeth 2017). "observed" is the additive share in the variance of one record
            or trial, given its fixed effects (de Villemereuil et al. 2016).
        at : mapping, optional
            Values of a covariate, as in ``{"day": [5, 155, 305]}``, for the ratio at each of them and in each trait.
            The variance of a record there has every random term, and the residual of that day or its class.
        """
        position = find_random_term(self.estimate.problem, term)
        return heritability(self.design, self.estimate, position, method, scale, self._fitted_family, at)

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
        effects = total_effects(self.design, self.estimate, position)
        parts = factor_analytic.loadings(self.estimate, position, varianceScale, rotation)
        return factor_analytic.scores(effect_table(self.design.random[position], effects), parts, method)


def anova(*fits: InferenceMethods) -> pd.DataFrame:
    """Likelihood-ratio tests between nested fits, each against the next smaller. One fit gives its `wald` table.

    The fits must share their records and objective, and under REML their fixed effects and link. Fits of
    different families have no test, but for a Poisson within a negative binomial whose α was estimated.

    Returns
    -------
    DataFrame
        A row for each fit, labelled by its position among the arguments: `Df`, `aic`, `bic`, `llf`, `Chisq`, `ChiDf`
        and `p_value`. Where a fit adds one random term with one variance, or α, `p_mixture` allows for the
        boundary.

    Examples
    --------
    >>> import sommerpy as sp
    >>> oats = sp.datasets.load("oats")
    >>> small = sp.mmes("yield ~ variety + nitrogen", random="~ block", data=oats)
    >>> large = sp.mmes("yield ~ variety + nitrogen", random="~ block + block:variety", data=oats)
    >>> sp.anova(small, large).loc[1, ["Chisq", "p_mixture"]].round(3).tolist()
    [9.095, 0.001]
    """
    if not fits or not all(isinstance(fit, InferenceMethods) for fit in fits):
        raise ValueError("anova takes fitted models, each as an argument of its own: anova(small, large).")
    return fits[0].wald() if len(fits) == 1 else likelihood_ratios(fits)
