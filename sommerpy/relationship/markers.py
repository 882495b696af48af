"""Relationships from a table of markers. With dosages M and the allele frequencies p of the table itself:

additive     G, VanRaden's matrix
dominance    D = HH'/Σ h_j²,    H = 1 − |M − 1|, centred,    h_j = 2 p_j (1 − p_j)       (Nishio and Satoh)
epistasis    G ∘ G,  G ∘ D  or  D ∘ D
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.base.checks import choice
from sommerpy.genotypes.reading import as_table, read_dosages
from sommerpy.relationship.genomic import Genomic, gram, vanraden
from sommerpy.relationship.given import GivenCovariance


def A_mat(markers: Any, min_MAF: float = 0, ploidy: int = 2, coding: str | None = None) -> Genomic:
    """VanRaden's additive genomic relationship, for use as `Gu`.

    Parameters
    ----------
    markers : DataFrame, or a PLINK file opened with bed-reader
        Individuals in rows, with their ids in the index. Dosages may be fractional. A missing call is NaN or
        −127, and takes its marker's mean. ``attrs["alleles"]`` may map each marker to its counted allele.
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
    >>> import pandas as pd
    >>> A_mat(pd.DataFrame([[0, 2], [2, 0]], index=["a", "b"])).to_frame()
         a    b
    a  2.0 -2.0
    b -2.0  2.0
    """
    return _additive(markers, min_MAF, ploidy, coding, "A_mat")


def _additive(markers: Any, min_MAF: float, ploidy: int, coding: str | None, who: str) -> Genomic:
    table, alleles = as_table(markers, who)
    genotypes = read_dosages(table, alleles, ploidy, coding, who)
    kept = genotypes.common(min_MAF, who)
    if not kept.any():
        raise ValueError(f"{who}: none of the {len(kept):,} markers varies with a frequency above {min_MAF:g}.")
    used = genotypes if kept.all() else genotypes.take(np.flatnonzero(kept))
    used.require_calls(who)
    return vanraden(used, used.tally.means, dropped=genotypes.names[~kept], lazy=False)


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
    >>> import pandas as pd
    >>> D_mat(pd.DataFrame([[0], [1], [1], [2]], index=list("abcd"))).to_frame().loc["a"].tolist()
    [1.0, -1.0, -1.0, 1.0]
    """
    G = _additive(markers, min_MAF, 2, coding, "D_mat")
    return GivenCovariance(G.labels, f"dominance {G.description}", _dominance(G, nishio, "D_mat"))


def _dominance(G: Genomic, nishio: bool, who: str) -> Array:
    calls = G.genotypes.calls
    slabs = (calls.read(markers=markers) for markers in calls.slabs(G.size))
    if not any(((M > 0) & (M < 2)).any() for M in slabs):
        raise ValueError(f"{who}: no call is heterozygous, so the markers say nothing of dominance. Drop that term.")
    h = G.centres * (1 - G.centres / 2)

    def centred_heterozygosity() -> Iterator[Array]:
        for markers, Z in G.Z.slabs(G.size):
            M = Z + G.centres[markers]
            H = 1 - np.abs(M - 1)
            yield H - (H.mean(axis=0) if nishio else h[markers])

    scale = h @ h if nishio else h @ (1 - h)
    return gram(centred_heterozygosity(), G.size, float(scale))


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
    >>> import pandas as pd
    >>> E_mat(pd.DataFrame([[0, 2], [2, 0]], index=["a", "b"])).to_frame().loc["a"].tolist()
    [4.0, 4.0]
    """
    choice("type", type, ("A#A", "A#D", "D#D"))
    G = _additive(markers, min_MAF, 2, coding, "E_mat")
    parts = {}
    if "A" in type:
        parts["A"] = G.block(np.arange(G.size))
    if "D" in type:
        parts["D"] = _dominance(G, nishio, "E_mat")
    first, second = type.split("#")
    return GivenCovariance(G.labels, f"epistatic ({type}) {G.description}", parts[first] * parts[second])
