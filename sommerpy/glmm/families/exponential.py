"""statsmodels' families. Each kernel is −deviance / 2φ, written so that nothing large cancels.

With the link g, the variance function v and prior weights a, PQL takes the records at the mean μ = g⁻¹(η) to be

    z = η + (y − μ) g'(μ),    with the precision    w = a / (g'(μ)² v(μ))
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from scipy import special

from sommerpy.base.arrays import Array
from sommerpy.base.messages import few
from sommerpy.covariance.factor import Parameter
from sommerpy.glmm.families.links import LOG_ROOT_TWO_PI, Link, Logit, Probit, from_statsmodels
from sommerpy.glmm.families.part import EDGE, Part, Trait
from sommerpy.glmm.families.quadrature import Support

ALPHA_RANGE = (1e-5, 1e4)  # below it, rounding swamps the score
SMALL_COUNT = 5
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


class Counts(Quasi):
    """a·y is a count. Between whole numbers its density goes on smoothly, by the gamma function."""

    has_dispersion = False

    @property
    def count(self) -> Array:
        return self.prior * self.y

    @property
    def is_small_count(self) -> bool:
        return bool(np.mean(self.prior * np.minimum(self.y, self.top - self.y)) < SMALL_COUNT)

    @property
    def _is_fractional(self) -> bool:
        return bool((np.abs(self.y - self.y.round()) > 1e-8).any())

    def _is_miscounted(self, trait: Trait) -> bool:
        is_weighted = trait.design.response.trials is not None or trait.design.weight_root is not None
        return trait.dispersion is not None and self._is_fractional and not is_weighted

    def notes(self, trait: Trait) -> list[str]:
        if not self._is_miscounted(trait):
            return []
        return [
            f"{trait.name} is not a count. For a rate, fit the count with an offset; or pass dispersion='estimated'."
        ]

    def knee(self) -> Array:
        return self._link(self.y + 0.5 / self.prior)

    def _distribution(self, mu: Array, precision: Array) -> tuple[Array, Array]:
        count = self.count.round()
        return np.where(count > 0, self._at_most(count - 1, mu), 0.0), self._at_most(count, mu)

    def _at_most(self, count: Array, mu: Array) -> Array:
        raise NotImplementedError


class Binomial(Counts):
    """a·y successes in a trials."""

    top = 1.0
    takes_trials = True

    @staticmethod
    def _unfit(family: Any, y: Array) -> tuple[Array, str]:
        return (y < 0) | (y > 1), "a response from 0 to 1. For counts, write binm(successes, trials=n)"

    def notes(self, trait: Trait) -> list[str]:
        name = trait.name
        if self._is_miscounted(trait):
            return [f"{name} holds proportions, each taken as one trial. Give the trials as weights=, or use binm()."]
        if trait.dispersion is None and not self._is_fractional and (self.prior == 1).all():
            return [
                f"{name} is binary, so it cannot be overdispersed, and an estimated dispersion distorts the variances."
            ]
        return []

    def kernel(self, eta: Array, dispersion: Array) -> Array:
        return _two_outcomes(self.count, self.prior - self.count, *self._link.log_tails(eta))

    def constant(self, dispersion: Array) -> Array | float:
        if self.is_score.all():
            return 0.0
        return _stirling_rest(self.prior) - _stirling_rest(self.count) - _stirling_rest(self.prior - self.count)

    def _draw(self, mu: Array, precision: Array, rng: np.random.Generator) -> Array:
        trials = self.prior.round().astype(np.int64)
        if not np.allclose(self.prior, trials):
            fractions = few(self.prior[self.prior != trials])
            raise ValueError(f"Binomial weights are numbers of trials, so they must be whole, not {fractions}.")
        return rng.binomial(trials, mu) / trials

    def _at_most(self, count: Array, mu: Array) -> Array:
        return np.where(count < self.prior, special.betaincc(count + 1, self.prior - count, mu), 1.0)

    def _near_mean(self) -> Array:
        return (self.count + 0.5) / (self.prior + 1)

    def knee(self) -> Array:
        return self._link(self._near_mean())

    @property
    def is_score(self) -> Array:
        return (self.prior == 1) & ((self.y == 0) | (self.y == 1))

    @property
    def liability_variance(self) -> float:
        link = from_statsmodels(self.family.link)
        return np.nan if link is None else link.variance

    def trial_information(self) -> float:
        share = np.average(self.y, weights=self.prior)
        return self._link.information(np.array([share, 1 - share]))

    @property
    def is_liability(self) -> Array:
        return self.is_score & isinstance(self.link, Probit)

    def interval(self) -> tuple[Array, Array]:
        cuts = np.array([-np.inf, 0.0, np.inf])
        outcome = self.y.astype(np.intp)
        return cuts[outcome], cuts[outcome + 1]

    def observe(self, liability: Array) -> Array:
        return (liability > 0).astype(float)


class Poisson(Counts):
    """a·y has the mean aμ."""

    def kernel(self, eta: Array, dispersion: Array) -> Array:
        is_zero = self.y == 0
        excess = self._link.log_mean(eta) - np.log(np.where(is_zero, 1 / self.prior, self.y))
        return np.where(is_zero, -np.exp(excess), self.count * (excess - np.expm1(excess)))

    def constant(self, dispersion: Array) -> Array:
        return -_stirling_rest(self.count)

    def _draw(self, mu: Array, precision: Array, rng: np.random.Generator) -> Array:
        return rng.poisson(self.prior * mu) / self.prior

    def _at_most(self, count: Array, mu: Array) -> Array:
        return special.pdtr(count, self.prior * mu)


class NegativeBinomial(Counts):
    """a·y has the mean aμ and the size a/α, as a sum of a counts has."""

    @property
    def size(self) -> Array:
        return self.prior / self.family.alpha

    def kernel(self, eta: Array, dispersion: Array) -> Array:
        log_odds = self._link.log_mean(eta) + np.log(self.family.alpha)
        return _two_outcomes(self.count, self.size, *Logit().log_tails(log_odds))

    def constant(self, dispersion: Array) -> Array:
        count, size = self.count, self.size
        return _stirling_rest(count + size) - _stirling_rest(count) - _stirling_rest(size) - np.log1p(count / size)

    def _draw(self, mu: Array, precision: Array, rng: np.random.Generator) -> Array:
        return rng.poisson(rng.gamma(self.size, self.family.alpha * mu)) / self.prior

    def _at_most(self, count: Array, mu: Array) -> Array:
        return special.betainc(self.size, count + 1, 1 / (1 + self.family.alpha * mu))

    @property
    def description(self) -> str:
        return f"{super().description}, alpha {self.family.alpha:.5g}"

    def parameters(self, estimate_alpha: bool) -> tuple[Parameter, ...]:
        alpha = float(self.family.alpha)
        low, high = ALPHA_RANGE
        if estimate_alpha:
            return (Parameter("alpha", "exp", min(max(alpha, low), high), low, high),)
        return (Parameter("alpha", "exp", alpha, min(alpha, low), max(alpha, high), fixed=True, given=True),)

    def at(self, values: Array) -> Self:
        if values[0] == self.family.alpha:
            return self
        return replace(self, family=type(self.family)(self.family.link, float(values[0]), check_link=False))

    def limit_notes(self, estimate_alpha: bool) -> list[str]:
        if not estimate_alpha or self.family.alpha >= 1.001 * ALPHA_RANGE[0]:
            return []
        return ["The counts vary no more than Poisson counts do, so alpha is at its lower limit. Use Poisson()."]

    def best_at(self, eta: Array, dispersion: Array, trait: Trait) -> tuple[Self, Array]:
        """The size θ = 1/α is a root of the score, in which a weight counts identical records."""
        from scipy.optimize import brentq

        y = self.y
        mu = self.mean(eta)

        def score(log_alpha: float) -> float:
            size = np.exp(-log_alpha)
            terms = special.digamma(y + size) - special.digamma(size) - np.log1p(mu / size) + (mu - y) / (mu + size)
            return -float(self.prior @ terms)

        low, high = np.log(ALPHA_RANGE)
        if score(low) <= 0:
            best = low
        elif score(high) >= 0:
            best = high
        else:
            best = brentq(score, low, high)
        return self.at(np.exp([best])), eta


class Gamma(Quasi):
    """With the shape a/φ."""

    @staticmethod
    def _unfit(family: Any, y: Array) -> tuple[Array, str]:
        return y <= 0, POSITIVE

    def kernel(self, eta: Array, dispersion: Array) -> Array:
        log_ratio = np.log(self.y) - self._link.log_mean(eta)
        return self.prior / dispersion * (log_ratio - np.expm1(log_ratio))

    def constant(self, dispersion: Array) -> Array:
        shape = self.prior / dispersion
        return np.log(shape / self.y) - _stirling_rest(shape)

    def _draw(self, mu: Array, precision: Array, rng: np.random.Generator) -> Array:
        return rng.gamma(precision, mu / precision)

    def _distribution(self, mu: Array, precision: Array) -> tuple[Array, Array]:
        below = special.gammainc(precision, precision * self.y / mu)
        return below, below


class InverseGaussian(Quasi):
    """With the variance φμ³/a."""

    @staticmethod
    def _unfit(family: Any, y: Array) -> tuple[Array, str]:
        return y <= 0, POSITIVE

    def kernel(self, eta: Array, dispersion: Array) -> Array:
        log_ratio = np.log(self.y) - self._link.log_mean(eta)
        return -self.prior / (2 * dispersion * self.y) * np.expm1(log_ratio) ** 2

    def constant(self, dispersion: Array) -> Array:
        return 0.5 * np.log(self.prior / dispersion) - 1.5 * np.log(self.y) - LOG_ROOT_TWO_PI

    def _draw(self, mu: Array, precision: Array, rng: np.random.Generator) -> Array:
        return rng.wald(mu, precision)

    def _distribution(self, mu: Array, precision: Array) -> tuple[Array, Array]:
        from scipy.stats import invgauss

        below = invgauss.cdf(self.y, mu / precision, scale=precision)
        return below, below


class Gaussian(Quasi):
    """With the variance φ/a, and a positive mean under a link other than the identity."""

    @staticmethod
    def _unfit(family: Any, y: Array) -> tuple[Array, str]:
        return (y <= 0) & (y.mean() <= 0), "a response with a positive mean under this link"

    def kernel(self, eta: Array, dispersion: Array) -> Array:
        return -self.prior / (2 * dispersion) * (self.y - np.exp(self._link.log_mean(eta))) ** 2

    def constant(self, dispersion: Array) -> Array:
        return 0.5 * np.log(self.prior / dispersion) - LOG_ROOT_TWO_PI

    def _draw(self, mu: Array, precision: Array, rng: np.random.Generator) -> Array:
        return rng.normal(mu, precision**-0.5)

    def _distribution(self, mu: Array, precision: Array) -> tuple[Array, Array]:
        below = special.ndtr((self.y - mu) * np.sqrt(precision))
        return below, below


def _two_outcomes(first: Array, second: Array, log_p: Array, log_q: Array) -> Array:
    """first · log p + second · log q, less its maximum over p + q = 1."""
    with np.errstate(divide="ignore", invalid="ignore"):
        largest = -first * np.log1p(second / first) - second * np.log1p(first / second)
    return first * log_p + second * log_q - np.where(first * second > 0, largest, 0.0)


def _stirling_rest(x: Array) -> Array:
    """log x! − (x log x − x). For a large x the difference itself would be lost in rounding."""
    small = np.minimum(x, 30.0)
    large = np.maximum(x, 30.0)
    series = np.polynomial.polynomial.polyval(large**-2.0, [1 / 12, -1 / 360, 1 / 1260, -1 / 1680]) / large
    direct = special.gammaln(small + 1) - special.xlogy(small, small) + small
    return np.where(x < 30, direct, LOG_ROOT_TWO_PI + 0.5 * np.log(large) + series)
