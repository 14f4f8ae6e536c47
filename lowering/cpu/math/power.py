"""pow and cbrt."""

import math

from kerngrad.dialects import kernel as k
from kerngrad.dialects.expr import Expr, Operand, where
from kerngrad.dialects.types import f64
from kerngrad.lowering.cpu.math.coefficients import (
    CBRT,
    EXP,
    LN2,
    LONG_LOG,
    SHORT_LN2,
    TWO_THIRDS,
    WIDE_EXP2,
    WIDE_LOG2,
)
from kerngrad.lowering.cpu.math.exponential import saturation, scale
from kerngrad.lowering.cpu.math.floats import (
    clamp,
    copysign,
    decompose,
    fma,
    format_of,
    numbers,
    polynomial,
    power_of_two,
    round_product,
)

Pair = tuple[Expr, Expr]
"""A double-word number, in more than working precision: a float, and a much smaller one to add to it."""


def _fast_two_sum(large: Expr, small: Expr) -> Pair:
    """Dekker's Fast2Sum: the rounded sum, and its rounding error."""
    total = large + small
    return total, (large - total) + small


def _two_product(x: Expr, y: Operand) -> Pair:
    """The rounded product, and its rounding error, which an FMA gives exactly."""
    product = x * y
    return product, fma(x, y, -product)


def _long_log(x: Expr) -> Pair:
    """`log(x)` with ten bits to spare, as `e log(2) + 2 s + 2 s^3 / 3 + ...` for `s = f / (2 + f)`."""
    mantissa, e = decompose(x)
    f, inverse = mantissa - 1.0, 1.0 / (mantissa + 1.0)
    s = f * inverse
    s_low = fma(-s, f, fma(s, -2.0, f)) * inverse

    factor, factor_low = numbers(TWO_THIRDS, x)
    square, square_low = _two_product(s, s)
    cube, cube_low = _two_product(square, s)
    cubic, low = _two_product(cube, factor)
    low = fma(fma(square_low, s, cube_low), factor, low)
    low = fma(s_low + s_low, fma(square, square + 1.0, 1.0), low)  # the series has the slope 2 / (1 - s^2)

    ln2, ln2_low = numbers(SHORT_LN2, x)
    high, first_low = _fast_two_sum(e * ln2, s + s)
    high, second_low = _fast_two_sum(high, cubic)
    low = fma(e, ln2_low, low + (first_low + second_low))
    return _fast_two_sum(high, fma(cube, fma(square, polynomial(square, LONG_LOG), factor_low), low))


def _long_exp(x: Expr, x_low: Expr) -> Expr:
    """`exp(x + x_low)`. Only its last rounding matters, so a result that is a float comes out exactly."""
    limit = saturation(x) * math.log(2)
    x, x_low = clamp(x, -limit, limit), where(abs(x) < limit, x_low, 0.0)
    ln2, ln2_low = numbers(LN2, x)
    n = round_product(x, 1 / ln2, 2 * format_of(x).bias)
    r, r_low = fma(n.value, -ln2, x), fma(n.value, -ln2_low, x_low)
    high, low = _fast_two_sum(x.lift(1.0), r)
    low = fma(r * r, polynomial(r, EXP), low)
    return scale(high + fma(r_low, high + low, low), n.bits)


def _log_or_limit(log: Expr, x: Expr) -> Expr:
    """`log`, unless `x`, which is not negative, is zero, infinite or NaN."""
    return where(x.eq(0.0), -math.inf, where(x < math.inf, log, x))


def _power_in_pairs(x: Expr, y: Expr) -> Expr:
    """`x^y` for f64, in double-word arithmetic. It needs a true FMA."""
    log, log_low = _long_log(x)
    product, product_low = _two_product(y, _log_or_limit(log, x))
    return _long_exp(product, fma(y, log_low, product_low))


def _power_in_f64(x: Expr, y: Expr) -> Expr:
    """`x^y` for f32, computed in f64. That takes half as many ops as pairs, and rounds only once."""
    mantissa, e = decompose(x)
    wide = mantissa.convert(f64)
    s = (wide - 1.0) / (wide + 1.0)
    log = fma(s, polynomial(s * s, WIDE_LOG2), _log_or_limit(e, x).convert(f64))
    product = clamp(log * y.convert(f64), -saturation(x), saturation(x))
    n = round_product(product, 1, format_of(wide).bias)
    r = product - n.value
    return (fma(polynomial(r, WIDE_EXP2), r, 1.0) * power_of_two(n.bits)).convert(x.type)


def pow(x: Expr, y: Expr) -> Expr:
    """`exp(y log|x|)`, with the sign and the special cases of C."""
    # So large an exponent acts like an infinite one, except that its product with log(1) is 0.
    huge = 2.0 ** format_of(x).bias
    magnitude = (_power_in_pairs if x.type is f64 else _power_in_f64)(abs(x), clamp(y, -huge, huge))

    whole = y.apply(k.TruncOp).eq(y)
    odd = whole & (y * 0.5).apply(k.TruncOp).ne(y * 0.5)
    signed = where(odd, copysign(magnitude, x), magnitude)
    undefined = ~whole & (x < 0.0) & (x > -math.inf)
    return where(y.eq(0.0) | x.eq(1.0), 1.0, where(undefined, math.nan, signed))


def cbrt(x: Expr) -> Expr:
    """The cube root: a third of the exponent, and a polynomial guess that Halley's method refines."""
    form = format_of(x)
    mantissa, e = decompose(abs(x))
    third = round_product(e, 1 / 3, form.bias)
    left = round_product(fma(third.value, -3.0, e), 1, form.bias)
    reduced = mantissa * power_of_two(left.bits)
    root = polynomial(reduced, CBRT)
    for _ in range(form.bits // 32):  # each step of Halley's method triples the guess's nine bits
        excess = fma(root * root, root, -reduced)
        root = fma(-root, excess / fma(reduced, 3.0, excess + excess), root)
    return where(x.ne(0.0) & (abs(x) < math.inf), copysign(root * power_of_two(third.bits), x), x)
