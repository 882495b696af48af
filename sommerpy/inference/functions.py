"""Functions of the covariance parameters, with errors by the delta method: Var f(θ̂) = g'Ωg for the gradient g."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import linalg

from sommerpy.base.arrays import Array
from sommerpy.base.memory import require_memory
from sommerpy.base.messages import few
from sommerpy.covariance.shape import has_vanished
from sommerpy.inference.components import Components, covariance_table, jacobian
from sommerpy.optimize.outcome import Estimate

MAX_LENGTH = 10_000  # characters

# Each function, and its derivative.
FUNCTIONS: dict[str, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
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
OPERATORS: dict[type, Callable[[Any, Any], tuple[Any, Any, Any]]] = {
    ast.Add: lambda x, y: (x + y, 1, 1),
    ast.Sub: lambda x, y: (x - y, 1, -1),
    ast.Mult: lambda x, y: (x * y, y, x),
    ast.Div: lambda x, y: (x / y, 1 / y, -x / y**2),
    ast.Pow: lambda x, y: (x**y, y * x ** (y - 1), x**y * np.log(x)),
}


def vpredict(components: Components, text: str) -> pd.DataFrame:
    if not isinstance(text, str) or len(text) > MAX_LENGTH:
        raise ValueError(f'vpredict takes text of up to {MAX_LENGTH:,} characters, such as "h2 ~ V1 / (V1 + V2)".')
    name, _, expression = (part.strip() for part in text.rpartition("~"))
    try:
        with np.errstate(all="ignore"):
            tree = ast.parse(" ".join(expression.replace("^", "**").split()), mode="eval").body
            value, gradient = _differentiate(tree, components.table["estimate"].to_numpy())
    except (SyntaxError, RecursionError, MemoryError, OverflowError) as error:
        fault = error.msg if isinstance(error, SyntaxError) else "it is too large"
        raise ValueError(f"Cannot read the expression {expression[:200]!r}: {fault}.") from None
    # What the boundary pins is held there, and a function of nothing else has no error to report.
    pinned = components.table["std_error"].isna().to_numpy()
    gradient = (
        np.where(components.covariance.diagonal() > 0, gradient, 0.0) if np.isfinite(value) else gradient * np.nan
    )
    uses = [int(number) - 1 for number in re.findall(r"\bV(\d+)", expression)]
    variance = gradient @ components.covariance @ gradient
    known = pinned[uses].any() and (pinned[uses].all() or variance == 0)
    deviation = np.nan if known else np.sqrt(np.maximum(variance, 0.0))
    return pd.DataFrame({"estimate": value, "std_error": deviation}, [name or expression])


def _differentiate(node: ast.expr, values: Array) -> tuple[Any, Array]:
    """The value and the gradient of arithmetic in V1, V2, …. The tree is walked, never run."""
    match node:
        case ast.Constant(value=int() | float() as number):
            return np.float64(number), np.zeros(len(values))
        case ast.Name(id="pi"):
            return np.float64(np.pi), np.zeros(len(values))
        case ast.Name(id=name) if re.fullmatch(r"V[1-9][0-9]{0,8}", name) and int(name[1:]) <= len(values):
            return values[int(name[1:]) - 1], 1.0 * (np.arange(len(values)) == int(name[1:]) - 1)
        case ast.UnaryOp(op=ast.UAdd() | ast.USub() as sign, operand=operand):
            x, dx = _differentiate(operand, values)
            return (-x, -dx) if isinstance(sign, ast.USub) else (x, dx)
        case ast.BinOp(left=left, op=operator, right=right) if type(operator) in OPERATORS:
            (x, dx), (y, dy) = _differentiate(left, values), _differentiate(right, values)
            value, by_x, by_y = OPERATORS[type(operator)](x, y)
            first, second = _chain(by_x, dx), _chain(by_y, dy)
            # What cancels but for rounding is zero, or V1 / (V1 + 0) would report an error of 1e-16.
            return value, np.where(np.abs(first + second) < 1e-14 * np.abs(first), 0.0, first + second)
        case ast.Call(func=ast.Name(id=name), args=[argument], keywords=[]) if name in FUNCTIONS:
            (x, dx), (function, derivative) = _differentiate(argument, values), FUNCTIONS[name]
            return function(x), _chain(derivative(x), dx)
    raise ValueError(
        f"vpredict cannot use {ast.unparse(node)[:80]!r}. It takes numbers, V1 to V{len(values)} (the rows of "
        f"varcomp), + - * / ^, and the functions {few(FUNCTIONS, 12)}."
    )


def _chain(derivative: Any, gradient: Array) -> Array:
    """An undefined derivative does not matter along what is constant."""
    return np.where(gradient != 0, derivative * gradient, 0.0)


def matrix_errors(estimate: Estimate, positions: Sequence[int], correlations: bool) -> pd.DataFrame:
    """Standard errors of the entries of a term's covariance or correlation matrix."""
    labels = covariance_table(estimate, positions).index
    blocks = [_block_errors(estimate, position, correlations) for position in positions]
    return pd.DataFrame(linalg.block_diag(*blocks), labels, labels)


def _block_errors(estimate: Estimate, position: int, correlations: bool) -> Array:
    term, own = estimate.problem.terms[position], estimate.problem.slices[position]
    size = 8.0 * (3 * len(estimate.theta[own]) + 6) * term.shape[0] ** 2
    require_memory(size, f"The errors of the covariance of {term.label}", "Those of its parameters are in varcomp.")
    sigma = term.structure.at(estimate.theta[own]).matrix()
    J = jacobian(estimate, position, lambda theta: term.structure.at(theta).matrix()).reshape(*sigma.shape, -1)
    vanished = has_vanished(sigma.diagonal())
    variances = np.where(vanished, np.nan, sigma.diagonal())
    pinned = vanished[:, None] | vanished
    if correlations:
        # r = σ_ab / √(σ_aa σ_bb)
        relative, scale = J.diagonal().T / variances[:, None], np.sqrt(np.outer(variances, variances))
        J = (J - sigma[:, :, None] * (relative[:, None] + relative) / 2) / scale[:, :, None]
        J[np.diag_indices(len(J))] = 0.0
        pinned |= (np.abs(sigma / scale) > 1 - 2e-6) & ~np.eye(len(J), dtype=bool)
    errors = np.sqrt(np.maximum((J @ estimate.uncertainty.covariance[own, own] * J).sum(axis=2), 0.0))
    pinned |= (errors == 0) & J[:, :, estimate.uncertainty.status[own] == "boundary"].any(axis=2)
    return np.where(pinned, np.nan, errors)
