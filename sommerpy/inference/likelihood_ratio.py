"""Likelihood-ratio tests: 2(ℓ_large − ℓ_small) against χ², on the difference in the number of parameters.

One variance tested at zero lies on the boundary, where the statistic is an equal mixture of χ²₀ and χ²₁. So does the
Poisson within the negative binomial.
"""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg, special

from sommerpy.base.arrays import Array, Sparse, panels
from sommerpy.base.memory import require_memory
from sommerpy.base.messages import ConvergenceWarning, ModelWarning
from sommerpy.design.build import Design
from sommerpy.design.groups import written_out
from sommerpy.glmm.families import Observations
from sommerpy.inference.comparable import Nesting, nesting, require_comparable
from sommerpy.linalg.least_squares import LeastSquares

if TYPE_CHECKING:
    from sommerpy.results.effects import FittedEffects

SLACK = 2e-3  # by which a statistic may fall below zero between converged fits


class RatioTest(NamedTuple):
    """The columns of the table that compare a fit with the one before it."""

    Chisq: float = np.nan
    ChiDf: float = np.nan
    p_value: float = np.nan
    p_mixture: float = np.nan


def likelihood_ratios(fits: Sequence[FittedEffects]) -> pd.DataFrame:
    for number, fit in enumerate(fits):
        _require_likelihood(number, fit)
    order = sorted(range(len(fits)), key=lambda number: fits[number].df_modelwc)
    by_size = [fits[number] for number in order]
    tests = [RatioTest()]
    for small, large in pairwise(by_size):
        tests.append(_test(small, large))
    rows = []
    for fit, test in zip(by_size, tests):
        rows.append((fit.df_modelwc, fit.aic, fit.bic, fit.llf, *test))
    columns = ["Df", "aic", "bic", "llf", *RatioTest._fields]
    return pd.DataFrame(rows, pd.Index(order, name="fit"), columns)


def _require_likelihood(number: int, fit: FittedEffects) -> None:
    if fit.integration == "pql":
        raise ValueError(f"Fit {number} is by PQL, which has no likelihood to compare. Use wald() or f_test().")
    state = "missing" if np.isnan(fit.llf) else fit.estimate.route.determinant
    if state != "exact":
        raise ValueError(f"The likelihood of fit {number} is {state}. Fit it with an exact engine to compare it.")
    if not fit.converged:
        warnings.warn(f"Fit {number} did not converge, so its test may mislead.", ConvergenceWarning, stacklevel=4)


def _test(small: FittedEffects, large: FittedEffects) -> RatioTest:
    if small.reml != large.reml:
        raise ValueError("One fit is by REML and another by ML. Fit all with the same reml=.")
    rows = _matching_records(small.design, large.design)
    families = _observations(small), _observations(large)
    require_comparable(*families, rows, small.reml)
    X_small = written_out(small.design.fixed.X)
    X_large = written_out(large.design.fixed.X[rows])
    offset_gap = _offset(small.design) - _offset(large.design)[rows]
    if small.reml:
        _require_same_span(X_small, X_large, offset_gap)
        _require_same_coding(small.design, large.design, X_large)

    df = large.df_modelwc - small.df_modelwc
    if not df:
        return RatioTest(ChiDf=0)
    place = nesting(*families, rows)
    if place is Nesting.OUTSIDE:
        return _not_nested("has another family or link", df)
    if not _have_same_weights(small.design, large.design, rows):
        return _not_nested("has other weights", df)
    statistic = 2 * (large.llf - small.llf)
    stops_short = place is Nesting.AT_EDGE and families[1].limit_notes  # α's limit lies a little above zero
    if statistic < -SLACK and not stops_short:
        return _not_nested("has the lower likelihood", df)
    if not (_spans(X_large, X_small) and _in_span(X_large, offset_gap)):
        return _not_nested("lacks fixed effects of the smaller", df)
    statistic = max(statistic, 0.0)
    p = float(special.chdtrc(df, statistic))
    if df == 1 and (place is Nesting.AT_EDGE or _adds_one_variance(small.design, large.design)):
        return RatioTest(statistic, df, p, p_mixture=p / 2)
    return RatioTest(statistic, df, p)


def _observations(fit: FittedEffects) -> Observations:
    return Observations.of(fit.design, fit.family, fit.estimate.control.working.estimateTheta)


