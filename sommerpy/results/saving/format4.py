"""The migration of a model's inputs from formats 1 to 4, in which every ``strm`` was a Kronecker product."""

from __future__ import annotations

from sommerpy.formula.identity import split_name
from sommerpy.formula.parser import parse
from sommerpy.formula.tree import Call, Node, joined_by
from sommerpy.results.saving.contents import Record
from sommerpy.results.saving.format2 import STRM_OPTIONS, call_text, quoted


def migrated(record: Record) -> Record:
    random = record["arguments"]["random"]
    terms = [] if random is None else joined_by("+", parse(random))
    if all(_term(term) == term.text for term in terms):
        return record
    return record | {"arguments": record["arguments"] | {"random": "~ " + " + ".join(map(_term, terms))}}


def _term(node: Node) -> str:
    """One that would change asks for the product, and is named after its old text."""
    if not (isinstance(node, Call) and node.function == "strm"):
        return node.text
    name, call = split_name(node)
    named = {keyword: value for keyword, value in call.keywords if keyword not in STRM_OPTIONS}
    parts = call.arguments or tuple(named.values())
    if not (_has_usm(parts[0]) or named.keys() & {"product", "zero"}):  # these could name parts then
        return node.text
    settings = {"labels": f"c({', '.join(map(quoted, named))})"} if named else {}
    settings |= {keyword: value.text for keyword, value in call.keywords if keyword not in named}
    settings |= {"product": "TRUE", "name": quoted(name or node.text)}
    return call_text("strm", [part.text for part in parts], list(settings.items()))


def _has_usm(part: Node) -> bool:
    factors = part.arguments if isinstance(part, Call) else ()
    return any(isinstance(factor, Call) and factor.function == "usm" for factor in factors)
