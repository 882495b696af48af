"""Functions of the covariance parameters, with errors by the delta method: Var f(θ̂) = g'Ωg for the gradient g."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from scipy import linalg, sparse

from sommerpy.base.arrays import Array, Sparse
from sommerpy.base.memory import require_memory
from sommerpy.base.messages import few
from sommerpy.covariance.shape import has_vanished
from sommerpy.inference.components import Components, covariance_table, jacobian
from sommerpy.inference.curves import TermCurve
from sommerpy.optimize.outcome import Estimate
from sommerpy.optimize.uncertainty import Uncertainty

MAX_LENGTH = 10_000  # characters

Function = Callable[[float], float]

# Each function, and its derivative.
FUNCTIONS: dict[str, tuple[Function, Function]] = {
    "sqrt": (np.sqrt, lambda x: 0.5 / np.sqrt(x)),
    "exp": (np.exp, np.exp),
    "log": (np.log, lambda x: 1 / x),
    "abs": (np.abs, np.sign),
    "sin": (np.sin, np.cos),
    "cos": (np.cos, lambda x: -np.sin(x)),
    "tan": (np.tan, lambda x: 1 / np.cos(x) ** 2),
    "tanh": (np.tanh, lambda x: 1 / np.cosh(x) ** 2),
    "atanh": (np.arctanh, lambda x: 1 / (1 - x**2)),
}
# Each operator's value, and its derivatives in the left and the right operand.
OPERATORS: dict[type, Callable[[float, float], tuple[float, float, float]]] = {
    ast.Add: lambda x, y: (x + y, 1, 1),
    ast.Sub: lambda x, y: (x - y, 1, -1),
    ast.Mult: lambda x, y: (x * y, y, x),
    ast.Div: lambda x, y: (x / y, 1 / y, -x / y**2),
    ast.Pow: lambda x, y: (x**y, y * x ** (y - 1), x**y * np.log(x)),
}


def vpredict(components: Components, uncertainty: Uncertainty, text: str) -> pd.DataFrame:
    if not isinstance(text, str) or len(text) > MAX_LENGTH:
        raise ValueError(f'vpredict takes text of up to {MAX_LENGTH:,} characters, such as "h2 ~ V1 / (V1 + V2)".')
    name, _, expression = (part.strip() for part in text.rpartition("~"))
    value, gradient = _evaluate(expression, components.table["estimate"].to_numpy())
    error = np.nan
    moves = np.diff(components.jacobian.indptr) > 0
    if np.isfinite(value) and np.isfinite(gradient[moves]).all():
        error = float(uncertainty.errors(gradient[None, moves] @ components.jacobian[moves])[0])
    return pd.DataFrame({"estimate": value, "std_error": error}, [name or expression])


def _evaluate(expression: str, values: Array) -> tuple[float, Array]:
    """The value and the gradient of arithmetic in V1, V2, …."""
    one_line = " ".join(expression.replace("^", "**").split())
    try:
        with np.errstate(all="ignore"):
            return _differentiate(ast.parse(one_line, mode="eval").body, values)
    except (SyntaxError, RecursionError, MemoryError, OverflowError) as error:
        fault = error.msg if isinstance(error, SyntaxError) else "it is too large"
        raise ValueError(f"Cannot read the expression {expression[:200]!r}: {fault}.") from None


def _differentiate(node: ast.expr, values: Array) -> tuple[float, Array]:
    """The tree is walked, never run. Its numbers are NumPy's, which give inf and NaN where Python's raise."""
    count = len(values)
    match node:
        case ast.Constant(value=int() | float() as number):
            return np.float64(number), np.zeros(count)
        case ast.Name(id="pi"):
            return np.float64(np.pi), np.zeros(count)
        case ast.Name(id=name) if re.fullmatch(r"V[1-9][0-9]{0,8}", name) and int(name[1:]) <= count:
            row = int(name[1:]) - 1
            return values[row], np.eye(1, count, row)[0]
        case ast.UnaryOp(op=ast.UAdd(), operand=operand):
            return _differentiate(operand, values)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            x, dx = _differentiate(operand, values)
            return -x, -dx
        case ast.BinOp(left=left, op=operator, right=right) if type(operator) in OPERATORS:
            x, dx = _differentiate(left, values)
            y, dy = _differentiate(right, values)
            value, by_x, by_y = OPERATORS[type(operator)](x, y)
            through_x = _chain(by_x, dx)
            gradient = through_x + _chain(by_y, dy)
            # What cancels but for rounding is zero, or V1 / (V1 + 0) would report an error of 1e-16.
            cancelled = np.abs(gradient) < 1e-14 * np.abs(through_x)
            return value, np.where(cancelled, 0.0, gradient)
        case ast.Call(func=ast.Name(id=name), args=[argument], keywords=[]) if name in FUNCTIONS:
            function, derivative = FUNCTIONS[name]
            x, dx = _differentiate(argument, values)
            return function(x), _chain(derivative(x), dx)
    raise ValueError(
        f"vpredict cannot use {ast.unparse(node)[:80]!r}. It takes numbers, V1 to V{count} (the rows of "
        f"varcomp), + - * / ^, and the functions {few(FUNCTIONS, 12)}."
    )


def _chain(derivative: float, gradient: Array) -> Array:
    """An undefined derivative does not matter along what is constant."""
    return np.where(gradient != 0, derivative * gradient, 0.0)


def matrix_errors(estimate: Estimate, positions: Sequence[int], correlations: bool) -> pd.DataFrame:
    """Standard errors of the entries of a term's covariance or correlation matrix."""
    labels = covariance_table(estimate, positions).index
    blocks = [_block_errors(estimate, position, correlations) for position in positions]
    return pd.DataFrame(linalg.block_diag(*blocks), labels, labels)


