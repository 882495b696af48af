"""Choosing the cheapest exact route that fits in memory, or checking the one that the user asked for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from sommerpy.base.memory import size_text
from sommerpy.control import Control
from sommerpy.design.problem import Problem
from sommerpy.engines.base import Cost, Determinant, Engine, Ineligible
from sommerpy.engines.direct import Direct
from sommerpy.engines.guarded import Guarded
from sommerpy.engines.henderson import Henderson
from sommerpy.engines.pcg import PCG, SolveOnly
from sommerpy.engines.recorded import Recorded
from sommerpy.engines.reductions import Collapsed, Conditioned, Reduced, reductions
from sommerpy.engines.schur import Schur
from sommerpy.engines.sketch import Sketch
from sommerpy.engines.spectral import Spectral

ROUTES: dict[str, type[Engine]] = {"henderson": Henderson, "direct": Direct, "spectral": Spectral, "schur": Schur}
ROUTES |= {"pcg": PCG, "solve-only": SolveOnly, "sketch": Sketch}  # only on request


class Route(NamedTuple):
    """The way to the likelihood that a fit took. `flops` is the estimate for one iteration."""

    name: str
    engine: str
    solver: str
    determinant: Determinant
    flops: float

    @property
    def is_exact(self) -> bool:
        return self.determinant == "exact"


@dataclass(frozen=True)
class Plan:
    """The chosen engine, ready for the problem as it was given. `counters` show the user how it was chosen."""

    engine: Engine
    route: Route
    counters: dict[str, object]

    @classmethod
    def requested(cls, engine: Engine) -> Plan:
        """For an engine that the caller has set up."""
        return cls(engine, _route(engine.name, engine, engine.least_cost().flops), {})


class RouteChoice(NamedTuple):
    route: str
    cost: Cost
    estimates: dict[str, dict[str, object]]  # what was found out about each candidate, for show


def _route(name: str, engine: Engine, flops: float) -> Route:
    return Route(name, engine.name, engine.solver, engine.determinant, flops)


def plan(problem: Problem, reml: bool, control: Control, known: bool = False, like: Route | None = None) -> Plan:
    """`known` says that the covariances are given, so that pcg need only solve. `like` spares the choice."""
    # A route that only multiplies by a known matrix must not form a block of it.
    steps = reductions(problem, [Collapsed, Conditioned] if control.stochastic else [Collapsed, Conditioned, Recorded])
    reduced = steps[-1].reduced if steps else problem
    allowed = _allowed_routes(control, known) if like is None else [like.name]
    engines = {route: ROUTES[route](reduced, reml, control) for route in allowed}
    choice = _cheapest(engines, control.execution.memory())
    engine = engines[choice.route]
    route = _route(choice.route, engine, choice.cost.flops)
    if route.is_exact:
        engine = Guarded(reduced, reml, control, engine, route.flops)
    for step in reversed(steps):
        engine = Reduced(step.problem, reml, control, engine, step)
    reason = "requested" if len(engines) == 1 else "the fewest estimated flops among the routes that fit in memory"
    counters = {"reason": reason, "estimates": choice.estimates, "records": len(reduced.y)}
    return Plan(engine, route, counters)


def _allowed_routes(control: Control, known: bool) -> list[str]:
    if control.solve.method == "pcg":
        return ["solve-only" if known else "pcg"]
    if control.solve.blockSchur == "force":
        return ["schur"]
    if control.solve.method != "auto":
        return ["henderson"]
    routes = [control.formulation]
    if control.formulation == "auto":
        routes = ["henderson", "direct", "spectral"]
    if "henderson" in routes and control.solve.blockSchur == "auto":
        routes.append("schur")
    return routes


def _cheapest(engines: dict[str, Engine], memory: float) -> RouteChoice:
    costs: dict[str, Cost] = {}
    estimates: dict[str, dict[str, object]] = {}
    for route, engine in engines.items():
        try:
            costs[route] = engine.least_cost()
        except Ineligible as refusal:
            if len(engines) == 1:
                raise
            estimates[route] = {"eligible": False, "reason": str(refusal)}
    best: str | None = None

    def is_better(cost: Cost) -> bool:
        return cost.bytes <= memory and (best is None or cost.flops < costs[best].flops)

    for route in sorted(costs, key=lambda route: costs[route].flops):
        # The full estimate may need a symbolic analysis, which is wasted on a route that has already lost.
        contends = is_better(costs[route])
        if contends:
            costs[route] = engines[route].cost()
            if is_better(costs[route]):
                best = route
        estimates[route] = {"eligible": True, **costs[route]._asdict(), "lower_bound": not contends}
    if best is None:
        route = min(costs, key=lambda route: costs[route].bytes)
        raise ValueError(
            f"This fit needs at least {size_text(costs[route].bytes)} of memory by the {route} route, but "
            f"{size_text(memory)} is available. Use a cheaper model (fam or dsm for usm, a pedigree for a dense Gu), "
            "or a route that factorises nothing: control={'solve': {'method': 'pcg'}} or {'formulation': 'sketch'}."
        )
    return RouteChoice(best, costs[best], estimates)
