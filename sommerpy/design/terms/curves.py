"""A grouping times a design of several columns, as in ``trait:leg(day, 2)``: a curve for each level."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from scipy import sparse

from sommerpy.base.arrays import Array, indicators
from sommerpy.base.labels import label_text, locate
from sommerpy.design.codings import Coded, Coding, Groups, Numeric, UnseenLevels, row_kronecker
from sommerpy.design.table import Table


@dataclass(frozen=True, eq=False)
class Curves(Coding):
    """Its levels are ``level:column``, whichever was written first. `places` is as for `Numeric`."""

    groups: Groups
    basis: Numeric
    places: Array | None = None

    @property
    def variables(self) -> tuple[str, ...]:
        return self.groups.variables + self.basis.variables

    @property
    def factors(self) -> tuple[str, ...]:
        return self.groups.factors

    @property
    def is_by_record(self) -> bool:
        return self.groups.is_by_record or self.basis.is_by_record

    @property
    def kinds(self) -> Array:
        return locate(self.levels, _labels(self.groups.levels, self.basis.levels)) % len(self.basis.levels)

    @property
    def ingredients(self) -> tuple[Coding, ...]:
        return self.groups, self.basis

    def trained(self, table: Table) -> Self:
        groups = self.groups.trained(table)
        basis = self.basis.trained(table)
        return replace(self, groups=groups, basis=basis, levels=_labels(groups.levels, basis.levels), places=None)

    def over(self, levels: pd.Index, table: Table) -> Self:
        return replace(self, levels=levels, places=locate(_labels(self.groups.levels, self.basis.levels), levels))

    def encode(self, table: Table) -> Coded:
        groups = self.groups.encode(table)
        B = self.basis.encode(table).Z
        Z = row_kronecker(groups.Z, B)
        if self.places is not None:
            Z = (Z @ indicators(self.places, len(self.levels))).sorted_indices()
        return Coded(Z, tuple(self._spread(unseen, B) for unseen in groups.unseen_levels))

    def _spread(self, unseen: UnseenLevels, B: sparse.csr_array) -> UnseenLevels:
        """An entry for each column of the basis."""
        values = unseen.values[:, None] * B[unseen.rows].toarray()
        labels = _labels(unseen.labels, self.basis.levels)
        return UnseenLevels(np.repeat(unseen.rows, B.shape[1]), labels, values.ravel())


def _labels(levels: pd.Index, columns: pd.Index) -> pd.Index:
    return pd.Index([f"{label_text(level)}:{label_text(column)}" for level in levels for column in columns])
