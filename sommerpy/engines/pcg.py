"""Henderson's equations by conjugate gradients. C is never assembled:

    C v = W'R⁻¹(W v) + (Q ⊗ Q_A) v,      the prior applied as Q on coordinates and Q_A on levels

The system is scaled to a unit diagonal, so that its tolerance does not depend on units, and preconditioned by block
Jacobi: one sparse block for the fixed effects, and one for each main level across its coordinates.

log|C| comes from stochastic Lanczos quadrature. For each term, sign probes ζ over its effects give Hutchinson's

    tr(P ∂V) = tr(Z'PZ (∂Σ ⊗ A)) ≈ (Z'PZ Dζ)' (∂Σ ⊗ A) D⁻¹ζ,

where D holds the standard deviation of each coordinate's records. The probes are the same at every θ.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array, Sparse
from sommerpy.covariance.structure import Kronecker
from sommerpy.engines.base import Cost, Evaluation, SolveCounts
from sommerpy.engines.equations.latent import LatentTerm
from sommerpy.engines.equations.layout import EquationLayout
from sommerpy.engines.equations.patterns import Pattern, kronecker_values
from sommerpy.engines.iterative import IterativeEngine, IterativeEvaluation, probe_generator, require_reml
from sommerpy.linalg.operators import column_dots
from sommerpy.linalg.randomised.conjugate import Solution, conjugate_gradients
from sommerpy.linalg.randomised.traces import log_det_samples, rademacher
from sommerpy.linalg.sparse.superlu import superlu

MOST_STEPS = 10_000
WIDEST_BLOCK = 40  # a term with more coordinates, such as a spatial one, is preconditioned by its diagonal


@dataclass(frozen=True, eq=False)
class PCG(IterativeEngine):
    name = "henderson"
    route = "pcg"

    @cached_property
    def layout(self) -> EquationLayout:
        return EquationLayout(self.problem)

    def least_cost(self) -> Cost:
        require_reml(self, "solve.method='pcg'")
        return self._cost_of(self.control.score.traceProbes * len(self.problem.terms))

    def _cost_of(self, systems: int) -> Cost:
        size = self.layout.expected_size(settled=True)
        entries = size.in_design + self.layout.residual.entries + size.order
        return Cost(2e4 * entries * systems, 100 * entries + 30 * systems * (size.order + len(self.problem.y)))

    @cached_property
    def probes(self) -> list[Array]:
        """Signs over each term's effects, and last over the equations."""
        rng, count = probe_generator(self.control.execution.seed), self.control.score.traceProbes
        sizes = [*(term.Z.shape[1] for term in self.problem.terms), self.layout.unknowns.root_pattern.shape[1]]
        return [rademacher(size, count, rng).astype(np.int8) for size in sizes]

    @cached_property
    def warm_starts(self) -> dict[Hashable, Array]:
        """The last solution of each kind of system."""
        return {}

    def at(self, covariances: tuple[Kronecker, ...]) -> Evaluation:
        return PCGEvaluation(self, covariances)


@dataclass(frozen=True, eq=False)
class SolveOnly(PCG):
    """One solve at known covariances, with no probes."""

    determinant = "absent"

    def least_cost(self) -> Cost:
        return self._cost_of(1)


