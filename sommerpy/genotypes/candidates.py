"""The genotypes of new individuals, matched to those of a training set."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.base.labels import distinct_labels, keys, locate, near_misses
from sommerpy.base.messages import few
from sommerpy.genotypes.alleles import correspondence
from sommerpy.genotypes.genotypes import Genotypes
from sommerpy.genotypes.reading import MarkerTable, as_table, read_dosages
from sommerpy.genotypes.storage import Calls, is_missing

WHO = "New genotypes"


def read_candidates(markers: Any, coding: str | None, training: Genotypes, matters: Array) -> Genotypes:
    """New individuals at the training set's markers, in its order, and counting its alleles.

    The alleles of a marker that does not matter, since it can have no effect, need not match.
    """
    table = _at_training_markers(as_table(markers, WHO), training)
    new = read_dosages(table, training.ploidy, coding, WHO, usual=training.coding)
    new.require_calls(WHO)
    is_named = np.zeros(len(matters), dtype=bool)
    if training.alleles is not None and new.alleles is not None:
        old_names = training.alleles.spelt(training.frequencies)
        new_names = new.alleles.spelt(new.frequencies)
        same, swapped, unmatched = correspondence(old_names, new_names)
        _require_matched(unmatched & matters, training, old_names, new_names)
        new = _recoded(new, swapped)
        is_named = same | swapped
    _require_unswapped(training, new, is_named)
    return replace(new, alleles=training.alleles)


def _at_training_markers(table: MarkerTable, training: Genotypes) -> MarkerTable:
    wanted = distinct_labels(training.names, len(training.names), WHO, "training markers' names")
    useful = np.flatnonzero(keys(table.frame.columns).isin(keys(wanted)))
    names = distinct_labels(table.frame.columns[useful], len(useful), WHO, "marker names")
    positions = locate(wanted, names)
    in_rows = locate(table.frame.index, wanted) >= 0
    if in_rows.sum() > len(useful):
        raise ValueError(f"{WHO}: the table looks transposed. Individuals belong in its rows, markers in columns.")
    absent = wanted[positions < 0]
    if len(absent):
        advice = near_misses(absent, table.frame.columns)
        advice = advice or "Genotype or impute them, or fit again with the shared markers."
        raise ValueError(f"{WHO}: {len(absent):,} of the training markers are missing ({few(absent)}). {advice}")
    return table.take(useful[positions])


def _require_matched(unmatched: Array, training: Genotypes, old: tuple[Array, Array], new: tuple[Array, Array]) -> None:
    if not unmatched.any():
        return
    first = unmatched.argmax()
    theirs, ours = ("/".join(side[first] or "?" for side in names) for names in (old, new))
    raise ValueError(
        f"{WHO}: the alleles of {unmatched.sum():,} markers ({few(training.names[unmatched])}) cannot be matched. The "
        f"first is {ours} here and {theirs} in the training set. Name both alleles, from the same strand and in the "
        "same way in both tables, or fit again without those markers."
    )


def _recoded(new: Genotypes, swapped: Array) -> Genotypes:
    """With the other allele counted at these markers."""
    if not swapped.any():
        return new
    calls = new.calls.read().copy()
    counts = calls[:, swapped]
    calls[:, swapped] = np.where(is_missing(counts), counts, new.ploidy - counts)
    return replace(new, calls=Calls(calls))


def _require_unswapped(training: Genotypes, new: Genotypes, is_named: Array) -> None:
    """By their frequencies, for the markers whose names have not settled it."""
    varies = training.tally.varies  # a constant marker has no frequency to compare
    p = training.frequencies[varies]
    q = new.frequencies[varies]
    q = np.where(np.isnan(q), p, q)
    # 0.1.0 saved the first allele of a PLINK file as the counted one, even if the file was read by the second.
    if training.alleles is not None and training.alleles.other is None and all_turned(p, q).any():
        raise ValueError(
            f"{WHO}: the markers evidently count other alleles than those that the saved fit names. "
            "Build G again from the training markers, and fit again."
        )
    suspects = training.names[varies][_mirrored(p, q) & ~is_named[varies]]
    if len(suspects):
        raise ValueError(
            f"{WHO}: {len(suspects):,} markers ({few(suspects)}) evidently count another allele than in the training "
            "set. Recode them, or name the counted alleles of both tables in attrs['alleles']."
        )


def all_turned(p: Array, q: Array) -> Array:
    """The markers whose rare allele has turned common, if that has happened all over."""
    rare = np.abs(p - 0.5) > 0.25
    minor = np.where(p < 0.5, q, 1 - q)
    is_all_over = rare.sum() >= 20 and minor[rare].mean() > 0.6
    return rare & (minor > 0.5) & is_all_over


def _mirrored(p: Array, q: Array) -> Array:
    """Markers whose new frequency q is evidently 1 − p.

    One family or one line may be fixed for a rare allele, so a single marker proves nothing unless the new
    individuals resemble the training set at the others.
    """
    turned = all_turned(p, q)
    if turned.any():
        return turned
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
