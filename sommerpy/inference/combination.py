"""Linear combinations D = [L_b  L_u] of the fixed and random effects, and the errors of their predictions.

With B = ZGL_u', the solution of [V X; X' 0][r; b] = [B; L_b'] gives

    Var(D[β̂; û] − D[β; u]) = DC⁻¹D' = L_u G L_u' − B'r − L_b b
    Var(L_u û) = B'PB

Weights L_n on effects that the fit does not hold add G_fn L_n' to GL_u', and L_n G_nn L_n' to the prior. The error
then includes the part of those effects that the fitted ones do not explain.

Where β̂ follows the other estimates by the columns S of `Shifts`, the errors gain (L_b S)(L_b S)'.

A row that separated records send to infinity, or leave undetermined, has the value ±inf or NaN, and no error.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from sommerpy.base.arrays import Array, Sparse, panels
from sommerpy.base.memory import require_memory
from sommerpy.covariance.forms import within_levels
from sommerpy.design.build import Design
from sommerpy.design.groups import plain_part, written_out
from sommerpy.design.terms.new_levels import Unseen
from sommerpy.inference.terms import effect_labels
from sommerpy.inference.unseen import UnseenPrior
from sommerpy.optimize.outcome import Estimate

SEPARATED = "it draws on effects that separated records make infinite"
MANY_ROWS = 200  # from here on, all of a term's PEV costs less than a solve for each row
MOST_EFFECTS = 300  # in a row whose variance is taken from the equations, which costs their square


class EffectColumns(NamedTuple):
    """Columns over all effects, in blocks by the position of the term.

    Those over the unseen effects are G_nf S + G_nn L_n', and are held as S and L_n.
    """

    fixed: Array
    random: Mapping[int, Array]
    unseen: Mapping[int, tuple[Array, UnseenPrior]]


@dataclass(frozen=True, eq=False)
class Combination:
    """L_b is ``mix @ basis``, so that many rows can share one average over many fixed levels.

    `random` holds L_u by the position of the term, and `unseen` L_n, for some of those terms. For a term's effects with
    their groups, `mix` may be a `GroupedMatrix`.
    """

    estimate: Estimate
    mix: Sparse
    basis: Sparse
    random: Mapping[int, Sparse] = field(default_factory=dict)
    unseen: Mapping[int, Unseen] = field(default_factory=dict)
    shows_limits: bool = True

    @classmethod
    def of(cls, estimate: Estimate, fixed: Sparse, random: Mapping[int, Sparse] | None = None) -> Combination:
        """From the rows of L_b themselves."""
        fixed = written_out(fixed)
        used = np.unique(fixed.indices)
        identity = sparse.eye_array(fixed.shape[1], format="csr")
        return cls(estimate, fixed[:, used], identity[used], random or {})

    @classmethod
    def of_random(cls, estimate: Estimate, random: Mapping[int, Sparse]) -> Combination:
        count = next(iter(random.values())).shape[0]
        no_fixed = sparse.csr_array((count, len(estimate.beta)))
        return cls.of(estimate, no_fixed, random)

    def __len__(self) -> int:
        return int(self.mix.shape[0])

    def __getitem__(self, rows: Array) -> Combination:
        random = {i: L[rows] for i, L in self.random.items()}
        unseen = {i: L[rows] for i, L in self.unseen.items()}
        return replace(self, mix=self.mix[rows], random=random, unseen=unseen)

    def fixed_part(self) -> Combination:
        return replace(self, random={}, unseen={})

    def fixed_rows(self) -> Array:
        """L_b, dense."""
        return np.asarray(self.basis.T @ written_out(self.mix).T.toarray()).T

    @cached_property
    def limits(self) -> Array:
        """As `Estimate.limits`."""
        return self.limits_of(self.mix)

    def limits_of(self, mix: Sparse) -> Array:
        """Those of other rows on the same basis, such as differences between these."""
        separation = self.estimate.separation
        if separation is None or not self.shows_limits:
            return np.zeros(mix.shape[0])
        return separation.over(self.basis).limits(written_out(mix))

    @property
    def finite(self) -> Combination:
        """With arbitrary numbers in place of the limits. They cancel from a difference that is determined."""
        return self if self.estimate.separation is None else replace(self, shows_limits=False)

    def values(self) -> Array:
        """D[β̂; û]."""
        effects = self.estimate.effects
        fixed = self.mix @ (self.basis @ self.estimate.beta)
        random = sum(L @ effects[i] for i, L in self.random.items())
        unseen = np.zeros(len(self))
        for i, prior in self._unseen_priors.items():
            if not prior.unseen.is_independent:
                unseen += prior.fitted_times(self._on_effects(i, self.estimate.point.r[:, None]))[:, 0]
        return np.asarray(fixed + random + unseen + self.limits)

    def covariance(self) -> Array:
        """That of the errors of `values`."""
        result = self._zero_covariance()
        for part in panels(len(self), self._height):
            result[:, part] = self.covariance_with(part)
        return (result + result.T) / 2

    def covariance_with(self, rows: Array) -> Array:
        """Some columns of `covariance`."""
        shifts = self.shifts
        columns = self._times(self[rows]._error_columns()) + shifts @ shifts[rows].T
        is_lost = self.limits != 0
        columns[is_lost] = columns[:, is_lost[rows]] = np.nan
        return np.asarray(columns)

    def errors_with(self, other: Combination) -> Array:
        """The block of DC⁻¹D' between these rows and a few that have fixed effects only."""
        r, b = self.estimate.point.evaluation.solve(
            np.zeros((len(self.estimate.problem.y), len(other))), other.fixed_rows().T
        )
        return self._times(EffectColumns(-b, {i: -self._regress(i, r) for i in self.random}, {}))

    @cached_property
    def shifts(self) -> Array:
        """L_b S."""
        return np.asarray(self.mix @ (self.basis @ self.estimate.beta_shifts))

    def variances(self) -> Array:
        """The diagonal of `covariance`."""
        return np.asarray(self.pev() + np.square(self.shifts).sum(axis=1))

    def pev(self) -> Array:
        """The diagonal of DC⁻¹D', which takes the covariances and a family's own parameters as known."""
        return np.where(self.limits == 0, np.maximum(self._diagonal(), 0.0), np.nan)

    def _diagonal(self) -> Array:
        if self._variances_by_equations is not None:
            return self._variances_by_equations
        if self._is_cheaper_by_basis():
            return self._variances_by_basis()
        result = np.empty(len(self))
        for part in panels(len(self), max(self._height, 2**13)):
            rows = self[part]
            result[part] = rows._times(rows._error_columns()).diagonal()
        return result

    def blup_covariance(self) -> Array:
        """Var(L_u û)."""
        result = self._zero_covariance()
        if not self.random:
            return result
        for part in panels(len(self), self._height):
            B = self._on_records(self[part]._prior_columns())
            PB, _ = self.estimate.point.evaluation.solve(B)
            for i, L in self.random.items():
                result[:, part] += L @ self._regress(i, PB)
            for i, prior in self._unseen_priors.items():
                result[:, part] += prior.fitted_times(self._on_effects(i, PB))
        return (result + result.T) / 2

    def _zero_covariance(self) -> Array:
        count = len(self)
        require_memory(40.0 * count**2, f"The covariance of {count:,} predictions", "Ask for fewer levels.")
        return np.zeros((count, count))

    @property
    def _height(self) -> int:
        """Of the tallest array that has a column for each row of a panel."""
        problem = self.estimate.problem
        random = [term.Z.shape[1] for term in problem.random]
        unseen = [prior.height for prior in self._unseen_priors.values()]
        return max(len(self), len(problem.y), self.basis.shape[0], *random, *unseen)

    @cached_property
    def _unseen_priors(self) -> dict[int, UnseenPrior]:
        return {i: UnseenPrior(self.estimate, i, unseen) for i, unseen in self.unseen.items()}

    def _prior_times(self, position: int, U: Array) -> Array:
        """G U."""
        term = self.estimate.problem.terms[position]
        sigma = self.estimate.point.covariances[position]
        return term.prior_times(sigma, U)

    def _prior_columns(self) -> dict[int, Array]:
        """G L_u' + G_fn L_n'."""
        columns = {i: self._prior_times(i, L.T.toarray()) for i, L in self.random.items()}
        for i, prior in self._unseen_priors.items():
            columns[i] = columns[i] + prior.with_fitted()
        return columns

    def _on_records(self, effects: Mapping[int, Array]) -> Array:
        """Z U."""
        terms = self.estimate.problem.terms
        return np.asarray(sum(terms[i].Z @ U for i, U in effects.items()))

    def _on_effects(self, position: int, r: Array) -> Array:
        """Z' r."""
        return np.asarray(self.estimate.problem.terms[position].Z.T @ r)

    def _regress(self, position: int, r: Array) -> Array:
        """G Z' r."""
        return self._prior_times(position, self._on_effects(position, r))

    def _error_columns(self) -> EffectColumns:
        """C⁻¹D'."""
        evaluation = self.estimate.point.evaluation
        F = self.fixed_rows().T
        if not self.random:
            return EffectColumns(evaluation.fixed_covariance(F), {}, {})
        priors = self._prior_columns()
        r, b = evaluation.solve(self._on_records(priors), F)
        random = {i: prior - self._regress(i, r) for i, prior in priors.items()}
        unseen = {
            i: (self.random[i].T.toarray() - self._on_effects(i, r), prior) for i, prior in self._unseen_priors.items()
        }
        return EffectColumns(-b, random, unseen)

    def _times(self, columns: EffectColumns) -> Array:
        """D times the columns."""
        product = self.mix @ (self.basis @ columns.fixed)
        for i, U in columns.random.items():
            product += self.random[i] @ U
        for i, (S, others) in columns.unseen.items():
            prior = self._unseen_priors[i]
            product += prior.fitted_times(S) + prior.with_rows(others)
        return np.asarray(product)

    @property
    def solves(self) -> int:
        """How many `variances` takes, over the records."""
        if self._variances_by_equations is not None:
            return 0
        return self.basis.shape[0] if self._is_cheaper_by_basis() else len(self)

    @cached_property
    def _variances_by_equations(self) -> Array | None:
        """For many short rows, on a route that has equations in their effects."""
        if len(self) <= MANY_ROWS or not self.random or not all(L.is_independent for L in self.unseen.values()):
            return None
        in_fixed = (plain_part(self.mix) != 0) @ np.diff(self.basis.indptr)
        longest = np.max(in_fixed + sum(np.diff(L.indptr) for L in self.random.values()))
        if longest > MOST_EFFECTS:
            return None
        result = np.empty(len(self))
        for part in panels(len(self), max(longest, 20) ** 2):
            random = {i: L[part] for i, L in self.random.items()}
            found = self.estimate.point.evaluation.error_variances(self.mix[part] @ self.basis, random)
            if found is None:
                return None
            result[part] = found
        return result + sum(map(self._unseen_variances, self.unseen))

    def _is_cheaper_by_basis(self) -> bool:
        """Whether `_variances_by_basis` applies, and beats a solve for each row."""
        if self.basis.shape[0] >= len(self) or not all(unseen.is_independent for unseen in self.unseen.values()):
            return False
        if not self.random:
            return True
        effects_by_row = sum(np.diff(L.indptr) for L in self.random.values())
        return len(self) > MANY_ROWS and bool(np.max(effects_by_row) <= 1)

    def _variances_by_basis(self) -> Array:
        """For rows with one random effect at most: its PEV, and a solve for each row of the basis."""
        evaluation = self.estimate.point.evaluation
        n = len(self.estimate.problem.y)
        result = np.zeros(len(self))
        for i, L in self.random.items():
            result += L.power(2) @ evaluation.pev(i)
        for part in panels(self.basis.shape[0], self._height):
            F = self.basis[part].T.toarray()
            if self.random:
                r, b = evaluation.solve(np.zeros((n, len(part))), F)
                # The covariance of the fixed and the random errors counts twice.
                crossed = {i: -2 * self._regress(i, r) for i in self.random}
                columns = EffectColumns(-b, crossed, {})
            else:
                columns = EffectColumns(evaluation.fixed_covariance(F), {}, {})
            with_basis = self._times(columns)
            result += written_out(self.mix[:, part]).multiply(with_basis).sum(axis=1)
        for i in self.unseen:
            result += self._unseen_variances(i)
        return result

    def _unseen_variances(self, position: int) -> Array:
        term = self.estimate.problem.terms[position]
        sigma = self.estimate.point.covariances[position]
        return term.relationship.typical_variance() * within_levels(self.unseen[position].weights, sigma)


def blup_variances(estimate: Estimate, position: int) -> Array:
    """The diagonal of Var(û) = G − PEV."""
    point = estimate.point
    prior = estimate.problem.terms[position].prior_variances(point.covariances[position])
    return np.maximum(prior - point.evaluation.pev(position), 0.0)


def joint_blup_covariance(design: Design, estimate: Estimate, positions: list[int]) -> pd.DataFrame:
    """Var(û) of some terms together."""
    if not positions:
        raise ValueError("The model has no random term, so there are no BLUPs.")
    widths = [term.Z.shape[1] for term in design.random]
    owners = np.repeat(range(-1, len(widths)), [len(estimate.beta), *widths])  # −1 owns the fixed effects
    wanted = np.isin(owners, positions)
    D = sparse.eye_array(len(owners), format="csr")[wanted]
    combination = Combination.of_random(estimate, {i: D[:, owners == i] for i in positions})
    labels = effect_labels(design)[wanted]
    return pd.DataFrame(combination.blup_covariance(), labels, labels)
