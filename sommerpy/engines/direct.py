"""The direct engine: one dense Cholesky factor of V.

With V = LL' and the thin QR decomposition L⁻¹X = QR,

    log|V| + log|X'V⁻¹X| = 2 Σ log L_ii + 2 Σ log|R_ii|,      P = L⁻ᵀ (I − QQ') L⁻¹.

No Σ and no A is inverted, so singular ones need no care.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg
from scipy.linalg import blas, lapack

from sommerpy.base.arrays import Array, Sparse
from sommerpy.covariance.structure import Kronecker
from sommerpy.design.groups import written_out
from sommerpy.design.variates import Variates
from sommerpy.engines.base import Cost, Diagonals, Engine, Evaluation
from sommerpy.engines.equations.kernels import DenseKernel, SparseKernel, halved, kernel_of
from sommerpy.engines.krylov import krylov_variances
from sommerpy.linalg.products import gram
from sommerpy.linalg.rounding import log_det_rounding

KRYLOV_RECORDS = 1500  # below this, a Krylov pass costs as much as the iteration that it saves


@dataclass(frozen=True, eq=False)
class Direct(Engine):
    name = "direct"

    @cached_property
    def kernels(self) -> list[SparseKernel | DenseKernel]:
        return [kernel_of(term) for term in self.problem.terms]

    @property
    def has_one_kernel(self) -> bool:
        """Whether the random part is one matrix times one variance."""
        if len(self.problem.random) != 1:
            return False
        term = self.problem.random[0]
        return term.shape[0] == 1 and len(term.structure.parameters) == 1

    def least_cost(self) -> Cost:
        n, p = map(float, self.problem.X.shape)
        cubic = 0.8 if self.has_one_kernel else 1.2
        return Cost(
            flops=cubic * n**3 + 4 * n**2 * p + 300 * n**2,
            bytes=8 * (2 * n**2 + 3 * n * (p + len(self.problem.parameters))),
            kept=8 * (n**2 + n * p),
        )

    def cost(self) -> Cost:
        least = self.least_cost()
        entries = [kernel.entries for kernel in self.kernels]
        return least._replace(
            flops=least.flops + 300 * sum(entries),
            bytes=least.bytes + 8 * (sum(entries) + max(entries)),
        )

    def refine_start(self, theta: Array) -> Array:
        problem = self.problem
        kernel = self.kernels[0]
        if problem.ties or any(p.given or p.fixed for p in problem.parameters):
            return theta
        two_variances = self.has_one_kernel and len(theta) == 2
        if not two_variances or not problem.residual[0].template.is_diagonal:
            return theta
        if len(problem.y) < KRYLOV_RECORDS or not isinstance(kernel, DenseKernel):
            return theta
        return np.array(krylov_variances(problem, kernel.K))

    def at(self, covariances: tuple[Kronecker, ...], weights: Array | None = None) -> DirectEvaluation:
        return DirectEvaluation(self, covariances, weights)


class DirectEvaluation(Evaluation):
    def __init__(self, engine: Direct, covariances: tuple[Kronecker, ...], weights: Array | None) -> None:
        self.engine = engine
        self.problem = engine.problem
        self.covariances = covariances
        self.weights = weights
        X = written_out(self.problem.X)
        n = X.shape[0]
        V = np.zeros((n, n))
        for kernel, covariance in zip(engine.kernels, covariances):
            kernel.add_to(V, covariance)
        V[np.diag_indices(n)] += self.added_variances()
        self._variances = V.diagonal().copy()
        # V is symmetric, so its transpose is the column-major matrix that LAPACK overwrites without a copy.
        self.L = linalg.cholesky(V.T, lower=True, overwrite_a=True, check_finite=False)
        self.Q, self.R = linalg.qr(self._forward(X.toarray()), mode="economic", check_finite=False)
        half_log_det = np.log(self.L.diagonal()).sum()
        if engine.reml:
            half_log_det += np.log(np.abs(self.R.diagonal())).sum()
        self.log_det = 2 * half_log_det

    @cached_property
    def rounding(self) -> float:
        return log_det_rounding(self._variances, lambda s: gram(self._forward(s)))

    def _forward(self, B: Array) -> Array:
        return linalg.solve_triangular(self.L, B, lower=True, check_finite=False)

    def _backward(self, B: Array) -> Array:
        return linalg.solve_triangular(self.L, B, lower=True, trans="T", check_finite=False)

    def _fixed_root(self) -> Array:
        """F = L⁻ᵀQ, with which P = V⁻¹ − FF'."""
        return self._backward(self.Q)

    def _inverse_root(self) -> Array:
        """L⁻¹."""
        return lapack.dtrtri(self.L, lower=True)[0]

    def solve(self, B: Array, F: Array | None = None) -> tuple[Array, Array]:
        white = self._forward(B)
        explained = self.Q.T @ white
        if F is not None:
            explained -= linalg.solve_triangular(self.R, F, trans="T")
        r = self._backward(white - self.Q @ explained)
        b = linalg.solve_triangular(self.R, explained)
        return r, b

    def fixed_covariance(self, F: Array) -> Array:
        return linalg.cho_solve((self.R, False), F)

    def information(self, variates: Variates) -> Array:
        white = self._forward(variates.toarray())
        white -= self.Q @ (self.Q.T @ white)
        return gram(np.ascontiguousarray(white))

    def quadratic_forms(self, B: Array) -> Array:
        white = self._forward(B)
        explained = np.square(self.Q.T @ white).sum(axis=0)
        return np.einsum("ij,ij->j", white, white) - explained

    def sandwiches(self, designs: Iterable[Sparse]) -> Iterator[Array]:
        root = self._inverse_root().T
        fixed_root = self._fixed_root()
        for B in designs:
            white = B.T @ root
            fixed = B.T @ fixed_root
            yield white @ white.T - fixed @ fixed.T

    def diagonals(self) -> Diagonals:
        if not self.has_independent_residuals:
            return super().diagonals()
        V_inverse, _ = lapack.dpotri(self.L, lower=True)
        P = V_inverse.diagonal() - np.square(self._fixed_root()).sum(axis=1)
        return Diagonals.independent(P, self.residual_variances())

    def traces(self) -> Array:
        traces = self._traces_from_diagonal()
        if traces is not None:
            return traces
        lower, _ = lapack.dpotri(self.L, lower=True)
        if self.engine.reml and self.Q.size:
            lower = blas.dsyrk(-1.0, self._fixed_root(), beta=1.0, c=lower, lower=True, overwrite_c=True)
        half = halved(lower)
        terms = zip(self.engine.kernels, self.covariances)
        return np.concatenate([kernel.traces(half, sigma) for kernel, sigma in terms])

    @cached_property
    def _record_traces(self) -> Array:
        root = self._inverse_root()
        P = np.einsum("ij,ij->j", root, root)
        if self.engine.reml:
            P -= np.square(self._fixed_root()).sum(axis=1)
        return np.asarray(P)

    def record_traces(self) -> Array:
        return self._record_traces

    def _traces_from_diagonal(self) -> Array | None:
        """For one kernel and independent errors, diag P is enough, at half the cost of P: tr(PV) = n − p."""
        if not self.engine.has_one_kernel or not self.has_independent_residuals:
            return None
        P = self._record_traces
        kernel_share = self.engine.freedom - P @ self.residual_variances()
        if kernel_share < 1e-4 * len(P):
            return None  # the difference has lost its digits
        traces = [kernel_share / self.covariances[0].diagonal()]
        for term, sigma in zip(self.problem.residual, self.residual_covariances):
            by_coordinate = (term.Z.T @ P).reshape(term.shape).sum(axis=1)
            a = np.arange(term.shape[0])
            traces.append(sigma.contract(by_coordinate, a, a))
        return np.concatenate(traces)
