"""Z at two bits a call, for the many products of an iterative solve.

A byte holds four markers of one individual, so their part of Zt is one of 256 sums, which is looked up. For Z'v, the
entries of v are added up by byte first. Importing this module imports numba.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sommerpy.base.arrays import Array, spans
from sommerpy.base.memory import require_memory
from sommerpy.genotypes.centred import CentredCalls
from sommerpy.genotypes.storage import ALL, is_missing
from sommerpy.linalg.compiled import compiled

MOST_COLUMNS = 8  # beyond which BLAS is quicker
# Whether each byte has each code at each of its four places: 16 × 256.
HOLDS = np.array([(np.arange(256) >> 2 * place) % 4 == code for place in range(4) for code in range(4)], dtype=float)


@dataclass(frozen=True, eq=False)
class PackedCalls(CentredCalls):
    codes: Array  # fours of markers × individuals. The code 3 is a missing call
    values: Array  # the entry of Z for each marker and code, and zeros up to a multiple of 16 markers

    @classmethod
    def of(cls, Z: CentredCalls) -> CentredCalls:
        """Z itself, unless every call is 0, 1, 2 or missing."""
        n, p = Z.calls.shape
        padded = p + -p % 16
        require_memory(n * padded / 4, "Holding the genotypes at two bits a call", "Use fewer markers, or APY.")
        codes = np.zeros((padded // 4, n), np.uint8)
        for markers in spans(p, 4 * max(2**22 // n, 1)):
            calls = Z.calls.read(ALL, markers)
            missing = is_missing(calls)
            if not (missing | (calls == 0) | (calls == 1) | (calls == 2)).all():
                return Z
            slab = np.where(missing, 3, calls).astype(np.uint8).T
            for place in range(4):
                part = slab[place::4]
                codes[markers.start // 4 :][: len(part)] |= part << 2 * place
        values = np.zeros((padded, 4))
        values[:p, :3] = np.arange(3) - Z.centres[:, None]
        values[:p, 3] = 0.0 if Z.fill is None else Z.fill - Z.centres
        return cls(Z.calls, Z.centres, Z.fill, codes, values)

    def times(self, T: Array) -> Array:
        if T.shape[1] > MOST_COLUMNS:
            return super().times(T)
        T = np.pad(T, ((0, len(self.values) - len(T)), (0, 0)))
        return np.column_stack([_look_up(self.codes, (self.values * t[:, None]).reshape(-1, 16) @ HOLDS) for t in T.T])

    def transposed_times(self, V: Array) -> Array:
        if V.shape[1] > MOST_COLUMNS:
            return super().transposed_times(V)
        by_code = [_add_up(self.codes, np.ascontiguousarray(v, float)) @ HOLDS.T for v in V.T]
        columns = [(self.values * sums.reshape(-1, 4)).sum(axis=1) for sums in by_code]
        return np.column_stack(columns)[: len(self.centres)]


@compiled(nogil=True)
def _look_up(codes: Array, sums: Array) -> Array:
    total = np.zeros(codes.shape[1])
    for g in range(0, len(codes), 4):
        for i in range(len(total)):
            first = sums[g, codes[g, i]] + sums[g + 1, codes[g + 1, i]]
            second = sums[g + 2, codes[g + 2, i]] + sums[g + 3, codes[g + 3, i]]
            total[i] += first + second
    return total


@compiled(nogil=True)
def _add_up(codes: Array, v: Array) -> Array:
    sums = np.zeros((len(codes), 256))
    for g in range(0, len(codes), 4):
        for i in range(len(v)):
            entry = v[i]
            # Reading all four before any store is three times as quick.
            a, b, c, d = codes[g, i], codes[g + 1, i], codes[g + 2, i], codes[g + 3, i]
            sums[g, a] += entry
            sums[g + 1, b] += entry
            sums[g + 2, c] += entry
            sums[g + 3, d] += entry
    return sums
