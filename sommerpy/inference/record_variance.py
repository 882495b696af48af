"""The variance of a record, by term, averaged over some of the records.

In a random term, member k (a `strm` has several) gives record i a row s_ik over its coordinates and a row m_ik over
the main levels. So the term's variance is linear in its Σ:

    mean_i Var(z_i'u) = Σ_ab T_ab Σ_ab,        block kh of T = mean_i (m_ik' A m_ih) s_ik s_ih'

The diagonal of A counts as one where A has a base population, and otherwise as its mean over the recorded levels.
Covariates in the place of levels, such as markers, are centred: what they add to every record alike is no variance.
The residual is U⁻¹R₀U⁻ᵀ under weights W = U'U, so its design is U⁻¹Z.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from sommerpy.base.arrays import Array, Sparse, indicators, number_rows, panels
from sommerpy.design.build import Design
from sommerpy.design.codings import Coding, Covariates, Groups, Numeric, row_kronecker
from sommerpy.design.table import Table
from sommerpy.design.terms.encoder import Member
from sommerpy.design.weights import inverse_root
from sommerpy.inference.combination import Combination
from sommerpy.inference.response.priors import PriorRows, Products
from sommerpy.linalg.operators import column_dots
from sommerpy.optimize.outcome import Estimate
from sommerpy.relationship.base import Relationship


class Split(NamedTuple):
    """The codings of a member's s_i, and that of its m_i. A slope on the main levels is among the first."""

    leading: tuple[Coding, ...]
    main: Coding

    @classmethod
    def of(cls, member: Member) -> Split:
        leading = member.shaping
        main = member.main
        if not (isinstance(main, Groups) and main.slopes):
            return cls(leading, main)
        slope = Covariates(main.text, (main.slopes,))
        return cls((*leading, slope), replace(main, text=":".join(main.factors), slopes=()))


def coordinate_rows(designs: Sequence[Sparse], count: int) -> Sparse:
    """The rows s_i, from the designs of the leading codings."""
    return reduce(row_kronecker, designs, sparse.csr_array(np.ones((count, 1))))


def products(
    S: Sequence[Sparse], weights: Mapping[tuple[int, int], Array], coordinates: Array | None
) -> Iterator[Products]:
    """What each row adds to T, at these coordinates or at all. The weights are m_ik' A m_ih, by pair of members."""
    starts = np.cumsum([0, *(rows.shape[1] for rows in S)])
    for (k, h), by_row in weights.items():
        entries = row_kronecker(S[k], S[h]).tocoo()
        a, b = np.divmod(entries.col.astype(np.int64), S[h].shape[1]) + starts[[k, h], None]
        yield Products(entries.row, a, b, by_row[entries.row] * entries.data * _among(a, b, coordinates))


def _among(a: Array, b: Array, coordinates: Array | None) -> Array | bool:
    return coordinates is None or np.isin(a, coordinates) & np.isin(b, coordinates)


@dataclass(frozen=True, eq=False)
class MemberRows:
    """The rows s_i and m_i of one member."""

    S: Sparse
    M: Sparse
    holds_covariates: bool  # M does not assign the records to levels

    @classmethod
    def of(cls, member: Member, table: Table) -> MemberRows:
        leading, main = Split.of(member)
        S = coordinate_rows([coding.encode(table).Z for coding in leading], len(table))
        M = main.encode(table).Z
        holds_covariates = isinstance(main, Numeric) and not _is_incidence(M)
        if not holds_covariates:
            S = sparse.diags_array(np.sign(np.diff(M.indptr)), dtype=float) @ S
        return cls(sparse.csr_array(S), M, holds_covariates)

    def levels(self, records: Array) -> Array:
        """Those that act on these records."""
        acting = records[np.diff(self.S.indptr)[records] > 0]
        return np.unique(self.M[acting].indices)

    def centred(self, records: Array) -> Array:
        return np.asarray(self.M[records].toarray() - self._centre)

    @cached_property
    def _centre(self) -> Array:
        return np.asarray(self.M.mean(axis=0))


def _is_incidence(M: Sparse) -> bool:
    """Whether each record is shared out among the columns, to the same total."""
    sums = M.sum(axis=1)
    return bool(M.min() >= 0 and np.allclose(sums, sums[0], atol=0.0))


