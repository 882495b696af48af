"""Linear combinations D = [L_b  L_u] of the fixed and random effects, and the errors of their predictions.

With B = ZGL_u', the solution of [V X; X' 0][r; b] = [B; L_b'] gives

    Var(D[β̂; û] − D[β; u]) = DC⁻¹D' = L_u G L_u' − B'r − L_b b
    Var(L_u û) = B'PB

Levels that the fit has not seen are independent of all else, and add their prior covariance.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np
import pandas as pd
from scipy import sparse

from sommerpy.base.arrays import Array, Sparse, panels
from sommerpy.base.memory import require_memory
from sommerpy.covariance.structure import Kronecker
from sommerpy.design.build import Design
from sommerpy.design.implied import GroupEffects
from sommerpy.inference.terms import effect_labels
from sommerpy.optimize.outcome import Estimate

MANY_ROWS = 200  # from here on, all of a term's PEV costs less than a solve for each row


@dataclass(frozen=True, eq=False)
class Combination:
    """L_b is ``mix @ basis``, so that many rows can share one average over many fixed levels.

    `random` holds L_u by the position of the term, and `unseen` the weights on its coordinates × new levels.
    """

    estimate: Estimate
    mix: Sparse
    basis: Sparse
    random: Mapping[int, Sparse] = field(default_factory=dict)
    unseen: Mapping[int, Sparse] = field(default_factory=dict)

    @classmethod
    def of(cls, estimate: Estimate, fixed: Sparse, random: Mapping[int, Sparse] | None = None) -> Combination:
        """From the rows of L_b themselves."""
        used = np.unique(fixed.indices)
        return cls(estimate, fixed[:, used], sparse.eye_array(fixed.shape[1], format="csr")[used], random or {})

    @classmethod
    def of_random(cls, estimate: Estimate, random: Mapping[int, Sparse]) -> Combination:
        count = next(iter(random.values())).shape[0]
        return cls.of(estimate, sparse.csr_array((count, len(estimate.beta))), random)

    def __len__(self) -> int:
        return int(self.mix.shape[0])

    def __getitem__(self, rows: Array) -> Combination:
        random, unseen = ({i: L[rows] for i, L in part.items()} for part in (self.random, self.unseen))
        return replace(self, mix=self.mix[rows], random=random, unseen=unseen)

    def fixed_part(self) -> Combination:
        return replace(self, random={}, unseen={})

    def fixed_rows(self) -> Array:
        return np.asarray(self.basis.T @ self.mix.T.toarray()).T

    def values(self) -> Array:
        fixed = self.mix @ (self.basis @ self.estimate.beta)
        return np.asarray(fixed + sum(L @ self.estimate.effects[i] for i, L in self.random.items()))

    def covariance(self) -> Array:
        """DC⁻¹D'."""
        result = self._square()
        for part in panels(len(self), self._height):
            result[:, part] = self.covariance_with(part)
        return (result + result.T) / 2

    def covariance_with(self, rows: Array) -> Array:
        """Some columns of DC⁻¹D'."""
        return self._times(*self[rows]._error_columns())

    def variances(self) -> Array:
        """The diagonal of DC⁻¹D'."""
        entries = sum(np.diff(L.indptr) for L in self.random.values()) + np.zeros(len(self))
        if (
            self.basis.shape[0] < len(self)
            and entries.max(initial=0) <= 1
            and (len(self) > MANY_ROWS or not self.random)
        ):
            return np.maximum(self._variances_by_basis(), 0.0)
        result = np.empty(len(self))
        for part in panels(len(self), max(self._height, 2**13)):
            rows = self[part]
            result[part] = rows._times(*rows._error_columns()).diagonal()
        return np.maximum(result, 0.0)

    def blup_covariance(self) -> Array:
        """Var(L_u û)."""
        result = self._square()
        for part in panels(len(self), self._height) if self.random else ():
            r = self.estimate.point.evaluation.solve(self._spread(self[part]._priors()))[0]
            result[:, part] = sum(L @ self._regress(i, r) for i, L in self.random.items())
        return (result + result.T) / 2

    def _square(self) -> Array:
        require_memory(40.0 * len(self) ** 2, f"The covariance of {len(self):,} predictions", "Ask for fewer levels.")
        return np.zeros((len(self), len(self)))

    @property
    def _height(self) -> int:
        widths = [L.shape[1] for L in self.unseen.values()] + [term.Z.shape[1] for term in self.estimate.problem.random]
        return max(len(self), len(self.estimate.problem.y), self.basis.shape[0], *widths)

    def _prior_times(self, position: int, U: Array) -> Array:
        return self.estimate.problem.terms[position].prior_times(self.estimate.point.covariances[position], U)

    def _new_prior_times(self, position: int, U: Array) -> Array:
        term, sigma = self.estimate.problem.terms[position], self.estimate.point.covariances[position]
        return term.relationship.typical_variance() * sigma.apply(U.reshape(term.shape[0], -1)).reshape(U.shape)

    def _priors(self) -> dict[int, Array]:
        """G L_u'."""
        return {i: self._prior_times(i, L.T.toarray()) for i, L in self.random.items()}

    def _spread(self, effects: Mapping[int, Array]) -> Array:
        return np.asarray(sum(self.estimate.problem.terms[i].Z @ U for i, U in effects.items()))

    def _regress(self, position: int, r: Array) -> Array:
        """G Z' r."""
        return self._prior_times(position, self.estimate.problem.terms[position].Z.T @ r)

    def _error_columns(self) -> tuple[Array, dict[int, Array], dict[int, Array]]:
        """C⁻¹D', in the blocks of the fixed, the random and the unseen effects."""
        evaluation, F = self.estimate.point.evaluation, self.fixed_rows().T
        unseen = {i: self._new_prior_times(i, L.T.toarray()) for i, L in self.unseen.items()}
        if not self.random:
            return evaluation.fixed_covariance(F), {}, unseen
        priors = self._priors()
        r, b = evaluation.solve(self._spread(priors), F)
        return -b, {i: prior - self._regress(i, r) for i, prior in priors.items()}, unseen

    def _times(self, fixed: Array, random: Mapping[int, Array], unseen: Mapping[int, Array]) -> Array:
        others = [self.random[i] @ U for i, U in random.items()] + [self.unseen[i] @ U for i, U in unseen.items()]
        return np.asarray(sum(others, self.mix @ (self.basis @ fixed)))

    def _variances_by_basis(self) -> Array:
        """For rows with one random effect at most: its PEV, and a solve for each row of the basis."""
        evaluation, n = self.estimate.point.evaluation, len(self.estimate.problem.y)
        result = sum((L.power(2) @ evaluation.pev(i) for i, L in self.random.items()), np.zeros(len(self)))
        for part in panels(self.basis.shape[0], self._height):
            F = self.basis[part].T.toarray()
            if self.random:
                r, b = evaluation.solve(np.zeros((n, len(part))), F)
                columns = self._times(-b, {i: -2 * self._regress(i, r) for i in self.random}, {})
            else:
                columns = self._times(evaluation.fixed_covariance(F), {}, {})
            result += self.mix[:, part].multiply(columns).sum(axis=1)
        for i, L in self.unseen.items():
            term = self.estimate.problem.terms[i]
            rows, a, b, products = coordinate_pairs(L, term.shape[0])
            entries = entries_of(self.estimate.point.covariances[i], a, b)
            result += term.relationship.typical_variance() * np.bincount(rows, products * entries, len(self))
        return np.asarray(result)


