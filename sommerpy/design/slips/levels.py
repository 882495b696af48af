"""Levels of a factor that are probably none. Each check gives a sentence, or nothing."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import islice

import numpy as np
import pandas as pd

from sommerpy.base.labels import IF_UNKNOWN, NINES, PLACEHOLDERS, folded, locate
from sommerpy.base.messages import counted, few
from sommerpy.design.table import Column, conversion_advice

SPREADSHEET_ERRORS = ["#N/A", "#VALUE!", "#DIV/0!", "#REF!", "#NUM!", "#NAME?", "#NULL!"]
MISSING_TEXT = ["", ".", "?", "*", "NA", "na", "N/A", "n/a", "<NA>", "nan", "NaN", "NULL", *SPREADSHEET_ERRORS]
LOST_TEXT = ["-", "--", "nd", "n.d.", "missing", "lost", "dead", *MISSING_TEXT]  # where numbers are expected
PARENT_NAME = re.compile(
    r"(?<![a-z])(grand|mg|g)?(dam|sire|mother|father|mum|mom|parent|(fe)?male|[mp]aternal|mgs)(s|id)?(?![a-z])"
)
SAMPLE = 1000


def _counts(column: Column) -> pd.Series:
    """The number of records at each level that has any."""
    counts = np.bincount(column.codes + 1, minlength=len(column.values) + 1)[1:]
    return pd.Series(counts, column.values)[counts > 0]


def stray_text(name: str, column: Column) -> str:
    """Numbers that became a factor since they were read as text, as one stray cell makes pandas read them all.

    Numbered entries beside named checks are meant as a factor. A check is told from a stray cell by its replication.
    """
    counts = _counts(column)
    if counts.index.inferred_type not in ("string", "mixed", "mixed-integer"):
        return ""
    if _as_numbers(counts.index[:: max(len(counts) // SAMPLE, 1)]).notna().sum() < 2:
        return ""
    numbers = _as_numbers(counts.index)
    of_numbers = counts[numbers.notna()]
    of_text = counts[numbers.isna()]
    if of_text.sum() > of_numbers.sum() / 2:
        return ""
    is_rare = of_text <= max(of_numbers.quantile(0.95) * 2 / 3, 1)
    is_lost = of_text.index.astype(str).str.strip().str.lower().isin([text.lower() for text in LOST_TEXT])
    is_alone_among_singles = len(of_text) == 1 and of_numbers.median() == 1
    are_fractions = (numbers.dropna() % 1 != 0).any()
    if not are_fractions and (of_text.empty or not (is_alone_among_singles or (is_rare | is_lost).all())):
        return ""
    if of_text.empty:
        fault = f"holds numbers as text ({few(counts.index, 3)})"
    else:
        fault = f"holds numbers, but for {few(of_text.index)} in {counted(of_text.sum(), 'row')}"
    return (
        f"{name!r} {fault}, so it is fitted as a factor of {len(counts):,} levels, not as a slope. "
        f"{conversion_advice(name, counts.index)} If the factor is meant, write C({name})."
    )


def _as_numbers(levels: pd.Index) -> pd.Index:
    text = levels.astype(str).str.replace(",", ".").str.replace("\N{MINUS SIGN}", "-")
    return pd.to_numeric(text, errors="coerce").astype(float)


def missing_levels(name: str, column: Column) -> str:
    levels = column.levels()
    if levels.dtype.kind in "if":
        is_code = levels.isin([code for code in NINES if code < 0])
        codes = levels[is_code] if (levels[~is_code] >= 0).all() else levels[:0]
    elif levels.inferred_type in ("string", "mixed", "mixed-integer"):
        signs = [] if "+" in levels else ["-"]
        codes = levels[levels.astype(str).str.strip().isin([*MISSING_TEXT, *signs, "-9", "-99", "-999", "-9999"])]
    else:
        return ""
    if codes.empty:
        return ""
    return (
        f"The factor {name!r} has levels that look like missing values ({few(codes)}). Set them to NaN, or make the "
        "column categorical if this is meant."
    )


def unknown_parents(name: str, column: Column, relatives: Sequence[pd.Index]) -> str:
    """A level such as 0, under which the offspring of all unknown dams would share one mother.

    Zero may also begin a numbering, or mark the checks of a trial. So two of three signs are needed: the column is
    named after a parent; the level has far more records than any other; it is no id, being a word, or the one level
    that a `Gu` lacks. In a parent's column, a number far from the others is no id either.
    """
    is_named = bool(PARENT_NAME.search(str(name).lower()))
    counts = _counts(column)
    if len(counts) < (4 if is_named else 10):
        return ""
    levels = counts.index
    if levels.dtype.kind in "if":
        largest = levels[~levels.isin(NINES)].max()
        is_placeholder = levels.isin([0, -1, *(code for code in NINES if code < 0 or code > 2 * largest)])
    else:
        is_placeholder = levels.astype(str).str.strip().str.lower().isin(PLACEHOLDERS)
    others = counts[~is_placeholder]
    for level, count in counts[is_placeholder].items():
        is_outsized = count > 3 * others.max()
        if not (is_named or is_outsized):
            continue
        if (is_named and is_outsized) or _is_no_id(level, others.index, relatives, is_named):
            return (
                f"The factor {name!r} has the level {few([level])} in {counted(count, 'record')}, which all share one "
                f"effect. {IF_UNKNOWN}"
            )
    return ""


def _is_no_id(level: object, others: pd.Index, relatives: Sequence[pd.Index], is_parent: bool) -> bool:
    """`relatives` are the labels of each `Gu`."""
    for labels in relatives:
        at = locate([level, *others[:SAMPLE]], labels)
        if (at[1:] >= 0).all():
            return bool(at[0] < 0)
    number = pd.to_numeric(level, errors="coerce")
    return bool(np.isnan(number) or (is_parent and (locate([number - 1, number + 1], others) < 0).all()))


def alike_levels(names: Sequence[str], columns: Sequence[Column]) -> str:
    """Among the levels of these columns together. A categorical is taken at its word."""
    if columns[0].kind == "real":
        return _rounding_twins(names[0], columns[0].levels())
    parts = [column.levels() for column in columns if column.kind == "text"]
    parts = [levels for levels in parts if levels.inferred_type in ("string", "mixed", "mixed-integer")]
    if not parts:
        return ""
    levels = parts[0].append(parts[1:]).astype(str).unique() if parts[1:] else parts[0].astype(str)
    spellings = folded(levels.tolist())
    distinct = len(set(spellings))
    # In genotypes such as AA, Aa and aa, case is all that tells any level from another.
    if distinct in (len(levels), 1):
        return ""
    spelt = pd.DataFrame({"level": levels, "folded": spellings})
    twins = spelt[spelt.duplicated("folded", keep=False)]
    # A space between digits is a separator, so that "1 12" is not "11 2".
    twins = twins.assign(numbers=twins["level"].str.findall(r"\d+").str.join(" "))
    twins = twins[twins.duplicated(["folded", "numbers"], keep=False)]
    if twins.empty:
        return ""
    first_sets = islice(twins.groupby(["folded", "numbers"])["level"], 3)
    sets = [" and ".join(map(ascii, alike)) for _, alike in first_sets]
    return (
        f"The factor {' or '.join(map(repr, names))} has levels that differ only by case, spaces, a final dot or "
        f"Unicode form, and are not merged: {'; '.join(sets)}. Spell them alike, or make the column categorical if "
        "this is meant."
    )


def _rounding_twins(name: str, levels: pd.Index) -> str:
    """As 0.3 and 0.1 * 3 are."""
    values = levels.to_numpy()
    close = np.flatnonzero(np.isclose(values[:-1], values[1:], rtol=1e-14, atol=0.0))
    if not len(close):
        return ""
    return (
        f"The factor {name!r} has levels that differ only by rounding, and are not merged: "
        f"{few(values[close[0] : close[0] + 2])}. Round the column."
    )
