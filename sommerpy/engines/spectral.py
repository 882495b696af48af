"""The spectral engine: one rotation by the eigenvectors of A, then any covariance across traits or environments.

Records are laid on a grid of m levels by t classes (traits, environments, replicates). The terms that live on that
grid give V₀ = Σ_g ⊗ A + Σ_e ⊗ I. With A = U diag(d) U', and Θ diagonalising Σ_g and Σ_e together,

    (Θ ⊗ U)' V₀ (Θ ⊗ U) = diag(g_k d_i + e_k).

Fixed effects, a flat-prior dummy for each empty cell, and any other term form a dense system C = W'V₀⁻¹W + prior, as
in Henderson's equations. An iteration costs mt·w² for w such columns, however many records there are.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
from scipy import linalg
from scipy.linalg import blas

from sommerpy.base.arrays import Array, count_within, number_rows
from sommerpy.covariance.structure import Kronecker
from sommerpy.design.problem import Problem, Term
from sommerpy.engines.base import ITERATIONS, Cost, Diagonals, Engine, Evaluation, Ineligible
from sommerpy.engines.equations.latent import LatentTerm, Unknowns
from sommerpy.engines.equations.patterns import determines, independent_groups, single_entries
from sommerpy.engines.equations.storage import CholeskyFactor, DenseStorage
from sommerpy.engines.equations.system import Equations
from sommerpy.linalg.cholesky import DenseCholesky
from sommerpy.linalg.products import gram, product
from sommerpy.linalg.rounding import EPSILON

EIGH = 10  # an eigendecomposition takes as long as this many times m³ flops of a product


class GridTerm(NamedTuple):
    """A term on the grid. `coordinate` and `z` are given for each record, or for each class."""

    position: int
    related: bool  # it joins Σ_g rather than Σ_e
    pairs: bool  # it correlates the records of a level
    coordinate: Array
    z: Array

    def weights(self) -> Array:
        return np.outer(self.z, self.z) if self.pairs else np.diag(self.z**2)

    def covariance(self, sigma: Kronecker) -> Array:
        factors = sigma.sample(self.coordinate[:, None], self.coordinate)
        return reduce(np.multiply, factors, self.weights())

    def traces(self, T: Array, sigma: Kronecker) -> Array:
        return sigma.contract(T * self.weights(), self.coordinate[:, None], self.coordinate)

    def at_records(self, records: Array) -> GridTerm:
        return self._replace(coordinate=self.coordinate[records], z=self.z[records])


class Spectrum(NamedTuple):
    """A = U diag(d) U', over the levels that have records."""

    d: Array
    U: Array


class GridLayout(NamedTuple):
    main: Term
    levels: Array  # those of the main term that have records
    cells: Array  # for each record, level · t + class
    t: int
    members: list[GridTerm]

    @property
    def shape(self) -> tuple[int, int]:
        """m and t."""
        return len(self.levels), self.t


def _main_term(problem: Problem) -> Term:
    """The term whose A is diagonalised: the largest that can be."""
    related = [term for term in problem.random if not term.relationship.is_identity]
    candidates = [term for term in related if (np.diff(term.Z.indptr) == 1).all()]
    if not candidates:
        raise Ineligible("The spectral engine needs a random term with Gu that gives each record exactly one effect.")
    return max(candidates, key=lambda term: term.Z.shape[1])


def _member(position: int, term: Term, main: Term, main_level: Array) -> GridTerm | None:
    """The term as it lies on the grid, or None if it does not."""
    entries = single_entries(term.Z)
    if entries is None:
        return None
    coordinate, own_level = np.divmod(entries.columns, term.shape[1])
    z = entries.values
    own_level = own_level[z != 0]
    main_level = main_level[z != 0]
    if term.relationship is main.relationship:
        if not np.array_equal(own_level, main_level):
            return None
        return GridTerm(position, related=True, pairs=True, coordinate=coordinate, z=z)
    if not term.relationship.is_identity:
        return None
    group_sizes = np.bincount(independent_groups(term, term.Z.indices))
    pairs = bool(group_sizes.max(initial=0) > 1)
    if pairs and not (determines(own_level, main_level) and determines(main_level, own_level)):
        return None
    return GridTerm(position, related=False, pairs=pairs, coordinate=coordinate, z=z)


def _classes(members: list[GridTerm], level: Array) -> Array:
    """Records of a class are alike in every term on the grid, and no two of them share a level."""
    kind = number_rows([key for member in members for key in (member.coordinate, member.z)])
    replicate = count_within(number_rows([kind, level]))
    return number_rows([kind, replicate])


