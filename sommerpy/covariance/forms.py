"""The prior variances of sparse combinations of a term's effects."""

from __future__ import annotations

from functools import reduce
from math import prod

import numpy as np

from sommerpy.base.arrays import Array, Sparse, indicators
from sommerpy.covariance.structure import Kronecker


def within_levels(L: Sparse, sigma: Kronecker, variances: Array | None = None) -> Array:
    """The diagonal of L (Σ ⊗ D) L', where the diagonal D holds the `variances` of the levels, or ones."""
    entries = L.tocoo()
    levels = L.shape[1] // prod(sigma.sizes)
    coordinate, level = np.divmod(entries.col.astype(np.int64), levels)
    _, cell = np.unique(entries.row.astype(np.int64) * levels + level, return_inverse=True)
    members = indicators(cell, L.nnz)
    i, j = (members @ members.T).nonzero()
    products = reduce(np.multiply, sigma.sample(coordinate[i], coordinate[j]), entries.data[i] * entries.data[j])
    if variances is not None:
        products *= variances[level[i]]
    return np.bincount(entries.row[i], products, L.shape[0])
