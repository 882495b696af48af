"""Index arithmetic that engines do once, because sparsity patterns do not change with the parameters."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from math import prod
from typing import NamedTuple

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array, Sparse, indicators, narrowed, number_rows, with_values
from sommerpy.covariance.entries import Entries
from sommerpy.design.problem import Term

MOSTLY_ZERO = 0.05  # the share of entries below which a sparse product beats a dense one


@dataclass(frozen=True, eq=False)
class Pattern:
    """Distinct positions in a matrix, in any order."""

    rows: Array
    columns: Array
    shape: tuple[int, int]

    @classmethod
    def empty(cls, size: int) -> Pattern:
        nowhere = np.zeros(0, dtype=int)
        return cls(nowhere, nowhere, (size, size))

    @classmethod
    def diagonal(cls, size: int) -> Pattern:
        return cls(np.arange(size), np.arange(size), (size, size))

    @classmethod
    def kronecker(cls, factors: Sequence[Pattern | Entries]) -> Pattern:
        """The pattern of a Kronecker product, ordered like the outer product of the factors' entries."""
        rows = columns = np.zeros(1, dtype=np.int64)
        for factor in factors:
            rows = np.add.outer(rows * factor.shape[0], factor.rows).ravel()
            columns = np.add.outer(columns * factor.shape[1], factor.columns).ravel()
        height = prod(factor.shape[0] for factor in factors)
        width = prod(factor.shape[1] for factor in factors)
        return cls(rows, columns, (height, width))

    @classmethod
    def block_diagonal(cls, blocks: Sequence[Pattern]) -> Pattern:
        tops = np.cumsum([0, *(block.shape[0] for block in blocks)])
        lefts = np.cumsum([0, *(block.shape[1] for block in blocks)])
        rows = np.concatenate([block.rows + top for block, top in zip(blocks, tops)])
        columns = np.concatenate([block.columns + left for block, left in zip(blocks, lefts)])
        return cls(rows, columns, (int(tops[-1]), int(lefts[-1])))

    @property
    def positions(self) -> tuple[Array, Array]:
        return self.rows, self.columns

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def _numbered(self) -> Sparse:
        return narrowed(sparse.csr_array((np.arange(len(self)), self.positions), self.shape))

    def matrix(self, values: Array) -> Sparse:
        """The matrix with these values at the positions. Zeros keep their place."""
        numbered = self._numbered
        return with_values(numbered, values[numbered.data])

    def in_own_order(self, values: Array) -> Array:
        """The inverse of `matrix`, for values that are aligned with its data."""
        ordered = np.empty(len(self))
        ordered[self._numbered.data] = values
        return ordered

    def ones(self) -> Sparse:
        return self.matrix(np.ones(len(self)))


def ones_like(M: Sparse, kind: type = np.float32) -> Sparse:
    """Positive values cannot cancel, so products of these have the structural pattern."""
    return with_values(M, np.ones(M.nnz, kind))


def kronecker_values(factors: Sequence[Entries]) -> Array:
    return reduce(np.multiply.outer, [factor.values for factor in factors]).ravel()


def kronecker_gradient(factors: Sequence[Entries], gradient: Array) -> Array:
    """The chain rule from a gradient in the entries of a Kronecker product to the parameters of its factors."""
    table = gradient.reshape([len(factor.values) for factor in factors])
    parts = []
    for axis, factor in enumerate(factors):
        partial = table
        for other in reversed(range(len(factors))):
            if other != axis:
                partial = partial.swapaxes(other, -1) @ factors[other].values
        parts.append(factor.jacobian @ partial)
    return np.concatenate(parts)


def split_into(values: Array, lengths: Sequence[int] | Array) -> list[Array]:
    """Views of consecutive runs with these lengths."""
    ends = np.cumsum(lengths, dtype=int)
    return np.split(values, ends[:-1])


def independent_groups(term: Term, columns: Array) -> Array:
    """Number these columns of Z so that effects in different groups are independent."""
    coordinate, level = np.divmod(columns, term.shape[1])
    indices = np.unravel_index(coordinate, term.template.sizes)
    keys = [index for shape, index in zip(term.template.shapes, indices) if shape.is_diagonal]
    if term.relationship.is_identity:
        keys.append(level)
    return number_rows(keys)


def determines(first: Array, second: Array) -> bool:
    """Whether positions with the same number in `first` always have the same one in `second`."""
    seen = np.zeros(first.max(initial=0) + 1, dtype=second.dtype)
    seen[first] = second
    return np.array_equal(seen[first], second)


class RowEntries(NamedTuple):
    """The one entry of each row of a matrix. An empty row has zeros."""

    columns: Array
    values: Array


def single_entries(Z: Sparse) -> RowEntries | None:
    """None if a row has several."""
    counts = np.diff(Z.indptr)
    if counts.max(initial=0) > 1:
        return None
    columns = np.zeros(len(counts), dtype=np.int64)
    values = np.zeros(len(counts))
    columns[counts == 1] = Z.indices
    values[counts == 1] = Z.data
    return RowEntries(columns, values)


def count_pairs_within(groups: Array) -> float:
    """How many pairs `pairs_within` would give."""
    sizes = np.bincount(groups)
    return float(np.square(sizes, dtype=float).sum())


def pairs_within(groups: Array) -> tuple[Array, Array]:
    """All ordered pairs of positions that share a group."""
    members = indicators(groups, groups.max(initial=0) + 1)
    pairs = (members @ members.T).tocoo()
    return pairs.row, pairs.col
