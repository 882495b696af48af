"""Covariances that the user supplies through `covPar`, as the parameters θ of a model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array
from sommerpy.base.frames import as_pandas
from sommerpy.base.labels import in_order, keys, require_levels
from sommerpy.base.matrices import numbers
from sommerpy.base.messages import few
from sommerpy.covariance.carried import carried, is_same_factor
from sommerpy.covariance.factor import Factor
from sommerpy.covariance.roots import standardised
from sommerpy.covariance.shape import TINY
from sommerpy.design.build import Design
from sommerpy.design.problem import Problem, Term
from sommerpy.formula.arguments import as_list
from sommerpy.formula.identity import TermIdentity, find
from sommerpy.optimize.earlier import earlier_sections, same_terms, source_structure
from sommerpy.optimize.outcome import Estimate

AS_NUMBERS = "Give covPar as numbers, or estimate the covariances with start=."


def known_theta(design: Design, covPar: Any) -> Array:
    """θ from a list or a mapping of one number, matrix or vector for each term, or from a table of values."""
    table = design.vcParams
    terms = design.random + design.residual
    identities = [term.identity for term in design.random + design.residual[:1]]
    covPar = as_pandas(covPar)
    if isinstance(covPar, pd.DataFrame):
        theta = design.theta_from(_tabled(table, covPar, identities))
        return _checked(terms, _split(terms, theta))

    values = table["start"].to_numpy(dtype=float, copy=True)
    matrices = {}
    for label, value in _by_label(covPar, identities).items():
        rows = np.flatnonzero(table["term"] == label)
        names = table["parameter"].iloc[rows]
        who = f"covPar for {label}"
        if not isinstance(value, pd.DataFrame):
            value = numbers(who, in_order(who, value, names))
        has_sections = sum(term.label == label for term in terms) > 1
        if np.ndim(value) == 2 and not has_sections:
            matrices[label] = value
        elif np.ndim(value) <= 1 and np.size(value) == len(rows):
            values[rows] = value
        else:
            raise ValueError(
                f"{who} must be its {len(rows)} values in the order of vcParams ({few(names)}) or, outside dsumm, "
                f"its covariance matrix, but has the shape {np.shape(value)}."
            )
    parts = _split(terms, design.theta_from(values))
    for position, term in enumerate(terms):
        if term.label in matrices:
            parts[position] = _from_matrix(term, matrices[term.label])
    return _checked(terms, parts)


def carried_theta(problem: Problem, earlier: Problem, theta: Array, fill: bool = False) -> Array:
    """θ from an earlier fit with the same terms and structures. Its records and levels may differ, as in `carried`."""
    sources = [same_terms(term, earlier.random) for term in problem.random]
    is_same_residual = same_terms(problem.residual[0], earlier.residual[:1])
    sections = earlier_sections(problem.residual, earlier.residual) if is_same_residual else {}
    for term in problem.residual:
        if sections and term.section not in sections:
            raise ValueError(f"covPar for {term.label} has no section {term.section!r}. {AS_NUMBERS}")
        sources.append([len(earlier.random) + sections[term.section]] if sections else [])
    if absent := [term.label for term, found in zip(problem.terms, sources) if len(found) != 1]:
        raise ValueError(
            f"covPar is a fit without the terms {few(dict.fromkeys(absent))}. Write the terms as that fit does: "
            f"{few(dict.fromkeys(term.origin.text or term.label for term in earlier.terms), 12)}."
        )
    parts = []
    for term, (position,) in zip(problem.terms, sources):
        values = carried_values(term, earlier.terms[position], theta[earlier.slices[position]], fill)
        first_section = min(position, len(earlier.random))
        parts.append(_with_held(term, values, earlier.terms[first_section]))
    return np.concatenate(parts)


def spent_parameters(design: Design, earlier: Design, estimate: Estimate, of_family: int) -> int:
    """How many of the known parameters were estimated from these very records. They count in `aic` as they did.

    `of_family` is the number of a family's own parameters that came along.
    """
    if not np.array_equal(np.sort(design.response.values), np.sort(earlier.response.values)):
        return 0
    free = sum(not p.fixed for term in design.random + design.residual for p in term.structure.parameters)
    own = 0 if estimate.shifts is None else int(estimate.shifts.own.any(axis=1).sum())
    return min(estimate.dimension - own, free) + of_family


def carried_values(term: Term, source: Term, values: Array, fill: bool = False) -> Array:
    """The parameters at which a term has the covariance of its source, over its own levels."""
    structure = source_structure(term, source)
    factors = term.structure.factors
    if len(factors) != len(structure.factors):
        raise ValueError(f"covPar for {term.label} has another structure in section {term.section!r}. {AS_NUMBERS}")
    if all(map(is_same_factor, factors, structure.factors)):
        return values
    try:
        return carried(term.structure, structure, values, fill)
    except ValueError as error:
        raise ValueError(f"covPar for {term.label}: {error} {AS_NUMBERS}") from None


def _with_held(term: Term, values: Array, source: Term) -> Array:
    """What the model holds stays. A default that the earlier fit held too is that fit's, as it may follow the data."""
    structure = term.structure
    held_before = {p.name: p.start for p in source.structure.parameters if p.is_held}
    holds = np.array([p.is_held and (p.given or p.name not in held_before) for p in structure.parameters])
    for parameter, value, carries_scale in zip(structure.parameters, values, structure.scale_degrees()):
        is_held_in_both = parameter.is_held and held_before.get(parameter.name) == parameter.start
        if carries_scale and is_held_in_both and not _agree(value, parameter.start):
            raise ValueError(
                f"covPar for {term.label}: both models hold the variance of their first level at {parameter.start:g}, "
                f"but the level that is first here has {value:.6g} in that fit. {AS_NUMBERS}"
            )
    values = np.where(holds, structure.start, structure.at_held_variances(values))
    for factor, part in structure.split(values):
        if factor.needs_cone and any(p.is_held for p in factor.parameters) and _is_indefinite(factor, part):
            raise ValueError(f"covPar for {term.label} is no covariance with the entries that are held. {AS_NUMBERS}")
    return values


