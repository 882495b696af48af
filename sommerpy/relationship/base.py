"""What the engines ask of a known covariance A over the main levels of a term."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array, Matrix, Sparse
from sommerpy.linalg.operators import Readable


class Latent(NamedTuple):
    """A = B Q⁻¹ B', the form in which A enters Henderson's equations. None stands for the identity."""

    root: Matrix | None  # B, levels × order
    precision: Sparse | None  # Q, order × order, both triangles
    log_det: float  # log|Q|


class LatentSize(NamedTuple):
    """What `Latent` would hold, known without computing it."""

    order: int  # an upper bound, where the rank is not known yet
    dense: bool  # B or Q is a full matrix


class Relationship(Readable):
    """A known positive-semidefinite covariance over labelled levels."""

    labels: pd.Index
    description: str  # how the input was read, for the summary: "pedigree of 1,309 individuals"
    is_identity: ClassVar[bool] = False

    @property
    def size(self) -> int:
        return len(self.labels)

    @property
    def has_entries(self) -> bool:
        """False where only products can be had."""
        return True

    @abstractmethod
    def multiply(self, V: Array) -> Array:
        """A V, for V of shape (size, columns)."""

    @abstractmethod
    def diagonal(self) -> Array:
        """The diagonal of A."""

    def typical_variance(self) -> float:
        """About the mean of the diagonal, for starting values. Override it where the diagonal is dear."""
        return float(self.diagonal().mean())

    @abstractmethod
    def submatrix(self, index: Array) -> Array:
        """The dense A[index, index]; positions may repeat. Callers must not write to it."""

    @abstractmethod
    def latent(self) -> Latent:
        """A as a root and a precision."""

    @abstractmethod
    def latent_size(self) -> LatentSize:
        """The size of `latent()`, at no cost."""


@dataclass(frozen=True, eq=False)
class Independent(Relationship):
    """A = I: the levels are unrelated."""

    labels: pd.Index
    description: str = "independent levels"
    is_identity = True

    def multiply(self, V: Array) -> Array:
        return V

    def diagonal(self) -> Array:
        return np.ones(self.size)

    def submatrix(self, index: Array) -> Array:
        return np.equal.outer(index, index).astype(float)

    def latent(self) -> Latent:
        return Latent(None, None, 0.0)

    def latent_size(self) -> LatentSize:
        return LatentSize(self.size, False)
