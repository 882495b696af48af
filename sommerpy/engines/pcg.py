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
from typing import NamedTuple

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array, Sparse
from sommerpy.covariance.structure import Kronecker
from sommerpy.design.problem import Term
from sommerpy.engines.base import Cost, Counters, Evaluation, Ineligible, SolveCounts, rough_variances, scale_of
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


class SignProbes(NamedTuple):
    over_effects: list[Array]  # of each term, for its traces
    over_equations: Array  # for log|C|


class TermSamples(NamedTuple):
    """One term's estimates, with a column for each probe."""

    traces: Array  # tr(P ∂V), a row for each parameter
    explained: Array  # tr(P Z G Z')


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
        if self.layout.unknowns.is_indefinite:
            raise Ineligible("pcg needs a Gu without negative eigenvalues. Build it with A_mat, or use an exact route.")
        n = len(self.problem.y)
        size = self.layout.expected_size(may_factorise=True)
        entries = size.in_design + self.layout.residual.entries + size.order
        known = [(A.size, A.latent_size()) for A in {term.relationship for term in self.problem.random}]
        in_known = sum(float(levels) * latent.order for levels, latent in known if latent.dense)
        return Cost(
            flops=2e4 * entries * systems,
            bytes=100 * entries + 30 * systems * (size.order + n) + 40 * in_known,
        )

    @cached_property
    def probes(self) -> SignProbes:
        rng = probe_generator(self.control.execution.seed)

        def signs(size: int) -> Array:
            return rademacher(size, self.control.score.traceProbes, rng).astype(np.int8)

        return SignProbes(
            over_effects=[signs(term.Z.shape[1]) for term in self.problem.terms],
            over_equations=signs(self.layout.unknowns.root_pattern.shape[1]),
        )

    @cached_property
    def warm_starts(self) -> dict[Hashable, Array]:
        """The last solution of each kind of system."""
        return {}

    def at(self, covariances: tuple[Kronecker, ...], weights: Array | None = None) -> Evaluation:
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
        order = term.root_pattern.shape[1]
        self.rank = term.rank
        self.levels = order // term.rank
        self.span = slice(first, first + order)
        self.root = term.root_values(covariance)

        shapes = [shape.latent for shape in covariance.shapes]
        cores = [shape.core.entries for shape in shapes]
        self.Q = Pattern.kronecker(cores).matrix(kronecker_values(cores))
        self.Q_A = term.known.precision
        self.level_diagonal = np.ones(self.levels) if self.Q_A is None else self.Q_A.diagonal()

        from_Q = sum(order / shape.root.shape[1] * shape.core.log_det for shape in shapes)
        self.log_det = self.rank * term.known.log_det + from_Q

    def multiply(self, V: Array) -> Array:
        table = self.Q @ V.reshape(self.rank, -1)
        table = table.reshape(self.rank, self.levels, -1)
        if self.Q_A is not None:
            for coordinate in table:
                coordinate[:] = self.Q_A @ coordinate
        return table.reshape(V.shape)

    def diagonal(self) -> Array:
        return np.outer(self.Q.diagonal(), self.level_diagonal).ravel()

    def inverse_blocks(self, W: Sparse, RW: Sparse, scales: Array) -> Array:
        """For each level, the inverse of its block in the scaled C, given the scaled W and R⁻¹W."""
        spans = np.arange(self.span.start, self.span.stop).reshape(self.rank, self.levels)
        left = _column_groups(W, spans)
        right = _column_groups(RW, spans)
        Q = self.Q.toarray()
        blocks = np.tile(np.eye(self.rank), (self.levels, 1, 1))
        for a, b in combinations(range(self.rank), 2):
            data = left[a].multiply(right[b]).sum(axis=0)
            prior = Q[a, b] * self.level_diagonal * scales[spans[a]] * scales[spans[b]]
            blocks[:, a, b] = blocks[:, b, a] = data + prior
        return np.linalg.inv(blocks)


def _column_groups(M: Sparse, groups: Array) -> list[sparse.csc_array]:
    by_column = M.tocsc()
    return [by_column[:, group] for group in groups]


