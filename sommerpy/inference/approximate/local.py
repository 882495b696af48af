"""The part L of a model that belongs to single individuals, and so has error variances by effective records.

It holds a term on a pedigree or on independent levels, the other terms on that pedigree, and the independent terms
that have one level for each individual or dam. Each is written in coordinates v of unit variance, u = (Λ ⊗ I) v. With
all other effects known, its equations are

    C_LL = Z'R⁻¹Z + diag(A⁻¹, …, A⁻¹, I, …, I)

and an error δ in the others' sum over the records moves its predictions by −C_LL⁻¹ Z'R⁻¹ δ.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array, Sparse, entry_rows, indicators, panels, unit_columns
from sommerpy.design.problem import Term
from sommerpy.engines.base import Evaluation
from sommerpy.engines.equations.residual import ResidualPrecision
from sommerpy.inference.approximate.families import Families, diagonal_blocks, inverted
from sommerpy.inference.approximate.genomic import with_genotypes
from sommerpy.linalg.operators import Product
from sommerpy.linalg.randomised.conjugate import conjugate_gradients
from sommerpy.relationship.base import Relationship
from sommerpy.relationship.pedigree import Pedigree
from sommerpy.relationship.single_step import SingleStep

MOST_COORDINATES = 40  # of an individual, whose blocks cost their cube
SHIFT_TOLERANCE = 1e-2
MOST_STEPS = 2000
LEAST_LOOPED = 0.01  # of a variance, below which drift is not worth its solves
DRIFT_SAMPLE = 8
DRIFT_TOLERANCE = 1e-3


class Member(NamedTuple):
    position: int
    root: Array  # Λ
    owners: Array  # the individual of each level, or −1 for an independent level without records
    is_inherited: bool


@dataclass(frozen=True, eq=False)
class LocalPart:
    """The first member is the term whose levels are the individuals."""

    A: Relationship
    families: Families
    members: list[Member]
    Z: Sparse
    R_inverse: Sparse

    @classmethod
    def around(cls, evaluation: Evaluation, position: int) -> LocalPart | None:
        """One that holds this term, on a pedigree if possible. None if effective records do not suit it."""
        terms = evaluation.problem.random
        mains = [i for i, term in enumerate(terms) if term.relationship.ancestry is not None]
        if terms[position].relationship.is_identity:
            mains.append(position)
        for main in mains:
            part = cls._of(evaluation, main, position) if terms[main].shape[0] <= MOST_COORDINATES else None
            if part is not None and part._information is not None:
                return part
        return None

    @classmethod
    def _of(cls, evaluation: Evaluation, main: int, wanted: int) -> LocalPart | None:
        terms = evaluation.problem.random
        A = terms[main].relationship
        pedigree = A.ancestry
        members = list(_members(evaluation, main, pedigree))
        if wanted not in [member.position for member in members]:
            return None
        R_inverse = _residual_precision(evaluation)
        if R_inverse is None:
            return None
        if pedigree is None:
            families = Families(np.full((2, A.size), -1), A.variances, np.zeros(A.size, int))
        else:
            families = Families(pedigree.parents, pedigree.variances, pedigree.depths)
        designs = [terms[i].Z @ sparse.kron(root, indicators(owners, A.size), "csr") for i, root, owners, _ in members]
        return cls(A, families, members, sparse.hstack(designs, format="csr"), R_inverse)

    @cached_property
    def is_inherited(self) -> Array:
        return np.concatenate([np.full(member.root.shape[1], member.is_inherited) for member in self.members])

    @cached_property
    def _H(self) -> Sparse:
        """Z'R⁻¹Z."""
        return sparse.csr_array(self.Z.T @ (self.R_inverse @ self.Z))

    @cached_property
    def _information(self) -> tuple[Array, Array | None] | None:
        """H by individual, and between it and its parents. None if the records link any others."""
        k = len(self.is_inherited)
        m = self.A.size
        a, i = np.divmod(entry_rows(self._H), m)
        b, j = np.divmod(self._H.indices, m)
        own = np.zeros((k, k, m))
        is_own = i == j
        own[a[is_own], b[is_own], i[is_own]] = self._H.data[is_own]
        if is_own.all():
            return own, None
        with_parents = np.zeros((k, 2, k, m))
        is_placed = is_own
        for role, parent in enumerate(self.families.parents):
            links = parent[i] == j
            with_parents[a[links], role, b[links], i[links]] = self._H.data[links]
            is_placed = is_placed | links | (parent[j] == i)
        return (own, with_parents.reshape(k, 2 * k, m)) if is_placed.all() else None

    @cached_property
    def stiffness(self) -> float:
        """About how far the records outweigh the prior. A solve needs as many more digits."""
        information = self._H.diagonal().reshape(-1, self.A.size).sum(axis=0)
        return max(float(np.sqrt(information.sum() / max(np.count_nonzero(information), 1))), 1.0)

    def _find(self, position: int) -> tuple[Member, slice]:
        """A term, and its coordinates among those of an individual."""
        number = [member.position for member in self.members].index(position)
        ends = np.cumsum([0, *(member.root.shape[1] for member in self.members)])
        return self.members[number], slice(ends[number], ends[number + 1])

    def error_blocks(self, position: int, rng: np.random.Generator) -> Array:
        """Var(u − û) of each level of a term, q × q × levels, if the effects outside this part were known."""
        assert self._information is not None
        own, with_parents = self._information
        blocks = self.families.error_blocks(own, self.is_inherited, with_parents)
        if isinstance(self.A, SingleStep):
            blocks = with_genotypes(self.A, self.families, blocks, own, self.is_inherited, with_parents)
        blocks = self._with_drift(blocks, rng)
        member, span = self._find(position)
        blocks = blocks[span, span].take(member.owners, axis=2)
        blocks[:, :, member.owners < 0] = np.eye(len(blocks))[:, :, None]
        return np.asarray(np.einsum("ai,ijn,bj->abn", member.root, blocks, member.root, optimize=True))

    def _with_drift(self, blocks: Array, rng: np.random.Generator) -> Array:
        """A whole inbred line can be off together, which no family shows. Solves for a few individuals measure it."""
        looped = self.families.looped_variances()
        if np.quantile(looped, 0.99) < LEAST_LOOPED:
            return blocks
        k, _, m = blocks.shape
        chosen = rng.choice(m, DRIFT_SAMPLE, p=looped / looped.sum())
        missed = -blocks[:, :, chosen].sum(axis=2)
        for a in range(k):
            for run in panels(DRIFT_SAMPLE, k * m, 2**24):
                solved = self._solve(unit_columns(k * m, a * m + chosen[run]), DRIFT_TOLERANCE)
                missed[a] += solved[:, chosen[run], np.arange(len(run))].sum(axis=1)
        values, vectors = np.linalg.eigh((missed + missed.T) / (2 * looped[chosen].sum()))
        return np.asarray(blocks + (vectors * np.maximum(values, 0.0) @ vectors.T)[:, :, None] * looped)

    @cached_property
    def _prior(self) -> tuple[Product, Array]:
        """The product with A⁻¹, and about its diagonal."""
        split = self.A.split_precision()
        if split is None:
            Q = self.A.latent().precision
            return (np.asarray, np.ones(self.A.size)) if Q is None else (Q.__matmul__, Q.diagonal())

        def multiply(V: Array) -> Array:
            image = split.sparse @ V
            image[split.levels] += split.block_times(V[split.levels])
            return np.asarray(image)

        diagonal = split.sparse.diagonal()
        diagonal[split.levels] += split.block_diagonal
        return multiply, diagonal

    @cached_property
    def _inverse_blocks(self) -> Array:
        assert self._information is not None
        _, diagonal = self._prior
        return inverted(self._information[0] + diagonal_blocks(np.where(self.is_inherited[:, None], diagonal, 1.0)))

    def _solve(self, right: Array, tol: float) -> Array:
        """With C_LL, as coordinates × individuals × columns."""
        by_coordinate = (len(self.is_inherited), self.A.size, -1)
        prior_times, _ = self._prior

        def multiply(V: Array) -> Array:
            image = self._H @ V
            for row, v, is_inherited in zip(image.reshape(by_coordinate), V.reshape(by_coordinate), self.is_inherited):
                row += prior_times(v) if is_inherited else v
            return np.asarray(image)

        def precondition(V: Array) -> Array:
            return np.asarray(
                np.einsum("ijn,jnc->inc", self._inverse_blocks, V.reshape(by_coordinate)).reshape(V.shape)
            )

        return conjugate_gradients(multiply, right, precondition, tol / self.stiffness, MOST_STEPS).x.reshape(
            by_coordinate
        )

    def shifts(self, position: int, errors: Array) -> Array:
        """What these errors over the records take from a term's predictions, in the order of its columns."""
        v = self._solve(self.Z.T @ (self.R_inverse @ errors), SHIFT_TOLERANCE)
        member, span = self._find(position)
        by_level = v[span].take(member.owners, axis=1) * (member.owners >= 0)[:, None]
        return np.tensordot(member.root, by_level, 1).reshape(-1, errors.shape[1])


