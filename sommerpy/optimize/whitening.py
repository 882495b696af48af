"""Climbing in uncorrelated coordinates, where those of an unstructured matrix are nearly collinear.

An intercept beside a calendar year is the usual case. Z(TΣ*T' ⊗ A)Z' is the same model with the design Z(T ⊗ I), and
T is chosen to make that design's coordinates orthogonal. The parameters then map back linearly, θ = Mθ*.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import prod

import numpy as np
from scipy import linalg, sparse

from sommerpy.base.arrays import Array, Sparse
from sommerpy.covariance.factor import Factor
from sommerpy.covariance.unstructured import Unstructured
from sommerpy.design.groups import GroupedMatrix
from sommerpy.design.problem import Problem, Term
from sommerpy.optimize.outcome import Estimate
from sommerpy.optimize.starts import default_start

# Least eigenvalues of the coordinates' cosines.
COLLINEAR = 1e-2
HOPELESS = 1e-10  # Σ itself would keep fewer than six digits


@dataclass(frozen=True, eq=False)
class Whitening:
    problem: Problem
    whitened: Problem
    M: Array
    effect_maps: dict[int, Sparse]  # by term, u = (T ⊗ I) u*

    @classmethod
    def find(cls, problem: Problem) -> Whitening | None:
        tied = [i for tie in problem.ties for i, _ in tie]
        terms = list(problem.random)
        X = problem.X
        maps = []
        effect_maps: dict[int, Sparse] = {}
        for position, factor, at in problem.factors():
            is_free = isinstance(factor, Unstructured) and not np.isin(at, tied).any()
            if position >= len(terms) or not is_free or any(p.fixed for p in factor.parameters):
                continue
            term = terms[position]
            axis = term.structure.factors.index(factor)
            T = _whitener(term, axis)
            if T is None:
                continue
            M = _parameter_map(factor, T)
            spread = _over_columns(term, axis, T, term.shape[1])
            terms[position] = _restated(term, axis, spread, M)
            X = _with_groups_restated(X, position, terms[position], axis, T)
            maps.append((at, M))
            effect_maps[position] = effect_maps[position] @ spread if position in effect_maps else spread
        if not maps:
            return None
        whole = np.eye(len(problem.parameters))
        for at, M in maps:
            whole[np.ix_(at, at)] = M
        return cls(problem, replace(problem, X=X, random=tuple(terms)), whole, effect_maps)

    def forward(self, theta: Array) -> Array:
        """θ*. What depends on a NaN, which asks for the default start, is NaN."""
        inverse = np.linalg.inv(self.M)
        is_default = (inverse != 0) @ np.isnan(theta)
        return np.where(is_default, np.nan, inverse @ np.nan_to_num(theta))

    def back(self, outcome: Estimate) -> Estimate:
        M = self.M
        effects = list(outcome.effects)
        for position, spread in self.effect_maps.items():
            effects[position] = spread @ effects[position]
        return replace(
            outcome,
            problem=self.problem,
            theta=M @ outcome.theta,
            effects=effects,
            uncertainty=outcome.uncertainty.mapped(M),
            sizes=default_start(self.problem).units,
            history=[{**row, "theta": M @ row["theta"]} for row in outcome.history],
            _point=None,
        )


def _whitener(term: Term, axis: int) -> Array | None:
    """T, upper triangular, for the levels of one factor. None if they are far enough from collinear."""
    if np.diff(term.Z.indptr).max() <= 1:
        return None
    sizes = term.structure.sizes
    faster = prod(sizes[axis + 1 :]) * term.shape[1]
    Z = term.Z.tocoo()
    level = Z.col // faster % sizes[axis]
    # A row for each record and each effect that it has, whatever the level.
    effect = Z.col - level * faster
    _, rows = np.unique(Z.row.astype(np.int64) * Z.shape[1] + effect, return_inverse=True)
    B = sparse.csr_array((Z.data, (rows, level)), (rows.max() + 1, sizes[axis]))
    gram = (B.T @ B).toarray()
    lengths = np.sqrt(gram.diagonal())
    if not lengths.all():
        return None
    cosines = gram / lengths / lengths[:, None]
    least = linalg.eigvalsh(cosines)[0]
    if least > COLLINEAR:
        return None
    if least < HOPELESS:
        raise ValueError(
            f"The columns of {term.structure.factors[axis].name} in {term.label} are collinear, or so nearly that no "
            "covariance matrix over them keeps its digits. Drop a column that repeats others, subtract a typical "
            "value from a covariate, or use leg(x, n) for a polynomial."
        )
    return linalg.inv(linalg.cholesky(cosines)) * lengths[0] / lengths[:, None]


def _parameter_map(factor: Factor, T: Array) -> Array:
    """A column for each parameter, with the entries of T ∂K T' in the parameters' order."""
    changes = T @ factor.at(factor.start).apply_derivatives(T.T)
    rows, columns = np.triu_indices(factor.size)
    return changes[:, rows, columns].T


def _over_columns(term: Term, axis: int, T: Array, levels: int) -> Sparse:
    sizes = term.structure.sizes
    slower = sparse.eye_array(prod(sizes[:axis]))
    faster = sparse.eye_array(prod(sizes[axis + 1 :]) * levels)
    return sparse.csr_array(sparse.kron(slower, sparse.kron(sparse.coo_array(T), faster)))


def _restated(term: Term, axis: int, spread: Sparse, M: Array) -> Term:
    factors = list(term.structure.factors)
    factor = factors[axis]
    if any(p.given for p in factor.parameters):
        factors[axis] = factor.starting_at(np.linalg.solve(M, factor.start))
    Z = term.Z @ spread
    Z.sort_indices()
    return replace(term, Z=Z, structure=replace(term.structure, factors=tuple(factors)))


def _with_groups_restated(X: Sparse, position: int, restated: Term, axis: int, T: Array) -> Sparse:
    """The same X, with the term's groups on its new design."""
    if not isinstance(X, GroupedMatrix):
        return X
    parts = list(X.parts)
    for k, part in enumerate(parts):
        if part.term == position:
            back = _over_columns(restated, axis, linalg.inv(T), len(part.pedigree.groups))
            parts[k] = part._replace(left=restated.Z, right=back @ part.right)
    return replace(X, parts=tuple(parts))