def coordinate_pairs(L: Sparse, size: int) -> tuple[Array, Array, Array, Array]:
    """(row, a, b, weight) such that the diagonal of L (Σ ⊗ I) L' sums weight · Σ_ab by row. Σ has this size."""
    entries, levels = L.tocoo(), L.shape[1] // size
    coordinate, level = np.divmod(entries.col.astype(np.int64), levels)
    cells = np.unique(entries.row.astype(np.int64) * levels + level, return_inverse=True)[1]
    members = sparse.csr_array((np.ones(L.nnz), (np.arange(L.nnz), cells)), shape=(L.nnz, L.nnz))
    i, j = (members @ members.T).nonzero()
    return entries.row[i], coordinate[i], coordinate[j], entries.data[i] * entries.data[j]


def entries_of(sigma: Kronecker, a: Array, b: Array) -> Array:
    """Σ[a, b]."""
    return np.asarray(reduce(np.multiply, sigma.sample(a, b), np.ones(len(a))))


def total_effects(estimate: Estimate, position: int, groups: Mapping[int, GroupEffects]) -> Array:
    """A term's û, and Qĝ with it if its pedigree has unknown-parent groups."""
    return estimate.effects[position] + (groups[position].loadings @ estimate.beta if position in groups else 0.0)


def total_pev(estimate: Estimate, position: int, groups: Mapping[int, GroupEffects]) -> Array:
    """The error variances of `total_effects`."""
    if position not in groups:
        return estimate.point.evaluation.pev(position)
    Q = sparse.csr_array(groups[position].loadings)
    return Combination.of(estimate, Q, {position: sparse.eye_array(Q.shape[0], format="csr")}).variances()


def blup_variances(estimate: Estimate, position: int) -> Array:
    """The diagonal of Var(û) = G − PEV."""
    prior = estimate.problem.terms[position].prior_variances(estimate.point.covariances[position])
    return np.maximum(prior - estimate.point.evaluation.pev(position), 0.0)


def joint_blup_covariance(design: Design, estimate: Estimate, positions: list[int]) -> pd.DataFrame:
    """Var(û) of some terms together."""
    if not positions:
        raise ValueError("The model has no random term, so there are no BLUPs.")
    owners = np.repeat(range(-1, len(design.random)), [len(estimate.beta), *(t.Z.shape[1] for t in design.random)])
    wanted = np.isin(owners, positions)
    identity = sparse.eye_array(len(owners), format="csr")[wanted]
    matrix = Combination.of_random(estimate, {i: identity[:, owners == i] for i in positions}).blup_covariance()
    labels = effect_labels(design)[wanted]
    return pd.DataFrame(matrix, labels, labels)
