"""Ordered scores. A record is in the class k if its liability η + e lies between the thresholds t[k − 1] and t[k]:

P(class ≤ k) = g⁻¹(t[k] − η),    with the first threshold at zero
"""

from __future__ import annotations

from copy import copy
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pandas as pd
from scipy.linalg import solve_banded

from sommerpy.base.arrays import Array
from sommerpy.base.checks import choice
from sommerpy.base.messages import few
from sommerpy.covariance.factor import Parameter
from sommerpy.glmm.families.links import CLogLog, Latent, Logit, Probit
from sommerpy.glmm.families.part import Part, Trait

LINKS: dict[str, Latent] = {"probit": Probit(), "logit": Logit(), "cloglog": CLogLog()}
GAP_RANGE = (1e-8, 1e3)
MOST_CLASSES = 100
LONGEST_STEP = 4.0  # of η in one pass. In a logit's tail the curvature vanishes, and Newton's step has no bound


@dataclass(frozen=True)
class Ordinal:
    """The family of ordered scores: whole numbers, or an ordered categorical.

    The score is the class in which a liability η + e falls. The first threshold is zero, the others are estimated,
    and a higher η means a higher class. A weight counts identical records.

    Parameters
    ----------
    link : {"probit", "logit", "cloglog"}
        The g in g(P(class ≤ k)) = threshold[k] − η. It gives e a variance of 1, π²/3 or π²/6.

    Attributes
    ----------
    thresholds : tuple of float
        The estimates, in the `family` of a fit.

    Examples
    --------
    >>> import sommerpy as sp
    >>> sp.Ordinal("logit")
    Ordinal(link='logit')
    """

    link: str = "probit"
    thresholds: tuple[float, ...] = field(default=(), init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        choice("The link of Ordinal", self.link, tuple(LINKS))


def with_thresholds(family: Ordinal, thresholds: Array) -> Ordinal:
    fitted = copy(family)
    object.__setattr__(fitted, "thresholds", tuple(map(float, thresholds)))
    return fitted


@dataclass(frozen=True, eq=False)
class Scores(Part):
    """`codes` number the classes from zero. `levels` are their values of y, and `classes` the user's names for them."""

    codes: Array
    levels: Array
    classes: pd.Index

    by_record = ("y", "prior", "codes")
    has_dispersion = False
    takes_classes = True

    @classmethod
    def bind(cls, family: Ordinal, trait: Trait) -> Self:
        trait.refuse(trait.y % 1 != 0, family, "whole numbers or an ordered categorical. Round or group the values")
        levels, codes = np.unique(trait.y, return_inverse=True)
        if len(levels) > MOST_CLASSES:
            raise ValueError(
                f"{trait.name} has {len(levels):,} classes, and Ordinal takes at most {MOST_CLASSES}. Merge them, or "
                "fit it as a count or a measurement."
            )
        classes = pd.Index(levels.astype(np.int64))
        if (categories := trait.design.response.classes) is not None:
            _require_every_class(trait, categories)
            classes = categories[classes]
        if len(family.thresholds) != len(levels) - 1:
            shares = np.bincount(codes, trait.prior).cumsum() / trait.prior.sum()
            gaps = np.clip(np.diff(LINKS[family.link](shares[:-1])), *GAP_RANGE)
            family = with_thresholds(family, np.append(0.0, gaps.cumsum()))
        return cls(family, trait.y, trait.prior, codes, levels, classes)

    @property
    def link(self) -> Latent:
        return LINKS[self.family.link]

    @property
    def link_name(self) -> str:
        return self.family.link

    @property
    def cuts(self) -> Array:
        return np.array([-np.inf, *self.family.thresholds, np.inf])

    def _scale(self, dispersion: Array) -> Array:
        """Under the probit, the residual of the model is that of the liability."""
        return np.sqrt(dispersion) if isinstance(self.link, Probit) else np.ones_like(dispersion)

    def interval(self) -> tuple[Array, Array]:
        return self.cuts[self.codes], self.cuts[self.codes + 1]

    def _residual_interval(self, eta: Array, dispersion: Array) -> tuple[Array, Array]:
        lower, upper = self.interval()
        scale = self._scale(dispersion)
        return (lower - eta) / scale, (upper - eta) / scale

    def kernel(self, eta: Array, dispersion: Array) -> Array:
        return self.prior * self.link.log_between(*self._residual_interval(eta, dispersion))

    def observe(self, liability: Array) -> Array:
        return self.levels[np.searchsorted(self.family.thresholds, liability)]

    def draw(self, eta: Array, dispersion: Array, rng: np.random.Generator) -> Array:
        return self.observe(eta + self._scale(dispersion) * self.link(np.asarray(rng.random(eta.shape))))

    def distribution(self, eta: Array, dispersion: Array) -> tuple[Array, Array]:
        lower, upper = self._residual_interval(eta, dispersion)
        return np.exp(self.link.log_mean(lower)), np.exp(self.link.log_mean(upper))

    def probabilities(self, eta: Array, dispersion: Array) -> Array:
        """With the classes on a further, last axis."""
        cuts = (self.cuts - eta[..., None]) / self._scale(dispersion)[..., None]
        return np.exp(self.link.log_between(cuts[..., :-1], cuts[..., 1:]))

    def expected(self, eta: Array, dispersion: Array) -> Array:
        return self.probabilities(eta, dispersion) @ self.levels

    def variance(self, eta: Array, dispersion: Array) -> Array:
        probabilities = self.probabilities(eta, dispersion)
        deviations = self.levels - (probabilities @ self.levels)[..., None]
        return (probabilities * deviations**2).sum(axis=-1) / self.prior

    def parameters(self, estimate_alpha: bool) -> tuple[Parameter, ...]:
        """The width of each class between the lowest and the highest."""
        gaps = np.clip(np.diff(self.family.thresholds), *GAP_RANGE)
        return tuple(
            Parameter(f"gap[{label}]", "exp", float(gap), *GAP_RANGE) for label, gap in zip(self.classes[1:], gaps)
        )

    def at(self, values: Array) -> Self:
        return replace(self, family=with_thresholds(self.family, np.append(0.0, np.cumsum(values))))

    def best_at(self, eta: Array, dispersion: Array, trait: Trait) -> tuple[Self, Array]:
        """Newton's method. An intercept moves with the thresholds, or the two would creep after each other."""
        best = self
        first = 0 if trait.has_intercept else 1
        for _ in range(50):
            score, information = best._of_thresholds(eta, dispersion)
            step = np.zeros(len(score))
            step[first:] = solve_banded((1, 1), information[:, first:], score[first:])
            gaps = np.diff(best.family.thresholds)
            # No gap changes by more than half, which keeps the order.
            step /= max(1.0, np.abs(step).max(), 2 * np.max(np.abs(np.diff(step)) / gaps))
            best = best.at(gaps + np.diff(step))
            eta = eta - step[0]
            if np.abs(step).max() < 1e-6:
                break
        return best, eta

    def _of_thresholds(self, eta: Array, dispersion: Array) -> tuple[Array, Array]:
        """The score, and the three bands of the information: a record depends on its two thresholds alone."""
        interval = np.array(self._residual_interval(eta, dispersion))
        is_finite = np.isfinite(interval)
        x = np.where(is_finite, interval, 0.0)
        log_share = np.where(is_finite, self.link.log_pdf(x) - self.link.log_between(*interval), -np.inf)
        scale = self._scale(dispersion)
        score = np.array([[-1.0], [1.0]]) * np.exp(log_share) / scale
        rise = (self.link.log_pdf(x + 1e-4) - self.link.log_pdf(x - 1e-4)) / (2e-4 * scale)

        def by_class(values: Array) -> Array:
            return np.bincount(self.codes, self.prior * values, len(self.levels))

        def by_threshold(pairs: Array) -> Array:
            return by_class(pairs[0])[1:] + by_class(pairs[1])[:-1]

        beside = by_class(score[0] * score[1])
        information = np.array([beside[:-1], by_threshold(score * (score - rise)), beside[1:]])
        return by_threshold(score), information

    def start(self) -> Array:
        thresholds = np.array(self.family.thresholds)
        middles = np.concatenate([[-0.5], (thresholds[:-1] + thresholds[1:]) / 2, thresholds[-1:] + 0.5])
        return middles[self.codes]

    def towards(self, eta: Array, target: Array) -> Array:
        return eta + np.clip(target - eta, -LONGEST_STEP, LONGEST_STEP)

    @property
    def ends(self) -> Array:
        return np.select([self.codes == 0, self.codes == len(self.levels) - 1], [-1, 1])

    @property
    def is_score(self) -> Array:
        return np.ones(len(self.y), dtype=bool)

    @property
    def is_small_count(self) -> bool:
        return True

    @property
    def liability_variance(self) -> float:
        return self.link.variance

    def trial_information(self) -> float:
        counts = np.bincount(self.codes, self.prior)
        return self.link.information(counts[counts > 0] / counts.sum())

    @property
    def is_liability(self) -> Array:
        return (self.prior == 1) & isinstance(self.link, Probit)


def _require_every_class(trait: Trait, categories: pd.Index) -> None:
    """Traits that share a categorical may each use some of its classes."""
    counts = np.bincount(trait.design.response.values.astype(np.intp), minlength=len(categories))
    if not counts.all():
        raise ValueError(
            f"No record of {trait.design.response.name} that is used has the class {few(categories[counts == 0])}, so "
            "the data do not place its thresholds. Remove the category, as with .cat.remove_unused_categories()."
        )
