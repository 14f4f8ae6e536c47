"""Vectors and matrices. Sizes are compile-time constants, so an `if` on one costs nothing."""

from typing import Any

from kerngrad.language.intrinsics import (
    atan2,
    bit_cast,
    cw_div,
    cw_mul,
    detach,
    diagonal,
    is_large,
    max,
    sqrt,
    static,
    where,
    wrapping_sum,
)
from kerngrad.language.library.declare import (
    Matrix,
    RealSquare,
    RealTensor,
    RealVector,
    Square,
    Tensor,
    Vector,
    Vector3,
    builtin,
)
from kerngrad.language.library.elimination import inversion, pivoted_determinant, solution
from kerngrad.language.library.markers import singular, unlikely
from kerngrad.language.library.numbers import argmax, clamp, sum
from kerngrad.language.types import f32, f64, i32, i64, matrix, vector


@builtin
def dot(a: Vector, b: Vector) -> Any:
    """The inner product of two vectors."""
    assert len(a) == len(b), f"the vectors must have the same size, not {len(a)} and {len(b)}"
    return wrapping_sum(cw_mul(a, b))


@builtin
def ddot(a: Matrix, b: Matrix) -> Any:
    """The sum of the products of corresponding entries of two matrices."""
    return wrapping_sum(cw_mul(a, b))


@builtin
def cross(a: Vector, b: Vector) -> Any:
    """The cross product of two vectors of 3. For two vectors of 2, its one component, as a number."""
    assert len(a) == len(b) and 2 <= len(a) <= 3, "both vectors must have 3 components, or both 2"
    z = a.x * b.y - a.y * b.x
    if len(a) == 2:
        return z
    return vector(3, type(z))(a.y * b.z - a.z * b.y, a.z * b.x - a.x * b.z, z)


@builtin
def outer(a: Vector, b: Vector) -> Any:
    """The matrix whose entry (r, c) is `a[r] * b[c]`."""
    return matrix((len(a), 1), a.dtype.scalar)(a) @ matrix((1, len(b)), b.dtype.scalar)(b)


@builtin
def length_sq(v: Vector) -> Any:
    """The square of the length."""
    return dot(v, v)


@builtin
def length(v: RealVector) -> Any:
    """The Euclidean length. Its slope at 0 is 0."""
    return _length(
        v,
        "a second derivative passes through kg.length of a zero vector",
        "Write the function with kg.length_sq, which is smooth, or skip this case with an `if` on that.",
    )


@builtin
def _length(v: Any, problem: Any, way_out: Any) -> Any:
    """The length of v. At 0 a second derivative is refused, with `problem` and `way_out` as the error."""
    squared = dot(v, v)
    size = sqrt(squared)
    if unlikely(_is_extreme(squared, v)):
        scaled, unit = _in_range(v)
        scaled_sq = dot(scaled, scaled)
        size = type(size)(sqrt(where(scaled_sq == 0, detach(scaled_sq), scaled_sq)) * unit)
        size = singular(size, scaled_sq == 0, 2, problem, way_out, v)
    return size


@builtin
def normalize(v: RealVector) -> Any:
    """The unit vector or quaternion along v. At 0, the value and the slope are 0."""
    squared = dot(v, v)
    direction = v / sqrt(squared)
    if unlikely(_is_extreme(squared, v)):
        scaled, _ = _in_range(v)
        scaled_sq = dot(scaled, scaled)
        direction = direction.dtype(where(scaled_sq == 0, 0, scaled / sqrt(scaled_sq)))
    return direction


@builtin
def angle(a: RealVector, b: RealVector) -> Any:
    """The angle between two vectors, from 0 to pi. It is accurate where they are nearly parallel too."""
    assert len(a) == len(b), f"the vectors must have the same size, not {len(a)} and {len(b)}"
    common = (a + b).dtype
    u, v = common(a) / _unit(a), common(b) / _unit(b)
    sine = _length(
        _exact_wedge(u, v, None) if len(a) <= 6 else _rejection(u, v),
        "a second derivative passes through kg.angle of parallel vectors, where it has a kink",
        "Write the function with the cosine, kg.dot of the normalized vectors, which is smooth.",
    )
    return atan2(sine, dot(u, v) + 0.0)  # For a zero vector, -0.0 would give pi.


@builtin
def _rejection(u: Any, v: Any) -> Any:
    """The part of v that is at right angles to u, times the length of u. It takes one row of the minors."""
    row = argmax(abs(u))
    # This lies in the plane of u and v, and far enough from u for the projection not to cancel.
    across = _exact_wedge(u, v, row)
    squared, pivot = where(u[row] == 0, (1.0, 1.0), (dot(u, u), u[row]))
    return where(u[row] == 0, 0, (across - u * (dot(across, u) / squared)) * (sqrt(squared) / pivot))


