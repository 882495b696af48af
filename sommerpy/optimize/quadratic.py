"""The best step for a quadratic model, within a box and cones of positive-semidefinite matrices.

    maximise g'x − ½ x'Hx    subject to    lower ≤ x ≤ upper,    S_c + Σ_j x_j B_cj ⪰ 0

The problem is convex and as small as the number of covariance parameters. Solving it exactly is what lets a fit land
on a zero variance or a singular matrix in one step, and leave again when the score points inward. A few guesses at the
active sides of the box usually settle it. Otherwise the method is primal-dual path following, with the direction of
Helmberg, Rendl, Vanderbei and Wolkowicz for the cones, and Mehrotra's predictor and corrector.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from sommerpy.base.arrays import Array, Matrix
from sommerpy.linalg.cholesky import DenseCholesky

GAP = 1e-13  # the duality gap for each constraint at which the path ends
STALLED_GAP = 1e-10  # below this, a step that does not halve the gap has met rounding
GUESSES = 15
WORTH_ELIMINATING = 50  # coordinates
SMALL_CONE = 8  # up to this order, a dense basis multiplies faster
SNAP = 1e-6  # a coordinate this near its bound, in standard errors, is on it


@dataclass(frozen=True, eq=False)
class MatrixBound:
    """slack + Σ x[positions_j] basis_j ⪰ 0, which holds at x = 0, and strictly on the way to x[positions] = inside."""

    positions: Array
    slack: Array
    basis: Array
    inside: Array

    def at(self, x: Array) -> Array:
        return self.slack + self.change(x)

    def change(self, x: Array) -> Array:
        return (x[self.positions] @ self.basis.reshape(len(self.positions), -1)).reshape(self.slack.shape)

    @cached_property
    def flat_basis(self) -> Matrix:
        flat = self.basis.reshape(len(self.positions), -1)
        return flat if len(self.slack) <= SMALL_CONE else sparse.csr_array(flat)

    @cached_property
    def _stacked(self) -> Array:
        """The basis as rows × (columns · members)."""
        return np.moveaxis(self.basis, 0, -1).reshape(len(self.slack), -1)

    def coupling(self, S_inverse: Array, Y: Array) -> Array:
        """tr(B_i S⁻¹ B_j Y) for each pair of the basis."""
        order = len(Y)
        left = (S_inverse @ self._stacked).reshape(order, order, -1)
        return self.flat_basis @ (Y @ left).reshape(order**2, -1)


class PathState(NamedTuple):
    """A point of the primal-dual path, or a direction from one."""

    x: Array
    s: Array  # the slacks of the box
    y: Array  # their multipliers
    S: list[Array]  # the slack of each cone
    Y: list[Array]  # its multiplier

    def gap(self) -> float:
        return self.s @ self.y + sum(np.vdot(S, Y) for S, Y in zip(self.S, self.Y))

    def safe_length(self, step: PathState, share: float = 0.99) -> float:
        """At most one, and this share of the way to where a slack or a multiplier would reach its edge."""
        rates = [float(np.max(np.append(-step.s / self.s, -step.y / self.y), initial=0.0))]
        rates += map(_fastest_loss, self.S, step.S)
        rates += map(_fastest_loss, self.Y, step.Y)
        return 1 / max(1.0, max(rates) / share)

    def moved(self, step: PathState, length: float) -> PathState:
        return PathState(
            x=self.x + length * step.x,
            s=self.s + length * step.s,
            y=self.y + length * step.y,
            S=[S + length * dS for S, dS in zip(self.S, step.S)],
            Y=[Y + length * dY for Y, dY in zip(self.Y, step.Y)],
        )


class Inequalities(NamedTuple):
    """The finite sides of a box, as sign · x[variable] ≥ limit."""

    variable: Array
    sign: Array
    limit: Array

    @classmethod
    def of_box(cls, lower: Array, upper: Array) -> Inequalities:
        variable = np.tile(np.arange(len(lower)), 2)
        sign = np.repeat([1.0, -1.0], len(lower))
        limit = np.concatenate([lower, -upper])
        finite = np.isfinite(limit)
        return cls(variable[finite], sign[finite], limit[finite])


def best_step(H: Array, g: Array, lower: Array, upper: Array, cones: Sequence[MatrixBound]) -> Array:
    """H is positive definite, with a diagonal near one."""
    x = _by_active_sets(H, g, lower, upper)
    # The path need only carry the constraints that some attempt has met, and their coordinates.
    carried = np.zeros(len(g), dtype=bool)
    binding: list[MatrixBound] = []
    while x is not None:
        broken = [cone for cone in cones if cone not in binding and np.linalg.eigvalsh(cone.at(x))[0] < 0]
        if not broken and np.all(carried | (lower <= x) & (x <= upper)):
            return x
        binding += broken
        carried |= (x <= lower) | (x >= upper)
        for cone in broken:
            carried[cone.positions] = True
        if np.count_nonzero(~carried) < WORTH_ELIMINATING:
            break
        x = _with_the_rest_free(H, g, lower, upper, binding, carried)
    return _by_path(H, g, lower, upper, cones)


def _with_the_rest_free(
    H: Array, g: Array, lower: Array, upper: Array, cones: Sequence[MatrixBound], carried: Array
) -> Array:
    """The maximum if only the `carried` coordinates are bound. The others are eliminated."""
    free = DenseCholesky(H[~carried][:, ~carried], overwrite=True)
    between = H[~carried][:, carried]
    reduced_H = H[carried][:, carried] - free.sandwich(between)
    reduced_g = g[carried] - free.solve(g[~carried]) @ between
    place = np.cumsum(carried) - 1
    renumbered = [replace(cone, positions=place[cone.positions]) for cone in cones]
    x = np.empty(len(g))
    x[carried] = _by_path(reduced_H, reduced_g, lower[carried], upper[carried], renumbered)
    x[~carried] = free.solve(g[~carried] - between @ x[carried])
    return x


def _by_path(H: Array, g: Array, lower: Array, upper: Array, cones: Sequence[MatrixBound]) -> Array:
    margin = np.minimum((upper - lower) / 10, 0.1)
    x = np.clip(np.zeros(len(g)), lower + margin, upper - margin)
    for cone in cones:
        distance = np.clip(np.linalg.norm(cone.inside), 1, 1e7)
        x[cone.positions] = cone.inside / distance  # from afar the path may jam
    x = _follow_path(H, g, Inequalities.of_box(lower, upper), cones, x)

    pull = g - H @ x
    on_lower = (x - lower < SNAP) & (pull < 0)
    on_upper = (upper - x < SNAP) & (pull > 0)
    return np.select([on_lower, on_upper], [lower, upper], x)


def _by_active_sets(H: Array, g: Array, lower: Array, upper: Array) -> Array | None:
    """The maximum within the box alone: hold what has left it, release what is pulled inward. None if that cycles."""
    on_lower = (lower >= 0) & (g < 0)
    on_upper = (upper <= 0) & (g > 0)
    for _ in range(GUESSES):
        free = ~(on_lower | on_upper)
        x = np.select([on_lower, on_upper], [lower, upper], 0.0)
        x[free] = DenseCholesky(H[np.ix_(free, free)], overwrite=True).solve((g - H @ x)[free])
        pull = g - H @ x
        to_lower = np.where(free, x < lower, on_lower & (pull <= 0))
        to_upper = np.where(free, x > upper, on_upper & (pull >= 0))
        if np.array_equal(to_lower, on_lower) and np.array_equal(to_upper, on_upper):
            return x
        on_lower, on_upper = to_lower, to_upper
    return None


def _follow_path(H: Array, g: Array, box: Inequalities, cones: Sequence[MatrixBound], x: Array) -> Array:
    """On the path, every slack times its multiplier is μ, which falls to zero."""
    mu = 10 * max(np.abs(g - H @ x).max(), 1.0)
    s = box.sign * x[box.variable] - box.limit
    S = [cone.at(x) for cone in cones]
    Y = [mu * np.linalg.pinv(slack) for slack in S]
    state = PathState(x, s, mu / s, S, Y)

    constraints = len(s) + sum(map(len, S))
    gap = np.inf
    for _ in range(100):
        before, gap = gap, state.gap()
        if gap < constraints * (GAP if 2 * gap < before else STALLED_GAP):
            break
        try:
            newton = NewtonSystem(H, g, box, cones, state)
            predictor = newton.direction(0.0)
            reach = state.safe_length(predictor)
            centring = max((state.moved(predictor, reach).gap() / gap) ** 2, 0.01)
            step = newton.direction(centring * gap / constraints, predictor if reach > 0.1 else None)
            state = state.moved(step, state.safe_length(step, 0.9 + 0.09 * reach))
        except np.linalg.LinAlgError:
            break  # rounding has ended the path, at a feasible point
    return state.x


class NewtonSystem:
    """With the slacks and multipliers eliminated, M dx = right. One factor of M serves every μ."""

    def __init__(self, H: Array, g: Array, box: Inequalities, cones: Sequence[MatrixBound], state: PathState) -> None:
        self.box = box
        self.cones = cones
        self.state = state
        self.pull = g - H @ state.x
        self.inverses = [np.linalg.inv(S) for S in state.S]
        M = H.copy()
        M[np.diag_indices(len(g))] += np.bincount(box.variable, state.y / state.s, len(g))
        for cone, S_inverse, Y in zip(cones, self.inverses, state.Y):
            M[np.ix_(cone.positions, cone.positions)] += cone.coupling(S_inverse, Y)
        *self.factor, is_singular = lapack.dgetrf(M.T, overwrite_a=True)
        if is_singular:
            raise np.linalg.LinAlgError("The Newton system is singular.")

    def direction(self, mu: float, predictor: PathState | None = None) -> PathState:
        """Towards the point of the path at μ. A predictor supplies the products of changes, which Newton drops."""
        box = self.box
        state = self.state
        aim = mu / state.s
        aims = [mu * S_inverse for S_inverse in self.inverses]
        if predictor is not None:
            aim -= predictor.s * predictor.y / state.s
            for cone_aim, S_inverse, change, dual in zip(aims, self.inverses, predictor.S, predictor.Y):
                cone_aim -= S_inverse @ change @ dual
        right = self.pull + np.bincount(box.variable, box.sign * aim, len(state.x))
        for cone, cone_aim in zip(self.cones, aims):
            right[cone.positions] += cone.flat_basis @ cone_aim.ravel()

        dx, _ = lapack.dgetrs(*self.factor, right, trans=1)
        ds = box.sign * dx[box.variable]
        dy = aim - state.y * ds / state.s - state.y
        dS = [cone.change(dx) for cone in self.cones]
        parts = zip(aims, self.inverses, dS, state.Y)
        dY = [_symmetric(cone_aim - S_inverse @ change @ Y) - Y for cone_aim, S_inverse, change, Y in parts]
        return PathState(dx, ds, dy, dS, dY)


def _symmetric(matrix: Array) -> Array:
    return (matrix + matrix.T) / 2


def _fastest_loss(matrix: Array, change: Array) -> float:
    """The reciprocal of the step at which matrix + step · change turns singular."""
    rates, _, failed = lapack.dsygv(change, matrix, jobz="N")
    if failed:
        raise np.linalg.LinAlgError("The matrix has left the cone.")
    return -rates[0]
