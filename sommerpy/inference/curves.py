"""A random regression at points of its covariates.

At point i the term's effect on a main level is s_i'u, where s_i is the row that a record there would have. So the
points have the covariance S Σ S', and their sum with weights w has the weights S'w on the coordinates.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from scipy import sparse

from sommerpy.base.arrays import Array, Sparse
from sommerpy.base.labels import distinct_labels, require_levels
from sommerpy.base.memory import require_memory
from sommerpy.base.messages import ModelWarning, few, suggestion
from sommerpy.covariance.shape import has_vanished
from sommerpy.design.build import Design
from sommerpy.design.codings import Coding, Covariates, Legendre
from sommerpy.design.scope import naming
from sommerpy.design.table import Table
from sommerpy.design.terms.encoder import Member
from sommerpy.inference.record_variance import Split, coordinate_rows
from sommerpy.optimize.outcome import Estimate

At: TypeAlias = Mapping[str, Any]  # by column, one value or several
ROUNDING = 1e-12  # of a range, by which a point may lie beyond it


@dataclass(frozen=True, eq=False)
class TermCurve:
    """A term on a grid of points: the levels of the `groupings`, and within each the values of the `covariates`.

    The members of a ``strm`` that share their main variable make one effect. Each effect has a row of S for each point
    that it reaches.
    """

    design: Design
    position: int
    groupings: Mapping[str, pd.Index]
    covariates: Mapping[str, pd.Index]
    named: frozenset[str]

    @classmethod
    def of(
        cls, design: Design, position: int, at: At, numeric: Iterable[str] = (), by: Sequence[str] = ()
    ) -> TermCurve:
        """`numeric` are covariates that no formula's coding shows, and `by` groupings beside the term's own."""
        given = _read(at, design)
        table = Table(design.data).take(design.used)
        codings = [coding for encoder in design.encoders for coding in encoder.codings]
        numbers = {*numeric, *design.fixed.covariates, *(name for coding in codings for name in coding.covariates)}
        own = [name for coding in leading_codings(design, position) for name in coding.factors]
        groupings = {name: table.column(name).levels() for name in (*by, *own) if name not in given}
        covariates = {name: values for name, values in given.items() if name in numbers}
        for name, values in given.items():
            if name in numbers:
                _check_range(name, values, table, codings)
            else:
                levels = table.column(name).levels()
                groupings[name] = levels[require_levels(values, levels, "at", f"the records' {name}")]
        return cls(design, position, groupings, covariates, frozenset(given))

    @property
    def label(self) -> str:
        return self.design.random[self.position].label

    @cached_property
    def effects(self) -> dict[str, list[int]]:
        """The members of each, by its main variable."""
        effects: dict[str, list[int]] = {}
        for k, member in enumerate(self._members):
            effects.setdefault(Split.of(member).main.text, []).append(k)
        return effects

    @cached_property
    def points(self) -> pd.DataFrame:
        axes = {**self.groupings, **self.covariates}
        count = prod(map(len, axes.values()))
        require_memory(200.0 * count * len(axes), f"A grid of {count:,} points", "Name fewer values or levels in at.")
        return pd.MultiIndex.from_product(list(axes.values()), names=list(axes)).to_frame(index=False)

    @cached_property
    def rows(self) -> dict[str, Array]:
        """By effect, the points that it reaches."""
        table = Table(self.points)
        reached = np.array([self._reached(member, table) for member in self._members])
        if not reached.any():
            raise ValueError(f"{self.label} has no effect at any of these points. Name levels that it has.")
        return {effect: np.flatnonzero(reached[members].any(axis=0)) for effect, members in self.effects.items()}

    @cached_property
    def labels(self) -> pd.Index:
        frame = self.points.iloc[np.concatenate(list(self.rows.values()))]
        if len(self.effects) > 1:
            effects = np.repeat(list(self.rows), [len(rows) for rows in self.rows.values()])
            frame.insert(0, "effect", effects, allow_duplicates=True)
        return pd.MultiIndex.from_frame(frame) if frame.shape[1] > 1 else pd.Index(frame.iloc[:, 0])

    @cached_property
    def S(self) -> Sparse:
        self._require_own_variables()
        table = Table(self.points)
        designs = []
        for member in self._members:
            coded = [coding.encode(table) for coding in Split.of(member).leading]
            designs.append(coordinate_rows([part.Z for part in coded], len(table)))
        blocks = [
            [design[rows] * (k in self.effects[effect]) for k, design in enumerate(designs)]
            for effect, rows in self.rows.items()
        ]
        return sparse.block_array(blocks, format="csr")

    def covariance(self, estimate: Estimate) -> pd.DataFrame:
        size = self.S.shape[0]
        require_memory(32.0 * size**2, f"The covariance of {size:,} points", "Name fewer values or levels in at.")
        matrix = self.S @ estimate.point.covariances[self.position].apply(self.S.T.toarray())
        if estimate.is_unbounded(self.position):
            matrix[:] = np.nan
        return pd.DataFrame(np.where(has_vanished(matrix), 0.0, (matrix + matrix.T) / 2), self.labels, self.labels)

    @property
    def _members(self) -> tuple[Member, ...]:
        return self.design.encoders[self.position].members

    def _reached(self, member: Member, table: Table) -> Array:
        """Not outside the member's chosen levels, nor in a cell of an interaction that has no record."""
        reached = np.ones(len(table), dtype=bool)
        for coding in Split.of(member).leading:
            for part in coding.ingredients:
                if part.factors and set(part.factors) <= set(self.groupings):
                    known = Table(self.points.assign(**dict.fromkeys(part.covariates, 1.0)))
                    reached &= np.diff(part.encode(known).Z.indptr) > 0
        return reached

    def _require_own_variables(self) -> None:
        codings = leading_codings(self.design, self.position)
        variables = dict.fromkeys(name for coding in codings for name in coding.variables)
        if others := sorted(self.named - set(variables)):
            has = f"Its factors read {few(variables)}" if variables else "It has no shaping factor"
            raise ValueError(f"at names {few(others)}, which the coordinates of {self.label} do not depend on. {has}.")
        if absent := [name for name in variables if name not in self.points]:
            raise ValueError(f"{self.label} also depends on {few(absent)}. Give values in at.")
        for coding in codings:
            if coding.is_by_record:
                raise ValueError(f"{coding.text} is given record by record, so it has no value at other points.")
            is_level = set(coding.factors + coding.coordinates) & set(self.covariates)
            for _, labels, _ in coding.encode(Table(self.points)).unseen_levels if is_level else ():
                raise ValueError(f"{coding.text} has no level {few(labels.unique())} in {self.label}. Name its levels.")


