"""The arithmetic of a sparse Cholesky factor, panel by panel, in dense blocks.

A panel has the columns S and, below them, the rows R. With Z = C⁻¹:

    factor    L_SS L_SS' = C_SS        L_RS = C_RS L_SS'⁻¹               C_RR −= L_RS L_RS'      first panel to last
    inverse   Z_RS = −Z_RR L_RS L_SS⁻¹  Z_SS = (L_SS'⁻¹ − Z_RS' L_RS) L_SS⁻¹                      last panel to first

R is a clique of the filled graph, so the R × R block lies within later panels, and Z is needed only where L has entries
(Takahashi's equations). That block is visited by *strips*: the rows of R that are columns of one later panel, the
*target*, against the rows of R from there down. A strip whose rows are consecutive in its target is used in place.

`place_of`, `places` and `work` are scratch: for every row of C, for the rows of any panel, and for any strip.
"""

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.linalg.sparse import narrow
from sommerpy.linalg.sparse.blas import (
    NARROW,
    PLAIN,
    TRANSPOSED,
    Address,
    at,
    divide,
    kernel,
    step,
    subtract_product,
    subtract_square,
    take_root,
)
from sommerpy.linalg.sparse.schedule import Strips
from sommerpy.linalg.sparse.symbolic import Panels

FEW_COLUMNS = 2  # right-hand sides, which do not repay the copies that BLAS makes


@step
def _shape(panels: Panels, s: int) -> tuple[int, int]:
    height = panels.bottom[s] - panels.top[s]
    width = panels.first[s + 1] - panels.first[s]
    return height, width


@step
def _number_rows(panels: Panels, s: int, place_of: Array) -> None:
    rows = at(panels.rows, panels.top[s])
    for k in range(panels.bottom[s] - panels.top[s]):
        place_of[np.uint32(rows[k])] = k


@step
def _locate(panels: Panels, s: int, lead: int, place_of: Array, places: Array) -> bool:
    """Fill `places` with where a strip's rows lie in its target, and tell whether they are consecutive there."""
    rows = at(panels.rows, panels.top[s] + lead)
    m = panels.bottom[s] - panels.top[s] - lead
    for i in range(m):
        places[i] = place_of[np.uint32(rows[i])]
    return places[m - 1] - places[0] == m - 1


@kernel
def load(slots: Array, is_stored: Array, values: Array, L: Array) -> None:
    for k in range(len(slots)):
        if is_stored[k]:
            L[slots[k]] = values[k]


@kernel
def eliminate(panels: Panels, strips: Strips, L: Array, place_of: Array, places: Array, work: Array) -> bool:
    """Turn C into L where it stands. False if C is not positive definite."""
    place = at(places, 0)
    numbered = -1
    for k in range(len(strips.source)):
        s, target, lead, n = strips.source[k], strips.target[k], strips.lead[k], strips.span[k]
        height, width = _shape(panels, s)
        L_SS = at(L, panels.offset[s])
        if target == s:
            if not take_root(width, L_SS, height):
                return False
            divide(height - width, width, at(L_SS, width), height, TRANSPOSED, L_SS, height)
            continue
        if target != numbered:
            _number_rows(panels, target, place_of)
            numbered = target
        m = height - lead
        known = at(L_SS, lead)
        block = at(L, panels.offset[target])
        stride, _ = _shape(panels, target)
        is_consecutive = _locate(panels, s, lead, place_of, places)
        if width <= NARROW:
            narrow.subtract_square(m, n, width, known, height, block, stride, place, at(work, 0))
        elif is_consecutive:
            subtract_square(m, n, width, known, height, 1.0, at(block, place[0] * (stride + 1)), stride)
        else:
            subtract_square(m, n, width, known, height, 0.0, at(work, 0), m)
            for j in range(n):
                column = at(block, place[j] * stride)
                update = at(work, j * m)
                for i in range(j, m):
                    column[place[i]] += update[i]
    return True


@kernel
def invert(panels: Panels, strips: Strips, L: Array, Z: Array, place_of: Array, places: Array, work: Array) -> bool:
    """Fill Z, which starts as zeros, with the entries of C⁻¹ in the layout of L. Its diagonal blocks are whole."""
    place = at(places, 0)
    numbered = -1
    for k in range(len(strips.source)):
        s, target, lead, n = strips.source[k], strips.target[k], strips.lead[k], strips.span[k]
        height, width = _shape(panels, s)
        L_SS = at(L, panels.offset[s])
        Z_SS = at(Z, panels.offset[s])
        if target == s:
            divide(height - width, width, at(Z_SS, width), height, PLAIN, L_SS, height)
            _invert_diagonal_block(height, width, L_SS, Z_SS)
            continue
        if target != numbered:
            _number_rows(panels, target, place_of)
            numbered = target
        m = height - lead
        block = at(Z, panels.offset[target])
        stride, _ = _shape(panels, target)
        is_consecutive = _locate(panels, s, lead, place_of, places)
        known = at(L_SS, lead)
        sought = at(Z_SS, lead)
        if width <= NARROW:
            narrow.spread(m, n, width, known, sought, height, block, stride, place, at(work, 0))
        elif is_consecutive:
            _spread_strip(m, n, width, at(block, place[0] * (stride + 1)), stride, known, sought, height)
        else:
            for j in range(n):
                column = at(block, place[j] * stride)
                copy = at(work, j * m)
                for i in range(m):
                    copy[i] = column[place[i]]
            _spread_strip(m, n, width, at(work, 0), m, known, sought, height)
    return True


