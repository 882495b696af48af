"""The bases of an earlier fit, on which its covariances have their meaning.

`leg` and the splines lie over the range of their variable. The same Σ on another range is another covariance.
"""

from __future__ import annotations

import warnings

from sommerpy.base.messages import ModelWarning, few
from sommerpy.design.build import Design

OVERHANG = 0.1  # the share of its range by which a spline may be continued: one of its default segments


def on_bases_of(design: Design, earlier: Design, is_start: bool) -> Design:
    """The design with the earlier one's ranges, where both have a basis in the same variable.

    Beyond its knots a spline is a single polynomial. A mere start must not make a model so much worse, so there the
    spline keeps the range of its own records. Nor may it change the knots of `spl`.
    """
    own = design.arguments["spans"]
    kept = {key: span for key, span in earlier.arguments["spans"].items() if key in own}
    outgrown = [key for key in kept if key[0] in ("spline", "knots") and _exceeds(own[key], kept[key])]
    if is_start:
        kept = {key: span for key, span in kept.items() if key not in outgrown and key[0] != "knots"}
    elif outgrown:
        warnings.warn(
            f"The records lie well beyond the range of {few(dict.fromkeys(key[1] for key in outgrown))} in covPar, "
            "whose splines go on there as polynomials. To estimate them over the new range, pass that fit as start=.",
            ModelWarning,
            stacklevel=3,
        )
    if own | kept == own:
        return design
    with warnings.catch_warnings(action="ignore", category=ModelWarning):  # they were given for `design`
        return design.rebuild(design.data, spans=own | kept)


def _exceeds(span: tuple[float, ...], earlier: tuple[float, ...]) -> bool:
    low, *_, high = earlier
    margin = OVERHANG * (high - low)
    return span[0] < low - margin or span[-1] > high + margin
