"""Henderson's equations as products. C is never assembled:

C v = W'R⁻¹(W v) + (Q ⊗ Q_A) v + Δv,      the prior applied as Q on coordinates and Q_A on levels
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from itertools import combinations_with_replacement

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array, Sparse
from sommerpy.covariance.structure import Kronecker
from sommerpy.engines.equations.groups import GroupPrior
from sommerpy.engines.equations.latent import LatentTerm
from sommerpy.engines.equations.layout import EquationLayout
from sommerpy.engines.equations.patterns import Pattern, kronecker_values
from sommerpy.engines.preconditioner import FixedFactor, LevelBlocks, PedigreeBlocks, Preconditioner, TermSolver

WIDEST_BLOCK = 40  # a term with more coordinates, such as a spatial one, is preconditioned by its diagonal
DEEPEST = 300  # generations, each of which costs a few calls in every step


class TensorPrior:
    """One term's Q ⊗ Q_A, which occupies the rows `span` of C."""

    def __init__(self, term: LatentTerm, covariance: Kronecker, span: slice) -> None:
        self.term = term
        self.span = span
        self.rank = term.rank
        self.levels = (span.stop - span.start) // term.rank
        self.root = term.root_pattern.matrix(term.root_values(covariance))
        self.shapes = [shape.latent for shape in covariance.shapes]
        self.is_white = all(shape.core.is_identity for shape in self.shapes)
        cores = [shape.core.entries for shape in self.shapes]
        self.Q = Pattern.kronecker(cores).matrix(kronecker_values(cores))

    @property
    def log_det(self) -> float:
        order = self.rank * self.levels
        from_Q = sum(order / shape.root.shape[1] * shape.core.log_det for shape in self.shapes)
        split = self.term.split
        return float(self.rank * (self.term.known.log_det if split is None else split.log_det()) + from_Q)

    def add_product(self, V: Array, image: Array) -> None:
        table = V[self.span] if self.is_white else self.Q @ V[self.span].reshape(self.rank, -1)
        table = table.reshape(self.rank, self.levels, -1)
        image = image[self.span].reshape(table.shape)
        Q_A = self.term.known.precision
        for coordinate, total in zip(table, image):
            total += coordinate if Q_A is None else Q_A @ coordinate
        split = self.term.split
        if split is not None:
            products = split.block_times(np.hstack(list(table[:, split.levels])))
            image[:, split.levels] += np.stack(np.hsplit(products, self.rank))

    @cached_property
    def _block_diagonal(self) -> Array:
        split = self.term.split
        return np.zeros(self.levels) if split is None else np.bincount(split.levels, split.block_diagonal, self.levels)

    @cached_property
    def level_diagonal(self) -> Array:
        Q_A = self.term.known.precision
        return np.asarray((1.0 if Q_A is None else Q_A.diagonal()) + self._block_diagonal)

    def solver(self, W: sparse.csc_array, RW: sparse.csc_array, diagonal: Array, J: Sparse | None) -> TermSolver:
        """An approximate inverse of the term's block of C, which has this diagonal."""
        if self.rank > WIDEST_BLOCK:
            return LevelBlocks(diagonal[self.span, None, None])
        firsts = range(self.span.start, self.span.stop, self.levels)
        left = [W[:, first : first + self.levels] for first in firsts]
        right = [RW[:, first : first + self.levels] for first in firsts]
        blocks = np.empty((self.levels, self.rank, self.rank))
        for a, b in combinations_with_replacement(range(self.rank), 2):
            blocks[:, a, b] = blocks[:, b, a] = left[a].multiply(right[b]).sum(axis=0)
        pedigree = self.term.term.relationship.ancestry
        if pedigree is None or not self.is_white or (pedigree.depths.max() > DEEPEST and J is None):
            return LevelBlocks(blocks + np.multiply.outer(self.level_diagonal, self.Q.toarray()))
        blocks += np.multiply.outer(np.maximum(self._block_diagonal, 0.0), np.eye(self.rank))
        return PedigreeBlocks(pedigree.generations, blocks, J)


class Unassembled:
    """C at one point."""

    def __init__(
        self, layout: EquationLayout, covariances: Sequence[Kronecker], R_inverse: Sparse, groups: list[GroupPrior]
    ) -> None:
        unknowns = layout.unknowns
        self.flat = unknowns.flat
        self.priors = [TensorPrior(*parts) for parts in zip(unknowns.terms, covariances, unknowns.spans)]
        self.groups = groups
        self.root = sparse.block_diag([sparse.eye_array(self.flat), *(p.root for p in self.priors)], format="csr")
        self.W = layout.design @ self.root
        self.RW = R_inverse @ self.W

        self.diagonal = self.W.multiply(self.RW).sum(axis=0)
        for prior in self.priors:
            self.diagonal[prior.span] += np.outer(prior.Q.diagonal(), prior.level_diagonal).ravel()
        for group in groups:
            self.diagonal[: group.J.shape[1]] += group.fixed_diagonal()

    def multiply(self, V: Array) -> Array:
        image = np.ascontiguousarray(self.RW.T @ (self.W @ V))
        for prior in self.priors:
            prior.add_product(V, image)
        for group in self.groups:
            group.add_product(V, image)
        return image

    def preconditioner(self, fixed: FixedFactor) -> Preconditioner:
        W = self.W.tocsc()
        RW = self.RW.tocsc()
        rows = sparse.csr_array(W[:, : self.flat].T @ self.RW)
        J = {group.part.term: group.J for group in self.groups}
        terms = [(prior.span, prior.solver(W, RW, self.diagonal, J.get(i))) for i, prior in enumerate(self.priors)]
        return Preconditioner(fixed.of(rows[:, : self.flat]), rows[:, self.flat :], terms)
