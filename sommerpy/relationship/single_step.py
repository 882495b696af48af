"""Pedigree and markers together. With 2 for the genotyped individuals, and G_w = (1 − w) G + w A₂₂, tuned:

    H⁻¹ = A⁻¹ + (τ G_w⁻¹ − ω A₂₂⁻¹ on block 22),        H₂₂⁻¹ = τ G_w⁻¹ + (1 − ω) A₂₂⁻¹

    H = A + A.₂ W A₂.,        W = A₂₂⁻¹ (H₂₂ − A₂₂) A₂₂⁻¹,        log|H| = log|A| − log|A₂₂| + log|H₂₂|

So H needs the pedigree's triangular solves and matrices of the order of the genotyped, and H⁻¹ is never factorised.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse

from sommerpy.base.arrays import Array, Sparse, panels
from sommerpy.base.checks import flag
from sommerpy.base.labels import require_levels
from sommerpy.base.memory import require_room
from sommerpy.linalg.cholesky import DenseCholesky
from sommerpy.linalg.operators import PRODUCT_BYTES
from sommerpy.relationship import pedigree as pedigrees
from sommerpy.relationship.base import LatentSize, Relationship
from sommerpy.relationship.pedigree import Pedigree
from sommerpy.relationship.roots import NONSINGULAR, Latent, trusted_cholesky
from sommerpy.relationship.tuning import BlockMeans, tuning


@dataclass(frozen=True, eq=False, repr=False)
class SingleStep(Relationship):
    """The result of `H_mat`."""

    labels: pd.Index
    description: str
    pedigree: Pedigree
    genotyped: Array  # positions among the labels
    correction: Array  # H₂₂⁻¹ − A₂₂⁻¹
    W: Array
    log_det_ratio: float  # log|H| − log|A|
    notes: tuple[str, ...] = ()

    @property
    def ancestry(self) -> Pedigree:
        return self.pedigree

    @cached_property
    def has_base(self) -> bool:
        """Whether the genotyped have the pedigree's mean variance. H₂₂ − A₂₂ is A₂₂ W A₂₂."""
        A22 = self.pedigree.block(self.genotyped)
        return bool(abs(np.vdot(A22 @ self.W, A22)) < 1e-3 * A22.trace())

    def relatedness(self, i: Array, j: Array) -> Array:
        return self.pedigree.relatedness(i, j) if self.has_base else super().relatedness(i, j)

    def _spread(self, V: Array) -> Array:
        """A.₂ V."""
        padded = np.zeros((self.size, *V.shape[1:]))
        padded[self.genotyped] = V
        return self.pedigree.multiply(padded)

    def multiply(self, V: Array) -> Array:
        AV = self.pedigree.multiply(V)
        return AV + self._spread(self.W @ AV[self.genotyped])

    @cached_property
    def variances(self) -> Array:
        """With W = UΛU', the excess over A is Σ λ_k (A.₂ u_k)²."""
        values, U = np.linalg.eigh(self.W)
        excess = np.zeros(self.size)
        for run in panels(len(U), self.size, PRODUCT_BYTES):
            excess += self._spread(U[:, run]) ** 2 @ values[run]
        return self.pedigree.variances + excess

    def typical_variance(self) -> float:
        return self.pedigree.typical_variance()

    @cached_property
    def inverse(self) -> Sparse:
        """H⁻¹, in the order of `labels`."""
        count = len(self.genotyped)
        J = sparse.eye_array(self.size, format="csr")[self.genotyped]  # picks the genotyped
        columns = np.tile(J.indices, count)
        row_starts = count * J.indptr.astype(np.int64)
        CJ = sparse.csr_array((self.correction.ravel(), columns, row_starts), J.shape)  # C is the correction
        return self.pedigree.inverse + sparse.csr_array(J.T @ CJ).sorted_indices()

    def latent(self) -> Latent:
        return Latent(None, self.inverse, self.pedigree.latent().log_det - self.log_det_ratio)

    def latent_size(self) -> LatentSize:
        return LatentSize(self.size, dense=2 * len(self.genotyped) > self.size)


