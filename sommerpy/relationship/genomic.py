"""VanRaden's (2008) genomic relationship. With dosages M from 0 to the ploidy k, and allele frequencies p:

    G = Z diag(w) Z'/c,        Z = M − 1 kp',        c = Σ w_j k p_j (1 − p_j)

The weights w are one. To standardise each marker, as GCTA does, w_j = 1/(k p_j (1 − p_j)), and c counts the markers.

With the sample's own frequencies the columns of Z sum to zero, so G is singular. It is fitted as it is.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array
from sommerpy.base.memory import require_room
from sommerpy.genotypes.candidates import read_candidates
from sommerpy.genotypes.centred import CentredCalls
from sommerpy.genotypes.genotypes import Genotypes
from sommerpy.genotypes.reading import Omissions
from sommerpy.genotypes.storage import ALL
from sommerpy.linalg.operators import take
from sommerpy.relationship.base import LatentSize, Relationship
from sommerpy.relationship.roots import CovarianceRoot, Latent


@dataclass(frozen=True, eq=False, repr=False)
class Genomic(Relationship):
    """The result of `A_mat` and of `grm_matrix`: the markers in use, and the relationship that they give."""

    labels: pd.Index
    description: str
    genotypes: Genotypes
    centres: Array  # kp
    dropped: pd.Index  # markers that were left out as empty, constant, too rare or not on an autosome
    lazy: bool  # G is never kept. Otherwise it is formed on first use, unless Z is the smaller matrix
    standardised: bool = False

    @property
    def marker_names(self) -> pd.Index:
        return self.genotypes.names

    @property
    def frequencies(self) -> pd.Series:
        """p, the frequency of each marker's counted allele."""
        return pd.Series(self.centres / self.genotypes.ploidy, self.marker_names, name="frequency")

    @property
    def alleles(self) -> pd.Series | None:
        """Each marker's counted allele, if the input named them."""
        if self.genotypes.alleles is None:
            return None
        return pd.Series(self.genotypes.alleles.counted, self.marker_names, name="allele")

    @property
    def _marker_variances(self) -> Array:
        return self.centres * (1 - self.centres / self.genotypes.ploidy)

    @cached_property
    def weights(self) -> Array:
        """w in G = Z diag(w) Z'/c: ones, unless the markers are standardised."""
        return 1 / self._marker_variances if self.standardised else np.ones(len(self.centres))

    @property
    def scale(self) -> float:
        """The divisor c: k Σ p(1 − p), or the number of markers if they are standardised."""
        return float(self.weights @ self._marker_variances)

    @cached_property
    def shares(self) -> Array:
        """w/c, as a column: the variance of each marker's effect, when the genetic values have the covariance G."""
        return self.weights[:, None] / self.scale

    @cached_property
    def means(self) -> Array:
        """What a missing call is taken to be: its marker's mean, or its centre if the marker has no call."""
        observed = self.genotypes.tally.means
        return np.where(np.isnan(observed), self.centres, observed)

    @property
    def contributes(self) -> Array:
        """Whether each marker's column of Z is other than zero."""
        return self.genotypes.tally.varies | ~np.isclose(self.means, self.centres)

    @cached_property
    def Z(self) -> CentredCalls:
        fill = self.means if self.genotypes.tally.missing.any() else None
        return CentredCalls(self.genotypes.calls, self.centres, fill)

    def centre(self, markers: Any, coding: str | None = None) -> pd.DataFrame:
        """Z for new individuals: their markers matched by name, and centred by the training frequencies.

        A missing call takes its marker's training mean, and other markers are ignored. A marker that is named as
        counting the other allele is recoded. Absent markers and alleles that cannot be matched are errors.
        """
        labels, Z = self.candidates(markers, coding)
        require_room(*Z.calls.shape, copies=2)
        return pd.DataFrame(Z.read(), labels, self.marker_names, copy=False)

    def candidates(self, markers: Any, coding: str | None) -> tuple[pd.Index, CentredCalls]:
        """The ids and the Z of `centre`, which is not formed."""
        source = markers.genotypes if isinstance(markers, Genomic) else markers
        new = read_candidates(source, coding, self.genotypes, self.contributes)
        return new.labels, CentredCalls(new.calls, self.centres, self.means)

    @property
    def _few_markers(self) -> bool:
        return len(self.centres) < self.size

    @property
    def _keeps_G(self) -> bool:
        return not (self.lazy or self._few_markers)

    @cached_property
    def _G(self) -> Array:
        return self._gram(self.size, ALL)

    def _gram(self, count: int, individuals: Array | slice) -> Array:
        slabs = self.Z.slabs(count, individuals)
        weighted = (np.multiply(Z, np.sqrt(self.weights[markers]), out=Z) for markers, Z in slabs)
        return gram(weighted, count, self.scale)

    @cached_property
    def variances(self) -> Array:
        return self.Z.row_squares(self.weights) / self.scale

    def multiply(self, V: Array) -> Array:
        if self._keeps_G:
            return self._G @ V
        return self.Z.times(self.shares * self.Z.transposed_times(V))

    def rows(self, index: Array) -> Array:
        if self._keeps_G:
            return self._G[index]
        return self.Z.times(self.shares * self.Z.read(index).T).T

    def block(self, index: Array) -> Array:
        if self._keeps_G:
            return take(self._G, index)
        distinct, positions = np.unique(index, return_inverse=True)
        return take(self._gram(len(distinct), distinct), positions)

    def _frame(self, index: Array) -> pd.DataFrame:
        if self._keeps_G and len(index) < self.size:  # a fit wants all of G sooner or later, but a look-up does not
            return replace(self, lazy=True)._frame(index)
        return super()._frame(index)

    @cached_property
    def _latent(self) -> Latent:
        if not self._few_markers:
            return super().latent()
        require_room(*self.genotypes.calls.shape, copies=2)
        B = self.Z.read()
        B *= np.sqrt(self.shares.T)
        return Latent(B, None, 0.0)

    def latent(self) -> Latent:
        return self._latent

    def latent_size(self) -> LatentSize:
        return LatentSize(min(self.genotypes.calls.shape), dense=True)

    def root(self) -> CovarianceRoot:
        if not self._few_markers:
            return super().root()
        return CovarianceRoot(len(self.centres), lambda z: self.Z.times(np.sqrt(self.shares) * z))


def vanraden(genotypes: Genotypes, centres: Array, dropped: pd.Index, omitted: Omissions, lazy: bool) -> Genomic:
    """G, with its description."""
    n, p = genotypes.calls.shape
    description = f"genomic relationship of {n:,} individuals from {p:,} markers{omitted.remarks}"
    if len(dropped):
        description += f", {len(dropped):,} empty, constant or rare markers dropped"
    missing = genotypes.tally.missing.sum()
    if missing:
        description += f", {missing:,} missing calls imputed"
    if len(omitted.markers):
        dropped = dropped.append(omitted.markers)
    return Genomic(genotypes.labels, description, genotypes, centres, dropped, lazy)


def gram(columns: Iterable[Array], size: int, scale: float) -> Array:
    """ZZ'/scale, from slabs of Z's columns."""
    require_room(size, size, copies=2)
    G = np.zeros((size, size))
    for Z in columns:
        G += Z @ Z.T
    G /= scale
    G.setflags(write=False)
    return G
