"""A residual variance that follows a covariate, as under `varm`, at any value of it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from sommerpy.covariance.diagonal import LogLinear
from sommerpy.design.problem import Term
from sommerpy.design.table import Table
from sommerpy.inference.response.priors import PriorRows, Products


def covariate_axes(section: Term) -> Iterator[tuple[int, str]]:
    """The position among the shaping factors, and the column, of each such covariate."""
    for axis, (factor, columns) in enumerate(zip(section.structure.factors[1:], section.origin.shaping)):
        if isinstance(factor, LogLinear):
            yield axis, columns[0]


def at_covariates(variances: PriorRows, rows: Table) -> PriorRows:
    """Residual variances, each at its own row's covariates and not at those of the records that it was taken from."""
    section = variances.problem.terms[variances.position]
    entries = variances.weights.tocoo()
    axes = list(covariate_axes(section))
    if not (axes and entries.nnz):
        return variances
    levels = list(np.unravel_index(variances.a[entries.col], variances.sizes))
    sizes = list(variances.sizes)
    places = {}
    for axis, name in axes:
        x, new = np.unique(rows.numbers(name)[entries.row], return_inverse=True)
        if np.isnan(x).any():
            raise ValueError(f"The liability's residual variance depends on {name!r}, which some new rows lack.")
        levels[axis] = sizes[axis] + new
        sizes[axis] += len(x)
        places[axis] = section.structure.factors[axis + 1].places(pd.Index(x))
    a = np.ravel_multi_index(levels, sizes)
    moved = PriorRows.of(variances.problem, variances.position, len(rows), [Products(entries.row, a, a, entries.data)])
    return replace(moved, sizes=tuple(sizes), places=places)
