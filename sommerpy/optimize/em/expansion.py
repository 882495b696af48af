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
from scipy import sparse

from sommerpy.base.arrays import Array, dense
from sommerpy.optimize.em.m_step import is_reduced_rank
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
    point, problem = posterior.point, space.problem
    loadings = dict(_loadings(point, space))
    latent = {w.positions[0] for w in loadings.values()}
    random, residual = range(len(problem.random)), range(len(problem.random), len(problem.terms))
    scalable = [t for t in random if expand and space.can_rescale(seed, [t]) and point.effects[t].any()]
    expanded = [t for t in scalable if t not in latent]
    regressors = [*loadings.values(), *(Regressor((t,)) for t in expanded), Regressor(tuple(residual))]
    if len(regressors) == 1:
        return Regression(seed, 0.0, [0.0] * len(random))
    if not posterior.affords_gram(len(regressors)):
        return None

    # The unknowns are the free coordinates that the loadings follow, then one c for each expanded term.
    T = space.T[list(loadings)].toarray()
    moved = np.flatnonzero(T.any(axis=0))
    D = sparse.block_diag([T[:, moved], np.eye(len(expanded))]).toarray()
    phi, gram = space.phi(seed), posterior.gram(regressors, seed)
    H, g = D.T @ gram[:-1, :-1] @ D, D.T @ gram[:-1, -1]
    lower = np.r_[(space.bounds[0] - phi)[moved], np.full(len(expanded), LEAST_EXPANSION - 1)]
    scales = 1 / np.sqrt(np.maximum(H.diagonal(), 1e-100))
    unit = H * scales * scales[:, None] + 1e-12 * np.eye(len(g))
    c = scales * best_step(unit, g * scales, lower / scales, np.full(len(g), np.inf), [])
    phi[moved] += c[: len(moved)]

    n, squares = len(point.r), gram[-1, -1] - 2 * g @ c + c @ H @ c
    s = squares / n if expand and space.can_rescale(seed, residual) else 1.0
    multipliers = np.r_[np.ones(len(random)), np.full(len(residual), s)]
    multipliers[expanded] = (1 + c[len(moved) :]) ** 2
    gain = (gram[-1, -1] - squares / s - n * np.log(s)) / 2
    for t in latent.intersection(scalable):
        multipliers[t], rise = _latent_variance(point, seed, t)
        gain += rise
    degrees = [k ** term.structure.scale_degrees() for k, term in zip(multipliers, problem.terms)]
    theta = space.nearest(space.theta(phi) * np.concatenate(degrees))
    return Regression(theta, float(gain), (np.log(multipliers[: len(random)]) / 2).tolist())


def _loadings(point: Point, space: Space) -> Iterator[tuple[int, Regressor]]:
    """Each free loading of a reduced-rank factor, by its position in θ."""
    for position, factor, at in point.problem.factors():
        if not space.is_free[at].any() or not is_reduced_rank(factor):
            continue
        structure, root = point.problem.terms[position].structure, factor.at(point.theta[at]).latent.root
        axis, loadings = structure.factors.index(factor), dense(root.operator)
        before, after = (sparse.eye_array(prod(part)) for part in (structure.sizes[:axis], structure.sizes[axis + 1 :]))
        lengths = np.maximum(np.linalg.norm(loadings, axis=1), 1e-100)  # so that the levels' units do not matter
        for i, T in zip(at, root.apply_derivatives(np.linalg.pinv(loadings / lengths[:, None]) / lengths)):
            if space.is_free[i]:
                yield i, Regressor((position,), sparse.kron(sparse.kron(before, T), after, format="csr"))


def _latent_variance(point: Point, seed: Array, position: int) -> tuple[float, float]:
    """Loadings already scale the design, so here the expansion frees the variance of v. Also its gain in Q."""
    term, part = point.problem.terms[position], point.problem.slices[position]
    if (seed[part] != point.theta[part]).any():
        return 1.0, 0.0  # the M-step has changed the prior of v, and the score no longer speaks of it
    shapes = zip(term.structure.factors, point.covariances[position].shapes)
    rank = prod(shape.latent.root.shape[1] if is_reduced_rank(factor) else shape.size for factor, shape in shapes)
    count = level_counts(term)[0] * rank
    ratio = 1 + 2 * point.score[part] @ (term.structure.scale_degrees() * seed[part]) / count
    return ratio, count * (ratio - 1 - np.log(ratio)) / 2
