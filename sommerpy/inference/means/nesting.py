"""Which factors are nested in which, as the records show it.

    own labels      each level of the factor has records in one level of the parent: lines in families
    reused labels   the factor is in no term without the parent, and some of their cells are absent: env/rep
    a control       two factors fall into complete parts that share no level. The part is then the parent of both

A crossed table with gaps is none of these.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations, product
from math import prod

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from sommerpy.base.arrays import Array
from sommerpy.design.build import Design
from sommerpy.design.codings import Groups
from sommerpy.design.table import Table, recode


@dataclass(frozen=True, eq=False)
class Nesting:
    """Attributes
    ----------
    codes, used
        The factors' levels in every row of the data, −1 where missing, and the rows that are records of the fit.
    above
        For each nested factor, its parents and theirs.
    unnamed
        The parents that are no column of the data.
    """

    codes: pd.DataFrame = field(default_factory=pd.DataFrame)
    used: Array = field(default_factory=lambda: np.zeros(0, dtype=bool))
    above: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    unnamed: frozenset[str] = frozenset()

    def with_ancestors(self, names: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(other for name in names for other in (name, *self.above.get(name, ()))))

    @property
    def parents(self) -> dict[str, tuple[str, ...]]:
        """The nearest ones only."""
        return {
            name: tuple(parent for parent in above if not any(parent in self.above.get(other, ()) for other in above))
            for name, above in self.above.items()
        }

    def among(self, names: Collection[str]) -> Nesting:
        """Without the other factors. An unnamed parent stays if it holds two of these together."""
        kept = set(names) - self.unnamed
        kept |= {part for part in self.unnamed if sum(part in self.above.get(name, ()) for name in kept) > 1}
        above = {name: tuple(p for p in parents if p in kept) for name, parents in self.above.items() if name in kept}
        return replace(self, above={name: parents for name, parents in above.items() if parents})

    def cells(self, name: str) -> pd.DataFrame:
        """The combinations of a nested factor and its ancestors that have records."""
        rows = self.used & (self.codes[name] >= 0)
        return self.codes.loc[rows, self.with_ancestors([name])].drop_duplicates()

    def places(self, name: str) -> pd.DataFrame:
        """`cells`, and those of the levels without a response, where the data leave no doubt about them."""
        cells = self.cells(name)
        others = self.codes.loc[~self.used, cells.columns].drop_duplicates()
        others = others[(others >= 0).all(axis=1) & ~others[name].isin(cells[name])]
        return pd.concat([cells, others.drop_duplicates(name, keep=False)])


def find_nesting(
    design: Design, codes: pd.DataFrame, classify: Sequence[str], chosen: Collection[str], free: Collection[str]
) -> Nesting:
    """`codes` holds the factors in the order written, and any covariates of zeros and ones.

    The caller has `chosen` the levels of some, and has put levels of the `free` ones where no record is.
    """
    search = _Search(design, codes, classify, chosen)
    parts = search.add_controls()
    pairs = [(name, parent) for name, parent in search.with_own_labels() if name not in free]
    above: dict[str, list[str]] = {}
    for name, parent in pairs:
        _nest(above, name, parent, search.complete)
    settled = {*classify, *(parent for name in classify for parent in above.get(name, ()))}
    for name, parent in search.with_reused_labels():
        if name not in settled:
            _nest(above, name, parent, search.complete)
    in_order = {name: tuple(above[name]) for name in search.codes if name in above}
    return Nesting(search.codes, design.used, in_order, parts)


def _nest(above: dict[str, list[str]], name: str, parent: str, complete: Collection[str]) -> None:
    """Add a link, and all that follow from it through factors without gaps, unless it would close a circle."""
    if name in above.get(parent, ()):
        return
    gained = [parent, *above.get(parent, ())] if parent in complete else [parent]
    below = [other for other, parents in above.items() if name in parents and name in complete]
    for heir in (name, *below):
        above[heir] = list(dict.fromkeys([*above.get(heir, ()), *gained]))


class _Search:
    """The pairs (factor, parent) of each kind. `labels` may be nested, and the `complete` factors have no gaps."""

    def __init__(self, design: Design, codes: pd.DataFrame, classify: Sequence[str], chosen: Collection[str]) -> None:
        self.design = design
        self.classify = classify
        self.chosen = chosen
        self.codes = codes.copy()
        self.records = {name: codes[name].to_numpy()[design.used] for name in codes}
        self.sizes = {name: len(pd.unique(own[own >= 0])) for name, own in self.records.items()}
        fixed = design.fixed
        expressions = [factor.expression for factor in fixed.encoder.factors]
        # The x of C(x > 3) can hold other factors, but its values are not levels that could be nested.
        labels = {name for name in fixed.factors if any(own.holds_labels_of(name) for own in expressions)}
        self.labels = labels.union(*(encoder.factors for encoder in design.encoders))
        factors = self.labels | set(fixed.factors)
        self.complete = [name for name in codes if name in factors and self.records[name].min() >= 0]

    # Own labels

    def determines(self, name: str, other: str) -> bool:
        known = self.records[name] >= 0
        levels = self.records[name][known]
        others = self.records[other][known]
        example = np.empty(levels.max(initial=0) + 1, others.dtype)
        example[levels] = others
        # Records without a level are a group too, such as checks, and may be what connects the other's levels.
        connected = np.intersect1d(self.records[other][~known], others) if not known.all() else ()
        return np.array_equal(example[levels], others) and len(connected) < 2

    def with_own_labels(self) -> Iterator[tuple[str, str]]:
        """Of two factors that only rename each other, the later is nested in the earlier."""
        names = list(dict.fromkeys([*self.classify, *self.records]))
        for name, parent in product([name for name in reversed(names) if name in self.labels], names):
            if self._may_hold(parent, name) and self.determines(name, parent) and not self._is_crossed(name, parent):
                yield name, parent

    def _may_hold(self, parent: str, name: str) -> bool:
        if parent == name or self.sizes[parent] < 2:
            return False
        if parent not in self.complete and name not in self.classify:
            return False
        # The rows and columns of a field say where a plot lay, and no line belongs to them.
        terms = self.design.random + self.design.residual
        if any(parent in term.origin.axes and len(term.origin.axes) > 1 for term in terms):
            return False
        if self.sizes[name] < np.count_nonzero(self.records[name] >= 0):
            return True
        # With one record a level, a factor lies within any other. Then the model must give the other a part to play.
        fixed = self.design.fixed
        shares_a_term = any({name, parent} <= set(encoder.variables) for encoder in self.design.encoders)
        is_random = any(parent in encoder.variables for encoder in self.design.encoders)
        return shares_a_term or not is_random or parent in (*fixed.factors, *fixed.covariates, *self.chosen)

    def _is_crossed(self, name: str, parent: str) -> bool:
        """Whether the model predicts each level at every coordinate from its relatives, as in sparse testing."""
        for term, encoder in zip(self.design.random, self.design.encoders):
            if name not in encoder.main_variables or term.relationship.is_identity:
                continue
            shaping = zip(term.origin.shaping, term.template.shapes[1:])
            correlated = [other for columns, shape in shaping if not shape.is_diagonal for other in columns]
            if any(self.determines(parent, other) or self.determines(other, parent) for other in correlated):
                return True
        return False

    # Reused labels

    @cached_property
    def _terms(self) -> list[set[str]]:
        terms = [term.variables for term in self.design.fixed.formula_terms]
        terms += [frozenset(encoder.factors) for encoder in self.design.encoders]
        return [set(term.intersection(self.complete)) for term in terms]

    def _companions(self, name: str) -> set[str]:
        """The factors that are in every term that it is in."""
        return set(self.complete).intersection(*(term for term in self._terms if name in term)) - {name}

    def _only_counts_cells(self, name: str) -> bool:
        """Whether the factor has a term of unrelated cells, in which a label means nothing by itself."""
        if any(name in overlay.factors for overlay in self.design.fixed.overlays):
            return False
        for term, encoder in zip(self.design.random, self.design.encoders):
            is_overlay = any(isinstance(coding, Groups) and len(coding.members) > 1 for coding in encoder.codings)
            is_plain = len(encoder.members) == 1 and not is_overlay
            if name in encoder.factors and is_plain and term.relationship.is_identity and term.template.is_diagonal:
                return True
        return name in self.design.fixed.factors

    def with_reused_labels(self) -> Iterator[tuple[str, str]]:
        """Of two factors that are never apart, the later is nested in the earlier.

        Levels that the caller asks for by name are taken to be the same in every parent.
        """
        for position, name in enumerate(self.complete):
            if name not in self.labels or name in self.chosen or not self._only_counts_cells(name):
                continue
            companions = self._companions(name)
            # Without a term of its own, as in env:id alone, a classifying factor is one side of a table.
            margins = [term for term in self._terms if term <= companions]
            if companions.intersection(self.classify).difference(*margins):
                continue
            later_twins = {other for other in self.complete[position:] if name in self._companions(other)}
            parents = [other for other in self.complete if other in companions - later_twins]
            if parents and self._has_absent_cells([name, *parents]):
                yield from ((name, parent) for parent in parents)

    def _has_absent_cells(self, names: list[str]) -> bool:
        cells = pd.DataFrame({name: self.records[name] for name in names}).drop_duplicates()
        return len(cells) < prod(self.sizes[name] for name in names)

    # A control

    def add_controls(self) -> frozenset[str]:
        """Add a factor for the parts of each pair that has them, unless one is there. Return their names."""
        added = []
        # Where `at` does not reach, a factor has a level that stands for none, and that is no control.
        needless = self.design.fixed.needless_rows(Table(self.design.data))
        confined = {name for name, rows in needless.items() if rows.any()}
        labels = [name for name in self.complete if name in self.labels - confined]
        for a, b in combinations(labels, 2):
            if a not in self.design.fixed.factors or self.determines(a, b) or self.determines(b, a):
                continue
            part = _parts(self.records[a], self.records[b])
            if part is None:
                continue
            alike = [name for name in self.complete if self.sizes[name] == part.max() + 1]
            if not any(self.determines(a, name) and self.determines(b, name) for name in alike):
                added.append(f"the parts of {a}:{b}")
                codes = self.codes[a].to_numpy()
                self._add(added[-1], recode(np.where(codes < len(part), codes, -1), part))
        return frozenset(added)

    def _add(self, name: str, codes: Array) -> None:
        self.codes[name] = codes
        self.records[name] = codes[self.design.used]
        self.sizes[name] = codes.max() + 1
        self.complete.append(name)


def _parts(a: Array, b: Array) -> Array | None:
    """The part of each level of a, if the table is a factorial with single cells beside it, or is checks and entries.

    In the second, each factor has one level that stands for all those of the other. Any other table that falls apart
    is a disconnected design, whose parts cannot be compared.
    """
    table = sparse.csr_array((np.ones(len(a), dtype=bool), (a, b)))
    _, components = connected_components(sparse.block_array([[None, table], [table.T, None]]), directed=False)
    occurs = np.append(table.sum(axis=1), table.sum(axis=0)) > 0
    part = np.full(len(components), -1)
    part[occurs] = pd.factorize(components[occurs])[0]
    of_a, of_b = np.split(part, [table.shape[0]])
    heights = np.bincount(of_a[of_a >= 0])
    widths = np.bincount(of_b[of_b >= 0])
    if len(heights) < 2 or heights @ widths > table.nnz:
        return None
    has_controls = np.count_nonzero(heights * widths > 1) == 1
    is_augmented = np.all(np.minimum(heights, widths) == 1)
    return of_a if has_controls or is_augmented else None
