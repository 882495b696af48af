"""Random terms as they enter mixed-model equations.

With Σ = L Q⁻¹ L' and A = B Q_A⁻¹ B', the effects are u = (L ⊗ B) v, and v has the precision Q ⊗ Q_A. Small dense
factors are whitened (Q = I), so nothing is inverted and a singular Σ is an ordinary point. Serial and spatial
factors keep their sparse Q.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from math import prod
from typing import Literal, NamedTuple

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array, Matrix, Sparse, runs, spans
from sommerpy.covariance.entries import Entries
from sommerpy.covariance.structure import Kronecker
from sommerpy.design.problem import Term
from sommerpy.engines.equations.known_roots import KnownRoots, RootBlock
from sommerpy.engines.equations.patterns import Pattern, kronecker_gradient, kronecker_values, split_into
from sommerpy.relationship.base import Latent, SplitPrecision

Storage = Literal["dense", "sparse"]
Site = Literal["design", "root", "equations"]

FEW_RECORDS = 2  # for each level, up to which a root in the design is no larger than the root itself


class LatentValues(NamedTuple):
    root: Array  # of Λ, on its pattern
    cores: list[Array]  # the entries of each term's Q
    log_det: float  # of the prior


class EquationSize(NamedTuple):
    """The dimensions of a system of equations, and its numbers of entries."""

    order: float  # of C
    width: float  # of the design
    in_C: float
    in_design: float
    in_dense_blocks: float  # the part of `in_C` that a dense A causes
    in_roots: float = 0.0  # of the dense roots that are applied at every evaluation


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


class RootEntries(NamedTuple):
    """A term's part of Λ. Entry k is `weights[k]` times entry `of_L[k]` of L."""

    pattern: Pattern
    of_L: Array
    weights: Array | float
    kept: Array | None  # the latent effects that are its columns. None is all


