"""From a data frame and formulas to a `Design`: every check of the input, and everything a fit needs."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from sommerpy.base.arrays import Array, Matrix, Sparse
from sommerpy.base.frames import require_frame
from sommerpy.base.messages import ModelWarning
from sommerpy.covariance.structure import Structure
from sommerpy.design.fixed.formula import Response, parse_fixed
from sommerpy.design.fixed.matrix import FixedDesign
from sommerpy.design.functions import model_scope
from sommerpy.design.implied import GroupEffects, add_implied
from sommerpy.design.parameters import Parameters, declare, read_ties
from sommerpy.design.problem import Problem, Subset, Term
from sommerpy.design.records import MissingRule, Records, select_records
from sommerpy.design.roles import Roles
from sommerpy.design.scope import RowMatrix, naming
from sommerpy.design.slips.report import likely_slips
from sommerpy.design.table import ROW, Spans, Table
from sommerpy.design.terms.dispersion import Traits, with_dispersion
from sommerpy.design.terms.encoder import Encoder, variables_of
from sommerpy.design.terms.random import RandomTerm, random_terms
from sommerpy.design.terms.reach import needless_rows
from sommerpy.design.terms.reading import read_terms
from sommerpy.design.terms.recipes import Product, RandomRecipe, Recipe
from sommerpy.design.terms.residual import residual_terms
from sommerpy.design.weights import read_weight_matrix, vector_column, weight_root, zero_weights


@dataclass(frozen=True, eq=False, repr=False)
class Design:
    """A model bound to its data. Arrays over records cover the rows used, in the caller's order.

    Attributes
    ----------
    data
        A copy of the columns used, over all input rows. The caller's vectors have become columns of it.
    source
        The caller's frame, whose other columns may group the records later. Its values are not copied or pickled.
    context, arguments
        The outside values that the formulas name, and the other arguments of `build_design`, as `rebuild` uses them.
    used, reasons
        For each input row, whether it is used, and the first reason why not.
    notes
        The warnings that were issued.
    weights, weight_root
        The diagonal of W if it has nothing else, and U with W = U'U.
    random, residual
        The terms, with unweighted Z and released structures.
    encoders
        For each random term, its design on new data.
    groups
        By the position of a random term, the fixed effects of the unknown-parent groups of its `Gu`.
    """

    data: pd.DataFrame
    source: pd.DataFrame
    context: Mapping[str, Any]
    arguments: Mapping[str, Any]
    used: Array
    reasons: pd.Categorical
    notes: tuple[str, ...]
    response: Response
    offset: Array | None
    fixed: FixedDesign
    weights: Array | None
    weight_root: Sparse | None
    random: tuple[Term, ...]
    residual: tuple[Term, ...]
    parameters: Parameters
    encoders: tuple[Encoder, ...]
    groups: Mapping[int, GroupEffects]
    rotation: bool

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"source": pd.DataFrame()}

    @cached_property
    def index(self) -> pd.Index:
        """The caller's index of the rows used."""
        return self.data.index if self.used.all() else self.data.index[self.used]

    @property
    def records(self) -> pd.DataFrame:
        """The rows of `data` that are used, numbered from zero."""
        return self.data[self.used].reset_index(drop=True)

    @property
    def obsInfo(self) -> pd.DataFrame:
        return pd.DataFrame({"used": self.used, "reason": self.reasons}, self.data.index, copy=True)

    @property
    def declared(self) -> tuple[Structure, ...]:
        """The structures of the random and then the residual terms, in the coordinates of `vcParams`."""
        return self.parameters.declared

    @cached_property
    def vcParams(self) -> pd.DataFrame:
        return self.parameters.table()

    def theta_from(self, values: ArrayLike) -> Array:
        """The stacked working parameters, from one value for each row of `vcParams`."""
        structures = self.parameters.released(np.asarray(values, float))
        return np.concatenate([structure.start for structure in structures])

    def problem(self, y: Array | None = None, weights: Array | None = None) -> Problem:
        """The numerical problem. `y` replaces the response less its offset, and `weights` the diagonal weights.

        A W that is not diagonal becomes U' diag(weights) U.
        """
        U = self.weight_root
        if weights is not None:
            has_matrix_weights = U is not None and self.weights is None
            U = _diagonal(np.sqrt(weights)) @ U if has_matrix_weights else _diagonal(np.sqrt(weights))
        return self._unweighted(y).weighted(U)

    def problem_on(self, rows: Array, y: Array, X: Sparse) -> Subset:
        """The problem of y and X on a mask of the records used. Unlike `rebuild`, it keeps every level and basis."""
        subset = replace(self._unweighted(y), X=X).take(rows)
        if self.weight_root is None:
            return subset
        W = self.arguments["W"]
        U = self.weight_root[rows][:, rows] if W is None else weight_root(W, Table(self.records[rows]))
        return subset._replace(problem=subset.problem.weighted(U))

    def _unweighted(self, y: Array | None = None) -> Problem:
        if y is None:
            y = self.response.values if self.offset is None else self.response.values - self.offset
        ties = self.parameters.working_ties([term.structure for term in self.random + self.residual])
        return Problem(y, self.fixed.X, self.random, self.residual, ties)

    @property
    def offset_variables(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(_and_column(tuple(self.fixed.offset_variables), self.arguments["offset"])))

    def offset_of(self, newdata: pd.DataFrame) -> Array | float:
        """The offset of new records, which is NaN where they lack it."""
        in_formula = self.fixed.offset_of(newdata) if self.fixed.offsets else 0.0
        name = self.arguments["offset"]
        if name is None:
            return in_formula
        if name not in newdata.columns:
            raise ValueError(f"The model has an offset, so the new data need the column {name!r}. It may be zero.")
        return in_formula + Table(newdata).numbers(name)

    def rebuild(self, data: pd.DataFrame, **changes: Any) -> Design:
        """The same model on `data`, which is `self.data` with rows left out or values changed."""
        return build_design(data=data, is_rebuilt=True, **{"context": self.context, **self.arguments, **changes})


