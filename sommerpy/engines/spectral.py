"""The spectral engine: one rotation by the eigenvectors of A, then any covariance across traits or environments.

Records are laid on a grid of m levels by t classes (traits, environments, replicates). The terms that live on that
grid give V₀ = Σ_g ⊗ A + Σ_e ⊗ I. With A = U diag(d) U', and Θ diagonalising Σ_g and Σ_e together,

    (Θ ⊗ U)' V₀ (Θ ⊗ U) = diag(g_k d_i + e_k).

Fixed effects, a flat-prior dummy for each empty cell, and any other term form a dense system C = W'V₀⁻¹W + prior, as
in Henderson's equations. An iteration costs m·w² for w such columns that lie in one class each, or mt·w² at most.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from sommerpy.base.arrays import Array, Sparse, count_within, indicators, number_rows, panels, unit_columns
from sommerpy.covariance.structure import Kronecker
from sommerpy.design.problem import Problem, Term
from sommerpy.design.variates import Variates
from sommerpy.engines.base import ITERATIONS, Cost, Diagonals, Engine, Evaluation, Ineligible
from sommerpy.engines.equations.latent import LatentTerm, Unknowns
from sommerpy.engines.equations.patterns import determines, independent_groups, single_entries
from sommerpy.engines.equations.storage import DenseStorage
from sommerpy.engines.equations.system import Equations
from sommerpy.engines.rotated import RotatedColumns
from sommerpy.linalg.cholesky import DenseCholesky
from sommerpy.linalg.products import product
from sommerpy.linalg.rounding import EPSILON

EIGH = 10  # an eigendecomposition takes as long as this many times m³ flops of a product
WEIGHING = 100  # and so does the weighing of one entry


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
    cells: Array  # for each record, class · m + level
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
        if problem.working_weights is not None:
            raise Ineligible("The spectral engine needs records whose variances repeat, and these have their own.")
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
        return GridLayout(main, levels, classes * len(levels) + row, t, by_class)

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
        random = [max(latent.expected_size().order, latent.term.Z.shape[1]) for latent in self.unknowns.terms]
        w = self.unknowns.flat + float(sum(random))
        count = len(self.problem.parameters)
        dummies = m * t - len(self.problem.y)
        filled = self._pieces(self.problem.X, 1)
        filled += sum(self._pieces(latent.term.Z, latent.term.shape[1]) for latent in self.unknowns.terms)
        pieces = filled + dummies
        variates = self._variate_pieces()

        once = EIGH * m**3 + 2 * m**2 * filled
        gram_and_blocks = m * pieces * (3 * w + WEIGHING * t)
        factor = 1.5 * w**3 + 1000 * w**2
        by_level = 50 * m * t**2 * (t + 20)
        information = m * variates * (2 * m + 2 * count + 1.5 * WEIGHING * t) + 2 * m * pieces * count
        return Cost(
            flops=once / ITERATIONS + gram_and_blocks + factor + by_level + information,
            bytes=8 * (4 * m**2 + 4 * m * pieces + 10 * m * variates + 8 * m * t**2 + 10 * w**2),
            kept=8 * (m * pieces + 2 * m * t**2 + 2 * w**2),
        )

    def _pieces(self, design: Sparse, levels: int) -> float:
        """At most how many pieces a design has, whose columns come in runs of this many levels."""
        entries = design.tocoo()
        classes = self.layout.cells[entries.row] // self.layout.shape[0]
        return float(levels * len(np.unique(entries.col // levels * self.layout.t + classes)))

    def _variate_pieces(self) -> float:
        """A parameter on the grid reaches the classes of the coordinates that it moves, and any other all."""
        t = self.layout.t
        total = float(sum(t * len(self.problem.terms[position].structure.parameters) for position in self.border))
        for member in self.layout.members:
            term = self.problem.terms[member.position]
            moved = term.template.derivative_rows(np.ones((term.shape[0], 1))).levels
            total += np.bincount(member.coordinate, member.z != 0, term.shape[0])[moved].sum().item()
        return total

    @cached_property
    def spectrum(self) -> Spectrum:
        A = self.layout.main.relationship.block(self.layout.levels)
        d, U = linalg.eigh(A, driver="evd", check_finite=False)
        return Spectrum(d, np.ascontiguousarray(U))

    def rotate(self, B: Array) -> Array:
        """Columns over the records, laid on the grid and rotated: classes × levels × columns."""
        m, t = self.layout.shape
        grid = np.zeros((t * m, B.shape[1]))
        grid[self.layout.cells] = B
        return _across_levels(self.spectrum.U.T, grid.reshape(t, m, -1))

    def unrotate(self, rotated: Array) -> Array:
        t, m, columns = rotated.shape
        grid = _across_levels(self.spectrum.U, rotated)
        return grid.reshape(t * m, columns)[self.layout.cells]

    @cached_property
    def W0(self) -> RotatedColumns:
        """[X, dummies, the other terms]."""
        m, t = self.layout.shape
        cells = np.arange(t * m)
        to_grid = indicators(self.layout.cells, t * m).T
        dummies = indicators(np.setdiff1d(cells, self.layout.cells), t * m).T
        others = [to_grid @ term.design() for term in self.unknowns.terms]
        return RotatedColumns.of(sparse.hstack([to_grid @ self.problem.X, dummies, *others]), cells, self.spectrum.U, t)

    def at(self, covariances: tuple[Kronecker, ...], weights: Array | None = None) -> SpectralEvaluation:
        return SpectralEvaluation(self, covariances)


def _across_levels(M: Array, grid: Array) -> Array:
    """M times the middle axis of a grid of classes × levels × columns."""
    t, m, _ = grid.shape
    return product(M, grid.swapaxes(0, 1).reshape(m, -1)).reshape(m, t, -1).swapaxes(0, 1)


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
        self.blocks = self.whitener.mT @ self.whitener  # of V₀⁻¹
        self.Omega = np.ascontiguousarray(self.blocks.transpose(1, 2, 0))
        log_det_grid = np.log(variances).sum() + len(d) * np.linalg.slogdet(total).logabsdet
        in_metric = len(d) * total.diagonal() @ np.square(Theta).sum(axis=1)  # ΘΘ' is its inverse
        self._grid_rounding = EPSILON * (in_metric + np.sum((1 + d.max() * g) / variances))

        unknowns = engine.unknowns
        self._border = [covariances[position] for position in engine.border]
        latent = unknowns.at(self._border)
        self.root = unknowns.root_pattern.matrix(latent.root)
        self.system = Equations(engine, DenseStorage(unknowns), engine.W0.gram(self.Omega), self.root, latent)
        self.log_det = log_det_grid + self.system.log_det

    def _summed(self, members: Iterable[GridTerm]) -> Array:
        """The t × t covariance that these terms give the classes of a level."""
        return reduce(np.add, (member.covariance(self.covariances[member.position]) for member in members))

    @cached_property
    def rounding(self) -> float:
        return self._grid_rounding + self.system.rounding()

    def _weigh(self, grid: Array) -> Array:
        """V₀⁻¹ times a rotated grid."""
        return (self.whitener.mT @ (self.whitener @ grid.swapaxes(0, 1))).swapaxes(0, 1)

    def solve(self, B: Array, F: Array | None = None) -> tuple[Array, Array]:
        W0 = self.engine.W0
        rotated = self.engine.rotate(B)
        x = self.system.solve(self.root.T @ W0.inner(self._weigh(rotated)), F)
        r = self.engine.unrotate(self._weigh(rotated - W0.times(self.root @ x)))
        return r, x[: self.problem.X.shape[1]]

    def information(self, variates: Variates) -> Array:
        engine = self.engine
        B = variates.toarray() if variates.scores else variates.records
        rotated = RotatedColumns.of(B, engine.layout.cells, engine.spectrum.U, engine.layout.t)
        right = self.root.T @ engine.W0.cross(rotated, self.Omega)
        return rotated.gram(self.Omega) - self.system.sandwich(right)

    def diagonals(self) -> Diagonals:
        """From each level's t × t block of P = V₀⁻¹ − HH', which is zero at empty cells. H = V₀⁻¹WL⁻ᵀ for C = LL'."""
        engine = self.engine
        layout = engine.layout
        m, t = layout.shape
        U = engine.spectrum.U
        factor = self.system.factor
        assert isinstance(factor, DenseCholesky)
        P = product(U**2, self.blocks.reshape(m, -1)).reshape(m, t, t)
        order = len(factor.L)
        for part in panels(order, m * t):
            columns = linalg.solve_triangular(factor.L, unit_columns(order, part), lower=True, trans="T")
            H = _across_levels(U, self._weigh(engine.W0.times(self.root @ columns))).swapaxes(0, 1)
            P -= H @ H.mT
        R = self._summed(member for member in layout.members if member.position >= len(self.problem.random))
        by_cell = Diagonals.of_blocks(P, R)
        return Diagonals(*(values.T.ravel()[layout.cells] for values in by_cell))

    def traces(self) -> Array:
        unknowns = self.engine.unknowns
        posterior = self.system.posterior(fitted=True)
        at_root = unknowns.root_pattern.in_own_order(posterior.at_root)
        border = unknowns.traces(self._border, at_root, posterior.core_sums)
        by_position = dict(zip(self.engine.border, border)) | self._grid_traces(posterior.fitted)
        return np.concatenate([by_position[position] for position in sorted(by_position)])

    def _grid_traces(self, S: Array) -> dict[int, Array]:
        """The t × t diagonal blocks of the rotated P, one for each level, are all that the grid's terms need."""
        fitted = np.ascontiguousarray(self.engine.W0.blocks(S).transpose(2, 0, 1))
        P = self.blocks - self.blocks @ fitted @ self.blocks
        with_A = np.tensordot(self.engine.spectrum.d, P, 1)
        with_identity = P.sum(axis=0)
        traces = {}
        for member in self.engine.layout.members:
            table = with_A if member.related else with_identity
            traces[member.position] = member.traces(table, self.covariances[member.position])
        return traces
