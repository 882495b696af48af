"""The covariance Ω of the estimates θ̂, and the errors of their functions: Var f(θ̂) = g'Ωg for the gradient g.

Ω inverts the information in all directions, also those that leave the boundary. Along its face alone, a variance that
is the square of a small covariance would seem to be known closely. Where the boundary holds the estimate against a
score μ, the likelihood falls by two over a distance of 2 / μ, so (μ / 2)² adds to the information there.

In two cases the coordinates cannot show how far the data let Σ move, and there are no errors:

- a root Λ of Σ = ΛΛ' has lost a column, so that Σ can regain its rank only at second order;
- parameters run off together towards a limit, as σ² → ∞ and ρ → 1 do with σ²(1 − ρ) fixed.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse
from scipy.linalg import lapack

from sommerpy.base.arrays import Array, Matrix, Sparse
from sommerpy.linalg.products import gram, row_forms
from sommerpy.optimize.face import Face, cone_normals, face_at, free_directions
from sommerpy.optimize.proposal import QuadraticModel
from sommerpy.optimize.space import Space

AT_LIMIT = 30  # a limit counts as reached where the standard error is this many times the distance to it
FLAT = 1e-12  # the least eigenvalue of an information with a unit diagonal
CANCELLED = 1e-15  # a sum below this share of the sizes of its terms has no digit left


class Uncertainty(NamedTuple):
    """All are over the whole of θ."""

    status: Array  # free, fixed, tied, boundary, unestimable or unbounded
    covariance: Array  # Ω
    on_face: Array  # the covariance if the boundary and the limits were known to hold
    withheld: Array  # marks the parameters for which Ω gives no honest error
    monte_carlo: Array | float = 0.0  # the covariance that estimated traces add

    @classmethod
    def of_known(cls, count: int) -> Uncertainty:
        zeros = np.zeros((count, count))
        return cls(np.full(count, "fixed", dtype=object), zeros, zeros, np.zeros(count, dtype=bool))

    def errors(self, J: Matrix, own: slice = slice(None)) -> Array:
        """Of the functions whose gradients in θ[own] are the rows of J. What the boundary holds has none."""
        J = sparse.csr_array(J)
        variances = row_forms(J, self.covariance[own, own])
        along_face = row_forms(J, self.on_face[own, own])
        status = self.status[own]
        depends = J != 0
        on_boundary = depends @ np.isin(status, ["boundary", "unestimable"])
        inside = depends @ np.isin(status, ["free", "tied"])
        is_held = on_boundary & (~inside | (along_face <= 1e-4 * variances))
        is_withheld = depends @ self.withheld[own]
        # Far from a covariate's origin, the variance of a curve is a difference of vast numbers.
        is_rounding = variances < CANCELLED * row_forms(abs(J), np.abs(self.covariance[own, own]))
        return np.where(is_held | is_withheld | is_rounding, np.nan, np.sqrt(np.maximum(variances, 0.0)))

    def leading(self, count: int) -> Uncertainty:
        """That of the first parameters, on an exact route."""
        return Uncertainty(
            self.status[:count], self.covariance[:count, :count], self.on_face[:count, :count], self.withheld[:count]
        )

    def root_on_face(self) -> Array:
        """R with RR' = `on_face`, from a pivoted factor of its correlations, whose rank does not depend on units."""
        errors = np.sqrt(np.maximum(self.on_face.diagonal(), 0.0))
        divisors = np.where(errors > 0, errors, np.inf)
        correlations = self.on_face / np.outer(divisors, divisors)
        L, pivots, rank, _ = lapack.dpstrf(correlations, tol=1e-15 * len(errors), lower=True)
        return np.asarray(errors[:, None] * np.tril(L[:, :rank])[np.argsort(pivots)])

    def mapped(self, M: Array) -> Uncertainty:
        """That of Mθ, whose entries are on the boundary if anything behind them is."""
        status = self.status.copy()
        status[(M != 0) @ (status == "boundary")] = "boundary"
        return Uncertainty(
            status=status,
            covariance=M @ self.covariance @ M.T,
            on_face=M @ self.on_face @ M.T,
            withheld=(M != 0) @ self.withheld,
            monte_carlo=M @ self.monte_carlo @ M.T if np.ndim(self.monte_carlo) else self.monte_carlo,
        )


def uncertainty(model: QuadraticModel, converged: bool, observed: Array | None = None) -> Uncertainty:
    """From the average information, or the `observed` one.

    A converged fit is judged where its last, negligible step would take it.
    """
    space = model.space
    target = model.phi + model.full_step if converged else model.phi
    face = face_at(model, target)
    information = (model.information if observed is None else observed) + _restraint(model, face, target)
    directions = free_directions(model, face.inert)
    root = _inverse_root(information, directions)

    distances = _distances_to_limits(model)
    faded = face.unestimable & _can_run(model) & ~_in_vanishing_terms(space, face)
    running = faded | _running(space, np.linalg.norm(root, axis=1) / distances)
    nearly_bound = running & ~face.at_bound
    if nearly_bound.any():
        information += np.diag(np.where(nearly_bound, model.g / 2, 0.0) ** 2)
        root = _inverse_root(information, directions)

    face_root = root
    if len(face.normals):
        face_root = _inverse_root(information, free_directions(model, face.inert, face.normals))
        face_root[face.at_bound] = 0.0  # and not rounding error
    face_root = _without_ridges(face_root, running, distances)

    def in_theta(marked: Array) -> Array:
        return np.asarray(space.T @ marked != 0)

    status = np.where(space.is_free, "free", "fixed").astype(object)
    status[space.is_tied] = "tied"
    status[in_theta(face.flagged)] = "boundary"
    withheld = in_theta(running) | _in_folded_roots(space, model.point.theta, status)
    status[withheld] = "boundary"
    status[in_theta(face.unestimable & ~faded)] = "unestimable"
    status[list(space.held)] = "unestimable"

    covariance = gram((space.T @ root).T)
    on_face = covariance if face_root is root else gram((space.T @ face_root).T)
    of_traces = model.point.evaluation.trace_covariance()
    monte_carlo = on_face @ of_traces @ on_face / 4 if of_traces.any() else 0.0
    return Uncertainty(status, covariance, on_face, withheld, monte_carlo)


