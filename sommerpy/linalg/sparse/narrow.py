"""Strips of narrow sources, in plain loops. BLAS would take longer to copy them than to multiply them.

A strip is m × n. Its entry (i, j) lies in the row `place[i]` and the column `place[j]` of its target's block. L and Z
begin at the strip's first row in the source, and have `width` columns. `work` has room for the strip.
Loads limit these loops, so they take three columns at a time while they can.
"""

from sommerpy.linalg.sparse.blas import Address, at, step


@step
def subtract_square(
    m: int, n: int, width: int, L: Address, height: int, block: Address, stride: int, place: Address, work: Address
) -> None:
    """strip −= L L[:n]'. What lies above the diagonal is left undefined."""
    for j in range(0, n - 2, 3):
        _subtract_three(m - j, width, at(L, j), height, block, stride, at(place, j), work)
    for j in range(n - n % 3, n):
        _subtract_one(m - j, width, at(L, j), height, at(block, place[j] * stride), at(place, j), work)


@step
def _subtract_one(m: int, width: int, L: Address, height: int, column: Address, place: Address, u: Address) -> None:
    for i in range(m):
        u[i] = L[i] * L[0]
    for t in range(1, width):
        a = at(L, t * height)
        a0 = a[0]
        for i in range(m):
            u[i] += a[i] * a0
    for i in range(m):
        column[place[i]] -= u[i]


@step
def _subtract_three(
    m: int, width: int, L: Address, height: int, block: Address, stride: int, place: Address, work: Address
) -> None:
    u, v, w = work, at(work, m), at(work, 2 * m)
    for i in range(3 * m):
        work[i] = 0.0
    for t in range(0, width - 2, 3):
        a, b, c = at(L, t * height), at(L, (t + 1) * height), at(L, (t + 2) * height)
        a0, a1, a2 = a[0], a[1], a[2]
        b0, b1, b2 = b[0], b[1], b[2]
        c0, c1, c2 = c[0], c[1], c[2]
        for i in range(m):
            x, y, z = a[i], b[i], c[i]
            u[i] += x * a0 + y * b0 + z * c0
            v[i] += x * a1 + y * b1 + z * c1
            w[i] += x * a2 + y * b2 + z * c2
    for t in range(width - width % 3, width):
        a = at(L, t * height)
        a0, a1, a2 = a[0], a[1], a[2]
        for i in range(m):
            x = a[i]
            u[i] += x * a0
            v[i] += x * a1
            w[i] += x * a2
    first, second, third = _three_columns(block, stride, place)
    for i in range(m):
        row = place[i]
        first[row] -= u[i]
        second[row] -= v[i]
        third[row] -= w[i]


@step
def _three_columns(block: Address, stride: int, place: Address) -> tuple[Address, Address, Address]:
    return at(block, place[0] * stride), at(block, place[1] * stride), at(block, place[2] * stride)


@step
def spread(
    m: int, n: int, width: int, L: Address, Z: Address, height: int, block: Address, stride: int, place: Address,
    work: Address,
) -> None:  # fmt: skip
    """Z −= SL, where S is the strip with its mirror image. Both hold the square on top, so that is halved."""
    for j in range(0, n - 2, 3):
        _spread_three(m - j, width, at(L, j), at(Z, j), height, block, stride, at(place, j), work)
    for j in range(n - n % 3, n):
        _spread_one(m - j, width, at(L, j), at(Z, j), height, at(block, place[j] * stride), at(place, j), work)


@step
def _spread_one(
    m: int, width: int, L: Address, Z: Address, height: int, column: Address, place: Address, u: Address
) -> None:
    for i in range(m):
        u[i] = column[place[i]]
    u[0] /= 2
    for t in range(width):
        a, z = at(L, t * height), at(Z, t * height)
        a0 = a[0]
        total = 0.0
        for i in range(m):
            total += u[i] * a[i]
            z[i] -= u[i] * a0
        z[0] -= total


@step
def _spread_three(
    m: int, width: int, L: Address, Z: Address, height: int, block: Address, stride: int, place: Address, work: Address
) -> None:
    u, v, w = work, at(work, m), at(work, 2 * m)
    first, second, third = _three_columns(block, stride, place)
    for i in range(m):
        row = place[i]
        u[i], v[i], w[i] = first[row], second[row], third[row]
    for i in range(3):
        u[i], v[i], w[i] = u[i] / 2, v[i] / 2, w[i] / 2
    for t in range(width):
        a, z = at(L, t * height), at(Z, t * height)
        a0, a1, a2 = a[0], a[1], a[2]
        total0 = total1 = total2 = 0.0
        for i in range(m):
            x = a[i]
            total0 += u[i] * x
            total1 += v[i] * x
            total2 += w[i] * x
            z[i] -= u[i] * a0 + v[i] * a1 + w[i] * a2
        z[0] -= total0
        z[1] -= total1
        z[2] -= total2
