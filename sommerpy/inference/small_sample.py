"""The reference distributions of tests and intervals: t and F, on the denominator degrees of freedom of a method."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse, special

from sommerpy.base.arrays import Array
from sommerpy.base.checks import choice, fraction
from sommerpy.base.messages import ModelWarning
from sommerpy.inference import kenward_roger
from sommerpy.inference.combination import Combination
from sommerpy.inference.information import derivatives_times, expected_root, observed_root, zero_variances
from sommerpy.inference.satterthwaite import QuickVariances, Satterthwaite, joint_df
from sommerpy.optimize.outcome import Estimate

METHODS = ("satterthwaite", "kr", "residual", "none")
JOINT_FLOPS = 2e9  # records × contrasts², up to which a joint test finds the ν of every contrast


class FTest(NamedTuple):
    F: float
    df: float


@dataclass(frozen=True, eq=False)
class Denominators:
    """Those of one fit. Under ML they come from its own likelihood, and with a family from the last working model."""

    estimate: Estimate
    gaussian: bool

    def constant(self, method: str) -> float | None:
        """The degrees of freedom, if the method gives all contrasts the same."""
        choice("denDF", method, METHODS)
        return {"none": np.inf, "residual": float(self.estimate.residual_df)}.get(method)

    @cached_property
    def satterthwaite(self) -> Satterthwaite:
        root = observed_root(self.estimate)
        return Satterthwaite(self.estimate, root, zero_variances(self.estimate, root.directions))

    @cached_property
    def kr(self) -> Satterthwaite:
        """The degrees of freedom of single contrasts under Kenward and Roger's method."""
        if not self.gaussian:
            raise ValueError("'kr' needs a Gaussian fit: its corrections hold for normal records. Use 'satterthwaite'.")
        if not self.estimate.reml:
            raise ValueError("'kr' needs a REML fit. Fit again with reml=True, or use 'satterthwaite'.")
        root = expected_root(self.estimate)
        if root.information == "average":
            message = "'kr' uses the average information, as this fit gives no expected one."
            warnings.warn(message, ModelWarning, stacklevel=2)
        return Satterthwaite(self.estimate, root)

    def kr_moments(self, L: Array) -> kenward_roger.Moments:
        return kenward_roger.moments_of(self.estimate, self.kr.directions, L)

    def single(self, method: str) -> Satterthwaite:
        """For the methods that give each contrast degrees of freedom of its own."""
        return self.kr if method == "kr" else self.satterthwaite

    def coefficient_df(self, variances: Array) -> Array:
        rows = Combination.of(self.estimate, sparse.eye_array(len(variances), format="csr"))
        solves = 0 if self.estimate.route.is_exact else len(rows)
        quick = QuickVariances(Estimate.fixed_variances, solves)
        return self.satterthwaite.df(rows, variances, quick)

    def t_test(self, L: Array, method: str) -> tuple[Array, Array]:
        """The standard error and the degrees of freedom of each row."""
        rows = Combination.of(self.estimate, sparse.csr_array(L))
        variances = rows.variances()
        constant = self.constant(method)
        df = self.single(method).df_by_solves(rows) if constant is None else np.full(len(L), constant)
        if method == "kr":
            variances = self.kr_moments(L).adjusted.diagonal()
        return np.sqrt(variances), np.where(rows.limits == 0, df, np.nan)

    def f_test(self, L: Array, effects: Array, method: str) -> FTest:
        """That the independent rows of L, estimated at `effects`, are all zero."""
        if method == "kr":
            moments = self.kr_moments(L)
            scale, df = kenward_roger.scale_and_df(moments)
            whitened = _whitened(moments.adjusted, effects)
            return FTest(scale * float(whitened @ whitened) / len(L), df)
        S = L @ self.estimate.fixed_covariance(L.T)
        whitened = _whitened(S, effects)
        F = float(whitened @ whitened) / len(L)
        constant = self.constant(method)
        if constant is not None:
            return FTest(F, constant)
        return FTest(F, self.whitened_df(_whitened(S, L), whitened))

    def whitened_df(self, L: Array, effects: Array) -> float:
        """Satterthwaite's ν of a joint test of rows whose estimates, `effects`, are independent with variance one."""
        if len(self.estimate.problem.y) * len(L) ** 2 > JOINT_FLOPS:
            return self.leading_df(effects @ L)
        rows = Combination.of(self.estimate, sparse.csr_array(self._by_strata(L)))
        # A joint test feels even a large ν, so none is taken for infinite.
        return joint_df(self.satterthwaite.df_by_solves(rows))

    def leading_df(self, contrast: Array) -> float:
        """The ν of the one contrast whose t² is the whole Wald statistic, and so has that statistic's slopes in θ."""
        row = Combination.of(self.estimate, sparse.csr_array(contrast[None]))
        return float(self.satterthwaite.df_by_solves(row)[0])

    def _by_strata(self, L: Array) -> Array:
        """The rotation of whitened rows whose estimates H'y have orthogonal weights H. It separates the strata of a
        balanced design, and does not depend on how the rows were written. A trace of the zero variances breaks ties."""
        H, _ = self.estimate.point.evaluation.solve(np.zeros((len(self.estimate.problem.y), len(L))), L.T)
        metric = H.T @ H
        metric /= np.trace(metric)
        zeros = self.satterthwaite.zeros
        if zeros is not None:
            (VH,) = derivatives_times(self.estimate, zeros.directions.sum(axis=1, keepdims=True), H)
            metric += 1e-4 / len(L) * H.T @ VH
        return np.asarray(linalg.eigh(metric)[1].T @ L)


def _whitened(covariance: Array, B: Array) -> Array:
    return np.asarray(linalg.solve_triangular(linalg.cholesky(covariance, lower=True), B, lower=True))


def t_pvalues(t: Array, df: Array) -> Array:
    """Two-sided."""
    return np.asarray(2 * special.stdtr(df, -np.abs(t)))


def t_quantiles(alpha: float, df: Array) -> Array:
    """The half-widths of intervals that cover 1 − alpha, in standard errors."""
    level = 1 - fraction("alpha", alpha) / 2
    return np.where(np.isinf(df), special.ndtri(level), special.stdtrit(df, level))


def f_pvalue(F: float, q: int, df: float) -> float:
    if np.isinf(df):
        return float(special.chdtrc(q, q * F))
    return float(special.fdtrc(q, df, F))
