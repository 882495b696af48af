"""Putting a genomic relationship on the base of a pedigree (Christensen's shift and scale).

Markers are centred among the genotyped, who are usually the selected and the young, so G says that their mean is known
to be zero, while A₂₂ measures them from the founders. With d for a mean diagonal and m for a mean of all entries,

    G* = a 11' + b G,        b = (d_A − m_A) / (d_G − m_G),        a = m_A − b m_G

has the d and the m of A₂₂. Each d comes from a diagonal and each m from one product, so no matrix is formed.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.relationship.base import Relationship


class BlockMeans(NamedTuple):
    """Of a covariance among some levels."""

    diagonal: float  # d
    overall: float  # m

    @classmethod
    def among(cls, A: Relationship, levels: Array) -> BlockMeans:
        weights = np.bincount(levels, minlength=A.size) / len(levels)
        return cls(float(weights @ A.variances), float(weights @ (A @ weights)))

    @property
    def spread(self) -> float:
        """The expected variance of the levels about their own mean."""
        return self.diagonal - self.overall


class Tuning(NamedTuple):
    shift: float  # a
    scale: float  # b


def tuning(genomic: BlockMeans, pedigree: BlockMeans, blend: float) -> Tuning:
    """For the blend (1 − w) G + w A₂₂. Without any spread, as for one individual, a shift alone does it."""
    overall = (1 - blend) * genomic.overall + blend * pedigree.overall
    spread = (1 - blend) * genomic.spread + blend * pedigree.spread
    scale = pedigree.spread / spread if spread > 1e-12 * abs(overall) else 1.0
    return Tuning(pedigree.overall - scale * overall, scale)
