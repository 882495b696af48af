"""Heritability at each coordinate of a random term, over the records or the lines observed there.

    ratio    v_g / Σ_t v_t, where v_t is the mean variance that term t gives those records
    Cullis   1 − (mean error variance of a difference of two BLUPs) / (mean prior variance of that difference)
    Oakey    the mean of the non-zero eigenvalues of G⁻¹Var(û) = I − G⁻¹C^uu

Cullis, Smith and Coombes (2006) have 2σ²_g for the prior variance, which is what independent levels give. The last is
from Oakey et al. (2006). In a balanced trial both are the heritability of a line's mean.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import pandas as pd
from scipy import linalg, sparse

from sommerpy.base.arrays import Array, Sparse, indicators
from sommerpy.base.checks import choice
from sommerpy.base.memory import require_memory
from sommerpy.covariance.shape import has_vanished
from sommerpy.design.build import Design
from sommerpy.inference.combination import Combination
from sommerpy.inference.curve_variance import CurveVariance
from sommerpy.inference.curves import At
from sommerpy.inference.family_heritability import TraitRecords
from sommerpy.inference.record_variance import RecordVariance
from sommerpy.inference.response.family import FittedFamily
from sommerpy.optimize.outcome import Estimate
from sommerpy.relationship.base import Relationship

NEGLIGIBLE = 1e-8  # an eigenvalue, beside the largest


def heritability(
    design: Design,
    estimate: Estimate,
    position: int,
    method: str,
    scale: str,
    family: FittedFamily | None,
    at: At | None,
) -> pd.DataFrame:
    choice("method", method, ("ratio", "cullis", "oakey"))
    if choice("scale", scale, ("link", "observed")) == "observed" and method != "ratio" and family is not None:
        raise ValueError(
            f'method="{method}" describes predictions, which are on the scale of the link. Leave scale out.'
        )
    term = design.random[position]
    if term.shape[1] < 2:
        raise ValueError(f"{term.label} has no main factor, such as ism(id), whose levels could have a heritability.")
    if term.origin.is_surface:
        raise ValueError(f"{term.label} is part of a surface, which is a trend and has no heritability.")
    variance = RecordVariance(design, estimate)
    if at is not None:
        if method != "ratio" or (scale == "observed" and family is not None):
            raise ValueError("at gives the ratio of variances, on the scale of any link. Leave method and scale out.")
        return CurveVariance(variance, family, position, at).heritability()
    if method == "ratio":
        return _ratios(variance, position, scale, family)
    return pd.DataFrame({"estimate": _of_predictions(variance, position, method)}, term.structure.coordinates())


def _ratios(variance: RecordVariance, position: int, scale: str, family: FittedFamily | None) -> pd.DataFrame:
    """The coefficients of a random regression share a row, since each alone depends on the covariate's origin.

    An effect that traits of several families share has a row for each.
    """
    part = variance.random[position]
    effects = part.effects()
    labels = variance.design.random[position].structure.coordinates()
    if len(effects) < len(labels):
        labels = pd.Index([" + ".join(map(str, labels[coordinates])) for coordinates in effects])
    ratios = []
    rows = []
    for effect, coordinates in enumerate(effects):
        records = part.records(coordinates)
        traits = np.zeros(len(records), dtype=int) if family is None else family.records.traits[records]
        for trait in np.unique(traits).tolist() or [0]:
            ratios.append(_ratio(variance, position, coordinates, records[traits == trait], scale, family))
            rows.append((effect, trait))
    if family is not None and len(rows) > len(effects):
        names = [source.label for source in family.records.sources]
        labels = pd.Index([names[t] if len(effects) == 1 else f"{labels[effect]}:{names[t]}" for effect, t in rows])
    return pd.DataFrame(ratios, labels, ["estimate", "std_error"])


def _ratio(
    variance: RecordVariance, position: int, coordinates: Array, records: Array, scale: str, family: FittedFamily | None
) -> tuple[float, float]:
    """Over records of one trait. Separated ones have no say."""
    if family is not None:
        records = records[~variance.estimate.is_separated[records]]
    if not len(records) or variance.are_unbounded(records):
        return np.nan, np.nan
    if family is not None and not family.curves[trait := family.records.traits[records[0]]].is_identity:
        own = variance.by_record(position, records, coordinates)
        return TraitRecords(family, variance, trait, records).heritability(own, scale)
    return variance.quotient(variance.of_term(position, records, coordinates), variance.total(records))


@dataclass(frozen=True, eq=False)
class Lines:
    """What is predicted at one coordinate of a term: M u, where each row of M picks a level."""

    estimate: Estimate
    position: int
    coordinate: int
    M: Sparse
    pev: Callable[[], Array]  # of the whole term, which is dear and serves every coordinate

    @property
    def A(self) -> Relationship:
        return self.estimate.problem.terms[self.position].relationship

    def combination(self, rows: Sparse) -> Combination:
        """Of rows over the levels."""
        count = self.estimate.problem.terms[self.position].shape[0]
        L = sparse.kron(indicators(np.array([self.coordinate]), count), rows, format="csr")
        return Combination.of_random(self.estimate, {self.position: L})

    def relationship(self) -> Array:
        """M A M'."""
        return self.A.block(self.M.indices)

    def trace(self) -> float:
        """tr(M A M')."""
        return float(self.A.variances[self.M.indices].sum())

    def error_variances(self) -> Array:
        return self.pev()[self.coordinate * self.A.size + self.M.indices]


