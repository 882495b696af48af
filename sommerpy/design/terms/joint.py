"""Reading ``strm`` and ``covm``: terms on the same levels, with a covariance between them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

from sommerpy.base.checks import flag
from sommerpy.base.labels import keys
from sommerpy.base.matrices import square
from sommerpy.base.messages import few, suggestion
from sommerpy.covariance.arguments import positive_definite
from sommerpy.covariance.catalogue import CONSTRUCTORS
from sommerpy.design.codings import constant
from sommerpy.design.scope import Scope
from sommerpy.design.terms.products import check_main, read_product, read_scale, take_name, with_slopes
from sommerpy.design.terms.recipes import Joint, Product
from sommerpy.design.terms.shaping import Shaping
from sommerpy.design.terms.variables import bare_kind
from sommerpy.formula.arguments import as_list, bind
from sommerpy.formula.identity import split_name
from sommerpy.formula.tree import Call, Name
from sommerpy.relationship.base import Relationship

STRM_OPTIONS = ("cov", "Gu", "labels", "sigma2", "fixedSigma2", "product", "zero")


def read_strm(call: Call, scope: Scope) -> Joint:
    # A name= that is not text in quotes is one of the terms.
    named = {keyword: node for keyword, node in split_name(call)[1].keywords if keyword not in STRM_OPTIONS}
    if call.arguments and any(isinstance(node, Call) for node in named.values()):
        raise ValueError(f"only some of the terms are named ({few(named)}). Name all of them, or none.")
    terms = {f"t{i}": node for i, node in enumerate(call.arguments, 1)} or named
    settings = tuple((keyword, node) for keyword, node in call.keywords if keyword not in terms)
    bound = bind(replace(call, keywords=settings), None, [*STRM_OPTIONS, "name"])
    name = take_name(call, bound)
    cov = bound.pop("cov", Name("usm", "usm"))
    family = cov.name if isinstance(cov, Name) else str(scope.value(cov))
    if family not in CONSTRUCTORS or not CONSTRUCTORS[family].needs_only_levels:
        advice = suggestion(family, set(CONSTRUCTORS) - {family})
        raise ValueError(f"cov must name a structure that needs only levels, such as usm or dsm.{advice}")
    Gu = scope.relationship(bound.pop("Gu", None), call.text)
    given = scope.values(bound)
    labels = list(terms) if given.get("labels") is None else given["labels"]
    members = tuple(_member(read_product(node, scope, call.text), scope) for node in terms.values())
    options = {} if given.get("zero") is None else {"zero": given["zero"]}
    if options and not CONSTRUCTORS[family].is_unstructured:
        raise ValueError(f"zero holds covariances of usm, but cov is {family}. Drop one of them.")
    between = _between(family, labels, len(members), options)
    is_product = flag("product", given.get("product", False))
    return Joint(call.text, members, between, read_scale(given), _shared_matrix(members, Gu), name, is_product)


def read_covm(call: Call, scope: Scope) -> Joint:
    bound = bind(call, ["ran1", "ran2", "theta", "fixed", "fixedSigma2", "labels"], ["name"], required=2)
    name = take_name(call, bound)
    products = [read_product(bound.pop(place), scope, call.text) for place in ("ran1", "ran2")]
    for factor in (factor for product in products for factor in product.shaping):
        if factor.constructor.is_identity and bare_kind(factor.coding, scope) == "whole":
            raise ValueError(
                f"{factor.text} is over whole numbers. For a slope, write ism(cbind({factor.coding.text}))."
            )
    members = tuple(_member(product, scope) for product in products)
    if not all(factor.is_slope for member in members for factor in member.shaping):
        raise ValueError(
            "covm joins terms without shaping factors, other than a slope as in ism(cbind(x)). Use strm, or else put "
            "the coordinates side by side, as in usm(cbind(1, x, z))."
        )
    given = scope.values(bound)
    options = {"theta": given.get("theta"), "fixed": given.get("fixed")}
    between = _between("usm", given.get("labels", ["ran1", "ran2"]), 2, options)
    if options["theta"] is not None:
        given["sigma2"] = positive_definite("theta", square("theta", options["theta"], between.coding.levels))[0, 0]
    elif given.get("fixedSigma2"):
        raise ValueError("fixedSigma2 holds the first variance at its value in theta. Give theta too.")
    return Joint(call.text, members, between, read_scale(given), _shared_matrix(members, None), name)


def _member(product: Product, scope: Scope) -> Product:
    if product.name is not None:
        raise ValueError(f"name= belongs to the whole term, not to its part {product.name!r}. Name parts with labels=.")
    return with_slopes(product, scope)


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
        check_main(member.main, Gu)
    return Gu
