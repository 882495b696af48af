"""What a file holds of a fit: the record that is written, and the parts that are read from it.

The names in the record are the format. If an attribute is renamed, its old name stays here.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array
from sommerpy.control import changed_settings
from sommerpy.design.build import Design
from sommerpy.design.problem import Problem
from sommerpy.glmm.pql import Linearisation
from sommerpy.glmm.propagation import Propagation
from sommerpy.optimize.outcome import Estimate
from sommerpy.results.saving.families import family_parts
from sommerpy.results.saving.natural import natural_jacobian, natural_names, to_natural

Record = dict[str, Any]


class Tables(NamedTuple):
    """These are kept as the user saw them, to the bit."""

    varcomp: pd.DataFrame
    history: pd.DataFrame


class Contents(NamedTuple):
    design: Design
    family: Any
    estimate: Estimate
    working: Linearisation | Propagation | None
    tables: Tables
    warnings: tuple[str, ...]


def record_of(contents: Contents, callbacks: Mapping[str, Any]) -> Record:
    design = contents.design
    estimate = contents.estimate
    return {
        "data": design.data,
        "arguments": dict(design.arguments),
        "context": {name: value for name, value in design.context.items() if name not in callbacks},
        "callbacks": list(callbacks),
        "family": family_parts(contents.family),
        "settings": changed_settings(estimate.control),
        "outcome": _outcome(estimate),
        "parameters": to_natural(estimate)._asdict(),
        "effects": {"fixed": estimate.beta, "random": estimate.effects},
        "working": _working(contents.working),
        "shifts": _shifts(estimate),
        "tables": contents.tables._asdict(),
        "counters": estimate.counters,
        "warnings": list(contents.warnings),
        "names": names(design, estimate.problem),
        "checks": checks(design, estimate),
    }


def _outcome(estimate: Estimate) -> Record:
    ascent = estimate.ascent
    solves = estimate.solves
    return {
        "reml": estimate.reml,
        "llf": estimate.llf,
        "converged": estimate.converged,
        "dimension": estimate.dimension,
        "route": estimate.route._asdict(),
        "ascent": None if ascent is None else ascent._asdict() | {"maxima": [list(top) for top in ascent.maxima]},
        "solves": None if solves is None else solves._asdict(),
    }


def _working(working: Linearisation | Propagation | None) -> Record | None:
    if working is None:
        return None
    shared = {
        "integration": working.integration,
        "family": family_parts(working.family),
        "response": working.response,
        "weights": working.weights,
    }
    if isinstance(working, Linearisation):
        return shared | {"passes": working.passes, "settled": working.settled}
    return shared | {"site_weights": working.working_weights, "errors": working.own_errors, "sweeps": working.sweeps}


def _shifts(estimate: Estimate) -> Record | None:
    shifts = estimate.shifts
    if shifts is None:
        return None
    return {"parameters": natural_jacobian(estimate) @ shifts.theta, "family": shifts.own, "fixed": shifts.beta}


def names(design: Design, problem: Problem) -> dict[str, list[Any]]:
    """What the natural parameters and the entries of β stand for."""
    return {"covariance parameters": natural_names(problem), "fixed effects": list(design.fixed.names)}


def checks(design: Design, estimate: Estimate) -> dict[str, Array]:
    """Numbers that would change if a function, or the meaning of an estimate, had."""
    found = {"response": design.response.values, "fixed predictions": design.fixed.X @ estimate.beta}
    for position, (term, u) in enumerate(zip(design.random, estimate.effects)):
        found[f"predictions of term {position}"] = term.Z @ u
    for position, sigma in enumerate(estimate.problem.covariances(estimate.theta)):
        found[f"covariance of term {position}"] = sigma.apply(np.linspace(1, 2, np.prod(sigma.sizes))[:, None])
    return found
