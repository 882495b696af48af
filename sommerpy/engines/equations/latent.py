"""Random terms as they enter mixed-model equations.

With Σ = L Q⁻¹ L' and A = B Q_A⁻¹ B', the effects are u = (L ⊗ B) v, and v has the precision Q ⊗ Q_A. Small dense
factors are whitened (Q = I), so nothing is inverted and a singular Σ is an ordinary point. Serial and spatial
factors keep their sparse Q.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array, Sparse
from sommerpy.covariance.entries import Entries
from sommerpy.covariance.structure import Kronecker
from sommerpy.design.problem import Term
from sommerpy.engines.equations.patterns import Pattern, kronecker_gradient, kronecker_values, split_into
from sommerpy.engines.equations.storage import DenseStorage
from sommerpy.relationship.base import Latent


class LatentValues(NamedTuple):
    root: Array  # of L ⊗ I, on its pattern
    prior: Array  # of Q ⊗ Q_A, on its pattern
    log_det: float  # of Q ⊗ Q_A


class EquationSize(NamedTuple):
    """The dimensions of a system of equations, and its numbers of entries."""

    order: float  # of C
    width: float  # of the design
    in_C: float
    in_design: float
    in_dense_blocks: float  # the part of `in_C` that a dense A causes


def _coupled_pairs(root: Entries) -> int:
    """The number of entries in L'L."""
    L = Pattern.kronecker([root]).ones()
    height, width = L.shape
    is_full = L.nnz == height * width
    return width**2 if is_full else (L.T @ L).nnz


def _roots(covariance: Kronecker) -> list[Entries]:
    return [shape.latent.root for shape in covariance.shapes]


def _cores(covariance: Kronecker) -> list[Entries]:
    return [shape.latent.core.entries for shape in covariance.shapes]


@dataclass(frozen=True, eq=False)
class LatentTerm:
    """Attributes
    ----------
    template
        Σ at any point, for its patterns.
    folded
        B is multiplied into the design. Otherwise the design stays sparse, and the engine applies B itself.
    """

    term: Term
    template: Kronecker
    folded: bool = True

    @property
    def rank(self) -> int:
        """The number of latent coordinates: the columns of L."""
        return prod(root.shape[1] for root in _roots(self.template))

    def expected_size(self, may_factorise: bool = False) -> EquationSize:
        """Roughly what the term adds to the equations. The guess is better if A may be factorised to learn its form."""
        q, m = self.term.shape
        order, is_dense = self.term.relationship.latent_size()
        has_root = is_dense and order < m
        if may_factorise and is_dense:
            order = self._known_precision.shape[0]
            has_root = self.known.root is not None
        blocks_of_data = prod(_coupled_pairs(root) for root in _roots(self.template))
        blocks_of_prior = prod(len(core.values) for core in _cores(self.template))
        in_block = float(order) ** 2 if is_dense else float(order)
        in_C = max(blocks_of_data, blocks_of_prior) * in_block
        return EquationSize(
            order=self.rank * order,
            width=q * order,
            in_C=in_C,
            in_design=self.term.Z.nnz * order if has_root else self.term.Z.nnz,
            in_dense_blocks=in_C if is_dense else 0.0,
        )

    @cached_property
    def known(self) -> Latent:
        return self.term.relationship.latent()

    @cached_property
    def _known_precision(self) -> sparse.coo_array:
        """Q_A, written out where it is the identity."""
        if self.known.precision is not None:
            return self.known.precision.tocoo()
        B = self.known.root
        order = self.term.shape[1] if B is None else B.shape[1]
        return sparse.eye_array(order, format="coo")

    @property
    def _width(self) -> int:
        """The design's columns for each coordinate."""
        return self._known_precision.shape[0] if self.folded else self.term.shape[1]

    def design(self) -> Sparse:
        """Z (I ⊗ B), or Z."""
        Z = self.term.Z
        B = self.known.root
        if B is None or not self.folded:
            return Z
        q, m = self.term.shape
        by_coordinate = (Z[:, a * m : (a + 1) * m] for a in range(q))
        return sparse.hstack([sparse.csr_array(Z_a @ B) for Z_a in by_coordinate], format="csr")

    @cached_property
    def root_pattern(self) -> Pattern:
        return Pattern.kronecker([*_roots(self.template), Pattern.diagonal(self._width)])

    @cached_property
    def prior_pattern(self) -> Pattern:
        Q_A = self._known_precision
        known = Pattern(Q_A.row, Q_A.col, Q_A.shape)
        return Pattern.kronecker([*_cores(self.template), known])

    @property
    def is_negative(self) -> Array:
        """Marks the latent effects that stand for a negative eigenvalue of A."""
        return np.tile(self._known_precision.diagonal() < 0, self.rank)

    def _copies(self) -> list[float]:
        """How often each factor's determinant enters that of the prior."""
        return [self.prior_pattern.shape[0] / root.shape[1] for root in _roots(self.template)]

    def root_values(self, covariance: Kronecker) -> Array:
        """L ⊗ I, on its pattern."""
        return np.repeat(kronecker_values(_roots(covariance)), self._width)

    def at(self, covariance: Kronecker) -> LatentValues:
        Q = kronecker_values(_cores(covariance))
        log_dets = [shape.latent.core.log_det for shape in covariance.shapes]
        return LatentValues(
            root=self.root_values(covariance),
            prior=np.outer(Q, self._known_precision.data).ravel(),
            log_det=self.rank * self.known.log_det + np.dot(self._copies(), log_dets),
        )

    def traces(self, covariance: Kronecker, at_root: Array, at_prior: Array) -> Array:
        """The term's part of `Unknowns.traces`. Sums over the levels leave a gradient in L and one in Q."""
        Q_A = self._known_precision
        in_L = at_root.reshape(-1, self._width).sum(axis=1)
        in_Q = at_prior.reshape(-1, Q_A.nnz) @ Q_A.data
        through_L = 2 * kronecker_gradient(_roots(covariance), in_L)
        through_Q = kronecker_gradient(_cores(covariance), in_Q)
        gradients = [shape.latent.core.log_det_gradient for shape in covariance.shapes]
        of_prior = np.concatenate([copies * gradient for copies, gradient in zip(self._copies(), gradients)])
        return through_L + through_Q - of_prior


