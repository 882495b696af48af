"""What the fixed formula of a saved fit may hold.

formulaic runs each factor as Python. So before a saved formula is evaluated, the very code that would run is checked:
it may compute with columns, constants and the functions listed here, and call what the user passes again. The random
and residual formulas need no check, since they are never run.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from sommerpy.base.messages import few
from sommerpy.design.fixed.factors import Expression
from sommerpy.design.fixed.formula import parse_fixed
from sommerpy.design.fixed.names import Meaning
from sommerpy.design.functions import model_scope
from sommerpy.results.saving.archive import Refusal

MATHEMATICS = """log log2 log10 log1p exp exp2 expm1 sqrt cbrt square power abs sign sin cos tan asin arcsin arccos
    arctan sinh cosh tanh arcsinh arctanh floor ceil round minimum maximum clip where mean median std pi e"""
LANGUAGE = """I C factor as.factor as.numeric binm c ifelse TRUE FALSE exp10 center scale standardize poly bs cc cr cs
    offset Treatment Poly Sum Helmert Diff contr.treatment contr.SAS contr.sum contr.helmert contr.diff contr.poly
    contr.custom"""
METHODS = """mean median std var min max sum abs round clip astype isin between rank values to_numpy cat codes
    dt year quarter month day dayofyear dayofweek hour days str lower upper strip startswith endswith"""
FUNCTIONS = {*LANGUAGE.split(), *MATHEMATICS.split(), *(f"np.{name}" for name in MATHEMATICS.split())}
PLAIN = (ast.Expression, ast.Load, ast.Call, ast.List, ast.Tuple, ast.Dict, ast.Subscript, ast.Slice)
OPERATIONS = (ast.BinOp, ast.UnaryOp, ast.Compare, ast.operator, ast.unaryop, ast.cmpop)
# formulaic pastes a call's text into other code, where these could end a string early.
QUOTES = re.compile(r"""["'`\\]""")
# Merely reading a formula looks up its dotted names, and these could lead on into other modules.
DEEP_NAME = re.compile(r"\._\w*|(?<![^\W\d])np\.\w+\.[\w.]*")


def require_harmless(formula: str, data: pd.DataFrame, context: Mapping[str, Any]) -> None:
    offenders = DEEP_NAME.findall(formula)
    if not offenders:
        parsed = parse_fixed(formula, model_scope(data, context))
        for expression in (parsed.left, *parsed.expressions):
            offenders += _offenders(expression, context)
    if offenders:
        raise Refusal(
            f"The fixed formula {formula!r:.200} uses {few(dict.fromkeys(offenders))}, which a saved fit may not, "
            "since loading runs no code from the file. Compute that as a column, or in a function passed in context."
        )


def _offenders(expression: Expression, context: Mapping[str, Any]) -> Iterator[str]:
    code = expression.code
    meanings = expression.meanings
    try:
        nodes = list(ast.walk(ast.parse(code, mode="eval")))
    except SyntaxError:
        nodes = []
    if not nodes or "`" in code:
        yield expression.label
    for node in nodes:
        match node:
            case ast.Name(id=name):
                if name not in meanings or not _is_allowed(meanings[name], context):
                    yield meanings[name].spelling if name in meanings else name
            case ast.Attribute(attr=name):
                if name not in METHODS.split():
                    yield f".{name}"
            case ast.keyword(arg=name):
                if name is None or name.startswith("_") or name == "out":
                    yield f"{name}=" if name else "**"
            case ast.Constant(value=str(text)):
                if QUOTES.search(text) or not text.isprintable():
                    yield text
            case ast.Constant(value=None | int() | float()):
                pass
            case _ if not isinstance(node, PLAIN + OPERATIONS):
                yield type(node).__name__


def _is_allowed(meaning: Meaning, context: Mapping[str, Any]) -> bool:
    """A column, a listed function, or an entry of the context itself and not something reached through one."""
    if meaning.columns:
        return True
    return meaning.spelling in (FUNCTIONS if meaning.value is None else context)
