"""The settings of a fit. The defaults need no tuning; docs/controls.md lists them all."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from sommerpy.base.memory import available_bytes
from sommerpy.base.messages import few, suggestion


def _setting(default: Any, wanted: str, accepts: Callable[[Any], bool]) -> Any:
    return field(default=default, metadata={"wanted": wanted, "accepts": accepts})


def _choice(default: Any, *others: Any) -> Any:
    choices = (default, *others)
    return _setting(default, f"one of {few(choices, 9)}", lambda value: np.isscalar(value) and value in choices)


def _count(default: int, least: int = 1) -> Any:
    wanted = f"a whole number of at least {least}"
    return _setting(default, wanted, lambda value: isinstance(value, Integral) and int(value) >= least)


def _positive(default: float | None, most: float = np.inf) -> Any:
    wanted = f"a positive number up to {most}" if np.isfinite(most) else "a positive number"
    return _setting(
        default, wanted, lambda value: value is default or isinstance(value, Real) and 0 < float(value) <= most
    )


def _is_blend(value: Any) -> bool:
    if isinstance(value, Real) and float(value) > 1:
        return float(value).is_integer()
    weights = value if isinstance(value, tuple) else (value,)
    return value is None or bool(weights) and all(isinstance(w, Real) and 0 <= float(w) <= 1 for w in weights)


@dataclass(frozen=True)
class Task:
    objective: str | None = _setting(None, "'reml' or 'ml'", lambda value: value in (None, "reml", "ml"))


@dataclass(frozen=True)
class Solve:
    method: str = _choice("auto", "ldlt", "cholmod", "pcg")
    blockSchur: str = _choice("auto", "force", "off")
    tol: float = _positive(1e-8)
    maxIters: int = _count(0, least=0)


@dataclass(frozen=True)
class Score:
    traceProbes: int = _count(8, least=2)


@dataclass(frozen=True)
class LogDet:
    lanczosSteps: int = _count(20)


@dataclass(frozen=True)
class Update:
    blendWeight: float | tuple[float, ...] | None = _setting(
        None, "a weight in [0, 1], a list of such weights, or a whole number of iterations to decay over", _is_blend
    )
    recovery: str = _choice("em", "pxem")


@dataclass(frozen=True)
class Proposal:
    stepWeight: float = _positive(1.0, most=1.0)


@dataclass(frozen=True)
class Working:
    maxit: int = _count(20)
    tol: float = _positive(1e-7)
    estimateTheta: bool = _choice(False, True)


@dataclass(frozen=True)
class Convergence:
    maxIters: int = _count(200, least=0)
    likelihoodTol: float = _positive(1e-6)
    parameterTol: float = _positive(1e-5)


@dataclass(frozen=True)
class Output:
    inverse: int = _choice(0, 1, 2)


@dataclass(frozen=True)
class Execution:
    inverseTol: float = _positive(1e-6, most=0.01)
    denseMemoryMB: float | None = _positive(None)
    seed: int = _count(1, least=0)

    def memory(self) -> float:
        """The bytes that a fit may use."""
        return available_bytes() if self.denseMemoryMB is None else self.denseMemoryMB * 2**20


@dataclass(frozen=True)
class Diagnostics:
    verbose: bool = _choice(False, True)
    progress: bool = _choice(True, False)


@dataclass(frozen=True)
class Control:
    """Checked settings, as `mmes_control` returns them."""

    formulation: str = _choice("auto", "henderson", "direct", "spectral", "sketch")
    task: Task = Task()
    solve: Solve = Solve()
    score: Score = Score()
    logdet: LogDet = LogDet()
    update: Update = Update()
    proposal: Proposal = Proposal()
    working: Working = Working()
    convergence: Convergence = Convergence()
    output: Output = Output()
    execution: Execution = Execution()
    diagnostics: Diagnostics = Diagnostics()

    @property
    def stochastic(self) -> bool:
        return self.solve.method == "pcg" or self.formulation == "sketch"

    @property
    def shows_progress(self) -> bool:
        """The table of iterations takes its place."""
        return self.diagnostics.progress and not self.diagnostics.verbose

    @property
    def blends(self) -> bool:
        """Whether any iteration is asked to use EM."""
        return bool(np.any(self.update.blendWeight))


def mmes_control(formulation: str = "auto", **groups: Mapping[str, Any]) -> Control:
    """Check and collect the settings of a fit.

    Parameters
    ----------
    formulation : {"auto", "henderson", "direct", "spectral", "sketch"}
        The engine. "auto" takes the cheapest exact one.
    **groups
        `task`, `solve`, `score`, `logdet`, `update`, `proposal`, `working`, `convergence`, `output`, `execution` and
        `diagnostics`, each a mapping of its fields.

    Examples
    --------
    >>> mmes_control(solve={"method": "ldlt"}).solve.method
    'ldlt'
    """
    control: Control = _filled(Control(), {"formulation": formulation, **groups}, "control")
    _refuse_conflicts(control)
    return control


def with_rotation(control: Control) -> Control:
    """The settings for a model whose formula says ``rotation=True``."""
    rotated = replace(control, formulation="spectral")
    if control.formulation not in ("auto", "spectral"):
        raise ValueError(f"rotation=True asks for the spectral engine, not {control.formulation!r}. Drop one of them.")
    _refuse_conflicts(rotated)
    return rotated


def as_control(control: Control | Mapping[str, Any] | None) -> Control:
    if isinstance(control, Control):
        return control
    if not isinstance(control, Mapping | None):
        raise ValueError(f"control must be a dict or the result of mmes_control(), not {control!r}.")
    return mmes_control(**(control or {}))


def changed_settings(control: Control) -> dict[str, Any]:
    """The settings that differ from the defaults, nested as `mmes_control` takes them."""
    defaults = asdict(Control())
    changed = {}
    for name, value in asdict(control).items():
        if value == defaults[name]:
            continue
        is_group = isinstance(value, dict)
        changed[name] = {key: x for key, x in value.items() if x != defaults[name][key]} if is_group else value
    return changed


def with_settings(saved: Mapping[str, Any]) -> Control:
    """The settings of a saved fit. Those that this release does not have are left out."""
    defaults = asdict(Control())
    kept: dict[str, Any] = {}
    for name in saved.keys() & defaults.keys():
        is_group = isinstance(defaults[name], dict)
        kept[name] = {key: x for key, x in saved[name].items() if key in defaults[name]} if is_group else saved[name]
    return mmes_control(**kept)


def _filled(defaults: Any, given: Any, path: str) -> Any:
    known = {setting.name: setting.metadata for setting in fields(defaults)}
    if not isinstance(given, Mapping):
        raise ValueError(f"{path} must be a dict with any of the fields {few(known, 9)}, not {given!r}.")
    values = {}
    for name, value in given.items():
        if name not in known:
            raise ValueError(f"{path} has no field {name!r}.{suggestion(name, known)} It has {few(known, 12)}.")
        if not known[name]:
            value = _filled(getattr(defaults, name), value, f"{path}.{name}")
        else:
            value = tuple(value) if isinstance(value, list | np.ndarray) else value
            if not known[name]["accepts"](value):
                raise ValueError(f"{path}.{name} must be {known[name]['wanted']}, not {value!r}.")
        values[name] = value
    return replace(defaults, **values)


def _refuse_conflicts(control: Control) -> None:
    formulation = control.formulation
    method = control.solve.method
    other_engine = formulation not in ("auto", "henderson")
    forced = control.solve.blockSchur == "force"
    route = "solve.method='pcg'" if method == "pcg" else "formulation='sketch'"
    conflicts = {
        f"solve.method={method!r} solves Henderson's equations, so it cannot go with formulation={formulation!r}": (
            method != "auto" and other_engine
        ),
        f"solve.blockSchur='force' solves Henderson's equations, so it cannot go with formulation={formulation!r}": (
            forced and other_engine
        ),
        "solve.blockSchur='force' is a factorisation, so it cannot go with solve.method='pcg'": (
            forced and method == "pcg"
        ),
        f"{route} factorises nothing, so it has no inverse for output.inverse={control.output.inverse}": (
            control.stochastic and control.output.inverse == 1
        ),
        f"{route} has no exact posterior moments, which a positive update.blendWeight needs": (
            control.stochastic and control.blends
        ),
    }
    for reason, holds in conflicts.items():
        if holds:
            raise ValueError(f"{reason}. Leave one of the two at its default.")
