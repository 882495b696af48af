"""One call of `fit`: the checks of its arguments, and the method that they lead to."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.base.checks import flag, whole_number
from sommerpy.control import Control
from sommerpy.design.build import Design
from sommerpy.design.problem import Problem
from sommerpy.glmm.carried import resumed
from sommerpy.glmm.families import Observations
from sommerpy.glmm.integration import choose_integration
from sommerpy.glmm.outset import FirstModel
from sommerpy.glmm.pql import Linearisation, pql
from sommerpy.glmm.propagation import Propagation, propagate
from sommerpy.optimize.estimate import estimate, evaluate
from sommerpy.optimize.outcome import Estimate
from sommerpy.optimize.supplied import carried_theta, known_theta
from sommerpy.optimize.warm import warm_start
from sommerpy.results.generalised import GeneralisedResults
from sommerpy.results.mixed import MixedModelResults


class Request(NamedTuple):
    """The checked arguments of one call of `fit`."""

    design: Design
    reml: bool
    control: Control
    start: MixedModelResults | None
    starts: int
    covPar: Any

    def theta(self, problem: Problem) -> Array | None:
        """The known covariances, or else any start."""
        covPar = self.covPar
        if isinstance(covPar, MixedModelResults):
            return carried_theta(problem, covPar.estimate.problem, covPar.estimate.theta)
        if covPar is not None:
            return known_theta(self.design, covPar)
        if self.start is None:
            return None
        return warm_start(problem, self.design, self.control, self.start.estimate, self.start.design)

    def solve(self, problem: Problem, control: Control) -> Estimate:
        """Fit a Gaussian problem."""
        theta = self.theta(problem)
        if theta is not None and self.covPar is not None:
            return evaluate(problem, self.reml, control, theta)
        return estimate(problem, self.reml, control, theta, self.starts)

    def solve_generalised(self, family: Any, integration: str) -> tuple[Estimate, Linearisation | Propagation]:
        """Fit the design under a family. With the estimate comes the last working model."""
        control = self.control
        is_known = self.covPar is not None
        records = Observations.of(self.design, family, control.working.estimateTheta)
        earlier = self.covPar if is_known else self.start
        if isinstance(earlier, GeneralisedResults):
            given = Observations.of(earlier.design, earlier.model.family)
            records = resumed(records, given, earlier._records, is_known)
        if choose_integration(integration, self.design, records, control, is_known) == "pql":
            if self.starts > 1:
                raise ValueError("starts compares likelihoods, which PQL does not have. Leave it out.")
            return pql(self.design, records.family, control, self.solve, self._linear_predictor(records))
        first = FirstModel(self.design, records)
        return propagate(first, self.reml, control, self.theta(first.problem), is_known, self.starts)

    def _linear_predictor(self, records: Observations) -> Array | None:
        """Where PQL resumes, if `start` has the same response and link."""
        if not isinstance(self.start, GeneralisedResults):
            return None
        before = Observations.of(self.start.design, self.start.family)
        same = before.link_names == records.link_names and np.array_equal(before.y, records.y)
        return self.start.predict(which="linear").to_numpy() if same else None


def check_search(control: Control, start: Any, starts: Any, covPar: Any, family: Any) -> None:
    if not isinstance(start, MixedModelResults | None):
        raise ValueError(f"start must be an earlier fit, not {type(start).__name__}. Give numbers in the formula.")
    if isinstance(covPar, MixedModelResults) and "unbounded" in covPar.estimate.uncertainty.status:
        raise ValueError("covPar is a fit with a variance that its data do not bound. Give the covariances as numbers.")
    several = whole_number("starts", starts) > 1
    conflicts = {
        "covPar estimates nothing, so it cannot go with start or starts": covPar is not None and (start or several),
        "starts compares likelihoods, which pcg and sketch only approximate": several and control.stochastic,
        "A positive update.blendWeight is for Gaussian fits, not with a family": control.blends and family is not None,
    }
    for reason, holds in conflicts.items():
        if holds:
            raise ValueError(f"{reason}. Leave one of the two out.")


def is_reml(reml: bool | None, control: Control) -> bool:
    objective = control.task.objective
    if reml is None:
        return objective != "ml"
    if objective is not None and flag("reml", reml) != (objective == "reml"):
        raise ValueError(f"reml={reml} contradicts task.objective={objective!r}. Give only one of them.")
    return flag("reml", reml)
