"""The tree of a `random` or `rcov` formula. Every node keeps its text as written, for labels and errors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class Name:
    text: str
    name: str  # without back-quotes


@dataclass(frozen=True)
class Constant:
    text: str
    value: bool | int | float | str | None


@dataclass(frozen=True)
class Call:
    """A function call. Lists and tuples are calls of ``c``, a sign is a call of ``-``, and an index one of ``[``."""

    text: str
    function: str
    arguments: tuple[Node, ...]
    keywords: tuple[tuple[str, Node], ...] = ()


@dataclass(frozen=True)
class Chain:
    """Operands joined by operators of one precedence. It is flat, so a long sum makes no deep tree."""

    text: str
    operands: tuple[Node, ...]
    operators: tuple[str, ...]


Node: TypeAlias = Name | Constant | Call | Chain


def joined_by(operator: str, node: Node) -> tuple[Node, ...]:
    """The operands if `node` joins them with this operator alone, and otherwise the node itself."""
    if isinstance(node, Chain) and set(node.operators) == {operator}:
        return tuple(leaf for operand in node.operands for leaf in joined_by(operator, operand))
    return (node,)
