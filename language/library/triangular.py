"""The decompositions that have a triangular factor: QR and Cholesky's."""

from typing import Any

from kerngrad.language.function import func
from kerngrad.language.intrinsics import cw_mul, is_large, sqrt, where
from kerngrad.language.library.declare import RealMatrix, RealSquare, builtin
from kerngrad.language.library.decompositions import _direction, _epsilon, _tiny, _turned
from kerngrad.language.library.elimination import upper_inverse
from kerngrad.language.library.linalg import _unit, diag, outer, transpose
from kerngrad.language.library.markers import singular, span
from kerngrad.language.types import bool_, matrix, vector


@builtin
def qr(m: RealMatrix) -> Any:
    """`Q, R` with `m = Q @ R`. Q has orthonormal columns, as many as the lesser extent of m.

    R is upper triangular. A square Q is a rotation, and only then may R have a negative diagonal entry, its
    last.
    """
    # Q does not depend on the scale of a column. At a scale near 1, no square or derivative is out of range.
    units = m[0]
    for k in span(m, len(units)):
        units[k] = _unit(m[:, k])
    q, r, is_deficient = _qr(_with_columns_scaled(m, 1 / units))
    return singular(
        (q, _with_columns_scaled(r, units)),
        is_deficient,
        1,
        "a derivative reaches kg.qr of a matrix with linearly dependent columns, whose Q is not unique",
        "Keep the matrix away from there, or make the result a constant with kg.detach(...).",
        m,
    )


@builtin
def _with_columns_scaled(m: Any, factors: Any) -> Any:
    return cw_mul(m, outer(vector(len(m), m.dtype.scalar)(1), factors))


@builtin
def _qr(m: Any) -> Any:
    """Q and R by Givens rotations, and whether a column that Q follows lies in the span of earlier ones."""
    rows, size = len(m), min(m.shape)
    cosines, sines, q = m.dtype(), m.dtype(), m.dtype()
    is_deficient = False
    for p in span(m, size):
        for other in span(m, p + 1, rows):
            cosines[other, p], sines[other, p] = c, s = _direction(m[p, p], m[other, p], _tiny(m))
            m = _turned(m, p, other, c, s)
            m[other, p] = 0
        is_deficient |= (p < rows - 1) & (m[p, p] <= 8 * rows**0.5 * _epsilon(m))
    for p in span(m, size - 1, -1, -1):
        q[p, p] = 1
        for other in span(m, rows - 1, p, -1):
            q = _turned(q, p, other, cosines[other, p], -sines[other, p])
    return q[:, :size], where(_is_upper(m), m, 0)[:size], is_deficient


@builtin
def _qr_jvp(m: Any, dm: Any) -> Any:
    # A single rotation has no derivative where both of its entries are zero, although Q and R have one.
    q, r, _ = _qr(m)
    size, is_square = len(r), len(r) == len(m)
    leading = r[:, :size]
    if is_square:  # The other columns then fix the last one of Q, so the last pivot may be zero.
        leading[size - 1, size - 1] = 1
    change = dm[:, :size] @ upper_inverse(leading)
    inside = transpose(q) @ change
    below = where(_is_upper(inside), 0, inside)
    spin = below - transpose(below)
    dq = q @ spin if is_square else change + q @ (spin - inside)
    return dq, where(_is_upper(r), transpose(q) @ dm - spin @ r, 0)


@builtin
def cholesky(m: RealSquare) -> Any:
    """The lower triangular L with `m = L @ transpose(L)`. It reads only the lower triangle of m.

    A matrix that is not positive definite gives NaNs, unless its pivots are exactly zero.
    """
    lower = _large_cholesky(m) if is_large(m) else _cholesky(m)
    return singular(
        lower,
        min(diag(lower)) == 0,
        1,
        "a derivative reaches kg.cholesky of a singular matrix",
        "Add a small multiple of kg.identity(n) to it, or make the result a constant with kg.detach(...).",
        m,
    )


@builtin
def _cholesky(m: Any) -> Any:
    lower = m.dtype()
    for c in span(m, len(m)):
        lower[c, c] = pivot = sqrt(_schur(m, lower, c, c))
        for r in span(m, c + 1, len(m)):
            rest = _schur(m, lower, r, c)
            lower[r, c] = rest / where((pivot == 0) & (rest == 0), 1, pivot)
    return lower


@builtin
def _schur(m: Any, lower: Any, r: Any, c: Any) -> Any:
    """What the first c columns of `lower` leave of `m[r, c]`."""
    rest = m[r, c]
    for k in span(m, c):
        rest -= lower[r, k] * lower[c, k]
    return rest


@builtin
def _large_cholesky(m: Any) -> Any:
    return _cholesky(m)


@builtin
def _large_cholesky_jvp(m: Any, dm: Any) -> Any:
    lower, is_upper = _large_cholesky(m), _is_upper(m)
    inverse = upper_inverse(transpose(lower))
    change = transpose(inverse) @ where(is_upper, transpose(dm), dm) @ inverse
    return where(transpose(is_upper), lower @ (where(is_upper, 0, change) + diag(0.5 * diag(change))), 0)


@builtin
def _is_upper(m: Any) -> Any:
    """For each entry of m, whether it lies on or above the diagonal."""
    mask = matrix(m.shape, bool_)()
    for r in span(m, len(m)):
        for c in span(m, m.shape[1]):
            mask[r, c] = r <= c
    return mask


func(_qr).defjvp(_qr_jvp)
func(_large_cholesky).defjvp(_large_cholesky_jvp)
