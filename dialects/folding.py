"""Constant folding and algebraic identities, which the builder applies to each op that it adds.

Each keeps every bit of a result, NaN, infinity and the sign of zero included. That is what lets an
adjoint, which is simplified apart from its primal, retake the same branches. For the same reason
functions like `sin` are not folded: Python's need not round as the target's do.
"""

import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from xdsl.ir import Attribute

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, producer
from kerngrad.dialects.kernel import Number, constant_value
from kerngrad.dialects.types import NumberInfo, info, is_float, scalar_name, with_lanes


class OpFactory(Protocol):
    """What a fold needs of the builder, to make the simpler value."""

    def constant(self, number: Number, type: Attribute) -> Value: ...

    def op(self, op: type[k.ElementwiseOp], *operands: Value) -> Value: ...

    def select(self, condition: Value, *choices: Value) -> Value: ...

    def convert(self, value: Value, type: Attribute) -> Value: ...


def fit(number: Number, type: Attribute) -> Number:
    """The value that `number` takes in `type`: a float is rounded, and an integer wraps."""
    facts = info(type)
    if facts.kind == "b":
        return int(number != 0)
    if facts.kind != "f":
        low, high = facts.bounds
        return (int(number) - low) % (high - low + 1) + low
    if facts.bits == 64:
        return float(number)
    try:
        return float(struct.unpack("f", struct.pack("f", number))[0])
    except OverflowError:
        return math.copysign(math.inf, number)


def _convert(number: Number, source: NumberInfo, target: NumberInfo) -> Number | None:
    """Fold a `kernel.convert` of a constant, or give None if Python might round it differently."""
    if source.kind == "f" and target.kind in "iu":
        low, high = target.bounds
        return 0 if math.isnan(number) else int(max(low, min(number, high)))
    # A wide integer would be rounded twice on its way to f32.
    return None if target.kind == "f" and source.kind != "f" and abs(number) > 2**53 else number


def _bit_cast(number: Number, source: Attribute, target: Attribute) -> Number | None:
    """Fold a `kernel.bit_cast` of a constant, or give None if a NaN is involved."""

    def dtype(type: Attribute) -> str:
        return f"{info(type).kind}{info(type).size}"

    if scalar_name(source) == "bool":
        return number
    result: Number = np.array(number, dtype(source)).view(dtype(target)).item()
    return None if math.isnan(number) or math.isnan(result) else result  # Python loses a NaN's payload


_EVALUATE: dict[type[Op], Callable[..., Any]] = {
    k.AddOp: operator.add,
    k.SubOp: operator.sub,
    k.MulOp: operator.mul,
    k.DivOp: lambda x, y: x / y if y else None,
    k.FloorDivOp: lambda x, y: x // y if y and isinstance(x, int) else None,
    k.ModOp: lambda x, y: x % y if y and isinstance(x, int) else None,
    k.NegOp: operator.neg,
    k.AbsOp: abs,
    k.MinOp: min,
    k.MaxOp: max,
    k.SqrtOp: lambda x: math.sqrt(x) if x >= 0 else None,
    k.DetachOp: lambda x: x,
    k.AndOp: operator.and_,
    k.OrOp: operator.or_,
    k.XorOp: operator.xor,
    k.ShlOp: lambda x, y: x << y if 0 <= y < 64 else 0,
    k.ShrOp: lambda x, y: x >> (y if 0 <= y < 64 else 64),
    k.EqOp: operator.eq,
    k.NeOp: operator.ne,
    k.LtOp: operator.lt,
    k.LeOp: operator.le,
    k.InRangeOp: lambda x, y: 0 <= x < y,
    k.UnlikelyOp: bool,
    k.IsNanOp: math.isnan,
    k.IsInfOp: math.isinf,
    k.IsFiniteOp: math.isfinite,
}
"""How to evaluate each op on constants. A result of None leaves the op unfolded."""


def fold(b: OpFactory, op: type[Op], operands: Sequence[Value], type: Attribute) -> Value | None:
    """A simpler value equal to `op` on `operands`, if there is one."""
    numbers = [constant_value(operand) for operand in operands]
    if None not in numbers and (result := _evaluate(op, operands[0].type, numbers, type)) is not None:
        return b.constant(result, type)
    rule = _IDENTITIES.get(op)
    return rule(b, type, *operands, *numbers) if rule else None


def _evaluate(op: type[Op], source: Attribute, numbers: list[Any], target: Attribute) -> Number | None:
    if op is k.ConvertOp:
        return _convert(numbers[0], info(source), info(target))
    if op is k.BitCastOp:
        return _bit_cast(numbers[0], with_lanes(source, 0), target)
    if op is k.NotOp:
        return int(not numbers[0] if info(source).kind == "b" else ~numbers[0])
    return _EVALUATE[op](*numbers) if op in _EVALUATE else None


Known = Number | None
"""The value of an operand if it is a constant, and otherwise None."""


def _operand_of(value: Value, op: type[Op]) -> Value | None:
    """The first operand of the op that defines `value`, if that op is of the class `op`."""
    source = producer(value)
    return source.inputs[0] if type(source) is op else None


def _is_neutral(number: Known, sign: float) -> bool:
    """Whether `number` is an integer 0, or the float zero of this sign."""
    return number == 0 and (isinstance(number, int) or math.copysign(1.0, number) == sign)


def _add(b: OpFactory, type: Attribute, x: Value, y: Value, cx: Known, cy: Known) -> Value | None:
    return x if _is_neutral(cy, -1.0) else None


def _sub(b: OpFactory, type: Attribute, x: Value, y: Value, cx: Known, cy: Known) -> Value | None:
    if x is y and not is_float(type):
        return b.constant(0, type)
    return x if _is_neutral(cy, 1.0) else None


