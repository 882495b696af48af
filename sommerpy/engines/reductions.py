"""Exact changes of variables that wrap an engine, and answer for the original problem.

Conditioned   The engine sees XT, so that offsets and unlike units lose no accuracy. |T| = 1 and β = Tβ*.
Collapsed     Replicates that share every effect and an independent residual become one record. With U the orthonormal
              rows that take their means, P = U'P*U + (I − U'U)R⁻¹, and the contrasts within cells add to log|R|.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import tee

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array, Sparse, count_within, dense, number_rows, unit_columns
from sommerpy.covariance.structure import Kronecker
from sommerpy.design.groups import plain_part
from sommerpy.design.problem import Problem, Term
from sommerpy.design.variates import Variates
from sommerpy.engines.base import Cost, Counters, Diagonals, Engine, Evaluation, SolveCounts
from sommerpy.linalg.least_squares import conditioning
from sommerpy.relationship.base import Independent

UNEVEN = 300  # a ratio of residual deviations at which the normal equations have lost five digits


class Reduction(ABC):
    """`problem` restated as `reduced`."""

    problem: Problem
    reduced: Problem

    @classmethod
    @abstractmethod
    def find(cls, problem: Problem) -> Reduction | None:
        """None where it does not pay."""

    @abstractmethod
    def answer(self, inner: Evaluation) -> Evaluation: ...


def reductions(problem: Problem, kinds: Iterable[type[Reduction]]) -> list[Reduction]:
    """Those that pay, each applied to the result of the one before."""
    found: list[Reduction] = []
    for kind in kinds:
        reduction = kind.find(problem)
        if reduction is not None:
            found.append(reduction)
            problem = reduction.reduced
    return found


@dataclass(frozen=True, eq=False)
class Reduced(Engine):
    inner: Engine
    reduction: Reduction

    def least_cost(self) -> Cost:
        return self.inner.least_cost()

    @property
    def unguarded(self) -> Engine | None:
        inner = self.inner.unguarded
        return inner and replace(self, inner=inner)

    def running(self) -> AbstractContextManager[None]:
        return self.inner.running()

    def refine_start(self, theta: Array) -> Array:
        if len(self.inner.problem.y) < len(self.problem.y):
            return theta  # cell means alone would lose what the replicates say about the residual
        return self.inner.refine_start(theta)

    def at(self, covariances: tuple[Kronecker, ...], weights: Array | None = None) -> Evaluation:
        return self.reduction.answer(self.inner.at(covariances, weights))


class Wrapped(Evaluation):
    """An inner evaluation's answers, passed on unchanged."""

    def __init__(self, problem: Problem, inner: Evaluation) -> None:
        self.problem = problem
        self.inner = inner
        self.covariances = inner.covariances
        self.weights = inner.weights
        self.has_dear_determinant = inner.has_dear_determinant

    @cached_property
    def log_det(self) -> float:  # type: ignore[override]
        return self.inner.log_det

    def traces(self) -> Array:
        return self.inner.traces()

    def record_traces(self) -> Array:
        return self.inner.record_traces()

    @cached_property
    def rounding(self) -> float:
        return self.inner.rounding

    def trace_covariance(self) -> Array:
        return self.inner.trace_covariance()

    def random_effects(self) -> list[Array]:
        return self.inner.random_effects()

    def solve_counts(self) -> SolveCounts | None:
        return self.inner.solve_counts()

    def counters(self) -> Counters:
        return self.inner.counters()

    def information(self, variates: Variates) -> Array:
        return self.inner.information(variates)

    def fixed_covariance(self, F: Array) -> Array:
        return self.inner.fixed_covariance(F)

    def fixed_variances(self) -> Array:
        return self.inner.fixed_variances()

    def quadratic_forms(self, B: Array) -> Array:
        return self.inner.quadratic_forms(B)

    def sandwiches(self, designs: Iterable[Sparse]) -> Iterator[Array]:
        return self.inner.sandwiches(designs)

    def diagonals(self) -> Diagonals:
        return self.inner.diagonals()

    def error_variances(self, fixed: Sparse, random: Mapping[int, Sparse]) -> Array | None:
        return self.inner.error_variances(fixed, random)

    def pev(self, position: int) -> Array:
        if position < len(self.problem.random):
            return self.inner.pev(position)
        return super().pev(position)


