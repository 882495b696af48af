"""`t_test` and `f_test` of Lβ = c, answered in statsmodels' `ContrastResults`."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import linalg

from sommerpy.base.arrays import Array, dense
from sommerpy.base.messages import few, suggestion
from sommerpy.inference.small_sample import Denominators, f_pvalue


def t_test(denominators: Denominators, L: Array, values: Array, method: str) -> Any:
    from statsmodels.stats.contrast import ContrastResults

    effects, (errors, df) = L @ denominators.estimate.beta, denominators.t_test(L, method)
    df = float(np.ravel(df)[0]) if np.size(df) == 1 else df
    return ContrastResults(t=(effects - values) / errors, sd=errors, effect=effects, df_denom=df)


def f_test(denominators: Denominators, L: Array, values: Array, method: str) -> Any:
    from statsmodels.stats.contrast import ContrastResults

    rows = _independent_rows(L)
    if len(rows) < len(L) and not np.allclose(linalg.lstsq(L[rows].T, L.T)[0].T @ values[rows], values):
        raise ValueError("Some rows of the contrast follow from the others, but their values contradict them.")
    F, df = denominators.f_test(L[rows], L[rows] @ denominators.estimate.beta - values[rows], method)
    result = ContrastResults(F=F, df_denom=df, df_num=len(rows))
    result.pvalue = f_pvalue(F, len(rows), df)  # SciPy's F distribution has no infinite denominator
    return result


def _independent_rows(L: Array) -> Array:
    scaled = L / np.maximum(np.abs(L).max(axis=0), 1e-300)
    R, order = linalg.qr(scaled.T / linalg.norm(scaled, axis=1), mode="r", pivoting=True)
    return np.sort(order[: np.sum(np.abs(R.diagonal()) > 1e-10)])


def read_contrast(contrast: Any, names: Sequence[str]) -> tuple[Array, Array]:
    """(L, c) from text, names of effects, a labelled or a bare matrix, or a pair of a matrix and c."""
    values: Any = 0.0
    if isinstance(contrast, tuple) and len(contrast) == 2 and np.ndim(contrast[0]) + isinstance(contrast[0], Mapping):
        contrast, values = contrast
    if isinstance(contrast, str):
        contrast = [contrast]
    if isinstance(contrast, list | tuple | pd.Index) and len(contrast) and all(isinstance(c, str) for c in contrast):
        matrices, constants = zip(*(_read_text(text, names) for text in contrast))
        contrast, values = np.vstack(matrices), np.concatenate(constants)
    L = read_matrix(contrast, names, "fixed effect")
    if len(empty := np.flatnonzero(~L.any(axis=1))):
        raise ValueError(f"{len(empty)} rows of the contrast are all zero ({few(empty)}), and test nothing. Drop them.")
    if np.size(values) not in (1, len(L)):
        raise ValueError(f"The contrast has {len(L)} rows, but {np.size(values)} values to test them against.")
    return L, np.zeros(len(L)) + np.ravel(values)


def read_matrix(matrix: Any, names: Sequence[Any] | pd.Index, what: str) -> Array:
    """Rows over `names`. Labelled columns may be any of them, in any order."""
    if isinstance(matrix, Mapping | pd.Series):
        matrix = pd.DataFrame([dict(matrix)])
    if isinstance(matrix, pd.DataFrame) and not isinstance(matrix.columns, pd.RangeIndex):
        known = set(names)
        if unknown := [name for name in matrix.columns if name not in known]:
            raise ValueError(f"There is no {what} {few(unknown)}.{suggestion(unknown[0], names)}")
        matrix = matrix.reindex(columns=names, fill_value=0.0)
    L = np.atleast_2d(dense(matrix)).astype(float)
    if L.ndim != 2 or L.shape[1] != len(names) or not L.size:
        raise ValueError(f"A contrast needs a column for each {what}, {len(names):,} in all, not the shape {L.shape}.")
    if not np.isfinite(L).all():
        raise ValueError(f"The contrast has {np.sum(~np.isfinite(L))} missing or infinite entries. Use zeros.")
    return L


def _read_text(text: str, names: Sequence[str]) -> tuple[Array, Array]:
    """Names hold brackets, colons and spaces, so each is replaced by a plain one before formulaic reads the text."""
    from formulaic.errors import FormulaicError
    from formulaic.utils.constraints import LinearConstraints

    aliases = {name: f"effect_{j}_" for j, name in enumerate(names) if name in text}
    pattern = "|".join(map(re.escape, sorted(aliases, key=len, reverse=True))) or "(?!)"
    plain = re.sub(rf"(?<![\w.])`?({pattern})`?(?![\w.\[])", lambda match: aliases[match[1]], text)
    try:
        constraints = LinearConstraints.from_spec(plain, list(aliases.values()))
    except (FormulaicError, KeyError, RuntimeError, ValueError, RecursionError):
        raise ValueError(
            f"Cannot read the contrast {text[:200]!r}. It takes linear equations, separated by commas, in the fixed "
            f"effects {few(names)}.{suggestion(text[:200], names)}"
        ) from None
    L = np.zeros((len(constraints.constraint_matrix), len(names)))
    L[:, [j for j, name in enumerate(names) if name in aliases]] = constraints.constraint_matrix
    return L, np.asarray(constraints.constraint_values, dtype=float)
