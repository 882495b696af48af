"""The block-Schur engine: one dense block for each environment, and a border for what they share.

A factor with loadings and a diagonal, K = ΛΛ' + Ψ, splits its term in two. The Ψ part, the residual and any term
nested in the environments give a block-diagonal V₀ = ⊕ V_e over the records. The k·m latent scores behind Λ, the fixed
effects and all other terms form the border W, with the Schur complement C = W'V₀⁻¹W + prior:

    log|V| + log|X'V⁻¹X| = Σ log|V_e| + log|C| − log|prior|,        P_ee = V_e⁻¹ − V_e⁻¹ W_e C⁻¹ W_e' V_e⁻¹.

W stays sparse, over the levels. Where A has a dense root B, it is applied to C as a whole.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array, Sparse
from sommerpy.base.memory import require_memory
from sommerpy.covariance.entries import Entries
from sommerpy.covariance.shape import LatentShape
from sommerpy.covariance.structure import Kronecker
from sommerpy.design.problem import Term
from sommerpy.engines.base import Cost, Diagonals, Engine, Evaluation, Ineligible
from sommerpy.engines.direct import Direct
from sommerpy.engines.equations.kernels import DenseKernel, SparseKernel, kernel_of
from sommerpy.engines.equations.latent import LatentTerm, Unknowns
from sommerpy.engines.equations.patterns import Pattern, determines, independent_groups
from sommerpy.engines.equations.storage import DenseStorage, Equations
from sommerpy.linalg.cholesky import DenseCholesky
from sommerpy.linalg.products import product
from sommerpy.linalg.threads import share_out


class Role(NamedTuple):
    """Where a term goes: into the blocks, into the border, or into both when it is split at the factor `axis`."""

    local: bool
    shared: bool
    axis: int | None = None

    def parts(self, sigma: Kronecker) -> tuple[Kronecker, Kronecker] | None:
        """The local and the shared covariance. None where the factor has no such form, as `csm` has not for ρ < 0."""
        if self.axis is None:
            return sigma, sigma
        if (shape := sigma.shapes[self.axis].low_rank()) is None:
            return None
        k = shape.root.shape[1] - shape.size
        local, shared = (
            Kronecker((*sigma.shapes[: self.axis], LatentShape.of_root(root), *sigma.shapes[self.axis + 1 :]))
            for root in (_columns(shape.root, k, k + shape.size), _columns(shape.root, 0, k))
        )
        return local, shared


def _columns(root: Entries, first: int, stop: int) -> Entries:
    kept = np.flatnonzero((first <= root.columns) & (root.columns < stop))
    shape = (root.shape[0], stop - first)
    return Entries(shape, root.rows[kept], root.columns[kept] - first, root.values[kept], root.jacobian[:, kept])


def _splits(term: Term) -> list[tuple[int, Array]]:
    """The factors that have loadings and a diagonal, each with its level for every entry of Z."""
    indices = np.unravel_index(term.Z.indices // term.shape[1], term.template.sizes)
    return [(axis, indices[axis]) for axis, s in enumerate(term.template.shapes) if s.size > 1 and s.low_rank()]


def _role(term: Term, environment: Array) -> Role:
    of_entry = np.repeat(environment, np.diff(term.Z.indptr))
    if determines(independent_groups(term, term.Z.indices), of_entry):
        return Role(local=True, shared=False)
    axis = next((axis for axis, index in _splits(term) if determines(index, of_entry)), None)
    return Role(local=axis is not None, shared=True, axis=axis)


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
        """P_ee and V_e⁻¹ W_e S, given S = C⁻¹ over the border's levels."""
        Y = self.inverse @ (self.W @ S.take(self.block.within(len(S))))
        return self.inverse - self.inverse @ (self.W @ Y.T), Y


