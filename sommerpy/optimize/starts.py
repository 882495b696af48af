"""Starting values, and the typical size of every parameter, from the least-squares residuals.

Both scale with the data, level by level, so that a fit does not depend on the units of any trait or covariate.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array
from sommerpy.covariance.factor import Factor
from sommerpy.design.problem import Problem, Term
from sommerpy.optimize.space import Cone, Space

UNEVEN_ROWS = 100  # a ratio of the roots of weights


class Start(NamedTuple):
    theta: Array
    units: Array  # the size that each parameter would have if its term explained everything


def default_start(problem: Problem) -> Start:
    """Under very uneven weights, a heavy record makes its random effects look like a vast error. Without the weights,
    a light record does the opposite. So each size is the lesser of the two."""
    start = _least_squares_start(problem)
    unweighted = without_uneven_weights(problem)
    if unweighted is None:
        return start
    return Start(start.theta, np.minimum(start.units, _least_squares_start(unweighted).units))


def default_space(problem: Problem, floor: float) -> Space:
    """Anchored at the default start."""
    start = default_start(problem)
    return Space(problem, start.theta, start.units, floor)


def without_uneven_weights(problem: Problem) -> Problem | None:
    """The same model with its rows divided by their weights' roots, which no engine would take. None if it is even."""
    scale = problem.row_scale
    if scale is None or scale.max() < UNEVEN_ROWS * scale.min():
        return None
    D = sparse.diags_array(1 / scale, format="csr")
    random = tuple(replace(term, Z=D @ term.Z) for term in problem.random)
    residual = tuple(replace(term, Z=D @ term.Z) for term in problem.residual)
    return Problem(D @ problem.y, D @ problem.X, random, residual, problem.ties)


def _least_squares_start(problem: Problem) -> Start:
    n, p = problem.X.shape
    y = problem.y
    r = problem.least_squares.residuals(y)
    if n <= p or r @ r <= 1e-28 * (y @ y):
        raise ValueError(
            f"The {p} fixed effects reproduce the {n} records exactly, so no variance is left to estimate. "
            "Drop a fixed term, or make it random."
        )
    rounding_error = 1e-28 * np.mean(y**2)
    squares = np.where(r**2 > rounding_error, r**2 * n / (n - p), 0.0)
    shares = _shares(problem, r, squares.mean())
    starts = [_term_start(term, squares, share) for term, share in zip(problem.terms, shares)]
    return Start(
        theta=np.concatenate([start.theta for start in starts]),
        units=np.concatenate([start.units for start in starts]),
    )


def _shares(problem: Problem, r: Array, variance: float) -> list[float]:
    """Each term's share of the variance: half for the residual, and half among the terms that have no estimate."""
    estimates = [_one_way_share(term, r, variance) for term in problem.random]
    unknown = estimates.count(None)
    random = [0.5 / unknown if share is None else share for share in estimates]
    residual = 0.5 if problem.random else 1.0
    return random + [residual] * len(problem.residual)


def _one_way_share(term: Term, r: Array, variance: float) -> float | None:
    """For a plain grouping factor, the one-way analysis-of-variance estimate as a share of the variance."""
    Z = term.Z
    if term.shape[0] > 1 or not term.relationship.is_identity:
        return None
    is_grouping = (np.diff(Z.indptr) == 1).all() and (Z.data == 1).all()
    if not is_grouping:
        return None
    counts = Z.sum(axis=0)
    totals = Z.T @ r
    n = len(r)
    k = np.count_nonzero(counts)
    if not 1 < k < n:
        return None
    between = np.sum(totals**2 / np.maximum(counts, 1))
    mean_square_between = between / (k - 1)
    mean_square_within = (r @ r - between) / (n - k)
    group_size = (n - counts @ counts / n) / (k - 1)
    estimate = (mean_square_between - mean_square_within) / group_size
    return float(estimate / variance) if estimate > 0.01 * variance else None


