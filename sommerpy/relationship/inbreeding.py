"""Walks over a pedigree: an order with parents first, and exact inbreeding.

With A = TDT' and a_ii = 1 + a_sire,dam/2, one sire's column A e_s = T (D T'e_s) serves all his offspring. T'e_s is
zero except at his ancestors, and the product with T is needed only at the ancestors of his mates, so each sire costs
one walk over those (Colleau's indirect method).

The loops are plain Python, which is quick enough for a small pedigree; for a large one numba compiles the same code.
An unknown parent is −1, so every work array has one spare last entry that stands for it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.base.progress import fitting, tick

INTERPRETED_SIZE = 20_000
INTERPRETED_VISITS = 2 * 10**6  # about what compiling costs


def parents_first(sire: Array, dam: Array) -> Array:
    """An order in which parents precede their offspring, unless the pedigree has a loop."""
    seen, stack, order = _work_arrays(len(sire))
    walk_all = _runner(_walk_all, len(sire) > INTERPRETED_SIZE)
    walk_all(sire, dam, seen, stack, order)
    return order


def depths(sire: Array, dam: Array, order: Array) -> Array:
    """Zero for a founder, and otherwise one more than that of the deeper parent."""
    found = np.full(len(sire) + 1, -1, np.int32)
    _runner(_deepen, len(sire) > INTERPRETED_SIZE)(sire, dam, order, found)
    return found[:-1]


def _deepen(sire: Array, dam: Array, order: Array, found: Array) -> None:
    for i in order:
        found[i] = max(found[sire[i]], found[dam[i]]) + 1


def self_relationships(sire: Array, dam: Array) -> Array:
    """diag A = 1 + F, for a pedigree in which parents come first."""
    size = len(sire)
    born = np.flatnonzero((sire >= 0) & (dam >= 0))
    if np.count_nonzero(np.bincount(dam[born])) < np.count_nonzero(np.bincount(sire[born])):
        sire, dam = dam, sire  # the walks are for the sex with fewer parents
    born = born[np.argsort(sire[born], kind="stable")]
    a = np.append(np.ones(size), 0.0)
    x = np.zeros(size + 1)
    work = _work_arrays(size)
    compiled = size > INTERPRETED_SIZE
    done = 0
    with fitting(is_wanted=True, job="Inbreeding"):
        while done < len(born):  # in instalments, so that an interrupt is heard
            budget = INTERPRETED_VISITS * (10 if compiled else 1)
            sire_by_sire = _runner(_sire_by_sire, compiled)
            done = sire_by_sire(sire, dam, born, done, budget, a, x, *work)
            compiled = True
            tick(detail=f"{done:,} of {len(born):,}")
    return a[:-1]


def _work_arrays(size: int) -> tuple[Array, Array, Array]:
    """`seen`, `stack` and `visited`, for `_walk`."""
    seen = np.full(size + 1, -1, np.int32)
    return seen, np.empty(size, np.int32), np.empty(size, np.int32)


def _walk(root: int, mark: int, count: int, sire: Array, dam: Array, seen: Array, stack: Array, visited: Array) -> int:
    """Append `root` and its ancestors to visited[:count], parents first, skipping those that carry the mark."""
    if seen[root] == mark:
        return count
    seen[root] = seen[-1] = mark
    stack[0] = root
    top = 0
    while top >= 0:
        i = stack[top]
        parent = sire[i] if seen[sire[i]] != mark else dam[i]
        if seen[parent] != mark:
            seen[parent] = mark
            top += 1
            stack[top] = parent
        else:
            visited[count] = i
            count += 1
            top -= 1
    return count


def _walk_all(sire: Array, dam: Array, seen: Array, stack: Array, visited: Array) -> None:
    count = 0
    for i in range(len(sire)):
        count = _walk(i, 0, count, sire, dam, seen, stack, visited)


def _sire_by_sire(
    sire: Array,
    dam: Array,
    born: Array,
    first: int,
    budget: int,
    a: Array,
    x: Array,
    seen: Array,
    stack: Array,
    visited: Array,
) -> int:
    """Fill in `a` for born[first:], which is sorted by sire, until the budget of visits is spent. Returns how far."""
    while first < len(born) and budget > 0:
        s = sire[born[first]]
        last = first
        only_selfed = True
        while last < len(born) and sire[born[last]] == s:
            only_selfed = only_selfed and dam[born[last]] == s
            last += 1

        count = 0
        if only_selfed:
            x[s] = a[s]
        else:
            x[s] = 1.0
            count = _walk(s, s, 0, sire, dam, seen, stack, visited)
            for k in range(count - 1, -1, -1):  # x = D T'e_s
                i = visited[k]
                x[sire[i]] += x[i] / 2
                x[dam[i]] += x[i] / 2
                x[i] *= 1 - (a[sire[i]] + a[dam[i]]) / 4
            x[-1] = 0.0
            for k in range(first, last):
                count = _walk(dam[born[k]], s, count, sire, dam, seen, stack, visited)
            for k in range(count):  # x = Tx
                i = visited[k]
                x[i] += (x[sire[i]] + x[dam[i]]) / 2
        for k in range(first, last):
            a[born[k]] = 1 + x[dam[born[k]]] / 2

        for k in range(count):
            x[visited[k]] = 0.0
        x[s] = 0.0
        first = last
        budget -= count
    return first


@cache
def _runner(loop: Callable[..., Any], compiled: bool) -> Callable[..., Any]:
    if compiled:
        return _compiler()(loop)
    # Python indexes a memoryview several times faster than an array.
    return lambda *arguments: loop(*(item.data if isinstance(item, np.ndarray) else item for item in arguments))


@cache
def _compiler() -> Callable[[Callable[..., Any]], Any]:
    from numba.extending import register_jitable

    from sommerpy.linalg.compiled import compiled

    register_jitable(_walk)
    return compiled()
