"""The block-Schur engine: one dense block for each environment, and a border for what they share.

A factor with loadings and a diagonal, K = ΛΛ' + Ψ, splits its term in two. The Ψ part, the residual and any term
nested in the environments give a block-diagonal V₀ = ⊕ V_e over the records. The k·m latent scores behind Λ, the fixed
effects and all other terms form the border W, with the Schur complement C = W'V₀⁻¹W + prior:

    log|V| + log|X'V⁻¹X| = Σ log|V_e| + log|C| − log|prior|,        P_ee = V_e⁻¹ − V_e⁻¹ W_e C⁻¹ W_e' V_e⁻¹.

W stays sparse, over the levels. Where A has a dense root B, it is applied to C as a whole.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array, Sparse
from sommerpy.base.memory import require_memory
from sommerpy.covariance.structure import Kronecker
from sommerpy.engines.base import Cost, Diagonals, Engine, Evaluation, Ineligible
from sommerpy.engines.direct import Direct
from sommerpy.engines.equations.kernels import DenseKernel, SparseKernel, kernel_of
from sommerpy.engines.equations.latent import LatentTerm, Unknowns
from sommerpy.engines.equations.patterns import Pattern, determines, split_into
from sommerpy.engines.equations.splitting import Role, SplitCovariance, role_of, splittable
from sommerpy.engines.equations.storage import Equations
from sommerpy.linalg.cholesky import DenseCholesky
from sommerpy.linalg.products import product
from sommerpy.linalg.rounding import EPSILON
from sommerpy.linalg.threads import share_out


class EnvironmentBlock(NamedTuple):
    records: Array
    kernels: dict[int, SparseKernel | DenseKernel]  # by the position of the term
    W0: Sparse  # the block's rows, on the columns that it touches
    root: Pattern  # of Λ, from those columns to `columns`
    entries: Array  # where the entries of `root` lie among those of Λ
    columns: Array  # of W

    def within(self, order: int) -> Array:
        """Where the block's columns meet in a flattened matrix over the whole border."""
        return np.add.outer(self.columns * order, self.columns)


class FactoredBlock(NamedTuple):
    block: EnvironmentBlock
    inverse: Array  # V_e⁻¹
    W: Sparse

    def projection(self, S: Array) -> tuple[Array, Array]:
        """P_ee and Y = V_e⁻¹ W_e S, given S = C⁻¹ over the border's levels."""
        Y = self.inverse @ (self.W @ S.take(self.block.within(len(S))))
        P = self.inverse - self.inverse @ (self.W @ Y.T)
        return P, Y


class BlockShare(NamedTuple):
    """What one block adds to the likelihood and to C."""

    factored: FactoredBlock
    log_det: float  # log|V_e|
    rounding: float  # of that
    gram: Array  # W_e'V_e⁻¹W_e
    positions: Array  # of its entries, in the flattened border


class BlockTraces(NamedTuple):
    at_root: Array  # W₀'V₀⁻¹WC⁻¹, at the block's entries of Λ
    local: dict[int, Array]  # the traces within the block, by the position of the term


