"""The arguments of a call: matching them to names, and the values of those that are not variables."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence, Set
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from sommerpy.base.messages import few, suggestion
from sommerpy.formula.tree import Call, Chain, Constant, Name, Node

MAX_VALUES = 100_000  # in a vector that the formula itself makes

Lookup: TypeAlias = Callable[[str], Any]  # the caller's object of that name

ARITHMETIC: dict[str, Callable[[float, float], float]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
}


def bind(call: Call, positional: Sequence[str] | None, named: Sequence[str] = (), required: int = 0) -> dict[str, Node]:
    """The arguments by name. As in R, unnamed ones fill the places left over, and a dot stands for an underscore.

    `positional=None` leaves the unnamed arguments to the caller. The first `required` places must be filled.
    """
    known = [*(positional or ()), *named]
    bound = {name.replace(".", "_"): node for name, node in call.keywords}
    if len(bound) < len(call.keywords):
        raise ValueError(f"{call.function} is given one argument under two spellings. Keep one.")
    for name in bound:
        if name not in known:
            advice = suggestion(name, known) or f" It takes {few(known, 15) or 'no named arguments'}."
            raise ValueError(f"{call.function} has no argument {name!r}.{advice}")
    if positional is not None:
        places = [name for name in positional if name not in bound]
        if len(call.arguments) > len(places):
            extra = call.arguments[len(places)].text
            raise ValueError(f"{call.function} has no place for the argument {extra}. It takes {few(known, 15)}.")
        bound |= dict(zip(places, call.arguments))
    if absent := [name for name in known[:required] if name not in bound]:
        raise ValueError(f"{call.function} needs the argument {few(absent)}.")
    return bound


def evaluate(node: Node, lookup: Lookup) -> Any:
    """The value of a constant, a name, a vector (``c``, ``rep``, ``1:3``, ``v[2]``) or arithmetic on single numbers.

    >>> from sommerpy.formula.parser import parse
    >>> evaluate(parse("c(-1 / 2, rep(TRUE, 2), 1:2, k)"), {"k": 7}.get)
    [-0.5, True, True, 1, 2, 7]
    """
    match node:
        case Constant():
            return node.value
        case Name():
            return lookup(node.name)
        case Call(function="-"):
            return _negated(node.arguments[0], lookup)
        case Call(function="["):
            return _indexed(node, lookup)
        case Call(function="c" | "list", arguments=(), keywords=(_, *_)):
            return {name: evaluate(item, lookup) for name, item in node.keywords}
        case Call(function="c" | "list", keywords=()):
            return _vector(node, lookup)
        case Call(function="rep"):
            bound = bind(node, ["x", "times"], required=2)
            items = as_list(evaluate(bound["x"], lookup))
            times = _whole(bound["times"], lookup)
            _limit(node, max(_count(items), 1) * times)
            return items * times
        case Chain(operators=(":",)):
            first, last = (_whole(end, lookup) for end in node.operands)
            _limit(node, abs(last - first) + 1)
            return list(range(first, last + 1) if first <= last else range(first, last - 1, -1))
        case Chain() if set(node.operators) <= set(ARITHMETIC):
            return _arithmetic(node, lookup)
    raise ValueError(f"{node.text} cannot be computed inside a formula. Put its value in a variable, and name that.")


def as_list(value: Any) -> list[Any]:
    """A vector's items. A single value is a vector of one, as in R."""
    is_single = not hasattr(value, "__len__") or isinstance(value, str) or getattr(value, "shape", None) == ()
    return [value] if is_single else list(value)


def _vector(call: Call, lookup: Lookup) -> list[Any]:
    """R's ``c`` joins vectors, where Python's brackets nest them."""
    items: list[Any] = []
    count = 0
    for argument in call.arguments:
        value = evaluate(argument, lookup)
        count += _count(value)
        _limit(call, count)
        items += as_list(value) if call.text.startswith("c") else [value]
    return items


def _negated(node: Node, lookup: Lookup) -> Any:
    value = evaluate(node, lookup)
    if np.ndim(value) == 1:
        return [-_finite(item, node) for item in value]
    return -_finite(value, node)


def _indexed(call: Call, lookup: Lookup) -> Any:
    """As in R, positions count from 1 and negative ones are left out. A Series keeps its labels."""
    vector = evaluate(call.arguments[0], lookup)
    is_vector = not isinstance(vector, Mapping | Set) and getattr(vector, "ndim", 1) <= 1
    if not is_vector or len(call.arguments) != 2 or call.keywords:
        raise ValueError(
            f"{call.text}: only a vector can be indexed, as in v[2] or v[c(1, 3)]. Put the value in a variable, and "
            "name that."
        )
    items = as_list(vector)
    chosen = _positions(as_list(evaluate(call.arguments[1], lookup)), len(items), call)
    if len(chosen) == 1:
        return items[chosen[0]]
    return vector.iloc[chosen] if isinstance(vector, pd.Series) else [items[position] for position in chosen]


def _positions(index: list[Any], size: int, call: Call) -> list[int]:
    """From 0, as Python counts."""
    owner = call.arguments[0].text
    if any(isinstance(item, bool | np.bool_) for item in index):
        if len(index) != size or not all(isinstance(item, bool | np.bool_) for item in index):
            raise ValueError(f"{call.text} needs a TRUE or FALSE for each of the {size:,} values of {owner}.")
        return [position for position, is_kept in enumerate(index) if is_kept]
    valid = range(1, size + 1)
    if wrong := [item for item in index if not isinstance(item, Real) or abs(item) not in valid]:
        raise ValueError(
            f"{call.text}: {owner} has no position {few(wrong)}. As in R, its positions run from 1 to {size:,}."
        )
    if all(item > 0 for item in index):
        return [int(item) - 1 for item in index]
    if any(item > 0 for item in index):
        raise ValueError(f"{call.text} mixes positions to keep and to leave out. To leave out a run, write -(1:3).")
    left_out = {-item for item in index}
    return [position - 1 for position in valid if position not in left_out]


def _count(value: object) -> int:
    return sum(map(_count, value)) if isinstance(value, list) else 1


def _arithmetic(chain: Chain, lookup: Lookup) -> float:
    total = float(_number(chain.operands[0], lookup))
    for symbol, operand in zip(chain.operators, chain.operands[1:]):
        value = _number(operand, lookup)
        if value == 0 and symbol == "/":
            raise ValueError(f"{chain.text} divides by zero.")
        total = ARITHMETIC[symbol](total, value)
    return total


def _number(node: Node, lookup: Lookup) -> Any:
    return _finite(evaluate(node, lookup), node)


def _finite(value: Any, node: Node) -> Any:
    if not isinstance(value, Real) or not math.isfinite(value):
        raise ValueError(f"{node.text} must be a single finite number here.")
    return value


def _whole(node: Node, lookup: Lookup) -> int:
    value = _number(node, lookup)
    if value != int(value):
        raise ValueError(f"{node.text} must be a whole number here.")
    return int(value)


def _limit(node: Node, count: int) -> None:
    if not 0 <= count <= MAX_VALUES:
        raise ValueError(f"{node.text:.60} would hold {count:,} values, and a formula may make up to {MAX_VALUES:,}.")
