"""Leaving out the levels of a dense A that have no record, such as genotyped candidates.

V holds only the block of A among the recorded levels. The others are predicted afterwards: with B_a = Σ_b Σ_ab Z_b,

    û_a = A B_a'Py,        Var(û_a) = A (B_a'PB_a) A'.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse

from sommerpy.base.arrays import Array, Sparse, panels, unit_columns
from sommerpy.design.problem import Problem, Term
from sommerpy.design.variates import ScoreVariates, Variates
from sommerpy.engines.base import Evaluation
from sommerpy.engines.reductions import Reduction, Wrapped
from sommerpy.linalg.products import product
from sommerpy.relationship.base import Relationship
from sommerpy.relationship.given import HeldCovariance

MOST_RECORDED = 0.85  # the share of the equations of A up to which it pays to leave the rest out


@dataclass(frozen=True, eq=False, repr=False)
class RecordedPart(HeldCovariance):
    """The block of a known matrix among some of its levels, formed on first use."""

    labels: pd.Index
    description: str
    whole: Relationship
    levels: Array

    @cached_property
    def matrix(self) -> Array:  # type: ignore[override]
        return self.whole.block(self.levels)

    @property
    def variances(self) -> Array:
        return self.whole.variances[self.levels]


def _columns(count: int, m: int, levels: Array) -> Array:
    """Those of some levels, among `count` runs of m."""
    return np.add.outer(m * np.arange(count), levels).ravel()


@dataclass(eq=False)
class Recorded(Reduction):
    problem: Problem
    reduced: Problem
    levels: dict[int, Array]  # by the position of the term

    @classmethod
    def find(cls, problem: Problem) -> Recorded | None:
        """Terms that share a matrix share its part."""
        random = list(problem.random)
        levels = {}
        for A in {term.relationship for term in problem.random}:
            order, is_dense = A.latent_size()
            positions = [position for position, term in enumerate(random) if term.relationship is A]
            if not is_dense:
                continue
            recorded = np.unique(np.concatenate([random[position].Z.indices % A.size for position in positions]))
            if not 0 < len(recorded) <= MOST_RECORDED * order or A.is_indefinite:
                continue
            part = RecordedPart(A.labels[recorded], A.description, A, recorded)
            for position in positions:
                term = random[position]
                random[position] = replace(term, Z=term.Z[:, _columns(*term.shape, recorded)], relationship=part)
                levels[position] = recorded
        return cls(problem, replace(problem, random=tuple(random)), levels) if levels else None

    def answer(self, inner: Evaluation) -> Evaluation:
        return RecordedEvaluation(self, inner)


class RecordedEvaluation(Wrapped):
    def __init__(self, reduction: Recorded, inner: Evaluation) -> None:
        super().__init__(reduction.problem, inner)
        self.levels = reduction.levels

    def solve(self, B: Array, F: Array | None = None) -> tuple[Array, Array]:
        return self.inner.solve(B, F)

    def information(self, variates: Variates) -> Array:
        return self.inner.information(replace(variates, scores=tuple(map(self._recorded, variates.scores))))

    def _recorded(self, part: ScoreVariates) -> ScoreVariates:
        if part.position not in self.levels:
            return part
        m = self.problem.terms[part.position].shape[1]
        kept = _columns(part.a.shape[0] // m, m, self.levels[part.position])
        return ScoreVariates(part.position, part.design[:, kept], part.a[kept], part.plain[kept])

    def error_variances(self, fixed: Sparse, random: Mapping[int, Sparse]) -> Array | None:
        recorded = dict(random)
        for position in self.levels.keys() & random.keys():
            recorded[position] = random[position][
                :, _columns(*self.problem.terms[position].shape, self.levels[position])
            ]
            if recorded[position].nnz < random[position].nnz:
                return None
        return self.inner.error_variances(fixed, recorded)

    def pev(self, position: int) -> Array:
        if position not in self.levels:
            return super().pev(position)
        term = self.problem.terms[position]
        levels = self.levels[position]
        m = term.shape[1]
        variances = term.prior_variances(self.covariances[position]).reshape(-1, m)
        with_recorded = term.relationship.rows(levels)
        designs = self._with_coordinates(self.inner.problem.terms[position], position)
        for a, M in enumerate(self.inner.sandwiches(designs)):
            for part in panels(m, len(levels)):
                A = with_recorded[:, part]
                variances[a, part] -= np.einsum("ij,ij->j", A, product(M, A))
        return np.maximum(variances.ravel(), 0.0)

    def _with_coordinates(self, term: Term, position: int) -> Iterator[Sparse]:
        """Each B_a."""
        q, m = term.shape
        Z = term.Z.tocoo()
        coordinate, level = np.divmod(Z.col, m)
        for a in range(q):
            sigma = self.covariances[position].apply(unit_columns(q, np.array([a])))[:, 0]
            B = sparse.csr_array((Z.data * sigma[coordinate], (Z.row, level)), (Z.shape[0], m))
            B.eliminate_zeros()
            yield B
