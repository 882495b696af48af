"""The numerical problem that engines and the optimizer see, free of data frames and formulas.

    y = Xβ + Σ_t Z_t u_t,    Var(u_t) = Σ_t ⊗ A_t

The residual is among the terms. Weights are already absorbed: with W = U'U, the rows of y, X and the random
terms' Z are those of Uy, UX and UZ.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sommerpy.arrays import Array, Sparse
from sommerpy.covariance.structure import Kronecker, Structure
from sommerpy.relationship.base import Relationship


@dataclass(frozen=True, eq=False)
class Term:
    """One term, with q coordinates and m main levels. Column ``a * m + i`` of Z is coordinate a of level i.

    In a residual term the levels are independent blocks, and Z holds a single one in the row of each record of
    its section, no two in the same column.
    """

    label: str
    Z: Sparse
    structure: Structure
    relationship: Relationship
    section: str | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.structure.size, self.relationship.size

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

    def variates(self, covariance: Kronecker, r: Array) -> Array:
        """The working variates (∂V/∂θ_j) r, one column for each of the term's parameters."""
        return self.Z @ covariance.apply_derivatives(self.relate(self.Z.T @ r)).reshape(-1, self.Z.shape[1]).T


@dataclass(frozen=True, eq=False)
class Problem:
    """Attributes
    ----------
    X
        Of full column rank.
    residual
        One term for each section. Together they cover every record once.
    ties
        Groups of (position in the stacked parameters, scale): θ_i / scale_i is the same within a group.
    log_det_weights
        log|W|, which the likelihood of the records gains over that of their weighted form.
    row_scale
        The diagonal of U, when W is diagonal. Rows that differ only by it are replicates.
    """

    y: Array
    X: Sparse
    random: tuple[Term, ...]
    residual: tuple[Term, ...]
    ties: tuple[tuple[tuple[int, float], ...], ...] = ()
    log_det_weights: float = 0.0
    row_scale: Array | None = None

    @property
    def terms(self) -> tuple[Term, ...]:
        return self.random + self.residual

    @cached_property
    def slices(self) -> list[slice]:
        """Where each term's parameters lie in the stacked vector θ."""
        counts = [len(term.structure.parameters) for term in self.terms]
        return [slice(end - count, end) for count, end in zip(counts, np.cumsum(counts))]

    @property
    def start(self) -> Array:
        return np.concatenate([term.structure.start for term in self.terms])

    def covariances(self, theta: Array) -> tuple[Kronecker, ...]:
        return tuple(term.structure.at(theta[part]) for term, part in zip(self.terms, self.slices))
