"""Matching ids across the data, a relationship matrix, a pedigree and labelled arguments.

Ids match by value: 7, 7.0 and "7" are one id. Text is never altered, so "07", "7 " and "7.0" are three others.
"""

from __future__ import annotations

import re
import string
import unicodedata
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from sommerpy.base.arrays import Array
from sommerpy.base.messages import few

Labels: TypeAlias = ArrayLike | Iterable[object]

# What files hold for a missing number, and in lower case for an unknown id.
POSITIVE_NINES = [round(10**digits - step, 2) for digits in range(2, 10) for step in (1, 0.1, 0.01)]
NINES = (-9, -9.9, -9.99, *(-nines for nines in POSITIVE_NINES), *POSITIVE_NINES)
UNKNOWN_WORDS = "na <na> n/a nan none null unk unknown missing"
UNKNOWN_NUMBERS = [0, -1, *(1 - 10**digits for digits in range(1, 10))]
PLACEHOLDERS = frozenset(
    [
        *("", ".", "-", "--", "?", "*", "_"),
        *UNKNOWN_WORDS.split(),
        *(f"{number}{decimals}" for number in UNKNOWN_NUMBERS for decimals in ("", ".0")),
        *("0".zfill(width) for width in range(2, 20)),
    ]
)
IF_UNKNOWN = (
    'If it stands for "unknown", set it to NaN; in a random term, naMethodRandom="include" then keeps these records '
    "without that effect."
)
SCIENTIFIC = re.compile(r"\d(?:\.\d+)?[eE]\+\d\d")  # as R and spreadsheets write a long number
INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u2060\ufeff]")
NO_SPACES = str.maketrans("", "", string.whitespace)
DASHES = re.compile("[\u2010-\u2015\u2212]")


def label_text(label: object) -> str:
    """One label as names show it, so that 7, 7.0 and "7" read alike."""
    if isinstance(label, float | np.floating) and label.is_integer():
        return str(int(label))
    return str(label)


def keys(values: Labels) -> pd.Index:
    """The text by which each value is matched, or None where it is missing.

    >>> keys([7, 7.0, "7", "07", 7.5, None]).tolist()
    ['7', '7', '7', '07', '7.5', None]
    """
    return _as_text(comparable(values))


def comparable(values: Labels) -> pd.Index:
    """Whole numbers as integers, which are much quicker to match than text, and anything else as its keys."""
    index = as_index(values)
    if index.dtype.kind in "iuf":
        return _from_numbers(index)
    if isinstance(index.dtype, pd.CategoricalDtype):
        index = index.remove_unused_categories()
        return _spread(comparable(index.categories), index.codes)
    if pd.api.types.infer_dtype(index) == "string":
        return pd.Index(index.to_numpy(dtype=object, na_value=None), dtype=object)
    codes, distinct = coded(index)
    return _spread(pd.Index([_key(value) for value in distinct], dtype=object), codes)


def coded(values: pd.Series | pd.Index) -> tuple[Array, pd.Index]:
    """`pd.factorize`, for labels that come from the user."""
    try:
        return pd.factorize(values)
    except TypeError:
        nested = few((value for value in values if not pd.api.types.is_hashable(value)), 3)
        owner = "" if values.name is None else f" in {values.name!r}"
        raise ValueError(
            f"each label{owner} must be a single value, but there are {nested:.100}. Unnest them."
        ) from None


def as_index(values: Labels) -> pd.Index:
    """A list keeps the type of each item: NumPy would round a long integer that stands beside a float."""
    if isinstance(values, list | tuple):
        index = pd.Index(values, dtype=object, tupleize_cols=False)
        is_mixed = index.hasnans or index.inferred_type.startswith("mixed")
        return index if is_mixed else index.infer_objects()
    return values.to_flat_index() if isinstance(values, pd.Index) else pd.Index(values)


def _on_common_terms(*columns: Labels) -> list[pd.Index]:
    """Each column in a form in which equal ids are equal across all of them."""
    forms = [comparable(column) for column in columns]
    if all(form.dtype.kind == "i" for form in forms):
        return forms
    return [_as_text(form) for form in forms]


def joint_codes(*columns: Labels) -> tuple[Array, pd.Index]:
    """Codes for the columns end to end, in order of appearance and −1 where missing, and the ids they stand for."""
    forms = _on_common_terms(*columns)
    end_to_end = pd.concat([pd.Series(form, dtype=form.dtype) for form in forms], ignore_index=True)
    codes, distinct = end_to_end.array.factorize()
    dtype = np.int64 if forms[0].dtype.kind == "i" else object
    return codes, pd.Index(np.asarray(distinct), dtype=dtype)


