"""The genotypes of new individuals, matched to those of a training set."""

from __future__ import annotations

from typing import Any

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.base.labels import distinct_labels, locate, near_misses
from sommerpy.base.messages import few
from sommerpy.genotypes.genotypes import Genotypes
from sommerpy.genotypes.reading import as_table, read_dosages

WHO = "New genotypes"


def read_candidates(markers: Any, coding: str | None, training: Genotypes) -> Genotypes:
    """The training set's markers, in its order, for the individuals of a frame or a PLINK file."""
    table, alleles = as_table(markers, WHO)
    wanted = distinct_labels(training.names, len(training.names), WHO, "training markers' names")
    names = distinct_labels(table.columns, table.shape[1], WHO, "marker names")
    positions = locate(wanted, names)
    in_rows = locate(table.index, wanted) >= 0
    if in_rows.sum() > (positions >= 0).sum():
        raise ValueError(f"{WHO}: the table looks transposed. Individuals belong in its rows, markers in columns.")
    absent = wanted[positions < 0]
    if len(absent):
        advice = near_misses(absent, names) or "Genotype or impute them, or fit again with the shared markers."
        raise ValueError(f"{WHO}: {len(absent):,} of the training markers are missing ({few(absent)}). {advice}")

    if alleles is not None:
        alleles = alleles[positions]
    new = read_dosages(table.iloc[:, positions], alleles, training.ploidy, coding, WHO, usual=training.coding)
    new.require_calls(WHO)
    swapped = wanted[_swapped(training, new)]
    if len(swapped):
        raise ValueError(
            f"{WHO}: {len(swapped):,} markers ({few(swapped)}) evidently count another allele "
            "than in the training set. Recode them. If they are right, name the counted alleles of both tables "
            "in attrs['alleles']."
        )
    return new


def _swapped(training: Genotypes, new: Genotypes) -> Array:
    """By the alleles' names where both tables give them, and otherwise by their frequencies."""
    varies = training.tally.varies  # a constant marker has no effect to reverse
    p = training.tally.means[varies] / training.ploidy
    q = new.tally.means[varies] / new.ploidy
    suspect = np.zeros(len(varies), dtype=bool)
    suspect[varies] = _mirrored(p, np.where(np.isnan(q), p, q))
    if training.alleles is None or new.alleles is None:
        return suspect
    unnamed = training.alleles.isna() | new.alleles.isna()
    differs = training.alleles.astype(str) != new.alleles.astype(str)
    return np.where(unnamed, suspect, differs & varies)


def _mirrored(p: Array, q: Array) -> Array:
    """Markers whose new frequency q is evidently 1 − p.

    One family or one line may be fixed for a rare allele, so a single marker proves nothing unless the new
    individuals resemble the training set at the others. Rare alleles that have turned common all over always do.
    """
    rare = np.abs(p - 0.5) > 0.25
    minor = np.where(p < 0.5, q, 1 - q)
    if rare.sum() >= 20 and minor[rare].mean() > 0.6:
        return rare & (minor > 0.5)
    common = np.abs(p - 0.5) < 0.35
    if common.sum() < 20:
        return np.zeros(len(p), dtype=bool)
    sd = np.sqrt(np.abs(p * (1 - p)))
    gap = np.abs(q - p)
    mirrored_gap = np.abs(1 - q - p)
    least_gap = np.minimum(gap, mirrored_gap)  # whichever allele counts
    drift = 1.48 * np.median(least_gap[common] / sd[common])
    far = gap > np.maximum(0.4, 10 * drift * sd)
    return far & (mirrored_gap < gap / 3) & (drift < 0.2)
