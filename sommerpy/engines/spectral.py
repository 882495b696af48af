"""The spectral engine: one rotation by the eigenvectors of A, then any covariance across traits or environments.

Records are laid on a grid of m levels by t classes (traits, environments, replicates). The terms that live on that
grid give V₀ = Σ_g ⊗ A + Σ_e ⊗ I. With A = U diag(d) U', and Θ diagonalising Σ_g and Σ_e together,

    (Θ ⊗ U)' V₀ (Θ ⊗ U) = diag(g_k d_i + e_k).

Fixed effects, a flat-prior dummy for each empty cell, and any other term form a dense system C = W'V₀⁻¹W + prior, as
in Henderson's equations. An iteration costs mt·w² for w such columns, however many records there are.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse
from scipy.linalg import blas

from sommerpy.base.arrays import Array
from sommerpy.covariance.structure import Kronecker
from sommerpy.design.problem import Term
from sommerpy.engines.base import ITERATIONS, Cost, Diagonals, Engine, Evaluation, Ineligible
from sommerpy.engines.equations.latent import LatentTerm, Unknowns
from sommerpy.engines.equations.patterns import (
    count_within,
    determines,
    independent_groups,
    number_rows,
    single_entries,
)
from sommerpy.engines.equations.storage import DenseStorage, Equations
from sommerpy.linalg.products import gram, product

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
        return reduce(np.multiply, sigma.sample(self.coordinate[:, None], self.coordinate), self.weights())

    def traces(self, T: Array, sigma: Kronecker) -> Array:
        return sigma.contract(T * self.weights(), self.coordinate[:, None], self.coordinate)


class Layout(NamedTuple):
    main: Term
    levels: Array  # those of the main term that have records
    cells: Array  # for each record, level · t + class
    t: int
    members: list[GridTerm]


def _member(position: int, term: Term, main: Term, level: Array) -> GridTerm | None:
    if not (entries := single_entries(term.Z)):
        return None
    (coordinate, own), z = np.divmod(entries[0], term.shape[1]), entries[1]
    own, level = own[z != 0], level[z != 0]
    if term.relationship is main.relationship:
        return GridTerm(position, True, True, coordinate, z) if np.array_equal(own, level) else None
    if not term.relationship.is_identity:
        return None
    if np.bincount(independent_groups(term, term.Z.indices)).max(initial=0) <= 1:
        return GridTerm(position, False, False, coordinate, z)
    return GridTerm(position, False, True, coordinate, z) if determines(own, level) and determines(level, own) else None


@dataclass(frozen=True, eq=False)
class Spectral(Engine):
    name = "spectral"

    @cached_property
    def layout(self) -> Layout:
        problem = self.problem
        mains = [t for t in problem.random if not t.relationship.is_identity and (np.diff(t.Z.indptr) == 1).all()]
        if not mains:
            raise Ineligible(
                "The spectral engine needs a random term with Gu that gives each record exactly one effect."
            )
        main = max(mains, key=lambda term: term.Z.shape[1])
        level = main.Z.indices % main.shape[1]
        found = [_member(position, term, main, level) for position, term in enumerate(problem.terms)]
        if not all(found[len(problem.random) :]):
            raise Ineligible(
                f"The spectral engine needs residuals that are correlated only within the levels of {main.label}."
            )
        members = [member for member in found if member]
        classes = number_rows([key for member in members for key in (member.coordinate, member.z)])
        classes = number_rows([classes, count_within(number_rows([classes, level]))])
        first, (levels, level) = np.unique(classes, return_index=True)[1], np.unique(level, return_inverse=True)
        members = [member._replace(coordinate=member.coordinate[first], z=member.z[first]) for member in members]
        return Layout(main, levels, level * len(first) + classes, len(first), members)

    @cached_property
    def border(self) -> list[int]:
        """The positions of the terms that are not on the grid."""
        return sorted(set(range(len(self.problem.terms))) - {member.position for member in self.layout.members})

    @cached_property
    def unknowns(self) -> Unknowns:
        (n, p), terms = self.problem.X.shape, [self.problem.terms[position] for position in self.border]
        return Unknowns(p + len(self.layout.levels) * self.layout.t - n, [LatentTerm(t, t.template) for t in terms])

    def least_cost(self) -> Cost:
        m, t = float(len(self.layout.levels)), self.layout.t
        w = self.unknowns.flat + float(
            sum(max(term.expected_size().order, term.term.Z.shape[1]) for term in self.unknowns.terms)
        )
        once = EIGH * m**3 + 2 * m**2 * t * (w - self.unknowns.flat + self.problem.X.shape[1])
        solves = len(self.problem.parameters) * (4 * m * t * (m + w))
        flops = once / ITERATIONS + 2.5 * m * t * w**2 + 2 * w**3 + (600 + 4 * t) * m * t * (w + t) + solves
        return Cost(flops, 8 * (4 * m**2 + 4 * m * t * (w + t) + 4 * w**2))

    @cached_property
    def spectrum(self) -> tuple[Array, Array]:
        d, U = linalg.eigh(
            self.layout.main.relationship.submatrix(self.layout.levels), driver="evd", check_finite=False
        )
        return np.maximum(d, 0.0), U

    def rotate(self, B: Array) -> Array:
        """Columns over the records, laid on the grid and rotated: levels × classes × columns."""
        m, t = len(self.layout.levels), self.layout.t
        grid = np.zeros((m * t, B.shape[1]))
        grid[self.layout.cells] = B
        return product(self.spectrum[1].T, grid.reshape(m, -1)).reshape(m, t, -1)

    def unrotate(self, rotated: Array) -> Array:
        m, t, columns = rotated.shape
        return product(self.spectrum[1], rotated.reshape(m, -1)).reshape(m * t, columns)[self.layout.cells]

    @cached_property
    def W0(self) -> Array:
        """[X, dummies, the other terms], rotated."""
        m, t = len(self.layout.levels), self.layout.t
        level, kind = np.divmod(np.setdiff1d(np.arange(m * t), self.layout.cells), t)
        dummies = np.zeros((m, t, len(level)))
        dummies[:, kind, np.arange(len(level))] = self.spectrum[1][level].T
        X, *others = (
            self.rotate(part.toarray()) for part in [self.problem.X, *(t.design() for t in self.unknowns.terms)]
        )
        return np.concatenate([X, dummies, *others], axis=2)

    def at(self, covariances: tuple[Kronecker, ...]) -> SpectralEvaluation:
        return SpectralEvaluation(self, covariances)


class SpectralEvaluation(Evaluation):
    def __init__(self, engine: Spectral, covariances: tuple[Kronecker, ...]) -> None:
        self.engine, self.problem, self.covariances = engine, engine.problem, covariances
        d, members, unknowns = engine.spectrum[0], engine.layout.members, engine.unknowns
        genetic, residual = (
            sum(member.covariance(covariances[member.position]) for member in members if member.related == related)
            for related in (True, False)
        )
        # Their sum is the metric, since either may be singular.
        total = d.mean() * genetic + residual
        self.Theta = linalg.eigh(genetic, total)[1]
        g, e = (np.einsum("ak,ab,bk->k", self.Theta, sigma, self.Theta) for sigma in (genetic, residual))
        variances = np.outer(d, np.maximum(g, 0.0)) + e
        if not (variances > 0).all():
            raise np.linalg.LinAlgError("V is singular.")
        self.whitener = self.Theta.T / np.sqrt(variances)[:, :, None]  # one t × t matrix for each rotated level

        self._border = [covariances[position] for position in engine.border]
        root, prior, log_det_prior = unknowns.at(self._border)
        self.root: sparse.csr_array = unknowns.root_pattern.matrix(root)
        self.W0 = (self.whitener @ engine.W0).reshape(variances.size, -1)
        self._half_whitened = gram(self.W0) @ self.root
        self.system = Equations(engine, DenseStorage(unknowns.prior_pattern), self.root.T @ self._half_whitened, prior)
        log_det_grid = np.log(variances).sum() + len(d) * np.linalg.slogdet(total)[1]
        self.log_det = log_det_grid + self.system.objective.log_det - log_det_prior

    def solve(self, B: Array, F: Array | None = None) -> tuple[Array, Array]:
        white, p = self.whitener @ self.engine.rotate(B), self.problem.X.shape[1]
        x = self.system.solve(self.root.T @ product(self.W0.T, white.reshape(len(self.W0), -1)), F)
        white -= product(self.W0, self.root @ x).reshape(white.shape)
        return self.engine.unrotate(self.whitener.swapaxes(1, 2) @ white), x[:p]

    def diagonals(self) -> Diagonals:
        """From each level's t × t block of P, which is zero at empty cells."""
        U, layout, (m, t, _) = self.engine.spectrum[1], self.engine.layout, self.whitener.shape
        W, back = self.W0 @ self.root, self.whitener.swapaxes(1, 2)
        H = blas.dtrsm(1.0, self.system.factor.L, W.T, lower=True).T if W.size else W
        H = product(U, (back @ H.reshape(m, t, -1)).reshape(m, -1)).reshape(m, t, -1)
        P = product(U**2, (back @ self.whitener).reshape(m, -1)).reshape(m, t, t) - H @ H.swapaxes(1, 2)
        residual = [member for member in layout.members if member.position >= len(self.problem.random)]
        R = np.sum([member.covariance(self.covariances[member.position]) for member in residual], axis=0)
        return Diagonals(*(part.ravel()[layout.cells] for part in Diagonals.of_blocks(P, R)))

    def traces(self) -> Array:
        engine, (m, t, _) = self.engine, self.whitener.shape
        traces: dict[int, Array] = {}
        if engine.border:
            S, storage = self.system.objective_inverse(), self.system.storage
            at_root = storage.sample(self._half_whitened, S, None, *engine.unknowns.varying)
            traces |= zip(engine.border, engine.unknowns.traces(self._border, at_root, storage.at_prior(S)))

        # The t × t diagonal blocks of the rotated P, one for each level, are all that the grid's terms need.
        W = (self.W0 @ self.root if engine.border else self.W0)[:, self.system.left_out :]
        H = blas.dtrsm(1.0, self.system.objective.L, W.T, lower=True).T if W.size else W
        H = H.reshape(m, t, -1)
        blocks = self.whitener.swapaxes(1, 2) @ (np.eye(t) - H @ H.swapaxes(1, 2)) @ self.whitener
        tables = {True: np.tensordot(engine.spectrum[0], blocks, 1), False: blocks.sum(axis=0)}
        for member in engine.layout.members:
            traces[member.position] = member.traces(tables[member.related], self.covariances[member.position])
        return np.concatenate([traces[position] for position in sorted(traces)])
