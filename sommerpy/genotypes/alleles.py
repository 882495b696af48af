"""The names of each marker's two alleles, and how those of two tables correspond."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array
from sommerpy.base.labels import keys, locate
from sommerpy.base.messages import few

NO_NAME = ["", "0", "."]  # what PLINK 1 and 2 write for an allele that nobody carries
COMPLEMENTS = {"A": "T", "T": "A", "C": "G", "G": "C"}


class Alleles(NamedTuple):
    """One entry for each marker, as the input spelt it. Fits saved by 0.1.0 have no `other`."""

    counted: pd.Index
    other: pd.Index | None

    def take(self, markers: Array) -> Alleles:
        return Alleles(self.counted[markers], None if self.other is None else self.other[markers])

    def spelt(self, frequencies: Array) -> tuple[Array, Array]:
        """Both alleles in capitals, and "" for one that has no name. "0" is a name if somebody carries it."""
        counted = _spelt(self.counted, is_carried=frequencies > 0)
        if self.other is None:
            return counted, np.full(len(counted), "")
        return counted, _spelt(self.other, is_carried=frequencies < 1)


class Correspondence(NamedTuple):
    """Masks of the markers. One that is in none of them lacks names in one table or both."""

    same: Array
    swapped: Array
    unmatched: Array


def named_alleles(table: pd.DataFrame, who: str) -> Alleles | None:
    """A frame's ``attrs["alleles"]``: by marker, the counted allele, or a pair of it and the other."""
    if table.attrs.get("alleles") is None:
        return None
    by_marker = pd.Series(table.attrs["alleles"], dtype=object)
    positions = locate(table.columns, by_marker.index)
    pairs = [tuple(entry) if pd.api.types.is_list_like(entry) else (entry, None) for entry in by_marker]
    if (positions < 0).all() or any(len(pair) != 2 for pair in pairs):
        raise ValueError(
            f"{who}: attrs['alleles'] must map the names of markers ({few(table.columns, 3)}) to the counted allele, "
            "as 'A', or to that and the other allele, as ('A', 'G')."
        )
    counted, other = zip(*pairs, (None, None))  # the last is for the markers that it leaves out
    return Alleles(pd.Index(counted, dtype=object), pd.Index(other, dtype=object)).take(positions)


def correspondence(first: tuple[Array, Array], second: tuple[Array, Array]) -> Correspondence:
    """Of two tables' `spelt` alleles. A marker has two, so any name but one's own is the other allele's."""
    # Alleles on the same side must agree if the tables count alike, and those on opposite sides must differ.
    same = _may_pair(first, second)
    swapped = _may_pair(first, second[::-1])
    names = np.array([*first, *second])
    is_named = (names[:2] != "").any(axis=0) & (names[2:] != "").any(axis=0)
    # A lone A and a lone T could be two alleles, or one that was read from both strands.
    is_lone = (names != "").sum(axis=0) == 2
    complement = pd.Series(names[:2].max(axis=0)).map(COMPLEMENTS).to_numpy(object)
    is_clear = is_named & ~(is_lone & (complement == names[2:].max(axis=0)))
    return Correspondence(is_clear & same, is_clear & swapped & ~same, is_named & ~(is_clear & (same | swapped)))


def _may_pair(first: tuple[Array, Array], second: tuple[Array, Array]) -> Array:
    """Whether the names allow that the tables' first alleles are one, and their second alleles another."""
    agree = [(a == b) | (a == "") | (b == "") for a, b in zip(first, second)]
    differ = [(a != b) | (a == "") for a, b in zip(first, second[::-1])]
    return np.all([*agree, *differ], axis=0)


def _spelt(names: pd.Index, is_carried: Array) -> Array:
    text = keys(names).fillna("").str.strip().str.upper()
    is_real_zero = (text == "0") & is_carried
    return np.where(text.isin(NO_NAME) & ~is_real_zero, "", text.to_numpy(object))
