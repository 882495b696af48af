"""Square matrices that are known by their products, and perhaps by their entries."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array, Matrix, dense
from sommerpy.base.checks import whole_number
from sommerpy.base.memory import require_memory

Product = Callable[[Array], Array]  # a block of columns to its image


class Operator(ABC):
    """A square matrix A that can multiply a block of columns."""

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

    def __matmul__(self, V: Any) -> Array:
        V = np.asarray(dense(V), dtype=float)
        if V.ndim not in (1, 2) or len(V) != self.size:
            raise ValueError(f"A matrix of order {self.size} cannot multiply an array of shape {V.shape}.")
        return self.multiply(V.reshape(self.size, -1)).reshape(V.shape)

    def rows(self, index: Array) -> Array:
        """A[index], for a symmetric A."""
        picks = np.zeros((self.size, len(index)))
        picks[index, np.arange(len(index))] = 1.0
        return self.multiply(picks).T

    def toarray(self) -> Array:
        """The whole matrix."""
        require_memory(24.0 * self.size**2, f"A dense matrix of order {self.size:,}", "Use products with it instead.")
        return self.multiply(np.eye(self.size))


class Readable(Operator):
    """A symmetric operator whose entries can be read too."""

    @abstractmethod
    def diagonal(self) -> Array: ...

    @abstractmethod
    def submatrix(self, index: Array) -> Array:
        """The dense A[index, index]; positions may repeat."""


@dataclass(frozen=True, eq=False)
class MatrixOperator(Readable):
    """A dense or a sparse matrix."""

    matrix: Matrix

    @property
    def size(self) -> int:
        return self.matrix.shape[0]

    def multiply(self, V: Array) -> Array:
        return self.matrix @ V

    def diagonal(self) -> Array:
        return self.matrix.diagonal()

    def rows(self, index: Array) -> Array:
        return dense(self.matrix[index])

    def submatrix(self, index: Array) -> Array:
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
        if image.shape != V.shape and (V.shape[1] != 1 or image.shape != (len(V),)):
            raise ValueError(f"{self.name} must return the shape that it is given, {V.shape}, not {image.shape}.")
        if not np.isfinite(image).all():
            raise ValueError(f"{self.name} returned NaN or infinite values. Check its data for missing ones.")
        return image.reshape(V.shape)


def as_operator(A: Any, n: int | None = None, name: str = "A") -> Operator:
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


def _checked_matrix(A: Any, name: str) -> Matrix:
    try:
        matrix = sparse.csr_array(A, dtype=float) if sparse.issparse(A) else np.asarray(A, dtype=float)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be a numeric matrix, a lazy matrix or a function.") from None
    _require_square(matrix.shape, name)
    if not np.isfinite(matrix.sum()):
        raise ValueError(f"{name} has missing or infinite entries.")
    return matrix


def _require_square(shape: tuple[Any, ...], name: str) -> None:
    if len(shape) != 2 or shape[0] != shape[1] or not shape[0]:
        raise ValueError(f"{name} must be a square matrix, not of shape {shape}.")


def column_dots(A: Array, B: Array) -> Array:
    """The diagonal of A'B."""
    return np.einsum("ij,ij->j", A, B)
