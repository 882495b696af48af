"""Some terms reach only some records, and the rest may lack their variables.

They are those under `at` in the fixed formula, and under `atm` or with `levels` or `at_levels` in the other two.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.base.labels import as_index, keys
from sommerpy.base.messages import few
from sommerpy.design.codings import Groups
from sommerpy.design.scope import Scope, naming
from sommerpy.design.table import Table
from sommerpy.design.terms.encoder import variables_of
from sommerpy.design.terms.recipes import Joint, Product, Recipe, Sections, SectionSet
from sommerpy.design.terms.splines import Surfaces
from sommerpy.design.terms.variables import read_grouping
from sommerpy.formula.arguments import as_list, bind
from sommerpy.formula.tree import Call


@dataclass(frozen=True, eq=False)
class At(Groups):
    """``at(x, levs)``. Without `levs` it has no `levels` until it is trained, and reaches every record."""

    is_limit: bool = False


def read_at(call: Call, scope: Scope) -> At:
    bound = bind(call, ["x", "levs"], required=1)
    members = read_grouping(bound["x"], scope).members
    if "levs" not in bound:
        return At(call.text, members)
    levels = as_index(as_list(scope.value(bound["levs"])))
    if levels.empty or levels.hasnans or keys(levels).has_duplicates:
        raise ValueError(f"{call.text} must name one or more levels, each once, not {few(levels) or 'none'}.")
    return At(call.text, members, is_limit=True).over(levels, scope.table)


def outside(limits: Iterable[Groups], table: Table) -> Array:
    """Marks the rows that are known to be at none of the levels of some limit."""
    return np.any([np.zeros(len(table), dtype=bool), *(limit.outside(table) for limit in limits)], axis=0)


def unread_rows(readers: Iterable[tuple[Sequence[str], Sequence[Groups]]], table: Table) -> dict[str, Array]:
    """By variable, the rows that no reader reads. Each is some variables, and the limits of its term."""
    unread: dict[str, Array] = {}
    for variables, limits in readers:
        rows = outside(limits, table)
        for name in variables:
            unread[name] = rows & unread.get(name, True)
    return unread


def needless_rows(recipes: Sequence[Recipe], table: Table) -> dict[str, Array]:
    """`unread_rows` of random or residual terms."""
    parts: list[Product | SectionSet | Surfaces] = []
    for recipe in recipes:
        parts += recipe.members if isinstance(recipe, Joint | Sections) else [recipe]
    readers = []
    for part in parts:
        with naming(part.label):
            limits = [coding.over(keys(as_list(levels)).unique(), table) for coding, levels in _limits(part)]
        readers.append((variables_of(part.codings), limits))
    return unread_rows(readers, table)


def _limits(part: Product | SectionSet | Surfaces) -> Iterator[tuple[Groups, object]]:
    """Each factor that the term is confined by, with the levels that it reaches."""
    match part:
        case SectionSet() if part.levels is not None:
            yield part.by, part.levels
        case Surfaces() if part.at_var is not None and part.at_levels is not None:
            yield part.at_var, part.at_levels
        case Product():
            for factor in part.shaping:
                if factor.constructor.argument == "chosen" and isinstance(factor.coding, Groups):
                    yield factor.coding, factor.options["levs"]
