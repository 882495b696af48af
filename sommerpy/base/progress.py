"""One line of progress on stderr, for a run that lasts and that somebody watches. It is erased at the end.

The outermost run owns the line. Whatever works inside it says what it is doing, and opens no line of its own.
"""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

QUIET_SECONDS = 2.0


@dataclass
class Line:
    bar: Any  # tqdm's, or None if nothing is shown
    stages: list[str] = field(default_factory=list)
    state: str = ""


_line: ContextVar[Line | None] = ContextVar("line of progress", default=None)


def _may_show() -> bool:
    """In a terminal or a notebook, outside any other run."""
    is_watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return is_watched and _line.get() is None


def _bar(items: Iterable[Any] | None = None, **options: Any) -> Any:
    from tqdm import tqdm

    return tqdm(items, delay=QUIET_SECONDS, leave=False, **options)


def progress_bar(items: Iterable[Any], total: int, unit: str) -> Iterable[Any]:
    """The items, counted as they come."""
    return _bar(items, total=total, unit=unit) if _may_show() else items


@contextmanager
def fitting(is_wanted: bool, job: str = "Fitting") -> Iterator[None]:
    """The span of a fit, or of another long job. One that wants no line keeps the fits inside it quiet too."""
    is_shown = is_wanted and _may_show()
    with _bar(desc=job, bar_format="{desc} [{elapsed}{postfix}]", miniters=0) if is_shown else nullcontext() as bar:
        token = _line.set(_line.get() or Line(bar))
        try:
            yield
        finally:
            _line.reset(token)


@contextmanager
def stage(name: str) -> Iterator[None]:
    """A part of the fit, such as a further start, that the line names while it lasts."""
    stages = (_line.get() or Line(None)).stages
    stages.append(name)
    try:
        tick(state="")
        yield
    finally:
        stages.pop()


def tick(state: str | None = None, detail: str = "") -> None:
    """Draw the line again. A `state` stays until the next one, and a `detail` only until the next tick."""
    line = _line.get()
    if line is None or line.bar is None:
        return
    if state is not None:
        line.state = state
    parts = [*dict.fromkeys(line.stages), line.state, detail]
    line.bar.set_postfix_str(", ".join(filter(None, parts)), refresh=False)
    line.bar.update()
