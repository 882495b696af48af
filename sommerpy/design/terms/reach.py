"""A term under `atm`, or with `levels` or `at_levels`, reaches only some records. The rest may lack its variables."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.base.labels import keys
from sommerpy.design.codings import Groups
from sommerpy.design.scope import naming
from sommerpy.design.table import Table
from sommerpy.design.terms.encoder import variables_of
from sommerpy.design.terms.recipes import Joint, Product, Recipe, Sections
from sommerpy.design.terms.splines import Surfaces
from sommerpy.formula.arguments import as_list


def needless_rows(recipes: Sequence[Recipe], table: Table) -> dict[str, Array]:
    """For each variable of these terms, a mask of the rows in which none of them reads it."""
    parts = [part for recipe in recipes for part in (recipe.members if isinstance(recipe, Joint) else [recipe])]
    needless: dict[str, Array] = {}
    for part in parts:
        outside = np.zeros(len(table), dtype=bool)
        with naming(part.label):
            for coding, levels in _limits(part):
                outside |= coding.over(keys(as_list(levels)).unique(), table).outside(table)
        for name in variables_of(part.codings):
            needless[name] = outside & needless.get(name, True)
    return needless


def _limits(part: Product | Sections | Surfaces) -> Iterator[tuple[Groups, object]]:
    """Each factor that the term is confined by, with the levels that it reaches."""
    match part:
        case Sections() if part.levels is not None:
            yield part.by, part.levels
        case Surfaces() if part.at_var is not None and part.at_levels is not None:
            yield part.at_var, part.at_levels
        case Product():
            for factor in part.shaping:
                if factor.constructor.argument == "chosen" and isinstance(factor.coding, Groups):
                    yield factor.coding, factor.options["levs"]
