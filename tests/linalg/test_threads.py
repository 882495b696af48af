"""Which BLAS is held to one thread, and how many threads take tiles, on mocks of other installations."""

from importlib.metadata import Distribution
from types import SimpleNamespace

import pytest

from sommerpy.linalg import threads


def install_pools(monkeypatch, paths):
    """`blas_threads` then returns the libraries that it would limit."""
    pools = SimpleNamespace(
        info=lambda: [{"filepath": path, "num_threads": 4} for path in paths],
        select=lambda filepath: SimpleNamespace(limit=lambda limits: filepath),
    )
    monkeypatch.setattr(threads, "_pools", lambda: pools)


@pytest.mark.parametrize("folder", ["{}.libs", "{}/.dylibs"])
def test_large_work_limits_only_the_blas_that_numpy_ships(folder, tmp_path, monkeypatch):
    site = tmp_path / "numpy2-env"
    ours, theirs = (site / folder.format(name) / "libscipy_openblas.so" for name in ("numpy", "scipy"))
    record = site / "numpy-2.0.dist-info/RECORD"
    for file in (ours, theirs, record):
        file.parent.mkdir(parents=True)
        file.touch()
    record.write_text(f"{ours.relative_to(site).as_posix()},,\n")
    monkeypatch.setattr(threads, "distributions", lambda name: [Distribution.at(record.parent)])
    paths = [str(ours), str(theirs), str(site / "lib/libopenblas.so")]
    install_pools(monkeypatch, paths)
    assert threads.blas_threads(1e12) == [str(ours)]
    assert threads.blas_threads(0) == paths


@pytest.mark.parametrize(("limit", "expected"), [("", 6), ("2", 2)])
def test_without_pools_the_cores_are_counted(limit, expected, monkeypatch):
    install_pools(monkeypatch, [])
    monkeypatch.setattr("joblib.cpu_count", lambda: 6)
    monkeypatch.setenv("VECLIB_MAXIMUM_THREADS", limit)
    assert threads.allowed_threads() == expected
