"""The residual: each record has one coordinate of Σ and lies in one of many independent blocks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array, count_within, indicators, number_rows
from sommerpy.base.labels import locate
from sommerpy.base.messages import few
from sommerpy.covariance.catalogue import CONSTRUCTORS
from sommerpy.covariance.diagonal import LogLinear
from sommerpy.covariance.factor import Factor
from sommerpy.covariance.structure import Scale, Structure
from sommerpy.design.codings import Coding, Groups, Points
from sommerpy.design.problem import Origin, Term
from sommerpy.design.scope import naming
from sommerpy.design.table import Table
from sommerpy.design.terms.random import require_room
from sommerpy.design.terms.recipes import Product, Sections, products_of
from sommerpy.design.terms.shaping import Shaped, Shaping, shape
from sommerpy.relationship.base import Independent

SMALL_GRID = 100_000  # cells of levels × blocks, which cost little however few have a record


def residual_terms(recipe: Product | Sections, table: Table) -> Iterator[Term]:
    """One term, or one for each section, with the structure as declared."""
    for product in products_of(recipe):
        _check(product)
    if isinstance(recipe, Product):
        yield _section(recipe, table, np.ones(len(table), dtype=bool), None, recipe.origin)
        return
    by = recipe.members[0].by.trained(table)
    codes = by.codes(by.columns(table)[0])
    main = tuple(spelling for product in products_of(recipe) for spelling in product.origin.main)
    for i, (section, product) in enumerate(zip(by.levels.tolist(), _section_products(recipe, by))):
        origin = product.origin._replace(main=main, by=by.factors)
        with naming(f"in section {section!r}"):
            yield _section(product, table, codes == i, section, origin)


def _section_products(recipe: Sections, by: Groups) -> Iterator[Product]:
    """The structure of each section. In one that no term lists, the records are independent."""
    listed: dict[int, Product] = {}
    for member in recipe.members:
        own = _listed(by, member.levels)
        if shared := sorted(own & listed.keys()):
            raise ValueError(
                f"more than one dsumm covers {few(by.levels[shared])}. A section has one structure, so give each "
                "term levels that no other has."
            )
        listed |= dict.fromkeys(own, member.term)
    plain = replace(recipe.members[0].term, shaping=(), main=None)
    first, *others = (listed.get(i, plain) for i in range(len(by.levels)))
    if not first.scale.parameters[0].fixed and any(product.scale.parameters[0].fixed for product in others):
        raise ValueError(
            f"fixedSigma2 holds the variance of the first section, {few(by.levels[:1])}, but is given for others. "
            f"Make {by.text} a categorical that starts with the section to hold."
        )
    yield first
    # Only the first section's variance is σ². The others are ratios to it, which are free.
    for product in others:
        sigma2 = product.scale.parameters[0]
        yield replace(product, scale=Scale.create(sigma2.start if sigma2.given else None))


def _listed(by: Groups, levels: pd.Index | None) -> set[int]:
    at = np.arange(len(by.levels)) if levels is None else locate(levels, by.levels)
    if levels is not None and (at < 0).any():
        raise ValueError(f"levels names sections without a record ({few(levels[at < 0])}). There are {few(by.levels)}.")
    return set(at.tolist())


def _check(product: Product) -> None:
    if product.Gu is not None or product.rotation:
        raise ValueError("the residual takes neither Gu nor rotation. Move this term to random.")
    for factor in product.shaping:
        if factor.constructor.is_singular:
            raise ValueError(f"{factor.text} is singular, which a residual cannot be. Use fam.")
    for coding in product.codings:
        if not (isinstance(coding, Points) or (isinstance(coding, Groups) and coding.is_indicator)):
            raise ValueError(
                f"a residual puts each record at one level, but {coding.text} is a design of values. "
                "Name a column, or move this term to random."
            )


def _section(product: Product, records: Table, inside: Array, section: str | None, origin: Origin) -> Term:
    table = records.take(inside)
    shaped = [_shape_within(factor, table, records) for factor in product.shaping]
    factors = [part.factor for part in shaped]
    require_room(factors, 1)
    _require_inverses(factors)
    levels = [_codes(part.coding, table) for part in shaped]
    block = _blocks(product.main, shaped, _coordinates(factors, levels, len(table)), table)
    for axis, factor in enumerate(factors):
        if isinstance(factor, LogLinear):
            _require_one_value(axis, factors, levels, block)
            factors[axis], levels[axis], block = _packed(factor, levels[axis], block)
    structure = Structure((product.scale, *factors))
    count = int(block.max()) + 1
    require_room(factors, count)
    columns = np.full(len(records), -1)
    columns[inside] = _coordinates(factors, levels, len(table)) * count + block
    Z = indicators(columns, structure.size * count)
    origin = origin._replace(shaping=tuple(part.coding.variables for part in shaped))
    return Term(product.label, Z, structure, Independent(pd.RangeIndex(count)), section, origin)


def _coordinates(factors: list[Factor], levels: list[Array], records: int) -> Array:
    coordinate = np.zeros(records, dtype=np.intp)
    for factor, level in zip(factors, levels):
        coordinate = coordinate * factor.size + level
    return coordinate


def _is_diagonal(factor: Factor) -> bool:
    return factor.size == 1 or factor.at(factor.start).is_diagonal


def _require_one_value(axis: int, factors: list[Factor], levels: list[Array], block: Array) -> None:
    """Records at different levels of `varm` are independent, which would silently undo another factor's correlation."""
    correlated = [factor.name for factor in factors if not _is_diagonal(factor)]
    if not correlated:
        return
    apart = [level for i, level in enumerate(levels) if i != axis and _is_diagonal(factors[i])]
    group = number_rows([block, *apart])
    if number_rows([group, levels[axis]]).max() > group.max():
        raise ValueError(
            f"{factors[axis].name} needs one value for all the records that {few(correlated)} correlates. End with the "
            "column that has one, as in ism(trial), or move the correlation to random."
        )


