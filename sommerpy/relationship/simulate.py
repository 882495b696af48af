"""Genotypes and a polygenic trait with known variance components, for examples and checks."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.base.checks import whole_number
from sommerpy.genotypes.storage import spans
from sommerpy.relationship.lazy import grm_matrix


@dataclass(frozen=True, eq=False)
class GenomicData:
    """The trait `y`, an intercept `X`, allele counts `M`, their relationship `G`, and each individual's `pop`."""

    y: Array = field(repr=False)
    X: Array = field(repr=False)
    M: Array = field(repr=False)
    G: Array | None = field(repr=False)
    pop: Array = field(repr=False)
    h2: float
    seed: Any


def sim_genomic(
    n: int = 1000,
    p: int = 2000,
    h2: float = 0.5,
    pops: int = 1,
    fst: float = 0.05,
    form_G: bool = True,
    *,
    seed: Any = 1,
) -> GenomicData:
    """Simulate y = 10 + Zα + e, whose variance components are h2 and 1 − h2.

    Parameters
    ----------
    n, p : int
        The numbers of individuals and markers.
    h2 : float
    pops, fst : int, float
        The number of populations, and how far they have drifted apart, in the model of Balding and Nichols.
    form_G : bool
        False leaves `G` as None, for use with ``grm_matrix(M)``.
    seed : int or Generator

    Examples
    --------
    >>> data = sim_genomic(n=50, p=200, pops=2)
    >>> data.M.shape, data.G.shape
    ((50, 200), (50, 50))
    """
    n, p = whole_number("n", n, least=2), whole_number("p", p)
    pop = np.arange(n) * whole_number("pops", pops, most=n) // n
    if not (0 <= h2 <= 1 and 0 < fst < 1):
        raise ValueError(f"h2 must lie in [0, 1] and fst strictly between 0 and 1, but they are {h2!r} and {fst!r}.")
    rng, spread = np.random.default_rng(seed), (1 - fst) / fst
    ancestral = rng.uniform(0.05, 0.5, p)
    frequency = rng.beta(ancestral * spread, (1 - ancestral) * spread, (pops, p)) if pops > 1 else ancestral[None]
    M = np.empty((n, p), np.int8)
    for rows in spans(n, max(2**20 // p, 1)):
        M[rows] = (rng.random((2, *M[rows].shape)) < frequency[pop[rows]]).sum(axis=0)
    G = grm_matrix(M)
    genetic = G.markers_times(rng.normal(0, np.sqrt(h2 / G.scale), (p, 1)))[:, 0]
    y = 10 + genetic + rng.normal(0, np.sqrt(1 - h2), n)
    return GenomicData(y, np.ones((n, 1)), M, G.toarray() if form_G else None, pop, h2, seed)
