"""Refusing work that cannot fit in memory, before anything is allocated."""

import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil


class Hierarchy(NamedTuple):
    """Where one version of Linux's control groups keeps its accounts of memory."""

    mount: str
    limit: str
    held: tuple[str, ...]  # the entries of memory.stat that cannot be reclaimed, as mapped and cached files can


ROOT = Path("/")
# By the controller's name in /proc/self/cgroup, where version 2 has none.
HIERARCHIES = {
    "": Hierarchy("sys/fs/cgroup", "memory.max", ("anon", "shmem")),
    "memory": Hierarchy("sys/fs/cgroup/memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


def available_bytes() -> float:
    """What may still be allocated. The machine's count of free memory knows nothing of a job's or container's limit."""
    left = min([psutil.virtual_memory().available, *_left_in_groups(), *_left_in_process()])
    return 0.9 * max(left, 0)


def _left_in_groups() -> Iterator[int]:
    for hierarchy, folder in _groups():
        limit = _read(folder / hierarchy.limit)
        if limit.isdigit():
            counts = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
            yield int(limit) - sum(int(counts.get(name, 0)) for name in hierarchy.held)


def _groups() -> Iterator[tuple[Hierarchy, Path]]:
    """This process's control groups, and their ancestors, whose limits bind it too."""
    for line in _read(ROOT / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        own = PurePosixPath(path.lstrip("/"))
        for name in HIERARCHIES.keys() & controllers.split(","):
            hierarchy = HIERARCHIES[name]
            for group in (own, *own.parents):
                yield hierarchy, ROOT / hierarchy.mount / group


def _read(file: Path) -> str:
    """Nothing where there is no such file to read: outside Linux, or for a group that a container hides."""
    try:
        return file.read_text().strip()
    except OSError:
        return ""


def _left_in_process() -> Iterator[int]:
    """Under `ulimit -v` and `ulimit -d`. A mapped file does take address space."""
    if sys.platform != "linux":
        return
    process = psutil.Process()
    used = process.memory_info()
    for resource, taken in {psutil.RLIMIT_AS: used.vms, psutil.RLIMIT_DATA: used.data}.items():
        limit, _ = process.rlimit(resource)
        if limit != psutil.RLIM_INFINITY:
            yield limit - taken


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
