"""Draws of prediction errors. Records simulated from the model, with β = 0, are solved for as the real ones were.

With a `LocalPart`, only the part of an error that comes from the other effects is drawn. It is independent of the rest:

    Var(u − û) = Var(u | y, others) + Var(E[u | y, others] − û)

Unknown-parent groups add Q(ĝ − g). An error that many levels share, such as that of the groups' origin or of a trend,
would take many draws. So some directions F of β are solved for, as the columns C⁻¹F (F'C⁻¹F)^−½, and taken out of each.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sommerpy.base.arrays import Array, panels
from sommerpy.design.build import Design
from sommerpy.engines.iterative import loosened
from sommerpy.inference.approximate.local import LocalPart
from sommerpy.inference.groups import centring
from sommerpy.inference.simulate import Draw, effect_sampler
from sommerpy.optimize.outcome import Estimate

TOLERANCE = 1e-3
VAGUE = 0.2  # the error variance of a group, over the term's variance, beyond which it is solved for
MOST_GROUPS = 100
PANEL_BYTES = 2**23  # a large problem is quickest one column at a time


class Draws(NamedTuple):
    """Over a term's effects, with a column for each draw."""

    errors: Array  # a stack: with the groups as the fit has them and, if there are any, from the records' average
    plain: Array  # without the groups
    beta: Array
    predictions: Array | None = None  # û, if the errors are whole


@dataclass(frozen=True, eq=False)
class ErrorSampler:
    design: Design
    estimate: Estimate
    position: int
    local: LocalPart | None
    pilot: Array | None = None  # earlier draws of β̂, which show the errors that most records share

    @cached_property
    def _inside(self) -> list[int]:
        return [] if self.local is None else [member.position for member in self.local.members]

    @cached_property
    def _tolerance(self) -> float:
        """GZ'r magnifies the solver's error, and only β̂ is read without it."""
        reads_only_beta = len(self._inside) == len(self.design.random)
        return TOLERANCE / (1 if reads_only_beta else 100) / (10 if self.local is None else self.local.stiffness)

    @cached_property
    def _samplers(self) -> list[Draw]:
        terms = list(self.estimate.problem.terms)
        for i in self._inside:
            # H has no cheap root. The errors of the other effects hardly depend on what it adds to the pedigree.
            terms[i] = replace(terms[i], relationship=terms[i].relationship.ancestry or terms[i].relationship)
        return list(map(effect_sampler, terms, self.estimate.point.covariances))

    @cached_property
    def _centring(self) -> tuple[Array, Array]:
        return centring(self.design, self.position)

    def vague_groups(self, betas: Array) -> Array:
        """Those that these draws of β̂ show to be hardly known."""
        groups = self.design.groups.get(self.position)
        if groups is None:
            return np.arange(0)
        errors = np.square(self._centred(groups.from_beta @ betas)).mean(axis=1)
        variances = self.estimate.point.covariances[self.position].diagonal()
        shares = errors / np.maximum(variances, 1e-300).repeat(len(errors) // len(variances))
        worst = np.argsort(-shares)[:MOST_GROUPS]
        return worst[shares[worst] > VAGUE]

    def _centred(self, g: Array) -> Array:
        N, W = self._centring
        return np.asarray(g - N @ (W @ g))

    def _directions(self) -> Array:
        problem = self.estimate.problem
        F = [np.zeros((len(self.estimate.beta), 0))]
        groups = self.design.groups.get(self.position)
        if groups is not None:
            F.append(groups.from_beta.T @ self._centring[1].T)
        if groups is not None and self.pilot is not None:
            F.append(groups.from_beta[self.vague_groups(self.pilot)].T.toarray())
        if self.pilot is not None:
            variances = self.estimate.point.evaluation.residual_variances()
            F.append(((problem.X @ self.pilot / variances[:, None]).T @ problem.X).T)
        directions = np.hstack(F)
        return np.asarray(directions[:, abs(directions).max(axis=0, initial=0.0) > 1e-10])

    @cached_property
    def _shared(self) -> tuple[Array, Array]:
        """F (F'C⁻¹F)^−½, and the errors that go with its columns."""
        problem = self.estimate.problem
        F = self._directions()
        if not F.size:
            return F, np.zeros(
                (1 + (self.position in self.design.groups), len(self.estimate.effects[self.position]), 0)
            )
        tol = self._tolerance if self.pilot is None else self._tolerance / 30
        evaluation = loosened(self.estimate.point.evaluation, tol)
        runs = panels(F.shape[1], problem.height, PANEL_BYTES)
        r, b = map(np.hstack, zip(*(evaluation.solve(np.zeros((len(problem.y), len(run))), F[:, run]) for run in runs)))
        covariance = -(F.T @ b + b.T @ F) / 2
        scales = covariance.diagonal() ** -0.5
        values, vectors = np.linalg.eigh(covariance * np.outer(scales, scales))
        is_resolved = values > max(30 * tol, 1e-4)
        whitener = scales[:, None] * vectors[:, is_resolved] / np.sqrt(values[is_resolved])
        runs = panels(whitener.shape[1], problem.height, PANEL_BYTES)
        columns = [
            self._errors(-r @ whitener[:, run], -b @ whitener[:, run], [0.0] * len(problem.random)) for run in runs
        ]
        return F @ whitener, np.concatenate([column.errors for column in columns], axis=2, dtype=np.float32)

    @property
    def solved(self) -> Array:
        """Columns like `Draws.errors`, whose squares add up to the variance that the draws leave out."""
        return self._shared[1]

    def draw(self, count: int, rng: np.random.Generator) -> Draws:
        effects = [sampler(count, rng) for sampler in self._samplers]
        y = np.asarray(sum(term.Z @ u for term, u in zip(self.estimate.problem.terms, effects)))
        r, b = loosened(self.estimate.point.evaluation, self._tolerance).solve(y)
        draws = self._errors(r, b, effects)
        F, solved = self._shared
        return draws._replace(errors=draws.errors - solved @ (F.T @ b)) if F.size else draws

    def _errors(self, r: Array, b: Array, effects: Sequence[Array | float]) -> Draws:
        problem = self.estimate.problem

        def predicted(i: int) -> Array:
            term = problem.random[i]
            return term.prior_times(self.estimate.point.covariances[i], term.totals(r))

        predictions = None
        if self.local is None:
            predictions = predicted(self.position)
            plain = predictions - effects[self.position]
        else:
            outside = [i for i in range(len(problem.random)) if i not in self._inside]
            of_others = problem.X @ b + sum(problem.random[i].Z @ (predicted(i) - effects[i]) for i in outside)
            plain = -self.local.shifts(self.position, of_others)
        groups = self.design.groups.get(self.position)
        if groups is None:
            return Draws(plain[None], plain, b, predictions)
        g = groups.from_beta @ b
        return Draws(np.stack([plain + groups.fractions @ at for at in (g, self._centred(g))]), plain, b, predictions)
