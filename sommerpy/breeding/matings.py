"""From contributions to a mating list: n matings have 2n places, which are shared out and then paired."""

from __future__ import annotations

import warnings

import numpy as np
from scipy import optimize

from sommerpy.base.arrays import Array, indicators, narrowed
from sommerpy.base.messages import ModelWarning
from sommerpy.breeding.frontier import ROUNDING, Candidates

MOST_PAIRS = 250_000


def share_places(candidates: Candidates, c: Array, places: int, limit: float) -> Array:
    """How many places each candidate gets, so that the shares are near c and keep the limits."""
    A, levels, merit, sexes, upper = candidates
    most = np.floor(places * upper + 1e-9) * (c > 0)
    uses = np.zeros(len(c), dtype=int)
    for sex in sexes & (c > 0):
        uses[sex] = _apportioned(places * c[sex], most[sex])
    counts = np.count_nonzero(sexes * uses, axis=1)
    if counts[0] * counts[-1] > MOST_PAIRS:
        raise ValueError(
            f"matings: {np.count_nonzero(uses):,} parents give over {MOST_PAIRS:,} pairs to choose from. Ask "
            "for fewer matings, with more offspring from each."
        )
    reserves = np.argsort(-c)[: min(np.count_nonzero(c), 2 * counts.sum())]
    pool = np.union1d(np.flatnonzero(uses), reserves)
    among = A.block(levels[pool]) / (2 * places**2)
    limit += ROUNDING * A.typical_variance()
    uses[pool] = _within_limit(uses[pool], among, limit, merit[pool], sexes[0, pool], most[pool])
    coancestry = uses[pool] @ among @ uses[pool]
    if coancestry > limit or (uses > most).any():
        warnings.warn(
            f"matings: a list of {places // 2:,} does not keep the limits. Their parents have a coancestry of "
            f"{coancestry:.4g}, and {np.sum(uses > most):,} of them exceed upper. Ask for more matings.",
            ModelWarning,
            stacklevel=3,
        )
    return uses


def least_related(candidates: Candidates, uses: Array) -> tuple[Array, Array, Array]:
    """The two parents of each mating and their coancestry, whose sum is the least that these `uses` allow."""
    parents = np.flatnonzero(uses)
    uses = uses[parents]
    n = uses.sum() // 2
    has_sexes = len(candidates.sexes) == 2
    i, j = np.nonzero(np.outer(*candidates.sexes[:, parents])) if has_sexes else np.triu_indices(len(parents))
    coancestry = candidates.A.block(candidates.levels[parents])[i, j] / 2
    takes_part = narrowed(indicators(i, len(parents)) + indicators(j, len(parents))).T
    most = np.where(i == j, np.maximum(uses[i] - n, 0), n)
    cost = (coancestry - coancestry.min()) / (np.ptp(coancestry) or 1.0)
    # With sexes every vertex is whole. Presolving takes minutes, where solving takes a second.
    rules = {"integrality": not has_sexes, "bounds": (0, most), "constraints": (takes_part, uses, uses)}
    plan = optimize.milp(cost, **rules, options={"presolve": False})
    pairs = np.repeat(np.arange(len(i)), np.rint(plan.x).astype(int))
    return parents[i[pairs]], parents[j[pairs]], coancestry[pairs]


def _apportioned(quotas: Array, most: Array) -> Array:
    """Whole numbers with the same sum, by largest remainders. Those who have their `most` come last."""
    counts = np.floor(quotas + 1e-9).astype(int)
    in_turn = np.lexsort((counts - quotas, counts >= most))
    counts[in_turn[: round(quotas.sum()) - counts.sum()]] += 1
    return counts


def _within_limit(uses: Array, A: Array, limit: float, merit: Array, sex: Array, most: Array) -> Array:
    """Hand on one place at a time, at the least loss of merit, until uses'A uses is within the limit or cannot fall."""
    uses = uses.copy()
    distances = A.diagonal()[:, None] + A.diagonal() - 2 * A
    while (excess := uses @ A @ uses - limit) > 0:
        slopes = 2 * A @ uses
        falls = slopes[:, None] - slopes - distances  # if the row hands a place to the column
        is_possible = np.outer(uses > 0, uses < most) & np.equal.outer(sex, sex)
        givers, takers = np.nonzero(is_possible & (falls > ROUNDING * A.max()))
        if not len(givers):
            break
        best = np.argmin((merit[givers] - merit[takers]) / np.minimum(falls[givers, takers], excess))
        uses[givers[best]] -= 1
        uses[takers[best]] += 1
    return uses
