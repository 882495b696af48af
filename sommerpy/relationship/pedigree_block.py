"""A₂₂, a pedigree's block among some individuals, without forming it. With Q the precision of them and their ancestors,
and 1 for the ancestors who are not among them:

    A₂₂⁻¹ = Q₂₂ − Q₂₁ Q₁₁⁻¹ Q₁₂,        log|A₂₂| = log|Q₁₁| − log|Q|
"""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array, indicators
from sommerpy.linalg.cholesky import DenseCholesky, cholesky
from sommerpy.relationship.pedigree import Pedigree

if TYPE_CHECKING:
    from sommerpy.linalg.sparse.factor import SparseCholesky


class PedigreeBlock:
    """A₂₂ + diag(noise). A level with noise counts as a copy of itself, with that for its Mendelian variance."""

    def __init__(self, pedigree: Pedigree, levels: Array, noise: Array | None = None) -> None:
        noise = np.zeros(len(levels)) if noise is None else noise
        noisy = np.flatnonzero(noise)
        kept = _with_ancestors(pedigree, levels)
        two = np.searchsorted(kept, levels)
        copies = [-indicators(two[noisy], len(kept)), sparse.eye_array(len(noisy))]
        T_inverse = sparse.block_array([[pedigree._T_inverse[kept][:, kept], None], copies], format="csc")
        self._d = np.r_[pedigree._d[kept], noise[noisy]]
        two[noisy] = len(kept) + np.arange(len(noisy))
        one = np.setdiff1d(np.arange(len(self._d)), two)

        root = sparse.diags_array(self._d**-0.5) @ T_inverse
        Q = sparse.csr_array(root.T @ root)
        self._Q11 = Q[one][:, one]
        self._Q12 = Q[one][:, two]
        self._Q22 = Q[two][:, two]
        self._variances = pedigree.variances[levels] + noise

    @cached_property
    def _factor(self) -> SparseCholesky | DenseCholesky:
        return cholesky(self._Q11)

    @property
    def log_det(self) -> float:
        return float(self._factor.log_det + np.log(self._d).sum())

    def solve(self, V: Array) -> Array:
        return np.asarray(self._Q22 @ V - self._Q12.T @ self._factor.solve(self._Q12 @ V))

    def rough_inverse_diagonal(self) -> Array:
        """With Q₁₁ taken to be diagonal."""
        explained = self._Q12.power(2).T @ (1 / self._Q11.diagonal())
        return np.asarray(np.maximum(self._Q22.diagonal() - explained, 1 / self._variances))


def _with_ancestors(pedigree: Pedigree, levels: Array) -> Array:
    is_kept = np.zeros(pedigree.size + 1, dtype=bool)
    is_kept[-1] = True  # an unknown parent, which is not followed
    while len(levels):
        is_kept[levels] = True
        parents = np.unique(pedigree.parents[:, levels])
        levels = parents[~is_kept[parents]]
    return np.flatnonzero(is_kept[:-1])
