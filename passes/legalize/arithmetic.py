"""Python's division and saturating conversions, in terms of what machines do."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from kerngrad.dialects import kernel as k
from kerngrad.dialects import machine
from kerngrad.dialects.base import Value
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.expr import Expr, where
from kerngrad.dialects.interfaces import (
    LOWERED,
    Stages,
)
from kerngrad.dialects.rewriting import KernelPass, formula, rewrite
from kerngrad.dialects.types import info, is_float, like


@dataclass(frozen=True)
class LegalizeArithmetic(KernelPass):
    """Expand floordiv, mod and float-to-integer conversions into machine arithmetic.

    Machines divide toward zero, and trap on some divisors. What this pass gives is safe for any operands,
    since a SIMD lane that is masked off computes on junk. Float division comes to rest on `kernel.fmod`.

        %r = kernel.mod %x, %eight : i32    ->    %r = kernel.and %x, %seven : i32
    """

    name = "legalize-arithmetic"
    STAGES: ClassVar[Stages] = LOWERED

    def run(self, func: k.FuncOp) -> None:
        rewrite(func, {k.FloorDivOp: formula(_floordiv), k.ModOp: formula(_mod), k.ConvertOp: _convert})


def _floordiv(x: Expr, y: Expr) -> Expr:
    """Python's `x // y`, which rounds down, in terms of a division that truncates and never traps."""
    if is_float(x.type):
        return _float_floordiv(x, y)
    if (exponent := _exponent(y)) is not None:
        return x >> exponent
    kind, bits, _ = info(x.type)
    if kind == "u":
        return x.apply(machine.QuotientOp, y.apply(k.MaxOp, 1))
    if (k.constant_value(y.value) or 0) > 0:
        # For a negative x, x // y is ~(~x // y), and ~x is not negative.
        sign, unsigned = x >> bits - 1, like(x.type, "u")
        quotient = (x ^ sign).convert(unsigned).apply(machine.QuotientOp, y.convert(unsigned))
        return quotient.convert(x.type) ^ sign
    # Dividing the least integer by -1 would trap, as would dividing by 0.
    quotient = where(y.eq(-1), -x, x.apply(machine.QuotientOp, where(y.eq(0) | y.eq(-1), 1, y)))
    remainder = x - quotient * y
    return quotient - (remainder.ne(0) & ((remainder ^ y) < 0)).convert(x.type)


def _mod(x: Expr, y: Expr) -> Expr:
    """Python's `x % y`, which has the sign of `y`."""
    if is_float(x.type):
        remainder = x.apply(k.FmodOp, y)
        moved = where(_signs_differ(remainder, y), remainder + y, remainder)
        return where(remainder.eq(0), y.lift(0).apply(k.CopysignOp, y), moved)
    if _exponent(y) is not None:
        return x & (y - 1)
    if k.constant_value(y.value) is not None or info(x.type).kind == "u" or info(x.type).lanes:
        return x - _floordiv(x, y) * y
    # An index that wraps around is seldom more than one period out, and a division is slow.
    wrapped = where(x < 0, x + y, where(x < y, x, x - y))
    far = (wrapped < 0) | (wrapped >= y)
    (result,) = x.builder.if_(far.value, lambda: [(x - _floordiv(x, y) * y).value], lambda: [wrapped.value])
    return Expr(x.builder, result)


def _exponent(y: Expr) -> int | None:
    """The n for which `y` is the constant 2**n, if there is one."""
    number = k.constant_value(y.value)
    is_power = isinstance(number, int) and number > 0 and number.bit_count() == 1
    return int(number or 0).bit_length() - 1 if is_power else None


def _signs_differ(remainder: Expr, y: Expr) -> Expr:
    return (remainder < 0) ^ (y < 0)


def _float_floordiv(x: Expr, y: Expr) -> Expr:
    """The quotient that goes with `_mod`. `floor(x / y)` would not: 1 // 0.1 is 9."""
    remainder, ratio = x.apply(k.FmodOp, y), x / y
    near = (x - remainder) / y
    near = where(remainder.ne(0) & _signs_differ(remainder, y), near - 1, near)
    whole = near.apply(k.FloorOp)
    whole = where(near - whole > 0.5, whole + 1, whole)
    return where(y.eq(0), ratio, where(near.eq(0), y.lift(0).apply(k.CopysignOp, ratio), whole))


def _convert(b: Builder, op: k.ConvertOp) -> Sequence[Value] | None:
    """Expand a float-to-integer conversion so that it saturates, by selects.

    LLVM has an intrinsic for that, but on x86 it works one lane at a time.
    """
    x, target = Expr(b, op.inputs[0]), op.output.type
    if not is_float(x.type) or info(target).kind not in "iu":
        return None
    low, high = info(target).bounds
    whole = Expr(b, b.op(machine.ToIntOp, x.apply(k.MaxOp, low).value, type=target))
    # Unlike `high`, `high + 1` is a power of two, which a float holds exactly.
    return [where(x < high + 1, whole, where(x.eq(x), whole.lift(high), 0)).value]
