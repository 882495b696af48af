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
from sommerpy.base.checks import whole_number
from sommerpy.base.labels import distinct_labels, require_levels
from sommerpy.base.memory import require_memory
from sommerpy.base.messages import few
from sommerpy.base.progress import progress_bar
from sommerpy.linalg.cholesky import DenseCholesky
from sommerpy.linalg.operators import PRODUCT_BYTES
from sommerpy.relationship.base import LatentSize, Relationship, SplitPrecision
from sommerpy.relationship.genomic import Genomic
from sommerpy.relationship.given import covariance
from sommerpy.relationship.roots import NONSINGULAR, CovarianceRoot, Latent, trusted_cholesky


@dataclass(frozen=True, eq=False, repr=False)
class ProvenAndYoung(Relationship):
    """The result of `APY`."""

    labels: pd.Index
    description: str
    core: Array  # positions among the labels
    G_cc: Array
    B: Array  # size × core, with the identity in the core's own rows
    m: Array  # zero in the core
    genomic: Genomic | None = None  # the markers that G came from, if it holds them

    def multiply(self, V: Array) -> Array:
        return self.B @ (self.G_cc @ (self.B.T @ V)) + (self.m * V.T).T

    @cached_property
    def variances(self) -> Array:
        return np.einsum("ij,ij->i", self.B @ self.G_cc, self.B) + self.m

    @cached_property
    def core_factor(self) -> DenseCholesky:
        return DenseCholesky(self.G_cc)

    @cached_property
    def inverse(self) -> Sparse:
        """The precision, in the order of `labels`."""
        advice = "Fit with control={'solve': {'method': 'pcg'}}, which does not form it."
        require_memory(100.0 * self.B.size, f"The inverse of APY with a core of {len(self.core):,}", advice)
        rest = np.flatnonzero(self.m)
        weighted = self.B[rest] / self.m[rest, None]
        cc = self.core_factor.inverse() + self.B[rest].T @ weighted
        cc = sparse.csr_array((cc + cc.T) / 2)
        nc = sparse.csr_array(-weighted)
        nn = sparse.diags_array(1 / self.m[rest])
        core_first = sparse.block_array([[cc, nc.T], [nc, nn]], format="csr")
        back = np.argsort(np.r_[self.core, rest])
        return core_first[back][:, back].sorted_indices()

    @property
    def log_det(self) -> float:
        return self.core_factor.log_det + float(np.log(self.m[self.m > 0]).sum())

    @cached_property
    def _reciprocals(self) -> Array:
        """M⁻¹, with zeros in the core."""
        return np.divide(1, self.m, out=np.zeros(self.size), where=self.m > 0)

    def solve(self, V: Array) -> Array:
        """The precision times V."""
        image = self._reciprocals[:, None] * (V - self.B @ V[self.core])
        image[self.core] = self.core_factor.solve(V[self.core]) - self.B.T @ image
        return image

    @cached_property
    def inverse_diagonal(self) -> Array:
        diagonal = self._reciprocals.copy()
        diagonal[self.core] = self.core_factor.inverse_diagonal() + np.einsum("ij,ij,i->j", self.B, self.B, diagonal)
        return diagonal

    def split_precision(self) -> SplitPrecision:
        nothing = sparse.csr_array(self.shape)
        return SplitPrecision(nothing, np.arange(self.size), self.solve, self.inverse_diagonal, lambda: -self.log_det)

    def root(self) -> CovarianceRoot:
        deviations = np.sqrt(self.m)[:, None]
        return CovarianceRoot(self.size, lambda z: self.B @ (self.core_factor.L @ z[self.core]) + deviations * z)

    def latent(self) -> Latent:
        return Latent(None, self.inverse, -self.log_det)

    def latent_size(self) -> LatentSize:
        return LatentSize(self.size, dense=2 * len(self.core) > self.size)


def APY(
    G: Relationship | pd.DataFrame, core: int | Iterable[object], tol: float = 1e-10, *, seed: int = 0
) -> ProvenAndYoung:
    """An approximation to a genomic relationship whose inverse is sparse, for use as `Gu`.

    Parameters
    ----------
    G : Relationship or DataFrame
        ``A_mat(markers)``, ``grm_matrix(M)``, or a labelled covariance.
    core : int or sequence
        The ids of the core, or how many to draw at random. Its rows of G, and the whole diagonal, are kept exactly.
    tol : float
        The core must leave more than this share of the largest variance, or of 1, in each of the others.
    seed : int
        Of a random core, which does not depend on the order of the individuals.

    Examples
    --------
    >>> G = covariance([[1.0, 0.5, 0.5], [0.5, 1.0, 0.0], [0.5, 0.0, 1.0]], labels=list("abc"))
    >>> APY(G, core=["a"]).to_frame().loc["b"].tolist()
    [0.5, 1.0, 0.25]
    """
    if not isinstance(G, Relationship):
        G = covariance(G)
    if isinstance(core, int | np.integer):
        count = whole_number("APY: core", core, most=G.size)
        drawn = np.random.default_rng(whole_number("seed", seed, least=0)).choice(G.size, count, replace=False)
        core = G.labels[G.labels.map(str).argsort()[np.sort(drawn)]]
    ids = list(core) if isinstance(core, Iterable) and pd.api.types.is_list_like(core) else []
    if not ids or not tol >= 0:
        raise ValueError("APY: core must be a whole number or list the ids of the core, and tol must not be negative.")
    c = require_levels(distinct_labels(ids, len(ids), "APY", "core ids"), G, "APY, in the core", "G")
    job = f"APY with a core of {len(c):,} among {G.size:,} individuals"
    require_memory(8.0 * len(c) * (G.size + 4 * len(c)), job, "Take a smaller core.")
    B = np.empty((G.size, len(c)))  # first the core's columns of G
    runs = list(panels(len(c), G.size, PRODUCT_BYTES))
    for run in progress_bar(runs, len(runs), " blocks of the core"):
        B[:, run] = G.rows(c[run]).T
    G_cc = (B[c] + B[c].T) / 2
    factor = trusted_cholesky(G_cc, NONSINGULAR)
    if factor is None:
        raise ValueError(
            f"APY: the relationship among the {len(c):,} core individuals is singular. Take a smaller core, with "
            "fewer individuals than markers and no clones."
        )
    m = G.diagonal()
    runs = list(panels(G.size, len(c), PRODUCT_BYTES))
    for run in progress_bar(runs, len(runs), " blocks of the others"):
        regressions = factor.solve(B[run].T).T
        m[run] -= np.einsum("ij,ij->i", regressions, B[run])
        B[run] = regressions
    B[c] = np.eye(len(c))
    m[c] = 0
    explained = m <= tol * max(1, G.variances.max())
    explained[c] = False
    if explained.any():
        raise ValueError(
            f"APY: the core explains all the variance of {explained.sum():,} others ({few(G.labels[explained])}), so "
            "there is no inverse. Take a smaller core, without their clones, or use G itself as Gu."
        )
    description = f"APY with a core of {len(c):,}: {G.description}"
    return ProvenAndYoung(G.labels, description, c, G_cc, B, m, G if isinstance(G, Genomic) else None)
