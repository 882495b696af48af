"""`leg`, as a variable of a random term and as a function of the fixed formula. Both lie over the same range."""

from __future__ import annotations

from collections.abc import Mapping
from math import sqrt
from typing import Any

import pandas as pd

from sommerpy.base.checks import flag, whole_number
from sommerpy.covariance.arguments import scalar
from sommerpy.design.codings import Legendre
from sommerpy.design.scope import Scope
from sommerpy.design.table import Table
from sommerpy.design.terms.variables import column_name
from sommerpy.formula.arguments import as_list, bind
from sommerpy.formula.tree import Call

MAX_DEGREE = 50
SETTINGS = ("n", "u", "v", "intercept", "intercept1", "range")


def read_leg(call: Call, scope: Scope) -> Legendre:
    bound = bind(call, ["x", *SETTINGS], required=1)
    name = column_name(bound.pop("x"), scope)
    return _legendre(call.text, name, scope.values(bound))


def _legendre(text: str, name: str, given: Mapping[str, Any]) -> Legendre:
    n = whole_number("n", given.get("n", 1), most=MAX_DEGREE, reason="the degree")
    u = scalar("u", given.get("u"), -1)
    v = scalar("v", given.get("v"), 1)
    if u == v:
        raise ValueError(f"u and v are the ends of an interval, and cannot both be {u:g}.")
    degrees = range(0 if flag("intercept", given.get("intercept", True)) else 1, n + 1)
    scale = sqrt(2) if flag("intercept1", given.get("intercept1", False)) else 1.0
    span = None if given.get("range") is None else _span(given["range"])
    return Legendre(text, name, degrees, (u, v), scale, span, levels=pd.Index([f"leg{j}" for j in degrees]))


def _span(given: Any) -> tuple[float, float]:
    ends = Table(pd.DataFrame({"range": as_list(given)})).numbers("range")
    if len(ends) != 2 or not ends[0] < ends[1]:
        raise ValueError(f"range must be the least and the greatest x, as in range=c(5, 305), not {given!r:.60}.")
    return float(ends[0]), float(ends[1])
