"""Which records the residual R links, given the covariances of all the terms."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.covariance.structure import Kronecker
from sommerpy.design.build import Design


def correlated_records(design: Design, covariances: Sequence[Kronecker]) -> Array:
    """Where a row of R has more than its diagonal. With random numbers in x, only then is Rx not diag(R) x."""
    x = np.random.default_rng(0).uniform(1, 2, len(design.index))
    found = np.zeros(len(x), dtype=bool)
    for term, sigma in zip(design.residual, covariances[len(design.random) :]):
        if not sigma.is_diagonal:
            product = term.Z @ sigma.apply((term.Z.T @ x)[:, None]).ravel()
            found |= ~np.isclose(product, x * (term.Z @ term.prior_variances(sigma)), rtol=1e-10, atol=0.0)
    return found
