"""Checks the request for a single step, and builds the form of it that suits G."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array
from sommerpy.base.checks import flag
from sommerpy.base.labels import require_levels
from sommerpy.base.memory import require_memory
from sommerpy.linalg.cholesky import DenseCholesky
from sommerpy.relationship import pedigree as pedigrees
from sommerpy.relationship.apy import ProvenAndYoung
from sommerpy.relationship.base import Relationship
from sommerpy.relationship.genomic import Genomic
from sommerpy.relationship.low_rank_step import LowRankStep
from sommerpy.relationship.mixture import require_marker_space
from sommerpy.relationship.pedigree import Pedigree
from sommerpy.relationship.roots import NONSINGULAR, trusted_cholesky
from sommerpy.relationship.single_step import DenseStep, SingleStep, blended_matrix
from sommerpy.relationship.tuning import blends

LEAST_BLEND = 1e-8  # that makes a singular G invertible, rounding and all


def H_mat(
    pedigree: Pedigree | pd.DataFrame,
    genomic: Relationship,
    blend: float = 0.05,
    tau: float = 1,
    omega: float = 1,
    tune: bool = True,
) -> SingleStep:
    """The single-step relationship of genotyped and other individuals, for use as `Gu`.

    With more genotyped individuals than markers, or with `APY`, it holds no matrix over the genotyped, and a fit by
    ``control={"solve": {"method": "pcg"}}`` forms none.

    Parameters
    ----------
    pedigree : Pedigree or DataFrame
        It must hold every genotyped individual.
    genomic : Relationship
        ``A_mat(markers)``, ``grm_matrix(M)``, ``APY(G, core)`` or ``covariance(G)``.
    blend : float
        The pedigree's share w in (1 − w) G + w A₂₂. It makes a singular G invertible.
    tau, omega : float
        The weights of the genomic and the pedigree inverse among the genotyped.
    tune : bool
        Shift and scale the blended G to the mean diagonal and the mean of A₂₂, which puts it on the pedigree's base.
        Without that, a G that is centred among selected individuals loses part of the genetic trend.

    Examples
    --------
    >>> import sommerpy as sp
    >>> sibs = pd.DataFrame({"id": ["a", "b"], "sire": "s", "dam": "d"})
    >>> G = sp.covariance([[1.0, 0.7], [0.7, 1.0]], labels=["a", "b"])
    >>> H_mat(sibs, G, blend=0, tune=False).to_frame().loc["a"].round(3).to_dict()
    {'a': 1.0, 'b': 0.7, 's': 0.567, 'd': 0.567}
    """
    A = pedigree if isinstance(pedigree, Pedigree) else pedigrees.pedigree(pedigree)
    if not isinstance(genomic, Relationship):
        raise ValueError("H_mat: say what the genomic relationship is, as A_mat(markers) or covariance(G).")
    if not (0 <= blend <= 1 and 0 <= tau < np.inf and np.isfinite(omega)):
        raise ValueError(f"H_mat needs 0 <= blend <= 1, tau >= 0 and a finite omega, not {blend}, {tau} and {omega}.")
    genotyped = require_levels(genomic.labels, A.labels, "H_mat, among the genotyped", "the pedigree")
    description = f"single step: {A.description}; {genomic.description}; blend {blend:g}, tau {tau:g}, omega {omega:g}"
    description += ", tuned to the pedigree's base" if flag("tune", tune) else ", not tuned"
    singular = f"H_mat: with blend={blend:g} the genomic matrix is singular. Raise blend, to 0.05 say."
    indefinite = f"H_mat: with tau={tau:g} and omega={omega:g}, H is not positive definite. Lower omega."
    if isinstance(genomic, Genomic) and genomic.size > len(genomic.centres) + 1 and blend < LEAST_BLEND:
        raise ValueError(singular)

    has_few_markers = isinstance(genomic, Genomic) and genomic.size > len(genomic.centres) and blend >= LEAST_BLEND
    if has_few_markers or (isinstance(genomic, ProvenAndYoung) and omega <= 1):
        assert isinstance(genomic, Genomic | ProvenAndYoung)
        require_marker_space(genomic)
        steps = (
            LowRankStep(A.labels, description, A, genotyped, genomic, tuned, float(tau), float(omega), A.notes)
            for tuned in blends(A, genotyped, genomic, blend, tune)
        )
        return _first_definite(steps, singular, indefinite)

    advice = "Use fewer markers than genotyped individuals, or APY with omega <= 1, and fit by pcg."
    require_memory(80.0 * genomic.size**2, f"H_mat: a dense G of {genomic.size:,} individuals", advice)
    A22 = A.block(genotyped)
    for tuned in blends(A, genotyped, genomic, blend, tune):
        Gw = trusted_cholesky(blended_matrix(genomic, tuned, A22), NONSINGULAR)
        if Gw is not None:
            break
    else:
        raise ValueError(singular)
    A22_factor = _factor(A22, "H_mat: by the pedigree, some genotyped individuals are identical. Keep one of each.")
    A22_inverse = A22_factor.inverse()
    correction = tau * Gw.inverse() - omega * A22_inverse
    H22_inverse = _factor(correction + A22_inverse, indefinite)
    W = A22_inverse @ H22_inverse.solve(A22_inverse) - A22_inverse
    ratio = -H22_inverse.log_det - A22_factor.log_det
    return DenseStep(A.labels, description, A, genotyped, correction, (W + W.T) / 2, ratio, A.notes, genomic, tuned)


def _first_definite(steps: Iterable[LowRankStep], singular: str, indefinite: str) -> LowRankStep:
    """A sum of covariances is one, so only a mixture that takes something away is factorised to find out."""
    for H in steps:
        try:
            if H.blend.shift < 0 or (H.blend.is_centred and not H.blend.alpha):
                _ = H.blended_inverse
        except np.linalg.LinAlgError:
            continue
        try:
            if H.omega > 1 or not H.tau:
                _ = H.weighted_inverse
        except np.linalg.LinAlgError:
            raise ValueError(indefinite) from None
        return H
    raise ValueError(singular)


def _factor(matrix: Array, fault: str) -> DenseCholesky:
    factor = trusted_cholesky(matrix, NONSINGULAR)
    if factor is None:
        raise ValueError(fault)
    return factor
