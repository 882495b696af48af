"""Handing a point to another route when the chosen one loses its digits there.

Each route has its weakness. Henderson's equations invert R and the serial factors, which may be nearly singular while
V is not. The direct route inverts V, which may be nearly singular while the equations are not. So every evaluation
estimates its own rounding, and the least wins.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.covariance.structure import Kronecker
from sommerpy.engines.base import Cost, Engine, Evaluation
from sommerpy.engines.direct import Direct
from sommerpy.engines.footprint import FURTHER_POINTS
from sommerpy.engines.henderson import Henderson
from sommerpy.engines.lifted import Lifted

SPARES: tuple[type[Engine], ...] = (Henderson, Direct, Lifted)

# Errors of the log-determinant. Near singularity the score loses twice as many digits.
TRUSTED = 1e-8
LOST = 1e-2

# A route is dear beyond both this many flops and this multiple of the chosen route's.
CHEAP_FLOPS = 1e10
CHEAP_RATIO = 10


def trusted_rounding(records: int) -> float:
    """It hardly grows with the records, since one small section may hold all the error."""
    return TRUSTED * min(max(records / 100, 1), 10)


@dataclass(frozen=True, eq=False)
class Guarded(Engine):
    inner: Engine
    flops: float
    room: float  # the bytes that the chosen route leaves to the spare ones
    _costs: dict[Engine, Cost] = field(default_factory=dict)
    _used: set[Engine] = field(default_factory=set)

    def least_cost(self) -> Cost:
        return self.inner.least_cost()

    @property
    def unguarded(self) -> Engine:
        return self.inner

    def running(self) -> AbstractContextManager[None]:
        return self.inner.running()

    def refine_start(self, theta: Array) -> Array:
        return self.inner.refine_start(theta)

    @cached_property
    def _spares(self) -> list[Engine]:
        spares = [kind(self.problem, self.reml, self.control) for kind in SPARES if kind is not type(self.inner)]
        return sorted(spares, key=lambda spare: spare.least_cost().flops)

    def _affords(self, spare: Engine, must: bool) -> bool:
        most_flops = np.inf if must else max(CHEAP_FLOPS, CHEAP_RATIO * self.flops)
        taken = sum(_peak(self._costs[other]) for other in self._used if other is not spare)

        def is_within(cost: Cost) -> bool:
            return cost.flops <= most_flops and _peak(cost) <= self.room - taken

        if spare not in self._costs:
            if not is_within(spare.least_cost()):
                return False
            self._costs[spare] = spare.cost()
        return is_within(self._costs[spare])

    def at(self, covariances: tuple[Kronecker, ...], weights: Array | None = None) -> Evaluation:
        trusted = max(trusted_rounding(len(self.problem.y)), self.inner.least_rounding)
        least, best = _attempt(self.inner, covariances, weights)
        for spare in self._spares if least > trusted else ():
            may_help = least > max(trusted, spare.least_rounding)
            if may_help and self._affords(spare, must=least > LOST / 100):
                self._used.add(spare)
                rounding, evaluation = _attempt(spare, covariances, weights)
                if rounding < least:
                    least = rounding
                    best = evaluation
        if best is None or least > LOST:
            raise np.linalg.LinAlgError("V is singular, or so nearly that the likelihood has lost its digits.")
        return best


def _peak(cost: Cost) -> float:
    return cost.bytes + FURTHER_POINTS * cost.kept


def _attempt(
    engine: Engine, covariances: tuple[Kronecker, ...], weights: Array | None
) -> tuple[float, Evaluation | None]:
    """The rounding of an evaluation, and the evaluation if there is one."""
    try:
        evaluation = engine.at(covariances, weights)
    except np.linalg.LinAlgError:
        return np.inf, None
    rounding = evaluation.rounding
    return (rounding, evaluation) if np.isfinite(rounding + evaluation.log_det) else (np.inf, None)
