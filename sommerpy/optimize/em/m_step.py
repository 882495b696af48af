"""The M-step of EM. Each term, the residual too, adds to the expected complete log-likelihood

    Q(θ) = −½ [m log|Σ(θ)| + tr(Σ(θ)⁻¹ S)],        S = mΣ₀ + Σ₀ M Σ₀,

and whatever raises Q raises the likelihood. Three routes do so, the first that applies:

exact       A term's free parameters are all the entries of one factor K (a variance, a diagonal, a full matrix).
            The score gives M, and K = S/m.
numerical   M comes from solves, and Fisher scoring climbs Q within the ties, fixed values and bounds.
scale       M is too large to hold, so Σ is only multiplied by the best constant.

Q is finite only on the range of Σ₀. So a singular factor stays as it is here, and EM cannot leave a boundary.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
from scipy import linalg

from sommerpy.base.arrays import Array
from sommerpy.covariance.factor import Factor
from sommerpy.covariance.roots import standardised
from sommerpy.covariance.shape import Shape, has_vanished
from sommerpy.covariance.structure import Structure
from sommerpy.optimize.em.moments import Posterior, level_counts
from sommerpy.optimize.likelihood import Point
from sommerpy.optimize.proposal import constrained_step
from sommerpy.optimize.space import Space

SCORING_STEPS = 30
ENOUGH = 1e-3  # scoring stops when it promises less than this share of what it has gained


class MStep(NamedTuple):
    theta: Array
    gain: float  # in Q
    converged: bool  # whether a numerical maximisation ran to its end
    evaluations: int  # of Q


def m_step(posterior: Posterior, space: Space) -> MStep:
    """The update of every parameter but the loadings of reduced-rank factors."""
    point, problem = posterior.point, space.problem
    theta, gain, numerical = point.theta.copy(), 0.0, []
    for position, (term, part) in enumerate(zip(problem.terms, problem.slices)):
        if not space.is_free[part].any() or has_vanished(point.covariances[position].diagonal()).all():
            continue
        if (axis := exact_axis(space, position)) is not None:
            theta[part], ratios, counts = _exact(point, position, axis, space.is_free[part])
        elif posterior.affords_table(term):
            numerical.append(Expectation.of(posterior, position))
            continue
        elif space.can_rescale(theta, [position]):
            degrees, counts = term.structure.scale_degrees(), level_counts(term).sum(keepdims=True)
            ratios = 1 + 2 * point.score[part] @ (degrees * theta[part]) / counts
            theta[part] *= ratios**degrees
        else:
            continue
        gain += counts @ (ratios - 1 - np.log(np.maximum(ratios, 1e-300))) / 2
    step = _scoring(space, theta, numerical)
    return step._replace(theta=space.nearest(step.theta), gain=gain + step.gain)


def exact_axis(space: Space, position: int) -> int | None:
    """The factor whose entries are a term's only free parameters, if they are untied and the others have full rank."""
    structure, whole = space.problem.terms[position].structure, space.problem.slices[position]
    free = space.is_free[whole]
    axes = [axis for axis, part in enumerate(structure.slices) if free[part].any()]
    if len(axes) != 1 or space.is_tied[whole].any() or any(map(is_reduced_rank, structure.factors)):
        return None
    factor, shape = structure.factors[axes[0]], space.problem.terms[position].template.shapes[axes[0]]
    entries = factor.size if shape.is_diagonal else factor.size * (factor.size + 1) // 2 * factor.needs_cone
    return axes[0] if shape.count == entries and all(p.degree == 1 for p in factor.parameters) else None


def is_reduced_rank(factor: Factor) -> bool:
    return factor.loadings(factor.start) is not None and factor.at(factor.start).latent.root.shape[1] < factor.size


def _exact(point: Point, position: int, axis: int, free: Array) -> tuple[Array, Array, Array]:
    """The term's parameters, the eigenvalues of K₀⁻¹K, and the m of each. Its other factors count as part of A."""
    term, whole = point.problem.terms[position], point.problem.slices[position]
    part, shape = term.structure.slices[axis], point.covariances[position].shapes[axis]
    theta, score = point.theta[whole].copy(), point.score[whole][part]
    m = np.moveaxis(level_counts(term).reshape(term.structure.sizes), axis, 0).reshape(shape.size, -1).sum(axis=1)
    if shape.is_diagonal:
        ratios = 1 + 2 * theta[part] * score * free[part] / np.maximum(m, 1)
        theta[part] *= ratios
        return theta, ratios, m
    basis, K = shape.apply_derivatives(np.eye(shape.size)), shape.matrix()
    dual = basis / np.square(basis).sum(axis=(1, 2), keepdims=True)
    MK = np.tensordot(2 * score, dual, 1) @ K / m[0]
    theta[part] += np.tensordot(dual, K @ MK)
    return theta, 1 + np.linalg.eigvals(MK).real, m


