"""The numerical problem that engines and the optimizer see, free of data frames and formulas.

    y = Xβ + Σ_t Z_t u_t,    Var(u_t) = Σ_t ⊗ A_t

The residual is among the terms. Weights are already absorbed: with W = U'U, the rows of y, X and the random
terms' Z are those of Uy, UX and UZ.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from sommerpy.base.arrays import Array, Sparse, narrowed
from sommerpy.covariance.factor import Factor, Parameter
from sommerpy.covariance.structure import Kronecker, Scale, Structure
from sommerpy.design.aliasing import find_aliasing
from sommerpy.design.groups import GroupedMatrix, plain_part, written_out
from sommerpy.formula.identity import TermIdentity
from sommerpy.linalg.least_squares import LeastSquares
from sommerpy.relationship.base import Independent, Relationship

FILLED = 100  # entries in a row of Z


class Origin(NamedTuple):
    """What a term was made from. No engine reads it.

    Attributes
    ----------
    text
        The term as it was written.
    main
        The ways to write its main variables.
    shaping, by
        The columns whose levels label each shaping factor, and the sections, in the order written.
    axes
        The columns that its serial and spatial factors, or its surface, run along.
    is_surface
        Whether it is a smooth piece of a spline surface.
    kinds
        For each shaping factor of a random term, its `Coding.kinds`. The parts of a ``strm`` differ in kind too.
    inner_knots
        How many its largest `spl` has.
    """

    text: str | None = None
    main: tuple[str, ...] = ()
    shaping: tuple[tuple[str, ...], ...] = ()
    by: tuple[str, ...] = ()
    axes: tuple[str, ...] = ()
    is_surface: bool = False
    kinds: tuple[tuple[int, ...], ...] = ()
    inner_knots: int = 0


@dataclass(frozen=True, eq=False)
class Term:
    """One term, with q coordinates and m main levels. Column ``a * m + i`` of Z is coordinate a of level i.

    In a residual term the levels are independent blocks, and Z holds a single one in the row of each record of
    its section, no two in the same column. The `label` is the term's name, or else its text.
    """

    label: str
    Z: Sparse
    structure: Structure
    relationship: Relationship
    section: str | None = None
    origin: Origin = Origin()

    def __getstate__(self) -> dict[str, object]:
        return {item.name: getattr(self, item.name) for item in fields(self)}

    @cached_property
    def identity(self) -> TermIdentity:
        return TermIdentity.of(self.label, self.origin.text, self.origin.main)

    @property
    def shape(self) -> tuple[int, int]:
        return self.structure.size, self.relationship.size

    @cached_property
    def template(self) -> Kronecker:
        """Σ at the declared start, for what does not depend on the parameters: its forms and patterns."""
        return self.structure.at(self.structure.start)

    @cached_property
    def by_column(self) -> sparse.csc_array:
        """Z, in a form whose products do not pass over the records of other sections."""
        return self.Z.tocsc()

    @property
    def _for_products(self) -> Sparse:
        """A Z that a weight matrix has filled is too large to keep twice."""
        return self.Z if self.Z.nnz > FILLED * self.Z.shape[0] else self.by_column

    def on_records(self, rows: Array) -> Term:
        """The same term, with these rows of Z."""
        term = replace(self, Z=self.Z[rows])
        vars(term)["template"] = self.template
        return term

    def totals(self, r: Array) -> Array:
        """Z'r."""
        return self._for_products.T @ r

    def relate(self, U: Array) -> Array:
        """(I ⊗ A) U, laid out as coordinates × (levels · columns of U): ready for Σ or ∂Σ on the left."""
        q, m = self.shape
        by_level = U.reshape(q, m, -1).swapaxes(0, 1).reshape(m, -1)
        return self.relationship.multiply(by_level).reshape(m, q, -1).swapaxes(0, 1).reshape(q, -1)

    def prior_times(self, covariance: Kronecker, U: Array) -> Array:
        """(Σ ⊗ A) U. For U = Z'Py these are the BLUPs."""
        return covariance.apply(self.relate(U)).reshape(U.shape)

    def prior_variances(self, covariance: Kronecker) -> Array:
        """The diagonal of Σ ⊗ A."""
        return np.outer(covariance.diagonal(), self.relationship.diagonal()).ravel()

    def rough_variances(self, covariance: Kronecker) -> Array:
        """About the diagonal of Z(Σ ⊗ A)Z': each effect is taken as independent, with the typical variance of A."""
        by_effect = np.repeat(covariance.diagonal(), self.shape[1])
        return self._for_products.power(2) @ by_effect * self.relationship.typical_variance()


def unit_residual(records: int) -> Term:
    """R = I."""
    structure = Structure((Scale.create(fixed=True),))
    return Term("units", sparse.eye_array(records, format="csr"), structure, Independent(pd.RangeIndex(records)))


class Subset(NamedTuple):
    """A problem on fewer records, with masks of the columns of X and of the parameters that it keeps."""

    problem: Problem
    columns: Array
    parameters: Array


