"""The additive relationship of a pedigree, which is never formed.

An individual is the mean of its parents plus a Mendelian sample, u = Pu + m with Var(m) = D. So

    A = T D T',    T⁻¹ = I − P,    d_i = 1 − (a_sire,sire + a_dam,dam)/4

    A⁻¹ = (I − P)' D⁻¹ (I − P),    log|A| = Σ log d_i

An unknown parent drops out of P and of d. With parents first, I − P is triangular, and Av takes two sparse solves.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.linalg import spsolve_triangular

from sommerpy.base.arrays import Array, Sparse
from sommerpy.base.messages import ModelWarning
from sommerpy.linalg.operators import block_by_products
from sommerpy.relationship.base import LatentSize, Relationship
from sommerpy.relationship.generations import Generations
from sommerpy.relationship.inbreeding import INTERPRETED_SIZE, depths, parents_first, self_relationships
from sommerpy.relationship.parentage import parent_links, read_parentage, refuse_loop
from sommerpy.relationship.roots import CovarianceRoot, Latent

# Each generation of selfing halves d. After thirty, 1/d would swamp the other terms of Henderson's equations.
LEAST_MENDELIAN_VARIANCE = 1e-9


@dataclass(frozen=True, eq=False, repr=False)
class Pedigree(Relationship):
    """The result of `pedigree`."""

    labels: pd.Index
    description: str
    parents: Array  # 2 × size: the positions of sire and dam, −1 if unknown
    order: Array  # parents before their offspring
    self_relationships: Array  # diag A
    groups: pd.Index
    group_links: Sparse  # size × groups: a half for each parent that a group stands in for
    notes: tuple[str, ...] = ()

    @property
    def variances(self) -> Array:
        return self.self_relationships

    @property
    def has_base(self) -> bool:
        return True

    def relatedness(self, i: Array, j: Array) -> Array:
        """As in the base population: a half for parent and offspring, and for others Wright's correlation."""
        links = (self.parents[:, i] == j).sum(axis=0) + (self.parents[:, j] == i).sum(axis=0)
        result = links / 2
        others = links == 0
        if others.any():
            # A_ij is twice the inbreeding of an offspring of i and j.
            mates = np.array([i[others], j[others]])
            parents = np.hstack([self.parents[:, self.order], mates])
            sire, dam = np.append(self._rank, -1).astype(np.int32)[parents]
            inbreeding = self_relationships(sire, dam)[self.size :] - 1
            result[others] = 2 * inbreeding / np.sqrt(self.variances[mates].prod(axis=0))
        return result

    @property
    def inbreeding(self) -> pd.Series:
        """Each individual's inbreeding coefficient."""
        return pd.Series(self.variances - 1, self.labels, name="inbreeding")

    @property
    def ancestry(self) -> Pedigree:
        return self

    def from_groups(self, g: Array) -> Array:
        """Q g."""
        return self._gene_flow(self._sorted_links @ g)

    def to_groups(self, u: Array) -> Array:
        """Q' u."""
        return np.asarray(self._sorted_links.T @ _solve(self._sorted, u[self.order], transposed=True))

    def linked_precision(self) -> tuple[Sparse, Sparse]:
        """A⁻¹Q and Q'A⁻¹Q, which are sparse since Q = TE for the `group_links` E."""
        weighted = sparse.diags_array(1 / self._d) @ self.group_links
        return sparse.csr_array(self._T_inverse.T @ weighted), sparse.csr_array(self.group_links.T @ weighted)

    @cached_property
    def _sorted_links(self) -> Sparse:
        return self.group_links[self.order]

    @cached_property
    def depths(self) -> Array:
        """The generations between each individual and its furthest ancestor."""
        return depths(self.parents[0], self.parents[1], self.order)

    @cached_property
    def generations(self) -> Generations:
        return Generations.of(self.depths, parent_links(self.parents, self.size), self.group_links, self._d)

    @cached_property
    def _d(self) -> Array:
        """The Mendelian variances."""
        of_parents = np.append(self.variances, 0.0)[self.parents]
        return np.maximum(1 - of_parents.sum(axis=0) / 4, LEAST_MENDELIAN_VARIANCE)

    @cached_property
    def _T_inverse(self) -> Sparse:
        return sparse.eye_array(self.size, format="csr") - parent_links(self.parents, self.size)

    @cached_property
    def _sorted(self) -> Sparse:
        """I − P with parents first."""
        return self._T_inverse[self.order][:, self.order].sorted_indices()

    @cached_property
    def _rank(self) -> Array:
        return np.argsort(self.order)

    def _gene_flow(self, V: Array) -> Array:
        """T V, for a V with parents first."""
        return _solve(self._sorted, V)[self._rank]

    def multiply(self, V: Array) -> Array:
        return _product(self._sorted, self._d[self.order], V[self.order])[self._rank]

    def block(self, index: Array) -> Array:
        """Only their ancestors take part."""
        wanted = np.bincount(self._rank[index], minlength=self.size).astype(float)
        kept = np.flatnonzero(_solve(self._sorted, wanted, transposed=True))
        product = partial(_product, self._sorted[kept][:, kept], self._d[self.order[kept]])
        return block_by_products(product, len(kept), np.searchsorted(kept, self._rank[index]))

    @cached_property
    def inverse(self) -> Sparse:
        """A⁻¹, in the order of `labels`."""
        W = self._T_inverse
        return sparse.csr_array(W.T @ (sparse.diags_array(1 / self._d) @ W)).sorted_indices()

    def latent(self) -> Latent:
        return Latent(None, self.inverse, -float(np.log(self._d).sum()))

    def latent_size(self) -> LatentSize:
        return LatentSize(self.size, dense=False)

    def root(self) -> CovarianceRoot:
        """T √D, since a factor of A⁻¹ would fill in."""
        deviations = np.sqrt(self._d[self.order])[:, None]
        return CovarianceRoot(self.size, lambda z: self._gene_flow(deviations * z))


