"""The shipped markers, and copies of them with one odd call."""

from functools import partial

import pytest

from sommerpy import datasets
from sommerpy.base.arrays import panels
from sommerpy.genotypes import storage

M = datasets.load("simulated_markers")


def with_call(value):
    markers = M.astype(object if isinstance(value, str) else float)
    markers.iloc[3, 5] = value
    return markers


@pytest.fixture(autouse=True)
def several_slabs(monkeypatch):
    """In a module that imports this, even a small table is read in several parts."""
    monkeypatch.setattr(storage, "panels", partial(panels, most_bytes=80_000))
