"""The fixed formula: from its text to the response and the design of the fixed effects."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from sommerpy.base.arrays import Array
from sommerpy.base.labels import locate
from sommerpy.base.messages import few
from sommerpy.design.codings import Groups, Legendre
from sommerpy.design.fixed.factors import Expression, is_limit, needless_rows, per_record, require_finite
from sommerpy.design.fixed.matrix import FixedDesign, build_fixed
from sommerpy.design.fixed.names import ALIAS, Names
from sommerpy.design.functions import Binomial
from sommerpy.design.scope import Scope, naming
from sommerpy.design.table import ROW, Table, holds_numbers, not_numbers, text_among
from sommerpy.design.terms.reach import At, outside
from sommerpy.formula.terms import from_bar

QUOTED = re.compile(r"""`[^`]*`|"[^"]*"|'[^']*'""")
LME4_TERM = re.compile(r"(?<![\w.])\(((?:[^()|]|\([^()|]*\))+)(\|\|?)([^()|]+)\)")


@dataclass(frozen=True, eq=False)
class Response:
    """For binm(), the `values` are proportions of the `trials`.

    For an ordered categorical they are positions among the `classes`, which are all its categories, used or not.
    """

    values: Array
    name: str
    trials: Array | None = None
    classes: pd.Index | None = None


@dataclass(frozen=True, eq=False)
class FixedFormula:
    """A parsed formula. Its methods take the retained records, with the columns that it added to its scope.

    The `terms` and the `offsets` hold positions among the `expressions`.
    """

    left: Expression
    expressions: tuple[Expression, ...]
    terms: tuple[tuple[int, ...], ...]
    offsets: tuple[int, ...]

    @property
    def response_columns(self) -> tuple[str, ...]:
        return self.left.columns

    @property
    def predictor_columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for expression in self.expressions for name in expression.columns))

    def needless_rows(self, table: Table) -> dict[str, Array]:
        return needless_rows(self.expressions, table)

    def response(self, frame: pd.DataFrame, scores: bool = False) -> Response:
        """With `scores`, it may be an ordered categorical."""
        name = self.left.label
        value = self.left.evaluate(frame, self.left.numeric_columns(frame), {})
        if isinstance(value, Binomial):
            response = self._proportions(value, frame)
        elif scores:
            response = self._scores(value, frame)
        else:
            response = Response(self._numbers(value, frame), name)
        if np.ptp(response.values) == 0:
            first = response.values[0]
            only = f"{first:g}" if response.classes is None else few(response.classes[[int(first)]])
            raise ValueError(f"The response {name} is {only} in every record, so it has no variance.")
        return response

    def design(self, frame: pd.DataFrame) -> FixedDesign:
        for meaning in (meaning for expression in self.expressions for meaning in expression.meanings.values()):
            if isinstance(meaning.coding, Legendre):  # its range is the whole model's, whatever its term reaches
                meaning.coding.trained(Table(frame, spans=meaning.spans).complete(meaning.columns))
        return build_fixed(self.expressions, self.terms, self.offsets, frame)

    def require_reach(self, table: Table) -> None:
        """Each level that `at` names must have a record, and so must each term."""
        for limit in filter(is_limit, (expression.coding for expression in self.expressions)):
            levels = limit.columns(table)[0].levels()
            if len(absent := limit.levels[locate(limit.levels, levels) < 0]):
                raise ValueError(
                    f"{limit.text} names levels without a record ({few(absent)}). There are {few(levels)}."
                )
        for term in self.terms:
            if not self._reaches(term, table):
                label = ":".join(self.expressions[i].label for i in term)
                raise ValueError(f"No record is at all the levels that {label} names. Leave the term out.")

    def reaching(self, table: Table) -> FixedFormula:
        """Without the terms that reach none of these records."""
        terms = [term for term in self.terms if self._reaches(term, table)]
        kept = sorted({*self.offsets}.union(*terms))
        return FixedFormula(
            self.left,
            tuple(self.expressions[i] for i in kept),
            tuple(tuple(map(kept.index, term)) for term in terms),
            tuple(map(kept.index, self.offsets)),
        )

    def _reaches(self, term: tuple[int, ...], table: Table) -> bool:
        return not outside(filter(is_limit, (self.expressions[i].coding for i in term)), table).all()

    def _numbers(self, value: object, frame: pd.DataFrame) -> Array:
        series = per_record(value, len(frame), f"The response {self.left.label}")
        if _is_ordered(series):
            raise ValueError(
                f"The response {self.left.label} is an ordered categorical ({few(series.cat.categories)}). Fit it as a "
                "score with family=sp.Ordinal(), or give its classes numbers."
            )
        if not _is_numeric(series):
            raise not_numbers(series.rename(self.left.label), "The response ")
        values = series.to_numpy(dtype=float, copy=True)
        require_finite(values, self.left, frame)
        return values

    def _scores(self, value: object, frame: pd.DataFrame) -> Response:
        name = self.left.label
        series = per_record(value, len(frame), f"The response {name}")
        if _is_ordered(series):
            codes = series.cat.codes.where(series.notna()).to_numpy(dtype=float)
            require_finite(codes, self.left, frame)
            return Response(codes, name, classes=series.cat.categories)
        series = pd.Series(np.asarray(series))  # numbers have an order, even as plain categories
        if not _is_numeric(series):
            column = f"data[{name.strip('`')!r}]"
            raise ValueError(
                f"The response {name} has classes with no order ({few(text_among(series))}). List them from lowest to "
                f"highest, as in {column} = pd.Categorical({column}, [...], ordered=True), or use whole numbers."
            )
        return Response(self._numbers(series, frame), name)

    def _proportions(self, counts: Binomial, frame: pd.DataFrame) -> Response:
        name = self.left.label
        if (counts.failures is None) == (counts.trials is None):
            raise ValueError(f"{name} needs exactly one of failures and trials.")
        successes = self._numbers(counts.successes, frame)
        other = counts.trials if counts.failures is None else counts.failures
        if np.isscalar(other):
            other = np.full(len(frame), other)
        other = self._numbers(other, frame)
        trials = other if counts.failures is None else successes + other
        bad = (successes % 1 != 0) | (trials % 1 != 0) | (successes < 0) | (successes > trials) | (trials == 0)
        if bad.any():
            shown = ", ".join(f"{s:g} of {t:g}" for s, t in zip(successes[bad][:3], trials[bad]))
            raise ValueError(
                f"{name} needs whole numbers, with at least one trial and from none to all of them successes, but "
                f"{bad.sum():,} records have counts such as {shown}. Correct or drop them."
            )
        return Response(successes / trials, name, trials)


