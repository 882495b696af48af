"""Balanced layouts with chosen mean squares, whose estimates are known."""

import numpy as np
import pandas as pd
from scipy import linalg

import sommerpy as sp


def balanced(between, lines=12):
    """Two plots a cell, with a within-cell mean square of one and these sample covariances of the cell means."""
    rng = np.random.default_rng(0)
    q = len(between)
    white = rng.normal(size=(lines, q))
    means = linalg.orth(white - white.mean(axis=0)) * (lines - 1) ** 0.5 @ linalg.cholesky(between)
    levels = [range(lines), list("abcde"[:q]), range(2)]
    data = pd.MultiIndex.from_product(levels, names=["id", "env", "rep"]).to_frame(index=False)
    return data.assign(y=(means[:, :, None] + np.array([1, -1]) * 0.5**0.5).ravel())


def fit_shape(shape, between, engine="auto", **options):
    """With the residual held at one, an unconstrained Σ would be `between` − I/2."""
    rcov = "vsm(ism(units), sigma2=1, fixedSigma2=True)"
    data = balanced(np.array(between, dtype=float))
    control = {"formulation": engine}
    fit = sp.mmes("y ~ env", f"vsm({shape}, ism(id))", rcov, data, control=control, **options)
    assert fit.converged and len(fit.history) < 25
    return fit, fit.varcomp.set_index("parameter")
