"""Allele counts that stay where they are, in memory, on disk or on a cluster, and are visited a block at a time.

Only a cache-sized tile is ever widened to floating point, just before BLAS multiplies it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array
from sommerpy.linalg.threads import share_out

MISSING = -127  # in whole-number arrays, as bed-reader writes it
TILE = (256, 512)
BLOCK_CELLS = 2**24
SLAB_CELLS = 2**22

# (counts, the rows of a table over their individuals, the rows of a table over their markers) to a partial sum
Task = Callable[[Array, Array, Array], Array]


def spans(size: int, width: int) -> list[slice]:
    return [slice(first, min(first + width, size)) for first in range(0, size, max(width, 1))]


def slabs(height: int, width: int) -> list[slice]:
    """Runs of the columns of a height × width matrix, each small enough to hold."""
    return spans(width, max(SLAB_CELLS // max(height, 1), 8))


@dataclass(frozen=True, eq=False)
class Genotypes:
    """Individuals × markers, in an array that may be memory-mapped."""

    data: Any

    @property
    def shape(self) -> tuple[int, int]:
        return self.data.shape

    def read(self, individuals: Array | slice, markers: slice) -> Array:
        return np.asarray(self.data[individuals, markers])

    def blocks(self) -> list[tuple[slice, slice]]:
        n, p = self.shape
        return list(product(spans(n, 16 * TILE[0]), spans(p, 8 * TILE[1])))

    def sweep(self, task: Task, by_individual: Array, by_marker: Array, axis: int) -> Array:
        """Run a task on every block, and add up its results, whose rows are individuals (axis 0) or markers (1)."""
        total = None
        for part, block in zip(self._run(task, by_individual, by_marker), self.blocks()):
            total = np.zeros((self.shape[axis], *part.shape[1:])) if total is None else total
            total[block[axis]] += part
        return np.asarray(total)

    def _run(self, task: Task, by_individual: Array, by_marker: Array) -> Iterator[Array]:
        def run(block: tuple[slice, slice]) -> Array:
            return task(self.read(*block), by_individual[block[0]], by_marker[block[1]])

        return share_out(run, self.blocks())


class BedGenotypes(Genotypes):
    """A PLINK file opened with bed-reader. It is stored marker by marker."""

    def read(self, individuals: Array | slice, markers: slice) -> Array:
        return self.data.read((individuals, markers), dtype="int8")

    def blocks(self) -> list[tuple[slice, slice]]:
        n, p = self.shape
        return [(slice(0, n), markers) for markers in spans(p, max(BLOCK_CELLS // n, 64))]


class DaskGenotypes(Genotypes):
    """A Dask array. Tasks go to its chunks, and only their results come back."""

    def blocks(self) -> list[tuple[slice, slice]]:
        edges = (pairwise(np.cumsum([0, *sizes]).tolist()) for sizes in self.data.chunks)
        return [(slice(*i), slice(*j)) for i, j in product(*edges)]

    def _run(self, task: Task, by_individual: Array, by_marker: Array) -> Iterator[Array]:
        import dask

        pairs = zip(self.data.to_delayed().ravel(), self.blocks())
        return iter(
            dask.compute(*(dask.delayed(task)(chunk, by_individual[i], by_marker[j]) for chunk, (i, j) in pairs))
        )


def read_genotypes(M: Any) -> tuple[Genotypes, Any]:
    """The genotypes, and the labels of the individuals if the input has any."""
    library, labels = type(M).__module__.partition(".")[0], None
    if library == "bed_reader":
        return BedGenotypes(M), M.iid
    if isinstance(M, pd.DataFrame):
        labels, plain = M.index, all(isinstance(dtype, np.dtype) for dtype in set(M.dtypes))
        numeric = all(dtype.kind in "biuf" for dtype in set(M.dtypes))
        M = M.to_numpy(dtype=np.float32, na_value=np.nan) if numeric and not plain else M.to_numpy()
    elif np.ma.isMaskedArray(M):
        M = np.ma.filled(M.astype(np.promote_types(M.dtype, np.int8)), MISSING)
    elif library != "dask" and not isinstance(M, np.memmap):
        M = np.asarray(M)
    if M.ndim != 2 or M.dtype.kind not in "biuf" or not np.prod(M.shape) > 0:
        raise ValueError(
            f"Genotypes must be numbers, with individuals in rows and markers in columns, not {M.dtype} of shape "
            f"{M.shape}. Put the individuals' names in the index, or in labels=."
        )
    if library == "dask":
        return DaskGenotypes(M), None
    return Genotypes(M if isinstance(M, np.memmap) else _compact(M)), labels


def _compact(M: Array) -> Array:
    """Whole-number calls in one byte each. A large array that cannot shrink is used as it is, not copied."""
    if M.itemsize > 1:
        packed = np.empty(M.shape, np.int8)
        for rows in spans(len(M), max(2**20 // M.shape[1], 1)):
            missing = is_missing(M[rows])
            packed[rows] = np.where(missing, np.int8(MISSING), np.clip(M[rows], 0, 2))
            if not (missing | (packed[rows] == M[rows])).all():
                break
        else:
            return packed
    return M.copy() if M.nbytes <= BLOCK_CELLS else M


def is_missing(counts: Array) -> Array:
    return np.isnan(counts) | (counts == MISSING) if counts.dtype.kind == "f" else counts == MISSING


def tiles(counts: Array, fill: Array | None) -> Iterator[tuple[slice, slice, Array]]:
    """Floating-point tiles in one reused buffer. Missing calls, if there are any, take their marker's `fill`."""
    order: Any = "F" if abs(counts.strides[0]) < abs(counts.strides[1]) else "C"
    buffer = np.empty(TILE[0] * TILE[1])
    for i, j in product(spans(counts.shape[0], TILE[0]), spans(counts.shape[1], TILE[1])):
        part = counts[i, j]
        tile = buffer[: part.size].reshape(part.shape, order=order)
        np.copyto(tile, part)
        if fill is not None:
            np.copyto(tile, fill[j], where=is_missing(part))
        yield i, j, tile


def tally(counts: Array, *_: Array) -> Array:
    """For each marker: the sum of its calls, how many are missing, and how many are not counts from 0 to 2."""
    table = np.zeros((counts.shape[1], 3))
    for rows in spans(len(counts), max(2**20 // counts.shape[1], 1)):
        part = counts[rows]
        if not 0 <= part.min() <= part.max() <= 2:
            missing, valid = is_missing(part), (part >= 0) & (part <= 2)
            table[:, 1] += missing.sum(axis=0)
            table[:, 2] += (~missing & ~valid).sum(axis=0)
            part = np.where(valid, part, 0)
        table[:, 0] += part.sum(axis=0, dtype=float)
    return table
