"""`spl`: the natural cubic smoothing spline without its straight line (Verbyla et al., 1999).

Such a spline f is linear beyond its knots, and f″ is the broken line through the values γ at the inner ones. With the
gaps h between the knots, in units of their mean, its roughness is

    ∫ f″² = γ'Gγ,        G_ii = (h_i + h_(i+1)) / 3,        G_i,i+1 = h_(i+1) / 6.

With G = U'U and γ = U⁻¹u, that penalty is the prior of independent effects u, and λ = σ²_e / σ²_u. A column of the
design is the double integral of a column of U⁻¹, less its least-squares line over the knots. Unlike the usual divided
differences, integrals keep their digits where knots nearly coincide.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd
from scipy import linalg

from sommerpy.base.arrays import Array
from sommerpy.base.checks import whole_number
from sommerpy.base.memory import require_memory
from sommerpy.design.codings import Numeric
from sommerpy.design.scope import Scope
from sommerpy.design.table import Table
from sommerpy.design.terms.variables import column_name
from sommerpy.formula.arguments import bind
from sommerpy.formula.tree import Call

if TYPE_CHECKING:
    from scipy.interpolate import BSpline

MAX_KNOTS = 500  # the design is dense, with a column for each inner knot


@dataclass(frozen=True, eq=False)
class SmoothingSpline(Numeric):
    """It has no knots and no levels until it is trained. `count` is the most knots that the user wants."""

    name: str
    count: int | None
    knots: Array = field(default_factory=lambda: np.zeros(0))

    @property
    def variables(self) -> tuple[str, ...]:
        return (self.name,)

    def trained(self, table: Table) -> Self:
        key = ("knots", self.name, str(self.count))
        if key not in table.spans:
            table.spans[key] = tuple(self._knots_among(np.unique(table.numbers(self.name))).tolist())
        knots = np.array(table.spans[key])
        return replace(self, knots=knots, levels=pd.RangeIndex(1, len(knots) - 1))

    def _knots_among(self, values: Array) -> Array:
        if len(values) < 3:
            raise ValueError(f"a spline needs 3 distinct values of {self.name}, which has {len(values)}. Drop it.")
        if self.count is not None and self.count < len(values):
            return np.quantile(values, np.linspace(0, 1, self.count))
        if len(values) > MAX_KNOTS:
            raise ValueError(
                f"{self.name} has {len(values):,} distinct values, and the limit is {MAX_KNOTS} knots. Write "
                f"spl({self.name}, knots=50), which is enough for most curves."
            )
        return values

    @cached_property
    def _curves(self) -> BSpline:
        """Over the range of the knots, each still with a line in it."""
        from scipy.interpolate import make_interp_spline

        mean_gap = np.diff(self.knots).mean()
        h = np.diff(self.knots) / mean_gap
        U = linalg.cholesky_banded([h[:-1] / 6, (h[:-1] + h[1:]) / 3])
        gamma = linalg.solve_banded((0, 1), U, np.eye(len(h) - 1))
        curvatures = np.pad(gamma, [(1, 1), (0, 0)]) / mean_gap**2
        return make_interp_spline(self.knots, curvatures, k=1).antiderivative(2)

    def matrix(self, table: Table) -> Array:
        require_memory(40.0 * len(table) * len(self.knots), "the spline basis", "Use fewer knots, as in knots=20.")
        x = table.numbers(self.name)
        inside = np.clip(x, self.knots[0], self.knots[-1])
        Z = self._curves(inside) + (x - inside)[:, None] * self._curves(inside, nu=1)

        at_knots = self._curves(self.knots)
        centre = self.knots.mean()
        offsets = self.knots - centre
        slopes = offsets @ at_knots / (offsets @ offsets)
        return np.asarray(Z - at_knots.mean(axis=0) - np.outer(x - centre, slopes))


def read_spl(call: Call, scope: Scope) -> SmoothingSpline:
    bound = bind(call, ["x", "knots"], required=1)
    name = column_name(bound.pop("x"), scope)
    count = scope.values(bound).get("knots")
    if count is not None:
        count = whole_number("knots", count, least=3, most=MAX_KNOTS, reason="the number of knots")
    return SmoothingSpline(call.text, name, count)
