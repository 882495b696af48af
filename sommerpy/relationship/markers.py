"""Genomic relationships. With dosages M from 0 to the ploidy k, and allele frequencies p = mean(M)/k:

    additive     G = ZZ'/c,    Z = M − kp,    c = k Σ p_j (1 − p_j)          (VanRaden)
    dominance    D = HH'/Σ h_j²,    H = 1 − |M − 1|, centred,    h_j = 2 p_j (1 − p_j)       (Nishio and Satoh)
    epistasis    G ∘ G,  G ∘ D  or  D ∘ D

The columns of Z sum to zero, so G is singular. It is fitted as it is.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array
from sommerpy.base.checks import choice
from sommerpy.base.labels import distinct_labels, locate, near_misses
from sommerpy.base.messages import few
from sommerpy.genotypes.dosages import Dosages, as_table, read_dosages
from sommerpy.relationship.base import Latent, LatentSize
from sommerpy.relationship.given import GivenCovariance
from sommerpy.relationship.roots import dense_latent
from sommerpy.relationship.stored import Stored, require_room, slabs, take


@dataclass(frozen=True, eq=False, repr=False)
class Genomic(Stored):
    """The result of `A_mat`. It keeps the markers in use, and forms G only when that is the smaller matrix."""

    labels: pd.Index
    description: str
    dosages: Dosages
    means: Array  # kp
    dropped: pd.Index  # markers that were empty, constant or too rare

    @property
    def marker_names(self) -> pd.Index:
        return self.dosages.names

    @property
    def frequencies(self) -> pd.Series:
        """p, the frequency of each marker's counted allele."""
        return pd.Series(self.means / self.dosages.ploidy, self.marker_names, name="frequency")

    @property
    def alleles(self) -> pd.Series | None:
        """Each marker's counted allele, if the input named them."""
        return (
            None if self.dosages.alleles is None else pd.Series(self.dosages.alleles, self.marker_names, name="allele")
        )

    @property
    def scale(self) -> float:
        """The divisor c = k Σ p(1 − p) in G = ZZ'/c."""
        return float(self.means @ (1 - self.means / self.dosages.ploidy))

    def centred_slabs(self) -> Iterator[tuple[slice, Array]]:
        """Z, some markers at a time, with their positions among `marker_names`."""
        for markers in slabs(*self.dosages.calls.shape):
            Z = self.dosages.filled(markers, self.means)
            Z -= self.means[markers]
            yield markers, Z

    def centre(self, markers: Any, coding: str | None = None) -> pd.DataFrame:
        """Z for new individuals: their markers matched by name, and centred by the training frequencies.

        A missing call becomes zero, and other markers are ignored. An absent marker is an error, and so is one that
        evidently counts the other allele.
        """
        who = "New genotypes"
        table, alleles = as_table(markers, who)
        names = distinct_labels(table.columns, table.shape[1], who, "marker names")
        if (locate(table.index, self.marker_names) >= 0).sum() > (locate(names, self.marker_names) >= 0).sum():
            raise ValueError(f"{who}: the table looks transposed. Individuals belong in its rows, markers in columns.")
        if len(absent := self.marker_names[(at := locate(self.marker_names, names)) < 0]):
            advice = near_misses(absent, names) or "Genotype or impute them, or fit again with the shared markers."
            raise ValueError(f"{who}: {len(absent):,} of the training markers are missing ({few(absent)}). {advice}")
        new = read_dosages(table.iloc[:, at], alleles, self.dosages.ploidy, coding, who, usual=self.dosages.coding)
        new.require_calls(who)
        if (swapped := self._swapped(new)).any():
            raise ValueError(
                f"{who}: {swapped.sum():,} markers ({few(self.marker_names[swapped])}) evidently count another allele "
                "than in the training set. Recode them. If they are right, name the counted alleles of both tables "
                "in attrs['alleles']."
            )
        require_room(new.calls.shape, copies=2)
        return pd.DataFrame(new.filled(slice(None), self.means) - self.means, new.labels, self.marker_names, copy=False)

    def _swapped(self, new: Dosages) -> Array:
        """By the alleles' names where both tables give them, and otherwise by their frequencies."""
        means, missing, _ = new.tally()
        q = np.where(missing < len(new.labels), means, self.means) / new.ploidy
        suspect = _mirrored(self.means / new.ploidy, q)
        ours, theirs = self.dosages.alleles, new.alleles
        if ours is None or theirs is None:
            return suspect
        return np.where(np.logical_or(ours.isna(), theirs.isna()), suspect, ours.astype(str) != theirs.astype(str))

    @property
    def _few_markers(self) -> bool:
        return len(self.means) < self.size

    @cached_property
    def _G(self) -> Array:
        return _gram((Z for _, Z in self.centred_slabs()), self.size, self.scale)

    def multiply(self, V: Array) -> Array:
        if not self._few_markers:
            return self._G @ V
        return sum((Z @ (Z.T @ V) for _, Z in self.centred_slabs()), np.zeros(V.shape)) / self.scale

    def diagonal(self) -> Array:
        return self._diagonal.copy()

    @cached_property
    def _diagonal(self) -> Array:
        return np.sum([np.einsum("ij,ij->i", Z, Z) for _, Z in self.centred_slabs()], axis=0) / self.scale

    def submatrix(self, index: Array) -> Array:
        if not self._few_markers:
            return take(self._G, index)
        distinct, positions = np.unique(index, return_inverse=True)
        return take(_gram((Z[distinct] for _, Z in self.centred_slabs()), len(distinct), self.scale), positions)

    @cached_property
    def _latent(self) -> Latent:
        if not self._few_markers:
            return dense_latent(self._G)
        require_room(self.dosages.calls.shape, copies=2)
        return Latent(np.hstack([Z / np.sqrt(self.scale) for _, Z in self.centred_slabs()]), None, 0.0)

    def latent(self) -> Latent:
        return self._latent

    def latent_size(self) -> LatentSize:
        return LatentSize(min(self.dosages.calls.shape), True)


