"""Kenward and Roger's (1997) covariance and F test for contrasts L of the fixed effects.

With H = V⁻¹XΦL', and V_k the derivatives of V along a root of Ω, all that is needed is

    S = LΦL'        M_k = H'V_k H = ∂S/∂k        LΦ_A L' = S + 2 Σ_k (V_k H)' P (V_k H)

One contrast has Satterthwaite's degrees of freedom, but from the expected information.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import linalg

from sommerpy.base.arrays import Array
from sommerpy.base.memory import require_memory
from sommerpy.inference.information import derivatives_times
from sommerpy.optimize.outcome import Estimate


class Moments(NamedTuple):
    """Of the estimates of some contrasts."""

    covariance: Array  # S
    adjusted: Array  # LΦ_A L'
    slopes: Array  # M_k, stacked


def moments_of(estimate: Estimate, R: Array, L: Array) -> Moments:
    evaluation = estimate.point.evaluation
    n = len(estimate.problem.y)
    q = len(L)
    size = 8.0 * (R.shape[1] + 6) * (n + q) * q
    require_memory(size, f"'kr' for {q:,} contrasts", 'Test fewer at once, or use "satterthwaite".')
    H, b = evaluation.solve(np.zeros((n, q)), L.T)
    S = -L @ b
    VH = derivatives_times(estimate, R, H)
    inflation = np.zeros((q, q))
    for V_kH in VH:
        inflation += V_kH.T @ evaluation.project(V_kH)
    return Moments(S, S + 2 * inflation, H.T @ VH)


def scale_and_df(moments: Moments) -> tuple[float, float]:
    """The scale λ of the statistic, and its degrees of freedom."""
    S, _, M = moments
    q = len(S)
    lower = linalg.cholesky(S, lower=True)
    whiten = linalg.solve_triangular(lower, np.eye(q), lower=True)
    T = whiten @ M @ whiten.T
    A1 = np.square(np.trace(T, axis1=1, axis2=2)).sum()
    A2 = np.square(T).sum()
    if (1 - 1e-9) * q * A2 <= A1:  # one stratum: F is exact, and the general form is 0 / 0 at two degrees of freedom
        df = float(2 * q / A2) if A2 > 0 else np.inf
        return 1.0, df

    B = (A1 + 6 * A2) / (2 * q)
    g = ((q + 1) * A1 - (q + 4) * A2) / ((q + 2) * A2)
    divisor = 3 * q + 2 * (1 - g)
    c1 = g / divisor
    c2 = (q - g) / divisor
    c3 = (q + 2 - g) / divisor
    mean = 1 / (1 - A2 / q)
    variance = (2 / q) * (1 + c1 * B) / ((1 - c2 * B) ** 2 * (1 - c3 * B))
    df = 4 + (q + 2) / (q * variance / (2 * mean**2) - 1)
    scale = df / (mean * (df - 2))
    if scale > 0 and df > 0:
        return float(scale), float(df)
    return np.nan, np.nan
