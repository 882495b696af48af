"""Which shaping factors the parts of a ``strm`` share, and the one matrix over all their other coordinates.

    Σ = σ² C ⊗ K₁ ⊗ … ⊗ K_s

C is `cov`. It has a row for each coordinate that a part has for itself, and the K are the factors that all have alike.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

import pandas as pd

from sommerpy.base.labels import keys, label_text
from sommerpy.base.messages import few
from sommerpy.covariance.catalogue import Constructor
from sommerpy.covariance.factor import Factor
from sommerpy.design.terms.recipes import Joint
from sommerpy.design.terms.shaping import Shaped, Shaping


class Part(NamedTuple):
    own: list[Shaped]
    shared: list[Shaped]


def divide(joint: Joint, shaped: Sequence[Sequence[Shaped]]) -> tuple[Factor, list[Part]]:
    """C, and the factors of each part."""
    written = [list(zip(member.shaping, factors)) for member, factors in zip(joint.members, shaped)]
    is_own = _rule(joint, written)
    parts = []
    labels = []
    for name, factors in zip(joint.between.coding.levels, written):
        own = [(shaping, part) for shaping, part in factors if is_own(shaping)]
        _refuse_settings([shaping for shaping, _ in own])
        cells = product(*(part.coding.levels for shaping, part in own if not shaping.is_slope))
        labels += [":".join(map(label_text, (name, *cell))) if cell else name for cell in cells]
        parts.append(Part([part for _, part in own], [part for shaping, part in factors if not is_own(shaping)]))
    return joint.between.factor(pd.Index(labels)), parts


def _rule(joint: Joint, written: list[list[tuple[Shaping, Shaped]]]) -> Callable[[Shaping], bool]:
    """The first of these that leaves the same factors to every part: it says which factors join C."""

    def joins(kind: Callable[[Constructor], bool]) -> Callable[[Shaping], bool]:
        return lambda shaping: shaping.is_slope or kind(shaping.constructor)

    merges = joint.between.constructor.is_unstructured and not joint.is_product
    rules = [joins(lambda c: c.is_unstructured and merges)]
    if not joint.is_product:
        rules.append(joins(lambda c: c.is_unstructured))
        rules.append(joins(lambda c: c.is_unstructured or c.is_identity or c.argument == "chosen"))
    for is_own in rules:
        shared = [[part.factor for shaping, part in factors if not is_own(shaping)] for factors in written]
        first, *others = ([_signature(factor) for factor in factors] for factors in shared)
        if all(other == first for other in others):
            return is_own
    names = few(" ⊗ ".join(factor.name for factor in factors) or "none" for factors in shared)
    advice = "Drop product." if joint.is_product else "For coordinates that only some have, write usm or atm."
    raise ValueError(f"the terms must have the same shaping factors, levels and starts, but have {names}. {advice}")


def _signature(factor: Factor) -> tuple[object, ...]:
    return type(factor), list(keys(factor.levels)), factor.parameters


def _refuse_settings(own: Sequence[Shaping]) -> None:
    for shaping in own:
        if settings := [name for name, value in shaping.options.items() if name != "levs" and value is not None]:
            raise ValueError(
                f"{shaping.text} only gives coordinates to one matrix over all the terms, so it cannot have "
                f"{few(settings)}. Give zero to strm and starts to fit, or write product=TRUE."
            )
