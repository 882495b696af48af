"""Covariance parameters as users see them, with errors by the delta method: Var(f(θ̂)) = J Ω J'."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg

from sommerpy.base.arrays import Array
from sommerpy.base.memory import require_memory
from sommerpy.covariance.shape import has_vanished
from sommerpy.design.problem import Problem, Term
from sommerpy.optimize.outcome import Estimate

# A reported value takes the first of these that any parameter behind it has.
STATUS_ORDER = ("unestimable", "boundary", "tied", "free")


class Components(NamedTuple):
    table: pd.DataFrame
    covariance: Array  # of the table's rows


def variance_components(estimate: Estimate) -> Components:
    problem, rows, jacobians = estimate.problem, [], []
    for position, (term, part) in enumerate(zip(problem.terms, problem.slices)):
        J = jacobian(estimate, position, lambda theta, term=term: _reported_values(term, theta))  # type: ignore[misc]
        jacobians.append(J)
        for (name, value), gradient in zip(_named_values(term, estimate.theta[part]), J):
            status = status_behind(estimate.uncertainty.status[part][gradient != 0])
            rows.append((term.label, term.section, name, np.nan if status == "unestimable" else value, status))
    J = linalg.block_diag(*jacobians)
    covariance = J @ estimate.uncertainty.covariance @ J.T
    table = pd.DataFrame(rows, columns=["term", "section", "parameter", "estimate", "status"])
    errors = np.sqrt(np.maximum(covariance.diagonal(), 0.0))
    table.insert(4, "std_error", np.where(table["status"].isin(STATUS_ORDER[:2]), np.nan, errors))
    if not estimate.route.is_exact and estimate.dimension:
        monte_carlo = np.sqrt(np.maximum((J * np.dot(J, estimate.uncertainty.monte_carlo)).sum(axis=1), 0.0))
        table.insert(5, "mc_error", np.where(table["std_error"].isna(), np.nan, monte_carlo))
    return Components(table.drop(columns=["section"] * bool(table["section"].isna().all())), covariance)


def status_behind(statuses: Array) -> str:
    """The status of a value that depends on parameters with these."""
    return next((status for status in STATUS_ORDER if status in statuses), "fixed")


def jacobian(estimate: Estimate, position: int, function: Callable[[Array], Array]) -> Array:
    """The derivatives of a function of one term's parameters, by differences that stay within their bounds."""
    part = estimate.problem.slices[position]
    theta, parameters = estimate.theta[part], estimate.problem.terms[position].structure.parameters
    value = np.ravel(function(theta))
    J = np.zeros((len(value), len(theta)))
    for j in np.flatnonzero(estimate.uncertainty.status[part] != "fixed"):
        step = 1e-6 * max(abs(theta[j]), 1e-3 * estimate.sizes[part][j])
        below, above = theta.copy(), theta.copy()
        below[j], above[j] = max(theta[j] - step, parameters[j].lower), min(theta[j] + step, parameters[j].upper)
        if estimate.uncertainty.status[part][j] == "boundary" and below[j] < 0 < above[j]:
            (above if theta[j] < 0 else below)[j] = 0.0  # a leading loading that changes sign flips its whole column
        change = np.ravel(function(above)) - np.ravel(function(below))
        J[:, j] = np.where(np.abs(change) > 1e-13 * np.abs(value), change / (above[j] - below[j]), 0.0)
    return J


def _reported_values(term: Term, theta: Array) -> Array:
    return np.array([reported.value for _, reported in term.structure.report(theta)])


def _named_values(term: Term, theta: Array) -> list[tuple[str, float]]:
    """Names that two factors share, such as `rho`, say which factor they belong to."""
    report = term.structure.report(theta)
    uses = Counter(reported.name for _, reported in report)
    return [(name if uses[name] == 1 else f"{name}[{factor}]", float(value)) for factor, (name, value, _) in report]


def history_table(problem: Problem, rows: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    """A row for each accepted iterate: the optimizer's record, then the natural parameters."""
    return pd.DataFrame(
        {name: value for name, value in row.items() if name != "theta"} | _all_values(problem, row["theta"])
        for row in rows
    ).set_index("iter")


def _all_values(problem: Problem, theta: Array) -> dict[str, float]:
    return {
        ":".join(str(part) for part in (term.label, term.section, name) if part is not None): value
        for term, part in zip(problem.terms, problem.slices)
        for name, value in _named_values(term, theta[part])
    }


def covariance_table(estimate: Estimate, positions: Sequence[int]) -> pd.DataFrame:
    """Σ of one term, or the block diagonal of the sections of a residual."""
    terms = [(estimate.problem.terms[i], estimate.theta[estimate.problem.slices[i]]) for i in positions]
    size = sum(term.shape[0] for term, _ in terms)
    require_memory(24.0 * size**2, f"The covariance of {terms[0][0].label}", "Its parameters are in varcomp.")
    labels = terms[0][0].structure.coordinates()
    if terms[0][0].section is not None:
        labels = pd.MultiIndex.from_tuples(
            [(term.section, label) for term, _ in terms for label in term.structure.coordinates()]
        )
    matrix = linalg.block_diag(*(term.structure.at(theta).matrix() for term, theta in terms))
    return pd.DataFrame(np.where(has_vanished(matrix), 0.0, matrix), labels, labels)
