"""Unknown-parent groups in the equations of Quaas and Pollak, where they are as sparse as the pedigree.

A term's effects with those of their groups are (L ⊗ I) v + (I ⊗ Q) Sβ, where S picks the groups from β. With LL⁺ = I,

    v* = v + (I ⊗ Q) Jβ,        J = (L⁺ ⊗ I) S

carries both, so the groups leave the design. They enter the prior of v* instead, which gains

    Δ = [J'(I ⊗ Q'A⁻¹Q) J    −J'(I ⊗ A⁻¹Q)']
        [−(I ⊗ A⁻¹Q) J        0            ].

The change of variables has determinant one, so the likelihood is the same. Where Σ is singular there is no L⁺, and
the engine writes ZQ out.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array, Matrix, Sparse, dense, panels, unit_columns
from sommerpy.covariance.structure import Kronecker
from sommerpy.design.groups import GroupedMatrix, GroupPart, parts_of, plain_part, written_out
from sommerpy.design.problem import Problem
from sommerpy.engines.base import coordinate_variances, rough_variances
from sommerpy.engines.equations.patterns import Pattern, kronecker_gradient, kronecker_values
from sommerpy.linalg.least_squares import CANCELLED
from sommerpy.linalg.operators import Product

MOST_COORDINATES = 40
LEAST_SHARE = 1e-5  # of the records' variance, in any direction of Σ. Its reciprocal multiplies the rounding of Δ


def has_sparse_groups(problem: Problem) -> bool:
    """Whether X has groups that are not written out, and all of them suit these equations."""

    def suits(part: GroupPart) -> bool:
        term = problem.random[part.term]
        is_white = all(shape.latent.core.is_identity for shape in term.template.shapes)
        return is_white and term.shape[0] <= MOST_COORDINATES and part.has_left(term.Z)

    return isinstance(problem.X, GroupedMatrix) and all(map(suits, problem.X.parts))


class GroupTraces(NamedTuple):
    of_parameters: Array  # tr(S ∂Δ)
    whole: float  # tr(SΔ)


@dataclass(frozen=True, eq=False)
class GroupPrior:
    """One term's Δ at one point. The first unknowns are β, and those in `span` are its v*."""

    part: GroupPart
    span: slice
    border: Sparse  # A⁻¹Q
    corner: Sparse  # Q'A⁻¹Q
    covariance: Kronecker
    L: Array
    L_inverse: Array

    @cached_property
    def J(self) -> Sparse:
        return sparse.csr_array(sparse.kron(self.L_inverse, sparse.eye_array(self.corner.shape[0])) @ self.part.right)

    def _by_coordinate(self, M: Sparse) -> Sparse:
        return sparse.kron(sparse.eye_array(len(self.L_inverse)), M, format="csr")

    @cached_property
    def _border(self) -> Sparse:
        return self._by_coordinate(self.border)

    @cached_property
    def _corner(self) -> Sparse:
        return self._by_coordinate(self.corner)

    def add_product(self, V: Array, image: Array) -> None:
        """Add ΔV to the image."""
        p = self.J.shape[1]
        gamma = self.J @ V[:p]
        image[:p] += self.J.T @ (self._corner @ gamma - self._border.T @ V[self.span])
        image[self.span] -= self._border @ gamma

    def fixed_diagonal(self) -> Array:
        return np.asarray(self.J.multiply(self._corner @ self.J).sum(axis=0))

    def matrix(self, order: int) -> Sparse:
        return _delta(self.J, -self._border, self._corner, self.span, order)

    def without_groups(self, solve: Product, order: int) -> Array:
        """The error variance of each u, less that of u + Qg. It takes a solve for each group."""
        Q = self.part.on_effects
        p = self.J.shape[1]
        columns = np.unique(self.part.right.indices)
        change = np.zeros(self.part.left.shape[1])
        for run in panels(len(columns), order):
            x = solve(unit_columns(order, columns[run]))
            of_totals = (self.L @ x[self.span].reshape(self.L.shape[1], -1)).reshape(len(change), -1)
            change += (Q(unit_columns(p, columns[run])) * (Q(x[:p]) - 2 * of_totals)).sum(axis=1)
        return change

    def traces(self, S: Matrix) -> GroupTraces:
        """From C⁻¹ on the pattern of Δ. They pass through ∂L⁺ = −L⁺ ∂L L⁺."""
        columns = np.unique(self.part.right.indices)
        J = self.J[:, columns].toarray()
        S = S[:, columns]
        from_border = dense(self._border.T @ S[self.span])
        Y = self._corner @ J @ dense(S[columns]) - from_border  # half the gradient in J
        rank, size = self.L_inverse.shape
        in_inverse = Y.reshape(rank, -1) @ self.part.right[:, columns].toarray().reshape(size, -1).T
        in_L = -2 * self.L_inverse.T @ in_inverse @ self.L_inverse.T
        roots = [shape.latent.root for shape in self.covariance.shapes]
        gradient = kronecker_gradient(roots, in_L[Pattern.kronecker(roots).positions])
        return GroupTraces(gradient, float(np.vdot(J, Y - from_border)))


