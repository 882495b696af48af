"""numba's cache, on a copy of the package with one more kernel, which takes a constant from another file."""

import os
import shutil
import subprocess
import sys

import pytest

from sommerpy.linalg.compiled import PACKAGE

KERNEL = """
from sommerpy.linalg.sparse.blas import TINY, kernel

@kernel
def tiny():
    return TINY
"""
CALL = "from sommerpy.linalg.sparse.extra import tiny; print(tiny(), len(tiny.stats.cache_hits))"


@pytest.fixture
def package(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "sommerpy", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "sommerpy/linalg/sparse/extra.py").write_text(KERNEL)
    return tmp_path / "sommerpy"


def printed(package, code=CALL, **variables):
    variables = os.environ | {"NUMBA_CACHE_DIR": ""} | variables
    return subprocess.check_output([sys.executable, "-B", "-c", code], cwd=package.parent, env=variables).split()


def append(file, line):
    file.write_bytes(file.read_bytes() + line)


def test_the_cache_lasts_until_another_file_or_the_version_changes(package):
    assert printed(package) == [b"128", b"0"]
    assert printed(package) == [b"128", b"1"]
    append(package / "linalg/sparse/blas.py", b"TINY = 64")
    assert printed(package) == [b"64", b"0"]
    append(package / "__init__.py", b"__version__ = '99'")
    assert printed(package) == [b"64", b"0"]


@pytest.mark.skipif(sys.platform == "win32", reason="the cache folder there does not follow HOME")
def test_kernels_compile_where_nothing_can_be_written(package):
    # Files stand where the folders should be, because permissions do not stop root.
    for folder in ("linalg/sparse/__pycache__", "relationship/__pycache__", "home"):
        (package / folder).touch()
    home = str(package / "home")
    loop = "from sommerpy.relationship.inbreeding import _runner, _walk; print(_runner(_walk, True).stats.cache_path)"
    assert printed(package, f"{CALL}; {loop}", HOME=home, XDG_CACHE_HOME=home) == [b"128", b"0", b"None"]
