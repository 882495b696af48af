"""An approximate inverse of Henderson's equations, for conjugate gradients.

The fixed effects are solved exactly, before and after the random terms (a symmetric sweep of Gauss and Seidel). A term
has a block F_i for each level, which is what the level's own records say across its coordinates.

A pedigree is factorised from the youngest to the oldest, leaving out only the links between mates. With the Mendelian
variance d_i, an individual passes this to each parent or group:

    K_i = (I + d_i F_i)⁻¹,        F_parent += ¼ K_i F_i
"""

from __future__ import annotations

from typing import Protocol

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array, Sparse
from sommerpy.linalg.cholesky import cholesky
from sommerpy.linalg.operators import Product
from sommerpy.relationship.generations import Generations

UNCHANGED = 0.01  # the most by which the correlations of the fixed effects' equations move under one factor


def _times(blocks: Array, V: Array) -> Array:
    """Each level's block times its rows, in levels × coordinates × columns."""
    return np.asarray(blocks * V if blocks.shape[1] == 1 else blocks @ V)


def _inverses(blocks: Array) -> Array:
    return 1 / blocks if blocks.shape[1] == 1 else np.linalg.inv(blocks)


def _over_levels(M: Sparse, V: Array) -> Array:
    return np.asarray(M @ V.reshape(len(V), -1)).reshape(-1, *V.shape[1:])


class TermSolver(Protocol):
    def solve(self, V: Array, beta: Array) -> Array:
        """For a term's rows of the right-hand side. It may overwrite those of its groups in `beta`."""


class LevelBlocks:
    """Each level by itself."""

    def __init__(self, blocks: Array) -> None:
        self.inverses = _inverses(blocks)

    def solve(self, V: Array, beta: Array) -> Array:
        levels, rank, _ = self.inverses.shape
        return _times(self.inverses, V.reshape(rank, levels, -1).swapaxes(0, 1)).swapaxes(0, 1).reshape(V.shape)


class PedigreeBlocks:
    """`J` is that of the term's groups, if they are in the prior."""

    def __init__(self, generations: Generations, blocks: Array, J: Sparse | None) -> None:
        self.generations = generations
        self.d = generations.mendelian[:, None, None]
        F = blocks[generations.order]
        self.K = np.empty_like(F)
        passed = np.zeros_like(F)
        for members, _, offspring in reversed(generations.each):
            F[members] += _over_levels(offspring.power(2), passed)
            self.K[members] = _inverses(np.eye(F.shape[1]) + self.d[members] * F[members])
            passed[members] = _times(self.K[members], F[members])

        self.columns = np.arange(0) if J is None else np.unique(J.indices)
        if J is not None and len(self.columns):
            rank = F.shape[1]
            count = generations.of_groups.shape[0]
            self.J = J[np.arange(rank * count).reshape(rank, count).T.ravel()][:, self.columns]  # group by group
            of_groups = sparse.block_diag(_over_levels(generations.of_groups.power(2), passed), format="csr")
            self.group_factor = cholesky(self.J.T @ of_groups @ self.J)

    def solve(self, V: Array, beta: Array) -> Array:
        generations = self.generations
        levels, rank, _ = self.K.shape
        right = V.reshape(rank, levels, -1).swapaxes(0, 1)[generations.order]
        passed = np.zeros(right.shape)
        for members, _, offspring in reversed(generations.each):
            passed[members] = _times(self.K[members], right[members] + _over_levels(offspring, passed))

        x = np.zeros((levels + generations.of_groups.shape[0], *right.shape[1:]))
        if len(self.columns):
            at_groups = _over_levels(generations.of_groups, passed).reshape(-1, V.shape[1])
            beta[self.columns] = self.group_factor.solve(beta[self.columns] + self.J.T @ at_groups)
            x[levels:] = (self.J @ beta[self.columns]).reshape(x[levels:].shape)
        for members, parents, _ in generations.each:
            x[members] = self.d[members] * passed[members] + _times(self.K[members], _over_levels(parents, x))
        right[generations.order] = x[:levels]
        return right.swapaxes(0, 1).reshape(V.shape)


class FixedFactor:
    """The factor of the fixed effects' equations at a unit diagonal. It serves for as long as they hardly change."""

    def __init__(self) -> None:
        self._matrix: Sparse | None = None

    def of(self, C: Sparse) -> FixedSolver:
        diagonal = C.diagonal()
        columns = np.flatnonzero(diagonal)
        scales = sparse.diags_array(diagonal[columns] ** -0.5)
        matrix = sparse.csr_array(scales @ C[columns][:, columns] @ scales)
        if self._matrix is None or np.abs((matrix - self._matrix).data).max(initial=0) > UNCHANGED:
            self._matrix = matrix
            self._solve = cholesky(matrix).solve
        return FixedSolver(columns, diagonal[columns, None] ** -0.5, self._solve)


class FixedSolver:
    def __init__(self, columns: Array, scales: Array, solve: Product) -> None:
        self.columns = columns
        self.scales = scales
        self._solve = solve

    def solve(self, V: Array) -> Array:
        """Zero for the groups, which are not in the design."""
        x = np.zeros(V.shape)
        if len(self.columns):
            x[self.columns] = self.scales * self._solve(self.scales * V[self.columns])
        return x


class Preconditioner:
    """`coupling` is the block of C between the fixed effects and the others."""

    def __init__(self, fixed: FixedSolver, coupling: Sparse, terms: list[tuple[slice, TermSolver]]) -> None:
        self.fixed = fixed
        self.coupling = coupling
        self.terms = terms

    def __call__(self, V: Array) -> Array:
        flat = self.coupling.shape[0]
        first = self.fixed.solve(V[:flat])
        x = V.copy()
        x[flat:] -= self.coupling.T @ first
        for span, term in self.terms:
            x[span] = term.solve(x[span], x[:flat])
        x[self.fixed.columns] = (first - self.fixed.solve(self.coupling @ x[flat:]))[self.fixed.columns]
        return x
