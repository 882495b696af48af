"""Relationships from a table of markers. With dosages M of ploidy k, and the allele frequencies p of the table itself:

additive         G, VanRaden's matrix
dominance        D = HH'/Σ h_j²,    H = 1 − |M − 1|, centred,    h_j = 2 p_j (1 − p_j)       (Nishio and Satoh)
  of polyploids  D = QQ'/(c Σ p_j² (1 − p_j)²),    Q = c p² − (k − 1) pM + M (M − 1)/2,    c = k (k − 1)/2    (Endelman)
epistasis        G ∘ G,  G ∘ D  or  D ∘ D

Q is digenic dominance: the sum, over the c pairs of an individual's alleles, of the product of their deviations from p.
For diploids −2Q is Vitezica's coding, −2p², 2pq and −2q² with q = 1 − p, so the digenic D is Vitezica's matrix.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from sommerpy.base.arrays import Array
from sommerpy.base.checks import choice, flag
from sommerpy.base.labels import locate
from sommerpy.genotypes.candidates import all_turned
from sommerpy.genotypes.genotypes import Genotypes, exceeds_MAF
from sommerpy.genotypes.reading import as_table, omissions, read_dosages
from sommerpy.genotypes.storage import is_missing
from sommerpy.relationship.dominance import PedigreeDominance
from sommerpy.relationship.genomic import Genomic, gram, vanraden
from sommerpy.relationship.given import GivenCovariance
from sommerpy.relationship.pedigree import Pedigree


def A_mat(
    markers: Any,
    min_MAF: float = 0,
    ploidy: int = 2,
    coding: str | None = None,
    *,
    labels: ArrayLike | None = None,
    frequencies: ArrayLike | None = None,
    standardise: bool = False,
) -> Genomic:
    """VanRaden's additive genomic relationship, for use as `Gu`.

    Parameters
    ----------
    markers : DataFrame, or a PLINK file opened with bed-reader
        Individuals in rows, with their ids in the index. Dosages may be fractional. A missing call is NaN or
        −127, and takes its marker's mean. ``attrs["alleles"]`` may map each marker to its counted allele, or to a
        pair of that and the other. Of a PLINK file, only the autosomes are used.
    min_MAF : float
        Markers are kept if they vary and their minor allele frequency exceeds this.
    ploidy : int
    coding : {"dosage", "centred", "binary"}, optional
        0/1/2 (0 to the ploidy), −1/0/1, or 0 and 1 for the two homozygotes. Needed only if the calls fit several.
    labels : sequence, optional
        The individuals' names, in place of a frame's index or a PLINK file's `iid`. With them, an array will do.
    frequencies : Series, array or float, optional
        Those of the counted alleles, in place of the table's own: by marker name, in the markers' order, or one
        for all. `min_MAF` then applies to them, and a marker with any call is kept even if its calls do not vary.
    standardise : bool
        True divides each marker by its standard deviation √(kp(1 − p)) and averages over the markers, as GCTA does.
        Rare alleles then weigh more. Marker effects are still those of one copy of an allele.

    Returns
    -------
    Genomic
        It has `labels`, `frequencies`, `weights`, `scale`, `to_frame()`, and `centre(new_markers)`.

    Examples
    --------
    >>> import pandas as pd
    >>> A_mat(pd.DataFrame([[0, 2], [2, 0]], index=["a", "b"])).to_frame()
         a    b
    a  2.0 -2.0
    b -2.0  2.0
    """
    standardise = flag("standardise", standardise)
    G = _additive(markers, min_MAF, ploidy, coding, labels, "A_mat", frequencies)
    remarks = "" if frequencies is None else ", at given frequencies"
    if standardise:
        remarks += ", each marker standardised"
    return replace(G, description=G.description + remarks, standardised=standardise)


def _additive(
    markers: Any, min_MAF: float, ploidy: int, coding: str | None, labels: Any, who: str, frequencies: Any = None
) -> Genomic:
    genotypes = read_dosages(as_table(markers, who, labels, autosomes_only=True), ploidy, coding, who)
    kept = genotypes.common(min_MAF, who)
    centres = genotypes.tally.means
    if frequencies is not None:
        p = _given_frequencies(frequencies, genotypes)
        kept = ~np.isnan(centres) & exceeds_MAF(p, min_MAF)
        centres = genotypes.ploidy * p
    if not kept.any():
        raise ValueError(f"{who}: none of the {len(kept):,} markers varies with a frequency above {min_MAF:g}.")
    used = genotypes if kept.all() else genotypes.take(np.flatnonzero(kept))
    used.require_calls(who)
    return vanraden(used, centres[kept], genotypes.names[~kept], omissions(markers, labels is not None), lazy=False)


def _given_frequencies(frequencies: Any, genotypes: Genotypes) -> Array:
    """One for each marker, in the markers' order."""
    names = genotypes.names
    if isinstance(frequencies, pd.Series):
        if not frequencies.index.is_unique:
            raise ValueError("A_mat: frequencies names a marker more than once. Keep one value for each.")
        frequencies = frequencies.reset_index(drop=True).reindex(locate(names, frequencies.index))
    try:
        p = np.asarray(frequencies, dtype=float)
    except (TypeError, ValueError):
        raise ValueError("A_mat: frequencies must be a number, or a Series or an array of numbers.") from None
    if p.ndim == 0:
        p = np.full(len(names), p)
    if p.shape != names.shape:
        raise ValueError(
            f"A_mat: frequencies has the shape {p.shape}, but {len(names):,} markers were read. "
            "Give one for each, or a Series indexed by marker name."
        )
    wrong = names[~((p >= 0) & (p <= 1))]
    if len(wrong):
        raise ValueError(
            f"A_mat: frequencies is missing or outside 0 to 1 for {len(wrong):,} markers, such as {wrong[0]!r}. "
            "Give every marker the frequency of its counted allele, or drop those markers from the table."
        )
    varies = genotypes.tally.varies
    if all_turned(p[varies], genotypes.frequencies[varies]).any():
        raise ValueError("A_mat: frequencies are evidently not those of the alleles that the table counts. Give 1 − p.")
    return p


