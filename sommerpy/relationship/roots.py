"""Whether a symmetric matrix is a covariance, and its root A = BB'.

Every test is made on the correlations, A scaled to a unit diagonal, so that units do not matter.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse
from scipy.linalg import blas, lapack

from sommerpy.base.arrays import Array, Matrix, Sparse, spans
from sommerpy.base.memory import require_room
from sommerpy.linalg.cholesky import DenseCholesky, cholesky, mirrored
from sommerpy.linalg.operators import Product, take
from sommerpy.linalg.rounding import EPSILON
from sommerpy.linalg.sparse.superlu import superlu

NONSINGULAR = 1e-12  # a reciprocal condition number below which a matrix is singular but for rounding

# A level is a combination of others if this share of its variance is left, and independent if that share is.
NULL_PIVOT = 1e-10
LEAST_PIVOT = 1e-5
MOST_ROUNDING = 1e-8  # that a precision may add to a log-determinant


class Latent(NamedTuple):
    """A = B Q⁻¹ B', the form in which A enters Henderson's equations. None stands for the identity."""

    root: Matrix | None  # B, levels × order
    precision: Matrix | None  # Q, order × order, both triangles
    log_det: float  # log|Q|


class CovarianceRoot(NamedTuple):
    """A matrix F with FF' = A, as its number of columns and its product."""

    order: int
    times: Product


def rounding_level(entries_in_a_row: float) -> float:
    """How far below zero an eigenvalue can fall when the entries are kept to six digits."""
    return 2e-6 * float(np.sqrt(entries_in_a_row))


def pairwise_level(order: int) -> float:
    """How far below zero an eigenvalue of a matrix computed pair by pair can fall: about the share of missing calls.

    A small matrix is more likely to hold a slip of the hand.
    """
    return min(0.2, order / 200)


def is_semidefinite(A: Array, slack: float | None = None) -> bool:
    """Whether no eigenvalue is below −`slack`, which is the level of rounding unless it is given."""
    slack = slack or rounding_level(len(A))
    # A factorisation in single precision takes half the time, and only its failure needs a second opinion.
    return _has_cholesky(A, slack, np.float32) or _has_cholesky(A, slack, np.float64)


def _has_cholesky(A: Array, slack: float, dtype: type) -> bool:
    scale = A.diagonal() ** -0.5
    work: Array = np.zeros(A.shape, dtype)
    for rows in spans(len(A), 32):
        strip = A[rows, rows.start :] * scale[rows.start :]
        strip *= scale[rows, None]
        # The constant keeps a fast-decaying kernel away from subnormal numbers, on which arithmetic crawls.
        np.add(strip, 1e-11, out=work[rows, rows.start :], casting="same_kind")
    np.fill_diagonal(work, 1 + slack)
    potrf = lapack.get_lapack_funcs("potrf", (work,))
    L, failed = potrf(work.T, lower=True, overwrite_a=True, clean=False)
    return not failed and bool(np.isfinite(L.diagonal()).all())


def dense_latent(A: Array) -> Latent:
    """The inverse over as many levels as are independent, if it can be trusted. Otherwise a root of A's rank.

    With those levels first, A = [I; T] A₁₁ [I; T]'. Centred markers or a few clones leave T only a few rows.
    """
    require_room(len(A), len(A), copies=3)
    sd = np.sqrt(A.diagonal())
    sd = np.where(sd > 0, sd, 1.0)
    return _pivoted_latent(A, sd) or _eigen_latent(A, sd)


def _pivoted_latent(A: Array, sd: Array) -> Latent | None:
    correlation = A / sd
    correlation /= sd[:, None]
    L, pivots, rank, _ = lapack.dpstrf(correlation.T, tol=NULL_PIVOT, lower=True, overwrite_a=True)
    del correlation
    order = pivots - 1
    kept, rest = order[:rank], order[rank:]
    if not rank or L[rank - 1, rank - 1] ** 2 < LEAST_PIVOT:
        return None
    if 2 * rank <= len(A):
        return Latent(sd[:, None] * np.tril(L[:, :rank])[np.argsort(order)], None, 0.0)
    below = L[rank:, :rank].copy()
    L = np.asfortranarray(L[:rank, :rank])
    T = blas.dtrsm(1.0, L, below, side=True, lower=True) * sd[rest, None] / sd[kept] if len(rest) else below
    log_det = -2 * float(np.log(L.diagonal() * sd[kept]).sum())
    Q = mirrored(lapack.dpotri(L, lower=True, overwrite_c=True)[0])
    if EPSILON * np.trace(Q) > MOST_ROUNDING:
        return None
    Q /= sd[kept]
    Q /= sd[kept, None]
    if rank == len(A):
        return Latent(None, take(Q, np.argsort(order)), log_det)
    B = sparse.vstack([sparse.eye_array(rank, format="csr"), sparse.csr_array(T)], format="csr")
    return Latent(B[np.argsort(order)], Q, log_det)


