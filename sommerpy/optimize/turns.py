"""Starts that turn or mirror the loadings of one year, or of any group of levels that shares few lines with the rest.

Within such a group, Λ and ΛO have the same likelihood for any orthogonal O. Only the shared lines choose between them,
and they may leave several maxima. Let line i have the value x_ai in level a, with the variance d_ai about λ_a'f_i. The
group and the rest each give its scores f_i an information J = Σ λλ' / d and a total h = Σ λx / d. Then roughly

    ℓ(O) = ½ Σ_i (b'Q⁻¹b − log|Q|),        Q = I / A_ii + O'J_group O + J_rest,        b = O'h_group + h_rest.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array, Sparse
from sommerpy.engines.base import scale_of
from sommerpy.optimize.likelihood import Point
from sommerpy.optimize.space import Space

FEW_SHARED = 30  # more lines than this leave no doubt
LEAST_TURN = 0.3  # relative to the loadings. A climb finds a shorter one by itself
MOST_LOSS = 2.0  # of ℓ(O), that a climb may well make up
SPREADS = (10.0, 0.2, 0.05)  # of the random search for O, round by round
DRAWS = 300


class Group(NamedTuple):
    """Some levels of a factor with loadings."""

    position: int
    axis: int
    levels: Array  # a mask
    shared: Array  # the lines that are recorded both in it and outside

    def turned(self, point: Point) -> Array | None:
        """The point's θ with the group's loadings at their best other orientation. None if that is much worse."""
        term = point.problem.terms[self.position]
        factor = term.structure.factors[self.axis]
        theta = point.theta.copy()
        own = theta[point.problem.slices[self.position]][term.structure.slices[self.axis]]
        loadings, specific = factor.loadings(own)  # type: ignore[misc]
        height = self._height(point, loadings, specific)
        turn = _best_turn(height, loadings[self.levels])
        before, after = height(np.array([np.eye(factor.rank), turn]))
        if after < before - MOST_LOSS or not _is_far(turn[None], loadings[self.levels])[0]:
            return None
        loadings[self.levels] = loadings[self.levels] @ turn
        own[:] = factor.from_loadings(loadings, specific)
        return theta

    def _height(self, point: Point, loadings: Array, specific: Array) -> Callable[[Array], Array]:
        """ℓ for a stack of O. An effect with the precision w from its records has the value x = û + Z'r / w."""
        term = point.problem.terms[self.position]
        scale = scale_of(point.covariances[self.position])
        precisions = term.Z.power(2).T @ (1 / point.evaluation.residual_variances())
        w, u, t = (
            table.reshape(term.shape)[:, self.shared]
            for table in (precisions, point.effects[self.position], term.totals(point.r))
        )
        variances = scale * term.relationship.variances[self.shared]
        shrinkage = 1 / (1 + w * np.outer(specific, variances))  # 1 / (w d)
        by_level_J = np.einsum("ai,ak,al->aikl", w * shrinkage, loadings, loadings)
        by_level_h = np.einsum("ai,ak->aik", (w * u + t) * shrinkage, loadings)[..., None]
        J_group, J_rest = by_level_J[self.levels].sum(axis=0), by_level_J[~self.levels].sum(axis=0)
        h_group, h_rest = by_level_h[self.levels].sum(axis=0), by_level_h[~self.levels].sum(axis=0)
        prior = np.eye(loadings.shape[1]) / np.maximum(variances, 1e-300)[:, None, None]

        def height(turns: Array) -> Array:
            O = turns[:, None]  # noqa: E741
            Q = prior + O.mT @ J_group @ O + J_rest
            b = O.mT @ h_group + h_rest
            return np.asarray(((b * np.linalg.solve(Q, b)).sum(axis=(2, 3)) - np.linalg.slogdet(Q)[1]).sum(axis=1) / 2)

        return height


def _is_far(turns: Array, loadings: Array) -> Array:
    return np.asarray(np.linalg.norm(loadings @ turns - loadings, axis=(1, 2)) > LEAST_TURN * np.linalg.norm(loadings))


def _best_turn(height: Callable[[Array], Array], loadings: Array) -> Array:
    """The highest of those far from I, and then the top of its own hill, which may lead back to I."""
    rng = np.random.default_rng(0)
    best = np.eye(loadings.shape[1])
    for spread in SPREADS:
        left, _, right = np.linalg.svd(best + spread * rng.normal(size=(DRAWS, *best.shape)))
        turns = left @ right
        is_allowed = _is_far(turns, loadings) | (spread < SPREADS[0])
        best = turns[np.argmax(np.where(is_allowed, height(turns), -np.inf))]
    return best


def loose_groups(space: Space) -> list[Group]:
    """The most weakly connected come first."""
    found = []
    for position, factor, at in space.problem.factors():
        term = space.problem.terms[position]
        if not factor.rank or factor.is_normalised or factor.size < term.shape[0] or not space.is_free[at].all():
            continue
        is_recorded = np.diff(term.by_column.indptr) > 0
        recorded = sparse.csr_array(is_recorded.reshape(term.shape), dtype=float)
        in_all = recorded.sum(axis=0)
        for levels in _clusters(recorded):
            in_group = levels @ recorded
            shared = np.flatnonzero((in_group > 0) & (in_group < in_all))
            if 0 < len(shared) <= min(FEW_SHARED, np.count_nonzero(in_group) / 2):
                found.append(Group(position, term.structure.factors.index(factor), levels, shared))
    return sorted(found, key=lambda group: len(group.shared))


def _clusters(recorded: Sparse) -> Iterator[Array]:
    """Each level, and each cluster of levels that have like lines. The last split of all has only one side."""
    from scipy.cluster import hierarchy

    q = recorded.shape[0]
    common = (recorded @ recorded.T).toarray()
    sizes = np.maximum(common.diagonal(), 1.0)
    distances = 1 - common / np.minimum.outer(sizes, sizes)
    joins = hierarchy.linkage(distances[np.triu_indices(q, 1)], "average")[:, :2].astype(int)
    groups = list(np.eye(q, dtype=bool))
    for left, right in joins[:-1]:
        groups.append(groups[left] | groups[right])
    del groups[joins[-1, 1]]
    yield from groups