def _block_errors(estimate: Estimate, position: int, correlations: bool) -> Array:
    term = estimate.problem.terms[position]
    own = estimate.problem.slices[position]
    theta = estimate.theta[own]
    q = term.shape[0]
    # An entry moves with the parameters of its own two levels, and with those that belong to no level.
    moving = sum(2 * len(p.units) / factor.size or 1 for factor in term.structure.factors for p in factor.parameters)
    size = 8.0 * (4 * moving + 6) * q**2
    require_memory(size, f"The errors of the covariance of {term.label}", "Those of its parameters are in varcomp.")
    a, b = np.triu_indices(q)

    def upper_triangle(theta: Array) -> Array:
        return term.structure.at(theta).matrix()[a, b]

    return _entry_errors(
        estimate, own, q, upper_triangle(theta), jacobian(estimate, position, upper_triangle), correlations
    )


def curve_errors(estimate: Estimate, curve: TermCurve, correlations: bool) -> pd.DataFrame:
    """Those of S Σ S', whose derivatives are S ∂Σ S'."""
    own = estimate.problem.slices[curve.position]
    q, coordinates = curve.S.shape
    size = (own.stop - own.start + 1) * q * (40.0 * q + 16.0 * coordinates)
    require_memory(size, f"The errors of the covariance of {q:,} points", "Name fewer values or levels in at.")
    a, b = np.triu_indices(q)
    changes = estimate.point.covariances[curve.position].apply_derivatives(curve.S.T.toarray())
    J = sparse.csr_array(np.column_stack([(curve.S @ change)[a, b] for change in changes]))
    errors = _entry_errors(estimate, own, q, curve.covariance(estimate).to_numpy()[a, b], J, correlations)
    return pd.DataFrame(errors, curve.labels, curve.labels)


def _entry_errors(estimate: Estimate, own: slice, q: int, sigma: Array, J: Sparse, correlations: bool) -> Array:
    """From the upper triangle of a covariance of order q, and its derivatives in θ[own]."""
    a, b = np.triu_indices(q)
    vanished = has_vanished(sigma[a == b])
    is_unestimable = (J != 0) @ (estimate.uncertainty.status[own] == "unestimable")
    if correlations:
        # r = σ_ab / √(σ_aa σ_bb), so dr = (dσ_ab − σ_ab (d log σ_aa + d log σ_bb) / 2) / √(σ_aa σ_bb).
        variances = np.where(vanished, np.inf, sigma[a == b])
        d_log = sparse.diags_array(1 / variances, format="csr") @ J[a == b]
        J = J - sparse.diags_array(sigma / 2) @ (d_log[a] + d_log[b])
        J = sparse.diags_array((a != b) / np.sqrt(variances[a] * variances[b])) @ J
    errors = np.empty((q, q))
    has_none = vanished[a] | vanished[b] | is_unestimable
    errors[a, b] = errors[b, a] = np.where(has_none, np.nan, estimate.uncertainty.errors(J, own))
    return errors
