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


class TermUpdate(NamedTuple):
    """An update of one term in closed form."""

    theta: Array  # the term's parameters
    ratios: Array  # the eigenvalues of K₀⁻¹K
    counts: Array  # the m of each

    @property
    def gain(self) -> float:
        """In Q."""
        logs = np.log(np.maximum(self.ratios, 1e-300))
        return self.counts @ (self.ratios - 1 - logs) / 2


def m_step(posterior: Posterior, space: Space) -> MStep:
    """The update of every parameter but the loadings of reduced-rank factors."""
    point = posterior.point
    problem = space.problem
    theta = point.theta.copy()
    gain = 0.0
    numerical = []
    for position, (term, part) in enumerate(zip(problem.terms, problem.slices)):
        variances = point.covariances[position].diagonal()
        if not space.is_free[part].any() or has_vanished(variances).all():
            continue
        axis = exact_axis(space, position)
        if axis is not None:
            update = _exact(point, position, axis, space.is_free[part])
        elif posterior.affords_table(term):
            numerical.append(Expectation.of(posterior, position))
            continue
        elif space.can_rescale(theta, [position]):
            update = _rescaled(point, position)
        else:
            continue
        theta[part] = update.theta
        gain += update.gain
    step = _scoring(space, theta, numerical)
    return step._replace(theta=space.nearest(step.theta), gain=gain + step.gain)


def exact_axis(space: Space, position: int) -> int | None:
    """The factor whose entries are a term's only free parameters, if they are untied and the others have full rank."""
    term = space.problem.terms[position]
    whole = space.problem.slices[position]
    structure = term.structure
    free = space.is_free[whole]
    axes = [axis for axis, part in enumerate(structure.slices) if free[part].any()]
    if len(axes) != 1 or space.is_tied[whole].any() or any(map(is_reduced_rank, structure.factors)):
        return None
    axis = axes[0]
    return axis if _is_given_by_entries(structure.factors[axis], term.template.shapes[axis]) else None


def _is_given_by_entries(factor: Factor, shape: Shape) -> bool:
    """Whether the parameters are all the entries of a diagonal matrix, or of a full one that holds none."""
    if any(p.degree != 1 for p in factor.parameters):
        return False
    if shape.is_diagonal:
        return shape.count == factor.size
    free = sum(not p.fixed for p in factor.parameters)
    return factor.needs_cone and free == factor.size * (factor.size + 1) // 2


def is_reduced_rank(factor: Factor) -> bool:
    if factor.loadings(factor.start) is None:
        return False
    root = factor.at(factor.start).latent.root
    return root.shape[1] < factor.size


def best_scale(point: Point, position: int, count: float) -> float:
    """The multiple of a term's Σ that maximises Q, when `count` effects are missing data."""
    part = point.problem.slices[position]
    degrees = point.problem.terms[position].structure.scale_degrees()
    return 1 + 2 * point.score[part] @ (degrees * point.theta[part]) / count


def _rescaled(point: Point, position: int) -> TermUpdate:
    term = point.problem.terms[position]
    count = level_counts(term).sum()
    ratios = np.array([best_scale(point, position, count)])
    theta = point.theta[point.problem.slices[position]] * ratios ** term.structure.scale_degrees()
    return TermUpdate(theta, ratios, np.array([count]))


