"""The table of covariance parameters, and ties between them.

Users state constraints in the declared coordinates: σ², ratios to the first level, and ratios to the first section.
The optimizer works in released ones, where each section has its own σ².
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array
from sommerpy.base.frames import as_pandas
from sommerpy.base.matrices import numbers
from sommerpy.base.messages import few, suggestion
from sommerpy.covariance.factor import Parameter
from sommerpy.covariance.structure import Structure
from sommerpy.design.problem import Term
from sommerpy.formula.identity import TermIdentity, matching, without_spaces


class Slot(NamedTuple):
    """A row of `vcParams`, and where it lies in the declared structures."""

    label: str
    name: str
    term: int
    axis: int
    position: int  # among the parameters of the term
    base: int | None = None  # for a section's ratio, the term whose σ² it is relative to

    @property
    def full_name(self) -> str:
        return f"{self.label}:{self.name}"


Tie = tuple[tuple[Slot, float], ...]


@dataclass(frozen=True, eq=False)
class Parameters:
    declared: tuple[Structure, ...]
    slots: tuple[Slot, ...]
    ties: tuple[Tie, ...] = ()

    def parameter(self, slot: Slot) -> Parameter:
        return self.declared[slot.term].parameters[slot.position]

    def kind(self, slot: Slot) -> str:
        return self.parameter(slot).kind if slot.base is None else "exp"

    def table(self) -> pd.DataFrame:
        rows = []
        for index, slot in enumerate(self.slots, 1):
            parameter = self.parameter(slot)
            unit = 1.0 if slot.base is None else self.declared[slot.base].start[0]
            rows.append((index, slot.label, slot.name, self.kind(slot), parameter.start / unit, not parameter.fixed))
        return pd.DataFrame(rows, columns=["index", "term", "parameter", "kind", "start", "free"])

    def released(self, values: Array | None = None) -> list[Structure]:
        """The working structures, which start at `values` (one for each slot) if these are given."""
        declared = self.declared
        tied = [np.zeros(len(structure.parameters), dtype=bool) for structure in declared]
        for tie in self.ties:
            for slot, _ in tie:
                tied[slot.term][slot.position] = True
        if values is not None:
            starts = [structure.start for structure in declared]
            for slot, value in zip(self.slots, values, strict=True):
                starts[slot.term][slot.position] = value * (1.0 if slot.base is None else starts[slot.base][0])
            declared = tuple(structure.starting_at(start) for structure, start in zip(declared, starts))
        return [structure.released(held) for structure, held in zip(declared, tied)]

    def working_ties(self, working: Sequence[Structure]) -> tuple[tuple[tuple[int, float], ...], ...]:
        """The ties as positions in the stacked working parameters, where a tied one has kept its name."""
        offsets = np.cumsum([0, *(len(structure.parameters) for structure in working)])

        def position(slot: Slot) -> int:
            structure = working[slot.term]
            names = [parameter.name for parameter in structure.factors[slot.axis].parameters]
            return int(offsets[slot.term] + structure.slices[slot.axis].start + names.index(self.parameter(slot).name))

        return tuple(tuple((position(slot), scale) for slot, scale in tie) for tie in self.ties)


def declare(terms: Sequence[Term], vcc: pd.DataFrame | None, as_ratios: bool = True) -> Parameters:
    """The parameters of these terms, with the starts and fixed values that the ties imply.

    Sections that may hold a variance are not stated `as_ratios` to the first.
    """
    first = next((i for i, term in enumerate(terms) if term.section is not None), len(terms))
    slots = [slot for i, term in enumerate(terms) for slot in _slots(i, term, first if as_ratios else None)]
    # All the sections' variances, then their copies of each factor in turn.
    slots.sort(key=lambda slot: (min(slot.term, first), slot.axis))
    parameters = Parameters(tuple(term.structure for term in terms), tuple(slots))
    if vcc is None:
        return parameters
    identities = [term.identity for term in terms[: first + 1]]
    for group, tie in _groups(vcc, slots, identities).items():
        _check(parameters, tie, f"vcc, group {group!r}")
        parameters = _tied(parameters, tie, f"vcc, group {group!r}")
    return parameters


def _slots(index: int, term: Term, first_section: int | None) -> list[Slot]:
    structure = term.structure
    slots = []
    uses = Counter(parameter.name for parameter in structure.parameters if not parameter.reference)
    for axis, (factor, part) in enumerate(zip(structure.factors, structure.slices)):
        for position, parameter in enumerate(factor.parameters, int(part.start)):
            if axis == 0 and first_section is not None and index > first_section:
                slots.append(Slot(term.label, f"section_ratio[{term.section}]", index, 0, 0, first_section))
            elif not parameter.reference:
                name = parameter.name
                if axis > 0 and uses[parameter.name] > 1:
                    name += f"[{factor.name}]"
                if term.section is not None and (axis > 0 or first_section is None):
                    name += f"[{term.section}]"
                slots.append(Slot(term.label, name, index, axis, position))
    return slots


def read_ties(vcc: Any) -> pd.DataFrame | None:
    """A private copy of the user's table, with its scales filled in."""
    if vcc is None:
        return None
    usage = "vcc must be a table with the columns 'parameter', 'group' and optionally 'scale'"
    try:
        table = pd.DataFrame(as_pandas(vcc), copy=True)
    except (TypeError, ValueError):
        raise ValueError(f"{usage}.") from None
    if sorted(map(str, table.columns)) not in (["group", "parameter"], ["group", "parameter", "scale"]):
        raise ValueError(f"{usage}, but has {few(table.columns)}.")
    if any(not np.isscalar(cell) or pd.isna(cell) for cell in table[["parameter", "group"]].to_numpy().flat):
        raise ValueError("vcc has a row without one parameter and one group. Fill it in, or drop it.")
    return table.assign(scale=numbers("the scale of vcc", table["scale"].fillna(1.0)) if "scale" in table else 1.0)