def _gram(columns: Iterable[Array], size: int, scale: float) -> Array:
    """ZZ'/scale, from slabs of Z's columns."""
    require_room((size, size), copies=2)
    G = np.zeros((size, size))
    for Z in columns:
        G += Z @ Z.T
    G /= scale
    G.setflags(write=False)
    return G


def _mirrored(p: Array, q: Array) -> Array:
    """Markers whose new frequency q is evidently 1 − p.

    One family or one line may be fixed for a rare allele, so a single marker proves nothing unless the new
    individuals resemble the training set at the others. Rare alleles that have turned common all over always do.
    """
    rare, minor = np.abs(p - 0.5) > 0.25, np.where(p < 0.5, q, 1 - q)
    if rare.sum() >= 20 and minor[rare].mean() > 0.6:
        return rare & (minor > 0.5)
    sd, common = np.sqrt(p * (1 - p)), np.abs(p - 0.5) < 0.35
    if common.sum() < 20:
        return np.zeros(len(p), dtype=bool)
    drift = 1.48 * np.median((np.minimum(np.abs(q - p), np.abs(1 - q - p)) / sd)[common])  # whichever allele counts
    far = np.abs(q - p) > np.maximum(0.4, 10 * drift * sd)
    return far & (np.abs(1 - q - p) < np.abs(q - p) / 3) & (drift < 0.2)


def A_mat(markers: Any, min_MAF: float = 0, ploidy: int = 2, coding: str | None = None) -> Genomic:
    """VanRaden's additive genomic relationship, for use as `Gu`.

    Parameters
    ----------
    markers : DataFrame, or a PLINK file opened with bed-reader
        Individuals in rows, with their ids in the index. Dosages may be fractional. A missing call is NaN, and
        takes its marker's mean. ``attrs["alleles"]`` may map each marker to its counted allele.
    min_MAF : float
        Markers are kept if they vary and their minor allele frequency exceeds this.
    ploidy : int
    coding : {"dosage", "centred", "binary"}, optional
        0/1/2 (0 to the ploidy), −1/0/1, or 0 and 1 for the two homozygotes. Needed only if the calls fit several.

    Returns
    -------
    Genomic
        It has `labels`, `frequencies`, `scale`, `to_frame()`, and `centre(new_markers)`.

    Examples
    --------
    >>> A_mat(pd.DataFrame([[0, 2], [2, 0]], index=["a", "b"])).to_frame()
         a    b
    a  2.0 -2.0
    b -2.0  2.0
    """
    return _additive(markers, min_MAF, ploidy, coding, "A_mat")


