"""The migration from format 1, which held the optimizer's coordinates, every control and the raw diagnostics.

Those coordinates are still the optimizer's, which the file's own names and checks confirm on each load.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from sommerpy.control import with_settings
from sommerpy.design.problem import Problem
from sommerpy.engines.base import SolveCounts
from sommerpy.engines.planner import Route
from sommerpy.glmm.pql import Linearisation
from sommerpy.inference.components import history_table, variance_components
from sommerpy.optimize.outcome import Ascent, Estimate, Maximum
from sommerpy.optimize.uncertainty import Uncertainty
from sommerpy.results.saving.contents import Contents, Record, Tables, checks, record_of
from sommerpy.results.saving.families import build_family
from sommerpy.results.saving.rebuild import rebuilt_design, require_names, require_values


def migrated(record: Record, callbacks: Mapping[str, Any]) -> Record:
    """The record in the current format, given one whose inputs are migrated already."""
    design = rebuilt_design(record, callbacks)
    linearisation = _linearisation(record["pql"])
    problem = design.problem() if linearisation is None else linearisation.problem(design)
    parameters = [[i, p.name] for i, term in enumerate(problem.terms) for p in term.structure.parameters]
    require_names(record, {"covariance parameters": parameters, "fixed effects": list(design.fixed.names)})
    estimate = _estimate(record, problem)
    require_values(record, checks(design, estimate))

    history = estimate.history if linearisation is None else linearisation.history
    tables = Tables(variance_components(estimate).table, history_table(problem, history))
    contents = Contents(design, build_family(record["family"]), estimate, linearisation, tables, record["warnings"])
    return record_of(contents, dict.fromkeys(record["callbacks"]))


def _linearisation(pql: Record | None) -> Linearisation | None:
    if pql is None:
        return None
    history = pql["passes"]
    family = build_family(pql["family"])
    return Linearisation(family, pql["response"], pql["weights"], len(history), pql["settled"], history)


def _estimate(record: Record, problem: Problem) -> Estimate:
    saved = record["estimates"]
    diagnostics = saved["diagnostics"]
    return Estimate(
        problem=problem,
        control=with_settings(record["control"]),
        uncertainty=_uncertainty(record["uncertainty"], problem),
        route=_route(diagnostics),
        ascent=_ascent(diagnostics, iterations=len(saved["history"]) - 1),
        solves=_solves(diagnostics.get("iterative")),
        counters={name: group for name, group in diagnostics.items() if isinstance(group, Mapping)},
        **{name: value for name, value in saved.items() if name != "diagnostics"},
    )


def _uncertainty(saved: Record, problem: Problem) -> Uncertainty:
    """The file has the covariance along the face alone, which is far too small within a singular matrix."""
    status = saved["status"]
    withheld = np.zeros(len(status), dtype=bool)
    for term, own in zip(problem.terms, problem.slices):
        if "boundary" in status[own] and not term.template.is_diagonal:
            withheld[own] = status[own] != "fixed"
    return Uncertainty(status, saved["covariance"], saved["covariance"], withheld, saved["monte_carlo"])


def _route(diagnostics: Record) -> Route:
    name = diagnostics["plan"]["route"]
    flops = diagnostics["plan"]["estimates"][name]["flops"]
    return Route(name, diagnostics["engine"], diagnostics["solver"], diagnostics["determinant"], flops)


def _ascent(diagnostics: Record, iterations: int) -> Ascent | None:
    if "recovery" not in diagnostics:
        return None
    recovery = diagnostics["recovery"]
    starts = diagnostics.get("starts", {"tried": 1, "maxima": []})  # the first files have none
    maxima = tuple(Maximum(top["llf"], top["starts"]) for top in starts["maxima"])
    return Ascent(recovery["stopReason"], iterations, recovery["scoreCertificate"], starts["tried"], maxima)


def _solves(iterative: Record | None) -> SolveCounts | None:
    if iterative is None:
        return None
    return SolveCounts(**{name: iterative[name] for name in SolveCounts._fields if name in iterative})
