"""What PLINK's .fam and .bim files say, through bed-reader, which gives None for what it was told to skip."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array
from sommerpy.genotypes.alleles import Alleles

# Numbers are autosomes: 23 is the X of people, but not of cattle, sheep or salmon.
NOT_AUTOSOMES = ["X", "Y", "XY", "PAR1", "PAR2", "Z", "W", "M", "MT", "PT", "PLTD"]


def individuals(bed: Any) -> pd.Index:
    """By `iid`, or all by ``fid_iid`` if families share one."""
    if bed.iid is None:
        return pd.RangeIndex(bed.iid_count)
    labels = pd.Index(bed.iid)
    if labels.is_unique or bed.fid is None:
        return labels
    with_family = pd.Index(bed.fid) + "_" + labels
    return with_family if with_family.is_unique else labels


def marker_names(bed: Any) -> pd.Index:
    """By `sid`. A marker without one is ``chromosome:position``, and then its alleles if others share that place."""
    if bed.sid is None:
        return pd.RangeIndex(bed.sid_count)
    names = pd.Index(bed.sid)
    if bed.chromosome is None or bed.bp_position is None:
        return names
    is_nameless = (names == ".") & (bed.bp_position > 0)
    if not is_nameless.any():
        return names
    names = names.where(~is_nameless, _chromosomes(bed) + ":" + pd.Index(bed.bp_position).astype(str))
    if bed.allele_1 is None or bed.allele_2 is None:
        return names
    first, second = np.sort([bed.allele_1, bed.allele_2], axis=0)
    return names.where(~(is_nameless & names.duplicated(keep=False)), names + ":" + first + ":" + second)


def alleles(bed: Any) -> Alleles | None:
    if bed.allele_1 is None and bed.allele_2 is None:
        return None
    first, second = (pd.Index([None] * bed.sid_count if a is None else a) for a in (bed.allele_1, bed.allele_2))
    return Alleles(first, second) if bed.count_A1 else Alleles(second, first)


def autosomal(bed: Any) -> Array:
    """A mask of the markers. A file with no autosome was cut down on purpose, and is kept whole."""
    everything = np.ones(bed.sid_count, dtype=bool)
    if bed.chromosome is None:
        return everything
    chromosomes = _chromosomes(bed).str.upper()
    is_ten = (chromosomes == "X") & ("IX" in chromosomes)  # in Roman numerals
    on_autosome = ~chromosomes.isin(NOT_AUTOSOMES) | is_ten
    return on_autosome if on_autosome.any() else everything


def _chromosomes(bed: Any) -> pd.Index:
    return pd.Index(bed.chromosome).str.replace(r"(?i)^chr", "", regex=True)
