"""Choosing the cheapest exact route that fits in memory, or checking the one that the user asked for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from sommerpy.base.memory import available_bytes, size_text
from sommerpy.control import Control
from sommerpy.design.problem import Problem
from sommerpy.engines.base import Determinant, Engine, Ineligible
from sommerpy.engines.direct import Direct
from sommerpy.engines.equations.groups import has_sparse_groups
from sommerpy.engines.equations.residual import suits_grid
from sommerpy.engines.footprint import Footprint, cheaper_models
from sommerpy.engines.guarded import Guarded
from sommerpy.engines.henderson import Henderson
from sommerpy.engines.lifted import Lifted
from sommerpy.engines.pcg import PCG, SolveOnly
from sommerpy.engines.recorded import Recorded
from sommerpy.engines.reductions import Collapsed, Conditioned, Reduced, Reduction, reductions
from sommerpy.engines.schur import Schur
from sommerpy.engines.sketch import Sketch
from sommerpy.engines.spectral import Spectral
from sommerpy.engines.unweighted import WIDE, SchurByErrors, Unweighted

ROUTES: dict[str, type[Engine]] = {"henderson": Henderson, "direct": Direct, "spectral": Spectral, "schur": Schur}
ROUTES |= {"pcg": PCG, "solve-only": SolveOnly, "sketch": Sketch}  # only on request
WITH_SPARSE_GROUPS = ("henderson", "pcg", "solve-only")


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


class Candidate(NamedTuple):
    """What was found out about one route. `bytes` are those of the whole fit."""

    engine: Engine
    flops: float = np.nan
    bytes: float = np.nan
    is_rough: bool = False  # the estimate is the quick, low one, since the route had lost by it
    refusal: str | None = None  # why the model does not suit

    def counters(self) -> dict[str, object]:
        if self.refusal is not None:
            return {"eligible": False, "reason": self.refusal}
        return {"eligible": True, "flops": self.flops, "bytes": self.bytes, "lower_bound": self.is_rough}


@dataclass(frozen=True)
class Survey:
    """The routes that the settings allow for a reduced problem, and the best that fits in `memory`, if any does."""

    candidates: dict[str, Candidate]
    best: str | None
    memory: float

    @classmethod
    def of(cls, engines: dict[str, Engine], footprint: Footprint, memory: float) -> Survey:
        def estimated(engine: Engine, is_rough: bool) -> Candidate:
            try:
                cost = engine.least_cost() if is_rough else engine.cost()
            except Ineligible as refusal:
                return Candidate(engine, refusal=str(refusal))
            return Candidate(engine, cost.flops, footprint.with_route(cost), is_rough)

        def is_better(candidate: Candidate) -> bool:
            return candidate.bytes <= memory and (best is None or candidate.flops < candidates[best].flops)

        best: str | None = None
        candidates = {route: estimated(engine, is_rough=True) for route, engine in engines.items()}
        eligible = [route for route in candidates if candidates[route].refusal is None]
        for route in sorted(eligible, key=lambda route: candidates[route].flops):
            # The full estimate may need a symbolic analysis, which is wasted on a route that has already lost.
            if is_better(candidates[route]):
                candidates[route] = estimated(engines[route], is_rough=False)
                best = route if is_better(candidates[route]) else best
        return cls(candidates, best, memory)

    def verdict(self, route: str) -> str:
        candidate = self.candidates[route]
        if route == self.best:
            return "chosen"
        if candidate.refusal is not None:
            return candidate.refusal
        return f"over the limit of {size_text(self.memory)}" if candidate.bytes > self.memory else "slower"


def _route(name: str, engine: Engine, flops: float) -> Route:
    return Route(name, engine.name, engine.solver, engine.determinant, flops)


def plan(
    problem: Problem, reml: bool, control: Control, known: bool = False, like: Route | None = None, climbs: int = 1
) -> Plan:
    """`known` says that the covariances are given, so that pcg need only solve. `like` spares the choice.

    `climbs` is the number of starts that were asked for, and zero if only one point is wanted.
    """
    footprint = Footprint.of(problem, 0 if known else climbs)
    allowed = _allowed_routes(control, known) if like is None else [like.name]
    steps, survey = _survey(problem, reml, control, allowed, footprint)
    if survey.best is None:
        raise _refusal(problem, survey, footprint, known)
    chosen = survey.candidates[survey.best]
    engine = chosen.engine
    reduced = engine.problem
    route = _route(survey.best, engine, chosen.flops)
    # The spare routes know no Ω, so they stand beside its reductions and take the weighted records.
    outer, inner = ([], steps) if isinstance(engine, SchurByErrors) else (steps, [])
    engine = _behind(inner, engine)
    if route.is_exact:
        engine = Guarded(engine.problem, reml, control, engine, route.flops, survey.memory - chosen.bytes)
    engine = _behind(outer, engine)
    reason = "requested" if len(allowed) == 1 else "the fewest estimated flops among the routes that fit in memory"
    estimates = {name: candidate.counters() for name, candidate in survey.candidates.items()}
    return Plan(engine, route, {"reason": reason, "estimates": estimates, "records": len(reduced.y)})


def _behind(steps: Sequence[Reduction], engine: Engine) -> Engine:
    for step in reversed(steps):
        engine = Reduced(step.problem, engine.reml, engine.control, engine, step)
    return engine


def route_table(problem: Problem, reml: bool, control: Control) -> pd.DataFrame:
    """What `plan` would find, with the chosen route first. Nothing is refused."""
    _, survey = _survey(problem, reml, control, _allowed_routes(control, False), Footprint.of(problem, climbs=1))
    rows = [
        (route, route == survey.best, found.flops, found.bytes / 2**20, found.is_rough, survey.verdict(route))
        for route, found in survey.candidates.items()
    ]
    table = pd.DataFrame(rows, columns=["route", "chosen", "flops", "memoryMB", "rough", "verdict"])
    return table.set_index("route").sort_values(["chosen", "flops"], ascending=[False, True])


def _survey(
    problem: Problem, reml: bool, control: Control, routes: list[str], footprint: Footprint
) -> tuple[list[Reduction], Survey]:
    unweighted = Unweighted.find(problem, 0 if routes == ["schur"] else WIDE) if "schur" in routes else None
    if unweighted is not None:
        steps = [unweighted, *reductions(unweighted.reduced, [Conditioned, Recorded])]
        engine = SchurByErrors(steps[-1].reduced, reml, control)
        survey = Survey.of({"schur": engine}, footprint, control.execution.memory())
        if survey.best is not None:
            return steps, survey
    # A route that only multiplies by a known matrix must not form a block of it.
    steps = reductions(problem, [Collapsed, Conditioned] if control.stochastic else [Collapsed, Conditioned, Recorded])
    reduced = steps[-1].reduced if steps else problem
    sparse_routes = [route for route in routes if route in WITH_SPARSE_GROUPS]
    if sparse_routes and has_sparse_groups(reduced):
        routes = sparse_routes
    else:
        reduced = reduced.written_out()
    kinds = ROUTES
    if reduced.working_weights is not None and any(map(suits_grid, reduced.residual)):
        kinds = ROUTES | {"henderson": Lifted}
    engines = {route: kinds[route](reduced, reml, control) for route in routes}
    return steps, Survey.of(engines, footprint, control.execution.memory())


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


def _refusal(problem: Problem, survey: Survey, footprint: Footprint, known: bool) -> ValueError:
    eligible = {route: found for route, found in survey.candidates.items() if found.refusal is None}
    if not eligible:
        (requested,) = survey.candidates.values()
        return Ineligible(requested.refusal)
    route = min(eligible, key=lambda route: eligible[route].bytes)
    engine = eligible[route].engine
    control = engine.control
    needed = eligible[route].bytes

    remedies = []
    is_set = control.execution.denseMemoryMB is not None
    if is_set and needed < available_bytes():
        remedies.append("Raise execution.denseMemoryMB, or leave it out.")
    for words, other in _other_settings(control):
        untried = [name for name in _allowed_routes(other, known) if name not in survey.candidates]
        if untried and _survey(problem, engine.reml, other, untried, footprint)[1].best is not None:
            remedies.append(words)
    remedies.append(f"A cheaper model would have {', or '.join(cheaper_models(problem))}.")
    return ValueError(
        f"This fit needs at least {size_text(needed)} of memory by the {route} route, but "
        f"{size_text(survey.memory)} is {'allowed' if is_set else 'available'}. {' '.join(remedies)}"
    )


def _other_settings(control: Control) -> Iterator[tuple[str, Control]]:
    """The other ways to choose a route that the rest of the settings allow, each with its advice."""
    free = replace(control, formulation="auto", solve=replace(control.solve, method="auto", blockSchur="auto"))
    yield "An exact route fits: leave formulation, solve.method, solve.blockSchur and rotation out.", free
    if control.output.inverse or control.blends:
        return
    pcg = replace(free, solve=replace(free.solve, method="pcg"))
    yield "control={'solve': {'method': 'pcg'}} factorises nothing, and fits.", pcg
    yield "control={'formulation': 'sketch'} needs only products, and fits.", replace(free, formulation="sketch")
