"""Reading the variable of a factor: a column, an interaction, `C`, `cbind`, `overlay` or a matrix."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from numbers import Real

import numpy as np
import pandas as pd

from sommerpy.base.messages import few
from sommerpy.covariance.arguments import vector
from sommerpy.design.codings import Coding, Covariates, Given, Groups, Numeric
from sommerpy.design.scope import Place, RowMatrix, Scope
from sommerpy.design.terms.curves import Curves
from sommerpy.formula.arguments import bind
from sommerpy.formula.tree import Call, Chain, Constant, Name, Node, joined_by


def read_variable(node: Node, scope: Scope, or_else: Sequence[Place] = ()) -> Coding:
    """`or_else` is what else could have stood here, whose functions are offered for a misspelt one."""
    if isinstance(node, Call):
        read = scope.function(node.function).read
        if read is None:
            raise scope.misplaced(node, ["variable", *or_else])
        return read(node, scope)
    if isinstance(node, Name):
        found = scope.variable(node)
        if isinstance(found, RowMatrix):
            return Given(node.text, found, levels=found.labels)
        scope.table.column(found)  # refuses what cannot be labels, while the term is known
        return Groups(node.text, ((found,),))
    if isinstance(node, Chain) and node.operators[0] == ":":
        return _interaction(node, scope)
    raise ValueError(f"{node.text} is not a variable. Name a column, without quotes; compute new ones in the data.")


def column_name(node: Node, scope: Scope) -> str:
    found = scope.variable(node) if isinstance(node, Name) else None
    if not isinstance(found, str):
        raise ValueError(f"{node.text} must be the name of a column, without quotes. Compute new ones in the data.")
    return found


def read_grouping(node: Node, scope: Scope) -> Groups:
    """A variable that can only be meant as a factor, whatever its type."""
    if isinstance(node, Name):
        return Groups(node.text, ((column_name(node, scope),),), declared=True)
    if isinstance(node, Chain) and node.operators[0] == ":":
        names = [name for part in joined_by(":", node) for name in read_grouping(part, scope).members[0]]
        return Groups(node.text, (tuple(names),), declared=True)
    if isinstance(node, Call) and scope.function(node.function).read is read_factor:
        return read_factor(node, scope)
    raise ValueError(f"{node.text} must be a column or an interaction of columns, without quotes.")


def read_factor(call: Call, scope: Scope) -> Groups:
    return read_grouping(bind(call, ["x"], required=1)["x"], scope)


def _interaction(chain: Node, scope: Scope, of_numbers: bool = False) -> Coding:
    """Within cbind, where everything is `of_numbers`, a:b is a product."""
    names: list[str] = []
    slopes: list[str] = []
    undeclared: list[str] = []
    basis = None
    for node in joined_by(":", chain):
        part = read_variable(node, scope)
        if isinstance(part, Groups) and of_numbers and not part.declared:
            slopes += part.members[0]
        elif isinstance(part, Groups) and part.is_indicator:
            names += part.members[0]
            if bare_kind(part, scope) == "real":
                undeclared += part.factors
        elif isinstance(part, Covariates) and len(part.parts) == 1 and isinstance(part.parts[0], tuple):
            slopes += part.parts[0]
        elif isinstance(part, Numeric) and basis is None:
            basis = part
        else:
            raise _no_interaction(part)
    if not names and basis is not None:
        raise _no_interaction(basis)
    if not names:
        return Covariates(chain.text, (tuple(slopes),), levels=pd.Index([":".join(slopes)]))
    groups = Groups(chain.text, (tuple(names),), slopes=tuple(slopes), declared=True, undeclared=tuple(undeclared))
    return groups if basis is None else Curves(chain.text, replace(groups, text=":".join(names)), basis)


def _no_interaction(part: Coding) -> ValueError:
    return ValueError(f"{part.text} cannot be part of this interaction. Write vsm(ism({part.text}), ism(group)).")


def bare_kind(coding: Coding, scope: Scope) -> str | None:
    """The kind of a column that is written on its own, without C()."""
    is_bare = isinstance(coding, Groups) and not coding.declared and coding.factors
    return scope.table.column(*coding.factors).kind if is_bare else None


def side_by_side(text: str, items: Sequence[tuple[str | None, Node]], scope: Scope) -> Covariates:
    """Numeric columns, each under its own name unless the item gives another."""
    parts: list[float | tuple[str, ...] | Numeric] = []
    labels: list[object] = []
    for label, node in items:
        column = scope.variable(node) if isinstance(node, Name) else None
        if isinstance(node, Constant) and isinstance(node.value, Real) and np.isfinite(float(node.value)):
            parts.append(float(node.value))
            labels.append(label or node.text)
        elif isinstance(column, str):
            parts.append((column,))
            labels.append(label or column)
        else:
            is_product = isinstance(node, Chain) and node.operators[0] == ":"
            part = _interaction(node, scope, of_numbers=True) if is_product else read_variable(node, scope)
            if not isinstance(part, Numeric):
                raise ValueError(f"{node.text} is a factor, but {text} takes numbers.")
            if part.levels.empty:
                raise ValueError(f"{node.text} cannot be part of {text}. Give it a term of its own.")
            parts.append(part)
            labels += [f"{label}.{level}" for level in part.levels] if label else list(part.levels)
    levels = pd.Index(labels)
    if levels.has_duplicates or not parts:
        raise ValueError(f"{text} must have one or more columns, with distinct names, but has {few(labels) or 'none'}.")
    return Covariates(text, tuple(parts), levels=levels)


def read_cbind(call: Call, scope: Scope) -> Coding:
    return side_by_side(call.text, [*((None, node) for node in call.arguments), *call.keywords], scope)


def read_overlay(call: Call, scope: Scope) -> Coding:
    given = scope.values(bind(call, None, ["rlist", "prefix"]))
    if not call.arguments:
        raise ValueError("overlay needs the columns to lay over each other, as in overlay(female, male).")
    members = tuple(read_grouping(node, scope).members[0] for node in call.arguments)
    weights = vector("rlist", given.get("rlist"), 1.0, [node.text for node in call.arguments])
    prefix = given.get("prefix") or ""
    if not isinstance(prefix, str):
        raise ValueError(f"prefix must be text, not {prefix!r:.60}.")
    return Groups(call.text, members, tuple(weights.tolist()), prefix=prefix, declared=True)
