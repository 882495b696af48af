"""Each trigger is reached through an engine or a likelihood that misbehaves in the way that it guards against."""

from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field
from itertools import count
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import trials

import sommerpy as sp
from sommerpy.engines import guarded, planner
from sommerpy.engines.base import Engine
from sommerpy.engines.direct import Direct
from sommerpy.engines.reductions import Wrapped
from sommerpy.optimize import steps
from sommerpy.optimize.estimate import climb
from sommerpy.optimize.likelihood import Likelihood

DIRECT = {"formulation": "direct"}


@dataclass(frozen=True, eq=False)
class Watched(Engine):
    """Counts the work really done, and refuses some points. They are numbered from zero, which is the start."""

    inner: Engine
    refused: Container[int]
    seen: Counter = field(default_factory=Counter)

    def least_cost(self):
        return self.inner.least_cost()

    def at(self, covariances, weights=None):
        number = self.seen["at"]
        self.seen["at"] += 1
        if number in self.refused:
            raise np.linalg.LinAlgError("V is not positive definite.")
        return WatchedEvaluation(self.inner.at(covariances), self.seen)


class WatchedEvaluation(Wrapped):
    def __init__(self, inner, seen):
        super().__init__(inner.problem, inner)
        self.seen = seen

    def solve(self, B, F=None):
        return self.inner.solve(B, F)

    def traces(self):
        self.seen["traces"] += 1
        return self.inner.traces()

    def information(self, variates):
        self.seen["information"] += 1
        return self.inner.information(variates)


class Spoilt(Likelihood):
    """Applies one fault to each of the first points."""

    def __init__(self, engine, faults):
        super().__init__(engine)
        self.faults = list(faults)

    def at(self, theta, to_beat=-np.inf):
        point = super().at(theta, to_beat)
        if self.faults:
            spoil = self.faults.pop(0)
            spoil(point)
        return point


def overstate(point):
    """The step becomes so short that it gains less than the tolerance, while the score still promises more."""
    point.traces = point.quadratic_forms - 2 * 3e3 * point.score
    point.information = 1e13 * point.information


def reduce_to_rank_one(point):
    deviations = np.sqrt(point.information.diagonal())
    point.information = np.outer(deviations, deviations)


@pytest.fixture(scope="module")
def model():
    return trials.model("id + env:id", "vsm(dsm(rep), ism(units))")


@pytest.fixture(scope="module")
def best(model):
    return model.fit()


@pytest.fixture
def m_step(monkeypatch):
    """The real M-step, with its calls counted."""
    spy = Mock(wraps=steps.m_step)
    monkeypatch.setattr(steps, "m_step", spy)
    return spy


@pytest.fixture
def watched_fit(m_step):
    """Fits a model, and holds the counters that it reports to the work that was seen."""

    def fit(model, update=None, start=None, refused=(), faults=()):
        control = sp.mmes_control("direct", update=update or {})
        chosen = planner.plan(model.design.problem(), True, control)
        engine = Watched(chosen.engine.problem, True, control, chosen.engine, refused)
        estimate = climb(Spoilt(engine, faults), chosen, start)
        check_counters(estimate, engine.seen, m_step.call_count)
        return estimate

    return fit


def check_counters(estimate, seen, m_steps):
    diagnostics = estimate.diagnostics()
    blend = diagnostics["blend"]
    recovery = diagnostics["recovery"]
    direct = diagnostics["direct"]
    updates = pd.DataFrame(estimate.history)["update"]
    assert direct["likelihoodEvaluations"] == seen["at"]
    assert direct["scoreEvaluations"] == seen["traces"]
    assert blend["aiEvaluations"] == seen["information"]
    assert direct["acceptedStates"] == len(updates) - 1
    assert blend["momentPreparations"] == recovery["attemptedSteps"] == m_steps
    assert recovery["acceptedSteps"] == updates.isin(["EM", "PXEM"]).sum()
    assert recovery["regularizedAcceptedSteps"] == (updates == "AI-reg").sum()


def step_at(estimate, iteration):
    row = estimate.history[iteration]
    return row["update"], row["policy"]


@pytest.mark.parametrize(
    ("update", "policy"), [({}, "auto:em"), ({"recovery": "pxem"}, "auto:pxem"), ({"blendWeight": 0}, "off")]
)
def test_healthy_ai_builds_no_moments(model, watched_fit, m_step, update, policy):
    estimate = watched_fit(model, update)
    assert m_step.call_count == 0
    assert estimate.diagnostics()["recovery"]["reasons"] == []
    assert {row["policy"] for row in estimate.history[1:]} == {policy}


