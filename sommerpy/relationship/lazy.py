"""Covariances that are never formed: a product goes back to the genotypes or the points.

grm_matrix       G = ZZ'/c, from counts that stay where they are
kernel_matrix    K_ij = k(‖x_i − x_j‖ / h)
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from sommerpy.base.arrays import Array, spans
from sommerpy.base.checks import choice, whole_number
from sommerpy.base.frames import as_pandas
from sommerpy.base.labels import distinct_labels
from sommerpy.base.memory import require_room
from sommerpy.genotypes.reading import omissions, read_counts
from sommerpy.genotypes.storage import ALL
from sommerpy.relationship.base import Relationship
from sommerpy.relationship.genomic import Genomic, vanraden


def grm_matrix(M: Any, freq: ArrayLike | None = None, *, labels: ArrayLike | None = None) -> Genomic:
    """VanRaden's genomic relationship matrix, never formed. Use it as `Gu`, or as G in `reml_sketch`.

    Parameters
    ----------
    M : array, DataFrame, memory-mapped array, Dask array, or a PLINK file opened with bed-reader
        Allele counts from 0 to 2, individuals in rows. A missing call is NaN or −127, and takes its marker's mean.
        So does a masked one. Of a PLINK file, only the autosomes are used.
        Files, Dask arrays and arrays above 16 MB are not copied, so leave them unchanged while a fit uses them.
    freq : array, optional
        The allele frequency of each marker in use. The default is half its mean.
    labels : sequence, optional
        The individuals' names. The default is a frame's index, a PLINK file's `iid`, or 0, 1, 2, ….

    Returns
    -------
    Genomic
        As from `A_mat`, but with constant and empty markers kept.

    Examples
    --------
    >>> G = grm_matrix([[0, 2], [2, 0]])
    >>> G.toarray().tolist(), (G @ [1.0, 0.0]).tolist()
    ([[2.0, -2.0], [-2.0, 2.0]], [2.0, -2.0])
    """
    genotypes = read_counts(M, labels, "grm_matrix")
    if freq is None:
        centres = np.nan_to_num(genotypes.tally.means)
    else:
        centres = 2 * np.asarray(freq, dtype=float)
        p = len(genotypes.names)
        if centres.shape != (p,) or not ((centres >= 0) & (centres <= 2)).all():
            raise ValueError(f"grm_matrix: freq must hold one value from 0 to 1 for each of the {p:,} markers in use.")
    G = vanraden(genotypes, centres, genotypes.names[:0], omissions(M, labels is not None), lazy=True)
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
class KernelMatrix(Relationship):
    """The result of `kernel_matrix`."""

    labels: pd.Index
    description: str
    points: Array
    kernel: str
    bandwidth: float
    tile: int  # the rows that are computed at a time

    def _entries(self, rows: Array | slice, columns: Array | slice) -> Array:
        distances = _distances(self.points[rows], self.points[columns])
        return KERNELS[self.kernel](distances / self.bandwidth)

    @property
    def variances(self) -> Array:
        return np.ones(self.size)

    def multiply(self, V: Array) -> Array:
        runs = spans(self.size, self.tile)
        KV = np.zeros(V.shape)
        for i, j in product(runs, runs):
            KV[i] += self._entries(i, j) @ V[j]
        return KV

    def rows(self, index: Array) -> Array:
        return self._entries(index, ALL)

    def block(self, index: Array) -> Array:
        require_room(len(index), len(index), copies=2)
        K = np.empty((len(index), len(index)))
        for run in spans(len(index), self.tile):
            K[run] = self._entries(index[run], index)
        return K


def _distances(first: Array, second: Array) -> Array:
    lengths = np.add.outer(np.square(first).sum(axis=1), np.square(second).sum(axis=1))
    squares = lengths - 2 * first @ second.T
    # What is left of a point's distance to itself is rounding error, which the square root would magnify.
    squares[squares <= 1e-14 * lengths] = 0.0
    return np.sqrt(squares)


def _median_distance(points: Array) -> float:
    """1 where there is none to take."""
    pairs = np.triu_indices(len(points), 1)
    distances = _distances(points, points)[pairs]
    median = float(np.median(distances)) if len(distances) else 0.0
    return median or 1.0


def kernel_matrix(
    X: ArrayLike,
    kernel: str = "gaussian",
    bandwidth: float | None = None,
    block: int = 1000,
    *,
    labels: ArrayLike | None = None,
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
    X = as_pandas(X, labelled=True)
    points: Array = np.ma.filled(np.ma.asarray(X, dtype=float), np.nan)
    if points.ndim not in (1, 2) or not points.size or not np.isfinite(points).all():
        raise ValueError("kernel_matrix: X must hold one point in each row, with nothing missing.")
    points = (points - points.mean(axis=0)).reshape(len(points), -1)
    if bandwidth is None:
        bandwidth = _median_distance(points[:500])
    if not 0 < bandwidth < np.inf:
        raise ValueError(f"kernel_matrix: bandwidth must be a positive number, not {bandwidth!r}.")
    if labels is None:
        labels = X.index if isinstance(X, pd.DataFrame | pd.Series) else pd.RangeIndex(len(points))
    labels = distinct_labels(labels, len(points), "kernel_matrix")
    description = f"{kernel} kernel of {len(points):,} points, bandwidth {bandwidth:.4g}"
    return KernelMatrix(labels, description, points, kernel, bandwidth, whole_number("block", block))
