"""Marker effects from a genomic term. If its relationship is A = MSM' + dI, with M the centred markers and S
the diagonal matrix of their shares, then

    â = (Σ ⊗ SM') Z'Py,        Var(â) = (Σ ⊗ SM') Z'PZ (Σ ⊗ MS),

and Mâ is the BLUP, less the share of d. A is never inverted, so it may be singular.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from sommerpy.base.arrays import Array
from sommerpy.base.labels import require_levels
from sommerpy.breeding.common import along, choose_term, has_relationship, require_fit, require_solves, threads
from sommerpy.design.problem import Term
from sommerpy.inference.terms import TermKey
from sommerpy.relationship.genomic import Genomic
from sommerpy.relationship.markers import A_mat
from sommerpy.results.mixed import MixedModelResults

MISMATCH = 1e-4  # of A v, which allows for a matrix that was stored in single precision or to six decimals


@dataclass(frozen=True, eq=False, repr=False)
class MarkerEffects:
    """The result of `marker_effects`. Its frames have a row for each marker, and a column for each coordinate.

    Markers that were left out of G come last, and are NaN.
    """

    fit: MixedModelResults
    position: int
    genomic: Genomic
    rows: Array  # of the term's levels among the genotyped
    shares: Array  # the diagonal of S, as a column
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
        require_solves(self.fit, self.values.size, "The errors of the marker effects")
        point = self.fit.estimate.point
        designs = [along(self._term, column) for column in point.covariances[self.position].matrix()]
        variances = np.empty_like(self.values)
        height = max(len(point.r), len(self.rows))
        with threads(self.fit):
            for markers, M in self.genomic.Z.slabs(height, self.rows):
                for coordinate, design in enumerate(designs):
                    variances[markers, coordinate] = point.evaluation.quadratic_forms(design @ M)
        return self.shares * np.sqrt(np.maximum(variances, 0.0))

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

    def score(self, markers: Any, coding: str | None = None) -> pd.DataFrame:
        """The genomic values of any individuals, on the scale of the fit's `blups`.

        Parameters
        ----------
        markers, coding
            As in `A_mat`. Markers are matched by name and centred by the training frequencies. One that is named as
            counting the other allele is recoded. Absent markers and alleles that cannot be matched are errors.
        """
        centred = self.genomic.centre(markers, coding)
        return pd.DataFrame(centred.to_numpy() @ self.values, centred.index, self._term.structure.coordinates())


def marker_effects(fit: MixedModelResults, markers: Any = None, term: TermKey | None = None) -> MarkerEffects:
    """Back-solve a genomic term for the effects of its markers.

    Parameters
    ----------
    fit : MixedModelResults
    markers : DataFrame, PLINK file, or the result of `A_mat` or `grm_matrix`, optional
        Needed unless the term's `Gu` is such a result. The `Gu` must be a multiple of their additive relationship,
        plus any multiple of the identity. Both multiples are found, and checked.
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
    chosen = fit.estimate.problem.random[position]
    point = fit.estimate.point
    rows = require_levels(chosen.relationship.labels, genomic, chosen.label, "the marker table")
    shares = genomic.shares * (1.0 if genomic is chosen.relationship else _multiple_of_G(chosen, genomic, rows))
    ZtPy = (chosen.Z.T @ point.r).reshape(chosen.shape)
    duals = point.covariances[position].apply(ZtPy).T
    values = shares * genomic.Z.transposed_times(_over_genotyped(duals, rows, genomic))
    return MarkerEffects(fit, position, genomic, rows, shares, values)


def genomic_term(fit: MixedModelResults, markers: Any, key: TermKey | None, who: str) -> tuple[int, Genomic]:
    """The position of the term, and the markers: those given, or else those of its `Gu`."""
    if markers is not None:
        position = choose_term(fit, key, has_relationship, who)
        return position, markers if isinstance(markers, Genomic) else A_mat(markers)
    position = choose_term(fit, key, lambda term: isinstance(term.relationship, Genomic), who)
    term = fit.estimate.problem.random[position]
    if not isinstance(term.relationship, Genomic):
        raise ValueError(
            f"{who}: {term.label} has no Gu from A_mat or grm_matrix, so it holds no markers. Give them in markers=."
        )
    return position, term.relationship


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


def _multiple_of_G(term: Term, genomic: Genomic, rows: Array) -> float:
    """s in A = sG + dI, from products with a few random vectors, which also show whether A has that form."""
    V = np.random.default_rng(0).standard_normal((len(rows), 3))
    AV = term.relationship.multiply(V).ravel()
    MtV = genomic.Z.transposed_times(_over_genotyped(V, rows, genomic))
    GV = genomic.Z.times(genomic.shares * MtV)[rows].ravel()
    basis = np.column_stack([GV, V.ravel()])
    multiples = np.linalg.lstsq(basis, AV)[0]
    negligible = MISMATCH * np.linalg.norm(AV)
    misfit = np.linalg.norm(AV - basis @ multiples)
    genomic_part = multiples[0] * np.linalg.norm(GV)
    if misfit > negligible or genomic_part < negligible:
        raise ValueError(
            f"marker_effects: the Gu of {term.label} is not the additive relationship of these markers, even if scaled "
            "and blended with the identity. Give the individuals and markers that it was made from, as "
            "A_mat(markers, ...) with the same min_MAF, frequencies and standardise."
        )
    return float(multiples[0])
