"""Random terms over the records of a fit."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod
from typing import NamedTuple

import pandas as pd

from sommerpy.base.labels import require_levels
from sommerpy.base.memory import require_memory
from sommerpy.base.messages import few
from sommerpy.covariance.factor import Factor
from sommerpy.covariance.structure import Scale, Structure
from sommerpy.design.codings import Coding, Groups, constant
from sommerpy.design.problem import Origin, Term
from sommerpy.design.records import Records
from sommerpy.design.table import Table, union
from sommerpy.design.terms.encoder import Encoder, Member, ingredients_of
from sommerpy.design.terms.recipes import Joint, Product, RandomRecipe, products_of
from sommerpy.design.terms.shaping import shape
from sommerpy.design.terms.sharing import Part, divide
from sommerpy.design.terms.smoothing import SmoothingSpline
from sommerpy.design.terms.splines import Surfaces
from sommerpy.relationship.base import Independent, Relationship

BYTES_PER_EFFECT = 100  # the least that any engine holds


class RandomTerm(NamedTuple):
    term: Term  # with the structure as declared
    encoder: Encoder


def random_terms(recipe: RandomRecipe, records: Records) -> Iterator[RandomTerm]:
    if not isinstance(recipe, Surfaces):
        yield _term(recipe, records)
        return
    for block, smooth in recipe.blocks(records.table):
        if smooth:
            encoder = Encoder(block.text, (Member((), (), block),), records.optional)
            structure = Structure((Scale.create(),))
            Z = encoder.design(records.table)
            origin = Origin(axes=block.coordinates, is_surface=True)
            yield RandomTerm(Term(block.text, Z, structure, Independent(block.levels), origin=origin), encoder)


def require_room(factors: Sequence[Factor], levels: int) -> None:
    sizes = [*(factor.size for factor in factors if not isinstance(factor, Scale)), levels]
    job = f"a term with {' × '.join(f'{size:,}' for size in sizes)} effects"
    require_memory(
        float(BYTES_PER_EFFECT) * prod(sizes),
        job,
        "Use fewer factors or levels, or number the levels within their groups.",
    )


def _term(recipe: Product | Joint, records: Records) -> RandomTerm:
    table = records.table
    written = products_of(recipe)
    shaped = [[shape(factor, table, records.wider) for factor in member.shaping] for member in written]
    origin = recipe.origin
    factors: list[Factor] = [recipe.scale]
    parts = [Part([], shaped[0])]
    if isinstance(recipe, Joint):
        between, parts = divide(recipe, shaped)
        factors.append(between)
        origin = origin._replace(shaping=_labelling_columns(parts))
    shared = tuple(part.factor for part in parts[0].shared)
    factors += shared
    mains = [_trained(member.main or constant(), table) for member in written]
    relationship = _relationship(recipe, mains, records)
    require_room(factors, relationship.size)
    mains = [main if main.levels is relationship.labels else main.over(relationship.labels, table) for main in mains]
    members = tuple(map(_member, parts, mains))
    origin = origin._replace(kinds=_kinds(parts), inner_knots=_inner_knots(members))
    # A new coordinate would need effects of its own for any unknown-parent groups.
    encoder = Encoder(recipe.label, members, records.optional, () if relationship.has_groups else shared)
    term = Term(recipe.label, encoder.design(table), Structure(tuple(factors)), relationship, origin=origin)
    return RandomTerm(term, encoder)


def _member(part: Part, main: Coding) -> Member:
    shaped = part.own + part.shared
    return Member(tuple(s.coding for s in shaped), tuple(s.partial for s in shaped), main, len(part.own))


def _kinds(parts: Sequence[Part]) -> tuple[tuple[int, ...], ...]:
    own = [(k, *cell) for k, part in enumerate(parts) for cell in product(*(s.coding.kinds for s in part.own))]
    between = [pd.factorize(pd.Series(own))[0]] if len(parts) > 1 else []
    return tuple(tuple(kinds.tolist()) for kinds in (*between, *(shaped.coding.kinds for shaped in parts[0].shared)))


def _inner_knots(members: Sequence[Member]) -> int:
    codings = ingredients_of([coding for member in members for coding in (*member.shaping, member.main)])
    return max((len(coding.levels) for coding in codings if isinstance(coding, SmoothingSpline)), default=0)


def _labelling_columns(parts: Sequence[Part]) -> tuple[tuple[str, ...], ...]:
    own = dict.fromkeys(name for part in parts for shaped in part.own for name in shaped.coding.factors)
    return tuple(own), *(shaped.coding.factors for shaped in parts[0].shared)


def _trained(coding: Coding, table: Table) -> Coding:
    return coding.trained(table.complete(coding.covariates))


def _relationship(recipe: Product | Joint, mains: list[Coding], records: Records) -> Relationship:
    for main in mains:
        if isinstance(main, Groups) and len(main.levels) < 2 and not main.slopes:
            raise ValueError(
                f"{main.text} has {'a single level' if len(main.levels) else 'no level'} among the records used "
                f"({few(main.levels)}), so its variance cannot be estimated. Drop it from the model."
            )
        if recipe.Gu is not None:
            require_levels(main.levels, recipe.Gu, recipe.label, "Gu")
    if recipe.Gu is not None:
        return recipe.Gu
    return Independent(union([_predicted_levels(main, records.wider, records.table) for main in mains]))


def _predicted_levels(main: Coding, wider: Table, table: Table) -> pd.Index:
    """A level is predicted even if none of its records has a response. A record's own level would only be zero."""
    if isinstance(main, Groups) and len(wider) > len(table) and not main.is_by_record:
        return main.trained(wider).levels
    return main.levels
