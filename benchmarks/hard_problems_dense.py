"""The judge of the hard problems: textbook likelihoods on a dense V, climbed by L-BFGS-B. It uses nothing of sommerpy.

    V = Σ_t (U_t Σ_t U_t') ∘ K_t,        ∂ℓ/∂Σ_t = ½ U_t' [(Pyy'P − P) ∘ K_t] U_t        (ML: V⁻¹ for the last P)

U_t holds each record's coordinates and K_t the relationship between the records' levels. A family maps a stack of
parameter vectors to a stack of matrices Σ, so one complex step gives all its derivatives to rounding error.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import optimize
from scipy.linalg import lapack

FREE, POSITIVE, CORRELATION = (-30.0, 30.0), (0.0, 30.0), (-1 + 1e-6, 1 - 1e-6)


@dataclass(frozen=True)
class Family:
    matrix: Callable[[np.ndarray], np.ndarray]
    bounds: list[tuple[float, float]]
    rank: int  # away from the boundary
    specifics: int = 0  # the last parameters, if they are roots of specific variances

    def with_derivatives(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        stack = self.matrix(x + 1e-30j * np.eye(len(x)))
        return stack[0].real, stack.imag * 1e30

    def on_boundary(self, x: np.ndarray) -> bool:
        values = np.linalg.eigvalsh(self.matrix(x[None])[0])
        lost_rank = values[-self.rank] < 1e-5 * max(values[-1], 0.1)
        return bool(lost_rank or (x[len(x) - self.specifics :] ** 2 < 1e-6).any())


def diagonal(q: int = 1) -> Family:
    return Family(lambda x: x[:, :, None] ** 2 * np.eye(q), [FREE] * q, q)


def factors(q: int, k: int, specific: bool = False) -> Family:
    """ΛΛ' with k triangular columns, which is unstructured when k = q, and specific variances if asked."""
    rows, columns = np.tril_indices(q, 0, k)

    def matrix(x: np.ndarray) -> np.ndarray:
        root = np.zeros((len(x), q, k), x.dtype)
        root[:, rows, columns] = x[:, : len(rows)]
        return root @ root.swapaxes(1, 2) + (x[:, len(rows) :, None] ** 2 * np.eye(q) if specific else 0)

    return Family(matrix, [FREE] * (len(rows) + q * specific), q if specific else k, q * specific)


def scaled(correlation: Family, each: bool = False) -> Family:
    """A correlation family with one standard deviation, or one for each level."""
    count = correlation.rank if each else 1

    def matrix(x: np.ndarray) -> np.ndarray:
        return x[:, :count, None] * correlation.matrix(x[:, count:]) * x[:, None, :count]

    return replace(correlation, matrix=matrix, bounds=[POSITIVE] * count + correlation.bounds)


def lags(q: int) -> np.ndarray:
    return np.abs(np.subtract.outer(np.arange(q), np.arange(q)))


def uniform(q: int) -> Family:
    return Family(lambda x: np.eye(q) + x[:, :, None] * (1 - np.eye(q)), [(-1 / (q - 1), 1.0)], q)


def autoregressive(q: int, order: int = 1) -> Family:
    """In partial autocorrelations, of order one or two."""

    def matrix(x: np.ndarray) -> np.ndarray:
        second = x[:, 1] if order == 2 else 0.0
        acf = [np.ones(len(x)), x[:, 0]]
        while len(acf) < q:
            acf.append(x[:, 0] * (1 - second) * acf[-1] + second * acf[-2])
        return np.stack(acf, axis=1)[:, lags(q)]

    return Family(matrix, [CORRELATION] * order, q)


def moving_average(q: int) -> Family:
    return Family(lambda x: np.eye(q) + x[:, :, None] * (lags(q) == 1), [(-0.5, 0.5)], q)


def correlations(q: int) -> Family:
    roots = factors(q, q)

    def matrix(x: np.ndarray) -> np.ndarray:
        K = roots.matrix(x)
        deviations = np.sqrt(K.diagonal(axis1=1, axis2=2))
        return K / deviations[:, None] / deviations[:, :, None]

    return replace(roots, matrix=matrix)


def exponential(places: np.ndarray) -> Family:
    """In the logarithm of the range, between the limits that the manual gives."""
    distances = np.abs(np.subtract.outer(places, places))
    limits = np.log(distances[distances > 0].min() / 50), np.log(distances.max() * 1e4)
    return Family(lambda x: np.exp(-distances * np.exp(-x[:, :, None])), [limits], len(places))