def _members(evaluation: Evaluation, main: int, pedigree: Pedigree | None) -> Iterator[Member]:
    terms = evaluation.problem.random
    A = terms[main].relationship
    room = MOST_COORDINATES
    for position in [main, *(i for i in range(len(terms)) if i != main)]:
        term = terms[position]
        owners = None
        if position == main or (term.relationship is A and pedigree is not None):
            owners = np.arange(A.size)
        elif term.relationship.is_identity:
            owners = _owners(term, terms[main], pedigree)
        if owners is not None and term.shape[0] <= room:
            room -= term.shape[0]
            root = _root(evaluation.covariances[position].matrix())
            yield Member(position, root, owners, not term.relationship.is_identity)


def _root(sigma: Array) -> Array:
    """Λ. It comes from the correlations, so that the traits' units do not matter, and has zeros where Σ is singular."""
    deviations = np.sqrt(sigma.diagonal())
    scales = np.where(deviations > 0, deviations, 1.0)
    values, vectors = np.linalg.eigh(sigma / np.outer(scales, scales))
    return np.asarray(deviations[:, None] * vectors * np.sqrt(np.maximum(values, 0.0)))


def _owners(term: Term, main: Term, pedigree: Pedigree | None) -> Array | None:
    """For each level, the individual that has all its records and no other level's, or else such a dam."""
    m = main.shape[1]
    order = np.arange(m) if pedigree is None else pedigree.order
    youngest = np.full(main.Z.shape[0], -1)
    np.maximum.at(youngest, entry_rows(main.Z), np.argsort(order)[main.Z.indices % m])
    individuals = np.append(order, -1)[youngest][entry_rows(term.Z)]
    levels = term.Z.indices % term.shape[1]
    dams = [] if pedigree is None else [np.append(pedigree.parents[1], -1)[individuals]]
    for candidates in [individuals, *dams]:
        owners = np.full(term.shape[1], -1)
        owners[levels] = candidates
        is_constant = np.array_equal(owners[levels], candidates) and (candidates >= 0).all()
        if is_constant and np.bincount(owners[owners >= 0]).max(initial=0) <= 1:
            return owners
    return None


def _residual_precision(evaluation: Evaluation) -> Sparse | None:
    """None for a grid with holes, whose R⁻¹ is not sparse."""
    if evaluation.has_independent_residuals:
        return sparse.diags_array(1 / evaluation.residual_variances(), format="csr")
    precision = ResidualPrecision(evaluation.problem.residual)
    if precision.holes:
        return None
    return precision.pattern.matrix(precision.invert(evaluation.residual_covariances).values)
