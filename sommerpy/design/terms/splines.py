"""`spl2Dc`: a tensor-product P-spline surface, as the mixed model of the PS-ANOVA decomposition.

On each axis, B holds B-splines on equal segments, and the difference penalty splits as D'D = U diag(d) U'. Its null
space gives the polynomials X = B U₀, and the rest gives Z = B U₊, whose effects have the precision diag(d) / σ².
Row-wise products of the two axes make five smooth blocks, each with its own σ²:

    f(x)  Z₁        f(y)  Z₂        f(x):y  y ⊙ Z₁        x:f(y)  Z₂ ⊙ x        f(x):f(y)  Z₂ ⊙ Z₁

The last has the penalty d₁ᵢ + d₂ⱼ. Dividing each column by the root of its penalty leaves independent effects.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array
from sommerpy.base.checks import whole_number
from sommerpy.base.frames import as_pandas
from sommerpy.base.labels import keys, require_levels
from sommerpy.base.memory import require_memory
from sommerpy.covariance.arguments import vector
from sommerpy.design.codings import Coding, Covariates, Groups, Numeric
from sommerpy.design.scope import Scope, naming
from sommerpy.design.table import Table
from sommerpy.design.terms.variables import column_name, read_grouping
from sommerpy.formula.arguments import as_list, bind
from sommerpy.formula.tree import Call

# Each setting's default and its largest value.
SETTINGS = {"nsegments": (10, 1000), "penaltyord": (2, 5), "degree": (3, 10), "nestorder": (1, 1000)}


class Margin(NamedTuple):
    """The functions B(x) C of one coordinate, each with its penalty."""

    name: str
    knots: Array
    degree: int
    C: Array
    penalty: Array

    def at(self, x: Array) -> Array:
        from scipy.interpolate import BSpline

        return BSpline(self.knots, self.C, self.degree)(x)


class SplineAxis(NamedTuple):
    name: str
    nsegments: int
    penaltyord: int
    degree: int
    nestorder: int

    def margins(self, span: tuple[float, float], segments: int) -> tuple[Margin, Margin, Margin]:
        """The constant, the other polynomials, and the smooth functions."""
        low, high = span
        size = segments + self.degree
        order = self.penaltyord
        knots = low + (high - low) * np.arange(-self.degree, size + 1) / segments
        _, roots, U = np.linalg.svd(np.diff(np.eye(size), order, axis=0), full_matrices=False)
        U0, R = np.linalg.qr(np.vander(np.linspace(-1, 1, size), order, increasing=True))
        # The signs that QR and SVD leave open are settled, and the smoothest functions come first.
        polynomials = (U0 * np.sign(R.diagonal()))[:, 1:]
        smooth = (U * np.sign(U[:, :1])).T[:, ::-1]
        return (
            Margin(self.name, knots, self.degree, np.ones((size, 1)), np.zeros(1)),
            Margin(self.name, knots, self.degree, polynomials, np.zeros(order - 1)),
            Margin(self.name, knots, self.degree, smooth, roots[::-1] ** 2),
        )


@dataclass(frozen=True, eq=False)
class SplineBlock(Numeric):
    """The products of two margins. With `at`, a coding of one level, it is zero at the other levels."""

    first: Margin
    second: Margin
    at: Groups | None

    @property
    def variables(self) -> tuple[str, ...]:
        return self.coordinates + self.factors

    @property
    def coordinates(self) -> tuple[str, ...]:
        return self.first.name, self.second.name

    @property
    def factors(self) -> tuple[str, ...]:
        return () if self.at is None else self.at.factors

    @property
    def confined_to(self) -> Groups | None:
        return self.at

    def matrix(self, table: Table) -> Array:
        require_memory(40.0 * len(table) * len(self.levels), "the spline basis", "Use fewer segments, or nestorder.")
        first, second = (margin.at(table.numbers(margin.name)) for margin in (self.first, self.second))
        penalty = np.add.outer(self.second.penalty, self.first.penalty).ravel()
        Z = (second[:, :, None] * first[:, None]).reshape(len(table), len(penalty))
        if self.at is not None:
            Z[self.at.codes(self.at.columns(table)[0]) < 0] = 0.0
        return Z / np.sqrt(penalty) if penalty.any() else Z


@dataclass(frozen=True, eq=False)
class Surfaces:
    """One surface, or one for each of `at_levels` (None for all) of `at_var`."""

    label: str
    axes: tuple[SplineAxis, SplineAxis]
    at_var: Groups | None
    at_levels: object

    @property
    def codings(self) -> tuple[Coding, ...]:
        coordinates = Covariates(self.label, tuple((axis.name,) for axis in self.axes))
        return (coordinates,) if self.at_var is None else (coordinates, self.at_var)

    def blocks(self, table: Table) -> Iterator[tuple[SplineBlock, bool]]:
        """Each block, and whether it is a smooth one. The others are the polynomial part, which is fixed."""
        if self.at_var is None:
            yield from self._surface(self.label, table, None)
            return
        levels = self.at_var.trained(table).levels
        if self.at_levels is not None:
            wanted = pd.Index(as_list(self.at_levels))
            levels = levels[pd.unique(require_levels(wanted, levels, self.label, self.at_var.text))]
        for i, level in enumerate(levels):
            at = self.at_var.over(levels[i : i + 1], table)
            inside = at.codes(at.columns(table)[0]) == 0
            yield from self._surface(f"{self.label}[{level}]", table.take(inside), at)

    def _surface(self, label: str, table: Table, at: Groups | None) -> Iterator[tuple[SplineBlock, bool]]:
        section = () if at is None else (*at.factors, *keys(at.levels))
        spans = {axis: table.span("spline", axis.name, *section) for axis in self.axes}
        (one1, x1, Z1), (one2, x2, Z2) = (axis.margins(span, axis.nsegments) for axis, span in spans.items())
        nested1, nested2 = (axis.margins(span, axis.nsegments // axis.nestorder)[2] for axis, span in spans.items())
        x, y = (axis.name for axis in self.axes)
        for name, first, second in (
            (x, x1, one2),
            (y, one1, x2),
            (f"{x}:{y}", x1, x2),
            (f"f({x})", Z1, one2),
            (f"f({y})", one1, Z2),
            (f"f({x}):{y}", Z1, x2),
            (f"{x}:f({y})", x1, Z2),
            (f"f({x}):f({y})", nested1, nested2),
        ):
            if size := len(first.penalty) * len(second.penalty):
                block = SplineBlock(f"{label}[{name}]", first, second, at, levels=pd.RangeIndex(1, size + 1))
                yield block, bool(first.penalty.any() or second.penalty.any())


def read_surfaces(call: Call, scope: Scope) -> Surfaces:
    bound = bind(call, ["x_coord", "y_coord", "at_var", "at_levels", *SETTINGS], required=2)
    bound = {name: node for name, node in bound.items() if name.endswith("coord") or node.text not in ("None", "NULL")}
    names = [column_name(bound.pop(name), scope) for name in ("x_coord", "y_coord")]
    at_var = read_grouping(bound.pop("at_var"), scope) if "at_var" in bound else None
    return _surfaces(call.text, names, at_var, scope.values(bound))


def _surfaces(label: str, names: list[str], at_var: Groups | None, given: Mapping[str, Any]) -> Surfaces:
    if names[0] == names[1] or (at_var is None and "at_levels" in given):
        raise ValueError("a surface needs two different coordinates, and at_levels needs at_var.")
    settings = []
    for name, (default, largest) in SETTINGS.items():
        by_axis = vector(name, given.get(name), default, names).tolist()
        settings.append([whole_number(name, value, most=largest, reason="for each axis") for value in by_axis])
    first, second = (SplineAxis(*values) for values in zip(names, *settings))
    for axis in (first, second):
        if axis.nsegments % axis.nestorder:
            raise ValueError(f"nestorder ({axis.nestorder}) must divide nsegments ({axis.nsegments}).")
        if axis.penaltyord > min(axis.degree + 1, axis.nsegments // axis.nestorder + axis.degree - 1):
            raise ValueError(f"penaltyord ({axis.penaltyord}) is too high for the degree and segments. Lower it.")
    return Surfaces(label, (first, second), at_var, given.get("at_levels"))


def spl2Dmats(
    x_coord: str,
    y_coord: str,
    data: pd.DataFrame,
    nsegments: int | Sequence[int] = 10,
    penaltyord: int | Sequence[int] = 2,
    degree: int | Sequence[int] = 3,
    nestorder: int | Sequence[int] = 1,
) -> dict[str, pd.DataFrame]:
    """The pieces of the surface that `spl2Dc` fits, to build a model from some of them.

    Parameters
    ----------
    x_coord, y_coord : str
        Numeric columns of `data`, without missing values.
    data : DataFrame
    nsegments, penaltyord, degree, nestorder : int, or one for each axis

    Returns
    -------
    dict of DataFrame
        Designs on the index of `data`: the three polynomial pieces, which belong in the fixed effects, and the five
        smooth ones. Their columns are divided by the roots of the penalties, so each is fitted by ``vsm(ism(Z))``.

    Examples
    --------
    >>> field = pd.DataFrame({"x": [1, 2, 3, 1], "y": [1, 1, 2, 3]})
    >>> {name: Z.shape[1] for name, Z in spl2Dmats("x", "y", field).items()}
    {'x': 1, 'y': 1, 'x:y': 1, 'f(x)': 11, 'f(y)': 11, 'f(x):y': 11, 'x:f(y)': 11, 'f(x):f(y)': 121}
    """
    given = dict(zip(SETTINGS, (nsegments, penaltyord, degree, nestorder)))
    data = as_pandas(data)
    with naming("spl2Dmats"):
        if not (isinstance(data, pd.DataFrame) and isinstance(x_coord, str) and isinstance(y_coord, str)):
            raise ValueError("give the names of two columns, and then a DataFrame.")
        table = Table(data)
        if table.missing(x_coord).any() or table.missing(y_coord).any() or data.empty:
            raise ValueError("every row needs both coordinates. Drop those that lack one.")
        return {
            block.text[1:-1]: pd.DataFrame(block.matrix(table), data.index, block.levels)
            for block, _ in _surfaces("", [x_coord, y_coord], None, given).blocks(table)
        }
