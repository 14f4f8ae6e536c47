"""Products of sizes that are used as floats, as in `1.0 / n**3`, which must not wrap on the way."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import cast

from xdsl.ir import Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, walk
from kerngrad.dialects.rewriting import Rebuilder, ThreadPass, fresh_body, set_body
from kerngrad.dialects.types import f64, i32, i64, is_float
from kerngrad.passes.analysis.graph import Graph, merges

_ARITHMETIC = (
    k.AddOp,
    k.SubOp,
    k.MulOp,
    k.NegOp,
    k.FloorDivOp,
    k.AbsOp,
    k.MinOp,
    k.MaxOp,
    k.SelectOp,
    k.ConvertOp,
)
"""The ops that mean the same on whole floats as on integers that do not wrap."""
_MIXING = (k.AndOp, k.OrOp, k.XorOp, k.ShlOp, k.ShrOp, k.BitCastOp)
_LARGEST_FACTOR = 2**20
"""A constant factor beyond this is the multiplier of a hash."""


@dataclass(frozen=True)
class WidenProducts(ThreadPass):
    """Compute a product of extents and integer arguments in f64, where it is converted to a float.

    The integer arithmetic stays for its other uses, and wraps. So does a hash: whatever has passed through a
    bit operation or a large multiplier.

                                           %w = kernel.convert %n : f64
        %p = kernel.mul %n, %n       ->    %p = kernel.mul %w, %w
        %x = kernel.convert %p : f32       %x = kernel.convert %p : f32
    """

    name = "widen-products"

    def run(self, func: k.FuncOp) -> None:
        for each in (func, *func.rules):
            if widened := _to_widen(each):
                widener = _Widener(each, widened)
                set_body(each, widener.b, widener.block(each.block, widener.b.entry.args))


def _is_signed(value: Value) -> bool:
    return value.type is i32 or value.type is i64


def _is_constant(value: Value) -> bool:
    return k.constant_value(value) is not None


def _numbers(op: Op) -> Sequence[Value]:
    """The operands of an op, without the condition of a select."""
    return op.inputs[1:] if type(op) is k.SelectOp else op.inputs


def _to_widen(func: k.FuncOp) -> set[Hashable]:
    """The conversions to floats that take a product of sizes, and the integers from that product on."""
    body = list(walk(func.block))
    conversions = [
        op for op in body if type(op) is k.ConvertOp and is_float(op.output.type) and _is_signed(op.inputs[0])
    ]
    if not conversions:
        return set()
    graph, multiplications = Graph(), []
    sizes: list[Value] = [*func.block.args]
    data: list[Value] = []
    mixed: list[Value] = []
    for op in body:
        if op.regions:
            graph.link_merges(op)
            data += op.block.args[:1] if type(op) is k.LoopOp else ()
            data += op.block.args if type(op) is k.FunctionOp else ()
        elif isinstance(op, _ARITHMETIC) and all(map(_is_signed, (*_numbers(op), op.output))):
            graph.link(_numbers(op), op.outputs)
            multiplications += [op] * (type(op) is k.MulOp)
        elif isinstance(op, k.DimOp | k.LaunchDimOp) or (type(op) is k.LoadOp and not op.indices):
            sizes += op.outputs  # A 0-d array may stand for an argument.
        elif type(op) is not k.ConstantOp:
            data += op.outputs
            mixed += op.outputs * isinstance(op, _MIXING)

    of_data, of_sizes = graph.downstream(data), graph.downstream(sizes)
    pure = [op for op in multiplications if op.output not in of_data]
    # The frontend leaves a product of two constants unfolded if it overflows.
    products = graph.downstream(op.output for op in pure if len(set(map(_is_constant, op.inputs))) == 1)
    multiples = graph.downstream(op.output for op in pure if op.output in of_sizes)
    for op in multiplications:
        is_large = any(abs(k.constant_value(factor) or 0) > _LARGEST_FACTOR for factor in op.inputs)
        if is_large and (op.output in of_data or op.output not in products):
            mixed.append(op.output)
    # A small multiple beside data, as in `i + 2 * n`, is left alone: every thread would pay for the f64.
    wanted = (products | (multiples - of_data)) - graph.downstream(mixed)
    conversions = [op for op in conversions if op.inputs[0] in wanted]
    return {*conversions, *(graph.upstream(op.inputs[0] for op in conversions) & (products | multiples))}


class _Widener(Rebuilder):
    """Copies a kernel, with an f64 beside each of some integers."""

    def __init__(self, func: k.FuncOp, widened: set[Hashable]) -> None:
        super().__init__(fresh_body(func), {})
        self._widened = widened
        self._wide: dict[Value, Value] = {}

    def wide(self, values: Sequence[Value]) -> list[Value]:
        """The f64 counterparts of some integers of the original code."""
        return [self._wide.get(value) or self.b.convert(self.values[value], f64) for value in values]

    def op(self, op: Op) -> Sequence[Value]:
        b = self.b
        if op.regions and type(op) is not k.FunctionOp:
            return self._structured(op)
        if op in self._widened:
            # Adding zero turns the -0.0 of `0 * -3` into the 0.0 that an integer gives.
            whole = b.op(k.AddOp, *self.wide(op.inputs), b.constant(0.0, f64))
            return [b.convert(whole, op.output.type)]
        if self._widened.intersection(op.outputs):
            self._wide[op.output] = self._in_f64(cast(k.ElementwiseOp, op), self.wide(_numbers(op)))
        return super().op(op)

    def _in_f64(self, op: k.ElementwiseOp, operands: Sequence[Value]) -> Value:
        b = self.b
        if type(op) is k.SelectOp:
            return b.select(self.values[op.inputs[0]], *operands)
        if type(op) is k.FloorDivOp:
            return b.op(k.FloorOp, b.op(k.DivOp, *operands))
        return b.op(type(op), *operands, type=f64)

    def _structured(self, op: Op) -> Sequence[Value]:
        """A branch or a loop, with one more result for each integer that is widened."""
        b, own, (control, *initial) = self.b, len(op.outputs), self.new(op.inputs)
        slots = [n for n, (_, targets) in enumerate(merges(op)) if self._widened.intersection(targets)]

        def picked(values: Sequence[Value]) -> list[Value]:
            return [values[len(values) - own + slot] for slot in slots]

        def region(block: Block, arguments: Sequence[Value] = ()) -> list[Value]:
            count = len(block.args)
            if count:
                self._wide.update(zip(picked(block.args), arguments[count:], strict=True))
            return [*self.block(block, arguments[:count]), *self.wide(picked(k.yielded(block)))]

        if type(op) is k.IfOp:
            results = b.if_(control, lambda: region(op.blocks[0]), lambda: region(op.blocks[1]))
        else:
            initial += self.wide(picked(op.inputs))
            results = b.loop(control, initial, lambda i, rest: region(op.regions[0].block, [i, *rest]))
        self._wide.update(zip(picked(op.outputs), results[own:], strict=True))
        return results[:own]