@step
def _spread_strip(m: int, n: int, width: int, strip: Address, stride: int, L: Address, Z: Address, height: int) -> None:
    """Subtract its part of Z_RR L_RS. It stands for itself and, below its square, for its mirror image."""
    subtract_product(m, width, n, PLAIN, strip, stride, PLAIN, L, height, 1.0, Z, height)
    subtract_product(n, width, m - n, TRANSPOSED, at(strip, n), stride, PLAIN, at(L, n), height, 1.0, Z, height)


@step
def _invert_diagonal_block(height: int, width: int, L: Address, Z: Address) -> None:
    for j in range(width):
        Z[j + j * height] = 1.0
    divide(width, width, Z, height, TRANSPOSED, L, height)
    Z_RS = at(Z, width)
    L_RS = at(L, width)
    subtract_product(width, width, height - width, TRANSPOSED, Z_RS, height, PLAIN, L_RS, height, 1.0, Z, height)
    divide(width, width, Z, height, PLAIN, L, height)
    for j in range(width):  # rounding leaves a skew part, which earlier panels would amplify
        for i in range(j):
            Z[i + j * height] = Z[j + i * height] = (Z[i + j * height] + Z[j + i * height]) / 2


@kernel
def solve_forward(panels: Panels, L: Array, X: Array, work: Array) -> None:
    """X ← L⁻¹X. The rows of X are contiguous, so BLAS sees X' and divides it from the right."""
    k = X.shape[1]
    for s in range(len(panels.top)):
        height, width = _shape(panels, s)
        L_SS = at(L, panels.offset[s])
        L_RS = at(L_SS, width)
        X_S = at(X, panels.first[s] * k)
        R = at(panels.rows, panels.top[s] + width)
        if _is_zero(X_S, width * k):
            continue
        if k <= FEW_COLUMNS:
            _substitute_forward(height, width, L_SS, at(R, -width), k, at(X, 0))
            continue
        divide(k, width, X_S, k, TRANSPOSED, L_SS, height)
        subtract_product(k, height - width, width, PLAIN, X_S, k, TRANSPOSED, L_RS, height, 0.0, at(work, 0), k)
        for i in range(height - width):
            row = at(X, R[i] * k)
            update = at(work, i * k)
            for j in range(k):
                row[j] += update[j]


@kernel
def solve_backward(panels: Panels, L: Array, X: Array, work: Array) -> None:
    """X ← L'⁻¹X."""
    k = X.shape[1]
    for s in range(len(panels.top) - 1, -1, -1):
        height, width = _shape(panels, s)
        L_SS = at(L, panels.offset[s])
        L_RS = at(L_SS, width)
        X_S = at(X, panels.first[s] * k)
        R = at(panels.rows, panels.top[s] + width)
        if k <= FEW_COLUMNS:
            _substitute_backward(height, width, L_SS, at(R, -width), k, at(X, 0))
            continue
        for i in range(height - width):
            row = at(X, R[i] * k)
            copy = at(work, i * k)
            for j in range(k):
                copy[j] = row[j]
        subtract_product(k, width, height - width, PLAIN, at(work, 0), k, PLAIN, L_RS, height, 1.0, X_S, k)
        divide(k, width, X_S, k, PLAIN, L_SS, height)


@step
def _is_zero(X: Address, count: int) -> bool:
    i = 0
    while i < count and X[i] == 0:
        i += 1
    return i == count


@step
def _substitute_forward(height: int, width: int, L: Address, rows: Address, k: int, X: Address) -> None:
    for j in range(width):
        column = at(L, j * height)
        for side in range(k):
            x = at(X, side)
            solved = x[rows[j] * k] = x[rows[j] * k] / column[j]
            for i in range(j + 1, height):
                x[rows[i] * k] -= column[i] * solved


@step
def _substitute_backward(height: int, width: int, L: Address, rows: Address, k: int, X: Address) -> None:
    for j in range(width - 1, -1, -1):
        column = at(L, j * height)
        for side in range(k):
            x = at(X, side)
            total = x[rows[j] * k]
            for i in range(j + 1, height):
                total -= column[i] * x[rows[i] * k]
            x[rows[j] * k] = total / column[j]
