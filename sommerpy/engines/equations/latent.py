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
from sommerpy.engines.equations.patterns import Pattern, kronecker_gradient, kronecker_values
from sommerpy.relationship.base import Latent


class Values(NamedTuple):
    root: Array  # of L ⊗ I, on its pattern
    prior: Array  # of Q ⊗ Q_A, on its pattern
    log_det: float  # of Q ⊗ Q_A


class Size(NamedTuple):
    order: float
    width: float  # of the design
    in_C: float
    in_design: float
    in_dense_blocks: float  # the part of `in_C` that a dense A causes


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

    def expected_size(self, settled: bool = False) -> Size:
        """Roughly what the term adds to the equations. Unless `settled`, A is not factorised to learn its form."""
        order, is_dense = self.term.relationship.latent_size()
        has_root = is_dense and order < self.term.shape[1]
        if settled and is_dense:
            order, has_root = self._known_precision.shape[0], self.known.root is not None
        roots = [Pattern.kronecker([root]).ones() for root in _roots(self.template)]
        coupled = prod((L.T @ L).nnz if L.nnz < L.shape[0] * L.shape[1] else L.shape[1] ** 2 for L in roots)
        blocks = max(coupled, prod(len(core.values) for core in _cores(self.template)))
        in_C = blocks * float(order) ** (2 if is_dense else 1)
        in_design = self.term.Z.nnz * (order if has_root else 1)
        return Size(self.rank * order, self.term.shape[0] * order, in_C, in_design, in_C * is_dense)

    @cached_property
    def known(self) -> Latent:
        return self.term.relationship.latent()

    @cached_property
    def _known_precision(self) -> sparse.coo_array:
        root, precision, _ = self.known
        order = self.term.shape[1] if root is None else root.shape[1]
        return sparse.eye_array(order, format="coo") if precision is None else precision.tocoo()

    @property
    def _width(self) -> int:
        """The design's columns for each coordinate."""
        return self._known_precision.shape[0] if self.folded else self.term.shape[1]

    def design(self) -> Sparse:
        """Z (I ⊗ B), or Z."""
        Z, (q, m), B = self.term.Z, self.term.shape, self.known.root
        if B is None or not self.folded:
            return Z
        return sparse.hstack([sparse.csr_array(Z[:, a * m : (a + 1) * m] @ B) for a in range(q)], format="csr")

    @cached_property
    def root_pattern(self) -> Pattern:
        return Pattern.kronecker([*_roots(self.template), Pattern.diagonal(self._width)])

    @cached_property
    def prior_pattern(self) -> Pattern:
        known = self._known_precision
        return Pattern.kronecker([*_cores(self.template), Pattern(known.row, known.col, known.shape)])

    def _copies(self) -> list[float]:
        """How often each factor's determinant enters that of the prior."""
        return [self.prior_pattern.shape[0] / root.shape[1] for root in _roots(self.template)]

    def at(self, covariance: Kronecker) -> Values:
        log_dets = [shape.latent.core.log_det for shape in covariance.shapes]
        return Values(
            np.repeat(kronecker_values(_roots(covariance)), self._width),
            np.outer(kronecker_values(_cores(covariance)), self._known_precision.data).ravel(),
            self.rank * self.known.log_det + np.dot(self._copies(), log_dets),
        )

    def traces(self, covariance: Kronecker, at_root: Array, at_prior: Array) -> Array:
        TL = at_root.reshape(-1, self._width).sum(axis=1)
        H = at_prior.reshape(-1, self._known_precision.nnz) @ self._known_precision.data
        prior = np.concatenate([k * s.latent.core.log_det_gradient for k, s in zip(self._copies(), covariance.shapes)])
        return 2 * kronecker_gradient(_roots(covariance), TL) + kronecker_gradient(_cores(covariance), H) - prior


@dataclass(frozen=True, eq=False)
class Unknowns:
    """All the effects of a system of equations: `flat` ones with a flat prior, then the latent terms.

    With W₀ their constant design, Λ = diag(I, L ⊗ I, …) and W = W₀Λ, the system is C = W'R⁻¹W + prior.
    """

    flat: int
    terms: Sequence[LatentTerm]

    @cached_property
    def root_pattern(self) -> Pattern:
        return Pattern.block_diagonal([Pattern.diagonal(self.flat), *(term.root_pattern for term in self.terms)])

    @cached_property
    def prior_pattern(self) -> Pattern:
        nowhere = Pattern(np.zeros(0, dtype=int), np.zeros(0, dtype=int), (self.flat, self.flat))
        return Pattern.block_diagonal([nowhere, *(term.prior_pattern for term in self.terms)])

    @property
    def varying(self) -> tuple[Array, Array]:
        """The rows and columns of the entries of Λ that depend on the parameters."""
        return self.root_pattern.rows[self.flat :], self.root_pattern.columns[self.flat :]

    def at(self, covariances: Sequence[Kronecker]) -> Values:
        parts = [
            Values(np.ones(self.flat), np.zeros(0), 0.0),
            *(t.at(sigma) for t, sigma in zip(self.terms, covariances)),
        ]
        roots, priors, log_dets = zip(*parts)
        return Values(np.concatenate(roots), np.concatenate(priors), sum(log_dets))

    def traces(self, covariances: Sequence[Kronecker], at_root: Array, at_prior: Array) -> list[Array]:
        """∂(log|C| − log|prior|) by term, from W₀'R⁻¹WC⁻¹ at the `varying` entries and C⁻¹ on the prior's pattern."""
        roots = np.split(at_root, np.cumsum([len(term.root_pattern) for term in self.terms], dtype=int))
        priors = np.split(at_prior, np.cumsum([len(term.prior_pattern) for term in self.terms], dtype=int))
        return list(map(LatentTerm.traces, self.terms, covariances, roots, priors))
