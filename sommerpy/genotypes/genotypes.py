"""Marker calls with what they mean, and their summary by marker."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array
from sommerpy.base.messages import few
from sommerpy.genotypes.alleles import Alleles
from sommerpy.genotypes.storage import ALL, MISSING, Calls, SomeCalls, is_missing

SLACK = 1e-6  # imputed dosages overshoot their range by rounding


class Tally(NamedTuple):
    """One entry for each marker. A marker without a call has NaN for its mean and its extremes."""

    means: Array
    missing: Array  # the number of missing calls
    low: Array
    high: Array

    @property
    def varies(self) -> Array:
        return self.high > self.low

    def outside(self, least: float, most: float) -> Array:
        """Whether each marker has a call beyond this range."""
        return is_outside(self.low, least, most) | is_outside(self.high, least, most)


def is_outside(values: Array, least: float, most: float) -> Array:
    return (values < least - SLACK) | (values > most + SLACK)


def exceeds_MAF(p: Array, min_MAF: float) -> Array:
    """The margin makes a frequency of exactly min_MAF go the same way whichever allele is counted."""
    return np.minimum(p, 1 - p) > min_MAF + 1e-12


@dataclass(frozen=True, eq=False)
class Genotypes:
    """Individuals × markers: the copies of each marker's counted allele, from 0 to the ploidy."""

    calls: Calls
    labels: pd.Index
    names: pd.Index  # of the markers
    alleles: Alleles | None = None  # if the input named them
    ploidy: int = 2
    coding: str = "dosage"  # of the table that was read

    @cached_property
    def tally(self) -> Tally:
        n, p = self.calls.shape
        sums = np.zeros(p)
        missing = np.zeros(p, dtype=int)
        low = np.full(p, np.nan)
        high = np.full(p, np.nan)
        for _, markers, part in self.calls.visit(lambda *_: _tally_block):
            sums[markers] += part[0]
            missing[markers] += part[1].astype(int)
            low[markers] = np.fmin(low[markers], part[2])
            high[markers] = np.fmax(high[markers], part[3])
        means = sums / np.where(missing < n, n - missing, np.nan)
        return Tally(means, missing, low, high)

    @property
    def frequencies(self) -> Array:
        """Of each marker's counted allele, among its calls."""
        return self.tally.means / self.ploidy

    def common(self, min_MAF: float, who: str) -> Array:
        """Whether each marker varies, with a minor allele frequency above `min_MAF`."""
        if not 0 <= min_MAF < 0.5:
            raise ValueError(f"{who}: min_MAF must be at least 0 and below 0.5, not {min_MAF!r}.")
        return self.tally.varies & exceeds_MAF(self.frequencies, min_MAF)

    def take(self, markers: Array) -> Genotypes:
        """The markers at these positions, in memory."""
        calls = Calls(self.calls.read()[:, markers])
        alleles = None if self.alleles is None else self.alleles.take(markers)
        return replace(self, calls=calls, names=self.names[markers], alleles=alleles)

    def among(self, individuals: Array) -> Genotypes:
        """The individuals at these distinct, rising positions. Their calls stay where they are."""
        if len(individuals) == len(self.labels):
            return self
        return replace(self, calls=SomeCalls(self.calls, individuals), labels=self.labels[individuals])

    def require_calls(self, who: str) -> None:
        """Refuse individuals whose every call is missing."""
        if not self.tally.missing.all():
            return
        empty = np.ones(len(self.labels), dtype=bool)
        for markers in self.calls.slabs(len(empty)):
            empty &= is_missing(self.calls.read(ALL, markers)).all(axis=1)
        if empty.any():
            raise ValueError(
                f"{who}: {empty.sum():,} individuals have no call at any marker in use ({few(self.labels[empty])}). "
                "Remove them from the table."
            )


def _tally_block(block: Array) -> Array:
    """Four rows: the sum of each marker's calls, the number that are missing, the lowest and the highest."""
    return np.hstack([_tally_slab(block[:, markers]) for markers in Calls(block).slabs(len(block))])


def _tally_slab(calls: Array) -> Array:
    low = calls.min(axis=0)
    high = np.fmax.reduce(calls, axis=0)
    count = np.zeros(len(low))
    if not (low > MISSING).all():  # NaN fails this too
        missing = is_missing(calls)
        count = missing.sum(axis=0)
        low = np.where(missing, high, calls).min(axis=0)
        calls = np.where(missing, 0, calls)
    with np.errstate(invalid="ignore"):  # infinite calls are refused later, by their range
        sums = calls.sum(axis=0, dtype=float)
    extremes = np.where(count < len(calls), [low, high], np.nan)
    return np.vstack([sums, count, extremes])
