"""Means on the scale of the response. They are averaged on that of the link, and then carried over."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array, indicators
from sommerpy.base.memory import require_memory
from sommerpy.base.messages import ModelWarning, few
from sommerpy.design.table import Table
from sommerpy.inference.means import averaging
from sommerpy.inference.means.grid import MeansGrid
from sommerpy.inference.means.table import Means
from sommerpy.inference.response.covariates import at_covariates
from sommerpy.inference.response.family import FittedFamily, Setting
from sommerpy.inference.response.left_out import unseen_levels
from sommerpy.inference.response.priors import PriorRows
from sommerpy.inference.response.transformed import Transformed
from sommerpy.inference.small_sample import t_quantiles


@dataclass(frozen=True, eq=False, repr=False)
class ResponseMeans(Means):
    """Probabilities have a row for each class of each mean, and are compared within a class."""

    _transformed: Transformed = field(kw_only=True)

    @cached_property
    def _rows(self) -> Array:
        """For each row of the table, its mean."""
        count, classes = self._transformed.shape
        return np.repeat(np.arange(count), classes)

    @cached_property
    def _labels(self) -> pd.Index:
        if not self._transformed.by_class:
            return self._index
        classes = self._transformed.family.classes
        levels = [self._index.get_level_values(axis)[self._rows] for axis in range(self._index.nlevels)]
        return pd.MultiIndex.from_arrays([*levels, classes[np.tile(np.arange(len(classes)), len(self._index))]])

    @property
    def table(self) -> pd.DataFrame:
        errors = np.sqrt(self._transformed.variances(self._variances))
        table = pd.DataFrame({"estimate": self._transformed.values.ravel(), "std_error": errors.ravel()}, self._labels)
        return table.assign(reason=self._remarks[self._rows]) if pd.notna(self._remarks).any() else table

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        ends = self._transformed.intervals(np.sqrt(self._variances), t_quantiles(alpha, self._df))
        return pd.DataFrame(ends.reshape(2, -1).T, self._labels)

    @property
    def vcov(self) -> pd.DataFrame:
        count = len(self._labels)
        require_memory(40.0 * count**2, f"The covariance of {count:,} means", "Ask for fewer levels.")
        return pd.DataFrame(self._transformed.covariance(self._covariance), self._labels, self._labels)

    @property
    def VarU(self) -> pd.DataFrame:
        raise ValueError('The random part of a mean stands apart only on the scale of the link. Ask for scale="link".')

    @property
    def sed(self) -> pd.DataFrame:
        covariance = self.vcov.to_numpy()
        variances = covariance.diagonal()
        errors = np.sqrt(np.maximum(variances[:, None] + variances - 2 * covariance, 0.0))
        columns = np.arange(len(errors)) % self._transformed.shape[1]
        return pd.DataFrame(np.where(columns[:, None] == columns, errors, np.nan), self._labels, self._labels)

    @property
    def _compared_covariance(self) -> Array:
        return self.vcov.to_numpy()

    def _require_one_family(self, who: str) -> None:
        if self._transformed.by_class:
            raise ValueError(f'{who} needs one value for each mean, not one for each class. Ask for which="mean".')

    def _differences(self, i: Array, j: Array, variances: Array, degrees: Array) -> pd.DataFrame:
        """Each takes the degrees of freedom of its difference on the scale of the link."""
        transformed = self._transformed
        between = transformed.covariances(i, j, (self._variances[i] + self._variances[j] - variances) / 2)
        own = transformed.variances(self._variances)
        pair = np.repeat(np.arange(len(i)), transformed.shape[1])
        labels = self._index.to_flat_index()
        table = pd.DataFrame({"level1": labels[i[pair]], "level2": labels[j[pair]]})
        if transformed.by_class:
            table["class"] = np.tile(transformed.family.classes, len(i))
        with np.errstate(invalid="ignore"):  # two infinite means
            table["difference"] = (transformed.values[i] - transformed.values[j]).ravel()
        return table.assign(SED=np.sqrt(np.maximum(own[i] + own[j] - 2 * between, 0.0)).ravel(), df=degrees[pair])


def on_response_scale(means: Means, grid: MeansGrid, family: FittedFamily, by_class: bool, marginal: bool) -> Means:
    assert means.Dtable is not None
    priors: list[PriorRows] = []
    why = np.full(len(grid.rows), None)
    if marginal:
        combination, unseen = unseen_levels(means._combination)
        means = replace(means, _combination=combination)
        priors, why = averaging.left_out(grid, means.Dtable, family.estimate.problem)
        priors += unseen
    traits = _traits(grid, means, family)
    residual, of_residual = _residual(grid, family)
    why = np.where(pd.isna(why) & family.has_liability[traits], of_residual, why)

    is_lost = pd.isna(means._reasons) & pd.notna(why)
    if is_lost.any():
        message = f"{is_lost.sum():,} means lack a variance that they depend on, and are NaN: {few(set(why[is_lost]))}."
        warnings.warn(message, ModelWarning, stacklevel=3)
    reasons = np.where(is_lost, why, means._reasons)
    eta = np.where(pd.isna(reasons), means._values, np.nan)
    transformed = Transformed(family, by_class, means._combination, eta, Setting(traits, priors, residual))
    shared: dict[str, Any] = {item.name: getattr(means, item.name) for item in fields(means)} | {"_reasons": reasons}
    return ResponseMeans(**shared, _transformed=transformed)


def _traits(grid: MeansGrid, means: Means, family: FittedFamily) -> Array:
    by = family.by
    if by is None:
        return np.zeros(len(grid.rows), dtype=int)
    assert means.Dtable is not None
    cells = grid.cells([by], [by], True)
    terms: list[Any] = [*grid.design.fixed.formula_terms, *grid.design.encoders]
    has_trait = np.array([by in term.variables for term in terms]) & (by in grid.settled)
    is_averaged_out = has_trait & ~means.Dtable["include"] & means.Dtable["average"]
    if (np.diff(cells.weights.indptr) != 1).any() or is_averaged_out.any():
        raise ValueError(
            f"Each level of {by!r} has its own family, so a mean across them has no scale of the response. Classify by "
            f"{by!r} too, or choose one with levels={{{by!r}: ...}}."
        )
    return np.asarray(family.traits_of(cells.frame)[cells.weights.indices][cells.keys])


def _residual(grid: MeansGrid, family: FittedFamily) -> tuple[Sequence[PriorRows], Array]:
    """A liability's residual variance, averaged over the cells that can go with each row; and why a row has none."""
    names = family.residual_variables
    if not names:
        return [], np.full(len(grid.rows), None)
    names = [name for name in names if name not in family.residual_covariates]
    cells = grid.cells(names, names, True, [])
    assert cells.records is not None
    alike = cells.weights @ indicators(cells.records, len(grid.records))
    covariates = pd.DataFrame(index=range(len(grid.rows)))
    for name in family.residual_covariates:
        own = grid.cells([name], (), True)
        covariates[name] = (own.weights @ Table(own.frame).numbers(name))[own.keys]
    sections = [at_covariates(part.averaged(alike).take(cells.keys), Table(covariates)) for part in family.residual]
    return sections, cells.reasons(np.full(len(cells.records), None))
