"""A start from a third of the lines of a dense Gu, whose iterations cost a twenty-seventh of the fit's."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.design.problem import Problem
from sommerpy.optimize.likelihood import Point

SHARE = 1 / 3
FEW_PARAMETERS = 30  # the sample's error in each costs the start a few units of the likelihood
INWARD = 0.02  # of the way back to the default, so that no variance starts at zero


def start_from_sample(problem: Problem, theta: Array, rough_fit: Callable[[Problem], Point]) -> Array:
    """θ itself where the user has chosen a start, or the sample would be no cheaper, or cannot be fitted."""
    if any(p.given and not p.fixed for p in problem.parameters):
        return theta
    dense_terms = [term for term in problem.random if term.relationship.latent_size() == (term.shape[1], True)]
    has_loadings = any(factor.rank for _, factor, _ in problem.factors())
    if not dense_terms or has_loadings or len(theta) > FEW_PARAMETERS:
        return theta
    term = max(dense_terms, key=lambda term: term.shape[1])
    q, m = term.shape
    is_left_out = np.random.default_rng(0).random(m) > SHARE
    rows = abs(term.Z) @ np.tile(is_left_out, q) == 0
    if not SHARE / 2 < rows.mean() < 2 * SHARE:
        return theta
    sample = problem.take(rows)
    if not sample.parameters.all():
        return theta
    try:
        found = rough_fit(sample.problem).theta
    except (ValueError, np.linalg.LinAlgError):  # its fixed effects may leave no record over
        return theta
    return found + INWARD * (theta - found)
