"""The Henderson engine: the mixed-model equations in latent effects, with a selected inverse for the traces.

W₀ = [X  E  Z] is constant (E holds the residual's dummies), Λ = diag(I, I, L ⊗ B) holds the roots of the terms, and
W = W₀Λ. Then

    C = W'R⁻¹W + diag(0, 0, Q ⊗ Q_A)
    log|V| + log|X'V⁻¹X| = log|C| + log|R| − log|Q ⊗ Q_A|        (ML: C without the rows and columns of X)

The traces are the derivatives of that determinant. Those in L come from the data block, 2 tr(∂Λ' W₀'R⁻¹W C⁻¹),
where nothing cancels as a variance vanishes.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array, Matrix, Sparse, narrowed
from sommerpy.covariance.structure import Kronecker
from sommerpy.engines.base import ITERATIONS, Cost, Diagonals, Engine, Evaluation, fitted_exactly, scale_of
from sommerpy.engines.equations.congruence import Congruence, operand, sample
from sommerpy.engines.equations.groups import GroupPrior, group_patterns, group_priors, less_groups
from sommerpy.engines.equations.latent import EquationSize
from sommerpy.engines.equations.layout import EquationLayout
from sommerpy.engines.equations.patterns import MOSTLY_ZERO, ones_like
from sommerpy.engines.equations.residual import GridPrecision
from sommerpy.engines.equations.storage import DenseStorage, FullCholmodStorage, SparseStorage
from sommerpy.engines.equations.system import EquationEvaluation, Equations, sandwich_bytes

SMALL_ORDER = 500  # up to here a dense factor is as quick as a sparse one
DENSE_SHARE = 0.2  # and so it is for a C with more than this share of entries
SMALL_WIDTH = 1000  # of a design whose gram matrix is kept dense

# What work outside BLAS costs in one iteration, in flops of a dense product.
SPARSE_START = 1e8
SPARSE_ENTRY = 3000
SPARSE_PRODUCT = 100
DENSE_ENTRY = 300
SOLVED_ENTRY = 800  # of a right-hand side

DEAR_ANALYSIS = 2e10  # flops in an iteration, from which a symbolic analysis takes seconds


class WeighedDesign(NamedTuple):
    """All that the equations take from the residual, at one point."""

    R_inverse: Sparse
    log_det_R: float
    gram: Matrix  # W₀'R⁻¹W₀
    traces: Callable[[Array], Array] | None  # as in `ResidualInverse`. A mere scale needs none


@dataclass(frozen=True, eq=False)
class Henderson(Engine):
    name = "henderson"

    @property
    def solver(self) -> str:
        return "cholmod" if self.control.solve.method == "cholmod" else "ldlt"

    @cached_property
    def _outline(self) -> EquationLayout:
        """For the sizes, which decide the storage."""
        return EquationLayout(self.problem)

    @cached_property
    def layout(self) -> EquationLayout:
        return self._outline.stored("dense" if self._is_dense else "sparse")

    def _suits_dense(self, size: EquationSize) -> bool:
        is_full = size.in_C > DENSE_SHARE * size.order**2
        return size.order <= SMALL_ORDER or is_full or self._outline.unknowns.is_indefinite

    @property
    def _is_dense(self) -> bool:
        return self._suits_dense(self._outline.expected_size(may_factorise=True))

    def _gram_flops(self, size: EquationSize) -> float:
        """What the products with R⁻¹W₀ and with dense roots cost in one iteration."""
        n = len(self.problem.y)
        in_R = self._outline.residual.entries
        # A design that is mostly zeros multiplies as a sparse matrix, at a far lower speed.
        if self._suits_dense(size) and size.in_design > MOSTLY_ZERO * n * size.width:
            flops = 2 * n * size.width**2
        else:
            flops = SPARSE_PRODUCT * size.in_design**2 / n
        flops += in_R * min(in_R / n, size.order)
        if self._outline.residual.is_scaled_constant:
            return flops / ITERATIONS + 8 * size.in_roots * size.order
        return 2 * flops + 8 * size.in_roots * size.order

    def _dense_cost(self, size: EquationSize) -> Cost:
        in_W = size.in_design
        in_R = self._outline.residual.entries
        square = max(size.order, size.width) ** 2
        factor = 1.5 * size.order**3 + 1000 * square
        solves = len(self.problem.parameters) * size.order**2
        return Cost(
            flops=factor + solves + self._gram_flops(size) + DENSE_ENTRY * (in_W + 5 * in_R),
            bytes=48 * square + 40 * (in_W + in_R),
            kept=32 * square + 12 * in_R,
        )

    def _sparse_cost(self, size: EquationSize, in_C: float, in_factor: float) -> Cost:
        """All but the factorisation, which only the symbolic analysis can tell."""
        entries = in_C + self._outline.residual.entries
        assembly = SPARSE_START + SPARSE_ENTRY * entries + DENSE_ENTRY * size.in_design + self._gram_flops(size)
        solves = len(self.problem.parameters) * (2 * in_factor + SOLVED_ENTRY * size.order)
        return Cost(flops=assembly + solves, bytes=100 * entries + 40 * size.in_design, kept=16 * entries)

    def _between_neighbours(self) -> float:
        """About the entries of C that join the effects of neighbours in a residual grid."""
        sections = self._outline.residual.sections
        pairs = sum(section.entries for section in sections if isinstance(section, GridPrecision))
        terms = self._outline.unknowns.terms
        return sum(min(pairs * term.reach**2, float(term.expected_size().order) ** 2) for term in terms if pairs)

    def _unanalysed_cost(self, size: EquationSize) -> Cost:
        if self._suits_dense(size):
            return self._dense_cost(size)
        in_C = max(size.in_C, self._between_neighbours())
        rest = self._sparse_cost(size, in_C, in_factor=in_C / 2)
        factor = size.in_dense_blocks**1.5 / 4
        if rest.flops > DEAR_ANALYSIS:
            factor = max(factor, rest.flops)  # a route that would win by less is not worth the analysis
        return rest._replace(flops=rest.flops + factor)

    def least_cost(self) -> Cost:
        return self._unanalysed_cost(self._outline.expected_size(may_factorise=False))

    def cost(self) -> Cost:
        size = self._outline.expected_size(may_factorise=True)
        rough = self._unanalysed_cost(size)
        if rough.bytes > self.control.execution.memory() or isinstance(self.storage, DenseStorage):
            return rough
        analysis = self.storage.analysis()
        rest = self._sparse_cost(size, self.storage.pattern.nnz, analysis.entries)
        factors = 1 if self.reml else 2
        return Cost(
            flops=rest.flops + 4 * analysis.flops,
            bytes=rest.bytes + factors * analysis.bytes + sandwich_bytes(self.problem, size.order),
            kept=rest.kept + factors * 8 * analysis.entries,
        )

    @cached_property
    def storage(self) -> DenseStorage | SparseStorage:
        unknowns = self.layout.unknowns
        if not self._is_dense:
            root = ones_like(unknowns.root_pattern.ones())
            data = root.T.tocsr() @ (self.gram_stage.target @ root)
            return SparseStorage.of(unknowns, sum(group_patterns(self.problem, unknowns.spans), data), self.solver)
        if self.solver == "cholmod" and unknowns.terms and not unknowns.is_indefinite:
            return FullCholmodStorage(unknowns)
        return DenseStorage(unknowns)

    @cached_property
    def W0(self) -> Matrix:
        return operand(self.layout.design) if self._is_dense else self.layout.design

    @cached_property
    def gram_stage(self) -> Congruence:
        """From R⁻¹ to W₀'R⁻¹W₀."""
        if self._is_dense and (self.W0.shape[1] <= SMALL_WIDTH or not sparse.issparse(self.W0)):
            return Congruence(None)
        W0 = ones_like(self.layout.design)
        R_inverse = ones_like(self.layout.residual.pattern.ones())
        return Congruence(narrowed(ones_like(W0.T.tocsr() @ (R_inverse @ W0), bool)))

    @cached_property
    def _at_unit_scale(self) -> WeighedDesign:
        unit = self.problem.residual[0].structure.at(np.ones(1))
        return self._weigh_afresh((unit,))._replace(traces=None)

    def _weigh_afresh(self, covariances: tuple[Kronecker, ...], weights: Array | None = None) -> WeighedDesign:
        inverse = self.layout.residual.invert(covariances, weights)
        R_inverse = self.layout.residual.pattern.matrix(inverse.values)
        gram = self.gram_stage.forward(self.layout.design, R_inverse)
        return WeighedDesign(R_inverse, inverse.log_det, gram, inverse.traces)

    def weigh(self, covariances: tuple[Kronecker, ...], weights: Array | None) -> WeighedDesign:
        """At one Σ for each section of the residual."""
        if not self.layout.residual.is_scaled_constant:
            return self._weigh_afresh(covariances, weights)
        unit = self._at_unit_scale
        scale = scale_of(covariances[0])
        return WeighedDesign(
            R_inverse=unit.R_inverse / scale,
            log_det_R=unit.log_det_R + unit.R_inverse.shape[0] * np.log(scale),
            gram=unit.gram * (1 / scale),
            traces=None,
        )

    def at(self, covariances: tuple[Kronecker, ...], weights: Array | None = None) -> Evaluation:
        groups = group_priors(self.problem, covariances, self.layout.unknowns.spans)
        if groups is None:
            return self._written_out.at(covariances, weights)
        return HendersonEvaluation(self, covariances, weights, groups)

    @cached_property
    def _written_out(self) -> Henderson:
        return replace(self, problem=self.problem.written_out())


