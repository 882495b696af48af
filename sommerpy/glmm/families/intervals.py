"""Closed forms for a normal variable that is known exactly, or only to lie in an interval.

For a standard normal x within (a, b), with the density φ and the upper tail Q,

    Z = Q(a) − Q(b),    E x = (φ(a) − φ(b)) / Z,    1 − Var x = E x (E x − a) + (b − a) φ(b) / Z

The last two are the slope and the curvature of log Z in the variable's mean.
"""

from __future__ import annotations

import numpy as np
from scipy import special

from sommerpy.base.arrays import Array, spans
from sommerpy.glmm.families.links import LOG_ROOT_TWO_PI
from sommerpy.glmm.families.quadrature import PANEL, Tilted

SHORT = 0.5  # an interval over which log φ changes by less is integrated directly, since Q(a) − Q(b) would cancel
POINTS, WEIGHTS = np.polynomial.legendre.leggauss(6)
FAR = 1e4  # from here on E x − a is lost in rounding, and Var x is at most 1/a²


def within(lower: Array, upper: Array, mean: Array, variance: Array) -> Tilted:
    """The probability of each interval under N(mean, variance), or the density where its two ends are equal."""
    found = np.empty((3, len(mean)))
    for span in spans(len(mean), PANEL):
        found[:, span] = _within(lower[span], upper[span], mean[span], variance[span])
    return Tilted(*found)


def _within(lower: Array, upper: Array, mean: Array, variance: Array) -> Tilted:
    sd = np.sqrt(variance)
    above = lower - mean
    below = mean - upper
    # Mirrored if need be, so that a is the end nearer to the mean and b lies in the upper tail.
    a = np.maximum(above, below) / sd
    side = np.where(above >= below, 1.0, -1.0)
    length = (upper - lower) / sd

    found = np.empty((3, len(a)))
    is_exact = length == 0
    is_short = length < SHORT / (1 + np.abs(a))
    for form, is_own in ((_point, is_exact), (_short, is_short & ~is_exact), (_long, ~is_short)):
        rows = slice(None) if is_own.all() else np.flatnonzero(is_own)
        found[:, rows] = form(a[rows], length[rows])
    log_mass, shift, narrowing = found
    log_mass[is_exact] -= np.log(sd[is_exact])
    return Tilted(log_mass, side * shift / sd, narrowing / variance)


def _point(a: Array, length: Array) -> tuple[Array, Array, Array]:
    return -0.5 * a**2 - LOG_ROOT_TWO_PI, a, np.ones(len(a))


def _short(a: Array, length: Array) -> tuple[Array, Array, Array]:
    past = (1 + POINTS[:, None]) * length / 2
    density = np.exp(-past * (a + past / 2))  # over φ(a)
    mass = WEIGHTS @ density
    shift = WEIGHTS @ (density * past) / mass
    spread = WEIGHTS @ (density * (past - shift) ** 2) / mass
    return np.log(mass * length / 2) - 0.5 * a**2 - LOG_ROOT_TWO_PI, a + shift, 1 - spread


def _long(a: Array, length: Array) -> tuple[Array, Array, Array]:
    """Masses are taken over φ(a) where a is positive, so that none underflows."""
    log_density = -0.5 * a**2 - LOG_ROOT_TWO_PI
    is_tail = a > 0
    density = np.where(is_tail, 1.0, np.exp(log_density))
    mass = density * _mills(np.abs(a))
    np.subtract(1, mass, out=mass, where=~is_tail)

    closed = np.flatnonzero(np.isfinite(length))
    far_density = density[closed] * np.exp(-length[closed] * (a[closed] + length[closed] / 2))
    mass[closed] -= far_density * _mills(a[closed] + length[closed])
    density[closed] -= far_density

    shift = density / mass
    narrowing = shift * (shift - a)
    narrowing[closed] += length[closed] * far_density / mass[closed]
    far = np.flatnonzero(a > FAR)
    narrowing[far] = 1 - a[far] ** -2.0
    return np.log(mass) + is_tail * log_density, shift, narrowing


def _mills(x: Array) -> Array:
    """Q(x) / φ(x)."""
    return np.sqrt(np.pi / 2) * special.erfcx(x / np.sqrt(2))
