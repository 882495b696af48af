"""The doubled haploids of every cross. With marker effects a, the parents' dosages x and y, and b = a ∘ (x − y)/2,

    sd² = b'Rb + own(x) + own(y),        usefulness = mean + i sd

The mean is that of the parents' BLUPs, or a'(x + y)/2 for parents whom only a marker table gives.
R_jk = 1 − 2r_jk = exp(−2 d_jk) for markers d Morgans apart (Haldane), and i is the intensity of selection.

own(x) is zero for an inbred parent with every call. Otherwise its gamete is uncertain, with the variance x(2 − x)/4 at
each marker, and a heterozygous marker adds another 1/4 between the F1 plants. That is the mean over all phases.

With ρ_k the entry of R between markers k − 1 and k, b'Rb = Σ (1 − ρ_k²) t_k², where t_k = b_k + ρ_{k+1} t_{k+1}.
So R is never formed, and one product gives all pairs.
"""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import pandas as pd
from scipy import linalg

from sommerpy.base.arrays import Array
from sommerpy.base.frames import as_pandas
from sommerpy.base.labels import distinct_labels, locate, require_levels
from sommerpy.base.memory import require_memory
from sommerpy.base.messages import ModelWarning, few
from sommerpy.breeding.common import ByTrait, intensity, require_fit
from sommerpy.breeding.linkage import linkage
from sommerpy.breeding.markers import MarkerEffects, marker_effects, own_markers
from sommerpy.breeding.total import Total, parts_with
from sommerpy.design.table import as_column
from sommerpy.genotypes.centred import CentredCalls
from sommerpy.genotypes.storage import ALL, is_missing
from sommerpy.relationship.genomic import Genomic
from sommerpy.results.mixed import MixedModelResults

PAIR = ["parent_1", "parent_2"]
MOST_HETEROZYGOUS = 0.25  # of a parent's markers, as in an F3 plant if all of them segregate


def crosses(
    fit: MixedModelResults | MarkerEffects,
    positions: Any,
    parents: Any = None,
    weights: ByTrait | float = None,
    selected: float = 0.1,
) -> pd.DataFrame:
    """The mean, spread and usefulness of the doubled haploids from every pair of inbred parents, best first.

    Parameters
    ----------
    fit : MixedModelResults, or the result of `marker_effects`
        Terms with the same variable and G are summed. Give the latter to name one term, or its markers.
    positions : DataFrame, or PLINK file
        `chromosome` and `position` in cM, by the index or a column `marker`. Markers without a place count as unlinked.
    parents : list of ids, marker table or mating list, optional
        By default all who are genotyped. A table, as in `A_mat`, may hold new individuals. A frame with `parent_1`
        and `parent_2`, as from `matings`, asks for those pairs alone, and keeps its other columns.
    weights : mapping or float, optional
        By trait, as in `selection_index`. A single trait needs none, or −1 if less is better. For desired gains,
        give the `weight` of `selection_response`.
    selected : float
        The share of each cross's lines that will be kept.

    Returns
    -------
    DataFrame
        `parent_1`, `parent_2`, the `mean` and `sd` of the lines' genomic values, the mean of the selected ones as
        `usefulness`, and the parents' `coancestry`, which is half their entry of G.
    """
    sds_gained = intensity(selected)
    terms = _marker_terms(fit)
    genomic = terms[0].genomic
    if genomic.genotypes.ploidy != 2:
        raise ValueError(f"crosses follows the meiosis of diploids, but the ploidy is {genomic.genotypes.ploidy}.")
    total = Total.of(terms[0].fit, [term.position for term in terms], None, "crosses")
    w = total.weights(weights)
    by_term = [(term, total.spread(part) @ w) for term, part in zip(terms, total.summands)]
    a = np.sum([term.values @ own_weights for term, own_weights in by_term], axis=0)
    order, rho = linkage(genomic, positions)
    pairs = _mating_list(parents)
    if pairs is not None:
        parents = as_column(pd.concat([pairs[side] for side in PAIR])).levels()
    labels, calls, rows = _parents(genomic, parents)
    n = len(labels)
    require_memory(8.0 * n * (8 * n + 6 * len(a)), f"Crossing {n:,} parents", "Name the best of them in parents=.")

    Z = calls.read(rows)
    values = Z @ a + sum(np.sum(term._base * own_weights) for term, own_weights in by_term)
    if calls is genomic.Z:  # a BLUP also has what markers miss: the pedigree's share, groups, and the rest of APY
        in_fit = locate(labels, total.candidates)
        values = np.where(in_fit < 0, values, (total.blups @ w)[in_fit])
    G = (Z * genomic.shares.T) @ Z.T
    own = _own_variances(Z + genomic.centres, is_missing(calls.calls.read(rows, ALL)), a, labels)
    Q = _linked_products((Z * a / 2)[:, order], rho)
    alone = Q.diagonal() + own

    i, j = np.triu_indices(n, 1) if pairs is None else (locate(pairs[side], labels) for side in PAIR)
    mean = (values[i] + values[j]) / 2
    sd = np.sqrt(np.maximum(alone[i] + alone[j] - 2 * Q[i, j], 0))
    table = pd.DataFrame({"parent_1": labels[i], "parent_2": labels[j], "mean": mean, "sd": sd})
    table = table.assign(usefulness=mean + sds_gained * sd, coancestry=G[i, j] / 2)
    if pairs is not None:
        table = table.join(pairs.drop(columns=table.columns, errors="ignore"))
    return table.sort_values("usefulness", ascending=False, kind="stable", ignore_index=True)


def _marker_terms(fit: MixedModelResults | MarkerEffects) -> list[MarkerEffects]:
    """The effects of each part of the genomic value, such as a main effect and its interaction."""
    if isinstance(fit, MarkerEffects):
        return [fit]
    require_fit(fit, "crosses")
    genomic = [i for i, term in enumerate(fit.estimate.problem.random) if own_markers(term.relationship) is not None]
    if not genomic or genomic != parts_with(fit, genomic[0]):
        raise ValueError(
            f"crosses needs terms over one variable and one Gu from A_mat or grm_matrix, but the fit has "
            f"{'several' if genomic else 'none'}. Pass marker_effects(fit, markers, term) in its place."
        )
    return [marker_effects(fit, term=position) for position in genomic]


def _mating_list(parents: Any) -> pd.DataFrame | None:
    frame = as_pandas(parents)
    if not (isinstance(frame, pd.DataFrame) and set(PAIR) <= set(frame.columns)):
        return None
    if frame[PAIR].isna().any(axis=None):
        raise ValueError("crosses: a pair in parents lacks a parent. Give it, or drop the row.")
    return frame.reset_index(drop=True)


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
