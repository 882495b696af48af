"""The sum of some random terms over the same candidates, and the errors of an index of it.

Terms are independent, so the prior variance of Σ_t w_t'u_t is Σ_t (w_t'Σ_t w_t) A_t,ii. Their errors are not. An effect
that a term of independent levels lacks, such as an untested cell of ``env:id``, is zero and keeps its prior variance.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import product
from typing import NamedTuple, TypeAlias, cast

import numpy as np
import pandas as pd
from scipy import linalg, sparse

from sommerpy.base.arrays import Array, Sparse, indicators
from sommerpy.base.labels import Labels, keys, locate
from sommerpy.base.messages import few
from sommerpy.breeding.common import ByTrait, choose_term, has_relationship, require_solves, weights_by_name
from sommerpy.design.codings import Coding, Groups
from sommerpy.design.problem import Term
from sommerpy.design.table import Table, union
from sommerpy.inference.approximate.errors import Accuracy, is_solved_for_each
from sommerpy.inference.groups import centring_change, total_effects, totals
from sommerpy.inference.record_variance import Split
from sommerpy.inference.reliability import explained_share
from sommerpy.relationship.parentage import listed_levels
from sommerpy.results.mixed import MixedModelResults


class IndexErrors(NamedTuple):
    pev: Array
    prior: Array
    reliability: Array
    accuracy: Accuracy | None = None


class Axis(NamedTuple):
    """What a term's coordinates run over: the levels of a grouping, or else coefficients or the parts of a ``strm``."""

    variables: tuple[str, ...]
    is_grouping: bool


Axes: TypeAlias = dict[Axis, pd.Index]


@dataclass(frozen=True, eq=False)
class Summand:
    """`levels` are the candidates' positions among the term's, or −1: one row, or for ``env:id`` one for each env."""

    fit: MixedModelResults
    position: int
    axes: Axes
    levels: Array

    @property
    def term(self) -> Term:
        return self.fit.estimate.problem.random[self.position]

    @property
    def is_main_effect(self) -> bool:
        return not self.axes

    @cached_property
    def columns(self) -> Array:
        """For each cell of `axes`, the candidates' positions among the term's effects, or −1."""
        q, m = self.term.shape
        return np.vstack([np.where(self.levels < 0, -1, self.levels + a * m) for a in range(q)])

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
        by_cell = w.reshape(self.term.shape[0], -1)
        return float(np.sum(by_cell * sigma.apply(by_cell)))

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
        if len(set(positions)) < len(positions) or not positions:
            raise ValueError(f"{who}: term must list one or more terms, each once.")
        mains = [fit.design.encoders[i].members[0].main for i in positions]
        ids = {main.factors[0] for main in mains if len(main.factors) == 1}
        by_level = [i for i in positions if not _is_by_cell(fit, i, ids)]
        candidates = _candidates(fit, by_level)
        if candidates.empty:
            labels = few(fit.estimate.problem.random[i].label for i in positions)
            raise ValueError(f"{who}: {labels} are not over the same candidates. Sum such effects with fit.predict.")
        if wanted is not None:
            candidates = candidates[listed_levels(wanted, candidates, f"{who}: candidates", "the term")]
        summands = (
            _by_level(fit, i, candidates) if i in by_level else _by_cell(fit, i, ids, candidates) for i in positions
        )
        return cls(fit, candidates, tuple(summands), who)

    @property
    def label(self) -> str:
        return " + ".join(part.term.label for part in self.summands)

    @cached_property
    def axes(self) -> Axes:
        """Those of any term. A term counts at every level of a grouping that it lacks."""
        axes: Axes = {}
        for axis, levels in (item for part in self.summands for item in part.axes.items()):
            known = axes.get(axis, levels)
            axes[axis] = known.append(levels[locate(levels, known) < 0])
        variables = [name for axis in axes for name in axis.variables]
        overlap = len(self.summands) > 1 and len(set(variables)) < len(variables)
        if overlap or not all(axis.is_grouping or axis in part.axes for axis in axes for part in self.summands):
            raise ValueError(
                f"{self.who}: the terms of {self.label} have coordinates of different kinds. Sum regressions at values "
                "of their covariate, with at=, and write each factor alike in every term. Or name one in term=."
            )
        return axes

    @cached_property
    def coordinates(self) -> pd.Index:
        """The cells of `axes`, labelled as a term's are."""
        levels = list(self.axes.values()) or [pd.Index(["effect"])]
        return levels[0] if len(levels) == 1 else pd.Index([":".join(map(str, cell)) for cell in product(*levels)])

    def spread(self, summand: Summand) -> Array:
        """The matrix that takes weights on `coordinates` to weights on a term's own."""
        sizes = [len(levels) for levels in self.axes.values()]
        cells = dict(zip(self.axes, np.indices(sizes).reshape(len(sizes), len(self.coordinates))))
        matrix = np.ones((1, len(self.coordinates)))
        for axis, levels in summand.axes.items():
            matrix = linalg.khatri_rao(matrix, locate(levels, self.axes[axis])[:, None] == cells[axis])
        return matrix

    def weights(self, given: ByTrait | float) -> Array:
        return weights_by_name(given, self.coordinates, self.label, self.who)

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


