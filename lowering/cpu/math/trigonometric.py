"""sin, cos and tan. For one argument they build equal ops, so CSE shares nearly all the work."""

import math

from kerngrad.dialects.expr import Expr, where
from kerngrad.lowering.cpu.math.coefficients import COS, LONG_HALF_PI, SIN
from kerngrad.lowering.cpu.math.floats import (
    fma,
    format_of,
    from_bits,
    libm_if,
    numbers,
    odd_polynomial,
    polynomial,
    round_product,
    to_bits,
    top_bit,
)

_LARGEST = {32: 2.0**17, 64: 2.0**40}
"""The largest argument for each width. Beyond it, three parts of pi / 2 are too few, and libm takes over."""


def _reduce(x: Expr) -> tuple[Expr, Expr, Expr]:
    """Cody-Waite range reduction to `x = n pi / 2 + r`, which needs a true FMA.

    It gives the low bits of `n`, then sin(r) and cos(r).
    """
    n = round_product(x, 2 / math.pi)
    r = x
    for part in numbers(LONG_HALF_PI, x):  # all positive, or -0 would become +0
        r = fma(n.value, -part, r)
    square = r * r
    return n.bits, odd_polynomial(r, SIN), fma(fma(polynomial(square, COS), square, -0.5), square, 1.0)


def _is_odd(quadrant: Expr) -> Expr:
    return top_bit(quadrant << format_of(quadrant).bits - 1)


def _negate_in_lower_half(y: Expr, quadrant: Expr) -> Expr:
    """`-y` in quadrants 2 and 3, and otherwise `y`."""
    bits = format_of(y).bits
    return from_bits(to_bits(y) ^ (quadrant << bits - 2) & (1 << bits - 1))


def _unless_huge(y: Expr, name: str, x: Expr) -> Expr:
    """`y`, or libm's function `name` of `x` if `x` is too large for the range reduction."""
    return libm_if(abs(x) > _LARGEST[format_of(x).bits], y, name, x)


def sin(x: Expr) -> Expr:
    quadrant, sine, cosine = _reduce(x)
    return _unless_huge(_negate_in_lower_half(where(_is_odd(quadrant), cosine, sine), quadrant), "sin", x)


def cos(x: Expr) -> Expr:
    quadrant, sine, cosine = _reduce(x)
    return _unless_huge(_negate_in_lower_half(where(_is_odd(quadrant), sine, cosine), quadrant + 1), "cos", x)


def tan(x: Expr) -> Expr:
    quadrant, sine, cosine = _reduce(x)
    odd = _is_odd(quadrant)
    return _unless_huge(where(odd, -cosine, sine) / where(odd, sine, cosine), "tan", x)
