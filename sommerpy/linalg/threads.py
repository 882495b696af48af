"""Keeping BLAS thread pools from fighting.

The wheels of NumPy and SciPy each carry an OpenBLAS, whose idle threads spin. Large kernels go through SciPy's, so
NumPy's is held to one thread while they run.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cache
from typing import TypeVar

import scipy.linalg  # noqa: F401  (loads SciPy's BLAS, so that the controller sees it)
from threadpoolctl import ThreadpoolController

WORTH_THREADS = 2e9  # flops

Item = TypeVar("Item")
Result = TypeVar("Result")


@cache
def _pools() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def blas_threads(flops: float) -> AbstractContextManager[object]:
    """The thread limits for work of this size."""
    paths = [pool["filepath"] for pool in _pools().info()]
    if flops > WORTH_THREADS:
        paths = [path for path in paths if "numpy" in path and len(paths) > 1]
    return _pools().select(filepath=paths).limit(limits=1)


def allowed_threads() -> int:
    """The threads that the user allows BLAS, for work that is better split by hand."""
    return max((pool["num_threads"] for pool in _pools().info()), default=1)


def share_out(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """`map` over pieces too small for BLAS to share out, so that its threads take whole pieces instead."""
    workers = min(allowed_threads(), len(items))
    if workers <= 1:
        yield from map(function, items)
        return
    with blas_threads(0), ThreadPoolExecutor(workers) as pool:
        yield from pool.map(function, items)