@dataclass(frozen=True, eq=False)
class Problem:
    """Attributes
    ----------
    X
        Of full column rank. With many records and unknown-parent groups it is a `GroupedMatrix`.
    residual
        One term for each section. Together they cover every record once.
    ties
        Groups of (position in the stacked parameters, scale): θ_i / scale_i is the same within a group.
    log_det_weights
        log|W|, which the likelihood of the records gains over that of their weighted form.
    row_scale
        The diagonal of U, when W is diagonal. Rows that differ only by it are replicates.
    working_weights
        They divide the diagonal of R, and nothing else. An engine for such a problem takes new ones at each point.
    absorbed
        U and the problem before it, when W is not diagonal. `replace` drops it, since it would no longer be true.
    """

    y: Array
    X: Sparse
    random: tuple[Term, ...]
    residual: tuple[Term, ...]
    ties: tuple[tuple[tuple[int, float], ...], ...] = ()
    log_det_weights: float = 0.0
    row_scale: Array | None = None
    working_weights: Array | None = None
    absorbed: tuple[Sparse, Problem] | None = field(default=None, init=False)

    def __getstate__(self) -> dict[str, object]:
        return {item.name: getattr(self, item.name) for item in fields(self)}

    @property
    def terms(self) -> tuple[Term, ...]:
        return self.random + self.residual

    @property
    def height(self) -> int:
        """The most records or effects of any term: the length of a column in a solve."""
        return max(max(term.Z.shape) for term in self.terms)

    @property
    def identities(self) -> list[TermIdentity]:
        """Of the terms as users count them: the random ones, and then the residual, whatever its sections."""
        return [term.identity for term in self.random + self.residual[:1]]

    @cached_property
    def slices(self) -> list[slice]:
        """Where each term's parameters lie in the stacked vector θ."""
        counts = [len(term.structure.parameters) for term in self.terms]
        return [slice(end - count, end) for count, end in zip(counts, np.cumsum(counts))]

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        return tuple(parameter for term in self.terms for parameter in term.structure.parameters)

    def factors(self) -> Iterator[tuple[int, Factor, Array]]:
        """Every factor, with the position of its term and the positions of its parameters in θ."""
        for position, (term, whole) in enumerate(zip(self.terms, self.slices)):
            for factor, part in zip(term.structure.factors, term.structure.slices):
                yield position, factor, np.arange(whole.start, whole.stop)[part]

    @cached_property
    def least_squares(self) -> LeastSquares:
        """Groups that are not written out are left out. That serves for an origin, for starts and for checks."""
        return LeastSquares(plain_part(self.X))

    def written_out(self) -> Problem:
        """For what needs the entries of X."""
        return replace(self, X=written_out(self.X)) if isinstance(self.X, GroupedMatrix) else self

    @property
    def start(self) -> Array:
        return np.concatenate([term.structure.start for term in self.terms])

    def covariances(self, theta: Array) -> tuple[Kronecker, ...]:
        return tuple(term.structure.at(theta[part]) for term, part in zip(self.terms, self.slices))

    def residual_variances(self, covariances: Sequence[Kronecker]) -> Array:
        """The diagonal of R before any weights, which is each record's dispersion."""
        sections = zip(self.residual, covariances[len(self.random) :])
        return reduce(np.add, (term.Z @ term.prior_variances(sigma) for term, sigma in sections))

    def weighted(self, U: Sparse | None) -> Problem:
        """With the weights W = U'U absorbed, where U is triangular."""
        if U is None:
            return self
        is_diagonal = U.nnz <= len(self.y)
        weighted = replace(
            self,
            y=U @ self.y,
            X=(U @ self.X).sorted_indices(),
            random=tuple(replace(term, Z=narrowed(U @ term.Z)) for term in self.random),
            log_det_weights=2 * np.log(U.diagonal()).sum(),
            row_scale=U.diagonal() if is_diagonal else None,
        )
        if not is_diagonal:
            object.__setattr__(weighted, "absorbed", (U, self))
        return weighted

    def take(self, rows: Array) -> Subset:
        """The problem on a mask of its records. Take them before `weighted`, since a matrix of weights mixes them.

        Every level and basis stays. The fixed effects that become aliased go, as do the sections left without a record.
        """
        X = self.X[rows]
        columns = find_aliasing(X).kept
        random = tuple(replace(term, Z=term.Z[rows]) for term in self.random)
        sections = [replace(term, Z=term.Z[rows]) for term in self.residual]
        residual = tuple(term for term in sections if term.Z.nnz)

        kept = np.ones(len(self.parameters), dtype=bool)
        for term, part in zip(sections, self.slices[len(random) :]):
            kept[part] = term.Z.nnz > 0
        place = np.cumsum(kept) - 1
        groups = [tuple((int(place[i]), scale) for i, scale in group if kept[i]) for group in self.ties]
        ties = tuple(group for group in groups if len(group) > 1)
        return Subset(Problem(self.y[rows], X[:, columns].sorted_indices(), random, residual, ties), columns, kept)
