"""Predicting the records k of a fold from all the others.

Leaving them out is the same as giving each a fixed effect of its own. At the fitted variances those effects are

    e_k = (P_kk)⁻¹ (Py)_k,

and the model without the fold is the whole model fitted to y − e. With independent residuals, Xβ̂ + Zû is then
y_k − e_k. With correlated ones that would also predict the residual from its neighbours, so the model is solved for e.

If the other records leave Xv = 0 for some v, as when the fold holds a whole fixed level, P_kk is singular along X_k v.
Only contrasts at right angles to X_k v are predicted, and the rest is taken from the fold's own records.

Here P belongs to the unweighted records. With weights W = U'U it is U'PU of the engine's.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy import linalg, sparse

from sommerpy.base.arrays import Array, Sparse, panels
from sommerpy.control import Control
from sommerpy.design.aliasing import find_aliasing
from sommerpy.design.build import Design
from sommerpy.linalg.least_squares import LeastSquares
from sommerpy.optimize.estimate import estimate, evaluate
from sommerpy.results.mixed import MixedModelResults


class Shortcut:
    """The errors y − Xβ̂ − Zû of held-out records, from the factorisation of the whole fit."""

    def __init__(self, fit: MixedModelResults) -> None:
        self.fit = fit
        self.design = fit.design
        self.point = fit.estimate.point
        root = self.design.weight_root
        self.U = sparse.csc_array(sparse.eye_array(fit.nobs) if root is None else root)
        self.Py = self.U.T @ self.point.r
        self.diagonal_weights = self.U.nnz == fit.nobs

    def singly(self, records: Array) -> Array:
        """e for folds of one record. It is NaN where P_kk is so small that it may be zero."""
        evaluation = self.point.evaluation
        squares = self.U.power(2)
        if self.diagonal_weights:
            P = (squares.T @ evaluation.diagonals().P)[records]
        else:
            parts = panels(len(records), len(self.Py))
            P = np.concatenate([evaluation.quadratic_forms(self.U[:, records[part]].toarray()) for part in parts])
        precision = (squares.T @ (1 / evaluation.residual_variances()))[records]
        return self.Py[records] / np.where(1e-10 * precision < P, P, np.nan)

    def in_blocks(self, folds: Sequence[Array], unknowns: Sequence[Sparse]) -> list[Array]:
        """e for each fold, given its `unknown_directions`."""
        blocks = self.point.evaluation.sandwiches(sparse.csr_array(self.U[:, k]) for k in folds)
        effects = []
        for k, P, unknown in zip(folds, blocks, unknowns):
            if unknown.shape[1]:
                C = linalg.qr(unknown.toarray())[0][:, unknown.shape[1] :]
                effects.append(C @ linalg.cho_solve(linalg.cho_factor(C.T @ P @ C), C.T @ self.Py[k]))
            else:
                effects.append(linalg.cho_solve(linalg.cho_factor(P), self.Py[k]))
        return effects

    def errors(self, records: Array, fold: Array, e: Array) -> Array:
        """From e at these records, whose folds are numbered in `fold`."""
        evaluation = self.point.evaluation
        terms = self.fit.estimate.problem.random
        if self.diagonal_weights and evaluation.has_independent_residuals:
            return e
        column = np.unique(fold, return_inverse=True)[1]
        moves = self.U @ sparse.csc_array((e, (records, column)), (len(self.Py), column.max() + 1))
        errors = self.fit.resid.to_numpy()[records]
        height = max([len(self.Py), *(term.Z.shape[1] for term in terms)])
        for part in panels(moves.shape[1], height):
            r, b = evaluation.solve(moves[:, part].toarray())
            inside = np.flatnonzero((part[0] <= column) & (column <= part[-1]))
            effects = [term.prior_times(sigma, term.Z.T @ r) for term, sigma in zip(terms, self.point.covariances)]
            changes = _predictor(self.design, records[inside], b, effects)
            errors[inside] += changes[np.arange(len(inside)), column[inside] - part[0]]
        return errors


def _predictor(design: Design, records: Array, beta: Array, effects: Sequence[Array]) -> Array:
    return design.fixed.X[records] @ beta + sum(term.Z[records] @ u for term, u in zip(design.random, effects))


def unknown_directions(X: Sparse, fold: Array) -> Sparse:
    """X_k v, for a basis of the v about which the other records say nothing."""
    return sparse.csr_array(X[fold] @ find_aliasing(X[_others(X.shape[0], fold)]).null)


def contrasts_only(errors: Array, unknown: Sparse) -> tuple[Array, Array]:
    """The errors at right angles to the unknown directions, NaN where nothing is left, and which records that moves."""
    probe = np.random.default_rng(0).standard_normal(len(errors))
    errors, left = LeastSquares(unknown).residuals(np.column_stack([errors, probe])).T
    is_predicted = np.abs(left) > 1e-11
    is_moved = np.abs(probe - left) > 1e-11
    return np.where(is_predicted, errors, np.nan), is_moved


def refitted_errors(
    design: Design, fold: Array, reml: bool, control: Control, theta: Array, refit: bool
) -> tuple[Array, bool]:
    """The errors from a fit of the other records, at θ or starting from it, and whether that converged."""
    subset = design.problem_on(_others(len(design.index), fold))
    solve = estimate if refit else evaluate
    outcome = solve(subset.problem, reml, control, theta[subset.parameters])
    beta = np.zeros(len(subset.columns))
    beta[subset.columns] = outcome.beta
    y = design.response.values[fold] - (0.0 if design.offset is None else design.offset[fold])
    return y - _predictor(design, fold, beta, outcome.effects), outcome.converged


def _others(count: int, fold: Array) -> Array:
    others = np.ones(count, dtype=bool)
    others[fold] = False
    return others
