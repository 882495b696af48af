"""Reading ``vsm``, and a variable on its own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sommerpy.base.checks import flag
from sommerpy.base.matrices import numbers
from sommerpy.covariance.catalogue import CONSTRUCTORS
from sommerpy.covariance.structure import Scale
from sommerpy.design.codings import Coding, Groups
from sommerpy.design.scope import Place, Scope
from sommerpy.design.table import UNITS
from sommerpy.design.terms.curves import Curves
from sommerpy.design.terms.recipes import Product
from sommerpy.design.terms.shaping import Shaping, in_random_term, read_shaping
from sommerpy.design.terms.variables import read_variable
from sommerpy.formula.arguments import bind
from sommerpy.formula.identity import split_name, text_key
from sommerpy.formula.tree import Call, Node
from sommerpy.relationship.base import Relationship

MAX_FACTORS = 20


def read_product(node: Node, scope: Scope, text: str) -> Product:
    if not (isinstance(node, Call) and node.function == "vsm"):
        return _bare(node, scope, text)
    bound = bind(node, None, ["Gu", "sigma2", "fixedSigma2", "rotation", "name"])
    name = take_name(node, bound)
    if not 1 <= len(node.arguments) <= MAX_FACTORS:
        raise ValueError(f"vsm takes from 1 to {MAX_FACTORS} factors, as in vsm(ism(id)), not {len(node.arguments)}.")
    shaping = [read_shaping(argument, scope) for argument in node.arguments]
    if len({text_key(factor.text) for factor in shaping}) < len(shaping):
        raise ValueError("a factor is repeated. Write each once.")
    main = shaping.pop().coding if shaping[-1].constructor.is_identity else None
    if any(_has_units(factor.coding) for factor in shaping):
        raise ValueError("units can only be the main effect. Write ism(units) as the last factor.")
    Gu = scope.relationship(bound.pop("Gu", None), text)
    given = scope.values(bound)
    check_main(main, Gu)
    rotation = flag("rotation", given.get("rotation", False))
    return _by_level(Product(text, tuple(shaping), main, read_scale(given), Gu, rotation, name=name))


def _bare(node: Node, scope: Scope, text: str) -> Product:
    """A variable on its own, which is short for ``vsm(ism(x))``."""
    formulas: tuple[Place, ...] = ("random", "rcov")
    for formula in formulas:
        if isinstance(node, Call) and formula in scope.function(node.function).places:
            raise ValueError(f"{node.function} can only be a whole term of {formula}.")
    return _by_level(Product(text, (), read_variable(node, scope, or_else=formulas), Scale.create()))


def _by_level(product: Product) -> Product:
    """As a main effect, ``id:spl(x)`` is ``ism(spl(x)), ism(id)``, so that a level has one curve and `Gu` can apply."""
    if not isinstance(product.main, Curves):
        return product
    basis = product.main.basis
    coordinates = Shaping(f"ism({basis.text})", CONSTRUCTORS["ism"], basis, {})
    return replace(product, shaping=(*product.shaping, coordinates), main=product.main.groups)


def _has_units(coding: Coding | None) -> bool:
    parts = () if coding is None else coding.ingredients
    return any(UNITS in member for part in parts if isinstance(part, Groups) for member in part.members)


def check_main(main: Coding | None, Gu: Relationship | None) -> None:
    if Gu is not None and main is None:
        raise ValueError("Gu relates the levels of the last factor, which must be ism(x). Put the shaped factor first.")
    if Gu is not None and _has_units(main):
        raise ValueError("Gu is matched by label, and units has none. Name the column that holds the labels of Gu.")


def read_scale(given: Mapping[str, Any]) -> Scale:
    start = given.get("sigma2")
    fixed = flag("fixedSigma2", given.get("fixedSigma2", False))
    if start is None:
        if fixed:
            raise ValueError("fixedSigma2 needs the value to hold. Give sigma2 too.")
        return Scale.create()
    value = numbers("sigma2", start)
    if value.size != 1 or value.item() <= 0:
        raise ValueError(f"sigma2 must be one positive number, not {start!r:.60}.")
    return Scale.create(value.item(), fixed)


def with_slopes(product: Product, scope: Scope) -> Product:
    return replace(product, shaping=tuple(in_random_term(factor, scope) for factor in product.shaping))


def take_name(call: Call, bound: dict[str, Node]) -> str | None:
    """Take the term's name out of its arguments."""
    name, unnamed = split_name(call)
    given = bound.pop("name", None)
    if given is not None and unnamed is call:
        raise ValueError(f'name must be text in quotes, such as name="additive", not {given.text:.60}.')
    if name is not None and name.strip() in ("", "fixed"):
        raise ValueError('a name can be neither blank nor "fixed", which labels the fixed effects. Choose another.')
    return name
