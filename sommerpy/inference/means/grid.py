"""The rows of a table of means, and the cells over which a term is averaged for each of them.

Each term is averaged over its own variables alone, so the grid of all factors is never formed.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from sommerpy.base.arrays import Array, Sparse, indicators, number_rows
from sommerpy.base.labels import as_index, locate, require_levels
from sommerpy.base.memory import require_memory
from sommerpy.base.messages import few, suggestion
from sommerpy.design.build import Design
from sommerpy.design.codings import Groups
from sommerpy.design.table import Table, as_column, recode, union

KEY = "(key)"
RECORD = "(record)"
BYTES_PER_CELL = 300


class Cells(NamedTuple):
    """Row i of the table averages the rows of `frame` with the weights ``weights[keys[i]]``."""

    keys: Array
    weights: Sparse
    frame: pd.DataFrame
    records: Array | None = None  # where the cells are records of the fit, unchanged

    def reasons(self, of_cells: Array) -> Array:
        """For each row of the table, None or why it has no mean."""
        reasons = np.where(np.diff(self.weights.indptr), None, "no record to average over")  # type: ignore[call-overload]
        lost = np.flatnonzero(pd.notna(of_cells))
        keys, cells = self.weights[:, lost].nonzero()
        reasons[keys] = of_cells[lost[cells]]
        return np.asarray(reasons[self.keys])


@dataclass(frozen=True, eq=False)
class MeansGrid:
    """`given` holds the caller's choice of levels or values, by variable."""

    design: Design
    classify: tuple[str, ...]
    given: Mapping[str, Any]
    observed: bool

    @classmethod
    def create(
        cls, design: Design, classify: str | Sequence[str], levels: Mapping[str, Any] | None, observed: bool
    ) -> MeansGrid:
        known = [*design.fixed.factors, *design.fixed.covariates]
        known += [name for encoder in design.encoders for name in encoder.variables]
        if isinstance(classify, str):
            classify = [classify] if classify in known else [name.strip().strip("`") for name in classify.split(":")]
        if not isinstance(levels, Mapping | None):
            raise ValueError('levels maps a variable to its levels or values, such as {"env": ["a", "b"], "x": 0}.')
        offset = design.arguments["offset"]
        given = [name for name in levels or {} if name != offset]
        for name in [*classify, *given]:
            if name not in known:
                variables = few(dict.fromkeys(known), 12) or "none"
                raise ValueError(f"The model has no variable {name!r}.{suggestion(name, known)} It has {variables}.")
        return cls(design, tuple(dict.fromkeys(classify)), dict(levels or {}), observed)

    @cached_property
    def records(self) -> pd.DataFrame:
        return self.design.records

    @cached_property
    def factors(self) -> set[str]:
        """The variables that some term treats as groupings."""
        return set(self.design.fixed.factors).union(*(encoder.factors for encoder in self.design.encoders))

    @cached_property
    def chosen(self) -> dict[str, pd.Index]:
        """The levels or values of the variables that classify or were given."""
        return {name: self._choose(name) for name in dict.fromkeys([*self.classify, *self.given])}

    def _choose(self, name: str) -> pd.Index:
        if name not in self.given:
            if name not in self.factors:
                raise ValueError(f"{name!r} is a covariate. Give its values, as in levels={{{name!r}: [1, 2]}}.")
            return self._levels(name)
        wanted = self.given[name]
        wanted = as_index(list(wanted) if np.iterable(wanted) and not isinstance(wanted, str) else [wanted])
        if wanted.empty or wanted.has_duplicates:
            raise ValueError(f"levels[{name!r}] must name at least one level, and none twice.")
        if name in self.factors:
            fixed = self.design.fixed.factors
            known = fixed[name] if name in fixed else union([self._levels(name), *self._predicted_levels(name)])
            return known[require_levels(wanted, known, "levels", f"the fit's {name!r}")]
        if self.observed and name != self.design.arguments["offset"]:
            raise ValueError(f"observed=True takes {name!r} from the records, so levels cannot set it.")
        if wanted.dtype.kind not in "iuf" or not np.isfinite(wanted).all():
            raise ValueError(f"{name!r} is a covariate, so levels must give it finite numbers, not {few(wanted)}.")
        return wanted

    def _predicted_levels(self, name: str) -> list[pd.Index]:
        """Those of the random terms, which include the levels that only `Gu` has."""
        codings = (coding for encoder in self.design.encoders for coding in encoder.codings)
        return [c.levels for c in codings if isinstance(c, Groups) and (name,) in c.members and not c.prefix]

    def _levels(self, name: str) -> pd.Index:
        """Those in the data, and for a random factor also those whose responses are all missing."""
        if name in self.design.fixed.factors:
            return self.design.fixed.factors[name]
        levels = as_column(self.design.data[name]).levels()
        known = [as_column(self.records[name]).levels(), *self._predicted_levels(name)]
        return levels[np.any([locate(levels, labels) >= 0 for labels in known], axis=0)]

    def values(self, name: str, is_factor: bool) -> pd.Index:
        """What a variable runs over: as chosen, or else all its levels, or else its mean."""
        if name in self.chosen:
            return self.chosen[name]
        if is_factor or name in self.design.fixed.factors:
            return self._levels(name)
        return pd.Index([np.nanmean(Table(self.records).numbers(name))])

    def _codes(self, name: str) -> Array:
        """Each record's position among the variable's levels, or −1."""
        column = as_column(self.records[name])
        return recode(column.codes, locate(column.values, self.values(name, True)))

    @cached_property
    def rows(self) -> pd.DataFrame:
        """The positions among `chosen` of each row's levels."""
        if not self.observed:
            return _product({name: len(self.chosen[name]) for name in self.classify})
        rows = self._observed[list(self.classify)].drop_duplicates().sort_values(list(self.classify))
        if rows.empty:
            raise ValueError("No record has these levels, so observed=True has nothing to average.")
        return rows.reset_index(drop=True)

    @cached_property
    def _observed(self) -> pd.DataFrame:
        codes = pd.DataFrame({name: self._codes(name) for name in self.chosen if name in self.factors})
        return codes[(codes >= 0).all(axis=1)]

    @property
    def index(self) -> pd.Index:
        labels = [self.chosen[name].take(self.rows[name]).rename(name) for name in self.classify]
        return labels[0] if len(labels) == 1 else pd.MultiIndex.from_arrays(labels)

    def record_weights(self) -> Sparse:
        """Equal weights on the records of each observed row."""
        keys = number_rows([self._observed[name].to_numpy() for name in self.classify], sort=True)
        entries = 1 / np.bincount(keys)[keys], (keys, self._observed.index)
        return sparse.csr_array(entries, shape=(len(self.rows), len(self.records)))

    def cells(
        self, variables: Sequence[str], factors: Collection[str], match: bool, carried: Sequence[str] | None = None
    ) -> Cells:
        """All combinations of the variables, or with `match` those that agree with each row.

        With `carried`, only combinations that the records have count, and those variables are averaged over them.
        """
        varied = [name for name in variables if name not in (carried or ())]
        values = {name: self.values(name, name in factors) for name in varied}
        matched = [name for name in self.classify if match and name in values]
        strata = [] if carried is None else [name for name in varied if name in factors]
        codes = [self.rows[name].to_numpy() for name in matched]
        keys = number_rows(codes, sort=True) if matched else np.zeros(len(self.rows), int)
        cells = self.rows[matched].assign(**{KEY: keys}).drop_duplicates(KEY)
        if carried is not None:
            records = pd.DataFrame(
                {RECORD: np.arange(len(self.records))} | {name: self._codes(name) for name in strata}
            )
            cells = _join(cells, records[(records >= 0).all(axis=1)])
        cells = _join(cells, _product({name: len(values[name]) for name in varied if name not in cells}))

        key = cells[KEY].to_numpy()
        stratum = number_rows([key, *(cells[name].to_numpy() for name in strata)])
        shares = 1 / np.bincount(stratum)[stratum]
        weights = indicators(key, keys.max() + 1, shares / np.bincount(key, shares)[key]).T.tocsr()
        columns = {name: values[name].take(cells[name]) for name in varied}
        columns |= {name: self.records[name].array.take(cells[RECORD].to_numpy()) for name in carried or ()}
        unchanged = carried is not None and strata == varied
        frame = pd.DataFrame(columns, pd.RangeIndex(len(cells)))
        return Cells(keys, weights, frame, cells[RECORD].to_numpy() if unchanged else None)


def _require_cells(count: float) -> None:
    advice = "Choose fewer with levels=, or use observed=True."
    require_memory(BYTES_PER_CELL * count, f"Averaging over {count:,.0f} combinations of levels", advice)


def _product(sizes: Mapping[str, int]) -> pd.DataFrame:
    count = prod(sizes.values())
    _require_cells(count)
    codes = np.unravel_index(np.arange(count), tuple(sizes.values())) if sizes else ()
    return pd.DataFrame(dict(zip(sizes, codes)), pd.RangeIndex(count))


def _join(left: pd.DataFrame, right: pd.DataFrame) -> pd.DataFrame:
    if shared := [name for name in left if name in right]:
        _require_cells(len(right) * len(left) / len(left.drop_duplicates(shared)))
        return left.merge(right, on=shared)
    _require_cells(len(left) * len(right))
    return left.merge(right, how="cross")
