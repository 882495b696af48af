"""Likelihood-ratio tests: 2(ℓ_large − ℓ_small) against χ², on the difference in the number of parameters.

One variance tested at zero lies on the boundary, where the statistic is an equal mixture of χ²₀ and χ²₁.
"""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from scipy import linalg, special

from sommerpy.base.arrays import Array, Sparse, panels
from sommerpy.base.memory import require_memory
from sommerpy.base.messages import ConvergenceWarning, ModelWarning
from sommerpy.design.build import Design
from sommerpy.linalg.least_squares import LeastSquares

SLACK = 2e-3  # by which a statistic may fall below zero between converged fits


def likelihood_ratios(fits: Sequence[Any]) -> pd.DataFrame:
    for number, fit in enumerate(fits):
        _require_likelihood(number, fit)
    order = sorted(range(len(fits)), key=lambda number: fits[number].df_modelwc)
    tests = [(np.nan,) * 4, *(_test(fits[small], fits[large]) for small, large in pairwise(order))]
    rows = [(fits[i].df_modelwc, fits[i].aic, fits[i].bic, fits[i].llf, *test) for i, test in zip(order, tests)]
    columns = ["Df", "aic", "bic", "llf", "Chisq", "ChiDf", "p_value", "p_mixture"]
    return pd.DataFrame(rows, pd.Index(order, name="fit"), columns)


def _require_likelihood(number: int, fit: Any) -> None:
    if fit.family is not None:
        raise ValueError(f"Fit {number} is by PQL, which has no likelihood to compare. Use wald() or f_test().")
    if (determinant := fit.estimate.route.determinant) != "exact" or np.isnan(fit.llf):
        state = "missing" if np.isnan(fit.llf) else determinant
        raise ValueError(f"The likelihood of fit {number} is {state}. Fit it with an exact engine to compare it.")
    if not fit.converged:
        warnings.warn(f"Fit {number} did not converge, so its test may mislead.", ConvergenceWarning, stacklevel=4)


def _test(small: Any, large: Any) -> tuple[float, float, float, float]:
    if small.reml != large.reml:
        raise ValueError("One fit is by REML and another by ML. Fit all with the same reml=.")
    rows = _matching_records(small.design, large.design)
    X, wider = small.design.fixed.X, large.design.fixed.X[rows]
    same_offset = np.array_equal(_offset(small.design), _offset(large.design)[rows])
    if small.reml:
        _require_same_fixed(small.design, large.design, wider, same_offset)
    statistic, df = 2 * (large.llf - small.llf), large.df_modelwc - small.df_modelwc
    if not df:
        return np.nan, 0, np.nan, np.nan
    shift = _offset(small.design) - _offset(large.design)[rows]
    if statistic < -SLACK or not (_spans(wider, X) and _holds(wider, shift)):
        reason = "has the lower likelihood" if statistic < -SLACK else "lacks fixed effects of the smaller"
        message = f"The larger fit {reason}, so the fits are not nested and have no test. Compare their aic."
        warnings.warn(message, ModelWarning, stacklevel=4)
        return np.nan, df, np.nan, np.nan
    statistic = max(statistic, 0.0)
    p = float(special.chdtrc(df, statistic))
    return statistic, df, p, p / 2 if df == 1 and _adds_one_variance(small.design, large.design) else np.nan


def _offset(design: Design) -> Array:
    return np.zeros(len(design.index)) if design.offset is None else design.offset


def _matching_records(first: Design, second: Design) -> Array:
    """The position in the second design of each record of the first."""
    y, other = first.response.values, second.response.values
    if len(y) != len(other):
        raise ValueError(
            f"The fits use {len(y):,} and {len(other):,} records, so their likelihoods cannot be compared. "
            "Drop the rows that either leaves out (see obsInfo), and fit both again."
        )
    if np.array_equal(y, other):
        return np.arange(len(y))
    rows = second.index.get_indexer(first.index) if second.index.is_unique else np.array([-1])
    if rows.min() < 0 or not np.array_equal(y, other[rows]):
        raise ValueError("The fits have different records or responses, so their likelihoods cannot be compared.")
    return rows


def _holds(X: Sparse, v: Array) -> bool:
    """Whether v is a combination of X's columns."""
    residuals = LeastSquares(X).residuals(v) if X.shape[1] else v
    return bool(linalg.norm(residuals) <= 1e-7 * linalg.norm(v - v.mean()) + 1e-12 * linalg.norm(v))


def _spans(X: Sparse, other: Sparse) -> bool:
    lengths = np.sqrt(other.power(2).sum(axis=0))
    return _holds(X, other @ (np.random.default_rng(0).normal(size=len(lengths)) / lengths))


def _require_same_fixed(first: Design, second: Design, other: Sparse, same_offset: bool) -> None:
    """The restricted likelihood depends on the span of X, and on its coding through log|X'X|."""
    X, p = first.fixed.X, other.shape[1]
    if not same_offset or X.shape[1] != p or not _spans(X, other):
        raise ValueError(
            "REML likelihoods with different fixed effects or offsets cannot be compared. Fit both with reml=False, "
            "or test the fixed terms with wald()."
        )
    columns = pd.Index(second.fixed.names).get_indexer(first.fixed.names)
    if not p or (columns.min() >= 0 and not (other[:, columns] != X).nnz):
        return
    require_memory(24.0 * p**2, "Comparing the codings of the fixed effects", "Give the fits one fixed formula.")
    regression = LeastSquares(X)
    change = np.hstack([regression.coefficients(other[:, part].toarray()) for part in panels(p, X.shape[0])])
    if abs(np.linalg.slogdet(change)[1]) > 1e-6:
        raise ValueError(
            "The fits code or scale their fixed effects differently, which shifts a REML likelihood by a constant. "
            "Give them one fixed formula."
        )


def _adds_one_variance(small: Design, large: Design) -> bool:
    """Whether the larger model has one more random term, whose scale is all that it adds."""
    before, after = (
        Counter(sum(not p.fixed for p in term.structure.parameters) for term in design.random)
        for design in (small, large)
    )
    return after == before + Counter([1])
