"""What structure the residual R has, record by record."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.covariance.structure import Kronecker
from sommerpy.design.build import Design
from sommerpy.design.problem import Problem


def generic_covariances(problem: Problem) -> tuple[Kronecker, ...]:
    """Near the start, but with no free correlation at zero and no two free variances alike."""
    rng = np.random.default_rng(0)
    theta = problem.start
    for position, parameter in enumerate(problem.parameters):
        if not parameter.fixed:
            theta[position] += min(0.01, (parameter.upper - parameter.start) / 2) * rng.uniform(0.5, 1)
    return problem.covariances(theta)


def correlated_records(design: Design, covariances: Sequence[Kronecker]) -> Array:
    """Where a row of R has more than its diagonal. With random numbers in x, only then is Rx not diag(R) x."""
    x = np.random.default_rng(0).uniform(1, 2, len(design.index))
    found = np.zeros(len(x), dtype=bool)
    for term, sigma in zip(design.residual, covariances[len(design.random) :]):
        if not sigma.is_diagonal:
            product = term.Z @ sigma.apply((term.Z.T @ x)[:, None]).ravel()
            found |= ~np.isclose(product, x * (term.Z @ term.prior_variances(sigma)), rtol=1e-10, atol=0.0)
    return found
