"""The dense roots of known matrices, applied to dense equations as a whole and never to the records.

𝔅 = diag(I, I ⊗ B, …) carries the latent effects to the levels. Where B = [I; T] only T is multiplied.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array, Matrix, dense, spans
from sommerpy.linalg.products import product
from sommerpy.linalg.threads import share_out

PANEL = 256  # rows at a time, so that no copy of the whole matrix is made


class RootBlock(NamedTuple):
    """One B: the identity at the rows `copied`, if there are any, and T at the rows `combined`."""

    copied: Array
    combined: Array
    T: Array

    @classmethod
    def of(cls, B: Matrix | int) -> RootBlock:
        """A number stands for the identity of that order."""
        if isinstance(B, int):
            return cls(np.arange(B), np.arange(0), np.zeros((0, B)))
        if sparse.issparse(B):
            single = np.flatnonzero(np.diff(B.indptr) == 1)
            units = single[B.data[B.indptr[single]] == 1]
            columns, first = np.unique(B.indices[B.indptr[units]], return_index=True)
            if len(columns) == B.shape[1]:
                combined = np.setdiff1d(np.arange(B.shape[0]), units[first])
                return cls(units[first], combined, B[combined].toarray())
        return cls(np.arange(0), np.arange(B.shape[0]), dense(B))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.copied) + len(self.combined), self.T.shape[1]

    def moved(self, rows: int) -> RootBlock:
        return self._replace(copied=self.copied + rows, combined=self.combined + rows)


class KnownRoots:
    """𝔅, from its diagonal blocks."""

    def __init__(self, blocks: Sequence[RootBlock]) -> None:
        tops, lefts = np.cumsum([(0, 0), *(block.shape for block in blocks)], axis=0).T
        self.shape = int(tops[-1]), int(lefts[-1])
        self._blocks = [
            (block.moved(top), slice(left, left + block.shape[1])) for block, top, left in zip(blocks, tops, lefts)
        ]

    def to_latent(self, M: Array) -> Array:
        """M𝔅."""
        result = np.empty((len(M), self.shape[1]))
        for block, latent in self._blocks:
            result[:, latent] = product(M.take(block.combined, axis=1), block.T)
            if len(block.copied):
                result[:, latent] += M.take(block.copied, axis=1)
        return result

    def to_levels(self, M: Array) -> Array:
        """M𝔅'."""
        result = np.empty((len(M), self.shape[0]))
        for block, latent in self._blocks:
            result[:, block.combined] = product(M[:, latent], block.T.T)
            if len(block.copied):
                result[:, block.copied] = M[:, latent]
        return result

    def restrict(self, C: Array) -> Array:
        """𝔅'C𝔅."""
        result = np.empty((self.shape[1],) * 2)

        def fill(block: RootBlock, target: Array, combined: Array, panel: slice) -> None:
            rows = product(block.T[:, panel].T, combined)
            if len(block.copied):
                rows += C[block.copied[panel]]
            target[panel] = self.to_latent(rows)

        for block, latent in self._blocks:
            list(share_out(partial(fill, block, result[latent], C[block.combined]), spans(block.shape[1], PANEL)))
        return result

    def expand(self, S: Array) -> Array:
        """𝔅S𝔅'."""
        result = np.empty((self.shape[0],) * 2)

        def copy(block: RootBlock, rows: Array, panel: slice) -> None:
            result[block.copied[panel]] = self.to_levels(rows[panel])

        def combine(block: RootBlock, rows: Array, panel: slice) -> None:
            result[block.combined[panel]] = self.to_levels(product(block.T[panel], rows))

        for block, latent in self._blocks:
            list(share_out(partial(copy, block, S[latent]), spans(len(block.copied), PANEL)))
            list(share_out(partial(combine, block, S[latent]), spans(len(block.combined), PANEL)))
        return result