# For each trigger, the trouble that leads to it, and the iteration in which it fires.
TRIGGERS = {
    "backtracking": ({"refused": [number for number in range(15) if number % 5]}, 4),  # four trials in five
    "low-gain": ({"faults": [overstate] * 3}, 4),
    "line-search": ({"refused": range(1, 1 + steps.LINE_TRIALS)}, 1),
}


@pytest.mark.parametrize("method", ["em", "pxem"])
@pytest.mark.parametrize("trigger", TRIGGERS)
def test_triggers_that_go_to_em(model, best, watched_fit, trigger, method):
    trouble, iteration = TRIGGERS[trigger]
    # From afar even short steps gain much, so that the climb does not turn to the observed information first.
    start = 20 * best.estimate.theta if trigger == "backtracking" else None
    estimate = watched_fit(model, {"recovery": method}, start, **trouble)
    recovery = estimate.diagnostics()["recovery"]
    assert recovery["reasons"] == [trigger]
    assert recovery["iterations"] == [iteration]
    assert recovery["method"] == method
    assert step_at(estimate, iteration) == (method.upper(), trigger)
    assert estimate.history[iteration + 1]["update"] == "AI"
    assert estimate.converged
    assert estimate.llf == pytest.approx(best.llf, abs=1e-5)


def test_an_ill_conditioned_system_is_regularised_first(watched_fit, m_step):
    data = trials.trial()
    data["near"] = 1 + 1e-5 * data["x"]  # two terms that the data can only just tell apart
    estimate = watched_fit(sp.MixedModel.from_formula("y ~ env", data, "id + vsm(dsm(cbind(near)), ism(id))"))
    recovery = estimate.diagnostics()["recovery"]
    assert estimate.converged
    assert set(recovery["reasons"]) == {"info-solve"}
    assert m_step.call_count == 0
    assert step_at(estimate, recovery["iterations"][0]) == ("AI-reg", "info-solve")
    attempts = recovery["regularizedAttempts"]
    assert attempts == len(recovery["regularizedRidges"]) == len(recovery["regularizedIterations"])


def test_em_follows_when_the_regularised_step_fails(model, watched_fit):
    ridged_trials = len(steps.RIDGES) * steps.LINE_TRIALS
    estimate = watched_fit(model, faults=[reduce_to_rank_one], refused=range(1, 1 + ridged_trials))
    assert step_at(estimate, 1) == ("EM", "info-solve")
    assert estimate.converged
    assert estimate.diagnostics()["recovery"]["regularizedAttempts"] == len(steps.RIDGES)


def test_plain_ai_is_tried_after_a_recovery_however_poor_its_system(model, watched_fit):
    estimate = watched_fit(model, faults=[reduce_to_rank_one] * 10)
    assert step_at(estimate, 1) == ("AI-reg", "info-solve")
    assert step_at(estimate, 2) == ("AI", "auto:em")


def fail_after(monkeypatch, points, error):
    """Put a direct engine on the planner's list that raises once it has answered at so many points."""
    numbers = count()

    class Failing(Direct):
        def at(self, covariances, weights=None):
            if next(numbers) >= points:
                raise error
            return super().at(covariances)

    monkeypatch.setitem(planner.ROUTES, "direct", Failing)
    monkeypatch.setattr(guarded, "SPARES", ())


def test_a_stall_returns_the_last_accepted_point(model, best, monkeypatch):
    with monkeypatch.context() as patch, pytest.warns(sp.ConvergenceWarning, match="stalled"):
        fail_after(patch, 2, np.linalg.LinAlgError)
        fit = model.fit(control=DIRECT)
    recovery = fit.engineDiagnostics["recovery"]
    assert not fit.converged
    assert recovery["stopReason"] == "stalled"
    assert recovery["scoreCertificate"] > 1e-2
    assert (recovery["attemptedSteps"], recovery["acceptedSteps"]) == (1, 0)
    assert fit.history["update"].tolist() == ["start", "AI"]
    assert fit.llf == fit.history["LogLik"].iloc[-1] == pytest.approx(model.fit(covPar=fit).llf)
    assert model.fit(start=fit).llf == pytest.approx(best.llf, abs=1e-5)


def test_the_table_is_printed_as_it_goes_and_an_interrupt_stops_the_fit(model, monkeypatch, capsys):
    model.fit()
    assert capsys.readouterr().out == ""
    fail_after(monkeypatch, 3, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        model.fit(control=DIRECT | {"diagnostics": {"verbose": True}})
    heading, *rows = (line.split() for line in capsys.readouterr().out.splitlines())
    assert heading == ["iter", "LogLik", "deltaLL", "update", "policy", "trust", "line", "notPD", "time(s)"]
    assert [row[0] for row in rows] == ["0", "1", "2"]
    assert rows[1][3:5] == ["AI", "auto:em"]
    assert np.diff([float(row[1]) for row in rows]).min() > 0
