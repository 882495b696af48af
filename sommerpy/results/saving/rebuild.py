"""Binding a file's formulas to its data again, and making sure that this gives the model that was saved."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.base.messages import ModelWarning, few
from sommerpy.design.build import Design, build_design
from sommerpy.results.saving.archive import Refusal
from sommerpy.results.saving.contents import Record
from sommerpy.results.saving.formulas import require_harmless


def rebuilt_design(record: Record, given: Mapping[str, Any]) -> Design:
    if absent := [name for name in record["callbacks"] if not callable(given.get(name))]:
        raise Refusal(
            f"The formulas call {few(absent)}, and a file holds no functions. Pass the same again, as in "
            f"load(path, context={{{absent[0]!r}: ...}})."
        )
    context = record["context"] | {name: given[name] for name in record["callbacks"]}
    require_harmless(record["arguments"]["fixed"], record["data"], context)
    with warnings.catch_warnings(action="ignore", category=ModelWarning):  # they were given at the fit
        return build_design(data=record["data"], context=context, **record["arguments"])


def require_names(record: Record, found: Mapping[str, list[Any]]) -> None:
    for what, names in found.items():
        if names != record["names"][what]:
            raise _mismatch(what, record)


def require_values(record: Record, found: Mapping[str, Array]) -> None:
    for what, values in found.items():
        saved = record["checks"][what]
        tolerance = 1e-9 * np.abs(saved).max(initial=0) + 1e-25  # a zero variance is held as a tiny one
        if values.shape != saved.shape or not np.allclose(values, saved, rtol=1e-9, atol=tolerance):
            raise _mismatch(what, record)


def _mismatch(what: str, record: Record) -> Refusal:
    advice = "Fit it again."
    if record["callbacks"]:
        advice = f"Pass the same {few(record['callbacks'])} as when it was fitted."
    return Refusal(f"Built again from its inputs, the model does not give the same {what}. {advice}")
