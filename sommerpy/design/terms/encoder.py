"""A random term's design for any rows: the row-wise Kronecker product of its factors' designs."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from itertools import compress
from math import prod
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from sommerpy.base.arrays import Array, Sparse
from sommerpy.base.labels import locate, near_misses
from sommerpy.base.messages import ModelWarning
from sommerpy.covariance.factor import Factor
from sommerpy.design.codings import Coded, Coding, Groups, row_kronecker
from sommerpy.design.scope import naming
from sommerpy.design.table import Table
from sommerpy.design.terms.new_levels import Unseen, defined_labels, new_labels, widened


class Encoded(NamedTuple):
    """Attributes
    ----------
    Z, unseen
        The design on the term's columns, and that on the effects which the fit does not have.
    missing
        For each row, None or the reason why it has no prediction.
    """

    Z: Sparse
    unseen: Unseen
    missing: Array


class Member(NamedTuple):
    """One ``vsm``. `partial` marks the shaping factors outside whose levels the term simply has no effect.

    In a ``strm``, the first `own` factors give coordinates that are this member's alone.
    """

    shaping: tuple[Coding, ...]
    partial: tuple[bool, ...]
    main: Coding
    own: int = 0

    @property
    def shared(self) -> tuple[Coding, ...]:
        return self.shaping[self.own :]

    def leading(self, table: Table) -> list[Coded]:
        return [coding.encode(table) for coding in self.shaping]

    def outside(self, table: Table) -> Array:
        """Marks the rows that it does not reach, whatever they hold or lack."""
        limits = [*compress(self.shaping, self.partial), self.main.confined_to]
        masks = [coding.outside(table) for coding in limits if isinstance(coding, Groups)]
        return np.any([np.zeros(len(table), dtype=bool), *masks], axis=0)


@dataclass(frozen=True, eq=False)
class Encoder:
    """One member, or those of a ``strm`` side by side. A missing value in an `optional` variable gives no entry.

    `shapes` are the shaping factors that the members share, which may define new levels.
    """

    label: str
    members: tuple[Member, ...]
    optional: frozenset[str] = frozenset()
    shapes: tuple[Factor, ...] = ()

    @property
    def main_variables(self) -> tuple[str, ...]:
        return variables_of(member.main for member in self.members)

    @property
    def codings(self) -> tuple[Coding, ...]:
        return ingredients_of(coding for member in self.members for coding in (*member.shaping, member.main))

    @property
    def variables(self) -> tuple[str, ...]:
        return variables_of(self.codings)

    @property
    def factors(self) -> set[str]:
        return {name for coding in self.codings for name in coding.factors}

    @property
    def coordinates(self) -> set[str]:
        return {name for coding in self.codings for name in coding.coordinates}

    @property
    def is_by_record(self) -> bool:
        return any(coding.is_by_record for coding in self.codings)

    def design(self, table: Table) -> Sparse:
        shaping = [member.leading(table) for member in self.members]
        return _product(shaping, [member.main.encode(table).Z for member in self.members])

    def rows(self, newdata: pd.DataFrame) -> Encoded:
        table = Table(newdata, new=True)
        with naming(self.label):
            shaping = [member.leading(table) for member in self.members]
            mains = [member.main.encode(table) for member in self.members]
            Z = _product(shaping, [main.Z for main in mains])
            unseen, shaping = self._unseen(shaping, mains)
        missing = np.full(len(table), None, dtype=object)
        for member, coded in zip(self.members, shaping):
            missing = np.where(member.outside(table) | pd.notna(missing), missing, self._gaps(member, coded, table))
        return Encoded(Z, unseen, missing)

    def _gaps(self, member: Member, shaping: list[Coded], table: Table) -> Array:
        """For each row, None or what the member lacks there."""
        gaps = np.full(len(table), None, dtype=object)
        for coding, partial, (_, unseen_levels) in zip(member.shaping, member.partial, shaping):
            for rows, labels, _ in () if partial else unseen_levels:
                gaps[rows] = [f"{coding.text} has no level {label} in {self.label}" for label in labels]
        for name in variables_of((*member.shaping, member.main)):
            if name not in self.optional:
                gaps[table.missing(name)] = f"{name} is missing"
        return gaps

    def defines(self, name: str, labels: pd.Index) -> pd.Index:
        """Those of a variable's labels that are no level, but that a known kernel or a distance reaches."""
        for coding, factor in zip(self.members[0].shared, self.shapes):
            if coding.factors == (name,) and not factor.is_exchangeable:
                return defined_labels(factor, labels[locate(labels, factor.levels) < 0])[0]
        return labels[:0]

    def _unseen(self, shaping: list[list[Coded]], mains: list[Coded]) -> tuple[Unseen, list[list[Coded]]]:
        """And `shaping`, with a column for each new level that its factor defines."""
        shaping = [list(designs) for designs in shaping]
        widths = [prod(len(coding.levels) for coding in member.shaping[: member.own]) for member in self.members]
        fitted = [sum(widths)] if len(widths) > 1 else []  # strm leads with a factor over its members' own coordinates
        added = [0] * len(fitted)
        places = {}
        shared = self.members[0].shared
        for i, coding in enumerate(shared, -len(shared)):  # counted from the end, where all the members have them
            new = pd.Index([])
            if self.shapes:
                new, found = defined_labels(self.shapes[i], new_labels([designs[i] for designs in shaping]))
            if len(new):
                places[len(fitted)] = found
                if coding.factors:
                    self._warn_of_near_misses(new, coding, "some levels are taken as new")
            fitted.append(shaping[0][i].Z.shape[1])
            added.append(len(new))
            for designs in shaping:
                designs[i] = widened(designs[i], new)

        new = new_labels(mains)
        if not places and new.empty:
            return Unseen.none(mains[0].Z.shape[0]), shaping
        self._warn_of_near_misses(new, self.members[0].main, "new levels are predicted as zero")
        design = _product(shaping, [widened(main, new).Z for main in mains])
        return Unseen.of(design, [*fitted, mains[0].Z.shape[1]], [*added, len(new)], places), shaping

    def _warn_of_near_misses(self, new: pd.Index, coding: Coding, consequence: str) -> None:
        if len(new) and (near := near_misses(new, coding.levels)):
            warnings.warn(f"{self.label}: {consequence}. {near}", ModelWarning, stacklevel=4)


def ingredients_of(codings: Iterable[Coding]) -> tuple[Coding, ...]:
    return tuple(ingredient for coding in codings for ingredient in coding.ingredients)


def variables_of(codings: Iterable[Coding]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for coding in codings for name in coding.variables))


def _product(shaping: list[list[Coded]], mains: list[Sparse]) -> Sparse:
    parts = [reduce(row_kronecker, [*(coded.Z for coded in factors), main]) for factors, main in zip(shaping, mains)]
    return parts[0] if len(parts) == 1 else sparse.hstack(parts, format="csr")
