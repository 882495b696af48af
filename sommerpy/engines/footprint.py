"""The memory of a whole fit, of which a route's `Cost` tells one evaluation's part.

The constants are held to measured peaks by benchmarks/memory.py.
"""

from __future__ import annotations

from typing import NamedTuple

from sommerpy.design.problem import Problem
from sommerpy.design.variates import Variates
from sommerpy.engines.base import Cost

FURTHER_POINTS = 2  # beside the one in work: where the climb stands, and the best end of an earlier climb
SQUARES = 14  # matrices of parameters × parameters, in the quadratic models and the uncertainty
COPIES_OF_VARIATES = 6
MARGIN = 1.1
SMALL_THINGS = 2**20  # bytes
PROBE_CELLS = 1e7  # records × parameters, beyond which the identifiability probe takes random sums of the records


class Footprint(NamedTuple):
    """The bytes that a fit needs on any route."""

    further_points: int
    vectors: float  # over the records and effects, at one point
    variates: float
    squares: float
    probe: float

    @classmethod
    def of(cls, problem: Problem, climbs: int) -> Footprint:
        """For this many climbs, and any that the fit may add. Without one there is one point, and no derivative."""
        n = len(problem.y)
        count = float(len(problem.parameters))
        vectors = 8.0 * (8 * n + 3 * sum(term.Z.shape[1] for term in problem.terms))
        if not climbs:
            return cls(0, vectors, 0.0, 0.0, 0.0)
        probed = min(n * count, max(PROBE_CELLS, 4 * count**2))
        has_only_variances = all(p.degree == 1 and len(p.units) == 1 for p in problem.parameters)
        return cls(
            further_points=1 if climbs == 1 and has_only_variances else FURTHER_POINTS,
            vectors=vectors,
            variates=COPIES_OF_VARIATES * Variates.expected_bytes(problem),
            squares=8 * SQUARES * count**2,
            probe=8 * 4 * probed,
        )

    def with_route(self, cost: Cost) -> float:
        """The probe is over before the first evaluation, and its memory serves again."""
        evaluations = cost.bytes + self.further_points * cost.kept
        others = (2 + self.further_points) * self.vectors + self.variates + self.squares
        return MARGIN * (max(evaluations, self.probe) + others) + SMALL_THINGS


def cheaper_models(problem: Problem) -> list[str]:
    """The changes of this model that would spare memory."""
    changes = []
    if any(factor.needs_cone and factor.size > 3 for _, factor, _ in problem.factors()):
        changes.append("fam or dsm for usm")
    if any(term.relationship.latent_size().dense for term in problem.random):
        changes.append("a pedigree for a dense Gu")
    if any(factor.rank > 1 for _, factor, _ in problem.factors()):
        changes.append("a smaller k")
    if len(problem.parameters) ** 2 > 10 * len(problem.y):
        changes.append(f"fewer than its {len(problem.parameters):,} covariance parameters")
    return changes or ["fewer records or terms"]
