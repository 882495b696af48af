"""Autoregressions over neighbours, with weights W. Each is scaled so that K₁₁ = 1.

    sar:  Q = (I − ρW)'(I − ρW),    log|Q| = 2 log|I − ρW|
    car:  Q = D − ρW,               log|Q| = log|D| + log|I − ρ D^−½ W D^−½|,    D = diag(W1)

Both precisions are polynomials in ρ on one sparse pattern.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import linalg, sparse

from sommerpy.base.arrays import Array, Matrix, Sparse
from sommerpy.base.matrices import sparse_square, symmetric
from sommerpy.base.memory import require_memory
from sommerpy.base.messages import few
from sommerpy.covariance.arguments import Flags, Values, require_enough_levels, scalar, with_fixed
from sommerpy.covariance.entries import Entries, Precision
from sommerpy.covariance.factor import MARGIN, Factor, Parameter, Reach
from sommerpy.covariance.shape import LatentShape, Shape
from sommerpy.linalg.sparse.superlu import superlu

FEW_LEVELS = 500  # up to here, eigenvalues found once are cheaper than a factorisation at every step


@dataclass(frozen=True, eq=False)
class Pencil:
    """I − ρB for a sparse B, with the eigenvalues of B where they are affordable or needed."""

    B: Sparse
    eigenvalues: Array | None

    @classmethod
    def of(cls, B: Sparse) -> Pencil:
        if B.shape[0] > FEW_LEVELS and B.min() >= 0:
            return cls(B, None)
        job = f"finding the eigenvalues of a W with negative weights over {B.shape[0]:,} levels"
        require_memory(24.0 * B.shape[0] ** 2, job, "Use weights that are not negative.")
        return cls(B, linalg.eigvals(B.toarray()))

    def _pivots(self, rho: complex) -> Array:
        return superlu(sparse.eye_array(self.B.shape[0]) - rho * self.B).U.diagonal()

    def log_det(self, rho: float) -> tuple[float, float]:
        """log|I − ρB| and its derivative."""
        if self.eigenvalues is not None:
            factors = 1 - rho * self.eigenvalues
            return np.log(np.abs(factors)).sum(), -(self.eigenvalues / factors).real.sum()
        # A complex step carries the derivative through the factorisation, exact to rounding.
        step = 1e-20 / self.B.max()
        pivots = self._pivots(rho + step * 1j)
        return np.log(np.abs(pivots.real)).sum(), (pivots.imag / pivots.real).sum() / step

    def radius(self, sign: int = 1) -> float:
        """The spectral radius of B; with a sign of −1 and a symmetric B, the size of its smallest eigenvalue."""
        if self.eigenvalues is not None:
            return float(np.abs(self.eigenvalues).max() if sign > 0 else -self.eigenvalues.real.min())
        # The pivots of I − B/r are all positive exactly when r exceeds it. Bisection needs no gap in the spectrum,
        # which a lattice lacks.
        low = 0.0
        high = self.B.sum(axis=1).max()
        for _ in range(32):
            middle = (low + high) / 2
            if self._is_stable(sign / middle):
                high = middle
            else:
                low = middle
        return float(high if low else 0.0)

    def _is_stable(self, rho: float) -> bool:
        try:
            return bool((self._pivots(rho) > 0).all())
        except linalg.LinAlgError:  # a pivot of exactly zero
            return False


@dataclass(frozen=True, eq=False)
class Neighbours(Factor):
    """Q = Σ_n ρⁿ coefficients[n] at (rows, columns), and log|Q| = constant + degree · log|I − ρB|."""

    rows: Array
    columns: Array
    coefficients: Array
    pencil: Pencil
    constant: float

    def at(self, theta: Array) -> Shape:
        return self._unscaled(theta).normalised()

    def corner(self, theta: Array) -> float:
        return float(self._unscaled(theta).apply(np.eye(self.size, 1))[0, 0])

    def _unscaled(self, theta: Array) -> Shape:
        (rho,) = theta
        degree = len(self.coefficients) - 1
        powers = rho ** np.arange(degree + 1)
        slopes = (np.arange(1, degree + 1) * powers[:-1]) @ self.coefficients[1:]
        Q = Entries((self.size, self.size), self.rows, self.columns, powers @ self.coefficients, slopes[None])
        log_det, gradient = self.pencil.log_det(rho)
        precision = Precision(Q, self.constant + degree * log_det, np.array([degree * gradient]))
        return LatentShape.of_precision(precision)


def _neighbours(
    levels: pd.Index, parameters: tuple[Parameter, ...], polynomial: list[Sparse], pencil: Pencil
) -> Neighbours:
    pattern = sparse.coo_array(sum(abs(matrix) for matrix in polynomial))
    rows = pattern.row.astype(np.int64)
    columns = pattern.col.astype(np.int64)
    coefficients = np.array([sparse.csr_array(matrix)[rows, columns] for matrix in polynomial])
    log_det_at_zero = np.log(polynomial[0].diagonal()).sum()
    return Neighbours(levels, parameters, rows, columns, coefficients, pencil, log_det_at_zero)


def _rho(rho: Values, fixed: Flags, lower: float, upper: float) -> tuple[Parameter, ...]:
    default = 0.1 if upper > 0.11 else upper / 2
    start = scalar("rho", rho, default, lower, upper)
    reach = Reach(short=0.2 * upper, long=0.95 * upper)
    parameter = Parameter("rho", "bounded_logit", start, lower, upper, given=rho is not None, reach=reach)
    return with_fixed([parameter], fixed)


def sar(levels: pd.Index, W: Matrix, rho: Values = None, fixed: Flags = None) -> Factor:
    """Simultaneous autoregression, x = ρWx + e."""
    require_enough_levels(levels, 2)
    W = sparse_square("W", W, levels)
    pencil = Pencil.of(W)
    radius = pencil.radius() if W.nnz else 0.0
    if radius <= 1e-9 * abs(W).max():
        raise ValueError("W has no eigenvalue but zero, so rho has no range. Let some levels be mutual neighbours.")
    limit = (1 - 1e-4) / radius  # Q squares the margin
    polynomial = [sparse.eye_array(len(levels)), -(W + W.T), W.T @ W]
    return _neighbours(levels, _rho(rho, fixed, -limit, limit), polynomial, pencil)


def car(levels: pd.Index, W: Matrix, rho: Values = None, fixed: Flags = None) -> Factor:
    """Conditional autoregression: given the others, a level's mean is ρ times the weighted mean of its neighbours."""
    require_enough_levels(levels, 2)
    W = symmetric("W", sparse_square("W", W, levels))
    totals = W.sum(axis=1)
    faults = {
        "negative weights": (W < 0).sum(axis=1) > 0,
        "a diagonal that is not zero": W.diagonal() != 0,
        "no neighbour": totals == 0,
    }
    for fault, at in faults.items():
        if at.any():
            raise ValueError(f"W has {fault} at {at.sum()} levels ({few(levels[at])}). Correct W, or use sar.")
    scaling = sparse.diags_array(totals**-0.5)
    pencil = Pencil.of(sparse.csr_array(scaling @ W @ scaling))  # its largest eigenvalue is one
    parameters = _rho(rho, fixed, lower=(MARGIN - 1) / pencil.radius(sign=-1), upper=1 - MARGIN)
    return _neighbours(levels, parameters, [sparse.diags_array(totals), -W], pencil)