def _eigen_latent(A: Array, sd: Array) -> Latent:
    require_room(len(A), len(A), copies=5)
    correlation = A / sd / sd[:, None]
    values, vectors = linalg.eigh(correlation, overwrite_a=True, driver="evd")
    # Rounding scatters the zero eigenvalues to both sides, so the most negative one shows how far.
    kept = values > max(len(A) * EPSILON * values[-1], -2 * values[0])
    B = sd[:, None] * vectors[:, kept] * np.sqrt(values[kept])
    return Latent(B, None, 0.0)


def signed_latent(A: Array) -> Latent:
    """For an A with negative eigenvalues: Q is diagonal, and holds their signs."""
    require_room(len(A), len(A), copies=5)
    sd = np.sqrt(A.diagonal())
    values, vectors = linalg.eigh(correlations(A), overwrite_a=True, driver="evd")
    kept = np.abs(values) > len(A) * EPSILON * values[-1]
    B = sd[:, None] * vectors[:, kept] * np.sqrt(np.abs(values[kept]))
    return Latent(B, sparse.diags_array(np.sign(values[kept]), format="csr"), 0.0)


def latent_root(size: int, B: Matrix | None, Q: Matrix | None) -> CovarianceRoot:
    """The root of B Q⁻¹ B', a matrix of this size. None stands for the identity."""
    inner = np.asarray if Q is None else _inverse_root(Q)
    if B is None:
        return CovarianceRoot(size, inner)
    return CovarianceRoot(B.shape[1], lambda z: B @ inner(z))


def _inverse_root(Q: Matrix) -> Product:
    """z ↦ Q⁻¹Fz, where FF' = Q."""
    if sparse.issparse(Q) and Q.count_nonzero() == Q.shape[0]:
        return partial(np.multiply, Q.diagonal()[:, None] ** -0.5)
    factor = cholesky(Q)
    if isinstance(factor, DenseCholesky):
        return partial(linalg.solve_triangular, factor.L, lower=True, trans="T", check_finite=False)
    F: Matrix = sparse_root(sparse.csr_array(Q))
    return lambda z: factor.solve(F @ z)


def trusted_cholesky(A: Array, least: float) -> DenseCholesky | None:
    """None unless A's reciprocal condition number exceeds `least`. Rounding lets many singular matrices factorise."""
    try:
        factor = DenseCholesky(A)
    except np.linalg.LinAlgError:
        return None
    reciprocal_condition, _ = lapack.dpocon(factor.L, np.linalg.norm(A, 1), uplo="L")
    return factor if reciprocal_condition > least else None


def sparse_root(A: Sparse) -> Sparse | None:
    """B = P'L√D from PAP' = LDL', or None if A is indefinite.

    A singular A has zero pivots, which rounding may make negative. The diagonal is raised by just enough to undo that.
    """
    limit = rounding_level(np.diff(A.indptr).max())
    for lift in np.geomspace(8 * EPSILON, limit, 6):
        lifted = sparse.csc_array(A + sparse.diags_array(lift * A.diagonal()))
        try:
            lu = superlu(lifted)
        except np.linalg.LinAlgError:  # a pivot of exactly zero
            continue
        pivots = lu.U.diagonal()
        if np.array_equal(lu.perm_r, lu.perm_c) and (pivots > 0).all():
            return sparse.csr_array(lu.L @ sparse.diags_array(np.sqrt(pivots)))[lu.perm_r]
    return None


def correlations(A: Matrix) -> Matrix:
    scale = sparse.diags_array(A.diagonal() ** -0.5)
    return scale @ A @ scale
