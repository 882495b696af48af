"""Keeping BLAS thread pools from fighting.

The wheels of NumPy and SciPy each carry an OpenBLAS, whose idle threads spin. Large kernels go through SciPy's, so
NumPy's is held to one thread while they run.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, TypeVar

import scipy.linalg  # noqa: F401  (loads SciPy's BLAS, so that the controller sees it)
from threadpoolctl import ThreadpoolController

WORTH_THREADS = 2e9  # flops

Item = TypeVar("Item")
Result = TypeVar("Result")


@cache
def _pools() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@cache
def _shipped_by_numpy(library: str) -> bool:
    """By NumPy's own list of its files. A BLAS of conda's or of the system is shared with SciPy, and is not on it."""
    path = Path(library).resolve()
    files = (file for installed in distributions(name="numpy") for file in installed.files or ())
    return any(file.name == path.name and Path(file.locate()).resolve() == path for file in files)


def blas_threads(flops: float) -> AbstractContextManager[object]:
    """The thread limits for work of this size."""
    pools = _pools().info()
    paths = [pool["filepath"] for pool in pools if pool["num_threads"] > 1]
    if flops > WORTH_THREADS:
        paths = [path for path in paths if len(pools) > 1 and _shipped_by_numpy(path)]
    return _pools().select(filepath=paths).limit(limits=1)


def allowed_threads() -> int:
    """The threads that the user allows BLAS, for work that is better split by hand."""
    if pools := _pools().info():
        return max(pool["num_threads"] for pool in pools)
    from joblib import cpu_count

    # Apple's Accelerate reports no pool. It obeys this variable, which joblib sets in its workers.
    limit = os.environ.get("VECLIB_MAXIMUM_THREADS", "")
    return max(int(limit), 1) if limit.isdigit() else cpu_count()


@contextmanager
def team(pieces: int) -> Iterator[Callable[..., Iterator[Any]]]:
    """A `map` for up to this many pieces at a time, whose threads take the place of those of BLAS."""
    workers = min(allowed_threads(), pieces)
    if workers <= 1:
        yield map
        return
    with blas_threads(0), ThreadPoolExecutor(workers) as pool:
        yield pool.map


def share_out(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """`map` over pieces too small for BLAS to share out, so that its threads take whole pieces instead."""
    with team(len(items)) as each:
        yield from each(function, items)
