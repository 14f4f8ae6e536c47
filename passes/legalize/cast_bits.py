"""Finds the float operations that hide in bit work, so that they keep their derivatives.

There is no list of idioms. The sign bit and the other bits of an integer are each followed
symbolically, as an exclusive-or of the same part of some values. A select, or a mask that is all ones
or all zeros, splits this into cases. If the other bits turn out to be those of one float, the result
is that float with some sign.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Attribute, Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, producer, walk
from kerngrad.dialects.expr import Expr
from kerngrad.dialects.rewriting import Rebuilder, ThreadPass, dce, fresh_body, set_body
from kerngrad.dialects.types import i1, info, is_float, like
from kerngrad.passes.analysis.graph import Graph, merges

Part = frozenset[Value | None] | None
"""The values whose bits are combined by exclusive-or, where None stands for all ones. None if unknown."""
_ZEROS: Part = frozenset()
_ONES: Part = frozenset([None])


class Bits(NamedTuple):
    """The symbolic value of an integer: its sign bit, and all its other bits."""

    sign: Part
    rest: Part


class Cases(NamedTuple):
    """The symbolic value of an integer that has one of two patterns, as `test` decides."""

    test: Value
    """A boolean, or a mask that counts as true unless it is zero."""
    on_true: "Bits | Cases"
    on_false: "Bits | Cases"


BitPattern = Bits | Cases
_MOST_CASES = 64


@dataclass(frozen=True)
class LegalizeCastBits(ThreadPass):
    """Turn a float's round trip through its bits into float ops, where it is one in disguise.

    That covers doing nothing, abs, negation, copysign and selection, however they are spelled.
    Any other cast back stays, for `verify-differentiable` to refuse if a gradient reaches it.

        %a = kernel.bit_cast %x : ui32
        %b = kernel.and %a, %x7fffffff    ->    %y = kernel.abs %x
        %y = kernel.bit_cast %b : f32
    """

    name = "legalize-cast-bits"

    def run(self, func: k.FuncOp) -> None:
        casts = [op for op in walk(func.block) if type(op) is k.BitCastOp]
        if any(is_float(op.output.type) for op in casts) and any(is_float(op.inputs[0].type) for op in casts):
            raiser = _Raiser(func, casts)
            set_body(func, raiser.b, raiser.block(func.block, raiser.b.entry.args))
            dce(func)


def _xor(x: Part, y: Part) -> Part:
    return None if x is None or y is None else x ^ y


def _and(x: Part, y: Part) -> Part:
    return _ZEROS if _ZEROS in (x, y) else y if x in (_ONES, y) else x if y == _ONES else None


def _or(x: Part, y: Part) -> Part:
    return _xor(_and(_xor(x, _ONES), _xor(y, _ONES)), _ONES)


def _add(x: Bits, y: Bits) -> Bits:
    """The bits of a sum. They are known only if there is no carry, which makes it an exclusive-or."""
    return Bits(*map(_xor, x, y)) if _ZEROS in (x.rest, y.rest) else Bits(None, None)


_BINARY: dict[type[Op], Callable[[Bits, Bits], Bits]] = {
    k.XorOp: lambda x, y: Bits(*map(_xor, x, y)),
    k.AndOp: lambda x, y: Bits(*map(_and, x, y)),
    k.OrOp: lambda x, y: Bits(*map(_or, x, y)),
    k.AddOp: _add,
    k.SubOp: lambda x, y: _add(x, y) if y.rest == _ZEROS else Bits(None, None),
}


def _given(pattern: BitPattern, test: Value, holds: bool) -> BitPattern:
    """A pattern, simplified by knowing whether `test` holds."""
    if isinstance(pattern, Bits):
        return pattern
    if pattern.test is test:
        return _given(pattern.on_true if holds else pattern.on_false, test, holds)
    return Cases(pattern.test, _given(pattern.on_true, test, holds), _given(pattern.on_false, test, holds))


def _combine(rule: Callable[[Bits, Bits], Bits], x: BitPattern, y: BitPattern) -> BitPattern:
    """Apply a binary `rule` to two patterns, case by case."""
    split = x if isinstance(x, Cases) else y
    if isinstance(split, Cases):
        sides = (_combine(rule, _given(x, split.test, v), _given(y, split.test, v)) for v in (True, False))
        return Cases(split.test, *sides)
    assert isinstance(x, Bits) and isinstance(y, Bits)
    return rule(x, y)


def _size(pattern: BitPattern) -> int:
    return 1 if isinstance(pattern, Bits) else _size(pattern.on_true) + _size(pattern.on_false)


def _opaque(value: Value) -> Bits:
    """The pattern of a value about whose bits nothing is known."""
    return Bits(frozenset([value]), frozenset([value]))


class _Raiser(Rebuilder):
    """Copies a kernel, and works out the pattern of each new integer that holds a float's bits."""

    def __init__(self, func: k.FuncOp, casts: Sequence[Op]) -> None:
        super().__init__(fresh_body(func), {})
        self.patterns: dict[Value, BitPattern] = {}
        graph = Graph()
        for op in walk(func.block):
            graph.link_merges(op)
            if isinstance(op, k.ElementwiseOp) and info(op.output.type).kind in "iu":
                graph.link([operand for operand in op.inputs if not is_float(operand.type)], op.outputs)
        from_floats = graph.downstream(op.output for op in casts if is_float(op.inputs[0].type))
        self.cast_back: dict[Hashable, LocationAttr] = {}
        """For each integer on a round trip from a float, the location of the cast back."""
        for op in casts:
            if is_float(op.output.type):
                self.cast_back |= dict.fromkeys(graph.upstream(op.inputs) & from_floats, op.location)

    def op(self, op: Op) -> Sequence[Value]:
        if type(op) is k.BitCastOp and is_float(op.output.type) and not is_float(op.operand.type):
            return [self.as_float(self.values[op.operand], op.output.type)]
        if op.regions and type(op) is not k.FunctionOp:
            return self.carry_as_floats(op)
        results = super().op(op)
        if isinstance(op, k.ElementwiseOp) and info(op.output.type).kind in "iu":
            self.learn(results[0])
        return results

    def carry_as_floats(self, op: Op) -> Sequence[Value]:
        """Copy an `if` or a loop so that bits enter and leave its regions as floats."""
        b, (control, *initial) = self.b, self.new(op.inputs)
        ends = [
            self.cast_back.get(targets[0], self.cast_back.get(targets[-1]))
            if info(targets[0].type).bits >= 32
            else None
            for _, targets in merges(op)
        ]

        def enter(values: Sequence[Value]) -> list[Value]:
            floats = list(values)
            for slot, end in enumerate(ends):
                if end is not None:
                    here, b.location = b.location, end
                    floats[slot] = self.as_float(values[slot], like(values[slot].type, "f"))
                    b.location = here
            return floats

        def leave(values: Sequence[Value]) -> list[Value]:
            return [
                self.learn(b.bit_cast(new, old.type)) for new, old in zip(values, op.outputs, strict=True)
            ]

        def trip(body: Block, counter: Value, carried: Sequence[Value]) -> list[Value]:
            go, *following = self.block(body, [counter, *leave(carried)])
            return [go, *enter(following)]

        if type(op) is k.IfOp:
            then, otherwise = op.blocks
            return leave(
                b.if_(control, lambda: enter(self.block(then)), lambda: enter(self.block(otherwise)))
            )
        return leave(b.loop(control, enter(initial), lambda i, rest: trip(op.regions[0].block, i, rest)))

    def pattern(self, value: Value) -> BitPattern:
        """The bit pattern of a new integer, which is opaque if nothing has been learned of it."""
        if (number := k.constant_value(value)) is None:
            return self.patterns.get(value) or _opaque(value)
        rest = (1 << info(value.type).bits - 1) - 1
        known = {0: _ZEROS, rest: _ONES}.get(int(number) & rest, frozenset([value]))
        return Bits(_ONES if int(number) & rest + 1 else _ZEROS, known)

    def learn(self, value: Value) -> Value:
        """Record the bit pattern of a new integer, unless it has too many cases, and give the value back."""
        op = producer(value)
        if (
            op
            and info(value.type).kind in "iu"
            and (pattern := self.derive(op))
            and _size(pattern) <= _MOST_CASES
        ):
            self.patterns[value] = pattern
        return value

    def derive(self, op: Op) -> BitPattern | None:
        """The bit pattern of an op's result, from those of its operands, or None if it is not known."""
        kind, operands = type(op), op.inputs
        if not isinstance(op, k.ElementwiseOp):
            return None
        facts, source, amount = info(op.output.type), producer(operands[0]), k.constant_value(operands[-1])
        mask = Cases(op.output, Bits(_ONES, _ONES), Bits(_ZEROS, _ZEROS))
        if kind is k.BitCastOp:
            return _opaque(operands[0])
        if kind is k.ConvertOp and info(operands[0].type)[:2] in (("i", facts.bits), ("u", facts.bits)):
            return self.pattern(operands[0])
        if kind is k.SelectOp:
            return Cases(operands[0], self.pattern(operands[1]), self.pattern(operands[2]))
        if kind is k.NotOp:
            return _combine(_BINARY[k.XorOp], self.pattern(operands[0]), mask.on_true)
        if _is_mask(op):
            return mask
        if kind is k.ShlOp and amount == facts.bits - 1:
            return Bits(None, _ZEROS)
        clears_top = kind is k.ShrOp and facts.kind == "u" and amount == 1
        if clears_top and type(source) is k.ShlOp and k.constant_value(source.rhs) == 1:
            return _combine(_BINARY[k.AndOp], self.pattern(source.lhs), Bits(_ZEROS, _ONES))
        return _combine(_BINARY[kind], *map(self.pattern, operands)) if kind in _BINARY else None

    def as_float(self, bits: Value, type: Attribute) -> Value:
        """A float with the same bits, by way of float ops where it can be."""
        b = self.b

        def single(part: Part) -> Expr | None:
            atoms = list(part or ())
            return Expr(b, b.bit_cast(atoms[0], type)) if len(atoms) == 1 and atoms[0] else None

        def build(pattern: BitPattern) -> Expr:
            if isinstance(pattern, Cases):
                return Expr(
                    b,
                    b.select(
                        b.convert(pattern.test, like(pattern.test.type, "b")),
                        *(build(side).value for side in pattern[1:]),
                    ),
                )
            plain = Expr(b, b.bit_cast(bits, type))
            x = single(pattern.rest)
            if pattern.rest in (_ZEROS, _ONES):
                x = Expr(b, b.constant(0 if pattern.rest == _ZEROS else -1, bits.type)).bit_cast(type)
            if x is None:
                return plain
            if pattern.sign in (_ZEROS, _ONES):
                return abs(x) if pattern.sign == _ZEROS else -abs(x)
            if pattern.sign == pattern.rest:
                return x
            if pattern.sign == _xor(pattern.rest, _ONES):
                return -x
            sign = single(pattern.sign)
            return x.apply(k.CopysignOp, plain if sign is None else sign)

        return build(self.pattern(bits)).value


def _is_mask(op: k.ElementwiseOp) -> bool:
    """Whether the result is all ones or all zeros: a spread sign bit, `-int(c)` or `int(c) - 1`."""

    def is_flag(value: Value) -> bool:
        source = producer(value)
        return type(source) is k.ConvertOp and (source.operand.type is i1 or is_flag(source.operand))

    facts, first, last = info(op.output.type), *map(k.constant_value, (op.inputs[0], op.inputs[-1]))
    if type(op) is k.SubOp:
        return (first == 0 and is_flag(op.rhs)) or (last == 1 and is_flag(op.lhs))
    if type(op) is k.ShrOp:
        return facts.kind == "i" and last == facts.bits - 1
    return type(op) is k.NegOp and is_flag(op.operand)
