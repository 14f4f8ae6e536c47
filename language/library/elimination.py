"""Gaussian elimination of large matrices, in loops that stay loops. `linalg.py` unrolls that of small ones.

The loops are never differentiated. Each result has a rule in whole matrices, which calls these functions
again, and so serves every order.
"""

from typing import Any

from kerngrad.language.function import func
from kerngrad.language.intrinsics import cw_mul, diagonal, where, wrapping_sum
from kerngrad.language.library.declare import builtin
from kerngrad.language.library.markers import span
from kerngrad.language.types import i32, matrix, vector


@builtin
def solution(m: Any, b: Any) -> Any:
    """The x for which `m @ x` is b, a vector or a matrix with the scalars of m."""
    n, width = len(m), 1 if len(b.shape) == 1 else b.shape[1]
    # A small b is padded, since only a large matrix is indexed at run time in constant time.
    padded = matrix((n, max(n, width)), m.dtype.scalar)()
    padded[:, :width] = matrix((n, width), m.dtype.scalar)(b)
    return b.dtype(_solved(m, padded, width)[0][:, :width])


@builtin
def _solution_jvp(m: Any, b: Any, dm: Any, db: Any) -> Any:
    return inversion(m)[0] @ (db - dm @ solution(m, b))


@builtin
def inversion(m: Any) -> Any:
    """The inverse, and the determinant with a derivative that holds only if there is an inverse."""
    return _solved(m, _identity_like(m), len(m))


@builtin
def _inversion_jvp(m: Any, dm: Any) -> Any:
    inverse, determinant = inversion(m)
    return -(inverse @ dm @ inverse), determinant * wrapping_sum(cw_mul(inverse.T, dm))


@builtin
def pivoted_determinant(m: Any) -> Any:
    """The determinant by complete pivoting, and what its derivative needs.

    That is the rows and the columns of the last two pivots, and whether all the others are nonzero.
    """
    n, parity = len(m), m.dtype.scalar(1)
    rows = vector(n, i32)()
    for k in range(n):
        rows[k] = k
    columns = rows
    for c in range(n - 1):
        largest, row, column = abs(m[c, c]), c, c
        for r in range(c, n):
            for k in range(c, n):
                size = abs(m[r, k])
                largest, row, column = where(size > largest, (size, r, k), (largest, row, column))
        m = _exchanged(m, c, row, n)
        for r in range(c, n):
            m[r, c], m[r, column] = m[r, column], m[r, c]
        rows[c], rows[row] = rows[row], rows[c]
        columns[c], columns[column] = columns[column], columns[c]
        parity = where((row == c) == (column == c), parity, -parity)
        m = _cleared(m, c)
    last = rows[n - 2], rows[n - 1], columns[n - 2], columns[n - 1]
    return parity * _diagonal_product(m), last, m[n - 3, n - 3] != 0


@builtin
def _pivoted_determinant_jvp(m: Any, dm: Any) -> Any:
    # Unit vectors in place of the last two pivots' rows give a regular `basis`. The determinant of m is that
    # of the basis times that of a 2 by 2 block of `m @ inverse`, which is a polynomial. So the adjugate and
    # its derivative are right at a singular matrix too. With a third zero pivot, both are zero.
    _, (r, s, c, d), has_basis = pivoted_determinant(m)
    basis = identity = _identity_like(m)
    if has_basis:
        basis = m
        basis[r], basis[s] = identity[c], identity[d]
    inverse, volume = inversion(basis)
    both = m @ inverse
    first = inverse[:, r] * both[s, s] - inverse[:, s] * both[s, r]
    second = inverse[:, s] * both[r, r] - inverse[:, r] * both[r, s]
    block = both[r, r] * both[s, s] - both[r, s] * both[s, r]
    adjugate = block * inverse - _outer(first, both[r]) - _outer(second, both[s])
    adjugate[:, r], adjugate[:, s] = first, second
    return where(has_basis, wrapping_sum(cw_mul(volume * adjugate.T, dm)), 0)


@builtin
def upper_inverse(m: Any) -> Any:
    """The inverse of an upper triangular matrix, which may be small."""
    inverse = m.dtype()
    for c in span(m, len(m)):
        inverse[c, c] = 1 / m[c, c]
        for r in span(m, c - 1, -1, -1):
            total = m[r, c] * inverse[c, c]
            for k in span(m, r + 1, c):
                total += m[r, k] * inverse[k, c]
            inverse[r, c] = -total * inverse[r, r]
    return inverse


@builtin
def _upper_inverse_jvp(m: Any, dm: Any) -> Any:
    inverse = upper_inverse(m)
    return -(inverse @ dm @ inverse)


func(solution).defjvp(_solution_jvp)
func(inversion).defjvp(_inversion_jvp)
func(pivoted_determinant).defjvp(_pivoted_determinant_jvp)
func(upper_inverse).defjvp(_upper_inverse_jvp)


@builtin
def _solved(m: Any, x: Any, width: Any) -> Any:
    """Solve for the first `width` columns of x, with partial pivoting. Gives x, and the determinant of m."""
    n, parity = len(m), m.dtype.scalar(1)
    for c in range(n - 1):
        largest, row = abs(m[c, c]), c
        for r in range(c + 1, n):
            largest, row = where(abs(m[r, c]) > largest, (abs(m[r, c]), r), (largest, row))
        m, x = _cleared(_exchanged(m, c, row, n), c), _exchanged(x, c, row, width)
        parity = where(row == c, parity, -parity)
    for r in range(1, n):
        for k in range(width):
            x[r, k] = _remainder(m, x, r, k, 0, r)
    for r in range(n - 1, -1, -1):
        for k in range(width):
            x[r, k] = _remainder(m, x, r, k, r + 1, n) / m[r, r]
    return x, parity * _diagonal_product(m)


@builtin
def _remainder(m: Any, x: Any, r: Any, k: Any, start: Any, stop: Any) -> Any:
    """`x[r, k] - m[r, start:stop] @ x[start:stop, k]`, which is one step of a substitution."""
    rest = x[r, k]
    for c in range(start, stop):
        rest -= m[r, c] * x[c, k]
    return rest


@builtin
def _exchanged(m: Any, p: Any, q: Any, width: Any) -> Any:
    """m with rows p and q exchanged, in its first `width` columns."""
    for k in range(width):
        m[p, k], m[q, k] = m[q, k], m[p, k]
    return m


@builtin
def _cleared(m: Any, c: Any) -> Any:
    """m with column c eliminated below its pivot. The multipliers take the places of the zeros."""
    pivot = where(m[c, c] == 0, 1, m[c, c])  # The entries below a zero pivot are zero too.
    for r in range(c + 1, len(m)):
        m[r, c] = factor = m[r, c] / pivot
        for k in range(c + 1, len(m)):
            m[r, k] -= factor * m[c, k]
    return m


@builtin
def _diagonal_product(m: Any) -> Any:
    """The product of pivots that descend. Taking from either end keeps the partial products in range."""
    product, first, last = m.dtype.scalar(1), 0, len(m) - 1
    for _ in range(len(m)):
        k, first, last = where(abs(product) < 1, (first, first + 1, last), (last, first, last - 1))
        product *= m[k, k]
    return product


@builtin
def _identity_like(m: Any) -> Any:
    return diagonal(vector(len(m), m.dtype.scalar)(1))


@builtin
def _outer(a: Any, b: Any) -> Any:
    return matrix((len(a), 1), a.dtype.scalar)(a) @ matrix((1, len(b)), b.dtype.scalar)(b)
