"""The unknowns and the constant design of Henderson's equations, however these are then solved.

W₀ = [X  E  Z(I ⊗ B)] has a row for each record and each hole of a residual grid, whose dummy effects E holds.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Sparse
from sommerpy.design.problem import Problem
from sommerpy.engines.equations.latent import LatentTerm, Size, Unknowns
from sommerpy.engines.equations.residual import ResidualPrecision


@dataclass(frozen=True, eq=False)
class EquationLayout:
    problem: Problem

    @cached_property
    def residual(self) -> ResidualPrecision:
        return ResidualPrecision(self.problem.residual)

    @cached_property
    def unknowns(self) -> Unknowns:
        terms = [LatentTerm(term, term.template) for term in self.problem.random]
        return Unknowns(self.problem.X.shape[1] + self.residual.holes, terms)

    @cached_property
    def design(self) -> Sparse:
        """W₀."""
        X = self._with_holes(self.problem.X)
        Z = [self._with_holes(term.design()) for term in self.unknowns.terms]
        return sparse.hstack([X, self.residual.dummies(), *Z], format="csr")

    def _with_holes(self, part: Sparse) -> Sparse:
        return sparse.vstack([part, sparse.csr_array((self.residual.holes, part.shape[1]))], format="csr")

    def expected_size(self, settled: bool) -> Size:
        """Unless `settled`, no known matrix is factorised to learn its form."""
        n = len(self.problem.y)
        flat = self.unknowns.flat
        sizes = [term.expected_size(settled) for term in self.unknowns.terms]
        size = Size(*np.sum([Size(flat, flat, flat, self.problem.X.nnz, 0), *sizes], axis=0, dtype=float).tolist())
        # Records that share a residual block couple all their effects.
        per_block = self.residual.entries / (n + self.residual.holes) * size.in_design / n
        return size._replace(in_C=min(size.in_C + min(per_block, size.order) ** 2, size.order**2))
