"""A cheap start for one dense kernel, V = σ² (hK + (1 − h)I), from a single Krylov pass.

Every h shares the Krylov spaces of K. So one set of Lanczos quadrature rules, for y and a few probes in the space
orthogonal to X, gives y'Py and the log-determinant as functions of h, and the profile likelihood is read off a grid.
"""

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.design.problem import Problem
from sommerpy.linalg.randomised.traces import lanczos_rules, rademacher

PROBES, STEPS = 15, 20
SHARES = np.linspace(0.005, 0.995, 496)[:, None, None]


def krylov_variances(problem: Problem, K: Array) -> tuple[float, float]:
    """The kernel's variance and the residual's, to within a fraction of their standard errors."""
    (n, p), project, typical = problem.X.shape, problem.least_squares.residuals, K.diagonal().mean()
    single = np.multiply(K, 1 / typical, dtype=np.float32)
    starts = project(np.column_stack([problem.y, rademacher(n, PROBES, np.random.default_rng(0))]))
    nodes, weights = lanczos_rules(lambda V: project((single @ V.astype(np.float32)).astype(float)), starts, STEPS)
    variances = SHARES * np.maximum(nodes, 0.0) + 1 - SHARES
    scale = (weights[0] / variances[:, 0]).sum(axis=1) / (n - p)
    mean_log = (weights[1:] * np.log(variances[:, 1:])).sum(axis=(1, 2)) / weights[1:].sum()
    best = np.argmin(np.log(scale) + mean_log)
    return scale[best] * SHARES[best].item() / typical, scale[best] * (1 - SHARES[best].item())
