"""Checking genotypes against the pedigree and each other.

At a marker with frequencies p and q, an individual of ploidy k is homozygous with the chances a = pᵏ and b = qᵏ. So two
unrelated ones are opposing homozygotes with the chance 2ab, and differ with the chance 1 − a² − b² − (1 − a − b)².
The limits are shares of these, so that they suit a panel of rare variants as well as a chip.
"""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from sommerpy.base.arrays import Array
from sommerpy.base.checks import as_number, fraction
from sommerpy.base.frames import as_pandas
from sommerpy.base.labels import locate, require_levels
from sommerpy.base.messages import ModelWarning, counted
from sommerpy.genotypes.genotypes import Genotypes
from sommerpy.genotypes.pairs import OPPOSED, WORD, CallBits
from sommerpy.genotypes.reading import as_table, read_counts, read_dosages
from sommerpy.relationship.parentage import read_parentage
from sommerpy.relationship.pedigree import Pedigree

WHO = "check_genotypes"
# Of the rates between the unrelated. A parent's own parent or full sib has half their opposing homozygotes.
CONFLICT_SHARE = 0.2
DUPLICATE_SHARE = 0.1
FORGIVEN = 2  # opposing homozygotes, which on a small panel can be errors whatever their rate
MOST_DIFFERENCE = 0.1  # beyond this, the screen for duplicates would miss some


@dataclass(frozen=True, eq=False, repr=False)
class GenotypeCheck:
    """The result of `check_genotypes`.

    Attributes
    ----------
    parentage : DataFrame
        Each `id` and `parent` that share 64 calls or more, with the parent's `role`, "sire" or "dam". They are
        `opposed` homozygotes at a `rate` of the markers `compared`, and that may be a `conflict`.
    duplicates : DataFrame
        Each `id` and `other` whose calls are `different` at only a small `rate` of the markers `compared`.
    low_call_individuals, low_call_markers : DataFrame
        Each `id` or `marker` with its `call_rate`, lowest first.
    not_in_pedigree : DataFrame
        Each genotyped `id` that the pedigree lacks.
    limits : dict
        The `min_call_rate`, `max_conflict` and `max_difference` that were applied.
    """

    parentage: pd.DataFrame
    duplicates: pd.DataFrame
    low_call_individuals: pd.DataFrame
    low_call_markers: pd.DataFrame
    not_in_pedigree: pd.DataFrame
    limits: dict[str, float]
    _shape: tuple[int, int]

    @property
    def conflicts(self) -> pd.DataFrame:
        """The rows of `parentage` that conflict."""
        return self.parentage[self.parentage["conflict"]].drop(columns="conflict").reset_index(drop=True)

    def __repr__(self) -> str:
        call_rate, conflict, difference = self.limits.values()
        tested = counted(len(self.parentage), "parent link")
        remarks = {
            "conflicts": f" of {tested} tested, with over {conflict:.2%} opposing homozygotes",
            "duplicates": f", with at most {difference:.2%} different calls",
            "low_call_individuals": f", below {call_rate:.0%}",
            "low_call_markers": f", below {call_rate:.0%}",
            "not_in_pedigree": "",
        }
        lines = [f"Check of {counted(self._shape[0], 'individual')} at {counted(self._shape[1], 'marker')}"]
        for name, remark in remarks.items():
            table = getattr(self, name)
            lines += ["", f"{name}: {len(table):,}{remark}"]
            if len(table):
                lines.append(table.to_string(index=False, max_rows=8, float_format="{:.3f}".format))
        return "\n".join(lines)


