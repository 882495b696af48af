"""Checking the arguments of the constructors. Anything labelled is matched to the levels by label."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import linalg, sparse

from sommerpy.base.arrays import Array, Sparse
from sommerpy.base.checks import choice
from sommerpy.base.memory import require_memory
from sommerpy.base.messages import few
from sommerpy.covariance.factor import Parameter


def text(label: object) -> str:
    """A label as text, so that 7, 7.0 and "7" agree."""
    return str(int(label)) if isinstance(label, float | np.floating) and label.is_integer() else str(label)


def is_heterogeneous(variance: Any) -> bool:
    return choice("variance", variance, ["homogeneous", "heterogeneous"]) == "heterogeneous"


def require_levels(levels: pd.Index, least: int) -> None:
    if len(levels) < least:
        raise ValueError(
            f"this structure needs at least {least} levels, but has {len(levels)} ({few(levels)}). Use a simpler one."
        )


def require_dense(size: int, count: int) -> None:
    """Refuse a dense K whose derivatives, with their working copies, cannot be held."""
    job = f"a dense covariance of {size:,} levels with {count:,} parameters"
    require_memory(32.0 * (count + 1) * size**2, job, "Use a structure with fewer parameters, or a sparse one.")


def numbers(name: str, value: Any) -> Array:
    """A copy as finite floats."""
    try:
        array = np.array(value.toarray() if sparse.issparse(value) else value)
        if array.dtype.kind not in "biufO" or isinstance(value, bool):
            raise TypeError
        array = array.astype(float)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must hold numbers, not {value!r:.60}.") from None
    if not np.isfinite(array).all():
        raise ValueError(f"{name} has {np.sum(~np.isfinite(array))} missing or infinite values. Give finite numbers.")
    return array


def _is_labelled(axis: pd.Index, labels: Iterable[object]) -> bool:
    """pandas' own row numbers are not labels, unless they are exactly the ones wanted."""
    numbered = isinstance(axis, pd.RangeIndex) and (axis.start, axis.step) == (0, 1)
    return not numbered or set(map(text, axis)) == set(map(text, labels))


def _positions(name: str, axis: pd.Index, labels: Iterable[object], spare: bool = False) -> Array:
    """Where each of `labels` lies on the axis. `spare` lets the axis have others too."""
    have, wanted = pd.Index([text(label) for label in axis]), pd.Index([text(label) for label in labels])
    if have.has_duplicates:
        raise ValueError(f"{name} repeats the labels {few(have[have.duplicated()].unique())}. Give each one once.")
    positions = have.get_indexer(wanted)
    if len(absent := wanted[positions < 0]):
        raise ValueError(
            f"{name} is matched by label, and lacks {len(absent)} of the {len(wanted)} labels ({few(absent)}); "
            f"it has {few(have)}. Correct its labels, or drop them to match by order."
        )
    if not spare and len(extra := have.difference(wanted)):
        raise ValueError(f"{name} has {len(extra)} labels that are not in the model ({few(extra)}). Remove them.")
    return positions


def in_order(name: str, value: Any, labels: Iterable[object]) -> Any:
    """A mapping, series or frame with its rows in the order of `labels`; anything else as it is."""
    if isinstance(value, Mapping):
        value = pd.Series(list(value.values()), list(value))
    if isinstance(value, pd.Series | pd.DataFrame) and _is_labelled(value.index, labels):
        return value.iloc[_positions(name, value.index, labels)]
    return value


def vector(
    name: str, value: Any, default: Any, labels: Collection[object], lower: float = -np.inf, upper: float = np.inf
) -> Array:
    """One number for each label, strictly between the limits. A single number stands for all."""
    values = numbers(name, default if value is None else in_order(name, value, labels))
    if values.ndim > 1 or values.size not in (1, len(labels)):
        wanted = "one number" + f", or {len(labels)} for {few(labels)}" * (len(labels) > 1)
        raise ValueError(f"{name} must be {wanted}, but has the shape {values.shape}.")
    if (outside := (values <= lower) | (values >= upper)).any():
        limits = f"be above {lower:.8g}" if np.isinf(upper) else f"lie strictly between {lower:.8g} and {upper:.8g}"
        raise ValueError(f"{name} must {limits}, but has {few(values[outside])}.")
    return np.full(len(labels), values)


def _aligned(name: str, value: Any, levels: pd.Index, spare: bool) -> Any:
    if isinstance(value, pd.DataFrame):
        axes = [axis for axis in value.axes if _is_labelled(axis, levels)]
        if len(axes) == 2 or (axes and value.shape[0] == value.shape[1]):  # one set of labels serves both sides
            value = value.iloc[_positions(name, axes[0], levels, spare), _positions(name, axes[-1], levels, spare)]
        if len(value.columns) and all(isinstance(dtype, pd.SparseDtype) for dtype in value.dtypes):
            value = value.astype(pd.SparseDtype(float, 0.0)).sparse.to_coo()
    matrix = value if sparse.issparse(value) else numbers(name, value)
    if matrix.shape != (len(levels), len(levels)):
        raise ValueError(f"{name} must be {len(levels)} × {len(levels)}, over {few(levels)}, not {matrix.shape}.")
    return matrix


def square(name: str, value: Any, levels: pd.Index, spare: bool = False) -> Array:
    """A dense matrix over the levels. `spare` lets a labelled one have more, which are cut off."""
    return numbers(name, _aligned(name, value, levels, spare))


def sparse_square(name: str, value: Any, levels: pd.Index) -> Sparse:
    matrix = sparse.csr_array(_aligned(name, value, levels, spare=False), copy=True)
    matrix.data = numbers(name, matrix.data)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return matrix


def symmetric(name: str, matrix: Any) -> Any:
    """The matrix without its rounding errors, those of single precision included."""
    if (gap := abs(matrix - matrix.T).max()) > 1e-6 * abs(matrix).max():
        raise ValueError(f"{name} must be symmetric, but differs from its transpose by up to {gap:.3g}.")
    return (matrix + matrix.T) / 2


def positive_definite(name: str, matrix: Array) -> Array:
    matrix = symmetric(name, matrix)
    try:
        linalg.cholesky(matrix)
    except linalg.LinAlgError:
        smallest = linalg.eigvalsh(matrix)[0]
        raise ValueError(f"{name} must be positive definite, but its smallest eigenvalue is {smallest:.3g}.") from None
    return matrix


def with_fixed(parameters: Sequence[Parameter], fixed: Any) -> tuple[Parameter, ...]:
    """The parameters under the user's `fixed`: one flag for each but the reference, or one for all."""
    names = [p.name for p in parameters if not p.reference]
    flags = np.array(False if fixed is None else in_order("fixed", fixed, names), dtype=object)
    if not all(isinstance(flag, bool | np.bool_) for flag in flags.flat):
        raise ValueError(f"fixed must hold True or False, not {fixed!r:.60}.")
    if flags.ndim > 1 or flags.size not in (1, len(names)):
        raise ValueError(
            f"fixed must be one flag, or one for each of the {len(names)} parameters ({few(names)}), "
            f"but has the shape {flags.shape}."
        )
    held = iter(np.full(len(names), flags))
    return tuple(replace(p, fixed=True) if p.reference or next(held) else p for p in parameters)