@dataclass(frozen=True, eq=False)
class RandomPart:
    """A random term over the records."""

    members: tuple[MemberRows, ...]
    A: Relationship

    @cached_property
    def owners(self) -> Array:
        """For each coordinate, the number of its member."""
        return np.repeat(np.arange(len(self.members)), [member.S.shape[1] for member in self.members])

    def weights(self, records: Array) -> dict[tuple[int, int], Array]:
        """m_ik' A m_ih, for each pair of members."""
        scales = [self.A.record_scale(member.levels(records)) for member in self.members]
        return {
            (k, h): np.sqrt(scales[k] * scales[h]) * shared[records] + rest[records]
            for (k, h), (shared, rest) in self._products.items()
        }

    def moments(self, records: Array) -> Sparse:
        """T."""
        S = [member.S[records] for member in self.members]
        blocks: list[list[Sparse]] = [[] for _ in self.members]
        for (k, h), weights in self.weights(records).items():
            blocks[k].append(S[k].T @ (sparse.diags_array(weights, format="csr") @ S[h]))
        return sparse.block_array(blocks, format="csr") / len(records)

    @cached_property
    def _products(self) -> dict[tuple[int, int], tuple[Array, Array]]:
        """m_ik' A m_ih in two parts: the multiple of A's diagonal, and the rest."""
        products: dict[tuple[int, int], tuple[Array, Array]] = {}
        for (k, left), (h, right) in product(enumerate(self.members), repeat=2):
            if h < k:
                products[k, h] = products[h, k]
            elif left.holds_covariates or right.holds_covariates:
                products[k, h] = np.zeros(left.M.shape[0]), self._of_covariates(left, right)
            else:
                products[k, h] = left.M.multiply(right.M).sum(axis=1), self._between_levels(left.M, right.M)
        return products

    def _of_covariates(self, left: MemberRows, right: MemberRows) -> Array:
        runs = panels(*left.M.shape)
        return np.concatenate([column_dots(left.centred(run).T, self.A.multiply(right.centred(run).T)) for run in runs])

    def _between_levels(self, left: Sparse, right: Sparse) -> Array:
        if self.A.is_identity:
            return np.zeros(left.shape[0])
        pairs = row_kronecker(left, right).tocoo()
        i, j = np.divmod(pairs.col.astype(np.int64), self.A.size)
        differ = i != j
        if not differ.any():
            return np.zeros(left.shape[0])
        products = pairs.data[differ] * self.A.relatedness(i[differ], j[differ])
        return np.bincount(pairs.row[differ], products, left.shape[0])

    @cached_property
    def acts_on(self) -> sparse.csc_array:
        """Records × coordinates: where each coordinate has an effect."""
        return sparse.csc_array(sparse.hstack([member.S for member in self.members]) != 0)

    def effects(self) -> list[Array]:
        """The coordinates of each effect. Those that act together on one level, as intercept and slope do, are one."""
        mains = [member.M for member in self.members]
        first_alike = [next(k for k, other in enumerate(mains) if not (other != M).nnz) for M in mains]
        main = np.array(first_alike)[self.owners]
        a, b = (self.acts_on.T @ self.acts_on).nonzero()
        together = main[a] == main[b]
        links = sparse.coo_array((np.ones(together.sum()), (a[together], b[together])), (len(main), len(main)))
        count, effect = connected_components(links, directed=False)
        return [np.flatnonzero(effect == number) for number in range(count)]

    def member_of(self, coordinate: int) -> MemberRows:
        return self.members[self.owners[coordinate]]

    def records(self, coordinates: Array) -> Array:
        return np.unique(self.acts_on[:, coordinates].indices)


@dataclass(frozen=True, eq=False)
class ResidualPart:
    """A section of the residual, with the design U⁻¹Z over its coordinates × independent blocks."""

    design: Sparse
    shape: tuple[int, int]

    def moments(self, records: Array) -> Sparse:
        """T."""
        size, blocks = self.shape
        entries = self.design[records].tocoo()
        coordinate, block = np.divmod(entries.col, blocks)
        row = number_rows([entries.row, block])
        S = sparse.csr_array((entries.data, (row, coordinate)), (entries.nnz, size))
        return sparse.csr_array(S.T @ S) / len(records)


