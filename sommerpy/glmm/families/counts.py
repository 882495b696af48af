"""The binomial, Poisson and negative binomial densities, whose dispersion is one."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Self

import numpy as np
from scipy import special

from sommerpy.base.arrays import Array
from sommerpy.base.messages import few
from sommerpy.covariance.factor import Parameter
from sommerpy.glmm.families.exponential import Quasi, stirling_rest
from sommerpy.glmm.families.links import Logit, Probit, from_statsmodels
from sommerpy.glmm.families.part import Trait

ALPHA_RANGE = (1e-5, 1e4)  # below it, rounding swamps the score
SMALL_COUNT = 5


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
        return stirling_rest(self.prior) - stirling_rest(self.count) - stirling_rest(self.prior - self.count)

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
        return -stirling_rest(self.count)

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
        return stirling_rest(count + size) - stirling_rest(count) - stirling_rest(size) - np.log1p(count / size)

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


def _two_outcomes(first: Array, second: Array, log_p: Array, log_q: Array) -> Array:
    """first · log p + second · log q, less its maximum over p + q = 1."""
    with np.errstate(divide="ignore", invalid="ignore"):
        largest = -first * np.log1p(second / first) - second * np.log1p(first / second)
    return first * log_p + second * log_q - np.where(first * second > 0, largest, 0.0)
