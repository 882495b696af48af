"""A fit's family, and what it must know of a row beside η: its trait, its left-out variance and its residual's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array, Sparse, indicators, number_rows
from sommerpy.base.labels import locate
from sommerpy.base.messages import few
from sommerpy.design.build import Design
from sommerpy.design.table import Table, recode
from sommerpy.glmm.families import Observations, familym
from sommerpy.glmm.families.observations import trait_numbers
from sommerpy.glmm.families.ordinal import Scores
from sommerpy.inference.combination import Combination
from sommerpy.inference.response.covariates import at_covariates, covariate_axes
from sommerpy.inference.response.curve import Curve
from sommerpy.inference.response.priors import PriorRows
from sommerpy.optimize.outcome import Estimate, Shifts


class Setting(NamedTuple):
    """Each row's trait, by its number, and the terms whose sums are its v and its φ. Without any, φ is one."""

    traits: Array
    left_out: Sequence[PriorRows]
    residual: Sequence[PriorRows]


@dataclass(frozen=True, eq=False)
class FittedFamily:
    design: Design
    estimate: Estimate
    records: Observations
    is_propagated: bool

    @cached_property
    def curves(self) -> list[Curve]:
        """Under PQL, the dispersion of a binomial is a factor of its variance."""
        curves = []
        for part in self.records.parts:
            is_probit = bool((part.is_liability & part.is_score).any())
            curves.append(Curve(part, is_probit and (self.is_propagated or isinstance(part, Scores))))
        return curves

    @cached_property
    def shifts(self) -> Shifts:
        """PQL has no errors for a family's own parameters, and its β̂ follows nothing."""
        if self.estimate.shifts is not None:
            return self.estimate.shifts
        theta = self.estimate.uncertainty.root_on_face()
        own = np.zeros((len(self.records.values), theta.shape[1]))
        return Shifts(theta, own, np.zeros((len(self.estimate.beta), theta.shape[1])))

    @cached_property
    def own_shifts(self) -> list[Array]:
        """By trait."""
        return np.split(self.shifts.own, np.cumsum([len(curve.own) for curve in self.curves])[:-1])

    def following(self, rows: Combination) -> Array:
        """How the rows' values move along each shift."""
        return np.zeros((len(rows), self.shifts.theta.shape[1])) if self.estimate.shifts is None else rows.shifts

    @cached_property
    def classes(self) -> pd.Index:
        """Those of all the ordinal traits."""
        own = [part.classes for part in self.records.parts if isinstance(part, Scores)]
        categories = self.design.response.classes
        if categories is None:
            categories = pd.Index(sorted(set().union(*own)))
        return categories.rename("class")

    # The traits

    @property
    def by(self) -> str | None:
        return self.records.given.by if isinstance(self.records.given, familym) else None

    def traits_of(self, frame: pd.DataFrame) -> Array:
        if self.by is None:
            return np.zeros(len(frame), dtype=int)
        if self.by not in frame.columns:
            raise ValueError(f"Each trait has its own family, so the new data need the column {self.by!r}.")
        return trait_numbers(self.records.given, frame[self.by])

    def setting_of(self, newdata: pd.DataFrame | None, is_wanted: Array, left_out: Sequence[PriorRows]) -> Setting:
        """That of new rows, or of the records used."""
        if newdata is None:
            return Setting(self.records.traits, left_out, self.residual if self.residual_variables else [])
        traits = self.traits_of(newdata)
        is_wanted = is_wanted & self.has_liability[traits]
        if not (self.residual_variables and is_wanted.any()):
            return Setting(traits, left_out, [])
        alike = self._records_like(newdata, is_wanted)
        residual = [at_covariates(section.averaged(alike), Table(newdata)) for section in self.residual]
        return Setting(traits, left_out, residual)

    # The residual of a liability

    @property
    def has_liability(self) -> Array:
        """By trait."""
        return np.array([curve.has_liability for curve in self.curves])

    @cached_property
    def residual(self) -> list[PriorRows]:
        """The dispersion of each record, by section."""
        problem = self.estimate.problem
        sections = enumerate(self.design.residual, start=len(self.design.random))
        return [PriorRows.of_design(problem, position, term.Z) for position, term in sections]

    @cached_property
    def residual_variables(self) -> list[str]:
        """The columns that a liability's residual variance depends on. If there are none, it is one."""
        is_liability = self.has_liability[self.records.traits]
        if not is_liability.any():
            return []
        covariances = self.estimate.problem.covariances(self.estimate.theta)
        if np.allclose(self.estimate.problem.residual_variances(covariances)[is_liability], 1.0, rtol=1e-9, atol=0.0):
            return []
        names: list[str] = []
        for term, sigma in zip(self.design.residual, covariances[len(self.design.random) :]):
            if term.Z[is_liability].nnz:
                names += term.origin.by
                for columns, shape in zip(term.origin.shaping, sigma.shapes[1:]):
                    names += columns if np.ptp(shape.diagonal()) > 1e-9 * shape.diagonal().max() else ()
        return list(dict.fromkeys(names))

    @cached_property
    def residual_covariates(self) -> list[str]:
        """The columns of `varm`, whose variance is known at values that no record has."""
        return list(dict.fromkeys(name for term in self.design.residual for _, name in covariate_axes(term)))

    def _records_like(self, newdata: pd.DataFrame, is_wanted: Array) -> Sparse:
        """For each new row, a record with the same residual variance. The rows that are wanted must have one."""
        names = self.residual_variables
        if absent := [name for name in names if name not in newdata.columns]:
            raise ValueError(f"The liability's residual variance depends on {few(absent)}, so the new data need that.")
        fitted = Table(self.design.records)
        new = Table(newdata)
        names = [name for name in names if name not in self.residual_covariates]
        codes = [np.zeros(len(fitted) + len(new), dtype=int)]
        for name in names:
            known, column = fitted.column(name), new.column(name)
            codes.append(np.append(known.codes, recode(column.codes, locate(column.values, known.values))))
        cells = number_rows(codes)
        first = np.unique(cells, return_index=True)[1][cells[len(fitted) :]]
        is_unknown = first >= len(fitted)
        if (lost := is_unknown & is_wanted).any():
            raise ValueError(
                f"No record has the {':'.join(names)} of {lost.sum():,} new rows ({few(newdata.index[lost])}), so "
                'their liability has no residual variance. Drop them, or ask for which="linear".'
            )
        return indicators(np.where(is_unknown, 0, first), len(fitted))