@dataclass(frozen=True, eq=False)
class Schur(Engine):
    name = "henderson"

    @property
    def solver(self) -> str:
        return "blockSchur"

    @cached_property
    def environment(self) -> Array:
        """The block of each record: its level in the first factor of a related term that can be split."""
        n = len(self.problem.y)
        for term in self.problem.random:
            if term.relationship.is_identity:
                continue
            record = np.repeat(np.arange(n), np.diff(term.Z.indptr))
            for level in splittable(term).values():
                if determines(record, level):
                    of_record = np.full(n, -1)
                    of_record[record] = level
                    _, numbers = np.unique(of_record, return_inverse=True)
                    return numbers
        raise Ineligible("Block-Schur needs a random term with Gu and a factor such as fam, rrm, dsm or csm.")

    @cached_property
    def roles(self) -> list[Role]:
        roles = [role_of(term, self.environment) for term in self.problem.terms]
        if any(role.shared for role in roles[len(self.problem.random) :]):
            raise Ineligible("Block-Schur needs residuals that are independent between the levels of the split factor.")
        return roles

    @cached_property
    def border(self) -> list[int]:
        return [position for position, role in enumerate(self.roles) if role.shared]

    @cached_property
    def unknowns(self) -> Unknowns:
        shared = []
        for position in self.border:
            term = self.problem.terms[position]
            split = self.roles[position].split(term.template)
            if split is not None:
                shared.append(LatentTerm(term, split.shared, folded=False))
        return Unknowns(self.problem.X.shape[1], shared)

    def least_cost(self) -> Cost:
        sizes = np.bincount(self.environment).astype(float)
        flat = self.unknowns.flat
        rank = sum(latent.rank for latent in self.unknowns.terms)
        w = flat + float(sum(latent.rank * latent.term.shape[1] for latent in self.unknowns.terms))
        touched = np.minimum(rank * sizes + flat, w)  # the columns of the border that each block reaches
        products = 4 * sizes**3 + 2 * sizes**2 * touched
        blocks = products + 600 * sizes**2 + 300 * touched**2 + 3e7
        solves = len(self.problem.parameters) * (4 * sizes @ sizes + 2 * w**2)
        return Cost(
            flops=blocks.sum() + 8 * w**3 + 1000 * w**2 + solves,
            bytes=8 * (5 * sizes @ sizes + 7 * w**2),
        )

    @cached_property
    def blocks(self) -> list[EnvironmentBlock]:
        designs = [term.design() for term in self.unknowns.terms]
        W0 = sparse.hstack([self.problem.X, *designs], format="csr")
        order = np.argsort(self.environment, kind="stable")
        by_environment = split_into(order, np.bincount(self.environment))
        return [self._block(records, W0[records]) for records in by_environment]

    def _block(self, records: Array, W0: Sparse) -> EnvironmentBlock:
        kernels = {}
        for position, (term, role) in enumerate(zip(self.problem.terms, self.roles)):
            if not role.local:
                continue
            Z = term.Z[records]
            if Z.nnz:
                kernels[position] = kernel_of(replace(term, Z=Z))
        root = self.unknowns.root_pattern
        touched = np.unique(W0.indices)
        entries = np.flatnonzero(np.isin(root.rows, touched))
        row_of = np.searchsorted(touched, root.rows[entries])
        columns, column_of = np.unique(root.columns[entries], return_inverse=True)
        pattern = Pattern(row_of, column_of, (len(touched), len(columns)))
        return EnvironmentBlock(records, kernels, W0[:, touched], pattern, entries, columns)

    def to_latent(self, M: Array) -> Array:
        """Rows over the border's levels to rows over its latent effects: diag(I, I ⊗ B)' M."""
        return self._through_roots(M, forward=True)

    def to_levels(self, M: Array) -> Array:
        """The way back: diag(I, I ⊗ B) M."""
        return self._through_roots(M, forward=False)

    def _through_roots(self, M: Array, forward: bool) -> Array:
        first = self.unknowns.flat
        parts = [M[:first]]
        for latent in self.unknowns.terms:
            B = latent.known.root
            if B is not None and forward:
                B = B.T
            height = latent.term.shape[1] if B is None else B.shape[1]
            for _ in range(latent.rank):
                rows = M[first : first + height]
                parts.append(rows if B is None else product(B, rows))
                first += height
        return np.vstack(parts)

    @cached_property
    def _unsplit(self) -> Direct:
        direct = Direct(self.problem, self.reml, self.control)
        require_memory(direct.cost().bytes, "A negative correlation under block-Schur", "Set solve.blockSchur='off'.")
        return direct

    def at(self, covariances: tuple[Kronecker, ...]) -> Evaluation:
        splits = []
        for role, sigma in zip(self.roles, covariances):
            split = role.split(sigma)
            if split is None:
                return self._unsplit.at(covariances)
            splits.append(split)
        return SchurEvaluation(self, covariances, splits)


