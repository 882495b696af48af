"""What the names in a fixed formula stand for.

Each is swapped for a plain alias before formulaic or Python sees the text, so that `yield`, `plant.height` or a column
called `C` mean what they would in R. A name is a column, else a variable of the caller's. A name that is called is
never a column, and is one of the formula language's own functions before it is the caller's, but for those that users
write for themselves. A whole call of `at`, `overlay` or `leg` has one alias, and is read as it would be in `random`.
"""

from __future__ import annotations

import keyword
import re
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd

from sommerpy.base.frames import as_pandas
from sommerpy.base.messages import suggestion
from sommerpy.design.codings import Coding
from sommerpy.design.functions import built_in
from sommerpy.design.scope import Scope
from sommerpy.design.table import Spans
from sommerpy.formula.identity import tree_key
from sommerpy.formula.parser import leading_call

ALIAS = re.compile(r"_v\d+_")
TOKEN = re.compile(
    r"""(?P<plain>"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|%in%|\^|(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|(?<=[)\]`])\.[\w.]+)
      | `(?P<quoted>[^`]+)` | Q\(\s*(?P<mark>["'])(?P<patsy>.+?)(?P=mark)\s*\)
      | (?P<name>\.?[^\W\d][\w.]*)(?P<key>\[\s*(?:"[^"]*"|'[^']*')\s*\])?(?P<next>\s*\(|\s*=(?!=))?""",
    re.VERBOSE,
)


@dataclass(frozen=True, eq=False)
class Meaning:
    """A column, a matrix that is held as several columns under `labels`, a `coding` of columns, or else a `value`."""

    spelling: str
    columns: tuple[str, ...] = ()
    labels: pd.Index | None = None
    value: Any = None
    coding: Coding | None = None
    spans: Spans = field(default_factory=dict)  # the model's, for a coding

    def constant(self) -> Any:
        """The language's own functions are held by name alone, since some of them do not pickle."""
        return _find(self.spelling, built_in()) if self.value is None else self.value


