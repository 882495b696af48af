"""The best step for a quadratic model, within a box and cones of positive-semidefinite matrices.

    maximise g'x − ½ x'Hx    subject to    lower ≤ x ≤ upper,    S_c + Σ_j x_j B_cj ⪰ 0

The problem is convex and as small as the number of covariance parameters. Solving it exactly is what lets a fit land
on a zero variance or a singular matrix in one step, and leave again when the score points inward. A few guesses at the
active sides of the box usually settle it. Otherwise the method is primal-dual path following, with the direction of
Helmberg, Rendl, Vanderbei and Wolkowicz for the cones.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.linalg.cholesky import DenseCholesky

GAP = 1e-13  # the duality gap for each constraint at which the path ends
GUESSES = 15
SNAP = 1e-6  # a coordinate this near its bound, in standard errors, is on it


class MatrixBound(NamedTuple):
    """slack + Σ x[positions_j] basis_j ⪰ 0, which holds at x = 0, and strictly on the way to x[positions] = inside."""

    positions: Array
    slack: Array
    basis: Array
    inside: Array

    def at(self, x: Array) -> Array:
        return self.slack + self.change(x)

    def change(self, x: Array) -> Array:
        return (x[self.positions] @ self.flat_basis).reshape(self.slack.shape)

    @property
    def flat_basis(self) -> Array:
        return self.basis.reshape(len(self.positions), -1)


class PathState(NamedTuple):
    """A point of the primal-dual path, or a direction from one."""

    x: Array
    s: Array  # the slacks of the box
    y: Array  # their multipliers
    S: list[Array]  # the slack of each cone
    Y: list[Array]  # its multiplier

    def gap(self) -> float:
        return self.s @ self.y + sum(np.vdot(S, Y) for S, Y in zip(self.S, self.Y))

    def safe_length(self, step: PathState) -> float:
        """At most one, and just short of where a slack or a multiplier would reach its edge."""
        rates = [*(-step.s / self.s), *(-step.y / self.y)]
        rates += map(_fastest_loss, self.S, step.S)
        rates += map(_fastest_loss, self.Y, step.Y)
        return 1 / max(1.0, max(rates) / 0.99)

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
    if x is not None and all(np.linalg.eigvalsh(cone.at(x))[0] >= 0 for cone in cones):
        return x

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
    centring = 0.2
    for _ in range(100):
        mu = centring * state.gap() / constraints
        if mu < centring * GAP:
            break
        try:
            step = _newton_direction(H, g, box, cones, state, mu)
            length = state.safe_length(step)
        except np.linalg.LinAlgError:
            break  # rounding has ended the path, at a feasible point
        state = state.moved(step, length)
        centring = 0.02 if length > 0.9 else 0.3
    return state.x


def _newton_direction(
    H: Array, g: Array, box: Inequalities, cones: Sequence[MatrixBound], state: PathState, mu: float
) -> PathState:
    """Towards the point of the path at μ. With the slacks and multipliers eliminated, M dx = right."""
    s = state.s
    y = state.y
    M = H + np.diag(np.bincount(box.variable, y / s, len(g)))
    right = g - H @ state.x + np.bincount(box.variable, box.sign * mu / s, len(g))
    inverses = [np.linalg.inv(S) for S in state.S]
    for cone, S_inverse, Y in zip(cones, inverses, state.Y):
        coupling = (S_inverse @ cone.basis @ Y).reshape(len(cone.positions), -1)
        M[np.ix_(cone.positions, cone.positions)] += cone.flat_basis @ coupling.T
        right[cone.positions] += mu * cone.flat_basis @ S_inverse.ravel()

    dx = np.linalg.solve(M, right)
    ds = box.sign * dx[box.variable]
    dy = (mu - y * ds) / s - y
    dS = [cone.change(dx) for cone in cones]
    dY = []
    for S_inverse, change, Y in zip(inverses, dS, state.Y):
        target = mu * S_inverse - S_inverse @ change @ Y
        dY.append(_symmetric(target) - Y)
    return PathState(dx, ds, dy, dS, dY)


def _symmetric(matrix: Array) -> Array:
    return (matrix + matrix.T) / 2


def _fastest_loss(matrix: Array, change: Array) -> float:
    """The reciprocal of the step at which matrix + step · change turns singular."""
    whiten = np.linalg.inv(np.linalg.cholesky(matrix))
    return -np.linalg.eigvalsh(whiten @ change @ whiten.T)[0]
