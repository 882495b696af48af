"""Links η = g(μ), with the logarithms of μ and 1 − μ exact far into the tails, where statsmodels clips them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from sommerpy.base.arrays import Array

LOG_ROOT_TWO_PI = 0.5 * np.log(2 * np.pi)
LARGEST_EXPONENT = 600.0  # its exponential stays finite when it is multiplied by a count


def log_complement(log_p: Array) -> Array:
    """log(1 − p), from log p."""
    with np.errstate(divide="ignore"):
        return np.where(log_p < -0.7, np.log1p(-np.exp(log_p)), np.log(-np.expm1(log_p)))


class Link(ABC):
    top = np.inf  # the means that it takes lie between zero and this
    variance = np.nan  # of the distribution whose quantile function it is

    @abstractmethod
    def __call__(self, mu: Array) -> Array: ...

    @abstractmethod
    def log_mean(self, eta: Array) -> Array: ...

    def log_tails(self, eta: Array) -> tuple[Array, Array]:
        """log μ and log(1 − μ)."""
        log_mean = self.log_mean(eta)
        return log_mean, log_complement(log_mean)

    def information(self, shares: Array) -> float:
        """What one trial tells of η, where it falls in ordered classes with these shares."""
        below = np.cumsum(shares)[:-1]
        step = 1e-5 * np.minimum(below, 1 - below)
        densities = 2 * step / (self(below + step) - self(below - step))
        return float(np.sum(np.diff(densities, prepend=0.0, append=0.0) ** 2 / shares))


class Log(Link):
    def __call__(self, mu: Array) -> Array:
        return np.log(mu)

    def log_mean(self, eta: Array) -> Array:
        return eta


@dataclass(frozen=True)
class Power(Link):
    power: float

    def __call__(self, mu: Array) -> Array:
        return mu**self.power

    def log_mean(self, eta: Array) -> Array:
        return np.log(eta) / self.power


@dataclass(frozen=True)
class LogShare(Link):
    """The negative binomial's canonical link, log(μ / (μ + 1/α))."""

    alpha: float

    def __call__(self, mu: Array) -> Array:
        return -np.log1p(1 / (self.alpha * mu))

    def log_mean(self, eta: Array) -> Array:
        return eta - log_complement(eta) - np.log(self.alpha)


class ProbabilityLink(Link):
    top = 1.0

    @abstractmethod
    def log_tails(self, eta: Array) -> tuple[Array, Array]: ...

    def log_mean(self, eta: Array) -> Array:
        return self.log_tails(eta)[0]


class Latent(ProbabilityLink):
    """The quantile function of a liability's residual, so that g⁻¹ is its distribution function."""

    @abstractmethod
    def log_pdf(self, x: Array) -> Array: ...

    def log_between(self, lower: Array, upper: Array) -> Array:
        """The log-probability of an interval, as a difference in the tail where that cancels least."""
        below_lower, above_lower = self.log_tails(lower)
        below_upper, above_upper = self.log_tails(upper)
        is_low = below_upper < above_lower
        whole = np.where(is_low, below_upper, above_lower)
        beyond = np.where(is_low, below_lower, above_upper)
        return whole + log_complement(np.fmin(beyond - whole, 0.0))


class Logit(Latent):
    variance = np.pi**2 / 3

    def __call__(self, mu: Array) -> Array:
        return special.logit(mu)

    def log_tails(self, eta: Array) -> tuple[Array, Array]:
        shared = np.log1p(np.exp(-np.abs(eta)))  # several times as quick as two calls of log_expit
        return np.minimum(eta, 0.0) - shared, np.minimum(-eta, 0.0) - shared

    def log_pdf(self, x: Array) -> Array:
        return np.add(*self.log_tails(x))


class Probit(Latent):
    variance = 1.0

    def __call__(self, mu: Array) -> Array:
        return special.ndtri(mu)

    def log_tails(self, eta: Array) -> tuple[Array, Array]:
        smaller = special.log_ndtr(-np.abs(eta))
        larger = np.log1p(-np.exp(smaller))
        return np.where(eta < 0, smaller, larger), np.where(eta < 0, larger, smaller)

    def log_pdf(self, x: Array) -> Array:
        return -0.5 * x**2 - LOG_ROOT_TWO_PI


class CLogLog(Latent):
    variance = np.pi**2 / 6

    def __call__(self, mu: Array) -> Array:
        return np.log(-np.log1p(-mu))

    def log_tails(self, eta: Array) -> tuple[Array, Array]:
        above = -np.exp(np.minimum(eta, LARGEST_EXPONENT))
        return np.where(eta < -40, eta, log_complement(above)), above

    def log_pdf(self, x: Array) -> Array:
        bounded = np.minimum(x, LARGEST_EXPONENT)
        return bounded - np.exp(bounded)


@dataclass(frozen=True)
class Complement(ProbabilityLink):
    """g(μ) = sign · h(1 − μ), for another link h."""

    other: Link
    sign: float

    @property
    def variance(self) -> float:  # type: ignore[override]
        return self.other.variance

    def __call__(self, mu: Array) -> Array:
        return self.sign * self.other(1 - mu)

    def log_tails(self, eta: Array) -> tuple[Array, Array]:
        return self.other.log_tails(self.sign * eta)[::-1]


@dataclass(frozen=True)
class Quantile(ProbabilityLink):
    """Of any distribution of scipy.stats."""

    distribution: Any

    def __call__(self, mu: Array) -> Array:
        return self.distribution.ppf(mu)

    def log_tails(self, eta: Array) -> tuple[Array, Array]:
        return self.distribution.logcdf(eta), self.distribution.logsf(eta)


def from_statsmodels(link: Any) -> Link | None:
    """Ours for a link of statsmodels, or None for one with an inverse of the user's own."""
    from scipy.stats import norm
    from statsmodels.genmod.families import links

    table = {
        links.Log: Log,
        links.Logit: Logit,
        links.CLogLog: CLogLog,
        links.LogC: lambda: Complement(Log(), 1.0),
        links.LogLog: lambda: Complement(CLogLog(), -1.0),
        links.Power: lambda: Power(link.power),
        links.NegativeBinomial: lambda: LogShare(link.alpha),
        links.CDFLink: lambda: Probit() if isinstance(link.dbn, type(norm)) else Quantile(link.dbn),
    }
    owner = next(kind for kind in type(link).__mro__ if "inverse" in vars(kind))
    return table[owner]() if owner in table else None
