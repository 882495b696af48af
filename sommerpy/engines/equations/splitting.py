"""Dividing terms between the blocks of the environments and the border that they share.

A factor K = ΛΛ' + Ψ over the environments splits its term in two: Ψ stays within the blocks, and ΛΛ' joins them.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from sommerpy.base.arrays import Array, entry_rows
from sommerpy.covariance.entries import Entries, times
from sommerpy.covariance.shape import DiagonalShape, LatentShape, Shape
from sommerpy.covariance.structure import Kronecker
from sommerpy.design.problem import Problem, Term
from sommerpy.engines.equations.patterns import determines, independent_groups


class SplitCovariance(NamedTuple):
    local: Kronecker  # within the blocks
    shared: Kronecker  # in the border


class Role(NamedTuple):
    """Where a term goes: into the blocks, into the border, or into both when it is split at the factor `axis`."""

    local: bool
    shared: bool
    axis: int | None = None

    def split(self, sigma: Kronecker) -> SplitCovariance | None:
        """None where the factor has no such form, as `csm` has not for ρ < 0."""
        if self.axis is None:
            return SplitCovariance(sigma, sigma)
        shape = sigma.shapes[self.axis].low_rank()
        if shape is None:
            return None
        # The root is [Λ  Ψ^½].
        k = shape.root.shape[1] - shape.size
        loadings = LatentShape.of_root(_columns(shape.root, 0, k))
        D = _columns(shape.root, k, k + shape.size)
        by_level = np.argsort(D.rows)
        specific = DiagonalShape(D.values[by_level] ** 2, times(D.jacobian, 2 * D.values)[:, by_level])
        return SplitCovariance(_with_shape(sigma, self.axis, specific), _with_shape(sigma, self.axis, loadings))


def _with_shape(sigma: Kronecker, axis: int, shape: Shape) -> Kronecker:
    shapes = list(sigma.shapes)
    shapes[axis] = shape
    return Kronecker(tuple(shapes))


def _columns(root: Entries, first: int, stop: int) -> Entries:
    kept = np.flatnonzero((first <= root.columns) & (root.columns < stop))
    return Entries(
        shape=(root.shape[0], stop - first),
        rows=root.rows[kept],
        columns=root.columns[kept] - first,
        values=root.values[kept],
        jacobian=root.jacobian[:, kept],
    )


def splittable(term: Term) -> dict[int, Array]:
    """The factors that have loadings and a diagonal, by axis, each with its level for every entry of Z."""
    coordinate = term.Z.indices // term.shape[1]
    levels = np.unravel_index(coordinate, term.template.sizes)
    shapes = enumerate(term.template.shapes)
    return {axis: levels[axis] for axis, shape in shapes if shape.size > 1 and shape.low_rank()}


def environments(problem: Problem) -> Array | None:
    """The block of each record: its level in the largest factor that is worth splitting. None if there is none."""
    n = len(problem.y)
    best = None
    for term in problem.random:
        record = entry_rows(term.Z)
        for axis, level in splittable(term).items():
            has_loadings = not term.template.shapes[axis].is_diagonal
            if not (has_loadings or not term.relationship.is_identity) or not determines(record, level):
                continue
            of_record = np.full(n, -1)
            of_record[record] = level
            _, numbers = np.unique(of_record, return_inverse=True)
            if best is None or numbers.max() > best.max():
                best = numbers
    return best


def role_of(term: Term, environment: Array) -> Role:
    """`environment` gives the block of each record."""
    of_entry = np.repeat(environment, np.diff(term.Z.indptr))
    if determines(independent_groups(term, term.Z.indices), of_entry):
        return Role(local=True, shared=False)
    for axis, level in splittable(term).items():
        if determines(level, of_entry):
            return Role(local=True, shared=True, axis=axis)
    return Role(local=False, shared=True)
