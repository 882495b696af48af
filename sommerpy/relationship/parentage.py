"""Reading a table of individuals and their parents, and everything that can be wrong with one."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from sommerpy.base.arrays import Array, Sparse
from sommerpy.base.frames import as_pandas, layout_advice, require_frame
from sommerpy.base.labels import (
    PLACEHOLDERS,
    SCIENTIFIC,
    Labels,
    as_index,
    distinct_labels,
    in_full,
    joint_codes,
    keys,
    locate,
    near_misses,
    plain,
    require_levels,
)
from sommerpy.base.messages import few

SPREADSHEET_DIGITS = 6  # all that a spreadsheet keeps of a number from 10¹¹ on, when it writes text
EMPTIED_GROUPS = "emptied_groups"  # in a frame's attrs: groups that trimming left without offspring


class Parentage(NamedTuple):
    labels: pd.Index  # those with a row, in the table's order, then the parents without one
    parents: Array  # 2 × labels: positions of sire and dam, −1 if unknown
    groups: pd.Index
    parent_groups: Array  # 2 × labels: the group that stands in for an unknown parent, or −1
    added: int
    notes: tuple[str, ...]


def read_parentage(frame: pd.DataFrame, groups: Iterable[object] | None) -> Parentage:
    frame = require_frame("pedigree: the table of id, sire and dam", frame)
    ids, *parent_columns = _columns(frame)
    codes, names = joint_codes(ids, *parent_columns)
    own = codes[: len(ids)]
    parents = codes[len(ids) :].reshape(2, -1)
    header = [name for name in frame.columns if isinstance(name, str)]
    if header and (locate(header, names) >= 0).any():
        raise ValueError(
            f"pedigree: the column names {few(header)} hold an id, so a row or the header is out of place. For a file "
            "without a header, use pd.read_csv(..., header=None)."
        )
    _refuse_scientific_twins(names)
    group_labels = _group_labels(groups, frame.attrs.get(EMPTIED_GROUPS, []), names, own)
    unknown = _unknown(names, own, parents)
    if (locate(["sire", "dam"], names[parents[:, 0]].unique()) >= 0).all():
        raise ValueError("pedigree: the first row is a second header. Read the file with header=1.")
    group_of = np.full(len(names) + 1, -1)
    if len(group_labels):
        group_of[locate(group_labels, names)] = np.arange(len(group_labels))
    unknown[group_of >= 0] = False
    parents = np.where(unknown[parents], -1, parents)

    # Codes count up in order of appearance, so those with a row come first.
    rows = np.flatnonzero(np.diff(np.maximum.accumulate(own), prepend=-1))
    conflict = (parents != parents[:, rows[own]]).any(axis=0)
    if conflict.any():
        twice = ids[conflict].unique()
        raise ValueError(f"pedigree: {len(twice):,} ids have rows with different parents: {few(twice)}. Keep one each.")
    individual = ~unknown & (group_of < 0)
    added = names[len(rows) :][individual[len(rows) : -1]]
    position = np.where(individual, np.cumsum(individual) - 1, -1)
    parents = np.pad(parents[:, rows], ((0, 0), (0, len(added))), constant_values=-1)
    labels = plain(ids[rows]).rename(None)
    if len(added):
        labels = labels.append(pd.Index(np.asarray(added))).infer_objects()
    notes = _suspicious_founders(added, names[: len(rows)])
    return Parentage(labels, position[parents].astype(np.int32), group_labels, group_of[parents], len(added), notes)


def _columns(frame: pd.DataFrame) -> list[pd.Index]:
    """By name where the names say so, and otherwise by position."""
    if frame.shape[1] < 3 or frame.empty:
        advice = layout_advice("id", frame) or f" This has {len(frame):,} rows, and the columns {few(frame.columns)}."
        raise ValueError(f"pedigree: give a data frame with one or more rows and the columns id, sire and dam.{advice}")
    names = [str(name).strip().lower() for name in frame.columns]
    named = {role: names.index(role) for role in ("id", "sire", "dam") if role in names}
    if "id" not in named and str(frame.index.name).lower() in ("id", "animal"):
        raise ValueError(f"pedigree: {frame.index.name!r} is the index, not a column. Call reset_index() first.")
    rest = (k for k in range(len(names)) if k not in named.values())
    chosen = [named[role] if role in named else next(rest) for role in ("id", "sire", "dam")]
    # A file's row numbers come first, under no name, and would pass for ids.
    may_be_shifted = max(chosen) > 2 or names[0] in ("unnamed: 0", "index")
    if len(named) < 3 and len(names) > 3 and may_be_shifted:
        raise ValueError(
            f"pedigree: it is unclear which of {few(frame.columns, 9)} are the individual and its parents. Name them "
            "id, sire and dam, or pass only these three, in that order."
        )
    table = frame.iloc[:, chosen]
    if table.iloc[:, 0].hasnans and table.notna().to_numpy().any():
        table = table.dropna(how="all")  # the empty rows of a spreadsheet
    return [as_index(column) for _, column in table.items()]


def listed_levels(ids: Labels, labels: pd.Index, who: str, what: str) -> Array:
    """The rising positions of some individuals, who may be listed more than once."""
    ids = as_pandas(ids)
    if not pd.api.types.is_list_like(ids) or getattr(ids, "ndim", 1) != 1:
        raise ValueError(f"{who} must be a list or a column of ids, not {type(ids).__name__}.")
    listed = as_index(ids)
    if not len(listed) or listed.inferred_type == "boolean":
        raise ValueError(f"{who} must name one or more individuals, as in data.loc[mask, 'id'].")
    return np.unique(require_levels(listed, labels, who, what))


def list_groups(groups: Iterable[object] | None) -> pd.Index:
    if groups is None:
        return pd.Index([], dtype=int)
    given = list(groups) if pd.api.types.is_list_like(groups) else [groups]
    return distinct_labels(given, len(given), "pedigree", "groups")


def _group_labels(groups: Iterable[object] | None, emptied: list[object], names: pd.Index, own: Array) -> pd.Index:
    labels = list_groups(groups)
    if emptied:
        labels = labels[(locate(labels, emptied) < 0) | (locate(labels, names) >= 0)]
    codes = locate(labels, names)
    unused = labels[codes < 0]
    if len(unused):
        raise ValueError(f"pedigree: {len(unused):,} groups are nobody's parent ({few(unused)}). Drop them.")
    listed = labels[codes <= own.max()]
    if len(listed):
        raise ValueError(f"pedigree: {len(listed):,} groups have a row ({few(listed)}). Remove those rows.")
    return labels


def _unknown(names: pd.Index, own: Array, parents: Array) -> Array:
    """Which codes mean an unknown parent. The last entry answers for −1, a missing value."""
    if names.dtype.kind == "i":
        zero = np.asarray(names == 0, dtype=bool)
        blank = np.zeros(len(names), dtype=bool)
    else:
        zero = names.to_numpy() == "0"
        text = names.to_numpy()
        blank = (text == "") | np.fromiter(map(str.isspace, text), bool, len(text))
    zero = np.append(zero, False)
    blank = np.append(blank, True)
    nameless = blank[own]
    if nameless.any():
        raise ValueError(
            f"pedigree: {nameless.sum():,} rows have no id (positions {few(np.flatnonzero(nameless))}). Remove them."
        )
    if zero[own].any():
        if zero[parents].any():
            raise ValueError("pedigree: 0 stands for an unknown parent, but is also an individual. Give it another id.")
        return blank
    return zero | blank


def _in_scientific_notation(names: pd.Index) -> pd.Index:
    if names.dtype.kind == "i" or "+" not in "".join(names.tolist()):
        return names[:0]
    return names[names.str.fullmatch(SCIENTIFIC.pattern)]


def _refuse_scientific_twins(names: pd.Index) -> None:
    """R writes 100000 as 1e+05 in a column of floats, and in full in one of integers."""
    short = _in_scientific_notation(names)
    twins = short[locate([in_full(name) for name in short], names) >= 0] if len(short) else short
    if len(twins):
        raise ValueError(
            f"pedigree: {few(twins)} and {few(map(in_full, twins))} are the same numbers, but would be different "
            "individuals. Write the ids in full, or read the columns as numbers."
        )


def _are_rounded(ids: pd.Index) -> Array:
    if ids.dtype.kind != "i":
        return np.asarray(ids.isin(_in_scientific_notation(ids)))
    numbers = ids.to_numpy()
    digits = np.log10(np.maximum(numbers, 1)).astype(int) + 1
    return np.asarray((digits > 11) & (numbers % 10 ** np.maximum(digits - SPREADSHEET_DIGITS, 0) == 0))


def _suspicious_founders(added: pd.Index, listed: pd.Index) -> tuple[str, ...]:
    """Parents without a row that may not be founders at all."""
    if not len(added):
        return ()
    notes = []
    text = keys(added)
    placeholders = text[text.str.strip().str.lower().isin(PLACEHOLDERS) | text.str.fullmatch(r"[\W_]*")]
    if len(placeholders):
        notes.append(
            f"pedigree: the parents {few(placeholders)} look like placeholders, but are taken as real founders, which "
            "makes their offspring relatives. Write an unknown parent as missing or 0."
        )
    rounded = added[_are_rounded(added)]
    if len(rounded):
        notes.append(
            f"pedigree: the parents {few(rounded)} have no row, and look like long ids that scientific notation has "
            "cut short. They are taken as founders. Write the file again with the ids as text."
        )
    near = "" if added.dtype.kind == "i" else near_misses(added, listed)
    if near:
        notes.append(f"pedigree: parents without a row were added as founders, but nearly match an id. {near}")
    return tuple(notes)


def parent_links(parents: Array, columns: int) -> Sparse:
    """A half at each known parent. Under selfing the two add up."""
    role, child = np.nonzero(parents >= 0)
    places = np.array([child, parents[role, child]], dtype=np.int32)
    halves = np.full(len(child), 0.5)
    return sparse.csr_array((halves, tuple(places)), (parents.shape[1], columns))


def refuse_loop(labels: pd.Index, parents: Array) -> None:
    """Raise the error for a pedigree in which somebody is their own ancestor."""
    size = len(labels)
    own = (parents == np.arange(size)).any(axis=0)
    if own.any():
        raise ValueError(f"pedigree: {own.sum():,} individuals are their own parent: {few(labels[own])}. Correct them.")
    role, child = np.nonzero(parents >= 0)
    links = sparse.csr_array((np.ones(len(child)), (child, parents[role, child])), (size, size))
    _, component = connected_components(links, connection="strong")
    in_a_loop = np.bincount(component)[component] > 1
    # Going from parent to parent within one component must come back to someone already passed.
    i = int(np.argmax(in_a_loop))
    step_of: dict[int, int] = {}
    while i not in step_of:
        step_of[i] = len(step_of)
        known = parents[parents[:, i] >= 0, i]
        i = int(known[component[known] == component[i]][0])
    path = [*step_of, i]
    loop = labels[path[step_of[i] :]]
    raise ValueError(
        f"pedigree: {len(loop) - 1:,} individuals are their own ancestors. In this loop each is the offspring of the "
        f"next: {few(loop, 20)}. Correct one of these links."
    )
