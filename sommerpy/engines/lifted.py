"""Henderson's equations in a form that inverts no covariance, for points at which one is nearly singular.

The residual joins the random terms, and a tiny diagonal Δ takes its place. With P̃ the projection of V + Δ,

    log|V| + log|X'V⁻¹X| = (the same for V + Δ) − tr(P̃Δ),        PB = P̃(B + ΔP̃B),

up to terms in (P̃Δ)². This is the saddle-point form of the equations, kept positive definite. What working weights
add to the diagonal takes the place of Δ where it is the larger, and needs no correction. So a field keeps its sparse
precision under them.

A serial factor has a sparse precision Q, whose entries grow without limit as its correlation nears ±1. Taken as its
first level and the departures from what that predicts, it has the precision diag(1 / K₁₁, Q₂₂), which stays well
conditioned.
"""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from sommerpy.base.arrays import Array, dense
from sommerpy.covariance.entries import Entries, Precision
from sommerpy.covariance.shape import LatentShape, Shape
from sommerpy.covariance.structure import Kronecker
from sommerpy.design.problem import Term, unit_residual
from sommerpy.engines.base import Cost, Diagonals, Engine, Evaluation, rough_variances
from sommerpy.engines.henderson import Henderson
from sommerpy.engines.reductions import Wrapped
from sommerpy.linalg.rounding import EPSILON, probes
from sommerpy.linalg.sparse.superlu import superlu

LIFT = 1e-7  # Δ as a share of each record's variance. Rounding costs ε / LIFT, and the expansion LIFT²


class AnchoredTerm(Term):
    @cached_property
    def template(self) -> Kronecker:
        return _anchored(self.structure.at(self.structure.start))


def _anchored(sigma: Kronecker) -> Kronecker:
    return Kronecker(tuple(map(_anchored_shape, sigma.shapes)))


def _anchored_shape(shape: Shape) -> Shape:
    """K = L Q⁻¹ L' as (LA) Q̃⁻¹ (LA)'. A is I with the first column a = [1; −Q₂₂⁻¹Q₂₁], so that Q̃ = A'QA."""
    L = shape.latent.root
    core = shape.latent.core
    Q = core.entries
    if Q.is_diagonal or not L.is_diagonal:
        return shape
    size = shape.size
    solve = superlu(Q.matrix[1:, 1:]).solve
    a = np.append(1.0, -solve(Q.matrix[1:, [0]].toarray())[:, 0])
    dQ_a = Q.apply_derivatives(a[:, None])[:, :, 0]
    da = np.pad(-solve(dQ_a[:, 1:].T).T, ((0, 0), (1, 0)))

    scales = L.row_sums(L.values)
    d_scales = dense(L.jacobian)[:, np.argsort(L.rows)]
    rest = np.arange(1, size)
    root = Entries(
        shape=L.shape,
        rows=np.append(np.arange(size), rest),
        columns=np.append(np.zeros(size, dtype=int), rest),
        values=np.append(scales * a, scales[1:]),
        jacobian=np.hstack([d_scales * a + scales * da, d_scales[:, 1:]]),
    )
    kept = (Q.rows > 0) & (Q.columns > 0)
    entries = Entries(
        shape=Q.shape,
        rows=np.append(0, Q.rows[kept]),
        columns=np.append(0, Q.columns[kept]),
        values=np.append((Q.matrix @ a)[0], Q.values[kept]),
        jacobian=np.column_stack([dQ_a @ a, dense(Q.jacobian)[:, kept]]),
    )
    return LatentShape(root, Precision(entries, core.log_det, core.log_det_gradient))


@dataclass(frozen=True, eq=False)
class Lifted(Engine):
    name = "henderson"

    @property
    def solver(self) -> str:
        return self.inner.solver

    @cached_property
    def inner(self) -> Henderson:
        problem = self.problem
        terms = tuple(AnchoredTerm(*(getattr(term, field.name) for field in fields(term))) for term in problem.terms)
        n = len(problem.y)
        lifted = replace(problem, random=terms, residual=(unit_residual(n),), working_weights=np.ones(n))
        return Henderson(lifted, self.reml, self.control)

    @property
    def least_rounding(self) -> float:
        return len(self.problem.y) * EPSILON / LIFT

    def least_cost(self) -> Cost:
        return self.inner.least_cost()

    def cost(self) -> Cost:
        return self.inner.cost()

    def at(self, covariances: tuple[Kronecker, ...], weights: Array | None = None) -> Evaluation:
        least = LIFT * rough_variances(self.problem, covariances)
        added = np.zeros(len(least))
        if weights is not None:
            added = self.problem.residual_variances(covariances) * (1 / weights - 1)
        if not (least > 0).all() or (added < -least).any():
            raise np.linalg.LinAlgError("V is singular, or has less on its diagonal than its terms give it.")
        variances = np.maximum(added, least)
        unit = self.inner.problem.residual[0].template
        inner = self.inner.at((*map(_anchored, covariances), unit), 1 / variances)
        return LiftedEvaluation(self, covariances, weights, inner, lift=variances - added)


class LiftedEvaluation(Wrapped):
    """What is passed on unchanged is that of V + Δ, and so right to about seven digits."""

    def __init__(
        self, engine: Lifted, covariances: tuple[Kronecker, ...], weights: Array | None, inner: Evaluation, lift: Array
    ) -> None:
        super().__init__(engine.problem, inner)
        self.covariances = covariances
        self.weights = weights
        self.lift = lift[:, None]
        self._record_traces = inner.record_traces()
        self.log_det -= lift @ self._record_traces

    @cached_property
    def rounding(self) -> float:
        """With the first term that the expansion leaves out, ½ tr((P̃Δ)²)."""
        projected = self.inner.project(probes(self.lift[:, 0]))
        return self.inner.rounding + float(np.sum(self.lift * projected**2)) / 2

    def solve(self, B: Array, F: Array | None = None) -> tuple[Array, Array]:
        r, _ = self.inner.solve(B, F)
        return self.inner.solve(B + self.lift * r, F)

    def traces(self) -> Array:
        return self.inner.traces()[:-1]

    def record_traces(self) -> Array:
        return self._record_traces

    def trace_covariance(self) -> Array:
        return self.inner.trace_covariance()[:-1, :-1]

    def diagonals(self) -> Diagonals:
        return self._diagonals_by_solves(np.arange(len(self.lift)))
