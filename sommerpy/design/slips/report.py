"""Which columns are searched for which slips, and the slips of the formulas themselves."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.base.messages import few
from sommerpy.design.codings import Groups
from sommerpy.design.fixed.factors import Expression
from sommerpy.design.problem import Term
from sommerpy.design.roles import Roles
from sommerpy.design.slips.codes import missing_codes
from sommerpy.design.slips.levels import alike_levels, missing_levels, stray_text, unknown_parents
from sommerpy.design.table import Column, Table, holds_numbers
from sommerpy.design.terms.recipes import Joint, products_of
from sommerpy.design.terms.smoothing import SmoothingSpline
from sommerpy.relationship.base import Independent

LEAST_GROUP = 10  # records in the average trait or trial, for it to be searched on its own


def likely_slips(
    roles: Roles, response: Expression, terms: Sequence[Term], table: Table, is_count: Array, beside: Sequence[str]
) -> Iterator[str]:
    """Where `is_count`, a response of zero is no slip, however large the others are.

    Nor is any response that a flag among the columns `beside` it marks as a limit.
    """
    yield from _fixed_slopes(roles, table)
    yield from _splines_without_lines(roles)
    yield from _in_factors(roles, terms, table)

    groupings = _groupings(roles, table)
    in_matrices = _matrix_columns(roles)
    for name in dict.fromkeys([*response.columns, *roles.covariates, *roles.axes]):
        if not holds_numbers(table.series(name)):
            continue
        is_meant = np.zeros(len(table), dtype=bool)
        if name in response.columns:
            is_meant = (is_count & (table.numbers(name) == 0)) | _flagged(beside, roles, table)
        # In a matrix, such as one of markers, a column has no trait of its own.
        within = [] if name in in_matrices else [names for names in groupings if name not in names]
        yield from missing_codes(name, table, within, is_meant)

    for recipe in roles.random:
        if isinstance(recipe, Joint) and any(member.scale.parameters[0].given for member in recipe.members):
            yield f"{recipe.label}: the terms share one scale, so their own sigma2 is ignored."
    for factor in (factor for product in roles.products for factor in product.shaping):
        if factor.constructor.argument == "serial" and isinstance(factor.coding, Groups):
            yield from _serial_steps(factor.text, factor.coding.columns(table)[0])


def _flagged(names: Sequence[str], roles: Roles, table: Table) -> Array:
    """The records in which any of these columns is true or 1. A factor, such as the trait, is no flag."""
    flags = [
        table.series(name).astype(object).isin([True, 1]).to_numpy() for name in names if name not in roles.factors
    ]
    return table.select(np.any(flags, axis=0)) if flags else np.zeros(len(table), dtype=bool)


def _bare_columns(roles: Roles) -> list[str]:
    """Those that the fixed formula names only as they are, so that their type makes them a slope or a factor."""
    expressions = [factor.expression for factor in roles.fixed.encoder.factors]
    in_code = {name for expression in expressions if not expression.is_column for name in expression.columns}
    return [name for expression in expressions for name in expression.columns if name not in in_code]


def _matrix_columns(roles: Roles) -> set[str]:
    meanings = (meaning for factor in roles.fixed.encoder.factors for meaning in factor.expression.meanings.values())
    return {name for meaning in meanings if meaning.labels is not None for name in meaning.columns}


def _fixed_slopes(roles: Roles, table: Table) -> Iterator[str]:
    """Over two values, a slope and a factor are one model. Beside a spline, the factor is its lack of fit."""
    groupings = set(roles.plain_groupings) - {spline.name for spline in _splines(roles)}
    for name in _bare_columns(roles):
        if name in roles.fixed.covariates and name in groupings and table.column(name).present().sum() > 2:
            yield (
                f"The fixed formula fits a slope on {name!r}, which is a factor elsewhere in the model. For an effect "
                f"of each level, write C({name}); if the slope is meant, I({name})."
            )


def _splines(roles: Roles) -> list[SmoothingSpline]:
    return [coding for coding in roles.random_codings if isinstance(coding, SmoothingSpline)]


def _splines_without_lines(roles: Roles) -> Iterator[str]:
    splines = _splines(roles)
    in_random = (name for coding in roles.random_codings if coding not in splines for name in coding.covariates)
    with_a_line = {*roles.fixed.covariates, *roles.fixed.factors, *in_random}
    for spline in splines:
        if spline.name not in with_a_line:
            yield (
                f"{spline.text} is a curve without its straight line, and no other term has a slope on "
                f"{spline.name!r}. Add it to the fixed formula."
            )


def _in_factors(roles: Roles, terms: Sequence[Term], table: Table) -> Iterator[str]:
    slopes_if_numeric = {*_bare_columns(roles), *_bare_in_shaping_ism(roles)}
    relatives = [term.relationship.labels for term in terms if not isinstance(term.relationship, Independent)]
    measured = {*roles.covariates, *roles.axes}
    for name in roles.factors:
        column = table.column(name)
        is_declared = column.kind in ("ordered", "categorical")
        found = ""
        if column.kind == "text" and name in slopes_if_numeric:
            found = stray_text(name, replace(table, rows=None).column(name))  # the cell may be in a dropped row
        if not is_declared and name not in measured:
            found = found or missing_levels(name, column)
        if name not in measured:
            found = found or unknown_parents(name, column, relatives)
        if found:
            yield found
    for names in _sharing_levels(roles):
        columns = [table.column(name) for name in names]
        if found := alike_levels(names, columns):
            yield found


def _bare_in_shaping_ism(roles: Roles) -> Iterator[str]:
    for product in (product for recipe in roles.random for product in products_of(recipe)):
        for factor in product.shaping:
            if factor.constructor.is_identity and isinstance(factor.coding, Groups) and not factor.coding.declared:
                yield from factor.coding.factors


def _sharing_levels(roles: Roles) -> list[tuple[str, ...]]:
    """Each factor once. Those of an overlay or a strm, whose labels meet, come together."""
    meeting = [[coding] for coding in roles.codings]
    meeting += [[product.main for product in products_of(recipe) if product.main] for recipe in roles.random]
    shared = []
    for codings in meeting:
        members = [member for coding in codings if isinstance(coding, Groups) for member in coding.members]
        names = tuple(dict.fromkeys(member[0] for member in members if len(member) == 1))
        if len(names) > 1:
            shared.append(names)
    alone = [(name,) for name in roles.factors if not any(name in names for names in shared)]
    return [*dict.fromkeys(shared), *alone]


def _groupings(roles: Roles, table: Table) -> list[tuple[str, ...]]:
    """The factors and fixed interactions that could be traits or trials."""
    factors = [name for name in roles.factors if name not in roles.axes]
    crossed = [tuple(name for name in factors if name in term.variables) for term in roles.fixed.formula_terms]
    candidates = dict.fromkeys([*((name,) for name in factors), *crossed])
    sizes = {name: len(table.column(name).values) for name in factors}
    return [names for names in candidates if 1 < prod(sizes[name] for name in names) <= len(table) / LEAST_GROUP]


def _serial_steps(factor: str, column: Column) -> Iterator[str]:
    """At positions 10, 20, 30, neighbours have the correlation ρ¹⁰, which is never negative and hides the sign of ρ."""
    levels = column.levels()
    if column.kind == "ordered" or levels.dtype.kind not in "iu":
        return
    step = np.gcd.reduce(np.diff(np.sort(levels)))
    if step > 1:
        yield (
            f"{factor}: the positions go in steps of {step} ({few(levels, 3)}), but a lag is one unit, so the "
            "parameters are not those between neighbours. Number the positions in steps of one."
        )
