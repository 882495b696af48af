"""Covariance parameters as a file holds them: by their natural values, which outlast the optimizer's coordinates.

With J the derivatives of the natural values in θ, their covariance is JΩJ'. The way back takes the pseudo-inverse of
J, since a rotation of loadings, or of a singular root, changes no natural value.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array, Sparse
from sommerpy.design.problem import Problem
from sommerpy.engines.equations.congruence import operand
from sommerpy.inference.components import STATUS_ORDER, jacobian, status_behind
from sommerpy.optimize.outcome import Estimate
from sommerpy.optimize.uncertainty import Uncertainty


class NaturalParameters(NamedTuple):
    values: Array
    status: list[str]
    covariance: Array
    monte_carlo: Array | float
    on_face: Array | None = None  # where it differs from the covariance
    withheld: Sequence[int] = ()  # the positions of those without honest errors


def natural_names(problem: Problem) -> list[list[int | str]]:
    """The position of its term and its name, for each natural parameter."""
    return [
        [position, reported.name]
        for position, term in enumerate(problem.terms)
        for _, reported in term.structure.natural(term.structure.start)
    ]


def to_natural(estimate: Estimate) -> NaturalParameters:
    problem = estimate.problem
    uncertainty = estimate.uncertainty
    values = [term.structure.values(estimate.theta[part], False) for term, part in zip(problem.terms, problem.slices)]
    J = natural_jacobian(estimate)
    return NaturalParameters(
        np.concatenate(values),
        [status_behind(uncertainty.status[behind]) for behind in np.split(J.indices, J.indptr[1:-1])],
        _sandwich(J, uncertainty.covariance),
        _sandwich(J, uncertainty.monte_carlo),
        _sandwich(J, uncertainty.on_face) if "boundary" in uncertainty.status else None,
        np.flatnonzero((J != 0) @ uncertainty.withheld).tolist(),
    )


def theta_of(problem: Problem, values: Array) -> Array:
    parts = zip(problem.terms, _slices(problem), strict=True)
    return np.concatenate([term.structure.from_natural(values[part]) for term, part in parts])


def natural_jacobian(estimate: Estimate) -> Sparse:
    return sparse.block_diag(_jacobians(estimate), format="csr")


def uncertainty_of(estimate: Estimate, natural: NaturalParameters) -> tuple[Uncertainty, Sparse]:
    """That of θ, for an estimate that does not have it yet, and the map from changes of natural values to θ's."""
    problem = estimate.problem
    count = len(estimate.theta)
    if estimate.ascent is None:
        return Uncertainty.of_known(count), sparse.csr_array((count, len(natural.values)))
    status = np.array(["fixed" if p.fixed else "free" for p in problem.parameters], dtype=object)
    blocks = _jacobians(replace(estimate, uncertainty=estimate.uncertainty._replace(status=status)))
    # A parameter is no worse off than the best of the natural values that depend on it.
    depends = (sparse.block_diag(blocks, format="csr") != 0).toarray()
    for label in STATUS_ORDER:
        status[depends[np.equal(natural.status, label)].any(axis=0)] = label
    inverses = [_pseudo_inverse(J.toarray(), estimate.sizes[part]) for J, part in zip(blocks, problem.slices)]
    back = sparse.block_diag(inverses, format="csr")
    covariance = _sandwich(back, natural.covariance)
    uncertainty = Uncertainty(
        status=status,
        covariance=covariance,
        on_face=covariance if natural.on_face is None else _sandwich(back, natural.on_face),
        withheld=depends.any(axis=0) & ~np.delete(depends, list(natural.withheld), axis=0).any(axis=0),
        monte_carlo=_sandwich(back, natural.monte_carlo),
    )
    return uncertainty, back


def _jacobians(estimate: Estimate) -> list[Sparse]:
    terms = enumerate(estimate.problem.terms)
    return [jacobian(estimate, i, partial(term.structure.values, reported=False)) for i, term in terms]


def _pseudo_inverse(J: Array, sizes: Array) -> Array:
    """With rows and columns in their own units, so that only the noise of differencing is cut off."""
    columns = J * sizes
    rows = np.maximum(np.abs(columns).max(axis=1, keepdims=True), np.finfo(float).tiny)
    lengths = np.maximum(np.linalg.norm(columns / rows, axis=0), 1e-100)
    inverse = np.linalg.pinv(columns / rows / lengths, rtol=1e-7)
    return (sizes / lengths * J.any(axis=0))[:, None] * inverse * (J.any(axis=1) / rows[:, 0])


def _slices(problem: Problem) -> list[slice]:
    counts = [len(term.structure.natural(term.structure.start)) for term in problem.terms]
    return [slice(end - count, end) for count, end in zip(counts, np.cumsum(counts))]


def _sandwich(J: Sparse, covariance: Array | float) -> Array:
    M = operand(J)
    return M @ (M @ covariance).T if np.ndim(covariance) else np.array(covariance)
