"""The Henderson engine: the mixed-model equations in latent effects, with a selected inverse for the traces.

W₀ = [X  E  Z(I ⊗ B)] is constant (E holds the residual's dummies), Λ = diag(I, I, L ⊗ I) holds the roots of the
terms, and W = W₀Λ. Then

    C = W'R⁻¹W + diag(0, 0, Q ⊗ Q_A)
    log|V| + log|X'V⁻¹X| = log|C| + log|R| − log|Q ⊗ Q_A|        (ML: C without the rows and columns of X)
    C x = W'R⁻¹B − [F; 0],    r = R⁻¹(B − Wx),    b = x[:p]

The traces are the derivatives of that determinant. Those in L come from the data block, 2 tr(∂Λ' W₀'R⁻¹W C⁻¹),
where nothing cancels as a variance vanishes.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array, Matrix
from sommerpy.covariance.structure import Kronecker
from sommerpy.engines.base import ITERATIONS, Cost, Diagonals, Engine, Evaluation, fitted_exactly
from sommerpy.engines.equations.latent import Size
from sommerpy.engines.equations.layout import EquationLayout
from sommerpy.engines.equations.residual import GridPrecision
from sommerpy.engines.equations.storage import MOSTLY_ZERO, DenseStorage, Equations, FullCholmodStorage, SparseStorage

SMALL_ORDER = 500  # up to here a dense factor is as quick as a sparse one
# What work outside BLAS costs in one iteration, in flops of a dense product.
SPARSE_START, SPARSE_ENTRY, SPARSE_PRODUCT, DENSE_ENTRY = 1e8, 3000, 100, 300


def _suits_dense(size: Size) -> bool:
    return size.order <= SMALL_ORDER or size.in_C > 0.2 * size.order**2


@dataclass(frozen=True, eq=False)
class Henderson(Engine):
    name = "henderson"

    @property
    def solver(self) -> str:
        return "cholmod" if self.control.solve.method == "cholmod" else "ldlt"

    @cached_property
    def layout(self) -> EquationLayout:
        return EquationLayout(self.problem)

    @property
    def _is_dense(self) -> bool:
        return _suits_dense(self.layout.expected_size(settled=True))

    def _assembly_cost(self, size: Size) -> Cost:
        """All but a sparse factor, which only the symbolic analysis can tell."""
        (order, width, in_C, in_W, _), n, in_R = size, self.problem.X.shape[0], self.layout.residual.entries
        # A design that is mostly zeros multiplies as a sparse matrix, at a far lower speed.
        is_full = _suits_dense(size) and in_W > MOSTLY_ZERO * n * width
        gram = (2 * n * width**2 if is_full else SPARSE_PRODUCT * in_W**2 / n) + in_R * min(in_R / n, order)
        products = gram / ITERATIONS if self.layout.residual.is_scaled_constant else 2 * gram
        if _suits_dense(size):
            flops = 1.5 * order**3 + 1000 * max(order, width) ** 2 + products + DENSE_ENTRY * (in_W + 5 * in_R)
            return Cost(flops, 48 * max(order, width) ** 2 + 40 * (in_W + in_R))
        flops = SPARSE_START + SPARSE_ENTRY * (in_C + in_R) + DENSE_ENTRY * in_W + products
        return Cost(flops, 100 * (in_C + in_R) + 40 * in_W)

    def least_cost(self) -> Cost:
        size = self.layout.expected_size(settled=False)
        flops, memory = self._assembly_cost(size)
        return Cost(flops + (not _suits_dense(size)) * size.in_dense_blocks**1.5 / 4, memory)

    def cost(self) -> Cost:
        assembly = self._assembly_cost(self.layout.expected_size(settled=True))
        if assembly.bytes > self.control.execution.memory() or isinstance(self.storage, DenseStorage):
            return assembly
        analysis, factors = self.storage.analysis(), 1 if self.reml else 2
        return Cost(assembly.flops + 4 * analysis.flops, assembly.bytes + factors * analysis.bytes)

    @cached_property
    def storage(self) -> DenseStorage | SparseStorage:
        prior = self.layout.unknowns.prior_pattern
        if self._is_dense:
            return (
                FullCholmodStorage(prior)
                if self.solver == "cholmod" and self.layout.unknowns.terms
                else DenseStorage(prior)
            )
        # Positive values cannot cancel, so this is the structural pattern. Λ'Λ adds what PEV needs.
        W0, root = self.layout.design.copy(), self.layout.unknowns.root_pattern.ones()
        W0.data[:] = 1.0
        gram = W0.T.tocsr() @ (self.layout.residual.pattern.ones() @ W0) + sparse.eye_array(W0.shape[1], format="csr")
        pattern = root.T.tocsr() @ gram @ root + prior.ones()
        pattern.sort_indices()
        return SparseStorage(prior, pattern, self.solver)

    @cached_property
    def W0(self) -> Matrix:
        return self.storage.operand(self.layout.design)

    @cached_property
    def _W0_transposed(self) -> Matrix:
        return self.W0.T.tocsr() if sparse.issparse(self.W0) else self.W0.T

    @cached_property
    def _unit_residual(self) -> tuple[Matrix, float, Matrix]:
        return self._weigh((self.problem.residual[0].structure.at(np.ones(1)),))[:3]

    def _weigh(self, covariances: tuple[Kronecker, ...]) -> tuple:
        values, log_det, traces = self.layout.residual.invert(covariances)
        R_inverse = self.layout.residual.pattern.matrix(values)
        if R_inverse.nnz > MOSTLY_ZERO * R_inverse.shape[0] ** 2:
            R_inverse = self.storage.operand(R_inverse)
        return R_inverse, log_det, self._W0_transposed @ (R_inverse @ self.W0), traces

    def weigh(self, covariances: tuple[Kronecker, ...]) -> tuple:
        """R⁻¹, log|R|, W₀'R⁻¹W₀ and the residual's trace function, which a mere scale does not need."""
        if not self.layout.residual.is_scaled_constant:
            return self._weigh(covariances)
        (R_inverse, log_det, gram), scale = self._unit_residual, covariances[0].shapes[0].diagonal()[0]
        return R_inverse / scale, log_det + R_inverse.shape[0] * np.log(scale), gram / scale, None

    def at(self, covariances: tuple[Kronecker, ...]) -> Evaluation:
        return HendersonEvaluation(self, covariances)


class HendersonEvaluation(Evaluation):
    def __init__(self, engine: Henderson, covariances: tuple[Kronecker, ...]) -> None:
        self.engine, self.problem, self.covariances = engine, engine.problem, covariances
        storage, unknowns = engine.storage, engine.layout.unknowns
        root, self.prior, log_det_prior = unknowns.at(covariances)
        self.root = storage.operand(unknowns.root_pattern.matrix(root))
        self.R_inverse, log_det_R, gram, self._residual_traces = engine.weigh(covariances[len(unknowns.terms) :])

        self._half_whitened = gram @ self.root  # W₀'R⁻¹W
        transposed = self.root.T.tocsr() if sparse.issparse(self.root) else self.root.T
        self.system = Equations(engine, storage, transposed @ self._half_whitened, self.prior)
        self.log_det = self.system.objective.log_det + log_det_R - log_det_prior

    def solve(self, B: Array, F: Array | None = None) -> tuple[Array, Array]:
        (n, p), W0 = self.problem.X.shape, self.engine.W0
        if self.engine.layout.residual.holes:
            B = np.pad(B, ((0, self.engine.layout.residual.holes), (0, 0)))
        x = self.system.solve(self.root.T @ (W0.T @ (self.R_inverse @ B)), F)
        return (self.R_inverse @ (B - W0 @ (self.root @ x)))[:n], x[:p]

    def traces(self) -> Array:
        storage, unknowns = self.engine.storage, self.engine.layout.unknowns
        S = self.system.objective_inverse()
        at_prior = storage.at_prior(S)
        random = unknowns.traces(
            self.covariances, storage.sample(self._half_whitened, S, None, *unknowns.varying), at_prior
        )
        if self._residual_traces is None:
            # tr(C⁻¹W'R⁻¹W) is the order of C less the prior's share.
            explained = S.shape[0] - self.system.left_out - self.prior @ at_prior
            residual = (self.R_inverse.shape[0] - explained) / self.covariances[-1].shapes[0].diagonal()
        else:
            residual = self._residual_traces(self._fitted_covariances(S))
        return np.concatenate([*random, residual])

    def _fitted_covariances(self, S: Matrix) -> Array:
        """W S W' on the pattern of R⁻¹."""
        W, pattern = self.engine.W0 @ self.root, self.engine.layout.residual.pattern
        return self.engine.storage.sample(W, S, W, pattern.rows, pattern.columns)

    def diagonals(self) -> Diagonals:
        """With S = W C⁻¹ W': P = R⁻¹ − R⁻¹SR⁻¹, the leverages are diag(SR⁻¹), and RPR = R − S."""
        residual, n, R_inverse = self.engine.layout.residual, len(self.problem.y), self.R_inverse
        S = self.engine.storage.operand(residual.pattern.matrix(self._fitted_covariances(self.system.inverse)))
        if any(isinstance(section, GridPrecision) for section in residual.sections):
            explained = self._row_variances(R_inverse @ (self.engine.W0 @ self.root))
        else:
            explained = ((R_inverse @ S) * R_inverse).sum(axis=1)
        P, leverage = R_inverse.diagonal() - explained, (S * R_inverse).sum(axis=1)
        values = np.array([P[:n], leverage[:n], self.residual_variances() - S.diagonal()[:n]])
        # As R vanishes, these differences lose twice the digits that a solve does.
        if (cancelled := (1e-4 * R_inverse.diagonal() > P)[:n]).any():
            records = np.flatnonzero(cancelled & ~fitted_exactly(self.problem.X))
            values[:, records] = self._diagonals_by_solves(records)
        return Diagonals(*values)

    def _row_variances(self, M: Matrix) -> Array:
        """diag(M C⁻¹ M'). M'M may reach beyond the pattern of C, which is then factorised on a wider one."""
        storage, S, rows = self.engine.storage, self.system.inverse, np.arange(M.shape[0])
        if isinstance(storage, SparseStorage):
            reach = (M != 0).astype(float)
            storage = SparseStorage(storage.prior, (storage.pattern + reach.T @ reach).sorted_indices(), storage.method)
            S = storage.inverse(storage.factorise(storage.assemble(self.root.T @ self._half_whitened, self.prior)))
        return storage.sample(M, S, M, rows, rows)

    def counters(self) -> dict[str, dict[str, Any]]:
        if isinstance(storage := self.engine.storage, DenseStorage):
            return {}
        return {"factor": {"flops": float(storage.analysis().flops), "entries": int(storage.analysis().entries)}}

    def fixed_covariance(self, F: Array) -> Array:
        return self.system.factor.solve(np.pad(F, ((0, self.root.shape[1] - len(F)), (0, 0))))[: len(F)]

    def fixed_variances(self) -> Array:
        return self.system.inverse.diagonal()[: self.problem.X.shape[1]]

    def pev(self, position: int) -> Array:
        latent = self.engine.layout.unknowns.terms
        if position >= len(latent) or latent[position].known.root is not None:
            return super().pev(position)
        first = self.engine.layout.unknowns.flat + sum(term.root_pattern.shape[0] for term in latent[:position])
        rows = first + np.arange(latent[position].root_pattern.shape[0])
        return self.engine.storage.sample(self.root, self.system.inverse, self.root, rows, rows)
