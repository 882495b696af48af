"""Input that can be fitted as it stands, but is more likely a slip than meant. Each one becomes a warning."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

import numpy as np

from sommerpy.base.messages import few
from sommerpy.design.codings import Groups
from sommerpy.design.fixed.matrix import FixedDesign
from sommerpy.design.table import Column, Table
from sommerpy.design.terms.recipes import Joint, Product, Recipe, Sections
from sommerpy.design.terms.shaping import Shaping

MISSING_CODES = frozenset(["", ".", "?", "*", "NA", "N/A", "n/a", "#N/A", "<NA>", "nan", "NaN"])
DECIMAL = re.compile(r"[-+−]?\d*[.,]\d+")


def likely_slips(recipes: Sequence[Recipe], fixed: FixedDesign, table: Table) -> Iterator[str]:
    factors = dict.fromkeys(name for recipe in recipes for coding in recipe.codings for name in coding.factors)
    if slopes := [name for name in fixed.covariates if name in factors and name not in fixed.factors]:
        yield (
            f"The fixed formula fits a slope on {few(slopes)}, which is a factor elsewhere in the model. For an "
            f"effect of each level, write C({slopes[0]})."
        )
    for name in dict.fromkeys([*fixed.factors, *factors]):
        yield from _text_levels(name, table.column(name))
    for recipe in recipes:
        if isinstance(recipe, Joint) and any(member.scale.parameters[0].given for member in recipe.members):
            yield f"{recipe.label}: the terms share one scale, so their own sigma2 is ignored."
        for factor in _shaping(recipe):
            if factor.constructor.argument == "serial" and isinstance(factor.coding, Groups):
                yield from _serial_steps(factor.text, factor.coding.columns(table)[0])


def _shaping(recipe: Recipe) -> tuple[Shaping, ...]:
    match recipe:
        case Product():
            return recipe.shaping
        case Joint():
            return recipe.members[0].shaping
        case Sections():
            return recipe.term.shaping
    return ()


def _text_levels(name: str, column: Column) -> Iterator[str]:
    """What a file leaves in a column that pandas could only read as text. A categorical is taken at its word."""
    if column.kind != "text":
        return
    levels = [level for level in column.levels().tolist() if isinstance(level, str)]
    trimmed = list(map(str.strip, levels))
    sample = levels[:1000]
    if codes := MISSING_CODES.intersection(trimmed):
        fault = f"has levels that look like missing values ({few(sorted(codes))}). Set them to NaN"
    elif 2 * sum(bool(DECIMAL.fullmatch(level.strip())) for level in sample) > len(sample):
        fault = f"holds numbers as text ({few(levels, 3)}), each with its own effect. Convert it with pd.to_numeric"
    elif len(set(trimmed)) < len(levels):
        padded = (level for level, short in zip(levels, trimmed) if level != short)
        fault = f"has levels that differ only by spaces ({few(padded)}), which are not merged. Strip them"
    else:
        return
    yield f"The factor {name!r} {fault}, or make the column categorical if this is meant."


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
