"""The Gamma, inverse Gaussian and Gaussian densities of a positive mean, which have a dispersion φ."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import special

from sommerpy.base.arrays import Array
from sommerpy.glmm.families.exponential import POSITIVE, Quasi, stirling_rest
from sommerpy.glmm.families.links import LOG_ROOT_TWO_PI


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
        return np.log(shape / self.y) - stirling_rest(shape)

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
