"""The sum of some random terms over the same candidates, and the errors of an index of it.

Terms are independent, so the prior variance of Σ_t w_t'u_t is Σ_t (w_t'Σ_t w_t) A_t,ii. Their errors are not. An effect
that a term of independent levels lacks, such as an untested cell of ``env:id``, is zero and keeps its prior variance.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from sommerpy.base.arrays import Array, Sparse, indicators
from sommerpy.base.labels import Labels, locate
from sommerpy.base.messages import few
from sommerpy.breeding.common import require_solves
from sommerpy.design.codings import Groups
from sommerpy.design.problem import Term
from sommerpy.design.table import Table, union
from sommerpy.inference.approximate.errors import Accuracy, is_solved_for_each
from sommerpy.inference.groups import centring_change, total_effects, totals
from sommerpy.inference.reliability import explained_share
from sommerpy.relationship.base import Relationship
from sommerpy.relationship.parentage import listed_levels
from sommerpy.results.mixed import MixedModelResults


class IndexErrors(NamedTuple):
    pev: Array
    prior: Array
    reliability: Array
    accuracy: Accuracy | None = None


@dataclass(frozen=True, eq=False)
class Summand:
    """`columns` has a row for each coordinate: the candidates' positions among the term's effects, or −1."""

    fit: MixedModelResults
    position: int
    coordinates: pd.Index
    columns: Array

    @property
    def term(self) -> Term:
        return self.fit.estimate.problem.random[self.position]

    @property
    def is_main_effect(self) -> bool:
        return list(self.coordinates) == ["effect"]

    @property
    def blups(self) -> Array:
        """Candidates × coordinates."""
        return np.append(total_effects(self.fit.design, self.fit.estimate, self.position), 0.0)[self.columns].T

    def rows(self, w: Array) -> Sparse:
        """Each candidate's weights on the term's effects."""
        count = self.columns.shape[1]
        parts = (indicators(self.columns[a], self.term.Z.shape[1], np.full(count, w[a])) for a in np.flatnonzero(w))
        return sparse.csr_array(sum(parts, sparse.csr_array((count, self.term.Z.shape[1]))))

    @cached_property
    def scales(self) -> Array:
        """A_ii."""
        A = self.term.relationship
        return np.ones(self.columns.shape[1]) if A.is_identity else A.variances[self.columns[0]]

    def variance(self, w: Array) -> float:
        """w'Σw."""
        sigma = self.fit.estimate.point.covariances[self.position]
        is_by_cell = len(w) != self.term.shape[0]
        return float(sigma.diagonal()[0] * w @ w if is_by_cell else w @ sigma.apply(w[:, None])[:, 0])

    def absent_variances(self, w: Array) -> Array:
        patterns, which = np.unique(self.columns < 0, axis=1, return_inverse=True)
        return np.array([self.variance(w * is_absent) for is_absent in patterns.T])[which.ravel()]


