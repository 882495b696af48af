"""A term's effects together with those of its unknown-parent groups, u + Qg.

The data give g only up to the null vectors N of X: an intercept, for one, absorbs the mean of the groups. The fit
settles that by holding the last group at zero, but the error of that group is no part of anyone's reliability. So for
reliabilities g is taken where the records' own ZQg is least. With M = (ZQ)'ZQ,

    g* = g − N (N'MN)⁺ N'M g

which, beside an intercept, measures the groups from their average over the records. What no record bears on, such as a
group without recorded descendants, is put at zero there. Q g* is estimable, so the order of the groups does not matter.
"""

from __future__ import annotations

import numpy as np
from scipy import linalg, sparse

from sommerpy.base.arrays import Array, Sparse, panels
from sommerpy.design.aliasing import COLLINEAR, Aliasing
from sommerpy.design.build import Design
from sommerpy.design.groups import written_if_small
from sommerpy.inference.combination import Combination
from sommerpy.optimize.outcome import Estimate


def totals(design: Design, estimate: Estimate, position: int, L: Sparse | None = None) -> Combination:
    """L (u + Qg), or each of the term's effects."""
    if L is None:
        L = sparse.eye_array(len(estimate.effects[position]), format="csr")
    if position not in design.groups:
        return Combination.of_random(estimate, {position: L})
    groups = design.groups[position]
    return Combination(estimate, written_if_small(L @ groups.fractions), groups.from_beta, {position: L})


def total_effects(design: Design, estimate: Estimate, position: int) -> Array:
    return totals(design, estimate, position).values() if position in design.groups else estimate.effects[position]


def total_pev(design: Design, estimate: Estimate, position: int) -> Array:
    """The error variances of `total_effects`."""
    if estimate.is_unbounded(position):
        return np.full(len(estimate.effects[position]), np.nan)
    if position not in design.groups:
        return estimate.point.evaluation.pev(position)
    return totals(design, estimate, position).pev()


def centring_change(design: Design, position: int, rows: Combination) -> Array:
    """What the error variances of rows of `totals` gain if g* stands for g. It takes a solve for each column of N."""
    groups = design.groups[position]
    N, weights = centring(design, position)
    shifts = Combination(rows.estimate, sparse.csr_array(weights), groups.from_beta)
    own = shifts.finite.covariance() - shifts.shifts @ shifts.shifts.T
    change = np.zeros(len(rows))
    for run in panels(N.shape[1], len(rows)):
        crossed = rows.errors_with(shifts[run])
        change += ((rows.mix @ N[:, run]) * (rows.mix @ (N @ own[:, run]) - 2 * crossed)).sum(axis=1)
    return change


def centring(design: Design, position: int) -> tuple[Array, Array]:
    """N and W with g* = g − NWg."""
    groups = design.groups[position]
    N = undetermined(design.fixed.aliasing, groups.full_columns)
    Z = design.random[position].Z
    ZQ = Z @ groups.fractions
    MN = np.hstack([N[:, :0], *(((ZQ @ N[:, run]).T @ ZQ).T for run in panels(N.shape[1], max(Z.shape)))])
    lengths, rotation = np.linalg.eigh(N.T @ MN)
    has_records = lengths > 1e-13 * np.square(ZQ @ np.ones(len(N))).sum()
    N = N @ rotation
    return N, np.where(has_records, MN @ rotation / np.where(has_records, lengths, 1.0), N).T


def undetermined(aliasing: Aliasing, columns: Array) -> Array:
    """N, orthonormal: what the null vectors of X hold in these columns, beyond rounding."""
    parts = aliasing.null[columns]
    sizes = abs(parts).max(axis=0).toarray().ravel()
    involved = sizes > np.maximum(4 * aliasing.slack, 1e-12)
    return linalg.orth(parts[:, involved].toarray() / sizes[involved], rcond=COLLINEAR)
