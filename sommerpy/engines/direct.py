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
from sommerpy.engines.base import Cost, Diagonals, Engine, Evaluation
from sommerpy.engines.equations.kernels import DenseKernel, SparseKernel, halved, kernel_of
from sommerpy.engines.krylov import krylov_variances

KRYLOV_RECORDS = 1500  # below this, a Krylov pass costs as much as the iteration that it saves


@dataclass(frozen=True, eq=False)
class Direct(Engine):
    name = "direct"

    @cached_property
    def kernels(self) -> list[SparseKernel | DenseKernel]:
        return [kernel_of(term) for term in self.problem.terms]

    @property
    def has_one_kernel(self) -> bool:
        return [(term.shape[0], len(term.structure.parameters)) for term in self.problem.random] == [(1, 1)]

    def least_cost(self) -> Cost:
        n, p = map(float, self.problem.X.shape)
        return Cost(
            (0.8 if self.has_one_kernel else 1.2) * n**3 + 4 * n**2 * p + 300 * n**2, 8 * (2 * n**2 + 3 * n * p)
        )

    def cost(self) -> Cost:
        least, entries = self.least_cost(), [kernel.entries for kernel in self.kernels]
        return Cost(least.flops + 300 * sum(entries), least.bytes + 8 * (sum(entries) + max(entries)))

    def refine_start(self, theta: Array) -> Array:
        problem, kernel = self.problem, self.kernels[0]
        chosen = any(p.given or p.fixed for p in problem.parameters) or problem.ties
        plain = self.has_one_kernel and len(theta) == 2 and problem.residual[0].template.is_diagonal
        if chosen or not plain or len(problem.y) < KRYLOV_RECORDS or not isinstance(kernel, DenseKernel):
            return theta
        return np.array(krylov_variances(problem, kernel.K))

    def at(self, covariances: tuple[Kronecker, ...]) -> DirectEvaluation:
        return DirectEvaluation(self, covariances)


class DirectEvaluation(Evaluation):
    def __init__(self, engine: Direct, covariances: tuple[Kronecker, ...]) -> None:
        self.engine, self.problem, self.covariances = engine, engine.problem, covariances
        X = self.problem.X
        V = np.zeros((X.shape[0], X.shape[0]))
        for kernel, covariance in zip(engine.kernels, covariances):
            kernel.add_to(V, covariance)
        # V is symmetric, so its transpose is the column-major matrix that LAPACK overwrites without a copy.
        self.L = linalg.cholesky(V.T, lower=True, overwrite_a=True, check_finite=False)
        self.Q, self.R = linalg.qr(self._forward(X.toarray()), mode="economic", check_finite=False)
        self.log_det = 2 * (np.log(self.L.diagonal()).sum() + engine.reml * np.log(np.abs(self.R.diagonal())).sum())

    def _forward(self, B: Array) -> Array:
        return linalg.solve_triangular(self.L, B, lower=True, check_finite=False)

    def _backward(self, B: Array) -> Array:
        return linalg.solve_triangular(self.L, B, lower=True, trans="T", check_finite=False)

    def solve(self, B: Array, F: Array | None = None) -> tuple[Array, Array]:
        white = self._forward(B)
        explained = self.Q.T @ white
        if F is not None:
            explained -= linalg.solve_triangular(self.R, F, trans="T")
        return self._backward(white - self.Q @ explained), linalg.solve_triangular(self.R, explained)

    def fixed_covariance(self, F: Array) -> Array:
        return linalg.cho_solve((self.R, False), F)

    def quadratic_forms(self, B: Array) -> Array:
        white = self._forward(B)
        return np.einsum("ij,ij->j", white, white) - np.square(self.Q.T @ white).sum(axis=0)

    def sandwiches(self, designs: Iterable[Sparse]) -> Iterator[Array]:
        root, explained = lapack.dtrtri(self.L, lower=True)[0].T, self._backward(self.Q)  # L⁻ᵀ and L⁻ᵀQ
        for B in designs:
            white, fixed = B.T @ root, B.T @ explained
            yield white @ white.T - fixed @ fixed.T

    def diagonals(self) -> Diagonals:
        if not self.has_independent_residuals:
            return super().diagonals()
        P = lapack.dpotri(self.L, lower=True)[0].diagonal() - np.square(self._backward(self.Q)).sum(axis=1)
        return Diagonals.independent(P, self.residual_variances())

    def traces(self) -> Array:
        if (traces := self._traces_from_diagonal()) is not None:
            return traces
        half, _ = lapack.dpotri(self.L, lower=True)
        if self.engine.reml and self.Q.size:
            half = blas.dsyrk(-1.0, self._backward(self.Q), beta=1.0, c=half, lower=True, overwrite_c=True)
        half = halved(half)
        return np.concatenate([kernel.traces(half, s) for kernel, s in zip(self.engine.kernels, self.covariances)])

    def _traces_from_diagonal(self) -> Array | None:
        """For one kernel and independent errors, diag P is enough, at half the cost of P: tr(PV) = n − p."""
        if not self.engine.has_one_kernel or not self.has_independent_residuals:
            return None
        (n, p), reml, variance = self.problem.X.shape, self.engine.reml, self.covariances[0].diagonal()
        root = lapack.dtrtri(self.L, lower=True)[0]
        P = np.einsum("ij,ij->j", root, root) - reml * np.square(self._backward(self.Q)).sum(axis=1)
        share = n - reml * p - P @ self.residual_variances()
        if share < 1e-4 * n:
            return None  # the difference has lost its digits
        traces = [share / variance]
        for term, sigma in zip(self.problem.residual, self.covariances[1:]):
            a = np.arange(term.shape[0])
            traces.append(sigma.contract((term.Z.T @ P).reshape(term.shape).sum(axis=1), a, a))
        return np.concatenate(traces)
