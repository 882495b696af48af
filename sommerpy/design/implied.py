"""Fixed effects that random terms bring with them: a spline's polynomials, and Z Q for unknown-parent groups.

They follow the formula's own columns, so it is they that are dropped when the formula already spans them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from sommerpy.base.arrays import Array, Sparse, indicators
from sommerpy.base.labels import require_levels
from sommerpy.design.fixed.aliasing import Aliasing, find_aliasing
from sommerpy.design.fixed.formula import FixedDesign, FixedTerm
from sommerpy.design.table import Table
from sommerpy.design.terms.encoder import Encoder, Member
from sommerpy.design.terms.random import RandomTerm
from sommerpy.design.terms.recipes import RandomRecipe
from sommerpy.design.terms.splines import Surfaces


class Implied(NamedTuple):
    """The columns Z Q, where Z is the design of `encoder`."""

    label: str
    names: list[str]
    encoder: Encoder
    Q: Sparse
    term: int | None = None  # the random term whose groups these are


class GroupEffects(NamedTuple):
    """A term's effects with those of their groups are û + `loadings` @ β̂. `columns` are the groups' places in X."""

    columns: Array
    loadings: Sparse


@dataclass(frozen=True, eq=False)
class ExtendedFixed(FixedDesign):
    """Where new data lack the variables of an implied effect, as a grid of means does, it is held at its average."""

    formula: FixedDesign
    implied: tuple[Implied, ...]
    averages: tuple[Array, ...]

    def full_rows(self, newdata: pd.DataFrame) -> tuple[Sparse, Array]:
        rows, reasons = self.formula.full_rows(newdata)
        blocks = [rows]
        for part, average in zip(self.implied, self.averages):
            if set(part.encoder.variables) <= set(newdata.columns):
                encoded = part.encoder.rows(newdata)
                blocks.append(encoded.Z @ part.Q)
                reasons = np.where(pd.isna(reasons), encoded.missing, reasons)
            else:
                blocks.append(sparse.csr_array(np.tile(average, (len(newdata), 1))))
        return sparse.diags_array(pd.isna(reasons).astype(float)) @ sparse.hstack(blocks, format="csr"), reasons


def add_implied(
    fixed: FixedDesign, recipes: Sequence[RandomRecipe], random: Sequence[RandomTerm], table: Table
) -> tuple[FixedDesign, dict[int, GroupEffects]]:
    implied = (*_polynomials(recipes, table), *_groups(random))
    if not implied:
        return fixed, {}
    blocks = [part.encoder.design(table) @ part.Q for part in implied]
    X, width = sparse.hstack([fixed.X, *blocks], format="csr"), fixed.X.shape[1]
    aliasing = find_aliasing(X)
    places = np.where(aliasing.kept, np.cumsum(aliasing.kept) - 1, -1)
    names, aliased, terms, groups = list(fixed.names), list(fixed.aliased), list(fixed.terms), {}
    for part, at in zip(implied, np.split(places[width:], np.cumsum([len(part.names) for part in implied]))):
        names += [name for name, place in zip(part.names, at) if place >= 0]
        if (at >= 0).any():
            terms.append(FixedTerm(part.label, frozenset(part.encoder.variables), at[at >= 0]))
        if part.term is not None:
            aliased += [name for name, place in zip(part.names, at) if place < 0]
            groups[part.term] = GroupEffects(at[at >= 0], part.Q @ indicators(at, aliasing.kept.sum()))
    extended = ExtendedFixed(
        X[:, aliasing.kept].sorted_indices(),
        tuple(names),
        tuple(aliased),
        tuple(terms),
        fixed.factors,
        fixed.covariates,
        fixed._encoder,
        _joined(fixed._aliasing, aliasing),
        fixed,
        implied,
        tuple(block.mean(axis=0) for block in blocks),
    )
    return extended, groups


def _joined(first: Aliasing, second: Aliasing) -> Aliasing:
    """`second` is over the columns that `first` kept and then the implied ones. The result is over them all."""
    kept = np.append(first.kept, np.ones(len(second.kept) - first.kept.sum(), dtype=bool))
    own, later = (indicators(at, len(kept)).T for at in (np.arange(len(first.kept)), np.flatnonzero(kept)))
    null = sparse.hstack([own @ first.null, later @ second.null], format="csc")
    kept[kept.copy()] = second.kept
    return Aliasing(kept, null, np.append(first.slack, second.slack))


def _polynomials(recipes: Sequence[RandomRecipe], table: Table) -> Iterator[Implied]:
    for block, smooth in (pair for recipe in recipes if isinstance(recipe, Surfaces) for pair in recipe.blocks(table)):
        if not smooth:
            size = len(block.levels)
            names = [block.text] if size == 1 else [f"{block.text}[{level}]" for level in block.levels]
            encoder = Encoder(block.text, (Member((), (), block),))
            yield Implied(block.text, names, encoder, sparse.eye_array(size, format="csr"))


def _groups(random: Sequence[RandomTerm]) -> Iterator[Implied]:
    """One effect for each group at each coordinate of the term."""
    for position, (term, encoder) in enumerate(random):
        fractions = term.relationship.group_fractions
        if fractions is None or fractions.empty:
            continue
        rows = require_levels(term.relationship.labels, fractions.index, term.label, "group_fractions")
        Q = sparse.kron(sparse.eye_array(term.shape[0]), sparse.csr_array(fractions.to_numpy(dtype=float))[rows])
        places = [""] if term.shape[0] == 1 else [f"[{coordinate}]" for coordinate in term.structure.coordinates()]
        names = [f"{term.label}[group {group}]{place}" for place in places for group in fractions.columns]
        yield Implied(f"{term.label}[groups]", names, encoder, sparse.csr_array(Q), position)
