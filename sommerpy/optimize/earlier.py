"""Recognising the terms of an earlier fit in a new model, however they are spelt there.

The order of ``:`` does not change a term, but it does change its labels: the cell ``2:north`` of ``year:env`` is
``north:2`` in ``env:year``.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from sommerpy.covariance.structure import Structure
from sommerpy.design.problem import Term


def same_terms(term: Term, earlier: Sequence[Term]) -> list[int]:
    """The positions of the earlier terms that are this one. Only a `Gu` over ``a:b`` and ``b:a`` makes them two."""
    alike = [i for i, other in enumerate(earlier) if _longhand(other) == _longhand(term)]
    in_same_order = [i for i in alike if earlier[i].origin.main == term.origin.main]
    candidates = in_same_order or alike
    return [i for i in candidates if earlier[i].label == term.label] or candidates


def _longhand(term: Term) -> str:
    """A bare ``id`` has to become ``vsm(ism(id))`` to take a name."""
    key = term.identity.key
    return key if key.startswith("vsm(") else f"vsm(ism({key}))"


def earlier_sections(residual: Sequence[Term], earlier: Sequence[Term]) -> dict[str | None, int]:
    """The position of each earlier section, under the label that the new residual would give it."""
    by = residual[0].origin.by
    return {_respelt(term.section, term.origin.by, by): position for position, term in enumerate(earlier)}


def same_parameters(term: Term, source: Term) -> bool:
    """Whether both terms have parameters of the same names, for the same cells."""
    orders = zip(source.origin.shaping, term.origin.shaping)
    if any(_is_reordered(old, new) for old, new in orders):
        return False
    return _signature(term.structure) == _signature(source.structure)


def _signature(structure: Structure) -> list[object]:
    return [
        (type(factor), [(p.name, p.reference and p.fixed) for p in factor.parameters]) for factor in structure.factors
    ]


def source_structure(term: Term, source: Term) -> Structure:
    """That of `source`, with its levels labelled as `term` would label them."""
    factors = list(source.structure.factors)
    for axis, (old, new) in enumerate(zip(source.origin.shaping, term.origin.shaping), 1):
        if _is_reordered(old, new):
            levels = [_respelt(level, old, new) for level in factors[axis].levels]
            factors[axis] = replace(factors[axis], levels=pd.Index(levels))
    return Structure(tuple(factors))


def _is_reordered(old: tuple[str, ...], new: tuple[str, ...]) -> bool:
    return old != new and sorted(old) == sorted(new)


def _respelt(label: str | None, old: tuple[str, ...], new: tuple[str, ...]) -> str | None:
    """The label of a cell of the interaction `old`, with its parts in the order `new`."""
    if label is None or not _is_reordered(old, new):
        return label
    parts = label.split(":")
    if len(parts) != len(old):
        return f"{label} of {':'.join(old)}"  # its parts hold colons of their own, so it must match no cell
    return ":".join(parts[old.index(name)] for name in new)
