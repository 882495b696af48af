"""Quantile residuals (Dunn and Smyth 1996), under each record's prediction from all the others.

At the BLUPs a record would be judged by an effect that it has itself pulled along. With r = Py in the working model,
and the variance d of the record's pseudo-observation z, the other records give its η

    the mean μ = z − r / P_ii,        the variance v = 1 / P_ii − d.

Over that normal, P(Y < y) and P(Y ≤ y) enclose an interval. A uniform draw from it, on the scale of a standard normal,
is standard normal if the model is right. The interval is a point for a measurement, and is open for a bound.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import special

from sommerpy.base.arrays import Array
from sommerpy.base.checks import whole_number
from sommerpy.design.build import Design
from sommerpy.glmm.families import Observations
from sommerpy.glmm.families.part import Part
from sommerpy.glmm.families.quadrature import integrate
from sommerpy.inference.diagnostics import require_affordable, testable_records
from sommerpy.optimize.outcome import Estimate

FAR = 7.0  # deviations, beyond which 1 − P(Y < y) has lost its digits
STREAM = 1996  # keeps the draws apart from those with which a user simulated the records, from the same seed


class LeftOut(NamedTuple):
    """For each record μ, and the ends of its interval as normal deviates. They are NaN where nothing predicts it."""

    predictor: Array
    lower: Array
    upper: Array

    def residuals(self, seed: int) -> Array:
        rng = np.random.default_rng([whole_number("seed", seed, least=0), STREAM])
        count = len(self.lower)
        share = (rng.permutation(count) + 0.5) / count  # evenly spread, so that no seed leans to one side
        side = np.where(self.lower > -self.upper, -1.0, 1.0)  # mirrored into the lower tail, which keeps its digits
        from_lower = np.log1p(-share) + special.log_ndtr(side * self.lower)
        from_upper = np.log(share) + special.log_ndtr(side * self.upper)
        with np.errstate(invalid="ignore"):  # where they are NaN
            return np.asarray(side * special.ndtri_exp(np.logaddexp(from_lower, from_upper)))

    @property
    def least_extreme(self) -> Array:
        """The end nearer to zero. Its tail is the chance of a record at least as far out, whatever the seed."""
        return np.asarray(np.clip(0.0, self.lower, self.upper))


def left_out(design: Design, estimate: Estimate, records: Observations, dispersion: Array) -> LeftOut:
    require_affordable(design, estimate, generalised=True)
    testable = testable_records(design, estimate)
    mean, variance = _cavities(design, estimate, testable)
    found = np.full((2, len(mean)), np.nan)
    for number, part in enumerate(records.parts):
        own = np.flatnonzero(records.traits == number)
        for ends, suits in ((_of_liabilities, part.is_liability), (_by_quadrature, ~part.is_liability)):
            chosen = suits & testable[own]
            rows = own[chosen]
            if len(rows):
                found[:, rows] = ends(part.take(chosen), mean[rows], variance[rows], dispersion[rows])
    return LeftOut(mean, *found)


def _cavities(design: Design, estimate: Estimate, testable: Array) -> tuple[Array, Array]:
    """μ and v on the scale of η. Beside correlated residuals, v may be negative."""
    point = estimate.point
    problem = estimate.problem
    scale = 1.0 if problem.row_scale is None else problem.row_scale
    offset = 0.0 if design.offset is None else design.offset
    spread = 1 / np.where(testable, point.evaluation.diagonals().P, np.nan)
    return offset + (problem.y - point.r * spread) / scale, (spread - point.evaluation.residual_variances()) / scale**2


def _of_liabilities(part: Part, mean: Array, variance: Array, dispersion: Array) -> Array:
    return np.asarray((np.array(part.interval()) - mean) / np.sqrt(variance + dispersion / part.prior))


def _by_quadrature(part: Part, mean: Array, variance: Array, dispersion: Array) -> Array:
    """Both ends are found in the tail in which the record lies."""
    variance = np.maximum(variance, 0.0)
    with np.errstate(all="ignore"):  # η may lie outside the support
        is_high = np.add(*part.distribution(mean, dispersion)) > 1
        within = np.diff(special.ndtr((np.array(part.support)[:, None] - mean) / np.sqrt(variance)), axis=0)[0]
    side = np.where(is_high, -1.0, 1.0)
    tails = np.array([_tail(part, end, is_high, mean, variance, dispersion) for end in range(2)])
    deviates = special.ndtri(np.minimum(tails / within, 1.0))

    far = np.flatnonzero(deviates.max(axis=0) < -FAR)
    if len(far):
        deviates[:, far] = -np.maximum(_root_deviance(part.take(far), mean[far], variance[far], dispersion[far]), FAR)
    return np.asarray(side * deviates)


def _tail(part: Part, end: int, is_high: Array, mean: Array, variance: Array, dispersion: Array) -> Array:
    """P(Y < y) at the end 0 and P(Y ≤ y) at the end 1, or their complements for the records that are high."""

    def given(eta: Array, rows: Array) -> Array:
        below = part.take(rows).distribution(eta, dispersion[rows])[end]
        return np.where(is_high[rows], 1 - below, below)

    knee = part.knee()
    tail = given(knee, np.arange(len(mean)))
    varies = np.flatnonzero((tail > 0) & (tail < 1))  # nothing lies below the lowest class, whatever η is

    def kernel(eta: Array, rows: Array) -> Array:
        return np.log(given(eta, varies[rows]))

    tail[varies] = np.exp(integrate(kernel, part.support, knee[varies], mean[varies], variance[varies]).log_mass)
    return tail


def _root_deviance(part: Part, mean: Array, variance: Array, dispersion: Array) -> Array:
    """Far out, this is nearly the normal deviate of the tail."""
    return np.sqrt(2 * (part.constant(dispersion) - part.tilted(mean, variance, dispersion).log_mass))
