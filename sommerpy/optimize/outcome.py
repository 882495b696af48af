"""What a fit found, and how it ended."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sommerpy.base.arrays import Array, Sparse
from sommerpy.control import Control
from sommerpy.design.groups import written_out
from sommerpy.design.problem import Problem
from sommerpy.engines.base import SolveCounts
from sommerpy.engines.planner import Route, plan
from sommerpy.optimize.likelihood import Likelihood, Point
from sommerpy.optimize.uncertainty import Uncertainty

if TYPE_CHECKING:
    from sommerpy.glmm.separation import Separation


class Maximum(NamedTuple):
    llf: float
    starts: int  # that reached it


class Ascent(NamedTuple):
    """How the search for the maximum ended.

    Attributes
    ----------
    stop, iterations, certificate
        Of the highest climb: "converged", "maxIters" or "stalled", and its distance from a maximum in standard errors.
    maxima
        The distinct ones that the `starts` reached, from the highest down.
    """

    stop: str
    iterations: int
    certificate: float
    starts: int
    maxima: tuple[Maximum, ...]


class Shifts(NamedTuple):
    """A root of the joint covariance of θ̂, of a family's own parameters, and of the part of β̂ that follows those two.

    Each column moves all three by one standard error, in a direction that is independent of the others. With
    B = `beta`, the covariance of β̂ is Φ + BB'.
    """

    theta: Array
    own: Array
    beta: Array


@dataclass(frozen=True, eq=False)
class Estimate:
    """The numerical outcome of a fit.

    Attributes
    ----------
    effects
        The predictions û of each term, in the order of its columns.
    sizes
        The typical size of each parameter in θ.
    dimension
        The number of covariance parameters that were estimated from these records.
    ascent
        None at known covariances.
    solves
        None on an exact route.
    history
        A row for each accepted iterate, with its "theta".
    counters
        Groups of `engineDiagnostics` that are only shown. No logic reads them.
    shifts
        None where β̂ is taken to be independent of the other estimates, as it is in a Gaussian model.
    separation
        If there is one, `beta` only stands in for infinite effects, and what it determines is told by `limits`.
    """

    problem: Problem
    reml: bool
    control: Control
    theta: Array
    llf: float
    beta: Array
    effects: list[Array]
    converged: bool
    uncertainty: Uncertainty
    sizes: Array
    dimension: int
    route: Route
    ascent: Ascent | None
    solves: SolveCounts | None
    history: Sequence[Mapping[str, Any]] = ()
    counters: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    shifts: Shifts | None = None
    separation: Separation | None = None
    _point: Point | None = field(default=None, repr=False)

    @property
    def point(self) -> Point:
        """The engine's state at the estimates. It is not pickled, but factorised again when next needed."""
        if self._point is not None:
            return self._point
        engine = plan(self.problem, self.reml, self.control, known=self.ascent is None, climbs=0).engine
        with engine.running():
            point = Likelihood(engine).at(self.theta)
        object.__setattr__(self, "_point", point)
        return point

    @property
    def beta_shifts(self) -> Array:
        """B."""
        return np.zeros((len(self.beta), 0)) if self.shifts is None else self.shifts.beta

    def fixed_covariance(self, F: Array) -> Array:
        """Var(β̂) F."""
        B = self.beta_shifts
        return np.asarray(self.point.evaluation.fixed_covariance(F) + B @ (B.T @ F))

    def fixed_variances(self) -> Array:
        """The diagonal of Var(β̂)."""
        return np.asarray(self.point.evaluation.fixed_variances() + np.square(self.beta_shifts).sum(axis=1))

    def limits(self, L: Sparse) -> Array:
        """For each row, zero if Lβ has a finite estimate, and else what to show for it: ±inf or NaN."""
        return np.zeros(L.shape[0]) if self.separation is None else self.separation.limits(written_out(L))

    @property
    def is_separated(self) -> Array:
        """For each record."""
        return np.zeros(len(self.problem.y), dtype=bool) if self.separation is None else self.separation.rows

    @property
    def residual_df(self) -> int:
        """n − p, without the separated records and the effects that they take up."""
        rank = len(self.beta) if self.separation is None else self.separation.rest.kept.sum()
        return int(np.sum(~self.is_separated) - rank)

    def is_unbounded(self, position: int) -> bool:
        """Whether the data do not bound this term's variance, so that θ only says where the climb was stopped."""
        return "unbounded" in self.uncertainty.status[self.problem.slices[position]]

    def __getstate__(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(self)} | {"_point": None}

    def diagnostics(self) -> dict[str, Any]:
        """A new copy of `engineDiagnostics`."""
        route = self.route
        groups: dict[str, dict[str, Any]] = {"plan": {"route": route.name}}
        if self.ascent is not None:
            ascent = self.ascent
            groups["recovery"] = {"stopReason": ascent.stop, "scoreCertificate": ascent.certificate}
            groups["starts"] = {
                "tried": ascent.starts,
                "unconverged": ascent.starts - sum(maximum.starts for maximum in ascent.maxima),
                "maxima": [maximum._asdict() for maximum in ascent.maxima],
                "seed": self.control.execution.seed,
            }
        if self.solves is not None:
            groups["iterative"] = {name: value for name, value in self.solves._asdict().items() if value is not None}
        for name, counters in self.counters.items():
            groups[name] = groups.get(name, {}) | deepcopy(dict(counters))
        return {"engine": route.engine, "solver": route.solver, "determinant": route.determinant, **groups}
