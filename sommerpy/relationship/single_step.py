"""Pedigree and markers together. With 2 for the genotyped individuals, and G_w = (1 − w) G + w A₂₂, tuned:

    H⁻¹ = A⁻¹ + (τ G_w⁻¹ − ω A₂₂⁻¹ on block 22),        H₂₂⁻¹ = τ G_w⁻¹ + (1 − ω) A₂₂⁻¹

    H = A + A.₂ W A₂.,        W = A₂₂⁻¹ (H₂₂ − A₂₂) A₂₂⁻¹,        log|H| = log|A| − log|A₂₂| + log|H₂₂|

So H needs the pedigree's triangular solves and products among the genotyped, and H⁻¹ is never factorised. Those
products are of dense matrices here, and `low_rank_step` does without them.
"""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse

from sommerpy.base.arrays import Array, Sparse, panels, unit_columns
from sommerpy.base.memory import require_memory
from sommerpy.base.progress import fitting, tick
from sommerpy.linalg.cholesky import DenseCholesky
from sommerpy.linalg.operators import PRODUCT_BYTES
from sommerpy.relationship.base import LatentSize, Relationship, SplitPrecision
from sommerpy.relationship.pedigree import Pedigree
from sommerpy.relationship.pedigree_block import PedigreeBlock
from sommerpy.relationship.roots import Latent
from sommerpy.relationship.tuning import Blend


@dataclass(frozen=True, eq=False, repr=False)
class SingleStep(Relationship):
    """The result of `H_mat`."""

    labels: pd.Index
    description: str
    pedigree: Pedigree
    genotyped: Array  # positions among the labels

    @property
    def ancestry(self) -> Pedigree:
        return self.pedigree

    @property
    @abstractmethod
    def sources(self) -> tuple[Relationship, Blend] | None:
        """G and how it was blended. Older saved fits do not say."""

    @abstractmethod
    def blended_solve(self, V: Array) -> Array:
        """G_w⁻¹V."""

    @abstractmethod
    def _W_times(self, V: Array) -> Array: ...

    @abstractmethod
    def _correction(self) -> Array:
        """H₂₂⁻¹ − A₂₂⁻¹, written out."""

    @abstractmethod
    def split_precision(self) -> SplitPrecision: ...

    @abstractmethod
    def genotyped_errors(self, weights: Array) -> Array:
        """The diagonal of (H₂₂⁻¹ + diag(weights))⁻¹, exactly or closely."""

    @cached_property
    def genotyped_variances(self) -> Array:
        return self.genotyped_errors(np.zeros(len(self.genotyped)))

    @cached_property
    def rough_variances(self) -> Array:
        """H's own for the genotyped, and the pedigree's for the others."""
        variances = self.pedigree.diagonal()
        variances[self.genotyped] = self.genotyped_variances
        return variances

    @cached_property
    def has_base(self) -> bool:
        """Whether the genotyped have the pedigree's mean variance."""
        return bool(abs(self.genotyped_variances.sum() / self.pedigree.variances[self.genotyped].sum() - 1) < 1e-3)

    def relatedness(self, i: Array, j: Array) -> Array:
        return self.pedigree.relatedness(i, j) if self.has_base else super().relatedness(i, j)

    @cached_property
    def _A22(self) -> PedigreeBlock:
        return PedigreeBlock(self.pedigree, self.genotyped)

    def padded(self, V: Array) -> Array:
        """Rows for the genotyped, with zeros for the others."""
        padded = np.zeros((self.size, *V.shape[1:]))
        padded[self.genotyped] = V
        return padded

    def _spread(self, V: Array) -> Array:
        """A.₂ V."""
        return self.pedigree.multiply(self.padded(V))

    def imputed(self, V: Array) -> Array:
        """A.₂ A₂₂⁻¹ V: what the pedigree expects of everyone, given values of the genotyped."""
        return self._spread(self._A22.solve(V))

    def multiply(self, V: Array) -> Array:
        AV = self.pedigree.multiply(V)
        return AV + self._spread(self._W_times(AV[self.genotyped]))

    @cached_property
    def variances(self) -> Array:
        """The excess over A is Σ_k (A.₂ e_k) ∘ (A.₂ W e_k)."""
        count = len(self.genotyped)
        excess = np.zeros(self.size)
        with fitting(is_wanted=True):
            for run in panels(count, self.size, PRODUCT_BYTES):
                tick(detail=f"diagonal of H: {run[0]:,} of {count:,} genotyped")
                units = unit_columns(count, run)
                excess += np.einsum("ij,ij->i", self._spread(units), self._spread(self._W_times(units)))
        return self.pedigree.variances + excess

    def typical_variance(self) -> float:
        return self.pedigree.typical_variance()

    @cached_property
    def inverse(self) -> Sparse:
        """H⁻¹, in the order of `labels`."""
        count = len(self.genotyped)
        advice = "Fit with control={'solve': {'method': 'pcg'}}, which does not form it."
        require_memory(56.0 * count**2, f"The block of H⁻¹ among {count:,} genotyped individuals", advice)
        J = sparse.eye_array(self.size, format="csr")[self.genotyped]  # picks the genotyped
        columns = np.tile(J.indices, count)
        row_starts = count * J.indptr.astype(np.int64)
        CJ = sparse.csr_array((self._correction().ravel(), columns, row_starts), J.shape)  # C is the correction
        return self.pedigree.inverse + sparse.csr_array(J.T @ CJ).sorted_indices()

    def latent(self) -> Latent:
        return Latent(None, self.inverse, self.split_precision().log_det())

    def latent_size(self) -> LatentSize:
        return LatentSize(self.size, dense=2 * len(self.genotyped) > self.size)


@dataclass(frozen=True, eq=False, repr=False)
class DenseStep(SingleStep):
    """With dense matrices over the genotyped."""

    correction: Array  # H₂₂⁻¹ − A₂₂⁻¹
    W: Array
    log_det_ratio: float  # log|H| − log|A|
    notes: tuple[str, ...] = ()
    genomic: Relationship | None = None
    blend: Blend | None = None

    @property
    def sources(self) -> tuple[Relationship, Blend] | None:
        return None if self.genomic is None or self.blend is None else (self.genomic, self.blend)

    @cached_property
    def _blended_factor(self) -> DenseCholesky:
        assert self.sources is not None
        return DenseCholesky(blended_matrix(*self.sources, self.pedigree.block(self.genotyped)), overwrite=True)

    def blended_solve(self, V: Array) -> Array:
        return self._blended_factor.solve(V)

    def _W_times(self, V: Array) -> Array:
        return self.W @ V

    def _correction(self) -> Array:
        return self.correction

    def split_precision(self) -> SplitPrecision:
        def log_det() -> float:
            return self.pedigree.latent().log_det - self.log_det_ratio

        C = self.correction
        return SplitPrecision(self.pedigree.inverse, self.genotyped, C.dot, C.diagonal(), log_det)

    def genotyped_errors(self, weights: Array) -> Array:
        A22_inverse = DenseCholesky(self.pedigree.block(self.genotyped)).inverse()
        return DenseCholesky(A22_inverse + self.correction + np.diag(weights), overwrite=True).inverse_diagonal()


def blended_matrix(G: Relationship, blend: Blend, A22: Array) -> Array:
    E, C = blend.border(G)
    return blend.alpha * A22 + blend.beta * G.block(np.arange(G.size)) + E @ C @ E.T
