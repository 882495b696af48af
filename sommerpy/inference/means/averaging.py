"""From a classification to the matrix D of its means, by the rules of Welham et al. (2004).

    include  average  weights on a term's cells
    yes      no       one on the cell that matches the row
    yes      yes      equal over the cells that match the row
    no       yes      equal over all cells
    no       no       zero

Cells match a row if they can go with it, and under nesting they are weighted as in `grid`.
A fixed term's weights average its design rows over all columns, aliased or not, so they do not depend on the coding.
A spline surface has no cells, and is averaged over the plots: its polynomials and its smooth parts alike, since only
their sum has a meaning. Unknown-parent groups go with their term, and where it is left out, average over the records.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import compress
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from scipy import sparse

from sommerpy.base.arrays import Array, Sparse, indicators
from sommerpy.base.memory import require_memory
from sommerpy.base.messages import few
from sommerpy.design.build import Design
from sommerpy.design.fixed.matrix import Implied
from sommerpy.design.groups import written_out
from sommerpy.design.problem import Problem
from sommerpy.design.terms.encoder import Encoded, Encoder
from sommerpy.design.terms.new_levels import Unseen
from sommerpy.formula.identity import TermIdentity, TermKey, find
from sommerpy.inference.means.grid import Cells, MeansGrid
from sommerpy.inference.response.left_out import main_factors
from sommerpy.inference.response.priors import PriorRows

RuleChanges: TypeAlias = pd.DataFrame | Mapping[TermKey, tuple[bool, bool]] | None


class AveragingRule(NamedTuple):
    include: bool
    average: bool


class Weights(NamedTuple):
    """As in `Combination`, but `basis` is over all the fixed columns unless the means are observed ones."""

    mix: Sparse
    basis: Sparse
    random: dict[int, Sparse]
    unseen: dict[int, Unseen]
    reasons: Array


# The rules


def rules_table(grid: MeansGrid, changes: RuleChanges) -> pd.DataFrame:
    """The default rules with the caller's changes, for the fixed terms and then the random ones."""
    design = grid.design
    fixed = design.fixed.formula_terms
    rules = [_fixed_rule(grid, term.variables) for term in fixed] + _random_rules(grid)
    terms = [TermIdentity.of(term.label) for term in fixed] + [term.identity for term in design.random]
    labels = [term.label for term in terms]
    kinds = ["fixed"] * len(fixed) + ["random"] * len(design.random)
    for key, kind, rule in _read_changes(changes):
        i = _find_row(key, kind, terms, kinds)
        if i < len(fixed) and rule != rules[i] and (grid.observed or not fixed[i].variables):
            why = "its weight is always one"
            if grid.observed:
                why = "observed=True takes the fixed terms from the records"
            raise ValueError(f"Dtable cannot change the rule of {labels[i]}: {why}.")
        rules[i] = rule
    table = pd.DataFrame(rules, pd.Index(labels, name="term"), AveragingRule._fields, dtype=bool)
    return table.assign(type=kinds)[["type", *AveragingRule._fields]]


def _find_row(key: TermKey, kind: str | None, terms: list[TermIdentity], kinds: list[str]) -> int:
    """A position is that of a random term, as in `blups`."""
    if kind is None and not isinstance(key, str):
        kind = "random"
    rows = [i for i, own in enumerate(kinds) if kind in (None, own)]
    if sum(terms[i].label == key for i in rows) > 1:
        raise ValueError(f"{key!r} is both a fixed and a random term. Change its row of means.Dtable, and pass that.")
    return rows[find(key, [terms[i] for i in rows], f"{kind} term" if kind else "term")]


def _read_changes(changes: RuleChanges) -> Iterator[tuple[TermKey, str | None, AveragingRule]]:
    advice = "Dtable is a table like means.Dtable, or maps a term to its flags (include, average)"
    if isinstance(changes, pd.DataFrame) and set(AveragingRule._fields) <= set(changes):
        kinds = changes.get("type", [None] * len(changes))
        items = list(zip(changes.index, kinds, changes[list(AveragingRule._fields)].to_numpy()))
    elif isinstance(changes, Mapping | None):
        items = [(label, None, flags) for label, flags in (changes or {}).items()]
    else:
        raise ValueError(f"{advice}.")
    for label, kind, flags in items:
        if np.shape(flags) != (2,) or not all(isinstance(flag, bool | np.bool_) for flag in flags):
            raise ValueError(f"{advice}, such as (True, False), but {label} has {flags!r}.")
        yield label, kind, AveragingRule(*map(bool, flags))


