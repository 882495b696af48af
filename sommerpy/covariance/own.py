"""The user's own covariance (`ownm`): a known matrix, or a function of parameters. Either is divided by its corner."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import linalg

from sommerpy.base.arrays import Array, dense
from sommerpy.base.matrices import numbers, square
from sommerpy.base.messages import few
from sommerpy.covariance.arguments import positive_definite, require_dense, vector, with_fixed
from sommerpy.covariance.factor import Factor, Parameter, Reported
from sommerpy.covariance.roots import require_semidefinite
from sommerpy.covariance.shape import DenseShape, Shape


@dataclass(frozen=True, eq=False)
class OwnMatrix(Factor):
    K: Array

    def at(self, theta: Array) -> Shape:
        return DenseShape(self.K, np.zeros((0, self.size, self.size)))


@dataclass(frozen=True, eq=False)
class OwnFunction(Factor):
    fun: Callable[..., Any]
    dfun: Callable[..., Any] | None
    native_report: Callable[..., Any] | None

    scale_name = "sigma2"

    def _call(self, name: str, function: Callable[..., Any], theta: Array, *position: int) -> Array:
        with np.errstate(all="ignore"):
            result = function(theta.copy(), *position)
        if np.asarray(dense(result)).dtype.kind == "f" and not np.isfinite(dense(result)).all():
            raise linalg.LinAlgError(f"{name} is not finite at {few(theta)}.")
        matrix = square(name, result, self.levels, allow_extra=True)
        return (matrix + matrix.T) / 2

    def _matrix(self, theta: Array) -> Array:
        return self._call("fun(par)", self.fun, theta)

    def _differences(self, theta: Array) -> Array:
        steps = np.diag(1e-6 * np.maximum(np.abs(theta), np.where(self.start != 0, np.abs(self.start), 1.0)))
        return np.array(
            [(self._matrix(theta + step) - self._matrix(theta - step)) / (2 * step.sum()) for step in steps]
        )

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
            given, expected = self._derivatives(self.start), self._differences(self.start)
        except linalg.LinAlgError as error:
            raise ValueError(f"{error} Choose another par.") from None
        for k, (p, derivative, difference) in enumerate(zip(self.parameters, given, expected)):
            rounding = 1e-8 * np.abs(M).max() / (abs(p.start) or 1.0)
            if np.abs(derivative - difference).max() > 1e-4 * np.abs(difference).max() + rounding:
                raise ValueError(f"dfun(par, {k}) is not the derivative of fun in par[{k}]. Note that k counts from 0.")
        self.report(self.start)


def _names(par: Any, par_names: Any, count: int) -> list[str]:
    if par_names is None:
        labelled = isinstance(par, Mapping) or (isinstance(par, pd.Series) and not isinstance(par.index, pd.RangeIndex))
        par_names = list(dict(par)) if labelled else [f"own[{i + 1}]" for i in range(count)]
    names = [str(name) for name in np.atleast_1d(par_names)]
    if len(names) != count or len({*names, "sigma2"}) != count + 1:
        raise ValueError(f"par_names must be {count} different names other than 'sigma2', not {few(names)}.")
    return names


def ownm(
    levels: pd.Index,
    fun: Any = None,
    par: Any = None,
    fixed: Any = None,
    dfun: Any = None,
    par_names: Any = None,
    native_report: Any = None,
    K: Any = None,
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
    if not (count := numbers("par", list(par.values()) if isinstance(par, Mapping) else par).size):
        raise ValueError("par is empty. Give a matrix without parameters as K=...")
    require_dense(len(levels), count)
    names = _names(par, par_names, count)
    starts = vector("par", par, None, names).tolist()
    parameters = [Parameter(name, "identity", start, given=True, cap=1.5) for name, start in zip(names, starts)]
    factor = OwnFunction(levels, with_fixed(parameters, fixed), fun, dfun, native_report)
    factor.check()
    return factor
