"""The variance of a record at points of a covariate, and a term's share in it.

It is that of `record_variance`, over the records at the point's levels, with their covariate moved to the point:

- a regression takes its design there;
- a diagonal factor that is a function of the covariate takes its value there;
- a factor whose levels are classes of the covariate keeps only the records of the point's class;
- a curve that all these records share is a trend, and no variance.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from sommerpy.base.arrays import Array, indicators, members, number_rows, panels
from sommerpy.base.labels import locate
from sommerpy.covariance.factor import Factor
from sommerpy.design.codings import Coding, Numeric
from sommerpy.design.table import Table
from sommerpy.inference.components import jacobian
from sommerpy.inference.curves import At, TermCurve, leading_codings
from sommerpy.inference.family_heritability import TraitRecords
from sommerpy.inference.record_variance import RecordVariance, ResidualPart, Split, coordinate_rows, products
from sommerpy.inference.response.family import FittedFamily
from sommerpy.inference.response.priors import PriorRows
from sommerpy.linalg.operators import column_dots

MOSTLY = 0.5  # of a covariate's variance: levels that explain more go with it, and an average over them would mislead


class Axis(NamedTuple):
    """A shaping factor of one column, by its place in the term's structure."""

    position: int
    place: int
    column: str
    factor: Factor
    is_function: bool  # diagonal, and defined between its levels


class Variances(NamedTuple):
    """For each row of a curve: a value, and then its gradient in θ."""

    own: Array
    terms: Array  # by position, in the first axis