@dataclass(frozen=True, eq=False)
class Spectral(Engine):
    name = "spectral"

    @cached_property
    def layout(self) -> GridLayout:
        problem = self.problem
        main = _main_term(problem)
        level = main.Z.indices % main.shape[1]
        found = [_member(position, term, main, level) for position, term in enumerate(problem.terms)]
        if not all(found[len(problem.random) :]):
            raise Ineligible(
                f"The spectral engine needs residuals that are correlated only within the levels of {main.label}."
            )
        members = [member for member in found if member]
        classes = _classes(members, level)
        _, first_records = np.unique(classes, return_index=True)
        levels, row = np.unique(level, return_inverse=True)
        t = len(first_records)
        by_class = [member.at_records(first_records) for member in members]
        return GridLayout(main, levels, row * t + classes, t, by_class)

    @cached_property
    def border(self) -> list[int]:
        """The positions of the terms that are not on the grid."""
        on_grid = {member.position for member in self.layout.members}
        return [position for position in range(len(self.problem.terms)) if position not in on_grid]

    @cached_property
    def unknowns(self) -> Unknowns:
        n, p = self.problem.X.shape
        m, t = self.layout.shape
        empty_cells = m * t - n
        terms = [self.problem.terms[position] for position in self.border]
        return Unknowns(p + empty_cells, [LatentTerm(term, term.template) for term in terms])

    def least_cost(self) -> Cost:
        if self.unknowns.is_indefinite:
            raise Ineligible("The spectral engine allows negative eigenvalues only in the Gu that it rotates by.")
        m, t = map(float, self.layout.shape)
        p = self.problem.X.shape[1]
        widths = [max(latent.expected_size().order, latent.term.Z.shape[1]) for latent in self.unknowns.terms]
        random = float(sum(widths))
        w = self.unknowns.flat + random

        once = EIGH * m**3 + 2 * m**2 * t * (random + p)
        gram = 2.5 * m * t * w**2
        factor = 2 * w**3
        whitening = (600 + 4 * t) * m * t * (w + t)
        solves = len(self.problem.parameters) * (4 * m * t * (m + w))
        return Cost(
            flops=once / ITERATIONS + gram + factor + whitening + solves,
            bytes=8 * (4 * m**2 + 4 * m * t * (w + t) + 4 * w**2),
        )

    @cached_property
    def spectrum(self) -> Spectrum:
        A = self.layout.main.relationship.block(self.layout.levels)
        d, U = linalg.eigh(A, driver="evd", check_finite=False)
        return Spectrum(d, U)

    def rotate(self, B: Array) -> Array:
        """Columns over the records, laid on the grid and rotated: levels × classes × columns."""
        m, t = self.layout.shape
        grid = np.zeros((m * t, B.shape[1]))
        grid[self.layout.cells] = B
        return _across_levels(self.spectrum.U.T, grid.reshape(m, t, -1))

    def unrotate(self, rotated: Array) -> Array:
        m, t, columns = rotated.shape
        grid = _across_levels(self.spectrum.U, rotated)
        return grid.reshape(m * t, columns)[self.layout.cells]

    @cached_property
    def W0(self) -> Array:
        """[X, dummies, the other terms], rotated."""
        m, t = self.layout.shape
        empty = np.setdiff1d(np.arange(m * t), self.layout.cells)
        levels, classes = np.divmod(empty, t)
        dummies = np.zeros((m, t, len(empty)))
        dummies[:, classes, np.arange(len(empty))] = self.spectrum.U[levels].T
        X = self.rotate(self.problem.X.toarray())
        others = [self.rotate(term.design().toarray()) for term in self.unknowns.terms]
        return np.concatenate([X, dummies, *others], axis=2)

    def at(self, covariances: tuple[Kronecker, ...]) -> SpectralEvaluation:
        return SpectralEvaluation(self, covariances)


def _across_levels(M: Array, grid: Array) -> Array:
    """M times the first axis of a grid of levels × classes × columns."""
    m, t, _ = grid.shape
    return product(M, grid.reshape(m, -1)).reshape(m, t, -1)


def _over_root(W: Array, factor: CholeskyFactor) -> Array:
    """H = W L⁻ᵀ, so that HH' = W C⁻¹ W' for C = LL'."""
    assert isinstance(factor, DenseCholesky)
    return blas.dtrsm(1.0, factor.L, W.T, lower=True).T if W.size else W


