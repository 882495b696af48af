"""The dominance relationship of a pedigree, which is never formed.

Individuals with the parents (s, d) and (s', d') have the same pair of genes by descent with the probability

    C = (a_ss' a_dd' + a_sd' a_ds') / 4        (Cockerham)

if neither is inbred. Only the share 1 − F of loci whose two genes differ by descent has the dominance variance of the
base. With C over the full-sib families, and W holding 1 − F at each individual's family,

    D = W C W' + diag(m),        m = (1 − F) − (1 − F)² C_ff,        C_ff = a_ss a_dd / 4 + F²

The diagonal, 1 − F, is exact. The covariances of the inbred are not, but m is never negative, so D is a covariance
whatever the inbreeding. An individual with an unknown parent has no family.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from sommerpy.base.arrays import Array, Sparse, panels
from sommerpy.base.memory import available_bytes, require_room
from sommerpy.linalg.operators import PRODUCT_BYTES
from sommerpy.relationship.base import LatentSize, Relationship
from sommerpy.relationship.pedigree import Pedigree
from sommerpy.relationship.roots import Latent, dense_latent

FEW_FAMILIES = 3000  # up to here C is kept, and a fit can be dense in the families only


class Families(NamedTuple):
    parents: Array  # 2 × families. Reciprocal crosses are one family
    W: Sparse
    m: Array


@dataclass(frozen=True, eq=False, repr=False)
class PedigreeDominance(Relationship):
    """The result of `D_mat` for a pedigree."""

    labels: pd.Index
    description: str
    pedigree: Pedigree

    @property
    def variances(self) -> Array:
        return np.maximum(2 - self.pedigree.variances, 0.0)

    @property
    def has_base(self) -> bool:
        return True

    @cached_property
    def _families(self) -> Families:
        parents = self.pedigree.parents
        outbred = self.variances  # 1 − F
        born = np.flatnonzero((parents >= 0).all(axis=0))
        pairs, family = np.unique(np.sort(parents[:, born], axis=0), axis=1, return_inverse=True)
        W = sparse.csr_array((outbred[born], (born, family.ravel())), (self.size, pairs.shape[1]))
        C_ff = np.append(self.pedigree.variances, 0.0)[parents].prod(axis=0) / 4 + (1 - outbred) ** 2
        return Families(pairs, W, np.maximum(outbred - outbred**2 * C_ff, 0.0))

    @property
    def _keeps_C(self) -> bool:
        return 0 < self._families.W.shape[1] <= FEW_FAMILIES

    def _among(self, families: Array) -> Array:
        """A block of C, in which only the ancestors of these families take part."""
        require_room(len(families), len(families), copies=4)
        parents, positions = np.unique(self._families.parents[:, families], return_inverse=True)
        pairs = positions.reshape(2, -1)
        return _cockerham(self.pedigree.block(parents), pairs, pairs)

    @cached_property
    def _C(self) -> Array:
        return self._among(np.arange(self._families.W.shape[1]))

    def _rows_of_C(self, families: Array) -> Array:
        pairs = self._families.parents
        rows = np.empty((len(families), pairs.shape[1]))
        for run in panels(len(families), self.size, PRODUCT_BYTES):
            parents, positions = np.unique(pairs[:, families[run]], return_inverse=True)
            rows[run] = _cockerham(self.pedigree.rows(parents), positions.reshape(2, -1), pairs)
        return rows

    def _C_times(self, U: Array) -> Array:
        """In a fit, U is zero but for the families with records. Their rows of C are kept for the next iteration."""
        if self._keeps_C:
            return self._C @ U
        used = np.flatnonzero(U.any(axis=1))
        kept, rows = vars(self).get("_kept_rows", (used[:0], U[:, :0].T))
        if not np.isin(used, kept).all():
            if 8 * len(used) * len(U) > available_bytes() / 3:
                return np.asarray(sum(self._rows_of_C(used[run]).T @ U[used[run]] for run in panels(len(used), len(U))))
            kept, rows = vars(self)["_kept_rows"] = used, self._rows_of_C(used)
        return np.asarray(rows.T @ U[kept])

    def rows(self, index: Array) -> Array:
        require_room(len(index), self.size, copies=3)
        return super().rows(index)

    def multiply(self, V: Array) -> Array:
        _, W, m = self._families
        return np.asarray(W @ self._C_times(W.T @ V) + m[:, None] * V)

    def block(self, index: Array) -> Array:
        require_room(len(index), len(index), copies=3)
        W = self._families.W[index]
        used = np.unique(W.indices)
        D = W[:, used] @ (W[:, used] @ self._among(used)).T
        i, j = np.nonzero(np.equal.outer(index, index))
        D[i, j] = self.variances[index[i]]
        return np.asarray(D)

    def latent(self) -> Latent:
        """An effect for each family, and one for each individual within it."""
        if not self._keeps_C:
            return super().latent()
        _, W, m = self._families
        root, precision, log_det = dense_latent(self._C)
        between = W if root is None else W @ sparse.csr_array(root)
        within = sparse.diags_array(np.sqrt(m), format="csr")[:, m > 0]
        Q = sparse.eye_array(between.shape[1]) if precision is None else sparse.csr_array(precision)
        return Latent(
            sparse.hstack([between, within], format="csr"),
            sparse.block_diag([Q, sparse.eye_array(within.shape[1])], format="csr"),
            log_det,
        )

    def latent_size(self) -> LatentSize:
        if not self._keeps_C:
            return super().latent_size()
        return LatentSize(sum(self._families.W.shape), dense=False)


def _cockerham(A: Array, rows: Array, columns: Array) -> Array:
    """C between two sets of families, whose parents are given as rows and as columns of A."""
    sire, dam = rows
    other_sire, other_dam = columns
    C = A[np.ix_(sire, other_sire)] * A[np.ix_(dam, other_dam)]
    C += A[np.ix_(sire, other_dam)] * A[np.ix_(dam, other_sire)]
    return C / 4
