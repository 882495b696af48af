"""A start for a smoothing spline with many knots.

Its default start is nearly a parabola. Quick swings, such as the seasons of many years, then pass for error, and the
likelihood has a maximum there. The other one is found from a start at which the curve can follow them.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.optimize.space import Space

FEW_EFFECTS = 10  # so few make no swing that the default start misses


def rough_starts(space: Space) -> Iterator[Array]:
    """At the same roughness, the variance that a spline gives its records grows with the cube of its knots."""
    for position, term in enumerate(space.problem.random):
        if term.origin.inner_knots > FEW_EFFECTS:
            ratios = np.where(space.term_of == position, (term.origin.inner_knots / FEW_EFFECTS) ** 3, 1.0)
            yield space.phi(space.anchor) * ratios**space.degrees