class SpectralEvaluation(Evaluation):
    def __init__(self, engine: Spectral, covariances: tuple[Kronecker, ...]) -> None:
        self.engine = engine
        self.problem = engine.problem
        self.covariances = covariances

        d = engine.spectrum.d
        members = engine.layout.members
        sigma_g = self._summed(member for member in members if member.related)
        sigma_e = self._summed(member for member in members if not member.related)
        # Their sum is the metric, since either may be singular.
        total = d.mean() * sigma_g + sigma_e
        _, Theta = linalg.eigh(sigma_g, total)
        g = np.einsum("ak,ab,bk->k", Theta, sigma_g, Theta)
        e = np.einsum("ak,ab,bk->k", Theta, sigma_e, Theta)
        variances = np.outer(d, np.maximum(g, 0.0)) + e
        if not (variances > 0).all():
            raise np.linalg.LinAlgError("V is singular.")
        self.whitener = Theta.T / np.sqrt(variances)[:, :, None]  # one t × t matrix for each rotated level
        log_det_grid = np.log(variances).sum() + len(d) * np.linalg.slogdet(total).logabsdet
        in_metric = len(d) * total.diagonal() @ np.square(Theta).sum(axis=1)  # ΘΘ' is its inverse
        self._grid_rounding = EPSILON * (in_metric + np.sum((1 + d.max() * g) / variances))

        unknowns = engine.unknowns
        self._border = [covariances[position] for position in engine.border]
        latent = unknowns.at(self._border)
        self.root = unknowns.root_pattern.matrix(latent.root)
        self.W0 = (self.whitener @ engine.W0).reshape(variances.size, -1)
        self.system = Equations(engine, DenseStorage(unknowns), gram(self.W0), self.root, latent)
        self.log_det = log_det_grid + self.system.log_det

    def _summed(self, members: Iterable[GridTerm]) -> Array:
        """The t × t covariance that these terms give the classes of a level."""
        return reduce(np.add, (member.covariance(self.covariances[member.position]) for member in members))

    @cached_property
    def rounding(self) -> float:
        return self._grid_rounding + self.system.rounding()

    def solve(self, B: Array, F: Array | None = None) -> tuple[Array, Array]:
        p = self.problem.X.shape[1]
        white = self.whitener @ self.engine.rotate(B)
        right = self.root.T @ product(self.W0.T, white.reshape(len(self.W0), -1))
        x = self.system.solve(right, F)
        white -= product(self.W0, self.root @ x).reshape(white.shape)
        r = self.engine.unrotate(self.whitener.mT @ white)
        return r, x[:p]

    def diagonals(self) -> Diagonals:
        """From each level's t × t block of P = V₀⁻¹ − HH', which is zero at empty cells."""
        layout = self.engine.layout
        m, t = layout.shape
        U = self.engine.spectrum.U
        H = _over_root(self.W0 @ self.root, self.system.factor)
        H = _across_levels(U, self.whitener.mT @ H.reshape(m, t, -1))
        V0_inverse = _across_levels(U**2, self.whitener.mT @ self.whitener)
        P = V0_inverse - H @ H.mT
        R = self._summed(member for member in layout.members if member.position >= len(self.problem.random))
        by_cell = Diagonals.of_blocks(P, R)
        return Diagonals(*(values.ravel()[layout.cells] for values in by_cell))

    def traces(self) -> Array:
        by_position = self._border_traces() | self._grid_traces()
        return np.concatenate([by_position[position] for position in sorted(by_position)])

    def _border_traces(self) -> dict[int, Array]:
        if not self.engine.border:
            return {}
        unknowns = self.engine.unknowns
        posterior = self.system.posterior(fitted=False)
        at_root = unknowns.root_pattern.in_own_order(posterior.at_root)
        traces = unknowns.traces(self._border, at_root, posterior.core_sums)
        return dict(zip(self.engine.border, traces))

    def _grid_traces(self) -> dict[int, Array]:
        """The t × t diagonal blocks of the rotated P, one for each level, are all that the grid's terms need."""
        m, t = self.engine.layout.shape
        W = self.W0 @ self.root if self.engine.border else self.W0
        H = _over_root(W[:, self.system.left_out :], self.system.objective).reshape(m, t, -1)
        blocks = self.whitener.mT @ (np.eye(t) - H @ H.mT) @ self.whitener
        with_A = np.tensordot(self.engine.spectrum.d, blocks, 1)
        with_identity = blocks.sum(axis=0)
        traces = {}
        for member in self.engine.layout.members:
            table = with_A if member.related else with_identity
            traces[member.position] = member.traces(table, self.covariances[member.position])
        return traces
