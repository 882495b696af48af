"""Gaussian records y = η + e, with e ~ N(0, φ / a), of which some may be known only as a bound."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import special

from sommerpy.base.arrays import Array
from sommerpy.base.messages import few
from sommerpy.glmm.families.links import LOG_ROOT_TWO_PI
from sommerpy.glmm.families.part import Part, Trait


@dataclass(frozen=True)
class Censored:
    """The family of Gaussian records of which some are known only as a bound.

    With a logged response it is a survival model. `simulate` censors a record at its own bound if it has one, and
    leaves the others uncensored.

    Parameters
    ----------
    left, right : str, optional
        The names of columns of True and False, or 1 and 0. Where `left` is true, the value is at most the one
        recorded, as below a limit of detection. Where `right` is, it is at least that, as for an animal still alive.

    Examples
    --------
    >>> import sommerpy as sp
    >>> sp.Censored(right="alive")
    Censored(left=None, right='alive')
    """

    left: str | None = None
    right: str | None = None

    def __post_init__(self) -> None:
        example = "as in Censored(right='alive'), with a column that is True where the response is only a bound"
        for side, name in (("left", self.left), ("right", self.right)):
            if not isinstance(name, str | None):
                raise ValueError(f"Censored: {side} must name a column, {example}, not {type(name).__name__}.")
        if self.left is None and self.right is None:
            raise ValueError(f"Censored needs left or right, {example}.")


@dataclass(frozen=True, eq=False)
class Measurements(Part):
    """`side` is −1 where the value is at most y, +1 where it is at least y, and 0 where it is y."""

    side: Array

    by_record = ("y", "prior", "side")

    @classmethod
    def bind(cls, family: Any, trait: Trait) -> Self:
        if not isinstance(family, Censored):
            return cls(family, trait.y, trait.prior, np.zeros(len(trait.y), dtype=int))
        left = _flags(family.left, trait)
        right = _flags(family.right, trait)
        if (both := left & right).any():
            raise ValueError(
                f"{trait.name} is censored on both sides {trait.where(both)}: {family.left!r} and {family.right!r} are "
                "both true. A record has one bound, so clear one flag, or set the response to NaN."
            )
        if (left | right).all():
            raise ValueError(
                f"Every record of {trait.name} is censored, so none gives its scale. A flag must be true where the "
                "value is only a bound. If no value was measured, fit the flag with a Binomial family."
            )
        return cls(family, trait.y, trait.prior, right.astype(int) - left)

    @property
    def link_name(self) -> str:
        return "Identity"

    def _standardised(self, eta: Array, dispersion: Array) -> Array:
        return (self.y - eta) * np.sqrt(self.prior / dispersion)

    def kernel(self, eta: Array, dispersion: Array) -> Array:
        z = self._standardised(eta, dispersion)
        return np.where(self.side == 0, -0.5 * z**2, special.log_ndtr(-self.side * z))

    def constant(self, dispersion: Array) -> Array:
        return np.where(self.side == 0, 0.5 * np.log(self.prior / dispersion) - LOG_ROOT_TWO_PI, 0.0)

    def interval(self) -> tuple[Array, Array]:
        return np.where(self.side < 0, -np.inf, self.y), np.where(self.side > 0, np.inf, self.y)

    def observe(self, liability: Array) -> Array:
        """A censored record keeps its bound. The data do not say what bound another had, so it gets none."""
        return np.where(self.side * (liability - self.y) > 0, self.y, liability)

    def draw(self, eta: Array, dispersion: Array, rng: np.random.Generator) -> Array:
        return self.observe(rng.normal(eta, np.sqrt(dispersion / self.prior)))

    def distribution(self, eta: Array, dispersion: Array) -> tuple[Array, Array]:
        """A censored record has all the probability beyond its bound."""
        below = special.ndtr(self._standardised(eta, dispersion))
        return np.where(self.side < 0, 0.0, below), np.where(self.side > 0, 1.0, below)

    def expected(self, eta: Array, dispersion: Array) -> Array:
        """Of the value before any censoring, as is the variance."""
        return eta

    def variance(self, eta: Array, dispersion: Array) -> Array:
        return dispersion / self.prior

    def start(self) -> Array:
        return self.y

    @property
    def ends(self) -> Array:
        return self.side

    @property
    def is_liability(self) -> Array:
        return np.ones(len(self.y), dtype=bool)


def _flags(name: str | None, trait: Trait) -> Array:
    if name is None:
        return np.zeros(len(trait.y), dtype=bool)
    column = trait.column(name)
    if (missing := column.isna().to_numpy()).any():
        raise ValueError(
            f"The censoring flag {name!r} is missing {trait.where(missing)}. Set it to False where {trait.name} was "
            "measured and to True where it is a bound, or drop those records."
        )
    values = column.to_numpy()
    is_set = values == 1
    if (bad := ~is_set & (values != 0)).any():
        raise ValueError(
            f"The censoring flag {name!r} must be True or False, or 1 or 0, but has values such as "
            f"{few(column[bad].drop_duplicates(), 3)} {trait.where(bad)}. Make it true where {trait.name} is a bound."
        )
    return is_set
