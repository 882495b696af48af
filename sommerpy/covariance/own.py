"""The user's own covariance (`ownm`): a known matrix, or a function of parameters.

Either is divided by its corner, unless it is a `Relationship`. That keeps its scale, as it does as `Gu`, so that the
variance of a product of two does not depend on which is written first, or on which line is.

Labels that have no record stay outside the fit, and are reached when they are to be predicted.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import linalg

from sommerpy.base.arrays import Array, Matrix, dense, panels
from sommerpy.base.labels import is_numbering, locate, require_levels
from sommerpy.base.matrices import numbers, square, symmetric
from sommerpy.base.messages import few
from sommerpy.covariance.arguments import Flags, Values, positive_definite, require_dense, vector, with_fixed
from sommerpy.covariance.entries import Entries
from sommerpy.covariance.factor import Factor, Parameter, Reported
from sommerpy.covariance.roots import loadings_and_diagonal, lower_root, require_semidefinite, standardised
from sommerpy.covariance.shape import DenseShape, LatentShape, Shape, diagonal_root
from sommerpy.relationship.base import Relationship
from sommerpy.relationship.roots import is_semidefinite

MANY_LEVELS = 6

MatrixFunction = Callable[..., Matrix]  # of the parameters and, for a derivative, the position of one
ReportFunction = Callable[[Array], Mapping[str, float]]


@dataclass(frozen=True, eq=False)
class OwnMatrix(Factor):
    """K is the block of `whole` over the levels, divided by `divisor`."""

    K: Array
    divisor: float
    whole: Relationship | pd.DataFrame | None  # None without labels

    @property
    def first_variance(self) -> float:
        return _corner(self.K)

    @cached_property
    def _shape(self) -> Shape:
        """A kernel of a few covariates plus a diagonal has the form of `fam`, which the engines can split."""
        parts = loadings_and_diagonal(self.K) if self.size >= MANY_LEVELS else None
        if parts is None:
            return DenseShape(self.K, np.zeros((0, self.size, self.size)))
        loadings, specific = parts
        common = Entries.full(loadings, np.zeros((0, loadings.size)))
        return LatentShape.of_root(common.beside(diagonal_root(specific, np.zeros((0, self.size)))))

    def at(self, theta: Array) -> Shape:
        return self._shape

    def corner(self, theta: Array) -> float:
        return self.divisor

    def places(self, new: pd.Index) -> Array:
        if self.whole is None:
            return super().places(new)
        return _places_in("K", self.whole, self.levels.append(new))

    def between(self, theta: Array, a: Array, b: Array) -> Array:
        if self.whole is None:
            return super().between(theta, a, b)
        return _block(self.whole, a, b) / self.divisor


def _labelled(matrix: object) -> pd.DataFrame | None:
    """A frame over the labels that both its axes have, in one order. One labelled axis serves for both."""
    if not isinstance(matrix, pd.DataFrame):
        return None
    labelled = [axis for axis in matrix.axes if not is_numbering(axis)]
    if len(labelled) == 2:
        columns = locate(matrix.index, matrix.columns)
        return matrix.iloc[columns >= 0, columns[columns >= 0]]
    if not labelled or matrix.shape[0] != matrix.shape[1]:
        return None
    return matrix.set_axis(labelled[0], axis=0).set_axis(labelled[0], axis=1)


def _places_in(name: str, whole: Relationship | pd.DataFrame, labels: pd.Index) -> Array:
    """The row of each label. The fit has checked a frame over its own levels only."""
    rows = locate(labels, whole.index if isinstance(whole, pd.DataFrame) else whole.labels)
    if isinstance(whole, pd.DataFrame):
        found = rows[rows >= 0]
        _checked(f"{name}, with the new levels,", numbers(name, whole.iloc[found, found]))
    return np.where(rows >= 0, rows, np.nan)[:, None]


def _block(whole: Relationship | pd.DataFrame, a: Array, b: Array) -> Array:
    rows, columns = (places.ravel().astype(int) for places in (a, b))
    if isinstance(whole, pd.DataFrame):
        return np.asarray(whole.iloc[rows, columns], dtype=float)
    if len(rows) > len(columns):
        return _block(whole, b, a).T
    return np.vstack([whole.rows(rows[part])[:, columns] for part in panels(len(rows), whole.size)])


def _checked(name: str, matrix: Array) -> Array:
    matrix = symmetric(name, matrix)
    varies = matrix.diagonal() > 0
    if not varies.any() or matrix[~varies].any() or not is_semidefinite(matrix[varies][:, varies]):
        smallest = linalg.eigvalsh(matrix)[0]
        raise ValueError(
            f"{name} must be positive semidefinite and not zero, but its smallest eigenvalue is {smallest:.3g}. If it "
            "was saved with few decimals, save six or more; if it comes from markers, build it with A_mat(markers)."
        )
    return matrix


def _without_rounding(matrix: Array) -> Array:
    """A singular matrix that was rounded has negative eigenvalues, which some routes would keep and others drop."""
    if linalg.eigvalsh(standardised(matrix)[0])[0] > -1e-12:
        return matrix
    root = lower_root(matrix)
    return np.asarray(root @ root.T)


def _corner(matrix: Array) -> float:
    variances = matrix.diagonal()
    return float(variances[np.argmax(variances > 1e-24 * variances.max())])  # a linear kernel is zero at the origin


def _known(levels: pd.Index, K: Relationship | Matrix) -> OwnMatrix:
    whole: Relationship | pd.DataFrame | None
    if isinstance(K, Relationship):
        if K.has_groups:
            raise ValueError("K has unknown-parent groups, whose effects only Gu fits. Put ism(x) last, with it as Gu.")
        require_dense(len(levels), 0)
        whole = K
        matrix = K.block(require_levels(levels, K, "K", "the matrix"))
    else:
        matrix = square("K", K, levels, allow_extra=True)
        whole = _labelled(K)
    matrix = _without_rounding(_checked("K", matrix))
    divisor = 1.0 if isinstance(K, Relationship) else _corner(matrix)
    return OwnMatrix(levels, (), matrix / divisor, divisor, whole)


@dataclass(frozen=True, eq=False)
class OwnFunction(Factor):
    fun: MatrixFunction
    dfun: MatrixFunction | None
    native_report: ReportFunction | None

    scale_name = "sigma2"

    def _call(self, name: str, function: MatrixFunction, theta: Array, *position: int) -> Array:
        with np.errstate(all="ignore"):
            result = function(theta.copy(), *position)
        entries = dense(result)
        if entries.dtype.kind == "f" and not np.isfinite(entries).all():
            raise linalg.LinAlgError(f"{name} is not finite at {few(theta)}.")
        matrix = square(name, result, self.levels, allow_extra=True)
        return (matrix + matrix.T) / 2

    def _matrix(self, theta: Array) -> Array:
        return self._call("fun(par)", self.fun, theta)

    def _differences(self, theta: Array) -> Array:
        typical = np.where(self.start != 0, np.abs(self.start), 1.0)
        lengths = 1e-6 * np.maximum(np.abs(theta), typical)
        differences = []
        for length, step in zip(lengths, np.diag(lengths)):
            change = self._matrix(theta + step) - self._matrix(theta - step)
            differences.append(change / (2 * length))
        return np.array(differences)

    def _derivatives(self, theta: Array) -> Array:
        if self.dfun is None:
            return self._differences(theta)
        return np.array([self._call("dfun(par, k)", self.dfun, theta, k) for k in range(len(theta))])

    def at(self, theta: Array) -> Shape:
        M = self._matrix(theta)
        require_semidefinite(M)
        return DenseShape(M, self._derivatives(theta)).normalised()

    def corner(self, theta: Array) -> float:
        return float(self._matrix(theta)[0, 0])

    def places(self, new: pd.Index) -> Array:
        whole = _labelled(self.fun(self.start))
        return super().places(new) if whole is None else _places_in("fun(par)", whole, self.levels.append(new))

    def between(self, theta: Array, a: Array, b: Array) -> Array:
        whole = _labelled(self.fun(theta.copy()))
        if whole is None:
            return super().between(theta, a, b)
        return (_block(whole, a, b) + _block(whole, b, a).T) / (2 * self.corner(theta))

    def report(self, theta: Array) -> list[Reported]:
        if self.native_report is None:
            return super().report(theta)
        values = self.native_report(theta.copy())
        if not isinstance(values, Mapping | pd.Series):
            raise ValueError(f"native_report(par) must return a dict of names and numbers, not {values!r:.60}.")
        return [
            Reported(str(name), vector(f"native_report's {name}", x, None, [name])[0]) for name, x in values.items()
        ]

    def check(self) -> None:
        """Raise unless the user's functions work at the start, and agree: a wrong dfun would give a wrong optimum."""
        try:
            M = positive_definite("fun(par)", self._matrix(self.start))
            given = self._derivatives(self.start)
            expected = self._differences(self.start)
        except linalg.LinAlgError as error:
            raise ValueError(f"{error} Choose another par.") from None
        for k, (p, derivative, difference) in enumerate(zip(self.parameters, given, expected)):
            rounding = 1e-8 * np.abs(M).max() / (abs(p.start) or 1.0)
            if np.abs(derivative - difference).max() > 1e-4 * np.abs(difference).max() + rounding:
                raise ValueError(f"dfun(par, {k}) is not the derivative of fun in par[{k}]. Note that k counts from 0.")
        self.report(self.start)