@builtin
def _exact_wedge(a: Any, b: Any, row: Any) -> Any:
    """`_wedge`, from products of halves. Those are exact, so that no minor drowns in their rounding."""
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    mixed = _wedge(a_high, b_low, row) + _wedge(a_low, b_high, row)
    return _wedge(a_high, b_high, row) + mixed + _wedge(a_low, b_low, row)


@builtin
def _wedge(a: Any, b: Any, row: Any) -> Any:
    """The 2 by 2 minors of two vectors, which generalise the cross product: all, or those with this row."""
    if row is not None:
        return a[row] * b - b[row] * a
    n = len(a)
    minors = vector(max(n * (n - 1) // 2, 1), a.dtype.scalar)()
    for r in static(range(n)):
        for c in static(range(r)):
            minors[r * (r - 1) // 2 + c] = a[r] * b[c] - a[c] * b[r]
    return minors


@builtin
def _halves(v: Any) -> Any:
    """Veltkamp's split into two terms with half of the digits each. The second has all of the derivative."""
    spread = detach(v) * (2.0**12 + 1 if v.dtype.scalar is f32 else 2.0**27 + 1)
    high = spread - (spread - detach(v))
    return high, v - high


@builtin
def _is_extreme(size: Any, x: Any) -> Any:
    """Whether the square of `size`, which derivatives hold, may overflow or underflow the type of x."""
    limit = 2.0**56 if x.dtype.scalar is f32 else 2.0**480
    return clamp(size, 1 / limit, limit) != size  # One mask is quicker to test than the union of two.


@builtin
def _in_range(v: Any) -> Any:
    """v in a type or a unit in which it can be squared, and that unit."""
    if v.dtype.scalar is f32:
        return vector(len(v), f64)(v), 1.0
    unit = clamp(_unit(v), 2.0**-970, 2.0**970)  # Derivatives are multiplied and divided by it too.
    return v / unit, unit


@builtin
def _unit(x: Any) -> Any:
    """A power of two near the largest component, with no derivative. Dividing by it is exact."""
    largest = max(abs(detach(x))) * 1.0
    if x.dtype.scalar is f32:
        return bit_cast(bit_cast(clamp(largest, 2.0**-126, 2.0**126), i32) >> 23 << 23, f32)
    return bit_cast(bit_cast(clamp(largest, 2.0**-1022, 2.0**1022), i64) >> 52 << 52, f64)


@builtin
def transpose(m: Matrix) -> Any:
    """The matrix with rows and columns exchanged."""
    return m.T


@builtin
def diag(x: Tensor) -> Any:
    """The diagonal matrix with a vector's components, or the diagonal of a matrix as a vector."""
    n = min(x.shape)
    if is_large(x) or (len(x.shape) == 1 and is_large(matrix((n, n), x.dtype.scalar)())):
        return diagonal(x)
    if len(x.shape) == 1:
        result = matrix((n, n), x.dtype.scalar)()
        for k in static(range(n)):
            result[k, k] = x[k]
    else:
        result = vector(n, x.dtype.scalar)()
        for k in static(range(n)):
            result[k] = x[k, k]
    return result


@builtin
def identity(n: Any, dtype: Any = float) -> Any:
    """The n by n identity matrix."""
    return diag(vector(n, dtype)(1))


@builtin
def trace(m: Square) -> Any:
    """The sum of the diagonal."""
    return sum(diag(m))


@builtin
def skew(v: Vector3) -> Any:
    """The matrix for which `skew(v) @ w` is `cross(v, w)`."""
    return matrix((3, 3), v.dtype.scalar)(0, -v.z, v.y, v.z, 0, -v.x, -v.y, v.x, 0)


@builtin
def determinant(m: Square) -> Any:
    """The determinant. Its derivatives are right at a singular matrix too."""
    n = len(m)
    if n == 1:
        return m[0, 0]
    if n == 2:
        return cross(m[0], m[1])
    if n == 3:
        return dot(m[0], cross(m[1], m[2]))
    if n == 4:
        # Laplace's expansion by the 2 by 2 minors of the upper and the lower two rows.
        upper, lower = outer(m[0], m[1]) - outer(m[1], m[0]), outer(m[2], m[3]) - outer(m[3], m[2])
        return (
            upper[0, 1] * lower[2, 3]
            - upper[0, 2] * lower[1, 3]
            + upper[0, 3] * lower[1, 2]
            + upper[1, 2] * lower[0, 3]
            - upper[1, 3] * lower[0, 2]
            + upper[2, 3] * lower[0, 1]
        )
    if is_large(m):
        return pivoted_determinant(m * 1.0)[0]
    return _determinant_by_elimination(m * 1.0)


@builtin
def _determinant_by_elimination(m: RealSquare) -> Any:
    """The determinant by Gaussian elimination with complete pivoting, down to a 2 by 2 block.

    Pivoting moves any singularity into that block, whose determinant is a polynomial. So a pivot is zero only
    where the first and the second derivatives are zero too.
    """
    pivots, parity = m[0][2:], type(m[0, 0])(1)
    for step in static(range(len(pivots))):
        largest = max(abs(m[:, 0]))
        for c in static(range(1, len(m))):
            size = max(abs(m[:, c]))
            swap = size > largest
            m[:, 0], m[:, c] = where(swap, m[:, c], m[:, 0]), where(swap, m[:, 0], m[:, c])
            largest, parity = where(swap, size, largest), where(swap, -parity, parity)
        m, _, sign = _clear_column(m, m[0], 0)
        pivots[step], parity, m = m[0, 0], parity * sign, m[1:, 1:]
    # The largest pivots go with the smallest rows, which keeps the partial products in range.
    product = parity * cross(pivots[1] * m[0], pivots[0] * m[1])
    for k in static(range(2, len(pivots))):
        product *= pivots[k]
    return product


@builtin
def inverse(m: RealSquare) -> Any:
    """The inverse. A singular matrix gives infinities or NaNs."""
    n = len(m)
    if is_large(m):
        return inversion(m)[0]
    if not 2 <= n <= 3:
        return solve(m, identity(n, m.dtype.scalar))
    divisor = determinant(m)
    result = _adjugate(m) / divisor
    if unlikely(_is_extreme(divisor * divisor, m) | _is_extreme(ddot(m, m), m)):
        balanced, rows = _balanced(m)
        transposed, columns = _balanced(transpose(balanced))
        result = _divided(transpose(_divided(_adjugate(transposed) / determinant(transposed), rows)), columns)
    return result


@builtin
def _adjugate(m: Any) -> Any:
    if len(m) == 2:
        return m.dtype(m[1, 1], -m[0, 1], -m[1, 0], m[0, 0])
    return transpose(m.dtype(cross(m[1], m[2]), cross(m[2], m[0]), cross(m[0], m[1])))


@builtin
def _balanced(m: Any) -> Any:
    """m with each row divided by its `_unit`, and those units."""
    units = m[0] * 1.0
    for r in static(range(len(m))):
        units[r] = _unit(m[r])
    return _divided(m, units), units


@builtin
def _divided(m: Any, units: Any) -> Any:
    """m with each row divided by its entry of `units`."""
    result = m * 1.0
    for r in static(range(len(m))):
        result[r] = m[r] * (1 / units[r])
    return result


@builtin
def solve(m: RealSquare, b: RealTensor) -> Any:
    """The x for which `m @ x` is b, a vector or a matrix. A singular m gives infinities or NaNs."""
    n = len(m)
    assert len(b) == n, f"a {n} by {n} matrix needs a right-hand side with {n} rows, not {len(b)}"
    triangle, x = m, b * type(m[0, 0])(1)
    if is_large(m):
        return solution(m * x.dtype.scalar(1), x)
    for c in static(range(n - 1)):
        triangle, x, _ = _clear_column(triangle, x, c)
    for r in static(range(n - 1, -1, -1)):
        for c in static(range(r + 1, n)):
            x[r] -= triangle[r, c] * x[c]
        x[r] /= triangle[r, r]
    return x


@builtin
def _clear_column(m: RealSquare, b: RealTensor, c: Any) -> Any:
    """Eliminate column c, with partial pivoting. Gives m, b after the same row operations, and the parity."""
    n = len(m)
    parity = type(m[0, 0])(1)
    for r in static(range(c + 1, n)):
        swap = abs(m[r, c]) > abs(m[c, c])
        m[c], m[r] = where(swap, m[r], m[c]), where(swap, m[c], m[r])
        b[c], b[r] = where(swap, b[r], b[c]), where(swap, b[c], b[r])
        parity = where(swap, -parity, parity)
    for r in static(range(c + 1, n)):
        factor = where(m[c, c] == 0, 0, cw_div(m[r, c], m[c, c]))
        m[r] -= factor * m[c]
        b[r] -= factor * b[c]
    return m, b, parity
