"""The likelihood, its score and its average information, from any engine's three answers.

With r = Py and the working variates w_j = (∂V/∂θ_j) r,

    ℓ = −½ [(n − p) log 2π + log|V| + log|X'V⁻¹X| + y'Py]        (ML: n for n − p, and no log|X'V⁻¹X|)
    score_j = ½ (w_j'r − tr(P ∂V/∂θ_j))
    AI_ij = ½ w_i' P w_j
"""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from functools import cached_property

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.base.progress import tick
from sommerpy.covariance.structure import Kronecker
from sommerpy.design.variates import Variates
from sommerpy.engines.base import Engine, Evaluation
from sommerpy.engines.guarded import trusted_rounding


class Likelihood:
    """The objective of one fit. `flops` is the cost of an iteration, and `work` counts what it has been asked for."""

    # False where the model is only a working one. Its moments then do not serve EM, nor is AI more than a first guess.
    is_gaussian = True
    nudge = 1e-5  # in standard errors, the step over which the score is differenced

    def __init__(self, engine: Engine, flops: float = 0.0) -> None:
        self.engine = engine
        self.flops = flops
        self.problem = engine.problem
        # P annihilates X, so least-squares residuals serve for y, and a large mean costs no accuracy.
        self.origin = self.problem.least_squares.coefficients(self.problem.y)
        self.y = self.problem.y - self.problem.X @ self.origin
        self.work: Counter[str] = Counter()

    def at(self, theta: Array, to_beat: float = -np.inf) -> Point:
        """Raises LinAlgError where V is not positive definite.

        A point that lies below `to_beat` by far more than its rounding is not handed to a more careful route.
        """
        self.work["likelihoodEvaluations"] += 1
        tick()
        unguarded = self.engine.unguarded
        if to_beat > -np.inf and unguarded is not None:
            with suppress(np.linalg.LinAlgError):
                point = self._point(theta, unguarded)
                rounding = point.evaluation.rounding
                if rounding <= trusted_rounding(len(self.y)) or point.llf + 100 * rounding < to_beat:
                    return point
        return self._point(theta, self.engine)

    def _point(self, theta: Array, engine: Engine) -> Point:
        covariances = self.problem.covariances(theta)
        return Point(self, theta, covariances, engine.at(covariances, self.problem.working_weights), self.y)

    def sharpened(self, point: Point) -> Point:
        """The point with all the digits that a difference of its score needs. Later points have them too."""
        return point

    def runs_away(self, point: Point) -> bool:
        """Whether a variance is so large that the climb should follow it no further."""
        return False


class Point:
    """Everything known at one θ. Derivatives are computed on first use."""

    def __init__(
        self, likelihood: Likelihood, theta: Array, covariances: tuple[Kronecker, ...], evaluation: Evaluation, y: Array
    ) -> None:
        problem = likelihood.problem
        self.likelihood = likelihood
        self.problem = problem
        self.theta = theta
        self.covariances = covariances
        self.evaluation = evaluation

        r, b = evaluation.solve(y[:, None])
        self.r = r[:, 0]
        b = b[:, 0]
        self.beta = likelihood.origin + b
        self.related = [term.relate(term.totals(self.r)) for term in problem.terms]  # (I ⊗ A) Z'r
        self.effects = [sigma.apply(related).ravel() for sigma, related in zip(self.covariances, self.related)]

        # This form of y'Py is stationary at the solution, so an error in r enters only squared.
        rVr = sum(term.totals(self.r) @ u for term, u in zip(problem.terms, self.effects))
        if evaluation.weights is not None:
            rVr += self.r**2 @ evaluation.added_variances()
        self._yPy = 2 * self.r @ (y - problem.X @ b) - rVr

    @cached_property
    def llf(self) -> float:
        constant = self.likelihood.engine.freedom * np.log(2 * np.pi)
        return float(self.problem.log_det_weights - constant - self.evaluation.log_det - self._yPy) / 2

    @property
    def passing_llf(self) -> float:
        """For a point on the way: NaN where it would cost much and serve for nothing."""
        return np.nan if self.evaluation.has_dear_determinant else self.llf

    @cached_property
    def variates(self) -> Variates:
        return Variates.of(self.problem, self.covariances, self.r, self.related)

    @cached_property
    def quadratic_forms(self) -> Array:
        """r'(∂V/∂θ_j) r."""
        return self.variates.inner(self.r)

    def bend(self, theta: Array) -> Array:
        """[V(θ) − V] r, less its part that is linear in the change of θ."""
        change = -self.variates.times(theta - self.theta)
        parts = zip(self.problem.terms, self.problem.covariances(theta), self.related, self.effects)
        for term, sigma, related, effects in parts:
            change += term.by_column @ (sigma.apply(related).ravel() - effects)
        return change

    @cached_property
    def traces(self) -> Array:
        self.likelihood.work["scoreEvaluations"] += 1
        tick()
        return self.evaluation.traces()

    @property
    def score(self) -> Array:
        return (self.quadratic_forms - self.traces) / 2

    @cached_property
    def information(self) -> Array:
        """The average information. Rows of parameters that are fixed in the formulas are left at zero."""
        self.likelihood.work["aiEvaluations"] += 1
        tick()
        free = np.flatnonzero([not parameter.fixed for parameter in self.problem.parameters])
        AI = np.zeros((len(self.theta), len(self.theta)))
        AI[np.ix_(free, free)] = self.evaluation.information(self.variates.take(free))
        return (AI + AI.T) / 4
