"""One factorised system C = A'MA + prior, and the evaluations that rest on one.

M = W₀'V₀⁻¹W₀ is the gram matrix of a constant design against whatever part V₀ of V is not among the unknowns, and A
holds the roots of the terms. With W = W₀A,

    C x = W'V₀⁻¹B − [F; 0],    r = V₀⁻¹(B − Wx),    b = x[:p]

Working variates need only forward solves. For w = b + Wa, with the prior precision Q,

    w'Pw = b'V₀⁻¹b + a'Qa − ‖L⁻¹(W'V₀⁻¹b − Qa)‖²
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import PANEL_BYTES, Array, Matrix, Sparse, dense, entry_rows, panels
from sommerpy.covariance.forms import within_levels
from sommerpy.covariance.structure import Kronecker
from sommerpy.design.problem import Problem
from sommerpy.design.variates import Variates
from sommerpy.engines.base import Counters, Engine, Evaluation
from sommerpy.engines.equations.congruence import sample
from sommerpy.engines.equations.groups import GroupPrior
from sommerpy.engines.equations.latent import LatentValues
from sommerpy.engines.equations.patterns import pairs_within
from sommerpy.engines.equations.storage import DenseStorage, SparseStorage
from sommerpy.linalg.products import product
from sommerpy.linalg.rounding import log_det_rounding

KEPT_ENTRIES = 2e7  # an inverse up to this size outlives the traces, for what is asked after the fit


def sandwich_bytes(problem: Problem, order: float) -> float:
    """Of the forward solves for the variates, in equations of this order."""
    return 2 * min(8.0 * order * len(problem.parameters), 4 * PANEL_BYTES)


class Posterior(NamedTuple):
    """What the traces need of S = C⁻¹."""

    at_root: Array  # MAS, at the entries of A
    fitted: Matrix  # ASA', on the pattern of M
    core_sums: list[Array]
    explained: float  # tr(S A'MA)
    of_groups: dict[int, Array]  # by term, the traces through Δ


class Equations:
    """C, factorised. The *objective* part is all of it under REML, and leaves out the fixed effects under ML.

    All that goes in and comes out is over the columns of A, whatever roots the storage applies.
    """

    def __init__(
        self,
        engine: Engine,
        storage: DenseStorage | SparseStorage,
        M: Matrix,
        A: Sparse,
        latent: LatentValues,
        groups: Sequence[GroupPrior] = (),
    ):
        self.storage = storage
        self.M = M
        self.A = A
        self.groups = groups
        self._cores = latent.cores
        self._kept: Matrix | None = None
        self._roots = storage.unknowns.known_roots
        p = engine.problem.X.shape[1]
        self.left_out = 0 if engine.reml else p

        C = storage.assemble(storage.congruence.forward(A, M), latent.cores, [g.matrix(A.shape[1]) for g in groups])
        self._diagonal = storage.diagonal(C)
        self._diagonal[:p] = 0.0  # collinear fixed effects cost every route the same
        part = storage.factorise(C, self.left_out) if self.left_out else None
        self._whole = storage.factorise(C)
        self._part = part or self._whole
        self.factor = self._whole.factor
        self.log_det = self._part.factor.log_det - latent.log_det

    def rounding(self) -> float:
        return log_det_rounding(self._diagonal, self.factor.sandwich)

    def _to_latent(self, right: Matrix) -> Matrix:
        return right if self._roots is None else self._roots.to_latent(dense(right.T)).T

    def solve(self, right: Array, F: Array | None = None) -> Array:
        """C⁻¹(right − [F; 0]), overwriting `right`."""
        if F is not None:
            right[: len(F)] -= F
        x = self.factor.solve(self._to_latent(right))
        return x if self._roots is None else self._roots.to_levels(x.T).T

    def sandwich(self, right: Matrix) -> Array:
        """right' C⁻¹ right."""
        return self.factor.sandwich(self._to_latent(right))

    def row_forms(self, rows: Sparse) -> Array:
        """diag(rows C⁻¹ rows'): from the inverse where it has the entries and a row needs few, and else by solves."""
        lengths = np.diff(rows.indptr).astype(float)
        is_read = lengths**2 <= rows.shape[1]
        if is_read.any() and isinstance(self.storage, SparseStorage):
            is_read[is_read] = _pairs_in_pattern(rows[is_read], self.storage.pattern) == lengths[is_read] ** 2
        forms = np.empty(len(lengths))
        read = np.flatnonzero(is_read)
        if len(read):
            forms[read] = sample(rows, self.inverse, read, read)
        solved = np.flatnonzero(~is_read)
        for part in panels(len(solved), rows.shape[1]):
            some = rows[solved[part]]
            forms[solved[part]] = some.multiply(self.solve(some.T.toarray()).T).sum(axis=1)
        return forms

    def _over_levels(self, S: Matrix) -> Matrix:
        return S if self._roots is None else self._roots.expand(S)

    @cached_property
    def inverse(self) -> Matrix:
        return self._over_levels(self._whole.invert())

    def fitted(self) -> Matrix:
        """`Posterior.fitted` alone. The inverse is kept for `posterior`, which is likely to follow."""
        self._kept = self._part.invert()
        return self.storage.congruence.backward(self.A, self.M, self._over_levels(self._kept), of_A=False).on_M

    def posterior(self, fitted: bool) -> Posterior:
        """For the objective part. `fitted` is left empty unless it is asked for."""
        S = self._part.invert() if self._kept is None else self._kept
        self._kept = None
        core_sums = self.storage.core_sums(S)
        in_prior = sum(core @ sums for core, sums in zip(self._cores, core_sums))
        explained = S.shape[0] - self.left_out - in_prior
        S = self._over_levels(S)
        of_groups = {}
        for group in self.groups:
            of_groups[group.part.term], in_delta = group.traces(S)
            explained -= in_delta
        if not self.left_out and S.size <= KEPT_ENTRIES:
            self.inverse = S
        gradients = self.storage.congruence.backward(self.A, self.M, S, of_M=fitted)
        return Posterior(*gradients, core_sums, explained, of_groups)


