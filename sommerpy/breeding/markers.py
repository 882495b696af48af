"""Marker effects from a genomic term. If its relationship is A = MSM' + dI, with M the centred markers and S
the diagonal matrix of their shares, then

    â = (Σ ⊗ SM') Z'Py,        Var(â) = (Σ ⊗ SM') Z'PZ (Σ ⊗ MS),

and Mâ is the BLUP, less the share of d. A is never inverted, so it may be singular.

In general the term's effects have the covariance L M S with the markers', and LM takes the place of M. With APY, M is
the core's and L = B. In a single step whose G_w holds βG, S is β times as large and L = H.₂ G_w⁻¹, so that
â = SM' G_w⁻¹ û₂ (Aguilar and others, 2019).
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from sommerpy.base.arrays import Array
from sommerpy.base.labels import require_levels
from sommerpy.base.progress import fitting, tick
from sommerpy.breeding.common import along, choose_term, has_relationship, require_fit, require_solves, threads
from sommerpy.design.problem import Term
from sommerpy.inference.terms import TermKey
from sommerpy.linalg.operators import Product
from sommerpy.relationship.apy import ProvenAndYoung
from sommerpy.relationship.base import Relationship
from sommerpy.relationship.genomic import Genomic
from sommerpy.relationship.markers import A_mat
from sommerpy.relationship.single_step import SingleStep
from sommerpy.results.mixed import MixedModelResults

MISMATCH = 1e-4  # of A v, which allows for a matrix that was stored in single precision or to six decimals
MOST_SOLVED = 10**8  # solves times the effects of a single step


class MarkerLink(NamedTuple):
    """From markers to the levels of a term."""

    rows: Array  # of M among the genotyped
    shares: Array  # the diagonal of S, as a column
    spread: Product  # L
    gather: Product  # from the levels of G to the rows of M


@dataclass(frozen=True, eq=False, repr=False)
class MarkerEffects:
    """The result of `marker_effects`. Its frames have a row for each marker, and a column for each coordinate.

    Markers that were left out of G come last, and are NaN.
    """

    fit: MixedModelResults
    position: int
    genomic: Genomic
    link: MarkerLink
    values: Array

    def __repr__(self) -> str:
        return f"<effects of {len(self.values):,} markers in {self._term.label}>"

    @property
    def _term(self) -> Term:
        return self.fit.estimate.problem.random[self.position]

    def _by_marker(self, values: Array) -> pd.DataFrame:
        return by_marker(self.genomic, values, self._term.structure.coordinates())

    @property
    def effects(self) -> pd.DataFrame:
        """The predicted effect of one copy of the counted allele."""
        return self._by_marker(self.values)

    @cached_property
    def _deviations(self) -> Array:
        require_marker_solves(self.fit, self._term, self.values.size, "The errors of the marker effects")
        point = self.fit.estimate.point
        designs = [along(self._term, column) for column in point.covariances[self.position].matrix()]
        variances = np.empty_like(self.values)
        height = max(len(point.r), self._term.shape[1])
        with threads(self.fit), fitting(self.fit.estimate.control.shows_progress):
            for markers, M in self.genomic.Z.slabs(height, self.link.rows):
                tick(f"{markers.start:,} of {len(variances):,} markers")
                LM = self.link.spread(M)
                for coordinate, design in enumerate(designs):
                    variances[markers, coordinate] = point.evaluation.quadratic_forms(design @ LM)
        return self.link.shares * np.sqrt(np.maximum(variances, 0.0))

    @property
    def bse(self) -> pd.DataFrame:
        """The standard deviations of `effects` over repeated samples. They are not errors of prediction.

        With a family they are the working model's, which makes `tvalues` the score statistics.
        """
        return self._by_marker(self._deviations)

    @property
    def tvalues(self) -> pd.DataFrame:
        """`effects` over `bse`: for a term of one coordinate, the single-marker statistic x'Py / √(x'Px)."""
        return self.effects / self.bse.where(self.bse > 1e-6 * self.bse.max())

    @property
    def pvalues(self) -> pd.DataFrame:
        """Two-sided, from the normal distribution."""
        return 2 * special.ndtr(-self.tvalues.abs())

    @cached_property
    def _base(self) -> Array | float:
        """In a single step, what the markers leave of the genotyped's mean: the shift, the pedigree's share, groups."""
        H = self._term.relationship
        if not isinstance(H, SingleStep):
            return 0.0
        rows = require_levels(H.labels[H.genotyped], self.genomic, self._term.label, "the marker table")
        blups = self.fit.blups[self.position].to_numpy()[H.genotyped]
        return np.asarray((blups - self.genomic.Z.times(self.values)[rows]).mean(axis=0))

    def score(self, markers: Any, coding: str | None = None) -> pd.DataFrame:
        """The genomic values of any individuals, on the scale of the fit's `blups`.

        In a single step they lack the pedigree's share of G, and the genotyped have the mean of their `blups`.

        Parameters
        ----------
        markers, coding
            As in `A_mat`. Markers are matched by name and centred by the training frequencies. One that is named as
            counting the other allele is recoded. Absent markers and alleles that cannot be matched are errors.
        """
        labels, Z = self.genomic.candidates(markers, coding)
        return pd.DataFrame(Z.times(self.values) + self._base, labels, self._term.structure.coordinates())


def marker_effects(fit: MixedModelResults, markers: Any = None, term: TermKey | None = None) -> MarkerEffects:
    """Back-solve a genomic term for the effects of its markers.

    Parameters
    ----------
    fit : MixedModelResults
    markers : DataFrame, PLINK file, or the result of `A_mat` or `grm_matrix`, optional
        Needed unless the term's `Gu` is such a result, or is made from one by `H_mat` or `APY`. Its G must be a
        multiple of their additive relationship, plus any multiple of the identity. Both are found, and checked.
    term : str or int, optional
        By default the only term with a `Gu`.

    Returns
    -------
    MarkerEffects
        It has `effects`, `bse`, `tvalues`, `pvalues`, and `score(new_markers)`.

    Examples
    --------
    >>> import sommerpy as sp
    >>> markers, trial = sp.datasets.load("simulated_markers"), sp.datasets.load("simulated_met")
    >>> G = sp.A_mat(markers[:130])
    >>> fit = sp.mmes("yield ~ env", random="~ vsm(ism(id), Gu=G)", data=trial, context={"G": G})
    >>> sp.marker_effects(fit).score(markers[130:]).shape
    (20, 1)
    """
    require_fit(fit, "marker_effects")
    position, genomic = genomic_term(fit, markers, term, "marker_effects")
    estimate = fit.estimate
    chosen = estimate.problem.random[position]
    A = chosen.relationship
    link = _link(A, genomic, chosen.label)
    if isinstance(A, SingleStep):
        assert A.sources is not None
        duals = A.blended_solve(estimate.effects[position].reshape(chosen.shape).T[A.genotyped])
        duals = duals - duals.mean(axis=0) if A.sources[1].is_centred else duals
    else:
        ZtPy = (chosen.Z.T @ estimate.point.r).reshape(chosen.shape)
        duals = estimate.point.covariances[position].apply(ZtPy).T
    values = link.shares * genomic.Z.transposed_times(_over_genotyped(link.gather(duals), link.rows, genomic))
    return MarkerEffects(fit, position, genomic, link, values)


def _link(A: Relationship, genomic: Genomic, label: str) -> MarkerLink:
    if isinstance(A, SingleStep):
        if A.sources is None:
            raise ValueError(f"marker_effects: the saved H of {label} does not hold its G. Fit again with H_mat.")
        G, blend = A.sources
        inner = _link(G, genomic, label)

        def spread(M: Array) -> Array:
            M = inner.spread(M)
            return A.multiply(A.padded(A.blended_solve(M - M.mean(axis=0) if blend.is_centred else M)))

        return MarkerLink(inner.rows, blend.beta * inner.shares, spread, inner.gather)

    def from_markers(labels: pd.Index, multiply: Product) -> tuple[Array, Array]:
        rows = require_levels(labels, genomic, label, "the marker table")
        multiple = 1.0 if genomic is own_markers(A) else _multiple_of_G(multiply, label, genomic, rows)
        return rows, multiple * genomic.shares

    if isinstance(A, ProvenAndYoung):
        return MarkerLink(*from_markers(A.labels[A.core], A.G_cc.dot), A.B.dot, A.B.T.dot)
    return MarkerLink(*from_markers(A.labels, A.multiply), np.asarray, np.asarray)


def own_markers(A: Relationship) -> Genomic | None:
    if isinstance(A, SingleStep):
        return None if A.sources is None else own_markers(A.sources[0])
    if isinstance(A, ProvenAndYoung):
        return A.genomic
    return A if isinstance(A, Genomic) else None


def genomic_term(fit: MixedModelResults, markers: Any, key: TermKey | None, who: str) -> tuple[int, Genomic]:
    """The position of the term, and the markers: those given, or else those of its `Gu`."""
    if markers is not None:
        position = choose_term(fit, key, has_relationship, who)
        return position, markers if isinstance(markers, Genomic) else A_mat(markers)
    position = choose_term(fit, key, lambda term: own_markers(term.relationship) is not None, who)
    term = fit.estimate.problem.random[position]
    genomic = own_markers(term.relationship)
    if genomic is None:
        raise ValueError(
            f"{who}: {term.label} has no Gu from A_mat or grm_matrix, so it holds no markers. Give them in markers=."
        )
    return position, genomic


def require_marker_solves(fit: MixedModelResults, term: Term, count: int, who: str) -> None:
    """A single step has far more equations than genotypes, so its limit falls with its size."""
    limit = max(MOST_SOLVED // term.Z.shape[1], 1)
    if isinstance(term.relationship, SingleStep) and not fit.estimate.route.is_exact and count > limit:
        raise ValueError(
            f"{who} would take {count:,} iterative solves of the whole single step, and at its size the limit is "
            f"{limit:,}. Test those with the largest effects, as gwas(fit, markers[columns]), or use an exact route."
        )
    require_solves(fit, count, who)


def by_marker(genomic: Genomic, values: Array, columns: Iterable[object]) -> pd.DataFrame:
    """A row for each marker that contributes to G, and then an empty one for each of the others."""
    used = genomic.contributes
    unused = genomic.marker_names[~used].append(genomic.dropped)
    names = genomic.marker_names[used].append(unused)
    blank = np.full((len(unused), values.shape[1]), np.nan)
    return pd.DataFrame(np.vstack([values[used], blank]), names.rename("marker"), columns)


def _over_genotyped(V: Array, rows: Array, genomic: Genomic) -> Array:
    """V, whose rows are a term's levels, with a row of zeros for each other genotyped individual."""
    padded = np.zeros((genomic.size, V.shape[1]))
    padded[rows] = V
    return padded


def _multiple_of_G(multiply: Product, label: str, genomic: Genomic, rows: Array) -> float:
    """s in A = sG + dI, from products with a few random vectors, which also show whether A has that form."""
    V = np.random.default_rng(0).standard_normal((len(rows), 3))
    AV = multiply(V).ravel()
    MtV = genomic.Z.transposed_times(_over_genotyped(V, rows, genomic))
    GV = genomic.Z.times(genomic.shares * MtV)[rows].ravel()
    basis = np.column_stack([GV, V.ravel()])
    multiples = np.linalg.lstsq(basis, AV)[0]
    negligible = MISMATCH * np.linalg.norm(AV)
    misfit = np.linalg.norm(AV - basis @ multiples)
    genomic_part = multiples[0] * np.linalg.norm(GV)
    if misfit > negligible or genomic_part < negligible:
        raise ValueError(
            f"marker_effects: the Gu of {label} is not the additive relationship of these markers, even if scaled "
            "and blended with the identity. Give the individuals and markers that it was made from, as "
            "A_mat(markers, ...) with the same min_MAF, frequencies and standardise."
        )
    return float(multiples[0])
