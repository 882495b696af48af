"""The tables and the plot by which a series of trials is judged."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array
from sommerpy.base.checks import choice, whole_number
from sommerpy.base.labels import keys
from sommerpy.design.problem import Term
from sommerpy.design.stack import TRAIT
from sommerpy.inference.means.table import Means
from sommerpy.inference.record_variance import RecordVariance
from sommerpy.results.mixed import MixedModelResults

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from sommerpy.plots.canvas import Target

Trials = Mapping[Hashable, MixedModelResults]


def trial_table(fits: Trials, genotype: str | None, alpha: float) -> pd.DataFrame:
    genotype = _genotype(fits, genotype)
    rows = {name: dict(_trial_rows(fit, genotype, alpha)) for name, fit in fits.items()}
    table = pd.concat({name: pd.DataFrame.from_dict(by_trait, "index") for name, by_trait in rows.items()})
    return table if any(map(_is_stacked, fits.values())) else table.droplevel(-1)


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


def _is_stacked(fit: MixedModelResults) -> bool:
    return TRAIT in _factors(fit)


def _genotype(fits: Trials, genotype: str | None) -> str:
    common = sorted(set.intersection(*map(_factors, fits.values())))
    if not common:
        raise ValueError("These models have no factor in common. Give each a term for the lines.")
    if genotype is not None:
        return choice("genotype", genotype, common)
    return max(common, key=lambda name: sum(len(_lines(fit, name)) for fit in fits.values()))


def _trial_rows(fit: MixedModelResults, genotype: str, alpha: float) -> Iterator[tuple[Hashable, dict[str, object]]]:
    """Each trait and its row. A fit whose traits are not stacked has one, without a name."""
    records = fit.design.records
    is_stacked = _is_stacked(fit)
    traits = records[TRAIT] if is_stacked else pd.Series("", records.index)
    outliers = fit.outliers(alpha)
    for trait, own in records.groupby(traits, observed=True):
        rows = own.index.to_numpy()
        levels = {TRAIT: [trait]} if is_stacked else {}
        lines = pd.Index(own[genotype].dropna().unique())
        means = fit.means([*levels, genotype], levels={**levels, genotype: lines})
        mean = fit.design.response.values[rows].mean()
        has_cv = fit.family is None and mean > 0
        is_fixed = genotype in fit.design.fixed.factors
        row = {
            "genotype": genotype,
            "lines": len(lines),
            "nobs": len(rows),
            "mean": mean,
            "cv": 100 * np.sqrt(_error_variance(fit, genotype, rows)) / mean if has_cv else np.nan,
            "heritability": _heritability_of_blues(means) if is_fixed else _cullis(fit, genotype, trait),
            "sed": means.avsed["mean"],
            "outliers": (outliers[TRAIT] == trait).sum() if is_stacked else len(outliers),
            "converged": fit.converged,
        }
        yield trait, row


def _error_variance(fit: MixedModelResults, genotype: str, records: Array) -> float:
    """The mean over the records of the residual's variance, with that of any nugget."""
    variance = RecordVariance(fit.design, fit.estimate)
    variables = [encoder.variables for encoder in fit.design.encoders]
    nuggets = [i for i in variance.random if _is_nugget(fit.design.random[i]) and genotype not in variables[i]]
    return float(sum(variance.of_term(position, records)[0] for position in [*nuggets, *variance.residual]))


def _is_nugget(term: Term) -> bool:
    """Whether each record has an independent effect of its own."""
    return term.relationship.is_identity and not term.origin.axes and (term.Z != 0).sum(axis=0).max() == 1


def _heritability_of_blues(means: Means) -> float:
    """The share of their mean squared difference that is not error. In a balanced trial it is Cullis's."""
    estimates = means.table["estimate"].to_numpy()
    is_finite = np.isfinite(estimates)
    m = is_finite.sum()
    if m < 2:
        return np.nan
    error = np.square(means.sed.to_numpy()[np.ix_(is_finite, is_finite)]).sum() / (m * (m - 1))
    squared_difference = 2 * estimates[is_finite].var(ddof=1)
    return float(1 - error / max(squared_difference, error))


def _cullis(fit: MixedModelResults, genotype: str, trait: Hashable) -> float:
    """NaN unless the lines have one random term, with one variance for this trait."""
    variables = [set(encoder.variables) for encoder in fit.design.encoders]
    own = [i for i, names in enumerate(variables) if names - {TRAIT} == {genotype}]
    if len(own) != 1:
        return np.nan
    estimates = fit.heritability(own[0], "cullis")["estimate"]
    if _is_stacked(fit):
        return float(estimates.get(trait, np.nan))
    return float(estimates.item()) if len(estimates) == 1 else np.nan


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
