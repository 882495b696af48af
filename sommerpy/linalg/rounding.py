"""How far rounding can have moved the log-determinant of a Cholesky factor.

The factor is exact for C + E, where |E_ij| ≲ ε √(C_ii C_jj). So log|C| is off by tr(C⁻¹E), which is about
ε Σ C_ii (C⁻¹)_ii. Random signs z estimate that sum as s'C⁻¹s, with s = √diag(C) ∘ z.
"""

from collections.abc import Callable

import numpy as np

from sommerpy.base.arrays import Array

EPSILON = float(np.finfo(float).eps)
PROBES = 2  # only the order of magnitude matters


def probes(variances: Array) -> Array:
    """Seeded columns s, for which ss' is about diag(variances)."""
    signs = np.random.default_rng(0).integers(2, size=(len(variances), PROBES)) - 0.5
    return signs * np.sqrt(4 * np.abs(variances) / PROBES)[:, None]


def log_det_rounding(diagonal: Array, sandwich: Callable[[Array], Array]) -> float:
    """From the diagonal of C, and s ↦ s'C⁻¹s, which takes half a solve."""
    return EPSILON * abs(float(np.trace(sandwich(probes(diagonal)))))
