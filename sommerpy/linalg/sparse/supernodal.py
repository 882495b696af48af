"""The arithmetic of a sparse Cholesky factor, panel by panel, in dense blocks.

A panel has the columns S and, below them, the rows R. With Z = C⁻¹:

    factor    L_SS L_SS' = C_SS        L_RS = C_RS L_SS'⁻¹               C_RR −= L_RS L_RS'      first panel to last
    inverse   Z_RS = −Z_RR L_RS L_SS⁻¹  Z_SS = (L_SS'⁻¹ − Z_RS' L_RS) L_SS⁻¹                      last panel to first

R is a clique of the filled graph, so the R × R block lies within later panels, and Z is needed only where L has entries
(Takahashi's equations). That block is visited by *strips*: the rows of R that are columns of one later panel, the
*target*, against the rows of R from there down. A strip whose rows are consecutive in its target is used in place.

Each kernel does the panels `start:stop`. `places` and `work` are scratch, with room for any strip.
"""

from sommerpy.base.arrays import Array
from sommerpy.linalg.sparse.blas import (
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
from sommerpy.linalg.sparse.symbolic import Panels


@step
def _shape(panels: Panels, s: int) -> tuple[int, int]:
    height = panels.bottom[s] - panels.top[s]
    width = panels.first[s + 1] - panels.first[s]
    return height, width


@step
def _strip(panels: Panels, s: int, lead: int, places: Array) -> tuple[int, int]:
    """The target and the width of the strip of panel s that begins at its row `lead`.

    `places[lead:]` receives the places of the strip's rows in `panels.rows`, within the target's list.
    """
    height, width = _shape(panels, s)
    rows = at(panels.rows, panels.top[s])
    target = panels.owner[rows[lead]]
    end = lead
    while end < height and rows[end] < panels.first[target + 1]:
        end += 1
    listed = at(panels.rows, 0)
    low = panels.top[target]
    bottom = panels.bottom[target]
    if lead > width and panels.bottom[panels.owner[rows[lead - 1]]] == bottom:
        return target, end - lead  # the last target had the same list
    for k in range(lead, height):
        # Rows are distinct integers, which bounds the search from both ends; in a dense list the bounds meet.
        high = min(low + rows[k] - listed[low], bottom - 1)
        low = max(low, bottom - 1 - (listed[bottom - 1] - rows[k]))
        while low < high:
            middle = (low + high) >> 1
            if listed[middle] < rows[k]:
                low = middle + 1
            else:
                high = middle
        places[k] = low
    return target, end - lead


@step
def _column(panels: Panels, values: Array, target: int, place: int) -> Address:
    """The target's column whose diagonal is at `place`, to be indexed by places."""
    top = panels.top[target]
    height = panels.bottom[target] - top
    return at(values, panels.offset[target] + (place - top) * height - top)


@kernel
def eliminate(panels: Panels, start: int, stop: int, L: Array, places: Array, work: Array) -> bool:
    """Turn C into L where it stands. False if C is not positive definite."""
    for s in range(start, stop):
        height, width = _shape(panels, s)
        L_SS = at(L, panels.offset[s])
        L_RS = at(L_SS, width)
        if not take_root(width, L_SS, height):
            return False
        divide(height - width, width, L_RS, height, TRANSPOSED, L_SS, height)
        lead = width
        while lead < height:
            target, n = _strip(panels, s, lead, places)
            m = height - lead
            place = at(places, lead)
            known = at(L_SS, lead)
            if place[m - 1] - place[0] == m - 1:
                strip = at(_column(panels, L, target, place[0]), place[0])
                stride, _ = _shape(panels, target)
                subtract_square(m, n, width, known, height, 1.0, strip, stride)
            else:
                subtract_square(m, n, width, known, height, 0.0, at(work, 0), m)
                for j in range(n):
                    column = _column(panels, L, target, place[j])
                    update = at(work, j * m)
                    for i in range(j, m):
                        column[place[i]] += update[i]
            lead += n
    return True


@kernel
def invert(panels: Panels, start: int, stop: int, L: Array, Z: Array, places: Array, work: Array) -> None:
    """Fill Z, which starts as zeros, with the entries of C⁻¹ in the layout of L. Its diagonal blocks are whole."""
    for s in range(stop - 1, start - 1, -1):
        height, width = _shape(panels, s)
        L_SS = at(L, panels.offset[s])
        Z_SS = at(Z, panels.offset[s])
        lead = width
        while lead < height:
            target, n = _strip(panels, s, lead, places)
            m = height - lead
            place = at(places, lead)
            if place[m - 1] - place[0] == m - 1:
                strip = at(_column(panels, Z, target, place[0]), place[0])
                stride, _ = _shape(panels, target)
            else:
                strip = at(work, 0)
                stride = m
                for j in range(n):
                    column = _column(panels, Z, target, place[j])
                    copy = at(work, j * m)
                    for i in range(m):
                        copy[i] = column[place[i]]
            # The strip stands for itself and, below its square, for its mirror image in Z_RR.
            known = at(L_SS, lead)
            sought = at(Z_SS, lead)
            subtract_product(m, width, n, PLAIN, strip, stride, PLAIN, known, height, 1.0, sought, height)
            subtract_product(
                n, width, m - n, TRANSPOSED, at(strip, n), stride, PLAIN, at(known, n), height, 1.0, sought, height
            )
            lead += n
        Z_RS = at(Z_SS, width)
        divide(height - width, width, Z_RS, height, PLAIN, L_SS, height)
        _invert_diagonal_block(height, width, L_SS, Z_SS)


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
def solve_forward(panels: Panels, start: int, stop: int, L: Array, X: Array, work: Array) -> None:
    """X ← L⁻¹X. The rows of X are contiguous, so BLAS sees X' and divides it from the right."""
    k = X.shape[1]
    for s in range(start, stop):
        height, width = _shape(panels, s)
        L_SS = at(L, panels.offset[s])
        L_RS = at(L_SS, width)
        X_S = at(X, panels.first[s] * k)
        R = at(panels.rows, panels.top[s] + width)
        divide(k, width, X_S, k, TRANSPOSED, L_SS, height)
        subtract_product(k, height - width, width, PLAIN, X_S, k, TRANSPOSED, L_RS, height, 0.0, at(work, 0), k)
        for i in range(height - width):
            row = at(X, R[i] * k)
            update = at(work, i * k)
            for j in range(k):
                row[j] += update[j]


@kernel
def solve_backward(panels: Panels, start: int, stop: int, L: Array, X: Array, work: Array) -> None:
    """X ← L'⁻¹X."""
    k = X.shape[1]
    for s in range(stop - 1, start - 1, -1):
        height, width = _shape(panels, s)
        L_SS = at(L, panels.offset[s])
        L_RS = at(L_SS, width)
        X_S = at(X, panels.first[s] * k)
        R = at(panels.rows, panels.top[s] + width)
        for i in range(height - width):
            row = at(X, R[i] * k)
            copy = at(work, i * k)
            for j in range(k):
                copy[j] = row[j]
        subtract_product(k, width, height - width, PLAIN, at(work, 0), k, PLAIN, L_RS, height, 1.0, X_S, k)
        divide(k, width, X_S, k, PLAIN, L_SS, height)
