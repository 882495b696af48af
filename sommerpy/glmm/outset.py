"""The working problem with which expectation propagation sets out.

Its response is a rough Gaussian stand-in for the records. The usual starts, pilots and checks of a model read it, and
the engines are planned for it.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array
from sommerpy.design.build import Design
from sommerpy.design.problem import Problem
from sommerpy.glmm.families import Observations, Tilted
from sommerpy.glmm.separation import Separation, separation_of
from sommerpy.glmm.sites import VAGUEST, Sites

FAR = 50  # deviations of η, at which a separated record is as good as certain


@dataclass(frozen=True, eq=False)
class FirstModel:
    """Separated records lose their fixed effects, and get an offset far out. They then have no say in anything."""

    design: Design
    records: Observations

    @cached_property
    def separation(self) -> Separation | None:
        return separation_of(self.design, self.records)

    @cached_property
    def is_separated(self) -> Array:
        return np.zeros(len(self.design.index), dtype=bool) if self.separation is None else self.separation.rows

    @cached_property
    def _eta(self) -> Array:
        """Near the data, or far out."""
        eta = self.records.start()
        return np.asarray(eta + self.is_separated * self.records.ends * FAR * np.maximum(self._deviations(eta), 1.0))

    def _deviations(self, values: Array) -> Array:
        """For each record, the standard deviation within its trait."""
        traits = self.records.traits
        return np.array([values[traits == trait].std() for trait in range(traits.max() + 1)])[traits]

    @cached_property
    def offset(self) -> Array:
        given = 0.0 if self.design.offset is None else self.design.offset
        return np.where(self.is_separated, self._eta, given)

    @cached_property
    def _near_data(self) -> Tilted:
        return self.records.tilted(self.records.start(), 0.0, self.records.first_dispersion())

    @cached_property
    def weights(self) -> Array:
        """Those of the rows, which the sites' weights are relative to. A liability has its prior weight alone."""
        records = self.records
        weights = np.abs(self._near_data.curvature) * records.first_dispersion()
        weights = np.where(records.is_score, records.prior / self.link_variance, weights)
        return np.where(records.is_liability | (weights == 0), records.prior, weights)

    @cached_property
    def scale(self) -> Array:
        return np.sqrt(self.weights)

    @cached_property
    def link_variance(self) -> Array:
        """That of a liability, or NaN for a record without one. A score under a link such as Cauchy's counts one."""
        known = self.records.liability_variance
        return np.where(self.records.is_score & np.isnan(known), 1.0, known)

    @cached_property
    def problem(self) -> Problem:
        """Scores are stretched to about the variance of a liability."""
        records = self.records
        eta = records.start()
        stretched = eta * np.sqrt(1.2 * self.link_variance) / self._deviations(eta)
        y = np.where(records.is_score, stretched, eta - self.offset)
        problem = self.design.problem(np.where(self.is_separated, 0.0, y), self.weights)
        if self.separation is not None:
            X = sparse.diags_array(1.0 * ~self.is_separated, format="csr") @ problem.X[:, self.separation.rest.kept]
            problem = replace(problem, X=X.sorted_indices())
        return replace(problem, working_weights=np.ones(len(y)))

    @cached_property
    def sites(self) -> Sites:
        """Each record's own peak, or for a score the step towards it that Newton's method takes."""
        _, slope, curvature = self._near_data
        dispersion = self.records.first_dispersion()
        weights = np.clip(curvature * dispersion / self.weights, 1e-3, np.where(self.records.is_liability, 1, np.inf))
        z = self._eta - self.offset + slope * dispersion / (weights * self.weights)
        return Sites(np.where(self.is_separated, VAGUEST, weights), ~self.is_separated * z * self.scale)

    def widened(self, beta: Array, random: Array) -> Array:
        """β for all the columns of X. It sends the separated records far out, whatever their `random` part is."""
        if self.separation is None:
            return beta
        X = self.design.fixed.X
        whole = np.zeros(X.shape[1])
        whole[self.separation.rest.kept] = beta
        given = 0.0 if self.design.offset is None else self.design.offset
        gaps = (self._eta - given - X @ whole - random)[self.is_separated]
        direction = self.separation.direction
        return np.asarray(whole + direction * np.max(gaps / (X @ direction)[self.is_separated], initial=0.0))
