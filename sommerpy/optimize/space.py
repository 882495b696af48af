"""The set over which the likelihood is maximised.

Fixed values and ties are linear in the natural parameters, θ = offset + Tφ. The free coordinates φ lie in a box, and
those of an unstructured matrix in the cone of positive-semidefinite matrices. A random term may reach the edge of
either. The residual stops at a floor, relative to the least-squares residual variance, so that R⁻¹ exists.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from sommerpy.base.arrays import Array, Sparse
from sommerpy.covariance.factor import Parameter
from sommerpy.design.problem import Problem


class Cone(NamedTuple):
    """constant + Σ φ_j basis_j ⪰ floor · I, scaled so that a typical matrix has a unit diagonal."""

    positions: Array
    constant: Array
    basis: Array
    centre: Array  # coordinates well inside
    floor: float

    def slack(self, phi: Array) -> Array:
        return (
            self.constant + np.tensordot(phi[self.positions], self.basis, 1) - self.floor * np.eye(len(self.constant))
        )

    def coordinates(self, change: Array) -> Array:
        """The step in φ that comes nearest to making this change of the matrix. The basis is orthogonal."""
        return np.tensordot(self.basis, change) / np.square(self.basis).sum(axis=(1, 2))

    def null_space(self, phi: Array) -> Array:
        values, vectors = linalg.eigh(self.slack(phi))
        return vectors[:, values < max(self.floor / 10, 1e-9 if self.floor else 1e-7)]


@dataclass(frozen=True, eq=False)
class Space:
    """Attributes
    ----------
    anchor
        A θ that supplies the fixed values.
    sizes
        The typical size of each parameter in θ.
    held
        Parameters that are not fixed in the formulas, but about which the data say nothing.
    """

    problem: Problem
    anchor: Array
    sizes: Array
    floor: float
    held: tuple[int, ...] = ()

    @cached_property
    def _groups(self) -> list[list[tuple[int, float]]]:
        """Parameters that move together, each relative to the first. A fixed member comes first."""
        parameters, tied = self.problem.parameters, {i for group in self.problem.ties for i, _ in group}
        groups = [*self.problem.ties, *(((i, 1.0),) for i in range(len(parameters)) if i not in tied)]
        ordered = sorted(sorted(group, key=lambda member: not parameters[member[0]].fixed) for group in groups)
        return [[(i, scale / group[0][1]) for i, scale in group] for group in ordered]

    @cached_property
    def _free_groups(self) -> list[list[tuple[int, float]]]:
        return [g for g in self._groups if not self.problem.parameters[g[0][0]].fixed and g[0][0] not in self.held]

    @cached_property
    def leaders(self) -> Array:
        """The position in θ of each free coordinate."""
        return np.array([group[0][0] for group in self._free_groups], dtype=int)

    @cached_property
    def T(self) -> Sparse:
        entries = np.array([(i, k, w) for k, group in enumerate(self._free_groups) for i, w in group]).reshape(-1, 3)
        return sparse.csr_array((entries[:, 2], tuple(entries[:, :2].astype(int).T)), (len(self.anchor), len(self)))

    @cached_property
    def offset(self) -> Array:
        theta = np.empty(len(self.anchor))
        for group in self._groups:
            for i, weight in group:
                theta[i] = weight * self.anchor[group[0][0]]
        return np.where(self.is_free, 0.0, theta)

    def __len__(self) -> int:
        return len(self.leaders)

    def theta(self, phi: Array) -> Array:
        return self.offset + self.T @ phi

    def phi(self, theta: Array) -> Array:
        return theta[self.leaders]

    def reduce(self, matrix: Array) -> Array:
        """T' matrix T."""
        return self.T.T @ (self.T.T @ matrix).T

    @cached_property
    def is_free(self) -> Array:
        """Marks the parameters of θ that move."""
        return np.diff(self.T.indptr) > 0

    @cached_property
    def is_tied(self) -> Array:
        """Marks the parameters of θ that move with others."""
        return np.isin(np.arange(len(self.anchor)), [i for g in self._free_groups if len(g) > 1 for i, _ in g])

    def can_rescale(self, theta: Array, positions: Iterable[int]) -> bool:
        """Whether the Σ of these terms can be multiplied by a constant without breaking a tie or a fixed value."""
        scaled = theta.copy()
        for position in positions:
            scaled[self.problem.slices[position]] *= 2 ** self.problem.terms[position].structure.scale_degrees()
        return bool(np.allclose(self.theta(self.phi(scaled)), scaled, rtol=1e-12, atol=0))

    @cached_property
    def parameters(self) -> list[Parameter]:
        return [self.problem.parameters[i] for i in self.leaders]

    @cached_property
    def units(self) -> Array:
        return self.sizes[self.leaders]

    @cached_property
    def _floors(self) -> Array:
        """The floor under each parameter of θ."""
        first_residual = self.problem.slices[len(self.problem.random)].start
        return np.where(np.arange(len(self.anchor)) >= first_residual, self.floor, 0.0)

    @cached_property
    def bounds(self) -> tuple[Array, Array]:
        """The box. The coordinates of a cone need none."""
        limits = np.array([(p.lower, p.upper) for p in self.problem.parameters])
        for i, parameter in enumerate(self.problem.parameters):
            if parameter.degree > 0 and parameter.lower >= 0:
                limits[i, 0] = max(parameter.lower, self._floors[i] ** parameter.degree * self.sizes[i])
        box = np.empty((len(self), 2))
        for k, group in enumerate(self._free_groups):
            ranges = np.sort([limits[i] / weight for i, weight in group])
            box[k] = ranges[:, 0].max(), ranges[:, 1].min()
        box[self.in_cone] = -np.inf, np.inf
        return box[:, 0], box[:, 1]

    @cached_property
    def cones(self) -> list[Cone]:
        cones = []
        for _, factor, positions in self.problem.factors():
            if factor.needs_cone and np.isin(positions, self.leaders).all():
                is_variance = [len({level for level, _ in p.units}) == 1 for p in factor.parameters]
                centre = self.sizes[positions] * is_variance
                shape = factor.at(centre)
                deviations = np.sqrt(shape.diagonal())
                basis = shape.apply_derivatives(np.eye(factor.size)) / deviations / deviations[:, None]
                constant = np.eye(factor.size) - np.tensordot(centre, basis, 1)
                index = np.searchsorted(self.leaders, positions)
                cones.append(Cone(index, constant.round(12), basis, centre, self._floors[positions[0]]))
        return cones

    @cached_property
    def in_cone(self) -> Array:
        return np.isin(np.arange(len(self)), np.concatenate([[], *(cone.positions for cone in self.cones)]))

    def nearest(self, theta: Array) -> Array:
        """A point of the set that is near θ."""
        phi = np.clip(self.phi(theta), *self.bounds)
        for cone in self.cones:
            deficit = -linalg.eigvalsh(cone.slack(phi))[0]
            if deficit > 0:
                phi[cone.positions] += (cone.centre - phi[cone.positions]) * deficit / (1 - cone.floor + deficit)
        return self.theta(phi)

    def symmetries(self, theta: Array) -> Array:
        """Columns are the directions of φ that leave every Σ as it is: rotations, and scale passed between factors."""
        directions: list[Array] = []
        scalings: dict[int, Array] = {}
        for term, factor, positions in self.problem.factors():
            for row in factor.symmetries(theta[positions]):
                directions.append(np.bincount(positions, row, len(theta)))
            if not factor.is_normalised:
                scaling = np.bincount(positions, theta[positions] * [p.degree for p in factor.parameters], len(theta))
                if term in scalings:
                    directions.append(scaling - scalings[term])
                scalings[term] = scaling
        return np.reshape(directions, (-1, len(theta))).T[self.leaders]