def _restraint(model: QuadraticModel, face: Face, target: Array) -> Array:
    """The (μ / 2)² of each bound. In a cone μ is a matrix M over the null space, and the form is tr(MΔMΔ) / 4."""
    restraint = np.diag(np.where(face.at_bound, model.g, 0.0) ** 2)
    for cone in model.space.cones:
        own = cone.positions
        normals = cone_normals(cone, target)[:, own]
        if not len(normals):
            continue
        units = model.space.units[own]
        nullity = round(len(normals) ** 0.5)
        M = linalg.lstsq((normals * units).T, model.g[own] * units, cond=1e-10)[0].reshape(nullity, nullity)
        values, vectors = linalg.eigh(M)
        M = vectors * np.abs(values) @ vectors.T
        restraint[np.ix_(own, own)] += normals.T @ np.kron(M, M) @ normals
    return restraint / 4


def _inverse_root(information: Array, D: Sparse) -> Array:
    """R, with RR' the inverse of the information along the columns of D. What is flat gets a vast error, not none."""
    along = D.T @ (D.T @ information).T
    scales = 1 / np.sqrt(np.maximum(along.diagonal(), 1.0))
    along *= scales
    along *= scales[:, None]
    return np.asarray(D * scales @ _floored_inverse_root(along))


def _floored_inverse_root(A: Array) -> Array:
    """With no eigenvalue of A below FLAT. Where the trace of A⁻¹ shows that none is, a triangular root will do."""
    upper, failed = lapack.dpotrf(A)
    if A.size and not failed:
        root, _ = lapack.dtrtri(upper, overwrite_c=True)
        if np.linalg.norm(root) < FLAT**-0.5:
            return np.asarray(root)
    values, vectors = linalg.eigh(A, driver="evd")
    return np.asarray(vectors / np.sqrt(np.maximum(values, FLAT)))


def _can_run(model: QuadraticModel) -> Array:
    """Marks the ranges, whose limits are zero and infinity, and whatever is far beyond its typical size."""
    space = model.space
    is_range = np.array([p.kind == "exp" and p.degree == 0 for p in space.parameters], dtype=bool)
    return np.asarray(is_range | (np.abs(model.phi) > 3 * space.units))


def _in_vanishing_terms(space: Space, face: Face) -> Array:
    """Marks the coordinates of terms that have a variance on the boundary, which may be why they have no effect."""
    vanished = space.T @ (face.flagged & (space.degrees > 0)) != 0
    has_vanished = np.array([vanished[own].any() for own in space.problem.slices])
    return np.asarray(has_vanished[space.term_of])


def _distances_to_limits(model: QuadraticModel) -> Array:
    """To where each coordinate's factor degenerates. The way to infinity is measured in 1 / x, which has the relative
    error of x. A variance or a loading of ordinary size has no limit but the bound that it can reach."""
    phi = model.phi
    lower, upper = model.space.bounds
    gaps = np.clip(np.minimum(phi - lower, upper - phi), 1e-12 * model.sizes, model.sizes)
    return np.select([_can_run(model), model.space.degrees == 0], [np.abs(phi), gaps], np.inf)


def _running(space: Space, looseness: Array) -> Array:
    """Marks the coordinates at their limits, and with them any of the same term that are within an error of theirs."""
    terms = space.term_of[looseness > AT_LIMIT]
    return np.isin(space.term_of, terms) & (looseness > 1)


def _without_ridges(root: Array, running: Array, distances: Array) -> Array:
    """Less the directions in which the running coordinates are as loose as to make them so."""
    if not running.any() or not root.size:
        return root
    _, values, vectors = np.linalg.svd(root[running] / distances[running, None])
    return np.asarray(root @ vectors[np.sum(values > AT_LIMIT) :].T)


def _in_folded_roots(space: Space, theta: Array, status: Array) -> Array:
    """Marks all the parameters of each factor whose root has lost a column, unless that is a level's whole variance."""
    folded = np.zeros(len(theta), dtype=bool)
    for _, factor, at in space.problem.factors():
        entries = [(i, p) for i, p in zip(at, factor.parameters) if p.degree == 0.5 and status[i] == "boundary"]
        if not entries:
            continue
        variances = factor.at(theta[at]).diagonal()
        for i, parameter in entries:
            ((level, _),) = parameter.units
            folded[at] |= variances[level] > 1.01 * theta[i] ** 2 + 1e-12 * space.sizes[i] ** 2
    return folded & space.is_free