def locate(values: Labels, labels: Labels) -> Array:
    """The position of each value among the labels, or −1 where it is absent or missing.

    >>> locate([7.0, 9.0], ["8", "7"]).tolist()
    [1, -1]
    """
    wanted, known = _on_common_terms(values, labels)
    if not known.is_unique:
        raise ValueError(f"Labels must be distinct, but these repeat: {few(known[known.duplicated()].unique())}.")
    positions = known.get_indexer(wanted)
    return np.where(wanted.isna(), -1, positions) if known.hasnans else positions


def require_levels(values: Labels, labels: Any, who: str, what: str) -> Array:
    """The position of each value among the labels; an absent one is an error.

    `who` opens the message and `what` names the owner of the labels, as in "Gu". Pass a `Relationship` itself as
    `labels`, and a transposed marker table is recognised.
    """
    known = getattr(labels, "labels", labels)
    positions = locate(values, known)
    if (positions >= 0).all():
        return positions
    absent = as_index(values)[positions < 0].unique()
    if keys(absent).isin(keys(_marker_names(labels))).mean() > 0.5:
        advice = "They name columns of the marker table, which looks transposed: individuals belong in its rows."
    elif what == "Gu" and keys(absent).str.strip().str.lower().isin(PLACEHOLDERS).all():
        advice = near_misses(absent, known) or IF_UNKNOWN
    else:
        advice = near_misses(absent, known) or f"It has {few(known, 3)}. Check the spelling, or add what it lacks."
    count = "1 level is" if len(absent) == 1 else f"{len(absent):,} levels are"
    raise ValueError(f"{who}: {count} not in {what} ({few(absent)}). {advice}")


def _marker_names(known: object) -> list[object]:
    """Those of a genomic matrix. Column numbers are no names, even with gaps where markers were dropped."""
    names = list(getattr(known, "marker_names", []))
    columns = {*names, *getattr(known, "dropped", [])}
    return [] if columns == set(range(len(columns))) else names


def is_numbering(axis: pd.Index) -> bool:
    """Whether the axis is pandas' own 0, 1, 2, …, which names nothing."""
    return isinstance(axis, pd.RangeIndex) and axis.start == 0 and axis.step == 1


def is_labelled(axis: pd.Index, wanted: Labels) -> bool:
    """pandas' own row numbers are not labels, unless they are exactly the ones wanted."""
    return not is_numbering(axis) or set(keys(axis)) == set(keys(wanted))


def match_axis(name: str, axis: pd.Index, labels: Labels, allow_extra: bool = False) -> Array:
    """Where each of `labels` lies on an axis of the argument `name`."""
    present = keys(axis)
    wanted = keys(labels)
    if present.has_duplicates:
        repeated = present[present.duplicated()].unique()
        raise ValueError(f"{name} repeats the labels {few(repeated)}. Give each one once.")
    positions = locate(wanted, present)
    absent = wanted[positions < 0]
    if len(absent):
        raise ValueError(
            f"{name} is matched by label, and lacks {len(absent)} of the {len(wanted)} labels ({few(absent)}); "
            f"it has {few(present)}. Correct its labels, or drop them to match by order."
        )
    extra = present.delete(positions)
    if len(extra) and not allow_extra:
        raise ValueError(f"{name} has {len(extra)} labels that are not in the model ({few(extra)}). Remove them.")
    return positions


def in_order(name: str, value: object, labels: Labels) -> object:
    """A mapping, series or frame with its rows in the order of `labels`; anything else as it is."""
    if isinstance(value, Mapping):
        value = pd.Series(list(value.values()), list(value))
    if isinstance(value, pd.Series | pd.DataFrame) and is_labelled(value.index, labels):
        return value.iloc[match_axis(name, value.index, labels)]
    return value


def near_misses(absent: Labels, labels: Labels) -> str:
    """A sentence that pairs absent ids with the labels that they nearly spell, or nothing."""
    wanted = keys(absent).dropna().tolist()
    known = keys(labels).dropna().tolist()
    spelling = dict(zip(_loosely(known), known))
    nearest = ((key, spelling.get(near, key)) for key, near in zip(wanted, _loosely(wanted)))
    pairs = [f"{key!a} and {label!a}" for key, label in nearest if label != key]
    if not pairs:
        return ""
    return (
        f"Ids that differ in case, spaces, zeros or form are not merged, so spell these alike: {'; '.join(pairs[:3])}."
    )