class HendersonEvaluation(EquationEvaluation):
    def __init__(
        self, engine: Henderson, covariances: tuple[Kronecker, ...], weights: Array | None, groups: list[GroupPrior]
    ) -> None:
        self.engine = engine
        self.problem = engine.problem
        self.covariances = covariances
        self.weights = weights
        self.W0 = engine.W0

        unknowns = engine.layout.unknowns
        latent = unknowns.at(covariances)
        self.root = unknowns.root_pattern.matrix(latent.root)
        weighed = engine.weigh(self.residual_covariances, weights)
        self.R_inverse = weighed.R_inverse
        self._residual_traces = weighed.traces
        self.system = Equations(engine, engine.storage, weighed.gram, self.root, latent, groups)
        self.log_det = self.system.log_det + weighed.log_det_R

    @cached_property
    def latent_of(self) -> dict[int, int]:  # type: ignore[override]
        random = enumerate(self.covariances[: len(self.problem.random)])
        plain = [i for i, sigma in random if all(s.low_rank() is s.latent for s in sigma.shapes)]
        return {i: i for i in plain if all(group.part.term != i for group in self.system.groups)}

    def weigh(self, B: Matrix) -> Matrix:
        return self.R_inverse @ B

    def traces(self) -> Array:
        unknowns = self.engine.layout.unknowns
        posterior = self.system.posterior(fitted=self._residual_traces is not None)
        at_root = unknowns.root_pattern.in_own_order(posterior.at_root)
        random = unknowns.traces(self.covariances, at_root, posterior.core_sums)
        random = [traces + posterior.of_groups.get(position, 0.0) for position, traces in enumerate(random)]
        if self._residual_traces is None:
            of_scale = (self.R_inverse.shape[0] - posterior.explained) / scale_of(self.covariances[-1])
            return np.concatenate([*random, [of_scale]])
        pattern = self.engine.layout.residual.pattern
        fitted = self._over_records(posterior.fitted)
        return np.concatenate([*random, self._residual_traces(pattern.in_own_order(fitted.data))])

    def _over_records(self, S: Matrix) -> Sparse:
        """W₀SW₀' on the pattern of R⁻¹."""
        return self.engine.gram_stage.backward(self.engine.layout.design, self.R_inverse, S, of_A=False).on_M

    def _explained(self, S: Sparse) -> Array:
        """diag(R⁻¹SR⁻¹), for an R of blocks."""
        R_inverse = self.R_inverse
        if R_inverse.nnz == R_inverse.shape[0]:
            return np.asarray(S.data * R_inverse.data**2)
        return np.asarray(((R_inverse @ operand(S)) * R_inverse).sum(axis=1))

    def record_traces(self) -> Array:
        S = self._over_records(self.system.fitted())
        return np.asarray(self.R_inverse.diagonal() - self._explained(S))

    def diagonals(self) -> Diagonals:
        """With S = W C⁻¹ W': P = R⁻¹ − R⁻¹SR⁻¹, the leverages are diag(SR⁻¹), and RPR = R − S."""
        n = len(self.problem.y)
        residual = self.engine.layout.residual
        R_inverse = self.R_inverse
        system = self.system
        S = self._over_records(system.storage.congruence.backward(self.root, system.M, system.inverse, of_A=False).on_M)
        if any(isinstance(section, GridPrecision) for section in residual.sections):
            explained = self._row_variances(R_inverse @ (self.engine.layout.design @ self.root))
        else:
            explained = self._explained(S)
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

    def _row_variances(self, M: Sparse) -> Array:
        """diag(M C⁻¹ M'). M'M may reach beyond the pattern of C, which is then factorised on a wider one."""
        storage = self.engine.storage
        system = self.system
        if isinstance(storage, SparseStorage):
            reach = ones_like(M)
            wider = SparseStorage.of(storage.unknowns, storage.pattern + reach.T @ reach, storage.method)
            latent = storage.unknowns.at(self.covariances)
            system = Equations(self.engine, wider, system.M, self.root, latent, system.groups)
        rows = np.arange(M.shape[0])
        return sample(M, system.inverse, rows, rows)

    def error_variances(self, fixed: Sparse, random: Mapping[int, Sparse]) -> Array | None:
        by_term = [random.get(position) for position in range(len(self.problem.random))]
        rows = self._over_design(less_groups(self.problem, fixed, random), by_term)
        if rows is None:
            return None
        return self.system.row_forms(rows @ self.root) + self._left_out_forms(by_term, self.covariances)

    def pev(self, position: int) -> Array:
        is_random = position < len(self.problem.random)
        found = self._latent_pev(position, self.covariances[position]) if is_random else None
        if found is None:
            return super().pev(position)
        for group in self.system.groups:
            if group.part.term == position:
                found += group.without_groups(self.system.solve, self.root.shape[1])
        return np.maximum(found, 0.0)
