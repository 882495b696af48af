"""Fixed effects that random terms bring with them: a spline's polynomials, and Z Q for unknown-parent groups.

They follow the formula's own columns, so it is they that are dropped when the formula already spans them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array, Sparse, indicators
from sommerpy.design.aliasing import find_aliasing
from sommerpy.design.fixed.matrix import FixedDesign, FixedTerm, Implied, consecutive
from sommerpy.design.groups import GroupedMatrix, side_by_side, written_if_small
from sommerpy.design.table import Table
from sommerpy.design.terms.encoder import Encoder, Member
from sommerpy.design.terms.random import RandomTerm
from sommerpy.design.terms.recipes import RandomRecipe
from sommerpy.design.terms.splines import Surfaces


class GroupEffects(NamedTuple):
    """A term's effects with those of their groups are û + `fractions` @ `from_beta` @ β̂.

    `fractions` is Q with its aliased columns too, and `full_columns` are their places before those were dropped.
    """

    fractions: GroupedMatrix
    from_beta: Sparse
    full_columns: Array


def add_implied(
    fixed: FixedDesign, recipes: Sequence[RandomRecipe], random: Sequence[RandomTerm], table: Table
) -> tuple[FixedDesign, dict[int, GroupEffects]]:
    implied = (*_polynomials(recipes, table), *_groups(random))
    if not implied:
        return fixed, {}
    designs = [part.encoder.design(table) if part.term is None else random[part.term].term.Z for part in implied]
    blocks = [Z @ part.Q for Z, part in zip(designs, implied)]
    X = written_if_small(side_by_side([fixed.X, *blocks]))
    found = find_aliasing(X)
    aliasing = fixed.aliasing.joined(found)
    places = np.where(aliasing.kept, np.cumsum(aliasing.kept) - 1, -1)

    names = list(fixed.names)
    aliased = list(fixed.aliased)
    terms = list(fixed.terms)
    groups = {}
    widths = [len(part.names) for part in implied]
    for part, full_columns in zip(implied, consecutive(widths, first=len(fixed.aliasing.kept))):
        at = places[full_columns]
        columns = at[at >= 0]
        names += [name for name, place in zip(part.names, at) if place >= 0]
        if len(columns):
            variables = frozenset(part.encoder.variables)
            terms.append(FixedTerm(part.label, variables, columns, full_columns, implied=True))
        if part.term is not None:
            aliased += [name for name, place in zip(part.names, at) if place < 0]
            groups[part.term] = GroupEffects(part.Q, indicators(at, aliasing.kept.sum()), full_columns)
    extended = replace(
        fixed,
        X=X[:, found.kept].sorted_indices(),
        names=tuple(names),
        aliased=tuple(aliased),
        terms=tuple(terms),
        aliasing=aliasing,
        implied=implied,
        implied_averages=tuple(np.full(len(table), 1 / len(table)) @ block for block in blocks),
    )
    return extended, groups


def _polynomials(recipes: Sequence[RandomRecipe], table: Table) -> Iterator[Implied]:
    surfaces = [recipe for recipe in recipes if isinstance(recipe, Surfaces)]
    for surface in surfaces:
        for block, smooth in surface.blocks(table):
            if not smooth:
                size = len(block.levels)
                names = [block.text] if size == 1 else [f"{block.text}[{level}]" for level in block.levels]
                encoder = Encoder(block.text, (Member((), (), block),))
                yield Implied(block.text, names, encoder, sparse.eye_array(size, format="csr"))


def _groups(random: Sequence[RandomTerm]) -> Iterator[Implied]:
    """One effect for each group at each coordinate of the term."""
    for position, (term, encoder) in enumerate(random):
        pedigree = term.relationship.ancestry
        if pedigree is None or not term.relationship.has_groups:
            continue
        Q = GroupedMatrix.fractions(position, pedigree, term.shape[0])
        places = [""] if term.shape[0] == 1 else [f"[{coordinate}]" for coordinate in term.structure.coordinates()]
        names = [f"{term.label}[group {group}]{place}" for place in places for group in pedigree.groups]
        yield Implied(f"{term.label}[groups]", names, encoder, Q, position)