@dataclass(frozen=True, eq=False)
class RecordVariance:
    """Each variance is a vector: its value, and then its gradient in θ."""

    design: Design
    estimate: Estimate

    @cached_property
    def random(self) -> dict[int, RandomPart]:
        """By position. A spline surface is a trend that is removed, like the polynomials that go with it."""
        table = Table(self.design.data).take(self.design.used)
        return {
            position: RandomPart(tuple(MemberRows.of(member, table) for member in encoder.members), term.relationship)
            for position, (term, encoder) in enumerate(zip(self.design.random, self.design.encoders))
            if not term.origin.is_surface
        }

    @cached_property
    def residual(self) -> dict[int, ResidualPart]:
        U = self.design.weight_root
        unweight = sparse.eye_array(len(self.design.index), format="csr") if U is None else inverse_root(U)
        sections = enumerate(self.design.residual, start=len(self.design.random))
        return {position: ResidualPart(unweight @ term.Z, term.shape) for position, term in sections}

    def of_term(self, position: int, records: Array, coordinates: Array | None = None) -> Array:
        """The variance that a term gives these records, or that some of its coordinates do."""
        part = self.random[position] if position in self.random else self.residual[position]
        return self.with_gradient(self.mean_prior(position, part.moments(records), coordinates))[0]

    def mean_prior(self, position: int, moments: Sparse, coordinates: Array | None = None) -> PriorRows:
        """The one row that has the weights T."""
        T = moments.tocoo()
        entries = Products(np.zeros(T.nnz, dtype=int), T.row, T.col, T.data * _among(T.row, T.col, coordinates))
        return PriorRows.of(self.estimate.problem, position, 1, [entries])

    def with_gradient(self, prior: PriorRows) -> Array:
        """The variance of each row."""
        theta = self.estimate.theta
        count = prior.weights.shape[0]
        gradients = [prior.gradient(theta, np.eye(1, count, row)[0]) for row in range(count)]
        return np.column_stack([prior.at(theta), gradients])

    def quotient(self, part: Array, total: Array) -> tuple[float, float]:
        """The ratio of two variances, and its standard error."""
        if not total[0] > 0:
            return np.nan, np.nan
        ratio = part[0] / total[0]
        gradient = (part[1:] - ratio * total[1:]) / total[0]
        return ratio, float(self.estimate.uncertainty.errors(gradient[None])[0])

    def total(self, records: Array) -> Array:
        return np.sum([self.of_term(position, records) for position in [*self.random, *self.residual]], axis=0)

    def by_record(self, position: int, records: Array, coordinates: Array | None = None) -> PriorRows:
        """`of_term` for a random term, before the records are averaged."""
        part = self.random[position]
        entries = products([member.S[records] for member in part.members], part.weights(records), coordinates)
        return PriorRows.of(self.estimate.problem, position, len(records), entries)

    def are_unbounded(self, records: Array) -> bool:
        """Whether a term whose variance the data do not bound acts on any of them."""
        terms = self.design.random + self.design.residual
        return any(self.estimate.is_unbounded(i) and term.Z[records].nnz for i, term in enumerate(terms))

    # What is no variance

    @cached_property
    def _centres(self) -> dict[int, Sparse]:
        """The mean row of Z, for the terms whose covariates are centred."""
        centred = [i for i, part in self.random.items() if any(member.holds_covariates for member in part.members)]
        return {i: sparse.csr_array(self.design.random[i].Z.mean(axis=0)[None]) for i in centred}

    def fixed_combination(self, weights: Sparse) -> Combination:
        """Weighted sums over the records of their fixed effects, surfaces, and what covariates add to all alike."""
        random = {i: weights @ term.Z for i, term in enumerate(self.design.random) if i not in self.random}
        totals = sparse.csr_array(weights.sum(axis=1)[:, None])
        random |= {i: totals @ centre for i, centre in self._centres.items()}
        return Combination.of(self.estimate, weights @ self.design.fixed.X, random)

    @cached_property
    def fixed_predictions(self) -> Array:
        """The same for each record, with its offset."""
        offset = 0.0 if self.design.offset is None else self.design.offset
        runs = panels(len(self.design.index), 4 * sum(centre.nnz for centre in self._centres.values()))
        rows = (self.fixed_combination(indicators(run, len(self.design.index))) for run in runs)
        return np.concatenate([part.values() for part in rows]) + offset
