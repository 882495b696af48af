"""What one trait's records are expected to be, when η has a part ε ~ N(0, v) that is averaged over.

Under the probit, ε adds to the liability's residual. Under another link the average is taken by the trapezoid rule,
whose error on a smooth integrand falls geometrically with the number of nodes (Trefethen and Weideman 2014).
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sommerpy.base.arrays import Array, panels
from sommerpy.glmm.families.censored import Measurements
from sommerpy.glmm.families.exponential import Quasi
from sommerpy.glmm.families.links import Link, Probit, from_statsmodels
from sommerpy.glmm.families.ordinal import Scores
from sommerpy.glmm.families.part import Part

SPACING = 0.5  # of the nodes, both in η and in deviations of ε
REACH = 8.0  # deviations of ε
MOST_NODES = 4001
STEP = 1e-5  # of central differences
NEAR_ONE = 1 - 1e-9  # beyond it, a probability has too few digits left for its link


class Inputs(NamedTuple):
    """For each row η, the variance v and the dispersion φ; and the family's own parameters ψ."""

    eta: Array
    variance: Array
    dispersion: Array
    own: Array


Quantity = Callable[[Inputs], Array]  # rows × columns


@dataclass(frozen=True, eq=False)
class Curve:
    """`has_liability` says that φ is the variance of a probit's residual, and no quasi-likelihood's factor."""

    part: Part
    has_liability: bool

    @cached_property
    def own(self) -> Array:
        return np.array([parameter.start for parameter in self.part.parameters(False)])

    @property
    def is_identity(self) -> bool:
        return isinstance(self.part, Measurements)

    @cached_property
    def link(self) -> Link | None:
        """None for a measurement, and for a link of the user's own."""
        if isinstance(self.part, Scores):
            return self.part.link
        return None if self.is_identity else from_statsmodels(self.part.family.link)

    @property
    def top(self) -> float:
        """Of a mean, or of a score as a share of its range."""
        return self.part.top if isinstance(self.part, Quasi) else 1.0

    @cached_property
    def support(self) -> tuple[float, float]:
        """The η that stand for a mean."""
        if self.link is None:
            return -np.inf, np.inf
        with np.errstate(all="ignore"):
            low, high = np.sort(self.link(np.array([0.0, min(self.top, self.link.top)])))
        return low, high

    @property
    def covers_line(self) -> bool:
        return self.support == (-np.inf, np.inf)

    # Quantities

    def mean(self, at: Inputs) -> Array:
        if self.is_identity:
            return at.eta[:, None]
        return self._averaged(lambda part, eta, phi: part.expected(eta, phi)[..., None], at)

    def probabilities(self, at: Inputs) -> Array:
        return self._averaged(Scores.probabilities, at)

    def moments(self, at: Inputs) -> Array:
        """E y, E y² and E Var(y | η), for a weight of one. Under the probit, the last is the whole variance."""

        def given(part: Part, eta: Array, phi: Array) -> Array:
            if isinstance(part, Scores):
                probabilities = part.probabilities(eta, phi)
                mean = probabilities @ part.levels
                variance = probabilities @ part.levels**2 - mean**2
            else:
                mean = part.expected(eta, phi)
                variance = phi * part.family.variance(mean.ravel()).reshape(mean.shape)
            return np.stack([mean, mean**2 + variance, variance], axis=-1)

        return self._averaged(given, at)

    def _averaged(self, given: Callable[..., Array], at: Inputs) -> Array:
        """The mean over ε of given(part, η + ε, φ), whose last axis is the columns."""
        part = self.part.at(at.own)
        eta = np.clip(at.eta, -1e300, 1e300)  # an infinite η would meet an infinite threshold
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
            if isinstance(self.link, Probit) and self.top == 1:
                residual = at.dispersion if self.has_liability else 1.0
                whole = residual + at.variance
                if isinstance(part, Scores):
                    return given(part, eta, whole)
                return given(part, eta / np.sqrt(whole), at.dispersion / residual)
            if not at.variance.any():
                return given(part, eta, at.dispersion)
            deviations = np.sqrt(np.maximum(at.variance, 0.0))
            z, weights = self._nodes(deviations.max())
            runs = panels(len(eta), 16 * len(z) * (len(at.own) + 3), 2**23)
            parts = (given(part, eta[run] + z[:, None] * deviations[run], at.dispersion[run]) for run in runs)
            return np.concatenate([(weights[:, None, None] * values).sum(axis=0) for values in parts])

    def _nodes(self, deviation: float) -> tuple[Array, Array]:
        """In deviations of ε, with their weights. The square of an exponential has its mass two deviations out."""
        if not self.covers_line:
            raise ValueError(
                f"Under the {self.part.link_name} link some values of the random effects give no mean, so they cannot "
                "be averaged over. Fit with the log link, or the logit for proportions."
            )
        reach = REACH + (2 * deviation if np.isinf(self.top) else 0.0)
        count = 2 * np.ceil(reach * max(deviation, 1.0) / SPACING) + 1
        z = np.linspace(-reach, reach, int(min(count, MOST_NODES)))
        density = np.exp(-(z**2) / 2)
        return z, density / density.sum()

    # The delta method

    def slope_in_eta(self, quantity: Quantity, at: Inputs, step: float = STEP) -> Array:
        """A power of the mean has the response's units, and other links have none."""
        return _by_row(quantity, at, "eta", step * (np.abs(np.nan_to_num(at.eta)) + self.covers_line))

    def slopes(self, quantity: Quantity, at: Inputs, step: float = STEP) -> Inputs:
        """Its derivatives in each input, as rows × columns, and for ψ as parameters × rows × columns."""
        of_eta = self.slope_in_eta(quantity, at, step)
        of_variance = _by_row(quantity, at, "variance", step * at.variance) if at.variance.any() else 0 * of_eta
        of_dispersion = _by_row(quantity, at, "dispersion", step * at.dispersion)
        of_own = [_change(quantity, at, "own", change) / change.sum() for change in np.diag(step * at.own)]
        return Inputs(of_eta, of_variance, of_dispersion, np.reshape(of_own, (len(at.own), *of_eta.shape)))

    def linked(self, shares: Array) -> Array:
        """The link of means or probabilities. It is finite at their ends."""
        if self.is_identity:
            return shares
        link = self.link or self.part.family.link
        return np.asarray(link(np.clip(shares, 1e-150, min(NEAR_ONE * self.top, 1e150))))

    def unlinked(self, z: Array) -> Array:
        """An end of the range, where z lies beyond it."""
        if self.is_identity:
            return z
        z = np.clip(z, *self.support)
        with np.errstate(over="ignore", divide="ignore"):
            shares = self.part.family.link.inverse(z) if self.link is None else np.exp(self.link.log_mean(z))
        return np.clip(shares, 0.0, self.top)


def _change(quantity: Quantity, at: Inputs, name: str, change: Array) -> Array:
    below, above = (quantity(at._replace(**{name: getattr(at, name) + sign * change})) for sign in (-1, 1))
    with np.errstate(invalid="ignore"):  # an infinite mean has no slope
        return np.asarray((above - below) / 2)


def _by_row(quantity: Quantity, at: Inputs, name: str, changes: Array) -> Array:
    return _change(quantity, at, name, changes) / np.where(changes == 0, np.inf, changes)[:, None]