def variables_in_use(design: Design, table: pd.DataFrame) -> set[str]:
    """Those of the fixed terms, and of the random terms that the rules let in."""
    enters = table.loc[table["type"] == "random", list(AveragingRule._fields)].any(axis=1)
    random = (encoder.variables for encoder in compress(design.encoders, enters))
    return {*design.fixed.factors, *design.fixed.covariates}.union(*random)


def _fixed_rule(grid: MeansGrid, variables: frozenset[str]) -> AveragingRule:
    include = not variables or grid.depends_on_row(variables)
    return AveragingRule(include, average=not variables <= grid.always_settled)


def _random_rules(grid: MeansGrid) -> list[AveragingRule]:
    encoders = grid.design.encoders
    touched = [set() if encoder.is_by_record else grid.settled & set(encoder.variables) for encoder in encoders]
    whole = [bool(names) and _keys(encoder) <= grid.settled for encoder, names in zip(encoders, touched)]
    in_fixed = set(grid.design.fixed.factors) | set(grid.design.fixed.covariates)
    in_whole_terms = [names for names, is_whole in zip(touched, whole) if is_whole]
    with_a_term = in_fixed.union(*in_whole_terms)
    without_a_term = set(grid.nesting.with_ancestors(set(grid.classify) - with_a_term)) - with_a_term
    rules = []
    for term, encoder, names, is_whole in zip(grid.design.random, encoders, touched, whole):
        main = set(encoder.main_variables)
        # Correlated coordinates hold a main effect, which no other term stands in for.
        holds_main = bool(main) and main <= names - in_fixed and not term.template.is_diagonal
        include = is_whole or holds_main or bool(names & without_a_term)
        if term.origin.is_surface:
            rules.append(AveragingRule(include=grid.depends_on_row(encoder.variables), average=True))
        else:
            rules.append(AveragingRule(include=include, average=include and not _keys(encoder) <= grid.always_settled))
    return rules


def _keys(encoder: Encoder) -> set[str]:
    """The variables that tell a term's cells apart."""
    return encoder.factors | encoder.coordinates


# The weights


def weights(grid: MeansGrid, table: pd.DataFrame) -> Weights:
    design = grid.design
    count = len(design.fixed.formula_terms)
    rules = [AveragingRule(*flags) for flags in table[list(AveragingRule._fields)].to_numpy()]
    random = {}
    unseen = {}
    cells = {}
    reasons = [np.full(len(grid.rows), None)]
    for i, (term, encoder, rule) in enumerate(zip(design.random, design.encoders, rules[count:])):
        if any(rule) and grid.observed and term.origin.is_surface:
            random[i] = grid.record_weights() @ term.Z
        elif any(rule):
            cells[i] = _random_cells(grid, encoder, rule)
            random[i], unseen[i], why = _random_weights(cells[i], encoder, term.Z)
            reasons.append(why)
    if grid.observed:
        mix = written_out(grid.record_weights() @ design.fixed.X)
        basis = sparse.eye_array(design.fixed.X.shape[1], format="csr")
    else:
        parts = list(_fixed_parts(grid, rules, cells))
        mix = sparse.hstack([indicators(part.keys, rows.shape[0]) for part, rows, _ in parts], format="csr")
        basis = sparse.block_diag([rows for _, rows, _ in parts], format="csr")
        reasons += [part.reasons(why) for part, _, why in parts]
    first = pd.notna(reasons).argmax(axis=0)
    first_reasons = np.asarray(reasons)[first, np.arange(len(grid.rows))]
    unseen = {i: new for i, new in unseen.items() if new.weights.nnz}
    return Weights(mix, basis, random, unseen, first_reasons)


def _require_one_cell(cells: Cells, rule: AveragingRule, label: str) -> Cells:
    if not rule.average and cells.records is None and np.diff(cells.weights.indptr).max() > 1:
        varying = [name for name in cells.frame if cells.frame[name].nunique() > 1]
        raise ValueError(
            f"Dtable includes {label} without averaging, but several of its cells ({few(varying)}) match each mean. "
            "Average it too, or choose one level of its other factors with levels=."
        )
    return cells


