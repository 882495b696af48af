"""Families and links, by their names and their own parameters."""

from __future__ import annotations

from typing import Any

import numpy as np

from sommerpy.glmm.family import read_family

FAMILIES = ("Binomial", "Poisson", "NegativeBinomial", "Gamma", "InverseGaussian", "Gaussian", "Tweedie")
POWERS = ("Identity", "Sqrt", "InversePower", "InverseSquared", "Power")
LINKS = ("Logit", "Probit", "Cauchy", "CLogLog", "LogLog", "Log", "LogC", "NegativeBinomial", *POWERS)
SETTINGS = {"NegativeBinomial": ("alpha",), "Tweedie": ("var_power", "eql"), "Power": ("power",)}


def family_parts(family: Any) -> dict[str, Any] | None:
    if family is None:
        return None
    found = {"family": _named(family), "link": _named(family.link)}
    mu = np.array([0.1, 0.4, 0.7])
    if type(family).__name__ in FAMILIES and type(family.link).__name__ in LINKS:
        again = build_family(found)
        is_same = type(again) is type(family) and type(again.link) is type(family.link)
        if is_same and np.array_equal([again.link(mu), again.variance(mu)], [family.link(mu), family.variance(mu)]):
            return found
    raise ValueError("a family, link or variance function of your own cannot be saved. Use statsmodels' own.")


def _named(thing: Any) -> dict[str, Any]:
    name = type(thing).__name__
    return {"name": name} | {setting: getattr(thing, setting) for setting in SETTINGS.get(name, ())}


def build_family(found: dict[str, Any] | None) -> Any:
    if found is None:
        return None
    from statsmodels.genmod import families

    def make(module: Any, allowed: tuple[str, ...], given: dict[str, Any], **others: Any) -> Any:
        name = allowed[allowed.index(given["name"])]
        return getattr(module, name)(**{setting: given[setting] for setting in SETTINGS.get(name, ())}, **others)

    link = make(families.links, LINKS, found["link"])
    return read_family(make(families, FAMILIES, found["family"], link=link, check_link=False))
