"""New responses from a fitted model: y* = offset + Xβ̂ + Σ Z u* + e*.

If FF' = K, then Fz has covariance K for standard normal z. A term's effects, with covariance K_1 ⊗ … ⊗ K_s ⊗ A, come
from applying each root F along its own axis of an array of such z. Nothing of the order of the product is formed, and a
singular factor is only a root with fewer columns.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array, panels
from sommerpy.base.checks import flag, whole_number
from sommerpy.base.memory import require_memory
from sommerpy.covariance.structure import Kronecker
from sommerpy.design.build import Design
from sommerpy.design.problem import Term
from sommerpy.glmm.families import Observations
from sommerpy.glmm.residual import correlated_records
from sommerpy.inference.diagnostics import has_weight_matrix
from sommerpy.inference.predict import fitted_predictor
from sommerpy.linalg.randomised.low_rank import Seed
from sommerpy.linalg.sparse.superlu import superlu
from sommerpy.optimize.outcome import Estimate
from sommerpy.relationship.roots import latent_root

# From a number of replicates to records × replicates.
Draw = Callable[[int, np.random.Generator], Array]
# From the linear predictors, records × replicates, to responses.
Observe = Callable[[Array, np.random.Generator], Array]


def simulate(design: Design, estimate: Estimate, family: Any, nsim: int, seed: Seed, conditional: bool) -> pd.DataFrame:
    """One column for each replicate. With a `family`, its distribution at g⁻¹(η*) replaces the residuals."""
    nsim = whole_number("nsim", nsim)
    conditional = flag("conditional", conditional)
    n = len(design.index)
    require_memory(8.0 * n * nsim, f"Simulating {nsim:,} responses", "Ask for fewer at a time, from one Generator.")
    rng = _generator(seed)
    covariances = estimate.problem.covariances(_without_rotations(estimate))
    mean = fitted_predictor(design, estimate, random=conditional).to_numpy()[:, None]
    random = [] if conditional else list(map(_sampler, design.random, covariances))
    if family is None:
        observe = _normal(design, covariances)
    else:
        observe = _generalised(design, covariances, family, is_quasi=bool(np.isnan(estimate.llf)))
    responses = np.empty((n, nsim))
    effects = max(term.Z.shape[1] for term in estimate.problem.terms)
    for replicates in panels(nsim, max(n, effects)):
        eta = np.tile(mean, len(replicates))
        for draw in random:
            eta += draw(len(replicates), rng)
        responses[:, replicates] = observe(eta, rng)
    frame = pd.DataFrame(responses, design.index, pd.RangeIndex(nsim, name="replicate"), copy=False)
    return _labelled(frame, design.response.classes)


def _without_rotations(estimate: Estimate) -> Array:
    """θ with loadings as they are reported and saved, so that a seed gives the same draws after loading."""
    theta = estimate.theta.copy()
    for _, factor, at in estimate.problem.factors():
        if factor.rank or len(factor.symmetries(theta[at])):  # a single column can still change its sign
            theta[at] = factor.from_natural(np.array([reported.value for reported in factor.natural(theta[at])]))
    return theta


def _generator(seed: Seed) -> np.random.Generator:
    try:
        return np.random.default_rng(seed)
    except (TypeError, ValueError):
        raise ValueError(f"seed must be a whole number from 0 up, a NumPy Generator or None, not {seed!r}.") from None


def _errors(design: Design, covariances: Sequence[Kronecker]) -> Draw:
    """Residuals are drawn for the weighted rows Uy, and brought back by U⁻¹."""
    sections = list(map(_sampler, design.residual, covariances[len(design.random) :]))
    U = design.weight_root
    unweight = superlu(U).solve if U is not None and has_weight_matrix(design) else None

    def draw(count: int, rng: np.random.Generator) -> Array:
        errors = np.zeros((len(design.index), count))
        for section in sections:
            errors += section(count, rng)
        if design.weights is not None:
            return errors / np.sqrt(design.weights)[:, None]
        return errors if unweight is None else unweight(errors)

    return draw


def _normal(design: Design, covariances: Sequence[Kronecker]) -> Observe:
    errors = _errors(design, covariances)
    return lambda mean, rng: mean + errors(mean.shape[1], rng)


def _generalised(design: Design, covariances: Sequence[Kronecker], family: Any, is_quasi: bool) -> Observe:
    """The residuals of a quasi-likelihood are those of its working response, and say nothing of a liability."""
    records = Observations.of(design, family)
    is_liability = records.is_liability & (not is_quasi)
    if has_weight_matrix(design) or (correlated_records(design, covariances) & ~is_liability).any():
        raise ValueError(
            "A family does not say how correlated residuals, or records linked by W, are distributed, so this fit "
            "cannot be simulated. Move the correlation to a random term."
        )
    dispersion = design.problem().residual_variances(covariances)
    errors = _errors(design, covariances) if is_liability.any() else None

    def observe(eta: Array, rng: np.random.Generator) -> Array:
        bad = records.impossible(eta)
        if bad.any():
            raise ValueError(
                f"Under the {records.link_name(bad)} link, {bad.sum():,} simulated means lie outside the "
                "range of the response. Pass conditional=True, or fit with a log or logit link."
            )
        return records.draw(eta, dispersion, rng, None if errors is None else errors(eta.shape[1], rng))

    return observe


def _labelled(responses: pd.DataFrame, classes: pd.Index | None) -> pd.DataFrame:
    if classes is None:
        return responses
    return responses.apply(lambda codes: pd.Categorical.from_codes(codes.astype(int), classes, ordered=True))


def _sampler(term: Term, covariance: Kronecker) -> Draw:
    """Draws of Zu."""
    effects = effect_sampler(term, covariance)
    return lambda count, rng: term.Z @ effects(count, rng)


def effect_sampler(term: Term, covariance: Kronecker) -> Draw:
    """Draws of u."""
    latents = [shape.latent for shape in covariance.shapes]
    roots = [latent_root(K.size, K.root.operator, K.core.entries.operator) for K in latents]
    roots.append(term.relationship.root())

    def draw(count: int, rng: np.random.Generator) -> Array:
        u = rng.standard_normal(prod(root.order for root in roots) * count)
        # Each turn transforms the first axis and moves it to the end, so the replicates finish in front.
        for root in roots:
            u = root.times(u.reshape(root.order, -1)).T
        return u.reshape(count, -1).T

    return draw
