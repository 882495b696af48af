"""The doubled haploids of every cross. With marker effects a, the parents' dosages x and y, and b = a ∘ (x − y)/2,

    mean = a'(x + y)/2,        sd² = b'Rb + own(x) + own(y),        usefulness = mean + i sd

R_jk = 1 − 2r_jk = exp(−2 d_jk) for markers d Morgans apart (Haldane), and i is the intensity of selection.

own(x) is zero for an inbred parent with every call. Otherwise its gamete is uncertain, with the variance x(2 − x)/4 at
each marker, and a heterozygous marker adds another 1/4 between the F1 plants. That is the mean over all phases.

With ρ_k the entry of R between markers k − 1 and k, b'Rb = Σ (1 − ρ_k²) t_k², where t_k = b_k + ρ_{k+1} t_{k+1}.
So R is never formed, and one product gives all pairs.
"""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import linalg

from sommerpy.base.arrays import Array
from sommerpy.base.checks import as_number
from sommerpy.base.frames import as_pandas
from sommerpy.base.labels import distinct_labels, keys, locate, near_misses, require_levels
from sommerpy.base.memory import require_memory
from sommerpy.base.messages import ModelWarning, few
from sommerpy.breeding.common import intensity, require_fit, weights_by_name
from sommerpy.breeding.markers import MarkerEffects, marker_effects
from sommerpy.genotypes.centred import CentredCalls
from sommerpy.genotypes.storage import ALL, is_missing
from sommerpy.relationship.genomic import Genomic
from sommerpy.results.mixed import MixedModelResults

LONGEST_CHROMOSOME = (8, 2000)  # in cM. A map outside this range is in another unit
MOST_HETEROZYGOUS = 0.25  # of a parent's markers, as in an F3 plant if all of them segregate


def crosses(
    fit: MixedModelResults | MarkerEffects,
    positions: pd.DataFrame,
    parents: Any = None,
    weights: Mapping[Hashable, float] | float | None = None,
    selected: float = 0.1,
) -> pd.DataFrame:
    """The mean, spread and usefulness of the doubled haploids from every pair of inbred parents, best first.

    Parameters
    ----------
    fit : MixedModelResults, or the result of `marker_effects`
        Give the latter to name the term or its markers.
    positions : DataFrame
        `chromosome` and `position` in cM, indexed by marker. Markers without a place count as unlinked.
    parents : list of ids, or a marker table, optional
        By default all who are genotyped. A table, as in `A_mat`, may hold new individuals.
    weights : mapping or float, optional
        By trait, as in `selection_index`. A single trait needs none, or −1 if less is better.
    selected : float
        The share of each cross's lines that will be kept.

    Returns
    -------
    DataFrame
        `parent_1`, `parent_2`, the `mean` and `sd` of the lines' genomic values, the mean of the selected ones as
        `usefulness`, and the parents' `coancestry`, which is half their entry of G.
    """
    sds_gained = intensity(selected)
    if not isinstance(fit, MarkerEffects):
        require_fit(fit, "crosses")
        fit = marker_effects(fit)
    genomic = fit.genomic
    if genomic.genotypes.ploidy != 2:
        raise ValueError(f"crosses follows the meiosis of diploids, but the ploidy is {genomic.genotypes.ploidy}.")
    w = _index_weights(fit, weights)
    a = fit.values @ w
    order, rho = _linkage(genomic, positions)
    labels, calls, rows = _parents(genomic, parents)
    n = len(labels)
    require_memory(8.0 * n * (8 * n + 6 * len(a)), f"Crossing {n:,} parents", "Name the best of them in parents=.")

    Z = calls.read(rows)
    values = Z @ a + np.sum(fit._base * w)
    G = (Z * genomic.shares.T) @ Z.T
    own = _own_variances(Z + genomic.centres, is_missing(calls.calls.read(rows, ALL)), a, labels)
    Q = _linked_products((Z * a / 2)[:, order], rho)
    alone = Q.diagonal() + own

    i, j = np.triu_indices(n, 1)
    mean = (values[i] + values[j]) / 2
    sd = np.sqrt(np.maximum(alone[i] + alone[j] - 2 * Q[i, j], 0))
    table = pd.DataFrame({"parent_1": labels[i], "parent_2": labels[j], "mean": mean, "sd": sd})
    table = table.assign(usefulness=mean + sds_gained * sd, coancestry=G[i, j] / 2)
    return table.sort_values("usefulness", ascending=False, kind="stable", ignore_index=True)


def _index_weights(effects: MarkerEffects, weights: Any) -> Array:
    term = effects._term
    number = 1.0 if weights is None else as_number(weights)
    if term.shape[0] == 1 and np.isfinite(number) and number:
        return np.array([number])
    return weights_by_name(weights, term.structure.coordinates(), term.label, "crosses")


