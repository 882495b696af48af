"""Z = M − 1m', the calls M less a centre m for each marker. Products do not form it:

    ZT = MT − 1 (m'T),        Z'V = M'V − m (1'V)

Only a cache-sized tile of M is widened to floating point, just before BLAS multiplies it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Literal

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.genotypes.storage import ALL, Calls, Task, is_by_column, is_missing, spans

TILE = (256, 512)


@dataclass(frozen=True, eq=False)
class CentredCalls:
    calls: Calls
    centres: Array  # m
    fill: Array | None  # what each marker's missing calls are taken to be; None if there are none

    def read(self, individuals: Array | slice = ALL, markers: slice = ALL) -> Array:
        """Z[individuals, markers]."""
        calls = self.calls.read(individuals, markers)
        Z = calls.astype(float)
        if self.fill is not None:
            np.copyto(Z, self.fill[markers], where=is_missing(calls))
        Z -= self.centres[markers]
        return Z

    def slabs(self, height: int, individuals: Array | slice = ALL) -> Iterator[tuple[slice, Array]]:
        """Runs of markers and their columns of Z, few enough at a time to be spread over `height` rows."""
        for markers in self.calls.slabs(height):
            yield markers, self.read(individuals, markers)

    def times(self, T: Array) -> Array:
        """Z T."""
        T = np.ascontiguousarray(T, dtype=float)

        def task_for(_: slice, markers: slice) -> Task:
            return partial(_times, T[markers], self._fill(markers))

        MT = np.zeros((self.calls.shape[0], T.shape[1]))
        for individuals, _, part in self.calls.visit(task_for):
            MT[individuals] += part
        return MT - self.centres @ T

    def transposed_times(self, V: Array) -> Array:
        """Z'V."""
        V = np.ascontiguousarray(V, dtype=float)

        def task_for(individuals: slice, markers: slice) -> Task:
            return partial(_transposed_times, V[individuals], self._fill(markers))

        MtV = np.zeros((self.calls.shape[1], V.shape[1]))
        for _, markers, part in self.calls.visit(task_for):
            MtV[markers] += part
        return MtV - np.outer(self.centres, V.sum(axis=0))

    def row_squares(self, weights: Array) -> Array:
        """The diagonal of Z diag(weights) Z'."""

        def task_for(_: slice, markers: slice) -> Task:
            return partial(_row_squares, self.centres[markers], weights[markers], self._fill(markers))

        squares = np.zeros(self.calls.shape[0])
        for individuals, _, part in self.calls.visit(task_for):
            squares[individuals] += part
        return squares

    def _fill(self, markers: slice) -> Array | None:
        return None if self.fill is None else self.fill[markers]


def _times(T: Array, fill: Array | None, block: Array) -> Array:
    total = np.zeros((block.shape[0], T.shape[1]))
    for i, j, tile in _tiles(block, fill):
        total[i] += tile @ T[j]
    return total


def _transposed_times(V: Array, fill: Array | None, block: Array) -> Array:
    total = np.zeros((block.shape[1], V.shape[1]))
    for i, j, tile in _tiles(block, fill):
        total[j] += tile.T @ V[i]
    return total


def _row_squares(centres: Array, weights: Array, fill: Array | None, block: Array) -> Array:
    total = np.zeros(len(block))
    for i, j, tile in _tiles(block, fill):
        tile -= centres[j]
        total[i] += np.square(tile, out=tile) @ weights[j]
    return total


def _tiles(block: Array, fill: Array | None) -> Iterator[tuple[slice, slice, Array]]:
    """Floating-point tiles with nothing missing, in one reused buffer."""
    order: Literal["C", "F"] = "F" if is_by_column(block) else "C"
    buffer = np.empty(TILE[0] * TILE[1])
    for i, j in product(*map(spans, block.shape, TILE)):
        calls = block[i, j]
        tile = buffer[: calls.size].reshape(calls.shape, order=order)
        np.copyto(tile, calls)
        if fill is not None:
            np.copyto(tile, fill[j], where=is_missing(calls))
        yield i, j, tile
