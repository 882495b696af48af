"""Terms with their names resolved, before it is known which rows the fit will use."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import pandas as pd

from sommerpy.base.checks import flag
from sommerpy.base.labels import keys
from sommerpy.base.matrices import numbers, square
from sommerpy.base.messages import few, suggestion
from sommerpy.covariance.arguments import positive_definite
from sommerpy.covariance.catalogue import CONSTRUCTORS
from sommerpy.covariance.structure import Scale
from sommerpy.design.codings import Coding, Groups, constant
from sommerpy.design.problem import Origin
from sommerpy.design.scope import Place, Scope, naming
from sommerpy.design.table import UNITS
from sommerpy.design.terms.encoder import variables_of
from sommerpy.design.terms.shaping import Shaping, in_random_term, read_shaping
from sommerpy.design.terms.splines import Surfaces, read_surfaces
from sommerpy.design.terms.variables import bare_kind, read_grouping, read_variable
from sommerpy.formula.arguments import as_list, bind
from sommerpy.formula.identity import split_name, text_key
from sommerpy.formula.terms import parse_terms
from sommerpy.formula.tree import Call, Name, Node
from sommerpy.relationship.base import Relationship

MAX_FACTORS = 20


@dataclass(frozen=True, eq=False)
class Product:
    """``vsm``: σ² (K₁ ⊗ … ⊗ K_s) ⊗ A. `main` is None when the last argument has a shape.

    Within a `Joint`, a lone covariate is no shaping factor but one of the `slopes`, which only scale the design.
    """

    text: str
    shaping: tuple[Shaping, ...]
    main: Coding | None
    scale: Scale
    Gu: Relationship | None = None
    rotation: bool = False
    slopes: tuple[Coding, ...] = ()
    name: str | None = None

    @property
    def label(self) -> str:
        return self.name or self.text

    @property
    def origin(self) -> Origin:
        main = () if self.main is None else self.main.spellings
        shaping = tuple(factor.coding.factors for factor in self.shaping)
        axes = variables_of(factor.coding for factor in self.shaping if factor.constructor.is_spatial)
        return Origin(self.text, main, shaping, axes=axes)

    @property
    def codings(self) -> tuple[Coding, ...]:
        leading = (*(factor.coding for factor in self.shaping), *self.slopes)
        return leading if self.main is None else (*leading, self.main)


@dataclass(frozen=True, eq=False)
class Joint:
    """``strm`` and ``covm``: several terms on the same levels, with the covariance `between` them."""

    text: str
    members: tuple[Product, ...]
    between: Shaping
    scale: Scale
    Gu: Relationship | None
    name: str | None = None

    @property
    def label(self) -> str:
        return self.name or self.text

    @property
    def origin(self) -> Origin:
        origins = [member.origin for member in self.members]
        main = tuple(spelling for origin in origins for spelling in origin.main)
        axes = dict.fromkeys(name for origin in origins for name in origin.axes)
        return Origin(self.text, main, ((), *origins[0].shaping), axes=tuple(axes))

    @property
    def codings(self) -> tuple[Coding, ...]:
        return tuple(coding for member in self.members for coding in member.codings)


@dataclass(frozen=True, eq=False)
class Sections:
    """``dsumm``: a copy of `term` for each level of `by` that is in `levels` (None for all)."""

    term: Product
    by: Groups
    levels: pd.Index | None

    @property
    def label(self) -> str:
        return self.term.label

    @property
    def codings(self) -> tuple[Coding, ...]:
        return (self.by, *self.term.codings)


RandomRecipe: TypeAlias = Product | Joint | Surfaces
Recipe: TypeAlias = RandomRecipe | Sections


def products_of(recipe: Recipe) -> tuple[Product, ...]:
    match recipe:
        case Product():
            return (recipe,)
        case Joint():
            return recipe.members
        case Sections():
            return (recipe.term,)
    return ()


def read_terms(random: str | None, rcov: str | None, scope: Scope) -> tuple[list[RandomRecipe], Product | Sections]:
    """The random terms and the residual, each with a label of its own."""
    nodes = () if random is None else parse_terms(random, "random")
    recipes = [_read_random(node, scope) for node in nodes]
    residual = _read_residual("units" if rcov is None else rcov, scope)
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
                return _strm(node, scope)
            case Call(function="covm"):
                return _covm(node, scope)
            case Call(function="spl2Dc"):
                return read_surfaces(node, scope)
        return _with_slopes(_product(node, scope, node.text), scope)


def _with_slopes(product: Product, scope: Scope) -> Product:
    return replace(product, shaping=tuple(in_random_term(factor, scope) for factor in product.shaping))


def _read_residual(text: str, scope: Scope) -> Product | Sections:
    node, *others = parse_terms(text, "rcov")
    if others:
        raise ValueError(
            f"rcov takes one term, but has {len(others) + 1}. For a nugget, add units to random; for sections with "
            "their own parameters, use dsumm."
        )
    with naming(node.text):
        if not (isinstance(node, Call) and node.function == "dsumm"):
            return _product(node, scope, node.text)
        bound = bind(node, ["term", "by", "levels"], required=2)
        levels = scope.value(bound["levels"]) if "levels" in bound else None
        term = _product(bound["term"], scope, node.text)
        by = read_grouping(bound["by"], scope)
        return Sections(term, by, None if levels is None else pd.Index(as_list(levels)))


def _name(call: Call, bound: dict[str, Node]) -> str | None:
    """Take the term's name out of its arguments."""
    name, unnamed = split_name(call)
    given = bound.pop("name", None)
    if given is not None and unnamed is call:
        raise ValueError(f'name must be text in quotes, such as name="additive", not {given.text:.60}.')
    if name is not None and name.strip() in ("", "fixed"):
        raise ValueError('a name can be neither blank nor "fixed", which labels the fixed effects. Choose another.')
    return name


