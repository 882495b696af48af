"""The single step where G has a low rank or comes from APY.

Products among the genotyped are solves with two mixtures of A₂₂ and G, since H₂₂ = A₂₂ (τ A₂₂ + (1 − ω) G_w)⁻¹ G_w.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg, sparse

from sommerpy.base.arrays import Array, dense, panels, unit_columns
from sommerpy.base.progress import fitting, tick
from sommerpy.genotypes.storage import ALL
from sommerpy.linalg.cholesky import DenseCholesky
from sommerpy.linalg.operators import PRODUCT_BYTES
from sommerpy.linalg.products import gram
from sommerpy.relationship.apy import ProvenAndYoung
from sommerpy.relationship.base import Relationship, SplitPrecision
from sommerpy.relationship.genomic import Genomic
from sommerpy.relationship.mixture import Inverse, Mixtures
from sommerpy.relationship.pedigree_block import PedigreeBlock
from sommerpy.relationship.roots import CovarianceRoot
from sommerpy.relationship.single_step import SingleStep
from sommerpy.relationship.tuning import Blend


@dataclass(frozen=True, eq=False, repr=False)
class LowRankStep(SingleStep):
    """In the space of the markers, or of APY's core. Nothing is factorised until it is needed."""

    genomic: Genomic | ProvenAndYoung
    blend: Blend
    tau: float
    omega: float
    notes: tuple[str, ...] = ()

    @property
    def sources(self) -> tuple[Relationship, Blend]:
        return self.genomic, self.blend

    @cached_property
    def _mixtures(self) -> Mixtures:
        return Mixtures(self.pedigree, self.genotyped, self.genomic)

    @cached_property
    def _A22(self) -> PedigreeBlock:
        return self._mixtures.A22

    @cached_property
    def _border(self) -> tuple[Array, Array]:
        return self.blend.border(self.genomic)

    @cached_property
    def blended_inverse(self) -> Inverse:
        """Of G_w."""
        return self._mixtures.inverse(self.blend.alpha, self.blend.beta, *self._border)

    @cached_property
    def weighted_inverse(self) -> Inverse:
        """Of τ A₂₂ + (1 − ω) G_w, which is positive definite if H is."""
        rest = 1 - self.omega
        if rest == 0 and self.tau > 0:
            log_det = self._A22.log_det + len(self.genotyped) * np.log(self.tau)
            return Inverse(lambda V: self._A22.solve(V) / self.tau, log_det)
        E, C = self._border
        return self._mixtures.inverse(self.tau + rest * self.blend.alpha, rest * self.blend.beta, E, rest * C)

    def blended_solve(self, V: Array) -> Array:
        return self.blended_inverse.solve(V)

    def _W_times(self, V: Array) -> Array:
        E, C = self._border
        X = self._A22.solve(V)
        blended = self.blend.alpha * V + self.blend.beta * self.genomic.multiply(X) + E @ (C @ (E.T @ X))  # G_w X
        return self.weighted_inverse.solve(blended) - X

    def _correction_times(self, V: Array) -> Array:
        return self.tau * self.blended_solve(V) - self.omega * self._A22.solve(V)

    def _correction(self) -> Array:
        count = len(self.genotyped)
        C = np.empty((count, count))
        for run in panels(count, count, PRODUCT_BYTES):
            tick(detail=f"inverse of H: {run[0]:,} of {count:,} genotyped")
            C[run] = self._correction_times(unit_columns(count, run)).T
        return (C + C.T) / 2

    def split_precision(self) -> SplitPrecision:
        def log_det() -> float:
            return self.pedigree.latent().log_det + self.weighted_inverse.log_det - self.blended_inverse.log_det

        G = self.genomic
        of_A22 = self._A22.rough_inverse_diagonal()
        if isinstance(G, ProvenAndYoung):
            of_Gw = 1 / (self.blend.alpha / of_A22 + self.blend.beta / G.inverse_diagonal)
        else:  # the markers span this share of the directions, and the others have the pedigree's part alone
            spanned = len(G.centres) / G.size
            of_Gw = of_A22 * (spanned + (1 - spanned) / self.blend.alpha)
        diagonal = self.tau * of_Gw - min(self.omega, 1) * of_A22
        return SplitPrecision(self.pedigree.inverse, self.genotyped, self._correction_times, diagonal, log_det)

    @cached_property
    def genotyped_variances(self) -> Array:
        if self.omega != 1:
            return self.genotyped_errors(np.zeros(len(self.genotyped)))
        E, C = self._border
        polygenic = self.blend.alpha * self.pedigree.variances[self.genotyped]
        return (polygenic + self.blend.beta * self.genomic.variances + (E @ C * E).sum(axis=1)) / self.tau

    def genotyped_errors(self, weights: Array) -> Array:
        """With u = s ∘ (U a) + e and Var(e) = diag(δ). U gains a column of ones for the shift.

        Of the pedigree's share, what an individual's relatives leave open goes into e, and the rest scales up U.
        """
        U = self._mixtures.U
        alpha, beta, shift, is_centred = self.blend
        count, order = len(self.genotyped), U.precision.shape[0]
        ones = np.ones((count, 1))
        centres = np.zeros(order)
        if is_centred or shift < 0:  # a shift down is no variance, and takes away about what centring does
            centres = U.transposed_times(ones)[:, 0] / count
            shift += 0.0 if is_centred else beta * (self.genomic @ ones).mean() / count
        of_markers, of_ones = np.sqrt([beta, max(shift, 0.0)])

        def rows(run: Array) -> Array:
            return np.column_stack([of_markers * (U.read(run, ALL) - centres), of_ones * ones[run]])

        of_pedigree = self.pedigree.variances[self.genotyped]
        own = alpha * of_pedigree + beta * U.D
        divisor = self.tau + (1 - self.omega) * own / of_pedigree
        s = self.tau / divisor
        delta = own / divisor
        if not self.tau:
            return delta
        inflation = 1.0
        if weights.any() and beta:
            shared = alpha * (of_pedigree - 1 / self._A22.rough_inverse_diagonal()) / divisor
            inflation = np.sqrt(1 + shared.sum() / (self.genotyped_variances - delta).sum())
            delta = delta - shared
        left = 1 / (1 + weights * delta)

        K = self.tau * linalg.block_diag(dense(U.precision), 1.0)
        if self.omega != 1:
            solved = self._A22.solve(ones)
            cross = U.transposed_times(solved)
            M = np.block([[self._mixtures.gram, cross], [cross.T, solved.sum()]])
            T = sparse.block_array(
                [[of_markers * sparse.eye_array(order), None], [[-of_markers * centres], [[of_ones]]]]
            )
            K += (1 - self.omega) * s.mean() * (T.T @ M @ T)
        runs = list(panels(count, order))
        errors = delta * left
        with fitting(is_wanted=True):
            for run in runs if weights.any() else []:
                tick(detail=f"genomic information: {run[0]:,} of {count:,} genotyped")
                K += gram(rows(run) * (inflation * s * np.sqrt(weights * left))[run, None])
            L = DenseCholesky(K, overwrite=True).L
            for run in runs:
                tick(detail=f"genomic errors: {run[0]:,} of {count:,} genotyped")
                half = linalg.solve_triangular(L, rows(run).T, lower=True, check_finite=False)
                errors[run] += (inflation * s * left)[run] ** 2 * np.square(half).sum(axis=0)
        return errors

    def root(self) -> CovarianceRoot:
        """A draw from the pedigree, moved by what it expects of a draw from H₂₂ in place of its own."""
        alpha, beta, shift, is_centred = self.blend
        if self.omega != 1 or shift < 0:
            return super().root()
        of_A = self.pedigree.root()
        of_G = self.genomic.root()

        def times(z: Array) -> Array:
            first, second, third, last = np.split(z, np.cumsum([self.size, self.size, of_G.order]))
            u = of_A.times(first)
            g = of_G.times(third)
            g = g - g.mean(axis=0) if is_centred else g
            blended = np.sqrt(alpha) * of_A.times(second)[self.genotyped] + np.sqrt(beta) * g + np.sqrt(shift) * last
            return u + self.imputed(blended / np.sqrt(self.tau) - u[self.genotyped])

        return CovarianceRoot(2 * self.size + of_G.order + 1, times)
