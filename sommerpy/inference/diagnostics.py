"""Leverage, studentised residuals and outlier tests, from one fit.

With r = Py, the residuals are ê = y − Xβ̂ − Zû = Rr, and at the fitted covariances

    leverage_i = ∂ŷ_i/∂y_i = 1 − (RP)_ii
    studentized_i = ê_i / √(RPR)_ii
    y_i less its prediction from all other records = r_i / P_ii,     with variance 1 / P_ii.

The outlier test gives record i a fixed effect of its own, and estimates the overall scale of V again. With
z_i = r_i / √P_ii and ν = n − p − 1,

    t_i = z_i √(ν / (y'Py − z_i²))

follows Student's t on ν degrees of freedom if V is known up to that scale. For V = σ²I it is the externally
studentised residual of least squares.
"""

from __future__ import annotations

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array, Sparse
from sommerpy.base.checks import fraction
from sommerpy.design.build import Design
from sommerpy.design.table import ROW
from sommerpy.engines.base import Diagonals, Evaluation, fitted_exactly
from sommerpy.engines.reductions import Wrapped
from sommerpy.engines.unweighted import UnweightedEvaluation
from sommerpy.inference.small_sample import t_pvalues, t_quantiles
from sommerpy.linalg.sparse.superlu import superlu
from sommerpy.optimize.outcome import Estimate

# These take a solve or two for each record.
MOST_RECORDS_UNDER_W = 20_000
MOST_RECORDS_ITERATIVE = 2_000


class Unweighted(Wrapped):
    """The answers for the records themselves, from those for the rows Uy: P = U'P*U and R = U⁻¹R*U⁻ᵀ."""

    has_independent_residuals = False

    def __init__(self, inner: Evaluation, U: Sparse) -> None:
        super().__init__(inner.problem, inner)
        self.U = U
        self.factor = superlu(U)

    def solve(self, B: Array, F: Array | None = None) -> tuple[Array, Array]:
        r, b = self.inner.solve(self.U @ B, F)
        return self.U.T @ r, b

    def residual_times(self, B: Array) -> Array:
        weighted = self.inner.residual_times(self.factor.solve(B, "T"))
        return self.factor.solve(weighted)

    def diagonals(self) -> Diagonals:
        return Evaluation.diagonals(self)


def has_weight_matrix(design: Design) -> bool:
    """Whether W links records, so that a row of the weighted problem is not one record."""
    return design.weight_root is not None and design.weights is None


def record_table(design: Design, estimate: Estimate, fitted: pd.Series, generalised: bool) -> pd.DataFrame:
    """The diagnostics of each record used. A generalised model has those of its working model."""
    require_affordable(design, estimate, generalised)
    point = estimate.point
    evaluation = point.evaluation
    r = point.r
    yPy = r @ point.likelihood.y
    U = design.weight_root
    if U is not None and has_weight_matrix(design):
        # The route over the blocks of W⁻¹ has the records themselves already.
        evaluation = evaluation.inner if isinstance(evaluation, UnweightedEvaluation) else Unweighted(evaluation, U)
        r = U.T @ r

    P_ii, leverage, RPR_ii = evaluation.diagonals()
    testable = testable_records(design, estimate)
    P_ii = np.where(testable, P_ii, np.nan)
    e = evaluation.residual_times(r[:, None])[:, 0]
    residual = design.response.values - fitted.to_numpy()
    # A decreasing link turns the working residuals round.
    sign = np.where(generalised & (e * np.sign(residual) < 0), -1.0, 1.0)
    nu = outlier_df(estimate) or np.nan
    with np.errstate(divide="ignore", invalid="ignore"):
        z = sign * r / np.sqrt(P_ii)
        # For independent residuals the two agree, and z stays defined as the residual variance vanishes.
        studentized = z if evaluation.has_independent_residuals else sign * e / np.sqrt(RPR_ii)
        t = z * np.sqrt(nu / np.maximum(yPy - z**2, 0.0))
        left_out = r / P_ii
        if estimate.problem.row_scale is not None:
            left_out /= estimate.problem.row_scale

    columns = {
        "fitted": fitted.to_numpy(),
        "residual": residual,
        "leverage": np.where(estimate.is_separated, np.nan, leverage),
        "studentized": np.where(testable, studentized, np.nan),
        "loo_residual": left_out,
        "outlier_t": t,
    }
    if generalised:
        del columns["loo_residual"]
    return pd.DataFrame(columns, design.index)


def testable_records(design: Design, estimate: Estimate) -> Array:
    """Those that the others can predict: not the separated ones, nor any that has a fixed effect to itself."""
    X = design.fixed.X
    testable = ~estimate.is_separated
    if estimate.separation is not None:
        X = X[testable][:, estimate.separation.rest.kept]
    testable[testable] = ~fitted_exactly(X)
    return testable


def require_affordable(design: Design, estimate: Estimate, generalised: bool) -> None:
    n = len(design.index)
    still = "resid, plot.field and plot.variogram need no leverage."
    if has_weight_matrix(design) and generalised:
        raise ValueError(f"Leverages are not available for a generalised model whose W is not diagonal. {still}")
    if has_weight_matrix(design) and n > MOST_RECORDS_UNDER_W:
        raise ValueError(
            f"Where W is not diagonal, leverages take two solves for each record. The limit is "
            f"{MOST_RECORDS_UNDER_W:,} records, and this fit has {n:,}. Fit with diagonal weights. {still}"
        )
    if not estimate.route.is_exact and n > MOST_RECORDS_ITERATIVE:
        raise ValueError(
            f"On an iterative route, leverages take a solve for each record. The limit is {MOST_RECORDS_ITERATIVE:,} "
            f"records, and this fit has {n:,}. Evaluate it exactly with fit.model.fit(covPar=fit). {still}"
        )


def outlier_df(estimate: Estimate) -> int:
    return max(estimate.residual_df - 1, 0)


def outlier_limit(table: pd.DataFrame, df: float, alpha: float) -> float:
    """The |t| beyond which Bonferroni's test rejects."""
    fraction("alpha", alpha)
    tested = max(table["outlier_t"].count(), 1)
    return float(t_quantiles(alpha / tested, np.array(df)))


def outlier_table(table: pd.DataFrame, design: Design, df: float, alpha: float) -> pd.DataFrame:
    """The records that Bonferroni's test rejects, worst first, beside the model's variables."""
    fraction("alpha", alpha, allow_one=True)
    t = table["outlier_t"].abs().to_numpy()
    p = t_pvalues(t, np.array(df))
    adjusted = np.minimum(p * table["outlier_t"].count(), 1.0)
    rejected = np.flatnonzero(adjusted <= alpha)
    worst_first = rejected[np.argsort(-t[rejected], kind="stable")]
    tests = table.assign(p_value=p, p_adjusted=adjusted).iloc[worst_first]

    input_rows = np.flatnonzero(design.used)[worst_first]
    variables = design.data.drop(columns=ROW, errors="ignore").iloc[input_rows]
    variables = variables.rename(columns={name: f"{name}_data" for name in tests.columns})
    return variables.assign(**{name: values.to_numpy() for name, values in tests.items()})