def _product(node: Node, scope: Scope, text: str) -> Product:
    if not (isinstance(node, Call) and node.function == "vsm"):
        return _bare(node, scope, text)
    bound = bind(node, None, ["Gu", "sigma2", "fixedSigma2", "rotation", "name"])
    name = _name(node, bound)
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
    _check_main(main, Gu)
    rotation = flag("rotation", given.get("rotation", False))
    return Product(text, tuple(shaping), main, _scale(given), Gu, rotation, name=name)


def _bare(node: Node, scope: Scope, text: str) -> Product:
    """A variable on its own, which is short for ``vsm(ism(x))``."""
    formulas: tuple[Place, ...] = ("random", "rcov")
    for formula in formulas:
        if isinstance(node, Call) and formula in scope.function(node.function).places:
            raise ValueError(f"{node.function} can only be a whole term of {formula}.")
    return Product(text, (), read_variable(node, scope, or_else=formulas), Scale.create())


def _has_units(coding: Coding | None) -> bool:
    return isinstance(coding, Groups) and any(UNITS in member for member in coding.members)


def _check_main(main: Coding | None, Gu: Relationship | None) -> None:
    if Gu is not None and main is None:
        raise ValueError("Gu relates the levels of the last factor, which must be ism(x). Put the shaped factor first.")
    if Gu is not None and _has_units(main):
        raise ValueError("Gu is matched by label, and units has none. Name the column that holds the labels of Gu.")


def _scale(given: Mapping[str, Any]) -> Scale:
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


def _member(product: Product, scope: Scope) -> Product:
    if product.name is not None:
        raise ValueError(f"name= belongs to the whole term, not to its part {product.name!r}. Name parts with labels=.")
    product = _with_slopes(product, scope)
    slopes = [factor for factor in product.shaping if factor.is_slope]
    shaping = tuple(factor for factor in product.shaping if factor not in slopes)
    return replace(product, shaping=shaping, slopes=tuple(factor.coding for factor in slopes))


