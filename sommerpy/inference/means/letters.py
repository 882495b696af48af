"""Letters that two means share if and only if they do not differ: a cover of a graph's edges by cliques.

Listing every maximal clique can take exponential time when the errors are unequal, so the cover is greedy. With equal
errors it is the usual one, of runs of neighbouring means.
"""

from __future__ import annotations

from string import ascii_letters

import numpy as np

from sommerpy.base.arrays import Array


def compact_letters(alike: Array) -> list[str]:
    """`alike` is symmetric with a true diagonal, and has the means in order of size.

    >>> compact_letters(np.array([[1, 1, 0], [1, 1, 1], [0, 1, 1]], dtype=bool))
    ['a', 'ab', 'b']
    """
    groups = []
    cover = np.zeros(alike.shape, dtype=np.int32)  # how many groups hold each pair
    for first in range(len(alike)):
        while (wanted := alike[first] & (cover[first] == 0)).any():
            groups.append(_group(alike, first, wanted))
            cover[np.ix_(groups[-1], groups[-1])] += 1
    needed = []
    for group in groups:
        pairs = np.ix_(group, group)
        if cover[pairs].min() > 1:
            cover[pairs] -= 1
        else:
            needed.append(group)
    letters = np.full(len(alike), "", dtype=object)
    for number, group in enumerate(sorted(needed)):
        lap, letter = divmod(number, len(ascii_letters))
        letters[group] += f"{ascii_letters[letter]}{lap or ''}"
    return list(letters)


def _group(alike: Array, first: int, wanted: Array) -> list[int]:
    """A clique around `first` that cannot grow. The means that share no letter with it yet are tried first."""
    members = []
    fits = alike[first].copy()
    for candidate in np.r_[np.flatnonzero(wanted), np.flatnonzero(fits & ~wanted)].tolist():
        if fits[candidate]:
            members.append(candidate)
            fits &= alike[candidate]
    return sorted(members)
