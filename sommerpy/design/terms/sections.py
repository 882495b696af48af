"""Reading `rcov`: one structure, or one for each set of sections."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from sommerpy.base.messages import few
from sommerpy.design.scope import Scope, naming
from sommerpy.design.terms.products import read_product
from sommerpy.design.terms.recipes import Product, Sections, SectionSet
from sommerpy.design.terms.variables import read_grouping
from sommerpy.formula.arguments import as_list, bind
from sommerpy.formula.terms import parse_terms
from sommerpy.formula.tree import Call


def read_residual(text: str, scope: Scope) -> Product | Sections:
    nodes = parse_terms(text, "rcov")
    calls = [node for node in nodes if isinstance(node, Call) and node.function == "dsumm"]
    if len(calls) == len(nodes):
        return _summed([_read_dsumm(call, scope) for call in calls])
    if len(nodes) > 1:
        raise ValueError(
            f"rcov takes one term, or a sum of dsumm terms, but has {len(nodes)}. For a nugget, add units to random; "
            "for sections with their own parameters, use dsumm."
        )
    with naming(nodes[0].text):
        return read_product(nodes[0], scope, nodes[0].text)


def _read_dsumm(call: Call, scope: Scope) -> SectionSet:
    with naming(call.text):
        bound = bind(call, ["term", "by", "levels"], required=2)
        levels = scope.value(bound["levels"]) if "levels" in bound else None
        term = read_product(bound["term"], scope, call.text)
        by = read_grouping(bound["by"], scope)
        return SectionSet(term, by, None if levels is None else pd.Index(as_list(levels)))


def _summed(members: Sequence[SectionSet]) -> Sections:
    """The sum is one term to the user, so its members share a text and a name."""
    text = " + ".join(member.term.text for member in members)
    names = sorted({member.term.name for member in members if member.term.name})
    with naming(text):
        if len({member.by.members for member in members}) > 1:
            raise ValueError(f"the terms must have the same by, but have {few(member.by.text for member in members)}.")
        if len(names) > 1:
            raise ValueError(f"the residual has one name, but is given {few(names)}. Keep one.")
        if sum(member.term.scale.parameters[0].fixed for member in members) > 1:
            raise ValueError("fixedSigma2 holds the variance of the first section alone. Give it in one term only.")
    name = names[0] if names else None
    return Sections(tuple(replace(member, term=replace(member.term, text=text, name=name)) for member in members))
