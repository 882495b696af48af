"""Square matrices that are known by their products, and perhaps by their entries."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from sommerpy.base.arrays import Array, Matrix, dense, panels, unit_columns
from sommerpy.base.checks import whole_number
from sommerpy.base.memory import require_room

Product = Callable[[Array], Array]  # a block of columns to its image
PRODUCT_BYTES = 2**25  # of a block of columns. A product may hold several copies of it


class Operator(ABC):
    """A square matrix A that can multiply a block of columns. Its entries follow from products, if it is symmetric."""

    __array_ufunc__ = None  # so that NumPy does not take it for a scalar in `array @ A`

    @property
    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def multiply(self, V: Array) -> Array:
        """A V, for V of shape (size, columns)."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.size, self.size

    @property
    def has_entries(self) -> bool:
        """Whether the diagonal and a few rows cost much less than the whole matrix."""
        return False

    def __matmul__(self, V: ArrayLike) -> Array:
        V = np.asarray(dense(V), dtype=float)
        if V.ndim not in (1, 2) or len(V) != self.size:
            raise ValueError(f"A matrix of order {self.size} cannot multiply an array of shape {V.shape}.")
        return self.multiply(V.reshape(self.size, -1)).reshape(V.shape)

    def rows(self, index: Array) -> Array:
        """A[index]."""
        return self.multiply(unit_columns(self.size, index)).T

    def diagonal(self) -> Array:
        return np.concatenate([self.block(run).diagonal() for run in panels(self.size, self.size)])

    def block(self, index: Array) -> Array:
        """The dense A[index, index]; positions may repeat. Callers must not write to it."""
        return block_by_products(self.multiply, self.size, index)

    def toarray(self) -> Array:
        """The whole matrix, as an array. It is refused if it cannot fit in memory."""
        require_room(self.size, self.size, copies=2)
        return self.block(np.arange(self.size)).copy()


@dataclass(frozen=True, eq=False)
class MatrixOperator(Operator):
    """A dense or a sparse matrix."""

    matrix: Matrix

    @property
    def size(self) -> int:
        return self.matrix.shape[0]

    @property
    def has_entries(self) -> bool:
        return True

    def multiply(self, V: Array) -> Array:
        return self.matrix @ V

    def diagonal(self) -> Array:
        return self.matrix.diagonal()

    def rows(self, index: Array) -> Array:
        return dense(self.matrix[index])

    def block(self, index: Array) -> Array:
        return dense(self.matrix[np.ix_(index, index)])


@dataclass(frozen=True, eq=False)
class FunctionOperator(Operator):
    """The user's own product, checked at every call."""

    product: Product
    order: int
    name: str

    @property
    def size(self) -> int:
        return self.order

    def multiply(self, V: Array) -> Array:
        image = np.array(self.product(V.copy()), dtype=float)
        if V.shape[1] == 1 and image.shape == (len(V),):
            image = image[:, None]
        if image.shape != V.shape:
            raise ValueError(f"{self.name} must return the shape that it is given, {V.shape}, not {image.shape}.")
        if not np.isfinite(image).all():
            raise ValueError(f"{self.name} returned NaN or infinite values. Check its data for missing ones.")
        return image


def as_operator(A: Operator | Product | Matrix, n: int | None = None, name: str = "A") -> Operator:
    """Read a dense, sparse or lazy matrix, a SciPy `LinearOperator`, or a function on blocks of `n` rows."""
    if isinstance(A, Operator):
        operator = A
    elif callable(A):
        shape = getattr(A, "shape", (n, n))
        if shape[0] is None:
            raise ValueError(f"{name} is a function, so its order must be given as n=.")
        _require_square(shape, name)
        operator = FunctionOperator(A, whole_number("n", shape[0]), name)
    else:
        operator = MatrixOperator(_checked_matrix(A, name))
    if n is not None and operator.size != n:
        raise ValueError(f"{name} has {operator.size} rows, but {n} are needed.")
    return operator


def _checked_matrix(A: Matrix, name: str) -> Matrix:
    try:
        matrix = sparse.csr_array(A, dtype=float) if sparse.issparse(A) else np.asarray(A, dtype=float)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be a numeric matrix, a lazy matrix or a function.") from None
    _require_square(matrix.shape, name)
    if not np.isfinite(matrix.sum()):
        raise ValueError(f"{name} has missing or infinite entries.")
    return matrix


def _require_square(shape: tuple[int | None, ...], name: str) -> None:
    if len(shape) != 2 or shape[0] != shape[1] or not shape[0]:
        raise ValueError(f"{name} must be a square matrix, not of shape {shape}.")


def block_by_products(multiply: Product, size: int, index: Array) -> Array:
    """A[index, index], from products with a symmetric A."""
    require_room(len(index), len(index), copies=2)
    distinct, positions = np.unique(index, return_inverse=True)
    block = np.empty((len(distinct), len(distinct)))
    for run in panels(len(distinct), size, PRODUCT_BYTES):
        columns = multiply(unit_columns(size, distinct[run]))
        block[run] = columns[distinct].T
    return take(block, positions)


def take(matrix: Array, index: Array) -> Array:
    """matrix[index, index], with no copy if that is the whole matrix."""
    if np.array_equal(index, np.arange(len(matrix))):
        return matrix
    require_room(len(index), len(index))
    return matrix[np.ix_(index, index)]


def column_dots(A: Array, B: Array) -> Array:
    """The diagonal of A'B."""
    return np.einsum("ij,ij->j", A, B)
