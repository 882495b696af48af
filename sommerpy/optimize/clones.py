"""A start for several traits on near-clones, whose likelihood has a narrow spike.

The difference d between two clones is all residual, so a residual matrix that is singular, with d in its range,
predicts it closely. From a residual that is tiny in every direction, the climb first raises it along d.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.design.problem import Term
from sommerpy.optimize.space import Space

CLONES = 0.98  # a correlation
TINY_SHARE = 1e-3  # of the residual's default start


def clone_starts(space: Space) -> Iterator[Array]:
    """One φ, if the residual is unstructured and some recorded levels of a dense Gu are near-clones."""
    if not any(cone.floor for cone in space.cones) or not any(map(_has_clones, space.problem.random)):
        return
    shares = np.where(space.in_residual[space.leaders], TINY_SHARE, 2.0)
    yield space.phi(space.anchor) * shares**space.degrees


def _has_clones(term: Term) -> bool:
    if not term.relationship.latent_size().dense:
        return False
    A = term.relationship.block(np.unique(term.Z.indices % term.shape[1]))
    deviations = np.sqrt(A.diagonal())
    is_close = CLONES * np.outer(deviations, deviations) < A
    return bool(np.triu(is_close, 1).any())
