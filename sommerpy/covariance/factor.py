"""What a covariance factor is: levels, parameters, and a formula for K.

Parameters are held as their natural values (a variance ratio, a correlation, a Cholesky entry) within bounds, so
that a zero variance is an ordinary point and a tie is a linear constraint.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Self

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array
from sommerpy.covariance.shape import TINY, Shape

MARGIN = 1e-6  # how far a correlation stops short of a value that K cannot take
Kind = Literal["scale", "exp", "identity", "tanh", "bounded_logit"]


class Reach(NamedTuple):
    """Values at which a correlation dies out between neighbours, and spans the field."""

    short: float
    long: float


@dataclass(frozen=True)
class Parameter:
    """One coordinate of a covariance.

    Attributes
    ----------
    name, kind
        As `vcParams` shows them.
    lower, upper
        Closed bounds: K is valid on them. A correlation stops just short of a value that K cannot take.
    units
        The parameter is measured in Π variance[level] ** power over these (level, power) pairs: ``((i, 1),)`` for a
        variance, ``((i, 0.5),)`` for a loading, nothing for a correlation. Starts, floors and caps follow from it.
    given
        The user chose the start.
    reference
        Held at one so that K₁₁ = 1, until the factor is released. `vcParams` leaves it out.
    cap
        The largest step of one iteration, on the scale of `kind` (log, atanh, logit) or in `units`.
    reach
        For the parameter that says how far a serial or spatial correlation carries. Both are tried as starts.
    """

    name: str
    kind: Kind
    start: float
    lower: float = -np.inf
    upper: float = np.inf
    units: tuple[tuple[int, float], ...] = ()
    fixed: bool = False
    given: bool = False
    reference: bool = False
    cap: float = 1.0
    reach: Reach | None = None

    @property
    def degree(self) -> float:
        """Multiplying K by c multiplies the parameter by c ** degree."""
        return sum(power for _, power in self.units)

    @property
    def is_held(self) -> bool:
        """Whether the model fixes it, and not merely the choice of coordinates."""
        return self.fixed and not self.reference

    @property
    def variance_of(self) -> int | None:
        """The level, if it is measured as that level's variance."""
        levels = {level for level, _ in self.units}
        return levels.pop() if len(levels) == 1 and self.degree == 1 else None

    def size(self, variances: Array) -> float:
        """Its unit, when its factor's levels have these variances."""
        return float(np.prod([variances[level] ** power for level, power in self.units]))


class Reported(NamedTuple):
    """A natural parameter as users see it, on the factor's own scale. `degree` is as for `Parameter`."""

    name: str
    value: float
    degree: float = 0.0


def numbered_places(size: int, new: Array) -> Array:
    """`Factor.places`, for levels that lie at 0, 1, 2, …"""
    return np.append(np.arange(size), new)[:, None]


