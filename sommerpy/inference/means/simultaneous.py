"""Tukey's and Dunnett's p-values: the chance that the largest of a family of |t| statistics exceeds t.

With M the largest |z| of the family, and νs² a χ² on ν degrees of freedom,

    p = ∫ P(M > ts) f(s) ds.

P(M > w) is tabulated once, so each comparison may have its own ν. SciPy integrates afresh for each, which takes many
minutes for the pairs of a few hundred means.

    Tukey     P(M ≤ w) = k ∫ φ(z) [Φ(z + √2 w) − Φ(z)]^(k−1) dz                   for k means
    Dunnett   P(M ≤ w) = ∫ φ(z) Π_i P(|λ_i z + √(1 − λ_i²) e| ≤ w) dz            for correlations λ_i λ_j

Other correlations multiply the tail of the nearest λ by a ratio, which is integrated over a fixed Sobol' sequence.
"""

from __future__ import annotations

import numpy as np
from scipy import linalg, special, stats
from scipy.interpolate import CubicSpline

from sommerpy.base.arrays import Array, panels
from sommerpy.inference.small_sample import t_pvalues

W = np.linspace(0, 10, 201)  # where P(M > w) is tabulated
STEP = 0.05
Z = np.arange(-12, 12, STEP)
NORMAL_DF = 1e7  # beyond which s is one
FAR_TAIL = 1e-12  # below which Bonferroni's bound stands in
MOST_SHARED = 0.95  # λ², beyond which the integrand is too steep for STEP
SAMPLED_ENTRIES = 2**22


def tukey(t: Array, df: Array, means: int) -> Array:
    above = special.ndtr(-Z)  # z is the least of the means
    far_above = special.ndtr(-Z - np.sqrt(2) * W[:, None])
    some_far = -np.expm1(special.xlog1py(means - 1, -far_above / above))
    density = means * stats.norm.pdf(Z) * above ** (means - 1)
    return _studentised(STEP * some_far @ density, t, df, means * (means - 1) // 2)


def dunnett(t: Array, df: Array, covariance: Array) -> Array:
    """`covariance` is that of the differences."""
    deviations = np.sqrt(covariance.diagonal())
    R = covariance / np.outer(deviations, deviations)
    shared = _one_factor(R)
    nearest = np.outer(shared, shared) + np.diag(1 - shared**2)
    tail = _one_factor_tail(shared)
    if np.abs(R - nearest).max() > 1e-7:
        knots = W[::10]
        tail *= CubicSpline(knots, _inverse_count(R, knots) / _inverse_count(nearest, knots))(W)
    return _studentised(tail, t, df, len(R))


def _one_factor(R: Array) -> Array:
    """The λ whose products come nearest to the correlations, by damped least squares."""
    between = R - np.eye(len(R))
    limit = np.sqrt(MOST_SHARED)
    shared = np.full(len(R), np.sqrt(0.5))
    for _ in range(200):
        others = np.maximum(shared @ shared - shared**2, 1e-12)
        shared = np.clip((shared + between @ shared / others) / 2, -limit, limit)
    return shared


def _one_factor_tail(shared: Array) -> Array:
    own = np.sqrt(1 - shared**2)
    z = Z[Z > -STEP / 2] + STEP / 2  # the integrand is even
    centres = np.outer(z, shared)
    tail = []
    for w in W:
        beyond = special.ndtr((centres - w) / own) + special.ndtr((-centres - w) / own)
        some_beyond = -np.expm1(special.log1p(-beyond.clip(max=1)).sum(axis=1))
        tail.append(2 * STEP * some_beyond @ stats.norm.pdf(z))
    return np.array(tail)


def _inverse_count(R: Array, limits: Array) -> Array:
    """E[1 / the number of |z| beyond w], given that one taken at random is. P(M > w) is this times Σ P(|z_i| > w)."""
    size = len(R)
    exponent = int(np.clip(np.log2(SAMPLED_ENTRIES / size), 12, 17))
    uniform = stats.qmc.Sobol(size + 2, seed=0).random_base2(exponent).clip(1e-12)
    values, vectors = linalg.eigh(R)
    root = (vectors * np.sqrt(values.clip(0))) @ vectors.T  # symmetric, so that like matrices give like draws
    draws = special.ndtri(uniform[:, 2:]) @ root
    taken = (size * uniform[:, 0]).astype(int)
    slopes = R[taken]
    draws -= slopes * np.take_along_axis(draws, taken[:, None], axis=1)
    averages = []
    for w in limits:
        beyond = -special.ndtri(uniform[:, 1:2] * special.ndtr(-w))
        counts = np.count_nonzero(np.abs(draws + slopes * beyond) >= w, axis=1)
        averages.append(np.mean(1 / counts.clip(1)))
    return np.array(averages)


def _studentised(tail: Array, t: Array, df: Array, comparisons: int) -> Array:
    """The integral over s, from P(M > w) on `W`."""
    t = np.abs(t)
    log_tail = CubicSpline(W, np.log(tail))
    p = np.exp(log_tail(t.clip(max=W[-1])))
    nodes, weights = special.roots_sh_legendre(96)
    finite = np.flatnonzero(df < NORMAL_DF)
    for part in panels(len(finite), 8 * len(nodes)):
        rows = finite[part]
        nu = df[rows, None]
        # s is nearly normal about one, with the variance 1 / 2ν.
        high = np.minimum(1 + 9 / np.sqrt(2 * nu), W[-1] / t[rows, None].clip(1e-9))
        low = np.clip(1 - 9 / np.sqrt(2 * nu), 0, high)
        s = low + (high - low) * nodes**2  # the square smooths the density's power of s at zero
        ds = 2 * (high - low) * nodes * weights
        log_density = np.log(2) + nu / 2 * (np.log(nu / 2) - s**2) + (nu - 1) * np.log(s) - special.gammaln(nu / 2)
        p[rows] = np.sum(np.exp(log_tail(t[rows, None] * s) + log_density) * ds, axis=1)
    single = t_pvalues(t, df)
    bonferroni = np.minimum(comparisons * single, 1)
    return np.where(bonferroni < FAR_TAIL, bonferroni, p.clip(single, bonferroni))