@dataclass(frozen=True, eq=False)
class Schur(Engine):
    name = "henderson"

    @property
    def solver(self) -> str:
        return "blockSchur"

    @cached_property
    def environment(self) -> Array:
        """The block of each record: its level in the first factor of a related term that can be split."""
        for term in self.problem.random:
            record = np.repeat(np.arange(term.Z.shape[0]), np.diff(term.Z.indptr))
            for _, index in () if term.relationship.is_identity else _splits(term):
                if determines(record, index):
                    environment = np.full(term.Z.shape[0], -1)
                    environment[record] = index
                    return np.unique(environment, return_inverse=True)[1]
        raise Ineligible("Block-Schur needs a random term with Gu and a factor such as fam, rrm, dsm or csm.")

    @cached_property
    def roles(self) -> list[Role]:
        roles = [_role(term, self.environment) for term in self.problem.terms]
        if any(role.shared for role in roles[len(self.problem.random) :]):
            raise Ineligible("Block-Schur needs residuals that are independent between the levels of the split factor.")
        return roles

    @cached_property
    def border(self) -> list[int]:
        return [position for position, role in enumerate(self.roles) if role.shared]

    @cached_property
    def unknowns(self) -> Unknowns:
        terms = [(self.problem.terms[position], self.roles[position]) for position in self.border]
        shared = [LatentTerm(t, parts[1], folded=False) for t, role in terms if (parts := role.parts(t.template))]
        return Unknowns(self.problem.X.shape[1], shared)

    def least_cost(self) -> Cost:
        sizes, terms = np.bincount(self.environment).astype(float), self.unknowns.terms
        w, rank = self.unknowns.flat + float(sum(t.rank * t.term.shape[1] for t in terms)), sum(t.rank for t in terms)
        touched = np.minimum(rank * sizes + self.unknowns.flat, w)
        blocks = 4 * sizes**3 + 2 * sizes**2 * touched + 600 * sizes**2 + 300 * touched**2 + 3e7
        solves = len(self.problem.parameters) * (4 * sizes @ sizes + 2 * w**2)
        return Cost(blocks.sum() + 8 * w**3 + 1000 * w**2 + solves, 8 * (5 * sizes @ sizes + 7 * w**2))

    @cached_property
    def blocks(self) -> list[EnvironmentBlock]:
        W0 = sparse.hstack([self.problem.X, *(term.design() for term in self.unknowns.terms)], format="csr")
        order = np.argsort(self.environment, kind="stable")
        return [self._block(rows, W0[rows]) for rows in np.split(order, np.cumsum(np.bincount(self.environment))[:-1])]

    def _block(self, records: Array, W0: Sparse) -> EnvironmentBlock:
        local = {i: replace(t, Z=t.Z[records]) for i, t in enumerate(self.problem.terms) if self.roles[i].local}
        root, touched = self.unknowns.root_pattern, np.unique(W0.indices)
        entries = np.flatnonzero(np.isin(root.rows, touched))
        columns, column_of = np.unique(root.columns[entries], return_inverse=True)
        pattern = Pattern(np.searchsorted(touched, root.rows[entries]), column_of, (len(touched), len(columns)))
        kernels = {position: kernel_of(term) for position, term in local.items() if term.Z.nnz}
        return EnvironmentBlock(records, kernels, W0[:, touched], pattern, entries, columns)

    def to_latent(self, M: Array) -> Array:
        """Rows over the border's levels to rows over its latent effects: diag(I, I ⊗ B)' M."""
        return self._through_roots(M, forward=True)

    def to_levels(self, M: Array) -> Array:
        return self._through_roots(M, forward=False)

    def _through_roots(self, M: Array, forward: bool) -> Array:
        parts, first = [M[: self.unknowns.flat]], self.unknowns.flat
        for term in self.unknowns.terms:
            B = term.known.root
            for _ in range(term.rank):
                height = term.term.shape[1] if forward or B is None else B.shape[1]
                part, first = M[first : first + height], first + height
                parts.append(part if B is None else product(B.T if forward else B, part))
        return np.vstack(parts)

    @cached_property
    def _unsplit(self) -> Direct:
        direct = Direct(self.problem, self.reml, self.control)
        require_memory(direct.cost().bytes, "A negative correlation under block-Schur", "Set solve.blockSchur='off'.")
        return direct

    def at(self, covariances: tuple[Kronecker, ...]) -> Evaluation:
        parts = [part for role, sigma in zip(self.roles, covariances) if (part := role.parts(sigma))]
        return (
            SchurEvaluation(self, covariances, parts)
            if len(parts) == len(covariances)
            else self._unsplit.at(covariances)
        )


