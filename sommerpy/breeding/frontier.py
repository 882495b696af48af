"""The frontier of gain against coancestry. Each of its points solves, for some price t ≥ 0,

    minimise c'Ac/2 − t m'c,        with 0 ≤ c ≤ upper, and each sex's c adding up to its share.

SciPy's L-BFGS-B does so, with the sums in an augmented Lagrangian. It needs only products, so A may be singular. Few
candidates contribute, so it works on a shortlist, which grows until nobody outside it would lower the objective.

Coancestry rises with t, and c is piecewise linear in t. So a limit is met by closing in on its t, and then by the point
of the line between the nearest solutions on either side.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import optimize
from scipy.linalg.blas import dsymv

from sommerpy.base.arrays import Array
from sommerpy.relationship.base import Relationship

SHORTLIST = 200  # the most who join it at first
LARGEST_BLOCK = 5000  # a longer shortlist takes its products from the whole matrix
PRICES = 0.05 * 5.0 ** np.arange(-4, 8)  # with A and m scaled to one
ROUNDING = 1e-9  # of a relationship
TOLERANCE = 1e-8  # of a sum, and of the gradient


class Point(NamedTuple):
    c: Array
    Ac: Array

    @property
    def coancestry(self) -> float:
        return float(self.c @ self.Ac / 2)


class Candidates(NamedTuple):
    A: Relationship
    levels: Array  # their rows of A
    merit: Array
    sexes: Array  # a row of indicators for each sex, or one row of ones
    upper: Array

    def times(self, c: Array) -> Array:
        padded = np.zeros((self.A.size, 1))
        padded[self.levels, 0] = c
        return self.A.multiply(padded)[self.levels, 0]

    def point(self, c: Array) -> Point:
        return Point(c, self.times(c))

    def nearest(self, x: Array, upper: Array) -> Array:
        """The contributions nearest to x: each sex's are shifted alike, and clipped."""

        def excess(shift: float, sex: Array) -> float:
            return float(np.clip(x[sex] - shift, 0, upper[sex]).sum() - 1 / len(self.sexes))

        c = upper.copy()
        low = x.min() - 1
        for sex in self.sexes:
            if excess(low, sex) > 0:
                shift = optimize.brentq(excess, low, x.max(), args=(sex,), xtol=1e-16, maxiter=500)
                c[sex] = np.clip(x[sex] - shift, 0, upper[sex])
        return c


