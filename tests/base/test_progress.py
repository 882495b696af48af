"""The line that a long fit shows."""

import sys
from functools import partialmethod

import pytest
import trials
from tqdm import tqdm

import sommerpy as sp


@pytest.fixture
def terminal(monkeypatch, capsys):
    """Opens one in which every fit is long, and every tick is drawn."""

    def shown(job, is_terminal=True, delay=0):
        monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
        monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
        monkeypatch.setattr("sommerpy.base.progress.QUIET_SECONDS", delay)
        monkeypatch.setattr(tqdm, "__init__", partialmethod(tqdm.__init__, mininterval=0))
        job()
        return capsys.readouterr().err

    return shown


def test_one_line_follows_the_pilot_and_every_start_and_is_then_erased(terminal):
    text = terminal(lambda: trials.model("vsm(fam(env, k=2), ism(id))").fit(starts=2))
    assert "pilot, iteration 1, LogLik" in text and "start 2, iteration 1" in text
    assert "\n" not in text and not text.rstrip("\r").rpartition("\r")[2].strip()


@pytest.mark.parametrize(
    ("diagnostics", "options"),
    [({}, {"is_terminal": False}), ({}, {"delay": 60}), ({"progress": False}, {}), ({"verbose": True}, {})],
)
@pytest.mark.parametrize("method", ["auto", "pcg"])
def test_no_line_is_shown_where_it_is_not_wanted(terminal, method, diagnostics, options):
    control = {"solve": {"method": method}, "diagnostics": diagnostics}
    assert terminal(lambda: trials.model("id").fit(control=control), **options) == ""


def test_fits_within_a_counted_run_have_no_line_of_their_own(terminal):
    text = terminal(lambda: sp.fit_many(["y ~ env", "y ~ env + x"], "id", data=trials.trial()))
    assert "2/2" in text and "Fitting" not in text


def test_the_steps_before_a_fit_have_their_lines(terminal):
    assert "Inbreeding" in terminal(lambda: sp.pedigree(sp.datasets.load("simulated_pedigree")))


def test_an_interrupt_between_two_steps_of_a_solve_leaves_the_model_usable(monkeypatch):
    def interrupt(**_):
        raise KeyboardInterrupt

    model = trials.model("vsm(ism(id), Gu=ped)")
    solve = {"covPar": [1.0, 1.0], "control": {"solve": {"method": "pcg"}}}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("sommerpy.engines.iterative.tick", interrupt)
        model.fit(**solve)
    assert model.fit(**solve).converged
