"""`t_test` and `f_test` of Lβ = c, answered in statsmodels' `ContrastResults`."""

from __future__ import annotations

import re
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import linalg, sparse

from sommerpy.base.arrays import Array, dense
from sommerpy.base.messages import few, suggestion
from sommerpy.inference.determined import determined_equations
from sommerpy.inference.small_sample import Denominators, f_pvalue

if TYPE_CHECKING:
    from statsmodels.stats.contrast import ContrastResults


def t_test(denominators: Denominators, L: Array, c: Array, method: str) -> ContrastResults:
    from statsmodels.stats.contrast import ContrastResults

    estimate = denominators.estimate
    effects = L @ estimate.beta + estimate.limits(sparse.csr_array(L))
    errors, df = denominators.t_test(L, method)
    df_denom = float(df[0]) if (df == df[0]).all() else df
    return ContrastResults(t=(effects - c) / errors, sd=errors, effect=effects, df_denom=df_denom)


def f_test(denominators: Denominators, L: Array, c: Array, method: str) -> ContrastResults:
    from statsmodels.stats.contrast import ContrastResults

    L, c = _independent_equations(L, c)
    L, c = determined_equations(denominators.estimate, L, c)
    if not len(L):
        raise ValueError(
            "Separated records leave every part of this contrast infinite or undetermined, so it has no F test. "
            "Compare fits with and without it, by anova() and with reml=False."
        )
    F, df = denominators.f_test(L, L @ denominators.estimate.beta - c, method)
    result = ContrastResults(F=F, df_denom=df, df_num=len(L))
    result.pvalue = f_pvalue(F, len(L), df)  # SciPy's F distribution has no infinite denominator
    return result


def _independent_equations(L: Array, c: Array) -> tuple[Array, Array]:
    """Lβ = c, without the rows that follow from the others."""
    scaled = L / np.maximum(np.abs(L).max(axis=0), 1e-300)
    unit_rows = scaled / linalg.norm(scaled, axis=1, keepdims=True)
    R, order = linalg.qr(unit_rows.T, mode="r", pivoting=True)
    rank = np.sum(np.abs(R.diagonal()) > 1e-10)
    kept = np.sort(order[:rank])
    if rank < len(L):
        weights = linalg.lstsq(L[kept].T, L.T)[0].T  # each row, in terms of those kept
        if not np.allclose(weights @ c[kept], c):
            raise ValueError("Some rows of the contrast follow from the others, but their values contradict them.")
    return L[kept], c[kept]


def read_contrast(contrast: Any, names: Sequence[str]) -> tuple[Array, Array]:
    """(L, c) from text, names of effects, a labelled or a bare matrix, or a pair of a matrix and c."""
    c: Array | float = 0.0
    if _is_matrix_and_values(contrast):
        contrast, c = contrast
    if isinstance(contrast, str):
        contrast = [contrast]
    if _is_texts(contrast):
        matrices, constants = zip(*(_read_text(text, names) for text in contrast))
        contrast = np.vstack(matrices)
        c = np.concatenate(constants)
    L = read_matrix(contrast, names, "fixed effect")
    empty = np.flatnonzero(~L.any(axis=1))
    if len(empty):
        raise ValueError(f"{len(empty)} rows of the contrast are all zero ({few(empty)}), and test nothing. Drop them.")
    if np.size(c) not in (1, len(L)):
        raise ValueError(f"The contrast has {len(L)} rows, but {np.size(c)} values to test them against.")
    return L, np.zeros(len(L)) + np.ravel(c)


def _is_matrix_and_values(contrast: object) -> bool:
    """Two numbers are one row, and two texts are two equations."""
    if not isinstance(contrast, tuple) or len(contrast) != 2:
        return False
    return isinstance(contrast[0], Mapping) or np.ndim(contrast[0]) > 0


def _is_texts(contrast: object) -> bool:
    if not isinstance(contrast, list | tuple | pd.Index) or not len(contrast):
        return False
    return all(isinstance(item, str) for item in contrast)


def read_matrix(matrix: object, names: Sequence[Hashable] | pd.Index, what: str) -> Array:
    """Rows over `names`. Labelled columns may be any of them, in any order."""
    if isinstance(matrix, Mapping | pd.Series):
        matrix = pd.DataFrame([dict(matrix)])
    if isinstance(matrix, pd.DataFrame) and not isinstance(matrix.columns, pd.RangeIndex):
        known = set(names)
        unknown = [name for name in matrix.columns if name not in known]
        if unknown:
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

    mentioned = [j for j, name in enumerate(names) if name in text]
    aliases = {names[j]: f"effect_{j}_" for j in mentioned}
    try:
        constraints = LinearConstraints.from_spec(_with_aliases(text, aliases), list(aliases.values()))
    except (FormulaicError, KeyError, RuntimeError, ValueError, RecursionError):
        raise ValueError(
            f"Cannot read the contrast {text[:200]!r}. It takes linear equations, separated by commas, in the fixed "
            f"effects {few(names)}.{suggestion(text[:200], names)}"
        ) from None
    L = np.zeros((len(constraints.constraint_matrix), len(names)))
    L[:, mentioned] = constraints.constraint_matrix
    return L, np.asarray(constraints.constraint_values, dtype=float)


def _with_aliases(text: str, aliases: Mapping[str, str]) -> str:
    """Only whole names are replaced, with any backticks around them."""
    if not aliases:
        return text
    longest_first = sorted(aliases, key=len, reverse=True)
    any_name = "|".join(map(re.escape, longest_first))
    return re.sub(rf"(?<![\w.])`?({any_name})`?(?![\w.\[])", lambda match: aliases[match[1]], text)