def _solve(triangle: Sparse, V: Array, transposed: bool = False) -> Array:
    """With I − P, parents first."""
    if not V.size:
        return np.zeros(V.shape)
    if len(V) <= INTERPRETED_SIZE:
        return spsolve_triangular(triangle.T if transposed else triangle, V, lower=not transposed, unit_diagonal=True)
    from sommerpy.linalg.sparse.triangular import backward, forward

    X = np.array(V, dtype=float, order="C")
    (backward if transposed else forward)(triangle.indptr, triangle.indices, triangle.data, X.reshape(len(X), -1))
    return X


def _product(T_inverse: Sparse, d: Array, V: Array) -> Array:
    """T D T' V."""
    TtV = _solve(T_inverse, V, transposed=True)
    return _solve(T_inverse, (d * TtV.T).T)


def pedigree(frame: pd.DataFrame, groups: Iterable[object] | None = None) -> Pedigree:
    """The additive relationship of a pedigree, with exact inbreeding, for use as `Gu`.

    Parameters
    ----------
    frame : DataFrame
        The columns id, sire and dam, or else the first three, with rows in any order. An unknown parent is missing,
        0 or empty. A parent without a row is added as a founder. Selfing is allowed.
    groups : sequence, optional
        Values in the parent columns that name a group of unknown parents, not an individual.

    Returns
    -------
    Pedigree
        It has `labels`, `inbreeding`, the sparse `inverse`, `group_fractions` and `to_frame()`.

    Examples
    --------
    >>> family = pd.DataFrame({"id": ["F1", "F2"], "sire": ["P1", "F1"], "dam": ["P2", "F1"]})
    >>> pedigree(family).inbreeding.to_dict()
    {'F1': 0.0, 'F2': 0.5, 'P1': 0.0, 'P2': 0.0}
    """
    labels, parents, group_labels, parent_groups, added, notes = read_parentage(frame, groups)
    order = parents_first(*parents)
    rank = np.append(np.argsort(order), -1).astype(np.int32)
    if (rank[parents] >= rank[:-1]).any():
        refuse_loop(labels, parents)
    sire, dam = rank[parents.take(order, axis=1)]
    variances = self_relationships(sire, dam)[rank[:-1]]
    description = f"pedigree of {len(labels):,} individuals"
    if added:
        description += f", {added:,} added as founders"
    if len(group_labels):
        description += f", {len(group_labels):,} unknown-parent groups"
    for note in notes:
        warnings.warn(note, ModelWarning, stacklevel=2)
    group_links = parent_links(parent_groups, len(group_labels))
    return Pedigree(labels, description, parents, order, variances, group_labels, group_links, notes)
