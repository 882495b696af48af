"""The unknowns and the constant design of Henderson's equations, however these are then solved.

W₀ = [X  E  Z(I ⊗ B)] has a row for each record and each hole of a residual grid, whose dummy effects E holds.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Sparse, narrowed
from sommerpy.design.groups import plain_part
from sommerpy.design.problem import Problem
from sommerpy.engines.equations.latent import EquationSize, LatentTerm, Storage, Unknowns
from sommerpy.engines.equations.residual import ResidualPrecision


@dataclass(frozen=True, eq=False)
class EquationLayout:
    """`storage` and `may_split` are as for `LatentTerm`."""

    problem: Problem
    storage: Storage | None = None
    may_split: bool = False

    @cached_property
    def residual(self) -> ResidualPrecision:
        return ResidualPrecision(self.problem.residual, is_weighted=self.problem.working_weights is not None)

    @cached_property
    def unknowns(self) -> Unknowns:
        terms = [
            LatentTerm(term, term.template, self.storage, may_split=self.may_split) for term in self.problem.random
        ]
        return Unknowns(self.problem.X.shape[1] + self.residual.holes, terms)

    @cached_property
    def design(self) -> Sparse:
        """W₀."""
        X = self._with_holes(plain_part(self.problem.X))
        Z = [self._with_holes(term.design()) for term in self.unknowns.terms]
        return narrowed(sparse.hstack([X, self.residual.dummies(), *Z], format="csr"))

    def stored(self, storage: Storage) -> EquationLayout:
        """The same, for equations that are factorised in this form."""
        layout = EquationLayout(self.problem, storage)
        vars(layout)["residual"] = self.residual
        return layout

    def _with_holes(self, part: Sparse) -> Sparse:
        empty_rows = sparse.csr_array((self.residual.holes, part.shape[1]))
        return sparse.vstack([part, empty_rows], format="csr")

    def expected_size(self, may_factorise: bool) -> EquationSize:
        """The guess is better if the known matrices may be factorised to learn their form."""
        n = len(self.problem.y)
        flat = self.unknowns.flat
        in_X = plain_part(self.problem.X).nnz
        fixed = EquationSize(order=flat, width=flat, in_C=flat, in_design=in_X, in_dense_blocks=0)
        random = [term.expected_size(may_factorise) for term in self.unknowns.terms]
        totals = np.sum([fixed, *random], axis=0, dtype=float)
        size = EquationSize(*totals.tolist())

        # Records that share a residual block couple all their effects.
        block_records = self.residual.entries / (n + self.residual.holes)
        block_effects = min(block_records * size.in_design / n, size.order)
        return size._replace(in_C=min(size.in_C + block_effects**2, size.order**2))
