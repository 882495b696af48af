"""The families that a user may pass, and the `Part` that stands for each."""

from __future__ import annotations

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from sommerpy.base.labels import distinct_labels
from sommerpy.glmm.families import continuous, counts, exponential
from sommerpy.glmm.families.censored import Censored, Measurements
from sommerpy.glmm.families.ordinal import Ordinal, Scores
from sommerpy.glmm.families.part import Part


@dataclass(frozen=True)
class familym:
    """A family for each trait of a stacked response.

    Parameters
    ----------
    by : str
        The column that names each record's trait.
    families : dict
        For each trait a statsmodels family, `Ordinal` or `Censored`. ``Gaussian()`` is an ordinary measurement. The
        residual variance of a binomial, ordinal or counted trait is held at one.

    Examples
    --------
    >>> import sommerpy as sp
    >>> from statsmodels.genmod.families import Gaussian
    >>> sp.familym("trait", {"weight": Gaussian(), "ease": sp.Ordinal()}).families["ease"]
    Ordinal(link='probit')
    """

    by: str
    families: Mapping[Any, Any]

    def __post_init__(self) -> None:
        if not isinstance(self.by, str) or not isinstance(self.families, Mapping) or not self.families:
            raise ValueError(
                "familym takes the name of a column and a dict with a family for each of its traits, as in "
                "familym('trait', {'weight': Gaussian(), 'ease': Ordinal()})."
            )
        distinct_labels(list(self.families), len(self.families), "familym", "traits")
        for label, family in self.families.items():
            if isinstance(family, familym):
                raise ValueError(f"familym: the family of {label!r} is another familym. List every trait in one.")
        copies = {label: _private(family, f"familym: {label!r}") for label, family in self.families.items()}
        object.__setattr__(self, "families", copies)


def part_for(family: Any) -> type[Part]:
    """statsmodels is imported only for a family of its own, so never by a Gaussian fit."""
    if family is None or isinstance(family, Censored):
        return Measurements
    if isinstance(family, Ordinal):
        return Scores
    from statsmodels.genmod import families

    table = {
        families.Binomial: counts.Binomial,
        families.Poisson: counts.Poisson,
        families.NegativeBinomial: counts.NegativeBinomial,
        families.Gamma: continuous.Gamma,
        families.InverseGaussian: continuous.InverseGaussian,
        families.Gaussian: continuous.Gaussian,
    }
    part = next((table[kind] for kind in type(family).__mro__ if kind in table), exponential.Quasi)
    is_plain = part is continuous.Gaussian and getattr(family.link, "power", None) == 1
    return Measurements if is_plain else part


def members_of(family: Any) -> list[Any]:
    return list(family.families.values()) if isinstance(family, familym) else [family]


def has_alpha(family: Any) -> bool:
    return any(part_for(member) is counts.NegativeBinomial for member in members_of(family))


def read_family(family: Any) -> Any:
    """A private copy, or None for the Gaussian with its identity link."""
    if family is None:
        return None
    if isinstance(family, familym):
        return familym(family.by, family.families)
    family = _private(family, "family")
    return None if part_for(family) is Measurements and not isinstance(family, Censored) else family


def _private(family: Any, who: str) -> Any:
    if isinstance(family, Ordinal | Censored):
        return deepcopy(family)
    from statsmodels.genmod.families import Family

    if not isinstance(family, Family):
        is_class = isinstance(family, type)
        given = f"the class {family.__name__}. Call it, as in {family.__name__}(...)" if is_class else repr(family)
        raise ValueError(
            f"{who} must be an instance of a statsmodels family, such as sm.families.Poisson(), or of sp.Ordinal or "
            f"sp.Censored, not {given}."
        )
    family = deepcopy(family)
    part = part_for(family)
    if part is counts.Binomial:
        family.n = 1  # a statsmodels GLM leaves the trials of its own data here
    if part is counts.NegativeBinomial and not 0 < family.alpha < np.inf:
        raise ValueError(f"The negative binomial needs a positive alpha, not {family.alpha}. For zero, use Poisson().")
    return family


def design_arguments(family: Any, dispersion: Any) -> dict[str, Any]:
    """What `build_design` must know of the family."""
    members = members_of(family)
    censored = [member for member in members if isinstance(member, Censored)]
    beside = [name for member in censored for name in (member.left, member.right) if name is not None]
    if isinstance(family, familym):
        beside.append(family.by)
    return {
        "dispersion": _held_dispersion(family, dispersion),
        "beside": tuple(dict.fromkeys(beside)),
        "scores": any(part_for(member).takes_classes for member in members),
    }


def _held_dispersion(family: Any, dispersion: Any) -> float | dict[str, Any] | None:
    """The value at which the residual's scale is held, those of some traits, or None if it is estimated."""
    if isinstance(family, familym):
        if dispersion is not None:
            raise ValueError("dispersion is one number, so it cannot go with familym. Hold variances in rcov.")
        held = {label: 1.0 for label, member in family.families.items() if not part_for(member).has_dispersion}
        return {"by": family.by, "held": held}
    if dispersion is None:
        return None if part_for(family).has_dispersion else 1.0
    is_free = isinstance(dispersion, str) and dispersion == "estimated"
    is_number = isinstance(dispersion, Real) and not isinstance(dispersion, bool)
    if not is_free and not (is_number and 0 < float(dispersion) < np.inf):
        raise ValueError(f"dispersion must be a positive number or 'estimated', not {dispersion!r}.")
    if isinstance(family, Ordinal) and dispersion != 1:
        raise ValueError("Scores do not show the scale of their liability, so Ordinal has no dispersion. Leave it out.")
    return None if is_free else float(dispersion)
