"""Solves with a sparse unit triangle, for many columns at once. SciPy's takes them one by one."""

from __future__ import annotations

from sommerpy.base.arrays import Array
from sommerpy.linalg.compiled import compiled


@compiled(nogil=True)
def forward(indptr: Array, indices: Array, data: Array, V: Array) -> None:
    """V ← L⁻¹V, for L by rows."""
    for i in range(len(V)):
        for k in range(indptr[i], indptr[i + 1]):
            j = indices[k]
            if j != i:
                for column in range(V.shape[1]):
                    V[i, column] -= data[k] * V[j, column]


@compiled(nogil=True)
def backward(indptr: Array, indices: Array, data: Array, V: Array) -> None:
    """V ← L⁻ᵀV."""
    for i in range(len(V) - 1, -1, -1):
        for k in range(indptr[i], indptr[i + 1]):
            j = indices[k]
            if j != i:
                for column in range(V.shape[1]):
                    V[j, column] -= data[k] * V[i, column]