def _exact(point: Point, position: int, axis: int, free: Array) -> TermUpdate:
    """K = S/m for the factor on this axis. The term's other factors count as part of A."""
    term = point.problem.terms[position]
    whole = point.problem.slices[position]
    part = term.structure.slices[axis]
    shape = point.covariances[position].shapes[axis]
    theta = point.theta[whole].copy()
    score = point.score[whole][part]
    counts = level_counts(term).reshape(term.structure.sizes)
    m = np.moveaxis(counts, axis, 0).reshape(shape.size, -1).sum(axis=1)
    if shape.is_diagonal:
        ratios = 1 + 2 * theta[part] * score / np.maximum(m, 1)
        ratios[~free[part]] = 1.0
        theta[part] *= ratios
        return TermUpdate(theta, ratios, m)
    K = shape.matrix()
    basis = shape.apply_derivatives(np.eye(shape.size))
    dual = basis / np.square(basis).sum(axis=(1, 2), keepdims=True)
    M = np.tensordot(2 * score, dual, 1)
    relative_change = M @ K / m[0]
    theta[part] += np.tensordot(dual, K @ relative_change)
    ratios = 1 + np.linalg.eigvals(relative_change).real
    return TermUpdate(theta, ratios, m)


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
        problem = posterior.point.problem
        term = problem.terms[position]
        covariance = posterior.point.covariances[position]
        spans = [_range(shape) for shape in covariance.shapes]
        is_singular = [U.shape[1] < len(U) for U in spans]
        singular = np.repeat(is_singular, [shape.count for shape in covariance.shapes])
        span = reduce(np.kron, spans)
        m = level_counts(term) @ span**2 / np.square(span).sum(axis=0)
        half = span.T @ covariance.matrix()
        S = m[:, None] * (half @ span) + half @ posterior.table(position) @ half.T
        return cls(term.structure, problem.slices[position], span, singular, m, S)


class Whitened:
    """Q and its derivatives, in the coordinates where Σ(θ) = I."""

    def __init__(self, Q: Expectation, theta: Array) -> None:
        self.m = Q.m
        self.covariance = Q.structure.at(theta)
        L = np.linalg.cholesky(Q.span.T @ self.covariance.apply(Q.span))
        inverse = linalg.solve_triangular(L, np.eye(len(L)), lower=True)
        self.W = inverse @ Q.span.T
        self.S = inverse @ Q.S @ inverse.T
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
    levels = np.eye(shape.size)[:, alive]
    kept = values > 1e-11
    if kept.all():
        return levels
    return levels @ (vectors[:, kept] / deviations[:, None])


def _states(terms: list[Expectation], theta: Array) -> list[Whitened]:
    """Each Q at θ, or none at all where some Σ has lost rank."""
    try:
        return [Whitened(Q, theta[Q.part]) for Q in terms]
    except np.linalg.LinAlgError:
        return []


def _moving_space(space: Space, theta: Array, terms: list[Expectation]) -> Space:
    """The space in which only these terms move, without their singular factors or anything tied to what stays."""
    stays = np.ones(len(theta), dtype=bool)
    for Q in terms:
        stays[Q.part] = Q.singular
    is_stuck = abs(space.T).T @ stays > 0
    return replace(space, anchor=theta, held=(*space.held, *space.leaders[is_stuck]))


def _derivatives(space: Space, terms: list[Expectation], states: list[Whitened]) -> tuple[Array, Array]:
    """The gradient and the information of the sum of the Qs, in φ."""
    count = len(space.anchor)
    g = np.zeros(count)
    H = np.zeros((count, count))
    for Q, state in zip(terms, states):
        g[Q.part] = state.gradient()
        H[Q.part, Q.part] = state.information()
    H = space.reduce(H)
    H += np.diag(1e-8 * H.diagonal() + 1e-9 / space.units**2)
    return space.T.T @ g, H


def _scoring(space: Space, theta: Array, terms: list[Expectation]) -> MStep:
    space = _moving_space(space, theta, terms)
    if not len(space):
        return MStep(theta, gain=0.0, converged=True, evaluations=0)
    states = _states(terms, theta)
    if not states:
        return MStep(theta, gain=0.0, converged=False, evaluations=1)
    phi = space.phi(theta)
    gain = 0.0
    evaluations = 1
    for _ in range(SCORING_STEPS):
        g, H = _derivatives(space, terms, states)
        step = constrained_step(space, phi, g, H, space.bounds)
        slope = g @ step
        if slope <= ENOUGH * gain + 1e-14:
            return MStep(space.theta(phi), gain, True, evaluations)
        for length in 0.5 ** np.arange(20):
            trial = np.clip(phi + length * step, *space.bounds)
            trial_states = _states(terms, space.theta(trial))
            evaluations += 1
            rise = sum(new.value - old.value for new, old in zip(trial_states, states))
            if rise > 0.1 * length * slope:
                phi = trial
                states = trial_states
                gain += rise
                break
        else:
            break
    return MStep(space.theta(phi), gain, False, evaluations)
