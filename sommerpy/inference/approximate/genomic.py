"""From the errors under a pedigree to those of a single step.

1. The genotyped get effective records w that, alone in the pedigree, would give them the errors that they have.
2. Their precision gains 1 / diag (H₂₂⁻¹ + w)⁻¹ − 1 / diag (A₂₂⁻¹ + w)⁻¹. Traits go one by one, on canonical axes.
3. Given the genotyped, the others have the same distribution under H as under A. So of their error only the part that
   comes through the genotyped changes, and it shrinks as the errors of the genotyped do on average.
"""

from __future__ import annotations

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.inference.approximate.families import Families, inverted
from sommerpy.relationship.single_step import SingleStep

MATCHING_STEPS = 6
CERTAIN = 1e6  # the precision of an individual that counts as known


def with_genotypes(
    H: SingleStep, families: Families, blocks: Array, own: Array, is_inherited: Array, with_parents: Array | None
) -> Array:
    """`blocks` are those that `families` gave for the other arguments."""
    typed = H.genotyped
    genetic = np.eye(len(blocks))[:, is_inherited]
    before = blocks.take(typed, axis=2)
    _, turn = np.linalg.eigh(genetic.T @ before.mean(axis=2) @ genetic)
    axes = genetic @ turn
    gains = [_gain(H, families, np.einsum("i,ijn,j->n", axis, before, axis)) for axis in axes.T]
    after = inverted(inverted(before) + np.einsum("ic,cn,jc->ijn", axes, gains, axes))

    certain = own.copy()
    certain[:, :, typed] += CERTAIN * np.diag(is_inherited)[:, :, None]
    apart = families.error_blocks(certain, is_inherited, with_parents)
    old, new = (np.einsum("ic,ij,jc->c", axes, stack.sum(axis=2), axes) for stack in (before, after))
    shrink = np.diag(~is_inherited) + axes * np.sqrt(new / old) @ axes.T
    result = apart + np.einsum("ai,ijn,bj->abn", shrink, blocks - apart, shrink, optimize=True)
    result[:, :, typed] = after
    return np.asarray(result)


def _gain(H: SingleStep, families: Families, errors: Array) -> Array:
    """The precision that the genotypes add to the genotyped, whose error variances are these under the pedigree."""
    prior = H.pedigree.variances[H.genotyped]

    def information(variances: Array) -> Array:
        return np.asarray(np.maximum(1 / variances - 1 / prior, 1e-9))

    def by_pedigree(weights: Array) -> Array:
        own = np.zeros((1, 1, H.size))
        own[0, 0, H.genotyped] = weights
        return np.asarray(families.error_blocks(own, np.array([True]))[0, 0, H.genotyped])

    # Sibs share their information, so each would overshoot by adding what it lacks. Ratios do not.
    wanted = information(errors)
    weights = wanted
    for _ in range(MATCHING_STEPS):
        weights = np.minimum(weights * wanted / information(by_pedigree(weights)), wanted)
    return np.asarray(1 / H.genotyped_errors(weights) - 1 / by_pedigree(weights))
