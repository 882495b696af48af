"""Checks of single arguments. Each takes the argument's name first, and returns the value in its plain type."""

from __future__ import annotations

from collections.abc import Collection
from numbers import Real

import numpy as np

from sommerpy.base.messages import few, suggestion


def choice(name: str, value: object, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {few(options, 9)}, not {value!r}.{suggestion(value, options)}")
    return value


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, not {value!r:.60}.")
    return bool(value)


def as_number(value: object) -> float:
    """NaN, which fails every comparison, for anything but a single real number."""
    return float(value) if isinstance(value, Real) and not isinstance(value, bool) else np.nan


def whole_number(name: str, value: object, least: int = 1, most: float = np.inf, reason: str = "") -> int:
    """`reason` explains the limits.

    >>> whole_number("k", 4, most=2, reason="there are 3 levels")
    Traceback (most recent call last):
    ValueError: k must be a whole number from 1 to 2 (there are 3 levels), not 4.
    """
    number = as_number(value)
    if not number.is_integer() or not least <= number <= most:
        limits = f"from {least} to {most}" if np.isfinite(most) else f"of at least {least}"
        because = f" ({reason})" if reason else ""
        raise ValueError(f"{name} must be a whole number {limits}{because}, not {value!r}.")
    return int(value)  # type: ignore[call-overload]  # a float would round a large seed


def fraction(name: str, value: object, allow_one: bool = False) -> float:
    """A number strictly between 0 and 1, such as the level of a test."""
    number = as_number(value)
    if not (0 < number < 1 or (allow_one and number == 1)):
        raise ValueError(f"{name} must lie between 0 and 1, not {value!r}.")
    return number
