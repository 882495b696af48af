"""The work and memory of block-Schur, from the sizes of its blocks and of its border."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array, Sparse, number_rows, with_values
from sommerpy.design.problem import Problem, Term
from sommerpy.engines.base import Cost
from sommerpy.engines.equations.congruence import WORTH_COMPILING
from sommerpy.engines.equations.latent import Unknowns
from sommerpy.engines.equations.storage import SparseStorage
from sommerpy.engines.equations.system import KEPT_ENTRIES, sandwich_bytes

# What work outside BLAS costs in one iteration, in flops of a dense product.
BLOCK_START = 6e7
BLOCK_ENTRY = 1500
SCATTER = 150
SPARSE_ENTRY = 1500
DENSE_ENTRY = 500


@dataclass(frozen=True, eq=False)
class SchurSize:
    problem: Problem
    in_block: Sparse  # blocks × records
    local: list[Term]  # those that have a part in the blocks
    outline: Unknowns  # of the border

    @cached_property
    def _fingerprints(self) -> list[Sparse]:
        """For X and the Z of each term of the border: a random sum of each column over each block that has it."""
        in_block = with_values(self.in_block, np.random.default_rng(0).uniform(1, 2, self.in_block.nnz))
        return [
            in_block @ abs(design) for design in [self.problem.X, *(latent.term.Z for latent in self.outline.terms)]
        ]

    @cached_property
    def _widths(self) -> Array:
        """About how many distinct columns each block has."""
        sums = sparse.hstack(self._fingerprints, format="coo")
        _, firsts = np.unique(number_rows([sums.row, sums.data]), return_index=True)
        return np.bincount(sums.row[firsts], minlength=sums.shape[0]).astype(float)

    @cached_property
    def reach(self) -> Array:
        """For each block, about how many columns of the border its records have."""
        reaches = np.array([1.0, *(latent.reach for latent in self.outline.terms)])
        return reaches @ np.array([np.diff(sums.indptr) for sums in self._fingerprints])

    @cached_property
    def border(self) -> tuple[float, float]:
        """Its order, and the entries of its dense known matrices."""
        sizes = [latent.expected_size() for latent in self.outline.terms]
        return self.outline.flat + sum(size.order for size in sizes), sum(size.in_dense_blocks for size in sizes)

    def block_cost(self) -> Cost:
        sizes = np.diff(self.in_block.indptr).astype(float)
        squares = sizes @ sizes
        scattered = self.reach @ self.reach
        in_grams = self._widths @ self._widths
        dense_kernels = sum(not term.relationship.is_identity for term in self.local)
        return Cost(
            flops=4 * np.sum(sizes**3) + BLOCK_ENTRY * squares + BLOCK_START * len(sizes) + SCATTER * scattered,
            bytes=8 * ((2 + dense_kernels) * squares + 6 * sizes.max() ** 2) + 24 * in_grams,
            kept=8 * (squares + in_grams),
        )

    def dense_cost(self) -> Cost:
        order, _ = self.border
        levels = self.outline.flat + float(sum(latent.rank * latent.term.shape[1] for latent in self.outline.terms))
        flops = 1.2 * order**3 + DENSE_ENTRY * levels**2 + len(self.problem.parameters) * order**2
        blocks = self.block_cost()
        # In a small problem the inverse is carried to all pairs of the blocks' columns.
        stacked = self._widths.sum()
        carried = stacked * (order + stacked) if stacked * levels < WORTH_COMPILING else 0.0
        kept_inverse = levels**2 if levels**2 <= KEPT_ENTRIES else 0.0
        return Cost(
            flops=blocks.flops + flops,
            bytes=blocks.bytes + 8 * (2 * order**2 + levels**2 + carried) + sandwich_bytes(self.problem, order),
            kept=blocks.kept + 8 * (order**2 + kept_inverse),
        )

    def sparse_cost(self, storage: SparseStorage, factors: int) -> Cost:
        blocks = self.block_cost()
        analysis = storage.analysis()
        entries = storage.pattern.nnz
        solves = 2 * analysis.entries * len(self.problem.parameters)
        in_solves = sandwich_bytes(self.problem, self.border[0])
        return Cost(
            flops=blocks.flops + 4 * analysis.flops + SPARSE_ENTRY * entries + solves,
            bytes=blocks.bytes + factors * analysis.bytes + 40 * entries + in_solves,
            kept=blocks.kept + 8 * (factors * analysis.entries + entries),
        )
