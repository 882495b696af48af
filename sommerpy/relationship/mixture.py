"""Solving with α A₂₂ + β G + E C E' without a matrix over the genotyped, where G = U Λ U' + D.

Markers have U = Z, their shares for Λ, and no D. APY has U = B, Λ = G_cc and its diagonal D. With N = α A₂₂ + β D:

    (N + β U Λ U')⁻¹ = N⁻¹ − β N⁻¹ U K⁻¹ U' N⁻¹,        K = Λ⁻¹ + β U' N⁻¹ U

The same identity then adds the two columns E, by which G is shifted and centred.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array, Matrix, spans
from sommerpy.base.memory import require_memory
from sommerpy.base.progress import fitting, tick
from sommerpy.genotypes.storage import ALL
from sommerpy.linalg.cholesky import DenseCholesky, mirrored
from sommerpy.linalg.operators import Product
from sommerpy.linalg.products import product
from sommerpy.relationship.apy import ProvenAndYoung
from sommerpy.relationship.genomic import Genomic
from sommerpy.relationship.pedigree import Pedigree
from sommerpy.relationship.pedigree_block import PedigreeBlock
from sommerpy.relationship.roots import NONSINGULAR

WORTH_PACKING = 2 * 10**7  # calls
SQUARES = 4  # matrices of the order of Λ that may be held at once


class LowRankForm(NamedTuple):
    """U Λ U' + D."""

    read: Callable[[Array | slice, slice], Array]  # a block of U
    times: Product
    transposed_times: Product
    precision: Matrix  # Λ⁻¹
    log_det: float  # log|Λ|
    D: Array

    @classmethod
    def of(cls, G: Genomic | ProvenAndYoung) -> LowRankForm:
        if isinstance(G, ProvenAndYoung):
            B = G.B
            core = G.core_factor
            return cls(lambda i, j: B[i, j], B.dot, B.T.dot, core.inverse(), core.log_det, G.m)
        Z = G.Z
        if np.prod(Z.calls.shape) > WORTH_PACKING:
            from sommerpy.genotypes.packed import PackedCalls

            Z = PackedCalls.of(Z)
        shares = G.shares[:, 0]
        precision = sparse.diags_array(1 / shares)
        return cls(Z.read, Z.times, Z.transposed_times, precision, float(np.log(shares).sum()), np.zeros(G.size))

    def sandwich(self, times: Product) -> Array:
        """U'MU, for the symmetric M with this product."""
        order = self.precision.shape[0]
        runs = spans(order, int(np.clip(2**24 // len(self.D), 64, 512)))
        total = np.empty((order, order), order="F")
        with fitting(is_wanted=True):
            for k, run in enumerate(runs):
                image = times(self.read(ALL, run))
                for later in runs[k:]:
                    tick(detail=f"single step: {run.start:,} of {order:,} columns prepared")
                    total[later, run] = product(self.read(ALL, later).T, image)
        return mirrored(total)


def require_marker_space(G: Genomic | ProvenAndYoung) -> None:
    order = len(G.core if isinstance(G, ProvenAndYoung) else G.centres)
    job = f"H_mat: working with {order:,} markers or core individuals"
    require_memory(8.0 * SQUARES * order**2, job, "Use fewer markers, or APY with a smaller core.")


class Inverse(NamedTuple):
    """Of a mixture."""

    solve: Product
    log_det: float  # of the mixture itself


class Mixtures:
    """What the mixtures of one pedigree and one G share."""

    def __init__(self, pedigree: Pedigree, genotyped: Array, G: Genomic | ProvenAndYoung) -> None:
        self.G = G
        self._noisy = partial(PedigreeBlock, pedigree, genotyped)
        self.A22 = PedigreeBlock(pedigree, genotyped)

    @cached_property
    def U(self) -> LowRankForm:
        require_marker_space(self.G)
        return LowRankForm.of(self.G)

    @cached_property
    def gram(self) -> Array:
        """U'A₂₂⁻¹U."""
        return self.U.sandwich(self.A22.solve)

    def inverse(self, alpha: float, beta: float, E: Array, C: Array) -> Inverse:
        """`LinAlgError` unless the mixture is positive definite."""
        base = self._of_apy(beta) if alpha == 0 else self._unshifted(alpha, beta)
        solved = base.solve(E)
        small = np.eye(len(C)) + C @ (E.T @ solved)
        values = np.linalg.eigvals(small).real
        if not values.min() > NONSINGULAR * values.max():
            raise np.linalg.LinAlgError("The matrix is not positive definite.")
        update = solved @ np.linalg.solve(small, C)
        return Inverse(lambda V: base.solve(V) - update @ (solved.T @ V), base.log_det + float(np.log(values).sum()))

    def _of_apy(self, beta: float) -> Inverse:
        G = self.G
        if not (isinstance(G, ProvenAndYoung) and beta > 0):
            raise np.linalg.LinAlgError("The matrix is not positive definite.")
        return Inverse(lambda V: G.solve(V) / beta, G.log_det + G.size * np.log(beta))

    def _unshifted(self, alpha: float, beta: float) -> Inverse:
        if alpha < 0:
            raise np.linalg.LinAlgError("The matrix is not positive definite.")
        U = self.U
        N = self._noisy(beta / alpha * U.D) if U.D.any() else self.A22  # over α
        K = beta / alpha * (self.gram if N is self.A22 else U.sandwich(N.solve))
        K += U.precision
        factor = DenseCholesky(K, overwrite=True)

        def solve(V: Array) -> Array:
            first = N.solve(V)
            effects = factor.solve(U.transposed_times(first))
            return (first - beta / alpha * N.solve(U.times(effects))) / alpha

        return Inverse(solve, N.log_det + len(U.D) * np.log(alpha) + U.log_det + factor.log_det)
