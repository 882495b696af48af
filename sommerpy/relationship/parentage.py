"""Reading a table of individuals and their parents, and everything that can be wrong with one."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from sommerpy.base.arrays import Array
from sommerpy.base.labels import as_index, distinct_labels, joint_codes, keys, locate, near_misses, plain
from sommerpy.base.messages import few

PLACEHOLDER = r"[\W_]*|0+(\.0*)?|-(1|9+)(\.0*)?|<?na>?|n/a|nan|none|null|unk|unknown|missing"


class Parentage(NamedTuple):
    labels: pd.Index  # those with a row, in the table's order, then the parents without one
    parents: Array  # 2 × labels: positions of sire and dam, −1 if unknown
    groups: pd.Index
    parent_groups: Array  # 2 × labels: the group that stands in for an unknown parent, or −1
    added: int
    notes: tuple[str, ...]


def read_parentage(frame: Any, groups: Any) -> Parentage:
    ids, *parent_columns = _columns(frame)
    codes, names = joint_codes(ids, *parent_columns)
    own, parents = codes[: len(ids)], codes[len(ids) :].reshape(2, -1)
    if (header := [name for name in frame.columns if isinstance(name, str)]) and (locate(header, names) >= 0).any():
        raise ValueError(
            f"pedigree: the column names {few(header)} hold an id, so a row or the header is out of place. For a file "
            "without a header, use pd.read_csv(..., header=None)."
        )
    groups = _group_labels(groups, names, own)
    unknown = _unknown(names, own, parents)
    group_of = np.full(len(names) + 1, -1)
    if len(groups):
        group_of[locate(groups, names)] = np.arange(len(groups))
    unknown[group_of >= 0] = False
    parents = np.where(unknown[parents], -1, parents)

    # Codes count up in order of appearance, so those with a row come first.
    rows = np.flatnonzero(np.diff(np.maximum.accumulate(own), prepend=-1))
    if (conflict := (parents != parents[:, rows[own]]).any(axis=0)).any():
        twice = ids[conflict].unique()
        raise ValueError(f"pedigree: {len(twice):,} ids have rows with different parents: {few(twice)}. Keep one each.")
    individual = ~unknown & (group_of < 0)
    added = names[len(rows) :][individual[len(rows) : -1]]
    position = np.where(individual, np.cumsum(individual) - 1, -1)
    parents = np.pad(parents[:, rows], ((0, 0), (0, len(added))), constant_values=-1)
    labels = plain(ids[rows])
    labels = labels.append(pd.Index(np.asarray(added))).infer_objects() if len(added) else labels.rename(None)
    notes = _doubts(added, names[: len(rows)])
    return Parentage(labels, position[parents].astype(np.int32), groups, group_of[parents], len(added), notes)


def _columns(frame: Any) -> list[pd.Index]:
    """By name where the names say so, and otherwise by position."""
    if not isinstance(frame, pd.DataFrame) or frame.shape[1] < 3 or frame.empty:
        raise ValueError(
            "pedigree: give a data frame with one or more rows and the columns id, sire and dam. If the ids are in "
            "the index, call reset_index() first."
        )
    names = [str(name).strip().lower() for name in frame.columns]
    named = {role: names.index(role) for role in ("id", "sire", "dam") if role in names}
    rest = (k for k in range(len(names)) if k not in named.values())
    chosen = [named[role] if role in named else next(rest) for role in ("id", "sire", "dam")]
    # A file's row numbers come first, under no name, and would pass for ids.
    if len(named) < 3 and len(names) > 3 and (max(chosen) > 2 or names[0] in ("unnamed: 0", "index")):
        raise ValueError(
            f"pedigree: it is unclear which of {few(frame.columns, 9)} are the individual and its parents. Name them "
            "id, sire and dam, or pass only these three, in that order."
        )
    return [as_index(frame.iloc[:, k]) for k in chosen]


def _group_labels(groups: Any, names: pd.Index, own: Array) -> pd.Index:
    if groups is None:
        return pd.Index([], dtype=int)
    groups = list(groups) if pd.api.types.is_list_like(groups) else [groups]
    groups = distinct_labels(groups, len(groups), "pedigree", "groups")
    at = locate(groups, names)
    if (at < 0).any():
        raise ValueError(f"pedigree: {(at < 0).sum():,} groups are nobody's parent ({few(groups[at < 0])}). Drop them.")
    if (listed := at <= own.max()).any():
        raise ValueError(f"pedigree: {listed.sum():,} groups have a row ({few(groups[listed])}). Remove those rows.")
    return groups


def _unknown(names: pd.Index, own: Array, parents: Array) -> Array:
    """Which codes mean an unknown parent. The last entry answers for −1, a missing value."""
    if names.dtype.kind == "i":
        zero, blank = np.asarray(names == 0, dtype=bool), np.zeros(len(names), dtype=bool)
    else:
        zero, blank = names.to_numpy() == "0", np.array([not name.strip() for name in names.tolist()], dtype=bool)
    zero, blank = np.append(zero, False), np.append(blank, True)
    if (nameless := blank[own]).any():
        raise ValueError(
            f"pedigree: {nameless.sum():,} rows have no id (positions {few(np.flatnonzero(nameless))}). Remove them."
        )
    if zero[own].any():
        if zero[parents].any():
            raise ValueError("pedigree: 0 stands for an unknown parent, but is also an individual. Give it another id.")
        return blank
    return zero | blank


def _doubts(added: pd.Index, listed: pd.Index) -> tuple[str, ...]:
    """Parents without a row that may not be founders at all."""
    if not len(added):
        return ()
    notes, text = [], keys(added)
    if len(placeholders := text[text.str.strip().str.fullmatch(PLACEHOLDER, case=False)]):
        notes.append(
            f"pedigree: the parents {few(placeholders)} look like placeholders, but are taken as real founders, which "
            "makes their offspring relatives. Write an unknown parent as missing or 0."
        )
    if added.dtype.kind != "i" and (near := near_misses(added, listed)):
        notes.append(f"pedigree: parents without a row were added as founders, but nearly match an id. {near}")
    return tuple(notes)


def refuse_loop(labels: pd.Index, parents: Array) -> None:
    """Raise the error for a pedigree in which somebody is their own ancestor."""
    size = len(labels)
    if (own := (parents == np.arange(size)).any(axis=0)).any():
        raise ValueError(f"pedigree: {own.sum():,} individuals are their own parent: {few(labels[own])}. Correct them.")
    role, child = np.nonzero(parents >= 0)
    links = sparse.csr_array((np.ones(len(child)), (child, parents[role, child])), (size, size))
    part = connected_components(links, connection="strong")[1]
    i = int(np.argmax(np.bincount(part)[part] > 1))
    path: dict[int, int] = {}
    while i not in path:
        path[i] = len(path)
        i = next(int(parent) for parent in parents[:, i] if parent >= 0 and part[parent] == part[i])
    loop = labels[[*list(path)[path[i] :], i]]
    raise ValueError(
        f"pedigree: {len(loop) - 1:,} individuals are their own ancestors. In this loop each is the offspring of the "
        f"next: {few(loop, 20)}. Correct one of these links."
    )