@dataclass(frozen=True, eq=False)
class Factor(ABC):
    """A family of covariance shapes over `levels`. A subclass needs `at`; the rest have defaults."""

    levels: pd.Index
    parameters: tuple[Parameter, ...]
    name: str = field(default="", kw_only=True)  # the user's text, such as "ar1m(row)"
    # True when it has the term's scale for good, since some of its variances are held at their values.
    is_absolute: bool = field(default=False, kw_only=True)

    # True when the parameters are entries of K, and must be kept where it is positive semidefinite. Any may be fixed.
    needs_cone = False
    # What `varcomp` calls the term's scale when this factor comes first and carries no variance itself.
    scale_name = "variance"
    # True when K is affine in the parameters.
    is_linear = False
    # True when K does not tell the levels apart, so that any label could be one more.
    is_exchangeable = False

    @abstractmethod
    def at(self, theta: Array) -> Shape:
        """K and its derivatives. Until the factor is released, K₁₁ = 1."""

    @property
    def size(self) -> int:
        return len(self.levels)

    @property
    def start(self) -> Array:
        return np.array([parameter.start for parameter in self.parameters], dtype=float)

    @property
    def carries_scale(self) -> bool:
        """Whether the family is closed under K → cK once it is released."""
        return any(parameter.reference for parameter in self.parameters)

    @property
    def is_normalised(self) -> bool:
        """Whether K₁₁ = 1 at every parameter value."""
        return not self.is_absolute and all(parameter.fixed for parameter in self.parameters if parameter.reference)

    @property
    def has_level_parameters(self) -> bool:
        """Whether a level has parameters of its own, of which the other levels' records say nothing."""
        return any(parameter.units for parameter in self.parameters)

    @property
    def first_variance(self) -> float:
        """K₁₁ of a known matrix that keeps its own scale. The natural parameters take it in."""
        return 1.0

    def starting_at(self, theta: Array) -> Self:
        return replace(self, parameters=tuple(replace(p, start=float(x)) for p, x in zip(self.parameters, theta)))

    def rescaled(self, theta: Array, ratios: Array) -> Array:
        """The parameters at which each level's variance is so many times larger, with the same correlations."""
        return theta * np.array([parameter.size(ratios) for parameter in self.parameters])

    def in_variances(self) -> Factor | None:
        """The same family at the same K, with each level's variance as a parameter. None if it has no such form."""
        return None

    def can_release(self, held: Array) -> bool:
        """Whether the parameters marked as fixed or tied keep their name and meaning in `released`."""
        return not any(is_held and p.degree for p, is_held in zip(self.parameters, held))

    def released(self) -> Factor:
        """The same family, starting at the same K, in the coordinates that are best for the optimizer.

        Called only where `can_release` allows it. The result no longer has K₁₁ = 1 if it `carries_scale`: its
        reference parameter is free, so any level's variance can reach zero.
        """
        return replace(self, parameters=tuple(replace(p, fixed=p.fixed and not p.reference) for p in self.parameters))

    def natural(self, theta: Array) -> list[Reported]:
        """The natural parameters of `at(theta)`; smooth in theta, since errors come from differencing it.

        Saved fits hold these, so their names and meaning never change, whatever the optimizer's coordinates do.
        """
        return [Reported(p.name, x, p.degree) for p, x in zip(self.parameters, theta)]

    def from_natural(self, values: Array) -> Array:
        """The inverse of `natural`, with the reference parameter left at whatever the scale of the values makes it."""
        return values

    def report(self, theta: Array) -> list[Reported]:
        """The rows of `varcomp`."""
        return self.natural(theta)

    def values(self, theta: Array, reported: bool) -> Array:
        """Those of `report`, or else of `natural`. Errors difference them, so a large family spares their names."""
        return np.array([row.value for row in (self.report if reported else self.natural)(theta)], dtype=float)

    def approximate(self, K: Array) -> Array:
        """Parameters whose shape is near K, or near K / K₁₁ if normalised. For warm starts and covPar.

        Exact for diagonal and unstructured families. Only the reference parameter is treated as fixed.
        """
        if self.is_normalised:
            K = K / max(K[0, 0], TINY)
        lower = [p.lower for p in self.parameters]
        upper = [p.upper for p in self.parameters]
        held_at_one = [p.reference and p.fixed for p in self.parameters]
        return np.where(held_at_one, 1.0, np.clip(self._nearest(K), lower, upper))

    def _nearest(self, K: Array) -> Array:
        return self.start

    def corner(self, theta: Array) -> float:
        """What the user's own matrix was divided by, to make K₁₁ = 1."""
        return 1.0

    def places(self, new: pd.Index) -> Array:
        """Where its own levels and then these new ones lie: a row for each, which is NaN if K does not define it."""
        beyond = self.size + np.arange(len(new)) if self.is_exchangeable else np.full(len(new), np.nan)
        return numbered_places(self.size, beyond)

    def between(self, theta: Array, a: Array, b: Array) -> Array:
        """K between two sets of `places`, on the scale of `at`. A family that defines new levels overrides it."""
        return self.at(theta).sample(a.astype(int), b.astype(int).T)

    def loadings(self, theta: Array) -> tuple[Array, Array] | None:
        """(Λ, ψ) with K = ΛΛ' + diag(ψ) and Λ lower triangular, for a factor-analytic family."""
        return None

    @property
    def rank(self) -> int:
        """The number of columns of Λ, for a factor-analytic family."""
        return 0

    def from_loadings(self, loadings: Array, specific: Array) -> Array:
        """The inverse of `loadings`, for a released factor-analytic family."""
        raise NotImplementedError

    def pilot(self) -> Factor:
        """That family with one factor less, or else a diagonal one, whose fit supplies a start."""
        raise NotImplementedError

    def symmetries(self, theta: Array) -> Array:
        """Rows are the directions along which K stays the same, such as rotations of free loadings."""
        return np.zeros((0, len(theta)))

    def curvature(self, theta: Array, score: Array) -> Array:
        """−½ Σ_ab M_ab ∂²K_ab as far as the score determines it, for parameters in which K is quadratic.

        The average information lacks this term, and without it is flat where a loading vanishes.
        """
        return np.zeros((len(theta), len(theta)))
