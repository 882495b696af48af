"""Reliabilities, 1 − PEV / prior variance."""

from __future__ import annotations

import numpy as np

from sommerpy.base.arrays import Array


def explained_share(pev: Array, prior: Array) -> Array:
    """Zero where there is no variance to explain."""
    return np.clip(1 - pev / np.maximum(prior, 1e-300), 0, 1) * (prior > 0)
