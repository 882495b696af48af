"""Marker calls that stay where they are, in memory, on disk or on a cluster, and are visited a block at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any

import numpy as np

from sommerpy.base.arrays import Array, panels, spans
from sommerpy.linalg.threads import share_out

MISSING = -127  # what stands for NaN in a byte, as bed-reader writes it
BLOCK_SIDE = 4096
ALL = slice(None)

Task = Callable[[Array], Array]  # work on the calls of one block, which may be sent to another machine
TaskFor = Callable[[slice, slice], Task]  # from the block's individuals and markers


def is_missing(calls: Array) -> Array:
    """NaN and −127 are missing, whatever the source and the coding."""
    missing = calls == MISSING
    if calls.dtype.kind == "f":
        missing |= np.isnan(calls)
    return missing


def unmasked(calls: Any) -> Array:
    """A plain array, in which a masked call is missing."""
    if not isinstance(calls, np.ma.MaskedArray):
        return np.asarray(calls)
    return np.ma.filled(calls.astype(np.promote_types(calls.dtype, np.int8)), MISSING)


def is_by_column(array: Array) -> bool:
    """Whether a column's entries lie closer in memory than a row's."""
    down, across = np.abs(array.strides)
    return bool(down < across)


def in_bytes(calls: Array) -> Array:
    """The calls in one byte each if they are all whole, and otherwise as they are."""
    if calls.itemsize == 1:
        return calls
    if is_by_column(calls):
        return in_bytes(calls.T).T
    packed = np.empty(calls.shape, np.int8)
    for rows in panels(len(calls), calls.shape[1], most_bytes=2**20):
        part = calls[rows]
        if calls.dtype.kind == "f":
            part[np.isnan(part)] = MISSING
        with np.errstate(invalid="ignore"):
            narrowed = part.astype(np.int8)
        if (narrowed != part).any():
            return calls
        packed[rows] = narrowed
    return packed


@dataclass(frozen=True, eq=False)
class Calls:
    """Individuals × markers, in an array that may be memory-mapped."""

    data: Any

    @property
    def shape(self) -> tuple[int, int]:
        return self.data.shape

    def read(self, individuals: Array | slice = ALL, markers: slice = ALL) -> Array:
        return np.asarray(self.data[individuals, markers])

    def slabs(self, height: int) -> list[slice]:
        """Runs of markers, few enough to hold as floats in columns of this height."""
        return [slice(run[0], run[-1] + 1) for run in panels(self.shape[1], height)]

    def visit(self, task_for: TaskFor) -> Iterator[tuple[slice, slice, Array]]:
        """The individuals and the markers of each block, with the result of its task."""
        for (individuals, markers), result in zip(self._blocks(), self._results(task_for), strict=True):
            yield individuals, markers, result

    def _blocks(self) -> list[tuple[slice, slice]]:
        n, p = self.shape
        return list(product(spans(n, BLOCK_SIDE), spans(p, BLOCK_SIDE)))

    def _results(self, task_for: TaskFor) -> Iterator[Array]:
        def run(block: tuple[slice, slice]) -> Array:
            task = task_for(*block)
            return task(self.read(*block))

        return share_out(run, self._blocks())


@dataclass(frozen=True, eq=False)
class SomeCalls(Calls):
    """Some individuals of other `Calls`."""

    rows: Array

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.data.shape[1]

    def read(self, individuals: Array | slice = ALL, markers: slice = ALL) -> Array:
        return self.data.read(self.rows[individuals], markers)


@dataclass(frozen=True, eq=False)
class PlinkCalls(Calls):
    """Some markers of a PLINK file that was opened with bed-reader. It is stored marker by marker."""

    positions: Array  # of those markers in the file

    @property
    def shape(self) -> tuple[int, int]:
        return self.data.iid_count, len(self.positions)

    def read(self, individuals: Array | slice = ALL, markers: slice = ALL) -> Array:
        return self.data.read((individuals, self.positions[markers]), dtype="int8")

    def _blocks(self) -> list[tuple[slice, slice]]:
        n, p = self.shape
        width = max(BLOCK_SIDE**2 // n, 64)
        return [(ALL, markers) for markers in spans(p, width)]


class DaskCalls(Calls):
    """A Dask array. Tasks go to its chunks, and only their results come back."""

    @classmethod
    def of(cls, array: Any) -> DaskCalls:
        """Any chunk may be masked, whatever the array says of itself, and indexing can lose the mask."""
        filled_chunks = tuple(tuple(filter(None, sizes)) for sizes in array.chunks)  # filtering can leave empty ones
        signed = array.astype(np.promote_types(array.dtype, np.int8))
        return cls(signed.map_blocks(unmasked, meta=np.empty((0, 0), signed.dtype)).rechunk(filled_chunks))

    def _blocks(self) -> list[tuple[slice, slice]]:
        edges = [np.cumsum([0, *sizes]).tolist() for sizes in self.data.chunks]
        individuals, markers = ([slice(*ends) for ends in pairwise(axis)] for axis in edges)
        return list(product(individuals, markers))

    def _results(self, task_for: TaskFor) -> Iterator[Array]:
        import dask

        tasks = [dask.delayed(task_for(*block)) for block in self._blocks()]
        chunks = self.data.to_delayed().ravel()
        return iter(dask.compute(*(task(chunk) for task, chunk in zip(tasks, chunks))))
