"""Starting from an earlier fit: of the same model, to resume it, or of another that shares some terms."""

from __future__ import annotations

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.control import Control
from sommerpy.covariance.structure import Structure
from sommerpy.design.build import Design
from sommerpy.design.problem import Problem, Term
from sommerpy.optimize.outcome import Estimate
from sommerpy.optimize.starts import default_start

INWARD = 0.05  # the share of the way to the default start by which a start leaves the boundary
LARGEST = 2000  # the most coordinates that are carried from one family to another, as a dense matrix


def warm_start(problem: Problem, design: Design, control: Control, earlier: Estimate, its_design: Design) -> Array:
    """θ from the earlier fit, with NaN for the terms about which it has nothing to say."""
    old, default, theta = earlier.problem, default_start(problem).theta, np.full(len(problem.parameters), np.nan)
    pairs = _matches(design, its_design)
    # EM cannot leave a boundary, and a changed model may have a saddle there. A fit that merely goes on stays put.
    resumes = _is_same_fit(problem, old) and (earlier.converged or not control.blends)
    for position, source in pairs.items():
        term, part, at = problem.terms[position], problem.slices[position], old.slices[source]
        if _signature(term.structure) == _signature(old.terms[source].structure):
            theta[part] = earlier.theta[at]
            if not resumes and (_is_on_edge(earlier, source) or np.any(earlier.theta[at] == 0)):
                theta[part] += INWARD * (default[part] - theta[part])
        else:
            theta[part] = _converted(term, default[part], old.terms[source], earlier.theta[at])
    return theta


def _is_on_edge(fit: Estimate, position: int) -> bool:
    return bool(np.isin(fit.uncertainty.status[fit.problem.slices[position]], ["boundary", "unestimable"]).any())


def _is_same_fit(first: Problem, second: Problem) -> bool:
    terms = [[(term.label, term.section) for term in problem.terms] for problem in (first, second)]
    return terms[0] == terms[1] and first.X.shape == second.X.shape and np.array_equal(first.y, second.y)


def _signature(structure: Structure) -> list[object]:
    """Equal for structures in which the same numbers mean the same."""
    return [(type(f), [(p.name, p.reference and p.fixed) for p in f.parameters]) for f in structure.factors]


def _matches(design: Design, earlier: Design) -> dict[int, int]:
    """Random terms pair off by label, then by all their variables, then by the main ones. Residuals go by section."""
    new, old = (
        [
            (term.label, (set(coded.variables), known), (coded.main_variables, known))
            for term, coded in zip(side.random, side.encoders)
            for known in [term.relationship.description]
        ]
        for side in (design, earlier)
    )
    pairs: dict[int, int] = {}
    for rule in range(3):
        for i, keys in enumerate(new):
            alike = [j for j, others in enumerate(old) if others[rule] == keys[rule] and j not in pairs.values()]
            if alike and i not in pairs:
                pairs[i] = alike[0]
    sections = {term.section: len(old) + j for j, term in enumerate(earlier.residual)}
    for i, term in enumerate(design.residual, len(new)):
        if (source := sections.get(term.section, sections.get(None))) is not None:
            pairs[i] = source
    return pairs


def _converted(term: Term, default: Array, source: Term, values: Array) -> Array | float:
    """The parameters nearest to the source's Σ on the coordinates that the terms share, or else to its overall size."""
    structure, old = term.structure, source.structure.at(values)
    if old.is_diagonal and any(factor.pilot() for factor in structure.factors):
        return np.nan  # loadings need correlations, which the pilot supplies
    small = max(structure.size, source.structure.size) <= LARGEST and source.structure.size > 1
    labels = source.structure.coordinates().astype(str) if small else None
    if labels is not None and labels.is_unique:
        rows = labels.get_indexer(structure.coordinates().astype(str))
        if (shared := rows >= 0).any():
            start = structure.at(default).matrix()
            sigma = start * np.outer(~shared, ~shared)
            sigma[np.ix_(shared, shared)] = old.matrix()[np.ix_(rows[shared], rows[shared])]
            return structure.approximate(sigma + INWARD * (start - sigma))
    ratio = _mean_variance(source, values) / _mean_variance(term, default)
    return default * (ratio + INWARD * (1 - ratio)) ** structure.scale_degrees()


def _mean_variance(term: Term, theta: Array) -> float:
    """What the term adds to the variance of a record that it reaches."""
    Z = term.Z
    total = Z.data**2 @ term.structure.at(theta).diagonal()[Z.indices // term.shape[1]]
    return total * term.relationship.typical_variance() / np.count_nonzero(np.diff(Z.indptr))
