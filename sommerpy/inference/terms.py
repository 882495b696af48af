"""Finding a term by its label or its position, and tables that are computed for a term on first use."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from numbers import Integral

import pandas as pd

from sommerpy.base.arrays import Array
from sommerpy.base.messages import few, suggestion
from sommerpy.design.build import Design
from sommerpy.design.problem import Problem, Term

TermKey = str | int


class UnknownTerm(KeyError, ValueError):
    """Both what a mapping raises and what bad input does."""

    __str__ = ValueError.__str__


def find_term(problem: Problem, key: TermKey) -> list[int]:
    """Positions in `problem.terms`: one for a random term, one for each section for the residual, which is last."""
    count = len(problem.random)
    groups = [[i] for i in range(count)] + [list(range(count, len(problem.terms)))]
    labels = [problem.terms[group[0]].label for group in groups]
    if isinstance(key, Integral) and -len(groups) <= int(key) < len(groups):
        return groups[int(key)]
    for group, label in zip(groups, labels):
        if label == key or "".join(label.split()) == "".join(str(key).split()) and isinstance(key, str):
            return group
    raise UnknownTerm(f"There is no term {key!r}.{suggestion(key, labels)} The terms are {few(labels, 12)}.")


def find_random_term(problem: Problem, key: TermKey) -> int:
    position = find_term(problem, key)[0]
    if position >= len(problem.random):
        labels = few((term.label for term in problem.random), 12) or "none"
        raise UnknownTerm(f"{key!r} is the residual, not a random term. The random terms are {labels}.")
    return position


def find_label(key: str, labels: list[str], what: str) -> int:
    """Spaces do not count, and ``b:a`` is ``a:b``."""
    if key in labels:
        return labels.index(key)
    *known, wanted = (sorted("".join(str(label).split()).split(":")) for label in [*labels, key])
    if wanted not in known:
        raise ValueError(f"There is no {what} {key!r}.{suggestion(key, labels)} There are {few(labels, 12)}.")
    return known.index(wanted)


def effect_table(term: Term, values: Array) -> pd.DataFrame:
    """Values in the order of Z's columns, with main levels in rows and coordinates in columns."""
    return pd.DataFrame(values.reshape(term.shape).T, term.relationship.labels, term.structure.coordinates())


def effect_labels(design: Design) -> pd.MultiIndex:
    """Of the fixed effects and then the random ones, by term, coordinate and level."""
    rows = [("fixed", "effect", name) for name in design.fixed.names]
    for term in design.random:
        rows += [(term.label, a, level) for a in term.structure.coordinates() for level in term.relationship.labels]
    # Levels in order of appearance keep the codes sorted by term, which lookups by term need.
    codes, levels = zip(*(pd.factorize(pd.Series(column, dtype=object)) for column in zip(*rows)))
    return pd.MultiIndex(levels, codes, names=["term", "coordinate", "level"])


class TermTables(Mapping[TermKey, pd.DataFrame]):
    """A table for each random term, by label or by position."""

    def __init__(self, problem: Problem, values: Callable[[int], Array]) -> None:
        self._problem, self._values = problem, values

    def __getitem__(self, key: TermKey) -> pd.DataFrame:
        position = find_random_term(self._problem, key)
        return effect_table(self._problem.random[position], self._values(position).copy())

    def __iter__(self) -> Iterator[str]:
        return (term.label for term in self._problem.random)

    def __len__(self) -> int:
        return len(self._problem.random)

    def __repr__(self) -> str:
        return f"<tables for the terms {list(self)}>"