def _groups(vcc: pd.DataFrame, slots: Sequence[Slot], terms: Sequence[TermIdentity]) -> dict[object, Tie]:
    members = [_find(key, slots, terms) for key in vcc["parameter"]]
    if repeated := [slot for slot, count in Counter(members).items() if count > 1]:
        raise ValueError(f"vcc names {_names(repeated)} more than once. A parameter can be in one group only.")
    groups: dict[object, Tie] = {}
    for group, slot, scale in zip(vcc["group"], members, vcc["scale"]):
        groups[group] = (*groups.get(group, ()), (slot, scale))
    return groups


def _find(key: object, slots: Sequence[Slot], terms: Sequence[TermIdentity]) -> Slot:
    """By index, by ``term:parameter``, or by a name that only one term has."""
    if isinstance(key, Real) and not isinstance(key, bool):
        if key not in range(1, len(slots) + 1):
            raise ValueError(f"vcc names the parameter {key}, but the index of vcParams runs from 1 to {len(slots)}.")
        return slots[int(float(key)) - 1]
    found = [slot for slot in slots if key in (slot.name, slot.full_name)] or _spelt_otherwise(str(key), slots, terms)
    if len(found) > 1:
        raise ValueError(f"vcc names {key!r}, which could be any of {_names(found)}. Write one of these.")
    if not found:
        choices = [name for slot in slots for name in (slot.name, slot.full_name)]
        raise ValueError(
            f"vcc names {key!r}, which is not in the model's vcParams.{suggestion(key, choices)} "
            f"The parameters are {_names(slots)}."
        )
    return found[0]


def _spelt_otherwise(key: str, slots: Sequence[Slot], terms: Sequence[TermIdentity]) -> list[Slot]:
    """Terms and parameters may both hold colons, so each colon in turn is tried as the one between them."""
    by_name = defaultdict(list)
    for slot in slots:
        by_name[without_spaces(slot.name)].append(slot)
    found = list(by_name[without_spaces(key)])
    for colon in re.finditer(":", key):
        if candidates := by_name.get(without_spaces(key[colon.end() :])):
            labels = [terms[i].label for i in matching(key[: colon.start()], terms)]
            found += [slot for slot in candidates if slot.label in labels]
    return found


def _names(slots: Sequence[Slot]) -> str:
    return few(slot.full_name for slot in slots)


def _check(parameters: Parameters, tie: Tie, who: str) -> None:
    slots = [slot for slot, _ in tie]
    scales = [scale for _, scale in tie]
    kinds = [parameters.kind(slot) for slot in slots]
    bounds = {(member.lower, member.upper) for member in map(parameters.parameter, slots)}
    if len(tie) < 2:
        fault = "a group needs two or more members"
    elif any(parameters.declared[slot.term].factors[slot.axis].needs_cone for slot in slots):
        fault = "the entries of bandm, or of a matrix with held variances or zeros, cannot be tied"
    elif len(set(kinds)) > 1:
        fault = f"its members must be of one kind, but are {few(kinds)}"
    elif len({slot.base for slot in slots}) > 1:
        fault = "the ratios of sections can be tied only to each other"
    elif 0 in scales or (kinds[0] in ("scale", "exp") and min(scales) < 0):
        fault = f"scales must not be zero, nor negative for variances and ratios, but are {few(scales)}"
    elif kinds[0] in ("tanh", "bounded_logit") and (len(set(scales)) > 1 or len(bounds) > 1):
        fault = "correlations can be tied only with equal scales and the same bounds"
    else:
        return
    raise ValueError(f"{who} ({_names(slots)}): {fault}.")


def _tied(parameters: Parameters, tie: Tie, who: str) -> Parameters:
    """The members start in their ratio. If one is fixed they all are, and no tie is left to hold."""
    members = [(parameters.parameter(slot), scale) for slot, scale in tie]
    held = [(parameter, scale) for parameter, scale in members if parameter.fixed]
    leader, unit = (held or members)[0]
    if not np.allclose([p.start / scale for p, scale in held], leader.start / unit, rtol=1e-8, atol=0.0):
        values = few(parameter.start for parameter, _ in held)
        raise ValueError(f"{who} has members fixed at values that break the tie ({values}). Fix only one of them.")
    declared = list(parameters.declared)
    for (slot, _), (parameter, scale) in zip(tie, members):
        changed = replace(parameter, start=leader.start * scale / unit, fixed=leader.fixed, given=leader.given)
        if not changed.lower <= changed.start <= changed.upper:
            raise ValueError(
                f"{who} starts {_names([slot])} at {changed.start:g}, outside its bounds. Change its scale."
            )
        declared[slot.term] = _with_parameter(declared[slot.term], slot, changed)
    return Parameters(tuple(declared), parameters.slots, parameters.ties if held else (*parameters.ties, tie))


def _with_parameter(structure: Structure, slot: Slot, parameter: Parameter) -> Structure:
    changed = list(structure.parameters)
    factors = list(structure.factors)
    changed[slot.position] = parameter
    factors[slot.axis] = replace(factors[slot.axis], parameters=tuple(changed[structure.slices[slot.axis]]))
    return Structure(tuple(factors))
