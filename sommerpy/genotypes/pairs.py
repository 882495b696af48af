"""Comparing the calls of pairs of individuals, 64 markers at a time.

A call is two bits: whether it holds the counted allele, and whether it holds the other. A missing call holds neither.
Where two individuals both have a call, they differ if either bit does, and are opposing homozygotes if both do.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from sommerpy.base.arrays import Array, spans
from sommerpy.base.memory import require_memory
from sommerpy.base.progress import progress_bar
from sommerpy.genotypes.genotypes import Genotypes

WORD = 64  # markers
TILE = 2**15  # words that stay in the cache
# A pair passes a screen if it shares this many of its calls, and at most a quarter of those differ.
FEWEST_SHARED = 16
WELL_SCREENED = 44  # calls in a screen, with which an individual needs no other

Rule = Callable[[Array, Array], Array]
DIFFERENT: Rule = np.bitwise_or
OPPOSED: Rule = np.bitwise_and


@dataclass(frozen=True, eq=False)
class CallBits:
    words: Array  # 2 alleles × individuals × words

    @classmethod
    def of(cls, genotypes: Genotypes, who: str) -> CallBits:
        n, p = genotypes.calls.shape
        require_memory(n * p / 4, f"{who}: holding four calls to a byte", "Check fewer markers: 5,000 are plenty.")
        packed = np.zeros((2, n, 8 * -(-p // WORD)), np.uint8)
        blocks = genotypes.calls.visit(lambda _, markers: partial(_pack, genotypes.ploidy, markers.start % 8))
        for individuals, markers, part in blocks:
            first = markers.start // 8
            packed[:, individuals, first : first + part.shape[2]] |= part
        return cls(packed.view(np.uint64))

    @cached_property
    def called(self) -> Array:
        """Each individual's number of calls."""
        everyone = np.arange(self.words.shape[1])
        return self.count(OPPOSED, everyone, everyone)[1]

    def count(self, rule: Rule, first: Array, second: Array) -> Array:
        """Two rows: for each pair, the markers that meet the rule, and those at which both have a call."""
        counts = np.zeros((2, len(first)), dtype=int)
        for run in spans(len(first), max(TILE // self.words.shape[2], 1)):
            by_word = _compare(rule, self.words[:, first[run]], self.words[:, second[run]])
            counts[:, run] = np.sum(by_word, axis=2)
        return counts

    def duplicates(self, limit: float, information: Array) -> Array:
        """Four rows: the two of each pair that differs at no more than this share of its calls, and its `count`."""
        found = [np.empty((4, 0), dtype=int)]
        for first, second in self._similar(information):
            different, compared = self.count(DIFFERENT, first, second)
            table = np.array([np.minimum(first, second), np.maximum(first, second), different, compared])
            found.append(table[:, (compared >= WORD) & (different <= limit * compared)])
        return np.unique(np.hstack(found), axis=1)

    def _similar(self, information: Array) -> Iterator[tuple[Array, Array]]:
        """The pairs that pass a screen of one word of informative markers.

        One screen serves nearly everyone. Those with few calls in it, from a poor sample or another chip, get
        further screens from among the calls that they do have.
        """
        everyone = np.arange(len(self.called))
        is_waiting = self.called >= WORD
        while is_waiting.any():
            screen = self._screen(int(np.argmax(self.called * is_waiting)), information)
            is_served = is_waiting & (np.bitwise_count(screen[0] | screen[1]) >= WELL_SCREENED)
            is_waiting &= ~is_served
            # With the served first, each need look only at those after it.
            order = np.append(everyone[is_served], everyone[~is_served])
            screen = screen.take(order, axis=1)
            for i in progress_bar(range(is_served.sum()), is_served.sum(), "individual"):
                different, compared = _compare(DIFFERENT, screen[:, i], screen[:, i + 1 :])
                partners = order[i + 1 :][(compared >= FEWEST_SHARED) & (different <= compared // 4)]
                if len(partners):
                    yield np.full(len(partners), order[i]), partners

    def _screen(self, individual: int, information: Array) -> Array:
        """Everyone's word of markers that this individual has: the best of each stretch, as neighbours are linked."""
        packed = self.words.view(np.uint8)
        available = np.flatnonzero(np.unpackbits(packed[0, individual] | packed[1, individual]))
        worth = information[available]
        good = available[worth >= np.sort(worth)[-WORD] / 2]
        chosen = np.array([stretch[information[stretch].argmax()] for stretch in np.array_split(good, WORD)])
        bits = packed.take(chosen // 8, axis=2) & (128 >> chosen % 8).astype(np.uint8)
        return np.packbits(bits, axis=2).view(np.uint64)[:, :, 0]


def _pack(ploidy: int, offset: int, calls: Array) -> Array:
    """A block's bytes, `offset` bits in. A dosage counts as its nearest call, and NaN fails every comparison."""
    holds = np.zeros((2, len(calls), offset + calls.shape[1]), dtype=bool)
    whole = np.ascontiguousarray(calls.round() if calls.dtype.kind == "f" else calls)
    holds[0, :, offset:] = whole > 0
    holds[1, :, offset:] = (whole >= 0) & (whole < ploidy)
    return np.packbits(holds, axis=2)


def _compare(rule: Rule, a: Array, b: Array) -> tuple[Array, Array]:
    both_called = (a[0] | a[1]) & (b[0] | b[1])
    meets = rule(a[0] ^ b[0], a[1] ^ b[1]) & both_called
    return np.bitwise_count(meets), np.bitwise_count(both_called)
