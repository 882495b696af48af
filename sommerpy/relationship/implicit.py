"""A covariance given as a bare matrix, a LinearOperator or a function, taken on trust and never factorised."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array
from sommerpy.linalg.operators import Operator, Readable, as_operator
from sommerpy.linalg.randomised.traces import rademacher
from sommerpy.relationship.base import Relationship
from sommerpy.relationship.lazy import LazyMatrix


@dataclass(frozen=True, eq=False, repr=False)
class Implicit(LazyMatrix):
    labels: pd.Index
    description: str
    operator: Operator
    mean_variance: float

    def multiply(self, V: Array) -> Array:
        return self.operator.multiply(V)

    def typical_variance(self) -> float:
        return self.mean_variance

    @property
    def has_entries(self) -> bool:
        return isinstance(self.operator, Readable)

    def _entries(self) -> Readable:
        if not isinstance(self.operator, Readable):
            raise ValueError("rpchol reads entries, which a function does not give. Use approx='nystrom'.")
        return self.operator

    def diagonal(self) -> Array:
        return self._entries().diagonal()

    def rows(self, index: Array) -> Array:
        return self.operator.rows(index)

    def submatrix(self, index: Array) -> Array:
        if isinstance(self.operator, Readable):
            return self.operator.submatrix(index)
        return self.operator.toarray()[np.ix_(index, index)]


def as_covariance(G: Any, size: int, name: str) -> Relationship:
    """G as a relationship of this size. A few probes check that it is symmetric, and find its typical variance."""
    if isinstance(G, Relationship):
        if G.size != size:
            raise ValueError(f"{name} has {G.size} rows, but {size} are needed.")
        return G
    operator, signs = as_operator(G, size, name), rademacher(size, 4, np.random.default_rng(0))
    image = operator.multiply(signs)
    forms = signs.T @ image
    if np.abs(forms - forms.T).max() > 1e-5 * np.linalg.norm(image):
        raise ValueError(f"{name} is not symmetric, so it is not a covariance.")
    if not forms.trace() > 0:
        raise ValueError(f"{name} is zero, or not positive semidefinite.")
    labels = G.index if isinstance(G, pd.DataFrame) else pd.RangeIndex(size)
    return Implicit(labels, f"covariance {name} of order {size:,}", operator, forms.trace() / signs.size)
