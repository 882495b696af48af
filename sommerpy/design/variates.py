"""The working variates w_j = (∂V/∂θ_j) r, in a form that grows with the records that each parameter touches.

Most parameters of a large model belong to one trial or trait, so their variates are sparse. A loading is the
exception. With K = ΛΛ' + Ψ and U = (I ⊗ A) Z'r,

    w_j = Z (∂Λ Λ' + ∂Ψ) U + Z (Λ ⊗ I) a_j,        a_j = ∂Λ' U,

and the second part reaches every record through the factor scores. It is kept as a_j.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array, Matrix, Sparse, dense, runs
from sommerpy.covariance.entries import Entries
from sommerpy.covariance.shape import DerivativeRows
from sommerpy.covariance.structure import Kronecker
from sommerpy.design.problem import Problem, Term

SMALL = 2e5  # cells, up to which a dense table is quicker than a sparse one
FEW_PARAMETERS = 12  # of a term that has most records, whose variates are then simply dense


class ScoreVariates(NamedTuple):
    """One term's part that goes through its factor scores. The rows of `a` and `plain` are factors × levels."""

    position: int
    design: Sparse  # Z (Λ ⊗ I)
    a: sparse.csc_array
    plain: sparse.csc_array  # (I ⊗ A)⁻¹ a


@dataclass(frozen=True, eq=False)
class Variates:
    """W = `records` + Σ design · a, with a column for each parameter."""

    records: Matrix
    scores: tuple[ScoreVariates, ...] = ()

    @classmethod
    def of(
        cls, problem: Problem, covariances: Sequence[Kronecker], r: Array, related: Sequence[Array] | None = None
    ) -> Variates:
        """`related` holds (I ⊗ A) Z'r for each term, if it is known."""
        count = len(problem.parameters)
        parts = []
        scores = []
        for position, (term, sigma, own) in enumerate(zip(problem.terms, covariances, problem.slices)):
            Zr = term.totals(r)
            U = term.relate(Zr) if related is None else related[position]
            if _is_simply_dense(term, problem):
                parts.append(term.Z @ sigma.apply_derivatives(U).reshape(-1, term.Z.shape[1]).T)
                continue
            loaded = _loaded(term, sigma)
            if loaded is None:
                parts.append(_over_records(term, sigma.derivative_rows(U)))
                continue
            parts.append(_over_records(term, loaded.rows(sigma, U)))
            a, plain = (loaded.scores(table.reshape(term.shape), own.start, count) for table in (U, Zr))
            scores.append(ScoreVariates(position, loaded.design(term), a, plain))
        if any(map(sparse.issparse, parts)):
            return cls(sparse.hstack([sparse.csc_array(part) for part in parts], format="csc"), tuple(scores))
        return cls(np.hstack(parts))

    @staticmethod
    def expected_bytes(problem: Problem) -> float:
        """About those of `of`. A parameter that is measured in the variances of some levels has only their records."""
        total = 0.0
        for term in problem.terms:
            if _is_simply_dense(term, problem):
                total += 8.0 * len(term.structure.parameters) * max(term.Z.shape)
                continue
            shares = sum(
                len(p.units) / factor.size or 1 for factor in term.structure.factors for p in factor.parameters
            )
            total += 16.0 * shares * max(term.Z.nnz, term.Z.shape[1] / 2)
        return total

    @property
    def count(self) -> int:
        return self.records.shape[1]

    def take(self, columns: Array) -> Variates:
        scores = (part._replace(a=part.a[:, columns], plain=part.plain[:, columns]) for part in self.scores)
        return Variates(self.records[:, columns], tuple(scores))

    def mapped(self, M: Sparse) -> Variates:
        """MW."""
        return Variates(M @ self.records, tuple(part._replace(design=M @ part.design) for part in self.scores))

    def toarray(self) -> Array:
        return sum((dense(part.design @ part.a) for part in self.scores), dense(self.records))

    def times(self, d: Array) -> Array:
        """Wd."""
        return sum((part.design @ (part.a @ d) for part in self.scores), self.records @ d)

    def inner(self, B: Array) -> Array:
        """W'B."""
        return sum((part.a.T @ (part.design.T @ B) for part in self.scores), self.records.T @ B)


def _is_simply_dense(term: Term, problem: Problem) -> bool:
    n = len(problem.y)
    is_small = n * len(problem.parameters) <= SMALL
    return is_small or (len(term.structure.parameters) <= FEW_PARAMETERS and 4 * term.Z.nnz >= n)


