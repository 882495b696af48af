"""What the two engines that factorise nothing share: counted solves, and traces with a Monte Carlo error."""

from __future__ import annotations

import warnings
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import closing, contextmanager
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.base.messages import ConvergenceWarning
from sommerpy.base.progress import fitting, tick
from sommerpy.engines.base import Determinant, Engine, Evaluation, Ineligible, SolveCounts
from sommerpy.engines.reductions import Wrapped
from sommerpy.linalg.randomised.conjugate import Solution

MOST_PEV = 5000  # effects, at one solve each


def require_reml(engine: Engine, route: str) -> None:
    if not engine.reml:
        raise Ineligible(
            f"{route} solves with the fixed effects in the equations, which gives the traces of REML but not those "
            "of ML. Use reml=True, or an exact route."
        )


def probe_generator(seed: int) -> np.random.Generator:
    """A stream of its own, so that data simulated from the same seed are independent of the probes."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(2**31,)))


@dataclass
class Ledger:
    """The solves of one fit, which closes it."""

    route: str
    seed: int
    solves: int = 0
    iterations: int = 0
    unconverged: int = 0
    closed: bool = False

    def tick(self) -> None:
        tick(detail=f"{self.route}: {self.solves} systems solved")

    def record(self, solution: Solution) -> None:
        failures = np.count_nonzero(~solution.converged)
        self.solves += len(solution.iterations)
        self.iterations += int(solution.iterations.sum())
        self.unconverged += int(failures)
        if failures and self.closed:  # the fit has given its own warning, and cannot speak for later solves
            message = f"{failures} solves reached solve.maxIters, so these values are inaccurate. Refit with more."
            warnings.warn(message, ConvergenceWarning, stacklevel=2)

    def close(self) -> None:
        self.closed = True

    def counts(self, probes: int, residual: float | None = None) -> SolveCounts:
        return SolveCounts(self.seed, self.solves, self.iterations, self.unconverged, probes, residual)


@dataclass(frozen=True, eq=False)
class IterativeEngine(Engine):
    determinant: ClassVar[Determinant] = "approximate"
    route: ClassVar[str]

    @property
    def solver(self) -> str:
        return "pcg"

    @cached_property
    def ledger(self) -> Ledger:
        return Ledger(self.route, self.control.execution.seed)

    @contextmanager
    def running(self) -> Iterator[None]:
        with closing(self.ledger), fitting(self.control.shows_progress):
            yield


class IterativeEvaluation(Evaluation):
    ledger: Ledger
    least_tolerance = 0.0

    def tolerance(self, wanted: float) -> float:
        return max(wanted, self.least_tolerance)

    @abstractmethod
    def sample_traces(self) -> Array:
        """Estimates of the traces: one row for each parameter, one column for each probe."""

    @cached_property
    def _samples(self) -> Array:
        return self.sample_traces()

    def traces(self) -> Array:
        return self._samples.mean(axis=1)

    def trace_covariance(self) -> Array:
        probes = self._samples.shape[1]
        return np.atleast_2d(np.cov(self._samples)) / probes

    def pev(self, position: int) -> Array:
        term = self.problem.terms[position]
        if term.Z.shape[1] > MOST_PEV:
            raise ValueError(
                f"The {self.ledger.route} route needs a solve for each PEV, and {term.label} has {term.Z.shape[1]:,} "
                f"effects (the limit is {MOST_PEV:,}). Use an exact route with covPar=fit."
            )
        return super().pev(position)


def loosened(evaluation: Evaluation, tol: float) -> Evaluation:
    """A view of an evaluation whose iterative solves stop at this tolerance."""
    view = copy(evaluation)
    if isinstance(view, Wrapped):
        view.inner = loosened(view.inner, tol)
    elif isinstance(view, IterativeEvaluation):
        view.least_tolerance = tol
    return view
