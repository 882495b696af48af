"""Reading `rcov`: one structure, or one for each section."""

from __future__ import annotations

import pandas as pd

from sommerpy.design.scope import Scope, naming
from sommerpy.design.terms.products import read_product
from sommerpy.design.terms.recipes import Product, Sections
from sommerpy.design.terms.variables import read_grouping
from sommerpy.formula.arguments import as_list, bind
from sommerpy.formula.terms import parse_terms
from sommerpy.formula.tree import Call


def read_residual(text: str, scope: Scope) -> Product | Sections:
    node, *others = parse_terms(text, "rcov")
    if others:
        raise ValueError(
            f"rcov takes one term, but has {len(others) + 1}. For a nugget, add units to random; for sections with "
            "their own parameters, use dsumm."
        )
    with naming(node.text):
        if not (isinstance(node, Call) and node.function == "dsumm"):
            return read_product(node, scope, node.text)
        bound = bind(node, ["term", "by", "levels"], required=2)
        levels = scope.value(bound["levels"]) if "levels" in bound else None
        term = read_product(bound["term"], scope, node.text)
        by = read_grouping(bound["by"], scope)
        return Sections(term, by, None if levels is None else pd.Index(as_list(levels)))
