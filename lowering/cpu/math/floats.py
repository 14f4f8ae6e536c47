"""Building blocks of the math functions: polynomials, the fields of a float, and calls of libm."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kerngrad.dialects import kernel as k
from kerngrad.dialects import machine
from kerngrad.dialects.base import string_attr
from kerngrad.dialects.expr import Expr, Operand, where
from kerngrad.dialects.types import f32, info, like
from kerngrad.lowering.cpu.math.coefficients import Table

_LONGEST_CHAIN = 7
"""The most terms that are evaluated by Horner's rule alone."""


class Format(NamedTuple):
    """The layout of a float."""

    bits: int
    fraction: int
    """The number of bits below the exponent."""
    bias: int

    def encode(self, number: float) -> int:
        """The bits of `number` in this format."""
        return int(np.array(number, f"f{self.bits // 8}").view(f"u{self.bits // 8}"))


_FORMATS = {32: Format(32, 23, 127), 64: Format(64, 52, 1023)}


def format_of(x: Expr) -> Format:
    return _FORMATS[info(x.type).bits]


def numbers(table: Table, x: Expr) -> tuple[float, ...]:
    """The entry of `table` for the type of `x`."""
    return table[info(x.type).bits]


def fma(x: Expr, y: Operand, addend: Operand) -> Expr:
    return x.apply(k.FmaOp, y, addend)


def copysign(magnitude: Expr, sign: Expr) -> Expr:
    return magnitude.apply(k.CopysignOp, sign)


def clamp(x: Expr, low: float, high: float) -> Expr:
    """`x` within the bounds. A NaN stays."""
    return x.apply(k.MaxOp, low).apply(k.MinOp, high)


def to_bits(x: Expr) -> Expr:
    return x.bit_cast(like(x.type, "u"))


def from_bits(bits: Expr) -> Expr:
    return bits.bit_cast(like(bits.type, "f"))


def top_bit(bits: Expr) -> Expr:
    """Whether the highest bit is set, which a SIMD blend tests at no cost."""
    return bits.bit_cast(like(bits.type, "i")) < 0


def _horner(x: Expr, terms: Sequence[Operand]) -> Expr:
    total = x.lift(terms[-1])
    for term in reversed(terms[:-1]):
        total = fma(total, x, term)
    return total


def polynomial(x: Expr, table: Table) -> Expr:
    """The value at `x` of the polynomial whose coefficients are in `table`.

    A long one takes its higher terms in pairs, as in Estrin's scheme, which halves the chain of dependent
    ops. The two lowest terms decide the rounding error, and always follow Horner's rule.
    """
    terms = numbers(table, x)
    if len(terms) <= _LONGEST_CHAIN:
        return _horner(x, terms)
    pairs = [_horner(x, terms[start : start + 2]) for start in range(2, len(terms), 2)]
    return _horner(x, [*terms[:2], _horner(x * x, pairs)])


def odd_polynomial(x: Expr, table: Table) -> Expr:
    """`x + x^3 P(x^2)`. If P(0) is negative, a zero keeps its sign."""
    square = x * x
    # Adding 0 turns a cube of -0 into +0, so that the whole correction is -0 and changes nothing.
    return fma(fma(x, square, 0.0), polynomial(square, table), x)


class Rounded(NamedTuple):
    """A whole number, as a float and as an integer."""

    value: Expr
    bits: Expr
    """The low bits hold the number plus an offset. The high ones are junk, to be shifted out."""


def rounding_shift(x: Expr, offset: int) -> float:
    """The constant that `round_product` adds."""
    return 1.5 * 2.0 ** format_of(x).fraction + offset


def round_product(x: Expr, factor: float, offset: int = 0) -> Rounded:
    """The whole number nearest to `x * factor`, which must be small enough to have a fraction.

    Adding a large constant rounds the fraction away and leaves the integer in the low bits. Unlike a
    conversion, that is quick in both widths on every CPU, and is defined for any input.
    """
    shift = rounding_shift(x, offset)
    shifted = x + shift if factor == 1 else fma(x, factor, shift)
    return Rounded(shifted - shift, to_bits(shifted))


def power_of_two(biased: Expr) -> Expr:
    """The float whose exponent field is the low bits of `biased`."""
    return from_bits(biased << format_of(biased).fraction)


def decompose(x: Expr, subnormal: bool = True) -> tuple[Expr, Expr]:
    """Floats `m` and `e` with `x = m * 2^e` and sqrt(1/2) <= m < sqrt(2), for a positive, finite `x`."""
    form = format_of(x)
    unit = 2.0**form.fraction
    offset = x.lift(unit + form.bias)
    if subnormal:
        tiny = x < 2.0 ** (1 - form.bias)
        x, offset = where(tiny, x * unit, x), where(tiny, offset + form.fraction, offset)
    # Moved up by this much, the fraction carries into the exponent exactly when it reaches sqrt(2).
    least = form.encode(math.sqrt(0.5))
    moved = to_bits(x) + (form.encode(1.0) - least)
    mantissa = from_bits((moved & (1 << form.fraction) - 1) + least)
    return mantissa, from_bits(moved >> form.fraction | form.encode(unit)) - offset


def libm(name: str, x: Expr, *others: Expr) -> Expr:
    """A call of the C library, which SIMD code makes one lane at a time."""
    callee = {"callee": string_attr(name + "f" if x.type is f32 else name)}
    (result,) = x.builder.make(machine.FunctionOp, [e.value for e in (x, *others)], [x.type], callee)
    return Expr(x.builder, result)


def libm_if(rare: Expr, usual: Expr, name: str, *arguments: Expr) -> Expr:
    """`usual`, unless the arguments are of a `rare` kind that is left to the C library."""
    is_rare = rare.apply(k.UnlikelyOp).value
    (result,) = rare.builder.if_(is_rare, lambda: [libm(name, *arguments).value], lambda: [usual.value])
    return Expr(rare.builder, result)
