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


class Blend(NamedTuple):
    """G_w = α A₂₂ + β G + a 11', where G may first be centred among the genotyped."""

    alpha: float
    beta: float
    shift: float
    is_centred: bool = False

    def border(self, G: Relationship) -> tuple[Array, Array]:
        """E and C in G_w = α A₂₂ + β G + E C E'."""
        ones = np.ones(G.size)
        if not self.is_centred:
            return ones[:, None], np.array([[self.shift]])
        row_means = G @ ones / G.size
        C = np.array([[self.shift + self.beta * row_means.mean(), -self.beta], [-self.beta, 0.0]])
        return np.column_stack([ones, row_means]), C


def blends(A: Relationship, genotyped: Array, G: Relationship, blend: float, tune: bool) -> list[Blend]:
    """The first that gives a covariance is meant.

    Frequencies far from the sample's call for a shift down that can leave none. The sample's own never do.
    """
    if not tune:
        return [Blend(blend, 1 - blend, 0.0)]
    base = BlockMeans.among(A, genotyped)
    means = BlockMeans.among(G, np.arange(G.size))
    overall = (1 - blend) * means.overall + blend * base.overall
    spread = (1 - blend) * means.spread + blend * base.spread
    # Without any spread, as for one individual, a shift alone does it.
    scale = base.spread / spread if spread > 1e-12 * abs(overall) else 1.0
    alpha = scale * blend
    beta = scale * (1 - blend)
    return [Blend(alpha, beta, base.overall - scale * overall), Blend(alpha, beta, (1 - alpha) * base.overall, True)]