class SchurEvaluation(Evaluation):
    def __init__(self, engine: Schur, covariances: tuple[Kronecker, ...], splits: list[SplitCovariance]) -> None:
        self.engine = engine
        self.problem = engine.problem
        self.covariances = covariances
        self.local = [split.local for split in splits]
        self.shared = [splits[position].shared for position in engine.border]
        self.order = engine.unknowns.root_pattern.shape[1]

        latent = engine.unknowns.at(self.shared)
        self.log_det = -latent.log_det
        self._block_rounding = 0.0
        self.blocks: list[FactoredBlock] = []
        gram = np.zeros((self.order, self.order))
        for share in share_out(partial(self._factorise, latent.root), engine.blocks):
            np.add.at(gram.ravel(), share.positions.ravel(), share.gram.ravel())
            self.log_det += share.log_det
            self._block_rounding += share.rounding
            self.blocks.append(share.factored)

        data = engine.to_latent(engine.to_latent(gram).T)
        self.system = Equations(engine, engine.unknowns.dense_storage(), data, latent.prior)
        self.log_det += self.system.objective.log_det

    def _block_covariance(self, block: EnvironmentBlock, first_term: int = 0) -> Array:
        """V_e, or the part of it that is due to the terms from this position on."""
        size = len(block.records)
        V = np.zeros((size, size))
        for position, kernel in block.kernels.items():
            if position >= first_term:
                kernel.add_to(V, self.local[position])
        return V

    def _factorise(self, root: Array, block: EnvironmentBlock) -> BlockShare:
        V = self._block_covariance(block)
        variances = V.diagonal().copy()
        factor = DenseCholesky(V, overwrite=True)
        inverse = factor.inverse()
        W = block.W0 @ block.root.matrix(root[block.entries])
        return BlockShare(
            factored=FactoredBlock(block, inverse, W),
            log_det=factor.log_det,
            rounding=EPSILON * float(variances @ inverse.diagonal()),
            gram=W.T @ (W.T @ inverse).T,
            positions=block.within(self.order),
        )

    def _over_levels(self, S: Array) -> Array:
        """A symmetric matrix over the latent effects, carried to the border's levels."""
        return self.engine.to_levels(self.engine.to_levels(S).T)

    @cached_property
    def rounding(self) -> float:
        return self._block_rounding + self.system.rounding()

    def solve(self, B: Array, F: Array | None = None) -> tuple[Array, Array]:
        def right_side(factored: FactoredBlock) -> Array:
            return factored.W.T @ (factored.inverse @ B[factored.block.records])

        right = np.zeros((self.order, B.shape[1]))
        for part, factored in zip(share_out(right_side, self.blocks), self.blocks):
            right[factored.block.columns] += part
        latent = self.system.solve(self.engine.to_latent(right), F)
        x = self.engine.to_levels(latent)
        r = np.empty(B.shape)

        def fill(factored: FactoredBlock) -> None:
            block = factored.block
            residuals = B[block.records] - factored.W @ x[block.columns]
            r[block.records] = factored.inverse @ residuals

        list(share_out(fill, self.blocks))
        p = self.problem.X.shape[1]
        return r, x[:p]

    def diagonals(self) -> Diagonals:
        S = self._over_levels(self.system.inverse)
        values = np.empty((3, len(self.problem.y)))
        for factored in self.blocks:
            P, _ = factored.projection(S)
            R = self._block_covariance(factored.block, first_term=len(self.problem.random))
            values[:, factored.block.records] = Diagonals.of_blocks(P, R)
        return Diagonals(*values)

    def _block_traces(self, S: Array, factored: FactoredBlock) -> BlockTraces:
        block = factored.block
        P, Y = factored.projection(S)
        local = {}
        for position, kernel in block.kernels.items():
            local[position] = kernel.traces(P, self.local[position]) / 2  # a kernel expects half of P
        at_root = (block.W0.T @ Y)[block.root.rows, block.root.columns]
        return BlockTraces(at_root, local)

    def traces(self) -> Array:
        unknowns = self.engine.unknowns
        slices = self.problem.slices
        inverse = self.system.objective_inverse()
        S = np.ascontiguousarray(self._over_levels(inverse))

        traces = np.zeros(len(self.problem.parameters))
        at_root = np.zeros(len(unknowns.root_pattern))
        by_block = share_out(partial(self._block_traces, S), self.blocks)
        for found, block in zip(by_block, self.engine.blocks):
            at_root[block.entries] += found.at_root
            for position, part in found.local.items():
                traces[slices[position]] += part

        at_prior = self.system.storage.at_prior(inverse)
        shared = unknowns.traces(self.shared, at_root[unknowns.flat :], at_prior)
        for position, part in zip(self.engine.border, shared):
            traces[slices[position]] += part
        return traces