class MarkerLines(Lines):
    """The levels are markers, and each row of M is a line's genotype."""

    def relationship(self) -> Array:
        return np.asarray(self.M @ (self.A @ self.M.T))

    def trace(self) -> float:
        return float(self.M.T.multiply(self.A @ self.M.T).sum())

    def error_variances(self) -> Array:
        return self.combination(self.M).variances()


def _lines(variance: RecordVariance, position: int) -> Iterator[Lines]:
    """For each coordinate, those that have records there."""
    estimate = variance.estimate
    part = variance.random[position]
    pev = cache(partial(estimate.point.evaluation.pev, position))
    for coordinate in range(estimate.problem.terms[position].shape[0]):
        member = part.member_of(coordinate)
        records = part.records(np.array([coordinate]))
        if member.holds_covariates:
            yield MarkerLines(estimate, position, coordinate, _distinct_rows(member.M[records]), pev)
        else:
            yield Lines(estimate, position, coordinate, indicators(member.levels(records), part.A.size), pev)


def _distinct_rows(M: Sparse) -> Sparse:
    """As seen along one direction in general position."""
    direction = np.random.default_rng(0).uniform(1, 2, M.shape[1])
    _, first = np.unique(M @ direction, return_index=True)
    return M[first]


def _of_predictions(variance: RecordVariance, position: int, method: str) -> list[float]:
    measure = _cullis if method == "cullis" else _oakey
    results = []
    for lines, sigma2 in zip(_lines(variance, position), variance.estimate.point.covariances[position].diagonal()):
        records = variance.random[position].records(np.array([lines.coordinate]))
        if lines.M.shape[0] < 2 or variance.are_unbounded(records):
            results.append(np.nan)
        elif has_vanished(sigma2):
            results.append(0.0)
        else:
            results.append(measure(lines, sigma2))
    return results


def _cullis(lines: Lines, sigma2: float) -> float:
    """The mean variance of a difference is proportional to tr C − 1'C1 / m, so no pair is visited."""
    m = lines.M.shape[0]
    sums = lines.M.sum(axis=0)
    total = lines.combination(sparse.csr_array(sums[None]))
    error = lines.error_variances().sum() - total.variances()[0] / m
    prior = sigma2 * (lines.trace() - sums @ (lines.A @ sums) / m)
    return float(np.clip(1 - error / prior, 0, 1))


def _oakey(lines: Lines, sigma2: float) -> float:
    m = lines.M.shape[0]
    advice = 'Use method="cullis", which forms no dense matrix.'
    require_memory(64.0 * m**2, f"Oakey's heritability of {m:,} levels", advice)
    values, vectors = linalg.eigh(sigma2 * lines.relationship())
    varying = values > NEGLIGIBLE * values.max()
    whiten = vectors[:, varying] / np.sqrt(values[varying])

    explained = lines.combination(lines.M).blup_covariance()
    shares = linalg.eigvalsh(whiten.T @ explained @ whiten)
    if shares.max() <= 0:
        return 0.0
    return float(shares[shares > NEGLIGIBLE * shares.max()].mean())
