"""Covariances that are never formed: a product goes back to the genotypes or the points.

    grm_matrix       G = ZZ'/c,    Z = M − 1·2f',    c = 2 Σ f_j (1 − f_j)        (VanRaden 2008)
    kernel_matrix    K_ij = k(‖x_i − x_j‖ / h)

Z is not formed either: Z'V = M'V − 2f (1'V) and ZT = MT − 1 (2f'T).
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array
from sommerpy.base.checks import choice, whole_number
from sommerpy.base.labels import distinct_labels
from sommerpy.base.memory import require_memory
from sommerpy.base.messages import few
from sommerpy.genotypes.storage import Genotypes, is_missing, read_genotypes, spans, tally, tiles
from sommerpy.linalg.operators import Readable
from sommerpy.relationship.base import Latent, LatentSize, Relationship
from sommerpy.relationship.roots import dense_latent

SLAB_CELLS = 2**22


class LazyMatrix(Relationship, Readable):
    """Both an operator for the randomised tools and a `Gu` for every engine."""

    def __repr__(self) -> str:
        return f"<{self.description}>"

    def toarray(self) -> Array:
        return self.submatrix(np.arange(self.size))

    def latent(self) -> Latent:
        return dense_latent(self.toarray())

    def latent_size(self) -> LatentSize:
        return LatentSize(self.size, True)

    def _require_room(self, rows: int, columns: int) -> None:
        advice = "Fit with control={'formulation': 'sketch'} or reml_sketch, which need products only."
        require_memory(16.0 * rows * columns, f"Writing out the {self.description}", advice)


@dataclass(frozen=True, eq=False, repr=False)
class GenomicMatrix(LazyMatrix):
    labels: pd.Index
    description: str
    genotypes: Genotypes
    freq: Array
    means: Array  # what a missing call is taken to be
    complete: bool

    @property
    def scale(self) -> float:
        """c."""
        return float(2 * self.freq @ (1 - self.freq))

    def _sweep(self, task: Callable[..., Array], by_individual: Array, by_marker: Array, axis: int) -> Array:
        by_marker = np.column_stack([self.means, by_marker])
        return self.genotypes.sweep(partial(_on_tiles, task, axis, self.complete), by_individual, by_marker, axis)

    def markers_times(self, T: Array) -> Array:
        """Z T."""
        return self._sweep(_times, np.empty((self.size, 0)), T, 0) - 2 * self.freq @ T

    def multiply(self, V: Array) -> Array:
        totals = self._sweep(_transposed_times, np.ascontiguousarray(V, dtype=float), np.empty((len(self.freq), 0)), 1)
        return self.markers_times((totals - np.outer(2 * self.freq, V.sum(axis=0))) / self.scale)

    @cached_property
    def _diagonal(self) -> Array:
        return self._sweep(_row_squares, np.empty((self.size, 0)), 2 * self.freq, 0) / self.scale

    def diagonal(self) -> Array:
        return self._diagonal.copy()

    def _centred(self, index: Array) -> Iterator[Array]:
        """Z[index], a few markers at a time."""
        for markers in spans(len(self.freq), max(SLAB_CELLS // max(len(index), 1), 256)):
            counts = self.genotypes.read(index, markers)
            yield np.where(is_missing(counts), self.means[markers], counts) - 2 * self.freq[markers]

    def rows(self, index: Array) -> Array:
        return self.markers_times(np.hstack(list(self._centred(index))).T / self.scale).T

    def submatrix(self, index: Array) -> Array:
        self._require_room(len(index), len(index))
        G = np.zeros((len(index), len(index)))
        for Z in self._centred(index):
            G += Z @ Z.T
        G /= self.scale
        return G

    def latent(self) -> Latent:
        if len(self.freq) >= self.size:
            return super().latent()
        self._require_room(self.size, len(self.freq))
        return Latent(np.hstack([Z / np.sqrt(self.scale) for Z in self._centred(np.arange(self.size))]), None, 0.0)

    def latent_size(self) -> LatentSize:
        return LatentSize(min(self.size, len(self.freq)), True)


def _on_tiles(task: Callable[..., Array], axis: int, complete: bool, counts: Array, V: Array, table: Array) -> Array:
    """Add up a task over the tiles of one block. `table` holds each marker's mean, then the task's own columns."""
    total, T = None, np.ascontiguousarray(table[:, 1:])
    for i, j, tile in tiles(counts, None if complete else table[:, 0]):
        part = task(tile, V[i], T[j])
        total = np.zeros((counts.shape[axis], *part.shape[1:])) if total is None else total
        total[(i, j)[axis]] += part
    return np.asarray(total)


def _times(tile: Array, _: Array, T: Array) -> Array:
    return tile @ T


def _transposed_times(tile: Array, V: Array, _: Array) -> Array:
    return tile.T @ V


def _row_squares(tile: Array, _: Array, centres: Array) -> Array:
    tile -= centres.T
    return np.einsum("ij,ij->i", tile, tile)


def grm_matrix(M: Any, freq: Any = None, *, labels: Any = None) -> GenomicMatrix:
    """VanRaden's genomic relationship matrix, never formed. Use it as `Gu`, or as G in `reml_sketch`.

    Parameters
    ----------
    M : array, DataFrame, memory-mapped array, Dask array, or a PLINK file opened with bed-reader
        Allele counts from 0 to 2, individuals in rows. A missing call is NaN or −127, and takes its marker's mean.
        Files, Dask arrays and arrays above 16 MB are not copied, so leave them unchanged while a fit uses them.
    freq : array, optional
        The allele frequency of each marker. The default is half its mean.
    labels : sequence, optional
        The individuals' names. The default is a frame's index, a PLINK file's `iid`, or 0, 1, 2, ….

    Examples
    --------
    >>> G = grm_matrix([[0, 2], [2, 0]])
    >>> G.toarray().tolist(), (G @ [1.0, 0.0]).tolist()
    ([[2.0, -2.0], [-2.0, 2.0]], [2.0, -2.0])
    """
    genotypes, own_labels = read_genotypes(M)
    n, p = genotypes.shape
    labels = _checked_labels(own_labels if labels is None else labels, n, "grm_matrix")
    if freq is not None:
        freq = np.array(freq, dtype=float)
        if freq.shape != (p,) or not ((freq >= 0) & (freq <= 1)).all():
            raise ValueError(f"grm_matrix: freq must hold one value from 0 to 1 for each of the {p:,} markers.")
    sums, missing, bad = genotypes.sweep(tally, np.empty((n, 0)), np.empty((p, 0)), 1).T
    if bad.any():
        names = M.columns if isinstance(M, pd.DataFrame) else np.arange(p)
        raise ValueError(
            f"grm_matrix: {int(bad.sum()):,} calls are not allele counts from 0 to 2 (markers {few(names[bad > 0])}). "
            "Add 1 to a −1/0/1 coding, and write a missing call as NaN or −127."
        )
    means = np.divide(sums, n - missing, out=np.zeros(p) if freq is None else 2 * freq, where=missing < n)
    description = f"genomic relationship of {n:,} individuals from {p:,} markers"
    description += f", {int(missing.sum()):,} missing calls imputed" * bool(missing.any())
    G = GenomicMatrix(labels, description, genotypes, means / 2 if freq is None else freq, means, not missing.any())
    if not G.scale > 0:
        raise ValueError("grm_matrix: every allele frequency is 0 or 1, so the markers show no relationship.")
    return G


KERNELS: dict[str, Callable[[Array], Array]] = {
    "gaussian": lambda t: np.exp(-(t**2) / 2),
    "laplace": lambda t: np.exp(-t),
    "matern32": lambda t: (1 + np.sqrt(3) * t) * np.exp(-np.sqrt(3) * t),
    "matern52": lambda t: (1 + np.sqrt(5) * t + 5 * t**2 / 3) * np.exp(-np.sqrt(5) * t),
}


@dataclass(frozen=True, eq=False, repr=False)
class KernelMatrix(LazyMatrix):
    labels: pd.Index
    description: str
    points: Array
    kernel: str
    bandwidth: float
    block: int

    def _entries(self, rows: Array | slice, columns: Array | slice) -> Array:
        return KERNELS[self.kernel](_distances(self.points[rows], self.points[columns]) / self.bandwidth)

    def multiply(self, V: Array) -> Array:
        parts = spans(self.size, self.block)
        return np.vstack([sum(self._entries(i, j) @ V[j] for j in parts) for i in parts])

    def diagonal(self) -> Array:
        return np.ones(self.size)

    def rows(self, index: Array) -> Array:
        return self._entries(index, slice(None))

    def submatrix(self, index: Array) -> Array:
        self._require_room(len(index), len(index))
        return np.vstack([self._entries(index[part], index) for part in spans(len(index), self.block)])


def _distances(first: Array, second: Array) -> Array:
    lengths = np.add.outer(np.square(first).sum(axis=1), np.square(second).sum(axis=1))
    squares = lengths - 2 * first @ second.T
    # What is left of a point's distance to itself is rounding error, which the square root would magnify.
    return np.sqrt(squares * (squares > 1e-14 * lengths)) + 0.0


def kernel_matrix(
    X: Any, kernel: str = "gaussian", bandwidth: float | None = None, block: int = 1000, *, labels: Any = None
) -> KernelMatrix:
    """A kernel of the Euclidean distances between points, never formed. Use it as `Gu`, or as G in `reml_sketch`.

    Every product computes the entries again, so a kernel that fits in memory is quicker after `toarray()`.

    Parameters
    ----------
    X : array or DataFrame
        One point in each row.
    kernel : {"gaussian", "laplace", "matern32", "matern52"}
    bandwidth : float, optional
        The default is the median distance among the first 500 points.
    block : int
        How many rows are computed at a time.
    labels : sequence, optional
        The points' names. The default is a frame's index, or 0, 1, 2, ….

    Examples
    --------
    >>> kernel_matrix([0.0, 2.0], "laplace").toarray().round(3).tolist()
    [[1.0, 0.368], [0.368, 1.0]]
    """
    choice("kernel", kernel, KERNELS)
    points = np.asarray(X, dtype=float)
    if points.ndim not in (1, 2) or not points.size or not np.isfinite(points).all():
        raise ValueError("kernel_matrix: X must hold one point in each row, with nothing missing.")
    points = (points - points.mean(axis=0)).reshape(len(points), -1)
    if bandwidth is None:
        distances = _distances(points[:500], points[:500])[np.triu_indices(len(points[:500]), 1)]
        bandwidth = (float(np.median(distances)) if len(distances) else 0.0) or 1.0
    if not 0 < bandwidth < np.inf:
        raise ValueError(f"kernel_matrix: bandwidth must be a positive number, not {bandwidth!r}.")
    labels = X.index if labels is None and isinstance(X, pd.DataFrame | pd.Series) else labels
    description = f"{kernel} kernel of {len(points):,} points, bandwidth {bandwidth:.4g}"
    labels, block = _checked_labels(labels, len(points), "kernel_matrix"), whole_number("block", block)
    return KernelMatrix(labels, description, points, kernel, bandwidth, block)


def _checked_labels(labels: Any, size: int, who: str) -> pd.Index:
    return pd.RangeIndex(size) if labels is None else distinct_labels(labels, size, who)