@dataclass(frozen=True, eq=False)
class LatentTerm:
    """Attributes
    ----------
    template
        Σ at any point, for its patterns.
    storage
        That of the equations. Without one, B is multiplied into the design and no effect is left out.
    may_fold
        B may be multiplied into the design, where the levels have few records each.
    may_split
        The equations are only multiplied, so `known` may leave a block of A⁻¹ to `split`.
    """

    term: Term
    template: Kronecker
    storage: Storage | None = None
    may_fold: bool = True
    may_split: bool = False

    @cached_property
    def rank(self) -> int:
        """The number of latent coordinates: the columns of L."""
        return prod(root.shape[1] for root in _roots(self.template))

    @cached_property
    def reach(self) -> float:
        """The mean number of latent coordinates behind a coordinate."""
        return prod(len(root.values) / root.shape[0] for root in _roots(self.template))

    @cached_property
    def split(self) -> SplitPrecision | None:
        return self.term.relationship.split_precision() if self.may_split else None

    @cached_property
    def known(self) -> Latent:
        return self.term.relationship.latent() if self.split is None else Latent(None, self.split.sparse, np.nan)

    @cached_property
    def _known_order(self) -> int:
        return self.term.shape[1] if self.known.root is None else self.known.root.shape[1]

    @cached_property
    def _has_few_records(self) -> bool:
        Z = self.term.Z
        return self.may_fold and Z.nnz <= FEW_RECORDS * len(np.unique(Z.indices))

    def _is_thin(self, order: int) -> bool:
        return 2 * order <= self.term.shape[1]

    @cached_property
    def site(self) -> Site:
        """Where B is applied: once to the design, within Λ, or to the dense equations as a whole."""
        if self.storage is None or self.known.root is None or not self.term.relationship.latent_size().dense:
            return "design"
        suits_equations = self.storage == "dense" and not (self.may_fold and self._is_thin(self._known_order))
        if suits_equations:
            return "equations"
        return "design" if self._has_few_records else "root"

    @property
    def has_root_in_design(self) -> bool:
        return self.known.root is not None and self.site == "design"

    @cached_property
    def _is_white(self) -> bool:
        """Whether the prior is the identity, so that an effect without records can be left out."""
        cores = (shape.latent.core for shape in self.template.shapes)
        return self.term.relationship.is_identity and all(core.is_identity for core in cores)

    def expected_size(self, may_factorise: bool = False) -> EquationSize:
        """Roughly what the term adds to the equations. The guess is better if A may be factorised to learn its form."""
        q, m = self.term.shape
        in_Z = self.term.Z.nnz
        order, is_dense = self.term.relationship.latent_size() if self.split is None else (m, False)
        in_root = float(m) * order if is_dense and order < m else 0.0
        if may_factorise and is_dense and self.known.root is not None:
            order = self._known_order
            in_root = self.known.root.size
        folds = in_root > 0 and self._has_few_records and self._is_thin(order)
        blocks_of_data = prod(_coupled_pairs(root) for root in _roots(self.template))
        blocks_of_prior = prod(len(core.values) for core in _cores(self.template))
        in_block = float(order) ** 2 if is_dense else float(order)
        in_C = max(blocks_of_data, blocks_of_prior) * in_block
        unknowns = self.rank * order
        if self._is_white:
            in_C = min(in_C, in_Z * self.reach**2 * max(in_Z / self.term.Z.shape[0], 1))
            unknowns = len(self._informed)
        return EquationSize(
            order=unknowns,
            width=q * (order if folds else m),
            in_C=in_C,
            in_design=in_Z * order if folds else in_Z,
            in_dense_blocks=in_C if is_dense else 0.0,
            in_roots=0.0 if folds else self.rank * in_root,
        )

    def design(self) -> Sparse:
        """Z (I ⊗ B), or Z."""
        Z = self.term.Z
        B = self.known.root
        if not self.has_root_in_design:
            return Z
        q, m = self.term.shape
        by_coordinate = (Z[:, a * m : (a + 1) * m] for a in range(q))
        return sparse.hstack([sparse.csr_array(Z_a @ B) for Z_a in by_coordinate], format="csr")

    @cached_property
    def _informed(self) -> Array:
        """The latent effects that some record has. The roots are taken in turn, since their product may be vast."""
        effects = np.flatnonzero(np.bincount(self.term.Z.indices))
        faster = self.term.shape[1]
        for root in reversed(_roots(self.template)):
            L = Pattern.kronecker([root]).ones()
            leading, rest = np.divmod(effects, faster)
            slower, coordinate = np.divmod(leading, L.shape[0])
            counts = np.diff(L.indptr)[coordinate]
            latent = np.repeat(slower * L.shape[1], counts) + L.indices[runs(L.indptr[coordinate], counts)]
            effects = np.flatnonzero(np.bincount(latent * faster + np.repeat(rest, counts)))
            faster *= L.shape[1]
        return effects

    @cached_property
    def _root(self) -> RootEntries:
        L = Pattern.kronecker(_roots(self.template))
        weights: Array | float = 1.0
        over_levels = Pattern.diagonal(self._known_order if self.site == "design" else self.term.shape[1])
        if self.site == "root":
            B = sparse.coo_array(self.known.root)
            over_levels = Pattern(B.row, B.col, B.shape)
            weights = np.tile(B.data, len(L))
        whole = Pattern.kronecker([L, over_levels])
        of_L = np.repeat(np.arange(len(L), dtype=np.int32), len(over_levels))
        if self.storage is None or not self._is_white or len(self._informed) == whole.shape[1]:
            return RootEntries(whole, of_L, weights, None)
        kept = self._informed
        place = np.full(whole.shape[1], -1)
        place[kept] = np.arange(len(kept))
        stays = place[whole.columns] >= 0
        pattern = Pattern(whole.rows[stays], place[whole.columns[stays]], (whole.shape[0], len(kept)))
        return RootEntries(pattern, of_L[stays], weights, kept)

    @property
    def root_pattern(self) -> Pattern:
        return self._root.pattern

    def root_values(self, covariance: Kronecker) -> Array:
        return kronecker_values(_roots(covariance))[self._root.of_L] * self._root.weights

    @property
    def order(self) -> int:
        """The number of its equations."""
        return self.rank * self._known_order if self._root.kept is None else len(self._root.kept)

    @property
    def leaves_out(self) -> bool:
        """Whether latent effects without records are not among the equations."""
        return self._root.kept is not None

    def left_out_variances(self, covariance: Kronecker) -> Array | float:
        """The part of each effect's prior variance that comes from latent effects without records."""
        if self._root.kept is None:
            return 0.0
        pattern = self.root_pattern
        in_equations = np.bincount(pattern.rows, self.root_values(covariance) ** 2, pattern.shape[0])
        return np.maximum(self.term.prior_variances(covariance) - in_equations, 0.0)

    def from_scores(self, plain: sparse.csc_array) -> Matrix:
        """Rows over the first latent coordinates × levels, as rows over the columns of the term's Λ."""
        m = self.term.shape[1]
        rows = sparse.csr_array(plain)
        rows.resize(self.rank * m, plain.shape[1])
        if self._root.kept is not None:
            return rows[self._root.kept]
        if self.known.root is None or self.site == "equations":
            return rows
        blocks = (rows[k * m : (k + 1) * m] for k in range(self.rank))
        return sparse.vstack([sparse.csr_array(block.T @ self.known.root).T for block in blocks], format="csr")

    @cached_property
    def _known_precision(self) -> sparse.coo_array:
        """Q_A, written out where it is the identity."""
        if self.known.precision is None:
            return sparse.eye_array(self._known_order, format="coo")
        return sparse.coo_array(self.known.precision)

    @cached_property
    def _core_pattern(self) -> Pattern:
        return Pattern.kronecker(_cores(self.template))

    @cached_property
    def prior_pattern(self) -> Pattern:
        if self._root.kept is not None:
            return Pattern.diagonal(self.order)
        Q_A = self._known_precision
        return Pattern.kronecker([self._core_pattern, Pattern(Q_A.row, Q_A.col, Q_A.shape)])

    def prior_values(self, core: Array) -> Array:
        """Q ⊗ Q_A on its pattern, from the entries of Q."""
        if self._root.kept is not None:
            return np.ones(self.order)
        return np.outer(core, self._known_precision.data).ravel()

    def core_sums(self, at_prior: Array) -> Array:
        """tr(S_kl Q_A) for each entry (k, l) of Q, from S on the prior's pattern."""
        if self._root.kept is not None:
            return np.bincount(self._root.kept // self._known_order, at_prior, self.rank)
        Q_A = self._known_precision
        return at_prior.reshape(-1, Q_A.nnz) @ Q_A.data

    def _blocks(self, C: Array) -> list[Array]:
        """Views of the term's part of a dense matrix, one for each entry of Q."""
        by_coordinate = spans(self.order, self._known_order)
        return [C[by_coordinate[k], by_coordinate[j]] for k, j in zip(*self._core_pattern.positions)]

    def add_dense_prior(self, C: Array, core: Array) -> None:
        Q_A = self.known.precision
        if not isinstance(Q_A, np.ndarray):
            C[self.prior_pattern.positions] += self.prior_values(core)
            return
        for block, weight in zip(self._blocks(C), core):
            block += Q_A if weight == 1 else weight * Q_A

    def dense_core_sums(self, S: Array) -> Array:
        Q_A = self.known.precision
        if not isinstance(Q_A, np.ndarray):
            return self.core_sums(S[self.prior_pattern.positions])
        return np.array([np.einsum("ij,ij->", block, Q_A) for block in self._blocks(S)])

    @property
    def is_negative(self) -> Array:
        """Marks the latent effects that stand for a negative eigenvalue of A."""
        if not self.term.relationship.is_indefinite:
            return np.zeros(self.order, dtype=bool)
        return np.tile(self._known_precision.diagonal() < 0, self.rank)

    def _copies(self) -> list[float]:
        """How often each factor's determinant enters that of the prior."""
        return [self.rank * self._known_order / root.shape[1] for root in _roots(self.template)]

    def log_det(self, covariance: Kronecker) -> float:
        """Of Q ⊗ Q_A."""
        of_factors = [shape.latent.core.log_det for shape in covariance.shapes]
        return self.rank * self.known.log_det + np.dot(self._copies(), of_factors)

    def traces(self, covariance: Kronecker, at_root: Array, in_Q: Array) -> Array:
        """The term's part of `Unknowns.traces`. Sums over the levels leave a gradient in L and one in Q."""
        roots = _roots(covariance)
        in_L = np.bincount(self._root.of_L, at_root * self._root.weights, prod(len(root.values) for root in roots))
        through_L = 2 * kronecker_gradient(roots, in_L)
        through_Q = kronecker_gradient(_cores(covariance), in_Q)
        gradients = [shape.latent.core.log_det_gradient for shape in covariance.shapes]
        of_prior = np.concatenate([copies * gradient for copies, gradient in zip(self._copies(), gradients)])
        return through_L + through_Q - of_prior


@dataclass(frozen=True, eq=False)
class Unknowns:
    """All the effects of a system of equations: `flat` ones with a flat prior, then the latent terms.

    With W₀ their constant design, Λ = diag(I, L ⊗ I, …) and W = W₀Λ, the system is C = W'R⁻¹W + prior. A dense root
    that is neither in W₀ nor in Λ is applied to W'R⁻¹W, by `known_roots`.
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

    @cached_property
    def spans(self) -> list[slice]:
        """Each term's equations."""
        ends = np.cumsum([self.flat, *(term.order for term in self.terms)])
        return [slice(first, end) for first, end in pairwise(ends)]

    @cached_property
    def known_roots(self) -> KnownRoots | None:
        if not any(term.site == "equations" for term in self.terms):
            return None
        blocks = [RootBlock.of(self.flat)]
        for term in self.terms:
            blocks += (
                [RootBlock.of(term.known.root)] * term.rank if term.site == "equations" else [RootBlock.of(term.order)]
            )
        return KnownRoots(blocks)

    @property
    def is_indefinite(self) -> bool:
        return any(latent.term.relationship.is_indefinite for latent in self.terms)

    @property
    def is_negative(self) -> Array:
        return np.concatenate([np.zeros(self.flat, dtype=bool), *(term.is_negative for term in self.terms)])

    def at(self, covariances: Sequence[Kronecker]) -> LatentValues:
        pairs = list(zip(self.terms, covariances))
        return LatentValues(
            root=np.concatenate([np.ones(self.flat), *(term.root_values(sigma) for term, sigma in pairs)]),
            cores=[kronecker_values(_cores(sigma)) for _, sigma in pairs],
            log_det=sum(term.log_det(sigma) for term, sigma in pairs),
        )

    def traces(self, covariances: Sequence[Kronecker], at_root: Array, core_sums: list[Array]) -> list[Array]:
        """∂(log|C| − log|prior|) by term, from W₀'R⁻¹WC⁻¹ on the pattern of Λ and each term's `core_sums`."""
        _, *roots = split_into(at_root, [self.flat, *(len(term.root_pattern) for term in self.terms)])
        by_term = zip(self.terms, covariances, roots, core_sums)
        return [term.traces(sigma, root, in_Q) for term, sigma, root, in_Q in by_term]

    def from_scores(self, number: int, plain: sparse.csc_array) -> Sparse:
        """`LatentTerm.from_scores` for one term, among zeros for the other columns of Λ."""
        widths = [self.flat, *(term.root_pattern.shape[1] for term in self.terms)]
        parts = [sparse.csr_array((width, plain.shape[1])) for width in widths]
        parts[1 + number] = self.terms[number].from_scores(plain)
        return sparse.vstack(parts, format="csr")
