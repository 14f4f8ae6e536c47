"""sinh, cosh, tanh and its slope."""

import math
from typing import NamedTuple

from kerngrad.dialects import kernel as k
from kerngrad.dialects.expr import Expr, where
from kerngrad.lowering.cpu.math.coefficients import SINH, TANH
from kerngrad.lowering.cpu.math.exponential import exp
from kerngrad.lowering.cpu.math.floats import (
    clamp,
    copysign,
    fma,
    format_of,
    odd_polynomial,
    power_of_two,
    round_product,
)

_STEP = math.log(2) / 2


def _halves(x: Expr) -> tuple[Expr, Expr]:
    """`e^|x| / 2` and `e^-|x| / 2`."""
    rising = exp(abs(x), -1)
    return rising, 0.25 / rising


def sinh(x: Expr) -> Expr:
    """`sinh(x)`: a polynomial for |x| < 1, where the two exponentials would cancel."""
    rising, falling = _halves(x)
    return copysign(where(abs(x) < 1.0, odd_polynomial(x, SINH), rising - falling), x)


def cosh(x: Expr) -> Expr:
    rising, falling = _halves(x)
    return rising + falling


class _Addition(NamedTuple):
    """tanh by the addition theorem, as one quotient for every `x` up to where it is `_flat`.

    With `x = n log(2) / 2 + r`, the first term has the tanh `(2^n - 1) / (2^n + 1)`, and the theorem brings
    in that of `r`. One part of log(2) is enough, since tanh flattens as `n` grows.
    """

    power: Expr
    """2^n."""
    rest: Expr
    """tanh(r)."""
    numerator: Expr
    denominator: Expr


def _flat(x: Expr) -> float:
    """The argument from which tanh rounds to 1."""
    return (format_of(x).fraction + 4) * _STEP


def _addition(x: Expr) -> _Addition:
    x = clamp(x, -_flat(x), _flat(x))
    n = round_product(x, 1 / _STEP, format_of(x).bias)
    rest = odd_polynomial(fma(n.value, -_STEP, x), TANH)
    power = power_of_two(n.bits)
    # For n = 0, this way round gives -0, which leaves the sign of a zero `rest` alone.
    below, above = -(1.0 - power), power + 1.0
    return _Addition(power, rest, fma(above, rest, below), fma(below, rest, above))


def tanh(x: Expr) -> Expr:
    parts = _addition(x)
    return parts.numerator / parts.denominator


def sech_squared(x: Expr) -> Expr:
    """The slope of `tanh`, with which it shares nearly all its work.

    In the difference of the squares of tanh's denominator and numerator, nothing cancels.
    """
    power, rest, _, denominator = _addition(x)
    usual = 4.0 * power * fma(-rest, rest, 1.0) / (denominator * denominator)
    is_flat = (abs(x) > _flat(x)).apply(k.UnlikelyOp).value
    (result,) = x.builder.if_(is_flat, lambda: [exp(-2.0 * abs(x), 2).value], lambda: [usual.value])
    return Expr(x.builder, result)
