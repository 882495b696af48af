"""Residual variances that a family holds: that of all records, or those of some traits.

Counts and liabilities have no scale of their own. Where sections or another factor scale a trait's variance, it is held
at their first level.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from sommerpy.base.arrays import Array
from sommerpy.base.labels import locate
from sommerpy.base.messages import few
from sommerpy.covariance.diagonal import LogLinear
from sommerpy.covariance.factor import Factor
from sommerpy.covariance.held import with_held_variances
from sommerpy.covariance.structure import Scale, Structure
from sommerpy.design.problem import Term
from sommerpy.design.table import Table
from sommerpy.design.terms.recipes import Product, Sections


def with_dispersion(residual: Product | Sections, dispersion: float) -> Product | Sections:
    """The residual with its σ² held at the dispersion."""
    if isinstance(residual, Sections):
        return Sections(tuple(replace(member, term=_held_at(member.term, dispersion)) for member in residual.members))
    return _held_at(residual, dispersion)


def _held_at(residual: Product, dispersion: float) -> Product:
    sigma2 = residual.scale.parameters[0]
    if sigma2.fixed and sigma2.start != dispersion:
        raise ValueError(
            f"rcov holds sigma2 at {sigma2.start:g}, but the dispersion is {dispersion:g}. They are one parameter, "
            f"so pass dispersion={sigma2.start:g}."
        )
    return replace(residual, scale=Scale.create(dispersion, fixed=True))


@dataclass(frozen=True)
class Traits:
    """The levels of the column `by` have a residual variance each. Those in `held` have these values."""

    by: str
    held: Mapping[Any, float]

    @property
    def spelling(self) -> str:
        return self.by if self.by.isidentifier() else f"`{self.by}`"

    @property
    def default_rcov(self) -> str:
        return f"vsm(dsm({self.spelling}), ism(units))"

    def values_at(self, levels: pd.Index) -> Array:
        """NaN for those that are free."""
        at = locate(levels, pd.Index(list(self.held), dtype=object))
        return np.array([*self.held.values(), np.nan], dtype=float)[at]

    def held_records(self, table: Table) -> Array:
        column = table.column(self.by)
        return np.asarray(~np.isnan(self.values_at(column.values))[column.codes])

    def hold(self, sections: Sequence[Term], table: Table) -> Iterator[Term]:
        """The sections of the residual, with each trait's variance held in the first that has its records."""
        column = table.column(self.by)
        values = self.values_at(column.values)
        is_pending = ~np.isnan(values)
        for term in sections:
            codes = column.codes[np.diff(term.Z.indptr) > 0]
            present = np.unique(codes)
            pending = present[is_pending[present]]
            axis = self._axis(term, column.values[present], is_holding=len(pending) > 0)
            if len(pending):
                self._refuse_other_scales(term, axis, codes, pending, column.values)
                term = replace(term, structure=self._held(term.structure, axis, column.values[pending]))
            is_pending[present] = False
            yield term

    def _axis(self, term: Term, traits: pd.Index, is_holding: bool) -> int | None:
        """That of the factor which has the traits' variances, or None if σ² serves for them all."""
        for axis, columns in enumerate(term.origin.shaping, 1):
            factor = term.structure.factors[axis]
            if columns == (self.by,) and any(p.units for p in factor.parameters):
                if is_holding and factor.in_variances() is None:
                    raise self._refusal(f"{factor.name} cannot hold the variance of a trait")
                return axis
        values = self.values_at(traits)
        if len(traits) > 1 and not (values == values[0]).all():
            raise self._refusal(f"the levels of {self.by} ({few(traits)}) need a residual variance each")
        return None

    def _held(self, structure: Structure, axis: int | None, traits: pd.Index) -> Structure:
        values = self.values_at(traits)
        if axis is not None:
            at = locate(structure.factors[axis].levels, traits)
            return with_held_variances(structure, axis, np.append(values, np.nan)[at])
        sigma2 = structure.parameters[0]
        if sigma2.fixed and sigma2.start != values[0]:
            raise ValueError(
                f"sigma2 is fixed at {sigma2.start:g}, but the variance of {few(traits)} is held at {values[0]:g}. "
                "Drop fixedSigma2."
            )
        return Structure((Scale.create(values[0], fixed=True), *structure.factors[1:]))

    def _refuse_other_scales(self, term: Term, own: int | None, codes: Array, held: Array, labels: pd.Index) -> None:
        """Another factor may scale a held trait only if records link the trait to its first level, where K is one.

        The one slope of `varm` links all its levels.
        """
        structure = term.structure
        levels = np.unravel_index(term.Z.indices // term.shape[1], structure.sizes)
        for axis, factor in enumerate(structure.factors):
            if axis in (0, own) or isinstance(factor, LogLinear) or _is_correlation(factor):
                continue
            size = factor.size + len(labels)
            links = sparse.coo_array((np.ones(len(codes)), (levels[axis], factor.size + codes)), (size, size))
            _, groups = connected_components(links, directed=False)
            loose = held[groups[factor.size + held] != groups[0]]
            if len(loose):
                raise self._refusal(f"{factor.name} would free the variance of {few(labels[loose])}, which is held")

    def _refusal(self, cause: str) -> ValueError:
        return ValueError(
            f"{cause}. Write rcov='~ vsm(usm({self.spelling}), ism(record))', where record is the column that pairs "
            "the traits, or leave rcov out for independent residuals."
        )


def _is_correlation(factor: Factor) -> bool:
    """Whether its diagonal is one, at its start and beside it."""
    beside = np.array([min(p.start + 1e-3, p.upper) for p in factor.parameters])
    return all(np.allclose(factor.at(theta).diagonal(), 1.0, rtol=1e-9, atol=0.0) for theta in (factor.start, beside))
