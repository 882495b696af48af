"""Pedigree and markers together. With 2 for the genotyped individuals, and G_w = (1 − w) G + w A₂₂, tuned:

    H⁻¹ = A⁻¹ + (τ G_w⁻¹ − ω A₂₂⁻¹ on block 22),        H₂₂⁻¹ = τ G_w⁻¹ + (1 − ω) A₂₂⁻¹

    H = A + A.₂ W A₂.,        W = A₂₂⁻¹ (H₂₂ − A₂₂) A₂₂⁻¹,        log|H| = log|A| − log|A₂₂| + log|H₂₂|

So H needs the pedigree's triangular solves and products among the genotyped, and H⁻¹ is never factorised. Those
products are of dense matrices, unless G has a low rank or comes from APY. Then they are solves with two mixtures of A₂₂
and G, since H₂₂ = A₂₂ (τ A₂₂ + (1 − ω) G_w)⁻¹ G_w.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import linalg, sparse

from sommerpy.base.arrays import Array, Sparse, dense, panels, unit_columns
from sommerpy.base.checks import flag
from sommerpy.base.labels import require_levels
from sommerpy.base.memory import require_memory
from sommerpy.base.progress import fitting, tick
from sommerpy.genotypes.storage import ALL
from sommerpy.linalg.cholesky import DenseCholesky
from sommerpy.linalg.operators import PRODUCT_BYTES
from sommerpy.linalg.products import gram
from sommerpy.relationship import pedigree as pedigrees
from sommerpy.relationship.apy import ProvenAndYoung
from sommerpy.relationship.base import LatentSize, Relationship, SplitPrecision
from sommerpy.relationship.genomic import Genomic
from sommerpy.relationship.mixture import Inverse, Mixtures, require_marker_space
from sommerpy.relationship.pedigree import Pedigree
from sommerpy.relationship.pedigree_block import PedigreeBlock
from sommerpy.relationship.roots import NONSINGULAR, CovarianceRoot, Latent, trusted_cholesky
from sommerpy.relationship.tuning import Blend, blends

LEAST_BLEND = 1e-8  # that makes a singular G invertible, rounding and all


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
        return DenseCholesky(_blended(*self.sources, self.pedigree.block(self.genotyped)), overwrite=True)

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


def H_mat(
    pedigree: Pedigree | pd.DataFrame,
    genomic: Relationship,
    blend: float = 0.05,
    tau: float = 1,
    omega: float = 1,
    tune: bool = True,
) -> SingleStep:
    """The single-step relationship of genotyped and other individuals, for use as `Gu`.

    With more genotyped individuals than markers, or with `APY`, it holds no matrix over the genotyped, and a fit by
    ``control={"solve": {"method": "pcg"}}`` forms none.

    Parameters
    ----------
    pedigree : Pedigree or DataFrame
        It must hold every genotyped individual.
    genomic : Relationship
        ``A_mat(markers)``, ``grm_matrix(M)``, ``APY(G, core)`` or ``covariance(G)``.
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
    description = f"single step: {A.description}; {genomic.description}; blend {blend:g}, tau {tau:g}, omega {omega:g}"
    description += ", tuned to the pedigree's base" if flag("tune", tune) else ", not tuned"
    singular = f"H_mat: with blend={blend:g} the genomic matrix is singular. Raise blend, to 0.05 say."
    indefinite = f"H_mat: with tau={tau:g} and omega={omega:g}, H is not positive definite. Lower omega."
    if isinstance(genomic, Genomic) and genomic.size > len(genomic.centres) + 1 and blend < LEAST_BLEND:
        raise ValueError(singular)

    has_few_markers = isinstance(genomic, Genomic) and genomic.size > len(genomic.centres) and blend >= LEAST_BLEND
    if has_few_markers or (isinstance(genomic, ProvenAndYoung) and omega <= 1):
        assert isinstance(genomic, Genomic | ProvenAndYoung)
        require_marker_space(genomic)
        steps = (
            LowRankStep(A.labels, description, A, genotyped, genomic, tuned, float(tau), float(omega), A.notes)
            for tuned in blends(A, genotyped, genomic, blend, tune)
        )
        return _first_definite(steps, singular, indefinite)

    advice = "Use fewer markers than genotyped individuals, or APY with omega <= 1, and fit by pcg."
    require_memory(80.0 * genomic.size**2, f"H_mat: a dense G of {genomic.size:,} individuals", advice)
    A22 = A.block(genotyped)
    for tuned in blends(A, genotyped, genomic, blend, tune):
        Gw = trusted_cholesky(_blended(genomic, tuned, A22), NONSINGULAR)
        if Gw is not None:
            break
    else:
        raise ValueError(singular)
    A22_factor = _factor(A22, "H_mat: by the pedigree, some genotyped individuals are identical. Keep one of each.")
    A22_inverse = A22_factor.inverse()
    correction = tau * Gw.inverse() - omega * A22_inverse
    H22_inverse = _factor(correction + A22_inverse, indefinite)
    W = A22_inverse @ H22_inverse.solve(A22_inverse) - A22_inverse
    ratio = -H22_inverse.log_det - A22_factor.log_det
    return DenseStep(A.labels, description, A, genotyped, correction, (W + W.T) / 2, ratio, A.notes, genomic, tuned)


def _first_definite(steps: Iterable[LowRankStep], singular: str, indefinite: str) -> LowRankStep:
    """A sum of covariances is one, so only a mixture that takes something away is factorised to find out."""
    for H in steps:
        try:
            if H.blend.shift < 0 or (H.blend.is_centred and not H.blend.alpha):
                _ = H.blended_inverse
        except np.linalg.LinAlgError:
            continue
        try:
            if H.omega > 1 or not H.tau:
                _ = H.weighted_inverse
        except np.linalg.LinAlgError:
            raise ValueError(indefinite) from None
        return H
    raise ValueError(singular)


def _blended(G: Relationship, blend: Blend, A22: Array) -> Array:
    E, C = blend.border(G)
    return blend.alpha * A22 + blend.beta * G.block(np.arange(G.size)) + E @ C @ E.T


def _factor(matrix: Array, fault: str) -> DenseCholesky:
    factor = trusted_cholesky(matrix, NONSINGULAR)
    if factor is None:
        raise ValueError(fault)
    return factor