def _over_records(term: Term, rows: DerivativeRows) -> sparse.csc_array:
    """Z times the variates of the effects, of which these rows are all that is not zero."""
    Z = term.by_column
    m = term.shape[1]
    firsts = Z.indptr[rows.levels * m]
    lengths = Z.indptr[(rows.levels + 1) * m] - firsts
    entries = runs(firsts, lengths)
    row = np.repeat(np.arange(len(lengths)), lengths)
    level = np.repeat(np.arange(Z.shape[1]) % m, np.diff(Z.indptr))
    values = Z.data[entries] * rows.values[row, level[entries]]
    shape = (Z.shape[0], len(term.structure.parameters))
    return sparse.csc_array((values, (Z.indices[entries], rows.parameters[row])), shape)


class Loaded(NamedTuple):
    """A term whose Σ is a scale times one factor ΛΛ' + D²."""

    axis: int
    first: int  # of the factor's parameters, among the term's
    root: Entries  # [Λ  D], times the root of the scale
    is_loading: Array  # marks those of its parameters in which the root is linear

    @property
    def rank(self) -> int:
        return self.root.shape[1] - self.root.shape[0]

    def _changes(self) -> tuple[Array, Array, Array, Array]:
        """The parameter, row, column and value of each entry of the root's derivatives."""
        J = sparse.coo_array(self.root.jacobian)
        return J.row, self.root.rows[J.col], self.root.columns[J.col], J.data

    def rows(self, sigma: Kronecker, U: Array) -> DerivativeRows:
        """(∂L L' + L ∂L') U, without the part that `scores` keeps."""
        L = self.root.matrix
        q, width = L.shape
        j, row, column, slope = self._changes()
        # Row (j, level) of the result is `weights` times [L'U; U].
        left = sparse.coo_array((slope, (j * q + row, column)), (len(self.is_loading) * q, width + q))
        written_out = np.flatnonzero((column >= self.rank) | ~self.is_loading[j])
        spread = sparse.coo_array(L[:, column[written_out]])
        source = written_out[spread.col]
        at = (j[source] * q + spread.row, width + row[source])
        weights = (left + sparse.coo_array((slope[source] * spread.data, at), left.shape)).tocsr()
        used = np.flatnonzero(np.diff(weights.indptr))
        own = DerivativeRows(self.first + used // q, used % q, weights[used] @ np.vstack([L.T @ U, U]))
        return DerivativeRows.joined([own, sigma.derivative_rows(U, skip=self.axis)])

    def scores(self, U: Array, offset: int, count: int) -> sparse.csc_array:
        """∂Λ'U for the loadings, as factors × levels by the `count` parameters of the problem."""
        j, row, column, slope = self._changes()
        kept = (column < self.rank) & self.is_loading[j]
        m = U.shape[1]
        rows = np.add.outer(column[kept] * m, np.arange(m)).ravel()
        columns = np.repeat(offset + self.first + j[kept], m)
        values = (slope[kept, None] * U[row[kept]]).ravel()
        found = sparse.csc_array((values, (rows, columns)), (self.rank * m, count))
        found.eliminate_zeros()
        return found

    def design(self, term: Term) -> Sparse:
        m = term.shape[1]
        Z = term.Z.tocoo()
        coordinate, level = np.divmod(Z.col, m)
        loadings = self.root.matrix[:, : self.rank].toarray()
        values = Z.data[:, None] * loadings[coordinate]
        columns = np.add.outer(level, m * np.arange(self.rank))
        return sparse.csr_array(
            (values.ravel(), (np.repeat(Z.row, self.rank), columns.ravel())), (Z.shape[0], self.rank * m)
        )


def _loaded(term: Term, sigma: Kronecker) -> Loaded | None:
    axis = int(np.argmax(sigma.sizes))
    factor = term.structure.factors[axis]
    is_loading = np.array([p.degree == 0.5 for p in factor.parameters], dtype=bool)
    if factor.size < term.shape[0] or not is_loading.any():
        return None
    low_rank = sigma.shapes[axis].low_rank()
    if low_rank is None:
        return None
    scale = prod(shape.latent.root.values[0] for other, shape in enumerate(sigma.shapes) if other != axis)
    return Loaded(axis, term.structure.slices[axis].start, low_rank.root.scaled(scale), is_loading)