@dataclass(frozen=True, eq=False)
class Names:
    """Collects the `meanings` of aliases. The caller's per-record vectors become added columns of the scope's table."""

    scope: Scope
    meanings: dict[str, Meaning] = field(default_factory=dict)
    _aliases: dict[tuple[str, tuple[str, ...], bool], str] = field(default_factory=dict)

    def aliased(self, text: str) -> str:
        """The text with an alias for each name, and with ^ as a power."""
        pieces = []
        done = 0
        while token := TOKEN.search(text, done):
            pieces.append(text[done : token.start()])
            is_call = (token["next"] or "").endswith("(")
            if is_call and not self._is_callers(token["name"]) and self.scope.function(token["name"]).read_fixed:
                alias, length = self._coding(text[token.start() :])
                pieces.append(alias)
                done = token.start() + length
            else:
                pieces.append(self._swap(token))
                done = token.end()
        return "".join(pieces) + text[done:]

    def column(self, name: str) -> str:
        self.scope.table.series(name)  # refuses a name that is absent or repeated
        return self._alias(Meaning(str(name), (name,)))

    def _alias(self, meaning: Meaning) -> str:
        # C(C) and scale(x, scale) spell two things alike.
        key = (meaning.spelling, meaning.columns, meaning.value is None)
        alias = self._aliases.setdefault(key, f"_v{len(self._aliases)}_")
        self.meanings[alias] = meaning
        return alias

    def _is_callers(self, name: str) -> bool:
        return self.scope.function(name).yields and callable(self.scope.outside.get(name))

    def _coding(self, text: str) -> tuple[str, int]:
        """The alias of the call with which the text begins, and its length. Its first spelling stands for all."""
        call = leading_call(text)
        read = self.scope.function(call.function).read_fixed
        assert read is not None
        coding = read(call, self.scope)
        if coding.is_by_record:
            raise ValueError(f"{call.text}: units has a level for each record. Write a column of that name as `units`.")
        alias = self._aliases.setdefault((tree_key(call, keep_order=True), (), False), f"_v{len(self._aliases)}_")
        meaning = Meaning(
            " ".join(call.text.splitlines()), coding.variables, coding=coding, spans=self.scope.table.spans
        )
        self.meanings.setdefault(alias, meaning)
        return alias, len(call.text)

    def _swap(self, token: re.Match[str]) -> str:
        if token["plain"]:
            return "**" if token[0] == "^" else token[0]
        if quoted := token["quoted"] or token["patsy"]:
            return self._variable(quoted, token)
        name = token["name"]
        key = token["key"] or ""
        after = token["next"] or ""
        is_column = not after and name in self.scope.table
        is_python_word = keyword.iskeyword(name) and not is_column and self._nested(token)
        if "=" in after or is_python_word:
            return token[0]
        if after:
            return self._function(name, token) + key + "("
        if key and name not in self.scope.table and (name + key in self.scope.table or name in self.scope.outside):
            return self._item(name, key, token)
        return self._variable(name, token) + key

    @staticmethod
    def _nested(token: re.Match[str]) -> bool:
        """Whether the token is within Python code, where `and` and `True` are not names."""
        return token["name"] != "yield" and bool(re.search(r"\w\s*\(|\{", token.string[: token.start()]))

    def _function(self, name: str, token: re.Match[str]) -> str:
        if callable(_find(name, built_in())) and not self._is_callers(name):
            return self._alias(Meaning(name))
        if method := self._attribute_of_column(name):
            return method
        value = _find(name, self.scope.outside)
        if callable(value):
            self.scope.used[name] = value
            return self._alias(Meaning(name, value=value))
        raise self.scope.no_fixed_function(name)

    def _attribute_of_column(self, name: str) -> str | None:
        """As in x.mean or day.dt.month."""
        for dot in reversed([dot.start() for dot in re.finditer(r"\.", name)]):
            owner = name[:dot]
            if owner in self.scope.table:
                found = _find(name, {owner: self.scope.table.series(owner)}) is not None
                return self.column(owner) + name[dot:] if found else None
        return None

    def _variable(self, name: str, token: re.Match[str]) -> str:
        table = self.scope.table
        if name in table:
            return self.column(name)
        if numbered := [column for column in table.frame.columns if str(column) == name]:
            return self.column(numbered[0])
        in_code = self._nested(token)
        attribute = self._attribute_of_column(name) if in_code else None
        if attribute:
            return attribute
        value = _find(name, self.scope.outside)
        if value is not None and not callable(value):
            return self._outside(name, value, token)
        if in_code and _find(name, built_in()) is not None:
            return self._alias(Meaning(name))
        raise self.scope.no_column(name)

    def _item(self, name: str, key: str, token: re.Match[str]) -> str:
        """other["x"] stands for that column alone, so that the missing values of the rest drop no record."""
        if name + key in self.scope.table or name + key in self.scope.outside:
            return self._variable(name + key, token)
        owner = as_pandas(self.scope.outside[name])
        item = key[1:-1].strip()[1:-1]
        if item not in owner:
            raise ValueError(f"{name} has no entry {item!r}.{suggestion(item, owner)}")
        return self._outside(name + key, owner[item], token)

    def _outside(self, name: str, value: Any, token: re.Match[str]) -> str:
        if isinstance(value, ModuleType):
            raise ValueError(f"{name!r} is a module, not a column of the data.")
        scope = self.scope
        before = token.string[: token.start()].rstrip()
        value = deepcopy(as_pandas(value, labelled=True))
        scope.used[name] = value
        shape = np.shape(value) if isinstance(value, list | tuple) else getattr(value, "shape", ())
        setting = bool(re.search(r"\w\s*=$", before)) and not re.search(r"(successes|failures|trials)\s*=$", before)
        per_record = shape[:1] == (len(scope.table),) and not setting
        if len(shape) == 1 and (per_record or isinstance(value, pd.Series) and not setting):
            return self.column(scope.add_column(name, value, name))
        if len(shape) == 2 and (per_record or f"{name}[0]" in scope.table or not self._nested(token)):
            matrix = pd.DataFrame(value)
            columns = tuple(f"{name}[{j}]" for j in range(matrix.shape[1]))
            for column, (_, vector) in zip(columns, matrix.items()):
                if column not in scope.table:
                    scope.add_column(column, vector if isinstance(value, pd.DataFrame) else vector.to_numpy(), name)
            return self._alias(Meaning(name, columns, matrix.columns))
        return self._alias(Meaning(name, value=value))


def _find(name: str, source: Mapping[str, Any]) -> Any:
    """The value of a name, whose dots may also reach attributes, or None."""
    if name in source:
        return source[name]
    owner, dot, attribute = name.rpartition(".")
    return getattr(_find(owner, source), attribute, None) if dot else None
