"""The yardsticks that the benchmarks share."""

import resource
import time
import timeit
from collections.abc import Callable

import numpy as np
from threadpoolctl import threadpool_limits


def unit(clock: Callable[[], float] = time.process_time) -> float:
    """The seconds of one product of two 4,000 × 4,000 matrices on one thread: eight times those of half the order."""
    A, B = np.random.default_rng(0).random((2, 2000, 2000))
    with threadpool_limits(1):
        seconds = timeit.repeat(lambda: A @ B, timer=clock, number=1, repeat=5)
    return 8 * float(np.median(seconds))


def peak_gigabytes() -> float:
    """The most memory that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
