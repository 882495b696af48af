"""Error variances in a pedigree whose records have no other unknowns, by effective records.

Each individual has k coordinates of unit variance. Those that are inherited follow v = (v_sire + v_dam)/2 + m, with
Var(m) = d, and the others are independent. Its precision is what it learns from `above`, through its parents, plus what
it learns from `below`, from its records and its matings. These are Tier and Meyer's blocks, passed up and down the
generations as in Gaussian belief propagation. For one offspring, with B its block of the equations against its parents,

    K = (1/d + below)⁻¹,      it tells the pair of parents   J − B'KB,      Var = K + KB V B'K

where J is their prior block from this offspring and V their joint variance. Full sibs report to one pair, so the result
is exact unless the pedigree has loops. The relationship of two mates is such a loop. What the records leave unknown of
it is added to d.

Stacks of blocks are k × k × count, so that NumPy runs along the individuals.
"""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from sommerpy.base.arrays import Array

ROUNDS = 2  # up and down. A mate's own information arrives in the second
CHUNK_ENTRIES = 2**17


def times(A: Array, B: Array) -> Array:
    return np.asarray(np.einsum("ijn,jkn->ikn", A, B))


def inverted(blocks: Array) -> Array:
    """Gauss and Jordan's elimination, which needs no pivoting in positive definite blocks."""
    A = blocks.copy()
    for j in range(len(A)):
        column = A[:, j].copy()
        A[:, j] = 0.0
        A[j, j] = 1.0
        row = A[j] / column[j]
        A -= column[:, None] * row
        A[j] = row
    return A


def diagonal_blocks(values: Array) -> Array:
    return np.asarray(np.eye(len(values))[:, :, None] * values)


class Families:
    """A pedigree by matings, oldest first. An unknown parent is −1: the spare last place of each array."""

    def __init__(self, parents: Array, variances: Array, generation: Array) -> None:
        self.variances = np.append(variances, 1.0)
        self.mendelian = np.maximum(1 - np.append(variances, 0.0)[parents].sum(axis=0) / 4, 1e-9)
        sire, dam = parents
        is_selfed = sire == dam
        self.parents = np.array([sire, np.where(is_selfed, -1, dam)])
        self.shares = (self.parents >= 0) / np.where(is_selfed, 1.0, 2.0)
        self.from_loops = np.where(is_selfed, 0.0, variances - 1)

        # A reciprocal cross is the same mating.
        is_swapped = self.parents[0] < self.parents[1]
        self.parents[:, is_swapped] = self.parents[::-1, is_swapped]
        self.shares[:, is_swapped] = self.shares[::-1, is_swapped]

        born = np.flatnonzero(generation)
        pair = self.parents[0, born].astype(np.int64) * len(self.variances) + self.parents[1, born]
        order = np.lexsort((pair, generation[born]))
        self.born = born[order]
        firsts = np.flatnonzero(np.diff(pair[order], prepend=-2))
        self.firsts = np.append(firsts, len(born))  # of each mating, and the end
        self._new_generations = np.flatnonzero(np.diff(generation[self.born[firsts]], prepend=0))

    def _chunks(self, k: int) -> list[slice]:
        """Runs of matings within a generation, small enough for the cache."""
        count = len(self.firsts) - 1
        by_size = np.searchsorted(self.firsts, np.arange(0, len(self.born), max(CHUNK_ENTRIES // (4 * k**2), 64)))
        ends = np.unique(np.concatenate([self._new_generations, by_size, [count]]))
        return [slice(*pair) for pair in pairwise(ends)]

    def looped_variances(self) -> Array:
        """The part of each prior variance that the relationships of mates gave its parents."""
        looped = np.zeros(len(self.variances))
        for matings in self._chunks(1):
            born = self.born[self.firsts[matings.start] : self.firsts[matings.stop]]
            looped[born] = self.from_loops[born] + (self.shares[:, born] ** 2 * looped[self.parents[:, born]]).sum(
                axis=0
            )
        return np.asarray(np.maximum(looped[:-1] - self.from_loops, 0.0))

    def error_blocks(self, own: Array, is_inherited: Array, with_parents: Array | None = None) -> Array:
        """From the records' information: on each individual, and between it and its `parents` (k × 2k × count)."""
        flow = _Flow(self, own, is_inherited, with_parents)
        chunks = self._chunks(len(own))
        for matings in (chunks[::-1] + chunks) * ROUNDS:
            flow.update(matings)
        return inverted(flow.above + flow.below)[:, :, :-1]


class _Flow:
    def __init__(self, families: Families, own: Array, is_inherited: Array, with_parents: Array | None) -> None:
        self.families = families
        self.is_inherited = is_inherited[:, None]
        self.with_parents = with_parents
        self.above = diagonal_blocks(np.where(self.is_inherited, 1 / families.variances, 1.0))
        self.below = np.pad(own, ((0, 0), (0, 0), (0, 1)))
        self.told = np.zeros((2, len(own), len(own), len(families.firsts) - 1))  # by each mating to each parent

    def update(self, matings: slice) -> None:
        families = self.families
        k = len(self.above)
        halves = slice(None, k), slice(k, None)
        firsts = families.firsts[matings.start : matings.stop + 1]
        sizes = np.diff(firsts)
        offspring = families.born[firsts[0] : firsts[-1]]
        parents = families.parents.take(families.born[firsts[:-1]], axis=1)
        known = [self.above.take(parent, axis=2) + self.below.take(parent, axis=2) for parent in parents]

        unknown = [np.einsum("iin->in", inverted(P)) / families.variances[i] for P, i in zip(known, parents)]
        from_loops = (
            families.from_loops[offspring] * np.minimum(unknown[0] * unknown[1], 1.0).repeat(sizes, axis=1) ** 2
        )
        precision = 1 / np.where(self.is_inherited, families.mendelian[offspring] + from_loops, 1.0)
        T = np.hstack([diagonal_blocks(self.is_inherited * share[offspring]) for share in families.shares])
        B = -precision[:, None] * T
        J = -times(T.swapaxes(0, 1), B)
        if self.with_parents is not None:
            B += self.with_parents.take(offspring, axis=2)
        below = self.below.take(offspring, axis=2)
        K = inverted(diagonal_blocks(precision) + below)
        KB = times(K, B)

        pair = np.add.reduceat(J - times(B.swapaxes(0, 1), KB), firsts[:-1] - firsts[0], axis=2)
        for half, P, told in zip(halves, known, self.told):
            pair[half, half] += P - told[:, :, matings]
        V = inverted(pair)
        variances = K + times(times(KB, V.repeat(sizes, axis=2)), KB.swapaxes(0, 1))
        self.above[:, :, offspring] = inverted(variances) - below
        for half, P, told, parent in zip(halves, known, self.told, parents):
            news = (inverted(V[half, half]) - P) * (parent >= 0)
            told[:, :, matings] += news
            for cell in np.ndindex(k, k):
                np.add.at(self.below[cell], parent, news[cell])