def build_design(
    fixed: str,
    data: pd.DataFrame,
    *,
    random: str | None = None,
    rcov: str | None = None,
    weights: str | ArrayLike | None = None,
    W: Matrix | None = None,
    vcc: Any = None,
    offset: str | ArrayLike | None = None,
    dispersion: float | Mapping[str, Any] | None = None,
    naMethodY: str = "exclude",
    naMethodX: str = "exclude",
    naMethodRandom: str = "exclude",
    naMethodR: str = "exclude",
    spans: Spans | None = None,
    beside: Sequence[str] = (),
    scores: bool = False,
    is_rebuilt: bool = False,
    context: Mapping[str, Any],
) -> Design:
    """Bind the formulas to the data. `MixedModel.from_formula` describes the arguments.

    `spans` are the ranges of `leg` and of splines that are not to be found from these records. `beside` names
    the columns that a family reads beside the response. They are kept in `data`, and no row is dropped for them.
    With `scores`, the response may be an ordered categorical. `dispersion` may be
    ``{"by": "trait", "held": {"ease": 1.0}}``, which gives each trait a residual variance and holds some. Data that
    a model `is_rebuilt` on may have lost levels that `at` names.

    >>> data = pd.DataFrame({"y": [3.1, 4.0, 2.2, 5.9], "env": list("abab"), "id": [7, 7, 9, 9]})
    >>> design = build_design("y ~ 1", data, random="~ vsm(dsm(env), ism(id))", context={})
    >>> design.vcParams["parameter"].tolist()
    ['sigma2', 'variance_ratio[b]', 'sigma2']
    """
    data = require_frame("data", data)
    if weights is not None and W is not None:
        raise ValueError("weights and W both give the precision of the records. Keep one.")
    scope = model_scope(data, context)
    scope.table.spans.update(spans or {})
    with naming("family"):
        if absent := [name for name in beside if name not in scope.table]:
            raise scope.no_column(absent[0])
    formula = parse_fixed(fixed, scope, beside)
    traits = Traits(**dispersion) if isinstance(dispersion, Mapping) else None
    recipes, residual = read_terms(random, traits.default_rcov if traits and rcov is None else rcov, scope)
    if dispersion is not None and not isinstance(dispersion, Mapping):
        residual = with_dispersion(residual, dispersion)
    weights = vector_column("weights", weights, scope)
    offset = vector_column("offset", offset, scope)

    needless = needless_rows([residual], scope.table)
    of_every_record = [name for name in (weights, traits.by if traits else None) if name is not None]
    needless = {name: rows for name, rows in needless.items() if name not in of_every_record}
    unread = {name: rows for name, rows in formula.needless_rows(scope.table).items() if name != offset}
    rules = [
        MissingRule("naMethodY", naMethodY, formula.response_columns),
        MissingRule("naMethodX", naMethodX, _and_column(formula.predictor_columns, offset), needless=unread),
        MissingRule(
            "naMethodRandom",
            naMethodRandom,
            _variables(recipes),
            _only_factors(recipes),
            needless_rows(recipes, scope.table),
        ),
        MissingRule("naMethodR", naMethodR, (*_variables([residual]), *of_every_record), needless=needless),
    ]
    weightless = None if weights is None else zero_weights(weights, scope.table)
    records = select_records(scope.table, rules[0], rules[1:], weightless)
    W = None if W is None else read_weight_matrix(W, scope, records.used)
    kept = _private_copy(scope.table, [*(name for rule in rules for name in rule.variables), *beside])
    frame = (kept if records.used.all() else kept[records.used]).reset_index(drop=True)
    response = formula.response(frame, scores)
    if not is_rebuilt:
        formula.require_reach(records.table)
    fixed_design = formula.reaching(records.table).design(frame)
    roles = Roles(fixed_design, recipes, residual)
    roles.refuse_ambiguous(records.table)

    built = [part for recipe in recipes for part in _random_terms(recipe, records)]
    with naming(residual.label):
        sections = list(residual_terms(residual, records.table))
        if traits:
            sections = list(traits.hold(sections, records.table))
    fixed_design, groups = add_implied(fixed_design, recipes, built, records.table)
    terms = [part.term for part in built] + sections
    vcc = read_ties(vcc)
    parameters = declare(terms, vcc, as_ratios=not (traits and traits.held))
    terms = [replace(term, structure=structure) for term, structure in zip(terms, parameters.released())]

    diagonal, U = _weights_and_root(weights, W, records.table)
    is_count = np.full(len(frame), scores or dispersion is not None or response.trials is not None)
    if traits:
        is_count = traits.held_records(records.table)
    notes = (*records.notes, *likely_slips(roles, formula.left, terms, records.table, is_count, beside))
    for note in notes:
        warnings.warn(note, ModelWarning, stacklevel=3)
    # A relationship gave its warnings when it was built.
    matrix_notes = [note for term in terms for note in term.relationship.notes]
    arguments = {
        "fixed": fixed,
        "random": random,
        "rcov": rcov,
        "weights": weights,
        "W": W,
        "vcc": vcc,
        "offset": offset,
        "dispersion": deepcopy(dispersion),
        "spans": scope.table.spans,
        "beside": tuple(beside),
        "scores": scores,
    }
    return Design(
        data=kept,
        source=data.copy(deep=False),
        context=scope.used,
        arguments=arguments | {rule.argument: rule.method for rule in rules},
        used=records.used,
        reasons=records.reasons,
        notes=tuple(dict.fromkeys([*notes, *matrix_notes])),
        response=response,
        offset=_total_offset(fixed_design.offset, offset, records.table),
        fixed=fixed_design,
        weights=diagonal,
        weight_root=U,
        random=tuple(terms[: len(built)]),
        residual=tuple(terms[len(built) :]),
        parameters=parameters,
        encoders=tuple(part.encoder for part in built),
        groups=groups,
        rotation=any(isinstance(recipe, Product) and recipe.rotation for recipe in recipes),
    )


