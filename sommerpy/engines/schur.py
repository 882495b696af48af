"""The block-Schur engine: one dense block for each environment, and a border for what they share.

A factor with loadings and a diagonal, K = ΛΛ' + Ψ, splits its term in two. The Ψ part, the residual and any term
nested in the environments give a block-diagonal V₀ = ⊕ V_e over the records. The k·m latent scores behind Λ, the fixed
effects and all other terms form the border W, with the Schur complement C = W'V₀⁻¹W + prior:

    log|V| + log|X'V⁻¹X| = Σ log|V_e| + log|C| − log|prior|,        P_ee = V_e⁻¹ − V_e⁻¹ W_e C⁻¹ W_e' V_e⁻¹.

Each block gives a small dense gram matrix over the columns of the design that it touches. The border is sparse where
the environments share few lines, as the years of a programme do.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial, reduce

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array, Matrix, Sparse, dense, indicators, members, number_rows, used_columns
from sommerpy.base.memory import require_memory
from sommerpy.covariance.forms import within_levels
from sommerpy.covariance.structure import Kronecker
from sommerpy.design.problem import Term
from sommerpy.engines.base import Cost, Diagonals, Engine, Evaluation, Ineligible, scale_of
from sommerpy.engines.direct import Direct
from sommerpy.engines.equations.blocks import Blocks, EnvironmentBlock, FactoredBlock, Kernels
from sommerpy.engines.equations.kernels import SparseKernel, kernel_of
from sommerpy.engines.equations.latent import LatentTerm, Storage, Unknowns
from sommerpy.engines.equations.patterns import ones_like
from sommerpy.engines.equations.splitting import Role, SplitCovariance, environments, role_of
from sommerpy.engines.equations.storage import DenseStorage, SparseStorage
from sommerpy.engines.equations.system import EquationEvaluation, Equations
from sommerpy.engines.schur_size import SchurSize
from sommerpy.linalg.products import product
from sommerpy.linalg.rounding import EPSILON
from sommerpy.linalg.threads import share_out
from sommerpy.linalg.unlocked import inverse_and_log_det

SMALL_BORDER = 1000  # up to here a dense factor is as quick as a sparse one
DENSE_SHARE = 0.4  # and so it is for a border with more than this share of entries
FEW_PAIRS = 8  # for each record, up to which single entries of P_ee are quicker than the whole


@dataclass(frozen=True, eq=False)
class Schur(Engine):
    name = "henderson"

    @property
    def solver(self) -> str:
        return "blockSchur"

    @cached_property
    def environment(self) -> Array:
        found = environments(self.problem)
        if found is None:
            raise Ineligible("Block-Schur needs a random term with fam, rrm or csm, or with dsm and a Gu.")
        return found

    @cached_property
    def roles(self) -> list[Role]:
        roles = [role_of(term, self.environment) for term in self.problem.terms]
        if any(role.shared for role in roles[len(self.problem.random) :]):
            raise Ineligible("Block-Schur needs residuals that are independent between the levels of the split factor.")
        return roles

    @cached_property
    def border(self) -> list[int]:
        return [position for position, role in enumerate(self.roles) if role.shared]

    def _unknowns(self, storage: Storage) -> Unknowns:
        shared = []
        for position in self.border:
            term = self.problem.terms[position]
            split = self.roles[position].split(term.template)
            if split is not None:
                shared.append(LatentTerm(term, split.shared, storage, may_fold=False))
        return Unknowns(self.problem.X.shape[1], shared)

    @cached_property
    def _outline(self) -> Unknowns:
        """For the sizes, which decide the storage."""
        return self._unknowns("sparse")

    @cached_property
    def _in_block(self) -> Sparse:
        """Blocks × records."""
        return indicators(self.environment, self.environment.max() + 1).T.tocsr()

    @cached_property
    def _size(self) -> SchurSize:
        local = [term for term, role in zip(self.problem.terms, self.roles) if role.local]
        return SchurSize(self.problem, self._in_block, local, self._outline)

    def _must_be_dense(self) -> bool:
        order, in_dense_blocks = self._size.border
        is_full = max(in_dense_blocks, self._size.reach.max() ** 2) > DENSE_SHARE * order**2
        return order <= SMALL_BORDER or is_full or self._outline.is_indefinite

    def least_cost(self) -> Cost:
        return self._size.dense_cost() if self._must_be_dense() else self._size.block_cost()

    def cost(self) -> Cost:
        reach = self._size.reach
        most_entries = min(float(reach @ reach), self._size.border[0] ** 2)
        if self._must_be_dense() or 8 * most_entries > self.control.execution.memory():
            return self._size.dense_cost()
        if isinstance(self.storage, DenseStorage):
            return self._size.dense_cost()
        return self._size.sparse_cost(self.storage, factors=1 if self.reml else 2)

    @cached_property
    def storage(self) -> DenseStorage | SparseStorage:
        if not self._must_be_dense():
            unknowns = self._outline
            # Every two effects that meet in a block are coupled.
            meet = ones_like(self._in_block @ ones_like(self.W0) @ ones_like(unknowns.root_pattern.ones()))
            data = meet.T.tocsr() @ meet
            if data.nnz <= DENSE_SHARE * data.shape[0] ** 2:
                return SparseStorage.of(unknowns, data, "ldlt")
        return DenseStorage(self._unknowns("dense"))

    @cached_property
    def W0(self) -> Sparse:
        return sparse.hstack([self.problem.X, *(term.design() for term in self._outline.terms)], format="csr")

    @cached_property
    def blocks(self) -> Blocks:
        records = members(self.environment)
        kernels: list[Kernels] = [{} for _ in records]
        for position, (term, role) in enumerate(zip(self.problem.terms, self.roles)):
            for e in np.unique(self.environment[term.by_column.indices]) if role.local else ():
                kernels[e][position] = kernel_of(term.on_records(records[e]))
        return Blocks.of(records, kernels, self.W0, self.storage.unknowns)

    @cached_property
    def _unsplit(self) -> Direct:
        direct = Direct(self.problem, self.reml, self.control)
        require_memory(direct.cost().bytes, "A negative correlation under block-Schur", "Set solve.blockSchur='off'.")
        return direct

    def at(self, covariances: tuple[Kronecker, ...], weights: Array | None = None) -> Evaluation:
        splits = []
        for role, sigma in zip(self.roles, covariances):
            split = role.split(sigma)
            if split is None:
                return self._unsplit.at(covariances, weights)
            splits.append(split)
        return SchurEvaluation(self, covariances, weights, splits)


class SchurEvaluation(EquationEvaluation):
    def __init__(
        self, engine: Schur, covariances: tuple[Kronecker, ...], weights: Array | None, splits: list[SplitCovariance]
    ) -> None:
        self.engine = engine
        self.problem = engine.problem
        self.covariances = covariances
        self.weights = weights
        self._added = self.added_variances()
        self.W0 = engine.W0
        self.local = [split.local for split in splits]
        self.shared = [splits[position].shared for position in engine.border]
        split_terms = (position for position in engine.border if engine.roles[position].local)
        self.latent_of = {position: engine.border.index(position) for position in split_terms}

        self._grams = grams = np.empty(engine.blocks.gram_pattern.nnz)
        self.blocks = list(share_out(partial(self._factorise, grams), engine.blocks.each))
        unknowns = engine.storage.unknowns
        latent = unknowns.at(self.shared)
        self.root = unknowns.root_pattern.matrix(latent.root)
        self.system = Equations(engine, engine.storage, *engine.blocks.congruence(grams, latent.root), latent)
        self.log_det = self.system.log_det + sum(factored.log_det for factored in self.blocks)

    def _block_covariance(self, block: EnvironmentBlock, first_term: int = 0) -> Array:
        """V_e, or the part of it that is due to the terms from this position on."""
        V = np.diag(self._added[block.records])
        for position, kernel in block.kernels.items():
            if position >= first_term:
                kernel.add_to(V, self.local[position])
        return V

    def _factorise(self, grams: Array, block: EnvironmentBlock) -> FactoredBlock:
        V = self._block_covariance(block)
        variances = V.diagonal().copy()
        inverse, log_det = inverse_and_log_det(V)
        block.within(grams)[:] = block.distinct @ (block.distinct @ inverse).T
        return FactoredBlock(block, inverse, log_det, EPSILON * float(variances @ inverse.diagonal()))

    @cached_property
    def rounding(self) -> float:
        return self.system.rounding() + sum(factored.rounding for factored in self.blocks)

    def weigh(self, B: Matrix) -> Matrix:
        if sparse.issparse(B):
            return self._weigh_sparse(B.tocsr())
        weighed = np.empty(B.shape)

        def fill(factored: FactoredBlock) -> None:
            records = factored.block.records
            weighed[records] = factored.inverse @ B[records]

        list(share_out(fill, self.blocks) if B.shape[1] > 4 else map(fill, self.blocks))
        return weighed

    def _weigh_sparse(self, B: Sparse) -> Sparse:
        parts = []
        for factored in self.blocks:
            used, own = used_columns(B[factored.block.records])
            values = product(factored.inverse, own.toarray())
            size = len(values)
            indptr = len(used) * np.arange(size + 1)
            parts.append(sparse.csr_array((values.ravel(), np.tile(used, size), indptr), (size, B.shape[1])))
        return sparse.vstack(parts, format="csr")[np.argsort(np.argsort(self.engine.environment, kind="stable"))]

    def _block_traces(self, fitted: Array, factored: FactoredBlock) -> dict[int, Array]:
        if self._needs_few_entries(factored.block):
            return self._sampled_traces(fitted, factored)
        P = factored.projection(fitted)
        kernels = factored.block.kernels.items()
        # A kernel takes what it is given for half of P.
        return {position: kernel.traces(P, self.local[position]) / 2 for position, kernel in kernels}

    def _needs_few_entries(self, block: EnvironmentBlock) -> bool:
        """Whether the only dense part of V_e is a known covariance of the errors."""
        *random, _ = block.kernels.values()
        is_known = not self.problem.residual[0].relationship.is_identity and self.problem.parameters[-1].fixed
        most = FEW_PAIRS * len(block.records)
        are_few = all(isinstance(kernel, SparseKernel) and kernel.entries <= most for kernel in random)
        return is_known and are_few and len(block.touched) > 0

    def _sampled_traces(self, fitted: Array, factored: FactoredBlock) -> dict[int, Array]:
        """The errors have what the other terms leave of tr(P_ee V_e), so a quarter of the work of P_ee is enough."""
        block = factored.block
        *random, residual = block.kernels
        entries = factored.projection_entries(fitted)
        left = len(block.records) - np.vdot(block.within(fitted), block.within(self._grams))
        traces = {}
        for position in random:
            kernel = block.kernels[position]
            assert isinstance(kernel, SparseKernel)
            P = entries(kernel.pairs.i, kernel.pairs.j)
            traces[position] = kernel.traces_at_pairs(P, self.local[position])
            left -= P @ kernel.values(self.local[position])
        return traces | {residual: np.array([left / scale_of(self.local[residual])])}

    def traces(self) -> Array:
        unknowns = self.engine.storage.unknowns
        slices = self.problem.slices
        posterior = self.system.posterior(fitted=True)
        traces = np.zeros(len(self.problem.parameters))
        for found in share_out(partial(self._block_traces, posterior.fitted.data), self.blocks):
            for position, part in found.items():
                traces[slices[position]] += part

        at_root = np.bincount(self.engine.blocks.stacked_root.data, posterior.at_root, len(unknowns.root_pattern))
        for position, part in zip(self.engine.border, unknowns.traces(self.shared, at_root, posterior.core_sums)):
            traces[slices[position]] += part
        return traces

    def record_traces(self) -> Array:
        fitted = self.system.fitted().data
        P = np.empty(len(self.problem.y))
        for factored in self.blocks:
            P[factored.block.records] = factored.projection(fitted).diagonal()
        return P

    @cached_property
    def _fitted(self) -> Array:
        """The blocks of ΛC⁻¹Λ', end to end, with the fixed effects under ML too."""
        system = self.system
        return system.storage.congruence.backward(system.A, system.M, system.inverse, of_A=False).on_M.data

    def diagonals(self) -> Diagonals:
        values = np.empty((3, len(self.problem.y)))
        for factored in self.blocks:
            R = self._block_covariance(factored.block, first_term=len(self.problem.random))
            values[:, factored.block.records] = Diagonals.of_blocks(factored.projection(self._fitted), R)
        return Diagonals(*values)

    def pev(self, position: int) -> Array:
        """For u = s + δ, shared and local, with K = Cov(δ, y_e):

        PEV(u) = PEV(s) + Var(δ) − diag(K P_ee K') − 2 diag(ΛC⁻¹W_e'V_e⁻¹K')
        """
        term = self.problem.terms[position]
        role = self.engine.roles[position]
        variances = np.zeros(term.Z.shape[1])
        rows_of_root = None
        if role.shared:
            number = self.engine.border.index(position)
            of_shared = self._latent_pev(number, self.shared[number])
            if of_shared is None:
                return super().pev(position)
            variances += of_shared
            rows_of_root = self._rows_of(number)
        if not role.local:
            return np.maximum(variances, 0.0)
        variances += term.prior_variances(self.local[position])
        for factored in self.blocks:
            if position not in factored.block.kernels:
                continue
            effects, K = _with_records(factored.block.kernels[position].term, self.local[position])
            variances[effects] -= np.einsum("ij,ij->i", product(K, factored.projection(self._fitted)), K)
            if rows_of_root is not None:
                weighed = factored.block.W0t @ product(factored.inverse, K.T)
                variances[effects] -= 2 * np.einsum(
                    "ij,ji->i", self._with_block(rows_of_root[effects], factored.block), weighed
                )
        return np.maximum(variances, 0.0)

    def error_variances(self, fixed: Sparse, random: Mapping[int, Sparse]) -> Array | None:
        """For a row d over the border and l over the local effects, with k = Cov(y, l'δ) and c = Λ'(d − W₀'V₀⁻¹k):

        Var(l'δ) − k'V₀⁻¹k + c'C⁻¹c
        """
        shared = [random.get(position) for position in self.engine.border]
        local = {position: L for position, L in random.items() if self.engine.roles[position].local}
        rows = self._over_design(fixed, shared)
        if rows is None or any(_joins_relatives(self.problem.terms[position], L) for position, L in local.items()):
            return None
        variances = np.zeros(fixed.shape[0]) + self._left_out_forms(shared, self.shared)
        for position, L in local.items():
            variances += within_levels(L, self.local[position], self.problem.terms[position].relationship.diagonal())

        by_column = {position: L.tocsc() for position, L in local.items()}
        entries = rows.tocoo()
        parts = [(entries.data, entries.row, entries.col)]
        for factored in self.blocks:
            block = factored.block
            reached, k = self._with_local_effects(block, by_column)
            weighed = product(k, factored.inverse)
            variances[reached] -= np.einsum("ij,ij->i", k, weighed)
            c = sparse.coo_array(-(block.W0t @ weighed.T))
            parts.append((c.data, reached[c.col], block.touched[c.row]))
        values, row, column = map(np.concatenate, zip(*parts))
        return variances + self.system.row_forms(sparse.csr_array((values, (row, column)), rows.shape) @ self.root)

    def _with_local_effects(self, block: EnvironmentBlock, local: Mapping[int, Sparse]) -> tuple[Array, Array]:
        """The rows whose local effects are correlated with a block's records, and their covariance with them."""
        weights = []
        covariances = []
        for position in local.keys() & block.kernels.keys():
            effects, K = _with_records(block.kernels[position].term, self.local[position])
            weights.append(local[position][:, effects])
            covariances.append(K)
        if not weights:
            return np.arange(0), np.zeros((0, len(block.records)))
        L = sparse.hstack(weights, format="csr")
        reached = np.flatnonzero(np.diff(L.indptr))
        return reached, L[reached] @ np.vstack(covariances)

    def _with_block(self, rows: Array, block: EnvironmentBlock) -> Array:
        """ΛC⁻¹Λ', at these rows and at the columns that a block touches."""
        if isinstance(self.system.storage, DenseStorage) or np.isin(rows, block.touched).all():
            return dense(self.root[rows] @ self.system.inverse @ self.root[block.touched].T)
        return self.root[rows] @ self.system.solve(self.root[block.touched].T.toarray())


