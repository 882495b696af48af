"""Covariances that the user supplies through `covPar`, as the parameters θ of a model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array
from sommerpy.base.labels import keys, require_levels
from sommerpy.base.messages import few, suggestion
from sommerpy.covariance.arguments import in_order, numbers
from sommerpy.covariance.shape import TINY
from sommerpy.covariance.structure import Structure
from sommerpy.design.build import Design
from sommerpy.design.problem import Problem, Term
from sommerpy.formula.arguments import as_list


def known_theta(design: Design, covPar: Any) -> Array:
    """θ from a list or a mapping of one number, matrix or vector for each term, or from a table of values."""
    table, terms = design.vcParams, design.random + design.residual
    if isinstance(covPar, pd.DataFrame):
        return _checked(terms, design.theta_from(_tabled(table, covPar)))
    labels = list(dict.fromkeys(table["term"]))
    values, matrices = table["start"].to_numpy(dtype=float, copy=True), {}
    for label, value in zip(labels, _by_term(labels, covPar)):
        rows = np.flatnonzero(table["term"] == label)
        who = f"covPar for {label}"
        if not isinstance(value, pd.DataFrame):
            value = numbers(who, in_order(who, value, table["parameter"].iloc[rows]))
        if np.ndim(value) == 2 and sum(term.label == label for term in terms) == 1:
            matrices[label] = value
        elif np.ndim(value) <= 1 and np.size(value) == len(rows):
            values[rows] = value
        else:
            raise ValueError(
                f"{who} must be its {len(rows)} values in the order of vcParams "
                f"({few(table['parameter'].iloc[rows])}) or, outside dsumm, its covariance matrix, but has the shape "
                f"{np.shape(value)}."
            )
    parts = np.split(design.theta_from(values), np.cumsum([len(term.structure.parameters) for term in terms]))
    parts = [_from_matrix(t, matrices[t.label]) if t.label in matrices else part for t, part in zip(terms, parts)]
    return _checked(terms, np.concatenate(parts))


def carried_theta(problem: Problem, earlier: Problem, theta: Array) -> Array:
    """θ from an earlier fit with the same terms and structures. Its records and main levels may differ."""
    source = {(term.label, term.section): (term, theta[part]) for term, part in zip(earlier.terms, earlier.slices)}
    if absent := [term.label for term in problem.terms if (term.label, term.section) not in source]:
        raise ValueError(f"covPar is a fit without the terms {few(absent)}. Write the terms as that fit does.")
    parts = []
    for term in problem.terms:
        old, values = source[term.label, term.section]
        if _same_parameters(term.structure, old.structure):
            parts.append(values)
        else:
            labels = old.structure.coordinates()
            parts.append(_from_matrix(term, pd.DataFrame(old.structure.at(values).matrix(), labels, labels)))
    return np.concatenate(parts)


def _same_parameters(first: Structure, second: Structure) -> bool:
    return [(p.name, p.reference and p.fixed) for p in first.parameters] == [
        (p.name, p.reference and p.fixed) for p in second.parameters
    ]


def _by_term(labels: list[str], covPar: Any) -> Sequence[Any]:
    if isinstance(covPar, Mapping | pd.Series):
        for label in set(labels) ^ set(covPar.keys()):
            fault = "lacks the term" if label in labels else "names no term of the model in"
            raise ValueError(
                f"covPar {fault} {label!r}.{suggestion(label, set(labels) - {label})} The terms are {few(labels)}."
            )
        return [covPar[label] for label in labels]
    if not isinstance(covPar, list | tuple | np.ndarray) or len(as_list(covPar)) != len(labels):
        raise ValueError(f"covPar must list one number or matrix for each of {few(labels, 9)}, the residual last.")
    return as_list(covPar)


def _tabled(table: pd.DataFrame, given: pd.DataFrame) -> Array:
    if not {"term", "parameter", "value"} <= set(given.columns):
        raise ValueError("A covPar table needs the columns 'term', 'parameter' and 'value', named as in vcParams.")
    values, wanted = (
        given.set_index(["term", "parameter"])["value"],
        pd.MultiIndex.from_frame(table[["term", "parameter"]]),
    )
    if values.index.has_duplicates or len(odd := wanted.symmetric_difference(values.index)):
        odd = values.index[values.index.duplicated()] if values.index.has_duplicates else odd
        raise ValueError(f"A covPar table needs one row for each row of vcParams. Check {few(odd)}.")
    return numbers("The value column of covPar", values.reindex(wanted))


def _from_matrix(term: Term, matrix: Any) -> Array:
    structure, who = term.structure, f"covPar for {term.label}"
    if isinstance(matrix, pd.DataFrame) and not isinstance(matrix.index, pd.RangeIndex):
        labels = keys(structure.coordinates())
        rows, columns = (require_levels(labels, axis, who, "coordinates") for axis in (matrix.index, matrix.columns))
        matrix = matrix.iloc[rows, columns]
    sigma = numbers(who, matrix)
    if sigma.shape != (structure.size, structure.size):
        raise ValueError(f"{who} must be {structure.size} × {structure.size}, over {few(structure.coordinates())}.")
    theta = structure.approximate(sigma) if (sigma.diagonal() >= 0).all() else None
    deviations = np.sqrt(np.abs(sigma.diagonal()) + 1e-20 * np.abs(sigma).max() + 1e10 * TINY)
    if (
        theta is None
        or not (np.abs(structure.at(theta).matrix() - sigma) <= 1e-8 * np.outer(deviations, deviations)).all()
    ):
        raise ValueError(f"{who} is not a covariance of that structure. Give its values in the order of vcParams.")
    return theta


def _checked(terms: tuple[Term, ...], theta: Array) -> Array:
    first = 0
    for term in terms:
        for factor, values in term.structure.split(theta[first:]):
            wrong = [
                p.name for p, x in zip(factor.parameters, values) if not (p.lower <= x <= p.upper and np.isfinite(x))
            ]
            if not wrong and factor.needs_cone:
                K = factor.at(values).matrix()
                wrong = ["the matrix"] * int(np.linalg.eigvalsh(K + np.diag(1e-8 * K.diagonal()))[0] < -1e-14 * K.max())
            if wrong:
                raise ValueError(f"covPar for {term.label} is not a valid covariance. Check {few(wrong)}.")
        first += len(term.structure.parameters)
    return theta
