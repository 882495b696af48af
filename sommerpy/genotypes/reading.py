"""From what users have to `Genotypes`.

`read_counts` leaves counts from 0 to 2 where they are. `read_dosages` copies a table of any coding and ploidy.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array
from sommerpy.base.checks import choice, whole_number
from sommerpy.base.frames import as_pandas
from sommerpy.base.labels import as_index, distinct_labels, plain
from sommerpy.base.memory import require_memory
from sommerpy.base.messages import counted, few
from sommerpy.genotypes import plink
from sommerpy.genotypes.alleles import Alleles, named_alleles
from sommerpy.genotypes.genotypes import Genotypes, is_outside
from sommerpy.genotypes.storage import ALL, MISSING, Calls, DaskCalls, PlinkCalls, in_bytes, is_missing, unmasked

NOT_MARKERS = {"id", "fid", "iid", "pat", "mat", "sire", "dam", "sex", "phenotype"}
SMALL_BYTES = 2**24  # an array up to this size is copied, so that later edits do not reach it


class MarkerTable(NamedTuple):
    """Calls in memory, as they were coded, with what their source says of them."""

    frame: pd.DataFrame
    alleles: Alleles | None
    ploidy: int | None = None  # of a source that is known to hold dosages

    def take(self, markers: Array) -> MarkerTable:
        alleles = None if self.alleles is None else self.alleles.take(markers)
        return MarkerTable(self.frame.iloc[:, markers], alleles, self.ploidy)


def read_counts(M: Any, labels: Any, who: str) -> Genotypes:
    """An array, a frame, a memory map, a Dask array or the autosomes of a PLINK file. `labels` replaces its own."""
    M = as_pandas(M, labelled=True)
    if _library(M) == "bed_reader":
        calls, own_labels, names, alleles = _from_plink(M, plink.autosomal(M))
    elif isinstance(M, pd.DataFrame):
        calls = _stored(_numbers(M, who))
        own_labels = M.index
        names = as_index(M.columns)
        alleles = named_alleles(M, who)
    else:
        calls = _stored(M)
        own_labels, names = map(pd.RangeIndex, calls.shape)
        alleles = None
    labels = distinct_labels(own_labels if labels is None else labels, calls.shape[0], who)
    genotypes = Genotypes(calls, labels, names, alleles)
    _require_counts(genotypes, who)
    return genotypes


def as_table(markers: Any, who: str, labels: Any = None, autosomes_only: bool = False) -> MarkerTable:
    """A frame, a PLINK file or `Genotypes`, and with `labels` an array too."""
    if isinstance(markers, MarkerTable):
        return markers
    if isinstance(markers, Genotypes):
        return _in_memory(markers.calls, markers.labels, markers.names, markers.alleles, markers.ploidy, who)
    if _library(markers) == "bed_reader":
        kept = plink.autosomal(markers) if autosomes_only else np.ones(markers.sid_count, dtype=bool)
        table = _in_memory(*_from_plink(markers, kept), 2, who)
    else:
        frame = _frame(markers, who, has_labels=labels is not None)
        distinct_labels(frame.columns, frame.shape[1], who, "marker names")
        table = MarkerTable(frame, named_alleles(frame, who))
    if labels is None:
        return table
    return table._replace(frame=table.frame.set_axis(distinct_labels(labels, len(table.frame), who)))


class Omissions(NamedTuple):
    """What reading a source for a relationship leaves out, and the words that tell of what it did."""

    markers: pd.Index
    remarks: str


def omissions(source: Any, has_labels: bool) -> Omissions:
    if _library(source) != "bed_reader":
        return Omissions(pd.RangeIndex(0), "")
    left_out = ~plink.autosomal(source)
    remarks = ""
    if left_out.any():
        chromosomes = few(pd.unique(source.chromosome[left_out]))
        remarks += f", autosomes only ({counted(left_out.sum(), 'marker')} on {chromosomes} left out)"
    if not has_labels and source.iid is not None and not pd.Index(source.iid).is_unique:
        remarks += ", ids written as fid_iid"
    return Omissions(plink.marker_names(source)[left_out], remarks)


def read_dosages(table: MarkerTable, ploidy: int, coding: str | None, who: str, usual: str | None = None) -> Genotypes:
    """`usual` is the coding to assume where the calls would fit several."""
    ploidy = whole_number("ploidy", ploidy, most=100)
    if table.ploidy not in (None, ploidy):
        raise ValueError(f"{who}: these calls are of ploidy {table.ploidy}, but the ploidy must be {ploidy}.")
    if table.ploidy is not None:
        usual = "dosage"
    labels = distinct_labels(table.frame.index, len(table.frame), who, "ids")
    names = plain(as_index(table.frame.columns))
    values = in_bytes(_numbers(table.frame, who))
    as_coded = Genotypes(Calls(values), labels, names, table.alleles, ploidy)
    tally = as_coded.tally

    ranges = {"dosage": (0, ploidy), "centred": (-ploidy / 2, ploidy / 2), "binary": (0, 1)}
    misfits = {name: tally.outside(*ends) for name, ends in ranges.items()}
    if coding is None:
        coding = _evident_coding(misfits, ploidy, usual, who)
    least, most = ranges[choice("coding", coding, ranges)]
    bad = misfits[coding]
    if bad.any():
        extremes = np.unique([tally.low, tally.high])
        odd = extremes[is_outside(extremes, least, most)]
        raise ValueError(
            f"{who}: {bad.sum():,} columns ({few(names[bad])}) hold values such as {few(odd, 3)}, outside the range "
            f"{least:g} to {most:g}. Write a missing call as NaN, leave out columns that are not markers, and state "
            "ploidy= for a polyploid."
        )
    return replace(as_coded, calls=Calls(_rescaled(values, least, most, ploidy)), coding=coding)


def _library(source: object) -> str:
    """By name, so that neither optional package is imported."""
    return type(source).__module__.partition(".")[0]


def _from_plink(bed: Any, kept: Array) -> tuple[Calls, pd.Index, pd.Index, Alleles | None]:
    positions = np.flatnonzero(kept)
    alleles = plink.alleles(bed)
    names = plink.marker_names(bed)[positions]
    return PlinkCalls(bed, positions), plink.individuals(bed), names, alleles and alleles.take(positions)


def _in_memory(
    calls: Calls, labels: pd.Index, names: pd.Index, alleles: Alleles | None, ploidy: int, who: str
) -> MarkerTable:
    require_memory(3.0 * len(labels) * len(names), f"{who}: reading the calls", "Use grm_matrix.")
    return MarkerTable(pd.DataFrame(calls.read(), labels, names, copy=False), alleles, ploidy)


def _frame(markers: Any, who: str, has_labels: bool) -> pd.DataFrame:
    if has_labels and isinstance(markers, np.ndarray) and markers.ndim == 2:
        markers = pd.DataFrame(unmasked(markers), copy=False)
    frame = as_pandas(markers, labelled=True)
    if not isinstance(frame, pd.DataFrame) or frame.empty:
        raise ValueError(
            f"{who}: give a data frame with the individuals' ids in its index and one column for each marker, as in "
            "pd.DataFrame(M, index=ids). Individuals are never matched by position."
        )
    return frame


def _numbers(table: pd.DataFrame, who: str) -> Array:
    extra = [name for name in table.columns if str(name).lower() in NOT_MARKERS]
    if extra:
        raise ValueError(
            f"{who}: the columns {few(extra)} are not markers. Put the ids in the index and drop the rest."
        )
    dtypes = set(table.dtypes)
    if all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes):
        return table.to_numpy(np.result_type(bool, *dtypes))
    try:
        if np.dtype(object) in dtypes:
            return np.where(table.isna(), np.nan, table.to_numpy(object)).astype(float)
        return table.astype(float).to_numpy()
    except (TypeError, ValueError):
        text = [name for name, calls in table.items() if _holds_text(calls)]
        raise ValueError(
            f"{who}: {len(text):,} columns hold text ({few(text)}). Put the ids in the index, count one allele of "
            "each marker as 0, 1 or 2, and write a missing call as NaN."
        ) from None


def _holds_text(calls: pd.Series) -> bool:
    return pd.to_numeric(calls, errors="coerce").count() < calls.count()


def _stored(M: Any) -> Calls:
    on_cluster = _library(M) == "dask"
    on_disk = isinstance(M, np.memmap)
    if not (on_cluster or on_disk):
        M = unmasked(M)
    if M.ndim != 2 or M.dtype.kind not in "biuf" or not M.size > 0:
        raise ValueError(
            f"Genotypes must be numbers, with individuals in rows and markers in columns, not {M.dtype} of shape "
            f"{M.shape}. Put the individuals' names in the index, or in labels=."
        )
    if on_cluster:
        return DaskCalls.of(M)
    if on_disk:
        return Calls(M)
    packed = in_bytes(M)
    return Calls(packed.copy() if packed.nbytes <= SMALL_BYTES else packed)


def _require_counts(genotypes: Genotypes, who: str) -> None:
    bad = genotypes.tally.outside(0, 2)
    if not bad.any():
        return
    count = 0
    for markers in genotypes.calls.slabs(len(genotypes.labels)):
        calls = genotypes.calls.read(ALL, markers)
        count += int(np.count_nonzero(is_outside(calls, 0, 2) & ~is_missing(calls)))
    raise ValueError(
        f"{who}: {count:,} calls are not allele counts from 0 to 2 (markers {few(genotypes.names[bad])}). "
        "Add 1 to a -1/0/1 coding, and write a missing call as NaN or -127. For a polyploid, use A_mat with ploidy=."
    )


def _evident_coding(misfits: dict[str, Array], ploidy: int, usual: str | None, who: str) -> str:
    """The coding that fits the most markers."""
    if usual is not None and not misfits[usual].any():
        return usual
    if ploidy > 1 and not misfits["dosage"].any() and not misfits["centred"].any():
        raise ValueError(
            f"{who}: every call lies between 0 and {ploidy / 2:g}, so the coding is ambiguous, and it changes the "
            f"result. State coding='dosage' (0 to {ploidy}), 'centred' ({-ploidy / 2:g} to {ploidy / 2:g}) or "
            "'binary' (0 and 1 for the two homozygotes)."
        )
    return "centred" if misfits["centred"].sum() < misfits["dosage"].sum() else "dosage"


def _rescaled(values: Array, least: float, most: float, ploidy: int) -> Array:
    """A copy of calls that run from `least` to `most`, which runs from 0 to the ploidy."""
    step = round(ploidy / (most - least))
    stays_whole = values.dtype.kind != "f" and least % 1 == 0
    dosages = values.astype(np.int8 if stays_whole else float)
    dosages -= dosages.dtype.type(least)
    dosages *= step
    dosages.clip(0, ploidy, out=dosages)
    dosages[values == MISSING] = MISSING
    return in_bytes(dosages)