def leading_codings(design: Design, position: int) -> list[Coding]:
    """Those that give a term its coordinates."""
    return [coding for member in design.encoders[position].members for coding in Split.of(member).leading]


def covariates_of(design: Design, position: int) -> list[str]:
    """Those that a term regresses on."""
    codings = leading_codings(design, position)
    return list(dict.fromkeys(name for c in codings for name in c.covariates if name not in c.coordinates))


def _read(at: At, design: Design) -> dict[str, pd.Index]:
    if not isinstance(at, Mapping) or not at:
        raise ValueError(f'at gives values by column, as in at={{"day": [5, 155, 305]}}, not {at!r:.60}.')
    given = {}
    for name, values in at.items():
        if name not in design.data.columns:
            raise ValueError(f"at names {name!r}, which the model does not use.{suggestion(name, design.data.columns)}")
        listed = list(values) if pd.api.types.is_list_like(values) else [values]
        if not listed:
            raise ValueError(f"at gives no value of {name}.")
        given[name] = distinct_labels(listed, len(listed), "at", f"values of {name}").infer_objects()
    return given


def _check_range(name: str, values: pd.Index, table: Table, codings: Sequence[Coding]) -> None:
    """A polynomial soon runs wild beyond its range. A line may well be wanted there, as at the origin."""
    with naming("at"):
        x = Table(pd.DataFrame({name: values})).numbers(name)

    def beyond(low: float, high: float) -> pd.Index:
        slack = ROUNDING * (high - low)
        return values[(x < low - slack) | (x > high + slack)]

    spans = [basis.span for basis in _polynomials(codings) if basis.name == name and basis.span]
    for low, high in spans:
        if len(outside := beyond(low, high)):
            raise ValueError(
                f"at: the polynomials in {name} cover {low:g} to {high:g}, and say nothing of {few(outside)}. Stay "
                f"within that, or fit them over the range that you need, as in leg({name}, 2, "
                f"range=c({min(low, x.min()):g}, {max(high, x.max()):g}))."
            )
    recorded = table.numbers(name)
    low, high = np.nanmin(recorded), np.nanmax(recorded)
    if not spans and len(outside := beyond(low, high)):
        message = f"at: the records have {name} from {low:g} to {high:g}, so the values at {few(outside)} extrapolate."
        warnings.warn(message, ModelWarning, stacklevel=4)


def _polynomials(codings: Iterable[object]) -> Iterator[Legendre]:
    for coding in codings:
        if isinstance(coding, Legendre):
            yield coding
        elif isinstance(coding, Covariates):
            yield from _polynomials(coding.parts)
