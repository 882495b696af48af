"""What one climb has done: its history, the table that `verbose` prints, and the entries of `engineDiagnostics`."""

from __future__ import annotations

import time
from typing import Any

import numpy as np

from sommerpy.control import Control
from sommerpy.optimize.likelihood import Point

# A column of the table: its key in the history, its heading, its width and its format.
COLUMNS = (
    ("iter", "iter", 4, "d"),
    ("LogLik", "LogLik", 16, ".6f"),
    ("deltaLL", "deltaLL", 10, ".3g"),
    ("update", "update", 13, "s"),
    ("policy", "policy", 13, "s"),
    ("trust", "trust", 6, ".2g"),
    ("line", "line", 8, ".2g"),
    ("notPD", "notPD", 6, "d"),
    ("time", "time(s)", 8, ".2f"),
)
BLEND_LISTS = ("weights", "stepNorms", "qGains", "mStepConverged", "pxQGains", "pxLogExpansion", "pxConverged")
RECOVERY_LISTS = ("iterations", "reasons", "regularizedIterations", "regularizedRidges")
COUNTERS = (
    ("aiEvaluations", "momentPreparations", "mStepEvaluations", "pxEvaluations", "pxEMFallbacks"),
    ("attemptedSteps", "acceptedSteps", "regularizedAttempts", "regularizedAcceptedSteps"),
    ("likelihoodEvaluations", "scoreEvaluations", "aiEvaluations", "aiSolves", "acceptedStates"),
)


class Record:
    """Its lists describe this climb. The counts in `work` belong to the whole fit."""

    def __init__(self, start: Point, control: Control, began: float) -> None:
        self.work, self._verbose, self._began = start.likelihood.work, control.diagnostics.verbose, began
        self._method, self._mode = control.update.recovery, "REML" if start.likelihood.engine.reml else "ML"
        self.history: list[dict[str, Any]] = []
        self.blend: dict[str, list[Any]] = {name: [] for name in BLEND_LISTS}
        self.recovery: dict[str, list[Any]] = {name: [] for name in RECOVERY_LISTS}
        if self._verbose:
            print(*(heading.rjust(width) for _, heading, width, _ in COLUMNS))
        self.add(start, deltaLL=np.nan, update="start", policy="-", trust=np.nan, line=np.nan, notPD=0)

    @property
    def iteration(self) -> int:
        """The number of the iteration in progress."""
        return len(self.history)

    def add(self, point: Point, **columns: Any) -> None:
        row = {"iter": self.iteration, "LogLik": point.llf, **columns, "time": time.perf_counter() - self._began}
        self.history.append(row | {"theta": point.theta})
        if self._verbose:
            print(*(_cell(row, key, form).rjust(width) for key, _, width, form in COLUMNS), flush=True)

    def counters(self) -> dict[str, dict[str, Any]]:
        blend, recovery, direct = ({name: self.work[name] for name in group} for group in COUNTERS)
        return {
            "blend": {"method": self._method, "likelihoodMode": self._mode, **blend, **self.blend},
            "recovery": {"method": self._method, **recovery, **self.recovery},
            "direct": direct,
        }


def _cell(row: dict[str, Any], key: str, form: str) -> str:
    absent = row[key] == 0 if key == "notPD" else isinstance(row[key], float) and np.isnan(row[key])
    return "-" if absent else format(row[key], form)
