"""Columns for unknown-parent groups, which are not written out.

With the gene flow T and the links E from individuals to the groups of their parents, Q = TE has an entry for nearly
every individual and group. So a matrix that holds it is kept as

    plain + Σ left (I ⊗ Q) right,

with a summand for each term that has groups. Products with sparse matrices, rows and columns keep that form.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array, Matrix, Sparse, panels, unit_columns
from sommerpy.base.memory import require_memory
from sommerpy.relationship.pedigree import Pedigree

FEW_CELLS = 1e6  # rows × groups, up to which the columns are written out


class GroupPart(NamedTuple):
    term: int
    pedigree: Pedigree
    left: Sparse  # over the term's effects
    right: Sparse  # from the groups at each coordinate

    def on_effects(self, V: Array) -> Array:
        """(I ⊗ Q) right V."""
        by_coordinate = np.split(self.right @ V, self.right.shape[0] // len(self.pedigree.groups))
        return np.concatenate([self.pedigree.from_groups(g) for g in by_coordinate])

    def times(self, V: Array) -> Array:
        return np.asarray(self.left @ self.on_effects(V))

    def transposed_times(self, V: Array) -> Array:
        by_coordinate = np.split(self.left.T @ V, self.left.shape[1] // self.pedigree.size)
        return np.asarray(self.right.T @ np.concatenate([self.pedigree.to_groups(u) for u in by_coordinate]))

    def has_left(self, other: Sparse | None) -> bool:
        return (
            other is self.left or other is not None and other.shape == self.left.shape and not (other != self.left).nnz
        )

    def written_out(self) -> Sparse:
        """By rows or by groups, whichever are fewer."""
        rows = self.left.shape[0]
        count = self.right.shape[0]
        require_memory(
            40.0 * rows * len(self.pedigree.groups), "Writing out the groups' fractions", "Use fewer groups."
        )
        own = self._replace(right=sparse.eye_array(count, format="csr"))
        size, product = (rows, own.transposed_times) if rows < count else (count, own.times)
        runs = panels(size, max(self.left.shape))
        blocks = [sparse.csc_array(product(unit_columns(size, run))) for run in runs]
        whole = sparse.hstack(blocks) if blocks else sparse.csc_array((count, 0))
        return sparse.csr_array((whole.T if rows < count else whole) @ self.right)


@dataclass(frozen=True, eq=False)
class GroupedMatrix:
    plain: Sparse
    parts: tuple[GroupPart, ...]

    __array_ufunc__ = None  # so that an array on the left leaves the product to this class

    @classmethod
    def fractions(cls, term: int, pedigree: Pedigree, coordinates: int) -> GroupedMatrix:
        """I ⊗ Q."""
        left = sparse.eye_array(coordinates * pedigree.size, format="csr")
        right = sparse.eye_array(coordinates * len(pedigree.groups), format="csr")
        return cls(sparse.csr_array((left.shape[0], right.shape[1])), (GroupPart(term, pedigree, left, right),))

    @property
    def shape(self) -> tuple[int, int]:
        return self.plain.shape  # type: ignore[no-any-return]

    @property
    def is_group(self) -> Array:
        """Marks the columns that hold a group."""
        return np.bincount(np.concatenate([part.right.indices for part in self.parts]), minlength=self.shape[1]) > 0

    def _on_left(self, change: Callable[[Sparse], Matrix]) -> GroupedMatrix:
        parts = tuple(part._replace(left=sparse.csr_array(change(part.left))) for part in self.parts)
        return GroupedMatrix(sparse.csr_array(change(self.plain)), parts)

    def _on_right(self, change: Callable[[Sparse], Matrix]) -> GroupedMatrix:
        parts = tuple(part._replace(right=sparse.csr_array(change(part.right))) for part in self.parts)
        return GroupedMatrix(sparse.csr_array(change(self.plain)), parts)

    def __matmul__(self, V: Matrix) -> Matrix:
        if sparse.issparse(V):
            return self._on_right(lambda M: M @ V)
        return self.plain @ V + sum(part.times(V) for part in self.parts)

    def __rmatmul__(self, U: Matrix) -> Matrix:
        if sparse.issparse(U):
            return self._on_left(lambda M: U @ M)
        return (self.plain.T @ U.T + sum(part.transposed_times(U.T) for part in self.parts)).T

    def __getitem__(self, key: Any) -> GroupedMatrix:
        """Some rows, or with ``[:, columns]`` some columns."""
        return (self._on_right if isinstance(key, tuple) else self._on_left)(lambda M: M[key])

    def mapped(self, U: Sparse) -> Array:
        """U times this matrix, dense, for a U of few rows."""
        product = (U @ self.plain).toarray()
        for part in self.parts:
            left = (U @ part.left).tocsc()  # by columns, it reads the effects in their order
            for run in panels(self.shape[1], left.shape[1]):
                product[:, run] += left @ part.on_effects(unit_columns(self.shape[1], run))
        return np.asarray(product)

    def sorted_indices(self) -> GroupedMatrix:
        return self._on_left(sparse.csr_array.sorted_indices)


def parts_of(M: Matrix) -> tuple[GroupPart, ...]:
    return M.parts if isinstance(M, GroupedMatrix) else ()


def plain_part(M: Matrix) -> Sparse:
    """With zeros in the place of any groups that are not written out."""
    return M.plain if isinstance(M, GroupedMatrix) else M


def written_out(M: Matrix) -> Sparse:
    if not isinstance(M, GroupedMatrix):
        return M
    return sparse.csr_array(sum((part.written_out() for part in M.parts), M.plain)).sorted_indices()


def written_if_small(M: Matrix) -> Matrix:
    is_large = isinstance(M, GroupedMatrix) and M.shape[0] * M.is_group.sum() > FEW_CELLS
    return M if is_large else written_out(M)


def side_by_side(blocks: list[Matrix]) -> Matrix:
    """`sparse.hstack`, where a block may hold groups."""
    plain = sparse.hstack([plain_part(block) for block in blocks], format="csr")
    places = sparse.eye_array(plain.shape[1], format="csr")
    parts: list[GroupPart] = []
    first = 0
    for block in blocks:
        if isinstance(block, GroupedMatrix):
            parts += (block @ places[first : first + block.shape[1]]).parts
        first += block.shape[1]
    return GroupedMatrix(plain, tuple(parts)) if parts else plain
