"""What a family is, once it is bound to the records of one trait.

A subclass gives the log-density as `kernel` + `constant`, a sampler, and in `bind` the check of the response.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array
from sommerpy.base.messages import few
from sommerpy.covariance.factor import Parameter
from sommerpy.design.build import Design
from sommerpy.design.groups import written_out
from sommerpy.glmm.families.intervals import within
from sommerpy.glmm.families.quadrature import Support, Tilted, integrate
from sommerpy.linalg.least_squares import LeastSquares

EDGE = 1e-8  # how near a mean may come to an end of its range, where its weight would vanish


@dataclass(frozen=True, eq=False)
class Trait:
    """The records that share a family. Without `familym` they are all the records, and have no `label`."""

    design: Design
    rows: Array | slice
    label: str | None = None

    @property
    def name(self) -> str:
        response = self.design.response.name
        return response if self.label is None else f"{response} of the trait {self.label!r}"

    @cached_property
    def y(self) -> Array:
        return self.design.response.values[self.rows]

    @cached_property
    def prior(self) -> Array:
        prior = np.ones(len(self.y))
        for factor in (self.design.weights, self.design.response.trials):
            if factor is not None:
                prior = prior * factor[self.rows]
        return prior

    @property
    def dispersion(self) -> float | None:
        """Its held value, for a family that has none of its own. `familym` holds these at one."""
        return self.design.arguments["dispersion"] if self.label is None else 1.0

    @cached_property
    def has_intercept(self) -> bool:
        """Whether the fixed effects can shift these records alone, and all alike."""
        X = written_out(self.design.fixed.X)
        shift = np.zeros(X.shape[0])
        shift[self.rows] = 1.0
        return np.allclose(X @ LeastSquares(X).coefficients(shift), shift, atol=1e-6)

    def column(self, name: str) -> pd.Series:
        return self.design.data[name][self.design.used].iloc[self.rows]

    def where(self, bad: Array) -> str:
        return f"in {bad.sum():,} rows ({few(self.design.index[self.rows][bad])})"

    def refuse(self, bad: Array, family: Any, wanted: str) -> None:
        if bad.any():
            raise ValueError(
                f"{self.name} has values such as {few(np.unique(self.y[bad]), 3)} {self.where(bad)}, "
                f"but the {type(family).__name__} family needs {wanted}."
            )


@dataclass(frozen=True, eq=False)
class Part(ABC):
    """The user's `family`, with the response y and the prior weights a, which include binomial trials.

    The methods take η and the dispersion φ with the records on the last axis, or with whatever shape y has.
    """

    family: Any
    y: Array
    prior: Array

    by_record: ClassVar[tuple[str, ...]] = ("y", "prior")
    has_dispersion: ClassVar[bool] = True  # or else the residual's σ² is one
    takes_trials: ClassVar[bool] = False
    takes_classes: ClassVar[bool] = False

    @classmethod
    @abstractmethod
    def bind(cls, family: Any, trait: Trait) -> Self:
        """Check the response."""

    def notes(self, trait: Trait) -> list[str]:
        """On a response that can be fitted, but probably not as the user meant."""
        return []

    def take(self, rows: Any) -> Self:
        return replace(self, **{name: getattr(self, name)[rows] for name in self.by_record})

    # The distribution

    @abstractmethod
    def kernel(self, eta: Array, dispersion: Array) -> Array:
        """The log-density less `constant`. It is never positive."""

    def constant(self, dispersion: Array) -> Array | float:
        return 0.0

    @abstractmethod
    def draw(self, eta: Array, dispersion: Array, rng: np.random.Generator) -> Array: ...

    @abstractmethod
    def distribution(self, eta: Array, dispersion: Array) -> tuple[Array, Array]:
        """P(Y < y) and P(Y ≤ y)."""

    @abstractmethod
    def expected(self, eta: Array, dispersion: Array) -> Array:
        """It reads no record, so η may be of new ones."""

    @abstractmethod
    def variance(self, eta: Array, dispersion: Array) -> Array: ...

    @property
    def has_density(self) -> bool:
        return True

    @property
    def support(self) -> Support:
        return Support()

    def impossible(self, eta: Array) -> Array:
        """Where η stands for no mean, as it can under a link that does not cover the whole line."""
        return np.zeros(eta.shape, dtype=bool)

    @property
    @abstractmethod
    def link_name(self) -> str: ...

    @property
    def description(self) -> str:
        return f"{type(self.family).__name__}, {self.link_name} link"

    # The family's own parameters

    def parameters(self, estimate_alpha: bool) -> tuple[Parameter, ...]:
        """They start at their current values."""
        return ()

    def at(self, values: Array) -> Self:
        return self

    def limit_notes(self, estimate_alpha: bool) -> list[str]:
        return []

    def best_at(self, eta: Array, dispersion: Array, trait: Trait) -> tuple[Self, Array]:
        """With the parameters of greatest likelihood at this η, and η as they move it."""
        return self, eta

    # The records

    @abstractmethod
    def start(self) -> Array:
        """An η near the data."""

    def spread(self) -> float:
        """The dispersion, if all the records had one mean."""
        return float(np.mean(self.prior * (self.y - self.y.mean()) ** 2))

    def knee(self) -> Array:
        """An η at which the log-density bends."""
        return self.start()

    @property
    @abstractmethod
    def ends(self) -> Array:
        """−1 or +1 where the density keeps rising as η goes to that infinity, and else 0."""

    @property
    def is_score(self) -> Array:
        return np.zeros(len(self.y), dtype=bool)

    @property
    def is_small_count(self) -> bool:
        """Whether the records say so little each that PQL is biased."""
        return False

    @property
    def liability_variance(self) -> float:
        return np.nan

    def trial_information(self) -> float:
        """What one trial of a binomial or ordinal trait tells of an η that all its records share."""
        raise NotImplementedError

    @property
    def is_liability(self) -> Array:
        """Where the record is η + e, with e ~ N(0, φ / a), known exactly or within its `interval`."""
        return np.zeros(len(self.y), dtype=bool)

    def interval(self) -> tuple[Array, Array]:
        raise NotImplementedError

    def observe(self, liability: Array) -> Array:
        """The record that a value of η + e gives."""
        raise NotImplementedError

    def tilted(self, mean: Array, variance: Array, dispersion: Array) -> Tilted:
        is_liability = self.is_liability
        if is_liability.all():
            return within(*self.interval(), mean, variance + dispersion / self.prior)
        if is_liability.any():
            found = np.empty((3, len(mean)))
            for rows in (is_liability, ~is_liability):
                found[:, rows] = self.take(rows).tilted(mean[rows], variance[rows], dispersion[rows])
            return Tilted(*found)

        def kernel(eta: Array, rows: Array) -> Array:
            return self.take(rows).kernel(eta, dispersion[rows])

        tilted = integrate(kernel, self.support, self.knee(), mean, variance)
        return tilted._replace(log_mass=tilted.log_mass + self.constant(dispersion))

    # Penalised quasi-likelihood, here by Newton's method on the log-density

    def working(self, eta: Array, dispersion: Array) -> tuple[Array, Array]:
        """z and w, such that the record behaves like z ~ N(η, φ / w)."""
        _, slope, curvature = self.tilted(eta, np.zeros(len(eta)), dispersion)
        w = np.maximum(curvature * dispersion, EDGE * self.prior)
        return eta + slope * dispersion / w, w

    def towards(self, eta: Array, target: Array) -> Array:
        """The next point of linearisation, on the way to the target."""
        return target

    def pearson(self, eta: Array, dispersion: Array) -> Array:
        """Like the deviance and its residuals, it is not divided by the dispersion."""
        variance = self.variance(eta, dispersion) / (dispersion if self.has_dispersion else 1.0)
        residuals = self.y - self.expected(eta, dispersion)
        return np.divide(residuals, np.sqrt(variance), out=residuals, where=residuals != 0)  # a certain class has none

    def deviance_residuals(self, eta: Array, dispersion: Array) -> Array:
        share = -2 * self.kernel(eta, dispersion) * (dispersion if self.has_dispersion else 1.0)
        return np.copysign(np.sqrt(share), self.working(eta, dispersion)[0] - eta)

    def deviance(self, eta: Array, dispersion: Array) -> float:
        return float(np.square(self.deviance_residuals(eta, dispersion)).sum())
