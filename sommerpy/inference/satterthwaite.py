"""Satterthwaite's (1946) degrees of freedom of estimated variances S: ν = 2 / Var(log S) = 2 / Σ_k (∂ log S / ∂k)².

The sum runs along a root of Ω. A row of weights L predicts by r'y, with the error Σ_t U_t'u_t and U_t = Z_t'r − L_t'.
Since r makes the variance S = Σ_t U_t'G_t U_t least, S has the slopes of the G_t alone, and a row costs one solve.

Many rows take one more factorisation for each direction instead, unless a bound shows every ν to be large. With
G = K₁ ⊗ K₂ ⊗ … ⊗ A,

    √Var(log S) ≤ max over terms of Σ_f ‖Σ_k T_kf²‖^½,        T_kf = K_f^−½ (∂K_f / ∂k) K_f^−½

A variance at zero pools two strata, just when the lower one's mean square is the larger by chance. The pooled degrees
of freedom would reject too often. So a row takes them only as far as its own variance draws on the vanished term.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from sommerpy.base.arrays import Array, Sparse, indicators, panels
from sommerpy.covariance.shape import TINY, Shape, has_vanished
from sommerpy.design.problem import Term
from sommerpy.engines.base import scale_of
from sommerpy.inference.combination import Combination
from sommerpy.inference.components import jacobian
from sommerpy.inference.information import InformationRoot, ZeroVariances, nudged
from sommerpy.optimize.likelihood import Point
from sommerpy.optimize.outcome import Estimate

PLAINLY_LARGE = 200  # from here on, a test at 5% by the normal distribution has a level below 5.14%
QUICK_SOLVES = 2e6  # rows × their height
MOST_SOLVES = 1e8
FEW_PARAMETERS = 12  # for which to find all the variances again, once for each
FACTORISATION = 50  # its cost with a selected inverse, in solves
DENSE_FLOPS = 1e9  # that the bound may spend on one factor


class QuickVariances(NamedTuple):
    """A way to the variances of all the rows, at any covariances, in few `solves`."""

    variances: Callable[[Estimate], Array]
    solves: int


@dataclass(frozen=True, eq=False)
class Satterthwaite:
    estimate: Estimate
    root: InformationRoot
    zeros: ZeroVariances | None = None

    @cached_property
    def directions(self) -> Array:
        if self.zeros is None:
            return self.root.directions
        return np.hstack([self.root.directions, self.zeros.directions])

    def df(self, rows: Combination, variances: Array, quick: QuickVariances | None = None) -> Array:
        """ν of each row. It is at least one, and infinite where the variance is known."""
        if quick is None:
            quick = QuickVariances(lambda estimate: replace(rows, estimate=estimate).variances(), rows.solves)
        df = self._without_solves(rows, variances, quick)
        return self.df_by_solves(rows) if df is None else df

    def df_of_differences(
        self, means: Combination, i: Array, j: Array, variances: Array, quick: QuickVariances
    ) -> Array:
        """With too many pairs and parameters, a pair gets the lesser ν that its means have against a common one."""
        df = self._without_solves(means, variances, quick)
        if df is not None:
            return df
        count = len(means)
        if len(i) <= count or len(i) * self.estimate.problem.height <= MOST_SOLVES:
            return self.df_by_solves(means, indicators(i, count) - indicators(j, count))
        against_first = indicators(np.arange(count), count) - indicators(np.zeros(count, int), count)
        df = self.df_by_solves(means, against_first)
        return np.minimum(df[i], df[j])

    def df_by_solves(self, rows: Combination, weights: Sparse | None = None) -> Array:
        """Of the rows, or of these combinations of them. Unseen levels are left out."""
        if weights is None:
            weights = sparse.eye_array(len(rows), format="csr")
        df = np.full(weights.shape[0], np.inf)
        if not self.directions.size:
            return df
        problem = self.estimate.problem
        for part in panels(len(df), max(len(problem.y), problem.height / 8, len(self.directions))):
            random = {position: weights[part] @ L for position, L in rows.random.items()}
            fixed = weights[part] @ rows.mix @ rows.basis
            variances, gradients = _variances_and_gradients(self.estimate.point, fixed, random, self._added_slopes)
            variances += np.square(fixed @ self.estimate.beta_shifts).sum(axis=1)
            df[part] = self._from_slopes(self.directions.T @ gradients, variances)
        return df

    @cached_property
    def _added_slopes(self) -> Sparse:
        """Of what working weights add to each V_ii, as (parameters, records). It is a multiple of R_ii."""
        problem = self.estimate.problem
        blocks = [sparse.csr_array((len(term.structure.parameters), len(problem.y))) for term in problem.terms]
        if problem.working_weights is not None:
            added = sparse.diags_array(1 / problem.working_weights - 1)
            for position, term in enumerate(problem.residual, len(problem.random)):
                slopes = jacobian(self.estimate, position, partial(_diagonal, term))
                coordinates = indicators(np.repeat(np.arange(term.shape[0]), term.shape[1]), term.shape[0])
                blocks[position] = (added @ term.Z @ coordinates @ slopes).T
        return sparse.vstack(blocks, format="csr")

    def _without_solves(self, rows: Combination, variances: Array, quick: QuickVariances) -> Array | None:
        """By the bound or by differences, or None where solves are the better way."""
        count = self.directions.shape[1]
        is_dear = len(variances) * self.estimate.problem.height > QUICK_SOLVES
        if not count or (is_dear and self.least_df >= PLAINLY_LARGE):
            return np.full(len(variances), np.inf)
        is_cheaper = is_dear and count * (FACTORISATION + quick.solves) < len(variances)
        has_few = count <= FEW_PARAMETERS
        if (has_few and rows.unseen) or (is_cheaper and (has_few or not quick.solves)):
            with suppress(np.linalg.LinAlgError):
                return self._from_slopes(self._differenced(quick, variances), variances)
        return None

    def _differenced(self, quick: QuickVariances, variances: Array) -> Array:
        slopes = []
        for direction in self.directions.T:
            ahead, step = nudged(self.estimate, direction)
            slopes.append((quick.variances(ahead) - variances) / step)
        return np.array(slopes)

    def _from_slopes(self, slopes: Array, variances: Array) -> Array:
        relative = np.divide(slopes, variances, out=np.zeros(slopes.shape), where=~has_vanished(variances))
        along_face, off_face = np.split(relative, [self.root.directions.shape[1]])
        spread = np.square(along_face).sum(axis=0)
        if self.zeros is not None:
            # The least that Ω gains over the shares of the slopes off the face: nothing, where pooling is due.
            pooled = self.zeros.whitener @ self.zeros.regression @ along_face
            own = self.zeros.whitener @ off_face
            share = (own * pooled).sum(axis=0) / np.maximum(np.square(own).sum(axis=0), TINY)
            spread += np.square(share.clip(0, 1) * own - pooled).sum(axis=0)
        with np.errstate(divide="ignore"):
            return np.asarray(np.maximum(2 / spread, 1.0))

    @cached_property
    def least_df(self) -> float:
        """No combination of the effects has fewer."""
        problem = self.estimate.problem
        R = self.root.directions
        largest = TINY
        for term, sigma, own in zip(problem.terms, self.estimate.point.covariances, problem.slices):
            factors = zip(sigma.shapes, term.structure.slices)
            largest = max(largest, sum(_relative_error(shape, R[own][part]) for shape, part in factors))
        unpooling = 0.0 if self.zeros is None else np.square(self.zeros.whitener @ self.zeros.regression).sum()
        return 2 / (largest**2 * (1 + unpooling))


def _diagonal(term: Term, theta: Array) -> Array:
    return term.structure.at(theta).diagonal()


def _variances_and_gradients(
    point: Point, fixed: Sparse, random: Mapping[int, Sparse], added_slopes: Sparse
) -> tuple[Array, Array]:
    """S of each row of weights, and ∂S/∂θ as (parameters, rows)."""
    terms = point.problem.terms
    count = fixed.shape[0]
    B = np.zeros((len(point.r), count))
    for position, L in random.items():
        term = terms[position]
        for part in panels(count, 4 * term.Z.shape[1]):
            B[:, part] += term.Z @ term.prior_times(point.covariances[position], L[part].T.toarray())
    r, _ = point.evaluation.solve(B, fixed.T.toarray())
    r = np.ascontiguousarray(r)

    squares = r**2
    variances = point.evaluation.added_variances() @ squares
    gradients = np.empty((len(point.theta), count))
    for position, (term, sigma, own) in enumerate(zip(terms, point.covariances, point.problem.slices)):
        for part in panels(count, 4 * term.Z.shape[1]):
            U = term.totals(r if len(part) == count else r[:, part])
            if position in random:
                U -= random[position][part].T.toarray()
            related = term.relate(U)
            gradients[own, part] = sigma.derivative_forms(U.reshape(related.shape), related, len(part))
        variances += scale_of(sigma) * gradients[own.start]  # since Σ is linear in σ²
    return variances, gradients + added_slopes @ squares


def _relative_error(shape: Shape, R: Array) -> float:
    """A bound on that of v'Kv over all v, which is infinite if K is singular or too large to examine."""
    if not R.any():
        return 0.0
    if shape.count * shape.size**3 > DENSE_FLOPS:
        return np.inf
    identity = np.eye(shape.size)
    try:
        lower = linalg.cholesky(shape.matrix() + TINY * identity, lower=True)
    except np.linalg.LinAlgError:
        return np.inf
    whiten = linalg.solve_triangular(lower, identity, lower=True)
    fewest = np.linalg.qr(R.T, mode="r")  # directions with the same RR'
    T = whiten @ np.tensordot(fewest, shape.apply_derivatives(whiten.T), 1)
    return float(np.sqrt(np.linalg.norm((T @ T).sum(axis=0), 2)))


def joint_df(nu: Array) -> float:
    """The ν of the F whose mean is that of independent contrasts with these (Fai and Cornelius 1996).

    At two degrees of freedom or fewer there is no mean, and the least ν, which rules the tail, takes over.
    """
    if nu.min() <= 2:
        return float(nu.min())
    excess = np.mean(2 / (nu - 2))  # of the mean of F over one
    return float(2 + 2 / excess) if excess else np.inf
