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

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array, Matrix, Sparse
from sommerpy.covariance.structure import Kronecker
from sommerpy.engines.base import ITERATIONS, Cost, Counters, Diagonals, Engine, Evaluation, fitted_exactly, scale_of
from sommerpy.engines.equations.latent import EquationSize
from sommerpy.engines.equations.layout import EquationLayout
from sommerpy.engines.equations.patterns import MOSTLY_ZERO
from sommerpy.engines.equations.residual import GridPrecision
from sommerpy.engines.equations.storage import DenseStorage, Equations, FullCholmodStorage, SparseStorage

SMALL_ORDER = 500  # up to here a dense factor is as quick as a sparse one
DENSE_SHARE = 0.2  # and so it is for a C with more than this share of entries

# What work outside BLAS costs in one iteration, in flops of a dense product.
SPARSE_START = 1e8
SPARSE_ENTRY = 3000
SPARSE_PRODUCT = 100
DENSE_ENTRY = 300


class WeighedDesign(NamedTuple):
    """All that the equations take from the residual, at one point."""

    R_inverse: Matrix
    log_det_R: float
    gram: Matrix  # W₀'R⁻¹W₀
    traces: Callable[[Array], Array] | None  # as in `ResidualInverse`. A mere scale needs none


def _transposed(matrix: Matrix) -> Matrix:
    return matrix.T.tocsr() if sparse.issparse(matrix) else matrix.T


