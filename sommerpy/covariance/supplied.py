"""Variances that are no function of the parameters, but come with each evaluation."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.covariance.factor import Factor
from sommerpy.covariance.shape import DiagonalShape, Shape
from sommerpy.covariance.structure import Kronecker


@dataclass(frozen=True, eq=False)
class SuppliedVariances(Factor):
    """It stands for a diagonal matrix that `supplied` fills in, so an engine keeps no product with it."""

    is_supplied = True

    def at(self, theta: Array) -> Shape:
        return _constant(np.ones(self.size))


def supplied(variances: Array) -> Kronecker:
    """Σ for a scale of one and these variances."""
    scale = DiagonalShape(np.ones(1), np.ones((1, 1)))
    return Kronecker((scale, _constant(variances)))


def _constant(variances: Array) -> DiagonalShape:
    return DiagonalShape(variances, np.zeros((0, len(variances))))
