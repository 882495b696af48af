"""From a request for means, by variables or by a matrix D, to `Means`."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from sommerpy.base.arrays import Array
from sommerpy.base.messages import ModelWarning, few
from sommerpy.design.build import Design
from sommerpy.design.fixed.matrix import NOT_ESTIMABLE
from sommerpy.inference.combination import Combination
from sommerpy.inference.contrasts import read_matrix
from sommerpy.inference.means import averaging
from sommerpy.inference.means.grid import MeansGrid
from sommerpy.inference.means.table import Means, estimable_means
from sommerpy.inference.small_sample import Denominators
from sommerpy.inference.terms import effect_labels


def classified_means(
    design: Design, denominators: Denominators, grid: MeansGrid, changes: averaging.RuleChanges
) -> Means:
    rules = averaging.rules_table(grid, changes)
    grid = grid.among(averaging.variables_in_use(design, rules))
    mix, basis, random, unseen, reasons = averaging.weights(grid, rules)
    full_basis = None if grid.observed else basis
    if full_basis is not None:
        basis = design.fixed.restrict(full_basis)[0]
        reasons[pd.isna(reasons) & ~estimable_means(design, mix, full_basis)] = NOT_ESTIMABLE
    lost = pd.notna(reasons)
    if lost.any():
        advice = " Choose levels= that have records, or use observed=True." if NOT_ESTIMABLE in reasons else ""
        message = f"{lost.sum():,} of the {len(lost):,} means are NaN: {few(pd.unique(reasons[lost]), 3)}.{advice}"
        warnings.warn(message, ModelWarning, stacklevel=3)
    combination = Combination(denominators.estimate, mix, basis, random, unseen)
    return Means(
        design,
        denominators,
        combination,
        grid.index,
        reasons,
        _offset(grid),
        full_basis,
        rules,
        grid.chosen,
        grid.nesting.parents,
    )


def _offset(grid: MeansGrid) -> Array | float:
    """Its variables are held like covariates."""
    design = grid.design
    if design.offset is None:
        return 0.0
    if grid.observed and not set(design.offset_variables) & (set(grid.given) - grid.factors):
        return np.asarray(grid.record_weights() @ design.offset)
    cells = grid.cells(design.offset_variables, (), True)
    offsets = design.offset_of(cells.frame)
    if np.isnan(offsets).any():
        raise ValueError(f"The offset is undefined at these values of {few(design.offset_variables)}. Set levels=.")
    return np.asarray(cells.weights @ offsets)[cells.keys]


def contrast_means(design: Design, denominators: Denominators, D: Any) -> Means:
    """D has a column for each fixed effect, or for each fixed and random one."""
    p = len(design.fixed.names)
    columns = getattr(D, "columns", pd.RangeIndex(0))
    is_bare = isinstance(columns, pd.RangeIndex) and not isinstance(D, Mapping | pd.Series)
    if columns.nlevels > 1 or (is_bare and np.shape(D)[-1:] != (p,)):
        L = sparse.csr_array(read_matrix(D, effect_labels(design), "fixed or random effect"))
    else:
        L = sparse.csr_array(read_matrix(D, design.fixed.names, "fixed effect"))
    edges = np.cumsum([p, *(term.Z.shape[1] for term in design.random)])
    random = {}
    for i, (start, stop) in enumerate(pairwise(edges)):
        if stop <= L.shape[1] and L[:, start:stop].nnz:
            random[i] = L[:, start:stop]
    combination = Combination.of(denominators.estimate, L[:, :p], random)
    index = D.index if isinstance(D, pd.DataFrame) else pd.RangeIndex(L.shape[0])
    return Means(design, denominators, combination, index, np.full(len(index), None))