@dataclass(eq=False)
class Conditioned(Reduction):
    problem: Problem
    reduced: Problem
    T: Sparse

    @classmethod
    def find(cls, problem: Problem) -> Conditioned | None:
        # It is X'R⁻¹X that is factorised, in which a trait in large units all but drops out of the intercept.
        spreads = _spreads(problem)
        X = plain_part(problem.X)
        if spreads.max() > UNEVEN * spreads.min():
            X = sparse.diags_array(1 / spreads, format="csr") @ X
        T = conditioning(X)
        is_identity = T.nnz == T.shape[0]
        if is_identity:
            return None
        return cls(problem, replace(problem, X=problem.X @ T), T)

    def answer(self, inner: Evaluation) -> Evaluation:
        return ConditionedEvaluation(self, inner)


def _variance_groups(problem: Problem) -> Array:
    """Number the records so that those with the same residual variance share a number."""
    groups = np.zeros(len(problem.y), dtype=np.intp)
    for term in problem.residual:
        Z = term.Z.tocoo()
        indices = np.unravel_index(Z.col // term.shape[1], term.structure.sizes)
        keys = [
            index
            for factor, index in zip(term.structure.factors, indices)
            if factor.size > 1 and any(p.units for p in factor.parameters)
        ]
        within_section = number_rows(keys) if keys else 0
        groups[Z.row] = groups.max() + 1 + within_section
    return groups


def _spreads(problem: Problem) -> Array:
    """For each record, the standard deviation of y among the records that share its residual variance.

    Where the errors have a known covariance, it is that of the record's error.
    """
    known = problem.residual[0].relationship
    if not known.is_identity:
        return np.sqrt(known.variances)
    y = problem.y
    groups = _variance_groups(problem)
    counts = np.maximum(np.bincount(groups), 1)
    means = np.bincount(groups, y) / counts
    variances = np.bincount(groups, (y - means[groups]) ** 2) / counts
    spreads = np.sqrt(variances)[groups]
    trusted = (counts[groups] > 4) & (spreads > 1e-12 * np.abs(y))  # a few records may agree by chance
    return np.where(trusted, spreads, spreads.max() or 1.0)


class ConditionedEvaluation(Wrapped):
    def __init__(self, reduction: Conditioned, inner: Evaluation) -> None:
        super().__init__(reduction.problem, inner)
        self.T = reduction.T

    def solve(self, B: Array, F: Array | None = None) -> tuple[Array, Array]:
        r, b = self.inner.solve(B, None if F is None else self.T.T @ F)
        return r, self.T @ b

    def fixed_covariance(self, F: Array) -> Array:
        return self.T @ self.inner.fixed_covariance(self.T.T @ F)

    def error_variances(self, fixed: Sparse, random: Mapping[int, Sparse]) -> Array | None:
        return self.inner.error_variances(fixed @ self.T, random)

    def fixed_variances(self) -> Array:
        # T = I + N, and N has a column only for each covariate: TΦT' = Φ + NΦ + ΦN' + NΦN'.
        p = self.T.shape[0]
        shift = self.T - sparse.eye_array(p, format="csr")
        moved = np.unique(shift.indices)
        N = shift[:, moved].toarray()
        Phi = self.inner.fixed_covariance(unit_columns(p, moved))
        added = (N * (2 * Phi + N @ Phi[moved])).sum(axis=1)
        return self.inner.fixed_variances() + added


@dataclass(eq=False)
class Collapsed(Reduction):
    problem: Problem
    reduced: Problem
    U: Sparse

    @classmethod
    def find(cls, problem: Problem) -> Collapsed | None:
        if problem.working_weights is not None or not all(term.template.is_diagonal for term in problem.residual):
            return None
        n = len(problem.y)
        scale = np.ones(n) if problem.row_scale is None else problem.row_scale
        cells = _replicate_cells(problem, scale)
        if cells is None:
            return None
        lengths = np.sqrt(np.bincount(cells, scale**2))
        U = sparse.csr_array((scale / lengths[cells], (cells, np.arange(n))))
        _, first_records = np.unique(cells, return_index=True)
        reduced = Problem(
            y=U @ problem.y,
            X=U @ problem.X,
            random=tuple(replace(term, Z=U @ term.Z) for term in problem.random),
            residual=tuple(_residual_of(term, first_records) for term in problem.residual),
            row_scale=U @ scale,
        )
        return cls(problem, reduced, U)

    @cached_property
    def contrasts(self) -> list[Array]:
        """For each residual term, the number of contrasts within cells at each coordinate."""
        pairs = zip(self.problem.residual, self.reduced.residual)
        return [_records_by_coordinate(term) - _records_by_coordinate(cells) for term, cells in pairs]

    def answer(self, inner: Evaluation) -> Evaluation:
        return CollapsedEvaluation(self, inner)


def _replicate_cells(problem: Problem, scale: Array) -> Array | None:
    """Number the records so that replicates share a number. None if they are too few to pay."""
    n = len(problem.y)
    coordinates = np.zeros(n)  # numbered through all the sections
    first = 0
    for term in problem.residual:
        coordinates += term.by_column @ (first + np.arange(term.Z.shape[1]) // term.shape[1])
        first += term.shape[0]
    cells = np.zeros(n, dtype=int)
    for design in [*(term.Z for term in problem.random), plain_part(problem.X)]:
        cells = number_rows([cells, _fingerprints(design, scale), coordinates])
        if cells.max() >= 0.9 * n:
            return None
    return cells


def _fingerprints(design: Sparse, scale: Array) -> Array:
    """A 64-bit hash of each row with its weight divided out, blind to the rounding of that division."""
    values = design.data / np.repeat(scale, np.diff(design.indptr))
    rounded = (values.view(np.uint64) + np.uint64(8)) >> np.uint64(4)
    mixed = rounded * np.uint64(0x9E3779B97F4A7C15)
    mixed += design.indices.astype(np.uint64)
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 0x9E3779B97F4A7C15):
        mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(multiplier)
    running_sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(mixed)])
    return np.diff(running_sums[design.indptr])