def H_mat(
    pedigree: Pedigree | pd.DataFrame,
    genomic: Relationship,
    blend: float = 0.05,
    tau: float = 1,
    omega: float = 1,
    tune: bool = True,
) -> SingleStep:
    """The single-step relationship of genotyped and other individuals, as a sparse precision, for use as `Gu`.

    Parameters
    ----------
    pedigree : Pedigree or DataFrame
        It must hold every genotyped individual.
    genomic : Relationship
        ``A_mat(markers)``, ``grm_matrix(M)`` or ``covariance(G)``.
    blend : float
        The pedigree's share w in (1 − w) G + w A₂₂. It makes a singular G invertible.
    tau, omega : float
        The weights of the genomic and the pedigree inverse among the genotyped.
    tune : bool
        Shift and scale the blended G to the mean diagonal and the mean of A₂₂, which puts it on the pedigree's base.
        Without that, a G that is centred among selected individuals loses part of the genetic trend.

    Examples
    --------
    >>> import sommerpy as sp
    >>> sibs = pd.DataFrame({"id": ["a", "b"], "sire": "s", "dam": "d"})
    >>> G = sp.covariance([[1.0, 0.7], [0.7, 1.0]], labels=["a", "b"])
    >>> H_mat(sibs, G, blend=0, tune=False).to_frame().loc["a"].round(3).to_dict()
    {'a': 1.0, 'b': 0.7, 's': 0.567, 'd': 0.567}
    """
    A = pedigree if isinstance(pedigree, Pedigree) else pedigrees.pedigree(pedigree)
    if not isinstance(genomic, Relationship):
        raise ValueError("H_mat: say what the genomic relationship is, as A_mat(markers) or covariance(G).")
    if not (0 <= blend <= 1 and 0 <= tau < np.inf and np.isfinite(omega)):
        raise ValueError(f"H_mat needs 0 <= blend <= 1, tau >= 0 and a finite omega, not {blend}, {tau} and {omega}.")
    genotyped = require_levels(genomic.labels, A.labels, "H_mat, among the genotyped", "the pedigree")
    require_room(genomic.size, genomic.size, copies=10)
    A22 = A.block(genotyped)
    base = BlockMeans.among(A, genotyped) if flag("tune", tune) else None
    Gw = _blended_factor(genomic, A22, blend, base)
    A22_factor = _factor(A22, "by the pedigree, some genotyped individuals are identical. Keep one of each.")
    A22_inverse = A22_factor.inverse()
    correction = tau * Gw.inverse() - omega * A22_inverse
    H22_inverse = _factor(
        correction + A22_inverse, f"with tau={tau:g} and omega={omega:g}, H is not positive definite. Lower omega."
    )
    W = A22_inverse @ H22_inverse.solve(A22_inverse) - A22_inverse
    description = f"single step: {A.description}; {genomic.description}; blend {blend:g}, tau {tau:g}, omega {omega:g}"
    description += ", tuned to the pedigree's base" if tune else ", not tuned"
    ratio = -H22_inverse.log_det - A22_factor.log_det
    return SingleStep(A.labels, description, A, genotyped, correction, (W + W.T) / 2, ratio, A.notes)


def _blended_factor(genomic: Relationship, A22: Array, blend: float, base: BlockMeans | None) -> DenseCholesky:
    """Of G_w, which is tuned to the base if there is one."""
    singular = f"with blend={blend:g} the genomic matrix is singular. Raise blend, to 0.05 say."
    everyone = np.arange(genomic.size)
    G = genomic.block(everyone)
    if base is None:
        return _factor((1 - blend) * G + blend * A22, singular)

    def tuned(G: Array, means: BlockMeans) -> Array:
        shift, scale = tuning(means, base, blend)
        return shift + scale * ((1 - blend) * G + blend * A22)

    means = BlockMeans.among(genomic, everyone)
    factor = trusted_cholesky(tuned(G, means), NONSINGULAR)
    if factor is not None:
        return factor
    # Frequencies far from the sample's call for a shift down that can leave no covariance. Its own never do.
    row_means = G.mean(axis=1)
    centred = G - row_means - row_means[:, None] + means.overall
    return _factor(tuned(centred, BlockMeans(means.spread, 0.0)), singular)


def _factor(matrix: Array, fault: str) -> DenseCholesky:
    factor = trusted_cholesky(matrix, NONSINGULAR)
    if factor is None:
        raise ValueError(f"H_mat: {fault}")
    return factor
