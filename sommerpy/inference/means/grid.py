"""The rows of a table of means, and the cells over which a term is averaged for each of them.

Each term is averaged over its own variables alone, so the grid of all factors is never formed. A row settles its
classifying factors and their parents. A cell's weight is a product over the other factors and their ancestors:

    weight = Π_f 1 / (the number of levels of f that exist within the cell's levels of f's parents)
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from sommerpy.base.arrays import Array, Sparse, indicators, number_rows
from sommerpy.base.checks import flag
from sommerpy.base.labels import as_index, locate, require_levels
from sommerpy.base.messages import few, suggestion
from sommerpy.design.build import Design
from sommerpy.design.codings import Groups
from sommerpy.design.table import Table, as_column, as_days, recode, union
from sommerpy.inference.means.joins import join
from sommerpy.inference.means.nesting import Nesting, find_nesting

KEY = "(key)"
RECORD = "(record)"
WEIGHT = "(weight)"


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
    nesting: Nesting = field(default_factory=Nesting)

    @classmethod
    def create(
        cls,
        design: Design,
        classify: str | Sequence[str],
        levels: Mapping[str, Any] | None,
        observed: bool,
        nested: bool,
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
        crossed = cls(design, tuple(dict.fromkeys(classify)), dict(levels or {}), observed)
        return replace(crossed, nesting=crossed._find_nesting(known)) if flag("nested", nested) else crossed

    def _find_nesting(self, variables: Sequence[str]) -> Nesting:
        names = [name for name in dict.fromkeys(variables) if name in self.factors or self._is_indicator(name)]
        codes = pd.DataFrame({name: self._codes(name) for name in names}, pd.RangeIndex(len(self.design.data)))
        averaged = [name for name in names if name in self.given and name not in self.classify]
        recorded = codes[self.design.used]
        free = [name for name in averaged if not np.isin(range(len(self.chosen[name])), recorded[name]).all()]
        free += [name for name in averaged if name in self._unread]
        return find_nesting(self.design, codes, [name for name in self.classify if name in names], self.chosen, free)

    def _is_indicator(self, name: str) -> bool:
        """A covariate of zeros and ones marks a kind, as a factor does."""
        return name not in self.chosen and bool(self.records[name].isin([0, 1]).all())

    def among(self, variables: Collection[str]) -> MeansGrid:
        """With the nesting of the variables that the means depend on. The others must not sway the weights."""
        return replace(self, nesting=self.nesting.among({*variables, *self.chosen, *self.settled}))

    @cached_property
    def records(self) -> pd.DataFrame:
        return self.design.records

    @cached_property
    def factors(self) -> set[str]:
        """The variables that some term treats as groupings."""
        return set(self.design.fixed.factors) | self._random_factors

    @cached_property
    def _random_factors(self) -> set[str]:
        return {name for encoder in self.design.encoders for name in encoder.factors}

    @cached_property
    def _unread(self) -> dict[str, Array]:
        """For each factor that the fixed formula has only under `at`, the rows of the data that it does not reach."""
        needless = self.design.fixed.needless_rows(Table(self.design.data))
        return {name: needless[name] for name in self.design.fixed.factors if needless[name].any()}

    @cached_property
    def _fixed_levels(self) -> dict[str, pd.Index]:
        """Those of the fixed factors that can have no others."""
        fixed = self.design.fixed
        shared = self._random_factors.intersection(self._unread).union(*(coding.factors for coding in fixed.overlays))
        return {name: levels for name, levels in fixed.factors.items() if name not in shared}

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
            fixed = self._fixed_levels
            defined = [encoder.defines(name, wanted) for encoder in self.design.encoders]
            random = [*self._predicted_levels(name), *filter(len, defined)]
            known = fixed[name] if name in fixed else union([self._levels(name), *random])
            return known[require_levels(wanted, known, "levels", f"the fit's {name!r}")]
        in_terms = any(name in term.variables for term in self.design.fixed.terms)
        only_in_offset = name in self.design.offset_variables and not in_terms
        if self.observed and name != self.design.arguments["offset"] and not only_in_offset:
            raise ValueError(f"observed=True takes {name!r} from the records, so levels cannot set it.")
        numbers = as_days(wanted.to_series())
        if numbers.dtype.kind not in "iuf" or not np.isfinite(numbers).all():
            raise ValueError(f"{name!r} is a covariate, so levels must give it finite numbers, not {few(wanted)}.")
        return wanted

    def _predicted_levels(self, name: str) -> list[pd.Index]:
        """Those of overlays and random terms, which include the levels that only another column or `Gu` has."""
        codings = [coding for encoder in self.design.encoders for coding in encoder.codings]
        codings += self.design.fixed.overlays
        return [c.levels for c in codings if isinstance(c, Groups) and (name,) in c.members and not c.prefix]

    def _levels(self, name: str) -> pd.Index:
        """Those in the data, and for a random factor also those whose responses are all missing."""
        if name in self._fixed_levels:
            return self._fixed_levels[name]
        levels = as_column(self.design.data[name]).levels()
        known = [as_column(self.records[name]).levels(), *self._predicted_levels(name)]
        return levels[np.any([locate(levels, labels) >= 0 for labels in known], axis=0)]

    def values(self, name: str, is_factor: bool) -> pd.Index:
        """What a variable runs over: as chosen, or else all its levels, or else its mean."""
        if name in self.chosen:
            return self.chosen[name]
        if is_factor or name in self.design.fixed.factors:
            return self._levels(name)
        if name in self.design.fixed.covariates:
            return pd.Index([self.design.fixed.covariates[name]])
        return pd.Index([np.nanmean(Table(self.records).numbers(name))])

    def _labels(self, name: str) -> pd.Index:
        """What its codes stand for: the `values`, and then any other level of the data."""
        values = self.values(name, True)
        if name in self.chosen and name not in self.factors:
            return values
        levels = as_column(self.design.data[name]).levels()
        others = levels[locate(levels, values) < 0]
        return values.append(others) if len(others) else values

    def _codes(self, name: str) -> Array:
        """For each row of the data, its position among the `_labels`, or −1.

        Where `at` does not reach, a factor that is averaged out has one further level, which stands for none.
        """
        column = as_column(self.design.data[name])
        labels = self._labels(name)
        codes = recode(column.codes, locate(column.values, labels))
        if name not in self._unread:
            return codes
        has_none = self._unread[name] & (codes < 0) if name in self._random_factors else self._unread[name]
        return np.where(has_none, -1 if name in self.chosen else len(labels), codes)

    def _as_chosen(self, cells: pd.DataFrame) -> pd.DataFrame:
        """Without the cells at levels that were not chosen."""
        inside = [cells[name].between(0, len(self.chosen[name]) - 1) for name in cells if name in self.chosen]
        return cells[np.all(inside, axis=0)] if inside else cells

    # The rows

    @cached_property
    def settled(self) -> set[str]:
        """The classifying variables, and the factors in which they are nested."""
        return set(self.nesting.with_ancestors(self.classify))

    @cached_property
    def always_settled(self) -> set[str]:
        """Less the parents of a level that no row of the data places, such as one that only `Gu` has."""
        return self.settled.intersection(*(set(rows) for rows in self._row_groups))

    def depends_on_row(self, variables: Collection[str]) -> bool:
        return not self.settled.isdisjoint(self.nesting.with_ancestors(variables))

    @cached_property
    def _row_groups(self) -> list[pd.DataFrame]:
        """The codes of all that each row settles, in a frame for each set of such variables, indexed by row."""
        start = self._observed[list(self.classify)].drop_duplicates() if self.observed else pd.DataFrame(index=[0])
        groups = [join(start, tables) for tables in product(*map(self._places, self.classify))]
        groups = [rows for rows in groups if len(rows)]
        if not groups:
            advice = "observed=True has nothing to average" if self.observed else "they need nested=False"
            raise ValueError(f"No record has these levels, so {advice}.")
        order = number_rows(pd.concat(groups)[list(self.classify)].to_numpy(dtype=int).T, sort=True)
        stops = np.cumsum([len(rows) for rows in groups])
        return [rows.set_axis(positions) for rows, positions in zip(groups, np.split(order, stops))]

    def _places(self, name: str) -> list[pd.DataFrame]:
        """The chosen levels with their parents, and apart from them those whose parents are unknown."""
        levels = pd.DataFrame({name: np.arange(len(self.chosen[name]))})
        if name not in self.nesting.above:
            return [levels]
        places = self.nesting.places(name)
        return [self._as_chosen(places), levels[~levels[name].isin(places[name])]]

    @cached_property
    def rows(self) -> pd.DataFrame:
        """The positions among `chosen` of each row's levels."""
        return pd.concat([rows[list(self.classify)] for rows in self._row_groups]).sort_index()

    @cached_property
    def _observed(self) -> pd.DataFrame:
        codes = {name: self._codes(name)[self.design.used] for name in self.chosen if name in self.factors}
        return self._as_chosen(pd.DataFrame(codes))

    @property
    def index(self) -> pd.Index:
        labels = [self.chosen[name].take(self.rows[name]).rename(name) for name in self.classify]
        return labels[0] if len(labels) == 1 else pd.MultiIndex.from_arrays(labels)

    def record_weights(self) -> Sparse:
        """Equal weights on the records of each observed row."""
        keys = number_rows([self._observed[name].to_numpy() for name in self.classify], sort=True)
        entries = 1 / np.bincount(keys)[keys], (keys, self._observed.index)
        return sparse.csr_array(entries, shape=(len(self.rows), len(self.records)))

    # The cells

    def cells(
        self, variables: Sequence[str], factors: Collection[str], match: bool, carried: Sequence[str] | None = None
    ) -> Cells:
        """The combinations of the variables that can exist, or with `match` those that can go with each row.

        With `carried`, only combinations that the records have count, and those variables are averaged over them.
        """
        varied = [name for name in variables if name not in (carried or ())]
        strata = [name for name in varied if name in factors]
        records = [] if carried is None else [self._records_by(strata)]
        keys = np.empty(len(self.rows), dtype=int)
        parts = []
        count = 0
        for rows in self._row_groups if match else [self.rows[[]]]:
            running = [name for name in varied if name in (*factors, *self.design.fixed.factors, *self.chosen, *rows)]
            own_keys, part = self._weigh(rows, running, records)
            columns = {name: self._decode(name, part[name].to_numpy()) for name in running}
            columns |= {name: self.values(name, False)[0] for name in varied if name not in running}
            keys[rows.index] = count + own_keys
            parts.append(part.assign(**columns, **{KEY: count + part[KEY]}))
            count += own_keys.max() + 1

        cells = pd.concat(parts, ignore_index=True)
        weights = indicators(cells[KEY].to_numpy(), count, cells[WEIGHT].to_numpy()).T.tocsr()
        frame = cells[varied].assign(**{name: self.records[name].array.take(cells[RECORD]) for name in carried or ()})
        unchanged = carried is not None and strata == varied
        return Cells(keys, weights, frame, cells[RECORD].to_numpy() if unchanged else None)

    def _decode(self, name: str, codes: Array) -> pd.Index:
        labels = self._labels(name)
        if ((codes < 0) | (codes == len(labels))).any():
            labels = labels.astype(object).insert(len(labels), None)
        return labels.take(codes)

    def _weigh(
        self, rows: pd.DataFrame, variables: list[str], records: list[pd.DataFrame]
    ) -> tuple[Array, pd.DataFrame]:
        """Number the rows that differ in what these variables depend on, and weigh the cells of each number."""
        unsettled = [name for name in variables if name not in rows]
        pairings = self._pairings(self.nesting.with_ancestors(unsettled))
        needed = self.nesting.with_ancestors([*unsettled, *(name for table in pairings for name in table)])
        matched = [name for name in rows if name in variables or name in needed]
        keys = number_rows(rows[matched].to_numpy().T, sort=True) if matched else np.zeros(len(rows), dtype=int)
        distinct = rows[matched].assign(**{KEY: keys}).drop_duplicates(KEY)

        shares = [self._shares(name) for name in needed if name not in rows]
        cells = join(distinct, [*records, *pairings, *shares])
        cells[WEIGHT] = cells[[table.columns[-1] for table in (*records, *shares)]].prod(axis=1)
        identity = [KEY, *variables, RECORD] if records else [KEY, *variables]
        cells = cells.groupby(identity, as_index=False, sort=False)[WEIGHT].sum()
        cells[WEIGHT] /= cells.groupby(KEY)[WEIGHT].transform("sum")
        return keys, cells

    def _records_by(self, strata: list[str]) -> pd.DataFrame:
        records = pd.DataFrame({RECORD: np.arange(len(self.records))})
        return _with_shares(records.assign(**{name: self._codes(name)[self.design.used] for name in strata}), RECORD)

    def _shares(self, name: str) -> pd.DataFrame:
        """A variable's levels within its ancestors, and each one's share. Levels chosen below it leave out others."""
        if name in self.nesting.above or name in self.nesting.unnamed:
            cells = self._as_chosen(self.nesting.cells(name))
        else:
            cells = pd.DataFrame({name: np.arange(len(self.values(name, True)))})
        below = [other for other in self.given if name in self.nesting.above.get(other, ())]
        for other in set(below) - self.settled:
            cells = cells[cells[name].isin(self._as_chosen(self.nesting.cells(other))[name])]
        return _with_shares(cells, name)

    def _pairings(self, names: list[str]) -> list[pd.DataFrame]:
        """Where a factor is nested in several that are all averaged out, the combinations of those that hold it."""
        in_several = [name for name, parents in self.nesting.parents.items() if len(parents) > 1]
        averaged = [name for name in in_several if not self.depends_on_row([name])]
        tables = [self._as_chosen(self.nesting.cells(name)).drop(columns=name).drop_duplicates() for name in averaged]
        return tables if any(name in table for table in tables for name in names) else []


def _with_shares(cells: pd.DataFrame, name: str) -> pd.DataFrame:
    """With a last column, which shares one out equally among the cells that agree in all but `name`."""
    within = number_rows([np.zeros(len(cells)), *cells.drop(columns=name).to_numpy().T])
    return cells.assign(**{f"(share of {name})": 1 / np.bincount(within)[within]})
