"""The sketch engine: REML for V = Σ_j θ_j K_j + σ²I from products with the kernels K_j = Z_j A_j Z_j'.

With S the least-squares projection off X, P is the pseudo-inverse of SVS, so X costs no solves:

    r = PB solves SVS r = SB,      b = (X'X)⁻¹X'(B − Vr),      log|V| + log|X'V⁻¹X| = log|SVS|₊ + log|X'X|

Each τ_j = tr(PK_j) is estimated on probes that are drawn once, so the fit converges to the exact root of slightly
perturbed equations. PV is idempotent of rank n − p, so the last trace is free: tr P = (n − p − Σ θ_j τ_j) / σ².

All solves share one subspace. It starts from a low-rank approximation of the kernels, y and the probes.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy import linalg

from sommerpy.base.arrays import Array
from sommerpy.covariance.structure import Kronecker
from sommerpy.design.variates import Variates
from sommerpy.engines.base import Cost, Counters, Ineligible, SolveCounts, scale_of
from sommerpy.engines.equations.storage import CholeskyFactor
from sommerpy.engines.iterative import IterativeEngine, IterativeEvaluation, probe_generator, require_reml
from sommerpy.engines.sketched import MOST_COORDINATES, JointFactor, Kernel, KroneckerFactor, principal
from sommerpy.linalg.cholesky import cholesky
from sommerpy.linalg.operators import column_dots
from sommerpy.linalg.randomised.low_rank import nystrom, rpchol
from sommerpy.linalg.randomised.subspace import ShiftedSystem, Subspace
from sommerpy.linalg.randomised.traces import draw_probes, trace_samples

KRYLOV_ROOM = 600  # columns of the subspace, beside those that it starts from
RESERVE = 250  # and of its reserve
QUADRATURE_STEPS = 8  # of the Krylov space, where it is kept for the log-determinant alone
PRODUCTS = 40  # the fewest for each trace, by default
MOST_STEPS = 1000
PROBE_SLACK = 100  # times solve.tol, for the probes. Their Monte Carlo error is still far larger
MOST_RANK = 3000  # of the preconditioner
INDEFINITE = 1e-5  # a negative eigenvalue below this share of the largest is not put down to rounding


class SubspaceRoom(NamedTuple):
    columns: int
    reserve: int


@dataclass(frozen=True, eq=False)
class Sketch(IterativeEngine):
    """The fields are those of `reml_sketch`. Without `m`, it spends two products on each of score.traceProbes."""

    rank: int = 100
    m: int | None = None
    approx: str = "rpchol"
    estimator: str = "xtrace"

    name = "sketch"
    route = "sketch"

    @property
    def _products(self) -> int:
        return self.m or max(PRODUCTS, 2 * self.control.score.traceProbes)

    def least_cost(self) -> Cost:
        require_reml(self, "formulation='sketch'")
        random = self.problem.random
        residual = self.problem.residual
        structured = [term for term in random if len(term.structure.parameters) > 1]
        structured += [term for term in residual if len(residual) > 1 or term.shape[0] > 1]
        if structured or not random:
            fault = f"{structured[0].label} has more" if structured else "there is no random term"
            raise Ineligible(
                f"formulation='sketch' fits one variance for each random term and one for independent errors, but "
                f"{fault}. Use control={{'solve': {{'method': 'pcg'}}}}, or an exact route."
            )
        n = len(self.problem.y)
        columns = float(self._room.columns + self._room.reserve)
        copies = len(random) + 1  # the basis, and its image under each kernel
        ranks = [self._wide_rank(kernel) or self.rank for kernel in self.kernels]
        factors = sum(rank * min(kernel.term.shape[1], n) for rank, kernel in zip(ranks, self.kernels))
        formed = sum(kernel.term.shape[1] ** 2 for kernel in self.kernels if kernel.is_tabled)
        effects = max(term.Z.shape[1] for term in random)
        blocks = (10 * n + 3 * effects) * self._products
        preconditioner = 2 * factors + 4 * sum(ranks) ** 2
        return Cost(
            flops=8 * n * columns**2,
            bytes=8 * (n * columns * copies + blocks + preconditioner + formed + 4 * columns**2),
        )

    @cached_property
    def _room(self) -> SubspaceRoom:
        """The columns of the subspace and of its reserve, fewer where they would take half the memory."""
        n = len(self.problem.y)
        kernels = len(self.problem.random)
        affordable = self.control.execution.memory() / (16 * n * (kernels + 1))
        share = min(affordable / (KRYLOV_ROOM + RESERVE), 1.0)
        at_start = self.rank * kernels + self._products + 1
        krylov = int(share * KRYLOV_ROOM)
        if kernels > 1 and all(map(self._wide_rank, self.kernels)):
            # Several kernels share no Krylov space, and these are solved sooner by their preconditioner.
            krylov = min(krylov, QUADRATURE_STEPS * kernels * self._products // 2)
        return SubspaceRoom(
            columns=min(at_start + krylov, n),
            reserve=min(int(share * RESERVE) + self._products, n),
        )

    @cached_property
    def normal(self) -> CholeskyFactor:
        """The factor of X'X."""
        return cholesky(self.problem.X.T @ self.problem.X)

    @cached_property
    def kernels(self) -> list[Kernel]:
        return [Kernel(term) for term in self.problem.random]

    @cached_property
    def probes(self) -> Array:
        """Ω, in the range of S."""
        rng = probe_generator(self.control.execution.seed)
        drawn = draw_probes(self.estimator, len(self.problem.y), self._products, rng)
        return self.problem.least_squares.residuals(drawn)

    @cached_property
    def factors(self) -> list[Array]:
        """For each kernel, an F with SKS ≈ FF'."""
        return [self.problem.least_squares.residuals(self._low_rank(kernel)) for kernel in self.kernels]

    def _low_rank(self, kernel: Kernel) -> Array:
        seed = self.control.execution.seed
        term = kernel.term
        A = term.relationship
        try:
            if self.approx == "nystrom" or A.is_identity or term.shape[0] > 1:
                return nystrom(kernel, min(self.rank, *term.Z.shape), seed=seed).F
            return term.Z @ rpchol(A, self.rank, seed=seed).F
        except ValueError as error:
            raise ValueError(f"{term.label}: {error}") from None

    def _wide_rank(self, kernel: Kernel) -> int:
        """That of a factor over the levels with the memory of one over the records, or zero if it gains nothing."""
        q, m = kernel.term.shape
        if q > MOST_COORDINATES or kernel.term.relationship.is_identity:
            return 0
        rank = min(self.rank * kernel.size // m, MOST_RANK // len(self.kernels), q * m)
        return rank if rank >= 2 * self.rank else 0

    @cached_property
    def joint_factor(self) -> JointFactor:
        """For the solves that outgrow the subspace."""
        approximate = nystrom if self.approx == "nystrom" else rpchol
        seed = self.control.execution.seed
        over_levels = cache(lambda A, rank: principal(approximate(A, rank, seed=seed).F))
        factors = []
        for kernel, F in zip(self.kernels, self.factors):
            A = kernel.term.relationship
            if rank := self._wide_rank(kernel):
                factors.append(KroneckerFactor.leading(kernel, over_levels(A, min(rank, A.size)), rank))
            else:
                factors.append(KroneckerFactor.plain(F))
        return JointFactor(factors, self.problem.least_squares.residuals)

    @cached_property
    def subspace(self) -> Subspace:
        project = self.problem.least_squares.residuals
        products = [kernel.multiply for kernel in self.kernels]
        space = Subspace(products, project, len(self.problem.y), self._room.columns, self._room.reserve)
        space.extend(np.column_stack([project(self.problem.y), self.probes, *self.factors]))
        return space

    @cached_property
    def probe_images(self) -> list[Array]:
        """K_j Ω."""
        return [kernel.multiply(self.probes) for kernel in self.kernels]

    def at(self, covariances: tuple[Kronecker, ...], weights: Array | None = None) -> SketchEvaluation:
        return SketchEvaluation(self, covariances)


class SketchEvaluation(IterativeEvaluation):
    def __init__(self, engine: Sketch, covariances: tuple[Kronecker, ...]) -> None:
        self.engine = engine
        self.problem = engine.problem
        self.covariances = covariances
        self.ledger = engine.ledger

        *weights, shift = map(scale_of, covariances)
        if not shift > 0:
            raise linalg.LinAlgError("The residual variance is zero.")
        preconditioner = cache(lambda: engine.joint_factor.preconditioner(np.array(weights), shift))
        settings = engine.control.solve
        limit = settings.maxIters or MOST_STEPS
        self.system = ShiftedSystem(np.array(weights), shift, preconditioner, settings.tol, limit)

        # y rides along with the probes, so that one block Krylov space grows for all of them.
        try:
            B = np.column_stack([self.problem.y, *engine.probe_images])
            solved, _ = self._solve(B, np.append(1.0, np.full(B.shape[1] - 1, PROBE_SLACK)))
        finally:
            self._refuse_indefinite()
        self._sketches = np.hsplit(solved[:, 1:], len(weights))  # P K_j Ω
        self.log_det = self._quadrature() + engine.normal.log_det

    def _refuse_indefinite(self) -> None:
        for term, gram in zip(self.problem.random, self.engine.subspace.grams):
            values = np.linalg.eigvalsh(gram)
            largest = max(values[-1], 1e-6 * term.relationship.typical_variance())
            if values[0] < -INDEFINITE * largest:
                raise ValueError(
                    f"{term.label} is not positive semidefinite: it has an eigenvalue of {values[0]:.3g} or less. "
                    "Give the covariance itself, with all its digits."
                ) from None

    def _quadrature(self) -> float:
        """log|SVS|₊ by block Lanczos quadrature, since the subspace holds the Krylov space of the probes."""
        space = self.engine.subspace
        omega = self.engine.probes
        nodes, vectors = np.linalg.eigh(space.reduced(self.system))
        weights = np.square(vectors.T @ (space.basis @ omega))
        mean_logs = np.log(nodes) @ weights / column_dots(omega, omega)
        return float(self.engine.freedom * np.mean(mean_logs))

    def _solve(self, B: Array, slack: Array | float = 1.0) -> tuple[Array, Array]:
        """PB and VPB, to `slack` times the tolerance, though no looser than its root."""
        tol = np.minimum(slack * self.system.tol, np.sqrt(self.system.tol))
        solution, image = self.engine.subspace.solve(replace(self.system, tol=tol), B, self.ledger.tick)
        self.ledger.record(solution)
        return solution.x, image

    def solve(self, B: Array, F: Array | None = None) -> tuple[Array, Array]:
        if F is not None:
            particular = self.problem.X @ self.engine.normal.solve(F)  # X'r = F
            r, b = self.solve(B - self.engine.subspace.multiply(self.system, particular))
            return particular + r, b
        r, Vr = self._solve(B)
        return r, self.problem.least_squares.coefficients(B - Vr)

    def information(self, variates: Variates) -> Array:
        """In this form the error of the solves enters only squared."""
        W = variates.toarray()
        PW, VPW = self._solve(W, slack=np.inf)
        return PW.T @ (W - VPW) + W.T @ PW

    def sample_traces(self) -> Array:
        engine = self.engine
        samples = []
        for kernel, sketch in zip(engine.kernels, self._sketches):
            PK = partial(self._after_kernel, kernel)
            samples.append(trace_samples(engine.estimator, engine.probes, sketch, PK, engine.freedom))
        tau = np.array(samples)
        trace_P = (engine.freedom - self.system.weights @ tau) / self.system.shift
        return np.vstack([tau, trace_P])

    def _after_kernel(self, kernel: Kernel, V: Array) -> Array:
        """PKV."""
        PKV, _ = self._solve(kernel.multiply(V), PROBE_SLACK)
        return PKV

    def solve_counts(self) -> SolveCounts:
        return self.ledger.counts(self.engine.probes.shape[1])

    def counters(self) -> Counters:
        ranks = [F.shape[1] for F in self.engine.factors]
        return {"iterative": {"rank": ranks, "subspace": self.engine.subspace.dimension}}