def _mul(b: OpFactory, type: Attribute, x: Value, y: Value, cx: Known, cy: Known) -> Value | None:
    return x if cy == 1 else y if cy == 0 and not is_float(type) else None


def _div(b: OpFactory, type: Attribute, x: Value, y: Value, cx: Known, cy: Known) -> Value | None:
    """Strength reduction: a division by a power of two is a multiplication by its exact inverse."""
    if cy and abs(math.frexp(cy)[0]) == 0.5 and 2.0**-100 < abs(cy) < 2.0**100:
        return b.op(k.MulOp, x, b.constant(1 / cy, type))
    return None


def _scale(b: OpFactory, type: Attribute, d: Value, slope: Value, cd: Known, cs: Known) -> Value | None:
    """Simplify a `kernel.scale` whose derivative is a constant, or whose slope is 1."""
    if cd is not None:
        return b.op(k.MulOp, slope, d) if cd else d
    return d if cs == 1 else None


def _pair(b: OpFactory, type: Attribute, x: Value, y: Value, cx: Known, cy: Known) -> Value | None:
    """Simplify a `kernel.pair` with a constant factor, to zero or to a `kernel.scale`."""
    constant, other, number = (y, x, cy) if cx is None else (x, y, cx)
    return None if number is None else b.op(k.ScaleOp, other, constant) if number else constant


def _idempotent(op: type[Op]) -> Callable[..., Value | None]:
    """The rule that `op(op(x, y), y)` is `op(x, y)`."""

    def rule(b: OpFactory, type: Attribute, x: Value, y: Value, cx: Known, cy: Known) -> Value | None:
        source = producer(x)
        return x if isinstance(source, op) and source.inputs[1] is y else None

    return rule


def _unsplit(op: type[k.ElementwiseOp]) -> Callable[..., Value | None]:
    """The rule that makes a split min or max the plain `op`, if its share is 1 or both sides are constant."""

    def rule(b: OpFactory, type: Attribute, x: Value, y: Value, share: Value, *known: Known) -> Value | None:
        return b.op(op, x, y) if known[2] == 1 or None not in known[:2] else None

    return rule


def _all_ones(type: Attribute) -> Number:
    return fit(-1, type)


def _and(b: OpFactory, type: Attribute, x: Value, y: Value, cx: Known, cy: Known) -> Value | None:
    return y if cy == 0 else x if x is y or cy == _all_ones(type) else None


def _or(b: OpFactory, type: Attribute, x: Value, y: Value, cx: Known, cy: Known) -> Value | None:
    return y if cy == _all_ones(type) else x if x is y or cy == 0 else None


def _right_zero(b: OpFactory, type: Attribute, x: Value, y: Value, cx: Known, cy: Known) -> Value | None:
    """The identity `op(x, 0) = x`, for xor and the shifts."""
    return x if cy == 0 else None


def _select(
    b: OpFactory, type: Attribute, c: Value, x: Value, y: Value, cc: Known, cx: Known, cy: Known
) -> Value | None:
    """Fold a select on a constant or a negated condition, and turn one of booleans into logic."""
    if cc is not None or x is y:
        return y if cc == 0 else x
    if opposite := _operand_of(c, k.NotOp):
        return b.select(opposite, y, x)
    if c.type is not type:
        return None
    if cx is not None:
        return b.op(k.OrOp, c, y) if cx else b.op(k.AndOp, b.op(k.NotOp, c), y)
    if cy is not None:
        return b.op(k.OrOp, b.op(k.NotOp, c), x) if cy else b.op(k.AndOp, c, x)
    return None


def _convert_identities(b: OpFactory, type: Attribute, x: Value, cx: Known) -> Value | None:
    """Drop a conversion that changes nothing or undoes a widening. Fold one of a select of constants."""
    if x.type is type:
        return x
    source = producer(x)
    if isinstance(source, k.SelectOp):
        condition, *choices = source.inputs
        if all(constant_value(choice) is not None for choice in choices):
            return b.select(condition, *(b.convert(choice, type) for choice in choices))
    if (inner := _operand_of(x, k.ConvertOp)) and inner.type is type:
        there, back = info(x.type), info(type)
        if there.bits >= back.bits and (there.kind == "f") == (back.kind == "f"):
            return inner
    return None


def _bit_cast_identities(b: OpFactory, type: Attribute, x: Value, cx: Known) -> Value | None:
    # A float's round trip is left to legalize-cast-bits, which decides what keeps its derivative.
    return b.convert(x, type) if is_float(x.type) == is_float(type) else None


_IDENTITIES: dict[type[Op], Callable[..., Value | None]] = {
    k.AddOp: _add,
    k.SubOp: _sub,
    k.MulOp: _mul,
    k.DivOp: _div,
    k.ScaleOp: _scale,
    k.PairOp: _pair,
    k.MinOp: _idempotent(k.MinOp),
    k.MaxOp: _idempotent(k.MaxOp),
    k.SplitMinOp: _unsplit(k.MinOp),
    k.SplitMaxOp: _unsplit(k.MaxOp),
    k.AndOp: _and,
    k.OrOp: _or,
    k.XorOp: _right_zero,
    k.ShlOp: _right_zero,
    k.ShrOp: _right_zero,
    k.NegOp: lambda b, type, x, cx: _operand_of(x, k.NegOp),
    k.NotOp: lambda b, type, x, cx: _operand_of(x, k.NotOp),
    k.SelectOp: _select,
    k.ConvertOp: _convert_identities,
    k.BitCastOp: _bit_cast_identities,
}
"""The identities of each op. A rule takes the builder, the result type, the operands and their `Known`s."""