def _is_ordered(series: pd.Series) -> bool:
    return isinstance(series.dtype, pd.CategoricalDtype) and bool(series.dtype.ordered)


def _is_numeric(series: pd.Series) -> bool:
    return holds_numbers(series) or infer_dtype(series) == "boolean"


def parse_fixed(text: str, scope: Scope, beside: Sequence[str] = ()) -> FixedFormula:
    """Read a formula. The caller's vectors that it names become added columns of the scope's table.

    A dot leaves out the columns `beside` the response.

    >>> from sommerpy.design.functions import model_scope
    >>> data = pd.DataFrame({"yield": [3.0, 4.5, 2.0, 6.0], "env": list("abab"), "x": [1, 2, 4, 3]})
    >>> formula = parse_fixed("log(yield) ~ env + I(x^2)", model_scope(data, {}))
    >>> formula.response(data).name, formula.design(data).names
    ('log(yield)', ('Intercept', 'env[T.b]', 'I(x^2)'))
    """
    if not isinstance(text, str):
        raise ValueError(f"The fixed formula must be text, as in 'y ~ env', not {type(text).__name__}.")
    masked = QUOTED.sub(lambda quoted: "_" * len(quoted[0]), text)
    if masked.count("~") != 1 or not all(side.strip() for side in masked.split("~")):
        raise ValueError(f"The fixed formula needs a response, one ~ and terms, as in 'y ~ 1', but it is {text!r}.")
    names = Names(scope)
    tilde = masked.index("~")
    caret = "^" in masked
    with naming(f"The fixed formula {text!r}"):
        _refuse_random_terms(text, masked)
        left = Expression.of(_response_code(names.aliased(text[:tilde].strip())), names.meanings, caret)
        right = _without_dot(names.aliased(text[tilde + 1 :]), names, (*left.columns, *beside))
        terms = _terms(right, names)
        offsets = _offsets(right, terms, names)
        _refuse_nested_codings(left.code, terms, names)
    if any(left.code in term for term in terms):
        raise ValueError(f"{left.label} is on both sides of {text!r}. Remove it from the right.")
    # Under another at(), the same code is another factor, with the levels of other records.
    keyed = [[(code, _limits(code, term, names)) for code in term] for term in terms]
    keys = list(dict.fromkeys(key for term in keyed for key in term))
    return FixedFormula(
        left,
        tuple(Expression.of(code, names.meanings, caret, limits) for code, limits in keys),
        tuple(tuple(map(keys.index, own)) for own, term in zip(keyed, terms) if term not in offsets),
        tuple(keys.index((code, ())) for (code,) in offsets),
    )