def _random_cells(grid: MeansGrid, encoder: Encoder, rule: AveragingRule, as_recorded: Sequence[str] = ()) -> Cells:
    factors = encoder.factors | (encoder.coordinates & set(grid.design.fixed.factors))
    free = [name for name in encoder.variables if name not in factors and name not in grid.chosen]
    carried = list(as_recorded)
    if encoder.is_by_record:
        carried += [name for name in encoder.variables if name not in factors]
    elif encoder.coordinates & set(free):
        carried += free
    cells = grid.cells(encoder.variables, factors, rule.include, carried if carried or encoder.is_by_record else None)
    return _require_one_cell(cells, rule, encoder.label)


def _encoded(cells: Cells, encoder: Encoder, Z: Sparse) -> Encoded:
    if cells.records is None:
        return encoder.rows(cells.frame)
    count = len(cells.records)
    return Encoded(Z[cells.records], Unseen.none(count), np.full(count, None))


def _random_weights(cells: Cells, encoder: Encoder, Z: Sparse) -> tuple[Sparse, Unseen, Array]:
    rows, unseen, missing = _encoded(cells, encoder, Z)
    rows = cells.weights @ rows
    unseen = unseen.averaged(cells.weights)
    size = 32.0 * sum(np.diff(part.indptr)[cells.keys].sum() for part in (rows, unseen.weights))
    require_memory(size, f"Averaging {encoder.label}", "Choose fewer levels, or leave the term out with Dtable.")
    return rows[cells.keys], unseen[cells.keys], cells.reasons(missing)


def left_out(grid: MeansGrid, table: pd.DataFrame, problem: Problem) -> tuple[list[PriorRows], Array]:
    """The variances of the random terms that the rules leave out, and for each row None or why one is not known.

    Each is averaged over the coordinates that can go with the row, and over the main levels of the records.
    """
    design = grid.design
    enters = table.loc[table["type"] == "random", list(AveragingRule._fields)].any(axis=1).to_numpy()
    priors = []
    reasons = np.full(len(grid.rows), None)
    for i in np.flatnonzero(~enters).tolist():
        encoder = design.encoders[i]
        cells = _random_cells(grid, encoder, AveragingRule(True, True), main_factors(encoder))
        Z, unseen, missing = _encoded(cells, encoder, design.random[i].Z)
        priors.append(PriorRows.of_design(problem, i, Z, unseen).averaged(cells.weights).take(cells.keys))
        reasons = np.where(pd.isna(reasons), cells.reasons(missing), reasons)
    return priors, reasons


def _fixed_parts(
    grid: MeansGrid, rules: list[AveragingRule], random: dict[int, Cells]
) -> Iterator[tuple[Cells, Sparse, Array]]:
    """In the order of the columns: each term's cells, its averaged rows, and what is wrong with any cell."""
    fixed = grid.design.fixed
    variables = [*fixed.factors, *fixed.covariates]
    if not fixed.formula_terms:
        yield grid.cells([], (), False), sparse.csr_array((1, 0)), np.array([None])
    for term, rule in zip(fixed.formula_terms, rules):
        if not any(rule):
            yield grid.cells([], (), False), sparse.csr_array((1, len(term.full_columns))), np.array([None])
            continue
        own = [name for name in variables if name in term.variables]
        cells = _require_one_cell(grid.cells(own, (), rule.include), rule, term.label)
        rows, why = fixed.formula_rows(cells.frame, term)
        yield cells, cells.weights @ rows, why
    for implied in fixed.implied:
        cells = random[implied.term] if implied.term in random else _implied_cells(grid, implied)
        encoded = implied.encoder.rows(cells.frame)
        yield cells, written_out(cells.weights @ encoded.Z @ implied.Q), encoded.missing


def _implied_cells(grid: MeansGrid, implied: Implied) -> Cells:
    encoder = implied.encoder
    if implied.term is None:
        return _random_cells(grid, encoder, AveragingRule(True, True))
    return grid.cells(encoder.variables, encoder.factors, True, encoder.main_variables)
