"""Splitting a formula into terms, and answering the spellings of other packages with ours."""

from __future__ import annotations

import re
from collections import Counter

from sommerpy.base.messages import few
from sommerpy.covariance.catalogue import ALIASES
from sommerpy.formula.identity import tree_key
from sommerpy.formula.parser import parse
from sommerpy.formula.tree import Call, Chain, Constant, Node, joined_by

MAX_TERMS = 500

# What to write for the older names in sommer, and for ASReml's.
RESPELLINGS = {
    **ALIASES,
    **dict.fromkeys(["vsr", "vs", "vsc"], "vsm(ism(id), Gu=Ai), with any shaping factors before ism(id)"),
    **dict.fromkeys(["isc", "isr", "idv", "id"], "ism(x)"),
    **dict.fromkeys(["dsr", "dsc", "ds", "diag", "idh"], "dsm(x)"),
    **dict.fromkeys(["usr", "usc", "us"], "usm(x)"),
    **dict.fromkeys(["atr", "atc"], "atm(x, levs)"),
    **dict.fromkeys(["csr", "csc", "cs", "corv"], "csm(x)"),
    **dict.fromkeys(["ar1", "ar1v", "AR1"], "ar1m(x)"),
    **dict.fromkeys(["spl2Da", "spl2Db", "spl2D"], "spl2Dc(x, y)"),
    "corb": "bandm(x, order)",
    "fa": "fam(x, k)",
    "rr": "rrm(x, k)",
    "vm": "vsm(ism(id), Gu=Ai)",
    "dsum": "dsumm(term, by)",
}


def parse_terms(text: str, what: str) -> tuple[Node, ...]:
    """The terms of a formula, which only a top-level ``+`` separates.

    >>> parse_terms("(1 | id)", "random")
    Traceback (most recent call last):
    ValueError: random: 1 | id is not a term. Write id.
    """
    terms = joined_by("+", parse(text, what))
    if len(terms) > MAX_TERMS:
        raise ValueError(f"{what} has {len(terms):,} terms, and the limit is {MAX_TERMS}. Use a matrix as a design.")
    for term in terms:
        if advice := _rewritten(term):
            raise ValueError(f"{what}: {term.text} is not a term. {advice}")
    keys = [tree_key(term, keep_order=_has_known_matrix(term)) for term in terms]
    uses = Counter(keys)
    if repeated := {key: term.text for key, term in zip(keys, terms) if uses[key] > 1}:
        raise ValueError(f"{what} repeats {few(repeated.values())}. Write each term once.")
    return terms


def _has_known_matrix(node: Node) -> bool:
    """It is matched by label, so ``female:male`` and ``male:female`` take different rows of it."""
    if not isinstance(node, Call):
        return False
    keywords = dict(node.keywords)
    return "Gu" in keywords or any(map(_has_known_matrix, [*node.arguments, *keywords.values()]))


def _rewritten(term: Node) -> str | None:
    if isinstance(term, Constant):
        return "Name a column, without quotes, or leave the formula out."
    if not isinstance(term, Chain) or term.operators[0] == ":":
        return None
    parts = [operand.text for operand in term.operands]
    if term.operators in (("|",), ("||",)):
        return f"Write {from_bar(parts[0], term.operators[0], parts[1])}."
    if set(term.operators) == {"/"}:
        return f"Write {' + '.join(_nested(parts))}."
    if term.operators == ("*",):
        return f"Write {parts[0]} + {parts[1]} + {parts[0]}:{parts[1]}."
    return "Join terms with +, and the factors of an interaction with a colon."


def _nested(parts: list[str]) -> list[str]:
    return [":".join(parts[: depth + 1]) for depth in range(min(len(parts), 9))]


def from_bar(effects: str, bar: str, group: str) -> str:
    """Our spelling of lme4's ``(effects | group)`` or ``(effects || group)``."""
    columns = [part.strip() for part in effects.replace("-", "+-").split("+") if part.strip()]
    slopes = [column for column in columns if not re.fullmatch(r"-?\s*[01]", column)]
    groups = _nested([part.strip() for part in group.split("/")])
    if not slopes:
        return " + ".join(groups)
    has_intercept = set(columns) - set(slopes) <= {"1"}
    design = ["1", *slopes] if has_intercept else slopes
    shape = "usm" if bar == "|" else "dsm"
    if len(design) == 1:
        shape = "ism"
    return " + ".join(f"vsm({shape}(cbind({', '.join(design)})), ism({name}))" for name in groups)
