"""Genotypes and a polygenic trait with known variance components, for examples and checks."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from sommerpy.base.arrays import Array, panels
from sommerpy.base.checks import whole_number
from sommerpy.linalg.randomised.low_rank import Seed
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
    seed: Seed


def sim_genomic(
    n: int = 1000,
    p: int = 2000,
    h2: float = 0.5,
    pops: int = 1,
    fst: float = 0.05,
    form_G: bool = True,
    *,
    seed: Seed = 1,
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
    n = whole_number("n", n, least=2)
    p = whole_number("p", p)
    pop = np.arange(n) * whole_number("pops", pops, most=n) // n
    if not (0 <= h2 <= 1 and 0 < fst < 1):
        raise ValueError(f"h2 must lie in [0, 1] and fst strictly between 0 and 1, but they are {h2!r} and {fst!r}.")
    rng = np.random.default_rng(seed)
    frequency = rng.uniform(0.05, 0.5, (1, p))
    if pops > 1:
        concentration = (1 - fst) / fst
        frequency = rng.beta(frequency * concentration, (1 - frequency) * concentration, (pops, p))
    M = np.empty((n, p), np.int8)
    for rows in panels(n, p, most_bytes=2**23):
        gametes = rng.random((2, len(rows), p)) < frequency[pop[rows]]
        M[rows] = gametes.sum(axis=0)
    G = grm_matrix(M)
    alpha = rng.normal(0, np.sqrt(h2 / G.scale), (p, 1))
    genetic = G.Z.times(alpha)[:, 0]
    y = 10 + genetic + rng.normal(0, np.sqrt(1 - h2), n)
    formed = G.toarray() if form_G else None
    return GenomicData(y, np.ones((n, 1)), M, formed, pop, h2, seed)
