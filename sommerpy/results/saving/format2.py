"""The migration of a model's inputs from formats 1 and 2, so that today's rules build the model that it was.

Under those formats a fractional column in a random term was a slope wherever it stood, and a row was dropped for a
missing value even of a term that did not reach it.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sommerpy.covariance.catalogue import CONSTRUCTORS
from sommerpy.design.scope import RowMatrix, by_record_key
from sommerpy.design.table import Table
from sommerpy.formula.identity import NAMEABLE, split_name
from sommerpy.formula.parser import parse
from sommerpy.formula.tree import Call, Chain, Name, Node, joined_by
from sommerpy.results.saving.contents import Record

STRM_OPTIONS = ("cov", "Gu", "labels", "sigma2", "fixedSigma2")
MAKE_FACTORS = ("C", "factor", "overlay", "spl2Dc")


def migrated(record: Record) -> Record:
    arguments = dict(record["arguments"])
    for method in ("naMethodRandom", "naMethodR"):
        if arguments[method] in ("exclude", "omit"):
            arguments[method] = "complete"
    if arguments["random"] is not None:
        tree = parse(arguments["random"])
        fixed_factors = re.findall(r"(?:C|factor)\s*\([^)]*", arguments["fixed"])
        groupings = " ".join([*fixed_factors, *_factor_calls(tree), arguments["rcov"] or ""])
        slopes = Slopes(Table(record["data"]), groupings)
        terms = joined_by("+", tree)
        if any(slopes.term(term) != term.text for term in terms):
            arguments["random"] = "~ " + " + ".join(map(slopes.term, terms))
    context = {}
    for name, value in record["context"].items():
        context[by_record_key(name) if isinstance(value, RowMatrix) else name] = value
    return record | {"arguments": arguments, "context": context}


@dataclass(frozen=True)
class Slopes:
    """Writes each fractional column as ``cbind(x)``. `groupings` is all the text that could make a factor of one."""

    table: Table
    groupings: str

    def term(self, node: Node) -> str:
        """A term that changes is named after its old text, which results go on showing."""
        text = self._written(node)
        if text == node.text:
            return text
        call = parse(text)
        if not (isinstance(call, Call) and call.function in NAMEABLE):
            return f"vsm(ism({text}), name={quoted(node.text)})"
        name, call = split_name(call)
        keywords = [(keyword, value.text) for keyword, value in call.keywords]
        keywords.append(("name", quoted(name or node.text)))
        return call_text(call.function, [argument.text for argument in call.arguments], keywords)

    def _written(self, node: Node) -> str:
        match node:
            case Name():
                is_fractional = node.text != "units" and node.name in self.table and self._kind(node) == "real"
                return f"cbind({node.text})" if is_fractional else node.text
            case Chain():
                parts = joined_by(":", node)
                texts = [self._written(part) for part in parts]
                return node.text if texts == [part.text for part in parts] else ":".join(texts)
            case Call():
                return self._call(node)
        return node.text

    def _kind(self, column: Name) -> str:
        return self.table.column(column.name).kind

    def _call(self, call: Call) -> str:
        variables = [node for node in _variables(call) if self._written(node) != node.text]
        if call.function == "vsm":
            variables = [node for node in variables if node is call.arguments[-1] or not self._is_still_slope(node)]
        if not variables:
            return call.text

        def text(node: Node) -> str:
            return self._written(node) if any(node is variable for variable in variables) else node.text

        keywords = [(keyword, text(value)) for keyword, value in call.keywords]
        return call_text(call.function, [text(argument) for argument in call.arguments], keywords)

    def _is_still_slope(self, factor: Node) -> bool:
        """Left as it is, the term is still recognised when the fit is passed as `covPar` or `start`."""
        match factor:
            case Call(function="ism", arguments=(Name(name=name),)):
                return not re.search(rf"(?<!\w){re.escape(name)}(?!\w)", self.groupings)
        return False


def _variables(call: Call) -> Sequence[Node]:
    """The arguments that are terms, factors or a factor's variable, and not settings."""
    keywords = dict(call.keywords)
    if call.function == "vsm":
        return call.arguments
    if call.function == "strm":
        return call.arguments or [value for keyword, value in call.keywords if keyword not in STRM_OPTIONS]
    if call.function == "covm":
        return [*(keywords[place] for place in ("ran1", "ran2") if place in keywords), *call.arguments][:2]
    if call.function in CONSTRUCTORS and CONSTRUCTORS[call.function].argument != "coordinates":
        return [keywords["x"]] if "x" in keywords else call.arguments[:1]
    return ()


def _factor_calls(node: Node) -> Iterator[str]:
    match node:
        case Call() if node.function in MAKE_FACTORS:
            yield node.text
        case Call():
            for child in (*node.arguments, *dict(node.keywords).values()):
                yield from _factor_calls(child)
        case Chain():
            for child in node.operands:
                yield from _factor_calls(child)


def call_text(function: str, arguments: Sequence[str], keywords: Sequence[tuple[str, str]]) -> str:
    named = [f"{keyword if keyword.isidentifier() else quoted(keyword)}={value}" for keyword, value in keywords]
    return f"{function}({', '.join([*arguments, *named])})"


def quoted(text: str) -> str:
    return '"' + re.sub(r'([\\"])', r"\\\1", text) + '"'
