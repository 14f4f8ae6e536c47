"""asin, acos, atan and atan2."""

from kerngrad.dialects import kernel as k
from kerngrad.dialects.expr import Expr, where
from kerngrad.lowering.cpu.math.coefficients import ASIN, ATAN, HALF_PI
from kerngrad.lowering.cpu.math.floats import (
    copysign,
    fma,
    numbers,
    odd_polynomial,
    polynomial,
    to_bits,
    top_bit,
)


def _reduce_arcsine(x: Expr) -> tuple[Expr, Expr, Expr]:
    """Range reduction: whether |x| > 1/2, and two parts whose sum is acos(|x|) if so, or else asin(x).

    The first case uses acos(a) = 2 asin(sqrt((1 - a) / 2)), whose root gives the NaN for |x| > 1.
    """
    steep = abs(x) > 0.5
    square = where(steep, fma(abs(x), -0.5, 0.5), x * x)
    head = where(steep, square.apply(k.SqrtOp) * 2.0, x)
    return steep, head, head * square * polynomial(square, ASIN)


def _right_angles_less(count: int, head: Expr, tail: Expr) -> Expr:
    """`count * pi / 2 - (head + tail)`."""
    high, low = numbers(HALF_PI, head)
    return (count * high - head) + (count * low - tail)


def asin(x: Expr) -> Expr:
    steep, head, tail = _reduce_arcsine(x)
    return where(steep, copysign(_right_angles_less(1, head, tail), x), head + tail)


def acos(x: Expr) -> Expr:
    steep, head, tail = _reduce_arcsine(x)
    outer = where(x < 0.0, _right_angles_less(2, head, tail), head + tail)
    return where(steep, outer, _right_angles_less(1, head, tail))


def atan(x: Expr) -> Expr:
    """`atan(x)`, reduced to |x| <= 1 by `atan(x) = pi / 2 - atan(1 / x)`."""
    high, low = numbers(HALF_PI, x)
    steep = abs(x) > 1.0
    angle = odd_polynomial(where(steep, 1.0 / abs(x), abs(x)), ATAN)
    return copysign(where(steep, high - (angle - low), angle), x)


def atan2(y: Expr, x: Expr) -> Expr:
    """`atan2(y, x)`, reduced to the first octant."""
    high, low = numbers(HALF_PI, x)
    steep, behind = abs(y) > abs(x), top_bit(to_bits(x))
    short, long = where(steep, abs(x), abs(y)), where(steep, abs(y), abs(x))
    # Two zeros lie on the x axis, and two infinities on a diagonal.
    ratio = where(short.eq(long), where(long.eq(0.0), long, 1.0), short / long)
    angle = odd_polynomial(ratio, ATAN)
    right_angles = where(steep, 1.0, where(behind, 2.0, x.lift(0.0)))
    turn = fma(right_angles, low, where(steep ^ behind, -angle, angle))
    return copysign(fma(right_angles, high, turn), y)
