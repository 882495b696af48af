"""Finding a term by any of its keys, and tables that are computed for a term on first use."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from itertools import product

import pandas as pd

from sommerpy.base.arrays import Array
from sommerpy.base.messages import few
from sommerpy.design.build import Design
from sommerpy.design.problem import Problem, Term
from sommerpy.formula.identity import TermKey as TermKey
from sommerpy.formula.identity import UnknownTerm, find, matching


def find_term(problem: Problem, key: TermKey) -> list[int]:
    """Positions in `problem.terms`: one for a random term, one for each section for the residual, which is last."""
    position = find(key, problem.identities)
    return [position] if position < len(problem.random) else list(range(position, len(problem.terms)))


def find_random_term(problem: Problem, key: TermKey) -> int:
    """A variable that the residual has too still finds the random term."""
    random = problem.identities[:-1]
    if isinstance(key, str) and matching(key, random):
        return find(key, random, "random term")
    position = find(key, problem.identities)
    if position == len(random):
        labels = few((term.label for term in random), 12) or "none"
        raise UnknownTerm(f"{key!r} is the residual, not a random term. The random terms are {labels}.")
    return position


def effect_table(term: Term, values: Array) -> pd.DataFrame:
    """Values in the order of Z's columns, with main levels in rows and coordinates in columns."""
    return pd.DataFrame(values.reshape(term.shape).T, term.relationship.labels, term.structure.coordinates())


def effect_labels(design: Design) -> pd.MultiIndex:
    """Of the fixed effects and then the random ones, by term, coordinate and level."""
    rows = [("fixed", "effect", name) for name in design.fixed.names]
    for term in design.random:
        rows += product([term.label], term.structure.coordinates(), term.relationship.labels)
    # Levels in order of appearance keep the codes sorted by term, which lookups by term need.
    codes, levels = zip(*(pd.factorize(pd.Series(column, dtype=object)) for column in zip(*rows)))
    return pd.MultiIndex(levels, codes, names=["term", "coordinate", "level"])


class TermTables(Mapping[TermKey, pd.DataFrame]):
    """A table for each random term, by name, text, main variable or position."""

    def __init__(
        self, problem: Problem, values: Callable[[int], Array], attrs: Callable[[int], dict[str, object]] | None = None
    ) -> None:
        self._problem = problem
        self._values = values
        self._attrs = attrs or (lambda position: {})

    def __getitem__(self, key: TermKey) -> pd.DataFrame:
        position = find_random_term(self._problem, key)
        table = effect_table(self._problem.random[position], self._values(position).copy())
        table.attrs = self._attrs(position)
        return table

    def __reduce__(self) -> tuple[object, ...]:
        """With the values themselves, since the function that computes them need not pickle."""
        values = [self._values(position) for position in range(len(self))]
        attrs = [self._attrs(position) for position in range(len(self))]
        return TermTables, (self._problem, values.__getitem__, attrs.__getitem__)

    def __iter__(self) -> Iterator[str]:
        return (term.label for term in self._problem.random)

    def __len__(self) -> int:
        return len(self._problem.random)

    def __repr__(self) -> str:
        return f"<tables for the terms {list(self)}>"