def D_mat(
    markers: Any,
    nishio: bool = True,
    min_MAF: float = 0,
    coding: str | None = None,
    *,
    ploidy: int = 2,
    labels: ArrayLike | None = None,
    vitezica: bool = False,
) -> GivenCovariance | PedigreeDominance:
    """The dominance relationship, from markers or a pedigree, for use as `Gu`. That of polyploids is digenic.

    Parameters
    ----------
    markers : as in `A_mat`, or the result of `pedigree`
        A pedigree takes no other argument. Its matrix is exact among individuals that are not inbred. An inbred one
        has the variance 1 − F, and approximate covariances.
    min_MAF, coding, ploidy, labels
        As in `A_mat`.
    nishio : bool
        For diploids, False gives Su's (H − h)(H − h)'/Σ h(1 − h), which centres heterozygosity by its expectation.
    vitezica : bool
        True gives Vitezica's matrix of dominance deviations, which under Hardy–Weinberg proportions are orthogonal
        to the breeding values of `A_mat`. Digenic dominance is its form for polyploids, so there it changes nothing.

    Examples
    --------
    >>> import pandas as pd
    >>> D_mat(pd.DataFrame([[0], [1], [1], [2]], index=list("abcd"))).to_frame().loc["a"].tolist()
    [1.0, -1.0, -1.0, 1.0]
    """
    if isinstance(markers, Pedigree):
        if (nishio, min_MAF, coding, ploidy, vitezica) != (True, 0, None, 2, False) or labels is not None:
            raise ValueError("D_mat: a pedigree is diploid, and the other arguments are for markers. Drop them.")
        return PedigreeDominance(markers.labels, f"dominance in a {markers.description}", markers)
    if isinstance(markers, pd.DataFrame) and {"sire", "dam"} <= set(markers.columns):
        raise ValueError("D_mat: this table has sires and dams, not markers. Write D_mat(pedigree(frame)).")
    G = _additive(markers, min_MAF, ploidy, coding, labels, "D_mat")
    return GivenCovariance(G.labels, f"dominance {G.description}", _dominance(G, nishio, vitezica, "D_mat"))


