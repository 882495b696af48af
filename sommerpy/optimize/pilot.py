"""Starts for loadings, whose likelihood has several maxima: one factor at a time, from one that connects all levels.

Where years share few lines, the principal components of a cheaper fit are the years, and the climb from them is long.
So the first factor starts with equal correlations. Each further one is the v that a quadratic model of the likelihood
in the covariances prefers, at a rough fit of the factors before it:

    maximise Σ_(a≠b) M_ab v_a v_b − ½ I_ab (v_a v_b)²

With t = Z'Py and U = (I ⊗ A) t by level, the score of a covariance is about M = tU', and its information I = t²(U²)'.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.covariance.factor import Factor
from sommerpy.covariance.structure import Structure
from sommerpy.design.problem import Problem, Term
from sommerpy.engines.base import Ineligible
from sommerpy.optimize.likelihood import Point

FIRST_SHARE = 0.6  # of each variance, that the first factor starts with
LEAST_SPECIFIC = 0.1  # the share that a specific variance keeps beside a new factor
CANDIDATES = 8
ROUNDS = 200


def piloted_start(problem: Problem, theta: Array, rough_fit: Callable[[Problem], Point]) -> Array:
    """θ with its loadings started as above, and all else from the same rough fit, which is itself started so."""
    simpler = _with_a_factor_less(problem)
    if simpler is None:
        return _equally_correlated(problem, theta)
    try:
        pilot = rough_fit(simpler)
    except Ineligible:  # block-Schur may need the very loadings that the pilot lacks
        return _equally_correlated(problem, theta)
    theta = theta.copy()
    for (position, factor, at), (_, stand_in, source) in zip(problem.factors(), pilot.problem.factors()):
        if stand_in is factor:
            # A variance that the pilot sent to zero restarts inside, since the fuller model may need it.
            is_variance = np.array([p.degree == 1 for p in factor.parameters], dtype=bool)
            theta[at] = pilot.theta[source] + 0.05 * is_variance * (theta[at] - pilot.theta[source])
            continue
        axis = pilot.problem.terms[position].structure.factors.index(stand_in)
        typical = factor.at(theta[at]).diagonal()
        theta[at] = factor.from_loadings(*_grown(pilot, position, axis, typical))
    return theta


def _equally_correlated(problem: Problem, theta: Array) -> Array:
    theta = theta.copy()
    for _, factor, at in problem.factors():
        if _is_ours_to_start(factor):
            variances = factor.at(theta[at]).diagonal()
            loadings = np.tril(np.ones_like(factor.loadings(theta[at])[0]))  # type: ignore[index]
            loadings *= np.sqrt(FIRST_SHARE * variances / loadings.sum(axis=1))[:, None]
            theta[at] = factor.from_loadings(loadings, (1 - FIRST_SHARE) * variances)
    return theta


def _is_ours_to_start(factor: Factor) -> bool:
    """Whether it has loadings for which the user has chosen no start."""
    return factor.rank > 0 and not any(p.given or p.fixed for p in factor.parameters)


def _with_a_factor_less(problem: Problem) -> Problem | None:
    """None if only one factor is left, or ties would be lost.

    The term of the highest rank keeps its factors longest, since two terms that start alike are slow to part.
    """
    ours = [factor for _, factor, _ in problem.factors() if _is_ours_to_start(factor)]
    if problem.ties or sum(factor.rank for factor in ours) < 2:
        return None
    leader = max(ours, key=lambda factor: factor.rank)
    losers = [factor for factor in ours if factor is not leader] or [leader]

    def simplified(term: Term) -> Term:
        factors = term.structure.factors
        lowered = tuple(f.pilot() if f in losers else f for f in factors)
        return term if lowered == factors else replace(term, structure=Structure(lowered))

    return replace(
        problem,
        random=tuple(map(simplified, problem.random)),
        residual=tuple(map(simplified, problem.residual)),
    )


def _grown(pilot: Point, position: int, axis: int, typical: Array) -> tuple[Array, Array]:
    """The pilot's Λ with one more column, and its ψ with as much less."""
    term = pilot.problem.terms[position]
    sigma = pilot.covariances[position]
    theta = pilot.theta[pilot.problem.slices[position]][term.structure.slices[axis]]
    diagonal = sigma.shapes[axis].diagonal()
    loadings, specific = term.structure.factors[axis].loadings(theta) or (np.zeros((len(diagonal), 0)), diagonal)
    variances = np.maximum(diagonal, 0.1 * typical)

    deviations = np.sqrt(variances)[:, None]
    t = deviations * sigma.unfold(term.totals(pilot.r).reshape(term.shape), axis)
    U = deviations * sigma.unfold(sigma.apply(pilot.related[position], skip=axis), axis)
    information = t**2 @ (U**2).T
    v = _best_factor(t @ U.T, (information + information.T) / 2)

    room = np.sqrt(0.2 + 0.9 * specific / variances)
    column = np.clip(v, -room, room) * deviations[:, 0]
    return np.column_stack([loadings, column]), np.maximum(specific - column**2, LEAST_SPECIFIC * variances)


def _best_factor(M: Array, information: Array) -> Array:
    """On the scale of correlations, by damped power iterations from several starts, under a weak ridge."""
    between = 1 - np.eye(len(M))
    M = M * between
    information = information * between
    rng = np.random.default_rng(0)
    V = rng.normal(0, 0.3, (len(M), CANDIDATES))
    for _ in range(ROUNDS):
        V = (V + M @ V / (information @ V**2 + 1)) / 2
    gains = (V * (M @ V) - V**2 * (information @ V**2) / 2 - V**2).sum(axis=0)
    # A column of zeros is a saddle point, which no step would leave.
    return V[:, gains.argmax()] + rng.normal(0, 0.02, len(M))
