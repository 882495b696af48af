"""The tables and the plot by which a series of trials is judged."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from sommerpy.base.checks import choice, whole_number
from sommerpy.base.labels import keys
from sommerpy.design.problem import Term
from sommerpy.inference.record_variance import RecordVariance
from sommerpy.results.mixed import MixedModelResults

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from sommerpy.plots.canvas import Target

Trials = Mapping[Hashable, MixedModelResults]


def trial_table(fits: Trials, genotype: str | None, alpha: float) -> pd.DataFrame:
    genotype = _genotype(fits, genotype)
    rows = [_trial_row(fit, genotype, alpha) for fit in fits.values()]
    return pd.DataFrame(rows, pd.Index(list(fits))).rename_axis(columns=genotype)


def shared_lines(fits: Trials, genotype: str | None) -> pd.DataFrame:
    genotype = _genotype(fits, genotype)
    lines = [set(keys(_lines(fit, genotype))) for fit in fits.values()]
    names = pd.Index(list(fits))
    return pd.DataFrame([[len(one & other) for other in lines] for one in lines], names, names)


def _lines(fit: MixedModelResults, genotype: str) -> pd.Index:
    """Those that have records."""
    return pd.Index(fit.design.records[genotype].dropna().unique())


def _factors(fit: MixedModelResults) -> set[str]:
    """The columns that group the records in some term."""
    design = fit.design
    random = [encoder.factors - set(term.origin.axes) for term, encoder in zip(design.random, design.encoders)]
    return set(design.fixed.factors).union(*random)


def _genotype(fits: Trials, genotype: str | None) -> str:
    common = sorted(set.intersection(*map(_factors, fits.values())))
    if not common:
        raise ValueError("These models have no factor in common. Give each a term for the lines.")
    if genotype is not None:
        return choice("genotype", genotype, common)
    return max(common, key=lambda name: sum(len(_lines(fit, name)) for fit in fits.values()))


def _trial_row(fit: MixedModelResults, genotype: str, alpha: float) -> dict[str, object]:
    lines = _lines(fit, genotype)
    mean = fit.design.response.values.mean()
    has_cv = fit.family is None and mean > 0
    return {
        "nobs": fit.nobs,
        "lines": len(lines),
        "mean": mean,
        "cv": 100 * np.sqrt(_error_variance(fit, genotype)) / mean if has_cv else np.nan,
        "heritability": _heritability(fit, genotype),
        "sed": fit.means(genotype, levels={genotype: lines}).avsed["mean"],
        "outliers": len(fit.outliers(alpha)),
        "converged": fit.converged,
    }


def _error_variance(fit: MixedModelResults, genotype: str) -> float:
    """The mean over the records of the residual's variance, with that of any nugget."""
    variance = RecordVariance(fit.design, fit.estimate)
    variables = [encoder.variables for encoder in fit.design.encoders]
    nuggets = [i for i in variance.random if _is_nugget(fit.design.random[i]) and genotype not in variables[i]]
    records = np.arange(fit.nobs)
    return float(sum(variance.of_term(position, records)[0] for position in [*nuggets, *variance.residual]))


def _is_nugget(term: Term) -> bool:
    """Whether each record has an independent effect of its own."""
    return term.relationship.is_identity and not term.origin.axes and (term.Z != 0).sum(axis=0).max() == 1


def _heritability(fit: MixedModelResults, genotype: str) -> float:
    """NaN unless the lines have one random term, with one variance."""
    own = [i for i, encoder in enumerate(fit.design.encoders) if set(encoder.variables) == {genotype}]
    if len(own) != 1 or genotype in fit.design.fixed.factors or fit.design.random[own[0]].shape[0] != 1:
        return np.nan
    return float(fit.heritability(own[0], "cullis")["estimate"].iloc[0])


def plot_stability(selection: pd.DataFrame, top: int = 10, *, figure: Target = None) -> Figure:
    """Overall performance against stability. The lines to keep are at the upper left.

    Parameters
    ----------
    selection : DataFrame
        What `factor_selection` returns, or some of its rows.
    top : int
        How many of the best performers to name.
    figure : Figure, optional
        As in `Plots`.
    """
    from sommerpy.plots.effects import stability

    if not isinstance(selection, pd.DataFrame) or not {"performance", "rmsd"} <= set(selection.columns):
        raise ValueError("plot_stability takes a table of performance and rmsd: plot_stability(factor_selection(fit)).")
    if not selection["rmsd"].any():
        raise ValueError("No line has an rmsd above zero, as when there is one factor. Fit two or more, with k=2.")
    ranked = selection.sort_values("performance", ascending=False)
    return stability(ranked, whole_number("top", top, least=0, most=100), figure)
