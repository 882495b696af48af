"""Matrices that the user supplies, tagged as a covariance A or as a precision A⁻¹."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from sommerpy.base.arrays import Array, Matrix, Sparse, dense
from sommerpy.base.matrices import read_square, triplets_of_ids
from sommerpy.base.memory import require_room
from sommerpy.linalg.cholesky import DenseCholesky, analyse, cholesky
from sommerpy.linalg.operators import take
from sommerpy.relationship.base import LatentSize, Relationship
from sommerpy.relationship.roots import (
    NONSINGULAR,
    CovarianceRoot,
    Latent,
    correlations,
    is_semidefinite,
    latent_root,
    pairwise_level,
    signed_latent,
    sparse_root,
)

if TYPE_CHECKING:
    from sommerpy.linalg.sparse.factor import SparseCholesky

SMALL = 500  # up to this order, a dense covariance costs nothing
SPARSE = 0.2  # the share of non-zero entries below which a matrix is worth keeping sparse


class HeldCovariance(Relationship):
    """What follows from a dense `matrix` in memory."""

    matrix: Array

    def multiply(self, V: Array) -> Array:
        return self.matrix @ V

    def rows(self, index: Array) -> Array:
        return self.matrix[index]

    def block(self, index: Array) -> Array:
        return take(self.matrix, index)

    @cached_property
    def _latent(self) -> Latent:
        return signed_latent(self.matrix) if self.is_indefinite else super().latent()

    def latent(self) -> Latent:
        return self._latent


@dataclass(frozen=True, eq=False, repr=False)
class GivenCovariance(HeldCovariance):
    """A dense covariance, which may be singular or slightly indefinite."""

    labels: pd.Index
    description: str
    matrix: Array

    @property
    def variances(self) -> Array:
        return self.matrix.diagonal()

    @cached_property
    def is_indefinite(self) -> bool:
        return not is_semidefinite(self.matrix)

    def root(self) -> CovarianceRoot:
        """Negative eigenvalues count as zero, since no draw can have them."""
        B, Q, _ = self.latent()
        if B is None or Q is None or not self.is_indefinite:
            return super().root()
        return latent_root(self.size, B[:, Q.diagonal() > 0], None)


@dataclass(frozen=True, eq=False, repr=False)
class SparseCovariance(Relationship):
    """A large sparse covariance. Its root is sparse too."""

    labels: pd.Index
    description: str
    matrix: Sparse

    def multiply(self, V: Array) -> Array:
        return self.matrix @ V

    @property
    def variances(self) -> Array:
        return self.matrix.diagonal()

    def block(self, index: Array) -> Array:
        require_room(len(index), len(index))
        return self.matrix[index][:, index].toarray()

    @cached_property
    def B(self) -> Sparse | None:
        """A = BB', or None if A is indefinite."""
        return sparse_root(self.matrix)

    def latent(self) -> Latent:
        return Latent(self.B, None, 0.0)

    def latent_size(self) -> LatentSize:
        return LatentSize(self.size, dense=False)


@dataclass(frozen=True, eq=False, repr=False)
class GivenPrecision(Relationship):
    """A covariance known by its inverse, dense or sparse."""

    labels: pd.Index
    description: str
    inverse: Matrix

    @cached_property
    def factor(self) -> SparseCholesky | DenseCholesky:
        return cholesky(self.inverse)

    def multiply(self, V: Array) -> Array:
        return self.factor.solve(V)

    @cached_property
    def variances(self) -> Array:
        return self.factor.inverse_diagonal()

    def relatedness(self, i: Array, j: Array) -> Array:
        """A selected inverse gives them all at once, when the pairs join the pattern as zeros."""
        if not sparse.issparse(self.inverse) or self.size <= SMALL:
            return super().relatedness(i, j)
        Q = sparse.coo_array(self.inverse)
        rows, columns = np.append(Q.row, i), np.append(Q.col, j)
        halves = np.append(Q.data / 2, np.zeros(len(i)))
        padded = sparse.csr_array((np.tile(halves, 2), (np.append(rows, columns), np.append(columns, rows))), Q.shape)
        padded.data = analyse(padded).factorise(padded.data).selected_inverse()
        return np.asarray(padded[i, j])

    def latent(self) -> Latent:
        return Latent(None, self.inverse, self.factor.log_det)

    def latent_size(self) -> LatentSize:
        return LatentSize(self.size, dense=not sparse.issparse(self.inverse))


