"""Shared by the tests and the docstring examples."""

import os

# Plots need no screen, and parallel test workers should not each take every core.
os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption("--models", type=int, default=40, help="how many random models the routes are tested on")
    parser.addoption("--every", type=int, default=1, help="run a sample: one test in this many")


def pytest_collection_modifyitems(config, items):
    items[:] = items[:: config.getoption("every")]
