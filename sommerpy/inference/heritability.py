"""Heritability at each coordinate of a random term, over the records or the levels observed there.

    ratio    σ²_g / Σ_t σ²_t, the term's share in the variance of one record
    Cullis   1 − (mean error variance of a difference of two BLUPs) / (mean prior variance of that difference)
    Oakey    the mean of the non-zero eigenvalues of G⁻¹Var(û) = I − G⁻¹C^uu

Cullis, Smith and Coombes (2006) have 2σ²_g for the prior variance, which is what independent levels give. The last is
from Oakey et al. (2006). In a balanced trial both are the heritability of a line's mean.
"""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy import linalg, sparse

from sommerpy.base.arrays import Array, indicators
from sommerpy.base.checks import choice
from sommerpy.base.memory import require_memory
from sommerpy.covariance.shape import has_vanished
from sommerpy.design.build import Design
from sommerpy.inference.combination import Combination, CoordinatePairs
from sommerpy.optimize.outcome import Estimate

NEGLIGIBLE = 1e-8  # an eigenvalue, beside the largest


def heritability(design: Design, estimate: Estimate, position: int, method: str, gaussian: bool) -> pd.DataFrame:
    choice("method", method, ("ratio", "cullis", "oakey"))
    if method == "ratio" and not gaussian:
        raise ValueError(
            "A generalised model has no one residual variance on the scale of its link. Write the ratio that suits "
            'the family in vpredict, such as "V1 / (V1 + pi^2 / 3)" for a logit, or use method="cullis".'
        )
    term = design.random[position]
    if term.shape[1] < 2:
        raise ValueError(f"{term.label} has no main factor, such as ism(id), whose levels could have a heritability.")
    coordinates = term.structure.coordinates()
    if method == "ratio":
        ratios = _ratios(design, estimate, position)
        return pd.DataFrame(ratios, coordinates, ["estimate", "std_error"])
    return pd.DataFrame({"estimate": _of_predictions(estimate, position, method)}, coordinates)


def _ratios(design: Design, estimate: Estimate, position: int) -> list[tuple[float, float]]:
    """Known matrices count as having a unit diagonal, and a spline surface as a trend that is removed."""
    term = design.random[position]
    trends = [i for i, other in enumerate(design.random) if other.origin.is_surface]
    is_regression = term.shape[0] > 1 and np.any(term.Z.data != 1)
    if position in trends or is_regression:
        raise ValueError(
            f"The variance of {term.label} changes with a covariate, so it has no one ratio. Write it at a chosen "
            'value in vpredict, or use method="cullis".'
        )
    pairs = {
        i: CoordinatePairs.of(other.Z, other.shape[0])
        for i, other in enumerate(design.random + design.residual)
        if i not in trends
    }
    own = pairs[position]
    ratios = []
    for coordinate in range(term.shape[0]):
        here = (own.a == coordinate) & (own.b == coordinate)
        if not here.any():
            ratios.append((np.nan, np.nan))
            continue
        observed = np.zeros(len(design.index), dtype=bool)
        observed[own.row[here]] = True
        part = _summed_variance(estimate, position, own, here)
        total = np.zeros_like(part)
        for i, other in pairs.items():
            total += _summed_variance(estimate, i, other, observed[other.row])
        ratios.append(_quotient(estimate, part, total))
    return ratios


def _summed_variance(estimate: Estimate, position: int, pairs: CoordinatePairs, counted: Array) -> Array:
    """The sum of weight · Σ_ab over the counted pairs of one term, followed by its gradient in θ."""
    own = estimate.problem.slices[position]
    sigma = estimate.problem.terms[position].structure.at(estimate.theta[own])
    weights = np.where(counted, pairs.weight, 0.0)
    gradient = np.zeros(len(estimate.theta))
    gradient[own] = sigma.contract(weights, pairs.a, pairs.b)
    return np.append(weights @ pairs.entries(sigma), gradient)


def _quotient(estimate: Estimate, part: Array, total: Array) -> tuple[float, float]:
    """The ratio of two `_summed_variance`s, and its standard error."""
    ratio = part[0] / total[0]
    if not 1e-12 < ratio < 1 - 1e-5:  # on the boundary, where a residual variance stops at its floor
        return ratio, np.nan
    gradient = (part[1:] - ratio * total[1:]) / total[0]
    variance = gradient @ estimate.uncertainty.covariance @ gradient
    return ratio, np.sqrt(max(variance, 0.0))


def _of_predictions(estimate: Estimate, position: int, method: str) -> list[float]:
    """Cullis's or Oakey's heritability, over the levels that have records at each coordinate."""
    term = estimate.problem.terms[position]
    variances = estimate.point.covariances[position].diagonal()
    pev = estimate.point.evaluation.pev(position) if method == "cullis" else None
    observed = np.unique(term.Z.indices[term.Z.data != 0])
    results = []
    for coordinate, variance in enumerate(variances):
        columns = observed[observed // term.shape[1] == coordinate]
        if len(columns) < 2:
            results.append(np.nan)
        elif has_vanished(variance):
            results.append(0.0)
        elif pev is None:
            results.append(_oakey(estimate, position, columns, variance))
        else:
            results.append(_cullis(estimate, position, columns, variance, pev))
    return results


def _cullis(estimate: Estimate, position: int, columns: Array, variance: float, pev: Array) -> float:
    """The mean variance of a difference is proportional to tr C − 1'C1 / m, so no pair is visited."""
    m = len(columns)
    summing_row = np.zeros((1, len(pev)))
    summing_row[0, columns] = 1.0
    total = Combination.of_random(estimate, {position: sparse.csr_array(summing_row)})
    error = pev[columns].sum() - total.variances()[0] / m

    A = estimate.problem.terms[position].relationship
    ones = np.zeros(A.size)
    ones[columns % A.size] = 1.0
    row_sums = A.multiply(ones[:, None])[:, 0]
    prior = variance * ones @ (A.diagonal() - row_sums / m)
    return float(np.clip(1 - error / prior, 0, 1))


def _oakey(estimate: Estimate, position: int, columns: Array, variance: float) -> float:
    job = f"Oakey's heritability of {len(columns):,} levels"
    require_memory(64.0 * len(columns) ** 2, job, 'Use method="cullis", which forms no dense matrix.')
    term = estimate.problem.terms[position]
    levels = columns % term.shape[1]
    values, vectors = linalg.eigh(variance * term.relationship.block(levels))
    varying = values > NEGLIGIBLE * values.max()
    whiten = vectors[:, varying] / np.sqrt(values[varying])

    L = indicators(columns, term.Z.shape[1])
    explained = Combination.of_random(estimate, {position: L}).blup_covariance()
    shares = linalg.eigvalsh(whiten.T @ explained @ whiten)
    if shares.max() <= 0:
        return 0.0
    return float(shares[shares > NEGLIGIBLE * shares.max()].mean())