@dataclass(frozen=True, eq=False)
class Expectation:
    """One term's Q, on the range of Σ₀, which the columns of `span` give."""

    structure: Structure
    part: slice
    span: Array
    singular: Array  # marks the parameters of the factors that are singular
    m: Array
    S: Array

    @classmethod
    def of(cls, posterior: Posterior, position: int) -> Expectation:
        problem, covariance = posterior.point.problem, posterior.point.covariances[position]
        term = problem.terms[position]
        spans = [_range(shape) for shape in covariance.shapes]
        singular = np.repeat([U.shape[1] < len(U) for U in spans], [shape.count for shape in covariance.shapes])
        span = reduce(np.kron, spans)
        m, half = level_counts(term) @ span**2 / np.square(span).sum(axis=0), span.T @ covariance.matrix()
        S = m[:, None] * (half @ span) + half @ posterior.table(position) @ half.T
        return cls(term.structure, problem.slices[position], span, singular, m, S)


class Whitened:
    """Q and its derivatives, in the coordinates where Σ(θ) = I."""

    def __init__(self, Q: Expectation, theta: Array) -> None:
        self.m, self.covariance = Q.m, Q.structure.at(theta)
        L = np.linalg.cholesky(Q.span.T @ self.covariance.apply(Q.span))
        inverse = linalg.solve_triangular(L, np.eye(len(L)), lower=True)
        self.W, self.S = inverse @ Q.span.T, inverse @ Q.S @ inverse.T
        self.value = float(-Q.m @ np.log(L.diagonal()) - np.trace(self.S) / 2)

    @cached_property
    def _derivatives(self) -> Array:
        return self.W @ self.covariance.apply_derivatives(self.W.T)

    def gradient(self) -> Array:
        return np.tensordot(self._derivatives, self.S - np.diag(self.m)) / 2

    def information(self) -> Array:
        return np.tensordot(self._derivatives * self.m, self._derivatives, ([1, 2], [1, 2])) / 2


def _range(shape: Shape) -> Array:
    """Columns U for which U'KU has the rank of K and is positive definite."""
    alive = ~has_vanished(shape.diagonal())
    C, deviations = standardised(shape.matrix()[np.ix_(alive, alive)])
    values, vectors = np.linalg.eigh(C)
    levels, kept = np.eye(shape.size)[:, alive], values > 1e-11
    return levels if kept.all() else levels @ (vectors[:, kept] / deviations[:, None])


def _states(terms: list[Expectation], theta: Array) -> list[Whitened]:
    """Each Q at θ, or none at all where some Σ has lost rank."""
    try:
        return [Whitened(Q, theta[Q.part]) for Q in terms]
    except np.linalg.LinAlgError:
        return []


def _scoring(space: Space, theta: Array, terms: list[Expectation]) -> MStep:
    moving = np.zeros(len(theta), dtype=bool)
    for Q in terms:
        moving[Q.part] = ~Q.singular
    stuck = space.leaders[abs(space.T).T @ ~moving > 0]
    space = replace(space, anchor=theta, held=(*space.held, *stuck))
    if not len(space):
        return MStep(theta, 0.0, True, 0)
    phi, states, gain, evaluations = space.phi(theta), _states(terms, theta), 0.0, 1
    if not states:
        return MStep(theta, 0.0, False, evaluations)
    for _ in range(SCORING_STEPS):
        g, H = np.zeros(len(theta)), np.zeros((len(theta), len(theta)))
        for Q, state in zip(terms, states):
            g[Q.part], H[Q.part, Q.part] = state.gradient(), state.information()
        g, H = space.T.T @ g, space.reduce(H)
        H += np.diag(1e-8 * H.diagonal() + 1e-9 / space.units**2)
        step = constrained_step(space, phi, g, H, *space.bounds)
        if g @ step <= ENOUGH * gain + 1e-14:
            return MStep(space.theta(phi), gain, True, evaluations)
        for length in 0.5 ** np.arange(20):
            trial, evaluations = np.clip(phi + length * step, *space.bounds), evaluations + 1
            tried = _states(terms, space.theta(trial))
            if (rise := sum(new.value - old.value for new, old in zip(tried, states))) > 0.1 * length * (g @ step):
                phi, states, gain = trial, tried, gain + rise
                break
        else:
            break
    return MStep(space.theta(phi), gain, False, evaluations)
