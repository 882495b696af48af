"""Refusing work that cannot fit in memory, before anything is allocated."""

from pathlib import Path

import psutil

# A container's limit is invisible to the operating system's own count of free memory.
CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def available_bytes() -> float:
    limits = [path.read_text().strip() for path in CONTAINER_LIMITS if path.exists()]
    left = [int(limit) - psutil.Process().memory_info().rss for limit in limits if limit.isdigit()]
    return 0.9 * min([psutil.virtual_memory().available, *left])


def size_text(size: float) -> str:
    """
    >>> size_text(3 * 2**30), size_text(2**19)
    ('3.0 GB', '0.5 MB')
    """
    return f"{size / 2**30:,.1f} GB" if size >= 2**30 else f"{size / 2**20:,.1f} MB"


def require_memory(size: float, job: str, advice: str) -> None:
    """Raise unless `size` bytes are free. `job` is the subject of the error and `advice` its last sentence."""
    if size > 2**26 and size > (free := available_bytes()):
        raise ValueError(f"{job} needs {size_text(size)} of memory, but {size_text(free)} is free. {advice}")


def require_room(rows: int, columns: int, copies: int = 1) -> None:
    """Raise unless this many copies of a dense matrix can be held."""
    advice = (
        "Take fewer levels, or fit by a route that keeps the matrix sparse or needs only its products, such as "
        "control={'formulation': 'sketch'}."
    )
    require_memory(8.0 * copies * rows * columns, f"A dense {rows:,} × {columns:,} matrix", advice)