def _term_start(term: Term, squares: Array, share: float) -> Start:
    structure = term.structure
    theta = structure.start
    units = np.ones(len(theta))
    Z = term.Z.tocoo()
    coordinate = Z.col // term.shape[1]
    reach = Z.data**2 * term.relationship.typical_variance()  # what a unit variance gives each entry's record

    # Each factor after the scale takes the ratios of its levels' variances from the data.
    profile = np.ones(Z.nnz)  # the product of those ratios, for each entry
    levels = np.unravel_index(coordinate, structure.sizes)
    shaping = zip(structure.factors[1:], structure.slices[1:], levels[1:])
    for factor, part, level in sorted(shaping, key=lambda each: each[0].is_absolute):
        if not any(p.units for p in factor.parameters):
            continue
        if factor.is_absolute:  # it comes last, and is the scale too
            reach_by_level = sparse.csr_array((reach * profile, (level, Z.row)), (factor.size, Z.shape[0]))
            theta[part], units[part] = _absolute_start(factor, _level_variances(reach_by_level, squares), share)
            return Start(theta, units)
        reach_by_level = sparse.csr_array((reach, (level, Z.row)), (factor.size, Z.shape[0]))
        variances = _level_variances(reach_by_level, squares)
        ratios = variances / variances[0]
        units[part] = [p.size(ratios) for p in factor.parameters]
        profile *= ratios[level]
        if not any(p.given for p in factor.parameters if p.units):
            is_fixed = [p.fixed for p in factor.parameters]
            theta[part] *= np.where(is_fixed, 1.0, units[part])

    # The scale then makes the term explain its share of the records that it reaches.
    if not reach.any():
        return Start(theta, units)
    is_reached = np.diff(term.Z.indptr) > 0
    total = squares[is_reached].sum() or squares.mean()
    degrees = structure.scale_degrees()
    units *= (total / (reach @ profile)) ** degrees
    if not structure.parameters[0].given:
        explained = reach @ structure.at(theta).diagonal()[coordinate]
        theta *= (share * total / explained) ** degrees
    return Start(theta, units)


def _level_variances(reach: sparse.csr_array, squares: Array) -> Array:
    """For each level, the variance at which it alone would explain its records."""
    counts = np.diff(reach.indptr)
    own = (reach > 0) @ squares
    trusted = (counts >= 3) & (own > 0)
    to_explain = np.where(trusted, own, counts * squares.mean())
    totals = reach.sum(axis=1)
    has_records = totals > 0
    variances = to_explain / np.where(has_records, totals, 1.0)
    return np.where(has_records, variances, variances.max() or 1.0)


def _absolute_start(factor: Factor, variances: Array, share: float) -> Start:
    """A level with an entry that is held, other than at zero, keeps its declared variance as its typical one."""
    declared = factor.at(factor.start).diagonal()
    pinned = [level for p in factor.parameters if p.fixed and p.start for level, _ in p.units]
    given = [p.variance_of for p in factor.parameters if p.given and p.variance_of is not None]
    variances[pinned] = declared[pinned]
    ratios = share * variances / declared
    ratios[pinned + given] = 1.0
    return Start(factor.rescaled(factor.start, ratios), np.array([p.size(variances) for p in factor.parameters]))


def random_start(space: Space, rng: np.random.Generator, quantiles: Array | None = None) -> Array:
    """A random φ well inside the set, of the size that the data suggest."""
    if quantiles is None:
        quantiles = rng.random(len(space))
    phi = np.array([_at_quantile(space, k, u) for k, u in enumerate(quantiles)], dtype=float)
    for cone in space.cones:
        phi[cone.positions] = _random_in_cone(cone, rng)
    return np.clip(phi, *space.bounds)


def _at_quantile(space: Space, k: int, u: float) -> float:
    """A value of coordinate k, from a u between 0 and 1."""
    p = space.parameters[k]
    low = space.bounds.lower[k]
    high = space.bounds.upper[k]
    if p.degree > 0 and low >= 0:
        return space.units[k] * 0.02 ** (u * p.degree)
    if p.kind == "exp":
        return p.start * 30 ** (2 * u - 1)
    if np.isfinite(high - low) and p.kind != "identity":  # whose bounds only guard against overflow
        share = 0.001 + 0.998 * np.sin(np.pi * u / 2) ** 2  # maxima favour the ends
        return low + (high - low) * share
    return space.units[k] * (2 * u - 1)


def _random_in_cone(cone: Cone, rng: np.random.Generator) -> Array:
    """The coordinates of a random correlation matrix, with a random scale for the variances that are free."""
    root = rng.standard_normal(cone.constant.shape)
    root /= np.linalg.norm(root, axis=1, keepdims=True)
    K = 0.98 * root @ root.T + 0.02 * np.eye(len(root))
    scale = 0.1 ** rng.random() if cone.centre.any() else 1.0
    deviations = np.where(cone.constant.diagonal() == 0, np.sqrt(scale), 1.0)
    own = cone.coordinates(K * np.outer(deviations, deviations) - cone.constant)
    return cone.pulled_inside(own, margin=1e-3)  # held covariances may not suit the others
