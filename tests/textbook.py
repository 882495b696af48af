"""The mixed model by dense textbook formulas, sharing no algebra with the engines."""

from functools import reduce

import numpy as np
from numpy.linalg import inv, slogdet, solve


def projection(V, X):
    Vi = inv(V)
    return Vi - Vi @ X @ solve(X.T @ Vi @ X, X.T @ Vi)


def log_likelihood(y, X, V, reml=True):
    n, p = X.shape
    deviance = (n - reml * p) * np.log(2 * np.pi) + slogdet(V)[1] + y @ projection(V, X) @ y
    return -(deviance + reml * slogdet(X.T @ solve(V, X))[1]) / 2


def indicators(values):
    values = np.asarray(values)
    return (values[:, None] == np.unique(values)).astype(float)


def priors(problem, theta):
    """G = Σ ⊗ A for each term of a problem."""
    return [
        reduce(
            np.kron, [shape.matrix() for shape in sigma.shapes] + [term.relationship.multiply(np.eye(term.shape[1]))]
        )
        for term, sigma in zip(problem.terms, problem.covariances(theta))
    ]


def marginal_covariance(problem, theta):
    return sum(term.Z @ (term.Z @ G).T for term, G in zip(problem.terms, priors(problem, theta)))


def covariance_derivatives(problem, theta, step=1e-5):
    """∂V/∂θ_j by central differences."""
    moves = step * np.eye(len(theta))
    return [
        (marginal_covariance(problem, theta + h) - marginal_covariance(problem, theta - h)) / (2 * step) for h in moves
    ]