@dataclass(frozen=True, eq=False)
class Henderson(Engine):
    name = "henderson"

    @property
    def solver(self) -> str:
        return "cholmod" if self.control.solve.method == "cholmod" else "ldlt"

    @cached_property
    def layout(self) -> EquationLayout:
        return EquationLayout(self.problem)

    def _suits_dense(self, size: EquationSize) -> bool:
        is_full = size.in_C > DENSE_SHARE * size.order**2
        return size.order <= SMALL_ORDER or is_full or self.layout.unknowns.is_indefinite

    @property
    def _is_dense(self) -> bool:
        return self._suits_dense(self.layout.expected_size(may_factorise=True))

    def _gram_flops(self, size: EquationSize) -> float:
        """What the products with R⁻¹W₀ cost in one iteration."""
        n = len(self.problem.y)
        in_R = self.layout.residual.entries
        # A design that is mostly zeros multiplies as a sparse matrix, at a far lower speed.
        if self._suits_dense(size) and size.in_design > MOSTLY_ZERO * n * size.width:
            flops = 2 * n * size.width**2
        else:
            flops = SPARSE_PRODUCT * size.in_design**2 / n
        flops += in_R * min(in_R / n, size.order)
        if self.layout.residual.is_scaled_constant:
            return flops / ITERATIONS
        return 2 * flops

    def _assembly_cost(self, size: EquationSize) -> Cost:
        """All but a sparse factor, which only the symbolic analysis can tell."""
        in_W = size.in_design
        in_R = self.layout.residual.entries
        gram = self._gram_flops(size)
        if self._suits_dense(size):
            square = max(size.order, size.width) ** 2
            factor = 1.5 * size.order**3 + 1000 * square
            return Cost(
                flops=factor + gram + DENSE_ENTRY * (in_W + 5 * in_R),
                bytes=48 * square + 40 * (in_W + in_R),
            )
        entries = size.in_C + in_R
        return Cost(
            flops=SPARSE_START + SPARSE_ENTRY * entries + DENSE_ENTRY * in_W + gram,
            bytes=100 * entries + 40 * in_W,
        )

    def least_cost(self) -> Cost:
        size = self.layout.expected_size(may_factorise=False)
        assembly = self._assembly_cost(size)
        if self._suits_dense(size):
            return assembly
        dense_blocks = size.in_dense_blocks**1.5 / 4
        return Cost(assembly.flops + dense_blocks, assembly.bytes)

    def cost(self) -> Cost:
        assembly = self._assembly_cost(self.layout.expected_size(may_factorise=True))
        if assembly.bytes > self.control.execution.memory() or isinstance(self.storage, DenseStorage):
            return assembly
        analysis = self.storage.analysis()
        factors = 1 if self.reml else 2
        return Cost(
            flops=assembly.flops + 4 * analysis.flops,
            bytes=assembly.bytes + factors * analysis.bytes,
        )

    @cached_property
    def storage(self) -> DenseStorage | SparseStorage:
        unknowns = self.layout.unknowns
        if not self._is_dense:
            return SparseStorage(unknowns.prior_pattern, self._sparse_pattern(), self.solver)
        if self.solver == "cholmod" and unknowns.terms and not unknowns.is_indefinite:
            return FullCholmodStorage(unknowns.prior_pattern)
        return unknowns.dense_storage()

    def _sparse_pattern(self) -> Sparse:
        """The structural pattern of C, from positive values, which cannot cancel. Λ'Λ adds what PEV needs."""
        W0 = self.layout.design.copy()
        W0.data[:] = 1.0
        R_inverse = self.layout.residual.pattern.ones()
        root = self.layout.unknowns.root_pattern.ones()
        prior = self.layout.unknowns.prior_pattern.ones()
        identity = sparse.eye_array(W0.shape[1], format="csr")
        gram = _transposed(W0) @ (R_inverse @ W0) + identity
        pattern = _transposed(root) @ gram @ root + prior
        pattern.sort_indices()
        return pattern

    @cached_property
    def W0(self) -> Matrix:
        return self.storage.operand(self.layout.design)

    @cached_property
    def _W0_transposed(self) -> Matrix:
        return _transposed(self.W0)

    @cached_property
    def _at_unit_scale(self) -> WeighedDesign:
        unit = self.problem.residual[0].structure.at(np.ones(1))
        return self._weigh_afresh((unit,))._replace(traces=None)

    def _weigh_afresh(self, covariances: tuple[Kronecker, ...]) -> WeighedDesign:
        inverse = self.layout.residual.invert(covariances)
        R_inverse = self.layout.residual.pattern.matrix(inverse.values)
        if R_inverse.nnz > MOSTLY_ZERO * R_inverse.shape[0] ** 2:
            R_inverse = self.storage.operand(R_inverse)
        gram = self._W0_transposed @ (R_inverse @ self.W0)
        return WeighedDesign(R_inverse, inverse.log_det, gram, inverse.traces)

    def weigh(self, covariances: tuple[Kronecker, ...]) -> WeighedDesign:
        """At one Σ for each section of the residual."""
        if not self.layout.residual.is_scaled_constant:
            return self._weigh_afresh(covariances)
        unit = self._at_unit_scale
        scale = scale_of(covariances[0])
        return WeighedDesign(
            R_inverse=unit.R_inverse / scale,
            log_det_R=unit.log_det_R + unit.R_inverse.shape[0] * np.log(scale),
            gram=unit.gram / scale,
            traces=None,
        )

    def at(self, covariances: tuple[Kronecker, ...]) -> Evaluation:
        return HendersonEvaluation(self, covariances)


