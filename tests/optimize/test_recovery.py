"""Each trigger is reached by spoiling the AI step in the way that it guards against."""

from collections import Counter

import numpy as np
import pytest
import trials

import sommerpy as sp
from sommerpy.engines.direct import Direct, DirectEvaluation
from sommerpy.optimize import loop, steps
from sommerpy.optimize.likelihood import Point
from sommerpy.optimize.proposal import QuadraticModel


@pytest.fixture(scope="module")
def model():
    return trials.model("id + env:id", "vsm(dsm(rep), ism(units))")


@pytest.fixture(scope="module")
def best(model):
    return model.fit()


@pytest.fixture
def calls(monkeypatch):
    """The work really done, counted where it happens."""
    counts = Counter()

    def watch(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: counts.update([name]) or original(*args))

    for owner, name in [(Direct, "at"), (DirectEvaluation, "traces"), (Point, "_variates"), (steps, "m_step")]:
        watch(owner, name)
    return counts


def spoil(monkeypatch, factor, times, ridged=False):
    """Multiply the first few AI steps by a factor."""
    original, left = QuadraticModel.step, [times]

    def step(self, ridge=0.0):
        left[0] -= 1
        return original(self, ridge) * (factor if left[0] >= 0 and (ridged or not ridge) else 1.0)

    monkeypatch.setattr(QuadraticModel, "step", step)
    monkeypatch.setattr(loop.Climb, "_wants_observed", lambda self: False)


def check_counters(fit, calls):
    blend, recovery, direct = (fit.engineDiagnostics[name] for name in ("blend", "recovery", "direct"))
    updates = fit.history["update"]
    assert (direct["likelihoodEvaluations"], direct["scoreEvaluations"]) == (calls["at"], calls["traces"])
    assert blend["aiEvaluations"] == calls["_variates"] and direct["acceptedStates"] == len(updates) - 1
    assert blend["momentPreparations"] == recovery["attemptedSteps"] == calls["m_step"]
    assert recovery["acceptedSteps"] == updates.isin(["EM", "PXEM"]).sum()
    assert recovery["regularizedAcceptedSteps"] == (updates == "AI-reg").sum()


@pytest.mark.parametrize("update", [{}, {"recovery": "pxem"}, {"blendWeight": 0}])
def test_healthy_ai_builds_no_moments(model, calls, update):
    fit = model.fit(control={"formulation": "direct", "update": update})
    assert calls["m_step"] == 0 and fit.engineDiagnostics["recovery"]["reasons"] == []
    assert set(fit.history["policy"].iloc[1:]) == {
        "off" if "blendWeight" in update else f"auto:{update.get('recovery', 'em')}"
    }
    check_counters(fit, calls)


@pytest.mark.parametrize("method", ["em", "pxem"])
@pytest.mark.parametrize(
    ("trigger", "factor", "times", "iteration"),
    [("backtracking", 100.0, 3, 4), ("low-gain", 1e-8, 3, 4), ("line-search", -1.0, 1, 1)],
)
def test_triggers_that_go_to_em(model, best, calls, monkeypatch, trigger, factor, times, iteration, method):
    spoil(monkeypatch, factor, times)
    fit = model.fit(control={"formulation": "direct", "update": {"recovery": method}})
    recovery, history = fit.engineDiagnostics["recovery"], fit.history
    assert (recovery["reasons"], recovery["iterations"], recovery["method"]) == ([trigger], [iteration], method)
    assert history.loc[iteration, ["update", "policy"]].tolist() == [method.upper(), trigger]
    assert history.loc[iteration + 1, "update"] == "AI"
    assert fit.converged and fit.llf == pytest.approx(best.llf, abs=1e-5)
    check_counters(fit, calls)


def test_an_ill_conditioned_system_is_regularised_first(calls):
    data = trials.trial()
    data["near"] = 1 + 1e-5 * data["x"]  # two terms that the data can only just tell apart
    fit = sp.mmes("y ~ env", "id + vsm(dsm(cbind(near)), ism(id))", data=data, control={"formulation": "direct"})
    recovery = fit.engineDiagnostics["recovery"]
    assert fit.converged and set(recovery["reasons"]) == {"info-solve"} and calls["m_step"] == 0
    assert fit.history.loc[recovery["iterations"][0], ["update", "policy"]].tolist() == ["AI-reg", "info-solve"]
    assert (
        recovery["regularizedAttempts"] == len(recovery["regularizedRidges"]) == len(recovery["regularizedIterations"])
    )
    check_counters(fit, calls)


def test_em_follows_when_the_regularised_step_fails(model, calls, monkeypatch):
    spoil(monkeypatch, -1.0, len(steps.RIDGES), ridged=True)
    monkeypatch.setattr(QuadraticModel, "is_reliable", property(lambda self: calls["m_step"] > 0))
    fit = model.fit(control={"formulation": "direct"})
    assert fit.history.loc[1, ["update", "policy"]].tolist() == ["EM", "info-solve"] and fit.converged
    assert fit.engineDiagnostics["recovery"]["regularizedAttempts"] == len(steps.RIDGES)
    check_counters(fit, calls)


def test_a_stall_returns_the_last_accepted_point(model, best, monkeypatch):
    with monkeypatch.context() as patch:
        original = steps.attempt
        patch.setattr(steps, "attempt", lambda at, phi: None if at.point.llf > best.llf - 0.1 else original(at, phi))
        with pytest.warns(sp.ConvergenceWarning, match="stalled"):
            fit = model.fit()
    recovery = fit.engineDiagnostics["recovery"]
    assert not fit.converged and recovery["stopReason"] == "stalled" and recovery["scoreCertificate"] > 1e-2
    assert (recovery["attemptedSteps"], recovery["acceptedSteps"]) == (1, 0)
    assert fit.llf == fit.history["LogLik"].iloc[-1] == pytest.approx(model.fit(covPar=fit).llf)
    assert model.fit(start=fit).llf == pytest.approx(best.llf, abs=1e-5)


def test_the_table_is_printed_as_it_goes_and_an_interrupt_stops_the_fit(model, monkeypatch, capsys):
    original = steps.Stepper.ai

    def interrupted(self, **options):
        if self.record.iteration == 3:
            raise KeyboardInterrupt
        return original(self, **options)

    model.fit()
    assert capsys.readouterr().out == ""
    monkeypatch.setattr(steps.Stepper, "ai", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model.fit(control={"diagnostics": {"verbose": True}})
    heading, *rows = (line.split() for line in capsys.readouterr().out.splitlines())
    assert heading == ["iter", "LogLik", "deltaLL", "update", "policy", "trust", "line", "notPD", "time(s)"]
    assert [row[0] for row in rows] == ["0", "1", "2"] and rows[1][3:5] == ["AI", "auto:em"]
    assert np.diff([float(row[1]) for row in rows]).min() > 0
