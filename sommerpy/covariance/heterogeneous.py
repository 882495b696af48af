"""A correlation C with a variance for each level: K = S C S, where S is the diagonal of standard deviations.

Constraints are stated on variance ratios. Without them the parameters are the deviations, in which K is smooth at zero.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.base.labels import label_text
from sommerpy.covariance.arguments import Flags, Values, is_heterogeneous, vector, with_fixed
from sommerpy.covariance.diagonal import as_variances, report_variances, variance_ratios
from sommerpy.covariance.entries import Entries, Precision, joined, scatter, times
from sommerpy.covariance.factor import Factor, Reported
from sommerpy.covariance.roots import root_curvature, standardised
from sommerpy.covariance.shape import TINY, LatentShape, Shape


@dataclass(frozen=True, eq=False)
class ScaledShape(Shape):
    """S C S. The parameters are those of C, then one for each deviation, which has this slope in it."""

    correlation: Shape
    deviations: Array
    slopes: Array

    @property
    def size(self) -> int:
        return len(self.deviations)

    @property
    def count(self) -> int:
        return self.correlation.count + self.size

    @property
    def is_diagonal(self) -> bool:
        return self.correlation.is_diagonal

    def matrix(self) -> Array:
        return self.correlation.matrix() * np.outer(self.deviations, self.deviations)

    def diagonal(self) -> Array:
        return self.deviations**2

    def apply(self, V: Array) -> Array:
        s = self.deviations[:, None]
        return s * self.correlation.apply(s * V)

    def apply_derivatives(self, V: Array) -> Array:
        # ∂K/∂s_i = c e_i' + e_i c', where c' is row i of CS
        s = self.deviations[:, None]
        index = np.arange(self.size)
        c = self.slopes[:, None] * self.correlation.matrix() * self.deviations
        by_deviation = c[:, :, None] * V[:, None, :]
        by_deviation[index, index] += c @ V
        by_correlation = s * self.correlation.apply_derivatives(s * V)
        return np.concatenate([by_correlation, by_deviation])

    def contract(self, T: Array) -> Array:
        s = self.deviations
        by_deviation = 2 * self.slopes * ((T * self.correlation.matrix()) @ s)
        by_correlation = self.correlation.contract(T * np.outer(s, s))
        return np.concatenate([by_correlation, by_deviation])

    def _scaled(self, shape: LatentShape) -> LatentShape:
        """The root L of C becomes SL."""
        L = shape.root
        s = self.deviations[L.rows]
        by_correlation = times(L.jacobian, s)
        by_deviation = scatter(L.values * self.slopes[L.rows], L.rows, np.arange(len(s)), (self.size, len(s)))
        root = replace(L, values=s * L.values, jacobian=joined(by_correlation, by_deviation, axis=0))
        return LatentShape(root, shape.core.padded(self.size))

    @cached_property
    def latent(self) -> LatentShape:
        return self._scaled(self.correlation.latent)

    def low_rank(self) -> LatentShape | None:
        shape = self.correlation.low_rank()
        return None if shape is None else self._scaled(shape)

    def precision(self) -> Precision:
        index = np.arange(self.size)
        jacobian = scatter(self.slopes, self.correlation.count + index, index, (self.count, self.size))
        S = Entries.diagonal(self.deviations, jacobian)
        return self.correlation.precision().padded(self.size).between(S)


@dataclass(frozen=True, eq=False)
class Heterogeneous(Factor):
    """The parameters of `correlation`, which supplies the formula alone, then one for each level."""

    correlation: Factor

    @property
    def _in_deviations(self) -> bool:
        return self.parameters[-1].degree == 0.5

    def _variances(self, theta: Array) -> Array:
        return theta[-self.size :] ** (1 / self.parameters[-1].degree)

    def at(self, theta: Array) -> Shape:
        deviations = np.sqrt(np.maximum(self._variances(theta), TINY))
        slopes = np.ones(self.size) if self._in_deviations else 0.5 / deviations
        return ScaledShape(self.correlation.at(theta[: -self.size]), deviations, slopes)

    def released(self) -> Factor:
        starts = np.sqrt(self._variances(self.start))
        deviations = (
            replace(p, name=f"deviation[{label_text(level)}]", start=float(start), units=((i, 0.5),), fixed=False)
            for i, (p, level, start) in enumerate(zip(self.parameters[-self.size :], self.levels, starts))
        )
        return replace(self, parameters=(*self.parameters[: -self.size], *deviations))

    def in_variances(self) -> Factor:
        variances = as_variances(self.levels, self.parameters[-self.size :])
        return replace(self, parameters=(*self.parameters[: -self.size], *variances))

    def natural(self, theta: Array) -> list[Reported]:
        return self.correlation.natural(theta[: -self.size]) + report_variances(self.levels, self._variances(theta))

    def from_natural(self, values: Array) -> Array:
        of_correlation = self.correlation.from_natural(values[: -self.size])
        variances = values[-self.size :]
        return np.r_[of_correlation, variances ** self.parameters[-1].degree]

    def _nearest(self, K: Array) -> Array:
        C, deviations = standardised(K)
        np.fill_diagonal(C, 1.0)
        of_levels = deviations if self._in_deviations else deviations**2
        return np.concatenate([self.correlation.approximate(C), of_levels])

    def curvature(self, theta: Array, score: Array) -> Array:
        # K = C ∘ ss', so the deviations are one column of loadings, with M ∘ C in the place of M.
        total = super().curvature(theta, score)
        if self._in_deviations:
            last = slice(-self.size, None)
            rows = np.arange(self.size)
            total[last, last] = root_curvature(theta[last, None], rows, np.zeros_like(rows), score[last])
        return total


def with_variances(
    correlation: Factor, fixed: Flags, variance: str, values: Values, family: type[Heterogeneous] = Heterogeneous
) -> Factor:
    """A correlation family under the user's `fixed`, `variance` and `values`."""
    if not is_heterogeneous(variance):
        if values is not None:
            raise ValueError('values starts a variance for each level. Add variance="heterogeneous", or drop it.')
        return replace(correlation, parameters=with_fixed(correlation.parameters, fixed))
    levels = correlation.levels
    variances = vector("values", values, 1.0, levels, lower=0.0)
    ratios = variance_ratios(levels, variances, given=values is not None)
    return family(levels, with_fixed([*correlation.parameters, *ratios], fixed), correlation)