def covariance(M: Matrix, labels: ArrayLike | None = None) -> GivenCovariance | SparseCovariance:
    """Tag a matrix as the covariance among the levels of a random term, for use as `Gu`.

    Parameters
    ----------
    M : DataFrame, array, SciPy sparse array, or table of triplets
        Symmetric and positive semidefinite, but for the small negative eigenvalues of a matrix that is computed pair
        by pair. It is fitted as it is, with no ridge. Triplets are rows of (id, id, value), or of numbers that
        count `labels` from 1, from either triangle or both. A pair that they leave out is zero.
    labels : sequence, optional
        The level of each row. Needed unless `M` is a frame with labelled rows and columns, or triplets of ids.

    Examples
    --------
    >>> covariance([[1.0, 0.5], [0.5, 1.0]], labels=["a", "b"])
    <covariance of 2 levels>
    """
    return _covariance(*read_square(M, labels, "covariance"), "covariance")


def precision(M: Matrix, labels: ArrayLike | None = None) -> GivenPrecision:
    """Tag a matrix as the inverse of the covariance among the levels of a random term, for use as `Gu`.

    Parameters
    ----------
    M : DataFrame, array, SciPy sparse array, or table of triplets
        Symmetric and positive definite. Keep the levels that have no records: cutting rows out of a precision
        changes the covariance of the others.
    labels : sequence, optional
        The level of each row. Needed unless `M` is a frame with labelled rows and columns, or triplets of ids.

    Examples
    --------
    >>> precision([(1, 1, 2.0), (2, 1, -1.0), (2, 2, 1.0)], labels=["a", "b"]).to_frame()
         a    b
    a  1.0  1.0
    b  1.0  2.0
    """
    return _precision(*read_square(M, labels, "precision"), "precision")


def as_relationship(Gu: object, who: str) -> Relationship:
    """Whatever was passed as `Gu`. A bare matrix is read as a precision only if it is unmistakably one."""
    if isinstance(Gu, Relationship):
        return Gu
    who = f"{who}: Gu"
    if triplets_of_ids(Gu) is not None:
        raise ValueError(
            f"{who} is a table of triplets (id, id, value), and must say what they are. Write covariance(M) if they "
            "are relationships or kinships, or precision(M) if they are the inverse."
        )
    if not isinstance(Gu, pd.DataFrame) or Gu.shape[0] != Gu.shape[1]:
        found = type(Gu).__name__
        if hasattr(Gu, "shape"):
            found += f" of shape {Gu.shape}"
        raise ValueError(
            f"{who} must be a square frame with labels, or say what it is: pedigree(frame), A_mat(markers), "
            f"covariance(M, labels=ids) or precision(M, labels=ids). It is a {found}."
        )
    matrix, labels = read_square(Gu, None, who)
    is_inverse = Gu.attrs.get("inverse")
    if isinstance(is_inverse, bool | np.bool_):
        tagged = _precision if is_inverse else _covariance
        return tagged(matrix, labels, who)
    if _is_identity(matrix):  # its own inverse
        return _precision(sparse.eye_array(len(labels), format="csr"), labels, who)
    if _has_pedigree_pattern(matrix):
        known = GivenPrecision(labels, f"precision of {len(labels):,} levels (untagged)", _thinned(matrix))
        if _is_definite(known) and not _has_negative_covariance(known):
            return known
    raise ValueError(
        f"{who} could be a covariance or its inverse, and the wrong guess gives plausible, wrong numbers. Write "
        "covariance(M) if it is a relationship matrix such as A or G, or precision(M) if it is the inverse of one."
    )


