"""The singular value, polar and symmetric eigenvalue decompositions, by Jacobi rotations.

A matrix is first scaled by a power of two, so that no square overflows or underflows. The iterations are
never differentiated: `polar` has a rule, and `factors` hands the other two to `differentiate-factors`.
"""

from typing import Any

from kerngrad.language.function import func
from kerngrad.language.intrinsics import bit_cast, detach, is_large, max, min, sqrt, static, where
from kerngrad.language.library.declare import RealSquare, builtin
from kerngrad.language.library.linalg import (
    cross,
    determinant,
    diag,
    dot,
    identity,
    outer,
    skew,
    trace,
    transpose,
)
from kerngrad.language.library.markers import factors, singular, span
from kerngrad.language.library.numbers import sum
from kerngrad.language.types import f32, f64, i32, i64, vector


@builtin
def svd(m: RealSquare) -> Any:
    """`U, s, V` with `m = U @ diag(s) @ transpose(V)`.

    U and V are rotations. The sizes of s descend, and only its last entry is ever negative.
    """
    scaled, unit = _scaled(detach(m))
    u, s, v = _one_sided_jacobi(scaled)
    s, u, v = factors(m, _unscaled(s, unit), u, v)
    return u, s, v


@builtin
def polar(m: RealSquare) -> Any:
    """`R, S` with `m = R @ S`, for a 2 by 2 or 3 by 3 matrix. R is the nearest rotation, and S symmetric."""
    assert 2 <= len(m) <= 3, "the matrix must be 2 by 2 or 3 by 3"
    rotation, stretch = _polar(m)
    return singular(
        (rotation, stretch),
        _is_ambiguous(stretch),
        1,
        "a derivative reaches kg.polar of a matrix with no single nearest rotation, such as a reflection",
        "Keep the matrix away from there, or make the result a constant with kg.detach(...).",
        m,
    )


@builtin
def _polar(m: Any) -> Any:
    a, _ = _scaled(m)
    if len(m) == 2:
        c, s = _direction(a[0, 0] + a[1, 1], a[1, 0] - a[0, 1], _tiny(a))
        rotation = a.dtype(c, -s, s, c)
    else:
        u, _, v = _one_sided_jacobi(a)
        rotation = u @ transpose(v)
    return rotation, _symmetric(transpose(rotation) @ m)


@builtin
def eigh(m: RealSquare) -> Any:
    """`w, Q` with `Q @ diag(w) @ transpose(Q)` the symmetric part of m. w ascends, and Q is a rotation."""
    scaled, unit = _scaled(detach(m))
    w, q = _two_sided_jacobi(_symmetric(scaled))
    w, q = factors(m, _unscaled(w, unit), q)
    return w, q


# Precision and range. Each of these takes a vector or a matrix, for the sake of its type.


@builtin
def _epsilon(x: Any) -> Any:
    return 2.0**-23 if x.dtype.scalar is f32 else 2.0**-52


@builtin
def _least_normal(x: Any) -> Any:
    return 2.0**-126 if x.dtype.scalar is f32 else 2.0**-1022


@builtin
def _huge(x: Any) -> Any:
    """About the largest entry for which the square of a sum of all squares fits the type."""
    return (2.0**24 if x.dtype.scalar is f32 else 2.0**248) / (1 if len(x) <= 16 else 16)


@builtin
def _tiny(x: Any) -> Any:
    """About the smallest number that can be squared."""
    return 2.0**-60 if x.dtype.scalar is f32 else 2.0**-500


@builtin
def _scaled(m: Any) -> Any:
    """m with its largest entry near `_huge`, and the `unit` for `_unscaled`. All NaN unless m is finite."""
    largest = max(max(abs(m)) * 1.0, _least_normal(m))
    if m.dtype.scalar is f32:
        unit = bit_cast(bit_cast(largest, i32) >> 23 << 23, f32)
    else:
        unit = bit_cast(bit_cast(largest, i64) >> 52 << 52, f64)
    near_one = m * (1 / unit)
    total = sum(near_one)
    return near_one * (_huge(m) + (total - total)), unit


@builtin
def _unscaled(values: Any, unit: Any) -> Any:
    return values * (1 / _huge(values)) * unit


# Rotations


@builtin
def _symmetric(m: Any) -> Any:
    half = 0.5 * m
    return half + transpose(half)


