"""The best step for a quadratic model, within a box and cones of positive-semidefinite matrices.

    maximise g'x − ½ x'Hx    subject to    lower ≤ x ≤ upper,    S_c + Σ_j x_j B_cj ⪰ 0

The problem is convex and as small as the number of covariance parameters. Solving it exactly is what lets a fit land
on a zero variance or a singular matrix in one step, and leave again when the score points inward. The method is
primal-dual path following, with the direction of Helmberg, Rendl, Vanderbei and Wolkowicz for the cones.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sommerpy.base.arrays import Array

GAP = 1e-13  # the duality gap for each constraint at which the path ends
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


def best_step(H: Array, g: Array, lower: Array, upper: Array, cones: Sequence[MatrixBound]) -> Array:
    """H is positive definite, with a diagonal near one."""
    x = np.linalg.solve(H, g)
    if ((lower <= x) & (x <= upper)).all() and all(np.linalg.eigvalsh(cone.at(x))[0] >= 0 for cone in cones):
        return x
    margin = np.minimum((upper - lower) / 10, 0.1)
    x = np.clip(np.zeros(len(g)), lower + margin, upper - margin)
    for cone in cones:
        x[cone.positions] = cone.inside / np.clip(np.linalg.norm(cone.inside), 1, 1e7)  # from afar the path may jam
    x = _follow_path(H, g, lower, upper, cones, x)
    to_lower, to_upper, pull = x - lower < SNAP, upper - x < SNAP, g - H @ x
    return np.where(to_lower & (pull < 0), lower, np.where(to_upper & (pull > 0), upper, x))


def _follow_path(H: Array, g: Array, lower: Array, upper: Array, cones: Sequence[MatrixBound], x: Array) -> Array:
    # The box as inequalities sign · x[index] ≥ limit, with slacks s and multipliers y; each cone has S and Y.
    index, sign = np.tile(np.arange(len(g)), 2), np.repeat([1.0, -1.0], len(g))
    limit = np.concatenate([lower, -upper])
    index, sign, limit = (part[np.isfinite(limit)] for part in (index, sign, limit))
    s, S = sign * x[index] - limit, [cone.at(x) for cone in cones]
    mu = 10 * max(np.abs(g - H @ x).max(), 1.0)
    y, Y = mu / s, [mu * np.linalg.pinv(part) for part in S]
    constraints, centring = len(s) + sum(map(len, S)), 0.2
    for _ in range(100):
        mu = centring * (s @ y + sum(np.vdot(*pair) for pair in zip(S, Y))) / constraints
        if mu < centring * GAP:
            break
        try:
            inverses = [np.linalg.inv(part) for part in S]
            M, right = (
                H + np.diag(np.bincount(index, y / s, len(g))),
                g - H @ x + np.bincount(index, sign * mu / s, len(g)),
            )
            for cone, inverse, dual in zip(cones, inverses, Y):
                coupling = (inverse @ cone.basis @ dual).reshape(len(cone.positions), -1)
                M[np.ix_(cone.positions, cone.positions)] += cone.flat_basis @ coupling.T
                right[cone.positions] += mu * cone.flat_basis @ inverse.ravel()
            dx = np.linalg.solve(M, right)
            ds, dS = sign * dx[index], [cone.change(dx) for cone in cones]
            dy = (mu - y * ds) / s - y
            dY = [
                _symmetric(mu * inverse - inverse @ change @ dual) - dual
                for inverse, change, dual in zip(inverses, dS, Y)
            ]
            rates = [*(-ds / s), *(-dy / y), *(_fastest_loss(*pair) for pair in zip(S + Y, dS + dY))]
        except np.linalg.LinAlgError:
            break  # rounding has ended the path, at a feasible point
        length = 1 / max(1.0, max(rates) / 0.99)
        x, s, y = x + length * dx, s + length * ds, y + length * dy
        S, Y = ([old + length * change for old, change in zip(*pair)] for pair in ((S, dS), (Y, dY)))
        centring = 0.02 if length > 0.9 else 0.3
    return x


def _symmetric(matrix: Array) -> Array:
    return (matrix + matrix.T) / 2


def _fastest_loss(matrix: Array, change: Array) -> float:
    """The reciprocal of the step at which matrix + step · change turns singular."""
    whiten = np.linalg.inv(np.linalg.cholesky(matrix))
    return -np.linalg.eigvalsh(whiten @ change @ whiten.T)[0]
