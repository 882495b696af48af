"""What a term answers to: its name, its text however it is spelt, its main variable, or its position."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import NamedTuple, TypeAlias

from sommerpy.base.messages import few, suggestion
from sommerpy.formula.parser import parse
from sommerpy.formula.tree import Call, Chain, Constant, Name, Node, joined_by

TermKey: TypeAlias = str | int

NAMEABLE = ("vsm", "strm", "covm")
PLAIN_NAME = re.compile(r"[^\W\d][\w.]*")


class UnknownTerm(KeyError, ValueError):
    """Both what a mapping raises and what bad input does."""

    __str__ = ValueError.__str__


class TermIdentity(NamedTuple):
    """The `label` that results show, the `key` of the term's text, and the keys of its `main` variables."""

    label: str
    key: str
    main: frozenset[str]

    @classmethod
    def of(cls, label: str, text: str | None = None, main: Iterable[str] = ()) -> TermIdentity:
        return cls(label, text_key(text or label), frozenset(map(text_key, main)))


def text_key(text: str) -> str:
    """What all spellings of a term share. Spaces, the order of ``:`` and a ``name=`` do not count.

    >>> text_key("vsm( dsm(year : env), ism(id), name='gxe' )")
    'vsm(dsm(env:year),ism(id))'
    """
    try:
        return tree_key(parse(text))
    except ValueError:  # a piece of a spline, or a fixed term that holds Python
        return ":".join(sorted(without_spaces(text).split(":")))


def without_spaces(text: str) -> str:
    return "".join(text.split())


def tree_key(node: Node, keep_order: bool = False) -> str:
    match node:
        case Name():
            needs_quotes = node.text == "`units`" or not PLAIN_NAME.fullmatch(node.name)
            return node.text if needs_quotes else node.name
        case Constant():
            return repr(node.value)
        case Call():
            return _call_key(node, keep_order)
    return _chain_key(node, keep_order)


def _call_key(call: Call, keep_order: bool) -> str:
    _, unnamed = split_name(call)
    items = [tree_key(argument, keep_order) for argument in unnamed.arguments]
    items += [f"{keyword}={tree_key(value, keep_order)}" for keyword, value in unnamed.keywords]
    return f"{call.function}({','.join(items)})"


def _chain_key(chain: Chain, keep_order: bool) -> str:
    def operand_key(operand: Node) -> str:
        key = tree_key(operand, keep_order)
        return f"({key})" if isinstance(operand, Chain) else key

    if chain.operators[0] != ":":
        operands = zip(["", *chain.operators], chain.operands)
        return "".join(operator + operand_key(operand) for operator, operand in operands)
    parts = joined_by(":", chain)
    keys = [operand_key(part) for part in parts]
    is_range = all(isinstance(part, Constant) for part in parts)
    return ":".join(keys if keep_order or is_range else sorted(keys))


def split_name(call: Call) -> tuple[str | None, Call]:
    """The text that the call gives as ``name=``, if any, and the call without that argument."""
    keywords = dict(call.keywords)
    match keywords.pop("name", None):
        case Constant(value=str() | None as name) if call.function in NAMEABLE:
            return name, Call(call.text, call.function, call.arguments, tuple(keywords.items()))
    return None, call


def matching(wanted: str, terms: Sequence[TermIdentity]) -> list[int]:
    """The terms that answer to `wanted`, by the closest rule under which any does."""
    if exact := [i for i, term in enumerate(terms) if term.label == wanted]:
        return exact
    key = text_key(wanted)
    by_label = [i for i, term in enumerate(terms) if text_key(term.label) == key]
    by_text = [i for i, term in enumerate(terms) if term.key == key]
    by_main_variable = [i for i, term in enumerate(terms) if key in term.main]
    return by_label or by_text or by_main_variable


def find(wanted: object, terms: Sequence[TermIdentity], noun: str = "term") -> int:
    """The position of the one term that is `wanted`.

    >>> terms = [TermIdentity.of("block:plot"), TermIdentity.of("additive", "vsm(ism(id), Gu=A)", ["id"])]
    >>> [find(key, terms) for key in ("plot : block", "additive", "vsm(ism(id),Gu=A)", "id", -1)]
    [0, 1, 1, 1, 1]
    """
    if isinstance(wanted, Integral) and -len(terms) <= int(wanted) < len(terms):
        return int(wanted) % len(terms)
    found = matching(wanted, terms) if isinstance(wanted, str) else []
    if len(found) == 1:
        return found[0]
    if found:
        choices = few((terms[i].label for i in found), 12)
        raise UnknownTerm(f"{wanted!r} could be any of the {noun}s {choices}. Write one of these.")
    labels = [term.label for term in terms]
    nearest = suggestion(wanted, [*labels, *(name for term in terms for name in sorted(term.main))])
    raise UnknownTerm(f"There is no {noun} {wanted!r}.{nearest} The {noun}s are {few(labels, 12) or 'none'}.")
