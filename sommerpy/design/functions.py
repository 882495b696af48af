"""The functions that formulas may call, in one table for the fixed formula and for `random` and `rcov`.

A function with a `compute` or a `read_fixed` works in the fixed formula, and one with `places` in the other two.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from sommerpy.covariance.catalogue import CONSTRUCTORS
from sommerpy.design.scope import Function, Scope
from sommerpy.design.table import Table
from sommerpy.design.terms.legendre import read_leg
from sommerpy.design.terms.reach import read_at
from sommerpy.design.terms.smoothing import read_spl
from sommerpy.design.terms.variables import read_cbind, read_factor, read_overlay

# Q is read as a quoted name, and the other two would give a record the values of another, or merge levels.
WITHHELD_TRANSFORMS = ("Q", "lag", "hashed")
FROM_NUMPY = ("sqrt", "abs", "log1p", "sin", "cos", "asin", "floor", "round", "pi")


@dataclass(frozen=True, eq=False)
class Categorised:
    """The value of C(): what to treat as a factor, and how."""

    values: ArrayLike
    contrasts: object = None
    levels: Any = None


@dataclass(frozen=True, eq=False)
class Binomial:
    """The value of binm()."""

    successes: ArrayLike
    failures: ArrayLike | None = None
    trials: ArrayLike | None = None


def _combine(*values: object) -> list[object]:
    return list(values)


def _factor(values: ArrayLike, levels: Any = None) -> Categorised:
    return Categorised(values, levels=levels)


def _as_numeric(values: pd.Series) -> pd.Series:
    return values.astype(float)


def _offset(values: ArrayLike, /) -> ArrayLike:
    return values


@cache
def functions() -> dict[str, Function]:
    """It also holds the constants and modules that the fixed formula may name within a call."""
    from formulaic.transforms import TRANSFORMS

    in_random = "Random terms belong in random=."
    return {
        **{name: Function(value) for name, value in TRANSFORMS.items() if name not in WITHHELD_TRANSFORMS},
        **{name: Function(getattr(np, name)) for name in FROM_NUMPY},
        "TRUE": Function(True),
        "FALSE": Function(False),
        "ifelse": Function(np.where),
        "as.numeric": Function(_as_numeric),
        "as.factor": Function(_factor),
        "binm": Function(Binomial),
        "offset": Function(_offset, yields=True),
        "at": Function(read_fixed=read_at, yields=True),
        "c": Function(_combine, places=("value",)),
        "list": Function(places=("value",), advice="Write c(a, b)."),
        "rep": Function(places=("value",)),
        "C": Function(Categorised, places=("variable",), read=read_factor),
        "factor": Function(_factor, places=("variable",), read=read_factor),
        "cbind": Function(
            places=("variable",),
            read=read_cbind,
            advice="For several traits, stack them with stackTraits(). For counts of successes, use binm().",
        ),
        "leg": Function(places=("variable",), read=read_leg, read_fixed=read_leg, yields=True),
        "overlay": Function(places=("variable",), read=read_overlay, read_fixed=read_overlay, yields=True),
        "spl": Function(places=("variable",), read=read_spl, advice="Put x here, for its line, and spl(x) in random."),
        **dict.fromkeys(CONSTRUCTORS, Function(places=("structure",), advice=in_random)),
        "vsm": Function(places=("random", "rcov"), advice=in_random),
        **dict.fromkeys(["strm", "covm", "spl2Dc"], Function(places=("random",), advice=in_random)),
        "dsumm": Function(places=("rcov",), advice="The residual belongs in rcov=."),
    }


@cache
def built_in() -> dict[str, Any]:
    """What the names of the table stand for in the fixed formula."""
    return {name: function.compute for name, function in functions().items() if function.compute is not None}


def model_scope(data: pd.DataFrame, context: Mapping[str, Any]) -> Scope:
    """The one scope of all the formulas of a model."""
    return Scope(Table(data), context, functions())
