"""Running independent fits through joblib, on this machine or on whatever backend is active."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from numbers import Integral
from typing import Any, NamedTuple, TypeVar

from threadpoolctl import threadpool_limits

from sommerpy.base.messages import ModelWarning, few
from sommerpy.base.progress import fitting, progress_bar
from sommerpy.linalg.threads import allowed_threads

Value = TypeVar("Value")


class Failure(NamedTuple):
    """Why a task's model could not be fitted."""

    reason: str


def failure_report(failed: Mapping[Hashable, str], total: int, what: str) -> str:
    """The names of what failed, and the first few reasons."""
    lines = [f"{len(failed):,} of the {total:,} {what} failed ({few(failed, 50)})."]
    for name in list(failed)[:5]:
        lines.append(f"  {few([name])}: {failed[name]}")
    return "\n".join(lines)


def attempt(function: Callable[..., Value], *arguments: object) -> Value | Failure:
    """The function's value, or a `Failure`. Its warnings are for the caller to give, from the fit, with a name."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ModelWarning)
        try:
            return function(*arguments)
        except (ValueError, ArithmeticError) as error:  # LinAlgError is a ValueError
            return Failure(str(error))


def run_all(
    function: Callable[..., object], tasks: Sequence[tuple[object, ...]], n_jobs: int | None, unit: str
) -> list[Any]:
    """`attempt` for each tuple of arguments, in order. A long run shows its progress in a terminal or a notebook."""
    from joblib import Parallel, cpu_count, delayed, effective_n_jobs
    from joblib.parallel import get_active_backend

    if n_jobs is not None and (not isinstance(n_jobs, Integral) or n_jobs == 0):
        raise ValueError(f"n_jobs must be a number of processes, or -1 for one on each core, not {n_jobs!r}.")
    workers = max(effective_n_jobs(n_jobs), 1)
    cores_each = max(cpu_count() // workers, 1)
    backend, _ = get_active_backend()
    return_as = "generator" if backend.supports_return_generator else "list"
    # Workers may be threads, and limits and filters belong to the process: only these outer ones restore them safely.
    with _threads_at_most(cores_each), warnings.catch_warnings():
        warnings.simplefilter("ignore", ModelWarning)
        # Memory-mapped inputs would be read-only, and would tie the results to temporary files.
        pool = Parallel(n_jobs, return_as=return_as, max_nbytes=None)
        outcomes = pool(delayed(_attempt_on_cores)(cores_each, function, task) for task in tasks)
        return list(progress_bar(outcomes, total=len(tasks), unit=unit))


def _attempt_on_cores(cores: int, function: Callable[..., Value], arguments: tuple[object, ...]) -> Value | Failure:
    with _threads_at_most(cores), fitting(is_wanted=False):
        return attempt(function, *arguments)


def _threads_at_most(count: int) -> AbstractContextManager[object]:
    return threadpool_limits(count, "blas") if allowed_threads() > count else nullcontext()
