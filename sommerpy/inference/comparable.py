"""Whether the likelihoods of two fits measure the same thing, and whether one family holds the other."""

from __future__ import annotations

from enum import IntEnum

import numpy as np

from sommerpy.base.arrays import Array, unit_columns
from sommerpy.design.build import Design
from sommerpy.glmm.families import Observations
from sommerpy.glmm.families.counts import NegativeBinomial, Poisson
from sommerpy.glmm.families.part import Part
from sommerpy.optimize.outcome import Estimate


class Nesting(IntEnum):
    """Where the smaller family lies in the larger. Of several traits, the last in this order counts."""

    WITHIN = 0
    AT_EDGE = 1
    OUTSIDE = 2


def criterion_deviance(design: Design, estimate: Estimate) -> float:
    """−2ℓ, for the contrasts that the fixed formula leaves.

    REML also integrates out the polynomial b that a surface adds to the fixed effects, so the units of the response
    would decide between it and a model without. Here b is held at its estimate: −2ℓ gains log|2π Var(b̂)|.
    """
    splines = {part.label for part in design.fixed.implied if part.term is None}
    added = [term.columns for term in design.fixed.terms if term.implied and term.label in splines]
    if not added or not estimate.reml:
        return -2 * estimate.llf
    columns = np.concatenate(added)
    covariance = estimate.fixed_covariance(unit_columns(len(estimate.beta), columns))[columns]
    return -2 * estimate.llf + float(np.linalg.slogdet(2 * np.pi * covariance)[1])


def require_comparable(small: Observations, large: Observations, rows: Array, reml: bool) -> None:
    """`rows` are the positions in the larger fit of the smaller's records."""
    if small.given is None and large.given is None:
        return
    if not np.allclose(small.prior, large.prior[rows], rtol=1e-10, atol=0):
        raise ValueError("The fits have different trials or weights, so their likelihoods cannot be compared.")
    if (small.has_dispersion != large.has_dispersion[rows]).any():
        raise ValueError(
            "One fit gives its records probabilities, as counts or classes, and another gives them densities, as "
            "measurements. So their likelihoods cannot be compared."
        )
    if (_censoring(small) != _censoring(large)[rows]).any():
        raise ValueError("The fits take different records for censored, so their likelihoods cannot be compared.")
    if reml and any(_link(first) != _link(second) for first, second in _pairs(small, large, rows)):
        raise ValueError(
            "REML integrates over the fixed effects on the scale of the link, so likelihoods with different links "
            "cannot be compared. Fit both with reml=False."
        )


def nesting(small: Observations, large: Observations, rows: Array) -> Nesting:
    def of_pair(first: Part, second: Part) -> Nesting:
        if _link(first) != _link(second):
            return Nesting.OUTSIDE
        if isinstance(second, NegativeBinomial) and isinstance(first, Poisson):
            return Nesting.AT_EDGE if large.estimate_alpha else Nesting.OUTSIDE
        if isinstance(second, NegativeBinomial) and isinstance(first, NegativeBinomial) and not large.estimate_alpha:
            is_same = first.family.alpha == second.family.alpha and not small.estimate_alpha
            return Nesting.WITHIN if is_same else Nesting.OUTSIDE
        return Nesting.WITHIN if type(first) is type(second) else Nesting.OUTSIDE

    return max(of_pair(*pair) for pair in _pairs(small, large, rows))


def _pairs(small: Observations, large: Observations, rows: Array) -> list[tuple[Part, Part]]:
    """The two families of some record."""
    count = len(large.parts)
    pairs = np.unique(small.traits * count + large.traits[rows])
    return [(small.parts[pair // count], large.parts[pair % count]) for pair in pairs]


def _link(part: Part) -> tuple[str, float | None]:
    """All powers but the common ones share a name."""
    name = part.link_name.lower()
    return name, part.family.link.power if name == "power" else None


def _censoring(records: Observations) -> Array:
    return np.where(records.has_dispersion & records.is_liability, records.ends, 0)