def _parents(genomic: Genomic, parents: Any) -> tuple[pd.Index, CentredCalls, Array]:
    """Their ids, the calls that hold them, and their rows in those."""
    if isinstance(parents, Genomic) or len(getattr(parents, "shape", ())) == 2:
        labels, calls = genomic.candidates(parents, None)
        rows = np.arange(len(labels))
    else:
        ids = genomic.labels if parents is None else parents
        ids = list(ids) if pd.api.types.is_list_like(ids) else [ids]
        rows = require_levels(distinct_labels(ids, len(ids), "crosses", "parents"), genomic, "crosses", "the markers")
        labels = genomic.labels[rows]
        calls = genomic.Z
    if len(rows) < 2:
        raise ValueError(f"crosses needs at least two parents, but has {len(rows)}.")
    return labels, calls, rows


def _own_variances(x: Array, missing: Array, a: Array, labels: pd.Index) -> Array:
    heterozygous = np.where(missing, 0, 1 - np.abs(x - 1))
    outbred = labels[heterozygous.mean(axis=1) > MOST_HETEROZYGOUS]
    if len(outbred):
        warnings.warn(
            f"crosses: {len(outbred):,} parents are heterozygous at over {MOST_HETEROZYGOUS:.0%} of the markers "
            f"({few(outbred)}). Dosages do not show their phases, so their crosses' sd is a mean over all phases.",
            ModelWarning,
            stacklevel=3,
        )
    return np.asarray((x * (2 - x) + heterozygous) @ a**2 / 4)


def _linked_products(B: Array, rho: Array) -> Array:
    """BRB', for columns in the order of the map."""
    T = linalg.solve_banded((0, 1), np.vstack([-rho, np.ones(len(rho))]), B.T)
    T *= np.sqrt(1 - rho**2)[:, None]
    return np.asarray(T.T @ T)


def _linkage(genomic: Genomic, positions: pd.DataFrame) -> tuple[Array, Array]:
    """The markers in the order of the map, and ρ, which is zero where a chromosome starts and for the unplaced."""
    chromosome, cM = _places(genomic.marker_names, positions)
    is_placed = np.isfinite(cM)
    unplaced = genomic.marker_names[~is_placed & genomic.contributes]
    lack = f"crosses: {len(unplaced):,} markers have no place on the map ({few(unplaced)})"
    if len(unplaced) > genomic.contributes.sum() / 2:
        advice = near_misses(unplaced, as_pandas(positions, labelled=True).index)
        raise ValueError(f"{lack}. {advice or 'Index positions by marker, with a chromosome and a number for each.'}")
    least, most = LONGEST_CHROMOSOME
    end = cM[is_placed].max()
    if end > most or (end < least and is_placed.sum() >= 20):
        raise ValueError(
            f"crosses: positions must be in cM, but the longest chromosome ends at {end:,.6g}. Multiply Morgans by "
            "100. Convert base pairs with a genetic map, or with the species' cM per Mb."
        )
    if len(unplaced):
        warnings.warn(f"{lack}, and count as unlinked. Place them for a truer sd.", ModelWarning, stacklevel=3)

    order = np.lexsort((cM, chromosome))
    morgans = np.diff(cM[order], prepend=np.nan) / 100
    is_linked = (np.diff(chromosome[order], prepend=-1) == 0) & np.isfinite(morgans)
    return order, np.exp(-2 * np.where(is_linked, morgans, np.inf))


def _places(markers: pd.Index, positions: pd.DataFrame) -> tuple[Array, Array]:
    """The number of each marker's chromosome, and its position, which is NaN if it has no place."""
    positions = as_pandas(positions, labelled=True)
    if not isinstance(positions, pd.DataFrame) or not {"chromosome", "position"} <= set(positions.columns):
        raise ValueError("positions must be a frame with the columns 'chromosome' and 'position', indexed by marker.")
    used = positions[locate(positions.index, markers) >= 0]
    used = used.set_axis(locate(distinct_labels(used.index, len(used), "crosses", "map's markers"), markers))
    names = pd.Series(keys(used["chromosome"]), used.index, dtype="string").str.strip().str.lower()
    cM = pd.to_numeric(used["position"], errors="coerce").astype(float)
    # Maps gather unplaced markers on "Un", or at one position of "0", which may also be a real chromosome.
    nowhere = names.fillna("").str.fullmatch(r"(chr)?_?(u|un|unk|unknown|unmapped|)").astype(bool)
    on_zero = names.isin(["0", "chr0"])
    if cM[on_zero].nunique() == 1:
        nowhere |= on_zero
    cM = cM.where(~nowhere & np.isfinite(cM))
    every = np.arange(len(markers))
    return pd.factorize(names.reindex(every))[0], cM.reindex(every).to_numpy()
