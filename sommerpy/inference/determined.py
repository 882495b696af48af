"""What is left to test where the fixed effects predict some records exactly: all that the other records determine."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from sommerpy.base.arrays import Array, Sparse
from sommerpy.design.aliasing import find_aliasing
from sommerpy.design.build import Design
from sommerpy.design.groups import written_out
from sommerpy.linalg.least_squares import LeastSquares
from sommerpy.optimize.outcome import Estimate


class Determined(NamedTuple):
    """Masks of the records that are not separated and of the first columns of X that span them; that part of X; and
    the fit in terms of those columns."""

    rows: Array
    columns: Array
    X: Sparse
    estimate: Estimate


def determined_part(design: Design, estimate: Estimate) -> Determined:
    """The separated records stay in the problem, where they have next to no weight."""
    rows = ~estimate.is_separated
    if estimate.separation is None:
        return Determined(rows, np.ones(len(estimate.beta), dtype=bool), design.fixed.X, estimate)
    X = written_out(design.fixed.X[rows])
    columns = find_aliasing(X).kept
    regression = LeastSquares(X[:, columns])
    beta = regression.coefficients(X @ estimate.beta)
    shifts = estimate.shifts
    if shifts is not None:
        shifts = shifts._replace(beta=regression.coefficients(X @ shifts.beta))

    whole = estimate.problem.written_out()
    kept = whole.X[:, columns].sorted_indices()
    problem = replace(whole, X=kept, y=whole.y - whole.X @ estimate.beta + kept @ beta)
    part = replace(estimate, problem=problem, beta=beta, shifts=shifts, separation=None, _point=None)
    return Determined(rows, columns, X[:, columns], part)


def determined_equations(estimate: Estimate, L: Array, c: Array) -> tuple[Array, Array]:
    """The combinations of the independent equations Lβ = c that no infinite effect enters."""
    if estimate.separation is None:
        return L, c
    along = estimate.separation.rest.along_null(sparse.csr_array(L))
    along = along[:, np.unique(along.indices)].toarray()
    if not along.size:
        return L, c
    along /= np.abs(along).max(axis=0)
    sizes = np.abs(along).max(axis=1)
    sizes[sizes == 0] = 1.0
    weights = linalg.null_space(along.T / sizes, rcond=1e-9).T / sizes
    return weights @ L, weights @ c