def _limits(code: str, term: list[str], names: Names) -> tuple[At, ...]:
    others = [names.meanings[other].coding for other in sorted(term) if other != code and other in names.meanings]
    return tuple(filter(is_limit, others))


def _offsets(right: str, terms: list[list[str]], names: Names) -> list[list[str]]:
    """The terms that are a call of offset()."""
    for alias, meaning in names.meanings.items():
        if meaning.spelling == "offset" and meaning.value is None and not meaning.columns:
            offsets = [term for term in terms if alias in ALIAS.findall(" ".join(term))]
            is_added = not re.search(rf"-[\s(]*{alias}", right)
            if not (offsets and is_added and all(_is_call_of(alias, term) for term in offsets)):
                raise ValueError("offset() must be a term of its own, added as in y ~ a + offset(-log(x)).")
            return offsets
    return []


def _is_call_of(alias: str, term: list[str]) -> bool:
    tree = ast.parse(term[0], mode="eval").body
    return len(term) == 1 and isinstance(tree, ast.Call) and ast.unparse(tree.func) == alias


def _refuse_nested_codings(response: str, terms: list[list[str]], names: Names) -> None:
    computed = [response, *(code for term in terms for code in term if code not in names.meanings)]
    for alias in ALIAS.findall(" ".join(computed)):
        if isinstance(coding := names.meanings[alias].coding, Groups):
            raise ValueError(f"{coding.text} must be a term or a factor of one, and cannot be computed with.")


def _refuse_random_terms(text: str, masked: str) -> None:
    for bar in LME4_TERM.finditer(masked):
        if masked[: bar.start()].rstrip()[-1:] not in "~+":
            continue
        spelling = from_bar(text[slice(*bar.span(1))], bar[2], text[slice(*bar.span(3))])
        advice = " (for a factor, usm or dsm of it, without cbind)" if "cbind" in spelling else ""
        raise ValueError(
            f"{text[slice(*bar.span())]} is a random term. Remove it, and pass random='~ {spelling}'{advice}."
        )


def _response_code(code: str) -> str:
    try:
        tree = ast.parse(code.removeprefix("{").removesuffix("}"), mode="eval").body
    except SyntaxError:
        raise ValueError("the response cannot be read. Put a name that holds spaces in back quotes.") from None
    if (
        isinstance(tree, ast.BinOp)
        and isinstance(tree.op, ast.Add)
        and not isinstance(tree.right, ast.Constant)
        and code[0] != "{"
    ):
        raise ValueError("there can be one response. Stack several with stackTraits(), or write a sum as I(a + b).")
    return ast.unparse(tree)


def _without_dot(code: str, names: Names, of_response: Sequence[str]) -> str:
    """A dot stands for every column that does not belong to the response."""

    def others(match: re.Match[str]) -> str:
        if match[0] != ".":
            return match[0]
        left_out = {*of_response, ROW, "(weights)", "(offset)"}  # a design adds the last three to its own data
        columns = [names.column(name) for name in names.scope.table.frame.columns if name not in left_out]
        return f"({' + '.join(columns) or '1'})"

    return re.sub(rf"{QUOTED.pattern}|(?<![\w)\]])\.(?!\w)", others, code)


def _terms(code: str, names: Names) -> list[list[str]]:
    """The code of each factor of each term, in formulaic's order."""
    from formulaic import Formula, SimpleFormula
    from formulaic.errors import FormulaicError

    try:
        formula = Formula(code)
    except (FormulaicError, SyntaxError) as error:
        cause = error.msg if isinstance(error, SyntaxError) else str(error).partition("\n")[0]
        cause = ALIAS.sub(lambda alias: names.meanings[alias[0]].spelling, cause)
        raise ValueError(f"it cannot be read. {cause}") from None
    if not isinstance(formula, SimpleFormula):
        raise ValueError("it cannot have parts separated by |. Random terms belong in random=.")
    terms = [[factor.expr for factor in term.factors if factor.expr != "1"] for term in formula]
    if constants := [code for term in terms for code in term if not ALIAS.search(code)]:
        raise ValueError(f"{constants[0]} is a constant, not a variable. Put arithmetic inside I(), as in I(2 * x).")
    return terms
