"""Antedependence (`antem`): each level is regressed on the k before it, with coefficients and a variance of its own.

K = T⁻¹DT⁻ᵀ has a banded precision, which a residual uses. A random term uses the root T⁻¹√D, which stays exact when an
innovation variance is zero.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import linalg

from sommerpy.base.arrays import Array
from sommerpy.base.checks import whole_number
from sommerpy.base.labels import label_text
from sommerpy.covariance.arguments import (
    Flags,
    Values,
    require_dense,
    require_enough_levels,
    vector,
    with_fixed,
)
from sommerpy.covariance.diagonal import report_variances, variance_ratios
from sommerpy.covariance.entries import Entries, Precision
from sommerpy.covariance.factor import Factor, Parameter, Reported
from sommerpy.covariance.regressions import banded_precision
from sommerpy.covariance.roots import standardised
from sommerpy.covariance.shape import TINY, LatentShape, Shape


@dataclass(frozen=True, eq=False)
class AntedependenceShape(LatentShape):
    rows: Array
    lags: Array
    beta: Array
    innovations: Array

    def precision(self) -> Precision:
        q = self.size
        regressions = len(self.beta)
        d_beta = np.zeros((self.count, q, self.lags.max()))
        d_beta[np.arange(regressions), self.rows, self.lags - 1] = 1.0
        beta = np.tensordot(self.beta, d_beta[:regressions], 1)  # levels × lags
        d_innovations = np.eye(self.count, q, -regressions)
        return banded_precision(beta, d_beta, self.innovations, d_innovations)


@dataclass(frozen=True, eq=False)
class Antedependence(Factor):
    """The regressions of `rows` on `columns`, then the innovation variances."""

    rows: Array
    columns: Array

    def at(self, theta: Array) -> Shape:
        q = self.size
        beta = theta[:-q]
        innovations = np.maximum(theta[-q:], TINY)
        T = np.eye(q)
        T[self.rows, self.columns] = -beta
        T_inverse = linalg.solve_triangular(T, np.eye(q), lower=True)
        L = T_inverse * np.sqrt(innovations)

        i, j = np.tril_indices(q)
        by_beta = T_inverse.T[self.rows][:, i] * L[self.columns][:, j]  # ∂L = T⁻¹ e_row e_column' L
        by_innovation = np.eye(q)[:, j] * L[i, j] / (2 * innovations[j])
        root = Entries((q, q), i, j, L[i, j], np.concatenate([by_beta, by_innovation]))
        core = Precision.identity(q, len(theta))
        lags = self.rows - self.columns
        return AntedependenceShape(root, core, self.rows, lags, beta, innovations)

    def released(self) -> Factor:
        variances = zip(self.parameters[-self.size :], self.natural(self.start)[-self.size :])
        innovations = (replace(p, name=reported.name, fixed=False) for p, reported in variances)
        return replace(self, parameters=(*self.parameters[: -self.size], *innovations))

    def natural(self, theta: Array) -> list[Reported]:
        regressions = super().natural(theta)[: -self.size]
        return regressions + report_variances(self.levels, theta[-self.size :], "innovation_variance")

    def _nearest(self, K: Array) -> Array:
        C, deviations = standardised(K)
        divisors = np.where(deviations > 0, deviations, np.inf)
        beta = np.zeros(len(self.rows))
        unexplained = C.diagonal().copy()
        for row in range(1, self.size):
            before = self.columns[self.rows == row]
            slopes = np.linalg.lstsq(C[np.ix_(before, before)], C[before, row])[0]
            beta[self.rows == row] = slopes * deviations[row] / divisors[before]
            unexplained[row] -= slopes @ C[before, row]
        return np.concatenate([beta, unexplained * deviations**2])


def antem(
    levels: pd.Index, order: int = 1, beta: Values = None, innovations: Values = None, fixed: Flags = None
) -> Factor:
    """Antedependence of this order. `beta` runs by rows: for order 2, 2←1, 3←1, 3←2, 4←2, 4←3, …"""
    q = len(levels)
    require_enough_levels(levels, 2)
    order = whole_number("order", order, most=q - 1, reason=f"there are {q} levels")
    require_dense(q, (order + 1) * q)
    cells = [(i, j) for i in range(q) for j in range(max(i - order, 0), i)]
    names = [f"ante[{label_text(levels[i])}<-{label_text(levels[j])}]" for i, j in cells]
    starts = vector("beta", beta, 0.1, names).tolist()
    regressions = [
        Parameter(name, "identity", start, units=((i, 0.5), (j, -0.5)), given=beta is not None, cap=1.5)
        for name, start, (i, j) in zip(names, starts, cells)
    ]
    variances = vector("innovations", innovations, 1.0, levels, lower=0.0)
    ratios = variance_ratios(levels, variances, innovations is not None, "innovation_ratio")
    rows, columns = np.transpose(cells)
    return Antedependence(levels, with_fixed(regressions + ratios, fixed), rows, columns)