def _additive(markers: Any, min_MAF: float, ploidy: int, coding: str | None, who: str) -> Genomic:
    if not 0 <= min_MAF < 0.5:
        raise ValueError(f"{who}: min_MAF must be at least 0 and below 0.5, not {min_MAF!r}.")
    dosages = read_dosages(*as_table(markers, who), ploidy, coding, who)
    means, missing, varies = dosages.tally()
    # The margin makes a frequency of exactly min_MAF go the same way whichever allele is counted.
    kept = varies & (np.minimum(means, ploidy - means) / ploidy > min_MAF + 1e-12)
    if not kept.any():
        raise ValueError(f"{who}: none of the {len(kept):,} markers varies with a frequency above {min_MAF:g}.")
    used = dosages if kept.all() else dosages.take(np.flatnonzero(kept))
    used.require_calls(who)
    description = f"genomic relationship of {len(used.labels):,} individuals from {kept.sum():,} markers"
    description += f", {(~kept).sum():,} empty, constant or rare markers dropped" * bool((~kept).any())
    description += f", {missing[kept].sum():,} missing calls imputed" * bool(missing[kept].any())
    return Genomic(used.labels, description, used, means[kept], dosages.names[~kept])


def D_mat(markers: Any, nishio: bool = True, min_MAF: float = 0, coding: str | None = None) -> GivenCovariance:
    """The dominance relationship of diploids, for use as `Gu`.

    Parameters
    ----------
    markers, min_MAF, coding
        As in `A_mat`.
    nishio : bool
        False gives Su's form, (H − h)(H − h)'/Σ h(1 − h), in which heterozygosity is centred by its expectation.

    Examples
    --------
    >>> D_mat(pd.DataFrame([[0], [1], [1], [2]], index=list("abcd"))).to_frame().loc["a"].tolist()
    [1.0, -1.0, -1.0, 1.0]
    """
    G = _additive(markers, min_MAF, 2, coding, "D_mat")
    return GivenCovariance(G.labels, f"dominance {G.description}", _dominance(G, nishio, "D_mat"))


def _dominance(G: Genomic, nishio: bool, who: str) -> Array:
    h = G.means * (1 - G.means / 2)

    def centred(markers: slice) -> Array:
        H = 1 - np.abs(G.dosages.filled(markers, G.means) - 1)
        return H - (H.mean(axis=0) if nishio else h[markers])

    parts = slabs(*G.dosages.calls.shape)
    if not any(((calls > 0) & (calls < 2)).any() for calls in (G.dosages.calls[:, part] for part in parts)):
        raise ValueError(f"{who}: no call is heterozygous, so the markers say nothing of dominance. Drop that term.")
    return _gram(map(centred, parts), G.size, float(h @ (h if nishio else 1 - h)))


def E_mat(
    markers: Any, nishio: bool = True, type: str = "A#A", min_MAF: float = 0.02, coding: str | None = None
) -> GivenCovariance:
    """The epistatic relationship of diploids, an elementwise product that is not rescaled, for use as `Gu`.

    Parameters
    ----------
    markers, nishio, min_MAF, coding
        As in `A_mat` and `D_mat`.
    type : {"A#A", "A#D", "D#D"}
        Additive by additive, additive by dominance, or dominance by dominance.

    Examples
    --------
    >>> E_mat(pd.DataFrame([[0, 2], [2, 0]], index=["a", "b"])).to_frame().loc["a"].tolist()
    [4.0, 4.0]
    """
    choice("type", type, ("A#A", "A#D", "D#D"))
    G = _additive(markers, min_MAF, 2, coding, "E_mat")
    kinds = type.split("#")
    parts = {
        kind: G.submatrix(np.arange(G.size)) if kind == "A" else _dominance(G, nishio, "E_mat") for kind in {*kinds}
    }
    return GivenCovariance(G.labels, f"epistatic ({type}) {G.description}", parts[kinds[0]] * parts[kinds[1]])
