"""A cheap start for one dense kernel, V = σ² (hK + (1 − h)I), from a single Krylov pass.

Every h shares the Krylov spaces of K. So one set of Lanczos quadrature rules, for y and a few probes in the space
orthogonal to X, gives y'Py and the log-determinant as functions of h, and the profile likelihood is read off a grid.
"""

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.design.problem import Problem
from sommerpy.linalg.randomised.traces import lanczos_rules, rademacher

PROBES = 15
STEPS = 20
SHARES = np.linspace(0.005, 0.995, 496)  # the grid of h


def krylov_variances(problem: Problem, K: Array) -> tuple[float, float]:
    """The kernel's variance and the residual's, to within a fraction of their standard errors."""
    n, p = problem.X.shape
    project = problem.least_squares.residuals
    typical = K.diagonal().mean()
    K_single = np.multiply(K, 1 / typical, dtype=np.float32)

    def multiply(V: Array) -> Array:
        image = K_single @ V.astype(np.float32)
        return project(image.astype(float))

    probes = rademacher(n, PROBES, np.random.default_rng(0))
    starts = project(np.column_stack([problem.y, probes]))
    nodes, weights = lanczos_rules(multiply, starts, STEPS)

    # The eigenvalues of hK + (1 − h)I, as shares × rules × nodes. The first rule is that of y.
    h = SHARES[:, None, None]
    variances = h * np.maximum(nodes, 0.0) + 1 - h
    yPy = (weights[0] / variances[:, 0]).sum(axis=1)
    scale = yPy / (n - p)
    weighted_logs = weights[1:] * np.log(variances[:, 1:])
    mean_log = weighted_logs.sum(axis=(1, 2)) / weights[1:].sum()

    best = np.argmin(np.log(scale) + mean_log)
    share = SHARES[best]
    return scale[best] * share / typical, scale[best] * (1 - share)
