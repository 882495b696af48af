"""Exact changes of variables that wrap an engine, and answer for the original problem.

Conditioned   The engine sees XT, so that offsets and unlike units lose no accuracy. |T| = 1 and β = Tβ*.
Collapsed     Replicates that share every effect and an independent residual become one record. With U the orthonormal
              rows that take their means, P = U'P*U + (I − U'U)R⁻¹, and the contrasts within cells add to log|R|.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import tee
from typing import Any

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array, Sparse, unit_columns
from sommerpy.covariance.structure import Kronecker
from sommerpy.design.problem import Problem, Term
from sommerpy.engines.base import Cost, Diagonals, Engine, Evaluation, SolveCounts
from sommerpy.engines.equations.patterns import count_within, number_rows
from sommerpy.linalg.least_squares import conditioning
from sommerpy.relationship.base import Independent

UNEVEN = 300  # a ratio of residual deviations at which the normal equations have lost five digits


class Reduction(ABC):
    """`problem` restated as `reduced`."""

    problem: Problem
    reduced: Problem

    @abstractmethod
    def answer(self, inner: Evaluation) -> Evaluation: ...


def reductions(problem: Problem) -> list[Reduction]:
    """Those that pay, each applied to the result of the one before."""
    found: list[Reduction] = []
    for find in (Collapsed.find, Conditioned.find):
        if reduction := find(found[-1].reduced if found else problem):
            found.append(reduction)
    return found


@dataclass(frozen=True, eq=False)
class Reduced(Engine):
    inner: Engine
    reduction: Reduction

    def least_cost(self) -> Cost:
        return self.inner.least_cost()

    def running(self) -> AbstractContextManager[None]:
        return self.inner.running()

    def refine_start(self, theta: Array) -> Array:
        # Cell means alone would lose what the replicates say about the residual.
        return self.inner.refine_start(theta) if len(self.inner.problem.y) == len(self.problem.y) else theta

    def at(self, covariances: tuple[Kronecker, ...]) -> Evaluation:
        return self.reduction.answer(self.inner.at(covariances))


class Wrapped(Evaluation):
    """An inner evaluation's answers, passed on unchanged."""

    def __init__(self, problem: Problem, inner: Evaluation) -> None:
        self.problem, self.inner, self.covariances, self.log_det = problem, inner, inner.covariances, inner.log_det

    def traces(self) -> Array:
        return self.inner.traces()

    def trace_covariance(self) -> Array:
        return self.inner.trace_covariance()

    def random_effects(self) -> list[Array]:
        return self.inner.random_effects()

    def solve_counts(self) -> SolveCounts | None:
        return self.inner.solve_counts()

    def counters(self) -> dict[str, dict[str, Any]]:
        return self.inner.counters()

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

    def pev(self, position: int) -> Array:
        return self.inner.pev(position) if position < len(self.problem.random) else super().pev(position)


@dataclass(eq=False)
class Conditioned(Reduction):
    problem: Problem
    reduced: Problem
    T: Sparse

    @classmethod
    def find(cls, problem: Problem) -> Conditioned | None:
        # It is X'R⁻¹X that is factorised, in which a trait in large units all but drops out of the intercept.
        spreads = _spreads(problem)
        uneven = spreads.max() > UNEVEN * spreads.min()
        T = conditioning(sparse.diags_array(1 / spreads, format="csr") @ problem.X if uneven else problem.X)
        return None if T.nnz == T.shape[0] else cls(problem, replace(problem, X=problem.X @ T), T)

    def answer(self, inner: Evaluation) -> Evaluation:
        return ConditionedEvaluation(self, inner)


