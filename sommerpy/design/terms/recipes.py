"""Terms with their names resolved, before it is known which rows the fit will use."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import pandas as pd

from sommerpy.base.checks import flag
from sommerpy.base.labels import keys
from sommerpy.base.messages import few, suggestion
from sommerpy.covariance.arguments import numbers, positive_definite, square
from sommerpy.covariance.catalogue import CONSTRUCTORS
from sommerpy.covariance.structure import Scale
from sommerpy.design.codings import Coding, Groups, constant
from sommerpy.design.scope import Scope, naming
from sommerpy.design.table import UNITS
from sommerpy.design.terms.shaping import Shaping, read_shaping
from sommerpy.design.terms.splines import Surfaces, read_surfaces
from sommerpy.design.terms.variables import read_grouping, read_variable
from sommerpy.formula.arguments import as_list, bind
from sommerpy.formula.terms import parse_terms
from sommerpy.formula.tree import Call, Name, Node
from sommerpy.relationship.base import Relationship

MAX_FACTORS = 20


@dataclass(frozen=True, eq=False)
class Product:
    """``vsm``: σ² (K₁ ⊗ … ⊗ K_s) ⊗ A. `main` is None when the last argument has a shape.

    Within a `Joint`, a lone covariate is no shaping factor but one of the `slopes`, which only scale the design.
    """

    label: str
    shaping: tuple[Shaping, ...]
    main: Coding | None
    scale: Scale
    Gu: Relationship | None = None
    rotation: bool = False
    slopes: tuple[Coding, ...] = ()

    @property
    def codings(self) -> tuple[Coding, ...]:
        return (*(factor.coding for factor in self.shaping), *self.slopes, *([] if self.main is None else [self.main]))


@dataclass(frozen=True, eq=False)
class Joint:
    """``strm`` and ``covm``: several terms on the same levels, with the covariance `between` them."""

    label: str
    members: tuple[Product, ...]
    between: Shaping
    scale: Scale
    Gu: Relationship | None

    @property
    def codings(self) -> tuple[Coding, ...]:
        return tuple(coding for member in self.members for coding in member.codings)


@dataclass(frozen=True, eq=False)
class Sections:
    """``dsumm``: a copy of `term` for each level of `by` that is in `levels` (None for all)."""

    label: str
    term: Product
    by: Groups
    levels: pd.Index | None

    @property
    def codings(self) -> tuple[Coding, ...]:
        return (self.by, *self.term.codings)


RandomRecipe: TypeAlias = Product | Joint | Surfaces
Recipe: TypeAlias = RandomRecipe | Sections


def read_random(text: str | None, scope: Scope) -> list[RandomRecipe]:
    recipes: list[RandomRecipe] = []
    for node in () if text is None else parse_terms(text, "random"):
        with naming(node.text):
            if isinstance(node, Call) and node.function in ("strm", "covm"):
                recipes.append(_strm(node, scope) if node.function == "strm" else _covm(node, scope))
            elif isinstance(node, Call) and node.function == "spl2Dc":
                recipes.append(read_surfaces(node, scope))
            else:
                recipes.append(_product(node, scope, node.text))
    return recipes


def read_residual(text: str | None, scope: Scope) -> Product | Sections:
    node, *others = parse_terms("units" if text is None else text, "rcov")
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
        term, by = _product(bound["term"], scope, node.text), read_grouping(bound["by"], scope)
        return Sections(node.text, term, by, None if levels is None else pd.Index(as_list(levels)))


def _product(node: Node, scope: Scope, label: str) -> Product:
    if isinstance(node, Call) and node.function in ("dsumm", "strm", "covm", "spl2Dc"):
        raise ValueError(
            f"{node.function} can only be a whole term of {'rcov' if node.function == 'dsumm' else 'random'}."
        )
    if not (isinstance(node, Call) and node.function == "vsm"):
        return Product(
            label, (), read_variable(node, scope, ["vsm", "strm", "covm", "spl2Dc", "dsumm"]), Scale.create()
        )
    bound = bind(node, None, ["Gu", "sigma2", "fixedSigma2", "rotation"])
    if not 1 <= len(node.arguments) <= MAX_FACTORS:
        raise ValueError(f"vsm takes from 1 to {MAX_FACTORS} factors, as in vsm(ism(id)), not {len(node.arguments)}.")
    shaping = [read_shaping(argument, scope) for argument in node.arguments]
    if len({"".join(factor.text.split()) for factor in shaping}) < len(shaping):
        raise ValueError("a factor is repeated. Write each once.")
    main = shaping.pop().coding if shaping[-1].family == "ism" else None
    if any(_has_units(factor.coding) for factor in shaping):
        raise ValueError("units can only be the main effect. Write ism(units) as the last factor.")
    Gu = scope.relationship(bound.pop("Gu", None), label)
    given = {name: scope.value(value) for name, value in bound.items()}
    _check_main(main, Gu)
    return Product(label, tuple(shaping), main, _scale(given), Gu, flag("rotation", given.get("rotation", False)))


def _has_units(coding: Coding | None) -> bool:
    return isinstance(coding, Groups) and any(UNITS in member for member in coding.members)


def _check_main(main: Coding | None, Gu: Relationship | None) -> None:
    if Gu is not None and main is None:
        raise ValueError("Gu relates the levels of the last factor, which must be ism(x). Put the shaped factor first.")
    if Gu is not None and _has_units(main):
        raise ValueError("Gu is matched by label, and units has none. Name the column that holds the labels of Gu.")


def _scale(given: Mapping[str, Any]) -> Scale:
    start, fixed = given.get("sigma2"), flag("fixedSigma2", given.get("fixedSigma2", False))
    if start is None:
        if fixed:
            raise ValueError("fixedSigma2 needs the value to hold. Give sigma2 too.")
        return Scale.create()
    if (value := numbers("sigma2", start)).size != 1 or value.item() <= 0:
        raise ValueError(f"sigma2 must be one positive number, not {start!r:.60}.")
    return Scale.create(value.item(), fixed)


def _member(node: Node, scope: Scope, label: str) -> Product:
    product = _product(node, scope, label)
    slopes = [factor for factor in product.shaping if factor.family == "ism" and len(factor.coding.levels) == 1]
    shaping = tuple(factor for factor in product.shaping if factor not in slopes)
    return replace(product, shaping=shaping, slopes=tuple(factor.coding for factor in slopes))


def _strm(call: Call, scope: Scope) -> Joint:
    options = ["cov", "Gu", "labels", "sigma2", "fixedSigma2"]
    named = {name: node for name, node in call.keywords if name not in options}
    if call.arguments and any(isinstance(node, Call) for node in named.values()):
        raise ValueError(f"only some of the terms are named ({few(named)}). Name all of them, or none.")
    terms = {f"t{i}": node for i, node in enumerate(call.arguments, 1)} or named
    bound = bind(replace(call, keywords=tuple(item for item in call.keywords if item[0] not in terms)), None, options)
    cov = bound.pop("cov", Name("usm", "usm"))
    family = cov.name if isinstance(cov, Name) else str(scope.value(cov))
    if family not in CONSTRUCTORS or CONSTRUCTORS[family].argument == "coordinates" or family in ("atm", "sar", "car"):
        advice = suggestion(family, set(CONSTRUCTORS) - {family})
        raise ValueError(f"cov must name a structure that needs only levels, such as usm or dsm.{advice}")
    Gu = scope.relationship(bound.pop("Gu", None), call.text)
    given = {name: scope.value(node) for name, node in bound.items()}
    labels = list(terms) if given.get("labels") is None else given["labels"]
    members = tuple(_member(node, scope, call.text) for node in terms.values())
    return _joint(call.text, members, _between(family, labels, len(members), {}), _scale(given), Gu)


def _covm(call: Call, scope: Scope) -> Joint:
    bound = bind(call, ["ran1", "ran2", "theta", "fixed", "fixedSigma2", "labels"], required=2)
    members = tuple(_member(bound.pop(name), scope, call.text) for name in ("ran1", "ran2"))
    if any(member.shaping for member in members):
        raise ValueError("covm joins terms without shaping factors. Use strm for these.")
    given = {name: scope.value(node) for name, node in bound.items()}
    options = {name: given.get(name) for name in ("theta", "fixed")}
    between = _between("usm", given.get("labels", ["ran1", "ran2"]), 2, options)
    if options["theta"] is not None:
        given["sigma2"] = positive_definite("theta", square("theta", options["theta"], between.coding.levels))[0, 0]
    elif given.get("fixedSigma2"):
        raise ValueError("fixedSigma2 holds the first variance at its value in theta. Give theta too.")
    return _joint(call.text, members, between, _scale(given), None)


def _between(family: str, labels: Any, count: int, options: Mapping[str, Any]) -> Shaping:
    levels = pd.Index(as_list(labels))
    if count < 2:
        raise ValueError(f"it takes two or more terms to have a covariance between them, not {count}.")
    if len(levels) != count or len(set(keys(levels))) != count:
        raise ValueError(f"labels must give a different name to each of the {count} terms, not {few(levels)}.")
    return Shaping(f"{family}(terms)", family, replace(constant(), levels=levels), options)


def _joint(label: str, members: tuple[Product, ...], between: Shaping, scale: Scale, Gu: Relationship | None) -> Joint:
    if any(member.rotation for member in members):
        raise ValueError("terms that share a covariance cannot have rotation. Remove it.")
    own = [member.Gu for member in members if Gu is None or member.Gu is not None]
    Gu = own[0] if Gu is None else Gu
    if any(other is not Gu for other in own):
        raise ValueError("the terms must share one Gu. Give each the same name, or give it once, to strm.")
    for member in members:
        _check_main(member.main, Gu)
    return Joint(label, members, between, scale, Gu)
