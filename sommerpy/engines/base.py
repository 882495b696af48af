"""The contract between an engine and everything above it.

At given covariances, with V = Σ_t Z_t (Σ_t ⊗ A_t) Z_t' and P = V⁻¹ − V⁻¹X(X'V⁻¹X)⁻¹X'V⁻¹, an engine answers:

1. the log-determinant, log|V| + log|X'V⁻¹X| (ML: log|V|);
2. the solution of [V X; X' 0][r; b] = [B; F];
3. the traces tr(P ∂V/∂θ_j) (ML: V⁻¹ for P), which are the derivatives of the log-determinant.

Everything else follows from the second. An engine overrides the rest only where it knows a shorter way.

Working weights w add R_ii (1 / w_i − 1) to the diagonal of V. In ∂V, that addition counts as constant.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from sommerpy.base.arrays import Array, Sparse, panels, unit_columns
from sommerpy.control import Control
from sommerpy.covariance.structure import Kronecker
from sommerpy.design.groups import written_out
from sommerpy.design.problem import Problem, Term
from sommerpy.design.variates import Variates
from sommerpy.linalg.least_squares import LeastSquares

ITERATIONS = 7  # of a typical fit, over which a cost that is paid once is spread

Determinant = Literal["exact", "approximate", "absent"]
Counters = dict[str, dict[str, object]]  # groups of `engineDiagnostics`


class Ineligible(ValueError):
    """An engine cannot fit this model. The message says why."""


class Cost(NamedTuple):
    """One iteration's work, in flops at the speed of a large matrix product, and its peak memory."""

    flops: float
    bytes: float
    kept: float = 0.0  # the bytes that an evaluation holds for as long as it lives


class SolveCounts(NamedTuple):
    """The work of an iterative route. `residual` is the relative one of the last solve for y, where it is known."""

    seed: int
    solves: int
    iterations: int
    unconverged: int
    probes: int
    residual: float | None = None


class Diagonals(NamedTuple):
    """One value for each record of the problem, whose rows are weighted. The residuals are ê = RPy."""

    P: Array  # diag(P) = Var(Py)
    leverage: Array  # diag(I − RP) = ∂ŷ_i/∂y_i
    residual: Array  # diag(RPR) = Var(ê)

    @classmethod
    def of_blocks(cls, P: Array, R: Array) -> Diagonals:
        """From diagonal blocks of P, alone or in a stack, outside which R is zero."""
        RP = R @ P
        return cls(
            P=np.einsum("...ii->...i", P),
            leverage=1 - np.einsum("...ii->...i", RP),
            residual=(RP * R).sum(axis=-1),
        )

    @classmethod
    def independent(cls, P: Array, R: Array) -> Diagonals:
        """From the diagonal of P, where R is diagonal."""
        return cls(P, leverage=1 - R * P, residual=R**2 * P)


@dataclass(frozen=True, eq=False)
class Engine(ABC):
    """One route to the likelihood of one problem. Creating it allocates nothing large."""

    problem: Problem
    reml: bool
    control: Control

    name: ClassVar[str]
    determinant: ClassVar[Determinant] = "exact"

    @property
    def solver(self) -> str:
        return "cholesky"

    @property
    def freedom(self) -> int:
        """The degrees of freedom of the likelihood: n − p under REML, and n under ML."""
        n, p = self.problem.X.shape
        return n - p if self.reml else n

    @property
    def least_rounding(self) -> float:
        """The `Evaluation.rounding` that the route has at the best of points."""
        return 0.0

    @property
    def unguarded(self) -> Engine | None:
        """The route alone, if this engine hands points that lose their digits on it to others."""
        return None

    @abstractmethod
    def least_cost(self) -> Cost:
        """A low estimate of `cost` that is quick to find. Raises `Ineligible` if the model does not suit."""

    def cost(self) -> Cost:
        return self.least_cost()

    def refine_start(self, theta: Array) -> Array:
        """A better start than the default θ, if the route can find one for much less than an iteration costs."""
        return theta

    def running(self) -> AbstractContextManager[None]:
        """The span of a fit, during which a slow route shows its progress."""
        return nullcontext()

    @abstractmethod
    def at(self, covariances: tuple[Kronecker, ...], weights: Array | None = None) -> Evaluation:
        """Factorise at one Σ for each term, and at working weights if the problem has any.

        Raises LinAlgError where V is not positive definite.
        """