class Frontier:
    """It keeps the points found so far, and starts each search from the nearest."""

    def __init__(self, candidates: Candidates) -> None:
        self.candidates = candidates
        merit = candidates.merit
        self.m = (merit - merit.max()) / (merit.std() or 1.0)
        self.scale = candidates.A.typical_variance()
        # Ranks lie further apart than contributions can, so the best fill up first, and ties share.
        ranks = np.unique(merit, return_inverse=True)[1]
        c = candidates.nearest(2.0 * (ranks - ranks.max()), candidates.upper)
        self.top = candidates.point(self._tidied(c))
        self.found: dict[float, Point] = {}
        self.shortlist = np.empty(0, dtype=int)
        self.product: Callable[[Array], Array] = np.asarray
        self._enlist(np.flatnonzero(self.top.c))

    def within(self, limit: float) -> Point:
        """The most gain at this coancestry or less. If there is no such point, that of least coancestry."""
        if self.top.coancestry <= limit:
            return self.top

        def excess(t: float) -> float:
            return self.at(t).coancestry - limit

        prices = [0.0, *PRICES]
        k = 5  # where limits usually lie. The lowest prices cost most, since nearly everyone contributes
        while k > 0 and excess(prices[k]) > 0:
            k -= 1
        if excess(prices[k]) >= 0:
            return self.at(prices[k])
        while k + 1 < len(prices) and excess(prices[k + 1]) <= 0:
            k += 1
        if k + 1 < len(prices):
            optimize.brentq(excess, prices[k], prices[k + 1], xtol=1e-9, rtol=1e-4)
        below = max(t for t in self.found if excess(t) <= 0)
        above = [t for t in self.found if t > below]
        return _between(self.at(below), self.at(min(above)) if above else self.top, limit)

    def at(self, t: float) -> Point:
        if t not in self.found:
            start = self.found[min(self.found, key=lambda known: abs(known - t))] if self.found else self.top
            self.found[t] = self._solve(t, start)
        return self.found[t]

    def _solve(self, t: float, start: Point) -> Point:
        sexes = self.candidates.sexes
        c = start.c.copy()
        gradient = start.Ac / self.scale - t * self.m
        multipliers = np.array([-np.average(gradient[sex], weights=c[sex]) for sex in sexes])
        while True:
            c[self.shortlist], multipliers = self._on_shortlist(t, c[self.shortlist], multipliers)
            gradient = self.candidates.times(c) / self.scale - t * self.m + multipliers @ sexes
            outside = np.setdiff1d(np.flatnonzero(self.candidates.upper), self.shortlist)
            if (gradient[outside] >= -TOLERANCE).all():
                return self.candidates.point(self._tidied(c))
            room = max(SHORTLIST, len(self.shortlist))  # it doubles, so that few blocks of A are formed
            self._enlist(outside[np.argsort(gradient[outside])[:room]])

    def _tidied(self, c: Array) -> Array:
        """With exact sums, and without the dust of rounding."""
        return self.candidates.nearest(c, np.where(c > 1e-10, self.candidates.upper, 0))

    def _enlist(self, newcomers: Array) -> None:
        self.shortlist = np.append(self.shortlist, newcomers)
        if len(self.shortlist) > LARGEST_BLOCK:
            self.shortlist = np.arange(len(self.m))
            self.product = self.candidates.times
        else:
            block = self.candidates.A.block(self.candidates.levels[self.shortlist])
            self.product = partial(dsymv, 1.0, np.asfortranarray(block.T))

    def _on_shortlist(self, t: float, c: Array, multipliers: Array) -> tuple[Array, Array]:
        sexes = self.candidates.sexes[:, self.shortlist].astype(float)
        upper = self.candidates.upper[self.shortlist]
        m = self.m[self.shortlist]
        penalty = 1 + t

        def objective(step: Array, slope: Array) -> tuple[float, Array]:
            """The change from c, which rounding blurs far less than it does the objective itself."""
            curvature = self.product(step) / self.scale + penalty * (sexes @ step) @ sexes
            return step @ (slope + curvature / 2), slope + curvature

        options = {"ftol": 1e-18, "gtol": TOLERANCE, "maxiter": 500, "maxls": 60}
        gaps = sexes @ c - 1 / len(sexes)
        for _ in range(100):
            slope = self.product(c) / self.scale - t * m + (multipliers + penalty * gaps) @ sexes
            bounds = optimize.Bounds(-c, upper - c)
            result = optimize.minimize(objective, 0 * c, (slope,), "L-BFGS-B", True, bounds=bounds, options=options)
            c = np.clip(c + result.x, 0, upper)
            earlier_gap = np.abs(gaps).max()
            gaps = sexes @ c - 1 / len(sexes)
            multipliers = multipliers + penalty * gaps
            gap = np.abs(gaps).max()
            # L-BFGS-B leaves alone whatever is within its tolerance of a bound, and those slacks add up.
            allowed_gap = TOLERANCE if result.x.any() else TOLERANCE * len(c)
            if gap < allowed_gap and (result.status == 0 or result.fun > -1e-11):
                return c, multipliers
            if gap > earlier_gap / 2 > TOLERANCE:
                penalty *= 5
        raise RuntimeError("optimal_contributions: the search did not converge. Check that Gu is a covariance.")


def _between(below: Point, above: Point, limit: float) -> Point:
    """The point of their line whose coancestry is the limit."""

    def point(s: float) -> Point:
        return Point((1 - s) * below.c + s * above.c, (1 - s) * below.Ac + s * above.Ac)

    return point(optimize.brentq(lambda s: point(s).coancestry - limit, 0, 1, xtol=1e-15))
