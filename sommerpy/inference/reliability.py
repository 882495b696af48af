"""Reliabilities, 1 − PEV / prior variance.

With unknown-parent groups an effect is u + Qg. The data give g only up to the null vectors N of X: an intercept, for
one, absorbs the mean of the groups. The fit settles that by holding the last group at zero, but the error of that
group is no part of anyone's reliability. So g is taken where the records' own ZQg is least. With M = (ZQ)'ZQ,

    g* = g − N (N'MN)⁺ N'M g

which, beside an intercept, measures the groups from their average over the records. What no record bears on, such as a
group without recorded descendants, is put at zero there. Q g* is estimable, so the order of the groups does not matter.
"""

from __future__ import annotations

import numpy as np
from scipy import linalg, sparse

from sommerpy.base.arrays import Array, Sparse
from sommerpy.design.aliasing import COLLINEAR, Aliasing
from sommerpy.design.build import Design
from sommerpy.inference.combination import Combination
from sommerpy.optimize.outcome import Estimate


def explained_share(pev: Array, prior: Array) -> Array:
    """Zero where there is no variance to explain."""
    return np.clip(1 - pev / np.maximum(prior, 1e-300), 0, 1) * (prior > 0)


def pev_about_the_records(design: Design, estimate: Estimate, position: int, L: Sparse) -> Array:
    """The error variances of L (u + Qg*), for a term with groups."""
    if estimate.is_unbounded(position):
        return np.full(L.shape[0], np.nan)
    groups = design.groups[position]
    aliasing = design.fixed.aliasing
    ZQ = design.random[position].Z @ groups.fractions
    centring = _centring(_undetermined(aliasing, groups.full_columns), (ZQ.T @ ZQ).toarray())
    from_beta = sparse.eye_array(len(aliasing.kept), format="csr")[groups.full_columns][:, aliasing.kept]
    basis = sparse.csr_array(centring) @ from_beta
    return Combination(estimate, L @ groups.fractions, basis, {position: L}).pev()


def _undetermined(aliasing: Aliasing, columns: Array) -> Array:
    """N, orthonormal: what the null vectors of X hold in these columns, beyond rounding."""
    parts = aliasing.null[columns]
    sizes = abs(parts).max(axis=0).toarray().ravel()
    involved = sizes > np.maximum(4 * aliasing.slack, 1e-12)
    return linalg.orth(parts[:, involved].toarray() / sizes[involved], rcond=COLLINEAR)


def _centring(N: Array, M: Array) -> Array:
    """The matrix that takes g to g*."""
    weights, rotation = np.linalg.eigh(N.T @ M @ N)
    directions = N @ rotation
    has_records = weights > 1e-13 * M.trace()
    seen = directions[:, has_records]
    unseen = directions[:, ~has_records]
    return np.eye(len(M)) - (seen / weights[has_records]) @ seen.T @ M - unseen @ unseen.T
