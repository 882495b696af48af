"""Compiling with numba, whose cache is used only while it is fresh and only where it can be written."""

from collections.abc import Callable
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

from numba import njit

PACKAGE = Path(__file__).parents[1]
# The version, and the kernels that are compiled into those of other files. numba watches only a kernel's own file.
WATCHED = ("__init__.py", "linalg/sparse/*.py")


def compiled(*signature: str, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """A decorator like `njit`, with its arguments."""

    def decorate(function: Callable[..., Any]) -> Any:
        function.__qualname__ = f"{function.__name__}_{_stamp()}"  # which names its files in the cache
        try:
            return njit(*signature, cache=True, **options)(function)
        except RuntimeError:  # numba found no folder that it may write in
            return njit(*signature, **options)(function)

    return decorate


@cache
def _stamp() -> str:
    files = sorted(file for pattern in WATCHED for file in PACKAGE.glob(pattern))
    return sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:10]
