"""A genetic map, as people keep it, to the linkage of neighbouring markers: ρ = 1 − 2r = exp(−2d) at d Morgans."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array
from sommerpy.base.frames import as_pandas, require_frame
from sommerpy.base.labels import distinct_labels, keys, locate, near_misses
from sommerpy.base.messages import ModelWarning, few
from sommerpy.genotypes import plink
from sommerpy.relationship.genomic import Genomic

LONGEST_CHROMOSOME = (8, 500, 2000)  # in cM: the least, the most that is usual, and the most. Wheat's has 830 Mb
MANY = 20  # markers, which do not share a place by chance


def linkage(genomic: Genomic, positions: Any) -> tuple[Array, Array]:
    """The markers in the order of the map, and ρ, which is zero where a chromosome starts and for the unplaced."""
    positions = _read_map(positions)
    chromosome, cM = _places(genomic.marker_names, positions)
    is_placed = np.isfinite(cM)
    unplaced = genomic.marker_names[~is_placed & genomic.contributes]
    lack = f"crosses: {len(unplaced):,} markers have no place on the map ({few(unplaced)})"
    if len(unplaced) > genomic.contributes.sum() / 2:
        advice = near_misses(unplaced, positions.index)
        raise ValueError(
            f"{lack}. {advice or 'Give each marker a chromosome and a number, with its name in the index.'}"
        )
    by_chromosome = pd.Series(cM).groupby(chromosome)
    _require_cM((by_chromosome.max() - by_chromosome.min()).max(), is_placed.sum())
    if len(unplaced):
        warnings.warn(f"{lack}, and count as unlinked. Place them for a truer sd.", ModelWarning, stacklevel=3)

    order = np.lexsort((cM, chromosome))
    morgans = np.diff(cM[order], prepend=np.nan) / 100
    is_linked = (np.diff(chromosome[order], prepend=-1) == 0) & np.isfinite(morgans)
    return order, np.exp(-2 * np.where(is_linked, morgans, np.inf))


def _require_cM(longest: float, placed: int) -> None:
    least, usual, most = LONGEST_CHROMOSOME
    doubt = f"crosses: positions must be in cM, but the longest chromosome spans {longest:,.6g}."
    advice = "Convert base pairs and Mb with a genetic map, or with the species' cM per Mb."
    if longest > most or (longest < least and placed >= MANY):
        raise ValueError(f"{doubt} Multiply Morgans by 100. {advice}")
    if longest > usual:
        warnings.warn(f"{doubt} {advice}", ModelWarning, stacklevel=4)


def _read_map(positions: Any) -> pd.DataFrame:
    """Indexed by marker."""
    if hasattr(positions, "cm_position"):
        columns = {"chromosome": positions.chromosome, "position": positions.cm_position}
        return pd.DataFrame(columns, plink.marker_names(positions))
    frame = require_frame("positions", positions)
    frame = frame.set_index("marker") if "marker" in frame.columns else as_pandas(positions, labelled=True)
    if not {"chromosome", "position"} <= set(frame.columns):
        raise ValueError(
            "positions must have the columns 'chromosome' and 'position', and 'marker' or an index of them."
        )
    return frame


def _places(markers: pd.Index, positions: pd.DataFrame) -> tuple[Array, Array]:
    """The number of each marker's chromosome, and its position, which is NaN if it has no place."""
    used = positions[locate(positions.index, markers) >= 0]
    used = used.set_axis(locate(distinct_labels(used.index, len(used), "crosses", "map's markers"), markers))
    names = pd.Series(keys(used["chromosome"]), used.index, dtype="string").str.strip().str.lower().fillna("")
    cM = pd.to_numeric(used["position"], errors="coerce").astype(float)
    cM = cM.where(np.isfinite(cM) & ~cM.isin([-9, -99, -999]))
    # Maps gather unplaced markers on "Un", or at one position: on "0", or on a chromosome that was not mapped.
    on_chromosome = cM.groupby(names).transform
    is_heaped = (on_chromosome("nunique") == 1) & (names.isin(["0", "chr0"]) | (on_chromosome("count") >= MANY))
    cM = cM.mask(is_heaped | names.str.fullmatch(r"(chr)?_?(u|un|unk|unknown|unmapped|)").astype(bool))
    every = np.arange(len(markers))
    return pd.factorize(names.reindex(every))[0], cM.reindex(every).to_numpy()
