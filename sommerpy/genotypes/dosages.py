"""Reading a table of marker calls as allele dosages from 0 to the ploidy, whatever its coding."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array
from sommerpy.base.checks import choice, whole_number
from sommerpy.base.labels import distinct_labels
from sommerpy.base.memory import require_memory
from sommerpy.base.messages import few
from sommerpy.genotypes.storage import MISSING, is_missing, slabs

NOT_MARKERS = {"id", "fid", "iid", "pat", "mat", "sire", "dam", "sex", "phenotype"}
SLACK = 1e-6  # imputed dosages overshoot their range by rounding


@dataclass(frozen=True, eq=False)
class Dosages:
    """Individuals × markers. Whole dosages take one byte each."""

    labels: pd.Index
    names: pd.Index
    calls: Array
    ploidy: int
    coding: str  # of the table that was read
    alleles: pd.Index | None  # the counted allele of each marker, if it is known

    def filled(self, markers: slice, means: Array) -> Array:
        """Some markers as floats, a missing call taking its marker's mean."""
        part = self.calls[:, markers]
        return np.where(is_missing(part), means[markers], part)

    def tally(self) -> tuple[Array, Array, Array]:
        """For each marker: its mean, its number of missing calls, and whether it varies."""
        means, missing, varies = (
            np.zeros(len(self.names)),
            np.zeros(len(self.names), int),
            np.zeros(len(self.names), bool),
        )
        for j in slabs(*self.calls.shape):
            part, present = self.calls[:, j], ~is_missing(self.calls[:, j])
            known, count = np.where(present, part, 0), present.sum(axis=0)
            means[j], missing[j] = known.sum(axis=0, dtype=float) / np.maximum(count, 1), len(part) - count
            varies[j] = known.max(axis=0) > np.where(present, part, self.ploidy).min(axis=0)
        return means, missing, varies

    def take(self, markers: Array) -> Dosages:
        alleles = None if self.alleles is None else self.alleles[markers]
        return Dosages(self.labels, self.names[markers], self.calls[:, markers], self.ploidy, self.coding, alleles)

    def require_calls(self, who: str) -> None:
        empty = np.logical_and.reduce([is_missing(self.calls[:, j]).all(axis=1) for j in slabs(*self.calls.shape)])
        if empty.any():
            raise ValueError(
                f"{who}: {empty.sum():,} individuals have no call at any marker in use ({few(self.labels[empty])}). "
                "Remove them from the table."
            )


def as_table(markers: Any, who: str) -> tuple[pd.DataFrame, pd.Series | None]:
    """The calls as a frame, and the counted alleles by marker name if the input carries them."""
    if type(markers).__module__.partition(".")[0] == "bed_reader":
        require_memory(6.0 * markers.iid_count * markers.sid_count, f"{who}: reading the file", "Use grm_matrix.")
        table = pd.DataFrame(markers.read(dtype="float32"), markers.iid, markers.sid, copy=False)
        return table, pd.Series(markers.allele_1, markers.sid)
    if not isinstance(markers, pd.DataFrame) or markers.empty:
        raise ValueError(
            f"{who}: give a data frame with the individuals' ids in its index and one column for each marker, as in "
            "pd.DataFrame(M, index=ids). Individuals are never matched by position."
        )
    alleles = markers.attrs.get("alleles")
    return markers, None if alleles is None else pd.Series(alleles)


def read_dosages(
    table: pd.DataFrame, alleles: pd.Series | None, ploidy: int, coding: str | None, who: str, usual: str | None = None
) -> Dosages:
    """`usual` is the coding to assume where the calls would fit several."""
    ploidy = whole_number("ploidy", ploidy, most=100)
    labels = distinct_labels(table.index, len(table), who, "ids")
    names = distinct_labels(table.columns, table.shape[1], who, "marker names")
    values = _numbers(table, who)
    low, high = np.fmin.reduce(values, axis=0).astype(float), np.fmax.reduce(values, axis=0).astype(float)
    ranges = {"dosage": (0, ploidy), "centred": (-ploidy / 2, ploidy / 2), "binary": (0, 1)}
    misfits = {name: (low < least - SLACK) | (high > most + SLACK) for name, (least, most) in ranges.items()}
    if coding is None:
        coding = _evident_coding(misfits, ploidy, usual, who)
    choice("coding", coding, ranges)
    least, most = ranges[coding]
    if (bad := misfits[coding]).any():
        odd = np.unique(np.r_[low[low < least - SLACK], high[high > most + SLACK]])
        raise ValueError(
            f"{who}: {bad.sum():,} columns ({few(names[bad])}) hold values such as {few(odd, 3)}, outside the range "
            f"{least:g} to {most:g}. Write a missing call as NaN, leave out columns that are not markers, and state "
            "ploidy= for a polyploid."
        )
    calls = _rescaled(values, least, ploidy / (most - least), ploidy)
    counted = None if alleles is None else pd.Index(alleles.reindex(table.columns).to_numpy())
    return Dosages(labels, names, calls, ploidy, coding, counted)


def _numbers(table: pd.DataFrame, who: str) -> Array:
    if extra := [name for name in table.columns if str(name).lower() in NOT_MARKERS]:
        raise ValueError(
            f"{who}: the columns {few(extra)} are not markers. Put the ids in the index and drop the rest."
        )
    dtypes = set(table.dtypes)
    if all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes):
        return table.to_numpy(np.result_type(np.int8, *dtypes))
    try:
        return table.astype(float).to_numpy() if object not in dtypes else table.fillna(np.nan).to_numpy(float)
    except (TypeError, ValueError):
        text = [name for name, calls in table.items() if pd.to_numeric(calls, errors="coerce").count() < calls.count()]
        raise ValueError(
            f"{who}: {len(text):,} columns hold text ({few(text)}). Put the ids in the index, count one allele of "
            "each marker as 0, 1 or 2, and write a missing call as NaN."
        ) from None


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


def _rescaled(values: Array, origin: float, step: float, ploidy: int) -> Array:
    """(values − origin) × step, as a copy in one byte each if they are all whole."""

    def slab(markers: slice) -> Array:
        return np.clip((values[:, markers].astype(float) - origin) * step, 0, ploidy)

    if values.dtype.kind == "i" and origin % 1 == 0 and step % 1 == 0:
        return (values.astype(np.int8, order="F") - int(origin)) * int(step)
    packed = np.empty(values.shape, np.int8, order="F")
    for markers in slabs(*values.shape):
        part = np.nan_to_num(slab(markers), copy=False, nan=MISSING)
        packed[:, markers] = part
        if (packed[:, markers] != part).any():
            return slab(slice(None))
    return packed
