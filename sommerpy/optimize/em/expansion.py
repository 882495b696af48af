"""The part of an M-step that is a regression: parameter expansion, and the loadings of reduced-rank factors.

Both move a term's effects to u + Σ_j c_j (T_j ⊗ I) u. Expansion has T = I, so that u becomes a·u with a = 1 + c, and Σ
becomes a²Σ (Liu, Rubin and Wu 1998). A loading of u = Λv has T = ∂Λ Λ⁺, and c is its change. With w_j = Z (T_j ⊗ I) u,
the residual's part of Q is

    −½ [n log s + log|R| + E[(e − Σ c_j w_j)' R⁻¹ (e − Σ c_j w_j)] / s].

It is maximised over c and the factor s, with R as the M-step left it. The expectation holds the posterior covariances
between the terms.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from sommerpy.base.arrays import Array, dense
from sommerpy.optimize.em.m_step import best_scale, is_reduced_rank
from sommerpy.optimize.em.moments import Posterior, Regressor, level_counts
from sommerpy.optimize.likelihood import Point
from sommerpy.optimize.quadratic import best_step
from sommerpy.optimize.space import Space

LEAST_EXPANSION = 0.01  # a stays positive, since EM could not bring back a term that it had set to zero


class Regression(NamedTuple):
    theta: Array
    gain: float  # in Q
    log_expansion: list[float]  # log a for each random term


def regress(posterior: Posterior, space: Space, seed: Array, expand: bool) -> Regression | None:
    """Carry the M-step on from `seed`. None if its moments cannot be afforded."""
    point = posterior.point
    problem = space.problem
    random = range(len(problem.random))
    residual = range(len(problem.random), len(problem.terms))
    loadings = dict(_loadings(point, space))
    with_loadings = {w.positions[0] for w in loadings.values()}
    scalable = [t for t in random if expand and space.can_rescale(seed, [t]) and point.effects[t].any()]
    expanded = [t for t in scalable if t not in with_loadings]
    regressors = [*loadings.values()]
    regressors += [Regressor((t,)) for t in expanded]
    regressors.append(Regressor(tuple(residual)))  # e, the response of the regression
    if len(regressors) == 1:
        return Regression(seed, 0.0, [0.0] * len(random))
    if not posterior.affords_gram(len(regressors)):
        return None

    # The unknowns are the free coordinates that the loadings follow, then one c for each expanded term.
    T = space.T[list(loadings)].toarray()
    moved = np.flatnonzero(T.any(axis=0))
    D = linalg.block_diag(T[:, moved], np.eye(len(expanded)))
    gram = posterior.gram(regressors, seed)
    H = D.T @ gram[:-1, :-1] @ D
    g = D.T @ gram[:-1, -1]
    phi = space.phi(seed)
    least_change = (space.bounds.lower - phi)[moved]
    least_expansion = np.full(len(expanded), LEAST_EXPANSION - 1)
    c = _bounded_solution(H, g, np.concatenate([least_change, least_expansion]))
    change, expansion = np.split(c, [len(moved)])
    phi[moved] += change

    n = len(point.r)
    squares_before = gram[-1, -1]
    squares = squares_before - 2 * g @ c + c @ H @ c
    s = squares / n if expand and space.can_rescale(seed, residual) else 1.0
    gain = (squares_before - squares / s - n * np.log(s)) / 2

    multipliers = np.ones(len(problem.terms))  # of each Σ
    multipliers[residual] = s
    multipliers[expanded] = (1 + expansion) ** 2
    for t in with_loadings.intersection(scalable):
        multipliers[t], rise = _latent_variance(point, seed, t)
        gain += rise
    by_term = [k ** term.structure.scale_degrees() for k, term in zip(multipliers, problem.terms)]
    theta = space.nearest(space.theta(phi) * np.concatenate(by_term))
    log_expansion = np.log(multipliers[random]) / 2
    return Regression(theta, float(gain), log_expansion.tolist())


def _bounded_solution(H: Array, g: Array, lower: Array) -> Array:
    """The c ≥ lower that maximises g'c − ½ c'Hc."""
    scales = 1 / np.sqrt(np.maximum(H.diagonal(), 1e-100))
    scaled = H * scales * scales[:, None] + 1e-12 * np.eye(len(g))
    upper = np.full(len(g), np.inf)
    return scales * best_step(scaled, g * scales, lower / scales, upper, cones=[])


def _loadings(point: Point, space: Space) -> Iterator[tuple[int, Regressor]]:
    """Each free loading of a reduced-rank factor, by its position in θ."""
    for position, factor, at in point.problem.factors():
        if not space.is_free[at].any() or not is_reduced_rank(factor):
            continue
        structure = point.problem.terms[position].structure
        axis = structure.factors.index(factor)
        before = sparse.eye_array(prod(structure.sizes[:axis]))
        after = sparse.eye_array(prod(structure.sizes[axis + 1 :]))
        root = factor.at(point.theta[at]).latent.root
        loadings = dense(root.operator)
        lengths = np.maximum(np.linalg.norm(loadings, axis=1), 1e-100)  # so that the levels' units do not matter
        left_inverse = np.linalg.pinv(loadings / lengths[:, None]) / lengths
        for i, T in zip(at, root.apply_derivatives(left_inverse)):
            if space.is_free[i]:
                whole = sparse.kron(sparse.kron(before, T), after, format="csr")
                yield i, Regressor((position,), whole)


def _latent_variance(point: Point, seed: Array, position: int) -> tuple[float, float]:
    """Loadings already scale the design, so here the expansion frees the variance of v. Also its gain in Q."""
    term = point.problem.terms[position]
    part = point.problem.slices[position]
    if (seed[part] != point.theta[part]).any():
        return 1.0, 0.0  # the M-step has changed the prior of v, and the score no longer speaks of it
    count = level_counts(term)[0]  # of the latent effects
    for factor, shape in zip(term.structure.factors, point.covariances[position].shapes):
        count *= shape.latent.root.shape[1] if is_reduced_rank(factor) else shape.size
    ratio = best_scale(point, position, count)
    return ratio, count * (ratio - 1 - np.log(ratio)) / 2