class TensorPrior:
    """One term's Q ⊗ Q_A, which occupies the rows `span` of C."""

    def __init__(self, term: LatentTerm, covariance: Kronecker, first: int) -> None:
        shapes = [shape.latent for shape in covariance.shapes]
        cores = [shape.core.entries for shape in shapes]
        self.rank, self.levels, self.Q_A = term.rank, term.root_pattern.shape[1] // term.rank, term.known.precision
        self.span = slice(first, first + self.rank * self.levels)
        self.Q = Pattern.kronecker(cores).matrix(kronecker_values(cores))
        self.root = np.repeat(kronecker_values([shape.root for shape in shapes]), self.levels)
        self.log_det = self.rank * term.known.log_det
        self.log_det += sum(self.rank * self.levels / s.root.shape[1] * s.core.log_det for s in shapes)
        self.level_diagonal = np.ones(self.levels) if self.Q_A is None else self.Q_A.diagonal()

    def multiply(self, V: Array) -> Array:
        table = (self.Q @ V.reshape(self.rank, -1)).reshape(self.rank, self.levels, -1)
        for coordinate in table if self.Q_A is not None else ():
            coordinate[:] = self.Q_A @ coordinate
        return table.reshape(V.shape)

    def diagonal(self) -> Array:
        return np.outer(self.Q.diagonal(), self.level_diagonal).ravel()

    def inverse_blocks(self, W: Sparse, RW: Sparse, scales: Array) -> Array:
        """For each level, the inverse of its block in the scaled C, given the scaled W and R⁻¹W."""
        spans = np.arange(self.span.start, self.span.stop).reshape(self.rank, self.levels)
        left, right = ([columns[:, span] for span in spans] for columns in (W.tocsc(), RW.tocsc()))
        blocks, Q = np.tile(np.eye(self.rank), (self.levels, 1, 1)), self.Q.toarray()
        for a, b in combinations(range(self.rank), 2):
            prior = Q[a, b] * self.level_diagonal * scales[spans[a]] * scales[spans[b]]
            blocks[:, a, b] = blocks[:, b, a] = left[a].multiply(right[b]).sum(axis=0) + prior
        return np.linalg.inv(blocks)


