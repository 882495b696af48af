"""Preconditioned conjugate gradients for a block of systems, which share each product but not their Krylov spaces.

For each column, from r = b − Ax, z = M⁻¹r and p = z:

    q = Ap,    α = r'z / p'q,    x ← x + αp,    r ← r − αq,    z ← M⁻¹r,    p ← z + (r'z / previous r'z) p
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sommerpy.base.arrays import Array, Matrix
from sommerpy.base.checks import whole_number
from sommerpy.base.messages import ModelWarning
from sommerpy.linalg.operators import Product, as_operator, column_dots
from sommerpy.linalg.randomised.low_rank import NystromPreconditioner


@dataclass(frozen=True, eq=False)
class Solution:
    """The solutions `x`, and for each system its `iterations`, whether it `converged`, and its `residuals`.

    The residuals are relative to the right-hand side: one before the first step, and one after each.
    """

    x: Array = field(repr=False)
    iterations: Any
    converged: Any
    residuals: Any = field(repr=False)


def pcg(
    A: Matrix,
    b: ArrayLike,
    mu: float = 0.0,
    precond: Product | None = None,
    tol: float = 1e-8,
    maxit: int = 1000,
    x0: ArrayLike | None = None,
) -> Solution:
    """Solve (A + μI) x = b by preconditioned conjugate gradients.

    Parameters
    ----------
    A : matrix, relationship, LinearOperator or function
        Symmetric, and positive definite once shifted.
    b : array
        One right-hand side, or one in each column, with its rows in the order of A's. For a vector, the result's
        fields are those of one system.
    mu : float
    precond : callable, optional
        The result of `nystrom_precond`, or a function that applies M⁻¹ to a block.
    tol, maxit
        A system stops when ‖r‖ ≤ tol ‖b‖, or after `maxit` steps. Check `converged`.
    x0 : array, optional
        A start, shaped like `b`.

    Examples
    --------
    >>> pcg(np.diag([1.0, 3.0]), [2.0, 8.0], mu=1.0).x.round(6).tolist()
    [1.0, 2.0]
    """
    b = np.asarray(b, dtype=float)
    start = np.zeros(b.shape) if x0 is None else np.asarray(x0, dtype=float)
    if b.ndim not in (1, 2) or start.shape != b.shape or not np.isfinite(b + start).all():
        raise ValueError("b must be a vector or a matrix with nothing missing, and x0 must be like it.")
    if not (0 <= mu < np.inf and tol > 0):
        raise ValueError(f"mu must not be negative and tol must be positive, but they are {mu!r} and {tol!r}.")
    if isinstance(precond, NystromPreconditioner) and not np.isclose(precond.mu, mu, atol=0):
        warnings.warn(f"precond was built for mu={precond.mu}, not {mu}, and may be slow.", ModelWarning, stacklevel=2)
    operator = as_operator(A, len(b))
    B = b.reshape(len(b), -1)
    solution = conjugate_gradients(
        lambda V: operator.multiply(V) + mu * V,
        B,
        np.asarray if precond is None else as_operator(precond, len(b), "precond").multiply,
        tol,
        whole_number("maxit", maxit, least=0),
        None if x0 is None else start.reshape(B.shape),
    )
    if b.ndim == 2:
        return solution
    return Solution(
        solution.x[:, 0],
        int(solution.iterations[0]),
        bool(solution.converged[0]),
        solution.residuals[0],
    )


def conjugate_gradients(
    multiply: Product,
    B: Array,
    precondition: Product,
    tol: float | Array,
    limit: int,
    start: Array | None = None,
    tick: Callable[[], object] = lambda: None,
    weights: Array | None = None,
) -> Solution:
    """`pcg` without its checks. `tol` may differ by column, `tick` is called at each step, and norms have `weights`."""

    def lengths(V: Array) -> Array:
        return np.sqrt(column_dots(V, V) if weights is None else weights @ np.square(V))

    norms = lengths(B)
    X = np.zeros(B.shape) if start is None else start * (norms > 0)
    r = B.copy() if start is None else B - multiply(X)
    norms[norms == 0] = 1.0
    tolerances = np.broadcast_to(tol, norms.shape)
    residuals: list[list[float]] = [[] for _ in norms]
    # x, r, p and `previous` hold the active columns only.
    active = np.arange(len(norms))
    x = X.copy()
    p = np.zeros(B.shape)
    previous = np.ones(len(norms))
    for step in range(limit + 1):
        relative = lengths(r) / norms[active]
        for column, value in zip(active, relative):
            residuals[column].append(value)
        stay = (relative > tolerances[active]) & (step < limit)
        if not stay.all():
            X[:, active[~stay]] = x[:, ~stay]
            active, x, r, p, previous = (part.compress(stay, axis=-1) for part in (active, x, r, p, previous))
        if not len(active):
            break
        z = precondition(r)
        rz = column_dots(r, z)
        p *= rz / previous
        p += z
        q = multiply(p)
        curvature = column_dots(p, q)
        if not ((curvature > 0) & (rz > 0)).all():
            raise np.linalg.LinAlgError("The matrix or its preconditioner is not positive definite.")
        alpha = rz / curvature
        x += alpha * p
        r -= alpha * q
        previous = rz
        tick()
    iterations = np.array([len(path) - 1 for path in residuals], dtype=int)
    converged = np.array([path[-1] for path in residuals]) <= tolerances
    return Solution(X, iterations, converged, [np.array(path) for path in residuals])