def _not_nested(reason: str, df: int) -> RatioTest:
    message = f"The larger fit {reason}, so the fits are not nested and have no test. Compare their aic."
    warnings.warn(message, ModelWarning, stacklevel=5)
    return RatioTest(ChiDf=df)


def _offset(design: Design) -> Array:
    return np.zeros(len(design.index)) if design.offset is None else design.offset


def _have_same_weights(small: Design, large: Design, rows: Array) -> bool:
    """Up to a factor, if the larger fit's residual variance can take it up. One random vector stands for all."""
    v = np.random.default_rng(0).normal(size=len(rows))
    in_small = _weighted(small, v)
    in_large = _weighted(large, v[np.argsort(rows)])[rows]
    has_free_scale = not any(term.structure.parameters[0].fixed for term in large.residual)
    factor = linalg.norm(in_small) / linalg.norm(in_large) if has_free_scale else 1.0
    return bool(linalg.norm(in_small - factor * in_large) <= 1e-8 * linalg.norm(in_small))


def _weighted(design: Design, v: Array) -> Array:
    U = design.weight_root
    return v if U is None else U.T @ (U @ v)


def _matching_records(first: Design, second: Design) -> Array:
    """The position in the second design of each record of the first."""
    y = first.response.values
    other = second.response.values
    if len(y) != len(other):
        raise ValueError(
            f"The fits use {len(y):,} and {len(other):,} records, so their likelihoods cannot be compared. "
            "Drop the rows that either leaves out (see obsInfo), and fit both again."
        )
    if np.array_equal(y, other):
        return np.arange(len(y))
    if second.index.is_unique:
        rows = second.index.get_indexer(first.index)
        if rows.min() >= 0 and np.array_equal(y, other[rows]):
            return rows
    raise ValueError("The fits have different records or responses, so their likelihoods cannot be compared.")


def _in_span(X: Sparse, v: Array) -> bool:
    """Whether v is a combination of X's columns."""
    residuals = LeastSquares(X).residuals(v) if X.shape[1] else v
    tolerance = 1e-7 * linalg.norm(v - v.mean()) + 1e-12 * linalg.norm(v)
    return bool(linalg.norm(residuals) <= tolerance)


def _spans(X: Sparse, other: Sparse) -> bool:
    """One random combination of the other's columns stands for them all."""
    lengths = np.sqrt(other.power(2).sum(axis=0))
    weights = np.random.default_rng(0).normal(size=len(lengths)) / lengths
    return _in_span(X, other @ weights)


def _require_same_span(X: Sparse, other: Sparse, offset_gap: Array) -> None:
    """The restricted likelihood is that of what the fixed effects and the offset leave."""
    same_rank = X.shape[1] == other.shape[1]
    if offset_gap.any() or not (same_rank and _spans(X, other)):
        raise ValueError(
            "REML likelihoods with different fixed effects or offsets cannot be compared. Fit both with reml=False, "
            "or test the fixed terms with wald()."
        )


def _require_same_coding(first: Design, second: Design, X_second: Sparse) -> None:
    """The restricted likelihood depends on the coding of X through log|X'X|. `X_second` has the first's row order."""
    X = written_out(first.fixed.X)
    n, p = X.shape
    if not p:
        return
    columns = pd.Index(second.fixed.names).get_indexer(first.fixed.names)
    same_columns = columns.min() >= 0 and not (X_second[:, columns] != X).nnz
    if same_columns:
        return
    require_memory(24.0 * p**2, "Comparing the codings of the fixed effects", "Give the fits one fixed formula.")
    regression = LeastSquares(X)
    blocks = [regression.coefficients(X_second[:, part].toarray()) for part in panels(p, n)]
    _, log_det_of_recoding = np.linalg.slogdet(np.hstack(blocks))
    if abs(log_det_of_recoding) > 1e-6:
        raise ValueError(
            "The fits code or scale their fixed effects differently, which shifts a REML likelihood by a constant. "
            "Give them one fixed formula."
        )


def _adds_one_variance(small: Design, large: Design) -> bool:
    """Whether the larger model has one more random term, whose scale is all that it adds."""
    return Counter(_free_counts(large)) == Counter([*_free_counts(small), 1])


def _free_counts(design: Design) -> list[int]:
    """The number of free parameters in each random term."""
    return [sum(not parameter.fixed for parameter in term.structure.parameters) for term in design.random]
