"""Factor-analytic (`fam`) and reduced-rank (`rrm`) covariances: K = ΛΛ' + Ψ, with Λ of k columns, Ψ diagonal or zero.

Constraints and reports use the Λ that has zeros above its diagonal. That form is singular wherever the first levels
have small loadings, so without constraints all of Λ is free, and its rotations are declared as symmetries.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import combinations, compress

import numpy as np
import pandas as pd
from scipy import linalg

from sommerpy.base.arrays import Array
from sommerpy.base.checks import whole_number
from sommerpy.base.labels import in_order, label_text
from sommerpy.base.matrices import numbers
from sommerpy.base.messages import few
from sommerpy.covariance.arguments import (
    Flags,
    Values,
    is_heterogeneous,
    require_enough_levels,
    vector,
    with_fixed,
)
from sommerpy.covariance.diagonal import dsm, report_variances, variance_ratios
from sommerpy.covariance.entries import Entries, scatter
from sommerpy.covariance.factor import Factor, Parameter, Reported
from sommerpy.covariance.roots import root_curvature, standardised, triangular
from sommerpy.covariance.shape import LatentShape, Shape, diagonal_root

COMMON = "common_specific_variance"


@dataclass(frozen=True, eq=False)
class FactorAnalytic(Factor):
    """The loadings at (rows, columns), by columns, then the specific variances: none, one for all, or one each."""

    rows: Array
    columns: Array

    @property
    def rank(self) -> int:
        return int(self.columns[-1]) + 1

    @property
    def _specifics(self) -> int:
        """How many specific variances there are."""
        return len(self.parameters) - len(self.rows)

    def _parts(self, theta: Array) -> tuple[Array, Array]:
        """Λ, and the diagonal of Ψ."""
        count = len(self.rows)
        loadings = np.zeros((self.size, self.rank))
        loadings[self.rows, self.columns] = theta[:count]
        specific = np.full(self.size, theta[count:] if self._specifics else 0.0)
        return loadings, specific

    def at(self, theta: Array) -> Shape:
        loadings, specific = self._parts(theta)
        count = len(self.rows)
        cells = self.rows * self.rank + self.columns
        d_loadings = scatter(np.ones(count), np.arange(count), cells, (len(theta), loadings.size))
        root = Entries.full(loadings, d_loadings)
        if not self._specifics:
            return LatentShape.of_root(root)
        levels = np.arange(self.size)
        parameter_of_level = count + levels % self._specifics
        d_specific = scatter(np.ones(self.size), parameter_of_level, levels, (len(theta), self.size))
        shape = LatentShape.of_root(root.beside(diagonal_root(specific, d_specific)))
        return shape.normalised() if self.is_normalised else shape

    def loadings(self, theta: Array) -> tuple[Array, Array]:
        loadings, specific = self._parts(theta)
        corner = loadings[0] @ loadings[0] + specific[0] if self.is_normalised else 1.0
        return triangular(loadings) / np.sqrt(corner), specific / corner

    def _specific_rows(self, specific: Array) -> list[Reported]:
        if self._specifics == 1:
            return [Reported(COMMON, specific[0], 1)]
        return report_variances(self.levels, specific, "specific_variance")[: self._specifics]

    def natural(self, theta: Array) -> list[Reported]:
        loadings, specific = self.loadings(theta)
        cells = _triangle(self.size, self.rank)
        loading_rows = [Reported(_name(self.levels, *at), loadings[at], 0.5) for at in cells]
        return loading_rows + self._specific_rows(specific)

    def values(self, theta: Array, reported: bool) -> Array:
        loadings, specific = self.loadings(theta)
        return np.concatenate([*(loadings[j:, j] for j in range(self.rank)), specific[: self._specifics]])

    def from_natural(self, values: Array) -> Array:
        cells = _triangle(self.size, self.rank)
        loadings = np.zeros((self.size, self.rank))
        loadings[tuple(np.transpose(cells))] = values[: len(cells)]
        return np.r_[loadings[self.rows, self.columns], values[len(cells) :]]

    def released(self) -> Factor:
        loadings, specific = self.loadings(self.start)
        declared = self.parameters
        cells = [(i, j) for j in range(self.rank) for i in range(self.size)]
        free = [_loading(self.levels, at, loadings[at], declared[0].given) for at in cells]
        free[0] = replace(free[0], reference=not self._specifics)
        for p, row in zip(declared[len(self.rows) :], self._specific_rows(specific)):
            free.append(replace(p, name=row.name, start=float(row.value), fixed=False))
        return FactorAnalytic(self.levels, tuple(free), *np.transpose(cells), name=self.name)

    def from_loadings(self, loadings: Array, specific: Array) -> Array:
        specific = specific.mean(keepdims=True) if self._specifics == 1 else specific[: self._specifics]
        return np.concatenate([loadings[self.rows, self.columns], specific])

    def pilot(self) -> Factor:
        if self.rank == 1:
            diagonal = replace(dsm(self.levels).released(), name=self.name)
            return diagonal.starting_at(self.at(self.start).diagonal())
        kept = self.columns < self.rank - 1
        parameters = (*compress(self.parameters, kept), *self.parameters[len(kept) :])
        return replace(self, parameters=parameters, rows=self.rows[kept], columns=self.columns[kept])

    def _nearest(self, K: Array) -> Array:
        """Principal components of the correlations, less the noise that the remaining ones estimate."""
        C, deviations = standardised(K)
        if self._specifics == 1 or not deviations.any():
            deviations = np.full(self.size, np.sqrt(K.diagonal().mean()) or 1.0)
            C = K / deviations**2
        values, vectors = linalg.eigh(C)
        noise = max(values[: -self.rank].mean(), 0.0) if self._specifics else 0.0
        strengths = values[-self.rank :] - noise
        # A column of zeros is a saddle point, which no step would leave.
        common = vectors[:, -self.rank :] * np.sqrt(np.where(strengths > 1e-10, strengths, 0.01))
        shares = np.full(self.size, noise) if self._specifics == 1 else 1 - (common**2).sum(axis=1)
        deviations = np.where(deviations > 0, deviations, 1e-6 * deviations.max())
        loadings = triangular(deviations[:, None] * common)
        specific = np.maximum(shares, 0.01) * deviations**2
        if self.is_normalised:
            reference = specific[0] if self._specifics else max(loadings[0, 0] ** 2, 1e-12)
            loadings = loadings / np.sqrt(reference)
            specific = specific / reference
        return np.concatenate([loadings[self.rows, self.columns], specific[: self._specifics]])

    def symmetries(self, theta: Array) -> Array:
        if self.is_normalised:
            return super().symmetries(theta)
        loadings, _ = self._parts(theta)
        planes = list(combinations(range(self.rank), 2))
        directions = np.zeros((len(planes), len(theta)))
        for direction, (a, b) in zip(directions, planes):
            turn = np.zeros(loadings.shape)
            turn[:, a] = loadings[:, b]
            turn[:, b] = -loadings[:, a]
            direction[: turn.size] = turn[self.rows, self.columns]
        return directions

    def curvature(self, theta: Array, score: Array) -> Array:
        loadings, _ = self._parts(theta)
        first = slice(len(self.rows))
        total = super().curvature(theta, score)
        total[first, first] = root_curvature(loadings, self.rows, self.columns, score[first])
        return total


def _triangle(q: int, k: int) -> list[tuple[int, int]]:
    return [(i, j) for j in range(k) for i in range(j, q)]


def _name(levels: pd.Index, row: int, column: int) -> str:
    return f"loading[{label_text(levels[row])},F{column + 1}]"


def _loading(levels: pd.Index, at: tuple[int, int], start: float, given: bool) -> Parameter:
    return Parameter(_name(levels, *at), "identity", float(start), units=((at[0], 0.5),), given=given, cap=1.5)


def _starting_loadings(levels: pd.Index, k: int, loadings: Values) -> Array:
    q = len(levels)
    require_enough_levels(levels, 2)
    k = whole_number("k", k, most=q - 1, reason=f"there are {q} levels")
    if loadings is None:
        start = 0.1 + 0.5 * np.eye(q, k)
    else:
        start = numbers("loadings", in_order("loadings", loadings, levels))
    if start.ndim == 1:
        start = start[:, None]
    if start.shape != (q, k):
        raise ValueError(f"loadings must be {q} × {k}, with a row for each of {few(levels)}, not {start.shape}.")
    if not start.diagonal().all():
        offenders = levels[:k][start.diagonal() == 0]
        raise ValueError(f"loadings has a zero on its diagonal, at {few(offenders)}. Change it.")
    return np.tril(start) * np.sign(start.diagonal())  # a column's sign does not change K


def _declared(levels: pd.Index, start: Array, given: bool) -> tuple[list[Parameter], Array]:
    """The parameters of a triangular Λ, with their rows and columns."""
    cells = _triangle(*start.shape)
    free = [_loading(levels, at, start[at], given) for at in cells]
    parameters = [replace(p, kind="exp", lower=0.0, cap=1.0) if i == j else p for p, (i, j) in zip(free, cells)]
    return parameters, np.transpose(cells)


def fam(
    levels: pd.Index,
    k: int = 1,
    loadings: Values = None,
    specific: Values = None,
    fixed: Flags = None,
    variance: str = "heterogeneous",
) -> Factor:
    """k common factors, and a specific variance for each level or one for all."""
    start = _starting_loadings(levels, k, loadings)
    variances = vector("specific", specific, 0.5, levels, lower=0.0)
    ratios = variance_ratios(levels, variances, specific is not None, "specific_ratio")
    if not is_heterogeneous(variance):
        if np.ptp(variances):
            raise ValueError('variance="homogeneous" has one specific variance. Give specific as one number.')
        ratios = [replace(ratios[0], name=COMMON)]
    parameters, cells = _declared(levels, start / np.sqrt(variances[0]), loadings is not None)
    return FactorAnalytic(levels, with_fixed(parameters + ratios, fixed), *cells)


def rrm(levels: pd.Index, k: int = 1, loadings: Values = None, fixed: Flags = None) -> Factor:
    """k common factors and nothing else, so K is singular. `fixed` may have a flag for Λ₁₁, which is always one."""
    start = _starting_loadings(levels, k, loadings)
    parameters, cells = _declared(levels, start / start[0, 0], loadings is not None)
    if np.iterable(fixed) and len(list(fixed)) == len(parameters):
        parameters = list(with_fixed(parameters, fixed))
        fixed = None
    parameters[0] = replace(parameters[0], reference=True)
    return FactorAnalytic(levels, with_fixed(parameters, fixed), *cells)
