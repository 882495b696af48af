"""What the workflows ask of a fit before they start."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager
from numbers import Real
from typing import TypeAlias

import numpy as np
import pandas as pd
from scipy import sparse, special

from sommerpy.base.arrays import Array, Sparse
from sommerpy.base.checks import fraction
from sommerpy.base.labels import distinct_labels, require_levels
from sommerpy.base.messages import few
from sommerpy.design.problem import Term
from sommerpy.engines.iterative import MOST_PEV
from sommerpy.inference.terms import TermKey, find_random_term
from sommerpy.linalg.threads import blas_threads
from sommerpy.results.mixed import MixedModelResults

ByTrait: TypeAlias = Mapping[Hashable, float] | None


def require_fit(fit: object, who: str, gaussian: bool = False) -> None:
    if not isinstance(fit, MixedModelResults):
        raise ValueError(f"{who} takes a fit, as mmes returns it, not {type(fit).__name__}.")
    if gaussian and fit.family is not None:
        raise ValueError(
            f"{who} needs a Gaussian model: the working response and weights of this fit depend on every record. "
            "Fit a transformed response without family=."
        )


def require_solves(fit: MixedModelResults, count: int, who: str) -> None:
    if not fit.estimate.route.is_exact and count > MOST_PEV:
        raise ValueError(
            f"{who} would take {count:,} iterative solves on the route of this fit, and the limit is {MOST_PEV:,}. "
            "Ask for less, or evaluate the model by an exact route first: fit.model.fit(covPar=fit)."
        )


def choose_term(fit: MixedModelResults, key: TermKey | None, suits: Callable[[Term], bool], who: str) -> int:
    """The position of the random term that was named, or else of the only one that suits."""
    if key is not None:
        return find_random_term(fit.estimate.problem, key)
    terms = fit.estimate.problem.random
    if not terms:
        raise ValueError(f"{who} works on a random term, and this fit has none. Add one for the genotypes.")
    suitable = [position for position, term in enumerate(terms) if suits(term)]
    found = suitable or range(len(terms))
    if len(found) > 1:
        raise ValueError(f"{who} works on one random term. Name one of {few(terms[i].label for i in found)} in term=.")
    return found[0]


def has_relationship(term: Term) -> bool:
    return not term.relationship.is_identity


def threads(fit: MixedModelResults) -> AbstractContextManager[object]:
    """The BLAS thread limits under which the fit itself ran."""
    return blas_threads(fit.estimate.route.flops)


def along(term: Term, direction: Array) -> Sparse:
    """Z(d ⊗ I): the design, over the main levels, of an effect that has the pattern d over the coordinates."""
    pattern = sparse.csr_array(direction[:, None])
    identity = sparse.eye_array(term.shape[1])
    return term.Z @ sparse.kron(pattern, identity, format="csr")


def intensity(selected: float) -> float:
    """The mean of the highest share of a standard normal distribution."""
    share = fraction("selected", selected, allow_one=True)
    return float(np.exp(-(special.ndtri(share) ** 2) / 2) / np.sqrt(2 * np.pi) / share)


def weights_by_name(
    given: ByTrait | float, coordinates: pd.Index, label: str, who: str, what: str = "weights"
) -> Array:
    """A number for each coordinate of the term `label`, which is zero for those not named. A lone one needs no name."""
    if len(coordinates) == 1 and (given is None or isinstance(given, Real)):
        given = {coordinates[0]: 1.0 if given is None else float(given)}
    if not isinstance(given, Mapping | pd.Series):
        raise ValueError(f"{who}: give the {what} by name, in a dict over {few(coordinates)}.")
    names = distinct_labels(list(given.keys()), len(given), who, f"{what}' names")
    positions = require_levels(names, coordinates, what, f"the coordinates of {label}")
    w = np.zeros(len(coordinates))
    w[positions] = pd.to_numeric(pd.Series(dict(given)), errors="coerce")
    if not (np.isfinite(w).all() and w.any()):
        raise ValueError(f"{who}: the {what} must be finite numbers, not all zero, but are {dict(given)}.")
    return w