def _joins_relatives(term: Term, L: Sparse) -> bool:
    """Whether a row has weights on two levels that may be related."""
    entries = L.tocoo()
    level = entries.col % term.shape[1]
    return not term.relationship.is_identity and bool(np.any((np.diff(entries.row) == 0) & (np.diff(level) != 0)))


def _with_records(term: Term, sigma: Kronecker) -> tuple[Array, Array]:
    """The effects that are correlated with a term's records, and their covariance with them."""
    q, m = term.shape
    columns = np.unique(term.Z.indices)
    coordinate, level = np.divmod(columns, m)
    indices = np.unravel_index(np.arange(q), sigma.sizes)
    group = number_rows([index for index, shape in zip(indices, sigma.shapes) if shape.is_diagonal])
    coordinates = np.flatnonzero(np.isin(group, group[coordinate]))
    if term.relationship.is_identity:
        levels = np.unique(level)
        A = np.equal.outer(levels, level)
    else:
        levels = np.arange(m)
        A = term.relationship.rows(level).T
    between = reduce(np.multiply, sigma.sample(coordinates[:, None], coordinate), np.ones((len(coordinates), 1)))
    G = (between[:, None] * A).reshape(-1, len(columns))
    effects = np.add.outer(coordinates * m, levels).ravel()
    return effects, dense(term.Z[:, columns] @ G.T).T
