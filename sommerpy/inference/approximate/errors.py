"""Approximate error variances of all the levels of a term, and a measure of how close they are.

Where effective records suit the term, they give most of each variance, and draws add what the other effects cost. The
blocks over coordinates are kept, so that any index can be read from them. Elsewhere the draws give all of it. Since
Var(û) + Var(û − u) is known, they are scaled to that sum, which keeps a reliability's error below 0.5/√draws.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from typing import NamedTuple

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array, Sparse, panels
from sommerpy.base.progress import progress_bar
from sommerpy.design.build import Design
from sommerpy.engines import iterative
from sommerpy.inference.approximate.local import LocalPart
from sommerpy.inference.approximate.sampling import PANEL_BYTES, Draws, ErrorSampler
from sommerpy.inference.groups import totals
from sommerpy.inference.reliability import explained_share
from sommerpy.optimize.outcome import Estimate
from sommerpy.relationship.single_step import SingleStep

# Work is counted in solves × the records or effects of the problem.
EXACT_WORK = 1e8
SAMPLING_WORK = 4e6
CHECKING_WORK = 2e6
CHECKED = (4, 50)  # the fewest and the most
ALWAYS_EXACT = 200  # effects
FEWEST_DRAWS = 8
# Limits on the standard error that the draws leave in a reliability: its mean, and what one in a thousand exceeds.
DESIRED = (0.004, 0.02)
REQUIRED = (0.015, 0.04)  # whatever the work


class Accuracy(NamedTuple):
    """Errors are in units of reliability. The last two were found by solves for `checked` effects at random."""

    method: str
    draws: int
    seed: int
    sampling_error: float
    checked: int
    mean_error: float
    largest_error: float

    def attrs(self) -> dict[str, object]:
        return {"approximation": self._asdict()}


class Errors(NamedTuple):
    pev: Array
    reliability: Array
    accuracy: Accuracy


def is_solved_for_each(estimate: Estimate, position: int, rows: int) -> bool:
    """Whether the exact errors of this many effects of a term are cheap enough, or none exist."""
    if estimate.route.is_exact or estimate.is_unbounded(position):
        return True
    return rows <= min(max(EXACT_WORK / estimate.problem.height, ALWAYS_EXACT), iterative.MOST_PEV)


@dataclass(frozen=True, eq=False)
class Approximation:
    design: Design
    estimate: Estimate
    position: int

    def of_effects(self) -> Errors:
        return self._errors(sparse.eye_array(self._shape[0], format="csr"))

    def of_index(self, w: Array) -> Errors:
        return self._errors(sparse.csr_array(w[None]))

    @property
    def _shape(self) -> tuple[int, int]:
        return self.estimate.problem.random[self.position].shape

    def _variances(self, W: Sparse) -> Array:
        """The diagonal of WΣW', where W is one row or the identity."""
        sigma = self.estimate.point.covariances[self.position]
        return np.asarray(W @ sigma.apply(W.T.toarray())[:, 0] if W.shape[0] == 1 else sigma.diagonal())

    def _prior(self, W: Sparse, is_rough: bool) -> Array:
        """Effective records leave those without genotypes on the pedigree's scale, and the diagonal of H is dear."""
        A = self.estimate.problem.random[self.position].relationship
        levels = A.rough_variances if is_rough and isinstance(A, SingleStep) else A.variances
        return np.outer(self._variances(W), levels).ravel()

    def _errors(self, W: Sparse) -> Errors:
        """Of each row of weights on the coordinates, at each level."""
        prior = self._prior(W, is_rough=self._blocks is not None)
        L = sparse.kron(W, sparse.eye_array(self._shape[1]), format="csr")
        if self._blocks is None:
            method = "sampling"
            variances, draws, noise = self._sampled(L, prior)
        else:
            method = "effective records and sampling"
            blocks, draws, noise = self._blocks
            variances = np.einsum("ra,sabn,rb->srn", W.toarray(), blocks, W.toarray(), optimize=True)
            variances = np.maximum(variances.reshape(len(blocks), -1), 0.0)

        misses = self._misses(W, L, _share(variances[0], prior))
        seed = self.estimate.control.execution.seed
        accuracy = Accuracy(method, draws, seed, noise, len(misses), float(misses.mean()), float(misses.max()))
        return Errors(variances[0], explained_share(variances[-1], prior), accuracy)

    def _misses(self, W: Sparse, L: Sparse, shares: Array) -> Array:
        """How far these shares of the prior variance are off, in some rows of L."""
        height = self.estimate.problem.height
        size = min(int(np.clip(CHECKING_WORK / height, *CHECKED)), len(shares))
        rows = np.random.default_rng(self.estimate.control.execution.seed).choice(len(shares), size, replace=False)
        solved = np.concatenate([self._solved(L[rows[run]]) for run in panels(size, height, PANEL_BYTES)])
        weight, level = np.divmod(rows, self._shape[1])
        A = self.estimate.problem.random[self.position].relationship
        of_levels = A.block(level).diagonal() if isinstance(A, SingleStep) else A.variances[level]
        return np.asarray(abs(shares[rows] - _share(solved, self._variances(W)[weight] * of_levels)))

    def _solved(self, L: Sparse) -> Array:
        rows = totals(self.design, self.estimate, self.position, L)
        # The tolerance enters a variance squared. The looser one can overstate the misses.
        is_dear = CHECKED[0] * self.estimate.problem.height > CHECKING_WORK
        evaluation = iterative.loosened(self.estimate.point.evaluation, 1e-2 if is_dear else 1e-3)
        found = evaluation.error_variances(rows.mix @ rows.basis, rows.random)
        return rows.pev() if found is None else found

    @cached_property
    def _blocks(self) -> tuple[Array, int, float] | None:
        """A stack of q × q × levels, as `Draws.errors` is stacked; the number of draws; and their standard error."""
        local = LocalPart.around(self.estimate.point.evaluation, self.position)
        if local is None:
            return None
        rng = iterative.probe_generator(self.estimate.control.execution.seed)
        known = local.error_blocks(self.position, rng)
        prior = self._prior(sparse.eye_array(len(known), format="csr"), is_rough=True)

        def squares(errors: Array) -> Array:
            table = errors.reshape(len(errors), *self._shape, errors.shape[-1])
            return np.asarray(np.einsum("sanc,sbnc->sabn", table, table))

        def run(sampler: ErrorSampler) -> Iterator[tuple[Array, int, Array, Array]]:
            solved = known + squares(sampler.solved)
            total = np.zeros_like(solved)
            for drawn, draws in self._panels(sampler, rng):
                total += squares(draws.errors)
                shares = _share(np.einsum("aan->an", total[-1]).ravel() / drawn, prior)
                yield solved + total / drawn, drawn, np.minimum(shares, 1.0) * np.sqrt(2 / drawn), draws.beta

        # If the fewest draws are not enough, they serve as the pilot of a second run.
        sampler = ErrorSampler(self.design, self.estimate, self.position, local)
        pilot = np.zeros((len(self.estimate.beta), 0))
        for blocks, drawn, noise, beta in run(sampler):  # noqa: B007
            pilot = np.hstack([pilot, beta])
            if drawn >= FEWEST_DRAWS:
                break
        if not self._is_enough(drawn, noise) or len(sampler.vague_groups(pilot)):
            states = run(replace(sampler, pilot=pilot))
            blocks, drawn, noise, _ = next(state for state in states if self._is_enough(*state[1:3]))
        return blocks, drawn, float(noise.mean())

    def _sampled(self, L: Sparse, prior: Array) -> tuple[Array, int, float]:
        sampler = ErrorSampler(self.design, self.estimate, self.position, None)

        def squares(columns: Array) -> Array:
            return np.asarray(np.square(L @ columns).sum(axis=1))

        solved = np.array([squares(errors) for errors in sampler.solved])
        total = np.zeros_like(solved)
        explained = np.zeros(len(prior))
        unexplained = np.zeros(len(prior))
        for drawn, draws in self._panels(sampler, iterative.probe_generator(self.estimate.control.execution.seed)):
            assert draws.predictions is not None
            total += [squares(errors) for errors in draws.errors]
            explained += squares(draws.predictions)
            unexplained += squares(draws.plain)
            whole = explained + unexplained
            noise = 2 * _share(explained, whole) * _share(unexplained, whole) / np.sqrt(drawn)
            if self._is_enough(drawn, noise):
                break
        return solved + total * _share(prior, whole), drawn, float(noise.mean())

    def _panels(self, sampler: ErrorSampler, rng: np.random.Generator) -> Iterator[tuple[int, Draws]]:
        """Without end, each with the number of draws so far."""
        width = int(np.clip(PANEL_BYTES // (8 * self.estimate.problem.height), 1, FEWEST_DRAWS))
        if sampler.local is None:  # hundreds are needed, and a dense matrix multiplies many columns best
            width *= 8
        for drawn in progress_bar(count(width, width), 0, " rounds of draws"):
            yield drawn, sampler.draw(width, rng)

    def _is_enough(self, drawn: int, noise: Array) -> bool:
        if drawn < FEWEST_DRAWS:
            return False
        mean, tail = DESIRED if drawn * self.estimate.problem.height < SAMPLING_WORK else REQUIRED
        return bool(noise.mean() <= mean and np.quantile(noise, 0.999) <= tail)


def _share(variances: Array, prior: Array) -> Array:
    return np.asarray(np.divide(variances, prior, out=np.zeros(len(prior)), where=prior > 0))