def _packed(factor: LogLinear, level: Array, block: Array) -> tuple[LogLinear, Array, Array]:
    """The factor, levels and blocks on a grid that grows with the records, and not with their square.

    Different values may share a block, and a value with very many blocks is spread over copies of its level.
    """
    pair = number_rows([level, block])
    _, example = np.unique(pair, return_index=True)
    depth = max(4 * len(example), SMALL_GRID) // factor.size
    copy, block = np.divmod(count_within(level[example])[pair], depth)
    spread = number_rows([level, copy], sort=True)
    _, example = np.unique(spread, return_index=True)
    return replace(factor, levels=factor.levels[level[example]]), spread, block


def _require_inverses(factors: list[Factor]) -> None:
    for factor in factors:
        try:
            if not factor.parameters:
                factor.at(factor.start).precision()
        except np.linalg.LinAlgError:
            raise ValueError(f"{factor.name} is singular, which a residual cannot be. Move it to random.") from None


def _shape_within(shaping: Shaping, section: Table, records: Table) -> Shaped:
    """A section with one level of a factor, as a trial of a single row has, is left without that structure."""
    try:
        return shape(shaping, section)
    except ValueError:
        names = shaping.coding.variables
        if not names or not len(section.column(*names).levels()) == 1 < len(records.column(*names).levels()):
            raise
    return shape(Shaping(shaping.text, CONSTRUCTORS["ism"], Groups(shaping.coding.text, (names,)), {}), section)


def _codes(coding: Coding, table: Table) -> Array:
    Z, unseen_levels = coding.encode(table)
    for rows, labels, _ in unseen_levels:
        raise ValueError(
            f"{len(rows)} records are at levels of {coding.text} that have no residual variance "
            f"({few(labels.unique())}). Use dsm, or dsumm with levels."
        )
    return Z.indices


def _blocks(main: Coding | None, shaped: list[Shaped], coordinate: Array, table: Table) -> Array:
    keyed = isinstance(main, Groups) and not main.is_by_record
    key = np.zeros_like(coordinate)
    if main is not None and keyed:
        key = _codes(main.trained(table), table)
    independent = all(_is_diagonal(part.factor) for part in shaped)
    if keyed or not independent:
        repeats = pd.Index(coordinate * (int(key.max()) + 1) + key).duplicated()
        if repeats.any():
            raise _repeated(main if keyed else None, shaped, table.take(repeats))
    # Independent records may share a block, and as few blocks as possible keep the grid of coordinates × blocks full.
    return count_within(coordinate) if independent else key


def _repeated(key: Coding | None, shaped: list[Shaped], repeats: Table) -> ValueError:
    names = [name for part in shaped for name in part.coding.variables]
    if key:
        names += key.variables
    places = f"{':'.join(names)} ({few(repeats.column(*names).levels())})" if names else "coordinates"
    advice = (
        "Add the factor that tells them apart, or end with ism(units) if all records are independent."
        if key
        else "End with the column that pairs the records, as in ism(record); put dsm(trial) in front or use dsumm if "
        "they come from several trials; or move this structure to random, with units as the residual (a nugget)."
    )
    return ValueError(f"{len(repeats)} records repeat the {places} of another, so their pairing is ambiguous. {advice}")
