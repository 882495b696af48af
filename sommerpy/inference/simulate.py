"""New responses from a fitted model: y* = offset + Xβ̂ + Σ Z u* + e*.

If FF' = K, then Fz has covariance K for standard normal z. A term's effects, with covariance K_1 ⊗ … ⊗ K_s ⊗ A, come
from applying each root F along its own axis of an array of such z. Nothing of the order of the product is formed, and a
singular factor is only a root with fewer columns.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array, panels
from sommerpy.base.checks import flag, whole_number
from sommerpy.base.memory import require_memory
from sommerpy.base.messages import few
from sommerpy.covariance.structure import Kronecker
from sommerpy.design.build import Design
from sommerpy.design.problem import Term
from sommerpy.glmm.family import Observations, is_a
from sommerpy.inference.diagnostics import has_weight_matrix
from sommerpy.inference.predict import fitted_predictor
from sommerpy.linalg.randomised.low_rank import Seed
from sommerpy.linalg.sparse.superlu import superlu
from sommerpy.optimize.outcome import Estimate
from sommerpy.relationship.roots import latent_root

if TYPE_CHECKING:
    from statsmodels.genmod.families import Family

# From the linear predictors, records × replicates, to responses.
Observe = Callable[[Array, np.random.Generator], Array]


def simulate(
    design: Design, estimate: Estimate, family: Family | None, nsim: int, seed: Seed, conditional: bool
) -> pd.DataFrame:
    """One column for each replicate. With a `family`, its distribution at g⁻¹(η*) replaces the residuals."""
    nsim = whole_number("nsim", nsim)
    conditional = flag("conditional", conditional)
    n = len(design.index)
    require_memory(8.0 * n * nsim, f"Simulating {nsim:,} responses", "Ask for fewer at a time, from one Generator.")
    rng = _generator(seed)
    covariances = estimate.problem.covariances(_without_rotations(estimate))
    mean = fitted_predictor(design, estimate, random=conditional).to_numpy()[:, None]
    random = [] if conditional else list(map(_sampler, design.random, covariances))
    residual = covariances[len(design.random) :]
    observe = _normal(design, residual) if family is None else _generalised(design, residual, family)
    responses = np.empty((n, nsim))
    effects = max(term.Z.shape[1] for term in estimate.problem.terms)
    for replicates in panels(nsim, max(n, effects)):
        eta = np.tile(mean, len(replicates))
        for draw in random:
            eta += draw(len(replicates), rng)
        responses[:, replicates] = observe(eta, rng)
    return pd.DataFrame(responses, design.index, pd.RangeIndex(nsim, name="replicate"), copy=False)


def _without_rotations(estimate: Estimate) -> Array:
    """θ with loadings as they are reported and saved, so that a seed gives the same draws after loading."""
    theta = estimate.theta.copy()
    for _, factor, at in estimate.problem.factors():
        if len(factor.symmetries(theta[at])):
            theta[at] = factor.from_natural(np.array([reported.value for reported in factor.natural(theta[at])]))
    return theta


def _generator(seed: Seed) -> np.random.Generator:
    try:
        return np.random.default_rng(seed)
    except (TypeError, ValueError):
        raise ValueError(f"seed must be a whole number from 0 up, a NumPy Generator or None, not {seed!r}.") from None


def _normal(design: Design, covariances: Sequence[Kronecker]) -> Observe:
    """Residuals are drawn for the weighted rows Uy, and brought back by U⁻¹."""
    sections = list(map(_sampler, design.residual, covariances))
    U = design.weight_root
    unweight = superlu(U).solve if U is not None and has_weight_matrix(design) else None

    def observe(mean: Array, rng: np.random.Generator) -> Array:
        errors = np.zeros(mean.shape)
        for draw in sections:
            errors += draw(mean.shape[1], rng)
        if design.weights is not None:
            return mean + errors / np.sqrt(design.weights)[:, None]
        return mean + (errors if unweight is None else unweight(errors))

    return observe


def _generalised(design: Design, covariances: Sequence[Kronecker], family: Family) -> Observe:
    """Records with the mean μ and the variance φ v(μ) / a, for the dispersion φ and the prior weights a."""
    if has_weight_matrix(design) or not all(sigma.is_diagonal for sigma in covariances):
        raise ValueError(
            "A family does not say how correlated residuals, or records linked by W, are distributed, so this fit "
            "cannot be simulated. Move the correlation to a random term."
        )
    records = Observations.of(design, family)
    dispersion = sum(term.Z @ term.prior_variances(sigma) for term, sigma in zip(design.residual, covariances))
    draw = _distribution(family, records.prior[:, None], np.reshape(dispersion, (-1, 1)))

    def observe(eta: Array, rng: np.random.Generator) -> Array:
        bad = records.impossible(eta)
        if bad.any():
            raise ValueError(
                f"Under the {type(family.link).__name__} link, {bad.sum():,} simulated means lie outside the range of "
                "the response. Pass conditional=True, or fit with a log or logit link."
            )
        with np.errstate(over="ignore"):
            return draw(np.clip(family.link.inverse(eta), 0.0, records.top), rng)

    return observe


def _distribution(family: Family, a: Array, dispersion: Array) -> Observe:
    name = type(family).__name__
    precision = a / dispersion
    if is_a(family, "Gaussian"):
        return lambda mu, rng: rng.normal(mu, precision**-0.5)
    if is_a(family, "Gamma"):
        return lambda mu, rng: rng.gamma(precision, mu / precision)
    if is_a(family, "InverseGaussian"):
        return lambda mu, rng: rng.wald(mu, precision)
    if not is_a(family, "Binomial", "Poisson", "NegativeBinomial"):
        raise ValueError(f"simulate has no sampler for the {name} family.")
    if not np.allclose(dispersion, 1.0):
        raise ValueError(
            f"No {name} distribution has a dispersion other than one, so this fit cannot be simulated. Model the "
            "extra variance with a random units term."
        )
    if is_a(family, "Poisson"):
        return lambda mu, rng: rng.poisson(a * mu) / a
    if is_a(family, "NegativeBinomial"):
        return lambda mu, rng: rng.poisson(rng.gamma(a / family.alpha, family.alpha * mu)) / a
    trials = a.round().astype(np.int64)
    if not np.allclose(a, trials):
        raise ValueError(f"Binomial weights are numbers of trials, so they must be whole, not {few(a[a != trials])}.")
    return lambda mu, rng: rng.binomial(trials, mu) / trials


def _sampler(term: Term, covariance: Kronecker) -> Callable[[int, np.random.Generator], Array]:
    """Draws of Zu, records × replicates."""
    latents = [shape.latent for shape in covariance.shapes]
    roots = [latent_root(K.size, K.root.operator, K.core.entries.operator) for K in latents]
    roots.append(term.relationship.root())

    def draw(count: int, rng: np.random.Generator) -> Array:
        u = rng.standard_normal(prod(root.order for root in roots) * count)
        # Each turn transforms the first axis and moves it to the end, so the replicates finish in front.
        for root in roots:
            u = root.times(u.reshape(root.order, -1)).T
        return term.Z @ u.reshape(count, -1).T

    return draw
