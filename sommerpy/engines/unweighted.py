"""Taking a block-diagonal weight matrix back out of the design, where absorbing it would fill Z.

With W = U'U and independent residuals, the records themselves have the residual σ²Ω, where Ω = W⁻¹. A term that is
nested in the blocks of Ω, such as genotype × trial, then joins them in block-Schur, and only what the blocks share is
left in the equations. For the weighted problem, which is starred,

    log|V*| = log|V| + log|W|,        P* = U⁻ᵀ P U⁻¹,        U⁻¹ = ΩU'.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from sommerpy.base.arrays import Array, Sparse, members
from sommerpy.design.problem import Problem
from sommerpy.engines.base import Evaluation
from sommerpy.engines.equations.splitting import Role, role_of
from sommerpy.engines.reductions import Reduction, Wrapped
from sommerpy.engines.schur import Schur
from sommerpy.linalg.products import gram
from sommerpy.linalg.unlocked import inverse_and_log_det
from sommerpy.relationship.base import Relationship

WIDE = 100  # entries in a row of U, from which the filled design costs more than the blocks


@dataclass(frozen=True, eq=False, repr=False)
class BlockErrors(Relationship):
    """Ω over the records, whose blocks are formed on first use."""

    labels: pd.Index
    U: Sparse
    block_of: Array
    description: str = "covariance of the errors"

    @cached_property
    def blocks(self) -> list[tuple[Array, Array]]:
        """The records of each, and their covariance."""
        roots = ((rows, self.U[rows][:, rows].toarray()) for rows in members(self.block_of))
        return [(rows, inverse_and_log_det(gram(root))[0]) for rows, root in roots]

    @cached_property
    def variances(self) -> Array:  # type: ignore[override]
        variances = np.empty(self.size)
        for rows, block in self.blocks:
            variances[rows] = block.diagonal()
        return variances

    def multiply(self, B: Array) -> Array:
        product = np.empty(B.shape)
        for rows, block in self.blocks:
            product[rows] = block @ B[rows]
        return product

    def block(self, levels: Array) -> Array:
        rows, block = self.blocks[self.block_of[levels[0]]]
        return block if np.array_equal(rows, levels) else super().block(levels)


@dataclass(frozen=True, eq=False)
class SchurByErrors(Schur):
    """Block-Schur over the blocks of Ω."""

    @cached_property
    def environment(self) -> Array:
        errors = self.problem.residual[0].relationship
        assert isinstance(errors, BlockErrors)
        return errors.block_of

    @cached_property
    def roles(self) -> list[Role]:
        return [*(role_of(term, self.environment) for term in self.problem.random), Role(local=True, shared=False)]


@dataclass(eq=False)
class Unweighted(Reduction):
    problem: Problem
    reduced: Problem
    errors: BlockErrors

    @classmethod
    def find(cls, problem: Problem, least_width: float = WIDE) -> Unweighted | None:
        """It pays only if a term lies within the blocks. Otherwise the weighted design has one gram matrix for good."""
        if problem.absorbed is None or problem.working_weights is not None:
            return None
        U, plain = problem.absorbed
        n = len(problem.y)
        residual, *sections = problem.residual
        if sections or residual.shape[0] > 1 or U.nnz < least_width * n or not sparse.issparse(plain.X):
            return None
        errors = BlockErrors(pd.RangeIndex(n), U, connected_components(U, directed=False)[1])
        if not any(role_of(term, errors.block_of).local for term in plain.random):
            return None
        residual = replace(residual, Z=sparse.eye_array(n, format="csr"), relationship=errors)
        return cls(problem, replace(plain, residual=(residual,)), errors)

    def answer(self, inner: Evaluation) -> Evaluation:
        return UnweightedEvaluation(self, inner)


class UnweightedEvaluation(Wrapped):
    def __init__(self, reduction: Unweighted, inner: Evaluation) -> None:
        super().__init__(reduction.problem, inner)
        self.errors = reduction.errors

    @cached_property
    def log_det(self) -> float:  # type: ignore[override]
        return self.inner.log_det + self.problem.log_det_weights

    def solve(self, B: Array, F: Array | None = None) -> tuple[Array, Array]:
        U = self.errors.U
        r, b = self.inner.solve(self.errors.multiply(U.T @ B), F)
        return U @ self.errors.multiply(r), b

    # These are over the weighted records, so they go through `solve`.
    information = Evaluation.information
    quadratic_forms = Evaluation.quadratic_forms
    sandwiches = Evaluation.sandwiches
    diagonals = Evaluation.diagonals
    record_traces = Evaluation.record_traces