def _records_by_coordinate(term: Term) -> Array:
    return np.bincount(term.Z.indices // term.shape[1], minlength=term.shape[0])


def _residual_of(term: Term, records: Array) -> Term:
    """An independent residual cut down to these records."""
    Z = term.Z[records]
    coordinate = Z.indices.astype(np.int64) // term.shape[1]
    block = count_within(coordinate)
    m = block.max() + 1
    shape = (len(records), term.shape[0] * m)
    Z = sparse.csr_array((Z.data, coordinate * m + block, Z.indptr), shape)
    return replace(term, Z=Z, relationship=Independent(term.relationship.labels[:m]))


class CollapsedEvaluation(Wrapped):
    def __init__(self, reduction: Collapsed, inner: Evaluation) -> None:
        super().__init__(reduction.problem, inner)
        self.U = reduction.U
        self.contrasts = reduction.contrasts
        self.R = self.residual_variances()
        if not np.all(self.R > 0):
            raise np.linalg.LinAlgError("Replicates need a positive residual variance.")

    @cached_property
    def log_det(self) -> float:  # type: ignore[override]
        log_det_within = 0.0
        for counts, sigma in zip(self.contrasts, self.residual_covariances):
            a = np.flatnonzero(counts)
            log_det_within += counts[a] @ np.log(sigma.diagonal()[a])
        return self.inner.log_det + log_det_within

    def solve(self, B: Array, F: Array | None = None) -> tuple[Array, Array]:
        means = self.U @ B
        r, b = self.inner.solve(means, F)
        within = (B - self.U.T @ means) / self.R[:, None]
        return self.U.T @ r + within, b

    def information(self, variates: Variates) -> Array:
        """What goes through factor scores is constant within the cells."""
        of_means = variates.mapped(self.U)
        within = variates.records - self.U.T @ of_means.records
        return self.inner.information(of_means) + dense(within.T @ (sparse.diags_array(1 / self.R) @ within))

    def quadratic_forms(self, B: Array) -> Array:
        means = self.U @ B
        within = (1 / self.R) @ np.square(B - self.U.T @ means)
        return self.inner.quadratic_forms(means) + within

    def sandwiches(self, designs: Iterable[Sparse]) -> Iterator[Array]:
        R_inverse = sparse.diags_array(1 / self.R)
        designs, again = tee(designs)
        of_means = self.inner.sandwiches(self.U @ B for B in again)
        for B, between in zip(designs, of_means):
            within = B - self.U.T @ (self.U @ B)
            yield between + (within.T @ R_inverse @ within).toarray()

    def diagonals(self) -> Diagonals:
        shares = self.U.power(2)
        between = shares.T @ self.inner.diagonals().P
        within = (1 - shares.sum(axis=0)) / self.R
        return Diagonals.independent(between + within, self.R)

    def traces(self) -> Array:
        traces = self.inner.traces()
        slices = self.problem.slices[len(self.problem.random) :]
        for counts, sigma, part in zip(self.contrasts, self.residual_covariances, slices):
            a = np.flatnonzero(counts)
            traces[part] += sigma.contract(counts[a] / sigma.diagonal()[a], a, a)
        return traces
