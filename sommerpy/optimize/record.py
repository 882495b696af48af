"""What one climb has done: its history, the table that `verbose` prints, and the entries of `engineDiagnostics`."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import NamedTuple, TypedDict

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.base.progress import tick
from sommerpy.control import Control
from sommerpy.engines.base import Counters
from sommerpy.optimize.likelihood import Point


class Iterate(TypedDict):
    """A row of the history: an accepted point, and the step that led to it."""

    iter: int
    LogLik: float
    deltaLL: float
    update: str
    policy: str
    trust: float
    line: float
    notPD: int
    time: float
    theta: Array


class TableColumn(NamedTuple):
    key: str  # in an `Iterate`
    heading: str
    width: int
    form: str

    def cell(self, row: Mapping[str, object]) -> str:
        value = row[self.key]
        is_nan = isinstance(value, float) and np.isnan(value)
        no_failures = self.key == "notPD" and value == 0
        text = "-" if is_nan or no_failures else format(value, self.form)
        return text.rjust(self.width)


COLUMNS = (
    TableColumn("iter", "iter", 4, "d"),
    TableColumn("LogLik", "LogLik", 16, ".6f"),
    TableColumn("deltaLL", "deltaLL", 10, ".3g"),
    TableColumn("update", "update", 13, "s"),
    TableColumn("policy", "policy", 13, "s"),
    TableColumn("trust", "trust", 6, ".2g"),
    TableColumn("line", "line", 8, ".2g"),
    TableColumn("notPD", "notPD", 6, "d"),
    TableColumn("time", "time(s)", 8, ".2f"),
)
BLEND_COUNTS = ("aiEvaluations", "momentPreparations", "mStepEvaluations", "pxEvaluations", "pxEMFallbacks")
RECOVERY_COUNTS = ("attemptedSteps", "acceptedSteps", "regularizedAttempts", "regularizedAcceptedSteps")
DIRECT_COUNTS = ("likelihoodEvaluations", "scoreEvaluations", "aiEvaluations", "aiSolves", "acceptedStates")


@dataclass
class BlendLog:
    """The lists of `engineDiagnostics["blend"]`."""

    weights: list[float] = field(default_factory=list)
    stepNorms: list[float] = field(default_factory=list)
    qGains: list[float] = field(default_factory=list)
    mStepConverged: list[bool] = field(default_factory=list)
    pxQGains: list[float] = field(default_factory=list)
    pxLogExpansion: list[list[float]] = field(default_factory=list)
    pxConverged: list[bool] = field(default_factory=list)


@dataclass
class RecoveryLog:
    """The lists of `engineDiagnostics["recovery"]`."""

    iterations: list[int] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)
    regularizedIterations: list[int] = field(default_factory=list)
    regularizedRidges: list[float] = field(default_factory=list)


class Record:
    """Its lists describe this climb. The counts in `work` belong to the whole fit."""

    def __init__(self, start: Point, control: Control, began: float) -> None:
        self.work = start.likelihood.work
        self.history: list[Iterate] = []
        self.blend = BlendLog()
        self.recovery = RecoveryLog()
        self._began = began
        self._verbose = control.diagnostics.verbose
        self._method = control.update.recovery
        self._mode = "REML" if start.likelihood.engine.reml else "ML"
        if self._verbose:
            print(*(column.heading.rjust(column.width) for column in COLUMNS))
        self.add(start, deltaLL=np.nan, update="start", policy="-", trust=np.nan, line=np.nan, notPD=0)

    @property
    def iteration(self) -> int:
        """The number of the iteration in progress."""
        return len(self.history)

    @property
    def last(self) -> Iterate:
        return self.history[-1]

    def add(
        self, point: Point, *, deltaLL: float, update: str, policy: str, trust: float, line: float, notPD: int
    ) -> None:
        row = Iterate(
            iter=self.iteration,
            LogLik=point.passing_llf,
            deltaLL=deltaLL,
            update=update,
            policy=policy,
            trust=trust,
            line=line,
            notPD=notPD,
            time=time.perf_counter() - self._began,
            theta=point.theta,
        )
        self.history.append(row)
        height = "" if np.isnan(row["LogLik"]) else f", LogLik {row['LogLik']:.2f}"
        tick(state=f"iteration {row['iter']}{height}")
        if self._verbose:
            print(*(column.cell(row) for column in COLUMNS), flush=True)

    def _counts(self, names: tuple[str, ...]) -> dict[str, int]:
        return {name: self.work[name] for name in names}

    def counters(self) -> Counters:
        blend = self._counts(BLEND_COUNTS) | asdict(self.blend)
        recovery = self._counts(RECOVERY_COUNTS) | asdict(self.recovery)
        return {
            "blend": {"method": self._method, "likelihoodMode": self._mode, **blend},
            "recovery": {"method": self._method, **recovery},
            "direct": {**self._counts(DIRECT_COUNTS)},
        }
