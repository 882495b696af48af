"""Records that the fixed effects can predict exactly, so that some effects have no finite estimate.

A record's *end* is −1 if its density keeps rising as η → −∞, as that of a zero does, +1 likewise upwards, and 0
otherwise. Along a direction d of β with

    end · x d ≥ 0 for every record,   and x d = 0 where the end is 0,

the likelihood never falls, whatever the random effects are (Albert and Anderson 1984; Geyer 2009). The separated
records are all those that some such d moves. Sums of directions are directions, so one d moves them all.

Records that are known to stand still confine d to their null space, in which the others are examined again.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array, Sparse
from sommerpy.base.messages import counted, few
from sommerpy.design.aliasing import Aliasing, null_space
from sommerpy.design.build import Design
from sommerpy.design.groups import written_out
from sommerpy.design.table import Table
from sommerpy.glmm.families import Observations
from sommerpy.glmm.families.part import Trait
from sommerpy.linalg.inequalities import examine, is_surely_balanced, signs_inside

SMALL = 2e6  # records × columns², up to which dense arithmetic is the quicker


@dataclass(frozen=True, eq=False)
class Separation:
    """Attributes
    ----------
    rows
        A mask of the separated records.
    ends
        Those of all the records.
    rest
        The null space N of the other records. Its columns `kept` span their rows of X.
    moves, inside
        end · x N for the separated records, and a c that makes all of these positive.
    """

    rows: Array
    ends: Array
    rest: Aliasing
    moves: Sparse
    inside: Array

    @property
    def direction(self) -> Array:
        """A d that moves each separated record towards its end by at least one, and no other record."""
        return self.rest.null @ self.inside / (self.moves @ self.inside).min()

    def limits(self, L: Sparse) -> Array:
        """For each row: 0 if the other records determine Lβ, ±inf if every direction sends it there, and else NaN."""
        along = self.rest.along_null(sparse.csr_array(L))
        is_moved = np.diff(along.indptr) > 0
        limits = np.zeros(len(is_moved))
        if is_moved.any():
            limits[is_moved] = np.inf * signs_inside(self.moves, self.inside, along[is_moved])
        return limits

    def over(self, basis: Sparse) -> Separation:
        """The same, for weights on these rows. What cancels between two of them is then known for rounding."""
        return replace(self, rest=replace(self.rest, null=sparse.csc_array(self.rest.along_null(basis))))

    def require_records(self, trait: Trait) -> None:
        """Refuse a trait of which no record is left to estimate anything from."""
        if self.rows[trait.rows].all():
            terms = [term.label for term in trait.design.fixed.terms if len(term.columns)]
            raise ValueError(
                f"Complete separation: the fixed effects ({few(terms)}) predict every value of {trait.name} "
                "exactly, so they have no finite estimates. Drop one of their terms, or make it random."
            )

    def note(self, design: Design) -> str:
        """The warning, which names the levels at fault and the effects that have no finite estimate."""
        names = np.array(design.fixed.names, dtype=object)
        names = names[~self.rest.estimable(sparse.eye_array(len(names), format="csr"))]
        causes = list(self._levels_at_an_end(design))
        cause = f"{design.response.name} is {', and '.join(causes[:4])}. So " if causes else ""
        advice = "Merge those levels with others, or make" if causes else "Simplify their term, or make"
        return (
            f"Separation: {cause}the fixed effects predict {counted(self.rows.sum(), 'record')} exactly (rows "
            f"{few(design.index[self.rows])}), which leaves {counted(len(names), 'effect')} infinite or undetermined "
            f"({few(names)}), with no meaningful error or test. {advice} the term random."
        )

    def _levels_at_an_end(self, design: Design) -> Iterator[str]:
        """Phrases for the levels, or else cells, whose records are all separated towards one end."""
        table = Table(design.records)
        unexplained = self.rows.copy()
        for names in _classifications(design):
            column = table.column(*names)
            for end in (-1, 1):
                is_mixed = np.append(np.zeros(len(column.values), dtype=bool), True)  # the last is for no level
                is_mixed[column.codes[~self.rows | (self.ends != end)]] = True
                rows = unexplained & ~is_mixed[column.codes]
                if rows.any():
                    levels = column.values[np.unique(column.codes[rows])]
                    yield (
                        f"{_value(design, rows, end)} in every record of {counted(len(levels), 'level')} of "
                        f"{':'.join(names)} ({few(levels)})"
                    )
                    unexplained &= ~rows


def separation_of(design: Design, records: Observations) -> Separation | None:
    """That of a model's records. It is an error if nothing is left of a trait."""
    found = find_separation(design.fixed.X, records.ends)
    if found is not None:
        for trait in records.sources:
            found.require_records(trait)
    return found


def find_separation(X: Sparse, ends: Array) -> Separation | None:
    """X has full column rank.

    >>> X = sparse.csr_array([[1.0, 0], [1, 0], [1, 1], [1, 1]])
    >>> found = find_separation(X, np.array([-1, -1, -1, 1]))
    >>> found.rows, found.limits(sparse.csr_array([[1.0, 0], [0, 1], [1, 1]]))
    (array([ True,  True, False, False]), array([-inf,  inf,   0.]))
    """
    ends = np.asarray(ends, dtype=float)
    still = ends == 0
    if still.all() or not X.shape[1]:
        return None
    X = sparse.csr_array(written_out(X))
    if _is_plainly_unseparated(X, ends):
        return None
    while not still.all():
        rest = null_space(X[still])
        if rest.kept.all():
            break
        others = np.flatnonzero(~still)
        moves = rest.along_null(sparse.diags_array(ends[others]) @ X[others])
        can_move = np.diff(moves.indptr) > 0
        still[others[~can_move]] = True
        if can_move.any():
            moves = moves[can_move]
            balanced, inside = examine(moves)
            if not balanced.any():
                return Separation(~still, ends, rest, moves, inside)
            still[others[can_move][balanced]] = True
    return None


def _is_plainly_unseparated(X: Sparse, ends: Array) -> bool:
    if X.shape[0] * X.shape[1] ** 2 > SMALL:
        return False
    rows = X.toarray()
    return is_surely_balanced(np.vstack([rows[ends >= 0], -rows[ends <= 0]]))


def _classifications(design: Design) -> list[tuple[str, ...]]:
    """The columns of each fixed term that has only factors, the shortest first."""
    expressions = [factor.expression for factor in design.fixed.encoder.factors if factor.levels is not None]
    factors = dict.fromkeys(name for one in expressions for name in one.columns if one.holds_labels_of(name))
    terms = [term.variables for term in design.fixed.formula_terms if term.variables <= factors.keys()]
    return [tuple(name for name in factors if name in term) for term in sorted(terms, key=len) if term]


def _value(design: Design, rows: Array, end: int) -> str:
    response = design.response
    values = np.unique(response.values[rows])
    if len(values) > 1:
        return f"at its {'lower' if end < 0 else 'upper'} limit"
    return f"{values[0]:g}" if response.classes is None else few(response.classes[values.astype(int)])
