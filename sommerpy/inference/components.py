"""Covariance parameters as users see them, with errors by the delta method: Var(f(θ̂)) = J Ω J'."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg, sparse

from sommerpy.base.arrays import Array, Sparse
from sommerpy.base.memory import require_memory
from sommerpy.covariance.shape import has_vanished
from sommerpy.design.problem import Problem, Term
from sommerpy.linalg.products import row_forms
from sommerpy.optimize.outcome import Estimate

# A reported value takes the first of these that any parameter behind it has.
STATUS_ORDER = ("unbounded", "unestimable", "boundary", "tied", "free")


class Components(NamedTuple):
    table: pd.DataFrame
    jacobian: Sparse  # of the table's rows, in θ


def variance_components(estimate: Estimate) -> Components:
    problem = estimate.problem
    uncertainty = estimate.uncertainty
    rows = []
    jacobians = []
    for position, term in enumerate(problem.terms):
        own = problem.slices[position]
        J = jacobian(estimate, position, partial(term.structure.values, reported=True))
        jacobians.append(J)
        named = _named_values(term, estimate.theta[own])
        for (name, value), gradient in zip(named, J.toarray()):
            status = status_behind(uncertainty.status[own][gradient != 0])
            if status in ("unestimable", "unbounded"):
                value = np.nan
            rows.append((term.label, term.section, name, value, status))
    table = pd.DataFrame(rows, columns=["term", "section", "parameter", "estimate", "status"])

    J = sparse.block_diag(jacobians, format="csr")
    table.insert(4, "std_error", np.where(table["estimate"].isna(), np.nan, uncertainty.errors(J)))
    if not estimate.route.is_exact and estimate.dimension:
        mc_variances = row_forms(J, np.broadcast_to(uncertainty.monte_carlo, uncertainty.covariance.shape))
        mc_errors = np.sqrt(np.maximum(mc_variances, 0.0))
        mc_errors[table["std_error"].isna()] = np.nan
        table.insert(5, "mc_error", mc_errors)
    if table["section"].isna().all():
        table = table.drop(columns="section")
    return Components(table, J)


def status_behind(statuses: Array) -> str:
    """The status of a value that depends on parameters with these."""
    return next((status for status in STATUS_ORDER if status in statuses), "fixed")


def jacobian(estimate: Estimate, position: int, function: Callable[[Array], Array]) -> Sparse:
    """The derivatives of a function of one term's parameters, by differences that stay within their bounds."""
    own = estimate.problem.slices[position]
    parameters = estimate.problem.parameters[own]
    theta = estimate.theta[own]
    sizes = estimate.sizes[own]
    status = estimate.uncertainty.status[own]
    value = np.ravel(function(theta))
    entries = [(np.zeros(0), np.arange(0), np.arange(0))]
    for j in np.flatnonzero(status != "fixed"):
        step = 1e-6 * max(abs(theta[j]), 1e-3 * sizes[j])
        below, above = theta.copy(), theta.copy()
        below[j] = max(theta[j] - step, parameters[j].lower)
        above[j] = min(theta[j] + step, parameters[j].upper)
        # A leading loading that changes sign flips its whole column, so the difference keeps to its side.
        if status[j] == "boundary" and below[j] < 0 < above[j]:
            if theta[j] < 0:
                above[j] = theta[j]
            else:
                below[j] = 0.0
        change = np.ravel(function(above)) - np.ravel(function(below))
        moved = np.flatnonzero(np.abs(change) > 1e-13 * np.abs(value))  # by more than rounding
        entries.append((change[moved] / (above[j] - below[j]), moved, np.full(len(moved), j)))
    slopes, rows, columns = map(np.concatenate, zip(*entries))
    return sparse.csr_array((slopes, (rows, columns)), (len(value), len(theta)))


def _named_values(term: Term, theta: Array) -> list[tuple[str, float]]:
    """Names that two factors share, such as `rho`, say which factor they belong to."""
    report = term.structure.report(theta)
    uses = Counter(reported.name for _, reported in report)
    named = []
    for factor, reported in report:
        name = reported.name
        if uses[name] > 1:
            name = f"{name}[{factor}]"
        named.append((name, float(reported.value)))
    return named


def history_table(problem: Problem, rows: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    """A row for each accepted iterate: the optimizer's record, then the natural parameters."""
    records = []
    for row in rows:
        record = dict(row)
        theta = record.pop("theta")
        records.append(record | _all_values(problem, theta))
    return pd.DataFrame(records).set_index("iter")


def _all_values(problem: Problem, theta: Array) -> dict[str, float]:
    values = {}
    for term, own in zip(problem.terms, problem.slices):
        prefix = term.label if term.section is None else f"{term.label}:{term.section}"
        for name, value in _named_values(term, theta[own]):
            values[f"{prefix}:{name}"] = value
    return values


def covariance_table(estimate: Estimate, positions: Sequence[int]) -> pd.DataFrame:
    """Σ of one term, or the block diagonal of the sections of a residual."""
    problem = estimate.problem
    terms = [problem.terms[i] for i in positions]
    size = sum(term.shape[0] for term in terms)
    require_memory(24.0 * size**2, f"The covariance of {terms[0].label}", "Its parameters are in varcomp.")
    blocks = []
    for term, position in zip(terms, positions):
        theta = estimate.theta[problem.slices[position]]
        sigma = term.structure.at(theta).matrix()
        blocks.append(np.full(sigma.shape, np.nan) if estimate.is_unbounded(position) else sigma)
    matrix = linalg.block_diag(*blocks)
    labels = _coordinate_labels(terms)
    return pd.DataFrame(np.where(has_vanished(matrix), 0.0, matrix), labels, labels)


def correlation_table(covariance: pd.DataFrame) -> pd.DataFrame:
    deviations = np.sqrt(np.diag(covariance))
    return (covariance / np.outer(deviations, deviations)).clip(-1, 1)


def _coordinate_labels(terms: Sequence[Term]) -> pd.Index:
    if terms[0].section is None:
        return terms[0].structure.coordinates()
    pairs = [(term.section, label) for term in terms for label in term.structure.coordinates()]
    return pd.MultiIndex.from_tuples(pairs)
