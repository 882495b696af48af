"""A covariance given as a bare matrix, a LinearOperator or a function, taken on trust and never factorised."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array
from sommerpy.linalg.operators import Operator, as_operator
from sommerpy.linalg.randomised.traces import rademacher
from sommerpy.relationship.base import Relationship


@dataclass(frozen=True, eq=False, repr=False)
class Implicit(Relationship):
    """An operator with labels."""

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
        return self.operator.has_entries

    @property
    def variances(self) -> Array:
        return self.operator.diagonal()

    def rows(self, index: Array) -> Array:
        return self.operator.rows(index)

    def block(self, index: Array) -> Array:
        return self.operator.block(index)


def as_covariance(G: Any, size: int, name: str) -> Relationship:
    """G as a relationship of this size. A few probes check that it is symmetric, and find its typical variance."""
    if isinstance(G, Relationship):
        if G.size != size:
            raise ValueError(f"{name} has {G.size} rows, but {size} are needed.")
        return G
    operator = as_operator(G, size, name)
    signs = rademacher(size, 4, np.random.default_rng(0))
    image = operator.multiply(signs)
    forms = signs.T @ image
    if np.abs(forms - forms.T).max() > 1e-5 * np.linalg.norm(image):
        raise ValueError(f"{name} is not symmetric, so it is not a covariance.")
    if not forms.trace() > 0:
        raise ValueError(f"{name} is zero, or not positive semidefinite.")
    labels = G.index if isinstance(G, pd.DataFrame) else pd.RangeIndex(size)
    return Implicit(labels, f"covariance {name} of order {size:,}", operator, forms.trace() / signs.size)
