"""From a file to the parts of a fit. The formulas are bound to the data again, and nothing is estimated."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sommerpy.control import with_settings
from sommerpy.design.problem import Problem
from sommerpy.engines.base import SolveCounts
from sommerpy.engines.planner import Route
from sommerpy.glmm.families import Observations
from sommerpy.glmm.pql import Linearisation
from sommerpy.glmm.propagation import Propagation
from sommerpy.glmm.separation import find_separation
from sommerpy.optimize.outcome import Ascent, Estimate, Maximum, Shifts
from sommerpy.optimize.starts import default_start
from sommerpy.optimize.uncertainty import Uncertainty
from sommerpy.results.saving import archive, format1, format2, format4
from sommerpy.results.saving.contents import Contents, Record, Tables, checks, names
from sommerpy.results.saving.families import build_family
from sommerpy.results.saving.natural import NaturalParameters, theta_of, uncertainty_of
from sommerpy.results.saving.rebuild import rebuilt_design, require_names, require_values
from sommerpy.results.saving.values import Reader


def read(path: Path, callbacks: Mapping[str, Any], max_bytes: float) -> Contents:
    document, arrays = archive.read(path, max_bytes)
    with archive.suspecting(path):
        reader = Reader(arrays, document["known"])
        record = {name: reader.decode(value) for name, value in document["fit"].items()}
        if document["format"] <= 2:
            record = format2.migrated(record)
        if document["format"] <= 4:
            record = format4.migrated(record)
        if document["format"] == 1:
            record = format1.migrated(record, callbacks)
        return restore(record, callbacks)


def restore(record: Record, callbacks: Mapping[str, Any]) -> Contents:
    design = rebuilt_design(record, callbacks)
    working = _working(record["working"])
    problem = design.problem() if working is None else working.problem(design)
    require_names(record, names(design, problem))
    estimate = _estimate(record, problem)
    require_values(record, checks(design, estimate))
    family = build_family(record["family"])
    if family is not None:
        estimate = replace(estimate, separation=find_separation(design.fixed.X, Observations.of(design, family).ends))
    return Contents(design, family, estimate, working, Tables(**record["tables"]), tuple(record["warnings"]))


def _working(saved: Record | None) -> Linearisation | Propagation | None:
    if saved is None:
        return None
    shared = build_family(saved["family"]), saved["response"], saved["weights"]
    if saved["integration"] == "pql":
        return Linearisation(*shared, saved["passes"], saved["settled"])
    return Propagation(*shared, saved["site_weights"], saved["errors"], saved["sweeps"])


def _estimate(record: Record, problem: Problem) -> Estimate:
    outcome = record["outcome"]
    ascent = outcome["ascent"]
    solves = outcome["solves"]
    if ascent is not None:
        ascent = Ascent(**ascent | {"maxima": tuple(Maximum(*top) for top in ascent["maxima"])})
    natural = NaturalParameters(**record["parameters"])
    theta = theta_of(problem, natural.values)
    estimate = Estimate(
        problem=problem,
        reml=outcome["reml"],
        control=with_settings(record["settings"]),
        theta=theta,
        llf=outcome["llf"],
        beta=record["effects"]["fixed"],
        effects=record["effects"]["random"],
        converged=outcome["converged"],
        uncertainty=Uncertainty.of_known(len(theta)),
        sizes=np.abs(theta) if ascent is None else default_start(problem).units,
        dimension=outcome["dimension"],
        route=Route(**outcome["route"]),
        ascent=ascent,
        solves=None if solves is None else SolveCounts(**solves),
        counters=record["counters"],
    )
    uncertainty, to_theta = uncertainty_of(estimate, natural)
    saved = record.get("shifts")  # from format 4 on
    shifts = None if saved is None else Shifts(to_theta @ saved["parameters"], saved["family"], saved["fixed"])
    return replace(estimate, uncertainty=uncertainty, shifts=shifts)