def _strm(call: Call, scope: Scope) -> Joint:
    options = ["cov", "Gu", "labels", "sigma2", "fixedSigma2"]
    # A name= that is not text in quotes is one of the terms.
    named = {keyword: node for keyword, node in split_name(call)[1].keywords if keyword not in options}
    if call.arguments and any(isinstance(node, Call) for node in named.values()):
        raise ValueError(f"only some of the terms are named ({few(named)}). Name all of them, or none.")
    terms = {f"t{i}": node for i, node in enumerate(call.arguments, 1)} or named
    settings = tuple((keyword, node) for keyword, node in call.keywords if keyword not in terms)
    bound = bind(replace(call, keywords=settings), None, [*options, "name"])
    name = _name(call, bound)
    cov = bound.pop("cov", Name("usm", "usm"))
    family = cov.name if isinstance(cov, Name) else str(scope.value(cov))
    if family not in CONSTRUCTORS or not CONSTRUCTORS[family].needs_only_levels:
        advice = suggestion(family, set(CONSTRUCTORS) - {family})
        raise ValueError(f"cov must name a structure that needs only levels, such as usm or dsm.{advice}")
    Gu = scope.relationship(bound.pop("Gu", None), call.text)
    given = scope.values(bound)
    labels = list(terms) if given.get("labels") is None else given["labels"]
    members = tuple(_member(_product(node, scope, call.text), scope) for node in terms.values())
    between = _between(family, labels, len(members), {})
    return Joint(call.text, members, between, _scale(given), _shared_matrix(members, Gu), name)


def _covm(call: Call, scope: Scope) -> Joint:
    bound = bind(call, ["ran1", "ran2", "theta", "fixed", "fixedSigma2", "labels"], ["name"], required=2)
    name = _name(call, bound)
    products = [_product(bound.pop(place), scope, call.text) for place in ("ran1", "ran2")]
    for factor in (factor for product in products for factor in product.shaping):
        if factor.constructor.is_identity and bare_kind(factor.coding, scope) == "whole":
            raise ValueError(
                f"{factor.text} is over whole numbers. For a slope, write ism(cbind({factor.coding.text}))."
            )
    members = tuple(_member(product, scope) for product in products)
    if any(member.shaping for member in members):
        raise ValueError(
            "covm joins terms without shaping factors, other than a slope as in ism(cbind(x)). Use strm for terms that "
            "have the same shaping factors, or else put the coordinates side by side, as in usm(cbind(1, x, z))."
        )
    given = scope.values(bound)
    options = {"theta": given.get("theta"), "fixed": given.get("fixed")}
    between = _between("usm", given.get("labels", ["ran1", "ran2"]), 2, options)
    if options["theta"] is not None:
        given["sigma2"] = positive_definite("theta", square("theta", options["theta"], between.coding.levels))[0, 0]
    elif given.get("fixedSigma2"):
        raise ValueError("fixedSigma2 holds the first variance at its value in theta. Give theta too.")
    return Joint(call.text, members, between, _scale(given), _shared_matrix(members, None), name)


def _between(family: str, labels: object, count: int, options: Mapping[str, Any]) -> Shaping:
    levels = pd.Index(as_list(labels))
    if count < 2:
        raise ValueError(f"it takes two or more terms to have a covariance between them, not {count}.")
    if len(levels) != count or len(set(keys(levels))) != count:
        raise ValueError(f"labels must give a different name to each of the {count} terms, not {few(levels)}.")
    return Shaping(f"{family}(terms)", CONSTRUCTORS[family], replace(constant(), levels=levels), options)


def _shared_matrix(members: tuple[Product, ...], Gu: Relationship | None) -> Relationship | None:
    """The one `Gu` of all the members, which was given to each or to the whole."""
    if any(member.rotation for member in members):
        raise ValueError("terms that share a covariance cannot have rotation. Remove it.")
    own = [member.Gu for member in members if Gu is None or member.Gu is not None]
    Gu = own[0] if Gu is None else Gu
    if any(other is not Gu for other in own):
        raise ValueError("the terms must share one Gu. Give each the same name, or give it once, to strm.")
    for member in members:
        _check_main(member.main, Gu)
    return Gu