class SchurEvaluation(Evaluation):
    def __init__(
        self, engine: Schur, covariances: tuple[Kronecker, ...], parts: list[tuple[Kronecker, Kronecker]]
    ) -> None:
        self.engine, self.problem, self.covariances = engine, engine.problem, covariances
        self.local, self.shared = [local for local, _ in parts], [parts[position][1] for position in engine.border]
        root, prior, log_det_prior = engine.unknowns.at(self.shared)
        self.log_det, self.order = -log_det_prior, engine.unknowns.root_pattern.shape[1]

        def factorise(block: EnvironmentBlock) -> tuple[FactoredBlock, float, Array, Array]:
            V = np.zeros((len(block.records), len(block.records)))
            for position, kernel in block.kernels.items():
                kernel.add_to(V, self.local[position])
            factor, W = DenseCholesky(V, overwrite=True), block.W0 @ block.root.matrix(root[block.entries])
            inverse = factor.inverse()
            return FactoredBlock(block, inverse, W), factor.log_det, block.within(self.order), W.T @ (W.T @ inverse).T

        self.blocks: list[FactoredBlock] = []
        gram = np.zeros((self.order, self.order))
        for factored, log_det, positions, part in share_out(factorise, engine.blocks):
            np.add.at(gram.ravel(), positions.ravel(), part.ravel())
            self.log_det += log_det
            self.blocks.append(factored)

        storage = DenseStorage(engine.unknowns.prior_pattern)
        self.system = Equations(engine, storage, engine.to_latent(engine.to_latent(gram).T), prior)
        self.log_det += self.system.objective.log_det

    def solve(self, B: Array, F: Array | None = None) -> tuple[Array, Array]:
        right, p = np.zeros((self.order, B.shape[1])), self.problem.X.shape[1]
        for factored, part in share_out(lambda e: (e, e.W.T @ (e.inverse @ B[e.block.records])), self.blocks):
            right[factored.block.columns] += part
        x, r = self.engine.to_levels(self.system.solve(self.engine.to_latent(right), F)), np.empty(B.shape)

        def fill(e: FactoredBlock) -> None:
            r[e.block.records] = e.inverse @ (B[e.block.records] - e.W @ x[e.block.columns])

        list(share_out(fill, self.blocks))
        return r, x[:p]

    def diagonals(self) -> Diagonals:
        S = self.engine.to_levels(self.engine.to_levels(self.system.inverse).T)
        values = np.empty((3, len(self.problem.y)))
        for factored in self.blocks:
            block, R = factored.block, np.zeros_like(factored.inverse)
            for position, kernel in block.kernels.items():
                if position >= len(self.problem.random):
                    kernel.add_to(R, self.local[position])
            values[:, block.records] = Diagonals.of_blocks(factored.projection(S)[0], R)
        return Diagonals(*values)

    def traces(self) -> Array:
        engine, slices = self.engine, self.problem.slices
        latent = self.system.objective_inverse()
        S = np.ascontiguousarray(engine.to_levels(engine.to_levels(latent).T))
        traces, at_root = np.zeros(len(self.problem.parameters)), np.zeros(len(engine.unknowns.root_pattern))

        def contract(factored: FactoredBlock) -> tuple[EnvironmentBlock, Array, dict[int, Array]]:
            block, (P, Y) = factored.block, factored.projection(S)
            local = {position: k.traces(P, self.local[position]) / 2 for position, k in block.kernels.items()}
            return block, (block.W0.T @ Y)[block.root.rows, block.root.columns], local

        for block, at_entries, local in share_out(contract, self.blocks):
            at_root[block.entries] += at_entries
            for position, part in local.items():
                traces[slices[position]] += part
        shared = engine.unknowns.traces(
            self.shared, at_root[engine.unknowns.flat :], self.system.storage.at_prior(latent)
        )
        for position, part in zip(engine.border, shared):
            traces[slices[position]] += part
        return traces