def _agree(value: float, held: float) -> bool:
    return bool(np.isclose(value, held, rtol=1e-6, atol=1e-12 * (held == 0)))


def _by_label(covPar: Any, terms: Sequence[TermIdentity]) -> dict[str, Any]:
    labels = [term.label for term in terms]
    if not isinstance(covPar, Mapping | pd.Series):
        if not isinstance(covPar, list | tuple | np.ndarray) or len(as_list(covPar)) != len(labels):
            raise ValueError(f"covPar must list one number or matrix for each of {few(labels, 9)}, the residual last.")
        return dict(zip(labels, as_list(covPar)))
    values = {}
    for key, value in covPar.items():
        label = labels[find(key, terms, "term")]
        if label in values:
            raise ValueError(f"covPar gives {label} twice, the second time as {key!r}. Keep one.")
        values[label] = value
    if absent := [label for label in labels if label not in values]:
        raise ValueError(f"covPar lacks the term {absent[0]!r}. The terms are {few(labels, 12)}.")
    return values


def _tabled(table: pd.DataFrame, given: pd.DataFrame, terms: Sequence[TermIdentity]) -> Array:
    if not {"term", "parameter", "value"} <= set(given.columns):
        raise ValueError("A covPar table needs the columns 'term', 'parameter' and 'value', named as in vcParams.")
    labels = {key: terms[find(key, terms)].label for key in given["term"].unique()}
    rows = pd.MultiIndex.from_arrays([given["term"].map(labels), given["parameter"]])
    wanted = pd.MultiIndex.from_frame(table[["term", "parameter"]])
    odd = rows[rows.duplicated()] if rows.has_duplicates else wanted.symmetric_difference(rows)
    if len(odd):
        raise ValueError(f"A covPar table needs one row for each row of vcParams. Check {few(odd)}.")
    return numbers("The value column of covPar", given["value"].set_axis(rows).reindex(wanted))


def _from_matrix(term: Term, matrix: Array | pd.DataFrame) -> Array:
    structure = term.structure
    who = f"covPar for {term.label}"
    if isinstance(matrix, pd.DataFrame) and not isinstance(matrix.index, pd.RangeIndex):
        labels = keys(structure.coordinates())
        rows = require_levels(labels, matrix.index, who, "coordinates")
        columns = require_levels(labels, matrix.columns, who, "coordinates")
        matrix = matrix.iloc[rows, columns]
    sigma = numbers(who, matrix)
    if sigma.shape != (structure.size, structure.size):
        raise ValueError(f"{who} must be {structure.size} × {structure.size}, over {few(structure.coordinates())}.")
    if (sigma.diagonal() >= 0).all():
        theta = structure.approximate(sigma)
        deviations = np.sqrt(sigma.diagonal() + 1e-20 * np.abs(sigma).max() + 1e10 * TINY)
        misfit = np.abs(structure.at(theta).matrix() - sigma)
        if (misfit <= 1e-8 * np.outer(deviations, deviations)).all():
            return theta
    raise ValueError(f"{who} is not a covariance of that structure. Give its values in the order of vcParams.")


def _split(terms: Sequence[Term], theta: Array) -> list[Array]:
    ends = np.cumsum([len(term.structure.parameters) for term in terms])
    return np.split(theta, ends[:-1])


def _checked(terms: Sequence[Term], parts: Sequence[Array]) -> Array:
    for term, part in zip(terms, parts):
        for factor, values in term.structure.split(part):
            if wrong := _invalid(factor, values):
                raise ValueError(f"covPar for {term.label} is not a valid covariance. Check {few(wrong)}.")
        for parameter, value in zip(term.structure.parameters, part):
            if parameter.is_held and not _agree(value, parameter.start):
                raise ValueError(
                    f"covPar for {term.label} gives {parameter.name} as {value:.6g}, but the model holds it at "
                    f"{parameter.start:.8g}, as a fixed value or as the dispersion. Give that value, or free it."
                )
    return np.concatenate(parts)


def _invalid(factor: Factor, values: Array) -> list[str]:
    outside = [
        parameter.name
        for parameter, value in zip(factor.parameters, values)
        if not (np.isfinite(value) and parameter.lower <= value <= parameter.upper)
    ]
    if outside or not factor.needs_cone:
        return outside
    return ["the matrix"] if _is_indefinite(factor, values) else []


def _is_indefinite(factor: Factor, values: Array) -> bool:
    K = factor.at(values).matrix()
    if factor.is_absolute:  # beside a held variance, a level in large units must hide nothing
        K, _ = standardised(K)
    return bool(np.linalg.eigvalsh(K + np.diag(1e-8 * K.diagonal()))[0] < -1e-14 * K.max())
