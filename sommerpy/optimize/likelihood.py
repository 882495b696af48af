"""The likelihood, its score and its average information, from any engine's three answers.

With r = Py and the working variates w_j = (∂V/∂θ_j) r,

    ℓ = −½ [(n − p) log 2π + log|V| + log|X'V⁻¹X| + y'Py]        (ML: n for n − p, and no log|X'V⁻¹X|)
    score_j = ½ (w_j'r − tr(P ∂V/∂θ_j))
    AI_ij = ½ w_i' P w_j
"""

from __future__ import annotations

from collections import Counter
from functools import cached_property

import numpy as np

from sommerpy.base.arrays import Array, panels
from sommerpy.engines.base import Engine


class Likelihood:
    """The objective of one fit. `work` counts what it has been asked for."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.problem = engine.problem
        # P annihilates X, so least-squares residuals serve for y, and a large mean costs no accuracy.
        self.origin = self.problem.least_squares.coefficients(self.problem.y)
        self.y = self.problem.y - self.problem.X @ self.origin
        self.work: Counter[str] = Counter()

    def at(self, theta: Array) -> Point:
        """Raises LinAlgError where V is not positive definite."""
        self.work["likelihoodEvaluations"] += 1
        return Point(self, theta)


class Point:
    """Everything known at one θ. Derivatives are computed on first use."""

    def __init__(self, likelihood: Likelihood, theta: Array) -> None:
        problem = likelihood.problem
        self.likelihood = likelihood
        self.problem = problem
        self.theta = theta
        self.covariances = problem.covariances(theta)
        self.evaluation = likelihood.engine.at(self.covariances)

        r, b = self.evaluation.solve(likelihood.y[:, None])
        self.r = r[:, 0]
        b = b[:, 0]
        self.beta = likelihood.origin + b
        self.related = [term.relate(term.Z.T @ self.r) for term in problem.terms]  # (I ⊗ A) Z'r
        self.effects = [sigma.apply(related).ravel() for sigma, related in zip(self.covariances, self.related)]

        # This form of y'Py is stationary at the solution, so an error in r enters only squared.
        Vr = sum(term.Z @ u for term, u in zip(problem.terms, self.effects))
        yPy = self.r @ (2 * (likelihood.y - problem.X @ b) - Vr)
        constant = likelihood.engine.freedom * np.log(2 * np.pi)
        deviance = constant + self.evaluation.log_det + yPy
        self.llf = float(problem.log_det_weights - deviance) / 2

    def _variates(self) -> Array:
        parts = zip(self.problem.terms, self.covariances, self.related)
        return np.hstack([term.variates(sigma, related) for term, sigma, related in parts])

    @cached_property
    def quadratic_forms(self) -> Array:
        """r'(∂V/∂θ_j) r."""
        forms = []
        for term, sigma, related in zip(self.problem.terms, self.covariances, self.related):
            Zr = (term.Z.T @ self.r).reshape(related.shape)
            forms.append(np.tensordot(sigma.apply_derivatives(related), Zr))
        return np.concatenate(forms)

    @cached_property
    def traces(self) -> Array:
        self.likelihood.work["scoreEvaluations"] += 1
        return self.evaluation.traces()

    @property
    def score(self) -> Array:
        return (self.quadratic_forms - self.traces) / 2

    @cached_property
    def information(self) -> Array:
        """The average information. Rows of parameters that are fixed in the formulas are left at zero."""
        self.likelihood.work["aiEvaluations"] += 1
        W = self._variates()
        free = np.flatnonzero([not parameter.fixed for parameter in self.problem.parameters])
        AI = np.zeros((len(self.theta), len(self.theta)))
        for part in panels(len(free), len(W)):
            columns = free[part]
            WPW = W.T @ self.evaluation.project(W[:, columns])
            AI[np.ix_(free, columns)] = WPW[free]
        return (AI + AI.T) / 4
