"""The residual precision R⁻¹ as a sparse matrix, by whichever of two exact routes stores less.

Blocks   Records of a block see the submatrix of Σ at their coordinates, inverted once for each distinct pattern.
Grid     Σ⁻¹ = ⊗ K_j⁻¹ is sparse on the full grid of coordinates. Each hole in the grid becomes an extra row with
         its own flat-prior dummy effect, which leaves the likelihood of the records as it was.

Both turn S = W C⁻¹ W', on the pattern of R⁻¹, into the traces tr(P ∂R) = ∂log|R| + Σ S ∘ ∂R⁻¹.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, reduce
from math import prod
from typing import NamedTuple

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array, Sparse
from sommerpy.covariance.structure import Kronecker
from sommerpy.design.problem import Term
from sommerpy.engines.equations.patterns import (
    Pattern,
    independent_groups,
    kronecker_gradient,
    kronecker_values,
    number_rows,
)


class Inverse(NamedTuple):
    values: Array  # of R⁻¹, on its pattern
    log_det: float  # log|R|
    traces: Callable[[Array], Array]  # from S on that pattern


class Batch(NamedTuple):
    """All the blocks of one size."""

    records: Array  # blocks × size
    coordinates: Array  # distinct patterns × size
    pattern_of: Array  # for each block


@dataclass(frozen=True, eq=False)
class BlockPrecision:
    term: Term
    holes = 0

    @cached_property
    def _groups(self) -> Array:
        return independent_groups(self.term, self.term.Z.indices)

    @property
    def entries(self) -> float:
        return float(np.square(np.bincount(self._groups), dtype=float).sum())

    @cached_property
    def _batches(self) -> list[Batch]:
        Z = self.term.Z.tocoo()
        coordinate, sizes = Z.col // self.term.shape[1], np.bincount(self._groups)[self._groups]
        order, batches = np.lexsort((coordinate, self._groups)), []
        for size in np.unique(sizes):
            members = order[sizes[order] == size].reshape(-1, size)
            pattern_of = number_rows(coordinate[members].T)
            first = np.unique(pattern_of, return_index=True)[1]
            batches.append(Batch(Z.row[members], coordinate[members[first]], pattern_of))
        return batches

    def positions(self, first_hole: int) -> tuple[Array, Array]:
        pairs = [np.broadcast_arrays(batch.records[:, :, None], batch.records[:, None]) for batch in self._batches]
        return np.concatenate([i.ravel() for i, _ in pairs]), np.concatenate([j.ravel() for _, j in pairs])

    @cached_property
    def _cells(self) -> tuple[Array, Array, Array, list[int]]:
        """The coordinate pairs of all patterns end to end, which each entry of R⁻¹ is, and where batches end."""
        a, b, source, ends = [], [], [], [0]
        for _, coordinates, pattern_of in self._batches:
            rows, columns = np.broadcast_arrays(coordinates[:, :, None], coordinates[:, None])
            a.append(rows.ravel())
            b.append(columns.ravel())
            source.append(ends[-1] + np.arange(rows.size).reshape(rows.shape)[pattern_of].ravel())
            ends.append(ends[-1] + rows.size)
        return np.concatenate(a), np.concatenate(b), np.concatenate(source), ends[1:-1]

    def _by_batch(self, flat: Array) -> list[Array]:
        sizes = [batch.records.shape[1] for batch in self._batches]
        return [part.reshape(-1, size, size) for part, size in zip(np.split(flat, self._cells[3]), sizes)]

    def invert(self, covariance: Kronecker) -> Inverse:
        a, b, source, _ = self._cells
        blocks = self._by_batch(reduce(np.multiply, covariance.sample(a, b), np.ones(len(a))))
        counts = [np.bincount(batch.pattern_of) for batch in self._batches]
        pivots = [np.linalg.cholesky(block).diagonal(axis1=1, axis2=2) for block in blocks]
        inverses = [np.linalg.inv(block) for block in blocks]

        def traces(S: Array) -> Array:
            sums = self._by_batch(np.bincount(source, S))
            tables = [k[:, None, None] * Q - Q @ total @ Q for k, Q, total in zip(counts, inverses, sums)]
            return covariance.contract(np.concatenate([T.ravel() for T in tables]), a, b)

        log_det = 2 * sum(k @ np.log(pivot).sum(axis=1) for k, pivot in zip(counts, pivots))
        return Inverse(np.concatenate([Q.ravel() for Q in inverses])[source], log_det, traces)


@dataclass(frozen=True, eq=False)
class GridPrecision:
    term: Term

    @cached_property
    def _factors(self) -> list[Pattern]:
        shapes = self.term.template.shapes
        return [Pattern.kronecker([shape.precision().entries]) for shape in shapes]

    @property
    def entries(self) -> float:
        return prod(map(len, self._factors)) * float(self.term.shape[1])

    @property
    def holes(self) -> int:
        return self.term.Z.shape[1] - self.term.Z.nnz

    def positions(self, first_hole: int) -> tuple[Array, Array]:
        Z = self.term.Z.tocoo()
        row_of = np.full(Z.shape[1], -1)
        row_of[Z.col] = Z.row
        row_of[row_of < 0] = first_hole + np.arange(self.holes)
        grid = Pattern.kronecker([*self._factors, Pattern.diagonal(self.term.shape[1])])
        return row_of[grid.rows], row_of[grid.columns]

    def invert(self, covariance: Kronecker) -> Inverse:
        q, m = self.term.shape
        precisions = [shape.precision() for shape in covariance.shapes]
        factors, copies = [Q.entries for Q in precisions], [q * m / size for size in covariance.sizes]

        def traces(S: Array) -> Array:
            log_det_gradient = np.concatenate([-k * Q.log_det_gradient for k, Q in zip(copies, precisions)])
            return log_det_gradient + kronecker_gradient(factors, S.reshape(-1, m).sum(axis=1))

        log_det = -sum(k * Q.log_det for k, Q in zip(copies, precisions))
        return Inverse(np.repeat(kronecker_values(factors), m), log_det, traces)


def _route(term: Term) -> BlockPrecision | GridPrecision:
    blocks = BlockPrecision(term)
    shapes = term.template.shapes
    dense_entries = blocks.entries + sum(shape.size**2 for shape in shapes if not shape.is_diagonal)
    if dense_entries <= 16 * term.Z.nnz:
        return blocks
    grid = GridPrecision(term)
    return grid if 2 * grid.entries < dense_entries else blocks


@dataclass(frozen=True, eq=False)
class ResidualPrecision:
    """R⁻¹ over all sections. Its rows are the records, then the holes."""

    terms: tuple[Term, ...]

    @cached_property
    def sections(self) -> list[BlockPrecision | GridPrecision]:
        return [_route(term) for term in self.terms]

    @property
    def holes(self) -> int:
        return sum(section.holes for section in self.sections)

    @property
    def entries(self) -> float:
        return sum(section.entries for section in self.sections)

    @property
    def is_scaled_constant(self) -> bool:
        """Whether R = σ² R₀ with R₀ known, so that products with R₀⁻¹ can be kept."""
        return len(self.terms) == 1 and len(self.terms[0].structure.parameters) == 1

    @cached_property
    def pattern(self) -> Pattern:
        size, parts = self.terms[0].Z.shape[0], []
        for section in self.sections:
            parts.append(section.positions(size))
            size += section.holes
        return Pattern(np.concatenate([i for i, _ in parts]), np.concatenate([j for _, j in parts]), (size, size))

    def dummies(self) -> Sparse:
        """The design E of the holes' effects."""
        size = self.pattern.shape[0]
        return sparse.eye_array(size, self.holes, k=self.holes - size, format="csr")

    def invert(self, covariances: tuple[Kronecker, ...]) -> Inverse:
        parts = [section.invert(covariance) for section, covariance in zip(self.sections, covariances)]
        ends = np.cumsum([len(part.values) for part in parts])[:-1]

        def traces(S: Array) -> Array:
            return np.concatenate([part.traces(piece) for part, piece in zip(parts, np.split(S, ends))])

        return Inverse(np.concatenate([part.values for part in parts]), sum(part.log_det for part in parts), traces)