def _pairs_in_pattern(rows: Sparse, pattern: Sparse) -> Array:
    """For each row, how many pairs of its entries the pattern has."""
    row_of = entry_rows(rows)
    first, second = pairs_within(row_of)
    found = pattern[rows.indices[first], rows.indices[second]] != 0 if len(first) else first
    return np.bincount(row_of[first], found, rows.shape[0])


class EquationEvaluation(Evaluation):
    """Attributes
    ----------
    W0, root
        W₀ and Λ. W₀ may have more rows than there are records.
    latent_of
        For the position of a term whose first latent coordinates are its factor scores, its number among the unknowns.
    """

    system: Equations
    W0: Matrix
    root: Sparse
    latent_of: dict[int, int]

    @abstractmethod
    def weigh(self, B: Matrix) -> Matrix:
        """V₀⁻¹B, which is sparse if B is."""

    @cached_property
    def rounding(self) -> float:
        return self.system.rounding()

    def _padded(self, B: Matrix) -> Matrix:
        extra = self.W0.shape[0] - B.shape[0]
        if not extra:
            return B
        if sparse.issparse(B):
            return sparse.vstack([B.tocsr(), sparse.csr_array((extra, B.shape[1]))], format="csr")
        return np.pad(B, ((0, extra), (0, 0)))

    def solve(self, B: Array, F: Array | None = None) -> tuple[Array, Array]:
        n, p = self.problem.X.shape
        B = self._padded(B)
        W0, root = self._with_records if B.shape[1] > 1 else (self.W0, self.root)
        x = self.system.solve(root.T @ (W0.T @ self.weigh(B)), F)
        r = self.weigh(B - W0 @ (root @ x))
        return r[:n], x[:p]

    @cached_property
    def _with_records(self) -> tuple[Matrix, Sparse]:
        """W₀ and Λ without the effects that no record has, where those are most."""
        W0 = self.W0
        if not sparse.issparse(W0) or W0.shape[1] < W0.nnz:
            return W0, self.root
        used = np.unique(W0.indices)
        return W0[:, used], self.root[used]

    def information(self, variates: Variates) -> Array:
        if any(part.position not in self.latent_of for part in variates.scores):
            return super().information(variates)
        B = self._padded(variates.records)
        weighed = self.weigh(B)
        total = dense(B.T @ weighed) if sparse.issparse(B) else product(B.T, weighed)
        right = self.root.T @ (self.W0.T @ weighed)
        for part in variates.scores:
            total += dense(part.plain.T @ part.a)
            right = right - self.system.storage.unknowns.from_scores(self.latent_of[part.position], part.plain)
        return total - self.system.sandwich(right)

    def fixed_covariance(self, F: Array) -> Array:
        p = len(F)
        return self.system.solve(np.pad(F, ((0, self.root.shape[1] - p), (0, 0))).astype(float))[:p]

    def fixed_variances(self) -> Array:
        return self.system.inverse.diagonal()[: self.problem.X.shape[1]]

    def _rows_of(self, number: int) -> Array:
        """The rows of Λ that belong to one term of the unknowns."""
        unknowns = self.system.storage.unknowns
        heights = [term.root_pattern.shape[0] for term in unknowns.terms]
        return unknowns.flat + sum(heights[:number]) + np.arange(heights[number])

    def _latent_pev(self, number: int, covariance: Kronecker) -> Array | None:
        """That of one term of the unknowns. None where its root is in the design."""
        term = self.system.storage.unknowns.terms[number]
        if term.has_root_in_design:
            return None
        rows = self._rows_of(number)
        return sample(self.root, self.system.inverse, rows, rows) + term.left_out_variances(covariance)

    def _over_design(self, fixed: Sparse, random: Sequence[Sparse | None]) -> Sparse | None:
        """Rows of weights over the columns of W₀, from those of each term of the unknowns.

        None where a term's root is in the design.
        """
        unknowns = self.system.storage.unknowns
        count = fixed.shape[0]
        parts = [fixed, sparse.csr_array((count, unknowns.flat - fixed.shape[1]))]
        for term, L in zip(unknowns.terms, random):
            if L is not None and term.has_root_in_design:
                return None
            parts.append(sparse.csr_array((count, term.root_pattern.shape[0])) if L is None else L)
        return sparse.hstack(parts, format="csr")

    def _left_out_forms(self, random: Sequence[Sparse | None], covariances: Sequence[Kronecker]) -> Array | float:
        """The part of each row's prior variance that comes from latent effects without records."""
        total: Array | float = 0.0
        for number, (term, L, sigma) in enumerate(zip(self.system.storage.unknowns.terms, random, covariances)):
            if L is not None and term.leaves_out:
                in_equations = (L @ self.root[self._rows_of(number)]).power(2).sum(axis=1)
                total += within_levels(L, sigma) - in_equations
        return total

    def counters(self) -> Counters:
        storage = self.system.storage
        if isinstance(storage, DenseStorage):
            return {}
        analysis = storage.analysis()
        return {"factor": {"flops": float(analysis.flops), "entries": int(analysis.entries)}}
