"""Whether the data can tell the covariance parameters apart, decided before any factorisation.

REML sees V only through (I − H) V (I − H), with H the least-squares projection on X. The parameters are identified
exactly when the matrices (I − H) ∂V_j (I − H) are linearly independent, and random probes reveal that.
"""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from sommerpy.base.arrays import Array, Sparse
from sommerpy.base.messages import few
from sommerpy.design.problem import Problem
from sommerpy.design.variates import Variates
from sommerpy.engines.base import rough_variances
from sommerpy.engines.footprint import PROBE_CELLS
from sommerpy.linalg.cholesky import DenseCholesky
from sommerpy.linalg.least_squares import random_sums
from sommerpy.linalg.products import gram
from sommerpy.optimize.space import Space
from sommerpy.optimize.starts import default_space, without_uneven_weights

DEPENDENT = 1e-12  # an eigenvalue of the variates' cosines


class ProbedVariates(NamedTuple):
    """The variates ∂V_j z of the free coordinates, summed over random probes z."""

    gram: Array  # their inner products, after the projection
    raw: Array  # their squared lengths before it

    @property
    def absorbed(self) -> Array:
        """Marks the coordinates of which the projection leaves only rounding error."""
        return self.gram.diagonal() <= 1e-18 * self.raw


def unestimable_levels(space: Space) -> dict[int, str]:
    """Level variances that the fixed effects absorb, and residual covariances that no record shows.

    They come by position in θ, each with a warning. Anything worse raises.
    """
    if not len(space):
        return {}
    # The answer does not depend on the weights, but under very uneven ones the light records sink into rounding.
    unweighted = without_uneven_weights(space.problem)
    if unweighted is not None:
        with suppress(ValueError):
            return _examine(default_space(unweighted, space.floor))
    return _examine(space)


def _examine(space: Space) -> dict[int, str]:
    problem = space.problem
    rng = np.random.default_rng(0)
    theta = _beside_start(space, rng)
    probed = _probe(space, theta, rng, probes=1)
    everything = np.ones(len(space), dtype=bool)
    if _dependent(space, theta, probed.gram, everything).any() or probed.absorbed.any():
        # One probe may be too few to excite every parameter of a large matrix over few levels.
        widest = max(term.shape[0] for term in problem.terms)
        probed = _probe(space, theta, rng, probes=min(widest, len(space), 40) + 2)
    held = _refuse_absorbed_terms(space, probed.absorbed)
    confounded = _dependent(space, theta, probed.gram, ~probed.absorbed)
    if confounded.any():
        in_root = [space.parameters[k].name.startswith("chol[") for k in np.flatnonzero(confounded)]
        advice = " If two levels of usm never meet, list them in its zero." if any(in_root) else ""
        raise ValueError(
            f"The data cannot tell these parameters apart: {_names(problem, space.leaders[confounded])}. A term may "
            "repeat another or the residual, or have more parameters than the records can show. Drop or simplify "
            f"one of the terms, or fix one of the parameters.{advice}"
        )
    return held


def _beside_start(space: Space, rng: np.random.Generator) -> Array:
    """A start may be special, with equal loadings or a zero correlation, so the test looks beside it."""
    start = space.phi(space.anchor)
    nudges = 0.05 * space.units * rng.uniform(0.2, 1.0, len(space))
    nudges[space.in_cone] = 0.0
    halfway_up = (start + space.bounds.upper) / 2
    return space.theta(np.minimum(start + nudges, halfway_up))


def _unrelated(problem: Problem, z: Array) -> list[Array]:
    """(I ⊗ A) Z'z for each term, with A replaced by its typical variance times I."""
    return [term.totals(z).reshape(term.shape) * term.relationship.typical_variance() for term in problem.terms]


def _projected(problem: Problem, variates: Variates, S: Sparse) -> Array:
    """S (I − H) W."""
    if not sparse.issparse(variates.records):
        return S @ problem.least_squares.residuals(variates.records)
    return problem.least_squares.sketched_residuals(S, lambda M: variates.mapped(M).toarray())