class Evaluation(ABC):
    """An engine's answers at one point."""

    problem: Problem
    covariances: tuple[Kronecker, ...]
    log_det: float
    weights: Array | None = None
    has_dear_determinant = False  # it is found on demand, and a climb does without it

    @abstractmethod
    def solve(self, B: Array, F: Array | None = None) -> tuple[Array, Array]:
        """(r, b) for a block of columns. (B, 0) gives PB and the estimates of β; (0, I) gives b = −Φ."""

    @abstractmethod
    def traces(self) -> Array:
        """tr(P ∂V/∂θ_j) for the stacked parameters of all terms."""

    def record_traces(self) -> Array:
        """diag(P) (ML: of V⁻¹), the traces for each record's own variance. Routes that take weights have them."""
        raise NotImplementedError

    @cached_property
    def rounding(self) -> float:
        """About how far rounding can have moved `log_det`."""
        return 0.0

    def trace_covariance(self) -> Array:
        """The Monte Carlo covariance of `traces`, which is zero on an exact route."""
        count = len(self.problem.parameters)
        return np.zeros((count, count))

    def random_effects(self) -> list[Array]:
        """The random terms' û for y, the first system solved, if the route knows them better than GZ'Py does."""
        return []

    def solve_counts(self) -> SolveCounts | None:
        """None on an exact route."""
        return None

    def counters(self) -> Counters:
        """What this route has to add to `engineDiagnostics`, for show only."""
        return {}

    def project(self, B: Array) -> Array:
        """PB."""
        return self.solve(B)[0]

    def information(self, variates: Variates) -> Array:
        """W'PW."""
        count = variates.count
        products = np.empty((count, count))
        for part in panels(count, len(self.problem.y)):
            products[:, part] = variates.inner(self.project(variates.take(part).toarray()))
        return products

    def fixed_covariance(self, F: Array) -> Array:
        """Φ F, with Φ = (X'V⁻¹X)⁻¹."""
        n, p = self.problem.X.shape
        columns = [np.zeros((p, 0))]
        for part in panels(F.shape[1], n):
            _, b = self.solve(np.zeros((n, len(part))), F[:, part])
            columns.append(-b)
        return np.hstack(columns)

    def fixed_variances(self) -> Array:
        """The diagonal of Φ."""
        n, p = self.problem.X.shape
        variances = np.empty(p)
        for part in panels(p, n):
            columns = self.fixed_covariance(unit_columns(p, part))
            variances[part] = columns[part].diagonal()
        return variances

    def pev(self, position: int) -> Array:
        """Var(u − û) = diag(G − GZ'PZG) for one term, in the order of its columns."""
        term = self.problem.terms[position]
        covariance = self.covariances[position]
        variances = term.prior_variances(covariance)
        count = len(variances)
        for part in panels(count, max(term.Z.shape)):
            ZG = term.Z @ term.prior_times(covariance, unit_columns(count, part))
            variances[part] -= (ZG * self.project(ZG)).sum(axis=0)
        return np.maximum(variances, 0.0)

    def error_variances(self, fixed: Sparse, random: Mapping[int, Sparse]) -> Array | None:
        """Of the predictions of L_b β + Σ L_t u_t, by row, if the route needs no solves over the records."""
        return None

    def quadratic_forms(self, B: Array) -> Array:
        """diag(B'PB), the variances of B'Py."""
        return np.einsum("ij,ij->j", B, self.project(B))

    def sandwiches(self, designs: Iterable[Sparse]) -> Iterator[Array]:
        """B'PB for each sparse B in turn. Unit columns give a block of P."""
        return (B.T @ self.project(B.toarray()) for B in designs)

    def diagonals(self) -> Diagonals:
        """What residual diagnostics and leave-one-out predictions need. P is the REML projection under ML too."""
        return self._diagonals_by_solves(np.arange(len(self.problem.y)))

    def _diagonals_by_solves(self, records: Array) -> Diagonals:
        n = len(self.problem.y)
        independent = self.has_independent_residuals
        P, RP, RPR = np.empty((3, len(records)))
        for part in panels(len(records), n):
            rows = records[part]
            E = unit_columns(n, rows)
            PE = self.project(E)
            RE = self.residual_times(E)
            PRE = PE * RE[rows].diagonal() if independent else self.project(RE)
            P[part] = PE[rows].diagonal()
            RP[part] = PRE[rows].diagonal()
            RPR[part] = (RE * PRE).sum(axis=0)
        return Diagonals(P, leverage=1 - RP, residual=RPR)

    @property
    def residual_covariances(self) -> tuple[Kronecker, ...]:
        """The Σ of each section of the residual."""
        return self.covariances[len(self.problem.random) :]

    @property
    def has_independent_residuals(self) -> bool:
        sections = zip(self.problem.residual, self.residual_covariances)
        return all(sigma.is_diagonal and term.relationship.is_identity for term, sigma in sections)

    def residual_times(self, B: Array) -> Array:
        """R B."""
        sections = zip(self.problem.residual, self.residual_covariances)
        products = (term.Z @ term.prior_times(sigma, term.Z.T @ B) for term, sigma in sections)
        RB = reduce(np.add, products)
        return RB if self.weights is None else RB + self.added_variances()[:, None] * B

    def residual_variances(self) -> Array:
        """The diagonal of R."""
        variances = self.problem.residual_variances(self.covariances)
        return variances if self.weights is None else variances / self.weights

    def added_variances(self) -> Array:
        """What the working weights add to the diagonal of V."""
        if self.weights is None:
            return np.zeros(len(self.problem.y))
        return self.residual_variances() * (1 - self.weights)


def scale_of(covariance: Kronecker) -> float:
    """σ², for a term that has no other parameter."""
    return covariance.shapes[0].diagonal()[0]


def rough_variances(problem: Problem, covariances: tuple[Kronecker, ...]) -> Array:
    """About the diagonal of V."""
    variances = np.zeros(len(problem.y))
    for term, sigma in zip(problem.terms, covariances):
        variances += term.rough_variances(sigma)
    return variances


def coordinate_variances(term: Term, of_records: Array) -> Array:
    """The variance of each coordinate's records, in the units of its effects. Without any, the typical one."""
    q, m = term.shape
    Z = term.Z.tocoo()
    coordinate = Z.col // m
    totals = np.bincount(coordinate, of_records[Z.row], q)
    reach = np.bincount(coordinate, Z.data**2, q)
    return np.divide(totals, reach, out=np.full(q, totals.sum() / reach.sum()), where=reach > 0)


def fitted_exactly(X: Sparse) -> Array:
    """The records that have a fixed effect to themselves, so that P_ii = 0. Least squares leaves them no residual."""
    probes = np.random.default_rng(0).normal(size=(X.shape[0], 2))
    residuals = LeastSquares(written_out(X)).residuals(probes)
    return np.abs(residuals).max(axis=1) < 1e-7
