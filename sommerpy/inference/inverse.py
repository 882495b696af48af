"""All of C⁻¹, the covariance of the errors (β̂ − β, û − u), from any engine's solver.

Column j solves [V X; X' 0][r; b] = [ZG e_u; e_β], where (e_β, e_u) is the j-th unit vector. Then

    C⁻¹ e_j = (−b,  G e_u − GZ'r)

which needs no G⁻¹, and so holds at a singular G too.
"""

from __future__ import annotations

import numpy as np
import pandas as pd

from sommerpy.base.arrays import PANEL_BYTES, panels, unit_columns
from sommerpy.base.memory import size_text
from sommerpy.control import Control
from sommerpy.design.build import Design
from sommerpy.inference.terms import effect_labels
from sommerpy.optimize.outcome import Estimate

ITERATIVE_ORDER = 2000  # each column costs an iterative solve


def require_inverse(design: Design, control: Control) -> None:
    """Refuse a C⁻¹ that is too large, from the design alone."""
    order = design.fixed.X.shape[1] + sum(term.Z.shape[1] for term in design.random)
    job = f"All of C⁻¹ (output.inverse=2, or Ci), of order {order:,},"
    advice = "Use bse, cov_params() and pev, which need only parts of it."
    if control.stochastic and order > ITERATIVE_ORDER:
        raise ValueError(f"{job} is beyond the {ITERATIVE_ORDER:,} that an iterative route may solve for. {advice}")
    size = 16.0 * order**2 + 6 * min(PANEL_BYTES, 8.0 * order * (order + len(design.index)))
    if size > (free := control.execution.memory()):
        raise ValueError(f"{job} needs {size_text(size)} of memory, but {size_text(free)} is available. {advice}")


def full_inverse(design: Design, estimate: Estimate) -> pd.DataFrame:
    require_inverse(design, estimate.control)
    point, terms, (n, p) = estimate.point, estimate.problem.random, estimate.problem.X.shape
    edges = np.cumsum([p, *(term.Z.shape[1] for term in terms)])
    inverse = np.empty((edges[-1], edges[-1]))
    for part in panels(len(inverse), n + len(inverse)):
        F, *units = np.split(unit_columns(len(inverse), part), edges[:-1])
        G = [term.prior_times(sigma, E) for term, sigma, E in zip(terms, point.covariances, units)]
        r, b = point.evaluation.solve(sum((t.Z @ g for t, g in zip(terms, G)), np.zeros((n, len(part)))), F)
        errors = [g - term.prior_times(sigma, term.Z.T @ r) for term, sigma, g in zip(terms, point.covariances, G)]
        inverse[part] = np.vstack([-b, *errors]).T / 2
    labels = effect_labels(design)
    return pd.DataFrame(inverse + inverse.T, labels, labels, copy=False)
