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


def plink_file(folder, table, count_A1=True, **properties):
    """The table in a new file, whose alleles are A and G unless the properties say otherwise."""
    bed_reader = pytest.importorskip("bed_reader")
    path = folder / f"{len(list(folder.iterdir()))}.bed"
    count = table.shape[1]
    usual = {"iid": list(table.index), "sid": list(table.columns), "allele_1": ["A"] * count, "allele_2": ["G"] * count}
    bed_reader.to_bed(path, table.to_numpy(float, copy=True), properties=usual | properties)
    return bed_reader.open_bed(path, count_A1=count_A1)


@pytest.fixture(autouse=True)
def several_slabs(monkeypatch):
    """In a module that imports this, even a small table is read in several parts."""
    monkeypatch.setattr(storage, "panels", partial(panels, most_bytes=80_000))
