"""What statsmodels' families share. Each kernel is −deviance / 2φ, written so that nothing large cancels.

With the link g, the variance function v and prior weights a, PQL takes the records at the mean μ = g⁻¹(η) to be

    z = η + (y − μ) g'(μ),    with the precision    w = a / (g'(μ)² v(μ))
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from scipy import special

from sommerpy.base.arrays import Array
from sommerpy.glmm.families.links import LOG_ROOT_TWO_PI, Link, from_statsmodels
from sommerpy.glmm.families.part import EDGE, Part, Trait
from sommerpy.glmm.families.quadrature import Support

POSITIVE = "a positive response. For exact zeros, use Tweedie(var_power=1.5)"


@dataclass(frozen=True, eq=False)
class Quasi(Part):
    """A mean and a variance, which is all that Tweedie and a user's own family give. The others add a density.

    `link` is None where there is no density, or none that we can vouch for.
    """

    link: Link | None

    top: ClassVar[float] = np.inf  # a mean lies between zero and this

    @classmethod
    def bind(cls, family: Any, trait: Trait) -> Self:
        bad, wanted = cls._unfit(family, trait.y)
        trait.refuse(bad, family, wanted)
        link = from_statsmodels(family.link)
        has_density = link is not None and link.top >= cls.top and cls is not Quasi and _is_unaltered(family)
        has_density = has_density and (cls.has_dispersion or trait.dispersion == 1)
        return cls(family, trait.y, trait.prior, link if has_density else None)

    @staticmethod
    def _unfit(family: Any, y: Array) -> tuple[Array, str]:
        if getattr(family, "var_power", 0) >= 2:
            return y <= 0, POSITIVE
        return y < 0, "a response that is not negative. Correct or drop those records"

    @property
    def has_density(self) -> bool:
        return self.link is not None

    @property
    def _link(self) -> Link:
        if self.link is None:
            raise ValueError(f"This fit of the {type(self.family).__name__} family has only a quasi-likelihood.")
        return self.link

    def kernel(self, eta: Array, dispersion: Array) -> Array:
        raise NotImplementedError

    def distribution(self, eta: Array, dispersion: Array) -> tuple[Array, Array]:
        return self._distribution(self._within_range(eta), self._precision(dispersion))

    def draw(self, eta: Array, dispersion: Array, rng: np.random.Generator) -> Array:
        return self._draw(self._within_range(eta), self._precision(dispersion), rng)

    def _distribution(self, mu: Array, precision: Array) -> tuple[Array, Array]:
        raise ValueError(f"There is no distribution function for the {type(self.family).__name__} family.")

    def _draw(self, mu: Array, precision: Array, rng: np.random.Generator) -> Array:
        raise ValueError(f"simulate has no sampler for the {type(self.family).__name__} family.")

    def _within_range(self, eta: Array) -> Array:
        with np.errstate(over="ignore"):
            return np.clip(self.family.link.inverse(eta), 0.0, self.top)

    def _precision(self, dispersion: Array) -> Array:
        if self.has_dispersion:
            return self.prior / dispersion
        if not np.allclose(dispersion, 1.0):
            raise ValueError(
                f"No {type(self.family).__name__} distribution has a dispersion other than one, so this fit cannot be "
                "simulated. Model the extra variance with a random units term."
            )
        return self.prior

    def expected(self, eta: Array, dispersion: Array) -> Array:
        return self.family.fitted(eta)

    def variance(self, eta: Array, dispersion: Array) -> Array:
        scale = 1.0 if self.has_density and not self.has_dispersion else dispersion
        return scale * self.family.variance(self.mean(eta)) / self.prior

    @property
    def support(self) -> Support:
        with np.errstate(divide="ignore"):
            return Support(*np.sort(self._link(np.array([0.0, self.top]))))

    def impossible(self, eta: Array) -> Array:
        with np.errstate(all="ignore"):
            mu = self.family.link.inverse(eta)
        return ~np.isfinite(mu) | (mu < -1e-6 * self.unit) | (mu > self.top + 1e-6)

    @property
    def link_name(self) -> str:
        return type(self.family.link).__name__

    @cached_property
    def unit(self) -> float:
        """What counts as a small response."""
        return min(self.y[self.y > 0].min(), 1.0)

    def _near_mean(self) -> Array:
        """Near the data, and inside the range."""
        return np.where(self.y > 0, self.y, 0.1 * self.y[self.y > 0].mean())

    def spread(self) -> float:
        return super().spread() / self.family.variance(self.y.mean(keepdims=True))[0]

    def start(self) -> Array:
        return self.family.link(self._near_mean())

    def knee(self) -> Array:
        return self._link(self._near_mean())

    @property
    def ends(self) -> Array:
        link = from_statsmodels(self.family.link)
        if link is None:  # it is taken to cover the line
            limits = np.sign(self.family.link.deriv(np.array([0.5]))) * [-np.inf, np.inf]
        else:
            with np.errstate(divide="ignore", invalid="ignore"):
                limits = link(np.array([0.0, self.top]))
        of_zero, of_top = np.where(np.isinf(limits), np.sign(limits), 0).astype(int)
        return np.select([self.y <= 0, self.y == self.top], [of_zero, of_top])

    def mean(self, eta: Array) -> Array:
        return np.clip(self._within_range(eta), EDGE * self.unit, self.top - EDGE)

    def working(self, eta: Array, dispersion: Array) -> tuple[Array, Array]:
        mu = self.mean(eta)
        slope = self.family.link.deriv(mu)
        return eta + (self.y - mu) * slope, self.prior / (slope**2 * self.family.variance(mu))

    def towards(self, eta: Array, target: Array) -> Array:
        """The target, unless that moves a mean further than the linear model said.

        A count of 100 at μ = 1 asks for η = 99, where log 100 was meant. Near the target the two agree to second order.
        """
        link = self.family.link
        mu = self.mean(eta)
        step = target - eta
        intended = np.clip(mu + step / link.deriv(mu), 0.01 * mu, 0.01 * mu + 0.99 * self.top)
        cautious = link(intended) - link(mu)
        return eta + np.where(np.abs(cautious) < np.abs(step), cautious, step)

    def pearson(self, eta: Array, dispersion: Array) -> Array:
        mu = self.mean(eta)
        return (self.y - mu) * np.sqrt(self.prior / self.family.variance(mu))

    def deviance_residuals(self, eta: Array, dispersion: Array) -> Array:
        return self.family.resid_dev(self.y, self.mean(eta), self.prior)

    def deviance(self, eta: Array, dispersion: Array) -> float:
        return float(self.family.deviance(self.y, self.mean(eta), self.prior))


def _is_unaltered(family: Any) -> bool:
    """Whether it is one of statsmodels' own classes, with the variance function that it came with."""
    from statsmodels.genmod import families

    kind = type(family)
    if kind.__module__ != families.family.__name__:
        return False
    shape = {"alpha": family.alpha} if hasattr(family, "alpha") else {}
    mu = np.array([0.1, 0.4, 0.7])
    return np.array_equal(family.variance(mu), kind(family.link, check_link=False, **shape).variance(mu))


def stirling_rest(x: Array) -> Array:
    """log x! − (x log x − x). For a large x the difference itself would be lost in rounding."""
    small = np.minimum(x, 30.0)
    large = np.maximum(x, 30.0)
    series = np.polynomial.polynomial.polyval(large**-2.0, [1 / 12, -1 / 360, 1 / 1260, -1 / 1680]) / large
    direct = special.gammaln(small + 1) - special.xlogy(small, small) + small
    return np.where(x < 30, direct, LOG_ROOT_TWO_PI + 0.5 * np.log(large) + series)
