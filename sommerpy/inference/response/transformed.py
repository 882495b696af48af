"""Means or probabilities f(η, v, φ, ψ) of some rows, with errors by the delta method.

The shifts move θ and ψ by one standard error each, and η̂ by s. With d the slopes of f along them at a fixed η,

    Cov(f_i, f_j) = f'_i f'_j Cov(η_i, η_j) + f'_i s_i·d_j + f'_j s_j·d_i + d_i·d_j

An interval carries that of η through f, so that it stays in range, and follows a middle class over its peak. What η
does not explain of d then widens it, on the scale of the link.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.glmm.families.ordinal import Scores
from sommerpy.inference.combination import Combination
from sommerpy.inference.response.curve import STEP, Curve, Inputs, Quantity
from sommerpy.inference.response.family import FittedFamily, Setting
from sommerpy.inference.response.priors import total

PATH = 21  # the points of η's interval at which the probabilities are found


class Block(NamedTuple):
    """The rows of one trait, and the columns that it has. A mean score is linked as a share of its range."""

    trait: int
    curve: Curve
    rows: Array
    inputs: Inputs
    values: Quantity
    columns: Array = np.arange(1)
    low: float = 0.0
    width: float = 1.0

    @property
    def cells(self) -> tuple[Array, ...]:
        return np.ix_(self.rows, self.columns)

    def linked(self, at: Inputs) -> Array:
        return self.curve.linked((self.values(at) - self.low) / self.width)

    def unlinked(self, z: Array) -> Array:
        return self.low + self.width * self.curve.unlinked(z)


@dataclass(frozen=True, eq=False)
class Transformed:
    """Arrays are rows × columns: one for a mean, or one for each class. They are NaN wherever η is."""

    family: FittedFamily
    by_class: bool
    combination: Combination
    eta: Array
    setting: Setting

    def __post_init__(self) -> None:
        estimate = self.family.estimate
        for prior in self.setting.left_out:
            if estimate.is_unbounded(prior.position) and prior.weights.nnz:
                label = estimate.problem.terms[prior.position].label
                raise ValueError(f"The data do not bound the variance of {label}, so it cannot be averaged over.")

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.eta), len(self.family.classes) if self.by_class else 1

    def _variances(self, theta: Array) -> Array:
        """v and φ."""
        count = len(self.eta)
        _, left_out, residual = self.setting
        return np.array([total(left_out, theta, count), total(residual, theta, count) if residual else np.ones(count)])

    @cached_property
    def _blocks(self) -> list[Block]:
        variance, dispersion = self._variances(self.family.estimate.theta)
        blocks = []
        for trait, curve in enumerate(self.family.curves):
            rows = np.flatnonzero((self.setting.traits == trait) & ~np.isnan(self.eta))
            part = curve.part
            if not len(rows) or (self.by_class and not isinstance(part, Scores)):
                continue
            inputs = Inputs(self.eta[rows], variance[rows], dispersion[rows], curve.own)
            block = Block(trait, curve, rows, inputs, curve.mean)
            if isinstance(part, Scores) and self.by_class:
                block = block._replace(
                    values=curve.probabilities, columns=self.family.classes.get_indexer(part.classes)
                )
            elif isinstance(part, Scores):
                block = block._replace(low=part.levels[0], width=np.ptp(part.levels))
            blocks.append(block)
        return blocks

    @cached_property
    def values(self) -> Array:
        values = np.full(self.shape, np.nan)
        for block in self._blocks:
            values[block.cells] = block.values(block.inputs)
        return values

    @cached_property
    def _following(self) -> Array:
        """s, as rows × shifts."""
        return self.family.following(self.combination)

    @cached_property
    def _moved_variances(self) -> Array:
        """The slopes of v and φ, as 2 × rows × shifts."""
        theta = self.family.estimate.theta
        steps = STEP * self.family.shifts.theta.T
        moved = np.zeros((2, len(self.eta), len(steps)))
        if self.setting.left_out or self.setting.residual:
            for k, step in enumerate(steps):
                moved[..., k] = (self._variances(theta + step) - self._variances(theta - step)) / (2 * STEP)
        return moved

    def _slopes_of(self, block: Block, quantity: Quantity) -> tuple[Array, Array]:
        """f', and d with the shifts on a last axis."""
        slopes = block.curve.slopes(quantity, block.inputs)
        by_variances = np.einsum("vic,vik->ick", slopes[1:3], self._moved_variances[:, block.rows])
        return slopes.eta, by_variances + np.einsum("pic,pk->ick", slopes.own, self.family.own_shifts[block.trait])

    @cached_property
    def _slopes(self) -> tuple[Array, Array]:
        of_eta = np.full(self.shape, np.nan)
        direct = np.zeros((*self.shape, self._following.shape[1]))
        for block in self._blocks:
            of_eta[block.cells], direct[block.cells] = self._slopes_of(block, block.values)
        of_eta[np.isinf(self.eta)] = np.nan
        return of_eta, direct

    def covariances(self, i: Array, j: Array, of_eta: Array) -> Array:
        """Between the rows i and j within each column, from those of their η."""
        slope, direct = self._slopes
        s = self._following
        by_row = partial(np.einsum, "ik,ick->ic")
        crossed = slope[i] * by_row(s[i], direct[j]) + slope[j] * by_row(s[j], direct[i])
        return np.asarray(slope[i] * slope[j] * of_eta[:, None] + crossed + (direct[i] * direct[j]).sum(axis=-1))

    def variances(self, of_eta: Array) -> Array:
        rows = np.arange(len(self.eta))
        return np.maximum(self.covariances(rows, rows, of_eta), 0.0)

    def covariance(self, of_eta: Array) -> Array:
        """Of all the values, row after row."""
        slope, direct = self._slopes
        row = np.repeat(np.arange(self.shape[0]), self.shape[1])
        slope = slope.reshape(-1, 1)
        direct = direct.reshape(len(row), direct.shape[-1])
        crossed = slope * self._following[row] @ direct.T
        return np.asarray(slope * of_eta[np.ix_(row, row)] * slope.T + crossed + crossed.T + direct @ direct.T)

    def intervals(self, errors: Array, quantiles: Array) -> Array:
        """The lower and the upper ends, given the standard errors of η and their multipliers."""
        lower, upper = np.full((2, *self.shape), np.nan)
        errors = np.where(np.isfinite(self.eta), errors, np.nan)
        for block in self._blocks:
            lower[block.cells], upper[block.cells] = self._interval(block, errors[block.rows], quantiles[block.rows])
        return np.array([np.minimum(lower, self.values), np.maximum(upper, self.values)])

    def _interval(self, block: Block, errors: Array, t: Array) -> Array:
        at = block.inputs
        _, direct = self._slopes_of(block, block.linked)
        correlations = self._following[block.rows] / np.where(errors > 0, errors, np.inf)[:, None]
        with_eta = np.einsum("ik,ick->ic", correlations, direct)
        besides = t[:, None] * np.sqrt(np.maximum(np.square(direct).sum(axis=-1) - with_eta**2, 0.0))

        def path() -> Iterator[Array]:
            for share in np.linspace(-1, 1, PATH if self.by_class else 3):
                eta = np.clip(at.eta + share * t * errors, *block.curve.support)
                yield block.linked(at._replace(eta=eta)) + share * t[:, None] * with_eta

        centre = block.linked(at)
        changes = np.array(list(path())) - centre
        below = block.unlinked(centre - np.hypot(changes.min(axis=0), besides))
        above = block.unlinked(centre + np.hypot(changes.max(axis=0), besides))
        return np.sort([below, above], axis=0)  # a decreasing link swaps them