def group_priors(problem: Problem, covariances: Sequence[Kronecker], spans: Sequence[slice]) -> list[GroupPrior] | None:
    """For the terms whose unknowns lie in these spans. None where the groups must be written out."""
    if not isinstance(problem.X, GroupedMatrix):
        return []
    if not has_sparse_groups(problem):
        return None
    of_records = rough_variances(problem, tuple(covariances))
    priors = []
    for part in problem.X.parts:
        term = problem.random[part.term]
        covariance = covariances[part.term]
        roots = [shape.latent.root for shape in covariance.shapes]
        deviations = np.sqrt(coordinate_variances(term, of_records))
        L = Pattern.kronecker(roots).matrix(kronecker_values(roots)).toarray()
        relative = L / deviations[:, None]
        if np.linalg.eigvalsh(relative @ relative.T)[0] < LEAST_SHARE:
            return None
        inverse = np.linalg.pinv(relative) / deviations
        priors.append(GroupPrior(part, spans[part.term], *term.relationship.group_precision, covariance, L, inverse))
    return priors


def group_patterns(problem: Problem, spans: Sequence[slice]) -> Iterator[Sparse]:
    """For each term, something wherever its Δ may have an entry."""
    for part in problem.X.parts if has_sparse_groups(problem) else ():
        term = problem.random[part.term]
        span = spans[part.term]
        rank = (span.stop - span.start) // term.shape[1]
        border, corner = (sparse.kron(sparse.eye_array(rank), abs(M)) for M in term.relationship.group_precision)
        every = sparse.kron(np.ones((rank, term.shape[0])), sparse.eye_array(len(part.pedigree.groups)))
        yield _delta(sparse.csr_array(every @ abs(part.right)), border, corner, span, spans[-1].stop)


def _delta(J: Sparse, border: Sparse, corner: Sparse, span: slice, order: int) -> Sparse:
    place = sparse.eye_array(order, format="csr")
    J = J @ place[: J.shape[1]]
    below = place[span].T @ (border @ J)
    return sparse.csr_array(J.T @ (corner @ J) + below + below.T)


def less_groups(problem: Problem, fixed: Matrix, random: Mapping[int, Sparse]) -> Sparse:
    """The weights on β in L_b β + L_u u, once the weights L_u are on the totals u + Qg."""
    taken = [part._replace(left=random[part.term]) for part in parts_of(problem.X) if part.term in random]
    given = parts_of(fixed)
    is_same = (a.term == b.term and a.has_left(b.left) and not (a.right != b.right).nnz for a, b in zip(given, taken))
    if len(given) == len(taken) and all(is_same):
        return plain_part(fixed)
    fixed = written_out(fixed)
    rest = sparse.csr_array(fixed - sum(part.written_out() for part in taken)) if taken else fixed
    return sparse.csr_array(rest.multiply(abs(rest) > CANCELLED * abs(fixed)))
