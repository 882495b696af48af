"""The formulas `random` and `rcov`, read as recipes."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from sommerpy.base.messages import few
from sommerpy.design.scope import Scope, naming
from sommerpy.design.terms.joint import read_covm, read_strm
from sommerpy.design.terms.products import read_product, with_slopes
from sommerpy.design.terms.recipes import Product, RandomRecipe, Sections
from sommerpy.design.terms.sections import read_residual
from sommerpy.design.terms.splines import read_surfaces
from sommerpy.formula.terms import parse_terms
from sommerpy.formula.tree import Call, Node


def read_terms(random: str | None, rcov: str | None, scope: Scope) -> tuple[list[RandomRecipe], Product | Sections]:
    """The random terms and the residual, each with a label of its own."""
    nodes = () if random is None else parse_terms(random, "random")
    recipes = [_read_random(node, scope) for node in nodes]
    residual = read_residual("units" if rcov is None else rcov, scope)
    labels = [recipe.label for recipe in recipes]
    # `units` is in both places when it takes up overdispersion, or is a nugget.
    if isinstance(residual, Product) and residual.name is None and residual.text in [node.text for node in nodes]:
        residual = replace(residual, name=f"{residual.text} (residual)")
    uses = Counter([*labels, residual.label])
    if repeated := [label for label, count in uses.items() if count > 1]:
        raise ValueError(f"More than one term is called {few(repeated)}. Give each its own name.")
    return recipes, residual


def _read_random(node: Node, scope: Scope) -> RandomRecipe:
    with naming(node.text):
        match node:
            case Call(function="strm"):
                return read_strm(node, scope)
            case Call(function="covm"):
                return read_covm(node, scope)
            case Call(function="spl2Dc"):
                return read_surfaces(node, scope)
        return with_slopes(read_product(node, scope, node.text), scope)
