"""Whether the data can tell the covariance parameters apart, decided before any factorisation.

REML sees V only through (I − H) V (I − H), with H the least-squares projection on X. The parameters are identified
exactly when the matrices (I − H) ∂V_j (I − H) are linearly independent, and random probes reveal that.
"""

from __future__ import annotations

import numpy as np
from scipy import linalg

from sommerpy.base.arrays import Array
from sommerpy.base.messages import few
from sommerpy.design.problem import Problem
from sommerpy.optimize.space import Space


def unestimable_levels(space: Space) -> dict[int, str]:
    """Level variances that the fixed effects absorb, by position in θ, each with a warning. Anything worse raises."""
    problem, rng = space.problem, np.random.default_rng(0)
    if not len(space):
        return {}
    # A start may be special, with equal loadings or a zero correlation, so look beside it.
    phi = space.phi(space.anchor) + 0.05 * space.units * rng.uniform(0.2, 1.0, len(space)) * ~space.in_cone
    theta = space.theta(np.minimum(phi, (space.phi(space.anchor) + space.bounds[1]) / 2))
    gram, raw = _probe(space, theta, rng, 1)
    if _dependent(space, theta, gram, np.ones(len(space), dtype=bool)).any() or _absorbed(gram, raw).any():
        # One probe may be too few to excite every parameter of a large matrix over few levels.
        gram, raw = _probe(space, theta, rng, min(max(term.shape[0] for term in problem.terms), len(space), 40) + 2)
    absorbed = _absorbed(gram, raw)
    held = _refuse_absorbed_terms(space, absorbed)
    if (confounded := _dependent(space, theta, gram, ~absorbed)).any():
        raise ValueError(
            f"The data cannot tell these parameters apart: {_names(problem, space.leaders[confounded])}. A term may "
            "repeat another or the residual, or have more parameters than the records can show. Drop or simplify "
            "one of the terms, or fix one of the parameters. Centre the covariate of a random slope, such as a year."
        )
    return held


def _probe(space: Space, theta: Array, rng: np.random.Generator, probes: int) -> tuple[Array, Array]:
    """The Gram matrix of the projected variates, and their squared lengths before the projection."""
    problem, covariances = space.problem, space.problem.covariances(theta)
    gram, raw = np.zeros((len(space), len(space))), np.zeros(len(space))
    # Each record is measured in its own standard deviation, so that a trait in large units drowns no other.
    variances = [
        term.Z.power(2) @ np.repeat(sigma.diagonal(), term.shape[1]) * term.relationship.typical_variance()
        for term, sigma in zip(problem.terms, covariances)
    ]
    deviations = np.sqrt(np.sum(variances, axis=0))
    for _ in range(probes):
        z = problem.least_squares.residuals(rng.standard_normal(len(deviations)) / deviations)
        parts = [term.variates(sigma, term.relate(term.Z.T @ z)) for term, sigma in zip(problem.terms, covariances)]
        W = np.hstack(parts) @ space.T
        projected = problem.least_squares.residuals(W) / deviations[:, None]
        gram += projected.T @ projected
        # An absorbed variate is rounding error on both sides, so its size is judged on a probe that X has not emptied.
        z = rng.standard_normal(len(z)) / deviations
        parts = [
            term.variates(sigma, (term.Z.T @ z).reshape(term.shape)) for term, sigma in zip(problem.terms, covariances)
        ]
        parts = [part * term.relationship.typical_variance() for part, term in zip(parts, problem.terms)]
        raw += np.square(np.hstack(parts) @ space.T / deviations[:, None]).sum(axis=0)
    # A correlation that pairs no records has a variate of pure rounding error, so it is judged against its whole term.
    terms = np.searchsorted([part.stop for part in problem.slices], space.leaders, side="right")
    whole = np.bincount(terms, raw * space.phi(theta) ** 2)[terms]
    is_correlation = np.array([p.kind in ("tanh", "bounded_logit") for p in space.parameters])
    return gram, np.maximum(raw, 1e-6 * whole * is_correlation)


def _absorbed(gram: Array, raw: Array) -> Array:
    return gram.diagonal() <= 1e-18 * raw


def _dependent(space: Space, theta: Array, gram: Array, among: Array) -> Array:
    """The coordinates that take part in a linear dependence that is not a known symmetry."""
    among = among & (gram.diagonal() > 0)
    lengths = np.sqrt(gram.diagonal()[among])
    flat = space.symmetries(theta)[among] * lengths[:, None]
    flat = linalg.orth(flat) if flat.size else flat
    values, vectors = np.linalg.eigh(gram[np.ix_(among, among)] / lengths / lengths[:, None] + flat @ flat.T)
    involved = np.zeros(len(space), dtype=bool)
    involved[among] = np.linalg.norm(vectors[:, values < 1e-12], axis=1) > 1e-3
    return involved


def _refuse_absorbed_terms(space: Space, absorbed: Array) -> dict[int, str]:
    problem, lost = space.problem, space.leaders[absorbed]
    held = {}
    for position, factor, at in problem.factors():
        term, whole = problem.terms[position], problem.slices[position]
        if not np.isin(at, lost).any():
            continue
        free = space.leaders[(whole.start <= space.leaders) & (space.leaders < whole.stop)]
        if np.isin(free, lost).all() and any(problem.parameters[i].degree for i in free):
            raise ValueError(
                f"{term.label} lies wholly within the fixed effects, so the data say nothing about its variance. "
                "Drop it, or drop the fixed term that it repeats."
            )
        if not factor.at(space.anchor[at]).is_diagonal:
            raise ValueError(
                f"The data say nothing about {_names(problem, np.intersect1d(at, lost))}: the levels involved share "
                "no records or relatives, or the fixed effects absorb them. Use a structure with fewer parameters, "
                "or fix these."
            )
        for i in np.intersect1d(at, lost):
            held[int(i)] = f"The fixed effects absorb {_names(problem, [i])}, so it is not estimated."
    return held


def _names(problem: Problem, positions: Array | list[int]) -> str:
    parts = []
    for term, whole in zip(problem.terms, problem.slices):
        if names := [problem.parameters[i].name for i in positions if whole.start <= i < whole.stop]:
            parts.append(f"{few(names)} of {term.label}" + f" in section {term.section!r}" * (term.section is not None))
    return "; ".join(parts)