class PCGEvaluation(IterativeEvaluation):
    def __init__(self, engine: PCG, covariances: tuple[Kronecker, ...]) -> None:
        self.engine = engine
        self.problem = engine.problem
        self.covariances = covariances
        self.ledger = engine.ledger
        self.solution_for_y: Solution | None = None

        layout = engine.layout
        flat = layout.unknowns.flat
        self.priors: list[TensorPrior] = []
        for term, covariance in zip(layout.unknowns.terms, covariances):
            first = self.priors[-1].span.stop if self.priors else flat
            self.priors.append(TensorPrior(term, covariance, first))
        residual = layout.residual.invert(self.residual_covariances)
        self.R_inverse = layout.residual.pattern.matrix(residual.values)

        roots = np.concatenate([np.ones(flat), *(prior.root for prior in self.priors)])
        W = layout.design @ layout.unknowns.root_pattern.matrix(roots)
        diagonal = W.multiply(self.R_inverse @ W).sum(axis=0)
        for prior in self.priors:
            diagonal[prior.span] += prior.diagonal()
        scales = 1 / np.sqrt(diagonal)
        self.scales = scales[:, None]
        self.W = W @ sparse.diags_array(scales, format="csr")
        self.RW = self.R_inverse @ self.W

        self._flat_factor = superlu(self.W[:, :flat].T @ self.RW[:, :flat])
        blocked = [prior for prior in self.priors if 1 < prior.rank <= WIDEST_BLOCK]
        self._inverse_blocks = {prior: prior.inverse_blocks(self.W, self.RW, scales) for prior in blocked}

        self.log_det = np.nan
        if engine.determinant != "absent":
            probes = engine.probes.over_equations.astype(float)
            samples = log_det_samples(self._multiply, probes, engine.control.logdet.lanczosSteps)
            log_det_C = samples.mean() + np.log(diagonal).sum()
            log_det_prior = sum(prior.log_det for prior in self.priors)
            self.log_det = log_det_C + residual.log_det - log_det_prior

    def _multiply(self, V: Array) -> Array:
        image = self.RW.T @ (self.W @ V)
        for prior in self.priors:
            scales = self.scales[prior.span]
            image[prior.span] += scales * prior.multiply(scales * V[prior.span])
        return image

    def _precondition(self, V: Array) -> Array:
        flat = self.engine.layout.unknowns.flat
        Z = V.copy()
        Z[:flat] = self._flat_factor.solve(V[:flat])
        for prior, inverses in self._inverse_blocks.items():
            by_coordinate = V[prior.span].reshape(prior.rank, prior.levels, -1)
            by_level = inverses @ by_coordinate.swapaxes(0, 1)
            Z[prior.span] = by_level.swapaxes(0, 1).reshape(-1, V.shape[1])
        return Z

    def _warm_start(self, key: Hashable, right: Array) -> Array | None:
        """The best multiple of the last solution of this kind, which is never worse than starting from zero."""
        if self.ledger.closed or key not in self.engine.warm_starts:
            return None
        last = self.engine.warm_starts[key] / self.scales
        curvature = column_dots(last, self._multiply(last))
        return last * column_dots(last, right) / np.maximum(curvature, 1e-300)

    def solve(self, B: Array, F: Array | None = None, kind: Hashable = None) -> tuple[Array, Array]:
        n, p = self.problem.X.shape
        settings = self.engine.control.solve
        key = (kind, B.shape[1])
        B = np.pad(B, ((0, self.engine.layout.residual.holes), (0, 0)))
        right = self.RW.T @ B
        if F is not None:
            right[:p] -= self.scales[:p] * F
        limit = settings.maxIters or MOST_STEPS
        start = self._warm_start(key, right)
        solution = conjugate_gradients(
            self._multiply, right, self._precondition, settings.tol, limit, start, self.ledger.tick
        )
        self.ledger.record(solution)
        if self.solution_for_y is None:
            self.solution_for_y = solution
        x = self.scales * solution.x
        if not self.ledger.closed:
            self.engine.warm_starts[key] = x
        r = self.R_inverse @ (B - self.W @ solution.x)
        return r[:n], x[:p]

    def random_effects(self) -> list[Array]:
        """u = (L ⊗ B) v. Going through GZ'Py would multiply the solver's error by the largest eigenvalues of A."""
        assert self.solution_for_y is not None
        v = (self.scales * self.solution_for_y.x)[:, 0]
        effects = []
        for term, prior in zip(self.engine.layout.unknowns.terms, self.priors):
            root = term.root_pattern.matrix(prior.root)
            table = (root @ v[prior.span]).reshape(-1, prior.levels)
            if term.known.root is not None:
                table = table @ term.known.root.T
            effects.append(table.ravel())
        return effects

    @cached_property
    def _record_variances(self) -> Array:
        return rough_variances(self.problem, self.covariances)

    def _probe_deviations(self, term: Term) -> Array:
        """D as a column. A coordinate without records takes the typical value."""
        q, m = term.shape
        Z = term.Z.tocoo()
        coordinate = Z.col // m
        totals = np.bincount(coordinate, self._record_variances[Z.row], q)
        reach = np.bincount(coordinate, Z.data**2, q)
        typical = totals.sum() / reach.sum()
        variances = np.divide(totals, reach, out=np.full(q, typical), where=reach > 0)
        return np.repeat(np.sqrt(variances), m)[:, None]

    def _term_samples(self, position: int) -> TermSamples:
        term = self.problem.terms[position]
        sigma = self.covariances[position]
        zeta = self.engine.probes.over_effects[position]
        D = self._probe_deviations(term)
        q, m = term.shape
        r, _ = self.solve(term.Z @ (D * zeta), kind=position)
        left = (term.Z.T @ r).reshape(q, m, -1)  # Z'PZ Dζ
        right = term.relate(zeta / D).reshape(q, m, -1)  # (I ⊗ A) D⁻¹ζ
        traces = []
        explained = []
        for probe in range(zeta.shape[1]):
            a = left[:, :, probe]
            b = right[:, :, probe]
            traces.append(np.tensordot(sigma.apply_derivatives(b), a))
            explained.append(np.vdot(sigma.apply(b), a))
        return TermSamples(np.transpose(traces), np.array(explained))

    def sample_traces(self) -> Array:
        scale_only = self.engine.layout.residual.is_scaled_constant
        probed = self.problem.random if scale_only else self.problem.terms
        samples = [self._term_samples(position) for position in range(len(probed))]
        rows = [sample.traces for sample in samples]
        if scale_only:  # tr(PV) = n − p gives the residual's trace with no solve
            explained = np.zeros(self.engine.control.score.traceProbes)
            for sample in samples:
                explained += sample.explained
            rows.append((self.engine.freedom - explained) / scale_of(self.covariances[-1]))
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

    def counters(self) -> Counters:
        return {"iterative": {"residualHistory": self._residual_history()}}