def genetic_terms(fit: MixedModelResults, suits: Callable[[Term], bool], who: str) -> list[int]:
    """The terms that suit, if they are parts of one value, together with its other parts."""
    terms = fit.estimate.problem.random
    suitable = [position for position, term in enumerate(terms) if suits(term)]
    values = {tuple(parts_with(fit, position)) for position in suitable}
    return list(values.pop()) if len(values) == 1 else [choose_term(fit, None, suits, who)]


def parts_with(fit: MixedModelResults, position: int) -> list[int]:
    """The terms over this one's main variable that have its `Gu`, or all over that variable if it has none."""
    terms = fit.estimate.problem.random
    A = terms[position].relationship
    mains = [[member.main.text for member in encoder.members] for encoder in fit.design.encoders]
    alike = [i for i in range(len(terms)) if mains[i] == mains[position]]
    return [i for i in alike if A.is_identity or terms[i].relationship is A]


def _shaping_axes(fit: MixedModelResults, position: int) -> Axes:
    """The coordinates of a ``strm``, or of a slope on the main levels, are one axis."""
    structure = fit.estimate.problem.random[position].structure
    member, *others = fit.design.encoders[position].members
    codings = Split.of(member).leading
    axes = {
        Axis(coding.variables, not coding.covariates): factor.levels
        for coding, factor in zip(codings, structure.factors[1:])
    }
    if others or not len(axes) == len(codings) == len(structure.factors) - 1:
        return {Axis((), is_grouping=False): structure.coordinates()}
    return axes


def _is_by_cell(fit: MixedModelResults, position: int, ids: set[str]) -> bool:
    """Whether the term is like ``env:id``, beside one over `ids`."""
    member, *others = fit.design.encoders[position].members
    main = member.main
    if others or not (isinstance(main, Groups) and main.is_indicator and len(main.factors) > 1):
        return False
    shaped = {name for coding in member.shaping for name in coding.variables}
    is_independent = not has_relationship(fit.estimate.problem.random[position])
    return is_independent and len(ids.intersection(main.factors)) == 1 and shaped.isdisjoint(main.factors)


def _candidates(fit: MixedModelResults, positions: Sequence[int]) -> pd.Index:
    """The levels that every `Gu` has, or else those of any term. There are none if the terms are over different things.

    Labels alone would not show that: line 7 and family 7 have the same.
    """
    terms = fit.estimate.problem.random
    known = [i for i in positions if has_relationship(terms[i])]
    mains = {i: [Split.of(member).main for member in fit.design.encoders[i].members] for i in positions}
    leading = [main for i in known or positions[:1] for main in mains[i]]
    if not all(any(_are_alike(fit, mains[i][0], main) for main in leading) for i in positions):
        return pd.Index([])
    if not known:
        return union([terms[i].relationship.labels for i in positions])
    return reduce(lambda kept, other: kept[locate(kept, other) >= 0], (terms[i].relationship.labels for i in known))


def _are_alike(fit: MixedModelResults, one: Coding, other: Coding) -> bool:
    """Whether they are the same, or a column and its copy."""
    if one.text == other.text or len(one.factors) != 1 or len(other.factors) != 1:
        return one.text == other.text
    records = fit.design.records[[*one.factors, *other.factors]].dropna()
    return bool(keys(records.iloc[:, 0]).equals(keys(records.iloc[:, 1])))


def _by_level(fit: MixedModelResults, position: int, candidates: pd.Index) -> Summand:
    labels = fit.estimate.problem.random[position].relationship.labels
    levels = np.arange(len(labels)) if candidates is labels else locate(candidates, labels)
    return Summand(fit, position, _shaping_axes(fit, position), levels[None])


def _by_cell(fit: MixedModelResults, position: int, ids: set[str], candidates: pd.Index) -> Summand:
    main = cast(Groups, fit.design.encoders[position].members[0].main)
    *others, own = sorted(main.factors, key=ids.__contains__)
    records = Table(fit.design.records)
    cells = {Axis((name,), is_grouping=True): records.column(name).levels() for name in others}
    grid = pd.MultiIndex.from_product([*cells.values(), candidates], names=[*others, own]).to_frame(index=False)
    (column,) = main.columns(Table(grid, new=True))
    return Summand(fit, position, _shaping_axes(fit, position) | cells, main.codes(column).reshape(-1, len(candidates)))
