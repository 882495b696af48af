"""The prior variances that a term gives some rows. They are linear in its Σ:

Var(l'u) = Σ_ai Σ_bj l_ai l_bj A_ij Σ_ab
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import NamedTuple

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array, Sparse, indicators, number_rows, panels, spans
from sommerpy.base.memory import require_memory
from sommerpy.design.problem import Problem, Term
from sommerpy.design.terms.new_levels import Unseen
from sommerpy.relationship.base import Relationship


class Products(NamedTuple):
    """Each adds its value times Σ[a, b] to the variance of a row."""

    rows: Array
    a: Array
    b: Array
    values: Array


@dataclass(frozen=True, eq=False)
class PriorRows:
    """`weights` are rows × the entries Σ[a, b] of the term at this position.

    The coordinates run over `sizes`. These may have new levels, with `places` as in `Unseen`.
    """

    problem: Problem
    position: int
    weights: Sparse
    a: Array
    b: Array
    sizes: tuple[int, ...]
    places: Mapping[int, Array] = field(default_factory=dict)

    @classmethod
    def of(cls, problem: Problem, position: int, count: int, products: Iterable[Products]) -> PriorRows:
        none = np.zeros(0, dtype=int)
        rows, a, b, values = map(np.concatenate, zip(Products(none, none, none, np.zeros(0)), *products))
        entry = number_rows([a, b])
        _, first = np.unique(entry, return_index=True)
        weights = sparse.csr_array((values, (rows, entry)), (count, len(first)))
        return cls(problem, position, weights, a[first], b[first], problem.terms[position].structure.sizes[1:])

    @classmethod
    def of_design(cls, problem: Problem, position: int, Z: Sparse | None, unseen: Unseen | None = None) -> PriorRows:
        """Of rows of weights on the term's effects, on those that it does not hold, or on both."""
        term = problem.terms[position]
        if unseen is None or not unseen.sizes:
            unseen = Unseen(sparse.csr_array((term.Z if Z is None else Z).shape), _layout(term))
        L = unseen.weights if Z is None else unseen.weights + _relaid(Z, _layout(term), unseen.sizes)
        runs = panels(L.shape[0], 32 * L.nnz / max(L.shape[0], 1))
        products = (_products(L, run, term.relationship, unseen.sizes[-1]) for run in runs)
        return replace(cls.of(problem, position, L.shape[0], products), sizes=unseen.sizes[:-1], places=unseen.places)

    def averaged(self, mix: Sparse) -> PriorRows:
        return replace(self, weights=mix @ self.weights)

    def products(self) -> Products:
        entries = self.weights.tocoo()
        return Products(entries.row, self.a[entries.col], self.b[entries.col], entries.data)

    def take(self, rows: Array) -> PriorRows:
        return replace(self, weights=self.weights[rows])

    def at(self, theta: Array) -> Array:
        scale, *factors = self.problem.terms[self.position].structure.split(theta[self.problem.slices[self.position]])
        entries = np.full(len(self.a), scale[1][0])
        levels = (np.unravel_index(coordinates, (1, *self.sizes))[1:] for coordinates in (self.a, self.b))
        for axis, ((factor, values), i, j) in enumerate(zip(factors, *levels)):
            if axis not in self.places:
                entries *= factor.at(values).sample(i, j)
                continue
            places = self.places[axis]
            for span in spans(len(i), 64):
                entries[span] *= factor.between(values, places[i[span]], places[j[span]]).diagonal()
        return np.asarray(self.weights @ entries)

    def gradient(self, theta: Array, weights: Array) -> Array:
        """In θ, of a weighted sum of the rows. They have no new coordinates."""
        gradient = np.zeros(len(theta))
        if len(self.a):
            own = self.problem.slices[self.position]
            sigma = self.problem.terms[self.position].structure.at(theta[own])
            gradient[own] = sigma.contract(weights @ self.weights, self.a, self.b)
        return gradient


def total(priors: Sequence[PriorRows], theta: Array, count: int) -> Array:
    return reduce(np.add, (prior.at(theta) for prior in priors), np.zeros(count))


def _layout(term: Term) -> tuple[int, ...]:
    return (*term.structure.sizes[1:], term.shape[1])


def _relaid(Z: Sparse, sizes: tuple[int, ...], wider: tuple[int, ...]) -> Sparse:
    columns = np.ravel_multi_index(np.unravel_index(Z.indices, sizes), wider)
    return sparse.csr_array((Z.data, columns, Z.indptr), (Z.shape[0], int(np.prod(wider))))


def _products(L: Sparse, rows: Array, A: Relationship, levels: int) -> Products:
    """A level beyond those of A is related to no other, and has the typical variance."""
    entries = L[rows].tocoo()
    coordinate, level = np.divmod(entries.col.astype(np.int64), levels)
    is_related = (level < A.size) & (not A.is_identity)
    group = number_rows([entries.row, np.where(is_related, -1, level)])
    size = 80.0 * np.square(np.bincount(group), dtype=float).sum()
    require_memory(size, "Averaging over related effects", "Leave marginal out, or ask for fewer rows.")
    members = indicators(group, len(group))
    i, j = (members @ members.T).nonzero()

    relations = np.ones(len(i))
    if not A.is_identity:
        relations = np.append(A.variances, A.typical_variance())[np.minimum(level[i], A.size)]
        differ = level[i] != level[j]
        if differ.any():
            relations[differ] = A.relatedness(level[i[differ]], level[j[differ]])
    # Summed here, since a row of markers has thousands of products for one entry of Σ.
    keys = [rows[entries.row[i]], coordinate[i], coordinate[j]]
    alike = number_rows(keys)
    _, first = np.unique(alike, return_index=True)
    values = np.bincount(alike, entries.data[i] * entries.data[j] * relations, len(first))
    return Products(keys[0][first], keys[1][first], keys[2][first], values)


def split_unseen(term: Term, unseen: Unseen) -> tuple[Unseen, Unseen]:
    """The weights on the effects that the fitted ones predict, and those on effects that are independent of them."""
    *shaping, main = np.unravel_index(unseen.weights.indices, unseen.sizes)
    is_independent = main >= term.shape[1]
    for levels, shape in zip(shaping, term.template.shapes[1:]):
        is_independent |= shape.is_diagonal & (levels >= shape.size)

    def only(mask: Array) -> Unseen:
        weights = unseen.weights.copy()
        weights.data *= mask
        weights.eliminate_zeros()
        return replace(unseen, weights=weights)

    return only(~is_independent), only(is_independent)
