"""The user's own covariance (`ownm`): a known matrix, or a function of parameters. Either is divided by its corner."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import linalg

from sommerpy.base.arrays import Array, Matrix, dense
from sommerpy.base.matrices import numbers, square
from sommerpy.base.messages import few
from sommerpy.covariance.arguments import Flags, Values, positive_definite, require_dense, vector, with_fixed
from sommerpy.covariance.factor import Factor, Parameter, Reported
from sommerpy.covariance.roots import require_semidefinite
from sommerpy.covariance.shape import DenseShape, Shape

MatrixFunction = Callable[..., Matrix]  # of the parameters and, for a derivative, the position of one
ReportFunction = Callable[[Array], Mapping[str, float]]


@dataclass(frozen=True, eq=False)
class OwnMatrix(Factor):
    K: Array

    def at(self, theta: Array) -> Shape:
        return DenseShape(self.K, np.zeros((0, self.size, self.size)))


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
    K: Matrix | None = None,
) -> Factor:
    """A known matrix `K`, or the matrix `fun(par)`.

    `dfun(par, k)` is the derivative in ``par[k]``, and `native_report(par)` a dict of the values to report.
    """
    if K is not None:
        if any(other is not None for other in (fun, par, fixed, dfun, par_names, native_report)):
            raise ValueError("K is a known matrix, and takes no other argument. Give either K, or fun with par.")
        matrix = positive_definite("K", square("K", K, levels, allow_extra=True))
        return OwnMatrix(levels, (), matrix / matrix[0, 0])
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