def distinct_labels(labels: Labels, size: int, who: str, what: str = "labels") -> pd.Index:
    """The labels in the user's own values, checked to be complete, distinct and `size` in number."""
    index = as_index(labels)
    if len(index) != size:
        raise ValueError(f"{who}: there are {len(index):,} {what}, where {size:,} are needed.")
    form = comparable(index)
    if form.hasnans:
        raise ValueError(f"{who}: {np.sum(form.isna()):,} of the {what} are missing. Give each one a name.")
    if not form.is_unique:
        repeated = index[form.duplicated()].unique()
        raise ValueError(f"{who}: {len(repeated):,} of the {what} repeat: {few(repeated)}. Keep one of each.")
    return plain(index)


def plain(index: pd.Index) -> pd.Index:
    """A copy without categories, whose order would otherwise leak into results."""
    return pd.Index(np.array(index), name=index.name) if index.dtype == "category" else index.copy(deep=True)


def _from_numbers(index: pd.Index) -> pd.Index:
    if index.dtype.kind == "i" and isinstance(index.dtype, np.dtype):
        return index.astype(np.int64)
    missing = np.asarray(index.isna())
    numbers = np.asarray(index.dropna())
    if numbers.dtype.kind == "f":
        _require_exact(numbers)
    if (numbers != numbers.round()).any() or (numbers >= 2**63).any():
        codes, distinct = pd.factorize(numbers)
        present = pd.Index([_key(number) for number in distinct], dtype=object)[codes]
    else:
        present = pd.Index(numbers.astype(np.int64))
    return _spread(present, _places_among_present(missing))


def _places_among_present(missing: Array) -> Array:
    return np.where(missing, -1, np.cumsum(~missing) - 1)


def _spread(distinct: pd.Index, codes: Array) -> pd.Index:
    """distinct[codes], where a code of −1 is missing."""
    if (codes >= 0).all():
        return distinct[codes]
    if distinct.dtype.kind == "i":
        return pd.Index(distinct.astype("Int64").array.take(codes, allow_fill=True))
    return pd.Index(np.append(distinct.to_numpy(), np.array([None]))[codes], dtype=object)


def _as_text(form: pd.Index) -> pd.Index:
    if form.dtype.kind != "i":
        return form
    codes, distinct = form.factorize()
    return _spread(pd.Index(list(map(str, distinct.tolist())), dtype=object), codes)


def _key(value: object) -> str:
    if isinstance(value, float | np.floating):
        _require_exact(np.array([value]))
    if isinstance(value, Decimal) and value == int(value):
        return str(int(value))
    return label_text(value)


def _require_exact(numbers: Array) -> None:
    """From 2⁵³ on (2²⁴ in single precision), neighbouring whole numbers share a float."""
    limit = 2.0 ** (np.finfo(numbers.dtype).nmant + 1)
    rounded = numbers[np.abs(numbers) >= limit]
    if len(rounded):
        raise ValueError(
            f"Ids such as {few(pd.unique(rounded), 3)} are too long to be exact as floating-point numbers, so "
            "different ids may have merged. Read the column as text, as with pd.read_csv(..., dtype=str)."
        )


def folded(texts: list[str]) -> list[str]:
    """Without what the eye passes over: case, spaces, a final dot and Unicode form.

    >>> folded(["Golden\\u00a0Rain ", "VICTORY."])
    ['goldenrain', 'victory']
    """
    return _folded_together(texts).split("\0")[:-1]


def _folded_together(texts: list[str]) -> str:
    """One long string is much quicker than many short ones."""
    joined = "\0".join(texts) + "\0"
    if joined.count("\0") > len(texts):  # fixed-width exports pad with NUL
        joined = "\0".join([text.replace("\0", "") for text in texts]) + "\0"
    if not joined.isascii():
        joined = unicodedata.normalize("NFKC", INVISIBLE.sub("", joined))
        joined = DASHES.sub("-", joined).replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    return joined.casefold().translate(NO_SPACES).replace(".\0", "\0")


def in_full(text: str) -> str:
    """A number in scientific notation with its digits written out.

    >>> in_full("1e+05")
    '100000'
    """
    return f"{Decimal(text):f}"


def _loosely(texts: list[str]) -> list[str]:
    """Folded, and without scientific notation, leading zeros or a final ".0"."""
    joined = _folded_together(texts)
    if "e+" in joined:
        joined = SCIENTIFIC.sub(lambda number: in_full(number[0]), joined)
    without_decimals = joined.replace(".0\0", "\0")
    without_zeros = re.sub(r"0(?<![\d.]0)0*(?=\d)", "", without_decimals)
    return without_zeros.split("\0")