@builtin
def _direction(x: Any, y: Any, tiny: Any) -> Any:
    """The cosine and the sine of the angle of (x, y). A point near 0 is taken to lie on the x axis."""
    lost = abs(x) + abs(y) < tiny
    x, y = where(lost, where(x < 0, -1, 1), x), where(lost, 0, y)
    length = sqrt(x * x + y * y)
    return x / length, y / length


@builtin
def _diagonalizing(pp: Any, qq: Any, pq: Any, tiny: Any) -> Any:
    """The cosine and the sine of the smallest rotation that makes [[pp, pq], [pq, qq]] diagonal."""
    difference = pp - qq
    across = where(difference < 0, -2 * pq, 2 * pq)
    return _direction(abs(difference) + sqrt(difference * difference + across * across), across, tiny)


@builtin
def _turned(m: Any, p: Any, q: Any, c: Any, s: Any) -> Any:
    """m with rows p and q rotated."""
    if is_large(m):  # It needs no copies of the rows.
        for k in range(m.shape[1]):
            m[p, k], m[q, k] = c * m[p, k] + s * m[q, k], c * m[q, k] - s * m[p, k]
        return m
    first, second = m[p], m[q]
    m[p], m[q] = c * first + s * second, c * second - s * first
    return m


@builtin
def _swapped(m: Any, p: Any, swap: Any) -> Any:
    """m with rows p and p + 1 exchanged if `swap`. One row is negated, which keeps the determinant."""
    if is_large(m):
        for k in range(len(m)):
            m[p, k], m[p + 1, k] = where(swap, (m[p + 1, k], -m[p, k]), (m[p, k], m[p + 1, k]))
        return m
    first, second = m[p], m[p + 1]
    m[p], m[p + 1] = where(swap, second, first), where(swap, -first, second)
    return m


@builtin
def _products(m: Any, p: Any, q: Any) -> Any:
    """The inner products of rows p and q: each with itself, and then one with the other."""
    if not is_large(m):
        return dot(m[p], m[p]), dot(m[q], m[q]), dot(m[p], m[q])
    pp = qq = pq = m.dtype.scalar(0)
    for k in range(len(m)):
        pp, qq, pq = pp + m[p, k] * m[p, k], qq + m[q, k] * m[q, k], pq + m[p, k] * m[q, k]
    return pp, qq, pq


@builtin
def _is_diagonal(m: Any) -> Any:
    """Whether a symmetric matrix is diagonal, to rounding. NaNs count as such, so they cost no sweep."""
    epsilon, tiny, unfinished = _epsilon(m), _tiny(m), False
    for p in span(m, len(m)):
        for q in span(m, p + 1, len(m)):
            unfinished |= abs(m[p, q]) > epsilon * (abs(m[p, p]) + abs(m[q, q])) + tiny
    return not unfinished


@builtin
def _most_sweeps(n: Any) -> Any:
    """A bound on Jacobi sweeps. One is enough for 2 by 2, and larger matrices converge quadratically."""
    return 1 if n <= 2 else 4 * n


@builtin
def _start(a: Any) -> Any:
    """The rotation that an iteration starts from: the identity, or NaNs if `_scaled` gave NaNs."""
    return identity(len(a), a.dtype.scalar) + (a[0, 0] - a[0, 0])


@builtin
def _one_sided_jacobi(a: Any) -> Any:
    """The SVD of a scaled matrix. The rows of `columns` and `v` are the columns of `a @ V` and of V."""
    n, tiny = len(a), _tiny(a)
    columns, v = transpose(a), _start(a)
    for _ in range(_most_sweeps(n)):
        for p in span(a, n):
            for q in span(a, p + 1, n):
                pp, qq, pq = _products(columns, p, q)
                c, s = _diagonalizing(pp, qq, pq, tiny)
                columns, v = _turned(columns, p, q, c, s), _turned(v, p, q, c, s)
        if _is_diagonal(columns @ transpose(columns)):
            break
    sizes = columns @ transpose(columns)
    for unsorted in span(a, n - 1, 0, -1):
        for p in span(a, unsorted):
            x, y = sizes[p, p], sizes[p + 1, p + 1]
            swap, sizes[p, p], sizes[p + 1, p + 1] = x < y, max(x, y), min(x, y)
            columns, v = _swapped(columns, p, swap), _swapped(v, p, swap)
    # Normalizing the columns would not give a rotation where some are zero or noise. Givens's QR does.
    triangle, u = transpose(columns), _start(a)
    for p in span(a, n):
        for q in span(a, p + 1, n):
            c, s = _direction(triangle[p, p], triangle[q, p], tiny)
            triangle, u = _turned(triangle, p, q, c, s), _turned(u, p, q, c, s)
    for p in span(a, 1, n):  # Rounding may have put near ties out of order.
        triangle[p, p] = min(max(triangle[p, p], -triangle[p - 1, p - 1]), triangle[p - 1, p - 1])
    return transpose(u), diag(triangle), transpose(v)


