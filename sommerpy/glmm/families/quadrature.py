"""Z = ∫ p(y | η) N(η; m, v) dη and its derivatives in m, from the log-density ℓ(η) alone.

With the moments of δ = η − m under the product,

    ∂ log Z/∂m = E δ / v,    −∂² log Z/∂m² = (v − Var δ) / v²

The integrals are taken by the trapezoid rule, whose error on a smooth integrand falls geometrically with the number of
nodes (Trefethen and Weideman 2014). A coordinate u maps the support of η to the line. The nodes are evenly spaced in x,
with u = centre + width · sinh x, so they are close where ℓ bends, and spread out over a normal that is far wider. A
grid whose odd and even nodes disagree is replaced by a finer one, over the part of it that had any mass.

As v → 0 the moments cancel, and a series in v takes over.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from sommerpy.base.arrays import Array, spans

# ℓ less a constant, and never positive, at an η of nodes × the records with these numbers.
Kernel = Callable[[Array, Array], Array]

DEPTH = 32.0  # the integrand counts until its logarithm is this far below its peak
NODES = (48, 48, 64, 96, 128, 192, 256, 512, 1024, 4096)
AGREEMENT = 1e-6  # of a grid's two halves. The whole grid's error is about the square of this
NARROW = 3e-5  # the series is off by the square of this, and the moments by their rounding over it
EDGE_DEPTH = 60.0  # how far u goes towards an edge of the support, where the integrand falls as exp(−|u|)
PANEL = 12_000  # values at a time, so that they stay in the processor's cache

STENCIL = 0.01 * np.arange(-3, 4)
# From values on the stencil to the derivatives of orders 1 to 4.
DIFFERENCES = np.linalg.inv((100 * STENCIL[:, None]) ** np.arange(7) / special.factorial(np.arange(7)))[1:5]
DIFFERENCES *= 100.0 ** np.arange(1, 5)[:, None]


class Tilted(NamedTuple):
    """log Z, ∂ log Z/∂m and −∂² log Z/∂m², for each record."""

    log_mass: Array
    slope: Array
    curvature: Array


class Support(NamedTuple):
    """The η that stand for a mean. Its coordinate u is η − m on the whole line, and else a logarithm or a logit."""

    lower: float = -np.inf
    upper: float = np.inf

    @property
    def is_line(self) -> bool:
        return self == (-np.inf, np.inf)

    def room(self, eta: Array) -> Array:
        """A distance over which ℓ is smooth. It is not positive outside the support."""
        return np.ones(len(eta)) if self.is_line else np.minimum(eta - self.lower, self.upper - eta)

    def coordinate(self, eta: Array, mean: Array) -> Array:
        if self.is_line:
            return eta - mean
        above = np.log(np.maximum(eta - self.lower, 0.0)) if np.isfinite(self.lower) else 0.0
        below = np.log(np.maximum(self.upper - eta, 0.0)) if np.isfinite(self.upper) else 0.0
        return np.subtract(above, below)

    def at(self, u: Array, mean: Array) -> tuple[Array, Array, Array | float]:
        """η, δ and log dη/du."""
        if self.is_line:
            return mean + u, u, 0.0
        if self.upper == np.inf:
            eta, log_stretch = self.lower + np.exp(u), u
        elif self.lower == -np.inf:
            eta, log_stretch = self.upper - np.exp(-u), -u
        else:
            length = self.upper - self.lower
            eta = self.lower + length * special.expit(u)
            log_stretch = np.log(length) + special.log_expit(u) + special.log_expit(-u)
        return eta, eta - mean, log_stretch


def integrate(kernel: Kernel, support: Support, knee: Array, mean: Array, variance: Array) -> Tilted:
    """`knee` is an η at which ℓ bends: its peak, or the shoulder of one that only rises or falls."""
    found = np.empty((3, len(mean)))
    is_open = np.ones(len(mean), dtype=bool)
    with np.errstate(all="ignore"):  # far from the data, and at the edge of the support, ℓ is −∞
        room = support.room(mean)
        close = np.flatnonzero(variance <= NARROW * room**2)
        for span in spans(len(close), PANEL // len(STENCIL)):
            rows = close[span]
            found[:, rows], is_open[rows] = _series(kernel, rows, mean[rows], variance[rows], room[rows])
        wide = np.flatnonzero(is_open)
        for span in spans(len(wide), PANEL):
            rows = wide[span]
            found[:, rows] = _refined(kernel, support, rows, knee[rows], mean[rows], variance[rows])
    return Tilted(*found)


def _series(kernel: Kernel, rows: Array, mean: Array, v: Array, room: Array) -> tuple[Array, Array]:
    """The result from the derivatives of ℓ at m, and where v is too large for that."""
    values = kernel(mean + STENCIL[:, None] * room, rows)
    level = values[len(STENCIL) // 2]
    first, second, third, fourth = DIFFERENCES @ (values - level) / room ** np.arange(1, 5)[:, None]
    shift = v * first
    log_mass = level + shift * first / (2 * (1 - v * second)) - np.log1p(-v * second) / 2
    log_mass += third * shift * (shift**2 / 6 + v / 2) + fourth * v**2 / 8
    slope = first + shift * second + v * third / 2
    curvature = -(second + v * second**2 + shift * third + v * fourth / 2)
    is_possible = (room > 0) & np.isfinite(curvature)
    found = np.where(is_possible, [log_mass, slope, curvature], [[-np.inf], [0.0], [0.0]])
    is_narrow = is_possible & (v * np.abs(second) <= NARROW) & (np.abs(shift) <= NARROW * room)
    return found, (v > 0) & ~is_narrow


def _refined(kernel: Kernel, support: Support, rows: Array, knee: Array, mean: Array, variance: Array) -> Array:
    centre = support.coordinate(knee, mean)
    step = 0.01
    around = kernel(support.at(centre + np.array([[-step], [0.0], [step]]), mean)[0], rows)
    bend = np.abs(around[0] - 2 * around[1] + around[2]) / step**2
    width = 3.0 / np.sqrt(1 + bend)

    # The kernel is not positive, so the integrand lies under the normal. Beyond `reach` that alone is negligible.
    at_mean = np.where(support.room(mean) > 0, kernel(mean[None], rows)[0], -np.inf)
    attained = np.fmax(at_mean, around[1] - (knee - mean) ** 2 / (2 * variance))
    reach = np.sqrt(2 * variance * (DEPTH - attained))
    low = support.coordinate(mean - reach, mean)
    high = support.coordinate(mean + reach, mean)
    low = np.where(np.isfinite(low), low, np.minimum(centre, high) - EDGE_DEPTH)
    high = np.where(np.isfinite(high), high, np.maximum(centre, low) + EDGE_DEPTH)
    limits = np.arcsinh((np.array([low, high]) - centre) / width)

    found = np.empty((3, len(rows)))
    remaining = np.arange(len(rows))
    for size in NODES:
        is_resolved = np.empty(len(remaining), dtype=bool)
        for span in spans(len(remaining), PANEL // size):
            at = remaining[span]
            grid = Grid(limits[:, at], size, centre[at], width[at])
            found[:, at], is_resolved[span], limits[:, at] = _trapezoid(
                kernel, support, rows[at], grid, mean[at], variance[at]
            )
        remaining = remaining[~is_resolved]
        if not len(remaining):
            break
    return found


class Grid(NamedTuple):
    """`size` nodes for each record, evenly spaced in x between its two `limits`."""

    limits: Array
    size: int
    centre: Array
    width: Array


def _trapezoid(
    kernel: Kernel, support: Support, rows: Array, grid: Grid, mean: Array, variance: Array
) -> tuple[Array, Array, Array]:
    """The result, whether it is accurate, and the limits of the nodes that had mass."""
    low, high = grid.limits
    nodes = np.arange(grid.size, dtype=float)
    spacing = (high - low) / (grid.size - 1)
    growth = np.exp(low + nodes[:, None] * spacing)
    decay = 1 / growth
    eta, delta, log_stretch = support.at(grid.centre + grid.width / 2 * (growth - decay), mean)
    height = kernel(eta, rows) + log_stretch
    height -= delta * delta * (0.5 / variance)
    peak = np.fmax.reduce(height)
    height -= peak
    weights = np.exp(np.fmax(height, -3 * DEPTH))
    weights *= growth + decay

    sums = np.array([np.ones(grid.size), 1 - 2 * (nodes % 2)])  # of all nodes, and of the even less the odd
    mass, mass_gap = sums @ weights
    shift = np.einsum("ij,ij->j", weights, delta) / mass
    deviation = delta - shift
    weights *= deviation
    shift_gap = sums[1] @ weights
    spread = np.einsum("ij,ij->j", weights, deviation) / mass
    log_mass = peak + np.log(mass * spacing * grid.width / np.sqrt(8 * np.pi * variance))
    found = np.array([log_mass, shift / variance, (1 - spread / variance) / variance])

    gap = np.hypot(mass_gap, shift_gap / np.sqrt(spread)) / mass
    is_resolved = gap < np.minimum(AGREEMENT + 1e-14 * np.abs(peak), 0.1)  # the second term is the rounding of ℓ
    if is_resolved.all():
        return found, is_resolved, grid.limits
    has_mass = height > -DEPTH
    first = np.maximum(has_mass.argmax(axis=0) - 1, 0)
    last = grid.size - 1 - np.maximum(has_mass[::-1].argmax(axis=0) - 1, 0)
    return found, is_resolved, low + np.array([first, last]) * spacing
