"""The precision of a series in which each level is regressed on the few before it.

With x_t = Σ_h β_th x_(t−h) + e_t and Var(e_t) = d_t, the matrix T with T[t, t−h] = −β_th and a unit diagonal gives

    K⁻¹ = T'D⁻¹T,    log|K⁻¹| = −Σ log d_t,

which is banded. Autoregressions and antedependence both have this form.
"""

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.covariance.entries import Entries, Precision


def banded_precision(beta: Array, beta_jacobian: Array, d: Array, d_jacobian: Array) -> Precision:
    """`beta` is levels × lags, with zeros where a lag reaches before the first level. Parameters lead in a jacobian."""
    count, q, order = beta_jacobian.shape
    T = np.concatenate([np.ones((q, 1)), -beta], axis=1)  # by lag
    dT = np.concatenate([np.zeros((count, q, 1)), -beta_jacobian], axis=2)
    weighted = T / d[:, None]
    d_weighted = (dT - weighted * d_jacobian[:, :, None]) / d[:, None]

    band = np.zeros(T.shape)  # band[i, h] = Q[i, i − h]
    d_band = np.zeros(dT.shape)
    for a in range(order + 1):
        part = slice(q - a), slice(order + 1 - a)
        band[part] += weighted[a:, a, None] * T[a:, a:]
        d_band[:, *part] += d_weighted[:, a:, a, None] * T[a:, a:] + weighted[a:, a, None] * dT[:, a:, a:]

    rows = np.repeat(np.arange(q), 2 * order + 1)
    columns = rows + np.tile(np.arange(-order, order + 1), q)
    inside = (columns >= 0) & (columns < q)
    rows, columns = rows[inside], columns[inside]
    later = np.maximum(rows, columns)
    lags = np.abs(rows - columns)
    Q = Entries((q, q), rows, columns, band[later, lags], d_band[:, later, lags])
    return Precision(Q, log_det=-np.log(d).sum(), log_det_gradient=-d_jacobian @ (1 / d))