class HendersonEvaluation(Evaluation):
    def __init__(self, engine: Henderson, covariances: tuple[Kronecker, ...]) -> None:
        self.engine = engine
        self.problem = engine.problem
        self.covariances = covariances

        unknowns = engine.layout.unknowns
        latent = unknowns.at(covariances)
        self.prior = latent.prior
        self.root = engine.storage.operand(unknowns.root_pattern.matrix(latent.root))

        weighed = engine.weigh(self.residual_covariances)
        self.R_inverse = weighed.R_inverse
        self._residual_traces = weighed.traces

        self._half_whitened = weighed.gram @ self.root  # W₀'R⁻¹W
        data = _transposed(self.root) @ self._half_whitened
        self.system = Equations(engine, engine.storage, data, self.prior)
        self.log_det = self.system.objective.log_det + weighed.log_det_R - latent.log_det

    @cached_property
    def rounding(self) -> float:
        return self.system.rounding()

    def solve(self, B: Array, F: Array | None = None) -> tuple[Array, Array]:
        n, p = self.problem.X.shape
        W0 = self.engine.W0
        holes = self.engine.layout.residual.holes
        if holes:
            B = np.pad(B, ((0, holes), (0, 0)))
        right = self.root.T @ (W0.T @ (self.R_inverse @ B))
        x = self.system.solve(right, F)
        r = self.R_inverse @ (B - W0 @ (self.root @ x))
        return r[:n], x[:p]

    def traces(self) -> Array:
        storage = self.engine.storage
        unknowns = self.engine.layout.unknowns
        S = self.system.objective_inverse()
        at_prior = storage.at_prior(S)
        at_root = storage.sample(self._half_whitened, S, None, *unknowns.varying)
        random = unknowns.traces(self.covariances, at_root, at_prior)
        if self._residual_traces is not None:
            residual = self._residual_traces(self._fitted_covariances(S))
            return np.concatenate([*random, residual])
        # tr(C⁻¹W'R⁻¹W) is the order of C less the prior's share.
        explained = S.shape[0] - self.system.left_out - self.prior @ at_prior
        of_scale = (self.R_inverse.shape[0] - explained) / scale_of(self.covariances[-1])
        return np.concatenate([*random, [of_scale]])

    def _fitted_covariances(self, S: Matrix) -> Array:
        """W S W' on the pattern of R⁻¹."""
        W = self.engine.W0 @ self.root
        pattern = self.engine.layout.residual.pattern
        return self.engine.storage.sample(W, S, W, pattern.rows, pattern.columns)

    def diagonals(self) -> Diagonals:
        """With S = W C⁻¹ W': P = R⁻¹ − R⁻¹SR⁻¹, the leverages are diag(SR⁻¹), and RPR = R − S."""
        n = len(self.problem.y)
        residual = self.engine.layout.residual
        R_inverse = self.R_inverse
        fitted = residual.pattern.matrix(self._fitted_covariances(self.system.inverse))
        S = self.engine.storage.operand(fitted)
        if any(isinstance(section, GridPrecision) for section in residual.sections):
            explained = self._row_variances(R_inverse @ (self.engine.W0 @ self.root))
        else:
            explained = ((R_inverse @ S) * R_inverse).sum(axis=1)
        precision = R_inverse.diagonal()[:n]
        P = precision - explained[:n]
        leverage = (S * R_inverse).sum(axis=1)[:n]
        RPR = self.residual_variances() - S.diagonal()[:n]
        values = np.array([P, leverage, RPR])

        # As R vanishes, these differences lose twice the digits that a solve does.
        cancelled = 1e-4 * precision > P
        if cancelled.any():
            records = np.flatnonzero(cancelled & ~fitted_exactly(self.problem.X))
            values[:, records] = self._diagonals_by_solves(records)
        return Diagonals(*values)

    def _row_variances(self, M: Matrix) -> Array:
        """diag(M C⁻¹ M'). M'M may reach beyond the pattern of C, which is then factorised on a wider one."""
        storage = self.engine.storage
        rows = np.arange(M.shape[0])
        if not isinstance(storage, SparseStorage):
            return storage.sample(M, self.system.inverse, M, rows, rows)
        reach = (M != 0).astype(float)
        pattern = (storage.pattern + reach.T @ reach).sorted_indices()
        wider = SparseStorage(storage.prior, pattern, storage.method)
        C = wider.assemble(self.root.T @ self._half_whitened, self.prior)
        S = wider.factorise(C).invert()
        return wider.sample(M, S, M, rows, rows)

    def counters(self) -> Counters:
        storage = self.engine.storage
        if isinstance(storage, DenseStorage):
            return {}
        analysis = storage.analysis()
        return {"factor": {"flops": float(analysis.flops), "entries": int(analysis.entries)}}

    def fixed_covariance(self, F: Array) -> Array:
        p = len(F)
        order = self.root.shape[1]
        right = np.pad(F, ((0, order - p), (0, 0)))
        return self.system.factor.solve(right)[:p]

    def fixed_variances(self) -> Array:
        p = self.problem.X.shape[1]
        return self.system.inverse.diagonal()[:p]

    def pev(self, position: int) -> Array:
        unknowns = self.engine.layout.unknowns
        is_residual = position >= len(unknowns.terms)
        if is_residual or unknowns.terms[position].known.root is not None:
            return super().pev(position)
        heights = [term.root_pattern.shape[0] for term in unknowns.terms]
        first = unknowns.flat + sum(heights[:position])
        rows = first + np.arange(heights[position])
        return self.engine.storage.sample(self.root, self.system.inverse, self.root, rows, rows)