@dataclass(frozen=True, eq=False)
class CurveVariance:
    variance: RecordVariance
    family: FittedFamily | None
    position: int
    at: At

    @cached_property
    def curve(self) -> TermCurve:
        numeric = [axis.column for axis in self._axes if axis.is_function]
        by = [self.family.by] if self.family is not None and self.family.by else []
        return TermCurve.of(self.variance.design, self.position, self.at, numeric, by)

    @cached_property
    def variances(self) -> Variances:
        """NaN at a point without records, or where the data do not bound a variance."""
        variance = self.variance
        curve = self.curve
        part = variance.random[self.position]
        own = np.full((len(curve.labels), 1 + len(variance.estimate.theta)), np.nan)
        terms = np.repeat(own[None], len(variance.estimate.problem.terms), axis=0)
        first = 0
        for effect, rows in curve.rows.items():
            coordinates = np.flatnonzero(np.isin(part.owners, curve.effects[effect]))
            has_level = np.any([np.diff(part.members[k].M.indptr) > 0 for k in curve.effects[effect]], axis=0)
            if self.family is not None:
                has_level &= ~variance.estimate.is_separated
            points = curve.points.iloc[rows]
            for here, records in self._populations(points, has_level):
                if len(records) and not variance.are_unbounded(records):
                    values = points.iloc[here][list(curve.covariates)]
                    own[first + here] = self._of_term(self.position, records, values, coordinates)
                    for position in range(len(terms)):
                        terms[position, first + here] = self._of_term(position, records, values)
            first += len(rows)
        return Variances(own, terms)

    def heritability(self) -> pd.DataFrame:
        own, terms = self.variances
        ratios = [self.variance.quotient(part, total) for part, total in zip(own, terms.sum(axis=0))]
        return pd.DataFrame(ratios, self.curve.labels, ["estimate", "std_error"])

    # The records that stand for a point

    @cached_property
    def _table(self) -> Table:
        return Table(self.variance.design.data).take(self.variance.design.used)

    def _populations(self, points: pd.DataFrame, is_eligible: Array) -> Iterator[tuple[Array, Array]]:
        """The positions of some points, and the records that have their levels and classes."""
        columns = [self._table.column(name) for name in self.curve.groupings]
        wanted = [locate(points[name], column.values) for name, column in zip(self.curve.groupings, columns)]
        for cell in members(_numbered(wanted, len(points))):
            alike = [column.codes == codes[cell[0]] for column, codes in zip(columns, wanted)]
            records = np.flatnonzero(np.all([is_eligible, *alike], axis=0))
            classes = list(self._classes(records, Table(points.iloc[cell]))) if len(records) else []
            for group in members(_numbered([of_points for _, of_points in classes], len(cell))):
                alike = [of_records == of_points[group[0]] for of_records, of_points in classes]
                yield cell[group], records[np.all(alike, axis=0)] if alike else records

    def _classes(self, records: Array, points: Table) -> Iterator[tuple[Array, Array]]:
        """For each grouping that follows a covariate: its codes in the records, and in the one nearest each point."""
        for covariate in self.curve.covariates:
            x = self._table.numbers(covariate)[records]
            known = np.flatnonzero(~np.isnan(x))
            values, example = np.unique(x[known], return_index=True)
            nearest = known[example][np.searchsorted((values[1:] + values[:-1]) / 2, points.numbers(covariate))]
            for name in self._groupings:
                codes = self._table.column(name).codes[records]
                if name == covariate or _follows(name, codes[known], covariate, x[known]):
                    yield codes, codes[nearest]

    @cached_property
    def _groupings(self) -> list[str]:
        """Those that some variance may depend on."""
        design = self.variance.design
        covariances = self.variance.estimate.point.covariances
        names = [name for term in design.residual for columns in term.origin.shaping for name in columns]
        for position in self.variance.random:
            names += [name for coding in leading_codings(design, position) for name in _placing(coding)]
        for axis in self._axes:
            variances = covariances[axis.position].shapes[axis.place].diagonal()
            if axis.column in names and (axis.is_function or np.ptp(variances) <= 1e-12 * variances.max()):
                names.remove(axis.column)
        names += [name for term in design.residual for name in term.origin.by]
        for member in (member for encoder in design.encoders for member in encoder.members):
            names += [name for coding in compress(member.shaping, member.partial) for name in coding.factors]
        return list(dict.fromkeys(names))

    @cached_property
    def _axes(self) -> list[Axis]:
        design = self.variance.design
        axes = []
        for position, term in enumerate(design.random + design.residual):
            columns = term.origin.shaping
            if position < len(design.random):
                first, *others = design.encoders[position].members
                count = len(term.structure.factors) - 1 - bool(others)
                columns = tuple(_placing(coding) for coding in first.shaping[len(first.shaping) - count :])
            for place, names in enumerate(columns, len(term.structure.factors) - len(columns)):
                factor = term.structure.factors[place]
                if len(names) == 1:
                    is_function = term.template.shapes[place].is_diagonal and not factor.is_exchangeable
                    is_function = is_function and not np.isnan(_places(factor, np.zeros(1))).any()
                    axes.append(Axis(position, place, names[0], factor, is_function))
        return axes

    # Their variance there

    def _of_term(self, position: int, records: Array, values: pd.DataFrame, coordinates: Array | None = None) -> Array:
        """A row for each point, or one for them all."""
        variance = self.variance
        if position in variance.residual:
            part, scale = self._residual(position, records)
            prior = variance.mean_prior(position, part.moments(records) * scale)
        elif position not in variance.random or self._is_trend(position):
            return np.zeros((1, 1 + len(variance.estimate.theta)))
        elif any(map(self._moves, variance.design.encoders[position].codings)):
            prior = self._regression(position, records, values, coordinates)
        else:
            prior = variance.mean_prior(position, variance.random[position].moments(records), coordinates)
        functions = [axis for axis in self._axes if axis.position == position and axis.is_function]
        functions = [axis for axis in functions if axis.column in values]
        return self._along(prior, functions, Table(values)) if functions else variance.with_gradient(prior)

    def _residual(self, position: int, records: Array) -> tuple[ResidualPart, float]:
        """And its multiple. That of a liability belongs to one trial, whatever the weights."""
        part = self.variance.residual[position]
        if self.family is None:
            return part, 1.0
        trait = self.family.records.traits[records[0]]
        if self.family.curves[trait].is_identity:
            return part, 1.0
        design = self.variance.design
        scale = TraitRecords(self.family, self.variance, trait, records).liability_variance()
        return replace(part, design=design.residual[position - len(design.random)].Z), scale

    def _moves(self, coding: Coding) -> bool:
        return not coding.coordinates and not self.curve.covariates.keys().isdisjoint(coding.covariates)

    def _is_trend(self, position: int) -> bool:
        encoder = self.variance.design.encoders[position]
        has_no_levels = all(isinstance(member.main, Numeric) for member in encoder.members)
        is_shared = not encoder.is_by_record and set(encoder.variables) <= set(self.curve.points)
        return has_no_levels and is_shared and any(map(self._moves, encoder.codings))

    def _regression(self, position: int, records: Array, values: pd.DataFrame, coordinates: Array | None) -> PriorRows:
        """Records that differ only in their main levels and in what is moved are encoded once."""
        variance = self.variance
        part = variance.random[position]
        splits = [Split.of(member) for member in variance.design.encoders[position].members]
        codings = [coding for split in splits for coding in split.leading]
        codings += [split.main for split in splits if self._moves(split.main)]
        kept = [name for c in codings for name in c.variables if not (self._moves(c) and name in values)]
        kinds = _numbered([self._table.column(name).codes[records] for name in kept], len(records))
        if any(coding.is_by_record for coding in codings):
            kinds = np.arange(len(records))
        examples = self._table.select(np.arange(len(self._table.frame)))[
            records[np.unique(kinds, return_index=True)[1]]
        ]
        shares = np.bincount(kinds) / len(records)
        weights = {pair: np.bincount(kinds, own) / len(records) for pair, own in part.weights(records).items()}

        found = []
        for run in panels(len(values), 8 * len(examples) * len(part.owners) ** 2):
            point, kind = np.divmod(np.arange(len(run) * len(examples)), len(examples))
            recorded = replace(self._table, rows=examples[kind])
            moved = Table(recorded.frame.iloc[recorded.rows].assign(**{n: values[n].array[run[point]] for n in values}))
            S = [
                coordinate_rows([c.encode(moved if self._moves(c) else recorded).Z for c in split.leading], len(kind))
                for split in splits
            ]
            by_pair = {pair: by_kind[kind] for pair, by_kind in weights.items()}
            for k, h in by_pair:
                if self._moves(splits[k].main) or self._moves(splits[h].main):
                    left, right = (splits[i].main.encode(moved).Z.T.toarray() for i in (k, h))
                    by_pair[k, h] = shares[kind] * column_dots(left, part.A.multiply(right))
            prior = PriorRows.of(variance.estimate.problem, position, len(kind), products(S, by_pair, coordinates))
            found.append(prior.averaged(sparse.csr_array(indicators(run[point], len(values)).T)).products())
        return PriorRows.of(variance.estimate.problem, position, len(values), found)

    def _along(self, prior: PriorRows, axes: list[Axis], points: Table) -> Array:
        """The variance at the first level of these diagonal factors, times their ratios at the points."""
        estimate = self.variance.estimate
        structure = estimate.problem.terms[prior.position].structure
        own = estimate.problem.slices[prior.position]
        a, b = (np.array(np.unravel_index(coordinates, structure.sizes)) for coordinates in (prior.a, prior.b))
        places = [axis.place for axis in axes]
        on_diagonal = sparse.diags_array((a[places] == b[places]).all(axis=0), dtype=float)
        a[places] = b[places] = 0
        a, b = (np.ravel_multi_index(tuple(levels), structure.sizes) for levels in (a, b))
        at_first = replace(prior, weights=prior.weights @ on_diagonal, a=a, b=b)

        def variances(values: Array) -> Array:
            theta = estimate.theta.copy()
            theta[own] = values
            result = at_first.at(theta)
            for axis in axes:
                where = _places(axis.factor, points.numbers(axis.column))[np.r_[0, -len(points) : 0]]
                K = axis.factor.between(values[structure.slices[axis.place]], where, where).diagonal()
                result = result * K[1:] / K[0]
            return result

        result = np.zeros((len(points), 1 + len(estimate.theta)))
        result[:, 0] = variances(estimate.theta[own])
        result[:, 1:][:, own] = jacobian(estimate, prior.position, variances).toarray()
        return result


