"""Starting from an earlier fit: of the same model, to resume it, or of another that shares some terms."""

from __future__ import annotations

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.control import Control
from sommerpy.design.build import Design
from sommerpy.design.problem import Problem, Term
from sommerpy.optimize.earlier import earlier_sections, same_parameters, same_terms, source_structure
from sommerpy.optimize.outcome import Estimate
from sommerpy.optimize.starts import default_start

INWARD = 0.05  # the share of the way to the default start by which a start leaves the boundary
LARGEST = 2000  # the most coordinates that are carried from one family to another, as a dense matrix


def warm_start(problem: Problem, design: Design, control: Control, earlier: Estimate, its_design: Design) -> Array:
    """θ from the earlier fit, with NaN for the terms about which it has nothing to say."""
    default = default_start(problem).theta
    theta = np.full(len(problem.parameters), np.nan)
    pairs = _random_pairs(design, its_design) | _residual_pairs(design, its_design)
    # EM cannot leave a boundary, and a changed model may have a saddle there. A fit that merely goes on stays put.
    resumes = _is_same_fit(problem, earlier.problem) and (earlier.converged or not control.blends)
    for position, old_position in pairs.items():
        term = problem.terms[position]
        part = problem.slices[position]
        source = earlier.problem.terms[old_position]
        values = earlier.theta[earlier.problem.slices[old_position]]
        if not same_parameters(term, source):
            theta[part] = _converted(term, default[part], source, values)
        elif not resumes and (_is_on_edge(earlier, old_position) or np.any(values == 0)):
            theta[part] = values + INWARD * (default[part] - values)
        else:
            theta[part] = values
        theta[part] = term.structure.at_held_variances(theta[part])
    return theta


def _is_on_edge(fit: Estimate, position: int) -> bool:
    status = fit.uncertainty.status[fit.problem.slices[position]]
    return bool(np.isin(status, ["boundary", "unestimable"]).any())


def _is_same_fit(problem: Problem, earlier: Problem) -> bool:
    if len(problem.terms) != len(earlier.terms) or problem.X.shape != earlier.X.shape:
        return False
    has_same_terms = all(same_terms(term, [source]) for term, source in zip(problem.terms, earlier.terms))
    sections = earlier_sections(problem.residual, earlier.residual)
    has_same_sections = {term.section for term in problem.residual} == sections.keys()
    return has_same_terms and has_same_sections and np.array_equal(problem.y, earlier.y)


def _random_pairs(design: Design, earlier: Design) -> dict[int, int]:
    """Terms pair off by their text, then by name, then by all their variables, and last by the main ones."""
    candidates = [[same_terms(term, earlier.random) for term in design.random]]
    for new, old in zip(_likenesses(design), _likenesses(earlier)):
        candidates.append([[j for j, other in enumerate(old) if other == own] for own in new])
    pairs: dict[int, int] = {}
    for by_one_rule in candidates:
        for position, alike in enumerate(by_one_rule):
            unpaired = [j for j in alike if j not in pairs.values()]
            if unpaired and position not in pairs:
                pairs[position] = unpaired[0]
    return pairs


def _likenesses(design: Design) -> list[list[object]]:
    """For each of the looser rules, what it compares of each random term."""
    known = [term.relationship.description for term in design.random]
    return [
        [term.label for term in design.random],
        [(set(encoder.variables), matrix) for encoder, matrix in zip(design.encoders, known)],
        [(set(encoder.main_variables), matrix) for encoder, matrix in zip(design.encoders, known)],
    ]


def _residual_pairs(design: Design, earlier: Design) -> dict[int, int]:
    """Residuals go by section, and one without sections serves them all."""
    sections = earlier_sections(design.residual, earlier.residual)
    pairs = {}
    for position, term in enumerate(design.residual, len(design.random)):
        source = sections.get(term.section, sections.get(None))
        if source is not None:
            pairs[position] = len(earlier.random) + source
    return pairs


def _converted(term: Term, default: Array, source: Term, values: Array) -> Array | float:
    """The parameters nearest to the source's Σ on the coordinates that the terms share, or else to its overall size."""
    structure = term.structure
    old = source.structure.at(values)
    if old.is_diagonal and any(factor.rank for factor in structure.factors):
        return np.nan  # loadings need correlations, which the pilot supplies
    is_small = max(structure.size, source.structure.size) <= LARGEST and source.structure.size > 1
    labels = source_structure(term, source).coordinates().astype(str) if is_small else None
    if labels is not None and labels.is_unique:
        rows = labels.get_indexer(structure.coordinates().astype(str))
        shared = rows >= 0
        if shared.any():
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
