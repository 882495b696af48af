"""The dense roots of known matrices, applied to dense equations as a whole and never to the records.

𝔅 = diag(I, I ⊗ B, …) carries the latent effects to the levels. Where B = [I; T] only T is multiplied.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array, Matrix, dense, spans
from sommerpy.linalg.products import product
from sommerpy.linalg.threads import share_out

PANEL = 32, 256  # the fewest and most rows at a time, so that no copy of the whole matrix is made


@dataclass(frozen=True, eq=False)
class RootBlock:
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

    @cached_property
    def _order(self) -> Array:
        """Where each row of B lies in [I; T]."""
        return np.argsort(np.append(self.copied, self.combined))

    def panels(self, rows: int) -> list[slice]:
        """A product with a tall T wants many rows at a time. Mere copying is quickest in the cache."""
        return spans(rows, int(np.clip(len(self.combined), *PANEL)))

    def to_latent(self, M: Array, out: Array) -> None:
        """MB."""
        copied = M.take(self.copied, axis=1) if len(self.copied) else 0.0
        np.add(copied, product(M.take(self.combined, axis=1), self.T), out=out)

    def to_levels(self, M: Array) -> Array:
        """MB'."""
        combined = product(M, self.T.T)
        return np.hstack([M, combined]).take(self._order, axis=1) if len(self.copied) else combined


class KnownRoots:
    """𝔅, from its diagonal blocks."""

    def __init__(self, blocks: Sequence[RootBlock]) -> None:
        tops, lefts = np.cumsum([(0, 0), *(block.shape for block in blocks)], axis=0).T
        self.shape = int(tops[-1]), int(lefts[-1])
        self._blocks = [
            (block, slice(*rows), slice(*columns))
            for block, rows, columns in zip(blocks, pairwise(tops), pairwise(lefts))
        ]

    def to_latent(self, M: Array, out: Array | None = None) -> Array:
        """M𝔅."""
        result = np.empty((len(M), self.shape[1])) if out is None else out
        for block, levels, latent in self._blocks:
            block.to_latent(M[:, levels], result[:, latent])
        return result

    def to_levels(self, M: Array) -> Array:
        """M𝔅'."""
        return np.hstack([block.to_levels(M[:, latent]) for block, _, latent in self._blocks])

    def restrict(self, C: Array) -> Array:
        """𝔅'C𝔅."""
        result = np.empty((self.shape[1],) * 2)

        def fill(block: RootBlock, source: Array, combined: Array, target: Array, panel: slice) -> None:
            rows = product(block.T[:, panel].T, combined)
            if len(block.copied):
                rows += source[block.copied[panel]]
            self.to_latent(rows, target[panel])

        for block, levels, latent in self._blocks:
            filler = partial(fill, block, C[levels], C[levels][block.combined], result[latent])
            list(share_out(filler, block.panels(block.shape[1])))
        return result

    def expand(self, S: Array) -> Array:
        """𝔅S𝔅'."""
        result = np.empty((self.shape[0],) * 2)

        def copy(block: RootBlock, rows: Array, target: Array, panel: slice) -> None:
            target[block.copied[panel]] = self.to_levels(rows[panel])

        def combine(block: RootBlock, rows: Array, target: Array, panel: slice) -> None:
            target[block.combined[panel]] = self.to_levels(product(block.T[panel], rows))

        for block, levels, latent in self._blocks:
            list(share_out(partial(copy, block, S[latent], result[levels]), block.panels(len(block.copied))))
            list(share_out(partial(combine, block, S[latent], result[levels]), block.panels(len(block.combined))))
        return result