def _default_names(par: Values, count: int) -> list[str]:
    if isinstance(par, Mapping):
        return list(par)
    if isinstance(par, pd.Series) and not isinstance(par.index, pd.RangeIndex):
        return list(par.index.unique())
    return [f"own[{i + 1}]" for i in range(count)]


def _names(par: Values, par_names: ArrayLike | None, count: int) -> list[str]:
    if par_names is None:
        par_names = _default_names(par, count)
    names = [str(name) for name in np.atleast_1d(par_names)]
    if len(names) != count or len({*names, "sigma2"}) != count + 1:
        raise ValueError(f"par_names must be {count} different names other than 'sigma2', not {few(names)}.")
    return names


def ownm(
    levels: pd.Index,
    fun: MatrixFunction | None = None,
    par: Values = None,
    fixed: Flags = None,
    dfun: MatrixFunction | None = None,
    par_names: ArrayLike | None = None,
    native_report: ReportFunction | None = None,
    K: Relationship | Matrix | None = None,
) -> Factor:
    """A known matrix `K`, which may be singular, or the matrix `fun(par)`.

    `dfun(par, k)` is the derivative in ``par[k]``, and `native_report(par)` a dict of the values to report.
    """
    if K is not None:
        if any(other is not None for other in (fun, par, fixed, dfun, par_names, native_report)):
            raise ValueError("K is a known matrix, and takes no other argument. Give either K, or fun with par.")
        return _known(levels, K)
    if not callable(fun) or par is None:
        raise ValueError("give a known matrix as K=..., or a function as fun=... with its starting values as par=...")
    for name, function in {"dfun": dfun, "native_report": native_report}.items():
        if function is not None and not callable(function):
            raise ValueError(f"{name} must be a function, not {function!r:.60}.")
    count = numbers("par", list(par.values()) if isinstance(par, Mapping) else par).size
    if not count:
        raise ValueError("par is empty. Give a matrix without parameters as K=...")
    require_dense(len(levels), count)
    names = _names(par, par_names, count)
    starts = vector("par", par, None, names).tolist()
    parameters = [Parameter(name, "identity", start, given=True, cap=1.5) for name, start in zip(names, starts)]
    factor = OwnFunction(levels, with_fixed(parameters, fixed), fun, dfun, native_report)
    factor.check()
    return factor
