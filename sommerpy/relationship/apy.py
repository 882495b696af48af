"""The algorithm for proven and young: given a core c, the other individuals n are taken to be independent.

    u_n = B u_c + e,        B = G_nc G_cc⁻¹,        Var(e) = M = diag(G_nn − B G_cn)

    G⁻¹ ≈ (G_cc⁻¹ on block cc) + [−B  I]' M⁻¹ [−B  I],        log|G| ≈ log|G_cc| + Σ log m_i

Only the core's columns of G and its diagonal are needed.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse

from sommerpy.base.arrays import Array, Sparse, panels
from sommerpy.base.labels import distinct_labels, require_levels
from sommerpy.base.memory import require_room
from sommerpy.base.messages import few
from sommerpy.linalg.cholesky import DenseCholesky
from sommerpy.linalg.operators import PRODUCT_BYTES
from sommerpy.relationship.base import LatentSize, Relationship
from sommerpy.relationship.given import covariance
from sommerpy.relationship.roots import NONSINGULAR, Latent, trusted_cholesky


@dataclass(frozen=True, eq=False, repr=False)
class ProvenAndYoung(Relationship):
    """The result of `APY`."""

    labels: pd.Index
    description: str
    core: Array  # positions among the labels
    G_cc: Array
    B: Array  # size × core, with the identity in the core's own rows
    m: Array  # zero in the core

    def multiply(self, V: Array) -> Array:
        return self.B @ (self.G_cc @ (self.B.T @ V)) + (self.m * V.T).T

    @cached_property
    def variances(self) -> Array:
        return np.einsum("ij,ij->i", self.B @ self.G_cc, self.B) + self.m

    @cached_property
    def _core_factor(self) -> DenseCholesky:
        return DenseCholesky(self.G_cc)

    @cached_property
    def inverse(self) -> Sparse:
        """The precision, in the order of `labels`."""
        rest = np.flatnonzero(self.m)
        weighted = self.B[rest] / self.m[rest, None]
        cc = self._core_factor.inverse() + self.B[rest].T @ weighted
        cc = sparse.csr_array((cc + cc.T) / 2)
        nc = sparse.csr_array(-weighted)
        nn = sparse.diags_array(1 / self.m[rest])
        core_first = sparse.block_array([[cc, nc.T], [nc, nn]], format="csr")
        back = np.argsort(np.r_[self.core, rest])
        return core_first[back][:, back].sorted_indices()

    def latent(self) -> Latent:
        log_det = self._core_factor.log_det + float(np.log(self.m[self.m > 0]).sum())
        return Latent(None, self.inverse, -log_det)

    def latent_size(self) -> LatentSize:
        return LatentSize(self.size, dense=2 * len(self.core) > self.size)


def APY(G: Relationship | pd.DataFrame, core: Iterable[object], tol: float = 1e-10) -> ProvenAndYoung:
    """An approximation to a genomic relationship whose inverse is sparse, for use as `Gu`.

    Parameters
    ----------
    G : Relationship or DataFrame
        ``A_mat(markers)``, ``grm_matrix(M)``, or a labelled covariance.
    core : sequence
        The ids of the core. Its rows of G, and the whole diagonal, are kept exactly.
    tol : float
        The core must leave more than this share of the largest variance, or of 1, in each of the others.

    Examples
    --------
    >>> G = covariance([[1.0, 0.5, 0.5], [0.5, 1.0, 0.0], [0.5, 0.0, 1.0]], labels=list("abc"))
    >>> APY(G, core=["a"]).to_frame().loc["b"].tolist()
    [0.5, 1.0, 0.25]
    """
    if not isinstance(G, Relationship):
        G = covariance(G)
    ids = list(core) if pd.api.types.is_list_like(core) else []
    if not ids or not tol >= 0:
        raise ValueError("APY: core must list the ids of one or more individuals, and tol must not be negative.")
    c = require_levels(distinct_labels(ids, len(ids), "APY", "core ids"), G, "APY, in the core", "G")
    require_room(G.size, len(c), copies=8)
    G_c = np.vstack([G.rows(c[run]) for run in panels(len(c), G.size, PRODUCT_BYTES)])
    G_cc = (G_c[:, c] + G_c[:, c].T) / 2
    factor = trusted_cholesky(G_cc, NONSINGULAR)
    if factor is None:
        raise ValueError(
            f"APY: the relationship among the {len(c):,} core individuals is singular. Take a smaller core, with "
            "fewer individuals than markers and no clones."
        )
    B = factor.solve(G_c).T
    B[c] = np.eye(len(c))
    m = G.variances - np.einsum("ij,ji->i", B, G_c)
    m[c] = 0
    explained = m <= tol * max(1, G.variances.max())
    explained[c] = False
    if explained.any():
        raise ValueError(
            f"APY: the core explains all the variance of {explained.sum():,} others ({few(G.labels[explained])}), so "
            "there is no inverse. Take a smaller core, without their clones, or use G itself as Gu."
        )
    return ProvenAndYoung(G.labels, f"APY with a core of {len(c):,}: {G.description}", c, G_cc, B, m)