class PCGEvaluation(IterativeEvaluation):
    def __init__(self, engine: PCG, covariances: tuple[Kronecker, ...]) -> None:
        self.engine, self.problem, self.covariances, self.ledger = engine, engine.problem, covariances, engine.ledger
        self.priors, flat = list[TensorPrior](), engine.layout.unknowns.flat
        for term, covariance in zip(engine.layout.unknowns.terms, covariances):
            self.priors.append(TensorPrior(term, covariance, self.priors[-1].span.stop if self.priors else flat))
        values, log_det_R, _ = engine.layout.residual.invert(covariances[len(self.priors) :])
        self.R_inverse = engine.layout.residual.pattern.matrix(values)

        roots = np.concatenate([np.ones(flat), *(prior.root for prior in self.priors)])
        W = engine.layout.design @ engine.layout.unknowns.root_pattern.matrix(roots)
        diagonal = W.multiply(self.R_inverse @ W).sum(axis=0)
        diagonal += np.concatenate([np.zeros(flat), *(prior.diagonal() for prior in self.priors)])
        self.scales = 1 / np.sqrt(diagonal)[:, None]
        self.W = W @ sparse.diags_array(self.scales[:, 0], format="csr")
        self.RW = self.R_inverse @ self.W

        self._flat_factor = superlu(self.W[:, :flat].T @ self.RW[:, :flat])
        wide = [prior for prior in self.priors if 1 < prior.rank <= WIDEST_BLOCK]
        self._blocks = [(prior, prior.inverse_blocks(self.W, self.RW, self.scales[:, 0])) for prior in wide]
        self.solution_for_y: Solution | None = None
        self.log_det = np.nan
        if engine.determinant != "absent":
            samples = log_det_samples(self._multiply, 1.0 * engine.probes[-1], engine.control.logdet.lanczosSteps)
            self.log_det = samples.mean() + np.log(diagonal).sum() + log_det_R - sum(p.log_det for p in self.priors)

    def _multiply(self, V: Array) -> Array:
        image = self.RW.T @ (self.W @ V)
        for prior in self.priors:
            scales = self.scales[prior.span]
            image[prior.span] += scales * prior.multiply(scales * V[prior.span])
        return image

    def _precondition(self, V: Array) -> Array:
        Z, flat = V.copy(), self.engine.layout.unknowns.flat
        Z[:flat] = self._flat_factor.solve(V[:flat])
        for prior, inverses in self._blocks:
            by_level = V[prior.span].reshape(prior.rank, prior.levels, -1).swapaxes(0, 1)
            Z[prior.span] = (inverses @ by_level).swapaxes(0, 1).reshape(-1, V.shape[1])
        return Z

    def _warm_start(self, kind: Hashable, right: Array) -> Array | None:
        """The best multiple of the last solution of this kind, which is never worse than starting from zero."""
        if kind not in self.engine.warm_starts:
            return None
        last = self.engine.warm_starts[kind] / self.scales
        return last * column_dots(last, right) / np.maximum(column_dots(last, self._multiply(last)), 1e-300)

    def solve(self, B: Array, F: Array | None = None, kind: Hashable = None) -> tuple[Array, Array]:
        (n, p), settings, kind = self.problem.X.shape, self.engine.control.solve, (kind, B.shape[1])
        B = np.pad(B, ((0, self.engine.layout.residual.holes), (0, 0)))
        right = self.RW.T @ B
        if F is not None:
            right[:p] -= self.scales[:p] * F
        limit, start = settings.maxIters or MOST_STEPS, None if self.ledger.closed else self._warm_start(kind, right)
        solution = conjugate_gradients(
            self._multiply, right, self._precondition, settings.tol, limit, start, self.ledger.tick
        )
        self.ledger.record(solution)
        self.solution_for_y = self.solution_for_y or solution
        x = self.scales * solution.x
        if not self.ledger.closed:
            self.engine.warm_starts[kind] = x
        return (self.R_inverse @ (B - self.W @ solution.x))[:n], x[:p]

    def random_effects(self) -> list[Array]:
        """u = (L ⊗ B) v. Going through GZ'Py would multiply the solver's error by the largest eigenvalues of A."""
        assert self.solution_for_y is not None
        v, effects = (self.scales * self.solution_for_y.x)[:, 0], []
        for term, prior in zip(self.engine.layout.unknowns.terms, self.priors):
            table = (term.root_pattern.matrix(prior.root) @ v[prior.span]).reshape(-1, prior.levels)
            effects.append((table if term.known.root is None else table @ term.known.root.T).ravel())
        return effects

    @cached_property
    def _record_variances(self) -> Array:
        """About the diagonal of V."""
        parts = [
            term.Z.power(2) @ np.repeat(sigma.diagonal(), term.shape[1]) * term.relationship.typical_variance()
            for term, sigma in zip(self.problem.terms, self.covariances)
        ]
        return np.sum(parts, axis=0)

    def _term_samples(self, position: int) -> Array:
        """For each probe, a column of tr(P ∂V) for the term's parameters, and last tr(P Z G Z')."""
        term, sigma, zeta = self.problem.terms[position], self.covariances[position], self.engine.probes[position]
        (q, m), Z = term.shape, term.Z.tocoo()
        variance, reach = (np.bincount(Z.col // m, part, q) for part in (self._record_variances[Z.row], Z.data**2))
        typical = variance.sum() / reach.sum()
        D = np.repeat(np.sqrt(np.divide(variance, reach, out=np.full(q, typical), where=reach > 0)), m)[:, None]
        left = (term.Z.T @ self.solve(term.Z @ (D * zeta), kind=position)[0]).reshape(q, m, -1)
        right = term.relate(zeta / D).reshape(q, m, -1)
        pairs = zip(np.moveaxis(left, 2, 0), np.moveaxis(right, 2, 0))
        return np.array(
            [[*np.tensordot(sigma.apply_derivatives(b), a), np.vdot(sigma.apply(b), a)] for a, b in pairs]
        ).T

    def sample_traces(self) -> Array:
        scale_only, (n, p) = self.engine.layout.residual.is_scaled_constant, self.problem.X.shape
        tables = [self._term_samples(position) for position in range(len(self.problem.terms) - scale_only)]
        rows = [table[:-1] for table in tables]
        if scale_only:  # tr(PV) = n − p gives the residual's trace with no solve
            explained = sum((table[-1] for table in tables), np.zeros(self.engine.control.score.traceProbes))
            rows.append((n - p - explained) / self.covariances[-1].shapes[0].diagonal())
        return np.vstack(rows)

    def pev(self, position: int) -> Array:
        if self.engine.determinant == "absent":
            raise ValueError("covPar with solve.method='pcg' only solves, and gives no PEV. Use an exact route for it.")
        return super().pev(position)

    def _residual_history(self) -> list[float]:
        assert self.solution_for_y is not None
        return self.solution_for_y.residuals[0].tolist()

    def solve_counts(self) -> SolveCounts:
        probes = 0 if self.engine.determinant == "absent" else self.engine.control.score.traceProbes
        return self.ledger.counts(probes, self._residual_history()[-1])

    def counters(self) -> dict[str, dict[str, Any]]:
        return {"iterative": {"residualHistory": self._residual_history()}}
