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
from sommerpy.design.terms.splines import SplineBlock
from sommerpy.inference.combination import Combination, coordinate_pairs, entries_of
from sommerpy.optimize.outcome import Estimate

NEGLIGIBLE = 1e-8  # an eigenvalue, beside the largest


def heritability(design: Design, estimate: Estimate, position: int, method: str, gaussian: bool) -> pd.DataFrame:
    term = design.random[position]
    if choice("method", method, ("ratio", "cullis", "oakey")) == "ratio" and not gaussian:
        raise ValueError(
            "A generalised model has no one residual variance on the scale of its link. Write the ratio that suits "
            'the family in vpredict, such as "V1 / (V1 + pi^2 / 3)" for a logit, or use method="cullis".'
        )
    if term.shape[1] < 2:
        raise ValueError(f"{term.label} has no main factor, such as ism(id), whose levels could have a heritability.")
    if method == "ratio":
        return pd.DataFrame(
            _ratios(design, estimate, position), term.structure.coordinates(), ["estimate", "std_error"]
        )
    return pd.DataFrame({"estimate": _generalised(estimate, position, method)}, term.structure.coordinates())


def _ratios(design: Design, estimate: Estimate, position: int) -> list[tuple[float, float]]:
    """Known matrices count as having a unit diagonal, and a spline surface as a trend that is removed."""
    term, terms = design.random[position], design.random + design.residual
    trends = [i for i, encoder in enumerate(design.encoders) if isinstance(encoder.members[0].main, SplineBlock)]
    if position in trends or not np.all(term.Z.data == 1) and term.shape[0] > 1:
        raise ValueError(
            f"The variance of {term.label} changes with a covariate, so it has no one ratio. Write it at a chosen "
            'value in vpredict, or use method="cullis".'
        )
    pairs = {i: coordinate_pairs(other.Z, other.shape[0]) for i, other in enumerate(terms) if i not in trends}
    rows, a, b, products = pairs[position]
    results = []
    for c in range(term.shape[0]):
        own, records = (a == c) & (b == c), np.zeros(len(design.index))
        records[rows[own]] = 1.0
        part = _variance(estimate, position, a[own], b[own], products[own])
        total = sum(_variance(estimate, i, j, k, weight * records[row]) for i, (row, j, k, weight) in pairs.items())
        results.append(_quotient(estimate, part, np.asarray(total)) if own.any() else (np.nan, np.nan))
    return results


def _variance(estimate: Estimate, position: int, a: Array, b: Array, weights: Array) -> Array:
    """Σ weight · Σ_ab for one term, followed by its gradient in θ."""
    own = estimate.problem.slices[position]
    sigma, result = (
        estimate.problem.terms[position].structure.at(estimate.theta[own]),
        np.zeros(1 + len(estimate.theta)),
    )
    result[0] = weights @ entries_of(sigma, a, b)
    result[1:][own] = sigma.contract(weights, a, b)
    return result


def _quotient(estimate: Estimate, part: Array, total: Array) -> tuple[float, float]:
    ratio = part[0] / total[0]
    if not 1e-12 < ratio < 1 - 1e-5:  # on the boundary, where a residual variance stops at its floor
        return ratio, np.nan
    gradient = (part[1:] - ratio * total[1:]) / total[0]
    return ratio, np.sqrt(max(gradient @ estimate.uncertainty.covariance @ gradient, 0.0))


def _generalised(estimate: Estimate, position: int, method: str) -> list[float]:
    term, variances = estimate.problem.terms[position], estimate.point.covariances[position].diagonal()
    pev = estimate.point.evaluation.pev(position) if method == "cullis" else None
    observed, results = np.unique(term.Z.indices[term.Z.data != 0]), []
    for c, variance in enumerate(variances):
        columns = observed[observed // term.shape[1] == c]
        if len(columns) < 2 or has_vanished(variance):
            results.append(np.nan if len(columns) < 2 else 0.0)
        elif pev is None:
            results.append(_oakey(estimate, position, columns, variance))
        else:
            results.append(_cullis(estimate, position, columns, variance, pev))
    return results


def _cullis(estimate: Estimate, position: int, columns: Array, variance: float, pev: Array) -> float:
    """The mean variance of a difference is proportional to tr C − 1'C1 / m, so no pair is visited."""
    A, m = estimate.problem.terms[position].relationship, len(columns)
    total = sparse.csr_array(1.0 * np.bincount(columns, minlength=len(pev))[None])
    error = pev[columns].sum() - Combination.of_random(estimate, {position: total}).variances()[0] / m
    ones = 1.0 * np.bincount(columns % A.size, minlength=A.size)
    prior = variance * ones @ (A.diagonal() - A.multiply(ones[:, None])[:, 0] / m)
    return float(np.clip(1 - error / prior, 0, 1))


def _oakey(estimate: Estimate, position: int, columns: Array, variance: float) -> float:
    term, job = estimate.problem.terms[position], f"Oakey's heritability of {len(columns):,} levels"
    require_memory(64.0 * len(columns) ** 2, job, 'Use method="cullis", which forms no dense matrix.')
    values, vectors = linalg.eigh(variance * term.relationship.submatrix(columns % term.shape[1]))
    varying = values > NEGLIGIBLE * values.max()
    whiten = vectors[:, varying] / np.sqrt(values[varying])
    explained = Combination.of_random(estimate, {position: indicators(columns, term.Z.shape[1])}).blup_covariance()
    shares = linalg.eigvalsh(whiten.T @ explained @ whiten)
    return float(shares[shares > NEGLIGIBLE * shares.max()].mean()) if shares.max() > 0 else 0.0
