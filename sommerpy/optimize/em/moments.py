"""The E-step: posterior moments of the effects, from an engine's solves alone.

With r = Py, and Π = P under REML or V⁻¹ under ML (which conditions on β̂), the effects u of a term have

    E[u | y] = G Z'r,        Cov[u_s, u_t | y] = δ_st G_t − G_s Z_s' Π Z_t G_t.

Over the m levels of one term this gives S = E[U A⁻¹ U'] = mΣ + Σ M Σ, with M_ab = r'Z_a A Z_b'r − tr(Π Z_a A Z_b').
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
from scipy import linalg

from sommerpy.base.arrays import PANEL_BYTES, Array, Sparse, panels, unit_columns
from sommerpy.control import Control
from sommerpy.covariance.structure import Kronecker
from sommerpy.design.problem import Problem, Term
from sommerpy.engines.equations.residual import ResidualPrecision
from sommerpy.linalg.sparse.superlu import superlu
from sommerpy.optimize.likelihood import Point

COPIES = 6  # the arrays of a panel's size that are alive at once


class Regressor(NamedTuple):
    """The random vector Σ Z_t (T ⊗ I) u_t over the terms at `positions`. Without a T, their plain sum."""

    positions: tuple[int, ...]
    T: Sparse | None = None

    def times(self, U: Array, transposed: bool = False) -> Array:
        """(T ⊗ I) U, or (T' ⊗ I) U."""
        if self.T is None:
            return U
        T = self.T.T if transposed else self.T
        return (T @ U.reshape(T.shape[1], -1)).reshape(U.shape)

    def mean(self, point: Point) -> Array:
        """E[w | y]."""
        terms = point.problem.terms
        return reduce(np.add, (terms[t].Z @ self.times(point.effects[t]) for t in self.positions))


def level_counts(term: Term) -> Array:
    """The m of each coordinate. An effect that no record and no other effect depends on is not missing data."""
    q, m = term.shape
    if not term.relationship.is_identity:
        return np.full(q, float(m))
    seen = np.bincount(term.Z.indices, minlength=q * m).reshape(q, m) > 0
    if term.template.is_diagonal:
        return seen.sum(axis=1).astype(float)
    return np.full(q, float(seen.any(axis=0).sum()))


@dataclass(frozen=True, eq=False)
class Posterior:
    """The effects given the records, at one point.

    Attributes
    ----------
    memory
        The bytes that the moments may use.
    solves
        The most right-hand sides that one set of moments may take.
    """

    point: Point
    memory: float
    solves: float = np.inf

    @classmethod
    def cheap(cls, point: Point, control: Control) -> Posterior:
        """For work that the user did not ask for, and that must not take much longer than the fit."""
        memory = min(control.execution.memory(), PANEL_BYTES)
        return cls(point, memory, solves=1e7 / len(point.r))

    @cached_property
    def _height(self) -> int:
        return max(max(term.Z.shape) for term in self.point.problem.terms)

    def _panels(self, count: int, depth: int = 1) -> Iterator[Array]:
        return panels(count, COPIES * depth * self._height, min(self.memory, PANEL_BYTES))

    @cached_property
    def _fixed_precision(self) -> tuple[Array, bool]:
        p = self.point.problem.X.shape[1]
        Phi = self.point.evaluation.fixed_covariance(np.eye(p))
        return linalg.cho_factor(Phi)

    def _project(self, B: Array) -> Array:
        """ΠB. The system gives V⁻¹B when F = X'V⁻¹B, which is Φ⁻¹ times the b of a first solve."""
        PB, b = self.point.evaluation.solve(B)
        if self.point.likelihood.engine.reml or not len(b):
            return PB
        F = linalg.cho_solve(self._fixed_precision, b)
        r, _ = self.point.evaluation.solve(B, F)
        return r

    def affords_table(self, term: Term) -> bool:
        q = term.shape[0]
        tables = COPIES + 3 * len(term.structure.parameters)
        size = 8.0 * tables * q**2 + 8.0 * COPIES * self._height
        solves = len(np.unique(term.Z.indices))
        return size <= self.memory and solves <= self.solves

    def table(self, position: int) -> Array:
        """M, by one solve for each effect that has records."""
        point = self.point
        term = point.problem.terms[position]
        q, m = term.shape
        Z = term.Z.tocsc()
        M = (Z.T @ point.r).reshape(q, m) @ point.related[position].T
        seen = np.flatnonzero(np.diff(Z.indptr))
        for part in self._panels(len(seen)):
            effects = seen[part]
            coordinate, level = np.divmod(effects, m)
            projected = Z.T @ self._project(Z[:, effects].toarray())
            related = term.relate(projected).reshape(q, m, -1)
            at_own_level = related[:, level, np.arange(len(effects))]
            np.subtract.at(M, coordinate, at_own_level.T)
        return (M + M.T) / 2

    def affords_gram(self, count: int) -> bool:
        size = 8.0 * count * (COPIES * self._height + count)
        solves = count * len(self.point.r)
        return size <= self.memory and solves <= self.solves

    def gram(self, regressors: Sequence[Regressor], theta: Array) -> Array:
        """E[w_j' R⁻¹ w_k | y] for the regressors w, with R at θ. The traces run over panels of unit vectors."""
        point = self.point
        n = len(point.r)
        count = len(regressors)
        weigh = residual_precision(point.problem, theta)
        means = np.column_stack([w.mean(point) for w in regressors])
        gram = means.T @ weigh(means)
        for part in self._panels(n, count):
            E = unit_columns(n, part)
            weighed = weigh(E)
            left, right = np.zeros((2, count, n, len(part)))  # Cov(y, w_j) E, and Cov(y, w_j) R⁻¹E
            for t, (term, sigma) in enumerate(zip(point.problem.terms, point.covariances)):
                own = [j for j, w in enumerate(regressors) if t in w.positions]
                if not own:
                    continue
                in_term = [regressors[j] for j in own]
                a, Ga = _on_effects(in_term, term, sigma, E)
                _, Gb = _on_effects(in_term, term, sigma, weighed)
                gram[np.ix_(own, own)] += np.tensordot(a, Gb, ([1, 2], [1, 2]))
                left[own] += np.array([term.Z @ U for U in Ga])
                right[own] += np.array([term.Z @ U for U in Gb])
            projected = self._project(np.hstack(list(right))).reshape(n, count, -1)
            gram -= np.tensordot(left, projected, ([1, 2], [0, 2]))
        return (gram + gram.T) / 2


def _on_effects(regressors: Sequence[Regressor], term: Term, sigma: Kronecker, B: Array) -> tuple[Array, Array]:
    """a = (T' ⊗ I) Z'B and Ga, stacked over the regressors."""
    ZB = term.Z.T @ B
    a = np.array([w.times(ZB, transposed=True) for w in regressors])
    Ga = np.array([term.prior_times(sigma, U) for U in a])
    return a, Ga


def residual_precision(problem: Problem, theta: Array) -> Callable[[Array], Array]:
    """B ↦ R⁻¹B for the records. Where R⁻¹ is kept on a grid with holes, that is a Schur complement."""
    residual = ResidualPrecision(problem.residual)
    covariances = problem.covariances(theta)[len(problem.random) :]
    Q = residual.pattern.matrix(residual.invert(covariances).values)
    if not residual.holes:
        return lambda B: Q @ B
    n = len(problem.y)
    records = Q[:n, :n]
    across = Q[n:, :n]
    holes = superlu(Q[n:, n:])
    return lambda B: records @ B - across.T @ holes.solve(across @ B)
