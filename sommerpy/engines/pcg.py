"""Henderson's equations by conjugate gradients. The tolerance is on the system scaled to a unit diagonal, so that it
does not depend on units.

log|C| comes from stochastic Lanczos quadrature, when it is asked for. For each term, sign probes ζ over its effects
give Hutchinson's

    tr(P ∂V) = tr(Z'PZ (∂Σ ⊗ A)) ≈ (Z'PZ Dζ)' (∂Σ ⊗ A) D⁻¹ζ,

where D holds the standard deviation of each coordinate's records. The probes are the same at every θ.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array, Sparse, panels
from sommerpy.covariance.structure import Kronecker
from sommerpy.engines.base import (
    Cost,
    Counters,
    Evaluation,
    Ineligible,
    SolveCounts,
    coordinate_variances,
    rough_variances,
    scale_of,
)
from sommerpy.engines.equations.groups import GroupPrior, group_priors, less_groups
from sommerpy.engines.equations.layout import EquationLayout
from sommerpy.engines.iterative import IterativeEngine, IterativeEvaluation, probe_generator, require_reml
from sommerpy.engines.preconditioner import FixedFactor
from sommerpy.engines.unassembled import WIDEST_BLOCK, Unassembled
from sommerpy.linalg.operators import column_dots
from sommerpy.linalg.randomised.conjugate import Solution, conjugate_gradients
from sommerpy.linalg.randomised.traces import log_det_samples, rademacher

MOST_STEPS = 10_000
FINEST = 1e-14  # a tolerance that rounding allows
OF_PROBES = 0.75  # the share of the digits of solve.tol that they get, which is far more than their own error allows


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
        return EquationLayout(self.problem, may_split=True)

    def least_cost(self) -> Cost:
        require_reml(self, "solve.method='pcg'")
        return self._cost_of(self.control.score.traceProbes * len(self.problem.terms))

    def _cost_of(self, systems: int) -> Cost:
        if self.layout.unknowns.is_indefinite:
            raise Ineligible("pcg needs a Gu without negative eigenvalues. Build it with A_mat, or use an exact route.")
        n = len(self.problem.y)
        size = self.layout.expected_size(may_factorise=True)
        entries = size.in_design + self.layout.residual.entries + size.order
        whole = {latent.term.relationship for latent in self.layout.unknowns.terms if latent.split is None}
        known = [(A.size, A.latent_size()) for A in whole]
        in_known = sum(float(levels) * latent.order for levels, latent in known if latent.dense)
        in_blocks = sum(min(t.rank, WIDEST_BLOCK) * t.expected_size().order for t in self.layout.unknowns.terms)
        return Cost(
            flops=2e4 * entries * systems,
            bytes=100 * entries + 30 * systems * (size.order + n) + 40 * (in_known + in_blocks),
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
        groups = group_priors(self.problem, covariances, self.layout.unknowns.spans)
        return self._written_out.at(covariances) if groups is None else PCGEvaluation(self, covariances, groups)

    @cached_property
    def _written_out(self) -> PCG:
        engine = replace(self, problem=self.problem.written_out())
        vars(engine)["ledger"] = self.ledger
        return engine

    @cached_property
    def fixed_factor(self) -> FixedFactor:
        return FixedFactor()


@dataclass(frozen=True, eq=False)
class SolveOnly(PCG):
    """One solve at known covariances, with no probes."""

    determinant = "absent"

    def least_cost(self) -> Cost:
        return self._cost_of(1)


class PCGEvaluation(IterativeEvaluation):
    has_dear_determinant = True

    def __init__(self, engine: PCG, covariances: tuple[Kronecker, ...], groups: list[GroupPrior]) -> None:
        self.engine = engine
        self.problem = engine.problem
        self.covariances = covariances
        self.ledger = engine.ledger
        self.solution_for_y: Solution | None = None

        residual = engine.layout.residual.invert(self.residual_covariances)
        self._log_det_R = residual.log_det
        self.R_inverse = engine.layout.residual.pattern.matrix(residual.values)
        self.C = Unassembled(engine.layout, covariances, self.R_inverse, groups)
        self.scales = self.C.diagonal[:, None] ** -0.5
        self._precondition = self.C.preconditioner(engine.fixed_factor)

    @cached_property
    def log_det(self) -> float:  # type: ignore[override]
        if self.engine.determinant == "absent":
            return np.nan

        def scaled(V: Array) -> Array:
            self.ledger.tick()
            return self.scales * self.C.multiply(self.scales * V)

        probes = self.engine.probes.over_equations
        steps = self.engine.control.logdet.lanczosSteps
        runs = panels(probes.shape[1], len(probes))
        samples = np.concatenate([log_det_samples(scaled, probes[:, run].astype(float), steps) for run in runs])
        log_det_C = samples.mean() + np.log(self.C.diagonal).sum()
        return float(log_det_C + self._log_det_R - sum(prior.log_det for prior in self.C.priors))

    def _warm_start(self, key: Hashable, right: Array) -> Array | None:
        """The best multiple of the last solution of this kind, which is never worse than starting from zero."""
        if self.ledger.closed or key not in self.engine.warm_starts:
            return None
        last = self.engine.warm_starts[key]
        curvature = column_dots(last, self.C.multiply(last))
        return last * column_dots(last, right) / np.maximum(curvature, 1e-300)

    @cached_property
    def _easiness(self) -> float:
        """Where the residual variance is a tiny share, what only the prior determines hardly shows in C x − b."""
        return min(1.0, 100 * float(np.median(self.residual_variances() / self._record_variances)))

    def _solved(self, right: Array, tol: float, start: Array | None = None) -> Solution:
        limit = self.engine.control.solve.maxIters or MOST_STEPS
        tol = max(self.tolerance(tol) * self._easiness, min(tol, FINEST))
        solution = conjugate_gradients(
            self.C.multiply, right, self._precondition, tol, limit, start, self.ledger.tick, 1 / self.C.diagonal
        )
        self.ledger.record(solution)
        return solution

    def solve(self, B: Array, F: Array | None = None, kind: Hashable = None, digits: float = 1) -> tuple[Array, Array]:
        """`digits` is the share of those of the tolerance that are needed."""
        n, p = self.problem.X.shape
        key = (kind, B.shape[1])
        B = np.pad(B, ((0, self.engine.layout.residual.holes), (0, 0)))
        right = self.C.RW.T @ B
        if F is not None:
            right[:p] -= F
        solution = self._solved(right, self.engine.control.solve.tol**digits, self._warm_start(key, right))
        if self.solution_for_y is None:
            self.solution_for_y = solution
        if not self.ledger.closed:
            self.engine.warm_starts[key] = solution.x
        r = self.R_inverse @ (B - self.C.W @ solution.x)
        return r[:n], solution.x[:p]

    def random_effects(self) -> list[Array]:
        """u = (L ⊗ B) v. Going through GZ'Py would multiply the solver's error by the largest eigenvalues of A."""
        assert self.solution_for_y is not None
        x = self.solution_for_y.x[:, 0]
        effects = []
        for prior in self.C.priors:
            table = (prior.root @ x[prior.span]).reshape(-1, prior.levels)
            if prior.term.known.root is not None:
                table = table @ prior.term.known.root.T
            effects.append(table.ravel())
        for part in (group.part for group in self.C.groups):
            effects[part.term] -= part.on_effects(x[: self.problem.X.shape[1]])
        return effects

    def error_variances(self, fixed: Sparse, random: Mapping[int, Sparse]) -> Array | None:
        """A solve for each row. In e'C⁻¹e the solver's error enters squared, so the root of the tolerance will do."""
        terms = self.engine.layout.unknowns.terms
        if any(terms[position].has_root_in_design for position in random):
            return None
        fixed = less_groups(self.problem, fixed, random)
        count, p = fixed.shape
        weights = [
            random.get(i, sparse.csr_array((count, prior.root.shape[0]))) for i, prior in enumerate(self.C.priors)
        ]
        rows = sparse.hstack([fixed, sparse.csr_array((count, self.C.flat - p)), *weights], format="csr") @ self.C.root
        variances = np.empty(count)
        for run in panels(count, rows.shape[1]):
            right = rows[run].T.toarray(order="C")
            variances[run] = column_dots(right, self._solved(right, self.engine.control.solve.tol**0.5).x)
        return variances

    @cached_property
    def _record_variances(self) -> Array:
        return rough_variances(self.problem, self.covariances)

    def _term_samples(self, position: int) -> TermSamples:
        term = self.problem.terms[position]
        sigma = self.covariances[position]
        zeta = self.engine.probes.over_effects[position]
        q, m = term.shape
        D = np.repeat(np.sqrt(coordinate_variances(term, self._record_variances)), m)[:, None]
        r, _ = self.solve(term.Z @ (D * zeta), kind=position, digits=OF_PROBES)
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

    def _residual_history(self) -> list[float]:
        assert self.solution_for_y is not None
        return self.solution_for_y.residuals[0].tolist()

    def solve_counts(self) -> SolveCounts:
        probes = 0 if self.engine.determinant == "absent" else self.engine.control.score.traceProbes
        return self.ledger.counts(probes, self._residual_history()[-1])

    def counters(self) -> Counters:
        return {"iterative": {"residualHistory": self._residual_history()}}