def _covariance(matrix: Matrix, labels: pd.Index, who: str) -> GivenCovariance | SparseCovariance:
    size = len(labels)
    if sparse.issparse(matrix) and size > SMALL and matrix.nnz < SPARSE * size**2:
        thin = SparseCovariance(labels, f"sparse covariance of {size:,} levels", matrix)
        if thin.B is not None:
            return thin
    else:
        full = dense(matrix)
        full.setflags(write=False)
        known = GivenCovariance(labels, f"covariance of {size:,} levels", full)
        if not known.is_indefinite:
            return known
        if is_semidefinite(full, pairwise_level(size)):
            return replace(known, description=f"{known.description}, with small negative eigenvalues")
    raise ValueError(
        f"{who}: the matrix has negative eigenvalues that are too large for a covariance. If it was saved with few "
        "decimals, save six or more; if it comes from markers, build it with A_mat(markers)."
    )


def _precision(matrix: Matrix, labels: pd.Index, who: str) -> GivenPrecision:
    known = GivenPrecision(labels, f"precision of {len(labels):,} levels", _thinned(matrix))
    if not _is_definite(known):
        raise ValueError(
            f"{who}: the matrix is singular or has negative eigenvalues, and a precision must be positive definite. "
            "A singular relationship matrix has no inverse: pass the matrix itself, as covariance(M)."
        )
    return known


def _thinned(Q: Matrix) -> Matrix:
    """Sparse if it is mostly zeros, counting the dust that a numerical inverse leaves in their place."""
    if sparse.issparse(Q):
        return Q if Q.nnz < SPARSE * Q.shape[0] ** 2 else Q.toarray()
    kept = np.abs(correlations(Q)) > 1e-14
    return sparse.csr_array(Q * kept) if kept.mean() < SPARSE else Q


def _is_definite(known: GivenPrecision) -> bool:
    """Rounding lets many singular matrices factorise. Inverse iteration then finds their eigenvalue of zero."""
    sd = np.sqrt(known.inverse.diagonal())[:, None]
    v = np.random.default_rng(0).standard_normal(sd.shape)
    try:
        for _ in range(2):
            v = sd * known.multiply(sd * v / np.linalg.norm(v))
    except np.linalg.LinAlgError:
        return False
    return bool(np.linalg.norm(v) < 1 / NONSINGULAR)


def _is_identity(M: Matrix) -> bool:
    return bool(np.allclose(M.diagonal(), 1, rtol=0) and (abs(M) > 1e-8).sum() == M.shape[0])


def _has_pedigree_pattern(Q: Matrix) -> bool:
    """Negative entries, and many zeros. Up to four rows there may be no zero, but centred markers give equal sums."""
    size = Q.shape[0]
    scaled = correlations(Q)
    entries = scaled.data if sparse.issparse(scaled) else scaled
    negative = np.count_nonzero(entries < -1e-9)
    positive = np.count_nonzero(entries > 1e-9) - size  # off the diagonal
    if not negative:
        return False
    if negative + positive <= 0.9 * size * (size - 1):
        return True
    sums_differ = np.ptp(Q.sum(axis=1)) > 1e-4 * Q.diagonal().max()
    return size <= 4 and not positive and bool(sums_differ)


def _has_negative_covariance(known: GivenPrecision) -> bool:
    """In every column of a small inverse, and in a spread of the columns of a large one."""
    count = known.size if known.size <= SMALL else 16
    index = np.linspace(0, known.size - 1, count).round().astype(int)
    A = known.rows(index)
    return bool((A.min(axis=1) < -1e-4 * A.max(axis=1)).any())