@dataclass(frozen=True, eq=False)
class Total:
    fit: MixedModelResults
    candidates: pd.Index
    summands: tuple[Summand, ...]
    who: str

    @classmethod
    def of(cls, fit: MixedModelResults, positions: Sequence[int], wanted: Labels | None, who: str) -> Total:
        """The candidates are the levels that every `Gu` has, or else those of any term."""
        terms = fit.estimate.problem.random
        if len(set(positions)) < len(positions) or not positions:
            raise ValueError(f"{who}: term must list one or more terms, each once.")
        mains = {i: fit.design.encoders[i].members[0].main for i in positions}
        ids = {main.factors[0] for main in mains.values() if len(main.factors) == 1}
        by_cell = {
            i: main for i, main in mains.items() if isinstance(main, Groups) and _is_cell_of(main, terms[i], ids)
        }
        plain = [terms[i].relationship for i in positions if i not in by_cell]
        candidates = _shared_levels([A.labels for A in plain], [not A.is_identity for A in plain])
        if candidates.empty or _are_apart(plain):
            raise ValueError(f"{who}: {few(terms[i].label for i in positions)} are not over the same candidates.")
        if wanted is not None:
            candidates = candidates[listed_levels(wanted, candidates, f"{who}: candidates", "the term")]
        summands = (
            _by_cell(fit, i, by_cell[i], ids, candidates) if i in by_cell else _by_level(fit, i, candidates)
            for i in positions
        )
        return cls(fit, candidates, tuple(summands), who)

    @cached_property
    def coordinates(self) -> pd.Index:
        """Those of any term. A main effect is at all of them."""
        named = [part.coordinates for part in self.summands if not part.is_main_effect] or [pd.Index(["effect"])]
        return reduce(lambda known, new: known.append(new[locate(new, known) < 0]), named)

    def spread(self, summand: Summand) -> Array:
        """The matrix that takes weights on `coordinates` to weights on a term's own."""
        if summand.is_main_effect:
            return np.ones((1, len(self.coordinates)))
        return np.eye(len(self.coordinates))[locate(summand.coordinates, self.coordinates)]

    @property
    def blups(self) -> Array:
        return np.asarray(sum(part.blups @ self.spread(part) for part in self.summands))

    def errors(self, weights: Sequence[Array]) -> IndexErrors:
        """For weights on each term's own coordinates."""
        fit = self.fit
        pairs = list(zip(self.summands, weights))
        if not self._is_solved(pairs):
            return self._approximate(*pairs[0])
        prior = np.sum([part.variance(w) * part.scales for part, w in pairs], axis=0)
        if any(fit.estimate.is_unbounded(part.position) for part in self.summands):
            return IndexErrors(*np.full((3, len(prior)), np.nan))
        L = {part.position: part.rows(w) for part, w in pairs}
        with_groups = [position for position in L if position in fit.design.groups]
        if len(with_groups) > 1:
            raise ValueError(f"{self.who}: two of the terms have unknown-parent groups. Join them with strm.")
        leading = (with_groups or list(L))[0]
        rows = replace(totals(fit.design, fit.estimate, leading, L[leading]), random=L)
        pev = rows.pev() + sum(part.absent_variances(w) for part, w in pairs)
        change = centring_change(fit.design, leading, rows) if with_groups else 0.0
        return IndexErrors(pev, prior, explained_share(pev + change, prior))

    def _is_solved(self, pairs: Sequence[tuple[Summand, Array]]) -> bool:
        (part, w), *others = pairs
        if others:
            require_solves(self.fit, len(self.candidates), f"{self.who}: the reliability of a sum of terms")
            return True
        # One coordinate is read from the term's PEV.
        is_read = np.count_nonzero(w) == 1 and len(self.candidates) == part.term.shape[1]
        return is_solved_for_each(
            self.fit.estimate, part.position, part.columns.size if is_read else len(self.candidates)
        )

    def _approximate(self, part: Summand, w: Array) -> IndexErrors:
        pev, reliability, accuracy = self.fit._approximation(part.position).of_index(w)
        levels = part.columns[0]
        prior = pev[levels] / np.maximum(1 - reliability[levels], 1e-12)
        return IndexErrors(pev[levels], prior, reliability[levels], accuracy)


def _is_cell_of(main: Groups, term: Term, ids: set[str]) -> bool:
    """Whether the term is like ``env:id``, beside one over ``id``."""
    is_plain = term.shape[0] == 1 and term.relationship.is_identity and main.is_indicator
    return is_plain and len(main.factors) == 2 and len(ids.intersection(main.factors)) == 1


def _shared_levels(labels: Sequence[pd.Index], is_known: Sequence[bool]) -> pd.Index:
    known = [levels for levels, flag in zip(labels, is_known) if flag]
    if not known:
        return labels[0] if len(labels) == 1 else union(labels)
    return reduce(lambda kept, other: kept[locate(kept, other) >= 0], known)


def _are_apart(relationships: Sequence[Relationship]) -> bool:
    """Whether most labels of the smallest are strangers to another."""
    first, *others = sorted((A.labels for A in relationships), key=len)
    return any(np.mean(locate(first, labels) >= 0) < 0.5 for labels in others)


def _by_level(fit: MixedModelResults, position: int, candidates: pd.Index) -> Summand:
    term = fit.estimate.problem.random[position]
    q, m = term.shape
    at = np.arange(m) if candidates is term.relationship.labels else locate(candidates, term.relationship.labels)
    return Summand(fit, position, term.structure.coordinates(), np.where(at < 0, -1, at + m * np.arange(q)[:, None]))


def _by_cell(fit: MixedModelResults, position: int, main: Groups, ids: set[str], candidates: pd.Index) -> Summand:
    other, own = sorted(main.factors, key=ids.__contains__)
    coordinates = Table(fit.design.records).column(other).levels()
    grid = pd.MultiIndex.from_product([coordinates, candidates], names=[other, own]).to_frame(index=False)
    (column,) = main.columns(Table(grid, new=True))
    return Summand(fit, position, coordinates, main.codes(column).reshape(len(coordinates), -1))
