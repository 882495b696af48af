"""The algebra shared by families in which K = ΛΛ' + …, whether Λ holds loadings, a Cholesky factor or deviations."""

from __future__ import annotations

import numpy as np
from scipy import linalg

from sommerpy.base.arrays import Array


def standardised(K: Array) -> tuple[Array, Array]:
    """Correlations and standard deviations. A level without variance has a row of zeros."""
    deviations = np.sqrt(np.maximum(K.diagonal(), 0.0))
    divisors = np.where(deviations > 0, deviations, np.inf)
    return K / divisors / divisors[:, None], deviations


def triangular(root: Array) -> Array:
    """The rotation of a root that has zeros above its diagonal, and nothing negative on it."""
    L = linalg.qr(root.T, mode="r")[0].T
    return L * np.where(L.diagonal() < 0, -1.0, 1.0)


def lower_root(K: Array) -> Array:
    """The Cholesky factor of a matrix that may be singular."""
    C, deviations = standardised(K)
    values, vectors = linalg.eigh(C)
    return triangular(deviations[:, None] * vectors * np.sqrt(np.maximum(values, 0.0)))


def loadings_and_diagonal(K: Array) -> tuple[Array, Array] | None:
    """Λ and ψ with K = ΛΛ' + diag(ψ) to rounding, if Λ needs at most a third as many columns as it has rows.

    With the levels dealt into three sets, ΛΛ' within one follows from its entries between them: K_ab K_cb⁺ K_ca.
    """
    C, deviations = standardised(K)
    a, b, c = (np.arange(first, len(K), 3) for first in range(3))
    common = C.copy()
    for own, one, other in [(a, b, c), (b, c, a), (c, a, b)]:
        through = C[np.ix_(own, one)] @ np.linalg.pinv(C[np.ix_(other, one)], rtol=1e-10)
        common[own, own] = np.einsum("ij,ji->i", through, C[np.ix_(other, own)])
    values, vectors = linalg.eigh(common)
    kept = values > 1e-9
    loadings = vectors[:, kept] * np.sqrt(values[kept])
    specific = C.diagonal() - np.square(loadings).sum(axis=1)
    specific[specific < 1e-12] = 0.0
    if not 0 < kept.sum() <= len(K) / 3 or np.abs(loadings @ loadings.T + np.diag(specific) - C).max() > 1e-11:
        return None
    return deviations[:, None] * loadings, specific * deviations**2


def require_semidefinite(K: Array) -> None:
    """Raise LinAlgError, which turns the optimizer back, where a user's formula leaves the covariance matrices."""
    if not np.isfinite(K).all() or K[0, 0] <= 0:
        raise linalg.LinAlgError("A factor's covariance is not finite and positive.")
    linalg.cholesky(K + np.diag(1e-10 * K.diagonal()))


def root_curvature(root: Array, rows: Array, columns: Array, score: Array) -> Array:
    """−½ Σ_ab M_ab ∂²(ΛΛ')_ab = −I ⊗ M, at the entries (rows, columns) of Λ: all, or its lower triangle.

    The score is G = MΛ, which fixes M except between directions that are both outside the span of Λ. There M is taken
    as zero:  M = GΛ⁺ + (GΛ⁺)' − Λ⁺'(Λ'G)Λ⁺.
    """
    k = root.shape[1]
    G = np.zeros(root.shape)
    G[rows, columns] = score
    S = np.tril(root.T @ G)
    S = S + np.tril(S, -1).T  # Λ'MΛ, whose lower triangle needs no entry of G above the diagonal
    if len(score) < G.size:
        G[:k] += np.linalg.pinv(root[:k].T) @ (S - root.T @ G)
    inverse = np.linalg.pinv(root)
    half = (G - inverse.T @ S / 2) @ inverse
    M = half + half.T
    same_column = columns[:, None] == columns
    return -M[rows[:, None], rows] * same_column
