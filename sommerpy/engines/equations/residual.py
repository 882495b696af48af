"""The residual precision R⁻¹ as a sparse matrix, by whichever of two exact routes stores less.

Blocks   Records of a block see the submatrix of Σ at their coordinates, inverted once for each distinct pattern.
Grid     Σ⁻¹ = ⊗ K_j⁻¹ is sparse on the full grid of coordinates. Each hole in the grid becomes an extra row with
         its own flat-prior dummy effect, which leaves the likelihood of the records as it was.

Under working weights no two blocks are alike, and the grid has no sparse inverse.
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

from sommerpy.base.arrays import Array, Sparse, number_rows
from sommerpy.covariance.structure import Kronecker
from sommerpy.design.problem import Term
from sommerpy.engines.equations.patterns import (
    Pattern,
    count_pairs_within,
    independent_groups,
    kronecker_gradient,
    kronecker_values,
    split_into,
)


class ResidualInverse(NamedTuple):
    values: Array  # of R⁻¹, on its pattern
    log_det: float  # log|R|
    traces: Callable[[Array], Array]  # from S on that pattern


class Batch(NamedTuple):
    """All the blocks of one size."""

    records: Array  # blocks × size
    coordinates: Array  # distinct patterns × size
    pattern_of: Array  # for each block

    @property
    def size(self) -> int:
        return self.records.shape[1]


class PatternCells(NamedTuple):
    """The cells of the distinct patterns of all batches, end to end. Cell k holds Σ[a[k], b[k]]."""

    a: Array
    b: Array
    of_entry: Array  # the cell of each entry of R⁻¹
    lengths: list[int]  # the number of cells in each batch


def _square(members: Array) -> tuple[Array, ...]:
    """The row and the column of each cell in a stack of square blocks, given the members of each block."""
    return np.broadcast_arrays(members[:, :, None], members[:, None])


def _inverted(blocks: Array) -> tuple[Array, Array]:
    """The inverses and log-determinants of a stack."""
    if blocks.shape[1] == 1 and (blocks > 0).all():
        return 1 / blocks, np.log(blocks).ravel()
    L = np.linalg.cholesky(blocks)
    # Only an inverse made from the same factor agrees with its determinant when a block is nearly singular.
    whitener = np.linalg.inv(L)
    return whitener.mT @ whitener, 2 * np.log(L.diagonal(axis1=1, axis2=2)).sum(axis=1)


@dataclass(frozen=True, eq=False)
class BlockPrecision:
    term: Term
    is_weighted: bool = False
    holes = 0

    @cached_property
    def _groups(self) -> Array:
        return independent_groups(self.term, self.term.Z.indices)

    @property
    def entries(self) -> float:
        return count_pairs_within(self._groups)

    @cached_property
    def _batches(self) -> list[Batch]:
        Z = self.term.Z.tocoo()
        coordinate = Z.col // self.term.shape[1]
        sizes = np.bincount(self._groups)[self._groups]
        order = np.lexsort((coordinate, self._groups))
        batches = []
        for size in np.unique(sizes):
            members = order[sizes[order] == size].reshape(-1, size)
            pattern_of = np.arange(len(members)) if self.is_weighted else number_rows(coordinate[members].T)
            _, first = np.unique(pattern_of, return_index=True)
            batches.append(Batch(Z.row[members], coordinate[members[first]], pattern_of))
        return batches

    def positions(self, first_hole: int) -> tuple[Array, Array]:
        squares = [_square(batch.records) for batch in self._batches]
        rows = np.concatenate([i.ravel() for i, _ in squares])
        columns = np.concatenate([j.ravel() for _, j in squares])
        return rows, columns

    @cached_property
    def _cells(self) -> PatternCells:
        a = []
        b = []
        of_entry = []
        lengths: list[int] = []
        for batch in self._batches:
            rows, columns = _square(batch.coordinates)
            numbers = sum(lengths) + np.arange(rows.size).reshape(rows.shape)
            a.append(rows.ravel())
            b.append(columns.ravel())
            of_entry.append(numbers[batch.pattern_of].ravel())
            lengths.append(rows.size)
        return PatternCells(np.concatenate(a), np.concatenate(b), np.concatenate(of_entry), lengths)

    def _by_batch(self, by_cell: Array) -> list[Array]:
        """For each batch, a stack with one matrix for each pattern."""
        parts = split_into(by_cell, self._cells.lengths)
        return [part.reshape(-1, batch.size, batch.size) for part, batch in zip(parts, self._batches)]

    def invert(self, covariance: Kronecker, weights: Array | None) -> ResidualInverse:
        cells = self._cells
        sigma = reduce(np.multiply, covariance.sample(cells.a, cells.b), np.ones(len(cells.a)))
        blocks = self._by_batch(sigma)
        copies = [np.bincount(batch.pattern_of) for batch in self._batches]
        log_det = 0.0
        inverses = []
        for batch, count, block in zip(self._batches, copies, blocks):
            if weights is not None:
                along = np.arange(batch.size)
                block[:, along, along] /= weights[batch.records]
            inverse, log_dets = _inverted(block)
            log_det += float(count @ log_dets)
            inverses.append(inverse)

        def traces(S: Array) -> Array:
            totals = self._by_batch(np.bincount(cells.of_entry, S))
            tables = []
            for count, Q, total in zip(copies, inverses, totals):
                table = count[:, None, None] * Q - Q @ total @ Q
                tables.append(table.ravel())
            return covariance.contract(np.concatenate(tables), cells.a, cells.b)

        by_cell = np.concatenate([Q.ravel() for Q in inverses])
        return ResidualInverse(by_cell[cells.of_entry], log_det, traces)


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

    def invert(self, covariance: Kronecker, weights: Array | None) -> ResidualInverse:
        assert weights is None
        q, m = self.term.shape
        precisions = [shape.precision() for shape in covariance.shapes]
        factors = [Q.entries for Q in precisions]
        copies = [q * m / size for size in covariance.sizes]

        def traces(S: Array) -> Array:
            of_log_det = [-count * Q.log_det_gradient for count, Q in zip(copies, precisions)]
            over_levels = S.reshape(-1, m).sum(axis=1)
            return np.concatenate(of_log_det) + kronecker_gradient(factors, over_levels)

        values = np.repeat(kronecker_values(factors), m)
        log_det = -sum(count * Q.log_det for count, Q in zip(copies, precisions))
        return ResidualInverse(values, log_det, traces)


def suits_grid(term: Term) -> bool:
    if term.template.is_diagonal:
        return False
    shapes = term.template.shapes
    dense_entries = BlockPrecision(term).entries + sum(shape.size**2 for shape in shapes if not shape.is_diagonal)
    return dense_entries > 16 * term.Z.nnz and dense_entries > 2 * GridPrecision(term).entries


@dataclass(frozen=True, eq=False)
class ResidualPrecision:
    """R⁻¹ over all sections. Its rows are the records, then the holes."""

    terms: tuple[Term, ...]
    is_weighted: bool = False

    @cached_property
    def sections(self) -> list[BlockPrecision | GridPrecision]:
        return [self._route(term) for term in self.terms]

    def _route(self, term: Term) -> BlockPrecision | GridPrecision:
        if self.is_weighted or not suits_grid(term):
            return BlockPrecision(term, self.is_weighted)
        return GridPrecision(term)

    @property
    def holes(self) -> int:
        return sum(section.holes for section in self.sections)

    @property
    def entries(self) -> float:
        return sum(section.entries for section in self.sections)

    @property
    def is_scaled_constant(self) -> bool:
        """Whether R = σ² R₀ with R₀ known, so that products with R₀⁻¹ can be kept."""
        return len(self.terms) == 1 and len(self.terms[0].structure.parameters) == 1 and not self.is_weighted

    @cached_property
    def pattern(self) -> Pattern:
        size = self.terms[0].Z.shape[0]
        rows = []
        columns = []
        for section in self.sections:
            i, j = section.positions(first_hole=size)
            rows.append(i)
            columns.append(j)
            size += section.holes
        return Pattern(np.concatenate(rows), np.concatenate(columns), (size, size))

    def dummies(self) -> Sparse:
        """The design E of the holes' effects."""
        size = self.pattern.shape[0]
        return sparse.eye_array(size, self.holes, k=self.holes - size, format="csr")

    def invert(self, covariances: tuple[Kronecker, ...], weights: Array | None = None) -> ResidualInverse:
        parts = [section.invert(sigma, weights) for section, sigma in zip(self.sections, covariances)]
        lengths = [len(part.values) for part in parts]

        def traces(S: Array) -> Array:
            pieces = split_into(S, lengths)
            return np.concatenate([part.traces(piece) for part, piece in zip(parts, pieces)])

        values = np.concatenate([part.values for part in parts])
        log_det = sum(part.log_det for part in parts)
        return ResidualInverse(values, log_det, traces)