def _probe(space: Space, theta: Array, rng: np.random.Generator, probes: int) -> ProbedVariates:
    problem = space.problem
    n = len(problem.y)
    project = problem.least_squares.residuals
    covariances = problem.covariances(theta)
    # Each record is measured in its own standard deviation, so that a trait in large units drowns no other.
    deviations = np.sqrt(rough_variances(problem, covariances))
    products = np.zeros((len(space), len(space)))
    raw = np.zeros(len(space))
    for _ in range(probes):
        S = sparse.diags_array(1 / deviations, format="csr")
        if n * len(space) > PROBE_CELLS and n > 4 * len(space):
            S = random_sums(n, len(space), rng) @ S
        z = project(rng.standard_normal(n) / deviations)
        W = _projected(problem, Variates.of(problem, covariances, z), S) @ space.T
        products += gram(np.ascontiguousarray(W))
        # An absorbed variate is rounding error on both sides, so its size is judged on a probe that X has not emptied.
        z = rng.standard_normal(n) / deviations
        W = Variates.of(problem, covariances, z, _unrelated(problem, z)).mapped(S).toarray() @ space.T
        raw += np.square(W).sum(axis=0)

    # A correlation that pairs no records has a variate of pure rounding error, so it is judged against its whole term.
    by_term = np.bincount(space.term_of, raw * space.phi(theta) ** 2)
    is_correlation = [p.kind in ("tanh", "bounded_logit") for p in space.parameters]
    least = np.where(is_correlation, 1e-6 * by_term[space.term_of], 0.0)
    return ProbedVariates(products, np.maximum(raw, least))


def _dependent(space: Space, theta: Array, products: Array, among: Array) -> Array:
    """The coordinates that take part in a linear dependence that is not a known symmetry."""
    among = among & (products.diagonal() > 0)
    lengths = np.sqrt(products.diagonal()[among])
    flat = space.symmetries(theta)[among] * lengths[:, None]
    if flat.size:
        flat = linalg.orth(flat)
    cosines = products[np.ix_(among, among)] / lengths / lengths[:, None]
    cosines += flat @ flat.T
    involved = np.zeros(len(space), dtype=bool)
    with suppress(np.linalg.LinAlgError):
        DenseCholesky(cosines - DEPENDENT * np.eye(len(cosines)), overwrite=True)
        return involved
    _, dependences = linalg.eigh(cosines, subset_by_value=(-np.inf, DEPENDENT))
    involved[among] = np.linalg.norm(dependences, axis=1) > 1e-3
    return involved


def _refuse_absorbed_terms(space: Space, absorbed: Array) -> dict[int, str]:
    problem = space.problem
    held: dict[int, str] = {}
    for position, factor, at in problem.factors():
        lost = np.intersect1d(at, space.leaders[absorbed])
        if not lost.size:
            continue
        are_covariances = all(problem.parameters[i].variance_of is None for i in lost)
        if factor.needs_cone and are_covariances and space.in_residual[lost].all():
            note = f"No record has both levels of {_names(problem, lost)}, so that is not estimated."
            held |= dict.fromkeys(lost.tolist(), note)
            continue
        term = problem.terms[position]
        in_term = space.term_of == position
        is_section = term.section is not None  # which, like a level of dsm, is no term that the user could drop
        if absorbed[in_term].all() and space.degrees[in_term].any() and not is_section:
            raise ValueError(
                f"{term.label} lies wholly within the fixed effects, so the data say nothing about its variance. "
                "Drop it, or drop the fixed term that it repeats."
            )
        if not factor.at(space.anchor[at]).is_diagonal:
            raise ValueError(
                f"The data say nothing about {_names(problem, lost)}: the levels involved share "
                "no records or relatives, or the fixed effects absorb them. Use a structure with fewer parameters, "
                "or fix these, as usm does with zero."
            )
        for i in lost:
            held[int(i)] = f"The fixed effects absorb {_names(problem, [i])}, so it is not estimated."
    return held


def _names(problem: Problem, positions: Array | list[int]) -> str:
    parts = []
    for term, whole in zip(problem.terms, problem.slices):
        names = [problem.parameters[i].name for i in positions if whole.start <= i < whole.stop]
        if names:
            section = "" if term.section is None else f" in section {term.section!r}"
            parts.append(f"{few(names)} of {term.label}{section}")
    return "; ".join(parts)