@builtin
def _two_sided_jacobi(a: Any) -> Any:
    """The eigenvalues and eigenvectors of a scaled symmetric matrix. The rows of `v` are the vectors."""
    n, tiny, v = len(a), _tiny(a), _start(a)
    for _ in range(_most_sweeps(n)):
        for p in span(a, n):
            for q in span(a, p + 1, n):
                c, s = _diagonalizing(a[p, p], a[q, q], a[p, q], tiny)
                shift = s / c * a[p, q]
                pp, qq = a[p, p] + shift, a[q, q] - shift
                a, v = _turned(a, p, q, c, s), _turned(v, p, q, c, s)
                a[p, p], a[p, q], a[q, p], a[q, q] = pp, 0, 0, qq
                for k in span(a, n):
                    a[k, p], a[k, q] = a[p, k], a[q, k]
        if _is_diagonal(a):
            break
    for unsorted in span(a, n - 1, 0, -1):
        for p in span(a, unsorted):
            x, y = a[p, p], a[p + 1, p + 1]
            v = _swapped(v, p, y < x)
            a[p, p], a[p + 1, p + 1] = min(x, y), max(x, y)
    return diag(a), transpose(v)


# The derivative of `polar`. A rotation's tangent is the rotation times a skew matrix, its spin.


@builtin
def _noise(values: Any) -> Any:
    """A bound on the error of a computed singular value or eigenvalue."""
    return max(16 * _epsilon(values) * max(abs(values)), _least_normal(values))


@builtin
def _reciprocal(x: Any, noise: Any) -> Any:
    return where(abs(x) <= noise, 0, 1 / x)


@builtin
def _is_ambiguous(stretch: Any) -> Any:
    """Whether two singular values sum to zero, within rounding. No single rotation is then nearest."""
    unit = stretch / max(max(abs(stretch)), _least_normal(stretch))
    sums, least = trace(unit) * identity(len(unit), unit.dtype.scalar) - unit, 64 * _epsilon(unit)
    if len(unit) == 2:
        return trace(unit) <= least
    minors = cross(sums[1], sums[2]).x + cross(sums[2], sums[0]).y + cross(sums[0], sums[1]).z
    return determinant(sums) <= least * minors


@builtin
def _polar_jvp(m: Any, dm: Any) -> Any:
    # It solves `spin @ S + S @ spin = change - transpose(change)` with no singular vectors, so its own
    # derivatives are exact at repeated values too.
    rotation, stretch = _polar(m)
    # With S near 1 and the spin scaled to match, no square leaves the range in a second derivative.
    scale = 1 / _scaled(detach(stretch))[1]
    stretch = stretch * scale
    change, noise = transpose(rotation) @ dm, _noise(stretch)
    twist = change - transpose(change)
    if len(m) == 2:
        angle = twist[1, 0] * _reciprocal(trace(stretch), noise)
        spin = m.dtype(0, -angle, angle, 0)
    else:
        sums = trace(stretch) * identity(3, m.dtype.scalar) - stretch  # its eigenvalues are s_i + s_j
        axis = vector(3, m.dtype.scalar)(twist[2, 1], twist[0, 2], twist[1, 0])
        spin = skew(_semidefinite_solve(sums, axis, noise))
    return (rotation @ spin) * scale, _symmetric(change - spin @ stretch)


@builtin
def _semidefinite_solve(m: Any, b: Any, noise: Any) -> Any:
    """Cholesky's method, with the largest pivot first. It leaves out the directions in which m is noise."""
    x, directions = b.dtype(), identity(len(m), m.dtype.scalar)
    for _ in static(range(len(m))):
        pivot, row, direction = m[0, 0], m[0], directions[0]
        for p in static(range(1, len(m))):
            pivot, row, direction = where(
                m[p, p] > pivot, (m[p, p], m[p], directions[p]), (pivot, row, direction)
            )
        inverse = _reciprocal(pivot, noise)
        x += direction * (dot(direction, b) * inverse)
        m, directions = m - outer(row * inverse, row), directions - outer(row * inverse, direction)
    return x


func(_polar).defjvp(_polar_jvp)
