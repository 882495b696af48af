"""Denominator degrees of freedom for contrasts L of the fixed effects: Satterthwaite (1946), Kenward and Roger (1997).

With H = V⁻¹XΦL', and V_k the derivatives of V along a root of Ω, all that is needed is

    S = LΦL'        M_k = H'V_k H = ∂S/∂k        LΦ_A L' = S + 2 Σ_k (V_k H)' P (V_k H)

One contrast has ν = 2S² / Σ M_k² under either method. They differ in Ω, and in Kenward and Roger's use of Φ_A.
"""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy import linalg, special

from sommerpy.base.arrays import Array
from sommerpy.base.checks import choice
from sommerpy.base.memory import require_memory
from sommerpy.base.messages import ModelWarning
from sommerpy.inference.information import InformationRoot, derivatives_times, information_root
from sommerpy.optimize.outcome import Estimate

INFORMATION = {"satterthwaite": "observed", "kr": "expected"}
METHODS = ("none", "residual", *INFORMATION)


class Moments(NamedTuple):
    """Of the estimates of some contrasts."""

    covariance: Array  # S
    adjusted: Array  # LΦ_A L' for Kenward–Roger, and otherwise S
    slopes: Array  # M_k, stacked


class FTest(NamedTuple):
    F: float
    df: float


@dataclass(frozen=True, eq=False)
class Denominators:
    """The reference distributions of one fit's tests. `roots` keeps each Ω from its first use."""

    estimate: Estimate
    gaussian: bool
    roots: dict[str, InformationRoot] = field(default_factory=dict)

    def constant(self, method: str) -> float | None:
        """The degrees of freedom, if the method gives all contrasts the same."""
        choice("denDF", method, METHODS)
        n, p = self.estimate.problem.X.shape
        return {"none": np.inf, "residual": float(n - p)}.get(method)

    def root(self, method: str) -> InformationRoot:
        if not self.gaussian:
            raise ValueError(f'{method!r} needs a Gaussian fit: PQL has no likelihood. Use "none" or "residual".')
        if not self.estimate.reml:
            raise ValueError(f'{method!r} needs a REML fit. Fit again with reml=True, or use "none" or "residual".')
        if method not in self.roots:
            self.roots[method] = information_root(self.estimate, INFORMATION[method])
            if self.roots[method].information == "average":
                message = f"{method!r} uses the average information, as this fit gives no {INFORMATION[method]} one."
                warnings.warn(message, ModelWarning, stacklevel=2)
        return self.roots[method]

    def moments(self, L: Array, method: str) -> Moments:
        evaluation = self.estimate.point.evaluation
        n = len(self.estimate.problem.y)
        q = len(L)
        if self.constant(method) is not None:
            S = L @ evaluation.fixed_covariance(L.T)
            return Moments(S, S, np.zeros((0, q, q)))
        R = self.root(method).directions
        size = 8.0 * (R.shape[1] + 6) * (n + q) * q
        require_memory(size, f"{method!r} for {q:,} contrasts", 'Test fewer at once, or use "none" or "residual".')
        H, b = evaluation.solve(np.zeros((n, q)), L.T)
        S = -L @ b
        VH = derivatives_times(self.estimate, R, H)
        inflation = np.zeros((q, q))
        if method == "kr":
            for V_kH in VH:
                PV_kH, _ = evaluation.solve(V_kH)
                inflation += V_kH.T @ PV_kH
        return Moments(S, S + 2 * inflation, H.T @ VH)

    def t_test(self, L: Array, method: str) -> tuple[Array, Array | float]:
        """The standard error and the degrees of freedom of each row."""
        S, adjusted, M = self.moments(L, method)
        errors = np.sqrt(adjusted.diagonal())
        df = self.constant(method)
        if df is not None:
            return errors, df
        return errors, single_df(S.diagonal(), M.diagonal(axis1=1, axis2=2))

    def f_test(self, L: Array, effects: Array, method: str) -> FTest:
        """That the independent rows of L, estimated at `effects`, are all zero."""
        moments = self.moments(L, method)
        lower = linalg.cholesky(moments.adjusted, lower=True)
        whitened = linalg.solve_triangular(lower, effects, lower=True)
        F = float(whitened @ whitened / len(L))
        df = self.constant(method)
        if df is not None:
            return FTest(F, df)
        if method == "satterthwaite":
            return FTest(F, _satterthwaite(moments))
        scale, df = _kenward_roger(moments)
        return FTest(scale * F, df)


def single_df(variances: Array, slopes: Array) -> Array:
    """ν of single contrasts. It is infinite where the variance is known."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(2 / np.square(slopes / variances).sum(axis=0))


def f_pvalue(F: float, q: int, df: float) -> float:
    if np.isinf(df):
        return float(special.chdtrc(q, q * F))
    return float(special.fdtrc(q, df, F))


def _satterthwaite(moments: Moments) -> float:
    """The ν of the F whose mean is that of q independent contrasts, each with its own ν."""
    S, _, M = moments
    q = len(S)
    variances = S.diagonal()
    correlations = S / np.sqrt(np.outer(variances, variances))
    # Rows that are independent already are kept: with equal variances, rounding would choose the eigenvectors.
    contrasts = np.eye(q)
    if not np.allclose(correlations, np.eye(q), atol=1e-7):
        variances, contrasts = linalg.eigh(S)
    slopes = (contrasts * (M @ contrasts)).sum(axis=1)
    nu = single_df(variances, slopes)
    if np.allclose(nu, nu[0], rtol=1e-6):
        return float(nu.mean())
    excess = np.sum(2 / (nu[nu > 2] - 2)) - np.sum(nu <= 2)  # E − q, with E = Σ ν / (ν − 2)
    return float(2 * (excess + q) / excess) if excess > 0 else np.nan


def _kenward_roger(moments: Moments) -> tuple[float, float]:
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
