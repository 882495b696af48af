"""A random term's design for any rows: the row-wise Kronecker product of its factors' designs."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from sommerpy.base.arrays import Array, Sparse
from sommerpy.base.labels import locate, near_misses
from sommerpy.base.messages import ModelWarning
from sommerpy.design.codings import Coded, Coding, row_kronecker
from sommerpy.design.scope import naming
from sommerpy.design.table import Table, union


class Encoded(NamedTuple):
    """Attributes
    ----------
    Z
        The design on the term's columns. A main level that the fit has not seen has no entry.
    unseen
        The design over coordinates × those new levels, which are independent of each other and of the rest.
    missing
        For each row, None or the reason why it has no prediction.
    """

    Z: Sparse
    unseen: Sparse
    missing: Array


class Member(NamedTuple):
    """One ``vsm``. `partial` marks the shaping factors outside whose levels the term simply has no effect."""

    shaping: tuple[Coding, ...]
    partial: tuple[bool, ...]
    main: Coding
    slopes: tuple[Coding, ...] = ()  # single columns that multiply the design

    def leading(self, table: Table) -> list[Coded]:
        return [coding.encode(table) for coding in (*self.shaping, *self.slopes)]


@dataclass(frozen=True, eq=False)
class Encoder:
    """One member, or those of a ``strm`` side by side. A missing value in an `optional` variable gives no entry."""

    label: str
    members: tuple[Member, ...]
    optional: frozenset[str] = frozenset()

    @property
    def main_variables(self) -> tuple[str, ...]:
        return variables_of(member.main for member in self.members)

    @property
    def codings(self) -> list[Coding]:
        return [coding for member in self.members for coding in (*member.shaping, *member.slopes, member.main)]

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
            unseen = _product(shaping, _new_levels(mains, len(table)))
        for member, main in zip(self.members, mains):
            for part in main.unseen_levels:
                if near := near_misses(part.labels.unique(), member.main.levels):
                    warnings.warn(f"{self.label}: new levels are predicted as zero. {near}", ModelWarning, stacklevel=2)
        missing = np.full(len(table), None, dtype=object)
        for member, coded in zip(self.members, shaping):
            for coding, partial, (_, unseen_levels) in zip(member.shaping, member.partial, coded):
                if partial:
                    continue
                for rows, labels, _ in unseen_levels:
                    missing[rows] = [f"{coding.text} has no level {label} in {self.label}" for label in labels]
        for name in self.variables:
            if name not in self.optional:
                missing[table.missing(name)] = f"{name} is missing"
        return Encoded(Z, unseen, missing)


def variables_of(codings: Iterable[Coding]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for coding in codings for name in coding.variables))


def _product(shaping: list[list[Coded]], mains: list[Sparse]) -> Sparse:
    parts = [reduce(row_kronecker, [*(coded.Z for coded in factors), main]) for factors, main in zip(shaping, mains)]
    return parts[0] if len(parts) == 1 else sparse.hstack(parts, format="csr")


def _new_levels(mains: list[Coded], count: int) -> list[Sparse]:
    """Each member's design over the levels that are new to any of them."""
    labels = union([part.labels.unique() for main in mains for part in main.unseen_levels] or [pd.Index([])])
    shape = (count, len(labels))
    designs = []
    for main in mains:
        Z = sparse.csr_array(shape)
        for rows, new, values in main.unseen_levels:
            Z = Z + sparse.csr_array((values, (rows, locate(new, labels))), shape)
        designs.append(Z)
    return designs