@dataclass(frozen=True, eq=False)
class Unknowns:
    """All the effects of a system of equations: `flat` ones with a flat prior, then the latent terms.

    With W₀ their constant design, Λ = diag(I, L ⊗ I, …) and W = W₀Λ, the system is C = W'R⁻¹W + prior.
    """

    flat: int
    terms: Sequence[LatentTerm]

    @cached_property
    def root_pattern(self) -> Pattern:
        roots = [term.root_pattern for term in self.terms]
        return Pattern.block_diagonal([Pattern.diagonal(self.flat), *roots])

    @cached_property
    def prior_pattern(self) -> Pattern:
        priors = [term.prior_pattern for term in self.terms]
        return Pattern.block_diagonal([Pattern.empty(self.flat), *priors])

    @property
    def is_indefinite(self) -> bool:
        return any(latent.term.relationship.is_indefinite for latent in self.terms)

    def dense_storage(self) -> DenseStorage:
        if not self.is_indefinite:
            return DenseStorage(self.prior_pattern)
        is_negative = np.concatenate([np.zeros(self.flat, dtype=bool), *(term.is_negative for term in self.terms)])
        return DenseStorage(self.prior_pattern, is_negative)

    @property
    def varying(self) -> tuple[Array, Array]:
        """The rows and columns of the entries of Λ that depend on the parameters."""
        return self.root_pattern.rows[self.flat :], self.root_pattern.columns[self.flat :]

    def at(self, covariances: Sequence[Kronecker]) -> LatentValues:
        parts = [LatentValues(root=np.ones(self.flat), prior=np.zeros(0), log_det=0.0)]
        parts += [term.at(sigma) for term, sigma in zip(self.terms, covariances)]
        return LatentValues(
            root=np.concatenate([part.root for part in parts]),
            prior=np.concatenate([part.prior for part in parts]),
            log_det=sum(part.log_det for part in parts),
        )

    def traces(self, covariances: Sequence[Kronecker], at_root: Array, at_prior: Array) -> list[Array]:
        """∂(log|C| − log|prior|) by term, from W₀'R⁻¹WC⁻¹ at the `varying` entries and C⁻¹ on the prior's pattern."""
        roots = split_into(at_root, [len(term.root_pattern) for term in self.terms])
        priors = split_into(at_prior, [len(term.prior_pattern) for term in self.terms])
        by_term = zip(self.terms, covariances, roots, priors)
        return [term.traces(sigma, root, prior) for term, sigma, root, prior in by_term]