def product(first: Family, second: Family) -> Family:
    count, q = len(first.bounds), first.rank * second.rank

    def matrix(x: np.ndarray) -> np.ndarray:
        return np.einsum("sab,scd->sacbd", first.matrix(x[:, :count]), second.matrix(x[:, count:])).reshape(-1, q, q)

    return Family(matrix, first.bounds + second.bounds, q)


@dataclass(frozen=True)
class Part:
    family: Family
    U: np.ndarray
    K: np.ndarray

    def covariance(self, sigma: np.ndarray) -> np.ndarray:
        return self.U @ sigma @ self.U.T * self.K


@dataclass(frozen=True)
class Dense:
    """A model for a response of about unit variance."""

    y: np.ndarray
    X: np.ndarray
    parts: list[Part]
    reml: bool

    @cached_property
    def bounds(self) -> np.ndarray:
        return np.array([pair for part in self.parts for pair in part.family.bounds])

    @cached_property
    def slices(self) -> list[slice]:
        ends = np.cumsum([len(part.family.bounds) for part in self.parts])
        return [slice(end - len(part.family.bounds), end) for part, end in zip(self.parts, ends)]

    def at(self, sigmas: list[np.ndarray]) -> tuple[float, np.ndarray]:
        """ℓ, and the matrix 2 ∂ℓ/∂V."""
        (n, p), y, X = self.X.shape, self.y, self.X
        L, failed = lapack.dpotrf(sum(part.covariance(sigma) for part, sigma in zip(self.parts, sigmas)), lower=True)
        if failed or L.diagonal().min() < 1e-5:
            return -1e10, np.zeros((n, n))
        white = lapack.dtrtri(L, lower=True)[0]
        Vi = white.T @ white
        ViX = Vi @ X
        P = Vi - ViX @ np.linalg.solve(X.T @ ViX, ViX.T)
        r = P @ y
        deviance = (n - self.reml * p) * np.log(2 * np.pi) + 2 * np.log(L.diagonal()).sum() + y @ r
        deviance += self.reml * np.linalg.slogdet(X.T @ ViX)[1]
        return -deviance / 2, np.outer(r, r) - (P if self.reml else Vi)

    def _loss(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        sigmas, derivatives = zip(*(part.family.with_derivatives(x[at]) for part, at in zip(self.parts, self.slices)))
        llf, M = self.at(list(sigmas))
        tables = [part.U.T @ (M * part.K) @ part.U for part in self.parts]
        return -llf, -np.concatenate([D.reshape(len(D), -1) @ T.ravel() for D, T in zip(derivatives, tables)]) / 2

    def climb(self, x: np.ndarray, reach: float = np.inf) -> tuple[float, np.ndarray]:
        bounds = optimize.Bounds(np.maximum(self.bounds[:, 0], x - reach), np.minimum(self.bounds[:, 1], x + reach))
        options = {"ftol": 1e-12, "gtol": 1e-6, "maxiter": 400, "maxcor": 20}
        found = optimize.minimize(self._loss, x, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
        return -found.fun, found.x

    def _draw(self, rng: np.random.Generator) -> np.ndarray:
        return 0.9 * rng.uniform(*np.clip(self.bounds, -1, 1).T)

    def best(self, starts: int = 10) -> tuple[float, bool]:
        """The highest ℓ from random starts, and whether it lies on the boundary."""
        rng = np.random.default_rng(0)
        llf, x = max((self.climb(self._draw(rng)) for _ in range(starts)), key=lambda found: found[0])
        return llf, any(part.family.on_boundary(x[at]) for part, at in zip(self.parts, self.slices))

    def local_gain(self, sigmas: list[np.ndarray]) -> float:
        """The most that ℓ rises close to these covariances, from ten of the parameter vectors that give them."""
        rng, heights = np.random.default_rng(0), []

        def misfit(x: np.ndarray) -> np.ndarray:
            made = (part.family.matrix(x[None, at])[0] for part, at in zip(self.parts, self.slices))
            return np.concatenate([(a - b).ravel() for a, b in zip(made, sigmas)])

        for _ in range(40):
            found = optimize.least_squares(misfit, self._draw(rng), bounds=self.bounds.T, gtol=1e-13, max_nfev=200)
            if np.abs(found.fun).max() < 1e-4 and len(heights) < 10:
                x = np.clip(found.x + rng.normal(0, 1e-3, len(found.x)), *self.bounds.T)
                heights.append(self.climb(x, reach=0.03)[0])
        return max(heights, default=np.inf) - self.at(sigmas)[0]