def check_genotypes(
    markers: Any,
    pedigree: Pedigree | pd.DataFrame | None = None,
    *,
    min_call_rate: float = 0.9,
    max_conflict: float | None = None,
    max_difference: float | None = None,
    ploidy: int = 2,
    coding: str | None = None,
    labels: ArrayLike | None = None,
) -> GenotypeCheck:
    """Name the genotypes that conflict with their recorded parents, the duplicates and the low call rates.

    Parameters
    ----------
    markers : as in `A_mat` or `grm_matrix`
        Autosomal markers. A fractional dosage counts as the nearest call.
    pedigree : Pedigree or DataFrame, optional
        Without it, no parent is tested.
    min_call_rate : float
        For individuals and for markers.
    max_conflict : float, optional
        The share of opposing homozygotes above which a parent conflicts, if they are three or more. By default a
        fifth of what unrelated individuals would have.
    max_difference : float, optional
        The share of different calls up to which two individuals are duplicates, at most 0.1. By default a tenth of
        what unrelated individuals would have.
    ploidy, coding, labels
        As in `A_mat`.

    Returns
    -------
    GenotypeCheck
        Print it for a report.

    Examples
    --------
    >>> import sommerpy as sp
    >>> markers = sp.datasets.load("simulated_markers")
    >>> markers.loc["again"] = markers.iloc[0]
    >>> sp.check_genotypes(markers).duplicates["other"].tolist()
    ['again']
    """
    min_call_rate = fraction("min_call_rate", min_call_rate, allow_one=True)
    if max_conflict is not None:
        max_conflict = fraction("max_conflict", max_conflict)
    if max_difference is not None and not 0 <= as_number(max_difference) <= MOST_DIFFERENCE:
        raise ValueError(f"max_difference must lie from 0 to {MOST_DIFFERENCE}, not {max_difference!r}.")
    genotypes = _read(markers, ploidy, coding, labels)
    ids = genotypes.labels
    n, p = genotypes.calls.shape
    varying = genotypes.tally.varies.sum()
    if varying < WORD:
        raise ValueError(f"{WHO}: {varying} of the {p:,} markers vary, and it takes {WORD} to tell individuals apart.")
    parents, is_absent = _genotyped_parents(ids, pedigree)

    marker_call_rates = (n - genotypes.tally.missing) / n
    both_called = marker_call_rates**2
    opposed, different = _chances_if_unrelated(genotypes)
    if max_conflict is None:
        max_conflict = CONFLICT_SHARE * float(np.average(opposed, weights=both_called))
    if max_difference is None:
        max_difference = DUPLICATE_SHARE * float(np.average(different, weights=both_called))

    bits = CallBits.of(genotypes, WHO)
    first, second, *counts = bits.duplicates(max_difference, information=different * both_called)
    return GenotypeCheck(
        parentage=_parentage(bits, ids, parents, max_conflict),
        duplicates=pd.DataFrame({"id": ids[first], "other": ids[second], **_rates("different", *counts)}),
        low_call_individuals=_below(min_call_rate, "id", ids, bits.called / p),
        low_call_markers=_below(min_call_rate, "marker", genotypes.names, marker_call_rates),
        not_in_pedigree=pd.DataFrame({"id": ids[is_absent]}),
        limits={"min_call_rate": min_call_rate, "max_conflict": max_conflict, "max_difference": max_difference},
        _shape=(n, p),
    )


def _read(markers: Any, ploidy: int, coding: str | None, labels: Any) -> Genotypes:
    """A table in memory may have any coding. Calls on disk or on a cluster are counts, and stay there."""
    markers = as_pandas(markers, labelled=True)
    if type(markers) in (np.ndarray, np.ma.MaskedArray) and labels is None:
        labels = pd.RangeIndex(len(markers))
    is_in_memory = isinstance(markers, pd.DataFrame | np.ndarray) and not isinstance(markers, np.memmap)
    if is_in_memory or ploidy != 2 or coding not in (None, "dosage"):
        return read_dosages(as_table(markers, WHO, labels, autosomes_only=True), ploidy, coding, WHO)
    return read_counts(markers, labels, WHO)


def _chances_if_unrelated(genotypes: Genotypes) -> tuple[Array, Array]:
    """By marker, those of opposing homozygotes and of different calls."""
    p = np.nan_to_num(genotypes.frequencies).clip(0, 1)
    a = p**genotypes.ploidy
    b = (1 - p) ** genotypes.ploidy
    return 2 * a * b, np.maximum(1 - a**2 - b**2 - (1 - a - b) ** 2, 0)


def _genotyped_parents(ids: pd.Index, pedigree: Pedigree | pd.DataFrame | None) -> tuple[Array, Array]:
    """The positions among `ids` of each one's sire and dam, or −1, and a mask of those that the pedigree lacks."""
    if pedigree is None:
        return np.full((2, len(ids)), -1), np.zeros(len(ids), dtype=bool)
    family = pedigree if isinstance(pedigree, Pedigree) else read_parentage(pedigree, None)
    places = locate(ids, family.labels)
    is_absent = places < 0
    if is_absent.all():
        require_levels(ids, family.labels, f"{WHO}, among the genotyped", "the pedigree")
    parents = np.where(is_absent, -1, family.parents[:, places])
    return np.append(locate(family.labels, ids), -1)[parents], is_absent


def _parentage(bits: CallBits, ids: pd.Index, parents: Array, limit: float) -> pd.DataFrame:
    child, role = np.nonzero(parents.T >= 0)
    parent = parents[role, child]
    links = {"id": ids[child], "role": np.array(["sire", "dam"])[role], "parent": ids[parent]}
    table = pd.DataFrame(links | _rates("opposed", *bits.count(OPPOSED, child, parent)))
    table = table[table["compared"] >= WORD].reset_index(drop=True)
    table["conflict"] = (table["rate"] > limit) & (table["opposed"] > FORGIVEN)
    conflicts = table["conflict"].sum()
    if conflicts > max(len(table) / 2, 10):
        warnings.warn(
            f"{WHO}: {conflicts:,} of {len(table):,} parent links conflict. See that the ids are in the order of the "
            "calls. The test does not suit inbred lines, which do oppose the parents of their cross.",
            ModelWarning,
            stacklevel=3,
        )
    return table


def _rates(name: str, count: Array, compared: Array) -> dict[str, Array]:
    return {name: count, "compared": compared, "rate": count / np.maximum(compared, 1)}


def _below(limit: float, name: str, labels: pd.Index, call_rates: Array) -> pd.DataFrame:
    table = pd.DataFrame({name: labels, "call_rate": call_rates})
    return table[call_rates < limit].sort_values("call_rate", kind="stable", ignore_index=True)
