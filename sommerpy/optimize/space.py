"""The set over which the likelihood is maximised.

Fixed values and ties are linear in the natural parameters, θ = offset + Tφ. The free coordinates φ lie in a box, and
those of an unstructured matrix in the cone of positive-semidefinite matrices. A random term may reach the edge of
either. The residual stops at a floor, relative to the least-squares residual variance, so that R⁻¹ exists. Fixed
entries of a matrix are part of its cone's constant.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from sommerpy.base.arrays import Array, Sparse
from sommerpy.covariance.factor import Factor, Parameter
from sommerpy.design.problem import Problem


class Box(NamedTuple):
    lower: Array
    upper: Array


class TiedParameter(NamedTuple):
    """A parameter in a group that moves together: θ[position] is `weight` times the group's leader."""

    position: int
    weight: float


class Cone(NamedTuple):
    """constant + Σ φ_j basis_j ⪰ floor · I, scaled so that a typical matrix has a unit diagonal."""

    positions: Array
    constant: Array
    basis: Array
    centre: Array  # coordinates well inside
    floor: float

    def slack(self, phi: Array) -> Array:
        return self._slack_at(phi[self.positions])

    def _slack_at(self, own: Array) -> Array:
        matrix = self.constant + np.tensordot(own, self.basis, 1)
        return matrix - self.floor * np.eye(len(matrix))

    def pulled_inside(self, own: Array, margin: float = 0.0) -> Array:
        """Its own coordinates, moved towards the centre until the slack has this share of the room there."""
        room = linalg.eigvalsh(self._slack_at(self.centre))[0]
        least = linalg.eigvalsh(self._slack_at(own))[0]
        deficit = margin * room - least
        return own + (self.centre - own) * deficit / (room - least) if deficit > 0 else own

    def coordinates(self, change: Array) -> Array:
        """The step in φ that comes nearest to making this change of the matrix. The basis is orthogonal."""
        return np.tensordot(self.basis, change) / np.square(self.basis).sum(axis=(1, 2))

    def null_space(self, phi: Array) -> Array:
        values, vectors = linalg.eigh(self.slack(phi))
        tolerance = max(self.floor / 10, 1e-9) if self.floor else 1e-7
        return vectors[:, values < tolerance]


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
    def _groups(self) -> list[list[TiedParameter]]:
        """Parameters that move together, each group with its leader first. A fixed member leads."""
        parameters = self.problem.parameters
        tied = {i for tie in self.problem.ties for i, _ in tie}
        groups = [[TiedParameter(i, 1.0)] for i in range(len(parameters)) if i not in tied]
        for tie in self.problem.ties:
            members = [TiedParameter(i, scale) for i, scale in tie]
            members.sort(key=lambda member: not parameters[member.position].fixed)
            leader = members[0]
            groups.append([TiedParameter(i, scale / leader.weight) for i, scale in members])
        return sorted(groups)

    @cached_property
    def _free_groups(self) -> list[list[TiedParameter]]:
        def is_free(leader: int) -> bool:
            return not self.problem.parameters[leader].fixed and leader not in self.held

        return [group for group in self._groups if is_free(group[0].position)]

    @cached_property
    def leaders(self) -> Array:
        """The position in θ of each free coordinate."""
        return np.array([group[0].position for group in self._free_groups], dtype=int)

    @cached_property
    def T(self) -> Sparse:
        members = [member for group in self._free_groups for member in group]
        weights = np.array([member.weight for member in members], dtype=float)
        rows = np.array([member.position for member in members], dtype=int)
        columns = np.array([k for k, group in enumerate(self._free_groups) for _ in group], dtype=int)
        return sparse.csr_array((weights, (rows, columns)), (len(self.anchor), len(self)))

    @cached_property
    def offset(self) -> Array:
        theta = np.empty(len(self.anchor))
        for group in self._groups:
            leading_value = self.anchor[group[0].position]
            for i, weight in group:
                theta[i] = weight * leading_value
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
        is_tied = np.zeros(len(self.anchor), dtype=bool)
        for group in self._free_groups:
            for member in group:
                is_tied[member.position] = len(group) > 1
        return is_tied

    @cached_property
    def in_residual(self) -> Array:
        """Marks the parameters of θ that belong to the residual."""
        first_section = self.problem.slices[len(self.problem.random)]
        return np.arange(len(self.anchor)) >= first_section.start

    @cached_property
    def is_linear(self) -> bool:
        """Whether V is affine in φ: no term has two factors that move, or one that is not linear."""
        moving = [(term, factor) for term, factor, at in self.problem.factors() if self.is_free[at].any()]
        return all(factor.is_linear for _, factor in moving) and len({term for term, _ in moving}) == len(moving)

    def can_rescale(self, theta: Array, positions: Iterable[int]) -> bool:
        """Whether the Σ of these terms can be multiplied by a constant without breaking a tie or a fixed value."""
        scaled = theta.copy()
        for position in positions:
            degrees = self.problem.terms[position].structure.scale_degrees()
            scaled[self.problem.slices[position]] *= 2**degrees
        reachable = self.theta(self.phi(scaled))
        return bool(np.allclose(reachable, scaled, rtol=1e-12, atol=0))

    @cached_property
    def parameters(self) -> list[Parameter]:
        return [self.problem.parameters[i] for i in self.leaders]

    @cached_property
    def degrees(self) -> Array:
        """Of each coordinate: 1 for a variance, ½ for a loading, 0 for a correlation or a range."""
        return np.array([p.degree for p in self.parameters], dtype=float)

    @cached_property
    def term_of(self) -> Array:
        """For each coordinate, the position of its leader's term."""
        ends = [part.stop for part in self.problem.slices]
        return np.searchsorted(ends, self.leaders, side="right")

    @cached_property
    def units(self) -> Array:
        return self.sizes[self.leaders]

    @cached_property
    def _floors(self) -> Array:
        """The floor under each parameter of θ."""
        return np.where(self.in_residual, self.floor, 0.0)

    def _limits(self, i: int) -> Array:
        """The least and the greatest value of one parameter of θ."""
        p = self.problem.parameters[i]
        lower = p.lower
        if p.degree > 0 and lower >= 0:
            lower = max(lower, self._floors[i] ** p.degree * self.sizes[i])
        return np.array([lower, p.upper])

    @cached_property
    def bounds(self) -> Box:
        """The coordinates of a cone need none."""
        lower = np.full(len(self), -np.inf)
        upper = np.full(len(self), np.inf)
        for k in np.flatnonzero(~self.in_cone):
            ranges = np.sort([self._limits(i) / weight for i, weight in self._free_groups[k]])
            lower[k] = ranges[:, 0].max()
            upper[k] = ranges[:, 1].min()
        return Box(lower, upper)

    @cached_property
    def cones(self) -> list[Cone]:
        return [
            self._cone(factor, positions)
            for _, factor, positions in self.problem.factors()
            if factor.needs_cone and self.is_free[positions].any()
        ]

    def _cone(self, factor: Factor, positions: Array) -> Cone:
        is_free = self.is_free[positions]
        held = self.offset[positions]
        is_variance = np.array([p.variance_of is not None for p in factor.parameters])
        centre = np.where(is_variance & is_free, self.sizes[positions], held)
        if held[~is_variance].any():  # then the matrix may be indefinite without its other covariances
            centre = self.anchor[positions]
        shape = factor.at(centre)
        deviations = np.sqrt(shape.diagonal())
        basis = shape.apply_derivatives(np.eye(factor.size))[is_free]
        return Cone(
            positions=np.searchsorted(self.leaders, positions[is_free]),
            constant=factor.at(held).matrix() / deviations / deviations[:, None],
            basis=basis / deviations / deviations[:, None],
            centre=centre[is_free],
            floor=self._floors[positions[0]],
        )

    @cached_property
    def in_cone(self) -> Array:
        in_cone = np.zeros(len(self), dtype=bool)
        for cone in self.cones:
            in_cone[cone.positions] = True
        return in_cone

    def nearest(self, theta: Array) -> Array:
        """A point of the set that is near θ."""
        phi = np.clip(self.phi(theta), *self.bounds)
        for cone in self.cones:
            phi[cone.positions] = cone.pulled_inside(phi[cone.positions])
        return self.theta(phi)

    def symmetries(self, theta: Array) -> Array:
        """Columns are the directions of φ that leave every Σ as it is: rotations, and scale passed between factors."""
        count = len(theta)
        directions: list[Array] = []
        scalings: dict[int, Array] = {}  # by term, the direction that scales its latest factor
        for term, factor, positions in self.problem.factors():
            for row in factor.symmetries(theta[positions]):
                directions.append(np.bincount(positions, row, count))
            if not factor.is_normalised:
                degrees = [p.degree for p in factor.parameters]
                scaling = np.bincount(positions, theta[positions] * degrees, count)
                if term in scalings:
                    directions.append(scaling - scalings[term])
                scalings[term] = scaling
        return np.reshape(directions, (-1, count)).T[self.leaders]
