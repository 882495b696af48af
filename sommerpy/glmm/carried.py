"""What a negative binomial's α takes from an earlier fit that is given as `start` or as `covPar`."""

from __future__ import annotations

from typing import Any

import numpy as np

from sommerpy.control import Control
from sommerpy.design.build import Design
from sommerpy.glmm.families import Observations


def resumed(records: Observations, given: Observations, fitted: Observations, is_known: bool) -> Observations:
    """The earlier fit set out from `given` and ended at `fitted`. A free α starts where it ended.

    With known covariances, an α that is still the earlier fit's mere start is held at that fit's estimate.
    """
    if records.link_names != fitted.link_names:
        return records
    pairs = zip(given.parameters, fitted.parameters)
    earlier = {start.name: (start.start, end.start) for start, end in pairs if start.name.endswith("alpha")}
    values = []
    for parameter in records.parameters:
        first, last = earlier.get(parameter.name, (parameter.start, parameter.start))
        follows = not parameter.fixed or (is_known and first == parameter.start)
        values.append(last if follows else parameter.start)
    return records.at(np.array(values))


def held_estimates(design: Design, given: Any, fitted: Any, control: Control) -> int:
    """How many of its family's parameters a fit has held at other values than the `given` ones."""
    before, after = (Observations.of(design, family, control.working.estimateTheta) for family in (given, fitted))
    return sum(end.fixed and end.start != start.start for start, end in zip(before.parameters, after.parameters))
