"""Families and links, by their names and their own parameters."""

from __future__ import annotations

from typing import Any

import numpy as np

from sommerpy.glmm.families import Censored, Ordinal, familym, read_family
from sommerpy.glmm.families.ordinal import with_thresholds

FAMILIES = ("Binomial", "Poisson", "NegativeBinomial", "Gamma", "InverseGaussian", "Gaussian", "Tweedie")
POWERS = ("Identity", "Sqrt", "InversePower", "InverseSquared", "Power")
LINKS = ("Logit", "Probit", "Cauchy", "CLogLog", "LogLog", "Log", "LogC", "NegativeBinomial", *POWERS)
SETTINGS = {"NegativeBinomial": ("alpha",), "Tweedie": ("var_power", "eql"), "Power": ("power",)}


def family_parts(family: Any) -> dict[str, Any] | None:
    if family is None:
        return None
    if isinstance(family, familym):
        members = [family_parts(member) for member in family.families.values()]
        return {"family": {"name": "familym", "by": family.by, "traits": list(family.families), "members": members}}
    if isinstance(family, Ordinal):
        return {"family": {"name": "Ordinal", "link": family.link, "thresholds": np.array(family.thresholds)}}
    if isinstance(family, Censored):
        return {"family": {"name": "Censored", "left": family.left, "right": family.right}}
    found = {"family": _named(family), "link": _named(family.link)}
    mu = np.array([0.1, 0.4, 0.7])
    if type(family).__name__ in FAMILIES and type(family.link).__name__ in LINKS:
        again = _of_statsmodels(found)
        is_same = type(again) is type(family) and type(again.link) is type(family.link)
        if is_same and np.array_equal([again.link(mu), again.variance(mu)], [family.link(mu), family.variance(mu)]):
            return found
    raise ValueError("a family, link or variance function of your own cannot be saved. Use statsmodels' own.")


def _named(thing: Any) -> dict[str, Any]:
    name = type(thing).__name__
    return {"name": name} | {setting: getattr(thing, setting) for setting in SETTINGS.get(name, ())}


def build_family(found: dict[str, Any] | None) -> Any:
    return None if found is None else read_family(_built(found))


def _built(found: dict[str, Any]) -> Any:
    own = found["family"]
    if own["name"] == "familym":
        return familym(own["by"], dict(zip(own["traits"], map(_built, own["members"]), strict=True)))
    if own["name"] == "Ordinal":
        return with_thresholds(Ordinal(own["link"]), own["thresholds"])
    if own["name"] == "Censored":
        return Censored(own["left"], own["right"])
    return _of_statsmodels(found)


def _of_statsmodels(found: dict[str, Any]) -> Any:
    from statsmodels.genmod import families

    def make(module: Any, allowed: tuple[str, ...], given: dict[str, Any], **others: Any) -> Any:
        name = allowed[allowed.index(given["name"])]
        return getattr(module, name)(**{setting: given[setting] for setting in SETTINGS.get(name, ())}, **others)

    link = make(families.links, LINKS, found["link"])
    return make(families, FAMILIES, found["family"], link=link, check_link=False)
