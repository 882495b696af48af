"""Correlation as a function of h = distance / range. Each kernel returns K and its slope in log h, h · dK/dh."""

from collections.abc import Callable

import numpy as np

from sommerpy.base.arrays import Array


def exponential(h: Array) -> tuple[Array, Array]:
    K = np.exp(-h)
    return K, -h * K


def gaussian(h: Array) -> tuple[Array, Array]:
    K = np.exp(-(h**2))
    return K, -2 * h**2 * K


def spherical(h: Array) -> tuple[Array, Array]:
    h = np.minimum(h, 1.0)
    return 1 - 1.5 * h + 0.5 * h**3, -1.5 * h * (1 - h**2)


def circular(h: Array) -> tuple[Array, Array]:
    h = np.minimum(h, 1.0)
    chord = h * np.sqrt(1 - h**2)
    return 2 / np.pi * (np.arccos(h) - chord), -4 / np.pi * chord


def matern(h: Array, nu: float) -> tuple[Array, Array]:
    """2^(1−ν)/Γ(ν) · z^ν K_ν(z) at z = √(2ν) h; the derivative of z^ν K_ν(z) is −z^ν K_(ν−1)(z)."""
    from scipy.special import gammaln, kve

    z = np.clip(np.sqrt(2 * nu) * h, 1e-300, 1e4)
    leading = (1 - nu) * np.log(2) - gammaln(nu) + nu * np.log(z) - z
    K = np.exp(leading + np.log(kve(nu, z)))
    slope = -z * np.exp(leading + np.log(kve(nu - 1, z)))
    at_origin = (h == 0) | ~np.isfinite(K)  # the Bessel function overflows only where K is one to rounding
    return np.where(at_origin, 1.0, K), np.where(at_origin, 0.0, slope)


# ρ ** d is the exponential kernel, with range = −1 / log ρ.
KERNELS: dict[str, Callable[[Array], tuple[Array, Array]]] = {
    "exponential": exponential,
    "power": exponential,
    "gaussian": gaussian,
    "spherical": spherical,
    "circular": circular,
}
