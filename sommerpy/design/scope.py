"""What the names in a model's formulas stand for.

A variable is a column, or else an object of the caller's, of which a copy is kept. The functions are in `functions`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from sommerpy.base.arrays import Array, Matrix
from sommerpy.base.frames import as_pandas, layout_advice
from sommerpy.base.messages import few, suggestion
from sommerpy.design.table import ROW, UNITS, Table
from sommerpy.formula.arguments import evaluate
from sommerpy.formula.terms import RESPELLINGS
from sommerpy.formula.tree import Call, Name, Node
from sommerpy.relationship.base import Relationship
from sommerpy.relationship.given import as_relationship

if TYPE_CHECKING:
    from sommerpy.design.codings import Coding

CONSTANTS = {"T": True, "F": False, "pi": math.pi}

# Where a call may stand in random or rcov: in a setting, as a factor's variable, inside vsm, or as a whole term.
Place: TypeAlias = Literal["value", "variable", "structure", "random", "rcov"]


class Function(NamedTuple):
    """A name of the formula language.

    Attributes
    ----------
    compute
        What it stands for in the fixed formula, if anything.
    places, read
        Where it may stand in `random` and `rcov`, and how it is read as a variable there.
    advice
        What to write instead, in the fixed formula.
    read_fixed
        How the fixed formula reads a call whose arguments are, as in `random`, parsed and never run.
    yields
        Whether a function of the caller's with this name comes first, since users write such ones for themselves.
    """

    compute: Any = None
    places: tuple[Place, ...] = ()
    read: Callable[[Call, Scope], Coding] | None = None
    advice: str = ""
    read_fixed: Callable[[Call, Scope], Coding] | None = None
    yields: bool = False


@contextmanager
def naming(who: str) -> Iterator[None]:
    """Begin the message of any error about the input with the term that it concerns."""
    try:
        yield
    except ValueError as error:
        if type(error) is ValueError and not str(error).startswith((f"{who}:", f"{who} ")):
            error.args = (f"{who}: {error}",)
        raise


@dataclass(frozen=True, eq=False)
class RowMatrix:
    """A matrix whose rows belong to records, which `ids` names by their value in `ROW`. `labels` name its columns."""

    values: Matrix
    ids: pd.Index
    labels: pd.Index

    def positions(self, table: Table) -> Array:
        return self.ids.get_indexer(pd.Index(table.select(table.series(ROW).to_numpy())))


def by_record_key(name: str) -> str:
    """Where the context keeps a matrix that follows its rows. Another formula may need it as it was given."""
    return f"({name} by record)"


@dataclass(frozen=True, eq=False)
class Scope:
    """`used` collects the outside values that the formulas name, in the form in which they can be used again."""

    table: Table
    outside: Mapping[str, Any]
    functions: Mapping[str, Function] = field(default_factory=dict)
    used: dict[str, Any] = field(default_factory=dict)
    _relationships: dict[str, Relationship] = field(default_factory=dict)

    def function(self, name: str) -> Function:
        """A name that the language lacks is a function that works nowhere."""
        return self.functions.get(name, Function())

    def no_fixed_function(self, name: str) -> ValueError:
        """The error for a call in the fixed formula of something that is neither ours nor the caller's."""
        function = self.function(name)
        if function.places:
            return ValueError(
                f"{name} works only in random or rcov, not in the fixed formula. {function.advice}".strip()
            )
        ours = [other for other, entry in self.functions.items() if entry.compute is not None or entry.read_fixed]
        theirs = [other for other, value in self.outside.items() if callable(value)]
        advice = suggestion(name, ours + theirs) or " Define it, or pass it in context."
        return ValueError(f"there is no function {name!r}.{advice}")

    def misplaced(self, call: Call, places: Sequence[Place]) -> ValueError:
        """The error for a call in `random` or `rcov` that belongs in none of these places."""
        name = call.function
        if name == "[":
            return ValueError(f"{call.text} is a value, not a variable. Name a column.")
        if name == "at":
            return ValueError(
                "at works only in the fixed formula. Write atm(x, levs), as in vsm(atm(site, 'S1'), ism(block))."
            )
        if name in RESPELLINGS:
            return ValueError(f"there is no function {name!r}. Write {RESPELLINGS[name]}.")
        function = self.functions.get(name) or self.function(name.partition(".")[0])  # as in np.log
        if "structure" in function.places:
            return ValueError(f"{name} belongs directly inside vsm, as in vsm({call.text}).")
        if function.compute is not None and not function.places:
            return ValueError(f"{name} works only in the fixed formula. Compute a column in the data, and name that.")
        choices = [other for other, entry in self.functions.items() if set(entry.places) & set(places)]
        advice = suggestion(name, choices) or f" Use one of {few(choices, 30)}."
        return ValueError(f"there is no function {name!r} in this place.{advice}")

    def no_column(self, name: str, built_in: Iterable[str] = ()) -> ValueError:
        columns = self.table.frame.columns
        advice = layout_advice(name, self.table.frame) or suggestion(name, [*built_in, *columns])
        advice = advice or f" They have {few(columns, 12)}."
        return ValueError(f"the data have no column {name!r}.{advice}")

    def value(self, node: Node) -> Any:
        """An argument that is not a variable, such as a start or a list of levels."""
        return evaluate(node, self._copy)

    def values(self, arguments: Mapping[str, Node]) -> dict[str, Any]:
        return {name: self.value(node) for name, node in arguments.items()}

    def _copy(self, name: str) -> Any:
        if name not in self.outside and name in CONSTANTS:
            return CONSTANTS[name]
        if name not in self.used or isinstance(self.used[name], Relationship):
            value = as_pandas(self._find(name), labelled=True)
            copyable = isinstance(value, np.ndarray | pd.DataFrame | pd.Series | list | dict) or sparse.issparse(value)
            self.used[name] = deepcopy(value) if copyable else value
        return self.used[name]

    def _find(self, name: str) -> Any:
        if name in self.outside:
            return self.outside[name]
        if name in self.table:
            raise ValueError(f"{name!r} is a column, but this argument takes a value. Pass one in context.")
        advice = suggestion(name, self.outside) or " Define it, pass it in context, or quote it if it is text."
        raise ValueError(f"there is no variable {name!r}.{advice}")

    def relationship(self, node: Node | None, who: str) -> Relationship | None:
        """A `Gu`, read once however many terms share it."""
        if node is None or node.text in ("NULL", "None"):
            return None
        if not isinstance(node, Name):
            raise ValueError(f"Gu must be a name. Write K = {node.text:.60} before the model, and Gu=K here.")
        if node.name not in self._relationships:
            value = self._find(node.name)
            if value is None:
                raise ValueError(f"Gu={node.text} is None. For independent levels, leave Gu out.")
            self._relationships[node.name] = as_relationship(as_pandas(value, labelled=True), who)
            self.used.setdefault(node.name, self._relationships[node.name])
        return self._relationships[node.name]

    def variable(self, node: Name) -> str | RowMatrix:
        """The name of a column, which an outside vector becomes, or an outside matrix."""
        name = node.name
        if node.text == "units":
            return UNITS
        if name in self.table:
            return name
        key = by_record_key(name)
        if key in self.outside:
            return self.used.setdefault(key, self.outside[key])
        value = as_pandas(self.outside.get(name), labelled=True)
        value = np.array(value) if isinstance(value, list | tuple) else value
        if getattr(value, "ndim", 0) == 1:
            return self.add_column(name, value, name)
        if getattr(value, "ndim", 0) == 2:
            if key not in self.used:
                self.used[key] = self._matrix(name, value)
            return self.used[key]
        raise self.no_column(name, built_in=["units"])

    def add_column(self, name: str, vector: ArrayLike, who: str) -> str:
        vector = as_pandas(vector)
        if np.ndim(vector) != 1:
            raise ValueError(f"{who} must be a column name, or a vector with a value for each row.")
        values = pd.Series(vector).array[self.alignment(vector, who)]
        self.table.added[name] = pd.Series(values, self.table.frame.index, name=name)
        return name

    def row_ids(self) -> pd.Index:
        if ROW not in self.table:
            self.add_column(ROW, np.arange(len(self.table)), ROW)
        return pd.Index(self.table.series(ROW).to_numpy())

    def _matrix(self, name: str, value: Matrix) -> RowMatrix:
        rows = self.alignment(value, name)
        numbered = not isinstance(value, pd.DataFrame)
        labels = pd.Index([f"L{j + 1}" for j in range(value.shape[1])]) if numbered else value.columns.to_flat_index()
        if labels.has_duplicates or not len(labels):
            raise ValueError(
                f"{name} must have columns with distinct labels. Check {few(labels[labels.duplicated()])}."
            )
        return RowMatrix(numeric_matrix(name, value)[rows], self.row_ids(), labels)

    def alignment(self, value: Matrix, who: str) -> Array:
        """The row of `value` for each row of the data: by label if it has the data's index, and else by position."""
        frame = self.table.frame
        count = np.shape(value)[0]
        if count != len(frame):
            raise ValueError(f"{who} has {count:,} rows, but the data have {len(frame):,}. Give one for each.")
        index = value.index if isinstance(value, pd.Series | pd.DataFrame) else frame.index
        if index.equals(frame.index):
            return np.arange(count)
        numbered = index.equals(pd.RangeIndex(count))
        # As from M.loc[data.id]. Such ids are not the data's index, even if they are the same numbers.
        by_column = not numbered and any(index.tolist() == column.dropna().tolist() for _, column in frame.items())
        if not by_column and index.is_unique and frame.index.isin(index).all():
            return index.get_indexer(frame.index)
        if not (numbered or by_column):
            raise ValueError(
                f"{who} is labelled {few(index, 3)}, which is neither the index of the data nor one of their "
                "columns. Give it the data's index, or pass .to_numpy() if its rows are in the data's order."
            )
        return np.arange(count)


def numeric_matrix(name: str, value: Matrix) -> Matrix:
    """As floats, and sparse if it came so."""
    try:
        if sparse.issparse(value):
            return sparse.csr_array(value, dtype=float)
        if isinstance(value, pd.DataFrame):
            return value.to_numpy(dtype=float, na_value=np.nan)
        return np.asarray(value, float)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be a matrix of numbers. Move any labels to its index.") from None