def _weights_and_root(weights: str | None, W: RowMatrix | None, table: Table) -> tuple[Array | None, Sparse | None]:
    """The diagonal of W if it has nothing else, and U with W = U'U."""
    if W is not None:
        U = weight_root(W, table)
        is_diagonal = U.nnz == len(table)
        return U.diagonal() ** 2 if is_diagonal else None, U
    if weights is None:
        return None, None
    diagonal = table.numbers(weights).copy()
    return diagonal, _diagonal(np.sqrt(diagonal))


def _total_offset(in_formula: Array | None, column: str | None, table: Table) -> Array | None:
    if column is None:
        return in_formula
    return table.numbers(column) + (0.0 if in_formula is None else in_formula)


def _and_column(names: tuple[str, ...], column: str | None) -> tuple[str, ...]:
    return names if column is None else (*names, column)


def _diagonal(values: Array) -> Sparse:
    return sparse.diags_array(values, format="csr")


def _variables(recipes: Sequence[Recipe]) -> tuple[str, ...]:
    return variables_of(coding for recipe in recipes for coding in recipe.codings)


def _only_factors(recipes: Sequence[Recipe]) -> frozenset[str]:
    """The variables that are never read as numbers."""
    numeric = {name for recipe in recipes for coding in recipe.codings for name in coding.covariates}
    return frozenset(_variables(recipes)) - numeric


def _private_copy(table: Table, names: Sequence[str]) -> pd.DataFrame:
    wanted = dict.fromkeys([*names, ROW] if ROW in table else names)
    columns = {name: table.series(name).reset_index(drop=True) for name in wanted}
    return pd.DataFrame(columns, pd.RangeIndex(len(table)), copy=True).set_axis(table.frame.index.copy())


def _random_terms(recipe: RandomRecipe, records: Records) -> list[RandomTerm]:
    with naming(recipe.label):
        return list(random_terms(recipe, records))
