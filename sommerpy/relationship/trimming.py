"""Cutting a pedigree down to some individuals and their ancestors."""

from __future__ import annotations

import warnings
from collections.abc import Iterable

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import dijkstra
from scipy.sparse.linalg import spsolve_triangular

from sommerpy.base.arrays import Array, Sparse, panels
from sommerpy.base.checks import whole_number
from sommerpy.base.labels import Labels, locate
from sommerpy.base.messages import ModelWarning
from sommerpy.relationship.inbreeding import parents_first
from sommerpy.relationship.parentage import (
    EMPTIED_GROUPS,
    Parentage,
    list_groups,
    listed_levels,
    parent_links,
    read_parentage,
    refuse_loop,
)


def trim_pedigree(
    frame: pd.DataFrame, ids: Labels, generations: int | None = None, groups: Iterable[object] | None = None
) -> pd.DataFrame:
    """The part of a pedigree that holds some individuals and their ancestors.

    Parameters
    ----------
    frame, groups
        As in `pedigree`.
    ids : sequence
        Those with records or genotypes, and any others to be predicted. They may repeat.
    generations : int, optional
        1 keeps their parents, 2 their grandparents too, by the shortest path. By default all ancestors are kept,
        which changes no prediction.

    Returns
    -------
    DataFrame
        `id`, `sire` and `dam`, with a row for everyone kept, for `pedigree` with the same `groups`. An unknown parent
        is missing. A parent that is cut off becomes the group that gave it most of its genes, the first listed in a
        tie, or unknown if more came from no group.

    Examples
    --------
    >>> herd = pd.DataFrame({"id": [1, 2, 3, 4], "sire": [-1, 1, 2, 2], "dam": [-2, -1, -2, 0]})
    >>> trim_pedigree(herd, [3], generations=1, groups=[-1, -2])
       id  sire  dam
    0   2    -1   -1
    1   3     2   -2
    """
    depth = np.inf if generations is None else whole_number("generations", generations, least=0)
    given = list_groups(groups)
    family = read_parentage(frame, given)
    for note in family.notes:
        warnings.warn(note, ModelWarning, stacklevel=2)
    size = len(family.labels)
    wanted = listed_levels(ids, family.labels, "trim_pedigree: ids", "the pedigree")
    P = parent_links(family.parents, size)
    steps = dijkstra(P, indices=wanted, unweighted=True, limit=depth, min_only=True)
    is_kept = np.isfinite(steps)

    parents = family.parents[:, is_kept]
    parent_groups = family.parent_groups[:, is_kept]
    is_cut = (parents >= 0) & ~is_kept[parents]
    if len(family.groups) and is_cut.any():
        parent_groups[is_cut] = _main_groups(family, P, parents[is_cut])
    parents[is_cut] = -1

    names = family.labels.append(family.groups) if len(family.groups) else family.labels
    codes = [np.flatnonzero(is_kept), *np.where(parent_groups >= 0, size + parent_groups, parents)]
    values = pd.Series(names).convert_dtypes().array  # integers that stay exact beside a missing parent
    columns = {name: values.take(at, allow_fill=True) for name, at in zip(("id", "sire", "dam"), codes)}
    trimmed = pd.DataFrame(columns)
    used = family.groups[np.unique(parent_groups[parent_groups >= 0])]
    trimmed.attrs[EMPTIED_GROUPS] = given[locate(given, used) < 0].tolist()
    return trimmed


def _main_groups(family: Parentage, P: Sparse, individuals: Array) -> Array:
    """The largest entry in their rows of Q = (I − P)⁻¹L, where L links individuals to groups. No group is −1."""
    order = parents_first(*family.parents)
    order = order[np.isfinite(dijkstra(P, indices=individuals, unweighted=True, min_only=True))[order]]
    P = P[order][:, order]
    if sparse.triu(P).nnz:
        refuse_loop(family.labels, family.parents)
    T_inverse = sparse.eye_array(len(order), format="csr") - P
    links = parent_links(family.parent_groups[:, order], len(family.groups))
    rows = pd.Index(order).get_indexer(individuals)
    main = np.zeros(len(rows), dtype=int)
    largest = np.zeros(len(rows))
    ungrouped = np.ones(len(rows))
    for run in panels(len(family.groups), len(order)):
        Q = spsolve_triangular(T_inverse, links[:, run].toarray(), unit_diagonal=True)[rows]
        main = np.where(Q.max(axis=1) > largest, run[Q.argmax(axis=1)], main)
        largest = np.maximum(largest, Q.max(axis=1))
        ungrouped -= Q.sum(axis=1)
    return np.where(ungrouped > largest, -1, main)
