"""All of C⁻¹, the covariance of the errors (β̂ − β, û − u), from any engine's solver.

Column j solves [V X; X' 0][r; b] = [ZG e_u; e_β], where (e_β, e_u) is the j-th unit vector. Then

    C⁻¹ e_j = (−b,  G e_u − GZ'r)

which needs no G⁻¹, and so holds at a singular G too.
"""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy import sparse

from sommerpy.base.arrays import PANEL_BYTES, Array, panels, unit_columns
from sommerpy.base.memory import size_text
from sommerpy.control import Control
from sommerpy.design.build import Design
from sommerpy.inference.terms import effect_labels
from sommerpy.optimize.outcome import Estimate

ITERATIVE_ORDER = 2000  # each column costs an iterative solve


def require_inverse(design: Design, control: Control) -> None:
    """Refuse a C⁻¹ that is too large, from the design alone."""
    random_effects = sum(term.Z.shape[1] for term in design.random)
    order = design.fixed.X.shape[1] + random_effects
    job = f"All of C⁻¹ (output.inverse=2, or Ci), of order {order:,},"
    advice = "Use bse, cov_params() and pev, which need only parts of it."
    if control.stochastic and order > ITERATIVE_ORDER:
        raise ValueError(f"{job} is beyond the {ITERATIVE_ORDER:,} that an iterative route may solve for. {advice}")
    panel = min(PANEL_BYTES, 8.0 * order * (order + len(design.index)))
    size = 16.0 * order**2 + 6 * panel
    free = control.execution.memory()
    if size > free:
        raise ValueError(f"{job} needs {size_text(size)} of memory, but {size_text(free)} is available. {advice}")


def full_inverse(design: Design, estimate: Estimate) -> pd.DataFrame:
    require_inverse(design, estimate.control)
    labels = effect_labels(design)
    order = len(labels)
    half = np.empty((order, order))
    for part in panels(order, len(estimate.problem.y) + order):
        half[part] = _inverse_times(estimate, unit_columns(order, part)).T / 2
    lost = np.flatnonzero(estimate.limits(sparse.eye_array(len(estimate.beta), format="csr")))
    half[lost] = np.nan
    return pd.DataFrame(half + half.T, labels, labels, copy=False)


def _inverse_times(estimate: Estimate, E: Array) -> Array:
    """C⁻¹E."""
    point = estimate.point
    terms = estimate.problem.random
    n, p = estimate.problem.X.shape
    widths = [term.Z.shape[1] for term in terms]
    edges = np.cumsum([p, *widths])
    E_beta, *E_u = np.split(E, edges[:-1])

    GE = []
    ZGE = np.zeros((n, E.shape[1]))
    for term, sigma, block in zip(terms, point.covariances, E_u):
        GE.append(term.prior_times(sigma, block))
        ZGE += term.Z @ GE[-1]
    r, b = point.evaluation.solve(ZGE, E_beta)
    blocks = [-b]
    for term, sigma, prior in zip(terms, point.covariances, GE):
        blocks.append(prior - term.prior_times(sigma, term.Z.T @ r))
    return np.vstack(blocks)
