"""Starts for a field beside a nugget, whose likelihood has a maximum at a short range and another at a long one.

At the first the field stands in for the nugget. At the second it is a smooth trend, and stands in for the effects of
rows, columns and blocks. Each section of a series makes that choice for itself.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.design.problem import Term
from sommerpy.optimize.likelihood import Point
from sommerpy.optimize.space import Space

DISPLACED = 0.1  # the share of its default start that a term keeps where the field stands in for it


def range_starts(space: Space) -> Iterator[Array]:
    """φ at a short and at a long range. None unless the model has a field and a nugget."""
    terms = space.problem.terms
    at = [k for k, p in enumerate(space.parameters) if p.reach]
    fields = set(space.term_of[at])
    nuggets = {position for position, term in enumerate(terms) if position not in fields and _is_nugget(term)}
    if not fields or not nuggets:
        return
    short, long = np.transpose([space.parameters[k].reach for k in at])
    others = set(range(len(terms))) - fields - nuggets
    for reach, displaced in [(short, nuggets), (long, others)]:
        phi = space.phi(space.anchor)
        phi[at] = reach
        shrunk = np.isin(space.term_of, list(displaced))
        phi[shrunk] *= DISPLACED ** space.degrees[shrunk]
        yield phi


def _is_nugget(term: Term) -> bool:
    """Whether most of its records have an effect to themselves, as unreplicated lines do."""
    if any(p.reach for p in term.structure.parameters) or not term.Z.nnz:
        return False
    records = np.bincount(term.Z.indices)[term.Z.indices]
    return bool(np.mean(records == 1) > 0.5) and np.diff(term.Z.indptr).max() == 1


def best_by_section(space: Space, best: Point, tops: list[Array]) -> Array | None:
    """The best φ, with each section's own parameters taken from whichever top suits it. None if none is changed."""
    if len(space.problem.residual) < 2 or len(tops) < 2:
        return None
    section_of = _sections(space)
    phi = space.phi(best.theta)
    llf = best.llf
    for section in np.unique(section_of[section_of >= 0]):
        own = section_of == section
        for top in tops:
            trial = np.where(own, top, phi)
            if np.allclose(trial / space.units, phi / space.units, atol=0.05):
                continue
            try:
                found = best.likelihood.at(space.theta(trial)).llf
            except np.linalg.LinAlgError:
                continue
            if found > llf + 1e-3:
                phi = trial
                llf = found
    return phi if llf > best.llf else None


def _sections(space: Space) -> Array:
    """For each coordinate, the one section of the residual whose records it affects, or −1."""
    problem = space.problem
    of_record = np.zeros(len(problem.y), dtype=int)
    for number, term in enumerate(problem.residual):
        of_record[np.diff(term.Z.indptr) > 0] = number
    sections = np.full(len(problem.parameters), -1)
    for position, factor, at in problem.factors():
        term = problem.terms[position]
        axis = term.structure.factors.index(factor)
        of_entry = np.repeat(of_record, np.diff(term.Z.indptr))
        level = np.unravel_index(term.Z.indices // term.shape[1], term.structure.sizes)[axis]
        is_diagonal = term.template.shapes[axis].is_diagonal
        for i, parameter in zip(at, factor.parameters):
            reached = of_entry[level == parameter.units[0][0]] if is_diagonal and parameter.units else of_entry
            if reached.size and reached.min() == reached.max():
                sections[i] = reached[0]
    return sections[space.leaders]
