"""Text to trees, by recursive descent. Nothing is evaluated, and R's spelling is read as well as Python's.

formula  = ["~"] chain
chain    = signed {operator signed}          by rising precedence:  |   + -   * /   :   ^
signed   = {"-" | "+"} atom ["[" items "]"]
atom     = number | string | name | name "(" items ")" | "(" items ")" | "[" items "]"
items    = [[name "="] chain {"," [name "="] chain} [","]]
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from sommerpy.formula.tree import Call, Chain, Constant, Name, Node

MAX_LENGTH = 100_000  # characters
MAX_DEPTH = 20  # brackets within brackets

PRECEDENCE = (("|", "||"), ("+", "-"), ("*", "/"), (":",), ("^", "**"))
CONSTANTS = {"TRUE": True, "True": True, "FALSE": False, "False": False, "NULL": None, "None": None}
TOKEN = re.compile(
    r"""(?P<space>\s+)
      | (?P<number>(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?L?)
      | (?P<name>(?:[^\W\d]|\.)[\w.]*|`[^`]+`)
      | (?P<string>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')
      | (?P<symbol>\*\*|\|\||[-+*/:^|~=,()\[\]])""",
    re.VERBOSE,
)


class Token(NamedTuple):
    kind: str
    text: str
    start: int


def parse(text: str, what: str = "the formula") -> Node:
    """The tree of a one-sided formula. `what` names it in errors.

    >>> [term.text for term in parse("~ block + vsm(usm(env), ism(id))").operands]
    ['block', 'vsm(usm(env), ism(id))']
    """
    if not isinstance(text, str):
        raise ValueError(f'{what} must be text, such as "~ block", not {type(text).__name__}.')
    if len(text) > MAX_LENGTH:
        raise ValueError(
            f"{what} has {len(text):,} characters, and the limit is {MAX_LENGTH:,}. "
            "Put long vectors in variables, and name them in the formula."
        )
    return _Parser(text, what).formula()


def leading_call(text: str) -> Call:
    """The call with which the text begins. What follows it may be in another language.

    >>> leading_call("at(site, ')'):I(x > 0)").text
    "at(site, ')')"
    """
    depth = 0
    for token in TOKEN.finditer(text):
        depth += {"(": 1, ")": -1}.get(token[0], 0)
        if token[0] == ")" and not depth:
            text = text[: token.end()]
            break
    call = parse(text, "this call")
    if not isinstance(call, Call):
        raise ValueError(f"{text} is not a call.")
    return call


class _Parser:
    def __init__(self, text: str, what: str) -> None:
        self.text = text
        self.what = what
        self.tokens = [*self.scan(), Token("end", "", len(text))]
        self.position = 0
        self.depth = 0

    def scan(self) -> Iterator[Token]:
        start = 0
        while start < len(self.text):
            match = TOKEN.match(self.text, start)
            if not match:
                character = self.text[start]
                fault = "this quote is not closed" if character in "\"'`" else f"unexpected {character!r}"
                raise self.error(fault, start)
            if match.lastgroup != "space":
                yield Token(str(match.lastgroup), match.group(), start)
            start = match.end()

    def error(self, fault: str, place: int) -> ValueError:
        first = max(place - 60, 0)
        excerpt = re.sub(r"\s", " ", self.text[first : place + 40])
        return ValueError(f"Cannot read {self.what}: {fault}.\n    {excerpt}\n    {' ' * (place - first)}^")

    def expected(self, wanted: str) -> ValueError:
        token = self.peek()
        found = "the text ends" if token.kind == "end" else f"found {token.text[:30]!r}"
        return self.error(f"expected {wanted}, but {found}", token.start)

    def peek(self, ahead: int = 0) -> Token:
        return self.tokens[self.position + ahead]

    def take(self) -> Token:
        self.position += 1
        return self.peek(-1)

    def accept(self, *symbols: str) -> str | None:
        return self.take().text if self.peek().text in symbols else None

    def since(self, first: Token) -> str:
        last = self.peek(-1)
        return self.text[first.start : last.start + len(last.text)]

    def formula(self) -> Node:
        self.accept("~")
        node = self.chain()
        if self.peek().text == "~":
            raise self.error(
                "nothing may stand before ~, since the response belongs to the fixed formula", self.peek().start
            )
        if self.peek().kind != "end":
            raise self.expected("+ or the end (a name with spaces goes in `back-quotes`)")
        return node

    def chain(self, level: int = 0) -> Node:
        if level == len(PRECEDENCE):
            return self.signed()
        first = self.peek()
        operands = [self.chain(level + 1)]
        operators = []
        while operator := self.accept(*PRECEDENCE[level]):
            operators.append(operator)
            operands.append(self.chain(level + 1))
        return Chain(self.since(first), tuple(operands), tuple(operators)) if operators else operands[0]

    def signed(self) -> Node:
        first = self.peek()
        negative = False
        while sign := self.accept("-", "+"):
            negative ^= sign == "-"
        start = self.peek()
        node = self.atom()
        if self.peek().text == "[":
            positions, keywords = self.items()
            node = Call(self.since(start), "[", (node, *positions), keywords)
        return Call(self.since(first), "-", (node,)) if negative else node

    def atom(self) -> Node:
        token = self.peek()
        if token.text in ("(", "["):
            arguments, keywords = self.items()
            if token.text == "(" and len(arguments) == 1 and not keywords and self.peek(-2).text != ",":
                return arguments[0]
            return Call(self.since(token), "c", arguments, keywords)
        if token.kind in ("symbol", "end"):
            raise self.expected("a name or a value")
        self.take()
        if token.kind == "number":
            digits = token.text.removesuffix("L")
            return Constant(token.text, int(digits) if digits.isdigit() and len(digits) < 40 else float(digits))
        if token.kind == "string":
            return Constant(token.text, _unquoted(token))
        if token.text in CONSTANTS:
            return Constant(token.text, CONSTANTS[token.text])
        if self.peek().text == "(":
            arguments, keywords = self.items()
            return Call(self.since(token), _unquoted(token), arguments, keywords)
        return Name(token.text, _unquoted(token))

    def items(self) -> tuple[tuple[Node, ...], tuple[tuple[str, Node], ...]]:
        opening = self.take()
        closing = ")" if opening.text == "(" else "]"
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise self.error(f"brackets are nested more than {MAX_DEPTH} deep", opening.start)
        arguments: list[Node] = []
        keywords: dict[str, Node] = {}
        while not self.accept(closing):
            token = self.peek()
            if token.kind == "end":
                raise self.error("this bracket is not closed", opening.start)
            if token.kind in ("name", "string") and self.peek(1).text == "=":
                if _unquoted(token) in keywords:
                    raise self.error(f"{token.text} is given twice", token.start)
                self.position += 2
                keywords[_unquoted(token)] = self.chain()
            else:
                arguments.append(self.chain())
            if not self.accept(",") and self.peek().text not in (closing, ""):
                raise self.expected(f"a comma or {closing}")
        self.depth -= 1
        return tuple(arguments), tuple(keywords.items())


def _unquoted(token: Token) -> str:
    return re.sub(r"""\\([\\"'])""", r"\1", token.text[1:-1]) if token.kind == "string" else token.text.strip("`")
