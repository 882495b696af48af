"""Starting values, and the typical size of every parameter, from the least-squares residuals.

Both scale with the data, level by level, so that a fit does not depend on the units of any trait or covariate.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array
from sommerpy.covariance.factor import Factor
from sommerpy.design.problem import Problem, Term
from sommerpy.optimize.space import Space


class Start(NamedTuple):
    theta: Array
    units: Array  # the size that each parameter would have if its term explained everything


def default_start(problem: Problem) -> Start:
    (n, p), r = problem.X.shape, problem.least_squares.residuals(problem.y)
    if n <= p or r @ r <= 1e-28 * (problem.y @ problem.y):
        raise ValueError(
            f"The {p} fixed effects reproduce the {n} records exactly, so no variance is left to estimate. "
            "Drop a fixed term, or make it random."
        )
    squares = np.where(r**2 > 1e-28 * np.mean(problem.y**2), r**2 * n / (n - p), 0.0)  # the rest is rounding error
    moments = [_one_way_share(term, r, squares.mean()) for term in problem.random]
    shares = [share or 0.5 / moments.count(None) for share in moments]
    shares += [0.5 if problem.random else 1.0] * len(problem.residual)
    starts = [_term_start(term, squares, share) for term, share in zip(problem.terms, shares)]
    return Start(*(np.concatenate(parts) for parts in zip(*starts)))


def _one_way_share(term: Term, r: Array, variance: float) -> float | None:
    """For a plain grouping factor, the one-way analysis-of-variance estimate as a share of the variance."""
    Z = term.Z
    plain = term.shape[0] == 1 and term.relationship.is_identity
    if not plain or Z.nnz != len(r) or (np.diff(Z.indptr) != 1).any() or (Z.data != 1).any():
        return None
    counts, totals = Z.sum(axis=0), Z.T @ r
    n, k = len(r), np.count_nonzero(counts)
    if not 1 < k < n:
        return None
    between = np.sum(totals**2 / np.maximum(counts, 1))
    estimate = (between / (k - 1) - (r @ r - between) / (n - k)) / ((n - counts @ counts / n) / (k - 1))
    return float(estimate / variance) if estimate > 0.01 * variance else None


def _term_start(term: Term, squares: Array, share: float) -> Start:
    structure, Z = term.structure, term.Z.tocoo()
    coordinate = Z.col // term.shape[1]
    reach = Z.data**2 * term.relationship.typical_variance()  # what a unit variance gives each entry's record
    theta, units, profile = structure.start, np.ones(len(structure.parameters)), np.ones(Z.nnz)
    indices = np.unravel_index(coordinate, structure.sizes)
    for factor, part, index in list(zip(structure.factors, structure.slices, indices))[1:]:
        if any(parameter.units for parameter in factor.parameters):
            variances = _level_variances(sparse.csr_array((reach, (index, Z.row)), (factor.size, Z.shape[0])), squares)
            units[part] = _in_units(factor, variances / variances[0])
            profile *= variances[index] / variances[0]
            if not any(p.given for p in factor.parameters if p.units):
                theta[part] *= np.where([p.fixed for p in factor.parameters], 1.0, units[part])

    total = squares[np.diff(term.Z.indptr) > 0].sum()
    total = total or squares.mean()
    degrees = structure.scale_degrees()
    if reach.any():
        units *= (total / (reach @ profile)) ** degrees
        if not structure.parameters[0].given:
            theta *= (share * total / (reach @ structure.at(theta).diagonal()[coordinate])) ** degrees
    return Start(theta, units)


def _level_variances(reach: sparse.csr_array, squares: Array) -> Array:
    """For each level, the variance at which it alone would explain its records."""
    counts, totals = np.diff(reach.indptr), reach.sum(axis=1)
    own = (reach > 0) @ squares
    trusted = (counts >= 3) & (own > 0)
    variances = np.where(trusted, own, counts * squares.mean()) / np.where(totals > 0, totals, 1.0)
    return np.where(totals > 0, variances, variances.max() or 1.0)


def _in_units(factor: Factor, variances: Array) -> Array:
    return np.array([np.prod([variances[level] ** power for level, power in p.units]) for p in factor.parameters])


def random_start(space: Space, rng: np.random.Generator, quantiles: Array | None = None) -> Array:
    """A random φ well inside the set, of the size that the data suggest."""
    quantiles = rng.random(len(space)) if quantiles is None else quantiles
    phi = np.empty(len(space))
    for k, (p, u, unit, low, high) in enumerate(zip(space.parameters, quantiles, space.units, *space.bounds)):
        if p.degree > 0 and low >= 0:
            phi[k] = unit * 0.02 ** (u * p.degree)
        elif p.kind == "exp":
            phi[k] = p.start * 30 ** (2 * u - 1)
        elif np.isfinite(high - low):
            phi[k] = low + (high - low) * (0.001 + 0.998 * np.sin(np.pi * u / 2) ** 2)  # maxima favour the ends
        else:
            phi[k] = unit * (2 * u - 1)
    for cone in space.cones:
        root = rng.standard_normal(cone.constant.shape)
        root /= np.linalg.norm(root, axis=1, keepdims=True)
        K = 0.98 * root @ root.T + 0.02 * np.eye(len(root))
        phi[cone.positions] = cone.coordinates(K - cone.constant) * (0.1 ** rng.random() if cone.centre.any() else 1.0)
    return np.clip(phi, *space.bounds)