def _placing(coding: Coding) -> tuple[str, ...]:
    """The columns that put a record at one of its levels."""
    return coding.factors + coding.coordinates


def _places(factor: Factor, x: Array) -> Array:
    """A point is labelled by the tuple of its coordinates."""
    return factor.places(pd.MultiIndex.from_arrays([x]).to_flat_index())


def _numbered(columns: list[Array], count: int) -> Array:
    return number_rows([np.zeros(count, dtype=int), *columns])


def _follows(name: str, codes: Array, covariate: str, x: Array) -> bool:
    """Whether the levels are classes of x. Where x seldom repeats, only stretches of it can be told from chance."""
    levels, values = len(np.unique(codes)), len(np.unique(x))
    if levels < 2:
        return False
    is_function = number_rows([x, codes]).max() < values
    stretches = 1 + np.count_nonzero(np.diff(codes[np.argsort(x)]))
    if is_function and (stretches == levels or 4 * values <= len(x)):
        return True
    within = pd.Series(x).groupby(codes).transform("mean").to_numpy() - x
    if within @ within < (1 - MOSTLY) * (len(x) - levels) * x.var():
        raise ValueError(
            f"A variance depends on {name}, whose levels go with {covariate} but overlap in it, so no one level holds "
            f"at a point. Name {name} in at too, or make its classes from {covariate} alone."
        )
    return False
