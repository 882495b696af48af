"""Predicting the records k of a fold from all the others.

Leaving them out is the same as giving each a fixed effect of its own. At the fitted variances those effects are

    e_k = (P_kk)⁻¹ (Py)_k,

and the model without the fold is the whole model fitted to y − e. With independent residuals, Xβ̂ + Zû is then
y_k − e_k. With correlated ones that would also predict the residual from its neighbours, so the model is solved for e.
Either way the fold lowers β̂ by Δ = ΦX'V⁻¹e.

If the other records leave Xv = 0 for some v, as when the fold holds a whole fixed level, P_kk is singular along X_k v.
Only contrasts at right angles to X_k v are predicted, and the rest is taken from the fold's own records.

Here P belongs to the unweighted records. With weights W = U'U it is U'PU of the engine's.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from sommerpy.base.arrays import Array, Sparse, members, panels, unit_columns
from sommerpy.base.messages import ConvergenceWarning, ModelWarning, few
from sommerpy.breeding.folds import Fold, Folds
from sommerpy.breeding.parallel import Failure, failure_report, run_all
from sommerpy.breeding.untested import folds_with_untested, from_tested, untested_levels
from sommerpy.control import Control
from sommerpy.design.aliasing import find_aliasing
from sommerpy.design.build import Design
from sommerpy.design.problem import Problem
from sommerpy.linalg.least_squares import LeastSquares
from sommerpy.linalg.threads import blas_threads
from sommerpy.optimize.estimate import estimate, evaluate
from sommerpy.optimize.outcome import Estimate
from sommerpy.optimize.supplied import carried_theta

LARGEST_BLOCK = 2e7  # records of a fold × all records. Beyond it one more factorisation costs less than P's columns.


class Predicted(NamedTuple):
    """For each held-out record, from the β̂ and û of its training records."""

    error: Array  # y − Xβ̂ − Zû
    random: Array  # Zû
    drift: Array  # by how much the training records' mean of Xβ̂ exceeds that with the whole fit's β̂


class Trained(NamedTuple):
    predicted: Predicted
    theta: Array
    converged: bool


class HeldOut(NamedTuple):
    """Every record, as predicted without its fold.

    Attributes
    ----------
    contrast
        Marks the records of which only differences are predicted.
    thetas
        By the code of each fold, the θ that was estimated without it, if any was.
    """

    predicted: Predicted
    contrast: Array
    thetas: Mapping[int, Array]


@dataclass(frozen=True, eq=False)
class Learner:
    """The terms and weights of a design at θ, with a response y, less any offset, and fixed effects X."""

    design: Design
    y: Array
    X: Sparse
    theta: Array
    reml: bool
    control: Control

    def whole(self) -> Estimate:
        subset = self.design.problem_on(np.ones(len(self.y), dtype=bool), self.y, self.X)
        return evaluate(subset.problem, self.reml, self.control, self.theta)

    def train(self, fold: Fold, whole_beta: Array, theta: Array, refit: bool) -> Trained:
        """Fit the training records, at θ or starting from it, and predict the test records."""
        subset = self.design.problem_on(fold.train, self.y, self.X)
        start = theta[subset.parameters]
        if not refit:
            outcome = evaluate(subset.problem, self.reml, self.control, start)
            converged = outcome.converged
        elif any(untested_levels(term, fold.train) for term in self.design.random + self.design.residual):
            outcome, converged = self._refit_on_tested_levels(subset.problem, fold.train)
        else:
            outcome = estimate(subset.problem, self.reml, self.control, start)
            converged = outcome.converged
        theta = theta.copy()
        theta[subset.parameters] = outcome.theta

        beta = np.zeros(len(subset.columns))
        beta[subset.columns] = outcome.beta
        parts = zip(self.design.random, subset.problem.covariances(outcome.theta), outcome.effects)
        effects = [from_tested(term, sigma, u, fold.train) for term, sigma, u in parts]
        random = self.random_part(fold.test, effects, len(fold.test))
        error = self.y[fold.test] - self.X[fold.test] @ beta - random
        drift = np.mean(self.X[fold.train] @ (beta - whole_beta))
        return Trained(Predicted(error, random, np.full(len(error), drift)), theta, converged)

    def _refit_on_tested_levels(self, problem: Problem, train: Array) -> tuple[Estimate, bool]:
        """The parameters of the other levels cannot be estimated, and any valid ones will do."""
        rows = np.flatnonzero(self.design.used)[train]
        smaller = estimate(self.design.rebuild(self.design.data.iloc[rows]).problem(), self.reml, self.control)
        theta = carried_theta(problem, smaller.problem, smaller.theta, fill=True)
        return evaluate(problem, self.reml, self.control, theta), smaller.converged

    def random_part(self, records: Array, effects: Sequence[Array], shape: int | tuple[int, int]) -> Array:
        """Zu at these records."""
        return sum((term.Z[records] @ u for term, u in zip(self.design.random, effects)), np.zeros(shape))


def hold_out(
    learner: Learner,
    whole: Estimate,
    folds: Folds,
    n_jobs: int | None,
    refit: bool = False,
    thetas: Mapping[int, Array] | None = None,
) -> HeldOut:
    """Predict each fold, by the cheaper way. A record that is in none has NaN. `thetas` are as in `HeldOut`."""
    thetas = thetas or {}
    count = len(learner.y)
    sizes = np.bincount(folds.codes + 1)[folds.codes + 1]
    is_large = (sizes > 1) & (sizes * float(count) > LARGEST_BLOCK)
    has_untested = np.isin(folds.codes, folds_with_untested(learner.design.random, folds.codes))
    is_trained = is_large | has_untested | (refit or bool(thetas or folds.train) or not whole.route.is_exact)

    values = np.full((len(Predicted._fields), count), np.nan)
    unknowns: list[tuple[Array, Sparse]] = []
    if not is_trained.all():
        with blas_threads(whole.route.flops):
            values[:, ~is_trained], unknowns = Shortcut(learner, whole).predict(np.where(is_trained, -1, folds.codes))
    tests = {int(folds.codes[k[0]]): k for k in members(np.where(is_trained, folds.codes, -1))}
    pairs = {code: folds.fold(k) for code, k in tests.items()}
    tasks = {folds.values[code]: (fold, whole.beta, thetas.get(code, learner.theta)) for code, fold in pairs.items()}
    trained = _train_all(learner, tasks, refit, n_jobs, may_start_late=refit and bool(folds.train))
    outcomes = {code: trained[folds.values[code]] for code in pairs if folds.values[code] in trained}
    for code, outcome in outcomes.items():
        fold = pairs[code]
        values[:, fold.test] = outcome.predicted
        unknowns.append((fold.test, unknown_directions(learner.X, fold)))

    predicted = Predicted(*values)
    contrast = np.zeros(count, dtype=bool)
    for k, unknown in unknowns:
        if unknown.shape[1]:
            predicted.error[k], contrast[k] = contrasts_only(predicted.error[k], unknown)
    return HeldOut(predicted, contrast, {code: outcome.theta for code, outcome in outcomes.items() if refit})


def _train_all(
    learner: Learner,
    tasks: Mapping[object, tuple[Fold, Array, Array]],
    refit: bool,
    n_jobs: int | None,
    may_start_late: bool,
) -> dict[object, Trained]:
    """`Learner.train` for each fold, by name. Going forward, the first years may be too few for the model."""
    if not tasks:
        return {}
    outcomes = dict(zip(tasks, run_all(learner.train, [(*task, refit) for task in tasks.values()], n_jobs, " folds")))
    trained = {name: outcome for name, outcome in outcomes.items() if not isinstance(outcome, Failure)}
    if failed := {name: outcome.reason for name, outcome in outcomes.items() if isinstance(outcome, Failure)}:
        report = failure_report(failed, len(tasks), "folds")
        if not (may_start_late and trained and list(tasks) == [*failed, *trained]):
            raise ValueError(report + ("\nWith refit=False the variances come from all the records." if refit else ""))
        message = f"The predictions start at {few(list(trained)[:1])}, as too little comes before. {report}"
        warnings.warn(message, ModelWarning, stacklevel=4)
    if unsettled := [name for name, outcome in trained.items() if not outcome.converged]:
        message = f"The fits without {len(unsettled):,} of the folds did not converge: {few(unsettled)}."
        warnings.warn(message, ConvergenceWarning, stacklevel=4)
    return trained


class Shortcut:
    """Folds that train on all the other records, from the factorisation of the whole fit."""

    def __init__(self, learner: Learner, whole: Estimate) -> None:
        self.learner = learner
        self.point = whole.point
        root = learner.design.weight_root
        self.count = len(learner.y)
        self.U = sparse.csc_array(sparse.eye_array(self.count) if root is None else root)
        self.Py = self.U.T @ self.point.r
        self.diagonal_weights = self.U.nnz == self.count

    def predict(self, codes: Array) -> tuple[Predicted, list[tuple[Array, Sparse]]]:
        """The records whose fold is not −1. Also each fold that may hold a fixed level, with its unknown directions."""
        records = np.flatnonzero(codes >= 0)
        _, column, sizes = np.unique(codes[records], return_inverse=True, return_counts=True)
        e = np.full(self.count, np.nan)
        single = records[sizes[column] == 1]
        if len(single):
            e[single] = self._singly(single)
        blocks = members(np.where(np.isnan(e), codes, -1))
        unknowns = [unknown_directions(self.learner.X, Fold.leaving_out(k, self.count)) for k in blocks]
        if blocks:
            e[np.concatenate(blocks)] = np.concatenate(self._in_blocks(blocks, unknowns))
        return self._from_effects(records, column, e[records]), list(zip(blocks, unknowns))

    def _singly(self, records: Array) -> Array:
        """e for folds of one record. It is NaN where P_kk is so small that it may be zero."""
        evaluation = self.point.evaluation
        squares = self.U.power(2)
        if self.diagonal_weights:
            P = (squares.T @ evaluation.diagonals().P)[records]
        else:
            parts = panels(len(records), self.count)
            P = np.concatenate([evaluation.quadratic_forms(self.U[:, records[part]].toarray()) for part in parts])
        precision = (squares.T @ (1 / evaluation.residual_variances()))[records]
        return self.Py[records] / np.where(1e-10 * precision < P, P, np.nan)

    def _in_blocks(self, folds: Sequence[Array], unknowns: Sequence[Sparse]) -> list[Array]:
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

    def _from_effects(self, records: Array, column: Array, e: Array) -> Predicted:
        """From e at these records, whose folds are numbered in `column`."""
        learner = self.learner
        moves = self.U @ sparse.csc_array((e, (records, column)), (self.count, column.max() + 1))
        random = learner.random_part(records, self.point.effects, len(records))
        residuals = learner.y[records] - learner.X[records] @ self.point.beta - random
        independent = self.diagonal_weights and self.point.evaluation.has_independent_residuals
        if independent and learner.X.shape[1] < moves.shape[1]:
            fixed_fall, total_fall = self._by_fixed_effect(records, column, moves)
            random_fall = e - residuals - fixed_fall
        else:
            fixed_fall, total_fall, random_fall = self._by_fold(records, column, moves)
        training_fall = (total_fall - np.bincount(column, fixed_fall)) / (self.count - np.bincount(column))
        return Predicted(residuals + fixed_fall + random_fall, random - random_fall, -training_fall[column])

    def _by_fixed_effect(self, records: Array, column: Array, moves: Sparse) -> tuple[Array, Array]:
        """XΔ at each record under its own fold, and 1'XΔ for each fold, by a solve for each column of X."""
        X = sparse.csc_array(self.learner.X)
        own = np.zeros(len(records))
        total = np.zeros(moves.shape[1])
        for part in panels(X.shape[1], self.count):
            influence, _ = self.point.evaluation.solve(
                np.zeros((self.count, len(part))), unit_columns(X.shape[1], part)
            )
            delta = moves.T @ influence
            entries = X[:, part][records].tocoo()
            own += np.bincount(entries.row, entries.data * delta[column[entries.row], entries.col], len(records))
            total += delta @ X[:, part].sum(axis=0)
        return own, total

    def _by_fold(self, records: Array, column: Array, moves: Sparse) -> tuple[Array, Array, Array]:
        """The same, and how far each record's fold lowers its Zû, by a solve for each fold."""
        X = self.learner.X
        terms = self.point.problem.random
        fixed, random = np.empty((2, len(records)))
        total = np.empty(moves.shape[1])
        for part in panels(moves.shape[1], max([self.count, *(term.Z.shape[1] for term in terms)])):
            r, delta = self.point.evaluation.solve(moves[:, part].toarray())
            effects = [term.prior_times(sigma, term.Z.T @ r) for term, sigma in zip(terms, self.point.covariances)]
            inside = np.flatnonzero((part[0] <= column) & (column <= part[-1]))
            own = np.arange(len(inside)), column[inside] - part[0]
            fixed[inside] = (X[records[inside]] @ delta)[own]
            random[inside] = self.learner.random_part(records[inside], effects, (len(inside), len(part)))[own]
            total[part] = X.sum(axis=0) @ delta
        return fixed, total, random


def unknown_directions(X: Sparse, fold: Fold) -> Sparse:
    """X_k v, for a basis of the v about which the training records say nothing."""
    return sparse.csr_array(X[fold.test] @ find_aliasing(X[fold.train]).null)


def contrasts_only(errors: Array, unknown: Sparse) -> tuple[Array, Array]:
    """The errors at right angles to the unknown directions, NaN where nothing is left, and which records that moves."""
    probe = np.random.default_rng(0).standard_normal(len(errors))
    errors, left = LeastSquares(unknown).residuals(np.column_stack([errors, probe])).T
    is_predicted = np.abs(left) > 1e-11
    is_moved = np.abs(probe - left) > 1e-11
    return np.where(is_predicted, errors, np.nan), is_moved