def _dominance(G: Genomic, nishio: bool, vitezica: bool, who: str) -> Array:
    if vitezica and not nishio:
        raise ValueError(f"{who}: nishio=False asks for Su's form and vitezica=True for Vitezica's. Give one of them.")
    calls = G.genotypes.calls
    ploidy = G.genotypes.ploidy
    slabs = (calls.read(markers=markers) for markers in calls.slabs(G.size))
    if not any((M * (ploidy - M.astype(float)) > 0).any() for M in slabs):
        raise ValueError(f"{who}: no call is heterozygous, so the markers say nothing of dominance. Drop that term.")
    if ploidy == 2 and not vitezica:
        return _diploid_dominance(G, nishio)
    if not nishio:
        raise ValueError(f"{who}: nishio=False is Su's form, which is for diploids. Leave it out.")
    return _digenic_dominance(G)


def _digenic_dominance(G: Genomic) -> Array:
    k = G.genotypes.ploidy
    pairs = k * (k - 1) / 2
    frequencies = G.centres / k

    def deviations() -> Iterator[Array]:
        for markers in G.genotypes.calls.slabs(G.size):
            M = G.genotypes.calls.read(markers=markers).astype(float)
            p = frequencies[markers]
            Q = pairs * p**2 - (k - 1) * p * M + M * (M - 1) / 2
            yield np.where(is_missing(M), 0.0, Q)  # its expectation, which Q at the mean dosage is not

    return gram(deviations(), G.size, pairs * float(np.square(frequencies * (1 - frequencies)).sum()))


def _diploid_dominance(G: Genomic, nishio: bool) -> Array:
    h = G.centres * (1 - G.centres / 2)

    def centred_heterozygosity() -> Iterator[Array]:
        for markers, Z in G.Z.slabs(G.size):
            M = Z + G.centres[markers]
            H = 1 - np.abs(M - 1)
            yield H - (H.mean(axis=0) if nishio else h[markers])

    scale = h @ h if nishio else h @ (1 - h)
    return gram(centred_heterozygosity(), G.size, float(scale))


def E_mat(
    markers: Any,
    nishio: bool = True,
    type: str = "A#A",
    min_MAF: float = 0.02,
    coding: str | None = None,
    *,
    ploidy: int = 2,
    labels: ArrayLike | None = None,
    vitezica: bool = False,
) -> GivenCovariance:
    """The epistatic relationship, an elementwise product that is not rescaled, for use as `Gu`.

    Parameters
    ----------
    markers, nishio, min_MAF, coding, ploidy, labels, vitezica
        As in `A_mat` and `D_mat`.
    type : {"A#A", "A#D", "D#D"}
        Additive by additive, additive by dominance, or dominance by dominance.

    Examples
    --------
    >>> import pandas as pd
    >>> E_mat(pd.DataFrame([[0, 2], [2, 0]], index=["a", "b"])).to_frame().loc["a"].tolist()
    [4.0, 4.0]
    """
    choice("type", type, ("A#A", "A#D", "D#D"))
    G = _additive(markers, min_MAF, ploidy, coding, labels, "E_mat")
    parts = {}
    if "A" in type:
        parts["A"] = G.block(np.arange(G.size))
    if "D" in type:
        parts["D"] = _dominance(G, nishio, vitezica, "E_mat")
    first, second = type.split("#")
    return GivenCovariance(G.labels, f"epistatic ({type}) {G.description}", parts[first] * parts[second])
