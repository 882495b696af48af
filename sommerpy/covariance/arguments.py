"""Checking the arguments of the constructors. Anything labelled is matched to the levels by label."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import linalg

from sommerpy.base.arrays import Array
from sommerpy.base.checks import choice
from sommerpy.base.labels import in_order
from sommerpy.base.matrices import numbers, symmetric
from sommerpy.base.memory import require_memory
from sommerpy.base.messages import few
from sommerpy.covariance.factor import Parameter

# One value for all, or one for each in order or by label. None asks for the default.
Values: TypeAlias = ArrayLike | Mapping[Any, float] | None
Flags: TypeAlias = bool | Iterable[bool] | Mapping[str, bool] | None


def is_heterogeneous(variance: str) -> bool:
    return choice("variance", variance, ["homogeneous", "heterogeneous"]) == "heterogeneous"


def require_enough_levels(levels: pd.Index, least: int) -> None:
    if len(levels) < least:
        raise ValueError(
            f"this structure needs at least {least} levels, but has {len(levels)} ({few(levels)}). Use a simpler one."
        )


def require_dense(size: int, count: int) -> None:
    """Refuse a dense K whose derivatives, with their working copies, cannot be held."""
    job = f"a dense covariance of {size:,} levels with {count:,} parameters"
    require_memory(32.0 * (count + 1) * size**2, job, "Use a structure with fewer parameters, or a sparse one.")


def vector(
    name: str, value: Values, default: Values, labels: Collection[object], lower: float = -np.inf, upper: float = np.inf
) -> Array:
    """One number for each label, strictly between the limits. A single number stands for all."""
    values = numbers(name, default if value is None else in_order(name, value, labels))
    if values.ndim > 1 or values.size not in (1, len(labels)):
        wanted = "one number"
        if len(labels) > 1:
            wanted += f", or {len(labels)} for {few(labels)}"
        raise ValueError(f"{name} must be {wanted}, but has the shape {values.shape}.")
    outside = (values <= lower) | (values >= upper)
    if outside.any():
        limits = f"be above {lower:.8g}" if np.isinf(upper) else f"lie strictly between {lower:.8g} and {upper:.8g}"
        raise ValueError(f"{name} must {limits}, but has {few(values[outside])}.")
    return np.full(len(labels), values)


def scalar(name: str, value: Values, default: float, lower: float = -np.inf, upper: float = np.inf) -> float:
    """One number, strictly between the limits."""
    return vector(name, value, default, [name], lower, upper).item()


def positive_definite(name: str, matrix: Array) -> Array:
    matrix = symmetric(name, matrix)
    try:
        linalg.cholesky(matrix)
    except linalg.LinAlgError:
        smallest = linalg.eigvalsh(matrix)[0]
        raise ValueError(f"{name} must be positive definite, but its smallest eigenvalue is {smallest:.3g}.") from None
    return matrix


def with_fixed(parameters: Sequence[Parameter], fixed: Flags) -> tuple[Parameter, ...]:
    """The parameters under the user's `fixed`: one flag for each but the reference, or one for all."""
    names = [p.name for p in parameters if not p.reference]
    flags = np.array(False if fixed is None else in_order("fixed", fixed, names), dtype=object)
    if not all(isinstance(flag, bool | np.bool_) for flag in flags.flat):
        raise ValueError(f"fixed must hold True or False, not {fixed!r:.60}.")
    if flags.ndim > 1 or flags.size not in (1, len(names)):
        raise ValueError(
            f"fixed must be one flag, or one for each of the {len(names)} parameters ({few(names)}), "
            f"but has the shape {flags.shape}."
        )
    held = iter(np.full(len(names), flags))  # the reference takes no flag
    return tuple(replace(p, fixed=True) if p.reference or next(held) else p for p in parameters)