def _spreads(problem: Problem) -> Array:
    """For each record, the standard deviation of y among the records that share its residual variance."""
    groups, y = np.zeros(len(problem.y), dtype=np.intp), problem.y
    for term in problem.residual:
        Z, structure = term.Z.tocoo(), term.structure
        indices = zip(structure.factors, np.unravel_index(Z.col // term.shape[1], structure.sizes))
        levels = [index for factor, index in indices if factor.size > 1 and any(p.units for p in factor.parameters)]
        groups[Z.row] = groups.max() + 1 + (number_rows(levels) if levels else 0)
    counts = np.maximum(np.bincount(groups), 1)
    spreads = np.sqrt(np.bincount(groups, (y - (np.bincount(groups, y) / counts)[groups]) ** 2) / counts)[groups]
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

    def fixed_variances(self) -> Array:
        # T = I + N, and N has a column only for each covariate: TΦT' = Φ + NΦ + ΦN' + NΦN'.
        N = self.T - sparse.eye_array(self.T.shape[0], format="csr")
        moved = np.unique(N.indices)
        N, phi = N[:, moved].toarray(), self.inner.fixed_covariance(unit_columns(N.shape[0], moved))
        return self.inner.fixed_variances() + (N * (2 * phi + N @ phi[moved])).sum(axis=1)


@dataclass(eq=False)
class Collapsed(Reduction):
    problem: Problem
    reduced: Problem
    U: Sparse

    @classmethod
    def find(cls, problem: Problem) -> Collapsed | None:
        if not all(term.template.is_diagonal for term in problem.residual):
            return None
        n = len(problem.y)
        scale = np.ones(n) if problem.row_scale is None else problem.row_scale
        residuals = [term.Z @ (1.0 + np.arange(term.Z.shape[1]) // term.shape[1]) for term in problem.residual]
        cells = np.zeros(n, dtype=int)
        for design in [*(term.Z for term in problem.random), problem.X]:
            cells = number_rows([cells, _fingerprints(design, scale), *residuals])
            if cells.max() >= 0.9 * n:
                return None
        U = sparse.csr_array((scale / np.sqrt(np.bincount(cells, scale**2))[cells], (cells, np.arange(n))))
        first = np.unique(cells, return_index=True)[1]
        random = tuple(replace(term, Z=U @ term.Z) for term in problem.random)
        residual = tuple(_residual_of(term, first) for term in problem.residual)
        return cls(problem, Problem(U @ problem.y, U @ problem.X, random, residual, row_scale=U @ scale), U)

    @cached_property
    def contrasts(self) -> list[Array]:
        """For each residual term, the number of contrasts within cells at each coordinate."""
        pairs = zip(self.problem.residual, self.reduced.residual)
        return [_records_by_coordinate(term) - _records_by_coordinate(cells) for term, cells in pairs]

    def answer(self, inner: Evaluation) -> Evaluation:
        return CollapsedEvaluation(self, inner)


def _fingerprints(design: Sparse, scale: Array) -> Array:
    """A 64-bit hash of each row with its weight divided out, blind to the rounding of that division."""
    values = design.data / np.repeat(scale, np.diff(design.indptr))
    mixed = ((values.view(np.uint64) + np.uint64(8)) >> np.uint64(4)) * np.uint64(0x9E3779B97F4A7C15)
    mixed += design.indices.astype(np.uint64)
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 0x9E3779B97F4A7C15):
        mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(multiplier)
    return np.diff(np.concatenate([np.zeros(1, np.uint64), np.cumsum(mixed)])[design.indptr])


def _records_by_coordinate(term: Term) -> Array:
    return np.bincount(term.Z.indices // term.shape[1], minlength=term.shape[0])


def _residual_of(term: Term, records: Array) -> Term:
    """An independent residual cut down to these records."""
    Z = term.Z[records]
    coordinate = Z.indices.astype(np.int64) // term.shape[1]
    block = count_within(coordinate)
    m = block.max() + 1
    Z = sparse.csr_array((Z.data, coordinate * m + block, Z.indptr), (len(records), term.shape[0] * m))
    return replace(term, Z=Z, relationship=Independent(term.relationship.labels[:m]))


class CollapsedEvaluation(Wrapped):
    def __init__(self, reduction: Collapsed, inner: Evaluation) -> None:
        super().__init__(reduction.problem, inner)
        self.U, self.contrasts = reduction.U, reduction.contrasts
        self.residual = self.covariances[len(self.problem.random) :]
        variances = [sigma.diagonal() for sigma in self.residual]
        self.R = self.residual_variances()
        if not np.all(self.R > 0):
            raise np.linalg.LinAlgError("Replicates need a positive residual variance.")
        self.log_det += sum(count[count > 0] @ np.log(v[count > 0]) for count, v in zip(self.contrasts, variances))

    def solve(self, B: Array, F: Array | None = None) -> tuple[Array, Array]:
        means = self.U @ B
        r, b = self.inner.solve(means, F)
        return self.U.T @ r + (B - self.U.T @ means) / self.R[:, None], b

    def quadratic_forms(self, B: Array) -> Array:
        means = self.U @ B
        return self.inner.quadratic_forms(means) + (1 / self.R) @ np.square(B - self.U.T @ means)

    def sandwiches(self, designs: Iterable[Sparse]) -> Iterator[Array]:
        designs, again = tee(designs)
        for B, between in zip(designs, self.inner.sandwiches(self.U @ B for B in again)):
            within = B - self.U.T @ (self.U @ B)
            yield between + (within.T @ sparse.diags_array(1 / self.R) @ within).toarray()

    def diagonals(self) -> Diagonals:
        shares = self.U.power(2)
        return Diagonals.independent(shares.T @ self.inner.diagonals().P + (1 - shares.sum(axis=0)) / self.R, self.R)

    def traces(self) -> Array:
        traces = self.inner.traces()
        for count, sigma, part in zip(self.contrasts, self.residual, self.problem.slices[len(self.problem.random) :]):
            a = np.flatnonzero(count)
            traces[part] += sigma.contract(count[a] / sigma.diagonal()[a], a, a)
        return traces
