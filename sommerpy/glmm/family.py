"""The distribution of a non-Gaussian response, and its linearisation.

With the link g, the variance function v and prior weights a, the records at the mean μ = g⁻¹(η) behave like

    z = η + (y − μ) g'(μ),    with the precision    w = a / (g'(μ)² v(μ))
"""

from __future__ import annotations

from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
from scipy import special

from sommerpy.base.arrays import Array
from sommerpy.base.messages import few
from sommerpy.design.build import Design

EDGE = 1e-8  # how near a mean may come to an end of its range, where its weight would vanish
ALPHA_RANGE = (1e-5, 1e4)  # below it, rounding swamps the score


def read_family(family: Any) -> Any:
    """A private copy of a statsmodels family, or None for the Gaussian with its identity link."""
    if family is None:
        return None
    from statsmodels.genmod import families

    if not isinstance(family, families.Family):
        raise ValueError(
            f"family must be an instance of a statsmodels family, such as sm.families.Poisson(), not {family!r}."
        )
    if is_a(family, "Gaussian") and getattr(family.link, "power", None) == 1:
        return None
    family = deepcopy(family)
    if is_a(family, "Binomial"):
        family.n = 1  # a statsmodels GLM leaves the trials of its own data here
    if is_a(family, "NegativeBinomial") and not 0 < family.alpha < np.inf:
        raise ValueError(f"The negative binomial needs a positive alpha, not {family.alpha}. For zero, use Poisson().")
    return family


def is_a(family: Any, *names: str) -> bool:
    """By name, so that a Gaussian fit never imports statsmodels."""
    return any(kind.__name__ in names for kind in type(family).__mro__)


def held_dispersion(family: Any, dispersion: Any) -> float | None:
    """The value at which the residual's scale is held, or None if it is estimated."""
    if dispersion is None:
        return 1.0 if is_a(family, "Binomial", "Poisson", "NegativeBinomial") else None
    if isinstance(dispersion, str) and dispersion == "estimated":
        return None
    if isinstance(dispersion, bool) or not isinstance(dispersion, Real) or not 0 < float(dispersion) < np.inf:
        raise ValueError(f"dispersion must be a positive number or 'estimated', not {dispersion!r}.")
    return float(dispersion)


def check_response(design: Design, family: Any) -> None:
    y = design.response.values
    name = design.response.name
    if design.response.trials is not None and not is_a(family, "Binomial"):
        raise ValueError(f"{name} is a binomial response. Pass family=sm.families.Binomial().")
    if family is None:
        return
    if is_a(family, "Binomial"):
        bad = (y < 0) | (y > 1)
        wanted = "a response from 0 to 1. For counts, write binm(successes, trials=n)"
    elif is_a(family, "Gamma", "InverseGaussian") or getattr(family, "var_power", 0) >= 2:
        bad = y <= 0
        wanted = "a positive response. For exact zeros, use Tweedie(var_power=1.5)"
    elif is_a(family, "Gaussian"):
        bad = (y <= 0) & (y.mean() <= 0)
        wanted = "a response with a positive mean under this link"
    else:
        bad = y < 0
        wanted = "a response that is not negative. Correct or drop those records"
    if bad.any():
        raise ValueError(
            f"{name} has values such as {few(np.unique(y[bad]), 3)} in {bad.sum():,} rows ({few(design.index[bad])}), "
            f"but the {type(family).__name__} family needs {wanted}."
        )


def response_notes(design: Design, family: Any) -> list[str]:
    """Responses that can be fitted, but probably not as the user meant."""
    records = Observations.of(design, family)
    y = records.y
    name = design.response.name
    is_held = design.arguments["dispersion"] is not None
    fractional = (np.abs(y - y.round()) > 1e-8).any()
    unweighted = design.response.trials is None and design.weight_root is None
    if is_a(family, "Binomial") and is_held and fractional and unweighted:
        return [f"{name} holds proportions, each taken as one trial. Give the trials as weights=, or use binm()."]
    if is_a(family, "Binomial") and not is_held and not fractional and (records.prior == 1).all():
        return [f"{name} is binary, so it cannot be overdispersed, and an estimated dispersion distorts the variances."]
    if is_a(family, "Poisson", "NegativeBinomial") and is_held and fractional and unweighted:
        return [f"{name} is not a count. For a rate, fit the count with an offset; or pass dispersion='estimated'."]
    return []


@dataclass(frozen=True, eq=False)
class Observations:
    """The response y with its prior weights, which include binomial trials."""

    family: Any
    y: Array
    prior: Array

    @classmethod
    def of(cls, design: Design, family: Any) -> Observations:
        y = design.response.values
        prior = np.ones(len(y))
        for part in (design.weights, design.response.trials):
            if part is not None:
                prior = prior * part
        return cls(family, y, prior)

    @property
    def top(self) -> float:
        """A mean lies between zero and this."""
        return 1.0 if is_a(self.family, "Binomial") else np.inf

    @cached_property
    def unit(self) -> float:
        """What counts as a small response."""
        return min(self.y[self.y > 0].min(), 1.0)

    def start(self) -> Array:
        """An η near the data, and inside the range."""
        if self.top == 1:
            return self.family.link((self.prior * self.y + 0.5) / (self.prior + 1))
        return self.family.link(np.where(self.y > 0, self.y, 0.1 * self.y[self.y > 0].mean()))

    def mean(self, eta: Array) -> Array:
        with np.errstate(over="ignore"):
            return np.clip(self.family.link.inverse(eta), EDGE * self.unit, self.top - EDGE)

    def working(self, eta: Array) -> tuple[Array, Array]:
        """z and w."""
        mu = self.mean(eta)
        slope = self.family.link.deriv(mu)
        return eta + (self.y - mu) * slope, self.prior / (slope**2 * self.family.variance(mu))

    def towards(self, eta: Array, target: Array) -> Array:
        """The next point of linearisation: the target, unless that moves a mean further than the linear model said.

        A count of 100 at μ = 1 asks for η = 99, where log 100 was meant. Near the target the two agree to second order.
        """
        link = self.family.link
        mu = self.mean(eta)
        step = target - eta
        intended = np.clip(mu + step / link.deriv(mu), 0.01 * mu, 0.01 * mu + 0.99 * self.top)
        cautious = link(intended) - link(mu)
        return eta + np.where(np.abs(cautious) < np.abs(step), cautious, step)

    def impossible(self, eta: Array) -> Array:
        """Where η stands for no mean, as it can under a link that does not cover the whole line."""
        with np.errstate(all="ignore"):
            mu = self.family.link.inverse(eta)
        return ~np.isfinite(mu) | (mu < -1e-6 * self.unit) | (mu > self.top + 1e-6)

    def deviance(self, eta: Array) -> float:
        return float(self.family.deviance(self.y, self.mean(eta), self.prior))

    def with_best_alpha(self, eta: Array) -> Observations:
        """The negative binomial of greatest likelihood at these means. Its size θ = 1/α is a root of the score."""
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
        family = type(self.family)(self.family.link, float(np.exp(best)), check_link=False)
        return replace(self, family=family)
