"""exp, exp2 and expm1. Each splits its result into a power of two and a factor near 1."""

import math

from kerngrad.dialects import machine
from kerngrad.dialects.expr import Expr, where
from kerngrad.dialects.types import i32
from kerngrad.lowering.cpu.math.coefficients import EXP, EXP2, SHORT_LN2
from kerngrad.lowering.cpu.math.floats import (
    Rounded,
    clamp,
    fma,
    format_of,
    numbers,
    polynomial,
    power_of_two,
    round_product,
    rounding_shift,
)

_LN2 = math.log(2)


def saturation(x: Expr) -> int:
    """An exponent whose power of two is well past overflow, or underflow if negated, but fits `scale`."""
    return 2 * (format_of(x).bias - 4)


def scale(y: Expr, twice_biased: Expr) -> Expr:
    """`y * 2^n`, given `n` plus twice the bias. Two factors reach infinity and the subnormals."""
    half = twice_biased >> 1
    return y * power_of_two(half) * power_of_two(twice_biased - half)


def _reduce(x: Expr, offset: int) -> tuple[Rounded, Expr]:
    """Cody-Waite range reduction: `n` and `r` with `x = n log(2) + r`. `offset` is added to `n.bits`."""
    high, low = numbers(SHORT_LN2, x)
    n = round_product(x, 1 / _LN2, offset)
    return n, fma(n.value, -low, fma(n.value, -high, x))


def _exp_near_zero(r: Expr) -> Expr:
    """`e^r` for a reduced argument, by a minimax polynomial."""
    return fma(fma(polynomial(r, EXP), r, 1.0), r, 1.0)


def exp(x: Expr, exponent: int = 0) -> Expr:
    """`e^x * 2^exponent`, which overflows only if the product does."""
    limit = saturation(x) * _LN2
    n, r = _reduce(clamp(x, -limit, limit), 2 * format_of(x).bias + exponent)
    return scale(_exp_near_zero(r), n.bits)


def exp_by_ldexp(x: Expr) -> Expr:
    """`exp` of an f32, with the same bits, for a CPU that scales by a power of two in one instruction."""
    limit, offset = saturation(x) * _LN2, 2 * format_of(x).bias
    n, r = _reduce(clamp(x, -limit, limit), offset)
    exponent = n.bits.bit_cast(i32) - format_of(x).encode(rounding_shift(x, offset))
    return Expr(
        x.builder, x.builder.op(machine.LdexpOp, _exp_near_zero(r).value, exponent.value, type=x.type)
    )


def moderate_exp(x: Expr) -> Expr:
    """`e^x`, where that is known to be far from overflow and underflow."""
    n, r = _reduce(x, format_of(x).bias)
    return _exp_near_zero(r) * power_of_two(n.bits)


def exp2(x: Expr) -> Expr:
    """`2^x`, from a polynomial in the distance of `x` to the nearest whole number."""
    x = clamp(x, -saturation(x), saturation(x))
    n = round_product(x, 1, 2 * format_of(x).bias)
    r = x - n.value
    return scale(fma(polynomial(r, EXP2), r, 1.0), n.bits)


def expm1(x: Expr) -> Expr:
    """`e^x - 1`, without the cancellation near 0."""
    form = format_of(x)
    n, r = _reduce(clamp(x, -2 * form.fraction, (form.bias + 1.25) * _LN2), form.bias - 1)
    # 2^n (e^r - 1) + (2^n - 1), computed at half size since 2^n may overflow where the result does not.
    half = power_of_two(n.bits)
    y = fma(fma(r * r, polynomial(r, EXP), r), half, half - 0.5) * 2.0
    return where(abs(x) < 2.0 ** -(form.fraction + 2), x, y)
