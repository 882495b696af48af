"""What the relationships that users build have in common."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import fields
from typing import Any

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array
from sommerpy.base.memory import require_memory
from sommerpy.genotypes.storage import slabs
from sommerpy.relationship.base import Relationship


class Stored(Relationship):
    """A frozen dataclass that is its fields alone: whatever is derived from them is cached, and never pickled."""

    notes: tuple[str, ...] = ()  # the warnings given when it was built

    def __repr__(self) -> str:
        return f"<{self.description}>"

    def __getstate__(self: Any) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def submatrix(self, index: Array) -> Array:
        return block_by_products(self.multiply, self.size, index)

    def to_frame(self) -> pd.DataFrame:
        """The covariance as a dense, labelled frame. It is refused if it cannot fit in memory."""
        require_room((self.size, self.size), copies=2)
        return pd.DataFrame(self.submatrix(np.arange(self.size)), self.labels, self.labels, copy=True)


def require_room(shape: tuple[int, ...], copies: int = 1) -> None:
    rows, columns = shape
    advice = "Take fewer levels, or fit with a formulation that keeps the matrix sparse or needs products only."
    require_memory(8.0 * copies * rows * columns, f"A dense {rows:,} × {columns:,} relationship matrix", advice)


def unit_columns(size: int, index: Array) -> Iterator[tuple[slice, Array]]:
    """I[:, index], a slab at a time."""
    for part in slabs(size, len(index)):
        E = np.zeros((size, len(index[part])), order="F")
        E[index[part], np.arange(E.shape[1])] = 1
        yield part, E


def block_by_products(multiply: Callable[[Array], Array], size: int, index: Array) -> Array:
    """A[index, index], from products with A."""
    distinct, positions = np.unique(index, return_inverse=True)
    require_room((len(index), len(index)), copies=2)
    block = np.empty((len(distinct), len(distinct)))
    for part, E in unit_columns(size, distinct):
        block[part] = multiply(E)[distinct].T
    return take(block, positions)


def take(matrix: Array, index: Array) -> Array:
    """matrix[index, index], with no copy if that is the whole matrix."""
    if np.array_equal(index, np.arange(len(matrix))):
        return matrix
    require_room((len(index), len(index)))
    return matrix[np.ix_(index, index)]
